"""A delay equation as the outputs of a Model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bridge.engines.interface import Array
from bridge.errors import TraceError
from bridge.graph.adjoints import slots_read
from bridge.graph.nodes import Node
from bridge.graph.switches import hold_switches
from bridge.problems.callbacks import Function
from bridge.structure import state_structure
from bridge.structure.arrays import Structured
from bridge.tracing import Input, trace
from bridge.tracing.ode import filled
from bridge.tracing.past import passed, recall, with_readings
from bridge.tracing.signatures import fills


def delay_outputs(
    f: Function, h: Function, inputs: Sequence[Input]
) -> tuple[dict[str, list[Node]], dict[int, float]]:
    """As `ode_outputs`, with those of `graph.past` if f calls h."""
    u, p, t = inputs
    state, marks, p = u.structure, np.append(u.sample, 0), replace(p, persistent=True)
    inputs = [Input("marks", state_structure(marks), marks), u, p, t]
    note, changed = passed(p.structure)

    def call(marks: Array, u: Structured, p: Structured, t: float, *du: Structured) -> Structured:
        result = f(*du, u, partial(recall, state, marks, note), p, t)
        return du[0] if du else result

    du = [Input("du", state, np.full(state.size, np.nan))] * fills(f, "u, h, p, t")
    rhs = trace(call, [*inputs, *du], "f", like=state, origin=f)
    start, end = t.span or (0, 0)
    earlier = replace(t, span=(start, start - np.sign(end - start)))
    history = trace(h, [p, earlier], "h", like=state)
    if changed.intersection([*slots_read(history.nodes, "p"), *history.frozen]):
        raise TraceError(
            "f cannot be compiled: it gives h another p than its own, and the history reads p. "
            "Call h(p, ...), and let the history work out what it needs."
        )
    found = with_readings(filled(f, rhs.nodes, state, inputs), history.nodes)
    held, stop = hold_switches([*found["rhs"], *found["past_times"]])
    found |= {"rhs": held[: state.size], "past_times": held[state.size :]}
    found["next_stop"] = [stop] if stop else []
    return {name: x for name, x in found.items() if x}, rhs.frozen | history.frozen
