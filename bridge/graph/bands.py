"""Bands of the state, like `abs(v) < 1e-9` in static friction.

However narrow one is, a state that f brings to rest in it never leaves by the other side.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from bridge.graph import derivatives, nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.discontinuities import switches
from bridge.graph.nodes import Node, apply, dependents

MOST_BANDS = 16  # More are the guards of a mesh's limiters.
HELD = 0.1  # of its pace over the step, below which the state is at rest in the band


def _offsets(rhs: Sequence[Node], u: Sequence[Node]) -> list[Node]:
    """From the middle of each band."""
    tests = [x for x in switches(rhs, u) if x.kind == "bool"]
    moving, levels = dependents(nodes.ordered(tests), u), dict[Node, list[Node]]()
    for test in tests:
        x, level = test.args if test.args[0] in moving else test.args[::-1]
        if level not in moving:
            levels.setdefault(x, []).append(level)
    found = [x.args[0] for x in levels if x.op == "abs"]
    for x, own in levels.items():
        found += [x - 0.5 * (a + b) for a, b in pairwise(dict.fromkeys(own)) if x.op != "abs"]
    return found if len(found) <= MOST_BANDS else []


def capture(rhs: Sequence[Node]) -> tuple[list[Node], Node]:
    """For a step from `u_start` to `u`: `u` in the middle of any band that it has passed, and
    whether a slope `du` holds it there. The first is empty if there are no bands."""
    u, start = (nodes.variables(x, len(rhs)) for x in ("u", "u_start"))
    offsets, inside, holds = _offsets(rhs, u), list(u), nodes.FALSE
    before = nodes.substitute(offsets, dict(zip(u, start, strict=True)))
    for new, old, rate in zip(offsets, before, derivatives.in_time(offsets, len(u)), strict=True):
        passed, change = apply("lt", old * new, 0), new - old
        for k in slots_read([new], "u"):
            inside[k] = apply("select", passed, u[k] - new / change * (u[k] - start[k]), inside[k])
        slow = apply("lt", rate * nodes.variable("length") / change, HELD)
        holds = apply("or", holds, apply("and", passed, slow))
    return inside if offsets else [], holds
