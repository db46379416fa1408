"""Jumps that are written as quotients, like x / |x| and max(x, 0) / x.

Left as they are, they would pass for kinks, be 0 / 0 where a step lands on them, and have a slope
nearby that is a difference of huge terms.
"""

from __future__ import annotations

from collections.abc import Sequence

from bridge.graph import nodes
from bridge.graph.nodes import ONE, ZERO, Node, apply


def with_signs(roots: Sequence[Node]) -> list[Node]:
    """Where x or |x| divides something: with sign(x) x for |x|, and with x cancelled."""
    order = nodes.ordered(roots)
    divisors = _divisors(order)
    sizes = {x: y for x in order if (y := size_of(x)) and not divisors.isdisjoint([x, y])}
    tested = {x for node in order if node.op in ("lt", "le") for x in node.args} & divisors
    if not (sizes or tested):
        return list(roots)
    new: dict[Node, Node] = {}
    vanishing: dict[Node, list[Node]] = {}  # the arguments of the kinks below each node
    for node in order:
        new[node] = nodes.rebuild(node, [new[arg] for arg in node.args])
        own = [x for arg in node.args for x in vanishing[arg]]
        if node in sizes:
            x = new[sizes[node]]
            new[node] = apply("select", apply("lt", x, 0), -1, 1) * x
            own += [x, *x.args] if x.op in ("mul", "neg") else [x]
        elif node.op in ("lt", "le"):
            own += [new[x] for x in node.args if x in tested]
        # Only the latest can be near enough to cancel, and so the work stays linear.
        vanishing[node] = list(dict.fromkeys(own))[-8:]
        for x in vanishing[node] if node.op in ("mul", "div") else ():
            if x.op != "const" and (rest := _without(new[node], x, -1)):
                new[node] = _without(rest, x, 1) or new[node]
    return [new[root] for root in roots]


def size_of(node: Node) -> Node | None:
    """The x of which this is |x|."""
    if node.op == "abs" or (node.op == "hypot" and ZERO in node.args):
        return node.args[node.args[0] is ZERO]
    if node.op == "sqrt" and node.args[0].op == "mul" and len(set(node.args[0].args)) == 1:
        return node.args[0].args[0]
    return None


def _divisors(order: Sequence[Node]) -> set[Node]:
    """The factors of all denominators, and the opposites of those that are differences."""
    found: set[Node] = set()
    for node in reversed(order):
        if node.op == "div":
            found.add(node.args[1])
        elif node.op in ("mul", "neg") and node in found:
            found.update(node.args)
    return found | {x.args[1] - x.args[0] for x in found if x.op == "sub"}


def _without(node: Node, x: Node, power: int, depth: int = 6) -> Node | None:
    """The node over x**power, where that is one of its factors. `power` is 1 or -1."""
    if node is ZERO and power > 0:
        return ZERO
    if power > 0 and (node is x or (node.op == x.op == "sub" and node.args == x.args[::-1])):
        return ONE if node is x else -ONE
    if not depth or node.op not in ("add", "sub", "select", "mul", "div", "neg"):
        return None
    terms, powers = node.args[-2:], [power, -power if node.op == "div" else power]
    rests = [_without(arg, x, k, depth - 1) for arg, k in zip(terms, powers, strict=False)]
    if node.op in ("add", "sub", "select"):
        return nodes.rebuild(node, [*node.args[:-2], *filter(None, rests)]) if all(rests) else None
    for k, rest in enumerate(rests):
        if rest:
            return nodes.rebuild(node, [*terms[:k], rest, *terms[k + 1 :]])
    return None
