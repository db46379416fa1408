"""A dry tank passes on at once whatever flows in, since its outflow is a root of its level.

As it is written, that root has an infinite slope there, or behind a guard none at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

import numpy as np

from bridge.engines.interface import DType
from bridge.graph import derivatives, feedback, nodes
from bridge.graph.derivatives import Tangent
from bridge.graph.discontinuities import factors, unwatched
from bridge.graph.nodes import ZERO, Node, apply

INSTANT = 1e6  # a rate of draining; that of a root is far greater at the least of levels
MOST_PER_STATE = 1000  # nodes of the Jacobian. A tank feeds few others.
MOST_PASSED = 16  # tanks. Each waits for those upstream, so their code is no loop.


class Tanks:
    """`dry` has a condition for each state that may be one, upstream first."""

    def __init__(self, rhs: Sequence[Node], real: DType) -> None:
        order, u = nodes.ordered(rhs), nodes.variables("u", len(rhs))

        def under(*ops: str) -> set[Node]:
            bases = (y for x in order if x.op in ops for y in factors(x.args[0]))
            return {y for x in bases for y in (x.args[1:] if x.op == "select" else [x])}

        # Most powers are a Hill function's. With no guard, one that is a root gives NaN if it must.
        tested = {y for x in order if x.op in ("lt", "le") and ZERO in x.args for y in x.args}
        rooted = under("sqrt", "cbrt") | (under("pow") & tested)
        slots = [k for k, x in enumerate(u) if x in rooted]
        slots = slots if slots and feedback.is_small(rhs, MOST_PER_STATE * len(u)) else []
        rows = derivatives.tangents(rhs, {u[k]: {k: nodes.ONE} for k in slots}) if slots else []
        slots = [k for k in slots if k in rows[k]]
        least = float(np.finfo(real).tiny) ** 0.75
        wet = {u[k]: apply("select", unwatched("lt", u[k], least), least, u[k]) for k in slots}
        slopes = iter(nodes.substitute([x for row in rows for x in row.values()], wet))
        self.columns: dict[int, dict[int, Node]] = {k: {} for k in slots}
        for j, k in ((j, k) for j, row in enumerate(rows) for k in row):
            self.columns.get(k, {})[j] = next(slopes)
        with suppress(CycleError):
            upstream = {k: [j for j in rows[k] if j != k and u[j] in wet] for k in slots}
            slots = list(TopologicalSorter(upstream).static_order())
        self.dry: dict[int, Node] = {}
        for k in slots:
            drains = unwatched("lt", self.columns[k][k], -INSTANT)
            self.dry[k] = nodes.all_of([unwatched("le", u[k], 0), apply("eq", rhs[k], 0), drains])

    def passed_on(self, tangents: Sequence[Tangent]) -> list[Tangent]:
        """From those of f as it is written. Among too many tanks, such an inflow has NaN."""
        found = [dict(x) for x in tangents]
        for k, dry in self.dry.items():
            for d, inflow in list(found[k].items()):
                fills = apply("and", dry, unwatched("lt", 0, inflow))
                if len(self.dry) > MOST_PASSED:
                    found[k][d] = apply("select", fills, np.nan, inflow)
                    continue
                for j, slope in self.columns[k].items():
                    share = apply("select", fills, inflow * (slope / self.columns[k][k]), 0)
                    found[j][d] = found[j].get(d, ZERO) - share
        return found
