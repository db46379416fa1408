"""A state that settles on a threshold crosses it by error alone, which must not end a solve.

One that arrives, as in a tank that drains, takes little time over the last half of its digits.
"""

from __future__ import annotations

import math

from bridge.engines.builtin.crossings import Crossings
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import Var, maximum, minimum, select, when
from bridge.engines.builtin.methods.base import Step
from bridge.engines.builtin.modes import ModeWatch, tightest
from bridge.engines.builtin.swings import FINEST
from bridge.graph import nodes

# A crossing is unclear if its step moves the condition by under BLUR tolerances and BLUR errors.
# Where stability sets the steps, an error may be many times its estimate.
BLUR, UNDERESTIMATE = 10, 30
# Of the time so far. An exponential takes a half, and a parabola a thirtieth.
DOUBTFUL, CREEPING = 0.04, 0.15


class CreepWatch(Hook):
    def __init__(self, modes: ModeWatch, crossings: Crossings) -> None:
        self.modes, self.crossings = modes, crossings
        self.since = Var("near_since", modes.lane.real, 0)
        # With a root in f, even a slow approach may end in a finite time, as at a star's surface.
        ends = nodes.inputs(nodes.radicands(modes.lane.model.plain_rhs), {"u"})
        self.creeping = math.inf if ends or tightest(modes.method.order) > FINEST else CREEPING

    def accepted(self, step: Step) -> None:
        modes, crossings, control = self.modes, self.crossings, self.modes.control
        lane, gap = modes.lane, crossings.distance
        tolerance = maximum(crossings.farthest, crossings.extent) * modes.reltol
        self.since.set(
            select(gap * gap >= crossings.farthest * tolerance, lane.plain(step.t), self.since)
        )
        crept, whole = (abs(lane.plain(step.t) - x) for x in (self.since, lane.start))
        found = crossings.time.eq(crossings.time) & ~crossings.unsettled
        with when(found & (crept > DOUBTFUL * whole), rare=True):
            slope = step.interpolant().slope(step.t)
            ways = slope, control.estimate, 1 / control.weight, slope * 0
            rate, error, allowed, still = (crossings.at(step.t, step.u, x).rate for x in ways)
            band = BLUR * (abs(allowed - still) + crossings.noise)
            blur = BLUR * (UNDERESTIMATE * abs(error - still) + crossings.noise)
            unclear = abs(rate * step.h) < minimum(band, blur)
            last = modes.reltol <= 2 * tightest(modes.method.order)
            modes.ask(unclear)
            # It still fires if it goes on beyond the band.
            with when(unclear & last & (crept > self.creeping * whole)):
                crossings.time.set(math.nan)
                crossings.band.set(band)
