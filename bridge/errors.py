"""The exceptions and warnings that users see."""

from __future__ import annotations

import importlib
import os
import reprlib
import sys
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class BridgeError(Exception):
    """Base of every error that bridge raises on purpose."""


class BridgeValueError(BridgeError, ValueError):
    """An argument has the right type and a value that cannot be used."""


class BridgeTypeError(BridgeError, TypeError):
    """An argument has the wrong type, or is not known."""


class TraceError(BridgeTypeError):
    """A function runs as Python but cannot be compiled."""


class JuliaError(BridgeError):
    """Julia raised an error. `trace` has all of its message, with Julia's stack trace."""

    trace = ""


class SolveWarning(UserWarning):
    """A solve returned, but its result needs a look."""


class MissingExtra(BridgeError, ImportError):
    """A feature needs a library that is not installed."""


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs {error.name}. Run `pip install {module.partition('.')[0]}`, or "
            f'`pip install ".[{extra}]"` in the folder that bridge was installed from.'
        ) from error


def describe(value: object) -> str:
    """A short account of what came, for an error message."""
    shape = getattr(value, "shape", None)
    if shape and not isinstance(value, type):
        return f"{type(value).__name__} of shape {tuple(shape)}"
    return reprlib.repr(value)


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentence that offers the nearest known name, or nothing."""
    nearest = get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def warn(message: str) -> None:
    """Give a SolveWarning that points at the user's own line."""
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SolveWarning, stacklevel=level)
