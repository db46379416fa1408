"""Methods, ensemble algorithms and back ends, under SciML's names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from bridge.errors import BridgeTypeError, describe
from bridge.julia_values import Namesake, is_julia


class Algorithm:
    """A method of integration. Its names in SciML and in DiffEqGPU mean the same method."""

    adaptive = True  # whether it can be

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def method(self) -> str:
        """SciML's name."""
        return self.name.removeprefix("GPU")

    def __init__(self, *arguments: object, **keywords: object) -> None:
        if arguments or keywords:
            came = ", ".join([*map(describe, arguments), *keywords])
            raise BridgeTypeError(
                f"{self.name}() takes no arguments; got {came}. Tolerances and dt go to de.solve."
            )

    def __repr__(self) -> str:
        return f"{self.name}()"


class Tsit5(Algorithm):
    """Tsitouras's explicit pair of orders 5 and 4: the first choice for a non-stiff problem."""


class StiffAlgorithm(Algorithm):
    """It can take a singular mass matrix."""


class _Implicit(Namesake, StiffAlgorithm):
    def __init__(self, *arguments: object, autodiff: bool = True, **keywords: object) -> None:
        """`autodiff` has no effect: the Jacobian comes from the traced model."""
        super().__init__(*arguments, **keywords)


class SymplecticAlgorithm(Algorithm):
    """For a SecondOrderODEProblem or a DynamicalODEProblem, in fixed steps."""

    adaptive = False


class Automatic(Namesake, Algorithm):
    """An explicit method, until the problem is stiff. Only Julia heeds which `stiff` one it is."""

    def __init__(self, stiff: StiffAlgorithm) -> None:
        if not isinstance(stiff, StiffAlgorithm):
            raise BridgeTypeError(
                f"{self.name} takes a stiff method, like de.Rodas5P(); got {describe(stiff)}."
            )
        self.stiff = stiff

    @property
    def method(self) -> str:
        return self.name.removeprefix("Auto")

    def __repr__(self) -> str:
        return f"{self.name}({self.stiff})"


class StochasticAlgorithm(Algorithm):
    """It solves an SDEProblem."""


class DP5(Algorithm):
    """Dormand and Prince's explicit pair of orders 5 and 4."""


class RK4(Algorithm):
    """The classical explicit method of order 4."""


class Vern7(Algorithm):
    """Verner's explicit pair of orders 7 and 6, for tolerances of 1e-8 or less."""


class Vern9(Algorithm):
    """Verner's explicit pair of orders 9 and 8, for tolerances of 1e-11 or less."""


class Rosenbrock23(_Implicit):
    """A stiff method of order 2, for loose tolerances."""


class Rodas4(_Implicit):
    """A stiff method of order 4."""


class Rodas5(_Implicit):
    """A stiff method of order 5, which Rodas5P improves on."""


class Rodas5P(_Implicit):
    """A stiff method of order 5: the first choice for a stiff problem or a singular mass matrix."""


class BDF(_Implicit):
    """A stiff method of orders 1 to 5 that reuses its factors, for large meshes in 2-D or 3-D."""


class AutoTsit5(Automatic):
    """Tsit5, and a stiff method where the problem is stiff: `AutoTsit5(Rodas5P())`."""


class AutoVern7(Automatic):
    """As AutoTsit5, starting with Vern7."""


class AutoVern9(Automatic):
    """As AutoTsit5, starting with Vern9."""


class VelocityVerlet(SymplecticAlgorithm):
    """A symplectic method of order 2, with one evaluation of the force in each step."""


class KahanLi8(SymplecticAlgorithm):
    """A symplectic method of order 8, with 17 evaluations of the force in each step."""


class EM(StochasticAlgorithm):
    """Euler-Maruyama, in fixed steps, for any noise."""

    adaptive = False


class SIEA(StochasticAlgorithm):
    """Weak order 2, in fixed steps, for diagonal or scalar noise."""

    adaptive = False


class SRIW1(StochasticAlgorithm):
    """Strong order 3/2, adaptive, for diagonal or scalar noise."""


def _add_example(method: type[Algorithm], prob: str, step: str = "", part: str = "") -> None:
    method.__doc__ = f"""{method.__doc__}

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.{prob}, 1.0, (0, 1))
    >>> print(de.solve(prob, de.{method.__name__}(){step}).final{part}.round(2))
    0.37
    """


for _method in (Tsit5, DP5, RK4, Vern7, Vern9, Rosenbrock23, Rodas4, Rodas5, Rodas5P):
    _add_example(_method, "ODEProblem(lambda u, p, t: -u")
for _symplectic in (VelocityVerlet, KahanLi8):
    _add_example(
        _symplectic, "SecondOrderODEProblem(lambda v, u, p, t: u, -1.0", ", dt=0.01", "[1]"
    )
for _noisy in (EM, SIEA, SRIW1):
    _add_example(_noisy, "SDEProblem(lambda u, p, t: -u, lambda u, p, t: 1e-4", ", dt=0.001")


class GPUTsit5(Tsit5): ...


class GPUDP5(DP5): ...


class GPURK4(RK4): ...


class GPUVern7(Vern7): ...


class GPUVern9(Vern9): ...


class GPURosenbrock23(Rosenbrock23): ...


class GPURodas4(Rodas4): ...


class GPURodas5P(Rodas5P): ...


class GPUEM(EM): ...


class GPUSIEA(SIEA): ...


class GPUSRIW1(SRIW1): ...


class DynamicSS:
    """Finds a steady state by solving with `alg` until the state is at rest.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.SteadyStateProblem(lambda u, p, t: 2 - u, 0.0)
    >>> print(de.solve(prob, de.DynamicSS(de.Rodas5P())).u.round(3))
    2.0
    """

    def __init__(self, alg: Algorithm | None = None, **keywords: object) -> None:
        if (
            keywords
            or isinstance(alg, StochasticAlgorithm)
            or not isinstance(alg, Algorithm | None)
        ):
            raise BridgeTypeError(
                "DynamicSS takes one method for ODEs, like de.Rodas5P(), and tolerances go to "
                f"de.solve; got {', '.join(keywords) or describe(alg)}."
            )
        self.alg = alg

    def __repr__(self) -> str:
        return f"DynamicSS({self.alg or ''})"


@dataclass(frozen=True)
class Backend:
    """The hardware that an ensemble must run on."""


@dataclass(frozen=True)
class CPU(Backend):
    """All the cores that the process may use."""


@dataclass(frozen=True)
class CUDABackend(Backend):
    """The current NVIDIA GPU."""


@dataclass(frozen=True, eq=False, repr=False)
class JuliaBackend(Backend):
    """Any back end of KernelAbstractions."""

    value: Any

    @property
    def name(self) -> str:
        return str(self.value).partition("(")[0].rpartition(".")[2]

    def __repr__(self) -> str:
        return f"{self.name}()"


class EnsembleAlgorithm:
    backend: Backend | None


@dataclass(frozen=True)
class EnsembleSerial(EnsembleAlgorithm):
    """One core."""

    backend: ClassVar[Backend] = CPU()  # type: ignore[misc]


@dataclass(frozen=True)
class EnsembleThreads(EnsembleAlgorithm):
    """All cores."""

    backend: ClassVar[Backend] = CPU()  # type: ignore[misc]


@dataclass(frozen=True)
class _OnDevice(EnsembleAlgorithm):
    backend: Backend | None = None
    cpu_offload: float = 0.0

    def __post_init__(self) -> None:
        name = type(self).__name__
        if is_julia(self.backend):
            object.__setattr__(self, "backend", JuliaBackend(self.backend))
        if not isinstance(self.backend, Backend | None):
            raise BridgeTypeError(
                f"{name} takes a back end, cuda.CUDABackend() or cuda.CPU(); "
                f"got {describe(self.backend)}."
            )
        if self.cpu_offload != 0:
            raise BridgeTypeError(
                f"{name} runs on one device, so cpu_offload must be 0; got {self.cpu_offload!r}."
            )


@dataclass(frozen=True)
class EnsembleGPUKernel(_OnDevice):
    """One kernel solves every trajectory. With no back end it runs where it is fastest."""


@dataclass(frozen=True)
class EnsembleGPUArray(_OnDevice):
    """DiffEqGPU's array form. Unlike EnsembleGPUKernel, it saves every step by default."""


@dataclass(frozen=True)
class EnsembleDistributed(EnsembleAlgorithm):
    """Chunks run on the workers of a Dask client or, with none, on every local GPU."""

    client: Any = None
    backend: ClassVar[None] = None  # type: ignore[misc]

    def __post_init__(self) -> None:
        if self.client is not None and not hasattr(self.client, "nthreads"):
            raise BridgeTypeError(
                f"EnsembleDistributed takes a Dask Client; got {describe(self.client)}."
            )
