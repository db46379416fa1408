"""torchdiffeq's settings, as the keywords of a solve."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bridge import checks
from bridge.engines.builtin.language import F32, F64
from bridge.engines.interface import Array, DType
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.problems.algorithms import DP5, RK4, Algorithm, Tsit5, Vern7

# An adaptive method promises a tolerance, which any other keeps as well.
METHODS: dict[str, Algorithm] = {
    **dict.fromkeys(("tsit5", "bosh3", "fehlberg2", "adaptive_heun"), Tsit5()),
    "dopri5": DP5(),
    "dopri8": Vern7(),
    "rk4": RK4(),
}
# Each option, with its check and our name for it.
FIXED_OPTIONS = {"step_size": (checks.positive, "dt")}
ADAPTIVE_OPTIONS: dict[str, tuple[Callable[[str, object], float | Array], str]] = {
    "first_step": (checks.positive, "dt"),
    "max_step": (partial(checks.positive, infinite=True), "dtmax"),
    "max_num_steps": (checks.whole, "maxiters"),
    "step_t": (checks.times, "tstops"),
    "jump_t": (checks.times, "tstops"),
}
# The limits of a solve in Float32. Beyond them its rounding errors would show.
SINGLE_RELTOL, SINGLE_ABSTOL, SINGLE_MAXITERS = 1e-7, 1e-9, 2000


@dataclass(frozen=True)
class Settings:
    method: Algorithm
    reltol: float
    abstol: float
    options: Mapping[str, Any]  # checked, under our names

    @classmethod
    def of(
        cls, method: str | None, rtol: float, atol: float, options: Mapping[str, object] | None
    ) -> Settings:
        name = "dopri5" if method is None else method
        if not isinstance(name, str) or name not in METHODS:
            raise BridgeValueError(
                f"method must be one of {', '.join(METHODS)}; got {describe(method)}."
            )
        if not isinstance(options, Mapping | None):
            raise BridgeTypeError(f"options must be a dict; got {describe(options)}.")
        known = FIXED_OPTIONS if name == "rk4" else ADAPTIVE_OPTIONS
        checks.accepted_keywords(f"{name}, in options,", options or (), known)
        reltol = checks.positive("rtol", rtol, zero=True)
        abstol = checks.positive("atol", atol, zero=True)
        if not reltol + abstol:
            raise BridgeValueError("rtol and atol cannot both be 0: no step could meet them.")
        ours: dict[str, Any] = {}
        for option, value in (options or {}).items():
            if value is not None:
                check, keyword = known[option]
                value = check(option, value)
                ours[keyword] = np.append(ours[keyword], value) if keyword in ours else value
        return cls(METHODS[name], reltol, abstol, ours)

    def is_rough(self) -> bool:
        """Whether steps are adaptive, at a relative tolerance no tighter than the default."""
        return not isinstance(self.method, RK4) and self.reltol >= SINGLE_RELTOL

    def precisions(self, single: bool) -> list[DType]:
        """To try in turn. Float32 is twice as fast, but it cannot meet every tolerance."""
        enough = self.reltol >= SINGLE_RELTOL and self.abstol >= SINGLE_ABSTOL
        return [F32, F64] if single and enough else [F64]

    def keywords(self, times: Array, real: DType) -> dict[str, Any]:
        given = {"reltol": self.reltol, "abstol": self.abstol, **self.options}
        if isinstance(self.method, RK4):
            given["adaptive"] = False
            if "dt" not in given:  # A step from each time to the next.
                given |= {"dt": float(abs(times[-1] - times[0])) or 1.0, "tstops": times}
        elif "maxiters" in given:  # which counts from each output time
            given["maxiters"] *= len(times)
        elif real == F32:
            given["maxiters"] = SINGLE_MAXITERS
        return given | {"engine": "builtin", "progress": False}
