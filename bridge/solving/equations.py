"""All the functions of a solve, traced: the problem's, the callbacks and the summary.

DAEs, Julia's functions and callbacks, and Python functions that cannot be traced go to SciML
whole. Their Model has no output "rhs", unless only a callback sent them there.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import numpy as np

from bridge.engines.interface import NO_EVENT, Array, TracedProblem, Whole, parameters_read
from bridge.errors import BridgeError, BridgeTypeError, TraceError, warn
from bridge.graph import nodes
from bridge.julia_values import is_julia
from bridge.problems.algorithms import EnsembleGPUArray, EnsembleGPUKernel, SymplecticAlgorithm
from bridge.problems.callback_library import PeriodicCallback, SavingCallback
from bridge.problems.callbacks import Callback, Function, PresetTimeCallback, flattened
from bridge.problems.foreign import JuliaAlgorithm
from bridge.problems.implicit_and_delay import DAEProblem, DDEProblem
from bridge.problems.jump_problems import JumpSet
from bridge.problems.keep import AtEvents, Keep, OverTime
from bridge.problems.keywords import Keywords, Times, read_times
from bridge.problems.layout import Layout
from bridge.problems.problems import ODEFunction, Problem, remake
from bridge.problems.second_order import Dynamical
from bridge.solving import dispatch
from bridge.solving.arguments import Arguments
from bridge.solving.events import with_callbacks, with_domain, with_named_times
from bridge.solving.float32 import with_enough_digits
from bridge.solving.model import inputs_of, jitted_or_traced, traced, untraced
from bridge.solving.observed import with_observed
from bridge.solving.summaries import with_kept
from bridge.structure import Structure
from bridge.structure.arrays import Structured
from bridge.structure.fields import Field, Partition
from bridge.tracing import watching
from bridge.tracing.aftermath import Aftermath
from bridge.tracing.boundary import plain
from bridge.tracing.scipy_order import check_unread_parameters


@dataclass(frozen=True)
class Equations:
    """The Model of `base` has the outputs of the callbacks and of the summary too."""

    base: TracedProblem
    stops: Mapping[int, Times | PeriodicCallback]  # by preset callback, or NO_EVENT
    callbacks: tuple[Callback, ...] = ()
    keep: Keep | None = None
    kept: Structure | None = None  # of what OverTime's g gives
    untraced_effects: Mapping[int, BridgeError] = field(default_factory=dict)  # `with_callbacks`
    whole: Whole | None = None
    checks_range: bool = False  # whether new values must be checked against Float32's range
    observing: Keywords = field(default_factory=Keywords)  # `observe` and `wrt`
    layout: Layout | None = None  # of the rows, with either of those
    isoutofdomain: Function | None = None
    savers: tuple[tuple[SavingCallback, int], ...] = ()  # each with how many callbacks come before
    prob: Problem | None = None  # of one solve
    # For `fingerprint`: what it last traced, whether that still holds, and what it found.
    last_trace: list[tuple[tuple[object, bytes], Callable[[], bool], Hashable]] = field(
        default_factory=list
    )

    def on(self, base: TracedProblem, notes: Aftermath | None = None) -> Equations:
        """The same callbacks and summary, traced for this problem."""
        model, untraced_effects = with_callbacks(base, self.callbacks, notes or Aftermath())
        model = with_domain(base, model, self.isoutofdomain)
        root = base.state.root
        if "rhs" in model.outputs and isinstance(root, Partition) and len(root.children) == 2:
            positions = nodes.variables("u", model.states)[root.children[1].start :]
            model = model.extended({"positions": positions}, {})
        model, kept = with_kept(base, model, self.keep)
        model, layout = with_observed(replace(base, model=model), self.observing, self.stops)
        base = with_enough_digits(replace(base, model=model))
        return replace(self, base=base, kept=kept, untraced_effects=untraced_effects, layout=layout)

    def fingerprint(self, prob: Problem, saveat: float | Times | None) -> Hashable:
        """Of the functions as things now stand, to tell if prob_func changes what they read."""
        base = self.base
        p = base.parameters.unflatten(base.p)
        marks = [_sample(partial(x, p)) for x in (saveat, *self.stops.values()) if callable(x)]
        if base.model.outputs:
            key = prob.definition, base.p.tobytes()
            for (definition, row), unchanged, found in self.last_trace[:]:
                if definition is key[0] and row == key[1] and unchanged():
                    return *marks, found
            with watching() as watch:
                watch.include(getattr(prob.f, "mass_matrix", None))
                found = self.on(traced(prob)).base.model.content
            self.last_trace[:] = [(key, watch.unchanged, found)]
            return *marks, found
        if isinstance(prob, DAEProblem | DDEProblem) or is_julia(getattr(prob.f, "f", prob.f)):
            return tuple(marks)
        from bridge.engines.julia.called_back import explicit

        def slope() -> Array:
            row = np.empty(base.state.size)
            explicit(prob.f, "f", base, base.state)(row, base.u0, base.p, base.tspan[0], None)
            return row

        return *marks, _sample(slope)


def _sample(call: Callable[[], object]) -> bytes | None:
    """One value stands for a function that is not traced, unless it differs from call to call."""
    with suppress(Exception):  # which the solve itself will meet, if it matters
        first, second = (np.array(call(), float).tobytes() for _ in range(2))
        return first if first == second else None
    return None


def equations_of(prob: Problem, arguments: Arguments, *, compiled: bool = False) -> Equations:
    """With `compiled`, a function that cannot be traced is an error."""
    keywords, keep = arguments.keywords, arguments.keywords.get("keep")
    given = list(flattened(keywords.get("callback")))
    if isinstance(keep, AtEvents) and keep.callback not in given:
        given.append(keep.callback)
    callbacks = tuple(x for x in given if not isinstance(x, SavingCallback))
    savers = tuple(
        (x, sum(y in callbacks for y in given[:k]))
        for k, x in enumerate(given)
        if isinstance(x, SavingCallback)
    )
    stops = {NO_EVENT: keywords["tstops"]} if "tstops" in keywords else {}
    observing = cast(Keywords, {k: x for k, x in keywords.items() if k in ("observe", "wrt")})
    base = None
    try:
        julia = dispatch.asked_for(keywords.get("engine")) == "julia"
        julia |= isinstance(arguments.algorithm, JuliaAlgorithm) or any(map(is_julia, callbacks))
        base = untraced(prob) if julia and isinstance(prob, DDEProblem) else jitted_or_traced(prob)
        if not (reason := _why_whole(prob, base, arguments, callbacks)):
            presets = {
                k: x
                if isinstance(x, PeriodicCallback)
                else read_times("PresetTimeCallback's tstops", x.tstops)
                for k, x in enumerate(callbacks)
                if isinstance(x, PresetTimeCallback | PeriodicCallback)
            }
            single = base.dtype == np.float32 and not prob.definition.traced
            found = Equations(base, stops | presets, callbacks, keep, checks_range=single)
            domain = keywords.get("isoutofdomain")
            found = replace(found, observing=observing, isoutofdomain=domain, savers=savers)
            found = found.on(base, notes := Aftermath())
            _check_types(prob, found, notes)
            model, times = found.base.model, (*found.stops.values(), keywords.get("saveat"))
            known = model.frozen or "rates" in model.outputs or any(map(callable, times))
            if not (known or isinstance(prob, DDEProblem) or parameters_read(model)):
                f = prob.f.f if isinstance(prob.f, ODEFunction) else prob.f
                check_unread_parameters(f, inputs_of(base), model.outputs["rhs"])
            return found
    except TraceError as error:
        in_kernels = isinstance(arguments.where, EnsembleGPUKernel | EnsembleGPUArray)
        if compiled or observing or in_kernels or arguments.steady or isinstance(prob.f, JumpSet):
            raise
        call_back_instead(error, keywords.get("engine"))
        base = base if base and not isinstance(prob, DDEProblem) else untraced(prob)
        reason = "a function that cannot be traced"
    if arguments.steady or isinstance(keep, OverTime | AtEvents):
        what = "A SteadyStateProblem" if arguments.steady else "keep=OverTime or AtEvents"
        raise BridgeTypeError(f"{what} cannot be used with {reason}.")
    for name in keywords.keys() & {*observing, "isoutofdomain"}:
        raise BridgeTypeError(f"{name} cannot be used with {reason}.")
    if savers and callbacks:  # Nothing would show what they do to p.
        raise BridgeTypeError(f"With {reason}, a SavingCallback must be the only callback.")
    whole = Whole(prob, _with_stops(prob, base, callbacks), callbacks, reason)
    return Equations(base, stops, keep=keep, whole=whole, savers=savers).on(base)


def _with_stops(
    prob: Problem, base: TracedProblem, callbacks: tuple[Callback, ...]
) -> TracedProblem:
    """Of a DDE too, although Julia calls its Python functions."""
    if isinstance(prob, DDEProblem):
        with suppress(BridgeError):
            model = jitted_or_traced(prob).model
            stop = {name: x for name, x in model.outputs.items() if name == "next_stop"}
            base = replace(base, model=replace(model, outputs=stop))
    return replace(base, model=with_named_times(base, callbacks))


def _check_types(prob: Problem, equations: Equations, notes: Aftermath) -> None:
    """A kernel keeps the types of p. So none that an effect puts there may change the model."""
    base, root = equations.base, equations.base.parameters.root

    def model_with(changes: Mapping[Field, Structured]) -> Hashable:
        p = root.rebuilt(base.parameters.unflatten(base.p), changes.get, changes)
        try:
            return equations.on(traced(remake(prob, p=p))).base.model.content
        except BridgeError as error:
            return isinstance(error, TraceError)  # Any other is no model in Python either.

    usual = notes.retyped and model_with({})
    for (part, _), new in notes.retyped.items():
        row = np.resize(base.p[part.slots], new.size)
        value = plain(new, np.sign(abs(row)) if new.bools else row)
        if model_with({part: value}) not in (usual, False):
            raise BridgeTypeError(
                f"An effect gives {part.path} another type or shape, {type(value).__name__} of "
                f"shape {new.shape}, which the model would treat differently. Keep to what it is "
                "in the problem."
            )


def _why_whole(
    prob: Problem, base: TracedProblem, arguments: Arguments, callbacks: tuple[Callback, ...]
) -> str | None:
    alg = arguments.algorithm
    if isinstance(prob, DAEProblem):
        return "a DAEProblem"
    if "rhs" not in base.model.outputs:
        return "a DDEProblem in Julia" if isinstance(prob, DDEProblem) else "a Julia function"
    if (
        isinstance(alg, SymplecticAlgorithm)
        and dispatch.asked_for(arguments.keywords.get("engine")) == "julia"
    ):
        return f"Julia's {alg}"
    # Julia's methods for second-order problems need the two functions apart.
    if isinstance(alg, JuliaAlgorithm) and (alg.kind == "other" or isinstance(prob.f, Dynamical)):
        return f"Julia's {alg}"
    return "a Julia callback" if any(map(is_julia, callbacks)) else None


def call_back_instead(error: TraceError, engine: str | None = "julia") -> None:
    """Warn that Julia will call the Python function, or raise `error` if it cannot."""
    from bridge.engines.julia import runtime

    if dispatch.asked_for(engine) == "builtin":
        raise error
    if reason := runtime.start():
        error.add_note(f"The Julia engine could call it as it is, slowly, but {reason}.")
        raise error
    warn(f"Solving by calling back into Python at each step, which is slow, since {error}")
