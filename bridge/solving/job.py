"""A request with its engine and its models, as plain data from which a Runner can be made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bridge import __version__
from bridge.engines.builtin import choice
from bridge.engines.interface import (
    Around,
    Array,
    Batch,
    Ragged,
    Request,
    Result,
    Runner,
    Saving,
    spread,
)
from bridge.errors import BridgeValueError
from bridge.graph.model import Model
from bridge.memory import remember
from bridge.results.run import Settings
from bridge.sensitivities.observer import Observer
from bridge.solving import steady
from bridge.solving.chunks import Part, solve_into_memory
from bridge.solving.times import Span, within

MOST_OBSERVERS = 64  # an optimiser brings the same few models again and again
_observers: dict[Hashable, Observer] = {}


def choose(request: Request, trajectories: int, engine: str | None) -> Runner:
    """`dispatch.choose`, for any kind of request."""
    if "observed" not in request.model.outputs:
        return steady.choose(request, trajectories, engine)
    options = {**vars(request.options), "reltol": request.options.reltol.tobytes()}
    where = repr((request.algorithm, request.ensemble)), request.threads, trajectories, engine
    parts = request.model.content, request.noise, request.events, request.keep, request.alone
    key = *parts, *options.values(), *where
    inner = partial(steady.choose, engine=engine)
    found = _observers.get(key) or Observer(request, trajectories, inner)
    return remember(_observers, key, found, MOST_OBSERVERS)


@dataclass(frozen=True)
class Job:
    """It goes to workers, and stays with a result so that `sol(t)` can solve again."""

    request: Request
    engine: str | None
    trajectories: int
    # By `Batch.variants`: a model for lists of other lengths, or the request of a retry.
    variants: tuple[Model | Request, ...] = ()

    def request_of(self, variant: Model | Request) -> Request:
        if isinstance(variant, Model):
            return replace(self.request, model=variant)
        options = replace(variant.options, saving=self.request.options.saving)
        return replace(
            self.request, model=variant.model, algorithm=variant.algorithm, options=options
        )

    def settings(self, abstol: Array | None) -> Settings:
        request, options = self.request, self.request.options
        usual = "" if self.engine == "julia" else f" ({choice.first_method(request)})"
        found = {
            "method": request.algorithm.name if request.algorithm else f"default{usual}",
            "reltol": _plain(options.reltol),
            "abstol": "default" if options.default_abstol or abstol is None else _plain(abstol),
            "adaptive": options.adaptive,
            "dt": options.dt or None,
            "dtmin": options.dtmin or None,
            "dtmax": options.dtmax if options.dtmax < np.inf else None,
            "maxiters": options.maxiters,
            "seed": getattr(options.seed, "seed", None),
            "precision": request.dtype.name,
            "engine": self.engine,
            "bridge_version": __version__,
        }
        return {name: value for name, value in found.items() if value is not None}

    def runner(self) -> Runner:
        requests = [*map(self.request_of, self.variants)] or [self.request]
        runners = [choose(x, self.trajectories, self.engine) for x in requests]
        return ByVariant(runners[0], runners) if self.variants else runners[0]

    def solve(self, batch: Batch) -> Result:
        return solve_into_memory(Part(self.request, self.runner, batch, range(len(batch))))[0]

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        return self.runner().interpolant(batch)

    def states_at(self, batch: Batch, times: Array) -> Array:
        request = self.request
        span = Span(batch.tspan, request.dtype)
        (low, high), backward = span.bounds(), np.ravel(span.end < span.start)
        low, high = float(np.max(low)), float(np.min(high))
        inside = within(times, Span((low, high), request.dtype))
        if np.isnan(inside).any() or low > high or backward.any() != backward.all():
            raise BridgeValueError(
                "These times must lie within the span of every trajectory, which must all run the "
                f"same way; got {times.min():g} to {times.max():g}."
            )
        order = np.argsort(-inside if backward[0] else inside)
        saving = Saving(grid=True, columns=request.options.saving.columns)
        events = tuple(event.unsaved() for event in request.events)
        options = replace(request.options, saving=saving)
        job = replace(self, request=replace(request, options=options, events=events, keep=None))
        grid = spread(inside[None, order].astype(request.dtype), len(batch))
        return job.solve(replace(batch, grid=grid)).saved[:, np.argsort(order)]


def _plain(tolerances: Array) -> float | list[float]:
    """With the fewest digits that give them in their precision, as they were typed."""
    shown = tolerances[:1] if (tolerances == tolerances[0]).all() else tolerances
    numbers = [float(str(x)) for x in shown]
    return numbers if len(numbers) > 1 else numbers[0]


@dataclass(frozen=True)
class ByVariant(Around):
    """A Runner that gives each trajectory to the one for its variant. `inner` is the first."""

    runners: Sequence[Runner]

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        order = np.argsort(batch.variants, kind="stable")
        pieces = []
        for which in np.split(order, np.flatnonzero(np.diff(batch.variants[order])) + 1):
            part = out.like(len(which))
            self.runners[batch.variants[which[0]]].run(batch[which], part, budget)
            out.put(which, part)
            if part.ragged:
                pieces.append(part.ragged)
                budget -= part.ragged.nbytes
        if pieces:
            whole = Ragged.joined(pieces)
            out.ragged = replace(whole, starts=whole.starts[np.argsort(order)]).compact(out.lengths)

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        return self.runners[batch.variants[0]].interpolant(batch)
