"""Traced arrays. They are NumPy arrays of objects, so views and broadcasting are NumPy's own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.structure.arrays import is_foreign, is_table, to_numpy
from bridge.tracing.refusals import traced_shape, unmasked
from bridge.tracing.session import session
from bridge.tracing.values import Function, Numeric, Value
from bridge.tracing.values.scalars import (
    ArrayLike,
    Complex,
    Number,
    Real,
    Scalar,
    Traced,
    lift,
    parts,
    truth,
)

_DTYPES: dict[type, np.dtype] = {cls: np.dtype(cls) for cls in (bool, int, float, complex)}
_TYPES = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
# Of integers that may be fractions in another trajectory, so that nothing is cut down to it.
_LOOSE = np.dtype(int, metadata={"loose": True})
# A shorter table is compared entry by entry. A longer one would be slow to compile and to run.
SHORTEST_SEARCHED = 32


class Array(Traced, np.ndarray):
    """An array of numbers, traced or not. `holds` is the type that assignments convert to."""

    holds: type | None = None

    def __array_finalize__(self, source: object) -> None:
        self.holds = getattr(source, "holds", None)

    def __getitem__(self, index: object) -> Numeric:
        if type(index) is int:
            return _entry(np.ndarray.__getitem__(self, index))
        return _entry(session().hooks.get_item(self, index))

    def __setitem__(self, index: object, value: object) -> None:
        session().hooks.set_item(self, index, value)

    def __iter__(self) -> Iterator[Numeric]:
        return (self[k] for k in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced array of shape {self.shape}>"

    __str__ = __repr__

    @property
    def real(self) -> Numeric:
        return _read_only(each(lambda x: x.real, self)) if type_of(self) is complex else self

    @real.setter
    def real(self, value: object) -> None:
        self[...] = value + 1j * self.imag if type_of(self) is complex else value

    @property
    def imag(self) -> Numeric:
        return _read_only(each(lambda x: x.imag, self))

    @imag.setter
    def imag(self, value: Numeric) -> None:
        self[...] = self.real + 1j * value

    def view(self, kind: Value = None) -> Numeric:  # type: ignore[override]
        if kind is None or (isinstance(kind, type) and issubclass(kind, np.ndarray)):
            return np.ndarray.view(self, kind or Array)
        if {type_for(kind), type_of(self)} != {float, complex}:
            return self[...]
        if type_for(kind) is complex:
            return _read_only(self[..., ::2] + 1j * self[..., 1::2])
        return _read_only(np.stack([self.real, self.imag], -1).reshape(*self.shape[:-1], -1))

    def fill(self, value: object) -> None:
        self[...] = value

    def sort(self, axis: int = -1) -> None:  # type: ignore[override]
        self[...] = np.sort(self, axis)


def _read_only(part: Numeric) -> Numeric:
    """In NumPy, the parts of complex numbers are views. Here a write to them would be lost."""
    if isinstance(part, np.ndarray):
        part.flags.writeable = False
    return part


def _entry(value: Numeric) -> Numeric:
    """What comes out of an array is one of NumPy's numbers, not Python's."""
    cls = type(value)
    if cls is Real:
        return Real(value.node, value.type) if value.plain else value
    return _DTYPES[cls].type(value) if cls in _DTYPES else value


class Maybe(NamedTuple):
    """An entry that is there only under a condition."""

    condition: Node
    value: Value


class Masked(Traced, NDArrayOperatorsMixin):
    """The rows of `values` whose condition holds: `u[u > 0]`, or a filtered comprehension.

    Its length is not known, so it can only be transformed entry by entry, reduced, looped over,
    or assigned through the same mask.
    """

    def __init__(
        self,
        conditions: tuple[Node, ...],
        values: Numeric,
        is_list: bool = False,
        is_series: bool = False,
    ) -> None:
        self.conditions, self.values = conditions, values
        self.is_list, self.is_series = is_list, is_series

    @classmethod
    def of(cls, entries: list[Value]) -> Masked:
        pairs = [x if type(x) is Maybe else Maybe(nodes.TRUE, x) for x in entries]
        return cls(tuple(x.condition for x in pairs), [x.value for x in pairs], is_list=True)

    def entries(self) -> list[Maybe]:
        return list(map(Maybe, self.conditions, self.values))

    def mask(self) -> Array:
        """The conditions, shaped to broadcast against the values."""
        trailing = (1,) * (as_array(self.values).ndim - 1)
        return as_array([Real(c, bool) for c in self.conditions]).reshape(-1, *trailing)

    def reduced(self) -> Masked:
        """The rows that a reduction takes in: of a Series, those that are not NaN."""
        if not self.is_series:
            return self
        known = (truth(x == x) for x in objects(self.values))
        both = map(partial(nodes.apply, "and"), self.conditions, known)
        return Masked(tuple(both), self.values)

    def count(self) -> Real:
        if run := true_run(self.conditions):
            return run[1] - run[0]
        return sum((Real(nodes.as_real(c), int, True) for c in self.conditions), lift(0))

    @property
    def size(self) -> Numeric:
        return self.count() * int(np.prod(as_array(self.values).shape[1:]))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise traced_shape()

    def _refuse(self, *args: object, **keywords: object) -> NoReturn:
        raise traced_shape()

    __len__ = __iter__ = __getitem__ = __setitem__ = __array__ = __bool__ = _refuse


def true_run(conditions: Sequence[Node]) -> tuple[Real, Real] | None:
    """Where those of a mask like `times <= t` start and stop holding, by one search."""
    if len(conditions) < SHORTEST_SEARCHED or (op := conditions[0].op) not in ("lt", "le"):
        return None
    leads = conditions[0].args[1].op == "const"  # whether x comes before the constant
    x = conditions[0].args[not leads]
    if any(
        y.op != op or y.args[not leads] is not x or y.args[leads].op != "const" for y in conditions
    ):
        return None
    points = np.array([y.args[leads].attr for y in conditions])
    if not (np.diff(points) > 0).all() or session().parameter_slots(x):
        return None
    side = "right" if leads == (op == "lt") else "left"
    place = Real(nodes.search(nodes.table(points), x, side), int, True)
    return (place, lift(len(points))) if leads else (lift(0), place)


def _as_method(name: str) -> Function:
    def method(self: Value, *args: object, **keywords: object) -> Numeric:
        return getattr(np, name)(self, *args, **keywords)

    method.__name__ = name
    return method


_REDUCTIONS = "sum prod mean max min any all"
_OTHERS = """std var argmax argmin argsort cumsum cumprod dot clip round astype searchsorted
nonzero take conj conjugate"""
for _cls, _names in ((Masked, _REDUCTIONS), (Array, f"{_REDUCTIONS} {_OTHERS}")):
    for _name in _names.split():
        setattr(_cls, _name, _as_method(_name))


def is_traced(value: Value) -> bool:
    """Whether this is a traced value, or a list, tuple or slice with one inside."""
    if isinstance(value, Traced):
        return True
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    if type(value) is slice:
        return is_traced((value.start, value.stop, value.step))
    if isinstance(value, np.ndarray):
        return value.dtype == object and any(isinstance(x, Scalar) for x in np.asarray(value).flat)
    if is_table(value):
        return object in np.ravel(value.dtypes) and is_traced(value.to_numpy())
    return False


def objects(value: object) -> np.ndarray:
    """Numbers in any nesting as a base ndarray of objects, which NumPy treats without our hooks."""
    if isinstance(value, np.ndarray):
        return np.asarray(unmasked(value), dtype=object)
    if isinstance(value, list | tuple):
        if all(isinstance(x, Scalar | float | int) for x in value):
            return np.fromiter(value, object, len(value))
        entries = [objects(x) for x in value]
        if len({entry.shape for entry in entries}) > 1:
            raise ValueError(f"the entries have different shapes: {[e.shape for e in entries]}")
        return np.stack(entries)
    return np.asarray(to_numpy(value) if is_foreign(value) else value, dtype=object)


def as_array(value: object) -> Numeric:
    return value if type(value) is Array else objects(value).view(Array)


def wrapped(value: Value) -> Value:
    """The result of a NumPy function, with each array of objects in it as an Array."""
    if type(value) is np.ndarray and value.dtype == object:
        return value.view(Array)
    if type(value) is Array and value.dtype != object:  # as from `empty_like` with a dtype
        result = objects(value).view(Array)
        result.holds = type_of(value)
        return result
    several = type(value) in (list, tuple) and value and type(value[0]) is np.ndarray
    if several and any(type(x) is np.ndarray and x.dtype.hasobject for x in value):
        return type(value)(map(wrapped, value))
    return value


def number(x: ArrayLike) -> Numeric:
    """`x` lifted, as one of NumPy's numbers."""
    if type(x) is Real and not x.plain:
        return x
    lifted = lift(x)
    if lifted is None:
        raise TypeError(f"expected a number, got {type(x).__name__}")
    return Real(lifted.node, lifted.type) if type(lifted) is Real and lifted.plain else lifted


def each(function: Function, *operands: Numeric) -> Numeric:
    """`function` on the lifted entries of the operands, which broadcast."""
    if all(isinstance(x, Scalar | float | int) for x in operands):
        return function(*map(number, operands))
    masked = [x for x in operands if type(x) is Masked]
    if masked:
        return _each_masked(function, operands, masked[0])
    arrays = list(map(objects, operands))
    together = np.broadcast(*arrays)
    session().reserve(together.size)
    lifted = (np.fromiter(map(number, x.flat), object, x.size).reshape(x.shape) for x in arrays)
    results = map(function, *(np.broadcast_to(x, together.shape).flat for x in lifted))
    return np.fromiter(results, object, together.size).reshape(together.shape).view(Array)[()]


def _each_masked(function: Function, operands: Sequence[Numeric], first: Masked) -> Masked:
    depth = as_array(first.values).ndim
    for x in operands:
        if x.conditions != first.conditions if type(x) is Masked else objects(x).ndim >= depth:
            raise traced_shape()
    values = (x.values if type(x) is Masked else x for x in operands)
    is_series = any(type(x) is Masked and x.is_series for x in operands)
    return Masked(first.conditions, each(function, *values), is_series=is_series)


def _entry_types(value: Numeric) -> set[type]:
    if type(value) is Real:
        return {value.type}
    return {x.type if type(x) is Real else type(x) for x in objects(value).flat}


def type_of(value: Numeric) -> type:
    """bool, int, float or complex: what NumPy would store these numbers as."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return _TYPES.get(value.dtype.kind, object)
    if getattr(value, "holds", None):
        return value.holds
    found = _entry_types(value)
    kinds = {complex if cls is Complex else _TYPES.get(np.dtype(cls).kind) for cls in found}
    return next((cls for cls in (complex, float, int, bool) if cls in kinds), float)


def dtype_of(value: object) -> np.dtype:
    loose = (kind := type_of(value)) is int and is_traced(value) and not getattr(value, "holds", 0)
    return _LOOSE if loose else _DTYPES[kind]


def type_for(dtype: DTypeLike | None) -> type | None:
    return None if dtype is None or np.dtype(dtype).metadata else _TYPES.get(np.dtype(dtype).kind)


def convert(x: Number, to: type | None) -> Number:
    """A lifted number as it would be after assignment to an array of that type."""
    if to is complex:
        return Complex(*parts(x))
    if to is bool:
        return Real(truth(x), bool)
    if to is int:
        return Real(nodes.apply("trunc", parts(x)[0]), int)
    return Real(parts(x)[0]) if to is float else x


def counted(x: Numeric) -> Numeric:
    """A bool as it is among other numbers, where + no longer means `or`."""
    return Real(nodes.as_real(lift(x).node), int) if has_bools(x) else x


def has_bools(value: Numeric) -> bool:
    found = _entry_types(value.values if type(value) is Masked else value)
    return bool in found or np.bool_ in found


def concrete(value: object, use: str) -> Value:
    """`value` with actual numbers for traced ones: see `Session.constant`."""
    if isinstance(value, Real | Complex):
        return value.value(use)
    if type(value) is Masked:
        kept = [concrete(x, use) for c, x in value.entries() if session().constant(c, use)]
        return kept if value.is_list else np.array(kept, dtype_of(value.values))
    if not is_traced(value):
        return value
    if type(value) is slice:
        return slice(*concrete((value.start, value.stop, value.step), use))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(concrete(x, use) for x in value)
    entries = objects(value)
    known = [concrete(x, use) for x in entries.flat]
    return np.array(known, None if known else int).reshape(entries.shape)  # It may be an index.


def is_constant(array: np.ndarray) -> bool:
    """Whether every entry is known, though it may be held as a traced value."""
    return array.dtype != object or all(
        not isinstance(x, Number) or all(node.op == "const" for node in parts(x))
        for x in objects(array).flat
    )


def array_node(array: ArrayLike) -> Node:
    """A real array as one node of the graph."""
    if not is_traced(array):
        return nodes.table(to_numpy(unmasked(array)))
    return nodes.pack(number(x).node for x in objects(array).flat)


def from_node(node: Node, shape: tuple[int, ...]) -> Array:
    return as_array([Real(item) for item in nodes.items(node)]).reshape(shape)
