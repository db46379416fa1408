"""Tracing any function of structured arguments, and making sure of the result."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import is_not

import numpy as np
from numpy.typing import NDArray

from bridge import progress
from bridge.errors import BridgeError, TraceError
from bridge.graph import nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.nodes import Node
from bridge.structure import Structure
from bridge.structure.fields import Field
from bridge.tracing import boundary, check, coverage, execution, reports, watch
from bridge.tracing.aftermath import Aftermath
from bridge.tracing.inputs import OWN, POINTS, Input
from bridge.tracing.reach import Reach
from bridge.tracing.refusals import Retrace, Untraceable
from bridge.tracing.session import Session
from bridge.tracing.user_code import python_function
from bridge.tracing.values import Function, Value
from bridge.tracing.values.scalars import select

# A function's own objects hold traced values for a moment, which another trace must not save.
_LOCK = threading.RLock()

_EARLIER = nodes.as_bool(nodes.variable("earlier"))


@dataclass(frozen=True)
class Traced:
    """`nodes` has a real for each slot of `structure`, and is NaN where the function raises.

    `frozen` has the slots of the input "p" that were taken as constants, with their values.
    """

    nodes: list[Node]
    structure: Structure
    frozen: dict[int, float]


def trace(
    function: Function,
    inputs: Sequence[Input],
    label: str,
    *,
    like: Structure | None = None,
    writes: int | None = None,
    origin: Function | None = None,
    pure: bool = False,
    effects: Aftermath | None = None,
) -> Traced:
    """Trace `function(*inputs)`, and compare the result with the function at a few points.

    Parameters
    ----------
    label
        What messages call the function.
    like
        The structure that the result must have. By default it is whatever the function gives.
    writes
        The position of an input that the function fills, in place of returning a result.
    origin
        The user's function, where `function` is an adapter around it: messages show its line.
    pure
        Refuse a function that changes anything but its arguments, since that change would be lost.
    effects
        Where to note what becomes of p, for an effect. Its result has that p as an attribute.
    """
    job = _Job(python_function(function), inputs, label, like, writes, pure, effects)
    with _LOCK, progress.uncollected():
        watch.notify(function, [given.structure.root for given in inputs])
        try:
            traced = job.trace()
            if "p" in (x.name for x in inputs):
                job.check_others(traced.structure)
            return traced
        except Untraceable as refusal:
            line = reports.shown(refusal.place or reports.definition(origin or function))
            message = f"{label} cannot be compiled: {refusal.reason}.{line}{refusal.remedy}"
            raise TraceError(message) from None


def _reached(reach: Reach, root: Field, p: Value) -> Iterator[tuple[Field, Value]]:
    """The parts of the user's own p that a function could read other than through p."""
    with suppress(BridgeError):  # from a p that has changed since `jit`
        yield from (x for x in root.paired(p) if x[0].size and id(x[1]) in reach.seen)


def read_apart(parameters: Structure) -> frozenset[int]:
    """The slots that f may take from the user's own p, as a global, a closure or self."""
    return job.read_apart if (job := parameters.traces.get("f")) else frozenset()


@dataclass
class _Job:
    function: Function
    inputs: Sequence[Input]
    label: str
    like: Structure | None
    writes: int | None
    pure: bool
    effects: Aftermath | None
    counts: Sequence[Node] = ()  # of the loops in the first call
    slots: Sequence[Node] = ()  # of its result
    computed: Sequence[int] = ()  # the positions of those that are not just handed on
    stores: bool = False  # whether it changes something that outlives the call
    settled: tuple[frozenset[int], set[Hashable] | None] = frozenset(), None  # fixed, and rolled

    @property
    def p_at(self) -> int:
        return [x.name for x in self.inputs].index("p")

    @cached_property
    def read_apart(self) -> frozenset[int]:
        p, found = self.inputs[self.p_at], set[int]()
        if p.given is not None and (reach := watch.reach_of([self.function], [p.structure.root])):
            for field, value in _reached(reach, p.structure.root, p.given):
                found.update(() if np.isscalar(value) else field.slots)
            for field in p.structure.root.within():
                for key, part in getattr(field, "children", {}).items():
                    if type(key) is str and key not in reach.words:
                        found.difference_update(part.slots)
        return frozenset(found)

    def trace(self) -> Traced:
        """Take both sides of each condition on p. Where that fails, freeze ever more of p."""
        p = next((given for given in self.inputs if given.name == "p"), None)
        whole = frozenset(p.structure.wholes if p else ())
        for fixed in dict.fromkeys(
            [frozenset(), whole, frozenset(range(len(p.sample) if p else 0))]
        ):
            # Should loops not work as loops, they may be short enough to unroll, or read only p.
            rolled: set[Hashable] | None = set()
            while True:
                traced = None
                try:
                    with execution.new_session(p.sample if p else (), fixed) as session:
                        session.rolled, session.whole = rolled, whole
                        traced = self._trace_in(session)
                    self.check(traced, session)
                    self.stores, self.settled = bool(session.tree.root.log), (fixed, rolled)
                    return traced
                except Retrace:
                    continue
                except (Untraceable, Exception) as error:
                    if traced and not rolled:
                        raise
                    if rolled is not None:
                        failure = error
                if not rolled:
                    break
                rolled = None
            if not session.forked_on_parameters():
                break
        if isinstance(failure, BridgeError):
            raise failure
        # An effect with a log of its own may yet be called for real, and must not log this call.
        if not (self.pure and isinstance(failure, Untraceable)):
            self._raise_own_failure(session)
        if isinstance(failure, Untraceable):
            raise failure
        raise session.only_in_tracing(failure)

    def _arguments(self, earlier: list[Value] | None = None) -> list[Value]:
        """For a call after an earlier one, they have other names, unless they persist."""
        args = []
        for k, given in enumerate(self.inputs):
            if earlier and given.persistent:
                args.append(earlier[k])
            else:
                slots = nodes.variables(given.name + "'" * bool(earlier), given.structure.size)
                args.append(boundary.symbolic(given.structure.root, slots))
                if given.name == "p":
                    execution.note_homes(given.structure.root, args[-1], 0)
        return args

    def _run(self, args: list[Value], own: Value = None) -> tuple[list[Node], Structure, Value]:
        for given, value in zip(self.inputs, args, strict=True):
            if not (given.persistent or value is own):
                execution.adopt(given.structure.root, value)
        result = execution.run(self.function, args)
        result = result if self.writes is None else args[self.writes]
        structure = self.like or boundary.structure_of(result, "result")
        return boundary.result_nodes(structure.root, result, self.label), structure, result

    def _trace_in(self, session: Session) -> Traced:
        session.begin_call()
        session.reserve(3 * sum(x.structure.size for x in self.inputs if x.name == "u"))
        args = self._arguments()
        slots, structure, result = self._run(args)
        self.counts, self.slots = session.counts.copy(), slots
        guarded = [select(session.failure, boundary.NAN, slot) for slot in slots]
        if session.tree.root.log and self.pure:
            own = "an argument, or " * any(given.persistent for given in self.inputs)
            raise Untraceable(
                f"it changes {own}something outside its arguments, which compiled code cannot do",
                "Keep counts and times in the state, or read them from the solution.",
            )
        for p in (x.structure for x in self.inputs if x.name == "p"):
            p.aftermath = p.aftermath or Aftermath()
            (self.effects or p.aftermath).note_call()
            if self.effects:
                self.effects.note_result(p.root, result.p, self.label)
        if session.tree.root.log:
            self._check_memoryless(session, args, slots)
        return Traced(guarded, structure, session.frozen)

    def check_others(self, structure: Structure) -> None:
        """Refuse what in Python would pass between this function and f, or the last condition."""
        p = self.inputs[self.p_at]
        others: dict[str, _Job] = p.structure.traces
        own = others["f"].inputs[others["f"].p_at].given if "f" in others else None
        # An effect hands on the slots of p that it leaves alone.
        part = getattr(structure.root, "children", {}).get("p")
        kept = dict(enumerate(nodes.variables("p", part.size), part.start)) if part else {}
        self.computed = [k for k, x in enumerate(self.slots) if x is not kept.get(k)]
        changes_p = self.pure and not kept.keys().isdisjoint(self.computed)
        p.structure.is_written |= changes_p or self.stores
        for other in () if p.persistent else others.values():
            if other.stores and any(self._follows(other, x, x) for x in (None, own)):
                raise Untraceable(
                    f"it reads a value that {other.label} stores, which a kernel does not keep",
                    "Compute it from u and t here too, in a helper that both call.",
                )
            if not changes_p or own is None:
                continue
            reach = watch.reach_of([other.function], [root := p.structure.root])
            if (not reach or any(_reached(reach, root, own))) and other._follows(self, own, None):
                raise Untraceable(
                    f"it changes p, of which each trajectory has a copy, but {other.label} reads "
                    "the original, as a global, a closure or self",
                    "Read it from the argument p, or from integrator.p.",
                )
        if not self.pure and (p.persistent or (self.label == "condition" and not self.like)):
            others[self.label] = self

    def _follows(self, writer: _Job, its_p: Value, own_p: Value) -> bool:
        """Whether this gives another result after `writer`. A p of None is a traced one."""
        (fixed, rolled), more, results = self.settled, writer.settled, []
        sample = self.inputs[self.p_at].sample
        with suppress(Untraceable, Retrace, Exception):
            for jobs in [(self, own_p)], [(writer, its_p), (self, own_p)]:
                with execution.new_session(sample, fixed | more[0]) as session:
                    session.rolled = {*(rolled or ()), *(more[1] or ())} or None
                    p = self._arguments()[self.p_at]
                    for job, given in jobs:
                        args = job._arguments(None if job is self else [None] * len(job.inputs))
                        args[job.p_at] = p if given is None else given
                        slots = job._run(args, given)[0]
                results.append([slots[k] for k in self.computed])
        return len(results) == 2 and any(map(is_not, *results))

    def replay(self, u: Value, p: Value, t: float) -> None:
        """Call the right-hand side, so that what it stores is there for plain Python to read."""
        du = [boundary.plain(x.structure, x.sample) for x in self.inputs[:-3]]
        with np.errstate(all="ignore"), suppress(ArithmeticError, ValueError):
            self.function(*du, u, p, t)

    def _check_memoryless(self, session: Session, args: list[Value], slots: list[Node]) -> None:
        """The function changed something that outlives the call: trace it again, after that.

        First with each such place holding either its old or its new value, which also shows up a
        counter that matters only after many calls. Not all code can be traced so.
        """
        tree, names = session.tree, {x.name for x in self.inputs if not x.persistent}
        tree.split(nodes.TRUE)
        try:
            for location, old in list(tree.root.log.values()):
                location.merge(_EARLIER, location.read(), old)
            again = self._run(self._arguments(args))[0]
            remembers = bool(nodes.inputs(again, {*names, "earlier"}))
        except (Untraceable, Exception):
            session.restart()
            renamed = {
                x: nodes.intern(x.op, (), (x.attr[0] + "'", x.attr[1]), x.kind, x.size)
                for x in nodes.inputs(slots, names)
            }
            try:
                again = self._run(self._arguments(args))[0]
                remembers = again != nodes.substitute(slots, renamed)
            except (Untraceable, Exception):
                remembers = True
        if remembers:
            raise check.impure()

    def _plain(self, rows: Sequence[NDArray[np.float64]], own: bool) -> list[Value]:
        return [
            x.given if own and x.given is not None else boundary.plain(x.structure, row)
            for x, row in zip(self.inputs, rows, strict=True)
        ]

    def _call(self, rows: Sequence[NDArray[np.float64]], own: bool = False) -> Value:
        args = self._plain(rows, own)
        result = self.function(*args)
        return result if self.writes is None else args[self.writes]

    def _raise_own_failure(self, session: Session) -> None:
        try:
            with np.errstate(all="ignore"):
                self._call([np.asarray(given.sample, dtype=np.float64) for given in self.inputs])
        except Exception as error:
            if not session.met_foreign:
                raise reports.own_failure(self.label, error) from error

    def check(self, traced: Traced, session: Session) -> None:
        points: check.Points = {x.name: x.points(traced.frozen) for x in self.inputs}
        # An effect may look its own time up in a schedule, which has none of these times.
        timed = self.pure and nodes.inputs([session.failure], {"t"})
        if timed and evaluate([session.failure], points, None, check.MOST_ROUNDS).all():
            return
        # Far from the sample, SciPy may well find another root.
        points = coverage.extended(points, traced.nodes, session.tree.guards, not session.slack)
        skipped = check.endless(self.counts, points)
        if session.partial:  # as with a table of the state, which made-up points put out of order
            failed = evaluate([session.failure], points, None, check.MOST_ROUNDS)
            skipped += [k for k in np.flatnonzero(failed).tolist() if k]

        def natively(k: int) -> NDArray[np.float64]:
            # It might write to the user's p, or note an alarm that has never gone off.
            if (k == OWN or k >= POINTS) and session.tree.root.log:
                with suppress(Untraceable, Exception):
                    return interpreted(k)
                if k != OWN:
                    return np.array(np.nan)
            own = k == OWN and not session.tree.root.log
            result = self._call([rows[k] for rows in points.values()], own)
            return boundary.result_row(traced.structure, result, self.label)

        def interpreted(k: int) -> NDArray[np.float64]:
            """For a function that mixes arrays of several libraries, which Python cannot run, and
            for one that would print or log these made-up points as if they had happened."""
            args = self._plain([rows[k] for rows in points.values()], k == OWN)
            own = next((x.given for x in self.inputs if x.given is not None), None)
            with execution.new_session():
                slots = self._run(args, own)[0]
            return evaluate(slots, {})

        run = interpreted if session.met_output else natively
        shape = len(next(iter(points.values()))), traced.structure.size
        try:
            expected = check.reference(run, shape, skipped)
        except Exception as error:
            if not session.met_foreign:
                raise reports.own_failure(self.label, error) from error
            expected = check.reference(interpreted, shape, skipped)
        check.compare(traced.nodes, points, expected, session, traced.structure)
