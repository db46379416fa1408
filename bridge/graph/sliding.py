"""The motion along a switch whose two sides push the state back to it, as in dry friction.

Short steps would cross it back and forth. Their limit is a mix of f from the two sides, with the
share that keeps the state on the switch (A. F. Filippov, "Differential Equations with
Discontinuous Righthand Sides", 1988, section 4).

The input `sliding` has an entry for each surface, which is 1 while the state slides along it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from bridge.graph import derivatives, discontinuities, nodes
from bridge.graph.enclosures import total
from bridge.graph.model import Model
from bridge.graph.nodes import ZERO, Node, all_of, any_of, apply
from bridge.graph.saturations import with_plain_limits
from bridge.graph.signs import with_signs
from bridge.graph.switches import DIRECTION, T

MOST_WORK = 2_000_000  # nodes of f, times its surfaces
MOST_COUPLED = 20  # surfaces that all act on each other
# Two spellings of one surface make their system singular. With this, they get equal shares.
RIDGE = 1e-8
DEPENDENT = 1e-4  # a pivot below this is that of such a second spelling
SLACK = 1e-9  # of a share beyond 0 or 1, so that rounding does not end a slide
ROUNDED, INSIDE = 1e-12, 1e-15  # of a share, and of a level
REACH = 100  # tolerances; the error of a step across a jump can be fifty times its estimate


class _Surface(NamedTuple):
    position: Node  # which is continuous
    gap: Node  # from the nearest level at which its switches flip
    switches: list[Node]


def _surfaces(roots: Sequence[Node], u: Sequence[Node]) -> list[_Surface]:
    found: dict[object, _Surface] = {}
    for switch in discontinuities.switches(roots, u):
        x = discontinuities.level_of(switch)
        key = frozenset(switch.args) if switch.kind == "bool" else switch
        found.setdefault(key, _Surface(x, x - _level(switch, x), [])).switches.append(switch)
    for test in nodes.ordered(roots):
        if test.op in ("eq", "ne") and (surface := found.get(frozenset(test.args))):
            surface.switches.append(test)
    return list(found.values())


def _level(switch: Node, x: Node) -> Node:
    if switch.op == "search":
        return discontinuities.nearest_knot(switch.args[0], x)
    if switch.kind == "bool":
        return ZERO
    return apply("floor", x) + 0.5 if switch.op == "rint" else apply("rint", x)


def _beside(switch: Node, position: Node, above: bool) -> Node:
    if switch.op in ("lt", "le"):
        return nodes.const(above != (discontinuities.level_of(switch) is position))
    if switch.kind == "bool":
        return nodes.const(switch.op == "ne")
    if switch.op == "search":
        return nodes.search(switch.args[0], _level(switch, position), "right" if above else "left")
    op = "floor" if switch.op == "floordiv" else switch.op
    return apply(op, _level(switch, position) + (0.25 if above else -0.25))


def _on_sides(
    roots: Sequence[Node], modes: dict[Node, _Surface], upper: Iterable[Node]
) -> list[Node]:
    """With the surfaces that the state slides along on their lower sides, but for `upper`."""
    owners, upper = {x: on for on, surface in modes.items() for x in surface.switches}, set(upper)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if not (on := owners.get(node)):
            return None
        # Whichever form is not in use stands still, so that no step closes in on its flips.
        still = [x if x.kind == "array" else apply("select", on, 1, x) for x in args]
        position = modes[on].position
        position = position if node.kind == "bool" else apply("select", on, position, 0)
        return apply("select", on, _beside(node, position, on in upper), nodes.rebuild(node, still))

    return nodes.rewritten(roots, rule)


def _at_start(roots: Sequence[Node], states: int) -> list[Node]:
    """At the inputs `u_start` and `t_start`, where a step began."""
    return nodes.at(roots, u=nodes.variables("u_start", states), t=[nodes.variable("t_start")])


def turns_back(switches: Sequence[Node], states: int) -> Node:
    """Whether one has flipped since the start of a step, and the slope `du` leads back."""
    moving, values = [*nodes.variables("u", states), T], list(map(nodes.as_real, switches))
    if (plain := with_plain_limits(values, moving)) != values:
        switches = discontinuities.switches(plain, moving)
    positions = list(map(discontinuities.level_of, switches))
    flips = (apply("ne", *x) for x in zip(switches, _at_start(switches, states), strict=True))
    before, speeds = _at_start(positions, states), derivatives.in_time(positions, states)
    return any_of(
        apply("and", flipped, apply("lt", (x - old) * speed * DIRECTION, 0))
        for flipped, x, old, speed in zip(flips, positions, before, speeds, strict=True)
    )


def _sum(terms: Iterable[Node]) -> Node:
    return total(*terms)


def _size(terms: Iterable[Node]) -> Node:
    return _sum(apply("abs", x) for x in terms)


def _beyond(share: Node) -> tuple[Node, Node]:
    """With the slack, each end of a slide is a switch, which the steps close in on."""
    return apply("lt", share, -SLACK), apply("lt", 1 + SLACK, share)


class _System:
    """Factors of minus the pushes, among the surfaces that are `on`.

    A positive pivot says that its surface attracts the state that slides along those before it.
    """

    def __init__(self, pushes: Sequence[Mapping[int, Node]], on: Sequence[Node]) -> None:
        sizes = [_size(row.values()) for row in pushes]
        self.on, self.pushed = on, [apply("lt", 0, x) for x in sizes]  # A jump may fade to 0.
        self.sizes = [
            apply("select", ok, x, 1) * DIRECTION for ok, x in zip(self.pushed, sizes, strict=True)
        ]
        self.lower: list[dict[int, Node]] = []
        self.upper: list[dict[int, Node]] = []
        self.pivots: list[Node] = []
        for i, given in enumerate(pushes):
            row = {j: apply("select", on[i], -x / self.sizes[i], 0) for j, x in given.items()}
            row[i] = row.get(i, ZERO) + RIDGE
            self.lower.append({})
            while (j := min(row)) < i:
                factor = self.lower[i][j] = row.pop(j) / self.pivots[j]
                for k, x in self.upper[j].items():
                    row[k] = row.get(k, ZERO) - factor * x
            self.pivots.append(row.pop(i))
            self.upper.append(row)

    def scaled(self, side: Iterable[Node]) -> list[Node]:
        rows = zip(self.on, side, self.sizes, strict=True)
        return [apply("select", on, x / size, 0) for on, x, size in rows]

    def solve(self, side: Sequence[Node], least: float = 0) -> list[Node]:
        """An unknown whose pivot is below `least` is left at 0."""
        x = list(side)
        for i, row in enumerate(self.lower):
            x[i] -= _sum(factor * x[j] for j, factor in row.items())
        for i in reversed(range(len(x))):
            x[i] = (x[i] - _sum(a * x[j] for j, a in self.upper[i].items())) / self.pivots[i]
            x[i] = apply("select", apply("lt", self.pivots[i], least), 0, x[i]) if least else x[i]
        return x


class _Mix:
    """Each root is `lower`, plus each surface's share of its jump. The first `n` roots are f.

    `speeds` are those across the surfaces with no share at all, and `pushes` what the jumps add.
    """

    def __init__(self, roots: Sequence[Node], n: int, surfaces: Sequence[_Surface]) -> None:
        self.roots, self.surfaces = roots, surfaces
        self.u = nodes.variables("u", n)
        self.on = list(map(nodes.as_bool, nodes.variables("sliding", len(surfaces))))
        self.modes = dict(zip(self.on, surfaces, strict=True))
        self.lower = _on_sides(roots, self.modes, ())
        sides = (zip(_on_sides(roots, self.modes, [x]), self.lower, strict=True) for x in self.on)
        self.jumps = [{k: a - b for k, (a, b) in enumerate(x) if a is not b} for x in sides]
        self.normals = derivatives.jacobian([x.position for x in surfaces], [*self.u, T])
        self.kicks = [{k: x for k, x in jump.items() if k < n} for jump in self.jumps]
        # The surfaces that are levels of one state, which can then rest to the bit.
        self.levels = {j: min(row) for j, row in enumerate(self.normals) if len(row) == 1}
        slopes = [*self.lower[:n], nodes.ONE]
        self.speeds = [_sum(x * slopes[k] for k, x in row.items()) for row in self.normals]
        self.pushes = [
            {
                j: _sum(row[k] * x for k, x in jump.items() if k in row)
                for j, jump in enumerate(self.kicks)
                if not row.keys().isdisjoint(jump)
            }
            for row in self.normals
        ]

    @cached_property
    def system(self) -> _System:
        return _System(self.pushes, self.on)

    def shares(self) -> list[Node]:
        """Those that stop the motion across the surfaces."""
        halfway = (_sum(row.values()) * 0.5 for row in self.pushes)
        first = self.system.solve(self.system.scaled(map(Node.__add__, self.speeds, halfway)))
        second = self.system.solve(first)  # undoes the ridge's bias
        return [0.5 + a + RIDGE * b for a, b in zip(first, second, strict=True)]

    def adds_up(self) -> Node:
        """Whether the jumps do. Where they act on each other, the mix is not unique."""
        tests = []
        for k, upper in enumerate(_on_sides(self.roots, self.modes, self.on)):
            if len(terms := [self.lower[k], *(x[k] for x in self.jumps if k in x)]) > 2:
                tests.append(apply("le", apply("abs", upper - _sum(terms)), SLACK * _size(terms)))
        return all_of(tests)

    def put_back(self, holds: Sequence[Node], shares: Sequence[Node]) -> list[Node]:
        """The state on the surfaces, after the moments on one side that would take it there."""
        gaps = (apply("select", on, x.gap, 0) for on, x in zip(holds, self.surfaces, strict=True))
        u, moments = list(self.u), self.system.solve(self.system.scaled(gaps), DEPENDENT)
        for on, kick, moment in zip(holds, self.kicks, moments, strict=True):
            for k, x in kick.items():
                u[k] += apply("select", on, x * moment, 0)
        for j, k in self.levels.items():
            exact = self.u[k] - self.surfaces[j].gap / self.normals[j][k]
            position, _, (switch, *_) = self.surfaces[j]
            if switch.op in ("lt", "le"):
                # Where one side rests and the other pushes, the state belongs on the resting one.
                # That is so in the dead band of Karnopp's friction, which a tie would let go of.
                up = _beside(switch, position, True) is not nodes.const(switch.op == "le")
                rests = apply("lt", apply("abs", shares[j] - float(up)), SLACK)
                inwards = apply("copysign", INSIDE * exact, self.normals[j][k]) * (1 if up else -1)
                exact += apply("select", rests, inwards, 0)
            u[k] = apply("select", holds[j], exact, u[k])
        return u

    def arrivals(self) -> list[Node]:
        """Which surfaces a step has reached, if it has crossed one."""
        n, near, crossed = len(self.u), [], []
        before = _at_start([x.position for x in self.surfaces], n)
        for (position, gap, _), old, row in zip(self.surfaces, before, self.normals, strict=True):
            tolerance = _size(x * nodes.variable("scale", k) for k, x in row.items() if k < n)
            reach = nodes.lesser(2 * apply("abs", position - old), REACH * tolerance)
            near.append(apply("le", apply("abs", gap), reach))
            crossed.append(apply("and", near[-1], apply("le", gap * (gap - (position - old)), 0)))
        return [apply("and", x, any_of(crossed)) for x in near]

    def mixed(self, shares: Sequence[Node]) -> list[Node]:
        rhs = list(self.lower)
        for share, jump in zip(shares, self.jumps, strict=True):
            low, high = _beyond(share)
            for end in (0, 1):  # or rounding would move a state that one side leaves at rest
                at_end = discontinuities.unwatched("lt", apply("abs", share - end), ROUNDED)
                share = apply("select", at_end, end, share)
            for k, x in jump.items():
                rhs[k] += x * apply("select", low, 0, apply("select", high, 1, share))
        return rhs

    def outputs(self) -> dict[str, list[Node]]:
        shares, holds, adds_up, n = self.shares(), [], self.adds_up(), len(self.u)
        rhs = self.mixed(shares)
        for j, share in enumerate(shares):
            attracts = apply("and", self.system.pushed[j], apply("lt", 0, self.system.pivots[j]))
            within = apply("not", any_of(_beyond(share)))
            holds.append(all_of([self.on[j], within, attracts, apply("eq", share, share)]))
        for j, k in self.levels.items():
            rhs[k] = apply("select", holds[j], 0, rhs[k])
        holds = [apply("and", x, adds_up) for x in holds]
        return {
            "rhs": rhs[:n],
            "kept": rhs[n:],
            # Bounds on a share would be far too wide, so `Lookout` takes it for a further state.
            "shares": shares,
            "by_shares": self.mixed(nodes.variables("u", n + len(shares))[n:])[:n],
            "gaps": [x.gap for x in self.surfaces],
            "slides": [*map(nodes.as_real, holds), *self.put_back(holds, shares)],
            "arrivals": list(map(nodes.as_real, self.arrivals())),
        }


@lru_cache(maxsize=8)
def with_slides(model: Model) -> Model | None:
    """None if no switch acts on its own argument, or if there are too many."""
    plain, n = model.outputs["rhs"], model.states
    roots = discontinuities.spelled_out(with_signs([*plain, *model.outputs.get("kept", ())]))
    roots = with_plain_limits(roots, u := nodes.variables("u", n))
    surfaces = _surfaces(roots, u)
    if len(surfaces) * len(nodes.ordered(roots)) > MOST_WORK:
        return None
    pushes = _Mix(roots, n, surfaces).pushes
    # Any switch that these move may lie on the same surface, and must then take its share.
    leading = {j for j, row in enumerate(pushes) if j in row}
    moved = [x for x, row in zip(surfaces, pushes, strict=True) if leading & row.keys()]
    if not leading or sum(len(row) ** 2 for row in pushes) > MOST_COUPLED**3:
        return None
    added = {name: tuple(x) for name, x in _Mix(roots, n, moved).outputs().items() if x}
    return replace(model, outputs={**model.outputs, **added, "plain_rhs": plain})
