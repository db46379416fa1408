"""Jump processes, against closed forms, the master equation and published moments."""

import math
import pickle

import numpy as np
import pytest

from bridge import de
from bridge.engines.builtin import rates

N = 20_000


def adds(*steps):
    def affect(integrator):
        for k, step in enumerate(steps):
            if step:
                integrator.u[k] += step

    return affect


def problem(u0, end, *jumps, p=None):
    return de.JumpProblem(de.DiscreteProblem(u0, end, p), de.Direct(), *jumps)


def arrivals(rate, end=10, p=None):
    return problem([0], end, de.ConstantRateJump(rate, adds(1)), p=p)


def sir(u0=(12, 2, 0), p=(0.2, 1.0), end=3):
    infect = de.ConstantRateJump(lambda u, p, t: p[0] * u[0] * u[1], adds(-1, 1))
    recover = de.ConstantRateJump(lambda u, p, t: p[1] * u[1], adds(0, -1, 1))
    return problem(list(u0), end, infect, recover, p=list(p))


def paths(prob, alg=None, count=N, **keywords):
    keywords = {"seed": 1, "save_everystep": False, **keywords}
    return de.solve(de.EnsembleProblem(prob), alg, trajectories=count, **keywords)


def assert_distributed(counts, masses):
    """Pearson's test, at about four standard deviations. `masses` are those of 0, 1, 2, ..."""
    assert (counts == counts.astype(int)).all()
    expected = np.asarray(masses) * len(counts)
    seen = np.bincount(counts.astype(int), minlength=len(expected))[: len(expected)]
    common = expected > 10
    seen, expected = (np.append(x[common], len(counts) - x[common].sum()) for x in (seen, expected))
    statistic = ((seen - expected) ** 2 / np.maximum(expected, 2)).sum()
    assert statistic < len(seen) + 5 * math.sqrt(2 * len(seen))


def poisson(mean):
    most = int(mean + 10 * math.sqrt(mean) + 10)
    return [math.exp(k * math.log(mean) - mean - math.lgamma(k + 1)) for k in range(most)]


def binomial(n, q):
    return [math.comb(n, k) * q**k * (1 - q) ** (n - k) for k in range(n + 1)]


def assert_moments(values, means, deviations, bias=0.0):
    error = np.asarray(deviations) / math.sqrt(len(values))
    assert (abs(values.mean(0) - means) <= 4 * error + bias * np.asarray(means)).all()
    squares = (values - values.mean(0)) ** 2
    allowed = 4 * squares.std(0) / math.sqrt(len(values)) + 2 * bias * np.square(deviations)
    assert (abs(squares.mean(0) - np.square(deviations)) <= allowed).all()


def test_an_epidemic_follows_its_master_equation(device):
    from scipy.linalg import expm

    generator = np.zeros((13, 15, 13, 15))
    for s, i in np.ndindex(13, 15):
        if i and s + i <= 14:
            generator[s, i, s, i - 1] += i
            generator[s, i, s - 1, (i + 1) % 15] += 0.2 * s * i
            generator[s, i, s, i] -= i + 0.2 * s * i
    sol = paths(sir(), de.SSAStepper(), 5000, saveat=[1, 3])
    for k, t in enumerate(sol.t):
        masses = expm(t * generator.reshape(195, 195))[12 * 15 + 2]
        assert_distributed(sol.array[:, k] @ [15, 1, 0], masses)


def birth_death(*constants):
    return de.MassActionJump(constants, [{1: 1}, {1: 1}], [{1: 1}, {1: -1}])


def immigration(batch, *constants):
    return de.MassActionJump(constants, [{}, {1: 1}], [{1: batch}, {1: -1}])


def dimers(*constants):
    return de.MassActionJump(constants, [{1: 2}, {2: 1}], [{1: -2, 2: 1}, {1: 2, 2: -1}])


def resets(*values):
    def affect(integrator):
        integrator.u[:] = values

    return affect


# Evans, Gillespie and Wilkinson, "The SBML discrete stochastic models test suite", Bioinformatics
# 24, 2008: the mean and the standard deviation of the first species at t = 5, 25 and 50.
DSMTS = {
    "001-01": ([100], birth_death(0.1, 0.11), None,
               (95.12294, 77.88008, 60.65307), (9.87032, 19.02018, 22.38677)),
    "001-03": ([100], birth_death(1, 1.1), None,
               (60.65307, 8.20850, 0.67379), (22.38677, 12.57890, 3.74891)),
    "002-01": ([0], immigration(1, 1, 0.1), None,
               (3.934693, 9.17915, 9.93262), (1.983606, 3.029711, 3.151606)),
    "002-10": ([0], immigration(1, 1, 0.1), de.PresetTimeCallback([22.5], resets(20)),
               (3.934693, 17.788008, 10.639279), (1.983606, 2.378528, 3.249237)),
    "003-01": ([100, 0], dimers(0.001, 0.01), None,
               (67.583559, 34.887453, 28.542298), (5.592782, 4.964691, 4.789331)),
    "003-02": ([1000, 0], dimers(0.0002, 0.004), None,
               (504.344816, 195.276425, 144.995965), (17.15378, 12.049954, 11.165711)),
    "003-04": ([100, 0], dimers(0.001, 0.01),
               de.DiscreteCallback(lambda u, t, integrator: u[1] > 30, resets(100, 0)),
               (67.583570, 60.407558, 58.302790), (5.592783, 14.640312, 16.111574)),
    "004-01": ([0], immigration(5, 1, 0.2), None,
               (15.803014, 24.831551, 24.998865), (7.683505, 8.650392, 8.660189)),
    "004-03": ([0], immigration(100, 1, 4), None, (25, 25, 25), (35.53168,) * 3),
}  # fmt: skip


@pytest.mark.parametrize("name", DSMTS)
def test_the_published_moments(name):
    u0, jump, callback, *moments = DSMTS[name]
    sol = paths(problem(u0, 50, jump), count=10_000, saveat=[5, 25, 50], callback=callback)
    assert_moments(sol.array[..., 0], *moments)


SMOOTH = {
    "seasons": (lambda u, p, t: 1 + np.sin(t), 11 - math.cos(10)),
    "ramp from zero": (lambda u, p, t: 0.06 * t * t, 20),
    "ramp to zero": (lambda u, p, t: 0.7 - 0.07 * t, 3.5),
    "narrow pulse": (lambda u, p, t: 1e5 * np.exp(-(((t - 7.3) * 1e5) ** 2)), math.sqrt(math.pi)),
    "switch": (lambda u, p, t: 4.0 if 2 < t < 3 else 0.0, 4),
    "half waves": (lambda u, p, t: max(0, np.sin(2 * np.pi * t)), 10 / math.pi),
    "table": (lambda u, p, t: np.interp(t, [0, 4, 5, 6, 10], [0, 0, 7, 0, 0]), 7),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_a_rate_that_reads_time_is_exact(name):
    rate, integral = SMOOTH[name]
    assert_distributed(paths(arrivals(rate)).final[:, 0], poisson(integral))


def test_ageing(device):
    death = de.VariableRateJump(lambda u, p, t: 0.5 * t * u[0], adds(-1))
    sol = paths(problem([20], 2, death), count=5000, saveat=[1, 2])
    for k, t in enumerate(sol.t):
        assert_distributed(sol.array[:, k, 0], binomial(20, math.exp(-t * t / 4)))


def ring(n, **keywords):
    hops = [{k + 1: -1, (k + 1) % n + 1: 1} for k in range(n)]
    jump = de.MassActionJump([1.0] * n, [{k + 1: 1} for k in range(n)], hops)
    drain = de.ConstantRateJump(lambda u, p, t: p * u[n - 1] / (1 + u[0]), adds(-1))
    return problem([10] + [0] * (n - 1), 6, jump, drain, p=0.0)


@pytest.mark.parametrize("n", [30, 300])
def test_a_large_network(n, device):
    prob = ring(n)
    assert ("tree" in de.kernel_source(prob, target="cuda")) == (n > 4 * rates.ALONE)
    sol = paths(prob, count=1000, tstops=[2.5])
    assert (sol.final.sum(1) == 10).all()
    assert_distributed(np.repeat(np.arange(n), sol.final.sum(0).astype(int)), poisson(6))


def test_a_large_network_sees_effects_and_bad_rates():
    def stop_all(integrator):
        integrator.u[:] = 0

    sol = paths(ring(300), count=20, callback=de.PresetTimeCallback([1], stop_all))
    assert sol.success.all() and not sol.final.any()
    with pytest.warns(de.SolveWarning):
        sol = de.solve(de.remake(ring(300), u0=[1] * 300, p=-1e-3))
    assert sol.retcode == de.ReturnCode.Unstable


@pytest.mark.parametrize("alg", [de.SSAStepper(), de.SimpleExplicitTauLeaping()], ids=repr)
def test_a_seed_fixes_each_path(alg):
    prob = sir((9000, 5, 0), (2e-4, 1.0), 12)
    whole = paths(prob, alg, 37, saveat=1).array
    assert len(np.unique(whole[:, 5], axis=0)) > 25
    np.testing.assert_array_equal(
        paths(prob, alg, 37, saveat=1, batch_size=5, threads=1).array, whole
    )
    np.testing.assert_array_equal(de.solve(prob, alg, saveat=1, seed=1).u, whole[0])
    np.testing.assert_array_equal(de.prepare(prob, alg, saveat=1)(seed=1).u, whole[0])
    assert (paths(prob, alg, 37, saveat=1, seed=2).array != whole).any()


def test_saving_and_summaries_see_the_same_staircase():
    prob = sir()
    sol = de.solve(prob, seed=4)
    t, infected = sol.t, sol.u[:, 1]
    assert len(t) > 10 and (abs(np.diff(infected[:-1])) == 1).all()
    np.testing.assert_array_equal(sol(t), sol.u)
    np.testing.assert_array_equal(sol(0.01 * t[:-1] + 0.99 * t[1:]), sol.u[:-1])
    grid = de.solve(prob, seed=4, saveat=0.1)
    np.testing.assert_array_equal(grid.u, sol.u[np.searchsorted(t, grid.t, "right") - 1])
    kept = de.solve(prob, seed=4, keep=de.OverTime(lambda u, p, t: u[1]))
    assert (kept.max, kept.t_max) == (infected.max(), t[infected.argmax()])
    assert kept.integral == pytest.approx(np.diff(t) @ infected[:-1])
    seen = de.solve(prob, seed=4, saveat=0.1, observe=lambda u, p, t: u[1] + u[2])
    np.testing.assert_array_equal(seen.u, 14 - grid.u[:, 0])
    assert sol.plot().lines[0].get_drawstyle() == "steps-post"


def test_stores_and_pickles(tmp_path):
    prob = problem([100, 0], 5, dimers(0.001, 0.01))
    sol = paths(prob, count=50, saveat=1)
    again = pickle.loads(pickle.dumps(sol))
    np.testing.assert_array_equal(again[7]([0.5, 2]), sol[7]([0.5, 2]))
    copy, alg = pickle.loads(pickle.dumps((de.jit(prob), de.SimpleExplicitTauLeaping(0.1))))
    np.testing.assert_array_equal(paths(copy, count=50, saveat=1).array, sol.array)
    assert alg.epsilon == 0.1
    stored = paths(prob, count=50, saveat=1, store=tmp_path / "paths.zarr")
    np.testing.assert_array_equal(stored.u, sol.array)
    across = paths(prob, count=50, saveat=1, keep=de.AcrossTrajectories())
    np.testing.assert_allclose(across.mean, sol.array.mean(0))


def test_members_have_their_own_values_and_failures(device):
    rows = [[2.0], [-1.0], [np.nan], [0.0], [np.inf]]
    prob = arrivals(lambda u, p, t: p[0], p=[1.0])
    for alg, dt in (de.SSAStepper(), None), (de.SimpleTauLeaping(), 0.1):
        with pytest.warns(de.SolveWarning):
            sol = de.solve(de.EnsembleProblem(prob, p=rows), alg, dt=dt, seed=1)
        assert sol.success.tolist() == [True, False, False, True, False]
        assert sol.final[0] > 5 and sol.final[3] == 0


@pytest.mark.parametrize("rate", [lambda u, p, t: 1e-3 * np.sin(t), lambda u, p, t: 2.5 - u[0]])
def test_a_rate_that_turns_negative_fails(rate):
    with pytest.warns(de.SolveWarning):
        assert not paths(arrivals(rate, 100), count=50).success.any()


def test_no_rate_ends_at_once():
    sol = de.solve(sir((5, 0, 0), end=1e300))
    assert sol.success and sol.stats.naccept == 1 and sol.t[-1] == 1e300


@pytest.mark.parametrize(
    "rate", [lambda u, p, t: u[0] < 2, lambda u, p, t: (u[0] < 2) * np.sin(t) ** 2]
)
def test_an_endless_span_ends_when_the_rates_do(rate):
    never = de.DiscreteCallback(lambda u, t, integrator: u[0] > 9, de.terminate_b)
    sol = de.solve(arrivals(rate, math.inf), callback=never, seed=1, maxiters=10_000)
    assert sol.success and sol.u.ravel().tolist() == [0, 1, 2, 2] and sol.t_final == math.inf


def test_counts_stay_exact_after_jit32():
    prob = de.jit32(de.remake(arrivals(lambda u, p, t: 1.0), u0=np.float32([2**30])))
    assert_distributed(paths(prob).final[:, 0] - 2**30, poisson(10))


def test_first_passage():
    def last(integrator):
        integrator.u += 1
        if integrator.u == 3:
            de.terminate_b(integrator)

    third = de.DiscreteCallback(lambda u, t, integrator: u[0] == 3, de.terminate_b)
    by_callback = paths(arrivals(lambda u, p, t: 2.0, math.inf), callback=third)
    by_affect = paths(problem(0, 100, de.ConstantRateJump(lambda u, p, t: 2.0, last)))
    assert_moments(by_callback.t_final, 1.5, math.sqrt(3) / 2)
    np.testing.assert_array_equal(by_affect.t_final, by_callback.t_final)


def test_mass_action_in_each_spelling():
    def solved(*given, u0=(30, 0), p=None, **keywords):
        prob = problem(u0, 1, de.MassActionJump(*given, **keywords), p=p)
        return de.solve(prob, seed=1).t

    by_hand = de.ConstantRateJump(lambda u, p, t: u[0] * (u[0] - 1) * (u[0] - 2), adds(-3, 1))
    exact = de.solve(problem([30, 0], 1, by_hand), seed=1).t
    for times in (
        solved([6], [[(1, 3)]], [[(1, -3), (2, 1)]]),
        solved(6, [(1, 2), (1, 1)], {1: -3, 2: 1}),
        solved(np.ones(1), [{1: 3}], [{1: -3, 2: 1}], scale_rates=False),
        solved([{1: 3}], [{1: -3, 2: 1}], param_idxs=[2], p=[0.0, 6.0]),
        solved({"A": 3}, {"A": -3, "B": 1}, param_idxs="k", u0={"B": 0, "A": 30}, p={"k": 6}),
    ):
        np.testing.assert_allclose(times, exact, rtol=1e-13)


@pytest.mark.parametrize("mean", [0.3, 9.5, 10.5, 400])
def test_a_leap_is_poisson(mean, device):
    sol = paths(arrivals(lambda u, p, t: p, 1, mean), de.SimpleTauLeaping(), dt=1)
    assert_distributed(sol.final[:, 0], poisson(mean))


def test_adaptive_leaps_keep_the_mean_and_the_variance(device):
    # Model 002-04 of the test suite, which takes 90,000 jumps.
    alg = de.SimpleExplicitTauLeaping(0.02)
    sol = paths(problem([0], 50, immigration(1, 1000, 0.1)), alg, 2000, saveat=[5, 25, 50])
    assert_moments(sol.array[..., 0], (3934.693, 9179.15, 9932.62), (62.727, 95.808, 99.663), 0.005)
    assert sol[0].stats.naccept < 2000


def test_leaps_never_overdraw_and_small_counts_are_exact():
    decay = problem([20], 2, de.MassActionJump(1, {1: 1}, {1: -1}))
    sol = paths(decay, de.SimpleTauLeaping(), dt=2)
    assert sol.success.all() and sol.final.min() == 0
    sol = paths(decay, de.SimpleExplicitTauLeaping())
    assert_distributed(sol.final[:, 0], binomial(20, math.exp(-2)))
    walk = problem([1], 2, de.ConstantRateJump(lambda u, p, t: 3.0, adds(-1)))
    assert_distributed(1 - paths(walk, de.SimpleTauLeaping(), dt=1).final[:, 0], poisson(6))


@pytest.mark.parametrize("closed", [lambda x: x == 0, lambda x: 1 - x])
def test_leaps_keep_a_gate_open_or_closed(closed):
    jumps = (
        de.ConstantRateJump(lambda u, p, t: 3.0 * closed(u[0]), adds(1)),
        de.ConstantRateJump(lambda u, p, t: u[0] == 1, adds(-1)),
        de.ConstantRateJump(lambda u, p, t: 5000 * u[0], adds(0, 1)),
    )
    sol = paths(problem([0, 10**4], 5, *jumps), de.SimpleExplicitTauLeaping(), 2000)
    assert sol.success.all() and sol.stats.naccept.mean() < 1000
    assert_distributed(sol.final[:, 0], [0.25, 0.75])


def test_leaps_stop_short_of_a_capacity():
    join = de.ConstantRateJump(lambda u, p, t: 4000 * (u[0] < 3000), adds(1))
    leave = de.ConstantRateJump(lambda u, p, t: 2000 * (u[0] > 0), adds(-1))
    sol = paths(problem([0], 2, join, leave), de.SimpleExplicitTauLeaping(), 2000)
    assert_distributed(3000 - sol.final[:, 0], 0.5 ** np.arange(1, 30))


def test_a_leap_may_begin_where_its_rate_is_zero():
    prob = arrivals(lambda u, p, t: 8e-6 * t * (10**6 - u[0]), 1)
    assert_distributed(paths(prob, de.SimpleTauLeaping(), dt=0.5).final[:, 0], poisson(4))


def test_a_slight_step_in_a_rate_does_not_shorten_the_leaps():
    birth = de.ConstantRateJump(lambda u, p, t: 5000 if u[0] < 5000 else 4900, adds(1))
    death = de.ConstantRateJump(lambda u, p, t: u[0], adds(-1))
    assert de.solve(problem([5000], 10, birth, death), de.SimpleExplicitTauLeaping()).stats.nf < 600


def test_rates_with_a_pole_or_a_gap_at_the_start():
    def rate(u, p, t):
        touching = 3 - 4 * np.cos(np.pi * t) + np.cos(2 * np.pi * t)
        return p[0] * t**-0.7 + p[1] * np.sin(t) ** 2 / t + p[2] * touching

    means = {(1, 0, 0): 2**0.3 / 0.3, (0, 1, 0): 1.0522459, (0, 0, 1): 6}
    for p, mean in means.items():
        assert_distributed(paths(arrivals(rate, 2, list(p)), count=2000).final[:, 0], poisson(mean))
    with pytest.warns(de.SolveWarning):
        assert not de.solve(arrivals(lambda u, p, t: 1 / t)).success


def test_a_callback_on_a_curved_function_of_time_fires_between_jumps():
    def split(integrator):
        integrator.u[1:] = integrator.t, integrator.u[2] + 1

    grown = de.DiscreteCallback(lambda u, t, _: (t - u[1]) * np.exp(t - u[1]) > np.e, split)
    rare = de.ConstantRateJump(lambda u, p, t: 0.3, adds(1))
    sol = paths(problem([0, 0, 0], 10.5, rare), count=50, callback=grown)
    np.testing.assert_allclose(sol.final[:, 1:], 10, rtol=1e-12)


def test_a_leap_does_not_pass_far_over_a_threshold():
    full = de.DiscreteCallback(lambda u, t, integrator: u[0] >= 10**5, de.terminate_b)
    prob = arrivals(lambda u, p, t: 1e5, math.inf)
    sol = de.solve(prob, de.SimpleExplicitTauLeaping(0.01), callback=full, seed=1)
    assert sol.t_final == pytest.approx(1, abs=0.025)


def test_nvrtc_compiles_each_method():
    from test_kernels import nvrtc

    seasons = arrivals(SMOOTH["seasons"][0])
    for prob, alg in (seasons, None), (ring(100), None), (sir(), de.SimpleExplicitTauLeaping()):
        assert ".entry" in nvrtc(de.kernel_source(prob, alg, target="cuda", saveat=1))[0]


def test_a_regular_jump():
    def rate(out, u, p, t):
        out[0], out[1] = p * t, 1.0

    def c(du, u, p, t, counts, mark):
        du[:] = np.array([[1, 0], [0, 2]]) @ counts

    jumps = de.MassActionJump(2, {}, {2: 2}), de.RegularJump(rate, c, 2)
    prob = de.JumpProblem(de.DiscreteProblem([0, 0], 3, 4.0), de.PureLeaping(), *jumps)
    sol = paths(prob, de.SimpleTauLeaping(), dt=0.1, saveat=[0.3, 3])
    assert_distributed(sol.final[:, 0], poisson(18))
    assert_distributed(sol.array[:, 0, 1] / 2, poisson(0.9))
    with pytest.raises(de.BridgeError, match="RegularJump"):
        de.solve(prob, de.SSAStepper())


def changes_p(integrator):
    integrator.p[0] = 2.0


def one(affect):
    return problem([5], 1, de.ConstantRateJump(lambda u, p, t: 1.0, affect), p=[1.0])


ODE = de.ODEProblem(lambda u, p, t: -u, [1.0], 1)
REFUSED = {
    "counts from 1": lambda: de.solve(problem([5], 1, de.MassActionJump(1, {0: 1}, {0: -1}))),
    "from 1 to 1": lambda: de.solve(problem([5], 1, de.MassActionJump(1, {1: 1}, {2: 1}))),
    "'Z'": lambda: de.solve(problem({"S": 5}, 1, de.MassActionJump(1, {"Z": 1}, {}))),
    "each of 2 reactions": lambda: de.MassActionJump([1, 1], [{1: 1}], [{1: -1}]),
    "whole numbers": lambda: de.MassActionJump([1], [[1, 0]], [[-1, 1]]),
    "0 or more": lambda: de.MassActionJump(-1, {}, {1: 1}),
    "no jumps": lambda: de.solve(de.DiscreteProblem([1], 1)),
    "and then jumps": lambda: de.JumpProblem(de.DiscreteProblem([1], 1), de.Direct),
    "backwards": lambda: de.solve(de.remake(sir(), tspan=(1, 0))),
    "must end": lambda: de.solve(sir(end=math.inf)),
    "cannot solve a JumpProblem": lambda: de.solve(sir(), de.Tsit5()),
    "is for a JumpProblem": lambda: de.solve(ODE, de.SSAStepper()),
    "dt=": lambda: de.solve(sir(), de.SimpleTauLeaping()),
    "fixed amounts": lambda: de.solve(one(resets(0)), de.SimpleTauLeaping(), dt=0.1),
    "move with t": lambda: de.solve(arrivals(lambda u, p, t: t), de.SimpleExplicitTauLeaping()),
    "no bound": lambda: de.solve(
        arrivals(lambda u, p, t: np.linalg.solve(np.eye(20) + t, np.ones(20))[0])
    ),
    "not return": lambda: de.solve(one(lambda integrator: integrator.u - 1)),
    "has none": lambda: de.solve(problem([5], 1, de.MassActionJump({}, {1: 1}, param_idxs=1))),
    "not installed": lambda: de.solve(sir(), engine="julia"),
    "not p or t": lambda: de.solve(one(changes_p)),
    "DiscreteCallback": lambda: de.solve(
        sir(), callback=de.ContinuousCallback(lambda u, t, integrator: u[0], de.terminate_b)
    ),
    "differentiated": lambda: de.solve(sir(), wrt="p", saveat=1),
    "add JumpProcesses": lambda: de.JumpProblem(ODE, de.Direct(), dimers(1, 1)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused(message):
    with pytest.raises(de.BridgeError, match=message):
        REFUSED[message]()


def test_leaps_when_nearly_all_sites_are_taken():
    binds = de.ConstantRateJump(lambda u, p, t: 10_000 - u[0], adds(1))
    leaves = de.ConstantRateJump(lambda u, p, t: u[0] / 99, adds(-1))
    prob = de.JumpProblem(de.DiscreteProblem([0], 15), de.Direct(), binds, leaves)
    method, options = de.SimpleExplicitTauLeaping(), {"seed": 1, "save_everystep": False}
    taken = de.solve(de.EnsembleProblem(prob), method, trajectories=4000, **options).final
    assert taken.var() == pytest.approx(10_000 * 0.99 * 0.01, rel=0.1)


def test_a_counter_with_a_dead_time():
    def click(integrator):
        integrator.u[:] = integrator.u[0] + 1, integrator.t + 2, 0

    def wake(integrator):
        integrator.u[1:] = 1e9, 1

    jump = de.ConstantRateJump(lambda u, p, t: 1e4 * u[2], click)
    prob = de.JumpProblem(de.DiscreteProblem([0, 1e9, 1], 99), de.Direct(), jump)
    timer = de.DiscreteCallback(lambda u, t, integrator: t >= u[1], wake)
    assert de.solve(prob, callback=timer, seed=1).final[0] == 50
