"""Searching tables, in the kernel language."""

from __future__ import annotations

from collections.abc import Callable

from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Local,
    Value,
    Var,
    Vector,
    each_lane,
    loop,
    maximum,
    minimum,
    muladd,
    operation,
    select,
    when,
)
from bridge.graph.lookups import CELLS

WINDOW = 4  # entries: they settle a guess that is out by 1
MOST_GUESSES = 4  # for all lanes at once; they cost about as much as bisection


def search(table: Vector, x: Value, side: str, cursor: Local | None, fixed: bool) -> Value:
    """The number of entries of an ascending table that lie before `x`.

    A `cursor` holds a window of entries and then its place, at first NaN. If `x` lies outside, the
    window moves by two entries for a short way, and by the table's mean spacing for a long one.
    Unless the table is `fixed`, an old window is only a hint.
    """
    if side in ("even", "cells"):
        return _guided(table, x, side == "even")
    if cursor is None:
        return _bisected(table, x, side)
    found, missed, last = Var("found", x.type), Var("missed", BOOL), table.size - WINDOW
    guesses = Var("guesses", I32, 0)

    def look() -> None:
        *entries, start = (cursor[k] for k in range(WINDOW + 1))
        before = [_is_before(entry, x, side) for entry in entries]
        found.set(start)
        for count, flag in enumerate(before, 1):
            with when(flag, skip=False):  # A lone trajectory predicts it, and need not wait for x.
                found.set(start + count)
        missed.set((~before[0] & start.ne(0)) | (before[-1] & start.ne(last)))

    look()
    missed.set(missed | (not fixed))
    with loop(lambda: missed & (guesses <= MOST_GUESSES)):
        width, away = cursor[3] - cursor[0], x - 0.5 * (cursor[0] + cursor[3])
        mean = (table[last + 2] - table[0]) / (last + 2)  # The very last may be infinite.
        beside = operation("copysign", WINDOW // 2, away)
        guess = cursor[WINDOW] + select(abs(away) < width, beside, 0.5 + away / mean)
        start = Var("start", I32, minimum(maximum(guess, 0), last).to(I32))
        with when(guesses.eq(MOST_GUESSES), rare=True):
            start.set(maximum(_bisected(table, x, side) - 2, 0))
        start.set(minimum(start, last))
        for k in range(WINDOW):
            cursor[k] = table[start + k]
        cursor[WINDOW] = start.to(x.type)
        guesses.increase()
        look()
    return found.get()


def _guided(table: Vector, x: Value, even: bool) -> Value:
    """By the nearest point, or from the count before the cell of `x`, which `lookups` has made."""
    n = table.size
    count = (n - 2) * (1 if even else CELLS)
    place = muladd(x - table[0], count / (table[n - 2] - table[0]), 0.5 * even)
    cell = minimum(maximum(place, 0), count + even).to(I32)
    if even:
        return cell + (table[cell] <= x).to(I32)
    found = Var("found", I32, table[cell + 2 * n].to(I32))
    with loop(lambda: (table[found] <= x) & (found < n)):
        found.increase()
    return found.get()


def _is_before(entry: Value, x: Value, side: str) -> Value:
    return entry < x if side == "left" else entry <= x


def _bisected(table: Vector, x: Value, side: str) -> Value:
    """All lanes take the same rounds. One after another, each would mispredict its branches."""
    found, size = Var("found", I32, 0), Var("size", I32, table.size + 1, uniform=True)
    with loop(lambda: size > 1):
        half = size >> 1
        found.increase(select(_is_before(table[found + (half - 1)], x, side), half, 0))
        size.set(size - half)
    return found.get()


def fold(table: Vector, first: Value, last: Value, op: Callable[[Value, Value], Value]) -> Value:
    """`op` over the entries from `first` to `last`, both included."""
    found = Var("found", table[0].type, table[first])
    with when(first < last), each_lane():
        at, total = Var("at", I32, first), Var("total", found.type, found)
        with loop(lambda: at < last):
            at.set(at + 1)
            total.set(op(total.get(), table[at]))
        found.set(total)
    return found.get()
