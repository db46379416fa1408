"""Symmetric compositions of Verlet's kick, drift and kick.

E. Hairer, C. Lubich and G. Wanner, Geometric Numerical Integration, sections II.4 and V.3.
"""

from __future__ import annotations

import numpy as np

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    I32,
    Indices,
    Local,
    Value,
    Vector,
    combine,
    constant,
    muladd,
    select,
)
from bridge.engines.builtin.methods.base import Method, Row, Trial, sums_to
from bridge.graph.adjoints import slots_read


class Composition(Method):
    shares: Row  # of the step, for each of Verlet's

    def __init_subclass__(cls) -> None:
        assert sums_to(cls.shares, 1) and cls.shares == cls.shares[::-1]
        cls.evaluations, cls.degree = len(cls.shares), max(cls.order - 1, 3)

    def __init__(self, lane: Lane) -> None:
        super().__init__(lane)
        outputs = lane.model.outputs
        positions = set(slots_read(outputs["positions"], "u"))
        halves = sorted(set(range(lane.size)) - positions), sorted(positions)
        self.is_velocity = Indices([k not in positions for k in range(lane.size)])
        self.force, self.speed = (
            lane.function(name, [outputs["rhs"][k] for k in slots], sparse=(slots, lane.size))
            for name, slots in zip(("force", "speed"), halves, strict=True)
        )

    def advanced(self, h: Value, t_new: Value) -> tuple[Local, Local]:
        """The change over h, which is summed apart from u to round less; and f at the end."""
        lane, done = self.lane, 0.0
        force: Vector = Vector(
            lane.size, lambda k: select(constant(self.is_velocity[k], I32) > 0, self.slope[k], 0)
        )
        change = Local("change", lane.real, lane.size)
        change.set(0)
        for count, share in enumerate(self.shares, 1):
            change.set(combine([h * (share / 2)], [force], change))
            speed = self.speed(lane.u + change, muladd(done + share / 2, h, lane.t))
            change.set(combine([h * share], [speed], change))
            done = 1 if count == len(self.shares) else done + share
            force = self.force(lane.u + change, self.time(done, h, t_new))
            change.set(combine([h * (share / 2)], [force], change))
        return change, Local.of("k", lane.real, force + self.speed(lane.u + change, t_new))

    def attempt(self, h: Value, t_new: Value) -> Trial:
        lane, end = self.lane, self.advanced(h, t_new)

        def interpolant() -> list[Vector]:
            """Hermite's, through as many shorter steps as keep the method's order."""
            knots = np.linspace(0, 1, (self.degree + 1) // 2)[1:]
            ends = [*(self.advanced(h * x, muladd(x, h, lane.t)) for x in knots[:-1].tolist()), end]
            lane.evaluations.increase(self.evaluations * (len(knots) - 1))
            powers, first = np.arange(2, self.degree + 1), self.slope * h
            values = [
                change - first * x for (change, _), x in zip(ends, knots.tolist(), strict=True)
            ]
            slopes = [(slope - self.slope) * h for _, slope in ends]
            basis = np.vstack([knots[:, None] ** powers, powers * knots[:, None] ** (powers - 1)])
            return [
                first,
                *(combine(row, values + slopes) for row in np.linalg.inv(basis).tolist()),
            ]

        u = Local.of("y", lane.real, lane.u + end[0])
        return Trial(u, end[1], None, interpolant, lambda: self.slope.set(end[1]))


class VelocityVerlet(Composition):
    order, shares = 2, (1.0,)


class KahanLi8(Composition):
    """W. Kahan and R.-C. Li, Mathematics of Computation 66 (1997), 1089-1099: s17odr8a."""

    # fmt: off
    _half = (0.13020248308889008088, 0.56116298177510838456, -0.38947496264484728641,
             0.15884190655515560090, -0.39590389413323757734, 0.18453964097831570709,
             0.25837438768632204729, 0.29501172360931029887)
    # fmt: on
    order, shares = 8, (*_half, -0.60550853383003451170, *_half[::-1])
