"""Forward and reverse derivatives of the graph, against finite differences."""

import numpy as np
import pytest

from bridge.graph import adjoints, derivatives, discontinuities, nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.nodes import ZERO, apply
from bridge.graph.ops import OPS

X = nodes.variables("x", 24)
POINT = np.random.default_rng(0).uniform(0.2, 0.9, len(X))
x, y = X[:2]


def jacobians(roots, point):
    """By forward mode, and by reverse mode."""
    inputs = X[: len(point)]
    rows = derivatives.jacobian(roots, inputs)
    forward = [row.get(k, ZERO) for row in rows for k in range(len(inputs))]
    reverse = [entry for root in roots for entry in adjoints.gradient([root], [nodes.ONE], inputs)]
    return [evaluate(found, {"x": point}).reshape(len(roots), -1) for found in (forward, reverse)]


def check(roots, point=POINT):
    steps = 1e-6 * np.eye(len(point))
    rise = evaluate(roots, {"x": point + steps}) - evaluate(roots, {"x": point - steps})
    for found in jacobians(roots, np.array(point, float)):
        np.testing.assert_allclose(found, rise.T / 2e-6, rtol=1e-6, atol=1e-7, equal_nan=False)


@pytest.mark.parametrize("op", OPS)
def test_every_operation(op):
    root = nodes.as_real(apply(op, *[x, y, x * y][: OPS[op].arity]))
    points = np.array([[0.37, 0.8], [1.7, 0.45], [-0.6, 1.3], [-2.3, -0.7], [2.6, -1.1]])
    defined = points[np.isfinite(evaluate([root], {"x": points})[:, 0])]
    assert len(defined)
    for point in defined:
        check([root], point)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 3, 4), (4, 3, 1), (2, 2, 1), (2, 3, 4)])
def test_products(m, k, n):
    a, b = nodes.span("x", 0, m * k), nodes.pack(v * v for v in X[-k * n :])
    check(nodes.items(nodes.matmul(a, b, m, k, n)))
    check(nodes.items(nodes.matmul(nodes.pack(v * x for v in X[: m * k]), b, m, k, n)))


@pytest.mark.parametrize("columns", [1, 2])
def test_linear_solves(columns):
    a = nodes.pack(v + 2 * (k % 4 == 0) for k, v in enumerate(X[:9]))
    check(nodes.items(nodes.solve(a, nodes.span("x", 7, 3 * columns), 3, columns)))


@pytest.mark.parametrize("index", [-3.0, 0.5, 2.5, 40.0])
def test_look_ups(index):
    table = nodes.pack([x * y, y, X[2] * X[2], 5])
    found = nodes.search(nodes.table([0, 1, 2]), X[3])
    check([nodes.load(table, X[3]) * x, nodes.load(table, found)], [0.3, 0.7, 1.1, index])


def test_nan_in_a_branch_that_is_not_taken():
    root = apply("sqrt", x)
    product = nodes.item(nodes.matmul(nodes.pack([root, y]), nodes.pack([y, root]), 1, 2, 1), 0)
    singular = nodes.item(nodes.solve(nodes.pack([y, y, y, y]), nodes.pack([x, y]), 2), 0)
    arms = [root * y, apply("log", x) / (y - y), apply("pow", x, y), product, singular]
    check([apply("select", apply("lt", 0, x), arm, x * y) for arm in arms], [-1.0, 0.5])


def test_an_infinite_slope_behind_a_clamp():
    clamped = apply("select", apply("lt", x, 0), 0, x)
    check([apply("sqrt", clamped) * y, apply("pow", clamped, y)], [-1.0, 0.3])
    for found in jacobians([apply("sqrt", x * x + y * y)], np.zeros(2)):
        np.testing.assert_array_equal(found, [[0, 0]])


def test_what_is_zero_by_structure_is_not_built():
    assert [set(row) for row in derivatives.jacobian([x * x, y + X[2]], X)] == [{0}, {1, 2}]
    assert adjoints.gradient([x * x], [nodes.ONE], [y]) == [ZERO]


def test_jumps_are_told_from_kinks():
    below = apply("lt", x, y)
    kinks = [apply("select", below, a, b) for a, b in [(x, y), (0, X[2] * (x - y)), (x / y, 1)]]
    assert discontinuities.switches(kinks, X) == []
    assert discontinuities.switches([*kinks, apply("select", below, x, 0)], X) == [below]
    assert discontinuities.switches([apply("floor", x)], [y]) == []


def test_substitution_reaches_an_input_within_a_span():
    product = nodes.matmul(nodes.table([1, 10]), nodes.pack([x, y]), 1, 2, 1)
    moved = nodes.substitute(nodes.items(product), {y: 2 * x})
    assert evaluate(moved, {"x": [1, 100]}) == [21]
