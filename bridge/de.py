"""Problems, methods and `solve`, under SciML's names."""

from typing import TYPE_CHECKING

import bridge.storage  # noqa: F401  (it gives pickles their plain form)
from bridge.codes import ReturnCode
from bridge.errors import BridgeError, JuliaError, SolveWarning
from bridge.gradients import Gradient
from bridge.problems.algorithms import (
    BDF,
    DP5,
    EM,
    RK4,
    SIEA,
    SRIW1,
    AutoTsit5,
    AutoVern7,
    AutoVern9,
    DynamicSS,
    EnsembleDistributed,
    EnsembleSerial,
    EnsembleThreads,
    KahanLi8,
    Rodas4,
    Rodas5,
    Rodas5P,
    Rosenbrock23,
    Tsit5,
    VelocityVerlet,
    Vern7,
    Vern9,
)
from bridge.problems.callback_library import (
    PeriodicCallback,
    PositiveDomain,
    SavedValues,
    SavingCallback,
    TerminateSteadyState,
    VectorContinuousCallback,
)
from bridge.problems.callbacks import (
    CallbackSet,
    ContinuousCallback,
    DiscreteCallback,
    PresetTimeCallback,
    terminate_b,
    u_modified_b,
)
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.grids import Grid as grid
from bridge.problems.implicit_and_delay import DAEProblem, DDEProblem, MethodOfSteps
from bridge.problems.jump_problems import (
    ConstantRateJump,
    Direct,
    DiscreteProblem,
    JumpProblem,
    JumpSet,
    MassActionJump,
    PureLeaping,
    RegularJump,
    SimpleExplicitTauLeaping,
    SimpleTauLeaping,
    SSAStepper,
    VariableRateJump,
)
from bridge.problems.keep import AcrossTrajectories, AtEvents, OverTime
from bridge.problems.problems import (
    ODEFunction,
    ODEProblem,
    SDEProblem,
    SteadyStateProblem,
    WienerProcess,
    remake,
)
from bridge.problems.second_order import DynamicalODEProblem, SecondOrderODEProblem
from bridge.results import analysis as EnsembleAnalysis
from bridge.results.analysis import EnsembleSummary
from bridge.results.ensembles import EnsembleSolution
from bridge.results.solutions import Solution, stack, successful_retcode
from bridge.sciml.namespaces import proxied, seval
from bridge.structure import ArrayPartition

if TYPE_CHECKING:
    from bridge.gradients.solve import value_and_grad
    from bridge.solving.model import jit, jit32
    from bridge.solving.prepared import Solver, prepare
    from bridge.solving.retry import retry
    from bridge.solving.solve import solve
    from bridge.solving.source import kernel_source
    from bridge.storage.loading import load

# These bring the tracer, the engine or the readers of old files, so they load on first use.
_LATE = {
    "solve": "bridge.solving.solve:solve",
    **{x: f"bridge.solving.prepared:{x}" for x in ("prepare", "Solver")},
    "value_and_grad": "bridge.gradients.solve:value_and_grad",
    "load": "bridge.storage.loading:load",
    "retry": "bridge.solving.retry:retry",
    "kernel_source": "bridge.solving.source:kernel_source",
    **{x: f"bridge.solving.model:{x}" for x in ("jit", "jit32")},
}

__all__ = [
    "BDF",
    "DP5",
    "EM",
    "RK4",
    "SIEA",
    "SRIW1",
    "AcrossTrajectories",
    "ArrayPartition",
    "AtEvents",
    "AutoTsit5",
    "AutoVern7",
    "AutoVern9",
    "BridgeError",
    "CallbackSet",
    "ConstantRateJump",
    "ContinuousCallback",
    "DAEProblem",
    "DDEProblem",
    "Direct",
    "DiscreteCallback",
    "DiscreteProblem",
    "DynamicSS",
    "DynamicalODEProblem",
    "EnsembleAnalysis",
    "EnsembleDistributed",
    "EnsembleProblem",
    "EnsembleSerial",
    "EnsembleSolution",
    "EnsembleSummary",
    "EnsembleThreads",
    "Gradient",
    "JuliaError",
    "JumpProblem",
    "JumpSet",
    "KahanLi8",
    "MassActionJump",
    "MethodOfSteps",
    "ODEFunction",
    "ODEProblem",
    "OverTime",
    "PeriodicCallback",
    "PositiveDomain",
    "PresetTimeCallback",
    "PureLeaping",
    "RegularJump",
    "ReturnCode",
    "Rodas4",
    "Rodas5",
    "Rodas5P",
    "Rosenbrock23",
    "SDEProblem",
    "SSAStepper",
    "SavedValues",
    "SavingCallback",
    "SecondOrderODEProblem",
    "SimpleExplicitTauLeaping",
    "SimpleTauLeaping",
    "Solution",
    "SolveWarning",
    "Solver",
    "SteadyStateProblem",
    "TerminateSteadyState",
    "Tsit5",
    "VariableRateJump",
    "VectorContinuousCallback",
    "VelocityVerlet",
    "Vern7",
    "Vern9",
    "WienerProcess",
    "grid",
    "jit",
    "jit32",
    "kernel_source",
    "load",
    "prepare",
    "remake",
    "retry",
    "seval",
    "solve",
    "stack",
    "successful_retcode",
    "terminate_b",
    "u_modified_b",
    "value_and_grad",
]

__getattr__, __dir__ = proxied(__name__, _LATE)
