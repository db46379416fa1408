"""sol(t): the method's own interpolant, step by step."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from bridge.engines.builtin import zeros
from bridge.engines.interface import SAME_TIME, Array, Batch, Request, Result


class Pieces:
    """A copy of what `saving.DenseSaver` saved. At a jump, the value is the one before it."""

    def __init__(self, request: Request, batch: Batch, out: Result) -> None:
        assert out.ragged is not None
        self.request, rows, n = request, out.ragged.rows, request.model.states
        self.abstol = (batch.abstol if out.abstol is None else out.abstol).copy()
        self.starts, self.steps = out.ragged.times, rows[:, 0].copy()
        self.forward = rows.item(0) > 0
        self.terms = rows[:, 1:].reshape(len(rows), -1, n).swapaxes(0, 1).copy()  # by power

    @cached_property
    def _depths(self) -> Array:
        return zeros.dip_depths(self.request.model) * self.request.options.adaptive

    def _rounding(self, times: Array) -> Array:
        size = np.maximum(abs(times), abs(self.starts[0]))
        return SAME_TIME * np.finfo(self.starts.dtype).eps * size

    @cached_property
    def _edges(self) -> Array:
        """The last time of each piece but the last, in ascending order."""
        return (self.starts if self.forward else -self.starts)[1:] + self._rounding(self.starts[1:])

    def theta(self, piece: Array, times: Array) -> Array:
        return (times - self.starts[piece]) / self.steps[piece]

    def at(self, piece: Array, theta: Array) -> Array:
        """(time, state). NumPy is several times as quick where it has nothing to broadcast."""
        value = self.terms[-1].take(piece, 0)
        theta = theta.repeat(value.shape[1]).reshape(value.shape)
        for power in range(len(self.terms) - 2, -1, -1):
            value *= theta
            value += self.terms[power].take(piece, 0)
        return value

    def __call__(self, times: Array) -> Array:
        piece = self._edges.searchsorted(times if self.forward else -times)
        if "rates" in self.request.model.outputs:  # All of a step's change comes at its end.
            theta = times + self._rounding(times) >= self.starts[piece] + self.steps[piece]
        else:
            theta = np.minimum(self.theta(piece, times), 1.0)
        value = self.at(piece, theta)
        if np.count_nonzero(value < 0) and np.count_nonzero(self._depths):
            ends = [self.terms[0].take(k, 0, mode="clip") for k in (piece, piece + 1)]
            tolerance = self.abstol + self.request.options.reltol * np.maximum(*ends)
            dip = self._depths * tolerance * (np.minimum(*ends) >= 0)  # as `zeros.deepest_dips`
            value[(value < 0) & (value > -dip)] = 0
        return value
