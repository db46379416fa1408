"""Finding where a continuous callback's condition crosses zero within a step."""

from __future__ import annotations

import math

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Local,
    Scalar,
    Value,
    Var,
    Vector,
    constant,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Interpolant
from bridge.engines.interface import Event
from bridge.graph import derivatives

MOST_HALVINGS = 2**16  # in one step; a condition that needs more is all noise or all jumps
MOST_ITERATIONS = 200  # a backstop: halving at every other try reaches rounding within 150
CLOSEST = 16  # ulps of time between two firings, below which they are piling up


def sign(x: Scalar) -> Value:
    return (x > 0).to(x.type) - (x < 0).to(x.type)


class Point:
    """A time, with the condition's value and rate there."""

    def __init__(self, t: Scalar, value: Scalar, rate: Scalar) -> None:
        self.t, self.value, self.rate = (Var("point", x.type, x) for x in (t, value, rate))

    def set(self, other: Point) -> None:
        self.t.set(other.t)
        self.value.set(other.value)
        self.rate.set(other.rate)

    def copy(self) -> Point:
        return Point(self.t, self.value, self.rate)


class Crossings:
    """After `find`, `time` is the first crossing that has an effect, or NaN.

    `side` is then the sign that the condition had before it.
    """

    def __init__(self, lane: Lane, number: int, event: Event) -> None:
        self.lane, self.event, real = lane, event, lane.real
        self.eps = float(np.finfo(real).eps)
        condition = lane.model.outputs[f"condition{number}"]
        rate = derivatives.in_time(condition, lane.size)
        self.condition = lane.function(f"condition{number}", [*condition, *rate])
        self.time, self.side = Var("crossing", real, 0), Var("side", real, 0)
        self.last, self.stride = Var("last_crossing", real, 0), Var("stride", real, 0)
        # Just after a firing the condition is zero to within `band`, and its sign means nothing.
        self.band, self.next_band = Var("band", real, 0), Var("next_band", real, 0)

    def load(self) -> None:
        self.last.set(math.nan)
        self.band.set(0)
        self.stride.set(math.inf)

    def at(self, t: Scalar, u: Vector, du: Vector) -> Point:
        found = self.condition(u, t, du=Local.of("du", self.lane.real, du))
        return Point(t, found[0], found[1])

    def on(self, curve: Interpolant, t: Scalar) -> Point:
        return self.at(t, curve(t), curve.slope(t))

    def find(self, curve: Interpolant, slope: Vector, end: Value) -> None:
        """March along the step in strides over which the condition is close to a parabola."""
        lane, side = self.lane, self.side
        a = self.at(lane.t, lane.u, slope)
        unclear = abs(a.value) <= self.band
        self.band.set(select(unclear, self.band, 0))
        heading = sign(a.rate * lane.direction)
        heading = select(heading.eq(0) & (self.band > 0), side, heading)
        side.set(select(unclear, heading, sign(a.value)))
        self.time.set(math.nan)
        self.stride.set(minimum(self.stride, 0.5 * abs(curve.h)))
        finest = 4 * self.eps * maximum(abs(lane.t), abs(end))
        halvings = Var("halvings", I32, 0)
        with loop(lambda: a.t.ne(end) & self.time.ne(self.time) & lane.code.eq(0)):
            stride = maximum(self.stride, finest)
            t = a.t + lane.direction * stride
            b = self.on(curve, select(lane.before(t + lane.direction * finest, end), t, end))
            defect = b.value - a.value - 0.5 * (b.t - a.t) * (a.rate + b.rate)
            allowed = 0.05 * (abs(a.value) + abs(b.value))
            rough = abs(defect) > allowed
            rough &= stride > finest
            halvings.set(halvings + rough.to(I32))
            lane.code.set(select(halvings < MOST_HALVINGS, lane.code, ReturnCode.MaxIters))
            # A stride of a whole period can look smooth too, so strides grow warily near a bend.
            length = abs(b.t - a.t)
            straight = maximum(8 * abs(defect), 0.2 * length * abs(b.rate - a.rate)) <= allowed
            growth = select(straight, 3 * length, 1.25 * length)
            self.stride.set(select(rough, 0.5 * length, maximum(growth, stride)))
            with when(~rough, skip=False):
                self.examine(curve, a, b)
                a.set(b)

    def examine(self, curve: Interpolant, a: Point, b: Point) -> None:
        side, onwards = self.side, self.side * self.lane.direction
        level = minimum(side * a.value, 0)
        crossed = Var(
            "crossed", BOOL, (side * b.value < level) | (b.value.eq(0) & (side * a.value > 0))
        )
        with when(~crossed & (onwards * a.rate < 0) & (onwards * b.rate > 0)):
            self.look_into_dip(curve, a, b, level, crossed)
        wanted = select(side < 0, constant(self.event.up, BOOL), self.event.down)
        with when(crossed & wanted):
            self.refine(curve, a, b, level)
        beyond = select(b.value.eq(0), sign(b.rate * self.lane.direction), sign(b.value))
        side.set(select((crossed & ~wanted) | side.eq(0), beyond, side))

    def look_into_dip(
        self, curve: Interpolant, a: Point, b: Point, level: Value, crossed: Var
    ) -> None:
        """The condition turns back between a and b. If it crosses first, move b to there."""
        side, low, high = self.side, a.copy(), b.copy()
        count = Var("count", I32, 0)

        def in_doubt() -> Value:
            reach = abs(high.t - low.t) * maximum(abs(low.rate), abs(high.rate))
            near = minimum(side * low.value, side * high.value) - reach < level
            return near & ~crossed & (count < 60)

        with loop(in_doubt):
            count.set(count + 1)
            middle = self.on(curve, 0.5 * low.t + 0.5 * high.t)
            crossed.set(side * middle.value < level)
            with when(crossed, skip=False):
                b.set(middle)
            _narrow(side * self.lane.direction * middle.rate < 0, low, high, middle)

    def refine(self, curve: Interpolant, a: Point, b: Point, level: Value) -> None:
        """Newton's method in a bracket, down to the last time that has not yet crossed."""
        lane, side = self.lane, self.side
        low, high, latest = a.copy(), b.copy(), b.copy()
        with when(b.value.eq(0), skip=False):
            low.set(b)
        count = Var("count", I32, 0)

        def resolution() -> Value:
            return self.eps * maximum(abs(high.t), 1e-6 * abs(curve.h))

        with loop(lambda: (abs(high.t - low.t) > resolution()) & (count < MOST_ITERATIONS)):
            count.set(count + 1)
            move = (side * level - latest.value) / latest.rate
            # Once it has converged, a nudge across the root closes the bracket.
            nudge = (
                0.75 * resolution() * select(latest.t.eq(low.t), lane.direction, -lane.direction)
            )
            t = latest.t + select(abs(move) < abs(nudge), nudge, move)
            trusted = (
                lane.before(low.t, t) & lane.before(t, high.t) & ((count < 8) | (count & 1).eq(1))
            )
            latest.set(self.on(curve, select(trusted, t, 0.5 * low.t + 0.5 * high.t)))
            _narrow(side * latest.value >= level, low, high, latest)
        self.time.set(low.t)
        self.next_band.set(4 * (abs(low.value) + abs(high.value)) + float(np.finfo(lane.real).tiny))

    def keep_if_first(self, first: Value) -> None:
        """Crossings within rounding of the first fire with it; later ones are found again."""
        self.time.set(select(abs(self.time - first) <= 4 * self.eps * abs(first), first, math.nan))

    def arrive(self, knows_slope: bool) -> Value:
        """Before firing: fail if firings are piling up. Returns the time since the last."""
        lane = self.lane
        gap = abs(lane.t - self.last)
        piling = Var("piling", BOOL, gap <= CLOSEST * self.eps * abs(lane.t))
        if knows_slope:
            # Bounces smaller than the interpolant's own error cross on it while the state is still
            # moving away. To fire then would send the state through.
            with when(self.band > 0):
                here = self.at(lane.t, lane.u, lane.f(lane.u, lane.t))
                piling.set(piling | (self.side * lane.direction * here.rate > 0))
        lane.code.set(select(piling, ReturnCode.DtLessThanMin, lane.code))
        self.band.set(self.next_band)
        self.last.set(lane.t)
        return gap


def _narrow(is_low: Value, low: Point, high: Point, new: Point) -> None:
    with when(is_low, skip=False):
        low.set(new)
    with when(~is_low, skip=False):
        high.set(new)
