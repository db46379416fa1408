"""de.prepare: a solver gives what a first solve gives, whatever it was called with before."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import TIGHT, decay_problem

from bridge import de
from bridge.engines.builtin.targets import cpu
from bridge.problems.keywords import KEYWORDS
from bridge.solving import reuse, times
from bridge.solving.workspace import Snapshot


def first_solve(prob, *arguments, **keywords):
    reuse.forget()
    return de.solve(prob, *arguments, **keywords)


def assert_same(sol, other):
    for name in ("t", "u", "final", "t_final", "p"):
        assert_array_equal(getattr(sol, name), getattr(other, name), strict=True)
    assert (sol.retcode, sol.stats) == (other.retcode, other.stats)
    middle = sol.t_final * 0.9
    assert_array_equal(sol(middle), other(middle))


def spring(u, p, t):
    return [u[1], -p[0] * u[0] - p[1] * u[1]]


def kick(integrator):
    integrator.u[1] += 1 + integrator.event_index


KICKS = de.PresetTimeCallback([0.7, 0.2, 2.5], kick)
CALLS = [
    {},
    {"p": [2.0, 0.1]},
    {"tspan": (0, 3)},
    {"u0": [1e-8, 0.0], "tspan": (0.25, 2.75)},
    {"saveat": [0.9, 0.3]},
    {"saveat": 0.3, "tspan": (1.0, 0.0)},
    {"saveat": 0.01, "p": [3.0, 0.0]},
    {"saveat": lambda p: [p[1], 1.0], "p": [1.0, 0.4]},
    {"saveat": [], "tspan": 2},
]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"saveat": 0.25, "callback": KICKS},
        {"save_everystep": False, "tstops": lambda p: [p[1] + 0.25], "save_end": True},
        {"saveat": lambda p: [0.25 + p[1]], "save_idxs": [2]},
    ],
)
def test_any_order_of_calls_equals_first_solves(options, dtype):
    prob = de.ODEProblem(spring, np.array([1, 0], dtype), (0, 1), [1.0, 0.5])
    solver, expected = de.prepare(prob, de.Tsit5(), **options), []
    for call in CALLS:
        values = {name: x for name, x in call.items() if name != "saveat"}
        values |= {"u0": np.array(call["u0"], dtype)} if "u0" in call else {}
        keywords = options | {name: x for name, x in call.items() if name == "saveat"}
        expected.append(first_solve(de.remake(prob, **values), de.Tsit5(), **keywords))
    order = np.random.default_rng(0).integers(len(CALLS), size=120)
    sols = [solver(**CALLS[k]) for k in order]
    assert sum(isinstance(sol._run, Snapshot) for sol in sols) > 40
    for k, sol in zip(order, sols, strict=True):
        assert_same(sol, expected[k])


def test_against_the_closed_form(device):
    solver = de.prepare(decay_problem(), **TIGHT)
    for rate, start, end in [(1, 1, 1), (2, 3, 0.5), (0.5, -1, 4)]:
        sol = solver(p=[rate], u0=[start], tspan=(0, end), saveat=0.25)
        assert_allclose(sol.t, np.arange(0, end + 0.1, 0.25))
        assert_allclose(sol.u[:, 0], start * np.exp(-rate * sol.t), rtol=1e-7)


def test_nothing_is_read_traced_or_compiled_after_prepare():
    u0, p, saveat, tolerance = np.ones(1), {"k": np.ones(1)}, np.array([0.5]), np.array([1e-9])
    stops, factor = [0.25], [2.0]

    def double(integrator):
        integrator.u *= factor[0]

    prob = de.ODEProblem(lambda u, p, t: -factor[0] * p["k"] * u, u0, 1, p)
    callback = de.PresetTimeCallback(stops, double)
    solver = de.prepare(prob, de.DP5(), saveat=saveat, reltol=tolerance, callback=callback)
    u0[0] = p["k"][0] = saveat[0] = tolerance[0] = stops[0] = factor[0] = 0.9
    prob.tspan, compiled = (5, 6), cpu._compiled.cache_info().misses
    for _ in range(3):
        assert_allclose(solver().u, [[2 / np.e]], rtol=1e-5)
    assert cpu._compiled.cache_info().misses == compiled


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"saveat": [2]}, "within tspan"),
        ({"rtol": 1}, "prepare does not take.*'reltol'"),
        ({"adaptive": False, "dt": 1e-12}, r"1e\+12 steps"),
        ({"trajectories": 2}, "for an EnsembleProblem"),
    ],
)
def test_prepare_checks_at_once(options, message):
    with pytest.raises(de.BridgeError, match=message):
        de.prepare(decay_problem(), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"p": {"rates": [1.0, 2.0], "which": 0}}, r"p\['which'\] is 0.*must stay 1"),
        ({"p": {"rates": [1.0, 2.0]}}, "lacks"),
        ({"u0": [1.0, 2.0]}, "u0 must have shape"),
        ({"tspan": (0, np.nan)}, "tspan must be"),
        ({"tspan": (0, np.inf)}, "tspan must end"),
        ({"saveat": [0.5, 3]}, "within tspan"),
        ({"saveat": -1.0}, "saveat must be a positive"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_every_call_is_checked(call, message):
    def f(u, p, t):
        return -sum(p["rates"][: p["which"]]) * u

    solver = de.prepare(de.ODEProblem(f, 1.0, 1, {"rates": [1.0, 2.0], "which": 1}), saveat=0.5)
    before = [solver(), solver()][1]
    with pytest.raises(de.BridgeError, match=message):
        solver(**call)
    assert_array_equal(solver().u, before.u)


def test_failures_warn_and_stiff_calls_switch_method():
    solver = de.prepare(de.ODEProblem(lambda u, p, t: -p * (u - np.cos(t)), 1.0, 1, 1.0))
    for rate in (1.0, 1e8, 1e8):
        sol = solver(p=rate)
    assert sol.final == pytest.approx(np.cos(1), rel=1e-4) and sol.stats.naccept < 200
    with pytest.warns(de.SolveWarning, match="Unstable"):
        assert not solver(p=np.nan).success


@pytest.mark.parametrize("saveat", [None, 0.25])
def test_repeats_that_are_stiff_or_not_give_what_a_first_solve_gives(saveat):
    prob = de.ODEProblem(lambda u, p, t: -p * (u - np.cos(t)), 1.0, 1, 1e8)
    solver = de.prepare(prob, saveat=saveat)
    for rate in (1e8, 1e7, 1.0, 1e6):
        assert_same(solver(p=rate), first_solve(de.remake(prob, p=rate), saveat=saveat))


@pytest.mark.parametrize("saveat", [None, 0.25])
def test_repeats_that_need_a_lower_abstol_give_what_a_first_solve_gives(saveat):
    prob = de.ODEProblem(lambda u, p, t: [-u[0], p * np.cos(30 * t) * u[0]], [1.0, 0], 1, 1e-9)
    solver = de.prepare(prob, saveat=saveat)
    for size in (1e-9, 1e-12, 1.0, 1e-7):
        assert_same(solver(p=size), first_solve(de.remake(prob, p=size), saveat=saveat))


def test_a_table_in_p_that_has_changed_is_refused():
    p = {"table": pd.DataFrame({"t": [0.0, 1.0], "y": [1.0, 1.0]}), "gain": 1.0}
    prob = de.ODEProblem(
        lambda u, p, t: p["gain"] * np.interp(t, p["table"].t, p["table"].y), 0.0, 1, p
    )
    solver = de.prepare(prob)
    assert solver(p=p | {"gain": 2.0}).final == pytest.approx(2)
    p["table"]["y"] = 5.0
    assert solver().final == pytest.approx(1)
    with pytest.raises(de.BridgeError, match="table"):
        solver(p=p)


def test_noise_follows_the_seed_of_each_call():
    prob = de.SDEProblem(lambda u, p, t: -p * u, lambda u, p, t: 0.5, 1.0, 1, 1.0)
    solver = de.prepare(prob, saveat=0.25)
    sols = [solver(seed=seed, tspan=1 + seed) for seed in (0, 1, 2, 1)]
    for sol, seed in zip(sols, (0, 1, 2, 1), strict=True):
        assert_same(sol, first_solve(de.remake(prob, tspan=1 + seed), saveat=0.25, seed=seed))
    free = [solver() for _ in range(2000)]
    assert len({sol.final for sol in free}) == len(free)
    assert np.var([sol.final for sol in free]) == pytest.approx((1 - np.exp(-2)) / 8, rel=0.2)
    assert_allclose(free[7](free[7].t), free[7].u)


def test_an_ensemble_takes_rows_where_it_was_given_rows(device):
    rates = np.linspace(1, 2, 5)[:, None]
    solver = de.prepare(de.EnsembleProblem(decay_problem(), p=rates), **TIGHT)
    original, rates[:] = rates.copy(), 0
    for _ in range(2):
        assert_allclose(solver().final, np.exp(-original), rtol=1e-7)
        sol = solver(p=original[:3] + 1, u0=[2.0], tspan=(0, 2), saveat=[2.0])
        assert_allclose(sol.array[:, 0], 2 * np.exp(-2 * original[:3] - 2), rtol=1e-7)


def test_members_may_save_beyond_the_base_problems_span():
    ensemble = de.EnsembleProblem(decay_problem(), tspan=[[0, 2], [1, 3]])
    solver = de.prepare(ensemble, saveat=[2.0], **TIGHT)
    assert_allclose(solver().array.ravel(), np.exp([-2, -1]), rtol=1e-7)


def test_grids_summaries_and_steady_states():
    ensemble = de.EnsembleProblem(decay_problem(), de.grid(p={0: [1, 2]}))
    solver = de.prepare(ensemble, keep=de.AcrossTrajectories(), **TIGHT)
    assert_allclose(solver(u0=[2.0]).mean[-1], np.exp(-1) + np.exp(-2), rtol=1e-7)
    solver = de.prepare(de.SteadyStateProblem(lambda u, p, t: p - u**2, 1.0, 4.0))
    assert_allclose([solver().u, solver(p=9.0).u], [2, 3], rtol=1e-6)
    with pytest.raises(de.BridgeError, match="takes no saveat"):
        solver(saveat=1)


def test_lists_in_p_may_change_their_length():
    scale = [1.0]
    prob = de.ODEProblem(lambda u, p, t: scale[0] * sum(p["terms"]), 0.0, 1, {"terms": [1.0]})
    solver = de.prepare(prob)
    for terms in ([2.0], [1.0, 2.0], [3.0, 4.0], []):
        sol = solver(p={"terms": terms})
        assert sol.final == pytest.approx(sum(terms)) and sol.p == {"terms": terms}
    scale[0] = 2.0
    assert solver(p={"terms": [1.0, 1.0]}).final == pytest.approx(2)
    with pytest.raises(de.BridgeError, match="Prepare the solver again"):
        solver(p={"terms": [1.0, 1.0, 1.0]})


def test_a_solver_serves_many_threads_and_pickles():
    solver = de.prepare(de.ODEProblem(spring, [1.0, 0.0], 1, [1.0, 0.0]), saveat=0.5, **TIGHT)
    speeds = np.linspace(1, 3, 300)
    for each in (solver, pickle.loads(pickle.dumps(solver))):
        with ThreadPoolExecutor(4) as pool:
            sols = pool.map(lambda w, each=each: each(p=[w * w, 0], tspan=(0, w)), speeds)
        assert_allclose([sol.u[-1, 0] for sol in sols], np.cos(speeds**2), atol=1e-7)


@pytest.mark.parametrize("function", [de.solve, de.prepare, de.value_and_grad, de.kernel_source])
def test_help_shows_every_keyword(function):
    parameters = inspect.signature(function).parameters
    assert all(name in parameters and f"\n{name}\n" in function.__doc__ for name in KEYWORDS)
    assert parameters["dtmin"].default == 0 and parameters["dt"].annotation is float


TIME = st.integers(-8, 8).map(lambda x: x / 4) | st.floats(-2, 2) | st.just(1 + 2e-16)


@given(st.lists(TIME, max_size=6), st.booleans(), TIME, TIME, st.floats(0.05, 5), st.booleans())
def test_one_span_gets_the_times_that_it_gets_among_many(listed, sort, start, end, step, ends):
    dtype, listed = np.dtype(float), np.array([sorted(listed) if sort else listed])
    one, many = (
        times.Span((start, end), dtype),
        times.Span(np.array([[start, end], [-9, 9]]), dtype),
    )
    for work in (
        lambda span: times.spaced(step, span, ends, not ends),
        lambda span: times.spaced(step, span, True, True),
        lambda span: times.with_ends(times.reached(listed, span)[0], span, ends, None),
    ):
        row = work(many)[0]
        assert_array_equal(work(one)[0], row[row == row])
    lists = [(-1, listed[:, :2]), (0, listed[:, 2:])]
    (stops, labels), (all_stops, all_labels) = (times.schedule(lists, x, []) for x in (one, many))
    assert_array_equal(stops[0], all_stops[0][all_stops[0] == all_stops[0]])
    assert_array_equal(labels[0], all_labels[0, : stops.size])
