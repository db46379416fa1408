"""prob_func, the array form, and trajectories that fail."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import (
    TIGHT,
    decay,
    decay_problem,
    lorenz,
    lorenz_problem,
    lorenz_sweep,
    scipy_solution,
)

from bridge import cuda, de


@pytest.mark.parametrize("kind", [cuda.EnsembleGPUKernel, cuda.EnsembleGPUArray])
def test_random_lorenz_ensemble_agrees_with_scipy(device, kind):
    prob, draws, generator = de.jit32(lorenz_problem(2)), [], random.Random(0)

    def prob_func(prob, i, repeat):
        u0, p = ([generator.random() * x for x in xs] for xs in ([1, 0, 0], [10, 28, 8 / 3]))
        draws.append((u0, p))
        return de.remake(prob, u0=u0, p=p)

    ensemble = de.EnsembleProblem(prob, prob_func=prob_func, safetycopy=False)
    sol = de.solve(
        ensemble, cuda.GPUTsit5(), kind(device), trajectories=300, saveat=0.01, reltol=1e-5
    )
    assert sol.array.shape == (300, 201, 3) and sol.array.dtype == np.float32
    assert len(np.unique(sol.final[:, 0])) == len(sol) == 300
    assert (sol.engine, sol.device) == ("builtin", "cpu" if device == cuda.CPU() else "cuda:0")
    for k in range(0, 300, 37):
        u0, p = draws[k]
        assert_allclose(sol.u[k].u, scipy_solution(lorenz, u0, (0, 2), p, sol.t), atol=0.01)


def test_prob_func_is_called_once_each_in_order_in_both_forms():
    seen = []

    def old(prob, i, repeat):
        seen.append((i, repeat))
        return de.remake(prob, p=[i])

    def new(prob, ctx, scale=1):
        return old(prob, scale * ctx.sim_id, ctx.repeat)

    for prob_func in (old, new, lambda prob, i, repeat=1: old(prob, i, repeat)):
        seen.clear()
        sol = de.solve(de.EnsembleProblem(decay_problem(), prob_func), trajectories=4, **TIGHT)
        assert seen == [(1, 1), (2, 1), (3, 1), (4, 1)]
        assert_allclose(sol.final[:, 0], np.exp(-np.arange(1, 5)), rtol=1e-8)


def _mutates(prob, i, repeat):
    prob.p[0] *= i
    prob.u0[0] += 1
    return prob


def _assigns(prob, i, repeat):
    prob.u0, prob.p = prob.u0 * 2, (np.float32(i),)
    return prob


def _mutates_the_remade(prob, i, repeat):
    new = de.remake(prob, u0=[2])
    new.p[0] *= i
    return new


def _reuses(prob, i, repeat, buffer=np.zeros(1)):  # noqa: B008
    buffer[0] = i
    return de.remake(prob, u0=np.array([2], np.float32), p=buffer)


def _builds_anew(prob, i, repeat):
    return de.ODEProblem(decay, [2], [0, 1], [i])


@pytest.mark.parametrize("container", [list, np.array])
@pytest.mark.parametrize(
    "prob_func", [_mutates, _assigns, _mutates_the_remade, _reuses, _builds_anew]
)
def test_ways_to_write_prob_func(prob_func, container):
    u0, p = container([1.0]), container([1.0])
    prob = de.ODEProblem(decay, u0, (0, 1), p)
    sol = de.solve(de.EnsembleProblem(prob, prob_func, safetycopy=False), trajectories=3, **TIGHT)
    assert sol.final.dtype == np.float64
    assert_allclose(sol.final[:, 0], 2 * np.exp(-np.arange(1, 4)), rtol=1e-8)
    assert (u0[0], p[0], prob.u0[0], prob.p[0]) == (1, 1, 1, 1)


def test_an_array_of_integers_does_not_truncate_what_prob_func_assigns():
    def prob_func(prob, i, repeat):
        prob.p[0], prob.u0[0] = i / 2, 0.5
        return prob

    prob = de.ODEProblem(decay, np.array([1]), 1, np.array([1]))
    sol = de.solve(de.EnsembleProblem(prob, prob_func), trajectories=2, **TIGHT)
    assert_allclose(sol.final[:, 0], 0.5 * np.exp([-0.5, -1]))


def test_prob_func_may_change_only_some_trajectories():
    changes = [{}, {"tspan": (0, 2)}, {"p": [3]}, {"u0": [5]}, {"tspan": 4}]
    ensemble = de.EnsembleProblem(
        decay_problem(), lambda prob, i, repeat: de.remake(prob, **changes[i - 1])
    )
    sol = de.solve(ensemble, trajectories=5, **TIGHT)
    assert_allclose(sol.final[:, 0], [1, 1, 1, 5, 1] * np.exp([-1, -2, -3, -1, -4]), rtol=1e-8)


def test_the_arrays_are_copied_and_cast():
    rates = np.array([[1], [2]], np.float32)
    sol = de.solve(de.EnsembleProblem(decay_problem(), u0=[3, 4], p=rates), **TIGHT)
    rates[:] = 0
    assert sol.array.dtype == np.float64
    assert_allclose(sol[1](0.5), 4 * np.exp(-1), rtol=1e-8)


def test_named_columns():
    def f(u, p, t):
        return p["source"] - p["rate"] * u

    prob = de.ODEProblem(f, 0.0, (0, 1), {"source": 2.0, "rate": 1.0})
    rates = np.array([1.0, 2.0, 4.0])
    sol = de.solve(de.EnsembleProblem(prob, p={"rate": rates}), **TIGHT)
    assert_allclose(sol.final, 2 / rates * (1 - np.exp(-rates)), rtol=1e-8)
    assert sol[2].p == {"source": 2.0, "rate": 4.0}


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize("options", [{}, {"adaptive": False, "dt": 0.01}])
def test_a_result_depends_on_nothing_but_its_own_trajectory(device, jit, options):
    def forced(u, p, t):
        return [u[1], p[1] * (1 - u[0] ** 2) * u[1] - np.sin(u[0]) + np.exp(-t) * abs(u[1]) ** p[2]]

    prob = jit(de.ODEProblem(forced, [2.0, 0.0], (0, 8), [0.0, 1.0, 0.3]))
    rows = lorenz_sweep(1001) / 10
    shuffle = np.random.default_rng(0).permutation(1001)

    def solve(rows, **more):
        return de.solve(de.EnsembleProblem(prob, p=rows), saveat=1, **options, **more).array

    expected = solve(rows)
    assert_array_equal(solve(rows[shuffle]), expected[shuffle])
    assert_array_equal(solve(rows[500:501]), expected[500:501])
    assert_array_equal(solve(rows, batch_size=77), expected)
    if device == cuda.CPU():
        assert_array_equal(solve(rows, threads=1), expected)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize("options", [{"saveat": 0.1}, {"adaptive": False, "dt": 0.01}])
def test_cuda_and_cpu_agree_to_the_bit_on_arithmetic(cuda_device, jit, options):
    ensemble = de.EnsembleProblem(jit(lorenz_problem(5)), p=lorenz_sweep(300))
    cpu, gpu = (
        de.solve(ensemble, cuda.GPUTsit5(), cuda.EnsembleGPUKernel(backend), **options)
        for backend in (cuda.CPU(), cuda_device)
    )
    assert (cpu.device, gpu.device) == ("cpu", "cuda:0")
    assert_array_equal(gpu.array, cpu.array)
    assert_array_equal(gpu.stats.nreject, cpu.stats.nreject)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize("options", [{"reltol": 1e-5}, {"adaptive": False, "dt": 0.01}])
def test_failures_get_a_code_and_nan_and_disturb_no_one(device, jit, options):
    prob = jit(de.ODEProblem(lambda u, p, t: p * u**2, 1.0, (0, 2), 1.0))
    rates, u0 = np.linspace(-1, 0.2, 40), np.ones(40)
    healthy = de.solve(de.EnsembleProblem(prob, p=rates), saveat=0.4, **options)
    rates[[3, 17]], u0[30] = (1.0, np.nan), np.inf
    with pytest.warns(de.SolveWarning, match=r"3 of 40.*sol\[3\], sol\[17\], sol\[30\]") as caught:
        sol = de.solve(de.EnsembleProblem(prob, u0=u0, p=rates), saveat=0.4, **options)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert np.flatnonzero(~sol.success).tolist() == [3, 17, 30]
    assert sol.retcodes[3] in (de.ReturnCode.DtLessThanMin, de.ReturnCode.Unstable)
    assert sol[17].retcode == sol[30].retcode == de.ReturnCode.Unstable
    assert_allclose(sol[3].u, [1, 1 / 0.6, 5, np.nan, np.nan, np.nan], rtol=1e-3)
    assert_allclose(sol.t_final[3], 1, atol=0.03)
    assert np.isnan(sol.array[17, 1:]).all() and np.isnan(sol[3](1.5))
    assert_array_equal(sol.array[sol.success], healthy.array[sol.success])


def test_a_failed_end_point_is_nan(device):
    ensemble = de.EnsembleProblem(decay_problem(), p=[1.0, np.nan])
    with pytest.warns(de.SolveWarning):
        sol = de.solve(ensemble)
    assert sol.t.tolist() == [0, 1] and np.isnan(sol[1].u[-1]) and np.isnan(sol.array[1, 1])


@pytest.mark.parametrize("prob_func", [None, lambda prob, i, repeat: de.remake(prob, p=[2])])
def test_identical_members_warn(prob_func):
    with pytest.warns(de.SolveWarning, match="all the same"):
        sol = de.solve(de.EnsembleProblem(decay_problem(), prob_func), trajectories=3)
    assert sol.success.all()


def test_each_solve_traces_afresh_and_jit_does_not():
    rate = 1.0
    prob = de.ODEProblem(lambda u, p, t: -rate * u, 1.0, (0, 1))
    jitted = de.jit(prob)
    rate = 2.0
    assert_allclose(de.solve(prob, **TIGHT).final, np.exp(-2))
    assert_allclose(de.solve(de.remake(jitted, u0=3), **TIGHT).final, 3 * np.exp(-1))
    assert_allclose(de.solve(de.remake(jitted, f=lambda u, p, t: u), **TIGHT).final, np.e)
    assert de.solve(de.remake(de.jit32(prob), u0=[1, 2])).u.dtype == np.float32


def test_keywords_of_the_problem_are_defaults_for_solve():
    prob = de.ODEProblem(decay, [1.0], (0, 1), [1.0], saveat=0.5)
    assert len(de.solve(prob).t) == 3 and len(de.solve(prob, saveat=0.25).t) == 5
    assert len(de.solve(de.remake(prob, saveat=0.1)).t) == 11


def test_members_may_differ_in_their_strings():
    def f(u, p, t):
        return -p["k"] * (u if p["order"] == "first" else u * u)

    rows = [{"order": x, "k": k} for x, k in [("first", 1.0), ("second", 2.0), ("first", 3.0)]]
    prob, right = de.ODEProblem(f, 1.0, 1, rows[1]), [np.exp(-1), 1 / 3, np.exp(-3)]
    for given in (
        {"prob_func": lambda prob, i, repeat: de.remake(prob, p=rows[i - 1])},
        {"p": rows},
        {"p": {key: [row[key] for row in rows] for key in rows[0]}},
    ):
        sol = de.solve(de.EnsembleProblem(prob, **given), trajectories=3)
        np.testing.assert_allclose(sol.final, right, rtol=1e-4)
        assert [x.p for x in sol] == rows
    rates = {"low": 1.0, "high": 2.0}

    def sweep(prob, i, repeat):
        rates["high"] = 2.0 + i
        return de.remake(prob, p="high")

    prob = de.ODEProblem(lambda u, p, t: rates[p], 0.0, 1, "low")
    with pytest.raises(de.BridgeError, match="prob_func changed"):
        de.solve(de.EnsembleProblem(prob, sweep), trajectories=2)
    solver = de.prepare(de.ODEProblem(lambda u, p, t: len(p), 0.0, 1, "a"))
    np.testing.assert_allclose([solver(p=x).final for x in ("bb", "ccc", "a")], [2, 3, 1])


def test_some_members_may_override_a_default_of_their_class():
    class Tank:
        inflow, leak = 1.0, 0.5

        def __init__(self, **own):
            vars(self).update(own)

    tanks = [Tank(leak=0.25), Tank(), Tank(inflow=3.0)]
    prob = de.ODEProblem(lambda u, p, t: p.inflow - p.leak, 0.0, 1, tanks[0])
    np.testing.assert_allclose(de.solve(de.EnsembleProblem(prob, p=tanks)).final, [0.75, 0.5, 2.5])
