"""The past of a delay equation: a ring of the latest steps' interpolants, and readings from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Local,
    Scalar,
    Value,
    Var,
    Vector,
    constant,
    each,
    each_lane,
    indices,
    loop,
    maximum,
    minimum,
    muladd,
    select,
)
from bridge.graph import nodes
from bridge.graph.model import Model
from bridge.graph.nodes import Node
from bridge.graph.past import EARLY, FIELDS, RATE, TIME, VALUE

FULL = 96  # a code that never leaves the engine: the trajectory needs a longer ring
FIRST_RING, GROWTH = 128, 8  # in steps; each length is a kernel of its own
MOST_IN_LANES = 2**20  # bytes; trajectories with longer rings run one at a time
Index = Value | int


def reals_per_step(model: Model, degree: int) -> int:
    """Its start, one over its length, and the polynomial of each state that f reads."""
    return 2 + (degree + 1) * len(set(model.outputs["past_states"]))


class History:
    """Steps are numbered from the start, and step k lies at place k modulo `length`.

    Each of the distinct `times` that f reads keeps to the steps from its `first` to its `last`, so
    that no stage sees across a discontinuity. Where there are none, the given history serves.
    """

    def __init__(self, lane: Lane, degree: int, length: int, dips: Vector | None) -> None:
        self.lane, self.degree, self.length, self.dips = lane, degree, length, dips
        real, outputs = lane.real, lane.model.outputs
        times, states = outputs["past_times"], [x.attr[1] for x in outputs["past_states"]]
        depth: dict[Node, int] = {}  # of calls of h within the argument of h
        for time in times:
            inner = (times[x.attr[1] // FIELDS] for x in nodes.inputs([time], {"past"}))
            depth[time] = max((depth[x] + 1 for x in inner), default=0)
        self.times, self.stored = sorted(depth, key=depth.__getitem__), sorted(set(states))
        number, column = ({x: k for k, x in enumerate(xs)} for xs in (self.times, self.stored))
        self.levels = []
        for level, group in groupby(self.times, depth.get):
            own = list(group)
            rows = [
                (j, number[time] - number[own[0]], states[j], column[states[j]])
                for j, time in enumerate(times)
                if depth[time] == level
            ]
            tables = [indices(x) for x in zip(*rows, strict=True)]
            self.levels.append((lane.function("past_times", own), number[own[0]], tables))
        self.stride, self.size = reals_per_step(lane.model, degree), len(self.times)
        self.ring = Local("ring", real, length * self.stride)
        self.cursor, self.first, self.last = (Local("step", I32, self.size) for _ in range(3))
        # The step after the finished ones may be there as a guess.
        self.count, self.newest = Var("finished", I32, 0), Var("newest", I32, 0)
        self.leeway = Var("leeway", real, 0)  # by which a stage may read ahead of its own time
        self.overlaps, self.ahead, self.lost = (Var("past", BOOL, False) for _ in range(3))
        lane.recall = self.recall

    def load(self) -> None:
        for whole in (self.count, self.newest, self.cursor, self.first, self.leeway):
            whole.set(0)
        self.last.set(-1)
        self.ahead.set(False)
        self.lost.set(False)

    def place(self, step: Scalar) -> Value:
        return (step & (self.length - 1)) * self.stride

    def start_of(self, step: Scalar) -> Value:
        return self.ring[self.place(step)]

    def guess(self, h: Scalar, terms: Sequence[Vector] = ()) -> None:
        """Write the step that starts at the lane's state. With no terms, that stays as it is."""
        lane, stored = self.lane, indices(self.stored)
        row = Local("piece", lane.real, self.stride)
        row.set(0)
        row[0], row[1] = lane.plain(lane.t), 1 / h
        for k in each(stored.size):
            for power, term in enumerate([lane.u, *terms]):
                row[k * (self.degree + 1) + (2 + power)] = term[stored[k]]
        at = self.place(self.count)
        with each_lane():
            for k in each(self.stride):
                self.ring[at + k] = row[k]
        self.newest.set(self.count)

    def locate(self, k: Index, time: Value) -> Value:
        """The step that holds time `k`, by a walk from the last one that did."""
        lane, oldest = self.lane, self.count - (self.length - 1)
        low, high = maximum(self.first[k], oldest - 1), minimum(self.last[k], self.newest)
        at = Var("at", I32, maximum(minimum(self.cursor[k], high), low))
        with loop(lambda: (at < high) & lane.reached(time, self.start_of(at + 1))):
            at.set(at + 1)
        with loop(lambda: (at > low) & lane.before(time, self.start_of(at))):
            at.set(at - 1)
        self.cursor[k] = at
        self.lost.set(self.lost | ((at < oldest) & (high >= 0)))
        self.overlaps.set(self.overlaps | (at.eq(high) & lane.before(lane.plain(lane.t), time)))
        return at.get()

    def recall(self, u: Local, t: Scalar) -> Local:
        """The input `past`. It is NaN for a time that has not come, or that has left the ring."""
        lane, real = self.lane, self.lane.real
        past = Local("past", real, FIELDS * len(lane.model.outputs["past_times"]))
        now, eps = lane.plain(t), float(np.finfo(real).eps)
        for function, offset, (readings, sources, slots, columns) in self.levels:
            times = function(u, t, past=past)
            # As in t - lag + n * (lag / n), rounding may come from the longest lag.
            size = abs(times).reduce(maximum, abs(now))
            latest = now + lane.direction * muladd(8 * eps, size, self.leeway)
            places, thetas = Local("place", I32, times.size), Local("theta", real, times.size)
            for k in each(times.size, unroll=2):
                places[k] = at = self.place(self.locate(k + offset, times[k]))
                ahead = lane.before(latest, times[k])
                self.ahead.set(self.ahead | ahead)
                theta = (times[k] - self.ring[at]) * self.ring[at + 1]
                thetas[k] = select(ahead | self.lost, math.nan, theta)
            for j in each(readings.size, unroll=2):
                k, out = sources[j], readings[j] * FIELDS
                at = places[k] + (columns[j] * (self.degree + 1) + 2)
                value, rate = self.ring[at + self.degree], constant(0, real)
                for power in reversed(range(self.degree)):
                    rate = muladd(rate, thetas[k], value)
                    value = muladd(value, thetas[k], self.ring[at + power])
                if self.dips:  # f may take a root of it
                    dipped = (value < 0) & (value > -self.dips[slots[j]]) & (self.ring[at] >= 0)
                    value = select(dipped, 0, value)
                past[out + VALUE], past[out + RATE] = value, rate * self.ring[places[k] + 1]
                early = (self.last[k + offset] < 0) & lane.reached(latest, times[k])
                past[out + TIME], past[out + EARLY] = times[k], early.to(real)
        return past
