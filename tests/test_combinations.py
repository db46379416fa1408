"""Features where they meet, against closed forms."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad

from bridge import cuda, de


def test_a_dict_state_at_several_times_has_u_and_t_and_stacks():
    prob = de.ODEProblem(lambda u, p, t: {"x": 1, "v": [2, 3]}, {"x": 0, "v": [0, 0]}, 2)
    sol = de.solve(prob, saveat=[1, 2])
    found = sol([1, 2])
    assert_allclose(found.u["v"], [[2, 3], [4, 6]])
    assert_array_equal(found.t, [1, 2])
    assert type(pickle.loads(pickle.dumps(found))) is dict
    assert_allclose(de.stack(sol.u), [[1, 2], [2, 4], [3, 6]])
    with pytest.raises(AttributeError, match="A pickle"):
        _ = pickle.loads(pickle.dumps(sol)).prob


def test_complex_states_have_summaries():
    rates = np.array([1 + 3j, 2 + 1j, 3 + 2j])
    ensemble = de.EnsembleProblem(de.ODEProblem(lambda u, p, t: p, 0j, 1, 1j), p=rates)
    assert_allclose(de.EnsembleSummary(de.solve(ensemble, saveat=[1])).med.u, [2 + 2j])
    across = {"saveat": [1], "keep": de.AcrossTrajectories()}
    sol = de.solve(ensemble, observe=lambda u, p, t: abs(u), **across)
    assert_allclose(sol.mean, [abs(rates).mean()])
    with pytest.raises(de.BridgeError, match="observe="):
        de.solve(ensemble, **across)


@pytest.mark.parametrize(
    "members", [de.grid(k=[1.0, 2.0]), {"k": [1.0, 2.0]}], ids=["grid", "rows"]
)
def test_one_number_at_events_is_drawn_against_the_swept_input(members):
    ax = pytest.importorskip("matplotlib.figure").Figure().add_subplot()
    prob = de.ODEProblem(lambda u, p, t: [1, p["k"]], [0, 0], 2.5, {"k": 1.0})
    keep = de.AtEvents(de.PeriodicCallback(lambda integrator: None, 1), 2, lambda u, p, t: u[1])
    de.solve(de.EnsembleProblem(prob, p=members), keep=keep).plot(ax=ax)
    assert ax.get_xlabel() == "k"
    assert_allclose(ax.lines[0].get_xydata(), [[1, 1], [1, 2], [2, 2], [2, 4]])


def test_a_loss_indexes_a_partition_by_time_as_a_solution_does():
    spring = de.SecondOrderODEProblem(lambda v, x, p, t: -p * x, 0.0, 1.0, 2, 1.0)
    value, grad = de.value_and_grad(lambda u, p: u[-1].x[1] + u[0, 0], spring, saveat=[1, 2])
    assert value == pytest.approx(np.cos(2) - np.sin(1), rel=1e-5)
    assert grad.p == pytest.approx(-np.sin(2) - (np.sin(1) + np.cos(1)) / 2, rel=1e-5)


def test_the_mode_is_the_one_that_gave_the_gradient():
    def exchange(u, p, t):  # With no leak, the total is conserved.
        return [u[1] - u[0] - p * (u[0] - 1), u[0] - u[1]]

    prob = de.SteadyStateProblem(exchange, [3.0, 1.0], 0.0)
    assert de.value_and_grad(lambda u, p: u[0], prob, wrt="u0")[1].mode == "forward"
    both = de.EnsembleProblem(prob, p=[0.0, 1.0])
    grad = de.value_and_grad(lambda u, p: u[0], both, wrt="u0")[1]
    assert grad.mode == "reverse, forward"
    assert_allclose(grad.u0, [[0.5, 0.5], [0, 0]], atol=1e-5)


def test_a_loop_with_a_tolerance_that_float32_cannot_meet():
    def kepler(u, e, t):
        angle, step = t, 1.0
        while abs(step) > 1e-12:
            step = (angle - e * np.sin(angle) - t) / (1 - e * np.cos(angle))
            angle -= step
        return np.cos(angle)

    sol = de.solve(de.jit32(de.ODEProblem(kepler, 0.0, 2 * np.pi, 0.4)), maxiters=500)
    assert sol.final == pytest.approx(-0.4 * np.pi, rel=1e-4)


def test_a_delay_inside_quad_is_refused_with_a_way_out():
    def f(u, h, p, t):
        return -quad(lambda s: h(p, t - s), 0.5, 1)[0]

    with pytest.raises(de.BridgeError, match="sum over fixed lags"):
        de.solve(de.DDEProblem(f, 1.0, lambda p, t: 1.0, 2), engine="builtin")


def test_positive_domain_lets_noise_take_a_root():
    cir = de.SDEProblem(lambda u, p, t: 0.4 - u, lambda u, p, t: np.sqrt(u), 0.4, 2)
    how = {"trajectories": 2000, "seed": 1, "dtmax": 0.005, "saveat": [2]}
    sol = de.solve(de.EnsembleProblem(cir), callback=de.PositiveDomain(), **how)
    assert sol.success.all() and sol.final.min() >= 0
    assert sol.final.mean() == pytest.approx(0.4, abs=0.04)


@pytest.mark.parametrize(
    "condition",
    [
        lambda u, t, integrator: np.interp(u, [0, 1, 3], [-2, -1, 1]),
        lambda u, t, integrator: u - 2 if t > 0.5 else -1,
        lambda u, t, integrator: np.floor(u) - 1.5,
        lambda u, t, integrator: np.floor(u / 2) - 1,
        lambda u, t, integrator: 3 - u if t > 2 / integrator.p else -1,
    ],
    ids=["table", "late", "across", "onto", "time"],
)
def test_a_gradient_through_a_condition_with_jumps(condition):
    prob = de.ODEProblem(lambda u, p, t: p, 0.0, 3, 1.25)
    stop = de.ContinuousCallback(condition, de.terminate_b)
    sol = de.solve(prob, callback=stop, observe=lambda u, p, t: t, wrt="p")
    assert_allclose([sol.u[-1], sol.jacobian[-1, 0]], [2 / 1.25, -2 / 1.25**2])


def test_a_knot_that_is_given_twice_makes_a_gradient_jump():
    prob = de.ODEProblem(lambda u, p, t: p * np.interp(u, [0, 1, 1, 9], [1, 1, 2, 2]), 0.0, 1, 1.5)
    value, grad = de.value_and_grad(lambda u, p: u[-1], prob)
    assert_allclose([value, grad.p], [2, 2], rtol=1e-4)  # u = 2 p - 1


def halvings(x):
    count = 0
    while x > 0.25:
        x, count = x / 2, count + 1
    return count


@pytest.mark.parametrize(
    ("g", "on_time"),
    [
        (lambda x: 2.0 * (np.maximum(x - 1, 0) > 0), False),
        (lambda x: [1, 3, 2][int(np.clip(2 * x - 1, 0, 2))], False),
        (lambda x: 1 + (np.interp(x, [0.5, 1, 1.5], [0, 1, 0]) > 0), False),
        (lambda x: 2.0 * (np.clip(x, 0.5, 1.2) == x), False),
        (lambda x: 2.0 if max(x - 1, 0) else 0.5, True),
        (lambda x: np.arctan(1 / (x - 1.05)), False),
        (halvings, False),
    ],
    ids=["excess", "index", "table", "equal", "truth", "pole", "rounds"],
)
def test_a_gradient_through_a_jump_that_is_spelled_indirectly(g, on_time):
    def f(u, p, t):
        return [1, g(p + (t if on_time else u[0]))]

    sol = de.solve(de.ODEProblem(f, [0, 0], 2.1, 0.125), wrt="p")
    assert sol.jacobian[-1, 1, 0] == pytest.approx(g(2.225) - g(0.125), abs=1e-4)


def test_a_gradient_through_a_switch_that_an_event_leaves_the_state_on():
    def infused(u, p, t):  # The second counts the time with any drug in the body.
        return [2.0 * (t > p), 1.0 * (u[0] > 0)]

    sol = de.solve(de.ODEProblem(infused, [0, 0], 3, 1.25), wrt="p")
    assert_allclose(sol.jacobian[-1, :, 0], [-2, -1])

    def reset(integrator):
        integrator.u[0] = 0

    def phase(u, p, t):
        return [p, np.sign(u[0]), np.floor(2 * u[0])]

    wrap = de.ContinuousCallback(lambda u, t, integrator: u[0] - 1, reset)
    sol = de.solve(de.ODEProblem(phase, [0.25, 0, 0], 2, 1.0), wrt="p", callback=wrap)
    assert_allclose(sol.jacobian[-1, :, 0], [2, 0, -1], atol=1e-9)  # The last is 1 / p.


@pytest.mark.parametrize(
    ("inflow", "present"),
    [
        (lambda clock, t, lag: np.maximum(t - lag, 0), lambda x: x > 0),
        (lambda clock, t, lag: -(max(t - lag, 0) ** 1.5), lambda x: -np.sign(x)),
        (lambda clock, t, lag: np.maximum(clock - lag, 0), lambda x: x != 0),
        (lambda clock, t, lag: 1.0 * (clock > lag), lambda x: x > 0),
    ],
    ids=["ramp", "power", "kink", "jump"],
)
def test_a_gradient_through_a_switch_that_is_left_slowly(inflow, present):
    def f(u, lag, t):
        return [1, inflow(u[0], t, lag), u[1] - u[2], present(u[2]) - u[3]]

    lags = np.geomspace(0.01, 2.5, 256)
    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, [0, 0, 0, 1], 3, 1.0), p=lags), wrt="p")
    assert_allclose([x.jacobian[-1, 3, 0] for x in sol], -np.exp(lags - 3), rtol=5e-5)


@pytest.mark.parametrize(
    ("rate", "function"),
    [
        (lambda x: 0 if x == 0 else 1 / (1 + x), lambda x: 1 / (1 + x)),
        (lambda x: np.cos(x) if x else 3, lambda x: np.cos(x) - 3),
        (lambda x: 1 if x == 0 else np.sin(x) / x, lambda x: np.sin(x) / x - 1),
        (lambda x: 0 if x == 0 else np.sin(x) / x, lambda x: np.sin(x) / x),
    ],
    ids=["equal", "truth", "filled in", "guarded"],
)
def test_a_gradient_through_a_special_case_at_zero(rate, function):
    """A later start takes time from the end, where u[0] is 2, and spends it at 0."""
    prob = de.ODEProblem(lambda u, lag, t: [max(t - lag, 0), rate(u[0])], [0, 0], 3, 1.0)
    grad = de.value_and_grad(lambda u, p: u[-1, 1], prob)[1]
    assert grad.p == pytest.approx(-function(2), rel=1e-4)


def test_a_gradient_by_the_lag_of_a_dose_that_passes_through_transit(device):
    def f(u, lag, t):
        return [-2 * u[0], 2 * (u[0] - u[1]), 2 * u[1] - u[2], 1.0 * (u[2] > 0)]

    def dose(integrator):
        integrator.u[0] += 5

    _, grad = de.value_and_grad(
        lambda u, p: u[-1][3],
        de.EnsembleProblem(de.ODEProblem(f, [0, 0, 0, 0], 3, 1.0), p=[0.5, 1.25]),
        None,
        cuda.EnsembleGPUKernel(device),
        callback=de.PresetTimeCallback(lambda lag: [lag], dose),
    )
    assert_allclose(grad.p, -1, rtol=1e-5)
    assert_allclose(grad.u0, [[0, 0, 0, 1]] * 2, atol=1e-9)


def test_a_gradient_through_a_tank_that_runs_dry_and_is_slowly_filled():
    def f(u, lag, t):
        return [max(t - lag, 0) if t > 1 else -1.0 * (u[0] > 0), 1.0 * (u[0] > 0)]

    sol = de.solve(de.ODEProblem(f, [0.5, 0], 3, 1.25), wrt="p")
    assert sol.jacobian[-1, 1, 0] == pytest.approx(-1, rel=1e-5)


@pytest.mark.parametrize(
    ("test", "slope"),
    [
        (lambda c, t: np.maximum(c - t, 0) * t > 0, 1),
        (lambda c, t: max(c - 3 * t, 0) ** 2 != 0, 1 / 3),
        (lambda c, t: max(3 * t - c, 0) ** 2 > 0, -1 / 3),
    ],
    ids=["enters", "touches", "leaves"],
)
def test_a_gradient_through_a_test_of_time_with_a_plateau(test, slope):
    prob = de.ODEProblem(lambda u, c, t: 1.0 * test(c, t), 0.0, 3, 1.0)
    members = de.EnsembleProblem(prob, p=np.linspace(1.1, 1.9, 16))
    assert_allclose(de.value_and_grad(lambda u, p: u[-1], members)[1].p, slope, rtol=1e-5)
    with pytest.raises(de.BridgeError, match="Use forward mode"):
        de.value_and_grad(lambda u, p: u[-1], prob, mode="reverse")


@pytest.mark.parametrize("method", [None, de.BDF()], ids=str)
def test_an_algebraic_variable_may_jump_at_a_level_of_the_state(method):
    def tank(u, p, t):
        level, outflow = u
        return [1 - outflow, outflow - 0.25 * np.floor(level) - (0.1 if level > 0.5 else 0)]

    prob = de.ODEProblem(de.ODEFunction(tank, mass_matrix=np.diag([1, 0])), [0, 0], 2)
    sol = de.solve(prob, method, saveat=[0.7, 2])
    assert_allclose(sol.u, [[0.68, 0.1], [1 + 0.65 * (1.5 - 0.5 / 0.9), 0.35]], rtol=1e-4)


def test_a_condition_on_an_algebraic_variable_fires_once_at_each_crossing():
    def follow(u, p, t):
        return [np.cos(t), np.sinh(5 * u[1]) - 10 * u[0]]

    prob = de.ODEProblem(de.ODEFunction(follow, mass_matrix=np.diag([1, 0])), [0, 0], 30)
    level = de.ContinuousCallback(lambda u, t, integrator: u[1] - np.arcsinh(5) / 5, None)
    right = np.pi * (2 * np.arange(5)[:, None] + [1 / 6, 5 / 6]).ravel()
    assert_allclose(de.solve(prob, keep=de.AtEvents(level, 30)).t, right, atol=1e-4)


def test_an_effect_that_turns_an_algebraic_variable_back_fires_once():
    def turn(integrator):
        integrator.p[0] *= -1

    def halve(integrator):
        integrator.u[0] = 0.625
        de.terminate_b(integrator)

    f = de.ODEFunction(lambda u, p, t: [p[0], u[1] ** 3 + u[1] - u[0]], mass_matrix=np.diag([1, 0]))
    walls = de.ContinuousCallback(lambda u, t, integrator: (u[1] - 1) * (u[1] + 0.5), turn)
    callbacks = [walls, de.PresetTimeCallback([9], halve)]
    sol = de.solve(de.ODEProblem(f, [0, 0], 10, [1.0]), callback=callbacks, saveat=[8.5])
    assert_allclose([sol.u[0, 0], *sol.final], [0.75, 0.625, 0.5], rtol=1e-4)


@pytest.mark.parametrize("on_time", [True, False])
def test_an_algebraic_variable_that_jumps_across_a_condition_fires_it(device, on_time):
    def relay(u, p, t):
        return [1, u[1] - ((t if on_time else u[0]) % 1 > 0.7)]

    prob = de.ODEProblem(de.ODEFunction(relay, mass_matrix=np.diag([1, 0])), [0, 9], 2.5)
    fuse = de.AtEvents(de.ContinuousCallback(lambda u, t, integrator: u[1] - 0.5, None), 9)
    sol = de.solve(
        de.EnsembleProblem(prob), None, cuda.EnsembleGPUKernel(device), trajectories=1, keep=fuse
    )
    assert_allclose(sol[0].t, [0.7, 1, 1.7, 2], atol=1e-4)


def test_a_condition_on_time_alone_needs_no_dtmax_for_an_sde():
    def wipe(integrator):
        integrator.u = 0

    paths = de.EnsembleProblem(de.SDEProblem(lambda u, p, t: 0, lambda u, p, t: 1, 0.0, 2))
    late = de.DiscreteCallback(lambda u, t, integrator: t == 1.7, wipe)
    sol = de.solve(paths, callback=late, trajectories=2000, seed=1, saveat=[2])
    assert sol.final.var() == pytest.approx(0.3, rel=0.1)
