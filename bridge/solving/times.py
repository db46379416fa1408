"""saveat and tstops, as a list of times for each trajectory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge import checks
from bridge.engines.interface import NO_EVENT, Array, spread
from bridge.ensemble.members import Members
from bridge.errors import BridgeError, BridgeValueError


class Times:
    """A list of times, or a function of p that gives each trajectory its own."""

    def __init__(self, name: str, given: Any) -> None:
        self.name = name
        self.function = given if callable(given) else None
        self.shared = checks.times(name, () if self.function else given)[None]

    def __bool__(self) -> bool:
        return bool(self.function or self.shared.size)

    def rows(self, members: Members) -> Array:
        """A row for each member, ending in NaN, or one row for all."""
        if not self.function:
            return self.shared
        found: dict[int, Array] = {}
        for row, p in members.each_p():
            times = self.function(p)
            quick = type(times) is np.ndarray and times.ndim == 1 and times.dtype == float
            try:
                found[row] = (
                    times.copy()
                    if quick and math.isfinite(times.sum())
                    else checks.times(f"{self.name}(p)", times)
                )
            except BridgeError as error:
                raise type(error)(f"{members.label(row)}{error}") from None
        lists = [found[row] for row in range(len(found))]
        lengths = np.array([len(times) for times in lists])
        rows = np.full((len(lists), lengths.max()), np.nan)
        rows[np.arange(rows.shape[1]) < lengths[:, None]] = np.concatenate(lists)
        return rows


def _rounding(tspan: Array, dtype: np.dtype[Any]) -> Array:
    """How far apart two times can be that were meant to be the same."""
    return (
        4 * np.finfo(dtype).eps * abs(np.where(np.isfinite(tspan), tspan, 0)).max(1, keepdims=True)
    )


def _direction(tspan: Array) -> Array:
    return np.where(tspan[:, 1:] < tspan[:, :1], -1.0, 1.0)


def within(times: Array, tspan: Array, dtype: np.dtype[Any]) -> Array:
    """A row for each span, with NaN for the times outside it. Near misses move onto its ends."""
    low, high = tspan.min(1, keepdims=True), tspan.max(1, keepdims=True)
    slack = _rounding(tspan, dtype)
    inside = (times >= low - slack) & (times <= high + slack)
    return np.where(inside, np.clip(times, low, high), np.nan)


def order(times: Array, tspan: Array) -> Array:
    """Indices that put each row in the order in which it is reached, without spare NaN."""
    longest = (times == times).sum(1).max()
    return np.argsort(times * _direction(tspan), axis=1, kind="stable")[:, :longest]


def ordered(times: Array, tspan: Array) -> Array:
    return np.take_along_axis(times, order(times, tspan), 1)


@dataclass(frozen=True)
class Spaced:
    """saveat=h: from the start in steps of h, and the end."""

    step: float
    start: bool
    end: bool

    def most(self, tspan: Array) -> float:
        return float(np.ceil(abs(tspan[:, 1] - tspan[:, 0]).max() / self.step) + 1)

    def rows(self, tspan: Array, dtype: np.dtype[Any]) -> Array:
        start, end, direction = tspan[:, :1], tspan[:, 1:], _direction(tspan)
        rounding = _rounding(tspan, dtype)
        if (self.step < rounding / 4).any():
            raise BridgeValueError(
                f"saveat={self.step:g} is finer than {dtype} can tell times apart in this tspan. "
                "Save less often, count time from the start of the span, or solve in Float64."
            )
        steps = np.ceil((abs(end - start) - np.minimum(rounding, self.step / 4)) / self.step)
        steps = np.maximum(steps, start != end)
        k = np.arange(0 if self.start else 1, steps.max() + self.end)
        last = np.where((k == steps) & self.end, end, np.nan)
        return np.where(
            k < steps, start + direction * min(self.step, abs(end - start).max()) * k, last
        )


def given_grid(
    times: Array, tspan: Array, dtype: np.dtype[Any], start: bool | None, end: bool | None
) -> Array:
    """saveat=[...]. `start` and `end` add an end of the span if True, and remove it if False."""
    rows = within(times, tspan, dtype)
    for wanted, edge in ((start, tspan[:, :1]), (end, tspan[:, 1:])):
        if wanted is not None:
            rows[rows.astype(dtype) == edge.astype(dtype)] = np.nan
            rows = np.hstack([rows, spread(edge, len(rows))]) if wanted else rows
    return ordered(rows, tspan)


def check_grid(
    times: Array, tspan: Array, dtype: np.dtype[Any], members: Members, base: tuple[float, float]
) -> None:
    """A trajectory skips shared times outside its own span. One outside every span is an error."""
    if len(times) == 1:
        tspan = np.array([[min(tspan.min(), *base), max(tspan.max(), *base)]])
    for row, column in np.argwhere(np.isnan(within(times, tspan, dtype)) & (times == times))[:1]:
        start, end = spread(tspan, len(times))[row]
        raise BridgeValueError(
            f"{members.label(row) if len(times) > 1 else ''}saveat must lie within tspan, from "
            f"{start:g} to {end:g}; got {times[row, column]:g}."
        )


def schedule(
    lists: Sequence[tuple[int, Array]], tspan: Array, dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    """`Batch.stops` and `Batch.labels`, from the times of each event, in ascending order."""
    count = max(len(tspan), *(len(times) for _, times in lists))
    joined = np.hstack(
        [spread(within(times, tspan, dtype).astype(dtype), count) for _, times in lists]
    )
    labels = [(event, entry) for event, times in lists for entry in range(times.shape[1])]
    places = order(joined, tspan)
    stops, chosen = (
        np.take_along_axis(joined, places, 1),
        np.array(labels, np.int32).reshape(-1, 2)[places],
    )
    chosen[np.isnan(stops)] = NO_EVENT
    return stops, chosen
