"""Stores, tables, pictures and summaries."""

import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import TIGHT, decay_problem, lorenz_problem, lorenz_sweep

from bridge import de

xarray = pytest.importorskip("xarray")
pytest.importorskip("matplotlib").use("Agg")
SWEEP = de.EnsembleProblem(lorenz_problem(), p=lorenz_sweep(50))
GRID = de.EnsembleProblem(
    lorenz_problem(), de.grid(p={1: range(7), 0: [9, 10, 11]}, u0={0: [1, 2]})
)
SECTION = de.AtEvents(de.ContinuousCallback(lambda u, t, integrator: u[0] - 2, None), 3)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")


@pytest.mark.parametrize("ensemble", [SWEEP, GRID], ids=["rows", "grid"])
@pytest.mark.parametrize(
    "options", [{"saveat": 0.1, "save_idxs": [1, 3]}, {"keep": de.OverTime()}, {"keep": SECTION}]
)
def test_a_store_holds_what_memory_would(tmp_path, ensemble, options):
    stored = de.solve(ensemble, store=tmp_path / "out.zarr", batch_size=11, **options)
    expected = de.solve(ensemble, **options).to_xarray()
    xarray.testing.assert_identical(stored.load(), expected)
    xarray.testing.assert_identical(
        xarray.open_zarr(tmp_path / "out.zarr", consolidated=False).load(), expected
    )
    assert os.listdir(tmp_path) == ["out.zarr"]


def test_a_store_is_never_overwritten_unasked(tmp_path):
    path = tmp_path / "out.zarr"
    de.solve(SWEEP, store=path)
    with pytest.raises(de.BridgeError, match="overwrite=True"):
        de.solve(GRID, store=path)
    assert "p[1]" in de.solve(GRID, store=path, overwrite=True).dims
    with pytest.raises(de.BridgeError, match="is not one"):
        de.solve(SWEEP, store=tmp_path, overwrite=True)


def test_a_solve_that_fails_leaves_the_old_store_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("bridge.solving.store.FALSE_START", np.inf)
    path = tmp_path / "out.zarr"
    old = de.solve(SWEEP, store=path).load()
    broken = de.EnsembleProblem(
        decay_problem(), lambda prob, i, _: de.remake(prob, p=[1 / (30 - i)])
    )
    with pytest.raises(ZeroDivisionError):
        de.solve(broken, trajectories=40, batch_size=10, store=path, overwrite=True)
    assert os.listdir(tmp_path) == ["out.zarr"]
    xarray.testing.assert_identical(xarray.open_zarr(path, consolidated=False).load(), old)


def test_results_can_stay_on_the_gpu(cuda_device):
    prob = de.ODEProblem(lambda u, p, t: -p * (u - np.cos(t)), [1.0, 0.0], 10, 1.0)
    ensemble = de.EnsembleProblem(prob, p=np.logspace(0, 6, 30))  # some go to the stiff method
    sol, host = (
        de.solve(ensemble, saveat=1, on_device=True, batch_size=8),
        de.solve(ensemble, saveat=1),
    )
    assert not isinstance(sol.array, np.ndarray) and not isinstance(sol.final, np.ndarray)
    assert_array_equal(sol.array.get(), host.array)
    assert_array_equal(sol[3].u.get(), host[3].u)


def test_tables():
    sol = de.solve(SWEEP, save_everystep=True)
    frame = sol.to_pandas()
    assert frame.index.names == ["trajectory", "t"] and len(frame) == sol.lengths.sum()
    assert frame.loc[7].iloc[:, :3].equals(sol[7].to_pandas())
    assert_array_equal(frame.loc[7]["u[2]"], sol[7].u[:, 2])
    assert_array_equal(sol.to_xarray().t, sol.t)
    assert_array_equal(sol[7].to_xarray().sel(t=1), sol.final[7])
    across = de.solve(SWEEP, keep=de.AcrossTrajectories())
    assert (
        across.to_pandas().loc[1, ("max", "u[2]")]
        == sol.final[:, 2].max()
        == across.to_xarray()["max"][1, 2]
    )


def test_a_time_series_is_smooth_whatever_was_saved():
    ax = de.solve(decay_problem((0, 3)), save_everystep=False, **TIGHT).plot()
    t, u = ax.lines[0].get_data()
    assert len(t) > 500 and (ax.get_xlabel(), ax.get_ylabel()) == ("t", "u[0]")
    assert_allclose(u, np.exp(-t), rtol=1e-7)


def test_a_phase_portrait():
    sol = de.solve(lorenz_problem(5))
    ax = sol.plot(idxs=(1, 3))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("u[0]", "u[2]")
    assert_array_equal(ax.lines[0].get_xydata()[-1], sol.final[[0, 2]])
    assert sol.plot(idxs=(1, 2, 3)).get_zlabel() == "u[2]"
    assert len(de.solve(SWEEP).plot(idxs=(1, 2)).lines) == 50


@pytest.mark.parametrize("saveat", [None, 0.1])
def test_a_quantile_band(saveat):
    ax = de.solve(
        de.EnsembleProblem(decay_problem(), p=np.linspace(0, 2, 101)), saveat=saveat, **TIGHT
    ).plot()
    t, median = ax.lines[0].get_data()
    assert_allclose(median, np.exp(-t), rtol=1e-7)
    assert_allclose(ax.collections[0].get_paths()[0].vertices[:, 1].min(), np.exp(-1.9), rtol=1e-7)


def test_summaries_say_what_ran_and_keep_text_as_text():
    prob = de.ODEProblem(lambda u, p, t: -p["<b>"] * u, 1.0, 1, {"<b>": 1.0})
    sol = de.solve(de.EnsembleProblem(prob, de.grid(p={"<b>": [1, 2]})))
    for text in (repr(sol), sol._repr_html_(), repr(de.solve(prob))):
        assert all(
            part in text for part in ("Success", "builtin on cpu", "s compiling", "s running")
        )
    assert "<b>" not in sol._repr_html_() and "&lt;b&gt;" in sol._repr_html_()


def test_each_member_of_a_large_grid_has_its_own_inputs():
    rates = np.linspace(0.5, 2, 2100)
    prob = de.ODEProblem(lambda u, p, t: -p["rate"] * u, 1.0, (0, 2), {"rate": 1.0, "count": 3})
    sol = de.solve(de.EnsembleProblem(prob, de.grid(rate=rates)))
    assert [member.p for member in sol] == [{"rate": rate, "count": 3} for rate in rates]
    for k in (2099, 0, -1, np.int64(1366), 1365):
        assert (sol[k].p["rate"], sol[k].t.tolist()) == (rates[k], [0, 2])
    assert [member.p["rate"] for member in sol[600:0:-300]] == rates[[600, 300]].tolist()
