"""Running a batch in chunks, on any engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bridge import memory, progress
from bridge.engines.interface import (
    Array,
    Batch,
    OutOfRoom,
    Ragged,
    Request,
    Result,
    Runner,
    Saving,
    distinct,
    spread,
)
from bridge.errors import BridgeValueError
from bridge.graph.model import Model
from bridge.solving import steady
from bridge.solving.plan import SAVE_LESS, Plan
from bridge.solving.times import within

CPU_CHUNK, GPU_CHUNK = 2**26, 2**30  # bytes
FEWEST = 1024  # trajectories in a chunk, where they fit, so that all cores have work


@dataclass(frozen=True)
class Job:
    """What it takes to make a Runner, here or on another machine."""

    request: Request
    engine: Any
    trajectories: int
    variants: tuple[Model, ...] = ()  # by `Batch.variants`, in place of the request's model

    def runner(self) -> Runner:
        runners = [
            steady.choose(replace(self.request, model=model), self.trajectories, self.engine)
            for model in self.variants or [self.request.model]
        ]
        return Varied(self.request, runners) if self.variants else runners[0]

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        return self.runner().interpolant(batch)

    def states_at(self, batch: Batch, times: Array) -> Array:
        request = self.request
        tspan = distinct(batch.tspan)
        backward = tspan[:, 1] < tspan[:, 0]
        common = np.array([[tspan.min(axis=1).max(), tspan.max(axis=1).min()]])
        inside = within(times, common, request.dtype)[0]
        if (
            np.isnan(inside).any()
            or common[0, 0] > common[0, 1]
            or backward.any() != backward.all()
        ):
            raise BridgeValueError(
                "These times must lie within the span of every trajectory, which must all run the "
                f"same way; got {times.min():g} to {times.max():g}."
            )
        order = np.argsort(-inside if backward[0] else inside)
        options = replace(
            request.options, saving=Saving(grid=True, columns=request.options.saving.columns)
        )
        events = tuple(replace(x, save_before=False, save_after=False) for x in request.events)
        job = replace(self, request=replace(request, options=options, events=events, keep=None))
        grid = spread(inside[None, order].astype(request.dtype), len(batch))
        result = Result.empty(job.request, len(batch), len(times))
        fill(job.request, job.runner(), replace(batch, grid=grid), result, None)
        return result.saved[:, np.argsort(order)]


def job_of(request: Request, engine: Any, trajectories: int) -> Job:
    if request.keep and engine == "julia":
        raise BridgeValueError("keep=OverTime and keep=AtEvents run only on the built-in engine.")
    return Job(request, "builtin" if request.keep and not engine else engine, trajectories)


@dataclass(frozen=True)
class Varied:
    """A Runner that gives each trajectory to the one for its variant."""

    request: Request
    runners: Sequence[Runner]

    @property
    def engine(self) -> str:
        return self.runners[0].engine

    @property
    def device(self) -> str:
        return self.runners[0].device

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        order = np.argsort(batch.variants, kind="stable")
        pieces = []
        for which in np.split(order, np.flatnonzero(np.diff(batch.variants[order])) + 1):
            part = out.like(len(which))
            self.runners[batch.variants[which[0]]].run(batch[which], part, budget)
            out.put(which, part)
            if part.ragged:
                pieces.append(part.ragged)
                budget -= part.ragged.nbytes
        if pieces:
            whole = Ragged.joined(pieces)
            out.ragged = replace(whole, starts=whole.starts[np.argsort(order)]).compact(out.lengths)

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        return self.runners[batch.variants[0]].interpolant(batch)


def chunk_size(request: Request, saves: int, device: str) -> int:
    rows = 256 if request.options.saving.ragged else saves
    reals = rows * (request.width + 1) + 3 * request.model.states + request.model.parameters + 8
    fitting = GPU_CHUNK // (reals * request.dtype.itemsize)
    if device == "cpu":
        fitting = max(fitting * CPU_CHUNK // GPU_CHUNK, min(fitting, FEWEST))
    return max(fitting, 1)


def run_batch(plan: Plan, runner: Runner, batch: Batch, batch_size: int | None) -> Result:
    result = Result.empty(plan.request, len(batch), plan.saved_times(batch))
    fill(plan.request, runner, batch, result, batch_size)
    return result


def fill(
    request: Request, runner: Runner, batch: Any, result: Result, batch_size: int | None
) -> None:
    """`batch` is a Batch, or anything that gives one when it is sliced."""
    size = batch_size or chunk_size(request, result.saved.shape[1], runner.device)
    room = Room(request.options.saving.ragged, joined=size < len(batch))
    for start in range(0, len(batch), size):
        out = result[start : start + size]
        try:
            runner.run(batch[start : start + size], out, room.left)
        except OutOfRoom:
            raise room.refusal() from None
        room.add(out.ragged)
        progress.advance(len(out.counts))
    result.ragged = room.whole()


class Room:
    """The memory for the chunks of a ragged result."""

    def __init__(self, ragged: bool, joined: bool) -> None:
        # Joining chunks takes as much again.
        self.budget = self.left = memory.budget() // (1 + joined) if ragged else 0
        self.pieces: list[Ragged] = []

    def add(self, piece: Ragged | None) -> None:
        if piece:
            self.pieces.append(piece)
            self.left -= piece.nbytes
        if self.left < 0:
            raise self.refusal()

    def whole(self) -> Ragged | None:
        return Ragged.joined(self.pieces) if self.pieces else None

    def refusal(self) -> BridgeValueError:
        return BridgeValueError(
            f"Keeping every step takes more than the {memory.size(self.budget)} that there is room "
            f"for. {SAVE_LESS}"
        )
