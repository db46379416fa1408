"""Forward mode: a larger model, whose state holds the sensitivities, under error control.

A trajectory carries only a few directions. The others go to copies of it in the same launch, which
share its kernel and fill the lanes that it would leave idle.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.engine import BuiltinRunner
from bridge.engines.interface import (
    CODE,
    SMALLEST_SCALE,
    Array,
    Batch,
    Event,
    Request,
    Result,
    Runner,
    distinct,
    least_abstol,
    spread,
)
from bridge.errors import warn
from bridge.graph import adjoints, derivatives, nodes
from bridge.graph.nodes import ONE, ZERO, Node, apply, is_finite
from bridge.graph.switches import T
from bridge.problems.algorithms import Automatic, StiffAlgorithm
from bridge.sensitivities.effects import FRESH, Augmented, Effects, Switches, refuse
from bridge.sensitivities.tanks import Tanks

# One pass takes as many directions as fit in a state of this size, or in a small one if the method
# may be stiff. The test for a steady state factors the whole of it.
LARGEST, SMALL = 256, 32
# Otherwise stiff passes come in whole vectors of lanes. On reaction networks, more directions than
# this in each lose as much to the processor's cache as they gain by sharing the state's work.
LANES, MOST_STIFF_DIRECTIONS = 8, 4
SCALAR = 24  # states; a lone trajectory with more is quicker in passes, which fill its idle lanes
SUCCESS = int(ReturnCode.Success)

Choose = Callable[[Request, int], Runner]  # for so many trajectories


def _passes(request: Request, inputs: int) -> int:
    fitting, few = (max(1, size // request.model.states - 1) for size in (LARGEST, SMALL))
    if request.options.saving.steady:
        return -(-inputs // few)
    if isinstance(request.algorithm, StiffAlgorithm | Automatic | None):
        fitting = min(fitting, MOST_STIFF_DIRECTIONS)
    else:
        few = fitting
    if request.alone and request.model.states * (1 + inputs) > SCALAR:
        few = 1
    vectors = -(-inputs // (LANES * fitting))
    return -(-inputs // max(few, -(-inputs // (LANES * vectors))))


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
        self.passes = -(-len(inputs) // width) if width else _passes(request, len(inputs))
        self.width = -(-len(inputs) // self.passes)
        # The input of each direction of each pass, or -1.
        self.chosen = np.full((self.passes, self.width), -1)
        self.chosen.flat[: len(inputs)] = inputs
        own, direction = np.divmod(np.arange(len(inputs)), self.width)
        self._places = np.r_[0, own], np.r_[0, 1 + direction]  # passes and blocks of a result's row
        self.carried = model.changed_slots
        for name, roots in model.outputs.items():
            if name.startswith("times") and set(self.carried) & {*adjoints.slots_read(roots, "p")}:
                refuse("an effect changes a parameter that a PresetTimeCallback's times come from")
        parameters = [x - model.states for x in inputs if x >= model.states]
        self.switches = Switches.of(request, [*parameters, *self.carried], guards=True)
        self.steep = False  # whether a slope of f may be infinite
        self.request = self._augmented()
        self.runner = choose(self.request, trajectories * self.passes)

    def _augmented(self) -> Request:
        """The state is u and then S for each direction. `_batch` fills in what is added to p."""
        request, k, watched = self.plain, self.width, len(self.switches.on_state)
        model, options = request.model, request.options
        n, m = model.states, model.parameters
        u = nodes.variables("u", n * (1 + k))
        p = nodes.variables("p", m + 4 + watched * (3 + k) + k * (1 + len(self.carried)))
        added = iter(p[m:])
        seen, settled, direction, span, *headings = islice(added, 4 + watched)
        rests = [list(islice(added, 2 + k)) for _ in headings]
        chosen = list(islice(added, k))
        seeds = {u[i]: {d: u[n * (1 + d) + i] for d in range(k)} for i in range(n)}
        for position, x in enumerate(self.inputs):
            if x >= n:
                d = position % k
                seed = ONE if self.passes == 1 else nodes.as_real(apply("eq", chosen[d], x))
                seeds[p[x - n]] = {d: seed}
        for slot in self.carried:
            seeds[p[slot]] = dict(enumerate(islice(added, k)))
        clocks = span, seen, direction, settled
        inputs = Augmented(u[:n], p, m, seeds, k, self.carried, *clocks, headings, rests)
        tangents = partial(derivatives.tangents, seeds=seeds, limits=True)
        outputs: dict[str, Sequence[Node]] = {
            name: roots if name == "next_stop" else inputs.flat(roots, tangents(roots))
            for name, roots in model.outputs.items()
            if not name.startswith(("condition", "effect", "times", "rhs"))
        }
        outputs["rhs"], outputs["block"] = self._rhs(inputs), inputs.u
        events: list[Event] = []
        effects = Effects(request, inputs, self.switches)
        outputs |= {"opening": effects.opening()} if self.switches.on_time else {}
        for event, named in effects.callbacks():
            outputs |= {name.format(len(events)): roots for name, roots in named.items()}
            events.append(event)
        larger = replace(model, states=len(u), parameters=len(p), outputs={}).extended(outputs, {})
        saving = options.saving
        if saving.columns is not None:
            columns = tuple(n * d + column for d in range(1 + k) for column in saving.columns)
            saving = replace(saving, columns=columns)
        options = replace(options, reltol=np.tile(options.reltol, 1 + k), saving=saving)
        return replace(request, model=larger, options=options, events=tuple(events))

    def _rhs(self, inputs: Augmented) -> list[Node]:
        """Where a state leaves 0, the slope of a root of it is infinite, but its integral is not.

        So just after the start and after an event, such a slope is left out, and error control
        closes in on the instant. If it lasts there is no derivative, and the solve fails.
        """
        rhs = self.plain.model.outputs["rhs"]
        order = nodes.ordered(rhs)
        moving = nodes.dependents(order, inputs.seeds)
        steep = nodes.dependents(order, (x for x in moving if x.op in derivatives.STEEP))
        self.steep = bool(steep)
        # Within sqrt(eps) of the span. With `<`, the engines would take this for a switch.
        lapse = (T - inputs.settled) * math.sqrt(np.finfo(self.plain.dtype).eps)
        later = apply("ne", inputs.span + lapse, inputs.span)
        tangents = derivatives.tangents(rhs, inputs.seeds, limits=True)
        found = inputs.flat(rhs, Tanks(rhs, self.plain.dtype).passed_on(tangents))
        for k in range(len(rhs), len(found)):
            if rhs[k % len(rhs)] in steep and found[k] is not ZERO:
                found[k] = apply("select", apply("or", is_finite(found[k]), later), found[k], 0)
        return self.switches.checked(found, later)

    @cached_property
    def _seeds(self) -> tuple[Array, Array]:
        """For each pass: the sensitivities at the start, and the last slots of p."""
        n, chosen = self.plain.model.states, self.chosen
        watched, rest = len(self.switches.on_state), [FRESH, *[0] * (1 + self.width)]
        marks = np.tile([0] * watched + rest * watched, (self.passes, 1))
        carried = np.array(self.carried, int)[:, None] + n == chosen[:, None]
        last = np.hstack([marks, chosen, carried.reshape(self.passes, -1)])
        return (chosen[..., None] == np.arange(n)).reshape(self.passes, -1), last

    def _batch(self, batch: Batch) -> Batch:
        """With a trajectory for each pass of each."""
        count, dtype = len(batch), self.plain.dtype
        u0, p, abstol, tspan = map(distinct, (batch.u0, batch.p, batch.abstol, batch.tspan))

        def joined(*parts: Array) -> Array:
            """Side by side, from (trajectory or 1, pass or 1, slot). Shared rows stay shared."""
            shared = self.passes == 1 and all(len(x) == 1 for x in parts)
            sizes, at = [x.shape[-1] for x in parts], 0
            rows = np.empty((1 if shared else count, self.passes, sum(sizes)), dtype)
            for part, size in zip(parts, sizes, strict=True):
                rows[..., at : (at := at + size)] = part
            return spread(rows.reshape(-1, at), count * self.passes)

        start, length = tspan[:, None, :1], tspan[:, None, 1:] - tspan[:, None, :1]
        times = start, start, np.copysign(1, length), np.where(np.isinf(length), 1, abs(length))
        size = max(len(u0), len(p))
        # A sensitivity is in units of the state over units of the input.
        sizes = abs(np.hstack([spread(u0, size), spread(p, size)])[:, self.chosen, None])
        own = np.fmax(abstol[:, None, None] / np.fmax(sizes, SMALLEST_SCALE), least_abstol(dtype))
        rows = {
            "u0": joined(u0[:, None], self._seeds[0][None]),
            "p": joined(p[:, None], *times, self._seeds[1][None]),
            "abstol": joined(abstol[:, None], own.reshape(len(own), self.passes, -1)),
        }
        for name in vars(batch).keys() - rows.keys():
            own = distinct(getattr(batch, name))
            own = own if 1 in (len(own), self.passes) else own.repeat(self.passes, axis=0)
            rows[name] = spread(own, count * self.passes)
        return Batch(**rows)

    def solve(self, batch: Batch) -> Result:
        """`saved` is (trajectory, time, 1 + input, column), and `final` (trajectory, 1 + input, u).

        The state comes first, and then its derivatives. Those that could not be had are NaN.
        """
        count, passes = len(batch), self.passes
        each = Result.empty(self.request, count * passes, self.plain.saves(batch.grid))
        self.runner.run(self._batch(batch), each, 0)
        result, codes = self._gathered(each), each.counts[:, CODE].reshape(count, passes)
        lost = ~each.success.reshape(count, passes).all(axis=1)
        if (self.steep or self.switches.on_state) and self.width > 1 and lost.any():
            # One infinite derivative must not take the others of its pass with it.
            result.put(np.flatnonzero(lost), self._singly.solve(batch[np.flatnonzero(lost)]))
        elif (lost & result.success).any():
            warn(
                "The derivatives by some inputs are NaN, since their solve failed with "
                f"{ReturnCode(codes[lost & result.success].max())}. They may be infinite, as that "
                "of a root is at 0."
            )
        return result

    def bound(self, like: Batch, seed: Array) -> Callable[[Batch], Result | None]:
        """`solve` for batches with these very arrays of shared times. It gives only successes."""
        assert isinstance(self.runner, BuiltinRunner)
        own, n, m = self._batch(like), like.u0.shape[1], like.p.shape[1]
        rows, size = np.hstack([own.abstol, own.u0, own.p]), own.u0.shape[1]
        abstol, u0, p = np.split(rows, [size, 2 * size], axis=1)
        own = replace(own, abstol=abstol, u0=u0, p=p)
        each = Result.empty(self.request, len(own), self.plain.saves(like.grid))
        launch, shape = self.runner.bound(own, each, seed), (len(like), self.passes, -1)
        # With the passes first, so that a batch's rows broadcast over them.
        parts = abstol[:, :n], u0[:, :n], p[:, :m]
        abstol, u0, p = (x.reshape(shape).swapaxes(0, 1) for x in parts)
        # For the other abstols, as in `_batch`. NumPy is far quicker on flat arrays.
        places, flat = np.arange(rows.size).reshape(shape), rows.ravel()
        chosen = size + self.chosen + (size - n) * (self.chosen >= n)
        inputs = np.take_along_axis(places, chosen[None], 2).repeat(n)
        states, slopes = np.tile(places[..., :n], self.width).ravel(), places[..., n:size].ravel()
        smallest, least = (np.array(x, rows.dtype) for x in (SMALLEST_SCALE, least_abstol(p.dtype)))
        # Where each row of the result comes from, if all passes succeed.
        each.counts[:, CODE], span = SUCCESS, [like.tspan.tobytes()]
        found, copies = self._gathered(each), []
        for name in ("final", "saved") if self.passes > 1 else ():
            shape, source = getattr(found, name).shape, getattr(each, name)
            source = source.reshape(-1, shape[-1])
            source[:] = np.arange(len(source))[:, None]
            picks = getattr(self._gathered(each), name)[..., 0].astype(np.intp)
            setattr(found, name, np.empty(shape, source.dtype))
            copies.append(partial(source.take, picks, 0, getattr(found, name), "clip"))

        def solve(batch: Batch) -> Result | None:
            if (now := batch.tspan.tobytes()) != span[0]:
                own.p[:], span[0] = self._batch(batch).p, now
            abstol[...], u0[...], p[...] = batch.abstol, batch.u0, batch.p
            flat[slopes] = np.fmax(flat[states] / np.fmax(abs(flat[inputs]), smallest), least)
            if not launch():
                return None
            for copy in copies:
                copy()
            return found

        return solve

    def _gathered(self, each: Result) -> Result:
        """The passes of each trajectory as one. Its state is from a pass that succeeded."""
        passes, blocks = self.passes, 1 + self.width
        final = each.final.reshape(len(each.final), 1, blocks, -1)
        saved = each.saved.reshape(*each.saved.shape[:2], blocks, -1)
        if passes == 1:
            return Result(final[:, 0], each.t_final, each.counts, saved, each.kept)
        best: slice | Array = slice(None, None, passes)
        if np.count_nonzero(each.codes != SUCCESS):
            best = np.arange(len(final))[best] + each.codes.reshape(-1, passes).argmin(axis=1)
            for rows in (final, saved):
                rows[~each.success, :, 1:], rows[::passes, :, 0] = np.nan, rows[best, :, 0]
        own, block = self._places
        split = (x.reshape(len(x) // passes, passes, *x.shape[1:]) for x in (final, saved))
        final, saved = (x[:, own, :, block].transpose(1, 2, 0, 3) for x in split)
        return Result(final[:, 0], each.t_final[best], each.counts[best], saved, each.kept[best])

    @cached_property
    def _singly(self) -> Forward:
        return Forward(self.plain, self.inputs, *self.given, width=1)
