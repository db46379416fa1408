"""Solving one jitted problem again and again, as a fit does.

Checking keywords and laying out a request takes ten times as long as a small solve. So what a
solve has worked out is kept with the problem, and the next one with the same settings only copies
its `u0` and `p` in. Whatever is unusual takes the ordinary way.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from threading import Lock
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from bridge.engines.builtin.engine import BuiltinRunner
from bridge.engines.interface import PLAIN_ABSTOL, Batch
from bridge.errors import BridgeError
from bridge.problems.algorithms import Algorithm
from bridge.problems.problems import Definition, Problem
from bridge.progress import Progress
from bridge.results.run import Run
from bridge.results.solutions import Solution
from bridge.solving import tolerances
from bridge.solving.plan import Plan

MOST_KEPT = 8  # settings, for each problem
_PLAIN = {float, int, bool, str, type(None), np.float64}
_kept: WeakKeyDictionary[Definition, dict[Hashable, _Again]] = WeakKeyDictionary()


def settings(prob: Any, alg: Any, keywords: Mapping[str, Any]) -> Hashable | None:
    """What must be equal for a solve to go as an earlier one did, or None if it cannot be told."""
    if not isinstance(prob, Problem) or prob.definition.traced is None:
        return None
    if alg is not None and not (isinstance(alg, Algorithm) and not vars(alg)):
        return None
    given = [prob.tspan, *{**prob.definition.keywords, **keywords}.items()]
    key: list[Any] = [
        type(alg),
        os.environ.get("BRIDGE_ENGINE"),
        _precision(prob._u0),
        *map(_frozen, given),
    ]
    return None if _UNKNOWN in key else tuple(key)


_UNKNOWN = object()


def _frozen(value: Any) -> Any:
    cls = type(value)
    if cls in _PLAIN:
        return cls, value
    if cls is np.ndarray and value.dtype.kind == "f":
        return value.dtype, value.shape, value.tobytes()
    if cls is tuple or cls is list:
        parts = tuple(map(_frozen, value))
        return _UNKNOWN if _UNKNOWN in parts else parts
    return _UNKNOWN


def _precision(u0: Any) -> Any:
    if isinstance(u0, np.ndarray):
        return u0.dtype.char
    entries = u0 if type(u0) in (list, tuple) else [u0]
    return "d" if _PLAIN.issuperset(map(type, entries)) else _UNKNOWN


def remember(prob: Problem, key: Hashable, plan: Plan, run: Run) -> None:
    kept, runner = prob.definition.traced, run.runner
    as_jitted = kept is not None and plan.request.model is kept.model and not kept.model.frozen
    if as_jitted and isinstance(runner, BuiltinRunner) and runner.can_repeat:
        known = _kept.setdefault(prob.definition, {})
        if len(known) >= MOST_KEPT:
            known.clear()
        known.setdefault(key, _Again(plan, run))


def solve_again(prob: Problem, key: Hashable) -> Solution | None:
    again = _kept.get(prob.definition, {}).get(key)
    if again is None or not again.lock.acquire(blocking=False):
        return None
    try:
        return again.solve(prob)
    finally:
        again.lock.release()


class _Again:
    def __init__(self, plan: Plan, run: Run) -> None:
        base = plan.base
        self.plan, self.runner, self.job, self.lock = plan, run.runner, run.job, Lock()
        self.batch, self.saves = run.batch, run.result.saved.shape[1]
        self.u0, self.p = np.empty((1, base.state.size)), np.empty((1, base.parameters.size))
        self.write_u0, self.write_p = base.state.writer(self.u0), base.parameters.writer(self.p)
        self.plain = np.full(self.u0.shape, PLAIN_ABSTOL, base.dtype)
        self.repeat: Any = None

    def solve(self, prob: Problem) -> Solution | None:
        start, plan, old = perf_counter(), self.plan, self.batch
        try:
            self.write_u0(0, prob._u0)
            self.write_p(0, prob.p)
        except BridgeError:
            return None
        u0, p = self.u0.astype(plan.base.dtype), self.p.astype(plan.base.dtype)
        abstol = old.abstol
        if plan.abstol is None:
            ordinary = min(filter(None, map(abs, u0[0].tolist())), default=0) >= tolerances.SMALL
            abstol = self.plain if ordinary else tolerances.absolute(None, u0)
        batch = Batch(
            u0, p, old.tspan, abstol, old.grid, old.stops, old.labels, old.numbers, old.variants
        )
        self.repeat = self.repeat or self.runner.repeater(batch, self.saves)  # type: ignore[attr-defined]
        if (result := self.repeat(batch)) is None:
            return None
        saving, parameters = plan.request.options.saving, plan.base.parameters
        sol = Solution(Run(self.runner, batch, result, saving, plan.layout, parameters, self.job))
        sol.timing = Progress()
        sol.timing.running = perf_counter() - start
        return sol
