"""Tests of whether a limit is reached, like `clip(x, a, b) != x`, as tests of x itself.

Their sides agree all over one region, so their difference cannot say where its edge is.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from bridge.graph import nodes
from bridge.graph.discontinuities import reduced_at, switches
from bridge.graph.nodes import ZERO, Node, all_of, any_of, apply

MOST_LIMITS = 3  # in one test, each of which doubles it


def with_plain_limits(roots: Sequence[Node], u: Collection[Node]) -> list[Node]:
    tests = [x for x in nodes.ordered(roots) if x.op in ("eq", "ne") and len({*x.args}) > 1]
    new = {}
    for test in (x for x in [*tests, *switches(roots, u)] if x.kind == "bool" and _limit(x.args)):
        cases: list[Sequence[Node]] = []
        plain = _by_cases(test.op, test.args, MOST_LIMITS, cases)
        if any(a is b or not nodes.inputs([a, b], {"u"}) for a, b in cases):
            new[test] = plain
    return nodes.substitute(roots, new)


def _limit(terms: Sequence[Node], depth: int = 3) -> Node | None:
    """A min or a max with a bound that no state moves, among the terms, or close within."""
    for x in terms:
        if nodes.is_min_or_max(x) and not all(nodes.inputs([y], {"u"}) for y in x.args[1:]):
            return x
    within = [y for x in terms if x.op in ("add", "sub", "mul", "neg", "abs") for y in x.args]
    return _limit(within, depth - 1) if depth and within else None


def _by_cases(op: str, sides: Sequence[Node], depth: int, cases: list[Sequence[Node]]) -> Node:
    """It adds to `cases` the sides on each arm of the limits."""
    if not (depth and (limit := _limit(sides))):
        cases.append(sides)
        return _compared(op, *sides)
    test, *arms = limit.args
    first = _by_cases(test.op, test.args, depth - 1, [])
    a, b = (_by_cases(op, reduced_at(sides, limit, x), depth - 1, cases) for x in arms)
    return any_of([all_of([first, a]), all_of([apply("not", first), b])])


def _compared(op: str, a: Node, b: Node) -> Node:
    """So that all tests at one limit have the same two sides."""
    if a is b:
        return nodes.const(op in ("eq", "le"))
    if op == "le":
        return apply("not", _compared("lt", b, a))
    x = b if a is ZERO else a if b is ZERO else None
    if x and x.op == "sub":
        return _compared(op, *x.args[:: 1 if x is a else -1])
    if x and x.op == "mul" and op == "lt":
        ups, downs = ([_compared(op, *(ZERO, y)[::way]) for y in x.args] for way in (1, -1))
        pairs = [ups, downs] if x is b else [(ups[0], downs[1]), (downs[0], ups[1])]
        return any_of(map(all_of, pairs))
    if op == "lt" and "abs" in (a.op, b.op):
        if a.op == "abs":
            return all_of(_compared(op, y, b) for y in (a.args[0], -a.args[0]))
        return any_of(_compared(op, a, y) for y in (b.args[0], -b.args[0]))
    return apply(op, a, b)
