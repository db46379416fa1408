"""A `while` loop, as a count of its rounds and a loop of that many.

The result jumps where the count does. So the count is the floor of a continuous number, which makes
it a switch like any other: steps and gradients see it. Where it has a closed form, as when an angle
is wrapped, that form is used, and a jump in time is stepped onto exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from bridge.graph import discontinuities, loops, nodes
from bridge.graph.nodes import ONE, ZERO, Node, apply

MOST_ROUNDS = 100_000  # A loop that would go on is taken never to end.
NEGLIGIBLE = 1e-7  # as the tolerance of an iteration, which is then below the default reltol
SETTLING = "settling", "unsettled"  # marks of a test that holds once that is met, and until then
_LOGIC = "and", "or", "not"
_SIZES = "abs", "sqrt", "hypot", "select"  # the last as in a maximum


def while_loop(
    first: Mapping[Node, Node],
    test: Node,
    following: Mapping[Node, Node],
    guard: Node,
    whole: Collection[Node],
) -> tuple[Node, dict[Node, Node]]:
    """The count, which is NaN for a loop without end, and the last value of each variable.

    It runs only where the `guard` holds. `whole` has the variables that are whole numbers.
    """
    steps = _steps(following)
    count = _closed_count(first, test, steps) or _count(first, apply("and", guard, test), following)
    (done,), roots = loops.unknowns(1), list(following.values())
    closed = {x: first[x] + count * step for x, step in steps.items()}
    slopes: loops.Slopes = "jumping" if jumps_inside(roots, first, whole) else "smooth"
    if _converges(test, following, whole):
        going = apply("and", apply("and", guard, test), apply("le", done, MOST_ROUNDS))
        made, *ends = loops.loop(
            [done, *first], [0, *first.values()], going, [done + 1, *roots], slopes
        )
        # It is 0 / 0 for a loop without end. A comparison would be one more switch.
        spare = MOST_ROUNDS + 1 - made
        return made * (spare / spare), dict(zip(first, ends, strict=True)) | closed
    # A closed form may give any count, and so may a bound on it over a step.
    left = apply("select", guard, count, 0) - done
    ends = loops.loop(
        [done, *first],
        [0, *first.values()],
        apply("and", apply("lt", 0, left), apply("le", left, MOST_ROUNDS)),
        [done + 1, *roots],
        slopes,
    )
    last = (apply("select", apply("lt", MOST_ROUNDS, count), math.nan, x) for x in ends[1:])
    return count, dict(zip(first, last, strict=True)) | closed


def settling(way_out: Node) -> Node:
    """A test that ends a loop. If it finds a difference negligible, it is marked as no switch.

    An iteration's jumps are then negligible too, and rounding blurs them beyond finding.
    """
    if way_out.op in _LOGIC:
        return nodes.rebuild(way_out, list(map(settling, way_out.args)))
    if way_out.op not in ("lt", "le"):
        return way_out
    left, right = (discontinuities.factors(x, 1) for x in way_out.args)
    for mark, side in zip(SETTLING, (right, left), strict=True):
        fine = any(x.op == "const" and 0 < x.attr <= NEGLIGIBLE for x in side)
        if fine and any(x.op in _SIZES for x in left + right):
            return nodes.intern(way_out.op, way_out.args, mark, "bool")
    return way_out


def _converges(test: Node, following: Mapping[Node, Node], whole: Collection[Node]) -> bool:
    """Whether it ends only on such tests and on counts. A real in even steps does not settle."""
    reals, parts = [x for x in following if x not in whole], [test]
    for part in parts:
        parts += part.args if part.op in _LOGIC else ()
    ends = [x.attr for x in parts if x.op in ("lt", "le") and loops.reads([x], reals)]
    return bool(ends) and all(ends) and _steps(following).keys().isdisjoint(reals)


def is_while(node: Node) -> bool:
    """Whether it is the loop of `while_loop`, whose first variable counts the rounds."""
    if node.op != "loop" or node.args[0] is not ZERO or ONE not in node.args[node.size :]:
        return False
    one = nodes.variable("x", node.args.index(ONE, node.size))
    return loops.roots_of(node.attr)[1] is nodes.variable("x") + one


def opened(loop: Node) -> tuple[list[Node], list[Node], Node, list[Node]]:
    """Its variables, their first values, its test and their next values, in what is outside it.

    A variable that goes in even steps is read from the count, which shows what moves it.
    """
    own, first = loops.unknowns(loop.size), list(loop.args[: loop.size])
    test, *following = loops.body_on(loop, [*own, *loops.given_to(loop)[loop.size :]])
    steps = _steps(dict(zip(own, following, strict=True)))
    even = {x: y + own[0] * steps[x] for x, y in zip(own[1:], first[1:], strict=True) if x in steps}
    return own, first, test, nodes.substitute(following, even)


def is_integral(node: Node) -> bool:
    """Whether it is the loop of `searches.integral`, whose third variable is the result."""
    return node.op == "loop" and node.size == 5 and node.args[:4] == (ZERO, ONE, ZERO, ZERO)


def terms_of(integral: Node) -> tuple[Node, Node, Callable[[Node], Node]]:
    """The term of one point, its panel's width, and a sum over all points in their terms."""
    panels = opened(integral)
    points = opened([x for x in nodes.ordered(panels[3][2:3]) if x.op == "loop"][-1])

    def summed(term: Node) -> Node:
        for own, first, test, following in (points, panels):
            (total,) = loops.unknowns(1)
            term = loops.loop([*own, total], [*first, 0], test, [*following, total + term])[-1]
        return term

    return points[3][1].args[1], panels[0][1], summed


def _steps(following: Mapping[Node, Node]) -> dict[Node, Node]:
    """Of the variables that change by the same amount in every round."""
    even = (x for x, later in following.items() if _rate(later, {x: ONE}, following) is ONE)
    return {x: nodes.substitute([following[x]], {x: ZERO})[0] for x in even}


def jumps_inside(
    roots: Sequence[Node], variables: Collection[Node], whole: Collection[Node] = ()
) -> bool:
    """Whether a body has a switch that moves from round to round, and with some real."""
    roots = discontinuities.spelled_out(roots)
    reals = [x for x in nodes.inputs(roots) if x.op == "input" and x not in whole]
    return bool(loops.reads(discontinuities.switches(roots, reals), variables))


def _rate(node: Node, rates: Mapping[Node, Node], variables: Collection[Node]) -> Node | None:
    """Its rate, if it is a short sum of the variables that have one, and of what stays the same."""
    if node in rates or not loops.reads([node], variables):
        return rates.get(node, ZERO)
    if node.op not in ("add", "sub", "mul") or len(nodes.ordered([node])) > 200:
        return None
    a, b = (_rate(x, rates, variables) for x in node.args)
    if a is None or b is None:
        return None
    if node.op != "mul":
        return apply(node.op, a, b)
    return node.args[0] * b if a is ZERO else a * node.args[1] if b is ZERO else None


def _closed_count(
    first: Mapping[Node, Node], test: Node, steps: Mapping[Node, Node]
) -> Node | None:
    comparison = test.args[0] if test.op == "not" else test
    if comparison.op not in ("lt", "le") or not (rate := _rate(_margin(test), steps, first)):
        return None
    (start,) = nodes.substitute([_margin(test)], first)
    if all(x.attr[0] == "p" for x in nodes.inputs([start])):
        return None  # Round numbers tie, and then the rounding of each step counts.
    strict = (comparison.op == "lt") == (comparison is test)
    count = apply("ceil", start / -rate) if strict else apply("floor", start / -rate) + 1
    return apply("select", apply("lt", rate, 0), nodes.greater(count, ZERO), math.nan)


def _count(first: Mapping[Node, Node], test: Node, following: Mapping[Node, Node]) -> Node:
    """The fraction tells how far between the last two rounds the test's margin went through 0."""
    needed = loops.reads([test], first)
    while more := loops.reads([following[x] for x in needed], first) - needed:
        needed |= more
    variables = [x for x in first if x in needed]
    later = [following[x] for x in variables]
    exact, done, before = loops.unknowns(3)
    margin = _margin(test)
    share = before / (before - margin)
    count = done + apply("select", apply("le", 0, share), share, 0.5)
    count = apply("select", apply("lt", count, done + 1), count, count * (1 - 2.0**-52))
    # With a NaN, a test that is true stays so.
    hopeful = apply("and", apply("lt", done, MOST_ROUNDS), apply("eq", before, before))
    found = loops.loop(
        [exact, done, before, *variables],
        [math.nan, 0, 1, *(first[x] for x in variables)],
        apply("and", apply("ne", exact, exact), hopeful),
        [apply("select", test, math.nan, count), done + 1, margin, *later],
    )
    return apply("floor", found[0])


def _margin(test: Node) -> Node:
    """A real that is positive where the test holds, and goes through 0 where it flips."""
    if test.op in ("lt", "le"):
        return test.args[1] - test.args[0]
    if test.op == "not":
        return -_margin(test.args[0])
    if test.op in ("and", "or"):
        a, b = map(_margin, test.args)
        return nodes.greater(a, b) if test.op == "or" else nodes.lesser(a, b)
    return apply("select", test, 1e30, -1e30)  # so that it hides no other part of the test
