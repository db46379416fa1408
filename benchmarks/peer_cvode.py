"""SUNDIALS' CVODE with a compiled model: from libRoadRunner, or on a mesh from scikit-SUNDAE."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from text import written
from workloads import CELLS, SIDE, Run, Workload, fisher


def settings(workload: Workload) -> list[str]:
    if workload.noise:
        return []
    if workload.band:
        return ["band", "lapackband"] + ["gmres"] * (workload.f is fisher)
    return ["dense", "klu"] if workload.stiff else ["Adams"]


def make(workload: Workload, rows: Any, setting: str) -> Run:
    return (_on_a_mesh if workload.band else _in_roadrunner)(workload, rows, setting)


def _in_roadrunner(workload: Workload, rows: Any, setting: str) -> Run:
    import antimony
    import roadrunner

    lines, slopes = written(workload)
    text = [
        *(f"p{k} = 1" for k in range(rows.shape[1])),
        *(f"x{k} = {x}; x{k}' = {slopes[k]}" for k, x in enumerate(workload.u0)),
        *(f"{name} := {x}" for name, x in lines),
    ]
    antimony.loadAntimonyString("\n".join(text))
    roadrunner.Logger.setLevel(roadrunner.Logger.LOG_FATAL)
    peer = roadrunner.RoadRunner(antimony.getSBMLString())
    peer.timeCourseSelections = [f"x{k}" for k in range(len(slopes))]
    integrator, model, times = peer.integrator, peer.model, workload.times
    integrator.stiff, rows = workload.stiff, rows.astype(float, copy=False)
    if workload.stiff:
        integrator.linear_solver = setting
    slots = np.int32([model.getGlobalParameterIds().index(f"p{k}") for k in range(rows.shape[1])])

    def one(p: Any) -> Any:
        peer.reset()
        model.setGlobalParameterValues(slots, p)
        if not workload.dose:
            return peer.simulate(0, workload.end, workload.saves or 2)[-len(times) :]
        states = [workload.u0]
        for k in range(1, len(times)):
            states.append(peer.simulate(times[k - 1], times[k], 2)[1])
            model["x0"] += workload.dose
        return states

    def run(tolerance: float) -> Any:
        integrator.relative_tolerance = tolerance
        integrator.absolute_tolerance = tolerance * workload.abstol
        try:
            return np.array([one(p) for p in rows])
        except RuntimeError:
            return np.full((len(rows), len(times), len(slopes)), np.nan)

    return run


def _brusselator(t: float, y: Any, dy: Any, p: float) -> None:
    rate, last = p * (CELLS + 1) ** 2, 2 * CELLS - 2
    for k in range(0, 2 * CELLS, 2):
        u, v = y[k], y[k + 1]
        left_u, left_v = (y[k - 2], y[k - 1]) if k else (1.0, 3.0)
        right_u, right_v = (y[k + 2], y[k + 3]) if k < last else (1.0, 3.0)
        dy[k] = 1 + u * u * v - 4 * u + rate * (left_u - 2 * u + right_u)
        dy[k + 1] = 3 * u - u * u * v + rate * (left_v - 2 * v + right_v)


def _fisher(t: float, u: Any, du: Any, p: float) -> None:
    for i in range(SIDE):
        for j in range(SIDE):
            k = i * SIDE + j
            around = (u[k - SIDE] if i else 0) + (u[k + SIDE] if i < SIDE - 1 else 0)
            around += (u[k - 1] if j else 0) + (u[k + 1] if j < SIDE - 1 else 0)
            du[k] = p * SIDE**2 * (around - 4 * u[k]) + 5 * u[k] * (1 - u[k])


def _on_a_mesh(workload: Workload, rows: Any, linsolver: str) -> Run:
    import numba
    from sksundae.cvode import CVODE

    f = numba.njit(_fisher if workload.f is fisher else _brusselator, fastmath=True)
    u0, times, p = np.array(workload.u0), workload.times, rows.item()
    options = {"lband": workload.band, "uband": workload.band} if "band" in linsolver else {}

    @cache
    def solver(tolerance: float) -> Any:
        return CVODE(
            lambda t, u, du: f(t, u, du, p), rtol=tolerance, atol=tolerance * workload.abstol,
            linsolver=linsolver, max_num_steps=10**5, **options,
        )  # fmt: skip

    return lambda tolerance: solver(tolerance).solve(times, u0).y
