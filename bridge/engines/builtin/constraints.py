"""Making a state meet the algebraic equations of a singular mass matrix."""

from __future__ import annotations

import math
import operator

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.control import finite
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Local,
    Value,
    Var,
    constant,
    elementwise,
    loop,
    maximum,
    minimum,
    select,
    when,
)

MOST_ITERATIONS = 1000  # of Newton's method, which comes down an exponential by an e-fold in each
MOST_STALLS = 6  # of a component that is only rounding, and so never settles on its own scale
MOST_HELD = 12  # steps that stop short of 0, each by two decades


def _short_of_zero(u: Value, step: Value, rounding: Value) -> Value:
    crosses = u.ne(0) & (step / u > 1 + 1e-6) & (abs(step) > rounding)
    return select(crosses, 0.99 * u / step, 1)


class Constraints:
    """Newton's method, in the directions that leave M u as it is.

    It first tries to keep each sign: beyond 0, a binding curve has a pole and then a false root.
    """

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        step = lane.model.outputs.get("constraint_step")
        self.step = step and lane.function("constraint_step", step, hoist=False)

    def meet(self) -> None:
        lane = self.lane
        if not self.step:
            return
        real, eps = lane.real, float(np.finfo(lane.real).eps)
        u, zero = Local.of("candidate", real, lane.u), constant(0, real)
        last = Local.of("last_step", real, u * 0)
        settled, previous = Var("settled", BOOL, False), Var("previous_move", real, math.inf)
        count, held, stalls = (Var(x, I32, 0) for x in ("count", "held", "stalls"))
        sound = lane.code.eq(0) | lane.code.eq(ReturnCode.Terminated)
        with loop(lambda: ~settled & (count < MOST_ITERATIONS) & sound):
            step, size = self.step(u, lane.t), abs(u).reduce(maximum, zero)
            shares = elementwise(_short_of_zero, u, step, eps * size).part(0, lane.model.block)
            share = select(held < MOST_HELD, shares.reduce(minimum, zero + 1), 1)
            # Where the last step has gone too far to evaluate, half of it is taken back.
            lost = ~finite(step) & (count > 0)
            share = select(lost, 1, share)
            last.set(elementwise(select, lost, last * 0.5, step * share))
            u.set(u - elementwise(select, lost, last * -1, last))
            # It has settled when rounding keeps a small move from getting any smaller.
            move = (abs(step) / (abs(u) + np.finfo(real).tiny)).reduce(maximum, zero)
            small = share.eq(1) & (abs(step).reduce(operator.add, zero) <= math.sqrt(eps) * size)
            stalled = small & (move >= previous)
            stalls.increase(stalled.to(I32))
            fine = (move <= math.sqrt(eps)) | (stalls > MOST_STALLS)
            settled.set((stalled & fine) | (small & (move <= eps * eps)))
            previous.set(move)
            count.increase()
            held.increase((share < 1).to(I32))
            with when(held.eq(MOST_HELD), rare=True):  # No root has the signs of the guess.
                u.set(lane.u)
                held.increase()
                count.set(0)
        with when(settled):
            lane.u.set(u)
        with when(~settled & lane.code.eq(0)):
            lane.code.set(ReturnCode.InitialFailure)
