"""The part of CuPy that the launch code uses, on the host, and stricter than the real one.

RawKernel compiles the CUDA text with the C++ compiler and runs its warps one after another. It
checks each argument against the kernel's signature. Device arrays are a type of their own, and
start out as garbage, so a missing copy or a missing write shows.
"""

import ctypes
import re
import subprocess
import tempfile
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np

C_TYPES = {"float": np.float32, "double": np.float64, "int": np.int32, "long long": np.int64}
LAUNCHER = """
extern "C" long launch(int blocks, int threads, void** a) {{
  return run_grid(blocks, threads, a, [](void** a) {{ {name}({arguments}); }});
}}
"""
ballots = deque(maxlen=1)  # of all warps in the last launch: about one for each step


class ndarray:
    def __init__(self, memory):
        self.memory = memory
        self.shape, self.strides, self.size = memory.shape, memory.strides, memory.size
        self.dtype, self.ndim = memory.dtype, memory.ndim

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, index):
        return ndarray(self.memory[index])

    def __setitem__(self, index, other):
        self.memory[index] = other.memory

    def __array_function__(self, function, types, arguments, keywords):
        assert function is np.empty_like
        return empty(keywords["shape"], self.dtype)

    def reshape(self, *shape):
        return ndarray(self.memory.reshape(*shape))

    def set(self, array, stream=None):
        self.memory[...] = array

    def get(self, out=None):
        if out is None:
            return self.memory.copy()
        assert self.memory.flags.c_contiguous and out.flags.c_contiguous
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self.memory
        return out


def empty(shape, dtype):
    return ndarray(np.full(shape, 12345, dtype))


def asarray(array):
    return array if isinstance(array, ndarray) else ndarray(array.copy())


def ascontiguousarray(array):
    return ndarray(np.ascontiguousarray(array.memory))


def moveaxis(array, source, destination):
    return ndarray(np.moveaxis(array.memory, source, destination))


class RawKernel:
    def __init__(self, code, name, options=()):
        assert "--fmad=false" in options
        signature = re.search(rf"\b{name}\((.*?)\) {{", code, re.DOTALL)[1]
        self.types = [
            re.fullmatch(r"\s*(?:const )?(.*?)(?: __restrict__)? \w+", text)[1]
            for text in signature.split(",")
        ]
        arguments = ", ".join(f"*({type}*)a[{k}]" for k, type in enumerate(self.types))
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            flags = ["-O1", "-march=native", "-ffp-contract=off", "-shared", "-fPIC", "-x", "c++"]
            subprocess.run(
                ["c++", *flags, "-include", Path(__file__).with_suffix(".h"), "-", "-o", library],
                input=code + LAUNCHER.format(name=name, arguments=arguments),
                text=True,
                check=True,
            )
            self.library = ctypes.CDLL(library)
        self.kernel = SimpleNamespace(ptr=0)

    def compile(self):
        pass

    def __call__(self, grid, block, arguments):
        cells = []
        for type, value in zip(self.types, arguments, strict=True):
            assert isinstance(value, ndarray if type.endswith("*") else np.generic), type
            assert value.dtype == C_TYPES[type.rstrip("*")]
            cells.append(np.array(value.memory.ctypes.data if type.endswith("*") else value))
        pointers = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
        ballots.append(self.library.launch(*grid, *block, pointers))
        assert ballots[-1] >= 0, "the threads of a warp parted at a ballot"


_device = SimpleNamespace(id=0, use=lambda: None, attributes={"MultiProcessorCount": 2})
_stream = SimpleNamespace(done=True, synchronize=lambda: None)
cuda = SimpleNamespace(
    Device=lambda number=0: _device,
    driver=SimpleNamespace(occupancyMaxActiveBlocksPerMultiprocessor=lambda ptr, block, shared: 1),
    runtime=SimpleNamespace(getDeviceCount=lambda: 1),
    Stream=lambda non_blocking: _stream,
    get_current_stream=lambda: _stream,
)
