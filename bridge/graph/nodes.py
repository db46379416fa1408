"""Interned nodes and their constructors, which simplify as they build.

Equal expressions are the same object. A node is a real, a bool or a flat array of reals; whole
numbers are reals. The graph has no precision: an engine gives it one. Beside the scalar operations
of `ops.OPS` there are these:

    op       args          attr            value
    const                  the value       a real or a bool
    input                  (name, index)   one entry of a named input
    table                  Table           a constant array
    span                   (name, start)   `size` consecutive entries of a named input
    pack     *reals                        an array of its arguments
    item     array         index           one entry
    load     array, real                   one entry; the index is truncated and clamped, NaN is 0
                           "turns"         the same, in data with a guide from `lookups`
    search   array, real   "left"/"right"  np.searchsorted, as a real; 0 for NaN
                           "even"/"cells"  "right", in such data
    extreme  array, 2 reals "least"/"most" of the entries that `load` gives between two indices
    sizes    array                         the absolute values
    matmul   a, b          (m, k, n)       the m by n product; all three are row-major
    solve    a, b          (n, r)          x in a x = b, by LU with partial pivoting
    fft      x, roots      (m, n, k, sign) unscaled, along the middle axis of m by n by k complex
                                           numbers, as pairs. `roots` is exp(2 pi i j / n).
    loop     *anything     loops.Body      the variables of a loop, once it has ended
"""

from __future__ import annotations

import hashlib
import math
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial, reduce
from operator import call, is_
from typing import Any, SupportsFloat
from weakref import ref

import numpy as np
from numpy.typing import ArrayLike

from bridge.graph.ops import OPS, Kind

# Up to here a few products are much cheaper than pow, and lose only a few ulps.
LARGEST_EXPANDED_POWER = 8
LEAVES = ("const", "input", "span")  # which take no work to compute


class Table:
    """A private copy of an array of reals."""

    def __init__(self, values: ArrayLike) -> None:
        self.values = np.array(values, dtype=np.float64, order="C").ravel()
        self.values.flags.writeable = False
        self.digest = hashlib.sha256(self.values.data).digest()


def _operator(op: str) -> tuple[Callable[[Node, Operand], Node], Callable[[Node, Operand], Node]]:
    def forward(a: Node, b: Operand) -> Node:
        # Most of a graph is made here, and only ZERO and ONE could simplify it.
        if type(b) is Node and a.kind == b.kind == "real":
            trivial = a is ONE or b is ONE or b is ZERO or a.op == b.op == "const"
            return apply(op, a, b) if trivial else intern(op, (a, b))
        return apply(op, a, b)

    return forward, lambda a, b: apply(op, b, a)


class Node:
    """One value. Make nodes through this module's functions; `==` is identity."""

    __slots__ = ("__weakref__", "args", "attr", "kind", "op", "size")
    __array_ufunc__ = None

    def __init__(self, op: str, args: tuple[Node, ...], attr: Any, kind: Kind, size: int) -> None:
        self.op, self.args, self.attr, self.kind, self.size = op, args, attr, kind, size

    def __repr__(self) -> str:
        return f"Node({self.op})" if self.attr is None else f"Node({self.op}, {self.attr!r})"

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __mul__, __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("div")

    def __neg__(self) -> Node:
        return apply("neg", self)


Operand = Node | float | bool
Row = tuple[str, Sequence[int], Any, Kind, int]  # a node, with its arguments by their places
Rule = Callable[[Node, list[Node]], Node | None]
_ARITHMETIC = {"add": Node.__add__, "sub": Node.__sub__, "mul": Node.__mul__}

# A WeakValueDictionary would take longer than all the rest of making a node. The entries of dead
# nodes are swept out whenever as many have been made as were left by the last sweep.
_interned: dict[tuple[object, ...], ref[Node]] = {}
_made, _next_sweep = 0, 0
# Dozens of passes go over one graph, and most take less time than finding its order. The
# references are weak, so that a graph goes with its model.
_large_orders: deque[tuple[list[ref[Node]], list[Any]]] = deque(maxlen=4)


def intern(
    op: str, args: tuple[Node, ...] = (), attr: Any = None, kind: Kind = "real", size: int = 1
) -> Node:
    """The one node with these fields, unsimplified."""
    global _made, _next_sweep
    # repr tells 0.0 from -0.0 and 1.0 from True, and makes NaN equal to itself. The ids stay
    # valid for as long as the node does, since it holds its arguments.
    mark = repr(attr) if op == "const" else attr.digest if op == "table" else attr
    key = (op, mark, size, *map(id, args))
    if (known := _interned.get(key)) and (node := known()):
        return node
    node = Node(op, args, attr, kind, size)
    _interned[key] = ref(node)
    _made += 1
    if _made > _next_sweep:
        for key, known in _interned.copy().items():
            if not known():
                _interned.pop(key, None)
        _next_sweep = _made + max(len(_interned), 20_000)
    return node


def count() -> int:
    """How many nodes have been made."""
    return _made


def const(value: SupportsFloat) -> Node:
    if isinstance(value, bool | np.bool_):
        return intern("const", attr=bool(value), kind="bool")
    return intern("const", attr=float(value))


ZERO, ONE, TRUE, FALSE = const(0), const(1), const(True), const(False)


def variable(name: str, index: int = 0) -> Node:
    return intern("input", attr=(name, index))


def variables(name: str, count: int) -> list[Node]:
    return [variable(name, index) for index in range(count)]


def as_node(value: Operand) -> Node:
    return value if isinstance(value, Node) else const(value)


def as_real(value: Operand) -> Node:
    node = as_node(value)
    return apply("select", node, ONE, ZERO) if node.kind == "bool" else node


def as_bool(value: Operand) -> Node:
    node = as_node(value)
    return node if node.kind == "bool" else apply("ne", node, ZERO)


def apply(op: str, *operands: Operand) -> Node:
    """A scalar operation of `OPS`. Bools and reals convert to each other as in Python."""
    if op == "select":
        return _select(as_bool(operands[0]), as_node(operands[1]), as_node(operands[2]))
    args = tuple(map(as_bool if op in ("and", "or", "not") else as_real, operands))
    if all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            return const(OPS[op].numpy(*(arg.attr for arg in args)))
    return _simplified(op, args[0], args[-1]) or intern(op, args, kind=OPS[op].kind)


def _select(condition: Node, a: Node, b: Node) -> Node:
    if a.kind != b.kind:
        a, b = as_real(a), as_real(b)
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if condition.op == "not":
        return _select(condition.args[0], b, a)
    if a.kind == "bool":
        return apply("or", apply("and", condition, a), apply("and", apply("not", condition), b))
    return intern("select", (condition, a, b))


def _simplified(op: str, a: Node, b: Node) -> Node | None:
    """A cheaper form. Apart from powers, these keep every bit, NaN and the sign of zero too."""
    if op in ("neg", "not") and a.op == op:
        return a.args[0]
    if (op in ("mul", "div") and b is ONE) or (op == "sub" and b is ZERO):
        return a
    if op == "mul" and a is ONE:
        return b
    if op in ("and", "or"):
        neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
        opposed = (a.op == "not" and a.args[0] is b) or (b.op == "not" and b.args[0] is a)
        if opposed or absorbing in (a, b):
            return absorbing
        return a if b is neutral or a is b else b if a is neutral else None
    if op == "pow" and b.op == "const":
        return _power(a, b.attr)
    return None


def _power(x: Node, exponent: float) -> Node | None:
    if not abs(exponent) <= LARGEST_EXPANDED_POWER or 2 * exponent % 1:
        return None
    if exponent < 0:
        return 1 / apply("pow", x, -exponent)
    if exponent in (0, 1):
        return x if exponent else ONE
    if exponent % 1:
        return apply("pow", x, math.floor(exponent)) * apply("sqrt", x)
    half = apply("pow", x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def lesser(a: Operand, b: Operand) -> Node:
    """`a` if either is NaN."""
    return apply("select", apply("lt", b, a), b, a)


def greater(a: Operand, b: Operand) -> Node:
    """`a` if either is NaN."""
    return apply("select", apply("lt", a, b), b, a)


def is_min_or_max(x: Node) -> bool:
    return x.op == "select" and {*x.args[0].args} == {*x.args[1:]}


def any_of(conditions: Iterable[Node]) -> Node:
    return reduce(partial(apply, "or"), conditions, FALSE)


def all_of(conditions: Iterable[Node]) -> Node:
    return reduce(partial(apply, "and"), conditions, TRUE)


def is_finite(x: Node) -> Node:
    return apply("eq", x - x, 0)


def table(values: ArrayLike) -> Node:
    data = Table(values)
    return intern("table", attr=data, kind="array", size=data.values.size)


def span(name: str, start: int, size: int) -> Node:
    return intern("span", attr=(name, start), kind="array", size=size)


def pack(values: Iterable[Operand]) -> Node:
    """An array of the values, which is an existing one where they already lie side by side."""
    args = tuple(map(as_real, values))
    first = args[0]
    if all(arg.op == "const" for arg in args):
        return table([arg.attr for arg in args])
    if first.op == "input":
        name, start = first.attr
        if all(a.op == "input" and a.attr == (name, start + k) for k, a in enumerate(args)):
            return span(name, start, len(args))
    if first.op == "item" and first.args[0].size == len(args):
        whole = first.args
        if all(a.op == "item" and a.attr == k and a.args == whole for k, a in enumerate(args)):
            return whole[0]
    return intern("pack", args, kind="array", size=len(args))


def item(array: Node, index: int) -> Node:
    if array.op == "table":
        return const(array.attr.values[index])
    if array.op == "span":
        return variable(array.attr[0], array.attr[1] + index)
    return array.args[index] if array.op == "pack" else intern("item", (array,), index)


def items(array: Node) -> list[Node]:
    return [item(array, index) for index in range(array.size)]


def load(array: Node, index: Operand) -> Node:
    at = as_real(index)
    if at.op == "const":
        return item(array, int(min(at.attr, array.size - 1)) if at.attr > 0 else 0)
    return intern("load", (array, at))


def search(array: Node, x: Operand, side: str = "right") -> Node:
    return intern("search", (array, as_real(x)), side)


def extreme(array: Node, first: Node, last: Node, which: str) -> Node:
    """Only enclosures make this, within the built-in engine."""
    return load(array, first) if first is last else intern("extreme", (array, first, last), which)


def sizes(array: Node) -> Node:
    """As for `extreme`. A node for each entry of a large matrix would take long to compile."""
    return intern("sizes", (array,), None, "array", array.size)


def matmul(a: Node, b: Node, m: int, k: int, n: int) -> Node:
    return intern("matmul", (a, b), (m, k, n), "array", m * n)


def solve(a: Node, b: Node, n: int, columns: int = 1) -> Node:
    return intern("solve", (a, b), (n, columns), "array", n * columns)


def fft(x: Node, m: int, n: int, k: int, sign: int) -> Node:
    roots = table(np.exp(2j * np.pi * np.arange(n) / n).view(float))
    return intern("fft", (x, roots), (m, n, k, sign), "array", x.size)


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """`node` on other arguments."""
    if tuple(args) == node.args:
        return node
    if node.op in _ARITHMETIC:
        return _ARITHMETIC[node.op](*args)
    if node.op in OPS and not (node.attr and any(x.op != "const" for x in args)):
        return apply(node.op, *args)
    if node.op == "pack":
        return pack(args)
    if node.op == "item":
        return item(args[0], node.attr)
    if node.op == "load" and args[1].op == "const":
        return load(*args)
    return intern(node.op, tuple(args), node.attr, node.kind, node.size)


def ordered(roots: Iterable[Node]) -> list[Node]:
    """Every node that the roots need, each after its arguments."""
    wanted = tuple(roots)
    for earlier, order in tuple(_large_orders):
        if len(earlier) == len(wanted) and all(map(is_, map(call, earlier), wanted)):
            return list(map(call, order))
    done: dict[Node, None] = {}
    path: list[Node] = []
    pending = [iter(wanted)]  # for the roots, and then for the arguments of each node on the path
    while True:
        for node in pending[-1]:
            if node not in done:
                if node.args:
                    path.append(node)
                    pending.append(iter(node.args))
                    break
                done[node] = None
        else:
            if not path:
                if len(done) > 1000:
                    _large_orders.append((list(map(ref, wanted)), list(map(ref, done))))
                return list(done)
            pending.pop()
            done[path.pop()] = None


def inputs(roots: Iterable[Node], names: Container[str] | None = None) -> list[Node]:
    """The inputs and spans that the roots read: all of them, or those with one of the names."""
    found = (x for x in ordered(roots) if x.op in ("input", "span"))
    return [x for x in found if names is None or x.attr[0] in names]


def dependents(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and those of the ordered nodes that read any of them."""
    found = set(sources)
    names = {x.attr[0] for x in found if x.op == "input"}
    for node in order:
        within = node.op == "span" and node.attr[0] in names
        if not found.isdisjoint(items(node) if within else node.args):
            found.add(node)
    return found


def rewritten(roots: Sequence[Node], rule: Rule) -> list[Node]:
    """The rule is given each node and its new arguments. With None, it leaves the node its op."""
    new: dict[Node, Node] = {}
    for node in ordered(roots):
        args = list(map(new.__getitem__, node.args))
        new[node] = rule(node, args) or rebuild(node, args)
    return [new[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The roots with each key of `replacements` replaced by its value, within spans too."""
    names = {x.attr[0] for x in replacements if x.op == "input"}

    def rule(node: Node, _: list[Node]) -> Node | None:
        if node.op == "span" and node.attr[0] in names and node not in replacements:
            return pack(replacements.get(x, x) for x in items(node))
        return replacements.get(node)

    return rewritten(roots, rule) if replacements else list(roots)


def at(roots: Sequence[Node], **given: Sequence[Node]) -> list[Node]:
    """The roots with these values for the inputs of these names."""
    entries = ((name, k, x) for name, values in given.items() for k, x in enumerate(values))
    return substitute(roots, {variable(name, k): x for name, k, x in entries})


def radicands(roots: Iterable[Node]) -> list[Node]:
    """What they take a root or a real power of."""
    return [x.args[0] for x in ordered(roots) if x.op in ("sqrt", "cbrt", "pow")]


def listing(roots: Sequence[Node]) -> tuple[list[Row], list[int]]:
    """A row for each node, and the rows of the roots. It is part of the stored format."""
    at = {node: index for index, node in enumerate(ordered(roots))}
    rows: list[Row] = [(x.op, [at[arg] for arg in x.args], x.attr, x.kind, x.size) for x in at]
    return rows, [at[root] for root in roots]


def from_rows(rows: Iterable[Row]) -> list[Node]:
    made: list[Node] = []
    for op, args, attr, kind, size in rows:
        made.append(intern(op, tuple([made[index] for index in args]), attr, kind, size))
    return made
