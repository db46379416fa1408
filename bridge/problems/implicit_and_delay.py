"""Differential-algebraic and delay equations. They run on the Julia engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge import checks
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.problems.problems import Definition, Problem
from bridge.structure import state_structure


@dataclass(frozen=True, eq=False)
class DAEDefinition(Definition):
    du0: Any = None
    differential_vars: Any = None

    def checked(self, u0: Any) -> tuple[Any, Any]:
        """du0 as a row, and which of its slots are differential, or None."""
        state = state_structure(u0)
        du0 = state_structure(u0, "du0").flatten(self.du0)
        if self.differential_vars is None:
            return du0, None
        flags = state.per_slot(self.differential_vars, "differential_vars")
        if not np.isin(flags, (0, 1)).all():
            raise BridgeValueError(
                f"differential_vars must be True or False for each entry of u0 {state.shape}; "
                f"got {describe(self.differential_vars)}."
            )
        return du0, flags[:: state.size // math.prod(state.shape)].reshape(state.shape).astype(bool)


class DAEProblem(Problem):
    """0 = f(du, u, p, t), or f(residual, du, u, p, t) in place.

    `differential_vars` says which entries of `u` have their derivative in `f`. The others, and
    `du0`, are then only guesses, from which consistent values are found.
    """

    __slots__ = ()

    def __init__(
        self,
        f: Callable[..., Any],
        du0: Any,
        u0: Any,
        tspan: Any,
        p: Any = None,
        *,
        differential_vars: Any = None,
        **keywords: Any,
    ) -> None:
        definition = DAEDefinition(f, keywords, du0=du0, differential_vars=differential_vars)
        super().__init__(definition, u0, tspan, p)
        definition.checked(u0)


@dataclass(frozen=True, eq=False)
class DDEDefinition(Definition):
    h: Any = None
    constant_lags: Any = ()
    dependent_lags: Any = ()


class DDEProblem(Problem):
    """du/dt = f(u, h, p, t), or f(du, u, h, p, t) in place, where `h(p, s)` is the state at time s.

    The given `h` serves times before the start. Declared lags, numbers or functions of
    `(u, p, t)`, let the solver step onto the kinks that they cause.
    """

    __slots__ = ()

    def __init__(
        self,
        f: Callable[..., Any],
        u0: Any,
        h: Callable[..., Any],
        tspan: Any,
        p: Any = None,
        *,
        constant_lags: Sequence[float] = (),
        dependent_lags: Sequence[Callable[..., Any]] = (),
        **keywords: Any,
    ) -> None:
        if not callable(h):
            raise BridgeTypeError(f"h must be a function h(p, t); got {describe(h)}.")
        expected = "constant_lags must be a list of finite numbers"
        lags = checks.reals(constant_lags, expected)
        if lags.ndim != 1 or not np.isfinite(lags).all():
            raise BridgeValueError(f"{expected}; got {describe(constant_lags)}.")
        if not isinstance(dependent_lags, list | tuple) or not all(map(callable, dependent_lags)):
            raise BridgeTypeError(
                "dependent_lags must be a list of functions of (u, p, t); "
                f"got {describe(dependent_lags)}."
            )
        definition = DDEDefinition(
            f, keywords, h=h, constant_lags=lags, dependent_lags=tuple(dependent_lags)
        )
        super().__init__(definition, u0, tspan, p)
