"""`python -m bridge doctor`: a real solve on each engine and device."""

from __future__ import annotations

import platform
import subprocess
import sys

import numpy as np

import bridge
from bridge import cuda, de
from bridge.engines.julia import backends, environment
from bridge.problems import foreign

BACKENDS = {
    "cpu": cuda.CPU,
    "cuda": cuda.CUDABackend,
    "amdgpu": foreign.ROCBackend,
    "metal": foreign.MetalBackend,
    "oneapi": foreign.oneAPIBackend,
}


def check(engine: str, device: str) -> str:
    """Solve a small ensemble, and compare it with the exact solution."""
    rates = np.linspace(0.5, 2, 100)
    prob = de.jit32(de.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 1), 1.0))
    where = cuda.EnsembleGPUKernel(BACKENDS[device]())
    sol = de.solve(de.EnsembleProblem(prob, p=rates), cuda.GPUTsit5(), where, engine=engine)
    if not (error := abs(sol.final - np.exp(-rates)).max()) < 1e-3:
        raise de.BridgeError(f"A test solve was wrong by {error:.2g}.")
    return f"works: {len(sol)} trajectories on {sol.device}, with an error of {error:.0e}"


def report() -> bool:
    """Print what works. The result is whether all that is installed, on the CPU, does."""
    print(f"bridge {bridge.__version__}, Python {platform.python_version()}")
    healthy = _row("builtin", "cpu")
    _row("builtin", "cuda")
    found, reason = environment.find(), environment.missing()
    if reason or not found:
        print(f"{'julia':<16}{reason}.")
        return healthy and not found and not (environment.home() / "project").exists()
    print(f"{'julia':<16}{found.julia}, on {found.project}")
    healthy &= _row("julia", "cpu")
    for vendor in backends.VENDORS:
        if absent := backends.not_installed(vendor):
            print(f"{'julia':<8}{vendor:<8}{absent}.")
        else:
            _row("julia", vendor)
    return healthy


def _row(engine: str, device: str) -> bool:
    # In a process of its own, since a broken driver or Julia can take that down.
    command = [sys.executable, "-m", "bridge", "check", engine, device]
    done = subprocess.run(command, capture_output=True, text=True)
    said = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    causes = [line for line in said if line.startswith("ERROR")][:1] if done.returncode else []
    text = " ".join([*said[-1:], *causes]) or f"The process died, with status {done.returncode}."
    print(f"{engine:<8}{device:<8}{text}", flush=True)
    return not done.returncode
