"""numbalsoda's LSODA and DOP853, with the model and the loop over trajectories compiled."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from text import written
from workloads import Run, Workload


def settings(workload: Workload) -> list[str]:
    if workload.band or workload.noise:
        return []  # its Jacobians are dense
    return ["lsoda"] + ["dop853"] * (not workload.stiff)


def make(workload: Workload, rows: Any, method: str) -> Run:
    import numba
    import numbalsoda

    (lines, slopes), n, scope = written(workload), len(workload.u0), dict(vars(math))
    body = [
        *(f"x{k} = u[{k}]" for k in range(n)),
        *(f"p{k} = p[{k}]" for k in range(rows.shape[1])),
        *(f"{name} = {x}" for name, x in lines),
        *(f"du[{k}] = {x}" for k, x in enumerate(slopes)),
    ]
    exec(f"def f(t, u, du, p): {'; '.join(body)}", scope)
    f = numba.cfunc(numbalsoda.lsoda_sig, fastmath=True, error_model="numpy")(scope["f"])
    address, integrate = f.address, getattr(numbalsoda, method)
    u0, grid = np.array(workload.u0, float), np.union1d(0, workload.times)
    saves, dose, abstol = len(workload.times), workload.dose, workload.abstol

    @numba.njit
    def solve(rows: Any, tolerance: float) -> Any:
        out, limits = np.empty((len(rows), saves, n)), (tolerance, tolerance * abstol, 10**5)
        for i in range(len(rows)):
            if dose:
                u, out[i, 0] = u0.copy(), u0
                for k in range(1, saves):
                    path, success = integrate(address, u, grid[k - 1 : k + 1], rows[i], *limits)
                    out[i, k] = u = path[1]
                    u[0] += dose
            else:
                path, success = integrate(address, u0.copy(), grid, rows[i], *limits)
                out[i] = path[-saves:]
            if not (success and np.abs(path).max() < 1e6):  # or it prints warnings for each
                return out * np.nan
        return out

    rows = rows.astype(float, copy=False)
    return lambda tolerance, alive=f: solve(rows, tolerance)
