"""de.value_and_grad: checking the request, choosing a mode, and running it in chunks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Literal, Unpack, cast

import numpy as np

from bridge import progress
from bridge.codes import ReturnCode
from bridge.engines.builtin.engine import BuiltinRunner
from bridge.engines.interface import (
    ACCEPTED,
    CODE,
    PLAIN_ABSTOL,
    Array,
    Batch,
    Result,
    Runner,
    distinct,
    parameters_read,
    take,
)
from bridge.ensemble.members import Members, is_shared, members_of
from bridge.ensemble.tally import Tally
from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe, warn
from bridge.gradients import Gradient, reverse
from bridge.gradients.implicit import Implicit
from bridge.gradients.loss import MOST_KEPT, Kernels, Loss, Losses, LossFunction
from bridge.gradients.reverse import Pulled
from bridge.memory import remember
from bridge.problems.algorithms import Automatic, EnsembleAlgorithm, Rodas5P
from bridge.problems.keywords import KEYWORDS, Keywords, takes_keywords
from bridge.problems.problems import Problem
from bridge.sensitivities.effects import refuse
from bridge.sensitivities.forward import Forward
from bridge.sensitivities.magnified import finer, lowered
from bridge.solving import steady, times
from bridge.solving.arguments import AnyProblem, Method
from bridge.solving.chunks import chunks
from bridge.solving.dispatch import asked_for
from bridge.solving.equations import Equations
from bridge.solving.observed import (
    Wrt,
    check_differentiable,
    check_fixed_times,
    counts_among,
    doubtful_slots,
    inputs_named,
    with_preset_times,
)
from bridge.solving.plan import Plan
from bridge.solving.reuse import NO_KEY, Call, frozen
from bridge.solving.study import Study
from bridge.solving.workspace import MOST_BYTES, Workspace
from bridge.structure import Structure
from bridge.structure.arrays import Structured

MOST_INPUTS_FORWARD = 10  # by default; in forward mode each costs up to a solve
CHUNK_BYTES = 2**27  # of the rows and sensitivities that are held at once
Mode = Literal["forward", "reverse"]
Backwards = tuple[Array, Pulled, Array]  # with the trajectories that are left to forward mode
Answer = tuple[float | Array, Gradient]
_jobs: dict[Hashable, _Job] = {}
# For a lone problem whose calls differ only in u0 and p. Each is built when it is first needed.
_workspaces: dict[Hashable, Workspace | Callable[[], Workspace | None]] = {}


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
        With `wrt`, only those inputs count, and the others have NaN.
    **keywords

    Returns
    -------
    value : float or ndarray
        The loss; for an ensemble, one for each trajectory.
    grad : Gradient
        Its derivatives, in the structures of `u0` and `p`.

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
    wrt = keywords.pop("wrt", None)
    wrt = wrt if wrt is None else cast(Wrt, KEYWORDS["wrt"].read("wrt", wrt))
    call, alike = Call("value_and_grad", prob, alg, ensemblealg, keywords), None
    if call.kept and isinstance(prob, Problem):
        with suppress(*NO_KEY):
            alike = call.kept, mode, wrt, frozen((loss, prob.tspan, call.saveat))
        # It is not among the kept ones while it is in use, or after an interruption.
        idle = _workspaces.pop(alike, None)
        idle = idle() if callable(idle) else idle
        if idle and (answer := idle.solve(prob._u0, prob.p, prob.tspan, call.saveat, None)):
            remember(_workspaces, alike, idle, MOST_KEPT)
            return answer
    solver = call.solver(ends_only=True, compiled=True)
    arguments = solver.arguments
    unwanted: list[str] = [x for x in ("keep", "observe", "wrt") if x in arguments.keywords]
    unwanted += [arguments.sink] * (arguments.sink != "memory")
    for name in filter(None, [*unwanted, arguments.distributed and "EnsembleDistributed"]):
        raise BridgeTypeError(f"value_and_grad does not take {name}.")
    # A member that is given whole may bring an array of its own, and one loss must fit them all.
    rows = getattr(call.prob, "arrays", {}).get("p")
    whole = getattr(call.prob, "prob_func", None) or isinstance(rows, list | tuple)
    with progress.watched():
        given = call.prob, call.saveat, call.seed, partial(_fingerprint, call, loss)
        study = solver.study(*given, sharing=bool(wrt) and not whole, wrt=wrt)
        _check_plan(plan := study.plan)
        members, _, inputs = study.pack(range(study.source.count))
        _check_rows(plan, members, batch := inputs[:])
        options = plan.request.options
        key = solver, mode, wrt, len(batch), options.saving, options.span, plan.base.model.content
        if not (job := _jobs.get(key)) or not job.model.holds_for(plan.base.p):
            job = _Job(study, solver.equations, mode, wrt)
        losses = remember(_jobs, key, job, MOST_KEPT).losses(loss)
        answer = job.answer(losses, *job.run(losses, batch, study.batch_size))
    if not arguments.alone:
        study.tally.add(Tally.of(np.asarray(answer[1].retcodes), range(len(batch))))
        study.warn({slot for x in losses.traced.values() for slot in x.p})
    elif alike:
        remember(_workspaces, alike, partial(job.workspace, study, losses), MOST_KEPT)
    return answer


def _fingerprint(call: Call, loss: LossFunction, plan: Plan) -> Hashable:
    """Of the call and the loss as things now stand, which prob_func must not change."""
    base, request = plan.base, plan.request
    with suppress(BridgeError):  # It may be defined only near a solution.
        rows = np.ones((request.saves(plan.batch(members_of(base, ())).grid), request.width))
        sample = rows[0] if request.options.saving.steady else rows
        return call.fingerprint(plan), Loss(loss, plan.layout, base.parameters, sample, base.p).root
    return call.fingerprint(plan)


def _check_rows(plan: Plan, members: Members, batch: Batch) -> None:
    """The loss sees no times, so each row must be where its author expects it."""
    if members.variants:
        refuse("the lists in p differ in length between trajectories, or its strings or fields do")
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


def _check_plan(plan: Plan) -> None:
    saving = plan.request.options.saving
    if plan.request.whole:
        refuse(f"{plan.request.whole.reason} cannot be differentiated")
    check_differentiable(plan.base)
    check_fixed_times(plan.base, None, saving)
    if callable(plan.saveat):
        refuse("saveat is a function of p. Give it a list of times")
    if not (saving.grid or saving.start or saving.end):
        refuse("nothing is saved")


def _structured(structure: Structure, held: Structure, rows: Array) -> Structured:
    """The rows are laid out as `held`, which may lack large arrays that were not asked for."""
    if rows.ndim > 1 and structure.flat and getattr(structure.root, "cls", None) in (list, tuple):
        return rows  # a row per trajectory, as the ensemble's own p has
    found = {leaf.path: leaf.view(rows)[()] for leaf in held.leaves}
    for leaf in (x for x in structure.leaves if x.path not in found):
        found[leaf.path] = np.broadcast_to(rows.dtype.type(np.nan), rows.shape[:-1] + leaf.shape)
    # Not `unflatten`, which would turn a whole number back into an integer or a bool.
    # A table or a sparse matrix that is compiled in would pass for its own derivative.
    return structure.root.build(
        lambda leaf: found[leaf.path], lambda x: np.nan if hasattr(x.value, "shape") else x.value
    )


class _Job:
    """What depends on the model and the mode, but not on the values."""

    def __init__(self, study: Study, traced: Equations, mode: Mode | None, wrt: Wrt | None) -> None:
        plan, count, engine = study.plan, study.source.count, study.keywords.get("engine")
        self.plan, self.count, self.engine, self.equations = plan, count, engine, traced
        self.request = request = plan.request
        n, m = request.model.states, request.model.parameters
        wanted = set(inputs_named(plan.base, wrt) if wrt else range(n + m))
        self.unwanted = np.array([k not in wanted for k in range(n + m)])
        self.wrt, slots = wrt, {k - n for k in wanted if k >= n}
        self.model = with_preset_times(plan.base, request.model, plan.stops, slots)
        self.parameters = sorted(slots.intersection(parameters_read(self.model)))
        # Where the model reads none that is wanted, any one will do.
        self.inputs = sorted(wanted & {*range(n), *(n + k for k in self.parameters)}) or [0]
        self._losses: dict[Hashable, Losses] = {}
        self.free, self.steady = mode is None, request.options.saving.steady
        many = len(self.inputs) > MOST_INPUTS_FORWARD
        self.mode = mode or ("reverse" if self.steady or many else "forward")
        if self.mode == "reverse" and not self.steady:
            reason = "it runs on the built-in engine only" if asked_for(engine) == "julia" else None
            reason = reason or reverse.decline(request, self.parameters)
            if reason and mode:
                raise BridgeValueError(f"Reverse mode cannot do this: {reason}. Use forward mode.")
            self.mode, self.engine = ("forward", engine) if reason else ("reverse", "builtin")
        self.runner = self._runner()

    def _runner(self) -> Runner:
        if self.mode == "forward":
            return self.forward.runner
        return steady.choose(self.request, self.count, self.engine)

    @cached_property
    def finer(self) -> _Job:
        """For the trajectories whose loss needs a lower abstol."""
        job = copy(self)
        vars(job).pop("forward", None)
        job.request, job.finer = lowered(self.request), job
        job.runner = job._runner()
        return job

    def losses(self, function: LossFunction) -> Losses:
        key = frozen(function)
        if not (found := self._losses.get(key)) or not found.unchanged():
            found = Losses(function, self.plan)
        return remember(self._losses, key, found, MOST_KEPT)

    @cached_property
    def forward(self) -> Forward:
        choose = partial(steady.choose, engine=self.engine)
        return Forward(replace(self.request, model=self.model), self.inputs, self.count, choose)

    @cached_property
    def implicit(self) -> Implicit:
        return Implicit(self.request.model, self.parameters)

    def answer(self, losses: Losses, values: Array, found: Pulled, forward: Array) -> Answer:
        """From what `run` gives."""
        base, success = self.plan.base, found.codes <= ReturnCode.Terminated
        if (blank := (success & np.isnan(values)).nonzero()[0]).size:
            warn(
                f"loss is NaN for {blank.size:,} of {self.count:,} trajectories that did not fail, "
                f"first sol[{blank[0]}]. If it needs the rows beyond a terminating event, "
                "they are NaN."
            )
        if not success.all():
            values[~success] = found.u0[~success] = found.p[~success] = np.nan
        counts = self.model.frozen.keys() | {k for x in losses.traced.values() for k in x.frozen}
        n, row = base.state.size, 0 if (alone := self.request.alone) else slice(None)
        found.u0[:, self.unwanted[:n]] = found.p[:, self.unwanted[n:]] = np.nan
        if losses.doubtful is None:
            read = {*parameters_read(self.model), *(k for x in losses.traced.values() for k in x.p)}
            losses.doubtful = doubtful_slots(base, read, self.wrt)
        if losses.doubtful:
            found.p[:, losses.doubtful] = np.nan
        if wanted := [slot for slot in counts if not self.unwanted[n + slot]]:
            found.p[:, counts_among(base.parameters, wanted)] = np.nan
        code = ReturnCode(found.codes[0])
        if alone and not code.successful:
            warn(f"The solve or its derivatives failed with {code} ({code.remedy}).")
        ending = (code, code.successful) if alone else (found.codes, success)
        u0 = _structured(base.state, base.state, found.u0[row])
        p = _structured(self.equations.base.parameters, base.parameters, found.p[row])
        taken = int(np.count_nonzero(forward))
        modes = ", ".join(["reverse"] * (taken < self.count) + ["forward"] * (taken > 0))
        ran = modes, self.runner.engine, self.runner.device
        return values[row], Gradient(u0, p, ending[0], ending[1], *ran)

    def workspace(self, study: Study, losses: Losses) -> Workspace | None:
        """For a lone problem, if it is so small that setting it up is much of the time."""
        runner, (part, run_of) = self.runner, study.part(range(1))
        out = Result.empty(self.request, 1, self.request.saves(part.batch.grid))
        small = out.saved.nbytes + self.plan.base.p.nbytes <= MOST_BYTES
        if not (small and isinstance(runner, BuiltinRunner) and runner.device == "cpu"):
            return None

        def bind(batch: Batch, out: Result, seed: Array) -> Callable[[], object]:
            forward, kept = self.mode == "forward" and self.forward.bound(batch, seed), Kernels()
            plain = None if forward else runner.bound(batch, out, seed)

            def launch() -> object:
                out.abstol = out.stiff = out.tightened = None
                if not (losses.unchanged() and self.model.holds_for(batch.p[0])):
                    return None
                result = forward(batch) if forward else out if plain and plain() else None
                return result and self.answer(losses, *self._chunk(losses, batch, kept, result))

            return launch

        return Workspace(study, run_of(out), (), self.equations, study.keywords, [], bind)

    def run(self, losses: Losses, batch: Batch, size: int | None) -> tuple[Array, Pulled, Array]:
        """The losses, their gradients, and whether each trajectory took forward mode."""
        model, dtype, count = self.request.model, self.request.dtype, len(batch)
        copies = 4 * (len(self.inputs) if self.mode == "forward" else 1)
        reals = (self.request.saves(batch.grid) + 2) * model.states * copies + 3 * model.parameters
        reals += 4 * model.states**2 * self.steady
        size = size or max(1, CHUNK_BYTES // (reals * 8))
        for slot, value in self.model.frozen.items():
            if (batch.p[:, slot] != value).any():
                name = self.plan.base.parameters.names[slot]
                refuse(f"a callback's times use {name} as a count, and it varies in the ensemble")
        values, whole, forward = np.empty(count, dtype), _blank(batch), np.empty(count, bool)
        solved = chunks(count, size, lambda x: partial(self._chunk, losses, batch[x], {}))
        for which, (own, found, taken) in solved:
            values[which], forward[which] = own, taken
            whole.put(which, found)
        return values, whole, forward

    @np.errstate(all="ignore")
    def _chunk(
        self, losses: Losses, batch: Batch, kept: Kernels, result: Result | None = None
    ) -> tuple[Array, Pulled, Array]:
        if self.mode == "forward":
            result = result or self.forward.solve(batch)
            values, found = self._forward(losses, batch, kept, result)
            rows, taken = result.saved[:, :, 0], np.ones(len(batch), bool)
        else:
            if not result:
                result = Result.empty(self.request, len(batch), self.request.saves(batch.grid))
                self.runner.run(batch, result, 0)
            backwards = self._steady if self.steady else self._reverse
            values, found, left = backwards(losses, batch, kept, result)
            rows, taken = result.saved, np.zeros(len(batch), bool)
            if left.size:
                values[left], redone = self._forward(losses, batch[left], {}, None)
                found.put(left, redone)
                taken[left] = True

        def effect(rows: Array, changes: Array) -> Array:
            """Large terms may cancel, as in the logarithm of a difference."""
            value, weights, _ = losses(rows, batch.p, result.codes, kept)
            sums = np.where(changes > 0, abs(weights) * changes, 0).sum(axis=(2, 3))
            return np.stack([sums[0], np.minimum(sums[1], abs(value))])[..., None, None]

        whole = rows.shape[1:] in losses.traced
        if whole and (again := finer(self.request, batch, rows, result.success, effect)):
            values[again[0]], redone, taken[again[0]] = self.finer._chunk(losses, again[1], {})
            found.put(again[0], redone)
        return values, found, taken

    def _whole_rows(self, weights: Array) -> Array:
        """Weights of the saved columns, as weights of the whole state."""
        columns = self.request.options.saving.columns
        if columns is None:
            return weights
        whole = np.zeros((*weights.shape[:2], self.request.model.states), weights.dtype)
        for place, column in enumerate(columns):  # which may repeat
            whole[..., column] += weights[..., place]
        return whole

    def _forward(
        self, losses: Losses, batch: Batch, kept: Kernels, result: Result | None
    ) -> tuple[Array, Pulled]:
        result, saving = result or self.forward.solve(batch), self.request.options.saving
        rows, codes = result.saved, result.counts[:, CODE]
        values, found = np.empty(len(batch), self.request.dtype), _blank(batch)
        groups: list[tuple[slice | Array, Array]] = [(slice(None), rows)]
        if (early := codes == ReturnCode.Terminated).any():
            # As in sol.u, the last row is what the event has left, at a time that may move.
            last = self.plan.layout.pick(result.final)
            if saving.end:
                rows[early, -1] = last[early]
            else:
                groups = [(np.flatnonzero(~early), rows[~early])] * (not early.all())
                groups += self._ended(losses, batch, result, last)
        for which, own in groups:
            p = batch.p[which]
            values[which], weights, direct = losses(own[:, :, 0], p, codes[which], kept)
            found.put(which, reverse.pulled(self.forward, own, weights, codes[which]))
            found.p[which] += direct
        return values, found

    def _ended(
        self, losses: Losses, batch: Batch, result: Result, last: Array
    ) -> Iterator[tuple[Array, Array]]:
        """Terminated trajectories and their rows, by their number if the loss takes so many."""
        codes = result.counts[:, CODE]
        before = result.lengths - (batch.grid == result.t_final[:, None]).sum(axis=1)
        for length in np.unique(before[codes == ReturnCode.Terminated]):
            which = np.flatnonzero((codes == ReturnCode.Terminated) & (before == length))
            rows = np.concatenate([result.saved[which, :length], last[which, None]], axis=1)
            try:
                losses.of(rows[0, :, 0], batch.p[which[0]])
            except BridgeError:
                rows = result.saved[which]
            yield which, rows

    def _reverse(self, losses: Losses, batch: Batch, kept: Kernels, result: Result) -> Backwards:
        options, codes, steps = self.request.options, result.codes, result.counts[:, ACCEPTED]
        values, weights, direct = losses(result.saved, batch.p, codes, kept)
        found, most = _blank(batch), options.maxiters
        low = options.lowered or result.abstol is not None
        # The tape's abstol does not rise from a small start, and may be below Float32's rounding.
        low |= batch.u0.dtype == np.float32 and distinct(batch.abstol).min() < PLAIN_ABSTOL / 2
        automatic = isinstance(self.request.algorithm, Automatic | None) and options.adaptive
        if automatic and self.free:  # A trajectory that drags on goes to forward mode.
            most = min(most, 1 << (64 * int(steps.max()) + 1000).bit_length())
        groups: dict[bool, slice | Array] = {False: slice(None)}
        if automatic and result.stiff is not None:
            groups = {True: slice(None)}
            if result.stiff.size < len(batch):
                groups = {False: np.delete(np.arange(len(batch)), result.stiff), True: result.stiff}
        for stiff, which in groups.items():
            if (key := (stiff, most, low)) not in kept:
                request = replace(self.request, options=replace(options, maxiters=most))
                request = replace(request, algorithm=Rodas5P()) if stiff else request
                kernel, own = reverse.prepared(request, self.parameters), batch[which]
                given = own, options.saving.times(own.tspan, own.grid), steps[which], low
                unwanted = self.unwanted[: request.model.states]
                remember(kept, key, kernel.bound(request, self.count, *given, unwanted), MOST_KEPT)
            abstol = take(batch.abstol if result.abstol is None else result.abstol, which)
            found.put(which, kept[key](self._whole_rows(weights[which]), abstol))
        found.p[:] += direct
        # Forward mode can also pass an instant at which a slope is infinite.
        sound = (found.codes == ReturnCode.Success) & np.isfinite(found.u0.sum(1) + found.p.sum(1))
        if result.tightened is not None:  # and follows a mode that the tape's steps would lose
            sound[result.tightened] = False
        if sound.all():
            return values, found, codes[:0]
        found.codes[~sound] = codes[~sound]
        found.u0[~sound] = found.p[~sound] = np.nan
        return values, found, np.flatnonzero(result.success & ~sound & np.isfinite(values))

    def _steady(self, losses: Losses, batch: Batch, kept: Kernels, result: Result) -> Backwards:
        values, found = np.empty(len(batch), self.request.dtype), _blank(batch)
        found.codes[:] = result.counts[:, CODE]
        u, isolated = self.implicit.polished(result.final, batch.p, result.t_final)
        if (which := np.flatnonzero(isolated & result.success)).size:
            own, u, t = batch[which], u[which], result.t_final[which]
            rows = self.plan.layout.pick(u)[:, None]
            values[which], weights, direct = losses(rows, own.p, found.codes[which], kept)
            weights = self._whole_rows(weights)[:, 0]
            found.p[which] = direct + self.implicit.pull(u, own.p, t, weights)
        return values, found, np.flatnonzero(~isolated & result.success)


def _blank(like: Batch) -> Pulled:
    u0, p = (np.zeros(x.shape, x.dtype) for x in (like.u0, like.p))
    return Pulled(u0, p, np.zeros(len(like), np.int32))
