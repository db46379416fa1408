"""Solved trajectories, with what it takes to read them and to solve some again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Protocol

import numpy as np

from bridge.codes import TERMINATED
from bridge.engines.interface import (
    CODE,
    LENGTH,
    Array,
    Batch,
    Request,
    Result,
    Saving,
    distinct,
    spread,
)
from bridge.graph.model import Model
from bridge.problems.layout import Layout
from bridge.problems.problems import Problem
from bridge.results.inputs import NO_LABELS, Labels
from bridge.structure import Structure, to_numpy
from bridge.structure.arrays import Structured

PAGE_REALS = 4096
Settings = dict[str, Any]  # of numbers, text and lists, so that any file can hold them


class Rerun(Protocol):
    """What a result is given, to solve some of its trajectories again on the same engine."""

    @property
    def request(self) -> Request: ...

    @property
    def variants(self) -> tuple[Model | Request, ...]:
        """By `Batch.variants`, in place of the request or its model. Usually there are none."""

    def settings(self, abstol: Array) -> Settings:
        """The method, the tolerances, the seed and the version."""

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


@dataclass(frozen=True)
class Failures:
    """The members that failed, with all that it takes to solve them again."""

    numbers: Array
    request: Request
    variants: tuple[Model | Request, ...]
    batch: Batch
    state: Structure
    engine: str

    @classmethod
    def of(cls, run: Run, rows: Array, start: int = 0) -> Failures:
        job = run.job
        return cls(
            rows + start, job.request, job.variants, run.batch[rows], run.layout.state, run.engine
        )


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
    labels: Labels = NO_LABELS
    # Once it has been stored or retried: each solve's settings, and the members that it redid.
    history: tuple[tuple[Settings, Sequence[int] | Array], ...] = ()
    prob: Problem | None = None  # for its functions and keywords; it is not stored
    may_end_early: bool = field(init=False)  # between two of its save times

    def __post_init__(self) -> None:
        request = self.job.request
        self.may_end_early = request.options.saving.grid and bool(request.events or request.whole)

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

    def settings(self) -> list[Settings]:
        """Of the first solve, and then of each retry."""
        return [dict(x) for x, _ in self.history] or [self.job.settings(self.batch[:1].abstol[0])]

    def attempts(self, which: slice = slice(None)) -> Array:
        """Which of those solves each member's values come from."""
        rows = range(len(self.batch))[which]
        found = np.zeros(len(rows), np.int16)
        for attempt, (_, taken) in enumerate(self.history[1:], 1):
            found[np.isin(np.arange(rows.start, rows.stop), taken)] = attempt
        return found

    def final(self, index: int) -> Array:
        return self.result.final[index]

    def counts(self, index: int) -> list[int]:
        return self.result.counts[index].tolist()

    def ends(self, index: int) -> list[float]:
        """Its span, and when it ended."""
        return [*self.batch.tspan[index].tolist(), self.result.t_final.item(index)]

    def interpolant(self, index: int) -> Callable[[Array], Array]:
        return self.job.interpolant(self.batch[index : index + 1])

    def p(self, index: int) -> Structured:
        row = self.batch.p[index] if type(self.batch) is Batch else self._grid_p(index)
        return self.unflatten_p(index, row)

    def unflatten_p(self, index: int, row: Array) -> Structured:
        if not self.variants:
            return self.parameters.unflatten(row.copy())
        variant = self.variant(index)
        return variant.structure.unflatten(row[variant.slots])

    @cached_property
    def _grid_p(self) -> Callable[[int], Array]:
        """A grid makes its rows on demand, and a page of them in little more time than one."""
        batch, size = self.batch, 1 + PAGE_REALS // (self.parameters.size + self.layout.state.size)
        page = lru_cache(1)(lambda number: batch[number * size : (number + 1) * size].p)
        return lambda index: page(index // size)[index % size]

    def variant(self, index: int) -> Variant:
        return self.variants[self._variant_numbers[index]]

    @cached_property
    def _variant_numbers(self) -> Array:
        numbers = np.empty(len(self.batch), int)
        for number, variant in enumerate(self.variants):
            numbers[variant.rows] = number
        return numbers

    def rows(self, index: int) -> Array:
        """What one trajectory saved, as a view. Loops over an ensemble spend their time here."""
        result = self.result
        length = result.counts.item(index, LENGTH)
        if ragged := result.ragged:
            start = ragged.starts.item(index)
            return ragged.rows[start : start + length]
        rows = result.saved[index]
        if length == rows.shape[0]:
            return rows
        failed = result.counts.item(index, CODE) > TERMINATED
        return rows[: self.lengths(slice(index, index + 1))[0] if failed else length]

    def t(self, index: int) -> Array:
        """When one trajectory saved."""
        result, request = self.result, self.job.request
        length, saving = result.counts.item(index, LENGTH), request.options.saving
        if ragged := result.ragged:
            start = ragged.starts.item(index)
            return ragged.times[start : start + length]
        if saving.grid:
            times = self.batch.grid[index]
        elif length == 2 and not (request.keep or request.events or request.whole):
            times = self.batch.tspan[index]
        else:
            times = self.times(slice(index, index + 1))[0]
        return (times if length == len(times) else times[: self.rows(index).shape[0]]).copy()

    def ends_between_saves(self, index: int) -> bool:
        """Whether a callback ended it after its last save, so that the event is one more row."""
        result = self.result
        if result.counts.item(index, CODE) != TERMINATED:
            return False
        return not (self.t(index)[-1:] == result.t_final[index]).any()

    def last_row(self, index: int) -> Array:
        final, columns = to_numpy(self.final(index)), self.saving.columns
        return final if columns is None else final[list(columns)]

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
        tspan, result = self.batch.tspan[which], self.result
        if not self.saving.grid and (early := result.codes[which] == TERMINATED).any():
            ends = np.where(early, result.t_final[which], tspan[:, 1])
            tspan = np.stack([tspan[:, 0], ends], axis=1)
        return self.saving.times(tspan, self.batch.grid[which])
