"""Where a right-hand side jumps, and its values on the two sides.

A sensitivity S jumps by (f before - f after) dT/dp at a switch whose time T moves with p. Several
switches can fall at one time, so they are passed one after another, inner ones first: the k-th
difference has those before it already passed and those after it still ahead. That is exact where
they move together, and where their effects add up. Otherwise there is no derivative.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from bridge.graph import nodes
from bridge.graph.model import Model
from bridge.graph.nodes import ONE, ZERO, Node, apply, dependents
from bridge.graph.switches import T, without_nudges

_SWITCHES = ("lt", "le", "floor", "ceil", "trunc", "rint", "floordiv", "search")
_NAN = nodes.const(math.nan)  # an arm of np.sign, whose other tests are switches already
_INFINITY = nodes.const(math.inf)
MOST_KINKS_AT_REST = 8  # More are a sum or a maximum over a mesh, and too many to watch.


def spelled_out(roots: Sequence[Node]) -> list[Node]:
    """The same values, with every jump in a comparison, a rounding or a search."""
    return nodes.rewritten(roots, _spelled_out)


def _spelled_out(node: Node, args: list[Node]) -> Node | None:
    match node.op, args:
        case "mod", [a, b]:
            return a - b * apply("floordiv", a, b)
        case "fmod", [a, b]:
            return a - b * apply("trunc", a / b)
        case "copysign", [a, b]:
            return apply("select", apply("lt", b, 0), -apply("abs", a), apply("abs", a))
        case "load", [array, index] if not _is_whole(index):
            return nodes.load(array, apply("floor", index))
        case "atan2", [y, x]:
            # Its cut along the negative axis is a jump of a whole turn.
            upper = apply("atan2", apply("abs", y), x)
            return apply("select", apply("lt", y, 0), -upper, upper)
        case "atan", [ratio] if ratio.op == "div":
            right = apply("atan2", ratio.args[0], apply("abs", ratio.args[1]))
            return apply("select", apply("lt", ratio.args[1], 0), -right, right)
        case "atan", [ratio] if ratio.op == "tan":
            return ratio.args[0] - math.pi * apply("rint", ratio.args[0] / math.pi)
    return None


def with_inequalities(roots: Sequence[Node], guards: bool) -> tuple[list[Node], Node]:
    """With `x == 0` as two switches, unless it only fills in a point of a function of x.

    A guard, as in `a / x if x else 0`, jumps only if x comes to rest at 0, which is rare. Without
    `guards` those are left as they are, and the second result is whether any of them holds.
    """
    order, new, left = nodes.ordered(roots), {}, []
    free, users = sloped(order, nodes.inputs(roots, {"u", "t"})), _users(order)
    for test in (x for x in order if x.op in ("eq", "ne", "lt") and not free.isdisjoint(x.args)):
        x, level = test.args if test.args[0] in free else test.args[::-1]
        if x is level or (test.op, test.args[1]) == ("lt", _INFINITY):  # isnan or isfinite
            holds = test.op == "ne"  # in the special case
            pairs = [(y.args[1], ZERO) for y in factors(x) if y.op == "div" and y.args[1] in free]
            guard, otherwise = True, test if holds else apply("not", test)
        elif test.op != "lt" and not (level.op == "const" and math.isinf(level.attr)):
            holds, choices = test.op == "eq", [y.args[1:] for y in _choices(test, users)]
            pairs = [] if all(_fills_in(arms, x, level) for arms in choices) else [(x, level)]
            guard, otherwise = all(poles(arms, x, level) for arms in choices), nodes.FALSE
        else:
            continue
        if guard and not guards:
            left += [apply("eq", *pair) for pair in pairs]
        elif pairs:
            same = [apply("and", apply("le", a, b), apply("le", b, a)) for a, b in pairs]
            special = nodes.any_of([*same, otherwise])
            new[test] = special if holds else apply("not", special)
    return nodes.substitute(roots, new), nodes.any_of(left)


def equalities(roots: Sequence[Node]) -> set[Node]:
    """The switches that are only halves of an `x == 0`. To cross that takes no time."""
    users = _users(nodes.ordered(roots))
    pairs = {x for x in users if x.op == "and" and x.args[0].args == x.args[1].args[::-1]}
    return {x for x in users if x.op == "le" and pairs.issuperset(users[x])}


def factors(product: Node, depth: int = 6, divisors: bool = True) -> list[Node]:
    """It and all its partial products and quotients."""
    args = product.args if depth and product.op in ("mul", "div", "neg", "abs") else ()
    args = args if divisors or product.op != "div" else args[:1]
    return [product, *(y for x in args for y in factors(x, depth - 1, divisors))]


def poles(arms: Sequence[Node], x: Node, level: Node) -> list[Node]:
    singular = (y for y in nodes.ordered(arms) if y.op in ("div", "log", "pow"))
    return [y for y in singular if meet([y.args[y.op == "div"], ZERO], x, level)]


def _fills_in(arms: Sequence[Node], x: Node, level: Node) -> bool:
    """Whether the arms meet at the level, or one is the limit of 0 / 0, as 1 is of sin(x) / x.

    A plain 0 in the place of that may be only a guard.
    """
    if not (quotients := [y for y in poles(arms, x, level) if y.op == "div"]):
        return _NAN in arms or meet(arms, x, level)
    return ZERO not in arms and all(meet([y.args[0], ZERO], x, level) for y in quotients)


def _is_whole(index: Node) -> bool:
    pending, seen = [index], set()  # An argmin over a long table is too deep for recursion.
    while pending:
        if (x := pending.pop()).op in ("add", "sub", "mul", "select"):
            pending += x.args[-2:] if x not in seen else ()
            seen.add(x)
        elif not (x.op in (*_SWITCHES, "const") or (x.op == "input" and x.attr[0] == "data")):
            return False
    return True


def switches(roots: Sequence[Node], moving: Collection[Node], tested: bool = False) -> list[Node]:
    """Those that may make the roots jump as the `moving` inputs change, inner ones first.

    The roots are spelled out. A mere kink, as in max(x, 0), is left out where that can be shown.
    It stays if `==` reads it, or with `tested` a switch, since it may then rest on their level.
    """
    order = nodes.ordered(roots)
    smooth = sloped(order, moving)
    found = [x for x in order if x.op in _SWITCHES and not smooth.isdisjoint(x.args)]
    found = [x for x in found if not is_harmless(x)]
    if not found:
        return []
    users = _users(order)
    bends = {x for x in found if x.kind == "bool" and _is_kink(x, users)}
    if tested or any(x.op in ("eq", "ne") for x in order):
        bends -= _tested(order, bends, {*found} - bends if tested else ())
    return [x for x in found if x not in bends]


def unwatched(op: str, a: nodes.Operand, b: nodes.Operand) -> Node:
    """A comparison that `is_harmless`."""
    return nodes.intern(op, (nodes.as_real(a), nodes.as_real(b)), "near", "bool")


def is_harmless(node: Node) -> bool:
    """Whether it is a test that is marked as making no jump, as by `rounds.settling`."""
    return node.op in ("lt", "le") and bool(node.attr)


def _tested(order: Sequence[Node], kinks: set[Node], jumps: Collection[Node]) -> set[Node]:
    """Those like the one in `max(x, 0) > 0`."""
    behind: dict[Node, set[Node]] = {}
    found: set[Node] = set()
    for node in order:
        own = set[Node]().union(*(behind.get(x, ()) for x in node.args))
        if node in jumps or (node.op in ("eq", "ne") and node.args[0] is not node.args[1]):
            found |= own
        elif len(own := own | ({node} & kinks)) <= MOST_KINKS_AT_REST:
            behind[node] = own
    return found


def unforeseen(model: Model) -> list[Node]:
    """The switches in the right-hand side that are no stops: those on u, and uneven ones on t."""
    moving = {*nodes.variables("u", model.states), nodes.variable("t")}
    return switches(spelled_out(without_nudges(model.outputs["rhs"])), moving)


def kinks(model: Model, most: int) -> list[Node]:
    """The tests that flip where only the slope of f jumps, and are no stops.

    There are none where f has more than `most` tests.
    """
    order = nodes.ordered(model.outputs["rhs"])
    found = [x for x in order if x.op in ("lt", "le", "abs", "cbrt") and not is_harmless(x)]
    smooth = sloped(order, {*nodes.variables("u", model.states), T}) if found else set()
    found = [x for x in found if not smooth.isdisjoint(x.args)]
    if not 0 < len(found) <= most:
        return []
    users, products = _users(order), (factors(x, 3) for x in order if x.op == "mul")
    # The slope of x |x| does not jump.
    squared = {x for own in products for x in own if x.op == "abs" and own.count(x.args[0]) > 1}
    tests = [x for x in found if x.kind == "bool" and _is_kink(x, users)]
    sizes = [x for x in found if x.kind != "bool" and x not in squared]
    return tests + [apply("lt", x.args[0], 0) for x in sizes]


def sloped(order: Sequence[Node], inputs: Collection[Node]) -> set[Node]:
    """The nodes that change with the inputs between switches."""
    found = dependents([x for x in order if x.op == "span"], inputs)
    for node in order:
        if node.op not in _SWITCHES and node.kind != "bool" and not found.isdisjoint(node.args):
            found.add(node)
    return found


def _users(order: Sequence[Node]) -> dict[Node, list[Node]]:
    users: dict[Node, list[Node]] = {}
    for node in order:
        for arg in node.args:
            users.setdefault(arg, []).append(node)
    return users


def _choices(test: Node, users: Mapping[Node, list[Node]]) -> Iterator[Node]:
    """The selections that it has a say in."""
    pending = list(users.get(test, ()))
    while pending:
        if (user := pending.pop()).kind == "bool":
            pending += users.get(user, ())
        else:
            yield user


def _is_kink(comparison: Node, users: Mapping[Node, list[Node]]) -> bool:
    """Whether all that it chooses between is equal where its two sides are."""
    a, b = comparison.args
    choices = (x.args[1:] for x in _choices(comparison, users))
    return all({*arms} == {a, b} or meet(arms, a, b) or meet(arms, b, a) for arms in choices)


def meet(arms: Sequence[Node], old: Node, new: Node) -> bool:
    """Whether the arms reduce to one expression with `new` in the place of `old`."""
    return old.op != "const" and len(set(reduced_at(arms[:2], old, new))) == 1


def reduced_at(roots: Sequence[Node], old: Node, new: Node) -> list[Node]:
    done = {old: new, new: new}

    def reduced(node: Node, depth: int) -> Node:
        if node not in done:
            # A kink shows within a few operations. To miss one only costs a needless check.
            deep = depth > 12 or node.kind == "array" or node.op in ("item", "load")
            args = node.args if deep else [reduced(arg, depth + 1) for arg in node.args]
            done[node] = cancelled(node, args)
        return done[node]

    return [reduced(x, 0) for x in roots]


def cancelled(node: Node, args: Sequence[Node]) -> Node:
    if node.op in ("sub", "div") and args[0] is args[1]:
        return ZERO if node.op == "sub" else ONE
    if (node.op == "mul" and ZERO in args) or (node.op in ("div", "neg") and args[0] is ZERO):
        return ZERO
    if node.op == "add" and ZERO in args:
        return args[args[0] is ZERO]
    return nodes.rebuild(node, args)


def argument(switch: Node) -> Node:
    """What is at a fixed level when the switch flips."""
    a, b = switch.args[0], switch.args[-1]
    if switch.op == "search":
        return b - nearest_knot(a, b)
    return a - b if switch.kind == "bool" else a / b if switch.op == "floordiv" else a


def nearest_knot(knots: Node, x: Node) -> Node:
    above = nodes.search(knots, x)
    low, high = nodes.load(knots, above - 1), nodes.load(knots, above)
    return apply("select", apply("lt", x - low, high - x), low, high)


def level_of(switch: Node) -> Node:
    """As `argument`, but continuous between a table's knots too."""
    return switch.args[-1] if switch.op == "search" else argument(switch)


def put_on(switch: Node, level: Node) -> tuple[Node, Node]:
    """An operand that moves, and the value of it that gives this level."""
    a, b = switch.args[0], switch.args[-1]
    if switch.kind == "bool":
        return (a, b + level) if nodes.inputs([a], {"u", "t"}) else (b, a - level)
    return (a, level * b) if switch.op == "floordiv" else (b, level)


def guard(switch: Node) -> Node:
    """A continuous function that changes sign whenever the switch flips."""
    if switch.kind == "bool":
        return argument(switch)
    if switch.op != "search":
        return apply("cos" if switch.op == "rint" else "sin", math.pi * argument(switch))
    knots, x = switch.args
    above = nodes.search(knots, x)
    since = apply("select", apply("lt", 0, above), x - nodes.load(knots, above - 1), 1e30)
    until = apply("select", apply("lt", above, knots.size), nodes.load(knots, above) - x, 1e30)
    # It rises through each knot and falls in between, so a knot that is given twice counts once.
    return nodes.lesser(since, nodes.greater(0.5 * (until - since), -until))


def on_sides(
    roots: Sequence[Node],
    passed: Collection[Node],
    ahead: Collection[Node],
    here: Mapping[Node, Node],
    before: Mapping[Node, Node],
    after: Mapping[Node, Node],
) -> list[Node]:
    """The roots at one point, with some switches as they are at a point before it or after it.

    Each point is given by what replaces some inputs.
    """
    versions = [dict(point) for point in (here, before, after)]
    for node in nodes.ordered(roots):
        if node in passed or node in ahead:
            source = versions[2 if node in passed else 1]
            value = nodes.rebuild(node, [source[arg] for arg in node.args])
            for version in versions:
                version[node] = value
        else:
            for version in versions:
                if node not in version:
                    version[node] = _rebuilt(node, version)
    return [versions[0][root] for root in roots]


def _rebuilt(node: Node, new: Mapping[Node, Node]) -> Node:
    if node.op == "span" and node.attr[0] != "data":
        return nodes.pack(new.get(x, x) for x in nodes.items(node))
    return nodes.rebuild(node, [new[arg] for arg in node.args])
