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

    def __call__(self, x: Structured) -> Structured:
        x, count, width = np.asarray(x), len(self.breaks), np.size(self.like)
        piece = np.searchsorted(self.breaks, x, "right") - (x == self.breaks[-1])
        inner = np.clip(piece, 1, count - 1)
        low, high = (np.take(self.breaks, inner - k, mode="clip") for k in (1, 0))
        share, terms = (x - low) / (high - low) * 2 - 1, len(self.coefficients) // (count + 1)
        places, value = np.expand_dims(piece * terms, -1) + np.arange(width), 0.0
        for start in range(0, terms, width):
            term = np.take(self.coefficients, places + start, mode="clip")
            value = value * np.expand_dims(share, -1) + term
        return value.reshape(np.shape(x) + np.shape(self.like))[()]


def piecewise(function: Structured, values: Callable[[Array], Array] | None = None) -> Structured:
    """`function` as a Piecewise, if it is one of those kinds. `values` stands in for calling it."""
    if not callable(function) or not (form := _form(function)):
        return function
    breaks, degree, axis = np.unique(np.asarray(form[0], float)), *form[1:]
    shares = np.polynomial.chebyshev.chebpts1(degree + 1)
    middles, halves = (breaks[1:] + breaks[:-1]) / 2, np.diff(breaks) / 2

    def fitted(shares: Array, pieces: slice) -> Array:
        points = middles[pieces] + shares[:, None] * halves[pieces]
        found = np.moveaxis(np.asarray((values or function)(points.ravel())), axis, 0)
        solved = np.linalg.solve(np.vander(shares), found.reshape(len(shares), -1))
        return solved.reshape(*points.shape, *found.shape[1:]).swapaxes(0, 1)

    parts = [inside := fitted(shares, slice(None))]
    for shift, end in ((-2, slice(1)), (2, slice(-1, None))):
        try:
            parts.insert(shift + 2, fitted(shares + shift, end))
        except ValueError:  # It has no values out there.
            parts.insert(shift + 2, inside[:1] * np.nan)
    return Piecewise(breaks, np.concatenate(parts).ravel(), np.zeros(inside.shape[2:]))


def _form(f: Structured) -> tuple[Array, int, int] | None:
    """Its breaks, its degree, and the axis of the points in its result."""
    kinds = {x.__name__ for x in type(f).__mro__ if x.__module__.startswith(("scipy.", "bridge."))}
    if "Solution" in kinds and hasattr(pieces := f._interpolant, "starts"):
        return np.r_[pieces.starts, f.t_final], pieces.rows.shape[1] // pieces.states - 1, 0
    if "OdeSolution" in kinds:
        return f.ts, 12 if hasattr(f.interpolants[0], "yh") else 7, -1  # LSODA's, and DOP853's
    if "interp1d" in kinds and f._kind == "spline":
        return np.r_[f.x, f._spline.t], f._spline.k, f.axis
    if "interp1d" in kinds:
        return np.r_[f.x, getattr(f, "x_bds", [])], int(f._kind == "linear"), f.axis
    if "UnivariateSpline" in kinds:
        return f.get_knots(), f._eval_args[2], 0
    if kinds.isdisjoint(["PPoly", "BPoly", "BSpline"]) or f.extrapolate == "periodic":
        return None
    if "BSpline" in kinds:
        return f.t[f.k : len(f.t) - f.k], f.k, f.axis
    return f.x, len(f.c) - 1, f.axis
