"""SciML's output_func and reduction."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bridge.engines.interface import CODE, Result
from bridge.ensemble.tally import Tally
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.problems.ensembles import EnsembleProblem, OutputIndex
from bridge.results.run import Run
from bridge.results.solutions import Solution
from bridge.solving.study import Study
from bridge.tracing.exposure import Writer

MOST_REPEATS = 10_000  # ample for rejection sampling, and it ends a rerun that can never succeed


def reduced(ensemble: EnsembleProblem, study: Study, endings: Result | None) -> tuple[Any, bool]:
    """`sol.u`, and whether the reduction stopped early. It fills `endings`, if given."""
    count, reduction = study.source.count, ensemble.reduction
    turns = _Turns(ensemble, study)
    if reduction is None:
        return _outputs(turns, range(count), endings), False
    # As in SciML, a reduction sees everything at once unless batch_size says otherwise.
    size = study.batch_size or count
    u = [] if ensemble.u_init is None else copy.deepcopy(ensemble.u_init)
    for start in range(0, count, size):
        numbers = range(start, min(start + size, count))
        data = _outputs(turns, numbers, None)
        counted = range(numbers.start + 1, numbers.stop + 1)
        u, converged = _pair(reduction(u, data, counted), "reduction", "(u, converged)")
        if converged:
            return u, True
        if numbers.stop < count:
            turns.check_model()
    return u, False


class _Turns:
    """A chunk's members are all made before any is handed to output_func, which must not show.

    Where one of the two functions changes what the other reads, they take turns as in a loop.
    """

    def __init__(self, ensemble: EnsembleProblem, study: Study) -> None:
        assert study.fixed
        self.study, self.fixed, self.function = study, study.fixed, ensemble.output_func
        self.model_holds = Writer((self.function, ensemble.reduction)).watch(*self.fixed.parts)
        if self.model_holds:
            self.fixed.note()
        self.prob_func = self.function and ensemble.prob_func
        self.writers = [Writer(x) for x in (self.prob_func, self.function) if self.prob_func]
        # How many more members go alone. Two show what most functions do.
        self.alone = 2.0 * any(x.writes for x in self.writers)
        self.watched = bool(self.alone)
        self.unread: Any = None  # whether what output_func reads is as it left it

    def check_model(self) -> None:
        if self.model_holds and not self.model_holds():
            self.fixed.check("output_func or reduction")

    def stream(self, numbers: Sequence[int], repeat: int) -> Iterator[tuple[Sequence[int], Run]]:
        while numbers:
            size, self.alone = 1 if self.alone > 0 else len(numbers), self.alone - 1
            for chunk, run in self.study.stream(numbers[:size], repeat):
                holds = self.watched and self.writers[1].watch(self.prob_func)
                self._note(self.unread, chunk)
                yield chunk, run
                self._note(holds, chunk)
                count = self.study.source.count
                self.unread = self.watched and self.writers[0].watch(self.function, tables=count)
            numbers = numbers[size:]

    def _note(self, holds: Any, chunk: Sequence[int]) -> None:
        if holds and not holds():
            if len(chunk) > 1:
                raise BridgeValueError(
                    "prob_func or output_func changed something that the other reads, but members "
                    "are made a chunk at a time. Read sol.p in output_func, or pass batch_size=1."
                )
            self.alone, self.watched = math.inf, False


def _outputs(turns: _Turns, numbers: range, endings: Result | None) -> list[object]:
    study, function = turns.study, turns.function
    values: list[object] = [None] * len(numbers)
    waiting: Sequence[int] = numbers
    # Reruns wait for the rest of their batch, so the order of calls does not depend on the chunks.
    for repeat in range(1, MOST_REPEATS + 1):
        again: list[int] = []
        for chunk, run in turns.stream(waiting, repeat):
            done = np.ones(len(chunk), bool)
            for row, number in enumerate(chunk):
                value: object = Solution(run, row)
                if function is not None:
                    i = OutputIndex(number + 1)
                    i.repeat = repeat
                    value, rerun = _pair(function(value, i), "output_func", "(value, rerun)")
                    done[row] = not rerun
                    turns.check_model()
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
