"""heyoka.py's Taylor integrators: in batches, and the scalar one for a single trajectory."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from workloads import Run, Workload, pleiades


def settings(workload: Workload) -> list[int]:
    """Sizes of batch. Large ones spread the cost of Python; in small ones fewer lanes wait."""
    if workload.stiff or workload.noise:
        return []
    if workload.count <= 100:
        return {1: [1], 100: [20, 100]}[workload.count]
    return [8, 16] if len(workload.u0) > 4 else [16, 64, 256]


def _stars(u: Any, p: Any, t: Any, heyoka: Any) -> list[Any]:
    """The Pleiades as `heyoka.model.nbody` writes them, in a plane: with few products."""
    terms: list[list[Any]] = [[] for _ in range(14)]
    for i in range(7):
        for j in range(i):
            apart = u[j] - u[i], u[7 + j] - u[7 + i]
            pull = (apart[0] ** 2 + apart[1] ** 2) ** -1.5
            for axis, distance in zip((0, 7), apart, strict=True):
                terms[axis + i].append((j + 1.0) * (distance * pull))
                terms[axis + j].append(-(i + 1.0) * (distance * pull))
    return [*u[14:], *(p[0] * heyoka.sum(x) for x in terms)]


def make(workload: Workload, rows: Any, batch: int) -> Run:
    import heyoka

    real, n, times = workload.dtype, len(workload.u0), workload.times.astype(workload.dtype)
    u, p = (
        heyoka.make_vars(*(f"u{k}" for k in range(n))),
        [heyoka.par[k] for k in range(len(rows.T))],
    )
    f = _stars if workload.f is pleiades else workload.f
    system = list(zip(u, f(u, p, heyoka.time, heyoka), strict=True))
    if workload.fit:
        system = heyoka.var_ode_sys(system, heyoka.var_args.params)
    u0, grid = (
        np.array(workload.u0, real)[:, None].repeat(batch, 1),
        times[:, None].repeat(batch, 1),
    )
    start, end, row = real(0), real(workload.end), rows[0]

    @cache
    def integrator(tolerance: float) -> tuple[Any, ...]:
        options = {"tol": real(tolerance), "fp_type": real, "fast_math": True, "force_avx512": True}
        if batch == 1:
            taylor = heyoka.taylor_adaptive(system, u0[:, 0], **options)
        else:
            taylor = heyoka.taylor_adaptive_batch(system, u0, **options)
        return taylor, taylor.state, taylor.pars, taylor.state.copy()

    def one(tolerance: float) -> Any:
        taylor, state, parameters, first = integrator(tolerance)
        state[:], parameters[:], taylor.time = first, row, start
        if workload.fit:
            found = taylor.propagate_grid(times)[-1]
            return found[:, :n], found[:, n:]
        taylor.propagate_until(end)
        return state.copy()

    def many(tolerance: float) -> Any:
        taylor, state, parameters, _ = integrator(tolerance)
        out = np.empty((len(rows), len(grid), n), real)
        for first in range(0, len(rows), batch):
            these = slice(first, first + batch)
            state[:], parameters[:] = u0, rows[these].T
            taylor.set_time(start)
            if workload.dose:
                for k, time in enumerate(times):
                    taylor.propagate_until(time)
                    out[these, k] = state.T
                    state[0] += workload.dose * (k > 0)
            elif workload.saves:
                out[these] = taylor.propagate_grid(grid)[1].transpose(2, 0, 1)
            else:
                taylor.propagate_until(end)
                out[these, 0] = state.T
        return out

    return one if batch == 1 else many
