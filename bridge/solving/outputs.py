"""SciML's output_func and reduction."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from bridge.engines.interface import CODE, Result
from bridge.ensemble.tally import Tally
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.problems.ensembles import EnsembleProblem, OutputIndex
from bridge.results.solutions import Solution
from bridge.solving.study import Study

MOST_REPEATS = 10_000  # ample for rejection sampling, and it ends a rerun that can never succeed


def reduced(ensemble: EnsembleProblem, study: Study, endings: Result | None) -> tuple[Any, bool]:
    """`sol.u`, and whether the reduction stopped early. It fills `endings`, if given."""
    count, reduction = study.source.count, ensemble.reduction
    if reduction is None:
        return _outputs(ensemble, study, range(count), endings), False
    # As in SciML, a reduction sees everything at once unless batch_size says otherwise.
    size = study.batch_size or count
    u = [] if ensemble.u_init is None else copy.deepcopy(ensemble.u_init)
    for start in range(0, count, size):
        numbers = range(start, min(start + size, count))
        data = _outputs(ensemble, study, numbers, None)
        counted = range(numbers.start + 1, numbers.stop + 1)
        u, converged = _pair(reduction(u, data, counted), "reduction", "(u, converged)")
        if converged:
            return u, True
    return u, False


def _outputs(
    ensemble: EnsembleProblem, study: Study, numbers: range, endings: Result | None
) -> list[object]:
    function = ensemble.output_func
    values: list[object] = [None] * len(numbers)
    waiting: Sequence[int] = numbers
    # Reruns wait for the rest of their batch, so the order of calls does not depend on the chunks.
    for repeat in range(1, MOST_REPEATS + 1):
        again: list[int] = []
        for chunk, run in study.stream(waiting, repeat):
            done = np.ones(len(chunk), bool)
            for row, number in enumerate(chunk):
                value: object = Solution(run, row)
                if function is not None:
                    i = OutputIndex(number + 1)
                    i.repeat = repeat
                    value, rerun = _pair(function(value, i), "output_func", "(value, rerun)")
                    done[row] = not rerun
                values[number - numbers.start] = _detached(value)
            ids = np.asarray(chunk)
            again += ids[~done].tolist()
            study.tally.add(Tally.of(run.result.counts[done, CODE], ids[done]))
            if endings:
                endings.final[ids], endings.t_final[ids] = run.result.final, run.result.t_final
                endings.counts[ids] = run.result.counts
        if not again:
            return values
        waiting = again
    raise BridgeValueError(
        f"output_func asked for sol[{waiting[0]}] to be run again {MOST_REPEATS:,} times. A rerun "
        "gives another result only if prob_func or the noise differs."
    )


def _detached(value: object) -> object:
    """A view, such as sol.u[-1], would keep its whole chunk in memory."""
    if isinstance(value, np.ndarray):
        return value if value.base is None else value.copy()
    if type(value) is tuple or type(value) is list:
        return type(value)(map(_detached, value))
    return {k: _detached(x) for k, x in value.items()} if type(value) is dict else value


def _pair(given: object, name: str, form: str) -> tuple[object, bool]:
    if not (
        isinstance(given, tuple | list)
        and len(given) == 2
        and isinstance(given[1], bool | np.bool_)
    ):
        raise BridgeTypeError(
            f"{name} must return a pair {form}, with True or False second; got {describe(given)}."
        )
    return given[0], bool(given[1])
