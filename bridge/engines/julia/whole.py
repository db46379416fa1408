"""The Runner of solves that go to SciML whole, one trajectory after another."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bridge import progress
from bridge.codes import ReturnCode
from bridge.engines.interface import Array, Batch, OutOfRoom, Ragged, Request, Result, Saving
from bridge.engines.julia import runtime
from bridge.engines.julia.native import Native
from bridge.errors import BridgeValueError
from bridge.problems.foreign import JuliaAlgorithm


@dataclass(frozen=True)
class WholeRunner:
    request: Request
    engine = "julia"
    device = "cpu"

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        saving, whole = self.request.options.saving, self.request.whole
        if batch.p.shape[1] != whole.base.parameters.size:
            raise BridgeValueError(
                f"With {whole.reason}, each p must have the base problem's shape."
            )
        native, pieces = Native(whole.prob, whole.base), []
        for k in range(len(batch)):
            one = batch[k : k + 1]
            _, times, rows, final, out.t_final[k], counts = self._solve(native, one, saving)
            times, rows = np.array(times, out.final.dtype), np.array(rows, out.final.dtype).T
            sound = np.isfinite(rows).all(axis=1)
            out.final[k] = final
            if not np.isfinite(out.final[k]).all() and sound.any():
                out.final[k], out.t_final[k] = rows[sound][-1], times[sound][-1]
            places = _wanted(times, sound, one, saving, ReturnCode(counts[0]).successful)
            rows = rows[places][:, saving.columns or slice(None)]
            out.counts[k] = *np.minimum(counts, 2**31 - 1), len(rows)
            if saving.ragged:
                pieces.append(Ragged(times[places], rows, np.zeros(1, np.int64)))
                if (budget := budget - pieces[-1].nbytes) < 0:
                    raise OutOfRoom
            else:
                out.saved[k, : len(rows)], out.saved[k, len(rows) :] = rows, np.nan
            progress.within_chunk(k)
        out.ragged = Ragged.joined(pieces) if pieces else None

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        whole, engine = self.request.whole, runtime.package()
        every_step = replace(self.request.options.saving, steps=True)
        sol = self._solve(Native(whole.prob, whole.base), batch, every_step, dense=True)[0]

        def states(times: Array) -> Array:
            runtime.package()
            return np.array(runtime.call(engine.interpolate, sol, engine.dense(times))).T

        return states

    def _solve(self, native: Native, one: Batch, saving: Saving, dense: bool = False) -> Any:
        request, options, engine = self.request, self.request.options, native.engine
        (p,), (tspan,), (grid,), (stops,) = one.p, one.tspan, one.grid, one.stops
        grid, direction = np.unique(grid[grid == grid]), -1 if tspan[1] < tspan[0] else 1
        keywords = {
            "adaptive": options.adaptive,
            "abstol": self._tolerance(native, one.abstol[0]),
            "reltol": options.reltol.min(),
            "maxiters": options.maxiters,
            "save_everystep": saving.steps,
            "saveat": native.array([] if dense else grid[::direction]),
            "tstops": native.array([*stops[stops == stops], *native.switches(p, tspan)]),
            "callback": native.callbacks(request.whole.callbacks, p, saving.steps),
        }
        limits = {"dt": direction * options.dt, "dtmin": options.dtmin, "dtmax": options.dtmax}
        keywords |= {
            name: request.dtype.type(x) for name, x in limits.items() if 0 < abs(x) < np.inf
        }
        if request.noise:
            keywords["seed"] = engine.seed_of(options.seed, int(one.numbers[0]))
        prob = native.problem(one.u0[0], p, tspan)
        alg = request.algorithm
        method = alg.value if isinstance(alg, JuliaAlgorithm) else alg and engine.named(alg.method)
        onto = native.array(grid if options.adaptive else [])
        return runtime.call(engine.solve_whole, prob, method, lambda: None, onto, **keywords)

    def _tolerance(self, native: Native, row: Array) -> Any:
        state = native.base.state
        by_entry = state.shape and not any(leaf.complex for leaf in state.leaves)
        return native.state(row) if by_entry and (row != row[0]).any() else row.min()


def _wanted(times: Array, sound: Array, one: Batch, saving: Saving, success: bool) -> Array:
    """Which of SciML's rows, which always include both ends, we save."""
    grid = one.grid[0][one.grid[0] == one.grid[0]]
    if saving.ragged:
        keep = sound.copy()
        keep[0] = saving.start or times[0] in grid
        if len(times) > 1 and times[-1] != times[-2] and times[-1] not in grid:
            keep[-1] &= saving.end and success
        return np.flatnonzero(keep)
    if not saving.grid:
        return np.array([0] * saving.start + [-1] * (saving.end and success), int)
    direction = -1 if one.tspan[0, 1] < one.tspan[0, 0] else 1
    places = np.searchsorted(direction * times[sound], direction * grid)
    return np.flatnonzero(sound)[places[places < sound.sum()]]
