"""Solving one jitted problem, or a small ensemble of it, again and again, as a fit does.

Checking keywords and laying out a request takes many times as long as a small solve. So what a
solve has worked out is kept with the problem, and the next one with the same settings only copies
its `u0` and `p` in. Whatever is unusual takes the ordinary way.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from bridge.engines.builtin.engine import BuiltinRunner
from bridge.engines.builtin.methods import METHODS
from bridge.engines.interface import EVALUATIONS, PLAIN_ABSTOL, Runner
from bridge.ensemble.members import is_shared
from bridge.errors import BridgeError
from bridge.problems import algorithms
from bridge.problems.algorithms import EnsembleGPUKernel, EnsembleSerial, EnsembleThreads
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.problems import Definition, Problem
from bridge.progress import Progress
from bridge.results.ensembles import EnsembleSolution
from bridge.results.run import Run
from bridge.results.snapshots import Frame, Snapshot
from bridge.results.solutions import Solution
from bridge.solving import tolerances
from bridge.solving.plan import Plan
from bridge.structure import tables

Key = tuple[Definition, Any]
MOST_KEPT = 8  # settings, for each problem
MOST_BYTES = 2**20  # that each of them holds
MOST_WORK = 10**8  # operations of f. Beyond them, checking costs nothing to speak of.
REST = 8  # solves that do not try this way, after one that had to start over
_PLAIN = {float, int, bool, str, type(None), np.float64}
_METHODS = {
    type(None),
    *(getattr(algorithms, x) for x in dir(algorithms) if x.removeprefix("GPU") in METHODS),
}
_PLACES = {type(None), EnsembleGPUKernel, EnsembleSerial, EnsembleThreads}
_kept: WeakKeyDictionary[Definition, dict[Hashable, _Again]] = WeakKeyDictionary()


class _Unknown(Exception):
    """A value that may change unseen."""


def settings(prob: Any, alg: Any, where: Any, keywords: Mapping[str, Any]) -> Key | None:
    """What must be equal for a solve to go as an earlier one did, or None if it cannot be told."""
    varied = None
    try:
        if type(prob) is EnsembleProblem:
            if where is None and type(alg) in _PLACES:
                alg, where = None, alg
            varied, prob = _varied(prob, where), prob.prob
        elif where is not None or not isinstance(prob, Problem):
            return None
        definition, u0, tspan = prob.definition, prob._u0, prob.tspan
        if definition.traced is None or type(alg) not in _METHODS:
            return None
        if definition.keywords:
            keywords = {**definition.keywords, **keywords}
        values = (
            (*keywords.values(), *tspan) if type(tspan) is tuple else (*keywords.values(), [tspan])
        )
        types = tuple(map(type, values))
        return definition, (
            type(alg),
            varied,
            keywords.get("engine") or os.environ.get("BRIDGE_ENGINE"),
            u0.dtype if type(u0) is np.ndarray else _precision(u0),
            tuple(keywords),
            types,
            values if _PLAIN.issuperset(types) else _frozen(values),
        )
    except (_Unknown, BridgeError):
        return None


def _varied(ensemble: EnsembleProblem, where: Any) -> Hashable:
    arrays, kept_whole = ensemble.arrays, not (ensemble.output_func or ensemble.reduction)
    if not (arrays and "tspan" not in arrays and kept_whole and type(where) in _PLACES):
        raise _Unknown
    return where, *[(name, tables.length(name, given)) for name, given in arrays.items()]


def _frozen(value: Any) -> Any:
    cls = type(value)
    if cls in _PLAIN:
        return cls, value
    if cls is np.ndarray and value.dtype.kind == "f":
        return value.dtype, value.shape, value.tobytes()
    if cls is tuple or cls is list:
        return tuple(map(_frozen, value))
    raise _Unknown


def _precision(u0: Any) -> str:
    if not _PLAIN.issuperset(map(type, u0 if type(u0) in (list, tuple) else [u0])):
        raise _Unknown
    return "d"


def remember(key: Key, plan: Plan, run: Run, runner: Runner) -> None:
    definition, request, kept = key[0], plan.request, key[0].traced
    as_jitted = kept is not None and request.model is kept.model and not kept.model.frozen
    alike = not (run.variants or request.noise) and (len(run.batch) == 1 or not run.saving.ragged)
    if not (as_jitted and alike and isinstance(runner, BuiltinRunner)):
        return
    frame, evaluations = Frame(run), run.result.counts[:, EVALUATIONS]
    small = runner.device == "cpu" and frame.size <= MOST_BYTES
    if small and request.model.cost * evaluations.sum(dtype=float) <= MOST_WORK:
        known = _kept.setdefault(definition, {})
        if len(known) >= MOST_KEPT:
            known.clear()
        known.setdefault(key[1], _Again(plan, frame, runner))


def solve_again(key: Key, prob: Any) -> Solution | EnsembleSolution | None:
    known = _kept.get(key[0])
    again = known.get(key[1]) if known else None
    if not (again and again.lock.acquire(False)):
        return None
    try:
        if again.resting:
            again.resting -= 1
            return None
        if (sol := again.solve(prob)) is None:
            again.resting = REST
        return sol
    except BaseException:
        _kept.pop(key[0], None)  # threads may still be at work in its memory
        raise
    finally:
        again.lock.release()


class _Again:
    def __init__(self, plan: Plan, frame: Frame, runner: BuiltinRunner) -> None:
        self.runner = runner
        self.base, self.frame, self.own_abstol = plan.base, frame, plan.abstol is None
        self.lock, self.resting = Lock(), 0
        self.launch: Callable[[], bool] | None = None

    def prepare(self) -> Callable[[], bool]:
        base, self.block = self.base, bytearray(self.frame.size)
        live = Snapshot(self.frame, self.block)
        self.batch, self.out = live.batch, live.result
        self.batch.abstol[:] = self.frame.like.abstol
        self.direct = len(self.batch) == 1 and base.dtype == np.float64
        self.u0, self.p = (
            rows if self.direct else np.empty(rows[:1].shape)
            for rows in (live.batch.u0, live.batch.p)
        )
        self.write_u0, self.write_p = base.state.writer(self.u0), base.parameters.writer(self.p)
        return self.runner.bound(self.batch, self.out)

    def solve(self, prob: Any) -> Solution | EnsembleSolution | None:
        clock, alone = Progress(), type(prob) is not EnsembleProblem
        launch = self.launch = self.launch or self.prepare()
        single, arrays = (prob, {}) if alone else (prob.prob, prob.arrays)
        try:
            self.write_u0(0, single._u0)
            self.write_p(0, single.p)
            if (arrays or not self.direct) and not self.spread(arrays):
                return None
        except BridgeError:
            return None
        if self.own_abstol:
            self.choose_abstol("u0" in arrays)
        if not launch():
            return None
        run = Snapshot(self.frame, self.block.copy(), self.out.ragged)
        sol = Solution(run) if alone else EnsembleSolution(run)
        sol.timing = clock
        clock.close()
        return sol

    def spread(self, arrays: Mapping[str, Any]) -> bool:
        """Fill the batch. False if its members may all be the same, which calls for a warning."""
        base, u0, p = self.base, self.batch.u0, self.batch.p
        with np.errstate(over="ignore"):
            for name, structure, row, rows in (
                ("u0", base.state, self.u0[0], u0),
                ("p", base.parameters, self.p[0], p),
            ):
                rows[:] = structure.rows(arrays[name], row, base.dtype) if name in arrays else row
        return len(u0) == 1 or not (is_shared(p) and is_shared(u0))

    def choose_abstol(self, varied: bool) -> None:
        u0, abstol = self.batch.u0, self.batch.abstol
        least = 0 if varied else min(filter(None, map(abs, u0[0].tolist())), default=0)
        if least >= tolerances.SMALL:
            abstol.fill(PLAIN_ABSTOL)
        else:
            abstol[:] = tolerances.absolute(None, u0)
