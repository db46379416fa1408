"""LU factors of a sparse matrix, in an order that all trajectories share. Nothing is exchanged."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from bridge.engines.builtin.language import (
    I32,
    Indices,
    Local,
    Value,
    Var,
    Vector,
    each,
    loop,
    minimum,
    muladd,
    repeat,
    subroutine,
    when,
)
from bridge.engines.builtin.language.memory import Index
from bridge.graph.sparsity import Elimination

# Multiply-adds. Straight code reads no tables of indices, but must fit the processor's
# cache of instructions. Still less is written in place, where the vectors are in registers.
MOST_UNROLLED, MOST_INLINED = 2500, 40
# The rows of a supernode have the same columns, so this many are subtracted in one pass over those.
PANELS = (1, 2, 4)
# Rows, and multiply-adds. That is four species on a line, which is eliminated from both ends.
WIDEST_BAND, MOST_IN_PERIOD = 25, 300

Unknowns = list[Value]  # one for each system
Near = list[Unknowns] | None  # those that a row's entries multiply, if they are at hand


def less_products(
    totals: Sequence[Value],
    a: Local,
    first: Index,
    count: Index,
    partners: Callable[[Index], Sequence[Value]],
) -> list[Value]:
    """Each total, less so many entries of `a` times its partner of each, by their number."""
    sums = [Var("sum", a.type, total) for total in totals]

    def subtract(start: Index, count: int) -> None:
        for at in (start + k for k in range(count)):
            entry = -a[first + at]
            for total, partner in zip(sums, partners(at), strict=True):
                total.set(muladd(entry, partner, total))

    if isinstance(count, int):
        subtract(0, count & 3)
    else:
        for few in (1, 2):
            with when((count & few).ne(0)):
                subtract(count & (few - 1), few)
    # Four terms are summed apart, so that a long row does not wait for each in turn.
    for k in each(count >> 2, unroll=sys.maxsize):
        places = [(count & 3) + k * 4 + j for j in range(4)]
        w = [a[first + at] for at in places]
        for total, *x in zip(sums, *map(partners, places), strict=True):
            pairs = [muladd(w[j], x[j], w[j + 1] * x[j + 1]) for j in (0, 2)]
            total.set(total - (pairs[0] + pairs[1]))
    return [total.get() for total in sums]


def _band(rows: Sequence[Sequence[int]], most: int) -> tuple[range, list[tuple[int, ...]]]:
    """Where most rows repeat a pattern of up to `most` entries: each period's first row, and
    how far back the entries of one period lie."""
    gaps = [tuple(k - j for j in row[:WIDEST_BAND]) for k, row in enumerate(rows)]
    kinds = {x: k for k, x in enumerate(set(gaps))}
    kind = np.array([kinds[x] for x in gaps])
    for period in range(1, WIDEST_BAND):
        breaks = np.flatnonzero(np.r_[True, kind[period:] != kind[:-period], True])
        start, end = breaks[np.diff(breaks).argmax() :][:2].tolist()
        entries = [*chain(*gaps[start : start + period])]
        if (
            2 * (end - start) > len(rows)
            and 0 < len(entries) <= most
            and max(entries) < WIDEST_BAND
        ):
            return range(start, end - period, period), gaps[start : start + period]
    return range(0), []


def _sweep(
    rows: Sequence[Sequence[int]],
    substitute: Callable[[Index, Near], Unknowns],
    found: Callable[[int], Unknowns],
    most: int,
) -> None:
    """Along a band, each row waits for the last few. So their unknowns stay in registers."""
    band, period = _band(rows, most)
    for k in each(band.start, unroll=0):
        substitute(k, None)
    if band:
        reach = max(gap - k for k, row in enumerate(period) for gap in row)
        recent = [
            [Var("recent", y.type, y) for y in found(k)]
            for k in range(band.start - reach, band.start)
        ]
        with repeat(0, len(band)) as turn:
            last = [[y.get() for y in row] for row in recent]
            for k, row in enumerate(period, band.start):
                last.append(substitute(turn * band.step + k, [last[-gap] for gap in row]))
            for old, new in zip(chain(*recent), chain(*last[band.step :]), strict=True):
                old.set(new)
    for k in each(band.start + len(band) * band.step, len(rows), unroll=0):
        substitute(k, None)


class SparseLU:
    """L D U, with ones on the diagonals of L and U, and D inverted.

    They lie row after row, in the order of elimination. U's rows run backwards, so that a
    substitution comes last to the unknown that it has just found.
    """

    def __init__(self, order: Elimination) -> None:
        self.n, self.size = len(order.pivots), order.entries
        rows, columns = zip(*order.pivots, strict=True)
        lines = list(enumerate(zip(order.lower, order.upper, strict=True)))
        steps = [x for k, (lower, upper) in lines for x in (*lower, k, *reversed(upper))]
        starts = [0, *accumulate(len(lower) + 1 + len(upper) for _, (lower, upper) in lines)]
        self.row, self.start, self.step = Indices(rows), Indices(starts), Indices(steps)
        self.unknown = Indices(columns)
        self.column = Indices(self.unknown.values[self.step.values])
        self.pivot = Indices([starts[k] + len(lower) for k, (lower, _) in lines])
        alike = [1] * self.n  # rows from each one to the end of its supernode
        for k in reversed(range(self.n - 1)):
            alike[k] += alike[k + 1] * (order.upper[k] == [k + 1, *order.upper[k + 1]])
        self.alike, self._order = Indices(alike), order
        self.factor = subroutine("factor", self._factor)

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
        unrolled = self._order.operations + self.size <= MOST_UNROLLED
        row: Any = {} if unrolled else Local("row", a.type, self.n)
        most = self.size if unrolled else 0

        def eliminate(at: Index, count: int) -> None:
            """So many entries of the row, whose pivots are of one supernode."""
            k, found = self.step[at], list[Value]()
            for j in range(count):
                left = row[k + j]
                for i, earlier in enumerate(found):
                    left = muladd(-earlier, a[self.start[k + i + 1] - (j - i)], left)
                found.append(left)
                a[at + j] = left * a[self.pivot[k + j]]
            above = [self.pivot[k + j] + 1 for j in range(count)]
            for offset in each(self.start[k + count] - above[-1], unroll=most):
                left = row[column := self.step[above[0] + offset]]
                for multiple, first in zip(found, above, strict=True):
                    left = muladd(-multiple, a[first + offset], left)
                row[column] = left

        for i in each(self.n, unroll=most):
            first, pivot, end = self.start[i], self.pivot[i], self.start[i + 1]
            for at in each(first, end, unroll=most):
                row[self.step[at]] = a[at]
            if (
                unrolled or self._order.operations < PANELS[-1] * self.size
            ):  # rows too short to gain
                for at in each(first, pivot, unroll=most):
                    eliminate(at, 1)
            else:
                place = Var("place", I32, first, uniform=True)
                with loop(partial(place.__lt__, pivot)):
                    at = place.get()
                    ready = minimum(minimum(self.alike[self.step[at]], pivot - at), PANELS[-1])
                    for count in PANELS:
                        with when((ready >= count) & (ready < 2 * count)):
                            eliminate(at, count)
                            place.set(at + count)
            a[pivot] = inverse = 1 / row[i]
            for at in each(pivot + 1, end, unroll=most):
                a[at] = row[self.step[at]] * inverse

    def solver(self, starts: Sequence[int]) -> Callable[[Local, Local, Local], None]:
        """Of the factors, the right sides and the unknowns, which begin at each of `starts`.

        Systems that are solved side by side hide each other's latency.
        """
        solve, work = partial(self._solve, starts), self.size * len(starts)
        return solve if work <= MOST_INLINED else subroutine("substitute", solve)

    def _solve(self, starts: Sequence[int], a: Local, side: Local, x: Local) -> None:
        unrolled, last = self.size * len(starts) <= MOST_UNROLLED, self.n - 1
        held: Any = {} if unrolled else x

        def unknowns(j: Index) -> Unknowns:
            return [held[j + start] for start in starts]

        def substitute(i: Index, given: Unknowns, first: Index, end: Index, near: Near) -> Unknowns:
            if near is None:
                found = less_products(
                    given, a, first, end - first, lambda m: unknowns(self.column[first + m])
                )
            else:
                found = less_products(given, a, first, len(near), near.__getitem__)  # type: ignore[arg-type]
            for start, value in zip(starts, found, strict=True):
                held[self.unknown[i] + start] = value
            return found

        def down(i: Index, near: Near = None) -> Unknowns:
            given = [side[self.row[i] + start] for start in starts]
            return substitute(i, given, self.start[i], self.pivot[i], near)

        def up(back: Index, near: Near = None) -> Unknowns:
            pivot = self.pivot[i := last - back]
            given = [y * a[pivot] for y in unknowns(self.unknown[i])]
            return substitute(i, given, pivot + 1, self.start[i + 1], near)

        if unrolled:
            for i in range(self.n):
                down(i)
            for i in range(self.n):
                for start, value in zip(starts, up(i), strict=True):
                    x[self.unknown[last - i] + start] = value
        else:
            most = MOST_IN_PERIOD // len(starts)
            upper = [[last - j for j in row[::-1][:WIDEST_BAND]] for row in self._order.upper[::-1]]
            _sweep(self._order.lower, down, lambda i: unknowns(self.unknown[i]), most)
            _sweep(upper, up, lambda i: unknowns(self.unknown[last - i]), most)
