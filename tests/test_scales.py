"""Components of any size, stiffness that comes and goes, and the work that those may cost."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad, solve_ivp
from scipy.linalg import expm

from bridge import de

LOOSE = {"reltol": 1e-3}
BOTH_TOLERANCES = pytest.mark.parametrize(
    ("keywords", "bound"), [({}, 1e-3), (LOOSE, 3e-2)], ids=["default", "loose"]
)
SPECIES, REACTIONS = 6, 9


def network(seed, members):
    """Mass action over twelve decades, in which each species has a unit of its own."""
    random = np.random.default_rng(seed)
    reactions = []
    for _ in range(REACTIONS):
        taken, made = random.choice(SPECIES, (2, random.integers(1, 3)), replace=False)
        reactions.append((taken.tolist(), made.tolist()))

    def f(u, p, t):
        rates = [0.0] * SPECIES
        for k, (taken, made) in enumerate(reactions):
            flux = p[k]
            for i in taken:
                flux = flux * u[i] / p[REACTIONS + i]
            for i, sign in [(i, -1) for i in taken] + [(i, 1) for i in made]:
                rates[i] = rates[i] + sign * flux * p[REACTIONS + i]
        return rates

    units = 10 ** random.uniform(-9, 3, (members, SPECIES))
    amounts = 10 ** random.uniform(-6, 0, units.shape) * (random.random(units.shape) < 0.6)
    return f, amounts * units, np.c_[10 ** random.uniform(-5, 4, (members, REACTIONS)), units]


def network_errors(seed, members, solves):
    """For each solve and member, the worst error over the species, each relative to its peak."""
    (f, u0, p), times = network(seed, members), np.linspace(0, 20, 11)
    ensemble = de.EnsembleProblem(de.ODEProblem(f, u0[0], 20, p[0]), u0=u0, p=p)
    found = np.array([de.solve(ensemble, saveat=times, **x).array for x in solves])
    errors = []
    for k, (start, row) in enumerate(zip(u0, p, strict=True)):
        units = row[REACTIONS:]
        plain = np.r_[row[:REACTIONS], np.ones(SPECIES)].tolist()
        exact = solve_ivp(
            lambda t, u, p: f(u.tolist(), p, t),
            (0, 20),
            start / units,
            "LSODA",
            dense_output=True,
            args=(plain,),
            rtol=1e-9,
            atol=1e-32,
        )
        peak = abs(exact.y).max(axis=1)
        peak[peak < 1e-26] = 1e-9  # a species that is absent, and may be saved as rounding residue
        errors.append((abs(found[:, k] / units - exact.sol(times).T) / peak).max(axis=(1, 2)))
    return np.transpose(errors), found


@pytest.mark.parametrize("seed", range(3))
def test_generated_networks(seed):
    (default, loose), found = network_errors(seed, 8, [{}, LOOSE])
    assert default.max() < 2e-3 and loose.max() < 3e-2
    assert found.min() >= 0


@pytest.mark.parametrize("method", [None, de.Vern7(), de.Rodas5P()], ids=str)
def test_a_trace_product_in_any_units(device, method):
    prob = de.ODEProblem(lambda u, p, t: [-0.01 * u[0], p * u[0] - 3 * u[1]], [1.0, 0], 50, 1.0)
    share = np.logspace(-25, 0, 26)
    sol = de.solve(de.EnsembleProblem(prob, p=share), method, saveat=2.5)
    exact = (np.exp(-0.01 * sol.t) - np.exp(-3 * sol.t)) / 2.99
    assert abs(sol.array[..., 1] / share[:, None] - exact).max() < 1e-4
    assert_allclose(sol[3](7.0)[1], share[3] * np.exp(-0.07) / 2.99, rtol=1e-3)


def dip(u, depth, t):
    """u falls by `depth` e-folds, and is back where it started at t = 2."""
    return [2 * depth * u[1] * u[0], 1]


@BOTH_TOLERANCES
@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
@pytest.mark.parametrize("abstol", [None, 1e-8])
def test_a_component_that_sinks_and_grows_back(device, method, abstol, keywords, bound):
    prob = de.ODEProblem(dip, [1.0, -1], 2, 1.0)
    sol = de.solve(de.EnsembleProblem(prob, p=[30, 70, 200]), method, abstol=abstol, **keywords)
    assert_allclose(sol.final[:, 0], 1, rtol=5 * bound)


def test_bdf_does_not_drift_at_a_loose_tolerance():
    sol = de.solve(de.ODEProblem(dip, [1.0, -1], 2, 200.0), de.BDF(), **LOOSE)
    assert_allclose(sol.final[0], 1, rtol=0.05)


def test_a_dip_backwards_in_time():
    assert_allclose(de.solve(de.ODEProblem(dip, [1.0, 1], (2, 0), 70.0)).final[0], 1, rtol=1e-3)
    assert de.solve(de.ODEProblem(lambda u, p, t: u, 1.0, (0, -2000))).success


def test_growing_back_from_underflow_fails():
    with pytest.warns(de.SolveWarning, match="logarithm"):
        sol = de.solve(de.ODEProblem(dip, [1.0, -1], 2, 900.0))
    assert sol.retcode == de.ReturnCode.FloatingPointLimit


@pytest.mark.parametrize("saveat", [None, 0.5])
def test_a_dip_beyond_the_range_of_float32(device, saveat):
    prob = de.jit32(de.ODEProblem(dip, [1.0, -1], 2, 1.0))
    sol = de.solve(de.EnsembleProblem(prob, p=[1, 120]), saveat=saveat, save_everystep=not saveat)
    assert sol[1].u.dtype == np.float32
    assert_allclose([*sol.final[:, 0], sol[1].u[-1, 0], sol[1](2.0)[0]], 1, rtol=0.01)


@BOTH_TOLERANCES
@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_a_pair_that_grows_back_by_feeding_each_other(method, keywords, bound):
    def rates(contact):
        return np.array([[-2, contact], [2, -1]])

    prob = de.ODEProblem(lambda u, p, t: rates(0.1 if t < 80 else 4.0) @ u, [0, 1.0], 125)
    exact = expm(45 * rates(4)) @ expm(80 * rates(0.1)) @ [0, 1]
    assert_allclose(de.solve(prob, method, **keywords).final, exact, rtol=3 * bound)


@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_an_oscillation_that_dies_down_and_grows_back(method):
    def f(u, p, t):
        return [u[2] * u[0] - 5 * u[1], 5 * u[0] + u[2] * u[1], 1]

    sol = de.solve(de.ODEProblem(f, [1.0, 0, -10], 20), method)
    assert_allclose(sol.final[:2], [np.cos(100), np.sin(100)], atol=1e-3)


@pytest.mark.parametrize("method", [None, de.BDF()], ids=str)
def test_an_oscillation_grows_back_within_a_large_stiff_model(method):
    rates = np.geomspace(1, 1e5, 60)

    def f(u, p, t):
        (x, y), rest, push = u[:2], u[2:], (t - 10) * p[1] - 10 * (1 - p[1])
        ring = rates * (np.roll(rest, 1) - 2 * rest + 1 + x * x)
        return [push * x - p[0] * y, p[0] * x + push * y, *ring]

    prob = de.ODEProblem(f, [1.0, 0, *np.ones(60)], 20, [5.0, 1.0])
    ensemble = de.EnsembleProblem(prob, p=[[5, 1], [50, 1], [50, 0]])
    sol = de.solve(ensemble, method, reltol=1e-3)
    assert_allclose(np.hypot(*sol.final[:, :2].T), [1, 1, 0], rtol=0.15, atol=1e-6)
    assert 10 * sol.stats.nf[2] < sol.stats.nf[1]  # a true decay is left alone


@pytest.mark.parametrize("states", [3, 5, 40])
def test_an_oscillation_grows_back_among_other_modes(device, states):
    random, rates = np.random.default_rng(1), np.geomspace(3, 1e4, states)
    turn = np.linalg.qr(random.normal(size=(states, states)))[0]
    modes = np.diag([0, 0, *-rates[2:]])
    modes[0, 1], modes[1, 0] = -20, 20
    fixed, gain = turn @ modes @ turn.T, turn[:, :2] @ turn[:, :2].T
    u0 = turn[:, 0] + turn[:, 2]
    prob = de.ODEProblem(lambda u, p, t: fixed @ u + (p * t - 7) * (gain @ u), u0, 14, 1.0)
    sol = de.solve(de.EnsembleProblem(prob, p=[1.0, 0]), de.Rodas5P())
    assert_allclose(sol.final, [turn[:, :2] @ [np.cos(280), np.sin(280)], 0 * u0], atol=2e-3)
    assert 10 * sol.stats.nf[1] < sol.stats.nf[0]  # a true decay is left alone


@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_stable_systems_with_unstable_parts_are_left_to_decay(method):
    matrices = np.random.default_rng(0).normal(size=(200, 4, 4))
    matrices -= (np.linalg.eigvals(matrices).real.max(axis=1) + 0.3)[:, None, None] * np.eye(4)
    prob = de.ODEProblem(lambda u, p, t: p @ u, np.ones(4), 3000, matrices[0])
    sol = de.solve(de.EnsembleProblem(prob, p=matrices), method)
    steps = sol.stats.naccept + sol.stats.nreject
    assert abs(sol.final).max() < 1e-4 and (sol.stats.nf < 40 * steps).all()
    assert steps.max() < 10 * np.median(steps)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_gradient_through_a_dip(mode):
    prob = de.ODEProblem(dip, [1.0, -1], 2.1, 70.0)
    value, grad = de.value_and_grad(lambda u, p: u[-1, 0], prob, mode=mode)
    exact = np.exp(70 * 0.21)
    assert_allclose([value, grad.p, grad.u0[0]], [exact, 0.21 * exact, exact], rtol=1e-3)


def test_the_gradient_through_a_dip_beyond_the_range_of_float32():
    prob = de.jit32(de.ODEProblem(dip, [1.0, -1], 2.01, 120.0))
    value, grad = de.value_and_grad(lambda u, p: u[-1, 0], prob)
    assert_allclose([value, grad.u0[0]], np.exp(120 * 0.0201), rtol=0.01)
    _, grad = de.value_and_grad(lambda u, p: u[-1, 0], prob, de.Tsit5(), mode="reverse")
    assert_allclose([grad.u0[0], grad.p / 0.0201], np.exp(120 * 0.0201), rtol=0.01)


@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
@pytest.mark.parametrize(
    ("rest", "start", "factor"),
    [
        (lambda u: [-5 * u[2], -u[2] * u[3] - u[3]], 1, 1.01),
        (lambda u: [(u[0] + 0.1) * 3 - 0.3 - 3 * u[0], u[2] - u[3]], 0, 5),
        (lambda u: [u[0] ** 2 + u[1] ** 2 - 1, u[2]], 0, 5),
    ],
    ids=["decay", "rounding", "truncation"],
)
def test_what_is_truly_zero_costs_little(method, rest, start, factor):
    prob = de.ODEProblem(lambda u, p, t: [u[1], -u[0], *rest(u)], [0.0, 1, start, start], 40)
    default, plain = (de.solve(prob, method, abstol=x) for x in (None, 1e-6))
    assert default.success and default.stats.nf < factor * plain.stats.nf


@pytest.mark.parametrize(("method", "reltol"), [(None, 1e-6), (None, 1e-10), (de.Rodas5P(), 1e-10)])
def test_residue_is_no_growing_mode_and_no_stall(method, reltol):
    def f(u, p, t):
        return [u[1], -(p[0] ** 2) * u[0], (u[0] + p[1]) * p[2] - p[1] * p[2] - p[2] * u[0], u[2]]

    p = np.random.default_rng(0).uniform(0.3, 2, (40, 3))
    ensemble = de.EnsembleProblem(de.ODEProblem(f, [0.0, 1, 0, 0], 40, p[0]), p=p)
    default, plain = (de.solve(ensemble, method, abstol=x, reltol=reltol) for x in (None, reltol))
    assert_allclose(default.final[:, 1], np.cos(40 * p[:, 0]), atol=1e-4)
    assert (default.stats.nf < 10 * plain.stats.nf).all()


@pytest.mark.parametrize("method", [None, de.Vern7(), de.Rodas5P(), de.Rodas4()], ids=str)
def test_a_saturated_sink_does_not_drain_below_zero(method):
    prob = de.ODEProblem(lambda u, p, t: -u / (p + u), 1.0, 3, 1e-3)
    sol = de.solve(de.EnsembleProblem(prob, p=np.logspace(-9, -2, 30)), method, saveat=0.1, **LOOSE)
    assert sol.array.min() >= 0 and sol.final.max() < 1e-5
    assert sol[20](np.linspace(0, 3, 5000)).min() >= 0


@pytest.mark.parametrize(("method", "volume"), [(None, 2), (None, -3), (de.BDF(), 2)], ids=str)
def test_a_saturated_sink_beside_algebraic_equations(method, volume):
    def f(u, p, t):  # The third crosses zero, at the rate of an algebraic variable.
        return [-volume * 2 * u[0] / (p + u[0]), u[0] + u[1] - 5, u[3], u[3] - np.cos(t)]

    function = de.ODEFunction(f, mass_matrix=np.diag([volume, 0, 1, 0]))
    prob = de.ODEProblem(function, [5.0, 0, 0, 1], 8, 1.0)
    sol = de.solve(de.EnsembleProblem(prob, p=np.logspace(-10, -6, 20)), method, saveat=[1, 4, 8])
    exact = [[x := max(5 - 2 * t, 0), 5 - x, np.sin(t), np.cos(t)] for t in (1, 4, 8)]
    assert abs(sol.array - exact).max() < 1e-4


@pytest.mark.parametrize("method", [de.Tsit5(), de.Rodas5P(), de.Rodas4(), de.BDF()], ids=str)
@pytest.mark.parametrize("level", [0, 4])
def test_a_rate_that_is_cut_off_at_a_level(method, level):
    prob = de.ODEProblem(lambda u, p, t: -p[0] if u > p[1] else 0, 10.0, 2, [20.0, level])
    rows = [[rate, level] for rate in np.linspace(10, 200, 100)]
    sol = de.solve(de.EnsembleProblem(prob, p=rows), method, maxiters=1000)
    assert_allclose(sol.final, level, atol=1e-4)


@pytest.mark.parametrize("method", [None, de.Vern7(), de.Rodas5P()], ids=str)
def test_a_real_power_of_a_state_that_runs_out(method):
    prob = de.ODEProblem(lambda u, p, t: p[1] - u ** p[0], 1.0, 6, [0.5, 0.0])
    sol = de.solve(de.EnsembleProblem(prob, p=[[0.5, 0], [0.7, 0]]), method, saveat=0.25)
    for row, left in zip(sol.array, (0.5, 0.3), strict=True):
        assert_allclose(row, np.maximum(1 - left * sol.t, 0) ** (1 / left), atol=3e-5)
    with pytest.warns(de.SolveWarning):
        assert not de.solve(de.remake(prob, p=[0.5, -1.0]), method).success


def test_a_state_that_may_go_negative_does():
    prob = de.ODEProblem(lambda u, p, t: [u[1], u[2], p], [0.0, 0, 0], 2, -1e-9)
    assert_allclose(de.solve(prob).final, [-8e-9 / 6, -2e-9, -2e-9], rtol=1e-9)


def tracking(u, p, t):
    """Its solution is sin t and cos t, and it is stiff for p[1] < t < p[2]."""
    pull = p[0] if p[1] < t < p[2] else 0
    return [u[1] - pull * (u[0] - np.sin(t)), -u[0] - pull * (u[1] - np.cos(t))]


@pytest.mark.parametrize("window", [(0, 5), (100, 105)])
def test_the_default_method_switches_both_ways(device, window):
    prob = de.ODEProblem(tracking, [0, 1.0], 2000, [1e6, *window])
    default, stiff = (de.solve(prob, x, saveat=1.5) for x in (None, de.Rodas5P()))
    assert_allclose(default.u[:, 0], np.sin(default.t), atol=1e-3)
    # An explicit step takes 6 evaluations, and a stiff one 9.
    assert default.stats.naccept < 1.5 * stiff.stats.naccept
    assert default.stats.nf < 7.5 * default.stats.naccept


@pytest.mark.parametrize("keywords", [{}, LOOSE], ids=["default", "loose"])
@pytest.mark.parametrize(
    ("f", "u0"),
    [
        (lambda u, p, t: [-u[0], 1e-7 * u[0] - 1e5 * u[1]], [1e6, 1e-12]),
        (lambda u, p, t: [u[1], -u[0] - 0.3 * np.arctan(u[1] * 1e7)], [2.0, 0]),
    ],
    ids=["in a tiny component", "in a steep friction law"],
)
def test_hidden_stiffness_is_noticed(f, u0, keywords):
    prob = de.ODEProblem(f, u0, 20)
    default, stiff = (de.solve(prob, x, **keywords) for x in (None, de.Rodas5P()))
    assert default.success and default.stats.nf < 4 * stiff.stats.nf


def test_running_out_of_steps_is_no_sign_of_stiffness():
    prob = de.ODEProblem(lambda u, p, t: [u[1], -u[0]], [0, 1.0], 1e4, maxiters=500)
    with pytest.warns(de.SolveWarning, match="MaxIters"):
        default, named = (de.solve(prob, x) for x in (None, de.Tsit5()))
    assert default.t_final == named.t_final


def crowd(n):
    """Modes of a dense system, all of which sink with the first and grow back with it."""
    turn = np.random.default_rng(n).normal(size=(n, n))
    return (turn - turn.T) / n, np.linspace(1, 2, n)


@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
@pytest.mark.parametrize("shape", ["dense", "diffusing", "one of many"])
def test_regrowth_in_a_large_model(shape, method):
    turn, u0 = crowd(40)
    ring = np.roll(np.eye(40), 1, 0) + np.roll(np.eye(40), -1, 0) - 2 * np.eye(40)
    matrix = {"dense": turn, "diffusing": ring, "one of many": ring * 0}[shape]
    share = np.eye(40)[7] if shape == "one of many" else np.ones(40)
    prob = de.ODEProblem(lambda u, p, t: matrix @ u + 140 * (t - 1) * share * u, u0, 2)
    assert_allclose(de.solve(prob, method).final, expm(2 * matrix) @ u0, rtol=2e-3)


@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_a_large_model_that_washes_out_between_doses_is_solved_once(method):
    def chain(u, p, t):
        return 5 * np.r_[0, u[:-1]] - 5 * u + 0.1 * (np.r_[u[1:], 0] - u)

    def give(integrator):
        integrator.u[0] += 1

    prob = de.ODEProblem(chain, np.ones(70), 300, callback=de.PresetTimeCallback([100, 200], give))
    sol = de.solve(prob, method)
    assert sol.success and sol.stats.nf < 3000  # to follow the washout takes thirty times that
    if method:  # The default's count includes the explicit pass that it abandons.
        assert sol.stats.nf < 12 * (sol.stats.naccept + sol.stats.nreject)


@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_a_saddle_of_mutual_inhibition(method):
    def rates(strength):
        return np.array([[-1, -strength], [-strength, -1]])

    prob = de.ODEProblem(lambda u, p, t: rates(0.2 if t < 80 else 2.0) @ u, [1.0, 0.5], 144)
    assert_allclose(de.solve(prob, method).final, [0.25, -0.25], rtol=3e-3)


@pytest.mark.parametrize("through", [0, 1], ids=["itself", "the algebraic variable"])
def test_regrowth_with_a_singular_mass_matrix(through):
    def f(u, p, t):
        return [280 * (t - 1) * u[through], u[1] - u[0]]

    prob = de.ODEProblem(de.ODEFunction(f, mass_matrix=np.diag([2.0, 0])), [1.0, 1], 2)
    assert_allclose(de.solve(prob).final, 1, rtol=2e-3)


def test_an_oscillation_that_grows_back_with_a_singular_mass_matrix():
    def f(u, p, t):
        return [u[2] - 5 * u[1], 5 * u[0] + (t - 10) * u[1], u[2] - (t - 10) * u[0]]

    prob = de.ODEProblem(de.ODEFunction(f, mass_matrix=np.diag([1, 1, 0])), [1.0, 0, -10], 20)
    assert_allclose(de.solve(prob).final[:2], [np.cos(100), np.sin(100)], atol=1e-3)


def test_regrowth_with_noise():
    prob = de.SDEProblem(lambda u, p, t: 60 * (t - 1) * u, lambda u, p, t: u, 1.0, 2)
    ends = np.log(de.solve(de.EnsembleProblem(prob), trajectories=400, seed=1).final)
    assert_allclose([ends.mean(), ends.var()], [-1, 2], atol=0.3)


@pytest.mark.parametrize("reltol", [1e-2, 1e-3, 1e-5])
def test_a_step_that_goes_astray_is_not_taken_for_residue(reltol):
    """The Oregonator of Field and Noyes, with its reagents used up."""

    def oregonator(u, p, t):
        x, y, z, a, b = u
        r = [1.28 * a * y, 2.4e6 * x * y, 33.6 * a * x, 2400 * x * x, b * z]
        rates = [[1, -1, 1, -2, 0], [-1, -1, 0, 0, 1], [0, 0, 2, 0, -1], [-1, 0, -1, 1, 0]]
        return [*(np.array(rates) @ r), -r[4]]

    u0 = [4e-3, 1e-4, 0.08, 10, 10]
    slope = lambda t, u: oregonator(u, None, t)  # noqa: E731
    exact = solve_ivp(slope, (0, 500), u0, "LSODA", rtol=1e-7, atol=1e-13).y[:, -1]
    sol = de.solve(de.ODEProblem(oregonator, u0, 500), de.Rodas5P(), reltol=reltol, abstol=1e-6)
    assert_allclose(sol.final, exact, rtol=0.03, atol=1e-6)


def ramped(u, p, t):
    """Hopf's normal form about (2, 3), which turns unstable at t = 20."""
    x, y = u[0] - 2, u[1] - 3
    gain = p * (t - 20) - x * x - y * y
    return [gain * x - y, x + gain * y]


def ramped_exactly(p, t):
    def rise(t):
        return np.exp(p * (t * t - 40 * t))

    radius = np.sqrt(rise(t) / (100 + 2 * quad(rise, 0, t, epsabs=0)[0]))
    return [2 + radius * np.cos(t), 3 + radius * np.sin(t)]


@BOTH_TOLERANCES
@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_an_oscillation_about_a_level_sinks_and_grows_back(method, keywords, bound):
    rates = np.linspace(0.04, 0.09, 16)  # down to 1e-9
    ensemble = de.EnsembleProblem(de.ODEProblem(ramped, [2.1, 3], 42, 1.0), p=rates)
    exact = [ramped_exactly(p, 42) for p in rates]
    assert_allclose(de.solve(ensemble, method, **keywords).final, exact, atol=3 * bound)


@pytest.mark.parametrize("method", [None, de.Vern7()], ids=str)
def test_a_mode_grows_back_beside_a_filter_that_outweighs_it(method):
    def f(u, p, t):
        x, y, gain = u[0] - 2, u[1] - 3, p[0] * (t - 20)
        return [gain * x - p[1] * y, p[1] * x + gain * y, 3 * (x - u[2])]

    p = np.random.default_rng(0).uniform([0.04, 0.5], [0.12, 5], (60, 2))
    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, [2.3, 3, 0], 40, p[0]), p=p), method)
    assert_allclose(sol.final[:, 0], 2 + 0.3 * np.cos(40 * p[:, 1]), atol=0.02)


@pytest.mark.parametrize("watch", [None, de.ContinuousCallback(lambda u, t, _: u[1], None)])
@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_a_control_loop_that_settles_is_no_growing_mode(method, watch):
    def f(u, p, t):
        return [u[1], p[0] * (1 - u[0]) + p[1] * u[2] - u[0] - p[2] * u[1], 1 - u[0]]

    p = np.random.default_rng(0).uniform([0.3, 0.2, 1.1], [5, 1, 3], (300, 3))
    ensemble = de.EnsembleProblem(de.ODEProblem(f, np.zeros(3), 400, p[0]), p=p)
    sol = de.solve(ensemble, method, callback=watch, save_everystep=False)
    assert_allclose(sol.final[:, 2], 1 / p[:, 1], rtol=1e-4)
    assert sol.stats.nf.max() < 20 * np.median(sol.stats.nf)  # a false alarm costs about ten


def test_a_slow_start_beside_a_saddle_does_not_stall_on_rounding():
    depth = np.linspace(20, 24, 20)
    u0 = np.c_[1.3 + np.exp(-depth), 0 * depth]
    prob = de.ODEProblem(lambda u, p, t: [u[1], p**2 * (u[0] - 1.3)], u0[0], 40, 1.0)
    sol = de.solve(de.EnsembleProblem(prob, u0=u0, p=depth / 40), de.Rodas5P(), reltol=1e-3)
    assert_allclose(sol.final[:, 0] - 1.3, (u0[:, 0] - 1.3) * np.cosh(depth), rtol=0.01)
    assert sol.stats.nf.max() < 20_000


def test_a_mode_that_is_damped_to_the_end_on_every_device(device):
    prob = de.ODEProblem(ramped, [2.1, 3], 40, 0.09)
    for method in de.Tsit5(), de.Rodas5P():
        assert_allclose(de.solve(prob, method).final, ramped_exactly(0.09, 40), atol=1e-4)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_gradient_of_a_mode_that_grows_back(mode):
    prob = de.ODEProblem(lambda u, p, t: p * (t - 20) * (u - 1), 1.1, 41, 0.08)
    value, gradient = de.value_and_grad(lambda u, p: u[-1] - 1, prob, mode=mode)
    assert_allclose([value, gradient.p / 20.5], 0.1 * np.exp(0.08 * 20.5), rtol=1e-3)


@BOTH_TOLERANCES
def test_leaving_an_unstable_state_backwards(keywords, bound):
    sol = de.solve(de.ODEProblem(lambda u, p, t: u * (1 - u), 1 - 2**-27, (0, -19)), **keywords)
    assert sol.final == pytest.approx(1 / (1 + np.exp(19) / (2**27 - 1)), rel=3 * bound)


@pytest.mark.parametrize("unit", [1, 1e6])
def test_a_threshold_that_is_left_within_rounding(unit):
    def f(u, p, t):
        return [p * (1 + max(t - 1, 0)), p, p * (u[0] > u[1])]

    assert_allclose(de.solve(de.ODEProblem(f, [0, 0, 0], 3, unit)).final / unit, [5, 3, 2], 1e-5)


def test_an_algebraic_variable_jumps_in_a_narrow_window():
    def f(u, p, t):
        return [1, u[2], u[2] + u[2] ** 3 - 2 * (37 < u[0] < 37.01)]

    prob = de.ODEProblem(de.ODEFunction(f, mass_matrix=np.diag([1, 1, 0])), [0, 0, 0], 100)
    assert_allclose(de.solve(prob).final, [100, 0.01, 0], rtol=1e-5, atol=1e-9)


@BOTH_TOLERANCES
@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_a_drug_acts_far_below_abstol(method, keywords, bound):
    prob = de.ODEProblem(lambda u, p, t: [-u[0], u[0] / (u[0] + p)], [1, 0], 60, 1.0)
    halves = np.geomspace(1e-3, 1e-20, 8)
    sol = de.solve(de.EnsembleProblem(prob, p=halves), method, **keywords)
    assert_allclose(sol.final[:, 1], np.log((1 + halves) / (np.exp(-60) + halves)), bound)


def test_an_event_far_below_abstol(device):
    gone = de.ContinuousCallback(lambda u, t, integrator: u - 1e-10, de.terminate_b)
    sol = de.solve(de.ODEProblem(lambda u, p, t: -u, 1.0, 100), callback=gone)
    assert sol.t_final == pytest.approx(np.log(1e10), rel=1e-5)


def test_an_effect_magnifies_what_has_sunk():
    def passage(integrator):
        integrator.u[:] = integrator.u / integrator.u.sum()

    prob = de.ODEProblem(lambda u, p, t: -u * p, [1, 1], 20.5, [1, 1.05])
    sol = de.solve(prob, callback=de.PresetTimeCallback([20], passage))
    assert sol.final[0] == pytest.approx(np.exp(-0.5) / (1 + np.exp(-1)), rel=1e-4)


def test_a_pattern_grows_from_noise_below_the_tolerance():
    def f(u, p, t):  # Allen and Cahn's equation, about the level 2
        return np.roll(u, 1) - 2 * u + np.roll(u, -1) + (u - 2) - (u - 2) ** 3

    u0 = 2 + 1e-7 * np.random.default_rng(0).normal(size=24)
    exact = solve_ivp(lambda t, u: f(u, None, t), (0, 18), u0, "DOP853", rtol=1e-13, atol=0).y[
        :, -1
    ]
    assert_allclose(de.solve(de.ODEProblem(f, u0, 18), de.Rodas5P(), **LOOSE).final, exact, 1e-2)


def test_every_block_that_sticks_is_found_stiff():
    def f(u, p, t):
        return [u[1], -u[0] - p[0] * np.tanh(u[1] / p[1])]

    random = np.random.default_rng(1)
    laws = np.c_[random.uniform(0.05, 0.3, 32), 10 ** random.uniform(-8, -4, 32)]
    ensemble = de.EnsembleProblem(de.ODEProblem(f, [1.0, 0], 30, laws[0]), p=laws)
    assert (de.solve(ensemble).stats.nf < 10 * de.solve(ensemble, de.Rodas5P()).stats.nf).all()


@pytest.mark.parametrize("reltol", [1e-3, 1e-4])
@pytest.mark.parametrize("method", [de.Tsit5(), de.Vern7()], ids=str)
def test_the_upstroke_of_a_spike_is_no_hidden_mode(method, reltol):
    def neuron(u, p, t):
        v, m, h, n = u
        return [
            p - 120 * m**3 * h * (v - 50) - 36 * n**4 * (v + 77) - 0.3 * (v + 54.4),
            (1 - m) * (v + 40) / 10 / -np.expm1(-(v + 40) / 10) - 4 * m * np.exp(-(v + 65) / 18),
            0.07 * (1 - h) * np.exp(-(v + 65) / 20) - h / (1 + np.exp(-(v + 35) / 10)),
            (1 - n) * (v + 55) / 100 / -np.expm1(-(v + 55) / 10) - n / 8 * np.exp(-(v + 65) / 80),
        ]

    prob = de.ODEProblem(neuron, [-65, 0.053, 0.596, 0.318], 50, 1.0)
    ensemble = de.EnsembleProblem(prob, p=np.linspace(7, 20, 32))
    loose, tight = (de.solve(ensemble, method, reltol=x, abstol=x) for x in (reltol, 1e-6))
    assert (loose.stats.nf < tight.stats.nf).all()


def step_response(u, p, t):
    return [u[1], p[1] - u[0] - 2 * p[0] * u[1]]


@pytest.mark.parametrize(
    ("jit", "level", "start", "most"),
    [(de.jit, 1, 0, 1.5), (de.jit32, 1, 0, 1.5), (de.jit32, 1e5, 0.3, 6), (de.jit, 1e14, 0.3, 15)],
)
def test_a_speed_that_settles_on_zero_is_not_followed_into_rounding(jit, level, start, most):
    damping, t = np.linspace(0.3, 0.7, 16)[:, None], np.linspace(0, 200, 101)
    prob = jit(de.ODEProblem(step_response, [start * level, 0], 200, [0.5, level]))
    ensemble = de.EnsembleProblem(prob, p=np.c_[damping, np.full(16, level)])
    sol, by_hand = (de.solve(ensemble, saveat=t, abstol=x) for x in (None, 1e-6 * level))
    w = np.sqrt(1 - damping**2)
    left = (1 - start) * np.exp(-damping * t) * (np.cos(w * t) + damping / w * np.sin(w * t))
    assert_allclose(sol.array[..., 0] / level, 1 - left, atol=3e-4 if jit is de.jit32 else 1e-5)
    assert np.median(sol.stats.nf / by_hand.stats.nf) < most


def fed_forward(u, p, t):
    """A PI controller with perfect feedforward, whose integral stays at 0."""
    miss = np.sin(t) - u[0]
    return [np.cos(t) + p * miss + u[1], miss]


@pytest.mark.parametrize(
    ("jit", "method"), [(de.jit, None), (de.jit, de.Rodas5P()), (de.jit32, None)]
)
def test_a_balance_that_starts_from_rest_is_not_followed_into_its_errors(jit, method):
    prob = jit(de.ODEProblem(fed_forward, [0, 0], 50, 1.0))
    ensemble = de.EnsembleProblem(prob, p=np.linspace(0.6, 1.7, 8))
    sol, by_hand = (de.solve(ensemble, method, abstol=x) for x in (None, 1e-6))
    assert_allclose(sol.final, [[np.sin(50), 0]] * 8, atol=1e-4 if jit is de.jit32 else 1e-5)
    assert (sol.stats.nf < 3 * by_hand.stats.nf).all()


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("width", [1e-3, 1e-4])
def test_the_gradient_of_a_tiny_uptake_in_a_narrow_zone(mode, width):
    def f(u, p, t):
        return [p[0], 1e-9 * np.exp(-(((u[0] - 1.3) / p[1]) ** 2)), -1e-3 * u[2]]

    prob = de.ODEProblem(f, [0, 0, 1], 20, [0.1, width])
    value, gradient = de.value_and_grad(lambda u, p: 1e9 * u[-1, 1], prob, mode=mode)
    exact = np.sqrt(np.pi) * width / 0.1  # Within the zone, one slope is 1 / width of its last.
    assert_allclose([value, *gradient.p], [exact, -exact / 0.1, exact / width], rtol=1e-6 / width)


def test_the_jacobian_of_a_tank_that_runs_dry_takes_one_pass():
    def tank(u, p, t):
        flow = p[0] * np.sqrt(max(u[0], 0))
        return [-flow, flow - u[1]]

    prob, t = de.ODEProblem(tank, [4.0, 0], 8, [1.0]), np.array([1, 3, 5, 8])
    sol = de.solve(prob, saveat=t, wrt="p")
    assert_allclose(sol.jacobian[:, 0, 0], -t * np.maximum(2 - t / 2, 0), atol=1e-4)
    assert sol.stats.nf < 5 * de.solve(prob).stats.nf


@pytest.mark.filterwarnings("ignore:The solve failed")
def test_a_step_that_overflows_below_zero_does_not_hang():
    def f(u, p, t):  # Only the third stage of the first step meets the plunge.
        return [-np.exp(800 - (1e3 * (t - 0.327)) ** 2), -u[1]]

    assert not de.solve(de.ODEProblem(f, [1.0, 1.0], 1), de.Tsit5(), dt=1).success


# Each has the value at t = 40 of a component that starts at 1.
LEVELS = {
    "leak": (lambda u, p, t: [p * 1e-13 - 2 * u[0], 0], lambda p: p * 0.5e-13),
    "binding": (
        lambda u, p, t: [1e-11 * (1 - u[0]) - u[0] * (u[0] + p), 0],
        lambda p: 1e-11 / p,
    ),
    "survivors": (
        lambda u, p, t: [-12 * p * u[1] * u[0], -u[1]],
        lambda p: np.exp(-12 * p * (1 - np.exp(-40))),
    ),
}


@BOTH_TOLERANCES
@pytest.mark.parametrize("name", LEVELS)
def test_a_component_that_levels_off_far_below_abstol(name, keywords, bound):
    (f, level), p = LEVELS[name], np.linspace(1, 2.5, 24)
    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, [1.0, 1.0], 40, 1.0), p=p), **keywords)
    assert_allclose(sol.final[:, 0], level(p), rtol=bound)


def spreading(u):
    return np.diff(np.r_[u[0], u, u[-1]], 2)


@pytest.mark.parametrize(("coupling", "end"), [(0.5, 40), (1e-14, 700)])
def test_a_front_grows_through_a_mesh_from_nothing(coupling, end):
    def f(u, p, t):
        return coupling * spreading(u) + u * (1 - u)

    u0 = np.eye(40)[0]
    exact = solve_ivp(lambda t, u: f(u, 0, t), (0, end), u0, "DOP853", rtol=1e-9, max_step=0.4)
    sol = de.solve(de.ODEProblem(f, u0, end))
    assert_allclose(sol.final, exact.y[:, -1], atol=1e-3)
    assert sol.stats.nf < 100 * end


def test_an_epidemic_spreads_through_an_uneven_network():
    generator, links = np.random.default_rng(0), np.zeros((40, 40))
    for k in range(1, 40):
        links[k, generator.integers(max(k - 4, 0), k, 2)] = generator.uniform(2e-4, 1e-3)
    flow, rates = links + links.T - np.diag(sum(links + links.T)), generator.uniform(0.3, 0.6, 40)

    def f(u, p, t):
        cases = rates * u[:40] * u[40:]
        return np.r_[flow @ u[:40] - cases, flow @ u[40:] + cases - 0.15 * u[40:]]

    u0 = np.r_[np.ones(40), 1e-4, np.zeros(39)]
    exact = solve_ivp(lambda t, u: f(u, 0, t), (0, 250), u0, "DOP853", rtol=1e-9, max_step=0.5)
    sol = de.solve(de.ODEProblem(f, u0, 250))
    assert_allclose(sol.final, exact.y[:, -1], atol=1e-4)
    assert sol.stats.nf < 10_000


def test_the_deepest_mutant_of_a_chain_outgrows_the_others():
    def f(u, p, t):
        gain = 0.05 * np.arange(25)
        return u * (gain - gain @ u) + 1e-6 * np.r_[0, u[:-1]]

    u0 = np.eye(25)[0]
    exact = solve_ivp(lambda t, u: f(u, 0, t), (0, 280), u0, "DOP853", rtol=1e-9, max_step=0.2)
    assert_allclose(de.solve(de.ODEProblem(f, u0, 280)).final, exact.y[:, -1], atol=1e-3)
    assert exact.y[1:, -1].sum() > 0.5


@pytest.mark.parametrize("height", [0, 1], ids=["from rest", "from a bell"])
def test_the_foot_of_a_front_that_reaches_every_cell_is_not_followed(height):
    bell = np.exp(-0.1 * np.arange(50) ** 2) * height
    prob = de.ODEProblem(lambda u, p, t: -np.diff(np.r_[1 - height, u]), bell, 100)
    default, plain = (de.solve(prob, saveat=[50, 100], abstol=x) for x in (None, 1e-6))
    flow = expm(50 * (np.eye(50, k=-1) - np.eye(50)))
    assert_allclose(default.u[0], flow @ (bell - 1 + height) + 1 - height, atol=1e-5)
    assert default.stats.nf < 1.5 * plain.stats.nf


def test_a_short_burst_of_growth_among_many_quick_states():
    def f(u, p, t):
        rate = p * (80 / np.sqrt(np.pi / 4) * np.exp(-(((t - 37) / 0.5) ** 2)) - 2)
        swinging = 5 * (np.roll(u[40:], 1) - np.roll(u[40:], -1))
        return np.r_[rate * u[:40] + spreading(u[:40]), swinging]

    prob = de.ODEProblem(f, np.r_[np.ones(40), np.sin(np.arange(40))], 40, 1.0)
    sol = de.solve(de.EnsembleProblem(prob, p=np.linspace(0.05, 0.3, 32)))
    assert_allclose(sol.final[:, :40], 1, rtol=1e-2)


def test_a_tight_reltol_alone_sets_the_accuracy():
    prob = de.ODEProblem(lambda u, p, t: [u[1], -u[0]], [0.0, 1.0], 30)
    assert_allclose(de.solve(prob, reltol=1e-12).final, [np.sin(30), np.cos(30)], rtol=1e-10)
    with pytest.warns(de.SolveWarning):
        sol = de.solve(de.EnsembleProblem(prob, u0=[[0.0, 1.0]]), de.Tsit5(), maxiters=3)
    sol = de.retry(sol, reltol=1e-12, maxiters=10**5)
    assert_allclose(sol.final[0], [np.sin(30), np.cos(30)], rtol=1e-10)


def test_growth_that_is_seeded_by_a_pulse_whose_foot_underflows():
    prob = de.ODEProblem(lambda u, p, t: 0.4 * u + np.exp(-(((t - 300) / 6) ** 2)), 0.0, 340)
    exact = 6 * np.sqrt(np.pi) * np.exp(0.4 * 40 + 1.2**2)
    assert_allclose(de.solve(prob).final, exact, rtol=1e-4)


def test_dawn_after_a_long_night_is_no_growing_mode():
    def ozone(u, p, t):
        sun = np.sin(np.pi * t / 43200)
        split, broken = (np.exp(-22.62 / sun), np.exp(-7.601 / sun)) if sun > 1e-3 else (0, 0)
        made, lost = p[0] * u[0] - broken * u[1], p[1] * u[0] * u[1]
        return [7.4e16 * split - made - lost, made - lost]

    p = [6.03, 4.66e-16] * np.random.default_rng(0).uniform(0.8, 1.2, (32, 2))
    sol = de.solve(
        de.EnsembleProblem(de.ODEProblem(ozone, [1e6, 1e12], 1e5, p[0]), p=p), reltol=1e-10
    )
    assert sol.stats.nf.max() < 1.5 * sol.stats.nf.min()


def test_a_long_solve_is_as_accurate_in_any_units():
    sizes = np.array([1, 0.2, 0.03, 0.008, 1e-5])[:, None]
    prob = de.ODEProblem(lambda u, p, t: [u[1], -u[0]], [1.0, 0.0], 600)
    sol = de.solve(de.EnsembleProblem(prob, u0=sizes * [1, 0]))
    assert_allclose(sol.final / sizes, [[np.cos(600), -np.sin(600)]] * 5, atol=1e-4)


@pytest.mark.parametrize("method", [None, de.Rodas5P()])
def test_the_speed_of_a_slight_vibration_about_a_level(method):
    stretch, times = 10.0 ** np.arange(-8, -3)[:, None], np.linspace(0, 50, 26)
    prob = de.ODEProblem(lambda u, p, t: [u[1], 4 * (2 - u[0])], [2.0, 0.0], 50)
    sol = de.solve(de.EnsembleProblem(prob, u0=[2, 0] + stretch * [1, 0]), method, saveat=times)
    assert_allclose(sol.array[..., 1] / stretch, [-2 * np.sin(2 * times)] * 5, atol=4e-3)


@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_a_fast_kill_late_in_a_long_span_is_no_residue(method):
    def f(u, p, t):
        drug, cells = u
        return [(t % 500 < 1) * p - 0.3 * drug, cells * (p / 500 - 0.3 * drug)]

    prob = de.EnsembleProblem(de.ODEProblem(f, [0, 1], 5000, 1.0), p=np.linspace(100, 300, 8))
    sol = de.solve(prob, method, saveat=500, reltol=1e-5)
    assert_allclose(sol.array[..., 1], 1, rtol=0.05)  # Each dose takes p e-folds, which grow back.


def test_a_stock_that_is_harvested_to_nothing_stays_so():
    prob = de.ODEProblem(lambda u, p, t: u - (p if u > 0 and t < 3 else 0), 1.0, 60, 2.0)
    assert (de.solve(de.EnsembleProblem(prob, p=np.linspace(1.5, 9, 16))).final == 0).all()


@pytest.mark.parametrize(("jit", "reltol"), [(de.jit, None), (de.jit, 1e-3), (de.jit32, None)])
def test_no_step_leaps_the_pole_of_a_saturating_term(jit, reltol):
    def f(cells, half, t):
        food = 8 - 2 * (cells - 0.5)
        return cells * food / (half + food)

    prob = de.EnsembleProblem(jit(de.ODEProblem(f, 0.5, 30, 1.0)), p=np.geomspace(1e-6, 0.5, 40))
    assert_allclose(de.solve(prob, reltol=reltol).final, 4.5, rtol=1e-3)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_a_share_that_comes_close_to_one_and_returns(jit):
    prob = jit(de.ODEProblem(lambda x, p, t: p * np.sin(t) * x * (1 - x), 0.5, 4 * np.pi, 1.0))
    sol = de.solve(de.EnsembleProblem(prob, p=np.linspace(1, 11, 40)))  # to within 3e-10
    assert_allclose(sol.final, 0.5, atol=1e-2)


def test_tanks_that_drain_by_a_root_under_the_tails_of_a_storm():
    def f(u, p, t):
        outflow = p * np.sqrt(max(u[0], 0))
        return [np.exp(-((t - 5) ** 2)) - outflow, outflow]

    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, [0, 0], 40, 1.0), p=[0.3, 0.6, 1]))
    assert_allclose(sol.final, [[0, np.sqrt(np.pi)]] * 3, atol=2e-3)


def test_a_latch_leaves_its_saddle_however_long_the_span():
    def f(u, p, t):
        return 1e10 * (1 - np.tanh(10 * (u[::-1] - 1)) - u)

    sol = de.solve(de.ODEProblem(f, [1 + 1e-9, 1], 1e-3), de.Rodas5P())
    assert_allclose(sol.final, [2, 0], atol=1e-6)


def test_a_switch_that_brings_growth_is_no_hidden_mode():
    def f(u, p, t):
        power, heat = u
        return [1e4 * ((2 if t > p else 0) - 1 - heat) * power + 1e4, 1e-3 * (power - 1) - heat]

    late, early = (de.solve(de.ODEProblem(f, [1, 0], 1 + x, x), de.Rodas5P()) for x in (1.0, 0.0))
    assert_allclose(late.final, early.final, rtol=1e-5)
    assert late.stats.nf < 2 * early.stats.nf


def test_float32_keeps_what_is_small_beside_one():
    def f(u, p, t):
        return [1e9 * (1 - np.exp(-p)), 1e9 * np.log(1 + p), 1e9 * (np.exp(p) - 1)]

    def ratio(u, p, t):
        return (1 - np.exp(-p) ** 2) / (1 - np.exp(-p))

    for model, u0 in (f, [0, 0, 0]), (ratio, 0):
        assert_allclose(de.solve(de.jit32(de.ODEProblem(model, u0, 1, 2e-9))).final, 2, rtol=1e-5)


def test_stiff_steps_do_not_depend_on_the_units():
    def f(u, unit, t):
        upper, light = u[0] * unit, u[1]
        gain = 5e-9 * upper * light
        return [(2e21 - 4e3 * upper - gain) / unit, gain - 2e10 * light + 1e-6 * upper]

    members = de.EnsembleProblem(de.ODEProblem(f, [0, 0], 1e-2, 1.0), p=[1, 1e17])
    sol = de.solve(members, de.Rodas5P())
    assert_allclose(sol.final[:, 1], 5e11 / (2e10 - 2.5e9), rtol=1e-5)
    assert sol.stats.nf[0] < 3 * sol.stats.nf[1]
