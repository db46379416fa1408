"""What the driver asks of a method, and what one step gives back."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    Indices,
    Local,
    Scalar,
    Value,
    Vector,
    constant,
    each,
    elementwise,
    maximum,
    muladd,
    polynomial,
    select,
)
from bridge.engines.builtin.language.control import LONGEST_UNROLLED
from bridge.engines.builtin.stiff_matrix import StiffMatrix

Row = Sequence[float]
# Tsit5 is stable up to |h lambda| = 3.5, and accurate only well below that.
STIFF_STEP = 2.0
RIGHT_ANGLE = 0.02  # a cosine; that of a stiff mode is -1


def sums_to(row: Row, total: float) -> bool:
    return abs(math.fsum(row) - total) <= 1e-14 * math.fsum(map(abs, row))


def norm(vector: Vector, weight: Vector) -> Value:
    return (abs(vector) * weight).reduce(operator.add, constant(0, weight[0].type))


def mean_square(vector: Vector, zero: Scalar | float = 0) -> Value:
    start = constant(zero, vector[0].type)
    return vector.reduce(lambda total, x: muladd(x, x, total), start, operator.add) * (
        1 / vector.size
    )


def dot(a: Vector, b: Vector) -> Value:
    return (a * b).reduce(operator.add, constant(0, a[0].type))


def only_turns(v: Vector, image: Vector) -> Value:
    """Whether J takes a long v to one at right angles, as in Schroedinger's equation.

    Such modes neither grow nor decay. An implicit method would have to resolve them too.
    """
    if v.size <= LONGEST_UNROLLED:
        return constant(False, BOOL)
    along = dot(v, image)
    return along * along < RIGHT_ANGLE**2 * dot(v, v) * dot(image, image)


def largest(estimates: Sequence[Vector]) -> Vector:
    """In size, entry by entry. A NaN in any stays."""
    first, *others = estimates
    for other in others:
        first = elementwise(lambda a, b: select((abs(a) > abs(b)) | a.ne(a), a, b), first, other)
    return first


@dataclass
class Trial:
    """One attempt at a step. Each function writes its code where it is called."""

    u: Local
    slope: Local  # f there
    error: Callable[[], Vector] | None
    # c1, c2, ... in u(t + theta h) = u(t) + c1 theta + c2 theta**2 + ...
    interpolant: Callable[[], Sequence[Vector]]
    # Keeps what the next step reuses.
    commit: Callable[[], None]
    # Whether |h lambda| is beyond STIFF_STEP for the modes in the error, whose components have
    # these weights. It comes after `error`.
    stiff: Callable[[Vector], Value] = lambda weight: constant(False, BOOL)
    # The rate at which the step responds to a change in f, which stiffness damps.
    damped: Callable[[Vector], Vector] = lambda change: change
    # The next step over this one, for a method that chooses it along with its order. It is given
    # the squared error, whether the step is accepted, and the weights.
    resize: Callable[[Value, Value, Vector], Value] | None = None
    # How far noise may take each component. Near 0, that is the size that reltol is a share of.
    spread: Vector | None = None


class Method:
    """A method, bound to the lane that it advances."""

    order: int  # of the solution
    error_order: int  # the error estimate is O(h**error_order)
    evaluations: int  # of f, in each attempt
    degree: int  # of the interpolant
    implicit = adaptive_only = False
    matrix: StiffMatrix | None = None  # of an implicit one
    # The tolerances, if they are so unlike that linear systems must be solved in their units.
    units: Vector | None = None
    weights: Callable[[Vector], Vector]  # one over the tolerances of a state of this size
    clamped: Sequence[int] = ()  # see `zeros.clamped`

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.slope = Local("slope", lane.real, lane.size)
        self.slope.set(0)
        # u, t and f, for each call of `stage`
        self.stages: list[tuple[Vector, Scalar, Vector]] = []
        # Whether `slope`, which is f at the start of a step, is also du/dt there.
        self.knows_slope = not {"mass", "noise"} & lane.model.outputs.keys()

    def f(self, u: Vector, t: Scalar) -> Local:
        if not self.clamped:
            return self.lane.f(u, t)
        state = Local.of("y", self.lane.real, u)
        for k in map(Indices(self.clamped).__getitem__, each(len(self.clamped))):
            state[k] = select(self.lane.u[k] >= 0, maximum(0, state[k]), state[k])
        return self.lane.f(state, t)

    def stage(self, u: Vector, t: Scalar) -> Local:
        """f at a point that an attempt depends on."""
        state = u if isinstance(u, Local) else Local.of("y", self.lane.real, u)
        self.stages.append((state, t, slope := self.f(state, t)))
        return slope

    def time(self, node: float, h: Value, t_new: Value) -> Value:
        """Of a stage. t + h may round to beyond t_new, where f need not be defined."""
        return t_new if node == 1 else muladd(node, h, self.lane.t)

    @property
    def exchanges_rows(self) -> bool:
        """In its linear systems, which spreads rounding errors from state to state."""
        return bool(self.matrix and not self.matrix.sparse and self.lane.size > 1)

    def restart(self) -> None:
        """At the start and after a jump, when nothing of the last step holds."""
        lane = self.lane
        self.slope.set(lane.f(lane.u, lane.t))
        lane.evaluations.increase()

    def attempt(self, h: Value, t_new: Value) -> Trial:
        raise NotImplementedError

    def advance(self, u: Local) -> None:
        """The lane takes the state at the end of an accepted step."""
        self.lane.u.set(u)


class Step:
    """An accepted step from the lane's `t` and `u`, as the hooks see it."""

    def __init__(self, lane: Lane, h: Value, t: Value, trial: Trial) -> None:
        self.lane, self.h, self.t, self.u, self.trial = lane, h, t, trial.u, trial
        self._kept: list[Local] | None = None

    def interpolant(self, *, keep: bool = False) -> Interpolant:
        """Pass `keep` outside any branch, so that later hooks need not compute it again."""
        terms = self._kept or [Local.of("c", self.lane.real, c) for c in self.trial.interpolant()]
        if keep:
            self._kept = terms
        return Interpolant(self.lane, self.h, terms)


@dataclass
class Interpolant:
    lane: Lane
    h: Value
    terms: list[Local]

    def __call__(self, t: Scalar) -> Vector:
        theta = (t - self.lane.t) / self.h
        return elementwise(lambda *c: polynomial(theta, c), self.lane.u, *self.terms)

    def slope(self, t: Scalar) -> Vector:
        theta = (t - self.lane.t) / self.h
        scaled = [term * float(power) for power, term in enumerate(self.terms, 1)]
        return elementwise(lambda *c: polynomial(theta, c), *scaled) * (1 / self.h)
