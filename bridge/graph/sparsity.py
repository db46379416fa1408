"""Which entries of a Jacobian can be other than zero, and an order in which to eliminate them."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.graph.ops import OPS, Term

Pattern = list[set[int]]  # the columns of each row

# The entries of a Jacobian, each of which is a node; and the multiply-adds of one factorisation,
# which then takes seconds.
MOST_ENTRIES, MOST_OPERATIONS = 4_000_000, 3_000_000_000
TOO_MANY = f"a Jacobian of {MOST_ENTRIES:,} entries that are not zero"


# A value that is used twice and reads more states than this, like a mean, fills the Jacobian with
# copies of one row. It gets a row and a column of its own instead, if that halves the entries.
MOST_READ = 12


class TooDense(Exception):
    """It says which limit was passed."""


def bordered(rhs: Sequence[Node]) -> tuple[list[Node], Pattern]:
    """The values that are best taken as further states, and the pattern of `rhs` and of them."""
    hubs: list[Node] = []
    try:
        plain = pattern(rhs)
    except TooDense:
        return hubs, pattern(rhs, hubs)
    entries = sum(map(len, plain))
    if entries > 2 * MOST_READ * len(rhs):
        with suppress(TooDense):
            if 2 * sum(map(len, wider := pattern(rhs, hubs))) < entries:
                return hubs, wider
    return [], plain


def pattern(roots: Sequence[Node], hubs: list[Node] | None = None) -> Pattern:
    """The states by which each root may have a derivative. `hubs` are found, and count as more."""
    order = nodes.ordered(roots)
    uses = Counter(arg for node in order for arg in node.args)
    uses.update(roots)
    reads: dict[Node, set[int]] = {}
    entries, wanted, border = 0, Counter(roots), list[set[int]]()

    def of_item(array: Node, index: int) -> set[int]:
        if array.op != "matmul":
            return reads[array]
        (a, b), (_, k, n) = array.args, array.attr
        row, column = divmod(index, n)
        found: set[int] = set()
        for side, places in ((a, range(row * k, row * k + k)), (b, range(column, k * n, n))):
            whole = len(places) == side.size or not reads[side]
            found.update(*([reads[side]] if whole else (of_entry(side, x) for x in places)))
        return found

    def of_entry(array: Node, index: int) -> set[int]:
        if array.op == "span":
            return {array.attr[1] + index}
        return reads[array.args[index]] if array.op == "pack" else of_item(array, index)

    for node in order:
        if node.op in ("input", "span"):
            source, start = node.attr
            found = set(range(start, start + node.size)) if source == "u" else set()
        elif node.op == "item":
            found = set(of_item(node.args[0], node.attr))
        elif node.op in OPS and not (OPS[node.op].partials or node.op == "select"):
            found = set()
        else:
            # A set with no other reader grows in place, or a long sum would take quadratic time.
            own = [reads[x] for x in node.args if uses[x] == 1 and node.op in OPS]
            found = max(own, key=len, default=set())
            found.update(*(reads[x] for x in node.args if reads[x] is not found))
        if hubs is not None and node.kind == "real" and uses[node] > 1 and len(found) > MOST_READ:
            border.append(found)
            entries, found = entries + len(found), {len(roots) + len(hubs)}
            hubs.append(node)
        reads[node] = found
        if (entries := entries + len(found) * wanted[node]) > MOST_ENTRIES:
            raise TooDense(TOO_MANY)
    return [set(reads[root]) for root in roots] + border


def components(rows: Sequence[Iterable[int]]) -> list[list[int]]:
    """The sets of rows that all lead to each other, by Warshall's closure on rows of bits."""
    reach = [sum(1 << j for j in {k, *row}) for k, row in enumerate(rows)]
    for k in range(len(reach)):
        bit, through = 1 << k, reach[k]
        reach = [x | through if x & bit else x for x in reach]
    groups = defaultdict[int, list[int]](list)
    for k, reached in enumerate(reach):
        groups[reached].append(k)
    return list(groups.values())


@dataclass(frozen=True)
class Elimination:
    """Step k takes `pivots[k]`, a row and a column.

    `lower[k]` has the earlier steps that change its row, in order, and `upper[k]` the later ones
    whose columns that row then holds.
    """

    pivots: list[tuple[int, int]]
    lower: list[list[int]]
    upper: list[list[int]]
    operations: int

    @property
    def T(self) -> Elimination:
        """The same steps on the transposed matrix."""
        pivots = [(j, i) for i, j in self.pivots]
        return Elimination(pivots, _flipped(self.upper), _flipped(self.lower), self.operations)

    @property
    def entries(self) -> int:
        return sum(map(len, self.lower + self.upper)) + len(self.pivots)


def _flipped(lines: Sequence[Sequence[int]]) -> list[list[int]]:
    across: list[list[int]] = [[] for _ in lines]
    for k, line in enumerate(lines):
        for j in line:
            across[j].append(k)
    return across


def elimination(entries: Pattern, preferred: Pattern) -> Elimination:
    """By Markowitz's rule, among one entry of each row: of `preferred` ones, where that can be."""
    equation = _matched(entries, preferred)
    n = len(equation)
    rows = [entries[i] - {j} for j, i in enumerate(equation)]
    columns: Pattern = [set() for _ in range(n)]
    for i, row in enumerate(rows):
        for j in row:
            columns[j].add(i)
    # A step must wait for those of a lower depth only. Among equals the shallowest goes first, so
    # that a processor finds several to overlap.
    depth, done, operations = [0] * n, [False] * n, 0
    heap = [(len(rows[k]) * len(columns[k]), 0, k) for k in range(n)]
    heapq.heapify(heap)
    right, below = set[int](), set[int]()
    supernodes: list[list[int]] = []  # steps that differ only by each other, and stay together
    while heap:
        cost, level, k = heapq.heappop(heap)
        if done[k] or (cost, level) != (len(rows[k]) * len(columns[k]), depth[k]):
            continue
        done[k], operations = True, operations + cost
        # What is left is at least a full block as large as the cheapest pivot's.
        if operations + cost**1.5 / 3 > MOST_OPERATIONS:
            raise TooDense(f"{MOST_OPERATIONS:,} operations to factor the Jacobian")
        fills = not (rows[k] <= right and columns[k] <= below)  # beyond what the last step did
        if not (k in right and k in below and (rows[k], columns[k]) == (right - {k}, below - {k})):
            supernodes.append([])
        supernodes[-1].append(k)
        right, below = rows[k], columns[k]
        for lines, near, across in ((rows, below, right), (columns, right, below)):
            for i in near:
                if fills:
                    lines[i] |= across
                    lines[i].discard(i)
                lines[i].discard(k)
        for i in right | below:
            depth[i] = max(depth[i], level + 1)
            heapq.heappush(heap, (len(rows[i]) * len(columns[i]), depth[i], i))
    order = [k for steps in sorted(supernodes, key=lambda x: depth[x[-1]]) for k in steps]
    step = {j: k for k, j in enumerate(order)}
    upper, left = ([sorted(map(step.__getitem__, x[j])) for j in order] for x in (rows, columns))
    return Elimination([(equation[j], j) for j in order], _flipped(left), upper, operations)


class Factors:
    """L and U of a matrix of numbers or of nodes, which is given by the entries of its rows."""

    def __init__(self, matrix: Sequence[Mapping[int, Term]]) -> None:
        entries = [set(row) for row in matrix]
        self.order = order = elimination(entries, entries)
        step = {j: k for k, (_, j) in enumerate(order.pivots)}
        self.rows: list[dict[int, Term]] = []
        for (i, _), lower in zip(order.pivots, order.lower, strict=True):
            row = defaultdict(np.float64, {step[j]: x for j, x in matrix[i].items()})
            for k in lower:
                row[k] /= self.rows[k][k]
                for j in order.upper[k]:
                    row[j] -= row[k] * self.rows[k][j]
            self.rows.append(row)
        self.pivots = [row[k] for k, row in enumerate(self.rows)]

    def solve(self, side: Sequence[Node]) -> list[Node]:
        order = self.order
        x = [side[i] for i, _ in order.pivots]
        for k, row in enumerate(self.rows):
            for j in order.lower[k]:
                x[k] -= x[j] * row[j]
        for k, row in reversed(list(enumerate(self.rows))):
            for j in order.upper[k]:
                x[k] -= x[j] * row[j]
            x[k] *= 1 / row[k]
        return [x[k] for k in np.argsort([j for _, j in order.pivots])]


def dense(rows: Sequence[Mapping[int, float]], columns: int) -> NDArray[np.float64]:
    matrix = np.zeros((len(rows), columns))
    for whole, row in zip(matrix, rows, strict=True):
        whole[list(row)] = list(row.values())
    return matrix


def is_singular(entries: Pattern) -> bool:
    """Whatever the values of the entries."""
    return any(j not in entries[i] for j, i in enumerate(_matched(entries, entries)))


def _matched(entries: Pattern, preferred: Pattern) -> list[int]:
    """A row for each column, by augmenting paths (I. S. Duff, ACM TOMS 7, 1981)."""
    n = len(entries)
    row_of = {k: k for k in range(n) if k in preferred[k]}
    for choice in (preferred, entries):
        column_of = {i: j for j, i in row_of.items()}
        for start in (i for i in range(n) if i not in column_of):
            came_from, rows = dict[int, int](), [start]
            free = None
            for i in rows:  # which grows meanwhile
                fresh = sorted(choice[i] - came_from.keys(), key=lambda j, i=i: (j != i, j))  # type: ignore[misc]
                came_from.update(dict.fromkeys(fresh, i))
                if (free := next((j for j in fresh if j not in row_of), None)) is not None:
                    break
                rows += map(row_of.__getitem__, fresh)
            while free is not None:
                i = row_of[free] = came_from[free]
                column_of[i], free = free, column_of.get(i)
    # Without a full matching the matrix is singular, and the pivots that are left will show it.
    spare = iter(set(range(n)) - set(row_of.values()))
    return [row_of[j] if j in row_of else next(spare) for j in range(n)]
