"""The graph as Julia source. It holds only numbers and our own names, never a user's text.

Each function is `name(out, u, x)`, where `x` has the other inputs; see julia/src/model.jl.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bridge.graph import nodes
from bridge.graph.loops import roots_of
from bridge.graph.nodes import LEAVES, Node
from bridge.graph.ops import OPS

# Julia's compile time grows faster than a function's length, so long ones are split.
LONGEST_FUNCTION = 400

_SPELLED = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "!{}",
}
_ARRAYS = {"u": "u", "p": "x.p", "data": "x.data", "extra": "x.extra"}
_SCALARS = ("t", "hold", "direction")


@dataclass(frozen=True)
class Output:
    """`length` reals, of which those missing from `entries` are zero."""

    length: int
    entries: Mapping[int, Node]

    @classmethod
    def of(cls, roots: Sequence[Node]) -> Output:
        return cls(len(roots), dict(enumerate(roots)))


def render(outputs: Mapping[str, Output], *, split: bool = True) -> str:
    """Source that ends in a named tuple of (function, length). A GPU cannot run split functions."""
    functions = [_Function(name, output, split).text() for name, output in outputs.items()]
    listed = "".join(f"{name} = ({name}, {output.length}), " for name, output in outputs.items())
    return "\n".join([*functions, f"({listed.rstrip()})", ""])


class _Function:
    def __init__(self, name: str, output: Output, split: bool) -> None:
        self.name, self.output = name, output
        self.order = [n for n in nodes.ordered(output.entries.values()) if n.op not in LEAVES]
        self.number = {node: k + 1 for k, node in enumerate(self.order)}
        self.places: dict[Node, list[int]] = {}
        for place, node in output.entries.items():
            self.places.setdefault(node, []).append(place + 1)
        self.split = split and len(self.order) + len(output.entries) > LONGEST_FUNCTION
        # Between the parts of a split function, reals pass through `w` and arrays through `a`.
        self.part: set[Node] = set()
        self.passed: dict[Node, int] = {}

    def text(self) -> str:
        clear = ["Op.clear!(out)"] * (len(self.output.entries) < self.output.length)
        leaves = [node for node in self.places if node.op in LEAVES]
        if not self.split:
            self.part = set(self.order)
            lines = [*clear, *self.lines([*self.order, *leaves])]
            return _definition(f"@inline function {self.name}(out, u, x)", lines)
        everything = [*self.order, *leaves]
        size = LONGEST_FUNCTION // 2
        parts = [everything[k : k + size] for k in range(0, len(everything), size)]
        counts = {True: 0, False: 0}
        for part in parts:
            inside = set(part)
            for arg in (arg for node in part for arg in node.args):
                if arg.op not in LEAVES and arg not in inside and arg not in self.passed:
                    counts[arg.kind == "array"] += 1
                    self.passed[arg] = counts[arg.kind == "array"]
        texts, calls = [], []
        for k, part in enumerate(parts):
            self.part = set(part)
            calls.append(f"{self.name}_{k + 1}(out, u, x, w, a)")
            texts.append(_definition(f"@noinline function {calls[-1]}", list(self.lines(part))))
        room = [
            f"w = Vector{{eltype(out)}}(undef, {counts[False]})",
            f"a = Vector{{Vector{{eltype(out)}}}}(undef, {counts[True]})",
        ]
        whole = _definition(f"function {self.name}(out, u, x)", [*clear, *room, *calls])
        return "\n".join([*texts, whole])

    def lines(self, part: Sequence[Node]) -> Iterator[str]:
        for node in part:
            if node.op not in LEAVES:
                yield from self.computed(node)
            if node in self.passed:
                store = "a" if node.kind == "array" else "w"
                yield f"{store}[{self.passed[node]}] = {self.value(node)}"
            yield from (f"out[{k}] = {self.value(node)}" for k in self.places.get(node, ()))

    def value(self, node: Node) -> str:
        match node.op, node.attr:
            case "const", bool(truth):
                return "true" if truth else "false"
            case "const", number:
                return _number(number)
            case "input", (name, _) if name in _SCALARS:
                return f"x.{name}"
            case "input", (name, index):
                return f"{_ARRAYS[name]}[{index + 1}]"
            case "span", (name, _) if name in _SCALARS:
                return f"(x.{name},)"
            case "span", (name, start):
                return f"Op.Span({_ARRAYS[name]}, {start}, {node.size})"
        if node in self.part:
            return f"v{self.number[node]}"
        form = {"array": "a[{}]", "real": "w[{}]", "bool": "Op.ne(w[{}], 0)"}[node.kind]
        return form.format(self.passed[node])

    def computed(self, node: Node) -> Iterator[str]:
        name, args = self.value(node), [self.value(arg) for arg in node.args]
        if node.kind == "array":
            yield f"{name} = {_scratch(node.size)}"
        match node.op, node.attr:
            case "pack", _:
                yield from (f"{name}[{k + 1}] = {arg}" for k, arg in enumerate(args))
            case "table", table:
                yield from (f"{name}[{k + 1}] = {_number(x)}" for k, x in enumerate(table.values))
            case "matmul", (m, k, n):
                yield f"Op.matmul!({name}, {args[0]}, {args[1]}, {m}, {k}, {n})"
            case "solve", (n, columns):
                yield f"Op.solve!({name}, {_scratch(n * n)}, {args[0]}, {args[1]}, {n}, {columns})"
            case "fft", shape:
                yield f"Op.fft!({name}, {', '.join(map(str, [*args, *shape]))})"
            case "loop", _:
                yield from _Loop(node, name, args).rounds()
            case "item", index:
                yield f"{name} = {args[0]}[{index + 1}]"
            case "load", _:
                yield f"{name} = Op.load({args[0]}, {args[1]})"
            case "search", side:
                before = "Op.lt" if side == "left" else "Op.le"
                yield f"{name} = Op.search({args[0]}, {args[1]}, {before})"
            case op, _ if op in _SPELLED:
                yield f"{name} = {_SPELLED[op].format(*args)}"
            case op, _:
                function = op if op == "pow" else OPS[op].julia or op
                yield f"{name} = Op.{function}({', '.join(args)})"


class _Loop(_Function):
    """The body of a loop whose variables are the array `name`."""

    def __init__(self, node: Node, name: str, args: list[str]) -> None:
        self.roots = roots_of(node.attr)
        super().__init__(name, Output.of(self.roots), split=False)
        self.part, self.args, self.size = set(self.order), args, node.size

    def value(self, node: Node) -> str:
        if node.op == "span":
            return self.args[int(node.attr[0][1:])]
        if node.op == "input":
            return f"{self.name}[{k + 1}]" if (k := node.attr[1]) < self.size else self.args[k]
        return f"{self.name}_{self.number[node]}" if node in self.part else super().value(node)

    def rounds(self) -> Iterator[str]:
        test, *following = map(self.value, self.roots)
        variables = ", ".join(f"{self.name}[{k + 1}]" for k in range(self.size))
        yield f"{variables} = {', '.join(self.args[: self.size])}"
        yield "while true"
        yield from (f"    {line}" for node in self.order for line in self.computed(node))
        yield from (f"    {test} || break", f"    {variables} = {', '.join(following)}", "end")


def _definition(head: str, lines: Sequence[str]) -> str:
    body = "".join(f"        {line}\n" for line in lines)
    return f"{head}\n    T = eltype(x.data)\n    @inbounds begin\n{body}    end\n    return\nend\n"


def _scratch(size: int) -> str:
    return f"Op.scratch(out, Val({size}))"


def _number(x: float) -> str:
    text = repr(float(x))
    return f"T({text if math.isfinite(x) else text.replace('inf', 'Inf').replace('nan', 'NaN')})"
