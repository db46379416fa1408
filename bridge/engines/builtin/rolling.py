"""A large graph as loops over tables of indices, so that its code does not grow with it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from bridge.engines.builtin.language import (
    Local,
    Scalar,
    Type,
    Value,
    indices,
    repeat,
    subroutine,
    vector_of,
)
from bridge.engines.builtin.language.memory import Index
from bridge.engines.builtin.lowering import GraphFunction, Scope, Source
from bridge.engines.interface import Array
from bridge.graph import nodes, repeats
from bridge.graph.nodes import Node
from bridge.graph.repeats import Task

# Up to this many nodes, straight code needs no tables, and compiles in a fraction of a second.
MOST_STRAIGHT = 1500
_LENGTHS = {"search": 40, "load": 5}  # of these operations' code, in nodes
Stage = Callable[[Local, Mapping[str, Source]], None]


def graph_function(
    name: str,
    real: Type,
    roots: Sequence[Node],
    places: Sequence[int] | None = None,
    blocks: int = 1,
) -> GraphFunction | RolledFunction:
    """`blocks` counts the state and its sensitivities. Loops would pass too much through memory
    for those, so their code stays straight for longer."""
    order = nodes.ordered(roots)
    length = sum(_LENGTHS.get(node.op, node.op not in nodes.LEAVES) for node in order)
    if length + len(roots) <= MOST_STRAIGHT * (6 if blocks > 1 else 1):
        return GraphFunction(name, real, roots, places)
    return RolledFunction(name, real, order, roots, places or range(len(roots)))


class RolledFunction:
    """Called as a GraphFunction is. Values pass from stage to stage in the input `passed`."""

    def __init__(
        self,
        name: str,
        real: Type,
        order: Sequence[Node],
        roots: Sequence[Node],
        places: Sequence[int],
    ) -> None:
        self.name, self.real, self.size, self.places = name, real, len(roots), places
        self.inputs = sorted({node.attr[0] for node in order if node.op in ("input", "span")})
        self.homes: dict[Node, int] = {}
        self.room = 0
        self.stages: list[tuple[Stage, bool]] = []  # with whether each writes the result
        last: list[Task] = []
        for run, is_loop in repeats.runs(tuple(roots)):
            for node in (task.home[0] for task in run):
                if node and node not in self.homes:
                    self.homes[node], self.room = self.room, self.room + node.size
            if is_loop:
                self.stages.append((partial(self._loop, run), run[0].home[0] is None))
                continue
            last += (task for task in run if task.home[0] is None)
            if run := [task for task in run if task.home[0]]:
                self.stages.append((self._straight(run), False))
        if last:
            self.stages.append((self._straight(last), True))
        self._call = subroutine(name, self._chain)

    def __call__(self, out: Local, sources: Mapping[str, Source]) -> None:
        self._call(out, *(sources[name] for name in self.inputs))

    def _chain(self, out: Local, *used: Source) -> None:
        def part(stage: Stage, final: bool, out: Local, passed: Local, *used: Source) -> None:
            sources = dict(zip(self.inputs, used, strict=True), passed=passed)
            stage(out if final else passed, sources)

        passed = Local("passed", self.real, self.room)
        for stage in self.stages:
            subroutine(f"{self.name}_stage", partial(part, *stage))(out, passed, *used)

    def _home(self, task: Task) -> int:
        node, offset = task.home
        return self.homes[node] + offset if node else self.places[offset]

    def _where(self, node: Node) -> tuple[str, int]:
        if node.op == "input":
            return node.attr  # type: ignore[no-any-return]
        offset, whole = (node.attr, node.args[0]) if node.op == "item" else (0, node)
        return "passed", self.homes[whole] + offset

    def _read(self, node: Node) -> Node:
        """A node that an earlier stage has left."""
        if node.op in nodes.LEAVES:
            return node
        if node.kind == "array":
            return nodes.span(*self._where(node), node.size)
        held = nodes.variable(*self._where(node))
        return nodes.as_bool(held) if node.kind == "bool" else held

    def _straight(self, run: list[Task]) -> Stage:
        new: dict[Node, Node] = {}

        def current(node: Node) -> Node:
            if node.op == "item" and node.args[0] in new:
                return nodes.item(new[node.args[0]], node.attr)
            return new.get(node) or self._read(node)

        for node in (node for task in run for node in task.inner):
            new[node] = nodes.rebuild(node, list(map(current, node.args)))
        roots = [current(task.node) for task in run]
        return GraphFunction(self.name, self.real, roots, list(map(self._home, run)))

    def _loop(self, run: list[Task], out: Local, sources: Mapping[str, Source]) -> None:
        columns = [[self._where(x)[1] for x in task.leaves] for task in run]
        names = [self._where(x)[0] for x in run[0].leaves]
        made = {task.node for task in run if not task.copy}
        independent = not any(x in made for task in run for x in task.leaves)
        template = repeats.template(run[0])
        arrays = {x: self._read(x) for x in template.args if x.kind == "array"}
        (root,) = nodes.substitute([template], arrays)

        def leaf(source: Source, index: Index) -> Value:
            return source.get() if isinstance(source, Scalar) else source[index]

        *tables, _ = places = np.c_[columns, list(map(self._home, run))].T.astype(int)
        given = [(sources[name], x) for name, x in zip(names, tables, strict=True)]
        fixed = [None if np.ptp(x) else leaf(source, x.item(0)) for source, x in given]
        for *at, home in _rounds(places, independent):
            leaves = (
                leaf(source, k) if value is None else value
                for value, (source, _), k in zip(fixed, given, at, strict=True)
            )
            scope = Scope(self.real, {**sources, "leaf": vector_of(*leaves)})  # type: ignore[dict-item]
            out[home] = scope[root].to(self.real)


def _rounds(places: Array, independent: bool) -> Iterator[list[Index]]:
    """Each column in turn. Stretches of consecutive places, like a mesh's lines, need no tables."""
    count, moving = places.shape[1], places[np.ptp(places, axis=1) > 0]
    firsts = np.r_[0, np.flatnonzero((np.diff(moving) != 1).any(axis=0)) + 1]
    if not 1 < len(firsts) <= count // repeats.SHORTEST_LOOP:
        with repeat(0, count, independent=independent) as k:
            yield [indices(x)[k] for x in places]
        return
    with repeat(0, len(firsts)) as line:
        starts = [indices(x[firsts])[line] for x in places]
        with repeat(0, indices(np.diff(firsts, append=count))[line], independent=independent) as k:
            yield [k + start for start in starts]
