"""SciPy's sparse matrices in expressions with traced values."""

from __future__ import annotations

import sys

import numpy as np

from bridge.tracing.refusals import unsupported
from bridge.tracing.session import session
from bridge.tracing.values import Numeric
from bridge.tracing.values.arrays import Array, as_array, objects
from bridge.tracing.values.scalars import Traced, lift


def is_sparse(value: object) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


class Sparse(Traced):
    """A fixed pattern with traced entries. For SciPy's older matrix classes, `*` is `@`."""

    __array_ufunc__ = None  # type: ignore[assignment]

    def __init__(
        self, entries: dict[tuple[int, int], Numeric], shape: tuple[int, int], is_matrix: bool
    ) -> None:
        self.entries, self.shape, self.is_matrix = entries, shape, is_matrix

    @classmethod
    def of(cls, matrix: Numeric) -> Sparse:
        if type(matrix) is Sparse:
            return matrix
        # SciPy leaves notes on a matrix that it converts, which would look like a change.
        triples = matrix.copy().tocoo()
        triples.sum_duplicates()
        rows = zip(triples.row.tolist(), triples.col.tolist(), triples.data.tolist(), strict=True)
        is_matrix = isinstance(matrix, sys.modules["scipy.sparse"].spmatrix)
        return cls({(i, j): x for i, j, x in rows if x}, matrix.shape, is_matrix)

    @property
    def T(self) -> Sparse:
        flipped = {(j, i): x for (i, j), x in self.entries.items()}
        return Sparse(flipped, self.shape[::-1], self.is_matrix)

    def tocsr(self) -> Sparse:
        return self

    tocsc = tocsr

    def toarray(self) -> Array:
        dense = np.full(self.shape, 0.0, object)
        for at, x in self.entries.items():
            dense[at] = x
        return as_array(dense)

    def __getattr__(self, name: str) -> Numeric:
        if name.startswith("_"):
            raise AttributeError(name)
        raise unsupported(f"a sparse matrix's {name}")

    def __matmul__(self, other: object) -> Numeric:
        dense = as_array(other.toarray() if type(other) is Sparse else other)
        if dense.shape[:1] != self.shape[1:]:
            raise ValueError(f"cannot multiply shapes {self.shape} and {dense.shape}")
        session().reserve(len(self.entries) * dense[0].size)
        rows = [np.zeros(dense.shape[1:])[()]] * self.shape[0]
        for (i, j), x in self.entries.items():
            rows[i] = rows[i] + x * dense[j]
        return as_array(rows)

    dot = __matmul__

    def __rmatmul__(self, other: object) -> Numeric:
        return (self.T @ as_array(other).T).T

    def multiply(self, other: object) -> Sparse:
        factors = objects(other.toarray() if type(other) is Sparse else other)
        factors = np.broadcast_to(factors, self.shape)
        scaled = {at: x * factors[at] for at, x in self.entries.items()}
        return Sparse(scaled, self.shape, self.is_matrix)

    def __mul__(self, other: object) -> Numeric:
        return self @ other if self.is_matrix and lift(other) is None else self.multiply(other)

    def __rmul__(self, other: object) -> Numeric:
        product = self.is_matrix and lift(other) is None
        return self.__rmatmul__(other) if product else self.multiply(other)

    def __truediv__(self, other: Numeric) -> Sparse:
        return self.multiply(1 / other)

    def __neg__(self) -> Sparse:
        return self.multiply(-1.0)

    def __add__(self, other: object) -> Numeric:
        if type(other) is not Sparse:
            return self.toarray() + other
        entries = dict(self.entries)
        for at, x in other.entries.items():
            entries[at] = entries.get(at, 0.0) + x
        return Sparse(entries, self.shape, self.is_matrix)

    __radd__ = __add__

    def __sub__(self, other: Numeric) -> Numeric:
        return self + -other

    def __rsub__(self, other: object) -> Numeric:
        return -self + other
