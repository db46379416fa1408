"""One value out of the values that two paths hold."""

from __future__ import annotations

from enum import Enum
from functools import partial
from types import MethodType

import numpy as np

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.structure.arrays import is_table
from bridge.tracing.interpreter.heap import heap
from bridge.tracing.values import Value
from bridge.tracing.values.arrays import each, is_traced
from bridge.tracing.values.choice import Choice, options
from bridge.tracing.values.labelled import aligned
from bridge.tracing.values.scalars import NUMBERS, Scalar, select, where

# Larger constant arrays stay tables, and the code that uses them is traced for each.
LARGEST_MERGED_TABLE = 256


def mergeable(a: Value, b: Value) -> bool:
    if isinstance(a, Enum) or isinstance(b, Enum):  # As a mere number, it would fail `is`.
        return a is b
    if a is b or (isinstance(a, NUMBERS) and isinstance(b, NUMBERS)):
        return True
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        kinds = {a.dtype.kind, b.dtype.kind}
        if a.shape != b.shape or not kinds <= set("biufcO"):
            return False
        small = a.size <= LARGEST_MERGED_TABLE or "O" in kinds
        return small and heap().is_intact(a) and heap().is_intact(b)
    if type(a) is not type(b):
        return False
    if is_table(a) and (is_traced(a) or is_traced(b)):
        same = all(x.equals(y) for x, y in zip(a.axes, b.axes, strict=True))
        return same and all(isinstance(x, NUMBERS) for y in (a, b) for x in y.to_numpy().flat)
    if isinstance(a, list | tuple):
        intact = heap().is_intact(a) and heap().is_intact(b)
        return intact and len(a) == len(b) and all(map(mergeable, a, b))
    return isinstance(a, str | range | MethodType) and a == b


def merge(condition: Node, a: Value, b: Value) -> Value:
    """`a if condition else b`, for any two values."""
    if a is b or condition.op == "const":
        return b if condition is nodes.FALSE else a
    if type(a) is Choice or type(b) is Choice or not mergeable(a, b):
        return _choice(condition, options(a), options(b))
    if isinstance(a, NUMBERS):
        same = type(a) is type(b) and not isinstance(a, Scalar) and repr(a) == repr(b)
        return a if same else where(condition, a, b)
    if isinstance(a, np.ndarray):
        merged = each(lambda x, y: where(condition, x, y), heap().resolve(a), heap().resolve(b))
        return heap().link(merged, a, b) if a.ndim else merged
    if is_table(a):
        return heap().link(aligned(partial(each, partial(where, condition)), a, b), a, b)
    if not isinstance(a, list | tuple):
        return a
    entries = [merge(condition, x, y) for x, y in zip(a, b, strict=True)]
    if isinstance(a, list):
        return heap().link(entries, a, b)
    return getattr(a, "_make", tuple)(entries)


def _choice(
    condition: Node, left: list[tuple[Node, Value]], right: list[tuple[Node, Value]]
) -> Value:
    found, unmatched = [], list(right)
    for in_left, a in left:
        k = next((k for k, (_, b) in enumerate(unmatched) if mergeable(a, b)), None)
        in_right, b = (nodes.FALSE, a) if k is None else unmatched.pop(k)
        found.append((select(condition, in_left, in_right), merge(condition, a, b)))
    found += [(select(condition, nodes.FALSE, in_right), b) for in_right, b in unmatched]
    found = [option for option in found if option[0] is not nodes.FALSE]
    return found[0][1] if len(found) == 1 else Choice(found)
