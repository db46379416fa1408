"""Noticing that a share came close to 1 and left again, by a distance that was lost."""

from __future__ import annotations

from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import Local, elementwise, maximum, minimum, select, when
from bridge.engines.builtin.methods.base import Step
from bridge.engines.builtin.modes import ModeWatch
from bridge.engines.builtin.swings import MOST_SHARE, MOST_TOLERANCES
from bridge.graph.barriers import levels

MOST_FOLDS = 3  # by which an error that is made near a level may grow


class LevelWatch(Hook):
    def __init__(self, modes: ModeWatch) -> None:
        self.modes, lane = modes, modes.lane
        gaps, rates = zip(*levels(lane.model), strict=True)
        self.gaps, self.rates = lane.function("shares", gaps), lane.function("repelled", rates)
        self.folds = Local("folds", lane.real, len(gaps))  # or -1, if it has never left the level

    def start(self) -> None:
        self.folds.set(-1)

    def accepted(self, step: Step) -> None:
        gaps = Local.of("gaps", step.h.type, abs(self.gaps(step.u, step.t)))
        near = minimum(MOST_TOLERANCES * self.modes.reltol, MOST_SHARE)
        self.folds.set(
            elementwise(lambda x, gap: select((x < 0) & (gap > 0), 0, x), self.folds, gaps)
        )

        counts = elementwise(lambda x, gap: (x > 0) | x.eq(0) & (gap < near), self.folds, gaps)
        with when(counts.any()):
            grown = elementwise(maximum, self.folds + self.rates(step.u, step.t) * step.h, 0)
            self.folds.set(elementwise(select, counts, grown, self.folds))
            self.modes.ask(elementwise(lambda x: x > MOST_FOLDS, self.folds).any())
