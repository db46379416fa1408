"""Timing, and work against precision."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from workloads import Workload

TOLERANCES = 10.0 ** -np.arange(1, 14.1, 0.5)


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
    """From SciPy, at a millionth of the workload's error or at its tightest tolerance."""
    from solvers import make_scipy

    if workload.fit or workload.noise:
        return rows[:, None]
    workload = replace(workload, abstol=float(np.min(workload.scale)))
    solve = make_scipy(workload, rows.astype(float), "odeint" if workload.stiff else "DOP853")
    return solve(max(1e-6 * workload.error, 3e-14))


def error_of(workload: Workload, found: Any, exact: Any) -> float:
    """The root mean square over the sample, the saved times and the components."""
    return float(np.sqrt(np.mean(((found.reshape(exact.shape) - exact) / workload.scale) ** 2)))


def has_its_moments(workload: Workload, ends: Any) -> bool:
    """Whether these ends of geometric Brownian motion are within five standard errors."""
    logs, spread = np.log(ends, dtype=float), workload.noise * workload.end**0.5
    centre = workload.rows(1).item() * workload.end - spread**2 / 2
    slack = 5 * spread / ends.size**0.5 + workload.error
    return bool(abs(logs.mean() - centre) < slack and abs(logs.std() - spread) < slack)


@dataclass
class Point:
    call: Callable[[], Any]
    count: int  # of trajectories
    error: float
    time: float  # seconds per trajectory


@dataclass
class Curve:
    setting: Any
    first_call: float = 0.0  # seconds, with compiling
    points: list[Point] = field(default_factory=list)

    def around(self, error: float) -> list[Point]:
        """The first run that is this accurate, after the one before it."""
        first = next((k for k, x in enumerate(self.points) if x.error <= error), None)
        return [] if first is None else self.points[max(first - 1, 0) : first + 1]

    def time_at(self, error: float) -> float:
        """Interpolated between the runs on either side. Infinite if none is accurate enough."""
        if not (points := self.around(error)):
            return np.inf
        errors, times = np.log([(x.error, x.time) for x in reversed(points)]).T
        return float(np.exp(np.interp(np.log(error), errors, times)))

    def matched(self, error: float) -> float:
        """`error`, unless even the coarsest run that worked is more accurate."""
        return min(error, max((x.error for x in self.points), default=error))


def curve(
    run: Callable[[float], Any],
    measure: Callable[[Any], float],
    setting: Any,
    count: int,
    tolerances: Iterable[float],
    errors: tuple[float, float],
) -> Curve:
    """Tighten the tolerance, and keep the runs from the first of `errors` to beyond the second."""
    found = Curve(setting)
    for tolerance in tolerances:
        call, start = partial(run, tolerance), time.perf_counter()
        error = measure(call())
        found.first_call = found.first_call or time.perf_counter() - start
        if error < errors[0]:
            found.points.append(Point(call, count, error, best_time(call, 0.03, 1, True) / count))
        if error < errors[1]:
            break
    return found


def in_turns(curves: Iterable[tuple[Curve, float]], rounds: int = 4) -> None:
    """Time again the runs that each curve's time at its error rests on, taking turns."""
    points = {id(x): x for found, error in curves for x in found.around(error)}.values()
    for point, seconds in zip(
        points, paired(*(x.call for x in points), rounds=rounds, budget=0.03), strict=True
    ):
        point.time = seconds / point.count
