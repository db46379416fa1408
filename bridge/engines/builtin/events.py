"""Callbacks: noticing them while stepping, and applying their effects in service."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bridge.codes import ReturnCode
from bridge.engines.builtin.constraints import Constraints
from bridge.engines.builtin.contacts import alike
from bridge.engines.builtin.control import Adaptive, Control, Tolerant, finite
from bridge.engines.builtin.crossings import Crossings
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Scalar,
    Value,
    Var,
    constant,
    loop,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Step
from bridge.engines.builtin.stops import Stops
from bridge.engines.builtin.triggers import Triggers
from bridge.engines.interface import Event
from bridge.graph import conditions, nodes


class _Effect:
    def __init__(self, lane: Lane, name: str) -> None:
        self.lane = lane
        outputs = lane.model.outputs[name]
        self.changed = lane.model.changed_by(name)
        roots = [*outputs[: lane.size], *self.changed.values(), outputs[-1]]
        self.function = lane.function(name, roots, hoist=False)
        self.may_terminate = outputs[-1] is not nodes.ZERO

    def apply(self, entry: Scalar) -> None:
        lane = self.lane
        new = self.function(lane.u, lane.t, event_index=entry)
        if self.may_terminate:
            lane.code.set(select(new[new.size - 1].ne(0), ReturnCode.Terminated, lane.code))
        sound = finite(new.part(0, lane.size))
        lane.code.set(select(sound, lane.code, ReturnCode.Unstable))
        with when(sound, skip=False):
            lane.u.set(new)
        for place, slot in enumerate(self.changed, lane.size):
            lane.p[slot] = new[place]


class Events:
    """At one time, continuous callbacks fire first and then the others, each in the given order."""

    def __init__(
        self, control: Control, events: Sequence[Event], stops: Stops, hooks: Sequence[Hook]
    ) -> None:
        self.control, self.method, self.events, self.stops = control, control.method, events, stops
        self.constraints, self.hooks = Constraints(control.lane), hooks
        self.lane = lane = control.lane
        outputs = lane.model.outputs
        self.effects = {name: _Effect(lane, name) for name in lane.model.effects}
        self.opening = _Effect(lane, "opening") if "opening" in outputs else None
        continuous = [k for k, x in enumerate(events) if x.kind == "continuous"]
        self.groups = {k: n for n, x in enumerate(alike(lane.model, continuous)) for k in x}
        self.crossings = {k: Crossings(lane, k, events[k], k in self.groups) for k in continuous}
        ending = {name.removesuffix("_down") for name, x in self.effects.items() if x.may_terminate}
        self.terminal = [
            x for k, x in self.crossings.items() if f"effect{k}" in ending and not x.feeds_back
        ]
        discrete = [k for k, x in enumerate(events) if x.kind == "discrete"]
        timed = {k: x for k in discrete if (x := conditions.at_instants(lane.model, k))}
        self.conditions = {
            k: lane.function(f"condition{k}", timed.get(k, outputs[f"condition{k}"]), hoist=False)
            for k in discrete
        }
        self.last = {k: Var("last_firing", lane.real, math.nan, cold=True) for k in timed}
        clipped = outputs.get("clipped")
        self.clipped = clipped and lane.function("clipped", clipped, hoist=False)
        self.triggers = None
        if "triggered" in outputs and isinstance(control, Adaptive):
            self.triggers = Triggers(control)
        self.stepped, self.due = Var("stepped", BOOL, False), Var("due", BOOL, False)

    def load(self) -> None:
        for crossings in self.crossings.values():
            crossings.load()
            crossings.time.set(math.nan)
        for time in self.last.values():
            time.set(math.nan)
        self.stepped.set(False)
        self.due.set(False)

    def shorten(self, step: Step) -> None:
        """End the step at its first event, if it has one."""
        if self.clipped:  # An effect would come after the step is saved.
            step.u.set(self.clipped(step.u, step.t), 0, self.clipped.size)
        if self.crossings:
            self.cut_at_crossing(step)
        if self.triggers:
            self.triggers.cut(step)
            for crossings in self.crossings.values():
                crossings.keep_if_first(step.t)

    def cut_at_crossing(self, step: Step) -> None:
        lane, curve = self.lane, step.interpolant(keep=True)
        slope = self.method.slope if self.method.knows_slope else curve.slope(lane.t)
        first = step.t
        for crossings in self.crossings.values():
            crossings.find(curve, slope, step.t)
            first = select(lane.before(crossings.time, first), crossings.time, first)
        for crossings in self.crossings.values():
            crossings.keep_if_first(first)
            self.due.set(self.due | crossings.time.eq(first))
        with when(first.ne(step.t)):
            step.u.set(curve(first))
        step.t = first

    def after_step(self) -> None:
        if self.conditions:
            self.stepped.set(True)
        for number in self.conditions:
            self.due.set(self.due | self.holds(number))

    def holds(self, number: int) -> Value:
        lane = self.lane
        holds, t = self.conditions[number](lane.u, lane.t)[0].ne(0), lane.plain(lane.t)
        if number not in self.last:
            return holds
        same = conditions.SAME_INSTANT * self.control.eps * abs(t)
        return holds & ~(abs(t - self.last[number]) < same)

    def fire(self) -> None:
        lane, stops = self.lane, self.stops
        none = constant(math.nan, lane.real)
        if self.terminal and isinstance(self.control, Tolerant):
            failed = lane.code.eq(ReturnCode.DtLessThanMin) | lane.code.eq(ReturnCode.Unstable)
            with when(failed, rare=True):
                for crossings in self.terminal:
                    crossings.notice_edge(self.control.shortest())
        groups, fired = sorted({*self.groups.values()}), {}
        hits = [(Var("blow", lane.real, 0), Var("blows", I32, 0)) for _ in groups]
        for number, crossings in self.crossings.items():
            event = self.events[number]
            fires = fired[number] = Var("fires", BOOL, False)
            if self.constraints.step:
                with when(crossings.time.eq(crossings.time) & lane.code.eq(0)):
                    self.constraints.meet()
                    crossings.reconsider()
            with when(crossings.time.eq(crossings.time) & lane.code.eq(0)):
                abstol = self.control.abstol if isinstance(self.control, Tolerant) else None
                real, gap = crossings.arrive(self.method.knows_slope, abstol)
                fires.set(real)
                # A shorter step has a truer interpolant.
                self.control.limit(
                    select(~real | constant(crossings.feeds_back, BOOL), 4 * gap, math.nan)
                )
            with when(fires):
                if crossings.across:
                    lane.u.set(crossings.across(lane.u, lane.t, side=crossings.side))
                approach = crossings.rate() if crossings.contact else none
                if event.up and event.down and f"effect{number}_down" in self.effects:
                    with when(crossings.side < 0):
                        self.apply(number, none)
                    with when(crossings.side > 0):
                        self.apply(number, none, "_down")
                else:
                    self.apply(number, none, "" if event.up else "_down")
                if crossings.contact:
                    blow, blows = hits[self.groups[number]]
                    crossings.contact.fired(crossings.side, approach, crossings.rate())
                    blow.set(select(crossings.contact.open.eq(0), blow, crossings.contact.open))
                    blows.increase()
            crossings.time.set(math.nan)
        for number, crossings in self.crossings.items():
            if crossings.contact:
                blow, blows = hits[self.groups[number]]
                crossings.contact.blow.set(select(blows > fired[number].to(I32), blow, 0))
        stops.pass_plain()
        for number, event in enumerate(self.events):
            if event.kind == "discrete":
                with when(self.stepped & lane.code.eq(0) & self.holds(number)):
                    self.apply(number, none)
                    if number in self.last:
                        self.last[number].set(lane.plain(lane.t))
            elif event.kind == "preset" and stops.scheduled:
                with loop(lambda: stops.is_due(number) & lane.code.eq(0)):  # noqa: B023
                    self.apply(number, stops.entry())
                    stops.advance()
        self.stepped.set(False)
        self.due.set(False)

    def meet_constraints(self, fresh: Value) -> None:
        """At a switch, an algebraic variable may take a condition across zero."""
        watched = list(self.crossings.values()) if self.constraints.step else []
        before = [x.value() for x in watched]
        self.constraints.meet()
        for crossings, value in zip(watched, before, strict=True):
            crossings.notice_jump(select(fresh, 0, value))
            self.due.set(self.due | crossings.time.eq(crossings.time))

    def apply(self, number: int, entry: Scalar, suffix: str = "") -> None:
        event = self.events[number]
        for hook in self.hooks:
            hook.before_effect(number, event)
        self.effects[f"effect{number}{suffix}"].apply(entry)
        self.constraints.meet()
        for hook in self.hooks:
            hook.after_effect(number, event)
