"""The Model: everything that an engine knows of the user's functions."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bridge.graph import lookups, nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.nodes import Node
from bridge.graph.ops import OPS

TYPICAL_ROUNDS = 20  # of a loop


@dataclass(frozen=True, eq=False)
class Model:
    """Named outputs over named inputs, with the constants lifted into run-time data.

    Inputs
        u, p, t    the flat state, the flat parameters and the time
        data       `self.data`
        hold       a time strictly between the last stop and the next; switches on time read it
                   in place of `t`, so they keep their value over a whole step
        direction  1 or -1, as time runs

    Outputs
        rhs        du/dt
        next_stop  only where `rhs` switches on time: from `t`, `p` and `direction`, the first
                   switch strictly beyond `t`, or `direction * inf`
        mass       only for a singular mass matrix: M u, where `rhs` is then M du/dt
        constraint_step
                   with `mass`: a Newton step to subtract from u, towards the algebraic equations
        block      only with sensitivities: the states proper, after which come as many again for
                   each direction
        opening    only with those, and switches on time that move: an effect after the first row
        triggered  whether a DiscreteCallback on the state would act, and whether it would terminate
        outside    only with `isoutofdomain`: not 0 where a step may not end
        clipped    only with PositiveDomain: u without its negative parts
        positions  only for an ArrayPartition of two: the second part's entries of u
        plain_rhs  only in `sliding.with_slides`, which has more: `rhs` as the user wrote it
        and those of noise and of callbacks, which `engines.interface` describes, and those of
        `observe` and `wrt`, in `sensitivities`

    `frozen` holds the entries of `p` that tracing took as constants, with their values.
    """

    states: int
    parameters: int
    outputs: Mapping[str, tuple[Node, ...]]
    data: NDArray[np.float64]
    frozen: Mapping[int, float]

    @classmethod
    def build(
        cls,
        states: int,
        parameters: int,
        outputs: Mapping[str, Sequence[Node]],
        frozen: Mapping[int, float] | None = None,
    ) -> Model:
        return cls(states, parameters, {}, np.empty(0), {}).extended(outputs, frozen or {})

    def extended(self, outputs: Mapping[str, Sequence[Node]], frozen: Mapping[int, float]) -> Model:
        """With further outputs, or others in place of those it has.

        Constants and tables are lifted, so that models that differ only in those share a kernel.
        """
        roots = list(chain.from_iterable(outputs.values()))
        lifted: dict[Node, Node] = {}
        pieces: list[ArrayLike] = [self.data]
        size, order = self.data.size, nodes.ordered(roots)
        searched = lookups.looked_up(order)
        attrs: dict[Node, Mapping[tuple[str, object], str]] = {}
        for node in order:
            if node.op == "table":
                lifted[node] = nodes.span("data", size, node.size)
                pieces.append(node.attr.values)
                if node in searched:
                    attrs[node], guide = lookups.guided(node.attr.values, searched[node])
                    pieces.append(guide)
                    size += guide.size
            elif node.op == "const" and math.isfinite(node.attr) and node.attr not in (0, 1, -1):
                lifted[node] = nodes.variable("data", size)
                pieces.append([node.attr])
            else:
                continue
            size += node.size

        def rule(node: Node, args: list[Node]) -> Node | None:
            attr = args and node.args[0] in attrs and attrs[node.args[0]].get((node.op, node.attr))
            return nodes.intern(node.op, tuple(args), attr) if attr else lifted.get(node)

        new = iter(nodes.rewritten(roots, rule) if lifted else roots)
        named = {name: tuple(next(new) for _ in values) for name, values in outputs.items()}
        return replace(
            self,
            outputs={**self.outputs, **named},
            data=np.concatenate(pieces),
            frozen={**self.frozen, **frozen},
        )

    @property
    def block(self) -> int:
        """The number of states, without any sensitivities."""
        return len(self.outputs.get("block", ())) or self.states

    @property
    def plain_rhs(self) -> tuple[Node, ...]:
        return self.outputs.get("plain_rhs") or self.outputs["rhs"]

    @property
    def effects(self) -> list[str]:
        """The names of the outputs that are callbacks' effects."""
        return [name for name in self.outputs if name.startswith("effect")]

    @property
    def conditions(self) -> list[tuple[Node, ...]]:
        """The outputs that are callbacks' conditions."""
        return [x for name, x in self.outputs.items() if name.startswith("condition")]

    def changed_by(self, effect: str) -> dict[int, Node]:
        """The slots of p that an effect may change, with their new values."""
        new = enumerate(self.outputs[effect][self.states : -1])
        return {slot: node for slot, node in new if node is not nodes.variable("p", slot)}

    @property
    def changed_slots(self) -> list[int]:
        """Those of p that any effect may change."""
        return sorted({slot for name in self.effects for slot in self.changed_by(name)})

    @property
    def may_terminate(self) -> bool:
        return any(self.outputs[name][-1] is not nodes.ZERO for name in self.effects)

    def rewritten(self, rule: nodes.Rule) -> dict[str, list[Node]]:
        """All its outputs, through `nodes.rewritten`."""
        new = iter(nodes.rewritten(list(chain.from_iterable(self.outputs.values())), rule))
        return {name: [next(new) for _ in roots] for name, roots in self.outputs.items()}

    def holds_for(self, p: NDArray[Any]) -> bool:
        """Whether a row of p has the frozen values."""
        return all(p[slot] == value for slot, value in self.frozen.items())

    @cached_property
    def table_points(self) -> list[Node]:
        """The arrays that it searches and that come from p alone. Each must be in order."""
        order = nodes.ordered(chain.from_iterable(self.outputs.values()))
        arrays = dict.fromkeys(node.args[0] for node in order if node.op == "search")
        return [x for x in arrays if {y.attr[0] for y in nodes.inputs([x])} - {"data"} == {"p"}]

    def out_of_order(self, p: NDArray[Any]) -> tuple[int, int] | None:
        """A row of p, and a slot in it, at which the points of a table go down."""
        for array in self.table_points:
            if array.op == "span":
                points = p[:, array.attr[1] :][:, : array.size]
            else:
                points = evaluate(nodes.items(array), {"p": p, "data": self.data})
            if (falls := points[:, 1:] < points[:, :-1]).any():
                row, at = np.argwhere(falls)[0].tolist()
                pair = nodes.item(array, at + 1), nodes.item(array, at)
                return row, next(x.attr[1] for x in nodes.inputs(pair, {"p"}))
        return None

    @cached_property
    def key(self) -> str:
        """Equal for models that compile to the same code, in any process."""
        shape = (self.states, self.parameters, *self.listing())
        return hashlib.sha256(repr(shape).encode()).hexdigest()

    @cached_property
    def content(self) -> tuple[str, bytes]:
        """Equal for models that compute the same."""
        return self.key, self.data.tobytes()

    @cached_property
    def cost(self) -> int:
        """Of evaluating every output once: roughly, in arithmetic instructions."""
        return sum(map(cost_of, nodes.ordered(chain.from_iterable(self.outputs.values()))))

    def listing(self) -> tuple[list[nodes.Row], dict[str, list[int]]]:
        """A row for each node, and each output's rows. It is part of the stored format."""
        rows, places = nodes.listing(list(chain.from_iterable(self.outputs.values())))
        at = iter(places)
        return rows, {name: [next(at) for _ in roots] for name, roots in self.outputs.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        # As a flat listing: pickle's recursion would overflow on a deep graph.
        return from_listing, (self.states, self.parameters, *self.listing(), self.data, self.frozen)


def cost_of(node: Node) -> int:
    if node.op == "matmul":
        return int(node.size * node.attr[1])
    if node.op == "solve":
        return int(node.attr[0] ** 2 * sum(node.attr))
    if node.op == "fft":
        return 3 * node.size * int(node.attr[1]).bit_length()
    if node.op == "loop":
        return TYPICAL_ROUNDS * len(node.attr[0])
    # About the length of a vector routine such as exp, or of a binary search.
    return 20 if node.op == "search" or (node.op in OPS and OPS[node.op].c) else 1


def from_listing(
    states: int,
    parameters: int,
    rows: list[nodes.Row],
    outputs: dict[str, list[int]],
    data: NDArray[np.float64],
    frozen: Mapping[int, float],
) -> Model:
    made = nodes.from_rows(rows)
    named = {name: tuple(made[index] for index in roots) for name, roots in outputs.items()}
    return Model(states, parameters, named, data, frozen)
