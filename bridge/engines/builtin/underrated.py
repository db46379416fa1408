"""Steps whose error estimate is known to be far too small. events.jl has most of these rules."""

from __future__ import annotations

import operator

from bridge.engines.builtin.language import (
    BOOL,
    Local,
    Value,
    Var,
    Vector,
    constant,
    elementwise,
    minimum,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Method, Trial, mean_square
from bridge.graph import kinks
from bridge.graph.branches import conductances
from bridge.graph.runaways import runaways

# Where the Jacobian falls by this factor in a stiff step, as when a diode turns off, the stages
# stall far from the solution. Their estimate then counts so many times.
COLLAPSE, STALLED = 3, 1000
SHORT_OF_POLE, HUGE = 1e-4, 100  # of the way there; and times the slope at the start


def _leaps(a: Value, b: Value) -> Value:
    return (a * b < 0) & (abs(a - b) > kinks.STEEP)


class Underrated:
    def __init__(self, method: Method) -> None:
        self.method, self.lane = method, (lane := method.lane)
        divisors = runaways(lane.model)
        self.divisors = divisors and lane.function("divisors", divisors)
        edges, steep = kinks.edges(lane.model), method.implicit and conductances(lane.model)
        self.edges = edges and lane.function("edges", edges)
        self.conductances = steep and lane.function("conductances", steep)

    def raised(self, error: Value, trial: Trial, h: Value, t_new: Value, mendable: Value) -> Value:
        """The squared error as it counts, if a shorter step could mend it."""
        lane = self.lane
        start, end = (lane.u, lane.t), (trial.u, t_new)
        if self.edges:
            points = [end]
            if "t" in self.edges.graph.inputs:  # One may be crossed and crossed back, as in a day.
                points.append((Local.of("y", h.type, (lane.u + trial.u) * 0.5), t_new - 0.5 * h))
            first, bent = self.edges(*start), constant(False, BOOL)
            for point in points:
                bent |= elementwise(_leaps, first, self.edges(*point)).any()
            error = select(bent & mendable, error * kinks.UNDERRATED**2, error)
        if self.conductances:
            old, new = (self.conductances(*x, length=abs(h)) for x in (start, end))
            collapses = elementwise(operator.gt, old, new * COLLAPSE).any()
            error = select(collapses & mendable, error * STALLED**2, error)
        return error

    def passes_pole(self, trial: Trial, h: Value, t_new: Value, weight: Vector) -> Value:
        """Whether f is huge just short of where a divisor turns. It may also cancel, or be off."""
        assert self.divisors
        lane, passes = self.lane, Var("passes", BOOL, False)
        ends = self.divisors(lane.u, lane.t), self.divisors(trial.u, t_new)
        with when(elementwise(lambda a, b: a * b < 0, *ends).any(), rare=True):
            shares = elementwise(lambda a, b: select(a * b < 0, a / (a - b), 1), *ends)
            share = shares.reduce(minimum, 1 + 0 * h) * (1 - SHORT_OF_POLE)
            near = lane.f(lane.u + (trial.u - lane.u) * share, lane.t + h * share)
            lane.evaluations.increase()
            usual, there = (mean_square(x * weight) for x in (self.method.slope, near))
            passes.set(there > HUGE**2 * usual)
        return passes.get()
