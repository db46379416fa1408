"""keep=AcrossTrajectories, chunk by chunk.

Trajectories are reduced in blocks that their numbers alone decide, and blocks are merged in order.
So the result is the same to the bit however the ensemble was cut up or shared out.
"""

from __future__ import annotations

import numpy as np

from bridge.engines.builtin.moments import COUNT, HIGH, LOW, MEAN, SQUARES
from bridge.engines.interface import Array

# Blocks are merged on the host, so they are large; a chunk holds at least one, so not too large.
LARGEST_BLOCK, BLOCK_REALS = 4096, 2**22


def block_size(reals: int) -> int:
    """For trajectories that each save this many reals."""
    return max(min(LARGEST_BLOCK, BLOCK_REALS // max(reals, 1)), 1)


class Moments:
    """Running sums of differences from the mean of the first block, which do not cancel."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shift, self.sums = np.zeros(shape), np.zeros((3, *shape))  # of powers 0, 1 and 2
        self.low, self.high = np.full(shape, np.inf), np.full(shape, -np.inf)

    def add(self, blocks: Array) -> None:
        self.low = np.minimum(self.low, blocks[..., LOW].min(axis=0))
        self.high = np.maximum(self.high, blocks[..., HIGH].max(axis=0))
        count, mean = blocks[..., COUNT], blocks[..., MEAN]
        first = np.take_along_axis(mean, (count > 0).argmax(axis=0)[None], 0)[0]
        self.shift = np.where(self.sums[0] > 0, self.shift, first)
        gap = mean - self.shift
        terms = np.stack([count, count * gap, blocks[..., SQUARES] + count * gap * gap], axis=1)
        terms[0] += self.sums
        self.sums = terms.cumsum(axis=0)[-1].copy()  # in order, which `sum` does not promise

    def statistics(self) -> tuple[Array, list[Array]]:
        """The count at each time; and the mean, variance, minimum and maximum."""
        count, total, squares = self.sums
        some = np.where(count > 0, 1, np.nan)
        gap = total / (count * some)
        var = np.maximum(squares - gap * total, 0) / np.where(count > 1, count - 1, np.nan)
        flat = [self.shift + gap, var, self.low * some, self.high * some]
        return count[:, 0].astype(np.int64), flat
