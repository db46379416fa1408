"""Refusing a model that Float32 cannot hold: Planck's constant squared, or a second in a year."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from itertools import chain

import numpy as np

from bridge.engines.builtin.stops import WIDTH_ERROR
from bridge.engines.interface import Array, TracedProblem
from bridge.errors import BridgeValueError
from bridge.graph import nodes, past
from bridge.graph.evaluate import evaluate
from bridge.graph.rounds import is_while
from bridge.memory import remember

_LIMITS = np.finfo(np.float32)
EXTREME = 1e9  # with nothing beyond this or its inverse, a model is not worth checking
# Pulses are sampled: so many switches in a row, from each of so many times.
SWITCHES, STARTS = 8, 256
_resolved: dict[Hashable, None] = {}  # following them takes far longer than a small solve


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
    inputs |= {"start": start, "past": past.at_rest(model, u)}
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


def with_enough_digits(base: TracedProblem) -> TracedProblem:
    """In Float64 if it has a `while` that runs as a loop (`graph.rounds`).

    Such a loop waits for a tolerance that suits Python's floats, and in Float32 may never end.
    """
    order = nodes.ordered(chain(*base.model.outputs.values())) if base.dtype == np.float32 else ()
    waits = any(x.op == "loop" and (x.args[0] is nodes.const(np.nan) or is_while(x)) for x in order)
    return replace(base, dtype=np.dtype(float)) if waits else base


def check_pulses(base: TracedProblem, tspan: tuple[float, float]) -> None:
    """A pulse between two switches on time must keep its length when they are rounded."""
    timed = {"next_stop", "rhs"} <= base.model.outputs.keys()
    if timed and (key := (base.model.content, tspan, base.p.tobytes())) not in _resolved:
        _follow_switches(base, *tspan)
        remember(_resolved, key, None, 16)


def _follow_switches(base: TracedProblem, start: float, end: float) -> None:
    """From points all over the span, in Float64."""
    if not 0 < end - start < np.inf:
        return
    model = base.model
    given = {"u": np.where(base.u0 == 0, 1, base.u0), "p": base.p, "data": model.data}
    given |= {"direction": np.ones(1), "start": np.array([start])}
    given["past"] = past.at_rest(model, given["u"])
    stops = [np.linspace(start, end, STARTS, endpoint=False)[:, None]]
    for _ in range(SWITCHES):
        inputs = {**given, "t": stops[-1]}
        stop = evaluate(model.outputs["next_stop"], inputs)
        stops.append(np.where(stop < end, stop, end))
    times = np.hstack(stops)
    with np.errstate(all="ignore"):
        widths, rounded = np.diff(times), np.diff(times.astype(np.float32).astype(float))
        distinct = abs(widths) > 1e-13 * abs(times[:, 1:])
        spoilt = (distinct & (abs(rounded - widths) > WIDTH_ERROR * abs(widths)))[:, 1:-1]
        if not spoilt.any():
            return
        middles = (times[:, :-1] + 0.5 * widths)[..., None]

        def steps_at(t: Array) -> tuple[Array, Array, Array]:
            """All three pieces are read at one time, so that only the switches differ."""
            before, during, after = (
                evaluate(model.outputs["rhs"], {**given, "t": t, "hold": hold})
                for hold in (middles[:, :-2], middles[:, 1:-1], middles[:, 2:])
            )
            return during - before, during - after, during

        rise, fall, during = steps_at(middles[:, 1:-1])
        height = np.minimum(abs(rise), abs(fall))
        # A low sliver between two kinks, as where a table just comes above a level, is no pulse.
        jumps = abs(steps_at(times[:, 1:-2, None])[0]) + abs(steps_at(times[:, 2:-1, None])[1])
        low = height < 0.05 * np.nan_to_num(abs(during), posinf=0).max(axis=(0, 1))
        sliver = low & (jumps < 1e-3 * height)
        stands_out = (rise * fall > 0) & (height > 1e-3 * abs(during)) & ~sliver
    for row, piece in np.argwhere(spoilt & stands_out.any(axis=-1))[:1]:
        raise BridgeValueError(
            f"Float32 cannot resolve the pulse of length {abs(widths[row, piece + 1]):g} at "
            f"t={times[row, piece + 1]:g}. Solve in Float64, or in shorter spans that start at 0."
        )


def _in_range(x: Array) -> Array:
    return np.where(abs(x) < _LIMITS.tiny, 0, np.where(abs(x) > _LIMITS.max, x * np.inf, x))
