"""Interval arithmetic on the graph: bounds on a node's value while its inputs cross a step.

Plain intervals forget that two terms move together, so x - y would be wide for two bodies that
travel side by side. Sums and products therefore also carry a line in the step's own parameter
(affine arithmetic with one symbol; de Figueiredo and Stolfi, Numerical Algorithms 37, 2004), and
the tighter bound counts. Bounds are not rounded outwards: they steer steps, and prove nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from bridge.graph import nodes
from bridge.graph.discontinuities import spelled_out
from bridge.graph.nodes import ONE, TRUE, ZERO, Node, Operand, apply, greater, lesser
from bridge.graph.ops import OPS

_ALL, _POSITIVE, _UNIT = (-math.inf, math.inf), (0, math.inf), (-1, 1)
# Monotone functions, with their domains.
_RISING = {
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "cbrt", "exp", "expm1"), _ALL),
    **dict.fromkeys(("atan", "sinh", "tanh", "asinh", "erf"), _ALL),
    **dict.fromkeys(("sqrt", "log", "log2", "log10"), _POSITIVE),
    **{"log1p": (-1, math.inf), "acosh": (1, math.inf), "asin": _UNIT, "atanh": _UNIT},
}
_FALLING = {"neg": _ALL, "erfc": _ALL, "acos": _UNIT}
ROUNDINGS = ("floor", "ceil", "trunc", "rint", "floordiv", "search")
_LEAST_GAMMA_AT = 1.4616321449683623


class Range(NamedTuple):
    """Of a bool: whether it surely holds, and whether it may. Of an array: two arrays."""

    low: Node
    high: Node

    @property
    def width(self) -> Node:
        return ZERO if self.low is self.high else self.high - self.low

    @property
    def most(self) -> Node:
        """The greatest absolute value."""
        if self.low.kind == "array" and self.low is self.high:
            return nodes.sizes(self.low)
        if self.low.kind == "array":
            return nodes.pack(x.most for x in entries(self))
        return apply("abs", self.low) if self.low is self.high else greater(self.high, -self.low)

    @property
    def least(self) -> Node:
        """The least absolute value."""
        return greater(greater(ZERO, self.low), -self.high)

    @property
    def middle(self) -> Node:
        return self.low if self.low is self.high else 0.5 * (self.low + self.high)


class Line(NamedTuple):
    """Within `rest` of middle + slope * s, as s goes from -1 to 1 along the step."""

    middle: Node
    slope: Node
    rest: Node


def times(a: Node, b: Node) -> Node:
    """A product of bounds, in which 0 beats infinity."""
    if ZERO in (a, b):
        return ZERO
    return apply("select", apply("eq", a * b, a * b), a * b, 0)


def total(*terms: Node) -> Node:
    return reduce(Node.__add__, [x for x in terms if x is not ZERO] or [ZERO])


def hull(values: Iterable[Node]) -> Range:
    """Of those that are not NaN."""
    distinct = list(dict.fromkeys(values))
    return Range(
        reduce(lesser, distinct, nodes.const(math.inf)),
        reduce(greater, distinct, nodes.const(-math.inf)),
    )


def entrywise(op: str, *arrays: Node) -> Node:
    return nodes.pack(apply(op, *x) for x in zip(*map(nodes.items, arrays), strict=True))


class Enclosure:
    """`self[node]` is its Range. Inputs that are not given stay as they are.

    Nodes must be spelled out, as by `discontinuities.spelled_out`. A loop counts as monotone, but
    for the `margins` of its variables.
    """

    def __init__(
        self, given: Mapping[Node, tuple[Range, Line]], margins: Mapping[Node, Node] | None = None
    ) -> None:
        self._margins = margins or {}
        self._ranges = {node: bounds for node, (bounds, _) in given.items()}
        self._lines = {node: line for node, (_, line) in given.items()}
        self._counts: set[Node] = set()  # what moves in jumps alone
        self._names = {node.attr[0] for node in given if node.op == "input"}

    def __getitem__(self, root: Node) -> Range:
        pending = [root]
        while pending:
            node = pending[-1]
            if node in self._ranges:
                pending.pop()
            elif missing := [x for x in node.args if x not in self._ranges]:
                pending += missing
            else:
                self._ranges[node] = self._enclose(node)
        return self._ranges[root]

    def _moves(self, node: Node) -> bool:
        return self[node] != (node, node)

    def _enclose(self, node: Node) -> Range:
        if node.op == "span" and node.attr[0] in self._names:
            return _packed(self[x] for x in nodes.items(node))
        if not any(map(self._moves, node.args)):
            return Range(node, node)
        args = [self[x] for x in node.args]
        if node.kind == "bool":
            return self._truth(node, args)
        if node.kind == "array":
            return self._array(node, args)
        moving = (x for x in node.args if x.kind != "bool" and self._moves(x))
        if node.op in ROUNDINGS or self._counts.issuperset(moving):
            self._counts.add(node)
        bounds = _scalar(node, args)
        if margin := self._margins.get(node):
            return Range(bounds.low - margin, bounds.high + margin)
        lines = [self._line(x) for x in node.args if x.kind == "real"]
        sloped = sum(line.slope is not ZERO for line in lines)
        if sloped and (line := self._combined(node, lines, bounds)):
            self._lines[node] = line
            if sloped > 1 and node.op in ("add", "sub", "mul") and len(set(node.args)) > 1:
                reach = total(apply("abs", line.slope), line.rest)
                low, high = line.middle - reach, line.middle + reach
                return Range(greater(bounds.low, low), lesser(bounds.high, high))
        return bounds

    def _line(self, node: Node) -> Line:
        bounds = self[node]
        return self._lines.get(node) or Line(bounds.middle, ZERO, _mul(bounds.width, 0.5))

    def _combined(self, node: Node, lines: list[Line], own: Range) -> Line | None:
        a, b = lines[0], lines[-1]
        match node.op:
            case "neg":
                return Line(-a.middle, -a.slope, a.rest)
            case "add":
                return Line(*map(total, a, b))
            case "sub":
                return Line(a.middle - b.middle, a.slope - b.slope, total(a.rest, b.rest))
            case "mul":
                size_a, size_b = (total(apply("abs", x.slope), x.rest) for x in (a, b))
                rests = (_mul(x.rest, apply("abs", y.middle)) for x, y in ((a, b), (b, a)))
                slope = total(_mul(a.slope, b.middle), _mul(b.slope, a.middle))
                return Line(a.middle * b.middle, slope, total(*rests, _mul(size_a, size_b)))
            case "sin" | "cos" | "exp":
                # Taylor's theorem, with a bound on the second derivative.
                value, reach = apply(node.op, a.middle), total(apply("abs", a.slope), a.rest)
                (slope,) = OPS[node.op].partials(apply, value, a.middle)  # type: ignore[misc]
                bend = apply("exp", a.middle + reach) if node.op == "exp" else ONE
                rest = total(_mul(a.rest, apply("abs", slope)), 0.5 * bend * reach * reach)
                # Over a wide range, the plain interval is the tighter.
                near, plain = apply("lt", reach, 1), Line(own.middle, ZERO, 0.5 * own.width)
                pairs = zip(Line(value, slope * a.slope, rest), plain, strict=True)
                return Line(*(apply("select", near, *pair) for pair in pairs))
            case "select" if not self._moves(node.args[0]):
                return Line(*(apply("select", node.args[0], *x) for x in zip(a, b, strict=True)))
        return None

    def _truth(self, node: Node, args: list[Range]) -> Range:
        a, b = args[0], args[-1]
        if node.op == "not":
            return Range(apply("not", a.high), apply("not", a.low))
        if node.op in ("and", "or"):
            return Range(apply(node.op, a.low, b.low), apply(node.op, a.high, b.high))
        if node.op in ("lt", "le"):
            if all(map(self._moves, node.args)):
                a, b = self[node.args[0] - node.args[1]], Range(ZERO, ZERO)
            return Range(apply(node.op, a.high, b.low), apply(node.op, a.low, b.high))
        surely = apply("and", apply("eq", a.low, b.high), apply("eq", a.high, b.low))
        # What moves smoothly is equal to anything for an instant only. A count stays so.
        maybe = surely
        if node.args[0] is node.args[1]:
            surely = maybe = TRUE
        elif self._counts.intersection(node.args):
            maybe = apply("and", apply("le", a.low, b.high), apply("le", b.low, a.high))
        if node.op == "eq":
            return Range(surely, maybe)
        return Range(apply("not", maybe), apply("not", surely))

    def _array(self, node: Node, args: list[Range]) -> Range:
        if node.op == "pack":
            return _packed(args)
        if node.op == "loop":
            ends = (nodes.items(nodes.rebuild(node, x)) for x in zip(*args, strict=True))
            return _packed(map(hull, zip(*ends, strict=True)))
        if node.op == "fft":
            middle, rest = _centred(args[0])
            reach = total(*nodes.items(rest)) if rest else ZERO
            found = nodes.items(nodes.rebuild(node, [middle, node.args[1]]))
            return _packed(Range(x - reach, x + reach) for x in found)
        (a, a_rest), (b, b_rest) = map(_centred, args)
        shape = node.attr
        if node.op == "solve":
            # The matrix counts as fixed at its middle.
            a, a_rest, shape = inverse(a, shape[0]), None, (shape[0], *shape)
        middle, terms = nodes.matmul(a, b, *shape), []
        if b_rest:
            terms.append(nodes.matmul(nodes.sizes(a), b_rest, *shape))
        if a_rest:
            terms.append(nodes.matmul(a_rest, args[1].most, *shape))
        if not terms:
            return Range(middle, middle)
        rest = terms[0] if len(terms) == 1 else entrywise("add", *terms)
        return Range(entrywise("sub", middle, rest), entrywise("add", middle, rest))


def inverse(matrix: Node, n: int) -> Node:
    identity = nodes.pack(ONE if k % (n + 1) == 0 else ZERO for k in range(n * n))
    return nodes.solve(matrix, identity, n, n)


def entries(array: Range) -> list[Range]:
    return list(map(Range, nodes.items(array.low), nodes.items(array.high)))


def _packed(ranges: Iterable[Range]) -> Range:
    return Range(*map(nodes.pack, zip(*ranges, strict=True)))


def _centred(array: Range) -> tuple[Node, Node | None]:
    """Its middle, and how far it may be from that."""
    if array.low is array.high:
        return array.low, None
    parts = entries(array)
    return nodes.pack(x.middle for x in parts), nodes.pack(_mul(x.width, 0.5) for x in parts)


def _mul(a: Node, b: Operand) -> Node:
    return ZERO if ZERO in (a, b) else a * b


def _either(condition: Node, a: Range, b: Range) -> Range:
    return Range(
        apply("select", condition, a.low, b.low), apply("select", condition, a.high, b.high)
    )


_ANYTHING = Range(nodes.const(-math.inf), nodes.const(math.inf))


def _scalar(node: Node, args: list[Range]) -> Range:
    op, a, b = node.op, args[0], args[-1]
    if op in _RISING or op in _FALLING:
        first, last = _RISING.get(op) or _FALLING[op]
        low = apply(op, greater(a.low, first) if first > -math.inf else a.low)
        high = apply(op, lesser(a.high, last) if last < math.inf else a.high)
        return Range(low, high) if op in _RISING else Range(high, low)
    match op:
        case "add":
            return Range(a.low + b.low, a.high + b.high)
        case "sub":
            return Range(a.low - b.high, a.high - b.low)
        case "mul" if node.args[0] is node.args[1]:
            return Range(a.least * a.least, a.most * a.most)
        case "mul":
            return _product(a, b)
        case "div":
            pole = apply("and", apply("le", b.low, 0), apply("le", 0, b.high))
            # A square only touches 0, as in the exp(-1 / x**2) of nucleation.
            low = apply("select", apply("and", pole, apply("lt", b.low, 0)), -math.inf, 1 / b.high)
            return _product(Range(low, apply("select", pole, math.inf, 1 / b.low)), a)
        case "abs":
            return Range(a.least, a.most)
        case "cosh" | "hypot":
            return Range(apply(op, *(x.least for x in args)), apply(op, *(x.most for x in args)))
        case "sin" | "cos":
            return _wave(op, a)
        case "tan":
            ends = Range(apply(op, a.low), apply(op, a.high))
            unbroken = apply("and", apply("lt", a.width, math.pi), apply("le", *ends))
            return _either(unbroken, ends, _ANYTHING)
        case "gamma" | "lgamma":
            lowest = lesser(greater(a.low, _LEAST_GAMMA_AT), a.high)
            bounds = hull(apply(op, x) for x in (*a, lowest))
            return _either(apply("le", 0, a.low), bounds, _ANYTHING)
        case "pow":
            reaches_zero = apply("eq", a.least, 0)
            at_zero = (apply("select", reaches_zero, apply(op, 0, y), math.nan) for y in b)
            return hull([*(apply(op, x, y) for x, y in product(a, b)), *at_zero])
        case "floordiv" | "atan2":
            return hull(apply(op, x, y) for x, y in product(a, b))
        case "select":
            (surely, maybe), yes, no = args
            if surely is maybe:
                return _either(surely, yes, no)
            return _either(surely, yes, _either(maybe, hull([*yes, *no]), no))
        case "item":
            return Range(nodes.item(a.low, node.attr), nodes.item(a.high, node.attr))
        case "search":
            low, high = (
                nodes.search(a.high, b.low, node.attr),
                nodes.search(a.low, b.high, node.attr),
            )
            return Range(low, high)
        case "load" if node.attr:
            turns = nodes.span(a.low.attr[0], a.low.attr[1] + a.low.size, a.low.size)
            turn = lesser(nodes.load(turns, b.low), b.high)
            beyond = (nodes.extreme(a.low, turn, b.high, x) for x in ("least", "most"))
            return hull([nodes.load(a.low, b.low), *beyond])
        case "load":
            return Range(nodes.extreme(a.low, *b, "least"), nodes.extreme(a.high, *b, "most"))
    raise NotImplementedError(op)


def _product(a: Range, b: Range) -> Range:
    a, b = (b, a) if a.low is a.high else (a, b)
    if b.low is ONE and b.high is ONE:
        return a
    if b.low is b.high:
        low, high = a.low * b.low, a.high * b.low
        return Range(lesser(low, high), greater(high, low))
    corners = [times(x, y) for x, y in product(a, b)]
    return Range(reduce(lesser, corners), reduce(greater, corners))


def _wave(op: str, phase: Range) -> Range:
    ends, crest = [apply(op, x) for x in phase], math.pi / 2 if op == "sin" else 0

    def passes(angle: float) -> Node:
        low, high = (apply("floor", (x - angle) * (1 / math.tau)) for x in phase)
        return apply("ne", low, high)

    return Range(
        apply("select", passes(crest + math.pi), -1, lesser(*ends)),
        apply("select", passes(crest), 1, greater(*ends)),
    )


def over_time(roots: Sequence[Node], end: Node) -> list[Range]:
    """From `t` to `end`, with all else held. NotImplementedError names what has no bound."""
    t, spelled = nodes.variable("t"), spelled_out(roots)
    for node in nodes.dependents(nodes.ordered(spelled), [t]):
        if node.op in ("solve", "fft", "loop"):
            raise NotImplementedError(node.op)
    enclosure = Enclosure({t: (Range(t, end), Line(0.5 * (t + end), 0.5 * (end - t), ZERO))})
    return [enclosure[x] for x in spelled]
