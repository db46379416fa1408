"""One chunk as Julia sees it. julia/src/job.jl is the other end."""

from __future__ import annotations

from typing import Any

import numpy as np

from bridge.engines.interface import Batch, OutOfRoom, Ragged, Request, Result, distinct
from bridge.engines.julia import runtime

POLL_SECONDS = 0.05
KINDS = ("continuous", "discrete", "preset")

# Interrupted runs, each with the job whose arrays it may still be writing to.
_abandoned: list[tuple[Any, Job]] = []


class Job:
    """`value` is the Julia object, which reads and writes NumPy's own memory."""

    def __init__(self, request: Request, batch: Batch, out: Result, budget: int) -> None:
        options, saving = request.options, request.options.saving
        events = [
            (KINDS.index(e.kind), e.save_before, e.save_after, e.up, e.down) for e in request.events
        ]
        with np.errstate(over="ignore"):
            data = request.model.data.astype(request.dtype)
        read = [
            *(batch.u0, batch.p, batch.tspan, batch.abstol, batch.numbers),
            *(data[None], options.reltol[None], batch.grid, batch.stops, batch.labels),
            np.array(events, np.int32).reshape(-1, 5),
            np.array([saving.columns or ()], np.int32),
        ]
        self.out, self.ragged = out, saving.ragged
        self.arrays = [np.ascontiguousarray(distinct(x)) for x in read]
        self.arrays += [out.final, out.t_final, out.counts, out.saved]
        assert all(x.flags.c_contiguous for x in self.arrays)
        places = [(x.ctypes.data, np.prod(x.shape[1:], dtype=int), len(x)) for x in self.arrays]
        flags = options.adaptive, saving.start, saving.end, saving.grid, saving.steps, saving.ragged
        room = budget // ((request.width + 1) * request.dtype.itemsize)
        self.value = runtime.call(
            runtime.package().wrap,
            request.dtype == np.float32,
            np.array(places, np.int64).ravel(),
            np.array([*flags, min(options.maxiters, 2**62), options.seed, room], np.int64),
            np.array([options.dt, options.dtmin, options.dtmax], np.float64),
        )

    def run(self, *arguments: Any) -> None:
        """`run!` in launch.jl, in the background."""
        engine = runtime.package()
        _abandoned[:] = [entry for entry in _abandoned if not engine.is_over(entry[0])]
        running = runtime.call(engine.prepare, self.value, *arguments)
        try:
            engine.launch(running)
            while not runtime.call(engine.poll._jl_call_nogil, running, POLL_SECONDS):
                pass
        except BaseException:
            # It may be in the middle of compiling, which is too long to wait for.
            _abandoned.append((running, self))
            engine.cancel(self.value)
            raise

    def check_room(self) -> None:
        if runtime.package().is_full(self.value):
            raise OutOfRoom

    def collect(self) -> None:
        """Bring over the rows of ragged saving."""
        self.check_room()
        if self.ragged:
            times, rows = map(np.array, runtime.package().gathered(self.value))
            ends = np.cumsum(self.out.lengths, dtype=np.int64)
            rows = rows.reshape(len(times), self.out.saved.shape[2])
            self.out.ragged = Ragged(times, rows, ends - self.out.lengths)
