"""Interpolation. A table stays data: the graph has one search, and loads for the piece found."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np

from bridge.graph import nodes
from bridge.graph.evaluate import evaluate
from bridge.structure import ArrayPartition
from bridge.structure.piecewise import piecewise
from bridge.tracing.interpreter import calls
from bridge.tracing.interpreter.indexing import gather
from bridge.tracing.library.registry import replaces
from bridge.tracing.refusals import Untraceable
from bridge.tracing.session import session
from bridge.tracing.values import Function, Numeric, Value
from bridge.tracing.values.arrays import (
    array_node,
    as_array,
    concrete,
    each,
    is_traced,
    number,
    objects,
)
from bridge.tracing.values.scalars import ArrayLike, Real, truth, where

# Values from p of a spline that is built inside a model. A call reads each, so more are frozen.
MOST_COMBINED = 32
_UNSORTED = "the points of this table are not in increasing order"
_OUT_OF_BOUNDS = "a value is outside the range of the interpolation"


def search(a: ArrayLike, v: ArrayLike, side: str = "left") -> Numeric:
    knots = array_node(a)
    if session().parameter_slots(knots) is not None:
        points = evaluate(nodes.items(knots), {"p": session().parameters}) if is_traced(a) else a
        if np.any(np.diff(np.asarray(points, float)) < 0):
            raise Untraceable(_UNSORTED, "Sort them.")
    if not is_traced((a, v)):
        return np.searchsorted(a, v, side)  # type: ignore[call-overload]
    found = each(lambda x: Real(nodes.search(knots, x.node, side), int), v)
    if session().parameter_slots(knots) is None:
        # Points from the state need only be in order about v, so a plateau may ripple.
        below = np.maximum.accumulate(as_array([-math.inf, *as_array(a)]))
        above = np.minimum.accumulate(as_array([math.inf, *as_array(a)[::-1]]))[::-1]
        mixed = (gather(below, found) > v) | (gather(above, found) < v)
        session().undefined_if(truth(np.any(mixed)))
    return found


@replaces("numpy", "searchsorted")
def _searchsorted(a: ArrayLike, v: ArrayLike, side: str = "left") -> Numeric:
    """NaN, a missing value in `p`, sorts last. To test the state too would add switches."""

    def place(x: Real, found: Real) -> Numeric:
        return where(x != x, objects(a).size, found) if session().parameter_slots(x.node) else found

    if not len(as_array(a)):
        return np.full(objects(v).shape, 0)[()]
    return each(place, v, search(a, v, side)) if is_traced(v) else search(a, v, side)


# Both only ask whether one number is less, so the left one puts NaN first.
replaces("bisect", "bisect_left")(lambda a, x: search(as_array(a), x, "left"))
replaces("bisect", "bisect_right")(lambda a, x: _searchsorted(as_array(a), x, "right"))


@replaces("numpy", "digitize")
def _digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Numeric:
    return _searchsorted(bins, x, "left" if right else "right")


def _rows(table: np.ndarray, piece: Numeric) -> Numeric:
    """`table[piece]`, for pieces that are known to be in range."""
    columns = table.reshape(len(table), -1).T
    values = np.moveaxis(as_array([gather(column, piece) for column in columns]), 0, -1)
    return values.reshape(np.shape(piece) + table.shape[1:])[()]


def _trailing(x: ArrayLike, count: int) -> Numeric:
    return as_array(x)[(..., *[None] * count)][()]


def _polynomials(
    x: ArrayLike, piece: ArrayLike, origins: np.ndarray, coefficients: Sequence[np.ndarray]
) -> Numeric:
    """Each piece's polynomial in x - origin, with its coefficients from the highest power down."""
    offset = _trailing(x - gather(origins, piece), coefficients[0].ndim - 1)
    result = _rows(coefficients[0], piece)
    for coefficient in coefficients[1:]:
        result = result * offset + _rows(coefficient, piece)
    return result


@replaces("numpy", "interp")
def _interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
    period: ArrayLike | None = None,
) -> Numeric:
    x = as_array(x)[()]
    xp, fp = (as_array(a) if is_traced(a) else np.asarray(a) * 1.0 for a in (xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape:
        raise ValueError("xp and fp must be one-dimensional and of one length")
    if period is not None:
        period = abs(concrete(period, "as a period"))
        xp = concrete(xp, "as the points of a periodic table") % period
        order = np.argsort(xp)[[-1, *range(len(xp)), 0]]
        xp, fp = xp[order] + period * np.r_[-1, np.zeros(len(xp)), 1], fp[order]
        return _interp(x % period, xp, fp)
    after = search(xp, x, "right")
    if is_traced((xp, fp)):
        x0, x1, y0, y1 = (gather(a, k) for a in (xp, fp) for k in (after - 1, after))
        result = y0 + each(where, x1 > x0, (y1 - y0) / (x1 - x0), 0.0) * (x - x0)
    else:
        # A flat piece at each end does the clamping.
        slopes = np.r_[0, np.where(np.diff(xp) > 0, np.diff(fp) / np.diff(xp), 0), 0]
        origins, values = np.r_[xp[0], xp], np.r_[fp[0], fp]
        result = _polynomials(x, after, origins, [slopes, values])
        if not np.isfinite(slopes).all():  # A point beside a gap keeps its value.
            result = each(where, x == gather(origins, after), gather(values, after), result)
    result = result if left is None else each(where, x < xp[0], left, result)
    return result if right is None else each(where, x > xp[-1], right, result)


def _spline(x: ArrayLike, breaks: np.ndarray, degree: int, derivative: Function) -> Numeric:
    """A spline from its Taylor series on each piece. `derivative(points, n)` has points first."""
    breaks = np.unique(breaks)
    middles = (breaks[:-1] + breaks[1:]) / 2
    terms = [derivative(middles, n) / math.factorial(n) for n in range(max(degree, 0), -1, -1)]
    inner = breaks[1:-1]
    piece = search(inner, x, "right") if len(inner) else each(lambda _: number(0), x)
    return _polynomials(x, piece, middles, terms)


def outside(x: Numeric, ends: Numeric, result: Numeric, below: Numeric, above: Numeric) -> Numeric:
    x = _trailing(x, np.ndim(result) - np.ndim(x))
    return each(where, x < ends[0], below, each(where, x > ends[-1], above, result))


def require_inside(x: Numeric, ends: Numeric) -> None:
    beyond = np.any((x < ends[0]) | (x > ends[-1]))
    session().raise_if(truth(beyond), ValueError(_OUT_OF_BOUNDS))


def _placed(result: Numeric, x: Numeric, axis: int) -> Numeric:
    """With the axes of x where the table had its axis of interpolation."""
    count = np.ndim(x)
    return (
        np.moveaxis(result, range(count), range(axis, axis + count)) if count and axis else result
    )


def _piecewise(
    spline: Value,
    breaks: np.ndarray,
    degree: int,
    x: ArrayLike,
    nu: int = 0,
    extrapolate: bool | str | None = None,
) -> Numeric:
    x, low, high = as_array(x)[()], breaks.min(), breaks.max()
    extrapolate = spline.extrapolate if extrapolate is None else extrapolate
    if extrapolate == "periodic":
        x = low + (x - low) % (high - low)
    result = _spline(
        x, breaks, degree - nu, lambda at, n: np.moveaxis(spline(at, n + nu), spline.axis, 0)
    )
    if not extrapolate:
        result = outside(x, (low, high), result, math.nan, math.nan)
    return _placed(result, x, spline.axis)


@replaces("scipy.interpolate.PPoly", "__call__")
@replaces("scipy.interpolate.BPoly", "__call__")
def _piecewise_polynomial(self: Value, *args: Value, **keywords: Value) -> Numeric:
    return _piecewise(self, self.x, len(self.c) - 1, *args, **keywords)


@replaces("scipy.interpolate.BSpline", "__call__")
def _b_spline(self: Value, *args: Value, **keywords: Value) -> Numeric:
    return _piecewise(self, self.t[self.k : len(self.t) - self.k], self.k, *args, **keywords)


@replaces("scipy.interpolate", "splev")
def _splev(x: Numeric, tck: Numeric, der: int = 0, ext: int = 0) -> Numeric:
    scipy = importlib.import_module("scipy.interpolate")
    spline = tck if isinstance(tck, scipy.BSpline) else scipy.BSpline(*concrete(tck, "as a spline"))
    x, ends = as_array(x)[()], (spline.t[spline.k], spline.t[-spline.k - 1])
    if ext == 2:
        require_inside(x, ends)
    result = _b_spline(spline, np.clip(x, *ends) if ext == 3 else x, der)
    return outside(x, ends, result, 0.0, 0.0) if ext == 1 else result


@replaces("scipy.interpolate.UnivariateSpline", "__call__")
def _univariate_spline(self: Value, x: Numeric, nu: int = 0, ext: Value = None) -> Numeric:
    modes = {None: self.ext, "extrapolate": 0, "zeros": 1, "raise": 2, "const": 3}
    return _splev(x, self._eval_args, nu, modes[ext] if ext in modes else ext)  # noqa: SIM401


@replaces("scipy.interpolate.interp1d", "__call__")
def _interp1d(self: Value, x: ArrayLike) -> Numeric:
    x, knots, axis = as_array(x)[()], np.asarray(self.x, float), self.axis % self.y.ndim
    values = np.moveaxis(self.y, axis, 0)
    is_step = self._kind == "previous" or (self._kind == "spline" and self._spline.k == 0)
    if self._kind in ("nearest", "nearest-up"):
        side = "left" if self._kind == "nearest" else "right"
        result = _rows(values, search((knots[:-1] + knots[1:]) / 2, x, side))
    elif is_step:
        result = _rows(values, search(knots[1:], x, "right"))
    elif self._kind == "next":
        result = _rows(values, search(knots[:-1], x, "left"))
    elif self._kind == "linear":
        slopes = (np.diff(values, axis=0).T / np.diff(knots)).T
        piece = search(np.r_[knots[1:-1], math.inf], x, "right")
        result = _polynomials(x, piece, knots[:-1], [slopes, values[:-1]])
    else:
        result = _b_spline(self._spline, x, extrapolate=True).reshape(
            np.shape(x) + values.shape[1:]
        )[()]
    if self.bounds_error:
        require_inside(x, knots)
    elif self._kind in ("previous", "next") or not self._extrapolate:
        result = outside(x, knots, result, self(-math.inf), self(math.inf))
    return _placed(result, x, axis)


@replaces("scipy.interpolate", "interp1d")
def _traced_interp1d(
    x: ArrayLike,
    y: ArrayLike,
    kind: str = "linear",
    *,
    bounds_error: bool | None = None,
    fill_value: ArrayLike = math.nan,
) -> Numeric:
    """One that is built inside the model, from parameters or from the state."""
    if objects(y).ndim != 1:
        raise NotImplementedError
    x, y, extends = as_array(x), as_array(y), isinstance(fill_value, str)
    curve: Function = partial(_interp, xp=x, fp=y)
    if kind != "linear":
        curve = _Combination("interp1d", x, y, kind, 0, fill_value="extrapolate")
        x = np.sort(concrete(x, "as the points of a table"))
    elif session().parameter_slots(array_node(x)) is None:  # Those from p are checked beforehand.
        session().raise_if(truth(np.any(np.diff(x) < 0)), ValueError(_UNSORTED))
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value, fill_value)

    def interpolate(at: ArrayLike) -> Numeric:
        at = as_array(at)[()]
        if extends and kind == "linear":
            lines = (y[k] + (at - x[k]) * (y[k + 1] - y[k]) / (x[k + 1] - x[k]) for k in (0, -2))
            return outside(at, x, curve(at), *lines)
        if not extends and bounds_error in (None, True):
            require_inside(at, x)
        elif not extends:
            return outside(at, x, curve(at), *fills)
        return curve(at)

    return interpolate


class _Combination:
    """A spline that is built inside the model: the sum of those through each unit vector."""

    def __init__(
        self, name: str, x: ArrayLike, y: ArrayLike, *args: Value, **keywords: Value
    ) -> None:
        make = getattr(importlib.import_module("scipy.interpolate"), name)
        self._y, settings = as_array(y).copy(), [*args, *keywords.values()]
        plain = all(isinstance(k, str | int | None) and k != "periodic" for k in settings)
        fixed = session().parameter_slots(array_node(self._y.real)) is not None
        if self._y.ndim != 1 or not plain or (fixed and len(self._y) > MOST_COMBINED):
            raise NotImplementedError
        self._make = lambda values: make(
            concrete(x, "as the points of a spline"), values, *args, **keywords
        )
        self._basis = self._make(np.eye(len(self._y)))

    def __call__(self, *args: Value, **keywords: Value) -> Numeric:
        return np.sum(calls.call(self._basis, args, keywords) * self._y, -1)

    def __getattr__(self, name: str) -> Value:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._make(concrete(self._y, f"for a spline's {name}")), name)


for _name in ("CubicSpline", "make_interp_spline"):
    replaces("scipy.interpolate", _name)(partial(_Combination, _name))


@replaces("xarray.core.dataarray.DataArray", "interp")
@replaces("xarray.core.dataset.Dataset", "interp")
def _labelled_interp(
    self: Value, coords: Value = None, method: str = "linear", kwargs: Value = None, **named: Value
) -> Value:
    """At one point. Where dimensions are left, arithmetic would need their labels."""
    scipy, at = importlib.import_module("scipy.interpolate"), coords or named
    if hasattr(self, "data_vars"):
        return XarrayValues(**{k: _labelled_interp(x, at, method, kwargs) for k, x in self.items()})
    at, session().met_xarray = {k: x for k, x in at.items() if k in self.dims}, True
    if not at:
        return self
    axes, values = [self[k].values for k in at], self.transpose(*at, ...).values
    if any(x.dtype.kind not in "iuf" for x in axes) or any(map(np.ndim, at.values())):
        raise NotImplementedError
    settings, point = {"bounds_error": False, **(kwargs or {})}, [*at.values()]
    if len(at) == 1:
        found = _interp1d(scipy.interp1d(*axes, values, method, axis=0, **settings), *point)
    else:
        grid = scipy.RegularGridInterpolator(axes, values, method, **settings)
        found = calls.call(grid, [[point]], {})[0]
    return XarrayValues(values=found, data=found, to_numpy=found.copy) if np.ndim(found) else found


@replaces("xarray.core.dataarray.DataArray", "sel")
@replaces("xarray.core.dataset.Dataset", "sel")
def _labelled_sel(self: Value, coords: Value = None, method: str = "", **named: Value) -> Value:
    at, kinds = coords or named, {"nearest": "nearest-up", "ffill": "previous", "pad": "previous"}
    if method not in kinds or len(at) > 1 or not self.get_index(*at).is_monotonic_increasing:
        raise NotImplementedError
    return _labelled_interp(self, at, kinds[method], {"fill_value": "extrapolate"})


class XarrayValues(SimpleNamespace):
    def __getitem__(self, name: str) -> Value:
        return vars(self)[name]


@replaces("bridge.results.solutions.Solution", "__call__")
def _solution(self: Value, t: ArrayLike, idxs: Value = None) -> Numeric:
    def part(pick: Function) -> Numeric:
        found = pick(self(self.t_final, idxs))
        if isinstance(found, dict):
            return {key: part(lambda x, key=key: pick(x)[key]) for key in found}
        if isinstance(found, ArrayPartition):
            return ArrayPartition(*(part(lambda x, k=k: pick(x).x[k]) for k in range(len(found.x))))
        if (form := piecewise(self, lambda times: pick(self(times, idxs)))) is self:
            raise NotImplementedError
        return calls.call(form, [t], {})

    return part(lambda x: x)


@replaces("scipy.integrate.common.OdeSolution", "__call__")
def _dense_output(self: Value, t: ArrayLike) -> Numeric:
    return calls.call(piecewise(self), [t], {})
