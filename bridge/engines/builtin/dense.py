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

    def __call__(self, times: Array) -> Array:
        direction = self.rows[0, 0]
        size = np.maximum(abs(times), abs(self.starts[0]))
        early = direction * times - SAME_TIME * np.finfo(self.starts.dtype).eps * size
        after = np.searchsorted(direction * self.starts, early, side="left")
        piece = np.maximum(after - 1, 0)
        theta = np.minimum((times - self.starts[piece]) / self.rows[piece, 0], 1)[:, None]
        terms = self.rows[:, 1:].reshape(len(self.rows), -1, self.states)
        value = terms[piece, -1]
        for power in reversed(range(terms.shape[1] - 1)):
            value = value * theta + terms[piece, power]
        return value
