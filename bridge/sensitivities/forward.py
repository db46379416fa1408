"""Forward mode: a larger model, whose state holds the sensitivities, under error control.

A trajectory carries only a few directions. The others go to copies of it in the same launch, which
share its kernel and fill the lanes that it would leave idle.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice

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
from bridge.errors import warn
from bridge.graph import adjoints, derivatives, nodes
from bridge.graph.nodes import ONE, ZERO, Node, apply
from bridge.graph.switches import T
from bridge.problems.algorithms import StiffAlgorithm
from bridge.sensitivities.effects import Augmented, Effects, Switches, is_finite, refuse

# More directions than fit in a state of this size take several passes. A stiff method factors a
# matrix of that size, and so does the test for a steady state.
LARGEST_EXPLICIT, LARGEST_IMPLICIT = 256, 32

Choose = Callable[[Request, int], Runner]  # for so many trajectories


class Forward:
    """Sensitivities by some inputs, which are numbered through u0 and then p.

    The Model's output `times{k}` has those of preset callback k, if they move with the inputs.
    """

    def __init__(
        self,
        request: Request,
        inputs: Sequence[int],
        trajectories: int,
        choose: Choose,
        width: int | None = None,
    ) -> None:
        self.plain, self.inputs, self.given = request, inputs, (trajectories, choose)
        model = request.model
        explicit = request.algorithm and not isinstance(request.algorithm, StiffAlgorithm)
        roomy = explicit and not request.options.saving.steady
        most = max(1, (LARGEST_EXPLICIT if roomy else LARGEST_IMPLICIT) // model.states - 1)
        self.passes = -(-len(inputs) // (width or most))
        self.width = -(-len(inputs) // self.passes)
        # The input of each direction of each pass, or -1.
        self.chosen = np.full((self.passes, self.width), -1)
        self.chosen.flat[: len(inputs)] = inputs
        effects = (name for name in model.outputs if name.startswith("effect"))
        self.carried = sorted(set(chain.from_iterable(changed_by(model, x) for x in effects)))
        for name, roots in model.outputs.items():
            if name.startswith("times") and set(self.carried) & {*adjoints.slots_read(roots, "p")}:
                refuse("an effect changes a parameter that a PresetTimeCallback's times come from")
        parameters = [x - model.states for x in inputs if x >= model.states]
        self.switches = Switches.of(request, [*parameters, *self.carried])
        self.steep = False  # whether a slope of f may be infinite
        self.request = self._augmented()
        self.runner = choose(self.request, trajectories * self.passes)

    def _augmented(self) -> Request:
        """The state is u and then S for each direction. `_batch` fills in what is added to p."""
        request, k, watched = self.plain, self.width, len(self.switches.on_state)
        model, options = request.model, request.options
        n, m = model.states, model.parameters
        u = nodes.variables("u", n * (1 + k))
        p = nodes.variables("p", m + 4 + watched + k * (1 + len(self.carried)))
        added = iter(p[m:])
        seen, settled, direction, span, *headings = islice(added, 4 + watched)
        chosen = list(islice(added, k))
        seeds = {u[i]: {d: u[n * (1 + d) + i] for d in range(k)} for i in range(n)}
        for position, x in enumerate(self.inputs):
            if x >= n:
                d = position % k
                seed = ONE if self.passes == 1 else nodes.as_real(apply("eq", chosen[d], x))
                seeds[p[x - n]] = {d: seed}
        for slot in self.carried:
            seeds[p[slot]] = dict(enumerate(islice(added, k)))
        inputs = Augmented(u[:n], p, m, seeds, k, self.carried, seen, direction, settled, headings)
        outputs: dict[str, Sequence[Node]] = {
            name: roots if name == "next_stop" else inputs.differentiated(roots)
            for name, roots in model.outputs.items()
            if not name.startswith(("condition", "effect", "times", "rhs"))
        }
        outputs["rhs"] = self._rhs(inputs, span)
        events: list[Event] = []
        for event, named in Effects(request, inputs, self.switches).callbacks():
            outputs |= {name.format(len(events)): roots for name, roots in named.items()}
            events.append(event)
        larger = replace(model, states=len(u), parameters=len(p), outputs={}).extended(outputs, {})
        saving = options.saving
        if saving.columns is not None:
            columns = tuple(n * d + column for d in range(1 + k) for column in saving.columns)
            saving = replace(saving, columns=columns)
        options = replace(options, reltol=np.tile(options.reltol, 1 + k), saving=saving)
        return replace(request, model=larger, options=options, events=tuple(events))

    def _rhs(self, inputs: Augmented, span: Node) -> list[Node]:
        """Where a state leaves 0, the slope of a root of it is infinite, but its integral is not.

        So just after the start and after an event, such a slope is left out, and error control
        closes in on the instant. If it lasts there is no derivative, and the solve fails.
        """
        rhs = self.plain.model.outputs["rhs"]
        order, steep = nodes.ordered(rhs), set[Node]()
        for node in filter(adjoints.dependents(order, inputs.seeds).__contains__, order):
            if node.op in derivatives.STEEP or not steep.isdisjoint(node.args):
                steep.add(node)
        self.steep = bool(steep)
        # Within sqrt(eps) of the span. With `<`, the engines would take this for a switch.
        lapse = (T - inputs.settled) * math.sqrt(np.finfo(self.plain.dtype).eps)
        later, found = apply("ne", span + lapse, span), inputs.differentiated(rhs)
        for k in range(len(rhs), len(found)):
            if rhs[k % len(rhs)] in steep and found[k] is not ZERO:
                found[k] = apply("select", apply("or", is_finite(found[k]), later), found[k], 0)
        return found

    def _batch(self, batch: Batch) -> Batch:
        """With a trajectory for each pass of each."""
        n, dtype, chosen = self.plain.model.states, self.plain.dtype, self.chosen
        start, end = distinct(batch.tspan).T[:, :, None, None]
        span = np.where(np.isinf(end), 1, abs(end - start))
        headings = np.zeros((1, 1, len(self.switches.on_state)))
        carried = np.array(self.carried, int)[:, None] + n == chosen[:, None]
        added = start, start, np.where(end < start, -1, 1), span, headings, chosen[None]
        u0, p, abstol = (distinct(x)[:, None] for x in (batch.u0, batch.p, batch.abstol))
        # A sensitivity is in units of the state over units of the input.
        values = _joined(dtype, u0, p, np.ones((1, 1, 1)))[:, 0, chosen, None]
        scaled = abstol[:, None] / np.fmax(abs(values), SMALLEST_SCALE)
        parts = {
            "u0": (u0, (chosen[..., None] == np.arange(n))[None]),
            "p": (p, *added, carried[None]),
            "abstol": (abstol, np.fmax(scaled, np.finfo(dtype).tiny)),
        }
        count, rows = len(batch), {}
        for name, own in parts.items():
            joined = _joined(dtype, *own)
            each = joined if self.passes == 1 else spread(joined, count)
            rows[name] = spread(each.reshape(-1, joined.shape[2]), count * self.passes)
        copies = batch if self.passes == 1 else batch[np.arange(count).repeat(self.passes)]
        return replace(copies, **rows)

    def solve(self, batch: Batch) -> Result:
        """`saved` is (trajectory, time, 1 + input, column), and `final` (trajectory, 1 + input, u).

        The state comes first, and then its derivatives. Those that could not be had are NaN.
        """
        count, passes, saves = len(batch), self.passes, self.plain.saves(batch.grid)
        each = Result.empty(self.request, count * passes, saves)
        self.runner.run(self._batch(batch), each, 0)
        codes, failed = each.counts[:, CODE].reshape(count, passes), ~each.success
        best = np.arange(count) * passes + codes.argmin(axis=1) if passes > 1 else slice(None)

        def gathered(array: Array) -> Array:
            blocks = array.reshape(*array.shape[:2], 1 + self.width, -1)
            if passes == 1:
                return blocks
            blocks[failed, :, 1:] = np.nan
            slopes = blocks[:, :, 1:].reshape(count, passes, -1, *blocks[0, 0, 1:].shape)
            slopes = slopes.swapaxes(1, 2).reshape(count, -1, self.chosen.size, blocks.shape[3])
            return np.concatenate([blocks[best, :, :1], slopes[:, :, : len(self.inputs)]], axis=2)

        final, saved = gathered(each.final[:, None])[:, 0], gathered(each.saved)
        result = Result(final, each.t_final[best], each.counts[best], saved, each.kept[best])
        lost = failed.reshape(count, passes).any(axis=1)
        if self.steep and self.width > 1 and lost.any():
            # One infinite derivative must not take the others of its pass with it.
            result.put(np.flatnonzero(lost), self._singly.solve(batch[np.flatnonzero(lost)]))
        elif (lost & result.success).any():
            warn(
                "The derivatives by some inputs are NaN, since their solve failed with "
                f"{ReturnCode(codes[lost & result.success].max())}. They may be infinite, as that "
                "of a root is at 0."
            )
        return result

    @cached_property
    def _singly(self) -> Forward:
        return Forward(self.plain, self.inputs, *self.given, width=1)


def _joined(dtype: DType, *parts: Array) -> Array:
    """Side by side, from arrays of (trajectory or 1, pass or 1, ...)."""
    leading = [max(x.shape[axis] for x in parts) for axis in (0, 1)]
    sizes = [math.prod(x.shape[2:]) for x in parts]
    joined, start = np.empty((*leading, sum(sizes)), dtype), 0
    for part, size in zip(parts, sizes, strict=True):
        joined[..., start : (start := start + size)] = part.reshape(*part.shape[:2], size)
    return joined
