"""What a solve returns."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bridge import checks, memory
from bridge.codes import ReturnCode
from bridge.engines.interface import (
    ACCEPTED,
    CODE,
    EVALUATIONS,
    LENGTH,
    REJECTED,
    Array,
    Batch,
    Result,
    Runner,
    Saving,
)
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.problems.layout import Layout
from bridge.structure import Structure


@dataclass(frozen=True)
class Stats:
    """Accepted steps, rejected steps and evaluations of f; for an ensemble, an array of each."""

    naccept: Any
    nreject: Any
    nf: Any


@dataclass(frozen=True)
class Run:
    """Solved trajectories, with what it takes to read them and to solve one again."""

    runner: Runner
    batch: Batch
    result: Result
    saving: Saving
    layout: Layout
    parameters: Structure

    def lengths(self, which: slice) -> Array:
        """A failed trajectory keeps all its save times, with NaN for those it did not reach."""
        result = self.result[which]
        lengths = result.counts[:, LENGTH].copy()
        if not self.saving.ragged and (failed := ~result.success).any():
            grid = self.batch.grid[which][failed]
            lengths[failed] = (grid == grid).sum(axis=1) + self.saving.start + self.saving.end
        return lengths

    def times(self, which: slice) -> Array:
        """Of rectangular saving: a row per trajectory, or a broadcast view of one."""
        if self.saving.grid:
            return self.batch.grid[which]
        tspan, result = self.batch.tspan[which], self.result[which]
        if (early := result.counts[:, CODE] == ReturnCode.Terminated).any():
            tspan = np.stack([tspan[:, 0], np.where(early, result.t_final, tspan[:, 1])], axis=1)
        return tspan[:, 1 - self.saving.start : 1 + self.saving.end]


class _Solved:
    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def engine(self) -> str:
        return self._run.runner.engine

    @property
    def device(self) -> str:
        return self._run.runner.device


class Solution(_Solved):
    """One trajectory. `u` is (time, *state), and `sol(t)` interpolates."""

    def __init__(self, run: Run, index: int = 0) -> None:
        super().__init__(run)
        self._which = slice(index, index + 1)
        self._result = run.result[self._which]

    @cached_property
    def _saved(self) -> tuple[Array, Array]:
        length, ragged = self._run.lengths(self._which)[0], self._result.ragged
        if ragged:
            part = slice(ragged.starts[0], ragged.starts[0] + length)
            return ragged.times[part], ragged.rows[part]
        return self._run.times(self._which)[0, :length].copy(), self._result.saved[0, :length]

    @property
    def t(self) -> Array:
        return self._saved[0]

    @property
    def u(self) -> Any:
        return self._run.layout.unflatten(self._saved[1])

    @property
    def p(self) -> Any:
        """The parameters that it started with."""
        return self._run.parameters.unflatten(self._run.batch.p[self._which][0].copy())

    @property
    def final(self) -> Any:
        """The whole state at `t_final`; after a failure, the last good one."""
        return self._run.layout.state.unflatten(self._result.final[0])

    @property
    def t_final(self) -> float:
        return self._result.t_final[0]

    @property
    def retcode(self) -> ReturnCode:
        return ReturnCode(self._result.counts[0, CODE])

    @property
    def success(self) -> bool:
        return self.retcode.successful

    @property
    def stats(self) -> Stats:
        return Stats(*self._result.counts[0, [ACCEPTED, REJECTED, EVALUATIONS]].tolist())

    @cached_property
    def _interpolant(self) -> Callable[[Array], Array]:
        return self._run.runner.interpolant(self._run.batch[self._which])

    def __call__(self, t: Any, idxs: Any = None) -> Any:
        """The solution at a time or at an array of times, whatever was saved."""
        layout, dtype = self._run.layout.chosen("idxs", idxs), self._result.final.dtype
        given = checks.reals(t, "t must be a time or an array of times")
        start, end = self._run.batch.tspan[self._which][0]
        low, high = sorted([start, self.t_final if self.success else end])
        slack = 4 * np.finfo(dtype).eps * max(abs(start), abs(self.t_final))
        for time in given[~((given >= low - slack) & (given <= high + slack))][:1]:
            raise BridgeValueError(
                f"t must lie in the solved span, {low:g} to {high:g}; got {time:g}."
            )
        times = np.clip(given.ravel(), low, high).astype(dtype)
        reached = abs(times - start) <= abs(self.t_final - start)
        states = np.full((len(times), layout.state.size), np.nan, dtype)
        states[reached] = self._interpolant(times[reached])
        return layout.unflatten(layout.pick(states.reshape(*given.shape, layout.state.size)))

    def __len__(self) -> int:
        return len(self.t)

    def __getitem__(self, index: Any) -> Any:
        """`sol[k]` is the state at `sol.t[k]`; `sol[j, k]` indexes `de.stack(sol.u)`."""
        if isinstance(index, tuple):
            return np.moveaxis(self._run.layout.view(self._saved[1]), 0, -1)[index]
        return self._run.layout.unflatten(self._saved[1][index])

    def __repr__(self) -> str:
        saved = f"{len(self)} times to t={self.t_final:g}"
        return f"Solution({self.retcode}, {saved}, {self.engine} on {self.device})"


class Trajectories(Sequence[Any]):
    """An ensemble's trajectories, each made when it is asked for."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __len__(self) -> int:
        return len(self._run.batch)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[k] for k in range(len(self))[index]]
        if not hasattr(index, "__index__"):
            raise BridgeTypeError(
                f"A trajectory's index must be a whole number; got {describe(index)}. "
                "sol.array takes any index that NumPy does."
            )
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no sol[{index}]: {len(self)} trajectories count from 0.")
        return Solution(self._run, operator.index(index) % len(self))


class EnsembleSolution(_Solved):
    """Many trajectories. `array` is (trajectory, time, *state), and `sol[k]` is one Solution."""

    @property
    def u(self) -> Sequence[Any]:
        return Trajectories(self._run)

    def __len__(self) -> int:
        return len(self.u)

    def __getitem__(self, index: Any) -> Any:
        return self.u[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.u)

    @cached_property
    def lengths(self) -> Array:
        return self._run.lengths(slice(None))

    @cached_property
    def t(self) -> Array:
        ragged = self._run.result.ragged
        times = self._padded(ragged.times) if ragged else self._run.times(slice(None))
        shared = not times.strides[0] or (times == times[0]).all()
        return times[0].copy() if shared else times

    @cached_property
    def array(self) -> Array:
        result = self._run.result
        return self._run.layout.view(
            self._padded(result.ragged.rows) if result.ragged else result.saved
        )

    def _padded(self, values: Array) -> Array:
        """A ragged array as a rectangular one."""
        shape = (len(self.lengths), int(self.lengths.max()), *values.shape[1:])
        needed = np.prod(shape, dtype=float) * values.itemsize
        if needed > memory.budget():
            raise BridgeValueError(
                f"Padded to the longest trajectory ({shape[1]:,} times), this would take "
                f"{memory.size(needed)}. Read sol[k] one by one, or solve with saveat."
            )
        padded = np.full(shape, np.nan, values.dtype)
        padded[np.arange(shape[1]) < self.lengths[:, None]] = values
        return padded

    @property
    def final(self) -> Any:
        """The whole state at `t_final`; after a failure, the last good one."""
        return self._run.layout.state.unflatten(self._run.result.final)

    @property
    def t_final(self) -> Array:
        return self._run.result.t_final

    @property
    def retcodes(self) -> Array:
        return self._run.result.counts[:, CODE]

    @property
    def success(self) -> Array:
        return self._run.result.success

    @property
    def stats(self) -> Stats:
        counts = self._run.result.counts
        return Stats(counts[:, ACCEPTED], counts[:, REJECTED], counts[:, EVALUATIONS])

    def __repr__(self) -> str:
        tally = np.bincount(self.retcodes)
        codes = ", ".join(f"{n:,} {ReturnCode(code)}" for code, n in enumerate(tally) if n)
        return f"EnsembleSolution({codes}, {self.engine} on {self.device})"


def stack(states: Any) -> Array:
    """Julia's `stack`: the first axis becomes the last, so `stack(sol.u)` is (*state, time)."""
    return np.moveaxis(np.asarray(states), 0, -1)


def successful_retcode(sol: Any) -> bool:
    """Of a solution or of a return code."""
    return ReturnCode(getattr(sol, "retcode", sol)).successful
