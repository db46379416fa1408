"""Runs a kernel on the current NVIDIA GPU, as a CuPy RawKernel."""

from __future__ import annotations

import importlib
import time
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from bridge import progress
from bridge.engines.builtin import queue
from bridge.engines.builtin.language import Buffer, Type
from bridge.engines.builtin.targets import cuda_source
from bridge.engines.builtin.targets.base import Arguments, Launch, Program
from bridge.engines.interface import Array

# A thread has 512 KiB of local memory, and the driver sets that aside for every resident thread.
MOST_LIVE_BYTES = 128 * 2**10
BUSY_WAIT = 0.02  # seconds, before waiting gives up the core


def cupy() -> ModuleType:
    return importlib.import_module("cupy")


@cache
def missing() -> str | None:
    """Why there is no GPU to run on, or None."""
    try:
        devices = cupy().cuda.runtime.getDeviceCount()
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        return (
            "CuPy is not installed (the cuda12 and cuda13 extras bring it)"
            if absent
            else str(error)
        )
    except RuntimeError as error:
        return f"CuPy found none ({error})"
    return None if devices else "CuPy found none"


@dataclass(frozen=True)
class CUDATarget:
    @property
    def device(self) -> str:
        return f"cuda:{cupy().cuda.Device().id}"

    def empty(self, shape: tuple[int, ...], dtype: Type) -> Array:
        """The trajectory runs fastest, so that a warp's writes coalesce."""
        return cupy().moveaxis(cupy().empty((*shape[1:], shape[0]), dtype), -1, 0)

    def source(self, program: Program, count: int) -> str:
        return cuda_source.render(program.write())

    def bound(self, program: Program, count: int, arguments: Arguments) -> Launch:
        return partial(self.launch, program, count, arguments)

    def launch(self, program: Program, count: int, arguments: Arguments) -> int:
        cp = cupy()
        kernel, parameters = _compiled(program, cp.RawKernel)
        blocks = min(-(-count // cuda_source.BLOCK), _resident_blocks(kernel))
        shared = np.zeros(3, np.int32)
        sharing = {
            "count": count,
            "grain": 1,
            "workers": blocks * cuda_source.BLOCK,
            "patience": -1,
        }
        arguments = {**arguments, **sharing, "shared": shared}
        # RawKernel checks nothing, so each value gets its exact C type here.
        values, outputs = [], {}
        for parameter in parameters:
            value: Any = arguments[parameter.name]  # a number, or an array of NumPy or CuPy
            if not isinstance(parameter, Buffer):
                values.append(parameter.type.type(value))
                continue
            assert value.dtype == parameter.type and value.ndim == parameter.dimensions
            if not isinstance(value, np.ndarray):
                array = value
            elif parameter.output and value is not shared:
                array = self.empty(value.shape, value.dtype)
            else:
                array = cp.asarray(np.ascontiguousarray(value[:1] if _shared_row(value) else value))
            strides = [stride // value.dtype.itemsize for stride in array.strides]
            if _shared_row(value) and not parameter.output:
                strides[0] = 0
            values += [array, *map(np.int64, strides if value.ndim > 1 else ())]
            if parameter.output and array is not value:
                outputs[parameter.name] = array
        kernel((blocks,), (cuda_source.BLOCK,), tuple(values))
        _wait(outputs["shared"])
        for name, array in outputs.items():
            if array.size:
                cp.ascontiguousarray(array).get(out=arguments[name])
        return int(shared[queue.CANCEL])


def _resident_blocks(kernel: Any) -> int:
    """As many as the card runs at once. Their threads go on to claim the other trajectories."""
    cuda = cupy().cuda
    each = cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
        kernel.kernel.ptr, cuda_source.BLOCK, 0
    )
    return int(max(each, 1) * cuda.Device().attributes["MultiProcessorCount"])


def _shared_row(array: Array) -> bool:
    return bool(array.ndim > 1 and array.strides[0] == 0)


def _wait(shared: Any) -> None:
    """By polling, since Python takes no Ctrl-C during a blocking call."""
    cuda = cupy().cuda
    stream, start = cuda.get_current_stream(), time.perf_counter()
    try:
        while not stream.done:
            if time.perf_counter() - start > BUSY_WAIT:
                time.sleep(0.0005)
    except BaseException:
        flag = shared[queue.CANCEL : queue.CANCEL + 1]
        flag.set(np.array([queue.INTERRUPTED], np.int32), stream=cuda.Stream(non_blocking=True))
        stream.synchronize()
        raise


@lru_cache(maxsize=256)
def _compiled(program: Program, raw_kernel: Any) -> tuple[Any, list[Any]]:
    with progress.compiling():
        function = program.write()
        kernel = raw_kernel(
            cuda_source.render(function), function.name, options=cuda_source.OPTIONS
        )
        kernel.compile()
    return kernel, function.parameters
