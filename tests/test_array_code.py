"""Products, transforms and look-ups in kernels, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bridge import de
from bridge.engines.builtin.targets import cpu
from bridge.graph.evaluate import evaluate
from bridge.solving.model import traced

rng = np.random.default_rng(0)
A, B = rng.normal(size=(2, 30, 30)) + 1j * rng.normal(size=(2, 30, 30))
KNOTS = np.r_[0, np.cumsum(rng.exponential(size=300) ** 3), 1e4]
HEIGHTS = rng.normal(size=len(KNOTS))

CASES = {
    "mixed radices": ((120,), lambda u, p: np.fft.ifft(np.fft.fft(u) ** 2) * p),
    "a prime, on two axes": ((7, 32), lambda u, p: np.fft.fft2(u * p)),
    "complex products": ((9, 9), lambda u, p: A[:9, :9] @ u - p * u @ B.real[:9, :9] + u @ u),
    "a scaled matrix": ((30,), lambda u, p: (A + p * B) @ u),
    "look-ups": ((9,), lambda u, p: np.interp(u.real * 300 * p, KNOTS, HEIGHTS) + 0j),
}


@pytest.mark.parametrize("name", CASES)
def test_one_step(name, device):
    shape, f = CASES[name]
    u0, p = np.random.default_rng(1).normal(size=(*shape, 2)) @ [1, 1j], [0.5, 2.0, 3.0]
    prob = de.ODEProblem(lambda u, p, t: f(u0 + 0 * u, p), 0 * u0, (0, 1), p[0])
    sol = de.solve(de.EnsembleProblem(prob, p=p), de.RK4(), dt=1.0)
    assert_allclose(sol.final, [f(u0, x) for x in p], atol=1e-10)
    assert_allclose(de.solve(prob, de.RK4(), dt=1.0).final, sol.final[0], rtol=1e-14)


def test_a_scaled_matrix_takes_no_node_for_each_entry():
    prob = de.ODEProblem(lambda u, p, t: p * A.real @ u, np.ones(30), 1, 2.0)
    assert len(traced(prob).model.listing()[0]) < 100


SCALED = {
    "before": lambda u, p, w: -p / 2 * w @ np.tanh(u),
    "after": lambda u, p, w: w.T * p @ (p * w @ u),
    "complex": lambda u, p, w: (1j * p * w @ (u + 1j * u[::-1])).real,
    "bools": lambda u, p, w: p * (w > 0) @ (u > 0),
    "no factor": lambda u, p, w: 2 * w @ u + u * w[0] @ u + p * w[1] + w @ u,
}


@pytest.mark.parametrize("name", SCALED)
def test_a_scaled_matrix_may_have_more_entries_than_a_graph_has_nodes(name):
    w, u = np.random.default_rng(0).normal(size=(900, 900)), np.cos(np.arange(900))
    model = traced(de.ODEProblem(lambda u, p, t: SCALED[name](u, p, w), u, 1, 0.7)).model
    found = evaluate(model.outputs["rhs"], {"u": u, "p": np.array([1.3]), "data": model.data})
    np.testing.assert_allclose(found, SCALED[name](u, 1.3, w), rtol=1e-9)


def test_a_soliton_whose_tails_are_below_the_rounding_of_its_transform():
    x = np.linspace(-60, 60, 256, endpoint=False)
    k = 2 * np.pi * np.fft.fftfreq(len(x), x[1] - x[0])

    def f(u, p, t):
        return 1j * (np.fft.ifft(-0.5 * k**2 * np.fft.fft(u)) + abs(u) ** 2 * u)

    sol = de.solve(de.ODEProblem(f, 0.5 / np.cosh(0.5 * x) + 0j, (0, 1)), maxiters=2000)
    assert_allclose(sol.final, 0.5 / np.cosh(0.5 * x) * np.exp(0.125j), atol=1e-5)


def test_a_wave_packet_too_dense_for_a_stiff_method_goes_on_in_its_one_kernel():
    x = np.linspace(-20, 20, 1024, endpoint=False)
    k = 2 * np.pi * np.fft.fftfreq(len(x), x[1] - x[0])

    def f(u, p, t):
        return -0.5j * (np.fft.ifft(k**2 * np.fft.fft(u)) + x**2 * u)

    before = cpu._compiled.cache_info().misses
    prob = de.ODEProblem(f, np.exp(2j * x - (x + 3) ** 2 / 2), (0, 1))
    sol = de.solve(prob, reltol=1e-6, abstol=1e-8, saveat=1)
    centre = 2 * np.sin(1) - 3 * np.cos(1)
    assert_allclose(abs(sol.final), np.exp(-((x - centre) ** 2) / 2), atol=1e-5)
    assert cpu._compiled.cache_info().misses == before + 1


@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_a_stiff_spectral_model(method):
    x, k = np.linspace(0, 2 * np.pi, 128, endpoint=False), np.arange(65)
    prob = de.ODEProblem(lambda u, p, t: np.fft.irfft(-(k**4) * np.fft.rfft(u)), 2 + np.sin(x), 1)
    sol = de.solve(prob, method)
    assert_allclose(sol.final, 2 + np.sin(x) / np.e, atol=1e-4)
    assert sol.stats.naccept < 1000


@pytest.mark.parametrize("side", ["left", "right"])
def test_searches_that_follow_each_other(side, device):
    """In a fixed table, and in one that changes as a lane takes its next member."""
    generator = np.random.default_rng(2)
    fixed = np.r_[np.geomspace(1e-9, 1, 400).round(6), np.inf]
    own = np.sort(generator.choice(fixed[:-1], (100, 12)))
    sought = generator.choice(np.r_[fixed[:-1], 1.1 * fixed[:-1], -1e300, 1e300], (100, 4))
    sought[:, [0, 3]] = 1e-4

    def f(u, p, t):
        return np.searchsorted(fixed, p[12:], side) + 1000 * np.searchsorted(p[:12], p[12:], side)

    p = np.hstack([own, sought])
    ensemble = de.EnsembleProblem(de.ODEProblem(f, np.zeros(4), 1, p[0]), p=p)
    sol = de.solve(ensemble, de.RK4(), dt=1.0)
    assert_allclose(sol.final, [f(None, row, 0) for row in p], rtol=1e-14)
