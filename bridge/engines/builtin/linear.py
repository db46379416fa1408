"""Matrix products and searching, in the kernel language. Matrices are flat and row-major."""

from __future__ import annotations

from collections.abc import Callable

from bridge.engines.builtin.language import (
    I32,
    Local,
    Type,
    Value,
    Var,
    Vector,
    each,
    each_lane,
    loop,
    muladd,
    select,
)
from bridge.engines.builtin.language.memory import Index

SUMS_AT_ONCE = 4  # independent sums hide the latency of each multiply-add


def product(real: Type, a: Vector, b: Vector, m: int, k: int, n: int) -> Local:
    """The m by k matrix `a` times the k by n matrix `b`."""
    out = Local("product", real, m * n)

    def entries(places: list[tuple[Index, Index]]) -> None:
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


def fold(table: Vector, first: Value, last: Value, op: Callable[[Value, Value], Value]) -> Value:
    """`op` over the entries from `first` to `last`, both included."""
    found = Var("found", table[0].type)
    with each_lane():
        at, total = Var("at", I32, first), Var("total", found.type, table[first])
        with loop(lambda: at < last):
            at.set(at + 1)
            total.set(op(total.get(), table[at]))
        found.set(total)
    return found.get()
