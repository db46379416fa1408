"""Algebraic equations at instants where their Jacobian is of no use."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

from bridge import de


def dae(f, masses, u0, end, p=None):
    return de.ODEProblem(de.ODEFunction(f, mass_matrix=np.diag(masses)), u0, end, p)


def reference(f, u0, end):
    return solve_ivp(f, (0, end), u0, rtol=1e-10, atol=1e-12, max_step=0.01).y[:, -1]


def test_an_amplifier_leaves_saturation():
    def f(u, p, t):
        return [np.cos(t), u[1] - np.clip(p * (u[0] - u[1] / 20), -9, 9)]

    gains, t = np.array([1e5, 1e7]), np.linspace(0, 8, 33)
    sol = de.solve(de.EnsembleProblem(dae(f, [1, 0], [0, 0], 8, 1e5), p=gains), saveat=t)
    right = np.clip(np.outer(gains / (1 + gains / 20), np.sin(t)), -9, 9)
    assert_allclose(sol.array[..., 1], right, atol=1e-4)


def test_an_ideal_diode():
    def f(u, p, t):
        return [u[1] - u[0], min(u[1], u[0] + 0.2 * u[1] - np.sin(4 * t))]

    sol = de.solve(dae(f, [2, 0], [0, 0], 5))
    right = reference(lambda t, v: (max(0, 5 * (np.sin(4 * t) - v[0])) - v) / 2, [0], 5)
    assert_allclose(sol.final[0], right, rtol=1e-5)


def test_the_flow_through_a_valve_starts_from_rest_or_turns(device):
    def f(u, p, t):
        return [2 - u[2], u[2] - u[1] / 3, u[0] - u[1] - 3 * u[2] * abs(u[2])]

    def solved_for(t, h):
        flow = np.sign(h[0] - h[1]) * np.sqrt(abs(h[0] - h[1]) / 3)
        return [2 - flow, flow - h[1] / 3]

    starts = [[2, 2, 0], [1, 3, 0]]
    sol = de.solve(de.EnsembleProblem(dae(f, [1, 1, 0], starts[0], 4), u0=starts))
    assert_allclose(sol.final[:, :2], [reference(solved_for, x[:2], 4) for x in starts], rtol=1e-5)
    assert (sol.stats.nf < 100_000).all()


def test_a_guess_at_the_foot_of_a_root():
    prob = dae(lambda u, p, t: [1, u[0] - u[1] - 3 * u[1] ** 0.6], [1, 0], [0, 0], 2)
    sol = de.solve(de.EnsembleProblem(prob, u0=[[0, 0], [1, 0]]))
    right = [brentq(lambda c, total=total: total - c - 3 * c**0.6, 0, 3) for total in (2, 3)]
    assert_allclose(sol.final[:, 1], right, rtol=1e-5)


@pytest.mark.parametrize("level", [0, 1000, 5000])
def test_no_hop_leads_from_a_fold_to_another_root(level):
    def f(u, p, t):
        return [1, u[0] + (u[1] - p) - (u[1] - p) ** 3]

    with pytest.warns(de.SolveWarning):
        sol = de.solve(dae(f, [1, 0], [0, level - 1], 2, float(level)))
    assert not sol.success
    assert_allclose(sol.t_final, 2 / 27**0.5, rtol=1e-4 + 1e-6 * level)


def test_angles_are_found_near_their_guesses():
    def f(u, p, t):
        reach = 2 * np.exp(1j * u[1]) + 2 * np.exp(1j * u[2]) - (3 + 1j * u[0])
        return [1, reach.real, reach.imag]

    guesses = [[0, 0, 0], [0, 1, 1], [0, 0, np.pi], [0, 0.3, 0.3]]
    final = de.solve(de.EnsembleProblem(dae(f, [1, 0, 0], guesses[0], 1), u0=guesses)).final
    assert_allclose(2 * np.exp(1j * final[:, 1:]).sum(axis=1), 3 + 1j, rtol=1e-5)
    assert abs(final).max() < 3 * np.pi


def test_a_shaft_that_has_turned_far_does_not_hold_an_angle_back():
    def f(u, p, t):
        return [1, u[1] - u[0], np.sin(u[1] - u[2]) - 3 * np.sin(u[2])]

    final = de.solve(dae(f, [1, 0, 0], [4000, 0, 0], 1), reltol=1e-9).final
    assert_allclose(np.tan(final[2]), np.sin(4001) / (3 + np.cos(4001)), rtol=1e-4)


def test_an_index_of_two_behind_an_alias_is_refused():
    prob = dae(lambda u, p, t: [u[2], -u[2], u[3] - u[0], u[3] - u[1]], [1, 1, 0, 0], [0] * 4, 1)
    with pytest.raises(de.BridgeError, match="index above 1"):
        de.solve(prob)
