"""Forward mode: a larger model, whose state holds the sensitivities, under error control."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.interface import (
    CODE,
    SMALLEST_SCALE,
    Array,
    Batch,
    DType,
    Event,
    Request,
    Result,
    Runner,
    distinct,
    spread,
)
from bridge.engines.interface import changed_parameters as changed_by
from bridge.gradients.effects import Augmented, Effects, Switches, refuse
from bridge.graph import nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.nodes import ONE, Node, apply
from bridge.problems.algorithms import StiffAlgorithm
from bridge.solving import steady

# More directions than fit in a state of this size take several solves. A stiff method factors a
# matrix of that size, and so does the test for a steady state.
LARGEST_EXPLICIT, LARGEST_IMPLICIT = 256, 32

# The saved rows and codes of a batch -> the loss's gradient by those rows.
Weigh = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Pulled:
    """A weighted sum's gradients, with a row per trajectory."""

    u0: Array
    p: Array
    codes: Array

    def put(self, which: slice | Array, other: Pulled) -> None:
        self.u0[which], self.p[which], self.codes[which] = other.u0, other.p, other.codes


class Forward:
    """Sensitivities by u0 and by the given slots of p."""

    def __init__(
        self,
        request: Request,
        parameters: Sequence[int],
        presets: Mapping[int, Node],
        trajectories: int,
        engine: str | None,
    ) -> None:
        model, n = request.model, request.model.states
        self.plain, self.inputs = request, [*range(n), *(n + slot for slot in parameters)]
        explicit = request.algorithm and not isinstance(request.algorithm, StiffAlgorithm)
        roomy = explicit and not request.options.saving.steady
        most = max(1, (LARGEST_EXPLICIT if roomy else LARGEST_IMPLICIT) // n - 1)
        self.passes = -(-len(self.inputs) // most)
        self.width = -(-len(self.inputs) // self.passes)
        effects = (name for name in model.outputs if name.startswith("effect"))
        self.carried = sorted(set(chain.from_iterable(changed_by(model, x) for x in effects)))
        if set(self.carried) & set(slots_read(presets.values(), "p")):
            refuse("an effect changes a parameter that a PresetTimeCallback's times come from")
        self.request = self._augmented(parameters, presets)
        self.runner: Runner = steady.choose(self.request, trajectories, engine)

    def _augmented(self, parameters: Sequence[int], presets: Mapping[int, Node]) -> Request:
        """The state is u and then S for each direction.

        After the model's own p come the last event's time, the direction of time, which input each
        direction stands for, and the tangents of the slots that effects change.
        """
        request, k = self.plain, self.width
        model, options = request.model, request.options
        n, m = model.states, model.parameters
        u = nodes.variables("u", n * (1 + k))
        p = nodes.variables("p", m + 2 + k * (1 + len(self.carried)))
        seeds = {u[i]: {d: u[n * (1 + d) + i] for d in range(k)} for i in range(n)}
        for position, slot in enumerate(parameters, n):
            # Several passes share one kernel, so they choose their directions as it runs.
            chosen = (apply("eq", p[m + 2 + d], n + slot) for d in range(k * (self.passes > 1)))
            seeds[p[slot]] = dict(enumerate(map(nodes.as_real, chosen))) or {position: ONE}
        for row, slot in enumerate(self.carried, 1):
            seeds[p[slot]] = {d: p[m + 2 + k * row + d] for d in range(k)}
        inputs = Augmented(u[:n], p, m, seeds, k, self.carried, p[m], p[m + 1])
        outputs: dict[str, Sequence[Node]] = {
            name: roots if name == "next_stop" else inputs.differentiated(roots)
            for name, roots in model.outputs.items()
            if not name.startswith(("condition", "effect"))
        }
        switches = Switches.of(request, [*parameters, *self.carried])
        events: list[Event] = []
        for event, named in Effects(request, inputs, switches, presets).callbacks():
            outputs |= {name.format(len(events)): roots for name, roots in named.items()}
            events.append(event)
        larger = replace(model, states=len(u), parameters=len(p), outputs={}).extended(outputs, {})
        saving = options.saving
        if saving.columns is not None:
            columns = tuple(n * d + column for d in range(1 + k) for column in saving.columns)
            saving = replace(saving, columns=columns)
        options = replace(options, reltol=np.tile(options.reltol, 1 + k), saving=saving)
        return replace(request, model=larger, options=options, events=tuple(events))

    def _batch(self, batch: Batch, inputs: Sequence[int]) -> Batch:
        n, dtype, count = self.plain.model.states, self.plain.dtype, len(batch)
        chosen = np.array([*inputs, *[-1] * (self.width - len(inputs))])
        start, end = distinct(batch.tspan).T[:, :, None]
        carried = np.array(self.carried, int)[:, None] + n == chosen
        u0 = _joined(count, dtype, batch.u0, (chosen[:, None] == np.arange(n)).reshape(1, -1))
        added = start, np.where(end < start, -1, 1), chosen[None], carried.reshape(1, -1)
        # A sensitivity is in units of the state over units of the input.
        scales = [
            abs(distinct(batch.u0 if j < n else batch.p)[:, j - n * (j >= n)]) for j in inputs
        ]
        scales += [np.ones(1)] * (self.width - len(inputs))
        abstol = distinct(batch.abstol)
        scaled = (abstol / np.fmax(scale, SMALLEST_SCALE)[:, None] for scale in scales)
        abstol = _joined(count, dtype, abstol, *(np.fmax(x, np.finfo(dtype).tiny) for x in scaled))
        return replace(batch, u0=u0, p=_joined(count, dtype, batch.p, *added), abstol=abstol)

    def pull(self, batch: Batch, weigh: Weigh) -> Pulled:
        model, count, saves = self.plain.model, len(batch), self.plain.saves(batch.grid)
        gradient = np.zeros((count, model.states + model.parameters), self.plain.dtype)
        for start in range(0, len(self.inputs), self.width):
            inputs = self.inputs[start : start + self.width]
            result = Result.empty(self.request, count, saves)
            self.runner.run(self._batch(batch, inputs), result, 0)
            rows = result.saved.reshape(count, saves, 1 + self.width, -1)
            self._move_ends(result, rows)
            if not start:
                codes = result.counts[:, CODE].copy()
                weights = weigh(rows[:, :, 0], codes)
            codes = np.where(result.success, codes, result.counts[:, CODE])
            # A row that the loss does not read may be NaN, or beyond the end of the trajectory.
            if not np.isfinite(rows).all():
                rows = np.where(weights[:, :, None] == 0, 0, rows)
            gradient[:, inputs] = np.einsum(
                "ktdw,ktw->kd", rows[:, :, 1 : 1 + len(inputs)], weights
            )
        return Pulled(gradient[:, : model.states], gradient[:, model.states :], codes)

    def _move_ends(self, result: Result, rows: Array) -> None:
        """The last row of a terminated trajectory is at a time that moves. Its effect knows how."""
        saving = self.plain.options.saving
        early = np.flatnonzero(result.counts[:, CODE] == ReturnCode.Terminated)
        if saving.end and early.size:
            final = result.final[early].reshape(len(early), 1 + self.width, -1)
            final = final if saving.columns is None else final[..., list(saving.columns)]
            if not np.allclose(final[:, 0], rows[early, -1, 0], rtol=1e-5, atol=1e-12):
                refuse("an effect changes the state at the very time that another ends the solve")
            rows[early, -1] = final


def _joined(count: int, dtype: DType, *parts: Array) -> Array:
    """Side by side. Where all parts are shared by all trajectories, so is the result."""
    parts = tuple(distinct(part) for part in parts)
    rows = max(len(part) for part in parts)
    joined = np.concatenate([spread(part, rows) for part in parts], axis=1, dtype=dtype)
    return spread(joined, count)
