"""sol(t): the method's own interpolant, step by step."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bridge.engines.interface import SAME_TIME, Array


@dataclass(frozen=True)
class Pieces:
    """`rows` are those of `saving.DenseSaver`. At a jump, the value is the one before it."""

    starts: Array
    rows: Array
    states: int
    # As `zeros.deepest_dips` has them: a part that is fixed, and a share of the step's larger end.
    dips: tuple[Array, Array]
    stairs: bool  # whether all of a step's change comes at its end, as with jumps

    def __call__(self, times: Array) -> Array:
        direction = self.rows[0, 0]
        size = np.maximum(abs(times), abs(self.starts[0]))
        early = direction * times - SAME_TIME * np.finfo(self.starts.dtype).eps * size
        after = np.searchsorted(direction * self.starts, early, side="left")
        piece = np.maximum(after - 1, 0)
        theta = np.minimum((times - self.starts[piece]) / self.rows[piece, 0], 1)[:, None]
        if self.stairs:
            theta = (2 * times - early >= self.starts[piece] + self.rows[piece, 0])[:, None]
        terms = self.rows[:, 1:].reshape(len(self.rows), -1, self.states)
        value = terms[piece, -1]
        for power in reversed(range(terms.shape[1] - 1)):
            value = value * theta + terms[piece, power]
        ends = terms[piece, 0], terms[np.minimum(piece + 1, len(terms) - 1), 0]
        dip = (self.dips[0] + self.dips[1] * np.maximum(*ends)) * (np.minimum(*ends) >= 0)
        value[(value < 0) & (value > -dip)] = 0
        return value
