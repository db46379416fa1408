"""Widening the tolerance of a component by what f cannot know, as in a difference of equals.

Shorter steps would not lessen such noise, so an abstol that was lowered for it could not be met.
It shows in how f responds to a slight shake of the state.
"""

from __future__ import annotations

import numpy as np

from bridge.engines.builtin.language import (
    I32,
    Buffer,
    Indices,
    Local,
    Value,
    Var,
    each,
    elementwise,
    loop,
    maximum,
    minimum,
    muladd,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Method, Trial
from bridge.engines.interface import PLAIN_ABSTOL
from bridge.graph import discontinuities, nodes
from bridge.graph.branches import branches

MOST_SHAKES = 4  # in a step; by chance, one may show nothing
# Steps may also shrink until rounding meets the tolerance, and never fail. So one in so many asks.
PATROL = 64
# Of each component: its reltol, within these, and never more than its tolerance. Near 0, less than
# the least would not change how a sum rounds.
LEAST_SHAKEN, MOST_SHAKEN = 1e-6, 1e-5
# Nor more than so many errors and roundings, or a steep function of an exact one would be noise.
BEYOND_ERROR, ROUNDINGS = 1e3, 500
# Nor more than that share of so many steps' changes. The errors of a level that hardly moves are
# those of a small motion about it, which shorter steps do lessen.
OF_CHANGE = 10
# An error estimate magnifies noise, and a Rosenbrock method's far more. These leave room to spare.
MARGIN, STIFF_MARGIN = 16, 256
# Any component responds a little. It is residue if that, kept up from the start, would be this much
# of its size. For another, that takes some 100,000 steps.
TELLING = 0.05
CANCELLING = 1e-3  # of its rate, too. With less, that is no difference of equals, however fast.
SMOOTH = 1e-3  # an error below this share of a component's change is no noise, and needs no shake
# A shake across a switch shows a jump, not noise. A state that slides along it may jitter by what
# the jump would add in this share of the span.
JITTER = 1e-4
FADING = 0.9  # from one step to the next, so that the tolerance is steady
CLEAR = 10  # times its noise, above which a component is real
# What a noisy component passes on, over its own error estimate. With less, one integral of residue
# in ten was followed as if it were real.
PASSED = 30


def _fading(noise: Value, old: Value, new: Value) -> Value:
    """What stands well above its noise takes that down with it, or a fast fall would be lost."""
    return select((old > CLEAR * noise) & (new < FADING * old), new / old, FADING)


class Residue:
    def __init__(self, method: Method, reltol: Buffer) -> None:
        self.lane, self.reltol, lane = method.lane, reltol, method.lane
        self.margin = STIFF_MARGIN if method.implicit else MARGIN
        # Noise that arises in a component's own equation, and that together with what others pass
        # on to it. Only the former is passed on, or it would feed on itself.
        self.own, self.noise = (Local(name, lane.real, lane.size) for name in ("own", "noise"))
        self.start, self.steps = Var("start", lane.real), Var("tried", I32)
        switches = list(map(nodes.as_real, discontinuities.unforeseen(lane.model)))
        self.sides = switches and lane.function("shaken_sides", switches)
        self.algebraic = Indices(branches(lane.model).slots)
        self.load()

    def load(self) -> None:
        self.start.set(self.lane.t)
        self.steps.set(0)
        self.own.set(0)
        self.noise.set(0)

    def allow(self, trial: Trial, h: Value, t_new: Value, error: Local, weight: Local) -> None:
        """Lessen the weights of the errors."""
        lane, real, eps = self.lane, self.lane.real, float(np.finfo(self.lane.real).eps)
        scale, shaken = Local.of("scale", real, 1 / weight), Local("y", real, lane.size)
        fading = Local.of(
            "fading", real, elementwise(_fading, self.noise, abs(lane.u), abs(trial.u))
        )
        own, noise = (Local.of("found", real, x * fading) for x in (self.own, self.noise))
        count, phase = Var("shakes", I32, 0), Var("phase", real, 0.95)
        excess = elementwise(lambda x: x > 1, abs(error) * weight)

        # A stochastic method leaves no slope.
        ending = lane.f(trial.u, t_new) if "noise" in lane.model.outputs else trial.slope

        unit = abs(lane.u).reduce(maximum, 0 * h) * eps  # of the coarsest rounding

        def for_rounding() -> Value:
            """Whether this shake is by the whole tolerance, and only to be scaled down."""
            return count.eq(2)

        def as_noise(
            response: Value, old: Value, new: Value, tolerance: Value, cancels: Value
        ) -> Value:
            telling = response * abs(lane.plain(t_new) - self.start) > TELLING * maximum(old, new)
            telling &= cancels
            # A trial that has gone astray responds without bound, and must not excuse its error.
            noise = response * (abs(h) * self.margin)
            # Of any component, no step can lessen the response to the rounding of the state.
            rounding = noise * (eps / maximum(self.reltol[0], 16 * eps))
            rounding = minimum(rounding, unit * self.margin)
            noise = select(telling & ~for_rounding(), minimum(noise, PLAIN_ABSTOL), 0)
            noise = select(rounding > tolerance, maximum(noise, rounding), noise)
            return select(response.finite(), noise, 0)

        def cancelling(moved: Value, rate: Value, change: Value) -> Value:
            return abs(moved * h) >= CANCELLING * maximum(abs(rate * h), change)

        self.steps.increase()
        change, patrol = abs(trial.u - lane.u), (self.steps & (PATROL - 1)).eq(0)
        rough = elementwise(lambda x, y: x > y, abs(error), change * SMOOTH).any()
        weight.set(1 / (scale + noise))

        def wanted() -> Value:
            more = (count < MOST_SHAKES) & excess.any() | patrol & (count < 3)
            return more | rough & (count.eq(0) | (count.eq(1) & own.any()))

        with loop(wanted):
            passing = (count & 1).to(real)
            for k in each(lane.size):
                phase.set(1 - 1.99 * phase * phase)  # chaotic, and within (-1, 1)
                share = minimum(maximum(self.reltol[k], LEAST_SHAKEN), MOST_SHAKEN)
                size = minimum(share * abs(lane.u[k]), scale[k]) * 0.5
                known = minimum(BEYOND_ERROR * abs(error[k]), share * OF_CHANGE * change[k])
                own_size = minimum(size, known + ROUNDINGS * unit)
                size = select(for_rounding(), size, own_size)
                size = maximum(size, 16 * eps * abs(lane.u[k]))
                size += passing * minimum(PASSED * abs(error[k]), own[k])
                shaken[k] = muladd(phase, size, trial.u[k])
            # An algebraic variable would answer its own shake, and so excuse any error.
            for k in map(self.algebraic.__getitem__, each(self.algebraic.size)):
                shaken[k] = trial.u[k]
            t = muladd(abs(phase) * -(eps**0.5), h, t_new)
            moved = Local.of("moved", real, lane.f(shaken, t) - ending)
            cancels = elementwise(cancelling, moved, ending, change)
            response = abs(trial.damped(moved))
            found = Local.of(
                "found",
                real,
                elementwise(as_noise, response, abs(lane.u), abs(trial.u), scale, cancels),
            )
            if self.sides:
                with when((self.sides(shaken, t) - self.sides(trial.u, t_new)).any()):
                    most = response * (JITTER * abs(lane.end - self.start))
                    found.set(elementwise(minimum, found, most))
            own.set(elementwise(maximum, found * (1 - passing), own))
            noise.set(elementwise(maximum, found, noise))
            weight.set(1 / (scale + noise))
            count.increase()
            lane.evaluations.increase()
        # A trial that has gone astray says nothing of the next.
        with when(~excess.any()):
            self.own.set(own)
            self.noise.set(noise)
