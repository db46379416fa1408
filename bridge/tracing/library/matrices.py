"""Sparse matrices and np.matrix, built inside a model from traced values."""

from __future__ import annotations

import numpy as np

from bridge.tracing.library.registry import replaces
from bridge.tracing.values import Numeric, Value
from bridge.tracing.values.arrays import as_array, concrete, objects
from bridge.tracing.values.matrix import Matrix
from bridge.tracing.values.sparse import Sparse

replaces("numpy", "matrix asmatrix")(lambda entries, dtype=None: Matrix(entries))


def _diagonals(diagonals: Numeric, offsets: Numeric, shape: Value, is_matrix: bool) -> Sparse:
    offsets, shape = concrete((offsets, shape), "as the shape of a sparse matrix")
    if not np.ndim(offsets):
        diagonals, offsets = [objects(diagonals).ravel()], [offsets]
    rows, columns = shape or (objects(diagonals[0]).size + abs(offsets[0]),) * 2
    entries = {}
    for diagonal, k in zip(diagonals, offsets, strict=True):
        values = objects(diagonal).ravel()
        for n in range(min(rows + min(k, 0), columns - max(k, 0))):
            entries[n - min(k, 0), n + max(k, 0)] = values[n if len(values) > 1 else 0]
    return Sparse(entries, (rows, columns), is_matrix)


def _from_entries(source: Numeric, shape: tuple[int, int], is_matrix: bool) -> Sparse:
    if type(source) is Sparse:
        return Sparse(source.entries, source.shape, is_matrix)
    if type(source) is not tuple:
        dense = as_array(source)
        return Sparse(dict(np.ndenumerate(objects(dense))), dense.shape, is_matrix)
    if len(source) != 2:
        raise NotImplementedError
    (i, j), shape = concrete((source[1], shape), "as the pattern of a sparse matrix")
    entries: dict[tuple[int, int], Numeric] = {}
    for row, column, value in zip(i, j, source[0], strict=True):
        entries[row, column] = entries.get((row, column), 0.0) + value
    return Sparse(entries, shape or (max(i) + 1, max(j) + 1), is_matrix)


def _register(diagonal: str, suffix: str, is_matrix: bool) -> None:
    @replaces("scipy.sparse", diagonal)
    def diags(
        diagonals: Numeric, offsets: Numeric = 0, shape: Value = None, format: str | None = None
    ) -> Sparse:
        return _diagonals(diagonals, offsets, shape, is_matrix)

    @replaces("scipy.sparse", f"coo_{suffix} csr_{suffix} csc_{suffix}")
    def build(source: Numeric, shape: Value = None) -> Sparse:
        return _from_entries(source, shape, is_matrix)


_register("diags", "matrix", is_matrix=True)
_register("diags_array", "array", is_matrix=False)
