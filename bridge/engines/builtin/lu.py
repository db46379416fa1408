"""Linear systems, in the kernel language. Matrices are flat and row-major."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from bridge.engines.builtin.language import (
    I32,
    Local,
    Type,
    Value,
    Var,
    Vector,
    combine,
    constant,
    each,
    elementwise,
    muladd,
    repeat,
    select,
    when,
)
from bridge.engines.builtin.language.memory import Index

LARGEST_UNROLLED_LU = 4  # states: unrolled code grows as their cube
LARGEST_MULTIPLIER = 4  # of a row, in an elimination without pivoting
RUN_BITS, RUN = 5, 32  # entries of a row that are multiplied at once


def solver(matrix: Local, n: int) -> Callable[[Local], Local]:
    """For several systems with one matrix, which it may overwrite, as it does each right side."""
    if n > LARGEST_UNROLLED_LU:
        return LU(matrix, n).solve
    inverse = Local("inverse", matrix.type, n * n)

    def invert(pivoting: bool) -> SmallLU:
        # Each row comes from a solve of its own. Products with the inverse are then as accurate as
        # solves (A. Druinsky and S. Toledo, "How accurate is inv(A)*b?", 2012), and far quicker.
        transposed = SmallLU([[matrix[j * n + i] for j in range(n)] for i in range(n)], pivoting)
        for i, row in enumerate(transposed.inverse_columns()):
            for j, value in enumerate(row):
                inverse[j * n + i] = value
        return transposed

    # Where mass is conserved, as in kinetics, the diagonal rules its column and needs no pivoting.
    a = invert(pivoting=n < 3).a
    if n >= 3:
        sound = [abs(a[k][j] * a[k][k]) <= LARGEST_MULTIPLIER for j in range(n) for k in range(j)]
        with when(~reduce(operator.and_, sound), rare=True):
            invert(pivoting=True)
    columns = [inverse.part(j * n, n) for j in range(n)]

    def solve(x: Local) -> Local:
        x.set(combine([x[j] for j in range(n)], columns))
        return x

    return solve


def solve(real: Type, a: Vector, b: Vector, n: int, columns: int) -> Local:
    """The n by n matrix `a` into the n by `columns` matrix `b`. A singular one gives inf or NaN."""
    x = Local.of("solution", real, b)
    if n > LARGEST_UNROLLED_LU:
        return LU(Local.of("matrix", real, a), n).solve(x, columns)
    factors = SmallLU([[a[i * n + j] for j in range(n)] for i in range(n)])
    for column in each(columns, unroll=1):
        for i, value in enumerate(factors.solve([x[i * columns + column] for i in range(n)])):
            x[i * columns + column] = value
    return x


class SmallLU:
    """With no branch and no memory. The rows `a` become the factors, with the diagonal inverted."""

    def __init__(self, a: list[list[Value]], pivoting: bool = True) -> None:
        self.a, self.n = a, len(a)
        self.exchanges: list[tuple[int, int, Value]] = []
        for k in range(self.n):
            for i in range(k + 1, self.n) if pivoting else ():
                larger = abs(a[i][k]) > abs(a[k][k])
                if self.n == 2:  # By products that the units of the unknowns do not affect.
                    new, old = abs(a[1][0] * a[0][1]), abs(a[0][0] * a[1][1])
                    larger = (new > old) | (new.eq(old) & larger)
                self.exchanges.append((k, i, larger))
                _exchange(a, *self.exchanges[-1])
            a[k][k] = 1 / a[k][k]
            for row in a[k + 1 :]:
                row[k] *= a[k][k]
                for j in range(k + 1, self.n):
                    row[j] = muladd(-row[k], a[k][j], row[j])

    def solve(self, side: list[Value]) -> list[Value]:
        rows = [[x] for x in side]
        for exchange in self.exchanges:
            _exchange(rows, *exchange)
        return self._substituted([x for (x,) in rows], 0)

    def inverse_columns(self) -> list[list[Value]]:
        units = np.eye(self.n).tolist()
        columns = [
            self._substituted([constant(x, self.a[0][0].type) for x in unit], first)
            for first, unit in enumerate(units)
        ]
        for exchange in reversed(self.exchanges):
            _exchange(columns, *exchange)
        return columns

    def _substituted(self, x: list[Value], first: int) -> list[Value]:
        """The entries of `x` before `first` are 0."""
        for k in range(first, self.n):
            for i in range(k + 1, self.n):
                x[i] = muladd(-self.a[i][k], x[k], x[i])
        for k in reversed(range(self.n)):
            x[k] *= self.a[k][k]
            for i in range(k):
                x[i] = muladd(-self.a[i][k], x[k], x[i])
        return x


def _exchange(rows: list[list[Value]], k: int, i: int, wanted: Value) -> None:
    pairs = list(zip(rows[k], rows[i], strict=True))
    rows[k], rows[i] = ([select(wanted, x[1 - own], x[own]) for x in pairs] for own in (0, 1))


class LU:
    """Factors `matrix` in place, with partial pivoting, in loops."""

    def __init__(self, matrix: Local, n: int) -> None:
        self.a, self.n = matrix, n
        self.pivots = Local("pivots", I32, n)
        with repeat(0, n) as k:
            self.pivot(k)
            inverse = 1 / matrix[k * n + k]
            matrix[k * n + k] = inverse
            with repeat(k + 1, n) as i, when(matrix[i * n + k].ne(0)):
                factor = matrix[i * n + k] * inverse
                matrix[i * n + k] = factor
                with repeat(k + 1, n, independent=True) as j:
                    matrix[i * n + j] = muladd(-factor, matrix[k * n + j], matrix[i * n + j])

    def pivot(self, k: Value) -> None:
        a, n = self.a, self.n
        row, largest = Var("pivot", I32, k), Var("largest", a.type, abs(a[k * n + k]))
        with repeat(k + 1, n) as i:
            size = abs(a[i * n + k])
            row.set(select(size > largest, i, row))
            largest.set(select(size > largest, size, largest))
        self.pivots[k] = row
        self.exchange(a, k, n)

    def exchange(self, x: Local, k: Value, columns: int) -> None:
        row = self.pivots[k]
        with when(row.ne(k)), repeat(k + 1, self.n) as i, when(row.eq(i)):
            for j in each(columns, unroll=1):
                upper, lower = x[k * columns + j], x[i * columns + j]
                x[k * columns + j], x[i * columns + j] = lower, upper

    def solve(self, x: Local, columns: int = 1) -> Local:
        """Overwrite the right-hand sides `x` with the solutions."""
        a, n = self.a, self.n
        with repeat(0, n) as k:
            self.exchange(x, k, columns)

        def reduced(i: Value, column: Index, start: Index, stop: Index) -> Value:
            total = Var("sum", x.type, x[i * columns + column])
            if columns == 1 and n > 4 * RUN:
                # Several sums side by side, over as much of the row as they fill.
                sums, runs = Local("sums", x.type, RUN), (stop - constant(start, I32)) >> RUN_BITS
                sums.set(0)
                with repeat(0, runs) as run:
                    at = run * RUN + start
                    sums.set(elementwise(muladd, a.part(i * n + at, RUN), x.part(at, RUN), sums))
                total.set(total - sums.reduce(operator.add, constant(0, x.type)))
                start = runs * RUN + start
            with repeat(start, stop) as j:
                total.set(muladd(-a[i * n + j], x[j * columns + column], total))
            return total.get()

        for column in each(columns, unroll=1):
            with repeat(1, n) as i:
                x[i * columns + column] = reduced(i, column, 0, i)
            with repeat(0, n) as back:
                i = n - 1 - back
                x[i * columns + column] = reduced(i, column, i + 1, n) * a[i * n + i]
        return x
