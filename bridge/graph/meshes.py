"""Telling the fields of a mesh: components whose equations differ only in what they index."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from bridge.graph import nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.nodes import Node

# Of a field. Rarer equations are those of edges, and a reaction network has only such.
FEWEST_CELLS, LEAST_SHARE = 16, 1 / 8
ALIKE = 0.9  # the share of components whose field is that of the next cell


@lru_cache(maxsize=2)  # a stiff kernel follows an explicit one
def fields(rhs: tuple[Node, ...]) -> NDArray[np.intp] | None:
    """The number of each component's field, or None if most have none.

    An edge is taken for part of the field that is nearest in the state. Where fields take
    turns, that is among the components that have the same turn.
    """
    if len(rhs) < FEWEST_CELLS:
        return None
    numbers: dict[object, int] = {}
    shapes: dict[Node, int] = {}
    for node in nodes.ordered(rhs):
        read = node.op == "input" and (node.attr if node.attr[0] == "p" else node.attr[0])
        shape = node.op, read, *sorted(shapes[x] for x in node.args)
        shapes[node] = numbers.setdefault(shape, len(numbers))
    counts, least = Counter(shapes[x] for x in rhs), max(FEWEST_CELLS, LEAST_SHARE * len(rhs))
    inner = np.flatnonzero([counts[shapes[x]] >= least for x in rhs])
    if 2 * inner.size < len(rhs):
        return None
    found = np.unique([shapes[rhs[k]] for k in inner], return_inverse=True)[1]
    cells = inner[inner.size // 2 :][:FEWEST_CELLS]
    if all(len(slots_read([rhs[k]], "u")) < 2 for k in cells):  # Each is a model of its own.
        return None
    repeats = (np.mean(found[k:] == found[:-k]) > ALIKE for k in range(1, FEWEST_CELLS))
    stride = next((k for k, holds in enumerate(repeats, 1) if holds), 1)
    places, inner_places = (x + x % stride * 3 * len(rhs) for x in (np.arange(len(rhs)), inner))
    order = inner_places.argsort()
    middles = (inner_places[order][:-1] + inner_places[order][1:]) / 2
    return found[order][np.searchsorted(middles, places)]
