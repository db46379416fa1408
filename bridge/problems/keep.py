"""Summaries to keep in place of whole paths."""

from __future__ import annotations

from dataclasses import dataclass

from bridge import checks
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.problems.callbacks import Callback, Function, check_function


@dataclass(frozen=True)
class AcrossTrajectories:
    """The mean, variance, minimum and maximum over the ensemble, at each saved time.

    Examples
    --------
    >>> from bridge import de
    >>> lines = de.EnsembleProblem(de.ODEProblem(lambda u, p, t: p, 0.0, 1, 1.0), p=[1, 2, 6])
    >>> de.solve(lines, saveat=0.5, keep=de.AcrossTrajectories()).mean.round(6)
    array([0. , 1.5, 3. ])
    """


@dataclass(frozen=True, eq=False)
class OverTime:
    """For each trajectory: the extremes, mean and integral of `g(u, p, t)` over `window`.

    By default `g` is the state and the window is the whole span.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.ODEProblem(lambda u, p, t: 1 - t, 0.0, (0, 3))
    >>> print(de.solve(prob, keep=de.OverTime()).max.round(3))
    0.5
    """

    g: Function | None = None
    window: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.g is not None:
            check_function("g", self.g, " of (u, p, t)")
        if self.window is not None:
            expected = "window must be two different times"
            ends = checks.reals(self.window, expected)
            if ends.shape != (2,) or not ends.min() < ends.max():
                raise BridgeValueError(f"{expected}; got {describe(self.window)}.")
            object.__setattr__(self, "window", (float(ends.min()), float(ends.max())))


@dataclass(frozen=True, eq=False)
class AtEvents:
    """The time, and the state or `g(u, p, t)`, at a callback's `last` firings, before its effect.

    Examples
    --------
    >>> from bridge import de
    >>> section = de.ContinuousCallback(lambda u, t, integrator: u[0], None)
    >>> spring = de.ODEProblem(lambda u, p, t: [u[1], -u[0]], [1, 0], (0, 10))
    >>> de.solve(spring, keep=de.AtEvents(section, last=2)).t.round(1)
    array([4.7, 7.9])
    """

    callback: Callback
    last: int
    g: Function | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.callback, Callback):
            raise BridgeTypeError(
                f"AtEvents takes one callback, with one condition; got {describe(self.callback)}."
            )
        if self.g is not None:
            check_function("g", self.g, " of (u, p, t)")
        object.__setattr__(self, "last", checks.whole("last", self.last))


Keep = AcrossTrajectories | OverTime | AtEvents
