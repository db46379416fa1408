"""Constant mass matrices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bridge import checks
from bridge.engines.interface import Array
from bridge.errors import BridgeValueError
from bridge.graph import derivatives, nodes, sparsity
from bridge.graph.nodes import Node
from bridge.structure import Structure

MOST_TERMS_UNROLLED = 8  # per row, on average. A fuller matrix is one node, to bound compile time.
MOST_DENSE = 64  # rows; a larger system is factored sparsely, if it can be
LEAST_PIVOT = 1e-6  # of a row's largest entry, in a factorisation that exchanges no rows
Rows = Sequence[dict[int, float]]


def mass_outputs(given: object, rhs: Sequence[Node], state: Structure) -> dict[str, list[Node]]:
    """The outputs for M du/dt = rhs. Where M has an inverse, that is an ordinary ODE."""
    mass, n = checks.mass_matrix(given, state), state.size
    if factors := _sparse_factors(mass):
        if all(mass):
            return {"rhs": factors.solve(rhs)}
        equations: Rows = [{i: 1.0} for i, row in enumerate(mass) if not row]
        directions: Rows = [{j: 1.0} for j in sorted(set(range(n)).difference(*mass))]
    else:
        # Rows are equations, whose scale is arbitrary: 1e-20 in a row is no sign of a constraint.
        whole = sparsity.dense(mass, n)
        scale = np.where(whole.any(axis=1), abs(whole).max(axis=1), 1)
        scaled = whole / scale[:, None]
        equations, directions = _rows(_null_space(scaled.T) / scale), _rows(_null_space(scaled))
        if not equations:
            return {"rhs": _times(_rows(np.linalg.inv(whole)), rhs)}
    u, moves = nodes.variables("u", n), [dict[int, float]() for _ in range(n)]
    for k, direction in enumerate(directions):
        for j, x in direction.items():
            moves[j][k] = x
    seeds = {
        x: {k: nodes.const(z) for k, z in row.items()} for x, row in zip(u, moves, strict=True)
    }
    residuals = _times(equations, rhs)
    rows, count = derivatives.tangents(residuals, seeds), len(equations)
    if sparsity.is_singular([*map(set, rows)]):
        raise BridgeValueError(
            "With this mass_matrix, an algebraic equation holds none of the algebraic variables, "
            "or none that the others leave to it, so the system has an index above 1. "
            "Differentiate that equation."
        )
    if count > MOST_DENSE and sum(map(len, rows)) <= MOST_TERMS_UNROLLED * count:
        step = sparsity.Factors(rows).solve(residuals)
    else:
        jacobian = nodes.pack(row.get(k, nodes.ZERO) for row in rows for k in range(count))
        step = nodes.items(nodes.solve(jacobian, nodes.pack(residuals), count))
    return {"mass": _times(mass, u), "constraint_step": _times(moves, step)}


def _sparse_factors(mass: Rows) -> sparsity.Factors | None:
    """Of a large, sparse matrix without its empty rows and columns, if that has an inverse."""
    rows = [row for row in mass if row]
    column = {j: k for k, j in enumerate(sorted(set[int]().union(*rows)))}
    full = sum(map(len, rows)) > len(mass) ** 2 / 8
    if len(mass) <= MOST_DENSE or full or len(rows) != len(column):
        return None
    with np.errstate(all="ignore"):
        factors = sparsity.Factors([{column[j]: np.float64(x) for j, x in y.items()} for y in rows])
    sizes = [max(map(abs, rows[i].values())) for i, _ in factors.order.pivots]
    shares = abs(np.array(factors.pivots)) / sizes
    return factors if ((shares > LEAST_PIVOT) & (shares < 1 / LEAST_PIVOT)).all() else None


def _null_space(matrix: Array) -> Array:
    """A basis, as rows. It is unit vectors where that will do, which keeps the graph sparse."""
    size = len(matrix)
    rank = np.linalg.matrix_rank(matrix)
    empty = ~matrix.any(axis=0)
    return np.eye(size)[empty] if empty.sum() == size - rank else np.linalg.svd(matrix).Vh[rank:]


def _rows(matrix: Array) -> Rows:
    return [{j: x for j, x in enumerate(row) if x} for row in matrix.tolist()]


def _times(rows: Rows, vector: Sequence[Node]) -> list[Node]:
    n, entries = len(vector), sum(map(len, rows))
    if entries > len(rows) * max(MOST_TERMS_UNROLLED, n / 8):
        matrix = nodes.table(sparsity.dense(rows, n))
        return nodes.items(nodes.matmul(matrix, nodes.pack(vector), len(rows), n, 1))
    terms = [[x * vector[j] for j, x in row.items()] for row in rows]
    return [sum(row[1:], row[0]) if row else nodes.ZERO for row in terms]
