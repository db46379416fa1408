"""Series and DataFrames. With traced entries they are pandas' own, of objects, and keep labels."""

from __future__ import annotations

import sys

import numpy as np

from bridge.graph.nodes import Node
from bridge.structure.arrays import is_table
from bridge.tracing.refusals import traced_shape
from bridge.tracing.session import session
from bridge.tracing.values import Function, Numeric, Value
from bridge.tracing.values.arrays import Masked, objects, wrapped


def unlabelled(x: Value) -> Value:
    return wrapped(x.to_numpy()) if is_table(x) else x


def labelled(values: Numeric, axes: list[Value]) -> Value:
    if not axes:
        return values
    cls = getattr(sys.modules["pandas"], "Series" if len(axes) == 1 else "DataFrame")
    return session().tree.created(cls(objects(values), *axes, dtype=object))


def aligned(function: Function, *operands: Value) -> Value:
    """A function of arrays, entry by entry, on operands whose labels are matched as in pandas."""
    given = list(operands)
    first, *others = sorted(
        (k for k, x in enumerate(given) if is_table(x)), key=lambda k: -given[k].ndim
    )
    for k in others:
        axis = None if given[first].ndim == given[k].ndim else 1
        given[first], given[k] = given[first].align(given[k], axis=axis)
    return labelled(function(*map(unlabelled, given)), given[first].axes)


def product(a: Value, b: Value) -> Value:
    """`a @ b`."""
    if is_table(a) and is_table(b) and not b.index.equals(a.axes[-1]):
        b = b.loc[a.axes[-1]]
    result = unlabelled(a) @ unlabelled(b)
    axes = [*(a.axes[:-1] if is_table(a) else ()), *(b.axes[1:] if is_table(b) else ())]
    return labelled(result, axes) if len(axes) == np.ndim(result) else result


def selected(table: Value, conditions: tuple[Node, ...]) -> Masked | Rows:
    if table.ndim > 1:
        return Rows(table, conditions)
    return Masked(conditions, unlabelled(table), is_series=True)


class Rows:
    """Those of a DataFrame whose condition holds, as in `doses[doses.time <= t]`."""

    def __init__(self, table: Value, conditions: tuple[Node, ...], by_rank: bool = False) -> None:
        self.table, self.by_rank = table, by_rank
        self.positions = Masked(conditions, range(len(table)))

    def __getitem__(self, columns: Value) -> Masked | Rows:
        if not isinstance(columns, str | int | list):
            raise traced_shape()
        return selected(self.table[columns], self.positions.conditions)

    def __getattr__(self, name: str) -> Value:
        conditions = self.positions.conditions
        match name:
            case "empty":
                return self.positions.count() == 0
            case "iloc":
                return Rows(self.table, conditions, by_rank=True)
            case "iterrows" | "itertuples":
                each_row = getattr(self.table, name)
                return lambda *a, **k: Masked(conditions, list(each_row(*a, **k)), is_list=True)
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name if name in self.table.columns else None]

    __len__ = __iter__ = __array__ = Masked.__len__
