"""The memory of a small solve, kept bound to its kernel for the next one.

Allocating a batch and handing it to a kernel takes tens of times as long as a small solve. So the
next solve of the same shape is packed in place, and its result is one copy of a block of memory.
A workspace only ever gives a success. It leaves each error and warning to a Study, by giving None.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import cached_property, partial
from time import perf_counter
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from bridge import checks
from bridge.engines.builtin.dense import Pieces
from bridge.engines.builtin.engine import BOUND_REALS, Bound, BuiltinRunner
from bridge.engines.interface import EVALUATIONS, LENGTH, Array, Batch, DType, Ragged, Result
from bridge.ensemble.members import Members
from bridge.ensemble.variation import nan_proof_slots
from bridge.errors import BridgeError
from bridge.problems.keywords import Keywords, read_saveat
from bridge.problems.problems import time_span
from bridge.results.ensembles import EnsembleSolution
from bridge.results.inputs import labels_of
from bridge.results.run import Run
from bridge.results.solutions import Solution
from bridge.sensitivities.observer import Observer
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
INPUTS, OUTPUTS = ("u0", "p", "abstol"), ("final", "t_final", "counts", "saved", "kept")
STEPS = "tspan", "stops", "labels"  # the times that steps depend on
_RELOAD = object()  # in place of what was last loaded, where it must be worked out anyway
Place = tuple[tuple[int, ...], DType, int]  # an array's shape and dtype, and its offset in a block


class Snapshot(Run):
    """A Run whose arrays are views of a copy of the block, made only when they are read.

    Each workspace has a subclass, whose attributes are what its runs share. So a run is made by
    setting the few others.
    """

    _places: ClassVar[Mapping[str, Place]]
    _states: ClassVar[int]
    _numbers: ClassVar[Array]
    _job: ClassVar[Job]
    _runner: ClassVar[BuiltinRunner | None]  # if the block is all that a second solve needs
    _replays: ClassVar[list[tuple[Snapshot, Bound]]]  # idle blocks, bound to the dense kernel
    _block: Array  # of reals, beginning with `final`
    _table: Timetable
    _ragged: Ragged | None
    _seed: int

    __init__ = object.__init__

    def _view(self, name: str) -> Array:
        shape, dtype, offset = self._places[name]
        return np.ndarray(shape, dtype, self._block, offset)

    @cached_property
    def job(self) -> Job:  # type: ignore[override]
        request = self._job.request
        options = replace(request.options, seed=self._seed)
        return replace(self._job, request=replace(request, options=options))

    @cached_property
    def batch(self) -> Batch:  # type: ignore[override]
        u0, p, abstol = map(self._view, INPUTS)
        return packed(u0, p, abstol, self._table._replace(tspan=self._view("tspan")), self._numbers)

    @cached_property
    def result(self) -> Result:  # type: ignore[override]
        final, t_final, counts, saved, kept = map(self._view, OUTPUTS)
        saves = self._job.request.saves(self._table.grid)
        return Result(final, t_final, counts, saved[:, :saves], kept, self._ragged)

    def interpolant(self, index: int) -> Callable[[Array], Array]:
        # A piece has about as many terms as its step has evaluations.
        if not self._runner or self.counts(0)[EVALUATIONS] * self._states > BOUND_REALS:
            return super().interpolant(index)
        try:
            own, launch = self._replays.pop()
        except IndexError:
            own = type(self)()
            own._block, own._ragged = self._block.copy(), None
            own._table = self._table._replace(**{name: own._view(name) for name in STEPS})
            launch = self._runner.bound(own.batch, own.result, np.zeros(1, np.int64), dense=True)
        own._block[:], own.result.abstol = self._block, None
        pieces = launch() and Pieces(self._runner.request, own.batch, own.result)
        self._replays.append((own, launch))
        return pieces or super().interpolant(index)

    # What a loop most often reads needs neither of those.

    def final(self, index: int) -> Array:
        return self._block[index * self._states : (index + 1) * self._states]

    def counts(self, index: int) -> list[int]:
        return self._view("counts")[index].tolist()

    def ends(self, index: int) -> list[float]:
        return [*self._view("tspan").tolist()[0], self._view("t_final").item(index)]

    def rows(self, index: int) -> Array:
        if self._ragged:
            return self._ragged.rows
        return self._view("saved")[index, : self._view("counts").item(index, LENGTH)]

    def t(self, index: int) -> Array:
        if self._ragged:
            return self._ragged.times
        if not self._table.grid.size:
            return super().t(index)
        return self._table.grid[0, : len(self.rows(index))].astype(self._block.dtype)


def is_worthwhile(study: Study, run: Run) -> bool:
    """Whether solves like this one are small, and alike enough to share their times."""
    plan, result, count = study.plan, run.result, study.source.count
    request = plan.request
    observed = isinstance(study.runner, Observer) and not (request.noise or result.ragged)
    observed &= not request.options.saving.steady
    bindable = isinstance(study.runner, BuiltinRunner) or (observed and run.engine == "builtin")
    if not bindable or study.runner.device != "cpu" or run.variants:
        return False
    if study.workers.slots or study.equations.untraced_effects or study.may_go_stale:
        return False
    size = count * 8 * (request.model.parameters + 3 * request.model.states) + result.saved.nbytes
    return (
        size <= MOST_BYTES
        and (count == 1 or not (plan.times_vary or result.ragged))
        and not (result.ragged and result.ragged.rows.size > BOUND_REALS)
        and request.model.cost * result.counts[:, EVALUATIONS].sum(dtype=float) <= MOST_OPERATIONS
        and bool(result.success.all())
    )


class Workspace:
    """For solves like `run`, whose members differ in the arrays that are `varied`.

    `equations` and `keywords` have what a solve gets where it gives None. The workspace puts
    itself into `idle` whenever it is free. After an interruption it is not: threads may still be
    writing to it. `bind` stands for a runner's `bound`, with a launch that makes a result itself.
    """

    def __init__(
        self,
        study: Study,
        run: Run,
        varied: tuple[str, ...],
        equations: Equations,
        keywords: Keywords,
        idle: list[Workspace | Unbuilt],
        bind: Callable[[Batch, Result, Array], Callable[[], object]] | None = None,
    ) -> None:
        self.plan, self.equations, self.keywords, self.idle = study.plan, equations, keywords, idle
        base, like, request = equations.base, run.batch[:], self.plan.request
        self.count, self.read = len(like), study.variation.read
        self.may_hide_nan, self.noisy = bool(nan_proof_slots(request.model)), bool(request.noise)
        room = _room_for_times(like, spare=request.alone and not bind)
        out = Result.empty(request, self.count, request.saves(room.grid))
        own = {*varied, "abstol"} if "u0" in varied else varied
        inputs = {name: getattr(like, name)[: None if name in own else 1] for name in INPUTS}
        inputs |= {name: getattr(room, name) for name in STEPS}
        self.block, places = _block({name: getattr(out, name) for name in OUTPUTS} | inputs)
        live = {name: np.ndarray(*x[:2], self.block, x[2]) for name, x in places.items()}
        self.u0, self.p, self.abstol = (live.pop(name) for name in INPUTS)
        self.room = room._replace(**{name: live.pop(name) for name in STEPS})
        self.out, self.seeds = Result(**live, ragged=None), np.zeros(1, np.int64)
        self.rows, self.counts = self.out.saved[0], self.out.counts[0].data
        self.ends = self.room.tspan[0].data
        batch = packed(self.u0, self.p, self.abstol, self.room, like.numbers)
        self.launch = (bind or study.runner.bound)(batch, self.out, self.seeds)  # type: ignore[attr-defined]
        self.members = Members(batch.u0, batch.p, batch.tspan, (), base.parameters)

        # The base problem's values are read in Float64, and straight into the batch if they can be.
        direct = base.dtype == np.float64 and not varied
        self.checks_rows = bool(not direct or base.model.frozen or base.model.table_points)
        self.base_u0 = self.u0 if direct else np.empty((1, base.state.size))
        self.base_p = self.p if direct else np.empty((1, base.parameters.size))
        self.write_u0 = base.state.writer(self.base_u0)
        self.write_p = base.parameters.writer(self.base_p)

        shared = {x.name: getattr(run, x.name) for x in fields(Run)}
        shared |= {"_places": places, "_states": base.state.size, "_numbers": like.numbers}
        lone = isinstance(study.runner, BuiltinRunner) and self.count == 1 and not request.noise
        shared |= {"_job": run.job, "_runner": study.runner if lone else None, "_replays": []}
        for name in ("batch", "result", *["job"] * bool(request.noise)):
            del shared[name]
        self.new_run: Callable[[], Snapshot] = type("Snapshot", (Snapshot,), shared)
        self.new_solution = Solution if request.alone else EnsembleSolution

        # What the last solve has left in the arrays.
        self.other_p, self.reload_rows, self.ordinary = True, True, False
        self.tspan = self.saveat = self.times_key = self.u0_key = _RELOAD
        self.table, self.span, self.seed = self.room, Span(base.tspan, base.dtype), 0

    def solve(
        self,
        u0: Structured,
        p: Structured,
        tspan: object,
        saveat: object,
        seed: int | None,
        arrays: Mapping[str, Table] = NO_ARRAYS,
        bare: bool = False,
    ) -> Any:
        """A solution, or None. If `bare`, only its times (where ragged), rows and counts."""
        started = perf_counter()
        try:
            if p is not None:
                self.write_p(0, p)
                self.other_p = True
            elif self.other_p:
                self.base_p[0], self.other_p = self.equations.base.p, False
            if u0 is not None or self.reload_rows:
                if u0 is None:
                    self.base_u0[0] = self.equations.base.u0
                else:
                    self.write_u0(0, u0)
                self.reload_rows = u0 is not None or self.checks_rows
                if self.checks_rows and not self._load_rows(arrays):
                    return None
                if (key := self.u0.tobytes()) != self.u0_key:
                    ordinary = tolerances.is_ordinary(self.u0)
                    if not (ordinary and self.ordinary):
                        self.abstol[:] = self.plan.abstols(self.u0)
                    self.u0_key, self.ordinary = key, ordinary
            if seed is not None:
                self.seeds[0] = self.seed = noise_key(checks.whole("seed", seed, least=0))
            elif self.noisy:
                self.seeds[0] = self.seed = noise_key(self.keywords.get("seed"))
            as_before = tspan is self.tspan and saveat is self.saveat
            if not (as_before or self._load_times(tspan, saveat)):
                return None
            if as_before and self.plan.times_vary:
                table = self.plan.with_stops(self.members, self.span, self.table.grid)
                if not self._load_table(table):
                    return None
        except BridgeError:
            return None
        if self.may_hide_nan and math.isnan(self.p.item(self.p.argmax())):  # argmax finds NaN first
            return None
        if (found := self.launch()) is not True:
            return found or None
        if bare:
            counts, ragged = self.counts.tolist(), self.out.ragged
            rows = ragged.rows if ragged else self.rows[: counts[LENGTH]].copy()
            self.idle.append(self)
            return ragged and ragged.times, rows, counts
        run = self.new_run()
        run._block, run._ragged = self.block.copy(), self.out.ragged
        run._table, run._seed = self.table, self.seed
        if arrays:
            run.labels = labels_of(arrays)
        self.idle.append(self)
        sol = self.new_solution(run)
        sol.timing = 0.0, perf_counter() - started
        return sol

    def _load_rows(self, arrays: Mapping[str, Table]) -> bool:
        base, u0, p = self.equations.base, self.base_u0, self.base_p
        with np.errstate(over="ignore") if base.dtype.itemsize == 4 else nullcontext():
            self.u0[:] = base.state.rows(arrays["u0"], u0[0], base.dtype) if "u0" in arrays else u0
            self.p[:] = base.parameters.rows(arrays["p"], p[0], base.dtype) if "p" in arrays else p
        if base.model.frozen and not all(map(base.model.holds_for, (*p, *self.p))):
            return False
        return not base.model.out_of_order(self.p) and (self.count == 1 or self._differ(arrays))

    def _differ(self, arrays: Mapping[str, Table]) -> bool:
        """Whether the first and last members are enough to show that `Variation` has no warning."""
        if "p" not in arrays:
            return self.noisy or self.u0[0].tolist() != self.u0[-1].tolist()
        first, last = self.p[0].tolist(), self.p[-1].tolist()
        return [first[slot] for slot in self.read] != [last[slot] for slot in self.read]

    def _load_times(self, tspan: object, saveat: Any) -> bool:
        plan, base, ends = self.plan, self.equations.base, self.span.ends
        span: Any = base.tspan if tspan is None else tspan if tspan is ends else time_span(tspan)
        self.ends[0], self.ends[1] = span
        times = self.keywords.get("saveat") if saveat is None else read_saveat("saveat", saveat)
        if times is None and abs(span[1] - span[0]) <= plan.plain_span:
            self.tspan, self.saveat = tspan if tspan is None or tspan is span else _RELOAD, None
            return True
        if self.equations.checks_range:
            check_range(replace(base, u0=self.base_u0[0], p=self.base_p[0], tspan=span))
        follows_p = plan.times_vary or callable(times)
        # These objects cannot change, and `time_span` gives back only a tuple that cannot.
        sealed = type(saveat) is np.ndarray and type(saveat.base) is bytes
        fixed = not saveat.flags.writeable if sealed else saveat is None or type(saveat) is float
        lasts = fixed and not (callable(times) or self.equations.checks_range)
        self.tspan = tspan if lasts and (tspan is None or tspan is span) else _RELOAD
        self.saveat = saveat
        listed = times.tobytes() if isinstance(times, np.ndarray) else times
        if (span, listed) == self.times_key and not follows_p:
            return True
        if bool(listed) != plan.request.options.saving.grid or (follows_p and self.count > 1):
            return False
        if span != ends:
            self.span = Span(span, base.dtype)
        self.times_key = span, listed
        return self._load_table(plan.timetable(self.members, self.span, times, span))

    def _load_table(self, table: Timetable) -> bool:
        room, last = self.room, self.table
        saves, stops = table.grid.shape[1], table.stops.shape[1]
        # The kernel fills what is not used with NaN, so far too much room is no good either.
        if not (saves <= room.grid.shape[1] <= 8 * saves + 16 and stops <= room.stops.shape[1]):
            return False
        if table.grid is not last.grid:
            room.grid[:, :saves], room.grid[:, saves:] = table.grid, np.nan
        if stops < last.stops.size:
            room.stops[:] = np.nan
        if stops:
            room.stops[:, :stops] = table.stops
        if stops and table.labels is not last.labels:
            room.labels[:, :stops] = table.labels
        self.table = table
        return True


class Unbuilt(partial[Workspace]):
    """A workspace that is built when it is first needed, since many solves are never repeated."""

    def solve(self, *values: Structured) -> Any:
        return self().solve(*values)


def _room_for_times(like: Batch, spare: bool) -> Timetable:
    """With some to spare, since a new span may bring more times."""
    saves, stops = (x.shape[1] for x in (like.grid, like.stops))
    saves, stops = (size + size // 2 + 8 if spare and size else size for size in (saves, stops))
    tspan, grid, times = (np.full((1, size), np.nan, like.u0.dtype) for size in (2, saves, stops))
    return Timetable(tspan, grid, times, np.zeros((1, stops, 2), np.int32))


def _block(arrays: Mapping[str, Array]) -> tuple[Array, dict[str, Place]]:
    """Room for arrays like these, side by side, in reals like the first one's."""
    places, size, real = {}, 0, next(iter(arrays.values())).dtype
    for name, array in arrays.items():
        places[name] = array.shape, array.dtype, size
        size += -(-array.nbytes // 8) * 8
    return np.zeros(size // real.itemsize, real), places
