"""The GPU tests, the kernels' own times, and the peers that are installed: python benchmarks/gpu.py

Run it from a checkout. It needs only CuPy, NumPy and pytest, and skips what takes more.
"""

from __future__ import annotations

import argparse
import copy
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
# One Tsit5 step of Lorenz: 21 stage weights and 6 step sizes for each of 3 states, then f 6 times.
FLOPS_PER_STEP = 3 * (2 * 21 - 6 + 2 * 6) + 6 * 8
SPECIES = 20


def network(u: Any, p: Any, t: Any) -> Any:
    """Becker and Döring's clusters, which gain and lose one unit at rates that span six decades."""
    flux = p[0] * np.geomspace(1e6, 1, SPECIES - 1) * (u[0] * u[:-1] - 0.1 * u[1:])
    return np.concatenate([[-flux[0] - flux.sum()], flux[:-1] - flux[1:], flux[-1:]])


def timed(solve: Callable[[], Any]) -> tuple[float, float]:
    """Seconds in the kernels, when they run whole and alone; and in the call, as it really runs."""
    import cupy
    from measure import best_time

    from bridge.engines.builtin.targets import cuda as target

    whole, compiled, seconds = best_time(solve), target._compiled, []

    def watched(*key: Any) -> Any:
        kernel = copy.copy(compiled(*key))

        def entry(*arguments: Any, launch: Any = kernel.entry) -> None:
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            launch(*arguments)
            end.record()
            end.synchronize()
            seconds[-1] += cupy.cuda.get_elapsed_time(start, end) / 1e3

        kernel.entry = entry
        return kernel

    with patch.multiple(target, _compiled=watched, STREAMS=1):
        for _ in range(5):
            seconds.append(0.0)
            solve()
    return min(seconds), whole


def report(shrink: int) -> None:
    import cupy
    from measure import best_time
    from workloads import LORENZ, WORKLOADS

    from bridge import cuda, de

    where, card = cuda.EnsembleGPUKernel(cuda.CUDABackend()), cupy.cuda.Device()
    cores = cuda.EnsembleGPUKernel(cuda.CPU())
    name = cupy.cuda.runtime.getDeviceProperties(card.id)["name"].decode()
    # For 128 Float32 units in a multiprocessor, as on an H100.
    peak = 2 * 128 * card.attributes["MultiProcessorCount"] * card.attributes["ClockRate"] * 1e3
    print(f"{name}\n{'':<48}{'count':>10}{'kernel, ms':>12}{'call, ms':>10}{'CPU, ms':>10}")

    def row(title: str, work: Any, count: int, goal: str = "", **options: Any) -> float:
        rows, jit = work.rows(count // shrink), de.jit32 if work.dtype is np.float32 else de.jit
        prob = jit(de.ODEProblem(lambda u, p, t: work.f(u, p, t), work.u0, work.end, rows[0]))
        given = cupy.asarray(rows) if options.get("on_device") else rows
        ensemble, alg = (
            de.EnsembleProblem(prob, p=given),
            de.Rodas5P() if work.stiff else de.Tsit5(),
        )
        kernel, call = timed(lambda: de.solve(ensemble, alg, where, **options).final)
        on_cpu = ""
        if given is rows and importlib.util.find_spec("llvmlite"):
            seconds = best_time(lambda: de.solve(ensemble, alg, cores, **options).final, 0.3, 2)
            on_cpu = f"{1e3 * seconds:.1f}"
        times = f"{1e3 * kernel:>12.3f}{1e3 * call:>10.2f}{on_cpu:>10}"
        print(f"{title:<48}{len(rows):>10,}{times}  {goal}")
        return kernel / len(rows)

    double, tight = WORKLOADS["lorenz64"], {"reltol": 1e-6, "abstol": 1e-6}
    row("Lorenz, Float64, reltol=1e-6", double, 2**19, "goals: 0.33 and 2", reltol=1e-6)
    row("  with abstol=1e-6", double, 2**19, **tight)
    row("  from CuPy, on_device", double, 2**19, on_device=True, reltol=1e-6)
    each = row("Lorenz, Float32, dt=0.001", LORENZ, 2**22, adaptive=False, dt=1e-3)
    print(f"  {1000 * FLOPS_PER_STEP / each / peak:.0%} of the Float32 peak; the goal is half")
    saving = replace(LORENZ, shuffled=True, end=10.0)
    row("Lorenz, Float32, 1,001 rows, on_device", saving, 2**16, saveat=0.01, on_device=True)
    for shuffled in (False, True):
        work = replace(WORKLOADS["van-der-pol"], shuffled=shuffled)
        row(f"Van der Pol, {shuffled=}", work, 2**20, reltol=1e-5, abstol=1e-5)
    row("Hodgkin-Huxley", WORKLOADS["hodgkin-huxley"], 2**17, **tight)
    row("Pleiades, 28 states", WORKLOADS["pleiades"], 2**16, **tight)
    row("A string of masses, 64 states", WORKLOADS["string"], 2**16, **tight)
    row("Robertson, Rodas5P", WORKLOADS["robertson"], 2**18, reltol=1e-6, abstol=1e-10)
    row("HIRES, 8 states, Rodas5P", WORKLOADS["hires"], 2**17, reltol=1e-5, abstol=1e-8)
    row("POLLU, 20 states, Rodas5P", WORKLOADS["pollu"], 2**16, reltol=1e-5, abstol=1e-8)
    start = (1.0, *[0.0] * (SPECIES - 1))
    stiff = replace(WORKLOADS["robertson"], f=network, u0=start, end=1e3)
    row(f"A stiff network of {SPECIES}, Rodas5P", stiff, 2**16, reltol=1e-6, abstol=1e-10)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["lorenz32", "lorenz64"], help="for peers")
    parser.add_argument("--times-only", action="store_true", help="run no tests and no peers")
    parser.add_argument("--shrink", type=int, default=1, help="divide the counts by this")
    given = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    from bridge.engines.builtin.targets.cuda import missing

    if reason := missing():
        print(f"This needs an NVIDIA GPU, but {reason}.", file=sys.stderr)
        return 1
    with tempfile.TemporaryDirectory() as cache:
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        os.environ.update(PYTHONPATH=paths, BRIDGE_CACHE_DIR=cache, BRIDGE_ENGINE="builtin")
        report(given.shrink)
        if given.times_only:
            return 0
        parallel = ["-n", "8"] * bool(importlib.util.find_spec("xdist"))
        tests = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *parallel], cwd=ROOT
        )
        if importlib.util.find_spec("scipy"):  # which gives the reference solutions
            peers = [sys.executable, ROOT / "benchmarks" / "peers.py", "--gpu", "--only"]
            subprocess.run([*peers, *given.workloads], check=True)
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())
