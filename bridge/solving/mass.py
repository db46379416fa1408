"""Constant mass matrices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bridge import checks
from bridge.engines.interface import Array
from bridge.errors import BridgeValueError
from bridge.graph import derivatives, nodes
from bridge.graph.nodes import Node
from bridge.structure import Structure

MOST_TERMS_UNROLLED = 8  # per row, on average. A fuller matrix is one node, to bound compile time.


def mass_outputs(given: object, rhs: Sequence[Node], state: Structure) -> dict[str, list[Node]]:
    """The outputs for M du/dt = rhs. Where M has an inverse, that is an ordinary ODE."""
    mass = checks.mass_matrix(given, state)
    # Rows are equations, whose scale is arbitrary: 1e-20 in a row is no sign of a constraint.
    scale = abs(mass).max(axis=1, keepdims=True)
    scaled = mass / np.where(scale > 0, scale, 1)
    equations, directions = _null_space(scaled.T), _null_space(scaled)
    if not len(equations):
        return {"rhs": _times(np.linalg.inv(mass), rhs)}
    u = nodes.variables("u", state.size)
    residuals = _times(equations / np.where(scale > 0, scale, 1).T, rhs)
    seeds = {
        x: {k: nodes.const(z) for k, z in enumerate(row) if z}
        for x, row in zip(u, directions.T, strict=True)
    }
    rows, count = derivatives.tangents(residuals, seeds), len(equations)
    if not all(rows):
        raise BridgeValueError(
            "With this mass_matrix, an algebraic equation holds none of the algebraic variables, "
            "so the system has an index above 1. Differentiate that equation."
        )
    jacobian = nodes.pack(row.get(k, nodes.ZERO) for row in rows for k in range(count))
    step = nodes.items(nodes.solve(jacobian, nodes.pack(residuals), count))
    return {"mass": _times(mass, u), "constraint_step": _times(directions.T, step)}


def _null_space(matrix: Array) -> Array:
    """A basis, as rows. It is unit vectors where that will do, which keeps the graph sparse."""
    size = len(matrix)
    rank = np.linalg.matrix_rank(matrix)
    empty = ~matrix.any(axis=0)
    return np.eye(size)[empty] if empty.sum() == size - rank else np.linalg.svd(matrix).Vh[rank:]


def _times(matrix: Array, vector: Sequence[Node]) -> list[Node]:
    rows, columns = matrix.shape
    if np.count_nonzero(matrix) > MOST_TERMS_UNROLLED * rows:
        return nodes.items(nodes.matmul(nodes.table(matrix), nodes.pack(vector), rows, columns, 1))
    terms = [[row[j] * vector[j] for j in np.flatnonzero(row).tolist()] for row in matrix]
    return [sum(row[1:], row[0]) if row else nodes.ZERO for row in terms]
