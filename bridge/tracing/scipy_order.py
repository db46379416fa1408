"""Recognising a right-hand side written for SciPy: f(t, y, k) for solve_ivp, f(y, t, k) for odeint.

Called as f(u, p, t), most such functions fail, and then work in their own order. One of plain
numbers works in any order, but if it is autonomous it ignores the state or the parameters, and uses
the time. A correct model can do that too, so there the names of its arguments may clear it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from bridge.errors import warn
from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.tracing import boundary
from bridge.tracing.inputs import Input
from bridge.tracing.signatures import Signature, written_for_scipy
from bridge.tracing.user_code import python_function

# What textbooks call an independent variable, a state and parameters. x is often the first two.
_COORDINATES = {"z", "s", "age", "hour", "day", "year", "clock", "now"}
_STATES = {"y", "u", "Y", "state"}
_PARAMETERS = {"p", "par", "pars", "param", "params", "parameters", "args", "theta"}


def refuse_if_it_works(f: Callable[..., object], inputs: Sequence[Input]) -> None:
    """For an f that has failed in our order."""
    signature = Signature.of(f)
    for time_at in () if signature.ends_with_time else (0, 1):
        if _works(f, inputs, time_at):
            raise written_for_scipy(f, time_at) from None


def check_order(f: Callable[..., object], inputs: Sequence[Input], rhs: Iterable[Node]) -> None:
    """For an f(u, p, t) that has been traced: does it look like SciPy's, or ignore the state?"""
    signature, read = Signature.of(f), _read(rhs)
    first, second, third = map(signature.name, range(3))
    time_at, timed = signature.early_time, "t" in read
    misnamed = second in _STATES or third in {"k", *_PARAMETERS}
    if time_at is not None:
        # It may be a temperature.
        sign = f"calls its {('first', 'second')[time_at]} argument {signature.name(time_at)}"
        plainly_ours = "u" in read and second in _PARAMETERS and third in {"x", *_COORDINATES}
        sure = timed and not plainly_ours
        if misnamed or (timed and "up"[time_at] not in read):
            raise written_for_scipy(f, time_at)
        if not sure and _is_cleared(signature):
            return
    elif timed and "u" not in read and "p" in read and not _is_cleared(signature):
        time_at, sign, sure = 0, "never reads the first", misnamed or first in _COORDINATES
    else:
        return
    if _works(f, inputs, time_at):
        error = written_for_scipy(f, time_at, sign)
        if sure:
            raise error
        warn(str(error))


def check_unread_parameters(
    f: Callable[..., object], inputs: Sequence[Input], rhs: Iterable[Node]
) -> None:
    """For a solve in which nothing reads p: neither f, nor the noise, nor a callback."""
    if (signature := Signature.of(f)).in_place or _is_cleared(signature):
        return
    offered = inputs[1].structure.size or signature.required == 2
    if offered and "t" in _read(rhs) and _works(f, inputs, 1):
        raise written_for_scipy(f, 1, "never reads the second")


def _read(roots: Iterable[Node]) -> set[str]:
    return {"t" if x.attr[0] == "hold" else x.attr[0] for x in nodes.inputs(roots)}


def _is_cleared(signature: Signature) -> bool:
    named = signature.name(1) in _PARAMETERS or signature.name(2) in {"x", *_COORDINATES}
    return signature.ends_with_time or named or len(signature.names) < 3


def _works(f: Callable[..., object], inputs: Sequence[Input], time_at: int) -> bool:
    """Whether f gives a slope in SciPy's order, with `args` of (p,), of p or of nothing."""
    for spread in (lambda p: [p], lambda p: [np.array(p, float)], list, lambda p: []):
        # Not at the sample, whose time is often 0, where a cylinder's 1 / r fails.
        u, p, t = (boundary.plain(given.structure, given.points({})[1]) for given in inputs)
        try:
            with np.errstate(all="ignore"):
                result = python_function(f)(*((t, u), (u, t))[time_at], *spread(p))
            boundary.result_row(inputs[0].structure, result, "f")
        except Exception:
            continue
        return True
    return False
