"""Timing, and work against precision."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from workloads import Workload

TOLERANCES = 10.0 ** -np.arange(1, 14.1, 1)


def best_time(
    call: Callable[[], Any], budget: float = 0.5, least: int = 3, warm: bool = False
) -> float:
    """The shortest of several warm calls, in seconds."""
    if not warm:
        call()
    times: list[float] = []
    while len(times) < least or (sum(times) < budget and len(times) < 2000):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def paired(*calls: Callable[[], Any], rounds: int = 5, budget: float = 0.2) -> list[float]:
    """`best_time` of each, taking turns, so that a slow spell of the machine hits them alike."""
    times = [[best_time(call, budget, 1, warm=k > 0) for call in calls] for k in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def reference(workload: Workload, rows: Any) -> Any:
    """From SciPy, at the tightest tolerance that it takes."""
    from solvers import make_scipy

    return make_scipy(workload, rows.astype(float), "LSODA" if workload.stiff else "DOP853")(3e-14)


def error_of(workload: Workload, found: Any, exact: Any) -> float:
    """The root mean square over the sample, the saved times and the components."""
    return float(np.sqrt(np.mean(((found - exact) / workload.scale) ** 2)))


@dataclass
class Curve:
    setting: Any
    first_call: float  # seconds, with compiling
    errors: list[float]
    times: list[float]  # seconds per trajectory

    def time_at(self, error: float) -> float:
        """Interpolated between the runs on either side. Infinite if none is accurate enough."""
        for k, found in enumerate(self.errors):
            if found <= error:
                if k == 0 or not np.isfinite(self.errors[k - 1]):
                    return self.times[k]
                pair = (
                    np.log([self.errors[k], self.errors[k - 1]]),
                    np.log([self.times[k], self.times[k - 1]]),
                )
                return float(np.exp(np.interp(np.log(error), *pair)))
        return np.inf


def curve(
    workload: Workload, run: Callable[[float], Any], setting: Any, count: int, exact: Any
) -> Curve:
    """Tighten the tolerance a decade at a time, from well short of the error to well beyond it."""
    found, sample = Curve(setting, 0.0, [], []), workload.sample(count)
    floor = 100 * np.finfo(workload.dtype).eps / 20
    # Robertson's errors are far below its tolerances, so stiff solvers start from the loosest.
    loosest = 1 if workload.stiff else 1e3 * workload.error
    for tolerance in TOLERANCES[(loosest >= TOLERANCES) & (floor <= TOLERANCES)]:
        start = time.perf_counter()
        error = error_of(workload, run(tolerance)[sample], exact)
        found.first_call = found.first_call or time.perf_counter() - start
        if not error < 100 * workload.error:
            continue
        found.errors.append(error)
        found.times.append(best_time(lambda: run(tolerance), 0.3, 1, warm=True) / count)
        if error < workload.error / 2:
            break
    return found
