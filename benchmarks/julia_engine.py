"""The Julia engine beside DiffEqGPU's kernel called from plain Julia, and its first solve.

python benchmarks/julia_engine.py
"""

from __future__ import annotations

from time import perf_counter

import numpy as np
import peer_diffeqgpu
from workloads import WORKLOADS

from bridge import cuda, de
from bridge.engines.julia import runtime

COUNT, TOLERANCE, REPEATS = 2**18, 1e-5, 5


def main() -> None:
    workload = WORKLOADS["lorenz32"]
    rows = workload.rows(COUNT)
    prob = de.ODEProblem(workload.f, np.array(workload.u0, np.float32), workload.end, rows[0])
    where = cuda.EnsembleGPUKernel(cuda.CPU())

    def ours() -> tuple[float, np.ndarray]:
        start, ensemble = perf_counter(), de.EnsembleProblem(prob, p=rows)
        options = {"reltol": TOLERANCE, "abstol": TOLERANCE, "engine": "julia"}
        final = de.solve(ensemble, cuda.GPUTsit5(), where, **options).final
        return perf_counter() - start, final

    start = perf_counter()
    runtime.package()
    loading = perf_counter() - start
    first = loading + ours()[0]
    print(f"Starting Julia and loading the packages   {loading:6.2f} s")
    print(f"The first ensemble, with that included    {first:6.2f} s   {first / loading:.2f} times")

    solve = peer_diffeqgpu.sweep(workload, rows, "GPUTsit5")
    theirs = np.asarray(solve(TOLERANCE, TOLERANCE)).T[:, -1]
    pairs = [(peer_diffeqgpu.peer().seconds(solve, TOLERANCE), ours()[0]) for _ in range(REPEATS)]
    plain, engine = np.min(pairs, axis=0)
    sample = workload.sample(COUNT)
    double = de.EnsembleProblem(de.remake(prob, u0=workload.u0), p=rows[sample])
    exact = de.solve(double, de.Vern9(), reltol=1e-12, abstol=1e-12, engine="builtin").final
    errors = [abs(final[sample] - exact).max() for final in (theirs, ours()[1])]
    print(f"{COUNT:,} Lorenz trajectories in Float32, on {de.seval('Threads.nthreads()')} threads")
    print(f"DiffEqGPU from plain Julia                {plain:6.3f} s   error {errors[0]:.1e}")
    print(
        f"The Julia engine from Python              {engine:6.3f} s   error {errors[1]:.1e}", end=""
    )
    print(f"   {engine / plain:.2f} times")


if __name__ == "__main__":
    main()
