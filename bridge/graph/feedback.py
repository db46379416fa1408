"""How the components of a right-hand side act on themselves and on each other.

Signs only choose what a kernel checks as it runs. Parameters and constants are taken to be
positive, as they usually are, so that one kernel serves for every value.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from functools import reduce
from operator import or_

from bridge.graph import derivatives, nodes
from bridge.graph.nodes import ZERO, Node, apply

# A sign is the set of those that a value may have. One that is always zero has neither.
PLUS, MINUS, EITHER = 1, 2, 3
_FLIPPED = (0, MINUS, PLUS, EITHER)
_ODD = {"tanh", "sinh", "asinh", "atan", "erf", "cbrt", "expm1", "log1p"}
# Nodes to visit or to make. It takes under a second, and covers 500 species in 800 reactions.
MOST_WORK = 200_000
# Products in the elimination, for each component. Beyond that it would rival a step.
MOST_FILL = 20


def _signs(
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
        elif op == "select":
            sign = (given[1] if a & PLUS else 0) | (b if a & MINUS else 0)
        else:
            sign = PLUS if op in ("exp", "cosh", "hypot") else EITHER
        signs[node] = sign
    return signs


def kept_positive(rhs: Sequence[Node]) -> list[int]:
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
        if _signs(orders[k], kept, k)[rhs[k]] & MINUS:
            kept.remove(k)
            pending |= readers[k] & kept
    return sorted(kept)


def under_roots(rhs: Sequence[Node]) -> list[int]:
    """The components that are kept positive, and of which f takes a root or a real power."""
    bases = [x.args[0] for x in nodes.ordered(rhs) if x.op in ("sqrt", "pow")]
    found = set()
    while bases:
        base = bases.pop()
        if base.op == "input" and base.attr[0] == "u":
            found.add(base.attr[1])
        elif base.op in ("mul", "div"):
            bases += base.args
    return sorted(found & set(kept_positive(rhs))) if found else []


def _jacobian(rhs: Sequence[Node]) -> list[derivatives.Tangent]:
    """With no entries, if it would have too many nodes."""
    reads: dict[Node, int] = {}
    work = 0
    for node in nodes.ordered(rhs):
        own = node.op in ("input", "span") and node.attr[0] == "u"
        first = (2**node.size - 1) << node.attr[1] if own else 0
        reads[node] = reduce(or_, (reads[x] for x in node.args), first)
        work += reads[node].bit_count() * node.size
    return derivatives.jacobian(rhs, nodes.variables("u", len(rhs) if work <= MOST_WORK else 0))


def paces(rhs: Sequence[Node], noise: Sequence[Node]) -> list[Node]:
    """For the components that noise reaches: the square of their fastest rate, and the largest
    frequency**4 / damping among pairs that oscillate. The input `slowest` is the least damping.

    Both come from the products J[i, j] J[j, i], which no change of the state's units affects.
    """
    rows = _jacobian(rhs)
    reached = {k for k, g in enumerate(noise) if g is not ZERO}
    while more := {k for k, row in enumerate(rows) if k not in reached and reached & row.keys()}:
        reached |= more
    rates, swings = [ZERO], [ZERO]
    for i in sorted(reached):
        loops = {j: x * rows[j][i] for j, x in rows[i].items() if i in rows[j]}
        rates.append(sum((apply("abs", x) for x in loops.values()), ZERO))
        for j in (j for j in loops if j < i):
            damping = apply("abs", rows[i].get(i, ZERO) + rows[j].get(j, ZERO))
            swing = loops[j] * loops[j] / (damping + nodes.variable("slowest"))
            swings.append(apply("select", apply("lt", loops[j], 0), swing, 0))
    return [reduce(nodes.larger, x) for x in (rates, swings)]


def amplification(rhs: Sequence[Node]) -> tuple[list[int], Node]:
    """The components that may feed their own growth, and whether some do at one point.

    Two inputs have a time for each component, which is 0 to leave it out. Those that do not inhibit
    each other have a Jacobian J that is negative only on its diagonal. They grow e-fold within
    `short` if I - diag(short) J is no M-matrix, so that elimination meets a pivot that is not
    positive (A. Berman and R. Plemmons, Nonnegative Matrices in the Mathematical Sciences,
    chapter 6). Others grow within `long` if the trace of J says so. `size` is a recent |u|.
    """
    n, rows = len(rhs), _jacobian(rhs)
    order = nodes.ordered(x for row in rows for x in row.values())
    signs, varying = _signs(order, ()), set[Node]()
    for node in order:
        leaf = node.op in ("input", "span") and node.attr[0] not in ("p", "data")
        if leaf or not varying.isdisjoint(node.args):
            varying.add(node)
    feeding = {x for x in order if x in varying or signs[x] & PLUS}
    u, size, short, long = (nodes.variables(x, n) for x in ("u", "size", "short", "long"))
    gains: list[dict[int, Node]] = [{} for _ in rhs]
    pivots, inhibited = [], []
    for i, row in enumerate(rows):
        rest, holds = rhs[i], []
        for j in (j for j in row if j != i):
            rate = _where(short[j], row[j])
            gains[i][j] = _where(short[i], short[i] * nodes.larger(ZERO, rate))
            rest = rest - nodes.larger(ZERO, rate) * u[j]
            # A loss in proportion to u[i] itself, as by mass action, is too weak to count.
            strong = apply("le", size[i], -100 * long[i] * rate * size[j])
            holds.append(apply("and", apply("lt", _where(long[i], rate), 0), strong))
        # What holds it back from outside counts against its own rate.
        gain = _where(short[i], short[i] * -nodes.larger(-row.get(i, ZERO), -rest / u[i]))
        # The margin keeps rounding from making a conserved total grow.
        pivots.append(1 - gain + 1e-5 * apply("abs", gain))
        inhibited.append(_some(holds))
    watched, tests = [], []
    for group in _eliminate(gains, pivots):
        own = [rows[k].get(k, ZERO) for k in group]
        if not feeding.isdisjoint(x for i in group for j, x in rows[i].items() if j in group):
            watched += group
            longest = reduce(nodes.larger, (long[k] for k in group))
            swings = apply("lt", 2, longest * sum(own, ZERO))
            grows = _some([apply("le", pivots[k], 0) for k in group])
            held = _some([inhibited[k] for k in group]) if len(group) > 1 else nodes.FALSE
            tests.append(apply("select", held, swings, grows))
    return sorted(watched), _some(tests)


def _where(time: Node, value: Node) -> Node:
    return apply("select", apply("lt", 0, time), value, 0)


def _some(conditions: Sequence[Node]) -> Node:
    return reduce(lambda a, b: apply("or", a, b), conditions, nodes.FALSE)


def _eliminate(gains: list[dict[int, Node]], pivots: list[Node]) -> list[list[int]]:
    """In Markowitz's order, as far as MOST_FILL allows. Returns the groups that loops may join."""
    fed: list[set[int]] = [set() for _ in gains]
    for i, row in enumerate(gains):
        for j in row:
            fed[j].add(i)

    def fill(k: int) -> int:
        return len(gains[k]) * len(fed[k])

    queue, left = sorted((fill(k), k) for k in range(len(gains))), set(range(len(gains)))
    groups, budget = [{k} for k in range(len(gains))], MOST_FILL * len(gains)

    def join(members: Collection[int]) -> None:
        whole = max((groups[k] for k in members), key=len)
        for k in [k for x in members if groups[x] is not whole for k in groups[x]]:
            whole.add(k)
            groups[k] = whole

    while queue:
        cost, k = heapq.heappop(queue)
        if k not in left or cost != fill(k):
            continue
        if (budget := budget - cost) < 0:
            join(left)
            break
        left.remove(k)
        neighbours = fed[k] | gains[k].keys()
        join(neighbours | {k} if cost else {k})
        for i in sorted(fed[k]):
            share = gains[i].pop(k) / pivots[k]
            for j, gain in gains[k].items():
                if i == j:
                    pivots[i] = pivots[i] - share * gain
                else:
                    gains[i][j] = gains[i].get(j, ZERO) + share * gain
                    fed[j].add(i)
        for j in gains[k]:
            fed[j].remove(k)
        for j in neighbours:
            heapq.heappush(queue, (fill(j), j))
    return [sorted(group) for k, group in enumerate(groups) if k == min(group)]
