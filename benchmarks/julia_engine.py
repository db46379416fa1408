"""The Julia engine beside the same DiffEqGPU call from plain Julia, and its first solve.

python benchmarks/julia_engine.py
"""

from __future__ import annotations

from dataclasses import replace
from time import perf_counter

import numpy as np
import peer_diffeqgpu
from workloads import WORKLOADS, Workload

from bridge import cuda, de
from bridge.engines.julia import runtime

TOLERANCE, REPEATS = 1e-5, 9
LORENZ = WORKLOADS["lorenz32"]


def ours(workload: Workload, rows: np.ndarray) -> tuple[float, np.ndarray]:
    prob = de.ODEProblem(workload.f, np.array(workload.u0, np.float32), workload.end, rows[0])
    where = cuda.EnsembleGPUKernel(cuda.CPU())
    options = {"reltol": TOLERANCE, "abstol": TOLERANCE, "engine": "julia"}
    start, saveat = perf_counter(), workload.times if workload.saves else None
    sol = de.solve(
        de.EnsembleProblem(prob, p=rows), cuda.GPUTsit5(), where, saveat=saveat, **options
    )
    return perf_counter() - start, sol.final


def compare(workload: Workload, count: int) -> None:
    rows = workload.rows(count)
    solve = peer_diffeqgpu.sweep(workload, rows, "GPUTsit5")
    finals = np.asarray(solve(TOLERANCE, TOLERANCE)).T[:, -1], ours(workload, rows)[1]
    seconds = peer_diffeqgpu.peer().seconds
    pairs = [(seconds(solve, TOLERANCE), ours(workload, rows)[0]) for _ in range(REPEATS)]
    plain, engine = np.min(pairs, axis=0)
    sample = workload.sample(count)
    double = de.EnsembleProblem(
        de.ODEProblem(workload.f, workload.u0, workload.end, rows[0]), p=rows[sample]
    )
    exact = de.solve(double, de.Vern9(), reltol=1e-12, abstol=1e-12).final
    errors = [abs(final[sample] - exact).max() for final in finals]
    print(
        f"{count:>8,} trajectories, {workload.saves:>4} saves: plain {plain:.4f} s, error "
        f"{errors[0]:.1e}; from Python {engine:.4f} s, error {errors[1]:.1e}; "
        f"{engine / plain:.2f} times"
    )


def main() -> None:
    start = perf_counter()
    runtime.package()
    loading = perf_counter() - start
    first = loading + ours(LORENZ, LORENZ.rows(2**18))[0]
    print(f"Starting Julia and loading the packages {loading:6.2f} s")
    print(f"The first ensemble, with that included  {first:6.2f} s, {first / loading:.2f} times")
    print(f"Lorenz in Float32, on {de.seval('Threads.nthreads()')} threads")
    for count, saves in ((2**18, 0), (10_000, 0), (10_000, 101)):
        compare(replace(LORENZ, saves=saves), count)


if __name__ == "__main__":
    main()
