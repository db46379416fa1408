"""Julia's methods and ensemble algorithms as ours, and ours as Julia's."""

from __future__ import annotations

from typing import Any

from bridge.engines.julia import runtime
from bridge.errors import BridgeTypeError, describe
from bridge.julia_values import Wrapper, is_julia, through_julia, unwrapped
from bridge.problems import algorithms, foreign
from bridge.problems.implicit_and_delay import MethodOfSteps

# In one process, which is all that Julia has here, these all mean its threads.
THREADED = ("EnsembleThreads", "EnsembleSplitThreads", "EnsembleCPUArray")
IN_SCIML = {"BDF": "FBDF"}  # its nearest kin there


def ours(alg: Any, where: Any) -> tuple[Any, Any]:
    """The method and the ensemble algorithm of a solve, of which either may be Julia's."""
    traits = runtime.package().traits
    if where is None and is_julia(alg) and traits(unwrapped(alg))[0] in THREADED:
        alg, where = None, alg
    if is_julia(where) and traits(unwrapped(where))[0] in THREADED:
        where = algorithms.EnsembleThreads()
    return algorithm_of(alg) if is_julia(alg) else alg, where


def algorithm_of(value: Any) -> algorithms.Algorithm:
    name, kind, adaptive, stiff = runtime.call(runtime.package().traits, unwrapped(value))
    if not kind:
        uncalled = isinstance(value, Wrapper)
        came = f"the class itself. Call it: {value!r}()" if uncalled else describe(value)
        raise BridgeTypeError(f"alg must be a method, like de.Tsit5(); got {came}.")
    made = foreign.StiffJuliaAlgorithm if stiff else foreign.JuliaAlgorithm
    return (foreign.StochasticJuliaAlgorithm if kind == "sde" else made)(
        value, name, kind, adaptive
    )


def in_julia(algorithm: algorithms.Algorithm | None) -> Any:
    """The method of OrdinaryDiffEq or its kin, also for a name of DiffEqGPU's."""
    if isinstance(algorithm, MethodOfSteps):
        return runtime.call(runtime.package().DelayDiffEq.MethodOfSteps, in_julia(algorithm.alg))
    if isinstance(algorithm, foreign.JuliaAlgorithm) and algorithm.kind != "kernel":
        return algorithm.value
    if isinstance(algorithm, algorithms.Automatic):
        return through_julia(algorithm.name, algorithm.stiff)
    if isinstance(algorithm, algorithms.SymplecticAlgorithm):
        try:
            return through_julia(algorithm.name)
        except AttributeError:
            raise BridgeTypeError(
                f"In Julia, {algorithm} needs `python -m bridge install --add "
                "OrdinaryDiffEqSymplecticRK`."
            ) from None
    return algorithm and runtime.call(
        runtime.package().named, IN_SCIML.get(algorithm.method, algorithm.method)
    )
