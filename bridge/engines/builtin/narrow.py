"""Looking out for what is too narrow for a step's samples to see. `graph.features` says how."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.discontinuities import DiscontinuityWatch
from bridge.engines.builtin.lane import Lane, LaneFunction
from bridge.engines.builtin.language import (
    BOOL,
    F32,
    Buffer,
    Local,
    Scalar,
    Value,
    Var,
    Vector,
    constant,
    elementwise,
    maximum,
    minimum,
    operation,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Interpolant, Method, Trial
from bridge.graph import derivatives, feedback, nodes, past
from bridge.graph.features import Features
from bridge.graph.nodes import Node
from bridge.graph.shapes import FEW, rising

# While a state slides along a jump, the error of each step is up to fifty times its estimate, and
# does not add up. So much may be hidden then, with a wide margin, in units of that estimate.
SLIDING_SLACK = 1000
# The stages see the slope of a rise, unless its argument leaps through 0 by more than this. With
# twice as much, one Gompertz curve in 200 had a gradient that was over 2% off in Float32.
LEAP = 2
# A peak in a sensitivity's rate needs three digits of the clock, or a tick must hardly matter.
PEAK_TICKS, TOLERANCES_PER_TICK = 1000, 2
# What the steps skip of a wave adds up, if they keep time with it. Once that could be so many
# tolerances, or this share of the state, they follow it, unless that takes this share of maxiters.
MOST_SKIPPED, SKIPPED_SHARE, AFFORDED = 10, 1e-3, 0.3


class Knot(NamedTuple):
    """One end of a stretch of the trajectory."""

    t: Scalar
    u: Vector
    du: Vector

    @classmethod
    def on(cls, curve: Interpolant, t: Scalar) -> Knot:
        return cls(t, curve(t), curve.slope(t))


class Hidden(NamedTuple):
    """For each root: how much may lie unseen, and with `bounded` the range that it keeps to."""

    amount: Vector
    low: Vector
    high: Vector
    peaks_in_time: Value
    waves: Vector  # see `Features.waves`


class Lookout:
    """False if the roots can hide nothing. `hold` stands in for the lane's own."""

    def __init__(
        self,
        lane: Lane,
        name: str,
        roots: Sequence[Node],
        *,
        order: int = 5,
        bounded: bool = False,
        hold: Scalar | None = None,
        shares: Sequence[Node] = (),
    ) -> None:
        self.lane, self.size = lane, len(roots)
        states, noisy = lane.size, "noise" in lane.model.outputs
        # What a delay equation reads of its past moves as a state does, and so do a slide's shares.
        roots, readings = (roots, shares) if shares else past.as_states(roots, states)
        features = Features(roots, states + len(readings), max(order / 5, 1), noisy)
        self.hold, function = (
            lane.hold if hold is None else hold,
            partial(lane.function, hoist=hold is None),
        )
        self.alarm = self.readings = None
        waves = [*dict.fromkeys(features.waves)] if len({*features.waves}) <= FEW else []
        self.waves = len(waves)
        if features:
            if readings:
                moving = [*readings, *derivatives.in_time(readings, states)]
                self.readings = function(f"{name}_readings", moving)
            self.alarm = function(f"{name}_alarm", [nodes.as_real(features.alarm)])
            ranges = [features.bounds[root] for root in features.roots if bounded]
            bounds = [x for side in zip(*ranges, strict=True) for x in side]
            peaks = nodes.as_real(features.peaks_in_time())
            self.hidden = function(f"{name}_hidden", [*features.hidden(), *bounds, *waves, peaks])

    def __bool__(self) -> bool:
        return self.alarm is not None

    def with_readings(self, knot: Knot) -> Knot:
        if not self.readings:
            return knot
        real, n, more = self.lane.real, self.lane.size, self.readings.size // 2
        found = self.readings(knot.u, knot.t, du=Local.of("du", real, knot.du))
        u, du = (Local("longer", real, n + more) for _ in range(2))
        for whole, own, start in ((u, knot.u, 0), (du, knot.du, more)):
            whole.set(own, 0, n)
            whole.set(found.part(start, more), n, more)
        return Knot(knot.t, u, du)

    @contextmanager
    def between(self, a: Knot, b: Knot, **inputs: Vector) -> Iterator[Hidden]:
        """The block runs only where something may be hidden."""
        assert self.alarm
        a, b = self.with_readings(a), self.with_readings(b)
        given, n = {"u": a.u, "du": a.du, "u_end": b.u, "du_end": b.du, **inputs}, self.size

        def call(function: LaneFunction) -> Local:
            # What a call out of line reads must lie in memory, so it gets copies.
            more = {name: Local.of(name, self.lane.real, x) for name, x in given.items()}
            times = {"t_end": self.lane.plain(b.t), "length": b.t - a.t, "hold": self.hold}
            return function(more.pop("u"), a.t, None, **times, **more)

        with when(call(self.alarm)[0].ne(0), rare=True):
            found = call(self.hidden)
            amount = elementwise(lambda x: select(x.eq(x), x, math.inf), found.part(0, n))
            last = found.size - 1
            peaks, waves = found[last], found.part(last - self.waves, self.waves)
            yield Hidden(amount, found.part(n, n), found.part(2 * n, n), peaks.ne(0), waves)


class NarrowWatch:
    """Rejects a step over which the hidden part of f could exceed the tolerance.

    The feature lies somewhere within that step, so the next ones close in on it by bisection.
    With sensitivities, so they do on any rise that a step leaps over, since its slope is a pulse.
    """

    def __init__(self, method: Method, jumps: DiscontinuityWatch, reltol: Buffer) -> None:
        self.method, self.jumps, self.reltol, lane = method, jumps, reltol, method.lane
        outputs = lane.model.outputs
        rhs, shares = outputs.get("by_shares", outputs["rhs"]), outputs.get("shares", ())
        self.lookout = Lookout(lane, "f", rhs, order=method.order, shares=shares)
        slopes = lane.model.block < lane.size  # whether it has sensitivities
        rises = rising(rhs[: lane.model.block]) if slopes else []
        self.rises = lane.function("rises", rises) if rises else None
        self.coarse = slopes and lane.real == F32
        self.timed = self.coarse and bool(nodes.inputs(rhs, {"t"}))
        self.fading = None
        if self.lookout.waves:
            self.fading = lane.function("fading", [feedback.fading(lane.model.plain_rhs)])
            self.skipped = Var("skipped", lane.real, 0)
        if self:
            self.reach, self.growth = Var("reach", lane.real, 1), Var("growth", lane.real, 1)
            self.too_sharp = Var("too_sharp", BOOL, False)
            # The most that a step was let pass over. It is an error too, for `SmallWatch`.
            self.unseen = Local("unseen", lane.real, lane.size, cold=True)

    def __bool__(self) -> bool:
        return bool(self.lookout or self.rises or self.timed)

    def load(self) -> None:
        self.reach.set(math.inf)
        self.growth.set(1)
        self.too_sharp.set(False)
        self.unseen.set(0)
        if self.fading:
            self.skipped.set(0)

    def passes(
        self,
        trial: Trial,
        accurate: Value,
        h: Value,
        t_new: Value,
        least: Value,
        error: Callable[[Trial, Vector], Value],
    ) -> Value:
        lane, blind = self.method.lane, Var("blind", BOOL, False)
        tick = float(np.finfo(lane.real).eps) * abs(lane.plain(lane.t))

        def close_in(matters: Value, sharp: Value) -> None:
            """What is `sharp` lies between ticks, and can be neither followed nor left out."""
            blind.set(blind | (matters & (abs(h) > 2 * least)))
            self.too_sharp.set(self.too_sharp | (matters & sharp))
            lane.code.set(select(matters & sharp, ReturnCode.DtLessThanMin, lane.code))
            if self.coarse:
                blurred = matters & (abs(h) < PEAK_TICKS * tick)
                lane.code.set(select(blurred, ReturnCode.FloatingPointLimit, lane.code))

        if self.lookout:
            with self.lookout.between(*self.knots(trial, h, t_new)) as hidden:
                allowed = 1 + self.jumps.chatter * SLIDING_SLACK**2 if self.jumps else 1
                matters = ~((squared := error(trial, hidden.amount * h)) <= allowed)
                if self.fading:
                    matters |= self.adds_up(hidden, select(accurate & ~matters, squared, 0), h)
                passed = elementwise(select, matters, 0, hidden.amount * abs(h))
                self.unseen.set(elementwise(maximum, passed, self.unseen))
                # No bound at all tells of 0 / 0, as where a log-normal input sets in.
                peak = hidden.peaks_in_time & (hidden.amount.reduce(maximum, 0 * h) < math.inf)
                close_in(matters, (abs(h) <= 4 * tick) & peak)
        if self.rises:
            ends = self.rises(lane.u, lane.t), self.rises(trial.u, t_new)
            leaps = elementwise(lambda a, b: select(a * b <= 0, abs(a - b), 0), *ends)
            # In Float32 a rise that takes too few ticks counts as well, however short the steps.
            share = minimum(abs(h) / (PEAK_TICKS * tick), 1) if self.coarse else 1
            leaps_over = accurate & (leaps.reduce(maximum, constant(0, lane.real)) > LEAP * share)
            if self.jumps:  # At a switch, an argument may leap in however short a step.
                leaps_over &= self.jumps.flips.eq(0)
            close_in(leaps_over, abs(h) < PEAK_TICKS * tick)
        if self.timed:
            with when(accurate & (abs(h) < PEAK_TICKS * tick), rare=True):
                shift = error(trial, (trial.slope - self.method.slope) * tick)
                close_in(shift > TOLERANCES_PER_TICK**2, constant(False, BOOL))
        # Once the way has been clear for a few steps, the limit soon stops mattering.
        self.reach.set(select(blind, 0.5 * abs(h), self.reach * self.growth))
        self.growth.set(select(blind, 1, 1.5 * self.growth))
        return ~blind

    def adds_up(self, hidden: Hidden, squared: Value, h: Value) -> Value:
        """Whether this step skips a wave, of which too much has been skipped."""
        assert self.fading
        lane = self.method.lane
        span = abs((lane.plain(lane.t) + h if lane.model.may_terminate else lane.end) - lane.start)
        room = AFFORDED * lane.maxiters.to(lane.real) * abs(h) / span
        skips = elementwise(lambda x: (x > 1) & (x < room), hidden.waves).any()
        most = minimum(MOST_SKIPPED, SKIPPED_SHARE / self.reltol[0])
        with when(skips & (self.skipped <= most)):
            kept = self.skipped / (1 + maximum(0, h * self.fading(lane.u, lane.t)[0]))
            self.skipped.set(kept + operation("sqrt", squared))
        return skips & (self.skipped > most)

    def knots(self, trial: Trial, h: Value, t_new: Value) -> tuple[Knot, Knot]:
        lane = self.method.lane
        slopes: Sequence[Vector] = self.method.slope, trial.slope
        if self.method.implicit:
            # In a stiff component, f is mostly noise.
            curve = Interpolant(lane, h, [Local.of("c", lane.real, c) for c in trial.interpolant()])
            slopes = curve.slope(lane.t), curve.slope(t_new)
        return Knot(lane.t, lane.u, slopes[0]), Knot(t_new, trial.u, slopes[1])
