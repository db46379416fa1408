"""torchdiffeq's settings, as a Request and a Batch."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge import checks
from bridge.engines.builtin.language import F32, F64
from bridge.engines.interface import NO_EVENT, Array, Batch, Options, Request, Saving, spread
from bridge.errors import BridgeTypeError, BridgeValueError, describe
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
# The limits of a solve in Float32. Beyond them its rounding errors would show.
SINGLE_RELTOL, SINGLE_ABSTOL, SINGLE_MAXITERS = 1e-7, 1e-9, 2000
SAVING = Saving(grid=True)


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

    def key(self) -> Hashable | None:
        """Equal for equal settings, or None where an option could change unseen."""
        plain = all(type(value) in (int, float) for value in self.options.values())
        return (self.method, self.reltol, self.abstol, *self.options.items()) if plain else None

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
        """It holds `u0` and the one row `p` themselves, which have the dtype `real`."""
        tspan, given = np.array([[times[0], times[-1]]]), self.options
        lists = [checks.times(k, given[k]) for k in ("step_t", "jump_t") if k in given]
        if isinstance(self.method, RK4) and "step_size" not in given:
            lists.append(times)
        stops, labels = np.empty((1, 0)), np.empty((1, 0, 2), np.int32)
        if lists:
            stops, labels = schedules.schedule(
                [(NO_EVENT, np.concatenate(lists)[None])], tspan, real
            )
        reals = tspan, np.full(u0[:1].shape, self.abstol), times[None], stops
        wholes = labels, np.zeros(1, np.int64), np.zeros(1, np.int32)
        shared = (p, *(x.astype(real) for x in reals), *wholes)
        return Batch(u0, *(spread(x, len(u0)) for x in shared))
