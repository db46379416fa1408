"""Step control: where each step ends, and whether it stands."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.discontinuities import DiscontinuityWatch
from bridge.engines.builtin.fast_log import FastLogs, fast_power
from bridge.engines.builtin.language import (
    F32,
    I32,
    Buffer,
    Local,
    Value,
    Var,
    Vector,
    among,
    argument,
    constant,
    elementwise,
    maximum,
    minimum,
    muladd,
    select,
    usually,
    when,
)
from bridge.engines.builtin.methods.base import Method, Trial, mean_square
from bridge.engines.builtin.narrow import NarrowWatch
from bridge.engines.builtin.residue import Residue
from bridge.engines.builtin.setbacks import Setbacks
from bridge.engines.builtin.underrated import Underrated
from bridge.engines.builtin.zeros import clamped, hold_zeros
from bridge.engines.interface import PLAIN_ABSTOL
from bridge.graph import nodes
from bridge.graph.barriers import poles
from bridge.graph.branches import branches
from bridge.graph.model import Model
from bridge.graph.nodes import dependents
from bridge.graph.runaways import has_pole_at_time_zero

# A step aims below the tolerance, so that few are rejected. An error estimate holds only near the
# size that it was made at, so the next size stays within these factors of that.
SAFETY, LEAST_FACTOR, MOST_FACTOR = 0.8, 0.2, 10.0
# A transform's rounding errors are relative to its largest entry, so no step can lessen them in a
# small one. That many units of rounding are allowed for.
TRANSFORM_ROUNDING = 30
HIDDEN_MARGIN = 10  # A stiff method's matrix shrinks even a slow component's change fivefold.
OUTSIDE = 1e4  # the squared error of a step that leaves the domain; the next is a third as long


class Control:
    def __init__(self, method: Method) -> None:
        self.method, self.lane = method, method.lane
        self.eps = float(np.finfo(self.lane.real).eps)
        self.given = argument("dt", self.lane.real)

    def load(self) -> None:
        """A new trajectory has come."""

    def begin(self) -> None:
        """Its first slope is known."""

    def restart(self) -> None:
        """The lane has a new stop."""

    def limit(self, size: Value) -> None:
        """Advice that the next step should be no longer than this, unless it is NaN."""

    def within(self, room: Value) -> Value:
        """How much of this room to take, once the shortest step has failed."""
        return room

    def propose(self) -> Value:
        """The end of the next step, which is never beyond the stop."""
        raise NotImplementedError

    def judge(self, trial: Trial, h: Value, t_new: Value) -> Value:
        """Whether to accept the trial. Sets the lane's code if the trajectory cannot go on."""
        raise NotImplementedError


def poison(vector: Vector) -> Value:
    """0 if all entries are finite, and NaN otherwise."""
    return vector.reduce(lambda total, x: muladd(x, 0, total), constant(0, vector[0].type))


def finite(vector: Vector) -> Value:
    return poison(vector).eq(0)


class Fixed(Control):
    """Times count up from the last stop, so rounding does not build up along the way."""

    def __init__(self, method: Method) -> None:
        super().__init__(method)
        real = self.lane.real
        self.anchor, self.near = Var("anchor", real, 0), Var("near", real, 0)
        self.taken = Var("taken", I32, 0)

    def restart(self) -> None:
        lane = self.lane
        self.anchor.set(lane.t)
        self.taken.set(0)
        # A step that misses the stop only by rounding goes all the way.
        rounding = 4 * self.eps * maximum(abs(lane.t), abs(lane.stop))
        self.near.set(lane.stop - lane.direction * minimum(rounding, self.given * 0.25))

    def propose(self) -> Value:
        lane = self.lane
        self.taken.increase()
        t = muladd(self.taken.to(lane.real), lane.direction * self.given, self.anchor)
        return select(lane.reached(t, self.near), lane.stop, t)

    def judge(self, trial: Trial, h: Value, t_new: Value) -> Value:
        sound = finite(trial.u)
        with when(~sound, rare=True):
            self.lane.code.set(ReturnCode.Unstable)
        return sound


@lru_cache(maxsize=2)
def _transformed(model: Model) -> list[int]:
    """The components whose rates come through a Fourier transform."""
    order = nodes.ordered(model.outputs["rhs"])
    found = dependents(order, [x for x in order if x.op == "fft"])
    return [k for k, x in enumerate(model.outputs["rhs"]) if x in found]


class Tolerant(Control):
    """What adaptive controls share: the tolerances, and the limits on a step."""

    fewest_steps = 0  # in the span
    residue: Residue | None = None

    def __init__(self, method: Method) -> None:
        super().__init__(method)
        real = self.lane.real
        self.dtmin, self.dtmax = argument("dtmin", real), argument("dtmax", real)
        self.reltol, self.abstols = Buffer("reltol", real, 1), Buffer("abstol", real, 2)
        self.abstol = Local("own_abstol", real, self.lane.size)
        self.abstol.set(1)
        # Of the last trial. Like its estimate, it lies unused while rows are saved.
        self.weight = Local("weight", real, self.lane.size, loose=True, cold=True)
        self.dt, self.slack = Var("size", real, 1), Var("slack", real, 0)
        self.longest = Var("longest", real, 1)
        outside = self.lane.model.outputs.get("outside")
        self.outside = outside and self.lane.function("outside", outside[:1])
        overshoot = self.lane.model.outputs.get("overshoot")  # of an instant that a gradient needs
        self.overshoot = overshoot and self.lane.function("overshoot", overshoot)
        method.weights = self.weights

    def expect_residue(self) -> Residue:
        """abstol has been lowered, perhaps to less than f can meet."""
        reltol = Vector(self.lane.size, self.reltol.__getitem__)
        self.method.units = abs(self.lane.u) * reltol + self.abstol
        self.residue = Residue(self.method, self.reltol)
        return self.residue

    def load(self) -> None:
        if self.residue:
            self.residue.load()
        self.abstol.set(self.abstols.read(self.lane.size, self.lane.index))
        self.slack.set(0)
        lane = self.lane
        share = abs(lane.end - lane.t) / self.fewest_steps if self.fewest_steps else math.inf
        self.longest.set(minimum(share, self.dtmax))

    def limit(self, size: Value) -> None:
        self.dt.set(minimum(size, self.dt))

    def scale(self, size: Vector) -> Vector:
        reltol = Vector(size.size, self.reltol.__getitem__)
        slack: Vector | Value = self.slack.get()
        if slots := _transformed(self.lane.model):
            mixed = among(slots, size.size)
            largest = elementwise(select, mixed, size, 0).reduce(
                maximum, constant(0, self.lane.real)
            )
            slack = elementwise(select, mixed, largest * (TRANSFORM_ROUNDING * self.eps), 0) + slack
        return elementwise(muladd, size, reltol, self.abstol + slack)

    def weights(self, size: Vector) -> Vector:
        return 1 / (self.scale(size) + self.residue.noise if self.residue else self.scale(size))

    def sizes(self, trial: Trial) -> Vector:
        """What reltol is a share of."""
        size = elementwise(maximum, abs(self.lane.u), abs(trial.u))
        return elementwise(maximum, size, trial.spread) if trial.spread else size

    def error(self, trial: Trial, estimate: Vector) -> Value:
        """The square of the error in tolerances; NaN if the trial is not finite."""
        # Divisions are slow, so they do not wait for the estimate.
        self.weight.set(1 / self.scale(self.sizes(trial)))
        return mean_square(estimate * self.weight, poison(trial.u))

    def own_error(self, trial: Trial, h: Value, t_new: Value) -> Value:
        """By the method's estimate, which stays in `estimate`."""
        assert trial.error is not None
        self.estimate = Local.of("estimate", self.lane.real, trial.error(), cold=True)
        too_far = self.overshoot(trial.u, t_new, dt=h)[0].get() if self.overshoot else None
        hold_zeros(self.method, trial, t_new, self.estimate)
        error = self.error(trial, self.estimate)
        if self.residue:
            self.residue.allow(trial, h, t_new, self.estimate, self.weight)
            error = mean_square(self.estimate * self.weight, poison(trial.u))
        if self.outside:
            error = select(self.outside(trial.u, t_new)[0].ne(0), error + OUTSIDE, error)
        return error if too_far is None else error + OUTSIDE * too_far

    def shortest(self) -> Value:
        return maximum(2 * self.eps * abs(self.lane.t), self.dtmin)

    def give_up(self, error: Value) -> None:
        """The shortest step has failed.

        A lowered abstol can be out of reach at a jump in f, which is no reason to fail. So the
        step first gets a try at the plain one.
        """
        code = select(error.eq(error), constant(ReturnCode.DtLessThanMin, I32), ReturnCode.Unstable)
        self.lane.code.set(select(self.slack >= PLAIN_ABSTOL, code, 0))
        self.slack.set(PLAIN_ABSTOL)

    def begin(self) -> None:
        """Hairer, Norsett and Wanner, Solving Ordinary Differential Equations I, section II.4."""
        lane, slope = self.lane, self.method.slope
        self.dt.set(self.given)
        with when(self.given.eq(0)):
            weight = Local.of("weight", lane.real, 1 / self.scale(abs(lane.u)))
            size, rate = mean_square(lane.u * weight), mean_square(slope * weight)
            room = minimum(abs(lane.stop - lane.t), self.dtmax)
            guess = select(
                (size > 1e-10) & (rate > 1e-10), 0.01 * fast_power(size / rate, 0.5), 1e-6
            )
            h = minimum(maximum(guess, 1e-12 * minimum(room, 1)), 0.5 * room)
            signed = h * lane.direction
            probe = lane.f(elementwise(muladd, slope, signed, lane.u), lane.t + signed)
            lane.evaluations.increase()
            bend = mean_square((probe - slope) * weight * (1 / h))
            fitted = fast_power(maximum(bend, rate) * 1e4, -0.5 / self.method.error_order)
            self.dt.set(minimum(fitted, 200 * maximum(h, 1e-6 * guess)))
            if has_pole_at_time_zero(lane.model):  # beside which f changes within t itself
                self.limit(select(lane.t.eq(0), math.nan, abs(lane.t)))


class Adaptive(Tolerant):
    """A PI controller (Hairer and Wanner, Solving Ordinary Differential Equations II, IV.2).

    Where the error grows from step to step, that lags, and every other step would be rejected. So
    a step is also no longer than the growth predicts (Gustafsson's controller, in IV.8 there).
    """

    def __init__(self, method: Method) -> None:
        super().__init__(method)
        self.jumps, self.underrated = DiscontinuityWatch(method), Underrated(method)
        self.setbacks = Setbacks.of(self.lane) if self.jumps else None
        self.narrow = NarrowWatch(method, self.jumps, self.reltol)
        signs = [*branches(self.lane.model).signs, *poles(self.lane.model)]
        self.branch = signs and self.lane.function("branch", signs)
        method.clamped = clamped(method)
        self.logs = FastLogs(self.lane.real)
        self.previous = Var("previous", self.lane.real, 1)  # log of the last accepted squared error
        self.length = Var("last_length", self.lane.real, 1, cold=True)  # and of that step

    def load(self) -> None:
        super().load()
        self.previous.set(self.logs.of(2.0**-8))
        self.length.set(0)  # less than any log, so that the first step shows no trend
        if self.jumps:
            self.jumps.load()
        if self.narrow:
            self.narrow.load()

    def propose(self) -> Value:
        lane = self.lane
        longest = minimum(self.narrow.reach, self.dtmax) if self.narrow else self.dtmax
        self.least = self.shortest()
        self.size = maximum(minimum(self.dt, longest), self.least)
        left = abs(lane.stop - lane.t)
        self.cut, size = self.size >= left, self.size
        if self.method.implicit:
            # Damping leaves only the last steps' errors, and two equal ones make the least.
            size = minimum(size, maximum(0.5 * left, self.least))
        return usually(self.size < left, muladd(lane.direction, size, lane.t), lane.stop)

    def can_shorten(self, h: Value) -> Value:
        """Whether the clock is fine enough to close in on something within this step."""
        return abs(h) > 16 * self.least

    def of_hidden(self, trial: Trial, change: Vector) -> Value:
        """As `error`. At rest on a kink, the rounding of f is hidden, and no step lessens that."""
        if not (self.residue and self.method.implicit):
            return self.error(trial, change)
        damped = elementwise(minimum, abs(change), abs(trial.damped(change)) * HIDDEN_MARGIN)
        return mean_square(damped * self.weights(self.sizes(trial)), poison(change))

    def judge(self, trial: Trial, h: Value, t_new: Value) -> Value:
        if self.jumps:
            # Where the clock is too coarse to do better, the usual estimate has to serve.
            of_jump, shift = Var("of_jump", h.type, 0), self.jumps.mendable(trial)
            with when(self.jumps.crossed()):
                found = self.error(trial, self.jumps.error(h))
                of_jump.set(select(self.can_shorten(h), found, 0))
                with when(of_jump <= 1):
                    self.jumps.get_across(trial, h, t_new, shift)
            if self.setbacks:
                moved = self.setbacks.apply(trial, h, t_new)
                with when(moved.any(), rare=True):
                    shift.set(shift + moved)
                    trial.slope.set(self.lane.f(trial.u, t_new))
                    of_jump.set(maximum(self.error(trial, moved), of_jump))
        error = self.own_error(trial, h, t_new)
        error = self.underrated.raised(error, trial, h, t_new, self.can_shorten(h))
        if self.branch:  # Two roots that truly cross are passed by the shortest steps.
            signs = self.branch(self.lane.u, self.lane.t) * self.branch(trial.u, t_new)
            strays = elementwise(lambda x: x < 0, signs).any()
            if self.jumps:
                strays &= self.jumps.flips.eq(0)
            if self.lane.real == F32:  # whose shortest step may still leap a pole
                coarse = strays & ~self.can_shorten(h) & self.lane.code.eq(0)
                self.lane.code.set(select(coarse, ReturnCode.FloatingPointLimit, self.lane.code))
            error = select(strays & self.can_shorten(h), error + OUTSIDE, error)
        if self.underrated.divisors:
            passes = self.underrated.passes_pole(trial, h, t_new, self.weight)
            error = select(passes, error + OUTSIDE, error)
        if self.jumps:
            if "mass" in self.lane.model.outputs:
                # An algebraic variable may jump, in however short a step. It is solved for after.
                leaps = (of_jump > 0) & (of_jump <= 1) & (error > 1) & error.finite()
                self.lane.stop.set(select(leaps, t_new, self.lane.stop))
                error = select(leaps, 0, error)
            error = maximum(of_jump, error)
        accepted = error <= 1
        if self.narrow:
            accepted &= self.narrow.passes(trial, accepted, h, t_new, self.least, self.of_hidden)
        slack = self.slack.get()
        stuck = self.jumps.note(accepted, error) if self.jumps else None
        order, logs = 2 * self.method.error_order, self.logs
        now, length = logs.log(error), logs.log(h)
        plain = logs.product(SAFETY, (self.previous, 0.2 / order), (now, -0.85 / order))
        trend = (self.previous, 1 / order), (self.length, -1), (length, 1), (now, -2 / order)
        change = usually(accepted, minimum(logs.product(SAFETY, *trend), plain), plain)
        factor = logs.number(change, LEAST_FACTOR, MOST_FACTOR)
        if trial.resize:
            factor = trial.resize(error, accepted, self.weight)
        # A step that a stop cut short says little about the next.
        kept = select(accepted & self.cut, self.size, 0)
        self.dt.set(maximum(minimum(abs(h), self.size) * factor, kept))
        with when(accepted, skip=False):
            self.previous.set(maximum(now, logs.of(2.0**-26)))
            self.length.set(length)
            self.slack.set(0)
        if stuck is not None:
            with when(stuck, rare=True):
                least = self.abstol.reduce(minimum, self.abstol[0])
                most = abs(self.lane.u).reduce(maximum, least) * self.reltol[0] + PLAIN_ABSTOL
                self.slack.set(minimum(maximum(2 * slack, least), most))
        with when(~accepted & (self.size <= self.least), rare=True):
            self.give_up(error)
        return accepted
