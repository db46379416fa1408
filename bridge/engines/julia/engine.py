"""The Julia engine behind the common interface."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bridge import memory, progress
from bridge.engines.interface import LENGTH, Array, Batch, Request, Result, Runner, Saving
from bridge.engines.julia import backends, diffeqgpu, methods, runtime
from bridge.engines.julia.jobs import Job
from bridge.engines.julia.outputs import outputs_of
from bridge.engines.julia.safeguards import guarded
from bridge.engines.julia.source import render
from bridge.engines.julia.whole import WholeRunner
from bridge.errors import warn
from bridge.problems.algorithms import CPU, Automatic, EnsembleSerial, StiffAlgorithm

ALL_THREADS = 2**20

_outputs: dict[tuple[str, int, bool, bool], Any] = {}


def decline(request: Request) -> str | None:
    """Julia starts only once nothing else stands in the way."""
    if reason := runtime.unavailable():
        return reason
    if "rates" in request.model.outputs:
        return "it takes a JumpProblem only on its own, in de.solve"
    if "outside" in request.model.outputs:
        return "isoutofdomain runs only on the built-in engine"
    if "past_times" in request.model.outputs:
        return 'it takes a DDEProblem only from solve(..., engine="julia"), and on the CPU'
    if request.keep:
        return "keep=OverTime and keep=AtEvents run only on the built-in engine"
    algorithm, backend = request.algorithm, backends.device_of(request)
    general = request.noise and request.noise.kind == "general"
    if general and algorithm and algorithm.method in ("SIEA", "SRIW1"):
        return f"{algorithm} cannot take non-diagonal noise; use EM(), with dt=, or name no method"
    if backend and not diffeqgpu.way_of(request):
        return f"DiffEqGPU {diffeqgpu.obstacle(request)}. Use cuda.CPU() to run without it"
    return (backend and backends.decline(backend, request.dtype)) or runtime.start()


def prepare(request: Request, trajectories: int) -> Runner:
    if request.whole:
        return WholeRunner(guarded(request))
    device = backends.device_name(backends.device_of(request))
    return JuliaRunner(guarded(request), diffeqgpu.way_of(request), device)


def source(request: Request, *, static: bool = False) -> str:
    """The generated functions. `static` ones are for DiffEqGPU too."""
    outputs = outputs_of(request.model, request.events, implicit=_implicit(request), static=static)
    return render(outputs, split=not static)


def _implicit(request: Request) -> bool:
    return isinstance(request.algorithm, StiffAlgorithm | Automatic | None) and not request.noise


@dataclass(frozen=True)
class JuliaRunner:
    request: Request
    way: diffeqgpu.Way | None
    device: str
    engine = "julia"

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        request, engine = self.request, runtime.package()
        noise = (request.noise.kind, request.noise.processes) if request.noise else ("none", 0)
        threads = 1 if isinstance(request.ensemble, EnsembleSerial) else request.threads
        job, method = Job(request, batch, out, budget), methods.in_julia(request.algorithm)
        job.run(self._outputs(), method, *noise, self._together(method), threads or ALL_THREADS)
        job.collect()
        # A few members are no surprise: each one that fails gets its code in this way.
        if self.device != "cpu" and (count := engine.set_aside(job.value)) > len(batch) / 2:
            warn(
                f"{count:,} of {len(batch):,} trajectories were solved on the CPU, and not on "
                f"{self.device}. DiffEqGPU is not trusted with tstops, save times that differ, a "
                "span that is tiny or runs backwards, or a trajectory that fails."
            )

    def _outputs(self) -> Any:
        request, static = self.request, self.way is not None
        key = request.model.key, len(request.events), _implicit(request), static
        if key not in _outputs:
            with progress.compiling():
                _outputs[key] = runtime.define(source(request, static=static))
        return _outputs[key]

    def _together(self, method: Any) -> tuple[Any, Any, Any] | None:
        """How DiffEqGPU is to solve the members, for `run!` in launch.jl."""
        if self.way is None or self.request.algorithm is None:
            return None
        engine = runtime.package()
        if self.way == "Kernel":
            method = engine.named(f"GPU{self.request.algorithm.method}")
        backend = backends.in_julia(backends.device_of(self.request) or CPU())
        return getattr(engine, self.way), method, backend

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        options = replace(self.request.options, saving=Saving(grid=True))
        events = (replace(e, save_before=False, save_after=False) for e in self.request.events)
        request = replace(self.request, options=options, events=tuple(events))
        return partial(JuliaRunner(request, None, "cpu")._states_at, batch)

    def _states_at(self, batch: Batch, times: Array) -> Array:
        """By solving again, with OrdinaryDiffEq or its kin."""
        start, end = batch.tspan[0]
        order = np.argsort(-times if end < start else times, kind="stable")
        out = Result.empty(self.request, 1, len(times))
        self.run(replace(batch, grid=times[order][None]), out, memory.budget())
        # Other steps can move a terminating event by a little, to before the last of the times.
        out.saved[0, out.counts[0, LENGTH] :] = out.final[0] if out.success[0] else np.nan
        return out.saved[0, np.argsort(order)]
