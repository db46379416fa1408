"""The Runner of solves that go to SciML whole, one trajectory after another."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bridge import memory, progress
from bridge.codes import TERMINATED
from bridge.engines.interface import (
    ACCEPTED,
    CODE,
    PLAIN_ABSTOL,
    Array,
    Batch,
    Request,
    Result,
    Saving,
    least_abstol,
)
from bridge.engines.julia import methods, runtime
from bridge.engines.julia.jobs import Job
from bridge.engines.julia.native import Native
from bridge.errors import BridgeValueError

FOLLOWED = 999  # abstols; a component whose peak is lower has fewer than three digits
DEEPER = 1e-12  # how far abstol falls for one that grew from an unknown depth
# A repeat may take so many times the steps, and so many more. Beyond that it chases rounding.
MOST_WORK, MOST_EXTRA = 10, 10_000
ANOTHER = 0.01  # of the state's size, by which the end of another solution differs
MOST_REMEMBERED = 100_000  # members


def _key(batch: Batch, k: int) -> bytes:
    return b"".join(x[k].tobytes() for x in (batch.u0, batch.p, batch.tspan, batch.numbers))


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
        # To solve again for `sol(t)` would repeat what Python's functions do on the side.
        saving = self.request.options.saving
        keeps = self.request.alone and saving.steps and not saving.grid
        if keeps or len(whole.solved) > MOST_REMEMBERED:
            whole.solved.clear()
        for k in range(len(batch)):
            sol = self._solve(job, native, batch, k, dense=keeps)
            whole.solved[_key(batch, k)] = out.final[k].copy(), sol if keeps else None
            job.check_room()
            progress.within_chunk(k)
        job.collect()

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        engine = runtime.package()
        final, sol = self.request.whole.solved.get(_key(batch, 0), (None, None))
        sol = self._solved_again(batch, final) if sol is None else sol

        def states(times: Array) -> Array:
            runtime.package()
            return np.array(runtime.call(engine.interpolate, sol, engine.dense(times))).T

        return states

    def _solved_again(self, batch: Batch, final: Array | None) -> Any:
        options = replace(self.request.options, saving=Saving(steps=True))
        whole, request = self.request.whole, replace(self.request, options=options)
        job = Job(request, batch, out := Result.empty(request, 1, 0), memory.budget())
        native = Native(whole.prob, whole.base)
        sol = WholeRunner(request)._solve(job, native, batch, 0, dense=True, saveat=())
        size = abs(np.r_[out.final[0], batch.u0[0]]).max()
        if final is not None and abs(out.final[0] - final).max() > ANOTHER * size:
            raise BridgeValueError(
                f"With {whole.reason}, sol(t) solves again, and that gave another solution, as it "
                "does if a function has changed or draws random numbers. Put those times in saveat."
            )
        return sol

    def _solve(self, job: Job, native: Native, batch: Batch, k: int, **keywords: Any) -> Any:
        """Again with a lower default abstol, where a component proves too small for that."""
        request, abstol, engine = self.request, batch.abstol[k], native.engine
        p, tspan, state, options = batch.p[k], batch.tspan[k], native.base.state, request.options
        by_entry = state.shape and not any(leaf.complex for leaf in state.leaves)
        refusal, least = None, least_abstol(request.dtype)
        while True:
            lowest, sizes = abstol.min(), np.zeros((4, abstol.size))  # for sizes.jl
            sizes[0] = abstol if by_entry else lowest
            sol = runtime.call(
                engine.solve_whole,
                job.value,
                k + 1,
                native.problem(batch.u0[k], p, tspan, final=True),
                methods.in_julia(request.algorithm),
                sizes.ctypes.data,
                abstol=native.state(abstol) if sizes[0].max() > lowest else lowest,
                callback=native.callbacks(request.whole.callbacks, p, options.saving.steps, tspan),
                heartbeat=lambda: None,
                unproven=bool(options.default_abstol),
                **keywords,
            )
            if not (options.adaptive and options.default_abstol):
                break
            job.check_room()
            ended = job.out.counts[k, CODE] <= TERMINATED  # A peak says little before that.
            if refusal and not ended:
                raise refusal
            abstol, peak, lost = sizes[0], sizes[1], sizes[2] > 0
            small = ended & (peak > 0) & (peak < FOLLOWED * abstol) & (abstol > 2 * least)
            if not (small | lost).any():
                break
            refusal = self._refusal(int((small | lost).argmax()), peak, lost)
            # Callbacks may count or remember, so they run only once.
            if request.whole.callbacks or (abstol[lost] <= 2 * least).any():
                raise refusal
            lower = np.select([lost, small], [DEEPER * abstol, PLAIN_ABSTOL * peak], abstol)
            abstol = np.maximum(lower, least).astype(request.dtype)
            most = MOST_WORK * int(job.out.counts[k, ACCEPTED]) + MOST_EXTRA
            keywords["maxiters"] = min(most, options.maxiters)
        if sizes[3].any():
            raise BridgeValueError(
                f"SciML stepped the component that starts as {state.names[sizes[3].argmax()]} "
                "past 0, where its equation would stop it, and drained it on. With "
                f"{request.whole.reason} nothing puts it back. In a rate like u / (K + u), "
                "write max(u, 0) for u."
            )
        return sol

    def _refusal(self, slot: int, peak: Array, lost: Array) -> BridgeValueError:
        whole = self.request.whole
        course = "grows from too low a level" if lost[slot] else f"stays below {peak[slot]:.2g}"
        return BridgeValueError(
            f"The component that starts as {whole.base.state.names[slot]} {course}, and with "
            f"{whole.reason} the default abstol cannot follow it. Give abstol=, a millionth of the "
            "least size that matters."
        )
