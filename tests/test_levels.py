"""Slight motion about a large level."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import scipy_solution

from bridge import de

TIMES = np.linspace(0, 20, 48)


def resonator(u, p, t):
    a, b = u - p
    return [6 * b - 0.1 * a, -6 * a - 0.1 * b]


def ringing(times):
    return np.exp(-0.1 * times) * np.cos(6 * times)


@pytest.mark.parametrize("method", [None, de.Vern7(), de.Rodas5P(), de.BDF()], ids=str)
@pytest.mark.parametrize("level", [1e4, 1e5, 1e6])
def test_a_resonance_about_a_level(method, level):
    sol = de.solve(de.ODEProblem(resonator, [level + 1, level], 20, level), method, saveat=TIMES)
    assert_allclose(sol.u[:, 0] - level, ringing(TIMES), atol=1e-2)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_a_thermometer_follows_a_faint_wave(device, jit):
    swings = np.array([0.02, 0.3, 30])
    prob = de.ODEProblem(lambda u, p, t: 300 + p * np.sin(t) - u, 300.0, 20, 1.0)
    sol = de.solve(de.EnsembleProblem(jit(prob), p=swings), saveat=TIMES)
    exact = (np.sin(TIMES) - np.cos(TIMES) + np.exp(-TIMES)) / 2
    assert_allclose((sol.array - 300) / swings[:, None], [exact] * 3, atol=5e-3)


@pytest.mark.parametrize(
    ("f", "u0", "keywords"),
    [
        (lambda u, p, t: 1e-6 * np.cos(t), 1.0, {"dtmax": 0.01}),
        (lambda u, p, t: [-2e-4 * u[0], 100 * (u[0] - u[1])], [1.0, 1.0], {}),
        (lambda u, p, t: 1e-6 * np.cos(5 * t), 0.0, {"abstol": 1e-7}),
    ],
    ids=["short steps", "a long way in small steps", "a given abstol"],
)
def test_what_needs_no_second_pass(f, u0, keywords):
    stats = de.solve(de.ODEProblem(f, u0, 20), de.Tsit5(), **keywords).stats
    assert stats.nf < 7 * (stats.naccept + stats.nreject)


def test_a_dip_that_returns_is_no_slight_motion():
    prob = de.ODEProblem(lambda u, p, t: 1 - 0.8 * np.exp(-t) - u, 1.0, 20)
    stats = de.solve(prob, de.Tsit5()).stats
    assert stats.nf < 7 * (stats.naccept + stats.nreject)


def test_a_swing_that_a_stiff_method_would_damp_in_a_few_steps():
    sol = de.solve(de.ODEProblem(resonator, [3e7 + 1, 3e7], 20, 3e7), de.Rodas5P(), saveat=TIMES)
    assert_allclose(sol.u[:, 0] - 3e7, ringing(TIMES), atol=1e-2)


@pytest.mark.parametrize("power", [2, 4, 6.0])
def test_a_runaway_ends_at_its_pole(power):
    prob = de.ODEProblem(lambda u, p, t: p / (2 - u) ** power, 1.0, 10, 1.0)
    rates = np.geomspace(0.1, 10, 12)
    with pytest.warns(de.SolveWarning):
        sol = de.solve(de.EnsembleProblem(prob, p=rates))
    assert not sol.success.any()
    assert_allclose(sol.t_final, 1 / (power + 1) / rates, rtol=1e-4)


def test_two_bodies_that_close_a_gap_end_there():
    prob = de.ODEProblem(lambda u, p, t: np.array([1, -1]) / abs(u[1] - u[0]) ** 3, [0, 1], 5)
    with pytest.warns(de.SolveWarning):
        assert_allclose(de.solve(prob).t_final, 1 / 8, rtol=1e-4)


@pytest.mark.parametrize(
    "f",
    [
        lambda u, p, t: 3 - u**2 / (1 - np.exp(-u)) ** 2,
        lambda u, p, t: 2 + 1 / np.sinh(u) ** 2 - 1 / u**2,
        lambda u, p, t: 1 + p / u**2,
    ],
)
def test_a_pole_that_cancels_or_is_switched_off_is_passed(f):
    sol = de.solve(de.ODEProblem(f, [-0.7], 1, 0.0))
    assert_allclose(sol.final, scipy_solution(f, [-0.7], (0, 1), 0.0, 1), rtol=1e-4)
    assert sol.stats.nf < 1000
