"""Back ends, ensemble algorithms and methods, under DiffEqGPU's names."""

from bridge.problems.algorithms import (
    CPU,
    GPUDP5,
    GPUEM,
    GPURK4,
    GPUSIEA,
    GPUSRIW1,
    CUDABackend,
    EnsembleGPUArray,
    EnsembleGPUKernel,
    GPURodas4,
    GPURodas5P,
    GPURosenbrock23,
    GPUTsit5,
    GPUVern7,
    GPUVern9,
)
from bridge.sciml.namespaces import proxied, seval

__all__ = [
    "CPU",
    "GPUDP5",
    "GPUEM",
    "GPURK4",
    "GPUSIEA",
    "GPUSRIW1",
    "CUDABackend",
    "EnsembleGPUArray",
    "EnsembleGPUKernel",
    "GPURodas4",
    "GPURodas5P",
    "GPURosenbrock23",
    "GPUTsit5",
    "GPUVern7",
    "GPUVern9",
    "seval",
]

__getattr__, __dir__ = proxied(__name__)
