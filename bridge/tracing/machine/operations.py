"""Python's operators, items and attributes, on values that may be traced or belong to the user."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, reduce
from types import ModuleType
from typing import Any

import numpy as np

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.structure.arrays import is_foreign, is_pandas
from bridge.tracing.context import Untraceable, session, traced_shape
from bridge.tracing.machine import calls
from bridge.tracing.machine.choices import UNBOUND, Choice, merge, options
from bridge.tracing.machine.locations import Attribute
from bridge.tracing.values import indexing
from bridge.tracing.values.arrays import Array, Masked, as_array, dtype_of, is_traced, wrapped
from bridge.tracing.values.scalars import COMPARISONS, NUMBERS, OPERATORS, Real, Scalar, truth
from bridge.tracing.values.sparse import Sparse, is_sparse

_SIMPLE = frozenset({Real, float, int, bool, np.float64})
_NATIVE = {name: getattr(operator, f"__{name}__") for name in (*OPERATORS, *COMPARISONS, "matmul")}
# Methods that only move a torch, CuPy or JAX array somewhere else.
_TRANSFERS = {"numpy", "cpu", "cuda", "to", "get", "detach", "double", "float"}


def _own_method(value: Any, name: str) -> Any:
    """The special method that the user's class defines, if any."""
    method = getattr(type(value), name, None)
    return method if calls.is_interpreted(method) else None


def condition(value: Any) -> bool | Node:
    if type(value) is bool:
        return value
    value = session().memory.resolve(value)
    if type(value) is Masked:
        if not value.is_list:
            raise traced_shape()
        value = value.count()
    if type(value) is Array:
        if value.size != 1:
            raise ValueError("the truth value of an array with more than one element is ambiguous")
        value = value.item()
    if method := _own_method(value, "__bool__"):
        value = calls.call(method, [value], {})
    return truth(value) if isinstance(value, Scalar) else bool(value)


def identical(a: Any, b: Any) -> bool | Node:
    for x, flag in ((a, b), (b, a)):
        if type(x) is Real and type(flag) is bool and x.type is bool and x.plain:
            return truth(x == flag)
    return a is b


def contains(container: Any, x: Any) -> bool | Node:
    if isinstance(container, dict) and not is_traced(x):
        entry = container.get(x, UNBOUND)
        return entry.bound() if type(entry) is Choice else x in container
    container = session().memory.resolve(container)
    if not isinstance(x, NUMBERS) or not (is_traced(x) or is_traced(container)):
        return x in container
    entries = container.flat if isinstance(container, np.ndarray) else container
    tests = (truth(x == entry) for entry in entries if isinstance(entry, NUMBERS))
    return reduce(lambda a, b: nodes.apply("or", a, b), tests, nodes.FALSE)


def unary(function: Callable[[Any], Any], value: Any) -> Any:
    method = _own_method(value, f"__{function.__name__}__")
    return calls.call(method, [value], {}) if method else function(session().memory.resolve(value))


def binary(name: str, a: Any, b: Any) -> Any:
    if type(a) in _SIMPLE and type(b) in _SIMPLE:
        return _NATIVE[name](a, b)
    for method, pair in (
        (_own_method(a, f"__{name}__"), [a, b]),
        (_own_method(b, f"__r{name}__"), [b, a]),
    ):
        if method and (result := calls.call(method, pair, {})) is not NotImplemented:
            return result
    memory = session().memory
    if isinstance(a, list | tuple) and isinstance(b, list | tuple | int):
        a, b = memory.resolve(a), memory.resolve(b)
    else:
        a, b = memory.resolve_deep(a), memory.resolve_deep(b)
    if is_traced(a) or is_traced(b):
        if isinstance(a, str):
            return a if name == "mod" else _NATIVE[name](a, b)
        if isinstance(a, list | tuple) and isinstance(b, list | tuple) and name in ("eq", "ne"):
            same = type(a) is type(b) and len(a) == len(b)
            equal = same and calls.call(
                all, [[binary("eq", *x) for x in zip(a, b, strict=True)]], {}
            )
            return equal if name == "eq" else equal == 0
        a, b = _operand(name, a, b), _operand(name, b, a)
    result = wrapped(_NATIVE[name](a, b))
    return calls.note_created(result) if result is not a and result is not b else result


def _operand(name: str, x: Any, other: Any) -> Any:
    if is_sparse(x):
        return Sparse.of(x)
    if type(x) is Masked and x.is_list and not isinstance(other, np.ndarray):
        raise traced_shape()
    if isinstance(x, np.matrix):
        raise Untraceable("np.matrix is not supported", "Use np.array and the @ operator.")
    if is_pandas(x, "Series") and is_pandas(other, "Series"):
        return x
    if is_pandas(x, "Series") or is_pandas(x, "DataFrame"):
        return x if isinstance(other, NUMBERS) and is_traced(x) else wrapped(x.to_numpy())
    if isinstance(x, list | tuple) and isinstance(other, Scalar | np.ndarray | np.floating):
        repeats = name == "mul" and type(other) is Real and other.type is not float
        return x if repeats else as_array(x)
    return x


def in_place(name: str, a: Any, b: Any) -> Any:
    if type(a) in _SIMPLE:
        return binary(name, a, b)
    if method := _own_method(a, f"__i{name}__"):
        return calls.call(method, [a, b], {})
    # NumPy takes over a list's += when the other side is an array.
    grows = isinstance(a, list | dict | set) and not isinstance(b, np.ndarray)
    if grows and hasattr(a, f"__i{name}__"):
        return calls.call(getattr(a, f"__i{name}__"), [b], {})
    if isinstance(a, np.ndarray) or (
        hasattr(a, "__array_ufunc__") and _own_method(a, "__setitem__")
    ):
        set_item(a, ..., binary(name, a, b))
        return a
    return binary(name, a, b)


def iterate(value: Any, maybe: bool = False) -> Iterator[Any]:
    """An iterator. With `maybe`, it can give entries that are there only under a condition."""
    memory = session().memory
    value = memory.resolve(value)
    if type(value) is Masked and maybe:
        return iter(value.entries())
    if isinstance(value, np.ndarray):
        # Resolved afresh each time, since the loop may write traced values to the array.
        return (memory.resolve(value)[k] for k in range(len(value)))
    if method := _own_method(value, "__iter__"):
        return iterate(calls.call(method, [value], {}), maybe)
    calls.require_own_iterator(value)
    return iter(value)


def get_item(container: Any, index: Any) -> Any:
    if method := _own_method(container, "__getitem__"):
        return calls.call(method, [container, index], {})
    memory = session().memory
    index = memory.resolve_deep(index)
    if isinstance(container, Mapping):
        return _by_key(container, index)
    container = memory.resolve(container)
    if type(container) is Array:
        return container[index]
    if type(container).__name__ in ("RClass", "CClass") and is_traced(index):
        pieces = [container[x] if type(x) is slice else x for x in np.index_exp[index]]
        return (np.hstack if container is np.r_ else np.column_stack)(list(map(as_array, pieces)))
    if is_traced(index):
        if isinstance(container, np.ndarray):
            return indexing.get_item(container, index)
        if type(container).__name__ in ("_iLocIndexer", "_iAtIndexer"):
            return indexing.get_item(container.obj.to_numpy(), index)
        if isinstance(container, list | tuple | range) and type(index) is Real:
            return _by_position(container, index)
        if is_pandas(container, "Series") and type(index) is Real:
            return _by_key(container.to_dict(), index)
    if isinstance(container, Scalar) and not getattr(container, "plain", False):
        return as_array(container)[index]
    result = container[index]
    return calls.note_created(result) if type(index) is slice and type(result) is list else result


def _by_position(entries: Any, index: Real) -> Any:
    if index.node.op == "const":
        return entries[index]
    index = index if index.type is not bool else Real(nodes.as_real(index.node), int)
    if all(isinstance(entry, NUMBERS) for entry in entries):
        return indexing.get_item(as_array(list(entries)), index)
    position = indexing.checked_index(index, len(entries))
    result = entries[-1]
    for k in reversed(range(len(entries) - 1)):
        result = merge(truth(position == k), entries[k], result)
    return result


def _by_key(mapping: Any, key: Any) -> Any:
    if type(key) is Real:
        result = lookup(mapping, key, UNBOUND)
    elif isinstance(mapping, defaultdict) and mapping.default_factory:
        result = lookup(mapping, key, UNBOUND)
        if any(value is UNBOUND for _, value in options(result)):
            result = or_else(result, calls.call(mapping.default_factory, [], {}))
            set_item(mapping, key, result)
    else:
        result = mapping[key]
    if type(result) is Choice or result is UNBOUND:
        missing = nodes.TRUE if result is UNBOUND else nodes.apply("not", result.bound())
        session().raise_if(missing, KeyError(key))
    return result


def lookup(mapping: Any, key: Any, default: Any = None) -> Any:
    """`mapping.get(key, default)`."""
    if type(key) is not Real:
        return or_else(mapping.get(key, UNBOUND), default)
    result = default
    for candidate, value in mapping.items():
        if isinstance(candidate, NUMBERS):
            result = merge(truth(key == candidate), or_else(value, default), result)
    return result


def or_else(value: Any, default: Any) -> Any:
    """`value`, with `default` wherever it is unbound."""
    (_, result), *others = [(c, default if x is UNBOUND else x) for c, x in options(value)]
    for test, x in others:
        result = merge(test, x, result)
    return result


def set_item(container: Any, index: Any, value: Any) -> None:
    if method := _own_method(container, "__setitem__"):
        calls.call(method, [container, index, value], {})
        return
    memory = session().memory
    index = memory.resolve_deep(index)
    if isinstance(container, np.ndarray) or is_foreign(container):
        value = memory.resolve_deep(value)
        container = memory.writable(container, is_traced(value) or is_traced(index))
    elif isinstance(container, dict):
        container = memory.writable(container, True)
    elif hasattr(container, "__setitem__"):
        container = memory.writable(memory.resolve(container), True)
    if isinstance(container, list) and type(index) is Real and index.node.op != "const":
        position = indexing.checked_index(index, len(container))
        container[:] = [merge(truth(position == k), value, x) for k, x in enumerate(container)]
    else:
        container[index] = value


def get_attribute(value: Any, name: str) -> Any:
    cls = type(value)
    if cls is ModuleType or cls is list or cls is dict:
        return getattr(value, name)
    member = getattr(cls, name, None)
    if isinstance(member, property) and calls.is_interpreted(member.fget):
        return calls.call(member.fget, [value], {})
    if isinstance(member, cached_property) and calls.is_interpreted(member.func):
        stored = vars(value).get(name, UNBOUND)
        if any(x is UNBOUND for _, x in options(stored)):
            Attribute(value, name).assign(or_else(stored, calls.call(member.func, [value], {})))
    if not isinstance(value, list | dict):
        value = session().memory.resolve(value)
    if name == "dtype" and isinstance(value, Array | Scalar):
        return dtype_of(value)
    if isinstance(value, np.ndarray) and session().memory.met_foreign:
        if name in _TRANSFERS:
            return lambda *args, **keywords: value
        if name == "at":
            return _Update(value)
    return getattr(value, name)


class _Update:
    """JAX's `array.at[index].set(value)`."""

    def __init__(self, array: Any, index: Any = ...) -> None:
        self.array, self.index = array, index

    def __getitem__(self, index: Any) -> _Update:
        return _Update(self.array, index)

    def set(self, value: Any) -> Any:
        result = calls.note_created(as_array(self.array).copy())
        result[self.index] = value
        return result

    def add(self, value: Any) -> Any:
        return self.set(as_array(self.array)[self.index] + value)


def set_attribute(target: Any, name: str, value: Any) -> None:
    member = getattr(type(target), name, None)
    if value is not UNBOUND and (method := _own_method(target, "__setattr__")):
        calls.call(method, [target, name, value], {})
    elif isinstance(target, np.ndarray):
        setattr(session().memory.writable(target, is_traced(value)), name, value)
    elif is_pandas(target, "Series") and name in target.index:
        set_item(target, name, value)
    elif isinstance(member, property) and member.fset:
        calls.call(member.fset, [target, value], {})
    else:
        Attribute(target, name).assign(value)
