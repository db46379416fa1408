"""Where several tests tie at once, the slopes must all come from one side of them.

As they are written, `max(x, 0) + min(x, 0)` has the slope 2 at 0, and `sign(x) * abs(x)` has 0.
The slope of any one side is right wherever the whole has a derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from bridge.graph import nodes
from bridge.graph.discontinuities import factors, meet, reduced_at, sloped, unwatched
from bridge.graph.nodes import ZERO, Node, apply
from bridge.graph.signs import size_of

Along = Callable[[Sequence[Node], Mapping[Node, Node]], list[Node]]  # `derivatives.along`
DEEPEST = 5  # operations between a test and the product or the choice that it has a say in
# A value that reads more inputs counts as one of its own. So a flux limiter, which has no
# derivative at its ties, is left as it is.
MOST_SOURCES = 2
_CARRIERS = ("and", "or", "not", "select", "mul", "div", "neg", "add", "sub")


def moving_parts(roots: Sequence[Node]) -> tuple[set[Node], set[Node]]:
    """What has a slope by u or p, and those among them that read neither u nor the time."""
    order = nodes.ordered(roots)
    moving = sloped(order, nodes.inputs(roots, {"u", "p"}))
    return moving, moving - nodes.dependents(order, nodes.inputs(roots, {"u", "t", "hold"}))


def untied(roots: Sequence[Node], along: Along) -> Sequence[Node]:
    """The same values. A test takes a side only where that makes no jump."""
    if not (groups := _groups(roots)):
        return roots
    # `copysign` agrees with `abs` as it is, by the sign of 0.
    sizes = {x for own in groups.values() if all(y.op != "copysign" for y in own) for x in own}

    def spelled(node: Node, args: list[Node]) -> Node | None:
        x = size_of(nodes.rebuild(node, args)) if node in sizes else None
        return x and apply("select", apply("lt", x, 0), -x, x)

    roots = nodes.rewritten(roots, spelled)
    sides, known = _sides(roots, along), dict[Node, Node]()
    after = nodes.dependents(nodes.ordered(roots), sides)

    def sided(node: Node, harmless: Callable[[Node, Node], bool], depth: int = DEEPEST) -> Node:
        if node in known:
            return known[node] if harmless(*node.args) or harmless(*node.args[::-1]) else node
        if not depth or node.op not in _CARRIERS:
            return node
        return nodes.rebuild(node, [sided(x, harmless, depth - 1) for x in node.args])

    def scaled(step: Node, other: Node) -> Node:
        new = sided(step, lambda x, level: _vanishes(other, x, level))
        return apply("select", apply("eq", other, 0), new, step)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node in sides:
            known[nodes.rebuild(node, args)] = sides[node]
        elif node in after and node.op == "select":
            test = sided(args[0], lambda x, level: meet(args[1:], x, level))
            return apply("select", test, *args[1:])
        elif node in after and node.op == "mul":
            return scaled(*args) * scaled(*args[::-1])
        return None

    return nodes.rewritten(roots, rule)


def _vanishes(node: Node, x: Node, level: Node) -> bool:
    """Whether it can be 0 because x is on the level, as a power or a clamp of their gap is."""
    (there,) = reduced_at([node], x, level)
    zero = there is ZERO or any(ZERO in y.args for y in factors(there))
    return zero and x.op != "const" and there is not node


def _groups(roots: Sequence[Node]) -> dict[frozenset[Node], list[Node]]:
    """The tests and kinks that read the same inputs, but for a scale, and so may tie together."""
    (moving, fixed), sources = moving_parts(roots), dict[Node, frozenset[Node]]()
    found: dict[frozenset[Node], list[Node]] = {}
    order = nodes.ordered(roots)
    used = {*roots, *(x for node in order if node.kind != "bool" for x in node.args)}
    for node in (x for x in order if x in moving or x.op in ("lt", "le")):
        args = [x for x in node.args if x in moving and x.kind != "array"]
        if node.op in ("mul", "div") and node not in fixed:
            args = [x for x in args if x not in fixed]
        own = frozenset[Node]().union(*map(sources.__getitem__, args))
        sources[node] = own if 0 < len(own) <= MOST_SOURCES else frozenset([node])
        bends = node in used and (size_of(node) or node.op == "copysign")
        if bends or (node.op in ("lt", "le") and not node.attr):
            found.setdefault(own, []).append(node)
    return {own: x for own, x in found.items() if 0 < len(own) <= MOST_SOURCES and len(x) > 1}


def _sides(roots: Sequence[Node], along: Along) -> dict[Node, Node]:
    """Each test as it comes out once all inputs have grown a little, if another ties with it."""
    several, groups, order = dict[Node, Node](), _groups(roots), nodes.ordered(roots)
    for own in groups.values():
        tests = [x for x in own if x.kind == "bool"]
        choices = (x.args[0] for test in tests for x in test.args if x.op == "select")
        if len(tests) < 2 or (len(tests) == 2 and any(tests[0] in (x, *x.args) for x in choices)):
            continue  # The two ends of a clip are never reached together.
        count = sum((nodes.as_real(apply("eq", *x.args)) for x in tests), ZERO)
        several |= dict.fromkeys(tests, unwatched("lt", 1, count))
    # A source grows like an input, so that no rate has to pass through a network.
    sources = set[Node]().union(*groups)
    inner = [x for x in order if x in sources and x.args]
    free = dict(zip(inner, nodes.variables("source", len(inner)), strict=True))
    gaps = nodes.substitute([x.args[0] - x.args[1] for x in several], free)
    read = (x for x in nodes.inputs(gaps, {"u", "p", "source"}) if x.op == "input")
    # No two neighbours grow alike, and a mesh needs only a few such numbers.
    growth = {x: nodes.const(1.3 ** (x.attr[1] % 8) / (1 + (x.attr[0] == "p"))) for x in read}
    found = nodes.substitute(along(gaps, growth), {y: x for x, y in free.items()})
    rates = dict(zip(several, found, strict=True))
    new: dict[Node, Node] = {}
    tests = [x for x in order if x in several]
    for node in nodes.ordered(y for x in tests for y in (rates[x], x)):
        new[node] = nodes.rebuild(node, [new[x] for x in node.args])
        if node in several:
            ties, rate = apply("and", several[node], apply("eq", *node.args)), new[rates[node]]
            ties = apply("and", ties, unwatched("lt", 0, apply("abs", rate)))
            new[node] = apply("select", ties, unwatched("lt", rate, 0), node)
    return {x: new[x] for x in tests}
