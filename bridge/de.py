"""Problems, methods and `solve`, under SciML's names."""

from bridge.codes import ReturnCode
from bridge.errors import BridgeError, SolveWarning
from bridge.problems.algorithms import EnsembleSerial, EnsembleThreads, Tsit5
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.problems import ODEProblem, remake
from bridge.problems.solutions import EnsembleSolution, Solution, stack, successful_retcode
from bridge.solving.solve import solve
from bridge.solving.typed import jit, jit32
from bridge.structure import ArrayPartition

__all__ = [
    "ArrayPartition",
    "BridgeError",
    "EnsembleProblem",
    "EnsembleSerial",
    "EnsembleSolution",
    "EnsembleThreads",
    "ODEProblem",
    "ReturnCode",
    "Solution",
    "SolveWarning",
    "Tsit5",
    "jit",
    "jit32",
    "remake",
    "solve",
    "stack",
    "successful_retcode",
]
