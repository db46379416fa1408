"""Cost, frozen parameters, code without source, and the general `trace`."""

import enum
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import linalg
from tracing.harness import Compiled

from bridge.graph import nodes
from bridge.graph.evaluate import evaluate
from bridge.structure import parameter_structure, state_structure
from bridge.tracing import Input, bytecode, is_in_place, trace


def clamps(u, p, t):
    total = 0
    for x in u:
        if x > 1 or (x < 0 and total > 2):
            total += x
        elif x < -3:
            continue
        total *= 0.9
    return u * total


def early_exits(u, p, t):
    def search():
        total = 0
        for x in u:
            if x > 1:
                total += x
                if total > 5:
                    break
            if x < -2:
                return -x
        return total

    return u * search()


def rescalings(u, p, t):
    v = u[:2]
    for x in u:
        if x > 1:
            v = v * x
    return u + v.sum()


@pytest.mark.parametrize("f", [clamps, early_exits, rescalings])
def test_the_graph_grows_with_the_code_and_not_with_the_paths(f):
    small, large = (Compiled(f, np.linspace(0, 1.2, n)) for n in (40, 160))
    assert len(large.nodes) < 4.2 * len(small.nodes)
    small.assert_agrees(spread=1.5)


def test_tables_and_dense_products_stay_single_nodes():
    x, matrix = np.linspace(0, 1, 50_000), np.random.default_rng(0).normal(size=(200, 200))
    y = np.sin(x)
    model = Compiled(lambda u, p, t: matrix @ u + np.interp(u[0], x, y), np.ones(200))
    assert len(model.nodes) < 500
    model.assert_agrees(count=4)


@pytest.mark.parametrize(
    ("f", "frozen"),
    [
        (lambda u, p, t: u ** p["n"] * p["k"] if p["on"] else u / p["n"], {}),
        (lambda u, p, t: u * [1.0, 2.0, 3.0][p["n"]] * u[p["n"] - 1], {}),
        (lambda u, p, t: sum(u * p["k"] for _ in range(p["n"])), {0: 2}),
        (lambda u, p, t: linalg.expm(p["k"] * np.eye(2)) @ u, {1: 0.5}),
        (lambda u, p, t: u * nested(p["n"]) * (1 if p["k"] > 0 else 2), {0: 2}),
    ],
)
def test_only_what_must_be_constant_is_frozen(f, frozen):
    model = Compiled(f, [1.0, 2.0], {"n": 2, "k": 0.5, "on": True})
    assert model.frozen == frozen
    other = {"n": 2 if 0 in frozen else 1, "k": 0.5 if 1 in frozen else -3.0, "on": False}
    got = model([1.0, 2.0], p=model.parameters.flatten(other))
    np.testing.assert_allclose(got, f(np.array([1.0, 2.0]), other, 0.0))


def nested(n):
    return 1 if n <= 1 else n * nested(n - 1)


SCRIPT = """
import math, sys
import numpy as np
from bridge.structure import parameter_structure, state_structure
assert not {"scipy", "pandas", "torch", "bridge.tracing"} & set(sys.modules)
from bridge.graph.evaluate import evaluate
from bridge.tracing import Input, ode_outputs
f = lambda u, p, t: math.sqrt(u) if u > 0 else -u
u, t = (Input(name, state_structure(1), np.ones(1)) for name in "ut")
outputs, _ = ode_outputs(f, [u, Input("p", parameter_structure(None), np.ones(0)), t])
assert not {"scipy", "pandas", "torch"} & set(sys.modules)
print(*evaluate(outputs["rhs"], {"u": [[4.0], [-3.0]]}).ravel())
"""


def test_a_function_from_standard_input_needs_no_source_and_no_scipy():
    done = subprocess.run([sys.executable], input=SCRIPT, text=True, capture_output=True)
    assert done.stdout.split() == ["2.0", "3.0"], done.stderr


def test_arithmetic_still_works_on_a_python_whose_bytecode_is_not_known(monkeypatch):
    monkeypatch.setattr(bytecode, "NEWEST", (3, 0))

    def f(du, u, p, t):
        du[:] = np.array([u[1], -p[0] * np.sin(u[0])]) + np.maximum(u, t) @ np.eye(2)

    Compiled(f, [1.0, 0.0], [2.0]).assert_agrees()
    with pytest.raises(TypeError, match="cannot be compiled"):
        Compiled(lambda u, p, t: u if u > 0 else -u, 1.0)


def test_threads_can_trace_one_function_that_writes_to_its_object():
    record = SimpleNamespace()

    def f(u, p, t):
        record.square = u * u
        return record.square if u > 0 else u

    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda x: Compiled(f, x), range(1, 17)))
    assert {tuple(model.outputs["rhs"]) for model in models} == {tuple(models[0].outputs["rhs"])}
    assert type(record.square) is float


@dataclass
class Integrator:
    u: object
    p: object
    t: float
    terminated: bool = False


def test_an_effect_may_write_items_attributes_and_keys_under_branches():
    def affect(i):
        if i.u[0] < 0:
            i.u[1] = -i.p["bounce"] * i.u[1]
            i.p["count"] += 1
        elif i.t > 5:
            i.u = [0, i.u[0]]
        if i.p["count"] > 3:
            i.terminated = True

    def adapter(u, p, t):
        i = Integrator(u, p, t)
        affect(i)
        return i.u, i.p, i.terminated

    values = {"u": np.array([1.0, 2.0]), "p": {"bounce": 0.5, "name": "ball", "count": 0}, "t": 0.0}
    layouts = {name: parameter_structure(value) for name, value in values.items()}
    inputs = [Input(name, x, x.flatten(values[name])) for name, x in layouts.items()]
    traced = trace(adapter, inputs, "the effect")
    points = {"u": [[-1, 2], [1, 2], [1, 2]], "p": [[0.5, 3]], "t": [[0], [6], [0]]}
    expected = [[-1, -1, 0.5, 4, 1], [0, 1, 0.5, 3, 0], [1, 2, 0.5, 3, 0]]
    np.testing.assert_array_equal(evaluate(traced.nodes, points), expected)
    assert traced.structure.unflatten(np.array(expected[0]))[1]["name"] == "ball"


def test_scratch_values_are_no_side_effect_but_a_captured_list_is():
    log = []

    def tidy(u):
        copies = [u.copy(), -u, np.sin(u), u[[1, 0]], u.tolist(), np.zeros(2), list(u), 2 * u]
        note = SimpleNamespace()
        for copy in copies:
            if u[0] > 0:
                copy[0] = note.value = u[1]
        return sum(copy[0] for copy in copies)

    inputs = [Input("u", state_structure([1, 2]), np.array([1.0, 2.0]))]
    assert evaluate(trace(tidy, inputs, "g", pure=True).nodes, {"u": [1, 3]}) == 24
    with pytest.raises(TypeError, match="outside its arguments"):
        trace(lambda u: log.append(1) or u, inputs, "g", pure=True)


def test_the_form_of_f_is_read_through_defaults_and_wrappers():
    assert is_in_place(lambda du, u, p, t, scale=1: None)
    assert is_in_place(lambda du, u, p=None, t=0: None)
    assert not is_in_place(lambda u, p, t, scale=1: u)
    assert not is_in_place(lambda *args: args[0])
    assert not is_in_place(lambda T, p, _: T)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_arrays_of_other_libraries_may_be_captured_and_mixed(library):
    xp = pytest.importorskip(library)
    matrix, shift = xp.asarray([[0.0, 1.0], [-2.0, -0.5]]), xp.asarray([0.5, 0.25])

    def f(u, p, t):
        return (u**3) @ matrix + xp.tanh(u) * shift[0] + p["gain"] * np.ones(2) * shift

    model = Compiled(f, xp.asarray([1.0, 2.0]), {"gain": xp.asarray(2.0)})
    u = np.array([1.0, 2.0])
    assert model.state.single and state_structure(u).single is False
    np.testing.assert_allclose(model(u), np.array([-16, -3]) + np.tanh(u) / 2 + [1, 0.5])


def test_jaxs_update_adds_twice_at_an_index_that_comes_twice():
    jnp = pytest.importorskip("jax.numpy")
    targets = np.array([0, 0, 1])
    model = Compiled(lambda u, p, t: jnp.abs(u).at[targets].add(u), [1.0, 2.0, 4.0])
    np.testing.assert_allclose(model([1.0, 2.0, 4.0]), [4, 6, 4])
    rows = Compiled(lambda u, p, t: (jnp.zeros(()) + u).at[targets, :1].add(1), np.ones((2, 2)))
    np.testing.assert_allclose(rows([0.0, 0.0, 0.0, 0.0]), [2, 0, 1, 0])


def test_a_function_of_torchs_is_not_taken_for_another_of_numpys():
    torch = pytest.importorskip("torch")
    for function in (torch.std, lambda u: torch.sort(u)[0], lambda u: torch.max(u, 0)):
        with pytest.raises(TypeError, match=r"torch\.\w+ is not supported"):
            Compiled(lambda u, p, t, f=function: u * f(u), [1.0, 2.0])
    model = Compiled(lambda u, p, t: torch.meshgrid(u, u)[0][1] * torch.max(u), [1.0, 2.0])
    np.testing.assert_allclose(model([1.0, 2.0]), [4, 4])


def overlapping_windows(u, p, t):
    open_ = np.zeros(2)
    open_[0], open_[1] = 0.2 < t < 0.3, t > 0.25
    both = u * 0
    both[:] = t > np.array([0.2, 0.95])
    return [open_[0] + open_[1], both[0] + both[1]]


def test_bools_in_an_array_of_floats_add_up():
    model = Compiled(overlapping_windows, [1.0, 1.0])
    assert model([1, 1], t=0.27).tolist() == [2, 1] and model([1, 1], t=0.97).tolist() == [1, 2]


def test_a_branch_may_choose_what_is_then_told_by_identity():
    valve = enum.IntEnum("Valve", "SHUT OPEN")

    def f(u, p, t):
        state = valve.OPEN if 0.2 < t < 0.3 else valve.SHUT
        return [state is valve.OPEN, (t > 0.2) is (t < 0.3)]

    model = Compiled(f, [1.0, 1.0])
    assert [model([1, 1], t=t).tolist() for t in (0.1, 0.25)] == [[0, 0], [1, 1]]


def test_a_row_at_a_computed_index_is_a_view():
    def f(u, p, t):
        grid = np.zeros((2, 2))
        grid[int(t > 0.5)] += u
        if 0.2 < t < 0.3:
            grid[int(u[0] > 0)][0] = 7
        return grid[0] + 10 * grid[1]

    model = Compiled(f, [1.0, 2.0])
    assert [model([1, 2], t=t).tolist() for t in (0.25, 0.75)] == [[71, 2], [10, 20]]


def test_a_write_reads_its_values_before_it_changes_them():
    def f(u, p, t):
        moved, summed, buffer, listed = u.copy(), u.copy(), np.zeros(3), [0, 0, 0]
        moved[np.argsort(u)] = moved
        np.add.at(summed, [1, 2, 0], summed)
        buffer[0] = u[0]
        listed[:] = buffer
        return moved + summed + listed

    Compiled(f, [1.0, 2.0, 3.0]).assert_agrees()


def test_an_array_of_integers_in_p_does_not_cut_another_trajectorys_fractions():
    def f(u, p, t):
        rates, extra = p.copy(), np.zeros_like(p)
        rates[0] *= 2
        extra[1] = p[1]
        return rates + extra

    assert Compiled(f, [1.0, 1.0], np.array([1, 2]))([1, 1], p=[0.3, 0.4]).tolist() == [0.6, 0.8]


def test_a_large_graph_goes_with_its_last_user():
    root = sum(nodes.variables("gone", 2000))
    assert nodes.ordered([root]) == nodes.ordered([root])
    root = weakref.ref(root)
    assert root() is None
