"""EnsembleDistributed, on a real cluster of worker processes."""

import os
import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import lorenz_problem, lorenz_sweep

from bridge import de

distributed = pytest.importorskip("distributed")
SWEEP = de.EnsembleProblem(de.jit32(lorenz_problem(2)), p=lorenz_sweep(20_000))
GRID = de.EnsembleProblem(
    lorenz_problem(), de.grid(p={0: range(1, 101), 1: np.linspace(0, 28, 300)})
)
NOISY = de.EnsembleProblem(de.SDEProblem(lambda u, p, t: u, lambda u, p, t: 0.3 * u, 1.0, 1))
HERE = de.EnsembleThreads()


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with (
        distributed.LocalCluster(**options, env={"CUDA_VISIBLE_DEVICES": ""}) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize(
    ("ensemble", "options", "names"),
    [
        (SWEEP, {"saveat": 0.5}, ["array", "final", "retcodes"]),
        (SWEEP, {"save_everystep": True}, ["array", "t"]),
        (GRID, {"keep": de.OverTime(lambda u, p, t: u[0] * u[1])}, ["max", "integral"]),
        (GRID, {"keep": de.AcrossTrajectories(), "saveat": 0.25}, ["mean", "var", "min", "count"]),
        (NOISY, {"trajectories": 9000, "seed": 3, "saveat": 0.5}, ["array"]),
        (
            NOISY,
            {"trajectories": 9000, "seed": 3, "keep": de.AcrossTrajectories()},
            ["mean", "var"],
        ),
        (
            de.EnsembleProblem(
                lorenz_problem(), p=lorenz_sweep(99), output_func=lambda sol, i: (sol.final, False)
            ),
            {},
            ["u"],
        ),
    ],
)
def test_results_equal_the_local_ones_to_the_bit(client, ensemble, options, names):
    local, remote = (
        de.solve(ensemble, where, **options) for where in (HERE, de.EnsembleDistributed(client))
    )
    for name in names:
        assert_array_equal(getattr(remote, name), getattr(local, name))
    assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_a_worker_may_die_in_the_middle(client):
    victim = next(iter(client.run(os.getpid).values()))

    def sweep(prob, i, repeat):
        return de.remake(prob, p=[10, i / 100, 8 / 3])

    def sweep_and_kill(prob, i, repeat):
        if i == 1500:  # earlier chunks are in flight
            os.kill(victim, signal.SIGKILL)
        return sweep(prob, i, repeat)

    def solve(prob_func, where):
        ensemble = de.EnsembleProblem(
            lorenz_problem(30), prob_func, output_func=lambda sol, i: (sol.final, False)
        )
        return de.solve(ensemble, where, trajectories=3000, batch_size=100, saveat=10, reltol=1e-9)

    remote = solve(sweep_and_kill, de.EnsembleDistributed(client))
    assert_array_equal(remote.u, solve(sweep, HERE).u)
    assert victim not in client.run(os.getpid, on_error="ignore").values()


def test_with_no_client_it_uses_what_is_here(device):
    sol = de.solve(SWEEP, de.EnsembleDistributed())
    assert_array_equal(sol.array, de.solve(SWEEP, HERE).array)
    assert sol.device.startswith(de.solve(SWEEP).device)
