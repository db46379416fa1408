"""reltol and abstol, for each slot of the state."""

from __future__ import annotations

from typing import Any

import numpy as np

from bridge.engines.interface import PLAIN_ABSTOL, Array, distinct, spread
from bridge.errors import BridgeValueError, describe
from bridge.structure import Structure

RELTOL = 1e-3
# For the distance to a steady state; its abstol is this share of the usual one.
STEADY_RELTOL, STEADY_SHARE = {"float64": 1e-6, "float32": 1e-4}, 1e-2
SMALL = 1e-3  # a component that starts below this has its abstol scaled down with it
UNKNOWN_SIZE = 1e-9  # of a state that starts at zero altogether
ROUNDING = 1e-15  # of the largest component, as in sin(pi); says nothing of the others' size


def per_slot(name: str, value: Any, state: Structure) -> Array:
    """From one number, or one for each component in the structure of u0."""
    given = state.per_slot(value, name)
    if not (np.isfinite(given) & (given >= 0)).all():
        raise BridgeValueError(f"{name} must be finite, and 0 or more; got {describe(value)}.")
    return given


def absolute(given: Array | None, u0: Array, steady: bool = False) -> Array:
    """A row for each row of `u0`. It is never 0, since errors are divided by it."""
    share = STEADY_SHARE if steady else 1
    rows = share * _default(distinct(u0)) if given is None else given[None]
    return spread(np.maximum(rows, np.finfo(u0.dtype).tiny * 1e3).astype(u0.dtype), len(u0))


def _default(u0: Array) -> Array:
    size = abs(u0)
    small, zero = (size < SMALL) & (size > 0), size == 0
    blank = zero.all(axis=1) if zero.any() else zero[:, 0]
    affected = np.union1d(np.flatnonzero(small) // u0.shape[1], np.flatnonzero(blank))
    if not affected.size:
        return np.full((1, u0.shape[1]), PLAIN_ABSTOL)
    own = size[affected].astype(np.float64)
    # A component at zero is about to be fed by the others, the smallest included.
    telling = own > ROUNDING * np.minimum(own.max(axis=1, keepdims=True), 1)
    smallest = own.min(axis=1, keepdims=True, where=telling, initial=np.inf)
    smallest[blank[affected]] = UNKNOWN_SIZE
    own = np.where(own > 0, own, smallest)
    rows = np.full(u0.shape, PLAIN_ABSTOL, u0.dtype)
    rows[affected] = PLAIN_ABSTOL * np.where(own < SMALL, own, 1)
    return rows
