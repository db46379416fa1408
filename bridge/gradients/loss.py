"""The user's loss, traced, with its gradient by the saved rows and by p."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from bridge.engines.builtin.pointwise import evaluator
from bridge.engines.interface import Array
from bridge.errors import BridgeValueError
from bridge.graph import adjoints, nodes
from bridge.graph.model import Model
from bridge.memory import remember
from bridge.problems.layout import Layout
from bridge.results.sampled import Partitions
from bridge.sensitivities.effects import refuse
from bridge.solving.plan import Plan
from bridge.structure import ArrayPartition, Structure, state_structure
from bridge.structure.arrays import Structured
from bridge.tracing import Input, trace, watching

LossFunction = Callable[[Structured, Structured], float]
# Kernels that are bound to one batch's arrays, for when those are filled again.
Kernels = dict[Hashable, Callable[..., Any]]
MOST_KEPT = 8  # an optimiser brings the same model and loss again and again


class Losses:
    """A function's traces, one for each shape of the rows. They hold while it is `unchanged`."""

    def __init__(self, function: LossFunction, plan: Plan) -> None:
        self.function, self.layout, self.request = function, plan.layout, plan.request
        self.parameters, self.steady = plan.base.parameters, plan.request.options.saving.steady
        self.traced: dict[tuple[int, ...], Loss] = {}
        self.doubtful: list[int] | None = None  # slots of p with no derivative, once known

    def unchanged(self) -> bool:
        return all(loss.unchanged() for loss in self.traced.values())

    def of(self, rows: Array, p: Array) -> Loss:
        """For one trajectory's rows and p."""
        loss = self.traced.get(rows.shape)
        if not loss or any(p[slot] != value for slot, value in loss.frozen.items()):
            sample = rows[0] if self.steady else rows
            loss = Loss(self.function, self.layout, self.parameters, sample, p)
            self.traced[rows.shape] = loss
        return loss

    def __call__(self, rows: Array, p: Array, codes: Array, kept: Kernels) -> tuple[Array, ...]:
        """For each trajectory: the value, its gradient by the rows, and its gradient by p."""
        best = codes.argmin()
        loss = self.of(rows[best], p[best])
        for slot, value in loss.frozen.items():
            if (p[:, slot] != value).any():
                name = self.parameters.names[slot]
                refuse(f"loss uses {name} as a count or an index, and it varies in the ensemble")
        u, key = rows.reshape(len(rows), -1).take(loss.order, axis=1), (loss, len(rows))
        if key not in kept:
            remember(kept, key, evaluator(loss.model, u, p, self.request.threads), MOST_KEPT)
        found, split = kept[key](u, p), 1 + len(loss.places)
        weights, direct = np.zeros(u.shape, u.dtype), np.zeros(p.shape, u.dtype)
        weights[:, loss.places], direct[:, loss.p] = found[:, 1:split], found[:, split:]
        return found[:, 0].astype(u.dtype), weights.reshape(rows.shape), direct


class Loss:
    """`rows` is one trajectory's (time, width), or (width,) for a steady state."""

    def __init__(
        self, function: LossFunction, layout: Layout, parameters: Structure, rows: Array, p: Array
    ) -> None:
        places = layout.unflatten(np.arange(rows.size, dtype=np.float64).reshape(rows.shape))
        structure = state_structure(places, "u")
        # A dict holds its parts one after another, and the rows have them side by side.
        self.order = structure.flatten(places).astype(np.intp)
        sample = np.nan_to_num(rows.ravel()[self.order].astype(np.float64), nan=1)
        inputs = [Input("u", structure, sample), Input("p", parameters, p.astype(np.float64))]
        parted = isinstance(places, ArrayPartition) and rows.ndim > 1  # indexed by time, as sol.u
        called = (lambda u, p: function(Partitions(*u.x), p)) if parted else function
        with watching() as watch:
            traced = trace(called, inputs, "loss", origin=function)
        if len(traced.nodes) != 1:
            raise BridgeValueError(
                f"loss must return one real number; got {len(traced.nodes)} of them, in shape "
                f"{traced.structure.shape}. Sum them."
            )
        self.frozen, self.unchanged, self.root = traced.frozen, watch.unchanged, traced.nodes[0]
        slots = {name: adjoints.slots_read(traced.nodes, name) for name in "up"}
        self.places, self.p = self.order[slots["u"]], slots["p"]
        read = [nodes.variable(name, k) for name, own in slots.items() for k in own]
        roots = [*traced.nodes, *adjoints.gradient(traced.nodes, [nodes.ONE], read)]
        self.model = Model.build(rows.size, parameters.size, {"rhs": roots})
