"""Where an ensemble's members come from: arrays, or calls of prob_func."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from bridge.engines.interface import Array
from bridge.ensemble.members import SPAN, Members, members_of
from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe
from bridge.problems.ensembles import EnsembleContext, EnsembleProblem, takes_context
from bridge.problems.problems import SAME, Lender, Problem, time_span
from bridge.solving.typed import Typed, traced


class CountingError(BridgeValueError, IndexError):
    """prob_func indexed past the end, as it does when it takes `i` to count from 0."""


class Source:
    """`count` members, made when they are asked for."""

    count: int

    def take(self, numbers: Sequence[int]) -> Members:
        raise NotImplementedError


def source_of(ensemble: EnsembleProblem, base: Typed, trajectories: int | None) -> Source:
    if ensemble.arrays:
        return _Arrays(ensemble, base, trajectories)
    if trajectories is None:
        raise BridgeTypeError("solve needs trajectories=, the number of members of the ensemble.")
    return (_Calls if ensemble.prob_func else _Copies)(ensemble, base, trajectories)


class _Copies(Source):
    def __init__(self, ensemble: EnsembleProblem, base: Typed, count: int) -> None:
        self.base, self.count = base, count

    def take(self, numbers: Sequence[int]) -> Members:
        return members_of(self.base, numbers)


class _Arrays(Source):
    def __init__(self, ensemble: EnsembleProblem, base: Typed, trajectories: int | None) -> None:
        layouts = {
            "u0": (base.state, base.u0, base.dtype),
            "p": (base.parameters, base.p, base.dtype),
            "tspan": (SPAN, np.array(base.tspan), np.dtype(np.float64)),
        }
        self.base, self.rows = base, {}
        for name, given in ensemble.arrays.items():
            structure, row, dtype = layouts[name]
            with np.errstate(over="ignore"):
                self.rows[name] = structure.rows(given, row, dtype)
        counts = {f"{name} has {len(rows)} rows": len(rows) for name, rows in self.rows.items()}
        if trajectories is not None:
            counts[f"trajectories is {trajectories}"] = trajectories
        self.count = min(counts.values())
        if self.count != max(counts.values()) or not self.count:
            raise BridgeValueError(
                "The arrays must each have a row per trajectory, and at least one; "
                f"but {' and '.join(counts)}."
            )

    def take(self, numbers: Sequence[int]) -> Members:
        which = slice(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
        return members_of(self.base, numbers, **{k: rows[which] for k, rows in self.rows.items()})


class _Calls(Source):
    def __init__(self, ensemble: EnsembleProblem, base: Typed, count: int) -> None:
        self.base, self.count, self.prob = base, count, ensemble.prob
        self.prob_func: Any = ensemble.prob_func
        self.with_context = takes_context(self.prob_func)
        u0, p = base.state.copy(self.prob.u0), base.parameters.copy(self.prob.p)
        self.lender = Lender(base.state, base.parameters, u0, p)
        self.model = traced(self.prob).model

    def take(self, numbers: Sequence[int]) -> Members:
        base, count = self.base, len(numbers)
        sizes = {"u0": base.state.size, "p": base.parameters.size, "tspan": 2}
        # Pages that are never written cost nothing.
        rows = {name: np.empty((count, size)) for name, size in sizes.items()}
        written = {name: np.zeros(count, bool) for name in rows}
        # A sweep that changes the model may well end at the base problem's value, so look twice.
        for part in (range(1), range(1, count))[:count]:
            self.call(numbers, part, rows, written)
            self.check_model()
        for name, row in (("u0", base.u0), ("p", base.p), ("tspan", base.tspan)):
            if written[name].any():
                rows[name][~written[name]] = row
            else:
                del rows[name]
        return members_of(base, numbers, **rows)

    def call(
        self, numbers: Sequence[int], part: range, rows: dict[str, Array], written: dict[str, Array]
    ) -> None:
        """The loop that runs once per trajectory."""
        prob_func, with_context, lender = self.prob_func, self.with_context, self.lender
        cls, definition, tspan = type(self.prob), self.prob.definition, self.base.tspan
        write_u0 = self.base.state.writer(rows["u0"])
        write_p = self.base.parameters.writer(rows["p"])
        write_span = SPAN.writer(rows["tspan"])
        has_u0, has_p, has_span = (written[name].data for name in ("u0", "p", "tspan"))
        new = object.__new__
        for row, number in zip(part, numbers[part.start : part.stop], strict=True):
            prob = new(cls)
            prob._u0 = prob._p = SAME
            prob._lender, prob.definition, prob.tspan = lender, definition, tspan
            i = number + 1
            try:
                prob = (
                    prob_func(prob, EnsembleContext(i, 1))
                    if with_context
                    else prob_func(prob, i, 1)
                )
            except Exception as error:
                self.explain(error, number)
            if type(prob) is not cls or prob.definition is not definition:
                self.check_problem(prob, number)
            try:
                if prob._u0 is not SAME or prob._lender is not lender:
                    write_u0(row, prob.u0 if prob._u0 is SAME else prob._u0)
                    has_u0[row] = True
                if prob._p is not SAME or prob._lender is not lender:
                    write_p(row, prob.p if prob._p is SAME else prob._p)
                    has_p[row] = True
                if prob.tspan is not tspan:
                    span = prob.tspan
                    write_span(row, span if type(span) is tuple else time_span(span))
                    has_span[row] = True
            except BridgeError as error:
                raise type(error)(f"For sol[{number}], from prob_func: {error}") from None

    def explain(self, error: Exception, number: int) -> NoReturn:
        i = number + 1
        last = i == self.count
        if isinstance(error, IndexError) or (
            isinstance(error, KeyError) and last and error.args == (i,)
        ):
            raise CountingError(
                f"prob_func raised {type(error).__name__} ({error}) for sol[{number}], where i is "
                f"{i}. As in SciML, i and ctx.sim_id count from 1 to trajectories ({self.count}): "
                "index a Python list or array with i - 1."
            ) from error
        error.add_note(f"In prob_func, for sol[{number}] (i = {i}).")
        raise error

    def check_problem(self, prob: Problem, number: int) -> None:
        if type(prob) is not type(self.prob):
            slip = " Is `return` missing before de.remake(...)?" if prob is None else ""
            raise BridgeTypeError(
                f"For sol[{number}], prob_func must return a problem of the base problem's type, "
                f"{type(self.prob).__name__}; got {describe(prob)}.{slip}"
            )
        if name := prob.definition.difference(self.prob.definition):
            raise BridgeValueError(
                f"For sol[{number}], prob_func changed {name}. It may change only u0, p and tspan: "
                "put what varies in p."
            )

    def check_model(self) -> None:
        now = traced(self.prob).model
        if now.key != self.model.key or not np.array_equal(
            now.data, self.model.data, equal_nan=True
        ):
            raise BridgeValueError(
                "prob_func changed something that f reads, such as a global or an attribute. All "
                "trajectories share one f: put what varies in p, and pass it with de.remake."
            )
