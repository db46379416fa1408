"""diffrax under one `jit`, in batches that fit the processor's caches; on a GPU, all at once."""

from __future__ import annotations

from typing import Any

import numpy as np
from workloads import EULER_STEPS, Run, Workload


def settings(workload: Workload) -> list[tuple[str, int]]:
    if workload.band:
        return []  # its Jacobians are dense
    if workload.noise or workload.stiff:
        return [("Euler" if workload.noise else "Kvaerno5", 1024)]
    methods = ["Tsit5"] + ["Dopri8"] * (workload.error < 1e-4)
    batches = [64, 1024] if workload.count > 2**11 else [100]
    return [(method, batch) for method in methods for batch in batches]


def make(workload: Workload, rows: Any, setting: tuple[str, int]) -> Run:
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", workload.dtype is np.float64)
    method, batch = getattr(diffrax, setting[0])(), min(setting[1], len(rows))
    term = diffrax.ODETerm(lambda t, u, p: jnp.stack(workload.f(u, p, t, jnp)))
    on_grid = workload.saves and not workload.dose
    saveat = diffrax.SaveAt(ts=workload.times) if on_grid else diffrax.SaveAt(t1=True)
    options = {"saveat": saveat, "adjoint": diffrax.ForwardMode(), "throw": False}
    u0 = jnp.asarray(workload.u0, workload.dtype)

    def path(p: Any, tolerance: Any, u: Any = u0, end: float = workload.end) -> Any:
        controller = diffrax.PIDController(rtol=tolerance, atol=tolerance * workload.abstol)
        return diffrax.diffeqsolve(
            term, method, 0.0, end, None, u, p, stepsize_controller=controller, **options
        ).ys

    def dosed(p: Any, tolerance: Any) -> Any:
        def interval(u: Any, _: None) -> Any:
            u = path(p, tolerance, u, workload.times[1])[0]
            return u.at[0].add(workload.dose), u

        return jnp.vstack([u0, jax.lax.scan(interval, u0, length=workload.saves - 1)[1]])

    def noisy(p: Any, key: Any) -> Any:
        brownian = diffrax.UnsafeBrownianPath((), key)
        noise = diffrax.ControlTerm(lambda t, u, p: workload.noise * u, brownian)
        terms, dt = diffrax.MultiTerm(term, noise), workload.end / EULER_STEPS
        return diffrax.diffeqsolve(terms, method, 0, workload.end, dt, u0, p, **options).ys

    @jax.jit
    def solve(ps: Any, tolerance: Any) -> Any:
        if workload.noise:
            keys = jax.random.split(jax.random.key(0), len(ps))
            return jax.lax.map(lambda x: noisy(*x), (ps, keys), batch_size=batch)
        if workload.fit:
            return jax.jacfwd(lambda p: (path(p, tolerance),) * 2, has_aux=True)(ps[0])[::-1]
        one = dosed if workload.dose else path
        return jax.lax.map(lambda p: one(p, tolerance), ps, batch_size=batch)

    return lambda tolerance: jax.tree.map(np.asarray, solve(rows, workload.dtype(tolerance)))
