"""The array form's inputs, which are cut into chunks before they are converted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.structure.arrays import is_foreign, is_pandas


def _has_rows(given: Any) -> bool:
    return isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) > 0


def length(name: str, given: Any) -> int:
    lengths = set(_lengths(given))
    if not lengths:
        raise BridgeTypeError(
            f"{name} must be an array with a row per trajectory, a list of values, or a DataFrame "
            f"or dict of columns; got {describe(given)}."
        )
    if len(lengths) > 1:
        raise BridgeValueError(f"{name} must have columns of one length; got {sorted(lengths)}.")
    return lengths.pop()


def _lengths(given: Any) -> list[int]:
    if isinstance(given, Mapping):
        return [length for column in given.values() for length in _lengths(column)]
    return [len(given)] if _has_rows(given) else []


def part(given: Any, numbers: Sequence[int]) -> Any:
    """These rows, by position."""
    if isinstance(given, Mapping):
        return {label: part(column, numbers) for label, column in given.items()}
    if not _has_rows(given):
        return given
    if is_pandas(given, "DataFrame") or is_pandas(given, "Series"):
        given = given.iloc
    elif not (isinstance(given, np.ndarray) or is_foreign(given) or isinstance(numbers, range)):
        return [given[k] for k in numbers]
    return given[
        slice(numbers.start, numbers.stop) if isinstance(numbers, range) else np.array(numbers)
    ]
