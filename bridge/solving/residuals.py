"""The residual of a DAE, as an output of the Model. It reads du from the input `extra`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bridge.errors import BridgeTypeError
from bridge.graph.nodes import Node
from bridge.tracing import Input, trace
from bridge.tracing.signatures import _arguments


def fills(f: Callable[..., Any], arguments: str) -> bool:
    """Whether a function of four `arguments` has the array to fill before them."""
    names, required, open_ended = _arguments(f)
    if required > 5 or (len(names) < 4 and not open_ended):
        raise BridgeTypeError(
            f"f must take ({arguments}), or before those an array to fill; "
            f"got ({', '.join(names)})."
        )
    return required == 5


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
