"""The rates of a jump process: their total, the jump that a draw picks, and what follows it."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, chain

from bridge.codes import ReturnCode
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Indices,
    Local,
    Scalar,
    Value,
    Var,
    constant,
    each_lane,
    repeat,
    select,
    vector_of,
    when,
)
from bridge.engines.builtin.lowering import Scope
from bridge.graph import nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.nodes import ZERO, Node, apply, lesser

Changes = list[list[tuple[Node, Node]]]  # of each jump: slots, with their new values
# A rate that is recomputed alone, in scalar code, costs as much as this many on SIMD lanes.
ALONE = 24
MOST_FORMS, LONGEST_FORM = 64, 64  # of formulas in a Network, and of the nodes in each


def rates_of(lane: Lane) -> AllRates | Network:
    """The choice reads only the model, since the two pick differently where sums round."""
    outputs = lane.model.outputs
    rates = outputs["rates"]
    listed = (outputs[f"jump{k}"] for k in range(len(rates)))
    changes = [list(zip(x[::2], x[1::2], strict=True)) for x in listed]
    slots, news = ([pair[k] for x in changes for pair in x] for k in (0, 1))
    plain = "bounds" not in outputs and all(x.attr[0] == "u" for x in slots)
    if plain and all(len(nodes.ordered([x])) <= LONGEST_FORM for x in chain(rates, news)):
        readers = defaultdict[int, set[int]](set)
        for k, rate in enumerate(rates):
            for slot in slots_read([rate], "u"):
                readers[slot].add(k)
        stale = [sorted({k for x, _ in own for k in readers[x.attr[1]]}) for own in changes]
        if ALONE * (1 + sum(map(len, stale)) / len(rates)) < len(rates):
            formulas = Formulas(lane, rates), Formulas(lane, news)
            if all(len(x.forms) <= MOST_FORMS for x in formulas):
                return Network(lane, *formulas, changes, stale)
    return AllRates(lane, changes)


class AllRates:
    """Computes every rate and every jump at each step, with no branch, for all lanes at once."""

    def __init__(self, lane: Lane, changes: Changes) -> None:
        self.lane, rates = lane, lane.model.outputs["rates"]
        self.summed = lane.function("rates", [*accumulate(rates), reduce(lesser, rates)])
        new = {x: x for x in nodes.variables("u", lane.size)}
        pick, earlier = nodes.variable("pick"), nodes.FALSE
        for own, partial in zip(changes, nodes.variables("sums", len(rates)), strict=True):
            within = apply("lt", pick, partial)
            chosen, earlier = apply("and", within, apply("not", earlier)), within
            for slot, value in own:
                new[slot] = apply("select", chosen, value, new.get(slot, ZERO))
        self.jumped = lane.function("jump", list(new.values()))

    def restart(self) -> None:
        """After the lane's state or parameters have changed."""

    def total(self, t: Value, slack: Value | float = 0) -> tuple[Value, Value]:
        """Their sum, and whether all are finite and no more than `slack` below 0."""
        self.sums = sums = self.summed(self.lane.u, t)
        total, least = sums[sums.size - 2], sums[sums.size - 1]
        return total, (least >= -slack) & (total < math.inf)

    def jump(self, pick: Value, t: Value) -> tuple[Local, Value]:
        """The state after the jump whose share of the sum holds `pick`, and if it is finite."""
        lane = self.lane
        self.new = self.jumped(lane.u, t, pick=pick, sums=self.sums)
        u = Local.of("y", lane.real, self.new.part(0, lane.size))
        return u, u.reduce(operator.add, constant(0, lane.real)).finite()

    def advance(self, u: Local) -> None:
        lane = self.lane
        lane.u.set(u)
        if self.new.size > lane.size:
            lane.code.set(select(self.new[lane.size].ne(0), ReturnCode.Terminated, lane.code))


class Formulas:
    """Expressions of which one is computed, by its number. Those of one form share their code."""

    def __init__(self, lane: Lane, roots: Sequence[Node]) -> None:
        self.lane, self.forms = lane, dict[tuple[Node, tuple[str, ...]], int]()
        kinds, slots = [], []
        for root in roots:
            leaves = [x for x in nodes.inputs([root], {"u", "p", "data"}) if x.op == "input"]
            blanks = dict(zip(leaves, nodes.variables("leaf", len(leaves)), strict=True))
            blanks |= {x: x for x in nodes.inputs([root]) if x.op == "span"}  # tables stay whole
            form = nodes.substitute([root], blanks)[0], tuple(x.attr[0] for x in leaves)
            kinds.append(self.forms.setdefault(form, len(self.forms)))
            slots.append([x.attr[1] for x in leaves])
        self.kinds, self.slots = Indices(kinds), Lists(slots)

    def __call__(self, k: Value, t: Scalar) -> Value:
        """Inside each_lane."""
        lane, kind, first = self.lane, self.kinds[k], self.slots.starts[k]
        value, sources = Var("value", lane.real, 0), {**lane.sources(), "u": lane.u, "t": t}
        for (form, names), number in self.forms.items():
            with when(kind.eq(number)):
                leaves = (sources[x][self.slots.items[first + j]] for j, x in enumerate(names))  # type: ignore[index]
                value.set(Scope(lane.real, {**sources, "leaf": vector_of(*leaves)})[form])  # type: ignore[dict-item]
        return value.get()


class Lists:
    def __init__(self, lists: Sequence[Sequence[int]]) -> None:
        self.items = Indices([*chain.from_iterable(lists), 0])
        self.starts = Indices([0, *accumulate(map(len, lists))])


class Network:
    """Recomputes only the rates that a jump changes, one lane at a time.

    They are the leaves of a tree of sums (Gibson and Bruck, J. Phys. Chem. A 104, 2000). A sum is
    always made from its two halves, so no rounding builds up, and a total of 0 is exact.
    """

    def __init__(
        self, lane: Lane, rates: Formulas, news: Formulas, changes: Changes, stale: list[list[int]]
    ) -> None:
        self.lane, self.rates, self.news, self.count = lane, rates, news, len(changes)
        # One more jump, which does nothing, stands for none.
        self.changed = Lists([*([x.attr[1] for x, _ in own] for own in changes), []])
        self.stale, self.depth = Lists([*stale, []]), (self.count - 1).bit_length()
        self.tree, self.u = (
            Local("tree", lane.real, 2 << self.depth),
            Local("y", lane.real, lane.size),
        )
        self.tree.set(0)

    def recompute(self, k: Value) -> None:
        rate = self.rates(k, self.lane.t)
        at, partial = k + (1 << self.depth), select(rate >= 0, rate, math.nan)
        for _ in range(self.depth):
            self.tree[at] = partial
            at, partial = at >> 1, partial + self.tree[at ^ 1]
        self.tree[1] = partial

    def restart(self) -> None:
        self.u.set(self.lane.u)
        with each_lane(), repeat(0, self.count) as k:
            self.recompute(k)

    def total(self, t: Value, slack: Value | float = 0) -> tuple[Value, Value]:
        return self.tree[1], self.tree[1] < math.inf

    def jump(self, pick: Value, t: Value) -> tuple[Local, Value]:
        self.chosen, sound = Var("chosen", I32, self.count), Var("sound", BOOL, True)
        with when(pick < math.inf), each_lane():
            at, starts = Var("at", I32, 1).get(), self.changed.starts
            for _ in range(self.depth):
                left = self.tree[2 * at]
                right = (pick >= left) & (self.tree[2 * at + 1] > 0)
                at, pick = 2 * at + right.to(I32), pick - select(right, left, 0)
            self.chosen.set(at - (1 << self.depth))
            with repeat(starts[self.chosen], starts[self.chosen + 1]) as k:
                self.u[self.changed.items[k]] = new = self.news(k, t)
                sound.set(sound & new.finite())
        return self.u, sound.get()

    def advance(self, u: Local) -> None:
        with each_lane():
            changed, stale, j = self.changed, self.stale, self.chosen.get()
            with repeat(changed.starts[j], changed.starts[j + 1]) as k:
                self.lane.u[changed.items[k]] = u[changed.items[k]]
            with repeat(stale.starts[j], stale.starts[j + 1]) as k:
                self.recompute(stale.items[k])
