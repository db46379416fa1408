"""Solving a call in SciPy's form on a kept solver, or declining it.

Only a success is ever given. All else is left to SciPy, so that errors and failures are its own.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from bridge.engines.builtin.dense import Pieces
from bridge.engines.interface import DType
from bridge.errors import BridgeError, warn
from bridge.memory import remember
from bridge.problems.algorithms import Algorithm
from bridge.problems.callbacks import Function
from bridge.problems.problems import ODEProblem, remake
from bridge.problems.scipy_function import SciPyFunction
from bridge.results.solutions import Solution
from bridge.scipy.events import Events
from bridge.solving.arguments import read_arguments
from bridge.solving.model import inputs_of, untraced
from bridge.solving.reuse import MOST_KEPT, NO_KEY, frozen, layout
from bridge.solving.solver import SolverCore
from bridge.solving.workspace import NO_ARRAYS
from bridge.structure import parameter_structure
from bridge.structure.arrays import Array, Structured
from bridge.structure.fields import Container, Field, Keyed, Setting
from bridge.tracing import trace
from bridge.tracing.lifting import ALL, HELD, NONE, Depth, Lifted
from bridge.tracing.watch import reach_of

# The method and the keywords of a new solver, from a front's options, y0 and the span.
Choice = tuple[Algorithm | None, dict[str, Any]]
Settings = Callable[[Structured, Array, tuple[float, float]], Choice]
Args = tuple[Structured, ...]
Call = tuple[Sequence[Function], Args]
Builder = Callable[[Sequence[Function], Args], tuple[SolverCore, ODEProblem]]
MOST_STEPS = 10**7  # SciPy has no limit, and would take ten minutes over so many
MOST_DECLINED = 256
EVALUATIONS_PER_TRACE = 1000  # about as many as SciPy makes while a model is traced and checked
UNWATCHED = (
    "fun would be traced at every call, which takes longer than so short a solve. It can reach "
    "something whose changes cannot be seen, such as a file, a logger or a library's object."
)
MOST_REMEMBERED = 2**12  # times. Beyond that, to hash them takes longer than to check them.
_kept: dict[Hashable, tuple[SolverCore, ODEProblem]] = {}
_declined: dict[Hashable, tuple[str, object]] = {}  # why, and what the ids in the key belong to
_interned = lru_cache(maxsize=8)(lambda span: span)  # A workspace knows its times by identity.
_USUAL = Depth(HELD)
# By family: the depth, the places of the args that are closed, and whether a greater depth failed.
_habits: dict[Hashable, tuple[Depth, set[int], bool]] = {}
_NEW = _USUAL, set[int](), False
_traced: dict[Hashable, set[tuple[int, int, int]]] = {}  # by style, the last trace's marks


class Declined(Exception):
    """SciPy must take this call. Where `functions` were refused, it takes all with this key."""

    def __init__(self, reason: str = "", key: Hashable = None, functions: object = None) -> None:
        self.reason, self.key, self.functions = reason, key, functions

    def report(self, succeeded: bool) -> None:
        """For when SciPy has returned. If it raised instead, its error has said enough."""
        known = any(reason == self.reason for reason, _ in list(_declined.values()))
        if self.functions:
            key = self.key or self.reason
            remember(_declined, key, (self.reason, self.functions), MOST_DECLINED)
        if self.reason and not known and (self.functions or succeeded):
            warn(f"This runs on SciPy itself, at SciPy's speed, since {self.reason}")


def solve(
    fun: Function,
    form: tuple[bool, bool],
    y0: Array,
    args: Args,
    span: tuple[float, float],
    times: Array | None,
    settings: Settings,
    options: Structured,
    events: Events | None,
    bare: bool,
) -> Any:
    """A Solution, or if `bare`, what `parts` gives. `form` has the flags of a SciPyFunction."""
    functions = (fun, *events.functions) if events else (fun,)
    (depth, places, _), given = _habits.get(_family(fun), _NEW) if _habits else _NEW, args
    try:
        how = settings, frozen(options) if options else None, events and events.kinds, form
        rest: Hashable = y0.shape, y0.dtype, times is None, how
        called, args = _closed(functions, given, places) if places else (functions, given)
        key, args = _keyed(called, depth, args, rest)
        core, prob = _kept.get(key, (None, None))
    except NO_KEY:
        rest = key = core = prob = None
    if core and prob and core.unchanged():
        u0 = _start(events, span[0], y0) if events else y0
        sol = core.repeat(u0, args or None, _interned(span), times, None, NO_ARRAYS, bare)
        if sol is not None:
            return sol
        core = core if core.fitted(prob := remake(prob, u0=u0, p=args, tspan=span)) else None
    elif key in _declined or _style(fun, given, rest) in _declined:
        raise Declined
    else:
        core = None
    first = (style := _style(fun, given, rest)) not in _traced
    try:
        if not (core and prob):
            build = partial(_solver, functions, form, y0, span, times, settings, options, events)
            core, prob = (
                _kept_anew(functions, given, rest, build) if rest else build(functions, given)
            )
        sol = core.solve(prob, times, quiet=True)
    except BridgeError as error:
        raise Declined(str(error), key, None if core else functions) from None
    if not sol.success:
        raise Declined(
            f"the compiled solve failed at t={sol.t_final:g} with {sol.retcode} "
            f"({sol.retcode.remedy}). Check SciPy's result from there on."
        )
    # Only at the first call, since a fit takes differences, which a change of solver would ruin.
    brief = first and rest and sol.stats.nf < EVALUATIONS_PER_TRACE
    if brief and not reach_of(functions, [parameter_structure(given).root]):
        raise Declined(UNWATCHED, style, functions)
    return parts(sol) if bare else sol


def _solver(
    origins: Sequence[Function],
    form: tuple[bool, bool],
    y0: Array,
    span: tuple[float, float],
    times: Array | None,
    settings: Settings,
    options: Structured,
    events: Events | None,
    functions: Sequence[Function],
    p: Args,
) -> tuple[SolverCore, ODEProblem]:
    """The model and its events are `functions`, which stand in for the user's `origins`."""
    method, keywords = settings(options, y0, span)
    f: Any = SciPyFunction(functions[0], *form)
    prob = ODEProblem(f, y0.astype(complex if y0.dtype.kind == "c" else float), span, p)
    conditions = [lambda u, p, t, g=g: g(t, u, *p) for g in functions[1:]]
    _check_effects(prob, conditions, origins)
    if events:
        prob, keywords = events.added(prob, keywords, conditions, times is None)
        prob.u0 = _start(events, span[0], y0)
    keywords = {"engine": "builtin", "maxiters": MOST_STEPS} | keywords
    return SolverCore(prob, read_arguments("", prob, method, None, keywords), compiled=True), prob


def _family(fun: Any) -> int:
    """The same for the functions that one line of a script makes. It only guides the depth."""
    fun = fun.func if type(fun) is partial else fun
    return id(getattr(fun, "__code__", type(fun)))


def _style(fun: Function, args: Args, rest: Hashable) -> Hashable:
    """The same for the calls of one loop."""
    return _family(fun), rest, *map(type, args)


def _keyed(
    functions: Sequence[Any], depth: Depth, args: Args, rest: Hashable
) -> tuple[Hashable, Args]:
    """The solver's key, and its p."""
    key: tuple[int, ...] = ()
    for fun in functions:  # Most hold nothing to lift, and that is quickly seen.
        plain = depth is _USUAL and type(fun) is FunctionType
        if not plain or fun.__closure__ or fun.__defaults__ or fun.__kwdefaults__:
            break
        key += id(fun.__code__), id(fun.__globals__)
    else:
        return (key, args and layout(args), rest), args
    lifted = Lifted(functions, depth)
    args = (*args, *lifted.numbers)
    return (lifted.key, layout(args), rest), args


def _closed(functions: Sequence[Function], args: Args, places: set[int]) -> Call:
    """With those of the `args` in closures, where they are lifted like all else that is held."""
    held = {k: x for k, x in enumerate(args) if k in places}

    def close(fun: Function) -> Function:
        return lambda a, b, *given: fun(a, b, *[held.get(k, x) for k, x in enumerate(given)])

    return [*map(close, functions)], tuple([None if k in held else x for k, x in enumerate(args)])


def _needs_original(field: Field, strict: bool) -> bool:
    """p holds copies. `==`, `in` and a dict tell most objects from a copy, and `is` tells all."""
    if isinstance(field, Container):
        own = field.cls.__eq__ is object.__eq__ or (type(field) is Keyed and field.cls is not dict)
        return strict or own
    if isinstance(field, Setting):  # A closure's numbers are lifted only outside p.
        return type(field.value) in (FunctionType, MethodType, partial)
    return strict and bool(getattr(field, "shape", ()))


def _kept_anew(
    functions: Sequence[Function], args: Args, rest: Hashable, build: Builder
) -> tuple[SolverCore, ODEProblem]:
    """Functions that must be traced a second time have all their numbers lifted from then on.

    Where that fails, fewer are.
    """
    family, fields = _family(functions[0]), [parameter_structure(x).root for x in args]
    style, reach = _style(functions[0], args, rest), reach_of(functions, fields)
    (known, _, settled), marks = _habits.get(family, _NEW), _traced.get(style)
    strict = not reach or "is_" in reach.words
    places = {
        k for k, x in enumerate(fields) if any(_needs_original(y, strict) for y in x.within())
    }
    if places:
        functions, args = _closed(functions, args, places)
        fields = [x for k, x in enumerate(fields) if k not in places]
        reach = reach_of(functions, fields)
    depths = [_USUAL, Depth(NONE)] if known.level else [known]
    if reach and (known.level == ALL or not (settled or marks is None)):
        whole = Depth(ALL, reach.unread(), known.changing)
        before, marks = marks or set(), Lifted(functions, whole).marks()
        changed = {x[0] for x in marks - before} & {x[0] for x in before}
        depths = [whole._replace(changing=known.changing | changed), whole, *depths]
    remember(_traced, style, marks or set(), MOST_DECLINED)
    for depth in dict.fromkeys(depths):
        if restore := (lifted := Lifted(functions, depth)).restorer(fields):
            key, p = _keyed(functions, depth, args, rest)
            own = [_restored(restore, k, len(args)) for k in range(len(functions))]
            try:
                kept = build(own if lifted.numbers else functions, p)
            except BridgeError:
                if lifted.numbers:
                    continue
                raise
            habit = depth, places, settled or depth.level < depths[0].level
            if habit != _habits.get(family, _NEW):
                remember(_habits, family, habit, MOST_DECLINED)
            return remember(_kept, key, kept, MOST_KEPT)
    raise AssertionError  # At no depth nothing is copied or lifted, so the loop has left.


def _restored(restore: Callable[..., list[Function]], which: int, count: int) -> Function:
    """It takes the lifted numbers after its `count` other `args`."""
    return lambda *given: restore(*given[2 + count :])[which](*given[: 2 + count])


def parts(sol: Solution) -> tuple[Array, Array, list[int]]:
    return sol._run.t(0), sol._run.rows(0), sol._run.counts(0)


def _start(events: Events, t0: float, y0: Array) -> Array:
    if (u0 := events.start(t0, y0)) is None:
        raise Declined
    return u0


def _check_effects(
    prob: ODEProblem, conditions: Sequence[Function], origins: Sequence[Function]
) -> None:
    """Refuse what a script may rely on under SciPy: a log that `fun` keeps, or its writes to y."""
    base = untraced(prob)
    inputs = [replace(given, persistent=True) for given in inputs_of(base)]
    trace(prob.f, inputs, "fun", like=base.state, origin=origins[0], pure=True)
    for g, origin in zip(conditions, origins[1:], strict=True):
        trace(g, inputs, "an event", origin=origin, pure=True)


def read_times(t: Array, span: tuple[float, float], strictly: bool) -> Array:
    """In Float64, if they are in order and within the span. A loop gives the same again."""
    if t.ndim != 1 or t.dtype.kind not in "fiu" or span[0] == span[1]:
        raise Declined
    read = _in_order if len(t) <= MOST_REMEMBERED else _in_order.__wrapped__
    return read(t.tobytes(), t.dtype, span, strictly)


@lru_cache(maxsize=8)
def _in_order(raw: bytes, dtype: DType, span: tuple[float, float], strictly: bool) -> Array:
    """As a view of bytes, which cannot change, so that a workspace need not read it again."""
    t = np.frombuffer(np.frombuffer(raw, dtype).astype(float).tobytes())
    onward, (low, high) = (t, span) if span[0] < span[1] else (t[::-1], span[::-1])
    rising = onward[:-1] < onward[1:] if strictly else onward[:-1] <= onward[1:]
    if np.count_nonzero(rising) != len(t) - 1 or not (low <= onward[0] and onward[-1] <= high):
        raise Declined
    return t


def pieces_of(sol: Solution) -> Pieces:
    assert isinstance(sol._interpolant, Pieces)
    return sol._interpolant
