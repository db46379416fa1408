"""The times that a trajectory must step onto: its end, the given stops, and switches in f."""

from __future__ import annotations

import math

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    I32,
    Buffer,
    Value,
    Var,
    argument,
    each_lane,
    loop,
    select,
    when,
)
from bridge.engines.interface import NO_EVENT


class Stops:
    def __init__(self, lane: Lane, scheduled: bool) -> None:
        self.lane, self.scheduled = lane, scheduled
        switches = lane.model.outputs.get("next_stop")
        self.switch = switches and lane.function("next_switch", switches, hoist=False)
        if scheduled:
            self.times, self.count = Buffer("stops", lane.real, 2), argument("stops_size", I32)
            self.cursor, self.next = Var("stop_cursor", I32, 0), Var("next_stop", lane.real, 0)
            self.labels, self.event = Buffer("labels", I32, 3), Var("stop_event", I32, 0)

    def load(self) -> None:
        if self.scheduled:
            self.cursor.set(0)
            self.seek()

    def seek(self) -> None:
        with each_lane():
            self.next.set(math.nan)
            with when(self.cursor < self.count):
                self.next.set(self.times[self.lane.index, self.cursor])
                self.event.set(self.labels[self.lane.index, self.cursor, 0])

    def advance(self) -> None:
        self.cursor.set(self.cursor + 1)
        self.seek()

    def is_due(self, event: int) -> Value:
        return self.next.eq(self.lane.t) & self.event.eq(event)

    def entry(self) -> Value:
        """Which of its callback's times the next stop is."""
        return self.labels[self.lane.index, self.cursor, 1].to(self.lane.real)

    def pass_plain(self) -> None:
        """Pass the stops at the lane's time that belong to no callback."""
        if self.scheduled:
            with loop(lambda: self.is_due(NO_EVENT)):
                self.advance()

    def choose(self) -> None:
        """Set the lane's next stop, and the time at which f reads its switches until then."""
        lane = self.lane
        stop = lane.end.get()
        if self.switch:
            switch = self.switch(lane.u, lane.t)[0]
            stop = select(lane.before(switch, stop), switch, stop)
            lane.hold.set(0.5 * lane.t + 0.5 * stop)
        if self.scheduled:
            stop = select(lane.before(self.next, stop), self.next, stop)
        lane.stop.set(stop)
        lane.refresh()
