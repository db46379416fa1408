"""The times that a trajectory must step onto: its end, the given stops, and switches in f."""

from __future__ import annotations

import math

from bridge.codes import ReturnCode
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    F32,
    I32,
    Buffer,
    Indices,
    Local,
    Value,
    Var,
    Vector,
    argument,
    each_lane,
    loop,
    select,
    when,
)
from bridge.engines.interface import NO_EVENT, SAME_TIME
from bridge.graph import discontinuities, nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.nodes import Node, apply, dependents
from bridge.graph.past import first_p
from bridge.graph.switches import T, sooner

EPS = 2.0**-23
WIDTH_ERROR = 2e-3  # that Float32 may make in a pulse's length, and so in its area


def _absorbs(next_stop: Node) -> Node:
    """Whether rounding changes a length of time that comes from p, as it is added to another.

    That, or a pulse of few ticks, calls for Float64.
    """
    order, found = nodes.ordered([next_stop]), nodes.FALSE
    lengths = dependents(order, nodes.inputs([next_stop], {"p"})) - dependents(order, [T])
    sloped = discontinuities.sloped(order, [T])
    for node in (x for x in order if x.op in ("add", "sub") and x not in sloped):
        for length, other in (node.args, node.args[::-1]):
            if length in lengths:
                size, base = apply("abs", length), apply("abs", other)
                lost = apply("abs", base + size - base - size)
                found = apply("or", found, apply("lt", WIDTH_ERROR * size, lost))
    return nodes.as_real(found)


class Stops:
    def __init__(self, lane: Lane, scheduled: bool) -> None:
        self.lane, self.scheduled = lane, scheduled
        switches = lane.model.outputs.get("next_stop")
        if switches and lane.changed:  # Those of a history go by p as it was.
            switches = (sooner([*switches, *nodes.substitute(switches, first_p(lane.changed))]),)
        self.single = lane.real == F32
        if switches and self.single:
            switches = (*switches, _absorbs(switches[0]))
            self.last = Var("last_switch", F32, math.nan)
        self.switch = switches and lane.function("next_switch", switches, hoist=False)
        jumps = switches and "rates" in lane.model.outputs
        self.slots = Indices(slots_read(switches or (), "u") if jumps else [])
        self.timers = Local("timers", lane.real, self.slots.size)  # as the stop was chosen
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

    def follow_jump(self) -> None:
        """After a step. A jump may have set a timer in the state."""
        lane = self.lane
        if self.switch and self.timers.size:
            with when((self.timers - self.read()).any()):
                self.timers.set(self.read())
                switch = self.switch(lane.u, lane.t)[0]
                lane.stop.set(select(lane.before(switch, lane.stop), switch, lane.stop))

    def read(self) -> Vector:
        return Vector(self.slots.size, lambda k: self.lane.u[self.slots[k]])

    def choose(self) -> None:
        """Set the lane's next stop, and the time at which f reads its switches until then."""
        lane = self.lane
        stop = lane.end.get()
        if self.switch:
            found = self.switch(lane.u, lane.t)
            switch = found[0]
            self.timers.set(self.read())
            if self.single:
                ticks = abs(switch - lane.t) / (abs(lane.t) * EPS)
                brief = self.last.eq(lane.t) & (ticks > SAME_TIME) & (ticks < 0.5 / WIDTH_ERROR)
                spoilt = (brief | found[1].ne(0)) & lane.before(switch, stop) & lane.code.eq(0)
                lane.code.set(select(spoilt, ReturnCode.FloatingPointLimit, lane.code))
                self.last.set(switch)
            stop = select(lane.before(switch, stop), switch, stop)
            lane.hold.set(0.5 * lane.t + 0.5 * stop)
        if self.scheduled:
            stop = select(lane.before(self.next, stop), self.next, stop)
        lane.stop.set(stop)
        lane.refresh()
