"""Python's operators and attributes, on values that may be traced or belong to the user."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property, partial
from types import ModuleType

import numpy as np

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.structure.arrays import is_pandas, is_table
from bridge.tracing.interpreter import calls
from bridge.tracing.interpreter.heap import heap
from bridge.tracing.interpreter.items import get_item, or_else, set_item
from bridge.tracing.interpreter.locations import Attribute, writable
from bridge.tracing.refusals import (
    TRACED_TEXT,
    Untraceable,
    require_known_text,
    traced_shape,
    unmasked,
)
from bridge.tracing.session import session
from bridge.tracing.user_code import is_interpreted, own_method
from bridge.tracing.values import Value
from bridge.tracing.values.arrays import (
    Array,
    Masked,
    as_array,
    dtype_of,
    has_bools,
    is_traced,
    objects,
    type_of,
    wrapped,
)
from bridge.tracing.values.choice import UNBOUND, Choice, options
from bridge.tracing.values.labelled import aligned, product
from bridge.tracing.values.matrix import Matrix
from bridge.tracing.values.scalars import (
    COMPARISONS,
    NUMBERS,
    OPERATORS,
    Real,
    Scalar,
    is_symbolic_number,
    lift,
    truth,
)
from bridge.tracing.values.sparse import Sparse, is_sparse

_SIMPLE = frozenset({Real, float, int, bool, np.float64})
_NATIVE = {name: getattr(operator, f"__{name}__") for name in (*OPERATORS, *COMPARISONS, "matmul")}
# Methods that only move a torch, CuPy or JAX array somewhere else.
_TRANSFERS = {"numpy", "cpu", "cuda", "to", "get", "detach", "double", "float"}


def condition(value: object) -> bool | Node:
    if type(value) is bool:
        return value
    value = heap().resolve(value)
    if type(value) is Masked:
        if not value.is_list:
            raise traced_shape()
        value = value.count()
    if type(value) is Array:
        if value.size != 1:
            raise ValueError("the truth value of an array with more than one element is ambiguous")
        value = value.item()
    if method := own_method(value, "__bool__"):
        value = calls.call(method, [value], {})
    return truth(value) if isinstance(value, Scalar) else bool(value)


def identical(a: object, b: object) -> bool | Node:
    if Real in (type(a), type(b)) and isinstance(a, NUMBERS) and isinstance(b, NUMBERS):
        x, y = lift(a), lift(b)
        if has_bools(x) and has_bools(y) and x.plain == y.plain:
            return truth(x == y)
        named = isinstance(a, Enum) or isinstance(b, Enum)  # which an effect may have assigned
        if a is not b and (named or type_of(x) is type_of(y) is float):
            raise Untraceable("`is` cannot tell two numbers apart", "Use ==, or math.isnan.")
    _require_original(a, b)
    return a is b


def _require_original(a: object, b: object) -> None:
    """Each part of p is a copy. The entries of one list are taken to be different objects."""
    homes = session().homes
    if type(a) is type(b) and a is not b and homes.get(id(a)) != homes.get(id(b)):
        raise Untraceable(
            "this asks whether a part of p is some other object, but p holds copies",
            "Compare their names or indices.",
        )


def require_findable(container: object, x: object) -> None:
    if type(x).__eq__ is object.__eq__ and isinstance(container, list | tuple | set | dict):
        for entry in container:
            _require_original(x, entry)


def contains(container: object, x: object) -> bool | Node:
    require_known_text(container, x)
    require_findable(container, x)
    if isinstance(container, dict) and not is_traced(x):
        entry = container.get(x, UNBOUND)
        return entry.bound() if type(entry) is Choice else x in container
    container = heap().resolve(container)
    if not isinstance(x, NUMBERS) or not (is_traced(x) or is_traced(container)):
        return x in container
    entries = container.flat if isinstance(container, np.ndarray) else container
    return nodes.any_of(truth(x == entry) for entry in entries if isinstance(entry, NUMBERS))


def unary(function: Callable[[Value], Value], value: object) -> Value:
    method = own_method(value, f"__{function.__name__}__")
    if method:
        return calls.call(method, [value], {})
    return calls.note_created(function(heap().resolve(value)))


def binary(name: str, a: object, b: object) -> Value:
    if type(a) in _SIMPLE and type(b) in _SIMPLE:
        return _NATIVE[name](a, b)
    if name in COMPARISONS:
        require_known_text(a, b)
        if type(a).__eq__ is object.__eq__:
            _require_original(a, b)
    for method, pair in (
        (own_method(a, f"__{name}__"), [a, b]),
        (own_method(b, f"__r{name}__"), [b, a]),
    ):
        if method and (result := calls.call(method, pair, {})) is not NotImplemented:
            return result
    if isinstance(a, list | tuple) and isinstance(b, list | tuple | int):
        a, b = heap().resolve(a), heap().resolve(b)
    else:
        a, b = heap().resolve_deep(a), heap().resolve_deep(b)
    if is_traced(a) or is_traced(b):
        if isinstance(a, str):
            return TRACED_TEXT if name == "mod" else _NATIVE[name](a, b)
        if isinstance(a, list | tuple) and isinstance(b, list | tuple) and name in ("eq", "ne"):
            same = type(a) is type(b) and len(a) == len(b)
            equal = same and calls.call(
                all, [[binary("eq", *x) for x in zip(a, b, strict=True)]], {}
            )
            return equal if name == "eq" else equal == 0
        a, b = _operand(name, a, b), _operand(name, b, a)
        if is_table(a) or is_table(b):
            return product(a, b) if name == "matmul" else aligned(partial(binary, name), a, b)
    result = wrapped(_NATIVE[name](a, b))
    return calls.note_created(result) if result is not a and result is not b else result


def _operand(name: str, x: Value, other: Value) -> Value:
    if name not in ("add", "sub", "mul"):  # which NumPy does on objects, and keeps the mask
        unmasked(x)
    if is_sparse(x):
        return Sparse.of(x)
    if is_symbolic_number(x):
        return lift(x)
    if type(x) is Masked and x.is_list and not isinstance(other, np.ndarray):
        raise traced_shape()
    if isinstance(x, np.matrix):
        return Matrix(x)
    if isinstance(x, list | tuple) and isinstance(other, Scalar | np.ndarray | np.floating):
        repeats = name == "mul" and type(other) is Real and other.type is not float
        return x if repeats else as_array(x)
    return x


def in_place(name: str, a: object, b: object) -> Value:
    if type(a) in _SIMPLE:
        return binary(name, a, b)
    if method := own_method(a, f"__i{name}__"):
        return calls.call(method, [a, b], {})
    # NumPy takes over a list's += when the other side is an array.
    grows = isinstance(a, list | dict | set) and not isinstance(b, np.ndarray)
    if grows and hasattr(a, f"__i{name}__"):
        return calls.call(getattr(a, f"__i{name}__"), [b], {})
    if isinstance(a, np.ndarray) or (
        hasattr(a, "__array_ufunc__") and own_method(a, "__setitem__")
    ):
        result = binary(name, a, b)
        if type(a) is type(result) is np.ndarray:
            result.astype(a.dtype, casting="same_kind")  # which raises for a fraction in integers
        set_item(a, ..., result)
        return a
    return binary(name, a, b)


def iterate(value: object, maybe: bool = False) -> Iterator[Value]:
    """An iterator. With `maybe`, it can give entries that are there only under a condition."""
    value = heap().resolve(value)
    if type(value) is Masked and maybe:
        return iter(value.entries())
    if isinstance(value, np.ndarray):
        # Resolved afresh each time, since the loop may write traced values to the array.
        return (heap().resolve(value)[k] for k in range(len(value)))
    if method := own_method(value, "__iter__"):
        return iterate(calls.call(method, [value], {}), maybe)
    calls.require_own_iterator(value)
    return iter(value)


def note_type_asked(value: object) -> None:
    entries = objects(value).flat if isinstance(value, Array | Scalar) else ()
    for x in entries:
        if type(x) is Real:
            session().typed |= session().parameter_slots(x.node) or set()


def get_attribute(value: Value, name: str) -> Value:
    cls = type(value)
    if cls is ModuleType or cls is list or cls is dict:
        return getattr(value, name)
    member = getattr(cls, name, None)
    if isinstance(member, property) and is_interpreted(member.fget):
        return calls.call(member.fget, [value], {})
    if isinstance(member, cached_property) and is_interpreted(member.func):
        cache = Attribute(value if name in vars(value) else heap().cache_of(value), name)
        if any(x is UNBOUND for _, x in options(cache.read())):
            cache.assign(or_else(cache.read(), calls.call(member.func, [value], {})))
        return cache.read()
    if not isinstance(value, list | dict):
        value = heap().resolve(value)
    if type(value) is Masked and name in ("values", "iloc", "to_numpy", "empty", "item", "count"):
        plain = Masked(value.conditions, value.values)
        methods = {"to_numpy": lambda: plain, "item": lambda: get_item(value, 0)}
        methods["count"] = lambda: value.reduced().count()
        return value.count() == 0 if name == "empty" else methods.get(name, plain)
    if name == "name" and is_pandas(value, "Series") and value.name is None and is_traced(value):
        raise Untraceable(
            "it reads the name of a Series, and one in p does not keep its row's label",
            "Make the label a column, as df.reset_index(names='label') does, and read p['label'].",
        )
    if name == "dtype" and isinstance(value, Array | Scalar):
        note_type_asked(value)
        return dtype_of(value)
    if name in ("values", "data") and isinstance(value, Scalar) and session().met_xarray:
        return value
    if isinstance(value, np.ndarray) and session().met_foreign:
        if name in _TRANSFERS:
            return lambda *args, **keywords: value
        if name == "at":
            return _Update(value)
    return getattr(value, name)


class _Update:
    """JAX's `array.at[index].set(value)`."""

    def __init__(self, array: Value, index: object = ...) -> None:
        self.array, self.index = array, index

    def __getitem__(self, index: object) -> _Update:
        return _Update(self.array, index)

    def set(self, value: object) -> Value:
        result = calls.note_created(as_array(self.array).copy())
        result[self.index] = value
        return result

    def add(self, value: Value) -> Value:
        """An index that comes twice adds twice."""
        result = calls.note_created(as_array(self.array).flatten())
        places = get_item(np.arange(result.size).reshape(np.shape(self.array)), self.index)
        np.add.at(result, places, value)
        return result.reshape(np.shape(self.array))


def set_attribute(target: Value, name: str, value: object) -> None:
    member = getattr(type(target), name, None)
    if value is not UNBOUND and (method := own_method(target, "__setattr__")):
        calls.call(method, [target, name, value], {})
    elif isinstance(target, np.ndarray):
        own = name == "shape"  # which is not shared with the array that it is a view of
        setattr(heap().resolve(target) if own else writable(target, is_traced(value)), name, value)
    elif is_pandas(target, "Series") and name in target.index:
        set_item(target, name, value)
    elif isinstance(member, property) and member.fset:
        calls.call(member.fset, [target, value], {})
    else:
        Attribute(target, name).assign(value)
