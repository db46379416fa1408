"""Events, written as in SciML."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, TypeAlias

from numpy.typing import ArrayLike

from bridge import checks
from bridge.errors import BridgeTypeError, describe
from bridge.julia_values import is_julia, through_julia
from bridge.structure.arrays import Structured

Function: TypeAlias = Callable[..., Any]  # a user's, which is called on symbolic values too
AS_UPWARD: Any = ...


def check_function(name: str, value: object, form: str = "") -> None:
    if not callable(value):
        raise BridgeTypeError(f"{name} must be a function{form}; got {describe(value)}.")


class Integrator:
    """What a condition and an effect see. An effect may change `u` and `p`.

    In a PresetTimeCallback, `event_index` says which of its times has come, counting from 0.
    """

    __slots__ = ("event_index", "p", "t", "terminated", "u")
    event_index: int

    def __init__(self, u: Structured, p: Structured, t: float) -> None:
        self.u, self.p, self.t, self.terminated = u, p, t, False


def terminate_b(integrator: Integrator) -> None:
    """End this trajectory, with the code Terminated.

    Examples
    --------
    >>> from bridge import de
    >>> stop = de.ContinuousCallback(lambda u, t, integrator: u - 0.5, de.terminate_b)
    >>> de.solve(de.ODEProblem(lambda u, p, t: -u, 1.0, (0, 2)), callback=stop).retcode
    ReturnCode.Terminated
    """
    if is_julia(integrator):
        through_julia("terminate_b", integrator)
    else:
        integrator.terminated = True


def u_modified_b(integrator: Integrator, modified: bool) -> None:
    """SciML must be told whether an effect has changed `u`. Here that is known already."""
    if is_julia(integrator):
        through_julia("derivative_discontinuity_b", integrator, modified)


def no_effect(integrator: Integrator) -> None:
    """For a callback that only marks its times."""


class Callback:
    save_positions: tuple[bool, bool] | None

    def _check(self, **functions: object) -> None:
        for role, function in functions.items():
            check_function(f"{type(self).__name__}'s {role}", function)
        positions = self.save_positions
        if positions is not None:
            if not isinstance(positions, tuple | list) or len(positions) != 2:
                raise BridgeTypeError(
                    f"save_positions must be (before, after); got {describe(positions)}."
                )
            for flag in positions:
                checks.flag("each of save_positions", flag)

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        checks.accepted_keywords(cls.__name__, keywords, cls.__annotations__)
        return super().__new__(cls)


@dataclass(frozen=True, eq=False)
class DiscreteCallback(Callback):
    """After each step at which `condition(u, t, integrator)` is true, `affect_b(integrator)`.

    Examples
    --------
    >>> from bridge import de
    >>> too_large = de.DiscreteCallback(lambda u, t, integrator: u[0] > 1e6, de.terminate_b)
    """

    condition: Function
    affect_b: Function
    _: KW_ONLY
    save_positions: tuple[bool, bool] | None = None

    def __post_init__(self) -> None:
        self._check(condition=self.condition, affect_b=self.affect_b)


@dataclass(frozen=True, eq=False)
class ContinuousCallback(Callback):
    """Where `condition(u, t, integrator)` crosses zero, `affect_b(integrator)`.

    `affect_neg_b` serves downward crossings instead. Either may be None, to let those pass.

    Examples
    --------
    >>> from bridge import de
    >>> def bounce(integrator):
    ...     integrator.u[1] *= -0.9
    >>> floor = de.ContinuousCallback(lambda u, t, integrator: u[0], None, bounce)
    """

    condition: Function
    affect_b: Function | None
    affect_neg_b: Function | None = AS_UPWARD
    _: KW_ONLY
    save_positions: tuple[bool, bool] | None = None
    interp_points: int | None = None  # has no effect: the search follows the condition

    def __post_init__(self) -> None:
        if self.affect_b is None and self.affect_neg_b is AS_UPWARD:
            object.__setattr__(self, "affect_b", no_effect)
        if self.affect_neg_b is AS_UPWARD:
            object.__setattr__(self, "affect_neg_b", self.affect_b)
        effects = {"affect_b": self.affect_b, "affect_neg_b": self.affect_neg_b}
        given = {role: effect for role, effect in effects.items() if effect is not None}
        self._check(condition=self.condition, **(given or effects))


@dataclass(frozen=True, eq=False)
class PresetTimeCallback(Callback):
    """At each of `tstops`, which may be a function of `p`, `affect_b(integrator)`.

    Examples
    --------
    >>> from bridge import de
    >>> def dose(integrator):
    ...     integrator.u[0] += integrator.p["doses"][integrator.event_index]
    >>> doses = de.PresetTimeCallback(lambda p: p["times"], dose)
    """

    tstops: ArrayLike | Callable[[Structured], ArrayLike]
    affect_b: Function
    _: KW_ONLY
    save_positions: tuple[bool, bool] | None = None

    def __post_init__(self) -> None:
        self._check(affect_b=self.affect_b)


class CallbackSet:
    """Several callbacks. Those that fall at one time fire in this order, continuous ones first.

    Examples
    --------
    >>> from bridge import de
    >>> empty = de.ContinuousCallback(lambda u, t, integrator: u[0], de.terminate_b)
    >>> either = de.CallbackSet(empty, de.PresetTimeCallback([24.0], de.terminate_b))
    """

    def __init__(self, *callbacks: Callback | CallbackSet) -> None:
        self.callbacks = tuple(flattened(callbacks))


def flattened(given: Any) -> Iterator[Callback]:
    if isinstance(given, Callback) or is_julia(given):
        yield given
    elif isinstance(given, CallbackSet | list | tuple):
        for callback in given.callbacks if isinstance(given, CallbackSet) else given:
            yield from flattened(callback)
    elif given is not None:
        raise BridgeTypeError(
            "callback must be a callback, like a DiscreteCallback, a ContinuousCallback or a "
            f"CallbackSet; got {describe(given)}."
        )
