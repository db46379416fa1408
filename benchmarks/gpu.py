"""The GPU tests, the kernels' own times, and the peers that are installed: python benchmarks/gpu.py

Run it from a checkout. It needs only CuPy, NumPy and pytest, and skips what takes more.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# One Tsit5 step of Lorenz: 21 stage weights and 6 step sizes for each of 3 states, then f 6 times.
FLOPS_PER_STEP = 3 * (2 * 21 - 6 + 2 * 6) + 6 * 8


def kernel_times() -> None:
    import cupy
    from measure import best_time
    from solvers import NO_ROWS, make_bridge
    from workloads import LORENZ, WORKLOADS, lorenz

    from bridge import cuda, de
    from bridge.engines.builtin.targets import cuda as target

    compiled, seconds = target._compiled, []

    def timed(*key: Any) -> Any:
        kernel, parameters = compiled(*key)

        def launch(*arguments: Any) -> None:
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            kernel(*arguments)
            end.record()
            end.synchronize()
            seconds.append(cupy.cuda.get_elapsed_time(start, end) / 1e3)

        launch.kernel = kernel.kernel  # type: ignore[attr-defined]
        return launch, parameters

    target._compiled = timed  # type: ignore[assignment]
    prob = de.ODEProblem(lambda u, p, t: lorenz(u, p, t), [1, 0, 0], 1, [10, 28, 8 / 3])
    where, card = cuda.EnsembleGPUKernel(cuda.CUDABackend()), cupy.cuda.Device().attributes
    peak = 2 * 128 * card["MultiProcessorCount"] * card["ClockRate"] * 1e3
    for name, jit, count, options in (
        ("Float32, dt=0.001", de.jit32, 2**22, {"adaptive": False, "dt": 1e-3}),
        ("Float64, reltol=1e-6", de.jit, 2**19, {"reltol": 1e-6}),
        ("Float64, reltol=1e-6, final alone", de.jit, 2**19, {"reltol": 1e-6, **NO_ROWS}),
        ("Float64, reltol=1e-6, on_device", de.jit, 2**19, {"reltol": 1e-6, "on_device": True}),
    ):
        ensemble = de.EnsembleProblem(jit(prob), p=LORENZ.rows(count))
        seconds.clear()
        whole = best_time(lambda: de.solve(ensemble, de.Tsit5(), where, **options))
        share = f", {count * 1000 * FLOPS_PER_STEP / min(seconds) / peak:.0%} of peak" * (
            "dt" in options
        )
        print(
            f"Lorenz, {count:,}, {name}: kernel {1e3 * min(seconds):.3f} ms{share}; "
            f"whole call {1e3 * whole:.2f} ms"
        )
    for shuffled in (False, True):
        workload = replace(WORKLOADS["van-der-pol"], shuffled=shuffled)
        run = make_bridge(workload, workload.rows(2**20), "Tsit5", gpu=True)
        seconds.clear()
        best_time(lambda: run(1e-5))
        print(f"Van der Pol, {shuffled=}: kernel {1e3 * min(seconds):.2f} ms")


def main() -> int:
    sys.path.insert(0, str(ROOT))
    from bridge.engines.builtin.targets.cuda import missing

    if reason := missing():
        print(f"This needs an NVIDIA GPU, but {reason}.", file=sys.stderr)
        return 1
    with tempfile.TemporaryDirectory() as cache:
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        os.environ.update(PYTHONPATH=paths, BRIDGE_CACHE_DIR=cache, BRIDGE_ENGINE="builtin")
        parallel = ["-n", "8"] * bool(importlib.util.find_spec("xdist"))
        tests = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *parallel], cwd=ROOT
        )
        kernel_times()
        if importlib.util.find_spec("scipy"):  # which gives the reference solutions
            peers = [sys.executable, ROOT / "benchmarks" / "peers.py", "--gpu", "--only"]
            subprocess.run([*peers, *(sys.argv[1:] or ["lorenz32", "lorenz64"])], check=True)
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())
