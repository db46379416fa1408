"""Events, written as in SciML."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from bridge import checks
from bridge.errors import BridgeTypeError, describe
from bridge.julia_values import is_julia, through_julia

AS_UPWARD: Any = ...


class Integrator:
    """What a condition and an effect see. An effect may change `u` and `p`.

    In a PresetTimeCallback, `event_index` says which of its times has come, counting from 0.
    """

    __slots__ = ("event_index", "p", "t", "terminated", "u")
    event_index: Any

    def __init__(self, u: Any, p: Any, t: Any) -> None:
        self.u, self.p, self.t, self.terminated = u, p, t, False


def terminate_b(integrator: Any) -> None:
    """End this trajectory, with the code Terminated."""
    if is_julia(integrator):
        through_julia("terminate_b", integrator)
    else:
        integrator.terminated = True


def no_effect(integrator: Any) -> None:
    """For a callback that only marks its times."""


class Callback:
    save_positions: tuple[bool, bool] | None

    def _check(self, **functions: Any) -> None:
        name = type(self).__name__
        for role, function in functions.items():
            if not callable(function):
                raise BridgeTypeError(
                    f"{name}'s {role} must be a function; got {describe(function)}."
                )
        positions = self.save_positions
        if positions is not None:
            if not isinstance(positions, tuple | list) or len(positions) != 2:
                raise BridgeTypeError(
                    f"save_positions must be (before, after); got {describe(positions)}."
                )
            for flag in positions:
                checks.flag("each of save_positions", flag)

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        checks.accepted_keywords(cls.__name__, keywords, cls.__annotations__)
        return super().__new__(cls)


@dataclass(frozen=True, eq=False)
class DiscreteCallback(Callback):
    """After each step at which `condition(u, t, integrator)` is true, `affect_b(integrator)`."""

    condition: Callable[..., Any]
    affect_b: Callable[..., Any]
    _: KW_ONLY
    save_positions: tuple[bool, bool] | None = None

    def __post_init__(self) -> None:
        self._check(condition=self.condition, affect_b=self.affect_b)


@dataclass(frozen=True, eq=False)
class ContinuousCallback(Callback):
    """Where `condition(u, t, integrator)` crosses zero, `affect_b(integrator)`.

    `affect_neg_b` serves downward crossings instead. Either may be None, to let those pass.
    """

    condition: Callable[..., Any]
    affect_b: Callable[..., Any] | None
    affect_neg_b: Callable[..., Any] | None = AS_UPWARD
    _: KW_ONLY
    save_positions: tuple[bool, bool] | None = None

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
    """At each of `tstops`, which may be a function of `p`, `affect_b(integrator)`."""

    tstops: Any
    affect_b: Callable[..., Any]
    _: KW_ONLY
    save_positions: tuple[bool, bool] | None = None

    def __post_init__(self) -> None:
        self._check(affect_b=self.affect_b)


class CallbackSet:
    """Several callbacks. Those that fall at one time fire in this order, continuous ones first."""

    def __init__(self, *callbacks: Any) -> None:
        self.callbacks = tuple(flattened(callbacks))


def flattened(given: Any) -> Iterator[Callback]:
    if isinstance(given, Callback) or is_julia(given):
        yield given
    elif isinstance(given, CallbackSet | list | tuple):
        for callback in given.callbacks if isinstance(given, CallbackSet) else given:
            yield from flattened(callback)
    elif given is not None:
        raise BridgeTypeError(
            "callback must be a DiscreteCallback, a ContinuousCallback, a PresetTimeCallback or a "
            f"CallbackSet; got {describe(given)}."
        )
