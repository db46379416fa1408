"""Forward derivatives of the graph. They are sparse: what is zero by structure is never built."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from bridge.graph import loops, nodes
from bridge.graph.discontinuities import factors
from bridge.graph.nodes import ZERO, Node, apply
from bridge.graph.ops import OPS
from bridge.graph.shortcuts import without_shortcuts

Tangent = dict[int, Node]  # by direction; a missing one is zero

# These have infinite slopes at ordinary points, as sqrt does at 0. A tangent that is zero at run
# time, as behind a clamp, must stay zero there and not become NaN.
STEEP = {"sqrt", "cbrt", "pow", "log", "log2", "log10", "asin", "acos", "acosh", "hypot", "atan2"}
# These make a finite value of an infinite one, as in exp(-1 / t) at 0, and are flat there.
LEVELLING = {"div", "pow", "exp", "expm1", "tanh", "atan", "erf", "erfc"}
# And these overflow at ordinary points, as in a steep 1 / (1 + exp(x)).
OVERFLOWING = {"exp", "expm1", "cosh", "sinh"}
# Where a tank runs dry, its tangent tends to 0 too, but stops short by rounding. So at a root's
# infinite slope, a tangent counts as 0 if it comes through a clamp or vanishes when added to this.
DROWNING = 1e4
# A tangent with so few entries picks columns of a matrix, as for a Jacobian, and needs no product.
MOST_TERMS_UNROLLED = 4


def tangents(
    roots: Sequence[Node], seeds: Mapping[Node, Tangent], *, limits: bool = False
) -> list[Tangent]:
    """The derivatives of the roots, given those of some inputs.

    With `limits`, zero times an infinite slope is zero, as in x * sqrt(x) or exp(n * log(x)) at 0.
    """
    roots = without_shortcuts(roots, along) if limits else roots
    steep: set[Node] = set()  # those whose slope may be infinite,
    divided: set[Node] = set()  # and those that may be so themselves
    scalars: dict[Node, Tangent] = {}
    arrays: dict[Node, list[Tangent]] = {}
    order = nodes.ordered(roots)
    uses = Counter(chain(roots, (arg for node in order for arg in node.args)))
    for node in order:
        if node.kind == "array":
            arrays[node] = _of_array(node, scalars, arrays, seeds)
        elif node.op == "item":
            scalars[node] = arrays[node.args[0]][node.attr]
        elif node.op == "load":
            array, index = node.args
            rates = _by_direction(arrays[array])
            scalars[node] = {d: nodes.load(_dense(x, array.size), index) for d, x in rates.items()}
        elif node.op in OPS:
            given = [scalars[arg] for arg in node.args]
            if limits and any(given):
                if node.op in STEEP or not steep.isdisjoint(node.args):
                    steep.add(node)
                unbounded = node.op in OVERFLOWING or (node.op == "div" and given[1])
                if unbounded or not divided.isdisjoint(node.args):
                    divided.add(node)
            first = node.args[0]
            if node.op in ("add", "sub") and first.op in OPS and uses[first] == 1:
                # The sum grows in place, or a long one would take quadratic time.
                scalars[node] = given[0]
                for direction, rate in given[1].items():
                    _add(given[0], direction, rate if node.op == "add" else -rate)
                continue
            wild = [x in steep or (x in divided and node.op in LEVELLING) for x in node.args]
            scalars[node] = _of_operation(node, given, wild, limits)
        else:
            scalars[node] = seeds.get(node, {})
    return [scalars[root] for root in roots]


def jacobian(roots: Sequence[Node], inputs: Sequence[Node]) -> list[Tangent]:
    """A row for each root, by the position of each input."""
    return tangents(roots, {node: {k: nodes.ONE} for k, node in enumerate(inputs)})


def along(roots: Sequence[Node], rates: Mapping[Node, Node], limits: bool = False) -> list[Node]:
    """The rate of each root, as the inputs change at the given rates."""
    found = tangents(roots, {node: {0: rate} for node, rate in rates.items()}, limits=limits)
    return [tangent.get(0, ZERO) for tangent in found]


def in_time(roots: Sequence[Node], states: int) -> list[Node]:
    """The rate of each root along a trajectory, whose slope is the input `du`."""
    rates = dict(zip(nodes.variables("u", states), nodes.variables("du", states), strict=True))
    return along(roots, {**rates, nodes.variable("t"): nodes.ONE})


def sways(roots: Sequence[Node], states: int) -> list[Node]:
    """How far each root moves by rounding, of the state and on the way, in units of that rounding.

    That is far more than its own size where it is a small difference, like a drift in energy.
    """
    u = nodes.variables("u", states)
    own: dict[Node, Node] = {}  # a running error bound
    for node in nodes.ordered(roots):
        if node.kind == "real" and node.args:
            own[node] = apply("abs", node)
            if node.op == "select":
                own[node] = apply(
                    "select", node.args[0], *(own.get(x, ZERO) for x in node.args[1:])
                )
            elif node.op in OPS and (rule := OPS[node.op].partials):
                for partial, arg in zip(rule(apply, node, *node.args), node.args, strict=True):
                    if arg in own:
                        own[node] += apply("abs", partial) * own[arg]
    return [
        sum((apply("abs", x * u[j]) for j, x in row.items()), own.get(root, ZERO))
        for root, row in zip(roots, jacobian(roots, u), strict=True)
    ]


def underflows(roots: Sequence[Node], tiny: float) -> list[Node]:
    """About how far each root is off by products and quotients below `tiny`, in units of that.

    A last entry is 1 if a product overflows. The input `shift` must be 0.
    """
    shift, new, overflows = nodes.variable("shift"), dict[Node, Node](), nodes.FALSE
    for k, node in enumerate(nodes.ordered(roots)):
        new[node] = value = nodes.rebuild(node, [new[x] for x in node.args])
        if node.op in ("mul", "div", "pow"):
            size = apply("abs", value)
            lost = apply("and", apply("lt", size, tiny), apply("and", *value.args))
            # Unequal weights keep two losses from cancelling.
            new[node] = value + shift * apply("select", lost, 1 + k * 0.618 % 1, 0)
        if node.op == "mul":
            overflows = apply("or", overflows, apply("eq", size, math.inf))
    return [*along([new[root] for root in roots], {shift: nodes.ONE}), nodes.as_real(overflows)]


def _add(total: Tangent, direction: int, term: Node) -> None:
    total[direction] = total[direction] + term if direction in total else term


def _of_operation(node: Node, given: list[Tangent], wild: list[bool], limits: bool) -> Tangent:
    if node.op == "select":
        _, a, b = given
        return {d: apply("select", node.args[0], a.get(d, ZERO), b.get(d, ZERO)) for d in a | b}
    rule = OPS[node.op].partials
    total: Tangent = {}
    if rule is None or not any(given):
        return total
    for partial, tangent, guarded in zip(rule(apply, node, *node.args), given, wild, strict=True):
        drowning = None
        if limits and tangent and node.op in ("sqrt", "cbrt", "pow") and isinstance(partial, Node):
            flat = any(x.op == "select" and ZERO in x.args for x in factors(node.args[0]))
            drowning = apply("select", nodes.is_finite(partial), 0, math.inf if flat else DROWNING)
        for direction, rate in tangent.items() if partial != 0 else ():
            term = -rate if partial == -1 else partial * rate
            if node.op in STEEP or (any(wild) and isinstance(partial, Node)):
                nil = (rate + drowning, drowning) if drowning else (rate, ZERO)
                term = apply("select", apply("eq", *nil), 0, term)
            if guarded and isinstance(partial, Node):
                term = apply("select", apply("eq", partial, 0), 0, term)
            _add(total, direction, term)
    return total


def _by_direction(entries: Iterable[Tangent]) -> dict[int, dict[int, Node]]:
    found: dict[int, dict[int, Node]] = {}
    for place, tangent in enumerate(entries):
        for direction, rate in tangent.items():
            found.setdefault(direction, {})[place] = rate
    return found


def _dense(sparse: Mapping[int, Node], size: int) -> Node:
    return nodes.pack(sparse.get(place, ZERO) for place in range(size))


def _of_array(
    node: Node,
    scalars: Mapping[Node, Tangent],
    arrays: Mapping[Node, list[Tangent]],
    seeds: Mapping[Node, Tangent],
) -> list[Tangent]:
    if node.op == "pack":
        return [scalars[arg] for arg in node.args]
    if node.op == "span" and any(seed.attr[0] == node.attr[0] for seed in seeds):
        return [seeds.get(entry, {}) for entry in nodes.items(node)]
    if node.op in ("span", "table"):
        return [{}] * node.size
    if node.op == "loop":
        given = {x: scalars[x] for x in node.args if x.kind != "array"}
        for array in (x for x in node.args if x.kind == "array" and any(arrays[x])):
            given.update(zip(nodes.items(array), arrays[array], strict=True))
        return [_chained(row, given) for row in loops.partials(node, given.get, jacobian)]
    a, b = node.args
    if node.op == "fft":
        return _of_transform(node, _by_direction(arrays[a]))
    if node.op == "matmul":
        return _of_product(a, b, arrays[a], arrays[b], *node.attr)
    # From a x = b, it follows that a dx = db - da x. One solve serves all directions.
    n, columns = node.attr
    shift = _of_product(a, node, arrays[a], [], n, n, columns)
    directions = list(_by_direction([*arrays[b], *shift]))
    if not directions:
        return [{}] * node.size
    pairs = zip(arrays[b], shift, strict=True)
    sides = [x.get(d, ZERO) - y.get(d, ZERO) for x, y in pairs for d in directions]
    solved = iter(nodes.items(nodes.solve(a, nodes.pack(sides), n, columns * len(directions))))
    return [{d: next(solved) for d in directions} for _ in range(node.size)]


def _chained(partials: Mapping[Node, Node], given: Mapping[Node, Tangent]) -> Tangent:
    total: Tangent = {}
    for x, partial in partials.items():
        for direction, rate in given[x].items():
            _add(total, direction, partial * rate)
    return total


def _of_transform(node: Node, rates: Mapping[int, Mapping[int, Node]]) -> list[Tangent]:
    """One transform serves all directions."""
    if not rates:
        return [{}] * node.size
    (m, *rest), size = node.attr, node.size
    stacked = nodes.pack(x.get(place, ZERO) for x in rates.values() for place in range(size))
    attr = (m * len(rates), *rest)
    found = nodes.items(nodes.intern("fft", (stacked, node.args[1]), attr, "array", stacked.size))
    return [dict(zip(rates, found[place::size], strict=True)) for place in range(size)]


def _of_product(
    a: Node, b: Node, da: Sequence[Tangent], db: Sequence[Tangent], m: int, k: int, n: int
) -> list[Tangent]:
    out: list[Tangent] = [{} for _ in range(m * n)]
    for left, entries in ((True, da), (False, db)):
        for direction, sparse in _by_direction(entries).items():
            if len(sparse) > MOST_TERMS_UNROLLED:
                rates = _dense(sparse, len(entries))
                product = nodes.matmul(*((rates, b) if left else (a, rates)), m, k, n)
                terms = list(enumerate(nodes.items(product)))
            elif left:
                terms = [
                    (place // k * n + j, rate * nodes.item(b, place % k * n + j))
                    for place, rate in sparse.items()
                    for j in range(n)
                ]
            else:
                terms = [
                    (i * n + place % n, nodes.item(a, i * k + place // n) * rate)
                    for place, rate in sparse.items()
                    for i in range(m)
                ]
            for place, term in terms:
                _add(out[place], direction, term)
    return out
