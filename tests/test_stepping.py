"""Single solves: accuracy, step control and the edges of the span."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import TIGHT, decay, decay_problem, lorenz, lorenz_problem, scipy_solution

from bridge import de

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("tolerance", [1e-4, 1e-7, 1e-10])
def test_the_error_follows_the_tolerance(tolerance):
    prob = lorenz_problem()
    sol = de.solve(prob, de.Tsit5(), reltol=tolerance, abstol=tolerance, saveat=0.05)
    exact = scipy_solution(lorenz, prob.u0, prob.tspan, prob.p, sol.t)
    assert tolerance / 100 < abs(sol.u - exact).max() / 30 < tolerance * 5


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize(
    ("end", "dt", "steps"), [(1, 0.3, 4), (1, 0.001, 1000), (0.3, 0.1, 3), (0.05, 0.1, 1)]
)
def test_fixed_steps_end_exactly_at_the_end(jit, end, dt, steps):
    sol = de.solve(jit(decay_problem((0, end))), de.Tsit5(), adaptive=False, dt=dt)
    assert sol.t[-1] == sol.t.dtype.type(end)
    assert (len(sol.t), sol.stats.naccept, sol.stats.nreject) == (steps + 1, steps, 0)
    assert_allclose(sol.u[:, 0], np.exp(-sol.t), rtol=5e-6)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize("options", [{}, {"dt": 5.0}, {"adaptive": False, "dt": 0.07}])
def test_f_is_never_evaluated_beyond_the_end(jit, options):
    # The root is NaN one ulp past the end, which would cost a rejected step or the whole solve.
    prob = jit(de.ODEProblem(lambda u, p, t: 1 + 0 * np.sqrt(p - t), 0.0, (0.1, 1), 1.0))
    ends = np.linspace(0.1001, 3, 300)
    spans = np.column_stack([np.full(300, 0.1), ends])
    sol = de.solve(de.EnsembleProblem(prob, p=ends, tspan=spans), de.Tsit5(), **options)
    assert sol.success.all() and not sol.stats.nreject.any()
    assert_allclose(sol.final, ends - 0.1, atol=2e-6)


@pytest.mark.parametrize("options", [TIGHT, {"adaptive": False, "dt": -0.01}])
def test_reverse_time(options):
    sol = de.solve(decay_problem((2, -1)), saveat=0.8, **options)
    assert_allclose(sol.t, [2, 1.2, 0.4, -0.4, -1])
    assert_allclose(sol.u[:, 0], np.exp(2 - sol.t), rtol=1e-8)
    assert_allclose(sol(0.1), np.exp(1.9), rtol=1e-8)


def test_an_empty_span_gives_the_initial_state():
    sol = de.solve(decay_problem((1, 1)))
    assert sol.success and sol.stats.naccept == 0
    assert (sol.t.tolist(), sol.u.tolist(), sol(1).tolist()) == ([1], [[1]], [1])
    assert de.solve(decay_problem((1, 1)), saveat=0.1).t.tolist() == [1]


def test_dtmax_and_the_first_dt():
    sol = de.solve(decay_problem(), dt=0.001, dtmax=0.02)
    assert sol.t[1] == 0.001
    assert_allclose(np.diff(sol.t).max(), 0.02)


def test_tstops_are_stepped_onto():
    stops = [0.7, 0.25, 0.25, 0.0, 1.0, 7.0]
    sol = de.solve(decay_problem(), tstops=stops, **TIGHT)
    assert {0.25, 0.7} <= set(sol.t) and (np.diff(sol.t) > 0).all()
    assert_allclose(sol.u[:, 0], np.exp(-sol.t), rtol=1e-9)
    fixed = de.solve(decay_problem(), tstops=stops, adaptive=False, dt=0.4)
    assert_allclose(fixed.t, [0, 0.25, 0.65, 0.7, 1])


def test_maxiters_counts_all_attempts():
    with pytest.warns(de.SolveWarning, match="MaxIters"):
        sol = de.solve(lorenz_problem(50), de.Tsit5(), maxiters=40)
    assert sol.retcode == de.ReturnCode.MaxIters and not de.successful_retcode(sol)
    assert sol.stats.naccept + sol.stats.nreject == 40
    assert sol.stats.nf == 6 * 40 + 2
    assert de.solve(decay_problem(), adaptive=False, dt=0.1, maxiters=10).success


def test_a_smooth_pulse_after_a_long_calm():
    prob = de.ODEProblem(lambda u, p, t: np.exp(-((t - p) ** 2)), 1.0, 100, 50.0)
    sol = de.solve(de.EnsembleProblem(prob, p=np.linspace(10, 90, 200)))
    assert_allclose(sol.final, 1 + np.sqrt(np.pi), rtol=0.02)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize("method", [de.Tsit5(), de.Vern7()], ids=str)
def test_a_jump_at_a_threshold_in_the_state(jit, method):
    prob = jit(de.ODEProblem(lambda u, p, t: 1.3 if u < p else 0.4 * u, 1.0, 2.9, 1.7))
    levels = np.linspace(1.1, 2.5, 300)
    sol = de.solve(de.EnsembleProblem(prob, p=levels), method)
    assert_allclose(sol.final, levels * np.exp(0.4 * (2.9 - (levels - 1) / 1.3)), rtol=2e-3)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize("method", [None, de.Rodas5P(), de.Rodas4()], ids=str)
def test_a_jump_in_the_state_with_a_stiff_method(jit, method):
    test_a_jump_at_a_threshold_in_the_state(jit, method)


def test_a_narrow_window_in_the_state():
    prob = de.ODEProblem(lambda u, p, t: [1, 100.0 * (p < u[0] < p + 0.1)], [1, 1], 5, 2.0)
    sol = de.solve(de.EnsembleProblem(prob, p=np.linspace(1.5, 5, 5000)))
    assert_allclose(sol.final[:, 1], 11, rtol=3e-3)


def test_a_state_that_slides_along_a_jump():
    sol = de.solve(de.ODEProblem(lambda u, p, t: -np.sign(u), 1.0, 3), save_everystep=False)
    assert sol.success and abs(sol.final) < 1e-4


def test_dtmin():
    with pytest.warns(de.SolveWarning, match="DtLessThanMin"):
        de.solve(lorenz_problem(), de.Tsit5(), dtmin=0.1, **TIGHT)


def test_tolerances_per_component():
    prob = de.ODEProblem(lambda u, p, t: [-u[0], np.cos(30 * t)], [1.0, 1.0], (0, 1))
    errors = [
        abs(de.solve(prob, reltol=tol, abstol=tol).final[1] - 1 - np.sin(30) / 30)
        for tol in ([1e-2, 1e-10], [1e-10, 1e-1])
    ]
    assert errors[0] < 1e-9 < errors[1]


def test_a_non_finite_stage_only_rejects_the_step():
    prob = de.ODEProblem(lambda u, p, t: -(np.sqrt(u) ** 2), 1.0, (0, 10))
    sol = de.solve(prob, de.Tsit5(), dt=10, **TIGHT)
    assert sol.success and sol.stats.nreject
    assert_allclose(sol.final, np.exp(-10), atol=1e-9)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
class TestSmallStatesAreRightByDefault:
    def test_an_epidemic_seeded_at_1e_9(self, jit):
        def seir(u, p, t):
            s, e, i, _ = u
            return [-0.6 * s * i, 0.6 * s * i - e / 3, e / 3 - i / 5, i / 5]

        u0 = [1 - 1e-9, 0, 1e-9, 0]
        sol = de.solve(jit(de.ODEProblem(seir, u0, (0, 150))), saveat=10)
        exact = scipy_solution(seir, u0, (0, 150), None, sol.t, atol=1e-22)
        assert_allclose(sol.u, exact, rtol=0.02)

    def test_nanomolar_amounts(self, jit):
        prob = jit(de.ODEProblem(lambda u, p, t: [-5 * u[0], 5 * u[0] - u[1]], [2e-9, 0], (0, 5)))
        sol = de.solve(prob, saveat=0.5)
        assert_allclose(sol.u[:, 1], 2.5e-9 * (np.exp(-sol.t) - np.exp(-5 * sol.t)), rtol=3e-3)

    def test_a_state_that_starts_at_zero(self, jit):
        prob = jit(de.ODEProblem(lambda u, p, t: 1e-9 * np.sin(t) - u, 0.0, (0, 20)))
        sol = de.solve(prob, saveat=1)
        exact = 0.5e-9 * (np.sin(sol.t) - np.cos(sol.t) + np.exp(-sol.t))
        assert_allclose(sol.u, exact, atol=5e-12)

    def test_a_jump_that_the_lowered_tolerance_cannot_resolve(self, jit):
        def f(u, p, t):
            return [u[0], (u[0] > 1e-8) * 0.01]

        sol = de.solve(jit(de.ODEProblem(f, [1e-12, 0], (0, 12))), de.Tsit5())
        assert_allclose(sol.final[1], 0.01 * (12 - np.log(1e4)), rtol=2e-3)


@pytest.mark.parametrize(
    ("u0", "p", "jit", "dtype"),
    [
        ([1], [1], None, np.float64),
        ([1.0], np.ones(1, np.float32), None, np.float64),
        (np.ones(1, np.float32), [1.0], None, np.float32),
        ([1], [1], de.jit32, np.float32),
    ],
)
def test_precision(u0, p, jit, dtype):
    prob = de.ODEProblem(decay, u0, (0, 1), p)
    sol = de.solve(jit(prob) if jit else prob)
    assert sol.u.dtype == sol.t.dtype == sol(0.5).dtype == dtype
    assert_allclose(sol.final, np.exp(-1), rtol=1e-4)


@pytest.mark.parametrize("size", [17, 200])
def test_a_state_too_large_to_unroll(size):
    def ring(u, p, t):
        return (np.roll(u, -1) - np.roll(u, 2)) * np.roll(u, 1) - u + p[0]

    u0 = 8 + np.sin(np.arange(size))
    ensemble = de.EnsembleProblem(de.ODEProblem(ring, u0, (0, 0.5), [8.0]), p=[7.0, 8.0, 9.0])
    sol = de.solve(ensemble, de.Tsit5(), saveat=0.1, **TIGHT)
    assert_allclose(sol.array[2], scipy_solution(ring, u0, (0, 0.5), [9], sol.t), atol=1e-6)
    assert_array_equal(sol[2](sol.t[0]), u0)


def test_the_default_tolerance_keeps_an_orbit_for_a_hundred_turns():
    def kepler(u, p, t):
        cube = np.hypot(u[0], u[1]) ** 3
        return [u[2], u[3], -u[0] / cube, -u[1] / cube]

    x, y, vx, vy = de.solve(de.ODEProblem(kepler, [0.6, 0, 0, (7 / 3) ** 0.5], 200 * np.pi)).final
    assert_allclose((vx**2 + vy**2) / 2 - 1 / np.hypot(x, y), -0.5, rtol=2e-3)


@pytest.mark.parametrize(
    "depth",
    [lambda x: x - np.clip(x, -1, 1), lambda x: x - (abs(x + 1) - abs(x - 1)) / 2],
    ids=["clip", "abs"],
)
def test_the_errors_at_kinks_do_not_add_up(depth):
    """Free flight between two springs, each of which turns it round in half a swing."""
    rates = np.linspace(8, 12, 16)[:, None]
    prob = de.ODEProblem(lambda u, p, t: [u[1], -(p[0] ** 2) * depth(u[0])], [0.0, 1.0], 1, [1.0])
    spans = [0, 5] * (4 + 2 * np.pi / rates)
    final = de.solve(de.EnsembleProblem(prob, p=rates, tspan=spans)).final
    assert np.median(abs(final - [0, 1]).max(axis=1)) < 3e-4


def test_no_step_over_a_steep_rise_is_far_off():
    pulls = np.linspace(0.8, 1.2, 200)[:, None]
    prob = de.ODEProblem(lambda u, p, t: [u[1], -p[0] * np.tanh(1e3 * u[0])], [1.0, 0], 30, [1.0])
    x, v = de.solve(de.EnsembleProblem(prob, p=pulls)).final.T
    height = v * v / (2 * pulls[:, 0]) + np.logaddexp(1e3 * x, -1e3 * x) / 1e3
    assert_allclose(height, 1, rtol=5e-4)
