"""Bands of the state, like `abs(v) < 1e-9` in static friction.

However narrow one is, a state that f brings to rest in it never leaves by the other side.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

from bridge.graph import derivatives, nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.discontinuities import switches
from bridge.graph.nodes import Node, apply, dependents

MOST_BANDS = 16  # More are the guards of a mesh's limiters.
HELD = 0.1  # of its pace over the step, below which the state is at rest in the band
ENTRY = 0.9  # of the way from a band's middle to its edge, which leaves room for rounding


def _bands(rhs: Sequence[Node], u: Sequence[Node]) -> list[tuple[Node, Node]]:
    """For each, the offset from its middle, and half its width."""
    tests = [x for x in switches(rhs, u) if x.kind == "bool"]
    moving, levels = dependents(nodes.ordered(tests), u), dict[Node, dict[Node, None]]()
    for test in tests:
        x, level = test.args if test.args[0] in moving else test.args[::-1]
        if level not in moving:
            levels.setdefault(x, {})[level] = None
    found = []
    for x, own in levels.items():
        if x.op == "abs":
            found.append((x.args[0], reduce(nodes.lesser, own)))
        else:
            found += [(x - 0.5 * (a + b), 0.5 * apply("abs", a - b)) for a, b in pairwise(own)]
    return found if len(found) <= MOST_BANDS else []


def capture(rhs: Sequence[Node]) -> tuple[list[Node], Node]:
    """For a step from `u_start` to `u`: `u` just within any band that it has passed, and whether
    a slope `du` holds it there. The first is empty if there are no bands."""
    u, start = (nodes.variables(x, len(rhs)) for x in ("u", "u_start"))
    bands, inside, holds = _bands(rhs, u), list(u), nodes.FALSE
    offsets = [x for x, _ in bands]
    before = nodes.substitute(offsets, dict(zip(u, start, strict=True)))
    rates = derivatives.in_time(offsets, len(u))
    for (new, width), old, rate in zip(bands, before, rates, strict=True):
        entry, change = apply("copysign", ENTRY * width, old), new - old
        passed = apply("and", apply("lt", old * new, 0), apply("le", width, apply("abs", old)))
        for k in slots_read([new], "u"):
            there = u[k] - (new - entry) / change * (u[k] - start[k])
            inside[k] = apply("select", passed, there, inside[k])
        slow = apply("lt", rate * nodes.variable("length") / change, HELD)
        holds = apply("or", holds, apply("and", passed, slow))
    return inside if bands else [], holds
