"""reltol and abstol, for each slot of the state."""

from __future__ import annotations

import numpy as np

from bridge.engines.interface import (
    PLAIN_ABSTOL,
    SMALL,
    Array,
    TracedProblem,
    distinct,
    least_abstol,
    spread,
)
from bridge.errors import BridgeValueError, describe
from bridge.problems.callback_library import TerminateSteadyState
from bridge.problems.keywords import Keywords, Tolerance
from bridge.structure import Structure

# By the bytes of a real. At SciML's 1e-3, a hundred orbits of Kepler lose their energy sixfold.
RELTOL = {8: 1e-6, 4: 1e-4}
SDE_RELTOL = 1e-3  # sampling errors are larger, and each digit costs several times the steps
STEADY_SHARE = 1e-2  # of the usual abstol, for the distance to a steady state
UNKNOWN_SIZE = 1e-9  # of a state that starts at zero altogether
ROUNDING = 1e-15  # of the largest component, as in sin(pi); says nothing of the others' size


class Ceiling(float):
    """An abstol that stands only where the default one would be higher."""


def per_slot(name: str, value: Tolerance, state: Structure) -> Array:
    """From one number, or one for each component in the structure of u0."""
    given = state.per_slot(value, name)
    if not (np.isfinite(given) & (given >= 0)).all():
        raise BridgeValueError(f"{name} must be finite, and 0 or more; got {describe(value)}.")
    return given


def relative(given: Tolerance | None, base: TracedProblem) -> Array:
    default = SDE_RELTOL if base.noise else RELTOL[base.dtype.itemsize]
    return per_slot("reltol", default if given is None else given, base.state)


def to_settle(callback: TerminateSteadyState, base: TracedProblem) -> Keywords:
    """Defaults. An explicit method jitters by its tolerances, and that must pass the test."""
    least, share = (
        per_slot(x, getattr(callback, x), base.state).min() for x in ("abstol", "reltol")
    )
    finest = 10 * np.finfo(base.dtype).eps
    return {
        "abstol": Ceiling(min(STEADY_SHARE * (least or share), PLAIN_ABSTOL)),
        "reltol": float(
            np.clip(STEADY_SHARE * (share or least), finest, RELTOL[base.dtype.itemsize])
        ),
    }


def ordinary(reltol: Array) -> Ceiling:
    """The default abstol at a size of 1. If it were more, a tight reltol would have no effect."""
    least = min(filter(None, reltol.tolist()), default=1.0)
    return Ceiling(min(max(least, np.finfo(reltol.dtype).eps), PLAIN_ABSTOL))


def absolute(given: Array | None, u0: Array, ceiling: float = 0.0, steady: bool = False) -> Array:
    """A row for each row of `u0`. It is never 0, since errors are divided by it.

    `ceiling` is `Options.default_abstol`. The root of a steady state tells its own size.
    """
    if given is None:
        rows = _default(distinct(u0), 1 if steady else UNKNOWN_SIZE)
        rows *= min(ceiling / PLAIN_ABSTOL or 1, STEADY_SHARE if steady else 1)
    else:
        rows = np.minimum(given, _default(distinct(u0))) if ceiling else given[None]
    return spread(np.maximum(rows, least_abstol(u0.dtype)).astype(u0.dtype), len(u0))


def is_ordinary(u0: Array) -> bool:
    """Whether it is one row, with no say in abstol."""
    row = u0.tolist()[0] if len(u0) == 1 else ()
    return any(row) and min(map(abs, filter(None, row))) >= SMALL


def _default(u0: Array, unknown: float = UNKNOWN_SIZE) -> Array:
    """`u0` may be on a GPU, so this keeps to what CuPy has."""
    if is_ordinary(u0):
        return np.array([[PLAIN_ABSTOL] * u0.size])  # as below, in a fifth of the time
    size = abs(u0)
    small, zero = (size < SMALL) & (size > 0), size == 0
    blank = zero.all(axis=1) if zero.any() else zero[:, 0]
    affected = np.union1d(np.flatnonzero(small) // u0.shape[1], np.flatnonzero(blank))
    if not affected.size:
        return np.full((1, u0.shape[1]), PLAIN_ABSTOL)
    own = size[affected].astype(np.float64)
    # A component at zero is about to be fed by the others, the smallest included.
    telling = own > ROUNDING * np.minimum(own.max(axis=1, keepdims=True), 1)
    smallest = np.where(telling, own, np.inf).min(axis=1, keepdims=True)
    smallest[blank[affected]] = unknown
    own = np.where(own > 0, own, smallest)
    rows = np.full_like(u0, PLAIN_ABSTOL)
    rows[affected] = PLAIN_ABSTOL * np.where(own < SMALL, own, 1)
    return rows
