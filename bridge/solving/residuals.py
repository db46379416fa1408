"""The residual of a DAE, as an output of the Model. It reads du from the input `extra`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bridge.graph.nodes import Node
from bridge.tracing import Input, trace
from bridge.tracing.signatures import fills


def residual_outputs(
    f: Callable[..., Any], du0: Any, inputs: Sequence[Input]
) -> tuple[dict[str, list[Node]], dict[int, float]]:
    state = inputs[0].structure

    def filled(du: Any, u: Any, p: Any, t: Any) -> Any:
        residual = state.unflatten(du0 * float("nan"))
        f(residual, du, u, p, t)
        return residual

    function = filled if fills(f, "du, u, p, t") else f
    traced = trace(function, [Input("extra", state, du0), *inputs], "f", like=state, origin=f)
    return {"residual": traced.nodes}, traced.frozen
