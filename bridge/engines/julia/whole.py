"""The Runner of solves that go to SciML whole, one trajectory after another."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bridge import memory, progress
from bridge.engines.interface import Array, Batch, Request, Result, Saving
from bridge.engines.julia import methods, runtime
from bridge.engines.julia.jobs import Job
from bridge.engines.julia.native import Native
from bridge.errors import BridgeValueError


@dataclass(frozen=True)
class WholeRunner:
    request: Request
    engine = "julia"
    device = "cpu"

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        whole = self.request.whole
        if batch.p.shape[1] != whole.base.parameters.size:
            raise BridgeValueError(
                f"With {whole.reason}, each p must have the base problem's shape."
            )
        job, native = Job(self.request, batch, out, budget), Native(whole.prob, whole.base)
        for k in range(len(batch)):
            self._solve(job, native, batch, k)
            job.check_room()
            progress.within_chunk(k)
        job.collect()

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        whole, engine = self.request.whole, runtime.package()
        options = replace(self.request.options, saving=Saving(steps=True))
        request = replace(self.request, options=options)
        job = Job(request, batch, Result.empty(request, 1, 0), memory.budget())
        native = Native(whole.prob, whole.base)
        sol = WholeRunner(request)._solve(job, native, batch, 0, dense=True, saveat=())

        def states(times: Array) -> Array:
            runtime.package()
            return np.array(runtime.call(engine.interpolate, sol, engine.dense(times))).T

        return states

    def _solve(self, job: Job, native: Native, batch: Batch, k: int, **keywords: Any) -> Any:
        request, p, tspan, abstol = self.request, batch.p[k], batch.tspan[k], batch.abstol[k]
        state = native.base.state
        by_entry = state.shape and not any(leaf.complex for leaf in state.leaves)
        return runtime.call(
            native.engine.solve_whole,
            job.value,
            k + 1,
            native.problem(batch.u0[k], p, tspan),
            methods.in_julia(request.algorithm),
            abstol=native.state(abstol) if by_entry and np.ptp(abstol) else abstol.min(),
            callback=native.callbacks(request.whole.callbacks, p, request.options.saving.steps),
            stops=native.array(native.switches(p, tspan)),
            heartbeat=lambda: None,
            **keywords,
        )
