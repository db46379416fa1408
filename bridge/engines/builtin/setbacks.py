"""Putting the end of a trial back, where `graph.setbacks` says so."""

from __future__ import annotations

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import Local, Value, when
from bridge.engines.builtin.methods.base import Trial
from bridge.graph import nodes
from bridge.graph.setbacks import Setback, setback


class Setbacks:
    def __init__(self, lane: Lane, found: Setback) -> None:
        self.lane = lane
        self.possible = lane.function("may_go_back", [nodes.as_real(found.possible)])
        self.state = lane.function("set_back", found.state, hoist=False)

    @classmethod
    def of(cls, lane: Lane) -> Setbacks | None:
        return cls(lane, found) if (found := setback(lane.model)) else None

    def apply(self, trial: Trial, h: Value, t_new: Value) -> Local:
        """The change that it has made."""
        lane, moved = self.lane, Local("moved", self.lane.real, self.lane.size)
        moved.set(0)
        with when(self.possible(trial.u, t_new, u_start=lane.u, length=h)[0] > 0, rare=True):
            state = self.state(trial.u, t_new, u_start=lane.u, length=h)
            moved.set(state - trial.u)
            trial.u.set(state)
            lane.evaluations.increase()
        return moved
