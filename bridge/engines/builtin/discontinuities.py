"""The error of a step across a jump in f that is no stop, such as one at a threshold in the state.

An embedded estimate assumes that f is smooth, and can be fifty times too small there.
"""

from __future__ import annotations

import operator

from bridge.engines.builtin.language import (
    I32,
    Local,
    Value,
    Var,
    Vector,
    constant,
    elementwise,
    maximum,
    minimum,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Method, Trial, largest
from bridge.graph import discontinuities, nodes

# A state that slides along a switch crosses it all the time, and is pushed back to it whatever the
# error. A crossing counts this much, any other step takes 1 off, and at SLIDING the check rests.
CROSSING, SLIDING = 8, 24
# Rejections at a jump, less a quarter of the steps between them. To close in on one takes fewer.
# With more, the steps that the tolerance allows are too short to move the state past its rounding.
STUCK = 100


class DiscontinuityWatch:
    def __init__(self, method: Method) -> None:
        self.method, lane = method, method.lane
        self.switches = discontinuities.unforeseen(lane.model)
        if self.switches:
            self.sides = lane.function("sides", list(map(nodes.as_real, self.switches)))
            self.lately, self.flips = Var("lately", I32, 0), Var("flips", I32, 0)
            self.thwarted = Var("thwarted", lane.real, 0)
            # Steps in a row. A Rosenbrock method, whose first stage has a negative weight, would be
            # thrown back long after the slide has ended. So one in 256 of them is checked.
            self.slid = Var("slid", I32, 0)
            self.chatter = Var("chatter", lane.real, 0)  # the squared error of late, while sliding

    def __bool__(self) -> bool:
        return bool(self.switches)

    def load(self) -> None:
        self.lately.set(0)
        self.slid.set(0)
        self.chatter.set(0)
        self.thwarted.set(0)

    def crossed(self) -> Value:
        """Whether any stage of the last attempt lay across a switch, so that `error` applies."""
        lane = self.method.lane
        start = self.sides(lane.u, lane.t)
        flipped = Local("flipped", I32, start.size)
        flipped.set(0)
        for u, t, _ in self.method.stages:
            flipped.set(
                elementwise(
                    lambda old, a, b: old | a.ne(b).to(I32), flipped, start, self.sides(u, t)
                )
            )
        end = self.sides(*self.method.stages[-1][:2])
        self.returned = abs(end - start).reduce(operator.add, constant(0, lane.real)).eq(0)
        self.flips.set(flipped.reduce(operator.add, constant(0, I32)))
        return (self.flips > 0) & ((self.lately < SLIDING) | (self.slid & 255).eq(255))

    def error(self, h: Value) -> Vector:
        """Between two switches f may be anything, so then the state itself must hardly move."""
        first = self.method.slope
        unseen = first * (self.flips > 1).to(h.type)
        # The weights of the stages beyond a jump can add up to about 2.
        return largest([unseen, *(slope - first for *_, slope in self.method.stages)]) * (2 * h)

    def mendable(self, trial: Trial) -> Local:
        """A shift of the trial's end that its interpolant follows, so that events still see it."""
        shift, curve = Local("shift", self.method.lane.real, trial.u.size), trial.interpolant
        shift.set(0)
        trial.interpolant = lambda: [x if k else x + shift for k, x in enumerate(curve())]
        return shift

    def get_across(self, trial: Trial, h: Value, t_new: Value, shift: Local) -> None:
        """Mend a trial whose `error` is within the tolerance.

        A stage beyond the jump that has a negative weight can throw the end back, step after step.
        Euler's step is as accurate here, and arrives.
        """
        method, lane = self.method, self.method.lane
        if not method.knows_slope:
            return
        moved = self.sides(trial.u, t_new) - self.sides(lane.u, lane.t)
        with when(~moved.any() | (self.slid > 0)):
            shift.set(lane.u + method.slope * h - trial.u)
            trial.u.set(lane.u + method.slope * h)
            trial.slope.set(lane.f(trial.u, t_new))
            lane.evaluations.increase()

    def note(self, accepted: Value, error: Value) -> Value:
        """Whether the state is stuck before a jump."""
        at_jump = select(accepted, 0, self.thwarted + 1)
        self.thwarted.set(select(self.flips > 0, at_jump, maximum(self.thwarted - 0.25, 0)))
        # Long steps may all be thrown back short of a surface, and a slide would never begin.
        crossed = ~self.returned if self.method.lane.sliding.size else self.flips > 0
        change = select(crossed, constant(CROSSING, I32), -1)
        counted = minimum(maximum(self.lately + change, 0), 2 * SLIDING)
        self.lately.set(select(accepted, counted, self.lately))
        if self.method.implicit:
            self.slid.set(select(self.lately < SLIDING, 0, self.slid + accepted.to(I32)))
        # A state that climbs a staircase crosses all the time too, but never comes back.
        seen = select(self.returned & (self.flips > 0), minimum(error, 1), 0)
        recent = maximum(seen, 0.75 * self.chatter)
        self.chatter.set(select(self.lately < SLIDING, 0, recent))
        return self.thwarted > STUCK
