"""Pickles and stores: fresh ones, and the files that each earlier format left in stored/."""

import copy
import dataclasses
import io
import pickle
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import stored_samples
from numpy.testing import assert_allclose, assert_array_equal
from stored_samples import RATES, TIGHT, Patient, Rates, decay

from bridge import de
from bridge.storage import forms

STORED = Path(__file__).parent / "stored"
T = np.arange(5) / 2
PROB = de.ODEProblem(decay, [1.0, 2.0], (0, 2), {"rate": 1.0})
fresh = cache(stored_samples.samples)


def exact(rates, t):
    return np.exp(-np.multiply.outer(rates, t))[..., None] * [1, 2]


def close(found, expected):
    assert_allclose(found, expected, rtol=1e-6, atol=1e-12)


@pytest.fixture(scope="module", params=["fresh", *sorted(x.name for x in STORED.glob("*.pickle"))])
def stored(request):
    if request.param == "fresh":
        return {name: pickle.loads(pickle.dumps(x)) for name, x in fresh().items()}
    return de.load(STORED / request.param)


def test_single_solutions(stored):
    sol = stored["solution"]
    close(sol.u, exact(1, sol.t))
    close(sol([0.3, 1.7]), exact(1, [0.3, 1.7]))
    assert (sol.p, sol.engine, sol.device) == ({"rate": 1}, "builtin", "cpu")
    assert sol.retcode is de.ReturnCode.Success and sol.stats.naccept == len(sol) - 1
    assert "s running" in repr(sol)
    for sol, rate in zip([*stored["repeated"], stored["member"]], [*RATES, 1.5], strict=True):
        close(sol.u, exact(rate, sol.t))
        close(sol(0.3), exact(rate, 0.3))
        assert sol.p == {"rate": rate}


@pytest.mark.parametrize("name", ["ensemble", "every step"])
def test_ensembles(stored, name):
    sol = stored[name]
    close(sol.final, exact(RATES, 2))
    close(sol([0.3, 1.7]), exact(RATES, [0.3, 1.7]))
    for members in (sol, stored["paths"], stored["reduced"]):
        for member, rate in zip(members, RATES, strict=True):
            close(member.u, exact(rate, member.t))
            close(member(0.3), exact(rate, 0.3))
    assert sol.success.all() and "3 Success" in repr(sol)


def test_a_grid_keeps_its_axes_and_the_tolerance_of_each_member(stored):
    sol = stored["grid"]
    assert {k: x.tolist() for k, x in sol.axes.items()} == {"rate": [*RATES], "u0[0]": [1, 1e-8]}
    assert [member.p["rate"] for member in sol] == RATES.repeat(2).tolist()
    assert_allclose(sol[5].u[:, 0], 1e-8 * np.exp(-1.5 * T), rtol=1e-4)
    assert_allclose(sol(T), sol.array, rtol=1e-12)
    pytest.importorskip("xarray")
    assert_allclose(sol.to_xarray().u.sel({"rate": 0.5, "u0[0]": 1}), exact(0.5, T), rtol=1e-4)


def test_lists_of_different_lengths(stored):
    sol = stored["lists"]
    close(sol(0.3), np.array([1, 6, 3]) * (1 - np.exp(-0.3)))
    for member in (sol[2], pickle.loads(pickle.dumps(sol[2]))):
        close(member(0.3), 3 * (1 - np.exp(-0.3)))
        assert member.p == Patient(1.0, [2.0, 1.0])


def test_events(stored):
    sol, half_life = stored["events"], np.log(2)
    close(sol.u[np.flatnonzero(np.diff(sol.t) == 0)[0] :][:2, 0], [0.5, 1])
    close(sol(1.0)[0], np.exp(half_life - 1))
    close(stored["at events"].t, [3 * half_life, 4 * half_life])
    close(stored["at events"].u[:, 0], [0.5, 0.5])


def test_summaries(stored):
    paths, across = exact(RATES, T), stored["across"]
    close(stored["over time"].integral, (exact(RATES, 0) - exact(RATES, 2)) / RATES[:, None])
    close(stored["over time"][1].min, exact(1, 2))
    close([across.mean, across.var], [paths.mean(0), paths.var(0, ddof=1)])
    close([across.min, across.max], paths[[2, 0]])
    assert across.tally == {de.ReturnCode.Success: 3} and across.count.tolist() == [3] * 5
    close(stored["summary"].med.u, paths[1])
    value, code, stats = stored["outputs"][1]
    close([value, stored["outputs"].final[1, 0]], np.exp(-2))
    assert code is de.ReturnCode.Success and stats.nf == stored["outputs"].stats.nf[1]


def test_an_sde_draws_the_same_noise_again(stored):
    sol, (prob, keywords) = stored["sde"], stored["sde problem"]
    assert_allclose(sol(T), sol.array, rtol=1e-12)
    assert_allclose(pickle.loads(pickle.dumps(sol[2]))(1.5), sol.array[2, 3], rtol=1e-12)
    again = de.solve(de.EnsembleProblem(prob, p={"rate": RATES}), **keywords)
    assert_array_equal(again.array[..., 1], 2 * again.array[..., 0])  # one process drives both
    assert not np.allclose(again.array[1, :, 0], 0.875 ** (8 * T), rtol=1e-3)


def test_structures(stored):
    close(stored["dict state"].u["child"], 1 - np.exp(-T))
    close(stored["dict state"](0.3)["parent"], np.exp(-0.3))
    close(stored["partition"](0.3).x[0], np.sin(0.3))
    close(stored["complex"].u, np.exp(1j * T))
    assert stored["namedtuple"].p == Rates(1.5, "fast") and stored["namedtuple"].p.rate == 1.5
    assert stored["float32"](0.5).dtype == np.float32
    assert_allclose(stored["float32"](0.5), 0.25, rtol=1e-4)


def test_steady_states_and_gradients(stored):
    assert_allclose([stored["steady"].u, de.solve(*stored["steady problem"]).u], 3, rtol=1e-5)
    value, grad = stored["gradient"]
    close([value, grad.p["rate"], *grad.u0], np.exp(-2) * np.array([1, -2, 1, 0]))


def test_problems(stored, monkeypatch):
    sol = de.solve(stored["problem"])
    assert sol.retcode == de.ReturnCode.Terminated
    close(sol.t_final, 0.25 + np.log(2))
    close(de.solve(stored["mass matrix"], **TIGHT).final, exact(1, 2))
    dae, dde = stored["for Julia"]
    assert (dae.definition.du0, dde.definition.h) == ([-1], stored_samples.history)
    monkeypatch.setitem(stored_samples.SETTINGS, "rate", 7.0)
    close(de.solve(stored["jitted"]).final, np.exp(-2))


def test_ensemble_problems(stored):
    (table, grid, calls), where = stored["ensemble problems"]
    close(de.solve(table, de.Tsit5(), where, **TIGHT).final, exact(RATES, 2))
    close(de.solve(grid, **TIGHT).final[::2], exact(RATES, 2))
    close(de.solve(calls, trajectories=3, **TIGHT).final, exact(RATES, 2))


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_pickle_names_one_of_our_objects(protocol):
    named = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    Watching(io.BytesIO(pickle.dumps(fresh(), protocol))).load()
    assert {name for name in named if name.startswith("bridge")} == {"bridge.storage.restore"}


def test_no_field_is_left_out_of_the_format_by_accident(monkeypatch):
    left_out = set()

    def watch(read, value):
        form = read(value)
        left_out.update({field.name for field in dataclasses.fields(value)} - {*form.fields})
        return form

    for cls, read in forms._readers.items():
        if dataclasses.is_dataclass(cls):
            monkeypatch.setitem(forms._readers, cls, partial(watch, read))
    pickle.dumps(fresh())
    assert left_out == {
        "ensemble",
        "threads",
        "cpu_offload",
        "abstol",
        "known_codes",
        "stiff",
        "tightened",
        "lowered",
    }


@pytest.mark.parametrize("saving", [{"saveat": 0.1}, {"save_everystep": True}])
@pytest.mark.parametrize(
    "members", [lambda x: {"p": {"rate": x}}, lambda x: {"p": de.grid(rate=x)}]
)
def test_one_trajectory_pickles_alone(members, saving, device):
    sol = de.solve(de.EnsembleProblem(PROB, **members(np.linspace(0, 1, 1001))), **saving)
    data = pickle.dumps(sol[500])
    assert len(data) < 4000
    assert_array_equal(pickle.loads(data).u, sol[500].u)
    assert_allclose(pickle.loads(data)(0.33), exact(0.5, 0.33), rtol=1e-3)


def test_what_members_share_is_stored_once():
    prob = de.remake(PROB, p={"rate": 1.0, "table": np.ones(1000)})
    sol = de.solve(de.EnsembleProblem(prob, u0=np.arange(2000.0).reshape(-1, 2)), saveat=0.1)
    assert len(pickle.dumps(sol)) < 1.3 * sol.array.nbytes


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies(duplicate):
    def prob_func(prob, i, repeat):
        prob = duplicate(prob)
        prob.p["rate"] = RATES[i - 1]
        return prob

    sol = de.solve(de.EnsembleProblem(de.jit(PROB), prob_func), trajectories=3, **TIGHT)
    close(duplicate(sol)(0.3), exact(RATES, 0.3))
    close(duplicate(sol.u)[1](0.3), exact(1, 0.3))


def test_a_file_opens_without_the_script_that_wrote_it(tmp_path):
    script = """
import pickle, collections, dataclasses
from bridge import de
Pair = collections.namedtuple("Pair", "rate unused")
@dataclasses.dataclass
class Model:
    pair: Pair
def f(u, p, t):
    return -p.pair.rate * u
def g(u, p, t):
    return -u
prob = de.ODEProblem(f, 1.0, 1, Model(Pair(2.0, 0.0)))
pickle.dump(prob, open("instance", "wb"))
plain = de.ODEProblem(g, 1.0, 1)
pickle.dump([de.solve(prob, reltol=1e-9, abstol=1e-9), plain, de.jit(plain)], open("all", "wb"))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    sol, prob, jitted = de.load(tmp_path / "all")
    close(sol(0.3), np.exp(-0.3 * sol.p.pair.rate))
    close(de.solve(jitted, **TIGHT).final, np.exp(-1))
    close(de.solve(de.remake(prob, f=lambda u, p, t: -u), **TIGHT).final, np.exp(-1))
    with pytest.raises(de.BridgeError, match=r"__main__\.g, which was not found"):
        de.solve(prob)
    with pytest.raises(de.BridgeError, match=r"__main__\.Model, which was not found"):
        de.load(tmp_path / "instance")


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(forms, "FORMAT", 99)
        (tmp_path / "new").write_bytes(pickle.dumps(PROB))
    for read in (de.load, lambda path: pickle.loads(path.read_bytes())):
        with pytest.raises(de.BridgeError, match=r"format 99.*Upgrade"):
            read(tmp_path / "new")


@pytest.mark.parametrize("sample", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_damaged_file_is_refused(sample, tmp_path):
    data, path = sample.read_bytes(), tmp_path / "damaged"
    for damaged in (b"", b"clearance,dose\n1,2\n", data[:-30], data[: len(data) // 2], data[9:]):
        path.write_bytes(damaged)
        with pytest.raises(de.BridgeError, match="damaged is damaged"):
            de.load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        de.load(tmp_path / "absent")


@pytest.mark.parametrize("form", ["old", "folder", "zipped folder"])
def test_stores(form, tmp_path):
    pytest.importorskip("zarr")
    path = STORED / "unversioned.zarr.zip" if form == "old" else tmp_path / "new.zarr"
    if form != "old":
        de.solve(de.EnsembleProblem(PROB, de.grid(rate=RATES)), saveat=0.5, store=path, **TIGHT)
    if form == "zipped folder":
        path = shutil.make_archive(tmp_path / "archive", "zip", tmp_path, path.name)
    data = de.load(path)
    close(data.u.sel(rate=1.5), exact(1.5, data.t.values))
    assert data.u.dims == ("rate", "t", "state") and (data.retcode == 1).all()


def test_results_of_format_2():
    pytest.importorskip("pandas")
    stored = de.load(STORED / "format-2.pickle")
    sol, compact = stored["retried"], stored["compact"]
    assert sol.inputs.rate.to_dict() == dict(zip("abcd", [*RATES, 1e6], strict=True))
    assert [x.settings["method"] for x in sol[2:]] == ["Tsit5", "Rodas5P"]
    assert (stored["sde"].settings["seed"], stored["across"].settings["reltol"]) == (3, 1e-9)
    close(sol(1e-6)[3], exact(1, 1))
    close(compact(0.3), exact(RATES, 0.3))
    assert (compact[2].p["rate"], compact[2].p["table"][63]) == (1.5, 63)


def test_a_result_of_format_1_claims_only_what_it_held():
    settings = de.load(STORED / "format-1.pickle")["sde"].settings
    assert (settings["method"], settings["bridge_version"]) == ("EM", "unknown")
    assert "seed" not in settings


def test_a_store_of_format_2(tmp_path):
    pytest.importorskip("zarr")
    data = de.load(STORED / "format-2.zarr.zip")
    close(data.u.sel(trajectory="b"), exact(1, T))
    assert data.rate.values.tolist() == [*RATES, 1e6] and data.attrs["method"] == "Tsit5"
    shutil.unpack_archive(STORED / "format-2.zarr.zip", tmp_path / "store")
    data = de.retry(tmp_path / "store", de.Rodas5P())
    assert_allclose(data.u, exact([*RATES, 1e6], T), rtol=1e-6, atol=1e-8)


def test_a_store_of_format_1_whose_group_has_zarrs_format_2(tmp_path):
    zarr, path = pytest.importorskip("zarr"), tmp_path / "store"
    shutil.unpack_archive(STORED / "unversioned.zarr.zip", path)
    (path / "zarr.json").unlink()
    zarr.create_group(path, zarr_format=2, attributes={"bridge_format": 1})
    close(de.load(path).u.sel(rate=1.5), exact(1.5, T))


def test_stores_that_cannot_be_read(tmp_path):
    zarr, path = pytest.importorskip("zarr"), tmp_path / "store"
    shutil.unpack_archive(STORED / "unversioned.zarr.zip", path)
    shutil.rmtree(path / "final")
    with pytest.raises(de.BridgeError, match=r"damaged.*lacks final"):
        de.load(path)
    zarr.open_group(path).attrs["bridge_format"] = 99
    with pytest.raises(de.BridgeError, match="format 99"):
        de.load(path)
    (path / "zarr.json").unlink()
    with pytest.raises(de.BridgeError, match="unfinished"):
        de.load(path)
