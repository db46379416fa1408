"""How the components of a right-hand side act on themselves and on each other.

Signs only choose what a kernel checks as it runs. Parameters and constants are taken to be
positive, as they usually are, so that one kernel serves for every value.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, reduce
from operator import or_

from bridge.graph import derivatives, loops, nodes, past, sparsity
from bridge.graph.adjoints import slots_read
from bridge.graph.model import Model
from bridge.graph.nodes import ZERO, Node, apply

# A sign is the set of those that a value may have. One that is always zero has neither.
PLUS, MINUS, EITHER = 1, 2, 3
_FLIPPED = (0, MINUS, PLUS, EITHER)
_ODD = {"tanh", "sinh", "asinh", "atan", "erf", "cbrt", "expm1", "log1p"}
_STEEP = {"div", "sqrt", "cbrt", "pow", "log", "log2", "log10", "log1p", "tanh", "lt", "le"}
# Nodes to visit or to make. It takes under a second, and covers 500 species in 800 reactions.
MOST_WORK = 200_000
# Entries of all nodes' Jacobians, up to which `amplification` compiles in a fifth of a second.
MOST_UNROLLED = 600
# So many reach a mode that takes a thousand steps to grow e-fold. Then the growth that counts.
SQUARINGS, GROWN = 14, 1e5
FAR_FASTER = 100  # e-folds in one step
MOST_SQUARED = 6  # components, for which that costs a few stiff steps

Matrix = Mapping[int, derivatives.Tangent]


def signs_of(
    order: Sequence[Node], positive: Collection[int], zero: int | None = None
) -> dict[Node, int]:
    """Where the `positive` components are not negative, and component `zero` is 0."""
    signs: dict[Node, int] = {}
    for node in order:
        op, given = node.op, [signs[x] for x in node.args]
        a, b = (given[0], given[-1]) if given else (0, 0)
        if op == "const":
            sign = PLUS * (node.attr > 0) + MINUS * (node.attr < 0)
        elif op in ("input", "span"):
            name, start = node.attr
            known = name != "u" or all(k in positive for k in range(start, start + node.size))
            sign = 0 if (op, name, start) == ("input", "u", zero) else PLUS if known else EITHER
        elif past.is_reading(node):
            sign = PLUS
        elif op in ("add", "pack"):
            sign = reduce(or_, given)
        elif op in ("sub", "neg"):
            sign = _FLIPPED[b] | (a if op == "sub" else 0)
        elif op in ("abs", "sqrt") or (op == "mul" and node.args[0] is node.args[1]):
            sign = a and PLUS
        elif op in ("mul", "div", "matmul"):
            sign = (b if a & PLUS else 0) | (_FLIPPED[b] if a & MINUS else 0)
        elif op in _ODD or op in ("item", "load") or (op == "pow" and a != MINUS):
            sign = a
        elif op in ("lt", "le"):  # a condition has the signs PLUS for true and MINUS for false
            tie = PLUS if op == "le" else MINUS
            sign = tie if not ((a | _FLIPPED[b]) & (PLUS if op == "le" else MINUS)) else EITHER
        elif op in ("and", "or", "not"):
            some, both = a | b, a & b
            true, false = (both, some) if op == "and" else (some, both)
            sign = _FLIPPED[a] if op == "not" else true & PLUS | false & MINUS
        elif op == "select" and node.args[0].op == "lt" and node.args[0].args == node.args[:0:-1]:
            sign = (given[1] | b) & PLUS | given[1] & b  # the larger of two
        elif op == "select":
            sign = (given[1] if a & PLUS else 0) | (b if a & MINUS else 0)
        else:
            sign = PLUS if op in ("exp", "cosh", "hypot") else EITHER
        signs[node] = sign
    return signs


@lru_cache(maxsize=2)  # a kernel asks several times
def kept_positive(rhs: tuple[Node, ...]) -> list[int]:
    """The components that cannot fall from 0, as long as none of them is negative."""
    orders, work = [], 0
    for rate in rhs:
        orders.append(nodes.ordered([rate]))
        if (work := work + len(orders[-1])) > MOST_WORK:
            return list(range(len(rhs)))
    kept = set(range(len(rhs)))
    pending = set(kept)
    readers: dict[int, set[int]] = {k: set() for k in kept}
    for k, order in enumerate(orders):
        for x in order:
            if x.op in ("input", "span") and x.attr[0] == "u":
                for slot in range(x.attr[1], x.attr[1] + x.size):
                    readers[slot].add(k)
    while pending:
        k = pending.pop()
        if signs_of(orders[k], kept, k)[rhs[k]] & MINUS:
            kept.remove(k)
            pending |= readers[k] & kept
    return sorted(kept)


def undrainable(model: Model) -> list[int]:
    """The states that are kept positive, and whose rows of the mass matrix have only a diagonal."""
    if "noise" in model.outputs:
        return []
    rhs, own = model.plain_rhs, set(range(model.block))
    if "mass" in model.outputs:
        u = nodes.variables("u", model.states)
        rows = enumerate(derivatives.jacobian(model.outputs["mass"][: model.block], u))
        own = {k for k, x in rows if x.keys() == {k}}
        rhs = tuple(x if k in own else ZERO for k, x in enumerate(rhs))
    return [k for k in kept_positive(rhs) if k in own]


def under_roots(rhs: tuple[Node, ...], guarded: bool = False) -> list[int]:
    """The components that are kept positive, and of which f takes a root or a real power.

    With `guarded`, that may be by way of a choice, as in sqrt(max(x, 0)).
    """
    bases = nodes.radicands(rhs)
    found = set()
    while bases:
        base = bases.pop()
        if base.op == "input" and base.attr[0] == "u":
            found.add(base.attr[1])
        elif base.op in ("mul", "div") or (guarded and base.op == "select" and ZERO in base.args):
            bases += base.args[-2:]
    return sorted(found & set(kept_positive(rhs))) if found else []


def read_finely(rhs: tuple[Node, ...], readers: Sequence[Node] = ()) -> list[int]:
    """The components that may count however small they are, as a drug does beside a tiny EC50."""
    steep = (x.args[x.op == "div" :] for x in nodes.ordered(rhs) if x.op in _STEEP)
    found = set(slots_read([x for args in steep for x in args], "u"))
    return sorted((found and found & {*kept_positive(rhs)}) | {*slots_read(readers, "u")})


def is_small(rhs: Sequence[Node], most: int = MOST_UNROLLED) -> bool:
    """Whether its Jacobian takes no more than about so many nodes."""
    reads: dict[Node, int] = {}
    for node in nodes.ordered(rhs):
        own = node.op in ("input", "span") and node.attr[0] == "u"
        first = (2**node.size - 1) << node.attr[1] if own else 0
        reads[node] = reduce(or_, (reads[x] for x in node.args), first)
        if (most := most - reads[node].bit_count() * node.size) < 0:
            return False
    return True


def fading(rhs: Sequence[Node]) -> Node:
    """The least rate at which a component that a wave drives forgets an error, or 0."""
    order = nodes.ordered(rhs)
    waved = nodes.dependents(order, (x for x in order if x.op in ("sin", "cos", "tan")))
    rows = derivatives.jacobian(rhs, nodes.variables("u", len(rhs) * is_small(rhs)))
    rates = [-row.get(k, ZERO) for k, row in enumerate(rows) if rhs[k] in waved]
    return reduce(nodes.lesser, rates or [ZERO])


def paces(rhs: Sequence[Node], noise: Sequence[Node]) -> list[Node]:
    """For the components that noise reaches: the square of their fastest rate, and the largest
    frequency**4 / damping among pairs that oscillate. The input `slowest` is the least damping.

    Both come from the products J[i, j] J[j, i], which no change of the state's units affects.
    """
    u = nodes.variables("u", len(rhs))
    rows = derivatives.jacobian(rhs, u * is_small(rhs, MOST_WORK))
    reached = {k for k, g in enumerate(noise) if g is not ZERO}
    while more := {k for k, row in enumerate(rows) if k not in reached and reached & row.keys()}:
        reached |= more
    rates, swings = [ZERO], [ZERO]
    # Noise in proportion to its component has a rate too, which abstol must not hide.
    for i, row in enumerate(derivatives.jacobian(noise, u) if is_small(noise, MOST_WORK) else ()):
        if i in row and i not in slots_read(nodes.radicands([noise[i]]), "u"):
            rates.append(apply("pow", row[i], 4))
    for i in sorted(reached):
        pairs = {j: x * rows[j][i] for j, x in rows[i].items() if i in rows[j]}
        rates.append(sum((apply("abs", x) for x in pairs.values()), ZERO))
        # The errors of growth add up, over as many as ten e-folds.
        gain = nodes.greater(ZERO, rows[i].get(i, ZERO) * nodes.variable("direction"))
        rates.append(gain * gain * nodes.lesser(gain / nodes.variable("slowest"), 10))
        for j in (j for j in pairs if j < i):
            damping = apply("abs", rows[i].get(i, ZERO) + rows[j].get(j, ZERO))
            swing = pairs[j] * pairs[j] / (damping + nodes.variable("slowest"))
            swings.append(apply("select", apply("lt", pairs[j], 0), swing, 0))
    return [reduce(nodes.greater, x) for x in (rates, swings)]


def amplification(rhs: Sequence[Node]) -> tuple[list[list[int]], Node, Node]:
    """The groups of components that may feed their own growth, and whether some do at one point.

    The third result says that an oscillation may grow unseen, among more than two.

    Two inputs have a time for each component, which is 0 to leave it out. Those that do not inhibit
    each other have a Jacobian J that is negative only on its diagonal. They grow e-fold within
    `short` if I - diag(short) J is no M-matrix, so that elimination meets a pivot that is not
    positive (A. Berman and R. Plemmons, Nonnegative Matrices in the Mathematical Sciences,
    chapter 6). Others grow within `long` if the trace of J says so, and as a saddle if the
    determinant does. `size` is a recent |u|.
    """
    u, size, short, long = (nodes.variables(x, len(rhs)) for x in ("u", "size", "short", "long"))
    rows = derivatives.jacobian(rhs, u)
    groups = _feeding(rows)
    direction = nodes.variable("direction")
    rhs = [direction * x for x in rhs]
    rows = [{j: direction * x for j, x in row.items()} for row in rows]
    gains: dict[int, dict[int, Node]] = {i: {} for i in range(len(rhs))}
    pivots, inhibited = {}, []
    for i, row in enumerate(rows):
        rest, holds = rhs[i], []
        for j in (j for j in row if j != i):
            rate = _where(short[j], row[j])
            gains[i][j] = _where(short[i], short[i] * nodes.greater(ZERO, rate))
            rest = rest - nodes.greater(ZERO, rate) * u[j]
            # A loss in proportion to u[i] itself, as by mass action, is too weak to count.
            strong = apply("le", size[i], -100 * long[i] * rate * size[j])
            holds.append(apply("and", apply("lt", _where(long[i], rate), 0), strong))
        # What holds it back from outside counts against its own rate.
        gain = _where(short[i], short[i] * -nodes.greater(-row.get(i, ZERO), -rest / u[i]))
        # The margin keeps rounding from making a conserved total grow.
        pivots[i] = 1 - gain + 1e-5 * apply("abs", gain)
        inhibited.append(nodes.any_of(holds))
    tests, doubts = [], []
    for group in groups:
        left = _pivots({k: gains[k] for k in group}, pivots)
        grows = nodes.any_of([apply("le", x, 0) for x in left])
        if len(group) > 1:
            longest = reduce(nodes.greater, (long[k] for k in group))
            swings = apply("lt", 2, longest * sum((rows[k].get(k, ZERO) for k in group), ZERO))
            saddle = _is_saddle({k: rows[k] for k in group}, short, long)
            held = nodes.any_of([inhibited[k] for k in group])
            doubts += [held] * (len(group) > 2)
            grows = apply("select", held, nodes.any_of([swings, saddle]), grows)
        tests.append(grows)
    return groups, nodes.any_of(tests), nodes.any_of(doubts)


def _feeding(rows: Sequence[derivatives.Tangent]) -> list[list[int]]:
    """The groups of components that act on each other, less those that can only decay."""
    order = nodes.ordered(x for row in rows for x in row.values())
    moving = (x for x in nodes.inputs(order) if x.attr[0] not in ("p", "data"))
    signs, varying = signs_of(order, ()), nodes.dependents(order, moving)
    feeding = {x for x in order if x in varying or signs[x] & PLUS}
    return [
        group
        for group in sparsity.components(rows)
        if not feeding.isdisjoint(x for i in group for j, x in rows[i].items() if j in group)
    ]


def outpaced(rhs: Sequence[Node], eps: float) -> Node | None:
    """1 if z = `length` J has an eigenvalue with Re z > `folds` and |z| > `least`, if it can.

    Cayley's transform (2 + z) / (2 - z) is above 1 in size just where Re z > 0, so that its powers
    grow. Their traces show that in any units. A component that rests at 0 is left out.
    """
    u, h = nodes.variables("u", len(rhs)), nodes.variable("length")
    rows = derivatives.jacobian(rhs, u) if is_small(rhs, 3 * MOST_UNROLLED) else []
    watched = [k for group in _feeding(rows) for k in group]
    if not 0 < (n := len(watched)) <= MOST_SQUARED:
        return None

    def size(matrix: list[Node]) -> Node:
        return apply("abs", reduce(Node.__add__, matrix[:: n + 1]))

    scale = {k: apply("abs", u[k]) + apply("abs", h * rhs[k]) for k in watched}
    z = [_where(scale[i], h * rows[i].get(j, ZERO)) for i in watched for j in watched]
    # Rounding must not make a conserved total grow.
    shift = sum((10 * eps * apply("abs", x) for x in z[:: n + 1]), nodes.variable("folds"))
    one = [float(k % (n + 1) == 0) for k in range(n * n)]
    matrix = nodes.pack(
        e + 0.5 * (shift - x) if e else -0.5 * x for e, x in zip(one, z, strict=True)
    )
    damped = nodes.solve(matrix, nodes.pack(one), n, n)  # 2 / (2 - z)
    (count,), own = loops.unknowns(1), loops.unknowns(n * n)
    going = nodes.all_of([apply("lt", count, SQUARINGS), apply("lt", size(own), GROWN)])
    first = [2 * x - e for x, e in zip(nodes.items(damped), one, strict=True)]
    squared = nodes.items(nodes.matmul(nodes.pack(own), nodes.pack(own), n, n, n))
    *power, _ = loops.loop([*own, count], [*first, 0], going, [*squared, count + 1])
    # The mode that has grown, less its stiff parts, and (z / 2)**2 times that.
    a = nodes.matmul(nodes.pack(power), nodes.pack(scale[k] * (k + 1) for k in watched), n, n, 1)
    b = nodes.matmul(damped, a, n, n, 1)
    parts = zip(watched, *map(nodes.items, (a, b, nodes.matmul(damped, b, n, n, 1))), strict=True)
    sizes = [
        [_where(scale[k], apply("abs", x / scale[k])) for x in (c, a - 2 * b + c)]
        for k, a, b, c in parts
    ]
    mode, moved = (reduce(Node.__add__, x) for x in zip(*sizes, strict=True))
    least = 0.5 * nodes.variable("least")
    grown = apply("and", apply("le", GROWN, size(power)), apply("lt", least * least * mode, moved))
    # The transform of a far faster mode is too near -1 for that. A real one turns a determinant.
    gains = {i: {j: z[i * n + j] for j in range(n) if j != i} for i in range(n)}
    diagonal = {i: FAR_FASTER + shift - z[i * n + i] for i in range(n)}
    turned = apply("lt", reduce(Node.__mul__, _pivots(gains, diagonal)), 0)
    return nodes.as_real(apply("or", grown, turned))


def pair_grows(rhs: Sequence[Node], group: Sequence[int]) -> Node:
    """For three components: whether two eigenvalues add up to more than 2 / `long`.

    By Routh and Hurwitz's conditions, on those that are not left out.
    """
    u, long = (nodes.variables(x, len(rhs)) for x in ("u", "long"))
    time = reduce(nodes.greater, (long[k] for k in group)) * nodes.variable("direction")
    rows = derivatives.jacobian([rhs[k] for k in group], [u[k] for k in group])
    (a, b, c), (d, e, f), (g, h, i) = (
        [_where(long[k], time * row.get(j, ZERO)) for j in range(3)]
        for k, row in zip(group, rows, strict=True)
    )
    x, y, z = a + e - 2, a + i - 2, e + i - 2
    # The product of all three such sums, each less 2.
    return apply("lt", 0, x * y * z - x * b * d - y * c * g - z * f * h - b * f * g - c * d * h)


def _is_saddle(rows: Matrix, short: Sequence[Node], long: Sequence[Node]) -> Node:
    """Whether det(I - time J) < 0, for the time in which none of them has changed its sign."""
    times = (apply("select", apply("lt", 0, long[k]), -short[k], -math.inf) for k in rows)
    time = -reduce(nodes.greater, times)
    gains = {i: {j: _where(long[i], time * x) for j, x in row.items()} for i, row in rows.items()}
    own = {k: row.pop(k, ZERO) for k, row in gains.items()}
    left = _pivots(gains, {k: 1 - x + 1e-5 * apply("abs", x) for k, x in own.items()})
    return apply("lt", reduce(Node.__mul__, left), 0)


def _where(time: Node, value: Node) -> Node:
    return apply("select", apply("lt", 0, time), value, 0)


def _pivots(gains: Matrix, diagonal: Mapping[int, Node]) -> list[Node]:
    """Of diag(diagonal) - gains, for the rows that are given. They go in Markowitz's order."""
    rows = {i: {j: x for j, x in row.items() if j in gains} for i, row in gains.items()}
    pivots = {k: diagonal[k] for k in rows}
    while rows:
        fed = Counter(j for row in rows.values() for j in row)
        k = min(rows, key=lambda k: len(rows[k]) * fed[k])
        last = rows.pop(k)
        for i, row in ((i, row) for i, row in rows.items() if k in row):
            share = row.pop(k) / pivots[k]
            for j, gain in last.items():
                if i == j:
                    pivots[i] = pivots[i] - share * gain
                else:
                    row[j] = row.get(j, ZERO) + share * gain
    return list(pivots.values())
