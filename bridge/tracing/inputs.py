"""What a function is traced on, and the points at which the result is checked."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from bridge.structure import Structure

# For each point: how far the values move from the sample, and where in its span a time lies.
# The fractions are uneven, so that none falls on a switch at a round time.
_SPREADS = np.array([0.0, 0.05, 0.4, 1.5])[:, None]
FRACTIONS = np.array([0.0, 0.137, 0.519, 0.883])[:, None]
POINTS = len(_SPREADS)
OWN = 2  # the point at which p is the problem's own, and the state is not


@dataclass(frozen=True)
class Input:
    """One argument. Slot k becomes `nodes.variable(name, k)`; `sample` has typical values.

    `span` is the range that a time covers. A `persistent` argument is the same object in every
    call, so what the function writes to it must not change a later result. `given` is the user's
    own object for the sample, where a copy may not be the same to the function.
    """

    name: str
    structure: Structure
    sample: NDArray[np.float64]
    span: tuple[float, float] | None = None
    persistent: bool = False
    given: object = None

    def points(self, frozen: Mapping[int, float]) -> NDArray[np.float64]:
        """(POINTS, size) values, of which the first is the sample."""
        sample = np.asarray(self.sample, dtype=np.float64)
        if self.span is not None:
            start, end = self.span
            length = end - start if math.isfinite(end) else math.copysign(1, end)
            return start + length * FRACTIONS
        if self.name == "p":
            # All by one factor, which keeps the points of a table in order.
            points = sample * (1 + _SPREADS / 16)
            points[OWN] = sample
            kept = [*frozen, *self.structure.wholes]
            points[:, kept] = sample[kept]
            return points
        scale = np.where(sample == 0, np.abs(sample).max(initial=0) / 4 or 1, np.abs(sample))
        return sample + _SPREADS * scale * _offsets(sample.size)


@lru_cache(maxsize=16)
def _offsets(size: int) -> NDArray[np.floating]:
    """Evenly spread and with no pattern that a model could share. The last row has both signs."""
    golden = (math.sqrt(5) - 1) / 2
    offsets = np.arange(1, POINTS * size + 1).reshape(POINTS, size) ** 2 * golden % 1
    offsets[-1] = offsets[-1] * 2 - 1
    return offsets
