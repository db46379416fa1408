"""Problems, methods and `solve`, under SciML's names."""

from bridge.codes import ReturnCode
from bridge.errors import BridgeError, SolveWarning
from bridge.problems.algorithms import (
    DP5,
    EM,
    RK4,
    SIEA,
    SRIW1,
    EnsembleSerial,
    EnsembleThreads,
    Rodas4,
    Rodas5P,
    Rosenbrock23,
    Tsit5,
    Vern7,
    Vern9,
)
from bridge.problems.callbacks import (
    CallbackSet,
    ContinuousCallback,
    DiscreteCallback,
    PresetTimeCallback,
    terminate_b,
)
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.problems import ODEFunction, ODEProblem, SDEProblem, WienerProcess, remake
from bridge.problems.solutions import EnsembleSolution, Solution, stack, successful_retcode
from bridge.solving.solve import solve
from bridge.solving.typed import jit, jit32
from bridge.structure import ArrayPartition

__all__ = [
    "DP5",
    "EM",
    "RK4",
    "SIEA",
    "SRIW1",
    "ArrayPartition",
    "BridgeError",
    "CallbackSet",
    "ContinuousCallback",
    "DiscreteCallback",
    "EnsembleProblem",
    "EnsembleSerial",
    "EnsembleSolution",
    "EnsembleThreads",
    "ODEFunction",
    "ODEProblem",
    "PresetTimeCallback",
    "ReturnCode",
    "Rodas4",
    "Rodas5P",
    "Rosenbrock23",
    "SDEProblem",
    "Solution",
    "SolveWarning",
    "Tsit5",
    "Vern7",
    "Vern9",
    "WienerProcess",
    "jit",
    "jit32",
    "remake",
    "solve",
    "stack",
    "successful_retcode",
    "terminate_b",
]
