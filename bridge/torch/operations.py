"""What torch's operations mean for arrays of graph nodes. Adding one is an entry in a table."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload

from bridge.engines.interface import Array
from bridge.graph import nodes
from bridge.graph.nodes import ONE, ZERO, Node, Operand, apply

ITEM = torch.ops.aten._local_scalar_dense.default
MOST_UNROLLED_TERMS = 32  # of a matrix. A larger product is one node, which keeps the graph small.
Axes = int | Sequence[int] | None
Normalised = tuple[Array, Array, Array]  # with its mean and its variance

# These only move entries about, so torch itself can run them, on the nodes' numbers.
MOVING = {
    *("alias", "detach", "clone", "copy", "lift_fresh", "lift_fresh_copy", "as_strided"),
    *("view", "_unsafe_view", "_reshape_alias", "expand", "squeeze", "unsqueeze", "repeat"),
    *("t", "transpose", "permute", "flip", "roll", "unfold", "diagonal", "diag_embed"),
    *("select", "slice", "split", "split_with_sizes", "unbind", "cat", "stack", "tril", "triu"),
    *("unsafe_split", "unsafe_split_with_sizes", "select_backward", "slice_backward"),
    *("index", "index_select", "gather", "index_put", "constant_pad_nd"),
    *("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"),
}
# These read only the shape of their first argument.
SHAPED = {"zeros_like", "ones_like", "full_like", "empty_like"}
SHAPED |= {"new_zeros", "new_ones", "new_full", "new_empty"}


def name_of(operation: OpOverload) -> str:
    """The same for the form that works in place."""
    name = operation.overloadpacket.__name__
    return name.strip("_") if name.endswith("__") else name.removesuffix("_")


@cache
def is_known(operation: OpOverload) -> bool:
    name = name_of(operation)
    return operation is ITEM or any(name in x for x in (MOVING, SHAPED, EACH, WHOLE))


def objects(entries: Iterable[Node], shape: Sequence[int] = (-1,)) -> Array:
    return np.fromiter(entries, object).reshape(shape)


def each(function: Callable[..., Operand], *args: Any, **keywords: object) -> Array:
    """`function` of the entries of the arrays among the arguments, broadcast together."""
    places = [k for k, x in enumerate(args) if isinstance(x, np.ndarray)]
    arrays, own = np.broadcast_arrays(*(args[k] for k in places)), list(args)

    def one(entries: tuple[Node, ...]) -> Node:
        for place, entry in zip(places, entries, strict=True):
            own[place] = entry
        return nodes.as_node(function(*own, **keywords))

    return objects(map(one, zip(*(x.flat for x in arrays), strict=True)), arrays[0].shape)


_where = partial(apply, "select")


def _larger(a: Operand, b: Operand) -> Node:
    """NaN if either is."""
    return _where(apply("or", apply("lt", a, b), apply("ne", b, b)), b, a)


def _smaller(a: Operand, b: Operand) -> Node:
    return _where(apply("or", apply("lt", b, a), apply("ne", b, b)), b, a)


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else _larger(x, min)
    return x if max is None else _smaller(x, max)


def _sigmoid(x: Node) -> Node:
    """Overflow would make its slope NaN. A test with `<` would be a switch if x is time's."""
    odds = apply("exp", -x)
    return _where(apply("eq", odds, math.inf), 0, 1 / (1 + odds))


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    """It has no switch at 0, which derivatives would take for a jump. From the default threshold
    on, the jump there is below 2e-9, and not worth one either."""
    odds = apply("exp", scaled := beta * x)
    huge = apply("eq", odds * odds, math.inf)  # long before a derivative of the odds overflows
    linear = huge if threshold >= 20 else apply("lt", threshold, scaled)
    return _where(linear, x, apply("log1p", odds) / beta)


def _softplus_slope(x: Node, threshold: float) -> Node:
    return _sigmoid(x) if threshold >= 20 else _where(apply("lt", threshold, x), 1, _sigmoid(x))


def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return scale * _where(apply("lt", 0, x), x, alpha * apply("expm1", input_scale * x))


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * apply("erfc", x * -math.sqrt(0.5))


def _divide(a: Node, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return apply("floordiv", a, b)  # 1 // 0.1 is 9
    return apply(rounding_mode, a / b) if rounding_mode else a / b


def _converted(x: Node, dtype: torch.dtype | None = None, **layout: object) -> Node:
    if dtype == torch.bool:
        return nodes.as_bool(x)
    whole = dtype is not None and not dtype.is_floating_point and x.kind != "bool"
    return apply("trunc", x) if whole else nodes.as_real(x)


def _logical(op: str) -> Callable[..., Node]:
    def call(*args: Operand) -> Node:
        if any(nodes.as_node(x).kind != "bool" for x in args):
            raise NotImplementedError
        return apply(op, *args)

    return call


_SAME = (
    "neg abs sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh "
    "acosh atanh erf erfc lgamma floor ceil trunc mul pow atan2 hypot fmod copysign lt le eq ne"
)
EACH: dict[str, Callable[..., Operand]] = {
    **{name: partial(apply, name) for name in _SAME.split()},
    **{f"logical_{op}": partial(apply, op) for op in ("and", "or", "not")},
    **{f"bitwise_{op}": _logical(op) for op in ("and", "or", "not")},
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": _divide,
    "remainder": partial(apply, "mod"),
    "floor_divide": partial(apply, "floordiv"),
    "round": lambda x: apply("rint", x),
    "gt": lambda a, b: apply("lt", b, a),
    "ge": lambda a, b: apply("le", b, a),
    "isnan": lambda x: apply("ne", x, x),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "sign": lambda x: apply("lt", 0, x) - apply("lt", x, 0),
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "fill": lambda x, value: nodes.as_real(value),
    "zero": lambda x: ZERO,
    "_to_copy": _converted,
    "maximum": _larger,
    "minimum": _smaller,
    "clamp": _clamp,
    "clamp_min": _larger,
    "clamp_max": _smaller,
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "relu": lambda x: _where(apply("le", x, 0), 0, x),
    "leaky_relu": lambda x, slope=0.01: _where(apply("lt", 0, x), x, slope * x),
    "_prelu_kernel": lambda x, slope: _where(apply("lt", 0, x), x, slope * x),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": _softplus,
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "tanh_backward": lambda weight, y: weight * (1 - y * y),
    "sigmoid_backward": lambda weight, y: weight * y * (1 - y),
    "softplus_backward": lambda weight, x, beta, threshold: (
        weight * _softplus_slope(beta * x, threshold)
    ),
}


def _fold(function: Callable[..., Node]) -> Callable[..., Array]:
    def folded(x: Array, dim: Axes = None, keepdim: bool = False, dtype: object = None) -> Array:
        chosen = [dim] if isinstance(dim, int) else dim or range(x.ndim)
        axes = sorted(axis % x.ndim for axis in chosen) if x.ndim else []
        moved = np.moveaxis(x, axes, range(-len(axes), 0))
        shape = moved.shape[: x.ndim - len(axes)]
        result = objects(reduce(function, row) for row in moved.reshape(math.prod(shape), -1))
        return np.expand_dims(result.reshape(shape), axes if keepdim else ())

    return folded


_sum = _fold(lambda a, b: a + b)


def _mean(x: Array, dim: Axes = None, keepdim: bool = False, dtype: object = None) -> Array:
    total = _sum(x, dim, keepdim)
    return each(_divide, total, x.size // total.size)


def _variance(
    x: Array, dim: Axes = None, correction: float | None = None, keepdim: bool = False
) -> Array:
    squares = each(lambda a, mean: (a - mean) * (a - mean), x, _mean(x, dim, True))
    total = _sum(squares, dim, keepdim)
    return each(_divide, total, x.size // total.size - (1 if correction is None else correction))


def _norm(
    x: Array, ord: float = 2, dim: Axes = None, keepdim: bool = False, dtype: object = None
) -> Array:
    if not 0 < ord < math.inf:
        raise NotImplementedError
    powers = each(lambda a: apply("pow", a if ord == 2 else apply("abs", a), ord), x)
    return each(partial(apply, "pow"), _sum(powers, dim, keepdim), 1 / ord)


def _softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    powers = each(lambda a, top: apply("exp", a - top), x, _fold(_larger)(x, dim, True))
    return each(_divide, powers, _sum(powers, dim, True))


def _cumulative_sum(x: Array, dim: int, dtype: torch.dtype | None = None) -> Array:
    return np.apply_along_axis(lambda row: objects(accumulate(row)), dim, x)


def _product(a: Array, b: Array) -> Array:
    """Row by row, so that independent rows of a batch stay apart in the graph."""
    k, n = b.shape
    if k * n <= MOST_UNROLLED_TERMS:
        return _sum(each(partial(apply, "mul"), a[:, :, None], b), 1)
    # Whichever way the matrix lies in memory, it is used where it is.
    transposed, straight = nodes.pack(b.T.flat), nodes.pack(b.flat)
    rows = (
        nodes.matmul(transposed, nodes.pack(row), n, k, 1)
        if transposed.op == "span"
        else nodes.matmul(nodes.pack(row), straight, 1, k, n)
        for row in a
    )
    return objects((x for row in rows for x in nodes.items(row)), (len(a), n))


def _shifted(bias: Array, product: Array, beta: float = 1, alpha: float = 1) -> Array:
    return each(lambda x, y: alpha * y + beta * x if beta else alpha * y, bias, product)


def _normalised(
    x: Array, mean: Array, variance: Array, eps: float, *scales: Array | None
) -> Normalised:
    def one(x: Node, mean: Node, variance: Node, weight: Node | None, bias: Node | None) -> Node:
        scaled = (x - mean) * ((weight or ONE) / apply("sqrt", variance + eps))
        return scaled + bias if bias else scaled

    return each(one, x, mean, variance, *scales), mean, variance


def _batch_norm(
    x: Array,
    weight: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    training: bool,
    _: float,
    eps: float,
) -> Normalised:
    if training:
        axes = [0, *range(2, x.ndim)]
        mean, variance = _mean(x, axes), _variance(x, axes, 0)
    shape = -1, *[1] * (x.ndim - 2)
    scales = (None if values is None else values.reshape(shape) for values in (weight, bias))
    return _normalised(x, mean.reshape(shape), variance.reshape(shape), eps, *scales)


def _layer_norm(
    x: Array, shape: Sequence[int], weight: Array, bias: Array, eps: float
) -> Normalised:
    axes = range(-len(shape), 0)
    return _normalised(x, _mean(x, axes, True), _variance(x, axes, 0, True), eps, weight, bias)


def _convolution(
    x: Array, weight: Array, bias: Array, stride: Array, padding: Array, *more: Any
) -> Array:
    dilation, transposed, _, groups = more
    if transposed or groups != 1:
        raise NotImplementedError
    count = x.ndim - 2
    stride, padding, dilation = (np.broadcast_to(v, count) for v in (stride, padding, dilation))
    padded: Any = np.full((*x.shape[:2], *(x.shape[2:] + 2 * padding)), ZERO, object)
    padded[(..., *map(slice, padding, padding + x.shape[2:]))] = x
    reach = (np.array(weight.shape[2:]) - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, range(2, x.ndim))  # type: ignore[call-overload]
    windows = np.moveaxis(
        windows[(..., *(slice(0, None, k) for k in (*stride, *dilation)))], 1, 1 + count
    )
    result = _product(windows.reshape(-1, weight[0].size), weight.reshape(len(weight), -1).T)
    result = result if bias is None else _shifted(bias, result)
    return np.moveaxis(result.reshape(*windows.shape[: 1 + count], -1), -1, 1)


def _overall(function: Callable[..., Node]) -> Callable[..., Array]:
    return lambda x: _fold(function)(x)


WHOLE: dict[str, Callable[..., Array | Normalised]] = {
    "sum": _sum,
    "mean": _mean,
    "prod": _fold(lambda a, b: a * b),
    "amax": _fold(_larger),
    "amin": _fold(_smaller),
    "max": _overall(_larger),
    "min": _overall(_smaller),
    "any": _fold(partial(apply, "or")),
    "all": _fold(partial(apply, "and")),
    "var": _variance,
    "std": lambda *args, **keywords: each(EACH["sqrt"], _variance(*args, **keywords)),
    "linalg_vector_norm": _norm,
    "linalg_cross": lambda a, b, dim=-1: (
        np.roll(a, -1, dim) * np.roll(b, 1, dim) - np.roll(a, 1, dim) * np.roll(b, -1, dim)
    ),
    "cumsum": _cumulative_sum,
    "_softmax": _softmax,
    "mm": _product,
    "mv": lambda a, x: _product(x[None], a.T)[0],
    "dot": lambda a, b: _sum(a * b),
    "bmm": lambda a, b: np.stack(list(map(_product, a, b))),
    "addmm": lambda bias, a, b, **scales: _shifted(bias, _product(a, b), **scales),
    "addmv": lambda bias, a, x, **scales: _shifted(bias, _product(x[None], a.T)[0], **scales),
    "native_batch_norm": _batch_norm,
    "native_layer_norm": _layer_norm,
    "convolution": _convolution,
}
