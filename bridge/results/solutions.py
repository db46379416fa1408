"""One solved trajectory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bridge import checks
from bridge.codes import ReturnCode
from bridge.engines.interface import ACCEPTED, CODE, EVALUATIONS, OVER_TIME, REJECTED, Array, Result
from bridge.errors import BridgeValueError, require
from bridge.julia_values import is_julia, through_julia
from bridge.results import display, labelled, plots
from bridge.results.run import Run
from bridge.structure import to_numpy

TIMES = "t must be a time or an array of times"
DOTS = {"linestyle": "none", "marker": ".", "markersize": 2}
CURVE_POINTS = 1000


@dataclass(frozen=True)
class Stats:
    """Accepted steps, rejected steps and evaluations of f; for an ensemble, an array of each."""

    naccept: Any
    nreject: Any
    nf: Any


def _over_time(name: str) -> Any:
    def read(self: Solved) -> Any:
        if self._run.kept is None:
            raise AttributeError(f"A solution has {name} only with keep=de.OverTime(...).")
        return self._run.kept.unflatten(self._run.result.kept[self._row, OVER_TIME.index(name)])

    return property(read)


class Solved(display.Summarised):
    _row: int | slice = slice(None)

    def __init__(self, run: Run) -> None:
        self._run = run

    @cached_property
    def engine(self) -> str:  # type: ignore[override]
        return self._run.engine

    @cached_property
    def device(self) -> str:  # type: ignore[override]
        return self._run.device

    min, max, t_min, t_max, integral, mean = map(_over_time, OVER_TIME)


class Solution(Solved):
    """One trajectory. `u` is (time, *state), and `sol(t)` interpolates."""

    _row: int

    def __init__(self, run: Run, index: int = 0) -> None:
        self._run, self._row = run, index

    @property
    def _which(self) -> slice:
        return slice(self._row, self._row + 1)

    @cached_property
    def _result(self) -> Result:
        whole = self._run.result
        return whole if len(whole.counts) == 1 else whole[self._which]

    def _part(self) -> slice:
        """Of the saved times and rows."""
        code, *_, length = self._result.counts[0].tolist()
        length = length if code == ReturnCode.Success else self._run.lengths(self._which)[0]
        start = self._result.ragged.starts.item(0) if self._result.ragged else 0
        return slice(start, start + length)

    @cached_property
    def _rows(self) -> Array:
        ragged = self._result.ragged
        return ragged.rows[self._part()] if ragged else self._result.saved[0, self._part()]

    @cached_property
    def t(self) -> Array:
        if ragged := self._result.ragged:
            return ragged.times[self._part()]
        return self._run.times(self._which)[0, self._part()].copy()

    @property
    def u(self) -> Any:
        return self._run.layout.unflatten(self._rows[0] if self._run.saving.steady else self._rows)

    @property
    def p(self) -> Any:
        """The parameters that it started with."""
        return self._run.p(self._row)

    @property
    def final(self) -> Any:
        """The whole state at `t_final`; after a failure, the last good one."""
        return self._run.layout.state.unflatten(self._run.final(self._row))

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
        return self._run.job.interpolant(self._run.batch[self._which])

    def __call__(self, t: Any, idxs: Any = None) -> Any:
        """The solution at a time or at an array of times, whatever was saved."""
        layout = self._run.layout.chosen("idxs", idxs)
        return layout.unflatten(layout.pick(self._states(checks.reals(t, TIMES))))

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
            return np.moveaxis(self._run.layout.view(self._rows), 0, -1)[index]
        return self._run.layout.unflatten(self._rows[index])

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
        u, dims = to_numpy(layout.view(self._rows)), ("t", *labelled.state_dims(layout))
        return require("xarray", "data").DataArray(u, {"t": self.t}, dims, "u")

    def to_pandas(self) -> Any:
        """A row for each saved time, and a column for each component."""
        return labelled.table(self._run.layout, self.t, self._rows, {})

    def _curve(self) -> tuple[Array, Array]:
        """Enough points to look smooth, with both sides of each saved event."""
        run, t, rows = self._run, self.t, self._rows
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
        style = {**DOTS, **style} if self._run.at_events else style
        if isinstance(idxs, tuple):
            return plots.portrait(self._run.layout, [rows], idxs, ax, style)
        return plots.series(self._run.layout, t, rows, idxs, ax, style)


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
