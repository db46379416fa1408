"""Lowering the default abstol where a loss or `observe` magnifies the error of a small value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bridge.engines.builtin.small import WORST_SHARE
from bridge.engines.interface import Array, Batch, Request, least_abstol
from bridge.graph import nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.nodes import Node


def lowered(request: Request) -> Request:
    return replace(request, options=replace(request.options, lowered=True))


class Magnified:
    """The values under a logarithm, a root or a quotient, whose relative errors count."""

    def __init__(self, roots: Sequence[Node]) -> None:
        order, at_zero = nodes.ordered(roots), dict[Node, bool]()  # A root of 0 is sound.
        moving = nodes.dependents(order, nodes.inputs(order, {"u"}))
        for x in order:
            if x.op in ("log", "log2", "log10", "div"):
                at_zero[x.args[-1]] = True
            elif x.op in ("sqrt", "cbrt", "pow"):
                power = x.args[1].attr if x.op == "pow" and x.args[1].op == "const" else 0
                at_zero |= {x.args[0]: at_zero.get(x.args[0], power < 0)} if power < 1 else {}
        self.values = [x for x in at_zero if x in moving]
        self.at_zero = np.array([at_zero[x] for x in self.values])

    @np.errstate(all="ignore")
    def finer(
        self,
        request: Request,
        batch: Batch,
        rows: Array,
        at: Callable[[Array], Mapping[str, Array]],
    ) -> tuple[Array, Batch] | None:
        """The trajectories to solve again, `lowered`, and their batch.

        `rows` is (trajectory, time, column), and `at` makes the roots' inputs of such an array.
        """
        options, least = request.options, least_abstol(request.dtype)
        able = options.default_abstol and options.adaptive
        if not (self.values and able) or request.noise or options.saving.steady:
            return None
        level = np.minimum(batch.abstol.max(axis=1), options.default_abstol)
        level = level if options.lowered else np.full(len(batch), options.default_abstol)
        shift = level[:, None, None] * (abs(rows) * WORST_SHARE < level[:, None, None])
        # A 0 is true until the component has been present, and may then be a decay that is held.
        if not (shift := shift * np.logical_or.accumulate(rows != 0, axis=1)).any():
            return None
        old, new = (evaluate(self.values, at(x)) for x in (rows, rows + shift))
        moved = np.where(self.at_zero | (old != 0), abs((new - old) / old), 0)
        moved = np.fmax.reduce(moved.reshape(len(batch), -1), axis=1, initial=0)
        if not (which := np.flatnonzero((moved > WORST_SHARE) & (level > 2 * least))).size:
            return None
        # At least a hundredth, and the square where the value is so drowned as to tell nothing.
        factor = np.where(moved < 0.1, 0.01 * (WORST_SHARE / moved) ** 2, np.minimum(level, 1e-12))
        level, part = np.maximum(level * factor, least)[which, None], batch[which]
        return which, replace(part, abstol=np.minimum(part.abstol, level).astype(request.dtype))
