"""Loops in kernels: their steps, their failures and their gradients."""

import math

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.integrate import dblquad, quad, solve_ivp
from tracing.test_loops import bisection, together

from bridge import de


def test_in_a_kernel(device):
    prob, p = de.ODEProblem(together, [0.7, 0.4], (0, 1), 1.3), [0.2, 1.3, 2.5]
    sol = de.solve(de.EnsembleProblem(prob, p=p), de.Tsit5(), reltol=1e-8, abstol=1e-10)
    for final, x in zip(sol.final, p, strict=True):
        right = solve_ivp(lambda t, u: together(u, x, t), (0, 1), prob.u0, rtol=1e-9, atol=1e-11)  # noqa: B023
        assert_allclose(final, right.y[:, -1], rtol=1e-6)


def test_float32_and_a_stiff_method():
    def f(u, p, t):
        return -1e3 * (quad(np.cos, 0, optimize.brentq(lambda x: np.sin(x) - u, -1, 1))[0] - 0.5)

    sol = de.solve(de.jit32(de.ODEProblem(f, 0.0, (0, 9))), de.Rodas5P())
    assert sol.final == pytest.approx(0.5, rel=1e-5) and sol.stats.naccept < 60


def test_an_iteration_on_the_state_whose_count_has_no_bound_over_a_step():
    def f(u, p, t):
        root = 1.0
        while abs(root * root - (1 + u * u)) > 1e-15 * (1 + u * u):
            root = (root + (1 + u * u) / root) / 2
        return root

    sol = de.solve(de.ODEProblem(f, 0.0, 3.0), de.Rodas5P())
    assert sol.final == pytest.approx(np.sinh(3), rel=1e-5) and sol.stats.naccept < 500


def test_a_count_in_closed_form_that_is_far_too_large_fails_at_once():
    def f(u, p, t):
        x, y = u, 1.0
        while x < p:
            x, y = x + 1, np.cos(y)
        return 0 * y

    with pytest.warns(de.SolveWarning):
        sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, 0.5, 1.0, 3.0), p=[3, 1e15, np.inf]))
    assert sol.success.tolist() == [True, False, False]


def test_a_loop_without_end_fails_its_own_trajectory(device):
    def f(u, p, t):
        x = 1.0
        while x > 1e-3:
            x = x * p
        return x

    prob = de.ODEProblem(f, 0.0, (0, 1), 0.99)  # Some of the points that are checked never end.
    with pytest.warns(de.SolveWarning):
        sol = de.solve(de.EnsembleProblem(prob, p=[0.5, 1.0, 0.1]), de.RK4(), dt=0.5)
    assert sol.success.tolist() == [True, False, True]
    assert_allclose(sol.final[[0, 2]], [2.0**-10, 1e-4])


def test_a_loop_on_the_side_not_taken_does_no_harm():
    def f(u, p, t):
        while p < 1 and u > 1e-3:
            u = u * p
        return u

    assert de.solve(de.ODEProblem(f, 1.0, (0, 1), 1.5)).final == pytest.approx(math.e, rel=1e-5)


def test_an_unrolled_iteration_on_time_does_not_stall_the_steps():
    def f(u, p, t):
        angle = t
        for _ in range(12):
            angle -= (step := (angle - p * math.sin(angle) - t) / (1 - p * math.cos(angle)))
            if abs(step) < 1e-12:
                break
        return 1 / (1 - p * math.cos(angle))

    sol = de.solve(de.ODEProblem(f, 0.0, (0, math.pi), 0.6), maxiters=1000)
    assert sol.final == pytest.approx(math.pi, rel=1e-5)


def pulse_by_wrapping(u, p, t):
    while t >= p:
        t -= p
    return 1e4 if 0.5 < t < 0.5001 else 0.0


def pulse_by_search(u, p, t):
    k = 0
    while EDGES[k] < t:
        k += 1
    return DOSES[k]


EDGES, DOSES = np.r_[np.linspace(-2, -1, 500), 3.3, 3.3001, 99], np.r_[np.zeros(501), 1e4, 0]


@pytest.mark.parametrize(("f", "count"), [(pulse_by_wrapping, 5), (pulse_by_search, 1)])
def test_a_short_pulse_is_not_missed(f, count):
    assert de.solve(de.ODEProblem(f, 0.0, (0, 10), 2.0)).final == pytest.approx(count, rel=1e-4)


def sawtooth(u, p, t):
    while t > p:
        t -= p
    return t


def halvings(u, p, t):
    count = 0
    while t > p:
        t, count = t / 2, count + 1
    return count


@pytest.mark.parametrize(("f", "slope"), [(sawtooth, 3 * 1.5 - 3 * 0.5), (halvings, -1 - 2)])
def test_a_gradient_has_the_jumps_of_the_count(f, slope):
    prob = de.ODEProblem(f, 0.0, (0, 5), 1.5)
    _, gradient = de.value_and_grad(lambda u, p: u[-1], prob, reltol=1e-9, abstol=1e-10)
    assert gradient.p == pytest.approx(slope, rel=1e-5)


def test_no_gradient_through_a_jump_within_a_loop():
    with pytest.raises(de.BridgeError, match="jump inside a loop"):
        de.value_and_grad(lambda u, p: u[-1, 0], de.ODEProblem(bisection, [1, 1], (0, 1), 1.0))


def test_a_double_integral_and_sympys_numbers():
    def f(u, p, t):
        return -sympy.sqrt(2) * dblquad(lambda y, x: u * x * y, 0, 1, 0, lambda x: x)[0]

    sol = de.solve(de.ODEProblem(f, 1.0, (0, 1)))
    assert sol.final == pytest.approx(math.exp(-math.sqrt(2) / 8), rel=1e-6)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_gradient_through_a_root_an_integral_and_a_transform(mode):
    def f(u, p, t):
        root = optimize.brentq(lambda x: math.sinh(x) - p, -9, 9)
        return -quad(np.cosh, 0, root)[0] * np.fft.ifft(np.fft.fft(u)).real

    prob = de.ODEProblem(f, [1.0, 2.0, 3.0], (0, 1), 0.7)
    _, gradient = de.value_and_grad(lambda u, p: u[-1].sum(), prob, mode=mode)
    assert gradient.p == pytest.approx(-6 * math.exp(-0.7), rel=1e-5)


def test_a_line_under_an_integral_is_found_wherever_it_lies():
    def flux(u, p, t):
        return quad(lambda x: 1 + np.exp(-(((x - p[0]) / p[1]) ** 2)) / p[1], 0, 1)[0]

    lines = np.c_[np.linspace(0.1, 0.9, 9), np.geomspace(1e-2, 1e-7, 9)]
    sol = de.solve(de.EnsembleProblem(de.ODEProblem(flux, 0.0, 1, [0.25, 1e-4]), p=lines))
    assert_allclose(sol.final, 1 + math.sqrt(math.pi), rtol=1e-6)


@pytest.mark.parametrize("seen", ["in time", "in the state", "by the limits"])
def test_a_pulse_that_is_seen_only_through_an_integral(seen):
    def f(u, p, t):
        now = u[0] if seen == "in the state" else t
        if seen == "by the limits":
            return [1, quad(lambda x: 5 * np.exp(-(((x - 37) / p) ** 2)), t - 0.1, t)[0]]
        return [1, quad(lambda x: x * np.exp(-(((now - 37 - x / 99) / p) ** 2)), 0, 1)[0]]

    sol = de.solve(de.ODEProblem(f, [0, 0], 100, 0.02), reltol=1e-3)
    assert sol.final[1] == pytest.approx(0.01 * math.sqrt(math.pi), rel=1e-3)


def test_a_matrix_product_of_a_loops_own_variables():
    def f(u, p, t):
        v = np.array([u[0], 1.0, 2.0])
        while v[1] < 50:
            v = np.array([[1, 0, 0], [0, 1, 1], [0, 1, 0]]) @ v * 1.0
            v = p @ v
        return -v[:1]

    sol = de.solve(de.ODEProblem(f, [1.0], 1, np.eye(3)))
    assert sol.final == pytest.approx(math.exp(-1), rel=1e-5)


@pytest.mark.parametrize(("mode", "rounds"), [("forward", 12), ("reverse", None)])
def test_a_gradient_through_an_iteration_down_to_rounding(mode, rounds):
    """The integral of cos E over the mean anomaly is sin E - e (E + sin E cos E) / 2."""

    def anomaly(mean, e):
        def change(angle):
            return (angle - e * np.sin(angle) - mean) / (1 - e * np.cos(angle))

        angle, last = mean, 1.0
        for _ in range(rounds or 0):
            angle = angle - (last := change(angle))
            if abs(last) < 1e-13:
                break
        while not rounds and abs(last) >= 1e-13:
            angle = angle - (last := change(angle))
        return angle

    def exact(e):
        angle = anomaly(5.0, e)
        return np.sin(angle) - e * (angle + np.sin(angle) * np.cos(angle)) / 2

    prob = de.ODEProblem(lambda u, e, t: np.cos(anomaly(t, e)), 0.0, 5.0, 0.5)
    value, grad = de.value_and_grad(lambda u, p: u[-1], prob, mode=mode, reltol=1e-10, abstol=1e-10)
    slope = (exact(0.5 + 1e-5) - exact(0.5 - 1e-5)) / 2e-5
    np.testing.assert_allclose([value, grad.p], [exact(0.5), slope], rtol=1e-8)
