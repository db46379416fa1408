"""One chunk in Julia. It reads and writes NumPy's own memory; julia/src/job.jl is the other end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.engines.interface import LENGTH, Array, Batch, OutOfRoom, Ragged, Request, Result
from bridge.engines.julia import runtime

# Ragged saving first tries with this many reals in all. If they don't do, it has counted the rows.
FIRST_TRY = 2**18
POLL_SECONDS = 0.05
KINDS = ("continuous", "discrete", "preset")

# Interrupted jobs, each with the arrays that it may still be writing to.
_abandoned: list[tuple[Any, Any]] = []


@dataclass(frozen=True)
class Job:
    """All but the request are Julia values. `place` is a back end or a number of threads."""

    request: Request
    system: Any
    method: Any
    place: Any

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        request, count = self.request, len(batch)
        if not request.options.saving.ragged:
            rows = out.saved.reshape(-1, request.width)
            self._launch(batch, out, out.saved.shape[1], np.zeros(1, np.int64), rows, rows[:0, 0])
            return
        most = budget // ((request.width + 1) * request.dtype.itemsize)
        lengths = np.full(count, FIRST_TRY // (request.width * count))
        while True:
            starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            rows = np.empty((starts[-1], request.width), request.dtype)
            times = np.empty(starts[-1], request.dtype)
            self._launch(batch, out, -1, starts, rows, times)
            needed = out.counts[:, LENGTH]
            if needed.sum(dtype=np.int64) > most:
                raise OutOfRoom
            if (needed <= lengths).all():
                out.ragged = Ragged(times, rows, starts[:-1]).compact(needed)
                return
            lengths = needed.copy()

    def _launch(
        self, batch: Batch, out: Result, capacity: int, starts: Array, rows: Array, times: Array
    ) -> None:
        request, options, saving = self.request, self.request.options, self.request.options.saving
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
            starts,
        ]
        arrays = [np.ascontiguousarray(x if x.strides[0] else x[:1]) for x in read]
        arrays += [out.final, out.t_final, out.counts, rows, times]
        assert all(x.flags.c_contiguous for x in arrays)
        places = np.array(
            [(x.ctypes.data, np.prod(x.shape[1:], dtype=int), len(x)) for x in arrays]
        )
        flags = options.adaptive, saving.start, saving.end, saving.steps
        integers = np.array(
            [*flags, min(options.maxiters, 2**62), capacity, options.seed], np.int64
        )
        dtmin = max(options.dtmin, float(np.finfo(request.dtype).tiny))
        reals = np.array([options.dt, dtmin, options.dtmax])
        single = request.dtype == np.float32
        what = self.system, self.method, self.place, single, places.ravel(), integers, reals
        _run_to_the_end(what, arrays)


def _run_to_the_end(arguments: tuple[Any, ...], arrays: list[Array]) -> None:
    engine = runtime.package()
    _abandoned[:] = [entry for entry in _abandoned if not engine.is_over(entry[0])]
    running = runtime.call(engine.prepare, *arguments)
    try:
        engine.launch(running)
        while not runtime.call(engine.poll._jl_call_nogil, running, POLL_SECONDS):
            pass
    except BaseException:
        # It may be in the middle of compiling, which is too long to wait for.
        _abandoned.append((running, arrays))
        engine.cancel(running)
        raise
