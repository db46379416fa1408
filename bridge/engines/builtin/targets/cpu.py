"""Runs a kernel on SIMD lanes, on all the cores that the process may use."""

from __future__ import annotations

import importlib
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import c_void_p
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from time import perf_counter
from types import ModuleType
from typing import Any

import numpy as np

from bridge import progress
from bridge.engines.builtin import queue
from bridge.engines.builtin.language import F32, F64, I32, I64, Buffer, Type
from bridge.engines.builtin.targets.base import Arguments, Launch, Program
from bridge.engines.builtin.targets.llvm_builder import ALIGNMENT
from bridge.engines.builtin.targets.llvm_source import Module
from bridge.engines.interface import Array

# Python takes Ctrl-C only between its own instructions, so a kernel runs on other threads while
# the caller waits. That costs more than a small solve, which gets this many instructions (a
# fraction of a millisecond) on the caller's thread first.
PATIENCE = 1_000_000
# Those are lost if it then starts afresh. So where a kernel's last such run says that a launch
# will outlast them, it goes to the threads at once. If it will be BRIEF, in seconds, and needs only
# one, it stays, with so many times the patience, and twice that whenever it proves too little.
OUTLASTING, BRIEF, MORE_PATIENCE = 1e-3, 1e-2, 64
_WORDS = {F32: "f4x", F64: "d", I32: "i4x", I64: "q"}


@dataclass(frozen=True)
class CPUTarget:
    threads: int | None = None
    device = "cpu"

    def empty(self, shape: tuple[int, ...], dtype: Type) -> Array:
        return np.empty(shape, dtype)

    def source(self, program: Program, count: int) -> str:
        return _module(program, _width(program, count)).text

    def launch(self, program: Program, count: int, arguments: Arguments) -> int:
        return self.bound(program, count, arguments)()

    def bound(self, program: Program, count: int, arguments: Arguments) -> Launch:
        kernel, patience = _compiled(program, _width(program, count)), PATIENCE // program.cost
        vectors = -(-count // kernel.width)

        def on_threads() -> int:
            workers = min(vectors, self.threads or vectors)
            workers = min(workers, cores()) if workers > 1 else 1
            # Small enough to keep the threads level, large enough to keep them off each other's
            # pages.
            grain = kernel.width * max(1, min(64, vectors // (16 * workers)))
            started = perf_counter()
            outcome = kernel.on_threads(arguments, count, workers, grain)
            kernel.seconds = (perf_counter() - started) * workers / vectors
            return outcome

        def extended() -> int:
            return min((patience + 1) * kernel.more, 2**30)

        def after_all() -> int:
            outcome = on_threads()
            kernel.more *= 2 if not outcome and kernel.seconds * vectors < BRIEF else 1
            return outcome

        expected = kernel.seconds * vectors
        if 0 < expected < BRIEF and 1 in (vectors, self.threads):
            return kernel.here(arguments, count, extended, after_all)
        short = 8 * vectors < patience and expected < OUTLASTING
        return kernel.here(arguments, count, lambda: patience, on_threads) if short else on_threads


def cores() -> int:
    """As limited by affinity and by a container's quota."""
    import joblib

    return int(joblib.cpu_count())


@cache
def _compiler() -> ModuleType:
    return importlib.import_module("bridge.engines.builtin.targets.llvm_compile")  # not for a GPU


def _width(program: Program, count: int) -> int:
    """Every width gives the same bits."""
    if count == 1 or program.scalar:
        return 1
    native = _compiler().host().vector_bytes // program.real.itemsize
    if program.halved and count <= native:
        return native // 2 if 2 * count <= native else native
    return native * 2 if program.doubled else native


def _module(program: Program, width: int) -> Module:
    return Module(program.write(), program.real, width, _compiler().host().vector_bytes)


@cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="bridge")


if os.name == "posix":
    os.register_at_fork(after_in_child=pool.cache_clear)


class _Kernel:
    def __init__(self, program: Program, width: int) -> None:
        with progress.compiling():
            module = _module(program, width)
            self.entry = _compiler().load(module.text, module.name)
        self.width, self.work, self.parameters = width, module.work, module.parameters
        self.seconds = 0.0  # for a vector of trajectories, when it last ran on threads
        self.more = MORE_PATIENCE
        words = (
            "q" * x.dimensions if isinstance(x, Buffer) else _WORDS[x.type] for x in self.parameters
        )
        self.layout = struct.Struct("=" + "".join(words))

    def packed(self, arguments: dict[str, Any]) -> bytes:
        """It points into `arguments`, which must outlive it."""
        words = []
        for parameter in self.parameters:
            value = arguments[parameter.name]
            if isinstance(parameter, Buffer):
                arguments[parameter.name] = value = _checked(parameter, value)
                words.append(value.ctypes.data)
                for stride in value.strides[:-1]:
                    words.append(stride // value.itemsize)
            else:
                words.append(value)
        return self.layout.pack(*words)

    def worker(self, packed: bytes, number: int, arrays: object) -> Callable[[], None]:
        work = np.zeros(self.work + ALIGNMENT, np.uint8)
        address = work.ctypes.data
        call: Any = partial(self.entry, packed, c_void_p(address + -address % ALIGNMENT), number)
        call.memory = work, arrays  # a thread may outlast a caller that is interrupted
        return call

    def here(
        self, given: Arguments, count: int, patience: Callable[[], int], longer: Launch
    ) -> Launch:
        shared = np.zeros(queue.ENTRIES, np.int32)
        sharing = {"count": count, "workers": 1, "grain": count, "patience": patience()}
        arguments = {**given, **sharing, "shared": shared}
        work = self.worker(self.packed(arguments), 0, arguments)
        entries, zeros = shared.data, shared.copy().data

        def launch() -> int:
            nonlocal work
            work()
            if not (outcome := entries[queue.CANCEL]):
                return 0
            entries[:] = zeros
            if outcome == queue.OUT_OF_PATIENCE:
                outcome = longer()
                if arguments["patience"] != patience():
                    arguments["patience"] = patience()
                    work = self.worker(self.packed(arguments), 0, arguments)
            return outcome

        return launch

    def on_threads(self, given: Arguments, count: int, workers: int, grain: int) -> int:
        shared = np.zeros(queue.ENTRIES, np.int32)
        sharing = {"count": count, "workers": workers, "grain": grain, "patience": -1}
        arguments = {**given, **sharing, "shared": shared}
        packed = self.packed(arguments)
        try:
            futures = [pool().submit(self.worker(packed, k, arguments)) for k in range(workers)]
            while wait(futures, timeout=0.1).not_done:
                progress.within_chunk(min(shared.item(queue.CLAIMED), count))
            for future in futures:
                future.result()
        except BaseException:
            shared[queue.CANCEL] = queue.INTERRUPTED
            raise
        return shared.item(queue.CANCEL)


def _checked(buffer: Buffer, array: Array) -> Array:
    assert array.dtype == buffer.type and array.ndim == buffer.dimensions, buffer.name
    if array.strides[-1] != array.itemsize and array.size and array.shape[-1] > 1:
        assert not buffer.output, buffer.name
        return np.ascontiguousarray(array)
    return array


_compiled = lru_cache(maxsize=256)(_Kernel)
