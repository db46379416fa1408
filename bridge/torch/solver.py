"""torchdiffeq's settings as a Request, and the solves forwards and backwards, on NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bridge import checks
from bridge.codes import ReturnCode
from bridge.engines.builtin import engine as builtin
from bridge.engines.builtin.language import F32, F64
from bridge.engines.interface import CODE, NO_EVENT, Array, Batch, Options, Request, Result, Saving
from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe
from bridge.gradients import reverse
from bridge.gradients.forward import Forward, Pulled
from bridge.graph.adjoints import slots_read
from bridge.problems.algorithms import DP5, RK4, Algorithm, Tsit5, Vern7
from bridge.solving import times as schedules
from bridge.solving.plan import ADAPTIVE_MAXITERS, FIXED_MAXITERS
from bridge.torch.program import Program, slots_wanted

# An adaptive method promises a tolerance, which any other keeps as well.
METHODS: dict[str, Algorithm] = {
    **dict.fromkeys(("tsit5", "bosh3", "fehlberg2", "adaptive_heun"), Tsit5()),
    "dopri5": DP5(),
    "dopri8": Vern7(),
    "rk4": RK4(),
}
FIXED_OPTIONS = ("step_size",)
ADAPTIVE_OPTIONS = ("first_step", "max_step", "max_num_steps", "step_t", "jump_t")
# The limits of a solve in Float32. Beyond them its rounding errors would show.
SINGLE_RELTOL, SINGLE_ABSTOL, SINGLE_MAXITERS = 1e-7, 1e-9, 2000
SAVING = Saving(grid=True)
CHUNK = 2**24  # reals of the rows' gradients by p, before they are summed


class SolveError(BridgeError, RuntimeError):
    """A solve failed. In training, NaN in its place would spread to every weight."""


@dataclass(frozen=True)
class Settings:
    method: Algorithm
    reltol: float
    abstol: float
    options: Mapping[str, Any]

    @classmethod
    def of(cls, method: Any, rtol: Any, atol: Any, options: Any) -> Settings:
        name = "dopri5" if method is None else method
        if not isinstance(name, str) or name not in METHODS:
            raise BridgeValueError(
                f"method must be one of {', '.join(METHODS)}; got {describe(method)}."
            )
        if not isinstance(options, Mapping | None):
            raise BridgeTypeError(f"options must be a dict; got {describe(options)}.")
        known = FIXED_OPTIONS if name == "rk4" else ADAPTIVE_OPTIONS
        checks.accepted_keywords(f"{name}, in options,", options or (), known)
        reltol, abstol = (
            checks.positive("rtol", rtol, zero=True),
            checks.positive("atol", atol, zero=True),
        )
        if not reltol + abstol:
            raise BridgeValueError("rtol and atol cannot both be 0: no step could meet them.")
        given = {key: value for key, value in (options or {}).items() if value is not None}
        return cls(METHODS[name], reltol, max(abstol, 1e-300), given)

    def precisions(self, single: bool) -> list[np.dtype[Any]]:
        """To try in turn. Float32 is twice as fast, but it cannot meet every tolerance."""
        enough = self.reltol >= SINGLE_RELTOL and self.abstol >= SINGLE_ABSTOL
        return [F32, F64] if single and enough else [F64]

    def request(self, program: Program, times: Array, real: np.dtype[Any]) -> Request:
        given, adaptive = self.options, not isinstance(self.method, RK4)
        first = "first_step" if adaptive else "step_size"
        dt = 0.0 if adaptive else float(abs(times[-1] - times[0])) or 1.0
        dt = checks.positive(first, given[first]) if first in given else dt
        dtmax = checks.positive("max_step", given.get("max_step", math.inf), infinite=True)
        maxiters = (
            (SINGLE_MAXITERS if real == F32 else ADAPTIVE_MAXITERS) if adaptive else FIXED_MAXITERS
        )
        if "max_num_steps" in given:  # which counts from each output time
            maxiters = checks.whole("max_num_steps", given["max_num_steps"]) * len(times)
        reltol = np.full(program.model.states, self.reltol, real)
        options = Options(adaptive, dt, 0.0, dtmax, maxiters, reltol, SAVING, 0)
        return Request(program.model, real, self.method, None, options, None)

    def batch(self, u0: Array, p: Array, times: Array, real: np.dtype[Any]) -> Batch:
        tspan, given = np.array([[times[0], times[-1]]]), self.options
        lists = [schedules.listed(k, given[k]) for k in ("step_t", "jump_t") if k in given]
        if isinstance(self.method, RK4) and "step_size" not in given:
            lists.append(times)
        stops, labels = np.empty((1, 0)), np.empty((1, 0, 2), np.int32)
        if lists:
            stops, labels = schedules.schedule(
                [(NO_EVENT, np.concatenate(lists)[None])], tspan, real
            )
        reals = p[None], tspan, np.full(u0[:1].shape, self.abstol), times[None], stops
        wholes = labels, np.zeros(1, np.int64), np.zeros(1, np.int32)
        shared = (*(x.astype(real) for x in reals), *wholes)
        return Batch(u0.astype(real), *(_shared(x, len(u0)) for x in shared))


def _shared(row: Array, count: int) -> Array:
    """`np.broadcast_to` for one contiguous row, without the overhead that a small solve notices."""
    return np.ndarray((count, *row.shape[1:]), row.dtype, row, 0, (0, *row.strides[1:]))


@dataclass(frozen=True)
class Solver:
    """One call's numbers, copied into Float64. `single` is whether Float32 held them."""

    program: Program
    u0: Array
    p: Array
    times: Array
    single: bool
    made: dict[Any, tuple[Request, Batch]] = field(default_factory=dict)

    def _attempts(self, settings: Settings) -> Iterator[tuple[Request, Batch]]:
        # Far from 0, Float32 cannot place the short steps that a kink needs.
        start, end = self.times[0], self.times[-1]
        for real in settings.precisions(self.single and abs(start) <= abs(end - start)):
            key = id(settings), real  # the backward pass usually has the same settings
            if key not in self.made:
                request = settings.request(self.program, self.times, real)
                self.made[key] = request, settings.batch(self.u0, self.p, self.times, real)
            yield self.made[key]

    def solve(self, settings: Settings) -> Array:
        """(row, time, state)"""
        for request, batch in self._attempts(settings):
            result = Result.empty(request, len(batch), len(self.times))
            builtin.prepare(request, len(batch)).run(batch, result, 0)
            if result.counts[:, CODE].max() == ReturnCode.Success:
                return result.saved
        raise _failure("The solve", result.counts[:, CODE])

    def pull(
        self, settings: Settings, weights: Array, sizes: Sequence[int], wanted: Sequence[bool]
    ) -> tuple[Array, Array]:
        """The gradient by each row of y0, and by p, which joins tensors of these sizes."""
        count, size = len(self.u0), max(1, CHUNK // (1 + len(self.p)))
        for request, batch in self._attempts(settings):
            pull = self._puller(request, sizes, wanted)
            by_u0, by_p, codes = np.empty_like(self.u0), np.zeros_like(self.p), np.empty(count, int)
            for start in range(0, count, size):
                part = slice(start, start + size)
                own = batch if count <= size else batch[part]
                found = pull(own, weights[part].astype(request.dtype, order="C"))
                by_u0[part], codes[part] = found.u0, found.codes
                by_p += found.p.sum(axis=0, dtype=F64)
            if codes.max() == ReturnCode.Success:
                return by_u0, by_p
        raise _failure("The gradient's solve", codes)

    def _puller(
        self, request: Request, sizes: Sequence[int], wanted: Sequence[bool]
    ) -> Callable[[Batch, Array], Pulled]:
        key, count = (wanted, request.options.adaptive), len(self.u0)
        if key not in self.program.derived:
            read = set(slots_read(request.model.outputs["rhs"], "p"))
            slots = [slot for slot in slots_wanted(sizes, wanted) if slot in read]
            smooth = not reverse.decline(request, slots)
            self.program.derived[key] = slots, smooth and reverse.prepared(request, slots)
        slots, adjoint = self.program.derived[key]
        if adjoint:
            target = adjoint.target(request, count)
            return lambda batch, weights: adjoint.pull(request, target, batch, batch.grid, weights)
        forward = Forward(request, slots, {}, count, "builtin")  # which follows the jumps in f
        return lambda batch, weights: forward.pull(batch, len(self.times), lambda *_: weights)


def _failure(what: str, codes: Array) -> SolveError:
    row = int(np.argmax(codes != ReturnCode.Success))
    code, place = ReturnCode(codes[row]), f" for y0[{row}]" if len(codes) > 1 else ""
    return SolveError(f"{what} failed{place} with {code} ({code.remedy}).")
