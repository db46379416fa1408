"""What is found out about a long, constant table of the state beforehand, to spare kernels a scan.

It follows the table in a Model's data, and the attr of each load or search says that it is there.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bridge.graph.nodes import Node, dependents, inputs

LENGTHS = range(32, 2**24)  # Float32 counts no further
# Cells of equal width for each point. With more points in one than this, a cursor is quicker.
CELLS, MOST_IN_A_CELL = 4, 12
MOST_WIDTHS = 2**18  # from 0 to a point, for Float32 to place it within a quarter of a cell


def looked_up(order: Sequence[Node]) -> dict[Node, bool]:
    """The long tables that are read by the state, with whether each is searched.

    Time goes from one point to the next, which a cursor follows best.
    """
    found = [x for x in order if x.op in ("load", "search") and x.args[0].op == "table"]
    moving = dependents(order, inputs(found, {"u"})) if found else set()
    found = [x for x in found if x in moving and x.args[0].size in LENGTHS]
    return {x.args[0]: op == "search" for op in ("load", "search") for x in found if x.op == op}


def guided(
    values: NDArray[np.float64], searched: bool
) -> tuple[dict[tuple[str, object], str], NDArray[np.intp]]:
    """New attrs, by the op and the old one, and what is to follow the table."""
    attrs: dict[tuple[str, object], str] = {("load", None): "turns"}
    guide, count = _next_turns(values), CELLS * (len(values) - 2)
    # The last point may be infinite.
    width, size = (values[-2].item() - values[0].item()) / count, abs(values[:-1]).max()
    if searched and 1e-25 < size < min(MOST_WIDTHS * width, 1e30):
        places = (values - values[0]) / width
        before = np.searchsorted(places, np.arange(count + 1) - 0.25)
        off = places / CELLS - np.arange(len(values))
        if off.min() > -0.25 and off[:-1].max() < 0.25:
            attrs["search", "right"] = "even"
        elif np.diff(before).max() <= MOST_IN_A_CELL:
            attrs["search", "right"], guide = "cells", np.append(guide, before)
    return attrs, guide


def _next_turns(values: NDArray[np.float64]) -> NDArray[np.intp]:
    """For each entry, the place of a later one up to which the table only rises or only falls."""
    ways = np.select([values[1:] > values[:-1], values[1:] < values[:-1]], [1, -1], 0.0)
    ways[np.isnan(values[1:]) | np.isnan(values[:-1])] = np.nan
    moves = np.flatnonzero(ways)
    turns = moves[1:][ways[moves[1:]] != ways[moves[:-1]]]
    return np.append(turns, len(values) - 1)[np.searchsorted(turns, range(len(values)), "right")]
