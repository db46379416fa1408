"""One call of a solver: packing its members, and getting them through the chunk loop."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TypeVar

import numpy as np

from bridge.engines.builtin import engine as builtin
from bridge.engines.builtin.moments import block_moments
from bridge.engines.builtin.targets.cpu import CPUTarget
from bridge.engines.builtin.targets.cuda import NoRoom
from bridge.engines.interface import (
    Array,
    Batch,
    NoiseKey,
    Request,
    Result,
    Runner,
    parameters_read,
)
from bridge.ensemble import moments
from bridge.ensemble.columns import Columns
from bridge.ensemble.derived import check_converted, check_derived
from bridge.ensemble.members import Members, is_shared, members_of
from bridge.ensemble.sources import Fixed, GridSource, Source, take_compact
from bridge.ensemble.tally import Tally
from bridge.ensemble.variation import Variation
from bridge.ensemble.workers import Workers, workers_for
from bridge.errors import BridgeValueError
from bridge.graph.model import Model
from bridge.problems.algorithms import EnsembleDistributed
from bridge.results.compact import Compact, pieces
from bridge.results.run import Inputs, Run, Settings
from bridge.solving.arguments import Arguments
from bridge.solving.chunks import LazyBatch, Part, chunk_size, chunks, solve_into_memory
from bridge.solving.equations import Equations
from bridge.solving.job import Job
from bridge.solving.plan import Plan
from bridge.solving.resident import is_gpu
from bridge.solving.variants import check_effects
from bridge.tracing.trace import read_apart

T = TypeVar("T")
AssignVariants = Callable[[Members, Batch], tuple[Batch, tuple[Model, ...]]]
MakeRun = Callable[[Result], Run]
_slots_read = lru_cache(maxsize=4)(parameters_read)  # a solver brings one model again and again


class Study:
    """A problem on its own is a study of one member."""

    def __init__(
        self,
        arguments: Arguments,
        equations: Equations,
        plan: Plan,
        source: Source,
        assign: AssignVariants,
        fixed: Fixed | None,
    ) -> None:
        self.fixed = fixed  # if the ensemble has functions of its own
        self.equations, self.plan, self.source, self.assign = equations, plan, source, assign
        self.workers, self.keywords = _workers(arguments.distributed), arguments.keywords
        self.batch_size = arguments.keywords.get("batch_size")
        engine = arguments.keywords.get("engine")
        if not (request := plan.request).threads and self.workers.threads:
            request = replace(request, threads=self.workers.threads)
        if request.keep and engine == "julia":
            raise BridgeValueError(
                "keep=OverTime and keep=AtEvents run only on the built-in engine."
            )
        self.job = Job(request, engine or ("builtin" if request.keep else None), source.count)
        # What untraced functions read of p is not known, and for one member it is of no interest.
        known = source.count > 1 and not (plan.times_vary or request.whole)
        read = _slots_read(request.model) if known else range(request.model.parameters)
        self.variation = Variation(source, read, bool(request.noise))
        self.tally = Tally()
        self.may_go_stale = False
        self.devices: set[str] = set()

    def check_columns(self, output_func: object) -> None:
        plan, model = self.plan, self.plan.request.model
        read = range(model.parameters) if plan.request.whole else _slots_read(model)
        untraced = [*filter(callable, (plan.saveat, *plan.stops.values(), output_func))]
        doubts = check_derived(self.source, read, untraced), check_converted(self.source)
        missed = len(read) < model.parameters and read_apart(plan.base.parameters).difference(read)
        self.may_go_stale = any(doubts) or bool(missed)

    @cached_property
    def runner(self) -> Runner:
        return self.job.runner()

    def settings(self) -> Settings:
        return replace(self.job, engine=self.runner.engine).settings(self.plan.abstol)

    def reseed(self, seed: int) -> None:
        request = self.job.request
        request = replace(request, options=replace(request.options, seed=NoiseKey.of(seed)))
        self.job = replace(self.job, request=request)

    def pack(
        self, numbers: Sequence[int], repeat: int = 1, for_gpu: bool = False, compact: bool = False
    ) -> tuple[Members, Job, Batch | LazyBatch | Compact]:
        """These members. If they are lazy or `compact`, only the batch tells each one's values."""
        plan, source, job = self.plan, self.source, self.job
        lazy: GridSource | Columns | None = None
        if isinstance(numbers, range) and repeat == 1 and not plan.times_vary:
            if isinstance(source, GridSource):
                lazy, members = source, source.take(numbers[:1])
            elif for_gpu and (lazy := Columns.of(source, numbers, self.variation.read)):
                members = lazy.telling
        varied, size = None, source.base.parameters.size
        if lazy:
            self._look_at(members)
        elif compact and not plan.times_vary and pieces(len(numbers), size)[1:]:
            members, varied = take_compact(source, numbers, repeat, self._look_at)
        else:
            self._look_at(members := source.take(numbers, repeat))
        batch = plan.batch(members, repeat)
        if not members.variants:
            check_effects(self.equations.untraced_effects, batch.labels)
            if lazy and isinstance(numbers, range):
                return members, job, LazyBatch(plan, lazy, numbers, batch[:1])
            return members, job, Compact(batch, varied) if varied else batch
        batch, models = self.assign(members, batch)
        return members, replace(job, variants=models), batch

    def _look_at(self, members: Members) -> None:
        self.variation.add(members)
        self.variation.check_nan(members, self.job.request.model)

    def part(self, numbers: Sequence[int], repeat: int = 1) -> tuple[Part, MakeRun]:
        engine, device, plan = self.runner.engine, self.runner.device, self.plan
        for_gpu = is_gpu(self.runner) and not self.workers.slots
        members, job, batch = self.pack(numbers, repeat, for_gpu, compact=True)
        job = job if job.engine else replace(job, engine=engine)
        structure, variants, kept = members.parameters, members.variants, self.equations.kept

        def run_of(result: Result) -> Run:
            known = plan.layout, structure, engine, device, kept, variants, self.source.labels
            return Run(job, batch, result, *known, prob=self.equations.prob)

        return Part(job.request, job.runner, batch, numbers), run_of

    def in_memory(self, on_device: bool = False) -> Run:
        """All trajectories, in one result."""
        numbers = range(self.source.count)
        engine, device = self.runner.engine, self.runner.device
        if on_device and (engine != "builtin" or device == "cpu"):
            raise BridgeValueError(
                f"on_device=True needs the built-in engine on a GPU; got {engine} on {device}."
            )
        part, run_of = self.part(numbers)
        if not on_device:
            self.plan.check_room(len(numbers), part.request.saves(part.batch.grid))
        result, self.devices = solve_into_memory(part, self.batch_size, self.workers, on_device)
        self.tally.add(Tally.of(result.codes, numbers))
        run = run_of(result)
        run.device = ", ".join(sorted(self.devices))
        return run

    @cached_property
    def saves(self) -> int:
        """Of the base problem, which stands for all members in sizing the chunks."""
        return self.plan.request.saves(self.plan.batch(members_of(self.plan.base, ())).grid)

    def chunk_size(self, count: int) -> int:
        return self.batch_size or chunk_size(
            self.plan.request, self.saves, self.runner.device, count, self.workers
        )

    def _streamed(
        self,
        work: Callable[[Part], tuple[T, set[str]]],
        workers: Workers,
        numbers: Sequence[int],
        repeat: int = 1,
        multiple: int = 1,
    ) -> Iterator[tuple[Part, MakeRun, T]]:
        """What `work` makes of each chunk. Members are packed only as their chunk comes due."""
        sent: deque[tuple[Part, MakeRun]] = deque()

        def task(which: slice) -> Callable[[], tuple[T, set[str]]]:
            sent.append(self.part(numbers[which], repeat))
            return partial(work, sent[-1][0])

        size = -(-self.chunk_size(len(numbers)) // multiple) * multiple
        for _, (value, devices) in chunks(len(numbers), size, task, workers):
            self.devices |= devices
            yield *sent.popleft(), value

    def stream(
        self, numbers: Sequence[int], repeat: int = 1
    ) -> Iterator[tuple[Sequence[int], Run]]:
        """These trajectories, a chunk at a time. The caller keeps the tally."""
        workers = replace(self.workers, backlog=False)
        for part, run_of, result in self._streamed(solve_into_memory, workers, numbers, repeat):
            yield part.numbers, run_of(result)

    def moments(self) -> tuple[Array, moments.Moments]:
        """The saved times, and the moments at each."""
        request, shared = self.plan.request, SharedTimes("AcrossTrajectories")
        block, totals = moments.block_size(self.saves * request.width), None
        work, numbers = partial(_reduced, block), range(self.source.count)
        for part, _, (blocks, tally) in self._streamed(work, self.workers, numbers, multiple=block):
            times = shared.check(request, part.batch)
            totals = totals or moments.Moments(blocks.shape[1:3])
            totals.add(blocks)
            self.tally.add(tally)
        assert totals is not None
        return times, totals

    def warn(self, also_read: Collection[int] = ()) -> None:
        self.variation.warn(also_read)
        self.tally.warn_of_failures()


def _workers(where: EnsembleDistributed | None) -> Workers:
    if where is None or where.client is None:
        return workers_for(where)
    from bridge.solving.cluster import Cluster

    return Cluster.of(where.client)


def _reduced(block: int, part: Part) -> tuple[tuple[Array, Tally], set[str]]:
    """On the device that solves them, if it has room."""
    blocks = None
    with suppress(NoRoom):
        result, devices = solve_into_memory(part, on_device=True)
        blocks = block_moments(builtin.target_of(part.runner()), result.saved, result.codes, block)
    if blocks is None:
        result, devices = solve_into_memory(part)
        blocks = block_moments(CPUTarget(), result.saved, result.codes, block)
    return (blocks, Tally.of(result.codes, part.numbers)), devices


class SharedTimes:
    """Checks that all chunks save at one set of times."""

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        self.times: Array | None = None

    def check(self, request: Request, batch: Inputs) -> Array:
        rows = request.options.saving.times(batch.tspan, batch.grid)
        self.times = rows[0].copy() if self.times is None else self.times
        if not (is_shared(rows) and np.array_equal(rows[0], self.times)):
            raise BridgeValueError(
                f"{self.purpose} needs all trajectories to save at the same times, but their "
                "tspan or saveat differ. Give saveat a list of times that all of them span."
            )
        return self.times
