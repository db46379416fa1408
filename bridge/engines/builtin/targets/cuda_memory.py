"""Which of a GPU thread's arrays lie in its block's shared memory. The compiler places the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from bridge.engines.builtin.language import Local, ir
from bridge.engines.builtin.targets.slots import long_arrays

BLOCK = 128  # threads: four warps, which fit a multiprocessor's registers whatever each takes
STATIC_BYTES = 48 * 2**10  # that a block may declare, and that every card has
MOST_COLD = 4  # entries of a cold Local in shared memory; more would leave room for fewer blocks
COLD_BYTES = 28 * 2**10  # for all of those: what the rings of saved rows leave
ROUNDS = 8  # a guess at those of a loop that has no count
LEAST_SHARE = 0.2  # of the traffic of long arrays, for which it pays to run fewer blocks at once


def usual(body: Sequence[ir.Statement], times: float = 1) -> Iterator[tuple[ir.Statement, float]]:
    """The statements outside rare blocks, and about how often each runs. A `For` counts once."""
    for statement in body:
        yield statement, times
        match statement:
            case ir.If(_, inner, skip, rare):
                yield from () if rare else usual(inner, times / (1 + skip))
            case ir.While(test, _, inner):
                yield from usual([*test, *inner], times * ROUNDS)
            case ir.For() | ir.Lanes():
                yield from usual(statement.body, times)


def cold_rows(locals: Iterable[Local]) -> dict[Local, int]:
    """What would waste registers, with the length of its rows. Odd ones fall in different banks."""
    rows, room = {}, COLD_BYTES // BLOCK
    for local in locals:
        needed = (local.size | 1) * local.type.itemsize
        if local.cold and 0 < local.size <= MOST_COLD and needed <= room:
            rows[local], room = local.size | 1, room - needed
    return rows


def busiest(kernel: ir.Function, guests: Mapping[Local, Local], room: int) -> list[Local]:
    """Long arrays of one type that fit a thread's `room` bytes, and are used most for their size.

    All threads' arrays together outgrow the caches, so each use of the others waits for memory.
    """
    passes: defaultdict[Local, float] = defaultdict(float)
    for statement, times in usual(kernel.body):
        if isinstance(statement, ir.Let | ir.Call | ir.Store):
            for local in long_arrays(statement):
                at = statement.index if isinstance(statement, ir.Store) else statement.args
                single = not isinstance(statement, ir.Call) and at[-1].literal is not None  # type: ignore[union-attr]
                passes[guests.get(local, local)] += times / local.size if single else times
    chosen: list[Local] = []
    for local in sorted(passes, key=passes.__getitem__, reverse=True):
        entries = sum(x.size for x in chosen) + local.size | 1
        if all(x.type == local.type for x in chosen) and entries * local.type.itemsize <= room:
            chosen.append(local)
    taken, whole = (sum(passes[x] * x.size for x in some) for some in (chosen, passes))
    return chosen if taken >= LEAST_SHARE * whole else []
