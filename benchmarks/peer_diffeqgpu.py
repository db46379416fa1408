"""DiffEqGPU's own CPU kernel on a workload, written in plain Julia. It uses Julia's threads."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from text import names, written
from workloads import EULER_STEPS, Run, Workload

from bridge import de
from bridge.engines.julia import runtime


@cache
def peer() -> Any:
    return de.seval(Path(__file__).with_name("julia_peer.jl").read_text())


@cache
def _function(body: str) -> str:
    """Its name. Julia would compile its kernel anew for each copy."""
    name = f"model{_function.cache_info().currsize}"
    peer().define(f"{name}(u, p, t) = begin {body} end")
    return name


def sweep(workload: Workload, rows: Any, method: str) -> Any:
    """The Julia function of (reltol, abstol)."""
    if reason := runtime.start():
        raise NotImplementedError(reason)
    u0 = tuple(map(float, workload.u0))
    lines, slopes = written(workload)
    inputs = f"{names('x', len(u0))}, = u; {names('p', rows.shape[1])}, = p"
    body = "; ".join([inputs, *(f"{name} = {x}" for name, x in lines)])
    f = _function(f"{body}; SVector({', '.join(slopes)})")
    steps = EULER_STEPS, workload.noise
    return peer().sweep(f, method, u0, rows.T, workload.end, workload.saves, workload.dose, *steps)


def make(workload: Workload, rows: Any, method: str) -> Run:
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
