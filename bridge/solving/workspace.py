"""The memory of a small solve, kept bound to its kernel for the next one.

Allocating a batch and handing it to a kernel takes tens of times as long as a small solve. So the
next solve of the same shape is packed in place, and its result is one copy of a block of memory.
A workspace only ever gives a success. It leaves each error and warning to a Study, by giving None.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from time import perf_counter
from types import MappingProxyType

import numpy as np

from bridge import checks
from bridge.engines.builtin.engine import BuiltinRunner
from bridge.engines.interface import EVALUATIONS, Array, Batch, DType, Ragged, Result
from bridge.ensemble.members import Members
from bridge.ensemble.variation import nan_proof_slots
from bridge.errors import BridgeError
from bridge.problems.keywords import Keywords, read_saveat
from bridge.problems.problems import time_span
from bridge.results.ensembles import EnsembleSolution
from bridge.results.run import Run
from bridge.results.solutions import Solution
from bridge.solving import tolerances
from bridge.solving.equations import Equations
from bridge.solving.float32 import check_range
from bridge.solving.job import Job
from bridge.solving.plan import noise_key, packed
from bridge.solving.study import Study
from bridge.solving.times import Span, Timetable
from bridge.structure.arrays import Structured
from bridge.structure.tables import Table

# Beyond either of these, setting up is a small part of a solve.
MOST_BYTES, MOST_OPERATIONS = 2**20, 10**8
NO_ARRAYS: Mapping[str, Table] = MappingProxyType({})
OUTPUTS = "final", "t_final", "counts", "saved", "kept"
Place = tuple[tuple[int, ...], DType, int]  # an array's shape and dtype, and its offset in a block


class Snapshot(Run):
    """A Run whose arrays are views of a copy of the block, made only when they are read."""

    _block: Array  # of reals, beginning with `final`
    _places: Mapping[str, Place]
    _states: int
    _table: Timetable
    _numbers: Array
    _job: Job
    _ragged: Ragged | None = None
    _seed: int = 0

    def _view(self, name: str) -> Array:
        shape, dtype, offset = self._places[name]
        return np.ndarray(shape, dtype, self._block, offset)

    @cached_property
    def job(self) -> Job:  # type: ignore[override]
        if not (request := self._job.request).noise:
            return self._job
        options = replace(request.options, seed=self._seed)
        return replace(self._job, request=replace(request, options=options))

    @cached_property
    def batch(self) -> Batch:  # type: ignore[override]
        u0, p, abstol = map(self._view, ("u0", "p", "abstol"))
        return packed(u0, p, abstol, self._table, self._numbers)

    @cached_property
    def result(self) -> Result:  # type: ignore[override]
        final, t_final, counts, saved, kept = map(self._view, OUTPUTS)
        saves = self._job.request.saves(self._table.grid)
        return Result(final, t_final, counts, saved[:, :saves], kept, self._ragged)

    def final(self, index: int) -> Array:
        return self._block[index * self._states : (index + 1) * self._states]


def is_worthwhile(study: Study, run: Run) -> bool:
    """Whether solves like this one are small, and alike enough to share their times."""
    plan, result, count = study.plan, run.result, study.source.count
    request = plan.request
    if not isinstance(study.runner, BuiltinRunner) or run.device != "cpu" or run.variants:
        return False
    if study.workers.slots or study.batch_size or study.equations.untraced_effects:
        return False
    size = count * 8 * (request.model.parameters + 3 * request.model.states) + result.saved.nbytes
    return (
        size <= MOST_BYTES
        and (count == 1 or not (plan.times_vary or request.options.saving.ragged))
        and request.model.cost * result.counts[:, EVALUATIONS].sum(dtype=float) <= MOST_OPERATIONS
        and bool(result.success.all())
    )


class Workspace:
    """For solves like `run`, whose members differ in the arrays that are `varied`.

    `equations` and `keywords` have what a solve gets where it gives None. The workspace puts
    itself into `idle` whenever it is free. After an interruption it is not: threads may still be
    writing to it.
    """

    def __init__(
        self,
        study: Study,
        run: Run,
        varied: tuple[str, ...],
        equations: Equations,
        keywords: Keywords,
        idle: list[Workspace],
    ) -> None:
        assert isinstance(study.runner, BuiltinRunner)
        self.plan = plan = study.plan
        self.equations, self.keywords, self.idle = equations, keywords, idle
        base, like, request = equations.base, run.batch[:], plan.request
        self.count, self.read = len(like), study.variation.read
        self.may_hide_nan = bool(nan_proof_slots(request.model))
        self.kind = Solution if request.alone else EnsembleSolution
        # A trajectory on its own gets room to spare, since a new span brings more or fewer times.
        times, stops = (
            x.shape[1] + (x.shape[1] // 2 + 8) * (request.alone and x.size > 0)
            for x in (like.grid, like.stops)
        )
        rows = (np.zeros((1, size), base.dtype) for size in (2, times, stops))
        self.table = Timetable(*rows, np.zeros((1, stops, 2), np.int32))  # type: ignore[call-arg]
        out = Result.empty(request, self.count, request.saves(self.table.grid))
        inputs = {"u0": like.u0, "p": like.p, "abstol": like.abstol}
        own = {*varied, "abstol"} if "u0" in varied else varied
        self.block, places = _block(
            {name: getattr(out, name) for name in OUTPUTS}
            | {name: x if name in own else x[:1] for name, x in inputs.items()}
        )
        live = {name: np.ndarray(*x[:2], self.block, x[2]) for name, x in places.items()}
        self.u0, self.p, self.abstol = live["u0"], live["p"], live["abstol"]
        self.out, self.seed = (
            Result(**{k: live[k] for k in OUTPUTS}, ragged=None),
            np.zeros(1, np.int64),
        )
        batch = packed(self.u0, self.p, self.abstol, self.table, like.numbers)
        self.launch = study.runner.bound(batch, self.out, self.seed)
        self.members = Members(batch.u0, batch.p, batch.tspan, (), base.parameters)
        # The base problem's values are read in Float64, and straight into the batch if they can be.
        self.direct = base.dtype == np.float64 and not varied
        self.base_u0, self.base_p = (
            x if self.direct else np.empty(x[:1].shape) for x in (self.u0, self.p)
        )
        self.write_u0, self.write_p = (
            base.state.writer(self.base_u0),
            base.parameters.writer(self.base_p),
        )
        self.shared = {k: x for k, x in vars(run).items() if k not in ("job", "batch", "result")}
        self.shared |= {"_places": places, "_states": base.state.size}
        self.shared |= {"_numbers": like.numbers, "_job": run.job}
        self.always_load = not self.direct or bool(base.model.frozen or base.noise)
        self.always_load |= plan.times_vary or callable(keywords.get("saveat"))
        self.must_load = self.other_p = True
        self.last_u0: bytes | None = None
        self.last_times: object = None
        idle.append(self)

    def solve(
        self,
        u0: Structured,
        p: Structured,
        tspan: object,
        saveat: object,
        seed: int | None,
        arrays: Mapping[str, Table] = NO_ARRAYS,
    ) -> Solution | EnsembleSolution | None:
        started = perf_counter()
        try:
            if p is not None:
                self.write_p(0, p)
                self.other_p = True
            elif self.other_p:
                self.base_p[0], self.other_p = self.equations.base.p, False
            if self.must_load or not (u0 is tspan is saveat is seed is None):
                self.must_load = self.always_load or not (u0 is tspan is saveat is None)
                if not (self._load_rows(u0, arrays) and self._load_times(tspan, saveat, seed)):
                    return None
        except BridgeError:
            return None
        if self.may_hide_nan and math.isnan(self.p.item(self.p.argmax())):  # argmax finds NaN first
            return None
        if not self.launch():
            return None
        run = object.__new__(Snapshot)
        run.__dict__ = self.shared.copy()
        run._block, run._ragged = self.block.copy(), self.out.ragged
        self.idle.append(self)
        sol = self.kind(run)
        sol.timing = 0.0, perf_counter() - started
        return sol

    def _load_rows(self, u0: Structured, arrays: Mapping[str, Table]) -> bool:
        base = self.equations.base
        if u0 is None:
            self.base_u0[0] = base.u0
        else:
            self.write_u0(0, u0)
        if not self.direct:
            self._spread(arrays)
        if base.model.frozen and not all(map(base.model.holds_for, (*self.base_p, *self.p))):
            return False
        if (now := self.u0.tobytes()) != self.last_u0:
            self.abstol[:], self.last_u0 = tolerances.absolute(self.plan.abstol, self.u0), now
        return self.count == 1 or self._differ(arrays)

    def _spread(self, arrays: Mapping[str, Table]) -> None:
        base = self.equations.base
        with np.errstate(over="ignore"):
            for name, structure, row, rows in (
                ("u0", base.state, self.base_u0[0], self.u0),
                ("p", base.parameters, self.base_p[0], self.p),
            ):
                rows[:] = structure.rows(arrays[name], row, base.dtype) if name in arrays else row

    def _differ(self, arrays: Mapping[str, Table]) -> bool:
        """Whether the first and last members are enough to show that `Variation` has no warning."""
        if "p" in arrays:
            first, last = self.p[0].tolist(), self.p[-1].tolist()
            return any(first[slot] != last[slot] for slot in self.read)
        return bool(self.plan.request.noise) or self.u0[0].tolist() != self.u0[-1].tolist()

    def _load_times(self, tspan: object, saveat: object, seed: int | None) -> bool:
        plan, base, live = self.plan, self.equations.base, self.table
        span = base.tspan if tspan is None else time_span(tspan)
        times = self.keywords.get("saveat") if saveat is None else read_saveat("saveat", saveat)
        if self.always_load or seed is not None:
            seed = (
                self.keywords.get("seed") if seed is None else checks.whole("seed", seed, least=0)
            )
            if base.noise:
                self.seed[0] = self.shared["_seed"] = noise_key(seed)
            if self.equations.checks_range:
                check_range(replace(base, u0=self.base_u0[0], p=self.base_p[0], tspan=span))
        key = span, times.tobytes() if isinstance(times, np.ndarray) else times
        varies = plan.times_vary or callable(times)
        if key == self.last_times and not varies:
            return True
        if (key[1] not in (None, b"")) != plan.request.options.saving.grid or (
            varies and self.count > 1
        ):
            return False
        table = plan.timetable(self.members, Span(span, base.dtype), times, span)
        saves, stops = table.grid.shape[1], table.stops.shape[1]
        if not (saves <= live.grid.shape[1] <= 8 * saves + 16 and stops <= live.stops.shape[1]):
            return False
        live.tspan[:] = table.tspan
        if live.grid.size:
            live.grid.fill(np.nan)
            live.grid[:, :saves] = table.grid
        if live.stops.size:
            live.stops.fill(np.nan)
            live.stops[:, :stops], live.labels[:, :stops] = table.stops, table.labels
        self.shared["_table"], self.last_times = table, key
        return True


def _block(arrays: Mapping[str, Array]) -> tuple[Array, dict[str, Place]]:
    """Room for arrays like these, side by side, in reals like the first one's."""
    places, size, real = {}, 0, next(iter(arrays.values())).dtype
    for name, array in arrays.items():
        places[name] = array.shape, array.dtype, size
        size += -(-array.nbytes // 8) * 8
    return np.zeros(size // real.itemsize, real), places
