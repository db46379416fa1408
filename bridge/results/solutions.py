"""One solved trajectory."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bridge import checks
from bridge.codes import ReturnCode
from bridge.engines.interface import ACCEPTED, CODE, EVALUATIONS, OVER_TIME, REJECTED, Array
from bridge.errors import BridgeValueError, require
from bridge.julia_values import is_julia, through_julia
from bridge.problems.layout import Components
from bridge.problems.problems import Problem, remake
from bridge.results import display, labelled, plots
from bridge.results.run import Run, Settings
from bridge.results.sampled import over_time
from bridge.structure import to_numpy
from bridge.structure.arrays import Structured

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame
    from xarray import DataArray

TIMES = "t must be a time or an array of times"
DOTS = {"linestyle": "none", "marker": ".", "markersize": 2}
CURVE_POINTS = 1000
_CODES = {code.value: code for code in ReturnCode}  # a tenth of the time of ReturnCode(value)


@dataclass(frozen=True)
class Stats:
    """Accepted steps, rejected steps and evaluations of f; for an ensemble, an array of each."""

    naccept: int | Array
    nreject: int | Array
    nf: int | Array


def _over_time(name: str) -> Any:
    def read(self: Solved) -> Any:
        if self._run.kept is None:
            raise AttributeError(f"A solution has {name} only with keep=de.OverTime(...).")
        return self._run.kept.unflatten(self._run.result.kept[self._row, OVER_TIME.index(name)])

    return property(read)


class Solved(display.Summarised):
    _run: Run
    _row: int | slice = slice(None)

    @cached_property
    def engine(self) -> str:  # type: ignore[override]
        return self._run.engine

    @cached_property
    def device(self) -> str:  # type: ignore[override]
        return self._run.device

    @cached_property
    def settings(self) -> Settings:  # type: ignore[override]
        """The method, the tolerances, the seed and bridge's version, as they were in the solve."""
        attempts, row = self._run.settings(), self._row
        if not isinstance(row, slice):
            return attempts[self._run.attempts(slice(row, row + 1))[0]]
        return attempts[0] | ({"retries": attempts[1:]} if attempts[1:] else {})

    @property
    def jacobian(self) -> Structured:
        """With `wrt`: the derivatives of `u`, as (time, *output, input), or those of `array`."""
        run = self._run
        if not isinstance(self, Solution):
            return run.layout.jacobian(run.result.saved, flat=True)
        return run.layout.jacobian(self._rows[0] if run.saving.steady else self._rows)

    @property
    def wrt(self) -> tuple[str, ...]:
        """The input of each column of `jacobian`."""
        return self._run.layout.inputs

    min, max, t_min, t_max, integral, mean = map(_over_time, OVER_TIME)


class Solution(Solved):
    """One trajectory. `u` is (time, *state), and `sol(t)` interpolates.

    Examples
    --------
    >>> from bridge import de
    >>> sol = de.solve(de.ODEProblem(lambda u, p, t: -u, [1.0, 2.0], (0, 1)), saveat=0.5)
    >>> sol.t, sol.u.shape, sol.retcode
    (array([0. , 0.5, 1. ]), (3, 2), ReturnCode.Success)
    >>> sol(0.25).round(3)
    array([0.779, 1.558])
    """

    _row: int
    _t: Array | None = None

    def __init__(self, run: Run, index: int = 0) -> None:
        self._run, self._row = run, index

    @property
    def t(self) -> Array:
        """The saved times."""
        if self._t is None:
            run, row = self._run, self._row
            self._t = run.t(row)
            if run.may_end_early and run.ends_between_saves(row):
                self._t = np.append(self._t, self.t_final)
        return self._t

    @property
    def _rows(self) -> Array:
        run, row = self._run, self._row
        rows = run.rows(row)
        if run.may_end_early and run.ends_between_saves(row):
            return np.vstack(
                [to_numpy(rows), run.result.kept[row] if run.layout.observed else run.last_row(row)]
            )
        return rows

    @property
    def u(self) -> Structured:
        """The saved states, (time, *state), in the structure of `u0`; or what `observe` gave."""
        run = self._run
        rows = self._rows if run.may_end_early else run.rows(self._row)
        if rows.shape[0] == 1 and run.saving.steady:
            return run.layout.unflatten(rows[0])
        return rows if run.layout.plain else over_time(run.layout.unflatten(rows))

    @property
    def prob(self) -> Problem:
        """The problem, with the `u0`, `p` and `tspan` of this trajectory."""
        run = self._run
        if run.prob is None:
            raise AttributeError(
                "A pickle or a copy of a solution has no prob, since it keeps none of your "
                "functions. It has sol.p, so de.remake(prob, p=sol.p) gives the problem again."
            )
        own = run.batch[self._row : self._row + 1]
        u0, tspan = run.layout.state.unflatten(to_numpy(own.u0)[0].copy()), own.tspan[0].tolist()
        return remake(run.prob, u0=u0, p=self.p, tspan=tuple(tspan))

    @property
    def p(self) -> Structured:
        """The parameters that it started with."""
        return self._run.p(self._row)

    @property
    def final(self) -> Structured:
        """The whole state at `t_final`; after a failure, the last good one."""
        run = self._run
        row = run.final(self._row)
        return row if run.layout.plain else run.layout.state.unflatten(row)

    @property
    def t_final(self) -> float:
        """When it ended, whatever was saved."""
        return self._run.result.t_final[self._row]

    @property
    def retcode(self) -> ReturnCode:
        """How it ended."""
        return _CODES[self._run.counts(self._row)[CODE]]

    @property
    def success(self) -> bool:
        """Whether it reached the end, or a callback ended it."""
        return self.retcode.successful

    @property
    def stats(self) -> Stats:
        """`naccept`, `nreject` and `nf`: its steps, and its evaluations of `f`."""
        counts = self._run.counts(self._row)
        return Stats(counts[ACCEPTED], counts[REJECTED], counts[EVALUATIONS])

    @cached_property
    def _interpolant(self) -> Callable[[Array], Array]:
        return self._run.interpolant(self._row)

    def __call__(self, t: ArrayLike, idxs: Components = None) -> Structured:
        """The solution at a time or at an array of times, whatever was saved."""
        layout, times = self._run.layout.chosen("idxs", idxs), checks.reals(t, TIMES)
        states = layout.unflatten(layout.pick(self._states(times)))
        return over_time(states, times) if times.ndim == 1 else states

    def _states(self, given: Array) -> Array:
        size, dtype = self._run.layout.shown.size, self._run.job.request.dtype
        (start, end, last), success = self._run.ends(self._row), self.success
        times, (low, high) = given.ravel(), sorted([start, last if success else end])
        if times.size and not low <= times[times.argmin()] <= times[times.argmax()] <= high:
            slack = 4 * float(np.finfo(dtype).eps) * max(abs(start), abs(last))
            for time in times[~((times >= low - slack) & (times <= high + slack))][:1]:
                raise BridgeValueError(
                    f"t must lie in the solved span, {low:g} to {high:g}; got {time:g}."
                )
            times = times.clip(low, high)
        times, states = times.astype(dtype), np.full((len(times), size), np.nan, dtype)
        reached = slice(None) if success else abs(times - start) <= abs(dtype.type(last) - start)
        states[reached] = self._interpolant(times[reached])
        return states.reshape(*given.shape, size)

    def __len__(self) -> int:
        return len(self.t)

    def __getitem__(self, index: int | slice | tuple[Any, ...]) -> Structured:
        """`sol[k]` is the state at `sol.t[k]`; `sol[j, k]` indexes `de.stack(sol.u)`."""
        run = self._run
        rows = self._rows if run.may_end_early else run.rows(self._row)
        if rows.shape[0] == 1 and run.saving.steady:
            return self.u[index]
        if isinstance(index, tuple):
            return np.moveaxis(run.layout.view(rows), 0, -1)[index]
        return rows[index] if run.layout.plain else run.layout.unflatten(rows[index])

    def _facts(self) -> dict[str, str]:
        steps = f"{self.stats.naccept:,} accepted, {self.stats.nreject:,} rejected"
        saved = f"{len(self):,} times, {self._run.result.final.dtype}"
        return {
            "return code": f"{self.retcode} at t={self.t_final:g}",
            "saved": saved,
            "steps": steps,
        }

    def to_xarray(self) -> DataArray:
        """`u`, over `t` and the dimensions of the state."""
        layout = self._run.layout
        u, dims = to_numpy(layout.view(self._rows)), ("t", *labelled.state_dims(layout))
        coords = {"t": self.t, **labelled.state_coordinates(layout)}
        return require("xarray", "data").DataArray(u, coords, dims, "u")

    def to_pandas(self) -> DataFrame:
        """A row for each saved time, and a column for each component."""
        return labelled.table(self._run.layout, self.t, self._rows)

    def _curve(self) -> tuple[Array, Array]:
        """Enough points to look smooth, with both sides of each saved event."""
        run, t, rows = self._run, self.t, self._rows
        if run.stochastic or run.at_events or len(t) > 4 * CURVE_POINTS:
            return t, rows
        start = run.batch.tspan[self._row, 0]
        steps = min(int(self.stats.naccept), 10_000)
        fine = np.linspace(start, self.t_final, max(CURVE_POINTS, 8 * steps))
        times, saved = np.concatenate([fine, t]), run.layout.values(to_numpy(rows))
        rows = np.concatenate([run.layout.pick(self._states(fine)), saved])
        order = np.argsort(abs(times - start), kind="stable")
        return times[order], rows[order]

    def plot(self, idxs: Components = None, *, ax: Axes | None = None, **style: object) -> Axes:
        """Components against time or, for `idxs=(1, 2)`, against each other. Returns the axes."""
        t, rows = self._curve()
        style = {**DOTS, **style} if self._run.at_events else style
        if isinstance(idxs, tuple):
            return plots.portrait(self._run.layout, [rows], idxs, ax, style)
        if "rates" in self._run.job.request.model.outputs and not self._run.at_events:
            style = {"drawstyle": "steps-post", **style}
        return plots.series(self._run.layout, t, rows, idxs, ax, style)


def stack(states: Structured) -> Array:
    """Julia's `stack`: the first axis becomes the last, so `stack(sol.u)` is (*state, time).

    Examples
    --------
    >>> from bridge import de
    >>> de.stack([[1, 10], [2, 20], [3, 30]]).tolist()
    [[1, 2, 3], [10, 20, 30]]
    """
    if is_julia(states):
        return np.asarray(through_julia("stack", states))
    if isinstance(states, dict):
        parts = (stack(part) for part in states.values())
        return np.vstack([x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in parts])
    return np.moveaxis(np.asarray(states), 0, -1)


def successful_retcode(sol: Solution | ReturnCode | int) -> bool:
    """Whether a solution, or a return code, is a Success or was Terminated by a callback.

    Examples
    --------
    >>> from bridge import de
    >>> de.successful_retcode(de.ReturnCode.MaxIters)
    False
    """
    if is_julia(sol):
        return through_julia("successful_retcode", sol)
    return ReturnCode(sol.retcode if isinstance(sol, Solution) else sol).successful
