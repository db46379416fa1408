"""One solve of an ensemble: making its members, and getting them run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bridge import progress
from bridge.engines.builtin import engine as builtin
from bridge.engines.builtin.moments import block_moments
from bridge.engines.interface import CODE, Array, Batch, Result, Runner, spread
from bridge.ensemble import moments
from bridge.ensemble.chunks import Job, Room, chunk_size, fill, job_of
from bridge.ensemble.members import is_shared, members_of
from bridge.ensemble.sources import GridSource, Source
from bridge.ensemble.tally import Tally
from bridge.ensemble.variants import Variants
from bridge.ensemble.workers import Workers
from bridge.errors import BridgeValueError, warn
from bridge.problems.problems import Problem
from bridge.results.run import Inputs, Run
from bridge.solving.plan import Plan


@dataclass(frozen=True)
class Deferred:
    """Part of a grid's Batch. It is made only when it is sliced, which a worker can do."""

    plan: Plan
    source: GridSource
    numbers: range
    first: Batch

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, which: slice | Array) -> Batch:
        numbers = (
            self.numbers[which]
            if isinstance(which, slice)
            else (which + self.numbers.start).tolist()
        )
        return self.plan.batch(self.source.take(numbers))

    @property
    def tspan(self) -> Array:
        return spread(self.first.tspan, len(self))

    @property
    def grid(self) -> Array:
        return spread(self.first.grid, len(self))


@dataclass(frozen=True)
class Piece:
    """Some members, ready to be sent anywhere."""

    job: Job
    batch: Batch | Deferred
    numbers: Sequence[int]
    saves: int
    batch_size: int | None

    def __getitem__(self, which: slice) -> Piece:
        numbers, batch = self.numbers[which], self.batch
        if isinstance(batch, Deferred):
            return replace(
                self, batch=replace(batch, numbers=batch.numbers[which]), numbers=numbers
            )
        return replace(self, batch=batch[which], numbers=numbers)

    def solved(self, runner: Runner, on_device: bool = False) -> Result:
        empty = builtin.target_of(runner).empty if on_device else np.empty
        result = Result.empty(self.job.request, len(self.batch), self.saves, empty)
        fill(self.job.request, runner, self.batch, result, self.batch_size)
        return result

    def result(self) -> tuple[Result, str]:
        runner = self.job.runner()
        return self.solved(runner), runner.device

    def moments(self, block: int) -> tuple[Array, Tally, str]:
        runner = self.job.runner()
        result = self.solved(runner, on_device=True)
        blocks = block_moments(builtin.target_of(runner), result.saved, result.counts, block)
        return blocks, Tally.of(result.counts[:, CODE], self.numbers), runner.device


class Study:
    def __init__(
        self,
        prob: Problem,
        plan: Plan,
        source: Source,
        workers: Workers,
        engine: Any,
        batch_size: int | None,
    ) -> None:
        self.plan, self.source, self.workers, self.batch_size = plan, source, workers, batch_size
        self.job = job_of(plan.request, engine, source.count)
        self.runner = self.job.runner()
        self.variants = Variants(prob, plan)
        self.tally = Tally()
        self.devices: set[str] = set()
        self._first: tuple[Array, ...] = ()
        self._identical = source.count > 1 and not plan.request.noise

    def piece(self, numbers: Sequence[int], repeat: int = 1) -> tuple[Piece, Any]:
        """The members with these numbers, and what gives each one's p."""
        plan, source, job = self.plan, self.source, self.job
        batch: Batch | Deferred
        if (
            isinstance(source, GridSource)
            and isinstance(numbers, range)
            and repeat == 1
            and not plan.times_vary
        ):
            self._identical, members = False, source.take(numbers[:1])
            batch = Deferred(
                replace(plan, callbacks=(), keep=None), source, numbers, plan.batch(members)
            )
            self.variants.check_silent(batch.first)
        else:
            members = source.take(numbers, repeat)
            self._first = self._first or members.first()
            self._identical = self._identical and members.all_equal(self._first)
            batch, models = self.variants.batch(members, repeat)
            job = replace(job, variants=models)
        if self.workers.slots:
            job = replace(
                job,
                request=replace(job.request, threads=job.request.threads or self.workers.threads),
            )
        return Piece(job, batch, numbers, plan.saved_times(batch), self.batch_size), (
            members.parameters,
            members.variants,
        )

    def ranges(self, numbers: Sequence[int], saves: int, multiple: int = 1) -> Iterator[slice]:
        size = self.batch_size or chunk_size(self.plan.request, saves, self.runner.device)
        if self.workers.slots and not self.batch_size:
            size = min(size, -(-len(numbers) // (4 * self.workers.slots)))
        size = -(-size // multiple) * multiple
        return (slice(start, start + size) for start in range(0, len(numbers), size))

    def run_of(self, piece: Piece, reader: Any, result: Result) -> Run:
        plan, engine = self.plan, self.runner.engine
        job, ran = replace(piece.job, engine=engine), (engine, self.runner.device)
        return Run(job, piece.batch, result, plan.layout, reader[0], *ran, plan.kept, reader[1])

    def _arrived(self, count: int, device: str) -> None:
        self.devices.add(device)
        if self.workers.slots:
            progress.advance(count)

    def stored(self, on_device: bool) -> Run:
        """All trajectories, in one result."""
        numbers, request = range(self.source.count), self.plan.request
        piece, reader = self.piece(numbers)
        if not on_device:
            self.plan.check_room(len(numbers), piece.saves)
        if not self.workers.slots:
            runner = piece.job.runner() if piece.job.variants else self.runner
            result = piece.solved(runner, on_device)
        else:
            result = Result.empty(request, len(numbers), piece.saves)
            room, parts = (
                Room(request.options.saving.ragged, True),
                list(self.ranges(numbers, piece.saves)),
            )
            solved = self.workers.map(piece[part].result for part in parts)
            for part, (own, device) in zip(parts, solved, strict=True):
                result.put(part, own)
                room.add(own.ragged)
                self._arrived(len(own.counts), device)
            result.ragged = room.whole()
        self.tally.add(Tally.of(result.counts[:, CODE], numbers))
        return self.run_of(piece, reader, result)

    def _pieces(
        self, numbers: Sequence[int], repeat: int = 1, multiple: int = 1
    ) -> Iterator[tuple[Piece, Any]]:
        saves = self.plan.saved_times(self.plan.batch(members_of(self.plan.base, ())))
        return (self.piece(numbers[part], repeat) for part in self.ranges(numbers, saves, multiple))

    def stream(
        self, numbers: Sequence[int], repeat: int = 1
    ) -> Iterator[tuple[Sequence[int], Run]]:
        """These trajectories, a chunk at a time. The caller keeps the tally."""
        sent: list[tuple[Piece, Any]] = []

        def tasks() -> Iterable[Any]:
            for made in self._pieces(numbers, repeat):
                sent.append(made)
                yield made[0].result

        for result, device in self.workers.map(tasks()):
            piece, reader = sent.pop(0)
            self._arrived(len(piece.numbers), device)
            yield piece.numbers, self.run_of(piece, reader, result)

    def moments(self) -> tuple[Array, moments.Moments]:
        """The saved times, and the moments at each."""
        plan, times = self.plan, SharedTimes("AcrossTrajectories")
        saves = plan.saved_times(plan.batch(members_of(plan.base, ())))
        block, totals = moments.block_size(saves * plan.request.width), None

        def tasks() -> Iterable[Any]:
            for piece, _ in self._pieces(range(self.source.count), multiple=block):
                times.check(plan, piece.batch)
                yield partial(piece.moments, block)

        for blocks, tally, device in self.workers.map(tasks()):
            totals = totals or moments.Moments(blocks.shape[1:3])
            totals.add(blocks)
            self.tally.add(tally)
            self._arrived(int(tally.counts.sum()), device)
        assert totals is not None and times.times is not None
        return times.times, totals

    def warn(self) -> None:
        if self._identical:
            warn(
                f"All {self.source.count:,} trajectories have the same u0, p and tspan, so they "
                "are all the same. Does prob_func return the result of de.remake?"
            )
        self.tally.warn_of_failures()


class SharedTimes:
    """Checks that all chunks save at one set of times."""

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        self.times: Array | None = None

    def check(self, plan: Plan, batch: Inputs) -> None:
        saving = plan.request.options.saving
        rows = batch.grid if saving.grid else batch.tspan[:, 1 - saving.start : 1 + saving.end]
        self.times = rows[0].copy() if self.times is None else self.times
        if not (is_shared(rows) and np.array_equal(rows[0], self.times)):
            raise BridgeValueError(
                f"{self.purpose} needs all trajectories to save at the same times, but their "
                "tspan or saveat differ. Give saveat a list of times that all of them span."
            )
