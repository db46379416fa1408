"""Fourier transforms."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from bridge.graph import nodes
from bridge.tracing.library.registry import FUNCTIONS, replaces
from bridge.tracing.session import session
from bridge.tracing.values import Axis, Function, Numeric, Value
from bridge.tracing.values.arrays import as_array, concrete, objects, type_of
from bridge.tracing.values.scalars import ArrayLike, Complex, lift, parts

# The powers of the length that divide a transform and its inverse.
_NORMS = {"backward": (0, 1), "ortho": (0.5, 0.5), "forward": (1, 0)}


def _resized(x: Numeric, n: int, axis: int) -> Numeric:
    """Cut, or padded with zeros."""
    rows = np.moveaxis(objects(x), axis, 0)
    zeros = np.full((max(n - len(rows), 0), *rows.shape[1:]), 0.0, object)
    return as_array(np.moveaxis(np.concatenate([rows[:n], zeros]), 0, axis))


def _transform(x: Numeric, n: int, axis: int, sign: int) -> Numeric:
    x = _resized(x, n, axis)
    if n == 1:
        return x + 0j
    session().reserve(2 * x.size)
    reals = nodes.pack(part for z in objects(x).flat for part in parts(lift(z)))
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    found = nodes.items(nodes.fft(reals, before, n, after, sign))
    return as_array(list(map(Complex, found[::2], found[1::2]))).reshape(x.shape)


def _mirrored(half: Numeric, n: int, axis: int) -> Numeric:
    """The whole spectrum of n reals."""
    half = _resized(half, n // 2 + 1, axis)
    rest = np.take(objects(half), range((n - 1) // 2, 0, -1), axis)
    return np.concatenate([half, np.conj(as_array(rest))], axis)


def _fftn(
    sign: int,
    real: bool,
    x: ArrayLike,
    s: Value = None,
    axes: Value = None,
    norm: str | None = None,
    **hints: object,
) -> Numeric:
    if hints.keys() - {"workers", "overwrite_x"} or norm not in (None, *_NORMS):
        raise NotImplementedError
    x, (s, axes) = as_array(x), concrete((s, axes), "as the length of a transform")
    axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
    axes = [k % x.ndim for k in np.atleast_1d(axes).tolist()]
    lengths = [x.shape[k] for k in axes]
    if real and sign > 0:
        lengths[-1] = 2 * lengths[-1] - 2
    pairs = zip(s or lengths, lengths, strict=True)
    lengths = [usual if n in (None, -1) else n for n, usual in pairs]
    for axis, n in list(zip(axes, lengths, strict=True))[::sign]:
        if not (real and axis == axes[-1]):
            x = _transform(x, n, axis, sign)
        elif sign < 0:
            x = _resized(_transform(x, n, axis, sign), n // 2 + 1, axis)
        else:
            x = _transform(_mirrored(x, n, axis), n, axis, sign).real
    return x * math.prod(lengths) ** -_NORMS[norm or "backward"][sign > 0]


def _fft(
    sign: int,
    real: bool,
    x: ArrayLike,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    **hints: object,
) -> Numeric:
    return _fftn(sign, real, x, [n], (axis,), norm, **hints)


def _fft2(
    sign: int, real: bool, x: ArrayLike, s: Value = None, axes: Axis = (-2, -1), **more: Value
) -> Numeric:
    return _fftn(sign, real, x, s, axes, **more)


_FORMS: dict[str, Function] = {"": _fft, "2": _fft2, "n": _fftn}
for _module in ("numpy.fft", "scipy.fft", "scipy.fftpack"):
    for _suffix, _function in _FORMS.items():
        # fftpack's real transforms have a layout of their own.
        for _prefix in ("", "i") if _module == "scipy.fftpack" else ("", "i", "r", "ir"):
            _form = partial(_function, 1 if "i" in _prefix else -1, "r" in _prefix)
            FUNCTIONS[f"{_module}.{_prefix}fft{_suffix}"] = _form


@replaces("scipy.fftpack", "diff")
def _spectral_derivative(x: ArrayLike, order: int = 1, period: Numeric = None) -> Numeric:
    x, order = as_array(x), concrete(order, "as the order of a derivative")
    waves = np.fft.fftfreq(len(x), 1 / len(x))
    factors = np.where(waves == 0, order == 0, (1j * waves) ** order)
    factors[len(x) // 2] *= len(x) % 2 or not order
    found = _fft(1, False, _fft(-1, False, x) * factors)
    found = found if type_of(x) is complex else found.real
    return found if period is None else found * (math.tau / period) ** order
