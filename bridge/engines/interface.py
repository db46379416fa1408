"""What passes between the front and an engine. All of it is checked and typed before it gets here.

Arrays have a row per trajectory and the request's dtype. An input that all trajectories share is
a broadcast view, with stride 0.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from bridge.codes import ReturnCode
from bridge.graph.adjoints import slots_read
from bridge.graph.model import Model
from bridge.graph.nodes import Node
from bridge.problems.algorithms import Algorithm, EnsembleAlgorithm
from bridge.problems.callbacks import Callback
from bridge.problems.problems import Problem
from bridge.structure import Structure

Array = NDArray[Any]
DType = np.dtype[Any]

PLAIN_ABSTOL = 1e-6  # the default, before it is lowered for a small state
SMALL = 1e-3  # a component that starts below this has its abstol scaled down with it
SAME_TIME = 4  # ulps by which two times may differ that were meant to be equal
# For the error control of a sensitivity, an input near 0 counts as this large.
SMALLEST_SCALE = 1e-3


def least_abstol(dtype: DType) -> float:
    """Errors are divided by it, so it is well clear of underflow."""
    return 1.2e-35 if dtype.itemsize == 4 else 2.3e-305


@dataclass(frozen=True)
class Saving:
    """Which rows a trajectory saves, in order of time and each once."""

    start: bool = False
    end: bool = False  # wherever the trajectory ends
    grid: bool = False  # the times of `Batch.grid`
    steps: bool = False  # every accepted step but the last
    effects: bool = False  # some callback saves around its effect
    steady: bool = False  # the end is a steady state; `solving.steady` keeps this from engines
    columns: tuple[int, ...] | None = None  # slots of the state, from 0; None is all

    @property
    def ragged(self) -> bool:
        """Whether the number of rows is known only afterwards."""
        return self.steps or self.effects

    def times(self, tspan: Array, grid: Array) -> Array:
        """Those that trajectories save if they reach the end, where saving is not ragged."""
        return grid if self.grid else tspan[:, 1 - self.start : 1 + self.end]


@dataclass(frozen=True)
class Event:
    """Callback k of a request. The Model has these outputs for it:

    condition{k}    of a continuous or a discrete one: a real, which for the latter is 0 or not
    effect{k}       the new u, the new p, and a real that is not 0 to terminate; a preset one may
                    read the input `event_index`
    effect{k}_down  the same for downward crossings, where these do not share effect{k}
    """

    kind: Literal["continuous", "discrete", "preset"]
    save_before: bool
    save_after: bool
    up: bool = True  # whether crossings in this direction have an effect
    down: bool = True

    def unsaved(self) -> Event:
        return replace(self, save_before=False, save_after=False)


def parameters_read(model: Model, also: Iterable[Node] = ()) -> list[int]:
    """The slots of p that the solution, or one of the other nodes, may depend on."""
    roots = list(also)
    for name, outputs in model.outputs.items():
        if name.startswith("effect"):
            changed = model.changed_by(name).values()
            outputs = (*outputs[: model.states], *changed, outputs[-1])
        roots += outputs
    return slots_read(roots, "p") if model.parameters else []


@dataclass(frozen=True)
class Noise:
    """The Model's output `noise` is g: for each state, `processes` entries if general, else 1.

    For jumps, `rhs` is 0, and the outputs are these:

    rates    of each of the `processes`
    jump{k}  in turn, an input that it changes (of u, or `terminated`) and its new value
    bounds   where rates move with t: up to `t_end`, their least and greatest sum, and their least
    leap     the new u after `counts` of each, and a real that is not 0 if those overdraw a count
    pace     the fastest turnover of any count, relative to the count
    """

    kind: Literal["scalar", "diagonal", "general", "jumps"]
    processes: int


OVER_TIME = ("min", "max", "t_min", "t_max", "integral", "mean")


@dataclass(frozen=True)
class Kept:
    """A summary that the kernel makes, and puts in `Result.kept`. Built-in engine only.

    over time   (trajectory, OVER_TIME, size) of the Model's output `kept`
    events      (trajectory, size, 1): the times of the last firings of `event`, whose states are
                all that `Result.saved` holds
    scales      (trajectory, 2, size): each component's peak, and its largest error in a step that
                was put down to noise in f. It needs adaptive steps and the default abstol.
    """

    kind: Literal["over time", "events", "scales"]
    size: int
    event: int = 0
    window: tuple[float, float] = field(default=(0, 0), compare=False)

    @property
    def shape(self) -> tuple[int, int]:
        if self.kind == "events":
            return self.size, 1
        return 2 if self.kind == "scales" else len(OVER_TIME), self.size


class NoiseKey(int):
    """What kernels draw noise from. It is 63 scrambled bits of `seed`, which a result reports."""

    seed: int
    DRAWN = 0x7A5C << 48  # how the seeds begin that a solve draws for itself

    @classmethod
    def of(cls, seed: int) -> NoiseKey:
        if seed >> 48 == cls.DRAWN >> 48:  # NumPy's scrambling takes as long as a small solve.
            key = cls(int.from_bytes(hashlib.blake2s(seed.to_bytes(8)).digest()[:8]) >> 1)
        else:
            low, high = np.random.SeedSequence(seed).generate_state(2).tolist()
            key = cls((high << 32 | low) >> 1)
        key.seed = seed
        return key


@dataclass(frozen=True)
class Options:
    adaptive: bool
    dt: float  # the size of a fixed step, or of the first; 0 leaves it to the engine
    dtmin: float
    dtmax: float
    maxiters: int
    reltol: Array  # (state,)
    saving: Saving
    seed: int  # 63 bits; with `Batch.numbers`, it fixes each path of an SDE
    span: float = 0.0  # the length of the base problem's
    # That of an ordinary component, if an engine may fit abstol to each one's size. Otherwise 0.
    default_abstol: float = 0.0
    high_orders: bool = True  # whether a tight tolerance may raise the default method's order
    lowered: bool = False  # whether the batch has less than that abstol, which must then not rise


@dataclass(frozen=True)
class TracedProblem:
    """A problem as a Model and flat rows, which are in Float64 whatever `dtype` the solve has."""

    model: Model
    state: Structure
    parameters: Structure
    dtype: DType
    u0: Array
    p: Array
    tspan: tuple[float, float]
    noise: Noise | None


@dataclass(frozen=True)
class Whole:
    """A solve whose functions are not all in its Model, so that SciML gets the problem itself."""

    prob: Problem
    base: TracedProblem
    callbacks: tuple[Callback, ...]
    reason: str  # what keeps it from the kernels, as a noun
    # By its inputs, a member's final state, and perhaps SciML's solution. It is not stored.
    solved: dict[bytes, tuple[Array, Any]] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Request:
    model: Model
    dtype: DType
    algorithm: Algorithm | None  # None asks for the engine's default
    ensemble: EnsembleAlgorithm | None
    options: Options
    threads: int | None
    events: tuple[Event, ...] = ()
    noise: Noise | None = None
    keep: Kept | None = None
    alone: bool = False  # a problem on its own, and not an ensemble
    whole: Any = None  # a Whole, where the Model does not hold all the functions

    @property
    def width(self) -> int:
        """The number of reals in a saved row."""
        outputs = self.model.outputs  # see `sensitivities.observer`
        values = self.options.saving.columns or outputs.get("observed") or range(self.model.states)
        return len(values) * (1 + len(outputs.get("wrt", ())))

    def saves(self, grid: Array) -> int:
        """The number of rows in `Result.saved`, for a Batch with this grid."""
        saving = self.options.saving
        if self.keep and self.keep.kind == "events":
            return self.keep.size
        return 0 if saving.ragged else grid.shape[1] + saving.start + saving.end


NO_EVENT = -1


@dataclass(frozen=True)
class Batch:
    """Lists of times run in each trajectory's own direction, lie in its span, and end in NaN."""

    u0: Array  # (trajectory, state)
    p: Array  # (trajectory, parameter)
    tspan: Array  # (trajectory, 2)
    abstol: Array  # (trajectory, state)
    grid: Array  # (trajectory, time)
    stops: Array  # (trajectory, stop): times to step onto
    # (trajectory, stop, 2), int32: the preset callback that a stop belongs to, or NO_EVENT, and
    # which of its times it is. At equal times they are in ascending order.
    labels: Array
    numbers: Array  # (trajectory,), int64: which random numbers it draws
    variants: Array  # (trajectory,): for the front, which gives an engine one variant at a time

    def __len__(self) -> int:
        return len(self.u0)

    def __getitem__(self, which: slice | Array) -> Batch:
        return Batch(*[take(rows, which) for rows in vars(self).values()])


def distinct(rows: Array) -> Array:
    """The rows, or only the first where they are a broadcast view of it."""
    return rows if rows.strides[0] else rows[:1]


def spread(rows: Array, count: int) -> Array:
    """`count` rows, from that many or from one."""
    if len(rows) == count:
        return rows
    # Several times as quick as np.broadcast_to, which a small solve notices.
    assert len(rows) == 1
    row = np.ascontiguousarray(rows)
    view = np.ndarray((count, *row.shape[1:]), row.dtype, row, 0, (0, *row.strides[1:]))
    view.setflags(write=False)
    return view


def take(array: Array, which: slice | Array) -> Array:
    """`array[which]`, in which a shared row stays shared."""
    if isinstance(which, slice) or array.strides[0]:
        return array[which]
    return np.broadcast_to(array[0], (len(which), *array.shape[1:]))


@dataclass
class Ragged:
    """Trajectory k saved `times` and `rows` from `starts[k]` on, as many as its length."""

    times: Array  # (row,)
    rows: Array  # (row, width)
    starts: Array  # (trajectory,), int64

    @classmethod
    def joined(cls, pieces: list[Ragged]) -> Ragged:
        """It empties the list as it goes, so that the rows are never held twice."""
        if len(pieces) == 1:
            return pieces.pop()
        offsets = np.cumsum([0, *(len(piece.times) for piece in pieces)]).tolist()
        starts = np.concatenate([x.starts + at for x, at in zip(pieces, offsets, strict=False)])
        times = np.empty(offsets[-1], pieces[0].times.dtype)
        rows = np.empty((offsets[-1], pieces[0].rows.shape[1]), pieces[0].rows.dtype)
        while pieces:
            piece, which = pieces.pop(), slice(offsets[-2], offsets.pop())
            times[which], rows[which] = piece.times, piece.rows
        return cls(times, rows, starts)

    @property
    def nbytes(self) -> int:
        return self.times.nbytes + self.rows.nbytes

    def places(self, lengths: Array) -> Array:
        """Where the saved rows are, trajectory after trajectory."""
        ends = np.cumsum(lengths, dtype=np.int64)
        return np.arange(ends[-1]) + np.repeat(self.starts - (ends - lengths), lengths)

    def compact(self, lengths: Array) -> Ragged:
        """The same, with no gaps."""
        ends = np.cumsum(lengths, dtype=np.int64)
        if ends[-1] == len(self.times) and np.array_equal(self.starts, ends - lengths):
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
    kept: Array  # (trajectory, *Kept.shape); or with `observe` or `wrt`, the row that `final` gives
    ragged: Ragged | None = None
    # As in a Batch, if the engine has lowered any. It is NaN where this precision could not serve.
    abstol: Array | None = None
    stiff: Array | None = None  # the trajectories that the engine has taken to a stiff method
    tightened: Array | None = None  # and those that it has taken to a lower reltol
    known_codes: Array | None = None  # on the host, where `counts` is on a GPU

    @classmethod
    def empty(
        cls, request: Request, count: int, times: int, empty: Callable[..., Array] = np.empty
    ) -> Result:
        """`empty` makes `final` and `saved`, which the built-in engine can leave on a GPU."""
        last_row = (1, request.width) if "observed" in request.model.outputs else (0, 0)
        return cls(
            empty((count, request.model.states), request.dtype),
            np.empty(count, request.dtype),
            np.empty((count, 5), np.int32),
            empty((count, times, request.width), request.dtype),
            np.empty((count, *(request.keep.shape if request.keep else last_row)), request.dtype),
        )

    def _arrays(self) -> tuple[Any, ...]:
        return self.final, self.t_final, self.counts, self.saved, self.kept

    def like(self, count: int) -> Result:
        """An empty one for `count` trajectories."""
        return Result(*(np.empty_like(x, shape=(count, *x.shape[1:])) for x in self._arrays()))

    def __getitem__(self, which: slice) -> Result:
        """A view of some trajectories."""
        part = Result(*(array[which] for array in self._arrays()))
        part.ragged = self.ragged and replace(self.ragged, starts=self.ragged.starts[which])
        return part

    def put(self, which: Array | slice, other: Result) -> None:
        """Replace these trajectories."""
        for mine, theirs in zip(self._arrays(), other._arrays(), strict=True):
            mine[which] = theirs
        if self.known_codes is not None:
            self.known_codes[which] = other.codes
        if self.ragged and other.ragged and len(self.counts) == 1:
            self.ragged = other.ragged  # The rows of another method's interpolant differ in width.
        elif self.ragged and other.ragged:
            both, count = Ragged.joined([self.ragged, other.ragged]), len(self.counts)
            both.starts[:count][which] = both.starts[count:]
            self.ragged = replace(both, starts=both.starts[:count]).compact(self.lengths)

    @property
    def lengths(self) -> Array:
        return self.counts[:, LENGTH]

    @property
    def codes(self) -> Array:
        return self.counts[:, CODE] if self.known_codes is None else self.known_codes

    @property
    def success(self) -> Array:
        codes = self.codes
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


@dataclass(frozen=True)
class Around:
    """A Runner that has another do the solving."""

    inner: Runner

    @property
    def engine(self) -> str:
        return self.inner.engine

    @property
    def device(self) -> str:
        return self.inner.device


class Engine(Protocol):
    def decline(self, request: Request) -> str | None:
        """Why this engine cannot run the request, or None."""

    def prepare(self, request: Request, trajectories: int) -> Runner: ...
