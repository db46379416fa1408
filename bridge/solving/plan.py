"""solve's keywords, checked once and turned into what engines take."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge import checks, memory
from bridge.engines.interface import Array, Batch, Options, Request, Saving
from bridge.ensemble.members import Members, is_shared, spread
from bridge.errors import BridgeTypeError, BridgeValueError
from bridge.problems.algorithms import Algorithm, EnsembleAlgorithm
from bridge.problems.layout import Layout
from bridge.solving import times, tolerances
from bridge.solving.typed import Typed

ADAPTIVE_MAXITERS = 1_000_000
FIXED_MAXITERS = 2**31 - 1
SAVE_LESS = (
    "Save less (a coarser saveat, save_everystep=False, save_idxs), or solve fewer at a time."
)


@dataclass(frozen=True)
class Plan:
    base: Typed
    request: Request
    layout: Layout
    abstol: Array | None
    saveat: times.Spaced | times.Listed | None
    tstops: Array

    def batch(self, members: Members) -> Batch:
        dtype, count = self.request.dtype, len(members)
        tspan = members.tspan[:1] if is_shared(members.tspan) else members.tspan
        for row in np.flatnonzero(np.isinf(tspan[:, 1]))[:1]:
            raise BridgeValueError(f"{members.label(row)}tspan must end; got {tspan[row, 1]}.")
        grid = stops = tspan[:, :0]
        if self.saveat:
            self.check_room(count, self.saveat.most(tspan), own_times=len(tspan) > 1)
            if isinstance(self.saveat, times.Listed):
                self.saveat.check(tspan, dtype)
            grid = self.saveat.rows(tspan, dtype)
            grid = grid[:1] if is_shared(grid) else grid
        if self.tstops.size:
            stops = times.ordered(times.within(self.tstops, tspan, dtype), tspan)
        tspan, grid, stops = (spread(rows.astype(dtype), count) for rows in (tspan, grid, stops))
        abstol = tolerances.absolute(self.abstol, members.u0)
        return Batch(members.u0, members.p, tspan, abstol, grid, stops)

    def saved_times(self, batch: Batch) -> int:
        saving = self.request.options.saving
        return 0 if saving.ragged else batch.grid.shape[1] + saving.start + saving.end

    def check_room(self, count: int, saves: float, *, own_times: bool = False) -> None:
        """Refuse a result that cannot fit, before any of it is allocated."""
        request = self.request
        each = (saves * request.width + request.model.states + 1) * request.dtype.itemsize + 20
        needed = count * each + saves * 32 * (count if own_times else 1)  # the grid, as it is made
        if needed > 2**24 and needed > memory.budget():
            raise BridgeValueError(
                f"The result would take {memory.size(needed)} ({count:,} trajectories, "
                f"{saves:,.0f} times, {request.width} numbers each), and there is room for "
                f"{memory.size(memory.budget())}. {SAVE_LESS}"
            )


def make_plan(
    base: Typed,
    algorithm: Algorithm | None,
    ensemble: EnsembleAlgorithm | None,
    keywords: Mapping[str, Any],
    *,
    ends_only: bool,
) -> Plan:
    """`keywords` has no None among its values. `ends_only` is what to save when it says nothing."""
    layout = Layout(base.state).chosen("save_idxs", keywords.get("save_idxs"))
    saveat, saving = _saving(keywords, layout, ends_only)
    reltol = tolerances.per_slot("reltol", keywords.get("reltol", tolerances.RELTOL), base.state)
    abstol = keywords.get("abstol")
    if abstol is not None:
        abstol = tolerances.per_slot("abstol", abstol, base.state)
        if not (abstol + reltol).all():
            raise BridgeValueError("abstol and reltol cannot both be 0: no step could meet them.")
    options = _stepping(keywords, reltol.astype(base.dtype), saving)
    threads = checks.whole("threads", keywords["threads"]) if "threads" in keywords else None
    request = Request(base.model, base.dtype, algorithm, ensemble, options, threads)
    tstops = times.listed("tstops", keywords.get("tstops", ()))
    return Plan(base, request, layout, abstol, saveat, tstops)


def _stepping(keywords: Mapping[str, Any], reltol: Array, saving: Saving) -> Options:
    adaptive = checks.flag("adaptive", keywords.get("adaptive", True))
    dt = 0.0
    if "dt" in keywords:
        # Its sign says nothing that tspan does not.
        dt = checks.positive(
            "dt", abs(checks.as_float(keywords["dt"], "dt must be a number", keywords["dt"]))
        )
    elif not adaptive:
        raise BridgeTypeError("Fixed steps (adaptive=False) need their size, dt=.")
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
    return Options(adaptive, dt, dtmin, dtmax, maxiters, reltol, saving)


def _saving(
    keywords: Mapping[str, Any], layout: Layout, ends_only: bool
) -> tuple[times.Spaced | times.Listed | None, Saving]:
    start, end, steps, _ = (
        checks.flag(name, keywords[name]) if name in keywords else None
        for name in ("save_start", "save_end", "save_everystep", "dense")
    )
    given = keywords.get("saveat", ())
    saveat: times.Spaced | times.Listed | None = None
    if not hasattr(given, "__len__") or getattr(given, "ndim", 1) == 0:
        saveat = times.Spaced(
            checks.positive("saveat", given), start is not False, end is not False
        )
    elif len(given):
        saveat = times.Listed(times.listed("saveat", given), start, end)
    if steps is None:
        steps = not (saveat or ends_only)
    edges = steps or not saveat
    start, end = edges and start is not False, edges and end is not False
    return saveat, Saving(start, end, bool(saveat), steps, layout.columns)
