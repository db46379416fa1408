"""The hook for keep=OverTime: extremes and the integral of a function along each trajectory."""

from __future__ import annotations

import math

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.crossings import MOST_HALVINGS
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    F64,
    I32,
    Buffer,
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
from bridge.engines.builtin.methods.base import Interpolant, Step
from bridge.engines.interface import Event
from bridge.graph import derivatives, nodes


class OverTimeHook(Hook):
    """Marches along each step in strides over which a cubic fits the function to the tolerance.

    The function may vary much faster than the state, so the solver's own steps would not do.
    """

    def __init__(self, lane: Lane) -> None:
        self.lane, real = lane, lane.real
        values = lane.model.outputs["kept"]
        self.size, self.eps = len(values), float(np.finfo(real).eps)
        # How much each value moves as the state is rounded, which is far more than its own size
        # where it is a small difference, like a drift in energy.
        u = nodes.variables("u", lane.size)
        rows = derivatives.jacobian(values, u)
        sways = [
            sum((nodes.apply("abs", x * u[j]) for j, x in row.items()), nodes.ZERO) for row in rows
        ]
        rates = derivatives.in_time(values, lane.size)
        self.g = lane.function("kept", [*values, *rates, *sways], hoist=False)
        self.kept = Buffer("kept", real, 3, output=True)
        self.opens, self.closes = argument("window_opens", real), argument("window_closes", real)
        self.tolerance = argument("kept_tolerance", real)
        self.low, self.t_low, self.high, self.t_high = (
            Local(name, real, self.size) for name in ("low", "t_low", "high", "t_high")
        )
        self.integral, self.covered = Local("integral", F64, self.size), Var("covered", F64, 0)
        self.stride = Var("stride", real, 0)

    def start(self) -> None:
        self.low.set(math.inf)
        self.high.set(-math.inf)
        self.integral.set(0)
        self.covered.set(0)
        self.stride.set(math.inf)
        self.sample()

    def after_effect(self, number: int, event: Event) -> None:
        self.sample()

    def sample(self) -> None:
        lane = self.lane
        with when((lane.t >= self.opens) & (lane.t <= self.closes)):
            values = self.g(lane.u, lane.t, du=lane.u)
            for k in each(self.size):
                self.consider(k, values[k], lane.t)

    def consider(self, k: int, value: Value, t: Scalar) -> None:
        for best, time, better in (
            (self.low, self.t_low, value.__lt__),
            (self.high, self.t_high, value.__gt__),
        ):
            wins = better(best[k])
            best[k], time[k] = select(wins, value, best[k]), select(wins, t, time[k])

    def on(self, curve: Interpolant, t: Scalar) -> Local:
        return self.g(curve(t), t, du=Local.of("du", self.lane.real, curve.slope(t)))

    def accepted(self, step: Step) -> None:
        lane, real = self.lane, self.lane.real
        first, last = (minimum(maximum(t, self.opens), self.closes) for t in (lane.t, step.t))
        with when(first.ne(last)):
            curve = step.interpolant()
            t, a = Var("from", real, first), Local.of("a", real, self.on(curve, first))
            finest = maximum(
                4 * self.eps * maximum(abs(first), abs(last)), 0.1 * self.tolerance * abs(step.h)
            )
            halvings = Var("halvings", I32, 0)
            with loop(lambda: t.ne(last) & (halvings < MOST_HALVINGS)):
                stride = maximum(minimum(self.stride, 0.5 * abs(step.h)), finest)
                onward = t + lane.direction * stride
                end = select(lane.before(onward + lane.direction * finest, last), onward, last)
                length = end - t
                middle, b = self.on(curve, t + 0.5 * length), self.on(curve, end)
                misfit = self.misfit(a, middle, b, length)
                smooth = misfit <= 1
                halve = ~smooth & (stride > finest)
                halvings.set(halvings + halve.to(I32))
                grown = select(misfit < 0.05, 2 * stride, stride)
                self.stride.set(select(halve, 0.5 * abs(length), grown))
                with when(~halve):
                    self.take(t.get(), length, a, middle, b, smooth)
                    t.set(end)
                    a.set(b)
            lane.code.set(select(t.eq(last), lane.code, ReturnCode.MaxIters))

    def misfit(self, a: Local, middle: Local, b: Local, length: Value) -> Value:
        """How far the cubic through a and b misses the middle, in tolerances."""
        worst, n = Var("misfit", length.type, 0), self.size
        for k in each(n):
            cubic = 0.5 * (a[k] + b[k]) + 0.125 * length * (a[k + n] - b[k + n])
            slope = 1.5 * (b[k] - a[k]) - 0.25 * length * (a[k + n] + b[k + n])
            miss = abs(middle[k] - cubic) + 0.1 * abs(length * middle[k + n] - slope)
            size = maximum(maximum(abs(a[k]), abs(b[k])), abs(middle[k]))
            sway = maximum(middle[k + 2 * n] + abs(self.lane.t * middle[k + n]), 0)
            allowed = 2 * self.tolerance * size + 64 * self.eps * (size + sway)
            # An infinite slope, as of sqrt at 0, is a misfit. A value that is not finite is none.
            ratio = select(miss.eq(0), 0, minimum(miss / allowed, 2))
            worst.set(select(size.finite(), maximum(ratio, worst), worst))
        return worst.get()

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
        sound = (lane.code <= ReturnCode.Terminated) & (self.low[0] <= self.high[0])
        integral = elementwise(lambda x: x.to(real), self.integral)
        mean = elementwise(lambda x: (x / self.covered).to(real), self.integral)
        rows: list[Vector] = [self.low, self.high, self.t_low, self.t_high, integral, mean]
        for place, row in enumerate(rows):
            # A NaN anywhere along the way is in the integral, and spoils the extremes too.
            valid = elementwise(lambda x: sound & x.eq(x), integral)
            self.kept.write(
                elementwise(select, valid, row, constant(math.nan, real)), lane.index, place
            )
