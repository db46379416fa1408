"""Finding the fields of a value."""

from __future__ import annotations

import dataclasses
import enum
import numbers
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.structure import fields
from bridge.structure.arrays import is_foreign, is_pandas, numeric
from bridge.structure.fields import Field, Numbers, Setting
from bridge.structure.partition import ArrayPartition

# Objects of these packages are used whole; their attributes are not parameters.
LIBRARIES = sys.stdlib_module_names | {
    *("numpy", "scipy", "pandas", "numba", "llvmlite", "sympy", "mpmath", "matplotlib"),
    *("torch", "jax", "jaxlib", "cupy", "juliacall", "networkx", "xarray"),
}

Leaf = Callable[[Any, str, int], Field | None]


def is_record(value: object) -> bool:
    """Whether this is an object of the user's, whose attributes can be read and rebuilt."""
    cls = type(value)
    if cls is SimpleNamespace:
        return True
    if isinstance(value, type | enum.Enum):
        return False
    if dataclasses.is_dataclass(value):
        return True
    helpers = ("abc", "typing")
    packages = [base.__module__.partition(".")[0] for base in cls.__mro__[:-1]]
    return bool(packages) and not any(p in LIBRARIES and p not in helpers for p in packages)


def discover(
    value: Any, path: str, leaf: Leaf, start: int = 0, inside: tuple[int, ...] = ()
) -> Field:
    """The field tree of `value`. `leaf` claims numeric parts, and gives None for the rest."""
    found = leaf(value, path, start)
    if found is not None:
        return found
    opened = None if id(value) in inside else _open(value)
    if opened is None:
        return Setting(path, start, 0, value)
    kind, spelling, entries = opened
    children, end = {}, start
    for key, entry in entries.items():
        children[key] = discover(
            entry, path + spelling.format(key), leaf, end, (*inside, id(value))
        )
        end += children[key].size
    container = kind(path, start, end - start, type(value), children)
    if isinstance(container, fields.Keyed):
        container.default_factory = getattr(type(value), "default_factory", None) and (
            value.default_factory
        )
    return container


def _open(value: Any) -> tuple[type[fields.Container], str, Mapping[Any, Any]] | None:
    if isinstance(value, ArrayPartition):
        return fields.Partition, ".x[{}]", dict(enumerate(value.x))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return fields.Items, ".{}", dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return fields.Items, "[{}]", dict(enumerate(value))
    if isinstance(value, Mapping):
        return fields.Keyed, "[{!r}]", value
    if is_pandas(value, "Series") and value.index.is_unique:
        return fields.Labelled, "[{!r}]", dict(value.items())
    if is_record(value):
        return fields.Record, ".{}", fields.attributes(value)
    return None


def numbers_field(path: str, start: int, shape: tuple[int, ...], dtype: Any) -> Numbers:
    dtype = np.dtype(dtype)
    count = int(np.prod(shape)) if shape else 1
    return Numbers(path, start, count * (2 if dtype.kind == "c" else 1), shape, dtype)


def parameter_leaf(value: Any, path: str, start: int) -> Field | None:
    if isinstance(value, enum.Enum):
        return None
    if isinstance(value, numbers.Number | np.bool_ | np.ndarray) or is_foreign(value):
        try:
            array = numeric(value, path)
        except BridgeTypeError:
            return None
        return numbers_field(path, start, array.shape, array.dtype)
    return None


def state_leaf(value: Any, path: str, start: int) -> Field | None:
    plain = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    if not plain and _open(value) is not None:
        return None
    try:
        array = numeric(value, path)
    except BridgeTypeError:
        raise BridgeTypeError(
            f"{path} must be a number, an array of numbers, a dict of those or an ArrayPartition; "
            f"got {describe(value)}."
        ) from None
    except BridgeValueError as error:
        raise BridgeValueError(
            f"{error} For parts of different shapes, use an ArrayPartition."
        ) from None
    dtype = array.dtype if array.dtype.kind in "fc" else np.float64
    return numbers_field(path, start, array.shape, dtype)
