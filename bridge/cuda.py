"""Back ends, ensemble algorithms and methods, under DiffEqGPU's names."""

from bridge.problems.algorithms import (
    CPU,
    CUDABackend,
    EnsembleGPUArray,
    EnsembleGPUKernel,
    GPUTsit5,
)

__all__ = ["CPU", "CUDABackend", "EnsembleGPUArray", "EnsembleGPUKernel", "GPUTsit5"]
