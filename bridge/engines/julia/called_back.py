"""Users' Python functions as Julia calls them: `(out, u, p, t, extra)`, on flat rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bridge.engines.interface import Array, TracedProblem
from bridge.errors import BridgeValueError
from bridge.problems.callbacks import Integrator
from bridge.problems.layout import Layout
from bridge.problems.problems import ODEFunction
from bridge.structure import Structure, state_structure
from bridge.tracing import boundary, is_in_place
from bridge.tracing.signatures import fills

Flat = Callable[[Any, Any, Any, float, Any], None]
NUMBER = state_structure(0.0)


def _flat(base: TracedProblem, row_of: Callable[[Any, Any, float, Any], Any]) -> Flat:
    def flat(out: Any, u: Any, p: Any, t: float, extra: Any) -> None:
        values = (
            boundary.plain(base.state, np.array(u)),
            boundary.plain(base.parameters, np.array(p)),
        )
        # A trial stage may leave the function's domain, which only rejects that step.
        with np.errstate(all="ignore"):
            try:
                row = row_of(*values, t, extra)
            except (ZeroDivisionError, OverflowError):
                row = np.nan
            except ValueError as error:
                if not str(error).startswith(("math domain error", "expected a")):
                    raise
                row = np.nan
        np.asarray(out)[:] = row

    return flat


def _result(f: Any, in_place: bool, label: str, like: Structure, *arguments: Any) -> Any:
    if not in_place:
        return boundary.result_row(like, f(*arguments), label)
    # Entries that g leaves alone are zero, as in SciML. Those of f must all be set.
    out = like.unflatten(np.full(like.size, 0.0 if label == "g" else np.nan))
    f(out, *arguments)
    return boundary.result_row(like, out, label)


def explicit(f: Any, label: str, base: TracedProblem, like: Structure) -> Flat:
    f = f.f if isinstance(f, ODEFunction) else f
    in_place = is_in_place(f)
    return _flat(base, lambda u, p, t, _: _result(f, in_place, label, like, u, p, t))


def implicit(f: Any, base: TracedProblem) -> Flat:
    in_place, state = fills(f, "du, u, p, t"), base.state

    def row(u: Any, p: Any, t: float, du: Any) -> Any:
        return _result(f, in_place, "f", state, boundary.plain(state, np.array(du)), u, p, t)

    return _flat(base, row)


def delayed(f: Any, base: TracedProblem) -> Flat:
    in_place, layout = fills(f, "u, h, p, t"), Layout(base.state)

    def row(u: Any, p: Any, t: float, past: Any) -> Any:
        def h(p: Any, s: float, idxs: Any = None) -> Any:
            chosen = layout.chosen("idxs", idxs)
            return chosen.unflatten(chosen.pick(np.array(past(float(s)))))

        return _result(f, in_place, "f", base.state, u, h, p, t)

    return _flat(base, row)


def history(h: Any, base: TracedProblem, first_p: Array | None) -> Flat:
    """With `first_p`, it does not follow the effects that change p."""
    flat = _flat(base, lambda u, p, t, _: boundary.result_row(base.state, h(p, t), "h"))
    return flat if first_p is None else lambda out, u, _, *rest: flat(out, u, first_p, *rest)


def condition(function: Any, base: TracedProblem) -> Flat:
    def row(u: Any, p: Any, t: float, _: Any) -> Any:
        return boundary.result_row(NUMBER, function(u, t, Integrator(u, p, t)), "condition")

    return _flat(base, row)


def effect(function: Any, base: TracedProblem) -> Flat:
    def row(u: Any, p: Any, t: float, index: int | None) -> Any:
        integrator = Integrator(u, p, t)
        if index is not None:
            integrator.event_index = index
        function(integrator)
        if integrator.t != t:
            raise BridgeValueError("An effect may change integrator.u and integrator.p, but not t.")
        new = base.state.flatten(integrator.u), base.parameters.flatten(integrator.p)
        return np.concatenate([*new, [integrator.terminated]])

    return _flat(base, row)
