"""A small run in one block of memory, so that a repeated solve can keep it with a single copy."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from bridge.engines.interface import Array, Batch, Ragged, Result
from bridge.results.run import Run

INPUTS, OUTPUTS = ("u0", "p", "abstol"), ("final", "t_final", "counts", "saved", "kept")


class Frame:
    """Where the arrays lie in a block, for runs that differ from `like` only in INPUTS."""

    def __init__(self, like: Run) -> None:
        self.like, self.size = like.batch[:], 0
        self.shared = {k: x for k, x in vars(like).items() if k not in ("batch", "result")}
        self.places: dict[str, tuple[Any, ...]] = {}
        for name in (*INPUTS, *OUTPUTS):
            array = getattr(like.batch if name in INPUTS else like.result, name)
            self.places[name] = array.shape, array.dtype, self.size
            self.size += -(-array.nbytes // 8) * 8

    def view(self, block: bytearray, name: str) -> Array:
        shape, dtype, offset = self.places[name]
        return np.ndarray(shape, dtype, block, offset)


class Snapshot(Run):
    """Its arrays are views of `block`, made only when they are read."""

    _frame: Frame
    _block: bytearray
    _ragged: Ragged | None

    def __init__(self, frame: Frame, block: bytearray, ragged: Ragged | None = None) -> None:
        self.__dict__ = frame.shared.copy()
        self._frame, self._block, self._ragged = frame, block, ragged

    @cached_property
    def batch(self) -> Batch:  # type: ignore[override]
        own = {name: self._frame.view(self._block, name) for name in INPUTS}
        return Batch(**vars(self._frame.like) | own)

    @cached_property
    def result(self) -> Result:  # type: ignore[override]
        own = {name: self._frame.view(self._block, name) for name in OUTPUTS}
        return Result(**own, ragged=self._ragged)

    def final(self, index: int) -> Array:
        (_, size), dtype, offset = self._frame.places["final"]
        return np.ndarray(size, dtype, self._block, offset + index * size * dtype.itemsize)
