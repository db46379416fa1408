"""States that slide along a switch in f, pushed back to it from both sides."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

from bridge import de

METHODS = pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
SIGNS = {
    "sign": np.sign,
    "quotient": lambda v: v / abs(v) if v != 0 else 0,
    "copysign": lambda v: np.copysign(1, v),
}


def resting_place(x, friction):
    """Each swing ends twice the friction nearer to 0."""
    while abs(x) > friction:
        x = -np.sign(x) * (abs(x) - 2 * friction)
    return x


@pytest.mark.parametrize("sign", SIGNS)
def test_a_block_comes_to_rest_and_stays(sign):
    sign, frictions = SIGNS[sign], np.linspace(0.11, 0.43, 9)
    prob = de.ODEProblem(lambda u, p, t: [u[1], -u[0] - p * sign(u[1])], [1.05, 0], 1e6, 0.1)
    sol = de.solve(de.EnsembleProblem(prob, p=frictions), saveat=[50, 1e6])
    assert_allclose(sol.final[:, 0], [resting_place(1.05, x) for x in frictions], atol=2e-5)
    assert (sol.array[:, 0] == sol.final).all() and sol.stats.nf.max() < 20_000


def heated(u, p, t):
    power = p if u[0] < 20 else 0
    return [power - 0.1 * (u[0] - 5), power]


def test_a_thermostat_supplies_what_is_lost(device):
    sol = de.solve(de.ODEProblem(heated, [15, 0], 1000, 5.0))
    arrival = 10 * np.log(40 / 35)
    assert_allclose(sol.final, [20, 5 * arrival + 1.5 * (1000 - arrival)], rtol=1e-6)
    assert_allclose(sol(500.0), [20, 5 * arrival + 1.5 * (500 - arrival)], rtol=1e-6)


@METHODS
@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_a_block_sticks_and_slips_in_any_units(jit, method):
    def f(u, p, t):
        return [u[1], p[1] * (np.sin(t) - p[0] * np.sign(u[1]))]

    def slip(friction):
        a = np.arcsin(friction)
        b = brentq(lambda t: np.cos(a) - np.cos(t) - friction * (t - a), np.pi - a, 2 * np.pi)
        return np.cos(a) * (b - a) - np.sin(b) + friction - friction * (b - a) ** 2 / 2

    p = np.c_[[0.6, 0.7, 0.8, 0.9, 0.99], [1, 1e-9, 1e6, 1e-3, 1]]
    ends = np.c_[np.zeros(5), np.pi + np.arcsin(p[:, 0])]  # as the slip back begins
    prob = jit(de.ODEProblem(f, [0, 0], 1, p[0]))
    sol = de.solve(de.EnsembleProblem(prob, p=p, tspan=ends), method)
    assert_allclose(sol.final[:, 0] / p[:, 1], [slip(x) for x in p[:, 0]], rtol=1e-3)


def test_a_narrow_kick_moves_a_stuck_block():
    def f(u, p, t):
        return [u[1], np.exp(-(((t - 70) / 1e-4) ** 2)) / 1e-4 / np.sqrt(np.pi) - np.sign(u[1])]

    assert_allclose(de.solve(de.ODEProblem(f, [0, 1], 100)).final, [1, 0], atol=1e-3)


def test_doses_and_a_schedule_lift_the_state_off_its_level():
    def f(u, p, t):
        removed = 1.0 if u[0] > (0 if t < 30 else -1) else 0
        return [0.5 - removed, u[0]]

    def dose(integrator):
        integrator.u[0] += 2

    prob = de.ODEProblem(f, [0, 0], 40, callback=de.PresetTimeCallback([10, 20], dose))
    sol = de.solve(prob, saveat=[5, 12, 19, 22, 31, 40])
    assert_allclose(sol.u[:, 0], [0, 1, 0, 1, -0.5, -1], atol=1e-6)
    assert sol.final[1] == pytest.approx(4 + 4 - 1 - 8, abs=1e-5)


def test_an_event_sees_the_arrival_at_a_second_level():
    def f(u, p, t):
        return [-np.sign(u[0]), 1 if u[1] < 5 else -1]

    full = de.ContinuousCallback(lambda u, t, integrator: u[1] - 5, de.terminate_b)
    assert de.solve(de.ODEProblem(f, [1, 0], 9), callback=full).t_final == pytest.approx(5)


def test_spellings_of_one_level_get_one_share():
    def f(u, p, t):
        first, second, counted = 1.0 * (u[0] > 3), 3.0 * (2 * u[0] > 6), 1.0 * (u[0] / 3 >= 1)
        return [1 - first - second, first, second, counted]

    sol = de.solve(de.ODEProblem(f, [1, 0, 0, 0], 10))
    assert_allclose(sol.final, [3, 2, 6, 2], rtol=1e-5)


def test_both_sides_are_mixed_and_not_the_choice():
    def f(u, p, t):
        current = 3 if u[0] < 1 else 1
        return [current**2 - 5 * u[0], current]  # Half of 9 and 1, and not the root of 5.

    assert_allclose(de.solve(de.ODEProblem(f, [1, 0], 10)).final, [1, 20], rtol=1e-5)


@METHODS
@pytest.mark.parametrize("way", [1, -1])
def test_a_curved_surface_that_moves(method, way):
    def f(u, p, t):
        gain = way * (1 if u @ u < (2 + np.sin(t)) ** 2 else -1)
        return [gain * u[0] - u[1], gain * u[1] + u[0]]

    t = way * np.linspace(2, 30, 50)
    sol = de.solve(de.ODEProblem(f, [1, 0], t[-1]), method, saveat=t)
    assert_allclose(sol.u, np.c_[np.cos(t), np.sin(t)] * (2 + np.sin(t))[:, None], atol=1e-4)
    assert sol.stats.nf < 10_000


def test_a_block_on_a_block():
    def f(u, p, t):  # Both stick until t = 2, and then move as one until t = 4.
        between = np.sign(u[0] - u[1])
        return [-between, between - 2 * np.sign(u[1]) + t]

    sol = de.solve(de.ODEProblem(f, [0, 0], 6), saveat=[1, 3, 6])
    assert_allclose(sol.u, [[0, 0], [0.25, 0.25], [3, 5]], atol=1e-5)


@pytest.mark.parametrize("stairs", [np.floor, lambda x: np.searchsorted([1, 2, 3], x)])
def test_a_stair_of_a_rounding_or_a_table(stairs):
    sol = de.solve(de.ODEProblem(lambda u, p, t: [1.5 - stairs(u[0]), stairs(u[0])], [0, 0], 20))
    assert_allclose(sol.final, [2, 28], rtol=1e-5)


@pytest.mark.parametrize("is_on", [lambda x: x < 20, lambda x: x - 20 <= 0], ids=["same", "other"])
def test_the_mean_of_a_switch_is_its_share(is_on):
    ensemble = de.EnsembleProblem(de.ODEProblem(heated, [20, 0], 100, 5.0), p=[5.0, 3.0])
    sol = de.solve(ensemble, keep=de.OverTime(lambda u, p, t: 1.0 * is_on(u[0])))
    assert_allclose(sol.mean, [0.3, 0.5], rtol=1e-5)


def test_generated_relays_follow_short_fixed_steps():
    def f(u, p, t):
        a, b, c, d = p[:9].reshape(3, 3), p[9:15].reshape(3, 2), p[15:21].reshape(2, 3), p[21:]
        s = c @ u + 0.3 * d[0] * u[0] * u[1] - d[1:3] * np.sin(d[3] * t)
        return a @ u + b @ [np.sign(s[0]), 1 if s[1] > 0 else -0.5] + d[4:] * np.cos(t)

    normal, count = np.random.default_rng(1).normal, 200
    a, c = 0.5 * normal(size=(count, 3, 3)) - np.eye(3), normal(size=(count, 2, 3))
    b = 0.4 * normal(size=(count, 3, 2)) - 0.8 * c.transpose(0, 2, 1)
    p = np.hstack([x.reshape(count, -1) for x in (a, b, c, normal(size=(count, 7)))])
    u0 = normal(size=(count, 3))
    ensemble = de.EnsembleProblem(de.ODEProblem(f, u0[0], 5, p[0]), u0=u0, p=p)
    # These chatter across each switch, with an error of the order of dt.
    chattering = de.solve(ensemble, de.RK4(), adaptive=False, dt=1e-4, saveat=0.5).array
    for reltol in 1e-6, 1e-3:
        sol = de.solve(ensemble, saveat=0.5, reltol=reltol)
        assert_allclose(sol.array, chattering, atol=1e-2)
        assert np.percentile(sol.stats.nf, 95) < 5000


def test_generated_valves_with_a_dose_and_a_kick_do_not_depend_on_units():
    def f(u, p, t):
        x, a, k = u / p[:3], p[3:12].reshape(3, 3), p[12:]
        pump = 2 * abs(k[0]) * (x[0] > (0.3 * k[1] if t < 4 else 0))
        valve, kick = abs(k[2]) * (x[0] + x[1] < 0.5 * k[3]), np.exp(-(((t - 5) / 0.01) ** 2))
        force = k[4] * np.sin(t) + 30 * kick - abs(k[5]) * np.sign(x[2]) - x[1]
        return (a @ x + [valve - pump + 0.5 * k[6], 0.5 * pump + x[2], force]) * p[:3]

    def dose(integrator):
        integrator.u[0] += integrator.p[0]

    random, count = np.random.default_rng(2), 500
    a = 0.25 * random.normal(size=(count, 9)) - 0.5 * np.eye(3).ravel()
    p, u0 = np.c_[a, random.normal(size=(count, 7))], random.normal(size=(count, 3))

    def solved(units):
        rows = np.c_[units, p]
        prob = de.ODEProblem(f, u0[0], 8, rows[0], callback=de.PresetTimeCallback([2, 6], dose))
        return de.solve(de.EnsembleProblem(prob, u0=u0 * units, p=rows)).final / units

    assert_allclose(solved(10 ** random.uniform(-9, 6, (count, 3))), solved(0 * u0 + 1), atol=1e-3)


@pytest.mark.parametrize(
    "stuck", [lambda v, band: abs(v) < band, lambda v, band: -band <= v <= band], ids=["<", "<="]
)
def test_friction_with_a_dead_band_breaks_away_at_the_static_force(stuck):
    def f(u, band, t):
        pull = t - u[0]
        return [u[1], pull - (np.clip(pull, -3, 3) if stuck(u[1], band) else np.sign(u[1]))]

    times, bands = np.linspace(3, 40, 50), np.geomspace(1e-9, 1e-4, 16)
    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, [0, 0], 40, 1.0), p=bands), saveat=times)
    slip = 2 * (np.pi - np.arctan(2))  # and then the pull rises from -1 to 3 again
    since = (times - 3) % (slip + 4)
    exact = np.where(since < slip, 1 - np.cos(since) + 2 * np.sin(since), 0)
    # To cross the band takes up to twice its root, in each of five cycles.
    assert (abs(sol.array[..., 1] - exact).max(axis=1) < 30 * np.sqrt(bands)).all()


SATURATED = {
    "differs": lambda asked, given, error: asked != given,
    "less": lambda asked, given, error: given < asked,
    "winds up": lambda asked, given, error: (asked - given) * error > 0,
    "at the limit": lambda asked, given, error: abs(given) >= 1.5,
}


@pytest.mark.parametrize("spelling", SATURATED)
def test_an_integrator_that_is_clamped_while_its_output_saturates(spelling):
    def f(u, p, t):
        error = 1 - u[0]
        given = np.clip(asked := 3 * error + u[1], -1.5, 1.5)
        return [given - u[0], 0 if SATURATED[spelling](asked, given, error) else 20 * error]

    times = np.linspace(0.5, 0.9, 5)  # The output rides on its limit from 0.41 to 0.99.
    sol = de.solve(de.ODEProblem(f, [0, 0], 30), saveat=times)
    level = 1.5 * (1 - np.exp(-times))
    assert_allclose(sol.u, np.c_[level, 1.5 - 3 * (1 - level)], atol=1e-4)
    assert_allclose(sol.final, [1, 1], rtol=1e-4)


def test_a_slide_whose_jump_fades_to_nothing():
    def f(u, p, t):
        warmth = np.sin(t) + 0.3 * np.sin(3 * t)
        melt = 3 * warmth if warmth > 0 and u[0] > 0 else 0
        return [(warmth <= 0) - melt, 1 - 2 * (u[1] > 0)]

    sol = de.solve(de.ODEProblem(f, [1, 8], 8 * np.pi), saveat=np.pi * np.arange(1, 9))
    assert_allclose(sol.u[:, 0], [0, np.pi] * 4, atol=1e-4)


@pytest.mark.parametrize(
    "band", [lambda v, p: abs(v) < p, lambda v, p: -p <= v <= p, lambda v, p: v * v < p * p]
)
def test_static_friction_holds_in_a_band_of_any_width(band):
    """It swings from 1 to -0.6 and on to 0.2, if the spring's 0.6 is not held on the way."""

    def f(u, p, t):
        x, v = u
        return [0, 0] if band(v, p) and abs(x) <= 0.7 else [v, -x - 0.2 * np.sign(v)]

    widths = 10.0 ** -np.arange(6, 14)
    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, [1, 0], 20, 1e-6), p=widths))
    assert_allclose(sol.final[:, 0], -0.6, rtol=1e-4)
