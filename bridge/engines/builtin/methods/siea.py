"""The stochastic improved Euler method, variant A: weak order 2, for diagonal or scalar noise.

A. Tocino and J. Vigo-Aguiar, "Weak second order conditions for stochastic Runge-Kutta methods",
SIAM Journal on Scientific Computing 24 (2002), 507-523.
"""

from __future__ import annotations

from bridge.engines.builtin.language import Local, Value, combine, operation
from bridge.engines.builtin.methods.base import Trial
from bridge.engines.builtin.methods.stochastic import Stochastic


class SIEA(Stochastic):
    evaluations = 2

    def attempt(self, h: Value, t_new: Value) -> Trial:
        lane, dw, root = self.lane, self.dw, operation("sqrt", self.variance)
        f0, g0 = lane.f(lane.u, lane.t), self.g(lane.u, lane.t)
        drifted = Local.of("y", lane.real, combine([h], [f0], lane.u))
        f1 = lane.f(drifted + g0 * dw, t_new)
        above, below = (self.g(drifted + g0 * (sign * root), t_new) for sign in (1, -1))
        kick = (g0 * 2 + above + below) * dw + (above - below) * (dw * dw * (1 / root) - root)
        return self.trial((f0 + f1) * (0.5 * h) + kick * 0.25)
