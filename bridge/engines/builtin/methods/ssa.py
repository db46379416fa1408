"""Gillespie's direct method (J. Phys. Chem. 81, 1977): each step is one jump, at its exact time."""

from __future__ import annotations

import math

from bridge.codes import ReturnCode
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    Local,
    Value,
    Var,
    Vector,
    argument,
    constant,
    maximum,
    minimum,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Method, Trial
from bridge.engines.builtin.randomness import Stream
from bridge.engines.builtin.rates import rates_of

# While a rate's lower bound is negative, the span is searched in this many pieces for a real one.
SEARCHED = 1024
# Expected jumps: that a rate which rounds below 0 may take away, and that a pole may hide.
NEGLIGIBLE, MOST_SKIPPED = 1e-6, 1e-3
FOR_EVER = 1e300  # a time beyond this counts as infinite, so that an endless span ends


class Jumping(Method):
    """The state is constant between steps, and chance sets them. So it does a Control's work."""

    degree = evaluations = 1

    def __init__(self, lane: Lane) -> None:
        super().__init__(lane)
        self.stream, dtmax = Stream(lane), argument("dtmax", lane.real)
        self.dtmax = select(dtmax < FOR_EVER, dtmax, math.inf)

    def load(self) -> None:
        self.stream.load()

    def restart(self) -> None:
        pass

    def propose(self, dt: Value) -> Value:
        raise NotImplementedError

    def judge(self, trial: Trial) -> Value:
        raise NotImplementedError

    def furthest(self) -> Value:
        return minimum(self.lane.t + self.dtmax, self.lane.stop)

    def trial(self, u: Local) -> Trial:
        flat = Vector(self.lane.size, lambda _: constant(0, self.lane.real))
        return Trial(u, self.slope, None, lambda: [flat], lambda: None)

    def require(self, sound: Value) -> Value:
        with when(~sound, rare=True):
            self.lane.code.set(ReturnCode.Unstable)
        return sound


class SSAStepper(Jumping):
    """Rates that move with time are thinned (Lewis and Shedler, Nav. Res. Logist. Q. 26, 1979).

    Candidates then come at an upper bound over a window, and one that is turned down is a rejected
    step. The window's length changes only the cost.
    """

    def __init__(self, lane: Lane) -> None:
        super().__init__(lane)
        self.rates, bounds = rates_of(lane), lane.model.outputs.get("bounds")
        self.bounds = bounds and lane.function("bounds", bounds)
        if self.bounds:
            self.clock, self.window = Var("clock", lane.real, 0), Var("window", lane.real, 1)
            self.piece = Var("piece", lane.real, 1)

    def load(self) -> None:
        super().load()
        if self.bounds:
            self.window.set(1)
            self.piece.set((self.lane.end - self.lane.t) / SEARCHED)

    def restart(self) -> None:
        self.rates.restart()
        if self.bounds:
            self.clock.set(self.lane.t)

    def propose(self, dt: Value) -> Value:
        if self.bounds:
            return self.candidate()
        total, self.sound = self.rates.total(self.lane.t.get())
        return self.draw(self.lane.t.get(), total, self.furthest())

    def draw(self, start: Value, rate: Value, end: Value) -> Value:
        """The next arrival, with `pick` uniform up to the rate; or `end`, with `pick` infinite."""
        t = start + self.stream.exponential() / abs(rate)
        self.pick = select(t < end, self.stream.uniform() * rate, math.inf)
        return minimum(t, end)

    def candidate(self) -> Value:
        assert self.bounds
        lane, start, furthest = self.lane, self.clock.get(), self.furthest()
        end = minimum(start + self.window, furthest)
        bounds, length = self.bounds(lane.u, start, t_end=end), end - start
        high = minimum(maximum(0, bounds[1]), math.inf)
        # A window with no bound is shortened. At a pole, as of 1 / sqrt(t), it is passed at last.
        bound, brief = high.finite(), length <= 16 * math.ulp(1) * abs(start) + 1e-300
        t = self.draw(start, select(bound, high, 0), end)
        # With no candidate the rates are only checked, and not at an end, where 0 may round down.
        arrives, slack = t < end, NEGLIGIBLE / (abs(start) + length)
        total, sound = self.rates.total(select(arrives, t, start + 0.5 * length), slack)
        passable = select(bound, sound | brief, ~brief | (sound & (total * length < MOST_SKIPPED)))
        self.sound = select(arrives, sound & (total <= high * (1 + 1e-9)), passable)
        t = select(bound | brief, select(t < FOR_EVER, t, furthest), start)
        self.stands = (self.pick < total) | t.eq(furthest)
        doubt = (bounds[2] < 0) & (length > self.piece)
        waste = (high - bounds[0]) * length
        longer = minimum(select(waste < NEGLIGIBLE, 8 * self.window, 2 * self.window), FOR_EVER)
        shorter = select(bound, 0.5 * length, 0.125 * length)
        self.window.set(select(((waste <= 1) & ~doubt) | brief, longer, shorter))
        self.clock.set(t)
        return t

    def attempt(self, h: Value, t_new: Value) -> Trial:
        u, self.finite = self.rates.jump(self.pick, t_new)
        return self.trial(u)

    def judge(self, trial: Trial) -> Value:
        sound = self.require(self.sound & self.finite)
        return sound & self.stands if self.bounds else sound

    def advance(self, u: Local) -> None:
        self.rates.advance(u)
