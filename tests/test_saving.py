"""What is saved, and sol(t)."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import TIGHT, decay_problem, lorenz, lorenz_problem, lorenz_sweep, scipy_solution

from bridge import cuda, de

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    ("end", "options", "times"),
    [
        (1, {"saveat": 0.3}, [0, 0.3, 0.6, 0.9, 1]),
        (0.3, {"saveat": 0.1}, [0, 0.1, 0.2, 0.3]),
        (2.1, {"saveat": 0.7}, [0, 0.7, 1.4, 2.1]),
        (1, {"saveat": np.float32(0.1)}, np.linspace(0, 1, 11)),
        (1, {"saveat": 5}, [0, 1]),
        (1, {"saveat": [0.5]}, [0.5]),
        (1, {"saveat": (0.75, 0.25, 0.25)}, [0.25, 0.25, 0.75]),
        (2, {"saveat": range(3)}, [0, 1, 2]),
        (0.3, {"saveat": np.arange(4) * 0.1}, [0, 0.1, 0.2, 0.3]),
        (1, {"saveat": [0.5], "save_start": True, "save_end": True}, [0, 0.5, 1]),
        (1, {"saveat": [0, 0.5, 1], "save_start": False}, [0.5, 1]),
        (1, {"saveat": 0.4, "save_start": False, "save_end": False}, [0.4, 0.8]),
        (1, {"save_everystep": False}, [0, 1]),
        (1, {"save_everystep": False, "save_start": False}, [1]),
    ],
)
@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_saved_times(jit, end, options, times):
    sol = de.solve(jit(decay_problem((0, end))), reltol=1e-6, **options)
    assert_allclose(sol.t, times, rtol=2e-7)
    assert_allclose(sol.u[:, 0], np.exp(-sol.t), rtol=1e-5)
    assert sol.t_final == sol.t.dtype.type(end)
    assert_allclose(sol.final, np.exp(-end), rtol=1e-5)


def test_every_step_together_with_saveat():
    sol = de.solve(decay_problem(), adaptive=False, dt=0.5, saveat=0.25, save_everystep=True)
    assert sol.t.tolist() == [0, 0.25, 0.5, 0.75, 1]


def test_saving_does_not_change_the_steps():
    prob = lorenz_problem(20)
    everything, ends, grid = (
        de.solve(prob, **options) for options in ({}, {"save_everystep": False}, {"saveat": 0.01})
    )
    assert everything.stats == ends.stats == grid.stats
    assert_array_equal(everything.u[-1], ends.u[-1])
    assert_array_equal(everything.u[-1], grid.u[-1])
    assert len(everything.t) == everything.stats.naccept + 1


@pytest.mark.parametrize("options", [{}, {"saveat": 0.5}, {"save_everystep": False}])
def test_interpolation_is_as_good_as_the_solve_whatever_was_saved(options):
    prob, times = lorenz_problem(), np.linspace(0, 1, 57)
    sol = de.solve(prob, **TIGHT, **options)
    exact = scipy_solution(lorenz, prob.u0, prob.tspan, prob.p, times)
    assert_allclose(sol(times), exact, atol=1e-7)
    assert_allclose(sol(times[9]), exact[9], atol=1e-7)
    assert_allclose(sol(times, idxs=3), exact[:, 2], atol=1e-7)
    with pytest.raises(ValueError, match=r"0 to 1; got 1\.5"):
        sol(1.5)


def test_save_idxs_count_from_one():
    prob = lorenz_problem()
    whole = de.solve(prob, saveat=0.1)
    some = de.solve(prob, saveat=0.1, save_idxs=[3, 1])
    assert_array_equal(some.u, whole.u[:, [2, 0]])
    assert_array_equal(some(0.33), whole(0.33)[[2, 0]])
    assert_array_equal(some.final, whole.final)
    assert_array_equal(de.solve(prob, saveat=0.1, save_idxs=2).u, whole.u[:, 1])


def test_shapes_of_one_solution():
    sol = de.solve(lorenz_problem(), saveat=0.25)
    assert sol.u.shape == (5, 3) and de.stack(sol.u).shape == (3, 5)
    assert_array_equal(de.stack(sol.u)[1], sol.u[:, 1])
    assert_array_equal(sol[1, :], sol.u[:, 1])
    assert_array_equal(sol[-1], sol.final)
    assert de.solve(de.ODEProblem(lambda u, p, t: -u, 1, 1), saveat=0.5).u.shape == (3,)


def test_what_an_ensemble_saves_by_default(device):
    prob = lorenz_problem()
    arrays = de.EnsembleProblem(prob, p=lorenz_sweep(3))
    calls = de.EnsembleProblem(prob, lambda prob, i, repeat: de.remake(prob, u0=[i, 0, 0]))
    assert de.solve(arrays).array.shape == (3, 2, 3)
    assert de.solve(calls, cuda.EnsembleGPUKernel(device), trajectories=3).t.tolist() == [0, 1]
    for where in (None, cuda.EnsembleGPUArray(device)):
        sol = de.solve(calls, de.Tsit5(), where, trajectories=3)
        assert_array_equal(sol.lengths, sol.stats.naccept + 1)


@pytest.mark.parametrize("count", [5, 3000])
@pytest.mark.parametrize("batch_size", [None, 700])
def test_ragged_results_are_padded(count, batch_size):
    prob, rows = lorenz_problem(5), lorenz_sweep(count)
    sol = de.solve(de.EnsembleProblem(prob, p=rows), save_everystep=True, batch_size=batch_size)
    assert sol.array.shape == (count, sol.lengths.max(), 3) and sol.t.shape == sol.array.shape[:2]
    for k in (0, count // 2, count - 1):
        alone, length = de.solve(de.remake(prob, p=rows[k])), sol.lengths[k]
        assert_array_equal(sol[k].u, alone.u)
        assert_array_equal(sol.array[k, :length], alone.u)
        assert_array_equal(sol.t[k, :length], alone.t)
        assert np.isnan(sol.array[k, length:]).all() and np.isnan(sol.t[k, length:]).all()


def test_each_trajectory_has_its_own_span():
    ensemble = de.EnsembleProblem(decay_problem(), tspan=[[0, 1], [0, 0.3], [0.6, 2], [1, 0]])
    spaced, listed = (de.solve(ensemble, saveat=x, **TIGHT) for x in (0.5, [0.25, 0.75, 1.5]))
    expected = [
        (spaced, [[0, 0.5, 1], [0, 0.3], [0.6, 1.1, 1.6, 2], [1, 0.5, 0]]),
        (listed, [[0.25, 0.75], [0.25], [0.75, 1.5], [0.75, 0.25]]),
    ]
    for sol, grids in expected:
        assert sol.lengths.tolist() == [len(grid) for grid in grids]
        for one, grid in zip(sol, grids, strict=True):
            assert_allclose(one.t, grid)
        assert_allclose(sol.array[..., 0], np.exp(np.array([[0], [0], [0.6], [1]]) - sol.t), 1e-8)
    assert de.solve(ensemble).t.tolist() == [[0, 1], [0, 0.3], [0.6, 2], [1, 0]]


def test_solutions_and_jitted_problems_pickle():
    prob = pickle.loads(pickle.dumps(de.jit(lorenz_problem())))
    sol = de.solve(de.EnsembleProblem(prob, p=lorenz_sweep(4)), saveat=0.5)
    copy = pickle.loads(pickle.dumps(sol))
    assert_array_equal(copy.array, sol.array)
    assert_array_equal(copy[3](0.3), sol[3](0.3))
