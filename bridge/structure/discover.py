"""Finding the fields of a value."""

from __future__ import annotations

import dataclasses
import enum
import numbers
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from itertools import takewhile
from operator import eq
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bridge.errors import BridgeTypeError
from bridge.structure import fields
from bridge.structure.arrays import (
    REAL_TYPES,
    Array,
    RaggedError,
    Structured,
    axis_labels,
    by_label,
    check_plain,
    is_foreign,
    is_pandas,
    numeric,
)
from bridge.structure.fields import Field, Numbers, Setting
from bridge.structure.partition import ArrayPartition
from bridge.structure.references import WRAPPERS, Route, held

# Objects of these packages are used whole; their attributes are not parameters.
LIBRARIES = sys.stdlib_module_names | {
    *("numpy", "scipy", "pandas", "numba", "llvmlite", "sympy", "mpmath", "matplotlib"),
    *("torch", "jax", "jaxlib", "cupy", "juliacall", "networkx", "xarray", "asteval"),
}

# Types without labels, or whose labels a model can only read as labels.
PLAIN = REAL_TYPES | {list, tuple, dict, np.ndarray, type(None), object}
UNLABELLED = PLAIN - {dict}

MOST_MET = 300  # objects behind a setting, which keeps the search within Python's depth of calls

MOST_VIEWS = 32  # of one array, with which each further view is compared
_OPEN = (list, tuple, dict, OrderedDict, defaultdict)

Keys = tuple[Any, ...]
Leaf = Callable[[Structured, str, int], Field | None]


def is_record(value: object) -> bool:
    """Whether this is an object of the user's, whose attributes can be read and rebuilt."""
    cls = type(value)
    if cls is SimpleNamespace or (cls.__module__, cls.__name__) == ("argparse", "Namespace"):
        return True
    if isinstance(value, type | enum.Enum) or cls.__module__.startswith("bridge.results."):
        return False
    if dataclasses.is_dataclass(value):
        return True
    if hasattr(cls, "__del__"):  # A copy would release what the original holds.
        return False
    helpers = ("abc", "typing")
    packages = [base.__module__.partition(".")[0] for base in cls.__mro__[:-1]]
    return bool(packages) and not any(p in LIBRARIES and p not in helpers for p in packages)


def sharing(p: Structured, name: str) -> dict[str, Setting | None]:
    """By path, what is in `p` more than once: a reference to its first place, or None for a copy.

    The search is breadth first, so the nodes of a network keep their numbers in the list of them.
    """
    found: dict[str, Setting | None] = {}
    homes: dict[int, tuple[Keys, str]] = {}
    arrays: dict[int, list[tuple[Array, str]]] = defaultdict(list)
    # With the keys that lead to each, those that do in the original of a copy, and its containers.
    queue: list[tuple[Structured, str, Keys, Keys, tuple[object, ...]]] = [(p, name, (), (), ())]
    for x, path, keys, original, inside in queue:
        if type(x) is np.ndarray:
            views = arrays[id(x if x.base is None else x.base)]
            found |= {k: None for y, at in views if np.shares_memory(x, y) for k in (at, path)}
            views += [(x, path)] * (len(views) < MOST_VIEWS)
        known = type(x) in _OPEN or hasattr(type(x), "_fields") or is_record(x)
        if not known or id(x) in map(id, inside) or not (opened := _open(x)):
            continue
        home, first = homes.setdefault(id(x), (keys, path))
        if home != keys:
            frozen = getattr(getattr(x, "__dataclass_params__", None), "frozen", False)
            repeated = home[:-1] == keys[:-1] and not is_record(inside[0])  # as in `[cell] * 3`
            if repeated or home == original:
                original = home
            elif not (frozen or isinstance(x, list | tuple)):
                found[path] = Setting(path, 0, 0, first, _way(keys, home))
                continue
            found[first] = found[path] = None
        queue += [
            (y, path + opened[1].format(k), (*keys, k), (*original, k), (x, *inside))
            for k, y in opened[2].items()
            if type(y) not in REAL_TYPES
        ]
    for x, path, keys, _, inside in queue:
        if type(x) is MethodType and (at := id(x.__self__)) in homes and at not in map(id, inside):
            found[path] = Setting(path, 0, 0, x, {1: _way(keys, homes[at][0])})
    return found


def _way(start: Keys, end: Keys) -> Route:
    common = len(list(takewhile(bool, map(eq, start, end))))
    return len(start) - common, *end[common:]


def discover(
    value: Structured,
    path: str,
    leaf: Leaf,
    start: int = 0,
    inside: tuple[object, ...] = (),
    shared: Mapping[str, Setting | None] = {},
) -> Field:
    """The field tree of `value`. `leaf` claims numeric parts, and gives None for the rest."""
    if type(value) not in REAL_TYPES:
        check_plain(value, f"{path} must hold numbers")
    if reference := shared.get(path):
        return dataclasses.replace(reference, start=start)
    found = leaf(value, path, start)
    if found is not None:
        found.is_copy = path in shared
        return found
    opened = None if id(value) in map(id, inside) else _open(value)
    if opened is None:
        # A tuple cannot be made to hold what refers to it.
        around = {id(x): (x, k) for k, x in enumerate(inside, 1) if not isinstance(x, tuple)}
        return Setting(path, start, 0, value, _route(value, {**around}) if around else None)
    kind, spelling, entries = opened
    children, end = {}, start
    for key, entry in entries.items():
        children[key] = discover(
            entry, path + spelling.format(key), leaf, end, (value, *inside), shared
        )
        end += children[key].size
    container = kind(path, start, end - start, type(value), children)
    container.is_copy = path in shared
    if isinstance(container, fields.Keyed):
        container.default_factory = (
            value.default_factory if isinstance(value, defaultdict) else None
        )
    plain = type(value) in PLAIN or hasattr(type(value), "_fields")
    custom = isinstance(value, dict | list | tuple) and not plain
    if custom and not _can_be_rebuilt(value, container, entries):
        return Setting(path, start, 0, value)
    return container


def _route(x: object, known: dict[int, tuple[object, Route]]) -> Route:
    """To the containers in `known`, which then also has all that was met, by its id."""
    library = (cls := type(x)) is FunctionType and str(x.__module__).partition(".")[0] in LIBRARIES
    opens = cls in (*WRAPPERS, np.vectorize) or (cls.__module__ != "builtins" and is_record(x))
    if opens and not library and id(x) not in known and len(known) < MOST_MET:
        known[id(x)] = x, None
        known[id(x)] = x, {k: r for k, y in held(x).items() if (r := _route(y, known))} or None
    return known.get(id(x), (x, None))[1]


def _can_be_rebuilt(value: object, field: fields.Container, entries: Mapping[Any, Any]) -> bool:
    """A subclass's constructor may convert the entries again, or know nothing of an attribute."""
    try:
        return _contents(field.join(list(entries.values()))) == _contents(value)
    except (TypeError, ValueError):  # the latter from arrays that are not the same
        return False


def _contents(value: Structured) -> list[object]:
    """An entry that is no number may be wrapped anew, as a dict within an attribute dict is."""
    entries = dict.values(value) if isinstance(value, dict) else value
    own = (x for name, x in fields.attributes(value).items() if name not in value)
    return [*(x if type(x) in REAL_TYPES else None for x in entries), *own]


def _open(value: Structured) -> tuple[type[fields.Container], str, Mapping[Any, Any]] | None:
    if isinstance(value, ArrayPartition):
        return fields.Partition, ".x[{}]", dict(enumerate(value.x))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return fields.Items, ".{}", dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return fields.Items, "[{}]", dict(enumerate(value))
    if isinstance(value, Mapping) and not type(value).__module__.startswith("xarray."):
        return fields.Keyed, "[{!r}]", value
    if is_pandas(value, "Series") and value.index.is_unique:
        return fields.Labelled, "[{!r}]", dict(value.items())
    if is_record(value):
        return fields.Record, ".{}", fields.attributes(value)
    return None


def conformed(value: Structured, like: Structured) -> Structured:
    """A row of a table in the form of `like`, if the two have the same labels.

    A model that unpacks its namedtuple would otherwise read the row in the table's order.
    """
    if type(value) is type(like):
        if type(value) is dict and value is not like and value.keys() == like.keys():
            return _in_order(value, like)
        if not is_pandas(value, "Series") or value.index.equals(like.index):
            return value
    elif type(like) in PLAIN or isinstance(value, Mapping):
        return value
    given, opened = by_label(value), _open(like)
    if not (given and opened) or given.keys() != opened[2].keys():
        return value
    root = discover(like, "", lambda *_: None)
    assert isinstance(root, fields.Container)
    return root.join([given[key] for key in root.children])


def _in_order(value: dict[Any, Any], like: dict[Any, Any]) -> dict[Any, Any]:
    """Itself, unless its keys or those of a dict in it come in another order."""
    if dict not in map(type, value.values()) and [*value] == [*like]:
        return value
    new = {k: conformed(value[k], x) if type(x) is dict else value[k] for k, x in like.items()}
    return value if [*value] == [*new] and all(value[k] is x for k, x in new.items()) else new


def numbers_field(path: str, start: int, shape: tuple[int, ...], dtype: DTypeLike) -> Numbers:
    dtype = np.dtype(dtype)
    count = int(np.prod(shape)) if shape else 1
    return Numbers(path, start, count * (2 if dtype.kind == "c" else 1), shape, dtype)


def parameter_leaf(value: Structured, path: str, start: int) -> Field | None:
    if isinstance(value, enum.Enum):
        return None
    if isinstance(value, numbers.Number | np.bool_ | np.ndarray) or is_foreign(value):
        try:
            array = numeric(value, path)
        except BridgeTypeError:
            return None
        field = numbers_field(path, start, array.shape, array.dtype)
        field.matrix = isinstance(value, np.matrix)
        return field
    return None


def state_leaf(value: Structured, path: str, start: int) -> Field | None:
    plain = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    if not plain and _open(value) is not None:
        return None
    expected = f"{path} must be a number, an array of numbers, a dict of those or an ArrayPartition"
    try:
        array = numeric(value, path, expected)
    except RaggedError as error:
        raise RaggedError(
            f"{error} For parts of different shapes, use an ArrayPartition."
        ) from None
    dtype = array.dtype if array.dtype.kind in "fc" else np.float64
    field = numbers_field(path, start, array.shape, dtype)
    field.labels = axis_labels(value)
    return field
