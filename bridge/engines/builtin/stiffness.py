"""Noticing that an explicit method's steps are held back by stability and not by accuracy."""

from __future__ import annotations

from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import I32, Var, maximum, select
from bridge.engines.builtin.methods.base import Step

STIFF = 99  # a code that never leaves the engine
# Tsit5 is stable up to |h lambda| = 3.5, and accurate only well below that.
NEAR_THE_LIMIT = 2.0
EVIDENCE = 60  # about twenty such steps in a row, so that a brief transient does not count


class StiffnessWatch(Hook):
    """Abandons a trajectory that a stiff method would solve sooner, even from the start."""

    def __init__(self, lane: Lane) -> None:
        self.lane, self.evidence = lane, Var("evidence", I32, 0)

    def start(self) -> None:
        self.evidence.set(0)

    def accepted(self, step: Step) -> None:
        lane, stiffness = self.lane, step.trial.stiffness
        assert stiffness is not None
        evidence = select(stiffness() > NEAR_THE_LIMIT, self.evidence + 3, self.evidence - 1)
        self.evidence.set(maximum(evidence, 0))
        # A stiff step costs more in proportion to the size of the state.
        far = abs(lane.end - step.t) > abs(step.h) * (1000 + 20 * lane.size)
        abandon = (evidence > EVIDENCE) & far & lane.code.eq(0)
        lane.code.set(select(abandon, STIFF, lane.code))
