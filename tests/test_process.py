"""How bridge behaves in a process: importing, the disk cache, threads, forks, Ctrl-C, progress."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import TIGHT, lorenz_problem, lorenz_sweep

from bridge import de, progress
from bridge.engines.builtin.targets import cpu, disk_cache

SOLVE = """
from bridge import de
prob = de.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 1), 1.0)
print(de.solve(prob, reltol=1e-9).final)
"""


def python(script, **options):
    return subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, **options
    )


def output(process):
    text = process.communicate(timeout=120)[0]
    assert process.returncode == 0
    return text


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BRIDGE_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def test_importing_loads_nothing_heavy():
    loaded = output(python("import sys\nfrom bridge import de, cuda\nprint(*sys.modules)")).split()
    assert "bridge.tracing" not in loaded
    assert not {"juliacall", "llvmlite", "cupy", "scipy", "pandas", "torch", "joblib"} & set(loaded)


def test_processes_share_the_cache_and_get_over_a_damaged_entry(cache):
    answers = [output(process) for process in [python(SOLVE) for _ in range(3)]]
    (entry,) = cache.iterdir()
    sound = entry.read_bytes()
    no_compiler = (
        "from bridge.engines.builtin.targets.llvm_compile import Machine\nMachine.compile = None\n"
    )
    answers.append(output(python(no_compiler + SOLVE)))
    entry.write_bytes(sound[:500] + bytes(64) + sound[564:])
    answers.append(output(python(SOLVE)))
    assert entry.read_bytes() == sound
    assert_allclose([float(x) for x in answers], np.exp(-1), rtol=1e-6)


def test_the_cache_is_bounded_and_drops_what_was_used_least_lately(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "LIMIT", 3500)
    for name in "abcad":
        disk_cache.cached(name, lambda: bytes(1000))
        time.sleep(0.02)
    assert sum(path.stat().st_size for path in cache.iterdir()) <= 3500
    assert [len(disk_cache.cached(name, bytes)) for name in "acdb"] == [1000, 1000, 1000, 0]


def test_a_cache_that_cannot_be_written_is_no_obstacle(cache):
    cache.touch()
    assert disk_cache.cached("a", lambda: b"code") == b"code"


def test_a_changing_captured_float_compiles_once():
    before = cpu._compiled.cache_info().misses
    for rate in np.linspace(1.5, 4.5, 7):
        sol = de.solve(de.ODEProblem(lambda u, p, t, rate=rate: u / -rate, 1.0, 1), **TIGHT)
        assert_allclose(sol.final, np.exp(-1 / rate))
    assert cpu._compiled.cache_info().misses - before <= 1


def test_solves_from_several_threads():
    def solve(count):
        return de.solve(
            de.EnsembleProblem(lorenz_problem(), p=lorenz_sweep(count)), saveat=0.37
        ).array

    counts = [2, 30_000, 17, 20_000]
    with ThreadPoolExecutor(4) as pool:
        for count, array in zip(counts, pool.map(solve, counts), strict=True):
            assert_array_equal(array, solve(count))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_can_solve():
    script = """
import multiprocessing, numpy as np
from bridge import de
def solve(_):
    prob = de.ODEProblem(lambda u, p, t: -p * u, 1.0, 1, 1.0)
    return de.solve(de.EnsembleProblem(prob, p=np.linspace(0, 1, 100_000))).final.sum()
first = solve(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(solve, [0]) == [first])
"""
    assert output(python(script)) == "True\n"


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_stops_one_very_long_trajectory():
    # Left alone, this would run for hours, and the process could not exit before its threads.
    script = """
import numpy as np, signal
from bridge import de
signal.signal(signal.SIGINT, signal.default_int_handler)
prob = de.ODEProblem(lambda u, p, t: np.cos(u + t), np.arange(30.0), 1)
options = {"adaptive": False, "save_everystep": False}
de.solve(prob, dt=1, **options)
try:
    print("started", flush=True)
    de.solve(prob, dt=1e-9, **options)
except KeyboardInterrupt:
    print(de.solve(prob, dt=1, **options).retcode)
"""
    process = python(script)
    assert process.stdout.readline() == "started\n"
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert output(process) == "Success\n"


@pytest.mark.parametrize(
    ("terminal", "wanted", "shown"),
    [(True, True, True), (False, True, False), (True, False, False)],
)
def test_a_progress_bar_appears_only_on_a_terminal(monkeypatch, capsys, terminal, wanted, shown):
    monkeypatch.setattr(progress, "QUIET", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    de.solve(
        de.EnsembleProblem(lorenz_problem(), p=lorenz_sweep(100)), batch_size=10, progress=wanted
    )
    printed = capsys.readouterr()
    assert ("trajectories" in printed.err) == bool(printed.err) == shown and not printed.out


def test_comparing_codes_runs_no_python_in_which_ctrl_c_could_be_lost():
    codes, success, events = np.arange(3), de.ReturnCode.Success, []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        found = codes == success
    finally:
        sys.setprofile(None)
    assert "call" not in events and np.flatnonzero(found).tolist() == [success.value]
