"""Telling the user's Python code, which is interpreted, from a library's, which is called."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from types import FunctionType
from typing import Any

from bridge.structure.discover import LIBRARIES
from bridge.tracing import bytecode

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = (os.path.dirname(os.__file__), "<frozen ")
_OURS = ("bridge.tracing", "bridge.graph", "bridge.structure.arrays", "bridge.results")


def is_interpreted(function: Any) -> bool:
    """Whether this is Python code of the user's, as opposed to a numerical library's or ours."""
    if type(function) is not FunctionType or bytecode.VERSION > bytecode.NEWEST:
        return False
    return is_users(function.__globals__.get("__name__"), function.__code__.co_filename)


@lru_cache(maxsize=1024)
def is_users(module: str | None, file: str) -> bool:
    package = (module or "").partition(".")[0]
    if package in sys.stdlib_module_names:
        return not file.startswith(_STANDARD_LIBRARY)
    if package in LIBRARIES:
        return file.startswith("<lambdify")
    return not (module or "").startswith(_OURS) and not package.startswith("namedtuple_")


def own_method(value: object, name: str) -> Any:
    """The special method that the user's class defines, if any."""
    method = getattr(type(value), name, None)
    return method if is_interpreted(method) else None


def python_function(function: Any) -> Any:
    """The Python function behind a compiled or cached one."""
    package = type(function).__module__.partition(".")[0]
    if package == "numba":
        return getattr(function, "py_func", function)
    if type(function).__name__ in ("_lru_cache_wrapper", "PjitFunction"):
        inner = getattr(function, "__wrapped__", None)
        return inner if is_interpreted(inner) else function
    return function
