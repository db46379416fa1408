"""Loops that end on the state or the time: `while`, root finders and quadratures."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from scipy.integrate import quad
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


def test_scipys_own_tolerance_is_not_taken_for_a_wrong_translation():
    def f(u, p, t):
        tail = quad(lambda x: special.k0(u[0] * x) * x, 40, np.inf)[0]
        return [1e16 * tail, optimize.bisect(lambda x: x - u[1], 0, 9, xtol=0.01)]

    assert_allclose(Compiled(f, [1.0, 0.3])([1.0, 0.3]), [40e16 * special.k1(40), 0.3], rtol=1e-9)


def test_fsolve_with_its_full_output():
    def f(u, p, t):
        root, _, found, _ = optimize.fsolve(lambda x: x**3 + x - u, 1.0, full_output=True)
        return root[0] if found == 1 else 0

    np.testing.assert_allclose(Compiled(f, 2.0)([10.0]), 2)
