"""observe= and wrt=."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from scipy.special import loggamma
from test_gradients import TIGHT, differences, falling

from bridge import de
from bridge.engines.builtin import small

TIMES = np.array([0.5, 1.0, 4.0])
DRUG = {"ka": 1.5, "cl": 0.6, "v": 2.0}


def oral(u, p, t):
    return [-p["ka"] * u[0], p["ka"] * u[0] - p["cl"] / p["v"] * u[1]]


def level(u, p, t):
    return u[1] / p["v"]


def bateman(t, ka, cl, v):
    """The level after a dose of 1, which is 0 before it."""
    t = np.maximum(t, 0)
    return ka / (ka * v - cl) * (np.exp(-cl / v * t) - np.exp(-ka * t))


@pytest.mark.parametrize("alg", [de.Tsit5(), de.Rodas5P()])
def test_against_the_closed_form(alg):
    prob = de.ODEProblem(oral, [1.0, 0.0], 4.0, DRUG)
    sol = de.solve(prob, alg, saveat=TIMES, wrt=["v", "ka", "cl"], observe=level, **TIGHT)
    right = differences(lambda x: bateman(TIMES, *x), [*DRUG.values()]).T
    assert sol.wrt == ("p['v']", "p['ka']", "p['cl']")
    np.testing.assert_allclose(sol.u, bateman(TIMES, **DRUG))
    np.testing.assert_allclose(sol.jacobian, right[:, [2, 0, 1]], rtol=1e-7)
    np.testing.assert_allclose(sol(2.0), bateman(2.0, **DRUG))
    np.testing.assert_allclose(sol.final, [np.exp(-6), 2 * sol.u[-1]])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(sol)).jacobian, sol.jacobian)
    np.testing.assert_array_equal(sol.to_pandas().iloc[:, 0], sol.to_xarray())


def test_subjects_with_doses_and_times_of_their_own(device):
    def give(integrator):
        integrator.u[0] += integrator.p["doses"][integrator.event_index]

    subjects = [
        DRUG | {"lag": 0.2, "times": [0, 3.0], "doses": [2, 1.0], "samples": [1, 3.5, 6.0]},
        DRUG | {"lag": 0.4, "times": [1.0], "doses": [5.0], "samples": [2.0], "ka": 0.9},
    ]
    solver = de.prepare(
        de.EnsembleProblem(de.ODEProblem(oral, [0.0, 0.0], 6.0, subjects[0]), p=subjects),
        de.Tsit5(),
        callback=de.PresetTimeCallback(lambda p: np.array(p["times"]) + p["lag"], give),
        saveat=lambda p: p["samples"],
        wrt=["ka", "lag"],
        observe=level,
        **TIGHT,
    )
    subjects = [x | {"cl": 0.8} for x in subjects]
    sol = solver(p=subjects)
    assert sol.jacobian.shape == (2, 3, 2) and np.isnan(sol.jacobian[1, 1:]).all()
    for one, p in zip(sol, subjects, strict=True):

        def levels(x, p=p):
            since = np.subtract.outer(p["samples"], p["times"]) - x[1]
            return bateman(since, x[0], p["cl"], p["v"]) @ p["doses"]

        np.testing.assert_allclose(one.u, levels([p["ka"], p["lag"]]))
        np.testing.assert_allclose(one.jacobian, differences(levels, [p["ka"], p["lag"]]).T, 1e-6)


@dataclass
class Rates:
    k: np.ndarray
    scale: float
    repeats: int


@pytest.mark.parametrize(
    ("wrt", "columns"),
    [("u0", [0, 1]), ("p", [2, 3, 4, 5]), ("k", [2, 3]), ([1, "b", "p.k[0]"], [4, 1, 2])],
)
def test_ways_to_name_the_inputs(wrt, columns):
    def f(u, p, t):
        return {"a": -sum(p.k[0] * u["a"] for _ in range(p.repeats)), "b": -p.k[1] * u["b"]}

    prob = de.ODEProblem(f, {"a": 1.0, "b": 2.0}, 1.0, Rates(np.array([0.5, 1.0]), 3.0, 2))
    sol = de.solve(prob, wrt=wrt, **TIGHT)
    right = np.array([[1, 0, -2, 0, 0, np.nan], [0, 1, 0, -2, 0, np.nan]]) / np.e
    np.testing.assert_allclose([sol.jacobian[x][-1] for x in "ab"], right[:, columns])


def test_many_inputs_of_a_stiff_model_and_a_chosen_output():
    rates = np.logspace(-1, 5, 13)
    prob = de.ODEProblem(lambda u, p, t: rates * (p - u), np.zeros(13), 2.0, np.ones(13))
    ensemble = de.EnsembleProblem(prob, p=np.outer([1, 2, 3], np.ones(13)))
    sol = de.solve(ensemble, wrt=range(12, -1, -1), saveat=[1, 2], save_idxs=[3, 1], reltol=1e-8)
    right = (1 - np.exp(-np.outer([1, 2], rates)))[:, None] * np.eye(13)[[2, 0]]
    np.testing.assert_allclose(sol.jacobian, [right[..., ::-1]] * 3, atol=1e-6)
    np.testing.assert_allclose(sol.array[2], 3 * right.sum(axis=2), rtol=1e-5)


@pytest.mark.parametrize("saving", [{}, {"saveat": 0.5}])
def test_the_time_of_a_terminating_event(saving):
    ground = de.ContinuousCallback(lambda u, t, integrator: u[0], de.terminate_b)
    prob = de.ODEProblem(falling, [2.0, 0.0], 2.0, [9.0], callback=ground)
    sol = de.solve(prob, wrt=[0], observe=lambda u, p, t: [t, u[1]], **saving, **TIGHT)
    np.testing.assert_allclose(sol.u[:, 0], sol.t)
    np.testing.assert_allclose(sol.jacobian[[0, -1], :, 0], [[0, 0], [-1 / 27, -1 / 3]])


def test_observe_sees_what_an_effect_does_to_p():
    def swell(integrator):
        integrator.p["v"] *= 4

    prob = de.ODEProblem(lambda u, p, t: 0 * u, [0.0, 8.0], 4.0, DRUG)
    keywords = {"observe": level, "callback": de.PresetTimeCallback([1.0], swell)}
    sol = de.solve(prob, saveat=TIMES, wrt="v", **keywords)
    np.testing.assert_allclose([sol.u, sol.jacobian[:, 0]], [[4, 4, 1], [-2, -2, -0.5]])
    sol = de.solve(prob, **keywords)
    assert sol.u[sol.t == 1].tolist() == [4, 1] and sol([0.5, 2]).tolist() == [4, 1]


def test_observe_with_noise_and_summaries():
    prob = de.SDEProblem(lambda u, p, t: -u, lambda u, p, t: 0.1 * u, [1.0, 2.0], 1.0)
    ensemble, keywords = de.EnsembleProblem(prob), {"trajectories": 5, "saveat": 0.5, "seed": 1}
    totals = de.solve(ensemble, **keywords).array.sum(axis=2)
    keywords["observe"] = lambda u, p, t: {"total": u.sum()}
    sol = de.solve(ensemble, **keywords)
    np.testing.assert_allclose(sol.to_xarray().u.sel(saved="total"), totals)
    mean = de.solve(ensemble, keep=de.AcrossTrajectories(), **keywords).mean
    np.testing.assert_allclose(mean["total"], totals.mean(axis=0))


def test_a_steady_state_and_a_complex_one():
    sol = de.solve(de.SteadyStateProblem(lambda u, p, t: p - u**2, 1.0, 4.0), wrt="p")
    np.testing.assert_allclose([sol.u, *sol.jacobian], [2, 0.25], rtol=1e-5)
    sol = de.solve(de.ODEProblem(lambda u, p, t: 1j * p * u, 1 + 0j, 1.0, 0.7), wrt="p", **TIGHT)
    np.testing.assert_allclose(sol.jacobian, [[0], [1j * np.exp(0.7j)]])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"wrt": ["kb"]}, "'kb'.*ka, cl, v, u0, p"),
        ({"wrt": [3]}, "3 entries, counted from 0"),
        ({"wrt": ["ka", 0]}, r"p\['ka'\] twice"),
        ({"wrt": []}, "list of names"),
        ({"wrt": {"ka", "cl"}}, "list of names"),
        ({"wrt": "p", "save_everystep": True}, "Give saveat"),
        ({"wrt": "p", "saveat": lambda p: [p["v"]]}, "times that move"),
        ({"observe": 1}, "function of"),
        ({"observe": level, "keep": de.OverTime()}, "cannot be used together"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(de.BridgeError, match=message):
        de.solve(de.ODEProblem(oral, [1.0, 0.0], 4.0, DRUG), **keywords)


def test_repeated_solves_keep_their_own_results():
    prob = de.ODEProblem(oral, [1.0, 0.0], 4.0, DRUG)
    solver = de.prepare(prob, de.Tsit5(), saveat=TIMES, wrt="v", observe=level, **TIGHT)
    cases = [(1.0, TIMES), (2.0, TIMES[:2]), (3.0, TIMES / 2)]
    found = [solver(p=DRUG | {"v": v}, saveat=times) for v, times in cases]
    for sol, (v, times) in zip(found, cases, strict=True):
        right = differences(lambda x, times=times: bateman(times, 1.5, 0.6, *x), [v])
        np.testing.assert_allclose(sol.u, bateman(times, 1.5, 0.6, v))
        np.testing.assert_allclose(sol.jacobian, right.T, rtol=1e-6)


@pytest.mark.parametrize("start", [1.0, 0.0])
def test_a_sensitivity_that_sinks_below_abstol_and_grows_back(start):
    prob = de.ODEProblem(lambda u, p, t: p * (t - 1) * u, start, 2.0, 80.0)
    sol = de.solve(prob, wrt="u0")
    np.testing.assert_allclose([sol.u[-1], sol.jacobian[-1, 0]], [start, 1], rtol=1e-3)


def test_one_that_grows_back_is_found_among_many_that_only_decay(monkeypatch):
    tests, choose = [], small.growth_test
    monkeypatch.setattr(small, "growth_test", lambda x: tests.append(choose(x)) or tests[-1])

    def f(u, p, t):
        return [*(u[:k].sum() - p[1] * u[k] for k in range(11)), p[0] * (t - 1) * u[11]]

    prob = de.ODEProblem(f, [1.0] * 11 + [0.0], 2.0, [80.0, 1.0])
    sol = de.solve(de.EnsembleProblem(prob, p=[[80, 1], [90, 1]]), de.Tsit5(), wrt=["u0", "p"])
    assert type(tests[0]).__name__ == "Probed"
    np.testing.assert_allclose(sol.jacobian[:, -1, 11, 11], 1, rtol=1e-3)


def test_a_sensitivity_that_is_zero_by_cancellation_costs_no_steps():
    def f(u, p, t):
        return [p[0] * (1 - u[0] / p[0]), 1e4 * (u[0] / p[0] - u[1]), u[1] - u[2] * u[1]]

    prob = de.ODEProblem(f, [0.0, 0.0, 0.0], 10.0, [173.0])
    plain, sol = (de.solve(prob, de.Rodas5P(), wrt=wrt) for wrt in (None, "p"))
    np.testing.assert_allclose(sol.jacobian[-1, :, 0], [1 - np.exp(-10), 0, 0], 1e-5, 1e-12)
    assert sol.stats.nf < 1.5 * plain.stats.nf


def test_a_list_of_other_lengths_is_no_input():
    rows = [DRUG | {"notes": [1.0]}, DRUG | {"notes": [1.0, 2.0]}]
    with pytest.raises(de.BridgeError, match="length differs"):
        de.solve(de.EnsembleProblem(de.ODEProblem(oral, [1, 0], 1, rows[0]), p=rows), wrt="p")


def test_a_plot_shows_what_was_observed():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    sol = de.solve(de.ODEProblem(oral, [1.0, 0.0], 4.0, DRUG), wrt="v", observe=level)
    (line,) = sol.plot(ax=figure.add_subplot()).lines
    np.testing.assert_allclose(line.get_ydata(), bateman(line.get_xdata(), **DRUG), atol=1e-5)


@pytest.mark.parametrize("states", [1, 200], ids=["one pass", "several passes"])
def test_repeats_follow_every_input(states):
    start = np.ones(states)
    prob = de.ODEProblem(lambda u, p, t: p[1] - p[0] * u, start, 4.0, [1.0, 0.0])
    solver = de.prepare(prob, de.Tsit5(), saveat=TIMES, wrt="p", **TIGHT)
    repeats = [(1, 1.0, TIMES), (1, 2.0, TIMES), (3, 2.0, TIMES), (3, 0.5, [3.0]), (2, 1.0, TIMES)]
    solved = [solver(u0=x * start, p=[rate, 0.0], saveat=t) for x, rate, t in repeats]
    for sol, (x, rate, t) in zip(solved, repeats, strict=True):
        decay = np.exp(-rate * np.array(t))
        np.testing.assert_allclose(sol.u[:, -1], x * decay, rtol=1e-7)
        right = np.column_stack([-x * decay * t, (1 - decay) / rate])
        np.testing.assert_allclose(sol.jacobian[:, -1], right, rtol=1e-7)


@pytest.mark.parametrize("members", [1, 3])
def test_a_prepared_jacobian_in_passes_follows_every_input(members):
    """To the bit, which takes the same abstols, as the sizes of the inputs change."""

    def problem(u0, p, end):
        prob = de.ODEProblem(lambda u, p, t: p * (t > 0.5) - np.roll(u, 1), u0, end, p)
        rows = np.outer(np.arange(1, members + 1), p)
        return (de.EnsembleProblem(prob, p=rows), rows) if members > 1 else (prob, p)

    options, rng = {"wrt": ["u0", "p"], "reltol": 1e-7}, np.random.default_rng(0)
    solver = de.prepare(problem(np.ones(6), np.ones(6), 1.0)[0], **options)
    for end in (1.0, 1.0, 2.0, -1.0):
        u0, p = 10 ** rng.uniform(-1, 2, (2, 6))
        prob, rows = problem(u0, p, end)
        found = solver(u0=u0, p=rows, tspan=(0, end))
        np.testing.assert_array_equal(found.jacobian, de.solve(prob, **options).jacobian)


@pytest.mark.parametrize("front", ["observe", "forward", "reverse"])
def test_the_logarithm_of_a_tail_far_below_abstol(front):
    def f(u, p, t):
        return [-p[0] * u[0], p[0] * u[0] - p[1] * u[1]]

    def exact(p):
        return np.log(100 * p[0] / (p[0] - p[1]) * (np.exp(-p[1] * times) - np.exp(-p[0] * times)))

    def found(prob):
        if front == "observe":
            sol = de.solve(prob, saveat=times, wrt="p", observe=lambda u, p, t: np.log(u[1]))
            return sol.jacobian.sum(axis=-2)
        return de.value_and_grad(loss, prob, saveat=times, mode=front)[1].p

    def loss(u, p):
        return np.log(u[:, 1]).sum()

    times, rows = np.array([1.0, 30, 100]), np.array([[1.2, 0.01], [1.2, 0.15], [3, 2.0]])
    right = [[exact(p + x).sum().imag / 1e-30 for x in 1e-30j * np.eye(2)] for p in rows]
    probs = [de.ODEProblem(f, [100.0, 0], 100, p) for p in rows]
    np.testing.assert_allclose(found(de.EnsembleProblem(probs[0], p=rows)), right, rtol=1e-4)
    np.testing.assert_allclose([found(x) for x in probs * 2], right * 2, rtol=1e-4)


def test_a_low_hill_exponent_long_after_the_drug_has_gone():
    def f(u, p, t):
        return [-p[0] * u[0], p[0] * u[0] - p[1] * u[1], u[1] ** p[2]]

    # The area is (a / (a - b))**n B(n b / (a - b), n + 1) / (a - b).
    def exact(a, b, n):
        x = n * b / (a - b)
        beta = np.exp(loggamma(x) + loggamma(n + 1) - loggamma(x + n + 1))
        return (a / (a - b)) ** n * beta / (a - b)

    rows = np.array([[a, b, 0.3] for a in (0.6, 0.8, 1.1, 2) for b in (0.2, 0.27, 0.35, 0.5)])
    ensemble = de.EnsembleProblem(de.ODEProblem(f, [1.0, 0, 0], 600, rows[0]), p=rows)
    right = [[exact(*p + x).imag / 1e-9 for x in 1e-9j * np.eye(3)] for p in rows]
    found = de.solve(ensemble, wrt="p").jacobian[:, -1, 2]
    assert (np.linalg.norm(found - right, axis=1) < 2e-3 * np.linalg.norm(right, axis=1)).all()


def test_residuals_that_are_relative_to_a_tail():
    times = np.array([1.0, 10, 30])
    prob, data = de.ODEProblem(lambda u, p, t: -p * u, 1.0, 30, 1.0), np.exp(-times) / 2
    value, grad = de.value_and_grad(lambda u, p: np.sum((u / data - 1) ** 2), prob, saveat=times)
    np.testing.assert_allclose([value, grad.p], [3, -4 * times.sum()], rtol=1e-3)
