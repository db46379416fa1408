"""Julia's methods and back ends among ours. Nothing here starts Julia."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from bridge.problems.algorithms import Algorithm, Backend, StiffAlgorithm, StochasticAlgorithm


class JuliaAlgorithm(Algorithm):
    """`kind` is "ode", "sde", "kernel" for DiffEqGPU's, or "other"."""

    def __init__(self, value: Any, name: str, kind: str, adaptive: bool) -> None:
        self.value, self._name, self.kind, self.adaptive = value, name, kind, adaptive

    @property
    def name(self) -> str:
        return self._name


class StiffJuliaAlgorithm(JuliaAlgorithm, StiffAlgorithm): ...


class StochasticJuliaAlgorithm(JuliaAlgorithm, StochasticAlgorithm): ...


@dataclass(frozen=True)
class ROCBackend(Backend):
    """An AMD GPU, through AMDGPU.jl."""


@dataclass(frozen=True)
class MetalBackend(Backend):
    """An Apple GPU, through Metal.jl. It takes Float32 only."""


@dataclass(frozen=True)
class oneAPIBackend(Backend):
    """An Intel GPU, through oneAPI.jl."""
