"""Dense linear algebra and searching, in the kernel language. Matrices are flat and row-major."""

from __future__ import annotations

from typing import Any

from bridge.engines.builtin.language import (
    I32,
    Local,
    Type,
    Value,
    Var,
    Vector,
    constant,
    each,
    each_lane,
    loop,
    muladd,
    select,
    when,
)

LARGEST_UNROLLED_LU = 4
SUMS_AT_ONCE = 4  # independent sums hide the latency of each multiply-add


def product(real: Type, a: Vector, b: Vector, m: int, k: int, n: int) -> Local:
    """The m by k matrix `a` times the k by n matrix `b`."""
    out = Local("product", real, m * n)

    def entries(places: list[tuple[Any, Any]]) -> None:
        sums = [Var("sum", real, 0) for _ in places]
        for step in each(k, unroll=4):
            for total, (i, j) in zip(sums, places, strict=True):
                total.set(muladd(a[i * k + step], b[step * n + j], total))
        for total, (i, j) in zip(sums, places, strict=True):
            out[i * n + j] = total

    long, short = max(m, n), min(m, n)
    blocks = long // SUMS_AT_ONCE
    for other in each(short, unroll=1):
        for block in each(blocks, unroll=1):
            along = [block * SUMS_AT_ONCE + offset for offset in range(SUMS_AT_ONCE)]
            entries([(x, other) if m >= n else (other, x) for x in along])
        if rest := range(blocks * SUMS_AT_ONCE, long):
            entries([(x, other) if m >= n else (other, x) for x in rest])
    return out


def search(table: Vector, x: Value, side: str) -> Value:
    """The number of entries of an ascending table that lie before `x`."""
    found = Var("found", I32)
    with each_lane():
        low, size = Var("low", I32, 0), Var("size", I32, table.size)
        with loop(lambda: size > 0):
            half = size >> 1
            entry = table[low + half]
            before = entry <= x if side == "right" else entry < x
            low.set(select(before, low + half + 1, low))
            size.set(select(before, size - half - 1, half))
        found.set(low)
    return found.get()


class LU:
    """Factors `matrix` in place, with partial pivoting. A singular matrix solves to inf or NaN.

    Rows with nothing to eliminate are skipped, so a banded matrix costs far less than a full one.
    """

    def __init__(self, matrix: Local, n: int) -> None:
        self.a, self.n = matrix, n
        self.unroll = n if n <= LARGEST_UNROLLED_LU else 0
        self.pivots = Local("pivots", I32, n)
        for k in self.each(0):
            self.pivot(k)
            inverse = 1 / matrix[k * n + k]
            matrix[k * n + k] = inverse
            for i in self.each(k + 1):
                with when(matrix[i * n + k].ne(0), skip=not self.unroll):
                    factor = matrix[i * n + k] * inverse
                    matrix[i * n + k] = factor
                    for j in self.each(k + 1):
                        matrix[i * n + j] = muladd(-factor, matrix[k * n + j], matrix[i * n + j])

    def each(self, start: Any, stop: Any = None) -> Any:
        return each(start, self.n if stop is None else stop, unroll=self.unroll)

    def pivot(self, k: Any) -> None:
        a, n = self.a, self.n
        row, largest = Var("pivot", I32, k), Var("largest", a.type, abs(a[k * n + k]))
        for i in self.each(k + 1):
            size = abs(a[i * n + k])
            row.set(select(size > largest, constant(i, I32), row))
            largest.set(select(size > largest, size, largest))
        self.pivots[k] = row
        self.exchange(a, k, n)

    def exchange(self, x: Local, k: Any, columns: int) -> None:
        row = self.pivots[k]
        with when(row.ne(k)):
            for i in self.each(k + 1):
                with when(row.eq(i), skip=not self.unroll):
                    for j in each(columns, unroll=max(self.unroll, 1)):
                        upper, lower = x[k * columns + j], x[i * columns + j]
                        x[k * columns + j], x[i * columns + j] = lower, upper

    def solve(self, x: Local, columns: int = 1) -> Local:
        """Overwrite the right-hand sides `x` with the solutions."""
        a, n = self.a, self.n
        for k in self.each(0):
            self.exchange(x, k, columns)

        def reduced(i: Any, column: Any, start: Any, stop: Any) -> Value:
            total = Var("sum", x.type, x[i * columns + column])
            for j in self.each(start, stop):
                total.set(muladd(-a[i * n + j], x[j * columns + column], total))
            return total.get()

        for column in each(columns, unroll=1):
            for i in self.each(1):
                x[i * columns + column] = reduced(i, column, 0, i)
            for back in self.each(0):
                i = n - 1 - back
                x[i * columns + column] = reduced(i, column, i + 1, n) * a[i * n + i]
        return x
