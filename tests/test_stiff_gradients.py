"""Reverse mode through the steps of a Rodas method."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.linalg import expm, expm_frechet
from scipy.sparse import csr_array

from bridge import de
from bridge.engines.builtin import sparse_lu, stiff_matrix
from bridge.sensitivities import forward


def forced(u, p, t):
    """It reads t and is not linear, so that W and df/dt both move with the inputs."""
    own = [-p[k] * (u[k] - 0.5 * np.sin(p[0] * t + u[k - 1])) for k in range(len(u))]
    return own + 0.1 * u[0] * u


@pytest.mark.parametrize("n", [2, 6])
@pytest.mark.parametrize("name", ["Rodas4", "Rodas5P"])
def test_it_is_the_adjoint_of_the_steps_that_it_takes(device, name, n):
    # Steps this long are far from the true solution, but both modes differentiate the same ones.
    prob = de.ODEProblem(forced, np.linspace(0.3, 0.9, n), 3.0, np.geomspace(1, 1e3, n))
    options = {"adaptive": False, "dt": 0.5, "saveat": [0.2, 1.0, 2.9, 3.0]}

    def loss(u, p):
        return np.sum(np.cos(u * np.arange(1, n + 1)))

    def value(p):
        return loss(de.solve(de.remake(prob, p=p), getattr(de, name)(), **options).u, p)

    grad = de.value_and_grad(loss, prob, getattr(de, name)(), mode="reverse", **options)[1]
    moves = np.diag(1e-6 * np.asarray(prob.p))
    differences = [(value(prob.p + x) - value(prob.p - x)) / 2e-6 for x in moves]
    assert_allclose(grad.p * prob.p, differences, atol=1e-7)


def test_a_sweep_that_is_stiff_in_part_against_the_matrix_exponential():
    n, generator = 5, np.random.default_rng(0)
    links = generator.uniform(0.2, 1, (n, n)) * (1 - np.eye(n))
    matrices = np.array([links * np.geomspace(1, top, n) for top in (2, 1e7, 3, 1e5)])
    matrices -= matrices.sum(axis=1)[:, None] * np.eye(n)
    u0, weights = np.eye(n)[0], np.arange(n) ** 2.0
    ensemble = de.EnsembleProblem(de.ODEProblem(lambda u, p, t: p @ u, u0, 2.0, links), p=matrices)
    grad = de.value_and_grad(lambda u, p: weights @ u[-1], ensemble, mode="reverse", reltol=1e-7)[1]
    for matrix, by_p, by_u0 in zip(matrices, grad.p, grad.u0, strict=True):
        exact = 2 * expm_frechet(2 * matrix.T, np.outer(weights, u0))[1]
        assert_allclose(by_p, exact, atol=1e-4 * abs(exact).max())
        assert_allclose(by_u0, weights @ expm(2 * matrix), rtol=1e-5)


@pytest.mark.parametrize(("name", "mixing"), [("BDF", 0.0), ("Rodas5P", 3.0)])
def test_the_jacobian_of_heat_on_a_square(name, mixing, monkeypatch):
    """Two directions share each pass, whose substitutions are loops. `mixing` adds a hub."""
    side, n, times = 6, 36, [1e-3, 0.1, 20.0]
    line = np.eye(side, k=1) + np.eye(side, k=-1) - 2 * np.eye(side)
    across, down = np.kron(np.eye(side), line), np.kron(line, np.eye(side))
    x, y, u0 = csr_array(across), csr_array(down), np.cos(np.arange(n)) + 1

    def f(u, p, t):
        return p[0] * (x @ u) + p[1] * (y @ u) - p[2] * u + (mixing * u.mean() if mixing else 0)

    monkeypatch.setattr(forward, "LANES", 2)
    monkeypatch.setattr(sparse_lu, "MOST_UNROLLED", 0)
    monkeypatch.setattr(stiff_matrix, "MOST_UNROLLED", 0)
    p, options = np.array([1e4, 3e3, 0.7]), {"saveat": times, "reltol": 1e-7, "abstol": 1e-11}
    found = (
        de.solve(de.ODEProblem(f, u0, 20.0, p), getattr(de, name)(), wrt="p", **options).jacobian
        * p
    )
    parts = p[0] * across, p[1] * down, -p[2] * np.eye(n)
    for t, rows in zip(times, found, strict=True):
        exact = [expm_frechet(t * (sum(parts) + mixing / n), t * a)[1] @ u0 for a in parts]
        assert_allclose(rows.T, exact, rtol=1e-4, atol=1e-9)


def test_many_blocks_of_steps_a_switch_and_a_mean_field():
    n = 40
    rates = np.geomspace(1, 1e5, n)

    def f(u, p, t):
        return rates * (u.mean() - u) - p[0] * u + p[1] * (t > 1)

    prob = de.ODEProblem(f, np.ones(n), 2.0, [0.5, 3.0])
    options = {"mode": "reverse", "dtmax": 2e-3, "wrt": "p"}
    grad = de.value_and_grad(lambda u, p: u[-1, 3], prob, de.Rodas5P(), **options)[1]
    filled = -np.expm1(-0.5) / 0.5
    assert_allclose(grad.p, [-2 * np.exp(-1) + 6 * (np.exp(-0.5) - filled), filled], rtol=1e-6)


def test_sensitivities_that_swing_die_away_and_grow_back():
    """One member's state swings with them, and the other's is absent."""
    n = 12
    turn = np.linalg.qr(np.random.default_rng(1).normal(size=(n, n)))[0]
    modes = np.diag([0, 0, *-np.geomspace(3, 1e4, n - 2)])
    modes[0, 1], modes[1, 0] = -20, 20
    fixed, gain = turn @ modes @ turn.T, turn[:, :2] @ turn[:, :2].T
    prob = de.ODEProblem(lambda u, p, t: fixed @ u + (t - 7) * (gain @ u), np.ones(n), 14)
    sol = de.solve(de.EnsembleProblem(prob, u0=[turn[:, 0], np.zeros(n)]), de.Rodas5P(), wrt="u0")
    exact = turn[:, :2] @ expm(14 * modes[:2, :2]) @ turn[:, :2].T
    assert_allclose(sol.jacobian[:, -1], [exact, exact], atol=2e-3)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_calls_in_a_loop_give_what_a_first_call_gives(mode):
    def f(u, p, t):
        return [-p[0] * u[0] + p[1] * u[1] ** 2, p[0] * u[0] - p[2] * u[1]]

    data, times = np.zeros((3, 2)), np.array([0.5, 1.0, 2.0])

    def loss(u, p):
        return np.sum((u - data) ** 2) + p[2]

    def found(u0, p):
        prob = de.ODEProblem(f, np.array(u0), 2.0, np.array(p))
        value, grad = de.value_and_grad(loss, prob, mode=mode, saveat=times, reltol=1e-6)
        return value, grad.u0, grad.p

    # Plain, stiff, and so small that abstol is lowered. An ensemble's chunks keep no kernel bound.
    points = [([1.0, 0], [1, 0.1, 2.0]), ([2.0, 1], [1e6, 0.2, 1]), ([1e-9, 0], [3, 0.1, 2.0])]
    results = []
    for turn, (u0, p) in enumerate(points * 4):
        data[0], times[0] = turn // 8, 0.5 if turn < 11 else 0.25
        ensemble = de.EnsembleProblem(de.ODEProblem(f, np.array(u0), 2.0, np.array(p)), p=[p])
        value, grad = de.value_and_grad(loss, ensemble, mode=mode, saveat=times, reltol=1e-6)
        results.append((np.r_[value, grad.u0[0], grad.p[0]], found(u0, p)))
    for right, got in results:  # only now, since no call may overwrite an earlier one's
        assert_allclose(np.hstack(got), right, rtol=1e-12)
    for _ in range(3):
        found(*points[0])
    with pytest.warns(Warning, match="failed"):
        assert np.isnan(found([1.0, 10], [10, 10, 0.0])[2]).all()


def test_the_sensitivities_of_a_cascade_need_no_further_solves():
    """Its states are absent at first, which says nothing of their sensitivities later."""

    def f(u, p, t):
        fed = (p[2] * u[k - 1] * u[k - 2] / (1 + u[k - 2]) - u[k] for k in range(3, len(u)))
        return [-p[0] * u[0], p[0] * u[0] - u[1] + p[1] * u[-1], p[2] * u[1] - u[2], *fed]

    p = np.array([20.0, 2, 3])
    prob = de.ODEProblem(f, [50.0] + [0] * 11, 30.0, p)
    sol = de.solve(prob, de.Rodas5P(), wrt="p")
    assert sol.stats.nf < 1.5 * de.solve(prob, de.Rodas5P()).stats.nf
    ends = [
        solve_ivp(lambda t, u, q=q: f(u, q, t), (0, 30), np.array(prob.u0, complex), rtol=1e-9)
        for q in p + 1e-30j * np.eye(3)
    ]
    assert_allclose(sol.jacobian[-1].T, [x.y[:, -1].imag / 1e-30 for x in ends], 1e-3, 1e-6)


def test_all_stiff_members_get_stiff_steps_when_one_is_solved_a_third_time():
    def f(u, p, t):  # The second member's product is so small that it needs a lower abstol.
        return [-1e6 * (u[0] - np.cos(t)), p * u[0] ** 2 - u[1]]

    ensemble = de.EnsembleProblem(de.ODEProblem(f, [1.0, 0], 5, 1.0), p=[1, 1e-9])
    _, gradient = de.value_and_grad(lambda u, p: u[-1, 1], ensemble, mode="reverse", maxiters=9999)
    exact = 0.5 + 0.1 * np.cos(10) + 0.2 * np.sin(10) - 0.6 * np.exp(-5)
    assert gradient.mode == "reverse"
    assert_allclose(gradient.p, exact, rtol=1e-4)


def test_explicit_steps_that_outgrow_a_mode_which_has_died_out():
    """The first member's states are held at 0, and the second's settle to the last bit."""

    def f(u, p, t):
        flow = p[0] * u[0] - p[1] * u[1]
        return [p[2] - flow - p[3] * u[0], flow, p[4] * np.exp(-t) * np.cos(30 * t)]

    def exact(p):
        matrix = np.array([[-p[0] - p[3], p[1], p[2]], [p[0], -p[1], 0], [0, 0, 0]])
        return sum(expm(t * matrix)[1] @ [1, 0, 1] for t in (1, 40))

    rows = np.array([[100, 5, 0, 80, 0], [20, 20, 0, 0, 1], [0.5, 20, 30, 30, 1.0]])
    ensemble = de.EnsembleProblem(de.ODEProblem(f, [1.0, 0, 0], 40, rows[0]), p=rows)
    options = {"mode": "reverse", "saveat": [1, 40], "wrt": [0, 1, 3]}
    grad = de.value_and_grad(lambda u, p: u[:, 1].sum(), ensemble, de.Tsit5(), **options)[1]
    right = [[exact(p + 1e-30j * np.eye(5)[k]).imag / 1e-30 for k in (0, 1, 3)] for p in rows]
    assert_allclose(grad.p[:, [0, 1, 3]], right, rtol=1e-3, atol=1e-7)
