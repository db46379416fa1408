"""The right-hand side of an ODE as graph outputs."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from bridge.errors import BridgeValueError
from bridge.structure import state_structure
from bridge.tracing.trace import Input, trace


def is_in_place(f: Any) -> bool:
    return len(inspect.signature(f).parameters) == 4


def ode_outputs(f: Any, state: Any, parameters: Any, u0_row: Any, p_row: Any, tspan: Any) -> Any:
    def in_place(u: Any, p: Any, t: Any) -> Any:
        du = np.zeros_like(u)
        f(du, u, p, t)
        return du

    time = Input("t", state_structure(0.0), np.array([tspan[0]]))
    inputs = [Input("u", state, u0_row), Input("p", parameters, p_row), time]
    traced = trace(in_place if is_in_place(f) else f, inputs, "f")
    if traced.structure.shape != state.shape:
        raise BridgeValueError(f"f returned shape {traced.structure.shape}; u0 has {state.shape}.")
    return {"rhs": traced.nodes}, traced.frozen
