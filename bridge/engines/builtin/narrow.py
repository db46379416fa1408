"""Looking out for what is too narrow for a step's samples to see. `graph.features` says how."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.jumps import JumpWatch
from bridge.engines.builtin.lane import Lane, LaneFunction
from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Local,
    Scalar,
    Value,
    Var,
    Vector,
    each,
    elementwise,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Interpolant, Method, Trial
from bridge.graph import nodes
from bridge.graph.features import Features
from bridge.graph.nodes import Node

# While a state slides along a jump, the error of each step is up to fifty times its estimate, and
# does not add up. So much may be hidden then, with a wide margin, in units of that estimate.
SLIDING_SLACK = 1000
# To close in on a feature takes a rejection for each bit of the clock at most. Far more, with
# nothing found and no hope of reaching the end, mean that the bounds are of no use here. For a
# while they then hold only down to a share of the span; that while doubles each time.
SUSPECT, FUTILE, SHARE = 64, 2000, 1e-3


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
    ) -> None:
        self.lane, self.size = lane, len(roots)
        # A noisy path is known only at the steps, so there it looks along time alone.
        states = 0 if "noise" in lane.model.outputs else lane.size
        features = Features(roots, states, max(order / 5, 1))
        self.hold, function = (
            lane.hold if hold is None else hold,
            partial(lane.function, hoist=hold is None),
        )
        self.alarm = None
        if features:
            self.alarm = function(f"{name}_alarm", [nodes.as_real(features.alarm)])
            ranges = [features.bounds[root] for root in features.roots if bounded]
            bounds = [x for side in zip(*ranges, strict=True) for x in side]
            peaks = nodes.as_real(features.peaks_in_time())
            self.hidden = function(f"{name}_hidden", [*features.hidden(), *bounds, peaks])

    def __bool__(self) -> bool:
        return self.alarm is not None

    @contextmanager
    def between(self, a: Knot, b: Knot) -> Iterator[Hidden]:
        """The block runs only where something may be hidden."""
        assert self.alarm
        given, n = {"u": a.u, "du": a.du, "u_end": b.u, "du_end": b.du}, self.size

        def call(function: LaneFunction) -> Local:
            # What a call out of line reads must lie in memory, so it gets copies.
            more = {name: Local.of(name, self.lane.real, x) for name, x in given.items()}
            times = {"t_end": self.lane.plain(b.t), "length": b.t - a.t, "hold": self.hold}
            return function(more.pop("u"), a.t, None, **times, **more)

        with when(call(self.alarm)[0].ne(0), rare=True):
            found = call(self.hidden)
            amount = elementwise(lambda x: select(x.eq(x), x, math.inf), found.part(0, n))
            yield Hidden(
                amount, found.part(n, n), found.part(2 * n, n), found[found.size - 1].ne(0)
            )

    def missed(self, t_new: Scalar) -> Local:
        """From the lane's time on, for each state, summed over its share of the roots."""
        lane, share = self.lane, self.size // self.lane.size
        found = Local("missed", lane.real, lane.size)
        found.set(0)
        with self.between(Knot(lane.t, lane.u, lane.u), Knot(t_new, lane.u, lane.u)) as hidden:
            for k in each(lane.size):
                for j in each(share):
                    found[k] += hidden.amount[k * share + j]
        return found


class NarrowWatch:
    """Rejects a step over which the hidden part of f could exceed the tolerance.

    The feature lies somewhere within that step, so the next ones close in on it by bisection.
    """

    def __init__(self, method: Method, jumps: JumpWatch) -> None:
        self.method, self.jumps, lane = method, jumps, method.lane
        self.lookout = Lookout(lane, "f", lane.model.outputs["rhs"], order=method.order)
        if self:
            self.reach, self.growth = Var("reach", lane.real, 1), Var("growth", lane.real, 1)
            self.since, self.lax_until, self.pause = (Var("lax", lane.real, 0) for _ in range(3))
            self.too_sharp = Var("too_sharp", BOOL, False)
            self.in_vain, self.cap = Var("in_vain", I32, 0), Var("cap", lane.real, 1)

    def __bool__(self) -> bool:
        return bool(self.lookout)

    def load(self) -> None:
        self.reach.set(math.inf)
        self.growth.set(1)
        self.in_vain.set(0)
        self.too_sharp.set(False)
        lane = self.method.lane
        self.cap.set(abs(lane.end - lane.t) * SHARE)
        self.pause.set(self.cap)
        self.since.set(lane.t)
        self.lax_until.set(lane.t)

    def passes(
        self,
        trial: Trial,
        h: Value,
        t_new: Value,
        least: Value,
        error: Callable[[Trial, Vector], Value],
    ) -> Value:
        method, lane, blind = self.method, self.method.lane, Var("blind", BOOL, False)
        slopes: Sequence[Vector] = method.slope, trial.slope
        if method.implicit:
            # In a stiff component, f is mostly noise.
            curve = Interpolant(lane, h, [Local.of("c", lane.real, c) for c in trial.interpolant()])
            slopes = curve.slope(lane.t), curve.slope(t_new)
        start, end = Knot(lane.t, lane.u, slopes[0]), Knot(t_new, trial.u, slopes[1])
        with self.lookout.between(start, end) as hidden:
            allowed = 1 + self.jumps.chatter * SLIDING_SLACK**2 if self.jumps else 1
            heeded = abs(h) > select(
                lane.before(lane.plain(lane.t), self.lax_until), self.cap, 2 * least
            )
            matters = ~(error(trial, hidden.amount * h) <= allowed)
            blind.set(heeded & matters)
            # A peak between two ticks of the clock can be neither followed nor left out.
            tick = float(np.finfo(lane.real).eps) * abs(lane.plain(lane.t))
            sharp = matters & (abs(h) <= 4 * tick) & hidden.peaks_in_time
            self.too_sharp.set(self.too_sharp | sharp)
            lane.code.set(select(sharp, ReturnCode.DtLessThanMin, lane.code))
            self.in_vain.set(self.in_vain + blind.to(I32))
        with when((self.in_vain > SUSPECT) & ~blind, rare=True):
            self.take_stock(error(trial, (slopes[1] - slopes[0]) * h) > 1)
        # Once the way has been clear for a few steps, the limit soon stops mattering.
        self.reach.set(select(blind, 0.5 * abs(h), self.reach * self.growth))
        self.growth.set(select(blind, 1, 1.5 * self.growth))
        return ~blind

    def take_stock(self, found: Value) -> None:
        lane = self.method.lane
        t = lane.plain(lane.t)
        with when(found | (self.in_vain >= FUTILE)):
            rounds = lane.maxiters.to(lane.real) * (1 / (3 * FUTILE))  # 3 attempts to a rejection
            with when(~found & (abs(t - self.since) * rounds < abs(lane.end - t))):
                self.lax_until.set(t + lane.direction * self.pause)
                self.pause.set(2 * self.pause)
            self.in_vain.set(0)
            self.since.set(t)
