"""The one place where what users hand in becomes a NumPy array.

`np.asarray` drops masks and units without a word, so they are looked for first. No library is
imported to recognise its values.
"""

from __future__ import annotations

import datetime
import numbers
import sys
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bridge.errors import BridgeTypeError, BridgeValueError, describe

Array: TypeAlias = NDArray[Any]
# A state or parameters in the user's own form: a number, an array, or containers of those.
Structured: TypeAlias = Any

# Exact types, because np.complex128 and np.str_ convert to float too.
REAL_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})
_TIME_TYPES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


class Blank(float):
    """A NaN out of pandas, where it stands for an empty cell."""


def _library(value: object) -> str | None:
    """Whose array this is. "other" is anything else that converts, and so might carry a unit."""
    cls: type = type(value)
    return _library_of(cls)


@lru_cache(maxsize=256)
def _library_of(cls: type) -> str | None:
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if (package, base.__name__) in (("torch", "Tensor"), ("cupy", "ndarray")):
            return package
        if package in ("jax", "jaxlib") and base.__name__ in ("Array", "ArrayImpl"):
            return "jax"
        if package in ("pandas", "xarray") and hasattr(cls, "__array__"):
            return package
    if cls.__module__.startswith(("builtins", "bridge.")):
        return None
    return "other" if hasattr(cls, "__array__") or issubclass(cls, float) else None


def is_foreign(value: object) -> bool:
    """Whether this is a CuPy, torch or JAX array."""
    return _library(value) in ("cupy", "torch", "jax")


def is_on_gpu(value: Structured) -> bool:
    """Whether this is a CuPy array, or a torch tensor on an NVIDIA GPU."""
    return _library(value) == "cupy" or (_library(value) == "torch" and value.is_cuda)


def is_pandas(value: object, name: str) -> bool:
    """Whether this is a "Series" or a "DataFrame", or of a subclass such as a GeoDataFrame."""
    return isinstance(value, getattr(sys.modules.get("pandas"), name, ()))


def is_table(value: object) -> bool:
    return is_pandas(value, "Series") or is_pandas(value, "DataFrame")


def as_table(value: Structured) -> Structured:
    """A vector or matrix of xarray with labels along its last axis, in pandas. Or else as it is."""
    small = _library(value) == "xarray" and getattr(value, "ndim", 0) in (1, 2)
    labelled = small and value.dims[-1] in value.indexes and _unit(value) is None
    return value.to_pandas() if labelled else value


def as_series(value: Structured) -> Any:
    """A pandas Series, or a vector of xarray that has labels as one. Otherwise None."""
    return value if is_pandas(value := as_table(value), "Series") else None


def row_index(value: Structured) -> Any:
    """The labels along the first axis, if pandas or xarray has any."""
    if _library(value) == "xarray":
        return value.indexes.get(value.dims[0])
    return value.index if is_table(value) else None


def axis_labels(value: Structured) -> list[list[Hashable]] | None:
    """Along each axis of a DataFrame or a DataArray."""
    if _library(value) == "xarray":
        return [[dim, *value.indexes.get(dim, ())] for dim in value.dims]
    return [axis.tolist() for axis in value.axes] if is_pandas(value, "DataFrame") else None


def cells(series: Any) -> list[Structured]:
    return [Blank(x) if type(x) is float and x != x else x for x in series.tolist()]


def by_label(value: Structured) -> Mapping[Any, Structured] | None:
    """The entries of a mapping, a namedtuple or a row of a table. None if it has no labels."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, np.void | np.ndarray) and value.dtype.names and not value.ndim:
        return {name: value[name] for name in value.dtype.names}
    if (series := as_series(value)) is None:
        return None
    entries = dict(zip(series.index.tolist(), cells(series), strict=True))
    if len(entries) < len(series):
        raise BridgeValueError(f"A label may occur only once; got {describe(list(series.index))}.")
    return entries


def _unit(value: Structured) -> object:
    """As pint, astropy and unyt attach it. A string is only a note, as in a netCDF file."""
    library = _library(value)
    if library == "xarray":
        return _unit(getattr(value, "data", None))
    if library == "pandas":
        value = value.dtype if value.ndim == 1 else None
    elif library != "other" or isinstance(value, np.recarray | np.record):  # it may have a field
        return None
    units = (getattr(value, name, None) for name in ("units", "unit"))
    return next((unit for unit in units if not isinstance(unit, str | None)), None)


def check_plain(value: Structured, expected: str) -> None:
    """Refuse a value that has a unit or masked entries. `expected` starts the message."""
    if (unit := _unit(value)) is not None:
        raise BridgeValueError(
            f"{expected}; got a quantity in {str(unit) or 'dimensionless'!r}. bridge does not "
            "convert units: bring all values to one system, and pass their magnitudes."
        )
    if (at := masked_at(value)) is not None:
        raise BridgeValueError(
            f"{expected}; got a masked entry{_place(value, at)}. Leave it out, or fill it in."
        )


def masked_at(value: Structured) -> int | None:
    """The flat position of the first masked entry, if there is one."""
    mask = getattr(value, "_mask", None) if isinstance(value, np.ndarray) else None
    return int(mask.argmax()) if mask is not None and not mask.dtype.names and mask.any() else None


def check_filled(value: Structured, expected: str) -> None:
    """Refuse pandas' empty cells. As NaN, they would pass through a comparison unnoticed."""
    blank = np.asarray(value.isna()) if is_table(value) else np.array(type(value) is Blank)
    if blank.any():
        raise BridgeValueError(
            f"{expected}; got a blank cell (NaN){_place(value, int(blank.argmax()))}. "
            "Leave it out, as with dropna(), or fill it in."
        )


def _place(value: Structured, flat: int) -> str:
    """Where an entry is, as the user would look for it."""
    index = [int(k) for k in np.unravel_index(flat, np.shape(value))]
    if is_table(value):
        return f" in row {value.index.tolist()[index[0]]!r}"
    return f" at {index}" if index else ""


def to_numpy(value: Structured, expected: str = "An array must hold plain numbers") -> Array:
    """An array of any library on any device, or a list of such, as an ndarray."""
    if type(value) is np.ndarray or type(value) in REAL_TYPES:
        return np.asarray(value)
    if isinstance(value, list | tuple):
        if not REAL_TYPES.issuperset(map(type, value)):
            value = [
                to_numpy(x, expected)[()] if isinstance(x, list | tuple) or _library(x) else x
                for x in value
            ]
        return np.array(value)
    check_plain(value, expected)
    library = _library(value)
    if library == "cupy":
        return value.get()
    if library in ("torch", "jax") and "bfloat16" in str(value.dtype):
        value = value.float() if library == "torch" else value.astype(np.float32)
    return value.numpy(force=True) if library == "torch" else np.asarray(value)


def read(value: Structured, name: str, expected: str = "") -> Array:
    """`numeric`, for an input: a blank cell is an error too."""
    if type(value) not in (np.ndarray, list, tuple):
        check_filled(value, expected or f"{name} must hold numbers")
    return numeric(value, name, expected)


def numeric(value: Structured, name: str, expected: str = "") -> Array:
    """`value` as an array of numbers, or an error about `name` that shows the entry at fault."""
    expected = expected or f"{name} must hold numbers"
    try:
        array = to_numpy(value, expected)
    except ValueError as error:
        if isinstance(error, BridgeValueError):
            raise
        raise RaggedError(f"{expected}; got the ragged {describe(value)}.") from None
    if array.dtype.kind in "biufc":
        return array
    # In a list of numbers and text, NumPy has made text of all.
    entries = list((np.array(value, object) if array.dtype.kind == "U" else array).flat)
    odd = [k for k, entry in enumerate(entries) if not _is_number(entry)]
    if not odd:
        imaginary = any(isinstance(entry, complex | np.complexfloating) for entry in entries)
        return np.array(entries, complex if imaginary else float).reshape(array.shape)
    if array.dtype == object and array.ndim and all(map(np.ndim, entries)):
        return numeric(array.tolist(), name, expected)
    # One word in a file's column makes text of its numbers too, and it is the word that is wrong.
    at = next((k for k in odd if not _reads_as_number(entries[k])), odd[0])
    entry, place = entries[at], _place(value if is_table(value) else array, at)
    check_plain(entry, expected)
    if isinstance(entry, _TIME_TYPES) or array.dtype.kind in "mM":
        raise BridgeTypeError(
            f"{expected}; got the date or duration {array.flat[at]}{place}. Count time in the "
            "model's own unit, as in (times - start) / np.timedelta64(1, 'h')."
        )
    shown = f"the text {describe(str(entry))}" if isinstance(entry, str) else describe(entry)
    raise BridgeTypeError(f"{expected}; got {shown}{place}.")


class RaggedError(BridgeValueError):
    """The parts of what should be one array differ in shape."""


def _is_number(entry: object) -> bool:
    return isinstance(entry, numbers.Number | np.bool_) and not isinstance(entry, np.timedelta64)


def _reads_as_number(entry: Structured) -> bool:
    try:
        float(str(entry))
    except ValueError:
        return False
    return True
