"""de.kernel_source."""

from __future__ import annotations

from typing import Literal, Unpack

from bridge.engines.builtin.engine import BuiltinRunner
from bridge.engines.builtin.targets.cpu import CPUTarget
from bridge.engines.builtin.targets.cuda import CUDATarget
from bridge.ensemble.members import members_of
from bridge.errors import BridgeValueError, describe
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.keywords import Keywords, takes_keywords
from bridge.solving import steady
from bridge.solving.arguments import AnyProblem, Method, base_problem, read_arguments
from bridge.solving.equations import equations_of
from bridge.solving.plan import make_plan


@takes_keywords
def kernel_source(
    prob: AnyProblem,
    alg: Method = None,
    *,
    target: Literal["cpu", "cuda", "julia"] = "cpu",
    **keywords: Unpack[Keywords],
) -> str:
    """The code that such a solve compiles. It needs no GPU and no Julia.

    Parameters
    ----------
    prob, alg
        As in `solve`. An ensemble saves its end points unless the keywords say otherwise.
    target
        LLVM for "cpu", CUDA C for "cuda", or the Julia engine's functions.
    **keywords

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.ODEProblem(lambda u, p, t: -u, 1.0, (0, 1))
    >>> "__global__" in de.kernel_source(prob, de.Tsit5(), target="cuda")
    True
    """
    if target not in ("cpu", "cuda", "julia"):
        raise BridgeValueError(f"target must be 'cpu', 'cuda' or 'julia'; got {describe(target)}.")
    many = isinstance(prob, EnsembleProblem)
    arguments = read_arguments("kernel_source", prob, alg, None, keywords, ends_only=many)
    plan = make_plan(equations_of(base_problem(prob), arguments, compiled=True), arguments)
    if plan.request.whole:
        raise BridgeValueError(f"There is no kernel for {plan.request.whole.reason}.")
    request = steady.settling(plan.request) if arguments.steady else plan.request
    if target == "julia":
        from bridge.engines.julia.engine import source

        if "past_times" in request.model.outputs:
            raise BridgeValueError("The Julia engine has no kernel for a DDEProblem.")
        return source(request)
    runner = BuiltinRunner(request, CPUTarget() if target == "cpu" else CUDATarget())
    return runner.source(plan.batch(members_of(plan.base, range(1024 if many else 1))))
