"""Repeated solves of a jitted problem, which skip the planning, against solves that do not."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import TIGHT, decay_problem

from bridge import de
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


def test_a_changed_setting_takes_effect():
    prob, times = de.jit(decay_problem()), np.array([0.5])
    for times[0] in (0.5, 0.5, 0.7):
        assert_allclose(de.solve(prob, saveat=times, **TIGHT).u[0], np.exp(-times))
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
