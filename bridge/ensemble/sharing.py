"""Large arrays in p that the members of an ensemble share. They become the model's own data."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import compress

import numpy as np

from bridge.engines.interface import TracedProblem
from bridge.ensemble.members import members_of
from bridge.errors import BridgeError
from bridge.graph import nodes
from bridge.graph.model import Model
from bridge.problems.ensembles import EnsembleProblem
from bridge.structure import Structure, tables
from bridge.structure.fields import Container, Field, Numbers, Setting

# Smaller arrays, and fewer numbers in all their copies, do not repay a kernel of their own.
SMALLEST, FEWEST_COPIED = 256, 2**16


def narrowed(
    base: TracedProblem, ensemble: EnsembleProblem, count: int | None, by: Callable[[], list[int]]
) -> TracedProblem:
    """With such arrays out of its rows of p. A member that has its own after all is a variant.

    `by` gives the inputs to differentiate by, numbered through u0 and then p. They stay.
    """
    large = [x for x in base.parameters.leaves if x.size >= SMALLEST and x.dtype.kind in "fc"]
    moving = {k - base.state.size for k in by()} if large else set()
    large = [x for x in large if moving.isdisjoint(x.slots)]
    found: list[Numbers] = []
    with suppress(BridgeError):  # which the source of the members will raise
        found = large and _shared(large, base, ensemble, count)
    if not found:
        return base
    members_of(base, ())  # This checks the order of tables.
    kept = np.ones(base.p.size, bool)
    for leaf in found:
        kept[leaf.start : leaf.start + leaf.size] = False

    def moved(field: Field) -> Field:
        start = int(kept[: field.start].sum())
        if isinstance(field, Numbers) and field in found:
            value = field.view(base.p).astype(field.dtype)
            value.flags.writeable = False
            return Setting(field.path, start, 0, value)
        field = replace(field, start=start, size=int(kept[field.start :][: field.size].sum()))
        if isinstance(field, Container):
            field.children = {key: moved(child) for key, child in field.children.items()}
        return field

    plain = without(base.model, kept.tobytes())
    model = replace(plain, data=np.concatenate([base.model.data, base.p[~kept]]))
    vars(model).update(key=plain.key, cost=plain.cost, table_points=plain.table_points)
    parameters = Structure(moved(base.parameters.root))
    return replace(base, model=model, parameters=parameters, p=base.p[kept])


def _shared(
    large: list[Numbers], base: TracedProblem, ensemble: EnsembleProblem, count: int | None
) -> list[Numbers]:
    model, root, given = base.model, base.parameters.root, ensemble.arrays.get("p")
    varied = np.zeros(base.p.size, bool)
    varied[[*model.frozen, *model.changed_slots]] = True
    if ensemble.grid:
        axes = ensemble.grid.resolved({"u0": base.state, "p": base.parameters})
        varied[[axis.place[1] for axis in axes if axis.place[0] == "p"]] = True
        count = math.prod(len(axis.values) for axis in axes)
    elif tables.has_columns(given):
        for field, _ in tables.matched_columns(root, given):
            varied[field.start : field.start + field.size] = True
    elif isinstance(given, list | tuple) and isinstance(root, Container):
        for value in given[:2]:
            varied |= base.parameters.flatten(value) != base.p
    elif given is not None or (ensemble.prob_func and isinstance(root, Numbers)):
        return []
    count = next((tables.length(*pair) for pair in ensemble.arrays.items()), count or 0)
    found = [x for x in large if not varied[x.start : x.start + x.size].any()]
    return found if (count - 1) * sum(x.size for x in found) >= FEWEST_COPIED else []


@lru_cache(maxsize=4)
def without(model: Model, mask: bytes) -> Model:
    """It reads the slots of p that are not kept from the end of its data."""
    kept = np.frombuffer(mask, bool)
    places = np.where(kept, np.cumsum(kept), np.cumsum(~kept) + model.data.size) - 1

    def rule(node: nodes.Node, _: object) -> nodes.Node | None:
        if node.op not in ("input", "span") or node.attr[0] != "p":
            return None
        slots = range(node.attr[1], node.attr[1] + node.size)
        entries = [nodes.variable("p" if kept[k] else "data", places.item(k)) for k in slots]
        return nodes.pack(entries) if node.op == "span" else entries[0]

    outputs, own = model.rewritten(rule), slice(model.states, -1)
    for name in model.effects:
        outputs[name][own] = compress(outputs[name][own], kept)
    return replace(
        model,
        parameters=int(kept.sum()),
        outputs={name: tuple(roots) for name, roots in outputs.items()},
        frozen={places.item(slot): value for slot, value in model.frozen.items()},
    )
