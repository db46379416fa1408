"""The answer does not depend on where time starts, and Float32 is right or refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from bridge import de

STARTS = np.array([0, 1, -7.3, 1e3, 86400])


def spans(length):
    return np.column_stack([STARTS, STARTS + length])


@pytest.mark.parametrize("method", [de.Tsit5(), de.Rodas5P()], ids=str)
@pytest.mark.parametrize("way", [1, -1])
def test_a_start_that_is_faster_than_the_clock(device, method, way):
    # u**2 grows by 2 p in unit time.
    prob = de.ODEProblem(lambda u, p, t: way * p / u, 1.0, 1, 1e40)
    ensemble = de.EnsembleProblem(prob, tspan=spans(way * 2))
    keep = de.OverTime(lambda u, p, t: u * u)
    sol = de.solve(ensemble, method, saveat=0.5, keep=keep)
    assert_allclose(sol.array, [np.sqrt(1 + 1e40 * np.arange(5))] * 5, rtol=1e-4)
    assert_allclose(sol.mean, 2e40, rtol=1e-4)
    assert_allclose(sol.t_max, STARTS + way * 2)


def test_every_step_and_events_within_a_fast_start():
    def halve(integrator):
        integrator.p *= 0.5

    prob = de.ODEProblem(lambda u, p, t: p / u + 0 * np.sqrt(6 - t), 1.0, (5, 6), 1e40)
    sol = de.solve(prob, callback=de.ContinuousCallback(lambda u, t, i: u - 1e5, halve))
    assert (np.diff(sol.t) >= 0).all() and sol.t[-1] == 6
    times = 5 + np.logspace(-9, 0, 10)
    assert_allclose(sol(times), np.sqrt(1e40 * (times - 5)), rtol=1e-4)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_gradient_of_a_fast_start(mode):
    prob = de.ODEProblem(lambda u, p, t: 1e30 * p / u, 1.0, (3, 5), 2.0)
    _, grad = de.value_and_grad(lambda u, p: u.sum(), prob, de.Tsit5(), saveat=[3.5, 5], mode=mode)
    assert_allclose(grad.p, np.sqrt(1e30 * np.array([2, 8])).sum() / 4, rtol=1e-4)


def test_a_late_dose_with_fast_binding_in_float32():
    def binding(u, k, t):
        flux = k * u[0] * u[1] - u[2]
        return [-flux - 0.2 * u[0], -flux, flux]

    def dose(integrator):
        integrator.u[0] += 50

    exact = solve_ivp(lambda t, u: binding(u, 1e3, t), (0, 16), [50.0, 8, 0], "Radau", rtol=1e-8)
    prob = de.jit32(de.ODEProblem(binding, [0, 8.0, 0], 1, 1e3))
    for at in (0, 24, 5000):
        callback = de.PresetTimeCallback([at], dose)
        sol = de.solve(de.remake(prob, tspan=(0, at + 16)), de.Rodas5P(), callback=callback)
        assert_allclose(sol.final, exact.y[:, -1], rtol=3e-3, atol=1e-5)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_a_blow_up_still_fails_soon(jit):
    prob = jit(de.ODEProblem(lambda u, p, t: u * u, 1.0, 2))
    with pytest.warns(de.SolveWarning, match="3 DtLessThanMin"):
        sol = de.solve(de.EnsembleProblem(prob, tspan=spans(2)[:3]), de.Tsit5())
    assert_allclose(sol.t_final - STARTS[:3], 1, rtol=1e-3)
    assert sol.stats.naccept.max() < 3000


@pytest.mark.parametrize("method", [de.Tsit5(), de.Rodas5P()], ids=str)
@pytest.mark.parametrize("options", [{"adaptive": False, "dt": 1e-3}, {"dtmax": 1e-3}])
def test_float32_keeps_changes_below_its_rounding(device, method, options):
    prob = de.jit32(de.ODEProblem(lambda u, p, t: [-2e-5 * u[0], 1e-2], [1.0, 1e3], 100))
    sol = de.solve(prob, method, save_everystep=False, **options)
    assert_allclose([1 - sol.final[0], sol.final[1] - 1e3], [-np.expm1(-2e-3), 1], rtol=0.02)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_float32_gradient_keeps_them_too(mode):
    prob = de.jit32(de.ODEProblem(lambda u, p, t: -p * u, 1.0, 100, 2e-5))
    options = {"adaptive": False, "dt": 1e-3, "saveat": [100], "mode": mode}
    value, grad = de.value_and_grad(lambda u, p: u.sum(), prob, de.Tsit5(), **options)
    assert_allclose([1 - value, 1 - grad.u0, 1 + grad.p / 100], -np.expm1(-2e-3), rtol=0.03)


@pytest.mark.parametrize(
    ("f", "end"),
    [
        (lambda u, p, t: 1.0 * (t % 600 < 0.3), 1e6),
        (lambda u, p, t: -u + (5e6 < t < 5e6 + 0.1), 1e7),
    ],
)
def test_float32_refuses_a_pulse_that_its_clock_cannot_hold(f, end):
    with pytest.raises(de.BridgeError, match="cannot resolve the pulse"):
        de.solve(de.jit32(de.ODEProblem(f, 0.0, end)))


def test_float32_takes_pulses_and_corners_that_it_can_hold():
    def f(u, p, t):
        return [1.0 * (t % 3600 < 1), 1.0 * (t > 700.7) + 1.0 * (t > 700.7001)]

    sol = de.solve(de.jit32(de.ODEProblem(f, [0.0, 0], 86400)))
    assert_allclose(sol.final, [24, 2 * (86400 - 700.7)], rtol=1e-4)


def test_a_smooth_pulse_that_is_too_short_for_float32():
    widths = np.logspace(-7, -1, 60)
    prob = de.ODEProblem(lambda u, p, t: np.exp(-(((t - 613) / p) ** 2)) / p, 1.0, 1000, 1.0)
    sol = de.solve(de.EnsembleProblem(de.jit32(prob), p=widths), de.Tsit5())
    assert_allclose(sol.final, 1 + np.sqrt(np.pi), rtol=1e-2)


@pytest.mark.parametrize(
    "on",
    [
        lambda t, p: p[0] < t < p[0] + p[1],
        lambda t, p: abs(t - p[0]) < p[1] / 2,
        lambda t, p: (t - p[0]) % 1000 < p[1],
    ],
    ids=["sum", "abs", "period"],
)
def test_a_member_whose_pulse_is_too_short_for_float32(device, on):
    widths = np.logspace(-7, 0, 30)
    prob = de.jit32(de.ODEProblem(lambda u, p, t: on(t, p) / p[1], 1.0, 1000, [613.3, 1]))
    sol = de.solve(de.EnsembleProblem(prob, p=np.c_[np.full(30, 613.3), widths]))
    assert_allclose(sol.final, 2, rtol=2e-3)


@pytest.mark.parametrize("options", [{}, {"abstol": 1e-34}, {"adaptive": False, "dt": 0.01}])
def test_a_member_whose_products_underflow_in_float32(device, options):
    def pairing(u, k, t):
        flux = u[0] * u[0] * k
        return [-flux, flux]

    sizes = np.logspace(-28, 0, 15)
    prob = de.jit32(de.ODEProblem(pairing, [1.0, 0], 3, 1.0))
    members = de.EnsembleProblem(prob, u0=np.c_[sizes, 0 * sizes], p=1 / sizes)
    sol = de.solve(members, de.Tsit5(), save_everystep=False, **options)
    assert_allclose(sol.final / sizes[:, None], [[0.25, 0.75]] * 15, rtol=1e-3)


def test_a_large_member_whose_products_underflow_in_float32(device):
    mix, sizes = np.random.default_rng(0).dirichlet(np.ones(60), 60), np.logspace(-28, 0, 15)
    prob = de.jit32(de.ODEProblem(lambda u, k, t: -k * (mix @ (u * u)), np.ones(60), 3, 1.0))
    sol = de.solve(de.EnsembleProblem(prob, u0=np.outer(sizes, np.ones(60)), p=1 / sizes))
    assert_allclose(sol.final / sizes[:, None], 0.25, rtol=1e-3)
    assert sol.stats.nf[-1] < 7 * (sol.stats.naccept + sol.stats.nreject)[-1] + 3  # one pass


def test_float32_with_a_forcing_on_julian_dates():
    prob = de.ODEProblem(lambda u, p, t: np.sin(2 * np.pi * t), 0.0, (2460000, 2460010.5))
    assert de.solve(de.jit32(prob)).final == pytest.approx(1 / np.pi, rel=1e-3)


def test_float32_overflows_in_a_term_that_is_switched_off():
    prob = de.ODEProblem(lambda u, p, t: np.exp(p - t) * (t > p), 0, 200, 150.0)
    assert_allclose(de.solve(de.jit32(prob)).final, 1, rtol=1e-3)


def test_what_outgrows_float32_fails_at_its_last_good_point():
    prob = de.jit32(de.ODEProblem(lambda u, p, t: p * (100 - t) / 50 * u, 1, 200, 1.0))
    with pytest.warns(de.SolveWarning, match="1 of 2"):
        sol = de.solve(de.EnsembleProblem(prob, p=[1, 0.1]))
    assert sol.success.tolist() == [False, True]
    assert_allclose(np.log(sol.final), sol.t_final * (2 - sol.t_final / 100) * [1, 0.1], atol=0.02)


@pytest.mark.parametrize("start", [1e-18, 1e-120])
def test_a_start_beside_a_pole_at_zero(start):
    prob = de.ODEProblem(lambda u, p, t: 0.25 * u / t, start**0.25, (start, 16))
    assert de.solve(prob, de.Rodas5P()).final == pytest.approx(2, rel=1e-3)


def test_float32_takes_a_table_that_just_comes_above_a_level():
    days = np.arange(2400) / 8
    heat = np.sin(days) + np.cos(7.3 * days)
    fine = np.interp(np.linspace(0, 299, 3_000_000), days, heat)
    for level in 0.5, 1.0, 1.9:
        prob = de.ODEProblem(lambda u, p, t: max(np.interp(t, days, heat) - p, 0), 0.0, 299, level)
        total, gradient = de.value_and_grad(lambda u, p: u[-1], de.jit32(prob))
        right = 299 * np.mean([np.maximum(fine - level, 0), -1.0 * (fine > level)], axis=1)
        np.testing.assert_allclose([total, gradient.p], right, rtol=2e-3)


def test_float32_refuses_a_smooth_pulse_between_two_ticks():
    def f(u, p, t):
        return np.sin(np.pi * (t - 3e5) / 0.01) if 3e5 < t < 3e5 + 0.01 else 0

    with pytest.raises(de.BridgeError, match="cannot resolve the pulse"):
        de.solve(de.jit32(de.ODEProblem(f, 0.0, 4e5)))
