"""The L-stable pair of orders 2 and 3 in MATLAB's ode23s.

L. F. Shampine and M. W. Reichelt, "The MATLAB ODE Suite", SIAM Journal on Scientific Computing 18
(1997), 1-22.
"""

from __future__ import annotations

import math

import numpy as np

from bridge.engines.builtin.language import Local, Value, Vector, combine
from bridge.engines.builtin.methods.base import Trial
from bridge.engines.builtin.methods.rosenbrock import Rosenbrock

D = 1 / (2 + math.sqrt(2))
E32 = 6 + math.sqrt(2)


class Rosenbrock23(Rosenbrock):
    order, error_order, evaluations, degree = 2, 3, 2, 2
    probe = 0.3
    curve = np.array([[1, -2 * D], [-1, 1]]) / (1 - 2 * D)

    def attempt(self, h: Value, t_new: Value) -> Trial:
        lane, mass, scale = self.lane, self.times_mass, 1 / D
        solve, rate = self.factor(h, D), self.time_derivative()

        def forced(side: Vector) -> Vector:
            return combine([D * h], [rate], side) if rate else side

        f0 = self.slope
        k1 = solve(forced(f0) * scale)
        f1 = self.stage(combine([0.5 * h], [k1], lane.u), self.time(0.5, h, t_new))
        k2 = Local.of("k", lane.real, solve((f1 - mass(k1)) * scale) + k1)
        u = Local.of("y", lane.real, combine([h], [k2], lane.u))
        f2 = self.stage(u, t_new)
        side = combine([-E32, -2], [mass(k2) - f1, mass(k1) - f0], forced(f2))
        k3 = solve(side * scale)
        error = combine([1, -2, 1], [k1, k2, k3]) * (1 / 6)
        if self.matrix.mass:
            # In an algebraic component the estimate does not shrink with h. This filter removes
            # those and leaves the rest; the interpolant's defect watches over them.
            error = solve(mass(error) * scale)
        return self.trial(solve, h, u, f2, error, [k1, k2])
