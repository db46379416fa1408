"""keep=, as part of a request."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bridge.engines.interface import Kept, TracedProblem
from bridge.errors import BridgeValueError
from bridge.graph import nodes
from bridge.graph.model import Model
from bridge.problems.callbacks import Callback
from bridge.problems.keep import AtEvents, Keep, OverTime
from bridge.solving.model import inputs_of
from bridge.structure import Structure, state_structure
from bridge.tracing import trace

MOST_EVENT_REALS = 2**20  # which each lane or thread holds


def refuse_complex(structure: Structure) -> None:
    if any(leaf.complex for leaf in structure.leaves):
        raise BridgeValueError(
            "Complex numbers have no minimum or maximum. Keep something real, like "
            "lambda u, p, t: abs(u), as OverTime's g or, for AcrossTrajectories, as observe=."
        )


def kept_of(keep: Keep | None, callbacks: Sequence[Callback], model: Model) -> Kept | None:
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
    most = MOST_EVENT_REALS // (base.state.size + 1)
    if isinstance(keep, AtEvents) and keep.last > most:
        raise BridgeValueError(f"last may be up to {most:,} for this state; got {keep.last:,}.")
    if not isinstance(keep, OverTime):
        return model, None
    if keep.g is None:
        refuse_complex(base.state)
        return model.extended({"kept": nodes.variables("u", model.states)}, {}), base.state
    traced = trace(keep.g, inputs_of(base), "OverTime's g")
    refuse_complex(traced.structure)
    structure = state_structure(traced.structure.unflatten(np.zeros(len(traced.nodes))), "g")
    return model.extended({"kept": traced.nodes}, traced.frozen), structure
