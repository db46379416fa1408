"""Problems, and `remake`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from types import MappingProxyType
from typing import Any, Self, TypeVar

from bridge import checks
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.julia_values import is_julia, through_julia
from bridge.problems.keywords import check_names
from bridge.structure import Structure, state_structure
from bridge.structure.discover import PLAIN, conformed

SAME: Any = object()  # an argument that was not given, or a value that is still the lender's


@dataclass(frozen=True, eq=False)
class Definition:
    """What all members of an ensemble share: everything in a problem but u0, p and tspan."""

    f: Any
    keywords: Mapping[str, Any] = field(default_factory=dict)  # defaults for solve
    g: Any = None
    noise: Any = None
    noise_rate_prototype: Any = None
    single: bool = False  # set by jit32
    traced: Any = None  # what jit and jit32 leave for solve

    def difference(self, other: Definition) -> str | None:
        """The name of something that the two do not share."""
        mine, theirs = self.entries(), other.entries()
        names = {**mine, **theirs}
        return next((k for k in names if not checks.same(mine.get(k), theirs.get(k))), None)

    def entries(self) -> dict[str, Any]:
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _BOOKKEEPING}
        return {**own, **self.keywords}

    def changed(self, changes: Mapping[str, Any]) -> Definition:
        own = {f.name for f in fields(self)} - _BOOKKEEPING
        parts = {name: value for name, value in changes.items() if name in own}
        keywords = {name: value for name, value in changes.items() if name not in own}
        check_names("remake", keywords, {"u0", "p", "tspan", *own})
        new = replace(self, **parts, keywords={**self.keywords, **keywords})
        return replace(new, traced=None) if new.difference(self) in own else new


_BOOKKEEPING = {"keywords", "single", "traced"}


@dataclass(frozen=True)
class Lender:
    """The base problem's values, which a member copies only if prob_func looks at them."""

    state: Structure
    parameters: Structure
    u0: Any
    p: Any


class Problem:
    """It holds the `u0` and `p` that it was given, and a solve reads them as they then are."""

    __slots__ = ("_lender", "_p", "_u0", "definition", "tspan")
    _lender: Lender

    def __init__(self, definition: Definition, u0: Any, tspan: Any, p: Any) -> None:
        if not callable(definition.f):
            raise BridgeTypeError(f"f must be a function; got {describe(definition.f)}.")
        check_names(type(self).__name__, definition.keywords)
        self.definition, self._p, self.tspan = definition, p, time_span(tspan)
        structure = state_structure(u0)
        self._u0 = structure.copy(u0) if isinstance(u0, list | tuple) else u0

    @property
    def u0(self) -> Any:
        if self._u0 is SAME:
            self._u0 = self._lender.state.copy(self._lender.u0)
        elif isinstance(self._u0, list | tuple):
            self._u0 = state_structure(self._u0).copy(self._u0)
        return self._u0

    @u0.setter
    def u0(self, value: Any) -> None:
        self._u0 = value

    @property
    def p(self) -> Any:
        if self._p is SAME:
            self._p = self._lender.parameters.copy(self._lender.p)
        return self._p

    @p.setter
    def p(self, value: Any) -> None:
        self._p = value

    @property
    def f(self) -> Any:
        return self.definition.f

    @f.setter
    def f(self, value: Any) -> None:
        self.definition = self.definition.changed({"f": value})

    @property
    def kwargs(self) -> Mapping[str, Any]:
        return MappingProxyType(self.definition.keywords)

    def redefined(self, **changes: Any) -> Self:
        new = remake(self)
        new.definition = replace(self.definition, **changes)
        return new

    def __copy__(self) -> Self:
        return remake(self)

    def __getstate__(self) -> Any:
        return None, {
            "definition": self.definition,
            "_u0": self.u0,
            "_p": self.p,
            "tspan": self.tspan,
        }

    def __repr__(self) -> str:
        name = getattr(self.f, "__name__", None) or describe(self.f)
        values = f"u0={describe(self.u0)}, tspan={self.tspan}, p={describe(self.p)}"
        return f"{type(self).__name__}({name}, {values})"


class ODEProblem(Problem):
    """du/dt = f(u, p, t), or f(du, u, p, t) in place. Keywords are defaults for `solve`."""

    __slots__ = ()

    def __init__(
        self, f: Callable[..., Any], u0: Any, tspan: Any, p: Any = None, **keywords: Any
    ) -> None:
        super().__init__(Definition(f, keywords), u0, tspan, p)


class SteadyStateProblem(Problem):
    """The state at which du/dt = f(u, p, t) comes to rest, starting from `u0`.

    In place of `f`, `u0` and `p` it takes an ODEProblem.
    """

    __slots__ = ()

    def __init__(self, f: Any, u0: Any = None, p: Any = None, **keywords: Any) -> None:
        if isinstance(f, ODEProblem) and u0 is None and p is None:
            super().__init__(f.definition.changed(keywords), f.u0, (f.tspan[0], math.inf), f.p)
        else:
            super().__init__(Definition(f, keywords), u0, (0.0, math.inf), p)


class SDEProblem(Problem):
    """du = f(u, p, t) dt + g(u, p, t) dW, in Ito's sense.

    Each entry of `u` has a Wiener process of its own, and `g` has the shape of `u`. With
    `noise=WienerProcess(0.0, 0.0)` all share one. With a `noise_rate_prototype`, `g` is a matrix
    of that shape, with a column for each process.
    """

    __slots__ = ()

    def __init__(
        self,
        f: Callable[..., Any],
        g: Callable[..., Any],
        u0: Any,
        tspan: Any,
        p: Any = None,
        *,
        noise: WienerProcess | None = None,
        noise_rate_prototype: Any = None,
        **keywords: Any,
    ) -> None:
        if not callable(g):
            raise BridgeTypeError(f"g must be a function; got {describe(g)}.")
        super().__init__(Definition(f, keywords, g, noise, noise_rate_prototype), u0, tspan, p)

    @property
    def g(self) -> Any:
        return self.definition.g


@dataclass(frozen=True)
class WienerProcess:
    """Only the shape of `W0` matters: a number makes the noise scalar."""

    t0: float
    W0: Any
    Z0: Any = None


class ODEFunction:
    """`f` with a constant `mass_matrix` M, for M du/dt = f. M may be singular."""

    def __init__(self, f: Callable[..., Any], *, mass_matrix: Any = None, **unknown: Any) -> None:
        checks.accepted_keywords("ODEFunction", unknown, ["mass_matrix"])
        if not callable(f):
            raise BridgeTypeError(f"f must be a function; got {describe(f)}.")
        self.f, self.mass_matrix = f, mass_matrix

    def __call__(self, *arguments: Any) -> Any:
        return self.f(*arguments)


P = TypeVar("P", bound=Problem)
_blank = object.__new__


def remake(prob: P, *, u0: Any = SAME, p: Any = SAME, tspan: Any = SAME, **changes: Any) -> P:
    """A problem like `prob`, with the given parts replaced. They are checked when it is solved."""
    # This runs once per trajectory, so it does as little as it can.
    if not isinstance(prob, Problem):
        if is_julia(prob):
            given = {"u0": u0, "p": p, "tspan": tspan, **changes}
            return through_julia(
                "remake", prob, **{k: x for k, x in given.items() if x is not SAME}
            )
        raise BridgeTypeError(f"remake takes a problem; got {describe(prob)}.")
    new = _blank(type(prob))
    new._u0 = u0 = prob._u0 if u0 is SAME else u0
    new._p = p = prob._p if p is SAME else p
    new.tspan = prob.tspan if tspan is SAME else tspan
    new.definition = prob.definition.changed(changes) if changes else prob.definition
    if u0 is SAME or p is SAME:
        new._lender = prob._lender
    elif type(p) not in PLAIN or type(u0) not in PLAIN:
        new._u0, new._p = conformed(u0, prob._u0), conformed(p, prob._p)
    return new


def time_span(tspan: Any) -> tuple[float, float]:
    """A number alone is the end of a span that starts at 0."""
    if type(tspan) is tuple and len(tspan) == 2:  # The usual form, in a tenth of the time.
        start, end = tspan
        if type(start) in (float, int) and type(end) in (float, int) and math.isfinite(end - start):
            return float(start), float(end)
    expected = "tspan must be two numbers, (start, end)"
    try:
        ends = tuple(tspan) if not isinstance(tspan, str) else (tspan,)
    except TypeError:
        ends = (0.0, tspan)
    if len(ends) != 2:
        raise BridgeValueError(f"{expected}; got {describe(tspan)}. Times to save at go in saveat.")
    start, end = (checks.as_float(x, expected, tspan) for x in ends)
    if not math.isfinite(start) or math.isnan(end):
        raise BridgeValueError(f"{expected}, with a finite start and no NaN; got {(start, end)}.")
    return start, end
