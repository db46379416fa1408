"""Our problems and callbacks as ordinary SciML ones; julia/src/native.jl is the other end."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bridge import checks
from bridge.engines.interface import Array, TracedProblem
from bridge.engines.julia import called_back, runtime
from bridge.engines.julia.source import Output, render
from bridge.errors import BridgeTypeError
from bridge.graph import conditions
from bridge.graph.adjoints import slots_read
from bridge.graph.evaluate import evaluate
from bridge.graph.nodes import Node
from bridge.graph.sparsity import dense
from bridge.julia_values import Namesake, is_julia, through_julia, unwrapped
from bridge.problems.callback_library import SavingCallback
from bridge.problems.callbacks import ContinuousCallback, DiscreteCallback
from bridge.problems.implicit_and_delay import DAEDefinition, DDEDefinition
from bridge.problems.problems import ODEFunction, Problem
from bridge.problems.second_order import Dynamical
from bridge.structure import Structure, fields, state_structure
from bridge.tracing.watch import reach_of

MOST_SWITCHES = 100_000


class Native:
    """Makes problems like `prob`, from rows of its `base`."""

    def __init__(self, prob: Problem, base: TracedProblem) -> None:
        self.engine, self.definition, self.base = runtime.package(), prob.definition, base
        given = prob.f if isinstance(prob.f, ODEFunction) else ODEFunction(prob.f)
        self.f, self.mass_matrix = given.f, None
        outputs = base.model.outputs
        # Tracing has already divided by a mass matrix that has an inverse.
        if given.mass_matrix is not None and ("mass" in outputs or "rhs" not in outputs):
            self.mass_matrix = self.array(
                dense(checks.mass_matrix(given.mass_matrix, base.state), base.state.size)
            )
        traced = {x: Output.of(outputs[x]) for x in ("rhs", "noise", "residual") if x in outputs}
        self.traced = runtime.define(render(traced)) if traced else None

    def array(self, values: Any) -> Any:
        return self.engine.dense(np.asarray(values, self.base.dtype))

    def state(self, row: Array) -> Any:
        root = self.base.state.root
        parts = isinstance(root, fields.Partition) and all(x.shape for x in root.leaves())
        if parts or isinstance(root, fields.Numbers):
            return self.value(root, row.astype(self.base.dtype))
        return self.array(row)

    def value(self, field: fields.Field, row: Array) -> Any:
        """Lists become Vectors, dicts keep their keys, and other objects become NamedTuples."""
        engine = self.engine
        if isinstance(field, fields.Numbers):
            part = field.view(row)
            # A Julia function may use a whole number as a count or an index.
            if is_julia(self.f) and field.dtype.kind in "biu" and (part % 1 == 0).all():
                part = part.astype(field.dtype)
            return engine.dense(part) if field.shape else part[()]
        if not isinstance(field, fields.Container):
            setting = field.build(lambda leaf: None)
            return unwrapped(setting) if is_julia(self.f) or isinstance(setting, str) else None
        parts = tuple(self.value(child, row) for child in field.children.values())
        if isinstance(field, fields.Partition):
            return engine.partition(parts)
        if isinstance(field, fields.Keyed):
            return engine.dictionary(tuple(field.children), parts)
        if isinstance(field, fields.Record) or hasattr(field.cls, "_fields"):
            return engine.record(tuple(field.children), parts)
        if field.cls is tuple:
            return parts
        numbers = parts and all(isinstance(part, np.number) for part in parts)
        return engine.dense(np.array(parts)) if numbers else engine.list(parts)

    def problem(self, u0: Array, p: Array, tspan: Any, final: bool = False, **keywords: Any) -> Any:
        """A `final` one is solved as it is, and not remade with another p."""
        engine, base, definition = self.engine, self.base, self.definition
        direction = -1 if tspan[1] < tspan[0] else 1

        def function(name: str, given: Any, size: int, flat: Any, *more: Any) -> Any:
            if is_julia(given):
                return unwrapped(given)
            if name in base.model.outputs:
                return engine.compiled(self.traced, name, self.array(base.model.data), direction)
            return engine.CalledBack(flat(given, *more), size)

        n, explicit = base.state.size, called_back.explicit
        if isinstance(definition, DAEDefinition):
            du0, flags = definition.checked(base.state.unflatten(base.u0))
            f = function("residual", self.f, n, called_back.implicit, base)
            make = engine.dae_problem, f, self.state(du0), _maybe(engine.dense, flags)
        elif isinstance(definition, DDEDefinition):
            number = "lag", base, called_back.NUMBER
            make = (  # type: ignore[assignment]
                engine.dde_problem,
                function("", self.f, n, called_back.delayed, base),
                function("", definition.h, n, called_back.history, base, p if final else None),
                self.array(definition.constant_lags),
                tuple(function("", lag, 1, explicit, *number) for lag in definition.dependent_lags),
            )
        else:
            f = function("rhs", self.f, n, explicit, "f", base, base.state)
            make = engine.ode_problem, f, self.mass_matrix  # type: ignore[assignment]
            if isinstance(self.f, Dynamical):
                make = engine.dynamical_problem, f, base.state.root.children[1].start  # type: ignore[assignment, attr-defined]
            if noise := base.noise:
                like = self._noise_structure()
                g = function("noise", definition.g, like.size, explicit, "g", base, like)
                make = engine.sde_problem, f, g, noise.kind, noise.processes  # type: ignore[assignment]
        span = tuple(np.asarray(tspan, base.dtype))
        parameters = self.value(base.parameters.root, p.astype(base.dtype))
        return runtime.call(*make, self.state(u0), span, parameters, **keywords)

    def _noise_structure(self) -> Structure:
        state, noise = self.base.state, self.base.noise
        general = noise and noise.kind == "general"
        return (
            state_structure(np.zeros((state.size, noise.processes))) if noise and general else state
        )

    def switches(self) -> list[float]:
        """The times at which a traced function switches."""
        (t, end), stop = self.base.tspan, self.base.model.outputs.get("next_stop")
        direction = -1 if end < t else 1
        found: list[float] = []
        while stop and len(found) < MOST_SWITCHES:
            t = self._value(stop, self.base.tspan, self.base.u0, self.base.p, t)
            if not t * direction < end * direction:
                break
            found.append(t)
        return found

    def _value(self, roots: Sequence[Node], tspan: Any, u: Any, p: Any, t: float) -> float:
        inputs: dict[str, Any] = {"u": np.array(u), "p": np.array(p), "data": self.base.model.data}
        inputs |= {"t": t, "start": tspan[0], "direction": -1 if tspan[1] < tspan[0] else 1}
        return evaluate(roots, inputs).item()

    def _evaluated(self, roots: Sequence[Node], tspan: Any) -> called_back.Flat:
        def flat(out: Any, u: Any, p: Any, t: float, _: None) -> None:
            out[0] = self._value(roots, tspan, u, p, t)

        return flat

    def _at_instants(self, callback: Any, roots: Sequence[Node], tspan: Any) -> Any:
        """Its traced condition, until an effect has changed something that the function reads."""
        traced, reach = self._evaluated(roots, tspan), reach_of([callback.condition], [])
        live = called_back.condition(callback.condition, self.base)
        return self.engine.CalledBack(
            lambda *given: (traced if reach and reach.unchanged() else live)(*given), 1
        )

    def callbacks(
        self, callbacks: Iterable[Any], p: Array, every_step: bool, tspan: Any = None
    ) -> Any:
        """With `tspan`, steps end at the Model's stops, wherever the effects move those."""
        made, model = [], self.base.model
        for k, callback in enumerate(callbacks):
            timed = f"condition{k}" in model.outputs and conditions.at_instants(model, k)
            instants = self._at_instants(callback, timed, tspan) if timed else None
            made.append(self._callback(callback, p, every_step, instants))
        if tspan is not None and (stop := model.outputs.get("next_stop")):
            slots = self.engine.dense(np.array(slots_read(stop, "u"), int) + 1)
            following = self.engine.CalledBack(self._evaluated(stop, tspan), 1)
            made.append(self.engine.stops_callback(following, slots))
        return runtime.call(self.engine.SciMLBase.CallbackSet, *made) if made else None

    def _callback(self, callback: Any, p: Array, every_step: bool, instants: Any) -> Any:
        if is_julia(callback):
            return callback
        if isinstance(callback, Namesake):
            return namesake(callback)
        engine, base = self.engine, self.base
        positions = tuple(map(bool, callback.save_positions or (every_step, every_step)))

        def condition() -> Any:
            if is_julia(callback.condition):
                return unwrapped(callback.condition)
            return engine.CalledBack(called_back.condition(callback.condition, base), 1)

        def effect(function: Any) -> Any:
            if function is None or is_julia(function):
                return unwrapped(function)
            size = base.state.size + base.parameters.size + 1
            return engine.CalledBack(called_back.effect(function, base), size)

        up = effect(callback.affect_b)
        if isinstance(callback, ContinuousCallback):
            down = effect(callback.affect_neg_b)
            return engine.continuous_callback(condition(), up, down, positions)
        if isinstance(callback, DiscreteCallback):
            roundings = conditions.SAME_INSTANT if instants is not None else 0
            holds = condition() if instants is None else instants
            return engine.discrete_callback(holds, up, positions, roundings)
        given = callback.tstops
        given = given(base.parameters.unflatten(p.astype(float))) if callable(given) else given
        listed = checks.times("PresetTimeCallback's tstops", given)
        return engine.preset_callback(self.array(listed), up, positions)


def namesake(callback: Any) -> Any:
    """DiffEqCallbacks' own, which calls a Python effect with Julia's integrator."""
    if isinstance(callback, SavingCallback):
        raise BridgeTypeError(
            "For a Julia function to fill them, make SavedValues with Julia's types, like "
            "de.SavedValues(de.Float64, de.Float64)."
        )
    given = [(x, getattr(callback, x.name)) for x in dataclasses.fields(callback)]
    keywords = {x.name: value for x, value in given if x.kw_only and value is not None}
    return through_julia(
        type(callback).__name__, *(v for x, v in given if not x.kw_only), **keywords
    )


def _maybe(function: Any, value: Any) -> Any:
    return None if value is None else function(value)
