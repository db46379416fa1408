"""Stores that are stopped and go on, what results say of themselves, and retries."""

import errno
import itertools
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bridge
from bridge import de

pd, xarray, zarr = map(pytest.importorskip, ("pandas", "xarray", "zarr"))
same = xarray.testing.assert_identical
RATES = np.linspace(0.5, 2, 40)
SITES = pd.DataFrame(
    {"rate": [1.0, 2.0, 3.0], "feed": 0.0}, pd.Index(["north", "east", "west"], name="site")
)


def relax(u, p, t):
    return p["feed"] - p["rate"] * u


def chain(u, p, t):
    return {"parent": p["feed"] - p["rate"] * u["parent"], "child": p["rate"] * u["parent"]}


PROB = de.ODEProblem(relax, 1.0, (0, 1), {"rate": 1.0, "feed": 0.0})
CHAIN = de.ODEProblem(chain, {"parent": 1.0, "child": 0.0}, (0, 1), PROB.p)
TABLE = de.EnsembleProblem(PROB, p={"rate": RATES})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.zarr"


@pytest.fixture
def solved(monkeypatch):
    """The members that stores have solved. Set `stop` to press Ctrl-C when that one comes."""
    from bridge.solving import store, store_builder

    class Solved(list):
        stop = None

    def counted(part):
        if found.stop in part.numbers:
            found.stop = None
            raise KeyboardInterrupt
        found.extend(part.numbers)
        return solve(part)

    found, solve = Solved(), store_builder.solve_into_memory
    monkeypatch.setattr(store_builder, "solve_into_memory", counted)
    monkeypatch.setattr(store, "FALSE_START", 0)
    return found


def begin(solved, ensemble, path, **keywords):
    solved.stop = 25
    with pytest.raises(KeyboardInterrupt) as stop:
        de.solve(ensemble, store=path, batch_size=10, **keywords)
    solved.clear()
    return stop.value


# Nothing is lost

STOPPED = """
import os, random, resource, signal, sys
from bridge import de
from bridge.solving import store
store.FALSE_START = 0

def prob_func(prob, i, repeat):
    if i == 250 and sys.argv[1] == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    elif i == 250:
        os.kill(os.getpid(), getattr(signal, sys.argv[1]))
    return de.remake(prob, p=random.random())

signal.signal(signal.SIGINT, signal.default_int_handler)
random.seed(1)
prob = de.SDEProblem(lambda u, p, t: -p * u, lambda u, p, t: 0.3 * u, 1.0, 1, 1.0)
de.solve(de.EnsembleProblem(prob, prob_func), de.EM(), dt=0.05, saveat=0.1, trajectories=400,
         batch_size=50, store="study.zarr")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals and limits on a file's size")
@pytest.mark.parametrize("stop", ["SIGKILL", "SIGINT", "full"])
def test_a_stopped_process_leaves_a_study_that_goes_on(stop, path, solved):
    run = subprocess.run(
        [sys.executable, "-c", STOPPED, stop], cwd=path.parent, capture_output=True
    )
    if stop == "full":
        assert b"OSError" in run.stderr and b"trajectories are kept" in run.stderr
    else:
        assert run.returncode == -getattr(signal, stop)
    (left,) = path.parent.iterdir()
    with pytest.raises(de.BridgeError, match="unfinished"):
        de.load(path)
    for folder in (left, *left.glob("new-*")):
        with pytest.raises(de.BridgeError, match="unfinished"):
            de.load(folder)
        with pytest.raises(FileNotFoundError):
            xarray.open_zarr(folder, consolidated=False)

    def solve(**keywords):
        random.seed(1)
        prob = de.SDEProblem(lambda u, p, t: -p * u, lambda u, p, t: 0.3 * u, 1.0, 1, 1.0)
        ensemble = de.EnsembleProblem(prob, lambda prob, i, _: de.remake(prob, p=random.random()))
        return de.solve(ensemble, de.EM(), dt=0.05, saveat=0.1, trajectories=400, **keywords)

    data = solve(store=path)
    assert solved[0] in (150, 200) and solved == list(range(solved[0], 400))
    same(data.load(), solve(seed=data.attrs["seed"]).to_xarray())
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "ensemble",
    [TABLE, de.EnsembleProblem(PROB, de.grid(feed=[0, 1, 2], rate=RATES[:13]))],
    ids=["table", "grid"],
)
def test_only_the_missing_chunks_are_solved(ensemble, overwrite, path, solved):
    stop = begin(solved, ensemble, path, overwrite=overwrite)
    data = de.solve(ensemble, store=path, overwrite=overwrite)
    assert solved == list(range(solved[0], data.retcode.size)) and solved[0] in (20, 23)
    assert f"{solved[0]} of {data.retcode.size} trajectories are kept" in stop.__notes__[0]
    same(data.load(), de.solve(ensemble).to_xarray())
    solved.clear()
    same(de.solve(ensemble, store=path).load(), data)
    assert not solved


@pytest.mark.parametrize("room", range(1, 38, 6))
def test_the_disk_may_fill_at_any_write(room, path, monkeypatch):
    def prob_func(prob, i, repeat):
        return de.remake(prob, p={"rate": np.nan if i == 3 else 1.0, "feed": float(i > 4)})

    def filling(file, mode="r", *more, **named):
        if "r" not in mode and tmp in file.parents and next(writes) >= room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return usual(file, mode, *more, **named)

    ensemble, keywords = de.EnsembleProblem(PROB, prob_func), {"trajectories": 6, "saveat": 1}
    old = de.solve(TABLE, store=path)
    tmp, usual, writes = path.parent, Path.open, itertools.count()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "open", filling)
        de.solve(ensemble, store=path, overwrite=True, batch_size=2, **keywords)
    assert_allclose(old.final, np.exp(-RATES), rtol=1e-5)
    with pytest.warns(de.SolveWarning, match=r"1 of 6 .* sol\[2\]"):
        data = de.solve(ensemble, store=path, overwrite=True, **keywords)
    with pytest.warns(de.SolveWarning):
        same(data.load(), de.solve(ensemble, **keywords).to_xarray())
    assert os.listdir(tmp) == [path.name]


def test_a_line_of_the_journal_may_be_cut_short(path, solved):
    begin(solved, TABLE, path)
    (journal,) = path.parent.rglob("journal")
    journal.write_bytes(journal.read_bytes()[:-2])
    same(de.solve(TABLE, store=path).load(), de.solve(TABLE).to_xarray())
    assert solved[0] == 10
    same(de.solve(TABLE, store=path).load(), de.solve(TABLE).to_xarray())


def other(prob=PROB, rates=RATES, **values):
    return de.EnsembleProblem(de.remake(prob, **values), p={"rate": rates})


@pytest.mark.parametrize(
    ("ensemble", "keywords", "name"),
    [
        (TABLE, {"reltol": 1e-8}, r"reltol \(1e-06 then, 1e-08 now\)"),
        (TABLE, {"abstol": 1e-8}, "abstol"),
        (TABLE, {"alg": de.Vern7()}, "method"),
        (TABLE, {"saveat": 0.5}, "saveat"),
        (TABLE, {"tstops": [0.3]}, "tstops"),
        (TABLE, {"keep": de.OverTime()}, "keep"),
        (other(rates=[*RATES[:-1], 9]), {}, r"p\.rate"),
        (other(rates=RATES[:-1]), {}, "trajectories"),
        (other(rates=pd.Series(RATES, range(1, 41))), {}, "index"),
        (other(p={"rate": 1.0, "feed": 2.0}), {}, r"p\.feed"),
        (other(u0=2.0), {}, "u0"),
        (other(tspan=2), {}, "tspan"),
        (other(f=lambda u, p, t: p["feed"] - 2 * p["rate"] * u), {}, "the model"),
        (other(de.jit32(PROB)), {}, "precision"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_another_call_is_refused_by_name(ensemble, keywords, name, path, solved):
    begin(solved, TABLE, path)
    with pytest.raises(de.BridgeError, match=f"is unfinished.*differs in .*{name}"):
        de.solve(ensemble, store=path, **keywords)
    de.solve(TABLE, store=path)
    assert solved[0] == 20


def test_a_prob_func_must_give_what_it_gave(path, solved):
    def ensemble(late):
        def prob_func(prob, i, repeat):
            return de.remake(prob, p={"rate": RATES[i - 1], "feed": late * (i > 15)})

        return de.EnsembleProblem(PROB, prob_func)

    begin(solved, ensemble(1.0), path, trajectories=40)
    with pytest.raises(de.BridgeError, match=r"differs in p\.feed.*needs a seed"):
        de.solve(ensemble(0.0), store=path, trajectories=40)
    for late in (0.0, 2.0):
        data = de.solve(ensemble(late), store=path, trajectories=40, overwrite=True, batch_size=10)
        same(data.load(), de.solve(ensemble(late), trajectories=40, saveat=1).to_xarray())
    assert solved[0] == 10


def test_a_false_start_leaves_nothing(path, solved, monkeypatch):
    monkeypatch.setattr("bridge.solving.store.FALSE_START", np.inf)
    begin(solved, TABLE, path)
    assert not os.listdir(path.parent)


def test_ctrl_c_while_the_lock_is_taken_leaves_nothing(path, monkeypatch):
    from filelock import FileLock

    def interrupted(lock, acquire=FileLock.acquire):
        monkeypatch.setattr(FileLock, "acquire", acquire)
        Path(lock.lock_file).parent.mkdir()
        raise KeyboardInterrupt

    monkeypatch.setattr(FileLock, "acquire", interrupted)
    with pytest.raises(KeyboardInterrupt):
        de.solve(TABLE, store=path)
    assert not os.listdir(path.parent)


def test_two_solves_do_not_write_one_store(path):
    def prob_func(prob, i, repeat):
        with pytest.raises(de.BridgeError, match="Another solve is writing"):
            de.solve(TABLE, store=path)
        return de.remake(prob, u0=i)

    data = de.solve(de.EnsembleProblem(PROB, prob_func), trajectories=2, store=path)
    assert_allclose(data.final, np.exp(-1) * np.array([1, 2]), rtol=1e-5)


def test_a_result_never_reads_another_study(path):
    first = de.solve(TABLE, store=path)
    loaded, kept, sent = de.load(path), de.load(path).load(), pickle.dumps(first)
    first.final.rename("more").reset_coords(drop=True).to_zarr(path, mode="a", consolidated=False)
    assert_allclose(first.u[:, -1], np.exp(-RATES), rtol=1e-5)
    de.solve(other(u0=5.0), store=path, overwrite=True)
    for data in (first, loaded, pickle.loads(sent)):
        with pytest.raises(de.BridgeError, match="has been replaced"):
            data.t_final.load()
    assert_allclose(kept.final, np.exp(-RATES), rtol=1e-5)


def test_a_missing_chunk_is_not_made_up(path):
    de.solve(TABLE, store=path, batch_size=10)
    (path / "final/c/2").unlink()
    data = de.load(path)
    assert_allclose(data.final[:20], np.exp(-RATES[:20]), rtol=1e-5)
    with pytest.raises(de.BridgeError, match="lacks the chunk"):
        data.final.load()


def test_zarr_may_be_set_to_format_2(path):
    with zarr.config.set({"default_zarr_format": 2}):
        same(de.solve(TABLE, store=path).load(), de.solve(TABLE).to_xarray())
        same(de.load(path).load(), de.solve(TABLE).to_xarray())


@pytest.mark.parametrize(("batch_size", "members_in_a_file"), [(5, 2), (29, 3), (13, 7), (99, 9)])
def test_chunks_and_files_tile_a_grid(batch_size, members_in_a_file, path, monkeypatch):
    monkeypatch.setattr("bridge.solving.store_builder.FILE_BYTES", 16 * members_in_a_file)
    ensemble = de.EnsembleProblem(PROB, de.grid(feed=[0, 1], u0=range(5), rate=RATES[:4]))
    data = de.solve(ensemble, store=path, batch_size=batch_size)
    same(data.load(), de.solve(ensemble).to_xarray())
    files, chunks = (data[name].encoding["chunks"][:3] for name in ("u", "final"))
    assert all(x % y == 0 or x == n for x, y, n in zip(chunks, files, (2, 5, 4), strict=True))


# It explains itself


def test_inputs_stand_beside_outputs_under_their_labels():
    starts = {"parent": pd.Series({"west": 3.0, "north": 1.0, "east": 2.0})}
    sol = de.solve(de.EnsembleProblem(CHAIN, p=SITES, u0=starts), saveat=0.5)
    for found in (sol, pickle.loads(pickle.dumps(sol))):
        pd.testing.assert_frame_equal(found.inputs, SITES.assign(**{"u0.parent": [1.0, 2, 3]}))
        frame, data = found.to_pandas(), found.to_xarray()
        assert frame.index.names == ["site", "t"]
        assert list(frame) == ["parent", "child", "rate", "feed", "u0.parent"]
        assert_allclose(frame.loc[("east", 1), ["parent", "rate"]], [2 * np.exp(-2), 2], rtol=1e-5)
        west = data.sel(trajectory="west", state="parent")
        assert_allclose([west.final, west.rate, west["u0.child"]], [3 * np.exp(-3), 3, 0], 1e-4)


def test_each_repeat_has_its_own_labels():
    solver = de.prepare(de.EnsembleProblem(PROB, p=SITES))
    for labels in ("abc", "def", "ghi"):
        assert "".join(solver(p=SITES.set_axis(list(labels))).inputs.index) == labels
    assert solver(p={"rate": RATES[:3]}).inputs.index.tolist() == [0, 1, 2]


def doses(u, p, t):
    return sum(p["doses"]) - u


def tabled(u, p, t):
    return p["table"][3] - p["K"] * p["k"] * p["body weight"] * p["t"] * p["a/b"] * u


INDEXES = {
    "text": SITES.index,
    "numbers": [30, 10, 10],
    "dates": pd.date_range("2024-01-01", periods=3, name="day"),
    "levels": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["arm", None]),
    "a field": pd.Index([1.0, 2.0, 3.0], name="rate"),
}
AWKWARD = dict.fromkeys(["K", "k", "body weight", "t", "a/b"], 1.0) | {"table": np.arange(30.0)}
ENSEMBLES = {
    **{k: de.EnsembleProblem(CHAIN, p=SITES.set_axis(x)) for k, x in INDEXES.items()},
    "names": de.EnsembleProblem(
        de.ODEProblem(tabled, 1.0, 1, AWKWARD), p={"K": [1, 2, 3], "k": [4, 5, 6], "t": [7, 8, 9]}
    ),
    "tables": de.EnsembleProblem(
        de.ODEProblem(tabled, 1.0, 1, AWKWARD), p={"table": np.eye(30)[1:4]}
    ),
    "complex": de.EnsembleProblem(de.ODEProblem(lambda u, p, t: p * u, [1j], 1, 1j), p=[1j, 2, 3j]),
    **{
        f"lists of {size}": de.EnsembleProblem(
            de.ODEProblem(doses, 0.0, 1, {"doses": [1.0] * size}),
            p={"doses": [[2.0] * n for n in (size, size + 2, size - 1)]},
        )
        for size in (2, 20)
    },
}


@pytest.mark.parametrize("name", ENSEMBLES)
def test_a_store_says_what_memory_says(name, path):
    sol = de.solve(ENSEMBLES[name])
    same(de.solve(ENSEMBLES[name], store=path, batch_size=1).load(), sol.to_xarray())
    assert len(sol.to_pandas().reset_index()) == 6
    if name in INDEXES:
        assert sol.inputs.index.tolist() == list(INDEXES[name])
    if name == "lists of 2":
        assert_array_equal(sol.inputs["doses[2]"], [np.nan, 2, np.nan])


def test_a_result_says_how_it_was_solved(path):
    keywords = {"alg": de.Vern7(), "reltol": 1e-5, "abstol": {"parent": 1e-7, "child": 1e-8}}
    ensemble = de.EnsembleProblem(de.jit32(CHAIN), p=SITES)
    sol = de.solve(ensemble, **keywords)
    across = de.solve(ensemble, keep=de.AcrossTrajectories(), **keywords)
    expected = {"method": "Vern7", "reltol": 1e-5, "abstol": [1e-7, 1e-8], "precision": "float32"}
    expected["bridge_version"] = bridge.__version__
    for found in (sol, sol[1], across, *pickle.loads(pickle.dumps([sol, sol[1], across]))):
        assert expected.items() <= found.settings.items()
    assert expected.items() <= de.solve(ensemble, store=path, **keywords).attrs.items()


def test_the_seed_that_a_result_reports_gives_it_again():
    prob = de.SDEProblem(lambda u, p, t: 0, lambda u, p, t: 1, 0.0, 1)
    paths = [de.solve(prob, de.EM(), dt=0.5) for _ in range(3)]
    assert len({sol.final for sol in paths}) == 3
    for sol in (*paths, pickle.loads(pickle.dumps(paths[2]))):
        again = de.solve(prob, de.EM(), dt=0.5, seed=sol.settings["seed"])
        assert (again.final, again.settings) == (sol.final, sol.settings)


@pytest.mark.parametrize("size", [30, 20_000])
def test_a_grid_keeps_only_its_axes(size, path):
    prob = de.ODEProblem(tabled, 1.0, 1, AWKWARD | {"table": np.arange(size * 1.0)})
    ensemble = de.EnsembleProblem(prob, de.grid(k=[1, 2, 3], u0=[1, 2]))
    data = de.solve(ensemble, store=path)
    assert {name for name, x in data.coords.items() if x.ndim} == {"k", "u0", "t", "table"}
    assert data.table[-1] == size - 1 and data["body weight"] == 1


# Retries

STIFF = [1.0, 1e7, 2.0, 1e8, np.nan]
HASTY = {"alg": de.Tsit5(), "maxiters": 500}


@pytest.mark.parametrize("saving", [{"saveat": 0.5}, {"save_everystep": True}], ids=["at", "every"])
def test_failed_members_are_solved_again(saving, device):
    prob = de.remake(PROB, u0=0.0)
    with pytest.warns(de.SolveWarning):
        sol = de.solve(
            de.EnsembleProblem(prob, p={"rate": STIFF, "feed": STIFF}), **HASTY, **saving
        )
    with pytest.warns(de.SolveWarning, match=r"first sol\[4\]"):
        merged = de.retry(sol, de.Rodas5P(), reltol=1e-8, abstol=1e-9)
    assert sol.success.tolist() == [True, False, True, False, False]
    for found in (merged, pickle.loads(pickle.dumps(merged))):
        assert_array_equal(found[2].u, sol[2].u)
        assert_allclose(found.final[:4], 1 - np.exp(-np.array(STIFF[:4])), rtol=1e-5)
        assert_allclose(found(1e-7)[1], 1 - np.exp(-1), rtol=1e-6)
        assert [x.settings["method"] for x in found][:3] == ["Tsit5", "Rodas5P", "Tsit5"]
        assert found.to_xarray().attempt.values.tolist() == [0, 1, 0, 1, 1]
    alone = pickle.loads(pickle.dumps(merged[1]))
    assert_allclose(alone(1e-7), 1 - np.exp(-1), rtol=1e-6)
    assert alone.settings == merged.settings["retries"][0] and alone.settings["abstol"] == 1e-9


@pytest.mark.parametrize("keep", [None, de.OverTime()], ids=["paths", "over time"])
def test_a_store_is_retried_in_place(keep, path):
    ensemble = de.EnsembleProblem(CHAIN, de.grid(feed=[0, 1, 2], rate=[1, 3e3, 2, 1e8]))
    with warnings.catch_warnings(action="ignore", category=de.SolveWarning):
        sol = de.retry(de.solve(ensemble, keep=keep, **HASTY), maxiters=5000)
        old = de.solve(ensemble, keep=keep, store=path, batch_size=8, **HASTY)
        de.retry(old, maxiters=5000)
    data = de.retry(path, de.Rodas5P())
    same(data.load(), de.retry(sol, de.Rodas5P()).to_xarray())
    assert data.attempt.sel(feed=1).values.tolist() == [0, 1, 0, 2] and (data.retcode == 1).all()
    assert_allclose(data.final.sum("state") - data.feed, 1, rtol=1e-5)
    assert [x["maxiters"] for x in json.loads(data.attrs["retries"])] == [5000, 5000]
    with pytest.raises(de.BridgeError, match="changed"):
        old.final.load()


def test_a_retry_that_is_stopped_leaves_its_members_failed(path, monkeypatch):
    from bridge.results import stores

    def put(array, *rest):
        if array.name == "final":
            raise KeyboardInterrupt
        usual(array, *rest)

    with pytest.warns(de.SolveWarning):
        de.solve(de.EnsembleProblem(PROB, p={"rate": STIFF[:4]}), store=path, **HASTY)
    usual = stores.put_members
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stores, "put_members", put)
        de.retry(path, de.Rodas5P())
    assert (de.load(path).retcode == 1).values.tolist() == [True, False, True, False]
    assert_allclose(de.retry(path, de.Rodas5P()).final, np.exp(-np.array(STIFF[:4])), atol=1e-6)


def test_a_retry_keeps_the_tolerances_of_a_complex_state():
    ensemble = de.EnsembleProblem(
        de.ODEProblem(lambda u, p, t: -p * u, [1j, 2], 1, 1.0), p=[1, 1e3]
    )
    with pytest.warns(de.SolveWarning):
        sol = de.solve(ensemble, de.Tsit5(), maxiters=50, reltol=[1e-5, 1e-7])
    whole = de.solve(ensemble, de.Tsit5(), reltol=[1e-5, 1e-7])
    assert_array_equal(de.retry(sol, maxiters=10**6).array, whole.array)


def test_a_retry_does_not_lose_sight_of_an_sde():
    prob = de.SDEProblem(lambda u, p, t: -u, lambda u, p, t: 0.3, 1.0, 1)
    floor = de.DiscreteCallback(lambda u, t, integrator: u < -5, de.terminate_b)
    with pytest.warns(de.SolveWarning):
        sol = de.solve(
            de.EnsembleProblem(prob, u0=[1, 2]), de.EM(), dt=0.1, maxiters=3, callback=floor
        )
    with pytest.raises(de.BridgeError, match="dtmax"):
        de.retry(sol, de.SRIW1())


def test_a_retry_of_jumps_needs_no_dtmax_and_takes_its_own_epsilon():
    prob = de.JumpProblem(de.DiscreteProblem([1e9], 1), de.MassActionJump(1.0, {1: 1}, {1: -1}))
    gone = de.DiscreteCallback(lambda u, t, integrator: u[0] < 1, de.terminate_b)
    with pytest.warns(de.SolveWarning):
        sol = de.solve(de.EnsembleProblem(prob, u0=[[1e9], [2e9]]), callback=gone, maxiters=5)
    leapt = de.retry(sol, de.SimpleExplicitTauLeaping(0.1), maxiters=100)
    assert_allclose(leapt.final[:, 0], 0.9**10 * np.array([1e9, 2e9]), rtol=1e-3)


def test_a_retry_does_not_run_past_the_listed_doses():
    def dose(integrator):
        integrator.u += 1

    with pytest.warns(de.SolveWarning):
        sol = de.solve(TABLE, callback=de.PeriodicCallback(dose, 0.01), saveat=1, maxiters=20)
    with pytest.raises(de.BridgeError, match="listed for maxiters=20"):
        de.retry(sol, maxiters=1000)


def test_a_retry_of_an_sde_keeps_each_member_on_its_noise():
    prob = de.SDEProblem(lambda u, p, t: -u, lambda u, p, t: 0.3, 1.0, 1)
    ensemble = de.EnsembleProblem(prob, tspan=[(0, 1), (0, 4), (0, 1), (0, 5)])
    with pytest.warns(de.SolveWarning):
        sol = de.solve(ensemble, de.EM(), dt=0.1, maxiters=20)
    whole = de.solve(ensemble, de.EM(), dt=0.1, seed=sol.settings["seed"])
    assert_array_equal(de.retry(sol, maxiters=100).array, whole.array)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda sol: (sol,), "needs a method or a setting"),
        (lambda sol: (sol, de.EM()), "cannot solve an ODE"),
        (lambda sol: (sol, de.Rodas5P), "alg must be a method"),
        (lambda sol: (sol[0], de.Rodas5P()), "takes an ensemble's solution"),
        (lambda sol: ("nowhere", de.Rodas5P()), "not the folder of a finished store"),
    ],
    ids=range(5),
)
def test_bad_retries(arguments, message):
    with pytest.warns(de.SolveWarning):
        sol = de.solve(de.EnsembleProblem(PROB, p={"rate": STIFF}), **HASTY)
    with pytest.raises(de.BridgeError, match=message):
        de.retry(*arguments(sol))


# Memory


def peak_of(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_solve_takes_little_more_than_its_result():
    ensemble = de.EnsembleProblem(PROB, lambda prob, i, _: de.remake(prob, u0=i))
    de.solve(ensemble, trajectories=20, saveat=0.001)
    sol, peak = peak_of(lambda: de.solve(ensemble, trajectories=3000, saveat=0.001))
    assert peak < 1.1 * sol.array.nbytes


@pytest.mark.parametrize("members", ["columns", "function", "grid"])
def test_a_table_in_p_is_not_copied_for_each_member(members, monkeypatch):
    monkeypatch.setattr("bridge.results.compact.PIECE_REALS", 2**14)
    prob = de.remake(PROB, p={**PROB.p, "table": np.arange(250.0)})
    rates = np.r_[np.ones(100), np.linspace(1, 2, 5899), 1e7]
    given = {
        "columns": {"p": {"rate": rates}},
        "function": {"prob_func": lambda x, i, _: de.remake(x, p=x.p | {"rate": rates[i - 1]})},
        "grid": {"grid": de.grid(rate=rates)},
    }

    def study():
        ensemble = de.EnsembleProblem(prob, **given[members])
        with pytest.warns(de.SolveWarning):
            sol = de.solve(ensemble, trajectories=6000, saveat=1, batch_size=300, **HASTY)
        sol = pickle.loads(pickle.dumps(de.retry(sol, de.Rodas5P())))
        return sol, sol.to_xarray()

    study()
    (sol, data), peak = peak_of(study)
    assert peak < 6000 * 250 * 8 / 2
    assert_allclose([sol.final, sol(1.0)], [np.exp(-rates)] * 2, atol=1e-5)
    assert_array_equal(data.rate, rates)
    assert sol[1500].p["rate"] == rates[1500] and data.table.shape == (250,)


def test_lists_may_change_length_late_in_a_long_p(monkeypatch):
    monkeypatch.setattr("bridge.results.compact.PIECE_REALS", 300)
    lists = [[float(k)] * (70 if k < 8 else 72) for k in range(12)]
    ensemble = de.EnsembleProblem(
        de.ODEProblem(doses, 0.0, 1, {"doses": lists[0]}), p={"doses": lists}
    )
    assert_allclose(de.solve(ensemble).final, [sum(x) * (1 - np.exp(-1)) for x in lists], rtol=1e-5)


def test_a_store_takes_no_memory_for_each_member(path):
    def solve(count):
        ensemble = de.EnsembleProblem(PROB, de.grid(rate=range(1, count), u0=range(1000)))
        return de.solve(ensemble, de.RK4(), **options)

    options = {"store": path, "overwrite": True, "batch_size": 20_000, "adaptive": False, "dt": 1}
    solve(3)
    data, peak = peak_of(lambda: solve(1000))
    assert peak < data.nbytes / 3


def test_a_store_knows_which_member_has_which_string(path):
    prob = de.ODEProblem(lambda u, p, t: 1.0 + (p["way"] == "iv"), 0.0, 1, {"way": "oral"})
    first, second = (de.EnsembleProblem(prob, p={"way": ["oral", "iv", x]}) for x in ("oral", "iv"))
    for _ in range(2):
        assert_allclose(de.solve(first, store=path).final, [1, 2, 1])
    with pytest.raises(de.BridgeError, match="differs in the model"):
        de.solve(second, store=path)


def test_an_index_sets_its_field_in_each_form_of_table():
    table = pd.DataFrame({"rate": [1.0, 2.0], "feed": [3.0, 8.0]}).set_index("feed")
    for p in table, dict(table), table.to_xarray():
        assert_allclose(
            de.solve(de.EnsembleProblem(de.remake(PROB, tspan=20), p=p)).final, [3, 4], 1e-5
        )
    with pytest.raises(de.BridgeError, match="different dimensions"):
        de.solve(
            de.EnsembleProblem(
                PROB, p=xarray.Dataset({"rate": ("x", [1, 2]), "feed": ("y", [1, 2])})
            )
        )


def test_an_observed_key_and_an_input_of_one_name():
    sol = de.solve(TABLE, observe=lambda u, p, t: {"rate": p["rate"] * u})
    assert list(sol.to_pandas()) == ["rate", "p.rate"]
