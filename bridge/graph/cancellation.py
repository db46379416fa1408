"""`1 - exp(-x)` and `log(1 + x)`, which in Float32 are 0 for an x that is merely small."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.graph import nodes
from bridge.graph.nodes import ONE, Node, apply


def without_cancellation(roots: Sequence[Node]) -> Sequence[Node]:
    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op == "sub" and ONE in args and (other := args[args[0] is ONE]).op == "exp":
            less_one = apply("expm1", *other.args)
            return -less_one if args[0] is ONE else less_one
        if node.op == "log" and (x := args[0]).op in ("add", "sub") and x.args[0] is ONE:
            return apply("log1p", x.args[1] if x.op == "add" else -x.args[1])
        if node.op == "log" and args[0].op == "add" and args[0].args[1] is ONE:
            return apply("log1p", args[0].args[0])
        return None

    needed = any(x.op in ("exp", "log") for x in nodes.ordered(roots))
    return nodes.rewritten(roots, rule) if needed else roots
