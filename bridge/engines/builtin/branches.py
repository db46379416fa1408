"""Noticing that algebraic equations bend below abstol, where two of their roots may lie."""

from __future__ import annotations

from bridge.engines.builtin.control import Adaptive
from bridge.engines.builtin.growth import AGAIN, FEW_DIGITS, FROM_ZERO
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import Indices, Local, Value, each, elementwise, select, when
from bridge.engines.builtin.methods.base import Step
from bridge.graph.branches import branches


class BranchWatch(Hook):
    """It lowers even an abstol that the user gave. It comes after `SmallWatch`."""

    def __init__(self, control: Adaptive) -> None:
        self.control, found = control, branches(control.lane.model)
        self.slots, self.pivots = (
            Indices(found.slots),
            control.lane.function("pivots", found.pivots),
        )

    def accepted(self, step: Step) -> None:
        lane, abstol = self.control.lane, self.control.abstol
        shrunk, lower = (Local.of("y", lane.real, x) for x in (step.u, abstol))
        for k in map(self.slots.__getitem__, each(self.slots.size)):
            low = (abs(step.u[k]) < FEW_DIGITS * abstol[k]) & (abstol[k] > FROM_ZERO**2)
            shrunk[k] *= select(low, FROM_ZERO, 1 + 0 * step.h)
            lower[k] *= select(shrunk[k].ne(step.u[k]), FROM_ZERO, 1 + 0 * step.h)
        with when((abstol - lower).any() & lane.code.eq(0), rare=True):
            pivots = (self.pivots(u, step.t) for u in (step.u, shrunk))
            with when(elementwise(_differ, *pivots).any()):
                abstol.set(lower)
                lane.code.set(AGAIN)


def _differ(a: Value, b: Value) -> Value:
    return abs(a - b) > 0.5 * abs(a)
