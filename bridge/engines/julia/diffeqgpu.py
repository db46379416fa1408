"""Which requests go to DiffEqGPU. julia/src/kernel.jl checks each member."""

from __future__ import annotations

from typing import Literal

import numpy as np

from bridge.engines.interface import Request
from bridge.graph import discontinuities
from bridge.graph.barriers import poles
from bridge.graph.kinks import edges
from bridge.problems.algorithms import EnsembleGPUArray, EnsembleGPUKernel, StiffAlgorithm

# The types in julia/src that stand for EnsembleGPUKernel and EnsembleGPUArray.
Way = Literal["Kernel", "Stacked"]

# GPUKvaerno3 and GPUKvaerno5 are left out: their second stage is at the wrong time, and their
# interpolant has the wrong slope.
KERNEL_METHODS = ("Tsit5", "Vern7", "Vern9", "Rosenbrock23", "Rodas4", "Rodas5P")
# Compile time on SVectors grows steeply with their length.
MOST_STATES, MOST_STIFF_STATES, MOST_NUMBERS, MOST_COST = 32, 14, 256, 5000


def way_of(request: Request) -> Way | None:
    """As in SciML, an ensemble goes to DiffEqGPU where it names something of DiffEqGPU's."""
    where, algorithm = request.ensemble, request.algorithm
    by_method = where is None and algorithm and algorithm.name.startswith("GPU")
    if request.alone or not (by_method or isinstance(where, EnsembleGPUKernel | EnsembleGPUArray)):
        return None
    if isinstance(where, EnsembleGPUArray) and _can_stack(request):
        return "Stacked"
    return None if obstacle(request) else "Kernel"


def obstacle(request: Request) -> str | None:
    """What DiffEqGPU's kernel would get wrong or cannot do, as a clause."""
    algorithm, saving = request.algorithm, request.options.saving
    if reason := _in_the_model(request):
        return reason
    if algorithm is None:
        return "needs a method, like GPUTsit5()"
    if algorithm.method not in KERNEL_METHODS:
        return f"has no kernel for {algorithm} that bridge uses"
    if saving.ragged:
        return "cannot save every step: give saveat, or save_everystep=False"
    if algorithm.method == "Vern9" and saving.grid and request.dtype == np.float32:
        return "loses too many digits in Vern9's interpolant in Float32: use GPUVern7()"
    return None


def _can_stack(request: Request) -> bool:
    explicit = not isinstance(request.algorithm, StiffAlgorithm | None)
    plain = not (_in_the_model(request) or edges(request.model))
    return explicit and request.options.adaptive and plain


def _in_the_model(request: Request) -> str | None:
    model = request.model
    if request.whole:
        return f"cannot run {request.whole.reason}"
    if request.noise:
        return "ties an SDE's path to its thread, and cannot end a step on a given time"
    if request.events:
        return "misses events, and reports success after one that terminates"
    if "next_stop" in model.outputs or discontinuities.unforeseen(model):
        return "loses accuracy at a switch or a jump in f"
    if request.options.adaptive and poles(model):
        return "can leap the pole of a term like S / (K + S)"
    most = MOST_STIFF_STATES if isinstance(request.algorithm, StiffAlgorithm) else MOST_STATES
    numbers = model.parameters + model.data.size
    if model.states > most or numbers > MOST_NUMBERS or model.cost > MOST_COST:
        return (
            f"is given at most {most} states, {MOST_NUMBERS} parameters and constants, and "
            f"{MOST_COST:,} operations, not {model.states:,}, {numbers:,} and {model.cost:,}"
        )
    return None
