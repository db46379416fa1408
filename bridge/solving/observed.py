"""`observe=` and `wrt=`, as outputs of the Model. `sensitivities.observer` runs them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from bridge import checks
from bridge.engines.interface import NO_EVENT, Saving, TracedProblem, parameters_read
from bridge.ensemble.derived import short_derivatives
from bridge.errors import BridgeValueError, TraceError, suggest, warn
from bridge.graph import nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.model import Model
from bridge.problems.keywords import Keywords, Times
from bridge.problems.layout import Layout
from bridge.sensitivities.effects import refuse
from bridge.solving.model import inputs_of
from bridge.structure import Structure, state_structure, tables
from bridge.structure.fields import Container
from bridge.tracing import trace
from bridge.tracing.trace import read_apart

Wrt = str | Sequence[str | int]


def with_observed(
    base: TracedProblem, keywords: Keywords, stops: Mapping[int, object]
) -> tuple[Model, Layout | None]:
    """The Model, and what its rows are. `stops` has the times of each preset callback."""
    model, g, wrt = base.model, keywords.get("observe"), keywords.get("wrt")
    if not (g or wrt):
        return model, None
    n, structure = model.states, base.state
    u = nodes.variables("u", n)
    if g:
        traced = trace(g, inputs_of(base), "observe")
        model = model.extended({"observed": traced.nodes}, traced.frozen)
        structure = state_structure(traced.structure.unflatten(np.zeros(len(traced.nodes))), "g")
    else:
        model = model.extended({"observed": u}, {})
    if not wrt:
        return model, Layout(base.state, observed=structure)
    check_differentiable(base)
    inputs, names = inputs_named(base, wrt), [*base.state.names, *base.parameters.names]
    slots = [x - n for x in inputs if x >= n]
    model = with_preset_times(base, model, stops, slots)
    counts = counts_among(base.parameters, model.frozen.keys() & slots)
    counts += doubtful_slots(base, parameters_read(model), wrt)
    every = [*u, *nodes.variables("p", model.parameters)]
    listed = [nodes.const(math.nan) if x - n in counts else every[x] for x in inputs]
    layout = Layout(base.state, observed=structure, inputs=tuple(names[x] for x in inputs))
    return model.extended({"wrt": listed}, {}), layout


def doubtful_slots(base: TracedProblem, read: Collection[int], wrt: Wrt | None) -> list[int]:
    """Those of p whose derivatives would be partial, and so are NaN. To name one is an error."""
    n, parameters = base.state.size, base.parameters
    wanted = (
        {x - n for x in inputs_named(base, wrt) if x >= n} if wrt else {*range(parameters.size)}
    )
    wanted -= base.model.frozen.keys()
    named = set() if wrt is None or "p" in ([wrt] if isinstance(wrt, str) else wrt) else wanted
    found = short_derivatives(base, read, wanted, named)
    for reason in list(found.values())[:1]:
        if named:
            raise BridgeValueError(reason)
        warn(reason)
    unread = wanted.difference(read)
    for slot in sorted(unread and unread & read_apart(parameters))[:1]:
        warn(
            f"The derivative by {parameters.names[slot]} is 0, since the model never reads it from "
            "its argument p. Does f take it from a global or from self?"
        )
    return list(found)


def check_differentiable(base: TracedProblem) -> None:
    if "past_times" in base.model.outputs:
        refuse("a DDEProblem cannot be differentiated")
    if base.noise:
        refuse("an SDEProblem or a JumpProblem cannot be differentiated")


def check_fixed_times(base: TracedProblem, saveat: Times | float | None, saving: Saving) -> None:
    """The Jacobian is of the rows at their times, so those must not move with its inputs."""
    if saving.ragged:
        refuse("save_everystep and save_positions save at times that the solver picks. Give saveat")
    if callable(saveat) and moves(saveat, base, slots_read(base.model.outputs["wrt"], "p")):
        refuse("saveat gives times that move with one of wrt. Name only the other inputs")


def inputs_named(base: TracedProblem, wrt: Wrt) -> list[int]:
    """Numbered through u0 and then p."""
    n, p = base.state.size, base.parameters
    numbers = np.arange(n + p.size)
    wholes = {"u0": numbers[:n], "p": numbers[n:]}
    fields, keys = {}, dict[object, list[str]]()
    for name, structure in (("p", p), ("u0", base.state)):
        for path, field in tables.named_fields(structure.root, ()):
            if field.size and isinstance(path[-1], str):
                label = ".".join(map(str, path))
                label = f"{name}.{label}" if label in fields else label
                fields[label] = wholes[name][field.start :][: field.size]
                keys.setdefault(path[-1], []).append(label)
    slots = dict(zip([*base.state.names, *p.names], numbers[:, None], strict=True))
    known = slots | {k: fields[x[0]] for k, x in keys.items() if len(x) == 1} | wholes | fields
    if isinstance(p.root, Container):
        entries = [wholes["p"][x.start :][: x.size] for x in p.root.children.values()]
    else:
        entries = np.split(wholes["p"], p.shape[0] or 1 if p.shape else 1) if p.size else []
    found: list[int] = []
    for key in [wrt] if isinstance(wrt, str) else wrt:
        if isinstance(key, str) and key not in known:
            raise BridgeValueError(
                f"wrt names {key!r}, which is not one input. The names are "
                f"{', '.join([*fields, *wholes])}.{suggest(key, fields)}"
            )
        if isinstance(key, int) and not -len(entries) <= key < len(entries):
            raise BridgeValueError(
                f"wrt has the position {key}, but p has {len(entries)} entries, counted from 0."
            )
        own = entries[key] if isinstance(key, int) else (wholes if key is wrt else {}).get(key)
        found += (known[key] if own is None else own).tolist()
    if not found:
        raise BridgeValueError(f"wrt={wrt!r} holds no number to differentiate by.")
    if len(set(found)) < len(found):
        raise BridgeValueError(f"wrt has {list(slots)[max(found, key=found.count)]} twice.")
    return found


def with_preset_times(
    base: TracedProblem, model: Model, stops: Mapping[int, object], slots: Collection[int]
) -> Model:
    """With an output `times{k}` for each preset callback whose times move with these slots of p."""
    for number, given in stops.items():
        if number != NO_EVENT and callable(given):
            try:
                traced = trace(given, inputs_of(base)[1:2], "PresetTimeCallback's tstops")
            except TraceError:
                if moves(given, base, slots):
                    raise
                continue
            if {*slots_read(traced.nodes, "p"), *traced.frozen} & set(slots):
                times = {f"times{number}": traced.nodes} if traced.nodes else {}
                model = model.extended(times, traced.frozen)
    return model


def moves(times: Times | float | None, base: TracedProblem, slots: Collection[int]) -> bool:
    """Whether a function of p gives other times when the reals in these slots change a little."""
    if not callable(times):
        return False
    chosen, p = sorted(set(slots) - {*base.parameters.wholes}), base.p.copy()
    p[chosen] += 1e-6 * np.linspace(1, 2, len(chosen)) * np.where(p[chosen], abs(p[chosen]), 1)
    a, b = (checks.times("times", times(base.parameters.unflatten(x))) for x in (base.p.copy(), p))
    return not np.array_equal(a, b)


def counts_among(parameters: Structure, frozen: Collection[int]) -> list[int]:
    """Of slots of p that were compiled in. A count has no derivative, but a real does."""
    for slot in set(frozen) - {*parameters.wholes} if frozen else ():
        refuse(
            f"{parameters.names[slot]} is used as a count, an index or a setting, and so was "
            "compiled in as a constant. Make it an int, or take it out of p"
        )
    return sorted(frozen)
