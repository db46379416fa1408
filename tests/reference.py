"""Models that several test files use, and the independent solver."""

import numpy as np
import pytest

from bridge import de

TIGHT = {"reltol": 1e-10, "abstol": 1e-10}


def lorenz(u, p, t):
    x, y, z = u
    sigma, rho, beta = p
    return [sigma * (y - x), x * (rho - z) - y, x * y - beta * z]


def decay(u, p, t):
    return -p[0] * u


def lorenz_problem(end=1.0):
    return de.ODEProblem(lorenz, [1.0, 0.0, 0.0], (0.0, end), [10.0, 28.0, 8 / 3])


def decay_problem(tspan=(0.0, 1.0)):
    return de.ODEProblem(decay, [1.0], tspan, [1.0])


def lorenz_sweep(count):
    return np.column_stack([np.full(count, 10), np.linspace(0, 28, count), np.full(count, 8 / 3)])


def scipy_solution(f, u0, tspan, p, times, method="DOP853", **options):
    """(time, state)."""
    settings = {"rtol": 1e-12, "atol": 1e-14, "dense_output": True, **options}
    span = [float(end) for end in tspan]
    solve_ivp = pytest.importorskip("scipy.integrate").solve_ivp
    sol = solve_ivp(lambda t, u: f(u, p, t), span, np.array(u0, float), method, **settings)
    assert sol.success
    return sol.sol(times).T


def robertson(u, p, t):
    slow, fast, back = p[0] * u[0], p[1] * u[1] ** 2, p[2] * u[1] * u[2]
    return [back - slow, slow - back - fast, fast]
