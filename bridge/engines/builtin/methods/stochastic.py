"""What methods for Ito equations share."""

from __future__ import annotations

from collections.abc import Callable

from bridge.engines.builtin.lane import Lane, LaneFunction
from bridge.engines.builtin.language import Local, Value, Var, Vector
from bridge.engines.builtin.methods.base import Method, Trial
from bridge.engines.interface import Noise


class Stochastic(Method):
    """Before each attempt, the step control puts that step's noise here."""

    degree = 1
    needs_area = False
    any_noise = False  # whether it also takes non-diagonal noise
    walls: LaneFunction | None = None  # `graph.walls`, if the step control looks after them
    divisible: Callable[[], Value]  # whether that control could halve the step
    # With adaptive steps: f at the start of the last attempt, and the error of its noise. Where g
    # jumps, no step meets a tolerance near 0, so that is left out of the estimate.
    drift: Vector
    noise_error: Vector
    noise_jumps = False
    # After an attempt with walls, by component: the step's reach over the distance to the wall,
    # the rate that limits a step which reaches it, and the size of g.
    nearness: Vector
    rates: Vector
    plain: Vector

    def __init__(self, lane: Lane, noise: Noise) -> None:
        super().__init__(lane)
        self.noise = noise
        self.variance = Var("variance", lane.real, 1)
        # The increments of the Wiener processes, then their space-time Levy areas.
        self.draws = Local("draws", lane.real, noise.processes * (1 + self.needs_area))
        self.draws.set(0)
        if noise.kind != "general":
            self.g = lane.function("g", lane.model.outputs["noise"])

    def by_state(self, offset: int, draws: Local) -> Vector:
        if self.noise.kind == "scalar":
            return Vector(self.lane.size, lambda _: draws[offset])
        return draws.part(offset, self.lane.size)

    @property
    def dw(self) -> Vector:
        return self.by_state(0, self.draws)

    @property
    def area(self) -> Vector:
        return self.by_state(self.noise.processes, self.draws)

    def trial(self, change: Vector, error: Callable[[], Vector] | None = None) -> Trial:
        lane = self.lane
        u = Local.of("y", lane.real, lane.u + change)
        return Trial(u, self.slope, error, lambda: [u - lane.u], lambda: None)
