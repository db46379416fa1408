"""Where an ensemble's members come from: arrays, or calls of prob_func."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from bridge import memory
from bridge.engines.interface import Array, TracedProblem, spread
from bridge.ensemble.members import SPAN, Members, members_of
from bridge.ensemble.ragged import Shapes
from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe
from bridge.problems.ensembles import EnsembleContext, EnsembleProblem, takes_context
from bridge.problems.grids import Axis, Grid, columns
from bridge.problems.problems import SAME, Lender, Problem, time_span
from bridge.results.compact import Varied, differing, joined, pieces
from bridge.results.inputs import NO_LABELS, labels_of
from bridge.structure import parameter_structure, tables
from bridge.structure.arrays import Structured
from bridge.structure.fields import Field, Numbers, Setting
from bridge.tracing.exposure import Check, Writer
from bridge.tracing.watch import settings_in

MOST_TRAJECTORIES = 10**13  # below 2**48, where a member's number meets that of its rerun


class CountingError(BridgeValueError, IndexError):
    """prob_func indexed past the end, as it does when it takes `i` to count from 0."""


class Source:
    """`count` members, made when they are asked for. These are all like the base problem."""

    axes: Sequence[Axis] = ()
    labels = NO_LABELS
    from_arrays = False
    by_name = False  # whether fields of p may keep their values while others vary
    words: Mapping[Field, bool] = {}  # strings that are set by name, and whether they vary

    def __init__(self, base: TracedProblem, count: int) -> None:
        self.base, self.count = base, count

    def take(self, numbers: Sequence[int], repeat: int = 1) -> Members:
        return members_of(self.base, numbers)

    @cached_property
    def columns(self) -> tuple[set[int], set[int]]:
        """The slots of p that are set by name, and those of them that leave the base's values."""
        axes = {axis.place[1]: axis.values for axis in self.axes if axis.place[0] == "p"}
        return set(axes), {slot for slot, x in axes.items() if (x != self.base.p[slot]).any()}


class Fixed:
    """What all members share: f, the callbacks and the keywords. `parts` lead to all of that."""

    def __init__(self, fingerprint: Callable[[], Hashable], parts: Sequence[object]) -> None:
        self.fingerprint, self.parts = fingerprint, parts
        self.before: Hashable = None

    def note(self) -> None:
        """Call before the functions that are to be checked. It may take a trace."""
        self.before = self.before or self.fingerprint()

    def check(self, culprit: str, changed: bool = False) -> None:
        if changed or self.fingerprint() != self.before:
            raise BridgeValueError(
                f"{culprit} changed something that f or a callback reads, such as a global or an "
                "attribute. All trajectories share those: put what varies in p, with de.remake."
            )


def source_of(
    ensemble: EnsembleProblem, base: TracedProblem, trajectories: int | None, fixed: Fixed | None
) -> Source:
    if ensemble.grid:
        return GridSource(ensemble.grid, base, trajectories)
    if ensemble.arrays:
        return _Arrays(ensemble, base, trajectories)
    if trajectories is None:
        raise BridgeTypeError("solve needs trajectories=, the number of members of the ensemble.")
    if ensemble.prob_func and fixed:
        return _Calls(ensemble, base, trajectories, fixed)
    return Source(base, trajectories)


def take_compact(
    source: Source, numbers: Sequence[int], repeat: int, look: Callable[[Members], None]
) -> tuple[Members, Varied | None]:
    """`take`, a piece at a time. If p is given apart, the members hold only the first one's."""
    base, others = source.base, []
    shapes = Shapes(base.parameters, base.p)

    def p_of(piece: range) -> Array:
        look(members := source.take(numbers[piece.start : piece.stop], repeat))
        others.append((members.u0, members.tspan))
        if members.variants:
            for row, p in members.each_p():
                shapes.add(piece.start + row, p)
            return spread(base.p[None].astype(base.dtype), len(piece))
        varied = 0 if piece.start else len(differing(members.p, members.p[:1]))
        if refusal := _too_many_copies(len(numbers), varied, base.dtype):
            raise refusal
        return members.p

    p = Varied.of(map(p_of, pieces(len(numbers), base.parameters.size)))
    u0, tspan = map(joined, zip(*others, strict=True))
    if shapes:
        return members_of(base, numbers, shapes, u0=u0, p=p.rows(), tspan=tspan), None
    members = Members(u0, spread(p.first, len(numbers)), tspan, numbers, base.parameters)
    return members, p if p.slots.size else None


def _too_many_copies(count: int, size: int, dtype: np.dtype[np.floating]) -> BridgeError | None:
    needed = count * size * dtype.itemsize
    if memory.fits(needed):
        return None
    return BridgeValueError(
        f"A copy of p ({size:,} numbers) for each of {count:,} trajectories would take "
        f"{memory.size(needed)}, and there is room for {memory.size(memory.budget())}. Let f read "
        "a large table that they share from outside p, or solve fewer at a time."
    )


class Alone(Source):
    """A problem on its own. `shapes` has its p, if the lists in that have new lengths."""

    def __init__(self, base: TracedProblem, shapes: Shapes | None) -> None:
        self.base, self.count, self.shapes = base, 1, shapes

    def take(self, numbers: Sequence[int], repeat: int = 1) -> Members:
        return members_of(self.base, (), self.shapes)


class GridSource(Source):
    by_name = True

    def __init__(self, grid: Grid, base: TracedProblem, trajectories: int | None) -> None:
        self.base, self.axes = base, grid.resolved({"u0": base.state, "p": base.parameters})
        self.count = math.prod(len(axis.values) for axis in self.axes)
        rows = {"u0": base.u0.copy(), "p": base.p.copy()}
        for axis in self.axes:
            name, slot = axis.place
            if name == "p" and slot in base.parameters.bools:
                for value in np.unique(axis.values):
                    base.parameters.checked(np.where(np.arange(base.p.size) == slot, value, base.p))
            leaves = (base.state if name == "u0" else base.parameters).leaves
            if any(x.complex and x.start <= slot < x.start + x.size for x in leaves):
                rows[name][slot + 1] = 0  # An axis is real.
                self.base = replace(base, u0=rows["u0"], p=rows["p"])
        if trajectories not in (None, self.count):
            raise BridgeValueError(
                f"The grid has {self.count} points, but trajectories is {trajectories}."
            )
        if self.count > MOST_TRAJECTORIES:
            raise BridgeValueError(
                f"A grid may have {MOST_TRAJECTORIES:.0e} points; got {self.count:.3g}."
            )

    def take(self, numbers: Sequence[int], repeat: int = 1) -> Members:
        base, rows = self.base, {}
        with np.errstate(over="ignore"):
            for axis, values in zip(self.axes, columns(self.axes, numbers), strict=True):
                name, slot = axis.place
                if name not in rows:
                    rows[name] = (
                        getattr(base, name).astype(base.dtype)[None].repeat(len(numbers), 0)
                    )
                rows[name][:, slot] = values
        return members_of(base, numbers, None, **rows)


class _Arrays(Source):
    from_arrays = True

    def __init__(
        self, ensemble: EnsembleProblem, base: TracedProblem, trajectories: int | None
    ) -> None:
        self.base = base
        self.given = ensemble.arrays
        self.labels, self.by_name = labels_of(self.given), tables.has_columns(self.given.get("p"))
        lengths = {name: tables.length(name, given) for name, given in self.given.items()}
        counts = {f"{name} has {length} rows": length for name, length in lengths.items()}
        if trajectories is not None:
            counts[f"trajectories is {trajectories}"] = trajectories
        self.count = min(counts.values())
        if self.count != max(counts.values()) or not self.count:
            raise BridgeValueError(
                "The arrays must each have a row per trajectory, and at least one; "
                f"but {' and '.join(counts)}."
            )
        for name, given in self.given.items():
            tables.warn_of_totals(name, given)

    @cached_property
    def words(self) -> dict[Field, bool]:  # type: ignore[override]
        found = tables.matched_columns(self.base.parameters.root, self.given["p"])
        return {
            field: any(x != field.value for x in np.ravel(np.array(column, object)))
            for field, column in found
            if isinstance(field, Setting) and field.is_word
        }

    @cached_property
    def columns(self) -> tuple[set[int], set[int]]:
        base, varied = self.base, set[int]()
        fields = tables.matched_columns(base.parameters.root, self.given["p"])
        given = {slot for field, _ in fields for slot in field.slots}
        for members in map(self.take, pieces(self.count, base.p.size)):
            own = differing(members.p, base.p.astype(base.dtype)).tolist()
            varied.update(given if members.variants else own)
        return given, varied

    def take(self, numbers: Sequence[int], repeat: int = 1) -> Members:
        base, rows = self.base, {}
        layouts = {
            "u0": (base.state, base.u0, base.dtype),
            "p": (base.parameters, base.p, base.dtype),
            "tspan": (SPAN, np.array(base.tspan), np.dtype(np.float64)),
        }
        shapes = None
        for name, whole in self.given.items():
            structure, row, dtype = layouts[name]
            if name == "p" and (refusal := _too_many_copies(len(numbers), row.size, dtype)):
                raise refusal
            given = whole if len(numbers) == self.count else tables.part(whole, numbers)
            try:
                with np.errstate(over="ignore"):
                    rows[name] = structure.rows(given, row, dtype)
            except BridgeError as error:
                shapes = Shapes(structure, row)
                if name != "p" or not shapes.add_table(given, len(numbers)):
                    if numbers[0]:
                        error.add_note(f"Positions here count from row {numbers[0]} of {name}.")
                    raise
        return members_of(base, numbers, shapes, **rows)


class _Calls(Source):
    def __init__(
        self, ensemble: EnsembleProblem, base: TracedProblem, count: int, fixed: Fixed
    ) -> None:
        self.base, self.count, self.prob, self.fixed = base, count, ensemble.prob, fixed
        self.prob_func: Any = ensemble.prob_func
        self.with_context = takes_context(self.prob_func)
        self.lender = _lender(base, prob := self.prob)
        fixed.note()
        # A change may be undone by a later call, so what prob_func can reach is checked after each.
        self.model_holds: Check | None = None
        self.exposed: dict[str, Check] = {}  # the base problem's own u0 and p
        if count > 1:
            own = {"kwargs": [*prob.kwargs.values()], "p": settings_in(base.parameters.root)}
            writer = Writer(self.prob_func, prob.definition.entries() | own)
            self.model_holds = writer.watch(*fixed.parts)
            for name in ("u0", "p"):
                if holds := writer.watch(getattr(prob, name), data_only=True):
                    self.exposed[name] = holds
            self.borrows = any(map(writer.may_read, self.exposed))

    def take(self, numbers: Sequence[int], repeat: int = 1) -> Members:
        base, count = self.base, len(numbers)
        shapes = Shapes(base.parameters, base.p)
        sizes = {"u0": base.state.size, "p": base.parameters.size, "tspan": 2}
        # It is raised only if prob_func does give a p of its own.
        if refusal := _too_many_copies(count, sizes["p"], np.dtype(np.float64)):
            sizes["p"] = 0
        # Pages that are never written cost nothing.
        rows = {name: np.empty((count, size)) for name, size in sizes.items()}
        written = {name: np.zeros(count, bool) for name in rows}
        prob_func, with_context, lender = self.prob_func, self.with_context, self.lender
        cls, definition, tspan = type(self.prob), self.prob.definition, base.tspan
        write_u0 = base.state.writer(rows["u0"])
        write_p: Any = None if refusal else base.parameters.writer(rows["p"])
        write_span = SPAN.writer(rows["tspan"])
        has_u0, has_p, has_span = (written[name].data for name in ("u0", "p", "tspan"))
        new, model_holds, exposed = object.__new__, self.model_holds, self.exposed
        for row, number in enumerate(numbers):
            prob = lent = new(cls)
            prob._u0 = prob._p = SAME
            prob._lender, prob.definition, prob.tspan = lender, definition, tspan
            i = number + 1
            try:
                prob = (
                    prob_func(prob, EnsembleContext(i, repeat))
                    if with_context
                    else prob_func(prob, i, repeat)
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
                    if refusal:
                        raise refusal
                    try:
                        write_p(row, prob.p if prob._p is SAME else prob._p)
                        has_p[row] = True
                    except BridgeError:
                        shapes.add(row, prob.p)
                if prob.tspan is not tspan:
                    span = prob.tspan
                    write_span(row, span if type(span) is tuple else time_span(span))
                    has_span[row] = True
            except BridgeError as error:
                raise type(error)(f"For sol[{number}], from prob_func: {error}") from None
            # A sweep may end where it began, in a way that no guard sees, so look at once too.
            # A variant may read what the base problem does not, so for that the guard decides.
            if (moved := model_holds and not model_holds()) or (not number and count > 1):
                self.fixed.check("prob_func", bool(moved and shapes))
            if exposed and (changed := [name for name, holds in exposed.items() if not holds()]):
                self.check_own_values(prob, changed, lent)
                exposed.update(dict.fromkeys(changed, bool))  # They may change back unseen.
                lender = self.lender = _lender(base, self.prob) if self.borrows else lender
        self.fixed.check("prob_func")
        self.check_own_values(prob, ["u0", "p"])
        for name, given in (("u0", base.u0), ("p", base.p), ("tspan", tspan)):
            if written[name].any():
                rows[name][~written[name]] = given
            else:
                del rows[name]
        return members_of(base, numbers, shapes, **rows)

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
        # Lags that were traced need not be declared, so a member's own declaration does no harm.
        lags = ("constant_lags", "dependent_lags") * ("past_times" in self.base.model.outputs)
        if name := prob.definition.difference(self.prob.definition, lags):
            raise BridgeValueError(
                f"For sol[{number}], prob_func changed {name}. It may change only u0, p and tspan: "
                "put what varies in p."
            )

    def check_own_values(
        self, member: Problem, names: list[str], lent: Problem | None = None
    ) -> None:
        """A member does not get a change to these by leaving them out, or from the `lent` copy."""
        for name in names:
            structure = self.base.state if name == "u0" else self.base.parameters
            if (value := getattr(member, f"_{name}")) is SAME:
                row = getattr(self.base, name)
            elif lent is not member and value is getattr(lent, f"_{name}", SAME):
                row = structure.flatten(value)
            else:
                continue
            if not np.array_equal(structure.flatten(getattr(self.prob, name)), row, equal_nan=True):
                raise BridgeValueError(
                    f"prob_func changed the base problem's own {name}, but did not return it. "
                    f"Write de.remake(prob, {name}=...)."
                )


def _lender(base: TracedProblem, prob: Problem) -> Lender:
    def widened(leaf: Field, value: Structured) -> Structured:
        """An array that happens to hold integers must not truncate what prob_func assigns to it."""
        whole = isinstance(leaf, Numbers) and leaf.shape and leaf.dtype.kind in "iu"
        return value * 1.0 if whole and base.model.frozen.keys().isdisjoint(leaf.slots) else value

    try:
        parameters, p = base.parameters, base.parameters.copy(prob.p)
    except BridgeError:  # prob_func has given a list in the base problem's own p another length.
        p = (parameters := parameter_structure(prob.p)).copy(prob.p)
    if any(x.shape and x.dtype.kind in "iu" for x in parameters.leaves):
        parameters = parameter_structure(p := parameters.root.rebuilt(p, widened))
    return Lender(base.state, parameters, base.state.copy(prob.u0), p)
