"""A right-hand side that was written for SciPy, and its `args` as a p."""

from __future__ import annotations

import inspect
from collections import namedtuple
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from bridge.problems.callbacks import Function
from bridge.structure.arrays import Array, Structured


class SciPyFunction(NamedTuple):
    """`fun(t, y, *args)`, or `fun(y, t, *args)`, as f(u, p, t). A tuple needs no watching."""

    fun: Function
    tfirst: bool = True
    vectorized: bool = False

    def __call__(self, u: Array, p: Structured, t: float) -> Structured:
        y = u[:, None] if self.vectorized else u
        first = (t, y) if self.tfirst else (y, t)
        return self.fun(*first, **p) if isinstance(p, Mapping) else self.fun(*first, *p)


class ArgsType(type):
    """Of the namedtuples of `args_type`. They have no module, so they pickle by their names."""

    _fields: tuple[str, ...]


@cache
def args_type(names: tuple[str, ...]) -> ArgsType:
    return ArgsType("Args", (namedtuple("Args", names),), {"__slots__": ()})


def named(fun: Function, args: tuple[Structured, ...]) -> tuple[Structured, ...]:
    """With the names that `fun` gives them, if it has names for all."""
    with suppress(TypeError, ValueError):
        own = list(inspect.signature(fun).parameters.values())[2 : 2 + len(args)]
        return args_type(tuple(x.name for x in own if x.kind < x.VAR_POSITIONAL))(*args)
    return args
