"""Where a component's noise vanishes as a root does, as in sqrt(u) at 0. Only drift leads past."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bridge.graph import derivatives, feedback, nodes
from bridge.graph.nodes import ZERO, Node, apply

DOUBT = 0.05  # the share by which a distance may be off, since it comes from a parabola
IN_TIME = 0.1  # the weight of a change in time, which a step follows to second order


def _square(g: Node) -> Node:
    """With its roots undone, so that it has a simple zero at a wall."""
    if g.op in ("sqrt", "cbrt", "pow"):
        return g.args[0]
    if g.op not in ("mul", "div", "neg", "select"):
        return g * g
    parts = [x if x.kind == "bool" else _square(x) for x in g.args]
    return parts[0] if g.op == "neg" else apply(g.op, *parts)


def _partial(y: Node, x: Node) -> Node:
    return derivatives.along([y], {x: nodes.ONE})[0]


def is_quiet(noise: Sequence[Node], states: int, slots: Sequence[int]) -> bool:
    """Whether these components have no noise of their own."""
    width = len(noise) // states
    return all(x is ZERO for k in slots for x in noise[k * width : (k + 1) * width])


def walls(rhs: Sequence[Node], noise: Sequence[Node], eps: float) -> list[Node]:
    """Each component's distance to its wall, or inf. Then the rates of its drift and its noise."""
    rooms, rates = [nodes.const(math.inf)] * len(rhs), [ZERO] * len(rhs)
    states = nodes.variables("u", len(rhs) * feedback.is_small(noise, feedback.MOST_WORK))
    drift = derivatives.jacobian(rhs, states * feedback.is_small(rhs, feedback.MOST_WORK))
    for k, (u, g) in enumerate(zip(states, noise, strict=False)):
        if u not in nodes.ordered(nodes.radicands([g])):
            continue
        q = _square(g)
        slope, change = _partial(q, u), _partial(q, nodes.variable("t"))
        bend, steep, size = _partial(slope, u), apply("abs", slope), apply("abs", g)
        dry = apply("not", apply("lt", 0, size))
        far = 2 * q / (steep + apply("sqrt", slope * slope - 2 * q * bend))
        wall, blur = u - apply("copysign", far, slope), 4 * eps * apply("abs", u)
        room = apply("select", apply("lt", far, 2 * blur), 0, (1 - DOUBT) * far - blur)
        for usual in (0, 1):  # so that extinction and fixation are exact
            there = apply("le", apply("abs", wall - usual), DOUBT * far)
            room = apply("select", there, apply("abs", u - usual), room)
        # The parabola may mislead, and so may a power, as in u**0.
        left, loud = nodes.substitute([apply("abs", q), size], {u: wall})
        fades = apply(
            "and", apply("le", left, DOUBT * q), apply("not", apply("lt", size, 2 * loud))
        )
        real = apply("or", fades, apply("lt", apply("abs", far), 50 * blur))
        rooms[k] = apply("select", dry, 0, apply("select", real, room, math.inf))
        own = apply("abs", g * g * bend) + IN_TIME * apply("abs", change)
        rates[k] = apply("abs", drift[k].get(k, ZERO)) + apply("select", dry, 0, own / q)
    return [*rooms, *rates] if any(x.op != "const" for x in rooms) else []


def peaks(values: Sequence[Node], noise: Sequence[Node], scalar: bool) -> list[Node]:
    """Each value where a noisy path goes furthest beyond this end of a step, away from the `other`.

    The excess has the law of a Brownian bridge's, given a chi-squared `draw` of two degrees. It is
    made in the state, which moves by no more than its `room`, so that a value keeps to its range.
    """
    u, room = (nodes.variables(x, len(noise)) for x in ("u", "room"))
    root, found = apply("sqrt", nodes.variable("length")), []
    for k, (value, row) in enumerate(zip(values, derivatives.jacobian(values, u), strict=True)):
        parts = {i: noise[i] * slope for i, slope in row.items()}
        if scalar:
            parts = dict.fromkeys(parts, sum(parts.values(), ZERO))
        squares = [x * x for x in parts.values()]
        deviation = apply("sqrt", sum(squares[:1] if scalar else squares, ZERO))
        gap = (value - nodes.variable("other", k)) / (deviation * root)
        excess = apply("sqrt", gap * gap + nodes.variable("draw")) - apply("abs", gap)
        pace = apply("copysign", 0.5 * excess * root, gap) / deviation
        moves = {i: nodes.lesser(pace * noise[i] * x, room[i]) for i, x in parts.items()}
        moved = {u[i]: u[i] + nodes.greater(x, -room[i]) for i, x in moves.items()}
        found += nodes.substitute([value], moved)
    return found
