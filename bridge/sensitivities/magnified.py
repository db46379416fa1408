"""Lowering the default abstol where a loss or `observe` magnifies the error of a small value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bridge.engines.interface import Array, Batch, Request, least_abstol

# The share of an output that abstol may put in doubt. An output counts as at least the second
# number, so that a decay which it does not magnify is followed no further than by `solve`.
DOUBT, SMALLEST = 1e-3, 1e-2
# From rows, and their errors stacked on their sizes: the same for the outputs, by |slope| * each.
Effect = Callable[[Array, Array], Array]


def lowered(request: Request) -> Request:
    return replace(request, options=replace(request.options, lowered=True))


def finer(
    request: Request, batch: Batch, rows: Array, success: Array, effect: Effect
) -> tuple[Array, Batch] | None:
    """The trajectories to solve again, `lowered`, and their batch.

    `rows` is (trajectory, time, column), and `effect` gives (change, trajectory, time, output).
    """
    options, least, size = request.options, least_abstol(request.dtype), abs(rows)
    if not (options.default_abstol and options.adaptive) or request.noise or options.saving.steady:
        return None
    level = batch.abstol.max(axis=1)[:, None, None] if options.lowered else options.default_abstol
    # A 0 is true until the component has been present, and may then be a decay that is held.
    shift = np.logical_or.accumulate(size > 0, axis=1) * np.asarray(level, size.dtype)
    if not (small := (size * DOUBT < shift) & success[:, None, None]).any():
        return None
    with np.errstate(all="ignore"):
        size, shift = size + small * shift, np.where(size >= 0, shift, 0)
        doubt, scale = effect(np.copysign(size, rows), np.stack([shift, size]))
        scale = np.where(np.isfinite(scale), scale, 0).max(axis=1, keepdims=True) + SMALLEST
        share = np.where(small.any(2, keepdims=True), doubt / scale, 0).max((1, 2), keepdims=True)
        which = np.flatnonzero(~(share <= DOUBT) & (level > 2 * least))
        # A thousandth or less, and the square where the value is so drowned as to tell nothing.
        lower = level * np.where(share < 0.1, DOUBT**3 / share**2, np.minimum(level, 1e-12))
    if not which.size:
        return None
    abstol = np.minimum(batch.abstol[which], np.maximum(lower[which, 0], least))
    return which, replace(batch[which], abstol=abstol.astype(request.dtype))
