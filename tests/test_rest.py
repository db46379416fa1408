"""Events on trajectories that come to rest, and what is saved at an event."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bridge import de


def tally(integrator):
    integrator.u[2] += 1


def soften(integrator):
    integrator.u[1] *= 0.9


@pytest.mark.parametrize("reltol", [1e-3, 1e-6])
@pytest.mark.parametrize("effect", [tally, soften])
@pytest.mark.parametrize(
    ("method", "jit"),
    [(de.Tsit5(), de.jit), (de.Rodas5P(), de.jit), (None, de.jit32)],
    ids=["Tsit5", "Rodas5P", "Float32"],
)
def test_an_oscillator_that_settles_on_its_condition(method, jit, effect, reltol):
    def f(u, p, t):
        level, damping, rate = p
        return [rate * u[1], rate * (level - u[0] - damping * u[1]), 0]

    rng = np.random.default_rng(0)
    level, rate = rng.choice([0, 1, -37.3], 40), 10 ** rng.uniform(-2, 2, 40)
    p = np.column_stack([level, rng.uniform(0.2, 3, 40), rate])
    spans = np.column_stack([0 * rate, 600 / rate])
    prob = jit(de.ODEProblem(f, [5.0, 0, 0], 1, p[0]))
    callback = de.ContinuousCallback(lambda u, t, integrator: u[0] - integrator.p[0], effect)
    ensemble = de.EnsembleProblem(prob, p=p, tspan=spans)
    sol = de.solve(ensemble, method, callback=callback, reltol=reltol)
    assert sol.success.all()
    assert_allclose(sol.final[:, 0], level, rtol=10 * reltol, atol=1e-4)


@pytest.mark.parametrize("method", [de.Tsit5(), de.Rodas5P()], ids=str)
def test_bounces_that_pile_up_say_so(method):
    def bounce(integrator):
        integrator.u[1] *= -integrator.p[1]

    rng = np.random.default_rng(1)
    floor, kept = rng.choice([0, -1, 0.3, 1e3], 40), rng.uniform(0, 0.9, 40)
    u0, p = np.column_stack([floor + 1, 0 * floor]), np.column_stack([floor, kept])
    prob = de.ODEProblem(lambda u, p, t: [u[1], -2], u0[0], 50, p[0])
    callback = de.ContinuousCallback(lambda u, t, integrator: u[0] - integrator.p[0], bounce)
    with pytest.warns(de.SolveWarning, match="40 DtLessThanMin.*events piled up"):
        sol = de.solve(de.EnsembleProblem(prob, u0=u0, p=p), method, callback=callback)
    assert_allclose(sol.t_final, (1 + kept) / (1 - kept), rtol=1e-4)
    assert sol.stats.naccept.max() < 2000


def add(integrator):
    integrator.u += 1


@pytest.mark.parametrize("tspan", [(1, 100), (100, 1)])
@pytest.mark.parametrize(
    ("condition", "firings"),
    [
        (lambda u, t, i: t == 10.3, 1),
        (lambda u, t, i: t in (2.2, 50, 700), 2),
        (lambda u, t, i: t % 24 == 0, 4),
        (lambda u, t, i: t == i.p + 0.1 and u >= 0, 1),
        (lambda u, t, i: np.isclose(t, 33.3), 1),
    ],
)
def test_a_discrete_condition_on_time_needs_no_stops(condition, firings, tspan):
    prob = de.ODEProblem(lambda u, p, t: 0.0 if t < 60 else 0 * u, 0.0, tspan, 7.7)
    assert de.solve(prob, callback=de.DiscreteCallback(condition, add)).final == firings


@pytest.mark.parametrize(("start", "way"), [(0, 1), (-3, 1), (1000, 1), (7, -1)])
def test_a_save_at_a_dose_is_before_it(device, start, way):
    k = np.arange(1, 70)
    doses = de.PresetTimeCallback(np.round(start + way * k / 10, 1), add)
    prob = de.ODEProblem(lambda u, p, t: 0 * u, 0.0, (start, start + way * 7))
    sol = de.solve(prob, saveat=0.1, callback=doses)
    assert_array_equal(sol.u[1:], np.arange(70))
    assert_array_equal(sol(sol.t), sol.u)


def test_the_last_row_is_the_terminating_event(device):
    half = de.ContinuousCallback(lambda u, t, integrator: u[0] - 0.5, de.terminate_b)
    prob = de.ODEProblem(lambda u, p, t: -p * u, [1.0, 4.0], 2, 1.0)
    for _ in range(3):  # a repeated solve takes another way
        sol = de.solve(prob, callback=half, saveat=0.3, save_idxs=[2])
        assert_allclose(sol.t, [0, 0.3, 0.6, np.log(2)], rtol=1e-5)
        assert_allclose(sol.u[:, 0], 4 * np.exp(-sol.t), rtol=1e-5)
    many = de.solve(de.EnsembleProblem(prob, p=[0.1, 1, 9]), callback=half, saveat=[0.5, 2])
    assert [len(x) for x in many] == [2, 2, 1] and many.lengths.tolist() == [2, 1, 0]
    assert_allclose([x[-1][0] for x in many], [np.exp(-0.2), 0.5, 0.5], rtol=1e-5)


@pytest.mark.parametrize(
    ("unit", "method"), [(1, None), (1e-2, de.Rodas5P()), (1e-7, None), (1e-12, None)], ids=str
)
def test_dry_friction_lets_go_in_time_in_any_units(unit, method):
    def block(u, p, t):
        """It sticks until the push exceeds the friction, at t = 1."""
        return [u[1], p * (t - np.sign(u[1])), -u[2]]

    sol = de.solve(de.ODEProblem(block, [0, 0, 1], 3, unit), method, save_everystep=False)
    np.testing.assert_allclose(sol.final[:2] / unit, [4 / 3, 2], rtol=2e-3)
