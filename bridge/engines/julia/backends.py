"""Back ends as KernelAbstractions has them."""

from __future__ import annotations

from typing import Any

import numpy as np

from bridge.engines.interface import Request
from bridge.engines.julia import environment, runtime
from bridge.errors import BridgeError
from bridge.problems.algorithms import CPU, Backend, JuliaBackend

# By the option of `python -m bridge install`, which is also the name of the Python module.
VENDORS = {"cuda": "CUDA", "amdgpu": "AMDGPU", "metal": "Metal", "oneapi": "oneAPI"}
_VENDOR_OF = {
    "CUDABackend": "cuda",
    "ROCBackend": "amdgpu",
    "MetalBackend": "metal",
    "oneAPIBackend": "oneapi",
}


def device_of(request: Request) -> Backend | None:
    """The back end of a request, unless that is the CPU."""
    backend = request.ensemble.backend if request.ensemble else None
    julias_cpu = isinstance(backend, JuliaBackend) and backend.name == "CPU"
    return None if isinstance(backend, CPU) or julias_cpu else backend


def is_asked_for(request: Request) -> bool:
    """Whether the request names the back end of a vendor whose package was installed."""
    vendor = _VENDOR_OF.get(type(device_of(request)).__name__)
    return vendor is not None and not not_installed(vendor)


def not_installed(vendor: str) -> str | None:
    found = environment.find()
    if found and VENDORS[vendor] in found.dependencies():
        return None
    return f"{VENDORS[vendor]}.jl is not installed. Run `python -m bridge install --{vendor}`"


def package_of(vendor: str) -> Any:
    if reason := not_installed(vendor):
        raise BridgeError(f"{reason}.")
    return runtime.call(runtime.package().load, VENDORS[vendor])


def not_working(vendor: str) -> str | None:
    """This starts Julia if the vendor's package is there."""
    if reason := not_installed(vendor) or runtime.start():
        return reason
    works = runtime.call(package_of(vendor).functional)
    return None if works else f"{VENDORS[vendor]}.jl finds no GPU that it can use"


def decline(backend: Backend, dtype: np.dtype[Any]) -> str | None:
    if isinstance(backend, JuliaBackend):
        known = runtime.package().is_backend(backend.value)
        return None if known else f"{backend.value!r} is no back end of KernelAbstractions"
    vendor = _VENDOR_OF[type(backend).__name__]
    if vendor == "metal" and dtype != np.float32:
        return "Apple's GPUs have no Float64. Use de.jit32"
    reason = not_working(vendor)
    return reason and f"{reason}, or use cuda.CPU()"


def in_julia(backend: Backend) -> Any:
    if isinstance(backend, JuliaBackend):
        return backend.value
    name = type(backend).__name__
    home = runtime.package().KernelAbstractions if name == "CPU" else package_of(_VENDOR_OF[name])
    return runtime.call(getattr(home, name))


def device_name(backend: Backend | None) -> str:
    if backend is None:
        return "cpu"
    name = backend.name if isinstance(backend, JuliaBackend) else type(backend).__name__
    if name == "CUDABackend":
        cuda = package_of("cuda")
        return f"cuda:{runtime.call(cuda.deviceid, runtime.call(cuda.device))}"
    return _VENDOR_OF.get(name, name)
