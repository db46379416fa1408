"""A problem as a Model and flat rows; `jit` and `jit32`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from bridge.engines.interface import TracedProblem
from bridge.errors import BridgeError, BridgeTypeError, describe
from bridge.graph.model import Model
from bridge.julia_values import is_julia
from bridge.problems.implicit_and_delay import DAEDefinition, DDEDefinition
from bridge.problems.problems import ODEFunction, P, Problem, time_span
from bridge.solving.mass import mass_outputs
from bridge.solving.noise import noise_of, noise_outputs
from bridge.solving.ranges import check_float32_range
from bridge.solving.residuals import residual_outputs
from bridge.structure import parameter_structure, state_structure
from bridge.tracing import Input, ode_outputs


def typed(prob: Problem) -> TracedProblem:
    """From the trace that `jit` left, if the problem still fits it; otherwise from a fresh one."""
    kept = prob.definition.traced
    if kept is None:
        return traced(prob)
    try:
        u0, p = kept.state.flatten(prob.u0), kept.parameters.flatten(prob.p)
    except BridgeError:
        return traced(prob)
    if any(p[slot] != value for slot, value in kept.model.frozen.items()):
        return traced(prob)
    plain = isinstance(prob.u0, np.ndarray)
    single = prob.u0.dtype.char in "fF" if plain else state_structure(prob.u0).single
    return replace(kept, dtype=_precision(prob, single), u0=u0, p=p, tspan=time_span(prob.tspan))


def untraced(prob: Problem) -> TracedProblem:
    """With a Model that has no outputs."""
    state, parameters = state_structure(prob.u0), parameter_structure(prob.p)
    u0, p, tspan = state.flatten(prob.u0), parameters.flatten(prob.p), time_span(prob.tspan)
    if prob.definition.g and getattr(prob.f, "mass_matrix", None) is not None:
        raise BridgeTypeError(
            "An SDEProblem takes no mass_matrix: multiply f and g by its inverse."
        )
    noise = noise_of(prob.definition, state) if prob.definition.g else None
    model = Model.build(state.size, parameters.size, {})
    return TracedProblem(
        model, state, parameters, _precision(prob, state.single), u0, p, tspan, noise
    )


def traced(prob: Problem) -> TracedProblem:
    """Julia's functions and those of a DDE stay as they are, for `whole` to solve."""
    base, definition = untraced(prob), prob.definition
    f, mass = (prob.f.f, prob.f.mass_matrix) if isinstance(prob.f, ODEFunction) else (prob.f, None)
    if is_julia(f) or is_julia(definition.g) or isinstance(definition, DDEDefinition):
        return base
    if isinstance(definition, DAEDefinition):
        residual = residual_outputs(f, definition.checked(prob.u0)[0], inputs_of(base))
        return replace(base, model=base.model.extended(*residual))
    outputs, frozen = ode_outputs(f, base.state, base.parameters, base.u0, base.p, base.tspan)
    if mass is not None:
        outputs = {**outputs, **mass_outputs(mass, outputs["rhs"], base.state)}
    model = base.model.extended(outputs, frozen)
    if base.noise:
        more = noise_outputs(
            definition.g, base.noise, inputs_of(base), outputs.get("next_stop", ())
        )
        model = model.extended(*more)
    if base.dtype == np.float32:
        check_float32_range(model, base.u0, base.p, base.tspan)
    return replace(base, model=model)


def _precision(prob: Problem, single: bool) -> np.dtype[Any]:
    return np.dtype(np.float32 if single or prob.definition.single else np.float64)


def jit(prob: P) -> P:
    """Trace now, and not at each solve. Later changes to globals then have no effect."""
    return _jit(prob, "jit", single=False)


def jit32(prob: P) -> P:
    """`jit`, in Float32."""
    return _jit(prob, "jit32", single=True)


def _jit(prob: P, name: str, single: bool) -> P:
    if not isinstance(prob, Problem):
        raise BridgeTypeError(
            f"{name} takes a problem, like ODEProblem (before it goes into an ensemble); "
            f"got {describe(prob)}."
        )
    prob = prob.redefined(single=single)
    return prob.redefined(traced=traced(prob))


def inputs_of(base: TracedProblem) -> list[Input]:
    """Of a function of (u, p, t), for tracing."""
    time = Input("t", state_structure(0.0, "t"), np.array(base.tspan[:1]), span=base.tspan)
    return [Input("u", base.state, base.u0), Input("p", base.parameters, base.p), time]
