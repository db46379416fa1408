"""de.solve."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bridge import checks, progress
from bridge.ensemble.chunks import job_of, run_batch
from bridge.ensemble.members import members_of
from bridge.ensemble.solve import solve_ensemble
from bridge.errors import BridgeTypeError, describe, warn
from bridge.julia_values import is_julia, through_julia
from bridge.problems.algorithms import Algorithm, DynamicSS, EnsembleAlgorithm
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.keep import AcrossTrajectories
from bridge.problems.problems import Problem, SteadyStateProblem
from bridge.results.run import Run
from bridge.results.solutions import Solution
from bridge.solving import again, steady
from bridge.solving.whole import planned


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
    key = again.settings(prob, alg, ensemblealg, keywords)
    if key and (known := again.solve_again(key, prob)) is not None:
        return known
    if is_julia(prob):
        return through_julia(
            "solve", prob, *(x for x in (alg, ensemblealg) if x is not None), **keywords
        )
    alg, ensemblealg, given = arguments("solve", prob, alg, ensemblealg, keywords)
    with progress.watched() as clock:
        if isinstance(prob, EnsembleProblem):
            return solve_ensemble(prob, alg, ensemblealg, given, clock, key)
        sol = _solve_one(prob, alg, ensemblealg, given, key)
        sol.timing = clock
    if not sol.success:
        warn(f"The solve failed at t={sol.t_final:g} with {sol.retcode} ({sol.retcode.remedy}).")
    return sol


def arguments(
    caller: str, prob: Any, alg: Any, ensemblealg: Any, keywords: Mapping[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """The method, the ensemble algorithm, and the keywords over the problem's own."""
    if isinstance(alg, EnsembleAlgorithm) and ensemblealg is None:
        alg, ensemblealg = None, alg
    if is_julia(alg) or is_julia(ensemblealg):
        from bridge.engines.julia.methods import ours

        alg, ensemblealg = ours(alg, ensemblealg)
    _check_type("prob", prob, Problem | EnsembleProblem, "a problem, like de.ODEProblem(...)")
    _check_type("alg", alg, Algorithm | DynamicSS | None, "a method, like de.Tsit5()")
    _check_type("ensemblealg", ensemblealg, EnsembleAlgorithm | None, "like de.EnsembleThreads()")
    checks.known_keywords(caller, keywords)
    base = prob.prob if isinstance(prob, EnsembleProblem) else prob
    given = {
        name: value for name, value in {**base.kwargs, **keywords}.items() if value is not None
    }
    if isinstance(base, SteadyStateProblem) or isinstance(alg, DynamicSS):
        alg, given = steady.settings(base, alg, given)
    return alg, ensemblealg, given


def _solve_one(
    prob: Problem, alg: Any, ensemblealg: Any, given: Mapping[str, Any], key: again.Key | None
) -> Solution:
    misplaced = [*given.keys() & checks.ENSEMBLE_KEYWORDS, ensemblealg, given.get("keep")]
    for thing in misplaced:
        if isinstance(thing, str | EnsembleAlgorithm | AcrossTrajectories):
            raise BridgeTypeError(f"{thing} is for an EnsembleProblem; got {type(prob).__name__}.")
    plan = planned(prob, alg, None, given, ends_only=False)
    job = job_of(replace(plan.request, alone=True), given.get("engine"), 1)
    runner, batch = job.runner(), plan.batch(members_of(plan.base, ()))
    result, ran = run_batch(plan, runner, batch, None), (runner.engine, runner.device)
    job = replace(job, engine=runner.engine)
    run = Run(job, batch, result, plan.layout, plan.base.parameters, *ran, plan.kept)
    if key:
        again.remember(key, plan, run, runner)
    return Solution(run)


def _check_type(name: str, value: Any, kind: Any, expected: str) -> None:
    if not isinstance(value, kind):
        came = (
            f"the class itself. Call it: {value.__name__}()"
            if isinstance(value, type)
            else describe(value)
        )
        raise BridgeTypeError(f"{name} must be {expected}; got {came}.")
