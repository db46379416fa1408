"""Making a state meet the algebraic equations of a singular mass matrix."""

from __future__ import annotations

import math

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import BOOL, I32, Local, Var, constant, loop, maximum, when

MOST_ITERATIONS = 100  # of Newton's method, which needs far fewer wherever it converges


class Constraints:
    """Newton's method, in the directions that leave M u as it is."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        step = lane.model.outputs.get("constraint_step")
        self.step = step and lane.function("constraint_step", step, hoist=False)

    def meet(self) -> None:
        lane = self.lane
        if not self.step:
            return
        u, zero = Local.of("candidate", lane.real, lane.u), constant(0, lane.real)
        settled, count = Var("settled", BOOL, False), Var("count", I32, 0)
        previous, eps = Var("previous_move", lane.real, math.inf), float(np.finfo(lane.real).eps)
        sound = lane.code.eq(0) | lane.code.eq(ReturnCode.Terminated)
        with loop(lambda: ~settled & (count < MOST_ITERATIONS) & sound):
            step = self.step(u, lane.t)
            u.set(u - step)
            move, size = abs(step).reduce(lambda a, b: a + b, zero), abs(u).reduce(maximum, zero)
            # It has settled when rounding keeps a small move from getting any smaller.
            stalled = (move >= previous) & (move <= math.sqrt(eps) * size)
            settled.set((stalled | (move <= eps * eps * size)) & move.finite())
            previous.set(move)
            count.set(count + 1)
        with when(settled):
            lane.u.set(u)
        with when(~settled & lane.code.eq(0)):
            lane.code.set(ReturnCode.InitialFailure)
