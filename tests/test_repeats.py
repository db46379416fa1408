"""Repeated solves, which keep their solver, against solves that do not."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import TIGHT, decay_problem
from scipy.sparse import csr_array

from bridge import de
from bridge.solving import model, reuse
from bridge.solving.workspace import Snapshot


def repeated(sol):
    return isinstance(sol._run, Snapshot)


@pytest.mark.parametrize(
    "options", [{}, {"saveat": np.array([0.3, 1.0])}, {"save_everystep": False, "abstol": 1e-9}]
)
def test_repeated_solves_of_a_jitted_problem_equal_fresh_ones(options):
    def f(u, p, t):
        return -p[0] * (u - p[1] * np.cos(t))

    plain = de.ODEProblem(f, [1.0, 2.0], (0, 1), [1.0, 1.0])
    jitted = de.jit(plain)
    changes = [
        {},
        {"p": [3, 1]},
        {"u0": [1e-9, 0], "p": [9, 0]},  # another abstol
        {"p": [1e7, 1]},  # stiff
        {"u0": np.ones(2, np.float32)},
        {"u0": [1, 2, 3]},
        {"tspan": (0, 2)},
    ] * 2
    repeated = [de.solve(de.remake(jitted, **change), **options) for change in changes]
    for sol, change in zip(repeated, changes, strict=True):
        reuse.forget()
        fresh = de.solve(de.remake(plain, **change), **options)
        assert_array_equal(sol.u, fresh.u, strict=True)
        assert_array_equal(sol(0.7), fresh(0.7))
    with pytest.warns(de.SolveWarning):
        de.solve(de.remake(jitted, p=[np.nan, 1]), **options)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize("options", [{}, {"saveat": 0.25, "save_idxs": [2]}, {"abstol": 1e-5}])
def test_repeated_ensembles_equal_first_ones(jit, options):
    def f(u, p, t):
        return -p["rate"] * (u - p["level"])

    plain = de.ODEProblem(f, [1.0, 2.0], (0, 1), {"rate": 1.0, "level": 0.5})
    jitted, random = jit(plain), np.random.default_rng(0).uniform
    for turn, scale in enumerate([1, 1e-8, 1]):
        changes = {"u0": [scale, 0.0], "p": {"rate": 2.0, "level": turn * scale}}
        for arrays in (
            {"p": {"rate": random(1, 2, 37)}},
            {"u0": scale * random(0, 1, (37, 2))},
            {"u0": [[scale, 1]], "p": [{"rate": 3, "level": 0}]},
        ):
            sol, first = (
                de.solve(de.EnsembleProblem(de.remake(prob, **changes), **arrays), **options)
                for prob in (jitted, jit(plain))
            )
            assert (repeated(sol), repeated(first)) == (turn > 0, False)
            for name in ("array", "t", "final", "t_final", "retcodes", "lengths"):
                assert_array_equal(getattr(sol, name), getattr(first, name), strict=True)
            assert_array_equal(sol(0.3), first(0.3))
            assert_array_equal(sol[-1].final, first[-1].final)
            assert sol[-1].p == first[-1].p


def test_a_repeated_ensemble_still_warns_and_refuses():
    prob = de.jit(decay_problem())

    def solve(rates):
        return de.solve(de.EnsembleProblem(prob, p=np.array(rates)))

    assert [repeated(solve([1, k])) for k in (2, 3)] == [False, True]
    with pytest.warns(de.SolveWarning, match="all the same"):
        solve([2, 2])
    with pytest.warns(de.SolveWarning, match=r"first sol\[1\]"):
        solve([2, np.nan])
    with pytest.raises(de.BridgeError, match="shape"):
        solve([[1, 2], [3, 4]])


def test_a_repeat_with_a_prob_func_has_its_own_values_times_and_noise():
    def solve(prob, **keywords):
        ensemble = de.EnsembleProblem(prob, lambda prob, i, repeat: de.remake(prob, u0=[i]))
        return de.solve(ensemble, trajectories=2, **keywords)

    prob = de.jit(decay_problem())
    for rate, end, first in [(1.0, 1, 0.5), (2.0, 1, 0.5), (2.0, 1, 0.25), (2.0, 3, 0.25)]:
        sol = solve(de.remake(prob, p=[rate], tspan=end), saveat=[first, 1], **TIGHT)
        assert_allclose(sol.array[..., 0], np.outer([1, 2], np.exp(-rate * np.array([first, 1]))))
        assert sol.t_final.tolist() == [end, end]
    sde = de.jit(de.SDEProblem(lambda u, p, t: -u, lambda u, p, t: 1.0, [1.0], 1))
    ends = [solve(sde, seed=seed).final[0, 0] for seed in (None, None, 1, 2, 1, 1)]
    assert len(set(ends)) == 4 and ends[2] == ends[4] == ends[5]


def test_a_changed_setting_takes_effect():
    # An unpickled array of this size lies in a bytes object, and can change all the same.
    prob, times = de.jit(decay_problem()), pickle.loads(pickle.dumps(np.linspace(0.8, 1, 200), 4))
    for times[0] in (0.5, 0.5, 0.5, 0.7):
        assert_allclose(de.solve(prob, saveat=times, **TIGHT).u[:, 0], np.exp(-times))
    assert repeated([de.solve(prob, adaptive=True) for _ in range(2)][1])
    with pytest.raises(de.BridgeError, match="adaptive"):
        de.solve(prob, adaptive=1.0)


@pytest.mark.parametrize("options", [{}, {"saveat": 0.5}])
def test_solutions_outlive_later_solves_on_any_thread(options):
    prob, rates = de.jit(decay_problem()), np.linspace(0, 3, 400)
    with ThreadPoolExecutor(4) as pool:
        sols = list(pool.map(lambda x: de.solve(de.remake(prob, p=[x]), **options, **TIGHT), rates))
    assert any(map(repeated, sols))
    for sol, rate in zip(pickle.loads(pickle.dumps(sols)), rates, strict=True):
        assert_allclose(sol.u[:, 0], np.exp(-rate * sol.t), rtol=1e-8)
        assert (sol.p, sol.final, sol.engine) == ([rate], sol.u[-1], "builtin")


@pytest.fixture
def traces(monkeypatch):
    """A list with an entry for each time that an f is traced."""
    seen, real = [], model.ode_outputs
    monkeypatch.setattr(model, "ode_outputs", lambda *given: seen.append(1) or real(*given))
    return seen


@pytest.mark.parametrize("jit", [lambda prob: prob, de.jit])
def test_new_times_callbacks_and_noise_need_no_new_solver(jit):
    def halve(integrator):
        integrator.u *= 0.5

    ode = jit(decay_problem())
    sde = jit(de.SDEProblem(lambda u, p, t: -u, lambda u, p, t: 1e-9, 1.0, 1))
    for turn, end in enumerate([1.0, 1.1, 1.2]):
        sols = [
            de.solve(de.remake(ode, tspan=(0, end)), **TIGHT),
            de.solve(de.remake(ode, tspan=2), saveat=np.linspace(0, end, 5 + turn), **TIGHT),
            de.solve(
                de.remake(ode, u0=[2.0], tspan=end), callback=de.PresetTimeCallback([0.5], halve)
            ),
            de.solve(de.remake(sde, tspan=end), seed=turn),
        ]
        assert [repeated(sol) for sol in sols] == [turn > 0] * 4
        assert_allclose([sol.u[-1].item() for sol in sols], np.exp(-end), rtol=1e-3)


RATE = 1.0


class Tank:
    leak = 1.0

    def f(self, u, p, t):
        return -self.leak * RATE * u


def test_without_jit_a_change_takes_effect_and_nothing_else_is_traced(traces, monkeypatch):
    weights, tank, mass = np.ones(2), Tank(), np.eye(1)

    def check(rate):
        for count in (1, 0):
            before = len(traces)
            f = de.ODEFunction(lambda u, p, t: weights[1] * tank.f(u, p, t), mass_matrix=mass)
            assert_allclose(de.solve(de.ODEProblem(f, [1], 1), **TIGHT).final, np.exp(-rate))
            assert len(traces) == before + count

    check(1)
    monkeypatch.setitem(globals(), "RATE", 2.0)
    check(2)
    weights[1] = 1.5
    check(3)
    monkeypatch.setattr(Tank, "leak", 2.0)
    check(6)
    mass[0, 0] = 6
    check(1)
    monkeypatch.setattr(Tank, "f", lambda self, u, p, t: 0 * u)
    check(0)


def test_closures_of_one_function_are_told_apart():
    def made(rate, table):
        size = len(table)
        return lambda u, p, t, gain=size: -gain * rate * table[0] * u

    for rate, table in [(1.0, [1.0]), (2.0, [1.0]), (2.0, [0.25]), (2.0, [0.25, 0])] * 2:
        sol = de.solve(de.ODEProblem(made(rate, table), 1.0, 1), **TIGHT)
        assert_allclose(sol.final, np.exp(-len(table) * rate * table[0]))


def test_without_jit_p_means_what_its_own_type_means():
    def f(u, p, t):
        return sum(p * 2) + len(p * 2)

    for p, slope in [([1.0], 4), (np.ones(1), 3), ([1.0, 1.0], 8), ([1.0], 4)]:
        assert_allclose(de.solve(de.ODEProblem(f, 0.0, 1, p)).final, slope)


def test_an_error_in_f_shows_whatever_was_solved_before():
    def f(u, p, t):
        if p < 0:
            raise ValueError("a negative rate")
        return -p * u

    assert repeated([de.solve(de.ODEProblem(f, 1.0, 1, 1.0)) for _ in range(2)][1])
    with pytest.raises(Exception, match="a negative rate"):
        de.solve(de.ODEProblem(f, 1.0, 1, -1.0))


def test_callbacks_of_a_jitted_problem_are_never_stale():
    prob, dose, when = de.jit(de.ODEProblem(lambda u, p, t: 0.0, 0.0, 1)), [1.0], [0.5]

    def give(integrator):
        integrator.u += dose[0] * integrator.t

    for callback in (
        de.PresetTimeCallback(when, give),
        de.PresetTimeCallback(lambda p: when, give),
    ):
        for dose[0], when[0] in [(1.0, 0.5), (1.0, 0.5), (3.0, 0.5), (3.0, 0.25)]:
            assert de.solve(prob, callback=callback).final == dose[0] * when[0]


def test_a_jitted_problem_sees_a_table_in_p_change():
    p = {"matrix": csr_array([[1.0]])}
    prob = de.jit(de.ODEProblem(lambda u, p, t: p["matrix"] @ np.ones(1), [0.0], 1, p))
    for p["matrix"].data[0] in (1, 1, 3, 3, 1):
        assert_allclose(de.solve(prob).final, p["matrix"].data)


def test_ragged_schedules_are_traced_once(traces):
    size = [1.0]

    def give(integrator):
        integrator.u += size[0] * integrator.p["doses"][integrator.event_index]

    def totals(counts):
        patients = [{"times": np.arange(n) / 9, "doses": [2.0] * n} for n in counts]
        prob = de.ODEProblem(lambda u, p, t: 0.0, 0.0, 1, patients[0])
        callback = de.PresetTimeCallback(lambda p: p["times"], give)
        return de.solve(de.EnsembleProblem(prob, p=patients), callback=callback).final.tolist()

    assert totals([1, 2, 3]) == [2, 4, 6]
    traces.clear()
    assert totals([1, 3, 3, 2]) == [2, 6, 6, 4] and not traces
    size[0] = 0.5
    assert totals([1, 3]) == [1, 3]


@pytest.mark.parametrize("what", ["dose", "times", "saveat"])
def test_a_kept_solver_notices_a_prob_func_that_changes_this_calls_keywords(what):
    def solve(changed):
        dose, lists = 1.0, {"times": [0.5], "saveat": [1.0], "other": [0.0]}

        def give(integrator):
            integrator.u += dose

        def prob_func(prob, i, repeat):
            nonlocal dose
            dose = 2.0 * i if changed == "dose" else dose
            lists.get(changed, lists["other"])[0] = 0.1 * i
            return de.remake(prob, p=[i])

        ensemble = de.EnsembleProblem(decay_problem(), prob_func)
        callback = de.PresetTimeCallback(lists["times"], give)
        de.solve(ensemble, trajectories=2, callback=callback, saveat=lists["saveat"])

    solve("other")
    with pytest.raises(de.BridgeError, match="prob_func changed"):
        solve(what)


@pytest.mark.parametrize("how", ["prob_func", "prepared"])
def test_a_function_of_times_may_count_its_calls(how):
    calls = 0

    def times(p):
        nonlocal calls
        calls += 1
        return p["at"]

    def give(integrator):
        integrator.u += 1

    prob = de.ODEProblem(lambda u, p, t: 0 * u, 0.0, (0, 9), {"at": [1.0]})
    doses = de.PresetTimeCallback(times, give)
    rows = [{"at": [1.0]}, {"at": [1.0, 2.0]}]
    if how == "prepared":
        solver = de.prepare(prob, callback=doses)
        totals = [solver(p=p).final for p in rows]
    else:
        ensemble = de.EnsembleProblem(prob, lambda prob, i, _: de.remake(prob, p=rows[i - 1]))
        totals = de.solve(ensemble, trajectories=2, callback=doses).final
    assert list(totals) == [1, 2] and calls


@pytest.mark.parametrize("jit", [de.jit, lambda prob: prob], ids=["jitted", "plain"])
def test_a_repeat_with_a_prob_func_traces_nothing_and_still_sees_it_change_the_model(
    jit, monkeypatch
):
    rate, after = [1.0], [1.0]

    def prob_func(prob, i, repeat):
        rate[0] = after[0]
        return de.remake(prob, u0=i)

    ensemble = de.EnsembleProblem(jit(de.ODEProblem(lambda u, p, t: -rate[0] * u, 1, 1)), prob_func)
    de.solve(ensemble, trajectories=2)
    with monkeypatch.context() as patch:
        patch.setattr("bridge.solving.equations.traced", None)
        found = de.solve(ensemble, trajectories=2).final
    np.testing.assert_allclose(found, np.exp(-1) * np.array([1, 2]), rtol=1e-5)
    after[0] = 2.0
    with pytest.raises(ValueError, match="prob_func changed something"):
        de.solve(ensemble, trajectories=2)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_each_repeat_interpolates_its_own_solve_whenever_it_is_read(jit):
    def dose(integrator):
        integrator.u += 1

    def exact(t, rate, start):
        return start * np.exp(-rate * t) + sum((t > x) * np.exp(-rate * abs(t - x)) for x in (1, 2))

    prob = jit(de.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 3), 1.0, reltol=1e-5, abstol=1e-7))
    doses = de.PresetTimeCallback([1, 2], dose)
    cases = [(1.0, 1.0, 3), (2.0, 3.0, 3), (0.5, 2.0, 1.5), (3e4, 1.0, 3), (0.1, 4.0, 2.5)]
    sols = [
        de.solve(de.remake(prob, p=rate, u0=start, tspan=(0, end)), callback=doses, saveat=0.5)
        for rate, start, end in cases
    ]
    assert all(map(repeated, sols[1:]))
    for sol, (rate, start, end) in [*zip(sols, cases, strict=True)][::-1] * 2:
        t = np.linspace(0, end, 8)
        assert_allclose(sol(t), exact(t, rate, start), rtol=1e-3, atol=1e-5)
        with pytest.raises(ValueError, match="solved span"):
            sol(end + 0.01)


def test_repeats_of_any_length_interpolate_on_any_thread():
    prob = de.jit(de.ODEProblem(lambda u, p, t: [u[1], -u[0]], [0.0, 1.0], (0, 1), **TIGHT))

    def error(end):
        t = np.linspace(0, end, 7)
        return abs(de.solve(de.remake(prob, tspan=(0, end)), saveat=[end])(t)[:, 0] - np.sin(t))

    with ThreadPoolExecutor(4) as pool:
        assert np.max(list(pool.map(error, [1, -2, 30, 3000, -7] * 8))) < 1e-5


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_a_repeat_that_is_solved_again_keeps_its_own_noise(jit):
    def prob():
        """The second component stays far below the default abstol, and underflows in Float32."""
        drift, noise = (
            lambda u, p, t: [-u[0], p * (p * u[0] ** 2) - 30 * u[1]],
            lambda u, p, t: [u[0], 3 * u[1]],
        )
        return jit(de.SDEProblem(drift, noise, [1.0, 0.0], 1, 1e-20 if jit is de.jit32 else 1e-6))

    solver = de.prepare(prob())
    repeats = [solver(seed=seed).final for seed in range(4)]
    assert len({x[0] for x in repeats}) == 4
    assert_array_equal(repeats[-1], de.solve(prob(), seed=3).final)


def test_times_that_follow_p_change_in_number_beside_the_same_saves():
    def dose(integrator):
        integrator.u += 1

    prob = de.ODEProblem(lambda u, p, t: 0, 0.0, 3, [0.5, 1.5])
    solver = de.prepare(prob, callback=de.PresetTimeCallback(lambda p: p, dose), saveat=1.0)
    for times in [0.5, 1.5], [0.5, 2.5], [9, 1.5], [2.5, 0.5], [9, 9], [0.2, 0.4]:
        expected = [sum(x < t for x in times) for t in range(4)]
        assert solver(p=times).u.tolist() == expected
