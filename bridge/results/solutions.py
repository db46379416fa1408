"""What a solve returns."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bridge import checks, memory
from bridge.codes import ReturnCode
from bridge.engines.interface import ACCEPTED, CODE, EVALUATIONS, OVER_TIME, REJECTED, Array, Result
from bridge.ensemble.grids import Axis
from bridge.ensemble.members import distinct
from bridge.ensemble.tally import Tally
from bridge.errors import BridgeTypeError, BridgeValueError, describe, require
from bridge.julia_values import is_julia, through_julia
from bridge.results import display, labelled, plots
from bridge.results.run import Run
from bridge.structure import Structure, to_numpy

_TIMES = "t must be a time or an array of times"
_DOTS = {"linestyle": "none", "marker": ".", "markersize": 2}
CURVE_POINTS = 1000
MOST_IN_A_BAND, MOST_IN_A_PORTRAIT = 10_000, 50  # trajectories


@dataclass(frozen=True)
class Stats:
    """Accepted steps, rejected steps and evaluations of f; for an ensemble, an array of each."""

    naccept: Any
    nreject: Any
    nf: Any


def _over_time(name: str) -> Any:
    def read(self: _Solved) -> Any:
        if self._run.kept is None:
            raise AttributeError(f"A solution has {name} only with keep=de.OverTime(...).")
        return self._run.kept.unflatten(self._run.result.kept[self._row, OVER_TIME.index(name)])

    return property(read)


class _Solved(display.Summarised):
    _row: int | slice = slice(None)

    def __init__(self, run: Run) -> None:
        self._run, self.engine, self.device = run, run.runner.engine, run.runner.device

    min, max, t_min, t_max, integral, mean = map(_over_time, OVER_TIME)


class Solution(_Solved):
    """One trajectory. `u` is (time, *state), and `sol(t)` interpolates."""

    def __init__(self, run: Run, index: int = 0) -> None:
        super().__init__(run)
        self._row, self._which = index, slice(index, index + 1)
        self._result = run.result if len(run.result.counts) == 1 else run.result[self._which]

    @cached_property
    def _saved(self) -> tuple[Array, Array]:
        code, *_, length = self._result.counts[0].tolist()
        length = length if code == ReturnCode.Success else self._run.lengths(self._which)[0]
        ragged = self._result.ragged
        if ragged:
            part = slice(ragged.starts[0], ragged.starts[0] + length)
            return ragged.times[part], ragged.rows[part]
        return self._run.times(self._which)[0, :length].copy(), self._result.saved[0, :length]

    @property
    def t(self) -> Array:
        return self._saved[0]

    @property
    def u(self) -> Any:
        rows = self._saved[1]
        return self._run.layout.unflatten(rows[0] if self._run.saving.steady else rows)

    @property
    def p(self) -> Any:
        """The parameters that it started with."""
        return self._run.p(self._which.start)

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
        layout = self._run.layout.chosen("idxs", idxs)
        return layout.unflatten(layout.pick(self._states(checks.reals(t, _TIMES))))

    def _states(self, given: Array) -> Array:
        size, dtype = self._run.layout.state.size, self._result.final.dtype
        start, end = self._run.batch.tspan[self._which][0]
        low, high = sorted([start, self.t_final if self.success else end])
        slack = 4 * np.finfo(dtype).eps * max(abs(start), abs(self.t_final))
        for time in given[~((given >= low - slack) & (given <= high + slack))][:1]:
            raise BridgeValueError(
                f"t must lie in the solved span, {low:g} to {high:g}; got {time:g}."
            )
        times = np.clip(given.ravel(), low, high).astype(dtype)
        reached = abs(times - start) <= abs(self.t_final - start)
        states = np.full((len(times), size), np.nan, dtype)
        states[reached] = self._interpolant(times[reached])
        return states.reshape(*given.shape, size)

    def __len__(self) -> int:
        return len(self.t)

    def __getitem__(self, index: Any) -> Any:
        """`sol[k]` is the state at `sol.t[k]`; `sol[j, k]` indexes `de.stack(sol.u)`."""
        if self._run.saving.steady:
            return self.u[index]
        if isinstance(index, tuple):
            return np.moveaxis(self._run.layout.view(self._saved[1]), 0, -1)[index]
        return self._run.layout.unflatten(self._saved[1][index])

    def _facts(self) -> dict[str, str]:
        steps = f"{self.stats.naccept:,} accepted, {self.stats.nreject:,} rejected"
        saved = f"{len(self):,} times, {self._result.final.dtype}"
        return {
            "return code": f"{self.retcode} at t={self.t_final:g}",
            "saved": saved,
            "steps": steps,
        }

    def to_xarray(self) -> Any:
        layout = self._run.layout
        u, dims = to_numpy(layout.view(self._saved[1])), ("t", *labelled.state_dims(layout))
        return require("xarray", "data").DataArray(u, {"t": self.t}, dims, "u")

    def to_pandas(self) -> Any:
        """A row for each saved time, and a column for each component."""
        return labelled.table(self._run.layout, *self._saved, {})

    def _curve(self) -> tuple[Array, Array]:
        """Enough points to look smooth, with both sides of each saved event."""
        run, (t, rows) = self._run, self._saved
        if run.stochastic or run.at_events or len(t) > 4 * CURVE_POINTS:
            return t, rows
        start = run.batch.tspan[self._which][0, 0]
        fine = np.linspace(
            start, self.t_final, max(CURVE_POINTS, 8 * min(self.stats.naccept, 10_000))
        )
        times = np.concatenate([fine, t])
        order = np.argsort(abs(times - start), kind="stable")
        return times[order], np.concatenate([run.layout.pick(self._states(fine)), to_numpy(rows)])[
            order
        ]

    def plot(self, idxs: Any = None, *, ax: Any = None, **style: Any) -> Any:
        """Components against time or, for `idxs=(1, 2)`, against each other. Returns the axes."""
        t, rows = self._curve()
        style = {**_DOTS, **style} if self._run.at_events else style
        if isinstance(idxs, tuple):
            return plots.portrait(self._run.layout, [rows], idxs, ax, style)
        return plots.series(self._run.layout, t, rows, idxs, ax, style)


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


class Endings:
    """Where, when and how each trajectory ended."""

    _result: Result
    _state: Structure

    @property
    def final(self) -> Any:
        """The whole state at `t_final`; after a failure, the last good one."""
        return self._state.unflatten(self._result.final)

    @property
    def t_final(self) -> Array:
        return self._result.t_final

    @property
    def retcodes(self) -> Array:
        return self._result.counts[:, CODE]

    @property
    def success(self) -> Array:
        return self._result.success

    @property
    def stats(self) -> Stats:
        counts = self._result.counts
        return Stats(counts[:, ACCEPTED], counts[:, REJECTED], counts[:, EVALUATIONS])


class EnsembleSolution(_Solved, Endings):
    """Many trajectories. `array` is (trajectory, time, *state), and `sol[k]` is one Solution."""

    converged = False

    def __init__(self, run: Run, axes: Sequence[Axis] = ()) -> None:
        super().__init__(run)
        self._result, self._state, self._axes = run.result, run.layout.state, axes

    @property
    def axes(self) -> dict[str, Array]:
        """The values along each axis of a grid."""
        return {axis.name: axis.values for axis in self._axes}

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

    def __call__(self, t: Any) -> Array:
        """(trajectory, *state) at a time, or (trajectory, time, *state) at several."""
        given = checks.reals(t, _TIMES)
        rows = self._run.at(given.ravel())
        return self._run.layout.view(rows.reshape(len(rows), *given.shape, -1))

    def _facts(self) -> dict[str, str]:
        shortest, longest = self.lengths.min(), self.lengths.max()
        times = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
        return {
            "return codes": display.codes(Tally.of(self.retcodes, range(len(self))).by_code()),
            **(
                {"grid": " by ".join(f"{len(x):,} {k}" for k, x in self.axes.items())}
                if self._axes
                else {}
            ),
            "saved": f"{times} time{'s' * (longest != 1).item()} each, {self._result.final.dtype}",
        }

    def to_xarray(self) -> Any:
        """A Dataset over `trajectory`, or over the axes of a grid."""
        return labelled.dataset(self._run, self._axes, self.t, self.array)

    def to_pandas(self) -> Any:
        """A row for each saved time of each trajectory, and a column for each component."""
        result, levels = self._result, labelled.levels(self._axes, self.lengths)
        if result.ragged:
            return labelled.table(self._run.layout, result.ragged.times, result.ragged.rows, levels)
        saved = np.arange(result.saved.shape[1]) < self.lengths[:, None]
        times, rows = self._run.times(slice(None))[saved], to_numpy(result.saved)[saved]
        return labelled.table(self._run.layout, times, rows, levels)

    def plot(
        self, idxs: Any = None, *, quantiles: Any = (0.05, 0.95), ax: Any = None, **style: Any
    ) -> Any:
        """The median in a band of quantiles or, for `idxs=(1, 2)`, a phase portrait.

        A large ensemble is drawn from a fixed random sample. Returns the axes.
        """
        run, good = self._run, np.flatnonzero(self.success)
        if not good.size:
            raise BridgeValueError("There is nothing to draw: every trajectory failed.")

        def sample(most: int) -> Array:
            return np.sort(
                np.random.default_rng(0).choice(good, min(most, good.size), replace=False)
            )

        if run.at_events:
            points = to_numpy(self._result.saved)[sample(MOST_IN_A_BAND)].reshape(
                -1, self._result.saved.shape[2]
            )
            return plots.portrait(run.layout, [points], idxs or (1, 2), ax, {**_DOTS, **style})
        if isinstance(idxs, tuple):
            paths = [self[k]._curve()[1] for k in sample(MOST_IN_A_PORTRAIT)]
            return plots.portrait(run.layout, paths, idxs, ax, style)
        chosen = sample(MOST_IN_A_BAND)
        if run.saving.grid and not run.saving.ragged and self.t.ndim == 1:
            t, rows = self.t, to_numpy(self._result.saved[chosen])
        else:
            spans = distinct(run.batch.tspan)
            ends = np.where(np.isinf(spans), self.t_final[good].max(), spans)
            t = np.linspace(ends.min(axis=1).max(), ends.max(axis=1).min(), CURVE_POINTS // 4)
            rows = run.at(t, chosen)
        low, high = quantiles
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # where none runs
            curves = np.nanquantile(rows, [low, 0.5, high], axis=0)
        return plots.band(
            run.layout, t, list(curves), f"median, {low:.0%} to {high:.0%}", idxs, ax, style
        )


def stack(states: Any) -> Array:
    """Julia's `stack`: the first axis becomes the last, so `stack(sol.u)` is (*state, time)."""
    if is_julia(states):
        return np.asarray(through_julia("stack", states))
    return np.moveaxis(np.asarray(states), 0, -1)


def successful_retcode(sol: Any) -> bool:
    """Of a solution or of a return code."""
    if is_julia(sol):
        return through_julia("successful_retcode", sol)
    return ReturnCode(getattr(sol, "retcode", sol)).successful
