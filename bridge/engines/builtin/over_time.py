"""The hook for keep=OverTime: extremes and the integral of a function along each trajectory."""

from __future__ import annotations

import math

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.control import Control
from bridge.engines.builtin.crossings import may_halve
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import (
    BOOL,
    F64,
    I32,
    Buffer,
    Indices,
    Local,
    Scalar,
    Value,
    Var,
    Vector,
    argument,
    constant,
    each,
    elementwise,
    loop,
    maximum,
    minimum,
    operation,
    polynomial,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Interpolant, Step, mean_square
from bridge.engines.builtin.narrow import Hidden, Knot, Lookout
from bridge.engines.builtin.noise_control import BrownianTree
from bridge.engines.builtin.zeros import DEEPEST_DIP
from bridge.engines.interface import Event
from bridge.graph import derivatives, feedback, nodes
from bridge.graph.switches import hold_switches
from bridge.graph.walls import peaks

DOUBTFUL_STRIDES = 100  # so many may add up before they cost the integral its tolerance
MOST_DIP = 1e-4  # of its peak, by which an interpolant may take what stays positive below 0
BLUR = 20  # tolerances of the integral, for a step of an SDE; such errors have no mean


class OverTimeHook(Hook):
    """Marches along each step in strides over which a cubic fits the function to the tolerance.

    The function may vary much faster than the state, so the solver's own steps would not do.
    """

    def __init__(self, control: Control) -> None:
        self.lane, lane, real = control.lane, control.lane, control.lane.real
        self.exact = lane.function("kept_now", lane.model.outputs["kept"], hoist=False)
        # Strides end at its switches on time, as steps do at those of f.
        values, switch = hold_switches(lane.model.outputs["kept"])
        self.switch = switch and lane.function("kept_switch", [switch], hoist=False)
        self.hold = Var("kept_hold", real, 0)
        self.size, self.eps = len(values), float(np.finfo(real).eps)
        sways = derivatives.sways(values, lane.size)
        rates = derivatives.in_time(values, lane.size)
        self.g = lane.function("kept", [*values, *rates, *sways], hoist=False)
        self.lookout = Lookout(
            lane, "kept", values, bounded=True, hold=self.hold if switch else None
        )
        self.kept = Buffer("kept", real, 3, output=True)
        self.opens, self.closes = argument("window_opens", real), argument("window_closes", real)
        self.tolerance = argument("kept_tolerance", real)
        self.low, self.t_low, self.high, self.t_high = (
            Local(name, real, self.size) for name in ("low", "t_low", "high", "t_high")
        )
        self.integral, self.covered = Local("integral", F64, self.size), Var("covered", F64, 0)
        self.stride = Var("stride", real, 0)
        self.tallest = Local("tallest", real, self.size)  # of all that `blurs` has met
        if tree := (control if isinstance(control, BrownianTree) else None):
            tree.blurs = self.blurs if self.lookout else None
            outputs, scalar = lane.model.outputs, tree.method.noise.kind == "scalar"
            self.peaks = lane.function(
                "peaks", peaks(outputs["kept"], outputs["noise"], scalar), hoist=False
            )
            self.bridges = Var("bridges", I32, 0)
        self.tree, kept = tree, lane.model.outputs["kept"]
        signs = feedback.signs_of(nodes.ordered(kept), {*feedback.undrainable(lane.model)})
        self.positive = Indices([k for k, x in enumerate(kept) if signs[x] == feedback.PLUS])

    def start(self) -> None:
        self.low.set(math.inf)
        self.high.set(-math.inf)
        self.integral.set(0)
        self.covered.set(0)
        self.tallest.set(0)
        self.stride.set(math.inf)
        if self.tree:
            self.bridges.set(0)
        self.sample()

    def after_effect(self, number: int, event: Event) -> None:
        self.sample()

    def sample(self) -> None:
        lane = self.lane
        with when((lane.t >= self.opens) & (lane.t <= self.closes)):
            values = self.exact(lane.u, lane.t)
            for k in each(self.size):
                self.consider(k, values[k], lane.t)

    def consider(self, k: int, value: Value, t: Scalar) -> None:
        for best, time, better in (
            (self.low, self.t_low, value.__lt__),
            (self.high, self.t_high, value.__gt__),
        ):
            wins = better(best[k])
            best[k], time[k] = (
                select(wins, value, best[k]),
                select(wins, self.lane.plain(t), time[k]),
            )

    def on(self, curve: Interpolant, t: Scalar) -> Local:
        du = Local.of("du", self.lane.real, curve.slope(t))
        return self.g(curve(t), t, du=du, hold=self.hold)

    def blurs(self, a: Knot, b: Knot) -> Value:
        """Whether a noisy path from a to b may meet something that a straight line misweighs."""
        lane, length, found = self.lane, abs(b.t - a.t), Var("blurs", BOOL, False)
        self.hold.set(middle := lane.plain(0.5 * a.t + 0.5 * b.t))
        with self.lookout.between(a, b) as hidden:
            for k in each(self.size):
                amount = select(hidden.amount[k].finite(), hidden.amount[k], 0)
                self.tallest[k] = maximum(amount, self.tallest[k])
                # Before a bump, the integral has only its tails, which are no measure.
                size = abs(self.integral[k]).to(lane.real) + self.tallest[k] * length
                found.set(found | (amount * length > BLUR * self.tolerance * size))
        return found & (middle + length > self.opens) & (middle - length < self.closes)

    def accepted(self, step: Step) -> None:
        lane = self.lane
        opens, closes = lane.own(self.opens), lane.own(self.closes)
        first, last = (minimum(maximum(t, opens), closes) for t in (lane.t, step.t))
        with when(first.ne(last)):
            curve, halvings = step.interpolant(), Var("halvings", I32, 0)
            t = Var("from", lane.real, first)
            if self.switch:
                with loop(lambda: t.ne(last) & may_halve(lane, halvings)):
                    switch = lane.own(self.switch(lane.u, t)[0])
                    until = select(lane.before(switch, last), switch, last)
                    self.hold.set(lane.plain(0.5 * t + 0.5 * until))
                    halvings.set(halvings + 1)
                    self.march(curve, t, until, halvings)
            else:
                self.march(curve, t, last, halvings)
            lane.code.set(select(t.eq(last), lane.code, ReturnCode.MaxIters))
            if self.tree:
                self.stray(self.tree, Knot.on(curve, first), Knot.on(curve, last))

    def stray(self, tree: BrownianTree, a: Knot, b: Knot) -> None:
        """Add what a noisy path does beside the straight line from a to b, by sampling it."""
        lane, real, method, length = self.lane, self.lane.real, tree.method, abs(b.t - a.t)
        self.bridges.increase()
        # No step's own noise has a segment of 0.
        normals = tree.normals.draw(4 + method.noise.processes, self.bridges, constant(0, I32))

        def room(u: Vector, t: Scalar) -> Vector:
            return (
                method.walls(u, t)
                if method.walls
                else Vector(lane.size, lambda _: constant(math.inf, real))
            )

        for pair, (end, other) in enumerate(((a, b), (b, a))):
            given = {
                "other": self.exact(other.u, other.t),
                "room": Local.of("room", real, room(end.u, end.t)),
            }
            draw = 2 * mean_square(normals.part(2 * pair, 2))
            found = self.peaks(end.u, end.t, length=length, draw=draw, **given)
            for k in each(self.size):
                self.consider(k, found[k], end.t)
        # The mean square of a bridge is a sixth of the step's variance, which curvature weighs.
        u, t = Local.of("y", real, (a.u + b.u) * 0.5), 0.5 * a.t + 0.5 * b.t
        shift = method.g(u, t) * method.by_state(4, normals) * operation("sqrt", length / 6)
        shift = elementwise(lambda x, most: minimum(maximum(x, -most), most), shift, room(u, t))
        gain = Local.of(
            "gain",
            real,
            (self.exact(u + shift, t) + self.exact(u - shift, t)) * 0.5 - self.exact(u, t),
        )
        if self.lookout:  # which leaves what is narrow to `blurs`
            self.hold.set(lane.plain(t))
            with self.lookout.between(a, b):
                gain.set(0)
        for k in each(self.size):
            self.integral[k] += select(gain[k].finite(), gain[k] * (b.t - a.t), 0).to(F64)

    def march(self, curve: Interpolant, t: Var, last: Value, halvings: Var) -> None:
        lane, real = self.lane, self.lane.real
        a = Local.of("a", real, self.on(curve, t))
        finest = 4 * self.eps * maximum(abs(t), abs(last))
        fine = maximum(finest, 0.1 * self.tolerance * abs(curve.h))
        with loop(lambda: t.ne(last) & may_halve(lane, halvings)):
            stride = maximum(minimum(self.stride, 0.5 * abs(curve.h)), finest)
            onward = t + lane.direction * stride
            end = select(lane.before(onward + lane.direction * finest, last), onward, last)
            length = end - t
            middle, b = self.on(curve, t + 0.5 * length), self.on(curve, end)
            misfit, doubt = self.misfit(a, middle, b, length)
            smooth = misfit <= 1
            rough = Var("rough", BOOL, doubt.amount.reduce(maximum, constant(0, real)) > 0)
            with when(rough & (stride <= fine)):
                rough.set(self.any_matters(a, b, length, doubt))
            if self.lookout:
                with self.lookout.between(Knot.on(curve, t), Knot.on(curve, end)) as hidden:
                    rough.set(rough | self.any_matters(a, b, length, hidden))
            halve = rough & (stride > finest)
            halvings.set(halvings + halve.to(I32))
            grown = select((misfit < 0.05) | ~smooth, 2 * stride, stride)
            self.stride.set(select(halve, 0.5 * abs(length), grown))
            with when(~halve):
                self.take(t.get(), length, a, middle, b, smooth)
                t.set(end)
                a.set(b)

    def matters(self, k: int, a: Local, b: Local, length: Value, doubt: Hidden) -> Value:
        """Whether what is in doubt on a stride could change the integral or an extreme."""
        low = minimum(minimum(a[k], b[k]), self.low[k])
        high = maximum(maximum(a[k], b[k]), self.high[k])
        beyond = minimum(maximum(low - doubt.low[k], doubt.high[k] - high), doubt.amount[k])
        so_far = abs(self.integral[k]).to(length.type) * (1 / DOUBTFUL_STRIDES)
        area = self.tolerance * (so_far + abs(length) * minimum(abs(a[k]), abs(b[k])))
        extreme = beyond > self.tolerance * maximum(high, -low)
        return (extreme | (doubt.amount[k] * abs(length) > area)) & (a[k] + b[k]).finite()

    def any_matters(self, a: Local, b: Local, length: Value, doubt: Hidden) -> Value:
        found = Var("matters", BOOL, False)
        for k in each(self.size):
            found.set(found | self.matters(k, a, b, length, doubt))
        return found.get()

    def misfit(self, a: Local, middle: Local, b: Local, length: Value) -> tuple[Value, Hidden]:
        """How far the cubic through a and b misses the middle: in tolerances, and as a doubt."""
        worst, n = Var("misfit", length.type, 0), self.size
        amount, low, high = (Local("doubt", length.type, n) for _ in range(3))
        for k in each(n):
            cubic = 0.5 * (a[k] + b[k]) + 0.125 * length * (a[k + n] - b[k + n])
            slope = 1.5 * (b[k] - a[k]) - 0.25 * length * (a[k + n] + b[k + n])
            # A corner does little to the integral, but may be the extreme if the slope turns there.
            turns = (a[k + n] < 0) ^ (b[k + n] < 0)
            weight = select(turns, constant(0.5, length.type), 0.1)
            miss = abs(middle[k] - cubic) + weight * abs(length * middle[k + n] - slope)
            size = maximum(maximum(abs(a[k]), abs(b[k])), abs(middle[k]))
            sway = maximum(middle[k + 2 * n] + abs(self.lane.plain(self.lane.t) * middle[k + n]), 0)
            allowed = 2 * self.tolerance * size + 64 * self.eps * (size + sway)
            # An infinite slope, as of sqrt at 0, is a misfit. A value that is not finite is none.
            ratio = select(miss.eq(0), 0, minimum(miss / allowed, 2))
            worst.set(select(size.finite(), maximum(ratio, worst), worst))
            # Far out in a tail, slopes overflow where values do not.
            miss = select(miss.finite(), miss, abs(middle[k] - 0.5 * (a[k] + b[k])))
            amount[k] = select(miss > allowed, miss, 0)
            reach = 0.5 * abs(length * middle[k + n])
            low[k], high[k] = middle[k] - reach, middle[k] + reach
        return worst.get(), Hidden(amount, low, high, constant(False, BOOL), amount.part(0, 0))

    def take(
        self, t: Value, length: Value, a: Local, middle: Local, b: Local, smooth: Value
    ) -> None:
        n, half = self.size, 0.5 * length
        self.covered.set(self.covered + length.to(F64))
        for k in each(n):
            # Exact for quintics. Where the function is not smooth, its slopes mean nothing.
            bend = select(smooth, length * (a[k + n] - b[k + n]), 0)
            mean = (7 * (a[k] + b[k]) + 16 * middle[k] + 0.5 * bend) / 30
            self.integral[k] += mean.to(F64) * length.to(F64)
            self.consider(k, a[k], t)
            for start, left, right in ((t, a, middle), (t + half, middle, b)):
                self.consider(k, right[k], start + half)
                s0, s1, rise = half * left[k + n], half * right[k + n], right[k] - left[k]
                with when(smooth & ((s0 < 0) ^ (s1 < 0))):
                    c2, c3 = 3 * rise - 2 * s0 - s1, s0 + s1 - 2 * rise
                    root = operation("sqrt", maximum(c2 * c2 - 3 * c3 * s0, 0))
                    theta = minimum(maximum(s0 / (operation("copysign", root, s0) - c2), 0), 1)
                    self.consider(k, polynomial(theta, [left[k], s0, c2, c3]), start + theta * half)

    def finish(self) -> None:
        lane, real = self.lane, self.lane.real
        if "rates" in lane.model.outputs:  # No step starts from the state after the last jump.
            self.sample()
        sound = (lane.code <= ReturnCode.Terminated) & (self.low[0] <= self.high[0])
        integral = elementwise(lambda x: x.to(real), self.integral)
        mean = elementwise(lambda x: (x / self.covered).to(real), self.integral)
        for k in map(self.positive.__getitem__, each(self.positive.size)):
            dip = self.high[k] * minimum(DEEPEST_DIP * self.tolerance, MOST_DIP)
            self.low[k] = select(self.low[k] > -dip, maximum(self.low[k], 0), self.low[k])
        rows: list[Vector] = [self.low, self.high, self.t_low, self.t_high, integral, mean]
        for place, row in enumerate(rows):
            # A NaN anywhere along the way is in the integral, and spoils the extremes too.
            valid = elementwise(lambda x: sound & x.eq(x), integral)
            self.kept.write(
                elementwise(select, valid, row, constant(math.nan, real)), lane.index, place
            )
