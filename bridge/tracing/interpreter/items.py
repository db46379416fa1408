"""Reading and writing `container[index]`, where either may be traced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from bridge.graph import nodes
from bridge.structure.arrays import is_foreign, is_table
from bridge.tracing.interpreter import calls, indexing
from bridge.tracing.interpreter.heap import heap, owner_of
from bridge.tracing.interpreter.locations import writable
from bridge.tracing.interpreter.merging import merge
from bridge.tracing.refusals import require_known_text, traced_shape
from bridge.tracing.session import session
from bridge.tracing.user_code import own_method
from bridge.tracing.values import Value
from bridge.tracing.values.arrays import (
    Array,
    Masked,
    as_array,
    concrete,
    is_traced,
    objects,
    true_run,
    type_of,
)
from bridge.tracing.values.choice import UNBOUND, Choice, options
from bridge.tracing.values.labelled import Rows, labelled, selected, unlabelled
from bridge.tracing.values.scalars import NUMBERS, Real, Scalar, lift, truth

MOST_TEXTS = 32  # in a column of a computed row, as code that reads it is traced for each


def get_item(container: object, index: object) -> Value:
    if type(index) is int and type(container) in (Array, np.ndarray, tuple):
        return heap().resolve(container)[index]
    if method := own_method(container, "__getitem__"):
        return calls.call(method, [container, index], {})
    index = heap().resolve_deep(index)
    if isinstance(container, Mapping):
        return _by_key(container, index)
    container = heap().resolve(container)
    if isinstance(container, np.ndarray):
        index = _positional(index)
        if type(index) is Real and container.ndim == 1 and _is_text(container):
            texts, codes = np.unique(
                np.asarray(container, str), return_index=True, return_inverse=True
            )[1:]
            return _by_position([*objects(container)[texts]], indexing.get_item(codes, index))
        result = (
            indexing.get_item(container, index)
            if type(container) is not Array and is_traced(index)
            else container[index]
        )
        is_copy = isinstance(result, np.ndarray) and owner_of(result) is not owner_of(container)
        return calls.note_created(result) if is_copy and container.ndim else result
    if type(container) is Masked:
        return _by_rank(container, index)
    if type(container) is Rows and container.by_rank:
        return get_item(container.table.iloc, _by_rank(container.positions, index))
    if type(container).__name__ in ("RClass", "CClass") and is_traced(index):
        pieces = [container[x] if type(x) is slice else x for x in np.index_exp[index]]
        return (np.hstack if container is np.r_ else np.column_stack)(list(map(as_array, pieces)))
    if is_traced(index):
        if type(container).__module__.startswith("pandas"):
            if is_table(container) or not hasattr(container, "to_numpy"):
                return _from_pandas(container, index)
            return get_item(container.to_numpy(), index)  # an index, or a column's `values`
        if isinstance(container, list | tuple | range) and type(index) is Real:
            return _by_position(container, index)
    if isinstance(container, Scalar) and not getattr(container, "plain", False):
        return as_array(container)[index]
    result = container[index]
    return calls.note_created(result) if type(index) is slice and type(result) is list else result


def _is_text(array: np.ndarray) -> bool:
    return array.dtype.kind in "OU" and any(isinstance(x, str) for x in objects(array).flat)


def _positional(index: object) -> Value:
    return tuple(map(unlabelled, index)) if type(index) is tuple else unlabelled(index)


def _by_rank(masked: Masked, index: object) -> Value:
    """Such as `values[times <= t][-1]`."""
    if not isinstance(index, int):
        raise traced_shape()
    if run := true_run(masked.conditions):
        session().raise_if(
            truth(run[1] - run[0] <= max(index, -1 - index)), IndexError("index out of range")
        )
        return get_item(masked.values, run[index < 0] + index)
    entries, rank = (
        (masked.entries(), index) if index >= 0 else (masked.entries()[::-1], -1 - index)
    )
    result, seen = entries[0].value, lift(0)
    for present, value in entries:
        result = merge(nodes.apply("and", present, truth(seen == rank)), value, result)
        seen = seen + Real(nodes.as_real(present), int)
    session().raise_if(truth(seen <= rank), IndexError("index out of range"))
    return result


def _from_pandas(indexer: Value, index: Value) -> Value:
    """Computed rows of a Series or DataFrame: by position, by label or by a mask."""
    table = indexer.obj if "Indexer" in type(indexer).__name__ else indexer
    row, *columns = index if type(index) is tuple else (index,)
    by_position = type(indexer).__name__.startswith("_i")
    conditions = _conditions(table, row)
    # Where p alone selects, what is left is a table, with all that pandas can do.
    varies = conditions and (is_traced(table) or None in map(session().parameter_slots, conditions))
    if type(row) is not Real and not varies:
        return indexer[concrete(index, "to select from a table")]
    if not (by_position or conditions):
        labels = table.index
        counted = type(labels).__name__ == "RangeIndex" and (labels.start, labels.step) == (0, 1)
        if not labels.is_unique:
            raise traced_shape()
        places = {} if counted else {x: k for k, x in enumerate(labels)}
        row = Real(row.node, int) if counted else lift(lookup(places, row, -1))
        session().raise_if(truth(row < 0), KeyError(index))
    if columns:
        table = table.iloc[:, columns[0]] if by_position else table[columns[0]]
    if conditions:
        return selected(table, conditions)
    if table.ndim == 1:
        return get_item(table.to_numpy(), row)
    kept = {name: x.to_numpy() for name, x in table.items()}
    kept = {
        k: x
        for k, x in kept.items()
        if x.dtype.kind in "biufc" or (_is_text(x) and len(set(x)) <= MOST_TEXTS)
    }
    values = np.fromiter((get_item(x, row) for x in kept.values()), object)
    return labelled(values, [list(kept)])


def _conditions(table: Value, mask: Value) -> tuple[nodes.Node, ...]:
    """Of each row, if this is a traced mask."""
    if not (is_table(table) and is_traced(mask) and objects(mask).shape == table.shape[:1]):
        return ()
    if is_table(mask) and not mask.index.equals(table.index):
        mask = mask.loc[table.index]
    return tuple(map(truth, objects(mask))) if type_of(mask) is bool else ()


def _by_position(entries: Value, index: Real) -> Value:
    if index.node.op == "const":
        return entries[index]
    index = index if index.type is not bool else Real(nodes.as_real(index.node), int)
    if all(isinstance(entry, NUMBERS) for entry in entries):
        return indexing.get_item(as_array(list(entries)), index)
    position = indexing.checked_index(index, len(entries))
    if all(type(x) is dict for x in entries):  # None merges with another, so they need no pairing.
        return Choice([(truth(position == k), x) for k, x in enumerate(entries)])
    result = entries[-1]
    for k in reversed(range(len(entries) - 1)):
        result = merge(truth(position == k), entries[k], result)
    return result


def _by_key(mapping: Mapping[Value, Value], key: Hashable) -> Value:
    require_known_text(key)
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


def lookup(mapping: Mapping[Value, Value], key: Hashable, default: object = None) -> Value:
    """`mapping.get(key, default)`."""
    require_known_text(key)
    if type(key) is not Real:
        return or_else(mapping.get(key, UNBOUND), default)
    result = default
    for candidate, value in mapping.items():
        if isinstance(candidate, NUMBERS):
            result = merge(truth(key == candidate), or_else(value, default), result)
    return result


def or_else(value: object, default: object) -> Value:
    """`value`, with `default` wherever it is unbound."""
    (_, result), *others = [(c, default if x is UNBOUND else x) for c, x in options(value)]
    for test, x in others:
        result = merge(test, x, result)
    return result


def set_item(container: Value, index: Value, value: Value) -> None:
    if method := own_method(container, "__setitem__"):
        calls.call(method, [container, index, value], {})
        return
    index = heap().resolve_deep(index)
    if isinstance(container, np.flatiter):
        shape = container.base.shape
        container, index = container.base, np.unravel_index(np.arange(len(container))[index], shape)
    if conditions := _conditions(container, index):
        entries = calls.note_created(as_array(container).copy())
        entries[Masked(conditions, np.arange(len(entries)))] = value
        container, index, value = writable(container, True).iloc, slice(None), objects(entries)
    elif isinstance(container, np.ndarray) or is_foreign(container):
        index, value = _positional(index), heap().resolve_deep(value)
        container = writable(container, is_traced(value) or is_traced(index))
    elif isinstance(container, dict):
        if heap().is_ragged(container) and index in list(container)[:-1]:  # Else it may go last.
            heap().unordered.add(id(container))
        container = writable(container, True)
    elif hasattr(container, "__setitem__"):
        container = writable(heap().resolve(container), True)
        value = heap().resolve(value) if type(index) is slice else value
    if isinstance(container, list) and type(index) is Real and index.node.op != "const":
        position = indexing.checked_index(index, len(container))
        container[:] = [merge(truth(position == k), value, x) for k, x in enumerate(container)]
    else:
        container[index] = value
