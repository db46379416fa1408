"""Library functions that are linear in their array: stencils, filters and quadratures."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from typing import Literal

import numpy as np

from bridge.tracing.library.linear import matmul, solve, tensordot
from bridge.tracing.library.reductions import total
from bridge.tracing.library.registry import FUNCTIONS, replaces
from bridge.tracing.values import Numeric, Value
from bridge.tracing.values.arrays import as_array, concrete, objects, type_of
from bridge.tracing.values.scalars import ArrayLike
from bridge.tracing.values.sparse import Sparse, is_sparse

# A linear function is found by calling it on each unit vector. Its matrix is then 128 MiB.
LARGEST_PROBED = 4096


def affine(function: Callable[[np.ndarray], Numeric], x: ArrayLike) -> Numeric:
    """`function(x)`, for a function of an array that is linear apart from a constant."""
    x = as_array(x)
    if x.size > LARGEST_PROBED:
        raise NotImplementedError
    is_complex = type_of(x) is complex
    probe = np.zeros(x.shape, complex if is_complex else float)
    offset, units = np.array(function(probe.copy())), probe.reshape(-1).view(float)
    matrix = np.empty((offset.size, units.size), offset.dtype)
    for k in range(units.size):
        units[k] = 1
        matrix[:, k] = (function(probe.copy()) - offset).ravel()
        units[k] = 0
    values = np.stack([x.real.ravel(), x.imag.ravel()], axis=1) if is_complex else x
    return (matmul(matrix, values.ravel()) + offset.ravel()).reshape(offset.shape)[()]


def _linear_in(module: str, names: str, position: int = 0) -> None:
    def register(name: str) -> None:
        def traced(*args: Value, **keywords: Value) -> Numeric:
            function = getattr(importlib.import_module(module), name)
            if len(args) <= position:  # It was given by name.
                bound = inspect.signature(function).bind(*args, **keywords)
                args, keywords = bound.args, bound.kwargs
            use = f"as a setting of {module}.{name}"
            known = {key: concrete(x, use) for key, x in keywords.items() if key != "output"}
            before, after = concrete(args[:position], use), concrete(args[position + 1 :], use)
            result = affine(lambda x: function(*before, x, *after, **known), args[position])
            if isinstance(keywords.get("output"), np.ndarray):
                keywords["output"][...] = result
            return result

        FUNCTIONS[f"{module}.{name}"] = traced

    for name in names.split():
        register(name)


_linear_in("scipy.fft", "dct idct dst idst dctn idctn dstn idstn")
_linear_in("scipy.fftpack", "dct idct dst idst rfft irfft")
_linear_in("scipy.ndimage", "laplace convolve correlate convolve1d correlate1d")
_linear_in("scipy.ndimage", "gaussian_filter gaussian_filter1d uniform_filter uniform_filter1d")
_linear_in("scipy.signal", "convolve convolve2d correlate2d fftconvolve")
_linear_in("scipy.spatial.distance", "squareform")
_linear_in("scipy.integrate", "simpson")
_linear_in("scipy.linalg", "lu_solve cho_solve solve_triangular", position=1)
_linear_in("scipy.linalg", "solve_banded", position=2)
for _module in ("builtins", "scipy.sparse.linalg"):
    replaces(f"{_module}.SuperLU", "solve")(lambda factors, b: affine(factors.solve, b))


@replaces("scipy.sparse.linalg.linsolve", "spsolve")
def _spsolve(a: Numeric, b: Numeric) -> Numeric:
    return solve(a.toarray() if is_sparse(a) or type(a) is Sparse else a, b)


@replaces("numpy", "gradient")
def _gradient(
    f: ArrayLike, *spacings: ArrayLike, axis: int | None = None, edge_order: Literal[1, 2] = 1
) -> Numeric:
    f = as_array(f)
    axes = range(f.ndim) if axis is None else np.atleast_1d(axis).tolist()
    spacings = spacings * len(axes) if len(spacings) == 1 else spacings or (1.0,) * len(axes)
    results = []
    for k, spacing in zip(axes, spacings, strict=True):
        uniform = not objects(spacing).ndim
        grid = 1.0 if uniform else concrete(spacing, "as a grid")
        stencil = np.gradient(np.eye(f.shape[k]), grid, axis=0, edge_order=edge_order)
        slope = np.moveaxis(tensordot(stencil, f, (1, k)), 0, k)
        results.append(slope / spacing if uniform else slope)
    return results[0] if len(results) == 1 else tuple(results)


def _trapezoids(y: ArrayLike, x: Numeric, dx: Numeric, axis: int) -> Numeric:
    y = np.moveaxis(as_array(y), axis, -1)
    if x is not None:
        dx = np.diff(np.moveaxis(as_array(x), axis if np.ndim(x) > 1 else 0, -1))
    return dx * (y[..., 1:] + y[..., :-1]) / 2


@replaces("numpy", "trapezoid trapz")
@replaces("scipy.integrate", "trapezoid")
def _trapezoid(y: Numeric, x: Numeric = None, dx: Numeric = 1.0, axis: int = -1) -> Numeric:
    return total(_trapezoids(y, x, dx, axis), -1)


@replaces("scipy.integrate", "cumulative_trapezoid")
def _cumulative(
    y: Numeric,
    x: Numeric = None,
    dx: Numeric = 1.0,
    axis: int = -1,
    initial: ArrayLike | None = None,
) -> Numeric:
    areas = np.cumsum(_trapezoids(y, x, dx, axis), -1)
    if initial is not None:
        areas = np.concatenate([np.zeros((*areas.shape[:-1], 1)), areas], -1)
    return np.moveaxis(areas, -1, axis)


@replaces("numpy", "convolve")
def _convolve(a: Numeric, v: Numeric, mode: Value = "full") -> Numeric:
    return np.convolve(objects(as_array(a)), objects(as_array(v)), mode)
