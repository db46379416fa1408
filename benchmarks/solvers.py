"""Each solver as `make(workload, rows, setting)`, which returns `run(tolerance)`.

`run` is the whole call, from NumPy arrays to a NumPy array of (trajectory, time, state).
"""

from __future__ import annotations

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from workloads import Workload

from bridge import cuda, de

Run = Callable[[float], Any]
NO_ROWS = {"save_start": False, "save_end": False}


@dataclass(frozen=True)
class Solver:
    module: str  # what must be installed
    make: Callable[[Workload, Any, Any], Run]
    settings: Callable[[Workload], list[Any]]  # the best of these counts
    # A slow solver gets fewer trajectories, and is compared per trajectory.
    fraction: int = 1


def make_bridge(workload: Workload, rows: Any, method: str, gpu: bool = False) -> Run:
    jit = de.jit32 if workload.dtype is np.float32 else de.jit
    prob = jit(
        de.ODEProblem(lambda u, p, t: workload.f(u, p, t), workload.u0, workload.end, rows[0])
    )
    alg, options = getattr(de, method)(), {"engine": "builtin"}
    if len(rows) == 1:
        return lambda tolerance: de.solve(
            prob, alg, reltol=tolerance, abstol=tolerance, save_everystep=False, engine="builtin"
        ).final[None, None]
    ensemble = de.EnsembleProblem(prob, p=rows)
    where = cuda.EnsembleGPUKernel(cuda.CUDABackend() if gpu else cuda.CPU())
    # Like the peers, it keeps no copy of the two ends beside the final state.
    options |= {"saveat": workload.times} if workload.saves else NO_ROWS

    def run(tolerance: float) -> Any:
        abstol = tolerance * workload.abstol
        sol = de.solve(ensemble, alg, where, reltol=tolerance, abstol=abstol, **options)
        return sol.array if workload.saves else sol.final[:, None]

    return run


def _bridge_methods(workload: Workload) -> list[str]:
    if workload.stiff:
        return ["Rodas5P"]
    return ["Tsit5", "Vern7"] + ["Vern9"] * (workload.dtype is np.float64)


def make_diffrax(workload: Workload, rows: Any, setting: tuple[str, int]) -> Run:
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", workload.dtype is np.float64)
    method, batch = setting
    term = diffrax.ODETerm(lambda t, u, p: jnp.stack(workload.f(u, p, t, jnp)))
    saveat = diffrax.SaveAt(ts=workload.times) if workload.saves else diffrax.SaveAt(t1=True)
    u0 = jnp.asarray(workload.u0, workload.dtype)

    def one(p: Any, tolerance: Any) -> Any:
        controller = diffrax.PIDController(rtol=tolerance, atol=tolerance * workload.abstol)
        return diffrax.diffeqsolve(
            term, getattr(diffrax, method)(), 0.0, workload.end, None, u0, p, saveat=saveat,
            stepsize_controller=controller, max_steps=8192, adjoint=diffrax.ForwardMode(),
            throw=False,
        ).ys  # fmt: skip

    # In batches that fit the processor's caches; on a GPU, all at once.
    solve = jax.jit(
        lambda ps, tol: jax.lax.map(lambda p: one(p, tol), ps, batch_size=min(batch, len(rows)))
    )
    return lambda tolerance: np.asarray(solve(rows, workload.dtype(tolerance)))


def _diffrax_settings(workload: Workload) -> list[tuple[str, int]]:
    if workload.stiff:
        return [("Kvaerno5", 1024)]
    methods = ["Tsit5"] + ["Dopri8"] * (workload.error < 1e-4)
    return [
        (method, batch)
        for method in methods
        for batch in ([64, 1024] if workload.count > 100 else [100])
    ]


def make_heyoka(workload: Workload, rows: Any, batch: int) -> Run:
    import heyoka

    real, n = workload.dtype, len(workload.u0)
    variables = heyoka.make_vars(*(f"u{k}" for k in range(n)))
    slopes = workload.f(
        variables, [heyoka.par[k] for k in range(rows.shape[1])], heyoka.time, heyoka
    )
    system = list(zip(variables, slopes, strict=True))
    u0 = np.array(workload.u0, real)[:, None].repeat(batch, 1)
    grid = workload.times.astype(real)[:, None].repeat(batch, 1)
    start, end = real(0), real(workload.end)

    @cache
    def integrator(tolerance: float) -> Any:
        return heyoka.taylor_adaptive_batch(
            system, u0, tol=real(tolerance), fp_type=real, fast_math=True, compact_mode=n > 10
        )

    def run(tolerance: float) -> Any:
        taylor = integrator(tolerance)
        state, parameters = taylor.state, taylor.pars
        out = np.empty((len(rows), len(grid), n), real)
        for first in range(0, len(rows), batch):
            state[:], parameters[:] = u0, rows[first : first + batch].T
            taylor.set_time(start)
            if workload.saves:
                out[first : first + batch] = taylor.propagate_grid(grid)[1].transpose(2, 0, 1)
            else:
                taylor.propagate_until(end)
                out[first : first + batch, 0] = state.T
        return out

    return run


def _heyoka_batches(workload: Workload) -> list[int]:
    if workload.stiff:
        return []  # Taylor methods are explicit
    return {1: [1], 100: [4, 20]}.get(
        workload.count, [8, 16] if len(workload.u0) > 3 else [8, 32, 64]
    )


def make_scipy(workload: Workload, rows: Any, method: str) -> Run:
    from scipy.integrate import solve_ivp

    def one(p: Any, tolerance: float) -> Any:
        sol = solve_ivp(
            lambda t, u: workload.f(u, p, t), (0, workload.end), workload.u0, method,
            t_eval=workload.times if workload.saves else None,
            rtol=tolerance, atol=tolerance * workload.abstol,
        )  # fmt: skip
        return sol.y.T[-len(workload.times) :]

    return lambda tolerance: np.array([one(p, tolerance) for p in rows.tolist()])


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


def make_diffeqgpu(workload: Workload, rows: Any, method: str) -> Run:
    import peer_diffeqgpu

    return peer_diffeqgpu.make(workload, rows, method)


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


def make_gradsolve(workload: Workload, rows: Any, device: str) -> Run:
    import gradsolve
    import jax.numpy as jnp

    problem = SimpleNamespace(
        name=f"bench_{workload.model}",
        dim=len(workload.u0),
        t0=0.0,
        t1=workload.end,
        is_stiff=workload.stiff,
        f_jax=lambda t, u, p: jnp.stack(workload.f(u, p, t, jnp)),
    )
    u0 = np.tile(np.array(workload.u0, rows.dtype), (len(rows), 1))
    options = {"saveat": workload.times} if workload.saves else {"fused": True}

    def run(tolerance: float) -> Any:
        sol = gradsolve.solve(
            problem, u0, rows, rtol=tolerance, atol=tolerance, device=device, **options
        )
        return np.asarray(sol.y_saved if workload.saves else sol.y_final[:, None])

    return run


CPU_SOLVERS = {
    "bridge": Solver("bridge", make_bridge, _bridge_methods),
    "yardstick": Solver("ctypes", make_yardstick, _yardstick_lanes),
    "heyoka": Solver("heyoka", make_heyoka, _heyoka_batches, 4),
    "DiffEqGPU": Solver(
        "juliacall", make_diffeqgpu, lambda w: [f"GPU{x}" for x in _bridge_methods(w)], 16
    ),
    "diffrax": Solver("diffrax", make_diffrax, _diffrax_settings, 32),
    "SciPy": Solver("scipy", make_scipy, lambda w: ["LSODA"] + ["DOP853"] * (not w.stiff), 2**20),
}
GPU_SOLVERS = {
    "bridge": Solver("cupy", lambda *given: make_bridge(*given, gpu=True), _bridge_methods),
    "diffrax": Solver(
        "diffrax", make_diffrax, lambda w: [(x, 2**30) for x in dict(_diffrax_settings(w))]
    ),
    "gradsolve": Solver("gradsolve", make_gradsolve, lambda w: ["cuda"]),
    "torchdiffeq": Solver("torchdiffeq", make_torchdiffeq, lambda w: ["dopri5"] * (not w.stiff)),
}
