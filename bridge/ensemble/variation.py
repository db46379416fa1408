"""Noticing likely slips: members that differ in nothing that matters, and a NaN that passes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from bridge.engines.interface import Array, distinct, parameters_read
from bridge.ensemble.members import Members, is_shared
from bridge.ensemble.sources import Source
from bridge.errors import warn
from bridge.graph import nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.model import Model
from bridge.graph.nodes import Node
from bridge.results.compact import differing
from bridge.tracing.trace import read_apart

MOST_NAMED = 5
_CHOICES = ("select", "load", "search", "copysign")  # operations whose result can ignore a NaN


class Variation:
    """`read` has the slots of p that the solve depends on."""

    def __init__(self, source: Source, read: Sequence[int], noisy: bool) -> None:
        self.source, self.read = source, read
        self.warned = False
        self.first: tuple[Array, ...] = ()
        self.apart = noisy or source.count == 1  # whether they differ in something else than p
        self.varied = np.zeros(source.base.parameters.size, bool)
        for axis in source.axes:
            name, slot = axis.place
            self.apart |= name == "u0"
            if name == "p":
                self.varied[slot] = not is_shared(axis.values)

    def add(self, members: Members) -> None:
        """It looks at all rows only as long as the last one shows no difference."""
        if members.variants:
            self.apart, self.varied[:] = True, False
        if self.source.count == 1 or members.variants or self.source.axes or self._matters():
            return
        rows = members.u0, members.p, members.tspan
        u0, p, tspan = self.first = self.first or tuple(x[0].copy() for x in rows)
        self.varied[differing(members.p[-1:], p)] = True
        if not self._matters():
            self.varied[differing(members.p, p)] = True
            pairs = (members.u0, u0), (members.tspan, tspan)
            self.apart = self.apart or not all((x[0] == y).all() and is_shared(x) for x, y in pairs)

    def check_nan(self, members: Members, model: Model) -> None:
        """Such a NaN is most often a blank cell that came by way of a plain array."""
        if self.warned or members.variants or not (slots := nan_proof_slots(model)):
            return
        for row, at in np.argwhere(np.isnan(distinct(members.p)[:, slots]))[:1]:
            self.warned = True
            warn(
                f"{members.label(row)}{members.parameters.names[slots[at]]} is NaN, which the "
                "model may not notice, since a comparison with NaN is just false. If it stands for "
                "a missing value, leave that row out; if for 'never', use inf."
            )

    def _matters(self) -> bool:
        return any(map(self.varied.item, self.read))

    def warn(self, also_read: Collection[int] = ()) -> None:
        """`also_read` has the slots that something reads after the solve, such as a loss."""
        varied = self.varied.nonzero()[0].tolist()
        unread = sorted(set(varied).difference(self.read, also_read))
        # Rows of p may carry labels or data beside what is swept. An axis has no other purpose.
        if unread and unread != varied and not self.source.axes:
            unread = sorted(read_apart(self.source.base.parameters).intersection(unread))
        if unread:
            names = [self.source.base.parameters.names[slot] for slot in unread[:MOST_NAMED]]
            warn(
                f"The ensemble varies {', '.join(names)}{', ...' * (len(unread) > MOST_NAMED)}, "
                "which the model never reads, so that makes no difference. Does f take it from a "
                "global or from self, and not from its argument p?"
            )
        elif not (varied or self.apart):
            warn(
                f"All {self.source.count:,} trajectories have the same u0, p and tspan, so they "
                "are all the same. Does prob_func return the result of de.remake?"
            )


@lru_cache(maxsize=4)
def nan_proof_slots(model: Model) -> list[int]:
    """The slots of p that are read, but in which a NaN need not make the trajectory fail.

    A threshold is one: with NaN, its comparison is simply false. Those that the model itself tests
    for NaN are left out.
    """
    if not (read := parameters_read(model)):
        return []
    noticed: set[Node] = set()
    waiting = [*model.outputs.get("rhs", ()), *model.outputs.get("rates", ())]
    while waiting:
        node = waiting.pop()
        if node not in noticed and node.kind != "bool" and node.op not in _CHOICES:
            noticed.add(node)
            waiting += node.args
    every = nodes.ordered(chain.from_iterable(model.outputs.values()))
    noticed.update(x.args[0] for x in every if x.op in ("eq", "ne") and x.args[0] is x.args[1])
    inputs = [node for node in noticed if not node.args]
    return sorted(set(read).difference(slots_read(inputs, "p")))
