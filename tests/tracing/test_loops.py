"""Loops that end on the state or the time: `while`, root finders and quadratures."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from scipy.integrate import quad, solve_ivp
from tracing.harness import Compiled

from bridge import de
from bridge.graph import adjoints, derivatives, nodes
from bridge.graph.evaluate import evaluate

TIMES, HEIGHTS = np.linspace(-9, 9, 700), np.random.default_rng(0).normal(size=700)


def wrapped(u, p, t):
    a = 20 * u[0] + 9 * t
    while a > math.pi:
        a -= 2 * math.pi
    while a < -math.pi:
        a += 2 * math.pi
    return [a, -u[1]]


def newton(u, p, t):
    x, step = 1.0, 1.0
    while abs(step) > 1e-13:
        step = (x + x**3 - p * u[0]) / (1 + 3 * x * x)
        x -= step
    return [-x, x * u[1]]


def with_break(u, p, t):
    x = np.zeros(2)
    while True:
        new = 0.5 * np.cos(x[::-1]) + u
        if np.linalg.norm(new - x) < 1e-13:
            break
        x = new
    return p * new


def in_place(u, p, t):
    x, count, state = np.ones(2), 0, {"sum": 0.0}
    while np.abs(x).max() > 1e-14 and count < 5000:
        x *= 0.5 * np.sin(u)
        state["sum"] += x[0]
        count += 1
    return [state["sum"], p * x[1]]


def series(u, p, t):
    def exp(z):
        total, term, k = 0, 1, 0
        while abs(term) > 1e-16:
            total += term
            k += 1
            term = term * z / k
        return total

    return [exp(p * u[0]), exp(1j * u[1]).real]


def search(u, p, t):
    k = 0
    while TIMES[k] < u[0]:
        k += 1
    return [HEIGHTS[k], k]


def bisection(u, p, t):
    low, high = -9, 9
    while high - low > 1e-12:
        middle = (low + high) / 2
        if middle + math.sinh(middle) > p * u[0]:
            high = middle
            continue
        low = middle
    return [low, high]


def nested(u, p, t):
    def rounds(x):
        count, done = 0, False
        while not done:
            y = x
            while y > 0.3:
                y = y / 2
            x, count = x - y - 0.1, count + 1
            if x < -1:
                return -count
            done = x < 0
        return count

    return [rounds(3 * u[0]), 0]


def raising(u, p, t):
    x, count = 1.0, 0
    while abs(x - u[0]) > 1e-3:
        x, count = (x + u[0]) / 2, count + 1
        if x < 0.3:
            raise ValueError("too low")
    return [x, count]


def kepler(u, p, t):
    angle = optimize.newton(lambda x: x - 0.4 * np.sin(x) - p * u[0], u[0], tol=1e-14)
    return [-angle, optimize.brentq(lambda x: x + x**3 - u[1] * p, -9, 9, xtol=1e-15)]


def area(u, p, t):
    return [-quad(lambda x: np.exp(-p * x * x), u[1], u[0])[0], special.k1(1 + u[1] ** 2)]


def spectral(u, p, t):
    return np.fft.irfft(np.fft.rfft(np.outer(u, np.arange(15) * p).ravel() ** 2) * 1j)[[3, 20]] / 99


SMOOTH = [newton, with_break, in_place, series, kepler, area, spectral]


@pytest.mark.parametrize("f", [wrapped, search, bisection, nested, raising, *SMOOTH])
def test_it_means_what_python_does(f):
    compiled = Compiled(f, [0.7, 0.4], 1.3)
    compiled.assert_agrees(count=4)
    assert not compiled.frozen and len(compiled.nodes) < 500


@pytest.mark.parametrize("f", SMOOTH)
def test_derivatives_in_both_modes(f):
    compiled, step = Compiled(f, [0.7, 0.4], 1.3), 1e-6
    rhs, inputs = compiled.outputs["rhs"], [*nodes.variables("u", 2), nodes.variable("p")]
    rows = derivatives.jacobian(rhs, inputs)
    forward = [row.get(k, nodes.ZERO) for row in rows for k in range(3)]
    reverse = [x for root in rhs for x in adjoints.gradient([root], [nodes.ONE], inputs)]
    found = evaluate([*forward, *reverse], {"u": [0.7, 0.4], "p": 1.3}).reshape(2, 2, 3)

    def at(x):
        return np.array(f(np.add([0.7, 0.4], x[:2]), 1.3 + x[2], 0))

    expected = np.transpose([(at(x) - at(-x)) / (2 * step) for x in step * np.eye(3)])
    assert_allclose(found, [expected, expected], atol=1e-7)


def together(u, p, t):
    return sum(0.1 * np.asarray(f(u, p, t)) for f in (newton, in_place, kepler, area, spectral))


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


def test_a_list_that_grows_is_refused():
    def f(u, p, t):
        found = [u]
        while found[-1] > 1e-3:
            found = [*found, found[-1] / 2]
        return len(found)

    with pytest.raises(de.BridgeError, match="`found` changes its size"):
        Compiled(f, 1.0)


def test_a_bracket_without_a_root_raises_as_in_scipy():
    def f(u, p, t):
        try:
            return optimize.brentq(lambda x: x - u, 0, 1)
        except ValueError:
            return -1.0

    assert_allclose(Compiled(f, 0.5)([[0.25], [1.5]]), [[0.25], [-1]])
