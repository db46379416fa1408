"""Solving a call in SciPy's form on a kept solver, or declining it.

Only a success is ever given. All else is left to SciPy, so that errors and failures are its own.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache
from types import CellType, FunctionType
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
from bridge.solving.reuse import MOST_KEPT, NO_KEY, frozen, function_key, layout, rebinds
from bridge.solving.solver import SolverCore
from bridge.solving.workspace import NO_ARRAYS
from bridge.structure.arrays import REAL_TYPES, Array, Structured
from bridge.tracing import trace

# The method and the keywords of a new solver, from a front's options, y0 and the span.
Choice = tuple[Algorithm | None, dict[str, Any]]
Settings = Callable[[Structured, Array, tuple[float, float]], Choice]
Args = tuple[Structured, ...]
MOST_STEPS = 10**7  # SciPy has no limit, and would take ten minutes over so many
MOST_DECLINED = 256
MOST_REMEMBERED = 2**12  # times. Beyond that, to hash them takes longer than to check them.
MOST_LIFTED = 64  # numbers in one captured array. A longer one is a table, and seldom changes.
_kept: dict[Hashable, tuple[SolverCore, ODEProblem]] = {}
_declined: dict[Hashable, tuple[str, object]] = {}  # why, and what the ids in the key belong to
_interned = lru_cache(maxsize=8)(lambda span: span)  # A workspace knows its times by identity.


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
    given = args
    places: tuple[int, ...] = ()
    try:
        model, places, args = _lifted(fun, args)
        watched = events and tuple([(frozen(g), way, most) for g, way, most in events.each])
        how = settings, frozen(options) if options else None, watched, form
        key: Hashable = model, places, args and layout(args), y0.shape, y0.dtype, times is None, how
        core, prob = _kept.get(key, (None, None))
    except NO_KEY:
        key = core = prob = None
    if core and prob and core.unchanged():
        u0 = _start(events, span[0], y0) if events else y0
        sol = core.repeat(u0, args or None, _interned(span), times, None, NO_ARRAYS, bare)
        if sol is not None:
            return sol
        core = core if core.fitted(prob := remake(prob, u0=u0, p=args, tspan=span)) else None
    elif key in _declined:
        raise Declined
    else:
        core = None
    fun = _with_values(fun, dict.fromkeys(places)) if places else fun  # out of the watch's sight
    try:
        if not (core and prob):
            method, keywords = settings(options, y0, span)
            f: Any = SciPyFunction(_restored(fun, places, len(given)) if places else fun, *form)
            prob = ODEProblem(f, y0.astype(complex if y0.dtype.kind == "c" else float), span, args)
            _check_effects(prob, fun, events)
            if events:
                prob, keywords = events.added(prob, keywords, times is None)
                prob.u0 = _start(events, span[0], y0)
            keywords = {"engine": "builtin", "maxiters": MOST_STEPS} | keywords
            core = SolverCore(prob, read_arguments("", prob, method, None, keywords), compiled=True)
            if key:
                remember(_kept, key, (core, prob), MOST_KEPT)
        sol = core.solve(prob, times, quiet=True)
    except BridgeError as error:
        raise Declined(str(error), key, None if core else (fun, events and events.each)) from None
    if not sol.success:
        raise Declined(
            f"the compiled solve failed at t={sol.t_final:g} with {sol.retcode} "
            f"({sol.retcode.remedy}). Check SciPy's result from there on."
        )
    return parts(sol) if bare else sol


def parts(sol: Solution) -> tuple[Array, Array, list[int]]:
    return sol._run.t(0), sol._run.rows(0), sol._run.counts(0)


def _start(events: Events, t0: float, y0: Array) -> Array:
    if (u0 := events.start(t0, y0)) is None:
        raise Declined
    return u0


def _check_effects(prob: ODEProblem, fun: Function, events: Events | None) -> None:
    """Refuse what a script may rely on under SciPy: a log that `fun` keeps, or its writes to y."""
    base = untraced(prob)
    inputs = [replace(given, persistent=True) for given in inputs_of(base)]
    trace(prob.f, inputs, "fun", like=base.state, origin=fun, pure=True)
    for g, event in zip(events.conditions(), events.each, strict=True) if events else ():
        trace(g, inputs, "an event", origin=event[0], pure=True)


def _lifted(fun: Any, args: Args) -> tuple[object, tuple[int, ...], Args]:
    """Its key without the numbers in its closure, their places, and `args` with them added.

    A fit makes such a closure for each guess, and to trace each would be slower than SciPy is.
    """
    held: list[object] = []
    places: tuple[int, ...] = ()
    plain = type(fun) is FunctionType and not fun.__kwdefaults__
    if not plain or (fun.__closure__ and rebinds(fun.__code__)):
        return frozen(fun), places, args
    for cell in fun.__closure__ or ():
        if _is_numbers(value := cell.cell_contents):
            places, args = (*places, len(places) + len(held)), (*args, value)
        else:
            held.append(value)
    return function_key(fun, held), places, args


def _is_numbers(value: Structured) -> bool:
    cls = type(value)
    if cls is np.ndarray:
        return value.dtype.char == "d" and 0 < value.size <= MOST_LIFTED
    if cls is list or cls is tuple or cls is dict:
        entries = value.values() if cls is dict else value
        return 0 < len(value) <= MOST_LIFTED and REAL_TYPES.issuperset(map(type, entries))
    return cls is float or cls is np.float64


def _with_values(fun: Any, values: dict[int, object]) -> FunctionType:
    """At these places of its closure."""
    cells = [CellType(values[k]) if k in values else x for k, x in enumerate(fun.__closure__)]
    return FunctionType(fun.__code__, fun.__globals__, None, fun.__defaults__, tuple(cells))


def _restored(fun: Function, places: tuple[int, ...], count: int) -> Function:
    """It takes what `_lifted` took out, after its `count` other `args`."""

    def whole(*given: Structured) -> Structured:
        own = dict(zip(places, given[2 + count :], strict=True))
        return _with_values(fun, own)(*given[: 2 + count])

    return whole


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


def step_ends(sol: Solution) -> Array:
    """With the start before them."""
    return np.append(pieces_of(sol).starts[1:], sol.t_final)
