"""Values as they cross to a Julia function, and Julia's methods and back ends as ours."""

from __future__ import annotations

from typing import Any

import numpy as np

from bridge.engines.interface import PLAIN_ABSTOL
from bridge.engines.julia import backends, runtime
from bridge.engines.julia.native import Native, unwrapped
from bridge.errors import BridgeTypeError, TraceError, describe
from bridge.julia_values import Wrapper, is_julia
from bridge.problems import algorithms, foreign
from bridge.problems.callbacks import Callback, CallbackSet, flattened
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.problems import Problem
from bridge.results.solutions import Solution, stack
from bridge.solving import tolerances
from bridge.solving.typed import typed, untraced
from bridge.solving.whole import call_back_instead
from bridge.structure import ArrayPartition, to_numpy
from bridge.structure.arrays import is_foreign

NOT_SCIMLS = ("engine", "threads", "progress")
# In one process, which is all that Julia has here, these all mean its threads.
THREADED = ("EnsembleThreads", "EnsembleSplitThreads", "EnsembleCPUArray")


class Converter:
    """For the arguments of one call. Callbacks are laid out for the problem that came before.

    Arrays are copied into Julia's own, unless the function may write to them.
    """

    def __init__(self, *, writes: bool) -> None:
        self.engine, self.writes = runtime.package(), writes
        self.native: Native | None = None

    def __call__(self, value: Any) -> Any:
        engine = self.engine
        match value:
            case Wrapper():
                return value.value
            case Problem():
                return self.problem(value)
            case algorithms.Algorithm():
                return self.algorithm(value)
            case algorithms.Backend():
                return backends.in_julia(value)
            case algorithms.EnsembleSerial() | algorithms.EnsembleThreads():
                # Julia's threads would crash on the Python functions of a Julia problem.
                return engine.named("EnsembleSerial")
            case EnsembleProblem() | algorithms.EnsembleAlgorithm():
                raise BridgeTypeError(
                    f"{type(value).__name__} is for de.solve with one of bridge's own problems, "
                    "and cannot be passed to a Julia function."
                )
            case Callback() | CallbackSet():
                if self.native is None:
                    raise BridgeTypeError(
                        f"A {type(value).__name__} can go to Julia only along with its problem, "
                        "like de.ODEProblem, or inside de.CallbackSet."
                    )
                return self.native.callbacks(flattened(value), self.native.base.p, True)
            case Solution():
                return engine.dense(stack(value.u))
            case ArrayPartition():
                return engine.partition(tuple(map(self, value.x)))
            case tuple() if hasattr(value, "_fields"):
                return engine.record(value._fields, tuple(map(self, value)))
            case tuple():
                return tuple(map(self, value))
            case list() | np.ndarray() if not self.writes:
                return self.array(value)
        return self.array(value) if is_foreign(value) else value

    def array(self, value: Any) -> Any:
        if isinstance(value, list) and not (value and all(map(np.isscalar, value))):
            return self.engine.narrowed(tuple(map(self, value)))
        array = to_numpy(value)
        return self.engine.dense(array) if array.dtype.kind in "biufc" else value

    def algorithm(self, alg: algorithms.Algorithm) -> Any:
        if isinstance(alg, foreign.JuliaAlgorithm):
            return alg.value
        return runtime.call(self.engine.named, alg.method)

    def problem(self, prob: Problem) -> Any:
        try:
            base = typed(prob)
        except TraceError as error:
            call_back_instead(error)
            base = untraced(prob)
        self.native = native = Native(prob, base)
        given = {k: x for k, x in prob.kwargs.items() if x is not None and k not in NOT_SCIMLS}
        if switches := native.switches(base.p, base.tspan):
            given["tstops"] = [*given.get("tstops", ()), *switches]
        if (abstol := tolerances.absolute(None, base.u0[None]).min()) < PLAIN_ABSTOL:
            given.setdefault("abstol", float(abstol))
        keywords = {name: self.keyword(x) for name, x in given.items()}
        return native.problem(base.u0, base.p, base.tspan, **keywords)

    def keyword(self, value: Any) -> Any:
        return self.array(value) if isinstance(value, list | np.ndarray) else self(value)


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


def backend_of(value: Any) -> Any:
    """What is no back end comes back as it is."""
    engine = runtime.package()
    if not (is_julia(value) and engine.is_backend(value)):
        return value
    if engine.is_cpu(value):
        return algorithms.CPU()
    return foreign.JuliaBackend(value, engine.traits(value)[0])
