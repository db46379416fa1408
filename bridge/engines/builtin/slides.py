"""Noticing that the state slides along a switch, and in a repeat, when it starts and stops to.

`graph.sliding` has the motion itself.
"""

from __future__ import annotations

import operator
from functools import reduce

from bridge.engines.builtin.control import Adaptive
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import (
    I32,
    Local,
    Value,
    Var,
    elementwise,
    maximum,
    select,
    when,
)
from bridge.engines.builtin.lowering import Source
from bridge.engines.builtin.methods.base import Step
from bridge.graph import nodes
from bridge.graph.sliding import turns_back

SLIDES = 94  # a code that never leaves the engine
MOST_TURNS = 12  # attempts that turn back, less those that go on
# Beyond so many switches times operations, sliding takes seconds to compile. A mesh's clamps, which
# each chatter for a moment, do without.
DEAR, MOST_TURNS_IF_DEAR = 30_000, 1000


class ChatterWatch(Hook):
    def __init__(self, control: Adaptive) -> None:
        self.method, self.jumps, lane = control.method, control.jumps, control.lane
        test = nodes.as_real(turns_back(self.jumps.switches, lane.size))
        self.turns_back, self.count = lane.function("turns_back", [test]), Var("turns", I32, 0)
        dear = len(self.jumps.switches) * lane.model.cost > DEAR
        self.most = MOST_TURNS_IF_DEAR if dear else MOST_TURNS

    def start(self) -> None:
        self.count.set(0)

    def judged(self, accepted: Value, on_beat: Value) -> None:
        lane = self.method.lane
        with when(self.jumps.flips > 0):
            start: dict[str, Source] = {"u_start": lane.u, "t_start": lane.plain(lane.t)}
            turns = (
                self.turns_back(u, t, None, du=Local.of("du", lane.real, slope), **start)[0] > 0
                for u, t, slope in self.method.stages
            )
            self.count.set(
                select(reduce(operator.or_, turns), self.count + 1, maximum(self.count - 1, 0))
            )
            lane.code.set(select((self.count > self.most) & lane.code.eq(0), SLIDES, lane.code))


class Slides(Hook):
    """It changes the end of a step, so it comes before the other hooks."""

    def __init__(self, control: Adaptive) -> None:
        self.control, self.lane, lane = control, control.lane, control.lane
        self.gaps, self.slides, self.arrivals = (
            lane.function(name, lane.model.outputs[name], hoist=False)
            for name in ("gaps", "slides", "arrivals")
        )
        self.wanted, self.last = (
            Local(name, lane.real, lane.sliding.size) for name in ("wanted_slides", "last_gaps")
        )

    def load(self) -> None:
        self.wanted.set(0)
        self.lane.sliding.set(0)

    def accepted(self, step: Step) -> None:
        control, lane, m, n = self.control, self.lane, self.wanted.size, self.lane.size
        with when(lane.sliding.any()):
            found = self.slides(step.u, step.t)
            self.wanted.set(found.part(0, m))
            step.u.set(found.part(m, n))
        with when(control.jumps.flips > 0):
            # No step can come closer than the shortest goes.
            scale = control.scale(abs(step.u)) + abs(control.method.slope) * control.least
            scale, t = Local.of("scale", lane.real, scale), lane.plain(lane.t)
            near = self.arrivals(step.u, step.t, u_start=lane.u, t_start=t, scale=scale)
            with when(near.any()):
                tried = Local.of("tried", lane.real, elementwise(maximum, near, self.wanted))
                there = Local.of(
                    "y", lane.real, self.slides(step.u, step.t, sliding=tried).part(m, n)
                )
                # A jump may vanish on the surface itself, as that of sign(x) sqrt|x| does.
                holds = self.slides(there, step.t, sliding=tried).part(0, m)
                with when(elementwise(operator.gt, holds, self.wanted).any()):
                    self.wanted.set(elementwise(maximum, holds, self.wanted))
                    step.u.set(there)
        self.last.set(self.gaps(step.u, step.t))
        # f changes only at a stop.
        lane.stop.set(select((self.wanted - lane.sliding).any(), step.t, lane.stop))

    def resume(self) -> None:
        """At a stop. An effect or a switch on time may have moved a surface, or ended a slide."""
        lane = self.lane
        gaps = self.gaps(lane.u, lane.t)
        lane.sliding.set(
            elementwise(lambda on, a, b: select(a.eq(b), on, 0), self.wanted, gaps, self.last)
        )
        self.wanted.set(self.slides(lane.u, lane.t).part(0, self.wanted.size))
        lane.sliding.set(self.wanted)
        lane.refresh()
