"""The Julia engine behind the common interface: which stepper runs a request, and where."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from bridge import memory, progress
from bridge.engines.interface import LENGTH, Array, Batch, Request, Result, Runner, Saving
from bridge.engines.julia import backends, runtime
from bridge.engines.julia.jobs import Job
from bridge.engines.julia.outputs import outputs_of
from bridge.engines.julia.safeguards import guarded
from bridge.engines.julia.source import render
from bridge.problems.algorithms import EnsembleSerial, StiffAlgorithm
from bridge.problems.foreign import JuliaAlgorithm

KERNEL_METHODS = ("Tsit5", "Vern7", "Vern9", "Rosenbrock23", "Rodas4", "Rodas5P")
FIXED_NOISE_METHODS = ("EM", "SIEA")
# Compile time on SVectors grows steeply with their length.
MOST_STATES, MOST_STIFF_STATES, MOST_PARAMETERS, MOST_COST = 32, 14, 128, 5000
ALL_THREADS = 2**20

_systems: dict[tuple[Any, ...], Any] = {}


def decline(request: Request) -> str | None:
    """Julia starts only once nothing else stands in the way."""
    if reason := runtime.unavailable():
        return reason
    if request.keep:
        return "keep=OverTime and keep=AtEvents run only on the built-in engine"
    algorithm, backend = request.algorithm, backends.device_of(request)
    if request.whole:
        if backend or _kernel_only(request):
            return f"a kernel cannot run {request.whole.reason}"
        return runtime.start()
    general = request.noise and request.noise.kind == "general"
    if general and algorithm and algorithm.method in ("SIEA", "SRIW1"):
        return f"{algorithm} cannot take non-diagonal noise; use EM(), with dt=, or name no method"
    if (backend or _kernel_only(request)) and (reason := _no_kernel(request)):
        return reason
    return (backend and backends.decline(backend, request.dtype)) or runtime.start()


def prepare(request: Request, trajectories: int) -> Runner:
    if request.whole:
        from bridge.engines.julia.whole import WholeRunner

        return WholeRunner(request)
    # A kernel is compiled for its model, which one solve does not repay.
    many = not request.alone or _kernel_only(request)
    device = backends.device_name(backends.device_of(request))
    return JuliaRunner(guarded(request), many and not _no_kernel(request), device)


def _kernel_only(request: Request) -> bool:
    return isinstance(request.algorithm, JuliaAlgorithm) and request.algorithm.kind == "kernel"


def _no_kernel(request: Request) -> str | None:
    algorithm, model = request.algorithm, request.model
    if algorithm is None:
        return "its kernels need a method, like GPUTsit5()"
    ours = not isinstance(algorithm, JuliaAlgorithm)
    known = ours and algorithm.method in KERNEL_METHODS + FIXED_NOISE_METHODS
    if not (known or _kernel_only(request)):
        return f"DiffEqGPU has no kernel for {algorithm}"
    if "Kvaerno" in algorithm.name and "mass" in model.outputs:
        return f"{algorithm} takes no singular mass matrix; use GPURodas5P()"
    most = MOST_STIFF_STATES if isinstance(algorithm, StiffAlgorithm) else MOST_STATES
    if model.states > most or model.parameters > MOST_PARAMETERS or model.cost > MOST_COST:
        return (
            f"its kernel for {algorithm} takes {most} states, {MOST_PARAMETERS} parameters and "
            f"{MOST_COST:,} operations, not {model.states:,}, {model.parameters:,} and "
            f"{model.cost:,}"
        )
    return None


@cache
def define(source: str) -> Any:
    """Generated functions, which are evaluated once however often they are asked for."""
    return runtime.call(runtime.package().define, source)


@dataclass(frozen=True)
class JuliaRunner:
    request: Request
    static: bool  # on SVectors, and not in place
    device: str
    engine = "julia"

    @property
    def implicit(self) -> bool:
        algorithm = self.request.algorithm
        return isinstance(algorithm, StiffAlgorithm | None) and not self.request.noise

    def source(self) -> str:
        model, events = self.request.model, self.request.events
        outputs = outputs_of(model, events, implicit=self.implicit, static=self.static)
        return render(outputs, split=not self.static)

    def job(self) -> Job:
        request = self.request
        key = request.model.key, len(request.events), self.implicit, self.static
        if key not in _systems:
            with progress.compiling():
                _systems[key] = runtime.package().system(define(self.source()), self.static)
        backend = backends.device_of(request)
        threads = 1 if isinstance(request.ensemble, EnsembleSerial) else request.threads
        place = backends.in_julia(backend) if backend else threads or ALL_THREADS
        return Job(request, _systems[key], self._method(), place)

    def _method(self) -> Any:
        engine, algorithm, noise = runtime.package(), self.request.algorithm, self.request.noise
        kind = (noise.kind, noise.processes) if noise else ("none", 0)
        if algorithm is None and kind[0] == "general":
            return engine.foresight(kind[1])
        if algorithm is None:
            alg = engine.default_algorithm(kind[0], "mass" in self.request.model.outputs)
        elif isinstance(algorithm, JuliaAlgorithm):
            alg = algorithm.value
        elif algorithm.method in FIXED_NOISE_METHODS:
            return engine.FixedNoise(algorithm.method, *kind)
        else:
            alg = engine.named(f"{'GPU' * self.static}{algorithm.method}")
        return alg if self.static else engine.sciml_method(alg, *kind)

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        self.job().run(batch, out, budget)

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        options = replace(self.request.options, saving=Saving(grid=True))
        events = (replace(e, save_before=False, save_after=False) for e in self.request.events)
        again = replace(self, request=replace(self.request, options=options, events=tuple(events)))
        return partial(again._states_at, batch)

    def _states_at(self, batch: Batch, times: Array) -> Array:
        """By solving again. The steps are the same, unless the method steps onto what it saves."""
        start, end = batch.tspan[0]
        order = np.argsort(-times if end < start else times, kind="stable")
        out = Result.empty(self.request, 1, len(times))
        self.run(replace(batch, grid=times[order][None]), out, memory.budget())
        # Other steps can move a terminating event by a little, to before the last of the times.
        out.saved[0, out.counts[0, LENGTH] :] = out.final[0] if out.success[0] else np.nan
        return out.saved[0, np.argsort(order)]
