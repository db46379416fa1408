"""What the engine asks of a target."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from bridge.engines.builtin.language import Function, Type
from bridge.engines.interface import Array

Arguments = Mapping[str, Array | float]  # by the names of a kernel's parameters
Launch = Callable[[], int]


@dataclass(frozen=True)
class Program:
    """A kernel that has not been written yet. Programs with equal keys are the same kernel."""

    key: Hashable
    write: Callable[[], Function] = field(compare=False)
    real: Type
    doubled: bool  # whether the CPU gains by taking two vectors at a time
    cost: int  # of one step, in instructions, roughly
    scalar: bool = False  # whether it has no use for SIMD lanes
    by_row: tuple[str, ...] = ()  # the buffers of which item k touches row k alone
    halved: bool = False  # whether a few take half a vector, as idle lanes would crowd the cache


class Target(Protocol):
    @property
    def device(self) -> str: ...

    def empty(self, shape: tuple[int, ...], dtype: Type) -> Array:
        """An array on the device, with a row per trajectory, which `launch` uses in place."""

    def source(self, program: Program, count: int) -> str:
        """The code that `launch` compiles."""

    def launch(self, program: Program, count: int, arguments: Arguments) -> int:
        """Run `count` trajectories, with NumPy arrays and numbers by the kernel's names for them.

        The target supplies the arguments of `queue.Queue` but `room`. Returns the CANCEL entry,
        or on a GPU perhaps SOME_UNSUCCESSFUL.
        """

    def bound(self, program: Program, count: int, arguments: Arguments) -> Launch:
        """`launch`, to be called many times as the contents of the arrays change.

        Their rows must be contiguous. After a call that raised, threads may still write to them.
        """
