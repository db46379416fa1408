"""Where code has the values of a smooth function and not its slopes: a form that has both.

`a * x if x else 0` is flat at 0 as it is written, and so is an iteration whose guess is right.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from bridge.graph import loops, nodes, rounds
from bridge.graph.discontinuities import cancelled, factors, meet, poles, reduced_at, unwatched
from bridge.graph.nodes import FALSE, ONE, TRUE, ZERO, Node, Operand, apply, is_finite
from bridge.graph.ties import Along, moving_parts, untied

# A band up to so wide stands for its middle. A state that crosses one gets the jumps at its edges
# as well, which is an error of about its width.
NARROW, NARROW_IN_STATE = 1e-4, 1e-6
HIGHEST_ROOT = 4  # of a common denominator
MOST_TESTS = 16  # in one condition; np.isclose has half as many
MOST_ROUNDS = 1000  # of an iteration that goes on for the sake of its slopes


def without_shortcuts(roots: Sequence[Node], along: Along) -> Sequence[Node]:
    """About the same values, to be differentiated."""
    if any(x.attr in rounds.SETTLING or x.op == "loop" for x in nodes.ordered(roots)):
        roots = _settled(roots, along)
    if not any(x.op in ("select", "abs") for x in nodes.ordered(roots)):
        return roots
    moving, fixed = moving_parts(roots)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "select" or (test := node.args[0]).attr or moving.isdisjoint(node.args):
            return None
        arms = [
            x + y if (y := _lacking(node, k, moving, fixed, along)) else x
            for k, x in enumerate(args[1:])
        ]
        for x, level in (test.args, test.args[::-1]) if test.op in ("eq", "ne") else ():
            way = 1 if test.op == "eq" else -1
            general, (a, b) = [node.args[1:][::way][1]], arms[::way]
            # A parameter that the general arm reads is no flag, so equal values are no accident.
            read = x in fixed and reduced_at(general, x, level) != general
            if read or meet(node.args[1:], x, level):
                apart = apply("ne", b + 1e-4 * (a - b), b)  # by more than rounding
                return apply("select", apply("and", apply("eq", *args[0].args), apart), a, b)
        return apply("select", args[0], *arms)

    return untied(nodes.rewritten(roots, rule), along)


def _within(gap: Node, width: Operand) -> Node:
    return unwatched("le", apply("abs", gap), width)


def _at(roots: Sequence[Node], x: Node, level: Node) -> list[Node]:
    return nodes.rewritten(roots, lambda node, args: level if node is x else cancelled(node, args))


def _under_abs(side: Node) -> Node:
    signed = side.op == "mul" and side.args[0].args[1:] == (-ONE, ONE)  # as beside a pole
    return side.args[-1] if side.op == "abs" or signed else side


def _singled_out(test: Node) -> Iterator[Sequence[Node]]:
    """Nodes, each with a value that the test may set apart."""
    parts = [test]
    for part in parts:
        if part.op in ("and", "or", "not"):
            parts += part.args if len(parts) < MOST_TESTS else ()
            continue
        for side, other in (part.args, part.args[::-1]):
            if (gap := _under_abs(side)) is side:
                yield side, other
            yield from [gap.args] * (gap.op == "sub")
            yield from ((x, ZERO) for x in factors(gap))


def _lacking(
    choice: Node, arm: int, moving: set[Node], fixed: set[Node], along: Along
) -> Node | None:
    """0, with the slope that one arm lacks if it is the other's limit, at a pole or in a band.

    Where a parameter's limit is out of reach, as behind a square root, the slope is infinite.
    """
    test, special, general = choice.args[0], choice.args[1 + arm], choice.args[2 - arm]
    side, width = test.args[:: 1 - 2 * arm] if test.op in ("lt", "le") else (ZERO, ZERO)
    band = _under_abs(side) is not side and side in moving and width not in moving
    # A plain 0 in the place of a state's quotient may be only a guard.
    free = moving if band or special is not ZERO else fixed
    values = [x for x in _singled_out(test) if x[0] in free]
    if not (band or (values and any(x.op == "div" for x in _nearby(general)))):
        return None
    (general,) = nodes.substitute([general], {test: TRUE if arm else FALSE})
    pole = next((x for x in values if poles([general], *x)), None)
    if not (pole or band):
        return None
    x, level = pole or (_under_abs(side), ZERO)
    gap = x - level
    leaves = (y for y in nodes.ordered([gap]) if y.op == "input" and y.attr[0] in ("u", "p"))
    way = {next(leaves, x): ONE}

    def rates(*roots: Node) -> list[Node]:
        return [y / along([gap], way)[0] for y in along(roots, way)]

    regular = _without_poles(general, x, level, rates)
    limit, value, slope = _at([regular, special, *rates(regular - special)], x, level)
    meets = apply("and", _within(limit - value, 1e-4 * apply("abs", value)), is_finite(slope))
    term = apply("select", meets, slope, 0) * gap
    if pole and x in fixed and special is not ZERO:
        lost = apply("and", apply("ne", limit, limit), apply("eq", gap, 0))
        term = apply("select", lost, apply("cbrt", gap), term)
    near = _within(gap if pole else width, NARROW if x in fixed else NARROW_IN_STATE)
    if not band and side is not width:  # `x > 1e-9` stands for the band of that width.
        near = apply("and", near, _within(gap, apply("abs", *_at([side - width], x, level))))
    return apply("select", near, term, 0)


def _nearby(node: Node, depth: int = 12) -> set[Node]:
    """What it reads within so many operations."""
    found = last = {node}
    for _ in range(depth):
        found = found | (last := {y for x in last for y in x.args} - found)
    return found


def _without_poles(root: Node, x: Node, level: Node, rates: Callable[..., list[Node]]) -> Node:
    """To first order about the level: l'Hopital's rule, over a common denominator."""
    singular, fractions = poles([root], x, level), dict[Node, tuple[Node, Node]]()

    def whole(node: Node) -> Node:
        (top, bottom), finite = fractions[node], TRUE
        for order in range(HIGHEST_ROOT + 1 if bottom is not ONE else 0):
            later = rates(top, bottom)
            if _at([bottom], x, level) != [ZERO]:
                slope = (later[0] - top / bottom * later[1]) / ((order + 1) * bottom)
                limit, slope = _at([top / bottom, slope], x, level)
                limit += (slope - rates(limit)[0]) * (x - level)
                return apply("select", finite, limit, math.inf)
            rest, rate = _at([top, later[0]], x, level)
            finite = apply("and", finite, _within(rest, NARROW * apply("abs", rate)))
            top, bottom = later
        return top / bottom

    for node in nodes.ordered([root]):
        parts = [fractions[y] for y in node.args] or [(ONE, ONE)]
        (a, b), (c, d) = parts[0], parts[-1]
        if node.op == "div" and (node in singular or b is not ONE or d is not ONE):
            fractions[node] = a * d, b * c
        elif node.op == "mul":
            fractions[node] = a * c, b * d
        elif node.op in ("add", "sub") and b is not d:
            fractions[node] = apply(node.op, a * d, c * b), b * d
        elif node.op in ("add", "sub", "neg"):
            fractions[node] = apply(node.op, *(y for y, _ in parts)), b
        elif node.op == "pow" and d is not ONE:
            fractions[node] = apply("log", whole(node.args[0])) * c, d
            fractions[node] = apply("exp", whole(node)), ONE
        else:
            fractions[node] = nodes.rebuild(node, list(map(whole, node.args))), ONE
    return whole(root)


def _settled(roots: Sequence[Node], along: Along) -> Sequence[Node]:
    """With iterations that go on until their slopes have converged too, if the values stay."""

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.attr in rounds.SETTLING:
            way = 1 if node.attr == "settling" else -1  # No size is below -1.
            return nodes.intern(node.op, (args[::way][0], -ONE)[::way], node.attr, "bool")
        if not rounds.is_while(node):
            return None
        own, first, test, following = rounds.opened(nodes.rebuild(node, args))
        if not any(x.attr in rounds.SETTLING for x in nodes.ordered([test])):
            return None
        # It ends once a neighbour would too, to first order. No two of that one's shifts cancel.
        rates = loops.unknowns(len(own))
        start = [(k * 0.0618 % 0.1) * (1 + apply("abs", x)) for k, x in enumerate(first)]
        later = along(following, dict(zip(own, rates, strict=True)))
        (beside,) = nodes.substitute([test], {x: x + y for x, y in zip(own, rates, strict=True)})
        test = apply("or", test, apply("and", beside, apply("lt", own[0], MOST_ROUNDS)))
        count = loops.loop([*own, *rates], [*first, *start], test, [*following, *later], "none")[0]
        return nodes.pack(loops.loop(own, first, apply("lt", own[0], count), following))

    found = list(roots)
    for k, (old, new) in enumerate(zip(roots, nodes.rewritten(roots, rule), strict=True)):
        if new is not old and old.kind == "real":
            found[k] = apply("select", _within(new - old, 1e-5 * (1 + apply("abs", old))), new, old)
    return found
