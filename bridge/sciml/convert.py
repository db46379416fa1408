"""Values as they cross to a Julia function."""

from __future__ import annotations

from typing import Any

import numpy as np

from bridge.engines.interface import PLAIN_ABSTOL
from bridge.engines.julia import backends, methods, runtime
from bridge.engines.julia.native import Native, namesake
from bridge.errors import BridgeTypeError, TraceError
from bridge.julia_values import Namesake, Wrapper
from bridge.problems import algorithms
from bridge.problems.callbacks import Callback, CallbackSet, flattened
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.implicit_and_delay import DDEProblem
from bridge.problems.jump_problems import Mirrored
from bridge.problems.problems import Problem
from bridge.results.solutions import Solution, stack
from bridge.sciml import jumps
from bridge.solving import tolerances
from bridge.solving.equations import call_back_instead
from bridge.solving.model import jitted_or_traced, untraced
from bridge.structure import ArrayPartition, to_numpy
from bridge.structure.arrays import is_foreign

NOT_SCIMLS = ("engine", "threads", "progress")


class Converter:
    """For the arguments of one call. Callbacks are laid out for the problem that came before.

    Arrays are copied into Julia's own, unless the function may write to them.
    """

    def __init__(self, *, writes: bool) -> None:
        self.engine, self.writes = runtime.package(), writes
        self.native: Native | None = None
        self.prob: Problem | None = None

    def __call__(self, value: Any) -> Any:
        engine = self.engine
        self.prob = value if isinstance(value, Problem) else self.prob
        match value:
            case Wrapper():
                return value.value
            case Mirrored():
                if self.prob:
                    jumps.refuse_frozen_rates(getattr(value, "f", value), self.prob)
                return jumps.in_julia(value)
            case Problem():
                return self.problem(value)
            case algorithms.Algorithm():
                return methods.in_julia(value)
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
                if (
                    self.native is None
                    and isinstance(value, Callback)
                    and isinstance(value, Namesake)
                ):
                    return namesake(value)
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

    def problem(self, prob: Problem) -> Any:
        try:
            base = untraced(prob) if isinstance(prob, DDEProblem) else jitted_or_traced(prob)
        except TraceError as error:
            call_back_instead(error)
            base = untraced(prob)
        self.native = native = Native(prob, base)
        given = {k: x for k, x in prob.kwargs.items() if x is not None and k not in NOT_SCIMLS}
        if switches := native.switches():
            given["tstops"] = [*given.get("tstops", ()), *switches]
        if (abstol := tolerances.absolute(None, base.u0[None]).min()) < PLAIN_ABSTOL:
            given.setdefault("abstol", float(abstol))
        given.setdefault("reltol", float(tolerances.relative(None, base).min()))
        keywords = {name: self._keyword(x) for name, x in given.items()}
        return native.problem(base.u0, base.p, base.tspan, **keywords)

    def keywords(self, given: dict[str, Any]) -> dict[str, Any]:
        """Of the call. They take the place of the problem's, whose stops must stay."""
        if "tstops" in given and self.native and (switches := self.native.switches()):
            given = given | {"tstops": [*np.ravel(given["tstops"]), *switches]}
        return {name: self._keyword(x) for name, x in given.items()}

    def _keyword(self, value: Any) -> Any:
        return self.array(value) if isinstance(value, list | np.ndarray) else self(value)
