"""Everything that a function could read, found from its bytecode without running it.

Following the interpreter's own reads would miss those of code that runs natively, such as an
integrand that SciPy calls. So this takes every global that the code names, and from each object of
the user's every attribute that any of the code names. Containers and library objects count whole.
A numerical library's own code is taken to stay as it is, and to read only its arguments.
"""

from __future__ import annotations

import builtins
import datetime
import pickle
import re
import sys
from abc import ABC, ABCMeta
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import EnumType
from functools import cached_property, lru_cache, partial
from operator import attrgetter, eq, ge, is_
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, Generic

import numpy as np

from bridge.structure.arrays import is_table
from bridge.tracing import bytecode
from bridge.tracing.bytecode import Names, names_in
from bridge.tracing.guards import Guards
from bridge.tracing.user_code import PACKAGE, is_users, python_function

# Either takes about as long to compare as a small model takes to trace again.
MOST_BYTES = 2**23
MOST_GUARDS = 5000
# An entry of a list, and the least table, take as long to compare as so many bytes of an array.
_ENTRY_BYTES, _PICKLE_BYTES = 128, 2**15

_ABSENT = object()
_IMMUTABLE = {
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(datetime.date, datetime.datetime, datetime.timedelta, re.Pattern),
    getattr(builtins, "sentinel", None),  # from Python 3.15
    *(set(np.sctypeDict.values()) - {np.void, np.object_}),
}
# Types written in C, with the attributes that hold all of their state.
_PARTS: dict[type, tuple[str, ...]] = {
    object: (),
    SimpleNamespace: (),
    slice: ("start", "stop", "step"),
    partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
}

# The types of NumPy's and SciPy's compiled functions; the last is that of scipy.fft's.
_LIBRARY_FUNCTIONS = {"_ArrayFunctionDispatcher", "cython_function_or_method", "_Function"}
# These describe a type or a field, and hold no data.
_TupleGetter = type(vars(namedtuple("_", "x"))["x"])
_DESCRIPTIONS = (np.dtype, MemberDescriptorType, GetSetDescriptorType, _TupleGetter)
_MAPPINGS = (dict, defaultdict, OrderedDict, MappingProxyType, getattr(builtins, "frozendict", 0))
_PLAIN_BASES = (object, type, ABC, ABCMeta, Generic, EnumType)
_SEALED = 0b11 << 7  # Py_TPFLAGS_IMMUTABLETYPE and Py_TPFLAGS_DISALLOW_INSTANTIATION
_LAYOUT = attrgetter("shape", "dtype")

# Library code by its dotted name: what depends on its arguments alone, and the exceptions to that.
_PURE = re.compile(
    r"_?(builtins|c?math|operator|functools|itertools|bisect|heapq|collections|copy|dataclasses"
    r"|statistics|fractions|numbers|enum|abc|typing|types|contextlib|(py_)?warnings|numpy|scipy)\."
    r"|bridge\.|argparse\.Namespace|namedtuple_|reprlib\.|_thread\.get_ident"
    r"|pandas\..*\b(Series|DataFrame)$"
)
_IMPURE = re.compile(
    r"builtins\.(open|input|eval|exec|globals|id|__import__)$|types\.(Function|Lambda)Type"
    r"|numpy\.(.*\.)?_?(random|ctypeslib|npyio|datasource|load|fromfile|fromregex|genfromtxt|get"
    r"|memmap|open_memmap|DataSource|datetime64)|scipy\.(io|datasets)|(scipy|bridge)\..*\.load"
)
# These may use any attribute of an object that they are given.
_REFLECTIVE = re.compile(
    r"builtins\.(getattr|hasattr|setattr|vars|dir|str|repr|ascii|format)$"
    r"|_?operator\.(attrgetter|methodcaller)|(copy|dataclasses|typing|pandas)\."
    r"|scipy\.(?!_lib|interpolate|spatial|special|linalg|fft)(.*\.)?[a-zA-Z]\w*$"
)
# Attributes that lead to any attribute of their object, and those that lead to anything at all.
_ANY_ATTRIBUTE = {"__dict__", "__getattribute__", "__getstate__", "format", "format_map"}
_ANYTHING = {"__globals__", "__builtins__", "__closure__", "__subclasses__", "tb_frame", "gi_frame"}
# Python and NumPy look for these without the code naming them, as they do for special methods.
_PROTOCOLS = {"keys", *(name for name in dir(np.ndarray) if not name.startswith("_"))}
_CONSTRUCTORS = {"__new__", "__init__"}
# Special methods that run only where the code makes an object, writes to it or reflects on it.
_ON_DEMAND = re.compile(r"__(new|(post_)?init|(set|del)attr|repr|str|format|replace|.etstate)__")


class Unknowable(Exception):
    """Something in reach can change without a sign."""


def _native_base(cls: type) -> type:
    """The nearest base that is written in C, whose state no attribute need show."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & _SEALED or type(vars(base).get("__new__")) is BuiltinFunctionType
    )


def _is_users(cls: type) -> bool:
    """Classes that `exec` or `make_dataclass` make carry the name of a library's module."""
    if cls.__flags__ & _SEALED or cls.__module__.startswith("bridge."):
        return False
    module = sys.modules.get(cls.__module__)
    file = getattr(module, "__file__", None) or "<frozen >"
    return is_users(cls.__module__, file) or getattr(module, cls.__name__, None) is not cls


@lru_cache(maxsize=256)
def is_plain_class(cls: type) -> bool:
    """Whether it is the user's, and its instances are nothing but their `__dict__`."""
    own = [base for base in cls.__mro__ if base not in (object, ABC, Generic)]
    special = {"__slots__", "__new__", "__del__", "__getattribute__"}
    return bool(own) and all(_is_users(x) and special.isdisjoint(vars(x)) for x in own)


def _require_pure(module: str | None, name: str) -> str:
    dotted = f"{module}.{name}"
    if not _PURE.match(dotted) or _IMPURE.match(dotted):
        raise Unknowable
    return dotted


def _is_exported(function: Any) -> bool:
    """Whether a library has this very function under its name, and did not make it on request."""
    homes = ("numpy", "scipy.special") if type(function) is np.ufunc else (function.__module__,)
    return any(
        not is_users(home, "<frozen >")
        and getattr(sys.modules.get(home), function.__name__, None) is function
        for home in homes
    )


@dataclass
class Namespace:
    """The attributes of an object that are guarded only once some code names them."""

    owner: Any
    guarded: set[str] = field(default_factory=set)
    whole: bool = False


class Reach:
    """Guards on everything that some functions can read, apart from the numbers passed to them.

    `unchanged()` says whether all of that is as it was. It is False where that cannot be told, as
    for a function that reads a file. With `data_only`, code is a dead end.
    """

    lenient = False  # whether it passes over what it cannot look into
    may_grow = False  # whether a container that has only been added to counts as unchanged
    by_name = False  # whether a library's objects, too, count only for the attributes named

    def __init__(self, *, data_only: bool = False) -> None:
        self.guards = self.contents = Guards()  # on what names stand for, and what containers hold
        self.data_only, self.lenient = data_only, self.lenient or data_only
        self.unchanged = self.guards.hold
        self.words: set[str] = set()  # of all the code
        self._pending: deque[object] = deque()  # the nearest first
        self.seen: dict[int, object] = {}
        self._readings: dict[tuple[int, str], object] = {}
        self._namespaces: dict[int, Namespace] = {}
        self._attributes: set[str] = set()
        self._bases: list[object] = []  # of views, which matter only to code that asks for them
        self._reflective, self._bytes = data_only, 0

    def include(self, *values: object, classes: Iterable[type] = ()) -> None:
        """Watch these too, and whatever instances of the classes may use."""
        self._pending += values
        try:
            if self.guards.complete:
                self._extend(classes)
        except Unknowable:
            self.guards.give_up()

    def _extend(self, classes: Iterable[type]) -> None:
        for cls in classes:
            self._class(cls)
        while True:
            while self._pending:
                try:
                    self._visit(self._pending.popleft())
                except Exception as error:  # Even looking at an object may run code of its own.
                    self._lose_track(error)
            if not _ANYTHING.isdisjoint(self._attributes):
                self._lose_track()
            self._reflective |= not _ANY_ATTRIBUTE.isdisjoint(self._attributes)
            if "__class__" in self._attributes:
                self._attributes |= _CONSTRUCTORS
            while "base" in self._attributes and self._bases:
                self._pending.append(self._bases.pop())
            for namespace in self._namespaces.values():
                self._look_up(namespace)
            if not self._pending:
                return

    def may_read(self, attribute: str) -> bool:
        return self._reflective or attribute in self._attributes

    def unread(self) -> frozenset[str]:
        """The names of those attributes of the user's instances that no code can read."""
        spaces = [x for x in self._namespaces.values() if is_plain_class(x.owner.__class__)]
        return frozenset(name for x in spaces for name in vars(x.owner).keys() - x.guarded)

    def _follow(self, read: Callable[[], object]) -> None:
        self._pending.append(self.guards.same(read))

    def _once(self, owner: object, name: str, read: Callable[[], object]) -> object:
        if (id(owner), name) not in self._readings:
            self._readings[id(owner), name] = self.guards.same(read)
        return self._readings[id(owner), name]

    def _entry(self, owner: object, entries: Mapping[str, object], name: str) -> object:
        return self._once(owner, name, partial(entries.get, name, _ABSENT))

    def _lose_track(self, cause: Exception | None = None) -> None:
        if not self.lenient:
            raise Unknowable from cause

    def _spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MOST_BYTES or len(self.guards) > MOST_GUARDS:
            self._lose_track()

    def _compares(self, owner: object, size: int) -> bool:
        """Whether to guard its contents, which are of this many bytes."""
        self._spend(size)
        return True

    def _visit(self, value: Any) -> None:
        cls = type(value)
        if cls in _IMMUTABLE or value is _ABSENT or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        self._spend(0)
        if self.data_only and isinstance(value, ModuleType | type | FunctionType):
            return
        if cls is ModuleType:
            self._namespaces[id(value)] = Namespace(value)
        elif isinstance(value, type):
            self._attributes |= _CONSTRUCTORS if _is_users(value) else set()
            self._class(value)
        elif cls is FunctionType:
            self._function(value)
        elif cls is BuiltinFunctionType or cls is MethodWrapperType:
            if isinstance(value.__self__, ModuleType | None):
                self._library(value.__module__, value.__name__)
            else:
                self._pending.append(value.__self__)
        elif cls in (MethodDescriptorType, WrapperDescriptorType):
            self._attributes.add(value.__name__)
            self._pending.append(value.__objclass__)
        elif (inner := python_function(value)) is not value:
            self._pending.append(inner)
            self._namespaces[id(value)] = Namespace(value)
        elif cls is cached_property:
            self._pending.append(value.func)
        elif cls is np.ufunc:
            if not _is_exported(value):  # np.frompyfunc hides its function.
                raise Unknowable
            self._attributes.add(value.__name__)
        elif cls.__name__ in _LIBRARY_FUNCTIONS and _is_exported(value):
            self._library(value.__module__, value.__name__)
        elif not isinstance(value, _DESCRIPTIONS):
            self._instance(value)

    def _library(self, module: str | None, name: str) -> None:
        dotted = _require_pure(module, name)
        self._reflective |= bool(_REFLECTIVE.match(dotted))
        if dotted == "builtins.type":
            self._attributes.add("__class__")

    def _function(self, function: FunctionType) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        if bytecode.VERSION > bytecode.NEWEST:
            raise Unknowable
        ours = code.co_filename.startswith(PACKAGE)
        if ours or not is_users(module, code.co_filename):
            self._library(module, function.__name__)
            # An adapter or a decorator holds the user's function in its closure.
            if ours or not _is_exported(function):
                held = [cell.cell_contents for cell in function.__closure__ or ()]
                self._pending += [x for x in held if type(x) is not ModuleType]
                self._pending.append(function.__defaults__)
        else:
            self.guards.same(partial(getattr, function, "__code__"))
            for name in ("__defaults__", "__kwdefaults__")[: 1 + bool(code.co_kwonlyargcount)]:
                self._follow(partial(getattr, function, name))
            for cell in function.__closure__ or ():
                self._follow(partial(getattr, cell, "cell_contents"))
            self._namespaces[id(function)] = Namespace(function)
            self._globals(function, names_in(code))

    def _globals(self, function: FunctionType, names: Names) -> None:
        self._attributes |= names.attributes
        self.words |= names.words
        for module in names.imports:
            for name in (module, module.partition(".")[0]):
                if name not in sys.modules:
                    self._lose_track()
                self._pending.append(self._entry(sys.modules, sys.modules, name))
        for first, *rest in names.chains:
            for scope in (function.__globals__, function.__builtins__):  # type: ignore[attr-defined]
                if (value := self._entry(scope, scope, first)) is not _ABSENT:
                    break
            while rest and type(value) is ModuleType:
                value = self._entry(value, vars(value), rest.pop(0))
                if value is _ABSENT:  # The module's __getattr__ may make it up.
                    self._lose_track()
            if rest and isinstance(value, type) and _is_users(value) and rest[0] in vars(value):
                self._class(value)  # To take a member makes no instance.
            else:
                self._pending.append(value)
            self._attributes.update(rest)

    def _class(self, cls: type) -> None:
        if not _is_users(cls):
            self._library(cls.__module__, cls.__name__)
        elif id(cls) not in self._namespaces:
            self._namespaces[id(cls)] = Namespace(cls)
            self.guards.same(partial(len, vars(cls)), by_value=True)
            for base in (*self.guards.same(partial(getattr, cls, "__mro__"))[1:], type(cls)):
                if _is_users(base):
                    self._class(base)
                elif base not in _PLAIN_BASES:
                    # Its methods call the user's by names that the user's code need not have.
                    self._reflective |= base.__module__ != "builtins"
                    _require_pure(base.__module__, base.__name__)

    def _instance(self, value: Any) -> None:
        cls = type(value)
        users = _is_users(cls) and not self.data_only
        if users:
            self.guards.same(partial(type, value))
            self._class(cls)
        elif not self.data_only:
            _require_pure(cls.__module__, cls.__name__)
        if is_table(value):
            return self._table(value)
        self._contents(value, _native_base(cls))
        for base in cls.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                named = users or not self.by_name or name.lstrip("_") in self._attributes
                if type(slot) is MemberDescriptorType and named:
                    self._follow(partial(_slot, slot, value))
        if cls.__dictoffset__ and (users or self.by_name):
            self._namespaces[id(value)] = Namespace(value)
        elif cls.__dictoffset__:
            self._contents(self.guards.same(partial(getattr, value, "__dict__")), dict)

    def _contents(self, value: Any, base: type) -> None:
        """What an object holds as an instance of a type that is written in C."""
        if base is np.ndarray:
            self._array(np.asarray(value), value)
        elif base in (tuple, frozenset):
            self._hold(entries := tuple(base.__iter__(value)))  # type: ignore[attr-defined]
            self._spend(_ENTRY_BYTES * len(entries))
        elif base in (list, deque, set):
            self._sequence(value, lambda: tuple(base.__iter__(value)))  # type: ignore[attr-defined]
        elif base in _MAPPINGS:
            keys, values = base.keys(value), base.values(value)  # type: ignore[attr-defined]
            self._sequence(value, lambda: (*values,) if self.may_grow else (*keys, *values))
            if base is defaultdict:
                self._follow(partial(getattr, value, "default_factory"))
        elif base in _PARTS:
            self._pending += [getattr(value, name) for name in _PARTS[base]]
            if base is classmethod:
                self._attributes |= _CONSTRUCTORS
        elif base not in _IMMUTABLE:
            raise Unknowable

    def _hold(self, entries: Collection[object]) -> None:
        if not _IMMUTABLE.issuperset(map(type, entries)):
            self._pending += entries

    def _sequence(self, owner: object, read: Callable[[], tuple[object, ...]]) -> None:
        """By identity, since == takes 1 for 1.0 and for True, and arrays answer it with arrays."""
        self._hold(old := read())
        size, fits = len(old), ge if self.may_grow else eq
        if self._compares(owner, _ENTRY_BYTES * size):
            self.contents.same(lambda: fits(len(now := read()), size) and all(map(is_, now, old)))

    def _array(self, array: np.ndarray, original: np.ndarray) -> None:
        self._bases.append(original.base)
        if array.dtype.hasobject:
            if array.dtype != object:
                raise Unknowable
            self._sequence(original, lambda: tuple(array.flat))
        if self._compares(original, array.nbytes):
            self.contents.same(partial(_LAYOUT, original), by_value=True)
            self.contents.same(partial(np.ndarray.tobytes, original), by_value=True)

    def _table(self, table: Any) -> None:
        """pandas keeps its labels and blocks in types written in C, which its pickles cover."""
        if self._compares(table, 8 * table.size + _PICKLE_BYTES):
            self.contents.same(partial(pickle.dumps, table), by_value=True)
            self._namespaces[id(table)] = Namespace(table)
            if np.any(table.dtypes == object):  # noqa: E721
                self._hold(table.to_numpy().ravel().tolist())

    def _look_up(self, namespace: Namespace) -> None:
        """Guard the attributes that the code found so far may take from an object."""
        owner = namespace.owner
        entries, names = vars(owner), self._attributes
        if type(owner) is ModuleType:
            invents = "__getattr__" in entries and is_users(owner.__name__, "<frozen >")
            if self._reflective or invents:
                self._lose_track()
        elif isinstance(owner, type):
            names = names | {x for x in entries if self._is_implicit(x, entries[x])}
        elif type(owner) is FunctionType or _is_users(type(owner)):
            names = names | {x for x in entries if self._is_implicit(x, None)}
            if self._reflective and not namespace.whole:
                namespace.whole = True
                self.guards.same(partial(len, entries), by_value=True)
        new = names - namespace.guarded
        if (new or namespace.whole) and not isinstance(owner, type | ModuleType):
            self._once(owner, "__dict__", partial(getattr, owner, "__dict__"))
        namespace.guarded |= new
        if absent := new - entries.keys():
            self.guards.same(partial(entries.keys().isdisjoint, absent))
        self._pending += [self._entry(owner, entries, name) for name in new - absent]

    def _is_implicit(self, name: str, member: object) -> bool:
        """Whether an attribute may be used although no code names it."""
        if not name.startswith("__"):
            return name in _PROTOCOLS or (self._reflective and name != "_abc_impl")
        is_method = isinstance(member, FunctionType | staticmethod | classmethod | property)
        is_method &= not name.startswith("__annotate")
        return is_method and (self._reflective or not _ON_DEMAND.match(name))


def _slot(slot: MemberDescriptorType, value: object) -> object:
    try:
        return slot.__get__(value)
    except AttributeError:
        return _ABSENT
