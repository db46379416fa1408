"""solve's keywords, checked once and turned into what engines take."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bridge import checks, memory
from bridge.engines.interface import (
    NO_EVENT,
    Array,
    Batch,
    Options,
    Request,
    Saving,
    TracedProblem,
    spread,
)
from bridge.ensemble.members import Members, is_shared
from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError
from bridge.graph.model import Model
from bridge.problems.algorithms import (
    EM,
    Algorithm,
    EnsembleAlgorithm,
    StiffAlgorithm,
    StochasticAlgorithm,
)
from bridge.problems.callbacks import Callback, PresetTimeCallback, flattened
from bridge.problems.keep import AtEvents, Keep
from bridge.problems.layout import Layout
from bridge.solving import times, tolerances
from bridge.solving.events import event_of, with_callbacks
from bridge.solving.keeping import checked_keep, kept_of, with_kept
from bridge.structure import Structure

ADAPTIVE_MAXITERS = 1_000_000
FIXED_MAXITERS = 2**31 - 1
SAVE_LESS = (
    "Save less (a coarser saveat, save_everystep=False, save_idxs), or solve fewer at a time."
)


@dataclass(frozen=True)
class Plan:
    base: TracedProblem
    request: Request
    layout: Layout
    abstol: Array | None
    saveat: times.Spaced | times.Times | None
    edges: tuple[bool | None, bool | None]  # save_start and save_end, if they were given
    stops: Mapping[int, times.Times]  # by preset callback, or NO_EVENT
    callbacks: Sequence[Callback] = ()
    keep: Keep | None = None
    kept: Structure | None = None  # of what OverTime's g gives
    silent: Mapping[int, BridgeError] = field(default_factory=dict)  # see `with_callbacks`

    @property
    def times_vary(self) -> bool:
        return any(getattr(x, "function", None) for x in (self.saveat, *self.stops.values()))

    def complete(self, other: TracedProblem) -> tuple[Model, Mapping[int, BridgeError]]:
        """The Model of a problem like the base problem, with the same callbacks and summary."""
        model, silent = with_callbacks(other, self.callbacks)
        return with_kept(other, model, self.keep)[0], silent

    def batch(self, members: Members, repeat: int = 1) -> Batch:
        request, count = self.request, len(members)
        tspan = members.tspan[:1] if is_shared(members.tspan) else members.tspan
        steady = request.options.saving.steady
        callbacks = request.events or (request.whole and request.whole.callbacks)
        if not (callbacks or steady) or request.noise:
            for row in np.flatnonzero(np.isinf(tspan[:, 1]))[:1]:
                raise BridgeValueError(
                    f"{members.label(row)}tspan must end, unless a callback terminates an ODE; "
                    f"got {tspan[row, 1]}."
                )
        if request.keep and request.keep.kind == "over time":
            (opens, closes), ends = (
                request.keep.window,
                [*self.base.tspan, tspan.min(), tspan.max()],
            )
            if opens >= max(ends) or closes <= min(ends):
                raise BridgeValueError(
                    f"window must overlap tspan, {self.base.tspan}; got {(opens, closes)}."
                )
        grid = self._grid(members, tspan)
        lists = [(event, given.rows(members)) for event, given in self.stops.items()]
        if request.noise:
            # An interpolant would smooth the noise away, so an SDE steps onto what it saves.
            lists.insert(0, (NO_EVENT, grid))
        stops, labels = tspan[:1, :0], np.empty((1, 0, 2), np.int32)
        if lists:
            stops, labels = times.schedule(lists, tspan, request.dtype)
        tspan, grid, stops = (spread(x.astype(request.dtype), count) for x in (tspan, grid, stops))
        abstol = tolerances.absolute(self.abstol, members.u0, steady)
        numbers = members.numbers if request.noise and len(members.numbers) else [0]
        first = np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
        drawn = spread(np.asarray(first, np.int64) + ((repeat - 1) << 48), count)
        return Batch(
            members.u0,
            members.p,
            tspan,
            abstol,
            grid,
            stops,
            spread(labels, count),
            drawn,
            spread(np.zeros(1, np.int32), count),
        )

    def _grid(self, members: Members, tspan: Array) -> Array:
        dtype = self.request.dtype
        if self.saveat is None:
            return tspan[:1, :0]
        if isinstance(self.saveat, times.Spaced):
            self.check_room(len(members), self.saveat.most(tspan), own_times=len(tspan) > 1)
            grid = self.saveat.rows(tspan, dtype)
        else:
            given = self.saveat.rows(members)
            self.check_room(len(members), given.shape[1], own_times=len(tspan) > 1)
            times.check_grid(given, tspan, dtype, members, self.base.tspan)
            grid = times.given_grid(given, tspan, dtype, *self.edges)
        return grid[:1] if is_shared(grid) else grid

    def saved_times(self, batch: Any) -> int:
        saving, keep = self.request.options.saving, self.request.keep
        if keep and keep.kind == "events":
            return keep.size
        return 0 if saving.ragged else batch.grid.shape[1] + saving.start + saving.end

    def check_room(self, count: int, saves: float, *, own_times: bool = False) -> None:
        """Refuse a result that cannot fit, before any of it is allocated."""
        request = self.request
        each = (saves * request.width + request.model.states + 1) * request.dtype.itemsize + 20
        needed = count * each + saves * 32 * (count if own_times else 1)  # the grid, as it is made
        if not memory.fits(needed):
            raise BridgeValueError(
                f"The result would take {memory.size(needed)} ({count:,} trajectories, "
                f"{saves:,.0f} times, {request.width} numbers each), and there is room for "
                f"{memory.size(memory.budget())}. {SAVE_LESS}"
            )


def make_plan(
    base: TracedProblem,
    algorithm: Algorithm | None,
    ensemble: EnsembleAlgorithm | None,
    keywords: Mapping[str, Any],
    *,
    ends_only: bool,
    same_times: bool = False,
) -> Plan:
    """`keywords` has no None among its values. `ends_only` is what to save when it says nothing.

    With `same_times`, the end that is saved is that of the span, even if a callback terminates.
    """
    layout = Layout(base.state).chosen("save_idxs", keywords.get("save_idxs"))
    callbacks = list(flattened(keywords.get("callback")))
    keep = checked_keep(keywords, base)
    if isinstance(keep, AtEvents) and keep.callback not in callbacks:
        callbacks.append(keep.callback)
    saveat, edges, saving = _saving(keywords, layout, ends_only or bool(keep))
    if isinstance(keep, AtEvents):
        saving = Saving(columns=layout.columns)
    elif same_times and callbacks and not (saveat or saving.steps):
        saveat = times.Spaced(sys.float_info.max, saving.start, saving.end)
        saving = Saving(grid=True, columns=layout.columns)
    events = tuple(event_of(callback, saving.steps) for callback in callbacks)
    if isinstance(keep, AtEvents):
        events = tuple(replace(event, save_before=False, save_after=False) for event in events)
    if any(event.save_before or event.save_after for event in events):
        saving = replace(saving, effects=True)
    default = tolerances.STEADY_RELTOL[base.dtype.name] if saving.steady else tolerances.RELTOL
    reltol = tolerances.per_slot("reltol", keywords.get("reltol", default), base.state)
    abstol = keywords.get("abstol")
    if abstol is not None:
        abstol = tolerances.per_slot("abstol", abstol, base.state)
        if not (abstol + reltol).all():
            raise BridgeValueError("abstol and reltol cannot both be 0: no step could meet them.")
    algorithm = _suited(algorithm, base, keywords)
    options = _stepping(keywords, algorithm, base, reltol.astype(base.dtype), saving)
    watching = any(event.kind != "preset" for event in events)
    if base.noise and options.adaptive and watching and "dtmax" not in keywords:
        raise BridgeTypeError(
            "A condition sees an SDE's path only at the steps, and adaptive steps can be long. "
            "Say how closely to watch, with dtmax=."
        )
    threads = checks.whole("threads", keywords["threads"]) if "threads" in keywords else None
    stops = {NO_EVENT: times.Times("tstops", keywords.get("tstops", ()))}
    for k, callback in enumerate(callbacks):
        if isinstance(callback, PresetTimeCallback):
            stops[k] = times.Times("PresetTimeCallback's tstops", callback.tstops)
    model, silent = with_callbacks(base, callbacks)
    model, kept = with_kept(base, model, keep)
    summary = kept_of(keep, callbacks, model)
    request = Request(
        model, base.dtype, algorithm, ensemble, options, threads, events, base.noise, summary
    )
    stops = {k: given for k, given in stops.items() if given}
    base = replace(base, model=model)
    return Plan(base, request, layout, abstol, saveat, edges, stops, callbacks, keep, kept, silent)


def _suited(
    algorithm: Algorithm | None, base: TracedProblem, keywords: Mapping[str, Any]
) -> Algorithm | None:
    """The method, if it fits the problem."""
    if algorithm is None:
        only_em = base.noise and base.noise.kind == "general" and "dt" in keywords
        return EM() if only_em else None
    if isinstance(algorithm, StochasticAlgorithm) != bool(base.noise):
        kind, instead = ("an SDE", "SRIW1() or EM()") if base.noise else ("an ODE", "Tsit5()")
        raise BridgeValueError(
            f"{algorithm} cannot solve {kind}. Use {instead}, or name no method."
        )
    if "mass" in base.model.outputs and not isinstance(algorithm, StiffAlgorithm):
        raise BridgeValueError(
            f"A singular mass_matrix needs a stiff method, like Rodas5P(); got {algorithm}."
        )
    return algorithm


def _stepping(
    keywords: Mapping[str, Any],
    algorithm: Algorithm | None,
    base: TracedProblem,
    reltol: Array,
    saving: Saving,
) -> Options:
    able = algorithm is None or algorithm.adaptive
    adaptive = checks.flag("adaptive", keywords.get("adaptive", able))
    if adaptive and not able:
        raise BridgeValueError(f"{algorithm} takes fixed steps only; got adaptive=True.")
    dt = 0.0
    if "dt" in keywords:
        # Its sign says nothing that tspan does not.
        dt = checks.positive(
            "dt", abs(checks.as_float(keywords["dt"], "dt must be a number", keywords["dt"]))
        )
    elif not adaptive:
        raise BridgeTypeError(
            f"Fixed steps ({'adaptive=False' if able else algorithm}) need their size, dt=."
        )
    dtmin = checks.positive("dtmin", keywords.get("dtmin", 0), zero=True)
    dtmax = checks.positive("dtmax", keywords.get("dtmax", math.inf), infinite=True)
    if dtmin > dtmax:
        raise BridgeValueError(f"dtmin must not exceed dtmax; got {dtmin:g} and {dtmax:g}.")
    if not adaptive and not dtmin <= dt <= dtmax:
        raise BridgeValueError(
            f"A fixed dt must lie between dtmin and dtmax, {dtmin:g} and {dtmax:g}; got {dt:g}."
        )
    maxiters = keywords.get("maxiters", ADAPTIVE_MAXITERS if adaptive else FIXED_MAXITERS)
    maxiters = (
        FIXED_MAXITERS if checks.same(maxiters, math.inf) else checks.whole("maxiters", maxiters)
    )
    seed = checks.whole("seed", keywords["seed"], least=0) if "seed" in keywords else None
    key = np.random.SeedSequence(seed).generate_state(1, np.uint64).item() >> 1 if base.noise else 0
    span = abs(base.tspan[1] - base.tspan[0])
    return Options(adaptive, dt, dtmin, dtmax, maxiters, reltol, saving, key, span)


def _saving(
    keywords: Mapping[str, Any], layout: Layout, ends_only: bool
) -> tuple[times.Spaced | times.Times | None, tuple[bool | None, bool | None], Saving]:
    if keywords.get("steady"):  # set by `steady.settings`
        return None, (None, None), Saving(end=True, steady=True, columns=layout.columns)
    start, end, steps, _ = (
        checks.flag(name, keywords[name]) if name in keywords else None
        for name in ("save_start", "save_end", "save_everystep", "dense")
    )
    given = keywords.get("saveat", ())
    saveat: times.Spaced | times.Times | None
    if callable(given) or getattr(given, "ndim", hasattr(given, "__len__")):
        saveat = times.Times("saveat", given) or None
    else:
        saveat = times.Spaced(
            checks.positive("saveat", given), start is not False, end is not False
        )
    if steps is None:
        steps = not (saveat or ends_only)
    first, last = ((steps or not saveat) and wanted is not False for wanted in (start, end))
    return saveat, (start, end), Saving(first, last, bool(saveat), steps, columns=layout.columns)
