"""The `h` that a delay equation is traced with.

It stands for a made-up past, `marks[k] * (1 + sin(s + marks[-1]) / 8)`. So the trace can be checked
against the Python function like any other, and each call of `h` can be found again in the graph.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bridge.errors import BridgeError, TraceError
from bridge.graph import nodes, past
from bridge.graph.nodes import Node
from bridge.problems.layout import Components, Layout
from bridge.structure import Structure, state_structure
from bridge.tracing import boundary, execution
from bridge.tracing.ode import TIME
from bridge.tracing.values import Value
from bridge.tracing.values.arrays import concrete, is_traced


def recall(
    state: Structure,
    marks: Value,
    note: Callable[[Value], None],
    p: Value,
    t: Value,
    idxs: Components = None,
) -> Value:
    chosen = Layout(state).chosen("idxs", concrete(idxs, "idxs"))
    slots = chosen.columns or range(state.size)
    if not is_traced(marks):
        wave = 1 + np.sin(boundary.result_row(TIME, t, "The time in h(p, t)") + marks[-1]) / 8
        return chosen.unflatten(marks[list(slots)] * wave)
    note(p)
    (time,) = boundary.result_nodes(TIME.root, t, "The time in h(p, t)")
    factor = 1 + nodes.apply("sin", time + marks[-1].node) / 8
    like = state_structure(chosen.unflatten(np.zeros(len(slots)))) if chosen.columns else state
    value = boundary.symbolic(like.root, [marks[k].node * factor for k in slots])
    execution.adopt(like.root, value)
    return value


recall.__qualname__ = "h"  # for the error of a wrong call


def passed(parameters: Structure) -> tuple[Callable[[Value], None], set[int]]:
    """A `note` for `recall`, and the slots in which some call's p is not the problem's own."""
    own, changed = nodes.variables("p", parameters.size), set[int]()

    def note(p: Value) -> None:
        try:
            given = boundary.result_nodes(parameters.root, p, "h")
        except BridgeError:
            given = [boundary.NAN] * len(own)
        changed.update(k for k, x in enumerate(given) if x is not own[k])

    return note, changed


def with_readings(rhs: list[Node], history: list[Node]) -> dict[str, list[Node]]:
    """The outputs that `graph.past` describes, in place of the made-up past."""
    new: dict[Node, Node] = {}
    times, states = list[Node](), list[Node]()
    for node in nodes.ordered(rhs):
        if node.op == "loop" and any(x.op == "input" and x.attr[0] == "marks" for x in node.args):
            raise TraceError(
                "f cannot be compiled: it calls h inside quad, a root finder or a `while`, at "
                "times that are not known beforehand. Write a distributed delay as a sum over "
                "fixed lags, such as those of np.polynomial.legendre.leggauss."
            )
        if node.op == "mul" and node.args[0].op == "input" and node.args[0].attr[0] == "marks":
            sine = next(x for x in reversed(nodes.ordered([node])) if x.op == "sin")
            slot, time = node.args[0].attr[1], new[sine.args[0].args[0]]
            new[node] = past.reading(len(times), time, history[slot])
            times.append(time)
            states.append(nodes.variable("u", slot))
        else:
            new[node] = nodes.rebuild(node, [new[x] for x in node.args])
    return {"rhs": [new[x] for x in rhs], "past_times": times, "past_states": states}
