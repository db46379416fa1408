"""A solve as engines take it: the Request, and the packing of its members into a Batch."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from bridge import memory
from bridge.engines.interface import (
    NO_EVENT,
    Array,
    Batch,
    Event,
    NoiseKey,
    Options,
    Request,
    Saving,
    TracedProblem,
    spread,
)
from bridge.ensemble.members import Members, is_shared
from bridge.errors import BridgeTypeError, BridgeValueError
from bridge.graph.adjoints import slots_read
from bridge.graph.model import Model
from bridge.julia_values import is_julia
from bridge.problems.algorithms import (
    EM,
    Algorithm,
    Rodas5P,
    StiffAlgorithm,
    StochasticAlgorithm,
    SymplecticAlgorithm,
)
from bridge.problems.callback_library import PeriodicCallback, TerminateSteadyState
from bridge.problems.jump_problems import JumpAlgorithm, SimpleExplicitTauLeaping, SSAStepper
from bridge.problems.keep import AtEvents
from bridge.problems.keywords import MOST_STEPS, Keywords, Times
from bridge.problems.layout import Layout
from bridge.solving import float32, jumps, times, tolerances
from bridge.solving.arguments import RECTANGULAR, Arguments
from bridge.solving.equations import Equations
from bridge.solving.events import event_of
from bridge.solving.observed import check_fixed_times
from bridge.solving.summaries import kept_of, refuse_complex
from bridge.solving.times import Span, Timetable

ADAPTIVE_MAXITERS = 1_000_000  # SciML's default
SAVE_LESS = (
    "Save less (a coarser saveat, save_everystep=False, save_idxs), or solve fewer at a time."
)


@dataclass(frozen=True)
class Plan:
    """It holds no function of the user's but those that give times, so workers can be sent it."""

    base: TracedProblem
    request: Request
    layout: Layout
    abstol: Array | None
    saveat: float | Times | None
    ends: tuple[bool | None, bool | None]  # save_start and save_end, if they were given
    stops: Mapping[int, Times | PeriodicCallback]  # by preset callback, or NO_EVENT

    @cached_property
    def times_vary(self) -> bool:
        return any(map(callable, (self.saveat, *self.stops.values())))

    def abstols(self, u0: Array) -> Array:
        options = self.request.options
        return tolerances.absolute(self.abstol, u0, options.default_abstol, options.saving.steady)

    def batch(self, members: Members, repeat: int = 1) -> Batch:
        request, count = self.request, len(members)
        table = self.timetable(members, Span(members.tspan, request.dtype), self.saveat)
        abstol = self.abstols(members.u0)
        numbers = members.numbers if request.noise and len(members.numbers) else [0]
        first = np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
        # A rerun draws new noise. No ensemble has 2**48 members.
        drawn = spread(np.asarray(first, np.int64) + ((repeat - 1) << 48), count)
        return packed(members.u0, members.p, abstol, table, drawn)

    def timetable(
        self,
        members: Members,
        span: Span,
        saveat: float | Times | None,
        base: tuple[float, float] | None = None,
    ) -> Timetable:
        """Every check of times is made here. `base` stands in for the base problem's span."""
        base = base or self.base.tspan
        self._check_span(members, span, base)
        grid = times.NO_TIMES
        if isinstance(saveat, float):
            self.check_room(len(members), span.maths.max(span.length) / saveat + 1, span.shared)
            grid = times.spaced(saveat, span, self.ends[0] is not False, self.ends[1] is not False)
        elif saveat is not None:
            listed = times.rows_of("saveat", saveat, members)
            self.check_room(len(members), listed.shape[1], span.shared)
            grid = times.reached(listed, span)[0]
            if grid is not listed:
                times.check_saveat(listed, span, base, members)
            grid = times.with_ends(grid, span, *self.ends)
        grid = grid[:1] if len(grid) > 1 and is_shared(grid) else grid
        return self.with_stops(members, span, grid)

    def with_stops(self, members: Members, span: Span, grid: Array) -> Timetable:
        # An interpolant would smooth the noise away, so an SDE steps onto what it saves.
        onto_saves = self.request.noise and not isinstance(self.request.algorithm, SSAStepper)
        lists = [(NO_EVENT, grid)] if onto_saves else []
        periodic = []
        for event, given in self.stops.items():
            name = "tstops" if event == NO_EVENT else "PresetTimeCallback's tstops"
            if isinstance(given, PeriodicCallback):
                lists.append((event, times.periodic(given, span, self.request.options.maxiters)))
                periodic.append(event)
            else:
                lists.append((event, times.rows_of(name, given, members)))
        return Timetable(span.rows, grid, *times.schedule(lists, span, periodic))

    def _check_span(self, members: Members, span: Span, base: tuple[float, float]) -> None:
        request, model = self.request, self.request.model
        if request.dtype.itemsize == 4:
            # Rounding the ends must leave the length of the span nearly as it was.
            with np.errstate(over="ignore", invalid="ignore"):
                length = abs(np.float64(np.float32(span.end)) - np.float32(span.start))
                kept = abs(length - span.length) <= 1e-3 * span.length
            for row, ends in span.where(~kept & (span.length < math.inf)):
                raise BridgeValueError(
                    f"{members.label(row)}Float32 cannot resolve tspan {ends}. "
                    "Count time from the start of the span, or solve in Float64."
                )
            float32.check_pulses(self.base, span.hull(base).bounds())
        for row, ends in span.where(span.end < span.start) if "rates" in model.outputs else ():
            raise BridgeValueError(f"{members.label(row)}Jumps cannot run backwards; got {ends}.")
        if span.maths.max(span.length) > self._longest_span:
            for row, ends in span.where(span.length > self._longest_span):
                raise BridgeValueError(members.label(row) + self._too_long(*ends))
        if request.keep and request.keep.kind == "over time":
            (opens, closes), (low, high) = request.keep.window, span.hull(base).bounds()
            if opens >= high or closes <= low:
                raise BridgeValueError(f"window must overlap tspan, {base}; got {(opens, closes)}.")

    @cached_property
    def plain_span(self) -> float:
        """Up to this length, a span passes `_check_span` and is all of the timetable."""
        request = self.request
        timed = request.options.saving.grid or self.stops or request.noise or request.keep
        return -1.0 if timed or request.dtype.itemsize == 4 else self._longest_span

    @cached_property
    def _longest_span(self) -> float:
        """That a trajectory can be given. Beyond it, the steps would run out after minutes."""
        request, options, model = self.request, self.request.options, self.request.model
        foreign = options.saving.steady or (request.whole and request.whole.callbacks)
        ends = (foreign or request.events) and "noise" not in model.outputs
        endless = math.inf if ends else sys.float_info.max
        # A maxiters of the user's own asks for the code MaxIters.
        if foreign or model.may_terminate or options.maxiters < MOST_STEPS:
            return endless
        return min(endless, MOST_STEPS * (options.dtmax if options.adaptive else options.dt))

    def _too_long(self, start: float, end: float) -> str:
        if math.isinf(end):
            return f"tspan must end, unless a callback terminates an ODE; got {end}."
        options = self.request.options
        name, step = ("dtmax", options.dtmax) if options.adaptive else ("dt", options.dt)
        return (
            f"{name}={step:g} needs {abs(end - start) / step:.3g} steps for tspan {(start, end)}, "
            f"and a trajectory can take {MOST_STEPS:,}. Take longer steps, or solve in parts."
        )

    def check_room(self, count: int, saves: float, shared: bool = True) -> None:
        """Refuse a result that cannot fit, before any of it is allocated."""
        request = self.request
        each = (saves * request.width + request.model.states + 1) * request.dtype.itemsize + 20
        needed = count * each + saves * 32 * (1 if shared else count)  # the grid, as it is made
        if not memory.fits(needed):
            raise BridgeValueError(
                f"The result would take {memory.size(needed)} ({count:,} trajectories, "
                f"{saves:,.0f} times, {request.width} numbers each), and there is room for "
                f"{memory.size(memory.budget())}. {SAVE_LESS}"
            )


def packed(u0: Array, p: Array, abstol: Array, table: Timetable, numbers: Array) -> Batch:
    """For as many trajectories as `numbers`. The others have that many rows, or one."""
    tspan, grid, stops = [x.astype(u0.dtype, copy=False) for x in table[:3]]
    parts = u0, p, tspan, abstol, grid, stops, table.labels, numbers, np.zeros(1, np.int32)
    return Batch(*[spread(part, len(numbers)) for part in parts])


def make_plan(equations: Equations, arguments: Arguments) -> Plan:
    base, keywords, callbacks = equations.base, arguments.keywords, equations.callbacks
    for callback in callbacks:
        if isinstance(callback, TerminateSteadyState):
            keywords = tolerances.to_settle(callback, base) | keywords
    layout = (equations.layout or Layout(base.state)).chosen("save_idxs", keywords.get("save_idxs"))
    if arguments.sink == "AcrossTrajectories":
        refuse_complex(layout.shown)
    saveat, saving = _saving(arguments, bool(callbacks))
    events = tuple(event_of(callback, saving.steps) for callback in callbacks)
    if isinstance(keywords.get("keep"), AtEvents):
        saving, events = Saving(), tuple(event.unsaved() for event in events)
    # Julia's callbacks decide for themselves whether they add rows.
    foreign = equations.whole.callbacks if equations.whole else ()
    effects = any(is_julia(x) or any(x.save_positions or ()) for x in foreign)
    effects |= any(event.save_before or event.save_after for event in events)
    saving = replace(saving, effects=effects, columns=layout.columns)
    if layout.inputs:
        check_fixed_times(base, saveat, saving)
    if saving.ragged and arguments.sink in RECTANGULAR:
        raise BridgeValueError(
            f"{arguments.sink} needs as many rows for each trajectory: use saveat, and not "
            "save_everystep or save_positions."
        )
    reltol, abstol = tolerances.relative(keywords.get("reltol"), base), None
    if "abstol" in keywords:
        abstol = tolerances.per_slot("abstol", keywords["abstol"], base.state)
        if not (abstol + reltol).all():
            raise BridgeValueError("abstol and reltol cannot both be 0: no step could meet them.")
    algorithm = _suited(arguments.algorithm, base, keywords)
    if isinstance(algorithm, SimpleExplicitTauLeaping):
        reltol = np.full_like(reltol, algorithm.epsilon)
    options = _stepping(keywords, algorithm, base, reltol.astype(base.dtype), saving)
    if "outside" in base.model.outputs and (not options.adaptive or "rates" in base.model.outputs):
        raise BridgeTypeError("isoutofdomain needs adaptive steps, which can be tried again.")
    if "rates" in base.model.outputs and any(event.kind == "continuous" for event in events):
        raise BridgeTypeError(
            "Jumps pass over a ContinuousCallback's zero. Use a DiscreteCallback, like u[0] >= 10."
        )
    check_watched(base.model, events, options)
    request = Request(
        base.model,
        base.dtype,
        algorithm,
        arguments.where,
        options,
        keywords.get("threads"),
        events,
        base.noise,
        kept_of(keywords.get("keep"), callbacks, base.model),
        arguments.alone,
        equations.whole,
    )
    ends = keywords.get("save_start"), keywords.get("save_end")
    return Plan(base, request, layout, abstol, saveat, ends, equations.stops)


def check_watched(model: Model, events: Sequence[Event], options: Options) -> None:
    watched = "noise" in model.outputs and any(
        event.kind == "continuous" or slots_read(model.outputs.get(f"condition{k}", ()), "u")
        for k, event in enumerate(events)
    )
    if watched and options.adaptive and options.dtmax == math.inf:
        raise BridgeTypeError(
            "A condition sees an SDE's path only at the steps, and adaptive steps can be long. "
            "Say how closely to watch, with dtmax=."
        )


def _saving(arguments: Arguments, has_callbacks: bool) -> tuple[float | Times | None, Saving]:
    if arguments.steady:
        return None, Saving(end=True, steady=True)
    keywords, saveat = arguments.keywords, arguments.keywords.get("saveat")
    if isinstance(saveat, np.ndarray) and not saveat.size:
        saveat = None
    steps = keywords.get("save_everystep", saveat is None)
    if saveat is None and has_callbacks and not steps and arguments.sink in RECTANGULAR[1:]:
        # All must save at the same times, so at the span's end and not where one terminates.
        saveat = sys.float_info.max
    ends = steps or saveat is None
    start, end = keywords.get("save_start", True), keywords.get("save_end", True)
    return saveat, Saving(ends and start, ends and end, saveat is not None, steps)


def _suited(
    algorithm: Algorithm | None, base: TracedProblem, keywords: Keywords
) -> Algorithm | None:
    """The method, if it fits the problem."""
    if "rates" in base.model.outputs or isinstance(algorithm, JumpAlgorithm):
        return jumps.suited(algorithm, base.model)
    if algorithm is None:
        only_em = base.noise and base.noise.kind == "general" and "dt" in keywords
        plain = "rhs" in base.model.outputs and not (base.noise or "mass" in base.model.outputs)
        stiff = plain and "stiff" in keywords.get("alg_hints", ())
        return EM() if only_em else Rodas5P() if stiff else None
    if isinstance(algorithm, StochasticAlgorithm) != bool(base.noise):
        kind, instead = ("an SDE", "SRIW1() or EM()") if base.noise else ("an ODE", "Tsit5()")
        raise BridgeValueError(
            f"{algorithm} cannot solve {kind}. Use {instead}, or name no method."
        )
    if "mass" in base.model.outputs and not isinstance(algorithm, StiffAlgorithm):
        raise BridgeValueError(
            f"A singular mass_matrix needs a stiff method, like Rodas5P(); got {algorithm}."
        )
    if isinstance(algorithm, SymplecticAlgorithm) and "rhs" in base.model.outputs:
        _check_separable(algorithm, base)
    return algorithm


def _check_separable(algorithm: Algorithm, base: TracedProblem) -> None:
    """Otherwise the method would lose its order, and keep nothing."""
    outputs, n = base.model.outputs, base.model.states
    if "positions" not in outputs:
        raise BridgeValueError(f"{algorithm} needs a SecondOrderODEProblem or DynamicalODEProblem.")
    first = n - len(outputs["positions"])
    forces, speeds = (slots_read(x, "u") for x in (outputs["rhs"][:first], outputs["rhs"][first:]))
    if min(forces, default=n) < first or max(speeds, default=-1) >= first:
        raise BridgeValueError(
            f"{algorithm} needs a force that does not depend on the velocity, and a speed that "
            "does not depend on the position. Name no method, or use Vern9()."
        )


def _stepping(
    keywords: Keywords,
    algorithm: Algorithm | None,
    base: TracedProblem,
    reltol: Array,
    saving: Saving,
) -> Options:
    able = algorithm is None or algorithm.adaptive
    adaptive, dt = keywords.get("adaptive", able), keywords.get("dt", 0.0)
    dtmin, dtmax = keywords["dtmin"], keywords["dtmax"]
    if adaptive and not able:
        raise BridgeValueError(f"{algorithm} takes fixed steps only; got adaptive=True.")
    if not (adaptive or dt):
        raise BridgeTypeError(
            f"Fixed steps ({'adaptive=False' if able else algorithm}) need their size, dt=."
        )
    if dtmin > dtmax:
        raise BridgeValueError(f"dtmin must not exceed dtmax; got {dtmin:g} and {dtmax:g}.")
    if not adaptive and not dtmin <= dt <= dtmax:
        raise BridgeValueError(
            f"A fixed dt must lie between dtmin and dtmax, {dtmin:g} and {dtmax:g}; got {dt:g}."
        )
    many = not adaptive or isinstance(algorithm, JumpAlgorithm)
    maxiters = keywords.get("maxiters", MOST_STEPS if many else ADAPTIVE_MAXITERS)
    seed = noise_key(keywords.get("seed")) if base.noise else 0
    span = abs(base.tspan[1] - base.tspan[0])
    abstol = keywords.get("abstol", tolerances.ordinary(reltol))
    default_abstol = float(abstol) if isinstance(abstol, tolerances.Ceiling) else 0.0
    return Options(adaptive, dt, dtmin, dtmax, maxiters, reltol, saving, seed, span, default_abstol)


def noise_key(seed: int | None) -> int:
    """`Options.seed`, from the user's seed or from a fresh one."""
    if seed is None:
        return NoiseKey.of(NoiseKey.DRAWN | int.from_bytes(os.urandom(6)))
    return _key_of(seed)


_key_of = lru_cache(maxsize=16)(NoiseKey.of)  # it takes as long as a small solve
