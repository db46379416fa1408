"""Ending a step where a DiscreteCallback on the state would first switch a mode, or terminate.

A straight stretch may be one step, after which a thermostat or a cut-off would come far too late.
"""

from __future__ import annotations

from bridge.engines.builtin.control import Adaptive
from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Indices,
    Local,
    Value,
    Var,
    Vector,
    elementwise,
    loop,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Step
from bridge.graph.adjoints import slots_read

BISECTIONS = 30
# One that acts within so many tolerances of a step's start chatters, and is left to its step.
AT_ONCE = 10


class Triggers:
    def __init__(self, control: Adaptive) -> None:
        self.control, self.lane = control, control.lane
        roots = self.lane.model.outputs["triggered"]
        self.triggered = self.lane.function("triggered", roots, hoist=False)
        self.slots = Indices(slots_read(roots, "u"))

    def has_moved(self, u: Vector) -> Value:
        way = abs(u - self.lane.u) * self.control.weight
        return Vector(self.slots.size, lambda k: way[self.slots[k]] > AT_ONCE).any()

    def cut(self, step: Step) -> None:
        lane, triggered, real = self.lane, self.triggered, self.lane.real
        end, last = Var("cut", real, step.t), triggered(step.u, step.t)
        curve = step.interpolant(keep=True)  # which may read the end that is about to change
        with when(last[0].ne(0), rare=True), when(triggered(lane.u, lane.t)[0].eq(0)):
            u = Local.of("acting", real, step.u)
            early, late = Var("early", real, lane.t), Var("late", real, end)
            count, worthwhile = Var("halvings", I32, 0), Var("worthwhile", BOOL, True)
            with loop(lambda: worthwhile & (count < BISECTIONS)):
                middle = 0.5 * (early + late)
                there = Local.of("y", real, curve(middle))
                found = triggered(there, middle)
                acts = found[0].ne(0) & middle.ne(late) & middle.ne(early)
                u.set(elementwise(select, acts, there, u))
                early.set(select(acts, early, middle))
                late.set(select(acts, middle, late))
                worthwhile.set(~acts | found[1].ne(0) | self.has_moved(there))
                count.increase()
            with when(worthwhile):
                step.u.set(u)
                end.set(late)
                self.control.limit(abs(step.h))
        step.t = end.get()
