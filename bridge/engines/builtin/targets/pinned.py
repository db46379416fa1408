"""Host arrays that a GPU copies to and from by itself, while the host and its kernels go on."""

from __future__ import annotations

import math
import mmap
import weakref
from collections import defaultdict
from contextlib import suppress
from types import ModuleType

import numpy as np

from bridge.engines.builtin.language import Type
from bridge.engines.builtin.targets.cpu import pool
from bridge.engines.interface import Array

# In bytes. A small copy gains nothing, and the system cannot swap pinned memory out.
SMALLEST, MOST_IN_ALL = 2**18, 2**30
FOR_ALL_GPUS = 1  # cudaHostRegisterPortable
# One core copies far more slowly than the bus does. A thread's share must outlast waking it.
COPIERS, SHARE_BYTES = 8, 3 * 2**20

_sizes: list[int] = []  # of all blocks; pinning takes longer than a copy, so they are used again
_idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)


def empty(cp: ModuleType, shape: tuple[int, ...], dtype: Type) -> Array:
    """Pinned by the module CuPy, unless other arrays hold all the memory that may be."""
    needed = math.prod(shape) * dtype.itemsize
    size = 1 << (needed - 1).bit_length()
    try:
        block = _idle[size].pop()
    except IndexError:
        if needed < SMALLEST or sum(_sizes) + size > MOST_IN_ALL:
            return np.empty(shape, dtype)
        _sizes.append(size)
        block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # private, also across a fork
        with suppress(RuntimeError):  # where it cannot be pinned, copies are only slower
            address = np.frombuffer(block, np.uint8).ctypes.data
            cp.cuda.runtime.hostRegister(address, size, FOR_ALL_GPUS)
    array: Array = np.ndarray(shape, dtype, block)
    weakref.finalize(array, _idle[size].append, block)
    return array


def copy(cp: ModuleType, values: Array, dtype: Type) -> Array:
    made = empty(cp, values.shape, dtype)
    size = -(-len(made) // min(max(made.nbytes // SHARE_BYTES, 1), COPIERS)) or 1

    def fill(start: int) -> None:
        with np.errstate(over="ignore"):
            made[start : start + size] = values[start : start + size]

    others = pool().map(fill, range(size, len(made), size))
    fill(0)
    list(others)
    return made
