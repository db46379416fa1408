"""Structured values on their way into a function and out of it, traced or as plain numbers."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.structure import Structure
from bridge.structure.arrays import by_label, is_pandas, numeric
from bridge.structure.discover import discover, numbers_field, parameter_leaf
from bridge.structure.fields import Container, Field, Keyed, Numbers, Setting
from bridge.tracing.interpreter.heap import heap
from bridge.tracing.refusals import traced_shape
from bridge.tracing.values import Value
from bridge.tracing.values.arrays import Masked, as_array, dtype_of, is_traced, objects, type_for
from bridge.tracing.values.choice import UNBOUND, Choice
from bridge.tracing.values.labelled import unlabelled
from bridge.tracing.values.matrix import Matrix
from bridge.tracing.values.scalars import (
    Complex,
    Real,
    Scalar,
    is_symbolic_number,
    lift,
    parts,
    select,
)

NAN = nodes.const(math.nan)


def symbolic(field: Field, slots: Sequence[Node]) -> Value:
    """A value of this field that holds the nodes."""

    def make(leaf: Numbers) -> Value:
        own, kind = slots[leaf.start : leaf.start + leaf.size], type_for(leaf.dtype)
        if leaf.complex:
            entries: list[Value] = list(map(Complex, own[::2], own[1::2]))
        else:
            entries = [Real(node, kind, not leaf.shape) for node in own]
        if not leaf.shape:
            return entries[0]
        array = as_array(entries).reshape(leaf.shape)
        # Integers in p may be fractions in another trajectory, so nothing is cut down to them.
        array.holds = None if kind is int else kind
        return Matrix(array) if leaf.matrix else array

    return field.build(make)


def plain(structure: Structure, row: NDArray[np.float64]) -> Value:
    """A value of this structure with the types that `symbolic` stands for, and its own memory."""
    return next(structure.each(row[None].copy()))


def structure_of(value: object, name: str) -> Structure:
    """The structure of a traced result."""

    def leaf(value: Value, path: str, start: int) -> Field | None:
        if type(value) is Choice:
            known = [x for _, x in value.options if x is not None and x is not UNBOUND]
            return discover(known[0] if known else None, path, leaf, start)
        named = is_pandas(value, "Series") and not is_pandas(value.index, "RangeIndex")
        value = heap().resolve(value if named else unlabelled(value))
        if type(value) is Masked:
            raise traced_shape()
        if isinstance(value, Scalar | np.ndarray) and is_traced(value):
            return numbers_field(path, start, value.shape, dtype_of(value))
        return parameter_leaf(value, path, start)

    return Structure(discover(value, name, leaf))


def _check_shape(leaf: Numbers, shape: tuple[int, ...], label: str) -> None:
    """Axes of length one make no difference: a column stands for a vector."""
    if shape != leaf.shape and [n for n in shape if n != 1] != [n for n in leaf.shape if n != 1]:
        raise BridgeValueError(
            f"{label} must give a result of shape {leaf.shape}, like {leaf.path}; "
            f"got shape {shape}."
        )


def result_nodes(field: Field, value: object, label: str) -> list[Node]:
    """The slots of a traced result. Where a path gave no value they are NaN."""
    if type(value) is Choice:
        result = None
        for condition, x in reversed(value.options):
            absent = field.size and (x is None or x is UNBOUND)
            slots = [NAN] * field.size if absent else result_nodes(field, x, label)
            result = [select(condition, *pair) for pair in zip(slots, result or slots, strict=True)]
        return result or []
    value = value if id(value) in heap().unordered else heap().resolve_deep(value)
    if type(value) is Masked:
        raise traced_shape()
    if isinstance(field, Numbers):
        return _leaf_nodes(field, value, label)
    if isinstance(field, Setting):
        try:
            field.check(value)
        except BridgeValueError:
            raise BridgeValueError(
                f"{label} changes {field.path}, which is not a number and so is compiled into the "
                "model. Use a number: 0 and 1 for two modes, or inf for a time yet to come."
            ) from None
        return []
    assert isinstance(field, Container)
    if isinstance(field, Keyed) and isinstance(value, list | tuple) and not by_label(value):
        raise BridgeTypeError(
            f"{label} must give a dict with the keys of {field.path}, {list(field.children)}; "
            f"got {describe(value)}."
        )
    pairs = zip(field.children.values(), field.parts(value), strict=True)
    return [node for child, part in pairs for node in result_nodes(child, part, label)]


def _leaf_nodes(leaf: Numbers, value: object, label: str) -> list[Node]:
    entries = objects(value)
    numbers = [lift(_present(x)) for x in entries.flat]
    if any(x is None for x in numbers):
        raise BridgeTypeError(
            f"{label} must give numbers in the shape of {leaf.path}, {leaf.shape}; "
            f"got {describe(value)}."
        )
    _check_shape(leaf, entries.shape, label)
    if leaf.complex:
        return [node for x in numbers for node in parts(x)]
    if any(parts(x)[1] is not nodes.ZERO for x in numbers):
        raise BridgeTypeError(
            f"{label} gives complex numbers, but {leaf.path} is real. Make {leaf.path} complex, "
            "or take the real part."
        )
    return [parts(x)[0] for x in numbers]


def _present(entry: object) -> Value:
    """The number in a list's entry that some path left as None."""
    if type(entry) is not Choice:
        return entry
    found = [(c, x) for c, x in entry.options if lift(x) is not None]
    return Real(select(found[0][0], lift(found[0][1]).node, NAN)) if found else None


def result_row(structure: Structure, value: object, label: str) -> NDArray[np.float64]:
    """The slots of a result of the Python function."""
    row = np.empty(structure.size)

    def store(leaf: Numbers, part: object) -> None:
        if "sympy" in sys.modules and any(map(is_symbolic_number, objects(part).flat)):
            part = objects(part).astype(complex)
        array = numeric(part, label)
        _check_shape(leaf, array.shape, label)
        if array.dtype.kind == "c" and not leaf.complex:
            # Python's ** gives a complex number where NumPy's, and ours, gives NaN.
            array = np.where(array.imag == 0, array.real, math.nan)
        leaf.view(row)[...] = array.reshape(leaf.shape)

    structure.root.match(value, store)
    return row
