"""`1 - exp(-x)` and `log(1 + x)`, which in Float32 are 0 for an x that is merely small."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from bridge.graph import nodes
from bridge.graph.nodes import ONE, Node, apply


def without_cancellation(roots: Sequence[Node]) -> Sequence[Node]:
    """Not where another term shares the rounding, nor in a divisor, whose 0 calls for Float64."""
    order = nodes.ordered(roots)
    if not any(x.op in ("exp", "log") for x in order):
        return roots
    uses = Counter(y for x in order for y in x.args)
    divisors = {*nodes.ordered(x.args[1] for x in order if x.op == "div")}

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op not in ("sub", "log") or node in divisors:
            return None
        other = node.args[args[0] is ONE and node.op == "sub"]
        if node.op == "sub" and ONE in args and other.op == "exp" and uses[other] == 1:
            less_one = apply("expm1", *args[args[0] is ONE].args)
            return -less_one if args[0] is ONE else less_one
        if node.op == "log" and (x := args[0]).op == "sub" and x.args[0] is ONE:
            return apply("log1p", -x.args[1])
        if node.op == "log" and x.op == "add" and ONE in x.args:
            return apply("log1p", x.args[x.args[0] is ONE])
        return None

    return nodes.rewritten(roots, rule)
