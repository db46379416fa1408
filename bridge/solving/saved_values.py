"""SavingCallback. Steps do not depend on what is saved, so a second solve gives its rows."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np

from bridge.engines.interface import SAME_TIME, Saving
from bridge.ensemble.members import members_of
from bridge.graph import nodes
from bridge.graph.model import Model
from bridge.problems.callback_library import SavingCallback
from bridge.problems.callbacks import Integrator
from bridge.results.run import Run
from bridge.solving.job import Job
from bridge.solving.plan import Plan
from bridge.solving.times import NO_TIMES, Span


def fill(saver: SavingCallback, earlier: int, plan: Plan, run: Run) -> None:
    """At an event it sees the effects of continuous callbacks, and of the `earlier` ones."""
    request, batch, base = run.job.request, run.batch[:], plan.base
    span, listed = Span(batch.tspan.astype(float), request.dtype), np.size(saver.saveat) > 0
    steps = not listed if saver.save_everystep is None else saver.save_everystep
    usual = True if steps or not listed else None
    ends = [usual if x is None else x for x in (saver.save_start, saver.save_end)]
    own = replace(plan, ends=(ends[0], ends[1]))
    grid = own.timetable(members_of(base, ()), span, saver.saveat if listed else NO_TIMES[0]).grid
    batch = replace(batch, grid=grid.astype(request.dtype))

    model = cast(Model, (*run.job.variants, request.model)[0])
    outputs = {k: x for k, x in model.outputs.items() if k not in ("observed", "wrt", "kept")}
    n, slots = model.states, model.changed_slots
    if slots:
        outputs["observed"] = (*nodes.variables("u", n), *(nodes.variable("p", k) for k in slots))
    events = tuple(
        replace(x, save_before=False, save_after=k < earlier or x.kind == "continuous")
        for k, x in enumerate(request.events)
    )
    options = replace(request.options, saving=Saving(grid=True, steps=steps, effects=True))
    model = replace(model, outputs=outputs)
    job = Job(
        replace(request, model=model, options=options, events=events, keep=None), run.engine, 1
    )
    found = job.solve(batch).ragged
    assert found is not None

    # Of the rows at one time, the last is the one after those effects.
    sign = span.direction()
    reached, wanted = found.times * sign, batch.grid[np.isfinite(batch.grid)] * sign
    if steps:
        inner = (reached > span.start * sign) & (reached < span.end * sign)
        wanted = np.union1d(wanted, reached[inner])
    rounding = SAME_TIME * np.finfo(request.dtype).eps * np.maximum(abs(wanted), abs(span.start))
    places = np.searchsorted(reached, wanted + rounding, "right") - 1
    saved = wanted - rounding <= reached.max(initial=-np.inf)
    times, values, p = (wanted[saved] * sign).tolist(), [], batch.p[0].copy()
    now = run.p(0)
    for t, row in zip(times, found.rows[places[saved]], strict=True):
        u, p[slots] = base.state.unflatten(row[:n]), row[n:]
        now = run.unflatten_p(0, p) if slots else now
        if (f := base.parameters.traces.get("f")) and f.stores:
            f.replay(base.state.copy(u), now, t)
        values.append(saver.save_func(u, t, Integrator(u, now, t)))
    saver.saved_values.t[:], saver.saved_values.saveval[:] = times, values
