"""Explicit Runge-Kutta methods, from a tableau."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bridge.engines.builtin.language import Local, Value, Vector, combine, muladd
from bridge.engines.builtin.methods.base import Method, Trial

Row = Sequence[float]


@dataclass(frozen=True)
class Tableau:
    """Row i of `a` makes stage i + 1 from those before it; stage 0 is f at the start.

    The last row is the solution, so its stage is the next step's first. `error` weighs the stages
    up to that one. `extra` rows make further stages that only the interpolant needs. Row k of
    `dense` weighs all stages for theta**(k + 2); the term in theta is the first stage alone.
    """

    a: Sequence[Row]
    error: Row
    dense: Sequence[Row]
    extra: Sequence[Row] = ()

    def __post_init__(self) -> None:
        rows = [*self.a, *self.extra]
        assert [len(row) for row in rows] == list(range(1, len(rows) + 1))
        assert _sums_to(self.a[-1], 1) and _sums_to(self.error, 0)
        assert all(len(row) == len(rows) + 1 and _sums_to(row, 0) for row in self.dense)


def _sums_to(row: Row, total: float) -> bool:
    return abs(math.fsum(row) - total) <= 1e-14 * math.fsum(map(abs, row))


class ExplicitRungeKutta(Method):
    tableau: Tableau

    def __init_subclass__(cls) -> None:
        cls.evaluations, cls.degree = len(cls.tableau.a), len(cls.tableau.dense) + 1

    def attempt(self, h: Value, t_new: Value) -> Trial:
        lane, tableau = self.lane, self.tableau

        def add_stages(k: list[Local], rows: Sequence[Row]) -> list[Local]:
            states = []
            for row in rows:
                states.append(Local.of("y", lane.real, combine([h], [combine(row, k)], lane.u)))
                # t + h may round to beyond t_new, where f need not be defined.
                t = t_new if _sums_to(row, 1) else muladd(math.fsum(row), h, lane.t)
                k.append(lane.f(states[-1], t))
            return states

        def interpolant() -> list[Vector]:
            stages = list(k)
            if add_stages(stages, tableau.extra):
                lane.evaluations.set(lane.evaluations + len(tableau.extra))
            # Each row sums to zero, so it can weigh differences, which cancel far less.
            changes = [stage - stages[0] for stage in stages[1:]]
            return [h * stages[0], *(h * combine(row[1:], changes) for row in tableau.dense)]

        k = [self.slope]
        states = add_stages(k, tableau.a)
        error = h * combine(tableau.error, k)
        return Trial(states[-1], error, interpolant, lambda: self.slope.set(k[-1]))
