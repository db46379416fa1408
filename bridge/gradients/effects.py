"""The jumps of sensitivities at switches and events, as callbacks on the augmented state.

With T the time of an event and a its effect, S becomes a'(S + f dT) - f(a) dT: Hiskens and Pai,
"Trajectory sensitivity analysis of hybrid systems", IEEE Trans. Circuits and Systems I 47 (2000).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from bridge.engines.interface import Event, Request
from bridge.errors import BridgeValueError
from bridge.graph import adjoints, derivatives, jumps, nodes
from bridge.graph.derivatives import Tangent
from bridge.graph.nodes import ONE, ZERO, Node, apply
from bridge.graph.switches import DIRECTION, HOLD, T

MOST_WATCHED = 64  # switches on the state, each of which becomes a callback


def refuse(reason: str) -> NoReturn:
    raise BridgeValueError(f"There is no gradient to give: {reason}.")


@dataclass(frozen=True)
class Switches:
    """Those in `rhs` that make sensitivities jump."""

    rhs: list[Node]  # spelled out
    on_time: list[Node]  # held between stops, at times that move with p
    on_state: list[Node]

    @classmethod
    def of(cls, request: Request, parameters: Sequence[int]) -> Switches:
        model = request.model
        u = nodes.variables("u", model.states)
        rhs = jumps.spelled_out(model.outputs["rhs"])
        found = jumps.switches(rhs, [*u, *(nodes.variable("p", slot) for slot in parameters)])
        order = nodes.ordered(found)
        free, held = jumps.sloped(order, [*u, T]), jumps.sloped(order, [HOLD])
        on_state = [x for x in found if not free.isdisjoint(x.args)]
        on_time = [x for x in found if free.isdisjoint(x.args) and not held.isdisjoint(x.args)]
        return cls(rhs, on_time, on_state)


@dataclass(frozen=True)
class Augmented:
    """The inputs of a model that carries sensitivities in some directions."""

    u: list[Node]
    p: list[Node]  # the model's own, and then those added
    own: int  # how many of those are the model's
    seeds: Mapping[Node, Tangent]
    directions: int
    carried: Sequence[int]  # the slots of p that effects change, whose tangents are held in p
    seen: Node  # the time of the last event, which tells on which side of its switches f is
    direction: Node

    def tangents(self) -> list[Tangent]:
        return [self.seeds[x] for x in self.u]

    def flat(self, values: Sequence[Node], tangents: Sequence[Tangent]) -> list[Node]:
        """The values, and then their tangents in one direction after another."""
        return [*values, *(x.get(d, ZERO) for d in range(self.directions) for x in tangents)]

    def differentiated(self, roots: Sequence[Node]) -> list[Node]:
        return self.flat(roots, derivatives.tangents(roots, self.seeds))


class Effects:
    def __init__(
        self, request: Request, inputs: Augmented, switches: Switches, presets: Mapping[int, Node]
    ) -> None:
        """`presets` has the times of each preset callback that takes them from p."""
        self.request, self.inputs, self.switches, self.presets = request, inputs, switches, presets
        self.outputs, self.eps = request.model.outputs, float(np.finfo(request.dtype).eps)
        self.timed = "next_stop" in self.outputs and bool(
            switches.on_time or switches.on_state or request.events
        )
        # f as effects see it, which have neither `hold` nor `direction`.
        self.now = {DIRECTION: inputs.direction}
        if "next_stop" in self.outputs:
            reach = self.half_way(inputs.seen, _size(inputs.seen) + 1)
            self.now[HOLD] = inputs.seen + inputs.direction * reach

    def callbacks(self) -> Iterator[tuple[Event, dict[str, list[Node]]]]:
        """Each with its outputs, by names in which {} stands for its number."""
        switches, inputs = self.switches, self.inputs
        passed = self.time_jump() if self.timed else inputs.tangents()
        first = dict(zip(self.flat(inputs.tangents()), self.flat(passed), strict=True))
        for number, event in enumerate(self.request.events):
            outputs, shift = {}, self.shift(number, event)
            if event.kind != "preset":
                outputs["condition{}"] = list(self.outputs[f"condition{number}"])
            for name in ("effect{}", "effect{}_down"):
                if effect := self.outputs.get(name.format(number)):
                    new = self.event_jump(effect, shift)
                    outputs[name] = (
                        jumps.replaced(new, {**first, inputs.seen: T}) if self.timed else new
                    )
            yield event, outputs
        if self.timed:
            p = [T if x is inputs.seen else x for x in inputs.p]
            due = nodes.as_real(self.is_due())
            effect = (*self.flat(passed), *p, ZERO)
            yield Event("discrete", False, False), {"condition{}": [due], "effect{}": list(effect)}
        if len(switches.on_state) > MOST_WATCHED:
            refuse(
                f"f may jump at {len(switches.on_state)} conditions on the state, and at most "
                f"{MOST_WATCHED} can be watched. Write kinks with np.maximum, np.minimum or abs"
            )
        for position in range(len(switches.on_state)):
            yield Event("continuous", False, False), self.state_jump(position)

    def flat(self, tangents: Sequence[Tangent]) -> list[Node]:
        return self.inputs.flat(self.inputs.u, tangents)

    def next_stop(self, time: Node) -> Node:
        at = {T: time, DIRECTION: self.inputs.direction}
        return nodes.substitute(self.outputs["next_stop"], at)[0]

    def half_way(self, time: Node, most: Node) -> Node:
        return _smaller(0.5 * _size(self.next_stop(time) - time), most)

    def is_due(self) -> Node:
        direction = self.inputs.direction
        return apply("le", direction * self.next_stop(self.inputs.seen), direction * T)

    def rhs(self) -> list[Node]:
        if "mass" in self.outputs:
            refuse("with a singular mass_matrix, no switch or event may move with u0 or p")
        return self.switches.rhs

    def slope(self) -> list[Node]:
        return nodes.substitute(self.rhs(), self.now)

    def rate(self, condition: Node, slope: Sequence[Node]) -> Node:
        rates = dict(zip(self.inputs.u, slope, strict=True))
        return derivatives.along([condition], {**rates, T: ONE})[0]

    def delay(self, condition: Node, rate: Node) -> Tangent:
        """How the time moves at which the condition is zero."""
        (tangent,) = derivatives.tangents([condition], self.inputs.seeds)
        return {d: -x / rate for d, x in tangent.items()}

    def shift(self, number: int, event: Event) -> Tangent:
        """How the time of one of the user's callbacks moves."""
        seeds = self.inputs.seeds
        if event.kind == "preset":
            if number not in self.presets:
                return {}
            time = nodes.load(self.presets[number], nodes.variable("event_index"))
            return derivatives.tangents([time], seeds)[0]
        (condition,) = self.outputs[f"condition{number}"]
        order = nodes.ordered([condition])
        if event.kind == "discrete":
            if condition in adjoints.dependents(order, seeds):
                refuse(
                    "a DiscreteCallback whose condition reads u or p fires at whichever step comes "
                    "next, so its time has no derivative. Use a ContinuousCallback, or a "
                    "PresetTimeCallback whose times are a function of p"
                )
            return {}
        if jumps.switches(jumps.spelled_out([condition]), [*self.inputs.u, T]):
            refuse("a ContinuousCallback's condition must be continuous, and this one may jump")
        if condition not in adjoints.dependents(order, seeds):
            return {}
        return self.delay(condition, self.rate(condition, self.slope()))

    def event_jump(self, effect: Sequence[Node], shift: Tangent) -> list[Node]:
        inputs, n = self.inputs, len(self.inputs.u)
        u, p, ends = effect[:n], effect[n:-1], effect[-1]
        arriving = _plus(inputs.tangents(), self.slope(), shift) if shift else inputs.tangents()
        seeds = {**inputs.seeds, **dict(zip(inputs.u, arriving, strict=True)), T: shift}
        found = derivatives.tangents([*u, *(p[slot] for slot in inputs.carried)], seeds)
        leaving = found[:n]
        if shift:
            new = dict(zip([*inputs.u, *inputs.p[: inputs.own]], [*u, *p], strict=True))
            leaving = _plus(leaving, [-x for x in jumps.replaced(self.slope(), new)], shift)
        # What is saved at a terminating event is the state on arrival, which moves with its time.
        pairs = zip(self.flat(arriving), inputs.flat(u, leaving), strict=True)
        state = [apply("select", ends, a, b) for a, b in pairs]
        held = {
            inputs.seeds[inputs.p[slot]][d]: tangent.get(d, ZERO)
            for slot, tangent in zip(inputs.carried, found[n:], strict=True)
            for d in range(inputs.directions)
        }
        return [*state, *p, *(held.get(x, x) for x in inputs.p[inputs.own :]), ends]

    def time_jump(self) -> list[Tangent]:
        """The sensitivities beyond the switches on time that fall now, if any do."""
        inputs, moving = self.inputs, self.switches.on_time
        tangents = inputs.tangents()
        if not moving:
            return tangents
        rhs, due = self.rhs(), self.is_due()
        near = math.sqrt(self.eps) * (_size(T) + _size(inputs.seen))
        back, on = _smaller(0.5 * _size(T - inputs.seen), near), self.half_way(T, near)
        points = [
            {HOLD: time, DIRECTION: inputs.direction}
            for time in (T, T - inputs.direction * back, T + inputs.direction * on)
        ]
        every = set(jumps.switches(rhs, [HOLD]))

        def sides(roots: Sequence[Node], count: int) -> list[Node]:
            return jumps.on_sides(roots, every - set(moving[count:]), set(moving[count:]), *points)

        for count, switch in enumerate(moving):
            level = jumps.argument(switch)
            delay = self.delay(level, derivatives.along([level], {HOLD: ONE})[0])
            delay = dict(zip(delay, sides(list(delay.values()), count), strict=True))
            pairs = zip(sides(rhs, count), sides(rhs, count + 1), strict=True)
            change = [ZERO if a is b else apply("select", due, a - b, 0) for a, b in pairs]
            tangents = _plus(tangents, change, delay)
        return tangents

    def state_jump(self, position: int) -> dict[str, list[Node]]:
        inputs, watched = self.inputs, self.switches.on_state
        switch, variables = watched[position], [*inputs.u, T]
        guard, *operands = nodes.substitute([jumps.guard(switch), *switch.args], self.now)
        # Points a little to each side of the surface, further than the event's time is in doubt.
        (normal,) = derivatives.jacobian([guard], variables)
        steepness = sum(map(_size, normal.values()), ZERO)
        offset = sum((_size(x) for x in operands if x.kind == "real"), ZERO) / steepness
        below, above, speeds = dict(self.now), dict(self.now), [*self.slope(), ONE]
        for k, slope in normal.items():
            size = _size(variables[k]) + _size(speeds[k]) * (_size(T) + 1e-9) + offset
            nudge = apply("copysign", self.eps**0.7 * size + 1e-30, slope)
            below[variables[k]], above[variables[k]] = variables[k] - nudge, variables[k] + nudge
        outputs = {"condition{}": [guard]}
        for name, points in (("effect{}", (below, above)), ("effect{}_down", (above, below))):
            first, before, after, last = (
                jumps.on_sides(self.rhs(), set(watched[:k]), set(watched[k:]), self.now, *points)
                for k in (0, position, position + 1, len(watched))
            )
            rate = self.rate(guard, first)
            # Where f pushes back from the far side, the state slides along the surface, and these
            # jumps do not describe that. NaN ends the trajectory.
            slides = apply("lt", rate * self.rate(guard, last), 0)
            delay = self.delay(guard, apply("select", slides, math.nan, rate))
            change = [ZERO if a is b else a - b for a, b in zip(before, after, strict=True)]
            outputs[name] = [*self.flat(_plus(inputs.tangents(), change, delay)), *inputs.p, ZERO]
        return outputs


def _plus(tangents: Sequence[Tangent], change: Sequence[Node], delay: Tangent) -> list[Tangent]:
    """tangents + change * delay. Where nothing changes, the delay may be undefined."""
    result = []
    for tangent, x in zip(tangents, change, strict=True):
        terms = {d: apply("select", apply("eq", x, 0), 0, x * rate) for d, rate in delay.items()}
        added = {d: tangent.get(d, ZERO) + term for d, term in terms.items() if term is not ZERO}
        result.append(tangent | added)
    return result


def _size(x: Node) -> Node:
    return apply("abs", x)


def _smaller(a: Node, b: Node) -> Node:
    return apply("select", apply("lt", a, b), a, b)
