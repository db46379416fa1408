"""Members whose p is long, as with a table in it, and differs in only a few slots."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bridge.engines.interface import Array, Batch, distinct, spread
from bridge.results.run import Inputs

FEWEST_SLOTS = 64  # A shorter p is small beside the rest of a result.
PIECE_REALS = 2**23  # of p that are whole at one time, which is about a chunk


def pieces(count: int, slots: int) -> list[range]:
    """Of this many members. There are several only where their p is worth making compact."""
    step = count if slots < FEWEST_SLOTS else 1 + PIECE_REALS // slots
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def differing(rows: Array, first: Array) -> Array:
    """The columns in which some row differs from `first`. NaN equals itself."""
    bits = f"i{rows.itemsize}"
    return np.flatnonzero((distinct(rows).view(bits) != first.view(bits)).any(axis=0))


def joined(parts: Sequence[Array]) -> Array:
    """As `np.concatenate`, but a row that all share stays shared."""
    rows = [distinct(x) for x in parts]
    if all(len(x) == 1 and x.tobytes() == rows[0].tobytes() for x in rows):
        return spread(rows[0], sum(map(len, parts)))
    return np.concatenate(parts)


@dataclass(frozen=True)
class Varied:
    """Rows, as the first of them and the columns in which others differ from it."""

    first: Array  # (1, slot)
    slots: Array
    values: Array  # (row, varied slot)

    @classmethod
    def of(cls, parts: Iterable[Array]) -> Varied:
        found: list[Varied] = []
        for rows in parts:
            first = found[0].first if found else rows[:1].copy()
            found.append(cls(first, slots := differing(rows, first), rows[:, slots]))
        slots, start = np.unique(np.concatenate([x.slots for x in found])), 0
        values = np.empty((sum(len(x.values) for x in found), len(slots)), first.dtype)
        while found:  # Each is let go as it is copied.
            part = found.pop(0)
            block = values[start : (start := start + len(part.values))]
            block[:], block[:, np.searchsorted(slots, part.slots)] = first[:, slots], part.values
        return cls(first, slots, values)

    def rows(self, which: slice | Array = slice(None)) -> Array:
        rows = self.first.repeat(len(values := self.values[which]), axis=0)
        rows[:, self.slots] = values
        return rows

    def columns(self, where: slice) -> Array:
        """Only one row, if none of them varies."""
        inside = np.isin(self.slots, wanted := np.arange(self.first.size)[where])
        values = self.values[: None if inside.any() else 1, inside]
        return Varied(
            self.first[:, where], np.searchsorted(wanted, self.slots[inside]), values
        ).rows()


@dataclass(frozen=True)
class Compact:
    """A Batch that makes its rows of p when it is sliced."""

    rest: Batch  # in which all have the first member's p
    p: Varied

    @classmethod
    def of(cls, inputs: Inputs) -> Compact | Batch:
        """Plain data, with as few copies of a long p as it takes."""
        if isinstance(inputs, Compact):
            return inputs
        if not (parts := pieces(len(inputs), inputs[:1].p.size))[1:]:
            return inputs[:]
        rest: list[Batch] = []

        def p_of(part: range) -> Array:
            batch = inputs[part.start : part.stop]
            rest.append(replace(batch, p=spread((rest or [batch])[0].p[:1].copy(), len(batch))))
            return batch.p

        p = Varied.of(map(p_of, parts))
        return cls(Batch(**{k: joined([getattr(x, k) for x in rest]) for k in vars(rest[0])}), p)

    @property
    def tspan(self) -> Array:
        return self.rest.tspan

    @property
    def grid(self) -> Array:
        return self.rest.grid

    def __len__(self) -> int:
        return len(self.rest)

    def __getitem__(self, which: slice | Array) -> Batch:
        return replace(self.rest[which], p=self.p.rows(which))
