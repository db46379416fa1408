"""Problems that SciML gets whole: their stops, their start, and `sol(t)`."""

import warnings

import pytest
from numpy.testing import assert_allclose

from bridge import de

pytestmark = pytest.mark.julia
RISING = de.ODEProblem(lambda u, p, t: [1.0], [0.0], 30)


def solve(*arguments, **keywords):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Solving by calling back")
        return de.solve(*arguments, **keywords)


def logged(log, effect=lambda integrator: None):
    """It cannot be traced."""

    def affect(integrator):
        log.append(integrator.t)
        effect(integrator)

    return affect


@pytest.mark.parametrize(
    "prob",
    [
        RISING,
        de.DAEProblem(lambda du, u, p, t: [du[0] - 1], [1.0], [0.0], 30),
        de.DDEProblem(lambda u, h, p, t: [1.0], [0.0], lambda p, t: [0.0], 30, constant_lags=[40]),
    ],
)
def test_a_callback_fires_at_the_times_that_it_names(prob):
    log = []
    named = de.DiscreteCallback(lambda u, t, _: t == 1.5 or t % 7.1 == 0, logged(log))
    solve(prob, callback=named, tstops=[21.3])
    assert_allclose(log, [1.5, 7.1, 14.2, 21.3, 28.4])


def test_a_condition_sees_what_its_effect_has_changed_on_the_side():
    log = []
    thrice = de.DiscreteCallback(lambda u, t, _: t % 4 == 0 and len(log) < 3, logged(log))
    solve(RISING, callback=thrice)
    assert log == [4, 8, 12]


def test_an_effect_moves_a_window():
    def book(integrator):
        integrator.p[0] = integrator.t + 33

    prob = de.ODEProblem(lambda u, p, t: [4 * (p[0] < t < p[0] + 0.25)], [1.0], 100, [500.0])
    sol = solve(prob, callback=de.PresetTimeCallback([7, 50], logged([], book)))
    assert_allclose(sol.final, 3, rtol=1e-4)


def test_a_delay_equation_keeps_its_window_beside_a_callback():
    def f(u, h, p, t):
        return [10 * (41 < t < 41.1), h(p, t - 70)[0]]

    prob = de.DDEProblem(f, [1.0, 0], lambda p, t: [1.0, 0], 60, constant_lags=[70])
    sol = solve(prob, callback=de.PresetTimeCallback([1], logged([])))
    assert_allclose(sol.final, [2, 60], rtol=1e-4)


def test_init_keeps_the_stops_of_f_beside_those_that_are_given():
    prob = de.ODEProblem(lambda u, p, t: [4.0 * (20 < t < 20.25)], [1.0], 100)
    de.solve_b(integrator := de.init(prob, de.Tsit5(), tstops=[70.0]))
    assert_allclose(integrator.u[0], 2, rtol=1e-3)


@pytest.mark.parametrize("size", [1, 1e-11])
def test_a_dae_keeps_the_start_of_what_has_a_derivative(size):
    def residual(du, u, p, t):
        return [du[0] + 50 * (u[0] - u[1]), du[1] - 50 * (u[0] - u[1]), u[2] - 3 * u[0]]

    sol = solve(de.DAEProblem(residual, [0, 0, 0], [size, 0, 0], 10))
    assert_allclose([sol.u[0] / size, sol.final / size], [[1, 0, 3], [0.5, 0.5, 1.5]], atol=1e-4)


def test_bounces_that_pile_up_end_the_solve():
    def bounce(integrator):
        integrator.u[1] *= -0.7

    ball = de.ODEProblem(lambda u, p, t: [u[1], -2], [1.0, 0], 9)
    with pytest.warns(de.SolveWarning):
        sol = de.solve(ball, callback=de.ContinuousCallback(lambda u, *_: u[0], logged([], bounce)))
    assert sol.retcode == de.ReturnCode.DtLessThanMin
    assert_allclose(sol.t_final, 1 + 2 * 0.7 / 0.3, rtol=1e-6)


def test_values_between_the_steps_are_of_the_same_solution():
    def dose(integrator):
        integrator.u[0] += 10 * len(log)

    log = []
    callback = de.PresetTimeCallback([5], logged(log, dose))
    assert_allclose(solve(RISING, callback=callback)([4, 20]), [[4], [30]])
    assert log == [5]
    with pytest.raises(de.BridgeError, match="another solution"):
        solve(RISING, callback=callback, saveat=10)(20)
