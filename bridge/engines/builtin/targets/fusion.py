"""Joining passes over a long state into one loop.

Step control and the watches make dozens in a step, each of a few instructions. Alone, such a pass
waits for memory, or for its own running total. What is computed does not change.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from bridge.engines.builtin.language import I32, Buffer, Value, ir
from bridge.engines.builtin.targets.across import widened

_ZERO = Value("", I32, True, 0)


@dataclass
class _Effects:
    """On memory and on named values. A loop touches what is `astray` off its counter's entry."""

    read: set[object] = field(default_factory=set)
    written: set[object] = field(default_factory=set)
    astray: set[object] = field(default_factory=set)

    def note(self, statement: ir.Statement, counter: str | None = None) -> _Effects:
        match statement:
            case ir.Store(memory, index, value):
                self.touch(self.written, memory, index, counter)
                self.read.update(x.name for x in (*index, value))
            case ir.Let(target, op, args):
                if op == "load":
                    self.touch(self.read, args[0], args[1:], counter)
                self.read.update(x.name for x in args if isinstance(x, Value))
                self.written.add(target.name)
            case ir.For() | ir.Together():
                own = statement.counter.name if isinstance(statement, ir.For) else counter
                for inner in statement.body:
                    self.note(inner, own)
        return self

    def touch(
        self, how: set[object], memory: object, index: Sequence[Value], k: str | None
    ) -> None:
        key = Buffer if isinstance(memory, Buffer) else memory  # Buffers may overlap.
        how.add(key)
        if key is Buffer or index[0].name != k:
            self.astray.add(key)

    def shared(self, other: _Effects) -> set[object]:
        """What fixes the order of the two."""
        return self.written & other.read | other.written & self.read | self.written & other.written


def _length(statement: ir.Statement) -> int:
    """Of a loop over consecutive entries, and otherwise 0."""
    if isinstance(statement, ir.For) and statement.start.literal == 0 and widened(statement):
        return int(statement.stop.literal or 0)
    return 0


class _Joined:
    """A loop that may yet grow, and the statements that must follow it."""

    def __init__(self, first: ir.For, length: int) -> None:
        self.loop, self.length = replace(first, body=[*first.body]), length
        self.inside, self.after = _Effects().note(first), _Effects()
        self.following: list[ir.Statement] = []

    def takes(self, other: ir.For) -> bool:
        own = _Effects().note(other)
        common = own.shared(self.inside)
        if own.shared(self.after) or common & own.astray or common & self.inside.astray:
            return False
        self.loop.body += [ir.Let(other.counter, "add", (self.loop.counter, _ZERO)), *other.body]
        self.inside.note(other)
        return True

    def holds_back(self, statement: ir.Statement) -> bool:
        own = _Effects().note(statement)
        if waits := bool(own.shared(self.inside) or own.shared(self.after)):
            self.following.append(statement)
            self.after.note(statement)
        return waits


def _fused(statements: Sequence[ir.Statement]) -> Iterator[ir.Statement]:
    """What stands between two such loops goes before both if it can, or else after them."""
    joined = None
    for statement in statements:
        length = _length(statement)
        plain = isinstance(statement, ir.Let) and statement.op not in ("poll", "fetch_add")
        if joined and (plain or isinstance(statement, ir.Store) or 0 < length < joined.length):
            if not joined.holds_back(statement):
                yield statement
            continue
        loop = statement if isinstance(statement, ir.For) and length else None
        if joined and loop and length == joined.length and joined.takes(loop):
            continue
        yield from (joined.loop, *joined.following) if joined else ()
        if not (joined := loop and _Joined(loop, length)):
            yield statement
    yield from (joined.loop, *joined.following) if joined else ()


def fuse(block: list[ir.Statement]) -> None:
    """In place, with all blocks inside. Not for a subroutine, whose arrays may be the same."""
    block[:] = _fused(block)
    for statement in block:
        for inner in (getattr(statement, "test", None), getattr(statement, "body", None)):
            if inner:
                fuse(inner)
