"""Joining passes over a long state into one loop.

Step control and the watches make dozens in a step, each of a few instructions. Alone, such a pass
waits for memory, or for its own running total. What is computed does not change.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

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
                for inner in statement.body:
                    self.note(inner, getattr(statement, "counter", _ZERO).name or counter)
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
    whole = isinstance(statement, ir.For) and statement.start.literal == 0 and widened(statement)
    return int(statement.stop.literal or 0) if whole else 0  # type: ignore[union-attr]


def fused(statements: Sequence[ir.Statement]) -> Iterator[ir.Statement]:
    """What stands between two such loops goes before both if it can, or else after them."""
    held: list[ir.Statement] = []  # the loop that may yet grow, and what must follow it
    joined: ir.For
    size, inside, after = 0, _Effects(), _Effects()
    for statement in statements:
        length = _length(statement)
        plain = isinstance(statement, ir.Let) and statement.op not in ("poll", "fetch_add")
        if size and (plain or isinstance(statement, ir.Store) or 0 < length <= size):
            own = _Effects().note(statement)
            common, waits = own.shared(inside), own.shared(after)
            if length < size:
                if common or waits:
                    held.append(statement)
                    after.note(statement)
                else:
                    yield statement
                continue
            if not (waits or common & own.astray or common & inside.astray):
                assert isinstance(statement, ir.For)
                same = ir.Let(statement.counter, "add", (joined.counter, _ZERO))
                joined.body += [same, *statement.body]
                inside.note(statement)
                continue
        yield from held
        held, size = [], length
        if isinstance(statement, ir.For) and length:
            joined = ir.For(statement.counter, _ZERO, statement.stop, [*statement.body], True)
            held, inside, after = [joined], _Effects().note(statement), _Effects()
        else:
            yield statement
    yield from held
