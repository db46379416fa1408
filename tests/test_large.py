"""Large and sparse models: the order of elimination, loops in place of straight code, and BDF."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import robertson, scipy_solution
from scipy.integrate import solve_ivp
from scipy.linalg import eigh_tridiagonal, expm

from bridge import de
from bridge.engines.builtin import rolling, sparse_lu
from bridge.engines.builtin.targets import llvm_source
from bridge.errors import BridgeValueError
from bridge.graph import nodes, sparsity

STIFF = ["Rodas5P", "BDF"]
TIGHT = {"reltol": 1e-8, "abstol": 1e-10}


def second_difference(n):
    return sp.diags([1.0, -2.0, 1.0], [-1, 0, 1], (n, n), format="csr") * (n + 1) ** 2


def sine(n):
    """An eigenvector of `second_difference`, and its eigenvalue."""
    x = np.arange(1, n + 1) / (n + 1)
    return np.sin(np.pi * x), -4 * (n + 1) ** 2 * np.sin(np.pi / (2 * n + 2)) ** 2


def test_the_factors_of_a_band_and_of_an_arrow_have_no_fill():
    n = 500
    diagonal = [{k} for k in range(n)]
    band = [{max(k - 1, 0), k, min(k + 1, n - 1)} for k in range(n)]
    arrow = [set(range(n))] + [{0, k} for k in range(1, n)]
    for pattern in (band, arrow):
        assert sparsity.elimination(pattern, diagonal).entries == 3 * n - 2


@pytest.mark.parametrize("seed", range(5))
def test_factors_solve_a_random_matrix_whose_rows_are_shuffled(seed):
    generator, n = np.random.default_rng(seed), 60
    triangle = np.triu(generator.normal(size=(n, n)) * (generator.random((n, n)) < 0.06), 1)
    cycles = np.tril(generator.normal(size=(n, n)) * (generator.random((n, n)) < 0.02), -1)
    matrix, side = (triangle + cycles + 3 * np.eye(n))[generator.permutation(n)], np.cos(range(n))
    factors = sparsity.Factors([{j: x for j, x in enumerate(row) if x} for row in matrix])
    found = [x.attr for x in factors.solve([nodes.const(x) for x in side])]
    assert_allclose(found, np.linalg.solve(matrix, side), atol=1e-8)


@pytest.mark.parametrize("name", [None, *STIFF])
def test_heat_on_a_square(name):
    n = 20
    laplacian, (mode, rate) = sp.kronsum(*[second_difference(n)] * 2).tocsr(), sine(n)
    u0 = np.outer(mode, mode).ravel()
    prob = de.ODEProblem(lambda u, p, t: p * (laplacian @ u) + np.cos(t) * u, u0, 3.0, 0.1)
    sol = de.solve(prob, name and getattr(de, name)(), saveat=0.25, **TIGHT)
    exact = np.exp(0.2 * rate * sol.t + np.sin(sol.t))[:, None] * u0
    assert_allclose(sol.u, exact, atol=1e-6)


def network(seed, n=40):
    """Mass action over five decades of rates."""
    generator = np.random.default_rng(seed)
    reactions = generator.integers(n, size=(2 * n, 3)).tolist()

    def f(u, p, t):
        du = [0.1 - 0.1 * x for x in u]
        for k, (a, b, c) in zip(p, reactions, strict=True):
            flux = k * (u[a] * u[b] - u[c])
            du[a], du[b] = du[a] - flux, du[b] - flux
            du[c] += flux
        return du

    rates = 10 ** generator.uniform(-1, 4, (11, 2 * n))
    return f, generator.uniform(0, 2, n), rates


@pytest.mark.parametrize("name", STIFF)
def test_a_network_on_every_target(device, name):
    f, u0, rates = network(0, 12)
    ensemble = de.EnsembleProblem(de.ODEProblem(f, u0, 10.0, rates[0]), p=rates)
    sol = de.solve(ensemble, getattr(de, name)(), saveat=[0.01, 1, 10], **TIGHT)
    for k in (0, 10):
        exact = scipy_solution(f, u0, (0, 10), rates[k], [0.01, 1, 10], "LSODA")
        assert_allclose(sol.array[k], exact, rtol=2e-6)


@pytest.mark.parametrize("name", STIFF)
def test_loops_and_vectors_across_states_change_no_bit(name, monkeypatch):
    f, u0, rates = network(1)

    def solved(rows, **keywords):
        ensemble = de.EnsembleProblem(de.ODEProblem(f, u0, 10.0, rates[0]), p=rows)
        return de.solve(ensemble, getattr(de, name)(), **keywords).final

    straight = solved(rates, saveat=1.0)
    monkeypatch.setattr(rolling, "MOST_STRAIGHT", 0)
    monkeypatch.setattr(sparse_lu, "MOST_UNROLLED", 0)
    # Other saving makes another kernel.
    assert_array_equal(solved(rates, save_everystep=False), straight)
    assert_array_equal(solved(rates[7:8], save_everystep=False), straight[7:8])


@pytest.mark.parametrize("cells", [21, 300])
def test_joined_passes_shared_memory_and_beats_change_no_bit(cells, monkeypatch):
    def f(u, p, t):
        return np.diff(np.r_[u[0], u, u[-1]], 2) * (0.5 + 0.3 * (t > p)) + np.sin(p * u)

    def solved(rows, **keywords):
        ensemble = de.EnsembleProblem(de.ODEProblem(f, np.eye(cells)[0], 8.0, 1.0), p=rows)
        return de.solve(ensemble, **keywords).final

    rates = np.random.default_rng(0).uniform(0.2, 3, 19)
    together = solved(rates, saveat=1.0)
    assert_array_equal(solved(rates[-1:], saveat=1.0), together[-1:])
    monkeypatch.setattr(llvm_source, "fuse", lambda block: None)
    monkeypatch.setattr(llvm_source, "hosts", lambda function: {})
    assert_array_equal(solved(rates[::-1], save_everystep=False), together[::-1])


def test_a_large_graph_of_every_kind_of_node(device):
    n, generator = 300, np.random.default_rng(2)
    points, mixing = np.linspace(-2, 2, 9), generator.normal(size=(n, n)) / n
    partner = generator.permutation(n)

    def f(u, p, t):
        wave = np.where(u > u[partner], np.sin(u), 0.5 * u[partner] ** 2)
        return mixing @ np.tanh(wave) - np.cumsum(u) / n + np.interp(u, points, points**2) * p - u

    u0, rates = np.cos(np.arange(n)), [0.1, 0.3]
    ensemble = de.EnsembleProblem(de.ODEProblem(f, u0, 0.25, 1.0), p=rates)
    sol = de.solve(ensemble, de.RK4(), dt=0.25, adaptive=False)
    for p, found in zip(rates, sol.final, strict=True):
        slopes = [f(u0, p, 0)]
        for share in (0.125, 0.125, 0.25):
            slopes.append(f(u0 + share * slopes[-1], p, 0))
        assert_allclose(found, u0 + np.dot([1, 2, 2, 1], slopes) / 24, atol=1e-13)


@pytest.mark.parametrize("name", STIFF)
def test_a_mean_field_is_one_more_unknown(name):
    n = 2500  # whose dense Jacobian would be refused
    rates = np.geomspace(1, 1e6, n)
    prob = de.ODEProblem(lambda u, p, t: rates * (u.mean() - u) - u, np.ones(n), 2.0)
    sol = de.solve(prob, getattr(de, name)(), **TIGHT)
    assert_allclose(sol.final, np.exp(-2), rtol=1e-6)
    assert sol.stats.naccept < 200


def test_hubs_that_feed_a_matrix_product():
    n, generator = 120, np.random.default_rng(3)
    down, up = generator.normal(size=(8, n)) / n**0.5, generator.normal(size=(n, 8))

    def f(u, p, t):
        pooled = down @ u
        return up @ pooled + np.tile(pooled, n // 8) - np.geomspace(10, 1e4, n) * (u - np.cos(t))

    sol = de.solve(de.ODEProblem(f, np.ones(n), 1.0), de.Rodas5P(), **TIGHT)
    assert_allclose(sol.final, scipy_solution(f, np.ones(n), (0, 1), None, 1, "LSODA"), rtol=1e-6)


def test_finite_elements_keep_their_mass_matrix_sparse():
    n = 300
    mass, (mode, rate) = sp.diags([1.0, 4.0, 1.0], [-1, 0, 1], (n, n)) / 6, sine(n)
    stiffness = second_difference(n)
    f = de.ODEFunction(lambda u, p, t: stiffness @ u, mass_matrix=mass)
    sol = de.solve(de.ODEProblem(f, mode, 0.2), **TIGHT)
    weight = (2 + np.cos(np.pi / (n + 1))) / 3
    assert_allclose(sol.final, np.exp(0.2 * rate / weight) * mode, rtol=1e-6)


@pytest.mark.parametrize("name", STIFF)
def test_a_field_that_is_algebraic(name):
    n = 100
    laplacian, (mode, rate) = second_difference(n), sine(n)

    def f(y, p, t):
        u, field = y[:n], y[n:]
        return np.concatenate([10 * field, laplacian @ field - u])

    mass = sp.diags(np.repeat([1.0, 0.0], n))
    prob = de.ODEProblem(de.ODEFunction(f, mass_matrix=mass), [*mode, *np.ones(n)], 1.0)
    sol = de.solve(prob, getattr(de, name)(), saveat=0.5, **TIGHT)
    exact = np.exp(10 / rate * sol.t)[:, None] * np.concatenate([mode, mode / rate])
    assert_allclose(sol.u, exact, rtol=2e-6)


@pytest.mark.parametrize("name", STIFF)
@pytest.mark.parametrize("small", [0.0, 1e-15])
def test_a_bad_pivot_is_never_returned(name, small):
    # The constraints' diagonal is there in the graph, and next to nothing in value.
    def f(u, p, t):
        x, a, b = u[:3], u[3], u[4]
        return [*(a - x * [1, 2, 3]), p * a + b - x[0], a + p * b - 2 * x[1]]

    prob = de.ODEProblem(de.ODEFunction(f, mass_matrix=np.diag([1, 1, 1, 0, 0])), [1] * 5, 1, small)
    sol = de.solve(prob, getattr(de, name)(), **TIGHT)
    exact = expm([[-1, 2, 0], [0, 0, 0], [0, 2, -3]]) @ np.ones(3)
    assert_allclose(sol.final, [*exact, 2, exact[0]], rtol=1e-6)


def test_a_fixed_step_that_zeroes_a_pivot():
    n, h = 6, 0.1
    gamma = 0.21193756319429014
    matrix = np.diag([1 / (gamma * h)] * n) + 30 * (np.eye(n, k=1) - np.eye(n, k=-1))
    prob = de.ODEProblem(lambda u, p, t: matrix @ u, np.ones(n), h)
    sol, near = (de.solve(prob, de.Rodas5P(), dt=h * x, adaptive=False) for x in (1, 1 - 1e-6))
    assert sol.success
    assert_allclose(sol.u[1], near.u[1], rtol=1e-3)


@pytest.mark.parametrize("name", STIFF)
def test_a_spectral_model_has_a_full_matrix(name):
    n = 160
    x, waves = np.arange(n) * 2 * np.pi / n, np.fft.rfftfreq(n, 1 / n)
    u0 = np.sin(x) + np.cos(3 * x)
    prob = de.ODEProblem(lambda u, p, t: np.fft.irfft(-(waves**4) * np.fft.rfft(u)), u0, 0.05)
    exact = np.exp(-0.05) * np.sin(x) + np.exp(-81 * 0.05) * np.cos(3 * x)
    assert_allclose(de.solve(prob, getattr(de, name)()).final, exact, atol=2e-5)


def test_too_dense_a_jacobian_is_refused_by_name():
    n = 2100
    mixing = np.cos(np.outer(range(n), range(n)))
    prob = de.ODEProblem(lambda u, p, t: mixing @ u, np.ones(n), 1.0)
    with pytest.raises(BridgeValueError, match="4,000,000 entries"):
        de.solve(prob, de.Rodas5P(), engine="builtin")


def test_bdf_meets_the_tolerance_between_steps_and_backwards():
    def f(u, p, t):
        return [-p * (u[0] - np.cos(t)) - np.sin(t), u[0]]

    for end, stiffness in ((10.0, 1e6), (-10.0, -1e6)):
        for tolerance in (1e-4, 1e-9):
            prob = de.ODEProblem(f, [1.0, 0.0], (0, end), stiffness)
            sol, t = (
                de.solve(prob, de.BDF(), reltol=tolerance, abstol=tolerance),
                np.linspace(0, end),
            )
            exact = np.column_stack([np.cos(t), np.sin(t)])
            assert_allclose(np.asarray(sol(t)), exact, atol=100 * tolerance)
            assert sol.stats.naccept < 30 * tolerance ** (-1 / 6)


def test_bdf_on_robertson_over_eleven_decades():
    rates, times = [0.04, 3e7, 1e4], np.geomspace(1e-2, 1e9, 12)
    sol = de.solve(de.ODEProblem(robertson, [1, 0, 0], 1e9, rates), de.BDF(), saveat=times)
    exact = scipy_solution(robertson, [1, 0, 0], (0, 1e9), rates, times, "LSODA")
    assert (abs(sol.u - exact).max(axis=0) < 1e-4 * exact.max(axis=0)).all()


def test_bdf_does_not_trust_factors_from_a_stiffer_time():
    def f(u, p, t):
        return -(1 + 1e9 * np.exp(-40 * t)) * (u - np.sin(t)) + np.cos(t)

    sol = de.solve(de.ODEProblem(f, 0.0, 5.0), de.BDF(), saveat=0.1)
    assert_allclose(sol.u, np.sin(sol.t), atol=3e-5)


def test_bdf_starts_on_a_slope_that_collapses():
    prob = de.ODEProblem(lambda u, p, t: p / u, 1.0, (3, 5), 1e40)
    assert_allclose(de.solve(prob, de.BDF()).final, 2e20, rtol=1e-4)


def test_bdf_follows_a_component_down_87_decades_and_back():
    prob = de.ODEProblem(lambda u, p, t: [400 * u[1] * u[0], 1], [1.0, -1], 2)
    assert_allclose(de.solve(prob, de.BDF(), abstol=1e-8).final[0], 1, rtol=5e-3)


def test_bdf_does_not_step_through_a_floor():
    def bounce(integrator):
        integrator.u[1] *= -0.5

    prob = de.ODEProblem(lambda u, p, t: [u[1], -2], [1.0, 0], 50)
    with pytest.warns(de.SolveWarning, match="events piled up"):
        sol = de.solve(prob, de.BDF(), callback=de.ContinuousCallback(lambda u, t, i: u[0], bounce))
    assert_allclose(sol.t[-1], 3, rtol=1e-4)


def test_a_mesh_in_three_dimensions_gets_bdf():
    n = 9
    line, (mode, rate) = second_difference(n), sine(n)
    laplacian, u0 = (
        sp.kronsum(sp.kronsum(line, line), line).tocsr(),
        np.kron(np.kron(mode, mode), mode),
    )
    sol = de.solve(de.ODEProblem(lambda u, p, t: laplacian @ u + u0, 0 * u0, 1000.0))
    assert_allclose(sol.final, u0 / (-3 * rate), rtol=1e-5)
    assert sol.stats.nf < 8 * sol.stats.naccept  # Rodas5P makes nine in each step


def test_bdf_refuses_fixed_steps():
    with pytest.raises(BridgeValueError, match="BDF chooses its own steps"):
        de.solve(de.ODEProblem(lambda u, p, t: -u, 1.0, 1.0), de.BDF(), dt=0.1, adaptive=False)


def test_a_tight_tolerance_gets_a_high_order():
    prob = de.ODEProblem(lambda u, p, t: [u[1], -u[0]], [0.0, 1.0], 100.0)
    chosen, fifth = (de.solve(prob, x, reltol=1e-12, abstol=1e-12) for x in (None, de.Tsit5()))
    assert_allclose(chosen.final, [np.sin(100), np.cos(100)], atol=1e-10)
    assert 3 * chosen.stats.nf < fifth.stats.nf


@pytest.mark.parametrize("reltol", [1e-8, 1e-11])
def test_stiffness_is_found_at_a_high_order_too(reltol):
    prob = de.ODEProblem(lambda u, p, t: -1e7 * (u - np.cos(t)) - np.sin(t), 1.0, 10.0)
    sol = de.solve(prob, reltol=reltol, abstol=reltol)
    assert_allclose(sol.final, np.cos(10), atol=10 * reltol)
    assert sol.stats.nf < 100_000


@pytest.mark.parametrize("members", [1, 3])
def test_a_periodic_mesh_is_taken_line_by_line(device, members):
    def f(u, p, t):
        return p * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) - 3 * u)

    u0, rates = np.random.default_rng(0).random((12, 37)), np.linspace(1, 2, members)
    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, u0, 1, 1.0), p=rates), reltol=1e-9)
    j, k = np.ix_(*(2 * np.pi * np.fft.fftfreq(n) for n in u0.shape))
    growth = np.multiply.outer(rates, 2 * np.cos(j) + np.exp(-1j * k) - 3)
    np.testing.assert_allclose(sol.final, np.fft.ifft2(np.fft.fft2(u0) * np.exp(growth)).real, 1e-6)


def test_one_long_mesh_in_one_dimension_gets_bdf():
    line, (mode, rate) = second_difference(2000), sine(2000)
    sol = de.solve(de.ODEProblem(lambda u, p, t: line @ u + mode, 0 * mode, 2 / -rate))
    assert_allclose(sol.final, mode * np.expm1(-2) / rate, rtol=3e-5)
    assert sol.stats.nf < 8 * sol.stats.naccept


def test_a_wave_packet_is_neither_stiff_nor_growing():
    x = np.linspace(-50, 50, 1000)
    barrier, u0 = 3.0 * (abs(x) < 0.4), np.exp(-((x + 18) ** 2) / 8 + 2j * x)

    def f(u, p, t):
        return 1j * (50 * np.diff(np.pad(u, 1), 2) - barrier * u)

    sol = de.solve(de.ODEProblem(f, u0, 14), save_everystep=False)
    energies, modes = eigh_tridiagonal(100 + barrier, np.full(999, -50.0))
    assert abs(sol.final - modes @ (np.exp(-14j * energies) * (u0 @ modes))).max() < 1e-3
    assert sol.stats.naccept < 10_000  # Stability alone takes about 2,000.


@pytest.mark.parametrize("species", [1, 3])
def test_a_band_whose_unknowns_stay_in_registers(device, species):
    cells = 1500 // species**2
    wave, rates = np.sin(np.pi * np.arange(1, cells + 1) / (cells + 1)), 0.5 + np.eye(species)

    def f(u, p, t):
        return p * cells**2 * np.diff(np.pad(u, ((0, 0), (1, 1))), 2) - rates @ u

    prob = de.ODEProblem(f, np.tile(wave, (species, 1)), 1, 0.1)
    sol = de.solve(de.EnsembleProblem(prob, p=[0.1, 0.2]), de.Rodas5P())
    decay = 4 * cells**2 * np.sin(np.pi / (2 * cells + 2)) ** 2 * np.array([[0.1], [0.2]])
    exact = np.exp(-decay - 1 - species / 2) * wave
    assert abs(sol.final[:, -1] - exact).max() < 1e-5


def bends(values):
    return np.diff(np.pad(values, 1, "edge"), 2)


@pytest.mark.parametrize(("noise", "first", "ramp"), [(1e-8, 100, 0), (1e-3, 70, 0.1)])
def test_a_pattern_grows_from_faint_noise(noise, first, ramp):
    def f(y, p, t):
        u, v, spread = y[::2], y[1::2], first + ramp * t if ramp else first
        rates = 10 * bends(u) + 0.1 - u + u * u * v, spread * bends(v) + 0.9 - u * u * v
        return np.stack(rates, 1).ravel()

    u0 = np.tile([1, 0.9], 40) + noise * np.random.default_rng(0).standard_normal(80)
    times, tight = np.arange(300, 601, 20), {"method": "LSODA", "rtol": 1e-13, "atol": 1e-14}
    right = solve_ivp(lambda t, y: f(y, 0, t), (0, 600), u0, t_eval=times, **tight).y.T
    assert np.ptp(right[-1, ::2]) > 0.5
    assert_allclose(de.solve(de.ODEProblem(f, u0, 600), saveat=times).u, right, atol=2e-3)


def test_a_stiff_chain_keeps_its_total_in_float32():
    up = np.linspace(9.3, 31.7, 4)
    rates = np.diag(up, -1) + np.diag(1.03 * up[::-1], 1)
    rates -= np.diag(rates.sum(0))
    prob = de.jit32(de.ODEProblem(lambda u, p, t: rates @ u, np.eye(5)[0], 1e7))
    assert_allclose(de.solve(prob, de.Rodas5P()).final.sum(), 1, rtol=1e-4)


def test_a_dead_core_needs_no_repeat():
    """Half-order consumption in a slab leaves (1 - x / depth)**4, and nothing beyond."""

    def f(c, p, t):
        return 40**2 * np.diff(np.r_[1, c, c[-1]], 2) - 48 * np.sqrt(np.maximum(c, 0))

    sol = de.solve(de.ODEProblem(f, np.zeros(40), 1), saveat=1, maxiters=100_000)
    assert_allclose(sol.final, np.maximum(1 - np.arange(1, 41) / 20, 0) ** 4, atol=2e-3)
