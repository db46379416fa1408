"""The solves forwards and backwards, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin import engine as builtin
from bridge.engines.builtin.language import F64
from bridge.engines.interface import CODE, Array, Result
from bridge.errors import BridgeError
from bridge.gradients import reverse
from bridge.gradients.forward import Forward, Pulled
from bridge.graph.adjoints import slots_read
from bridge.torch.program import Program, remember, slots_wanted
from bridge.torch.settings import Settings

CHUNK = 2**24  # reals of the rows' gradients by p, before they are summed
# Laying out a small solve takes longer than running it, so training keeps its last few layouts.
MOST_KEPT, MOST_KEPT_REALS = 8, 2**18
SUCCESS = int(ReturnCode.Success)


class SolveError(BridgeError, RuntimeError):
    """A solve failed. In training, NaN in its place would spread to every weight."""


class _Layout:
    """The arrays and launches for some rows at some times, whatever their values."""

    def __init__(
        self, program: Program, settings: Settings, count: int, times: Array, real: np.dtype[Any]
    ) -> None:
        self.program, self.request = program, settings.request(program, times, real)
        model = program.model
        self.u0, self.p = (
            np.empty((count, model.states), real),
            np.empty((1, model.parameters), real),
        )
        self.batch = settings.batch(self.u0, self.p, times, real)
        self.weights = np.empty((count, len(times), model.states), real)
        self.pullers: dict[Hashable, Callable[[], Pulled]] = {}

    @cached_property
    def forward(self) -> tuple[Callable[[], bool], Result]:
        result = Result.empty(self.request, *self.weights.shape[:2])
        return builtin.prepare(self.request, len(self.u0)).bound(self.batch, result), result

    def pull(self, sizes: Sequence[int], wanted: Sequence[bool]) -> Pulled:
        if wanted not in self.pullers:
            self.pullers[wanted] = self._puller(sizes, wanted)
        return self.pullers[wanted]()

    def _puller(self, sizes: Sequence[int], wanted: Sequence[bool]) -> Callable[[], Pulled]:
        request, batch, weights, derived = (
            self.request,
            self.batch,
            self.weights,
            self.program.derived,
        )
        key = wanted, request.options.adaptive
        if key not in derived:
            read = set(slots_read(request.model.outputs["rhs"], "p"))
            slots = [slot for slot in slots_wanted(sizes, wanted) if slot in read]
            smooth = not reverse.decline(request, slots)
            derived[key] = slots, smooth and reverse.prepared(request, slots)
        slots, adjoint = derived[key]
        if adjoint:
            target = adjoint.target(request, len(batch))
            return adjoint.bound(request, target, batch, batch.grid, weights)
        forward = Forward(request, slots, {}, len(batch), "builtin")  # which follows the jumps in f
        return partial(forward.pull, batch, weights.shape[1], lambda *_: weights)


_kept: dict[Hashable, _Layout] = {}


@dataclass
class Solver:
    """One call's numbers, copied into Float64. `single` is whether Float32 held them."""

    program: Program
    u0: Array
    p: Array
    times: Array
    single: bool

    def _precisions(self, settings: Settings) -> list[np.dtype[Any]]:
        # Far from 0, Float32 cannot place the short steps that a kink needs.
        start, end = self.times.item(0), self.times.item(-1)
        return settings.precisions(self.single and abs(start) <= abs(end - start))

    @contextmanager
    def _laid_out(self, settings: Settings, real: np.dtype[Any], u0: Array) -> Iterator[_Layout]:
        """A layout is not among the kept ones while it is in use, or after an interruption."""
        count, same = len(u0), settings.key()
        small = u0.size * len(self.times) + count * len(self.p) <= MOST_KEPT_REALS
        keep = same and small and count < builtin.FEWEST_FOR_A_GPU
        key = (self.program, same, real, count, self.times.tobytes()) if keep else None
        layout = _kept.pop(key, None) or _Layout(self.program, settings, count, self.times, real)
        layout.u0[:], layout.p[:] = u0, self.p
        yield layout
        if key:
            remember(_kept, key, layout, MOST_KEPT)

    def solve(self, settings: Settings) -> Array:
        """(time, row, state)"""
        for real in self._precisions(settings):
            with self._laid_out(settings, real, self.u0) as layout:
                run, result = layout.forward
                if run():
                    return result.saved.swapaxes(0, 1).copy()
                codes = result.counts[:, CODE].copy()
        raise _failure("The solve", codes)

    def pull(
        self, settings: Settings, weights: Array, sizes: Sequence[int], wanted: Sequence[bool]
    ) -> tuple[Array, Array]:
        """The gradient by each row of y0, and by p, which joins tensors of these sizes."""
        count, size = len(self.u0), max(1, CHUNK // (1 + len(self.p)))
        for real in self._precisions(settings):
            by_u0, by_p, codes = (
                np.empty(self.u0.shape),
                np.zeros(len(self.p)),
                np.empty(count, int),
            )
            for start in range(0, count, size):
                part = slice(start, start + size)
                with self._laid_out(settings, real, self.u0[part]) as layout:
                    layout.weights[:] = weights[part]
                    found = layout.pull(sizes, wanted)
                    by_u0[part], codes[part] = found.u0, found.codes
                    by_p += np.add.reduce(found.p, dtype=F64)
            if set(codes.tolist()) == {SUCCESS}:
                return by_u0, by_p
        raise _failure("The gradient's solve", codes)


def _failure(what: str, codes: Array) -> SolveError:
    row = int(np.argmax(codes != SUCCESS))
    code, place = ReturnCode(codes[row]), f" for y0[{row}]" if len(codes) > 1 else ""
    return SolveError(f"{what} failed{place} with {code} ({code.remedy}).")
