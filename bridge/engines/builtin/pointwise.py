"""The kernel that evaluates a function of the graph at many points, as for a loss."""

from __future__ import annotations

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


def evaluated(model: Model, u: Array, p: Array, threads: int | None) -> Array:
    """The output `rhs`, of any length, for each row of u and p. It runs on the CPU, in Float64."""
    count = len(u)
    program = Program(("pointwise", model.key), partial(_write, model), F64, False, model.cost + 1)
    values = np.empty((count, len(model.outputs["rhs"])))
    rows = {"u0": u, "ps": p, "tspan": np.zeros((1, 2))}
    arguments = {k: spread(np.ascontiguousarray(distinct(x), F64), count) for k, x in rows.items()}
    rest = {"data": model.data, "values": values, "room": 0, "maxiters": 0}
    CPUTarget(threads).launch(program, count, {**arguments, **rest})  # type: ignore[dict-item]
    return values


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
