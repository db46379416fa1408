"""Solving an ensemble, in the way that its keywords and functions ask for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bridge import checks
from bridge.engines.interface import Result
from bridge.ensemble.outputs import reduced
from bridge.ensemble.sources import source_of
from bridge.ensemble.study import Study
from bridge.ensemble.workers import workers_for
from bridge.errors import BridgeTypeError, BridgeValueError
from bridge.problems.algorithms import (
    Algorithm,
    CUDABackend,
    EnsembleAlgorithm,
    EnsembleDistributed,
    EnsembleGPUKernel,
)
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.keep import AcrossTrajectories
from bridge.progress import Progress
from bridge.results.ensembles import EnsembleSolution
from bridge.results.summaries import AcrossSolution, OutputSolution, ReducedSolution
from bridge.solving import again
from bridge.solving.whole import planned


def solve_ensemble(
    ensemble: EnsembleProblem,
    alg: Algorithm | None,
    where: EnsembleAlgorithm | None,
    given: Mapping[str, Any],
    progress: Progress,
    key: again.Key | None,
) -> Any:
    count, batch_size = (
        checks.whole(name, given[name]) if name in given else None
        for name in ("trajectories", "batch_size")
    )
    way = _way(ensemble, where, given)
    ends_only = bool(ensemble.arrays or ensemble.grid) or isinstance(where, EnsembleGPUKernel)
    workers = workers_for(where)
    if isinstance(where, EnsembleDistributed):
        where = None
    if way == "on_device":
        where = where or EnsembleGPUKernel(CUDABackend())
    rectangular = way in ("AcrossTrajectories", "store", "on_device")
    plan = planned(
        ensemble.prob,
        alg,
        where,
        given,
        ends_only=ends_only or rectangular,
        same_times=way in ("AcrossTrajectories", "store"),
    )
    if rectangular and plan.request.options.saving.ragged:
        raise BridgeValueError(
            f"{way} needs as many rows for each trajectory: use saveat, and not save_everystep or "
            "save_positions."
        )
    source = source_of(ensemble, plan.base, count, plan.complete)
    if way in (None, "output_func"):
        plan.check_room(source.count, 1)
    study = Study(ensemble.prob, plan, source, workers, given.get("engine"), batch_size)
    if way == "on_device" and (study.runner.engine, study.runner.device[:4]) != ("builtin", "cuda"):
        raise BridgeValueError(
            "on_device=True needs the built-in engine on a GPU; "
            f"got {study.runner.engine} on {study.runner.device}."
        )
    progress.total = source.count if checks.flag("progress", given.get("progress", True)) else 0
    sol = _solution(ensemble, study, way, given)
    if way != "store":
        sol.engine, sol.device = (
            study.runner.engine,
            ", ".join(sorted(study.devices)) or study.runner.device,
        )
        sol.timing = progress
    study.warn()
    if key and way is None:
        again.remember(key, plan, sol._run, study.runner)
    return sol


def _way(ensemble: EnsembleProblem, where: Any, given: Mapping[str, Any]) -> str | None:
    """What becomes of the trajectories, if they are not simply returned."""
    asked = {
        "reduction" if ensemble.reduction else "output_func": ensemble.reduction
        or ensemble.output_func,
        "AcrossTrajectories": isinstance(given.get("keep"), AcrossTrajectories),
        "store": "store" in given,
        "on_device": checks.flag("on_device", given.get("on_device", False)),
    }
    ways = [name for name, wanted in asked.items() if wanted]
    if asked["on_device"] and isinstance(where, EnsembleDistributed):
        ways.append("EnsembleDistributed")
    if len(ways) > 1:
        raise BridgeTypeError(f"{ways[0]} and {ways[1]} cannot be used together.")
    if "overwrite" in given and "store" not in given:
        raise BridgeTypeError("overwrite is for a store; got no store=.")
    return ways[0] if ways else None


def _solution(
    ensemble: EnsembleProblem, study: Study, way: str | None, given: Mapping[str, Any]
) -> Any:
    plan = study.plan
    match way:
        case "AcrossTrajectories":
            t, moments = study.moments()
            return AcrossSolution(t, *moments.statistics(), plan.layout, study.tally.by_code())
        case "store":
            from bridge.ensemble.store import write_store

            return write_store(
                study, given["store"], checks.flag("overwrite", given.get("overwrite", False))
            )
        case "reduction":
            return ReducedSolution(*reduced(ensemble, study, None), study.tally.by_code())
        case "output_func":
            endings = Result.empty(plan.request, study.source.count, 0)
            return OutputSolution(
                reduced(ensemble, study, endings)[0],
                study.tally.by_code(),
                endings,
                plan.base.state,
            )
    return EnsembleSolution(study.stored(on_device=way == "on_device"), study.source.axes)
