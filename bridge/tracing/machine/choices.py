"""One value out of the values that two paths hold."""

from __future__ import annotations

from types import MethodType
from typing import Any

import numpy as np

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.tracing.context import session
from bridge.tracing.values.arrays import each
from bridge.tracing.values.scalars import NUMBERS, Scalar, select, where

# Larger constant arrays stay tables, and the code that uses them is traced for each.
LARGEST_MERGED_TABLE = 256

UNBOUND: Any = type("Unbound", (), {"__repr__": lambda self: "<unbound>"})()


class Choice:
    """Values that cannot be merged, such as two strings, each with its condition.

    Exactly one condition holds. Code that loads a Choice is traced once for each option.
    """

    __slots__ = ("options",)

    def __init__(self, options: list[tuple[Node, Any]]) -> None:
        self.options = options

    def bound(self) -> Node:
        """The condition under which there is a value at all."""
        missing = next((c for c, value in self.options if value is UNBOUND), nodes.FALSE)
        return nodes.apply("not", missing)


def options(value: Any) -> list[tuple[Node, Any]]:
    return value.options if type(value) is Choice else [(nodes.TRUE, value)]


def mergeable(a: Any, b: Any) -> bool:
    if a is b or (isinstance(a, NUMBERS) and isinstance(b, NUMBERS)):
        return True
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        kinds = {a.dtype.kind, b.dtype.kind}
        if a.shape != b.shape or not kinds <= set("biufcO"):
            return False
        small = a.size <= LARGEST_MERGED_TABLE or "O" in kinds
        return small and session().memory.is_intact(a) and session().memory.is_intact(b)
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple):
        intact = session().memory.is_intact(a) and session().memory.is_intact(b)
        return intact and len(a) == len(b) and all(map(mergeable, a, b))
    return isinstance(a, str | range | MethodType) and a == b


def merge(condition: Node, a: Any, b: Any) -> Any:
    """`a if condition else b`, for any two values."""
    if a is b:
        return a
    if type(a) is Choice or type(b) is Choice or not mergeable(a, b):
        return _choice(condition, options(a), options(b))
    if isinstance(a, NUMBERS):
        same = type(a) is type(b) and not isinstance(a, Scalar) and repr(a) == repr(b)
        return a if same else where(condition, a, b)
    memory = session().memory
    if isinstance(a, np.ndarray):
        merged = each(lambda x, y: where(condition, x, y), memory.resolve(a), memory.resolve(b))
        return memory.link(merged, a, b) if a.ndim else merged
    if not isinstance(a, list | tuple):
        return a
    entries = [merge(condition, x, y) for x, y in zip(a, b, strict=True)]
    if isinstance(a, list):
        return memory.link(entries, a, b)
    return type(a)(*entries) if hasattr(a, "_fields") else tuple(entries)


def _choice(condition: Node, left: list[tuple[Node, Any]], right: list[tuple[Node, Any]]) -> Any:
    found, unmatched = [], list(right)
    for in_left, a in left:
        k = next((k for k, (_, b) in enumerate(unmatched) if mergeable(a, b)), None)
        in_right, b = (nodes.FALSE, a) if k is None else unmatched.pop(k)
        found.append((select(condition, in_left, in_right), merge(condition, a, b)))
    found += [(select(condition, nodes.FALSE, in_right), b) for in_right, b in unmatched]
    found = [option for option in found if option[0] is not nodes.FALSE]
    return found[0][1] if len(found) == 1 else Choice(found)
