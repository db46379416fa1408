"""The methods of lists, dicts, sets and deques."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.graph import nodes
from bridge.tracing.interpreter import calls, items, operations
from bridge.tracing.interpreter.heap import heap
from bridge.tracing.interpreter.locations import writable
from bridge.tracing.refusals import traced_shape
from bridge.tracing.values import Keywords, Value
from bridge.tracing.values.arrays import Masked, Maybe, is_traced

_WRITING = {
    *("append", "extend", "insert", "pop", "remove", "clear", "reverse", "sort"),
    *("update", "setdefault", "popitem", "move_to_end", "add", "discard"),
    *("appendleft", "extendleft", "popleft", "rotate"),
    *("__setitem__", "__delitem__", "__iadd__", "__imul__", "__ior__", "__iand__", "__isub__"),
}


def call_method(owner: Value, name: str, args: Sequence[Value], keywords: Keywords) -> Value:
    if args and name in ("get", "pop", "setdefault", "count", "index", "remove", "discard"):
        operations.require_findable(owner, args[0])
    if name == "get" and isinstance(owner, dict):
        return items.lookup(owner, *args)
    # Only adding makes sense where some entries are there under a condition.
    adds = name in ("append", "extend", "__iadd__", "__setitem__")
    if not adds and heap().resolve(owner) is not owner:
        raise traced_shape()
    if name == "index" and len(args) == 1 and is_traced((owner, *args)):
        found = [operations.condition(operations.binary("eq", x, *args)) for x in owner]
        return items.get_item(Masked(tuple(map(nodes.as_bool, found)), range(len(found))), 0)
    if name in _WRITING:
        writable(owner, True)
    if isinstance(owner, list) and name in ("extend", "__iadd__"):
        args = [list(operations.iterate(args[0], maybe=True))]
        if Maybe in map(type, args[0]):
            heap().mark_ragged(owner)
    if isinstance(owner, list) and name == "sort":
        owner[:] = calls.call(sorted, [owner], keywords)
        return None
    if name in ("update", "extend", "extendleft"):
        args = [x if type(x) is list else heap().resolve(x) for x in args]
    result = getattr(owner, name)(*args, **keywords)
    return calls.note_created(result) if name == "copy" else result
