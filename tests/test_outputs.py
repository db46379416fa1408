"""output_func, reduction, grids and SciML's analysis functions."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import TIGHT, decay_problem, lorenz_problem, lorenz_sweep

from bridge import de

RATES = np.linspace(0.5, 2, 10)


def by_rate(prob, i, repeat):
    return de.remake(prob, p=[RATES[i - 1] * repeat])


@pytest.mark.parametrize("batch_size", [None, 3])
def test_output_func(batch_size):
    for output_func in (
        lambda sol, i: ((i, sol[-1][0]), False),
        lambda sol, ctx: ((ctx.sim_id, sol(1)[0]), False),
    ):
        ensemble = de.EnsembleProblem(decay_problem(), by_rate, output_func=output_func)
        sol = de.solve(ensemble, trajectories=10, batch_size=batch_size, **TIGHT)
        assert_allclose(sol.u, np.column_stack([range(1, 11), np.exp(-RATES)]))
        assert len(sol) == 10 and sol[2] == sol.u[2] and sol.success.all()
        assert_allclose(sol.final[:, 0], np.exp(-RATES))


def test_a_rerun_calls_prob_func_again_with_the_next_repeat():
    ensemble = de.EnsembleProblem(
        decay_problem(), by_rate, output_func=lambda sol, i: (sol.final[0], sol.final[0] > 0.2)
    )
    sol = de.solve(ensemble, trajectories=10, batch_size=4, **TIGHT)
    assert_allclose(sol.u, np.exp(-RATES * np.ceil(np.log(5) / RATES)))


def test_a_rerun_of_an_sde_draws_new_noise():
    brownian = de.SDEProblem(lambda u, p, t: 0, lambda u, p, t: 1, 0.0, 1)
    ensemble = de.EnsembleProblem(brownian, output_func=lambda sol, i: (sol.final, sol.final < 0))
    sol = de.solve(ensemble, de.EM(), dt=0.5, trajectories=2000, seed=0)
    assert min(sol.u) >= 0 and abs(np.mean(sol.u) - np.sqrt(2 / np.pi)) < 0.05


def test_a_reduction_stops_early():
    batches, start = [], [0.0]

    def reduction(u, data, numbers):
        batches.append(list(numbers))
        u[0] += sum(data)
        return u, len(batches) == 2

    ensemble = de.EnsembleProblem(
        decay_problem(),
        by_rate,
        output_func=lambda sol, i: (sol.final[0], False),
        reduction=reduction,
        u_init=start,
    )
    sol = de.solve(ensemble, trajectories=10, batch_size=3, **TIGHT)
    assert batches == [[1, 2, 3], [4, 5, 6]] and sol.converged and start == [0]
    assert_allclose(sol.u, [np.exp(-RATES[:6]).sum()])


def test_a_reduction_sees_everything_at_once_by_default(monkeypatch):
    monkeypatch.setattr("bridge.solving.study.chunk_size", lambda *_: 4)
    ensemble = de.EnsembleProblem(
        decay_problem(),
        p=RATES,
        reduction=lambda u, data, numbers: (np.mean([x.final for x in data]), False),
    )
    sol = de.solve(ensemble, **TIGHT)
    assert not sol.converged
    assert_allclose(sol.u, np.exp(-RATES).mean())


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"output_func": lambda sol, i: sol.u[-1]}, r"\(value, rerun\)"),
        ({"output_func": lambda sol: sol}, r"\(sol, i\)"),
        ({"reduction": lambda u, data, numbers: u}, r"\(u, converged\)"),
        ({"u_init": 0}, "no reduction"),
    ],
)
def test_bad_functions(functions, message):
    with pytest.raises(de.BridgeError, match=message):
        de.solve(de.EnsembleProblem(decay_problem(), p=RATES, **functions))


def relax(u, p, t):
    return p["target"] - p["rate"] * u


RELAX = de.ODEProblem(relax, [1.0, 2.0], 1, {"target": 0.0, "rate": 1.0})


@pytest.mark.parametrize("batch_size", [None, 1, 7])
def test_a_grid_spans_p_and_u0_and_labels_its_result(batch_size):
    rates, starts, targets = [1, 2, 3], np.linspace(0, 1, 5), [0.5, 4]
    ensemble = de.EnsembleProblem(RELAX, de.grid(rate=rates, u0={1: starts}, target=targets))
    sol = de.solve(ensemble, batch_size=batch_size, **TIGHT)
    r, x, c = np.meshgrid(rates, starts, targets, indexing="ij")
    exact = c / r + (x - c / r) * np.exp(-r)
    data = sol.to_xarray()
    assert data.final.dims == ("rate", "u0[1]", "target", "state") and list(sol.axes) == list(
        data.final.dims[:3]
    )
    assert_allclose(data.final[..., 1], exact, rtol=1e-8)
    assert_allclose(data.u.sel(rate=2, target=4, t=1)[:, 1], exact[1, :, 1], rtol=1e-8)
    assert sol[29].p == {"target": 4, "rate": 3}
    assert_allclose(sol[29](1)[1], exact[-1, -1, -1], rtol=1e-8)
    assert_allclose(sol.to_pandas().loc[(3, 1, 4, 1), "u[1]"], exact[-1, -1, -1], rtol=1e-8)


def test_a_grid_is_never_built_whole():
    axis = np.linspace(1, 2, 2000)
    ensemble = de.EnsembleProblem(de.jit32(RELAX), de.grid(rate=axis, target=axis))
    tracemalloc.start()
    sol = de.solve(ensemble, keep=de.AcrossTrajectories(), adaptive=False, dt=1, batch_size=50_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sol.count[-1] == 4e6 and peak < 4e6 * 4


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"rte": [1]}, "Did you mean 'rate'"),
        ({"u0": {2: [1]}}, "out of bounds"),
        ({"u0": [1, 2]}, "one number"),
        ({"rate": [1], "p": {"rate": [2]}}, "twice"),
        ({"rate": []}, "list of finite numbers"),
        ({}, "at least one axis"),
    ],
)
def test_bad_grids(axes, message):
    with pytest.raises(de.BridgeError, match=message):
        de.solve(de.EnsembleProblem(RELAX, de.grid(**axes)))


def test_ensemble_analysis():
    analysis = de.EnsembleAnalysis
    with pytest.warns(de.SolveWarning):
        sol = de.solve(de.EnsembleProblem(decay_problem(), p=[*RATES, np.nan]), saveat=0.5, **TIGHT)

    def exact(t):
        return np.exp(-np.multiply.outer(RATES, t))[..., None]

    assert_allclose(analysis.timestep_mean(sol, 2), exact(0.5).mean(axis=0))
    assert_allclose(analysis.timestep_meanvar(sol, 3)[1], exact(1).var(axis=0, ddof=1))
    assert_allclose(analysis.timepoint_median(sol, 0.3), np.median(exact(0.3), axis=0))
    assert_allclose(
        analysis.timepoint_quantile(sol, 0.2, 0.3), np.quantile(exact(0.3), 0.2, axis=0)
    )
    assert_allclose(analysis.timeseries_steps_mean(sol).u, exact(sol.t).mean(axis=0))
    assert_allclose(
        analysis.timeseries_point_mean(sol, [0.9, 0.1]).u, exact([0.9, 0.1]).mean(axis=0)
    )
    assert_allclose(analysis.componentwise_vectors_timestep(sol, 3), exact(1).T)
    summary = de.EnsembleSummary(sol, [0.2, 0.7], quantiles=[0.25, 0.75])
    assert summary.num_monte == 10 and len(de.EnsembleSummary(sol).u) == 3
    assert_allclose(summary.qhigh.u, np.quantile(exact([0.2, 0.7]), 0.75, axis=0))
    with pytest.raises(de.BridgeError, match="counts from 1"):
        analysis.timestep_mean(sol, 0)


def test_rows_at_different_times_are_not_compared():
    sol = de.solve(de.EnsembleProblem(lorenz_problem(), p=lorenz_sweep(5)), save_everystep=True)
    with pytest.raises(de.BridgeError, match="different times"):
        de.EnsembleAnalysis.timestep_mean(sol, 3)
    assert_array_equal(sol(1.0), sol.final)
