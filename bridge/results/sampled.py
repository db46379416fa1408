"""States at several times, which read as they do in SciML."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bridge.structure import ArrayPartition
from bridge.structure.arrays import Array, Structured
from bridge.structure.partition import split


class _AtTimes:
    t: Array

    @property
    def u(self) -> Structured:
        return self[:]  # type: ignore[index]


class Sampled(_AtTimes, np.ndarray):
    """An array with `t` and `u`. What is made from it is a plain array."""

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self[:].__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class Named(_AtTimes, dict[object, Structured]):
    """A dict of arrays with `t` and `u`. It pickles as a plain dict."""

    @property
    def u(self) -> Structured:
        return dict(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.u,)


class Partitions(_AtTimes, ArrayPartition):
    """Each of `x` has time first, and `[k]` is the ArrayPartition at one time."""

    def __len__(self) -> int:
        return len(self.x[0])

    def __iter__(self) -> Iterator[ArrayPartition]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self._joined()[index]
        kind = ArrayPartition if isinstance(index, int | np.integer) else Partitions
        return kind(*(part[index] for part in self.x))

    def _joined(self) -> Array:
        return np.hstack([x.reshape(len(x), math.prod(x.shape[1:])) for x in self.x])

    def _split(self, joined: Array) -> list[Array]:
        return split(joined, [x.shape[1:] for x in self.x])


def over_time(states: Structured, t: Array | None = None) -> Structured:
    """From states with time as their first axis. With `t`, they tell their times."""
    if isinstance(states, ArrayPartition):
        states = Partitions(*states.x)
    elif t is not None and isinstance(states, np.ndarray):
        states = states.view(Sampled)
    elif t is not None and isinstance(states, dict):
        states = Named(states)
    if t is not None and isinstance(states, _AtTimes):
        states.t = t
    return states
