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
    among,
    constant,
    elementwise,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from bridge.graph.branches import newton_step

MOST_ITERATIONS = 1000  # of Newton's method, which comes down an exponential by an e-fold in each
MOST_STALLS = 6  # of a component that is only rounding, and so never settles on its own scale
MOST_HELD = 12  # steps that stop short of 0, each by two decades
# The factor by which a step may raise the imbalance, in each try. It may rise at all because the
# equations have unlike units. The last try ends a cycle, as on a sigmoid.
RISES = 100, math.inf, 1 - 1e-6
NUDGE = 3e-4  # of the state's size, away from a guess at which the Jacobian is singular


def _short_of_zero(u: Value, step: Value, rounding: Value) -> Value:
    crosses = u.ne(0) & (step / u > 1 + 1e-6) & (abs(step) > rounding)
    return select(crosses, 0.99 * u / step, 1)


class Constraints:
    """A damped Newton's method, in the directions that leave M u as it is.

    It first tries to keep each sign: beyond 0, a binding curve has a pole and then a false root.
    Where the lane's own values lead nowhere, as when a fault is cleared, it starts from u0's.
    """

    def __init__(self, lane: Lane) -> None:
        self.lane, self.step = lane, None
        if "constraint_step" in lane.model.outputs:
            roots, self.slots = newton_step(lane.model)
            self.step = lane.function("constraint_step", roots, hoist=False)

    def meet(self) -> None:
        lane = self.lane
        if not self.step:
            return
        real, kinds = lane.real, len(RISES)
        u, tries, most = (
            Local("candidate", real, lane.size),
            Var("tries", I32, 0),
            Var("most_tries", I32, 2 * kinds),
        )
        met, sound = Var("met", BOOL, False), lane.code.eq(0) | lane.code.eq(ReturnCode.Terminated)
        with loop(lambda: sound & (tries < most)):
            u.set(lane.u)
            with when(anew := tries >= kinds, rare=True):
                guess = lane.u0.read(lane.size, lane.index) * (lane.uneven() * NUDGE + 1)
                u.set(elementwise(select, among(self.slots, lane.size), guess, u))
            kind, (first, second, third) = (
                select(anew, tries - kinds, tries),
                (constant(x, real) for x in RISES),
            )
            rise = select(kind.eq(0), first, select(kind.eq(1), second, third))
            settled, held = self._iterate(u, kind.eq(0), rise)
            tries.increase()
            with when(settled):
                # Equations with a variable as a factor have a false root at 0, so u0 gets its say.
                fallen = elementwise(operator.lt, abs(u), abs(lane.u) * np.finfo(real).eps).any()
                most.set(select(fallen & ~anew & (held + tries > 1), constant(kinds + 1, I32), 0))
                tries.set(kinds)
                lane.u.set(u)
                met.set(True)
        with when(~met & lane.code.eq(0)):
            lane.code.set(ReturnCode.InitialFailure)

    def _iterate(self, u: Local, keeps_signs: Value, rise: Value) -> tuple[Value, Value]:
        """Whether it has settled, and how many steps were held back."""
        assert self.step
        lane, real = self.lane, self.lane.real
        eps, zero = float(np.finfo(real).eps), constant(0, real)
        last, settled = Local.of("last_step", real, u * 0), Var("settled", BOOL, False)
        previous, allowed = (Var(x, real, math.inf) for x in ("previous_move", "allowed"))
        count, held, stalls = (Var(x, I32, 0) for x in ("count", "held", "stalls"))
        with loop(lambda: ~settled & (count < MOST_ITERATIONS) & (held < MOST_HELD)):
            found, size = self.step(u, lane.t), abs(u).reduce(maximum, zero)
            step, imbalance = found.part(0, lane.size), found[lane.size]
            shares = elementwise(_short_of_zero, u, step, eps * size).part(0, lane.model.block)
            # Where the last step has gone too far, half of it is taken back.
            lost = ~finite(step) | (imbalance > allowed)
            share = select(keeps_signs & ~lost, shares.reduce(minimum, zero + 1), 1)
            last.set(elementwise(select, lost, last * 0.5, step * share))
            with when(lost & count.eq(0), rare=True):
                nudge = lane.uneven() * (NUDGE * select(size > 0, size, 1))
                last.set(elementwise(select, among(self.slots, lane.size), nudge, 0))
                settled.set(imbalance.eq(0))
            with when(~settled, skip=False):
                u.set(u - elementwise(select, lost, last * -1, last))
            # It has settled when rounding keeps a small move from getting any smaller.
            move = (abs(step) / (abs(u) + np.finfo(real).tiny)).reduce(maximum, zero)
            short = abs(step).reduce(operator.add, zero) <= math.sqrt(eps) * size
            small = share.eq(1) & ~lost & short
            stalled = small & (move >= previous)
            stalls.increase(stalled.to(I32))
            fine = (move <= math.sqrt(eps)) | (stalls > MOST_STALLS)
            settled.set(settled | (stalled & fine) | (small & (move <= eps * eps)))
            # Near overflow the Jacobian may be infinite, and a step of 0 would pass for a root.
            most = minimum(imbalance * rise, maximum(imbalance, math.sqrt(np.finfo(real).max)))
            allowed.set(select(lost, allowed, select(short, math.inf, most)))
            previous.set(move)
            count.increase()
            held.increase((share < 1).to(I32))
        return settled.get(), held.get()
