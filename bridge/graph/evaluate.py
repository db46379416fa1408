"""A plain NumPy interpreter of the graph: the reference for every renderer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bridge.graph.loops import roots_of
from bridge.graph.nodes import Node, ordered
from bridge.graph.ops import OPS


def evaluate(
    roots: Sequence[Node],
    inputs: Mapping[str, ArrayLike],
    after: Callable[[Any], Any] | None = None,
    most_rounds: float = math.inf,
) -> NDArray[np.float64]:
    """The scalar roots in Float64, along the last axis.

    Each input has its entries along the last axis too. Leading axes broadcast. `after` is applied
    to every real on the way. A loop that goes beyond `most_rounds` gives NaN.
    """
    arrays = {name: np.atleast_1d(np.asarray(x, dtype=np.float64)) for name, x in inputs.items()}
    values: dict[Node, Any] = {}
    with np.errstate(all="ignore"):
        for node in ordered(roots):
            args = [values[arg] for arg in node.args]
            if node.op in OPS:
                values[node] = OPS[node.op].numpy(*args)
            elif node.op == "loop":
                values[node] = _loop(node, args, most_rounds)
            else:
                values[node] = _structural(node, args, arrays)
            if after and node.kind != "bool":
                values[node] = after(values[node])
    batch = np.broadcast_shapes(*(array.shape[:-1] for array in arrays.values()))
    result = np.empty((*batch, len(roots)))
    for index, root in enumerate(roots):
        result[..., index] = values[root]
    return result


def _structural(node: Node, args: list[Any], inputs: Mapping[str, NDArray[np.float64]]) -> Any:
    match node.op, node.attr:
        case "const", value:
            return value
        case "input", (name, index):
            return inputs[name][..., index]
        case "table", data:
            return data.values
        case "span", (name, start):
            return inputs[name][..., start : start + node.size]
        case "pack", _:
            return np.stack(np.broadcast_arrays(*args), axis=-1)
        case "item", index:
            return args[0][..., index]
        case "load", _:
            at = np.fmin(np.fmax(args[1], 0), node.args[0].size - 1).astype(np.intp)
            if args[0].ndim == 1:
                return args[0][at]
            batch = np.broadcast_shapes(args[0].shape[:-1], at.shape)
            array = np.broadcast_to(args[0], (*batch, node.args[0].size))
            return np.take_along_axis(array, np.broadcast_to(at, batch)[..., None], -1)[..., 0]
        case "extreme", which:
            places = np.arange(node.args[0].size)
            first, last = (np.clip(np.nan_to_num(x), 0, places[-1])[..., None] for x in args[1:])
            inside = (places >= np.floor(first)) & (places <= last)
            sign = 1 if which == "most" else -1
            return sign * np.where(inside, sign * args[0], -np.inf).max(axis=-1)
        case "sizes", _:
            return abs(args[0])
        case "search", side:
            before = np.less if side == "left" else np.less_equal
            return before(args[0], np.asarray(args[1])[..., None]).sum(axis=-1, dtype=np.float64)
        case "matmul", (m, k, n):
            return _flat(_matrix(args[0], m, k) @ _matrix(args[1], k, n))
        case "solve", (n, columns):
            a = _matrix(args[0], n, n)
            singular = (np.linalg.slogdet(a).sign == 0)[..., None, None]
            x = np.linalg.solve(np.where(singular, np.eye(n), a), _matrix(args[1], n, columns))
            return _flat(np.where(singular, np.nan, x))
        case "fft", (m, n, k, sign):
            z = np.ascontiguousarray(args[0]).view(complex).reshape(-1, n, k)
            z = np.fft.fft(z, axis=1) if sign < 0 else np.fft.ifft(z, axis=1, norm="forward")
            return np.ascontiguousarray(z).view(float).reshape(args[0].shape)
    raise NotImplementedError(node.op)


def _loop(node: Node, args: list[Any], most_rounds: float) -> NDArray[np.float64]:
    arrays = {f"x{k}": args[k] for k, arg in enumerate(node.args) if arg.kind == "array"}
    reals = [
        x[..., 0] if arg.kind == "array" else x for x, arg in zip(args, node.args, strict=True)
    ]
    x, rounds = np.stack(np.broadcast_arrays(*reals), axis=-1, dtype=np.float64), 0
    roots, variables = roots_of(node.attr), x[..., : node.size]
    while True:
        found = evaluate(roots, {"x": x, **arrays}, None, most_rounds)
        going, rounds = found[..., :1] != 0, rounds + 1
        if not going.any() or rounds > most_rounds:
            return np.where(going, np.nan, variables)
        np.copyto(variables, found[..., 1:], where=going)


def _matrix(flat: NDArray[np.float64], rows: int, columns: int) -> NDArray[np.float64]:
    return flat.reshape(*flat.shape[:-1], rows, columns)


def _flat(matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    return matrix.reshape(*matrix.shape[:-2], -1)
