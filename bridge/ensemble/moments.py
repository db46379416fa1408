"""keep=AcrossTrajectories, chunk by chunk.

Trajectories are reduced in blocks that their numbers alone decide, and blocks are merged in order.
So the result is the same to the bit however the ensemble was cut up or shared out.
"""

from __future__ import annotations

import numpy as np

from bridge.engines.builtin.moments import COUNT, HIGH, LOW, MEAN, SQUARES
from bridge.engines.interface import Array

# Blocks are merged in Python, so they are large; and a chunk holds at least one, so not too large.
LARGEST_BLOCK, BLOCK_REALS = 4096, 2**22


def block_size(reals: int) -> int:
    """For trajectories that each save this many reals."""
    return max(min(LARGEST_BLOCK, BLOCK_REALS // max(reals, 1)), 1)


class Moments:
    """Running totals, by the pairwise update of Chan, Golub and LeVeque."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count, self.mean, self.squares = (np.zeros(shape) for _ in range(3))
        self.low, self.high = np.full(shape, np.inf), np.full(shape, -np.inf)

    def add(self, blocks: Array) -> None:
        self.low = np.minimum(self.low, blocks[..., LOW].min(axis=0))
        self.high = np.maximum(self.high, blocks[..., HIGH].max(axis=0))
        for block in blocks:
            count, gap = block[..., COUNT], block[..., MEAN] - self.mean
            share = count / np.maximum(self.count + count, 1)
            self.squares += block[..., SQUARES] + gap * gap * self.count * share
            self.mean += gap * share
            self.count += count

    def statistics(self) -> tuple[Array, list[Array]]:
        """The count at each time; and the mean, variance, minimum and maximum."""
        some = np.where(self.count > 0, 1, np.nan)
        var = self.squares / np.where(self.count > 1, self.count - 1, np.nan)
        flat = [self.mean * some, var, self.low * some, self.high * some]
        return self.count[:, 0].astype(np.int64), flat
