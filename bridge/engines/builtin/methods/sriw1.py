"""Roessler's method of strong order 3/2 for diagonal or scalar noise, with an error estimate.

A. Roessler, "Runge-Kutta methods for the strong approximation of solutions of stochastic
differential equations", SIAM Journal on Numerical Analysis 48 (2010), 922-952. The estimate is the
distance to an embedded method of strong order 1.
"""

from __future__ import annotations

from bridge.engines.builtin.language import (
    Local,
    Value,
    Vector,
    combine,
    elementwise,
    maximum,
    minimum,
    operation,
    select,
)
from bridge.engines.builtin.methods.base import Trial
from bridge.engines.builtin.methods.stochastic import Stochastic

REACH = 7  # deviations of a step's noise, beyond which neither a stage nor the end can lie


class SRIW1(Stochastic):
    evaluations, error_order = 2, 2
    needs_area = True

    def attempt(self, h: Value, t_new: Value) -> Trial:
        lane, u, dw, variance = self.lane, self.lane.u, self.dw, self.variance
        root, quarter = operation("sqrt", variance), self.time(1 / 4, h, t_new)
        # The iterated Ito integrals, each scaled to the size of dw.
        i10 = dw * 0.5 + self.area
        i11 = (dw * dw - variance) * (0.5 / root)
        i111 = (dw * dw - 3 * variance) * dw * (1 / (6 * variance))

        f1, g1 = lane.f(u, lane.t), self.g(u, lane.t)
        self.drift = f1
        if self.walls:
            ahead = Local.of("ahead", lane.real, combine([h], [f1], u))
            found, plain = self.walls(ahead, t_new), (g1 + self.g(ahead, t_new)) * 0.5
            plain, room = Local.of("plain", lane.real, plain), found.part(0, lane.size)
            reach = abs(plain) * (REACH * root) + abs(f1 * (2 * h))
            near = elementwise(lambda a, b: a >= b, reach, room)
            moves = abs(plain) * (room + abs(f1))
            self.nearness = elementwise(lambda x, y: select(x > 0, y, 0), moves, reach / room)
            self.rates, self.plain = found.part(lane.size, lane.size), abs(plain)

        def free(g: Local) -> Local:
            return Local.of("g", lane.real, elementwise(select, near, 0, g)) if self.walls else g

        g1 = free(g1)
        f2 = lane.f(combine([0.75 * h, 1.5], [f1, g1 * i10], u), self.time(3 / 4, h, t_new))
        g2 = free(self.g(combine([h / 4, root / 2], [f1, g1], u), quarter))
        g3 = free(self.g(combine([h, -root], [f1, g1], u), t_new))
        g4 = self.g(combine([h / 4, -5 * root, 3 * root, root / 2], [f1, g1, g2, g3], u), quarter)

        # As differences from g1, so that additive noise has no error at all.
        d = [g2 - g1, g3 - g1, free(g4) - g1]
        low = combine([4 / 3, 2 / 3, 0], d, g1) * dw + combine([4 / 3, -1 / 3, 0], d) * i11
        of_i10 = Local.of("of_i10", lane.real, combine([-4 / 3, -2 / 3, 0], d))
        of_i111 = Local.of("of_i111", lane.real, combine([5 / 3, -2 / 3, 1], d))
        high, bend = of_i10 * i10 + of_i111 * i111, (f2 - f1) * (2 / 3 * h)

        def error() -> Vector:
            # By the integrals' root mean squares. To reject the steps that drew large ones would
            # give the local errors a mean, and they would add up to strong order 1.
            drift, noise = abs(bend), abs(of_i10) * 3**-0.5 + abs(of_i111) * 6**-0.5
            self.noise_error = noise * root
            if self.noise_jumps:
                return drift
            if not self.walls:
                return drift + noise * root
            # The drift's error counts beside the layer that the noise stirs. A root that another
            # component moves through 0 looks the same at any step size, so the shortest must do.
            layer = elementwise(maximum, self.nearness * self.nearness / REACH, 1)
            return drift / layer + noise * select(self.divisible(), root, 0)

        trial = self.trial(f1 * h + bend + low + high, error)
        trial.spread = abs(g1) * (REACH * root)
        if self.walls:
            # Near a wall, Euler's noise follows the drift. It is cut off equally on both sides, so
            # it keeps the mean, which decides the odds of extinction.
            room = self.walls(trial.u, t_new).part(0, lane.size)
            kick = elementwise(lambda x, most: minimum(maximum(x, -most), most), plain * dw, room)
            trial.u.set(trial.u + elementwise(select, near, kick, 0))
        return trial
