"""Delay equations, against closed forms and the method of steps."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad, solve_ivp
from scipy.special import lambertw
from test_kernels import nvrtc

from bridge import de

TIGHT = {"reltol": 1e-9, "abstol": 1e-11}


def lagging(u, h, p, t):
    return -h(p, t - p)


def one(p, t):
    return 1.0


def series(t, lag, shift=1):
    """u' = -u(t - lag) from 1, after a history of 1, or with `shift=0` of 0."""
    t = np.asarray(t, float)
    ways = [t - (k - shift) * lag for k in range(40)]
    return sum((x >= 0) * (-x) ** k / math.factorial(k) for k, x in enumerate(ways))


def by_steps(f, u0, history, end, step, p=None, method="DOP853"):
    """SciPy, on pieces that no lag is shorter than."""
    pieces = []

    def h(p, s):
        if s <= 0 or not pieces:
            return history(p, s)
        return pieces[min(int(s / step), len(pieces) - 1)](s)

    for start in np.arange(0, end, step):
        span = start, start + step
        sol = solve_ivp(
            lambda t, u: f(u, h, p, t), span, u0, method, dense_output=True, rtol=1e-11, atol=1e-13
        )
        pieces.append(sol.sol)
        u0 = sol.y[:, -1]
    return lambda times: np.array([h(p, t) for t in times])


METHODS = [de.Tsit5, de.RK4, de.Vern7, de.Rosenbrock23, de.Rodas5P, de.BDF]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_carries_a_jump_at_the_start(method):
    solver = de.prepare(
        de.DDEProblem(lagging, 1.0, lambda p, t: 0.0, (0, 6), 1.0),
        de.MethodOfSteps(method()),
        reltol=1e-8,
        abstol=1e-9,
    )
    for lag in (1.0, 0.3, 0.02):
        sol = solver(p=lag, tspan=(0, min(6, 30 * lag)))
        assert_allclose(sol.u, series(sol.t, lag, 0), atol=3e-6)
        assert all(abs(sol.t - k * lag).min() < 1e-14 for k in (1, 2))


def test_lags_that_differ_by_member(device):
    lags = np.linspace(0.2, 7, 37)
    prob = de.DDEProblem(lagging, 1.0, one, (0, 5), 1.0)
    sol = de.solve(de.EnsembleProblem(prob, p=lags), de.Tsit5(), saveat=0.25, **TIGHT)
    assert_allclose(sol.array, [series(sol.t, lag) for lag in lags], atol=1e-8)
    alone = de.solve(de.remake(prob, p=lags[3]), de.Tsit5(), saveat=0.25, **TIGHT)
    assert_array_equal(alone.u, sol.array[3])


def test_prob_func_may_declare_each_members_lag():
    def prob_func(prob, i, repeat):
        return de.remake(prob, p=i / 2, constant_lags=[i / 2])

    prob = de.DDEProblem(lagging, 1.0, one, (0, 5), 1.0, constant_lags=[1.0])
    ensemble = de.EnsembleProblem(prob, prob_func=prob_func)
    sol = de.solve(ensemble, de.Tsit5(), trajectories=2, saveat=0.25, **TIGHT)
    assert_allclose(sol.final, [series(5, 0.5), series(5, 1)], atol=1e-8)


def test_lags_far_shorter_than_a_step():
    def history(p, t):
        return np.exp(p[1] * t)

    lags = np.array([0, 1e-12, 1e-6, 1e-3, 0.1])
    rates = [lambertw(-lag).real / lag if lag else -1 for lag in lags]
    prob = de.DDEProblem(lambda u, h, p, t: -h(p, t - p[0]), 1.0, history, (0, 5), [1.0, 1.0])
    sol = de.solve(de.EnsembleProblem(prob, p=np.column_stack([lags, rates])), saveat=0.5)
    assert_allclose(sol.array, np.exp(np.outer(rates, sol.t)), atol=3e-6)
    assert all(member.stats.naccept < 60 for member in sol)


def test_fixed_steps_keep_their_order():
    prob = de.DDEProblem(lagging, 1.0, one, (0, 3), 1.0)
    for lag, sizes in ((0.37, (0.1, 0.05)), (0.1, (0.3, 0.15))):
        finals = [
            de.solve(de.remake(prob, p=lag), de.RK4(), adaptive=False, dt=dt).final for dt in sizes
        ]
        coarse, fine = abs(np.array(finals) - series(3, lag))
        assert fine < min(coarse / 8, 1e-5)


def test_a_lag_that_vanishes():
    """The pantograph equation, by its power series."""
    sol = de.solve(de.DDEProblem(lambda u, h, p, t: -h(p, t / 2), 1.0, one, (0, 10)), **TIGHT)
    terms = [(-sol.t) ** k / 2 ** (k * (k - 1) / 2) / math.factorial(k) for k in range(30)]
    assert_allclose(sol.u, sum(terms), atol=1e-7)


@pytest.mark.parametrize("method", [de.Tsit5, de.Rodas5P])
def test_a_lag_that_depends_on_the_state(method):
    """Neves's equation, whose kinks are at e and at its square."""
    prob = de.DDEProblem(lambda u, h, p, t: u * h(p, np.log(u)) / t, 1.0, one, (1, 10))
    sol = de.solve(prob, method(), **TIGHT)
    t, e = sol.t, np.e
    with np.errstate(all="ignore"):
        exact = np.select([t < e, t < e * e], [t, np.exp(t / e)], (e / (3 - np.log(t))) ** e)
    assert_allclose(sol.u, exact, rtol=3e-8)
    assert all(abs(t - kink).min() < 1e-7 for kink in (e, e * e))


def test_a_jump_that_the_state_carries():
    """Paul's u' = u(u(t)), from 1 after a history of 1/2."""
    prob = de.DDEProblem(lambda u, h, p, t: h(p, u), 1.0, lambda p, t: 0.5, (2, 5.5))
    sol = de.solve(prob)
    t, kink = sol.t, 4 + 2 * np.log(2)
    with np.errstate(all="ignore"):
        last = 4 - 2 * np.log(1 + kink - t)
    assert_allclose(sol.u, np.select([t < 4, t < kink], [t / 2, 2 * np.exp(t / 2 - 2)], last), 3e-6)


def test_a_time_that_passes_a_jump_and_comes_back():
    prob = de.DDEProblem(lambda u, h, p, t: [0, h(p, np.sin(t) - 0.999)[0]], [1, 0], zeros, 62)
    assert_allclose(de.solve(prob).final[1], 10 * 2 * np.arccos(0.999), rtol=1e-4)


def zeros(p, t):
    return [0, 0]


def test_a_lag_that_is_read_from_the_past():
    def f(u, h, p, t):
        return -h(p, t - 1 - h(p, t - 0.5) ** 2 / 2)

    def history(p, t):
        return np.array([np.cos(t)])

    sol = de.solve(de.DDEProblem(f, [1.0], history, (0, 5)), saveat=0.1, **TIGHT)
    exact = by_steps(
        lambda u, h, p, t: f(u, lambda p, s: h(p, np.squeeze(s)), p, t), [1], history, 5, 0.5
    )
    assert_allclose(sol.u, exact(sol.t), atol=1e-7)


def test_a_time_that_runs_back_from_the_start():
    prob = de.DDEProblem(lambda u, h, p, t: h(p, -t), 5.0, lambda p, t: t, (0, 2))
    assert_allclose(de.solve(prob).final, 3)


def test_a_lag_that_float32_blurs():
    prob = de.jit32(de.DDEProblem(lagging, 1.0, one, (20_000, 20_003), 0.101))
    assert_allclose(de.solve(prob).final, series(3, 0.101), rtol=3e-4)


def test_sample_and_hold():
    sol = de.solve(de.DDEProblem(lambda u, h, p, t: -h(p, np.floor(t)) / 2, 1.0, lambda p, t: 7, 6))
    assert_allclose(sol(np.arange(7)), 0.5 ** np.arange(7), rtol=1e-12)


def test_effects_are_carried_forward(device):
    def dose(integrator):
        integrator.u += 1

    doses = de.PresetTimeCallback([0, 0.35, 2], dose)
    prob = de.DDEProblem(lagging, 0.0, lambda p, t: 0.0, (0, 5), 1.0, callback=doses)
    times = np.linspace(0.01, 5, 40)
    sol = de.solve(de.EnsembleProblem(prob, p=[1.0, 0.7]), saveat=times)
    exact = [sum(series(times - t, lag, 0) for t in (0, 0.35, 2)) for lag in (1, 0.7)]
    assert_allclose(sol.array, exact, atol=2e-6)


def test_an_event_ends_a_step_and_is_carried_forward():
    def reset(integrator):
        integrator.u[0] = 0

    saw = de.ContinuousCallback(lambda u, t, integrator: u[0] - 0.3, reset)
    prob = de.DDEProblem(lambda u, h, p, t: [1, h(p, t - 1)[0]], [0, 0], zeros, (0, 4.1))
    assert_allclose(de.solve(prob, callback=saw).final, [0.2, 10 * 0.045 + 0.005], rtol=1e-10)


def source(name, t):
    match name:
        case "box":
            return 1000.0 * (3 < t < 3.001)
        case "pulse":
            return np.exp(-(((t - 3) / 1e-3) ** 2)) / (1e-3 * np.sqrt(np.pi))


@pytest.mark.parametrize("name", ["box", "pulse"])
def test_what_is_brief_in_the_history_is_not_missed(name):
    prob = de.DDEProblem(
        lambda u, h, p, t: h(p, t - 10), 0.0, lambda p, t: source(name, t + 10), (0, 10)
    )
    assert_allclose(de.solve(prob).final, 1, rtol=1e-5)


@pytest.mark.parametrize("name", ["box", "pulse"])
def test_the_echo_of_what_is_brief_is_not_missed(name):
    def f(u, h, p, t):
        return [source(name, t) - source(name, t - 0.01), 100 * h(p, t - 50)[0]]

    assert_allclose(de.solve(de.DDEProblem(f, [0, 0], zeros, (0, 100))).final[1], 1, rtol=2e-3)


def test_steps_land_on_the_points_of_a_measured_history():
    times = np.linspace(-2, 0, 9)
    prob = de.DDEProblem(lagging, 0.0, lambda p, t: np.interp(t, times, times**2), (0, 2), 2.0)
    assert_allclose(de.solve(prob).final, -np.trapezoid(times**2, times), rtol=1e-13)


def test_a_narrow_window_in_a_delayed_state():
    def f(u, h, p, t):
        return [u[1], -u[0], np.exp(-(((h(p, t - 3)[0] - 0.9) / 1e-4) ** 2)) * 1e4]

    sol = de.solve(de.DDEProblem(f, [0, 1, 0], lambda p, t: [0, 1, 0], 3 + 20 * np.pi))
    assert_allclose(sol.final[2], 20 * np.sqrt(np.pi / (1 - 0.9**2)), rtol=1e-4)


def test_a_member_does_not_depend_on_its_neighbours():
    prob = de.DDEProblem(lambda u, h, p, t: -p * h(p, t - u * u / 2 - 0.01), 1.0, one, 20, 0.3)
    together = de.solve(de.EnsembleProblem(prob, p=np.linspace(0.3, 2, 19)), de.BDF())
    assert together.final[0] == de.solve(prob, de.BDF()).final


def test_a_relay():
    prob = de.DDEProblem(lambda u, h, p, t: -np.sign(h(p, t - 1)), 1.0, one, (0, 20))
    sol = de.solve(prob, saveat=0.1)
    assert_allclose(sol.u, abs(sol.t % 4 - 2) - 1, atol=2e-4)


def test_the_model_of_diffeqpys_readme():
    def f(u, h, p, t):
        x, y = u
        made = 1.1 / (1 + np.sqrt(10) * h(p, t - 20)[0] ** (5 / 4))
        return [made - 10 * x / (1 + 40 * y), 100 * x / (1 + 40 * y) - 2.43 * y]

    def in_place(du, u, h, p, t):
        du[:] = f(u, lambda p, s: [h(p, s, idxs=1)], p, t)

    u0 = [1.05767027 / 3, 1.030713491 / 3]
    sol = de.solve(
        de.DDEProblem(in_place, u0, lambda p, t: u0, (0.0, 100.0), constant_lags=[20.0]), saveat=0.1
    )
    assert sol.engine == "builtin"
    assert_allclose(sol.u, by_steps(f, u0, lambda p, t: u0, 100, 20)(sol.t), atol=1e-4)


@pytest.mark.parametrize("lag", [1.0, 1e-4])
@pytest.mark.parametrize("named", [False, True])
def test_a_stiff_equation_gets_a_stiff_method(lag, named):
    method = de.MethodOfSteps(de.AutoTsit5(de.Rodas5P())) if named else None

    def f(u, h, p, t):
        return -1e6 * (u - np.sin(t) - (h(p, t - p) - np.sin(t - p)) / 3) + np.cos(t)

    prob = de.DDEProblem(f, 0.0, lambda p, t: np.sin(t), (0, 10), lag)
    sol = de.solve(prob, method, saveat=0.1)
    assert_allclose(sol.u, np.sin(sol.t), atol=1e-5)
    assert sol.stats.naccept < 1000


def test_growth_from_far_below_abstol():
    """Hutchinson's equation sinks to 1e-19, and is tame in the logarithm."""
    prob = de.DDEProblem(lambda u, h, p, t: 4 * u * (1 - h(p, t - 1)), 0.5, lambda p, t: 0.5, 30)
    sol = de.solve(prob, saveat=0.5)
    low = np.log([0.5])
    exact = by_steps(lambda u, h, p, t: 4 - 4 * np.exp(h(p, t - 1)), low, lambda p, t: low, 30, 1)
    assert_allclose(np.log(sol.u), exact(sol.t)[:, 0], atol=2e-3)


def test_growth_through_the_lag_alone():
    def f(u, h, p, t):
        return (t > 40) * 2 * h(p, t - 1) - u

    sol = de.solve(de.DDEProblem(f, 1.0, one, 140))
    rest = by_steps(lambda u, h, p, t: 2 * h(p, t - 1) - u, [1], lambda p, t: np.exp([-t]), 100, 1)
    assert_allclose(sol.final, np.exp(-40) * rest([100])[0, 0], rtol=1e-3)


def test_a_power_of_a_state_that_dies_out():
    def mackey_glass(u, h, p, t):
        x = h(p, t - p)
        return 0.05 * x / (1 + x**9.65) - u

    prob = de.DDEProblem(mackey_glass, 1.0, one, (0, 2000), 1.0)
    sol = de.solve(de.EnsembleProblem(prob, p=np.linspace(0.1, 30, 40)))
    assert_allclose(sol.final, 0, atol=1e-5)


def test_many_lags_in_a_network():
    n = 6
    lags = np.random.default_rng(0).uniform(0.5, 2, (n, n))

    def f(u, h, p, t):
        return [sum(np.sin(h(p, t - lags[i, j])[j] - u[i]) for j in range(n)) / n for i in range(n)]

    u0 = np.linspace(0, 2, n)
    sol = de.solve(de.DDEProblem(f, u0, lambda p, t: u0, 3), saveat=0.5)
    assert_allclose(sol.u, by_steps(f, u0, lambda p, t: u0, 3, 0.5)(sol.t), atol=1e-5)


def test_structured_complex_and_backward():
    def f(u, h, p, t):
        return {"z": 1j * h(p, t + 1)["z"], "x": h(p, t + 1)["x"]}

    u0 = {"z": 1 + 0j, "x": np.ones(2, complex)}
    sol = de.solve(de.DDEProblem(f, u0, lambda p, t: u0, (0, -2)))
    assert_allclose(sol(-2)["z"], 0.5 - 2j)
    assert_allclose(sol(-2)["x"], -0.5)


def test_a_history_that_outgrows_its_ring(device):
    prob = de.DDEProblem(lagging, 1.0, one, (0, 5), 1.0)
    lags = [0.2, 2.0]
    sol = de.solve(de.EnsembleProblem(prob, p=lags), de.Tsit5(), dtmax=0.005)
    assert_allclose(sol.final, [series(5, lag) for lag in lags], atol=1e-11)


def test_history_takes_room_for_the_lag_and_not_the_span(monkeypatch):
    monkeypatch.setattr("bridge.memory.budget", lambda: 50_000)
    prob = de.DDEProblem(lagging, 1.0, one, (0, 1000), 0.5, save_everystep=False, dtmax=0.01)
    assert de.solve(prob, de.Tsit5()).stats.naccept >= 100_000
    with pytest.raises(de.BridgeError, match="A lag reaches back over more than 128 steps"):
        de.solve(de.remake(prob, p=5.0), de.Tsit5())


def test_a_negative_lag_fails_that_member():
    prob = de.DDEProblem(lagging, 1.0, one, (0, 5), 1.0)
    with pytest.warns(de.SolveWarning, match="NegativeLag"):
        sol = de.solve(de.EnsembleProblem(prob, p=[1, -1e-3]), de.Tsit5(), saveat=0.25, **TIGHT)
    assert list(sol.retcodes) == [de.ReturnCode.Success, de.ReturnCode.NegativeLag]
    for method in (None, de.Rodas5P()):
        with pytest.warns(de.SolveWarning, match=r"t=1\S* with NegativeLag"):
            de.solve(de.DDEProblem(lambda u, h, p, t: -h(p, 2 * t - 1), 1.0, one, 3), method)


def test_a_lag_that_is_nan_fails():
    with pytest.warns(de.SolveWarning, match="Unstable"):
        de.solve(de.DDEProblem(lambda u, h, p, t: h(p, t - np.sqrt(p)), 1.0, one, 5, -1.0))


def test_a_branch_that_is_not_taken_may_look_ahead():
    prob = de.DDEProblem(lambda u, h, p, t: -h(p, t - p) if p > 0 else -u, 1.0, one, 1, -1.0)
    assert_allclose(de.solve(prob).final, np.exp(-1), rtol=1e-5)


def test_what_comes_with_the_driver(tmp_path):
    prob = de.jit32(de.DDEProblem(lagging, 1.0, one, (0, 5), 1.0))
    prob, method = pickle.loads(pickle.dumps((prob, de.MethodOfSteps(de.Tsit5()))))
    ensemble, times = de.EnsembleProblem(prob, p=[1.0, 0.5]), np.linspace(0, 5, 11)
    exact = np.array([series(times, 1), series(times, 0.5)])
    sol = pickle.loads(pickle.dumps(de.solve(ensemble, method)))
    assert sol.final.dtype == np.float32
    assert_allclose(sol[1](times), exact[1], atol=1e-4)
    stored = de.solve(ensemble, method, saveat=0.5, store=tmp_path / "study.zarr")
    assert_allclose(stored.u.values.squeeze(), exact, atol=1e-4)
    across = de.solve(ensemble, method, saveat=0.5, keep=de.AcrossTrajectories())
    assert_allclose(across.mean, exact.mean(axis=0), atol=1e-4)
    seen = de.solve(prob, method, saveat=0.5, observe=lambda u, p, t: 2 * u)
    assert_allclose(seen.u, 2 * exact[0], atol=2e-4)
    assert_allclose(de.solve(prob, method, keep=de.OverTime()).min, -0.5, atol=1e-4)


def test_a_new_history_is_not_taken_for_the_old():
    level = [1.0]
    prob = de.DDEProblem(lagging, 1.0, lambda p, t: level[0], (0, 1), 1.0)
    assert_allclose(de.solve(prob).final, 0, atol=1e-12)
    level[0] = 3.0
    assert_allclose(de.solve(prob).final, -2)
    assert_allclose(de.solve(de.remake(de.jit(prob), h=lambda p, t: 5.0)).final, -4)


def test_nvrtc_compiles_the_kernel():
    prob = de.DDEProblem(lambda u, h, p, t: h(p, t - u), 1.0, one, 1)
    nvrtc(de.kernel_source(prob, de.Tsit5(), target="cuda"))


def test_h_is_given_the_problems_own_p_where_the_history_reads_it():
    def solve(passed):
        def f(u, h, p, t):
            return h(passed(p), t - 1)

        return de.solve(de.DDEProblem(f, 0.0, lambda p, t: p[0], 1, [2.0, 5.0])).final

    assert_allclose([solve(np.asarray), solve(lambda p: (p[0], 0))], 2)
    with pytest.raises(de.BridgeError, match="another p"):
        solve(lambda p: (3 * p[0], p[1]))
    assert_allclose(
        de.solve(de.DDEProblem(lambda u, h, p, t: h(None, t - 1), 0, one, 1, 2.0)).final, 1
    )


def test_refusals():
    prob = de.DDEProblem(lagging, 1.0, one, (0, 5), 1.0)
    singular = de.ODEFunction(lagging, mass_matrix=np.diag([1, 0]))
    for message, call in {
        "DDEProblem cannot be differentiated": lambda: de.value_and_grad(lambda u, p: u[-1], prob),
        "a DDEProblem cannot be": lambda: de.solve(prob, wrt="p"),
        "takes a method for ODEs": lambda: de.MethodOfSteps(de.Tsit5),
        "h must give a result of shape": lambda: de.solve(de.remake(prob, h=zeros)),
        "mass_matrix": lambda: de.solve(de.DDEProblem(singular, [1, 1], zeros, 1, 1.0)),
    }.items():
        with pytest.raises(de.BridgeError, match=message):
            call()


@pytest.mark.parametrize("method", [None, de.Rodas5P()])
def test_a_start_beside_an_unstable_level_leaves_it_on_time(method):
    def f(u, h, p, t):
        return 4 * np.tanh(5 - h(p, t - 1)) - 2 * (u - 5)

    times, start = np.linspace(0, 60, 61), np.array([5 + 1e-5])
    exact = by_steps(f, start, lambda p, t: start, 60, 1)(times)
    sol = de.solve(de.DDEProblem(f, start, lambda p, t: start, 60), method, saveat=times)
    assert np.ptp(exact[-10:]) > 1
    assert_allclose(sol.u, exact, atol=2e-3)


def test_a_pulse_that_ends_a_rest_is_not_taken_for_a_mode():
    def f(u, h, p, t):
        return u * (1 - h(p, t - 1)) + np.exp(-((t - p) ** 2))

    early, late = (de.solve(de.DDEProblem(f, 1.0, one, t + 10, t)) for t in (5.0, 50.0))
    assert late.stats.nf < 2 * early.stats.nf
    assert_allclose(late.final, early.final, rtol=1e-4)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_a_share_comes_back_from_near_one(jit):
    def f(u, h, p, t):
        return [9 * u[0] * (1 - u[0]) * h(p, t - 1)[1], np.cos(t + 1)]

    prob = de.DDEProblem(f, [0.5, np.sin(1)], lambda p, t: [0.5, np.sin(t + 1)], 2 * np.pi)
    assert_allclose(de.solve(jit(prob)).final[0], 0.5, rtol=1e-3)


def test_a_tiny_concentration_acts_after_a_lag():
    def f(u, h, p, t):
        then = h(p, t - 3)[0]
        return [-u[0], then / (1e-11 + then)]

    sol = de.solve(de.DDEProblem(f, [1, 0], lambda p, t: [0, 0], 70))
    assert_allclose(sol.final[1], np.log(1e11), rtol=1e-5)


def test_a_lag_that_saturates_with_the_state():
    def f(u, h, p, t):
        return [1 - u[0], h(p, t - 1 - u[0] / (1 + u[0]))[0]]

    def reading(t):
        level = 1 + 3 * math.exp(-t)
        return 1 + 3 * math.exp(-max(t - 1 - level / (1 + level), 0))

    sol = de.solve(de.DDEProblem(f, [4, 0], lambda p, t: [4, 0], 8))
    assert_allclose(sol.final[1], quad(reading, 0, 8)[0], rtol=1e-5)
    assert sol.stats.nf < 1000


def test_an_effect_on_p_leaves_the_history_as_it_was(device):
    def double(integrator):
        integrator.p["supply"] = 2.0

    def f(u, h, p, t):
        return p["supply"] - h(p, t - 3) / 4

    prob = de.DDEProblem(f, 4.0, lambda p, t: 4 * p["supply"], 3, {"supply": 1.0})
    assert_allclose(de.solve(prob, callback=de.PresetTimeCallback([1], double)).final, 6)


def test_a_lag_that_is_zero_but_for_rounding():
    def f(u, h, p, t):
        return -h(p, t - p + 7 * (p / 7)) + 0 * h(p, t - p)

    prob = de.DDEProblem(f, 1.0, lambda p, t: 1.0, 2, 1.0)
    sol = de.solve(de.EnsembleProblem(prob, p=np.linspace(0.1, 2, 40)))
    assert_allclose(sol.final, np.exp(-2), rtol=1e-4)
