"""Callbacks as outputs of the Model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from bridge.engines.interface import Event, TracedProblem
from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError
from bridge.graph import derivatives, discontinuities, nodes, switches
from bridge.graph.model import Model
from bridge.graph.nodes import ONE, ZERO, Node, apply
from bridge.graph.onsets import searched
from bridge.graph.switches import DIRECTION, HOLD, T
from bridge.graph.walls import is_quiet
from bridge.julia_values import is_julia
from bridge.problems.callback_library import (
    Entry,
    PeriodicCallback,
    PositiveDomain,
    TerminateSteadyState,
)
from bridge.problems.callbacks import (
    Callback,
    ContinuousCallback,
    DiscreteCallback,
    Function,
    Integrator,
    PresetTimeCallback,
    no_effect,
    terminate_b,
)
from bridge.solving.affect import affected
from bridge.solving.model import inputs_of
from bridge.solving.tolerances import per_slot
from bridge.structure import parameter_structure
from bridge.structure.arrays import Structured
from bridge.tracing import Input, trace
from bridge.tracing.aftermath import Aftermath


def event_of(callback: Callback, every_step: bool) -> Event:
    before, after = callback.save_positions or (every_step, every_step)
    if isinstance(callback, ContinuousCallback):
        up, down = callback.affect_b is not None, callback.affect_neg_b is not None
        return Event("continuous", before, after, up, down)
    preset = isinstance(callback, PresetTimeCallback | PeriodicCallback)
    return Event("preset" if preset else "discrete", before, after)


def with_callbacks(
    base: TracedProblem, callbacks: Sequence[Callback], notes: Aftermath
) -> tuple[Model, dict[int, BridgeError]]:
    """The Model, and why the effects of some preset callbacks could not be traced.

    With an empty list of doses there is none to look up, which is an error only if it does fire.
    """
    silent: dict[int, BridgeError] = {}
    if not callbacks:
        return base.model, silent
    tracer = _Tracer(base, notes)
    outputs: dict[str, Sequence[Node]] = {}
    triggers: list[tuple[Node, Node]] = []
    rhs: Sequence[Node] = base.model.outputs.get("rhs", ())
    if any(isinstance(x, PositiveDomain) for x in callbacks):
        outputs |= _held_at_zero(base)
        rhs = outputs.get("rhs", rhs)
    for k, callback in enumerate(callbacks):
        if isinstance(callback, ContinuousCallback):
            outputs[f"condition{k}"] = tracer.condition(callback.condition, continuous=True)
            entry = callback.condition
            size = entry.size if isinstance(entry, Entry) and entry.k == entry.size - 1 else 0
            if size and all(outputs[f"condition{k - j}"] == [ZERO] for j in range(size)):
                raise BridgeValueError("condition must fill its first argument: `out[:] = ...`.")
            if callback.affect_b is not None:
                outputs[f"effect{k}"] = tracer.effect(callback.affect_b)
            if callback.affect_neg_b is not None and callback.affect_neg_b != callback.affect_b:
                outputs[f"effect{k}_down"] = tracer.effect(callback.affect_neg_b)
        elif isinstance(callback, DiscreteCallback):
            outputs[f"condition{k}"] = tracer.condition(callback.condition, continuous=False)
            outputs[f"effect{k}"] = tracer.effect(callback.affect_b)
            (condition,) = outputs[f"condition{k}"]
            triggers += _trigger(condition, outputs[f"effect{k}"], base)
            if stops := _stops(condition, outputs[f"effect{k}"], base):
                others = outputs.get("next_stop") or base.model.outputs.get("next_stop", ())
                outputs["next_stop"] = [switches.sooner([*others, *stops])]
        elif isinstance(callback, PeriodicCallback):
            outputs[f"effect{k}"] = tracer.effect(callback.affect_b)
        elif isinstance(callback, TerminateSteadyState):
            outputs[f"condition{k}"] = [nodes.as_real(_at_rest(callback, base, rhs))]
            outputs[f"effect{k}"] = tracer.effect(terminate_b)
        elif isinstance(callback, PositiveDomain):
            u, p = nodes.variables("u", base.state.size), nodes.variables("p", base.parameters.size)
            outputs["clipped"] = [nodes.greater(x, ZERO) for x in u]
            outputs[f"condition{k}"] = [nodes.as_real(nodes.any_of(apply("lt", x, 0) for x in u))]
            outputs[f"effect{k}"] = [*outputs["clipped"], *p, ZERO]
        elif isinstance(callback, PresetTimeCallback):
            try:
                outputs[f"effect{k}"] = tracer.effect(callback.affect_b, preset=True)
            except BridgeError as error:
                times = callback.tstops
                if np.size(times(base.parameters.unflatten(base.p)) if callable(times) else times):
                    raise
                silent[k], outputs[f"effect{k}"] = error, tracer.effect(no_effect)
    if triggers and not base.noise:
        outputs["triggered"] = [nodes.as_real(nodes.any_of(x)) for x in zip(*triggers, strict=True)]
    model = base.model.extended(outputs, tracer.frozen)
    for slot in model.frozen.keys() & model.changed_slots:
        raise BridgeValueError(
            f"An effect changes {base.parameters.names[slot]}, which the model uses as a count, an "
            "index or a setting. It must stay the same throughout a solve."
        )
    notes.check(base.parameters, model.changed_slots)
    return model, silent


def with_named_times(base: TracedProblem, callbacks: Sequence[Callback]) -> Model:
    """For a problem that is solved whole: the discrete conditions that can be traced, and stops."""
    tracer, model = _Tracer(base, Aftermath()), base.model
    stops = [*model.outputs.get("next_stop", ())]
    stops += filter(None, [switches.hold_switches(model.outputs.get("residual", ()))[1]])
    outputs: dict[str, Sequence[Node]] = {}
    for k, callback in enumerate(callbacks):
        if isinstance(callback, DiscreteCallback) and not is_julia(callback.condition):
            with suppress(BridgeError):
                outputs[f"condition{k}"] = tracer.condition(callback.condition, continuous=False)
                stops += _stops(outputs[f"condition{k}"][0], [ONE], base)  # whatever its effect
    return model.extended(outputs | ({"next_stop": [switches.sooner(stops)]} if stops else {}), {})


def _trigger(
    condition: Node, effect: Sequence[Node], base: TracedProblem
) -> Iterator[tuple[Node, Node]]:
    """For a discrete callback on the state: whether it switches a mode or ends, and if it ends.

    One that sets a moving state, or samples one, may be meant for any step, as a clamp is.
    """
    u, p = nodes.variables("u", base.state.size), nodes.variables("p", base.parameters.size)
    moving = {x for x, y in zip(u, base.model.outputs.get("rhs", u), strict=True) if y is not ZERO}
    order, (*new, ends) = nodes.ordered([condition, *effect]), effect
    tests = nodes.dependents(order, moving).intersection(x for x in order if x.op in ("lt", "le"))
    if not tests or switches.instants(condition):
        return
    changed = {x: y for x, y in zip([*u, *p], new, strict=True) if x is not y}
    sloped = discontinuities.sloped(order, moving)
    switching = moving.isdisjoint(changed) and sloped.isdisjoint(changed.values())
    acts = nodes.any_of([ends, *(apply("ne", *x) for x in changed.items() if switching)])
    if acts is not nodes.FALSE:
        yield apply("and", condition, acts), apply("and", condition, ends)


def _stops(condition: Node, effect: Sequence[Node], base: TracedProblem) -> list[Node]:
    """For a discrete condition's tests of time. A state that only effects change counts as p."""
    u, n = nodes.variables("u", base.state.size), base.parameters.size
    p = nodes.variables("p", n + len(u))
    rhs, noise = (base.model.outputs.get(x, ()) for x in ("rhs", "noise"))
    still = (k for k, rate in enumerate(rhs) if rate is ZERO and is_quiet(noise, len(u), [k]))
    held = {u[k]: p[n + k] for k in still}
    changed = {x: new for x, new in zip([*u, *p[:n]], effect, strict=False) if new is not x}
    # Where the effect switches its own condition off, it is meant for the first moment. And a jump
    # process may take no further step.
    latches = bool({*changed}.intersection([*held, *p], nodes.ordered([condition])))
    # One that only sets values does no harm by firing at that moment too.
    sets = nodes.dependents(nodes.ordered(changed.values()), changed).isdisjoint(changed.values())
    harmless, jumps = latches or sets or effect[-1] is not ZERO, "rates" in base.model.outputs
    # Each jump that changes what it reads calls for a new search.
    curved = partial(searched, rough=harmless and jumps and bool(nodes.inputs([condition], {"u"})))
    (condition,) = nodes.substitute([condition], held)
    kinds = [switches.instants, switches.windows] + [switches.onsets, curved] * (harmless or jumps)
    found = [x for kind in kinds if (x := kind(condition))]
    return nodes.substitute(found, {new: x for x, new in held.items()})


def _at_rest(callback: TerminateSteadyState, base: TracedProblem, rhs: Sequence[Node]) -> Node:
    if base.noise:
        raise BridgeTypeError("TerminateSteadyState is for ODEs: a random path has no du/dt.")
    rhs = nodes.substitute(rhs, {HOLD: T, DIRECTION: ONE})
    if mass := base.model.outputs.get("mass"):  # An algebraic variable rests with the others.
        rows = derivatives.jacobian(mass, nodes.variables("u", len(rhs)))
        sizes = [sum((apply("abs", x) for x in row.values()), ZERO) for row in rows]
        rhs = [x / size if row else ZERO for x, size, row in zip(rhs, sizes, rows, strict=True)]
    limits = (per_slot(x, getattr(callback, x), base.state).tolist() for x in ("abstol", "reltol"))
    tests = [
        apply("le", apply("abs", rate), nodes.greater(nodes.const(least), share * apply("abs", x)))
        for rate, x, least, share in zip(rhs, nodes.variables("u", len(rhs)), *limits, strict=True)
    ]
    late = nodes.TRUE if callback.min_t is None else apply("le", float(callback.min_t), T)
    return nodes.all_of([late, *tests])


def _held_at_zero(base: TracedProblem) -> dict[str, list[Node]]:
    """No rate leads down from 0 (Shampine and others, 2005). An effect puts back an overshoot."""
    if any(leaf.complex for leaf in base.state.leaves):
        raise BridgeTypeError("PositiveDomain needs a real state; got a complex one.")
    model, u = base.model, nodes.variables("u", base.state.size)
    if "noise" in model.outputs:
        # A stage may lie below 0, where a root is NaN: full truncation (Lord and others, 2010).
        inside = {x: nodes.greater(x, ZERO) for x in u}
        return {name: nodes.substitute(model.outputs[name], inside) for name in ("rhs", "noise")}
    if base.noise or "mass" in model.outputs:
        return {}
    held = [
        apply("select", apply("lt", 0, x), f, DIRECTION * nodes.greater(DIRECTION * f, ZERO))
        for x, f in zip(u, model.outputs["rhs"], strict=True)
    ]
    return {"rhs": held}


def with_domain(base: TracedProblem, model: Model, isoutofdomain: Function | None) -> Model:
    """With the output `outside`, which is not 0 where no step may end."""
    if isoutofdomain is None:
        return model
    traced = trace(isoutofdomain, inputs_of(base), "isoutofdomain")
    if len(traced.nodes) != 1:
        raise BridgeValueError(
            f"isoutofdomain must return True or False, like any(u < 0); got shape "
            f"{traced.structure.shape}."
        )
    return model.extended({"outside": traced.nodes}, traced.frozen)


class _Tracer:
    def __init__(self, base: TracedProblem, notes: Aftermath) -> None:
        self.base, self.notes = base, notes
        self.frozen: dict[int, float] = {}

    def condition(self, condition: Function, *, continuous: bool) -> Sequence[Node]:
        def call(u: Structured, p: Structured, t: float) -> object:
            return condition(u, t, Integrator(u, p, t))

        traced = trace(call, inputs_of(self.base), "condition", origin=condition)
        self.frozen |= traced.frozen
        if len(traced.nodes) != 1:
            raise BridgeValueError(
                f"A condition must return one number; got shape {traced.structure.shape}. "
                "Give each its own callback, in a CallbackSet."
            )
        (node,) = traced.nodes
        if continuous and node.op == "select" and set(node.args[1:]) == {ZERO, ONE}:
            raise BridgeTypeError(
                "A ContinuousCallback's condition must return a number that crosses zero, like "
                "u[0] - 1; got True or False. For that, use a DiscreteCallback."
            )
        if continuous and node.op == "mod":
            raise BridgeValueError(
                "A ContinuousCallback's condition must cross zero, and x % period only touches it. "
                "Write np.sin(np.pi * x / period), or for time use a PeriodicCallback."
            )
        moving = [*nodes.variables("u", self.base.state.size), nodes.variable("t")]
        if not continuous and node in discontinuities.sloped(nodes.ordered([node]), moving):
            raise BridgeTypeError(
                "A DiscreteCallback's condition must return True or False, like u[0] < 1; got a "
                "number that moves with u or t. For one that crosses zero, use a "
                "ContinuousCallback, and for a flag, compare it: u[2] != 0."
            )

        def as_effect(own: Integrator) -> None:
            condition(own.u, own.t, own)

        new = affected(as_effect, inputs_of(self.base), "condition", pure=False)
        if new.p or new.terminated is not ZERO:
            raise BridgeValueError("A condition may not change p or terminate. Its effect may.")
        return traced.nodes

    def effect(self, affect: Function, *, preset: bool = False) -> Sequence[Node]:
        entry = [Input("event_index", parameter_structure(0), np.zeros(1), span=(0, 0))] * preset
        new = affected(affect, [*inputs_of(self.base), *entry], "affect_b", notes=self.notes)
        if new.changes_t:
            raise BridgeValueError("An effect may change integrator.u and integrator.p, but not t.")
        idle = not new.p and new.terminated is ZERO
        if new.returns and idle and new.u == nodes.variables("u", len(new.u)):
            raise BridgeValueError("An effect must change integrator.u, and not return a new one.")
        self.frozen |= new.frozen
        p = enumerate(nodes.variables("p", self.base.parameters.size))
        return [*new.u, *(new.p.get(slot, old) for slot, old in p), new.terminated]
