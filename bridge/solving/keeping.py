"""keep=, as part of a request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge.engines.interface import Kept, TracedProblem
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.graph import nodes
from bridge.graph.model import Model
from bridge.problems.callbacks import Callback
from bridge.problems.keep import AtEvents, Keep, OverTime
from bridge.solving.typed import inputs_of
from bridge.structure import Structure, state_structure
from bridge.tracing import trace

MOST_EVENT_REALS = 2**20


def checked_keep(keywords: Mapping[str, Any], base: TracedProblem) -> Keep | None:
    keep = keywords.get("keep")
    if not isinstance(keep, Keep | None):
        raise BridgeTypeError(
            "keep must be de.AcrossTrajectories(), de.OverTime(...) or de.AtEvents(...); "
            f"got {describe(keep)}."
        )
    if isinstance(keep, AtEvents):
        for name in keywords.keys() & {"saveat", "save_everystep", "save_start", "save_end"}:
            raise BridgeTypeError(f"With keep=AtEvents, only the events are saved; got {name} too.")
        if keep.last * (base.state.size + 1) > MOST_EVENT_REALS:
            most = MOST_EVENT_REALS // (base.state.size + 1)
            raise BridgeValueError(f"last may be up to {most:,} for this state; got {keep.last:,}.")
    elif keep and not (isinstance(keep, OverTime) and keep.g):
        _refuse_complex(base.state)
    return keep


def _refuse_complex(structure: Structure) -> None:
    if any(leaf.complex for leaf in structure.leaves):
        raise BridgeValueError(
            "Complex numbers have no minimum or maximum. Keep something real, as with "
            "OverTime(lambda u, p, t: abs(u))."
        )


def kept_of(keep: Keep | None, callbacks: list[Callback], model: Model) -> Kept | None:
    if isinstance(keep, AtEvents):
        return Kept("events", keep.last, callbacks.index(keep.callback))
    if isinstance(keep, OverTime):
        return Kept(
            "over time", len(model.outputs["kept"]), window=keep.window or (-np.inf, np.inf)
        )
    return None


def with_kept(
    base: TracedProblem, model: Model, keep: Keep | None
) -> tuple[Model, Structure | None]:
    """The Model with OverTime's function as its output `kept`, and that function's structure."""
    if not isinstance(keep, OverTime):
        return model, None
    if keep.g is None:
        return model.extended({"kept": nodes.variables("u", model.states)}, {}), base.state
    traced = trace(keep.g, inputs_of(base), "OverTime's g")
    _refuse_complex(traced.structure)
    structure = state_structure(traced.structure.unflatten(np.zeros(len(traced.nodes))), "g")
    return model.extended({"kept": traced.nodes}, traced.frozen), structure
