"""Searching tables, in the kernel language."""

from __future__ import annotations

from collections.abc import Callable

from bridge.engines.builtin.language import (
    I32,
    Local,
    Value,
    Var,
    Vector,
    each_lane,
    loop,
    maximum,
    minimum,
    select,
    when,
)

WINDOW = 4  # entries: they settle a guess that is out by 1


def search(table: Vector, x: Value, side: str, cursor: Local | None = None) -> Value:
    """The number of entries of an ascending table that lie before `x`.

    A `cursor` holds the last result and the last `x`. The table's mean spacing then gives a guess,
    and all lanes look around that at once. Where the spacing is uneven, they look near the last.
    """
    if cursor is None:
        return _bisected(table, x, side)
    found, last = Var("found", I32), table.size - 2  # The very last may be infinite.

    def misses(guess: Value) -> Value:
        start = minimum(minimum(maximum(guess - 1.5, 0), last).to(I32), table.size - WINDOW)
        entries = [table[start + k] for k in range(WINDOW)]
        before = [entry <= x if side == "right" else entry < x for entry in entries]
        found.set(sum((flag.to(I32) for flag in before), start))
        return (~before[0] & (start > 0)) | (before[-1] & (start < table.size - WINDOW))

    leap = (x - cursor[1]) * (last / (table[last] - table[0]))
    with when(misses(cursor[0] + leap), rare=True), when(misses(cursor[0])):
        found.set(_bisected(table, x, side))
    cursor[0], cursor[1] = found.to(x.type), x
    return found.get()


def _bisected(table: Vector, x: Value, side: str) -> Value:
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
