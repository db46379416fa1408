"""Noticing members that differ in nothing that matters, which is nearly always a slip."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from bridge.engines.interface import Array, distinct
from bridge.ensemble.members import Members, is_shared
from bridge.ensemble.sources import Source
from bridge.errors import warn

MOST_NAMED = 5


class Variation:
    """`read` has the slots of p that the solve depends on."""

    def __init__(self, source: Source, read: Sequence[int], noisy: bool) -> None:
        self.source, self.read = source, read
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
        self.varied |= _bits(members.p[-1]) != _bits(p)
        if not self._matters():
            self.varied |= (_bits(distinct(members.p)) != _bits(p)).any(axis=0)
            pairs = (members.u0, u0), (members.tspan, tspan)
            self.apart = self.apart or not all((x[0] == y).all() and is_shared(x) for x, y in pairs)

    def _matters(self) -> bool:
        return bool(self.varied.take(self.read).any()) if self.read else False

    def warn(self, also_read: Collection[int] = ()) -> None:
        """`also_read` has the slots that something reads after the solve, such as a loss."""
        varied = np.flatnonzero(self.varied).tolist()
        unread = sorted(set(varied).difference(self.read, also_read))
        # Rows of p may carry labels or data beside what is swept. An axis has no other purpose.
        if unread and (unread == varied or self.source.axes):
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


def _bits(reals: Array) -> Array:
    """Among which NaN equals itself."""
    return reals.view(f"i{reals.itemsize}")
