"""Euler-Maruyama: strong order 1/2 and weak order 1, for any noise."""

from __future__ import annotations

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import Value, Vector, combine
from bridge.engines.builtin.methods.base import Trial
from bridge.engines.builtin.methods.stochastic import Stochastic
from bridge.engines.interface import Noise
from bridge.graph import nodes


class EM(Stochastic):
    evaluations, any_noise = 1, True

    def __init__(self, lane: Lane, noise: Noise) -> None:
        super().__init__(lane, noise)
        if noise.kind == "general":
            g, dw = lane.model.outputs["noise"], nodes.variables("dw", noise.processes)
            rows = (zip(g[i * len(dw) :], dw, strict=False) for i in range(lane.size))
            sums = [sum((a * b for a, b in row if a is not nodes.ZERO), nodes.ZERO) for row in rows]
            self.mixed = lane.function("g", sums)

    def attempt(self, h: Value, t_new: Value) -> Trial:
        lane = self.lane
        kick: Vector
        if self.noise.kind == "general":
            kick = self.mixed(lane.u, lane.t, dw=self.draws)
        else:
            kick = self.g(lane.u, lane.t) * self.dw
        return self.trial(combine([h], [lane.f(lane.u, lane.t)], kick))
