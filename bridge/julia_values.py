"""Telling Julia's values from Python's, without starting Julia."""

from __future__ import annotations

from typing import Any


class Wrapper:
    """Base of the Python objects that stand for a Julia value."""

    value: Any


def is_julia(value: object) -> bool:
    return isinstance(value, Wrapper) or type(value).__module__ == "juliacall"


def through_julia(name: str, *arguments: Any, **keywords: Any) -> Any:
    """SciML's function of this name, for one of ours that was given a Julia value."""
    from bridge.engines.julia import proxy

    return proxy.resolve("de", name)(*arguments, **keywords)
