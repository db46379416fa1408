"""The jumps of sensitivities at switches and events, as callbacks on the augmented state.

With T the time of an event and a its effect, S becomes a'(S + f dT) - f(a) dT: Hiskens and Pai,
"Trajectory sensitivity analysis of hybrid systems", IEEE Trans. Circuits and Systems I 47 (2000).
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import NoReturn

import numpy as np

from bridge.engines.interface import Event, Request
from bridge.errors import BridgeValueError
from bridge.graph import derivatives, discontinuities, feedback, nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.derivatives import Tangent
from bridge.graph.discontinuities import level_of, on_sides, put_on, sloped, spelled_out
from bridge.graph.nodes import ONE, ZERO, Node, any_of, apply, is_finite, lesser
from bridge.graph.switches import DIRECTION, HOLD, T

MOST_WATCHED = 64  # switches on the state, each of which becomes a callback
ROUNDINGS = 16  # within which a level is 0 at its stop
LEFT = 2  # as a heading: an event has left the state on the surface, so that no crossing will show
# A switch's phase, if not 0: in the first step, on its level, and just beyond that.
FRESH, RESTING, RELEASED = -1, 1, 2
Point = Mapping[Node, Node]  # what replaces some inputs


def refuse(reason: str) -> NoReturn:
    raise BridgeValueError(f"There is no gradient to give: {reason}.")


@dataclass(frozen=True)
class Switches:
    """Those in `rhs` that make sensitivities jump."""

    rhs: list[Node]  # spelled out
    on_time: list[Node]  # held between stops, at times that move with p
    on_state: list[Node]
    lost: Node  # whether a guard holds that is not among those, so that a jump may be missed

    @classmethod
    def of(cls, request: Request, parameters: Sequence[int], guards: bool = False) -> Switches:
        """With `guards`, those are watched too if they can be."""
        model = request.model
        u = nodes.variables("u", model.states)
        rhs, lost = discontinuities.with_inequalities(spelled_out(model.outputs["rhs"]), guards)
        moving = [*u, *(nodes.variable("p", slot) for slot in parameters)]
        every = nodes.ordered(chain(*model.outputs.values()))
        if any(x.op == "loop" and x.attr[2] == "jumping" for x in sloped(every, moving)):
            refuse(
                "the model may jump inside a loop, as a bisection does. Use a root finder of "
                "SciPy's, split an integral at its jumps, or write a `for` loop"
            )
        found = discontinuities.switches(rhs, moving, tested=True)
        order = nodes.ordered(found)
        free, held = sloped(order, [*u, T]), sloped(order, [HOLD])
        on_state = [x for x in found if not free.isdisjoint(x.args)]
        on_time = [x for x in found if free.isdisjoint(x.args) and not held.isdisjoint(x.args)]
        if guards and on_state and (len(on_state) > MOST_WATCHED or "mass" in model.outputs):
            return cls.of(request, parameters)
        return cls(rhs, on_time, on_state, lost)

    def checked(self, rhs: Sequence[Node], later: Node) -> list[Node]:
        """So that the solve fails where it is `lost`, if that is `later` than its start."""
        return [apply("select", apply("and", self.lost, later), math.nan, rhs[0]), *rhs[1:]]


@dataclass(frozen=True)
class Augmented:
    """The inputs of a model that carries sensitivities in some directions."""

    u: list[Node]
    p: list[Node]  # the model's own, and then those added
    own: int  # how many of those are the model's
    seeds: Mapping[Node, Tangent]
    directions: int
    carried: Sequence[int]  # the slots of p that effects change, whose tangents are held in p
    span: Node  # of time
    seen: Node  # the time of the last event, which tells on which side of its switches f is
    direction: Node
    settled: Node  # the same, or just beyond it, with the switches on the state among the events
    headings: Sequence[Node]  # for each of those: 1 or -1 as its guard is being crossed, or else 0
    rests: Sequence[Sequence[Node]] = ()  # and its phase, its level at rest, and that one's tangent

    def tangents(self) -> list[Tangent]:
        return [self.seeds[x] for x in self.u]

    def flat(self, values: Sequence[Node], tangents: Sequence[Tangent]) -> list[Node]:
        """The values, and then their tangents in one direction after another."""
        return [*values, *(x.get(d, ZERO) for d in range(self.directions) for x in tangents)]


class Effects:
    def __init__(self, request: Request, inputs: Augmented, switches: Switches) -> None:
        self.request, self.inputs, self.switches = request, inputs, switches
        self.outputs, self.eps = request.model.outputs, float(np.finfo(request.dtype).eps)
        self.timed = "next_stop" in self.outputs and bool(
            switches.on_time or switches.on_state or request.events
        )
        # f as effects see it, which have neither `hold` nor `direction`.
        self.now = {DIRECTION: inputs.direction}
        if "next_stop" in self.outputs:
            reach = self.half_way(inputs.seen, _size(inputs.seen) + 1)
            self.now[HOLD] = inputs.seen + inputs.direction * reach
        self.guards = nodes.substitute([*map(discontinuities.guard, switches.on_state)], self.now)
        self.levels = nodes.substitute([*map(level_of, switches.on_state)], self.now)
        pairs = zip(self.guards, derivatives.sways(self.guards, len(inputs.u)), strict=True)
        self.on_level = [apply("le", _size(x), self.eps * sway) for x, sway in pairs]
        self.speeds = self.rates(self.levels, self.now) if self.levels else []
        # One with another inside it follows that, and its level may jump.
        insides = (set(nodes.ordered(x.args)) for x in switches.on_state)
        self.may_rest = [k for k, x in enumerate(insides) if x.isdisjoint(switches.on_state)]

    def callbacks(self) -> Iterator[tuple[Event, dict[str, list[Node]]]]:
        """Each with its outputs, by names in which {} stands for its number."""
        switches, inputs = self.switches, self.inputs
        passed = self.time_jump() if self.timed else inputs.tangents()
        first = dict(zip(self.flat(inputs.tangents()), self.flat(passed), strict=True))
        clocks = {inputs.seen: T, inputs.settled: T}
        for number, event in enumerate(self.request.events):
            outputs = {}
            if event.kind != "preset":
                outputs["condition{}"] = list(self.outputs[f"condition{number}"])
            up = self.outputs.get(f"effect{number}")
            # f may switch on the very surface of the condition, so the side of arrival matters.
            sided = event.kind == "continuous" and switches.on_state
            down = self.outputs.get(f"effect{number}_down", up if sided and event.down else None)
            for name, effect, heading in (("effect{}", up, ONE), ("effect{}_down", down, -ONE)):
                if effect:
                    nudges = self.nudges(outputs["condition{}"], [heading]) if sided else {}
                    side = self.now | {x: x - nudge for x, nudge in nudges.items()}
                    new = self.event_jump(effect, self.shift(number, event, side), side)
                    outputs[name] = nodes.substitute(new, first | clocks)
            yield event, outputs
        discrete = Event("discrete", False, False)
        if self.timed:
            new = self.effect(self.flat(passed), clocks | self.marks(clocks))
            yield discrete, {"condition{}": [nodes.as_real(self.is_due())], "effect{}": new}
        if len(switches.on_state) > MOST_WATCHED:
            refuse(
                f"f may jump at {len(switches.on_state)} conditions on the state, and at most "
                f"{MOST_WATCHED} can be watched. Write kinks with np.maximum, np.minimum or abs"
            )
        # These only note their crossings. One effect then passes all that fall together.
        idle = discontinuities.equalities(switches.rhs) if self.guards else ()
        for k in (k for k, x in enumerate(switches.on_state) if x not in idle):
            slot, phase = inputs.headings[k], inputs.rests[k][0]
            notes = (apply("select", apply("eq", slot, LEFT), slot, x) for x in (ONE, -ONE))
            rise, fall = (self.effect(self.flat(inputs.tangents()), {slot: x}) for x in notes)
            guard = apply("select", apply("le", phase, 0), self.guards[k], 1)
            outputs = {"condition{}": [guard], "effect{}": rise, "effect{}_down": fall}
            yield Event("continuous", False, False), outputs
        if self.guards:
            noted = apply("ne", sum(map(_size, inputs.headings), ZERO), 0)
            yield discrete, {"condition{}": [nodes.as_real(noted)], "effect{}": self.state_jump()}
            yield discrete, self.departure()

    def effect(self, state: Sequence[Node], changed: Point) -> list[Node]:
        return [*state, *(changed.get(x, x) for x in self.inputs.p), ZERO]

    def flat(self, tangents: Sequence[Tangent]) -> list[Node]:
        return self.inputs.flat(self.inputs.u, tangents)

    def next_stop(self, time: Node) -> Node:
        at = {T: time, DIRECTION: self.inputs.direction}
        return nodes.substitute(self.outputs["next_stop"], at)[0]

    def half_way(self, time: Node, most: Node) -> Node:
        return lesser(most, 0.5 * _size(self.next_stop(time) - time))

    def is_due(self) -> Node:
        direction = self.inputs.direction
        return apply("le", direction * self.next_stop(self.inputs.seen), direction * T)

    def rhs(self) -> list[Node]:
        if "mass" in self.outputs:
            refuse("with a singular mass_matrix, no switch or event may move with u0 or p")
        return self.switches.rhs

    def slope(self, point: Point) -> list[Node]:
        return nodes.substitute(self.rhs(), point)

    def rates(self, roots: Sequence[Node], point: Point) -> list[Node]:
        slope = dict(zip(self.inputs.u, self.slope(point), strict=True))
        return derivatives.along(roots, {**slope, T: ONE})

    def delay(self, condition: Node, rate: Node) -> Tangent:
        """How the time moves at which the condition is zero."""
        (tangent,) = derivatives.tangents([condition], self.inputs.seeds)
        return {d: -x / rate for d, x in tangent.items()}

    def shift(self, number: int, event: Event, side: Point) -> Tangent:
        """How the time of one of the user's callbacks moves."""
        seeds = self.inputs.seeds
        if event.kind == "preset":
            times = nodes.pack(self.outputs.get(f"times{number}", [ZERO]))
            time = nodes.load(times, nodes.variable("event_index"))
            return derivatives.tangents([time], seeds)[0]
        (condition,) = self.outputs[f"condition{number}"]
        moves = condition in nodes.dependents(nodes.ordered([condition]), seeds)
        if not (moves or (event.kind == "discrete" and "triggered" in self.outputs)):
            return {}
        if event.kind == "discrete":
            refuse(
                "the time of a DiscreteCallback that tests u or p has no derivative, nor has that "
                "of PositiveDomain or TerminateSteadyState. Use a ContinuousCallback, a "
                "PresetTimeCallback whose times are a function of p, isoutofdomain or a "
                "SteadyStateProblem"
            )
        (condition,), u = spelled_out([condition]), self.inputs.u
        guards = list(map(discontinuities.guard, discontinuities.switches([condition], [*u, T])))
        rate, *rates = self.rates([condition, *guards], side)
        # Unless it has run into zero, it has jumped across, at the switch that is nearest in time.
        reach = derivatives.sways([condition], len(u))[0] + _size(rate * T)
        met = apply("le", _size(condition), math.sqrt(self.eps) * reach)
        least = apply("select", apply("and", met, apply("ne", rate, 0)), -1, math.inf)
        delay = self.delay(condition, self.unless_touching(condition, rate))
        for guard, rate in zip(guards, rates, strict=True):
            nearer, own = apply("lt", _size(guard / rate), least), self.delay(guard, rate)
            least = apply("select", nearer, _size(guard / rate), least)
            for d in own | delay:
                delay[d] = apply("select", nearer, own.get(d, ZERO), delay.get(d, ZERO))
        return delay

    def unless_touching(self, condition: Node, rate: Node) -> Node:
        """NaN where a state runs out by a root, as a tank does. The delay is then 0 / 0."""
        rooted = feedback.under_roots(self.request.model.plain_rhs, guarded=True)
        for x in (self.inputs.u[k] for k in slots_read([condition], "u") if k in rooted):
            dry = [apply("eq", y, 0) for y in nodes.substitute([condition, rate], {x: ZERO})]
            dry.append(apply("le", x, 1e-4 * _size(self.rates([x], self.now)[0] * T)))
            rate = apply("select", nodes.all_of(dry), math.nan, rate)
        return rate

    def event_jump(self, effect: Sequence[Node], shift: Tangent, side: Point) -> list[Node]:
        inputs, n = self.inputs, len(self.inputs.u)
        u, p, ends = effect[:n], effect[n:-1], effect[-1]
        slope = self.slope(side) if shift else [ZERO] * n
        arriving = _plus(inputs.tangents(), slope, shift)
        seeds = {**inputs.seeds, **dict(zip(inputs.u, arriving, strict=True)), T: shift}
        roots = [*u, *(p[slot] for slot in inputs.carried)]
        found = derivatives.tangents(roots, seeds, limits=True)
        leaving = found[:n]
        new = dict(zip([*inputs.u, *inputs.p[: inputs.own]], [*u, *p], strict=True))
        if shift:
            leaving = _plus(leaving, [-x for x in nodes.substitute(slope, new)], shift)
        # The state that a terminating event leaves is at a time that moves.
        pairs = zip(inputs.flat(u, found[:n]), inputs.flat(u, leaving), strict=True)
        state = [apply("select", ends, a, b) for a, b in pairs]
        held = {
            inputs.seeds[inputs.p[slot]][d]: tangent.get(d, ZERO)
            for slot, tangent in zip(inputs.carried, found[n:], strict=True)
            for d in range(inputs.directions)
        }
        held |= self.marks(new)
        return [*state, *p, *(held.get(x, x) for x in inputs.p[inputs.own :]), ends]

    def marks(self, new: Point) -> dict[Node, Node]:
        """After an event: the rests, and LEFT on a surface that the state was not running into."""
        levels, rates, found = self.levels, self.speeds, self.resting()
        lands = nodes.substitute(self.on_level, new)
        sways = derivatives.sways(levels, len(self.inputs.u))
        for k, level in enumerate(nodes.substitute(levels, new)):
            near = math.sqrt(self.eps) * (sways[k] + _size(rates[k] * T))
            put = apply("or", apply("eq", rates[k], 0), apply("lt", near, _size(level - levels[k])))
            slot, phase = self.inputs.headings[k], self.inputs.rests[k][0]
            found[phase] = apply("select", apply("eq", level, levels[k]), found.get(phase, ZERO), 0)
            left = nodes.all_of([lands[k], put, apply("le", found[phase], 0)])
            found[slot] = apply("select", left, LEFT, slot)
        return found

    def resting(self) -> dict[Node, Node]:
        """The slots of the rests, with those begun whose state stands still on the level."""
        found, slots, begun = {}, self.inputs.rests, nodes.const(RESTING)
        tangents = derivatives.tangents(self.levels, self.inputs.seeds)
        for k in self.may_rest:
            rests = apply("and", self.on_level[k], apply("eq", self.speeds[k], 0))
            lifts = (tangents[k].get(d, ZERO) for d in range(self.inputs.directions))
            for slot, x in zip(slots[k], (begun, self.levels[k], *lifts), strict=True):
                found[slot] = apply("select", rests, x, slot)
        return found

    def departure(self) -> dict[str, list[Node]]:
        """A switch that rests on its level never crosses it, and its delay is 0 / 0 as it leaves.

        But whatever releases it, the level then grows as a power of the lapse, so that the delay
        tends to that of the release. Steps close in on that instant, and the jump comes just after.
        """
        inputs, changed, back = self.inputs, self.resting(), dict[Node, Node]()
        tangents, after, too_far = inputs.tangents(), self.slope(self.now), []
        # The longest step across the release, and a lapse that dwarfs its error but does not show.
        # Their ratio is the relative error of the jump.
        scale, tick = lesser(_size(T) + 1e-3 * inputs.span, inputs.span), 16 * self.eps * _size(T)
        instant, lapse = self.eps**0.8 * scale + tick, self.eps**0.45 * scale + 4 * tick
        step, sways = _size(nodes.variable("dt")), derivatives.sways(self.levels, len(inputs.u))
        since, clock = inputs.direction * (T - inputs.settled), inputs.settled
        for k in reversed(self.may_rest):
            (phase, base, *lifts), rate = inputs.rests[k], self.speeds[k]
            fresh, rests, released = (apply("eq", phase, x) for x in (FRESH, RESTING, RELEASED))
            switch, leaves = self.switches.on_state[k], apply("and", rests, apply("ne", rate, 0))
            # A rest may have ended within the first step. Steps that only double follow any power.
            recent = apply("and", fresh, apply("lt", _size(self.guards[k]), 4 * _size(rate) * step))
            too_far += [leaves, recent, apply("and", released, apply("lt", 0.6 * since, step))]
            noise = 32 * self.eps * sways[k] + (2 * _size(base) if switch.kind == "bool" else 0)
            clear = apply("lt", noise, _size(self.levels[k] - base))
            waited = apply("select", leaves, 0, since)
            due = nodes.all_of([clear, apply("lt", 0, phase), apply("lt", lapse, waited)])
            new = apply("select", leaves, RELEASED, nodes.greater(changed[phase], 0))
            changed[phase] = apply("select", due, 0, new)
            clock = apply("select", apply("and", leaves, apply("lt", 0, since)), T, clock)
            operand, value = put_on(switch, base)
            back[operand] = apply("select", due, value, back.get(operand, operand))
            before = nodes.substitute(nodes.substitute(self.rhs(), back), self.now)
            pairs = zip(before, after, strict=True)
            share = [ZERO if a is b else apply("select", due, a - b, 0) for a, b in pairs]
            # An input that lifts the resting state off the level has no derivative to add to.
            delay = {
                d: apply("select", apply("and", apply("eq", lifts[d], 0), is_finite(x)), x, 0)
                for d, x in self.delay(self.levels[k], rate).items()
            }
            tangents, after = _plus(tangents, share, delay), before
        turns = any_of(apply("ne", changed.get(x, x), x) for x, *_ in inputs.rests)
        effect = self.effect(self.flat(tangents), changed | {inputs.settled: clock})
        bar = nodes.as_real(apply("and", any_of(too_far), apply("lt", instant, step)))
        return {"condition{}": [nodes.as_real(turns)], "effect{}": effect, "overshoot": [bar]}

    def just_before(self) -> Node:
        """As the time last seen at the start, so that a switch there counts as just after it."""
        return T - self.inputs.direction * (1e-9 * self.inputs.span + 8 * self.eps * _size(T))

    def opening(self) -> list[Node]:
        """The effect of the switches at the very start, which may end a rest."""
        inputs = self.inputs
        clocks = dict.fromkeys([inputs.seen, inputs.settled], self.just_before())
        old = self.effect(self.flat(inputs.tangents()), {})
        new = nodes.substitute(self.effect(self.flat(self.time_jump()), self.resting()), clocks)
        pairs = zip(new, old, strict=True)
        return [b if b in clocks else apply("select", is_finite(a), a, b) for a, b in pairs]

    def time_jump(self) -> list[Tangent]:
        """The sensitivities beyond the switches on time that fall now, if any do."""
        inputs, moving = self.inputs, self.switches.on_time
        if not moving:
            return inputs.tangents()
        near = math.sqrt(self.eps) * (_size(T) + _size(inputs.seen))
        back, on = lesser(near, 0.5 * _size(T - inputs.seen)), self.half_way(T, near)
        points = [
            {HOLD: time, DIRECTION: inputs.direction}
            for time in (T, T - inputs.direction * back, T + inputs.direction * on)
        ]
        # The tests that keep a root or a quotient inside its interval are no switches.
        held, free = (
            discontinuities.switches(self.rhs(), [HOLD]),
            sloped(nodes.ordered(self.rhs()), [T]),
        )
        still, delays, due = {x for x in held if free.isdisjoint(x.args)} - set(moving), [], []
        for count, switch in enumerate(moving):
            level = discontinuities.argument(switch)
            (rate,) = derivatives.along([level], {HOLD: ONE})
            delay = self.delay(level, rate)
            # A comparison may also flip on the line of a table's next piece, drawn backwards.
            blur = ROUNDINGS * self.eps * (_size(rate * T) + derivatives.sways([level], 0)[0])
            off = apply("lt", blur, _size(level)) if switch.kind == "bool" else nodes.FALSE
            passed, ahead = {*still, *moving[:count]}, set(moving[count:])
            off, *there = on_sides([off, *delay.values()], passed, ahead, *points)
            delays.append(dict(zip(delay, there, strict=True)))
            due.append(apply("and", self.is_due(), apply("not", off)))
        # A level that goes flat here, as in max(c - t, 0) * t > 0, is tested just before it does.
        timed, tests = nodes.dependents(nodes.ordered(self.switches.on_state), moving), {}
        sooner = T - inputs.direction * lesser(near, 0.5 * inputs.direction * (T - inputs.settled))
        for x in filter(timed.__contains__, self.switches.on_state):
            (rate,) = self.rates([level_of(x)], {})
            (flat,) = nodes.substitute([apply("eq", rate, 0)], points[2] | {T: points[2][HOLD]})
            tests[x] = apply("select", flat, *nodes.substitute([x], {T: sooner}), x)
        rhs = nodes.substitute(self.rhs(), tests)
        return self.across(rhs, moving, still, points, due, delays)[0]

    def state_jump(self) -> list[Node]:
        inputs, guards = self.inputs, self.guards
        fresh = apply("le", inputs.direction * inputs.settled, inputs.direction * T)
        arriving, leaving, watched = [], [], self.switches.on_state
        for x, rate in zip(inputs.headings, self.rates(guards, self.now), strict=True):
            away = apply("select", apply("eq", rate, 0), 0, apply("copysign", 1, rate))
            arriving.append(own := apply("select", apply("and", fresh, apply("ne", x, LEFT)), x, 0))
            leaving.append(apply("select", apply("eq", x, LEFT), inputs.direction * away, own))
        before = self.now | {x: x - nudge for x, nudge in self.nudges(guards, arriving).items()}
        nudges = self.nudges(guards, leaving)
        after = self.now | {x: x + nudge for x, nudge in nudges.items()}
        points, last, crossing, delays = [self.now, before, after], self.slope(after), [], []
        # Each as it is once the switches inside it have been passed.
        plain = map(discontinuities.guard, watched)
        guards = [on_sides([x], {*watched[:k]}, (), *points)[0] for k, x in enumerate(plain)]
        rates = derivatives.along(guards, nudges), *(self.rates(guards, x) for x in (before, after))
        for guard, change, rate, later in zip(guards, *rates, strict=True):
            # An effect of the user's, such as a bounce, may have turned the state back.
            crossing.append(apply("lt", 0, apply("copysign", 1, change) * inputs.direction * rate))
            # Where f pushes back from the far side, the state slides along the surface, and these
            # jumps do not describe that. NaN ends the trajectory. A push that is only in
            # proportion to the step beyond, as that of a decay to 0, is none.
            slides = apply("lt", rate * later, -math.sqrt(self.eps) * rate * rate)
            delays.append(self.delay(guard, apply("select", slides, math.nan, rate)))
        tangents, crossed = self.across(self.rhs(), watched, (), points, crossing, delays)
        # The state goes just beyond the surface, so that no other spelling of it is met again.
        moves = apply("and", crossed, is_finite(sum(last, ZERO)))
        *u, t = (apply("select", moves, after.get(x, x), x) for x in (*inputs.u, T))
        # Of a stock that has run out, nothing may be left to grow: not below 0, nor in its tangent.
        falls = [apply("lt", x * inputs.direction, 0) for x in self.slope(before)]
        for k in feedback.undrainable(self.request.model):
            spent = nodes.all_of(
                [moves, falls[k], apply("lt", u[k], 0), apply("le", 0, inputs.u[k])]
            )
            u[k] = apply("select", spent, 0, u[k])
            kept = tangents[k].items()
            tangents[k] = {
                d: apply("select", apply("and", spent, is_finite(x)), 0, x) for d, x in kept
            }
        times = {inputs.settled: apply("select", fresh, t, inputs.settled)}
        levels, begun = nodes.substitute(self.levels, after), nodes.const(RESTING)
        for k in self.may_rest:  # A rest may begin just beyond the level, as when a tank runs dry.
            stays = nodes.all_of([moves, crossing[k], apply("eq", rates[2][k], 0)])
            for slot, x in zip_longest(inputs.rests[k], (begun, levels[k]), fillvalue=ZERO):
                times[slot] = apply("select", stays, x, slot)
        return self.effect(inputs.flat(u, tangents), times | dict.fromkeys(inputs.headings, ZERO))

    def nudges(self, guards: Sequence[Node], headings: Sequence[Node]) -> dict[Node, Node]:
        """For u and t: a step across those guards that are at zero, just longer than rounding."""
        inputs, variables = self.inputs, [*self.inputs.u, T]
        speeds = [apply("select", is_finite(x), _size(x), 0) for x in (*self.slope(self.now), ONE)]
        sizes = [
            _size(x) + speed * (_size(T) + _size(inputs.seen)) + 1e-25
            for x, speed in zip(variables, speeds, strict=True)
        ]
        normals = derivatives.jacobian(guards, variables)
        sways, found = derivatives.sways(guards, len(inputs.u)), dict[Node, Node]()
        for guard, heading, normal, sway in zip(guards, headings, normals, sways, strict=True):
            reach = sum((_size(x) * sizes[k] for k, x in normal.items()), ZERO)
            # A guard may also change sign by a jump, and an effect may have moved the state away.
            near = apply("lt", _size(guard), math.sqrt(self.eps) * (sway + reach))
            share = heading * (2 * _size(guard) + 4 * self.eps * (sway + reach)) / reach
            for k, x in normal.items():
                nudge = share * apply("copysign", sizes[k], x)
                nudge = apply("select", apply("and", near, is_finite(nudge)), nudge, 0)
                found[variables[k]] = found.get(variables[k], ZERO) + nudge
        return found

    def across(
        self,
        rhs: Sequence[Node],
        switches: Sequence[Node],
        passed: Collection[Node],
        points: Sequence[Point],
        due: Sequence[Node],
        delays: Sequence[Tangent],
    ) -> tuple[list[Tangent], Node]:
        """The sensitivities beyond those of the switches that are due and flip, and whether any do.

        `points` are here, before and after. Each switch's share of the jump in f gets its delay.
        Between two spellings of one surface f may be anything, NaN too, but the shares add up.
        """
        roots, n, count = [*rhs, *switches], len(self.inputs.u), len(switches)
        ends = points[1:]

        def side(k: int, here: Point) -> list[Node]:
            return on_sides(roots, {*passed, *switches[:k]}, {*switches[k:]}, here, *ends)

        sides = [side(k, points[0]) for k in range(count + 1)]
        flips = [
            apply("and", due[k], apply("ne", sides[k][n + k], sides[k + 1][n + k]))
            for k in range(count)
        ]
        shares = [[ZERO] * n for _ in switches]
        first, last = side(0, points[1])[:n], side(count, points[2])
        for i, old in enumerate(first):
            own = [k for k in range(count) if sides[k][i] is not sides[k + 1][i]]
            for k in own:
                more = any_of(flips[later] for later in reversed(own) if later > k)
                between = sides[k + 1][i]
                new = apply("select", apply("and", more, is_finite(between)), between, last[i])
                shares[k][i] = apply("select", flips[k], old - new, 0)
                old = apply("select", flips[k], new, old)
        tangents = self.inputs.tangents()
        for share, delay in zip(shares, delays, strict=True):
            tangents = _plus(tangents, share, delay)
        return tangents, any_of(reversed(flips))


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
