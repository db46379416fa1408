"""What a model reads may change between solves, and what it is given may be unfit for it."""

import argparse
import pickle
from collections import namedtuple

import numpy as np
import pytest
from scipy.interpolate import interp1d
from tracing.changes import IN_P, SEEN, UNSEEN, model

from bridge import de

CHANGES = SEEN | IN_P | UNSEEN


@pytest.mark.parametrize("name", CHANGES)
def test_a_solve_is_never_stale(name, tmp_path, monkeypatch):
    monkeypatch.setenv("RATE", "")
    f, p, change = model(*CHANGES[name], tmp_path / "rate")
    prob = de.ODEProblem(f, 0.0, 1.0, p)
    assert [de.solve(prob).final for _ in range(3)] == pytest.approx([1, 1, 1])
    change()
    assert [de.solve(prob).final for _ in range(2)] == pytest.approx([2, 2])


@pytest.mark.parametrize("name", IN_P)
def test_a_jitted_problem_sees_a_changed_object_in_p(name):
    f, p, change = model(*IN_P[name], None)
    prob = de.jit(de.ODEProblem(f, 0.0, 1.0, p))
    assert [de.solve(prob).final for _ in range(2)] == pytest.approx([1, 1])
    change()
    assert de.solve(de.remake(prob, p=p)).final == pytest.approx(2)


def test_what_the_noise_a_callback_or_a_loss_reads_takes_effect():
    knobs = {"sigma": 0.0, "level": 0.5, "jump": 1.0, "target": 0.0}

    def kick(integrator):
        integrator.u += knobs["jump"]

    def loss(u, p):
        return (u[-1] - knobs["target"]) ** 2

    ramp = de.ODEProblem(lambda u, p, t: p, 0.0, 1.0, 1.0)
    noisy = de.SDEProblem(lambda u, p, t: 0, lambda u, p, t: knobs["sigma"], 0.0, 1.0)
    callback = de.ContinuousCallback(lambda u, t, integrator: t - knobs["level"], kick)

    def results():
        moved = de.solve(noisy, seed=1).final != 0
        return moved, de.solve(ramp, callback=callback).final, de.value_and_grad(loss, ramp)[0]

    assert results() == results() == pytest.approx((False, 2, 1))
    knobs.update(sigma=1.0, jump=3.0, target=4.0)
    assert results() == pytest.approx((True, 4, 9))
    knobs["level"] = 2.0
    assert results()[1] == pytest.approx(1)


LOOKUPS = {
    "interp1d": lambda u, p, t: interp1d(p["x"], p["y"])(t),
    "scaled": lambda u, p, t: np.interp(60 * t, 60 * np.array(p["x"]), p["y"]),
}
HAT = {"x": [0.0, 1.0, 2.0], "y": [0.0, 1.0, 0.0]}


@pytest.mark.parametrize("f", LOOKUPS.values(), ids=LOOKUPS)
def test_a_table_in_p_must_be_in_order_on_every_path(f):
    prob, swapped = de.ODEProblem(f, 0.0, 2.0, HAT), {"x": [0.0, 2.0, 1.0], "y": [0.0, 0.0, 1.0]}
    longer = {"x": [0.0, 1.5, 1.0, 2.0], "y": [0.0, 0.5, 1.0, 0.0]}
    solver = de.prepare(prob)
    for _ in range(2):
        assert de.solve(prob).final == solver(p=HAT).final == pytest.approx(1)
    for attempt in (
        lambda: de.solve(de.remake(prob, p=swapped)),
        lambda: solver(p=swapped),
        lambda: de.solve(de.EnsembleProblem(prob, p=[HAT, longer])),
        lambda: de.value_and_grad(lambda u, p: u[-1], de.remake(prob, p=swapped)),
    ):
        with pytest.raises(de.BridgeError, match=r"out of order|increasing order"):
            attempt()
    with pytest.raises(de.BridgeError, match=r"For sol\[1\], p\['x'\]\[2\] is 1, which"):
        de.solve(de.EnsembleProblem(prob, p=[HAT, swapped]))


@pytest.mark.parametrize(
    ("f", "u0", "p"),
    [
        (lambda n, when, growth: growth * n * (1 - n), 0.1, 2.0),
        (lambda v, w, tau: -v / tau, [1.0, 2.0], 2.0),
        (lambda c, depth, uptake: -uptake * c, [1.0, 2.0], np.array([1.0, 3.0])),
        (lambda c, depth, uptake=0.5: -uptake * c, 1.0, None),
    ],
)
def test_odeints_order_shows_in_a_p_that_nothing_reads(f, u0, p):
    with pytest.raises(de.BridgeError, match=r"(?s)odeint.*lambda u, p, t: f\(u, t, p\)"):
        de.solve(de.ODEProblem(f, u0, (1, 2), p))


def test_a_correct_model_need_not_read_p():
    def ramp(level, dose, elapsed):
        return 2 * elapsed + 0 * level

    def give(integrator):
        integrator.u += integrator.p

    prob = de.ODEProblem(ramp, 0.0, 1.0, 3.0)
    assert de.solve(prob, callback=de.PresetTimeCallback([0.5], give)).final == pytest.approx(4)
    assert de.solve(de.ODEProblem(ramp, 0.0, 1.0)).final == pytest.approx(1)
    assert de.solve(de.ODEProblem(lambda y, a, x: 2 * x, 0.0, 1.0, 3.0)).final == pytest.approx(1)


class PerMinute(namedtuple("PerMinute", "rate")):
    def __new__(cls, per_hour):
        return super().__new__(cls, per_hour / 60)


class InMetres(dict):
    def __init__(self, kilometres):
        super().__init__({key: 1000 * x for key, x in kilometres.items()})


class Scaled(list):
    scale = 1.0


def test_p_reaches_the_model_as_it_was_given():
    scaled = Scaled([2.0])
    scaled.scale = 5.0
    for p, slope, right in [
        (PerMinute(120.0), lambda p: p.rate, 2),
        (InMetres({"length": 2.0}), lambda p: p["length"], 2000),
        (scaled, lambda p: p[0] * p.scale, 10),
    ]:
        prob = de.ODEProblem(lambda u, p, t, slope=slope: slope(p), 0.0, 1, p)
        assert de.solve(prob).final == pytest.approx(right)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_in_p_multiplies_as_one():
    entries = np.array([[1.0, 2.0], [3.0, 4.0]])
    prob = de.ODEProblem(lambda u, p, t: (p["A"] * p["A"])[0, 0], 0.0, 1, {"A": entries})
    assert de.solve(prob).final == pytest.approx(1)
    prob = de.remake(prob, p={"A": np.matrix(entries)})
    assert [de.solve(prob).final, de.prepare(prob)().final] == pytest.approx([7, 7])
    both = de.EnsembleProblem(prob, p={"A": [entries, 2 * entries]})
    assert de.solve(both).final == pytest.approx([7, 28])


class Kinetics:
    def __init__(self, k):
        self.k, self.rate = k, self.linear

    def linear(self):
        return self.k


def test_a_method_that_p_holds_reads_each_trajectorys_own_values():
    def triple(integrator):
        integrator.p.k *= 3

    prob = de.ODEProblem(lambda u, p, t: p.rate() + p.k, 0.0, 2, Kinetics(1.0))
    for members in ({"k": [1.0, 3.0]}, [Kinetics(1.0), Kinetics(3.0)]):
        sol = de.solve(de.EnsembleProblem(prob, p=members))
        assert sol.final == pytest.approx([4, 12])
    assert pickle.loads(pickle.dumps(sol))[1].p.rate() == 3
    assert de.solve(prob, callback=de.PresetTimeCallback([1.0], triple)).final == pytest.approx(8)


def test_a_tables_column_labels_are_no_span():
    table = pytest.importorskip("pandas").DataFrame([[0, 10]])
    with pytest.raises(de.BridgeError, match="tspan must be two numbers"):
        de.ODEProblem(lambda u, p, t: -u, 1.0, table)


def test_a_fraction_is_no_index():
    prob = de.ODEProblem(lambda u, p, t: [1.0, 2.0, 3.0][p], 0.0, 1, 1)
    with pytest.warns(de.SolveWarning, match="1 of 2"):
        assert de.solve(de.EnsembleProblem(prob, p=[0.5, 2])).success.tolist() == [False, True]


def test_a_grid_gives_a_complex_number_its_whole_value():
    prob = de.ODEProblem(lambda u, p, t: p, [1j, 2j], 1, np.array([1 + 1j, 1j]))
    sol = de.solve(de.EnsembleProblem(prob, de.grid(p={0: [2, 3]}, u0={1: [5]})))
    assert sol.final == pytest.approx(np.array([[2 + 1j, 5 + 1j], [3 + 1j, 5 + 1j]]))
    for values in sol.axes.values():
        values *= 10
    assert sol[1].p.tolist() == [3, 1j]


class Dotted(dict):
    __getattr__ = dict.__getitem__  # which raises KeyError where `hasattr` expects AttributeError


@pytest.mark.parametrize("make", [Dotted, argparse.Namespace])
def test_fields_that_are_read_with_a_dot_may_vary(make):
    prob = de.ODEProblem(lambda u, p, t: p.rate, 0.0, 1, make(rate=1.0))
    for members in [make(rate=2.0), make(rate=3.0)], {"rate": [2, 3]}:
        assert de.solve(de.EnsembleProblem(prob, p=members)).final == pytest.approx([2, 3])


def test_a_dataset_may_be_in_p():
    data = pytest.importorskip("xarray").Dataset({"rate": 2.0})
    assert de.solve(
        de.ODEProblem(lambda u, p, t: p.rate.item(), 0.0, 1, data)
    ).final == pytest.approx(2)


def test_members_of_a_jitted_problem_all_have_one_model():
    scale = [2.0]
    prob = de.jit(de.ODEProblem(lambda u, p, t: scale[0] * sum(p[0]), 0.0, 1, [[1.0]]))
    members = [[[1.0]], [[0.5, 0.25]]]
    assert de.solve(de.EnsembleProblem(prob, p=members)).final == pytest.approx([2, 1.5])
    scale[0] = 9.0
    with pytest.raises(de.BridgeError, match=r"changed since de\.prepare or de\.jit"):
        de.solve(de.EnsembleProblem(prob, p=members))
