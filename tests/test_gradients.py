import warnings
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import special
from test_kernels import nvrtc

from bridge import de
from bridge.engines.builtin.targets import cuda_source
from bridge.engines.builtin.targets.cpu import CPUTarget
from bridge.gradients import loss as loss_module
from bridge.gradients import reverse

TIGHT = {"reltol": 1e-10, "abstol": 1e-12}
BOTH = pytest.mark.parametrize("mode", ["forward", "reverse"])


def differences(function, x, step=1e-4):
    """Central, of order 4."""
    x = np.asarray(x, float)

    def slope(h):
        return function(x + h) - function(x - h)

    return np.array([(8 * slope(h) - slope(2 * h)) / (12 * step) for h in step * np.eye(len(x))])


def flat(grad):
    return np.concatenate([np.ravel(grad.u0), np.ravel(grad.p)])


def check(loss, f, u0, tspan, p, alg=None, mode=None, **keywords):
    """Against finite differences of plain solves."""
    n, keywords = len(u0), {"save_everystep": False, **keywords}

    def value(x):
        prob = de.ODEProblem(f, x[:n], tspan, x[n:])
        return loss(de.solve(prob, alg, reltol=1e-13, abstol=1e-14, **keywords).u, x[n:])

    prob = de.ODEProblem(f, np.array(u0), tspan, np.array(p))
    found, grad = de.value_and_grad(loss, prob, alg, mode=mode, **TIGHT, **keywords)
    assert found == pytest.approx(value(np.array([*u0, *p])), rel=1e-7)
    np.testing.assert_allclose(flat(grad), differences(value, [*u0, *p]), rtol=1e-6, atol=1e-7)
    return grad


def last(u, p):
    return np.sum(u[-1])


def squares(u, p):
    return np.sum((u - 0.3) ** 2) + p[0] ** 2


def decay(u, p, t):
    return -p[0] * u


def predators(u, p, t):
    return [p[0] * u[0] - p[1] * u[0] * u[1] + 0.1 * np.sin(t), p[2] * u[0] * u[1] - u[1]]


@BOTH
def test_an_ensemble_against_the_closed_form(device, mode):
    k, u0 = np.linspace(0.1, 3, 37), np.linspace(1, 2, 37)
    prob = de.ODEProblem(decay, [1.0], (0, 2), [1.0])
    ensemble = de.EnsembleProblem(prob, u0=u0[:, None], p=k[:, None])
    value, grad = de.value_and_grad(last, ensemble, de.Tsit5(), mode=mode, batch_size=20, **TIGHT)
    assert (grad.mode, grad.device[:4]) == (mode, "cpu" if str(device) == "CPU()" else "cuda")
    np.testing.assert_allclose(value, u0 * np.exp(-2 * k), rtol=1e-8)
    np.testing.assert_allclose(grad.u0[:, 0], np.exp(-2 * k), rtol=1e-8)
    np.testing.assert_allclose(grad.p[:, 0], -2 * value, rtol=1e-8)


@pytest.mark.parametrize(
    ("mode", "alg"),
    [("forward", alg) for alg in (de.Tsit5(), de.Rodas5P())]
    + [("reverse", alg) for alg in (de.Tsit5(), de.DP5(), de.RK4(), de.Vern7(), de.Vern9())],
)
def test_methods_against_scipy(mode, alg):
    from scipy.integrate import solve_ivp

    times, x = np.linspace(0, 3, 8), [1.0, 0.7, 1.5, 1.0, 0.8]

    def value(x):
        path = solve_ivp(
            lambda t, u: predators(u, x[2:], t), (0, 3), x[:2], "DOP853", times, rtol=1e-13, atol=0
        )
        return squares(path.y.T, x[2:])

    prob = de.ODEProblem(predators, x[:2], (0, 3), x[2:])
    grad = de.value_and_grad(squares, prob, alg, mode=mode, saveat=times, **TIGHT)[1]
    np.testing.assert_allclose(flat(grad), differences(value, x), rtol=1e-6)


@pytest.mark.parametrize("alg", [de.Tsit5(), de.Vern7()])
def test_end_points_of_spans_that_differ(alg):
    spans = np.array([[0, 1.0], [0, -2], [1, 1], [0, 9]])
    ensemble = de.EnsembleProblem(de.ODEProblem(decay, [1.0], 1.0, [1.0]), tspan=spans)
    grad = de.value_and_grad(lambda u, p: u.sum(), ensemble, alg, mode="reverse", **TIGHT)[1]
    length = np.diff(spans)
    np.testing.assert_allclose(grad.u0, 1 + np.exp(-length), rtol=1e-8)
    np.testing.assert_allclose(grad.p, -length * np.exp(-length), rtol=1e-7)


@BOTH
def test_backwards_in_time_with_chosen_columns_and_stops(mode):
    keywords = {"saveat": 0.25, "save_idxs": [2], "tstops": [0.6]}
    check(squares, predators, [1.0, 0.7], (2, 0), [1.5, 1.0, 0.8], de.Tsit5(), mode, **keywords)


@BOTH
def test_fixed_steps_give_the_gradient_of_those_very_steps(mode):
    prob = de.ODEProblem(decay, [1.0], (0, 2), [1.0])
    grad = de.value_and_grad(last, prob, de.RK4(), mode=mode, adaptive=False, dt=0.5)[1]
    factor, slope = np.polyval([1 / 24, 1 / 6, 1 / 2, 1, 1], -0.5), 1 - 0.5 + 0.125 - 0.125 / 6
    np.testing.assert_allclose(flat(grad), [factor**4, -2 * factor**3 * slope], rtol=1e-13)


@BOTH
@pytest.mark.parametrize("forcing", [0.0, 1e-17])
def test_derivatives_are_accurate_where_the_state_is_at_rest(mode, forcing):
    def f(u, p, t):
        return 2 * u + p[0] * np.cos(30 * t)

    prob = de.ODEProblem(f, [0.0], 3.0, [forcing])
    grad = de.value_and_grad(last, prob, de.Tsit5(), mode=mode)[1]
    forced = (2 * np.exp(6) - 2 * np.cos(90) + 30 * np.sin(90)) / 904
    np.testing.assert_allclose(flat(grad), [np.exp(6), forced], atol=1e-3 * np.exp(6))


def test_reverse_gradients_do_not_depend_on_the_chunk(device):
    p = np.random.default_rng(0).uniform(0, 2, (40, 3))
    ensemble = de.EnsembleProblem(de.ODEProblem(predators, [1.0, 0.7], 3.0, p[0]), p=p)
    whole, parts = (
        de.value_and_grad(last, ensemble, de.Tsit5(), mode="reverse", batch_size=size)[1]
        for size in (40, 7)
    )
    np.testing.assert_array_equal(flat(whole), flat(parts))


def test_a_changed_constant_reaches_the_reverse_kernel():
    for rate in (2.5, 3.5):
        prob = de.ODEProblem(lambda u, p, t, rate=rate: -rate * p * u**3, [1.0], 1.0, 1.0)
        grad = de.value_and_grad(last, prob, de.Tsit5(), mode="reverse", **TIGHT)[1]
        np.testing.assert_allclose(flat(grad), np.array([1, -rate]) / (1 + 2 * rate) ** 1.5)


def test_checkpoints_change_nothing_and_strong_damping_is_no_trouble(device, monkeypatch):
    """Solved backwards, this state would grow by exp(2000)."""

    def f(u, p, t):
        return -p[0] * (u - p[1] * np.cos(t)) + (1.0 if t > 3 else 0.0)

    p = np.array([[200.0, 1.0], [20.0, 2.0], [90.0, -1.0]])
    ensemble = de.EnsembleProblem(de.ODEProblem(f, [1.0], 10.0, p[0]), p=p)
    keywords = {"saveat": 1.0, "tstops": [5.5], "reltol": 1e-9, "abstol": 1e-11}
    long = de.value_and_grad(squares, ensemble, de.Tsit5(), mode="reverse", **keywords)[1]
    monkeypatch.setattr(reverse, "MOST_TAPED", 4)
    short = de.value_and_grad(squares, ensemble, de.Tsit5(), mode="reverse", **keywords)[1]
    np.testing.assert_array_equal(flat(short), flat(long))
    forward = de.value_and_grad(squares, ensemble, de.Tsit5(), mode="forward", **keywords)[1]
    np.testing.assert_allclose(flat(long), flat(forward), rtol=1e-6, atol=1e-9)


def test_nvrtc_compiles_the_reverse_kernel(monkeypatch):
    programs, bound = [], CPUTarget.bound
    monkeypatch.setattr(CPUTarget, "bound", lambda *x: programs.append(x[1]) or bound(*x))
    prob = de.ODEProblem(predators, [1.0, 0.7], 1.0, [1.5, 1.0, 0.8])
    de.value_and_grad(last, prob, de.Tsit5(), mode="reverse")
    assert ".entry reverse" in nvrtc(cuda_source.render(programs[-1].write())[0])[0]


def test_stiff_kinetics():
    def robertson(u, p, t):
        a, b, c = 0.04 * p[0] * u[0], 3e7 * p[1] * u[1] ** 2, 1e4 * p[2] * u[1] * u[2]
        return [c - a, a - b - c, b]

    check(lambda u, p: u[-1, 0], robertson, [1.0, 1e-3, 0.1], 100.0, [1.0, 1.0, 1.0], de.Rodas5P())


def test_a_stiff_problem_with_many_inputs_and_no_method():
    rates = np.logspace(0, 7, 8)
    prob = de.ODEProblem(lambda u, p, t: rates * (p - u), np.zeros(8), 2.0, np.ones(8))
    grad = de.value_and_grad(last, prob, reltol=1e-8, abstol=1e-10)[1]
    np.testing.assert_allclose(grad.p, 1 - np.exp(-2 * rates), rtol=1e-6)


def test_a_stiff_trajectory_gets_a_reverse_kernel_of_its_own(monkeypatch):
    sizes, bound = [], reverse.Reverse.bound
    monkeypatch.setattr(reverse.Reverse, "bound", lambda *x: sizes.append(len(x[3])) or bound(*x))
    rates = np.linspace(0.1, 1, 7) * [[1], [1e7], [2]]
    prob = de.ODEProblem(lambda u, p, t: p * (1 - u), np.zeros(7), 2.0, rates[0])
    grad = de.value_and_grad(last, de.EnsembleProblem(prob, p=rates), reltol=1e-7)[1]
    np.testing.assert_allclose(grad.p, 2 * np.exp(-2 * rates), rtol=1e-4, atol=1e-9)
    assert sizes == [2, 1]


@BOTH
def test_only_the_inputs_of_wrt(mode):
    prob = de.ODEProblem(lambda u, p, t: p["b"] - p["k"] * u, 1.0, 2.0, {"k": 1.0, "b": 0.0})
    grad = de.value_and_grad(last, prob, de.Tsit5(), mode=mode, wrt=["k"], **TIGHT)[1]
    np.testing.assert_allclose([grad.u0, *grad.p.values()], [np.nan, -2 * np.exp(-2), np.nan])


def test_algebraic_equations():
    f = de.ODEFunction(lambda u, p, t: [-u[1], p[0] * u[0] - u[1]], mass_matrix=np.diag([1, 0]))
    prob = de.ODEProblem(f, [2.0, 0.0], 1.0, [0.5])
    grad = de.value_and_grad(lambda u, p: u[-1, 1], prob, de.Rodas5P(), **TIGHT)[1]
    np.testing.assert_allclose(flat(grad), np.exp(-0.5) * np.array([0.5, 0, 1]), atol=1e-8)


@dataclass
class Rates:
    k: float
    feed: np.ndarray
    label: str
    order: int


@BOTH
def test_gradients_have_the_structure_of_the_inputs(mode):
    def f(u, p, t):
        return {"a": -p.order * p.k * u["a"], "b": p.feed}

    prob = de.ODEProblem(f, {"a": 1, "b": np.zeros(2)}, 1.0, Rates(0.5, np.ones(2), "x", 2))
    _, grad = de.value_and_grad(
        lambda u, p: u["a"][-1] + u["b"][1] @ [1, 2], prob, mode=mode, saveat=0.5, **TIGHT
    )
    assert grad.u0["a"] == pytest.approx(np.exp(-1))
    assert (grad.p.k, grad.p.order) == pytest.approx((-2 * np.exp(-1), -0.5 * np.exp(-1)))
    np.testing.assert_allclose([grad.u0["b"], grad.p.feed], [[1, 2], [0.5, 1]])


def test_a_complex_state():
    prob = de.ODEProblem(lambda u, p, t: 1j * p * u, np.array([1 + 0j]), 1.0, 0.7)
    grad = de.value_and_grad(lambda u, p: u[-1, 0].real, prob, **TIGHT)[1]
    assert (grad.u0[0], grad.p) == pytest.approx((np.exp(-0.7j), -np.sin(0.7)))


@BOTH
def test_float32(mode):
    prob = de.jit32(de.ODEProblem(decay, [1.0], 2.0, [1.0]))
    grad = de.value_and_grad(last, prob, de.Tsit5(), mode=mode, reltol=1e-6)[1]
    assert grad.u0.dtype == np.float32
    np.testing.assert_allclose(flat(grad), np.exp(-2) * np.array([1, -2]), rtol=1e-4)


@BOTH
def test_a_failed_trajectory_has_nan(mode):
    prob = de.ODEProblem(lambda u, p, t: p * u**2, 1.0, 1.0, 0.5)
    with pytest.warns(de.SolveWarning, match=r"sol\[0\]"):
        value, grad = de.value_and_grad(
            last, de.EnsembleProblem(prob, p=np.array([5, 0.5])), de.Tsit5(), mode=mode, **TIGHT
        )
    assert grad.success.tolist() == [False, True]
    np.testing.assert_allclose([value, grad.p], [[np.nan, 2], [np.nan, 4]], rtol=1e-7)


# Jumps


def test_a_dose_time_held_in_p(device):
    def dose(integrator):
        integrator.u[0] += integrator.p["amount"]

    when = np.linspace(0.2, 1.7, 5)
    prob = de.ODEProblem(lambda u, p, t: -u, [0.0], 2.0, {"time": 1.0, "amount": 3.0})
    callback = de.PresetTimeCallback(lambda p: [p["time"]], dose)
    ensemble = de.EnsembleProblem(prob, p={"time": when})
    grad = de.value_and_grad(last, ensemble, de.Tsit5(), callback=callback, **TIGHT)[1]
    np.testing.assert_allclose(grad.p["time"], 3 * np.exp(when - 2), rtol=1e-8)
    np.testing.assert_allclose(grad.p["amount"], np.exp(when - 2), rtol=1e-8)


def infusion(u, p, t):
    return (p[0] if p[1] <= t < p[1] + p[2] else 0.0) - u


def stages(u, p, t):
    return u * (0.5 if t < p[0] else -1.0 if p[0] <= t < p[1] else p[2])


def pulses(u, p, t):
    return (p[0] if t % p[1] < p[2] else 0.0) - u


def coincident(u, p, t):
    return (1.0 if t > 2 * p[2] else 0.0) + (p[0] if t > p[1] + 0.1 else 0.0) - u


def schedule(u, p, t):
    return np.array([1.0, -2.0, 0.5])[np.searchsorted(np.array([p[2], p[1]]), t)] - p[0] * u


def seasons(u, p, t):
    return (1.0 if np.sin(4 * p[1] * t) > p[2] else p[0]) - u


def threshold(u, p, t):
    return [p[0] if u[0] < 1 + p[1] else p[2] * u[0]]


def staircase(u, p, t):
    return [p[0] + p[2] * np.floor(u[0] / p[1])]


def curved_time(u, p, t):
    return (p[0] if t * t > p[1] else p[2]) - u


def table_of_the_state(u, p, t):
    return [np.interp(u[0], [0.0, 1.5, 2.0, 9.0], [p[0], p[1], p[2], 0.0])]


@pytest.mark.parametrize(
    "f",
    [
        *(infusion, stages, pulses, coincident, schedule, seasons),
        *(threshold, staircase, curved_time, table_of_the_state),
    ],
)
def test_switches_that_move(f):
    p = [0.45, 0.7, 0.4] if f is stages else [1.3, 0.7, 0.4]
    check(squares, f, [1.0], 2.9, p, de.Tsit5(), saveat=[0.95, 2.9])


def test_a_switch_with_a_stiff_method_and_backwards():
    check(last, infusion, [1.0], 2.9, [1.3, 0.7, 0.4], de.Rodas5P())
    check(last, infusion, [1.0], (2.0, 0.0), [1.3, 0.7, 0.4], de.Tsit5())


def test_a_tank_that_runs_dry_forgets_how_full_it_was():
    prob = de.ODEProblem(lambda u, p, t: [-p if u[0] > 0 else 0.0, u[0]], [1.0, 0.0], 3.0, 0.5)
    grad = de.value_and_grad(last, prob, de.Tsit5(), **TIGHT)[1]
    np.testing.assert_allclose(flat(grad), [2, 1, -2], rtol=1e-6)


def test_sliding_along_a_switch_gives_no_gradient():
    prob = de.ODEProblem(lambda u, p, t: 1.0 if u < p else -1.0, 0.0, 1.01, 1.0)
    with pytest.warns(de.SolveWarning):
        assert np.isnan(de.value_and_grad(last, prob, de.Tsit5())[1].p)


@BOTH
def test_kinks_need_no_events(mode):
    def f(u, p, t):
        return [np.maximum(u[0] - p[0], 0) - (p[1] * (u[0] - 1) if u[0] > 1 else 0) + abs(u[0] - 2)]

    check(last, f, [0.2], 2.0, [0.5, 0.3], de.Tsit5(), mode)


def falling(u, p, t):
    return [u[1], -p[0]]


def bounce(integrator):
    integrator.u[1] *= -integrator.p[1]


def test_a_bouncing_ball():
    callback = de.ContinuousCallback(lambda u, t, integrator: u[0], bounce)
    check(squares, falling, [1.0, 0.2], 1.5, [9.8, 0.8], de.Tsit5(), callback=callback, saveat=0.3)


def test_the_state_at_a_terminating_event():
    callback = de.ContinuousCallback(lambda u, t, integrator: u[0], de.terminate_b)
    prob = de.ODEProblem(falling, [2.0, 0.0], (0, np.inf), [9.0])
    value, grad = de.value_and_grad(last, prob, de.Tsit5(), callback=callback, **TIGHT)
    np.testing.assert_allclose([value, *flat(grad)], [-6, -1.5, 0, -1 / 3], atol=1e-8)


def test_rows_beyond_a_terminating_event():
    callback = de.ContinuousCallback(lambda u, t, integrator: u[0], de.terminate_b)
    prob = de.ODEProblem(falling, [2.0, 0.0], 2.0, [9.0], callback=callback, saveat=0.5)
    grad = de.value_and_grad(lambda u, p: u[1, 0], prob)[1]
    np.testing.assert_allclose(flat(grad), [1, 0.5, -0.125])
    with pytest.warns(de.SolveWarning, match="loss is NaN"):
        de.value_and_grad(lambda u, p: np.sum(u - np.ones((5, 2))), prob)


@pytest.mark.parametrize("saving", [{}, {"saveat": 0.5}])
def test_a_loss_sees_what_a_terminating_event_leaves(saving):
    def land(integrator):
        integrator.u[1] *= -integrator.p[1]
        integrator.u[0] = integrator.t
        de.terminate_b(integrator)

    g, e = np.array([0.4, 1.5, 9.0]), 0.7  # The first does not land.
    prob = de.ODEProblem(falling, [2.0, 0.0], 2.0, [9.0, e])
    ensemble = de.EnsembleProblem(prob, p=np.column_stack([g, [e] * 3]))
    callback = de.ContinuousCallback(lambda u, t, integrator: u[0], land)
    value, grad = de.value_and_grad(last, ensemble, callback=callback, **saving, **TIGHT)
    time, lands = 2 / np.sqrt(g), g > 1
    np.testing.assert_allclose(value, np.where(lands, time * (1 + e * g), 2 - 4 * g))
    np.testing.assert_allclose(grad.p[:, 0], np.where(lands, time * (e - 1 / g) / 2, -4))
    np.testing.assert_allclose(grad.p[:, 1], lands * time * g)


def test_a_loss_is_traced_once_and_again_when_its_data_change(monkeypatch):
    traces, trace, data = [], loss_module.trace, np.array([1.0])
    monkeypatch.setattr(loss_module, "trace", lambda *x, **k: traces.append(x) or trace(*x, **k))

    def slope(k):
        prob = de.ODEProblem(decay, [1.0], 1.0, [k])
        return de.value_and_grad(lambda u, p: u[-1] @ data, prob, **TIGHT)[1].p[0]

    assert [slope(1.0), slope(2.0)] == pytest.approx(-np.exp([-1, -2]))
    assert len(traces) == 1
    data[0] = 3
    assert slope(1.0) == pytest.approx(-3 / np.e)


def test_effects_that_change_p_beside_switches():
    def f(u, p, t):
        return (2.0 if t > p[1] else 0.5) - p[0] * u

    def speed_up(integrator):
        integrator.p[0] *= 1 + integrator.u[0] * integrator.t

    callbacks = de.CallbackSet(
        de.PresetTimeCallback(lambda p: [p[1], p[1] + p[2]], speed_up),
        de.ContinuousCallback(lambda u, t, integrator: t - integrator.p[2], speed_up),
    )
    check(last, f, [1.0], 2.0, [0.6, 0.7, 0.4], de.Tsit5(), callback=callbacks)


# Steady states


def network(u, p, t):
    return p["w2"] @ np.tanh(p["w1"] @ np.asarray(u) ** 3 + p["b1"]) + p["b2"] - u


def test_a_network_at_rest_with_a_partitioned_state():
    rng = np.random.default_rng(1)
    shapes = {"w1": (50, 2), "b1": (50,), "w2": (2, 50), "b2": (2,)}
    p = {name: 0.2 * rng.standard_normal(shape) for name, shape in shapes.items()}

    def gradient(u0, p):
        prob = de.SteadyStateProblem(network, u0, p)
        return de.value_and_grad(lambda u, p: u[0] + u[1] ** 2, prob, de.DynamicSS(de.Tsit5()))

    def value(b2):
        u = np.zeros(2)
        for _ in range(200):
            u = u + network(u, p | {"b2": b2}, 0)
        return u[0] + u[1] ** 2

    plain = gradient(np.array([0.5, 0.0]), p)[1]
    parted = gradient(de.ArrayPartition([0.5], [0.0]), p)[1]
    for name in p:
        np.testing.assert_allclose(parted.p[name], plain.p[name], rtol=1e-12)
    np.testing.assert_allclose(plain.p["b2"], differences(value, p["b2"]), rtol=1e-8)
    assert isinstance(parted.u0, de.ArrayPartition)
    assert not np.any(parted.u0)


@BOTH
def test_an_ensemble_of_steady_states(device, mode):
    p = np.linspace(1, 9, 11)
    ensemble = de.EnsembleProblem(de.SteadyStateProblem(lambda u, p, t: p - u**2, 1.0, 1.0), p=p)
    value, grad = de.value_and_grad(lambda u, p: u * p, ensemble, de.DynamicSS(), mode=mode)
    np.testing.assert_allclose([value, grad.p], [p**1.5, 1.5 * p**0.5], rtol=1e-6)


def test_a_steady_state_that_depends_on_the_start():
    def exchange(u, p, t):
        return np.array([-1, 1]) * (p[0] * u[0] - p[1] * u[1])

    prob = de.SteadyStateProblem(exchange, [1.0, 2.0], [0.3, 0.7])
    grad = de.value_and_grad(lambda u, p: u[0], prob, de.DynamicSS(de.Tsit5()))[1]
    np.testing.assert_allclose(flat(grad), [0.7, 0.7, -2.1, 0.9], rtol=1e-5)


def test_the_end_of_an_epidemic():
    prob = de.SteadyStateProblem(
        lambda u, p, t: [-p * u[0] * u[1], p * u[0] * u[1] - u[1]], [0.99, 0.01], 2.0
    )
    spared, grad = de.value_and_grad(lambda u, p: u[0], prob, de.DynamicSS(de.Tsit5()))
    assert grad.p == pytest.approx((spared - 1) / (1 / spared - 2), rel=1e-5)


# Refusals

DOSE = de.PresetTimeCallback([0.5], bounce)
WATCH = de.DiscreteCallback(lambda u, t, integrator: u[0] < 0, bounce)


@pytest.mark.parametrize(
    ("f", "keywords", "message"),
    [
        (falling, {"mode": "sideways"}, "mode must be"),
        (falling, {"mode": "reverse", "alg": de.BDF()}, "explicit method"),
        (falling, {"mode": "reverse", "callback": DOSE}, "callbacks"),
        (lambda u, p, t: u * np.sign(u[0]), {"mode": "reverse"}, "condition on the state"),
        (falling, {"callback": WATCH}, "DiscreteCallback"),
        (falling, {"save_everystep": True}, "Give saveat"),
        (falling, {"saveat": lambda p: [p[1]]}, "saveat is a function"),
        (falling, {"trajectories": 3}, "EnsembleProblem"),
        (falling, {"rtol": 1e-3}, "reltol"),
        (falling, {"loss": lambda u, p: u[-1]}, "one real number"),
        (lambda u, p, t: sum(u for _ in range(int(p[0]))), {}, r"p\[0\] is used as a count"),
    ],
)
def test_refusals(f, keywords, message):
    prob = de.ODEProblem(f, [1.0, 0.0], 1.0, [2.0, 0.5, 0.1])
    with pytest.raises(de.BridgeError, match=message):
        de.value_and_grad(**{"loss": last, "prob": prob, **keywords})


def test_an_sde_is_refused():
    with pytest.raises(de.BridgeError, match="SDEProblem"):
        de.value_and_grad(last, de.SDEProblem(decay, decay, [1.0], 1.0, [1.0]))


def test_softplus_and_xlogy_of_a_parameter_and_a_state_that_are_zero():
    def f(u, p, t):
        return [
            0,
            np.logaddexp(0, p + u[0]) + special.xlogy(p, np.e**0.5 + u[0]),
        ]

    prob = de.ODEProblem(f, [0.0, 0], 1, 0.0)
    grad = de.value_and_grad(lambda u, p: u[-1, 1], prob, mode="forward")[1]
    np.testing.assert_allclose([grad.p, grad.u0[0]], [1, 0.5])


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_loss_that_takes_the_root_of_a_first_row_of_zero(mode):
    prob = de.ODEProblem(lambda u, p, t: p, 0.0, 1, 4.0)
    grad = de.value_and_grad(lambda u, p: np.sqrt(u).sum(), prob, mode=mode)[1]
    assert (grad.u0, grad.p) == (np.inf, pytest.approx(1 / 4))


def test_a_loss_may_interpolate_over_the_solution():
    """A tank fills to 1 at t = 1 / p, and after t = 3 it drains."""
    times = np.linspace(0, 5, 21)
    prob = de.ODEProblem(lambda u, p, t: p if t < 3 else -0.5, 0.0, 5, 0.7, saveat=times)

    def loss(u, p):
        return np.interp(1, u, times)

    value, grad = de.value_and_grad(loss, prob)
    np.testing.assert_allclose([value, grad.p], [1 / 0.7, -1 / 0.7**2])
    with warnings.catch_warnings(action="ignore"):
        both = de.value_and_grad(loss, de.EnsembleProblem(prob, p=[0.7, 0.6]))[0]
    assert np.isnan(both).tolist() == [False, True]  # The second passes 1 twice.
