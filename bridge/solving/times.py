"""saveat and tstops, as a row of times for each trajectory, or as one row for all.

Rows run in each trajectory's own direction, and shorter ones end in NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import le
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from bridge import checks, memory
from bridge.engines.interface import NO_EVENT, SAME_TIME, Array, DType, spread
from bridge.ensemble.members import Members, is_shared
from bridge.errors import BridgeError, BridgeValueError
from bridge.problems.callback_library import PeriodicCallback
from bridge.problems.keywords import Times

# A float for all trajectories, or a column with one for each. Formulas are written once for both,
# since NumPy takes longer over a column of one than a small solve takes.
Each: TypeAlias = Any
_FLOATS = SimpleNamespace(minimum=min, maximum=max, ceil=math.ceil, max=float)
_EPSILON = {4: 2.0**-23, 8: 2.0**-52}  # by the size of a real
NO_TIMES, NO_LABELS, _ALL = np.empty((1, 0)), np.empty((1, 0, 2), np.int32), slice(None)


class Timetable(NamedTuple):
    """These parts of a Batch, each with one row or with a row for each trajectory."""

    tspan: Array
    grid: Array
    stops: Array
    labels: Array


class Span:
    """The spans of some trajectories, in Float64, for a solve in `dtype`."""

    def __init__(self, ends: tuple[float, float] | Array, dtype: DType) -> None:
        if not isinstance(ends, tuple) and is_shared(ends):
            ends = tuple(ends[0].tolist())
        self.shared, self.dtype, self.ends = isinstance(ends, tuple), dtype, ends
        self.rows = np.asarray([ends] if self.shared else ends)
        self.start: Each
        self.end: Each
        self.start, self.end = ends if isinstance(ends, tuple) else (ends[:, :1], ends[:, 1:])
        self.maths: Any = _FLOATS if self.shared else np
        self.length = abs(self.end - self.start)

    def direction(self) -> Each:
        return 1.0 - 2.0 * (self.end < self.start)

    def bounds(self) -> tuple[Each, Each]:
        return self.maths.minimum(self.start, self.end), self.maths.maximum(self.start, self.end)

    def hull(self, other: tuple[float, float]) -> Span:
        """From the earliest time of these spans and the other, to the latest."""
        low, high = self.bounds()
        ends = min(-self.maths.max(-low), *other), max(self.maths.max(high), *other)
        return Span(ends, self.dtype)

    def rounding(self) -> Each:
        """How far apart two times can be that were meant to be the same."""
        end = self.maths.minimum(abs(self.end), 1e308) * (self.length < math.inf)
        return SAME_TIME * _EPSILON[self.dtype.itemsize] * self.maths.maximum(abs(self.start), end)

    def where(self, wrong: Each) -> list[tuple[int, tuple[float, float]]]:
        """The first row of which something is true, with its ends; or nothing."""
        if self.shared:
            return [(0, (self.start, self.end))] if wrong else []
        rows = np.flatnonzero(wrong)[:1].tolist()
        return [(row, (self.start.item(row), self.end.item(row))) for row in rows]


def rows_of(name: str, given: Times, members: Members) -> Array:
    """Times as they were listed, or as a function of p lists them for each member."""
    if not callable(given):
        return np.asarray(given)[None]
    name += "(p)"
    if not len(members.numbers) and not members.variants:  # A loop of small solves notices this.
        p = members.parameters.unflatten(members.p[0].astype(np.float64))
        return checks.times(name, given(p))[None]
    found: dict[int, Array] = {}
    for row, p in members.each_p():
        try:
            found[row] = checks.times(name, given(p))
        except BridgeError as error:
            raise type(error)(f"{members.label(row)}{error}") from None
    if len(found) == 1:
        return found[0][None]
    lists = [found[row] for row in range(len(found))]
    lengths = np.array([len(times) for times in lists])
    rows = np.full((len(lists), lengths.max()), np.nan)
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = np.concatenate(lists)
    return rows


def _onto_ends(times: Array, span: Span) -> Array:
    """Times that were rounded to Float32, and are beyond an end only by that, become the end."""
    low, high = span.bounds()
    ends = np.minimum(np.maximum(times, low), high)
    near = (ends != times) & (abs(ends - times) <= 2 * _EPSILON[4] * abs(ends))
    if not near.any():
        return times
    # Such a time has digits that Float32 does not print, unlike 1.0 or 0.25, which are as meant.
    found = np.broadcast_to(times, near.shape)[near]
    printed = found.astype(np.float32).astype(str).astype(float)
    near[near] = (found.astype(np.float32) == found) & (printed != found) & (found % 1 != 0)
    return np.where(near, ends, times)


def within(times: Array, span: Span) -> Array:
    """With NaN for the times outside the span. Near misses move onto its ends."""
    (low, high), slack, times = span.bounds(), span.rounding(), _onto_ends(times, span)
    inside = (times >= low - slack) & (times <= high + slack)
    return np.where(inside, np.minimum(np.maximum(times, low), high), np.nan)


def reached(times: Array, span: Span) -> tuple[Array, slice | Array]:
    """The times within the span in the order in which they come, and their places in `times`.

    Times that are equal in the solve's precision keep their order.
    """
    if span.shared and len(times) == 1 and span.start <= span.end and _is_sorted(row := times[0]):
        # In order already, as most lists are: those within the span are a slice.
        if not row.size or (span.start <= row.item(0) and row.item(-1) <= span.end):
            return times, _ALL
        slack, row = span.rounding(), (times := _onto_ends(times, span))[0]
        first = row.searchsorted(span.start - slack)
        places = slice(first, row.searchsorted(span.end + slack, "right"))
        return np.minimum(np.maximum(times[:, places], span.start), span.end), places
    rows = within(times, span)
    keys = rows.astype(span.dtype, copy=False) * span.direction()
    order = keys.argsort(axis=1, kind="stable")[:, : (rows == rows).sum(axis=1).max()]
    return np.take_along_axis(rows, order, 1), order


def _is_sorted(row: Array) -> bool:
    if len(row) <= 32:  # which Python goes through sooner than NumPy sets out
        return all(map(le, listed := row.tolist(), listed[1:]))
    return bool(np.count_nonzero(row[:-1] <= row[1:]) == len(row) - 1)


def spaced(step: float, span: Span, start: bool, end: bool) -> Array:
    """saveat=h: from the start in steps of h, and the end."""
    rounding, maths = span.rounding(), span.maths
    if span.where(step < rounding / 4):
        raise BridgeValueError(
            f"saveat={step:g} is finer than {span.dtype} can tell times apart in this tspan. "
            "Save less often, count time from the start of the span, or solve in Float64."
        )
    steps = maths.ceil((span.length - maths.minimum(rounding, step / 4)) / step)
    steps = maths.maximum(steps, span.length > 0)
    k = np.arange(0.0 if start else 1.0, maths.max(steps) + end)
    times = span.start + span.direction() * min(step, maths.max(span.length)) * k
    if not span.shared:
        return np.where(k < steps, times, np.where((k == steps) & end, span.end, np.nan))
    if end and k.size:
        times[-1] = span.end
    return times[None]


def periodic(callback: PeriodicCallback, span: Span, most: int) -> Array:
    """Each of its times ends a step, so no trajectory gets beyond the first `most`."""
    step, rounding = abs(callback.dt), span.rounding()
    if span.where(step < rounding / 4):
        raise BridgeValueError(f"A period of {step:g} is finer than {span.dtype} can tell apart.")
    count = min(span.maths.max(span.length) / step + 1, most + 1)
    if not memory.fits(count * len(span.rows) * 64):
        raise BridgeValueError(
            f"PeriodicCallback would fire {count:,.0f} times, and there is no room to list those. "
            "Give a shorter tspan, or a lower maxiters."
        )
    offsets = callback.phase + step * np.arange(0 if callback.phase else 1, count + 1)[None]
    inner = span.start + span.direction() * offsets
    inner = np.where(offsets < span.length - rounding, inner, np.nan)
    return with_ends(inner, span, callback.initial_affect, callback.final_affect)


def with_ends(rows: Array, span: Span, start: bool | None, end: bool | None) -> Array:
    """`start` and `end` add that end of the span if True, and remove it if False."""
    if start is None and end is None:
        return rows
    for wanted, edge in ((start, span.start), (end, span.end)):
        if wanted is not None:
            rows = np.where(rows.astype(span.dtype) == span.dtype.type(edge), np.nan, rows)
            rows = np.hstack([rows, np.broadcast_to(edge, (len(rows), 1))]) if wanted else rows
    return reached(rows, span)[0]


def check_saveat(times: Array, span: Span, base: tuple[float, float], members: Members) -> None:
    """A trajectory skips shared times outside its own span. One outside every span is an error."""
    own = len(times) > 1
    span = span if own else span.hull(base)
    for row, column in np.argwhere(np.isnan(within(times, span)) & (times == times))[:1]:
        start, end = np.broadcast_to(span.ends, (len(times), 2))[row]
        raise BridgeValueError(
            f"{members.label(row) if own else ''}saveat must lie within tspan, from {start:g} to "
            f"{end:g}; got {times[row, column]:g}."
        )


def schedule(
    lists: Sequence[tuple[int, Array]], span: Span, periodic: Sequence[int]
) -> tuple[Array, Array]:
    """`Batch.stops` and `Batch.labels`, from the times of each event, in ascending order."""
    if not lists:
        return NO_TIMES, NO_LABELS
    joined = lists[0][1]
    if len(lists) > 1:
        count = max(len(times) for _, times in lists)
        joined = np.concatenate([spread(times, count) for _, times in lists], axis=1)
        if periodic:  # A time that was listed stays, since an effect may look it up.
            free = [np.full(times.shape[1], event in periodic) for event, times in lists]
            joined = _merged(joined, np.concatenate(free), span)
    labels = _labels(*[(event, times.shape[1]) for event, times in lists])
    stops, places = reached(joined, span)
    if isinstance(places, slice):
        return stops, labels if places is _ALL else labels[:, places]
    return stops, np.where(np.isnan(stops)[..., None], np.int32(NO_EVENT), labels[0, places])


def _merged(times: Array, free: Array, span: Span) -> Array:
    """The `free` columns move onto times that differ only by rounding, as 3 * 0.1 and 0.3 do."""
    rising = np.sort(times)
    rounding = SAME_TIME * _EPSILON[8] * np.maximum(abs(rising[:, 1:]), abs(span.start))
    gaps = rising[:, 1:] - rising[:, :-1]
    if not ((same := gaps <= rounding) & (gaps > 0)).any():
        return times
    # Each run of such times takes its last one that is not free, or else its last.
    order, size = times.argsort(), times.size
    begins = ~np.pad(same, [(0, 0), (1, 0)]).ravel()
    ranks = np.arange(size) + size * ~free[order].ravel()
    chosen = np.maximum.reduceat(ranks, np.flatnonzero(begins))[begins.cumsum() - 1] % size
    merged = np.empty(times.shape)
    np.put_along_axis(merged, order, rising.ravel()[chosen].reshape(times.shape), 1)
    return np.where(free, merged, times)


@lru_cache(maxsize=16)
def _labels(*lengths: tuple[int, int]) -> Array:
    parts = [np.stack([np.full(size, event), np.arange(size)], axis=1) for event, size in lengths]
    return np.concatenate(parts, dtype=np.int32)[None]
