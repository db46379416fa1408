"""Products and small linear algebra."""

from __future__ import annotations

import math
from functools import cache, reduce

import numpy as np

from bridge.graph import nodes
from bridge.tracing.library.reductions import along, squared, total
from bridge.tracing.library.registry import replaces
from bridge.tracing.session import session
from bridge.tracing.values import Axis, Function, Numeric, Value
from bridge.tracing.values.arrays import (
    array_node,
    as_array,
    concrete,
    each,
    from_node,
    is_constant,
    is_traced,
    number,
    objects,
    type_of,
)
from bridge.tracing.values.scalars import ArrayLike, Real

# A product is written out if it has this few terms, or if this small a share of them is not zero.
# That drops the zeros and shows the Jacobian's pattern, but each term adds to the compile time.
MOST_UNROLLED_TERMS = 400
DENSEST_UNROLLED = 0.1
MOST_SPARSE_TERMS = 30_000
# Expansion by minors needs no pivots, but n 2^n operations.
LARGEST_DETERMINANT = 8


def _operand(x: ArrayLike) -> Numeric:
    """An Array if any entry is traced, and an array of plain numbers otherwise."""
    if not is_traced(x):
        return np.asarray(x)
    x = as_array(x)
    return concrete(x, "as a matrix") if is_constant(x) else x


def _pattern(matrix: np.ndarray) -> np.ndarray:
    if matrix.dtype != object:
        return matrix != 0
    zero = [getattr(number(x), "node", None) is nodes.ZERO for x in objects(matrix).flat]
    return ~np.array(zero, bool).reshape(matrix.shape)


def _product(a: Numeric, b: Numeric) -> Numeric:
    """Of two matrices."""
    (m, k), n = a.shape, b.shape[1]
    if k != b.shape[0]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if a.dtype != object and b.dtype != object:
        return as_array(a @ b)
    left, right = _pattern(a), _pattern(b)
    terms = int(left.sum(axis=0) @ right.sum(axis=1))
    if terms <= max(MOST_UNROLLED_TERMS, min(DENSEST_UNROLLED * m * k * n, MOST_SPARSE_TERMS)):
        session().reserve(2 * terms)
        result = np.full((m, n), number(0.0), object)
        columns = [np.flatnonzero(row).tolist() for row in right]
        for i, j in np.argwhere(left).tolist():
            x = number(a.item(i, j))
            for column in columns[j]:
                term = x * b.item(j, column)
                result[i, column] += (
                    Real(term.node, int) if getattr(term, "type", 0) is bool else term
                )
        return as_array(result)
    if type_of(a) is complex:
        return _product(_operand(a.real), b) + 1j * _product(_operand(a.imag), b)
    if type_of(b) is complex:
        return _product(a, _operand(b.real)) + 1j * _product(a, _operand(b.imag))
    return from_node(nodes.matmul(array_node(a), array_node(b), m, k, n), (m, n))


def _stacked(function: Function, *operands: Numeric) -> Numeric:
    """`function` of matrices, over the leading axes of stacks of them."""
    leading = np.broadcast_shapes(*(x.shape[:-2] for x in operands))
    if not leading:
        return function(*operands)
    stacks = [np.broadcast_to(x, leading + x.shape[-2:], subok=True) for x in operands]
    results = as_array([function(*(x[at] for x in stacks)) for at in np.ndindex(leading)])
    return results.reshape(leading + results.shape[1:])


@replaces("numpy", "matmul")
@replaces("numpy.linalg", "matmul")
def matmul(a: ArrayLike, b: ArrayLike) -> Numeric:
    a, b = _operand(a), _operand(b)
    if not a.ndim or not b.ndim:
        raise ValueError("@ needs arrays; use * for a number")
    result = _stacked(_product, a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None])
    return result[(..., slice(None) if a.ndim > 1 else 0, slice(None) if b.ndim > 1 else 0)][()]


@replaces("numpy", "tensordot")
def tensordot(a: ArrayLike, b: ArrayLike, axes: Numeric = 2) -> Numeric:
    a, b = _operand(a), _operand(b)
    axes = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    of_a, of_b = (np.atleast_1d(x).astype(int).tolist() for x in axes)
    count = len(of_a)
    a, b = np.moveaxis(a, of_a, range(-count, 0)), np.moveaxis(b, of_b, range(count))
    inner = math.prod(b.shape[:count])
    result = _product(a.reshape(-1, inner), b.reshape(inner, -1))
    return result.reshape(a.shape[: a.ndim - count] + b.shape[count:])[()]


@replaces("numpy", "dot")
def dot(a: ArrayLike, b: ArrayLike) -> Numeric:
    a, b = _operand(a), _operand(b)
    if not a.ndim or not b.ndim:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


replaces("numpy", "inner")(lambda a, b: tensordot(a, b, (-1, -1)))
replaces("numpy", "vdot")(lambda a, b: dot(np.conj(np.ravel(a)), np.ravel(b)))
replaces("numpy", "vecdot")(lambda a, b: total(np.conj(a) * b, -1))
replaces("numpy", "matvec")(lambda a, b: matmul(a, as_array(b)[..., None])[..., 0])
replaces("numpy", "outer")(lambda a, b: np.multiply.outer(as_array(a).ravel(), as_array(b).ravel()))
replaces("numpy.linalg", "multi_dot")(lambda arrays: reduce(dot, arrays))


@replaces("numpy", "einsum")
def _einsum(subscripts: str, *operands: ArrayLike, optimize: bool | str = False) -> Numeric:
    arrays = [objects(each(number, x)) for x in operands]
    return np.einsum(subscripts, *arrays)


@replaces("numpy", "cross")
@replaces("numpy.linalg", "cross")
def _cross(a: ArrayLike, b: ArrayLike, axis: int = -1) -> Numeric:
    a, b = (list(np.moveaxis(as_array(x), axis, 0)) for x in (a, b))
    if len(a) == len(b) == 2:
        return a[0] * b[1] - a[1] * b[0]
    (a0, a1, a2), (b0, b1, b2) = (x + [0.0] * (3 - len(x)) for x in (a, b))
    components = [a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0]
    return np.moveaxis(as_array(components), 0, axis)


@replaces("numpy.linalg", "norm")
@replaces("scipy.linalg", "norm")
def _norm(x: Numeric, ord: Value = None, axis: Axis = None, keepdims: bool = False) -> Numeric:
    x = as_array(x)
    is_matrix = x.ndim == 2 if axis is None else np.size(axis) == 2
    if ord in (None, "fro") or (ord == 2 and not is_matrix):
        return along(lambda row: np.sqrt(sum(map(squared, row))), x, axis, keepdims)
    if is_matrix:
        if ord not in (1, math.inf) or axis is not None or keepdims:
            raise NotImplementedError
        return np.max(total(abs(x), 0 if ord == 1 else 1))
    if math.isinf(ord):
        return (np.max if ord > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return total(x != 0, axis, keepdims=keepdims)
    return total(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


def _solve_matrices(a: Numeric, b: Numeric) -> Numeric:
    n = len(a)
    if a.shape != (n, n) or len(b) != n:
        raise ValueError(f"cannot solve with a matrix of shape {a.shape} for shape {b.shape}")
    if a.dtype != object:
        return _product(np.linalg.inv(a), b)
    if n == 1:
        return b / a
    if complex in (type_of(a), type_of(b)):
        a, b = as_array(a), as_array(b)
        real = np.vstack([np.hstack([a.real, -a.imag]), np.hstack([a.imag, a.real])])
        x = _solve_matrices(real, np.vstack([b.real, b.imag]))
        return x[:n] + 1j * x[n:]
    return from_node(nodes.solve(array_node(a), array_node(b), n, b.shape[1]), b.shape)


@replaces("numpy.linalg", "solve")
@replaces("scipy.linalg", "solve")
def solve(
    a: ArrayLike, b: ArrayLike, *, assume_a: str | None = None, check_finite: bool = True
) -> Numeric:
    a, b = _operand(a), _operand(b)
    if b.ndim == 1:
        return _stacked(_solve_matrices, a, b[:, None])[..., 0]
    return _stacked(_solve_matrices, a, b)


@replaces("numpy.linalg", "inv")
@replaces("scipy.linalg", "inv")
def _inverse(a: ArrayLike) -> Numeric:
    return solve(a, np.eye(as_array(a).shape[-1]))


def _determinant(a: Numeric) -> Numeric:
    n = len(a)
    if n > LARGEST_DETERMINANT:
        raise NotImplementedError

    @cache
    def minor(columns: tuple[int, ...]) -> Numeric:
        row, result = a[n - len(columns)], 0.0
        for k, column in enumerate(columns):
            rest = columns[:k] + columns[k + 1 :]
            term = row[column] * minor(rest) if rest else row[column]
            result = result - term if k % 2 else result + term
        return result

    return minor(tuple(range(n)))


for _module in ("numpy.linalg", "scipy.linalg"):
    replaces(_module, "det")(lambda a: _stacked(_determinant, as_array(a)))


@replaces("numpy.linalg", "matrix_power")
def _matrix_power(a: Numeric, n: Numeric) -> Numeric:
    n = concrete(n, "as a count")
    factor = _inverse(a) if n < 0 else a
    return reduce(matmul, [factor] * abs(n), as_array(np.eye(len(factor))))


@replaces("numpy.linalg", "cholesky")
def _cholesky(a: ArrayLike) -> Numeric:
    a = as_array(a)
    lower = as_array(np.zeros(a.shape))
    for i in range(len(a)):
        for j in range(i + 1):
            rest = a[i, j] - total(lower[i, :j] * np.conj(lower[j, :j]))
            lower[i, j] = np.sqrt(rest.real) if i == j else rest / lower[j, j]
    return lower


@replaces("scipy.spatial.distance", "cdist")
def _distances(a: ArrayLike, b: ArrayLike, metric: str = "euclidean") -> Numeric:
    if metric not in ("euclidean", "sqeuclidean"):
        raise NotImplementedError
    squares = total((as_array(a)[:, None] - as_array(b)) ** 2, -1)
    return np.sqrt(squares) if metric == "euclidean" else squares


@replaces("scipy.spatial.distance", "pdist")
def _pairwise_distances(a: Numeric, metric: str = "euclidean") -> Numeric:
    return _distances(a, a, metric)[np.triu_indices(len(a), 1)]
