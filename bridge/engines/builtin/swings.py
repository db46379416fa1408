"""Noticing that motion was slight beside its level, so that the solve is repeated tighter.

reltol is a share of the level. For a millikelvin about 300 K, that is most of the swing.
"""

from __future__ import annotations

from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import (
    Var,
    Vector,
    argument,
    elementwise,
    minimum,
    when,
)
from bridge.engines.builtin.methods.base import Step, mean_square
from bridge.engines.builtin.modes import ModeWatch

# Motion is slight within so many tolerances. With a loose reltol that would be any motion, so it
# must also be within this share of the level.
MOST_TOLERANCES, MOST_SHARE = 300, 0.03
FINEST = 1e-9  # a reltol that is not lowered, or a state at rest would be followed into rounding


def arguments(reltol: float) -> dict[str, float]:
    """In squared tolerances. What a kernel computes from its arguments takes a GPU's registers."""
    slight = min(MOST_SHARE / reltol, MOST_TOLERANCES) if reltol > FINEST else 0
    return {"slight_swing": slight * slight}


class SwingWatch(Hook):
    """The peaks and the two ends show all motion but a dip. One component stands for all in that,
    since to follow each would slow a small model by a twentieth."""

    def __init__(self, modes: ModeWatch, peak: Vector) -> None:
        self.modes, self.control, self.lane, self.peak = modes, modes.control, modes.lane, peak
        self.trough = Var("trough", self.lane.real, 0, cold=True)

    def start(self) -> None:
        self.trough.set(self.lane.u[0])

    def accepted(self, step: Step) -> None:
        self.trough.set(minimum(step.u[0], self.trough))

    def finish(self) -> None:
        lane, control, most = self.lane, self.control, argument("slight_swing", self.lane.real)
        dip = (lane.u[0] - self.trough) * control.weight[0]
        # Steps that could be longer were not set by their errors. Implicit ones may damp a swing.
        damps, span = control.method.implicit, 0.25 * abs(lane.t - lane.start)
        room = control.dtmax if damps else minimum(span, control.dtmax)
        with when((dip * dip < most) & (0.5 * control.dt < room), rare=True):
            first = lane.u0.read(lane.size, lane.index)
            swing = (self.peak - elementwise(minimum, abs(first), abs(lane.u))) * control.weight
            slight = mean_square(swing) < most
            if damps:  # That leaves a bend, which a steady drift does not have.
                bend = lane.u - first - lane.f(lane.u, lane.t) * (lane.t - lane.start)
                shares = (
                    mean_square(x * self.modes.reltol) for x in (swing, bend * control.weight)
                )
                slight &= (0.5 * control.dt < span) | (minimum(*shares) > FINEST**2)
            self.modes.ask(slight)
