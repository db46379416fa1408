"""The u0, p and tspan of each trajectory, as dense arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.engines.interface import Array
from bridge.errors import BridgeValueError
from bridge.solving.typed import Typed
from bridge.structure import Structure, state_structure

SPAN = state_structure([0.0, 0.0], "tspan")


@dataclass(frozen=True)
class Members:
    """A row per trajectory, or a broadcast view of one. `tspan` is still in Float64."""

    u0: Array
    p: Array
    tspan: Array
    numbers: Sequence[int]  # the k of sol[k]; empty for a problem on its own
    parameters: Structure

    def __len__(self) -> int:
        return len(self.u0)

    def label(self, row: int) -> str:
        """How a message starts that is about this row."""
        return f"For sol[{self.numbers[row]}], " if len(self.numbers) else ""

    def each_p(self) -> Iterator[Any]:
        """In the user's structure. There is only one where all share it."""
        return (self.parameters.unflatten(row.astype(np.float64)) for row in distinct(self.p))

    def identical(self) -> bool:
        return all(is_shared(rows) for rows in (self.u0, self.p, self.tspan))


def is_shared(rows: Array) -> bool:
    """Whether all rows are the same."""
    if len(rows) == 1 or not rows.size or not rows.strides[0]:
        return True
    return bool((rows[0] == rows[-1]).all() and (rows == rows[0]).all())


def distinct(rows: Array) -> Array:
    """The rows, or only the first where they are a broadcast view of it."""
    return rows if rows.strides[0] else rows[:1]


def spread(rows: Array, count: int) -> Array:
    """`count` rows, from that many or from one."""
    return rows if len(rows) == count else np.broadcast_to(rows, (count, *rows.shape[1:]))


def members_of(base: Typed, numbers: Sequence[int], **varied: Array) -> Members:
    """Members that differ from the base problem in the given arrays, cast and checked."""
    count = len(numbers) or 1
    given = {"u0": base.u0[None], "p": base.p[None], "tspan": np.array([base.tspan]), **varied}
    with np.errstate(over="ignore"):
        u0, p = (given[name].astype(base.dtype, copy=False) for name in ("u0", "p"))
    members = Members(
        spread(u0, count), spread(p, count), spread(given["tspan"], count), numbers, base.parameters
    )
    _check_spans(members, given["tspan"], base.dtype)
    for slot, value in base.model.frozen.items():
        for row in np.flatnonzero(p[:, slot] != base.dtype.type(value))[:1]:
            raise BridgeValueError(
                f"{members.label(row)}{base.parameters.names[slot]} is {p[row, slot]:g}, but the "
                f"model uses it as a count, an index or a setting, so it must stay {value:g} as in "
                "the base problem. Solve one ensemble for each value."
            )
    return members


def _check_spans(members: Members, tspan: Array, dtype: np.dtype[Any]) -> None:
    start, end = tspan.T
    for row in np.flatnonzero(~np.isfinite(start) | np.isnan(end))[:1]:
        raise BridgeValueError(
            f"{members.label(row)}tspan must have a finite start and no NaN; "
            f"got {tuple(tspan[row].tolist())}."
        )
    if dtype == np.float32:
        # Times are rounded to Float32, which must leave the length of the span nearly as it was.
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = np.diff(tspan.astype(dtype).astype(np.float64))[:, 0]
            lost = np.isfinite(end) & ~(abs(rounded - (end - start)) <= 1e-3 * abs(end - start))
        for row in np.flatnonzero(lost)[:1]:
            raise BridgeValueError(
                f"{members.label(row)}Float32 cannot resolve tspan {tuple(tspan[row].tolist())}. "
                "Count time from the start of the span, or solve in Float64."
            )
