"""The hooks that write rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    I32,
    I64,
    Buffer,
    Indices,
    Local,
    Scalar,
    Value,
    Var,
    Vector,
    argument,
    constant,
    each,
    each_lane,
    elementwise,
    loop,
    maximum,
    minimum,
    polynomial,
    repeat,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Interpolant, Step
from bridge.engines.builtin.queue import Queue
from bridge.engines.interface import SAME_TIME, Event, Kept, Saving

# A wider row is interpolated for all lanes at once.
WIDEST_BY_LANE = 6


def _lifted(x: Value, floor: Value) -> Value:
    return select(x > floor, maximum(x, 0), x)


class Rows:
    """A rectangular block with a row for each save time. What is not reached is NaN."""

    def __init__(self, lane: Lane, width: int, many: bool) -> None:
        self.lane, self.width, self.many = lane, width, many
        self.count = Var("length", I32, 0, cold=True)
        self.declare()

    def declare(self) -> None:
        self.saved = Buffer("saved", self.lane.real, 3, output=True, streamed=self.many)
        self.capacity = argument("capacity", I32)

    def put(self, t: Scalar, row: Vector) -> None:
        self.saved.write(row, self.lane.index, self.count)
        self.count.set(self.count + 1)

    def close(self) -> None:
        with when(self.count < self.capacity), each_lane():
            at, nan = Var("at", I32, self.count), constant(math.nan, self.lane.real)
            with loop(lambda: at < self.capacity):
                self.saved.write(Vector(self.width, lambda _: nan), self.lane.index, at)
                at.set(at + 1)


class RaggedRows(Rows):
    """Each trajectory has a stretch of one long list. Rows beyond its end are only counted."""

    def __init__(self, lane: Lane, width: int, queue: Queue) -> None:
        super().__init__(lane, width, True)
        self.queue = queue

    def declare(self) -> None:
        real = self.lane.real
        self.rows = Buffer("rows", real, 2, output=True, streamed=True)
        self.times = Buffer("times", real, 1, output=True, streamed=True)
        self.starts = Buffer("starts", I64, 1)

    def put(self, t: Scalar, row: Vector) -> None:
        index, staged, time = self.lane.index, Local.of("row", self.lane.real, row), t.get()
        with each_lane():
            at = self.starts[index] + self.count.to(I64)
            with when(at < self.starts[index + 1]):
                self.times[at] = time
                self.rows.write(staged, at)
            self.queue.spend_row()
        self.count.set(self.count + 1)

    def close(self) -> None:
        pass


class Saver(Hook):
    dips: Vector | None = None  # see `zeros.deepest_dips`

    def __init__(self, lane: Lane, saving: Saving, queue: Queue, has_events: bool) -> None:
        self.lane, self.saving, self.has_events = lane, saving, has_events
        self.begun = Var("begun", lane.real, 0, cold=True)  # the size of the first time
        width = lane.size if saving.columns is None else len(saving.columns)
        self.rows = (
            RaggedRows(lane, width, queue) if saving.ragged else Rows(lane, width, saving.grid)
        )
        self.last = Var("last_saved", lane.real, 0)
        # The end is saved as it was before any effect there.
        self.arrived = Local.of("arrived", lane.real, lane.u) if has_events and saving.end else None
        if saving.grid:
            self.grid, self.times = Buffer("grid", lane.real, 2), argument("grid_size", I32)
            self.cursor, self.next = (
                Var("cursor", I32, 0, cold=True),
                Var("next_save", lane.real, 0),
            )

    def chosen(self, state: Vector) -> Vector:
        if self.saving.columns is None:
            return state
        columns = Indices(self.saving.columns)
        return Local.of("chosen", self.lane.real, Vector(columns.size, lambda k: state[columns[k]]))

    def put(self, t: Scalar, state: Vector) -> None:
        self.rows.put(t, self.chosen(state))
        if self.saving.ragged:
            self.last.set(t)

    def put_once(self, t: Scalar, state: Vector) -> None:
        with when(self.last.ne(t)):
            self.put(t, state)

    def seek(self) -> None:
        with each_lane():
            self.next.set(math.nan)
            with when(self.cursor < self.times):
                self.next.set(self.grid[self.lane.index, self.cursor])

    def put_next(self, state: Vector) -> None:
        self.put(self.next, state)
        self.cursor.set(self.cursor + 1)
        self.seek()

    def floor(self, step: Step) -> Vector | None:
        """A value between this and 0 is saved as 0."""
        return self.dips and elementwise(
            lambda old, new, dip: select(minimum(old, new) >= 0, -dip, 0),
            self.lane.u,
            step.u,
            self.dips,
        )

    def put_inside(self, step: Step, interpolant: Interpolant) -> None:
        """The saves within a step, lane by lane, so that each writes one stream and none waits."""
        lane, columns = self.lane, self.saving.columns or range(self.lane.size)
        terms = [[term[column] for term in (lane.u, *interpolant.terms)] for column in columns]
        floor = self.floor(step)
        floors = [floor[column] for column in columns] if floor else []
        index, start, origin = lane.index.get(), lane.t.get(), lane.origin.get()
        direction, end = lane.direction.get(), lane.plain(step.t) * lane.direction
        with each_lane():
            at, t = Var("at", I32, self.cursor), Var("due", lane.real, self.next)
            with loop(lambda: t * direction < end):
                theta = (t - origin - start) / step.h
                for place, row in enumerate(terms):
                    x = polynomial(theta, row)
                    self.rows.saved[index, at, place] = _lifted(x, floors[place]) if floor else x
                at.set(at + 1)
                t.set(math.nan)
                with when(at < self.times):
                    t.set(self.grid[index, at])
            self.cursor.set(at)
            self.next.set(t)
        self.rows.count.set(self.cursor)

    def start(self) -> None:
        lane = self.lane
        self.rows.count.set(0)
        self.last.set(math.nan)
        self.begun.set(abs(lane.t))
        if self.arrived:
            self.arrived.set(lane.u)
        if self.saving.grid:
            self.cursor.set(0)
            self.seek()
            with loop(lambda: self.next.eq(lane.t)):
                self.put_next(lane.u)
        if self.saving.start:
            (self.put_once if self.saving.ragged else self.put)(lane.t, lane.u)

    def accepted(self, step: Step) -> None:
        lane, t = self.lane, self.lane.plain(step.t)
        if self.arrived:
            self.arrived.set(step.u)
        if self.saving.grid:
            # 12 * 0.1 lies just after 1.2, but is meant to be saved before a dose there.
            reach = t
            if self.has_events:
                rounding = SAME_TIME * float(np.finfo(lane.real).eps) * maximum(abs(t), self.begun)
                reach = t + lane.direction * rounding
            with when(lane.reached(reach, self.next)):
                interpolant = step.interpolant()
                if self.rows.width <= WIDEST_BY_LANE and not self.saving.ragged:
                    self.put_inside(step, interpolant)
                else:
                    with loop(lambda: lane.before(self.next, t)):
                        u, floor = interpolant(lane.own(self.next)), self.floor(step)
                        self.put_next(elementwise(_lifted, u, floor) if floor else u)
                with loop(lambda: lane.reached(reach, self.next)):
                    self.next.set(t)
                    self.put_next(step.u)
        if self.saving.steps:
            with when(t.ne(lane.end)):
                self.put_once(t, step.u)

    def before_effect(self, number: int, event: Event) -> None:
        if event.save_before:
            self.put_once(self.lane.t, self.lane.u)

    def after_effect(self, number: int, event: Event) -> None:
        if event.save_after:
            self.put(self.lane.t, self.lane.u)

    def finish(self) -> None:
        lane = self.lane
        if self.saving.end:
            with when(lane.code <= ReturnCode.Terminated):
                (self.put_once if self.saving.ragged else self.put)(lane.t, self.arrived or lane.u)
        self.rows.close()


class EventSaver(Saver):
    """Holds the latest firings of one callback in a ring, and saves them in order at the end."""

    def __init__(self, lane: Lane, saving: Saving, queue: Queue, keep: Kept) -> None:
        super().__init__(lane, saving, queue, True)
        self.keep, self.stride = keep, self.rows.width + 1
        self.ring = Local("ring", lane.real, keep.size * self.stride)
        self.head, self.held = Var("head", I32, 0), Var("held", I32, 0)
        self.kept = Buffer("kept", lane.real, 3, output=True)

    def start(self) -> None:
        for counter in (self.rows.count, self.head, self.held):
            counter.set(0)

    def turn(self) -> None:
        self.head.set(select(self.head < self.keep.size - 1, self.head + 1, 0))

    def before_effect(self, number: int, event: Event) -> None:
        if number == self.keep.event:
            lane, at = self.lane, self.head * self.stride
            row, t = Local.of("row", lane.real, self.chosen(lane.u)), lane.t.get()
            with each_lane():
                self.ring[at + row.size] = t
                for k in each(row.size):
                    self.ring[at + k] = row[k]
            self.turn()
            self.held.set(minimum(self.held + 1, self.keep.size))

    def finish(self) -> None:
        lane, rows = self.lane, self.rows
        self.head.set(select(self.held < self.keep.size, 0, self.head))
        with each_lane(), repeat(0, self.keep.size) as place:
            self.kept[lane.index, place, 0] = math.nan
            with when(place < self.held):
                at = self.head * self.stride
                self.kept[lane.index, place, 0] = self.ring[at + rows.width]
                rows.put(lane.t, Vector(rows.width, lambda k: self.ring[at + k]))
                self.turn()
        rows.close()


class DenseSaver(Hook):
    """For each step, at its start time: its size, the state, and the interpolant's terms."""

    def __init__(self, lane: Lane, degree: int, queue: Queue) -> None:
        self.lane = lane
        self.rows = RaggedRows(lane, 1 + lane.size * (degree + 1), queue)

    def start(self) -> None:
        # A piece of no length, for the state before any effect at the start.
        self.rows.count.set(0)
        self.put(self.lane.direction, [])

    def accepted(self, step: Step) -> None:
        lane = self.lane
        stairs = "rates" in lane.model.outputs
        self.put(step.h, [step.u - lane.u] if stairs else step.interpolant().terms)

    def put(self, h: Scalar, terms: Sequence[Vector]) -> None:
        lane = self.lane
        row = Local("piece", lane.real, self.rows.width)
        if not terms:
            row.set(0)
        row[0] = h
        for power, term in enumerate([lane.u, *terms]):
            row.set(term, 1 + power * lane.size, lane.size)
        self.rows.put(lane.plain(lane.t), row)
