"""The u0, p and tspan of each trajectory, as dense arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.engines.interface import Array, TracedProblem, distinct, spread
from bridge.ensemble.ragged import Shapes
from bridge.errors import BridgeValueError
from bridge.graph.model import Model
from bridge.results.run import Variant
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
    variants: tuple[Variant, ...] = ()  # where lists in p differ in length, and `p` is padded

    def __len__(self) -> int:
        return len(self.u0)

    def label(self, row: int) -> str:
        """How a message starts that is about this row."""
        return f"For sol[{self.numbers[row]}], " if len(self.numbers) else ""

    def each_p(self) -> Iterator[tuple[int, Any]]:
        """Rows, in any order, with their p as the user knows it. Only one where all share it."""
        rows = distinct(self.p)
        for variant in self.variants or [
            Variant(self.parameters, np.arange(rows.shape[1]), np.arange(len(rows)))
        ]:
            values = rows[np.ix_(variant.rows, variant.slots)].astype(np.float64)
            yield from zip(variant.rows.tolist(), variant.structure.each(values), strict=True)

    def first(self) -> tuple[Array, ...]:
        return self.u0[0].copy(), self.p[0].copy(), self.tspan[0].copy()

    def all_equal(self, values: tuple[Array, ...]) -> bool:
        pairs = zip((self.u0, self.p, self.tspan), values, strict=True)
        return len(self.variants) < 2 and all(
            np.array_equal(rows[0], row) and is_shared(rows) for rows, row in pairs
        )


def is_shared(rows: Array) -> bool:
    """Whether all rows are the same."""
    if len(rows) == 1 or not rows.size or not rows.strides[0]:
        return True
    return bool((rows[0] == rows[-1]).all() and (rows == rows[0]).all())


def members_of(
    base: TracedProblem, numbers: Sequence[int], shapes: Shapes | None = None, **varied: Array
) -> Members:
    """Members that differ from the base problem in the given arrays, cast and checked.

    `shapes` has the p of those whose lists differ in length from the base problem's.
    """
    count = len(numbers) or 1
    given = {"u0": base.u0[None], "p": base.p[None], "tspan": np.array([base.tspan]), **varied}
    variants: tuple[Variant, ...] = ()
    parameters = base.parameters
    if shapes:
        given["p"], parameters, variants = shapes.laid_out(spread(given["p"], count))
    with np.errstate(over="ignore"):
        u0, p = (spread(given[name].astype(base.dtype, copy=False), count) for name in ("u0", "p"))
    members = Members(u0, p, spread(given["tspan"], count), numbers, parameters, variants)
    _check_spans(members, given["tspan"], base.dtype)
    if base.model.frozen and not variants:
        check_frozen(members, base.model, np.arange(len(distinct(p))))
    return members


def check_frozen(members: Members, model: Model, rows: Array) -> None:
    p = members.p
    for slot, value in model.frozen.items():
        for row in rows[p[rows, slot] != p.dtype.type(value)][:1]:
            raise BridgeValueError(
                f"{members.label(row)}{members.parameters.names[slot]} is {p[row, slot]:g}, but "
                f"the model uses it as a count, an index or a setting, so it must stay {value:g} "
                "as in the base problem. Solve one ensemble for each value."
            )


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
