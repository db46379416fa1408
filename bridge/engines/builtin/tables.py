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
    select,
    when,
)

WINDOW = 4  # entries: they settle a guess that is out by 1
MOST_GUESSES = 4  # for all lanes at once; they cost about as much as bisection for three lanes


def search(table: Vector, x: Value, side: str, cursor: Local | None, fixed: bool) -> Value:
    """The number of entries of an ascending table that lie before `x`.

    A `cursor` holds a window of entries and then its place, at first NaN. If `x` lies outside, the
    window moves by its own spacing for a short way, and by the table's mean spacing for a long one.
    Unless the table is `fixed`, an old window is only a hint.
    """
    if cursor is None:
        return _bisected(table, x, side)
    found, missed, last = Var("found", x.type), Var("missed", BOOL), table.size - WINDOW
    guesses = Var("guesses", I32, 0)

    def look() -> None:
        *entries, start = (cursor[k] for k in range(WINDOW + 1))
        before = [entry <= x if side == "right" else entry < x for entry in entries]
        found.set(sum((flag.to(x.type) for flag in before), start))
        missed.set((~before[0] & start.ne(0)) | (before[-1] & start.ne(last)))

    look()
    missed.set(missed | (not fixed))
    with loop(lambda: missed & (guesses <= MOST_GUESSES)):
        width, away = cursor[3] - cursor[0], x - 0.5 * (cursor[0] + cursor[3])
        mean = (table[last + 2] - table[0]) / (last + 2)  # The very last may be infinite.
        guess = cursor[WINDOW] + 0.5 + away / select(abs(away) < width, width / 3, mean)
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
