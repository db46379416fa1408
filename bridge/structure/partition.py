"""A state made of several arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from bridge.structure.arrays import is_foreign, to_numpy


class ArrayPartition(NDArrayOperatorsMixin):
    """Several arrays that act as one vector, as in SciML. `x` is the tuple of the parts.

    Indices run over the entries of all parts in turn, and arithmetic acts on each part.

    Examples
    --------
    >>> from bridge import de
    >>> u = de.ArrayPartition([1.0, 2.0], [3.0])
    >>> (2 * u).x
    (array([2., 4.]), array([6.]))
    """

    def __init__(self, *parts: Any) -> None:
        if len(parts) == 1 and isinstance(parts[0], tuple):
            parts = parts[0]
        self.x = tuple(
            to_numpy(part) if isinstance(part, list | tuple) or is_foreign(part) else part
            for part in parts
        )

    def __repr__(self) -> str:
        return f"ArrayPartition({', '.join(map(repr, self.x))})"

    def __len__(self) -> int:
        return sum(np.size(part) for part in self.x)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._joined())

    def __getitem__(self, index: Any) -> Any:
        return self._joined()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        joined = self._joined()
        joined[index] = value._joined() if isinstance(value, ArrayPartition) else value
        parts = self._split(joined)
        for k in (k for k, old in enumerate(self.x) if np.ndim(old)):
            self.x[k][...], parts[k] = parts[k], self.x[k]
        self.x = tuple(parts)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._joined(), dtype=dtype)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **keywords: Any
    ) -> Any:
        joined = [x._joined() if isinstance(x, ArrayPartition) else x for x in inputs]
        result = getattr(ufunc, method)(*joined, **keywords)
        if out is not None:
            out[0][:] = result
            return out[0]
        if method == "__call__" and np.shape(result) == (len(self),):
            return ArrayPartition(*self._split(result))
        return result

    def copy(self) -> ArrayPartition:
        return type(self)(*self._split(self._joined()))

    def _joined(self) -> np.ndarray:
        return np.concatenate([np.ravel(part) for part in self.x])

    def _split(self, joined: np.ndarray) -> list[Any]:
        return split(joined, [np.shape(part) for part in self.x])


def split(joined: np.ndarray, shapes: list[tuple[int, ...]]) -> list[Any]:
    """Its last axis, as parts of these shapes."""
    pieces = np.split(joined, np.cumsum(list(map(math.prod, shapes)))[:-1], axis=-1)
    return [x.reshape(x.shape[:-1] + shape)[()] for x, shape in zip(pieces, shapes, strict=True)]
