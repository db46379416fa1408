"""Graph nodes to the kernel language: inline when small, and as a chain of functions when large."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from bridge.engines.builtin import arrays, lu, tables
from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Buffer,
    Local,
    Scalar,
    Type,
    Value,
    Vector,
    constant,
    loop,
    maximum,
    minimum,
    operation,
    select,
    subroutine,
    together,
)
from bridge.graph.loops import roots_of
from bridge.graph.model import cost_of
from bridge.graph.nodes import LEAVES, ZERO, Node, items, ordered

# Compilers take more than linear time over one long function.
MOST_INLINED = 120
MOST_PER_FUNCTION = 400

# Each of these is a long chain of instructions, so several are computed side by side.
ELEMENTARY = ("exp", "expm1", "log", "pow", "sin", "cos", "tanh")
# Calls that run side by side hide each other's latency. These bound what is live meanwhile.
MOST_TOGETHER, MOST_PUT_OFF = 4, 64

Source = Scalar | Local | Buffer


class GraphFunction:
    """Computes `roots` into a Local, wherever it is called. `places` says where each one goes."""

    def __init__(
        self, name: str, real: Type, roots: Sequence[Node], places: Sequence[int] | None = None
    ) -> None:
        self.name, self.real, self.size = name, real, len(roots)
        self.targets: dict[Node, list[int]] = {}
        for root, place in zip(roots, places or range(len(roots)), strict=True):
            self.targets.setdefault(root, []).append(place)
        order = ordered(roots)
        self.inputs = sorted({node.attr[0] for node in order if node.op in ("input", "span")})
        order = [node for node in order if node.op not in LEAVES or node in self.targets]
        self.inline = sum(map(cost_of, order)) <= MOST_INLINED and not any(
            node.op in ("matmul", "solve", "fft") for node in order
        )
        self.groups = list(_grouped(order))
        self._call = subroutine(name, self._chain)

    def __call__(self, out: Local, sources: Mapping[str, Source]) -> None:
        """`out` must hold nothing that idle lanes need.

        It may be among the sources if each of its entries is read only for its own new value.
        """
        used = [sources[name] for name in self.inputs]
        if self.inline:
            self._part(self.groups, {}, out, out, *used)
        else:
            self._call(out, *used)

    def _chain(self, out: Local, *used: Source) -> None:
        size = MOST_PER_FUNCTION
        parts = [self.groups[start : start + size] for start in range(0, len(self.groups), size)]
        if len(parts) == 1:
            self._part(self.groups, {}, out, out, *used)
            return
        home = {node: k for k, part in enumerate(parts) for group in part for node in group}
        places: dict[Node, int] = {}
        total = 0
        for node in home:
            for arg in node.args:
                if arg.op not in LEAVES and home[arg] != home[node] and arg not in places:
                    places[arg], total = total, total + arg.size
        shared = Local("shared", self.real, total)
        for part in parts:
            subroutine(f"{self.name}_part", partial(self._part, part, places))(out, shared, *used)

    def _part(
        self,
        groups: list[list[Node]],
        places: dict[Node, int],
        out: Local,
        shared: Local,
        *used: Source,
    ) -> None:
        """The nodes in `places` pass between parts, at those places of `shared`."""
        scope = Scope(self.real, dict(zip(self.inputs, used, strict=True)))
        for group in groups:
            for arg in (arg for node in group for arg in node.args):
                if arg in places and arg not in scope.values:
                    held = shared.part(places[arg], arg.size)
                    scope.values[arg] = (
                        held
                        if arg.kind == "array"
                        else held[0].ne(0)
                        if arg.kind == "bool"
                        else held[0]
                    )
            if group[0].op in ELEMENTARY:
                values = together(group[0].op, [[scope[x] for x in node.args] for node in group])
                scope.values.update(zip(group, values, strict=True))
            for node in group:
                value = scope[node]
                homes = [(out, place) for place in self.targets.get(node, ())]
                for memory, place in [*homes, (shared, places[node])] if node in places else homes:
                    kept = value if node.kind == "array" else value.to(self.real)
                    memory.set(kept, place, node.size)


def _grouped(order: list[Node]) -> Iterator[list[Node]]:
    """The nodes one by one, but calls of one ELEMENTARY function in groups, by putting some off."""
    todo = order[::-1]
    while todo:
        group: list[Node] = []
        later: dict[Node, None] = {}
        while todo and len(group) < MOST_TOGETHER and len(later) < MOST_PUT_OFF:
            node = todo.pop()
            if group and any(arg in later or arg in group for arg in node.args):
                later[node] = None
            elif node.op not in ELEMENTARY:
                yield [node]
            elif group and node.op != group[0].op:
                later[node] = None
            else:
                group.append(node)
        if group:
            yield group
        todo += reversed(later)


class Scope:
    """The values of nodes within one function. Arguments must be asked for before their users."""

    def __init__(self, real: Type, sources: Mapping[str, Source]) -> None:
        self.real, self.sources = real, sources
        self.values: dict[Node, Any] = {}

    def __getitem__(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = self._lower(node, [self[arg] for arg in node.args])
        return self.values[node]

    def _lower(self, node: Node, args: list[Any]) -> Value | Vector:
        real = self.real
        match node.op, node.attr:
            case "const", value:
                return constant(value, BOOL if node.kind == "bool" else real)
            case "input", (name, index):
                source = self.sources[name]
                return source.get() if isinstance(source, Scalar) else source[index]
            case "span", (name, start):
                source = self.sources[name]
                if isinstance(source, Scalar):
                    return Vector(1, lambda index: source.get())
                return Vector(node.size, lambda index: source[index + start])
            case "pack" | "table", _:
                # The model's own tables are data by now. One that is left came of a transformation.
                entries = items(node)
                args = args or [self[entry] for entry in entries]
                packed = Local("packed", real, node.size)
                # A store for each zero of a large Jacobian would take minutes to compile.
                sparse = entries.count(ZERO) > MOST_INLINED
                if sparse:
                    packed.set(0)
                for index, arg in enumerate(args):
                    if not (sparse and entries[index] is ZERO):
                        packed[index] = arg
                return packed
            case "item", index:
                return args[0][index]
            case "load", _:
                return args[0][_place(*args)]
            case "extreme", which:
                first, last = (_place(args[0], x) for x in args[1:])
                return tables.fold(args[0], first, last, minimum if which == "least" else maximum)
            case "sizes", _:
                return abs(args[0])
            case "search", side:
                cursor: Any = self.sources[node.args[2].attr[0]] if args[2:] else None
                fixed = cursor is not None and node.args[0].attr[0] == "data"
                return tables.search(args[0], args[1], side, cursor, fixed).to(real)
            case "matmul", (m, k, n):
                return arrays.product(real, args[0], args[1], m, k, n)
            case "solve", (n, columns):
                return lu.solve(real, args[0], args[1], n, columns)
            case "fft", shape:
                return arrays.fft(real, args[0], args[1], *shape)
            case "loop", _:
                return self._loop(node, args)
            case "select", _:
                return select(*args)
            case "mod" | "floordiv", _:
                return _divmod(*args)[node.op == "mod"]
        return operation(node.op, *args)

    def _loop(self, node: Node, args: list[Any]) -> Local:
        test, *following = roots_of(node.attr)
        # An array of its arguments is read at indices that vary, so then all lie in memory.
        spanned = any(x.op == "span" and x.attr[0] == "x" for x in ordered([test, *following]))
        variables = Local("carried", self.real, len(args) if spanned else node.size)
        for k, first in enumerate(args[: variables.size]):
            if node.args[k].kind != "array":
                variables[k] = first
        apart = Vector(len(args), lambda k: variables[k] if k < node.size else args[k])
        given = variables if spanned else apart
        inner = Scope(self.real, {"x": given} | {f"x{k}": x for k, x in enumerate(args)})  # type: ignore[arg-type]

        def computed(roots: list[Node]) -> list[Value]:
            for needed in ordered(roots):
                inner[needed]
            return [inner[root] for root in roots]

        with loop(lambda: computed([test])[0]):
            for k, value in enumerate(computed(following)):
                variables[k] = value
        return Local.of("ended", self.real, variables.part(0, node.size)) if spanned else variables


def _place(array: Vector, index: Value) -> Value:
    last = array.size - 1
    # The second clamp is for a length that Float32 rounds up.
    return minimum(minimum(maximum(index, 0), last).to(I32), last)


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's: the remainder has the sign of `b`, and the quotient goes with it."""
    rest = operation("fmod", a, b)
    wraps = rest.ne(0) & ((b < 0) ^ (rest < 0))
    quotient = operation("rint", (a - rest) / b) - wraps.to(a.type)
    quotient = select(quotient.eq(0), operation("copysign", 0, a / b), quotient)
    rest = select(rest.eq(0), operation("copysign", 0, b), select(wraps, rest + b, rest))
    return select(b.eq(0), a / b, quotient), rest
