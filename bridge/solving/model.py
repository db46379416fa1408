"""A problem as a Model and flat rows; `jit` and `jit32`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np

from bridge.engines.interface import Array, DType, TracedProblem
from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe
from bridge.graph.model import Model
from bridge.julia_values import is_julia
from bridge.problems.callbacks import Function
from bridge.problems.implicit_and_delay import DAEDefinition, DDEDefinition
from bridge.problems.jump_problems import JumpSet
from bridge.problems.problems import ODEFunction, P, Problem, refuse_mass, time_span
from bridge.progress import uncollected
from bridge.solving.affect import returning
from bridge.solving.delays import delay_outputs
from bridge.solving.float32 import check_range
from bridge.solving.jumps import with_jumps
from bridge.solving.mass import mass_outputs
from bridge.solving.noise import noise_of, noise_outputs
from bridge.structure import Structure, parameter_structure, state_structure
from bridge.structure.arrays import Structured
from bridge.tracing import Input, ode_outputs, trace, watch_settings
from bridge.tracing.ode import TIME
from bridge.tracing.signatures import fills


class Jitted:
    """What `jit` leaves on a problem: its trace, and the solvers that have been made from that."""

    def __init__(self, base: TracedProblem) -> None:
        self.base, self.settings_hold = base, watch_settings(base.parameters)
        self.solvers: dict[object, Any] = {}


def inputs_of(base: TracedProblem, p: Structured = None) -> list[Input]:
    """Of a function of (u, p, t), for tracing."""
    time = Input("t", TIME, np.array(base.tspan[:1]), span=base.tspan)
    return [Input("u", base.state, base.u0), Input("p", base.parameters, base.p, given=p), time]


def with_values(base: TracedProblem, prob: Problem) -> TracedProblem:
    """With the problem's u0, p and tspan, which must be laid out like its own."""
    u0, p = base.state.flatten(prob.u0), base.parameters.flatten(prob.p)
    return replace(base, u0=u0, p=p, tspan=time_span(prob.tspan))


def fitted(base: TracedProblem, prob: Problem) -> TracedProblem | None:
    """With the problem's values, if the trace holds for those."""
    with suppress(BridgeError):
        base = with_values(base, prob)
        return base if base.model.holds_for(base.p) else None
    return None


def jitted_or_traced(prob: Problem) -> TracedProblem:
    """From the trace that `jit` left, if the problem still fits it; otherwise from a fresh one."""
    jitted = prob.definition.traced
    jitted = jitted if jitted and jitted.base.model.outputs else None  # a stored DDE may have none
    holds = jitted and (not jitted.settings_hold or jitted.settings_hold())
    if jitted and holds and (base := fitted(jitted.base, prob)):
        return replace(base, dtype=_precision(prob, state_structure(prob.u0)))
    return traced(prob)


def untraced(prob: Problem) -> TracedProblem:
    """With a Model that has no outputs."""
    state, parameters = state_structure(prob.u0), parameter_structure(prob.p)
    u0, p, tspan = state.flatten(prob.u0), parameters.flatten(prob.p), time_span(prob.tspan)
    if prob.definition.g:
        refuse_mass(prob.f, "An SDEProblem", "multiply f and g by its inverse")
    if isinstance(prob.definition, DAEDefinition):
        refuse_mass(prob.f, "A DAEProblem", "write it into the residual")
    noise = noise_of(prob.definition, state) if prob.definition.g else None
    model = Model.build(state.size, parameters.size, {})
    return TracedProblem(model, state, parameters, _precision(prob, state), u0, p, tspan, noise)


@uncollected()
def traced(prob: Problem) -> TracedProblem:
    """Julia's functions stay as they are, for SciML to call."""
    base, definition = untraced(prob), prob.definition
    if isinstance(prob.f, JumpSet):
        return with_jumps(base, prob.f, inputs_of(base))
    f, mass = (prob.f.f, prob.f.mass_matrix) if isinstance(prob.f, ODEFunction) else (prob.f, None)
    if is_julia(f) or is_julia(definition.g) or is_julia(getattr(definition, "h", None)):
        return base
    if isinstance(definition, DAEDefinition):
        return replace(base, model=_with_residual(base, f, definition.checked(prob.u0)[0]))
    if isinstance(definition, DDEDefinition):
        outputs, frozen = delay_outputs(f, cast(Function, definition.h), inputs_of(base, prob.p))
    else:
        outputs, frozen = ode_outputs(f, inputs_of(base, prob.p))
    if mass is not None:
        outputs = {**outputs, **mass_outputs(mass, outputs["rhs"], base.state)}
    if {"mass", "past_times"} <= outputs.keys():
        raise BridgeValueError("A DDEProblem takes no singular mass_matrix.")
    model = base.model.extended(outputs, frozen)
    if base.noise and definition.g:
        stop = outputs.get("next_stop", ())
        model = model.extended(*noise_outputs(definition.g, base.noise, inputs_of(base), stop))
    base = replace(base, model=model)
    if base.dtype == np.float32:
        check_range(base)
    return base


def _with_residual(base: TracedProblem, f: Callable[..., Structured], du0: Array) -> Model:
    """The output "residual" of a DAE reads du from the input `extra`."""
    state, inputs = base.state, [Input("extra", base.state, du0), *inputs_of(base)]
    residual = returning(f, state, np.nan) if fills(f, "du, u, p, t") else f
    found = trace(residual, inputs, "f", like=state, origin=f)
    return base.model.extended({"residual": found.nodes}, found.frozen)


def _precision(prob: Problem, state: Structure) -> DType:
    # In Float32, counts stop at 2**24, and short waits between jumps are lost from the clock.
    single = (state.single or prob.definition.single) and not isinstance(prob.f, JumpSet)
    return np.dtype(np.float32 if single else np.float64)


def jit(prob: P) -> P:
    """Trace `f` now, so that later changes to globals have no effect. `remake` keeps the trace.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.jit(de.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 1), 1.0))
    >>> print(f"{de.solve(de.remake(prob, p=2.0)).final:.2f}")
    0.14
    """
    return _jit(prob, "jit", single=False)


def jit32(prob: P) -> P:
    """`jit`, in Float32.

    Examples
    --------
    >>> from bridge import de
    >>> de.solve(de.jit32(de.ODEProblem(lambda u, p, t: -u, 1.0, (0, 1)))).u.dtype
    dtype('float32')
    """
    return _jit(prob, "jit32", single=True)


def _jit(prob: P, name: str, single: bool) -> P:
    if not isinstance(prob, Problem):
        raise BridgeTypeError(
            f"{name} takes a problem, like ODEProblem (before it goes into an ensemble); "
            f"got {describe(prob)}."
        )
    prob = prob.redefined(single=single)
    return prob.redefined(traced=Jitted(traced(prob)))
