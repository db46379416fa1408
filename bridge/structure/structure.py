"""The Structure: how one kind of value maps to a flat row of reals."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bridge.errors import BridgeValueError, describe
from bridge.structure.arrays import REAL_TYPES
from bridge.structure.batches import batch_rows
from bridge.structure.discover import discover, parameter_leaf, state_leaf
from bridge.structure.fields import Container, Field, Items, Keyed, Numbers, Record


class Structure:
    """The layout of a state or of a set of parameters.

    Each real takes one slot and each complex number two. What is not a number takes none, and
    must be the same in every value. `shape` is the array shape, or (size,) if there is none.
    """

    def __init__(self, root: Field) -> None:
        self.root, self.size = root, root.size
        self.leaves = list(root.leaves())
        self.shape = root.shape if isinstance(root, Numbers) else (root.size,)
        inexact = {leaf.dtype.char for leaf in self.leaves if leaf.dtype.kind in "fc"}
        self.single = bool(inexact) and inexact <= {"f", "F"}
        self.vector = isinstance(root, Numbers) and root.shape == (root.size,)
        # A container of real scalars alone, which has fast paths.
        self.flat = isinstance(root, Container) and all(
            isinstance(child, Numbers) and not child.shape and not child.complex
            for child in root.children.values()
        )

    @cached_property
    def names(self) -> list[str]:
        """How a user would write each slot."""
        return [name for leaf in self.leaves for name in leaf.names()]

    def flatten(self, value: Any) -> NDArray[np.float64]:
        """The slots of `value`, which must be laid out in this structure."""
        row = np.empty(self.size)
        self._write(row, value)
        return row

    def _write(self, row: NDArray[np.float64], value: Any) -> None:
        def store(leaf: Numbers, part: Any) -> None:
            if type(part) in REAL_TYPES and leaf.size == 1 and not leaf.shape:
                row[leaf.start] = part
            else:
                leaf.view(row)[...] = leaf.checked(part)

        self.root.match(value, store)

    def writer(self, rows: NDArray[np.float64]) -> Callable[[int, Any], None]:
        """`write(k, value)`, which is `rows[k] = flatten(value)`, and fast for plain values."""
        root, size, general = self.root, self.size, self._write
        if not size:
            return lambda k, value: general(rows[k], value)
        pack, stride = struct.Struct(f"{size}d").pack_into, 8 * size
        buffer, all_real = rows.data, REAL_TYPES.issuperset

        if self.flat and isinstance(root, Keyed | Record) and size > 1:
            cls, get, is_dict = root.cls, itemgetter(*root.children), isinstance(root, Keyed)
            keys = root.children.keys()

            def write_keyed(k: int, value: Any) -> None:
                if type(value) is cls:
                    entries = value if is_dict else getattr(value, "__dict__", None)
                    if type(entries) is dict and entries.keys() == keys:
                        numbers = get(entries)
                        if all_real(map(type, numbers)):
                            return pack(buffer, k * stride, *numbers)
                general(rows[k], value)

            return write_keyed

        is_array = isinstance(root, Numbers) and not root.complex
        if not is_array and not (self.flat and isinstance(root, Items)):
            return lambda k, value: general(rows[k], value)
        shape, shaped = self.shape, self.view(rows)
        sequences = {list, tuple, getattr(root, "cls", list)} if len(shape) == 1 else ()

        def write_array(k: int, value: Any) -> None:
            cls = type(value)
            if cls in sequences:
                if len(value) == size and all_real(map(type, value)):
                    return pack(buffer, k * stride, *value)
            elif cls is np.ndarray:
                if value.shape == shape and value.dtype.kind in "fiub":
                    shaped[k] = value
                    return None
            elif not shape and cls in REAL_TYPES:
                return pack(buffer, k * stride, value)
            general(rows[k], value)

        return write_array

    def copy(self, value: Any) -> Any:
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
        return self.root.copy(value)

    def rows(self, batch: Any, base_row: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
        """A new (trajectories, size) array from rows, a list of values, or named columns."""
        return batch_rows(self, batch, base_row, np.dtype(dtype))

    def view(self, array: NDArray[Any]) -> NDArray[Any]:
        """(..., size) reals as (..., *shape), without a copy."""
        return self.root.view(array) if isinstance(self.root, Numbers) else array

    def unflatten(self, array: NDArray[Any]) -> Any:
        """(..., size) reals in the user's own structure, each part with those leading axes."""
        if self.vector:
            return array
        if isinstance(self.root, Numbers):
            return self.root.view(array)[()]
        if array.ndim > 1:
            return self.root.build(lambda leaf: leaf.view(array))
        return self.root.build(lambda leaf: _as_given(leaf, leaf.view(array)))

    def each(self, rows: NDArray[Any]) -> Iterator[Any]:
        """`unflatten` of one row after another, at a fraction of the cost."""
        parts = {}
        for leaf in self.leaves:
            column = _as_given(leaf, leaf.view(rows))
            parts[leaf] = iter(column if leaf.shape else column.tolist())
        return (self.root.build(lambda leaf: next(parts[leaf])) for _ in rows)


def _as_given(leaf: Numbers, part: NDArray[Any]) -> Any:
    """Integers and bools come back as such where they still are: they may be counts or indices."""
    if leaf.dtype.kind in "biu":
        with np.errstate(invalid="ignore"):
            whole = part.astype(leaf.dtype)
        if (whole == part).all():
            return whole if whole.ndim else whole.item()
    return part[()]


def state_structure(u0: Any, name: str = "u0") -> Structure:
    """The structure of a state: a number, an array, a dict of those or an ArrayPartition."""
    structure = Structure(discover(u0, name, state_leaf))
    if not structure.size:
        raise BridgeValueError(f"{name} must hold at least one number; got {describe(u0)}.")
    return structure


def parameter_structure(p: Any, name: str = "p") -> Structure:
    """The structure of any parameters: numbers and settings, in containers to any depth."""
    return Structure(discover(p, name, parameter_leaf))
