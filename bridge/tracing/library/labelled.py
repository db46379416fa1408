"""What pandas cannot do to traced entries itself, or would do without looking at them."""

from __future__ import annotations

from functools import partial

import numpy as np

from bridge.structure.arrays import is_table
from bridge.tracing.interpreter import items
from bridge.tracing.library.creation import array
from bridge.tracing.values import DType, Function, Numeric, Value
from bridge.tracing.values.arrays import as_array, each, is_traced
from bridge.tracing.values.labelled import aligned, labelled, product, selected
from bridge.tracing.values.scalars import truth

SKIP_NAN = ("sum", "mean", "max", "min")  # as NumPy's do too, when they are given a Series


def _reduced(function: Function, table: Value, axis: int | None = 0) -> Value:
    kept = [] if axis is None else [x for k, x in enumerate(table.axes) if k != axis]
    return labelled(function(as_array(table), axis=axis), kept)


def _entrywise(function: Function, x: Value, *others: Value) -> Value:
    return aligned(partial(each, function), x, *others) if is_table(x) else each(function, x)


def _clip(table: Value, lower: Numeric = None, upper: Numeric = None) -> Value:
    return aligned(np.clip, table, lower, upper)


def _dropna(table: Value) -> Value:
    rows = as_array(table).reshape(len(table), -1)
    return selected(table, tuple(map(truth, (rows == rows).all(axis=1))))


def _to_numpy(table: Value, dtype: DType = None, copy: bool = False) -> Numeric:
    return array(table, dtype)


def _place_of(position: Function, worst: float, table: Value) -> Value:
    if table.ndim != 1:
        raise NotImplementedError
    if (place := position(as_array(table))).node.op != "search":  # which has met no NaN
        place = position(_entrywise(lambda x: np.where(x == x, x, worst), as_array(table)))
    return place


def _label_of(position: Function, worst: float, table: Value) -> Value:
    return items.get_item(table.index.to_numpy(), _place_of(position, worst, table))


def _asof(table: Value, where: Numeric) -> Value:
    if table.ndim != 1 or is_traced(table):
        raise NotImplementedError
    table = table.dropna()
    place = np.searchsorted(table.index.to_numpy(), where, "right")
    return items.get_item(np.r_[np.nan, table.to_numpy()], place)


# By the name of a function, or of a method, whose object comes first.
FORMS: dict[str, Function] = {
    **{name: partial(_reduced, getattr(np, name)) for name in ("prod", "any", "all")},
    **{name: partial(_reduced, getattr(np, "nan" + name)) for name in SKIP_NAN},
    "dropna": _dropna,
    **dict.fromkeys(("isna", "isnull"), partial(_entrywise, lambda x: x != x)),
    **dict.fromkeys(("notna", "notnull"), partial(_entrywise, lambda x: x == x)),
    "fillna": lambda table, value: _entrywise(lambda x, y: np.where(x == x, x, y), table, value),
    "cumsum": lambda table, axis=0: aligned(partial(np.cumsum, axis=axis), table),
    "astype": lambda table, dtype: aligned(partial(array, dtype=dtype), table),
    "round": lambda table, decimals=0: aligned(partial(np.round, decimals=decimals), table),
    "isin": lambda table, values: aligned(lambda x: np.isin(as_array(x), list(values)), table),
    "argmin": partial(_place_of, np.argmin, np.inf),
    "argmax": partial(_place_of, np.argmax, -np.inf),
    "idxmin": partial(_label_of, np.argmin, np.inf),
    "idxmax": partial(_label_of, np.argmax, -np.inf),
    "asof": _asof,
    "clip": _clip,
    "dot": product,
    "to_numpy": _to_numpy,
    "searchsorted": lambda table, value, side="left": np.searchsorted(as_array(table), value, side),
    "get": lambda table, key, default=None: items.lookup(dict(table.items()), key, default),
}
