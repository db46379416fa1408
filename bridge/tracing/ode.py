"""The right-hand side of an ODE as the outputs of a Model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.errors import BridgeError, BridgeValueError, TraceError
from bridge.graph import nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.nodes import Node
from bridge.graph.switches import hold_switches
from bridge.structure import Structure, state_structure
from bridge.tracing import boundary, reports, scipy_order
from bridge.tracing.inputs import Input
from bridge.tracing.signatures import Signature, is_in_place, written_for_scipy
from bridge.tracing.trace import trace

TIME = state_structure(0.0, "t")


def ode_outputs(
    f: Callable[..., Any], inputs: Sequence[Input]
) -> tuple[dict[str, list[Node]], dict[int, float]]:
    """The outputs "rhs" and, if f switches on time, "next_stop"; and the frozen slots of p."""
    u, p, t = inputs
    inputs, state, signature = [u, replace(p, persistent=True), t], u.structure, Signature.of(f)
    in_place = signature.in_place if signature.fits else is_in_place(f)
    try:
        if in_place:
            du = Input("du", state, np.full(state.size, np.nan))
            traced = trace(f, [du, *inputs], "f", like=state, writes=0)
        else:
            traced = trace(f, inputs, "f", like=state)
        rhs = filled(f, traced.nodes, state, inputs)
    except BridgeError as error:
        if signature.early_time is not None:
            raise written_for_scipy(f, signature.early_time) from error
        if not isinstance(error, TraceError):
            scipy_order.refuse_if_it_works(f, inputs)
        raise
    if not in_place:
        scipy_order.check_order(f, inputs, rhs)
    rhs, next_stop = hold_switches(rhs)
    return {"rhs": rhs} | ({"next_stop": [next_stop]} if next_stop else {}), traced.frozen


def filled(
    f: Callable[..., object], rhs: list[Node], state: Structure, inputs: Sequence[Input]
) -> list[Node]:
    """The result without the old contents of du, which no solver defines."""
    old = nodes.inputs(rhs, {"du"})
    if not old:
        return rhs
    # `if x < 0: ... elif x >= 0: ...` leaves du unset only on a path that nothing takes.
    points = {given.name: given.points({}) for given in inputs}
    results = [evaluate(rhs, points | {"du": np.full(state.size, x)}) for x in (0, np.nan)]
    unset = np.flatnonzero((np.isnan(results[1]) & ~np.isnan(results[0])).any(axis=0))
    if len(unset):
        names = [state.names[k].replace(state.root.path, "du", 1) for k in unset]
        raise BridgeValueError(
            f"f(du, u, p, t) must set every entry of du, but it leaves {', '.join(names[:5])}"
            f"{', ...' * (len(names) > 5)} unset, or reads it before setting it."
            f"{reports.shown(reports.definition(f))}"
            "du does not start at zero: begin with `du[:] = 0` if you add to it. `du = ...` and "
            "`return ...` do not change it: write `du[:] = ...`."
        )
    blanks = {x: boundary.NAN if x.op == "input" else nodes.table([np.nan] * x.size) for x in old}
    return nodes.substitute(rhs, blanks)
