"""What only a real card shows: races, copies beside kernels, and stopping a running kernel."""

import _thread
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import use_device
from numpy.testing import assert_allclose, assert_array_equal

from bridge import cuda, de
from bridge.engines.builtin.targets import cuda as target

pytestmark = pytest.mark.gpu
ON_CPU = cuda.EnsembleGPUKernel(cuda.CPU())


@pytest.fixture(autouse=True)
def count(monkeypatch):
    """More trajectories than the card has threads, so that they claim further ones."""
    use_device("gpu", monkeypatch)
    return 1501 * target.cupy().cuda.Device().attributes["MultiProcessorCount"]


def springs(count, size=1, jit=de.jit):
    def f(u, p, t):
        return np.concatenate([u[size:], -p * p * u[:size]])

    rates = np.random.default_rng(0).uniform(0.1, 9, count)
    prob = jit(de.ODEProblem(f, np.repeat([1.0, 0.0], size), 2, 1.0))
    return de.EnsembleProblem(prob, p=rates), rates


@pytest.mark.parametrize(
    ("size", "jit", "alg", "saveat"),
    [
        (1, de.jit32, de.Tsit5(), 0.02),
        (1, de.jit, de.Rodas5P(), 0.03),
        (11, de.jit, de.Vern7(), 0.5),
        (20, de.jit32, de.Rodas5P(), 1.0),
    ],
    ids=["Float32", "stiff", "22 states", "40 states"],
)
def test_a_busy_card_gives_the_bits_of_the_cpu(count, size, jit, alg, saveat):
    ensemble, rates = springs(count, size, jit)
    sol = de.solve(ensemble, alg, saveat=saveat)
    assert sol.device.startswith("cuda")
    assert_allclose(sol.array[..., 0], np.cos(np.outer(rates, sol.t)), atol=5e-3)
    assert_array_equal(sol.array, de.solve(ensemble, alg, ON_CPU, saveat=saveat).array)


@pytest.mark.parametrize("size", [1, 11])
def test_a_kernel_that_pauses_gives_the_same_bits(count, monkeypatch, size):
    ensemble, compiled = springs(count, size)[0], target._compiled
    whole = de.solve(ensemble, saveat=0.25).array
    monkeypatch.setattr(target, "_compiled", lambda *key: compiled(*key[:-1], True))
    monkeypatch.setattr(target, "TURN_SECONDS", 1e-4)
    assert_array_equal(de.solve(ensemble, saveat=0.25).array, whole)


def test_threads_share_the_card(count):
    def solve(k):
        ensemble = de.EnsembleProblem(prob, p=rates + k)
        return de.solve(ensemble, saveat=0.25, reltol=1e-8).array[:, -1, 0]

    prob, rates = springs(count)[0].prob, springs(count)[1]
    with ThreadPoolExecutor(4) as pool:
        for k, found in enumerate(pool.map(solve, range(8))):
            assert_allclose(found, np.cos(2 * (rates + k)), atol=1e-5)


def test_torch_tensors_on_the_card_are_members(count):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    ensemble, rates = springs(count)
    doubled = de.EnsembleProblem(ensemble.prob, p=2 * torch.tensor(rates, device="cuda"))
    final = torch.from_dlpack(de.solve(doubled, on_device=True, reltol=1e-8).final)
    assert_allclose(final[:, 0].cpu(), np.cos(4 * rates), atol=1e-4)


def test_ctrl_c_stops_a_kernel_that_would_run_for_hours(count):
    ensemble, rates = springs(count)
    options = {"adaptive": False, "save_everystep": False}
    de.solve(ensemble, dt=0.01, **options)
    threading.Timer(1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        de.solve(ensemble, dt=1e-9, **options)
    assert_allclose(
        de.solve(ensemble, dt=0.01, **options).final[:, 0], np.cos(2 * rates), atol=1e-6
    )
