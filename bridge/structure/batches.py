"""The array form of an ensemble: rows, a list of values, or named columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe, suggest
from bridge.structure.arrays import REAL_TYPES, is_foreign, is_pandas, numeric, to_numpy
from bridge.structure.fields import Container, Field, Items, Numbers, Partition

if TYPE_CHECKING:
    from bridge.structure.structure import Structure


def batch_rows(
    structure: Structure, batch: Any, base_row: NDArray[Any], dtype: np.dtype[Any]
) -> NDArray[Any]:
    if isinstance(batch, np.ndarray) and batch.dtype.names:
        batch = {name: batch[name] for name in batch.dtype.names}
    if isinstance(batch, Mapping) or is_pandas(batch, "DataFrame"):
        return _from_columns(structure, batch, base_row, dtype)
    if isinstance(batch, list | tuple) and not REAL_TYPES.issuperset(map(type, batch)):
        return _from_values(structure, batch, dtype)
    arrays = np.ndarray | list | tuple | range
    if isinstance(batch, arrays) or is_foreign(batch) or is_pandas(batch, "Series"):
        return _from_array(structure, batch, dtype)
    raise BridgeTypeError(
        f"{structure.root.path} must be an array with a row per trajectory, a list of values, or "
        f"a DataFrame or dict of columns; got {describe(batch)}."
    )


def _from_array(structure: Structure, batch: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    name, size = structure.root.path, structure.size
    array = numeric(batch, name)
    pairs = any(leaf.complex for leaf in structure.leaves)
    if pairs and isinstance(structure.root, Numbers) and array.ndim:
        rows = np.empty((len(array), size), dtype)
        structure.view(rows)[...] = structure.root.checked(array, (len(array),))
        return rows
    if pairs:
        raise BridgeTypeError(
            f"{name} has complex fields, so give a list of values or a dict of columns; "
            f"got {describe(batch)}."
        )
    if array.dtype.kind == "c":
        raise BridgeTypeError(
            f"{name} must be real, as in the base problem; got a complex {describe(array)}."
        )
    if not array.ndim or array.shape[1:] not in (
        structure.shape,
        (size,),
        () if size == 1 else None,
    ):
        expected = ", ".join(map(str, ("trajectories", *structure.shape)))
        raise BridgeValueError(
            f"{name} must have a row per trajectory, so shape ({expected}); "
            f"got shape {array.shape}."
        )
    return np.array(array, dtype=dtype, order="C").reshape(len(array), size)


def _from_values(structure: Structure, values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    rows = np.empty((len(values), structure.size))
    write = structure.writer(rows)
    for k, value in enumerate(values):
        try:
            write(k, value)
        except BridgeError as error:
            raise type(error)(f"For sol[{k}], {error}") from None
    return rows.astype(dtype, copy=False)


def _from_columns(
    structure: Structure, batch: Any, base_row: NDArray[Any], dtype: np.dtype[Any]
) -> NDArray[Any]:
    name = structure.root.path
    columns: dict[Field, Any] = {}
    for field, column in matched_columns(structure.root, batch):
        if field in columns:
            raise BridgeValueError(f"{name} has two columns for {field.path}; give one.")
        columns[field] = column
    _refuse_stale_derived_fields(structure.root, set(columns))
    lengths = {f.path: len(column) for f, column in columns.items() if _is_column(column)}
    if len(set(lengths.values())) != 1:
        raise BridgeValueError(
            f"{name} must have columns of one length, with an entry per trajectory; "
            f"got {lengths or 'no column'}."
        )
    count = next(iter(lengths.values()))
    rows = np.empty((count, structure.size), dtype)
    rows[:] = base_row
    for field, column in columns.items():
        if isinstance(field, Numbers):
            field.view(rows)[...] = field.checked(column, (count,) if _is_column(column) else ())
        else:
            _write_entries(field, column if _is_column(column) else [column] * count, rows)
    return rows


def _refuse_stale_derived_fields(field: Field, given: set[Field]) -> None:
    """What a dataclass computes in __post_init__ would keep the base problem's value."""
    if not isinstance(field, Container) or field in given:
        return
    declared = getattr(field.cls, "__dataclass_fields__", {})
    if hasattr(field.cls, "__post_init__") and not given.isdisjoint(field.children.values()):
        for key, child in field.children.items():
            if child.size and child not in given and not (key in declared and declared[key].init):
                raise BridgeValueError(
                    f"{child.path} is computed in __post_init__, which columns do not run. Give "
                    f"it a column too, make it a property, or pass a list of {field.cls.__name__}."
                )
    for child in field.children.values():
        _refuse_stale_derived_fields(child, given)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _write_entries(field: Field, column: Any, rows: NDArray[Any]) -> None:
    def store(leaf: Numbers, part: Any) -> None:
        leaf.view(row)[...] = leaf.checked(part)

    if isinstance(field, Items) and all(type(x) in (list, tuple) for x in column):
        # A column of lists of numbers, as a whole.
        with suppress(BridgeError):
            table = numeric(list(column), field.path)
            plain = all(leaf.size == 1 and not leaf.shape for leaf in field.leaves())
            if (
                plain
                and table.dtype.kind != "c"
                and table.shape == (len(rows), field.size)
                and field.size == len(field.children)
            ):
                rows[:, field.start : field.start + field.size] = table
                return
    for k, entry in enumerate(to_numpy(column) if is_foreign(column) else column):
        row = rows[k]
        try:
            field.match(entry, store)
        except BridgeError as error:
            raise type(error)(f"For sol[{k}], {error}") from None


def matched_columns(parent: Field, batch: Any) -> Iterator[tuple[Field, Any]]:
    """Each column with its field: by key, by dotted path, or by a last key that only one has."""
    named = dict(_named(parent, ()))
    for label, column in batch.items():
        exact = [
            f for keys, f in named.items() if label in (keys, ".".join(map(str, keys)), f.path)
        ]
        found = (
            [named[label,]]
            if (label,) in named
            else exact or [f for keys, f in named.items() if keys[-1] == label]
        )
        if len(found) > 1:
            raise BridgeValueError(
                f"The column {label!r} could be any of {', '.join(f.path for f in found)}. "
                "Name it by its whole path, with dots between the keys."
            )
        if not found:
            known = [".".join(map(str, keys)) for keys in named]
            remedy = (
                f"Its fields are {', '.join(known)}.{suggest(str(label), known)}"
                if known
                else "It has no named fields, so pass an array with a row per trajectory."
            )
            raise BridgeValueError(
                f"The column {label!r} matches no field of {parent.path}. {remedy}"
            )
        if isinstance(column, Mapping) or is_pandas(column, "DataFrame"):
            yield from matched_columns(found[0], column)
        else:
            yield found[0], column


def _named(field: Field, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Field]]:
    if isinstance(field, Container):
        unnamed = isinstance(field, Items | Partition) and not hasattr(field.cls, "_fields")
        for key, child in field.children.items():
            if keys or not unnamed:
                yield (*keys, key), child
            yield from _named(child, (*keys, key))
