"""Steady states: a solve that a callback ends, on either engine.

A small du/dt proves nothing, since the system may be slow or its units small. The callback asks
that a Newton step towards f = 0 be within the tolerances, which no change of units affects. That is
blind to instability and to the slowest modes, so `roots` checks where it stops, and a trajectory
that has stopped too soon is solved again for longer.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.interface import (
    CODE,
    EVALUATIONS,
    LENGTH,
    Around,
    Array,
    Batch,
    Event,
    Request,
    Result,
    Runner,
    distinct,
    least_abstol,
    spread,
)
from bridge.errors import BridgeTypeError, BridgeValueError
from bridge.graph import derivatives, nodes, sparsity
from bridge.graph.enclosures import over_time
from bridge.graph.model import Model
from bridge.graph.nodes import ZERO, Node, apply
from bridge.graph.switches import DIRECTION, HOLD, T
from bridge.problems import keywords
from bridge.problems.algorithms import Algorithm, DynamicSS
from bridge.problems.problems import Problem, SteadyStateProblem
from bridge.solving import dispatch, roots

DEFAULTS = keywords.DEFAULTS | {"maxiters": 100_000}
LONGEST = 1e30  # a time that Float32 still holds
FAR = 1e9  # a time after which no pulse is looked for
# Looser steps than this would damp an oscillation into a false steady state.
LOOSEST_STEPS = 1e-6
MOST_STATES = 2000  # the Jacobian is stored whole
# Tries lengthen the time 1e36-fold in all. What keeps asking for a lower abstol tends to 0.
MOST_TRIES, MOST_LOWERINGS = 16, 2
CHECKED_REALS = 2**20  # of Jacobians, that are checked at one time


def method_of(prob: Problem, alg: Algorithm | DynamicSS | None) -> Algorithm | None:
    """Of the solve that finds the steady state."""
    if not isinstance(prob, SteadyStateProblem):
        raise BridgeTypeError(
            f"DynamicSS solves a SteadyStateProblem; got {type(prob).__name__}. "
            "de.SteadyStateProblem(prob) makes one from an ODEProblem."
        )
    if not isinstance(alg, DynamicSS | None):
        raise BridgeTypeError(f"A SteadyStateProblem takes de.DynamicSS({alg}); got {alg}.")
    return alg.alg if alg else None


def choose(request: Request, trajectories: int, engine: str | None) -> Runner:
    """`dispatch.choose`, for requests that may be for a steady state."""
    if not request.options.saving.steady:
        return dispatch.choose(request, trajectories, engine)
    inner = settling(request)
    return Settling(dispatch.choose(inner, trajectories, engine), request, inner)


def settling(request: Request) -> Request:
    """A solve in time, which a callback ends at rest.

    Its p ends with each component's abstol, and then the earliest time at which it may end.
    """
    model, options, dtype = request.model, request.options, request.dtype
    if model.states > MOST_STATES:
        raise BridgeValueError(
            f"A SteadyStateProblem may have {MOST_STATES:,} states; got {model.states:,}."
        )
    eps = float(np.finfo(dtype).eps)
    reltol = _reachable(request)
    steps = np.clip(reltol / _tighter(model), 10 * eps, max(LOOSEST_STEPS, 10 * eps)).astype(dtype)
    saving = replace(options.saving, steady=False, end=False)
    # The test is against abstol as it starts, so that may fall but not rise.
    ceiling = min(options.default_abstol, least_abstol(dtype))
    return replace(
        request,
        model=_with_test(model, tuple(reltol.tolist()), eps, len(request.events)),
        options=replace(options, reltol=steps, saving=saving, default_abstol=ceiling),
        events=(*request.events, Event("discrete", False, False)),
    )


def _reachable(request: Request) -> Array:
    return np.asarray(np.maximum(request.options.reltol, 200 * np.finfo(request.dtype).eps))


def _tighter(model: Model) -> float:
    """An explicit method ends up jittering by its own tolerance, which must pass the test."""
    return 20 * math.sqrt(model.states)


@lru_cache(maxsize=4)  # a solver brings the same model again and again
def _with_test(model: Model, reltol: tuple[float, ...], eps: float, number: int) -> Model:
    n = model.states
    u, p = nodes.variables("u", n), nodes.variables("p", model.parameters + n + 1)
    *abstol, earliest = added = p[model.parameters :]
    allowed = [a + r * apply("abs", x) for a, r, x in zip(abstol, reltol, u, strict=True)]
    ends = apply("and", _is_steady(model, allowed, eps), apply("le", earliest, T))
    outputs = {
        f"condition{number}": [nodes.as_real(ends)],
        # Other effects keep the added slots of p as they are.
        **{k: [*x[:-1], *added, x[-1]] for k, x in model.outputs.items() if "effect" in k},
        f"effect{number}": [*u, *p, nodes.ONE],
    }
    return replace(model, parameters=len(p)).extended(outputs, {})


def _is_steady(model: Model, allowed: list[Node], eps: float) -> Node:
    n, u = model.states, nodes.variables("u", model.states)
    # Conditions have no `hold`, and time runs forwards.
    rhs = nodes.substitute(model.outputs["rhs"], {HOLD: T, DIRECTION: nodes.ONE})
    rows = [
        {j: apply("select", nodes.is_finite(x), x, 0) for j, x in row.items()}
        for row in derivatives.jacobian(rhs, u)
    ]
    matrix = [ZERO] * n * n
    for i, (row, shift) in enumerate(zip(rows, _shifts(rows, allowed, eps), strict=True)):
        for j, x in row.items():
            matrix[i * n + j] = x
        own = row.get(i, ZERO)
        matrix[i * n + i] = own - (shift + 2 * eps * apply("abs", own) + 1e-36)
    # An f that reads the time must be at rest later too, and not merely pass through zero.
    later = [1.618 * T + 0.7, 31.4 * T + 27.2, 1.1e9 * (T + 1)] * (T in nodes.ordered(rhs))
    sides = [rhs, *(nodes.substitute(rhs, {T: time}) for time in later)]
    # Nor may a pulse be still to come. Where bounds are too wide to tell, it goes on to see.
    with suppress(NotImplementedError):
        if later:
            far = apply("lt", FAR, T)
            ranges = zip(*over_time(rhs, later[-1]), strict=True)
            sides += [[apply("select", far, 0, x) for x in side] for side in ranges]
    columns = nodes.pack(side[i] for i in range(n) for side in sides)
    steps = nodes.items(nodes.solve(nodes.pack(matrix), columns, n, len(sides)))
    tests = [
        apply("le", apply("abs", step), 0.5 * allowed[k // len(sides)])
        for k, step in enumerate(steps)
    ]
    if "next_stop" in model.outputs:
        (stop,) = nodes.substitute(model.outputs["next_stop"], {DIRECTION: nodes.ONE})
        tests.append(apply("eq", stop, math.inf))
    return nodes.all_of(tests)


def _shifts(rows: list[dict[int, Node]], allowed: list[Node], eps: float) -> list[Node]:
    """For each component, the slowest rate that rounding in f does not hide.

    A conserved quantity makes the Jacobian singular. Its diagonal is shifted by this much, so that
    rounding cannot fail the test and any motion that f can resolve still does.
    """
    u = nodes.variables("u", len(rows))
    own = [
        16 * eps * sum((apply("abs", x * u[j]) for j, x in row.items()), ZERO) / room
        for row, room in zip(rows, allowed, strict=True)
    ]
    if eps > 1e-10:  # In Float32, a neighbour's rounding would hide rates that do occur.
        return own
    # Rounding in one equation can end up in any component that it is linked to.
    links = [set(row) for row in rows]
    for i, row in enumerate(rows):
        for j in row:
            links[j].add(i)
    for group in sparsity.components(links):
        largest = reduce(nodes.greater, (own[k] for k in group))
        for k in group:
            own[k] = largest
    return own


_linearised = lru_cache(maxsize=4)(roots.Linearised)


@dataclass(frozen=True)
class Settling(Around):
    """A Runner that saves one row: the steady state, or NaN."""

    request: Request
    settling: Request

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        result = self._settled(batch, np.zeros((1, 1), batch.p.dtype), 1, budget)
        codes, columns = result.counts[:, CODE], self.request.options.saving.columns
        found = codes == ReturnCode.Terminated
        codes[codes == ReturnCode.Success] = ReturnCode.ConvergenceFailure
        codes[found] = ReturnCode.Success
        result.counts[:, LENGTH] = found
        out.final[:], out.t_final[:], out.counts[:] = result.final, result.t_final, result.counts
        state = result.final if columns is None else result.final[:, list(columns)]
        out.saved[:, 0] = np.where(found[:, None], state, np.nan)

    def _settled(self, batch: Batch, earliest: Array, tries: int, budget: int) -> Result:
        """One that stops too soon must next go on for 2**tries times as long."""
        count, abstol = len(batch), distinct(batch.abstol)
        parts = distinct(batch.p), abstol, earliest
        rows = max(map(len, parts))
        inner = replace(
            batch,
            p=spread(np.concatenate([spread(x, rows) for x in parts], axis=1), count),
            abstol=spread(abstol / _tighter(self.request.model), count),
            tspan=spread(np.minimum(distinct(batch.tspan), LONGEST), count),
        )
        result = Result.empty(self.settling, count, 0)
        self.inner.run(inner, result, budget)
        stopped = np.flatnonzero(result.counts[:, CODE] == ReturnCode.Terminated)
        f, size = _linearised(self.request.model), max(CHECKED_REALS // abstol.shape[1] ** 2, 1)
        for start in range(0, len(stopped), size):
            which = stopped[start : start + size]
            part, u, t = batch[which], result.final[which], result.t_final[which]
            with np.errstate(all="ignore"):
                early, own, rising = roots.doubts(
                    f, part.u0, u, part.p, t, part.abstol, _reachable(self.request)
                )
                early |= rising & bool(self.request.options.default_abstol)
                later = (t * np.where(early, 2.0**tries, 1)).astype(t.dtype)[:, None]
            wanting = early.copy()
            if self.request.options.default_abstol and tries <= MOST_LOWERINGS:
                own = np.maximum(own, least_abstol(t.dtype))
                lower = own < part.abstol / 2
                part = replace(part, abstol=np.where(lower, own, part.abstol).astype(t.dtype))
                wanting |= lower.any(axis=1)
                if not self.request.events:
                    # One that is beside its stable root goes on from there.
                    span = np.c_[np.where(early, part.tspan[:, 0], t), part.tspan[:, 1]]
                    part = replace(part, u0=np.where(early[:, None], part.u0, u), tspan=span)
            if tries == MOST_TRIES:
                result.counts[which[early], CODE] = ReturnCode.ConvergenceFailure
            elif (again := np.flatnonzero(wanting)).size:
                redone = self._settled(part[again], later[again], tries + 1, budget)
                redone.counts[:, EVALUATIONS] += result.counts[which[again], EVALUATIONS]
                # A root that is right to abstol stands, if it cannot be had to less.
                better = early[again] | (redone.counts[:, CODE] == ReturnCode.Terminated)
                for name in ("final", "t_final", "counts"):
                    getattr(result, name)[which[again[better]]] = getattr(redone, name)[better]
        return result

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        raise BridgeTypeError("A steady state has no path in time: read sol.u.")
