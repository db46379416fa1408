"""Noticing a growing mode of a delay equation, whose Jacobian does not tell of one.

Where the state has been nearly straight for as long as f remembers, only two things can bend it
again: a change in how f reads the time, or a mode that grew from the size of the errors.
"""

from __future__ import annotations

from bridge.engines.builtin.control import Adaptive
from bridge.engines.builtin.delays import Delays
from bridge.engines.builtin.language import constant, maximum, select, when
from bridge.engines.builtin.methods.base import Step, mean_square
from bridge.engines.builtin.modes import ENTRY, ModeWatch
from bridge.engines.builtin.small import SmallWatch
from bridge.graph import derivatives, nodes, past
from bridge.graph.switches import T

MEMORIES = 2  # lags or steps; a shorter lull may be the wait for an echo, or an inflection
FORCED = 0.1  # the squared share of a bend from which time is taken for its cause


class DelayedModeWatch(ModeWatch):
    def __init__(self, control: Adaptive, small: SmallWatch, delays: Delays) -> None:
        super().__init__(control, small)
        self.delays, self.forcing = delays, None
        if small.watched:
            forcing = past.held(self.lane.model)
            for _ in range(2):  # A steady drift bends nothing.
                forcing = derivatives.along(forcing, {T: nodes.ONE})
            self.forcing = self.lane.function("forcing", forcing)

    def accepted(self, step: Step) -> None:
        if not self.forcing:
            return
        lane, control, h, age = self.lane, self.control, abs(step.h), self.age.get()
        lags = lane.plain(lane.t) * lane.direction - self.delays.times
        memory = lags.reduce(maximum, h)
        stray = step.trial.u - lane.u - step.interpolant(keep=True).terms[0]
        bend = mean_square(stray * control.weight * (2 * (memory / h) * (memory / h)))
        calm = bend < select(age > 0, self.most, ENTRY**2 * self.most)
        smooth = control.jumps.flips.eq(0) if control.jumps else constant(True, calm.type)
        with when(~calm & smooth & (age > MEMORIES * memory), rare=True):
            forced = self.forcing(step.u, step.t) * (memory * memory * memory)
            self.ask(mean_square(forced * control.weight) < FORCED * bend)
        self.age.set(select(calm & smooth & step.t.ne(self.delays.foreseen), age + h, 0))
