"""Reverse derivatives of the graph: one sweep gives a weighted sum's gradient by every input."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from bridge.graph import loops, nodes
from bridge.graph.derivatives import OVERFLOWING, STEEP, along, jacobian
from bridge.graph.nodes import ZERO, Node, apply, dependents
from bridge.graph.ops import OPS
from bridge.graph.shortcuts import without_shortcuts

LARGEST_UNROLLED_OUTER = 256  # entries of an outer product; more would swell the code


def gradient(
    roots: Sequence[Node], weights: Sequence[Node], inputs: Sequence[Node], as_written: bool = False
) -> list[Node]:
    """The derivative of sum(weight * root) by each input, with the weights held constant."""
    order = nodes.ordered(roots := roots if as_written else without_shortcuts(roots, along))
    sweep = _Sweep(dependents(order, inputs))
    for root, weight in zip(roots, weights, strict=True):
        sweep.add(root, weight)
    for node in reversed(order):
        sweep.visit(node)
    return [sweep.totals.get(x, ZERO) for x in inputs]


def slots_read(roots: Iterable[Node], name: str) -> list[int]:
    """The entries of an input that the roots read."""
    return sorted({x.attr[1] + k for x in nodes.inputs(roots, {name}) for k in range(x.size)})


class _Sweep:
    """Visits nodes before their arguments."""

    def __init__(self, varying: set[Node]) -> None:
        self.varying = varying
        self.totals: dict[Node, Node] = {}
        self.entries: dict[Node, dict[int, Node]] = {}
        # In a branch that is not taken the weight is 0 and a slope may be NaN. Below a steep
        # function the weight may be infinite and a slope 0. Either product must be 0.
        self.branched: set[Node] = set()
        self.steep: set[Node] = set()

    def add(self, node: Node, term: Node) -> None:
        if node in self.varying and term is not ZERO:
            self.totals[node] = self.totals[node] + term if node in self.totals else term

    def add_entries(self, array: Node, terms: Iterable[tuple[int, Node]]) -> None:
        if array in self.varying:
            entries = self.entries.setdefault(array, {})
            for place, term in terms:
                entries[place] = entries[place] + term if place in entries else term

    def visit(self, node: Node) -> None:
        if node not in self.totals and node not in self.entries:
            return
        if node.op == "select" or node in self.branched:
            self.branched.update(node.args)
        if node.op in STEEP or node in self.steep:
            self.steep.update(node.args)
        if node.kind == "array":
            self.array(node, self.entries[node])
            return
        weight = self.totals[node]
        if node.op == "item":
            self.add_entries(node.args[0], [(node.attr, weight)])
        elif node.op == "load":
            self.add_entries(node.args[0], _scattered(weight, node.args[1], node.args[0].size))
        elif node.op == "select":
            condition, a, b = node.args
            self.add(a, apply("select", condition, weight, 0))
            self.add(b, apply("select", condition, 0, weight))
        elif node.op in OPS and (rule := OPS[node.op].partials):
            for arg, slope in zip(node.args, rule(apply, node, *node.args), strict=True):
                if arg in self.varying and slope != 0:
                    self.add(arg, self.product(node, slope, weight))

    def product(self, node: Node, slope: Node | float, weight: Node) -> Node:
        if not isinstance(slope, Node):
            return -weight if slope == -1 else slope * weight
        term = slope * weight
        if node in self.branched or node.op in STEEP | OVERFLOWING or slope.op == "log":
            term = apply("select", apply("eq", weight, 0), 0, term)
        return apply("select", apply("eq", slope, 0), 0, term) if node in self.steep else term

    def loop(self, node: Node, entries: dict[int, Node]) -> None:
        arrays = [x for x in node.args if x.kind == "array" and x in self.varying]
        homes = {y: (x, place) for x in arrays for place, y in enumerate(nodes.items(x))}
        rows = loops.partials(node, lambda x: x in self.varying or x in homes, jacobian)
        for place, weight in entries.items():
            for x, slope in rows[place].items():
                term = self.product(node, slope, weight)
                if x in homes:
                    self.add_entries(homes[x][0], [(homes[x][1], term)])
                else:
                    self.add(x, term)

    def array(self, node: Node, entries: dict[int, Node]) -> None:
        if node.op in ("pack", "span"):
            for place, weight in entries.items():
                self.add(nodes.item(node, place), weight)
            return
        if node.op == "loop":
            self.loop(node, entries)
            return
        weights = nodes.pack(entries.get(place, ZERO) for place in range(node.size))
        a, b = node.args
        if node.op == "fft":
            back = (*node.attr[:-1], -node.attr[-1])
            found = nodes.intern("fft", (weights, b), back, "array", node.size)
            self.add_entries(a, enumerate(nodes.items(found)))
            return

        def sound(array: Node) -> Node:
            if node not in self.branched or array.op == "span":
                return array
            return nodes.pack(apply("select", nodes.is_finite(x), x, 0) for x in nodes.items(array))

        if node.op == "matmul":
            m, k, n = node.attr
            by_a, by_b = _times_transpose(weights, sound(b), m, n, k), None
            if b in self.varying:
                by_b = _transpose_times(sound(a), weights, m, k, n)
        else:
            # From a x = b: the weights of b solve the transposed system, and a's are -those x'.
            n, columns = node.attr
            by_b = sound(nodes.solve(_transposed(a, n, n), weights, n, columns))
            negated = nodes.pack(-x for x in nodes.items(by_b))
            by_a = _times_transpose(negated, sound(node), n, columns, n)
        for array, terms in ((a, by_a), (b, by_b)):
            if terms and array in self.varying:
                self.add_entries(array, enumerate(nodes.items(terms)))


def _scattered(weight: Node, index: Node, size: int) -> Iterator[tuple[int, Node]]:
    """The weight of each entry of an array, of which `load` read one."""
    for place in range(size):
        tests = [apply("le", place, index)] if place else []
        if place < size - 1:
            tests.append(apply("not", apply("le", place + 1, index)))
        yield place, apply("select", nodes.all_of(tests), weight, 0)


def _transposed(a: Node, rows: int, columns: int) -> Node:
    if 1 in (rows, columns):
        return a
    return nodes.pack(nodes.item(a, i * columns + j) for j in range(columns) for i in range(rows))


def _times_transpose(a: Node, b: Node, m: int, n: int, k: int) -> Node:
    """a b', of an m by n and a k by n matrix. With a vector, nothing needs to be rearranged."""
    if n == 1 and m * k <= LARGEST_UNROLLED_OUTER:
        return nodes.pack(x * y for x in nodes.items(a) for y in nodes.items(b))
    if m == 1:
        return nodes.matmul(b, a, k, n, 1)
    return nodes.matmul(a, _transposed(b, k, n), m, n, k)


def _transpose_times(a: Node, b: Node, m: int, k: int, n: int) -> Node:
    """a' b, of an m by k and an m by n matrix."""
    if n == 1:
        return nodes.matmul(b, a, 1, m, k)
    return nodes.matmul(_transposed(a, m, k), b, k, m, n)
