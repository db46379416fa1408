"""The tree that describes a structured value: numbers and settings inside containers."""

from __future__ import annotations

import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache
from inspect import getattr_static
from itertools import compress
from operator import attrgetter, is_not, setitem
from types import MemberDescriptorType
from typing import Any, cast

import numpy as np

from bridge.errors import BridgeTypeError, BridgeValueError, describe, require
from bridge.structure.arrays import (
    REAL_TYPES,
    Array,
    Structured,
    as_series,
    axis_labels,
    by_label,
    cells,
    check_plain,
    is_foreign,
    is_pandas,
    is_table,
    read,
    to_numpy,
)
from bridge.structure.partition import ArrayPartition, split
from bridge.structure.references import Route, held, redirected

Make = Callable[..., Structured]
WORDS = str, Enum, type(None)  # settings that cannot change, so each value can have its own trace
SIMPLE = int, float, list, tuple, np.number, np.ndarray, *WORDS


@dataclass(eq=False)
class Field:
    """One part of a value. `path` is how a user would write it; `start` is its first slot."""

    path: str
    start: int
    size: int
    tied = False  # whether a setting in it refers back to a container
    reach = 0  # how many levels above it lies an object that it shares with the rest of p
    is_copy = False  # whether the user's object, or its memory, is in another field too

    @property
    def slots(self) -> range:
        return range(self.start, self.start + self.size)

    def within(self) -> Iterator[Field]:
        """It and all its parts, in the order of their slots."""
        yield self
        for child in self.children.values() if isinstance(self, Container) else ():
            yield from child.within()

    def leaves(self) -> Iterator[Numbers]:
        return (x for x in self.within() if isinstance(x, Numbers))

    def paired(self, value: Structured) -> Iterator[tuple[Field, Structured]]:
        """`within`, each with its part of a value."""
        yield self, value
        if isinstance(self, Container):
            for child, part in zip(self.children.values(), self.parts(value), strict=True):
                yield from child.paired(part)

    def match(self, value: Structured, visit: Callable[[Numbers, Structured], None]) -> None:
        """Check that `value` is laid out like this field, and visit each of its numeric parts."""
        for field, part in self.paired(value):
            if isinstance(field, Numbers):
                visit(field, part)
            elif isinstance(field, Setting):
                field.check(part)

    def build(self, make: Make, setting: Make = attrgetter("value")) -> Structured:
        """A value laid out like this field, with `make`'s result for each numeric part."""
        if isinstance(self, Container):
            return self.made([child.build(make, setting) for child in self.children.values()])
        return setting(self) if isinstance(self, Setting) else make(self)

    def rebuilt(self, value: Structured, change: Make, whole: Collection[Field] = ()) -> Structured:
        """With `change(field, part)` for each innermost part. The `whole` fields count as such."""
        if self in whole or not isinstance(self, Container):
            return change(self, value)
        pairs = zip(self.children.values(), self.parts(value), strict=True)
        return self.made([child.rebuilt(part, change, whole) for child, part in pairs])

    def copy(self, value: Structured) -> Structured:
        return self.rebuilt(value, lambda field, part: field.copy(part))

    def write(self, row: Array, value: Structured) -> None:
        """Put the numbers of `value` in this field's slots of a row."""

        def store(leaf: Numbers, part: Structured) -> None:
            if type(part) in REAL_TYPES and leaf.size == 1 and not leaf.shape:
                row[leaf.start] = part
            else:
                leaf.view(row)[...] = leaf.checked(part)

        self.match(value, store)


@dataclass(eq=False)
class Numbers(Field):
    """A number, or an array of them. `dtype` is what the user gave."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    labels: list[list[Hashable]] | None = None  # if it came with some, which are then dropped
    matrix: bool = False  # whether it is an np.matrix in p, whose `*` is `@`

    @property
    def complex(self) -> bool:
        return self.dtype.kind == "c"

    def copy(self, value: Structured) -> Structured:
        if type(value) in REAL_TYPES or isinstance(value, float | complex | np.generic):
            return value
        # An integer state must not truncate what a prob_func assigns to it.
        array = to_numpy(value)
        whole = array.dtype.kind in "biu" and self.dtype.kind in "fc"
        array = np.array(array, dtype=self.dtype if whole else None)
        return array.view(np.matrix) if self.matrix else array

    def names(self) -> list[str]:
        entries = [
            f"{self.path}[{', '.join(map(str, index))}]" if index else self.path
            for index in np.ndindex(self.shape)
        ]
        return (
            [e + part for e in entries for part in (".real", ".imag")] if self.complex else entries
        )

    def view(self, array: Array) -> Array:
        """This field's part of rows of reals."""
        part = array[..., self.start : self.start + self.size]
        if self.complex:
            if part.strides[-1] != part.itemsize:
                part = np.ascontiguousarray(part)
            part = part.view(np.result_type(part.dtype, np.complex64))
        return part.reshape((*array.shape[:-1], *self.shape))

    def checked(self, value: Structured, leading: tuple[int, ...] = ()) -> Array:
        """`value` as an array that this field can hold without loss."""
        array = read(value, self.path)
        if array.shape != (*leading, *self.shape):
            raise BridgeValueError(
                f"{self.path} must have shape {(*leading, *self.shape)}; got shape {array.shape}."
            )
        if self.labels and not leading and axis_labels(value) not in (None, self.labels):
            raise BridgeValueError(
                f"{self.path} is read as a plain array, so its labels must be the base problem's, "
                f"in the same order: {describe(self.labels)}; got {describe(axis_labels(value))}."
            )
        if array.dtype.kind == "c" and not self.complex:
            raise BridgeTypeError(
                f"{self.path} must be real, as in the base problem; got the complex "
                f"{describe(value)}. Make it complex in the base problem too."
            )
        return array


@dataclass(eq=False)
class Setting(Field):
    """Anything that is not a number: a string, None, a function. It is part of the model.

    `route` leads back to containers that it is in, as from a parent pointer or a closure over self.
    Or it leads to the field that has the numbers of this object, and `value` is that field's path.
    """

    value: Structured
    route: Route = None

    def __post_init__(self) -> None:
        self.tied = bool(self.route)
        self.reach = self.route[0] if isinstance(self.route, tuple) else 0

    @property
    def is_word(self) -> bool:
        return isinstance(self.value, WORDS) and not self.route

    def check(self, value: Structured) -> None:
        if not _equal(value, self.value, self.route):
            table = ", or give its columns, as .to_dict('list') does" * is_table(value)
            raise BridgeValueError(
                f"{self.path} is not a number, so it is compiled into the model and must stay "
                f"{describe(self.value)}; got {describe(value)}. "
                f"Solve one ensemble for each value{table}."
            )

    def referring(self, value: Structured, to: object, levels: int, change: bool) -> Structured:
        """`value` with `to` for the container `levels` up. Without `change`, it must be so now."""
        self.check(value)
        if (new := redirected(value, self.route, levels, to)) is not value and not change:
            if self.reach:
                raise BridgeValueError(
                    f"In the base problem, {self.path} is the same object as {self.value}, so it "
                    "must be here too. To let them differ, give the base problem two objects."
                )
            raise BridgeValueError(
                f"{self.path} refers back to another object than the one that it is in, so it "
                "would read that one's numbers. Make each p anew, change prob.p in place in "
                "prob_func, or pass columns."
            )
        return new

    def copy(self, value: Structured) -> Structured:
        # A change to a copy is noticed by `check`; a change to the original would not be.
        mutable = hasattr(value, "tocsr") or is_pandas(value, "DataFrame")
        return value.copy() if mutable or isinstance(value, set | np.ndarray) else value


def _equal(a: Structured, b: Structured, route: Route) -> bool:
    """Apart from the containers that the route leads to."""
    if a is b or isinstance(route, int | tuple):
        return True
    if route and type(a) is type(b):
        a, b = held(a), held(b)
        return a.keys() == b.keys() and all(_equal(a[k], b[k], route.get(k)) for k in a)
    if isinstance(a, str) and isinstance(b, str):
        return a == b
    if type(a) is not type(b):
        return False
    try:
        if hasattr(a, "tocsr"):
            return a.shape == b.shape and (a != b).nnz == 0
        if is_pandas(a, "DataFrame"):
            return a.equals(b)
        return bool(np.array_equal(a, b)) or pickle.dumps(a) == pickle.dumps(b)
    except Exception:  # Whatever cannot be compared counts as different.
        return False


@dataclass(eq=False)
class Container(Field):
    """Fields under keys. Subclasses say how a value is taken apart and put together."""

    cls: type
    children: dict[Any, Field]

    @cached_property
    def flat(self) -> bool:
        """Whether it holds real scalars alone, for which there are fast paths."""
        return all(
            isinstance(x, Numbers) and x.size == 1 and not x.shape for x in self.children.values()
        )

    def __post_init__(self) -> None:
        self.tied = any(x.tied for x in self.children.values())
        self.reach = max((x.reach - 1 for x in self.children.values()), default=0)

    def parts(self, value: Structured) -> Sequence[Structured]:
        """The entry of `value` for each child. Labels are matched as labels."""
        return self._parts(self.referring(value, value, 0, False) if self.tied else value)

    def made(self, parts: list[Structured]) -> Structured:
        """`join` of parts that are new, whose settings then refer back to the result."""
        value = self.join(parts)
        return self.referring(value, value, 0, True) if self.tied else value

    def _parts(self, value: Structured) -> Sequence[Structured]:
        return self._by_key(value, by_label(value))

    def join(self, parts: list[Structured]) -> Structured:
        raise NotImplementedError

    def referring(self, value: Structured, to: object, levels: int, change: bool) -> Structured:
        """In place, unless it is a tuple."""
        pairs = zip(self.children.values(), old := self._parts(value), strict=True)
        new = [x.referring(part, to, levels + 1, change) if x.tied else part for x, part in pairs]  # type: ignore[attr-defined]
        for key, part in compress(zip(self.children, new, strict=True), map(is_not, new, old)):
            if isinstance(value, tuple):
                return self.join(new)
            (object.__setattr__ if isinstance(self, Record) else setitem)(value, key, part)
        return value

    def _by_key(self, value: Structured, given: Mapping[Any, Any] | None) -> list[Structured]:
        if given is None:
            anew = " Its class has been defined again since the problem was made."
            raise BridgeTypeError(
                f"{self.path} must be a {self.cls.__name__} with the fields "
                f"{list(self.children)}; got {describe(value)}."
                + anew
                * (type(value).__name__ == self.cls.__name__)
            )
        if given.keys() != self.children.keys():
            missing = [key for key in self.children if key not in given]
            extra = [key for key in given if key not in self.children]
            faults = [f"lacks {missing}"] * bool(missing) + [f"adds {extra}"] * bool(extra)
            column = " For a list of any length, use .to_numpy()." * isinstance(self, Labelled)
            shadows = isinstance(self, Record) and any(hasattr(self.cls, str(x)) for x in extra)
            column += " Its class has a default: set it on the base problem's p too." * shadows
            raise BridgeValueError(
                f"{self.path} must have the fields {list(self.children)}; "
                f"got one that {' and '.join(faults)}.{column}"
            )
        return [given[key] for key in self.children]


class Items(Container):
    """A list, a tuple or a namedtuple."""

    def _parts(self, value: Structured) -> Sequence[Structured]:
        given = by_label(value) if hasattr(self.cls, "_fields") else None
        # The index of a Series may also just number its entries.
        if given and (given is value or any(isinstance(label, str) for label in given)):
            return self._by_key(value, given)
        if not isinstance(value, list | tuple):
            check_plain(value, f"{self.path} must hold numbers")
            if (series := as_series(value)) is not None:
                value = cells(series)
            elif is_foreign(value) or isinstance(value, range):
                value = to_numpy(value)
        if not isinstance(value, list | tuple | np.ndarray) or getattr(value, "ndim", 1) == 0:
            raise BridgeTypeError(
                f"{self.path} must be a sequence of shape ({len(self.children)},); "
                f"got {describe(value)}."
            )
        if len(value) != len(self.children):
            raise BridgeValueError(
                f"{self.path} must have shape ({len(self.children)},); "
                f"got shape {getattr(value, 'shape', (len(value),))}."
            )
        return value  # type: ignore[return-value]

    def join(self, parts: list[Structured]) -> Structured:
        # A namedtuple's own __new__ may convert its arguments.
        return getattr(self.cls, "_make", self.cls)(parts)


@dataclass(eq=False)
class Keyed(Container):
    """A dict or another mapping."""

    default_factory: Callable[[], Any] | None = None

    def _parts(self, value: Structured) -> Sequence[Structured]:
        parts = super()._parts(value)
        if type(value) is self.cls and isinstance(value, dict) and getattr(value, "__dict__", None):
            usual = attributes(self.join([*parts]))
            for name, x in attributes(value).items():
                own = name not in value and isinstance(x, SIMPLE)
                if own and not _equal(x, usual.get(name), None):
                    raise BridgeValueError(
                        f"{self.path}.{name} is an attribute of a dict, so it is compiled into the "
                        f"model and cannot be {describe(x)} here. Make it one of the entries."
                    )
        return parts

    def join(self, parts: list[Structured]) -> Structured:
        entries = dict(zip(self.children, parts, strict=True))
        if issubclass(self.cls, defaultdict):
            return defaultdict(self.default_factory, entries)
        if self.cls is dict or not issubclass(self.cls, dict):
            return entries
        try:
            return self.cls(entries)
        except TypeError:
            return self.cls(**entries)


class Labelled(Keyed):
    """A pandas Series."""

    def join(self, parts: list[Structured]) -> Structured:
        pandas, index = require("pandas", "data"), list(self.children)
        if all(np.ndim(part) == 1 and isinstance(part, np.ndarray) for part in parts):
            return pandas.DataFrame(dict(zip(index, parts, strict=True)))
        if all(isinstance(part, int | float | complex | np.number) for part in parts):
            return pandas.Series(parts, index)
        values = np.empty(len(parts), dtype=object)
        values[:] = parts
        return pandas.Series(values, index, dtype=object)


class Record(Container):
    """A dataclass or another object, by its attributes."""

    def _parts(self, value: Structured) -> Sequence[Structured]:
        if type(value) is not self.cls:
            return self._by_key(value, by_label(value))
        given = attributes(value, self.children)
        for name in cached_names(cast(type, self.cls)):
            if (name in given) != (name in self.children):
                raise BridgeValueError(
                    f"{self.path}.{name} is a cached_property, which here or in the base problem "
                    "has been assigned to, or was read before its inputs changed. Make it a plain "
                    "attribute, or a property."
                )
        return self._by_key(value, given | self.defaults(self.children.keys() - given.keys()))

    def defaults(self, names: set[str]) -> dict[str, Structured]:
        """What its class holds under these names, apart from methods and the like."""
        found = {x: getattr_static(self.cls, x) for x in names if hasattr(self.cls, x)}
        return {k: x for k, x in sorted(found.items()) if not hasattr(type(x), "__get__")}

    def join(self, parts: list[Structured]) -> Structured:
        return _assembled(self.cls, dict(zip(self.children, parts, strict=True)))


class Partition(Container):
    """An ArrayPartition."""

    def _parts(self, value: Structured) -> Sequence[Structured]:
        parts = value.x if isinstance(value, ArrayPartition) else value
        if isinstance(parts, list | tuple) and len(parts) == len(self.children):
            return parts
        shapes = [leaf.shape for leaf in self.leaves()]
        if isinstance(value, np.ndarray) and value.shape == (sum(map(math.prod, shapes)),):
            return split(value, shapes)
        raise BridgeValueError(
            f"{self.path} must be an ArrayPartition of shapes {shapes}; got {describe(value)}."
        )

    def join(self, parts: list[Structured]) -> Structured:
        return ArrayPartition(*parts)


def slot_names(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]


@lru_cache(maxsize=256)
def cached_names(cls: type) -> list[str]:
    return [name for name in dir(cls) if isinstance(getattr(cls, name, None), cached_property)]


def attributes(value: Structured, kept: Collection[str] = ()) -> dict[str, Any]:
    """What an object itself stores, in `__dict__` and in slots.

    A cached_property is left out, unless it is to be `kept` or would not come out the same again.
    """
    cls, found = cast(type, type(value)), dict(getattr(value, "__dict__", {}))
    if hasattr(cls, "__slots__"):
        found.update({n: getattr(value, n) for n in slot_names(cls) if hasattr(value, n)})
    for name in [name for name in cached_names(cls) if name in found and name not in kept]:
        stored = found.pop(name)
        with suppress(Exception):  # An assignment may stand in for what cannot be computed.
            fresh = getattr(_assembled(cls, found), name)
            if _equal(stored, fresh, None) or _is_opaque(stored, fresh):
                continue
        found[name] = stored
    return found


def _is_opaque(a: object, b: object) -> bool:
    """Whether they are of one make that cannot be compared, like a closure or a factorisation."""
    with suppress(Exception):
        return not pickle.dumps(b)
    return type(a) is type(b) and getattr(a, "__code__", None) == getattr(b, "__code__", None)


def _assembled(cls: type, entries: Mapping[str, Any]) -> Structured:
    """Not through __init__, which may validate, convert or derive from its arguments."""
    value, slots = cls.__new__(cls), slot_names(cls)  # type: ignore[call-overload]
    for name, part in entries.items():
        if name in slots:
            object.__setattr__(value, name, part)
        else:
            value.__dict__[name] = part
    return value
