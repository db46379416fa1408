"""What passes between the front and an engine. All of it is checked and typed before it gets here.

Arrays have a row per trajectory and the request's dtype. An input that all trajectories share is
a broadcast view, with stride 0.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from bridge.codes import ReturnCode
from bridge.graph.model import Model
from bridge.problems.algorithms import Algorithm, EnsembleAlgorithm

Array = NDArray[Any]

PLAIN_ABSTOL = 1e-6  # the default, before it is lowered for a small state


@dataclass(frozen=True)
class Saving:
    """Which rows a trajectory saves, in order of time and each once."""

    start: bool = False
    end: bool = False  # wherever the trajectory ends
    grid: bool = False  # the times of `Batch.grid`
    steps: bool = False  # every accepted step but the last
    columns: tuple[int, ...] | None = None  # slots of the state, from 0; None is all

    @property
    def ragged(self) -> bool:
        """Whether the number of rows is known only afterwards."""
        return self.steps


@dataclass(frozen=True)
class Options:
    adaptive: bool
    dt: float  # the size of a fixed step, or of the first; 0 leaves it to the engine
    dtmin: float
    dtmax: float
    maxiters: int
    reltol: Array  # (state,)
    saving: Saving


@dataclass(frozen=True)
class Request:
    model: Model
    dtype: np.dtype[Any]
    algorithm: Algorithm | None  # None asks for the engine's default
    ensemble: EnsembleAlgorithm | None
    options: Options
    threads: int | None

    @property
    def width(self) -> int:
        """The number of reals in a saved row."""
        columns = self.options.saving.columns
        return self.model.states if columns is None else len(columns)


@dataclass(frozen=True)
class Batch:
    """Lists of times run in each trajectory's own direction, lie in its span, and end in NaN."""

    u0: Array  # (trajectory, state)
    p: Array  # (trajectory, parameter)
    tspan: Array  # (trajectory, 2)
    abstol: Array  # (trajectory, state)
    grid: Array  # (trajectory, time)
    stops: Array  # (trajectory, stop): times to step onto

    def __len__(self) -> int:
        return len(self.u0)

    def __getitem__(self, which: slice | Array) -> Batch:
        return Batch(**{f.name: take(getattr(self, f.name), which) for f in fields(self)})


def take(array: Array, which: slice | Array) -> Array:
    """`array[which]`, in which a shared row stays shared."""
    if isinstance(which, slice) or array.strides[0]:
        return array[which]
    return np.broadcast_to(array[0], (len(which), *array.shape[1:]))


@dataclass(frozen=True)
class Ragged:
    """Trajectory k saved `times` and `rows` from `starts[k]` on, as many as its length."""

    times: Array  # (row,)
    rows: Array  # (row, width)
    starts: Array  # (trajectory,), int64

    def places(self, lengths: Array) -> Array:
        """Where the saved rows are, trajectory after trajectory."""
        ends = np.cumsum(lengths, dtype=np.int64)
        return np.arange(ends[-1]) + np.repeat(self.starts - (ends - lengths), lengths)

    def compact(self, lengths: Array) -> Ragged:
        """The same, with no gaps."""
        ends = np.cumsum(lengths, dtype=np.int64)
        if ends[-1] == len(self.times):
            return self
        places = self.places(lengths)
        return Ragged(self.times[places], self.rows[places], ends - lengths)


CODE, ACCEPTED, REJECTED, EVALUATIONS, LENGTH = range(5)


@dataclass
class Result:
    """What an engine fills in. Rows of `saved` past a trajectory's length are NaN."""

    final: Array  # (trajectory, state): the last good state
    t_final: Array  # (trajectory,)
    counts: Array  # (trajectory, 5), int32; the columns are CODE to LENGTH above
    saved: Array  # (trajectory, time, width); with no times where saving is ragged
    ragged: Ragged | None = None

    @classmethod
    def empty(cls, request: Request, count: int, times: int) -> Result:
        return cls(
            np.empty((count, request.model.states), request.dtype),
            np.empty(count, request.dtype),
            np.empty((count, 5), np.int32),
            np.empty((count, times, request.width), request.dtype),
        )

    def __getitem__(self, which: slice) -> Result:
        """A view of some trajectories."""
        ragged = self.ragged and replace(self.ragged, starts=self.ragged.starts[which])
        arrays = self.final, self.t_final, self.counts, self.saved
        return Result(*(array[which] for array in arrays), ragged)  # type: ignore[call-arg, arg-type]

    @property
    def success(self) -> Array:
        codes = self.counts[:, CODE]
        return (codes == ReturnCode.Success) | (codes == ReturnCode.Terminated)


class OutOfRoom(Exception):
    """Ragged saving reached the budget that `Runner.run` was given."""


class Runner(Protocol):
    """A request, ready to run on one device. It pickles."""

    @property
    def engine(self) -> str: ...

    @property
    def device(self) -> str: ...

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        """Solve one chunk into `out`. Ragged saving may allocate `budget` bytes."""

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        """For a batch of one: times within its run -> (time, state), as accurate as the solve."""


class Engine(Protocol):
    def decline(self, request: Request) -> str | None:
        """Why this engine cannot run the request, or None."""

    def prepare(self, request: Request, trajectories: int) -> Runner: ...
