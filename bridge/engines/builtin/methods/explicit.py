"""Explicit Runge-Kutta methods, from a tableau."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bridge.engines.builtin.language import F32, Local, Value, Vector, combine
from bridge.engines.builtin.methods.base import (
    STIFF_STEP,
    Method,
    Row,
    Trial,
    largest,
    norm,
    only_turns,
    sums_to,
)

CHATTER = 0.6  # of the trapezoid rule; a mode with |h lambda| at STIFF_STEP misses by just less
# The degree of an interpolant. Beyond it, weights in the thousands would lose four digits of seven.
HIGHEST_IN_POWERS = 4


@dataclass(frozen=True)
class Tableau:
    """Row i of `a` makes stage i + 1 from those before it; stage 0 is f at the start.

    The last row is the solution, so its stage is the next step's first. Further stages are computed
    only when they are needed: `checks` for the error, or `extra` for the interpolant.

    Each row of `errors` weighs the stages for an estimate, and the largest counts. Row k of `dense`
    weighs them for theta**(k + 2); the term in theta is the first stage alone.
    """

    a: Sequence[Row]
    errors: Sequence[Row]
    dense: Sequence[Row]
    checks: Sequence[Row] = ()
    extra: Sequence[Row] = ()

    def __post_init__(self) -> None:
        assert sums_to(self.a[-1], 1)
        for further, weights in ((self.checks, self.errors), (self.extra, self.dense)):
            rows = [*self.a, *further]
            assert [len(row) for row in rows] == list(range(1, len(rows) + 1))
            assert all(len(row) == len(rows) + 1 and sums_to(row, 0) for row in weights)


def hermite(b: Row, bump: Row | None = None) -> list[Row]:
    """The `dense` rows of the cubic with the step's values and slopes at both ends.

    `bump` weighs the stages for a further term in theta**2 (1 - theta)**2.
    """
    first, last = [1, *[0] * len(b)], [*[0] * len(b), 1]
    columns = list(zip([*b, 0], first, last, bump or [0] * len(first), strict=True))
    square = [3 * w - 2 * start - end + d for w, start, end, d in columns]
    cube = [-2 * w + start + end - 2 * d for w, start, end, d in columns]
    return [square, cube, bump] if bump else [square, cube]


def _through_chebyshev(rows: Sequence[Row]) -> tuple[Sequence[Row], Sequence[Row]]:
    """The weights of each power of theta, as the product of two matrices.

    The second gives a series of Chebyshev polynomials, from small weights. Its high terms are
    small, so the large entries of the first make no large rounding errors.
    """
    basis = np.zeros((len(rows), len(rows)))
    for k in range(len(rows)):
        series = np.polynomial.Chebyshev.basis(k, domain=(0, 1))
        basis[: k + 1, k] = series.convert(kind=np.polynomial.Polynomial).coef
    return basis.tolist(), np.linalg.solve(basis, np.array(rows)).tolist()


def _advanced(u: Vector, h: Value, row: Row, stages: Sequence[Vector]) -> Vector:
    """u + h (row . stages). The first weight goes into h, which saves a product for each entry."""
    at, first = next((k, a) for k, a in enumerate(row) if a)
    ratios = (np.array(row[at + 1 :]) / first).astype(h.type).tolist()
    first = math.fsum(row) / math.fsum([1, *ratios])  # so that their rounding leaves the sum right
    return combine([h * first], [combine(ratios, stages[at + 1 :], stages[at])], u)


class ExplicitRungeKutta(Method):
    tableau: Tableau

    def __init_subclass__(cls) -> None:
        cls.evaluations, cls.degree = len(cls.tableau.a), len(cls.tableau.dense) + 1

    def attempt(self, h: Value, t_new: Value) -> Trial:
        lane, tableau = self.lane, self.tableau
        self.stages.clear()

        def with_stages(
            known: list[Local], rows: Sequence[Row], f: Callable[..., Local]
        ) -> list[Local]:
            stages = list(known)
            for row in rows:
                state = Local.of("y", lane.real, _advanced(lane.u, h, row, stages))
                node = 1 if sums_to(row, 1) else math.fsum(row)
                stages.append(f(state, self.time(node, h, t_new)))
            return stages

        def further(rows: Sequence[Row]) -> list[Local]:
            if rows:
                lane.evaluations.increase(len(rows))
            return with_stages(k, rows, self.f)

        def error() -> Vector:
            stages = further(tableau.checks)
            return largest([combine(row, stages) for row in tableau.errors]) * h

        def interpolant() -> list[Vector]:
            stages = further(tableau.extra)
            # Each row sums to zero, so it can weigh differences, which cancel far less.
            changes = [stage - stages[0] for stage in stages[1:]]
            rows: Sequence[Row] = [row[1:] for row in tableau.dense]
            if lane.real == F32 and self.degree > HIGHEST_IN_POWERS:
                rows, inner = _through_chebyshev(rows)
                changes = [Local.of("c", F32, combine(row, changes)) for row in inner]
            return [stages[0] * h, *(combine(row, changes) * h for row in rows)]

        def stiff(weight: Vector) -> Value:
            """From the last two stages, if both are at the end (Hairer and Wanner, IV.2).

            Those can agree where the stages chatter across a steep part of f. Then the step
            does not go where the slopes at its ends say.
            """
            rise, run = norm(k[-1] - k[-2], weight), norm(states[-1] - states[-2], weight)
            mean = (k[0] + k[-1]) * (0.5 * h)
            missed = norm(states[-1] - lane.u - mean, weight)
            found = (abs(h) * rise > STIFF_STEP * run) | (missed > CHATTER * norm(mean, weight))
            return found & ~only_turns(states[-1] - states[-2], k[-1] - k[-2])

        k = with_stages([self.slope], tableau.a, self.stage)
        states = [state for state, *_ in self.stages]
        end = states[-1]
        assert isinstance(end, Local)
        return Trial(end, k[-1], error, interpolant, lambda: self.slope.set(k[-1]), stiff)
