"""Replacements by public name, so that registering one imports no library."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import BuiltinFunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any, TypeVar

from bridge.tracing.values import Function, Value

F = TypeVar("F", bound=Callable[..., Any])

# Used when an argument is traced. Arguments come resolved; a method's first is its object.
FUNCTIONS: dict[str, Function] = {}
# Used at every call, with the arguments as they are.
ALWAYS: dict[str, Function] = {}
# By the ufunc's name: a function of lifted numbers.
UFUNCS: dict[str, Function] = {}


def replaces(module: str, names: str, table: dict[str, Value] = FUNCTIONS) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update({f"{module}.{name}": function for name in names.split()})
        return function

    return register


@lru_cache(maxsize=1024)
def _public(module: str, name: str) -> str:
    package, *rest = module.lstrip("_").split(".")
    return ".".join([package, *(part for part in rest if not part.startswith("_")), name])


def public_name(function: Function) -> str:
    """Such as `scipy.linalg.solve`: where it is defined, less the private modules."""
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    return _public(module if isinstance(module, str) else "", str(name)).lstrip(".")


def identify(function: Function) -> tuple[list[str], Value]:
    """The names that a callable could be registered under, and its object if it is a method."""
    owner = getattr(function, "__self__", None)
    bound = isinstance(function, MethodType | BuiltinFunctionType | MethodWrapperType)
    if bound and owner is not None and not isinstance(owner, ModuleType):
        method = function.__name__
    elif hasattr(function, "__name__") and type(function).__name__ not in ("vectorize", "DUFunc"):
        return [public_name(function)], None
    else:
        owner, method = function, "__call__"
    return [f"{public_name(cls)}.{method}" for cls in type(owner).__mro__], owner
