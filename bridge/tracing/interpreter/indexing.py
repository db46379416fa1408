"""Reading and writing arrays at computed indices and through computed masks."""

from __future__ import annotations

import math

import numpy as np

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.structure.arrays import check_plain
from bridge.tracing.interpreter.heap import heap, owner_of
from bridge.tracing.interpreter.locations import before_write, writable
from bridge.tracing.refusals import Untraceable, traced_shape, unmasked
from bridge.tracing.session import session
from bridge.tracing.values import Numeric, Value
from bridge.tracing.values.arrays import (
    Array,
    Masked,
    array_node,
    as_array,
    concrete,
    convert,
    counted,
    each,
    has_bools,
    is_constant,
    is_traced,
    number,
    objects,
    type_of,
    wrapped,
)
from bridge.tracing.values.scalars import ArrayLike, Complex, Real, Scalar, truth, where

# A write at a computed index becomes a choice at every entry that it could reach.
MOST_CHOICES = 4096


def nonzero(mask: ArrayLike) -> tuple[Masked, ...]:
    entries = objects(mask)
    conditions = tuple(map(truth, entries.flat))
    return tuple(Masked(conditions, axis.ravel()) for axis in np.indices(entries.shape))


def checked_index(index: Real, length: int) -> Numeric:
    """An index counted from the front. Out of range, it raises as it would in Python."""
    if index.type is float:
        raise IndexError("only integers are valid indices; use int()")
    outside = ~(number(index >= -length) & number(index < length))
    if index.node.op == "input":  # An integer in p may be a fraction in another trajectory.
        outside |= ~number(index.is_integer())
    session().raise_if(outside.node, IndexError("index out of range"))
    return where(index < 0, index + length, index)


class _Selection:
    """The flat positions that an index selects: `known + computed`, each under a condition."""

    def __init__(self, shape: tuple[int, ...], index: object) -> None:
        self.shape, self.parts = shape, _normalised(index, len(shape))
        self.axes = np.cumsum([part is not None for part in self.parts]) - 1
        self.origin = [_origin(part) for part in self.parts]
        self.known = np.asarray(np.arange(math.prod(shape)).reshape(shape)[tuple(self.origin)])
        self.computed: Numeric = None
        self.reach = np.zeros(1, int)
        self.conditions: tuple[Node, ...] | None = None
        self.rows: Numeric = None
        for k, part in enumerate(self.parts):
            if type(part) is Masked:
                if self.conditions not in (None, part.conditions):
                    raise traced_shape()
                self.conditions, self.rows = part.conditions, self._source(k)
            elif isinstance(part, Scalar | Array):
                self._add_computed(k, part)

    def _add_computed(self, k: int, part: ArrayLike) -> None:
        length, stride = self.shape[self.axes[k]], math.prod(self.shape[self.axes[k] + 1 :])
        steps = objects(each(lambda x: checked_index(x, length) * stride, part))
        offsets = wrapped(steps.ravel()[self._source(k)])
        self.computed = offsets if self.computed is None else self.computed + offsets
        self.reach = np.add.outer(self.reach, stride * np.arange(length)).ravel()

    def _source(self, k: int) -> Numeric:
        """For each selected entry, which entry of part `k` chose it. NumPy works out the layout."""
        shape, axis = list(self.shape), self.axes[k]
        labels = np.arange(np.size(self.origin[k]))
        shape[axis] = labels.size
        along = labels.reshape([-1 if j == axis else 1 for j in range(len(shape))])
        index = (*self.origin[:k], labels.reshape(np.shape(self.origin[k])), *self.origin[k + 1 :])
        return np.broadcast_to(along, shape)[index]

    def require_mask_first(self) -> None:
        if not np.all(np.arange(len(self.rows)) == self.rows.T):
            raise traced_shape()


def _origin(part: Value) -> Value:
    if type(part) is Masked:
        return concrete(part.values, "as an index")
    return np.zeros(np.shape(part), int) if isinstance(part, Scalar | Array) else part


def _normalised(index: object, ndim: int) -> list[Value]:
    """One part for each axis, and None for each new axis."""
    parts: list[Value] = []
    for part in index if type(index) is tuple else (index,):
        if isinstance(part, list | np.ndarray):
            part = as_array(part) if is_traced(part) else np.asarray(part)
            if type_of(part) is bool:
                parts.extend(nonzero(part) if type(part) is Array else np.nonzero(part))
                continue
        parts.append(part)
    spare = ndim - sum(part is not None and part is not ... for part in parts)
    at = next((k for k, part in enumerate(parts) if part is ...), len(parts))
    return [*parts[:at], *[slice(None)] * spare, *parts[at + 1 :]]


def _settled(index: object) -> tuple[Value, bool]:
    """The index with what is known as actual numbers, and whether that is all of it."""
    if not is_traced(index):
        return index, True
    if type(index) is tuple:
        parts, known = zip(*map(_settled, index), strict=True)
        return parts, all(known)
    if type(index) is slice:
        return concrete(index, "as a slice bound"), True
    if type(index) is not Masked and is_constant(objects(index)):
        return concrete(index, "as an index"), True
    return index, False


def _with_mask_axis(array: np.ndarray, index: object) -> tuple[np.ndarray, object]:
    """One bool is a mask along a new axis, as in `x[x > 0]` where x is a number."""
    if isinstance(index, Real | Array) and not index.ndim and type_of(index) is bool:
        return array[None], as_array(index)[None]
    return array, index


def get_item(array: np.ndarray, index: object) -> Numeric:
    index, known = _settled(index)
    if known:
        return np.ndarray.__getitem__(array, index)
    check_plain(unmasked(array), "An array at a computed index must hold plain numbers")
    array, index = _with_mask_axis(array, index)
    selection = _Selection(array.shape, index)
    if selection.computed is None:
        values = wrapped(array.ravel()[selection.known])
    else:
        values = gather(array, selection.known + selection.computed)
    basic = not any(isinstance(x, np.ndarray | Masked) for x in selection.parts)
    if basic and isinstance(values, np.ndarray):
        heap().rows[id(owner_of(values))] = values, array, index
    if selection.conditions is None:
        return values
    selection.require_mask_first()
    return Masked(selection.conditions, values)


def gather(array: Numeric, positions: ArrayLike) -> Numeric:
    """Entries at flat positions, which are clamped to the array."""
    kind = type_of(array)
    if kind is complex:
        re, im = array_node(array.real), array_node(array.imag)
        return each(lambda k: Complex(nodes.load(re, k.node), nodes.load(im, k.node)), positions)
    data = array_node(array)
    return each(lambda k: Real(nodes.load(data, k.node), kind), positions)


def set_item(array: Array, index: object, value: Numeric) -> None:
    _write(array, index, value)
    if heap().rows and (found := heap().rows.get(id(owner_of(array)))):
        row, source, place = found
        set_item(writable(source, traced=True), place, row)


def _write(array: Array, index: object, value: Numeric) -> None:
    index, known = _settled(index)
    if array.holds in (int, bool, complex):
        value = each(lambda x: convert(x, array.holds), value)
    elif has_bools(value):
        value = value if type_of(array) is bool else each(counted, value)
    entries = objects(array)
    before_write(array)
    if known:
        if not isinstance(value, Scalar | float):
            value = objects(value)
            if not isinstance(entries[index], np.ndarray) or not value.ndim:
                value = value.item()
        entries[index] = value
        return
    entries, mask = _with_mask_axis(entries, index)
    selection = _Selection(entries.shape, mask)
    if (
        selection.computed is not None
        and selection.known.size * selection.reach.size > MOST_CHOICES
    ):
        try:
            return _write(array, concrete(index, "as an index"), value)
        except Untraceable:
            raise Untraceable(
                f"this write at a computed index could reach more than {MOST_CHOICES} entries",
                "Write to a smaller array, or compute all entries at once with np.where.",
            ) from None
    _scatter(entries, selection, value)


def _scatter(entries: np.ndarray, selection: _Selection, value: object) -> None:
    if type(value) is Masked:
        if value.conditions != selection.conditions:
            raise traced_shape()
        selection.require_mask_first()
        value = value.values
    elif selection.conditions and np.squeeze(objects(value)).ndim >= selection.known.ndim:
        raise traced_shape()
    values = np.broadcast_to(objects(value).copy(), selection.known.shape)
    for at in np.ndindex(values.shape):
        enabled = selection.conditions[selection.rows[at]] if selection.conditions else nodes.TRUE
        for offset in selection.reach.tolist():
            hit = enabled
            if selection.computed is not None:
                hit = nodes.apply("and", hit, truth(objects(selection.computed)[at] == offset))
            position = selection.known[at] + offset
            entries.flat[position] = where(hit, values[at], entries.flat[position])
