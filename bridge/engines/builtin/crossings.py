"""Finding where a continuous callback's condition crosses zero within a step."""

from __future__ import annotations

import math

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.contacts import Contact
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
from bridge.engines.builtin.language.control import LONGEST_UNROLLED
from bridge.engines.builtin.methods.base import Interpolant
from bridge.engines.builtin.narrow import Knot, Lookout
from bridge.engines.interface import Event
from bridge.graph import adjoints, conditions, derivatives, nodes
from bridge.graph.discontinuities import spelled_out, switches, unforeseen
from bridge.graph.model import Model
from bridge.graph.walls import is_quiet

MOST_HALVINGS = 2**16  # in one step, however small maxiters is
MOST_ITERATIONS = 200  # a backstop: halving at every other try reaches rounding within 150
CLOSEST = 16  # ulps of time between two firings, below which they are piling up
ROUNDINGS = 16  # a condition within so many of zero, just after a firing, has no sign
AT_START = 2  # and within so many at the start
# A failure is at the root within so many shortest steps, and this share of the way.
EDGE, EDGE_SHARE = 1000, 1e-3
FAINT_FIRINGS = 3  # in a row, each from within rounding, show a pile-up that rounding keeps going


def sign(x: Scalar) -> Value:
    return (x > 0).to(x.type) - (x < 0).to(x.type)


def may_halve(lane: Lane, halvings: Scalar) -> Value:
    """A function that is all noise or all jumps must not keep a step going for ever."""
    return halvings < minimum(maximum(lane.maxiters, MOST_HALVINGS), 256 * MOST_HALVINGS)


def feeds_back(model: Model, number: int) -> bool:
    """Whether a callback's effects can change the course of its own condition.

    One that only counts or records cannot make its events pile up.
    """
    outputs, reached = model.outputs, set[int]()
    roots = pending = list(outputs[f"condition{number}"])
    while pending:
        slots = set(adjoints.slots_read(pending, "u")) - reached
        reached |= slots
        pending = [outputs["rhs"][slot] for slot in slots]
        roots = roots + pending
    read = set(adjoints.slots_read(roots, "p"))
    return any(
        not read.isdisjoint(model.changed_by(name))
        or any(outputs[name][k] is not nodes.variable("u", k) for k in reached)
        for name in (f"effect{number}", f"effect{number}_down")
        if name in outputs
    )


def is_wall(model: Model, number: int) -> bool:
    """Whether a callback may turn back a noisy particle, whose place has no noise of its own.

    That has a true rate, and to bounce by a step's chord instead would send it through.
    """
    slots = adjoints.slots_read(model.outputs[f"condition{number}"], "u")
    if "noise" not in model.outputs or not is_quiet(model.outputs["noise"], model.states, slots):
        return False
    return feeds_back(model, number)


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

    def __init__(self, lane: Lane, number: int, event: Event, among_bodies: bool) -> None:
        self.lane, self.event, real = lane, event, lane.real
        self.eps = float(np.finfo(real).eps)
        condition = conditions.continuous(lane.model, number)
        rate = derivatives.in_time(condition, lane.size)
        self.condition = lane.function(f"condition{number}", [*condition, *rate])
        self.sway = lane.function(f"sway{number}", derivatives.sways(condition, lane.size))
        self.slots = adjoints.slots_read(condition, "u")
        moving = [nodes.variable("t"), *nodes.variables("u", lane.size)]
        self.may_jump = bool(switches(spelled_out(condition), moving))
        self.feeds_back = feeds_back(lane.model, number)
        across = conditions.state_for_effect(lane.model, number)
        self.across = across and lane.function(f"across{number}", across, hoist=False)
        self.drifts = is_wall(lane.model, number)
        self.contact = Contact(lane) if among_bodies and not self.may_jump else None
        self.lookout = Lookout(lane, f"condition{number}", condition, bounded=True)
        self.time, self.side = Var("crossing", real, 0), Var("side", real, 0)
        self.last, self.stride = Var("last_crossing", real, 0), Var("stride", real, 0)
        # Just after a firing the condition is zero to within `band`, and its sign means nothing.
        self.band, self.next_band = Var("band", real, 0), Var("next_band", real, 0)
        self.noise, self.jumped = Var("noise", real, 0), Var("jumped", BOOL, False)
        self.faint, self.unsettled = Var("faint", I32, 0), Var("unsettled", BOOL, False)
        self.farthest = Var("farthest", real, 0)  # from zero, so far

    def load(self) -> None:
        self.last.set(math.nan)
        self.band.set(0)
        self.faint.set(0)
        self.farthest.set(0)
        if self.contact:
            self.contact.load()
        self.jumped.set(False)
        self.stride.set(math.inf)

    def acts_from(self, side: Scalar) -> Value:
        """Whether a crossing from the side of this sign has an effect."""
        return select(side < 0, constant(self.event.up, BOOL), self.event.down)

    def read(self, vector: Vector) -> Local:
        """The entries that the condition needs. Each neuron of a network has a condition."""
        if len(self.slots) > LONGEST_UNROLLED:
            return Local.of("y", self.lane.real, vector)
        some = Local("y", self.lane.real, vector.size)
        for k in self.slots:
            some[k] = vector[k]
        return some

    def at(self, t: Scalar, u: Vector, du: Vector) -> Point:
        found = self.condition(self.read(u), t, du=self.read(du))
        return Point(t, found[0], found[1])

    def on(self, curve: Interpolant, t: Scalar) -> Point:
        return self.at(t, curve(t), curve.slope(t))

    def find(self, curve: Interpolant, slope: Vector, end: Value) -> None:
        """March along the step in strides over which the condition is close to a parabola."""
        lane, side = self.lane, self.side
        a = self.at(lane.t, lane.u, slope)
        # At the step's start: how far it is from zero, and the size of its terms.
        self.distance, self.extent = abs(a.value), self.sway(lane.u, lane.t)[0].get()
        self.farthest.set(maximum(self.distance, self.farthest))
        noise = ROUNDINGS * self.eps * self.extent
        self.noise.set(select(noise.finite(), noise, 0))
        fired = self.last.eq(lane.plain(lane.t))
        if self.may_jump:
            with when(fired & self.jumped):
                a.set(self.on(curve, self.past_rounding(slope, end)))
        with when(lane.t.eq(lane.start) & ~fired, rare=True):  # None fires at the start.
            on_root = a.value.ne(0) & (abs(a.value) <= self.noise * (AT_START / ROUNDINGS))
            self.band.set(select(on_root, self.noise, 0))
            side.set(sign(a.rate * lane.direction))
        unclear = abs(a.value) <= self.band
        self.band.set(select(unclear, self.band, 0))
        self.unsettled.set(self.band > 0)
        heading = sign((self.rate() if self.drifts else a.rate) * lane.direction)
        heading = select((heading.eq(0) | ~fired) & (self.band > 0), side, heading)
        side.set(select(unclear, heading, sign(a.value)))
        if self.contact:
            known = self.contact.side(a.value, a.rate, self.noise)
            with when(known.ne(0), skip=False):
                side.set(known)
                self.band.set(maximum(self.band, self.noise + abs(a.value)))
                self.unsettled.set(True)
            # To be hit again at once, by way of another body, is no pile-up.
            hit = self.contact.touching & self.contact.blow.ne(0)
            self.last.set(select(hit, math.nan, self.last))
            self.contact.blow.set(0)
        self.time.set(math.nan)
        self.stride.set(minimum(self.stride, 0.5 * abs(curve.h)))
        finest = 4 * self.eps * maximum(abs(lane.t), abs(end))
        halvings = Var("halvings", I32, 0)
        with loop(lambda: a.t.ne(end) & self.time.ne(self.time) & lane.code.eq(0)):
            stride = maximum(self.stride, finest)
            t = a.t + lane.direction * stride
            b = self.on(curve, select(lane.before(t + lane.direction * finest, end), t, end))
            defect = b.value - a.value - 0.5 * (b.t - a.t) * (a.rate + b.rate)
            allowed = 0.05 * (abs(a.value) + abs(b.value)) + self.noise
            # It may cross on its way out of its domain, as a logarithm does.
            rough = (abs(defect) > allowed) | (a.value.ne(a.value) ^ b.value.ne(b.value))
            if self.lookout:
                rough |= self.may_hide(curve, a, b, allowed)
            rough &= stride > finest
            halvings.set(halvings + rough.to(I32))
            lane.code.set(select(may_halve(lane, halvings), lane.code, ReturnCode.MaxIters))
            # A stride of a whole period can look smooth too, so strides grow warily near a bend.
            length = abs(b.t - a.t)
            straight = maximum(8 * abs(defect), 0.2 * length * abs(b.rate - a.rate)) <= allowed
            growth = select(straight, 3 * length, 1.25 * length)
            self.stride.set(select(rough, 0.5 * minimum(length, stride), maximum(growth, stride)))
            with when(~rough, skip=False):
                self.examine(curve, a, b)
                a.set(b)

    def past_rounding(self, slope: Vector, end: Value) -> Value:
        """A time just after the lane's, by which all that the condition reads has moved."""
        lane = self.lane
        wait = Var("wait", lane.real, abs(lane.t))
        for k in self.slots:
            lag = abs(lane.u[k] / slope[k])
            wait.set(select(lag.finite(), maximum(lag, wait), wait))
        length = abs(end - lane.t)
        wait.set(ROUNDINGS * self.eps * maximum(wait, 1e-6 * length))
        return select(wait < length, lane.t + lane.direction * wait, end)

    def may_hide(self, curve: Interpolant, a: Point, b: Point, allowed: Value) -> Value:
        """Whether the condition could reach zero between a and b, by way of something unseen."""
        found = Var("may_hide", BOOL, False)
        with self.lookout.between(Knot.on(curve, a.t), Knot.on(curve, b.t)) as hidden:
            clear = (hidden.low[0] > 0) | (hidden.high[0] < 0)
            found.set(~clear & (hidden.amount[0] > allowed) & allowed.finite())
        return found.get()

    def examine(self, curve: Interpolant, a: Point, b: Point) -> None:
        side, onwards = self.side, self.side * self.lane.direction
        level = minimum(side * a.value, 0)
        lands = b.value.eq(0) & (side * a.value > self.band)
        crossed = Var("crossed", BOOL, (side * b.value < minimum(level, -self.band)) | lands)
        with when(~crossed & (onwards * a.rate < 0) & (onwards * b.rate > 0)):
            self.look_into_dip(curve, a, b, minimum(level, -self.band), crossed)
        wanted = self.acts_from(side)
        with when(crossed & wanted):
            self.refine(curve, a, b, level)
        self.band.set(select(side * b.value > self.band, 0, self.band))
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
        band = 4 * (abs(low.value) + abs(high.value))
        self.jumped.set(False)
        if self.may_jump:
            smooth = abs(high.t - low.t) * (abs(low.rate) + abs(high.rate)) + self.noise
            self.jumped.set(abs(high.value - low.value) > ROUNDINGS * smooth)
            band = select(self.jumped, 0, band)
        self.next_band.set(maximum(band, self.noise) + float(np.finfo(lane.real).tiny))

    def keep_if_first(self, first: Value) -> None:
        """Crossings within rounding of the first fire with it; later ones are found again."""
        self.time.set(select(abs(self.time - first) <= 4 * self.eps * abs(first), first, math.nan))

    def value(self) -> Value:
        return self.at(self.lane.t, self.lane.u, self.lane.u).value.get()

    def rate(self) -> Value:
        lane = self.lane
        return self.at(lane.t, lane.u, lane.f(lane.u, lane.t)).rate.get()

    def notice_edge(self, shortest: Value) -> None:
        """Steps have failed. If that is for f ending at the root, as a droplet's does, it fires."""
        lane = self.lane
        here = self.at(lane.t, lane.u, lane.f(lane.u, lane.t))
        wait = -here.value / here.rate * lane.direction
        wanted = self.acts_from(here.value)
        wanted &= abs(here.value) < EDGE_SHARE * self.farthest
        with when(wanted & (wait > 0) & (wait < EDGE * shortest) & self.last.ne(lane.t)):
            self.time.set(lane.t)
            self.side.set(sign(here.value))
            self.unsettled.set(False)
            lane.code.set(0)

    def notice_jump(self, before: Value) -> None:
        """The condition has gone from `before` to what it is, with no time passing."""
        wanted = self.acts_from(before)
        with when(wanted & (abs(before) > self.band) & (sign(before) * self.value() < -self.band)):
            self.time.set(self.lane.t)
            self.side.set(sign(before))
            self.next_band.set(0)
            self.jumped.set(True)

    def reconsider(self) -> None:
        """Meeting the constraints has moved the state off the root, by about the tolerance.

        Short of it, another step finds it again. Beyond it, the way back is no crossing, unless
        an algebraic variable has jumped.
        """
        short, sway = self.side * self.value(), self.noise / (ROUNDINGS * self.eps)
        near = -short < (1e-4 * sway if unforeseen(self.lane.model) else math.inf)
        with when(~self.jumped):
            self.time.set(select(short > self.next_band, math.nan, self.time))
            self.next_band.set(maximum(self.next_band, select(near, -4 * short, 0)))

    def arrive(self, knows_slope: bool, abstol: Vector | None) -> tuple[Value, Value]:
        """At a crossing: whether to fire, and the time since the last. A pile-up fails the lane."""
        lane = self.lane
        gap, rate = abs(lane.t - self.last), Var("approach", lane.real, math.inf)
        soon = gap * lane.maxiters.to(lane.real) < abs(lane.end - lane.t)
        unsure = self.unsettled | constant(self.drifts, BOOL)
        if knows_slope or self.drifts:
            # Motion smaller than the interpolant's own error crosses on it while the state is still
            # moving away. To fire a bounce then would send the state through.
            with when(unsure | soon):
                rate.set(-self.side * lane.direction * self.rate())
        if self.feeds_back:
            # A hop is an eighth as high as its speed times its length.
            faint = soon & (rate * gap <= 8 * ROUNDINGS * self.noise) & ~self.jumped
            self.faint.set(select(faint, self.faint + 1, 0))
            at_once = (gap <= CLOSEST * self.eps * abs(lane.t)) & ~(rate < 0)
            piling = at_once | (self.faint >= FAINT_FIRINGS)
            lane.code.set(select(piling, ReturnCode.DtLessThanMin, lane.code))
        elif abstol:
            # At rest, the rounding of f may cross at the start of every step, and time would creep.
            with when(soon):
                moved, still = (self.at(lane.t, lane.u, x).rate for x in (abstol, abstol * 0))
                self.next_band.set(maximum(abs(moved - still), self.next_band))
        self.band.set(self.next_band)
        self.last.set(lane.t)
        return ~(unsure & (rate < 0) & ~self.jumped) & lane.code.eq(0), gap


def _narrow(is_low: Value, low: Point, high: Point, new: Point) -> None:
    with when(is_low, skip=False):
        low.set(new)
    with when(~is_low, skip=False):
        high.set(new)
