"""The part of CuPy that the launch code uses, on the host, and stricter than the real one.

The CUDA text is compiled with the C++ compiler, and its warps run one after another. Each argument
is checked against the kernel's signature. Device arrays are a type of their own, do not mix with
NumPy's, and start out as garbage, so a missing copy or a missing write shows.
"""

import ctypes
import math
import re
import subprocess
import tempfile
import weakref
from collections import Counter, deque
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np

C_TYPES = {"float": np.float32, "double": np.float64, "int": np.int32, "long long": np.int64}
LAUNCHER = """
extern "C" const char* signature() {{ return "{types}"; }}
extern "C" long launch(int blocks, int threads, void** a) {{
  return run_grid(blocks, threads, a, [](void** a) {{ {name}({arguments}); }});
}}
"""
ballots = deque(maxlen=1)  # of all warps in the last launch: about one for each step
counted = Counter()  # launches, and the bytes that go up, come down and are held
# What a test may change: the card's memory, its state, and what the driver says of a kernel.
card = SimpleNamespace(bytes=math.inf, error=0, watchdog=0, local_bytes=0)
SHARED_BYTES = 227 * 2**10


class CUDAError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


class OutOfMemoryError(MemoryError):
    pass


def _wrapped(found):
    if isinstance(found, tuple):
        return tuple(map(_wrapped, found))
    return ndarray(np.asarray(found)) if isinstance(found, np.ndarray | np.generic) else found


def _unwrapped(value, index=False):
    if isinstance(value, tuple | list):
        return type(value)(_unwrapped(x, index) for x in value)
    assert index or not isinstance(value, np.ndarray), "a NumPy array where CuPy takes its own"
    return value.memory if isinstance(value, ndarray) else value


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"

    def __init__(self, memory):
        self.memory, self.data = memory, SimpleNamespace(ptr=memory.ctypes.data)
        for name in ("shape", "strides", "size", "dtype", "ndim", "itemsize", "nbytes", "flags"):
            setattr(self, name, getattr(memory, name))

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *arguments, **keywords):
        return self.__array_function__(getattr(ufunc, method), (), arguments, keywords)

    def __array_function__(self, function, types, arguments, keywords):
        assert function is not np.nanquantile and "where" not in keywords, "CuPy lacks that"
        if function is np.empty_like:
            return empty(keywords["shape"], self.dtype)
        keywords = {name: _unwrapped(x) for name, x in keywords.items()}
        return _wrapped(function(*_unwrapped(arguments), **keywords))

    def __getattr__(self, name):
        if name not in (
            "all",
            "any",
            "argmax",
            "astype",
            "copy",
            "max",
            "min",
            "reshape",
            "sum",
            "view",
        ):
            raise AttributeError(name)
        method = getattr(np.ndarray, name)
        return lambda *more, **named: self.__array_function__(method, (), (self, *more), named)

    def __len__(self):
        return len(self.memory)

    def __bool__(self):
        return bool(self.memory)

    def __int__(self):
        return int(self.memory)

    def __getitem__(self, index):
        return _wrapped(self.memory[_unwrapped(index, True)])

    def __setitem__(self, index, other):
        self.memory[_unwrapped(index, True)] = _unwrapped(other)

    def tolist(self):
        return self.get().tolist()

    def set(self, array, stream=None):
        self.memory[...] = array

    def get(self, out=None, blocking=True):
        counted["down"] += self.nbytes
        if out is None:
            return self.memory.copy()
        assert self.memory.flags.c_contiguous and out.flags.c_contiguous
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self.memory
        return out


def empty(shape, dtype):
    memory = np.full(shape, 123, dtype)
    if counted["held"] + memory.nbytes > card.bytes:
        raise OutOfMemoryError("out of memory")
    counted["held"] += memory.nbytes
    weakref.finalize(memory, counted.subtract, held=memory.nbytes)
    return ndarray(memory)


def zeros(shape, dtype):
    made = empty(shape, dtype)
    made[...] = 0
    return made


def array(given, dtype=None, order="C"):
    made = empty(given.shape, dtype or given.dtype)
    made.memory[...] = _unwrapped(given, True)
    counted["up"] += made.nbytes * isinstance(given, np.ndarray)
    return made


def asarray(given, order="C"):
    return given if isinstance(given, ndarray) else array(given)


def arange(start, stop):
    return ndarray(np.arange(start, stop))


def from_dlpack(tensor):
    return tensor.on_card


def compile_using_nvrtc(code, options):
    assert "--fmad=false" in options
    name, signature = re.search(r"__global__ void \S+ (\w+)\((.*?)\) {", code, re.DOTALL).groups()
    types = [
        re.fullmatch(r"\s*(?:const )?(.*?)(?: __restrict__)? \w+", text)[1]
        for text in signature.split(",")
    ]
    code = re.sub(r"extern __shared__ (\w+) (\w+)\[\]", r"\1* const \2 = (\1*)dynamic", code)
    arguments = ", ".join(f"*({type}*)a[{k}]" for k, type in enumerate(types))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        flags = ["-Og", "-march=native", "-ffp-contract=off", "-fno-semantic-interposition"]
        flags += ["-std=c++17", "-shared", "-fPIC", "-include", Path(__file__).with_suffix(".h")]
        # C++'s own library and its exceptions would add a sixth to the time.
        flags += ["-nostdlib", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-x", "c++"]
        subprocess.run(
            ["c++", *flags, "-", "-o", library, "-lm", "-lc", "-lgcc"],
            input=code + LAUNCHER.format(name=name, arguments=arguments, types=",".join(types)),
            text=True,
            check=True,
        )
        return library.read_bytes(), None


class Module:
    ptr = 0

    def load(self, code):
        with tempfile.TemporaryDirectory() as folder:
            (library := Path(folder, "kernel.so")).write_bytes(code)
            self.library = ctypes.CDLL(library)
        self.library.signature.restype = ctypes.c_char_p

    def get_function(self, name):
        return self

    def __call__(self, grid, block, arguments, shared):
        cells = []
        for type, value in zip(
            self.library.signature().decode().split(","), arguments, strict=True
        ):
            value = np.uint64(value.data.ptr) if isinstance(value, ndarray) else value
            assert isinstance(value, np.uint64 if type.endswith("*") else C_TYPES[type]), type
            cells.append(np.array(value))
        pointers = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
        counted["launches"] += 1
        dynamic = np.full(SHARED_BYTES, 255, np.uint8)
        ctypes.c_void_p.in_dll(self.library, "dynamic").value = dynamic.ctypes.data
        ballots.append(self.library.launch(*grid, *block, pointers))
        assert (dynamic[shared:] == 255).all(), "it wrote beyond its shared memory"
        assert ballots[-1] >= 0, "the threads of a warp parted at a ballot"


class Device:
    compute_capability = "host"

    def __init__(self, number=0):
        self.id = card.local_bytes  # so that its kernels are asked about again
        self.attributes = {"MultiProcessorCount": 2}

    def use(self):
        pass


class Stream(nullcontext):
    ptr = 0

    def __init__(self, non_blocking=False):
        super().__init__(self)

    def record(self, event=None):
        pass

    wait_event = record

    def synchronize(self):
        if card.error:
            raise CUDAError(card.error)


cuda = SimpleNamespace(
    Device=Device,
    Module=Module,
    Stream=Stream,
    compiler=SimpleNamespace(compile_using_nvrtc=compile_using_nvrtc),
    driver=SimpleNamespace(
        CUDADriverError=CUDAError,
        CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES=3,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8,
        funcSetAttribute=lambda ptr, attribute, value: None,
        funcGetAttribute=lambda attribute, ptr: card.local_bytes,
        occupancyMaxActiveBlocksPerMultiprocessor=lambda ptr, block, shared: 1,
    ),
    get_current_stream=Stream,
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    nvrtc=SimpleNamespace(getVersion=lambda: "c++"),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDAError,
        cudaDevAttrKernelExecTimeout="watchdog",
        deviceGetAttribute=lambda name, device: getattr(card, name),
        cudaLimitStackSize="local_bytes",
        deviceSetLimit=lambda name, value: setattr(card, name, value),
        getDeviceProperties=lambda device: {"sharedMemPerBlockOptin": SHARED_BYTES},
        getDeviceCount=lambda: 1,
        hostRegister=lambda address, size, flags: None,
        streamQuery=lambda ptr: card.error,
    ),
)
