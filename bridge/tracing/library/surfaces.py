"""Interpolation in several dimensions, by products of B-splines."""

from __future__ import annotations

import importlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from bridge.tracing.interpreter.indexing import gather
from bridge.tracing.library.registry import replaces
from bridge.tracing.library.tables import outside, require_inside, search
from bridge.tracing.values import Numeric, Value
from bridge.tracing.values.arrays import as_array, objects
from bridge.tracing.values.scalars import ArrayLike


def _basis(x: Numeric, knots: np.ndarray, degree: int, order: int) -> list[tuple[Numeric, Numeric]]:
    """The number and the value of each B-spline that is not 0 at x, or of a derivative of it."""
    first = search(np.r_[knots[degree + 1 : len(knots) - degree - 1], math.inf], x, "right")
    near = [gather(knots, first + k) for k in range(2 * degree + 1)]
    values: list[Numeric] = [float(order <= degree)]
    for k in range(1, degree + 1):  # de Boor's recurrence
        old, values = values, [0.0] * (k + 1)
        for j, value in enumerate(old):
            low, high = near[degree + 1 + j - k], near[degree + 1 + j]
            down, up = (-k, k) if k > degree - order else (high - x, x - low)
            values[j] = values[j] + value / (high - low) * down
            values[j + 1] = value / (high - low) * up
    return [(first + j, value) for j, value in enumerate(values)]


def _product(bases: Sequence[list[tuple[Numeric, Numeric]]], table: np.ndarray) -> Numeric:
    """The table may have further axes, which come last in the result."""
    trailing, total = table.shape[len(bases) :], 0.0
    entries = np.arange(math.prod(trailing)).reshape(trailing)
    for corner in itertools.product(*bases):
        place = 0
        for (index, _), length in zip(corner, table.shape, strict=False):
            place = place * length + index
        pair = place * entries.size, math.prod(value for _, value in corner)
        start, weight = (as_array(x)[(..., *[None] * len(trailing))] for x in pair)
        total = total + weight * gather(table, start + entries if trailing else start)
    return total


@replaces("scipy.interpolate", "bisplev")
def _bisplev(x: ArrayLike, y: ArrayLike, tck: Value, dx: int = 0, dy: int = 0) -> Numeric:
    return np.squeeze(_surface(tck, x, y, dx, dy, True))[()]


def _surface(tck: Value, x: ArrayLike, y: ArrayLike, dx: int, dy: int, grid: bool) -> Numeric:
    """FITPACK's, which is constant beyond its edges."""
    tx, ty, table, kx, ky = tck
    x, y = as_array(x), as_array(y)
    x, y = (x.reshape(-1, 1), y.reshape(1, -1)) if grid else (x, y)
    axes = (x, tx, kx, dx), (y, ty, ky, dy)
    bases = [_basis(np.clip(at, t[k], t[-k - 1]), t, k, order) for at, t, k, order in axes]
    return as_array(_product(bases, np.reshape(table, (len(tx) - kx - 1, -1))))


@replaces("scipy.interpolate.BivariateSpline", "__call__")
def _bivariate(
    self: Value, x: ArrayLike, y: ArrayLike, dx: int = 0, dy: int = 0, grid: bool = True
) -> Numeric:
    return _surface((*self.tck, *self.degrees), x, y, dx, dy, grid)


replaces("scipy.interpolate.BivariateSpline", "ev")(
    lambda self, xi, yi, dx=0, dy=0: _bivariate(self, xi, yi, dx, dy, False)
)


@replaces("scipy.interpolate.RegularGridInterpolator", "__call__")
def _regular_grid(self: Value, xi: ArrayLike) -> Numeric:
    points = np.stack(np.broadcast_arrays(*map(objects, xi)), -1) if type(xi) is tuple else xi
    points = as_array(points)
    if type(xi) is not tuple and points.ndim < 2:
        points = points.reshape(-1, len(self.grid))
    axes = list(zip(np.moveaxis(points, -1, 0), self.grid, strict=True))
    table = np.asarray(self.values)
    if self.method == "linear":
        bases = [_basis(x, np.r_[grid[0], grid, grid[-1]], 1, 0) for x, grid in axes]
    elif self.method == "nearest":
        bases = [[(search((grid[:-1] + grid[1:]) / 2, x), 1.0)] for x, grid in axes]
    elif self.method in ("slinear", "cubic", "quintic"):
        table, splines = self._spline.c, zip(axes, self._spline.t, self._spline.k, strict=True)
        bases = [_basis(x, knots, int(degree), 0) for (x, _), knots, degree in splines]
    else:
        raise NotImplementedError
    result = _product(bases, table)
    for x, grid in axes:
        if self.bounds_error:
            require_inside(x, grid)
        elif self.fill_value is not None:
            result = outside(x, grid, result, self.fill_value, self.fill_value)
    return result


@replaces("scipy.interpolate", "interpn")
def _interpn(points: Value, values: Value, xi: ArrayLike, *args: Value, **more: Value) -> Numeric:
    scipy = importlib.import_module("scipy.interpolate")
    return _regular_grid(scipy.RegularGridInterpolator(points, values, *args, **more), xi)
