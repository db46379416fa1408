"""Summaries to keep in place of whole paths."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bridge import checks
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.problems.callbacks import Callback


@dataclass(frozen=True)
class AcrossTrajectories:
    """The mean, variance, minimum and maximum over the ensemble, at each saved time."""


@dataclass(frozen=True, eq=False)
class OverTime:
    """For each trajectory: the extremes, mean and integral of `g(u, p, t)` over `window`.

    By default `g` is the state and the window is the whole span.
    """

    g: Callable[..., Any] | None = None
    window: Any = None

    def __post_init__(self) -> None:
        if self.g is not None and not callable(self.g):
            raise BridgeTypeError(f"g must be a function of (u, p, t); got {describe(self.g)}.")
        if self.window is not None:
            expected = "window must be two different times"
            ends = checks.reals(self.window, expected)
            if ends.shape != (2,) or not ends.min() < ends.max():
                raise BridgeValueError(f"{expected}; got {describe(self.window)}.")
            object.__setattr__(self, "window", (float(ends.min()), float(ends.max())))


@dataclass(frozen=True, eq=False)
class AtEvents:
    """The time and state at the `last` firings of a callback, each before its effect."""

    callback: Callback
    last: int

    def __post_init__(self) -> None:
        if not isinstance(self.callback, Callback):
            raise BridgeTypeError(f"AtEvents takes one callback; got {describe(self.callback)}.")
        object.__setattr__(self, "last", checks.whole("last", self.last))


Keep = AcrossTrajectories | OverTime | AtEvents
