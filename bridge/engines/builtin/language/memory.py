"""Variables, local arrays, the kernel's arguments, and expressions over whole vectors."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bridge.engines.builtin.language.control import LONGEST_UNROLLED, each, each_lane, repeat, when
from bridge.engines.builtin.language.ir import BOOL, I32, Store, Type, builder
from bridge.engines.builtin.language.values import (
    Operand,
    Scalar,
    Value,
    constant,
    emit,
    is_uniform,
    muladd,
    select,
)

Index = Scalar | int
# Entries that are computed side by side share their coefficients, and still fit the registers.
SIDE_BY_SIDE = 4
# A reduction in a loop keeps running totals that fill a vector, or a few from LONG entries on. It
# does so at every SIMD width, so that all give the same bits.
FEW_TOTALS, MANY_TOTALS, LONG = 8, 32, 256
Fold = Callable[[Value, Value], Value]
_FIRST = Value("", I32, True, 0)


def _lifted(
    op: Callable[[Value, Value], Value],
) -> tuple[Callable[[Vector, Vector | Operand], Vector], ...]:
    return (lambda a, b: elementwise(op, a, b)), (lambda a, b: elementwise(op, b, a))


class Vector:
    """A recipe for `size` entries. Nothing is computed until it is assigned, indexed or reduced."""

    __array_ufunc__ = None

    def __init__(self, size: int, entry: Callable[[Any], Value]) -> None:
        self.size, self._entry = size, entry

    def __getitem__(self, index: Index) -> Value:
        return self._entry(index)

    def entries(self, indices: Sequence[Index]) -> list[Value]:
        """Several at once, an operation at a time."""
        return [self[index] for index in indices]

    __add__, __radd__ = _lifted(operator.add)
    __sub__, __rsub__ = _lifted(operator.sub)
    __mul__, __rmul__ = _lifted(operator.mul)
    __truediv__, __rtruediv__ = _lifted(operator.truediv)

    def __abs__(self) -> Vector:
        return elementwise(abs, self)

    def part(self, start: Index, size: int) -> Vector:
        return Vector(size, lambda index: self[index + start])

    def any(self) -> Value:
        """Whether some entry is true, or is a number other than 0."""
        truths = elementwise(lambda x: x if x.type == BOOL else x.ne(0), self)
        return truths.reduce(operator.or_, constant(False, BOOL))

    def reduce(self, fold: Fold, initial: Value, merge: Fold | None = None) -> Value:
        """In any order, and with `initial` any number of times.

        `merge` joins two totals, if `fold` cannot.
        """
        if self.size > LONGEST_UNROLLED:
            totals = Local("totals", initial.type, FEW_TOTALS if self.size < LONG else MANY_TOTALS)
            totals.set(initial)
            for index, value in _computed(self, self.size):
                slot = index & (totals.size - 1)
                totals[slot] = fold(totals[slot], value)
            return totals.reduce(merge or fold, initial)
        total = Var("total", initial.type, initial)
        for _, value in _computed(self, self.size):
            total.set(fold(total.get(), value))
        return total.get()


class _Mapped(Vector):
    def __init__(self, function: Callable[..., Value], *operands: Vector | Operand) -> None:
        self.size = next(operand.size for operand in operands if isinstance(operand, Vector))
        self.function = function
        self.operands = [x.get() if isinstance(x, Scalar) else x for x in operands]

    def __getitem__(self, index: Index) -> Value:
        return self.entries([index])[0]

    def entries(self, indices: Sequence[Index]) -> list[Value]:
        columns = [
            x.entries(indices) if isinstance(x, Vector) else [x] * len(indices)
            for x in self.operands
        ]
        return list(map(self.function, *columns))


def elementwise(function: Callable[..., Value], *operands: Vector | Operand) -> Vector:
    return _Mapped(function, *operands)


def _computed(vector: Vector, size: int) -> Iterator[tuple[Index, Value]]:
    """The first `size` entries, with their indices."""
    if size > LONGEST_UNROLLED:
        with repeat(0, size, independent=True) as index:
            yield index, vector[index]
        return
    for start in range(0, size, SIDE_BY_SIDE):
        indices = range(start, min(start + SIDE_BY_SIDE, size))
        yield from zip(indices, vector.entries(indices), strict=True)


def vector_of(*values: Scalar) -> Vector:
    """The values as a vector, for constant indices only."""
    return Vector(len(values), [value.get() for value in values].__getitem__)


def combine(
    weights: Sequence[Operand], vectors: Sequence[Vector], start: Vector | None = None
) -> Vector:
    """`start` plus the weighted sum of the vectors, without the terms whose weight is 0."""
    total = start
    for weight, vector in zip(weights, vectors, strict=True):
        if isinstance(weight, Scalar) or weight != 0:
            total = vector * weight if total is None else elementwise(muladd, weight, vector, total)
    return elementwise(lambda x: constant(0, x.type), vectors[0]) if total is None else total


def _as_index(index: Index) -> Value:
    return index.get() if isinstance(index, Scalar) else Value("", I32, True, int(index))


def _load(memory: Local | Buffer | Indices, index: tuple[Value, ...]) -> Value:
    if is_uniform(*index) or (len(index) == 1 and memory.type.kind == "f"):
        return emit("load", memory.type, memory, *index)
    gathered = Var("gathered", memory.type)
    with each_lane():
        gathered.set(_load(memory, index))
    return gathered.get()


class Local(Vector):
    """An array that each lane has to itself, or with `uniform` one that a thread's lanes share.

    A store to a `loose` one may also write the lanes that are switched off. A `cold` one is little
    used, and should not take up registers. One that is declared in a loop lasts for a round of it.
    """

    def __init__(
        self,
        name: str,
        type: Type,
        size: int,
        *,
        uniform: bool = False,
        loose: bool = False,
        cold: bool = False,
    ) -> None:
        here = builder()
        self.name, self.type, self.size, self.loose = here.name(name), type, size, loose
        self.uniform = uniform or here.lanes is not None
        self.depth, self.loops, self.cold = here.depth, here.loops, cold
        here.function.locals.append(self)

    @classmethod
    def of(cls, name: str, type: Type, vector: Vector, cold: bool = False) -> Local:
        local = cls(name, type, vector.size, cold=cold)
        local.set(vector)
        return local

    @property
    def masked(self) -> bool:
        """Whether lanes that are switched off here may still need what it holds."""
        return not (self.uniform or self.loose) and builder().depth > self.depth

    def __getitem__(self, index: Index) -> Value:
        return _load(self, (_as_index(index),))

    def __setitem__(self, index: Index, value: Operand) -> None:
        at, new = _as_index(index), constant(value, self.type)
        if not is_uniform(at):
            with each_lane():
                self[at] = new
        elif is_uniform(new) or not self.uniform:
            builder().block.append(Store(self, (at,), new, self.masked))
        else:
            raise TypeError(f"{self.name} is uniform and cannot take a varying value")

    def set(self, source: Vector | Operand, start: Index = 0, size: int | None = None) -> None:
        """Fill all entries, or `size` of them from `start` on."""
        if not isinstance(source, Vector):
            filler = constant(source, self.type)
            source = Vector(self.size, lambda _: filler)
        size = self.size if size is None else size
        for index, value in _computed(source, size):
            self[index if isinstance(start, int) and not start else start + index] = value


def set_together(targets: Sequence[Local], sources: Sequence[Vector]) -> Sequence[Local]:
    """Fill them all in one pass, in which what the sources share is fetched from memory once."""
    rows = elementwise(lambda *row: row, *sources)  # type: ignore[arg-type]
    for index, row in _computed(rows, rows.size):
        for target, value in zip(targets, row, strict=True):  # type: ignore[call-overload]
            target[index] = value
    return targets


def locals_of(name: str, type: Type, sources: Sequence[Vector]) -> Sequence[Local]:
    return set_together([Local(name, type, x.size) for x in sources], sources)


class Indices(Vector):
    """Whole numbers that are known when the kernel is written. Any function may read them."""

    uniform, type = True, I32

    def __init__(self, values: ArrayLike) -> None:
        self.values = np.asarray(values, "<i4")
        self.size = len(self.values)
        self.name = f"indices_{hashlib.sha256(self.values.data).hexdigest()[:16]}"

    def __getitem__(self, index: Index) -> Any:
        """A Python integer for one."""
        return self.values.item(index) if isinstance(index, int) else _load(self, (index.get(),))


def indices(values: ArrayLike) -> Vector:
    """`Indices`, or a formula where they are evenly spaced."""
    table = Indices(values)
    start, steps = table[0], set(np.diff(table.values).tolist()) or {0}
    if len(steps) > 1:
        return table
    (step,) = steps
    return Vector(table.size, lambda k: (k if step == 1 else k * step) + start if step else start)


def wholes(values: ArrayLike) -> Vector:
    """`indices` to compute with: every entry is a Value."""
    table = indices(values)
    return Vector(table.size, lambda k: constant(table[k], I32))


def among(slots: ArrayLike, size: int) -> Vector:
    """Whether each entry is one of these."""
    return elementwise(Value.ne, wholes(np.isin(range(size), slots)), 0)


class Var(Scalar):
    """A scalar variable. It may be `uniform` or `cold`, as a Local may."""

    def __init__(self, name: str, type: Type, initial: Operand | None = None, **kind: bool) -> None:
        self.type = type
        self._cell = Local(name, type, 1, **kind)
        if initial is not None:
            self.set(initial)

    def get(self) -> Value:
        return emit("load", self.type, self._cell, _FIRST)

    def set(self, value: Operand) -> None:
        self._cell[0] = value

    def increase(self, amount: Operand = 1) -> None:
        """`set(self + amount)` for a counter. Idle lanes add 0, which is cheaper than a blend."""
        added = select(emit("active", BOOL, self._cell), constant(amount, self.type), 0)
        builder().block.append(Store(self._cell, (_FIRST,), self + added, False))


class Buffer:
    """An array that the caller passes to the kernel, with its last axis contiguous.

    A `streamed` output is never read, and a trajectory writes long runs of it in order.
    """

    uniform = True

    def __init__(
        self,
        name: str,
        type: Type,
        dimensions: int,
        *,
        output: bool = False,
        streamed: bool = False,
    ) -> None:
        here = builder()
        self.name, self.type = here.name(name), type
        self.dimensions, self.output, self.streamed = dimensions, output, streamed
        here.function.parameters.append(self)

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Value:
        return _load(self, _as_indices(index))

    def __setitem__(self, index: Index | tuple[Index, ...], value: Operand) -> None:
        at, new = _as_indices(index), constant(value, self.type)
        if is_uniform(new, *at):
            builder().block.append(Store(self, at, new, False))
        else:
            with each_lane():
                self[at] = new

    def read(self, size: int, *index: Index) -> Local:
        """The row that each active lane names."""
        at = _as_indices(index)
        row, shared = Local("row", self.type, size), emit("shared", BOOL, self)
        with when(shared):
            for column in each(size):
                row[column] = self[(0, *at[1:], column)]
        with when(~shared), each_lane():
            for column in each(size):
                row[column] = self[(*at, column)]
        return row

    def write(self, vector: Vector, *index: Index) -> None:
        """Write to the row that each active lane names."""
        at = _as_indices(index)
        in_memory = isinstance(vector, Local) and vector.size > LONGEST_UNROLLED
        row = vector if in_memory else Local.of("row", self.type, vector)
        with each_lane():
            for column in each(row.size):
                self[(*at, column)] = row[column]

    def poll(self, index: int) -> Value:
        """An entry that another thread may have changed."""
        return emit("poll", self.type, self, _as_index(index))

    def fetch_add(self, index: int, amount: Scalar) -> Value:
        """Add to an entry that other threads add to, and return what it held."""
        return emit("fetch_add", self.type, self, _as_index(index), amount.get())


def _as_indices(index: Index | tuple[Index, ...]) -> tuple[Value, ...]:
    return tuple(map(_as_index, index if isinstance(index, tuple) else (index,)))


def argument(name: str, type: Type) -> Value:
    """A number that the caller passes to the kernel."""
    here = builder()
    value = Value(here.name(name), type, True)
    here.function.parameters.append(value)
    return value
