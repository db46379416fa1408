"""Telling f(u, p, t) from f(du, u, p, t), and both from functions written for SciPy."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from bridge.errors import BridgeError, BridgeTypeError, describe
from bridge.tracing import reports
from bridge.tracing.user_code import python_function

_TIMES = {"t", "time", "times", "tt", "t0"}
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _arguments(f: Callable[..., Any]) -> tuple[list[str], int, bool]:
    """The positional names, how many are required, and whether any number more is taken."""
    if not callable(f):
        raise BridgeTypeError(
            f"f must be a function f(u, p, t) or f(du, u, p, t); got {describe(f)}."
        )
    f = python_function(f)
    try:
        # A decorator's own signature counts, unless it only passes its arguments on.
        parameters = list(inspect.signature(f, follow_wrapped=False).parameters.values())
        if any(x.kind is x.VAR_POSITIONAL for x in parameters):
            parameters = list(inspect.signature(f).parameters.values())
    except ValueError:
        return [], 0, True
    positional = [x for x in parameters if x.kind in _POSITIONAL]
    required = sum(x.default is x.empty for x in positional)
    return (
        [x.name for x in positional],
        required,
        any(x.kind is x.VAR_POSITIONAL for x in parameters),
    )


def fills(f: Callable[..., Any], arguments: str) -> bool:
    """Whether a function of four `arguments` has the array to fill before them."""
    names, required, open_ended = _arguments(f)
    if required > 5 or (len(names) < 4 and not open_ended):
        raise BridgeTypeError(
            f"f must take ({arguments}), or before those an array to fill; "
            f"got ({', '.join(names)})."
        )
    return required == 5


def is_in_place(f: Callable[..., Any]) -> bool:
    """Whether f is f(du, u, p, t). It raises for a function that is neither that nor f(u, p, t)."""
    names, required, open_ended = _arguments(f)
    times = [k for k, name in enumerate(names) if name.strip("_") in _TIMES]
    in_place = required == 4 or (required < 4 and times == [3])
    if times and times[0] < 2 and (3 if in_place else 2) not in times:
        raise written_for_scipy(f, time_first=times[0] == 0)
    if required > 4 or (in_place and times == [2]) or (len(names) < 3 and not open_ended):
        raise BridgeTypeError(
            f"f must take (u, p, t) or (du, u, p, t); got ({', '.join(names)})."
            f"{reports.shown(reports.definition(f))}"
            "For a function written for solve_ivp, pass `lambda u, p, t: f(t, u, *p)`; "
            "for odeint, `lambda u, p, t: f(u, t, *p)`."
        )
    return in_place


def ends_with_time(f: Callable[..., Any]) -> bool:
    return any(name.strip("_") in _TIMES for name in _arguments(f)[0][2:3])


def written_for_scipy(f: Callable[..., Any], time_first: bool) -> BridgeError:
    names, required, open_ended = _arguments(f)
    name = getattr(f, "__name__", "f")
    rest = ", *p" if required > 3 or open_ended else ", p" * (len(names) > 2)
    call = f"{name if name.isidentifier() else 'f'}({'t, u' if time_first else 'u, t'}{rest})"
    return BridgeTypeError(
        f"f takes ({', '.join(names)}), which is the order of SciPy's "
        f"{'solve_ivp' if time_first else 'odeint'}; here it must take (u, p, t)."
        f"{reports.shown(reports.definition(f))}Pass `lambda u, p, t: {call}` in its place."
    )
