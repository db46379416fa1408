"""Julia inside a Python process. Each test that needs a fresh one pays for starting Julia."""

import importlib.util
import os
import pickle
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import decay_problem

from bridge import de
from bridge.engines.julia import environment

pytestmark = pytest.mark.julia

PRELUDE = """
import os, signal, subprocess, sys, threading
import numpy as np
from bridge import cuda, de

def solve(end=1.0, engine="julia", **options):
    prob = de.ODEProblem(lambda u, p, t: [p * u[1], -p * u[0]], [1.0, 0.0], end, 1.0)
    ensemble = de.EnsembleProblem(prob, p=[1.0, 2.0, 3.0])
    where = cuda.EnsembleGPUKernel(cuda.CPU())
    sol = de.solve(ensemble, cuda.GPUTsit5(), where, reltol=1e-8, engine=engine, **options)
    assert abs(sol.final[:, 0] - np.cos([1, 2, 3])).max() < 1e-5
    return sol.engine

def interrupted():
    # Only an interrupt ends this before the test's own limit does.
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        solve(1e15, maxiters=1e15)
    except KeyboardInterrupt:
        return True
"""


def run(*command, **variables):
    env = {k: x for k, x in {**os.environ, **variables}.items() if x is not None}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def packages(project):
    return tomllib.loads((project / "Manifest.toml").read_text())["deps"]


def test_install_then_a_life_of_signals_threads_and_forks(tmp_path):
    found = environment.find()
    own = {"PYTHON_JULIACALL_EXE": None, "PYTHON_JULIACALL_PROJECT": None, "BRIDGE_ENGINE": None}
    own |= {
        "BRIDGE_JULIA_HOME": str(tmp_path),
        "JULIA_PKG_OFFLINE": "true",
        "JULIA_NUM_THREADS": "2",
    }
    before = packages(found.project)
    install = "install", "--julia", found.julia, "--project", str(found.project)
    assert "works: 100 trajectories on cpu" in run(sys.executable, "-m", "bridge", *install, **own)
    assert packages(found.project) == before
    first = [x for x in ("ssl", "hashlib", "numba", "torch") if importlib.util.find_spec(x)]
    script = f"""import {", ".join(first)}{PRELUDE}
# A shell ignores SIGINT for a command in the background.
signal.signal(signal.SIGINT, signal.default_int_handler)
from juliacall import Main
assert os.path.dirname(Main.Base.active_project()) == {str(found.project)!r}
assert solve() == "julia" and Main.Threads.nthreads() == 2
assert interrupted() and solve() == "julia"

import faulthandler
faulthandler.enable()
de.seval("@sync foreach(_ -> Threads.@spawn(foreach(_ -> GC.gc(false), 1:5)), 1:4)")

child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"])
child.terminate()
assert child.wait() == -signal.SIGTERM

if not (forked := os.fork()):
    try:
        solve(engine="julia")
    except de.BridgeError as error:
        os._exit("forked" not in str(error) or solve(engine=None) != "builtin")
    os._exit(1)
assert os.waitpid(forked, 0)[1] == 0 and solve() == "julia"
"""
    run(sys.executable, "-c", script, **own)


def test_under_a_jupyter_kernel():
    manager = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    kernel, client = manager.start_new_kernel(startup_timeout=120)
    try:
        cells = [
            PRELUDE,
            "de",
            "assert 'juliacall' not in sys.modules",
            "assert solve() == 'julia'",
        ]
        for cell in [*cells, "assert interrupted()", "assert solve() == 'julia'"]:
            reply = client.execute_interactive(cell, timeout=600, output_hook=lambda message: None)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_from_a_second_thread(monkeypatch):
    init = de.init
    monkeypatch.delenv("BRIDGE_ENGINE")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(de.solve, decay_problem()).result().engine == "builtin"
        for call in (
            lambda: de.solve(decay_problem(), engine="julia"),
            lambda: init(decay_problem()),
        ):
            with pytest.raises(de.BridgeError, match="main thread"):
                pool.submit(call).result()


def test_a_solution_pickles():
    sol = pickle.loads(pickle.dumps(de.solve(decay_problem(), de.BS3(), reltol=1e-7)))
    assert_allclose(sol(0.5), np.exp(-0.5), rtol=1e-5)


def test_the_julia_packages_own_tests():
    found = environment.find()
    if "JLArrays" not in found.dependencies():
        pytest.skip("the project has no JLArrays")
    run(
        found.julia, f"--project={found.project}", str(environment.PACKAGE / "test" / "runtests.jl")
    )
