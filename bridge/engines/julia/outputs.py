"""The functions that julia/src calls, from a Model."""

from __future__ import annotations

from collections.abc import Sequence

from bridge.engines.interface import Event
from bridge.engines.julia.source import Output
from bridge.graph import conditions, derivatives, discontinuities, feedback, nodes
from bridge.graph.barriers import poles
from bridge.graph.branches import conductances, newton_step
from bridge.graph.kinks import edges
from bridge.graph.model import Model
from bridge.graph.nodes import ZERO, Node
from bridge.graph.setbacks import setback

# Beyond these, ForwardDiff gives the Jacobian sooner than Julia can compile ours.
MOST_STATES_DIFFERENTIATED, MOST_COST_DIFFERENTIATED = 32, 2000
_EXTRA = nodes.variable("extra")


def outputs_of(
    model: Model, events: Sequence[Event], *, implicit: bool, static: bool
) -> dict[str, Output]:
    u = nodes.variables("u", model.states)
    plain = ("rhs", "noise", "next_stop")
    found = {name: Output.of(model.outputs[name]) for name in plain if name in model.outputs}
    if implicit:
        rhs = model.outputs["rhs"]
        found["rate"] = Output.of(derivatives.along(rhs, {nodes.variable("t"): nodes.ONE}))
        small = len(u) <= MOST_STATES_DIFFERENTIATED and model.cost <= MOST_COST_DIFFERENTIATED
        if static or small:
            found["jacobian"] = _jacobian(rhs, u)
    if "mass" in model.outputs:
        found["mass"] = _jacobian(model.outputs["mass"], u)
        step, slots = newton_step(model)
        found["constraint_step"] = Output.of([*step, *(nodes.const(k + 1) for k in slots)])
    if switches := discontinuities.unforeseen(model):
        found["switches"] = Output.of(
            [nodes.apply("select", x, 1, 0) if x.kind == "bool" else x for x in switches]
        )
    if bends := edges(model):
        found["edges"] = Output.of(bends)
    if "rhs" in model.outputs and (denominators := poles(model)):
        found["poles"] = Output.of(denominators)
    if back := setback(model):
        start = nodes.variables("extra", len(u) + 1)[1:]
        found["setback"] = Output.of(nodes.at(back.state, length=[_EXTRA], u_start=start))
    if implicit and (steep := conductances(model)):
        found["conductances"] = Output.of(nodes.at(steep, length=[_EXTRA]))
    if kept := feedback.undrainable(model):
        found["positive"] = Output.of([nodes.const(k + 1) for k in kept])
    if events:
        found |= _callbacks(model, events, u)
    return found


def _callbacks(model: Model, events: Sequence[Event], u: Sequence[Node]) -> dict[str, Output]:
    values, found = [], {"effect": _effect(model, len(events))}
    for k, event in enumerate(events):
        if event.kind == "continuous":
            values += conditions.continuous(model, k)
            if across := conditions.state_for_effect(model, k):
                found[f"across{k + 1}"] = Output.of(nodes.at(across, side=[_EXTRA]))
        elif event.kind == "discrete" and (timed := conditions.at_instants(model, k)):
            values += timed
            found[f"once{k + 1}"] = Output.of([nodes.const(conditions.SAME_INSTANT)])
        else:
            values += model.outputs.get(f"condition{k}", [ZERO])
    found["conditions"] = _with_rates(values, u)
    return found | {"sways": Output.of(derivatives.sways(values, len(u)))}


def _jacobian(roots: Sequence[Node], u: Sequence[Node]) -> Output:
    rows, n = enumerate(derivatives.jacobian(roots, u)), len(u)
    return Output(n * n, {j * n + i: entry for i, row in rows for j, entry in row.items()})


def _with_rates(values: list[Node], u: Sequence[Node]) -> Output:
    rates = dict(zip(u, nodes.variables("extra", len(u)), strict=True))
    return Output.of(values + derivatives.along(values, {**rates, nodes.variable("t"): nodes.ONE}))


def _effect(model: Model, count: int) -> Output:
    """Effect 2k is that of callback k, and 2k + 1 is that of its downward crossings."""
    which, index = nodes.variables("extra", 2)
    chosen: Sequence[Node] = ()
    for k in range(count):
        up, down = (model.outputs.get(f"effect{k}{suffix}", ()) for suffix in ("", "_down"))
        for number, effect in ((2 * k, up or down), (2 * k + 1, down or up)):
            reached = nodes.apply("le", number, which)
            pairs = zip(effect, chosen or effect, strict=True)
            chosen = [nodes.apply("select", reached, new, old) for new, old in pairs]
    return Output.of(nodes.at(chosen, event_index=[index]))
