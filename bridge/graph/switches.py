"""Switches on time: holding them over a step, and finding when the next one comes.

A switch is a comparison, a rounding or a table search of an argument that is affine in `t` between
other switches. The driver steps exactly onto each, and between two stops a switch reads `hold`, a
time inside the interval, so that no stage sees the other side.

To find the next one, each node is written as `slope * t + offset` on the piece just beyond `t`.
Which piece that is follows from comparing `t` with the very expressions that give the stops. So a
switch that was stopped at counts as passed, however its own argument happens to round there.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from bridge.graph import nodes
from bridge.graph.nodes import ONE, ZERO, Node, apply
from bridge.graph.signs import with_signs

T, HOLD, DIRECTION = (nodes.variable(name) for name in ("t", "hold", "direction"))

_STEADY_INPUTS = ("p", "data", "start", "direction")
_ROUNDINGS = ("floor", "ceil", "trunc", "rint")
_PERIODIC = ("mod", "fmod", "floordiv")
# These have no value, or no finite one, at the edge of the branch that guards them.
_SINGULAR = ("div", "sqrt", "log", "log2", "log10", "pow", "asin", "acos")

_NEVER = nodes.const(math.inf)
# The graph has no precision, so it finds out as it runs: Float32 absorbs 1e-10.
EPSILON = apply("select", apply("eq", DIRECTION + 1e-10, DIRECTION), 2.0**-23, 2.0**-52)
_FEW_ULPS = 4 * EPSILON * apply("abs", T) + 1e-30


class Line(NamedTuple):
    slope: Node
    offset: Node


class Sinusoid(NamedTuple):
    """amplitude * cos(phase) + middle"""

    amplitude: Node
    middle: Node
    phase: Line


def hold_switches(roots: Sequence[Node]) -> tuple[list[Node], Node | None]:
    """The roots with their switches held, and the time of the next, or None if they have none."""
    roots = with_signs(roots)
    order = nodes.ordered(roots)
    if T not in order:
        return list(roots), None
    if any(x.op in _PERIODIC for x in order):
        order = nodes.ordered(roots := _with_finite_periods(roots, nodes.dependents(order, [T])))
    finder = _Finder()
    for node in order:
        finder.visit(node)
    if not finder.switches:
        return list(roots), None
    nearest = _NEVER
    for time in finder.times:
        ahead = DIRECTION * time
        sooner = apply("and", _is_beyond(time), apply("lt", ahead, nearest))
        nearest = apply("select", sooner, ahead, nearest)
    return _held(roots, order, finder), DIRECTION * nearest


def _with_finite_periods(roots: Sequence[Node], timed: set[Node]) -> list[Node]:
    """`t % inf` is a way to say once, and no periods of inf would be NaN."""

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op not in _PERIODIC or node not in timed or nodes.inputs(args[1:], {"u", "t"}):
            return None
        return apply(node.op, args[0], apply("select", apply("eq", args[1], _NEVER), 1e30, args[1]))

    return nodes.rewritten(roots, rule)


def instants(condition: Node) -> Node | None:
    """The next time at which `t == c` or `isclose(t, c)` within a condition may hold."""
    crossings = []
    for node in nodes.ordered([condition]):
        if node.op in ("eq", "ne", "abs") and len(set(node.args)) == len(node.args):
            crossings.append(apply("lt", *(*node.args, ZERO)[:2]))
    return hold_switches(crossings)[1]


def _edges(condition: Node) -> list[Node]:
    """Its comparisons on time. A window around an `abs` has its instant instead."""
    order = nodes.ordered([condition])
    folded = nodes.dependents(order, (x for x in order if x.op == "abs"))
    edges = [x for x in order if x.op in ("lt", "le") and x not in folded]
    return [x for x in edges if not nodes.inputs([x], {"u"})]


def curved_edges(condition: Node) -> list[Node]:
    """Its comparisons on time that have no formula for when they flip, like `exp(t) > 2`."""
    finder, edges = _Finder(), with_signs(_edges(condition))
    for node in nodes.ordered(edges):
        finder.visit(node)
    curved = finder.timed - finder.unsteady - finder.lines.keys()
    return [x for x in edges if x in curved and x.op in ("lt", "le")]


def _differ(edges: Sequence[Node], t: Node) -> Node:
    pairs = zip(edges, nodes.substitute(edges, {T: t}), strict=True)
    return nodes.any_of(apply("ne", *pair) for pair in pairs)


def onsets(condition: Node) -> Node | None:
    """The first time, to a few ulps, at which the next of its comparisons on time has flipped."""
    if (switch := hold_switches(edges := _edges(condition))[1]) is None:
        return None
    ulps = nodes.substitute([DIRECTION * _FEW_ULPS], {T: switch})[0]
    onset = apply("select", _differ(edges, switch), switch, switch + ulps)
    # Another stop may lie on the edge itself, where a strict comparison has not flipped yet.
    (owed,) = nodes.substitute([onset], {T: T - DIRECTION * _FEW_ULPS})
    return apply("select", _is_beyond(owed), owed, onset)


def windows(condition: Node) -> Node | None:
    """The middle of the next stretch between two of a condition's comparisons on time."""
    if (switch := hold_switches(edges := _edges(condition))[1]) is None:
        return None

    def after(t: Node) -> Node:
        return nodes.substitute([switch], {T: t})[0]

    # A stop on an edge counts for the stretch beyond it only if the comparisons hold there already.
    edge = after(T - DIRECTION * _FEW_ULPS)
    near, far = (0.5 * (x + after(x)) for x in (edge, switch))
    middle = apply("select", apply("and", _differ(edges, near), _is_beyond(near)), near, far)
    return apply("select", _is_beyond(middle), middle, DIRECTION * _NEVER)


def sooner(stops: Iterable[Node]) -> Node:
    """The first of several next stops."""
    return reduce(
        lambda a, b: apply("select", apply("lt", b * DIRECTION, a * DIRECTION), b, a), stops
    )


def _held(roots: Sequence[Node], order: list[Node], finder: _Finder) -> list[Node]:
    # `if t > a: sqrt(t - a)` is evaluated at the stop, where t - a may be zero or round below it.
    # Singular operations on time therefore read a time a few ulps inside the interval.
    gap = HOLD - T
    room = apply("abs", gap)
    nudge = _FEW_ULPS + EPSILON * apply("select", apply("lt", room, 1), room, 1)
    inside = apply("select", apply("lt", nudge, room), T + apply("copysign", nudge, gap), HOLD)
    at_hold: dict[Node, Node] = {T: HOLD}
    nudged: dict[Node, Node] = {T: inside}
    result: dict[Node, Node] = {T: T}
    for node in order:
        if node is T or node not in finder.timed:
            continue
        held_args = [at_hold.get(arg, arg) for arg in node.args]
        at_hold[node] = nodes.rebuild(node, held_args)
        # A line meets a level for an instant only, even if `hold` happens to be that instant.
        if node.op in ("eq", "ne") and node in finder.switches:
            (flat,) = nodes.substitute([apply(node.op, finder.switches[node], 0)], {T: HOLD})
            at_hold[node] = apply("and" if node.op == "eq" else "or", at_hold[node], flat)
        for version in (nudged, result):
            args = [version.get(arg, arg) for arg in node.args]
            if node in finder.switches:
                version[node] = _switch(node, args, at_hold[node], held_args)
            elif version is result and _is_singular(node, finder):
                version[node] = nudged[node]
            else:
                version[node] = nodes.rebuild(node, args)
    return [result.get(root, root) for root in roots]


def without_nudges(roots: Sequence[Node]) -> Sequence[Node]:
    """With plain time for singular operations, since the few ulps that they add make no jump."""
    held = (x for x in nodes.ordered(roots) if x.op == "select" and x.args[2] is HOLD)
    return nodes.substitute(roots, {x: T for x in held if x.args[1].args[:1] == (T,)})


def _is_singular(node: Node, finder: _Finder) -> bool:
    culprit = node.args[-1 if node.op == "div" else 0]
    return node.op in _SINGULAR and culprit in finder.timed and culprit not in finder.unsteady


def _switch(node: Node, args: list[Node], held: Node, held_args: list[Node]) -> Node:
    """A switch's value, from its arguments now and at `hold`."""
    match node.op:
        case "abs":
            return apply("select", apply("lt", held_args[0], 0), -args[0], args[0])
        case "copysign":
            return apply("copysign", args[0], held_args[1])
        case "mod":
            return args[0] - args[1] * apply("floordiv", *held_args)
        case "fmod":
            return args[0] - args[1] * apply("trunc", held_args[0] / held_args[1])
    return held


def _is_beyond(time: Node) -> Node:
    return apply("lt", DIRECTION * T, DIRECTION * time)


def _sum(a: Node, b: Node) -> Node:
    return b if a is ZERO else a if b is ZERO else a + b


def _difference(a: Line, b: Line) -> Line:
    return Line(*(x if y is ZERO else _sum(x, -y) for x, y in zip(a, b, strict=True)))


def _scaled(op: str, line: Line, factor: Node) -> Line:
    return Line(*(x if x is ZERO else apply(op, x, factor) for x in line))


class _Finder:
    """Visits nodes after their arguments."""

    def __init__(self) -> None:
        self.timed = {T}
        # Those that depend on the state, or on any other input that changes between stops.
        self.unsteady: set[Node] = set()
        self.lines = {T: Line(ONE, ZERO)}
        self.sinusoids: dict[Node, Sinusoid] = {}
        # Each switch with the slope of its argument.
        self.switches: dict[Node, Node] = {}
        self.times: dict[Node, None] = {}

    def visit(self, node: Node) -> None:
        if node.op in ("input", "span"):
            if node is not T and node.attr[0] not in _STEADY_INPUTS:
                self.unsteady.add(node)
            return
        if not self.unsteady.isdisjoint(node.args):
            self.unsteady.add(node)
        if self.timed.isdisjoint(node.args):
            return
        self.timed.add(node)
        if node not in self.unsteady:
            line = self._wave(node) or self._line(node)
            if line is not None:
                self.lines[node] = line
            elif wave := self._sinusoid(node):
                self.sinusoids[node] = wave

    def _known(self, node: Node) -> Line | None:
        return self.lines.get(node) if node in self.timed else Line(ZERO, node)

    def _line(self, node: Node) -> Line | None:
        lines = [line for line in map(self._known, node.args) if line]
        if len(lines) < len(node.args):
            return None
        a, b = lines[0], lines[-1]
        if all(line.slope is ZERO for line in lines):
            return Line(ZERO, nodes.rebuild(node, [line.offset for line in lines]))
        match node.op:
            case "add":
                return Line(*map(_sum, a, b))
            case "sub":
                return _difference(a, b)
            case "neg":
                return _difference(Line(ZERO, ZERO), a)
            case "mul" | "div" if b.slope is ZERO:
                return _scaled(node.op, a, b.offset)
            case "mul" if a.slope is ZERO:
                return _scaled("mul", b, a.offset)
            case "select":
                return Line(
                    *(apply("select", a.offset, x, y) for x, y in zip(*lines[1:], strict=True))
                )
            case "eq" | "ne":
                slope = ZERO if node.args[0] is node.args[1] else _difference(a, b).slope
                if slope is not ZERO:
                    self.switches[node] = slope
                meet = apply("and", apply("eq", slope, 0), apply("eq", a.offset, b.offset))
                return Line(ZERO, meet if node.op == "eq" else apply("not", meet))
        line = self._jump(node, a, b)
        if line is not None:
            self.switches[node] = a.slope
        return line

    def _jump(self, node: Node, a: Line, b: Line) -> Line | None:
        match node.op:
            case "lt" | "le":
                return Line(ZERO, self._is_below(node.op, a, b))
            case "abs":
                sign = apply("select", self._is_below("lt", a, Line(ZERO, ZERO)), -1, 1)
                return _scaled("mul", a, sign)
            case "copysign" if a.slope is ZERO:
                sign = apply("select", self._is_below("lt", b, Line(ZERO, ZERO)), -1, 1)
                return Line(ZERO, apply("copysign", a.offset, sign))
            case op if op in _ROUNDINGS:
                return Line(ZERO, self._rounded(op, a, ONE))
            case "floordiv" if b.slope is ZERO:
                return Line(ZERO, self._rounded("floor", a, b.offset))
            case "mod" | "fmod" if b.slope is ZERO:
                count = self._rounded("floor" if node.op == "mod" else "trunc", a, b.offset)
                return _difference(a, Line(ZERO, b.offset * count))
            case "search" if a.slope is ZERO:
                return Line(ZERO, self._found(a.offset, b, node.attr))
        return None

    def _wave(self, node: Node) -> Line | None:
        """A sine or cosine of time, perhaps scaled and shifted, against a level."""
        if node.op not in ("lt", "le"):
            return None
        for side, sign in ((0, 1), (1, -1)):
            level, wave = self._known(node.args[1 - side]), self.sinusoids.get(node.args[side])
            if level and wave and level.slope is ZERO:
                amplitude, middle, phase = wave
                self.switches[node] = phase.slope
                # amplitude * cos(phase) < height holds in a window of the phase around pi or 0.
                amplitude, height = sign * amplitude, sign * (level.offset - middle)
                ratio = height / apply("abs", amplitude)
                # NaN, and so no stop, for a level that the wave never reaches.
                half = apply("acos", -ratio)
                centre = apply("select", apply("lt", amplitude, 0), 0, math.pi)
                start = Line(phase.slope, phase.offset - (centre - half))
                turns = self._rounded("floor", start, nodes.const(math.tau))
                within = self._is_below("lt", start, Line(ZERO, math.tau * turns + 2 * half))
                crosses = apply(
                    "and", apply("le", apply("abs", ratio), 1), apply("ne", phase.slope, 0)
                )
                now = amplitude * apply("cos", phase.offset)
                return Line(ZERO, apply("select", crosses, within, apply(node.op, now, height)))
        return None

    def _sinusoid(self, node: Node) -> Sinusoid | None:
        first, last = node.args[0], node.args[-1]
        if node.op in ("sin", "cos") and (phase := self.lines.get(first)):
            lag = Line(ZERO, nodes.const(math.pi / 2 if node.op == "sin" else 0))
            return Sinusoid(ONE, ZERO, _difference(phase, lag))
        wave = self.sinusoids.get(first) or self.sinusoids.get(last)
        if wave and node.op == "neg":
            return Sinusoid(-wave.amplitude, -wave.middle, wave.phase)
        other = self._known(last if first in self.sinusoids else first)
        if not wave or not other or other.slope is not ZERO:
            return None
        (amplitude, middle, phase), x = wave, other.offset
        match node.op:
            case "add":
                return Sinusoid(amplitude, middle + x, phase)
            case "sub" if first in self.sinusoids:
                return Sinusoid(amplitude, middle - x, phase)
            case "sub":
                return Sinusoid(-amplitude, x - middle, phase)
            case "mul" | "div" if node.op == "mul" or first in self.sinusoids:
                return Sinusoid(apply(node.op, amplitude, x), apply(node.op, middle, x), phase)
        return None

    def _is_below(self, op: str, a: Line, b: Line) -> Node:
        slope, offset = _difference(a, b)
        time = -offset / slope
        self.times[time] = None
        rising = apply("lt", 0, slope * DIRECTION)
        crossing = apply("eq", rising, _is_beyond(time))
        return apply("select", apply("eq", slope, 0), apply(op, a.offset, b.offset), crossing)

    def _add_first_beyond(self, first: Node, second: Node, exists: Node = nodes.TRUE) -> None:
        """Where rounding leaves both at `t` or behind it, stop again a few ulps on."""
        later = apply("select", _is_beyond(second), second, T + DIRECTION * _FEW_ULPS)
        time = apply("select", _is_beyond(first), first, later)
        self.times[apply("select", exists, time, math.nan)] = None

    def _rounded(self, op: str, line: Line, unit: Node) -> Node:
        """`op(line / unit)` just beyond `t`."""
        shift = 0.5 if op == "rint" else 0
        rising = apply("lt", 0, line.slope / unit * DIRECTION)
        step = apply("select", rising, 1, -1)
        count = apply("floor", (line.slope * T + line.offset) / unit + shift)
        level = count + apply("select", rising, 1, 0)
        first, second = (
            ((k - shift) * unit - line.offset) / line.slope for k in (level, level + step)
        )
        moving = apply(
            "and", apply("lt", 0, apply("abs", line.slope / unit)), apply("eq", count, count)
        )
        self._add_first_beyond(first, second, moving)
        count = apply("select", _is_beyond(first), count, count + step)
        if op in ("ceil", "trunc"):
            count = count + (1 if op == "ceil" else nodes.as_real(apply("lt", count, 0)))
        return apply("select", moving, count, apply(op, line.offset / unit))

    def _found(self, knots: Node, line: Line, side: str) -> Node:
        """`search(knots, line)` just beyond `t`."""
        moving = apply("lt", 0, apply("abs", line.slope))
        rising = apply("select", moving, apply("lt", 0, line.slope * DIRECTION), side != "left")

        def passed(x: Node) -> Node:
            below = x - (EPSILON * apply("abs", x) + 1e-30)
            return nodes.search(knots, apply("select", rising, x, below))

        def following(count: Node) -> Node:
            return nodes.load(knots, apply("select", rising, count, count - 1))

        before = passed(line.slope * T + line.offset)
        # Only a time that is scaled or shifted can round so that the next point is not beyond it.
        after = before if line == Line(ONE, ZERO) else passed(following(before))
        first, second = ((following(k) - line.offset) / line.slope for k in (before, after))
        count = apply("select", _is_beyond(first), before, after)
        remains = apply("select", rising, apply("lt", count, knots.size), apply("lt", 0, count))
        self._add_first_beyond(first, second, apply("and", moving, remains))
        return apply("select", moving, count, before)
