"""Runs a kernel on the current NVIDIA GPU, through CuPy."""

from __future__ import annotations

import importlib
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import numpy as np

from bridge import memory, progress
from bridge.engines.builtin import queue
from bridge.engines.builtin.language import Buffer, Type
from bridge.engines.builtin.targets import cuda_source, disk_cache, pinned
from bridge.engines.builtin.targets.base import Arguments, Launch, Program, Target
from bridge.engines.builtin.targets.cuda_memory import BLOCK, STATIC_BYTES
from bridge.engines.interface import Array, distinct
from bridge.errors import BridgeError

MOST_LOCAL_BYTES = 512 * 2**10  # CUDA's limit for a thread
# An estimate beyond this is not worth compiling: the driver sets as much aside for every thread.
MOST_LIVE_BYTES = MOST_LOCAL_BYTES // 4
MOST_KEPT_BYTES = 2**15  # of that, after a launch: 8 GiB in all on an H100
USUAL_STACK = 1024  # bytes; the driver raises it again for any kernel that needs more
BUSY_WAIT = 0.02  # seconds, before waiting gives up the core
# A launch is cut up so that copies overlap kernels. A piece's copy must outlast the host's calls.
STREAMS, PIECE_BYTES = 4, 2**22
FEWEST_IN_A_PART = 4096  # trajectories; a card with room for fewer is slower than the CPU
TURN_SECONDS = 0.1  # between pauses, where a display's watchdog ends a kernel after about 2 s
OUT_OF_MEMORY, TAKEN, NOT_READY = 2, 46, 600  # CUDA's statuses


class NoRoom(BridgeError, MemoryError):
    """The GPU has too little memory for this, or is another process's alone."""


@cache
def cupy() -> ModuleType:
    return importlib.import_module("cupy")


@cache
def missing() -> str | None:
    """Why there is no GPU to run on, or None."""
    try:
        importlib.import_module("cupy.cuda")  # which a stray folder named cupy lacks
        return None if cupy().cuda.runtime.getDeviceCount() else "CuPy found none"
    except Exception as error:  # a broken CuPy must not stop a solve on the CPU
        if isinstance(error, ModuleNotFoundError) and error.name in ("cupy", "cupy.cuda"):
            return "CuPy is not installed (pip install 'cupy-cuda12x[ctk]', or 13x for CUDA 13)"
        return f"CuPy found none ({error})"


@contextmanager
def reported() -> Iterator[None]:
    """Turns CuPy's errors into ours."""
    cuda = cupy().cuda
    failures = cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError
    try:
        yield
    except (cuda.memory.OutOfMemoryError, *failures) as error:
        if getattr(error, "status", OUT_OF_MEMORY) in (OUT_OF_MEMORY, TAKEN):
            raise NoRoom(
                f"The GPU has no room for this solve ({error}). Free it, save less, or use "
                "cuda.CPU()."
            ) from error
        raise BridgeError(
            f"The GPU failed ({error}). After most such errors a process cannot use it again: "
            "restart Python, or use cuda.CPU()."
        ) from error


def on_gpu(value: object) -> bool:
    return isinstance(value, cupy().ndarray)


@dataclass(frozen=True)
class CUDATarget:
    spare: Target | None = None  # takes the launches that the GPU has no room for
    used: set[str] = field(default_factory=set, compare=False)

    @property
    def device(self) -> str:
        return ", ".join(sorted(self.used)) or _current()

    def empty(self, shape: tuple[int, ...], dtype: Type) -> Array:
        with reported():
            return cupy().empty(shape, dtype)

    def source(self, program: Program, count: int) -> str:
        return cuda_source.render(program.write())[0]

    def bound(self, program: Program, count: int, arguments: Arguments) -> Launch:
        return partial(self.launch, program, count, arguments)

    def launch(self, program: Program, count: int, arguments: Arguments) -> int:
        try:
            with reported():
                runtime, device = cupy().cuda.runtime, cupy().cuda.Device().id
                watchdog = runtime.deviceGetAttribute(runtime.cudaDevAttrKernelExecTimeout, device)
                kernel = _compiled(program, cupy(), device, bool(watchdog))
            outcome = kernel.in_parts(count, arguments, FEWEST_IN_A_PART if self.spare else 1)
        except NoRoom:
            if not self.spare or any(map(on_gpu, arguments.values())):
                raise
            self.used.add(self.spare.device)
            return self.spare.launch(program, count, arguments)
        self.used.add(_current())
        return outcome


def _current() -> str:
    return f"cuda:{cupy().cuda.Device().id}"


class _Kernel:
    def __init__(self, program: Program, cp: ModuleType, device: int, pauses: bool) -> None:
        cuda, card = cp.cuda, cp.cuda.Device(device)
        self.cp, self.program, self.pauses = cp, program, pauses
        with progress.compiling():
            function, options = program.write(), cuda_source.OPTIONS
            room = cuda.runtime.getDeviceProperties(device)["sharedMemPerBlockOptin"]
            source, self.dynamic = cuda_source.render(function, pauses, max(room, STATIC_BYTES))
            # CuPy's RawKernel would flush denormals, and keep its code in a cache with no bound.
            code = disk_cache.cached(
                f"NVRTC {cuda.nvrtc.getVersion()} {card.compute_capability} {options}\n{source}",
                lambda: cuda.compiler.compile_using_nvrtc(source, options)[0],
            )
            module = cuda.Module()
            module.load(code)
        self.entry = module.get_function(function.name)
        self.parameters, self.lasting = function.parameters, cuda_source.lasting(function)
        driver, entry = cuda.driver, self.entry.ptr
        self.local = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, entry)
        limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(entry, limit, self.dynamic)
        # As many blocks as the card runs at once. Their threads go on to claim the other items.
        each = driver.occupancyMaxActiveBlocksPerMultiprocessor(entry, BLOCK, self.dynamic)
        self.blocks = max(each, 1) * card.attributes["MultiProcessorCount"]

    def in_parts(self, count: int, arguments: Arguments, fewest: int) -> int:
        """All items at once, or as many at a time as there is room for, down to `fewest`."""
        if self.local > MOST_LOCAL_BYTES:
            raise NoRoom(
                f"A trajectory needs {memory.size(self.local)}, and a GPU thread may have "
                f"{memory.size(MOST_LOCAL_BYTES)}. Use cuda.CPU()."
            )
        call = _Call(self, arguments)
        start, size, outcome = 0, count, 0
        while start < count:
            try:
                with reported():
                    outcome = max(outcome, call.run(range(start, min(start + size, count))))
                start += size
            except NoRoom:
                if (size := size // 2) < fewest or not call.divisible:
                    raise
        if self.local > MOST_KEPT_BYTES:
            with suppress(RuntimeError):
                runtime = self.cp.cuda.runtime
                runtime.deviceSetLimit(runtime.cudaLimitStackSize, USUAL_STACK)
        return outcome


class _Call:
    """A kernel with its arguments. Host arrays with a row for each item cross in `windows`."""

    def __init__(self, kernel: _Kernel, arguments: Arguments) -> None:
        self.kernel, self.cp, self.arguments = kernel, kernel.cp, arguments
        self.resident: dict[str, Array] = {}
        self.common: dict[str, Array] = {}
        self.windows: dict[Buffer, Array] = {}
        for buffer in kernel.parameters:
            if isinstance(buffer, Buffer) and buffer.name != "shared":
                array: Any = arguments[buffer.name]
                assert array.dtype == buffer.type and array.ndim == buffer.dimensions, buffer.name
                if on_gpu(array):
                    assert array.flags.c_contiguous, buffer.name
                    self.resident[buffer.name] = array
                elif buffer.output or (buffer.name in kernel.program.by_row and array.strides[0]):
                    self.windows[buffer] = array
                else:
                    self.common[buffer.name] = array
        self.divisible = all(buffer.name in kernel.program.by_row for buffer in self.windows)

    def run(self, items: range) -> int:
        cp, kernel = self.cp, self.kernel
        crossing = len(items) * sum(x[:1].nbytes for x in self.windows.values())
        most = STREAMS if self.divisible and not kernel.pauses else 1
        size = -(-len(items) // min(max(crossing // PIECE_BYTES, 1), most))
        streams = _streams(cp, cp.cuda.Device().id)
        pieces = [
            _Piece(items[k : k + size], streams[k // size]) for k in range(0, len(items), size)
        ]
        held, flags, places = self.placed(len(pieces))
        ready = cp.cuda.get_current_stream().record()
        try:
            for piece, shared in zip(pieces, flags, strict=True):
                with piece.stream:
                    piece.stream.wait_event(ready)
                    self.start(piece, places | {"shared": [np.uint64(shared.data.ptr)]})
            for pair in zip(pieces, flags, strict=True):
                self.finish(*pair)
            for piece in pieces:
                _wait(piece.stream)
        except BaseException:
            # The arrays must outlast the kernels. A copy reaches those even on a busy card.
            with suppress(RuntimeError), cp.cuda.Stream(non_blocking=True) as aside:
                flags.set(np.full(flags.shape, queue.INTERRUPTED, np.int32), aside)
                for stream in (aside, *streams):
                    stream.synchronize()
            raise
        del held
        entries = flags.get().max(axis=0)
        return int(entries[queue.CANCEL] or entries[queue.UNSUCCESSFUL] * queue.SOME_UNSUCCESSFUL)

    def placed(self, pieces: int) -> tuple[object, Any, dict[str, list[np.generic]]]:
        """Sends the common inputs and each piece's flags in one copy.

        Returns its memory on the host, the flags, and where all arrays lie.
        """
        rows = [
            np.ascontiguousarray(distinct(x) if x.ndim > 1 else x) for x in self.common.values()
        ]
        rows.append(zeros := np.zeros((pieces, queue.ENTRIES), np.int32))
        starts = [0, *accumulate(-(-x.nbytes // 8) * 8 for x in rows)]
        packed = pinned.empty(self.cp, (starts[-1],), np.dtype(np.uint8))
        for x, start in zip(rows, starts, strict=False):
            packed[start : start + x.nbytes] = x.reshape(-1).view(np.uint8)
        block = self.cp.asarray(packed)
        places = {name: _place(x, x.data.ptr) for name, x in self.resident.items()}  # type: ignore[attr-defined]
        for name, x, start in zip(self.common, rows, starts, strict=False):
            places[name] = _place(x, block.data.ptr + start)
            if x.ndim > 1 and len(x) == 1:
                places[name][1] = np.int64(0)
        flags = block[starts[-2] :][: zeros.nbytes].view(np.int32).reshape(zeros.shape)
        return packed, flags, places

    def start(self, piece: _Piece, places: dict[str, list[np.generic]]) -> None:
        cp, kernel, items = self.cp, self.kernel, piece.items
        for buffer, array in self.windows.items():
            # Only an array that is not by row can be of another length, and that goes whole.
            host = array[items.start : items.stop] if self.divisible else array
            if buffer.output:
                window = cp.empty(host.shape, host.dtype)
                piece.outputs.append((window, host))
            else:
                piece.held.append(window := cp.asarray(host, order="C"))
            # Kernels index by an item's own number, so they get the address that row 0 would have.
            origin = window.data.ptr - items.start * window.strides[0]
            places[buffer.name] = _place(window, origin % 2**64)
        blocks = min(-(-len(items) // BLOCK), kernel.blocks)
        sharing = {"count": items.stop, "workers": items.start + blocks * BLOCK}
        numbers = {**self.arguments, **sharing, "grain": 1, "patience": -1}
        values: list[object] = []
        for x in kernel.parameters:  # CuPy checks nothing, so each gets its exact C type here
            values += places[x.name] if isinstance(x, Buffer) else [x.type.type(numbers[x.name])]
        values.append(np.int32(items.start))
        if kernel.pauses:
            words = blocks * BLOCK * sum(local.size for local in kernel.lasting)
            values.append(cp.empty(words, np.int64))
        grid = (blocks,), (BLOCK,)
        piece.launch = lambda *turn: kernel.entry(*grid, (*values, *turn), kernel.dynamic)
        if not kernel.pauses:
            piece.launch()

    def finish(self, piece: _Piece, shared: Any) -> None:
        """Wait for its kernel, and start the copies back."""
        with piece.stream:
            if self.kernel.pauses:
                self.take_turns(piece, shared)
            _wait(piece.stream)
            for window, host in piece.outputs:
                if window.size:
                    window.get(out=host, blocking=False)

    def take_turns(self, piece: _Piece, shared: Any) -> None:
        """Each turn goes on where the last has paused, for as many steps as its time allows."""
        steps, resumed = 1, False
        while True:
            began = time.perf_counter()
            piece.launch(np.int32(steps), np.int32(resumed))
            _wait(piece.stream)
            growth = min(TURN_SECONDS / (time.perf_counter() - began), 4)
            if not (entries := shared.get())[queue.PAUSED] or entries[queue.CANCEL]:
                return
            entries[queue.PAUSED], resumed = 0, True
            shared.set(entries)
            steps = min(max(int(steps * growth), 1), 2**30)


@dataclass
class _Piece:
    """Some items of a launch, with the memory that their stream is using."""

    items: range
    stream: Any
    held: list[Array] = field(default_factory=list)
    outputs: list[tuple[Any, Array]] = field(default_factory=list)
    launch: Any = None


def _place(array: Array, address: int) -> list[np.generic]:
    """A Buffer as a kernel takes it."""
    return [np.uint64(address), *(np.int64(x // array.itemsize) for x in array.strides[:-1])]


@cache
def _streams(cp: ModuleType, device: int) -> list[Any]:
    """They are kept, because CuPy pools memory by stream."""
    return [cp.cuda.Stream(non_blocking=True) for _ in range(STREAMS)]


def _wait(stream: Any) -> None:
    """By polling, since Python takes no Ctrl-C during a blocking call."""
    query, start = cupy().cuda.runtime.streamQuery, time.perf_counter()
    while query(stream.ptr) == NOT_READY:
        if time.perf_counter() - start > BUSY_WAIT:
            time.sleep(0.0005)
    stream.synchronize()  # which raises the error, if there was one


_compiled = lru_cache(maxsize=256)(_Kernel)
