import numpy as np
import pytest
from test_scales import network

from bridge import de

METHODS = [None, de.Tsit5(), de.Rodas5P()]


def settle(f, u0, p=None, method=None, **keywords):
    return de.solve(de.SteadyStateProblem(f, u0, p), de.DynamicSS(method), **keywords)


def logistic(u, p, t):
    return p[0] * u * (1 - u / p[1])


@pytest.mark.parametrize("method", METHODS)
def test_finds_the_stable_equilibrium(method):
    sol = settle(logistic, 1e-9, [2.0, 5.0], method)
    assert sol.retcode == de.ReturnCode.Success
    assert sol.u == pytest.approx(5, rel=1e-6)


def test_ensemble(device):
    p = np.column_stack([np.logspace(-6, 3, 40), np.linspace(1, 9, 40)])
    ensemble = de.EnsembleProblem(de.SteadyStateProblem(logistic, [0.1], p[0]), p=p)
    sol = de.solve(ensemble, de.DynamicSS(de.Tsit5()))
    assert sol.success.all()
    np.testing.assert_allclose(sol.final[:, 0], p[:, 1], rtol=1e-6)
    np.testing.assert_array_equal(sol[7].u, sol.final[7])


def test_prob_func_and_float32():
    prob = de.jit32(de.SteadyStateProblem(logistic, [0.1], [1.0, 1.0]))
    ensemble = de.EnsembleProblem(prob, lambda prob, i, repeat: de.remake(prob, p=[1.0, i]))
    sol = de.solve(ensemble, de.DynamicSS(de.Tsit5()), trajectories=5)
    assert sol.final.dtype == np.float32
    np.testing.assert_allclose(sol.final[:, 0], [1, 2, 3, 4, 5], rtol=1e-4)


def test_structured_states():
    def parts(u, p, t):
        return de.ArrayPartition(p - u.x[0], u.x[0].sum() - u.x[1])

    sol = settle(parts, de.ArrayPartition([0.0, 0.0], [0.0]), np.array([1.0, 2.0]))
    np.testing.assert_allclose(sol.u.x[0], [1, 2], rtol=1e-6)
    np.testing.assert_allclose(sol.u.x[1], [3], rtol=1e-6)
    sol = settle(lambda u, p, t: {"a": 2 - u["a"], "b": u["a"] - u["b"]}, {"a": 0.0, "b": 0.0})
    assert sol.u == pytest.approx({"a": 2, "b": 2}, rel=1e-6)


@pytest.mark.parametrize(("rate", "size"), [(1e-12, 1.0), (1.0, 1e-12), (1e-9, 1e-9), (1e9, 1e9)])
def test_units_make_no_difference(rate, size):
    sol = settle(lambda u, p, t: p[0] * (p[1] - u), 0.1 * size, [rate, size])
    assert sol.u == pytest.approx(size, rel=2e-6, abs=0)


def test_a_slow_leak_behind_a_fast_equilibrium_is_waited_for():
    def f(u, p, t):
        exchange = 1e3 * (u[0] - u[1])
        return [-exchange, exchange - 1e-6 * u[1], 1e-6 * u[1]]

    np.testing.assert_allclose(settle(f, [1.0, 0.0, 0.0]).u, [0, 0, 1], atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_the_end_of_an_epidemic(method):
    def sir(u, p, t):
        return [-2 * u[0] * u[1], 2 * u[0] * u[1] - u[1], u[1]]

    spared = pytest.importorskip("scipy.optimize").brentq(
        lambda s: np.log(s) + 2 * (1 - s), 0.01, 0.9
    )
    assert settle(sir, [1.0, 1e-9, 0.0], method=method).u[0] == pytest.approx(spared, rel=1e-5)


def test_stiff_kinetics_with_a_conserved_total():
    def robertson(u, p, t):
        a, b, c = 0.04 * u[0], 3e7 * u[1] ** 2, 1e4 * u[1] * u[2]
        return [c - a, a - c - b, b]

    np.testing.assert_allclose(settle(robertson, [1.0, 0.0, 0.0]).u, [0, 0, 1], atol=1e-7)


def test_an_input_that_starts_later_is_waited_for():
    assert settle(lambda u, p, t: (3.0 if t > 50 else 1.0) - u, 1.0).u == pytest.approx(3)
    assert settle(lambda u, p, t: 2 - np.exp(-t / 1e4) - u, 1.0).u == pytest.approx(2, rel=2e-6)


@pytest.mark.parametrize(
    ("f", "u0"),
    [
        (lambda u, p, t: [u[1], -u[0]], [1.0, 0.0]),
        (lambda u, p, t: 1 + 0 * u, [0.0]),
        (lambda u, p, t: 1e-12 * u, [1.0]),
        (lambda u, p, t: np.sin(t) - u, [0.0]),
        (lambda u, p, t: 1 / (1 + u), [0.0]),
    ],
)
def test_no_steady_state_is_a_failure(f, u0):
    with pytest.warns(de.SolveWarning):
        sol = settle(f, u0, method=de.Tsit5())
    assert not sol.success
    assert np.isnan(sol.u).all()


def test_one_failure_leaves_the_others():
    prob = de.SteadyStateProblem(lambda u, p, t: 1 - p * u, 0.0, 1.0)
    with pytest.warns(de.SolveWarning, match=r"sol\[1\]"):
        sol = de.solve(de.EnsembleProblem(prob, p=np.array([2.0, -1.0, 4.0])), de.DynamicSS())
    np.testing.assert_allclose(sol.array[:, 0], [0.5, np.nan, 0.25], rtol=1e-6)


def test_from_an_ode_problem():
    prob = de.SteadyStateProblem(de.ODEProblem(logistic, 0.1, (0, 1), [1.0, 3.0]))
    assert de.solve(prob, reltol=1e-11, abstol=1e-13).u == pytest.approx(3, rel=1e-11)


def test_bad_input():
    prob = de.SteadyStateProblem(logistic, 0.1, [1.0, 3.0])
    with pytest.raises(de.BridgeError, match=r"DynamicSS\(Tsit5\(\)\)"):
        de.solve(prob, de.Tsit5())
    with pytest.raises(de.BridgeError, match="no saveat"):
        de.solve(prob, de.DynamicSS(), saveat=0.1)
    with pytest.raises(de.BridgeError, match="solves a SteadyStateProblem"):
        de.solve(de.ODEProblem(logistic, 0.1, 1.0, [1.0, 3.0]), de.DynamicSS())
    with pytest.raises(de.BridgeError, match="got abstol"):
        de.DynamicSS(de.Tsit5(), abstol=1e-3)


@pytest.mark.parametrize("slow", [1e-4, 1e-7])
def test_a_slow_exchange_between_two_fast_ones_is_waited_for(slow):
    def f(u, p, t):
        a, b, c = 1e5 * (u[0] - 2 * u[1]), slow * (u[1] - u[2]), 1e5 * (u[2] - u[3])
        return [-a, a - b, b - c, c]

    np.testing.assert_allclose(settle(f, [5.0, 0, 0, 0]).u, [2, 1, 1, 1], rtol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_a_trickle_that_takes_off_is_waited_for(method):
    sol = settle(lambda u, p, t: [1 - u[0], 1e-14 + u[1] * (u[0] - u[1])], [1.0, 0], method=method)
    np.testing.assert_allclose(sol.u, [1, 1], rtol=2e-6)


def test_an_unstable_root_counts_only_if_nothing_leads_away():
    def f(u, p, t):
        return [1 - u[0], u[1] * (u[0] - u[1])]

    np.testing.assert_allclose(settle(f, [3.0, 0]).u, [1, 0], rtol=2e-6)
    assert settle(lambda u, p, t: (u - 1) * (2 - u), 1 + 1e-9, method=de.Tsit5()).u == (
        pytest.approx(2, rel=2e-6)
    )


def test_an_unstable_focus_is_no_steady_state():
    def brusselator(u, p, t):
        return [1 + u[0] ** 2 * u[1] - 4 * u[0], 3 * u[0] - u[0] ** 2 * u[1]]

    with pytest.warns(de.SolveWarning):
        assert not settle(brusselator, [1 + 1e-9, 3], maxiters=3000).success


@pytest.mark.parametrize("seed", [1, 5])
def test_generated_networks_end_where_a_long_solve_does(seed):
    f, u0, p = network(seed, 32)
    u0, p = u0[:16], p[:16]
    steady = de.EnsembleProblem(de.SteadyStateProblem(f, u0[0], p[0]), u0=u0, p=p)
    long = de.EnsembleProblem(de.ODEProblem(f, u0[0], 1e14, p[0]), u0=u0, p=p)
    found, late = de.solve(steady, de.DynamicSS()).final, de.solve(long, de.Rodas5P()).final
    np.testing.assert_allclose(found, late, rtol=1e-2, atol=1e-7)


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_a_tiny_steady_value_has_its_own_digits(start):
    sol = settle(lambda u, p, t: [1 - u[0], 1e-13 * u[0] - 0.01 * u[1]], [2.0, start])
    np.testing.assert_allclose(sol.u, [1, 1e-11], rtol=2e-3)


def test_a_small_deflection_is_right_on_its_own_scale():
    sol = settle(lambda u, p, t: [u[1], p - u[0] - u[1]], [1.0, 0.0], 1e-7)
    assert sol.u[0] == pytest.approx(1e-7, rel=1e-3, abs=0)


@pytest.mark.parametrize("level", [1e-40, 1e-20, 1e-6, 1])
def test_a_step_response_from_rest_settles_in_any_units(level):
    sol = settle(lambda u, p, t: [u[1], p - u[0] - u[1]], [0.0, 0.0], level)
    np.testing.assert_allclose(sol.u / level, [1, 0], atol=2e-4)
    assert level < 1 or sol.stats.nf < 3000  # to follow the speed into rounding takes 25,000


@pytest.mark.filterwarnings("ignore:.* trajectories failed")
def test_the_steep_start_of_tiny_tanks_is_no_steady_state():
    def tanks(u, p, t):
        first, second = np.sqrt(abs(u / p[:2]))
        return np.array([1 - first, first - 0.5 * second]) * p[:2] * p[2]

    p = 10 ** np.random.default_rng(0).uniform([-13, -9, 9], [-11, -4, 12], (12, 3))
    prob = de.SteadyStateProblem(tanks, [0.0, 0.0], p[0])
    sol = de.solve(de.EnsembleProblem(prob, p=p), de.DynamicSS(), maxiters=5000)
    assert sol.success.sum() > 3
    np.testing.assert_allclose(sol.final[sol.success], (p[:, :2] * [1, 4])[sol.success], rtol=1e-3)


@pytest.mark.parametrize(
    "pulse", [lambda t: np.exp(-((t - 300) ** 2)), lambda t: np.tanh(t - 60) - np.tanh(t - 62)]
)
def test_a_late_pulse_flips_a_switch(pulse):
    assert settle(lambda u, p, t: 3 * pulse(t) + u - u**3, -1.0).u == pytest.approx(1, abs=1e-5)


def test_rest_is_judged_by_the_rates_whatever_the_mass():
    def charging(u, p, t):
        return [u[1], (5 - u[0]) / 1e10 - u[1]]

    prob = de.ODEProblem(de.ODEFunction(charging, mass_matrix=np.diag([1e-10, 0])), [0, 0], 100)
    sol = de.solve(prob, callback=de.TerminateSteadyState())
    assert sol.t_final < 100 and sol.final[0] == pytest.approx(5, abs=1e-5)


def test_derivatives_again_and_again():
    solver = de.prepare(de.SteadyStateProblem(lambda u, p, t: p - u * u, 1.0, 1.0), wrt="p")
    for p in (4.0, 9.0, 16.0):
        assert solver(p=p).jacobian.item() == pytest.approx(0.5 / np.sqrt(p), rel=1e-5)


def test_a_density_matrix_in_float32():
    def atom(rho, p, t):
        drive, down = np.array([[0, p[0] / 2], [p[0] / 2, -p[1]]]), np.array([[0, 1], [0, 0]])
        loss = down @ rho @ down.T - (down.T @ down @ rho + rho @ down.T @ down) / 2
        return loss - 1j * (drive @ rho - rho @ drive)

    rabi, detuning = rows = np.random.default_rng(0).uniform(0.2, 2, (2, 20))
    prob = de.jit32(de.SteadyStateProblem(atom, np.diag([1, 0j]), [1.0, 1.0]))
    excited = de.solve(de.EnsembleProblem(prob, p=rows.T), de.DynamicSS()).final[:, 1, 1]
    np.testing.assert_allclose(excited, rabi**2 / (4 * detuning**2 + 2 * rabi**2 + 1), rtol=1e-3)


def test_a_steady_drift_is_no_steady_state():
    prob = de.SteadyStateProblem(lambda u, p, t: [1e-3 * (1 - u[0]), u[0] - 0.9999], [1, 0])
    with pytest.warns(de.SolveWarning, match="ConvergenceFailure"):
        de.solve(prob)


def test_a_high_gain_in_float32():
    prob = de.SteadyStateProblem(
        lambda u, p, t: [1 - u[0], 1e6 * (1 - u[0]) + 0.3 - u[1] / 10], [1, 0]
    )
    np.testing.assert_allclose(de.solve(de.jit32(prob)).u, [1, 3], rtol=1e-3)
