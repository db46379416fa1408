"""Summaries in place of paths."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import TIGHT, decay_problem, lorenz_problem, lorenz_sweep

from bridge import de

ACROSS = de.AcrossTrajectories()


def oscillator(u, p, t):
    return [u[1], -(p**2) * u[0]]


OSCILLATORS = de.EnsembleProblem(de.ODEProblem(oscillator, [1, 0], 4, 1.0), p=[1.0, 1.3, 1.5])
RATES = np.array([1.0, 1.3, 1.5])


@pytest.mark.parametrize("saveat", [None, 0.25])
def test_across_trajectories_matches_the_stored_paths(device, saveat):
    ensemble = de.EnsembleProblem(lorenz_problem(), p=lorenz_sweep(9000))
    paths, sol = de.solve(ensemble, saveat=saveat), de.solve(ensemble, saveat=saveat, keep=ACROSS)
    assert_array_equal(sol.t, paths.t)
    assert_allclose(sol.mean, paths.array.mean(axis=0), rtol=1e-12)
    assert_allclose(sol.var, paths.array.var(axis=0, ddof=1), rtol=1e-11)
    assert_array_equal([sol.min, sol.max], [paths.array.min(axis=0), paths.array.max(axis=0)])
    assert (sol.count == 9000).all() and sol.device == paths.device
    again = de.solve(ensemble, saveat=saveat, keep=ACROSS, batch_size=1234)
    assert_array_equal([again.mean, again.var], [sol.mean, sol.var])


def test_across_trajectories_is_stable_in_float32():
    u0 = (1e4 + np.random.default_rng(0).normal(0, 0.01, 500_000)).astype(np.float32)
    sol = de.solve(de.EnsembleProblem(de.jit32(decay_problem()), u0=u0), keep=ACROSS)
    assert_allclose(
        [sol.mean[0, 0], sol.var[0, 0]],
        [u0.mean(dtype=float), u0.var(dtype=float, ddof=1)],
        rtol=1e-9,
    )


def test_across_trajectories_counts_out_the_failed_and_the_terminated(device):
    prob = de.ODEProblem(lambda u, p, t: p * u**2, 1.0, 2, 1.0)
    stop = de.ContinuousCallback(lambda u, t, integrator: u - 0.3, de.terminate_b)
    ensemble = de.EnsembleProblem(prob, p=[-1, 0, 0.9, -2])
    with pytest.warns(de.SolveWarning, match=r"1 of 4.*sol\[2\]"):
        sol = de.solve(ensemble, keep=ACROSS, callback=stop, **TIGHT)
    assert sol.count.tolist() == [3, 2] and sol.t.tolist() == [0, 2]
    assert_allclose(sol.mean, [1, 2 / 3])
    assert sol.tally[de.ReturnCode.Terminated] == 1


@pytest.mark.parametrize("method", [de.Tsit5(), de.Vern9(), de.Rodas5P()], ids=str)
def test_over_time_finds_extremes_between_steps(device, method):
    sol = de.solve(OSCILLATORS, method, keep=de.OverTime(), saveat=1, **TIGHT)
    assert sol.array.shape == (3, 5, 2) and sol.min.shape == (3, 2)
    assert_allclose(sol.min, np.column_stack([-np.ones(3), -RATES]), atol=2e-9)
    assert_allclose(sol.t_min, np.pi / RATES[:, None] * [1, 0.5], atol=1e-6)
    assert_allclose(sol.integral[:, 0], np.sin(4 * RATES) / RATES, atol=2e-9)
    assert_allclose(sol.mean, sol.integral / 4)
    assert_array_equal(sol[1].max, sol.max[1])


@pytest.mark.parametrize(("jit", "tolerance"), [(de.jit, 1e-9), (de.jit32, 1e-4)])
@pytest.mark.parametrize("tspan", [(0, 10), (10, 0)])
def test_over_time_of_functions_that_are_faster_or_rougher_than_the_state(jit, tolerance, tspan):
    def g(u, p, t):
        return [np.sin(40 * t) * np.exp(-((u - 5) ** 2)), u > np.pi, abs(u - np.e)]

    prob = jit(de.ODEProblem(lambda u, p, t: 1.0, tspan[0], tspan))
    sol = de.solve(prob, keep=de.OverTime(g, window=(1, 9)), reltol=tolerance)
    t = np.linspace(4.9, 5.1, 400_001)
    peak = np.sin(40 * t) * np.exp(-((t - 5) ** 2))
    assert_allclose(sol.max, [peak.max(), 1, 9 - np.e], rtol=10 * tolerance)
    assert_allclose(
        sol.mean[1:],
        [(9 - np.pi) / 8, ((np.e - 1) ** 2 + (9 - np.e) ** 2) / 16],
        rtol=10 * tolerance,
    )
    assert_allclose([sol.mean[0], sol.min[2]], 0, atol=10 * tolerance)


def test_over_time_sees_both_sides_of_events(device):
    def dose(integrator):
        integrator.u[0] += 2

    callback = de.PresetTimeCallback([1, 1.1], dose)
    sol = de.solve(
        decay_problem((0, 1.1)), callback=callback, keep=de.OverTime(lambda u, p, t: u[0]), **TIGHT
    )
    after = np.exp(-1) + 2
    assert_allclose(
        [sol.min, sol.t_min, sol.max, sol.t_max], [np.exp(-1), 1, after * np.exp(-0.1) + 2, 1.1]
    )
    assert_allclose(sol.integral, 1 - np.exp(-1) + after * (1 - np.exp(-0.1)))


def test_over_time_of_a_failed_trajectory_is_nan():
    with pytest.warns(de.SolveWarning):
        sol = de.solve(de.EnsembleProblem(decay_problem(), p=[1, np.nan]), keep=de.OverTime())
    assert np.isnan(sol.max[1]) and sol.max[0] == 1


def test_at_events_keeps_the_last_crossings(device):
    section = de.ContinuousCallback(lambda u, t, integrator: u[0], lambda integrator: None, None)
    ensemble = de.EnsembleProblem(de.ODEProblem(oscillator, [1, 0], 20, 1.0), p=[0.1, 0.6, 5])
    sol = de.solve(ensemble, keep=de.AtEvents(section, last=4), **TIGHT)
    assert sol.lengths.tolist() == [0, 2, 4] and sol.array.shape == (3, 4, 2)
    upward = (1.5 + 2 * np.arange(16)) * np.pi
    assert_allclose(sol[1].t, upward[:2] / 0.6)
    assert_allclose(sol.t[2], upward[-4:] / 5)
    assert_allclose(sol.array[2], [[0, 5]] * 4, atol=1e-7)
    assert np.isnan(sol.array[0]).all() and np.isnan(sol.t[1, 2:]).all()


MARK = de.PresetTimeCallback([0.5], lambda integrator: None)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"tspan": [[0, 1], [0, 2]]}, {"keep": ACROSS}, "same times"),
        ({"p": [1, 2]}, {"keep": ACROSS, "save_everystep": True}, "use saveat"),
        ({"p": [1, 2]}, {"keep": "mean"}, "keep must be"),
        ({"p": [1, 2]}, {"keep": de.OverTime(window=(2, 3))}, "window must overlap"),
        ({"p": [1, 2]}, {"keep": de.AtEvents(MARK, 3), "saveat": 0.1}, "only the events"),
        ({"p": [1, 2]}, {"keep": de.AtEvents(MARK, 10**9)}, "last may be up to"),
        ({"p": [1, 2], "output_func": lambda sol, i: 0}, {"keep": ACROSS}, "together"),
    ],
)
def test_bad_input(arrays, options, message):
    with pytest.raises(de.BridgeError, match=message):
        de.solve(de.EnsembleProblem(decay_problem(), **arrays), **options)


@pytest.mark.parametrize("tolerance", [1e-3, 1e-12])
def test_over_time_of_a_small_difference(tolerance):
    drift = de.OverTime(lambda u, p, t: p**2 * u[0] ** 2 + u[1] ** 2 - p**2)
    sol = de.solve(OSCILLATORS, keep=drift, reltol=tolerance, abstol=tolerance)
    assert 0 < abs(np.array([sol.min, sol.max])).max() < 30 * tolerance


@pytest.mark.parametrize(
    ("function", "integral"),
    [
        (lambda u, p, t: u / (u + 1e-7), np.log((50 + 1e-7) / (50 * np.exp(-30) + 1e-7))),
        (lambda u, p, t: np.log(u), 30 * np.log(50) - 450),
    ],
)
def test_a_function_that_still_reads_what_has_sunk_below_abstol(function, integral):
    sol = de.solve(de.ODEProblem(lambda u, p, t: -u, 50.0, 30), keep=de.OverTime(function))
    assert_allclose(sol.integral, integral, rtol=1e-4)


@pytest.mark.parametrize(
    ("g", "area"), [(lambda u, p, t: t**3 * u, 6), (lambda u, p, t: u * np.exp(0.8 * t), 5)]
)
def test_a_decay_under_a_growing_weight(g, area):
    sol = de.solve(de.ODEProblem(lambda u, p, t: -u, 1.0, 200), keep=de.OverTime(g))
    assert_allclose(sol.integral, area, rtol=1e-4)


def test_the_least_of_a_decay_is_not_negative():
    prob = de.ODEProblem(lambda u, p, t: -p * u, 1.0, 100, 1.0)
    sol = de.solve(de.EnsembleProblem(prob, p=np.linspace(0.5, 3, 50)), keep=de.OverTime())
    assert (sol.min >= 0).all()
    assert_allclose(sol.integral, 1 / np.linspace(0.5, 3, 50), rtol=3e-6)
