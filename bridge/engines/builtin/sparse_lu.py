"""LU factors of a sparse matrix, in an order that all trajectories share. Nothing is exchanged."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from bridge.engines.builtin.language import (
    Indices,
    Local,
    Value,
    Var,
    Vector,
    each,
    muladd,
    subroutine,
)
from bridge.engines.builtin.language.memory import Index
from bridge.graph.sparsity import Elimination

# Multiply-adds. Straight code reads no tables of indices, but must fit the processor's
# cache of instructions. Still less is written in place, where the vectors are in registers.
MOST_UNROLLED, MOST_INLINED = 2500, 40


class SparseLU:
    """The factors lie row after row, in the order of elimination, with each pivot inverted."""

    def __init__(self, order: Elimination) -> None:
        self.n, self.size = len(order.pivots), order.entries
        rows, columns = zip(*order.pivots, strict=True)
        lines = list(enumerate(zip(order.lower, order.upper, strict=True)))
        steps = [x for k, (lower, upper) in lines for x in (*lower, k, *upper)]
        starts = [0, *accumulate(len(lower) + 1 + len(upper) for _, (lower, upper) in lines)]
        self.row, self.start, self.step = Indices(rows), Indices(starts), Indices(steps)
        self.unknown = Indices(columns)
        self.column = Indices(self.unknown.values[self.step.values])
        self.pivot = Indices([starts[k] + len(lower) for k, (lower, _) in lines])
        self._operations = order.operations
        self.factor = subroutine("factor", self._factor)
        self.solve = (
            self._solve if self.size <= MOST_INLINED else subroutine("substitute", self._solve)
        )

    def places(self, entries: Iterable[tuple[int, int]]) -> list[int]:
        """Where the matrix's entries in these rows and columns go."""
        rows = np.repeat(self.row.values, np.diff(self.start.values)).astype(np.int64)
        held = rows * self.n + self.column.values
        order = np.argsort(held)
        wanted = [i * self.n + j for i, j in entries]
        found = order[np.searchsorted(held, wanted, sorter=order)]
        assert np.array_equal(held[found], wanted)
        return list(found.tolist())

    def pivots(self, a: Local) -> Vector:
        return Vector(self.n, lambda k: a[self.pivot[k]])

    def _factor(self, a: Local) -> None:
        """In place, a row at a time, which is spread out by column meanwhile."""
        unrolled = self._operations + self.size <= MOST_UNROLLED
        row: Any = {} if unrolled else Local("row", a.type, self.n)
        most = self.size if unrolled else 0
        for i in each(self.n, unroll=most):
            first, pivot, end = self.start[i], self.pivot[i], self.start[i + 1]
            for at in each(first, end, unroll=most):
                row[self.step[at]] = a[at]
            for at in each(first, pivot, unroll=most):
                k = self.step[at]
                a[at] = multiplier = row[k] * a[self.pivot[k]]
                for above in each(self.pivot[k] + 1, self.start[k + 1], unroll=most):
                    j = self.step[above]
                    row[j] = muladd(-multiplier, a[above], row[j])
            a[pivot] = 1 / row[i]
            for at in each(pivot + 1, end, unroll=most):
                a[at] = row[self.step[at]]

    def _solve(self, a: Local, side: Local, x: Local) -> None:
        most = self.size if self.size <= MOST_UNROLLED else 0

        def reduced(total: Value, first: Index, end: Index) -> Value:
            left = Var("sum", a.type, total)
            for at in each(first, end, unroll=most):
                left.set(muladd(-a[at], x[self.column[at]], left))
            return left.get()

        for i in each(self.n, unroll=most):
            x[self.unknown[i]] = reduced(side[self.row[i]], self.start[i], self.pivot[i])
        for back in each(self.n, unroll=most):
            i = self.n - 1 - back
            j, pivot = self.unknown[i], self.pivot[i]
            x[j] = reduced(x[j], pivot + 1, self.start[i + 1]) * a[pivot]
