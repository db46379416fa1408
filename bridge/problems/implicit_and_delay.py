"""Differential-algebraic and delay equations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from bridge import checks
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.julia_values import is_julia, through_julia
from bridge.problems.algorithms import Algorithm, StochasticAlgorithm
from bridge.problems.callbacks import Function, check_function
from bridge.problems.keywords import Keywords, takes_keywords
from bridge.problems.problems import Definition, Problem, TimeSpan
from bridge.structure import state_structure
from bridge.structure.arrays import Array, Structured


@dataclass(frozen=True, eq=False)
class DAEDefinition(Definition):
    du0: Structured = None
    differential_vars: Structured = None

    def checked(self, u0: Structured) -> tuple[Array, Array | None]:
        """du0 as a row, and which of its slots are differential, or None."""
        state = state_structure(u0)
        du0 = state_structure(u0, "du0").flatten(self.du0)
        if self.differential_vars is None:
            return du0, None
        flags = state.per_slot(self.differential_vars, "differential_vars", "bfiu")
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

    Examples
    --------
    >>> from bridge import de
    >>> def residual(du, u, p, t):
    ...     return [du[0] + u[0], u[1] - 2 * u[0]]
    >>> prob = de.DAEProblem(residual, [-1, 0], [1, 2], (0, 1), differential_vars=[True, False])
    """

    __slots__ = ()

    @takes_keywords
    def __init__(
        self,
        f: Function,
        du0: Structured,
        u0: Structured,
        tspan: TimeSpan,
        p: Structured = None,
        *,
        differential_vars: Structured = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        definition = DAEDefinition(f, keywords, du0=du0, differential_vars=differential_vars)
        super().__init__(definition, u0, tspan, p)
        definition.checked(u0)


@dataclass(frozen=True, eq=False)
class DDEDefinition(Definition):
    h: Function | None = None
    constant_lags: ArrayLike = ()
    dependent_lags: tuple[Function, ...] = ()


class DDEProblem(Problem):
    """du/dt = f(u, h, p, t), or f(du, u, h, p, t) in place, where `h(p, s)` is the state at time s.

    The given `h` serves times before the start. The built-in engine reads the lags from `f`. Only
    the Julia engine needs them declared, as numbers or as functions of `(u, p, t)`.

    Examples
    --------
    >>> from bridge import de
    >>> def hutchinson(u, h, p, t):
    ...     return u * (1 - h(p, t - 1))
    >>> prob = de.DDEProblem(hutchinson, 0.5, lambda p, t: 0.5, (0, 20))
    >>> print(de.solve(prob).final.round(2))
    1.0
    """

    __slots__ = ()

    @takes_keywords
    def __init__(
        self,
        f: Function,
        u0: Structured,
        h: Function,
        tspan: TimeSpan,
        p: Structured = None,
        *,
        constant_lags: Sequence[float] = (),
        dependent_lags: Sequence[Function] = (),
        **keywords: Unpack[Keywords],
    ) -> None:
        check_function("h", h, " h(p, t)")
        lags = checks.times("constant_lags", constant_lags)
        if not isinstance(dependent_lags, list | tuple) or not all(map(callable, dependent_lags)):
            raise BridgeTypeError(
                "dependent_lags must be a list of functions of (u, p, t); "
                f"got {describe(dependent_lags)}."
            )
        definition = DDEDefinition(
            f, keywords, h=h, constant_lags=lags, dependent_lags=tuple(dependent_lags)
        )
        super().__init__(definition, u0, tspan, p)


class MethodOfSteps(Algorithm):
    """Solves a DDEProblem with a method for ODEs. To name that method alone means the same.

    With a method of Julia's, or with keywords, this is DelayDiffEq's own.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.DDEProblem(lambda u, h, p, t: -h(p, t - 1), 1.0, lambda p, t: 1.0, (0, 2))
    >>> print(de.solve(prob, de.MethodOfSteps(de.Tsit5())).final.round(6))
    -0.5
    """

    def __new__(cls, alg: Algorithm | None = None, **keywords: object) -> Any:
        if keywords or is_julia(alg):
            return through_julia("MethodOfSteps", alg, **keywords)
        return super().__new__(cls)

    def __init__(self, alg: Algorithm) -> None:
        if not isinstance(alg, Algorithm) or isinstance(alg, StochasticAlgorithm | MethodOfSteps):
            raise BridgeTypeError(
                f"MethodOfSteps takes a method for ODEs, like de.Tsit5(); got {describe(alg)}."
            )
        self.alg = alg

    def __repr__(self) -> str:
        return f"MethodOfSteps({self.alg})"
