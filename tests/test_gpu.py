"""What surrounds a GPU kernel: what crosses the bus, a full or failing card, and its watchdog."""

import itertools
import multiprocessing
import os
import pickle
import subprocess
import sys
import warnings

import host_cuda
import numpy as np
import pytest
from conftest import use_device
from numpy.testing import assert_allclose, assert_array_equal

from bridge import cuda, de
from bridge.engines.builtin.targets import cuda as target
from bridge.engines.builtin.targets import pinned
from bridge.errors import SolveWarning

COUNT = 2000
RATES = np.linspace(1, 2, COUNT)
ROWS = np.column_stack([RATES, np.full(COUNT, 0.5)])
ON_GPU = cuda.EnsembleGPUKernel(cuda.CUDABackend())


def relax(u, p, t):
    return -p["rate"] * (u - p["level"])


RELAX = de.ODEProblem(relax, [1.0, 2.0, 3.0], (0, 1), {"rate": 1.0, "level": 0.5})
SWEEP = de.EnsembleProblem(RELAX, p=ROWS)


def exact(rates=RATES, t=1, u0=(1, 2, 3), level=0.5):
    return level + (np.asarray(u0) - level) * np.exp(-np.multiply.outer(rates, t))[..., None]


@pytest.fixture
def card(monkeypatch):
    """The stand-in's card, for the test to change."""
    use_device("cuda-on-host", monkeypatch)
    monkeypatch.setattr(host_cuda, "card", type(host_cuda.card)(**vars(host_cuda.card)))
    return host_cuda.card


def crossing(work):
    """What it gives, and the whole bytes for each trajectory that went up and came down."""
    before = host_cuda.counted.copy()
    found = work()
    return found, *((host_cuda.counted[way] - before[way]) // COUNT for way in ("up", "down"))


def test_only_what_was_given_or_asked_for_crosses(card):
    sol, up, down = crossing(lambda: de.solve(SWEEP))
    assert (up, down) == (16, 24)
    assert crossing(lambda: (sol.final, sol.retcodes, sol.success, len(sol)))[1:] == (0, 0)
    assert (sol.t_final == 1).all() and sol.stats.naccept.min() > 0 and sol.success.all()
    assert_allclose(sol.array, exact(t=[0, 1]), rtol=1e-5)

    column = de.EnsembleProblem(RELAX, p={"rate": RATES, "level": 0.25})
    sol, up, down = crossing(lambda: de.solve(column, saveat=[0.5]))
    assert (up, down) == (8, 48)
    assert_allclose(sol.array, exact(t=[0.5], level=0.25), rtol=1e-5)

    resident = de.EnsembleProblem(RELAX, p=host_cuda.asarray(ROWS))
    solver = de.prepare(resident, on_device=True)
    assert (
        crossing(lambda: de.solve(resident, on_device=True))[1:] == crossing(solver)[1:] == (0, 0)
    )

    grid = de.EnsembleProblem(RELAX, de.grid(rate=RATES[::50], u0={0: np.geomspace(1e-6, 1, 50)}))
    assert crossing(lambda: de.solve(grid, keep=de.AcrossTrajectories()))[1:] == (0, 0)


def test_arrays_on_the_gpu_give_what_those_on_the_host_do(cuda_device):
    cp, generator = target.cupy(), np.random.default_rng(0)
    u0 = generator.normal(size=(300, 3)) * 10.0 ** generator.integers(-9, 1, (300, 3))
    u0[7], rates = 0, RATES[:300].copy()
    # The host reads lists itself.
    host = de.solve(de.EnsembleProblem(RELAX, u0=u0.tolist(), p={"rate": rates.tolist()}))
    for move in (cp.asarray, np.copy):
        given = move(u0), move(rates)
        sol = de.solve(de.EnsembleProblem(RELAX, u0=given[0], p={"rate": given[1]}), batch_size=128)
        given[1][:] = 0  # the result has its own
        assert sol.device.startswith("cuda") and sol[299].p == {"rate": rates[299], "level": 0.5}
        assert_array_equal(sol.array, host.array)
        assert_array_equal(sol(0.5), host(0.5))
        assert_array_equal(pickle.loads(pickle.dumps(sol)).stats.nf, host.stats.nf)
    assert_allclose(host.final, exact(rates, 1, u0), rtol=1e-4, atol=1e-6)


def test_a_torch_tensor_on_the_gpu_stays_there(card):
    methods = {
        "__module__": "torch",
        "__init__": lambda self, rows: vars(self).update(on_card=rows, ndim=rows.ndim),
        "__len__": lambda self: len(self.on_card),
        "__getitem__": lambda self, which: type(self)(self.on_card[which]),
        "detach": lambda self: self,
        "numpy": lambda self, force: self.on_card.get(),
    }
    tensor = type("Tensor", (), {**methods, "is_cuda": True, "dtype": "torch.float64"})
    ensemble = de.EnsembleProblem(RELAX, p=tensor(host_cuda.asarray(ROWS)))
    sol, up, down = crossing(lambda: de.solve(ensemble, on_device=True))
    assert (up, down) == (0, 0)
    assert_allclose(sol.final.get(), exact(), rtol=1e-5)


@pytest.mark.parametrize("size", [7, 50])
def test_a_grid_made_on_the_gpu_is_the_hosts(cuda_device, size):
    levels, starts, rates = [0, 0.5, 1], np.geomspace(1e-8, 1, 11), [1, 2, 3, 4]
    ensemble = de.EnsembleProblem(RELAX, de.grid(level=levels, u0={1: starts}, rate=rates))
    points = list(itertools.product(levels, starts, rates))
    u0, p = [[1, x, 3] for _, x, _ in points], [{"rate": r, "level": c} for c, _, r in points]
    host = de.solve(de.EnsembleProblem(RELAX, u0=u0, p=p))
    assert_array_equal(de.solve(ensemble, batch_size=size).array, host.array)


def test_values_on_the_gpu_are_checked_as_on_the_host(cuda_device):
    def switched(u, p, t):
        return -p[0] * u * sum(u > p[1] for _ in range(p[2]))

    def solve(row, **changes):
        rows = np.tile([1.0, 0.0, 1.0], (40, 1))
        for slot, value in changes.items():
            rows[row, "abc".index(slot)] = value
        prob = de.ODEProblem(switched, 1.0, 1, [1.0, 0.0, 1])
        return de.solve(de.EnsembleProblem(prob, p=target.cupy().asarray(rows)))

    assert_allclose(solve(17, a=2).final[16:18], np.exp([-1, -2]), rtol=1e-5)
    with pytest.warns(SolveWarning, match="all the same"):
        solve(17)
    with pytest.warns(SolveWarning, match=r"sol\[17\].*is NaN"):
        solve(17, b=np.nan)
    with pytest.raises(de.BridgeError, match=r"sol\[17\].*must stay 1"):
        solve(17, c=2)
    with pytest.raises(de.BridgeError, match=r"got shape \(40, 5\)"):
        de.solve(de.EnsembleProblem(RELAX, p=target.cupy().asarray(np.ones((40, 5)))))


def test_failures_are_known_without_the_step_counts(cuda_device):
    rows = ROWS[:90].copy()
    rows[[40, 77], 0] = np.nan
    with pytest.warns(SolveWarning, match=r"2 of 90.*sol\[40\], sol\[77\]"):
        sol = de.solve(de.EnsembleProblem(RELAX, p=rows), batch_size=30)
    assert np.flatnonzero(~sol.success).tolist() == [40, 77]
    assert sol.retcodes.tolist() == [member.retcode for member in sol]


@pytest.mark.parametrize("jit", [de.jit32, de.jit])
def test_pieces_on_several_streams_give_the_same_bits(cuda_device, monkeypatch, jit):
    ensemble = de.EnsembleProblem(jit(RELAX), p=ROWS[::7] * [5, 1])
    wholes = {saveat: de.solve(ensemble, saveat=saveat) for saveat in (0.5, 0.003)}
    monkeypatch.setattr(target, "PIECE_BYTES", 1000)
    monkeypatch.setattr(pinned, "SMALLEST", 1000)
    monkeypatch.setattr(pinned, "SHARE_BYTES", 700)
    for saveat, whole in wholes.items():
        assert_array_equal(de.solve(ensemble, saveat=saveat).array, whole.array)
        assert_allclose(whole.array, exact(5 * RATES[::7], whole.t), rtol=1e-3)


def test_pinned_memory_is_bounded_and_not_shared_between_results(monkeypatch):
    monkeypatch.setattr(pinned, "MOST_IN_ALL", sum(pinned._sizes) + 2**28)
    first, second = (pinned.empty(host_cuda, (2**28 - 5,), np.dtype(np.uint8)) for _ in range(2))
    assert not first.flags.owndata and second.flags.owndata
    view, address = first[1:], first.ctypes.data
    del first
    assert pinned.empty(host_cuda, second.shape, second.dtype).ctypes.data != address
    del view
    assert pinned.empty(host_cuda, second.shape, second.dtype).ctypes.data == address


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_can_read_a_result(card):
    sol = de.solve(SWEEP)

    def read():
        host_cuda.ndarray.get = None
        os._exit(int(sol[5].t_final != 1))

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        (child := multiprocessing.get_context("fork").Process(target=read)).start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(("room", "device"), [(300_000, "cuda:0"), (30_000, "cpu"), (0, "cpu")])
def test_a_full_card_gets_smaller_parts_or_gives_way(card, monkeypatch, room, device):
    monkeypatch.setattr(target, "FEWEST_IN_A_PART", 200)
    card.bytes, times = host_cuda.counted["held"] + room, np.linspace(0, 1, 21)
    sol = de.solve(SWEEP, saveat=times)
    assert sol.device == sol[0].device == device
    assert_allclose(sol.array, exact(t=times), rtol=1e-4)
    mean, sol = sol.array.mean(axis=0), None
    across = de.solve(SWEEP, saveat=times, keep=de.AcrossTrajectories())
    assert across.device == device
    assert_allclose(across.mean, mean)
    with pytest.raises(de.BridgeError, match="no room"):
        de.solve(SWEEP, saveat=times, on_device=True)


def test_a_full_card_that_was_asked_for_is_an_error(card):
    card.bytes = 0
    with pytest.raises(de.BridgeError, match=r"no room.*cuda\.CPU"):
        de.solve(SWEEP, ON_GPU)


def test_the_compiled_kernel_says_whether_a_thread_fits(card):
    card.local_bytes = 689_840
    sol = de.solve(SWEEP)
    assert sol.device == "cpu"
    assert_allclose(sol.final, exact(), rtol=1e-5)
    with pytest.raises(de.BridgeError, match=r"673\.7 KiB.*512 KiB"):
        de.solve(SWEEP, ON_GPU)


@pytest.mark.parametrize(("needed", "kept"), [(100_000, 1024), (8000, 8000)])
def test_the_memory_set_aside_for_large_threads_is_given_back(card, needed, kept):
    card.local_bytes = needed
    assert de.solve(SWEEP).device.startswith("cuda") and card.local_bytes == kept


def test_a_device_error_is_raised_with_its_cause(card):
    card.error = 702
    with pytest.raises(de.BridgeError, match=r"GPU failed \(status 702") as caught:
        de.solve(SWEEP)
    assert caught.value.__cause__.status == 702


def spring(u, p, t):
    return [u[1], -p * u[0]]


SPRING = de.ODEProblem(spring, [1.0, 0.0], 30, 1.0)
CROSSING = de.ContinuousCallback(lambda u, t, integrator: u[0], None)
PAUSED = {
    "fixed": (SPRING, {"adaptive": False, "dt": 0.01, "saveat": 0.1}),
    "stiff": (SPRING, {"alg": de.Rodas5P(), "keep": de.OverTime(), "save_everystep": True}),
    "kept factors": (SPRING, {"alg": de.BDF(), "saveat": 1.0}),
    "events": (SPRING, {"keep": de.AtEvents(CROSSING, 3), "tstops": [1, 2]}),
    "noise": (de.SDEProblem(spring, lambda u, p, t: u / 9, [1.0, 0.0], 3, 1.0), {"seed": 1}),
}


@pytest.mark.parametrize("name", PAUSED)
def test_under_a_watchdog_kernels_pause_and_go_on(card, monkeypatch, name):
    prob, options = PAUSED[name]
    ensemble = de.EnsembleProblem(prob, p=np.linspace(0.1, 3, 600))
    whole = de.solve(ensemble, **options)
    card.watchdog, before = 1, host_cuda.counted["launches"]
    monkeypatch.setattr(target, "TURN_SECONDS", 0)
    paused = de.solve(ensemble, **options)
    assert host_cuda.counted["launches"] - before > 3
    assert_array_equal(paused.array, whole.array)
    assert_array_equal(paused.stats.nf, whole.stats.nf)


def test_a_reverse_gradient_under_a_watchdog_and_on_a_full_card(card):
    ensemble = de.EnsembleProblem(de.ODEProblem(lambda u, p, t: -p * u, 1.0, 1, 1.0), p=RATES)
    for card.watchdog, card.bytes in ((1, np.inf), (0, 0)):
        grad = de.value_and_grad(lambda u, p: u[-1], ensemble, de.Tsit5(), mode="reverse")[1]
        assert_allclose(grad.p, -np.exp(-RATES), rtol=1e-4)


def test_statistics_of_a_result_on_the_gpu(cuda_device):
    stop = de.ContinuousCallback(lambda u, t, integrator: u[0] - 0.65, de.terminate_b)
    ensemble = de.EnsembleProblem(de.remake(RELAX, tspan=(0, 2)), p=ROWS[::40])
    sol, host = (de.solve(ensemble, saveat=0.25, callback=stop, on_device=x) for x in (True, False))
    assert np.isnan(host.array[:, -1]).all() and 0 < np.isnan(host.array[:, 3]).mean() < 1
    ours, theirs = de.EnsembleSummary(sol), de.EnsembleSummary(host)
    for name in ("u", "v", "med", "qlow", "qhigh"):
        assert_allclose(getattr(ours, name).u.get(), getattr(theirs, name).u, atol=1e-14)
    found = de.EnsembleAnalysis.timestep_quantile(sol, 0.9, 2).get()
    assert_allclose(found, np.quantile(exact(RATES[::40], 0.25), 0.9, axis=0), rtol=1e-5)


def python(script, *first):
    changes = {"PYTHONPATH": os.pathsep.join([*first, *sys.path]), "BRIDGE_CACHE_DIR": ""}
    return subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | changes, text=True
    )


def test_a_folder_named_cupy_is_not_cupy(tmp_path):
    (tmp_path / "cupy").mkdir()
    (tmp_path / "cupy" / "__init__.py").touch()
    script = "from bridge.engines.builtin.targets import cuda; print(cuda.missing())"
    assert python(script, str(tmp_path)).startswith("CuPy is not installed")


def test_a_gpu_needs_no_library_but_cupy_and_numpy(card):
    script = """
import sys
others = "filelock joblib juliacall juliapkg llvmlite platformdirs scipy tqdm"
sys.modules.update(dict.fromkeys(others.split()))
import host_cuda
from bridge import cuda, de
from bridge.engines.builtin.targets import cuda as target
target.cupy, target.missing = lambda: host_cuda, lambda: None
ensemble = de.EnsembleProblem(de.ODEProblem(lambda u, p, t: p, 0.0, 1, 1.0), p=[2, 3])
print(de.solve(ensemble, cuda.EnsembleGPUKernel(cuda.CUDABackend())).final.round(6))
"""
    assert python(script) == "[2. 3.]\n"
