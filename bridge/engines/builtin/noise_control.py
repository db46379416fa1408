"""Step control for SDEs, which also draws each step's noise, and for jumps."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from bridge.engines.builtin.control import Control, Fixed, Tolerant
from bridge.engines.builtin.fast_log import fast_power
from bridge.engines.builtin.lane import LaneFunction
from bridge.engines.builtin.language import (
    I32,
    Local,
    Value,
    Var,
    Vector,
    constant,
    each,
    each_lane,
    elementwise,
    loop,
    maximum,
    minimum,
    muladd,
    operation,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Trial
from bridge.engines.builtin.methods.ssa import Jumping
from bridge.engines.builtin.methods.stochastic import Stochastic
from bridge.engines.builtin.narrow import Knot, Lookout
from bridge.engines.builtin.randomness import Normals
from bridge.engines.builtin.setbacks import Setbacks
from bridge.engines.builtin.stiff_matrix import finite_part
from bridge.graph import feedback, nodes
from bridge.graph.discontinuities import spelled_out, switches
from bridge.graph.kinks import is_abrupt
from bridge.graph.nodes import ZERO
from bridge.graph.walls import walls

DEEPEST = 29  # halvings, so that the number of an interval fits 32 bits
# Fluctuations may be far below the tolerance, so steps also resolve the drift's own rates. With
# h lambda at this limit, the variance of an Ornstein-Uhlenbeck process is 1.6% too small.
MOST_DECAY = 0.3
# A step adds (h omega)**4 / 4 to an oscillation's variance. Over its life, that may come to this.
MOST_GAIN = 0.02
# Of a step's noise. A hidden wall whose push is less changes the density behind it by under 2%.
DROWNED = 0.01
STRAYS = 2  # deviations of a step's noise; one Brownian bridge in 3,000 goes further from its ends
# Near a wall, steps have weak order 1. They take this many reltols of the component's own time
# scale, and of a quarter of the time from the start to the next stop.
WALL_STEP = 10
# Hidden noise may come to this share of all the noise so far, or to the second of the tolerance.
UNHEARD, FAINTEST = 0.03, 1e-6
# An edge in the drift, or a change in g, may alter a step's motion by this share. reltol would
# allow a whole fluctuation, as of a thermostat at 293 K.
OF_MOTION = 0.1
# Faint noise slides along a switch. That may chatter by this share of the tolerance, in steps so
# short that a solve takes so many.
CHATTER, MOST_STEPS = 0.02, 2**17
OF_ALL_NOISE = 2e-3  # so far, by which a step may miss a jump in g
# Where the drift is so far from linear that its squared rate has varied by the first factor, reltol
# is a share of at most so many times a component's range, plus so many roundings.
NONLINEAR, RANGES, ROUNDINGS = 2, 3, 2e4


def _assign(method: Stochastic, normals: Vector, variance: Value) -> None:
    """The increment has the variance of the step, and the area a twelfth of it."""
    count, root = method.noise.processes, operation("sqrt", variance)
    method.variance.set(variance)
    method.draws.set(normals.part(0, count) * root, 0, count)
    if method.needs_area:
        method.draws.set(normals.part(count, count) * (root / math.sqrt(12)), count, count)


class Jumps(Control):
    method: Jumping

    def load(self) -> None:
        self.method.load()

    def propose(self) -> Value:
        return self.method.propose(self.given)

    def judge(self, trial: Trial, h: Value, t_new: Value) -> Value:
        return self.method.judge(trial)


class FixedNoise(Fixed):
    """The noise of a step is fixed by its number."""

    method: Stochastic

    def __init__(self, method: Stochastic) -> None:
        super().__init__(method)
        self.normals, self.step = Normals(self.lane), Var("step", I32, 0)
        # Variates come four at a time, which may do for several steps.
        self.steps_per_draw = max(4 // method.draws.size, 1)
        self.spare = Local("spare", self.lane.real, 4)
        self.spare.set(0)

    def load(self) -> None:
        self.normals.load()
        self.step.set(0)

    def propose(self) -> Value:
        t_new, size, zero = super().propose(), self.method.draws.size, constant(0, I32)
        if self.steps_per_draw == 1:
            normals = self.normals.draw(size, self.step, zero)
        else:
            with when((self.step & (self.steps_per_draw - 1)).eq(0)):
                self.spare.set(self.normals.draw(4, self.step, zero))
            normals = Local.of("normals", self.lane.real, self.spare)
            self.spare.set(normals.part(size, 4 - size), 0, 4 - size)
        _assign(self.method, normals, abs(t_new - self.lane.t))
        self.step.increase()
        return t_new


class BrownianTree(Tolerant):
    """Adaptive steps that halve the span between two stops, over and over.

    To draw afresh after a rejection would favour small increments. Here the rejected increment is
    split between the two halves, by its conditional law, and the second half waits on a stack. The
    law is in J. Foster, T. Lyons and H. Oberhauser, "An optimal polynomial approximation of
    Brownian motion" (2020). The path does not depend on the tolerance.
    """

    method: Stochastic
    # Additive noise alone allows any step, but sol(t) and plots draw straight lines between steps.
    fewest_steps = 64
    blurs: Callable[[Knot, Knot], Value] | None = None  # of `OverTimeHook`

    def __init__(self, method: Stochastic) -> None:
        super().__init__(method)
        real = self.lane.real
        self.normals = Normals(self.lane)
        self.origin, self.segment = Var("origin", real, 0), Var("segment", I32, 0)
        # The step is interval number `place` of those that `level` halvings make.
        self.level, self.place = Var("level", I32, 0), Var("place", I32, 0)
        outputs = self.lane.model.outputs
        self.lookouts = [Lookout(self.lane, x, outputs[x]) for x in ("rhs", "noise")]
        paces = feedback.paces(outputs["rhs"], outputs["noise"])
        self.paces = self.lane.function("paces", paces) if set(paces) != {ZERO} else None
        if found := walls(outputs["rhs"], outputs["noise"], self.eps):
            method.walls, method.divisible = self.lane.function("walls", found), self.divisible
        states = nodes.variables("u", self.lane.size)
        method.noise_jumps = bool(switches(spelled_out(outputs["noise"]), states))
        varies = bool(nodes.inputs(outputs["noise"], {"u", "t"}))
        self.so_far = Local("variance_so_far", real, self.lane.size * varies)
        self.abrupt = is_abrupt(outputs["rhs"])
        self.setbacks = Setbacks.of(self.lane)
        # So far: of each component, and last of the squared rate.
        self.ranged = bool(nodes.inputs(paces[:1], {"u"}))
        self.lowest, self.highest = (
            Local(x, real, (self.lane.size + 1) * self.ranged) for x in ("lowest", "highest")
        )
        self.stack = Local("stack", real, (DEEPEST + 1) * method.draws.size)

    def load(self) -> None:
        super().load()
        self.normals.load()
        self.segment.set(0)
        self.so_far.set(0)
        self.lowest.set(math.inf)
        self.highest.set(-math.inf)

    def sizes(self, trial: Trial) -> Vector:
        """reltol of a far level may be all the motion, as between two wells at 288 K."""
        level, n = super().sizes(trial), self.lane.size
        if not self.ranged:
            return level
        ranges = (self.highest - self.lowest).part(0, n) + abs(trial.u - self.lane.u)
        most = (ranges + (trial.spread or 0)) * RANGES + level * (ROUNDINGS * self.eps)
        varied = self.highest[n] > NONLINEAR * self.lowest[n]
        return elementwise(select, varied, elementwise(minimum, level, most), level)

    def restart(self) -> None:
        lane = self.lane
        self.origin.set(lane.t)
        self.segment.set(self.segment + 1)
        self.level.set(0)
        self.place.set(0)
        normals = self.normals.draw(self.method.draws.size, constant(0, I32), self.segment)
        _assign(self.method, normals, abs(lane.stop - lane.t))

    def within(self, room: Value) -> Value:
        """A tree over so short a stretch has far shorter steps, as a neuron's spike needs."""
        return minimum(room, self.method.variance * 2 ** (DEEPEST // 2))

    def divisible(self) -> Value:
        return (self.level < DEEPEST) & (self.method.variance > 2 * self.shortest())

    def split(self) -> None:
        method, real = self.method, self.lane.real
        count, size = method.noise.processes, method.draws.size
        node = (constant(1, I32) << self.level) | self.place
        normals, root = (
            self.normals.draw(size, node, self.segment),
            operation("sqrt", method.variance),
        )
        z, n = (
            normals.part(0, count) * (root / 4),
            normals.part(count, count) * (root / math.sqrt(48)),
        )
        w, area = method.draws.part(0, count), method.draws.part(count, count)
        first, second = Local("first", real, size), Local("second", real, size)
        for half, sign in ((first, 1.0), (second, -1.0)):
            half.set(elementwise(muladd, area * 1.5 + z, sign, w * 0.5), 0, count)
            half.set(elementwise(muladd, n, sign, area * 0.25 - z * 0.5), count, count)
        method.draws.set(first)
        method.variance.set(method.variance * 0.5)
        self.level.set(self.level + 1)
        self.place.set(self.place << 1)
        top = self.level * size
        with each_lane():
            for k in each(size):
                self.stack[top + k] = second[k]

    def advance(self) -> None:
        method = self.method
        self.place.set(self.place + 1)
        with loop(lambda: (self.place & 1).eq(0)):
            self.place.set(self.place >> 1)
            self.level.set(self.level - 1)
            method.variance.set(method.variance * 2)
        top, waiting = (
            self.level * method.draws.size,
            Local("waiting", self.lane.real, method.draws.size),
        )
        with each_lane():
            for k in each(waiting.size):
                waiting[k] = self.stack[top + k]
        method.draws.set(waiting)

    def propose(self) -> Value:
        lane, width = self.lane, self.method.variance
        longest = minimum(self.dt, self.longest)
        if self.paces:
            slowest = 1 / (self.longest * self.fewest_steps)
            paces = self.paces(lane.u, lane.t, slowest=slowest)
            rate, swing = (select(x.finite(), x, 0) for x in (paces[0], paces[1]))
            for seen, fold in [(self.lowest, minimum), (self.highest, maximum)] * self.ranged:
                seen.set(elementwise(fold, lane.u, seen.part(0, lane.size)), 0, lane.size)
                seen[lane.size] = fold(rate, seen[lane.size])

        def too_long() -> Value:
            if not self.paces:
                return width > longest
            square = width * width
            coarse = (square * rate > MOST_DECAY**2) | (square * width * swing > 4 * MOST_GAIN)
            return coarse | (width > longest)

        with loop(lambda: too_long() & self.divisible()):
            self.split()
        t = muladd((self.place + 1).to(lane.real), lane.direction * width, self.origin)
        last = (self.place + 1).eq(constant(1, I32) << self.level)
        return select(last | lane.reached(t, lane.stop), lane.stop, t)

    def missed(self, trial: Trial, h: Value, t_new: Value) -> Value:
        """The squared error from what f and g may hide, wherever the path strays within the step.

        A cubic stands in for the path. It starts and ends against the trend, and its bounds reach
        about STRAYS deviations beyond both ends.
        """
        lane, root = self.lane, operation("sqrt", abs(h))
        deviation = Local.of("deviation", lane.real, self.deviation(abs(h)))
        strays, drowned = deviation * (3 * STRAYS), [deviation * DROWNED] * 2
        if self.method.walls:
            # No path strays past a wall, and within a step there g is anything from 0 to its most.
            near = elementwise(lambda x: x >= 1, self.method.nearness)
            strays = elementwise(select, near, 0, strays)
            drowned[1] = elementwise(select, near, self.method.plain * (4 * root), drowned[1])
        slope = elementwise(lambda x, d: (x + select(x < 0, d, -d)) / h, trial.u - lane.u, strays)
        slope, worst = Local.of("slope", lane.real, slope), Var("missed", lane.real, 0)
        ends = Knot(lane.t, lane.u, slope), Knot(t_new, trial.u, slope)
        if self.blurs:
            worst.set(select(self.blurs(*ends), 2, worst))
        for lookout, span, slight in zip(self.lookouts, (abs(h), root), drowned, strict=True):
            if lookout:
                with lookout.between(*ends) as hidden:
                    beyond = hidden.amount * span - slight
                    if lookout is self.lookouts[1]:
                        heard = elementwise(partial(operation, "sqrt"), self.so_far) * self.weight
                        beyond /= elementwise(minimum, heard * UNHEARD + FAINTEST, 1)
                    error = self.error(trial, elementwise(maximum, 0, beyond))
                    worst.set(maximum(select(error.eq(error), error, math.inf), worst))
        return worst.get()

    def at_edges(self, length: Value) -> Vector:
        """Errors over their limits, from a bend in f that the path may reach and no stage sees."""
        lane, drift, noise = self.lane, self.method.drift, self.deviation(length)
        motion = Local.of("motion", lane.real, noise * STRAYS + abs(drift) * length)
        ahead, behind = self.around(lane.f, motion)
        lane.evaluations.increase(2)
        least = select(length * MOST_STEPS < self.longest * self.fewest_steps, CHATTER, 0 * length)
        allowed = motion * OF_MOTION + self.scale(abs(lane.u)) * least + self.abstol + self.slack
        shares = abs(ahead + behind - drift * 2) * (0.5 * length) / allowed
        return elementwise(lambda x, g: select(g > 0, x, 0), shares, noise)

    def of_noise(self, length: Value) -> Vector:
        """The same from a change in g, which counts beside g itself at any level of the state."""
        before = elementwise(partial(operation, "sqrt"), self.so_far)
        allowed = self.deviation(length) * OF_MOTION + before * OF_ALL_NOISE + self.abstol
        error, g = self.method.noise_error, self.method.g
        if self.method.noise_jumps:
            ahead, behind = self.around(g, self.deviation(length) * (STRAYS + 1))
            error += abs(ahead + behind - g(self.lane.u, self.lane.t) * 2) * operation(
                "sqrt", length
            )
        return error / allowed

    def around(self, function: LaneFunction, distance: Vector) -> list[Local]:
        """Its values on both sides of the state, along the signs of this step's noise."""
        reach = elementwise(partial(operation, "copysign"), distance, self.method.dw)
        return [function(self.lane.u + reach * x, self.lane.t) for x in (1, -1)]

    def deviation(self, length: Value) -> Vector:
        return abs(self.method.g(self.lane.u, self.lane.t)) * operation("sqrt", length)

    def judge(self, trial: Trial, h: Value, t_new: Value) -> Value:
        if self.setbacks:
            self.setbacks.apply(trial, h, t_new)
        error, width = self.own_error(trial, h, t_new), self.method.variance.get()
        if self.method.walls:
            lane = self.lane
            rates = self.method.rates + 4 / abs(lane.plain(lane.stop) - lane.start)
            coarse = rates * (width / WALL_STEP) / Vector(lane.size, self.reltol.__getitem__)
            excess = elementwise(lambda x, y: minimum(x * x, y), self.method.nearness, coarse)
            worst = excess.reduce(maximum, constant(0, lane.real))
            error = maximum(select(self.divisible(), worst * worst * worst * worst, 0), error)
        for shares in [self.at_edges] * self.abrupt + [self.of_noise] * bool(self.so_far.size):
            # At a jump they grow as the root of h at most, and the controller expects h**4.
            worst = finite_part(shares(abs(h))).reduce(maximum, 1e-3 + 0 * h)
            worst = fast_power(minimum(worst, 10), 8)
            error = select(self.divisible(), maximum(worst, error), error)
        if any(self.lookouts) or self.blurs:
            error = select(self.divisible(), maximum(self.missed(trial, h, t_new), error), error)
        accepted = error <= 1
        with when(~accepted & ~self.divisible(), rare=True):
            self.give_up(error)
        factor = fast_power(minimum(error, 1e4), -0.5 / self.method.error_order)
        self.dt.set(width * select(accepted, minimum(maximum(0.7 * factor, 1), 4), 0.7 * factor))
        self.slack.set(select(accepted, 0, self.slack))
        with when(accepted):
            if self.so_far.size:
                g = self.method.g(self.lane.u, self.lane.t)
                self.so_far.set(self.so_far + g * g * width)
            self.advance()
        return accepted
