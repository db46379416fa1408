"""Noticing that a decay must be followed below abstol: something reads it, or it levels off."""

from __future__ import annotations

import operator
from collections.abc import Callable

from bridge.codes import ReturnCode
from bridge.engines.builtin.control import Tolerant
from bridge.engines.builtin.crossings import feeds_back
from bridge.engines.builtin.growth import AGAIN, FEW_DIGITS, FROM_ZERO, SUNK, deeper
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import (
    BOOL,
    Indices,
    Local,
    Value,
    Var,
    Vector,
    each,
    elementwise,
    maximum,
    minimum,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Step
from bridge.engines.builtin.over_time import OverTimeHook
from bridge.engines.interface import least_abstol
from bridge.graph import feedback, nodes, past
from bridge.graph.adjoints import slots_read

# Of another's peak: what a component at SUNK abstols may do to it in a step. A tenth is in doubt.
HEARD = 1e-2
FALLEN = 100  # abstols, below which a component has under two digits
# Of the peak: where f is asked what would come of it, and what a source must add over the span.
TRACE, FAINTEST = 1e-32, 1e-15
BALANCED = 0.01  # of the source: a slope that shows it to be on its floor, as after stiff steps
E_FOLDS = 3  # over the span, at its last rate; the fall itself took at least seven
Picked = Callable[[Value | int], Value]  # of a component


def follow_to_floors(control: Tolerant, peak: Vector, wanted: Local) -> None:
    """At the end: lower `wanted`, the abstol of a repeat, for what fell but is not going to 0.

    It may have a source, as H+ has past the end point of a titration. Or its loss may have stopped,
    as that of the cells which outlive a drug. One repeat reaches the rounding of its peak.
    """
    lane, method, abstol = control.lane, control.method, control.abstol
    # Any other may be passing through 0, or rest there as a difference of equals.
    slots = Indices(feedback.kept_positive(lane.model.plain_rhs) if method.knows_slope else [])
    if not slots.size:
        return

    def fallen(k: Value | int) -> Value:
        low = (abs(lane.u[k]) < FALLEN * abstol[k]) & (FEW_DIGITS * abs(lane.u[k]) < peak[k])
        return low & (abstol[k] > FROM_ZERO * peak[k]) & (peak[k] > FALLEN * abstol[k])

    some = Vector(slots.size, lambda k: fallen(slots[k])).any()
    with when(some & (lane.code <= ReturnCode.Terminated), rare=True):
        traces, trace = Local.of("y", lane.real, lane.u), Var("trace", lane.real, TRACE)
        for k in map(slots.__getitem__, each(slots.size)):
            traces[k] = select(abs(lane.u[k]) < FEW_DIGITS * abstol[k], trace * peak[k], lane.u[k])
            # Very uneven, so that what one hands on to the next does not match that one's loss.
            trace.set(select(trace < 1e5 * TRACE, 300 * trace, TRACE))
        rates, span = lane.f(traces, lane.t), lane.plain(lane.t) - lane.start
        found = Var("found", BOOL, False)
        for k in map(slots.__getitem__, each(slots.size)):
            change, supply = abs(method.slope[k] * span), rates[k] * span
            stopped = abs(supply) < E_FOLDS * traces[k]
            level = select(supply > FAINTEST * peak[k], change > BALANCED * supply, stopped)
            found.set(found | fallen(k) & level)
        for k in map(slots.__getitem__, each(slots.size)):
            wanted[k] = select(found & fallen(k), FROM_ZERO * abstol[k], wanted[k])


class Listeners:
    """As a component sinks to abstol: whether a rate or a callback still needs it."""

    def __init__(self, control: Tolerant, peak: Vector) -> None:
        self.control, self.peak, lane = control, peak, control.lane
        outputs = lane.model.outputs
        # A test for rest reads f, and has tolerances of its own. A dose magnifies nothing.
        rates = {x for x in outputs["rhs"] if x.args}
        tests = [x for x, *_ in lane.model.conditions if rates.isdisjoint(nodes.ordered([x]))]
        effects = [outputs[x][: lane.size] for x in lane.model.effects]
        effects = [x for x in effects if any(y.op in ("mul", "div") for y in nodes.ordered(x))]
        read = [*tests, *(y for x in effects for y in x if y.args)]
        # What sinks now is read a lag later.
        rhs = past.without_lags(lane.model, [nodes.ONE] * lane.size)
        fine = feedback.read_finely(tuple(rhs[: lane.model.block]), read)
        self.f = lane.function("heard", rhs) if fine and "past_times" in outputs else lane.f
        self.slots = Indices([] if "noise" in outputs else fine)
        self.tests = tests and lane.function("tests", tests, hoist=False)
        self.effects = [lane.function("magnified", x, hoist=False) for x in effects]

    def crossed(self, number: int) -> None:
        """An oscillation that has died away to abstol crosses at false times, and less often."""
        lane, abstol, outputs = (
            self.control.lane,
            self.control.abstol,
            self.control.lane.model.outputs,
        )
        read = slots_read(outputs[f"condition{number}"], "u")
        slots = Indices(sorted({*read, *slots_read([outputs["rhs"][k] for k in read], "u")}))
        if self.control.residue or not read or "noise" in outputs or feeds_back(lane.model, number):
            return
        loud = Vector(slots.size, lambda k: abs(lane.u[slots[k]]) > FALLEN * abstol[slots[k]])
        with when(~loud.any(), rare=True):
            for k in map(slots.__getitem__, each(slots.size)):
                abstol[k] *= FROM_ZERO
            lane.code.set(AGAIN)

    def probes(self, step: Step, slots: Indices, picked: Picked) -> tuple[Local, Local, Local]:
        """The state with the picked components at SUNK abstols, and near 0. Then a lower abstol."""
        lane, abstol, eps = self.control.lane, self.control.abstol, self.control.eps
        high, low, lower = (Local.of("y", lane.real, x) for x in (step.u, step.u, abstol))
        shrunk = Var("shrunk", lane.real, eps * eps)  # the first more, so that ratios change
        for k in map(slots.__getitem__, each(slots.size)):
            level, size = SUNK * abstol[k], abs(step.u[k])
            small = picked(k) | (size > 0) & (size < SUNK * level)
            with when(small & (abstol[k] > 2 * least_abstol(lane.real))):
                high[k] = select(picked(k), select(lane.u[k] < 0, -level, level), high[k])
                low[k] = high[k] * select(picked(k), shrunk, eps)
                shrunk.set(select(picked(k), eps, shrunk))
                lower[k] = deeper(abstol[k], FROM_ZERO)
        return high, low, lower

    def repeat(self, heard: Value, lower: Local) -> None:
        code, abstol = self.control.lane.code, self.control.abstol
        with when(heard & code.eq(0) & (abstol - lower).any()):
            abstol.set(lower)
            code.set(AGAIN)

    def listen(self, step: Step, of_field: Callable[[Vector], Vector]) -> None:
        slots, lane, abstol = self.slots, self.control.lane, self.control.abstol

        def sinks(k: Value | int) -> Value:
            level = SUNK * abstol[k]
            return (abs(lane.u[k]) >= level) & (abs(step.u[k]) < level)

        with when(Vector(slots.size, lambda k: sinks(slots[k])).any(), rare=True):
            high, low, lower = self.probes(step, slots, sinks)
            change = Local.of(
                "change", lane.real, abs(self.f(high, step.t) - self.f(low, step.t)) * abs(step.h)
            )
            for effect in self.effects:
                a, b = (effect(x, step.t, event_index=0 * step.h) for x in (high, low))
                change.set(change + abs(a - b))
            # Not by a sensitivity, which sinks with its state, but is held fixed here.
            allowed = of_field(self.peak) * HEARD + abstol * FEW_DIGITS
            loud = elementwise(operator.gt, change, allowed)
            heard = loud.part(0, lane.model.block).any()
            if self.tests:
                heard |= elementwise(
                    _differ, self.tests(high, step.t), self.tests(low, step.t)
                ).any()
            self.repeat(heard, lower)


class SummaryListener(Hook):
    """The same for `OverTime`, at every step: no error control sees its weight grow, as in t u."""

    def __init__(self, listeners: Listeners, summary: OverTimeHook) -> None:
        self.listeners, self.summary = listeners, summary
        self.slots = Indices(sorted(slots_read(summary.lane.model.outputs["kept"], "u")))

    def accepted(self, step: Step) -> None:
        listeners, summary, slots = self.listeners, self.summary, self.slots
        abstol, lane = listeners.control.abstol, summary.lane

        def sunk(k: Value | int) -> Value:
            return (abs(step.u[k]) < SUNK * abstol[k]) & (listeners.peak[k] > FALLEN * abstol[k])

        def matters(doubt: Value, low: Value, high: Value) -> Value:
            error = SUNK * summary.tolerance * maximum(high, -low)
            return doubt > 0.1 * HEARD * (high - low) + error

        if slots.size:
            some = Vector(slots.size, lambda k: sunk(slots[k])).any() & summary.covered.ne(0)
            with when(some, rare=True):
                high, low, lower = listeners.probes(step, slots, sunk)
                t = minimum(maximum(step.t, lane.own(summary.opens)), lane.own(summary.closes))
                doubt = abs(summary.exact(high, t) - summary.exact(low, t))
                heard = elementwise(matters, doubt, summary.low, summary.high)
                within = t.ne(lane.t) & lane.reached(t, lane.t)
                listeners.repeat(heard.any() & within, lower)


def _differ(high: Value, low: Value) -> Value:
    """Of a condition. One that merely goes to 0 with the component, as at a floor, does not."""
    moved = (abs(high - low) > HEARD * abs(high)) & (abs(low) > HEARD * abs(high))
    return ((high > 0) ^ (low > 0)) | moved
