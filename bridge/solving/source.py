"""de.kernel_source."""

from __future__ import annotations

from typing import Any

from bridge import checks
from bridge.engines.builtin.engine import BuiltinRunner
from bridge.engines.builtin.targets.cpu import CPUTarget
from bridge.engines.builtin.targets.cuda import CUDATarget
from bridge.ensemble.members import members_of
from bridge.errors import BridgeValueError, describe
from bridge.problems.algorithms import Algorithm
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.problems import Problem
from bridge.solving.plan import make_plan
from bridge.solving.typed import typed


def kernel_source(
    prob: Problem | EnsembleProblem,
    alg: Algorithm | None = None,
    *,
    target: str = "cpu",
    **keywords: Any,
) -> str:
    """The built-in engine's code for such a solve: LLVM for "cpu", or CUDA C for "cuda".

    "julia" gives the Julia engine's functions. It needs no GPU and no Julia.
    An ensemble saves its end points unless the keywords say otherwise.
    """
    if target not in ("cpu", "cuda", "julia"):
        raise BridgeValueError(f"target must be 'cpu', 'cuda' or 'julia'; got {describe(target)}.")
    checks.known_keywords("kernel_source", keywords)
    base, many = (prob.prob, True) if isinstance(prob, EnsembleProblem) else (prob, False)
    given = {
        name: value for name, value in {**base.kwargs, **keywords}.items() if value is not None
    }
    plan = make_plan(typed(base), alg, None, given, ends_only=many)
    if target == "julia":
        from bridge.engines.julia.engine import JuliaRunner

        return JuliaRunner(plan.request, static=False, device="cpu").source()
    runner = BuiltinRunner(plan.request, CPUTarget() if target == "cpu" else CUDATarget())
    return runner.source(plan.batch(members_of(plan.base, range(1024 if many else 1))))
