"""Members that a GPU can put together itself, from the columns in which they differ."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy as np

from bridge.engines.builtin.targets import cuda, pinned
from bridge.engines.interface import Array, Batch, DType, TracedProblem
from bridge.ensemble.members import Members, members_of
from bridge.ensemble.sources import GridSource, Source
from bridge.ensemble.variation import nan_proof_slots
from bridge.errors import BridgeError
from bridge.structure import tables, to_numpy
from bridge.structure.arrays import is_on_gpu

Column = tuple[str, int, Array]  # "u0" or "p", the first slot, and (trajectory, slot)


@dataclass(frozen=True)
class Columns:
    """Copies of the user's arrays: on the GPU if they were there, and else in pinned memory."""

    base: TracedProblem
    numbers: range
    first: Members
    columns: Sequence[Column]
    read: Sequence[int]  # the slots of p that the solve depends on

    @classmethod
    def of(cls, source: Source, numbers: range, read: Sequence[int]) -> Columns | None:
        """None unless the members come from plain arrays of reals. Those need no reading."""
        base, given = source.base, getattr(source, "given", {} if type(source) is Source else None)
        if given is None or "tspan" in given or base.model.table_points:
            return None
        if any(leaf.complex for leaf in (*base.state.leaves, *base.parameters.leaves)):
            return None
        found = []
        # The host's reader raises such an error again, about the whole array; or it finds room.
        with suppress(BridgeError), cuda.reported():
            for name, table in given.items():
                root = (base.state if name == "u0" else base.parameters).root
                named = isinstance(table, Mapping)
                for field, column in (
                    tables.matched_columns(root, table) if named else [(root, table)]
                ):
                    if isinstance(column, int | float):
                        continue  # the first member has it
                    if (plain := _plain(column)) is None or plain[:1].size != field.size:
                        return None
                    if plain.dtype != bool and any(x.dtype == bool for x in field.leaves()):
                        return None  # whose values must be checked
                    found.append((name, field.start, plain[numbers.start : numbers.stop]))
            if not (first := source.take(numbers[:1])).variants:
                copies = [(name, slot, _copied(x, base.dtype)) for name, slot, x in found]
                made = cls(base, numbers, first, copies, read)
                return made if made.telling else None
        return None

    def part(self, numbers: Sequence[int]) -> list[Column]:
        start, at = self.numbers.start, None
        if isinstance(numbers, range) and numbers.step == 1:
            at = slice(numbers.start - start, numbers.stop - start)
        rows = at or np.asarray(numbers, int) - start
        return [(name, slot, values[rows]) for name, slot, values in self.columns]

    def take(self, numbers: Sequence[int]) -> Members:
        columns = [(name, slot, to_numpy(values)) for name, slot, values in self.part(numbers)]
        return members_of(self.base, numbers, None, **assembled(np, self.first, columns))

    @cached_property
    def telling(self) -> Members:
        """A few members, which fail each check of values that any member fails."""
        model, start = self.base.model, self.numbers.start
        found, ends = {start, self.numbers[-1]}, self.take([start, self.numbers[-1]])
        # Where these two do not differ, some other member may.
        u0_differs, p_differs = (x[0] != x[-1] for x in (ends.u0, ends.p))
        compared: Mapping[str, Iterable[int]] = {
            "u0": () if u0_differs.any() else range(ends.u0.shape[1]),
            "p": model.frozen if p_differs[list(self.read)].any() else range(ends.p.shape[1]),
        }
        for name, slot, values in self.columns:
            own = range(slot, slot + values.shape[1])
            for k in (k - slot for k in compared[name] if k in own):
                found.add(start + int((values[:, k] != values[0, k]).argmax()))
            for k in (k - slot for k in nan_proof_slots(model) if name == "p" and k in own):
                found.add(start + int(np.isnan(values[:, k]).argmax()))
        return ends if len(found) < 3 else self.take(sorted(found))


def grid_columns(source: GridSource, numbers: range) -> Iterable[Column]:
    """On the GPU. Of each axis, only the values that these members have are sent."""
    cp, run = cuda.cupy(), source.count
    places = cp.arange(numbers.start, numbers.stop)
    for axis in source.axes:
        run //= (size := len(axis.values))
        first = numbers.start // run
        count = min(numbers[-1] // run - first + 1, size)
        with np.errstate(over="ignore"):
            values = axis.values[np.arange(first, first + count) % size].astype(source.base.dtype)
        yield *axis.place, cp.asarray(values)[(places // run - first) % count][:, None]


def assembled(
    library: ModuleType, like: Members | Batch, columns: Iterable[Column]
) -> dict[str, Array]:
    """The u0 and p that have columns, with the other slots of `like`. By NumPy or CuPy."""
    rows: dict[str, Array] = {}
    for name, slot, values in columns:
        row = getattr(like, name)[0]
        if values.shape[1] == row.size:
            rows[name] = values
            continue
        if name not in rows:
            rows[name] = library.empty((len(values), row.size), row.dtype)
            rows[name][:] = library.asarray(row)
        rows[name] = library.asarray(rows[name])
        rows[name][:, slot : slot + values.shape[1]] = library.asarray(values)
    return rows


def _plain(column: tables.Table) -> Array | None:
    if is_on_gpu(column) and not cuda.on_gpu(column):
        with suppress(TypeError):  # a type that CuPy lacks
            column = cuda.cupy().from_dlpack(column.detach())
    known = type(column) is np.ndarray or cuda.on_gpu(column)
    return column if known and column.ndim and column.dtype.kind in "biuf" else None


def _copied(values: Array, dtype: DType) -> Array:
    """A result keeps its inputs, which the user may go on to change."""
    if cuda.on_gpu(values):
        copy = cuda.cupy().array(values, dtype, order="C")
    else:
        copy = pinned.copy(cuda.cupy(), values, dtype)
    return copy.reshape(len(values), math.prod(values.shape[1:]))
