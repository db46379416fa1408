"""The kernel that evaluates a function of the graph at many points, as for a loss, in Float64."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    F64,
    Buffer,
    Function,
    Var,
    any_lane,
    kernel,
    loop,
    when,
)
from bridge.engines.builtin.queue import Queue
from bridge.engines.builtin.targets.base import Program
from bridge.engines.builtin.targets.cpu import CPUTarget
from bridge.engines.interface import Array, distinct, spread
from bridge.graph.model import Model


def evaluator(model: Model, u: Array, p: Array, threads: int | None) -> Callable[..., Array]:
    """From arrays like u and p to the output `rhs` for each row, which the next call overwrites."""
    program = Program(("pointwise", model.key), partial(_write, model), F64, False, model.cost + 1)
    values, own = np.empty((len(u), len(model.outputs["rhs"]))), np.empty(u.shape)
    rows = {"u0": own, "ps": np.empty(distinct(p).shape), "tspan": np.zeros((1, 2))}
    arguments = {k: spread(x, len(u)) for k, x in rows.items()} | {"data": model.data}
    rest = {"values": values, "room": 0, "maxiters": 0}
    launch = CPUTarget(threads).bound(program, len(u), {**arguments, **rest})  # type: ignore[dict-item]

    def evaluate(u: Array, p: Array) -> Array:
        own[:], rows["ps"][:] = u, distinct(p)
        launch()
        return values

    return evaluate


def _write(model: Model) -> Function:
    with kernel("evaluate") as function:
        queue, lane = Queue(), Lane(model, F64)
        values, going = (
            Buffer("values", F64, 2, output=True),
            Var("going", BOOL, True, uniform=True),
        )
        with loop(going.get):
            lane.index.set(queue.claim())
            going.set(any_lane(busy := lane.index < queue.count))
            with when(busy):
                lane.load(lane.size, lane.p.size)
                lane.refresh()
                values.write(lane.f(lane.u, lane.t), lane.index)
    return function
