"""Refusing a model whose numbers Float32 cannot hold, like the square of Planck's constant."""

from __future__ import annotations

import numpy as np

from bridge.engines.interface import Array, TracedProblem
from bridge.errors import BridgeValueError
from bridge.graph.evaluate import evaluate

_LIMITS = np.finfo(np.float32)
EXTREME = 1e9  # with nothing beyond this or its inverse, a model is not worth checking


def check_range(base: TracedProblem) -> None:
    """A factor that underflows to 0 would give a wrong result and no sign of it."""
    model, u0, p, tspan = base.model, base.u0, base.p, base.tspan
    sizes = abs(np.concatenate([u0, p, model.data]))
    if (
        "rhs" not in model.outputs
        or not ((sizes > EXTREME) | ((sizes > 0) & (sizes < 1 / EXTREME))).any()
    ):
        return
    start, length = tspan[0], min(abs(tspan[1] - tspan[0]), float(_LIMITS.max))
    # At the start, and where the components that start at zero have grown.
    u = np.stack([u0, np.where(u0 == 0, abs(u0).max() or 1, u0)])
    time = {"t": start, "hold": start, "direction": 1}
    inputs: dict[str, Array | float] = {"u": u, "du": u, "p": p, "data": model.data, **time}
    exact, limited = (evaluate(model.outputs["rhs"], inputs, after) for after in (None, _in_range))
    with np.errstate(all="ignore"):
        allowed = np.maximum(1e-3 * abs(exact), 1e-6 * np.maximum(abs(u), 1e-25) / length)
        wrong = np.isfinite(exact) & ~(abs(limited - exact) <= allowed)
    for point, slot in np.argwhere(wrong)[:1]:
        raise BridgeValueError(
            f"This model has numbers beyond Float32's range, 1e-38 to 3e38: "
            f"entry {slot} of f comes out as {limited[point, slot]:g}, not {exact[point, slot]:g}. "
            "Solve in Float64, or change units."
        )


def _in_range(x: Array) -> Array:
    return np.where(abs(x) < _LIMITS.tiny, 0, np.where(abs(x) > _LIMITS.max, x * np.inf, x))
