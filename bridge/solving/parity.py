"""`bridge.parity`: one solve on every engine and device, compared."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.engines.interface import PLAIN_ABSTOL, Array
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.problems import foreign
from bridge.problems.algorithms import CPU, CUDABackend, EnsembleGPUKernel
from bridge.problems.ensembles import EnsembleProblem, takes_context
from bridge.problems.jump_problems import JumpProblem
from bridge.problems.keywords import check_names
from bridge.problems.problems import Problem, SDEProblem
from bridge.solving import tolerances
from bridge.solving.model import untraced
from bridge.solving.solve import solve

# A tolerance bounds the error of one step, and a solve has many.
MOST_TOLERANCES = 100
MOST_STANDARD_ERRORS = 5
CHOSEN_HERE = ("engine", "keep", "store", "on_device", "save_everystep", "save_idxs")
PLACES = [
    ("builtin", CPU()),
    ("builtin", CUDABackend()),
    *(("julia", x) for x in (CPU(), CUDABackend(), foreign.ROCBackend())),
    *(("julia", x) for x in (foreign.MetalBackend(), foreign.oneAPIBackend())),
]


@dataclass(frozen=True)
class Difference:
    """Of one run from the first. For an SDE, it is of their moments."""

    engine: str
    device: str
    largest: float
    scaled: float  # the largest in tolerances, or for an SDE in standard errors
    trajectory: int | None  # where that is
    other_codes: int  # how many trajectories ended with another return code
    agrees: bool


@dataclass(frozen=True)
class Parity:
    """True if there were at least two runs, and they agree."""

    reference: str
    unit: str
    differences: tuple[Difference, ...]
    skipped: Mapping[str, str]

    def __bool__(self) -> bool:
        return bool(self.differences) and all(x.agrees for x in self.differences)

    def __repr__(self) -> str:
        lines = [f"Differences from {self.reference}:"]
        for x in self.differences:
            at = "" if x.trajectory is None else f" in sol[{x.trajectory}]"
            lines.append(
                f"  {x.engine} on {x.device}: {'agrees' if x.agrees else 'DIFFERS'}; at most "
                f"{x.largest:.2g}, and {x.scaled:.2g} {self.unit}{at}; "
                f"{x.other_codes:,} other return codes"
            )
        return "\n".join([*lines, *(f"  {k}: not run. {why}" for k, why in self.skipped.items())])


def compare(problem: Any, alg: Any, keywords: Mapping[str, Any]) -> Parity:
    if not isinstance(problem, Problem | EnsembleProblem):
        raise BridgeTypeError(f"parity takes an ensemble or a problem; got {describe(problem)}.")
    check_names("parity", keywords)
    for name in keywords.keys() & set(CHOSEN_HERE):
        raise BridgeTypeError(
            f"parity chooses where to run and what to keep, so it takes no {name}."
        )
    if isinstance(problem, Problem):
        problem, keywords = EnsembleProblem(problem), {**keywords, "trajectories": 1}
    skipped: dict[str, str] = {}
    runs = _runs(_repeatable(problem), alg, keywords, skipped)
    if (first := next(runs, None)) is None:
        raise BridgeValueError(" ".join(dict.fromkeys(skipped.values())))
    given = {**problem.prob.kwargs, **keywords}
    stochastic = isinstance(problem.prob, SDEProblem | JumpProblem)
    found = tuple(_difference(first, sol, problem.prob, given, stochastic) for sol in runs)
    unit = "standard errors" if stochastic else "tolerances"
    return Parity(f"{first.engine} on {first.device}", unit, found, skipped)


def _runs(
    ensemble: EnsembleProblem, alg: Any, keywords: Mapping[str, Any], skipped: dict[str, str]
) -> Iterator[Any]:
    for engine, backend in PLACES:
        where = EnsembleGPUKernel(backend)
        try:
            yield solve(ensemble, alg, where, **keywords, engine=engine, save_everystep=False)
        except BridgeValueError as error:
            reason = str(error).partition("engine cannot run this: ")[2]
            if not reason:
                raise
            skipped[f"{engine} on {backend}"] = reason[0].upper() + reason[1:]


def _repeatable(ensemble: EnsembleProblem) -> EnsembleProblem:
    """With the same members in every run, though prob_func may draw them at random."""
    plain, prob_func = copy.copy(ensemble), ensemble.prob_func
    plain.output_func = plain.reduction = plain.u_init = None
    if prob_func is None:
        return plain
    members: dict[int, Any] = {}
    newer = takes_context(prob_func)

    def remembered(prob: Problem, ctx: Any) -> Any:
        if ctx.sim_id not in members:
            made = prob_func(prob, ctx) if newer else prob_func(prob, ctx.sim_id, ctx.repeat)
            if isinstance(made, Problem):
                base = untraced(made)
                made = copy.copy(made)
                made.u0, made.p = base.state.copy(made.u0), base.parameters.copy(made.p)
            members[ctx.sim_id] = made
        return members[ctx.sim_id]

    plain.prob_func = remembered
    return plain


def _rows(sol: Any) -> Array:
    """(trajectory, time, slot), at the save times. A failed trajectory is NaN throughout."""
    rows = np.ascontiguousarray(sol.array)
    rows = rows.view(rows.real.dtype).reshape(*rows.shape[:2], -1).astype(np.float64)
    rows[~sol.success] = np.nan
    return rows


def _difference(
    first: Any, other: Any, prob: Problem, given: Mapping[str, Any], stochastic: bool
) -> Difference:
    a, b = _rows(first), _rows(other)
    codes = int((first.retcodes != other.retcodes).sum())
    if a.shape != b.shape:
        return Difference(other.engine, other.device, np.inf, np.inf, None, codes, False)
    if stochastic:
        gap, scaled = _moments(a, b)
        agrees = scaled <= MOST_STANDARD_ERRORS
        return Difference(other.engine, other.device, gap, scaled, None, codes, agrees)
    base = untraced(prob)
    state, reltol = base.state, tolerances.relative(given.get("reltol"), base)
    size = np.nan_to_num(abs(a)).max(axis=1, keepdims=True)
    abstol = PLAIN_ABSTOL * np.minimum(size, 1)
    if given.get("abstol") is not None:
        abstol = tolerances.per_slot("abstol", given["abstol"], state)
    gaps = np.nan_to_num(abs(a - b))
    ratios = (gaps / np.maximum(abstol + reltol * size, np.finfo(float).tiny)).max(axis=(1, 2))
    worst = int(ratios.argmax())
    agrees = bool(ratios[worst] <= MOST_TOLERANCES and not codes)
    return Difference(other.engine, other.device, gaps.max(), ratios[worst], worst, codes, agrees)


def _moments(a: Array, b: Array) -> tuple[float, float]:
    """The largest difference of the means; and of means or variances, in standard errors."""
    if len(a) < 2:
        raise BridgeValueError("Parity of an SDE is statistical, so it needs many trajectories.")
    masked = [np.ma.masked_invalid(x) for x in (a, b)]
    gaps, scores = [], []
    for pair in (masked, [(x - x.mean(axis=0)) ** 2 for x in masked]):
        gaps.append(abs(pair[0].mean(axis=0) - pair[1].mean(axis=0)))
        error = np.ma.sqrt(sum(x.var(axis=0) / x.count(axis=0) for x in pair))
        # What has no noise still differs by the error of the method.
        scores.append(gaps[-1] / (error + tolerances.SDE_RELTOL * abs(pair[0]).mean(axis=0)))
    return float(gaps[0].filled(0).max()), float(max(x.filled(0).max() for x in scores))
