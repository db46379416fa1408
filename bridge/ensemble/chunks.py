"""Running a batch in chunks, on any engine."""

from __future__ import annotations

import numpy as np

from bridge import memory
from bridge.engines.interface import Batch, OutOfRoom, Ragged, Result, Runner
from bridge.errors import BridgeValueError
from bridge.solving.plan import SAVE_LESS, Plan

CHUNK_BYTES = 2**30  # what one chunk may take on a device


def run_batch(plan: Plan, runner: Runner, batch: Batch, batch_size: int | None) -> Result:
    request, saves = plan.request, plan.saved_times(batch)
    result = Result.empty(request, len(batch), saves)
    reals = saves * (request.width + 1) + 3 * request.model.states + request.model.parameters + 8
    size = batch_size or max(1, CHUNK_BYTES // (reals * request.dtype.itemsize))
    ragged = request.options.saving.ragged
    # Joining the chunks of a ragged result takes as much again.
    budget = left = memory.budget() // (1 if size >= len(batch) else 2) if ragged else 0
    pieces = []
    for start in range(0, len(batch), size):
        out = result[start : start + size]
        try:
            runner.run(batch[start : start + size], out, left)
        except OutOfRoom:
            raise BridgeValueError(
                f"Keeping every step takes more than the {memory.size(budget)} that there is room "
                f"for. {SAVE_LESS}"
            ) from None
        if out.ragged:
            pieces.append(out.ragged)
            left -= out.ragged.times.nbytes + out.ragged.rows.nbytes
    result.ragged = _joined(pieces) if pieces else None
    return result


def _joined(pieces: list[Ragged]) -> Ragged:
    if len(pieces) == 1:
        return pieces[0]
    offsets = np.cumsum([0, *(len(piece.times) for piece in pieces[:-1])])
    return Ragged(
        np.concatenate([piece.times for piece in pieces]),
        np.concatenate([piece.rows for piece in pieces]),
        np.concatenate([piece.starts + x for piece, x in zip(pieces, offsets, strict=True)]),
    )
