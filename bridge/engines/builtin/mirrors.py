"""Turning a noisy path back at what it cannot cross: 0 in du = u dW, or the pole of a drift 1 / u.

No step is short enough for the pole, which a path may come arbitrarily near.
"""

from __future__ import annotations

from bridge.engines.builtin.language import Local, Value, elementwise, operation, select, when
from bridge.engines.builtin.methods.base import Trial
from bridge.engines.builtin.methods.stochastic import Stochastic
from bridge.graph.walls import overshoots

# In overshoots: how far short of the barrier f and g are asked, and how far a step from there may
# be able to go, with so many deviations of its noise.
SHORT, REACH, DEVIATIONS = 1e-3, 0.01, 3


class Mirrors:
    def __init__(self, method: Stochastic) -> None:
        self.method, lane = method, method.lane
        found = overshoots(lane.model.outputs["rhs"], lane.model.outputs["noise"])
        self.overshoots = found and lane.function(
            "overshoots", [*found.values()], sparse=(found, lane.size)
        )

    def reflect(self, trial: Trial, h: Value, t_new: Value) -> None:
        if not self.overshoots:
            return
        lane, root = self.method.lane, operation("sqrt", abs(h))

        def turned(u: Value, over: Value, f: Value, g: Value) -> Value:
            reach = select(over < 0, -f, f) * h + DEVIATIONS * abs(g) * root
            return select(reach < REACH * abs(over), u - 2 * over, u)

        over = self.overshoots(trial.u, t_new, u_start=lane.u)
        with when(over.any(), rare=True):
            short = Local.of("y", lane.real, trial.u - over * (1 + SHORT))
            rates = lane.f(short, t_new), self.method.g(short, t_new)
            new = Local.of("y", lane.real, elementwise(turned, trial.u, over, *rates))
            # A tangent changes its sign at infinity too, where it does not lead back.
            left = self.overshoots(new, t_new, u_start=lane.u) + new * 0
            trial.u.set(elementwise(select, elementwise(Value.eq, left, 0), new, trial.u))
            lane.evaluations.increase()
