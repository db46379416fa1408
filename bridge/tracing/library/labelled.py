"""What pandas cannot do to traced entries itself, or would do without looking at them."""

from __future__ import annotations

from functools import partial

import numpy as np

from bridge.structure.arrays import is_table
from bridge.tracing.interpreter import items
from bridge.tracing.library.creation import array
from bridge.tracing.values import DType, Function, Numeric, Value
from bridge.tracing.values.arrays import as_array, each
from bridge.tracing.values.labelled import aligned, labelled, product


def _reduced(function: Function, table: Value, axis: int | None = 0) -> Value:
    kept = [] if axis is None else [x for k, x in enumerate(table.axes) if k != axis]
    return labelled(function(as_array(table), axis=axis), kept)


def _entrywise(function: Function, x: Value, *others: Value) -> Value:
    return aligned(partial(each, function), x, *others) if is_table(x) else each(function, x)


def _clip(table: Value, lower: Numeric = None, upper: Numeric = None) -> Value:
    return aligned(np.clip, table, lower, upper)


def _to_numpy(table: Value, dtype: DType = None, copy: bool = False) -> Numeric:
    return array(table, dtype)


# By the name of a function, or of a method, whose object comes first.
FORMS: dict[str, Function] = {
    **{
        name: partial(_reduced, getattr(np, name))
        for name in ("sum", "prod", "mean", "any", "all", "argmax", "argmin")
    },
    "max": partial(_reduced, np.nanmax),
    "min": partial(_reduced, np.nanmin),
    **dict.fromkeys(("isna", "isnull"), partial(_entrywise, lambda x: x != x)),
    **dict.fromkeys(("notna", "notnull"), partial(_entrywise, lambda x: x == x)),
    "fillna": lambda table, value: _entrywise(lambda x, y: np.where(x == x, x, y), table, value),
    "cumsum": lambda table, axis=0: aligned(partial(np.cumsum, axis=axis), table),
    "astype": lambda table, dtype: aligned(partial(array, dtype=dtype), table),
    "clip": _clip,
    "dot": product,
    "to_numpy": _to_numpy,
    "searchsorted": lambda table, value, side="left": np.searchsorted(as_array(table), value, side),
    "get": lambda table, key, default=None: items.lookup(dict(table.items()), key, default),
}
