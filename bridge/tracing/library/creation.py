"""NumPy's functions that make, convert and select among arrays.

Those that only move entries about (concatenate, roll, tile, pad...) need no replacement.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from operator import attrgetter

import numpy as np

from bridge.tracing.interpreter import calls, indexing
from bridge.tracing.interpreter.heap import heap
from bridge.tracing.library.registry import ALWAYS, UFUNCS, replaces
from bridge.tracing.values import DType, Function, Numeric, Value
from bridge.tracing.values.arrays import (
    Masked,
    as_array,
    concrete,
    convert,
    dtype_of,
    each,
    is_traced,
    objects,
    type_for,
    type_of,
    wrapped,
)
from bridge.tracing.values.scalars import ArrayLike, where


@replaces("numpy", "array")
def array(
    value: object,
    dtype: DType = None,
    order: object = None,
    *,
    copy: bool | None = True,
    ndmin: int = 0,
) -> Numeric:
    to = type_for(dtype)
    if type(value) is Masked:
        return each(partial(convert, to=to), value)
    result = as_array(value)
    # A parameter that is an integer here may be a fraction in another trajectory.
    if to is int or (to and to is not type_of(result)):
        result, copy = as_array(each(partial(convert, to=to), result)), True
    if copy:
        result = result.copy()
        result.holds = to or result.holds
    return result.reshape((1,) * (ndmin - result.ndim) + result.shape) if ndmin else result


replaces("numpy", "asarray asanyarray ascontiguousarray asfortranarray")(partial(array, copy=None))
replaces("numpy", "astype")(lambda x, dtype, copy=True: array(x, dtype, copy=copy)[()])
for _name in "float64 float32 longdouble complex128 complex64 int64 int32 bool".split():  # noqa: SIM905
    replaces("numpy", _name)(partial(each, partial(convert, to=type_for(_name))))


@replaces("numpy", "full")
def _full(shape: Numeric, fill_value: ArrayLike, dtype: DType = None) -> Numeric:
    fill = objects(array(fill_value, dtype))  # converted once, and not at each entry
    return array(np.broadcast_to(fill, concrete(shape, "as a size")), dtype)


@replaces("numpy", "full_like")
def _full_like(
    a: ArrayLike, fill_value: ArrayLike, dtype: DType = None, shape: Numeric = None
) -> Numeric:
    if type(a) is Masked:
        return each(lambda x, y: y, a, fill_value)
    return _full(objects(a).shape if shape is None else shape, fill_value, dtype or dtype_of(a))


replaces("numpy", "zeros_like")(lambda a, dtype=None, **k: _full_like(a, 0, dtype, **k))
replaces("numpy", "ones_like")(lambda a, dtype=None, **k: _full_like(a, 1, dtype, **k))


def _uninitialised(make: Function) -> Function:
    """NaN in place of garbage, so that an entry that is never set shows."""

    def traced(*args: object, **keywords: object) -> Numeric:
        result = calls.call(make, args, keywords)
        if type_of(result) in (float, complex):
            result[...] = math.nan
        return result

    return traced


ALWAYS["numpy.empty"] = _uninitialised(np.zeros)
ALWAYS["numpy.empty_like"] = _uninitialised(np.zeros_like)


@replaces("numpy", "fromiter", ALWAYS)
def _fromiter(iterable: Iterable[Value], dtype: DType, count: int = -1) -> Numeric:
    values = calls.call(list, [iterable], {})
    return calls.call(np.array, [values if count < 0 else values[:count], dtype], {})


@replaces("numpy", "linspace")
def _linspace(
    start: Numeric, stop: Numeric, num: Numeric = 50, endpoint: bool = True, retstep: Value = False
) -> Numeric:
    num = concrete(num, "as a size")
    if not is_traced((start, stop)):
        return np.linspace(start, stop, num, endpoint, retstep)
    start, step = as_array(start)[()], np.subtract(stop, start) / max(num - endpoint, 1)
    points = [start + k * step for k in range(num)]
    if endpoint and num > 1:
        points[-1] = stop
    return (as_array(points), step) if retstep else as_array(points)


@replaces("numpy", "where")
def _where(condition: ArrayLike, *values: ArrayLike) -> Numeric:
    return each(where, condition, *values) if values else indexing.nonzero(condition)


replaces("numpy", "nonzero")(indexing.nonzero)
replaces("numpy", "flatnonzero")(lambda mask: indexing.nonzero(as_array(mask).ravel())[0])


@replaces("numpy", "select")
def _select(condlist: Numeric, choicelist: Numeric, default: ArrayLike = 0) -> Numeric:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = each(where, condition, choice, default)
    return default


@replaces("numpy", "piecewise")
def _piecewise(x: Numeric, condlist: ArrayLike, funclist: Value, *args: Value) -> Numeric:
    x = as_array(x)
    values = [calls.call(f, [x, *args], {}) if callable(f) else f for f in funclist]
    conditions = list(condlist) if isinstance(condlist, list | tuple) else [condlist]
    result = values[-1] if len(values) > len(conditions) else 0.0
    return _select(conditions[::-1], values[: len(conditions)][::-1], result)


@replaces("numpy", "clip")
def _clip(
    a: ArrayLike,
    a_min: Numeric = None,
    a_max: Numeric = None,
    *,
    min: Numeric = None,
    max: Numeric = None,
) -> Numeric:
    for name, bounds in (("maximum", (a_min, min)), ("minimum", (a_max, max))):
        for bound in bounds:
            a = a if bound is None else each(UFUNCS[name], a, bound)
    return a


replaces("numpy", "round around")(lambda a, decimals=0: each(lambda x: round(x, decimals), a))


@replaces("numpy", "nan_to_num")
def _nan_to_num(
    x: Numeric,
    copy: bool = True,
    nan: Numeric = 0.0,
    posinf: Numeric = None,
    neginf: Numeric = None,
) -> Numeric:
    largest = float(np.finfo(np.float64).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    result = each(lambda x: _select([x != x, x == np.inf, x == -np.inf], [nan, high, low], x), x)
    if not copy and isinstance(x, np.ndarray):
        x[...] = result
    return result


@replaces("numpy", "isclose")
def _isclose(a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8) -> Numeric:
    def close(x: Numeric, y: Numeric) -> Numeric:
        return (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)

    return each(close, a, b)


def _part(name: str, z: Numeric) -> Numeric:
    return each(attrgetter(name), z) if type(z) is Masked else getattr(as_array(z)[()], name)


replaces("numpy", "allclose")(lambda *args, **keywords: np.all(_isclose(*args, **keywords)))
replaces("numpy", "array_equal")(
    lambda a, b: np.shape(a) == np.shape(b) and np.all(each(UFUNCS["equal"], a, b))
)
replaces("numpy", "isreal")(partial(each, lambda z: z.imag == 0))
replaces("numpy", "iscomplex")(partial(each, lambda z: z.imag != 0))
replaces("numpy", "fix")(lambda x: each(UFUNCS["trunc"], x))
replaces("numpy", "real")(partial(_part, "real"))
replaces("numpy", "imag")(partial(_part, "imag"))
replaces("numpy", "size")(
    lambda x, axis=None: x.size if type(x) is Masked else np.size(objects(x), axis)
)


@replaces("numpy", "sinc")
def _sinc(x: ArrayLike) -> Numeric:
    return each(lambda x: where(x == 0, 1.0, np.sin(np.pi * x) / (np.pi * x)), x)


@replaces("numpy", "angle")
def _angle(z: ArrayLike, deg: bool = False) -> Numeric:
    return each(lambda z: np.arctan2(z.imag, z.real) * (180 / math.pi if deg else 1), z)


@replaces("numpy", "take")
def _take(a: Numeric, indices: Numeric, axis: int | None = None, mode: str = "raise") -> Numeric:
    a, axis = (as_array(a).ravel(), 0) if axis is None else (as_array(a), axis % np.ndim(a))
    if mode != "raise":
        length = a.shape[axis]
        indices = np.mod(indices, length) if mode == "wrap" else np.clip(indices, 0, length - 1)
    return a[(slice(None),) * axis + (indices,)]


@replaces("numpy", "copyto")
def _copyto(dst: Numeric, src: Numeric, casting: str | None = None, where: Numeric = True) -> None:
    dst[...] = src if where is True else _where(where, src, dst)


replaces("numpy", "putmask")(lambda a, mask, values: _copyto(a, values, where=mask))


@replaces("numpy", "polyval")
def _polyval(p: Numeric, x: Numeric) -> Numeric:
    x, (result, *rest) = as_array(x)[()], list(p)
    for coefficient in rest:
        result = result * x + coefficient
    return result if rest else result + 0 * x


@replaces("numpy", "diff")
def _diff(a: ArrayLike, n: int = 1, axis: int = -1, **ends: ArrayLike) -> Numeric:
    result = np.diff(objects(a), n, axis, **{key: objects(x) for key, x in ends.items()})
    of_bools = all(type_of(x) is bool for x in (a, *ends.values()))
    return each(lambda x: x % 2 != 0, result) if of_bools else result


@replaces("numpy", "pad")
def _pad(
    array: ArrayLike, pad_width: Numeric, mode: str = "constant", constant_values: Numeric = 0.0
) -> Numeric:
    entries = objects(array)
    labels = np.arange(entries.size).reshape(entries.shape)
    if mode in ("edge", "wrap", "reflect", "symmetric"):
        return entries.ravel()[np.pad(labels, pad_width, mode)]  # type: ignore[call-overload]
    if mode != "constant":
        raise NotImplementedError
    fills = objects(np.not_equal(constant_values, 0) if type_of(array) is bool else constant_values)
    ends = entries.size + np.arange(fills.size).reshape(fills.shape)
    return np.append(entries, fills)[np.pad(labels, pad_width, constant_values=ends)]


def _broadcast_call(function: Function, args: Value, keywords: dict[str, Value]) -> Numeric:
    together = np.broadcast(*map(objects, args))
    results = [calls.call(function, row, keywords) for row in together]
    return as_array(results).reshape(together.shape)[()]


@replaces("numpy.vectorize", "__call__")
def _vectorize(self: Value, *args: object, **keywords: object) -> Numeric:
    if self.excluded or self.signature:
        raise NotImplementedError
    return _broadcast_call(self.pyfunc, args, keywords)


@replaces("numba.np.ufunc.dufunc.DUFunc", "__call__")
def _numba_vectorize(self: Value, *args: object) -> Numeric:
    return _broadcast_call(self._dispatcher.py_func, args, {})


@replaces("numpy", "apply_along_axis")
def _apply_along_axis(
    function: Function, axis: int, a: ArrayLike, *args: object, **keywords: object
) -> Numeric:
    def one(row: ArrayLike) -> Numeric:
        return objects(heap().resolve_deep(calls.call(function, [wrapped(row), *args], keywords)))

    return np.apply_along_axis(one, axis, objects(a))
