"""Solves that go to SciML whole: DAEs, DDEs, Julia's functions and callbacks, and Python functions
that cannot be traced. Their Model has no output "rhs", unless only a callback sent them there.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.engines.interface import Array, TracedProblem, Whole
from bridge.errors import BridgeTypeError, TraceError, warn
from bridge.graph.model import Model
from bridge.julia_values import is_julia
from bridge.problems.algorithms import (
    Algorithm,
    EnsembleAlgorithm,
    EnsembleGPUArray,
    EnsembleGPUKernel,
)
from bridge.problems.callbacks import flattened
from bridge.problems.foreign import JuliaAlgorithm
from bridge.problems.implicit_and_delay import DAEProblem, DDEProblem
from bridge.problems.keep import AtEvents, OverTime
from bridge.problems.problems import Problem
from bridge.solving import dispatch
from bridge.solving.plan import Plan, make_plan
from bridge.solving.typed import traced, typed, untraced


def planned(
    prob: Problem,
    alg: Algorithm | None,
    where: EnsembleAlgorithm | None,
    given: Mapping[str, Any],
    **saving: bool,
) -> Plan:
    """`make_plan`, for any problem."""
    base, callbacks = None, tuple(flattened(given.get("callback")))
    try:
        base = typed(prob)
        if not (reason := _reason(prob, base, alg, callbacks)):
            return make_plan(base, alg, where, given, **saving)
    except TraceError as error:
        if isinstance(where, EnsembleGPUKernel | EnsembleGPUArray) or "steady" in given:
            raise
        call_back_instead(error, given.get("engine"))
        base, reason = base or untraced(prob), "a function that cannot be traced"
    if "steady" in given or isinstance(given.get("keep"), OverTime | AtEvents):
        what = "A SteadyStateProblem" if "steady" in given else "keep=OverTime or AtEvents"
        raise BridgeTypeError(f"{what} cannot be used with {reason}.")
    plan = make_plan(
        base, alg, where, {k: x for k, x in given.items() if k != "callback"}, **saving
    )
    # Julia's callbacks decide for themselves whether they add rows.
    effects = any(is_julia(x) or any(x.save_positions or ()) for x in callbacks)
    options = plan.request.options
    options = replace(options, saving=replace(options.saving, effects=effects))
    whole = Whole(prob, base, callbacks, reason)
    return replace(plan, request=replace(plan.request, options=options, whole=whole))


def _reason(
    prob: Problem, base: TracedProblem, alg: Algorithm | None, callbacks: tuple[Any, ...]
) -> str | None:
    if isinstance(prob, DAEProblem | DDEProblem):
        return f"a {type(prob).__name__}"
    if "rhs" not in base.model.outputs:
        return "a Julia function"
    if isinstance(alg, JuliaAlgorithm) and alg.kind == "other":
        return f"Julia's {alg}"
    return "a Julia callback" if any(map(is_julia, callbacks)) else None


def call_back_instead(error: TraceError, engine: Any = "julia") -> None:
    """Warn that Julia will call the Python function, or raise `error` if it cannot."""
    from bridge.engines.julia import runtime

    if dispatch.asked_for(engine) == "builtin":
        raise error
    if reason := runtime.start():
        error.add_note(f"The Julia engine could call it as it is, slowly, but {reason}.")
        raise error
    warn(f"Solving by calling back into Python at each step, which is slow, since {error}")


def model_now(prob: Problem, base: TracedProblem) -> Model:
    """The Model as things now stand, to tell whether prob_func changes what f reads."""
    if base.model.outputs:
        return traced(prob).model
    if isinstance(prob, DAEProblem | DDEProblem) or is_julia(getattr(prob.f, "f", prob.f)):
        return base.model
    from bridge.engines.julia.called_back import explicit

    def value() -> Array:
        row = np.empty(base.state.size)
        explicit(prob.f, "f", base, base.state)(row, base.u0, base.p, base.tspan[0], None)
        return row

    # One value stands for the function, unless it differs from call to call anyway.
    first = value()
    return replace(base.model, data=first) if np.array_equal(first, value()) else base.model
