"""Noticing a component that has fallen to about its abstol, but is not on its way to 0.

It may have a source, as H+ has past the end point of a titration. Or its loss may have stopped, as
that of the cells which outlive a drug. Either way, users read its few digits on a log scale.
"""

from __future__ import annotations

from bridge.codes import ReturnCode
from bridge.engines.builtin.control import Tolerant
from bridge.engines.builtin.language import (
    BOOL,
    Indices,
    Local,
    Value,
    Var,
    Vector,
    each,
    select,
    when,
)
from bridge.graph import feedback

# In abstols: below the first it has under two digits, and a source below the second may be fading.
FALLEN, FADED = 100, 1e3
DEEPER = 1e-12  # abstol falls by this, once, which reaches the rounding of the peak
# Of the peak: where f is asked what would come of it, and what a source must add over the span.
TRACE, FAINTEST = 1e-32, 1e-15
BALANCED = 0.01  # of the source: a slope that shows it to be on its floor, as after stiff steps
E_FOLDS = 3  # over the span, at its last rate; the fall itself took at least seven


def follow_to_floors(control: Tolerant, peak: Vector, wanted: Local) -> None:
    """At a trajectory's end: lower `wanted`, the abstol of a repeat, if one is needed."""
    lane, method, abstol = control.lane, control.method, control.abstol
    # Any other may be passing through 0, or rest there as a difference of equals.
    slots = Indices(feedback.kept_positive(lane.model.plain_rhs) if method.knows_slope else [])
    if not slots.size:
        return

    def fallen(k: Value | int) -> Value:
        low = (abs(lane.u[k]) < FALLEN * abstol[k]) & (FADED * abs(lane.u[k]) < peak[k])
        return low & (abstol[k] > DEEPER * peak[k]) & (peak[k] > FALLEN * abstol[k])

    some = Vector(slots.size, lambda k: fallen(slots[k])).any()
    with when(some & (lane.code <= ReturnCode.Terminated), rare=True):
        traces, trace = Local.of("y", lane.real, lane.u), Var("trace", lane.real, TRACE)
        for k in map(slots.__getitem__, each(slots.size)):
            traces[k] = select(abs(lane.u[k]) < FADED * abstol[k], trace * peak[k], lane.u[k])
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
            wanted[k] = select(found & fallen(k), DEEPER * abstol[k], wanted[k])
