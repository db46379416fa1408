"""Errors that show the user's own file and line."""

from __future__ import annotations

import inspect
import linecache
import traceback
from functools import partial

from bridge.errors import BridgeValueError
from bridge.tracing.refusals import Place
from bridge.tracing.user_code import PACKAGE, is_users, python_function
from bridge.tracing.values import Function


def definition(function: Function) -> Place | None:
    """Where a callable's code begins."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(python_function(function))
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else None


def shown(place: Place | None) -> str:
    if place is None:
        return "\n"
    source = linecache.getline(*place).strip()
    return f'\n  File "{place[0]}", line {place[1]}\n' + f"    {source}\n" * bool(source)


def own_failure(label: str, error: BaseException) -> BridgeValueError:
    """For a function that fails as plain Python too."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_users(frame.f_globals.get("__name__"), frame.f_code.co_filename)
        and not frame.f_code.co_filename.startswith(PACKAGE)
    ]
    return BridgeValueError(
        f"{label} raised {type(error).__name__}: {error}{shown(places[-1] if places else None)}"
        "It does so as plain Python too, when called with the problem's own values."
    )
