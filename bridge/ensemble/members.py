"""The u0, p and tspan of each trajectory, as dense arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bridge.engines.interface import Array, TracedProblem, distinct, spread
from bridge.ensemble.ragged import Shapes
from bridge.errors import BridgeValueError
from bridge.graph.model import Model
from bridge.results.run import Variant
from bridge.structure import Structure, state_structure
from bridge.structure.arrays import Structured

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

    def each_p(self) -> Iterator[tuple[int, Structured]]:
        """Rows, in any order, with their p as the user knows it. Only one where all share it."""
        rows = distinct(self.p)
        if len(rows) == 1 and not self.variants:
            yield 0, self.parameters.unflatten(rows[0].astype(np.float64))
        elif not self.variants:
            yield from enumerate(self.parameters.each(rows.astype(np.float64)))
        for variant in self.variants:
            values = rows[np.ix_(variant.rows, variant.slots)].astype(np.float64)
            yield from zip(variant.rows.tolist(), variant.structure.each(values), strict=True)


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
    if "tspan" in varied:
        _check_spans(members)
    if (base.model.frozen or base.model.table_points) and not variants:
        check_parameters(members, base.model, np.arange(len(distinct(p))))
    return members


def check_parameters(members: Members, model: Model, rows: Array) -> None:
    p = members.p
    for slot, value in model.frozen.items():
        for row in rows[p[rows, slot] != p.dtype.type(value)][:1]:
            raise BridgeValueError(
                f"{members.label(row)}{members.parameters.names[slot]} is {p[row, slot]:g}, but "
                f"the model uses it as a count, an index or a setting, so it must stay {value:g} "
                "as in the base problem. Solve one ensemble, "
                "or prepare one solver, for each value."
            )
    if model.table_points and (found := model.out_of_order(p[rows])):
        row, slot = rows[found[0]], found[1]
        raise BridgeValueError(
            f"{members.label(row)}{members.parameters.names[slot]} is {p[row, slot]:g}, which puts "
            "the points of a table out of order. Sort them, together with their values."
        )


def _check_spans(members: Members) -> None:
    start, end = members.tspan.T
    for row in np.flatnonzero(~np.isfinite(start) | np.isnan(end))[:1]:
        raise BridgeValueError(
            f"{members.label(row)}tspan must have a finite start and no NaN; "
            f"got {tuple(members.tspan[row].tolist())}."
        )
