"""One trajectory's state inside a kernel, and the model's functions on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np

from bridge.engines.builtin.language import (
    F32,
    I32,
    Buffer,
    Local,
    Scalar,
    Type,
    Value,
    Var,
    Vector,
    argument,
    constant,
    elementwise,
    select,
    wholes,
)
from bridge.engines.builtin.lowering import GraphFunction, Source
from bridge.engines.builtin.rolling import RolledFunction, graph_function
from bridge.engines.builtin.tables import WINDOW
from bridge.graph import nodes, past
from bridge.graph.cancellation import without_cancellation
from bridge.graph.model import Model
from bridge.graph.nodes import Node

# Inputs that change only at a stop or an event.
STEADY = ("p", "data", "hold", "direction", "start", "sliding", "first_p")


class Lane:
    def __init__(self, model: Model, real: Type, pivoting: bool = False) -> None:
        self.model, self.real, self.size, self.pivoting = model, real, model.states, pivoting
        self.data = Buffer("data", real, 1)
        self.u0, self._p, self._tspan = (Buffer(name, real, 2) for name in ("u0", "ps", "tspan"))
        self.maxiters = argument("maxiters", I32)
        self.index = Var("index", I32, 0, cold=True)
        self.code = Var("code", I32, 0)
        self.evaluations = Var("evaluations", I32, 0)  # of f, beyond each attempt's own
        self.u, self.p = Local("u", real, model.states), Local("p", real, model.parameters)
        self.u.set(1)
        self.p.set(1)
        self.t, self.end = Var("t", real, 0), Var("end", real, 0, cold=True)
        self.stop, self.hold = Var("stop", real, 0), Var("hold", real, 0)
        self.origin = Var("origin", real, 0, cold=True)  # of `t` and `stop`; see `precision.Clock`
        self.direction = Var("direction", real, 1)
        self.start = Var("first_time", real, 0, cold=True)
        self.sliding = Local("sliding", real, len(model.outputs.get("gaps", ())))
        # A delay equation's history does not follow the effects that change p.
        self.changed = model.changed_slots if "past_times" in model.outputs else []
        self.first_p = Local("first_p", real, model.parameters * bool(self.changed), cold=True)
        self.recall: Callable[[Local, Scalar], Local]  # of a delay equation; see `History`
        self._steady: list[tuple[GraphFunction | RolledFunction, Local]] = []
        self._cursors: dict[Node, Local] = {}
        self.f = self.function("f", model.outputs["rhs"])

    def load(self, states: int, parameters: int) -> None:
        """Take the span of trajectory `index`, and this much of its state and its parameters."""
        self.u.set(self.u0.read(states, self.index), 0, states)
        if parameters:
            self.p.set(self._p.read(parameters, self.index), 0, parameters)
        self.first_p.set(self.p.part(0, self.first_p.size))
        span = self._tspan.read(2, self.index)
        self.origin.set(0)
        self.start.set(span[0])
        self.t.set(span[0])
        self.end.set(span[1])
        self.direction.set(select(self.end < self.t, constant(-1, self.real), 1))

    def function(
        self,
        name: str,
        roots: Sequence[Node],
        *,
        hoist: bool = True,
        sparse: tuple[Iterable[int], int] | None = None,
    ) -> LaneFunction:
        """Make `roots` callable. Do so before the kernel's main loop.

        With `hoist`, the parts that change only at a stop are computed by `refresh`, not per call.
        `sparse` gives each root's place, and the size of the result, which is 0 elsewhere.
        """
        roots = without_cancellation(roots) if self.real == F32 else roots
        roots = self._with_cursors(past.with_first_p(roots, self.changed))
        steady, roots = _hoisted(tuple(roots)) if hoist else ([], roots)
        kept = Local(f"{name}_steady", self.real, len(steady))
        kept.set(1)
        if steady:
            self._steady.append((graph_function(f"{name}_setup", self.real, steady), kept))
        places, size = sparse or (range(len(roots)), len(roots))
        graph = graph_function(name, self.real, roots, list(places), self.size // self.model.block)
        return LaneFunction(self, graph, size, kept)

    def _with_cursors(self, roots: Sequence[Node]) -> Sequence[Node]:
        """Each search of a table gets that table's cursor, as a third argument."""

        def rule(node: Node, args: list[Node]) -> Node | None:
            if node.op != "search" or args[0].op != "span" or args[0].size < WINDOW:
                return None
            if args[0] not in self._cursors:
                self._cursors[args[0]] = Local("cursor", self.real, WINDOW + 1)
                self._cursors[args[0]].set(math.nan)
            cursor = nodes.span(self._cursors[args[0]].name, 0, WINDOW + 1)
            return nodes.rebuild(node, [*args, cursor])

        searches = any(node.op == "search" for node in nodes.ordered(roots))
        return nodes.rewritten(roots, rule) if searches else roots

    def sources(self) -> dict[str, Source]:
        held: list[Source] = [
            self.p,
            self.data,
            self.hold,
            self.direction,
            self.start,
            self.sliding,
            self.first_p,
        ]
        return dict(zip(STEADY, held, strict=True)) | {x.name: x for x in self._cursors.values()}

    def refresh(self) -> None:
        """After `p` or `hold` has changed."""
        for setup, kept in self._steady:
            fresh = Local("fresh", self.real, kept.size)
            setup(fresh, self.sources())
            kept.set(fresh)

    def uneven(self) -> Vector:
        """Weights from 1 to 8, for a change of the state whose differences do not vanish."""
        return elementwise(lambda x: x.to(self.real), wholes(np.arange(self.size) * 5 % 8 + 1))

    def plain(self, t: Scalar) -> Value:
        """A time of the lane's own, as the user counts it."""
        return self.origin + t

    def own(self, t: Scalar) -> Value:
        return t - self.origin

    def before(self, a: Scalar, b: Scalar) -> Value:
        """Whether time `a` comes strictly before time `b`. False if either is NaN."""
        return a * self.direction < b * self.direction

    def reached(self, a: Scalar, b: Scalar) -> Value:
        """Whether time `a` is at or beyond time `b`. False if either is NaN."""
        return a * self.direction >= b * self.direction


class LaneFunction:
    def __init__(
        self, lane: Lane, graph: GraphFunction | RolledFunction, size: int, steady: Local
    ) -> None:
        self.lane, self.graph, self.size, self.steady = lane, graph, size, steady

    def __call__(self, u: Vector, t: Scalar, out: Local | None = None, **more: Source) -> Local:
        real = self.lane.real
        state = u if isinstance(u, Local) else Local.of("y", real, u)
        out = out or Local(self.graph.name + "_out", real, self.size)
        if self.graph.size < self.size:
            out.set(0)
        given = {"steady": self.steady, "u": state, "t": self.lane.plain(t), **more}
        if "past" in self.graph.inputs and "past" not in given:
            given["past"] = self.lane.recall(state, t)
        self.graph(out, {**self.lane.sources(), **given})
        return out


@lru_cache(maxsize=4)  # a stiff kernel follows an explicit one
def _hoisted(roots: tuple[Node, ...]) -> tuple[list[Node], list[Node]]:
    """The steady parts, and the roots with the input `steady` in their place."""
    steady = _steady_parts(roots)
    slots = zip(steady, nodes.variables("steady", len(steady)), strict=True)
    read = {node: nodes.as_bool(x) if node.kind == "bool" else x for node, x in slots}
    return steady, nodes.substitute(roots, read)


def _steady_parts(roots: Sequence[Node]) -> list[Node]:
    """The largest scalar expressions in the roots that read only STEADY inputs."""
    steady: set[Node] = set()
    wanted = set(roots)
    order = nodes.ordered(roots)
    for node in order:
        name = node.attr[0] if node.op in ("input", "span") else None
        if name in STEADY or name.startswith("cursor") if name else steady.issuperset(node.args):
            steady.add(node)
    for node in reversed(order):
        if node in wanted and (node not in steady or node.kind == "array"):
            wanted.update(node.args)
    scalars = (node for node in order if node.kind != "array" and node.op not in nodes.LEAVES)
    return [node for node in scalars if node in wanted and node in steady]
