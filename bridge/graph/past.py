"""The past of a delay equation, as inputs of the graph.

A Model lists what f reads: the state `past_states[j]` at the time `past_times[j]`, which may use
earlier readings. An engine gives each reading as FIELDS entries of the input `past`. The graph
holds the tangent there, so that derivatives, switches and enclosures all see how it moves.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bridge.graph import nodes
from bridge.graph.model import Model
from bridge.graph.nodes import ZERO, Node, apply
from bridge.graph.switches import DIRECTION, T

START, FIELDS = nodes.variable("start"), 4
VALUE, RATE, TIME, EARLY = range(FIELDS)  # the last is not 0 where the given history serves


def field(reading: int, which: int) -> Node:
    return nodes.variable("past", FIELDS * reading + which)


def reading(number: int, time: Node, history: Node) -> Node:
    """`history` is the state before the start, as a function of `t`. It is never asked beyond."""
    before = apply("select", apply("lt", time * DIRECTION, START * DIRECTION), time, START)
    tangent = field(number, VALUE) + field(number, RATE) * (time - field(number, TIME))
    return apply("select", field(number, EARLY), *nodes.substitute([history], {T: before}), tangent)


def is_reading(node: Node) -> bool:
    flag = node.args[0].args[:1] if node.op == "select" else ()
    return any(x.op == "input" and x.attr[0] == "past" for x in flag)


def first_p(slots: Sequence[int]) -> dict[Node, Node]:
    return {nodes.variable("p", k): nodes.variable("first_p", k) for k in slots}


def with_first_p(roots: Sequence[Node], slots: Sequence[int]) -> Sequence[Node]:
    """The history reads these slots from the input `first_p`, but the lags do not."""
    first = first_p(slots)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if not is_reading(node):
            return None
        times = {x: x for x in nodes.ordered(args[1:2]) if x.op == "select" and x.args[2] is START}
        return nodes.rebuild(node, [args[0], *nodes.substitute(args[1:2], first | times), args[2]])

    return nodes.rewritten(roots, rule) if slots else roots


def as_states(roots: Sequence[Node], states: int) -> tuple[list[Node], list[Node]]:
    """The roots with further entries of `u` in place of their readings, and those readings."""
    sums = (x for x in nodes.ordered(roots) if x.op == "add" and x.args[0].op == "input")
    found = [x for x in sums if x.args[0].attr[0] == "past"]
    further = {x: nodes.variable("u", k) for k, x in enumerate(found, states)}
    return nodes.substitute(roots, further), found


def without_lags(model: Model, chosen: Sequence[Node]) -> list[Node]:
    """f as if the chosen states had no lag, which shows the feedback that goes through one."""
    present = {}
    for j, state in enumerate(model.outputs.get("past_states", ())):
        for which, new in ((VALUE, state), (EARLY, ZERO)):
            present[field(j, which)] = apply("select", chosen[state.attr[1]], new, field(j, which))
    return nodes.substitute(model.outputs["rhs"], present)


def held(model: Model) -> list[Node]:
    """f with readings that do not move, so that `t` is left only where f itself reads it."""
    readings = range(len(model.outputs["past_states"]))
    still = {field(j, which): ZERO for j in readings for which in (RATE, EARLY)}
    return nodes.substitute(model.outputs["rhs"], still)


def at_rest(model: Model, u: NDArray[np.float64]) -> NDArray[np.float64]:
    """The input `past` for states that have always been these rows."""
    slots = [x.attr[1] for x in model.outputs.get("past_states", ())]
    return np.kron(u[..., slots], np.arange(FIELDS) == VALUE)
