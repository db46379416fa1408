"""The kernel for keep=AcrossTrajectories, which reduces saved rows on their own device."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.language import (
    BOOL,
    F64,
    I32,
    Buffer,
    Function,
    Type,
    Var,
    argument,
    each_lane,
    kernel,
    loop,
    maximum,
    minimum,
    muladd,
    repeat,
    vector_of,
    when,
)
from bridge.engines.builtin.queue import Queue
from bridge.engines.builtin.targets.base import Program, Target
from bridge.engines.interface import Array

COUNT, MEAN, SQUARES, LOW, HIGH = range(5)


def block_moments(target: Target, saved: Array, codes: Array, block: int) -> Array:
    """(block, time, width, COUNT to HIGH) in Float64, over each `block` trajectories in turn."""
    trajectories, times, width = saved.shape
    blocks = -(-trajectories // block)
    moments = np.empty((blocks * times * width, 5))
    program = Program(
        ("moments", saved.dtype), partial(_write, saved.dtype), F64, False, 12 * block, scalar=True
    )
    arguments: dict[str, Array | float] = {
        "saved": saved,
        "codes": codes[:, None],
        "moments": moments,
        "room": 0,
    }
    sizes = {"trajectories": trajectories, "times": times, "width": width, "block": block}
    target.launch(program, len(moments), arguments | sizes)
    return moments.reshape(blocks, times, width, 5)


def _write(real: Type) -> Function:
    """An item of work is one column of one block, summed in order."""
    with kernel("reduce") as function:
        queue = Queue()
        saved, codes = Buffer("saved", real, 3), Buffer("codes", I32, 2)
        moments = Buffer("moments", F64, 2, output=True)
        trajectories, times, width, block = (
            argument(name, I32) for name in ("trajectories", "times", "width", "block")
        )
        going = Var("going", BOOL, True, uniform=True)
        with loop(going.get), each_lane():
            item = queue.claim()
            going.set(item < queue.count)
            with when(going):
                row = (item.to(F64) / width.to(F64)).to(I32)
                number = (row.to(F64) / times.to(F64)).to(I32)
                time, column, first = row - number * times, item - row * width, number * block
                count, shift, total, squares = (
                    Var(name, F64, 0) for name in ("n", "shift", "sum", "squares")
                )
                low, high = Var("low", F64, math.inf), Var("high", F64, -math.inf)
                with repeat(first, minimum(first + block, trajectories)) as k:
                    x = saved[k, time, column].to(F64)
                    with when((codes[k, 0] <= ReturnCode.Terminated) & x.eq(x)):
                        # Sums of differences from the first value do not cancel.
                        with when(count.eq(0)):
                            shift.set(x)
                        count.set(count + 1)
                        total.set(total + (x - shift))
                        squares.set(muladd(x - shift, x - shift, squares))
                        low.set(minimum(x, low))
                        high.set(maximum(x, high))
                mean = total / maximum(count, 1)
                spread = maximum(squares - mean * total, 0)
                moments.write(vector_of(count, shift + mean, spread, low, high), item)
    return function
