"""Noticing that all the motion was slight beside its level, so that the solve is repeated tighter.

reltol is a share of the level. For a millikelvin about 300 K, that is most of the swing.
"""

from __future__ import annotations

import operator

from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import BOOL, Value, Var, argument, elementwise, when
from bridge.engines.builtin.methods.base import Step, mean_square
from bridge.engines.builtin.modes import ModeWatch

# Motion is slight if no step, nor all together, make more than so many tolerances of it. With a
# loose reltol that would be any motion, so it must also be below this share of the level.
MOST_TOLERANCES, MOST_SHARE = 300, 0.03
TELLING = 0.02  # tolerances; with no larger error, the steps were short for some other reason
FINEST = 1e-9  # a reltol that is not lowered, or a state at rest would be followed into rounding


def arguments(reltol: float) -> dict[str, float]:
    most = min(MOST_TOLERANCES, MOST_SHARE / reltol) if reltol > FINEST else 0
    return {"slight_change": most**2}


class SwingWatch(Hook):
    def __init__(self, modes: ModeWatch) -> None:
        self.modes, self.control, self.lane = modes, modes.control, modes.lane
        self.slight, self.rough = (Var(x, BOOL, False) for x in ("slight", "rough"))
        self.most = argument("slight_change", self.lane.real)

    def start(self) -> None:
        self.slight.set(True)
        self.rough.set(False)

    def judged(self, accepted: Value, on_beat: Value) -> None:
        self.rough.set(self.rough | ~accepted)

    def accepted(self, step: Step) -> None:
        control = self.control
        with when(self.slight, rare=True):
            self.slight.set(mean_square((step.u - self.lane.u) * control.weight) < self.most)
            self.rough.set(self.rough | (control.previous > control.logs.of(TELLING**2)))

    def finish(self) -> None:
        with when(self.slight & self.rough, rare=True):
            lane, weight = self.lane, self.control.weights(abs(self.lane.u))
            near = mean_square((lane.u - lane.u0.read(lane.size, lane.index)) * weight) < self.most
            # Where reltol has no part in any tolerance, a given abstol stands.
            share = abs(lane.u) * weight * self.modes.reltol
            self.modes.ask(near & elementwise(operator.gt, share, 0.1).any())
