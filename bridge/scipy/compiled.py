"""Solving a call in SciPy's form on a kept solver, or declining it.

Only a success is ever given. All else is left to SciPy, so that errors and failures are its own.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from types import CellType, FunctionType
from typing import Any

import numpy as np

from bridge.engines.builtin.dense import Pieces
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
from bridge.solving.reuse import MOST_KEPT, NO_KEY, frozen, layout, rebinds
from bridge.solving.solver import SolverCore
from bridge.structure.arrays import REAL_TYPES, Array, Structured
from bridge.tracing import trace

# The method and the keywords of a new solver, from a front's options, y0 and the span.
Choice = tuple[Algorithm | None, dict[str, Any]]
Settings = Callable[[Structured, Array, tuple[float, float]], Choice]
MOST_STEPS = 10**7  # SciPy has no limit, and would take ten minutes over so many
MOST_DECLINED = 256
MOST_LIFTED = 64  # numbers in one captured array. A longer one is a table, and seldom changes.
_kept: dict[Hashable, tuple[SolverCore, ODEProblem]] = {}
_declined: dict[Hashable, tuple[str, object]] = {}  # why, and what the ids in the key belong to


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
    args: tuple[Structured, ...],
    span: tuple[float, float],
    times: Array | None,
    settings: Settings,
    options: Structured,
    events: Events | None = None,
) -> Solution:
    """`form` has the flags of a SciPyFunction."""
    count = len(args)
    places: tuple[int, ...] = ()
    if type(fun) is FunctionType and fun.__closure__:
        fun, places, args = _lifted(fun, args)
    try:
        model = frozen(fun), form, places, events and frozen(events.each), layout(args)
        marks = frozen(options) if options else None
        key: Hashable = model, y0.shape, y0.dtype, times is None, settings, marks
        core, prob = _kept.get(key, (None, None))
    except NO_KEY:
        key = core = prob = None
    if core and core.unchanged():
        u0 = _start(events, span[0], y0) if events else y0
        if isinstance(sol := core.repeat(u0, args, span, times, None), Solution):
            return sol
        prob = prob and remake(prob, u0=u0, p=args, tspan=span)
        core = core if prob and core.fitted(prob) else None
    elif key in _declined:
        raise Declined
    else:
        core = None
    try:
        if not (core and prob):
            method, keywords = settings(options, y0, span)
            f: Any = SciPyFunction(_restored(fun, places, count) if places else fun, *form)
            prob = ODEProblem(f, y0.astype(np.result_type(y0, float)), span, args)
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
    return sol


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


def _lifted(
    fun: FunctionType, args: tuple[Structured, ...]
) -> tuple[FunctionType, tuple[int, ...], tuple[Structured, ...]]:
    """The function without the numbers in its closure, their places, and `args` with them added.

    A fit makes such a closure for each guess, and to trace each would be slower than SciPy is.
    """
    cells, places = list(fun.__closure__ or ()), []
    for place, cell in enumerate(() if fun.__kwdefaults__ or rebinds(fun.__code__) else cells):
        with suppress(ValueError):  # The variable has no value yet.
            if _is_numbers(value := cell.cell_contents):
                places.append(place)
                cells[place], args = _BLANK, (*args, value)
    return (_with_cells(fun, cells) if places else fun), tuple(places), args


_BLANK = CellType(None)


def _is_numbers(value: Structured) -> bool:
    cls = type(value)
    if cls is np.ndarray:
        return value.dtype.char == "d" and 0 < value.size <= MOST_LIFTED
    if cls is list or cls is tuple or cls is dict:
        entries = value.values() if cls is dict else value
        return 0 < len(value) <= MOST_LIFTED and REAL_TYPES.issuperset(map(type, entries))
    return cls is float or cls is np.float64


def _with_cells(fun: FunctionType, cells: list[CellType]) -> FunctionType:
    return FunctionType(fun.__code__, fun.__globals__, None, fun.__defaults__, tuple(cells))


def _restored(fun: Any, places: tuple[int, ...], count: int) -> Function:
    """It takes what `_lifted` took out, after its `count` other `args`."""

    def whole(*given: Structured) -> Structured:
        own = dict(zip(places, given[2 + count :], strict=True))
        cells = [CellType(own[k]) if k in own else x for k, x in enumerate(fun.__closure__)]
        return _with_cells(fun, cells)(*given[: 2 + count])

    return whole


def pieces_of(sol: Solution) -> Pieces:
    assert isinstance(sol._interpolant, Pieces)
    return sol._interpolant


def step_ends(sol: Solution) -> Array:
    """With the start before them."""
    return np.append(pieces_of(sol).starts[1:], sol.t_final)
