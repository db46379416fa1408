"""What a prob_func or an effect changes beside numbers: it has Python's result, or is refused."""

import enum
from functools import cached_property

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import interp1d

from bridge import de

LEVELS = [1.0, 1.0, 3.0, 1.0]  # Only a member in the middle differs from the base problem.
INFLOW = 1.0


def sweep(f, change, p=None, **keywords):
    def prob_func(prob, i, repeat):
        change(prob, LEVELS[i - 1])
        return de.remake(prob, u0=float(i))

    ensemble = de.EnsembleProblem(de.ODEProblem(f, 0.0, 4, p), prob_func)
    return de.solve(ensemble, trajectories=len(LEVELS), **keywords)


def set_global(prob, level):
    global INFLOW
    INFLOW = level


class Pump:
    flow = 1.0

    def __call__(self, u, p, t):
        return self.flow


def changes():
    short, long, times, own = np.ones(2), np.ones(10**4), [1.0], np.ones(1)
    view, table = long[:1], {"flow": interp1d([0, 4], [1.0, 1.0])}
    yield lambda u, p, t: INFLOW, set_global, {}
    yield lambda u, p, t: short[0], lambda _, x: np.multiply(x, [1, 1], short), {}
    yield lambda u, p, t: long[0], lambda _, x: view.fill(x), {}
    yield Pump(), lambda prob, x: setattr(prob.f, "flow", x), {}
    yield lambda u, p, t: p["flow"](t), lambda prob, x: prob.p["flow"].y.fill(x), {"p": table}
    yield lambda u, p, t: 1, lambda _, x: times.__setitem__(0, x), {"saveat": times}
    yield lambda u, p, t: p[0], lambda _, x: own.fill(x), {"p": own}


@pytest.mark.parametrize("case", range(7))
def test_a_change_that_a_later_member_undoes_is_refused(case):
    f, change, keywords = list(changes())[case]
    with pytest.raises(de.BridgeError, match="prob_func changed"):
        sweep(f, change, **keywords)
    change(de.ODEProblem(f, 0.0, 4, keywords.get("p")), 1.0)


def test_a_change_to_a_tensor_is_refused_too():
    flow = pytest.importorskip("torch").ones(1)
    with pytest.raises(de.BridgeError, match="prob_func changed"):
        sweep(lambda u, p, t: flow[0], lambda _, x: flow.fill_(x))


def test_each_member_is_lent_the_base_problems_p_as_it_then_is():
    given = {"flow": 1.0, "marks": [0.0]}

    def doubled(prob, i, repeat):
        given.update(flow=2 * prob.p["flow"], marks=[0.0] * i)
        return de.remake(prob, p=given)

    prob = de.ODEProblem(lambda u, p, t: p["flow"], 0.0, 1, given)
    assert_allclose(de.solve(de.EnsembleProblem(prob, doubled), trajectories=3).final, [2, 4, 8])

    def lagging(prob, i, repeat):
        given["flow"] = i
        return de.remake(prob, p=prob.p)

    with pytest.raises(de.BridgeError, match="did not return it"):
        de.solve(de.EnsembleProblem(prob, lagging), trajectories=3)


class Pipe:
    def __init__(self, width, flow=None):
        self.width = width
        self.flow = self.flow if flow is None else flow

    @cached_property
    def flow(self):
        return self.width**2


def filling(p):
    return de.ODEProblem(lambda u, p, t: p.flow, 0.0, 2, p)


def test_a_cached_property_keeps_a_value_that_was_assigned():
    pipes = [Pipe(2.0), Pipe(3.0), Pipe(3.0, 5.0), Pipe(3.0, 7.0), Pipe(1.0)]
    assert_allclose([de.solve(filling(x)).final for x in pipes], [8, 18, 10, 14, 2])
    assert_allclose(de.solve(de.EnsembleProblem(filling(pipes[2]), p=pipes[2:4])).final, [10, 14])
    widths = de.EnsembleProblem(filling(pipes[0]), p={"width": [1, 3]})
    assert_allclose(de.solve(widths).final, [2, 18])
    with pytest.raises(de.BridgeError, match=r"p\.flow is a cached_property"):
        de.solve(de.EnsembleProblem(filling(pipes[0]), p=pipes))


@pytest.mark.parametrize("name", ["flow", "width"])
def test_an_effect_may_not_set_a_cached_property_or_leave_it_stale(name):
    change = de.PresetTimeCallback([1], lambda integrator: setattr(integrator.p, name, 3.0))
    with pytest.raises(de.BridgeError, match="cached_property"):
        de.solve(filling(Pipe(2.0)), callback=change)
    final = de.solve(filling(Pipe(2.0, 5.0)), callback=change).final
    assert_allclose(final, {"flow": 8, "width": 10}[name])


def in_turn(f, p, *changes):
    """With one change of p at each whole time."""
    callbacks = [
        de.PresetTimeCallback([k], lambda it, change=change: it.p.update(change(it.p, it.u)))
        for k, change in enumerate(changes, 1)
    ]
    return de.solve(de.ODEProblem(f, 0.0, len(changes) + 1, p), callback=callbacks).final


def raise_a(p, u):
    p["a"][0] += 10
    return {}


def test_two_parts_of_p_may_be_one_object_unless_that_is_changed_in_place():
    p, outside = {"a": np.ones(1), "b": np.full(1, 2.0)}, np.zeros(1)

    def f(u, p, t):
        return p["a"][0] + 100 * p["b"][0]

    assert_allclose(in_turn(f, p, lambda p, u: {"a": p["b"]}), 201 + 202)
    assert_allclose(
        in_turn(f, p, lambda p, u: {"a": p["b"], "b": p["a"]}, raise_a), 201 + 102 + 112
    )
    for share in (
        lambda p, u: {"a": p["b"]},
        lambda p, u: {"b": p["a"] if u > 0 else p["b"]},
        lambda p, u: dict.fromkeys("ab", np.zeros(1)),
        lambda p, u: {"a": outside},
    ):
        with pytest.raises(de.BridgeError, match="as one object"):
            in_turn(f, p, share, raise_a)


Mode = enum.IntEnum("Mode", ["ON"])
RETYPED = {
    "list": (np.ones(2), [1.0, 2.0], lambda x: (2 * x)[0]),
    "array": ([1.0, 1.0], np.array([1.0, 2.0]), lambda x: len(2 * x)),
    "column": (np.ones(2), np.array([[1.0], [2.0]]), lambda x: np.sum(x * np.ones(2))),
    "bool": (0, True, lambda x: x is True),
    "mask": (np.array([1, 1]), np.array([True, False]), lambda x: np.arange(2.0)[x].sum()),
    "fraction": (0, 2.5, lambda x: isinstance(x, int)),
    "whole": (0.5, 2, lambda x: type(x) is float),
    "fractions": (np.array([1, 1]), np.ones(2) / 2, lambda x: x.dtype.kind == "f"),
    "enum": (0, Mode.ON, lambda x: x is Mode.ON),
    "none": (9.0, None, lambda x: x is None),
}


@pytest.mark.parametrize("name", RETYPED)
def test_an_effect_may_not_give_p_a_type_that_the_model_treats_differently(name):
    old, new, rate = RETYPED[name]
    with pytest.raises(de.BridgeError, match=r"another type|None|`is`"):
        in_turn(lambda u, p, t: 1.0 * rate(p["x"]), {"x": old}, lambda p, u: {"x": new})


def test_another_type_does_no_harm_where_the_model_treats_it_alike():
    def f(u, p, t):
        assert isinstance(p["gain"], int | float)
        return p["gain"] * p["rates"][1] * (3 if p["open"] else 1)

    p, new = {"rates": np.ones(2), "open": 0}, {"rates": [1.0, 2.0], "open": True}
    assert_allclose(in_turn(f, p | {"gain": 1}, lambda p, u: new | {"gain": 0.5}), 1 + 3)


def outputs(prob_func, output_func, **keywords):
    prob = de.ODEProblem(lambda u, p, t: p, 0.0, 1, 1.0)
    ensemble = de.EnsembleProblem(prob, prob_func, output_func=output_func)
    return de.solve(ensemble, trajectories=5, **keywords).u


@pytest.mark.parametrize("first", [1, 3])
def test_prob_func_sees_what_output_func_left_for_it(first):
    start = [0.0]

    def onward(prob, i, repeat):
        return de.remake(prob, u0=start[0], p=i)

    def keep(sol, i):
        start[0] = sol.final if i >= first else start[0]
        return sol.final, False

    if first == 1:
        return assert_allclose(outputs(onward, keep), [1, 3, 6, 10, 15])
    with pytest.raises(de.BridgeError, match="batch_size=1"):
        outputs(onward, keep)
    start[0] = 0.0
    assert_allclose(outputs(onward, keep, batch_size=1), [1, 2, 3, 7, 12])


def test_output_func_sees_what_prob_func_left_for_it():
    latest, listed, calls = {}, [], []

    def overwrite(prob, i, repeat):
        latest["rate"] = i
        return de.remake(prob, p=i)

    def append(prob, i, repeat):
        listed.append(i)
        return de.remake(prob, p=i)

    def divided(sol, i):
        calls.append(len(listed))
        return sol.final / listed[i - 1], False

    assert_allclose(outputs(overwrite, lambda sol, i: (sol.final / latest["rate"], False)), 1)
    assert_allclose(outputs(append, divided), 1)
    assert calls[2:] == [5] * 3  # A record by member leaves the rest in one chunk.


def test_output_func_and_reduction_may_not_change_the_model():
    pump = Pump()

    def turn_up(*_):
        pump.flow += 1
        return [], False

    for keyword in "output_func", "reduction":
        ensemble = de.EnsembleProblem(de.ODEProblem(pump, 0.0, 1), u0=[1, 2], **{keyword: turn_up})
        with pytest.raises(de.BridgeError, match="output_func or reduction changed"):
            de.solve(ensemble, batch_size=1)


def test_a_prob_func_may_call_a_large_package():
    def prob_func(prob, i, repeat):
        return de.remake(prob, p=pytest.importorskip("math").sqrt(i * i))

    assert_allclose(outputs(prob_func, lambda sol, i: (sol.final, False)), [1, 2, 3, 4, 5])
