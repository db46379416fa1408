"""The method of steps: landing on the discontinuities that lags carry, and steps beyond a lag."""

from __future__ import annotations

import math

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.control import Adaptive, Control, finite
from bridge.engines.builtin.discontinuities import SLIDING
from bridge.engines.builtin.history import FULL, History, Index
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import (
    BOOL,
    F32,
    I32,
    Local,
    Scalar,
    Value,
    Var,
    Vector,
    constant,
    each,
    elementwise,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Step, Trial
from bridge.engines.builtin.narrow import Knot, Lookout
from bridge.engines.builtin.stops import WIDTH_ERROR
from bridge.engines.builtin.zeros import deepest_dips
from bridge.engines.interface import Event
from bridge.graph import derivatives, discontinuities, nodes
from bridge.graph.switches import DIRECTION, T

# Each lag carries a discontinuity on, one derivative higher, and many lags multiply them. Those
# beyond so many from one source are left to the error estimate.
MOST_ECHOES = 2000
# A step reads no more than so many earlier ones, or its stages could all miss the echo of a pulse.
MOST_SPANNED = 4
# A step that reads itself is repeated until that changes it by this share of the tolerance.
SETTLED, MOST_REPEATS = 0.1, 8
# Of a time's way in a step: how far its rates may differ from that, and its bounds reach beyond.
BENT, OVERESTIMATE = 0.01, 8
NEVER = 2**31 - 1


def _slack(way: Value, first: Value, last: Value) -> Value:
    """Bounds on a time are wider than its way, so without this no step could arrive on a mark."""
    straight = abs(first - way) + abs(last - way) < BENT * abs(way)
    return select(straight, OVERESTIMATE * abs(way), 0)


class Delays(Hook):
    """Discontinuities are marks, in a ring of their own. Times here are multiplied by direction.

    Each time that f reads lies between two marks, `low` and `high`. When it gets to one, the lane
    leaves stepping, the time moves on to the next stretch, and the present becomes a mark in turn.
    """

    def __init__(self, control: Control, length: int) -> None:
        self.control, self.method, self.lane = control, control.method, control.lane
        lane, real = self.lane, self.lane.real
        self.adaptive = control if isinstance(control, Adaptive) else None
        dips = deepest_dips(lane, 1 / self.adaptive.abstol) if self.adaptive else None
        self.history = History(lane, self.method.degree, length, dips)
        times, self.size = self.history.times, self.history.size
        rates = derivatives.in_time(times, lane.size)
        onward = [x * DIRECTION for x in times]
        self.motion = lane.function("motion", onward + rates)
        self.straight = not (
            nodes.inputs(times, {"u", "past"})
            or nodes.inputs(rates, {"t"})
            or discontinuities.switches(discontinuities.spelled_out(times), [T])
        )
        sides = [nodes.apply("lt", x, nodes.variable("bound", k)) for k, x in enumerate(onward)]
        self.lookout = Lookout(lane, "lag", [nodes.as_real(x) for x in sides if not self.straight])
        reltol = self.adaptive and Vector(lane.size, self.adaptive.reltol.__getitem__)
        self.precision = reltol.reduce(minimum, reltol[0]) * SETTLED if reltol else control.eps**0.5
        few = (k for k in range(self.method.order + 1) if math.comb(self.size + k, k) < MOST_ECHOES)
        self.generations = max([2, *few])
        self.changes_p = bool(lane.model.changed_slots)
        # Of each mark: its time, its step, and how many times more it is carried on.
        self.marks, self.count = Local("marks", real, length), Var("marked", I32, 0)
        self.steps, self.lives = (Local("marks", I32, length) for _ in range(2))
        self.passed = Local("passed", I32, self.size)
        self.low, self.high = (Local("mark", real, self.size) for _ in range(2))
        self.pending, self.repeats = Var("pending", I32, 0), Var("repeats", I32, 0)
        self.foreseen, self.change = Var("foreseen", real, 0), Var("change", real, 0)
        self.before = Local("before", real, lane.size)

    def load(self) -> None:
        self.history.load()
        for whole in (self.count, self.passed, self.method.slope):
            whole.set(0)
        self.pending.set(self.generations)
        if self.adaptive:
            self.adaptive.dt.set(0)  # `margin` reads it before the first step is chosen

    def moving(self, u: Vector, t: Scalar) -> tuple[Vector, Vector]:
        """The times that f reads, and their rates at the lane's own slope."""
        both = self.motion(u, t, du=self.method.slope)
        return both.part(0, self.size), both.part(self.size, self.size)

    def margin(self, time: Value, rate: Value, way: Value | None = None) -> Value:
        """Within this, a time counts as being on a mark. A step moves it about this `way`."""
        lane, control = self.lane, self.adaptive
        now = lane.plain(lane.t) * lane.direction
        rounding = 4 * self.control.eps * maximum(abs(time), abs(now) * maximum(abs(rate), 1))
        rounding += float(np.finfo(lane.real).tiny)
        if self.straight:
            return rounding
        if way is None:
            step = control.dt if control else self.control.given
            way = abs(rate) * minimum(abs(now - time), step)
        return rounding + way * self.precision

    def slot(self, mark: Scalar) -> Value:
        return mark & (self.history.length - 1)

    def mark(self, lives: Scalar) -> None:
        with when(lives > 0):
            lane, step, latest = self.lane, self.history.count, self.slot(self.count - 1)
            again = (self.count > 0) & self.steps[latest].eq(step)
            self.count.set(self.count + (~again).to(I32))
            at = self.slot(self.count - 1)
            self.lives[at] = maximum(lives, select(again, self.lives[latest], 0))
            self.marks[at], self.steps[at] = lane.t * lane.direction, step

    def cross(self) -> None:
        """In service, once the lane has its next stop: move each time to its stretch."""
        lane, history = self.lane, self.history
        switched = lane.t.eq(self.foreseen).to(I32) * (self.generations - 1)
        self.pending.set(maximum(self.pending, switched))
        self.foreseen.set(lane.stop)
        self.repeats.set(0)
        history.guess(lane.direction)
        # A time may be read from the past itself, so each round settles one more level of those.
        for _ in each(len(history.levels), unroll=1):
            times, rates = self.moving(lane.u, lane.t)
            for _ in each(2, unroll=0):  # with no lag, the new mark is passed at once
                self.mark(self.pending)
                for k in each(self.size, unroll=0):
                    margin = self.margin(times[k], rates[k])
                    self.move(k, times[k] + select(rates[k] < 0, -margin, margin))
                    self.bound(k)
        self.pending.set(0)

    def move(self, k: Index, time: Value) -> None:
        at, lives = Var("at", I32, self.passed[k]), self.pending
        with loop(lambda: (at < self.count) & (self.marks[self.slot(at)] <= time)):
            lives.set(maximum(self.lives[self.slot(at)] - 1, lives))
            at.set(at + 1)
        with loop(lambda: (at > 0) & (self.marks[self.slot(at - 1)] > time)):
            at.set(at - 1)
            lives.set(maximum(self.lives[self.slot(at)] - 1, lives))
        self.passed[k] = at
        self.history.lost.set(self.history.lost | (self.count - at >= self.history.length - 2))

    def bound(self, k: Index) -> None:
        history, at = self.history, self.passed[k]
        behind, ahead = self.slot(at - 1), self.slot(at)
        self.low[k] = select(at > 0, self.marks[behind], -math.inf)
        self.high[k] = select(at < self.count, self.marks[ahead], math.inf)
        history.first[k] = select(at > 0, self.steps[behind], 0)
        history.last[k] = select(at < self.count, self.steps[ahead] - 1, NEVER)

    def aim(self) -> None:
        """Once the slope is known: stop where the tangent of a time meets its next mark."""
        lane = self.lane
        times, rates = self.moving(lane.u, lane.t)
        for k in each(self.size, unroll=0):
            gap = select(rates[k] < 0, self.low[k], self.high[k]) - times[k]
            close = self.margin(times[k], rates[k]) / abs(rates[k])
            way = maximum(close, abs(gap / rates[k]))
            with when(way + close < abs(self.foreseen - lane.t)):
                self.stop_within(way)

    def stop_within(self, way: Value) -> None:
        lane = self.lane
        stop = lane.t + lane.direction * maximum(2 * self.control.eps * abs(lane.t), way)
        lane.stop.set(select(lane.before(stop, lane.stop) & stop.ne(lane.t), stop, lane.stop))

    def propose(self) -> Value:
        lane, history = self.lane, self.history
        self.times, self.rates = self.moving(lane.u, lane.t)
        for k in each(self.size, unroll=2) if self.adaptive else ():
            at = history.locate(k, self.times[k] * lane.direction)
            far = at + select(self.rates[k] < 0, 1 - MOST_SPANNED, constant(MOST_SPANNED, I32))
            way = (history.start_of(far) * lane.direction - self.times[k]) / self.rates[k]
            known = (far >= history.first[k]) & (far < minimum(history.last[k], history.count))
            self.control.limit(select(known & (way > 0), way, math.nan))
        if lane.real == F32 and self.straight:  # a lag that the clock blurs calls for Float64
            now = lane.plain(lane.t) * lane.direction
            least = abs(now) * (self.control.eps / WIDTH_ERROR)
            blurred = elementwise(lambda x: (x < now) & (now - x < least), self.times).any()
            lane.code.set(select(blurred, ReturnCode.FloatingPointLimit, lane.code))
        t_new = self.control.propose()
        # An error in the state may take a lag that vanishes slightly below zero.
        drift = self.control.eps**0.5 * abs(lane.plain(lane.t) - lane.start)
        history.leeway.set(0 if self.straight else 0.01 * abs(t_new - lane.t) + drift)
        history.overlaps.set(False)
        return t_new

    def judge(self, trial: Trial, h: Value, t_new: Value) -> Value:
        settled, accepted = Var("settled", BOOL, True), Var("accepted", BOOL, False)
        with when(self.history.overlaps):
            settled.set(self.repeat(trial, h, t_new))
        with when(settled):
            self.repeats.set(0)
            accepted.set(self.control.judge(trial, h, t_new))
        if not self.straight:
            with when(accepted):
                accepted.set(self.keeps_between(trial, h, t_new))
        with when(~accepted):
            self.control.restart()
        self.lane.code.set(select(self.history.lost, FULL, self.lane.code))
        return accepted.get()

    def repeat(self, trial: Trial, h: Value, t_new: Value) -> Value:
        """Make the trial the guess for the next attempt. Returns whether none is needed."""
        lane, history, control = self.lane, self.history, self.adaptive
        history.guess(h, [Local.of("c", lane.real, c) for c in trial.interpolant()])
        self.repeats.increase()
        if not control:
            return self.repeats > self.method.order  # each gains an order
        slope = self.method.f(trial.u, t_new)
        lane.evaluations.increase()
        defect = Local.of("defect", lane.real, slope - trial.slope)
        plain, change = (control.error(trial, x * h) for x in (defect, trial.damped(defect)))
        trial.slope.set(slope)
        # In a stiff step a small change may mean slow progress, so it counts only if it halves.
        first, halved = self.repeats.eq(1), change < 0.25 * self.change
        settled = (plain <= SETTLED**2) | (~first & halved & (change <= SETTLED**2))
        hopeless = ~(finite(slope) & finite(trial.u)) | (control.size <= control.least)
        self.change.set(change)
        with when(~settled & (hopeless | ~(first | halved) | (self.repeats >= MOST_REPEATS))):
            history.guess(h, [self.method.slope * h] * (not self.method.implicit))
            control.limit(0.5 * abs(h))
            self.repeats.set(0)
        return settled | hopeless

    def keeps_between(self, trial: Trial, h: Value, t_new: Value) -> Value:
        """Whether each time stays in its stretch. If not, the lane stops where one left it."""
        lane = self.lane
        both = self.motion(trial.u, t_new, du=trial.slope)
        times, margins = both.part(0, self.size), Local("margins", lane.real, self.size)
        share, arrived = Var("share", lane.real, 1), Var("arrived", BOOL, False)
        for k in each(self.size, unroll=2):
            old, new = self.times[k], times[k]
            room = maximum(select(new < old, old - self.low[k], self.high[k] - old), 0)
            way = abs(new - old)
            margins[k] = self.margin(old, self.rates[k], way)
            secant = (room + 0.5 * margins[k]) / way
            share.set(select(way > room + margins[k], minimum(secant, share), share))
            arrived.set(arrived | (way > room))
        ends = Knot(lane.t, lane.u, self.method.slope), Knot(t_new, trial.u, trial.slope)
        ways = (times - self.times), self.rates * abs(h), both.part(self.size, self.size) * abs(h)
        slack = elementwise(_slack, *ways) + margins
        above = elementwise(maximum, self.high, self.times) + slack
        below = elementwise(minimum, self.low, self.times) - slack
        for bound in (above, below) if self.lookout else ():
            with self.lookout.between(*ends, bound=bound) as hidden:  # it may cross and come back
                share.set(select(hidden.amount.any(), minimum(share, 0.5), share))
        # A time that jumps across a mark is closed in on as far as the clock allows.
        inside = share.eq(1) | (abs(h) <= 16 * self.control.eps * abs(lane.plain(t_new)))
        with when(arrived | ~inside):
            lane.stop.set(t_new)
            self.stop_within(select(inside, math.inf, share * abs(h)))
        return inside

    def accepted(self, step: Step) -> None:
        lane, history = self.lane, self.history
        history.guess(step.h, step.interpolant(keep=True).terms)
        history.count.increase()
        # Steps that only creep up to a negative lag do not clear it as the cause of a failure.
        creeps = abs(step.h) < 16 * self.control.eps * abs(lane.plain(step.t))
        history.ahead.set(history.ahead & creeps)
        if self.adaptive and (watch := self.adaptive.jumps):
            with when((watch.flips > 0) & (watch.lately < SLIDING)):
                self.pending.set(self.generations - 1)
                lane.stop.set(step.t)

    def before_effect(self, number: int, event: Event) -> None:
        self.before.set(self.lane.u)

    def after_effect(self, number: int, event: Event) -> None:
        with when((self.lane.u - self.before).any() | constant(self.changes_p, BOOL)):
            self.pending.set(self.generations)

    def finish(self) -> None:
        code = self.lane.code
        failed = code.eq(ReturnCode.Unstable) | code.eq(ReturnCode.DtLessThanMin)
        code.set(select(failed & self.history.ahead, ReturnCode.NegativeLag, code))
        code.set(select(self.history.lost, FULL, code))
