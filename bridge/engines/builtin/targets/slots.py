"""Letting long arrays that are not needed at the same time lie in the same memory.

A step declares dozens and needs few at once. Apart, they would outgrow a cache.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from bridge.engines.builtin.language import Local, ir
from bridge.engines.builtin.language.control import LONGEST_UNROLLED


@dataclass(eq=False)
class _Span:
    """Of statements, by their numbers in the text."""

    first: int
    last: int


def long_arrays(statement: ir.Let | ir.Call | ir.Store) -> list[Local]:
    given = [statement.memory] if isinstance(statement, ir.Store) else statement.args
    return [x for x in given if isinstance(x, Local) and x.size > LONGEST_UNROLLED]


def _lives(body: Sequence[ir.Statement]) -> Iterator[tuple[Local, _Span]]:
    """From the first use to the last, and through each loop that may carry it round."""
    uses: defaultdict[Local, list[tuple[_Span, ...]]] = defaultdict(list)
    numbers = count()

    def walk(statements: Sequence[ir.Statement], loops: tuple[_Span, ...]) -> None:
        for statement in statements:
            at = next(numbers)
            match statement:
                case ir.Let() | ir.Call() | ir.Store():
                    for local in long_arrays(statement):
                        uses[local].append((*loops, _Span(at, at)))
                case ir.For() | ir.While():
                    span = _Span(at, at)
                    walk([*getattr(statement, "test", ()), *statement.body], (*loops, span))
                    span.last = next(numbers)
                case _:
                    walk(statement.body, loops)

    walk(body, ())
    for local, (first, *others) in uses.items():
        last = others[-1] if others else first
        common = sum(a is b for a, b in zip(first[:-1], last[:-1], strict=False))
        level = min(local.loops, common)
        yield local, _Span(first[level].first, last[level].last)


def hosts(function: ir.Function) -> dict[Local, Local]:
    """For each Local that can lie in an earlier one's memory, that one."""
    found, own = {}, set(function.locals)
    ends: defaultdict[object, dict[Local, int]] = defaultdict(dict)
    for local, life in sorted(_lives(function.body), key=lambda x: x[1].first):
        if local in own:
            alike = ends[local.type, local.size, local.uniform]
            free = [host for host, end in alike.items() if end < life.first]
            if free:  # The last to be used is the likeliest to be in the cache.
                found[local] = max(free, key=alike.__getitem__)
            alike[found.get(local, local)] = life.last
    return found
