"""An interpolant or a solution as plain numbers, which may then differ between trajectories."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bridge.structure.arrays import Array, Structured


@dataclass
class Piecewise:
    """Polynomials between the breaks, and one beyond each end. `like` has the shape of a value."""

    breaks: Array
    coefficients: Array  # flat, by piece, by falling power and by entry
    like: Array
    axis: int  # where the axes of `x` go among those of a value

    def __call__(self, x: Structured) -> Structured:
        x, count, width = np.asarray(x), len(self.breaks), np.size(self.like)
        piece = np.searchsorted(self.breaks, x, "right") - (x == self.breaks[-1])
        inner = np.clip(piece, 1, count - 1)
        low, high = (np.take(self.breaks, inner - k, mode="clip") for k in (1, 0))
        terms = len(self.coefficients) // (count + 1)
        places = np.expand_dims(piece * terms, -1) + np.arange(width)
        value = np.take(self.coefficients, places, mode="clip")
        for start in range(width, terms, width):
            term = np.take(self.coefficients, places + start, mode="clip")
            value = value * np.expand_dims((x - low) / (high - low) * 2 - 1, -1) + term
        value = value.reshape(x.shape + np.shape(self.like))
        if x.ndim and np.ndim(self.like):
            return np.moveaxis(value, range(x.ndim), range(self.axis, self.axis + x.ndim))
        return value[()]


def piecewise(function: Structured, values: Callable[[Array], Array] | None = None) -> Structured:
    """`function` as a Piecewise, if it is one of those kinds. `values` stands in for calling it."""
    if not callable(function) or not (form := _form(function)):
        return function
    breaks, degree, axis = np.unique(np.asarray(form[0], float)), *form[1:]
    shares = np.polynomial.chebyshev.chebpts1(degree + 1) if degree else -np.ones(1)

    def fitted(shares: Array, pieces: slice) -> Array:
        points = breaks[:-1][pieces] + (shares[:, None] + 1) / 2 * np.diff(breaks)[pieces]
        found = np.moveaxis(np.asarray((values or function)(points.ravel())), axis, 0)
        solved = np.linalg.solve(np.vander(shares), found.reshape(len(shares), -1))
        return solved.reshape(*points.shape, *found.shape[1:]).swapaxes(0, 1)

    parts = [inside := fitted(shares, slice(None))]
    for shift, end in ((-3, slice(1)), (3, slice(-1, None))):
        try:
            parts.insert(shift + 3, fitted(shares + shift, end))
        except ValueError:  # It has no values out there.
            parts.insert(shift + 3, inside[:1] * np.nan)
    like = np.zeros(inside.shape[2:])
    return Piecewise(breaks, np.concatenate(parts).ravel(), like, axis % (like.ndim + 1))


def _form(f: Structured) -> tuple[Array, int, int] | None:
    """Its breaks, its degree, and the axis of the points in its result."""
    kinds = {x.__name__ for x in type(f).__mro__ if x.__module__.startswith(("scipy.", "bridge."))}
    if "Solution" in kinds and hasattr(pieces := f._interpolant, "starts"):
        return np.r_[pieces.starts, f.t_final], len(pieces.terms) - 1, 0
    if "OdeSolution" in kinds:
        return f.ts, 12 if hasattr(f.interpolants[0], "yh") else 7, -1  # LSODA's, and DOP853's
    if "interp1d" in kinds:
        if degree := f._spline.k if f._kind == "spline" else int(f._kind == "linear"):
            return np.r_[f.x, f._spline.t if degree > 1 else []], degree, f.axis
        # Each piece includes its start, so some steps come just after their points.
        steps = getattr(f, "x_bds", f.x[:-1])
        steps = np.nextafter(steps, np.inf) if f._kind in ("next", "nearest") else steps
        return np.r_[f.x[0], steps, f.x[-1], np.nextafter(f.x[-1], np.inf)], 0, f.axis
    if "UnivariateSpline" in kinds:
        return f.get_knots(), f._eval_args[2], 0
    if kinds.isdisjoint(["PPoly", "BPoly", "BSpline"]) or f.extrapolate == "periodic":
        return None
    if "BSpline" in kinds:
        return f.t[f.k : len(f.t) - f.k], f.k, f.axis
    return f.x, len(f.c) - 1, f.axis
