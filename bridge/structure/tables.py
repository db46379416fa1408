"""The array form of an ensemble: rows, a list of values, or named columns."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe, suggest, warn
from bridge.structure.arrays import (
    Array,
    Structured,
    as_table,
    check_filled,
    check_plain,
    is_foreign,
    is_pandas,
    is_table,
    numeric,
    row_index,
    to_numpy,
)
from bridge.structure.fields import Container, Field, Items, Numbers, Partition

# An array with a row per trajectory, a list of values, or a DataFrame or dict of columns.
Table: TypeAlias = Any
# "Mean" and "All" are left out: a scenario is often called that.
_SUMMARY = re.compile(r"\W*(grand |sub-?)?(totals?|sum)\W*", re.IGNORECASE)
_MOST_SUMMED = 10_000  # rows. A longer table comes from a program, and not from a spreadsheet.
_MOST_SUMMARIES = 8  # rows at the foot of a table


def _has_rows(given: Table) -> bool:
    return isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) > 0


def _columns(given: Table) -> list[Table]:
    if isinstance(given, Mapping):
        return [column for inner in given.values() for column in _columns(inner)]
    return [given] if _has_rows(given) else []


def _each_column(given: Table, change: Callable[[Table], Table]) -> Table:
    if isinstance(given, Mapping):
        return {label: _each_column(column, change) for label, column in given.items()}
    return change(given) if _has_rows(given) else given


def has_columns(table: Table) -> bool:
    if isinstance(table, np.ndarray):
        return bool(table.dtype.names)
    return isinstance(table, Mapping) or is_pandas(table, "DataFrame")


def length(name: str, given: Table) -> int:
    if type(given) is np.ndarray and given.ndim:
        return len(given)
    lengths = set(map(len, _columns(given)))
    if not lengths:
        raise BridgeTypeError(
            f"{name} must be an array with a row per trajectory, a list of values, or a DataFrame "
            f"or dict of columns; got {describe(given)}."
        )
    if len(lengths) > 1:
        raise BridgeValueError(f"{name} must have columns of one length; got {sorted(lengths)}.")
    return lengths.pop()


def part(given: Table, numbers: Sequence[int]) -> Table:
    """These rows, by position."""

    def cut(column: Table) -> Table:
        rows = column.iloc if is_table(column) else column
        if isinstance(numbers, range):
            return rows[numbers.start : numbers.stop]
        return rows[np.array(numbers)] if hasattr(column, "ndim") else [rows[k] for k in numbers]

    return _each_column(given, cut)


def indexes_of(given: Table) -> list[Table]:
    """Of those columns that have one."""
    return [x for x in map(row_index, _columns(given)) if x is not None]


def _refuse_summaries(name: str, index: Table) -> None:
    """Spreadsheets put them below the data, or above it."""
    for label in [*index[:1], *index[-_MOST_SUMMARIES:]] if len(index) > 2 else ():
        for part in label if isinstance(label, tuple) else (label,):
            if isinstance(part, str) and _SUMMARY.fullmatch(part):
                raise BridgeValueError(
                    f"The row {label!r} of {name} looks like a summary of the others, and not like "
                    f"a trajectory. Leave it out, with .drop({label!r}), or give it another label."
                )


def warn_of_totals(name: str, given: Table) -> None:
    """A row of totals loses its label when some columns are chosen, and shows only by its sums."""
    columns = [x for x in _columns(given) if is_table(x)]
    if not (columns and 4 <= len(columns[0]) <= _MOST_SUMMED):  # 1, 2, 3 is an ordinary sweep
        return
    with suppress(TypeError, ValueError):  # Reading the table will say what is wrong with it.
        rows = np.column_stack([x.to_numpy(float) for x in columns])
        last, above = rows[-1], rows[:-1]
        telling = (last.size > 1 or last.item() % 1) and (abs(last) > abs(above)).all(axis=0).any()
        if telling and np.allclose(last, above.sum(axis=0), rtol=1e-9, atol=0):
            warn(
                f"The last row of {name}, {columns[0].index.tolist()[-1]!r}, is the sum of those "
                "above it. If it is a row of totals, leave it out, with .iloc[:-1]."
            )


def aligned(tables: dict[str, Table]) -> dict[str, Table]:
    """With the rows of all labelled columns in one order: that of the first, with p leading."""
    if {np.ndarray}.issuperset(map(type, tables.values())):
        return tables
    for name, table in tables.items():
        dims = {x.dims[0] for x in _columns(table) if type(x).__name__ == "DataArray"} - {"dim_0"}
        if len(dims) > 1:
            raise BridgeValueError(
                f"The columns of {name} lie along different dimensions, {sorted(map(str, dims))}. "
                "For each combination, use de.grid or .to_dataframe()."
            )
    tables = _each_column(tables, as_table)
    indexes = indexes_of({"p": None, **tables})
    for index in indexes:
        _refuse_summaries(" and ".join(tables), index)
    others = [index for index in indexes[1:] if not index.equals(indexes[0])]
    if not others:
        return tables
    order = indexes[0]
    for index in others:
        if odd := [*order[~order.isin(index)].tolist(), *index[~index.isin(order)].tolist()]:
            fault = f"only some of them have {describe(odd)}"
        elif not (order.is_unique and index.is_unique):
            fault = "labels repeat, and the indexes differ"
        elif len(indexes) < len(_columns(tables)):
            fault = "the indexes differ in order, so it is unclear which a plain array follows"
        else:
            continue
        raise BridgeValueError(
            f"The rows of {' and '.join(tables)} are matched by the labels of their indexes, but "
            f"{fault}. Give all one index or, to match by position, pass each as .to_numpy()."
        )
    return _each_column(tables, lambda x: x.reindex(order if is_table(x) else {x.dims[0]: order}))


def write_each(write: Callable[[int, Structured], None], values: Table) -> None:
    for k, value in enumerate(values):
        try:
            write(k, value)
        except BridgeError as error:
            raise type(error)(f"For sol[{k}], {error}") from None


def write_columns(root: Field, table: Table, rows: Array) -> None:
    columns: dict[Field, Table] = {}
    for field, column in matched_columns(root, aligned({root.path: table})[root.path]):
        if field in columns:
            raise BridgeValueError(f"{root.path} has two columns for {field.path}; give one.")
        if field.reach > 0:
            raise BridgeValueError(
                f"{field.path} shares an object with the rest of {root.path}, which a column would "
                "set apart. Give columns for its numbers, or a list of whole values."
            )
        columns[field] = column
    if not columns:
        raise BridgeValueError(
            f"{root.path} has no columns. If it came from a file, check the separator (sep=)."
        )
    for field, column in columns.items():
        if isinstance(field, Numbers):
            field.view(rows)[...] = field.checked(column, (len(rows),) * _has_rows(column))
        else:
            _write_entries(field, column if _has_rows(column) else [column] * len(rows), rows)


def _write_entries(field: Field, column: Table, rows: Array) -> None:
    if isinstance(field, Items) and field.flat and all(type(x) in (list, tuple) for x in column):
        # Lists of numbers convert many times faster as a whole.
        with suppress(BridgeError):
            table = numeric(list(column), field.path)
            if table.dtype.kind != "c" and table.shape == (len(rows), field.size):
                rows[:, field.start : field.start + field.size] = table
                return
    entries = to_numpy(column) if is_foreign(column) else column
    write_each(lambda k, entry: field.write(rows[k], entry), entries)


def matched_columns(parent: Field, table: Table) -> Iterator[tuple[Field, Table]]:
    """Each column with its field: by key, by dotted path, or by a last key that only one has."""
    named = dict(named_fields(parent, ()))

    def candidates(label: object) -> list[Field]:
        if (label,) in named:
            return [named[label,]]
        label = label.strip() if isinstance(label, str) else label  # as from the header "k, b"
        exact = [f for keys, f in named.items() if label in (keys, _dotted(keys), f.path)]
        return exact or [f for keys, f in named.items() if keys[-1] == label]

    structured = isinstance(table, np.ndarray)
    columns = [(x, table[x]) for x in table.dtype.names] if structured else list(table.items())
    # set_index and groupby move a column into the index, where it is still that field's value.
    series = [x for _, x in columns if is_pandas(x, "Series")]
    for index in [table.index] if is_table(table) else indexes_of(dict(enumerate(series)))[:1]:
        given = {field for label, _ in columns for field in candidates(label)}
        levels = [x for x in index.names if x is not None and {*candidates(x)} - given]
        columns += [(x, index.to_frame()[x]) for x in levels if x not in table]
    for label, column in columns:
        found = candidates(label)
        if len(found) > 1:
            raise BridgeValueError(
                f"The column {label!r} could be any of {', '.join(f.path for f in found)}. "
                "Name it by its whole path, with dots between the keys."
            )
        if not found:
            if str(label).startswith("Unnamed: ") and is_table(column) and column.isna().all():
                continue  # what pandas makes of a separator at the end of each line
            known = list(map(_dotted, named))
            hint = suggest(str(label), known) or suggest(str(label).lower(), known)
            remedy = (
                f"Its fields are {', '.join(known)}.{hint or ' Drop it, or make it the index.'}"
                if known
                else "It has no named fields, so pass an array with a row per trajectory."
            )
            raise BridgeValueError(
                f"The column {label!r} matches no field of {parent.path}. {remedy}"
            )
        if isinstance(column, Mapping) or is_pandas(column, "DataFrame"):
            yield from matched_columns(found[0], column)
            continue
        if found[0].size:
            for check in (check_plain, check_filled):
                check(column, f"{found[0].path} must hold numbers")
        yield found[0], column


def _dotted(keys: tuple[object, ...]) -> str:
    return ".".join(map(str, keys))


def named_fields(
    field: Field, keys: tuple[object, ...]
) -> Iterator[tuple[tuple[object, ...], Field]]:
    if isinstance(field, Container):
        unnamed = isinstance(field, Items | Partition) and not hasattr(field.cls, "_fields")
        for key, child in field.children.items():
            if keys or not unnamed:
                yield (*keys, key), child
            yield from named_fields(child, (*keys, key))
