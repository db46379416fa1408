"""What an ensemble's solve returns when it keeps its paths."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bridge import checks, memory
from bridge.codes import ReturnCode
from bridge.engines.interface import ACCEPTED, EVALUATIONS, REJECTED, Array, Result, distinct
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.problems.grids import Axis
from bridge.problems.layout import Components
from bridge.results import display, labelled, plots
from bridge.results.run import Run
from bridge.results.solutions import CURVE_POINTS, DOTS, TIMES, Solution, Solved, Stats
from bridge.structure import Structure, to_numpy
from bridge.structure.arrays import Structured

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame
    from xarray import Dataset

MOST_IN_A_BAND, MOST_IN_A_PORTRAIT = 10_000, 50  # trajectories


class Trajectories(Sequence[Solution]):
    """An ensemble's trajectories, each made when it is asked for."""

    def __init__(self, run: Run) -> None:
        self._run, self._rows = run, range(len(run.result.final))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Solution]:
        return map(Solution, repeat(self._run), self._rows)

    def __getitem__(self, index: Any) -> Any:
        try:
            rows = self._rows[index]
        except IndexError:
            message = f"There is no sol[{index}]: {len(self)} trajectories count from 0."
            raise IndexError(message) from None
        except TypeError:
            raise BridgeTypeError(
                f"A trajectory's index must be a whole number; got {describe(index)}. "
                "sol.array takes any index that NumPy does."
            ) from None
        if type(rows) is range:
            return [Solution(self._run, row) for row in rows]
        return Solution(self._run, rows)


class Endings:
    """Where, when and how each trajectory ended."""

    _result: Result
    _state: Structure

    @property
    def final(self) -> Structured:
        """The whole state at `t_final`; after a failure, the last good one."""
        return self._state.unflatten(self._result.final)

    @property
    def t_final(self) -> Array:
        """When each ended, whatever was saved."""
        return self._result.t_final

    @property
    def retcodes(self) -> Array:
        """How each ended, as numbers that compare equal to `ReturnCode`'s."""
        return self._result.codes

    @property
    def success(self) -> Array:
        """Whether each reached the end, or a callback ended it."""
        return self._success.copy()

    @cached_property
    def _success(self) -> Array:
        """A loop may ask for each member, and a copy is fifty times faster than the comparison."""
        return self._result.success

    @property
    def stats(self) -> Stats:
        """`naccept`, `nreject` and `nf`, with an entry for each trajectory."""
        counts = self._result.counts
        return Stats(counts[:, ACCEPTED], counts[:, REJECTED], counts[:, EVALUATIONS])


class EnsembleSolution(Solved, Endings, Trajectories):
    """Many trajectories. `array` is (trajectory, time, *state), and `sol[k]` is one Solution.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 1), 1.0)
    >>> sol = de.solve(de.EnsembleProblem(prob, p=[1.0, 2.0]), saveat=0.25)
    >>> sol.array.shape, sol.final.round(2), sol[1].t
    ((2, 5), array([0.37, 0.14]), array([0.  , 0.25, 0.5 , 0.75, 1.  ]))
    """

    converged = False

    def __init__(self, run: Run, axes: Sequence[Axis] = ()) -> None:
        Trajectories.__init__(self, run)
        self._result, self._state, self._axes = run.result, run.layout.state, axes

    @property
    def axes(self) -> dict[str, Array]:
        """The values along each axis of a grid."""
        return {axis.name: axis.values.copy() for axis in self._axes}

    @cached_property
    def u(self) -> Trajectories:
        return Trajectories(self._run)

    @cached_property
    def lengths(self) -> Array:
        """The number of rows that each trajectory saved."""
        return self._run.lengths(slice(None))

    @cached_property
    def t(self) -> Array:
        """The saved times: (time,) if all share them, and otherwise (trajectory, time)."""
        ragged = self._run.result.ragged
        times = self._padded(ragged.times) if ragged else self._run.times(slice(None))
        shared = not times.strides[0] or (times == times[0]).all()
        return times[0].copy() if shared else times

    @cached_property
    def array(self) -> Array:
        """(trajectory, time, *state), padded with NaN where a trajectory saved fewer rows."""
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

    def __call__(self, t: ArrayLike) -> Array:
        """(trajectory, *state) at a time, or (trajectory, time, *state) at several."""
        given = checks.reals(t, TIMES)
        rows = self._run.job.states_at(self._run.batch[:], given.ravel())
        return self._run.layout.view(rows.reshape(len(rows), *given.shape, -1))

    def _facts(self) -> dict[str, str]:
        tally = np.bincount(self.retcodes).tolist()
        shortest, longest = self.lengths.min(), self.lengths.max()
        times = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
        grid = " by ".join(f"{len(values):,} {name}" for name, values in self.axes.items())
        return {
            "return codes": display.codes({ReturnCode(k): n for k, n in enumerate(tally) if n}),
            **({"grid": grid} if grid else {}),
            "saved": f"{times} time{'s' * (longest != 1).item()} each, {self._result.final.dtype}",
        }

    @property
    def inputs(self) -> DataFrame:
        """A row for each member, under its label, and a column for each number that is its own."""
        return labelled.members(self._run, self._axes)

    def to_xarray(self) -> Dataset:
        """A Dataset over `trajectory` or over a grid's axes, with the inputs as coordinates."""
        return labelled.dataset(self._run, self._axes, self.t, self.array)

    def to_pandas(self) -> DataFrame:
        """A row for each saved time of each trajectory: its components, and then its inputs."""
        result = self._result
        if result.ragged:
            times, rows = result.ragged.times, result.ragged.rows
        else:
            saved = np.arange(result.saved.shape[1]) < self.lengths[:, None]
            times, rows = self._run.times(slice(None))[saved], to_numpy(result.saved)[saved]
        members = self.inputs.take(np.arange(len(self)).repeat(self.lengths))
        return labelled.table(self._run.layout, times, rows, members)

    def plot(
        self,
        idxs: Components = None,
        *,
        quantiles: tuple[float, float] = (0.05, 0.95),
        ax: Axes | None = None,
        **style: object,
    ) -> Axes:
        """The median in a band of quantiles or, for `idxs=(1, 2)`, a phase portrait.

        With `AtEvents` it is a section or, for one component, a bifurcation diagram.
        A large ensemble is drawn from a fixed random sample. Returns the axes.
        """
        run, good = self._run, np.flatnonzero(self.success)
        if not good.size:
            raise BridgeValueError("There is nothing to draw: every trajectory failed.")

        def sample(most: int) -> Array:
            drawn = np.random.default_rng(0).choice(good, min(most, good.size), replace=False)
            return np.sort(drawn)

        if run.at_events:
            chosen, dots = sample(MOST_IN_A_BAND), {**DOTS, **style}
            points = np.concatenate(to_numpy(self._result.saved)[chosen])
            if isinstance(idxs, tuple) or (idxs is None and points.shape[1] > 1):
                idxs = idxs or (1, 2)[: 3 - run.layout.slots_each]
                return plots.portrait(run.layout, [points], idxs, ax, dots)
            name, values = labelled.swept(run, self._axes)
            swept = values[chosen].repeat(len(points) // len(chosen))
            ax = plots.series(run.layout, swept, points, idxs, ax, dots)
            ax.set_xlabel(name, parse_math=False)
            return ax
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
            rows = run.job.states_at(run.batch[chosen], t)
        low, high = quantiles
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # where none runs
            curves = np.nanquantile(rows, [low, 0.5, high], axis=0)
        title = f"median, {low:.0%} to {high:.0%}"
        return plots.band(run.layout, t, list(curves), title, idxs, ax, style)
