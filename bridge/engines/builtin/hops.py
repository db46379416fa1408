"""Getting past an instant at which the algebraic equations have no usable Jacobian.

A stiff step linearises them where it starts. At a diode's kink, or where the flow through a valve
is 0, no step is short enough for that. So Euler's method hops over, and Newton's meets them anew.
"""

from __future__ import annotations

import math

from bridge.codes import ReturnCode
from bridge.engines.builtin.control import Adaptive
from bridge.engines.builtin.language import (
    I32,
    Local,
    Value,
    Var,
    Vector,
    among,
    elementwise,
    maximum,
    minimum,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Trial
from bridge.graph import derivatives, nodes
from bridge.graph.branches import branches
from bridge.graph.nodes import Node

LONGEST, MOVED = 1e-7, 0.1  # of the span; and of its tolerance, by which a hop moves a state
# Steps are lost in rounding once so many more were under this share of the time than over it.
CREEPING, BRIEF = 300, 1e-9
MOST_IN_A_ROW = 100  # With more, it is no instant.
CONTINUOUS = 0.01  # of its range. An algebraic variable that moves further has left its root.


class Hops:
    def __init__(self, control: Adaptive, gains: list[Node]) -> None:
        self.control, self.lane, lane = control, control.lane, control.lane
        self.gains = lane.function("inverse_mass", gains, hoist=False)
        # The length is positive while a hop is planned, and negative until it has been verified.
        self.length, self.landed = Var("hop", lane.real, 0), Var("landed", lane.real, math.nan)
        self.reason, self.brief, self.in_a_row = (Var("hops", I32, 0) for _ in range(3))
        self.low, self.high, self.before, self.rates = (
            Local("hop", lane.real, lane.size, cold=True) for _ in range(4)
        )

    @classmethod
    def of(cls, control: Adaptive) -> Hops | None:
        """For nonlinear algebraic equations, with a diagonal mass matrix."""
        model = control.lane.model
        if not branches(model).slots or "past_times" in model.outputs:
            return None
        rows = derivatives.jacobian(model.outputs["mass"], nodes.variables("u", model.states))
        if any(row.keys() - {k} for k, row in enumerate(rows)):
            return None
        return cls(control, [1 / x[k] if x else nodes.ZERO for k, x in enumerate(rows)])

    def load(self) -> None:
        for x in (self.length, self.reason, self.brief, self.in_a_row):
            x.set(0)
        self.landed.set(math.nan)
        self.low.set(math.inf)
        self.high.set(-math.inf)

    def velocity(self) -> Vector:
        return self.control.method.slope * self.gains(self.lane.u, self.lane.t)

    def pace(self, rates: Vector) -> Value:
        """In tolerances."""
        return (abs(rates) / self.control.scale(abs(self.lane.u))).reduce(maximum, 0 * self.length)

    def plan(self, reason: Value | int, least: Value) -> None:
        lane = self.lane
        most = LONGEST * minimum(abs(lane.end - lane.start), maximum(abs(lane.plain(lane.t)), 1))
        length = minimum(MOVED / self.pace(self.velocity()), most)
        with when((length > least) & lane.t.ne(self.landed) & (self.in_a_row < MOST_IN_A_ROW)):
            near = abs(lane.plain(lane.t) - self.landed) < 10 * most
            self.in_a_row.set(select(near, self.in_a_row + 1, 0))
            self.length.set(length)
            self.control.dt.set(length)
            self.reason.set(reason)
            lane.code.set(0)
        self.brief.set(0)

    def rescue(self, stuck: Value) -> None:
        """Once a finer clock has failed too. Where it is `stuck` and gets one, nothing may jump."""
        code = self.lane.code
        if not self.control.jumps:
            with when(stuck, rare=True):
                self.before.set(self.lane.u)
                self.rates.set(self.velocity())
                self.length.set(-self.control.shortest())
                self.reason.set(ReturnCode.DtLessThanMin)
        with when(code.eq(ReturnCode.DtLessThanMin) | code.eq(ReturnCode.Unstable), rare=True):
            self.control.slack.set(0)
            self.plan(code.get(), self.control.shortest())

    def judge(self, trial: Trial, h: Value, t_new: Value, accepted: Value) -> Value:
        """Whether the step stands. A hop takes the trial's place."""
        lane, hops, curve = self.lane, self.length > 0, trial.interpolant
        self.low.set(elementwise(minimum, self.low, lane.u))
        self.high.set(elementwise(maximum, self.high, lane.u))
        trial.interpolant = lambda: [
            elementwise(select, hops, self.rates * (h * (k == 0)), x) for k, x in enumerate(curve())
        ]
        brief = abs(h) < BRIEF * abs(lane.plain(lane.t))
        self.brief.set(select(brief, self.brief + 1, maximum(self.brief - 1, 0)))
        with when(hops, rare=True):
            self.rates.set(self.velocity())
            self.before.set(lane.u + self.rates * h)
            trial.u.set(self.before)
            trial.slope.set(lane.f(trial.u, t_new))
            lane.evaluations.increase()
            lane.stop.set(t_new)
            self.landed.set(lane.plain(t_new))
            self.length.set(-abs(h))
        with when(~hops & (self.brief > CREEPING) & lane.code.eq(0), rare=True):
            self.plan(ReturnCode.DtLessThanMin, 10 * abs(h))
        return accepted | hops

    def verify(self) -> None:
        """After the equations have been met. At a fold, their root ends, and so does the solve."""
        lane = self.lane
        with when(self.length < 0, rare=True):
            own = among(branches(lane.model).slots, lane.size)

            def leaps(own: Value, excess: Value, swing: Value) -> Value:
                return own & (swing > 0) & (excess > CONTINUOUS * swing)

            excess = abs(lane.u - self.before) - self.control.scale(abs(lane.u))
            left = elementwise(leaps, own, excess, self.high - self.low).any()
            sound = ~left & (self.pace(self.velocity() - self.rates) * -self.length < 1)
            with when(~(sound & lane.code.eq(0))):
                lane.code.set(self.reason)
                lane.u.set(self.before)
            self.length.set(0)
