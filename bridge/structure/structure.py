"""The Structure: how one kind of value maps to a flat row of reals."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe
from bridge.structure import tables
from bridge.structure.arrays import (
    REAL_TYPES,
    Array,
    Structured,
    by_label,
    read,
)
from bridge.structure.discover import discover, parameter_leaf, sharing, state_leaf
from bridge.structure.fields import Container, Field, Items, Keyed, Numbers, Record
from bridge.structure.partition import ArrayPartition


class Structure:
    """The layout of a state or of a set of parameters.

    Each real takes one slot and each complex number two. What is not a number takes none, and
    must be the same in every value. `shape` is the array shape, or (size,) if there is none.
    """

    def __init__(self, root: Field) -> None:
        self.root, self.size = root, root.size
        self.traces: dict[str, Any] = {}  # the tracer's, of f and a condition, with this as their p
        self.aftermath: Any = None  # the tracer's, of all functions but the effects
        self.is_written = False  # whether, as p, one of the traced functions changes it
        self.leaves = list(root.leaves())
        self.shape = root.shape if isinstance(root, Numbers) else (root.size,)
        inexact = {leaf.dtype.char for leaf in self.leaves if leaf.dtype.kind in "fc"}
        self.single = bool(inexact) and inexact <= {"f", "F"}
        self.vector = isinstance(root, Numbers) and root.shape == (root.size,)
        self.flat = isinstance(root, Container) and root.flat
        self._all_floats = all(leaf.dtype.kind == "f" for leaf in self.leaves)
        # The slots that were given as bools, and as those or as integers.
        self.bools = [k for leaf in self.leaves if leaf.dtype.kind == "b" for k in leaf.slots]
        self.wholes = [k for leaf in self.leaves if leaf.dtype.kind in "biu" for k in leaf.slots]

    @cached_property
    def names(self) -> list[str]:
        """How a user would write each slot."""
        return [name for leaf in self.leaves for name in leaf.names()]

    def flatten(self, value: Structured) -> NDArray[np.float64]:
        """The slots of `value`, which must be laid out in this structure."""
        row = np.empty(self.size)
        self.root.write(row, value)
        return self.checked(row)

    def checked(self, rows: Array) -> Array:
        """The rows, if their bools are still bools. In NumPy, True + True is True."""
        if self.bools and (odd := ((x := rows[..., self.bools]) != 0) & (x != 1)).any():
            raise BridgeTypeError(
                f"{self.names[self.bools[odd.nonzero()[-1][0]]]} must be a bool, as in the base "
                f"problem; got {x[odd][0]:g}. Give it as a float in the base problem too."
            )
        return rows

    def per_slot(self, value: Structured, name: str, kinds: str = "fiu") -> Array:
        """A row from one value for all components, or one for each. `kinds` are NumPy's."""
        row = np.empty(self.size)
        expected = f"{name} must be one number, or one for each component of u0 {self.shape}"

        def store(field: Field, part: Structured) -> None:
            array, shape = read(part, name, expected), getattr(field, "shape", self.shape)
            if array.dtype.kind not in kinds or array.shape not in ((), shape):
                raise BridgeValueError(f"{expected}; got {array.dtype} of shape {array.shape}.")
            # A complex number has two slots.
            row[field.start :][: field.size] = array.repeat(field.size // max(array.size, 1))

        labelled = isinstance(value, ArrayPartition) or by_label(value) is not None
        if labelled or type(value) is getattr(self.root, "cls", None):
            try:
                self.root.match(value, store)
            except BridgeError as error:
                raise type(error)(f"{name} must be laid out like u0: {error}") from None
        else:
            store(self.root, value)
        return row

    def writer(self, rows: NDArray[np.float64]) -> Callable[[int, Structured], None]:
        """`write(k, value)`, which is `rows[k] = flatten(value)`, and fast for plain values."""
        write, bools, cells = _writer(self.root, rows), self.bools, rows.data

        def write_checked(k: int, value: Structured) -> None:
            write(k, value)
            for slot in bools:
                if cells[k, slot] not in (0.0, 1.0):
                    self.checked(rows[k])

        return write_checked if bools else write

    def copy(self, value: Structured) -> Structured:
        """A copy that shares no mutable numbers with `value`."""
        cls, root = type(value), self.root
        if isinstance(root, Numbers):
            if cls is np.ndarray and value.dtype == root.dtype:
                return value.copy()
            if cls is list and root.dtype.char == "d" and REAL_TYPES.issuperset(map(type, value)):
                return np.array(value, root.dtype)
        elif self.flat and cls is root.cls:  # type: ignore[attr-defined]
            plain = cls is list or cls is tuple or cls is dict
            if plain and REAL_TYPES.issuperset(map(type, value.values() if cls is dict else value)):
                return cls(value)
        return root.copy(value)

    def rows(self, table: tables.Table, base_row: Array, dtype: DTypeLike) -> Array:
        """A new (trajectories, size) array. A field with no column keeps its `base_row` value."""
        count = tables.length(self.root.path, table)
        if tables.has_columns(table):
            rows = np.empty((count, self.size), dtype)
            rows[:] = base_row
            tables.write_columns(self.root, table, rows)
        elif isinstance(table, list | tuple) and not REAL_TYPES.issuperset(map(type, table)):
            rows = np.empty((count, self.size))
            tables.write_each(self.writer(rows), table)
        elif isinstance(self.root, Numbers) and self.root.complex:
            rows = np.empty((count, self.size), dtype)
            self.view(rows)[...] = self.root.checked(table, (count,))
        else:
            rows = np.array(self._real_rows(table), dtype, order="C").reshape(count, self.size)
        return self.checked(rows).astype(dtype, copy=False)

    def _real_rows(self, table: tables.Table) -> Array:
        name, size = self.root.path, self.size
        if any(leaf.complex for leaf in self.leaves):
            raise BridgeTypeError(
                f"{name} has complex fields, so give a list of values or a dict of columns; "
                f"got {describe(table)}."
            )
        array = read(table, name)
        if array.dtype.kind == "c":
            raise BridgeTypeError(
                f"{name} must be real, as in the base problem; got a complex {describe(array)}."
            )
        if array.shape[1:] not in (self.shape, (size,), () if size == 1 else None):
            expected = ", ".join(map(str, ("trajectories", *self.shape)))
            raise BridgeValueError(
                f"{name} must have a row per trajectory, so shape ({expected}); "
                f"got shape {array.shape}."
            )
        return array

    def view(self, array: Array) -> Array:
        """(..., size) reals as (..., *shape), without a copy."""
        return self.root.view(array) if isinstance(self.root, Numbers) else array

    def unflatten(self, array: Array) -> Structured:
        """(..., size) reals in the user's own structure, each part with those leading axes."""
        if self.vector:
            return array
        if isinstance(self.root, Numbers):
            return self.root.view(array)[()]
        if array.ndim > 1:
            return self.root.build(lambda leaf: leaf.view(array))
        if self.flat:
            parts = array if self._all_floats else map(_as_given, self.leaves, array)
            return self.root.join(list(parts))  # type: ignore[attr-defined]
        return self.root.build(lambda leaf: _as_given(leaf, leaf.view(array)))

    def each(self, rows: Array) -> Iterator[Structured]:
        """`unflatten` of one row after another, at a fraction of the cost."""
        parts = {}
        for leaf in self.leaves:
            column = _as_given(leaf, leaf.view(rows))
            entries = iter(column if leaf.shape else column.tolist())
            parts[leaf] = map(partial(_as_given, leaf), entries) if leaf.matrix else entries
        return (self.root.build(lambda leaf: next(parts[leaf])) for _ in rows)


def _writer(field: Field, rows: NDArray[np.float64]) -> Callable[[int, Structured], None]:
    size, general = field.size, field.write
    if not size or (isinstance(field, Numbers) and field.complex):
        return lambda k, value: general(rows[k], value)
    pack, stride, start = struct.Struct(f"{size}d").pack_into, 8 * rows.shape[1], 8 * field.start
    buffer, all_real = rows.data, REAL_TYPES.issuperset
    flat = isinstance(field, Container) and field.flat

    if flat and isinstance(field, Keyed | Record) and size > 1:
        cls, get, is_dict = field.cls, itemgetter(*field.children), isinstance(field, Keyed)
        keys = field.children.keys()

        def write_keyed(k: int, value: Structured) -> None:
            if type(value) is cls:
                entries = value if is_dict else getattr(value, "__dict__", None)
                if type(entries) is dict and entries.keys() == keys:
                    numbers = get(entries)
                    if all_real(map(type, numbers)):
                        return pack(buffer, k * stride + start, *numbers)
            general(rows[k], value)

        return write_keyed

    if isinstance(field, Numbers):
        shape, shaped = field.shape, field.view(rows)
    elif flat and isinstance(field, Items):
        shape, shaped = (size,), rows[:, field.start : field.start + size]
    else:
        assert isinstance(field, Container)
        writers, parts = [_writer(x, rows) for x in field.children.values()], field.parts
        plain = tuple if isinstance(field, Items) and not field.tied else None

        def write_parts(k: int, value: Structured) -> None:
            as_is = type(value) is plain and len(value) == len(writers)
            for place, part in enumerate(value if as_is else parts(value)):
                writers[place](k, part)

        return write_parts
    sequences = {list, tuple, getattr(field, "cls", list)} if len(shape) == 1 else ()

    def write_array(k: int, value: Structured) -> None:
        cls = type(value)
        if cls is np.ndarray:
            if value.shape == shape and value.dtype.kind in "fiub":
                shaped[k] = value
                return None
        elif cls in sequences:
            if len(value) == size and all_real(map(type, value)):
                return pack(buffer, k * stride + start, *value)
        elif not shape and cls in REAL_TYPES:
            return pack(buffer, k * stride + start, value)
        general(rows[k], value)

    return write_array


def _as_given(leaf: Numbers, part: Array) -> Structured:
    """Integers and bools come back as such where they still are: they may be counts or indices."""
    part = part.view(np.matrix) if leaf.matrix and part.ndim == 2 else part
    if leaf.dtype == np.int64 and not part.ndim:  # as below, in a tenth of the time
        return int(x) if (x := float(part)).is_integer() and abs(x) < 2**63 else part[()]
    if leaf.dtype.kind in "biu":
        with np.errstate(invalid="ignore"):
            whole = part.astype(leaf.dtype)
        if (whole == part).all():
            return whole if whole.ndim else whole.item()
    return part[()]


def state_structure(u0: Structured, name: str = "u0") -> Structure:
    """The structure of a state: a number, an array, a dict of those or an ArrayPartition."""
    structure = Structure(discover(u0, name, state_leaf))
    if not structure.size:
        raise BridgeValueError(f"{name} must hold at least one number; got {describe(u0)}.")
    return structure


def parameter_structure(p: Structured, name: str = "p", shares: bool = True) -> Structure:
    """The structure of any parameters: numbers and settings, in containers to any depth."""
    return Structure(discover(p, name, parameter_leaf, shared=sharing(p, name) if shares else {}))
