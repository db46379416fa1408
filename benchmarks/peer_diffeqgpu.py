"""DiffEqGPU's own CPU kernel on a workload, written in plain Julia. It uses Julia's threads."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Workload

from bridge import de
from bridge.engines.julia import runtime


@cache
def peer() -> Any:
    return de.seval(Path(__file__).with_name("julia_peer.jl").read_text())


def sweep(workload: Workload, rows: Any, method: str) -> Any:
    """The Julia function of (reltol, abstol)."""
    if reason := runtime.start():
        raise NotImplementedError(reason)
    u0 = tuple(map(float, workload.u0))
    return peer().sweep(workload.model, method, u0, rows.T, workload.end, workload.saves)


def make(workload: Workload, rows: Any, method: str) -> Callable[[float], Any]:
    """tolerance -> (trajectory, time, state), for a method like "GPUTsit5"."""
    solve = sweep(workload, rows, method)

    def run(tolerance: float) -> Any:
        shape = len(rows), len(workload.times), len(workload.u0)
        try:
            states = runtime.call(solve, tolerance, tolerance * workload.abstol)
        except de.JuliaError:
            return np.full(shape, np.nan)  # one trajectory with dt < dtmin loses the whole batch
        return np.asarray(states).T[:, -shape[1] :]

    return run
