"""Arrays of any library and device, as NumPy arrays. No library is imported to recognise one."""

from __future__ import annotations

import numbers
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.errors import BridgeTypeError, BridgeValueError, describe

# Exact types, because np.complex128 and np.str_ convert to float too.
REAL_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})


@lru_cache(maxsize=256)
def _library(cls: type) -> str | None:
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if (package, base.__name__) in (("torch", "Tensor"), ("cupy", "ndarray")):
            return package
        if package in ("jax", "jaxlib") and base.__name__ in ("Array", "ArrayImpl"):
            return "jax"
    return None


def is_foreign(value: object) -> bool:
    """Whether this is a CuPy, torch or JAX array."""
    return _library(type(value)) is not None  # type: ignore[arg-type]


def is_pandas(value: object, name: str) -> bool:
    cls = type(value)
    return cls.__name__ == name and cls.__module__.startswith("pandas")


def to_numpy(value: Any) -> NDArray[Any]:
    """A NumPy, CuPy, torch or JAX array on any device, or a list of such, as an ndarray."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, list | tuple) and not REAL_TYPES.issuperset(map(type, value)):
        nested = (isinstance(entry, list | tuple) or is_foreign(entry) for entry in value)
        return np.array([to_numpy(x) if deep else x for x, deep in zip(value, nested, strict=True)])
    library = _library(type(value))  # type: ignore[arg-type]
    if library == "cupy":
        return value.get()
    if library and "bfloat16" in str(value.dtype):
        value = value.float() if library == "torch" else value.astype(np.float32)
    if library == "torch":
        return value.numpy(force=True)
    return np.asarray(value)


def numeric(value: Any, name: str) -> NDArray[Any]:
    """`value` as an array of numbers, or an error that calls it `name`."""
    try:
        array = to_numpy(value)
    except ValueError:
        raise BridgeValueError(
            f"{name} must be a number or a rectangular array; got the ragged {describe(value)}."
        ) from None
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise BridgeValueError(f"{name} must hold a number in every entry; got masked entries.")
    if array.dtype == object:
        entries = array.ravel().tolist()
        if all(isinstance(entry, numbers.Number | np.bool_) for entry in entries):
            imaginary = any(isinstance(entry, complex | np.complexfloating) for entry in entries)
            return array.astype(complex if imaginary else float)
        if array.ndim and all(isinstance(x, list | tuple) or np.ndim(x) for x in entries):
            return numeric(array.tolist(), name)
    if array.dtype.kind not in "biufc":
        raise BridgeTypeError(f"{name} must hold numbers; got {describe(value)}.")
    return array
