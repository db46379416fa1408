"""Rosenbrock methods for M u' = f, with derivatives taken from the graph.

E. Hairer and G. Wanner, Solving Ordinary Differential Equations II, sections IV.7 and VI.4.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    Local,
    Value,
    Vector,
    combine,
    elementwise,
    maximum,
    muladd,
)
from bridge.engines.builtin.methods.base import STIFF_STEP, Method, Row, Trial, norm
from bridge.engines.builtin.stiff_matrix import Solve, StiffMatrix, finite_part
from bridge.graph import derivatives, nodes


class Rosenbrock(Method):
    """What the family shares: one factorisation of W = M / gamma - h J for each attempt."""

    implicit = True
    matrix: StiffMatrix
    probe: float  # where in a step the interpolant tends to be worst
    curve: Any  # row j weighs h k for the interpolant's term in theta**(j + 1)

    def __init__(self, lane: Lane) -> None:
        super().__init__(lane)
        self.matrix = StiffMatrix(lane)
        self.times_mass, rhs = self.matrix.times_mass, lane.model.outputs["rhs"]
        timed = nodes.inputs(rhs, {"t"})
        rates = derivatives.along(rhs, {nodes.variable("t"): nodes.ONE}) if timed else []
        self.rate = lane.function("rate", rates) if set(rates) - {nodes.ZERO} else None

    def time_derivative(self) -> Vector | None:
        lane, rate = self.lane, self.rate
        return Local.of("rate", lane.real, finite_part(rate(lane.u, lane.t))) if rate else None

    def factor(self, h: Value, gamma: float) -> Solve:
        lane = self.lane
        return self.matrix.factor(self.matrix.jacobian(lane.u, lane.t), h, gamma, self.units)

    def trial(
        self, solve: Solve, h: Value, u: Local, slope: Local, error: Vector, k: Sequence[Vector]
    ) -> Trial:
        """`error` and the stages `k` are rates, which h turns into changes."""
        lane, powers = self.lane, np.arange(1, self.degree + 1)
        place = self.probe**powers @ self.curve
        pace = powers * self.probe ** (powers - 1) @ self.curve
        defect, between = (Local(x, lane.real, lane.size, loose=True) for x in ("defect", "k"))

        def checked_error() -> Vector:
            # A stiff component snaps to its slow manifold at the end of any step, however long, so
            # the embedded estimate says nothing of the values between. W turns the interpolant's
            # defect into an estimate of those.
            state = combine([h], [combine(place, k)], lane.u)
            there = self.f(state, muladd(self.probe, h, lane.t))
            defect.set(there - self.times_mass(combine(pace, k)))
            lane.evaluations.increase()
            # The next step needs a finite slope. Any NaN in `error` is in that or in the state.
            between.set(solve(elementwise(muladd, slope, 0, defect)))
            return elementwise(maximum, abs(error), abs(between)) * h

        def stiff(weight: Vector) -> Value:
            """By W, h J times `between` is the difference here."""
            pull = norm(between * (1 / self.matrix.gamma) - defect, weight)
            return pull > STIFF_STEP * norm(between, weight)

        terms = [combine(row, k) * h for row in self.curve]
        return Trial(
            u, slope, checked_error, lambda: terms, lambda: self.slope.set(slope), stiff, solve
        )


@dataclass(frozen=True)
class RodasTableau:
    """A stiffly accurate method: W k[i] = f(u + h a[i] k) + M c[i] k + h d[i] df/dt.

    The last k corrects the last state, and is the error estimate. With s[j] = h dense[j] k, the
    interpolant is the chord plus theta (1 - theta) (s[0] + theta s[1] + ...).
    """

    a: Sequence[Row]
    c: Sequence[Row]
    times: Row
    d: Row
    dense: Sequence[Row]

    def __post_init__(self) -> None:
        stages = len(self.d)
        assert list(map(len, self.a)) == list(map(len, self.c)) == list(range(1, stages))
        assert {len(row) for row in [self.times, *self.dense]} == {stages}


class Rodas(Rosenbrock):
    tableau: RodasTableau

    def __init_subclass__(cls) -> None:
        tableau = cls.tableau
        cls.evaluations, cls.degree = len(tableau.d), len(tableau.dense) + 1
        chord = [*tableau.a[-1], 1]
        cls.curve = np.diff([np.negative(chord), *tableau.dense, np.zeros(len(chord))], axis=0)

    def attempt(self, h: Value, t_new: Value) -> Trial:
        lane, tableau = self.lane, self.tableau
        solve, rate = self.factor(h, tableau.d[0]), self.time_derivative()

        def solved(side: Vector, d: float) -> Local:
            return solve(combine([h * d], [rate], side) if rate and d else side)

        k = self.rates = [solved(self.slope, tableau.d[0])]
        change = Local("change", lane.real, lane.size)
        for a, before, c, node, d in zip(
            tableau.a, [None, *tableau.a], tableau.c, tableau.times[1:], tableau.d[1:], strict=False
        ):
            # The last stages each add the latest k to the state before.
            change.set(change + k[-1] if before and a == [*before, 1] else combine(a, k))
            slope = self.stage(combine([h], [change], lane.u), self.time(node, h, t_new))
            k.append(solved(self.times_mass(combine(c, k)) + slope, d))
        u = Local.of("y", lane.real, combine([h], [change + k[-1]], lane.u))
        return self.trial(solve, h, u, self.stage(u, t_new), k[-1], k)
