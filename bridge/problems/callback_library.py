"""The ready-made callbacks of DiffEqCallbacks, and VectorContinuousCallback."""

from __future__ import annotations

import inspect
import re
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from bridge import checks
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.julia_values import Namesake
from bridge.problems.callbacks import (
    AS_UPWARD,
    Callback,
    CallbackSet,
    ContinuousCallback,
    Function,
    Integrator,
    check_function,
)
from bridge.problems.keywords import Numbers, Tolerance, read_saveat
from bridge.structure.arrays import Structured

MOST_CONDITIONS = 256  # each is traced and compiled on its own, in a quarter of a second or more


@dataclass(frozen=True, eq=False)
class PeriodicCallback(Namesake, Callback):
    """`affect_b(integrator)` every `dt` from the start, or from `phase` after it.

    It fires at the ends of the span only with `initial_affect` and `final_affect`.

    Examples
    --------
    >>> from bridge import de
    >>> def dose(integrator):
    ...     integrator.u += 1
    >>> still = de.ODEProblem(lambda u, p, t: 0, 0.0, (0, 72))
    >>> print(de.solve(still, callback=de.PeriodicCallback(dose, 24)).final)
    2.0
    """

    affect_b: Function
    dt: float
    _: KW_ONLY
    phase: float = 0.0
    initial_affect: bool = False
    final_affect: bool = False
    save_positions: tuple[bool, bool] | None = None

    def __post_init__(self) -> None:
        self._check(affect_b=self.affect_b)
        dt = checks.as_float(self.dt, "PeriodicCallback's dt must be a number", self.dt)
        checks.positive("PeriodicCallback's dt", abs(dt))
        object.__setattr__(self, "dt", dt)
        object.__setattr__(self, "phase", checks.positive("phase", self.phase, zero=True))
        checks.flag("initial_affect", self.initial_affect)
        checks.flag("final_affect", self.final_affect)


class VectorContinuousCallback(Namesake, CallbackSet):
    """A ContinuousCallback for each entry that `condition(out, u, t, integrator)` sets, of `len`.

    `affect_b(integrator, index)` is told which has crossed, from 1. If its second argument has a
    plural name, like `events`, it gets an array with 1 or -1 there for up or down, and 0 elsewhere.

    Examples
    --------
    >>> from bridge import de
    >>> def walls(out, u, t, integrator):
    ...     out[:] = u[0], 1 - u[0]
    >>> def turn(integrator, index):
    ...     integrator.u[1] = 1 if index == 1 else -1
    >>> puck = de.ODEProblem(lambda u, p, t: [u[1], 0], [0.5, 1], (0, 1.75))
    >>> de.solve(puck, callback=de.VectorContinuousCallback(walls, turn, 2)).final.round(6)
    array([0.25, 1.  ])
    """

    def __init__(
        self,
        condition: Function,
        affect_b: Function | None,
        affect_neg_b: Function | int | None = AS_UPWARD,
        len: int | None = None,
        *,
        save_positions: tuple[bool, bool] | None = None,
        interp_points: int | None = None,
    ) -> None:
        if len is None and not callable(affect_neg_b):
            affect_neg_b, len = AS_UPWARD, None if affect_neg_b is AS_UPWARD else affect_neg_b
        size = checks.whole("VectorContinuousCallback's len", len)
        if size > MOST_CONDITIONS:
            raise BridgeValueError(f"There may be up to {MOST_CONDITIONS} conditions; got {size}.")
        check_function("VectorContinuousCallback's condition", condition)
        down = affect_b if affect_neg_b is AS_UPWARD else affect_neg_b
        entries = [
            ContinuousCallback(
                cast(Function, Entry(condition, size, k)),
                Told.of(affect_b, size, k, 1),
                Told.of(down, size, k, -1) if down or affect_b else AS_UPWARD,
                save_positions=save_positions,
            )
            for k in range(size)
        ]
        super().__init__(*entries)


class Entry(NamedTuple):
    """One of several conditions. A tuple needs no watching."""

    condition: Function
    size: int
    k: int

    def __call__(self, u: Structured, t: float, integrator: Integrator) -> float:
        out = np.zeros(self.size)
        self.condition(out, u, t, integrator)
        return out[self.k]


class Told(NamedTuple):
    """An effect, with which condition has `crossed`. SciML once gave an index, and now an array."""

    affect: Function
    crossed: int | tuple[int, ...]

    @classmethod
    def of(cls, affect: Any, size: int, k: int, direction: int) -> Function | None:
        if affect is None:
            return None
        check_function("VectorContinuousCallback's affect_b", affect, " of (integrator, index)")
        second = "".join([*inspect.signature(affect).parameters][1:2])
        plural = re.search(r"([^isu]s|mask)$", second) and second not in ("args", "pos")
        crossed = tuple(direction * (j == k) for j in range(size)) if plural else k + 1
        return cast(Function, cls(affect, crossed))

    def __call__(self, integrator: Integrator) -> None:
        crossed = self.crossed
        self.affect(integrator, np.array(crossed) if isinstance(crossed, tuple) else crossed)


@dataclass(frozen=True, eq=False)
class TerminateSteadyState(Namesake, Callback):
    """Ends a trajectory after a step, from `min_t` on, if `|du/dt| <= max(abstol, reltol |u|)`.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.ODEProblem(lambda u, p, t: 1 - u, 0.0, (0, 1000))
    >>> de.solve(prob, callback=de.TerminateSteadyState(1e-4, 1e-4)).retcode
    ReturnCode.Terminated
    """

    abstol: Tolerance = 1e-8
    reltol: Tolerance = 1e-6
    _: KW_ONLY
    min_t: float | None = None
    save_positions = False, False

    def __post_init__(self) -> None:
        if self.min_t is not None:
            checks.as_float(self.min_t, "min_t must be a time", self.min_t)


@dataclass(frozen=True, eq=False)
class PositiveDomain(Namesake, Callback):
    """Keeps every component at 0 or above. SciML's arguments have no effect.

    Examples
    --------
    >>> from bridge import de
    >>> tank = de.ODEProblem(lambda u, p, t: -1, 1.0, (0, 3))
    >>> print(de.solve(tank, callback=de.PositiveDomain()).final)
    0.0
    """

    u: Structured = None
    _: KW_ONLY
    save: bool | None = None
    abstol: Tolerance | None = None
    scalefactor: float | None = None
    save_positions = False, False


class SavedValues(Namesake):
    """The lists `t` and `saveval` of a SavingCallback's latest solve. The types have no effect."""

    def __init__(self, tType: object = float, savevalType: object = object) -> None:
        self.t: list[float] = []
        self.saveval: list[object] = []

    def __repr__(self) -> str:
        return f"SavedValues(t={describe(self.t)}, saveval={describe(self.saveval)})"


@dataclass(frozen=True, eq=False)
class SavingCallback(Namesake, Callback):
    """Puts `save_func(u, t, integrator)` into `saved_values`, at each step or at `saveat`.

    The keywords mean what they do in `solve`. `save_func` is not traced, and may return anything.

    Examples
    --------
    >>> from bridge import de
    >>> saved = de.SavedValues(float, float)
    >>> squares = de.SavingCallback(lambda u, t, integrator: f"{u**2:.0f}", saved, saveat=1)
    >>> sol = de.solve(de.ODEProblem(lambda u, p, t: 1, 0.0, (0, 2)), callback=squares)
    >>> saved.t, saved.saveval
    ([0.0, 1.0, 2.0], ['0', '1', '4'])
    """

    save_func: Function
    saved_values: SavedValues
    _: KW_ONLY
    saveat: float | Numbers = ()
    save_everystep: bool | None = None
    save_start: bool | None = None
    save_end: bool | None = None
    tdir: float = 1  # tspan says as much
    save_positions = False, False

    def __post_init__(self) -> None:
        self._check(save_func=self.save_func)
        if not isinstance(self.saved_values, SavedValues):
            raise BridgeTypeError(
                f"saved_values must be a de.SavedValues(); got {describe(self.saved_values)}."
            )
        object.__setattr__(self, "saveat", read_saveat("SavingCallback's saveat", self.saveat))
        for name in ("save_everystep", "save_start", "save_end"):
            if getattr(self, name) is not None:
                checks.flag(name, getattr(self, name))
