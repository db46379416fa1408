"""Giving the Julia engine what the built-in one finds out by solving first.

SciML's steppers do not look out for narrow features, small components or small noise. They get
them right with an abstol that fits what the built-in engine saw, and with its steps as stops.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bridge import memory
from bridge.codes import ReturnCode
from bridge.engines.builtin import engine as builtin
from bridge.engines.builtin.crossings import is_wall
from bridge.engines.builtin.engine import as_reals
from bridge.engines.builtin.small import AIMED_SHARE, WORST_SHARE
from bridge.engines.interface import (
    CODE,
    LENGTH,
    NO_EVENT,
    PLAIN_ABSTOL,
    SMALL,
    Around,
    Array,
    Batch,
    DType,
    Kept,
    Noise,
    Ragged,
    Request,
    Result,
    Runner,
    Saving,
    distinct,
    least_abstol,
    spread,
)
from bridge.errors import BridgeError, BridgeValueError
from bridge.graph import derivatives, kinks, loops, nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.branches import branches
from bridge.graph.evaluate import evaluate
from bridge.graph.features import Features
from bridge.graph.model import Model
from bridge.graph.runaways import runaways
from bridge.graph.switches import T
from bridge.problems.algorithms import EnsembleSerial, EnsembleThreads
from bridge.problems.implicit_and_delay import DDEProblem
from bridge.solving.mass import mass_outputs
from bridge.solving.model import jitted_or_traced
from bridge.structure import state_structure

SAMPLE = 256  # members that speak for a chunk of DiffEqGPU's, which may be far faster than a CPU
AT_ONCE = 1024  # members whose steps are kept
MOST_STOPS = 2**21  # in their table, whose rows are all as long as the longest
# Non-diagonal noise gets Euler's method, whose variance needs steps so much shorter.
EULER_STEPS = 8
# SciML finds a terminating event a little later or sooner, and must not step over it if later. So
# it also stops at the pilot's end and beyond it, by these shares of the time that the pilot took.
BEYOND = np.r_[0, 4.0 ** np.arange(-25, 0)]
# Of a component's peak: noise that counts. The default reltol allows no ordinary error so large.
NOISY = 1e-5
DOUBLE = np.dtype(float)


def piloted(request: Request, trajectories: int) -> Runner:
    from bridge.engines.julia import engine, safeguards

    _refuse_walls(request)
    if not request.options.adaptive:
        return engine.prepare(request, trajectories)
    if request.whole and isinstance(request.whole.prob, DDEProblem):
        with suppress(BridgeError):  # Julia calls its Python functions all the same.
            request = replace(request, model=jitted_or_traced(request.whole.prob).model)
    if "residual" in request.model.outputs:
        with suppress(BridgeError):
            request = replace(request, model=_with_mass_matrix(request.model))
    # Nothing looks at the steps of a whole problem, so all of them are held to less.
    margin = kinks.UNDERRATED if request.whole and kinks.edges(request.model) else 1
    request = safeguards.tightened(request, margin)
    return Fitted(_with_pilot(request, trajectories), request, margin)


def _with_pilot(request: Request, trajectories: int) -> Runner:
    from bridge.engines.julia import engine

    inner = trusting = engine.prepare(request, trajectories)
    if request.whole:
        given = replace(request.options, default_abstol=0.0)
        trusting = engine.prepare(replace(request, options=given), trajectories)
    lockstep = bool(getattr(inner, "way", None))  # DiffEqGPU solves the members that have no stops
    if request.whole and not _can_follow(request):
        return inner
    model, noise, n = request.model, request.noise, request.model.states
    if noise:
        _refuse_what_paths_miss(request)
    steps = bool(noise) or Features(model.outputs["rhs"], n).is_eventful(not lockstep)
    # A wave in a condition leaves no trace in the error estimate, as one in f does.
    steps |= any(Features(x, n) for x in model.conditions)
    steps |= {"past_times", "next_stop"} <= model.outputs.keys()
    parts = EULER_STEPS if noise and noise.kind == "general" else 1
    if noise and parts > 1:
        g, m = model.outputs["noise"], noise.processes
        sums = tuple(sum(g[k + 1 : k + m], g[k]) for k in range(0, n * m, m))
        model, noise = replace(model, outputs={**model.outputs, "noise": sums}), Noise("scalar", 1)
    pilot = replace(
        request,
        model=model,
        noise=noise,
        ensemble=EnsembleThreads(),
        events=tuple(event.unsaved() for event in request.events),
        keep=Kept("scales", n) if request.options.default_abstol else None,
    )
    pilot = _saving(pilot, steps)
    if noise or builtin.decline(pilot):
        pilot = replace(pilot, algorithm=None)
    if builtin.decline(pilot):
        return inner
    samples = lockstep and not steps
    return Piloted(inner, trusting, request, builtin.prepare(pilot, 1), samples, parts)


def _saving(pilot: Request, steps: bool) -> Request:
    saving = Saving(steps, steps, steps=steps, columns=(0,))
    return replace(pilot, options=replace(pilot.options, saving=saving))


def _with_mass_matrix(model: Model) -> Model:
    """A DAE as M du/dt = f with a constant M, if scaling its equations makes it one."""
    n = model.states
    residual, du = model.outputs["residual"], nodes.variables("extra", n)
    mass, rhs = np.zeros((n, n)), nodes.substitute(residual, dict.fromkeys(du, nodes.ZERO))
    for i, row in enumerate(derivatives.jacobian(residual, du)):
        if not nodes.inputs(row.values(), {"extra", "u", "p", "t"}):
            mass[i, list(row)] = -evaluate(list(row.values()), {"data": model.data})
        elif len(row) == 1:
            ((j, factor),) = row.items()
            mass[i, j], rhs[i] = -1, rhs[i] / factor
        else:
            return model
    if nodes.inputs(rhs, {"extra"}):
        return model
    outputs = {"rhs": rhs, **mass_outputs(mass, rhs, state_structure(np.zeros(n)))}
    return replace(model, outputs={}).extended(outputs, {})


def _can_follow(request: Request) -> bool:
    """A problem that Julia gets whole. Where the pilot cannot, a known narrow term is refused."""
    model, whole = request.model, request.whole
    if "rhs" in model.outputs and not whole.callbacks:
        return True
    known = (model.outputs.get(name, ()) for name in ("rhs", "noise", "residual"))
    narrow = any(Features(x, model.states).is_eventful(edges=False) for x in known)
    if narrow and request.options.dtmax == np.inf:
        raise BridgeValueError(
            f"This model has a pulse or a window, and with {whole.reason} nothing keeps SciML from "
            "stepping over it. Give dtmax=, below the time that the narrowest one lasts."
        )
    return False


def _refuse_walls(request: Request) -> None:
    """An effect that moves the condition's own states, as a neuron's reset does, is no bounce."""
    model, u = request.model, nodes.variables("u", request.model.states)
    for k, event in enumerate(request.events):
        if event.kind == "continuous" and f"condition{k}" in model.outputs and is_wall(model, k):
            effect = model.outputs.get(f"effect{k}") or model.outputs[f"effect{k}_down"]
            slots = slots_read(model.outputs[f"condition{k}"], "u")
            if slots and all(effect[j] is u[j] for j in slots):
                raise BridgeValueError(
                    "This SDE has a callback that turns its path back, and on SciML some paths "
                    "would leak through. Use the built-in engine, with SRIW1() or EM()."
                )


def _refuse_what_paths_miss(request: Request) -> None:
    """The pilot's path is not SciML's. Its steps mark only features in time, up to its end."""
    model, n = request.model, request.model.states
    roots = [*model.outputs["rhs"], *model.outputs["noise"]]
    frozen = nodes.substitute(roots, {T: loops.unknowns(1)[0]})
    if Features(frozen, n, noisy=True).is_eventful(edges=False):
        if request.options.dtmax == np.inf:
            raise BridgeValueError(
                "This SDE has a peak or a window in its state, and nothing keeps SciML from "
                "stepping over it. Give dtmax=, well below the time that a path takes to cross it."
            )
    elif Features(roots, n, noisy=True).is_eventful(edges=False) and any(
        model.outputs[name][-1] is not nodes.ZERO for name in model.effects
    ):
        raise BridgeValueError(
            "This SDE has a pulse in time and a callback that can terminate, so SciML's paths may "
            "step over the pulse. Use the built-in engine, or adaptive=False with a short dt."
        )


@dataclass(frozen=True)
class Fitted(Around):
    """Scales the default abstol to a start between SMALL and 1/2, as the built-in kernels do."""

    request: Request
    margin: int  # by which any abstol is divided

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        self.inner.run(self._scaled(batch), out, budget)

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        return self.inner.interpolant(self._scaled(batch))

    def _scaled(self, batch: Batch) -> Batch:
        abstol, n = distinct(batch.abstol), self.request.model.block
        if ordinary := self.request.options.default_abstol:
            size = abs(distinct(batch.u0)[:, :n])
            own = np.where(size >= SMALL, size, np.inf)
            own = np.where(size == 0, own.min(axis=1, keepdims=True), own)
            share = ordinary * own / abstol[:, :n]
            share[share >= 0.5] = 1  # not worth more steps
            abstol = abstol * np.tile(share, abstol.shape[1] // n)  # Sensitivities follow.
        abstol = np.maximum(abstol / self.margin, least_abstol(abstol.dtype))
        return replace(batch, abstol=spread(abstol, len(batch)))


@dataclass(frozen=True)
class Piloted(Around):
    trusting: Runner  # takes abstol as it comes, where `inner` checks that of a whole problem
    request: Request
    pilot: builtin.BuiltinRunner
    samples: bool
    parts: int  # of each of the pilot's steps

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        if self.samples and len(batch) > SAMPLE and self._flown(_sample(batch)).abstol is None:
            return self.inner.run(batch, out, budget)
        size = AT_ONCE if self.pilot.request.options.saving.steps else len(batch)
        self._run_parts(batch, out, budget, size)

    def _run_parts(self, batch: Batch, out: Result, budget: int, size: int) -> None:
        pieces = []
        for start in range(0, len(batch), size):
            part = out[start : start + size]
            self._run_part(batch[start : start + size], part, budget)
            if part.ragged:
                pieces.append(part.ragged)
                budget -= part.ragged.nbytes
        out.ragged = Ragged.joined(pieces) if pieces else None

    def _run_part(self, batch: Batch, out: Result, budget: int) -> None:
        found = self._flown(batch)
        size = len(batch) if found.tightened is None else AT_ONCE
        if found.ragged:
            size = max(1, MOST_STOPS // (self.parts * int(found.lengths.max(initial=1))))
        if size < len(batch):
            return self._run_parts(batch, out, budget, size)
        self._follower(found).run(self._guided(batch, found), out, budget)
        self._end_with_pilot(batch, out, found)
        beyond = np.flatnonzero(_beyond_range(found))
        if beyond.size and (wider := self._in_float64()):
            real, redone = self.request.dtype, as_reals(out.like(beyond.size), DOUBLE)
            wider.run(as_reals(batch[beyond], DOUBLE), redone, budget)
            redone.ragged = redone.ragged and as_reals(redone.ragged, real)
            out.put(beyond, as_reals(redone, real))
        else:
            out.counts[beyond, CODE], out.saved[beyond] = ReturnCode.FloatingPointLimit, np.nan
            if not out.ragged:
                out.counts[beyond, LENGTH] = 0

    def _end_with_pilot(self, batch: Batch, out: Result, found: Result) -> None:
        """Beyond the pilot's failure SciML lacks the steps that it needs, so that is the end."""
        guided = np.full(len(batch), bool(found.ragged) and not self.request.noise)
        guided[found.tightened if found.tightened is not None else []] = True
        direction = np.sign(np.diff(batch.tspan)[:, 0])
        ahead = out.success | (direction * (out.t_final - found.t_final) > 0)
        if runaways(self.pilot.request.model) and not self.request.noise:
            guided |= found.codes == ReturnCode.DtLessThanMin
        lost = guided & ahead & ~found.success
        if self.request.events and not self.request.noise:  # SciML does not see them pile up.
            lost |= (found.codes == ReturnCode.DtLessThanMin) & (out.codes == ReturnCode.MaxIters)
        if not (which := np.flatnonzero(lost)).size:
            return
        fixed = self.request.options.saving.times(batch.tspan, batch.grid)
        for k in which:
            times = out.ragged.times[out.ragged.starts[k] :] if out.ragged else fixed[k]
            reached = np.sum(direction[k] * (times[: out.lengths[k]] - found.t_final[k]) <= 0)
            out.lengths[k], out.saved[k, reached:] = reached, np.nan
        out.counts[which, CODE] = found.codes[which]
        out.final[which], out.t_final[which] = found.final[which], found.t_final[which]
        out.ragged = out.ragged and out.ragged.compact(out.lengths)

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        found = self._flown(batch)
        if _beyond_range(found).any() and (wider := self._in_float64()):
            states_at = wider.interpolant(as_reals(batch, DOUBLE))
            return partial(_narrowed, states_at, self.request.dtype)
        return self._follower(found).interpolant(self._guided(batch, found))

    def _follower(self, found: Result) -> Runner:
        return self.trusting if found.success.all() else self.inner

    def _in_float64(self) -> Runner | None:
        """For the members that Float32 cannot serve. They go to the CPU."""
        request = self.request
        if request.dtype == DOUBLE or request.whole:
            return None
        where = request.ensemble
        where = where if isinstance(where, EnsembleSerial) else EnsembleThreads()
        options = as_reals(request.options, DOUBLE)
        return piloted(replace(request, dtype=DOUBLE, options=options, ensemble=where), 1)

    def _flown(self, batch: Batch) -> Result:
        found = Result.empty(self.pilot.request, len(batch), 0)
        self.pilot.run(batch, found, memory.budget())
        if found.abstol is not None and (slots := branches(self.pilot.request.model).slots):
            # Where two roots of the algebraic equations come close, it needs the steps too.
            near = np.flatnonzero((found.abstol < batch.abstol)[:, slots].any(axis=1))
            found.tightened = builtin.union(found.tightened, near if near.size else None)
        if self.pilot.request.keep:
            found.abstol = _fitted(batch, found, self.request.options.default_abstol)
        return found

    def _guided(self, batch: Batch, found: Result) -> Batch:
        given = batch
        if found.abstol is not None:
            beyond = _beyond_range(found)[:, None]
            batch = replace(batch, abstol=np.where(beyond, batch.abstol, found.abstol))
        if found.stiff is not None and batch.grid.size:
            # SciML may turn stiff just before a long step, over which it interpolates badly.
            saves = np.full(batch.grid.shape, np.nan, batch.grid.dtype)
            saves[found.stiff] = batch.grid[found.stiff]
            batch = _with_stops(batch, np.where(saves == batch.tspan[:, :1], np.nan, saves))
        if found.ragged:
            return _with_stops(batch, self._steps(batch, found))
        if found.tightened is not None:  # With these steps, SciML follows the small mode too.
            pilot = replace(self.pilot, request=_saving(self.pilot.request, True))
            some = given[found.tightened]
            steps = self._steps(some, replace(self, pilot=pilot)._flown(some))
            stops = np.full((len(batch), steps.shape[1]), np.nan, steps.dtype)
            stops[found.tightened] = steps
            batch = _with_stops(batch, stops)
        return batch

    def _steps(self, batch: Batch, found: Result) -> Array:
        assert found.ragged
        count, lengths = len(batch), found.lengths
        times = np.full((count, lengths.max(initial=1)), np.nan, batch.tspan.dtype)
        times[np.arange(times.shape[1]) < lengths[:, None]] = found.ragged.times
        if self.request.noise:  # A path that failed says little of SciML's.
            times[~found.success] = np.nan
        shares = np.arange(self.parts, dtype=times.dtype) / self.parts
        steps = (times[:, :-1, None] + np.diff(times)[..., None] * shares).reshape(count, -1)[:, 1:]
        ended = found.codes[:, None] != ReturnCode.Success
        if not ended.any():
            return steps
        start, end, last = batch.tspan[:, :1], batch.tspan[:, 1:], found.t_final[:, None]
        later = (last + (last - start) * BEYOND).astype(times.dtype)
        inside = (later != start) & (abs(later - start) < abs(end - start))
        return np.hstack([steps, np.where(ended & inside, later, np.nan)])


def _sample(batch: Batch) -> Batch:
    """Members at even intervals, and those with the least and the greatest of each input."""
    inputs = [distinct(x) for x in (batch.u0, batch.p, batch.tspan)]
    extremes = [end(x, axis=0) for x in inputs for end in (np.argmin, np.argmax)]
    even = np.linspace(0, len(batch) - 1, SAMPLE).astype(int)
    return batch[np.unique(np.concatenate([even, *extremes]))]


def _fitted(batch: Batch, found: Result, ordinary: float) -> Array | None:
    """SciML's abstol, if that is not the batch's.

    The pilot lowers its own only after an error that it has seen, and SciML's steps may be longer.
    Nor can SciML tell a component from noise in f, which it would follow with ever shorter steps.
    """
    abstol = batch.abstol if found.abstol is None else found.abstol
    peak, noise = found.kept[:, 0], found.kept[:, 1]
    worst = max(WORST_SHARE * ordinary / PLAIN_ABSTOL, 2 * AIMED_SHARE)  # follows a tight reltol
    small, noisy = (abstol > worst * peak) & (peak > 0), noise > NOISY * peak
    if not (small.any() or noisy.any()):
        return found.abstol
    abstol = np.where(small, np.maximum(AIMED_SHARE * peak, least_abstol(peak.dtype)), abstol)
    return np.where(noisy, np.maximum(abstol, noise), abstol)


def _beyond_range(found: Result) -> Array:
    """Which members their precision could not serve."""
    failed = found.codes == ReturnCode.FloatingPointLimit
    return failed if found.abstol is None else failed | np.isnan(found.abstol).any(axis=1)


def _narrowed(states_at: Callable[[Array], Array], real: DType, times: Array) -> Array:
    return states_at(times.astype(DOUBLE)).astype(real)


def _with_stops(batch: Batch, added: Array) -> Batch:
    # At equal times, stops that belong to no callback come first.
    stops = np.hstack([added, batch.stops])
    plain = spread(np.full((1, added.shape[1], 2), NO_EVENT, np.int32), len(batch))
    labels = np.hstack([plain, batch.labels])
    order = np.argsort(stops * np.sign(np.diff(batch.tspan)), axis=1, kind="stable")
    return replace(
        batch,
        stops=np.take_along_axis(stops, order, 1),
        labels=np.take_along_axis(labels, order[..., None], 1),
    )
