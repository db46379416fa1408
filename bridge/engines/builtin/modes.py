"""Noticing a growing mode that the steps have not followed, so that the solve is repeated tighter.

A mode that is near the tolerance of the components that carry it does not shorten the steps: there
is a lull. It is an unstable eigenvalue of J that is large for those steps. If it ends the lull, it
is then all that the step's bend or its error holds. An implicit method may also damp it to the end.
"""

from __future__ import annotations

import math

from bridge.codes import ReturnCode
from bridge.engines.builtin.control import Adaptive
from bridge.engines.builtin.growth import E_FOLDS, Probed, free_rates
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Local,
    Value,
    Var,
    Vector,
    argument,
    constant,
    elementwise,
    loop,
    maximum,
    muladd,
    operation,
    select,
    vector_of,
    when,
)
from bridge.engines.builtin.language.control import LONGEST_UNROLLED
from bridge.engines.builtin.methods.base import Step, dot, mean_square, only_turns
from bridge.engines.builtin.methods.switching import Switching
from bridge.engines.builtin.small import SmallWatch
from bridge.engines.interface import Event
from bridge.graph import feedback, nodes

TIGHTER = 95  # a code that never leaves the engine
TIGHTENING = 1e-4  # of both tolerances, in each repeat
# Steps that follow a mode have |h lambda| up to (reltol / FOLLOWED)**(1 / order), and at least 1.
FOLLOWED = 1e-5
# An explicit method keeps such a mode at some tens of tolerances. In a lull, the square of h times
# the change in f, in tolerances, is below STRAIGHT / reltol. Generated passages through
# bifurcations set that, and relaxation oscillators, whose slow phases are no lulls.
STRAIGHT, FEW_TOLERANCES = 2.5, 1e3
ENTRY = 0.4  # of that, below which a lull begins, so that a decay does not flicker
FEW_STEPS = 4  # in the last lull; with more, an explicit method has not passed over growth
FALLEN = 0.6  # of its longest step, at which the lull of an implicit method ends
KICKED = 1e4  # the factor on the squared speed at a stop, after which a lull starts afresh
AT_REST = 30  # tolerances, that the first slope would have gone in all the time so far
STABLE = 3.3  # -h lambda of a mode that jitters in explicit steps; a shift by it takes that out
# The squared share of a vector that a fit may miss. An explicit method's has its stiff modes in it.
# Published stiff networks raise false alarms at that share, which cost far more there.
IMPURE, STIFF_IMPURE = 0.7, 0.1
LEAST_PART = 0.01  # the squared share of a vector that a real mode must have
ON_LEVELS = 0.01  # the squared share of a mode that must lie in what `on_levels` keeps


def tightest(order: int) -> float:
    """The reltol that rounding allows, or some thousands of steps of a method of low order."""
    return max(1e-14, 1e-4**order)


def arguments(reltol: float, order: int) -> dict[str, float]:
    """As such they take no registers on a GPU."""
    reltol = max(reltol, 1e-30)
    return {
        "mode_reltol": reltol,
        "most_bend": min(STRAIGHT / reltol, FEW_TOLERANCES**2),
        "followed": max((reltol / FOLLOWED) ** (1 / order), 1),
    }


class ModeWatch(Hook):
    def __init__(self, control: Adaptive, small: SmallWatch) -> None:
        many = isinstance(small.growth, Probed) or control.lane.size > LONGEST_UNROLLED
        self.ages = small.age if many and small.watched else None
        self.control, self.method, self.lane = control, control.method, control.lane
        lane, outputs = self.lane, self.lane.model.outputs
        self.watched = small.watched and "past_times" not in outputs
        self.age = Var("lull", lane.real, 0, cold=True)
        self.longest = Var("longest_step", lane.real, 0)
        self.oldest, self.first_speed = (
            Local(x, lane.real, 1, cold=True) for x in ("oldest_lull", "first_speed")
        )
        # Whether nothing but its own instability can move a state at rest.
        self.alone = self.method.knows_slope and not nodes.inputs(outputs["rhs"], {"t", "hold"})
        self.switched = self.method.implicit and bool(nodes.inputs(outputs["rhs"], {"hold"}))
        self.last_speed = Var("last_speed", lane.real, math.inf, cold=True)  # before a stop
        self.mass = "mass" in outputs and lane.function("mode_mass", outputs["mass"])
        rates = self.watched and self.method.implicit and free_rates(lane)
        test = feedback.outpaced(rates[: lane.model.block], control.eps) if rates else None
        self.at_end = test and lane.function("outpaced", [test], hoist=False)
        self.reltol, self.most, self.least = (argument(x, lane.real) for x in arguments(1, 1))

    def start(self) -> None:
        for time in (self.age, self.oldest, self.longest):
            time.set(0)
        self.last_speed.set(math.inf)
        if self.watched and self.alone:
            self.first_speed[0] = mean_square(
                self.method.slope * self.control.weights(abs(self.lane.u))
            )

    def after_effect(self, number: int, event: Event) -> None:
        self.age.set(0)
        self.first_speed.set(math.inf)

    def since_rest(self, t: Value, slope: Vector, weight: Vector) -> tuple[Value, Value]:
        """The squared speed in tolerances, and the first, if that was at rest within them. Or NaN.

        That tells of any number of modes, as in a pattern that grows from noise.
        """
        time, first = self.lane.plain(t) - self.lane.start, self.first_speed[0]
        rested = (first > 0) & (first * time * time < AT_REST**2)
        return mean_square(slope * weight), select(rested, first, math.nan)

    def ask(self, grows: Value) -> None:
        lane = self.lane
        grows &= ~lane.sliding.any()  # J then has a zero for each slide, which no fit can tell.
        grows &= self.reltol > 2 * tightest(self.method.order)
        lane.code.set(select(grows & (lane.code <= ReturnCode.Terminated), TIGHTER, lane.code))

    def accepted(self, step: Step) -> None:
        if not self.watched:
            return
        method, control, h, age = self.method, self.control, abs(step.h), self.age.get()
        last = control.cut  # before a stop
        if method.implicit:
            if self.switched:
                self.forget_if_kicked(step)
            longest = self.longest.get()
            calm = maximum(h, control.dt) >= FALLEN * longest
            self.longest.set(select(calm, maximum(h, longest), h))
            ends = ~calm | (last & step.t.ne(self.lane.end)) if self.switched else ~calm
            ends = ends & method.stiff if isinstance(method, Switching) else ends
        else:
            bend = mean_square((step.trial.slope - method.slope) * control.weight) * (h * h)
            calm = select(age > 0, bend, bend * ENTRY**-2) < self.most
            if control.residue:  # At a tight tolerance, even a slow drift is not straight.
                calm |= step.trial.stiff(control.weight)
            ends, longest = ~calm | last, h / FALLEN
        # To look costs half a step, so only ever longer lulls get that.
        with when(ends & (age > self.oldest[0]), rare=True):
            self.oldest.set(age)
            if self.alone:
                slope = self.on_levels(step.trial.slope, step)
                speed, first = self.since_rest(step.t, slope, control.weight)
                self.ask(~calm & (speed > 100 * first))
            # The first steps are straight for being short, but each far outlasts all before it.
            due = FEW_STEPS * age > h
            if not method.implicit:
                due = select(last, (FEW_STEPS * control.dt > age) | bend.eq(0), due)
            with when(due):
                rate, size = self.dominant(step)
                folds = rate * (age + select(last, h, 0))
                self.ask((folds > E_FOLDS) & (size * longest > self.least))
        self.age.set(select(calm, age + h, 0))

    def forget_if_kicked(self, step: Step) -> None:
        """A switch on time may bring a growing mode, which the lull before it did not hide."""
        slopes = self.method.slope, step.trial.slope
        old, new = (mean_square(x * self.control.weight) for x in slopes)
        for time in (self.age, self.longest):
            time.set(select(old > KICKED * self.last_speed, 0, time))
        self.last_speed.set(select(self.control.cut, new, math.inf))

    def on_levels(self, v: Vector, step: Step) -> Vector:
        """Without the components that have sunk, and those that double in a step, as in a front.

        A lower abstol alone follows those. Among few components, `small` has found them by now.
        """

        def kept(x: Value, age: Value, old: Value, new: Value) -> Value:
            return select(age.eq(0) & (abs(new) < 2 * abs(old)), x, 0)

        return elementwise(kept, v, self.ages, self.lane.u, step.u) if self.ages else v

    def slight(self, v: Vector) -> Value:
        """The factor that makes it the size of a finite difference."""
        size = operation("sqrt", mean_square(v * self.control.weight * self.reltol))
        return self.control.eps**0.5 / size

    def known(self, v: Vector) -> Vector:
        """Without the components that are residue, whose noise a difference would magnify."""
        residue = self.control.residue
        return elementwise(lambda x, y: select(y > 0, 0, x), v, residue.noise) if residue else v

    def time_back(self, step: Step) -> Value:
        """How far the last slope leads back to the step's first state, by the trapezoid rule.

        J is taken there: by the end a spike may have begun, which the lull did not hide. That
        state itself would take a GPU's registers to keep.
        """
        late, early = (x * self.control.weight for x in (step.trial.slope, self.method.slope))
        along = dot(late, early) / dot(late, late)
        return -0.5 * step.h * (1 + select(along.finite(), along, 0))

    def iterated(self, step: Step, v: Vector, back: Value) -> Vector:
        """h J v. An implicit method solves with 1 / gamma - h J, which takes stiff modes out."""
        lane = self.lane
        if self.method.matrix:
            return step.trial.damped(self.mass(v, step.t) if self.mass else v)
        factor = self.slight(v)
        above, below = (
            lane.f(step.u + elementwise(muladd, step.trial.slope, back, v * x), step.t)
            for x in (factor, -factor)
        )
        return self.known(above - below) * (0.5 * step.h / factor)

    def dominant(self, step: Step) -> tuple[Value, Value]:
        """The real part and the size of the eigenvalue that limits the step, or NaN.

        A characteristic equation for two modes is fitted to v, h J v and (h J)**2 v by least
        squares, which a ridge makes regular for one. One or two components may outweigh the rest.
        So the fit is to two such triples, and counts only if the fit before it predicted them.
        """
        lane, control, matrix = self.lane, self.control, self.method.matrix
        seed = control.estimate if matrix else (step.trial.slope - self.method.slope) * step.h
        # A mode that has been rounded away leaves nothing, so the state's rounding stands in.
        seed = self.known(seed + step.u * (0.1 * control.eps))
        seed *= self.slight(seed)
        x, y, z = (Local.of("y", lane.real, seed) for _ in range(3))
        trace, det = Var("trace", lane.real, 0), Var("det", lane.real, 0)
        count, pure = Var("powers", I32, 0), Var("pure", BOOL, False)
        earlier = Local("sums", lane.real, 6)
        earlier.set(0)
        back = self.time_back(step)
        with loop(lambda: count < 6):
            x.set(y)
            y.set(z)
            shift = 0 if matrix else select(count < 2, constant(STABLE, lane.real), 0)
            z.set(self.iterated(step, z, back) + z * shift)
            powers: tuple[Vector, ...] = x, y, z
            if matrix:
                moved = z * (1 / matrix.gamma) - y
                powers = z, moved, (moved - y) * (1 / matrix.gamma) + x
            v, a, b = ((w * control.weight).part(0, lane.model.block) for w in powers)
            sums = vector_of(*map(dot, (v, v, a, v, a, b), (v, a, a, b, b, b)))
            last = [earlier[k] for k in range(6)]
            if not matrix:  # The triples overlap, which spares a GPU's registers.
                last[2], last[4], last[5] = sums[0], sums[1], sums[2]
            vv, va, aa, vb, ab, bb = (sums[k] + last[k] for k in range(6))
            earlier.set(sums)
            fitted = trace * (trace * aa - 2 * det * va) + det * det * vv
            missed = bb - 2 * (trace * ab - det * vb) + fitted
            pure.set(missed < (STIFF_IMPURE if matrix else IMPURE) * bb)
            spread = 1.001 * vv * aa - va * va
            trace.set((1.001 * vv * ab - va * vb) / spread)
            det.set((va * ab - aa * vb) / spread)
            count.increase()
        if self.ages:
            own, whole = (mean_square(x * control.weight) for x in (self.on_levels(z, step), z))
            pure.set(pure & (own > ON_LEVELS * whole))
        gap = 0.25 * trace * trace - det
        rate = 0.5 * trace + operation("sqrt", maximum(gap, 0))
        # Beside one decaying mode, the fit's second root is noise, and has no part in the vector.
        other, (vv, va, aa) = trace - rate, (earlier[k] for k in range(3))
        pure.set(pure & (aa + other * (other * vv - 2 * va) > 4 * LEAST_PART * gap * vv))
        if not matrix and lane.size > LONGEST_UNROLLED:  # Two modes are a poor fit to many waves.
            exact = (dot(x, y) + dot(y, z)) / (dot(x, x) + dot(y, y))
            rate = select(only_turns(x, y) & only_turns(y, z), exact, rate)
        h = abs(matrix.h if matrix else step.h)
        return select(pure, rate, math.nan) / h, select(gap < 0, operation("sqrt", det), rate) / h

    def finish(self) -> None:
        if self.at_end:
            lane, h = self.lane, self.longest.get()
            with when((lane.code <= ReturnCode.Terminated) & (self.age > 0)):
                z, folds, least = h * lane.direction, E_FOLDS * h / self.age, self.least
                self.ask(self.at_end(lane.u, lane.t, length=z, folds=folds, least=least)[0] > 0)
        elif self.watched and self.alone and self.method.implicit:
            # Over a span that is merely short, the speed stays as it was.
            weight = self.control.weights(abs(self.lane.u))
            speed, first = self.since_rest(self.lane.t.get(), self.method.slope, weight)
            self.ask(abs(speed - first) > 0.2 * first)
