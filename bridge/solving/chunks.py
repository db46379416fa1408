"""The one loop over chunks, and its plainest use: solving a batch into memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import tee
from typing import TypeVar

import numpy as np

from bridge import memory, progress
from bridge.engines.builtin import engine as builtin
from bridge.engines.builtin.targets import cuda
from bridge.engines.interface import (
    Array,
    Batch,
    OutOfRoom,
    Ragged,
    Request,
    Result,
    Runner,
    spread,
)
from bridge.ensemble.columns import Columns
from bridge.ensemble.sources import GridSource
from bridge.ensemble.workers import HERE, Workers
from bridge.errors import BridgeValueError
from bridge.results.compact import Compact
from bridge.solving import resident
from bridge.solving.plan import SAVE_LESS, Plan

T = TypeVar("T")
# In bytes. A chunk repays its launch many times over, and a GPU needs far more to be busy.
CPU_CHUNK, GPU_CHUNK = 2**26, 2**30
FEWEST = 1024  # trajectories in a chunk, where they fit, so that all cores have work
TYPICAL_STEPS = 256  # a guess at a trajectory's rows, where it saves every step
CHUNKS_EACH = 4  # for each worker, so that a slow one holds up little


def chunks(
    count: int, size: int, task: Callable[[slice], Callable[[], T]], workers: Workers = HERE
) -> Iterator[tuple[slice, T]]:
    return in_turn(slices(count, size), task, workers)


def slices(count: int, size: int, period: int = 0) -> Iterator[slice]:
    """Of `size` trajectories, or of fewer where they reach a multiple of `period`."""
    for first in range(0, count, period := period or count or 1):
        end = min(first + period, count)
        yield from (slice(start, min(start + size, end)) for start in range(first, end, size))


def in_turn(
    pieces: Iterator[slice], task: Callable[[slice], Callable[[], T]], workers: Workers
) -> Iterator[tuple[slice, T]]:
    """For each chunk: which trajectories it has, and what their task gave.

    A task is made on this thread shortly before it is due, and runs where the workers say.
    """
    sent, due = tee(pieces)
    before = progress.done()
    for value, which in zip(workers.map(map(task, sent)), due, strict=True):
        progress.reach(before + which.stop)
        yield which, value


def chunk_size(request: Request, saves: int, device: str, count: int, workers: Workers) -> int:
    rows = TYPICAL_STEPS if request.options.saving.ragged else saves
    reals = rows * (request.width + 1) + 3 * request.model.states + request.model.parameters + 8
    fitting = GPU_CHUNK // (reals * request.dtype.itemsize)
    if device == "cpu":
        fitting = max(fitting * CPU_CHUNK // GPU_CHUNK, min(fitting, FEWEST))
    if workers.slots:
        fitting = min(fitting, -(-count // (CHUNKS_EACH * workers.slots)))
    return max(fitting, 1)


@dataclass(frozen=True)
class LazyBatch:
    """A Batch whose rows are made only when it is sliced, which a worker or a GPU can do."""

    plan: Plan
    source: GridSource | Columns
    numbers: range
    first: Batch

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, which: slice | Array) -> Batch:
        start = self.numbers.start
        numbers = self.numbers[which] if isinstance(which, slice) else (which + start).tolist()
        return self.plan.batch(self.source.take(numbers))

    @cached_property
    def tspan(self) -> Array:
        return spread(self.first.tspan, len(self))

    @cached_property
    def grid(self) -> Array:
        return spread(self.first.grid, len(self))


@dataclass(frozen=True)
class Part:
    """Some members of a solve, packed, and ready to be sent anywhere."""

    request: Request
    runner: Callable[[], Runner]  # which chooses among the devices of the machine that calls it
    batch: Batch | LazyBatch | Compact
    numbers: Sequence[int]

    def __getitem__(self, which: slice) -> Part:
        batch = self.batch
        if isinstance(batch, LazyBatch):
            batch = replace(batch, numbers=batch.numbers[which])
        else:
            batch = batch[which]
        return replace(self, batch=batch, numbers=self.numbers[which])


def solve_into_memory(
    part: Part, size: int | None = None, workers: Workers = HERE, on_device: bool = False
) -> tuple[Result, set[str]]:
    """The result, and the devices that made it. With `on_device`, its rows stay on a GPU."""
    if resident.is_gpu(runner := part.runner()) and not workers.slots:
        try:
            with cuda.reported():
                return _solved(part, runner, size, workers, on_device, for_gpu=True)
        except cuda.NoRoom:
            if on_device:
                raise
        runner = part.runner()  # With all arrays on the host, a launch can go in parts, or there.
    return _solved(part, runner, size, workers, on_device, for_gpu=False)


def _solved(
    part: Part, runner: Runner, size: int | None, workers: Workers, on_device: bool, for_gpu: bool
) -> tuple[Result, set[str]]:
    request, batch, count = part.request, part.batch, len(part.batch)
    saves, empty = request.saves(batch.grid), builtin.target_of(runner).empty
    if for_gpu:
        result = resident.empty_result(request, count, saves, on_device)
    else:
        result = Result.empty(request, count, saves, empty if on_device else np.empty)
    size = size or chunk_size(request, saves, runner.device, count, workers)
    # Joining the chunks of a ragged result takes as much again.
    left = budget = memory.budget() // (1 + (size < count)) if request.options.saving.ragged else 0
    pieces: list[Ragged] = []
    codes: list[Array] = []
    devices: set[str] = set()

    def in_place(which: slice) -> tuple[Result, set[str]]:
        if for_gpu and isinstance(batch, LazyBatch):
            rows = resident.batch_on_gpu(
                batch.plan, batch.source, batch.numbers[which], batch.first
            )
        else:
            rows = batch[which]
        runner.run(rows, out := result[which], left)
        codes.append(out.codes)
        return out, set(runner.device.split(", "))

    def task(which: slice) -> Callable[[], tuple[Result, set[str]]]:
        return (
            partial(solve_into_memory, part[which]) if workers.slots else partial(in_place, which)
        )

    try:
        for which, (out, where) in chunks(count, size, task, workers):
            devices |= where
            if workers.slots:
                result.put(which, out)
            if out.ragged:
                pieces.append(out.ragged)
                if (left := left - out.ragged.nbytes) < 0:
                    raise OutOfRoom
    except OutOfRoom:
        raise BridgeValueError(
            f"Keeping every step takes more than the {memory.size(budget)} that there is room "
            f"for. {SAVE_LESS}"
        ) from None
    result.ragged = Ragged.joined(pieces) if pieces else None
    return resident.deferred(result, codes) if for_gpu else result, devices
