"""What a variable holds where paths have left values that do not merge, or none."""

from __future__ import annotations

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.tracing.values import Value

UNBOUND: Value = type("Unbound", (), {"__repr__": lambda self: "<unbound>"})()


class Choice:
    """Values that cannot be merged, such as two strings, each with its condition.

    Exactly one condition holds. Code that loads a Choice is traced once for each option.
    """

    __slots__ = ("options",)

    def __init__(self, options: list[tuple[Node, Value]]) -> None:
        self.options = options

    def bound(self) -> Node:
        """The condition under which there is a value at all."""
        missing = next((c for c, value in self.options if value is UNBOUND), nodes.FALSE)
        return nodes.apply("not", missing)


def options(value: object) -> list[tuple[Node, Value]]:
    return value.options if type(value) is Choice else [(nodes.TRUE, value)]
