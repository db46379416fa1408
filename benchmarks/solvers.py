"""Each solver as `make(workload, rows, setting)`, which returns `run(tolerance)`.

`run` is the whole call, from NumPy arrays to a NumPy array of (trajectory, time, state), in which
axes of length 1 may be left out. For a fit, `rows` changes in place between calls, and `run` may
give the states together with their Jacobian.
"""

from __future__ import annotations

import ctypes
import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import peer_cvode
import peer_diffeqgpu
import peer_diffrax
import peer_diffsol
import peer_heyoka
import peer_numbalsoda
from workloads import EULER_STEPS, Run, Workload, lorenz

from bridge import cuda, de

Make = Callable[[Workload, Any, Any], Run]
NO_ROWS = {"save_start": False, "save_end": False, "save_everystep": False}


@dataclass(frozen=True)
class Solver:
    module: str  # what must be installed
    make: Make
    settings: Callable[[Workload], list[Any]]  # the best of these counts
    # A slow solver gets fewer trajectories, and is compared per trajectory.
    fraction: int = 1


def make_bridge(workload: Workload, rows: Any, method: str | None, gpu: bool = False) -> Run:
    given = lambda u, p, t: workload.f(u, p, t), workload.u0, workload.end, rows[0]
    jit = de.jit32 if workload.dtype is np.float32 else de.jit
    alg, where = method and getattr(de, method)(), cuda.CUDABackend() if gpu else cuda.CPU()
    # Like the peers, it keeps no copy of the two ends beside the final state.
    options = {"engine": "builtin"} | ({"saveat": workload.times} if workload.saves else NO_ROWS)
    if workload.noise:
        prob = jit(de.SDEProblem(given[0], lambda u, p, t: workload.noise * u, *given[1:]))
        options["dt"] = workload.end / EULER_STEPS
    else:
        prob = jit(de.ODEProblem(*given))
    if workload.fit:
        options["wrt"] = "p"
    if dose := workload.dose:

        def give(integrator: Any) -> None:
            integrator.u[0] += dose

        options["callback"] = de.PresetTimeCallback(workload.times[1:-1], give)

    def keywords(tolerance: float) -> dict[str, Any]:
        tolerances = {"reltol": tolerance, "abstol": tolerance * workload.abstol}
        return options if workload.noise else options | tolerances

    prepared = cache(lambda tolerance: de.prepare(prob, alg, **keywords(tolerance)))
    ensemble, p = de.EnsembleProblem(prob, p=rows), rows[0]

    def one(tolerance: float) -> Any:
        sol = prepared(tolerance)(p=p)
        return (sol.u, sol.jacobian) if workload.fit else sol.u if workload.saves else sol.final

    def many(tolerance: float) -> Any:
        sol = de.solve(ensemble, alg, cuda.EnsembleGPUKernel(where), **keywords(tolerance))
        return sol.array if workload.saves else sol.final

    return one if len(rows) == 1 else many


def _methods(workload: Workload) -> list[str]:
    if workload.noise:
        return ["EM"]
    if workload.stiff:
        return ["Rodas5P"] + ["BDF"] * bool(workload.band)
    return ["Tsit5", "Vern7"] + ["Vern9"] * (workload.dtype is np.float64)


def make_scipy(workload: Workload, rows: Any, method: str) -> Run:
    """`odeint` is LSODA with the least Python around it."""
    from scipy.integrate import odeint, solve_ivp

    f, grid = workload.f, np.union1d(0, workload.times)
    bands = {"ml": workload.band, "mu": workload.band} if workload.band else {}

    def path(u0: Any, times: Any, p: Any, tolerance: float) -> Any:
        tolerances = {"rtol": tolerance, "atol": tolerance * workload.abstol}
        # Python's floats are quicker than NumPy's scalars.
        slope = lambda t, u: f(u if bands else u.tolist(), p, t)  # noqa: E731
        if method == "odeint":
            return odeint(slope, u0, times, mxstep=10**6, tfirst=True, **bands, **tolerances)
        jac = {"jac": lambda t, u: workload.jacobian(u, p)} if workload.jacobian else {}
        return solve_ivp(slope, times[[0, -1]], u0, method, times, **jac, **tolerances).y.T

    def one(p: Any, tolerance: float) -> Any:
        if not workload.dose:
            return path(workload.u0, grid, p, tolerance)[-len(workload.times) :]
        states, u = [workload.u0], np.array(workload.u0, float)
        for span in pairwise(grid):
            states.append(path(u, np.array(span), p, tolerance)[-1])
            u[:] = states[-1]
            u[0] += workload.dose
        return states

    def euler(tolerance: float) -> Any:
        u, dt = np.ones(len(rows), rows.dtype), workload.end / EULER_STEPS
        draw, p = np.random.default_rng(0).standard_normal, rows.T
        for _ in range(EULER_STEPS):
            u += f([u], p, 0)[0] * dt + workload.noise * dt**0.5 * u * draw(len(u), u.dtype)
        return u

    if workload.noise:
        return euler
    return lambda tolerance: np.array([one(p, tolerance) for p in rows.tolist()])


def _scipy_methods(workload: Workload) -> list[str]:
    if workload.noise:
        return ["Euler's steps in NumPy"]
    return ["odeint"] + ["BDF"] * bool(workload.jacobian) + ["DOP853"] * (workload.error < 1e-8)


def fitting(make: Make, workload: Workload, rows: Any, setting: Any) -> Run:
    """MINPACK finds `rows` from a guess. A solver with no Jacobian gets finite differences."""
    from scipy.optimize import leastsq

    data, now = make_scipy(workload, rows, "DOP853")(3e-14).ravel(), rows.copy()
    solve, guess = make(workload, now, setting), rows[0] * [1.1, 0.9, 0.9, 1.1]
    has_jacobian = isinstance(solve(1e-3), tuple)

    def run(tolerance: float) -> Any:
        @lru_cache(1)
        def at(*p: float) -> Any:
            now[0] = p
            return solve(tolerance) if has_jacobian else (solve(tolerance),)

        def jacobian(p: Any) -> Any:
            return at(*p.tolist())[1].reshape(len(data), -1)

        return leastsq(
            lambda p: at(*p.tolist())[0].ravel() - data, guess,
            Dfun=jacobian if has_jacobian else None, xtol=workload.error,
        )[0]  # fmt: skip

    return run


def compiled(source: str) -> Any:
    """C, built as the yardstick asks to be."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["gcc", "-O3", "-march=native", "-shared", "-fPIC", "-Wno-psabi", "-x", "c", "-"]
        subprocess.run([*command, "-o", f"{folder}/c.so"], input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/c.so")


def make_yardstick(workload: Workload, rows: Any, lanes: int) -> Run:
    """It is written with 16 lanes, and 8 suit AVX2 better. A tolerance of 0 takes fixed steps."""
    source = Path(__file__).with_name("yardstick.c").read_text()
    solve, rho = compiled(source.replace("W 16", f"W {lanes}")).solve, rows[:, 1].copy()
    solve.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_float]

    def run(tolerance: float) -> Any:
        out = np.empty((3, len(rho)), np.float32)
        solve(rho.ctypes.data, out.ctypes.data, len(rho), tolerance)
        return out.T[:, None]

    return run


def _yardstick_lanes(workload: Workload) -> list[int]:
    return [16, 8] if workload.name == "lorenz32" and shutil.which("gcc") else []


def make_torchdiffeq(workload: Workload, rows: Any, method: str) -> Run:
    import torch
    from torchdiffeq import odeint

    def run(tolerance: float) -> Any:
        p = torch.as_tensor(rows, device="cuda").T
        u0 = p.new_tensor(workload.u0)[:, None].repeat(1, len(rows))
        times = p.new_tensor(np.union1d(0, workload.times))
        with torch.no_grad():
            u = odeint(
                lambda t, u: torch.stack(workload.f(u, p, t, torch)), u0, times,
                rtol=tolerance, atol=tolerance, method=method,
            )  # fmt: skip
        return u[-len(workload.times) :].permute(2, 0, 1).cpu().numpy()

    return run


def _gradsolve_engines(workload: Workload) -> list[str]:
    """It has a CUDA kernel written for Lorenz. Its kernels for other models need Warp."""
    own = workload.f is lorenz and not workload.saves
    return ["cuda_tsit5"] * own + ["auto"] * bool(importlib.util.find_spec("warp"))


def make_gradsolve(workload: Workload, rows: Any, engine: str) -> Run:
    import gradsolve
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", workload.dtype is np.float64)
    problem = SimpleNamespace(
        name=f"bench_{workload.f.__name__}" if engine == "auto" else "diffeqgpu_lorenz",
        dim=len(workload.u0),
        t0=0.0,
        t1=workload.end,
        is_stiff=workload.stiff,
        f_jax=lambda t, u, p: jnp.stack(workload.f(u, p, t, jnp)),
    )
    u0 = np.tile(np.array(workload.u0, rows.dtype), (len(rows), 1))
    options = {"saveat": workload.times} if workload.saves else {"fused": engine == "auto"}
    p = rows if engine == "auto" else rows[:, 1:2].copy()

    def run(tolerance: float) -> Any:
        sol = gradsolve.solve(
            problem, u0, p, engine=engine, rtol=tolerance, atol=tolerance, device="cuda", **options
        )
        assert engine in ("auto", sol.solver), f"it fell back to {sol.solver}"
        return np.asarray(sol.y_saved if workload.saves else sol.y_final[:, None])

    return run


def _kernels(workload: Workload) -> list[str]:
    """They have no limit on steps, and on HIRES one never returns at some tolerances."""
    if workload.band or workload.fit or workload.published:
        return []
    return [f"GPU{x}" for x in _methods(workload)]


CPU_SOLVERS = {
    "bridge": Solver("bridge", make_bridge, _methods),
    "yardstick": Solver("ctypes", make_yardstick, _yardstick_lanes),
    "heyoka": Solver("heyoka", peer_heyoka.make, peer_heyoka.settings, 4),
    "DiffEqGPU": Solver("juliacall", peer_diffeqgpu.make, _kernels, 16),
    "diffrax": Solver("diffrax", peer_diffrax.make, peer_diffrax.settings, 32),
    "numbalsoda": Solver("numbalsoda", peer_numbalsoda.make, peer_numbalsoda.settings, 128),
    "diffsol": Solver("pydiffsol", peer_diffsol.make, peer_diffsol.settings, 2**20),
    "CVODE": Solver("roadrunner", peer_cvode.make, peer_cvode.settings, 2**20),
    "SciPy": Solver("scipy", make_scipy, _scipy_methods, 2**20),
}
GPU_SOLVERS = {
    "bridge": Solver("cupy", lambda *given: make_bridge(*given, gpu=True), _methods),
    "diffrax": Solver(
        "diffrax", peer_diffrax.make, lambda w: [(x, 2**30) for x in dict(peer_diffrax.settings(w))]
    ),
    "gradsolve": Solver("gradsolve", make_gradsolve, _gradsolve_engines),
    "torchdiffeq": Solver("torchdiffeq", make_torchdiffeq, lambda w: ["dopri5"] * (not w.stiff)),
}
