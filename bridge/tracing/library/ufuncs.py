"""NumPy's ufuncs, entry by entry."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bridge.graph import nodes
from bridge.graph.ops import OPS
from bridge.structure import ArrayPartition
from bridge.structure.arrays import is_table
from bridge.tracing.library.registry import FUNCTIONS, UFUNCS
from bridge.tracing.refusals import Untraceable, unsupported
from bridge.tracing.values import Function, Keywords, Numeric, Value
from bridge.tracing.values.arrays import (
    Array,
    Masked,
    as_array,
    concrete,
    convert,
    counted,
    each,
    objects,
    type_for,
)
from bridge.tracing.values.labelled import aligned, product
from bridge.tracing.values.scalars import (
    COMPARISONS,
    OPERATORS,
    ArrayLike,
    Complex,
    Number,
    Real,
    call,
    parts,
    truth,
    where,
)

_SEVERAL = {
    "divmod": ("floor_divide", "remainder"),
    "modf": ("fraction", "trunc"),
    "ellipj": ("sn", "cn", "dn", "am"),
}


def apply(ufunc: np.ufunc, method: str, inputs: Sequence[Numeric], keywords: Keywords) -> Numeric:
    name, options = ufunc.__name__, dict(keywords)
    out = options.pop("out", None)
    out = out[0] if type(out) is tuple else out
    for partition in (x for x in inputs if isinstance(x, ArrayPartition)):
        if method != "__call__":
            return NotImplemented
        return store(partition.__array_ufunc__(ufunc, method, *inputs), out)
    if method == "__call__" and ufunc.nout == 1 and not keywords and any(map(is_table, inputs)):
        return product(*inputs) if name == "matmul" else aligned(ufunc, *inputs)
    if ufunc.signature and f"numpy.{name}" in FUNCTIONS:
        return store(FUNCTIONS[f"numpy.{name}"](*inputs), out)
    if name in _SEVERAL:
        return tuple(each(UFUNCS[part], *inputs) for part in _SEVERAL[name])
    if name not in UFUNCS or method == "reduceat":
        return store(_frozen(ufunc, method, inputs, options), out)
    function = UFUNCS[name]
    if method == "at":
        return _at(function, *inputs)
    if method in ("reduce", "accumulate"):
        return store(FUNCTIONS[f"ufunc.{method}"](name, *inputs, **options), out)
    if method == "outer":
        a, b = map(as_array, inputs)
        inputs = a.reshape(a.shape + (1,) * b.ndim), b
    if type_for(options.get("dtype")) not in (None, bool):
        inputs = [each(counted, x) for x in inputs]
    try:
        result = each(function, *inputs)
    except NotImplementedError:
        result = _frozen(ufunc, "__call__", inputs, {})
    if options.get("dtype") is not None:
        result = each(partial(convert, to=type_for(options["dtype"])), result)
    if "where" in options:
        result = each(where, options["where"], result, np.nan if out is None else out)
    if type(result) is Array and {getattr(x, "type", None) for x in result.flat} == {bool}:
        result.holds = bool
    return store(result, out)


def store(result: Numeric, out: Numeric) -> Numeric:
    if out is None or type(out) is Masked:
        return result
    if isinstance(out, np.ndarray) and out.dtype != object:
        raise unsupported("writing to an array of floats inside library code")
    out[...] = result
    return out


def _frozen(ufunc: np.ufunc, method: str, inputs: Sequence[Numeric], options: Keywords) -> Numeric:
    try:
        known = concrete(list(inputs), ufunc.__name__)
    except Untraceable:
        raise unsupported(ufunc.__name__) from None
    return getattr(ufunc, method)(*known, **options)


def _at(function: Function, array: Numeric, index: object, *values: ArrayLike) -> None:
    axes = index if type(index) is tuple else (index,)
    if len(axes) != array.ndim or any(type(axis) in (slice, Masked) for axis in axes):
        raise unsupported("ufunc.at without an index array for each axis")
    for row in list(np.broadcast(*map(objects, (*axes, *values)))):
        at = tuple(row[: len(axes)])
        array[at] = each(function, array[at], *row[len(axes) :])


def maximum(a: Real, b: Real) -> Real:
    """As NumPy's, it gives NaN if either is. For a constant, the test for that folds away."""
    a, b = (b, a) if a.node.op == "const" else (a, b)
    return where((a < b) | (b != b), b, a)


def minimum(a: Real, b: Real) -> Real:
    a, b = (b, a) if a.node.op == "const" else (a, b)
    return where((b < a) | (b != b), b, a)


def _sign(x: Number) -> Number:
    if type(x) is Complex:
        return where(x == 0, 0.0, x / abs(x))
    return where(x > 0, 1.0, where(x < 0, -1.0, where(x == 0, 0.0, math.nan)))


def _log_add_exp(a: Real, b: Real) -> Real:
    """One test orders the two, so that the slopes are right where they are equal."""
    low, high = where(a < b, a, b), where(a < b, b, a)
    endless = (abs(a) == math.inf) & (abs(b) == math.inf)
    return high + np.log1p(np.exp(where(endless, -math.inf, low - high)))


def _logical(op: str) -> Callable[..., Real]:
    return lambda *args: Real(nodes.apply(op, *map(truth, args)), bool)


def _complex_sqrt(x: Real, y: Real) -> Number:
    large = np.sqrt((np.hypot(x, y) + abs(x)) / 2)
    small = where(large == 0, 0.0, abs(y) / (2 * large))
    return where(x < 0, small, large) + 1j * np.copysign(where(x < 0, large, small), y)


def _complex_tanh(x: Real, y: Real) -> Number:
    a, b = np.tanh(x), np.tan(y)
    return (a + 1j * b) / (1 + 1j * (a * b))


_COMPLEX: dict[str, Callable[[Real, Real], Numeric]] = {
    "exp": lambda x, y: np.exp(x) * (np.cos(y) + 1j * np.sin(y)),
    "log": lambda x, y: np.log(np.hypot(x, y)) + 1j * np.arctan2(y, x),
    "sqrt": _complex_sqrt,
    "sin": lambda x, y: np.sin(x) * np.cosh(y) + 1j * (np.cos(x) * np.sinh(y)),
    "cos": lambda x, y: np.cos(x) * np.cosh(y) - 1j * (np.sin(x) * np.sinh(y)),
    "tan": lambda x, y: -1j * _complex_tanh(-y, x),
    "sinh": lambda x, y: np.sinh(x) * np.cos(y) + 1j * (np.cosh(x) * np.sin(y)),
    "cosh": lambda x, y: np.cosh(x) * np.cos(y) + 1j * (np.sinh(x) * np.sin(y)),
    "tanh": _complex_tanh,
}


def operation(op: str) -> Function:
    """An operation of the graph as a function of lifted numbers."""

    def traced(*args: Value) -> Numeric:
        if Complex not in map(type, args):
            return call(op, *args)
        if op not in _COMPLEX:
            raise NotImplementedError
        return Complex(*parts(_COMPLEX[op](args[0].real, args[0].imag)))

    return traced


UFUNCS.update({op.numpy.__name__: operation(name) for name, op in OPS.items() if op.c})
UFUNCS.update(
    add=OPERATORS["add"],
    subtract=OPERATORS["sub"],
    multiply=OPERATORS["mul"],
    divide=OPERATORS["truediv"],
    floor_divide=OPERATORS["floordiv"],
    remainder=OPERATORS["mod"],
    power=OPERATORS["pow"],
    float_power=OPERATORS["pow"],
    bitwise_and=OPERATORS["and"],
    bitwise_or=OPERATORS["or"],
    bitwise_xor=OPERATORS["xor"],
    less=COMPARISONS["lt"],
    less_equal=COMPARISONS["le"],
    greater=COMPARISONS["gt"],
    greater_equal=COMPARISONS["ge"],
    equal=COMPARISONS["eq"],
    not_equal=COMPARISONS["ne"],
    logical_and=_logical("and"),
    logical_or=_logical("or"),
    logical_xor=_logical("ne"),
    logical_not=_logical("not"),
    invert=lambda x: ~x,
    negative=lambda x: -x,
    positive=lambda x: x,
    absolute=abs,
    fabs=abs,
    conjugate=lambda x: x.conjugate(),
    square=lambda x: x * x,
    reciprocal=lambda x: 1 / x,
    exp2=lambda x: 2.0**x,
    maximum=maximum,
    minimum=minimum,
    fmax=lambda a, b: where((a < b) | (a != a), b, a),
    fmin=lambda a, b: where((b < a) | (a != a), b, a),
    clip=lambda x, low, high: minimum(maximum(x, low), high),
    sign=_sign,
    signbit=lambda x: call("copysign", 1, x) < 0,
    heaviside=lambda x, zero: where(x > 0, 1.0, where(x < 0, 0.0, where(x == 0, zero, math.nan))),
    isnan=lambda x: x != x,
    isinf=lambda x: abs(x) == math.inf,
    isfinite=lambda x: abs(x) < math.inf,
    deg2rad=lambda x: x * (math.pi / 180),
    radians=lambda x: x * (math.pi / 180),
    rad2deg=lambda x: x * (180 / math.pi),
    degrees=lambda x: x * (180 / math.pi),
    logaddexp=_log_add_exp,
    ldexp=lambda x, n: x * 2.0**n,
    fraction=lambda x: x - call("trunc", x),
)
