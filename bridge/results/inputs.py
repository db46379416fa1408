"""The members' inputs, under the names that the user gave them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from bridge.engines.interface import Array
from bridge.structure import tables
from bridge.structure.arrays import is_pandas
from bridge.structure.fields import Container, Field, Items, Numbers, Partition

# Up to this many entries, an array is shown entry by entry, as the axes of a grid are.
MOST_SPLIT = 16
# A name; its slots in a row, or its values if it has none there; and its shape.
Place = tuple[str, slice | Array, tuple[int, ...]]


@dataclass(frozen=True)
class Labels:
    """Of the table that the members came from: the levels of its index, and p's columns."""

    levels: Mapping[str, Array] = field(default_factory=dict)
    columns: tuple[str, ...] = ()

    def has_column(self, name: str) -> bool:
        keys = name.partition("[")[0]
        return keys.startswith("p.") and any(keys.endswith(f".{x}") for x in self.columns)


NO_LABELS = Labels()


def labels_of(arrays: Mapping[str, tables.Table]) -> Labels:
    if {np.ndarray}.issuperset(map(type, arrays.values())):
        return NO_LABELS
    p, index = arrays.get("p"), next(iter(tables.indexes_of(arrays)), None)  # all are alike
    named = isinstance(p, Mapping) or is_pandas(p, "DataFrame")
    columns = tuple(str(label).strip() for label in p) if named else ()  # type: ignore[union-attr]
    if index is None or (is_pandas(index, "RangeIndex") and _counts_rows(index)):
        return Labels({}, columns)
    unnamed = ["trajectory"] if index.nlevels == 1 else [f"level_{k}" for k in range(index.nlevels)]
    levels = {
        unnamed[k] if name is None else str(name): np.asarray(index.get_level_values(k))
        for k, name in enumerate(index.names)
    }
    return Labels(levels, columns)


def _counts_rows(index: tables.Table) -> bool:
    return (index.start, index.step, index.name) == (0, 1, None)


def places(part: Field, name: str) -> Iterator[Place]:
    """Each number or array inside a structure, with a name like p.drug.rate or u0[1]."""
    start, stop, value = part.start, part.start + part.size, getattr(part, "value", None)
    if isinstance(part, Numbers) and part.complex:
        yield f"{name}.real", slice(start, stop, 2), part.shape
        yield f"{name}.imag", slice(start + 1, stop, 2), part.shape
    elif isinstance(part, Numbers):
        yield name, slice(start, stop), part.shape
    elif isinstance(value, np.ndarray) and value.dtype.kind in "fc":  # which all members share
        both = {".real": value.real, ".imag": value.imag} if np.iscomplexobj(value) else {"": value}
        yield from ((name + suffix, x, x.shape) for suffix, x in both.items())
    elif isinstance(part, Container):
        listed = isinstance(part, Items | Partition) and not hasattr(part.cls, "_fields")
        if listed and part.flat:
            yield name, slice(start, stop), (part.size,)
            return
        for key, child in part.children.items():
            yield from places(child, f"{name}.{key}" if isinstance(key, str) else f"{name}[{key}]")


def entries(name: str, values: Array) -> Iterator[tuple[str, Array]]:
    """The columns of (row, *shape)."""
    for at in np.ndindex(values.shape[1:]):
        yield f"{name}[{','.join(map(str, at))}]" if at else name, values[:, *at]


def all_equal(values: Array | None, first: Array | None) -> bool:
    """Whether each row has the bits of the one row of `first`, so that NaN equals itself."""
    if values is None or first is None or values.shape[1:] != first.shape[1:]:
        return False
    rows, row = (x.view(f"i{x.itemsize}") for x in (values, first))
    return bool((rows[-1] == row).all() and (rows == row).all())
