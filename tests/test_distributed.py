"""EnsembleDistributed, on a real cluster of worker processes."""

import os
import pickle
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


def test_workers_write_their_own_chunks(client, tmp_path, monkeypatch):
    xarray = pytest.importorskip("xarray")
    from bridge.solving import store_builder

    written = []
    monkeypatch.setattr(store_builder._Place, "write", lambda _, outputs: written.extend(outputs))
    where = de.EnsembleDistributed(client)
    data = de.solve(GRID, where, saveat=0.5, store=tmp_path / "out.zarr", batch_size=4000)
    xarray.testing.assert_identical(data.load(), de.solve(GRID, HERE, saveat=0.5).to_xarray())
    assert not written


def test_the_caller_writes_for_workers_that_cannot_see_its_disk(client, tmp_path):
    xarray = pytest.importorskip("xarray")

    def look_for(journal):
        from bridge.solving import store_builder

        store_builder.JOURNAL, before = journal, store_builder.JOURNAL
        return before

    usual = next(iter(client.run(look_for, "elsewhere").values()))
    try:
        where = de.EnsembleDistributed(client)
        data = de.solve(SWEEP, where, store=tmp_path / "out.zarr", batch_size=7000)
    finally:
        client.run(look_for, usual)
    xarray.testing.assert_identical(data.load(), de.solve(SWEEP, HERE).to_xarray())


@pytest.mark.parametrize("members", ["columns", "function", "grid"])
def test_what_members_share_is_sent_once(client, members, monkeypatch):
    grid, table, rates = np.linspace(0, 1, 1000), np.linspace(1, 2, 1000), np.linspace(1, 2, 2000)
    prob = de.ODEProblem(
        lambda u, p, t: np.interp(t, grid, p["table"]) - p["rate"] * u,
        1.0,
        1,
        {"rate": 1.0, "table": table},
    )
    given = {
        "columns": {"p": {"rate": rates}},
        "function": {"prob_func": lambda x, i, _: de.remake(x, p=x.p | {"rate": rates[i - 1]})},
        "grid": {"grid": de.grid(rate=rates)},
    }
    ensemble, sent, submit = de.EnsembleProblem(prob, **given[members]), [], client.submit

    def counted(task, **keywords):
        sent.append(len(pickle.dumps(task)))
        return submit(task, **keywords)

    monkeypatch.setattr(client, "submit", counted)
    options = {
        "trajectories": 2000,
        "saveat": 0.002,
        "batch_size": 200,
        "adaptive": False,
        "dt": 0.1,
    }
    remote = de.solve(ensemble, de.EnsembleDistributed(client), **options)
    assert_array_equal(remote.array, de.solve(ensemble, HERE, **options).array)
    assert sum(size > 5000 for size in sent) == 1 and len(sent) == 11


def test_a_grid_sends_nothing_for_each_member(client, monkeypatch):
    sent, submit = [], client.submit
    monkeypatch.setattr(
        client, "submit", lambda x, **k: (sent.append(len(pickle.dumps(x))), submit(x, **k))[1]
    )
    de.solve(GRID, de.EnsembleDistributed(client), keep=de.AcrossTrajectories())
    assert max(sent[1:]) < 5000


def test_workers_that_join_late_get_work():
    options = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(
            0, threads_per_worker=1, dashboard_address=None, **options
        ) as cluster,
        distributed.Client(cluster) as client,
    ):

        def sweep(prob, i, repeat):
            if i == 1500:  # Far more is waiting than one worker would be sent.
                cluster.scale(2)
                client.wait_for_workers(2)
            return de.remake(prob, p=[10, i / 100, 8 / 3])

        ensemble = de.EnsembleProblem(lorenz_problem(), sweep)
        options = {"trajectories": 4000, "batch_size": 100, "saveat": 1}
        remote = de.solve(ensemble, de.EnsembleDistributed(client), **options)
        assert remote.success.all()
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
