"""The right-hand side of an ODE as the outputs of a Model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.errors import BridgeError, BridgeValueError, TraceError
from bridge.graph import nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.nodes import Node
from bridge.graph.switches import hold_switches
from bridge.structure import Structure, state_structure
from bridge.tracing import boundary, reports
from bridge.tracing.inputs import Input
from bridge.tracing.signatures import ends_with_time, is_in_place, written_for_scipy
from bridge.tracing.trace import trace
from bridge.tracing.user_code import python_function

TIME = state_structure(0.0, "t")


def ode_outputs(
    f: Callable[..., Any],
    state: Structure,
    parameters: Structure,
    u0_row: NDArray[Any],
    p_row: NDArray[Any],
    tspan: Any,
) -> tuple[dict[str, list[Node]], dict[int, float]]:
    """The outputs "rhs" and, if f switches on time, "next_stop"; and the frozen slots of p."""
    start, end = map(float, tspan)
    inputs = [
        Input("u", state, np.asarray(u0_row, dtype=np.float64)),
        Input("p", parameters, np.asarray(p_row, dtype=np.float64), persistent=True),
        Input("t", TIME, np.array([start]), span=(start, end)),
    ]
    if is_in_place(f):
        du = Input("du", state, np.full(state.size, np.nan))
        traced = trace(f, [du, *inputs], "f", like=state, writes=0)
        rhs = _filled(f, traced.nodes, state, inputs)
    else:
        try:
            traced = trace(f, inputs, "f", like=state)
        except BridgeError as error:
            if not isinstance(error, TraceError) and not ends_with_time(f):
                _refuse_scipy_orders(f, inputs)
            raise
        rhs = traced.nodes
    rhs, next_stop = hold_switches(rhs)
    return {"rhs": rhs} | ({"next_stop": [next_stop]} if next_stop else {}), traced.frozen


def _filled(f: Any, rhs: list[Node], state: Structure, inputs: list[Input]) -> list[Node]:
    """The result without the old contents of du, which no solver defines."""
    old = [x for x in nodes.ordered(rhs) if x.op in ("input", "span") and x.attr[0] == "du"]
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


def _refuse_scipy_orders(f: Any, inputs: list[Input]) -> None:
    """For an f that failed, and whose arguments' names give no hint: try SciPy's orders."""
    for time_first in (True, False):
        u, p, t = (boundary.plain(given.structure, given.sample) for given in inputs)
        try:
            with np.errstate(all="ignore"):
                result = python_function(f)(*((t, u, p) if time_first else (u, t, p)))
            boundary.result_row(inputs[0].structure, result, "f")
        except Exception:
            continue
        raise written_for_scipy(f, time_first) from None
