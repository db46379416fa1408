"""Noticing that a pattern on a mesh may grow from ripples that the tolerance hides."""

from __future__ import annotations

from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import BOOL, Value, Var, Vector, elementwise, maximum, select
from bridge.engines.builtin.methods.base import Step
from bridge.engines.builtin.modes import ModeWatch
from bridge.engines.builtin.small import SmallWatch
from bridge.engines.builtin.swings import FINEST
from bridge.graph import nodes

FAINT = 100  # tolerances, from which a pattern comes out to about 1e-3
ROUNDING = 1e-13  # of their level, below which ripples were not meant


class RippleWatch(Hook):
    """They may start so faint, or die away until a parameter of all cells passes a threshold."""

    def __init__(self, modes: ModeWatch, small: SmallWatch) -> None:
        self.modes, self.small, self.lane = modes, small, modes.lane
        rates = self.lane.model.plain_rhs[: self.lane.model.block]
        timed = nodes.dependents(nodes.ordered(rates), [nodes.variable("t")])
        self.ramped = 3 * sum(x in timed for x in rates) > len(rates)
        self.seeded, self.faded = (Var(x, BOOL, False, cold=True) for x in ("seeded", "faded"))

    def ripples(self, u: Vector) -> Value:
        """The largest, in reltols of its field's level. Those of a mere decay never get faint."""
        size, reltol = abs(u), self.modes.reltol
        shares = elementwise(
            lambda x, top: select(top > 0, 1 - x / top, 0), size, self.small.of_field(size)
        )
        return shares.part(0, self.lane.model.block).reduce(maximum, 0 * reltol) / reltol

    def start(self) -> None:
        most, reltol = self.ripples(self.lane.u), self.modes.reltol
        self.seeded.set(most * reltol > ROUNDING)
        self.faded.set(False)
        self.modes.ask(self.seeded & (most < FAINT) & (reltol > FINEST))

    def accepted(self, step: Step) -> None:
        if self.ramped:
            most = self.ripples(step.u)
            self.faded.set(self.faded | (self.seeded & (most < FAINT)))
            self.modes.ask(self.faded & (most > 100 * FAINT))
