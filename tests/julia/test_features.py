"""Features that are built above the engines, on the Julia engine."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import TIGHT, decay_problem, robertson, scipy_solution

from bridge import cuda, de
from bridge.engines.julia import environment

pytestmark = pytest.mark.julia

RATES = np.array([0.5, 1.0, 2.0])


def test_a_steady_state():
    sol = de.solve(de.SteadyStateProblem(lambda u, p, t: p - u**3, [1.0], 8.0))
    assert sol.engine == "julia"
    assert_allclose(sol.final, 2, rtol=1e-5)


def test_summaries_and_interpolation_of_an_ensemble():
    ensemble, options = (
        de.EnsembleProblem(decay_problem(), p=RATES),
        {"reltol": 1e-7, "saveat": 0.5},
    )
    across = de.solve(ensemble, keep=de.AcrossTrajectories(), **options)
    assert across.engine == "julia"
    assert_allclose(across.mean[:, 0], np.exp(-np.outer(RATES, across.t)).mean(axis=0), rtol=1e-5)
    assert_allclose(de.solve(ensemble, **options)[2](0.3), np.exp(-0.6), rtol=1e-5)


def test_a_thousand_states():
    def heat(u, p, t):
        return np.roll(u, 1) - 2 * u + np.roll(u, -1) + p * u * (1 - u)

    u0 = np.sin(np.arange(1000)) ** 2
    sol = de.solve(de.ODEProblem(heat, u0, 1, 0.5), de.Tsit5(), reltol=1e-8, abstol=1e-8)
    assert_allclose(sol.final, scipy_solution(heat, u0, (0, 1), 0.5, 1), atol=1e-6)


def test_structured_states():
    def f(u, p, t):
        return {"z": 1j * p * u["z"], "m": -u["m"].T}

    prob = de.ODEProblem(f, {"z": 1 + 0j, "m": np.array([[0, 1.0], [-1, 0]])}, 1, 2.0)
    final = de.solve(prob, de.Tsit5(), reltol=1e-8, abstol=1e-8).final
    assert_allclose([final["z"], final["m"][0, 1]], [np.exp(2j), np.e], rtol=1e-6)


def test_the_examples_in_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "julia.md").read_text()
    names, implicit_and_delay, _ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(names, found := {})
    assert_allclose(found["sol"].final, np.exp(-0.5) * np.array([1, 2]), rtol=1e-4)
    exec(implicit_and_delay, found)
    assert_allclose(found["sol"](2.0), -0.5, atol=1e-6)
    assert_allclose(de.solve(found["dae"]).final, np.exp([-1, -2]), rtol=1e-2)


def test_added_packages_have_their_names_in_de():
    if "Sundials" not in environment.find().added():
        pytest.skip("Sundials was not added")
    sol = de.solve(
        de.ODEProblem(robertson, [1, 0, 0], 100, (0.04, 3e7, 1e4)), de.CVODE_BDF(), **TIGHT
    )
    exact = scipy_solution(robertson, [1, 0, 0], (0, 100), (0.04, 3e7, 1e4), 100, "LSODA")
    assert_allclose(sol.final, exact, rtol=1e-5)
    swing = de.ODEProblem(lambda u, p, t: [u[1], -u[0]], [1.0, 0], 4)
    assert_allclose(
        de.solve(swing, de.CVODE_Adams(), saveat=2).u[:, 0], np.cos([0, 2, 4]), atol=1e-4
    )
    assert "CVODE_Adams" in dir(de) and de.seval("IDA") is not None


@pytest.mark.parametrize("diagonal", [True, False])
def test_small_noise_about_a_large_mean(diagonal):
    noise = 1e-3 * np.array([[1.0, not diagonal], [0, 1]])
    g, shape = (noise.diagonal(), {}) if diagonal else (noise, {"noise_rate_prototype": noise})
    prob = de.SDEProblem(lambda u, p, t: 1e4 - u, lambda u, p, t: g, [1e4, 1e4], 20, **shape)
    sol = de.solve(de.EnsembleProblem(prob), trajectories=600, seed=0, save_everystep=False)
    assert_allclose(np.cov(sol.final.T), noise @ noise.T / 2, rtol=0.2, atol=7e-8)
    assert sol.stats.naccept.max() < 2500


def test_diffeqgpu_keeps_smooth_forcing_and_is_guided_through_pulses_and_dips():
    def ends(f, p):
        members = de.EnsembleProblem(de.ODEProblem(f, 1.0, 2, 1.0), p=p)
        return de.solve(members, cuda.GPUTsit5(), save_everystep=False)

    p = np.linspace(1, 70, 300)
    smooth = ends(lambda u, p, t: np.cos(p * t) + np.exp(-t), p)
    assert_allclose(smooth.final, 2 + np.sin(2 * p) / p - np.exp(-2), rtol=1e-3)
    assert (smooth.stats.nf == -1).all()
    pulse = ends(lambda u, p, t: np.exp(-(((t - p / 40) / 1e-5) ** 2)) / 1e-5, p)
    assert_allclose(pulse.final, 1 + np.sqrt(np.pi), rtol=1e-3)
    assert_allclose(ends(lambda u, p, t: 2 * p * (t - 1) * u, p).final, 1, rtol=1e-2)


@pytest.mark.parametrize("smooth", [False, True])
def test_a_pulse_in_a_delay_equation(smooth):
    def f(u, h, p, t):
        pulse = np.exp(-np.pi * (100 * (t - 37)) ** 2) if smooth else 37 < t < 37.01
        return [100 * pulse, h(p, t - 20)[0]]

    prob = de.DDEProblem(f, [1.0, 0], lambda p, t: [1.0, 0], 100, constant_lags=[20])
    assert_allclose(de.solve(prob, engine="julia").final, [2, 143], rtol=1e-3)


def test_a_small_mode_that_grows_back():
    prob = de.ODEProblem(lambda u, p, t: 0.08 * (t - 20) * (u - 1), 1.1, 40)
    assert de.solve(prob, de.Tsit5(), engine="julia").final == pytest.approx(1.1, rel=1e-4)
