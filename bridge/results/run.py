"""Solved trajectories, with what it takes to read them and to solve some again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.interface import CODE, Array, Batch, Request, Result, Saving, distinct, spread
from bridge.graph.model import Model
from bridge.problems.layout import Layout
from bridge.structure import Structure


class Rerun(Protocol):
    """What a result is given, to solve some of its trajectories again on the same engine."""

    @property
    def request(self) -> Request: ...

    @property
    def variants(self) -> tuple[Model, ...]:
        """By `Batch.variants`, in place of the request's model. Usually there are none."""

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        """As `Runner.interpolant`."""

    def states_at(self, batch: Batch, times: Array) -> Array:
        """(trajectory, time, width), at times that all these trajectories must span."""


class Inputs(Protocol):
    """A Batch, or what makes parts of one on demand, as a grid does."""

    @property
    def tspan(self) -> Array: ...

    @property
    def grid(self) -> Array: ...

    def __len__(self) -> int: ...

    def __getitem__(self, which: slice | Array) -> Batch: ...


@dataclass(frozen=True)
class Variant:
    """The members whose `p` has lists of one combination of lengths."""

    structure: Structure
    slots: Array  # where each slot of `structure` lies in a padded row
    rows: Array  # which members they are


@dataclass
class Run:
    """All that a solution reads."""

    job: Rerun
    batch: Inputs
    result: Result
    layout: Layout
    parameters: Structure
    engine: str
    device: str
    kept: Structure | None = None  # of what OverTime's g gives
    variants: tuple[Variant, ...] = ()

    @property
    def saving(self) -> Saving:
        return self.job.request.options.saving

    @property
    def at_events(self) -> bool:
        keep = self.job.request.keep
        return bool(keep and keep.kind == "events")

    @property
    def stochastic(self) -> bool:
        return bool(self.job.request.noise)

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
