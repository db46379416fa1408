"""Taking the numbers out of functions, so that one trace serves for all their values.

Scripts for SciPy keep parameters in closures, globals and attributes, and change them between
solves. The functions are taken apart into a key and those numbers. What is traced is a copy, with
inputs in the numbers' places, so the user's own objects are never written to.
"""

from __future__ import annotations

import cmath
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import count, repeat
from operator import attrgetter, is_
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from bridge.structure.fields import Field
from bridge.tracing.bytecode import names_in, rebinds
from bridge.tracing.reach import is_plain_class
from bridge.tracing.user_code import is_users
from bridge.tracing.values import Function, Value
from bridge.tracing.watch import reach_of

MOST_ENTRIES = 64  # of one array or container. A longer one is a table, and seldom changes.
MOST_CHANGING = 2**14  # entries of a table. A kernel takes longer to compile for each.


class _Blank:
    """In place of a number, in the copy that is watched."""


_SCALARS = frozenset({float, np.float64, np.float32, complex, np.complex128})
_BY_VALUE = _SCALARS | {int, bool, str, np.int64}
_NUMERIC = _SCALARS | {int, np.int64, np.ndarray, _Blank}
Made = dict[int, tuple[Value, Value]]  # originals and their copies
_ABSENT = object()
_CONTENTS = attrgetter("cell_contents")
_MODULE = "__name__", "__package__", "__spec__", "__builtins__"


# Which numbers are taken out: none; those held in closures, defaults and partials, which a fit
# makes anew for each guess; or also globals and attributes, which make a better kernel as
# constants. Integers and tables are only once they have changed: most integers are sizes,
# indices and powers, and the zeros of a constant matrix cost nothing.
NONE, HELD, ALL = range(3)


class Depth(NamedTuple):
    level: int
    unread: frozenset[str] = frozenset()  # attributes, such as a log, that no code names
    changing: frozenset[int] = frozenset()  # the places in the key of such integers and tables


class Lifted:
    """Functions with equal keys differ only in `numbers`, and in what a watch of the copy sees."""

    __slots__ = ("_depth", "_fixed", "_functions", "_opened", "key", "numbers")

    def __init__(self, functions: Sequence[Function], depth: Depth) -> None:
        self._functions, self._depth = functions, depth
        self._opened: dict[int, tuple[int, Value, Sequence[Value]]] = {}  # place, names and parts
        self._fixed: dict[int, Value] = {}  # integers and tables, by their places
        self.numbers: list[Value] = []
        key: list[object] = [depth]
        self._walk(functions, key)
        self.key = tuple(key)

    def _walk(self, values: Sequence[Value], key: list[object]) -> None:
        depth, opened = self._depth, self._opened
        for value in values:
            if value is None:
                key.append(())
            elif id(value) in opened:
                key.append((opened[id(value)][0],))
            elif (cls := type(value)) in _NUMERIC and depth.level and self._takes(value, len(key)):
                if cls not in _BY_VALUE:  # An array that is met twice is still one object.
                    opened[id(value)] = len(key), None, ()
                self.numbers.append(value)
                key.append(None)
            elif cls in _BY_VALUE:
                key.append((cls, value or repr(value)))  # Zero has a sign.
            elif found := _parts(value, depth):
                opened[id(value)] = len(key), *found
                key.append((cls, found[0], len(found[1])))
                self._walk(found[1], key)
            else:
                key.append(id(value))

    def _takes(self, value: Value, place: int) -> bool:
        """Not inf or NaN, which scripts test for with `is`."""
        if (cls := type(value)) in _SCALARS:
            return cmath.isfinite(value)
        if cls is np.ndarray and not (
            value.dtype.char in "fdD" and 0 < value.size <= MOST_CHANGING
        ):
            return False
        if cls is _Blank or (cls is np.ndarray and value.size <= MOST_ENTRIES):
            return True
        self._fixed[place] = value
        return place in self._depth.changing

    def marks(self) -> set[tuple[int, int, int]]:
        """The place of each integer and table, with what differs once it has changed."""
        return {
            (at, id(x), hash(x.tobytes())) if type(x) is np.ndarray else (at, x, 0)
            for at, x in self._fixed.items()
        }

    def restorer(self, args: Sequence[Field]) -> Callable[..., list[Function]] | None:
        """What gives copies of the functions, from numbers. It keeps the key's ids in use.

        None where code might tell a copy from its original, as in `if other is not self`.
        """
        made: Made = {}
        blank, depth = (
            self._copies(self._functions, iter(_Blank, None), made, count(1)),
            self._depth,
        )
        copies = {id(new): _kind(old) for old, new in made.values() if new is not old}
        if kinds := set(copies.values()):
            if not (reach := reach_of(blank, args)):
                return None
            if any(_kind(x) in kinds and id(x) not in copies for x in reach.seen.values()):
                return None
        return lambda *numbers: Lifted(blank, depth)._copies(blank, iter(numbers), {}, count(1))

    def _copies(
        self, values: Sequence[Value], numbers: Iterator[Value], made: Made, places: Iterator[int]
    ) -> list[Value]:
        """In the order of `_walk`. What holds no number is not copied."""
        copies = []
        for old, place in zip(values, places, strict=False):
            if self.key[place] is None:
                copies.append(next(numbers))
                made |= {} if type(old) in _BY_VALUE else {id(old): (old, copies[-1])}
                continue
            if id(old) not in made and id(old) in self._opened:
                # An instance is made first, since its parts may lead back to it.
                cls: Any = type(old)
                _, names, parts = self._opened[id(old)]
                bare = cls.__new__(cls) if cls is SimpleNamespace or is_plain_class(cls) else old
                made[id(old)] = old, bare
                new = self._copies(parts, numbers, made, places)
                same = all(map(is_, new, parts))
                made[id(old)] = old, old if same else _assembled(bare, names, new, self._depth)
            copies.append(made[id(old)][1] if id(old) in made else old)
        return copies


def _kind(value: Value) -> tuple[bool, int]:
    """Equal for objects that could be one and the same in a later call with the same key."""
    cls: type = type(value)
    maker = value.__code__ if cls is FunctionType else cls if is_plain_class(cls) else value
    return maker is value, id(maker)


@lru_cache(maxsize=256)
def _globals_of(code: CodeType, module: str | None) -> tuple[str, ...] | None:
    """Those that it names, or None if a copy of its function would not do."""
    usable = is_users(module, code.co_filename) and not rebinds(code)
    return tuple(dict.fromkeys(chain[0] for chain in names_in(code).chains)) if usable else None


def _parts(value: Value, depth: Depth) -> tuple[Hashable, Sequence[Value]] | None:
    """What names the parts, and the parts; or None for what is not taken apart."""
    cls: type = type(value)
    deep = depth.level == ALL
    if cls is FunctionType:
        code, scope = value.__code__, value.__globals__
        if (names := _globals_of(code, scope.get("__name__"))) is None:
            return None
        parts = [value.__defaults__, value.__kwdefaults__, value.__dict__ or None]
        parts += map(_CONTENTS, value.__closure__ or ())
        parts += map(scope.get, names, repeat(_ABSENT)) if deep else ()
        return (id(code), id(scope)), parts
    if cls is MethodType:
        return None, (value.__func__, value.__self__)
    if cls is partial:
        return None, (value.func, value.args, value.keywords)
    if cls is tuple or cls is list or (isinstance(value, tuple) and hasattr(cls, "_make")):
        small = len(value) <= MOST_ENTRIES and not getattr(value, "__dict__", None)
        return (None, value) if small else None
    if deep and (cls is SimpleNamespace or is_plain_class(cls)):
        unread = () if cls is SimpleNamespace else depth.unread
        value = {name: x for name, x in vars(value).items() if name not in unread}
    elif cls is not dict or len(value) > MOST_ENTRIES:
        return None
    return tuple(value), list(value.values())


def _assembled(old: Value, names: Value, parts: list[Value], depth: Depth) -> Value:
    """The reverse of `_parts`. For an instance, `old` is the bare copy."""
    cls: Any = type(old)
    if cls is FunctionType:
        (defaults, keywords, attributes, *rest), scope = parts, old.__globals__
        cells = tuple(map(CellType, rest[: len(old.__closure__ or ())]))
        if depth.level == ALL:
            named = _globals_of(old.__code__, scope.get("__name__")) or ()
            found = zip(named, rest[len(cells) :], strict=True)
            scope = {name: scope[name] for name in _MODULE if name in scope}
            scope |= {name: x for name, x in found if x is not _ABSENT}
        new = FunctionType(old.__code__, scope, old.__name__, defaults, cells)
        new.__kwdefaults__, new.__dict__ = keywords, attributes or {}
        return new
    if cls is MethodType:
        return MethodType(*parts)
    if cls is partial:
        return partial(parts[0], *parts[1], **parts[2])
    if names is None:
        return getattr(cls, "_make", cls)(parts)
    if cls is dict:
        return dict(zip(names, parts, strict=True))
    old.__dict__.update(zip(names, parts, strict=True))
    return old
