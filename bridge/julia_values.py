"""Telling Julia's values from Python's, without starting Julia."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self


class Wrapper:
    """Base of the Python objects that stand for a Julia value."""

    value: Any


def is_julia(value: object) -> bool:
    return isinstance(value, Wrapper) or type(value).__module__ == "juliacall"


def unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, Wrapper) else value


_look_up: Callable[[str], Callable[..., Any]]


def look_up_with(function: Callable[[str], Callable[..., Any]]) -> None:
    """The front, which knows how every value of ours crosses to Julia, gives this at import."""
    global _look_up
    _look_up = function


def through_julia(name: str, *arguments: Any, **keywords: Any) -> Any:
    """SciML's function of this name, for one of ours that was given a Julia value."""
    return _look_up(name)(*arguments, **keywords)


class Namesake:
    """A call with a Julia value makes SciML's object of the same name."""

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        if any(map(is_julia, (*arguments, *keywords.values()))):
            return through_julia(cls.__name__, *arguments, **keywords)
        make = super().__new__
        return make(cls) if make is object.__new__ else make(cls, *arguments, **keywords)
