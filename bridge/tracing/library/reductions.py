"""NumPy's reductions, running totals and sorting."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bridge.graph import nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.nodes import Node
from bridge.tracing.interpreter.calls import note_created
from bridge.tracing.library.registry import UFUNCS, replaces
from bridge.tracing.refusals import traced_shape
from bridge.tracing.session import session
from bridge.tracing.values import Axis, DType, Function, Numeric, Value, scalars
from bridge.tracing.values.arrays import (
    SHORTEST_SEARCHED,
    Masked,
    as_array,
    counted,
    each,
    number,
    objects,
    true_run,
    type_of,
    wrapped,
)
from bridge.tracing.values.scalars import ArrayLike, Number, Real

RowFunction = Callable[[list[Numeric]], Numeric]

_NEUTRAL = {
    **{"add": 0, "multiply": 1, "logical_and": True, "logical_or": False, "hypot": 0.0},
    **{"maximum": -math.inf, "fmax": -math.inf, "minimum": math.inf, "fmin": math.inf},
}


def along(function: RowFunction, a: ArrayLike, axis: Axis, keepdims: bool = False) -> Numeric:
    """`function` of the lifted entries along the axes, for each place on the other axes."""
    entries = objects(a)
    axes = normalize_axis_tuple(range(entries.ndim) if axis is None else axis, entries.ndim)
    kept = [k for k in range(entries.ndim) if k not in axes]
    shape = [entries.shape[k] for k in kept]
    rows = entries.transpose(*kept, *axes).reshape(math.prod(shape), -1 if entries.size else 0)
    result = as_array([function(list(map(number, row))) for row in rows]).reshape(shape)
    return np.expand_dims(result, axes) if keepdims else result[()]


@replaces("ufunc", "reduce")
def _reduce(
    name: str,
    a: Numeric,
    axis: Axis = 0,
    dtype: DType = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: Numeric = True,
) -> Numeric:
    if type(a) is tuple and axis is None and [*map(type, a)] == [Masked]:  # as from np.where
        (a,) = a
    if where is not True:
        a = each(scalars.where, where, a, _NEUTRAL[name])
    if type(a) is Masked:
        if axis not in (0, None) and as_array(a.values).ndim > 1:
            return Masked(a.conditions, _reduce(name, a.values, axis, dtype, keepdims, initial))
        a = a if name.startswith("logical") else a.reduced()
        if math.isinf(_NEUTRAL[name]) and initial is None:
            session().raise_if((a.count() == 0).node, ValueError("the selection is empty"))
        blank: Numeric = _NEUTRAL[name]
        if math.isinf(blank) and type_of(a.values) is int:  # The result may serve as an index.
            blank = Real(nodes.const(blank), int)
        a = each(scalars.where, a.mask(), a.values, blank)
    start = [] if initial is None else [number(initial)]
    if name.startswith("logical"):
        start.append(number(_NEUTRAL.get(name, False)))

    def fold(row: list[Numeric]) -> Numeric:
        if not start and not row and math.isinf(_NEUTRAL.get(name, math.inf)):
            raise ValueError(f"cannot take the {name} of an empty array")
        if name == "add" and not start and (run := true_run(_nodes(row))):
            return number(run[1] - run[0])
        row = list(map(counted, row)) if name in ("add", "multiply") else row
        return reduce(UFUNCS[name], [*start, *row] or [number(_NEUTRAL[name])])

    return along(fold, a, axis, keepdims)


def _reduction(name: str) -> Function:
    return lambda a, axis=None, **keywords: _reduce(name, a, axis, **keywords)


_is_number = partial(each, lambda x: x == x)
total = replaces("numpy", "sum")(_reduction("add"))
replaces("numpy", "prod")(_reduction("multiply"))
replaces("numpy", "max amax")(_reduction("maximum"))
replaces("numpy", "min amin")(_reduction("minimum"))
replaces("numpy", "nanmax")(_reduction("fmax"))
replaces("numpy", "nanmin")(_reduction("fmin"))
replaces("numpy", "any")(_reduction("logical_or"))
replaces("numpy", "all")(_reduction("logical_and"))
_nansum = replaces("numpy", "nansum")(lambda a, axis=None: total(a, axis, where=_is_number(a)))
replaces("numpy", "count_nonzero")(lambda a, axis=None: total(each(lambda x: x != 0, a), axis))
replaces("numpy", "ptp")(
    lambda a, axis=None: _reduce("maximum", a, axis) - _reduce("minimum", a, axis)
)


@replaces("numpy", "mean")
def _mean(a: ArrayLike, axis: Axis = None, dtype: DType = None, keepdims: bool = False) -> Numeric:
    a = a.reduced() if type(a) is Masked else a
    ones = each(lambda x: number(1), a)
    return total(a, axis, keepdims=keepdims) / total(ones, axis, keepdims=keepdims)


@replaces("numpy", "average")
def _average(a: Numeric, axis: Value = None, weights: Numeric = None) -> Numeric:
    if weights is None:
        return _mean(a, axis)
    a, weights = as_array(a), as_array(weights)
    if weights.shape != a.shape:
        weights = np.broadcast_to(np.moveaxis(weights[(None,) * (a.ndim - 1)], -1, axis), a.shape)
    return total(a * weights, axis) / total(weights, axis)


@replaces("numpy", "var")
def _variance(a: Numeric, axis: Axis = None, ddof: int = 0, keepdims: bool = False) -> Numeric:
    def variance(row: list[Numeric]) -> Numeric:
        mean = sum(row) / len(row)
        return sum(squared(x - mean) for x in row) / (len(row) - ddof)

    return along(variance, a, axis, keepdims)


def squared(x: Number) -> Numeric:
    """The square of the modulus, without its square root."""
    return x * x if type(x) is Real else x.real * x.real + x.imag * x.imag


replaces("numpy", "std")(lambda *args, **keywords: np.sqrt(_variance(*args, **keywords)))


@replaces("numpy", "cov")
def _covariance(
    m: Numeric, y: Numeric = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Numeric:
    given = [as_array(x) for x in (m, y) if x is not None]
    rows = np.vstack([x if rowvar else x.T for x in given])
    rows = rows - _mean(rows, 1, keepdims=True)
    count = rows.shape[1] - (1 - bias if ddof is None else ddof)
    return np.squeeze(rows @ np.conj(rows).T / count)[()]


@replaces("numpy", "corrcoef")
def _correlation(x: Numeric, y: Numeric = None, rowvar: bool = True) -> Numeric:
    found = np.atleast_2d(as_array(_covariance(x, y, rowvar)))
    spreads = np.sqrt(np.real(np.diagonal(found)))
    return np.squeeze(found / spreads[:, None] / spreads)[()]


def _nodes(row: list[Numeric]) -> list[Node]:
    return [x.node for x in row] if all(type(x) is Real for x in row) else []


def _nearest(distances: list[Node]) -> Real | None:
    """Where the least of `abs(points - x)` is, by searching, for many points that rise."""
    gaps = [x.args[0] for x in distances if x.op == "abs"]
    if not SHORTEST_SEARCHED <= len(gaps) == len(distances):
        return None
    # Whatever the sign. A difference from 0 has been simplified to x.
    pairs = [x.args if x.op == "sub" else (x, nodes.ZERO) for x in gaps]
    x = next((y for y in pairs[0] if all(y in pair for pair in pairs)), nodes.ZERO)
    points, tracing = nodes.pack(b if a is x else a for a, b in pairs), session()
    slots = tracing.parameter_slots(points)
    if slots is None or tracing.parameter_slots(x) is not None:
        return None
    values = evaluate(nodes.items(points), {"p": tracing.parameters})
    # Those from p must then be in order in each trajectory, which only times can be expected to be.
    if not (np.diff(values) > 0).all() or (slots and nodes.inputs([x], {"u"})):
        return None
    if not slots:
        return Real(nodes.search(nodes.table((values[1:] + values[:-1]) / 2), x, "left"), int)
    after = nodes.search(points, x, "left")
    low, high = nodes.load(points, after - 1), nodes.load(points, after)
    nearer = scalars.select(nodes.apply("le", x, 0.5 * (low + high)), low, high)
    return Real(nodes.search(points, nearer, "left"), int)  # the first, if some are equal


def _position(sign: int, a: Numeric, axis: Axis = None) -> Numeric:
    if type(a) is Masked:
        raise traced_shape()

    def first_best(row: list[Numeric]) -> Numeric:
        if run := true_run(found := _nodes(row)):
            first = run[0] if sign > 0 else scalars.where(run[0] > 0, 0, run[1])
            return number(scalars.where(first < len(row), first, 0))
        if sign < 0 and (nearest := _nearest(found)) is not None:
            return nearest
        best, at = row[0], number(0)
        for k, x in enumerate(row[1:], 1):
            wins = ~(x <= best if sign > 0 else x >= best) & (best == best)  # as a NaN does
            best, at = scalars.where(wins, x, best), scalars.where(wins, k, at)
        return at

    return along(first_best, a, axis)


replaces("numpy", "argmax")(partial(_position, 1))
replaces("numpy", "argmin")(partial(_position, -1))


def _rowwise(function: RowFunction, a: ArrayLike, axis: int | None) -> Numeric:
    entries = objects(a).ravel() if axis is None else objects(a)
    return wrapped(
        np.apply_along_axis(
            lambda row: objects(function(list(map(number, row)))), axis or 0, entries
        )
    )


@replaces("ufunc", "accumulate")
def _accumulate(name: str, a: ArrayLike, axis: int | None = 0, dtype: DType = None) -> Numeric:
    return _rowwise(
        lambda row: list(itertools.accumulate(map(counted, row), UFUNCS[name])), a, axis
    )


replaces("numpy", "cumsum")(lambda a, axis=None, dtype=None: _accumulate("add", a, axis))
replaces("numpy", "cumprod")(lambda a, axis=None, dtype=None: _accumulate("multiply", a, axis))


def sorting_network(count: int) -> list[int]:
    """Each k at which to order entries k and k + 1: odd-even transposition, a stable sort."""
    session().reserve(count**2)
    return [k for turn in range(count) for k in range(turn % 2, count - 1, 2)]


def _ordered(row: list[Numeric]) -> tuple[list[Numeric], list[Numeric]]:
    """The values in order, and where each was."""
    columns = list(row), [number(k) for k in range(len(row))]
    for k in sorting_network(len(row)):
        first, second = columns[0][k : k + 2]
        swap = ~(first <= second) & (second == second)  # NaN goes last
        for column in columns:
            a, b = column[k : k + 2]
            column[k : k + 2] = scalars.where(swap, b, a), scalars.where(swap, a, b)
    return columns


replaces("numpy", "sort")(lambda a, axis=-1, kind=None: _rowwise(lambda r: _ordered(r)[0], a, axis))
replaces("numpy", "argsort")(
    lambda a, axis=-1, kind=None: _rowwise(lambda r: _ordered(r)[1], a, axis)
)


@replaces("numpy", "quantile")
def _quantile(a: Numeric, q: Numeric, axis: Axis = None) -> Numeric:
    def between(row: list[Numeric]) -> Numeric:
        row = _ordered(row)[0]
        found = np.interp(q * (len(row) - 1), np.arange(len(row)), as_array(row))
        return scalars.where(row[-1] == row[-1], found, math.nan)

    if np.ndim(q):
        raise NotImplementedError
    return along(between, a, axis)


replaces("numpy", "median")(lambda a, axis=None: _quantile(a, 0.5, axis))
replaces("numpy", "percentile")(lambda a, q, axis=None: _quantile(a, np.divide(q, 100), axis))
replaces("numpy", "isin")(lambda a, values: np.any(as_array(a)[..., None] == np.ravel(values), -1))
replaces("numpy", "nanmean")(lambda a, axis=None: _nansum(a, axis) / total(_is_number(a), axis))


@replaces("numpy", "bincount")
def _bincount(x: Numeric, weights: Numeric = None, minlength: int = 0) -> Numeric:
    bins = [int(k) for k in x]
    totals = note_created(as_array(np.zeros(max(max(bins, default=-1) + 1, minlength))))
    np.add.at(totals, bins, 1 if weights is None else weights)
    return totals
