"""de.solve."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge import checks
from bridge.codes import ReturnCode
from bridge.engines.interface import CODE, Result, Runner
from bridge.ensemble.chunks import run_batch
from bridge.ensemble.members import Members, members_of
from bridge.ensemble.sources import source_of
from bridge.errors import BridgeTypeError, describe, warn
from bridge.problems.algorithms import Algorithm, EnsembleAlgorithm, EnsembleGPUKernel
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.problems import Problem
from bridge.problems.solutions import EnsembleSolution, Run, Solution
from bridge.solving.dispatch import choose
from bridge.solving.plan import Plan, make_plan
from bridge.solving.typed import typed

FAILURES_NAMED = 5


def solve(prob: Any, alg: Any = None, ensemblealg: Any = None, **keywords: Any) -> Any:
    """Solve a problem or an ensemble.

    Parameters
    ----------
    prob : Problem or EnsembleProblem
    alg : Algorithm, optional
        The method, such as `de.Tsit5()`.
    ensemblealg : EnsembleAlgorithm, optional
        Where an ensemble runs. By default, where it is fastest.
    **keywords
        SciML's: `trajectories`, `saveat`, `reltol`, `abstol`, `dt`, `adaptive` and more; see
        docs/solving.md. One that is not known is an error.

    Returns
    -------
    Solution or EnsembleSolution
    """
    if isinstance(alg, EnsembleAlgorithm) and ensemblealg is None:
        alg, ensemblealg = None, alg
    _check_type("prob", prob, Problem | EnsembleProblem, "a problem, like de.ODEProblem(...)")
    _check_type("alg", alg, Algorithm | None, "a method, like de.Tsit5()")
    _check_type("ensemblealg", ensemblealg, EnsembleAlgorithm | None, "like de.EnsembleThreads()")
    checks.known_keywords("solve", keywords)
    defaults = (prob.prob if isinstance(prob, EnsembleProblem) else prob).kwargs
    given = {name: value for name, value in {**defaults, **keywords}.items() if value is not None}
    if isinstance(prob, EnsembleProblem):
        return _solve_ensemble(prob, alg, ensemblealg, given)
    for name in given.keys() & {"trajectories", "batch_size"} or [repr(ensemblealg)] * bool(
        ensemblealg
    ):
        raise BridgeTypeError(f"{name} is for an EnsembleProblem; got {type(prob).__name__}.")
    plan = make_plan(typed(prob), alg, None, given, ends_only=False)
    runner = choose(plan.request, 1, given.get("engine"))
    sol = Solution(_run(plan, runner, members_of(plan.base, ()), None))
    if not sol.success:
        warn(f"The solve failed at t={sol.t_final:g} with {sol.retcode} ({sol.retcode.remedy}).")
    return sol


def _check_type(name: str, value: Any, kind: Any, expected: str) -> None:
    if not isinstance(value, kind):
        came = (
            f"the class itself. Call it: {value.__name__}()"
            if isinstance(value, type)
            else describe(value)
        )
        raise BridgeTypeError(f"{name} must be {expected}; got {came}.")


def _solve_ensemble(
    ensemble: EnsembleProblem,
    alg: Algorithm | None,
    ensemblealg: EnsembleAlgorithm | None,
    given: Mapping[str, Any],
) -> EnsembleSolution:
    count, batch_size = (
        checks.whole(name, given[name]) if name in given else None
        for name in ("trajectories", "batch_size")
    )
    ends_only = bool(ensemble.arrays) or isinstance(ensemblealg, EnsembleGPUKernel)
    plan = make_plan(typed(ensemble.prob), alg, ensemblealg, given, ends_only=ends_only)
    source = source_of(ensemble, plan.base, count)
    plan.check_room(source.count, 1)
    runner = choose(plan.request, source.count, given.get("engine"))
    members = source.take(range(source.count))
    run = _run(plan, runner, members, batch_size)
    if len(members) > 1 and not plan.request.noise and members.identical():
        warn(
            f"All {len(members):,} trajectories have the same u0, p and tspan, so they are all the "
            "same. Does prob_func return the result of de.remake?"
        )
    _warn_of_failures(run.result)
    return EnsembleSolution(run)


def _run(plan: Plan, runner: Runner, members: Members, batch_size: int | None) -> Run:
    batch = plan.batch(members)
    result = run_batch(plan, runner, batch, batch_size)
    return Run(
        runner, batch, result, plan.request.options.saving, plan.layout, plan.base.parameters
    )


def _warn_of_failures(result: Result) -> None:
    codes = result.counts[:, CODE]
    failed = np.flatnonzero(codes > ReturnCode.Terminated)
    if failed.size:
        first = ", ".join(f"sol[{k}]" for k in failed[:FAILURES_NAMED])
        tally = zip(*np.unique(codes[failed], return_counts=True), strict=True)
        causes = "; ".join(f"{n:,} {ReturnCode(c)} ({ReturnCode(c).remedy})" for c, n in tally)
        warn(
            f"{failed.size:,} of {len(codes):,} trajectories failed, first {first}: {causes}. "
            "See sol.success and sol.retcodes."
        )
