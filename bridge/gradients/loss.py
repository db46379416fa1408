"""The user's loss, traced, with its gradient by the saved rows and by p."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from bridge.engines.interface import Array, distinct
from bridge.errors import BridgeValueError
from bridge.graph import adjoints, nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.nodes import Node
from bridge.problems.layout import Layout
from bridge.structure import Structure, state_structure
from bridge.structure.arrays import Structured
from bridge.tracing import Input, trace

LossFunction = Callable[[Structured, Structured], float]
MOST_VALUES = 2**24  # that the interpreter holds at once


class Loss:
    """`rows` is one trajectory's (time, width), or (width,) for a steady state."""

    def __init__(
        self,
        function: LossFunction,
        layout: Layout,
        parameters: Structure,
        rows: Array,
        p: Array,
    ) -> None:
        places = layout.unflatten(np.arange(rows.size, dtype=np.float64).reshape(rows.shape))
        structure = state_structure(places, "u")
        # A dict holds its parts one after another, and the rows have them side by side.
        self.order = structure.flatten(places).astype(np.intp)
        sample = np.nan_to_num(rows.ravel()[self.order].astype(np.float64), nan=1)
        inputs = [Input("u", structure, sample), Input("p", parameters, p.astype(np.float64))]
        traced = trace(function, inputs, "loss")
        if len(traced.nodes) != 1:
            raise BridgeValueError(
                f"loss must return one real number; got {len(traced.nodes)} of them, in shape "
                f"{traced.structure.shape}. Sum them."
            )
        self.frozen = traced.frozen
        self.u, self.p, self.roots, self.at_once = _differentiated(traced.nodes[0])

    def __call__(self, rows: Array, p: Array) -> tuple[Array, Array, Array]:
        """For each trajectory: the value, its gradient by the rows, and its gradient by p."""
        count = len(rows)
        flat = rows.reshape(count, -1)
        values = np.empty(count, rows.dtype)
        by_rows, by_p = np.zeros(flat.shape, rows.dtype), np.zeros(p.shape, rows.dtype)
        for start in range(0, count, self.at_once):
            part = slice(start, start + self.at_once)
            # The interpreter works on one slot of all trajectories at a time.
            u = np.asfortranarray(flat[part][:, self.order], np.float64)
            found = evaluate(self.roots, {"u": u, "p": distinct(p[part])})
            values[part] = found[:, 0]
            by_rows[part, self.order[self.u]] = found[:, 1 : 1 + len(self.u)]
            by_p[part, self.p] = found[:, 1 + len(self.u) :]
        return values, by_rows.reshape(rows.shape), by_p


@lru_cache(maxsize=4)  # an optimiser brings the same loss again and again
def _differentiated(loss: Node) -> tuple[list[int], list[int], list[Node], int]:
    """The slots of u and p that it reads, itself and its gradient by those, and a chunk's size."""
    u, p = (adjoints.slots_read([loss], name) for name in "up")
    read = [*(nodes.variable("u", k) for k in u), *(nodes.variable("p", k) for k in p)]
    roots = [loss, *adjoints.gradient([loss], [nodes.ONE], read)]
    return u, p, roots, max(1, MOST_VALUES // sum(x.size for x in nodes.ordered(roots)))
