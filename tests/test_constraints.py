"""Meeting algebraic equations from poor guesses, and after jumps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

from bridge import de


def with_constraints(f, u0, end, p, moving=1):
    mass = np.diag([1] * moving + [0] * (len(u0) - moving))
    return de.ODEProblem(de.ODEFunction(f, mass_matrix=mass), u0, end, p)


@pytest.mark.parametrize(
    ("balance", "guesses"),
    [
        (lambda z, x: np.arctan(z - 9 * x), [-15, 20]),
        (lambda z, x: 12 * np.tanh(1e4 * (x - z / 10)) - z, [-11, 3]),
        (lambda z, x: x - z * abs(z), [0, 0]),
        (
            lambda z, x: 0.05 + x / 25 + 10**-z - 10 ** (z - 14) - 0.05 / (1 + 10 ** (5 - z)),
            [3, 13],
        ),
    ],
    ids=["a sigmoid", "an amplifier", "a valve", "pH"],
)
def test_a_guess_from_which_newtons_steps_go_astray(balance, guesses):
    rows = np.array([(x, z) for x in np.linspace(-1, 1, 9) for z in guesses])
    prob = with_constraints(lambda u, p, t: [0, balance(u[1], u[0])], rows[0], 1, None)
    sol = de.solve(de.EnsembleProblem(prob, u0=rows[rows[:, 0] != 0]))
    exact = [brentq(balance, -15, 15, (x,), xtol=1e-14) for x in sol.final[:, 0]]
    assert_allclose(sol.final[:, 1], exact, rtol=1e-9)


def test_a_guess_that_is_a_double_root():
    prob = with_constraints(lambda u, p, t: [-u[1], u[0] - u[1] * abs(u[1])], [0, 0], 1, None)
    assert_allclose(de.solve(prob).final, 0)


def test_a_voltage_recovers_when_a_fault_is_cleared():
    def grid(u, p, t):
        _, voltage, angle = u
        shunt = p if 1 < t < 1.1 else 0
        real = 5 * voltage * np.sin(0.3 - angle) - 0.2 * voltage**2
        return [voltage, real, 5 * voltage * np.cos(0.3 - angle) - (5 + shunt) * voltage**2]

    faults = np.geomspace(2, 1e5, 60)
    sol = de.solve(de.EnsembleProblem(with_constraints(grid, [0, 1, 0], 2, 1.0), p=faults))
    before, during = (5 / np.hypot(0.2, 5 + x) for x in (0, faults))
    assert_allclose(sol.final[:, 0], 1.9 * before + 0.1 * during, rtol=1e-6)


def freewheeling(u, p, t):
    """A coil is charged until t = 1, and then drives its current through a diode into p volts."""
    current, node = u
    switch, diode = 100 if t < 1 else 1e-6, 1e-14 * np.expm1((node - p) / 0.02585)
    return [(12 - node) / 2, current - switch * node - diode]


@pytest.mark.parametrize("reltol", [1e-6, 1e-3])
def test_a_diode_takes_over_a_current_and_then_blocks(reltol):
    function = de.ODEFunction(freewheeling, mass_matrix=np.diag([1, 0]))
    loads = np.linspace(30, 90, 200)
    ensemble = de.EnsembleProblem(de.ODEProblem(function, [0, 0], 1.8, 50.0), p=loads)
    assert_allclose(de.solve(ensemble, reltol=reltol).final / [12e-6, 12], 1, rtol=1e-2)
