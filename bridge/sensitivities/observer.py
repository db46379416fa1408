"""The Runner for `observe=` and `wrt=`: it solves for the states, and NumPy does the rest.

The Model's output `observed` is g(u, p, t), and `wrt` lists inputs, with NaN for one that has no
derivative. A row holds g, and then its derivative by each input.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import starmap

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.interface import (
    CODE,
    Array,
    Batch,
    Request,
    Result,
    Runner,
    distinct,
    spread,
)
from bridge.errors import BridgeValueError
from bridge.graph import derivatives, nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.evaluate import evaluate
from bridge.graph.model import Model
from bridge.graph.nodes import ONE, ZERO, Node, apply
from bridge.graph.switches import T
from bridge.sensitivities.forward import Choose, Forward
from bridge.sensitivities.magnified import finer, lowered


class Observer:
    def __init__(self, request: Request, trajectories: int, choose: Choose) -> None:
        self.request, self.given = request, (trajectories, choose)
        self.wrt, options = request.model.outputs.get("wrt", ()), request.options
        model, self.whole, clock = _with_records(request.model)
        if request.noise and model.states > request.model.states:
            raise BridgeValueError(
                "With noise or jumps, neither observe nor a SavingCallback can follow what an "
                "effect changes in p. Keep that value in the state."
            )
        self.g = [self.whole[k] for k in options.saving.columns or range(len(self.whole))]
        self.columns = sorted({*slots_read([*self.g, *clock], "u")}) or [0]
        reltol = np.pad(options.reltol, (0, model.states - request.model.states), "edge")
        saving = replace(options.saving, columns=tuple(self.columns))
        if len(self.columns) == model.states:
            saving = replace(saving, columns=None)
        self.inner = replace(
            request, model=model, options=replace(options, reltol=reltol, saving=saving)
        )
        # From here on, u is a row of what is saved.
        u = [nodes.variable("u", k) for k in self.columns]
        places = dict(zip(u, nodes.variables("u", len(u)), strict=True))
        rates = dict(zip(u, nodes.variables("du", len(u)), strict=True))
        self.blank = [k for k, x in enumerate(self.wrt, 1) if x.op == "const"]
        known = [x for x in self.wrt if x.op != "const"]
        rates |= {x: nodes.variable("dp", k) for k, x in enumerate(known) if x.attr[0] == "p"}
        rates[T] = rates[clock[0]] if clock else ZERO
        slopes = derivatives.along(self.g, rates, limits=True)
        self.g, self.slopes = (nodes.substitute(x, places) for x in (self.g, slopes))
        self.as_saved = self.g == list(places.values())
        inputs = [x.attr[1] + model.states * (x.attr[0] == "p") for x in known]
        self.forward = Forward(self.inner, inputs, trajectories, choose) if inputs else None
        first = self.forward.runner if self.forward else self.plain
        self.engine, self.device = first.engine, first.device

    @cached_property
    def plain(self) -> Runner:
        return self.given[1](self.inner, self.given[0])

    @cached_property
    def finer(self) -> Observer:
        return (
            self if self.request.options.lowered else Observer(lowered(self.request), *self.given)
        )

    @cached_property
    def effects(self) -> list[Node]:
        """The most that each output moves, if its inputs do by `du`."""
        u, du = (nodes.variables(x, len(self.columns)) for x in ("u", "du"))

        def term(k: int, slope: Node) -> Node:
            return apply("select", apply("lt", 0, du[k]), apply("abs", slope) * du[k], 0)

        return [sum(starmap(term, x.items()), ZERO) for x in derivatives.jacobian(self.g, u)]

    def _batch(self, batch: Batch) -> Batch:
        if not (added := self.inner.model.states - self.request.model.states):
            return batch
        u0, abstol = (
            spread(np.pad(distinct(x), [(0, 0), (0, added)], constant_values=fill), len(batch))
            for x, fill in ((batch.u0, 0), (batch.abstol, 1))
        )
        return replace(batch, u0=u0, abstol=abstol)

    def _rows(self, states: Array, p: Array, t: Array) -> Array:
        """From (..., 1 + input, column), and from p and t with the same leading axes."""
        rows = states
        if not self.as_saved:
            at = {"u": states[..., :1, :], "p": p[..., None, :], "t": t[..., None, None]}
            at["data"] = self.request.model.data
            rows = evaluate(self.g, at)
            if self.forward:
                moved = {"du": states[..., 1:, :], "dp": np.eye(len(self.forward.inputs))}
                rows = np.concatenate([rows, evaluate(self.slopes, at | moved)], axis=-2)
        for place in self.blank:
            rows = np.insert(rows, place, np.nan, axis=-2)
        return rows.reshape(*rows.shape[:-2], self.request.width)

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        if self.forward:
            found = self.forward.solve(self._batch(batch))
        else:
            found = Result.empty(self.inner, len(batch), out.saved.shape[1])
            self.plain.run(self._batch(batch), found, budget)
            found.final, found.saved = found.final[:, None], found.saved[:, :, None]
        self._read(batch, found, out)

    def _read(self, batch: Batch, found: Result, out: Result) -> None:
        saving = self.request.options.saving
        out.final[:] = found.final[:, 0, : out.final.shape[1]]
        out.t_final[:], out.counts[:] = found.t_final, found.counts
        if ragged := found.ragged:
            p = batch.p.repeat(found.lengths, axis=0) if slots_read(self.g, "p") else batch.p[:1]
            rows = self._rows(ragged.rows[:, None], p, ragged.times)
            out.ragged = replace(ragged, rows=rows.astype(out.final.dtype))
            return
        if self.as_saved and not (self.blank or self.request.events):
            out.saved.reshape(found.saved.shape)[:] = found.saved
            return
        times = saving.times(batch.tspan, batch.grid)
        if self.request.keep:
            out.kept[:], times = found.kept, found.kept[..., 0]
        elif saving.end:
            times = np.column_stack([times[:, :-1], found.t_final])
        out.saved[:] = self._rows(found.saved, distinct(batch.p)[:, None], times)
        if not self.as_saved:
            out.saved[np.arange(times.shape[1]) >= found.lengths[:, None]] = np.nan
        if self.request.events and not self.request.keep:
            out.kept[:, 0] = self._rows(found.final[..., self.columns], batch.p, found.t_final)
            if saving.end:
                early = found.counts[:, CODE] == ReturnCode.Terminated
                out.saved[early, -1] = out.kept[early, 0]
        at = {"p": batch.p[:, None], "t": times[..., None], "data": self.request.model.data}

        def effect(rows: Array, changes: Array) -> Array:
            return evaluate(self.effects, at | {"u": rows, "du": changes})

        rows = found.saved[:, :, 0]
        if not self.as_saved and (again := finer(self.request, batch, rows, found.success, effect)):
            self.finer.run(again[1], redone := out.like(len(again[1])), 0)
            out.put(again[0], redone)

    def bound(self, batch: Batch, out: Result, seed: Array) -> Callable[[], bool]:
        """As `BuiltinRunner.bound`, for an ODE with a fixed number of rows."""
        solve = self.forward and self.forward.bound(self._batch(batch), seed)

        def run() -> bool:
            if not solve:
                self.run(batch, out, 0)
                return bool(out.success.all())
            if found := solve(self._batch(batch)):
                self._read(batch, found, out)
            return bool(found) and (self.as_saved or bool(out.success.all()))

        return run

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        states = self.plain.interpolant(self._batch(batch))
        at = {"p": batch.p, "data": self.request.model.data}
        return lambda t: evaluate(self.whole, at | {"u": states(t), "t": t[:, None]})


def _with_records(model: Model) -> tuple[Model, list[Node], Sequence[Node]]:
    """The Model to solve and g on its states, which are more where g needs more to be saved.

    For each slot of p that effects change, they have its value and whether that is set. For the
    derivative of a time at which the solve ends they have a clock, which is returned too.
    """
    outputs = {k: list(x) for k, x in model.outputs.items() if k not in ("observed", "wrt")}
    g, n = model.outputs["observed"], model.states
    effects = {name: model.changed_by(name) for name in model.effects}
    slots = sorted({*slots_read(g, "p")}.intersection(model.changed_slots))
    timed = model.may_terminate and "wrt" in model.outputs and bool(slots_read(g, "t"))
    added = nodes.variables("u", n + 2 * len(slots) + timed)[n:]
    records = dict(zip(slots, zip(added[::2], added[1::2], strict=False), strict=False))
    clock = added[2 * len(slots) :]
    outputs["rhs"] += [ONE if x in clock else ZERO for x in added]
    if "mass" in outputs:
        outputs["mass"] += added
        outputs["constraint_step"] += [ZERO] * len(added)
    for name, changed in effects.items():
        new = [(changed[k], ONE) if k in changed else old for k, old in records.items()]
        outputs[name][n:n] = [*(x for pair in new for x in pair), *clock]
    p = nodes.variables("p", model.parameters)
    now = {p[k]: apply("select", is_set, value, p[k]) for k, (value, is_set) in records.items()}
    larger = replace(model, states=n + len(added), outputs={})
    return larger.extended(outputs, {}), nodes.substitute(g, now), clock
