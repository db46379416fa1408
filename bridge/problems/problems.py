"""Problems, and `remake`."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from types import MappingProxyType
from typing import Any, Never, Self, TypeAlias, TypeVar, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from bridge import checks
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.julia_values import is_julia, through_julia
from bridge.problems.callbacks import Function, check_function
from bridge.problems.keywords import Keywords, check_names, takes_keywords
from bridge.structure import Structure, state_structure
from bridge.structure.arrays import Array, Structured
from bridge.structure.discover import UNLABELLED, conformed

TimeSpan: TypeAlias = float | Sequence[float]  # (start, end), or the end of a span from 0
SAME: Any = object()  # an argument that was not given, or a value that is still the lender's


@dataclass(frozen=True, eq=False)
class Definition:
    """What all members of an ensemble share: everything in a problem but u0, p and tspan."""

    f: Function
    keywords: Mapping[str, Any] = field(default_factory=dict)  # defaults for solve
    g: Function | None = None
    noise: WienerProcess | None = None
    noise_rate_prototype: Any = None  # only its shape matters
    single: bool = False  # set by jit32
    traced: Any = None  # what jit and jit32 leave for solve

    def difference(self, other: Definition, ignored: Collection[str] = ()) -> str | None:
        """The name of something that the two do not share."""
        mine, theirs = self.entries(), other.entries()
        names = (k for k in {**mine, **theirs} if k not in ignored)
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
    u0: Structured
    p: Structured


class Problem:
    """It holds the `u0` and `p` that it was given, and a solve reads them as they then are."""

    __slots__ = ("_lender", "_p", "_u0", "definition", "tspan")
    _lender: Lender

    def __init__(
        self, definition: Definition, u0: Structured, tspan: TimeSpan, p: Structured
    ) -> None:
        check_function("f", definition.f)
        check_names(type(self).__name__, definition.keywords)
        self.definition, self._p, self.tspan = definition, p, time_span(tspan)
        # To check and copy the usual state in general takes longer than a small solve.
        if type(u0) in (list, tuple) and u0 and {*map(type, u0)} <= {float, int}:
            u0 = np.array(u0, float)
        elif not (type(u0) is np.ndarray and u0.dtype == float and u0.size):
            structure = state_structure(u0)
            u0 = structure.copy(u0) if isinstance(u0, list | tuple) else u0
        self._u0 = u0

    @property
    def u0(self) -> Structured:
        if self._u0 is SAME:
            self._u0 = self._lender.state.copy(self._lender.u0)
        elif isinstance(self._u0, list | tuple):
            self._u0 = state_structure(self._u0).copy(self._u0)
        return self._u0

    @u0.setter
    def u0(self, value: Structured) -> None:
        self._u0 = value

    @property
    def p(self) -> Structured:
        if self._p is SAME:
            self._p = self._lender.parameters.copy(self._lender.p)
        return self._p

    @p.setter
    def p(self, value: Structured) -> None:
        self._p = value

    @property
    def f(self) -> Function:
        return self.definition.f

    @f.setter
    def f(self, value: Function) -> None:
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
        """For users' subclasses. Our own classes have their form in `storage`."""
        return None, {name: getattr(self, name) for name in ("definition", "u0", "p", "tspan")}

    def __repr__(self) -> str:
        name = getattr(self.f, "__name__", None) or describe(self.f)
        values = f"u0={describe(self.u0)}, tspan={self.tspan}, p={describe(self.p)}"
        return f"{type(self).__name__}({name}, {values})"


class ODEProblem(Problem):
    """du/dt = f(u, p, t), or f(du, u, p, t) in place. Keywords are defaults for `solve`.

    `u0` is a number, an array, a dict of those or an ArrayPartition. `p` may be any nesting of
    sequences, dicts and objects. `tspan` may run backwards.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.ODEProblem(lambda u, p, t: -p["rate"] * u, [1, 2], (0, 1), {"rate": 1.0})
    >>> de.solve(prob).final.round(3)
    array([0.368, 0.736])
    """

    __slots__ = ()

    @takes_keywords
    def __init__(
        self,
        f: Function,
        u0: Structured,
        tspan: TimeSpan,
        p: Structured = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(Definition(f, keywords), u0, tspan, p)


class SteadyStateProblem(Problem):
    """The state at which du/dt = f(u, p, t) comes to rest, starting from `u0`.

    In place of `f`, `u0` and `p` it takes an ODEProblem.

    Examples
    --------
    >>> from bridge import de
    >>> print(de.solve(de.SteadyStateProblem(lambda u, p, t: p - u, 0.0, 3.0)).u.round(3))
    3.0
    """

    __slots__ = ()

    @takes_keywords
    def __init__(
        self,
        f: Function | ODEProblem,
        u0: Structured = None,
        p: Structured = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        if isinstance(f, ODEProblem) and u0 is None and p is None:
            super().__init__(f.definition.changed(keywords), f.u0, (f.tspan[0], math.inf), f.p)
        else:
            super().__init__(Definition(cast(Function, f), keywords), u0, (0.0, math.inf), p)


class SDEProblem(Problem):
    """du = f(u, p, t) dt + g(u, p, t) dW, in Ito's sense.

    Each entry of `u` has a Wiener process of its own, and `g` has the shape of `u`. With
    `noise=WienerProcess(0.0, 0.0)` all share one. With a `noise_rate_prototype`, `g` is a matrix
    of that shape, with a column for each process.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.SDEProblem(lambda u, p, t: -u, lambda u, p, t: 0.1, 1.0, (0, 1))
    >>> de.solve(de.EnsembleProblem(prob), trajectories=100, seed=1).final.shape
    (100,)
    """

    __slots__ = ()

    @takes_keywords
    def __init__(
        self,
        f: Function,
        g: Function,
        u0: Structured,
        tspan: TimeSpan,
        p: Structured = None,
        *,
        noise: WienerProcess | None = None,
        noise_rate_prototype: Array | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        check_function("g", g)
        super().__init__(Definition(f, keywords, g, noise, noise_rate_prototype), u0, tspan, p)

    @property
    def g(self) -> Function | None:
        return self.definition.g


@dataclass(frozen=True)
class WienerProcess:
    """Only the shape of `W0` matters: a number makes the noise scalar.

    Examples
    --------
    >>> from bridge import de
    >>> shared = de.WienerProcess(0.0, 0.0)
    >>> prob = de.SDEProblem(lambda u, p, t: -u, lambda u, p, t: u, [1, 2], 1, noise=shared)
    """

    t0: float
    W0: Structured
    Z0: Structured = None


class ODEFunction:
    """`f` with a constant `mass_matrix` M, for M du/dt = f. M may be singular.

    Examples
    --------
    >>> from bridge import de
    >>> f = de.ODEFunction(lambda u, p, t: [-u[0], u[1] - 2 * u[0]], mass_matrix=[[1, 0], [0, 0]])
    >>> de.solve(de.ODEProblem(f, [1, 2], (0, 1))).final.round(2)
    array([0.37, 0.74])
    """

    def __init__(
        self, f: Function, *, mass_matrix: ArrayLike | None = None, **unknown: Never
    ) -> None:
        checks.accepted_keywords("ODEFunction", unknown, ["mass_matrix"])
        check_function("f", f)
        if isinstance(f, ODEFunction):
            mass_matrix = f.mass_matrix if mass_matrix is None else mass_matrix
            f = f.f
        self.f: Function = f
        self.mass_matrix: ArrayLike | None = mass_matrix

    def __call__(self, *arguments: Any) -> Any:
        return self.f(*arguments)


def refuse_mass(f: object, problem: str, remedy: str) -> None:
    if getattr(f, "mass_matrix", None) is not None:
        raise BridgeTypeError(f"{problem} takes no mass_matrix: {remedy}.")


class Changes(Keywords, total=False):
    f: Function
    g: Function
    noise: WienerProcess | None
    noise_rate_prototype: Array | None


P = TypeVar("P", bound=Problem)
_blank = object.__new__


def remake(
    prob: P,
    *,
    u0: Structured = SAME,
    p: Structured = SAME,
    tspan: TimeSpan = SAME,
    **changes: Unpack[Changes],
) -> P:
    """A problem like `prob`, with the given parts replaced. They are checked when it is solved.

    It also takes `f`, the problem's other arguments, and the keywords of `solve`.

    Examples
    --------
    >>> from bridge import de
    >>> de.remake(de.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 1), 1.0), p=2.0)
    ODEProblem(<lambda>, u0=1.0, tspan=(0.0, 1.0), p=2.0)
    """
    # This runs once per trajectory, so it does as little as it can.
    if not isinstance(prob, Problem):
        if is_julia(prob):
            given = {"u0": u0, "p": p, "tspan": tspan, **changes}
            given = {name: value for name, value in given.items() if value is not SAME}
            return through_julia("remake", prob, **given)
        raise BridgeTypeError(f"remake takes a problem; got {describe(prob)}.")
    new = _blank(type(prob))
    new._u0 = u0 = prob._u0 if u0 is SAME else u0
    new._p = p = prob._p if p is SAME else p
    new.tspan = prob.tspan if tspan is SAME else tspan  # type: ignore[assignment]
    new.definition = prob.definition.changed(changes) if changes else prob.definition
    if u0 is SAME or p is SAME:
        new._lender = prob._lender
    elif type(p) not in UNLABELLED or type(u0) not in UNLABELLED:
        new._u0, new._p = conformed(u0, prob._u0), conformed(p, prob._p)
    return new


def time_span(tspan: Any) -> tuple[float, float]:
    """A number alone is the end of a span that starts at 0."""
    if type(tspan) is tuple and len(tspan) == 2:  # The usual form, in a tenth of the time.
        start, end = tspan
        if type(start) in (float, int) and type(end) in (float, int) and math.isfinite(end - start):
            return tspan if type(start) is type(end) is float else (float(start), float(end))
    expected = "tspan must be two numbers, (start, end)"
    try:
        unlisted = isinstance(tspan, str | set | Mapping) or hasattr(tspan, "columns")
        ends = (tspan,) if unlisted else tuple(tspan)
    except TypeError:
        ends = (0.0, tspan)
    if len(ends) != 2:
        raise BridgeValueError(f"{expected}; got {describe(tspan)}. Times to save at go in saveat.")
    start, end = (checks.as_float(x, expected, tspan) for x in ends)
    if not math.isfinite(start) or math.isnan(end):
        raise BridgeValueError(f"{expected}, with a finite start and no NaN; got {(start, end)}.")
    return start, end
