"""Gradients where f is not smooth: closed forms, and generated models against differences."""

import math
import random

import numpy as np
import pytest
from scipy.integrate import quad
from test_gradients import TIGHT, flat, last

from bridge import de
from bridge.gradients import reverse

STEPS = {  # each is a below the level, and b above it
    "masks": lambda x, level, a, b: a * (x < level) + b * (x >= level),
    "gap": lambda x, level, a, b: a * (x < level) + b * (3 * x > 3 * level),
    "squares": lambda x, level, a, b: a * (x * x <= level * level) + b * (x - level > 0),
    "equal": lambda x, level, a, b: 9.0 if x == level else a if x < level else b,
    "sign": lambda x, level, a, b: (a + b + (b - a) * np.sign(x - level)) / 2,
    "abs": lambda x, level, a, b: (a + b + (b - a) * (x - level) / abs(x - level)) / 2,
    "flipped": lambda x, level, a, b: (a + b + (b - a) * abs(level - x) / (x - level)) / 2,
    "root": lambda x, level, a, b: (a + b + (b - a) * (x - level) / np.sqrt((x - level) ** 2)) / 2,
    "ramp": lambda x, level, a, b: a + (b - a) * np.maximum(x - level, 0) / (x - level),
    "power": lambda x, level, a, b: (a + b + (b - a) * (x - level) * abs(x - level) ** -1) / 2,
    "heaviside": lambda x, level, a, b: a + (b - a) * np.heaviside(x - level, 0.5),
    "floor": lambda x, level, a, b: a * (x < level) + b * np.clip(np.floor(x / level), 0, 1),
}


@pytest.mark.parametrize("spelling", STEPS)
def test_a_threshold_is_one_surface_however_it_is_spelled(spelling):
    def f(u, p, t, step=STEPS[spelling]):
        return step(u, *p)

    u0, level, a, b = np.random.default_rng(0).uniform([0, 1, 0.7, 2], [0.5, 1.3, 1, 3], (24, 4)).T
    level[::2] = 1
    prob = de.ODEProblem(f, 0.1, 2.0, [1.0, 0.7, 3.0])
    ensemble = de.EnsembleProblem(prob, u0=u0, p=np.column_stack([level, a, b]))
    grad = de.value_and_grad(last, ensemble, de.Tsit5(), reltol=1e-9)[1]
    wait = (level - u0) / a
    right = [b / a, 1 - b / a, b * wait / a, 2 - wait]
    np.testing.assert_allclose([grad.u0, *grad.p.T], right, rtol=1e-6)


def test_equal_thresholds_keep_their_own_shares():
    def f(u, p, t):
        return [1, 2.0 * (u[0] > p[0]), 3.0 * (u[0] > p[1]) + 5.0 * (t * t > p[2])]

    prob = de.ODEProblem(f, [0.0, 0.0, 0.0], 2.0, [1.0, 1.0, 1.0])
    grad = de.value_and_grad(last, prob, **TIGHT)[1]
    np.testing.assert_allclose(flat(grad), [6, 1, 1, -2, -3, -2.5])


def test_a_stop_and_a_crossing_that_differ_by_rounding():
    def f(u, p, t):
        return STEPS["floor"](1 + np.sin(3 * t), p, 1, 2)

    levels = np.linspace(1.01, 1.99, 200)
    ensemble = de.EnsembleProblem(de.ODEProblem(f, 0.0, 2.0, 1.2), p=levels)
    grad = de.value_and_grad(last, ensemble, de.Tsit5(), **TIGHT)[1]
    np.testing.assert_allclose(grad.p, -2 / 3 / np.sqrt(1 - (levels - 1) ** 2))


def test_an_event_on_the_surface_of_a_switch():
    callback = de.ContinuousCallback(lambda u, t, integrator: u[0] - 1, de.terminate_b)
    prob = de.ODEProblem(lambda u, p, t: [5.0 if u[0] >= 1 else p, 1], [0.0, 0.0], 9.0, 1.0)
    p = np.linspace(0.3, 3, 24)
    grad = de.value_and_grad(last, de.EnsembleProblem(prob, p=p), callback=callback, **TIGHT)[1]
    np.testing.assert_allclose(grad.p, -1 / p**2)


SHARES = {
    "equal": lambda a, n: 0 if n == 0 else a / n,
    "either": lambda a, n: 0 if n == 0 or a == 0 else a / n,
    "nan": lambda a, n: np.nan_to_num(np.divide(a, n)),
    "finite": lambda a, n: np.where(np.isfinite(np.divide(a, n)), np.divide(a, n), 0),
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("spelling", SHARES)
def test_a_guard_against_zero_jumps_where_a_rest_ends(spelling):
    def f(u, p, t):
        inflow = max(t - p[0], 0)
        return [p[1] * inflow, inflow, SHARES[spelling](u[0], u[0] + u[1])]

    prob = de.ODEProblem(f, np.zeros(3), 3.0, [1.0, 3.0])
    sol = de.solve(prob, de.Tsit5(), wrt="p")
    np.testing.assert_allclose(sol.jacobian[-1, 2], [-3 / 4, 2 / 16], rtol=1e-4)


def test_reverse_mode_leaves_a_guard_to_forward_mode_only_where_it_holds():
    def f(u, p, t):
        return [p[1] * max(t - p[0], 0), u[2] / u[0] if u[0] else 0, max(t - p[0], 0)]

    prob = de.ODEProblem(f, np.zeros(3), 3.0, [1.0, 2.0])
    ensemble = de.EnsembleProblem(prob, u0=[[0, 0, 0], [2, 0, 1]])
    grad = de.value_and_grad(lambda u, p: u[-1, 1], ensemble, mode="reverse", wrt=[0])[1]
    assert grad.mode == "reverse, forward"
    np.testing.assert_allclose(grad.p[:, 0], [-0.5, 0], atol=1e-5)


def test_an_equality_that_is_crossed_makes_no_jump():
    """Just beside 0, this formula is all rounding."""

    def rate(x):
        return 0 if x == 0 else (np.exp(x) - 1 - x) / x

    prob = de.ODEProblem(lambda u, p, t: [0.7, rate(u[0])], [-1.0, 0.0], 3.0)
    slope = de.solve(prob, wrt="u0").jacobian[-1, 1, 0]
    assert slope == pytest.approx((rate(1.1) - rate(-1)) / 0.7, rel=1e-5)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_shortcut_for_one_value_keeps_its_slope(mode):
    def f(u, p, t):
        forcing = p[0] * t if p[0] else 0
        power = u[0] * u[0] if p[1] == 2 else u[0] ** p[1]
        chosen = u[1] if p[2] == 1 else 5 * u[1]  # equal only by accident
        return [0, 0, forcing + power + chosen + (0 if u[1] == 0 else 3 * u[1])]

    prob = de.ODEProblem(f, [3.0, 0.0, 0.0], 1.0, [0.0, 2.0, 1.0])
    grad = de.value_and_grad(lambda u, p: u[-1, 2], prob, mode=mode)[1]
    np.testing.assert_allclose(flat(grad), [6, 4, 1, 0.5, 9 * np.log(3), 0], atol=1e-8)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_limit_that_is_written_out_has_the_slope_of_its_neighbours(mode):
    """Near their special values these are t - k t² / 2, and a t exp(-b t) (1 - (a - b) t / 2)."""

    def f(u, p, t):
        k, a, b = p
        grown = (1 - np.exp(-k * t)) / k if k else t
        if a - b == 0:
            return [grown + 2 * a * t * np.exp(-a * t)]
        return [grown + 2 * a / (a - b) * (np.exp(-b * t) - np.exp(-a * t))]

    prob = de.ODEProblem(f, [0.0], 1.0, [0.0, 1.0, 1.0])
    grad = de.value_and_grad(lambda u, p: u[-1, 0], prob, mode=mode, **TIGHT)[1]
    first, second = 1 - 2 / math.e, 2 - 5 / math.e  # the integrals of t exp(-t) and t² exp(-t)
    np.testing.assert_allclose(flat(grad), [1, -1 / 6, 2 * first - second, -second], rtol=1e-6)


def newton(x):
    root = 1.0
    while abs(root * root - 1 - x) > 1e-12:
        root = (root + (1 + x) / root) / 2
    return root


def picard(x):
    w = 0.0
    for _ in range(40):
        if abs(x - 0.5 * np.tanh(w) - w) < 1e-11:
            break
        w = x - 0.5 * np.tanh(w)
    return w


def slow_picard(x):
    w, last = 0.0, 1.0
    while abs(w - last) > 1e-11:
        w, last = x - 0.9 * np.tanh(w), w
    return w


def briggs(x):
    """The logarithm of 1 + x. Its count of rounds matters, unlike an iteration's."""
    root, power = 1 + x, 1.0
    while abs(root - 1) > 1e-7:
        root, power = np.sqrt(root), 2 * power
    return (root - 1) * power


FLAT_AT_ZERO = {  # as they are written; with their slopes there
    "band": (lambda x: x / np.expm1(x) if abs(x) > 1e-12 else 1, -1 / 2),
    "one side": (lambda x: (3**x - 1) / x if x > 1e-9 else np.log(3), np.log(3) ** 2 / 2),
    "isclose": (lambda x: 1 if np.isclose(x, 0) else np.log1p(x) / x, -1 / 2),
    "masked": (lambda x: np.where(x == 0, 1, np.expm1(x) / np.where(x == 0, 1, x)), 1 / 2),
    "double root": (lambda x: (np.exp(x) - 1 - x) / x**2 if x else 0.5, 1 / 6),
    "two poles": (lambda x: 1 / np.tanh(x) - 1 / x if abs(x) > 1e-6 else 0, 1 / 3),
    "power": (lambda x: (1 + x) ** (1 / x) if x else math.e, -math.e / 2),
    "skipped": (lambda x: 3 * x if abs(x) > 1e-12 else 0, 3),
    "wide": (lambda x: 3 * x if abs(x) > 0.1 else 0, 0),
    "guard": (lambda x: (1 + x * x) / x if abs(x) > 1e-9 else 0, 0),
    "newton": (newton, 1 / 2),
    "picard": (picard, 1 / 1.5),
    "slow picard": (slow_picard, 1 / 1.9),
    "briggs": (briggs, 1),
}


@pytest.mark.parametrize("name", FLAT_AT_ZERO)
def test_a_band_or_a_right_guess_has_the_slope_of_the_function(name):
    g, slope = FLAT_AT_ZERO[name]
    prob = de.ODEProblem(lambda u, p, t: 2 * t * g(p), 0.0, 1.0, 0.0)
    for mode in ("forward", "reverse"):
        grad = de.value_and_grad(lambda u, p: u[-1], prob, mode=mode)[1]
        assert grad.p == pytest.approx(slope, rel=1e-6)
    prob = de.ODEProblem(lambda u, p, t: [g(u[1]), 0], [0.0, 0.0], 1.0)
    assert de.solve(prob, wrt="u0").jacobian[-1, 0, 1] == pytest.approx(slope, rel=1e-6)


def test_a_steady_state_at_which_a_guess_is_right():
    prob = de.SteadyStateProblem(lambda u, p, t: p + 1 - u - newton(u), 0.0, 0.0)
    assert de.value_and_grad(lambda u, p: u, prob)[1].p == pytest.approx(1 / 1.5)


def test_a_limit_that_is_out_of_reach_has_no_slope():
    def f(u, p, t):
        return p[1] * (np.sin(np.sqrt(p[0]) * t) / np.sqrt(p[0]) if p[0] else t)

    with pytest.warns(de.SolveWarning, match="some inputs are NaN"):
        sol = de.solve(de.ODEProblem(f, 0.0, 1.0, [0.0, 1.0]), wrt="p")
    np.testing.assert_allclose(sol.jacobian[-1], [np.nan, 0.5])


def test_a_secant_iteration_is_no_narrow_feature():
    def f(u, p, t):
        a, b = 2.0, 1.0
        while abs(miss := b * b - 1 - p * t) > 1e-12:
            a, b = b, b - miss * (b - a) / (miss - (a * a - 1 - p * t))
        return b

    prob = de.ODEProblem(f, 1.0, 1.0, 3.0)  # the integral of sqrt(1 + p t)
    assert de.solve(prob).final == pytest.approx(1 + 14 / 9, rel=1e-5)
    assert de.solve(prob, wrt="p").jacobian[-1] == pytest.approx(2 / 3 - 14 / 27, rel=1e-5)


HILLS = {
    "powers": lambda c, n, half: c**n / (half**n + c**n),
    "ratio": lambda c, n, half: 1 / (1 + (half / c) ** n),
    "logarithm": lambda c, n, half: 1 - 1 / (1 + np.exp(n * np.log(c / half))),
}


@pytest.mark.parametrize("spelling", HILLS)
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_root_of_a_state_that_starts_at_zero(spelling, mode):
    hill, p = HILLS[spelling], np.array([1.0, 0.7, 3.0])

    def area(rate, *rest):
        return quad(lambda t: hill(rate * t, *rest), 0, 2, epsabs=1e-13, epsrel=1e-13)[0]

    prob = de.ODEProblem(lambda u, p, t: [p[0], hill(u[0], p[1], p[2])], np.zeros(2), 2.0, p)
    grad = de.value_and_grad(lambda u, p: u[-1, 1], prob, mode=mode, reltol=1e-8, abstol=1e-12)[1]
    right = [(area(*p + h) - area(*p - h)) / 2e-5 for h in 1e-5 * np.eye(3)]
    np.testing.assert_allclose(flat(grad), [hill(2, *p[1:]), 1, *right], rtol=1e-4)


@pytest.mark.parametrize("clamp", [lambda h: h, lambda h: max(h, 0)], ids=["plain", "clamped"])
def test_a_tank_that_runs_dry(clamp):
    """The integral of its level is 1 / (3 p)."""

    def f(u, p, t):
        return [-p * np.sqrt(4 * clamp(u[0])), u[0]]

    sol = de.solve(de.ODEProblem(f, [1.0, 0.0], 3.0, 0.5), wrt="p", reltol=1e-8, abstol=1e-10)
    np.testing.assert_allclose(sol.jacobian[-1, :, 0], [0, -4 / 3], atol=1e-5)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_sigmoid_whose_exponential_overflows(mode):
    prob = de.ODEProblem(lambda u, p, t: 1 / (1 + np.exp(1e4 * (p - t))), 0.0, 3.0, 1.1)
    grad = de.value_and_grad(last, prob, mode=mode, reltol=1e-8, abstol=1e-10)[1]
    assert (grad.mode, grad.p) == (mode, pytest.approx(-1, rel=1e-5))


def test_an_infinite_derivative_is_nan_and_leaves_the_others():
    def f(u, p, t):
        return [p[0] if t > p[1] else 0.0, u[0] ** p[2]]

    prob = de.ODEProblem(f, [0.0, 0.0], 2.0, [1.0, 1.0, 0.7])
    with pytest.warns(de.SolveWarning, match="may be infinite"):
        grad = de.value_and_grad(lambda u, p: u[-1, 1], prob, reltol=1e-8, abstol=1e-9)[1]
    np.testing.assert_allclose(flat(grad), [np.nan, 1, 0.7 / 1.7, -1, -1 / 1.7**2], rtol=1e-4)


def test_reverse_mode_across_many_switches_on_time():
    """There are so many steps that blocks are solved again."""
    prob = de.ODEProblem(lambda u, p, t: p + (1 if math.cos(t * t) > 0 else -1), 0.0, 30.0, 1.0)
    ensemble = de.EnsembleProblem(prob, p=np.linspace(0, 2, 9))
    grad = de.value_and_grad(last, ensemble, mode="reverse", reltol=1e-3)[1]
    np.testing.assert_allclose(grad.p, 30)


@pytest.mark.parametrize("method", ["Tsit5", "Rodas5P"])
@pytest.mark.parametrize("sign", [1, -1])
def test_reverse_mode_across_switches_that_move(device, method, sign, monkeypatch):
    """Blocks are solved again, and two stops lie within rounding of a switch."""

    def f(u, p, t):
        return sign * ((p[0] if p[1] <= sign * t < p[2] else 0) - u)

    monkeypatch.setattr(reverse, "MOST_TAPED", 4)
    p = np.array([[2, 0.3, 1.2], [1, 0.9, 1.7], [3, 0.5, 2.5]])
    stops = sign * np.nextafter([0.3, 1.2], [1, 0])
    ensemble = de.EnsembleProblem(de.ODEProblem(f, 0.0, (0, 2.0 * sign), p[0]), p=p)
    options = {"mode": "reverse", "tstops": stops, "reltol": 1e-8, "abstol": 1e-10}
    grad = de.value_and_grad(last, ensemble, getattr(de, method)(), **options)[1]
    on, off = np.exp(np.minimum(p[:, 1:], 2) - 2).T
    right = np.transpose([off - on, -p[:, 0] * on, p[:, 0] * off * (p[:, 2] < 2)])
    np.testing.assert_allclose(grad.p, right, atol=1e-6)


def generated(seed, moving, spellings):
    """Two states and five parameters. What is `moving` with them: "nothing", "times" or "all".

    The first state always rises, so nothing slides along a threshold in it.
    """
    chance, anything = random.Random(seed), moving == "all"

    def number(low, high):
        value, slot = (
            chance.uniform(low, high),
            None if moving == "nothing" else chance.randrange(5),
        )
        return lambda p: value if slot is None else value * p[slot]

    def switch():
        step, level = STEPS[spellings[int(chance.random() * len(spellings))]], number(0.4, 1.6)
        arguments = [lambda u, t: t, lambda u, t: t * t, lambda u, t: 1 + np.sin(3 * t)]
        on_state = [lambda u, t: u[0], lambda u, t: u[0] + t / 3, lambda u, t: np.exp(u[0]) / 2]
        if moving == "times":  # One that moves unevenly is watched as those on the state are.
            arguments = [lambda u, t: t, lambda u, t: 2.5 - t, lambda u, t: 2 * (t % 0.9)]
        argument = chance.choice(arguments + 2 * on_state * anything)
        a, b, j, k = chance.uniform(0.3, 1), chance.uniform(1, 2), *chance.sample(range(5), 2)
        return lambda u, p, t: step(argument(u, t), level(p), a * p[j], b * p[k])

    rise, drive, loss = switch(), switch(), switch()

    def f(u, p, t):
        return [rise(u, p, t) * (1 + np.sin(u[1]) / 4), drive(u, p, t) - loss(u, p, t) * u[1]]

    def kick(integrator):
        integrator.u[1] += integrator.p[3] * np.cos(integrator.u[0] + integrator.t)

    def jump(integrator):
        integrator.u[0] += 0.2 * integrator.p[4]

    time, height = number(0.3, 1.5), number(0.5, 1.5)
    callbacks = [
        de.PresetTimeCallback(lambda p: [time(p)], chance.choice([kick, jump])),
        de.ContinuousCallback(lambda u, t, integrator: u[0] - height(integrator.p), kick),
    ]
    return f, chance.sample(callbacks, chance.randrange(3) * anything)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("moving", ["nothing", "times", "all"])
def test_generated_models_against_differences(seed, moving):
    f, callbacks = generated(seed, moving, ["masks"])
    x = np.array([0.1, 0.5, *np.random.default_rng(seed).uniform(0.8, 1.2, 5)])
    prob = de.ODEProblem(f, x[:2], 2.0, x[2:], saveat=[0.77, 2.0], callback=callbacks)
    rows = x + 1e-5 * np.vstack([np.eye(7), -np.eye(7)])
    ensemble = de.EnsembleProblem(prob, u0=rows[:, :2], p=rows[:, 2:])
    paths = de.solve(ensemble, de.Tsit5(), reltol=1e-12, abstol=1e-12).array
    right = np.subtract(*np.sum(paths**2, axis=(1, 2)).reshape(2, 7)) / 2e-5
    f = generated(seed, moving, list(STEPS))[0]
    prob = de.ODEProblem(f, x[:2], 2.0, x[2:], saveat=[0.77, 2.0], callback=callbacks)
    for mode in ["forward"] if moving == "all" else ["forward", "reverse"]:
        grad = de.value_and_grad(lambda u, p: np.sum(u**2), prob, de.Tsit5(), mode=mode, **TIGHT)[1]
        np.testing.assert_allclose(flat(grad), right, rtol=1e-4, atol=1e-4, err_msg=mode)


@pytest.mark.parametrize(("mode", "jit"), [("forward", de.jit), ("reverse", de.jit32)])
def test_a_switch_on_the_state_that_is_smoothed_very_little(mode, jit):
    prob = de.ODEProblem(lambda u, p, t: [1, np.tanh((u[0] - p[0]) / p[1])], [0.0, 1], 10, [3, 1.0])
    rows = np.c_[np.linspace(2, 8, 16), np.geomspace(1e-2, 1e-10, 16)]
    ensemble = de.EnsembleProblem(jit(prob), p=rows)
    grad = de.value_and_grad(lambda u, p: u[-1, 1], ensemble, mode=mode, wrt=[0])[1]
    np.testing.assert_allclose(grad.p[:, 0], -2, rtol=1e-2)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_an_infusion_whose_lag_is_zero(mode):
    prob = de.ODEProblem(lambda u, p, t: (p[0] <= t < p[0] + p[1]) - u, 0.0, 3, [0.0, 1.0])
    options = {"mode": mode, "saveat": [0, 0.5, 3]}
    grad = de.value_and_grad(lambda u, p: u.sum(), prob, **options)[1]
    np.testing.assert_allclose(grad.p, np.exp(-2) - np.array([np.exp(-0.5) + np.exp(-3), 0]), 1e-4)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_many_steep_rises_behind_a_matrix(mode):
    """Each state is the time, so each rise takes 2 from the integral per unit of its delay."""
    mixing = np.full((10, 10), 0.01) + 0.9 * np.eye(10)

    def f(u, p, t):
        return [*np.ones(10), np.sum(np.tanh((mixing @ u[:10] - p) / 1e-7))]

    prob = de.ODEProblem(f, np.zeros(11), 10.0, np.linspace(1, 9, 10))
    grad = de.value_and_grad(lambda u, p: u[-1, -1], prob, mode=mode, wrt="p")[1]
    np.testing.assert_allclose(grad.p, -2, rtol=1e-3)


@pytest.mark.parametrize("on_time", [False, True])
def test_a_rise_that_float32_blurs(on_time):
    def f(u, p, t):
        return [1, (t - p) / (abs(t - p) + 1e-5) if on_time else np.tanh((u[0] - p) / 1e-5)]

    prob = de.jit32(de.ODEProblem(f, [0.0, 1], 10.0, 3.0))
    ensemble = de.EnsembleProblem(prob, p=np.linspace(2, 8, 64))
    grad = de.value_and_grad(lambda u, p: u[-1, 1], ensemble, mode="reverse", wrt="p")[1]
    np.testing.assert_allclose(grad.p, -2, rtol=1e-2)


def test_a_rise_that_no_clock_resolves_has_no_gradient():
    prob = de.ODEProblem(lambda u, p, t: [1, np.tanh(1e20 * (u[0] - p))], [0.0, 1], 10, np.pi)
    with pytest.warns(de.SolveWarning, match="DtLessThanMin"):
        assert np.isnan(de.value_and_grad(last, prob)[1].p)


SMOOTH_AT_ZERO = {  # each has the slope 1 there
    "signed": lambda x: np.sign(x) * np.log1p(abs(x)),
    "power": lambda x: np.sign(x) * abs(x) ** (1 + 0 * x),
    "split": lambda x: max(x, 0) + min(x, 0),
    "elu": lambda x: np.maximum(0, x) + np.minimum(0, np.exp(x) - 1),
    "clips": lambda x: np.clip(x, 0, 5) + np.clip(x, -5, 0),
    "sizes": lambda x: 2 * max(0, x) - abs(-3 * x) / 3,
    "three ways": lambda x: np.sin(x) if x > 0 else np.tan(x) if x < 0 else 0,
}


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_smooth_functions_of_kinked_parts_at_zero(mode):
    """Friction at rest, the last, has no slope by its strength."""

    def f(u, p, t):
        smooth = [g(x) for g, x in zip(SMOOTH_AT_ZERO.values(), p, strict=False)]
        return [0, sum(smooth) + SMOOTH_AT_ZERO["elu"](u[0]) + np.sign(p[-2]) * p[-1]]

    prob = de.ODEProblem(f, [0.0, 0.0], 1.0, np.zeros(len(SMOOTH_AT_ZERO) + 2))
    np.testing.assert_allclose(
        flat(de.value_and_grad(last, prob, mode=mode)[1]), [2, *[1] * 8, 0, 0]
    )


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_an_inflow_of_zero_passes_through_dry_tanks(mode):
    """Both are dry long before the end, so the basin gets all that flows in."""

    def f(u, p, t):
        upper, lower = np.sqrt(max(u[2], 0)), 3 * np.sqrt(u[1]) if u[1] > 0 else 0
        return [lower, upper - lower, p - upper]

    prob = de.ODEProblem(f, [0.0, 0.5, 1.0], 6.0, 0.0)
    grad = de.value_and_grad(lambda u, p: u[-1, 0], prob, mode=mode, wrt="p")[1]
    assert grad.p == pytest.approx(6, rel=1e-4)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_rest_that_a_lag_of_zero_ends(mode):
    """The last state grows at 1 / 2 from then on. Reverse mode takes the second spelling only."""

    def f(u, p, t):
        rate = (u[0] > 0) / 2 if mode == "forward" else u[0] / u[1] if u[1] else 0
        return [t >= p, 2 * (t >= p), rate]

    prob = de.ODEProblem(f, np.zeros(3), 3, 0.0)
    grad = de.value_and_grad(lambda u, p: u[-1, 2], prob, mode=mode, wrt="p")[1]
    assert grad.p == pytest.approx(-0.5, rel=1e-5)


@pytest.mark.parametrize("power", [0.8, 1.5])
def test_a_power_that_ends_at_a_moving_time(power):
    prob = de.ODEProblem(lambda u, p, t: max(0, p - t) ** power, 0.0, 5, 2.0)
    assert de.solve(prob, wrt="p").jacobian[-1].item() == pytest.approx(2**power, rel=1e-4)


@pytest.mark.parametrize("rate", [-0.3, 0.3])
def test_a_stock_that_runs_out_while_it_decays_or_grows(rate):
    def f(u, p, t):
        taken = p if u[0] > 0 else 0
        return [rate * u[0] - taken, taken]

    takes = np.linspace(0.5, 3, 6)
    ensemble = de.EnsembleProblem(de.ODEProblem(f, [1, 0], 150, 1.0), p=takes)
    sol = de.solve(ensemble, saveat=[150], wrt="p")
    lasts = -np.log1p(-rate / takes) / rate
    np.testing.assert_allclose(sol.array[:, 0], np.c_[0 * takes, takes * lasts], atol=1e-5)
    np.testing.assert_allclose(sol.jacobian[:, 0, 1, 0], lasts - 1 / (takes - rate), atol=1e-4)
    np.testing.assert_allclose(sol.jacobian[:, 0, 0, 0], 0, atol=1e-4)


def test_the_time_at_which_a_tank_runs_dry_has_a_slope_only_at_a_level_above_zero():
    prob = de.ODEProblem(lambda u, p, t: [-p * np.sqrt(max(u[0], 0)), 1], [9.0, 0], 20, 1.5)

    def slope(level):
        stop = de.ContinuousCallback(lambda u, t, _: u[0] - level, de.terminate_b)
        return de.value_and_grad(lambda u, p: u[-1][1], prob, callback=stop)[1].p

    assert slope(1e-6) == pytest.approx(-2 * (3 - 1e-3) / 1.5**2, rel=1e-2)
    with pytest.warns(de.SolveWarning):
        assert np.isnan(slope(0))
    timed = de.ContinuousCallback(lambda u, t, _: u[0] * (u[1] - 1), de.terminate_b)
    gradient = de.value_and_grad(lambda u, p: u[-1][0], prob, callback=timed)[1]
    assert gradient.p == pytest.approx(-2.25, rel=1e-4)
