"""Noticing whether an explicit method's steps are held back by stability, or by accuracy."""

from __future__ import annotations

from bridge.engines.builtin.control import Adaptive, Tolerant
from bridge.engines.builtin.discontinuities import SLIDING
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import (
    BOOL,
    F32,
    I32,
    Value,
    Var,
    argument,
    constant,
    maximum,
    minimum,
    select,
    when,
)
from bridge.engines.builtin.methods.base import STIFF_STEP, Step, norm, only_turns
from bridge.engines.builtin.methods.switching import Switching

STIFF = 99  # a code that never leaves the engine
# A stiff step adds 5 and any other takes 1 off. So this is twenty in a row, or more among others,
# and a brief transient does not count. Chatter at a steep friction law shows in one step of five.
EVIDENCE = 100
# Steps in a row that are not stiff, before an explicit one is tried. A false alarm wastes twenty.
# Lanes that differ run both methods, which weighs more for few states: those wait longer.
PATIENCE, SHARED_BY_STATES = 60, 1000
# At a tight tolerance, the smooth part of a step's stages drowns what they say of stiffness. So one
# step in so many has its error probed with a call of f, and then each while they prove stiff.
PROBED = 128
# Below this reltol, an explicit method loses order to a stiff mode long before it loses stability.
# At half of STIFF_STEP, Rodas5P's steps are four times as long as Tsit5's on published networks.
TIGHT = 1e-8


class _Probe:
    def __init__(self, control: Tolerant) -> None:
        self.control, self.held = control, Var("held_back", BOOL, False)

    def stiff(self, step: Step, steps: Var) -> Value:
        control, lane, method = self.control, self.control.lane, self.control.method
        found = step.trial.stiff(control.weight)
        if isinstance(control, Adaptive) and control.jumps and not control.residue:
            found &= control.jumps.lately < SLIDING  # No stiff method helps along a true jump.
        if lane.real == F32:
            return found
        self.held.set(self.held | (steps & (PROBED - 1)).eq(PROBED // 4))
        if isinstance(method, Switching):
            self.held.set(self.held & ~method.stiff)
        with when(self.held, rare=True):
            change = lane.f(lane.u + control.estimate, lane.t) - method.slope
            rise, run = (norm(x, control.weight) for x in (change, control.estimate))
            run = select(control.reltol[0] < TIGHT, 0.5 * run, run)
            self.held.set(
                (abs(step.h) * rise > STIFF_STEP * run) & ~only_turns(control.estimate, change)
            )
        return found | self.held


class StiffnessWatch(Hook):
    """Abandons an explicit solve that a stiff one would finish sooner, even from the start."""

    def __init__(self, control: Tolerant) -> None:
        self.lane, self.probe = control.lane, _Probe(control)
        self.stiff_solve = argument("stiff_solve", I32)  # its cost, in explicit steps
        self.evidence, self.steps = Var("evidence", I32, 0), Var("steps_taken", I32, 0)

    def start(self) -> None:
        self.evidence.set(0)
        self.steps.set(0)
        self.probe.held.set(False)

    def accepted(self, step: Step) -> None:
        lane = self.lane
        self.steps.increase()
        again = (self.steps >> 1) + self.stiff_solve
        # Half of the attempts may be rejected.
        worthwhile = minimum(again, (lane.maxiters >> 1) - self.steps).to(lane.real)
        with when(abs(lane.end - lane.plain(step.t)) > abs(step.h) * worthwhile):
            change = select(self.probe.stiff(step, self.steps), constant(5, I32), -1)
            self.evidence.set(maximum(self.evidence + change, 0))
            lane.code.set(select((self.evidence > EVIDENCE) & lane.code.eq(0), STIFF, lane.code))


class Switch(Hook):
    """Chooses the method of the next step. It grows slower to leave the stiff one in vain."""

    def __init__(self, control: Tolerant, method: Switching) -> None:
        self.control, self.method, self.probe = control, method, _Probe(control)
        self.evidence, self.steps = Var("evidence", I32, 0), Var("steps_taken", I32, 0)
        self.patience = Var("patience", I32, 0)

    def start(self) -> None:
        self.method.stiff.set(True)
        self.method.tries.set(0)
        self.probe.held.set(False)
        self.evidence.set(0)
        self.steps.set(0)
        self.patience.set(PATIENCE + SHARED_BY_STATES // self.control.lane.size)

    def accepted(self, step: Step) -> None:
        self.steps.increase()
        # Most stiff solves are over before this.
        with when(~self.method.stiff | (self.steps > self.patience)):
            self.weigh(self.probe.stiff(step, self.steps))

    def weigh(self, found: Value) -> None:
        stiff = self.method.stiff.get()
        calm = select(found, 0, self.evidence + 1)
        strained = maximum(self.evidence + select(found, constant(5, I32), -1), 0)
        self.evidence.set(select(stiff, calm, strained))
        with when(self.evidence > select(stiff, self.patience, EVIDENCE), rare=True):
            in_vain = ~stiff & (self.steps < 2 * PATIENCE)
            self.patience.set(select(in_vain, minimum(self.patience, 2**29) * 2, self.patience))
            self.method.stiff.set(~stiff)
            self.evidence.set(0)
            self.steps.set(0)
