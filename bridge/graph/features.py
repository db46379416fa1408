"""How much of a function can hide between the points at which a step samples it.

Whatever is narrow comes from one operation whose argument sweeps too far within the step: an exp
through many e-folds, a tanh through its rise, a comparison through its threshold. Call that
operation unresolved. All that it may do within its enclosure counts as hidden, and that amount is
carried on to the roots. Sums of resolved terms hide nothing, however they cancel.

Every such operation on time is watched. One on the state alone is watched only where it can be
part of a bump or a window, so that most autonomous models pay nothing.

A step is given by the inputs `t`, `u` and `du` at its start, by `t_end`, `u_end` and `du_end`,
and by its signed `length`, which may be finer than those times.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

from bridge.graph import derivatives, discontinuities, loops, nodes, rounds
from bridge.graph.enclosures import (
    ROUNDINGS,
    Enclosure,
    Line,
    Range,
    entries,
    entrywise,
    inverse,
    times,
    total,
)
from bridge.graph.nodes import (
    FALSE,
    LARGEST_EXPANDED_POWER,
    ONE,
    ZERO,
    Node,
    any_of,
    apply,
    dependents,
    greater,
    lesser,
)
from bridge.graph.shapes import BLUNT, E_FOLDS, FEW, LIFTED, SWEEPS, WAVES, Shapes
from bridge.graph.switches import T, without_nudges

_LENGTH = nodes.variable("length")
_THIRD = _LENGTH * (1 / 3)
_TESTS = "lt", "le", "abs"
FLAT = 1e-4  # of its enclosure: a change that is only rounding, even in Float32
MOST_FLAT = 200  # tests that are examined for it; each adds to the compile time


class Features:
    """`alarm` is cheap, and where it is false nothing is hidden. It is FALSE if nothing can be.

    `stretch` lets a method of high order, with its many stages, take more of a wave in one step.
    A `noisy` path crosses a lone threshold back and forth at any step size, and its samples are
    fair to that. `carried` is as in `Shapes`.
    """

    def __init__(
        self,
        roots: Sequence[Node],
        states: int,
        stretch: float = 1,
        noisy: bool = False,
        carried: Mapping[Node, bool] | None = None,
    ) -> None:
        u, self.stretch, self.alarm = nodes.variables("u", states), stretch, FALSE
        self.noisy, self.waves = noisy, list[Node]()  # the steps that each would need for this one
        if degree_of(roots) <= LARGEST_EXPANDED_POWER:  # It hides nothing, and needs no study.
            return
        self.roots = _prepared(roots, [T, *u])
        self.order = nodes.ordered(self.roots)
        self.jumping = set(discontinuities.switches(self.roots, [T, *u]))
        rates = dict(zip(u, self.roots, strict=True)) if len(u) == len(roots) > 1 else {}
        self.shapes = Shapes(self.order, u, self.jumping, carried or {}, rates)
        self.ends = {x: _at_end(x) for x in (T, *u)}
        self.states = set(u)
        self.unresolved: dict[Node, Node] = {}
        self.in_loops: dict[Node, Node] = {}  # what each variable of a loop may hide
        moving = (x for x in self.order if x.op == "loop" and x in self.shapes.moving)
        alarms = {x: alarm for x in moving if (alarm := self._look_into(x))}
        watched = [x for x in self.order if self.shapes.is_watched(x)]
        if watched or alarms:
            self.bounds = Enclosure(self._paths([*watched, *alarms]), self.in_loops)
            self._watch(watched)
            self.alarm = any_of([self.alarm, *alarms.values()])

    def __bool__(self) -> bool:
        return self.alarm is not FALSE

    def _look_into(self, loop: Node) -> Node | None:
        """Its alarm, if it has one. It hides as much as the rounds' hidden parts would move it."""
        if not rounds.is_while(loop):
            return self._look_under(loop) if rounds.is_integral(loop) else None
        own, first, test, following = rounds.opened(loop)
        order, later = nodes.ordered(following), dict(zip(own, following, strict=True))
        moving = {x for x, y in zip(own, first, strict=True) if y in self.shapes.moving}
        moving = dependents(order, [T, *self.states, *moving])
        while more := [x for x in own if later[x] in moving and x not in moving]:
            moving = dependents(order, [*moving, *more])
        carried = {x: x in moving for x in own}
        inner = Features(following, len(self.states), self.stretch, self.noisy, carried)
        if not (inner and loops.reads([inner.alarm], own)):
            return None
        # Every round goes as it would at the start of the step.
        (flag,) = loops.unknowns(1)
        flagged = [*following, apply("or", flag, inner.alarm)]
        *plain, alarm = loops.loop([*own, flag], [*first, ZERO], test, flagged)
        moved = loops.loop(own, first, test, list(map(total, following, inner.hidden())))
        for item, a, b in zip(nodes.items(loop), moved, plain, strict=True):
            self.in_loops[item] = apply("abs", a - b)
        return nodes.as_bool(alarm)

    def _look_under(self, integral: Node) -> Node | None:
        """The same for an integral, which hides what the terms of its rule do."""
        term, _, summed = rounds.terms_of(integral)
        inner = Features([term], len(self.states), self.stretch, self.noisy)
        if not inner.is_eventful(edges=False):
            return None
        self.in_loops[nodes.item(integral, 2)] = summed(inner.hidden()[0])
        return nodes.as_bool(summed(nodes.as_real(inner.alarm)))

    def _at_ends(self, values: Sequence[Node]) -> Iterable[tuple[Node, ...]]:
        """For each, its value and rate at the start, and both at the end."""
        n, slopes = len(values), nodes.variables("du", len(self.states))
        start = [*values, *derivatives.in_time(values, len(slopes))]
        end = nodes.substitute(start, self.ends | {x: _at_end(x) for x in slopes})
        return zip(start[:n], start[n:], end[:n], end[n:], strict=True)

    def _paths(self, watched: list[Node]) -> dict[Node, tuple[Range, Line]]:
        """What a network or an iteration gives to a watched term is taken to be smooth."""
        loose, inner = self.shapes.loose, self.shapes.exempt
        after = dependents([x for x in self.order if x not in inner], watched)
        pending = [x for node in self.order if node in after for x in node.args]
        smooth: dict[Node, Node] = dict(self.ends)
        while pending and not loose.isdisjoint(watched):
            node = pending.pop()
            if node in loose and node not in after and node.kind != "array":
                moving = list(dict.fromkeys(x for x in node.args if x in self.shapes.moving))
                if node.kind == "bool" or (len(moving) == 1 and node.op != "item"):
                    pending += moving
                else:
                    smooth[node] = node
        return {x[0]: _path(*x) for x in self._at_ends(list(smooth))}

    def _watch(self, watched: list[Node]) -> None:
        shapes, alarms = self.shapes, []
        paces: dict[Node, Node] = {}  # the greatest, by core: one test then serves many operations
        few = sum(x.kind == "bool" for x in watched) <= FEW
        for node in watched:
            if node.op in SWEEPS:
                sweep = SWEEPS[node.op] * (self.stretch if node.op in WAVES else 1)
                core, scale = shapes.affine(node.args[0])
                pace = apply("abs", scale) * (1 / sweep)
                paces[core] = greater(paces.get(core, pace), pace)
                self.unresolved[node] = apply("lt", 1, steps := self.bounds[core].width * pace)
                self.waves += [steps] * (node.op in WAVES)
            elif node.kind == "bool" and shapes.is_lone(node):
                if not self.noisy and (few or node in self.jumping or shapes.is_contact(node)):
                    self.unresolved[node] = self._dips_across(node)
                    alarms.append(self.unresolved[node])
            elif node.op == "div" and not shapes.is_placed(node):
                # As in a Hill function: it can peak only where a state changes sign.
                read = self.states.intersection(nodes.inputs([node]))
                ordered = sorted(read, key=lambda x: x.attr)
                alarms.append(any_of(apply("lt", x * self.ends[x], 0) for x in ordered))
                self.unresolved[node] = apply("and", alarms[-1], self._is_unresolved(node))
            else:
                self.unresolved[node] = self._is_unresolved(node)
                alarms.append(self.unresolved[node])
        self._settle_flat(watched)
        alarms += [apply("lt", 1, self.bounds[core].width * x) for core, x in paces.items()]
        self.alarm = any_of(alarms)

    def _settle_flat(self, watched: list[Node]) -> None:
        """Bounds never decide a test whose sides cancel all along a step, as x - min(x, cap) may.

        That shows at the ends, if no choice within them may change.
        """
        order = nodes.ordered(x for x in watched if x.op in _TESTS and not self.shapes.is_lone(x))
        choices = {x for x in order if x in self.shapes.moving and x.op in (*_TESTS, *ROUNDINGS)}
        after = dependents(order, choices)
        tests = [x for x in order if x.op in _TESTS and not after.isdisjoint(x.args)][:MOST_FLAT]
        gaps = {x: reduce(Node.__sub__, x.args) for x in tests}
        ends = dict(zip(gaps, self._at_ends([*gaps.values()]), strict=True))
        wavers: dict[Node, Node] = {}
        for node in (x for x in order if x in after):
            within = any_of(wavers[x] for x in node.args if x in wavers)
            own = self._is_unresolved(node) if node in choices else FALSE
            if node in ends:
                (start, rate, end, last), width = ends[node], self.bounds[gaps[node]].width
                moves = (apply("abs", x) for x in (end - start, _THIRD * rate, _THIRD * last))
                doubts = apply("le", FLAT * width, total(*moves)), apply("eq", width, math.inf)
                own = apply("and", own, any_of([within, *doubts]))
                if node in self.unresolved and not self.shapes.is_lone(node):
                    self.unresolved[node] = own
            wavers[node] = any_of([within, own])

    def is_eventful(self, edges: bool) -> bool:
        """Whether it may have a peak or a window, or with `edges` even one steep edge or corner."""
        if not self:
            return False
        found = [x for x in self.unresolved if x.op not in WAVES]
        windows = [x for x in found if not self.shapes.is_lone(x)]
        peaked = bool(self.in_loops) or any(map(self.shapes.of.get, windows))
        return bool(edges and found) or len(windows) > 1 or peaked

    def peaks_in_time(self) -> Node:
        """Whether a smooth peak in time is unresolved, as against a rise to another level."""
        peaks, edges = [], []
        for node, unresolved in self.unresolved.items():
            if node.kind == "bool" or node.op in ROUNDINGS:
                edges.append(unresolved)
            elif node.op not in BLUNT and node in self.shapes.timed and self.shapes.of[node]:
                peaks.append(apply("and", unresolved, apply("lt", 0, self.bounds[node].width)))
        return apply("and", any_of(peaks), apply("not", any_of(edges)))

    def _dips_across(self, node: Node) -> Node:
        """Whether a lone comparison may flip and flip back. A single flip shows in the samples."""
        ((start, rate, end, end_rate),) = self._at_ends([node.args[0] - node.args[1]])
        side = apply("copysign", 1, start)
        out, back = start + _THIRD * rate, end - _THIRD * end_rate
        return apply("lt", greater(lesser(side * out, side * back), -side * end), 0)

    def _undecided(self, node: Node) -> Node:
        surely, maybe = self.bounds[node]
        return apply("and", maybe, apply("not", surely))

    def _is_unresolved(self, node: Node) -> Node:
        if node.kind == "bool":
            return self._undecided(node)
        if node.op in ROUNDINGS:
            return apply("ne", *self.bounds[node])
        x = self.bounds[node.args[-1 if node.op == "div" else 0]]
        match node.op:
            case "abs":
                return apply("and", apply("lt", x.low, 0), apply("lt", 0, x.high))
            case "atan":
                return apply("lt", 1 + E_FOLDS * x.least, x.width)
            case "hypot" | "atan2":
                y = self.bounds[node.args[1]]
                return apply("lt", E_FOLDS * (x.least + y.least), x.width + y.width)
            case "mul":
                base, power = self.shapes.powers[node]
                x = self.bounds[base]
                return apply("lt", E_FOLDS * x.least, x.width * power)
            case "pow":
                n = self.bounds[node.args[1]]
                sharp = apply("lt", LARGEST_EXPANDED_POWER, n.most)
                if self.shapes.of[node.args[0]] == LIFTED:
                    sharp = apply("or", sharp, apply("lt", n.low, 0))
                found = apply("and", sharp, apply("lt", E_FOLDS * x.least, x.width * n.most))
                folds = times(n.width, apply("abs", apply("log", x.most)))
                return apply("or", found, apply("lt", E_FOLDS, folds))
        return apply("lt", E_FOLDS * x.least, x.width)

    def hidden(self) -> list[Node]:
        """For each root, the most by which it may differ from what its samples suggest."""
        found: dict[Node, Node] = {}  # for a bool, whether it may flip unseen
        for node in self.order:
            if node in self.unresolved or any(x in found for x in node.args):
                passed = self._passed_on(node, [found.get(x) for x in node.args])
                if (own := self.unresolved.get(node)) and node.kind == "bool":
                    passed = apply("or", own, passed)
                elif own and node.op in ROUNDINGS:
                    # However many stairs it climbs, it keeps within one of a smooth ramp.
                    passed = total(nodes.as_real(own), passed if node.op != "search" else ZERO)
                elif own:
                    passed = apply("select", own, self.bounds[node].width, passed)
                found[node] = passed
            if node in self.in_loops:
                found[node] = total(found.get(node, ZERO), self.in_loops[node])
        return [nodes.as_real(found.get(root, ZERO)) for root in self.roots]

    def _passed_on(self, node: Node, given: list[Node | None]) -> Node:
        bounds, parts = self.bounds, [x or ZERO for x in given]
        if not any(given) or discontinuities.is_harmless(node):
            return FALSE if node.kind == "bool" else ZERO
        if node.kind == "bool":
            return apply("and", self._undecided(node), any_of(map(nodes.as_bool, parts)))
        match node.op:
            case "add" | "sub" | "neg":
                return total(*parts)
            case "mul":
                pairs = zip(given, reversed(node.args), strict=True)
                return total(*(times(x, bounds[other].most) for x, other in pairs if x))
            case "select":
                (surely, maybe), (flips, a, b) = bounds[node.args[0]], parts
                both = apply("select", flips, bounds[node].width, total(a, b))
                rest = b if surely is maybe else apply("select", maybe, both, b)
                return apply("select", surely, a, rest)
            case "pack":
                return nodes.pack(parts)
            case "item":
                return nodes.item(parts[0], node.attr)
            case "load" if given[0] and not given[1]:
                return nodes.extreme(given[0], *bounds[node.args[1]], "most")
            case "load" if not given[0]:
                # What only rises, or only falls, shows at the ends.
                first, last = (
                    nodes.load(bounds[node.args[0]].low, x) for x in bounds[node.args[1]]
                )
                return greater(ZERO, bounds[node].width - apply("abs", last - first))
            case "load" | "search":
                return bounds[node].width
            case "fft":
                return nodes.pack([total(*nodes.items(parts[0]))] * node.size)
            case "loop":
                return _through_loop(node, given)
            case "matmul" | "solve":
                return self._through_matrices(node, *given)
        # It is resolved, so its slope is within a few times that of its chord.
        pairs = zip(given, node.args, strict=True)
        share = total(*(times(x, 2 * E_FOLDS / bounds[arg].width) for x, arg in pairs if x))
        endless = any_of(apply("not", apply("lt", x, math.inf)) for x in given if x)
        return times(apply("select", endless, 1, lesser(ONE, share)), bounds[node].width)

    def _through_matrices(self, node: Node, left: Node | None, right: Node | None) -> Node:
        def most(array: Node) -> Node:
            return self.bounds[array].most

        (a, b), solving = node.args, node.op == "solve"
        shape = (node.attr[0], *node.attr) if solving else node.attr
        terms = [nodes.matmul(left, most(node if solving else b), *shape)] if left else []
        if right:
            terms.append(right if solving else nodes.matmul(most(a), right, *shape))
        both = terms[0] if len(terms) == 1 else entrywise("add", *terms)
        if not solving:
            return both
        middle = nodes.pack(x.middle for x in entries(self.bounds[a]))
        return nodes.matmul(nodes.sizes(inverse(middle, shape[0])), both, *shape)


def hidden_between(x: Node, f: Node, a: Node, b: Node) -> Node | None:
    """What a peak or a window in f may hide while x goes from a to b, if f can have one."""
    (time,) = loops.unknowns(1)  # x takes its part
    found = Features(nodes.substitute([f], {x: T, T: time}), 0)
    if not found.is_eventful(edges=False):
        return None
    (amount,) = nodes.substitute(found.hidden(), {T: a, _at_end(T): b, _LENGTH: b - a, time: T})
    # Only kernels have the operations that bound an array.
    return None if any(y.op in ("extreme", "sizes") for y in nodes.ordered([amount])) else amount


def _through_loop(node: Node, hidden: list[Node | None]) -> Node:
    """By how far it moves with its arguments."""
    moved = [
        x if y is None else entrywise("add", x, y) if x.kind == "array" else x + y
        for x, y in zip(node.args, hidden, strict=True)
    ]
    change = nodes.items(entrywise("sub", nodes.rebuild(node, moved), node))
    return nodes.pack(apply("abs", x) for x in change)


def _at_end(given: Node) -> Node:
    return nodes.variable(f"{given.attr[0]}_end", given.attr[1])


def degree_of(roots: Sequence[Node]) -> float:
    """As a polynomial in the state and time, or inf."""
    degree: dict[Node, int] = {}
    for node in nodes.ordered(roots):
        given = [degree[x] for x in node.args]
        if node.op in ("input", "span"):
            degree[node] = node.attr[0] in ("u", "t")
        elif node.op in ("mul", "matmul"):
            degree[node] = sum(given)
        elif node.op in ("add", "sub", "neg", "pack", "item") or not any(given[node.op == "div" :]):
            degree[node] = max(given, default=0)
        else:
            return math.inf
    return max(degree.values(), default=0)


def _prepared(roots: Sequence[Node], inputs: list[Node]) -> list[Node]:
    """Spelled out, with quotients as products, so that only 1 / x is left to watch."""
    roots = discontinuities.spelled_out(without_nudges(roots))
    quotients = {x for x in dependents(nodes.ordered(roots), inputs) if x.op == "div"}
    return nodes.rewritten(roots, lambda x, new: new[0] * (1 / new[1]) if x in quotients else None)


def _path(start: Node, rate: Node, end: Node, end_rate: Node) -> tuple[Range, Line]:
    """Time is straight. All else is a cubic, which lies within its Bezier points."""
    middle, half = 0.5 * (start + end), 0.5 * (end - start)
    if start is T:
        return Range(lesser(start, end), greater(end, start)), Line(middle, half, ZERO)
    out, back = _THIRD * rate, _THIRD * end_rate
    points = start, end, start + out, end - back
    bends = (apply("abs", x - half * (2 / 3)) for x in (out, back))
    bounds = Range(reduce(lesser, points), reduce(greater, points))
    return bounds, Line(middle, half, 0.75 * greater(*bends))
