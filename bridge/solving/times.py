"""saveat and tstops, as a list of times for each trajectory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge import checks
from bridge.engines.interface import Array
from bridge.errors import BridgeValueError


def listed(name: str, value: Any) -> Array:
    expected = f"{name} must be a list of finite times"
    times = np.atleast_1d(
        checks.reals(sorted(value) if isinstance(value, set) else value, expected)
    )
    if times.ndim != 1:
        raise BridgeValueError(f"{expected}; got shape {times.shape}.")
    for bad in times[~np.isfinite(times)][:1]:
        raise BridgeValueError(f"{expected}; got {bad} among them.")
    return times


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
        return np.where(k < steps, start + direction * self.step * k, last)


@dataclass(frozen=True)
class Listed:
    """saveat=[...]. `start` and `end` add an end of the span if True, and remove it if False."""

    times: Array
    start: bool | None
    end: bool | None

    def most(self, tspan: Array) -> float:
        return len(self.times) + bool(self.start) + bool(self.end)

    def rows(self, tspan: Array, dtype: np.dtype[Any]) -> Array:
        rows = within(self.times, tspan, dtype)
        for wanted, edge in ((self.start, tspan[:, :1]), (self.end, tspan[:, 1:])):
            if wanted is not None:
                rows[rows.astype(dtype) == edge.astype(dtype)] = np.nan
                rows = np.hstack([rows, edge]) if wanted else rows
        return ordered(rows, tspan)

    def check(self, tspan: Array, dtype: np.dtype[Any]) -> None:
        """A trajectory skips the times outside its own span, but some trajectory must have each."""
        whole = np.array([[tspan.min(), tspan.max()]])
        for time in self.times[np.isnan(within(self.times, whole, dtype)[0])][:1]:
            raise BridgeValueError(
                f"saveat must lie within tspan, from {whole[0, 0]:g} to {whole[0, 1]:g}; "
                f"got {time:g}."
            )
