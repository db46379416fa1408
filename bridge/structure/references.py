"""What a function or another object refers to, and a copy of it that refers to something else."""

from __future__ import annotations

import copy
import dis
import weakref
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache, partial, reduce
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeAlias

# To a container: how many levels up it is, or else the way on from some of what an object holds.
# A tuple has how many levels up, and then the keys that lead down from there.
Route: TypeAlias = "int | tuple[Any, ...] | dict[Hashable, Route] | None"
MOST_HELD = 256  # entries of a tuple or a dict. A longer one is data, and slow to look through.
WRAPPERS = (
    FunctionType,
    MethodType,
    partial,
    CellType,
    tuple,
    dict,
    weakref.ref,
    *weakref.ProxyTypes,
)


@lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_of(x) for x in code.co_consts if type(x) is CodeType))


def held(x: Any) -> dict[Any, Any]:
    cls, parts = type(x), list[object]()
    if cls not in WRAPPERS:
        return getattr(x, "__dict__", {})
    if cls is FunctionType:
        named = {k: x.__globals__[k] for k in _globals_of(x.__code__) if k in x.__globals__}
        parts = [x.__code__, named, x.__defaults__, x.__closure__, x.__kwdefaults__]
    elif cls is MethodType or cls is partial:
        parts = [x.func, x.args, x.keywords] if cls is partial else [x.__func__, x.__self__]
    elif cls is CellType or cls is weakref.ref:
        with suppress(ValueError):  # from an empty cell
            parts = [x.cell_contents if cls is CellType else x()]
    elif cls in weakref.ProxyTypes:
        with suppress(ReferenceError):  # Only a bound method tells what a proxy stands for.
            parts = [x.__repr__.__self__]
    elif len(x) <= MOST_HELD:
        return x if cls is dict else dict(enumerate(x))
    return dict(enumerate(parts))


def _part(x: Any, key: Any) -> Any:
    with suppress(LookupError, TypeError):
        return x[key] if isinstance(x, dict) or type(key) is int else getattr(x, key, None)


def redirected(x: Any, route: Route, levels: int, to: object) -> Any:
    """A copy that refers `to` this where the route ends in `levels`, unless `x` itself does."""
    if isinstance(route, tuple):
        return reduce(_part, route[1:], to) if route[0] == levels else x
    if not isinstance(route, dict):
        return to if route == levels else x
    cls, old = type(x), held(x)
    entries = {k: redirected(y, route.get(k), levels, to) for k, y in old.items()}
    if all(map(is_, parts := [*entries.values()], old.values())):
        return x
    if cls not in WRAPPERS:
        vars(new := copy.copy(x)).update(entries)
    elif cls is FunctionType:
        new = FunctionType(parts[0], x.__globals__ | parts[1], x.__name__, *parts[2:4])
        new.__kwdefaults__, new.__dict__ = parts[4], x.__dict__
    elif cls is partial:
        new = partial(parts[0], *parts[1], **parts[2])
    elif cls in weakref.ProxyTypes:
        new = weakref.proxy(parts[0])
    else:
        new = entries if cls is dict else tuple(parts) if cls is tuple else cls(*parts)
    return new
