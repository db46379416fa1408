"""torchdiffeq's settings as a Request, and the solves forwards and backwards, on NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge import checks
from bridge.codes import ReturnCode
from bridge.engines.builtin import engine as builtin
from bridge.engines.interface import CODE, Array, Batch, Options, Request, Result, Saving
from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe
from bridge.gradients import reverse
from bridge.gradients.forward import Forward, Pulled
from bridge.graph.adjoints import slots_read
from bridge.problems.algorithms import DP5, RK4, Algorithm, Tsit5, Vern7
from bridge.solving import times as schedules
from bridge.solving.plan import ADAPTIVE_MAXITERS, FIXED_MAXITERS
from bridge.torch.program import Program

# An adaptive method promises a tolerance, which any other keeps as well.
METHODS: dict[str, Algorithm] = {
    **dict.fromkeys(("tsit5", "bosh3", "fehlberg2", "adaptive_heun"), Tsit5()),
    "dopri5": DP5(),
    "dopri8": Vern7(),
    "rk4": RK4(),
}
FIXED_OPTIONS = ("step_size",)
ADAPTIVE_OPTIONS = ("first_step", "max_step", "max_num_steps", "step_t", "jump_t")
# Torchdiffeq's default tolerances are beyond Float32.
REAL = np.dtype(np.float64)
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

    def request(self, program: Program, times: Array) -> Request:
        given, adaptive = self.options, not isinstance(self.method, RK4)
        first = "first_step" if adaptive else "step_size"
        dt = 0.0 if adaptive else float(abs(times[-1] - times[0])) or 1.0
        dt = checks.positive(first, given[first]) if first in given else dt
        dtmax = checks.positive("max_step", given.get("max_step", math.inf), infinite=True)
        maxiters = ADAPTIVE_MAXITERS if adaptive else FIXED_MAXITERS
        if "max_num_steps" in given:  # which counts from each output time
            maxiters = checks.whole("max_num_steps", given["max_num_steps"]) * len(times)
        reltol = np.full(program.model.states, self.reltol)
        options = Options(adaptive, dt, 0.0, dtmax, maxiters, reltol, SAVING, 0)
        return Request(program.model, REAL, self.method, None, options, None)

    def batch(self, u0: Array, p: Array, times: Array) -> Batch:
        tspan, given = times[None, [0, -1]], self.options
        lists = [schedules.listed(k, given[k]) for k in ("step_t", "jump_t") if k in given]
        if isinstance(self.method, RK4) and "step_size" not in given:
            lists.append(times)
        stops, labels = np.empty((1, 0)), np.empty((1, 0, 2), np.int32)
        if lists:
            stops, labels = schedules.schedule([(-1, np.concatenate(lists)[None])], tspan, REAL)
        shared = p[None], tspan, np.full(u0[:1].shape, self.abstol), times[None], stops, labels
        unused = np.zeros(1, np.int64), np.zeros(1, np.int32)
        return Batch(u0, *(_shared(x, len(u0)) for x in (*shared, *unused)))


def _shared(row: Array, count: int) -> Array:
    """`np.broadcast_to` for one contiguous row. That takes a fifth as long as a small solve."""
    return np.ndarray((count, *row.shape[1:]), row.dtype, row, 0, (0, *row.strides[1:]))


def solve(request: Request, batch: Batch) -> Array:
    """(row, time, state)"""
    result = Result.empty(request, len(batch), batch.grid.shape[1])
    builtin.prepare(request, len(batch)).run(batch, result, 0)
    _check(result.counts[:, CODE], "The solve")
    return result.saved


def pull(
    program: Program,
    request: Request,
    batch: Batch,
    weights: Array,
    wanted: Any,
    slots: Callable[[], list[int]],
    resolution: float,
) -> tuple[Array, Array]:
    """The gradient by each row of y0, and by p. `slots` gives those of p that `wanted` stands for."""
    key = wanted, request.options.adaptive
    if key not in program.derived:
        read = set(slots_read(program.model.outputs["rhs"], "p"))
        parameters = [slot for slot in slots() if slot in read]
        smooth = not reverse.decline(request, parameters)
        program.derived[key] = parameters, smooth and reverse.prepared(request, parameters)
    parameters, adjoint = program.derived[key]
    count, size = len(batch), max(1, CHUNK // (1 + batch.p.shape[1]))
    forward = None if adjoint else Forward(request, parameters, {}, count, "builtin")

    def part(own: Batch, weights: Array) -> Pulled:
        if forward:  # which follows the jumps in f
            return forward.pull(own, weights.shape[1], lambda rows, codes: weights)
        target = adjoint.target(request, count)
        return adjoint.pull(request, target, own, own.grid, weights, resolution)

    by_u0, by_p = np.empty(batch.u0.shape), np.zeros(batch.p.shape[1])
    for start in range(0, count, size):
        which = slice(start, start + size)
        found = part(batch if count <= size else batch[which], weights[which])
        _check(found.codes, "The gradient's solve", start)
        by_u0[which] = found.u0
        by_p += found.p.sum(axis=0)
    return by_u0, by_p


def _check(codes: Array, what: str, offset: int = 0) -> None:
    if codes.max() > ReturnCode.Terminated:
        row = int(np.argmax(codes > ReturnCode.Terminated))
        code = ReturnCode(codes[row])
        place = f" for y0[{row + offset}]" if len(codes) > 1 else ""
        raise SolveError(f"{what} failed{place} with {code} ({code.remedy}).")
