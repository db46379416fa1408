"""np.matrix, which older control code and SciPy's `todense` still make."""

from __future__ import annotations

import operator

import numpy as np
from numpy.typing import DTypeLike

from bridge.tracing.refusals import unsupported
from bridge.tracing.values import Numeric
from bridge.tracing.values.arrays import as_array, objects
from bridge.tracing.values.scalars import ArrayLike, Binary, Traced


class Matrix(Traced):
    """Always two-dimensional, and `*` is `@`."""

    __array_ufunc__ = None  # type: ignore[assignment]

    def __init__(self, entries: ArrayLike) -> None:
        self.A = as_array(np.atleast_2d(objects(entries)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return objects(self.A)

    def __getattr__(self, name: str) -> Numeric:
        match name:
            case "shape" | "ndim" | "size" | "item" | "tolist":
                return getattr(self.A, name)
            case "A1":
                return self.A.ravel()
            case "T":
                return Matrix(self.A.T)
            case "I":
                return Matrix(np.linalg.inv(self.A))
            case "transpose" | "reshape" | "ravel" | "flatten" | "copy" | "dot":
                return lambda *args: Matrix(getattr(self.A, name)(*args))
        if name.startswith("_"):
            raise AttributeError(name)
        raise unsupported(f"np.matrix's {name}")

    def __getitem__(self, index: object) -> Numeric:
        part = self.A[index]
        is_column = type(index) is tuple and isinstance(index[1], int) and np.ndim(part) == 1
        return Matrix(part[:, None] if is_column else part) if np.ndim(part) else part

    def __neg__(self) -> Matrix:
        return Matrix(-self.A)


def _times(a: Numeric, b: Numeric) -> Numeric:
    return np.atleast_2d(a) @ np.atleast_2d(b) if a.ndim and b.ndim else a * b


def _attach(name: str, function: Binary) -> None:
    setattr(Matrix, f"__{name}__", lambda a, b: Matrix(function(a.A, as_array(b))))
    setattr(Matrix, f"__r{name}__", lambda a, b: Matrix(function(as_array(b), a.A)))


_attach("mul", _times)
for _name in ("add", "sub", "truediv", "matmul"):
    _attach(_name, getattr(operator, _name))
