"""Noticing that a decay must be followed below abstol: something reads it, or it levels off."""

from __future__ import annotations

import operator

from bridge.codes import ReturnCode
from bridge.engines.builtin.control import Tolerant
from bridge.engines.builtin.crossings import feeds_back
from bridge.engines.builtin.growth import AGAIN, FEW_DIGITS, FROM_ZERO, SUNK, deeper
from bridge.engines.builtin.language import (
    BOOL,
    Indices,
    Local,
    Value,
    Var,
    Vector,
    each,
    elementwise,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Step
from bridge.engines.interface import least_abstol
from bridge.graph import feedback, nodes
from bridge.graph.adjoints import slots_read

# Of another's peak: what a component at SUNK abstols may do to it in a step. A tenth is in doubt.
HEARD = 1e-2
FALLEN = 100  # abstols, below which a component has under two digits
# Of the peak: where f is asked what would come of it, and what a source must add over the span.
TRACE, FAINTEST = 1e-32, 1e-15
BALANCED = 0.01  # of the source: a slope that shows it to be on its floor, as after stiff steps
E_FOLDS = 3  # over the span, at its last rate; the fall itself took at least seven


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
    """As a component sinks to abstol: whether a rate, a callback or `OverTime` still needs it."""

    def __init__(self, control: Tolerant, peak: Vector) -> None:
        self.control, self.peak, lane = control, peak, control.lane
        outputs = lane.model.outputs
        # A test for rest reads f, and has tolerances of its own. A dose magnifies nothing.
        rates = {x for x in outputs["rhs"] if x.args}
        tests = [x for x, *_ in lane.model.conditions if rates.isdisjoint(nodes.ordered([x]))]
        effects = [outputs[x][: lane.size] for x in lane.model.effects]
        effects = [x for x in effects if any(y.op in ("mul", "div") for y in nodes.ordered(x))]
        read = [*tests, *(y for x in effects for y in x if y.args)]
        kept = outputs.get("kept", ())
        fine = feedback.read_finely(outputs["rhs"][: lane.model.block], read, kept)
        self.kept = kept and lane.function("heard", kept, hoist=False)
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

    def listen(self, step: Step) -> None:
        slots, lane = self.slots, self.control.lane
        abstol, eps = self.control.abstol, self.control.eps
        least = least_abstol(lane.real)

        def sinks(k: Value | int) -> Value:
            level = SUNK * abstol[k]
            return (abs(lane.u[k]) >= level) & (abs(step.u[k]) < level)

        with when(Vector(slots.size, lambda k: sinks(slots[k])).any(), rare=True):
            high, low, lower = (Local.of("y", lane.real, x) for x in (step.u, step.u, abstol))
            shrunk = Var("shrunk", lane.real, eps * eps)  # the first more, so that ratios change
            for k in map(slots.__getitem__, each(slots.size)):
                level, size = SUNK * abstol[k], abs(step.u[k])
                with when(
                    (sinks(k) | (size > 0) & (size < SUNK * level)) & (abstol[k] > 2 * least)
                ):
                    high[k] = select(sinks(k), select(lane.u[k] < 0, -level, level), high[k])
                    low[k] = high[k] * select(sinks(k), shrunk, eps)
                    shrunk.set(select(sinks(k), eps, shrunk))
                    lower[k] = deeper(abstol[k], FROM_ZERO)
            change = Local.of(
                "change", lane.real, abs(lane.f(high, step.t) - lane.f(low, step.t)) * abs(step.h)
            )
            for effect in self.effects:
                a, b = (effect(x, step.t, event_index=0 * step.h) for x in (high, low))
                change.set(change + abs(a - b))
            # Not by a sensitivity, which sinks with its state, but is held fixed here.
            loud = elementwise(operator.gt, change, self.peak * HEARD + abstol * FEW_DIGITS)
            heard = loud.part(0, lane.model.block).any()
            if self.tests:
                heard |= elementwise(
                    _differ, self.tests(high, step.t), self.tests(low, step.t)
                ).any()
            if self.kept:
                far = elementwise(select, elementwise(Value.ne, high, low), self.peak, high)
                a, b, c = (self.kept(x, step.t) for x in (high, low, Local.of("y", lane.real, far)))
                heard |= elementwise(operator.gt, abs(a - b), abs(c - b) * (0.1 * HEARD)).any()
            with when(heard & lane.code.eq(0) & (abstol - lower).any()):
                abstol.set(lower)
                lane.code.set(AGAIN)


def _differ(high: Value, low: Value) -> Value:
    """Of a condition. One that merely goes to 0 with the component, as at a floor, does not."""
    moved = (abs(high - low) > HEARD * abs(high)) & (abs(low) > HEARD * abs(high))
    return ((high > 0) ^ (low > 0)) | moved
