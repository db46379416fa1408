"""de.value_and_grad: checking the request, choosing a mode, and running it in chunks."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Literal, Unpack

import numpy as np

from bridge import progress
from bridge.codes import ReturnCode
from bridge.engines.interface import (
    ACCEPTED,
    CODE,
    NO_EVENT,
    Array,
    Batch,
    Result,
    Runner,
    parameters_read,
)
from bridge.ensemble.members import Members, is_shared, members_of
from bridge.ensemble.tally import Tally
from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe, warn
from bridge.gradients import Gradient, reverse
from bridge.gradients.effects import refuse
from bridge.gradients.forward import Forward, Pulled
from bridge.gradients.implicit import Implicit
from bridge.gradients.loss import Loss, LossFunction
from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.problems.algorithms import EnsembleAlgorithm
from bridge.problems.keywords import Keywords, takes_keywords
from bridge.solving import steady, times
from bridge.solving.arguments import AnyProblem, Method
from bridge.solving.chunks import chunks
from bridge.solving.dispatch import asked_for
from bridge.solving.model import inputs_of
from bridge.solving.plan import Plan
from bridge.solving.reuse import Call
from bridge.solving.study import Study
from bridge.structure import Structure
from bridge.structure.arrays import Structured
from bridge.tracing import trace

MOST_INPUTS_FORWARD = 12  # by default; forward mode's cost grows with their number
CHUNK_BYTES = 2**27  # of the rows and sensitivities that are held at once
Mode = Literal["forward", "reverse"]


@takes_keywords
def value_and_grad(
    loss: LossFunction,
    prob: AnyProblem,
    alg: Method = None,
    ensemblealg: EnsembleAlgorithm | None = None,
    *,
    mode: Mode | None = None,
    **keywords: Unpack[Keywords],
) -> tuple[float | Array, Gradient]:
    """A loss of the solution, and its gradient by `u0` and `p`.

    Parameters
    ----------
    loss
        `loss(u, p)`, returning one real number. `u` is the saved states, (time, *state), or the
        steady state.
    prob, alg, ensemblealg
        As in `solve`. With no `saveat`, the two end points are saved.
    mode
        By default reverse where there are many inputs and it applies, and otherwise forward.
    **keywords

    Returns
    -------
    value : float, or an array with one for each trajectory
    grad : Gradient

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 2), 1.0)
    >>> value, grad = de.value_and_grad(lambda u, p: u[-1], prob, reltol=1e-6)
    >>> print(f"{value:.3f} {grad.p:.3f}")
    0.135 -0.271
    """
    if not callable(loss):
        raise BridgeTypeError(f"loss must be a function of (u, p); got {describe(loss)}.")
    if mode not in (None, "forward", "reverse"):
        raise BridgeValueError(f"mode must be 'forward' or 'reverse'; got {describe(mode)}.")
    call = Call("value_and_grad", prob, alg, ensemblealg, keywords)
    solver = call.solver(ends_only=True, compiled=True)
    arguments = solver.arguments
    unwanted = {
        "keep": "keep" in arguments.keywords,
        arguments.sink: arguments.sink != "memory",
        "EnsembleDistributed": arguments.distributed,
    }
    for name in filter(unwanted.get, unwanted):
        raise BridgeTypeError(f"value_and_grad does not take {name}.")
    with progress.watched():
        study = solver.study(
            call.prob,
            call.saveat,
            call.seed,
            lambda x: (call.fingerprint(x), _fingerprint(loss, x)),
        )
        plan, ensemble = study.plan, not arguments.alone
        _check_differentiable(plan)
        members, _, inputs = study.pack(range(study.source.count))
        batch = inputs[:]
        _check_rows(plan, members, batch)
        job = _Job(loss, study, mode, arguments.keywords.get("engine"))
        values, found = job.run(batch, study.batch_size)
    success = found.codes <= ReturnCode.Terminated
    if (blank := np.flatnonzero(success & np.isnan(values))).size:
        warn(
            f"loss is NaN for {blank.size:,} of {len(batch):,} trajectories that did not fail, "
            f"first sol[{blank[0]}]. The rows of saveat beyond a terminating event are NaN."
        )
    values[~success] = found.u0[~success] = found.p[~success] = np.nan
    found.p[:, job.frozen()] = np.nan
    if ensemble:
        study.tally.add(Tally.of(found.codes, range(len(batch))))
        study.warn(job.loss.p if job.loss else ())
    elif not success[0]:
        code = ReturnCode(found.codes[0])
        warn(f"The solve or its derivatives failed with {code} ({code.remedy}).")
    row = slice(None) if ensemble else 0
    return values[row], Gradient(
        _structured(plan.base.state, found.u0[row]),
        _structured(plan.base.parameters, found.p[row]),
        found.codes if ensemble else ReturnCode(found.codes[0]),
        success if ensemble else bool(success[0]),
        job.mode,
        job.runner.engine,
        job.runner.device,
    )


def _fingerprint(loss: LossFunction, plan: Plan) -> Hashable:
    """Of the loss as things now stand, which prob_func must not change."""
    base, request = plan.base, plan.request
    with suppress(BridgeError):  # It may be defined only near a solution.
        rows = np.ones((request.saves(plan.batch(members_of(base, ())).grid), request.width))
        sample = rows[0] if request.options.saving.steady else rows
        return Loss(loss, plan.layout, base.parameters, sample, base.p).roots[0]
    return None


def _check_rows(plan: Plan, members: Members, batch: Batch) -> None:
    """The loss sees no times, so each row must be where its author expects it."""
    if members.variants:
        refuse("the lists in p differ in length between trajectories")
    if np.isnan(batch.grid[:, -1:]).any():
        refuse("the trajectories save different numbers of times, and one loss must fit them all")
    if not isinstance(plan.saveat, np.ndarray):
        return
    places = times.reached(plan.saveat[None], times.Span(members.tspan, plan.request.dtype))[1]
    if isinstance(places, slice):
        return
    if (np.diff(places) < 0).any():
        raise BridgeValueError(
            "saveat must be in the order in which its times are reached, since the rows of u in "
            f"the loss are; got {describe(plan.saveat.tolist())}. Sort it, and the data with it."
        )
    if not is_shared(places):
        refuse("the trajectories span different times of saveat, and one loss must fit them all")


def _check_differentiable(plan: Plan) -> None:
    saving = plan.request.options.saving
    if plan.request.whole:
        refuse(f"{plan.request.whole.reason} cannot be differentiated")
    if plan.request.noise:
        refuse("an SDEProblem cannot be differentiated")
    if saving.ragged:
        refuse("save_everystep and save_positions save at times that the solver picks. Give saveat")
    if callable(plan.saveat):
        refuse("saveat is a function of p. Give it a list of times")
    if not (saving.grid or saving.start or saving.end):
        refuse("nothing is saved")


def _structured(structure: Structure, rows: Array) -> Structured:
    if rows.ndim > 1 and structure.flat and getattr(structure.root, "cls", None) in (list, tuple):
        return rows  # a row per trajectory, as the ensemble's own p has
    # Not `unflatten`, which would turn a whole number back into an integer or a bool.
    return structure.root.build(lambda leaf: leaf.view(rows)[()])


class _Job:
    def __init__(
        self, loss: LossFunction, study: Study, mode: Mode | None, engine: str | None
    ) -> None:
        plan, count = study.plan, study.source.count
        self.function, self.plan, self.count, self.engine = loss, plan, count, engine
        self.request = request = plan.request
        self.loss: Loss | None = None
        self.fixed = dict(request.model.frozen)
        self.presets = self._preset_times(study.equations.untraced_effects)
        self.parameters = parameters_read(request.model, self.presets.values())
        self.free, self.steady = mode is None, request.options.saving.steady
        many = request.model.states + len(self.parameters) > MOST_INPUTS_FORWARD
        self.mode = mode or ("reverse" if self.steady or many else "forward")
        if self.mode == "reverse" and not self.steady:
            reason = "it runs on the built-in engine only" if asked_for(engine) == "julia" else None
            reason = reason or reverse.decline(request, self.parameters)
            if reason and mode:
                raise BridgeValueError(f"Reverse mode cannot do this: {reason}. Use forward mode.")
            self.mode, self.engine = ("forward", engine) if reason else ("reverse", "builtin")
        self.runner: Runner = (
            self.forward.runner
            if self.mode == "forward"
            else steady.choose(request, count, self.engine)
        )

    def _preset_times(self, silent: Collection[int]) -> dict[int, Node]:
        found = {}
        for number, given in self.plan.stops.items():
            if number != NO_EVENT and callable(given) and number not in silent:
                traced = trace(given, inputs_of(self.plan.base)[1:2], "PresetTimeCallback's tstops")
                self.fixed.update(traced.frozen)
                if traced.nodes:
                    found[number] = nodes.pack(traced.nodes)
        return found

    def frozen(self) -> list[int]:
        """The slots of p that were compiled in. A count has no derivative, but a real does."""
        parameters, slots = self.plan.base.parameters, sorted(self.fixed)
        for leaf in parameters.leaves if slots else ():
            for slot in slots if leaf.dtype.kind in "fc" else ():
                if leaf.start <= slot < leaf.start + leaf.size:
                    refuse(
                        f"{parameters.names[slot]} is used as a count, an index or a setting, and "
                        "so was compiled in as a constant. Make it an int, or take it out of p"
                    )
        return slots

    @cached_property
    def forward(self) -> Forward:
        return Forward(self.request, self.parameters, self.presets, self.count, self.engine)

    @cached_property
    def reverse(self) -> reverse.Reverse:
        return reverse.prepared(self.request, self.parameters)

    @cached_property
    def implicit(self) -> Implicit:
        return Implicit(self.request.model, self.parameters)

    def run(self, batch: Batch, size: int | None) -> tuple[Array, Pulled]:
        model, dtype, count = self.request.model, self.request.dtype, len(batch)
        copies = self.forward.width + 4 if self.mode == "forward" else 4
        reals = (self.request.saves(batch.grid) + 2) * model.states * copies + 3 * model.parameters
        reals += 4 * model.states**2 * self.steady
        size = size or max(1, CHUNK_BYTES // (reals * 8))
        values, whole = np.empty(count, dtype), _blank(count, batch)
        backwards = self._steady if self.steady else self._reverse
        work = self._forward if self.mode == "forward" else backwards
        with np.errstate(all="ignore"):
            for which, (own, found) in chunks(count, size, lambda x: partial(work, batch[x])):
                values[which] = own
                whole.put(which, found)
        return values, whole

    def _weigh(self, rows: Array, batch: Batch, codes: Array) -> tuple[Array, Array, Array]:
        base = self.plan.base
        if self.loss is None:
            best = int(np.argmin(codes))
            sample = rows[best, 0] if self.steady else rows[best]
            self.loss = Loss(
                self.function, self.plan.layout, base.parameters, sample, batch.p[best]
            )
            self.fixed.update(self.loss.frozen)
        for slot, value in self.loss.frozen.items():
            if (batch.p[:, slot] != value).any():
                name = base.parameters.names[slot]
                refuse(f"loss uses {name} as a count or an index, and it varies in the ensemble")
        return self.loss(rows, batch.p)

    def _whole_rows(self, weights: Array) -> Array:
        """Weights of the saved columns, as weights of the whole state."""
        columns = self.request.options.saving.columns
        if columns is None:
            return weights
        whole = np.zeros((*weights.shape[:2], self.request.model.states), weights.dtype)
        for place, column in enumerate(columns):  # which may repeat
            whole[..., column] += weights[..., place]
        return whole

    def _solved(self, batch: Batch) -> Result:
        result = Result.empty(self.request, len(batch), self.request.saves(batch.grid))
        self.runner.run(batch, result, 0)
        return result

    def _forward(self, batch: Batch) -> tuple[Array, Pulled]:
        weighed: list[Array] = []

        def weigh(rows: Array, codes: Array) -> Array:
            weighed.extend(self._weigh(rows, batch, codes))
            return weighed[1]

        found = self.forward.pull(batch, weigh)
        found.p[:] += weighed[2]
        return weighed[0], found

    def _reverse(self, batch: Batch) -> tuple[Array, Pulled]:
        request, result = self.request, self._solved(batch)
        saving, codes = request.options.saving, result.counts[:, CODE]
        values, weights, direct = self._weigh(result.saved, batch, codes)
        # With no method named, a stiff trajectory is redone in forward mode, so give up on it soon.
        may_switch = self.free and request.algorithm is None and request.options.adaptive
        if may_switch:
            request = reverse.limited(request, 100 * int(result.counts[:, ACCEPTED].max()) + 1000)
        saved = saving.times(batch.tspan, batch.grid)
        target = self.reverse.target(request, self.count)
        weights, steps = self._whole_rows(weights), result.counts[:, ACCEPTED]
        lowered = result.abstol is not None
        settled = batch if result.abstol is None else replace(batch, abstol=result.abstol)
        found = self.reverse.bound(request, target, settled, saved, weights, steps, lowered)()
        found.p[:] += direct
        again = np.flatnonzero(result.success & (found.codes != ReturnCode.Success))
        found.codes[~result.success] = codes[~result.success]
        if may_switch:
            self._redo(batch, again, values, found)
        return values, found

    def _steady(self, batch: Batch) -> tuple[Array, Pulled]:
        result = self._solved(batch)
        values, found = np.empty(len(batch), self.request.dtype), _blank(len(batch), batch)
        found.codes[:] = result.counts[:, CODE]
        u, isolated = self.implicit.polished(result.final, batch.p, result.t_final)
        if (which := np.flatnonzero(isolated & result.success)).size:
            own, u, t = batch[which], u[which], result.t_final[which]
            rows = self.plan.layout.pick(u)[:, None]
            values[which], weights, direct = self._weigh(rows, own, found.codes[which])
            found.p[which] = direct + self.implicit.pull(
                u, own.p, t, self._whole_rows(weights)[:, 0]
            )
        self._redo(batch, np.flatnonzero(~isolated & result.success), values, found)
        return values, found

    def _redo(self, batch: Batch, which: Array, values: Array, found: Pulled) -> None:
        if which.size:
            values[which], redone = self._forward(batch[which])
            found.put(which, redone)


def _blank(count: int, like: Batch) -> Pulled:
    u0, p = (np.zeros((count, x.shape[1]), x.dtype) for x in (like.u0, like.p))
    return Pulled(u0, p, np.zeros(count, np.int32))
