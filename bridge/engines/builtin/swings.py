"""Noticing that motion was slight beside its level, so that the solve is repeated tighter.

reltol is a share of the level. For a millikelvin about 300 K, that is most of the swing.
"""

from __future__ import annotations

import math

from bridge.engines.builtin.crossings import Crossings
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import (
    Local,
    Var,
    Vector,
    argument,
    elementwise,
    maximum,
    minimum,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Step, mean_square
from bridge.engines.builtin.modes import ModeWatch, tightest
from bridge.graph import nodes
from bridge.graph.barriers import levels

# Motion is slight within so many tolerances. With a loose reltol that would be any motion, so it
# must also be within this share of the level.
MOST_TOLERANCES, MOST_SHARE = 300, 0.03
FINEST = 1e-9  # a reltol that is not lowered, or a state at rest would be followed into rounding
# A crossing is unclear if its step moves the condition by under BLUR tolerances and BLUR errors.
# Where stability sets the steps, an error may be many times its estimate.
BLUR, UNDERESTIMATE = 10, 30
# Of the time so far. An exponential takes a half, and a parabola a thirtieth.
DOUBTFUL, CREEPING = 0.04, 0.15
MOST_FOLDS = 3  # by which an error that is made near a level may grow
ROOTS = ("sqrt", "cbrt", "pow")


def arguments(reltol: float) -> dict[str, float]:
    """In squared tolerances. What a kernel computes from its arguments takes a GPU's registers."""
    slight = min(MOST_SHARE / reltol, MOST_TOLERANCES) if reltol > FINEST else 0
    return {"slight_swing": slight * slight}


class SwingWatch(Hook):
    """The peaks and the two ends show all motion but a dip. One component stands for all in that,
    since to follow each would slow a small model by a twentieth."""

    def __init__(self, modes: ModeWatch, peak: Vector) -> None:
        self.modes, self.control, self.lane, self.peak = modes, modes.control, modes.lane, peak
        self.trough = Var("trough", self.lane.real, 0, cold=True)

    def start(self) -> None:
        self.trough.set(self.lane.u[0])

    def accepted(self, step: Step) -> None:
        self.trough.set(minimum(step.u[0], self.trough))

    def finish(self) -> None:
        lane, control, most = self.lane, self.control, argument("slight_swing", self.lane.real)
        dip = (lane.u[0] - self.trough) * control.weight[0]
        # Steps that could be longer were not set by their errors. Implicit ones may damp a swing.
        damps, span = control.method.implicit, 0.25 * abs(lane.t - lane.start)
        room = control.dtmax if damps else minimum(span, control.dtmax)
        with when((dip * dip < most) & (0.5 * control.dt < room), rare=True):
            first = lane.u0.read(lane.size, lane.index)
            swing = (self.peak - elementwise(minimum, abs(first), abs(lane.u))) * control.weight
            slight = mean_square(swing) < most
            if damps:  # That leaves a bend, which a steady drift does not have.
                bend = lane.u - first - lane.f(lane.u, lane.t) * (lane.t - lane.start)
                shares = (
                    mean_square(x * self.modes.reltol) for x in (swing, bend * control.weight)
                )
                slight &= (0.5 * control.dt < span) | (minimum(*shares) > FINEST**2)
            self.modes.ask(slight)


class LevelWatch(Hook):
    """A share that comes close to 1 and leaves again does so by a distance that was lost."""

    def __init__(self, modes: ModeWatch) -> None:
        self.modes, lane = modes, modes.lane
        gaps, rates = zip(*levels(lane.model), strict=True)
        self.gaps, self.rates = lane.function("shares", gaps), lane.function("repelled", rates)
        self.folds = Local("folds", lane.real, len(gaps))  # or -1, if it has never left the level

    def start(self) -> None:
        self.folds.set(-1)

    def accepted(self, step: Step) -> None:
        gaps = Local.of("gaps", step.h.type, abs(self.gaps(step.u, step.t)))
        near = minimum(MOST_TOLERANCES * self.modes.reltol, MOST_SHARE)
        self.folds.set(
            elementwise(lambda x, gap: select((x < 0) & (gap > 0), 0, x), self.folds, gaps)
        )

        counts = elementwise(lambda x, gap: (x > 0) | x.eq(0) & (gap < near), self.folds, gaps)
        with when(counts.any()):
            grown = elementwise(maximum, self.folds + self.rates(step.u, step.t) * step.h, 0)
            self.folds.set(elementwise(select, counts, grown, self.folds))
            self.modes.ask(elementwise(lambda x: x > MOST_FOLDS, self.folds).any())


class CreepWatch(Hook):
    """A state that settles on a threshold crosses it by error alone, which must not end a solve.

    One that arrives, as in a tank that drains, takes little time over the last half of its digits.
    """

    def __init__(self, modes: ModeWatch, crossings: Crossings) -> None:
        self.modes, self.crossings = modes, crossings
        self.since = Var("near_since", modes.lane.real, 0)
        # With a root in f, even a slow approach may end in a finite time, as at a star's surface.
        roots = [x for x in nodes.ordered(modes.lane.model.plain_rhs) if x.op in ROOTS]
        ends = nodes.inputs([x.args[0] for x in roots], {"u"})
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
