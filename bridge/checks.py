"""Small validators that name the argument, what was expected and what came."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from bridge.errors import BridgeTypeError, BridgeValueError, describe, suggest
from bridge.structure import Structure
from bridge.structure.arrays import Structured, is_pandas, read

_NUMBERS = frozenset({float, int, np.float64})
# What SciPy's solvers call the same things.
_ELSEWHERE = {
    "atol": "abstol",
    "rtol": "reltol",
    "t_eval": "saveat",
    "max_step": "dtmax",
    "first_step": "dt",
}


def accepted_keywords(where: str, given: Iterable[str], accepted: Collection[str]) -> None:
    for name in given:
        if name not in accepted:
            hint = suggest(_ELSEWHERE.get(name, name), accepted)
            raise BridgeTypeError(f"{where} does not take the keyword {name!r}.{hint}")


def as_float(value: object, expected: str, shown: object) -> float:
    if type(value) is float or type(value) is int:
        return float(value)
    if isinstance(value, np.float32):
        return float(str(value))  # the 0.01 that was typed, not 0.009999999776
    array = reals(value, expected, shown)
    if array.ndim:
        raise BridgeTypeError(f"{expected}; got {describe(shown)}.")
    return float(array)


def reals(value: object, expected: str, shown: object = None) -> NDArray[np.float64]:
    array = read(value, "", expected)
    if array.dtype.kind not in "fiu":
        raise BridgeTypeError(f"{expected}; got {describe(value if shown is None else shown)}.")
    return array.astype(np.float64)


def times(name: str, value: Structured) -> NDArray[np.float64]:
    # The two usual forms come first, since a solver reads saveat at each call.
    listed = type(value) is list and _NUMBERS.issuperset(map(type, value))
    if listed and all(map(math.isfinite, value)):
        return np.array(value, float)
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.char == "d":
        own = value.copy()
        if np.count_nonzero(np.isfinite(own)) == len(own):
            return own
    expected = f"{name} must be a list of finite times"
    own = np.atleast_1d(reals(sorted(value) if isinstance(value, set) else value, expected))
    if own.ndim != 1:
        raise BridgeValueError(f"{expected}; got shape {own.shape}.")
    for bad in own[~np.isfinite(own)][:1]:
        raise BridgeValueError(f"{expected}; got {bad} among them.")
    return own


def mass_matrix(given: Structured, state: Structure) -> list[dict[int, float]]:
    """A row for each slot of the state, with the entries that are not zero."""
    count = state.size // (2 if any(leaf.complex for leaf in state.leaves) else 1)
    expected = f"mass_matrix must be a finite, real {count} by {count} matrix"
    names = list(getattr(state.root, "children", ()))
    if is_pandas(given, "DataFrame") and set(given.columns) == set(names):
        given = given.loc[names if set(given.index) == set(names) else slice(None), names]
    places: tuple[NDArray[np.intp], ...]
    if hasattr(given, "tocoo"):
        sparse = given.tocsr().tocoo()
        shape, places, values = given.shape, (sparse.row, sparse.col), reals(sparse.data, expected)
    elif (dense := reals(given, expected)).ndim:
        shape, places, values = dense.shape, dense.nonzero(), dense[dense != 0]
    else:
        shape, places, values = (count, count), np.diag_indices(count), np.full(count, dense)
    if shape != (count, count):
        raise BridgeValueError(f"{expected}; got shape {shape}.")
    if not np.isfinite(values).all():
        raise BridgeValueError(f"{expected}; got NaN or inf in it.")
    if len(state.shape) > 1:
        raise BridgeValueError(f"With a mass_matrix, u0 must be a vector; got shape {state.shape}.")
    rows: list[dict[int, float]] = [{} for _ in range(state.size)]
    parts = state.size // count
    for i, j, x in zip(*(x.tolist() for x in (*places, values)), strict=True):
        for part in range(parts) if x else ():
            rows[i * parts + part][j * parts + part] = x
    return rows


def positive(name: str, value: object, *, zero: bool = False, infinite: bool = False) -> float:
    if type(value) is float and 0 < value < math.inf:
        return value
    expected = f"{name} must be a {'number, 0 or more' if zero else 'positive number'}"
    number = as_float(value, expected, value)
    if not (number > 0 or (zero and number == 0)) or (number == math.inf and not infinite):
        raise BridgeValueError(f"{expected}; got {number}.")
    return number


def whole(name: str, value: object, least: int = 1) -> int:
    """1e6 is a fine way to write a million."""
    expected = f"{name} must be a whole number, {least} or more"
    number = as_float(value, expected, value)
    if not (number >= least and number.is_integer()):
        raise BridgeValueError(f"{expected}; got {describe(value)}.")
    return int(value if isinstance(value, int | np.integer) else number)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise BridgeTypeError(f"{name} must be True or False; got {describe(value)}.")
    return bool(value)


def same(a: Structured, b: Structured) -> bool:
    """Whether two settings are equal, be they functions, numbers or arrays."""
    return a is b or bool(np.array_equal(a, b))
