"""What rounding would lose: steps too short for the clock, small changes, and tiny products."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.control import Adaptive, Control, Tolerant, finite
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    F32,
    I32,
    Local,
    Scalar,
    Value,
    Var,
    Vector,
    combine,
    constant,
    elementwise,
    maximum,
    minimum,
    muladd,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Method, Step
from bridge.graph import derivatives, feedback, nodes
from bridge.graph.nodes import Node

# So many steps lose at most 6e-5 of a Float32 state. A change above the second number's share of
# the state loses at most 5e-4 of itself.
HARMLESS_STEPS, SMALL_CHANGE = 1024, 2.0**-13
LOOK_EVERY = 128  # steps, while no change is small; to look at each would cost a fifth more
TINY = float(np.finfo(np.float32).tiny)
# Rounding shifts the stages of a step of so few ticks of the clock by 1% of it, and not at random.
# To close in on a jump takes fewer than so many of those in a row.
FEW_TICKS, MOST_BLURRED = 50, 30
SHAKE, MOST_DRIFT = 1e-4, 2e-3  # of the state; the drift itself is about ten times less
NOTICED = 1e-4  # of a component
MOST_CHECKED = 3000  # as `feedback.is_small` counts; the check compiles like four copies of f
# Beyond that, only the largest factor is known. This share leaves room for another one of 1e12.
WARY, CUBE_OVERFLOWS = 1e-16, 1e12


def outgrows_float32(u: Vector) -> Value:
    return elementwise(operator.gt, abs(u), float(np.finfo(F32).max)).any()


class Clock:
    """Where the shortest step fails, time is counted afresh from there, in far finer steps.

    `lane.t` and `lane.stop` then count from `lane.origin`, until the lane next leaves stepping.
    That is within half of the origin's size, so that differences from it are exact.
    """

    def __init__(self, control: Control) -> None:
        self.lane, self.control, self.eps = control.lane, control, control.eps
        self.stuck, self.reason = Var("stuck", BOOL, False), Var("reason", I32, 0, cold=True)

    def settle(self) -> None:
        """Back to plain time, and forgive a failure that a finer clock may mend."""
        lane, control = self.lane, self.control
        if not isinstance(control, Tolerant):
            return
        failed = lane.code.eq(ReturnCode.DtLessThanMin) | lane.code.eq(ReturnCode.Unstable)
        # At a true singularity, plain time stands still from one try to the next.
        self.stuck.set(failed & (abs(lane.t) > 2 * self.eps * abs(lane.origin)))
        with when(failed, rare=True):
            if isinstance(control, Adaptive) and control.narrow:
                self.stuck.set(self.stuck & ~control.narrow.too_sharp)
            self.stuck.set(self.stuck & finite(lane.u))
            self.reason.set(select(lane.origin.eq(0), lane.code, self.reason))
            lane.code.set(select(self.stuck, 0, self.reason))
        with when(lane.origin.ne(0), rare=True):
            t, stop = lane.plain(lane.t), lane.plain(lane.stop)
            early = t.eq(stop) & lane.t.ne(lane.stop)
            lane.t.set(select(early, stop - lane.direction * self.eps * abs(stop), t))
            lane.stop.set(stop)
            lane.origin.set(0)

    def refine(self) -> None:
        """After the next stop has been chosen."""
        lane = self.lane
        with when(self.stuck, rare=True):
            lane.origin.set(lane.t)
            room = minimum(abs(lane.stop - lane.t), 0.5 * abs(lane.t))
            lane.stop.set(lane.direction * self.control.within(room))
            lane.t.set(0)
            self.stuck.set(False)


class Carry:
    """Compensated summation of the state (Kahan, 1965), in long Float32 solves."""

    def __init__(self, method: Method) -> None:
        self.lane = lane = method.lane
        self.method = method
        self.needed = lane.real == F32 and "noise" not in lane.model.outputs
        self.next_look = Var("next_look", I32, 0)
        self.lost = Local("lost", lane.real, lane.size * self.needed, cold=True)

    def load(self) -> None:
        self.lost.set(0)
        self.next_look.set(HARMLESS_STEPS)

    def restore(self, step: Step, attempts: Scalar) -> None:
        """Add to the end of the step what rounding has kept from it so far."""
        if not self.needed:
            return
        lane, eps = self.lane, float(np.finfo(self.lane.real).eps)

        def is_small(old: Value, new: Value, slope: Value) -> Value:
            return (abs(new - old) < SMALL_CHANGE * abs(old)) & slope.ne(0)

        with when(attempts > self.next_look, rare=True):
            small = elementwise(is_small, lane.u, step.u, self.method.slope)
            some = small.reduce(operator.or_, constant(False, BOOL))
            self.next_look.set(select(some, 0, attempts + LOOK_EVERY))
            with when(some):
                terms = step.trial.interpolant()
                change = combine([1] * len(terms), terms)
                # What is left over from a far larger state, as before an effect, is dropped.
                left = elementwise(
                    lambda x, u: select(abs(x) <= eps * abs(u), x, 0), self.lost, lane.u
                )
                owed = Local.of("owed", lane.real, change + left)
                new = Local.of("y", lane.real, elementwise(select, small, lane.u + owed, step.u))
                self.lost.set(elementwise(select, small, owed - (new - lane.u), left))
                step.u.set(new)


class Ticks(Hook):
    """Asks for Float64 where adaptive steps stay too short for the time that f reads."""

    def __init__(self, lane: Lane) -> None:
        self.lane, self.count = lane, Var("blurred", I32, 0)

    def start(self) -> None:
        self.count.set(0)

    def accepted(self, step: Step) -> None:
        lane, code = self.lane, self.lane.code
        short = abs(step.h) < abs(lane.plain(lane.t)) * (FEW_TICKS * float(np.finfo(F32).eps))
        self.count.set(select(short, self.count + 1, 0))
        code.set(
            select((self.count > MOST_BLURRED) & code.eq(0), ReturnCode.FloatingPointLimit, code)
        )


class Cancellation(Hook):
    """Asks for Float64 where the rounding of a stiff f's terms could have added up.

    Their balance is then off, so a conserved total drifts, or noise holds the steps back.
    """

    def __init__(self, lane: Lane) -> None:
        self.lane, self.count = lane, Var("uncompared", I32, 0)

    def start(self) -> None:
        self.count.set(0)

    def accepted(self, step: Step) -> None:
        lane, zero = self.lane, constant(0, F32)
        self.count.increase()
        with when((self.count & (LOOK_EVERY - 1)).eq(0) | step.t.eq(lane.end), rare=True):
            shaken = elementwise(lambda x, k: x + x * (k - 4.5) * SHAKE, step.u, lane.uneven())
            terms = Local.of("terms", F32, abs(lane.f(shaken, step.t) - step.trial.slope))
            moved = abs(step.trial.damped(terms)).reduce(maximum, zero)  # by what does not decay
            lost = moved * (float(np.finfo(F32).eps) / SHAKE) * abs(lane.plain(step.t) - lane.start)
            drifts = (lost > MOST_DRIFT * abs(step.u).reduce(maximum, zero)) & lane.code.eq(0)
            lane.code.set(select(drifts, ReturnCode.FloatingPointLimit, lane.code))


class Underflow(Hook):
    """Asks for Float64 where a product leaves Float32's range, and that could matter.

    It looks once, where each component is as large as it is known to have been. A large model is
    judged by its scales alone, since Float64 then costs less than compiling the check.
    """

    def __init__(self, lane: Lane, peak: Vector | None) -> None:
        self.lane, self.peak, rhs = lane, peak, lane.model.outputs["rhs"]
        self.check = None
        if lane.real == F32:
            self.exact = feedback.is_small(rhs, MOST_CHECKED)
            roots = derivatives.underflows(rhs, TINY) if self.exact else [_largest_factor(rhs)]
            self.check = lane.function("lost", roots, hoist=False)
            self.first, self.begun = (
                Local("first", F32, lane.size, cold=True),
                Var("t0", F32, 0, cold=True),
            )

    def start(self) -> None:
        if self.check:
            self.begun.set(self.lane.t)
            if not self.peak:
                self.first.set(abs(self.lane.u))

    def finish(self) -> None:
        if not self.check:
            return
        lane, span = self.lane, abs(self.lane.t - self.begun)
        size = self.peak or elementwise(maximum, self.first, abs(lane.u))
        u = Local.of("y", F32, elementwise(lambda x, u: select(u < 0, -x, x), size, lane.u))
        found = self.check(u, lane.t, shift=constant(0, F32))
        if self.exact:
            lost, share, overflows = abs(found.part(0, lane.size)), NOTICED, found[lane.size] > 0
        else:
            most = abs(u).reduce(maximum, constant(0, F32))
            gain = found[0] * maximum(1, select(most > 0, 1 / most, 1))
            lost, share, overflows = Vector(lane.size, lambda _: gain), WARY, most > CUBE_OVERFLOWS
        # In units of TINY, since arithmetic on numbers near underflow is slow.
        room = elementwise(muladd, abs(u), share / TINY, 1 / NOTICED**2)
        with when(elementwise(operator.gt, lost * span, room).any() | overflows, rare=True):
            ended = lane.code <= ReturnCode.Terminated
            lane.code.set(select(ended, ReturnCode.FloatingPointLimit, lane.code))


def _largest_factor(rhs: Sequence[Node]) -> Node:
    """Of those that do not depend on the state, with a divisor turned over."""
    order = nodes.ordered(rhs)
    moving = nodes.dependents(order, nodes.inputs(order, ("u", "past")))
    factors = [x for node in order if node.op == "mul" for x in node.args if x not in moving]
    factors += [1 / x.args[1] for x in order if x.op == "div" and x.args[1] not in moving]
    sizes = (nodes.apply("abs", x) for x in dict.fromkeys(factors))
    return reduce(nodes.greater, sizes, nodes.ONE)
