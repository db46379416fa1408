"""Equations for velocities and positions, as ODEProblems on an ArrayPartition of the two."""

from __future__ import annotations

import inspect
from typing import NamedTuple, Unpack, cast

from bridge.errors import BridgeTypeError
from bridge.julia_values import is_julia, through_julia
from bridge.problems.callbacks import Function, check_function
from bridge.problems.keywords import Keywords, takes_keywords
from bridge.problems.problems import ODEProblem, TimeSpan, refuse_mass
from bridge.structure import ArrayPartition
from bridge.structure.arrays import Structured


class Dynamical(NamedTuple):
    """f1 and f2 as f(u, p, t). With no f2, du/dt is v. A tuple needs no watching."""

    f1: Function
    f2: Function | None

    def __call__(self, u: ArrayPartition, p: Structured, t: float) -> ArrayPartition:
        if not isinstance(u, ArrayPartition):
            raise BridgeTypeError("The state of this problem is de.ArrayPartition(du0, u0).")
        v, x = u.x
        return ArrayPartition(self.f1(v, x, p, t), v if self.f2 is None else self.f2(v, x, p, t))


class DynamicalInPlace(Dynamical):
    __slots__ = ()

    def __call__(self, du: ArrayPartition, u: ArrayPartition, p: Structured, t: float) -> None:  # type: ignore[override]
        self.f1(du.x[0], *u.x, p, t)
        if self.f2 is None:
            du.x[1][...] = u.x[0]
        else:
            self.f2(du.x[1], *u.x, p, t)


def _joined(f1: Function, f2: Function | None) -> Function:
    in_place = set()
    for f in (f1,) if f2 is None else (f1, f2):
        check_function("f", f)
        refuse_mass(f, "A second-order problem", "multiply the force by its inverse")
        given = inspect.signature(f).parameters
        required = sum(x.default is x.empty and x.kind < x.VAR_POSITIONAL for x in given.values())
        in_place.add(required == 5)
        if 0 < required == len(given) < 4 or required > 5 or len(in_place) > 1:
            raise BridgeTypeError(
                "Each function must take (v, u, p, t), or each an array to fill before those; "
                f"got ({', '.join(given)})."
            )
    return cast(Function, (DynamicalInPlace if in_place.pop() else Dynamical)(f1, f2))


@takes_keywords
def SecondOrderODEProblem(
    f: Function,
    du0: Structured,
    u0: Structured,
    tspan: TimeSpan,
    p: Structured = None,
    **keywords: Unpack[Keywords],
) -> ODEProblem:
    """u'' = f(du, u, p, t), or f(ddu, du, u, p, t) in place. The state is ArrayPartition(du, u).

    Examples
    --------
    >>> from bridge import de
    >>> spring = de.SecondOrderODEProblem(lambda du, u, p, t: -u, [0.0], [1.0], (0, 1))
    >>> de.solve(spring).final.x[1].round(3)
    array([0.54])
    """
    if is_julia(f):
        return through_julia("SecondOrderODEProblem", f, du0, u0, tspan, *_given(p), **keywords)
    return ODEProblem(_joined(f, None), ArrayPartition(du0, u0), tspan, p, **keywords)


@takes_keywords
def DynamicalODEProblem(
    f1: Function,
    f2: Function,
    v0: Structured,
    u0: Structured,
    tspan: TimeSpan,
    p: Structured = None,
    **keywords: Unpack[Keywords],
) -> ODEProblem:
    """v' = f1(v, u, p, t) and u' = f2(v, u, p, t), or in place. The state is ArrayPartition(v, u).

    Examples
    --------
    >>> from bridge import de
    >>> force, speed = lambda v, u, p, t: -u, lambda v, u, p, t: v / p
    >>> print(de.solve(de.DynamicalODEProblem(force, speed, 0, 1, (0, 2), 4)).final[1].round(3))
    0.54
    """
    if is_julia(f1):
        return through_julia("DynamicalODEProblem", f1, f2, v0, u0, tspan, *_given(p), **keywords)
    check_function("f2", f2)
    return ODEProblem(_joined(f1, f2), ArrayPartition(v0, u0), tspan, p, **keywords)


def _given(p: Structured) -> tuple[Structured, ...]:
    return () if p is None else (p,)
