"""Products and small linear algebra."""

from __future__ import annotations

import math
from collections import defaultdict, namedtuple
from collections.abc import Sequence
from functools import cache, reduce
from itertools import combinations

import numpy as np

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.tracing.interpreter.calls import note_created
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
from bridge.tracing.values.scalars import ArrayLike, Complex, Real, lift, parts, truth

# A product is written out if it has this few terms, or if this small a share of them is not zero.
# That drops the zeros and shows the Jacobian's pattern, but each term adds to the compile time.
MOST_UNROLLED_TERMS = 400
DENSEST_UNROLLED = 0.1
FEWEST_IN_FULL = 16  # rows and columns; with no zeros to drop, loops are then the quicker
MOST_SPARSE_TERMS = 30_000
MOST_FACTORS = 6  # in a sum of constant matrices, each of which then takes a product
# Expansion by minors needs no pivots, but n 2^n operations.
LARGEST_DETERMINANT = 8
LEAST_SINGULAR = 1e-13  # of the largest singular value. NumPy drops those near 1e-15.


def _operand(x: ArrayLike) -> Numeric:
    """An Array if any entry is traced, and an array of plain numbers otherwise."""
    if not is_traced(x):
        return np.asarray(x)
    x = as_array(x)
    return concrete(x, "as a matrix") if is_constant(x) else x


def _parts(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The real and the imaginary parts, as floats or as nodes."""
    if matrix.dtype != object:
        return matrix.real * 1.0, matrix.imag * 1.0
    both = np.array([parts(lift(x)) for x in objects(matrix).flat], object)
    return both[:, 0].reshape(matrix.shape), both[:, 1].reshape(matrix.shape)


def _pattern(*both: np.ndarray) -> np.ndarray:
    return np.any([x != np.array(nodes.ZERO if x.dtype == object else 0) for x in both], axis=0)


def _real_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of floats or of nodes. Kernels are quickest along the rows of the second matrix."""
    if b.shape[1] == 1 < len(a) and a.dtype != object:
        return _real_product(b.T, a.T).T
    left, right = (nodes.pack(x.flat) if x.dtype == object else nodes.table(x) for x in (a, b))
    found = nodes.matmul(left, right, len(a), len(b), b.shape[1])
    return np.array(nodes.items(found), object).reshape(len(a), -1)


def _dense_product(left: Sequence[np.ndarray], right: Sequence[np.ndarray]) -> Numeric:
    """From the parts, by one real product. It is a constant matrix that is written out twice."""
    (a, a_im), (b, b_im) = left, right
    if not _pattern(b_im).any():
        if not _pattern(a_im).any():
            return as_array(np.frompyfunc(Real, 1, 1)(_real_product(a, b)))
        re, im = np.split(_real_product(np.vstack(left), b), 2)
    elif not _pattern(a_im).any():
        re, im = np.split(_real_product(a, np.hstack(right)), 2, axis=1)
    elif (a.dtype == object, a.size) < (b.dtype == object, b.size):
        re, im = np.split(_real_product(np.block([[a, -a_im], [a_im, a]]), np.vstack(right)), 2)
    else:
        re, im = np.split(_real_product(np.hstack(left), np.block([[b, b_im], [-b_im, b]])), 2, 1)
    return as_array(np.frompyfunc(Complex, 2, 1)(re, im))


def _combination(both: Sequence[np.ndarray]) -> dict[Node, np.ndarray] | None:
    """A large matrix like `H + p * W` as constant ones by their factors, if there are few."""
    if both[0].dtype != object or both[0].size <= MOST_UNROLLED_TERMS or 1 in both[0].shape:
        return None

    @cache
    def terms(node: Node, depth: int = 0) -> dict[Node, float]:
        if node.op == "const":
            return {nodes.ONE: node.attr}
        if node.op not in ("add", "sub", "neg", "mul", "div") or depth > 2 * MOST_FACTORS:
            return {node: 1.0}
        a, b = terms(node.args[0], depth + 1), terms(node.args[-1], depth + 1)
        if node.op == "neg":
            return {x: -c for x, c in a.items()}
        if node.op == "div":
            return {x / node.args[1]: c for x, c in a.items()}
        if node.op == "mul":
            single = min(len(a), len(b)) == 1
            return {x * y: a[x] * b[y] for x in a for y in b} if single else {node: 1.0}
        sign = 1 if node.op == "add" else -1
        return {x: a.get(x, 0) + sign * b.get(x, 0) for x in a | b}

    found: dict[Node, np.ndarray] = defaultdict(lambda: np.zeros(both[0].shape, complex))
    for unit, part in zip((1, 1j), both, strict=True):
        for at in zip(*np.nonzero(_pattern(part)), strict=True):
            for factor, coefficient in terms(part[at]).items():
                found[factor][at] += unit * coefficient
            if len(found) > MOST_FACTORS:
                return None
    return {x: c if c.imag.any() else c.real for x, c in found.items() if c.any()}


def _product(a: Numeric, b: Numeric) -> Numeric:
    """Of two matrices."""
    (m, k), n = a.shape, b.shape[1]
    if k != b.shape[0]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if (a.dtype != object and b.dtype != object) or not m * k * n:
        return as_array(a @ b if m * k * n else np.zeros((m, n)))
    if type_of(b) is bool and type_of(a) is bool:  # NumPy's sum of these is `or`.
        return _product(a * 1.0, b) != 0
    of_a, of_b = _parts(a), _parts(b)
    if n == 1 and (found := _combination(of_a)):
        return sum(Real(x) * _product(matrix, b) for x, matrix in found.items())
    if m == 1 and (found := _combination(of_b)):
        return sum(Real(x) * _product(a, matrix) for x, matrix in found.items())
    left, right = _pattern(*of_a), _pattern(*of_b)
    terms = int(left.sum(axis=0) @ right.sum(axis=1))
    sparse = min(DENSEST_UNROLLED * m * k * n, MOST_SPARSE_TERMS)
    if min(m, n) > 1 and _pattern(of_a[1]).any() | _pattern(of_b[1]).any():
        sparse = 0  # An equation for a density matrix has many of these, and is seldom stiff.
    full = terms == m * k * n and min(k, m * n) >= FEWEST_IN_FULL
    if full or terms > max(MOST_UNROLLED_TERMS, sparse):
        return _dense_product(of_a, of_b)
    session().reserve(2 * terms)
    result = np.full((m, n), number(0.0), object)
    columns = [np.flatnonzero(row).tolist() for row in right]
    for i, j in np.argwhere(left).tolist():
        x = number(a.item(i, j))
        for column in columns[j]:
            result[i, column] += x * b.item(j, column)
    return as_array(result)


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
replaces("numpy", "correlate")(  # On objects, NumPy's own leaves out the conjugate.
    lambda a, v, mode="valid": np.correlate(objects(a), objects(np.conj(as_array(v))), mode)
)
replaces("numpy", "matvec")(lambda a, b: matmul(a, as_array(b)[..., None])[..., 0])
replaces("numpy", "outer")(lambda a, b: np.multiply.outer(as_array(a).ravel(), as_array(b).ravel()))
replaces("numpy.linalg", "multi_dot")(lambda arrays: reduce(dot, arrays))


@replaces("numpy", "einsum")
def _einsum(subscripts: str, *operands: ArrayLike, optimize: bool | str = False) -> Numeric:
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if len(operands) > 2 and arrow and "." not in given:
        # Two at a time, beginning with the pair that has the fewest terms.
        keys = given.split(",")
        sizes = dict(
            zip("".join(keys), (n for x in operands for n in objects(x).shape), strict=True)
        )
        pairs = combinations(range(len(keys)), 2)
        i, j = min(pairs, key=lambda x: math.prod(sizes[k] for k in {*keys[x[0]], *keys[x[1]]}))
        others = [k for k in range(len(keys)) if k not in (i, j)]
        rest = ",".join(keys[k] for k in others)
        kept = "".join(sorted(set(keys[i] + keys[j]) & set(rest + wanted)))
        both = _einsum(f"{keys[i]},{keys[j]}->{kept}", operands[i], operands[j])
        return _einsum(f"{kept},{rest}->{wanted}", both, *(operands[k] for k in others))
    if len(operands) == 2 and "." not in given:
        a, b = given.split(",")
        summed = [x for x in a if x in b]
        free = "".join(x for x in a + b if x not in summed)
        wanted = wanted if arrow else "".join(sorted(free))
        plain = all(len(set(x)) == len(x) for x in (a, b)) and sorted(wanted) == sorted(free)
        sized = set(zip(a + b, (n for x in operands for n in objects(x).shape), strict=True))
        if summed and plain and len(sized) == len({*a, *b}):  # then it is a matrix product
            axes = [list(map(letters.index, summed)) for letters in (a, b)]
            return np.transpose(tensordot(*operands, axes), list(map(free.index, wanted)))[()]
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
    x = _stacked(_solve_matrices, a, b[:, None] if b.ndim == 1 else b)
    if session().catching():
        singular = np.isfinite(total(a) + total(b)) & ~np.isfinite(total(x))
        session().raise_if(truth(singular), np.linalg.LinAlgError("Singular matrix"))
    return x[..., 0] if b.ndim == 1 else x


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
    lower = note_created(as_array(np.zeros(a.shape)))
    for i in range(len(a)):
        for j in range(i + 1):
            rest = a[i, j] - total(lower[i, :j] * np.conj(lower[j, :j]))
            if i == j and session().catching():
                error = np.linalg.LinAlgError("Matrix is not positive definite")
                session().raise_if(truth(rest.real <= 0), error)
            lower[i, j] = np.sqrt(rest.real) if i == j else rest / lower[j, j]
    return lower


def _qr(a: ArrayLike, mode: str) -> Numeric:
    """By Householder's reflections, with LAPACK's signs."""
    r = as_array(a).copy()
    if r.ndim != 2 or type_of(r) is complex or mode == "raw":
        raise NotImplementedError
    q, size = as_array(np.eye(len(r))), min(r.shape)
    for k in range(min(size, len(r) - 1)):
        v, below = r[k:, k].copy(), total(r[k + 1 :, k] ** 2)
        length = np.copysign(np.sqrt(v[0] ** 2 + below), v[0])
        v[0] += length
        scaled = np.where(below == 0, 0.0, v / (length * v[0]))
        r[k:, k:] -= np.outer(scaled, dot(v, r[k:, k:]))
        q[:, k:] -= np.outer(dot(q[:, k:], v), scaled)
        r[k + 1 :, k] = 0.0
    return QRResult(q, r) if mode in ("complete", "full") else QRResult(q[:, :size], r[:size])


QRResult = namedtuple("QRResult", "Q R")
replaces("numpy.linalg", "qr")(
    lambda a, mode="reduced": _qr(a, mode).R if mode == "r" else _qr(a, mode)
)
replaces("scipy.linalg", "qr")(
    lambda a, *, mode="full": _qr(a, "full")[1:] if mode == "r" else _qr(a, mode)
)


def _moves(a: ArrayLike) -> bool:
    return any(
        session().parameter_slots(x) is None for y in objects(a).flat for x in parts(lift(y))
    )


@replaces("numpy.linalg", "pinv")
def _pseudoinverse(a: ArrayLike, rcond: float | None = None) -> Numeric:
    """One that moves with u or t must keep its full rank, and be well clear of losing it."""
    if not _moves(a):
        return np.linalg.pinv(concrete(a, "as a matrix"), rcond)
    if (a := as_array(a)).shape[0] < a.shape[-1]:
        return _pseudoinverse(a.T, rcond).T
    q, r = _qr(a, "reduced")
    inverse = solve(r, q.T)
    # Frobenius's norms bound the condition number from above.
    clear = _norm(a) * _norm(inverse) * max(rcond or 0, LEAST_SINGULAR) < 1
    error = ValueError("pinv and lstsq need full rank where the matrix moves with u or t")
    session().raise_if(truth(~clear), error, in_python=False)
    return inverse


def _least_squares(a: Numeric, b: ArrayLike, rcond: float | None = None) -> Value:
    """The solution, without the residuals, the rank and the singular values."""
    if not (_moves(a) or _moves(b)):
        raise NotImplementedError
    rcond = rcond if rcond and rcond > 0 else np.finfo(float).eps * max(np.shape(a))
    return matmul(_pseudoinverse(a, rcond), b), None, None, None


replaces("numpy.linalg", "lstsq")(_least_squares)
replaces("scipy.linalg", "lstsq")(lambda a, b, cond=None: _least_squares(a, b, cond))
replaces("scipy.linalg", "pinv")(lambda a: _pseudoinverse(a))


@replaces("scipy.spatial.distance", "cdist")
def _distances(a: ArrayLike, b: ArrayLike, metric: str = "euclidean") -> Numeric:
    if metric not in ("euclidean", "sqeuclidean"):
        raise NotImplementedError
    squares = total((as_array(a)[:, None] - as_array(b)) ** 2, -1)
    return np.sqrt(squares) if metric == "euclidean" else squares


@replaces("scipy.spatial.distance", "pdist")
def _pairwise_distances(a: Numeric, metric: str = "euclidean") -> Numeric:
    return _distances(a, a, metric)[np.triu_indices(len(a), 1)]
