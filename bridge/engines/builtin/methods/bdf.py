"""Backward differentiation formulas of orders 1 to 5, which keep one factorisation for many steps.

The coefficients follow the past step sizes, through modified divided differences (Hairer, Norsett
and Wanner, Solving Ordinary Differential Equations I, section III.5). The rules for a new order and
size are near to CVODE's (Hindmarsh and others, ACM TOMS 31, 2005).
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Local,
    Value,
    Var,
    Vector,
    any_lane,
    combine,
    constant,
    elementwise,
    lasting,
    locals_of,
    loop,
    maximum,
    minimum,
    operation,
    select,
    set_together,
    when,
)
from bridge.engines.builtin.methods.base import Method, Trial, largest, mean_square
from bridge.engines.builtin.stiff_matrix import Solve, StiffMatrix
from bridge.graph.discontinuities import unforeseen
from bridge.graph.past import FIELDS

HIGHEST = 5  # beyond it, the formulas are hardly stable
HARMONIC = np.cumsum(1 / np.arange(1, HIGHEST + 1)).tolist()
# A step aims at this share of the tolerance, for about the global error of the other methods.
# It stays as it is within these factors of that aim.
AIM, SHRINK, GROW = 1 / 12, 0.85, 1.8
# The factors are renewed when the step has changed by this factor, when Newton's rate is this slow,
# and after this many attempts.
MOST_DRIFT, SLOW, OLDEST = 1.6, 0.35, 50
FALLING = 1.5  # the least factor from one order's difference to the next, in a smooth solution
MOST_ITERATIONS, CONVERGED = 4, 0.05  # the latter in tolerances
# A rate that is not measured is taken to double with each step, from at least this. Factors that
# are far too stiff give tiny corrections, which only their rate tells from convergence.
LEAST_RATE = 0.02
# Its steps are many and their errors add up: at 1e-3, to 20% over 400 e-folds, and at this to 3%.
LOOSEST_RELTOL = 1e-4


class BDF(Method):
    implicit = adaptive_only = True
    order = degree = HIGHEST
    error_order, evaluations = 2, 1  # of the first step; and beside those of Newton's method
    matrix: StiffMatrix

    def __init__(self, lane: Lane) -> None:
        super().__init__(lane)
        real, n = lane.real, lane.size
        self.matrix = StiffMatrix(lane)
        self.jumps = self.knows_slope and bool(unforeseen(lane.model))
        self.lowest = 2 if self.knows_slope else 1
        # Entry j is for the difference of order j + 1, and the time back to its earliest point.
        self.differences = [Local("difference", real, n) for _ in range(HIGHEST + 1)]
        self.spans = [Var("span", real, 1) for _ in range(HIGHEST + 1)]
        self.q, self.held = Var("order", I32, 1), Var("held", I32, 0)
        self.begun, self.stale = Var("begun", BOOL, False), Var("stale", BOOL, True)
        self.age = Var("factors_age", I32, 0)
        self.rate, self.failures = Var("newton_rate", real, 1), Var("failures", I32, 0)
        # Where the factors were made.
        self.state, self.scales = Local("factored", real, n), Local("factored_units", real, n)
        self.past = Local(
            "factored_past", real, FIELDS * len(lane.model.outputs.get("past_times", ()))
        )
        self.when, self.share = Var("factored_t", real, 0), Var("factored_h", real, 1)
        self.w = Local("factors", real, self.matrix.size, loose=True)

    def restart(self) -> None:
        super().restart()
        self.begun.set(False)
        self.stale.set(True)
        for counter, value in ((self.q, self.lowest), (self.held, 0), (self.failures, 0)):
            counter.set(value)

    def attempt(self, h: Value, t_new: Value) -> Trial:
        lane, real, q = self.lane, self.lane.real, self.q.get()
        with when(~self.begun):
            self._begin(h, t_new)
        old = [constant(0, real), *(span.get() for span in self.spans)]
        spans = [h + span for span in old[:-1]]
        stretch = list(accumulate(map(operator.truediv, spans, old[1:]), operator.mul))
        paces = list(accumulate(1 / span for span in spans))
        used = [select(q > j, stretch[j], 0) for j in range(HIGHEST)]
        share = 1 / _at(q - 1, paces)  # of h, in the leading coefficient
        known = self.differences[:HIGHEST]
        ahead = combine(used, known)
        rates = [x * pace * share for x, pace in zip(used, paces, strict=False)]
        weight = self.weights(abs(lane.u) + abs(ahead))
        guess, change, u, offset, weight = locals_of(
            "predicted", real, [ahead, ahead, lane.u + ahead, combine(rates, known) - ahead, weight]
        )
        drift = maximum(share / self.share, self.share / share)
        renewed = self.stale | ~(drift < MOST_DRIFT) | (self.age >= OLDEST)
        self.age.set(select(renewed, 0, self.age + 1))
        # After a change of h, `share` takes q steps to settle. The factors are made for halfway.
        settled = h * _at(q - 1, [constant(1 / x, real) for x in HARMONIC])
        aim = select(self.failures > 0, share, 0.5 * (share + settled))
        solve = self._factors(renewed, aim, u, t_new)
        converged = self._newton(solve, renewed, share, t_new, offset, change, u, weight)
        if self.jumps:
            # At a jump in f the equation may have no root, however short the step. Euler's arrives.
            change.set(elementwise(select, converged, change, self.slope * h))
            u.set(lane.u + change)
        self.stages.clear()
        slope = self.stage(u, t_new)
        missed = change - guess
        size = h / _at(q, spans)

        def difference(j: Value) -> Vector:
            weights = [select(j.eq(k), x, 0) for k, x in enumerate(stretch)]
            return combine(weights, self.differences)

        def resize(error: Value, accepted: Value, weight: Vector) -> Value:
            """`error` is the mean square, in tolerances."""

            def factor(square: Value, order: Value) -> Value:
                power = -0.5 / (order + 1).to(real)
                return operation("pow", square * AIM**-2 + 1e-30, power)

            best = Var("factor", real, factor(error, q))
            self.held.set(select(accepted, self.held + 1, 0))
            self.failures.set(select(accepted, 0, self.failures + 1))
            with when(self.held > q):
                self.held.set(q - 1)
                orders = missed + difference(q - 1), missed, missed - difference(q)
                lower, own, higher = map(_norm, locals_of("e", real, [x * weight for x in orders]))
                # Differences that do not fall with their order show a mode that a high order keeps
                # alive (S. Skelboe, BIT 17, 1977). The estimate for a higher one is the rougher.
                for order, norm, allowed, forced in (
                    (q - 1, lower, q > self.lowest, lower < FALLING * own),
                    (q + 1, 1.5 * higher, (q < HIGHEST) & (FALLING * higher < own), False),
                ):
                    found = norm * h / _at(order, spans)
                    other = factor(found * found, order)
                    with when(allowed & ((other > best) | forced)):
                        best.set(other)
                        self.q.set(order)
                        self.held.set(0)
            self.q.set(maximum(self.q - (self.failures > 1).to(I32), self.lowest))
            most = 1 + 6 / q.to(real)  # a high order is unstable if its steps grow fast
            grown = select((best > SHRINK) & (best < GROW), 1, minimum(best, most))
            retry = select(converged | renewed, maximum(minimum(best, 0.9), 0.2), 1)
            return select(accepted, grown, select(error.eq(error), retry, 0.2))

        def interpolant() -> list[Vector]:
            """From Newton's form, whose basis grows by a factor for each order."""
            zero = constant(0, real)
            basis, bases = [constant(1, real)], []
            for before, span in zip(old, spans[:HIGHEST], strict=False):
                shifted = zip([*basis, zero], [zero, *basis], strict=True)
                bases.append(basis := [(before * a + h * b) / span for a, b in shifted])
            rows = [[x[m] if m < len(x) else zero for x in bases] for m in range(1, HIGHEST + 1)]
            return [
                combine([*map(operator.mul, row, used), _at(q - 1, row)], [*known, missed])
                for row in rows
            ]

        def commit() -> None:
            newer = [u - lane.u]
            for held, factor in zip(known, stretch, strict=False):
                newer.append(combine([-factor], [held], newer[-1]))
            set_together(self.differences, newer)
            for held_span, span in zip(self.spans, spans, strict=True):
                held_span.set(span)
            self.begun.set(True)
            self.slope.set(slope)

        # The first guess is made from the same slopes as the step, so only its bend tells.
        seen = largest([missed * size, self.differences[1] * (~self.begun).to(real) * 0.5])
        failed = (slope - self.slope) * (2 * h) if self.jumps else np.inf
        error = elementwise(select, converged, seen + slope * 0, failed)
        return Trial(u, slope, lambda: error, interpolant, commit, damped=solve, resize=resize)

    def _begin(self, h: Value, t_new: Value) -> None:
        """As if it had come along a parabola, or with a singular mass matrix from rest."""
        for j, (difference, span) in enumerate(zip(self.differences, self.spans, strict=True)):
            difference.set(0)
            span.set(h * (j + 1))
        if self.knows_slope:
            chord, bend = self.differences[:2]
            bend.set((self.f(self.lane.u + self.slope * h, t_new) - self.slope) * h)
            chord.set(self.slope * h - bend * 0.5)
            self.lane.evaluations.increase()

    def _factors(self, renewed: Value, share: Value, u: Vector, t: Value) -> Solve:
        """Lanes that keep their factors make the same ones again, so none depends on another."""
        with when(renewed):
            self.state.set(u)
            self.scales.set(self.units or 1)
            self.when.set(t)
            if self.past.size:
                self.past.set(self.lane.recall(self.state, t))
            self.share.set(share)
            self.rate.set(1)
            self.stale.set(False)
        with when(any_lane(renewed)), lasting():
            w = self.matrix.jacobian(self.state, self.when, self.w, past=self.past)
            return self.matrix.factor(w, self.share.get(), 1, self.units and self.scales)

    def _newton(
        self,
        solve: Solve,
        renewed: Value,
        share: Value,
        t: Value,
        offset: Vector,
        change: Local,
        u: Local,
        weight: Vector,
    ) -> Value:
        """Solve M (offset + change) = share f(u), where u is the lane's own plus `change`."""
        lane, real = self.lane, self.lane.real
        rounding = _norm(lane.u * weight) * (30 * float(np.finfo(real).eps)) + 1e-6
        # The factors are for another step. This halves the worst error that comes of that.
        mend = 2 / (1 + share / self.share)
        self.rate.set(minimum(maximum(2 * maximum(self.rate, LEAST_RATE), abs(mend - 1)), 1))
        count, last = Var("iterations", I32, 0), Var("last", real, np.inf)
        converged, going = Var("converged", BOOL, False), Var("going", BOOL, True)
        with loop(going.get):
            defect = self.f(u, t) * share - self.matrix.times_mass(offset + change)
            step = solve(defect)
            size = _norm(step * weight)
            self.rate.set(select(count > 0, size / last, self.rate))
            near = (self.rate < 2 * SLOW) & (size * self.rate < CONVERGED * (1 - self.rate))
            # A correction that is mere rounding has no rate.
            exact = Var("exact", BOOL, False)
            with when(size <= rounding, rare=True):
                exact.set(renewed | (_norm(defect * weight) < 1))
            mended = combine([mend], [step], change)
            set_together([change, u], [mended, lane.u + mended])
            converged.set(near | exact)
            self.stale.set((count > 0) & ~(self.rate < SLOW) & ~exact)
            count.increase()
            lane.evaluations.increase()
            going.set(~converged & (count < MOST_ITERATIONS) & (size < last))
            last.set(size)
        self.stale.set(self.stale | ~converged)
        return converged.get()


def _at(index: Value, values: Sequence[Value]) -> Value:
    found = values[0]
    for k, value in enumerate(values[1:], 1):
        found = select(index.eq(k), value, found)
    return found


def _norm(vector: Vector) -> Value:
    return operation("sqrt", mean_square(vector))
