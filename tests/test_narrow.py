"""Narrow features of random place and width, on shifted and rescaled clocks, against closed forms.

BRIDGE_TEST_DRAWS=2000 makes a long run, with every shape under every method.
"""

import math
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.special import erf, expit, gammaln, i0e

from bridge import de
from bridge.graph import discontinuities, nodes
from bridge.graph.enclosures import Enclosure, Line, Range
from bridge.graph.evaluate import evaluate
from bridge.graph.features import Features
from bridge.graph.ops import OPS
from bridge.solving.model import jitted_or_traced

LONG = "BRIDGE_TEST_DRAWS" in os.environ
DRAWS = int(os.environ.get("BRIDGE_TEST_DRAWS", "24"))
ROOT_PI = math.sqrt(math.pi)


def squared_again(x):
    y = np.maximum(1 - x * x / 64, 0)
    for _ in range(6):
        y = y * y
    return y


# Each is an even bump in x, with its area. It is below a thousandth of its peak beyond |x| = 50.
SHAPES = {
    "gaussian": (lambda x: np.exp(-(x**2)), ROOT_PI),
    "two tanh": (lambda x: np.tanh(5 * (x + 1)) - np.tanh(5 * (x - 1)), 4),
    "two logistic": (lambda x: expit(x + 1) * expit(1 - x), 2 / (1 - math.exp(-2))),
    "two erf": (lambda x: erf(x + 1) - erf(x - 1), 4),
    "sech": (lambda x: 1 / np.cosh(x) ** 2, 2),
    "rational": (lambda x: 1 / (1 + x**2) ** 3, 3 * math.pi / 8),
    "cusp": (lambda x: np.exp(-abs(x)), 2),
    "box": (lambda x: 1.0 * (x * x < 1), 2),
    "window": (lambda x: 1.0 if -1 < x < 1 else 0.0, 2),
    "product": (lambda x: np.heaviside((x + 1) * (1 - x), 0), 2),
    "rounded": (lambda x: 1.0 * (np.rint(x) == 0), 1),
    "cap": (lambda x: max(0, 1 - x * x), 4 / 3),
    "ramps": (lambda x: np.clip(x + 1, 0, 1) - np.clip(x, 0, 1), 1),
    "table": (lambda x: np.interp(x, [-9, -5, -1, 0, 1, 5, 9], [0, 0, 0, 1, 0, 0, 0]), 1),
    "flat top": (lambda x: np.exp(-(x**10)), 2 * math.gamma(1.1)),
    "squares": (squared_again, 8 * ROOT_PI * math.gamma(65) / math.gamma(65.5)),
    "hypot": (lambda x: np.hypot(x, 1) ** -5, 4 / 3),
    "dome": (lambda x: np.sqrt(1 - x * x) if x * x < 1 else 0.0, math.pi / 2),
    "slope of tanh": (lambda x: 1 - np.tanh(x) ** 2, 2),
    "slope of logistic": (lambda x: expit(x) * (1 - expit(x)), 1),
}
METHODS = [None, de.Vern7(), de.Rodas5P(), de.DP5(), de.Vern9(), de.Rodas4(), de.Rosenbrock23()]


def cases(every=1, start=0):
    """The quick run takes some of the shapes, each with one method."""
    pairs = [(name, METHODS[k % len(METHODS)]) for k, name in enumerate(SHAPES)][start::every]
    pairs = [(name, x) for name in SHAPES for x in METHODS] if LONG else pairs
    return pytest.mark.parametrize(("name", "method"), pairs, ids=str)


def draw(seed, narrowest=1e-7):
    """Spans in both directions, and for each a centre and a width."""
    rng = np.random.default_rng(seed)
    length = 10 ** rng.uniform(-6, 6, DRAWS) * rng.choice([-1, 1], DRAWS)
    start = length * rng.choice([0, 0, -0.5, 3], DRAWS)
    centre = start + length * rng.uniform(0.1, 0.9, DRAWS)
    width = abs(length) * 10 ** rng.uniform(math.log10(narrowest), -3, DRAWS)
    return np.column_stack([start, start + length]), np.column_stack([centre, width])


def solve(f, u0, spans, p, method=None, jit=de.jit, **keywords):
    prob = jit(de.ODEProblem(f, u0[0], spans[0], p[0]))
    sol = de.solve(de.EnsembleProblem(prob, u0=u0, p=p, tspan=spans), method, **keywords)
    assert sol.success.all()
    return sol


def clocks(spans, level=1.0):
    return np.column_stack([spans[:, 0], np.full(len(spans), level)])


def gained(sol, spans, level=1.0):
    return (sol.final[:, 1] - level) * np.sign(spans[:, 1] - spans[:, 0])


def check_pulse(name, method, clock, level, **draws):
    (shape, area), (spans, p) = SHAPES[name], draw(len(name), **draws)

    def f(u, p, t):
        return [1, shape((clock(u, t) - p[0]) / p[1]) / (p[1] * area)]

    for reltol, allowed in ((1e-3, 2e-2), (1e-6, 3e-4)):
        sol = solve(f, clocks(spans, level), spans, p, method, reltol=reltol)
        assert_allclose(gained(sol, spans, level), 1, rtol=allowed)


@cases(2)
def test_a_pulse_in_time(name, method):
    # Each whole number is a stop, where the rounding is of time.
    check_pulse(name, method, lambda u, t: t, 0.0, narrowest=1e-4 if name == "rounded" else 1e-7)


@cases(2, 1)
def test_a_window_in_the_state(name, method):
    check_pulse(name, method, lambda u, t: u[0], 1.0)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_on_every_device_and_in_both_precisions(device, jit):
    spans, p = draw(1, 1e-4)

    def f(u, p, t):
        table = SHAPES["table"][0]((u[0] - p[0]) / p[1])
        return [1, (np.exp(-(((t - p[0]) / p[1] + 30) ** 2)) / ROOT_PI + table) / p[1]]

    assert_allclose(gained(solve(f, clocks(spans), spans, p, jit=jit), spans), 2, rtol=2e-2)


def test_conditions_summaries_and_noise_on_every_device(device):
    test_a_narrow_condition("box", de.Tsit5(), True)
    test_a_narrow_function_over_time("window", de.Tsit5(), True)
    test_a_pulse_that_passes_through_matrices()
    test_pulses_in_the_drift_and_the_noise_of_an_sde()


@cases(6, 1)
@pytest.mark.parametrize("in_time", [True, False])
def test_a_narrow_condition(name, method, in_time):
    (shape, _), (spans, p) = SHAPES[name], draw(2)

    def condition(u, t, integrator):
        centre, width = integrator.p
        return shape(((t if in_time else u[0]) - centre) / width) - 0.4 * shape(0.0)

    def count(integrator):
        integrator.u[1] += 1

    callback = de.ContinuousCallback(condition, count)
    sol = solve(lambda u, p, t: [1, 0], clocks(spans, 0), spans, p, method, callback=callback)
    assert (sol.final[:, 1] == 2).all()


@cases(6, 2)
@pytest.mark.parametrize("in_time", [True, False])
def test_a_narrow_function_over_time(name, method, in_time):
    (shape, area), (spans, p) = (
        SHAPES[name],
        draw(3, 1e-4 if name == "rounded" and in_time else 1e-7),
    )
    keep = de.OverTime(lambda u, p, t: shape(((t if in_time else u[0]) - p[0]) / p[1]))
    sol = solve(lambda u, p, t: [1, 0], clocks(spans), spans, p, method, keep=keep, reltol=1e-3)
    assert_allclose(abs(sol.integral), area * p[:, 1], rtol=3e-3)
    assert_allclose(sol.max, shape(0.0), rtol=3e-3)


def test_a_train_of_pulses():
    def f(u, p, t):
        return [1, np.sin(np.pi * t / 10) ** p[0] + np.exp(p[0] * (np.cos(t * np.pi / 5) - 1))]

    n, spans = np.array([10.0, 100, 1e4, 1e6]), np.tile([0.0, 200], (4, 1))
    sol = solve(f, clocks(spans), spans, n[:, None], reltol=1e-5)
    mean = np.exp(gammaln(n / 2 + 0.5) - gammaln(n / 2 + 1)) / ROOT_PI + i0e(n)
    assert_allclose(gained(sol, spans), 200 * mean, rtol=2e-3)


def test_a_state_that_only_just_enters_a_region():
    # A throw peaks at 1, and spends 2 sqrt(depth) above 1 - depth.
    depth, spans = np.logspace(-8, -2, 20), np.tile([0.0, 2.9], (20, 1))
    u0 = np.tile([0.0, 1, 2], (20, 1))

    def f(u, p, t):
        return [u[2], (u[0] > 1 - p) / np.sqrt(p), -2]

    assert_allclose(gained(solve(f, u0, spans, depth, reltol=1e-3), spans), 2, rtol=1e-2)


def test_a_pulse_that_passes_through_matrices():
    rng = np.random.default_rng(4)
    mass, mix = np.eye(12) + 0.1 * rng.random((12, 12)), rng.random((12, 12))
    centres = rng.uniform(1, 99, 12)

    def f(u, p, t):
        pulses = np.exp(-(((t - centres) / 1e-3) ** 2)) / (1e-3 * ROOT_PI)
        return np.linalg.solve(mass * p, mix @ pulses)

    sol = de.solve(de.ODEProblem(f, np.ones(12), 100, 1.0), de.Tsit5(), reltol=1e-6)
    assert_allclose(sol.final, 1 + np.linalg.solve(mass, mix.sum(1)), atol=1e-4)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_gradient_through_a_pulse(mode):
    def f(u, p, t):
        return p[0] * np.exp(-(((t - 61.3) / 1e-3) ** 2)) / (1e-3 * ROOT_PI) - p[1] * u

    prob, left = de.ODEProblem(f, 1.0, 100, [2.0, 0.01]), np.exp(-0.387)
    found = de.value_and_grad(lambda u, p: u[-1], prob, mode=mode, saveat=[100], reltol=1e-7)
    assert_allclose(found[1].p, [left, -2 * 38.7 * left - 100 / np.e], rtol=1e-4)


def test_pulses_in_the_drift_and_the_noise_of_an_sde():
    def pulse(t, centre):
        return np.exp(-(((t - centre) / 1e-3) ** 2)) / (1e-3 * ROOT_PI)

    prob = de.SDEProblem(
        lambda u, p, t: pulse(t, 31.7), lambda u, p, t: 0.1 * pulse(t, 77.7) ** 0.5, 1.0, 100
    )
    sol = de.solve(de.EnsembleProblem(prob), trajectories=2000, seed=0, save_everystep=False)
    assert_allclose([sol.final.mean(), sol.final.std()], [2, 0.1], rtol=0.05)


@pytest.mark.parametrize("name", ["gaussian", "window"])
def test_the_time_that_a_noisy_path_spends_in_a_window(name):
    # With unit drift, the local time at a level has the mean 1, and is exponential if it is narrow.
    shape, area = SHAPES[name]

    def f(u, p, t):
        return [1, shape((u[0] - 11.7) / 0.01) / (0.01 * area)]

    prob = de.SDEProblem(f, lambda u, p, t: [p, 0], [0, 1.0], 50, 1.0)
    ensemble = de.EnsembleProblem(prob, p=np.repeat([1e-3, 1], 400))
    steady, rough = de.solve(ensemble, seed=0).final[:, 1].reshape(2, -1) - 1
    assert_allclose(steady, 1, rtol=0.05)
    assert_allclose([rough.mean(), rough.std()], 1, rtol=0.15)


def test_a_noisy_path_does_not_pass_a_thin_wall():
    def force(u, p, t):
        x = (u - 0.3) / 0.01
        return 20 * x * np.exp(-x * x) / 0.01  # of a potential 10 exp(-x**2), or 20 kT

    prob = de.SDEProblem(force, lambda u, p, t: 1, 0.0, 1)
    assert de.solve(de.EnsembleProblem(prob), trajectories=50, seed=0).final.max() < 0.3


@pytest.mark.parametrize(
    "f",
    [
        lambda u, p, t: [0, np.sin(t / 99) ** 2 + np.cos(t / 99) ** 2 - 1 + 1e-3, 0],
        lambda u, p, t: [30, 30, 1.0 * (u[0] - u[1] < 0.99) + 1.0 * (u[0] - u[1] > 1.01)],
        lambda u, p, t: [30, 0, np.exp(-((u[0] - 30 * t) ** 2))],
    ],
)
def test_what_cancels_costs_few_steps(f):
    sol = de.solve(de.ODEProblem(f, [2.0, 1, 1], 1000), de.Tsit5(), reltol=1e-6)
    assert sol.success and sol.stats.naccept + sol.stats.nreject < 40


def test_plain_models_are_not_watched():
    (x, y), (k,) = nodes.variables("u", 2), nodes.variables("p", 1)
    plain = [x * y - k, x / (k + x), nodes.apply("sin", x - y), nodes.apply("exp", -k / y)]
    assert not Features([*plain, x / nodes.apply("pow", x * x + y * y, 1.5)], 2)


@pytest.mark.parametrize(
    "op", [name for name in OPS if name not in ("and", "or", "not", "eq", "ne")]
)
def test_an_enclosure_holds_every_value(op):
    rng = np.random.default_rng(0)
    x = nodes.variables("x", 3)
    ranges = zip(nodes.variables("low", 3), nodes.variables("high", 3), strict=True)
    bounds = [Range(*ends) for ends in ranges]
    given = {v: (b, Line(b.middle, nodes.ZERO, b.width)) for v, b in zip(x, bounds, strict=True)}
    args = [nodes.apply("lt", x[2], 0), *x[:2]] if op == "select" else x[: OPS[op].arity]
    (root,) = discontinuities.spelled_out([nodes.as_real(nodes.apply(op, *args))])
    low = rng.normal(size=(300, 1, 3)) * 3
    low[..., 1] = abs(low[..., 1]) if op in ("floordiv", "mod", "fmod") else low[..., 1]
    high = low + 10 ** rng.uniform(-2, 1, low.shape)
    values = evaluate([root], {"x": rng.uniform(low, high, (300, 50, 3))})[..., 0]
    found = evaluate(list(Enclosure(given)[root]), {"low": low, "high": high})
    slack = 1e-12 * abs(values)
    outside = (values < found[..., 0] - slack) | (values > found[..., 1] + slack)
    assert np.isfinite(values).any() and not outside.any()


def test_a_fine_table_of_the_state_costs_few_steps():
    x = np.linspace(-3, 3, 100_001)
    y = np.sin(x)
    prob = de.ODEProblem(lambda u, p, t: [u[1], -np.interp(u[0], x, y)], [2.0, 0], 20)
    sol, smooth = (
        de.solve(x, de.Tsit5(), reltol=1e-6)
        for x in (prob, de.ODEProblem(lambda u, p, t: [u[1], -np.sin(u[0])], [2.0, 0], 20))
    )
    assert_allclose(sol.final, smooth.final, atol=1e-4)
    assert sol.stats.naccept < 5 * smooth.stats.naccept


def test_bounds_that_cannot_rule_out_a_pulse_fail_the_solve():
    # The denominator is 1e-9, and its bounds hold zero unless the step is as short as that.
    def f(u, p, t):
        return 1e-9 / (np.sin(t) ** 2 + np.cos(t) ** 2 - 1 + 1e-9)

    with pytest.warns(de.SolveWarning, match="MaxIters"):
        sol = de.solve(de.ODEProblem(f, 1.0, 10), de.Tsit5(), reltol=1e-4, maxiters=10_000)
    assert_allclose(sol.final, 1 + sol.t_final, rtol=1e-5)


@pytest.mark.parametrize(
    "window",
    [
        lambda x, y: (x > 50) * (y < 100.02),
        lambda x, y: expit(2e4 * (x - 50)) * (1 - np.tanh(1e4 * (y - 100.02))) / 2,
        lambda x, y: (np.tanh(1e4 * (x + y - 50)) - np.tanh(1e4 * (x - 50.03 + y))) / 2,
        lambda x, y: np.hypot(x - 30, y - 60) < 0.005 * math.sqrt(5),
    ],
)
def test_a_window_between_two_states(window):
    prob = de.ODEProblem(lambda u, p, t: [1, 2, 100.0 * window(u[0], u[1])], [0.0, 0, 1], 100)
    assert_allclose(de.solve(prob, reltol=1e-3).final[2], 2, rtol=1e-2)


def test_the_tips_of_a_product_of_waves():
    prob = de.ODEProblem(lambda u, p, t: max(0, np.sin(t) * np.cos(t) - 0.4999), 0.0, 100 * np.pi)
    assert_allclose(de.solve(prob).final, 100 * 4 / 3 * 1e-6, rtol=1e-3)


def test_a_table_in_p_costs_no_more_than_one_that_is_captured():
    table = {"x": np.array([0, 1, 3.0]), "y": np.array([0, 1, 0.2])}
    captured, given = (
        de.solve(de.ODEProblem(f, 1.0, 15, table), de.Tsit5())
        for f in (
            lambda u, p, t: np.interp(u, table["x"], table["y"]) - 0.5 * u + np.sin(t),
            lambda u, p, t: np.interp(u, p["x"], p["y"]) - 0.5 * u + np.sin(t),
        )
    )
    assert_allclose(given.final, captured.final, rtol=1e-5)
    assert given.stats.nf < 1.5 * captured.stats.nf


def cube_root(x):
    y = 1 + x / 3
    for _ in range(20):
        y = y - (y * y * y - x) / (3 * y * y)
    return y


@pytest.mark.parametrize("name", ["gaussian", "window", "rational", "two tanh", "cusp"])
@pytest.mark.parametrize("source", ["matrix", "iteration"])
def test_a_narrow_term_after_a_large_computation(source, name):
    mix, (shape, area) = np.random.default_rng(0).dirichlet(np.ones(40), 40), SHAPES[name]

    def f(u, p, t):
        x = (mix @ u[1:])[3] if source == "matrix" else cube_root(u[1] ** 3)
        return [shape((x - 3.7) / 1e-4) / (1e-4 * area), *np.ones(40)]

    sol = de.solve(de.ODEProblem(f, np.ones(41), 5), de.Tsit5())
    assert_allclose(sol.final[0], 2, rtol=1e-3)


@pytest.mark.parametrize("name", ["gaussian", "box"])
def test_a_narrow_term_in_each_cell_of_a_network(name):
    rng, (shape, area) = np.random.default_rng(0), SHAPES[name]
    mix, levels = rng.dirichlet(np.ones(30), 30), rng.uniform(2, 9, 30)

    def f(u, p, t):
        return [*np.ones(30), *(shape(x / 1e-3) / (1e-3 * area) for x in mix @ u[:30] - levels)]

    assert_allclose(de.solve(de.ODEProblem(f, np.ones(60), 10)).final[30:], 2, rtol=1e-3)


def watched(f):
    model = jitted_or_traced(de.ODEProblem(f, np.linspace(1, 2, 24), 1)).model
    return bool(Features(model.outputs["rhs"], 24))


def test_of_repeated_terms_only_bumps_are_watched():
    mix = np.random.default_rng(0).normal(size=(24, 24))

    def layer(unit):
        return lambda u, p, t: mix @ np.array([unit(x) for x in mix @ u + t])

    def limited(limiter):
        return lambda u, p, t: [limiter(x) for x in (u - np.roll(u, 1)) / (np.roll(u, -1) - u)]

    names = SHAPES if LONG else ("two tanh", "rational", "cusp", "ramps", "slope of tanh")
    assert all(watched(layer(lambda x, f=SHAPES[name][0]: f(x / 1e-3))) for name in names)
    assert watched(limited(lambda r: 1.0 * (abs(r - 1) < 1e-3)))
    units = np.tanh, lambda x: max(x, 0.1 * x), lambda x: np.logaddexp(0, x), lambda x: x * expit(x)
    assert not any(watched(layer(x)) for x in units)
    limiters = lambda r: (r + abs(r)) / (1 + abs(r)), lambda r: max(0, min(2 * r, 1), min(r, 2))
    assert not any(watched(limited(x)) for x in limiters)


@pytest.mark.parametrize(("name", "in_time"), [("gaussian", True), ("window", False)])
def test_pulses_inside_a_loop(device, name, in_time):
    shape, area = SHAPES[name]

    def f(u, doses, t):
        since, given, rate = (t if in_time else u[0]) - 11.3, 0, 0.0
        while given < doses:
            rate += shape(since / 1e-3) / (1e-3 * area)
            since, given = since - 17, given + 1
        return [1, max(rate, 0)]

    ensemble = de.EnsembleProblem(de.ODEProblem(f, [0, 1.0], 100, 1.0), p=[1.0, 3, 5])
    assert_allclose(de.solve(ensemble).final[:, 1], [2, 4, 6], rtol=1e-3)


def test_the_tests_of_a_bisection_are_not_watched():
    def f(u, p, t):
        low, high = 0.0, 4.0
        while high - low > 1e-12:
            middle = (low + high) / 2
            low, high = (middle, high) if middle**2 < 1 + t else (low, middle)
        return low

    assert not Features(jitted_or_traced(de.ODEProblem(f, 1.0, 8)).model.outputs["rhs"], 1).in_loops


@pytest.mark.parametrize("level", [lambda u: u[0], lambda u: u[0] * u[3]], ids=["state", "product"])
def test_the_tip_of_a_throw_above_a_lone_limiter(level):
    prob = de.ODEProblem(
        lambda u, p, t: [u[2], 1e6 * max(level(u), 0), -2, 0], [1e-4 - 1, 1, 2, 1], 2.9
    )
    assert_allclose(de.solve(prob).final[1], 1 + 4 / 3, rtol=1e-3)


@pytest.mark.parametrize(
    ("term", "eventful"),
    [
        (lambda t: t * nodes.variable("u"), False),
        (lambda t: nodes.apply("sin", t) + nodes.apply("exp", -t), False),
        (lambda t: nodes.apply("exp", -(t - 5) * (t - 5)), True),
        (lambda t: nodes.apply("tanh", t - 5) - nodes.apply("tanh", t - 6), True),
    ],
)
def test_only_peaks_and_windows_keep_a_model_from_diffeqgpu(term, eventful):
    assert Features([term(nodes.variable("t"))], 1).is_eventful(edges=False) == eventful


@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_a_narrow_feature_reaches_a_tiny_component_beside_a_large_one(method):
    def f(u, p, t):
        return [1, p * np.exp(-(((t - 37.3) / 0.01) ** 2)), p * (abs(u[0] - 61.7) < 0.01)]

    sizes = np.logspace(-20, 0, 6)
    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, [1.0, 0, 0], 100, 1.0), p=sizes), method)
    areas = [0.01 * np.sqrt(np.pi), 0.02]
    np.testing.assert_allclose(sol.final[:, 1:], np.outer(sizes, areas), rtol=2e-3)


def test_the_diagonal_of_pairwise_distances_hides_no_pulse():
    prob = de.ODEProblem(lambda u, p, t: -u * (abs(u[:, None] - u) > 0).sum(1), [1.0, 2.0], (0, 1))
    np.testing.assert_allclose(de.solve(prob).final, np.array([1, 2]) / np.e, rtol=1e-5)


# Each says whether a demand exceeds a supply of 1.5, by a difference that is otherwise exactly 0.
SHORTFALLS = {
    "overflow": lambda x: x - min(x, 1.5) > 0,
    "scaled": lambda x: 2 * x - 2 * min(x, 1.5) > 0,
    "share": lambda x: min(x + 1, 2.5) / (x + 1) < 1,
    "windup": lambda x: abs(np.clip(x, -9, 1.5) - x) > 1e-9,
    "unequal": lambda x: min(x, 1.5) != x,
}


@pytest.mark.parametrize("name", SHORTFALLS)
def test_a_comparison_whose_sides_cancel_on_a_stretch(name):
    def f(u, p, t):
        return [np.cos(t), 1.0 * SHORTFALLS[name](u[0] + 0.5 * np.sin(t))]

    sol = de.solve(de.ODEProblem(f, [1.0, 0], 4 * np.pi))
    assert sol.final[1] == pytest.approx(4 * np.arccos(1 / 3), rel=2e-5) and sol.stats.nf < 5000


def test_a_log_normal_input_after_a_lag():
    def f(u, p, t):
        return np.exp(-2 * np.log(t - p) ** 2) / (t - p) if t > p else 0

    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, 0.0, 100, 1.0), p=[0, 0.5, 5]))
    assert_allclose(sol.final, math.sqrt(math.pi / 2), rtol=1e-4)


def test_a_guarded_ratio_of_slopes_is_no_narrow_feature():
    def f(u, p, t):
        behind, ahead = u - np.roll(u, 1), np.roll(u, -1) - u
        steep = abs(ahead) > 1e-12
        r = np.where(steep, behind / np.where(steep, ahead, 1), 0)
        flux = u + 0.5 * (r * r + r) / (r * r + 1) * ahead
        return np.roll(flux, 1) - flux

    u0 = np.r_[np.zeros(4), np.ones(6), np.zeros(14)]
    sol = de.solve(de.ODEProblem(f, u0, 20), save_everystep=False, maxiters=20_000)
    exact = solve_ivp(lambda t, u: f(u, None, t), (0, 20), u0, rtol=1e-9, atol=1e-11).y[:, -1]
    assert_allclose(sol.final, exact, atol=1e-4)


def test_kinks_that_half_a_day_would_cross_twice():
    def f(u, p, t):
        return abs(max(0, math.sin(2 * math.pi * t)) - p)

    loads = np.linspace(0.1, 0.9, 30)
    edge = np.arcsin(loads)
    day = (2 * np.cos(edge) - 1 + 2 * loads * edge) / math.pi
    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, 0, 30, 0.5), p=loads), reltol=1e-3)
    assert_allclose(sol.final, 30 * day, rtol=0.02)


def test_rest_beside_a_law_of_nucleation():
    def f(u, p, t):
        excess = u[0] - 1
        births = 1e20 * math.exp(-20 / math.log(u[0]) ** 2) if excess > 0 else 0
        return [-5 * max(excess, 0), births]

    sol = de.solve(de.ODEProblem(f, [2, 0], 1e5), de.Rodas5P(), maxiters=5000)
    assert_allclose(sol.final[0], 1, rtol=1e-6)


def test_a_stiff_rest_on_a_limit():
    def f(u, p, t):
        x, drop = u
        reaction = 1.4 * np.sqrt(x * (1 - x)) * np.sinh(20 * drop)
        supply = np.clip(100 * (0.3 + 0.02 * np.log((1 - x) / x) - drop), 0, 4)
        return [reaction / 3600, 80 * (supply - reaction)]

    sol = de.solve(de.ODEProblem(f, [0.01, 0], 1e4), maxiters=20_000)
    assert_allclose(1 - sol.final[0], expit(-15), rtol=1e-2)


@pytest.mark.parametrize("own_clock", [False, True])
def test_steps_do_not_keep_time_with_a_faint_cycle(own_clock):
    def f(u, p, t):
        return [-p * np.exp(np.cos(2 * np.pi * (u[1] if own_clock else t))), 1]

    rates = np.geomspace(2e-7, 2e-5, 40)
    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, [1, 0], 4000, 1e-6), p=rates))
    assert_allclose(1 - sol.final[:, 0], 4000 * rates * np.i0(1), rtol=0.02)


def test_a_ripple_that_the_state_forgets_is_not_followed():
    sol = de.solve(de.ODEProblem(lambda u, p, t: 1 - u + 1e-6 * np.sin(300 * t), 0.0, 500))
    assert sol.final == pytest.approx(1, abs=2e-6) and sol.stats.nf < 50_000
