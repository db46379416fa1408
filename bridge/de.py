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
    DynamicSS,
    EnsembleDistributed,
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
from bridge.problems.grids import Grid as grid
from bridge.problems.implicit_and_delay import DAEProblem, DDEProblem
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
    "MassActionJump",
    "ODEFunction",
    "ODEProblem",
    "OverTime",
    "PresetTimeCallback",
    "PureLeaping",
    "RegularJump",
    "ReturnCode",
    "Rodas4",
    "Rodas5P",
    "Rosenbrock23",
    "SDEProblem",
    "SSAStepper",
    "SimpleExplicitTauLeaping",
    "SimpleTauLeaping",
    "Solution",
    "SolveWarning",
    "Solver",
    "SteadyStateProblem",
    "Tsit5",
    "VariableRateJump",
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
    "value_and_grad",
]

__getattr__, __dir__ = proxied(__name__, _LATE)
