"""Solved trajectories, with what it takes to read them and to solve some again."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.interface import CODE, Array, Result, Runner, Saving
from bridge.ensemble.chunks import Job, fill
from bridge.ensemble.members import distinct, spread
from bridge.errors import BridgeValueError
from bridge.results.layout import Layout
from bridge.solving.times import within
from bridge.structure import Structure

if TYPE_CHECKING:
    from bridge.ensemble.ragged import Variant


@dataclass
class Run:
    runner: Runner
    batch: Any  # a Batch, or what has its `tspan` and `grid` and gives one when it is sliced
    result: Result
    saving: Saving
    layout: Layout
    parameters: Structure
    job: Job | None = None
    kept: Structure | None = None  # of what OverTime's g gives
    variants: tuple[Variant, ...] = ()

    @property
    def at_events(self) -> bool:
        keep = self.job and self.job.request.keep
        return bool(keep and keep.kind == "events")

    @property
    def stochastic(self) -> bool:
        return bool(self.job and self.job.request.noise)

    def final(self, index: int) -> Array:
        return self.result.final[index]

    def p(self, index: int) -> Any:
        row = self.batch[index : index + 1].p[0].copy()
        for variant in self.variants:
            if index in variant.rows:
                return variant.structure.unflatten(row[variant.slots])
        return self.parameters.unflatten(row)

    def lengths(self, which: slice) -> Array:
        """A failed trajectory keeps all its save times, with NaN for those it did not reach."""
        result = self.result[which]
        lengths = result.lengths.copy()
        if not (self.saving.ragged or self.at_events) and (failed := ~result.success).any():
            grid = distinct(self.batch.grid[which])
            planned = (grid == grid).sum(axis=1) + self.saving.start + self.saving.end
            lengths[failed] = spread(planned, len(lengths))[failed]
        return lengths

    def times(self, which: slice) -> Array:
        """Of rectangular saving: a row per trajectory, or a broadcast view of one."""
        if self.at_events:
            return self.result.kept[which, :, 0]
        if self.saving.grid:
            return self.batch.grid[which]
        tspan, result = self.batch.tspan[which], self.result
        if np.count_nonzero(early := result.counts[which, CODE] == int(ReturnCode.Terminated)):
            tspan = np.stack(
                [tspan[:, 0], np.where(early, result.t_final[which], tspan[:, 1])], axis=1
            )
        return tspan[:, 1 - self.saving.start : 1 + self.saving.end]

    def at(self, times: Array, which: slice | Array = slice(None)) -> Array:
        """(trajectory, time, width) at times that all these trajectories span, by solving again."""
        assert self.job is not None
        batch, request = self.batch[which], self.job.request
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
        options = replace(request.options, saving=Saving(grid=True, columns=self.layout.columns))
        events = tuple(replace(x, save_before=False, save_after=False) for x in request.events)
        job = replace(self.job, request=replace(request, options=options, events=events, keep=None))
        grid = spread(inside[None, order].astype(request.dtype), len(batch))
        result = Result.empty(job.request, len(batch), len(times))
        fill(job.request, job.runner(), replace(batch, grid=grid), result, None)
        return result.saved[:, np.argsort(order)]
