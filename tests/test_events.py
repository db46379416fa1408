"""Callbacks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import TIGHT, decay_problem

from bridge import de

G = 9.81


def fall(u, p, t):
    return [u[1], -G]


def bounce(integrator):
    integrator.u[1] *= -integrator.p


def ball(end, restitution=0.8, floor=0.0):
    callback = de.ContinuousCallback(lambda u, t, integrator: u[0] - floor, bounce)
    return de.ODEProblem(fall, [floor + 10, 0.0], end, restitution, callback=callback)


def event_times(sol):
    return sol.t[1:][np.diff(sol.t) == 0]


def count(integrator):
    integrator.u[-1] += 1


@pytest.mark.parametrize("method", [de.Tsit5(), de.Vern7(), de.Rodas5P()], ids=str)
@pytest.mark.parametrize("options", [{}, {"adaptive": False, "dt": 0.7}])
def test_impact_times_of_a_bouncing_ball(device, method, options):
    sol = de.solve(ball(11), method, **options)
    impacts = np.sqrt(20 / G) * (2 * np.cumsum(0.8 ** np.arange(30)) - 1)
    assert_allclose(event_times(sol), impacts[impacts < 11], rtol=1e-10)
    assert sol(np.linspace(0, 11, 999))[:, 0].min() > -1e-9


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize("floor", [0.0, 1.0])
@pytest.mark.parametrize("options", [{}, {"adaptive": False, "dt": 2.0}])
@pytest.mark.parametrize("method", [de.Tsit5(), de.Rodas5P()], ids=str)
def test_a_ball_that_bounces_infinitely_often_ends_with_a_code(jit, floor, method, options):
    restitution = np.array([0, 0.01, 0.3, 0.8, 0.95])
    ensemble = de.EnsembleProblem(jit(ball(100, floor=floor)), p=restitution)
    with pytest.warns(de.SolveWarning, match="5 of 5"):
        sol = de.solve(ensemble, method, maxiters=5000, **options)
    rest = np.sqrt(20 / G) * (1 + restitution) / (1 - restitution)
    assert (sol.t_final > 0.99 * rest).all() and (abs(sol.final[:, 0] - floor) < 1e-4).all()
    if jit is de.jit:
        assert_allclose(sol.t_final, rest, rtol=1e-3)


def test_a_ball_that_starts_on_the_floor():
    sol = de.solve(de.remake(ball(2.5), u0=[0, G]))
    assert_allclose(event_times(sol), [2])


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_two_crossings_within_one_step(device, jit):
    # One step spans the whole flight, and the ball is above the line only for a moment.
    crossing = de.ContinuousCallback(lambda u, t, integrator: u[0] - integrator.p, count)
    prob = jit(de.ODEProblem(lambda u, p, t: [u[1], -2, 0], [0, 2, 0], 2.9, 0.5))
    heights = [0.5, 0.99, 0.99999, 1.00001]
    sol = de.solve(de.EnsembleProblem(prob, p=heights), callback=crossing, dt=2.9)
    assert sol.final[:, 2].tolist() == [2, 2, 2, 0]


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize("tspan", [(0.01, 20), (20, 0.01)])
def test_a_condition_that_is_faster_than_the_state(jit, tspan):
    crossing = de.ContinuousCallback(lambda u, t, integrator: np.sin(integrator.p * t) - 0.9, count)
    prob = jit(de.ODEProblem(lambda u, p, t: [0], [0], tspan, 1.0))
    rates = np.linspace(1, 50, 40)
    sol = de.solve(de.EnsembleProblem(prob, p=rates), callback=crossing)
    signs = np.sin(rates[:, None] * np.linspace(0.01, 20, 100_000)) > 0.9
    assert_array_equal(sol.final[:, 0], np.diff(signs).sum(axis=1))


def test_each_direction_has_its_own_effect(device):
    def ten(integrator):
        integrator.u[2] += 10

    prob = de.ODEProblem(lambda u, p, t: [u[1], -u[0], 0], [1, 0, 0], 5 * np.pi)
    for effects, total in (
        ((count,), 5),
        ((count, None), 2),
        ((None, ten), 30),
        ((count, ten), 32),
    ):
        callback = de.ContinuousCallback(lambda u, t, integrator: u[0], *effects)
        assert de.solve(prob, callback=callback).final[2] == total


def test_crossings_at_the_same_time_both_fire():
    callbacks = [de.ContinuousCallback(lambda u, t, integrator: t - 1, count) for _ in range(2)]
    sol = de.solve(de.ODEProblem(lambda u, p, t: [0], [0], 3), callback=de.CallbackSet(*callbacks))
    assert sol.final[0] == 2 and set(event_times(sol)) == {1}


def test_terminate(device):
    half = de.ContinuousCallback(lambda u, t, integrator: u[0] - 0.5, de.terminate_b)
    rates = np.array([0.1, 1, 2])
    ensemble = de.EnsembleProblem(decay_problem(), p=rates)
    ends, grid = (de.solve(ensemble, callback=half, saveat=x, **TIGHT) for x in (None, 0.25))
    assert ends.retcodes.tolist() == [de.ReturnCode.Success, *[de.ReturnCode.Terminated] * 2]
    assert ends.success.all()
    assert_allclose(ends.t[:, 1], np.minimum(np.log(2) / rates, 1))
    assert_allclose(ends.array[1:, 1], 0.5)
    assert grid.lengths.tolist() == [5, 3, 2] and np.isnan(grid.array[2, 2:]).all()
    assert_array_equal(grid.t_final, ends.t_final)
    endless = de.solve(decay_problem((0, np.inf)), callback=half, **TIGHT)
    assert_allclose(endless.t[-1], np.log(2))


def test_an_effect_changes_p_under_a_condition(device):
    def switch(integrator):
        if integrator.p["heating"] > 0:
            integrator.p["heating"] = -1.0
        else:
            de.terminate_b(integrator)

    def thermostat(u, t, integrator):
        return u - (2 if integrator.p["heating"] > 0 else -3)

    prob = de.ODEProblem(lambda u, p, t: 2 * p["heating"], 0.0, 100, {"heating": 1.0})
    sol = de.solve(prob, callback=de.ContinuousCallback(thermostat, switch))
    assert_allclose(sol.t_final, 3.5)
    assert prob.p == sol.p == {"heating": 1.0}


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_a_discrete_callback_at_tstops(device, jit):
    doses = [0.3, 0.7]
    callback = de.DiscreteCallback(lambda u, t, integrator: t in doses, count)
    sol = de.solve(jit(decay_problem()), callback=callback, tstops=doses, reltol=1e-6)
    assert_allclose(sol.final, np.exp([-1, -0.7, -0.3]).sum(), rtol=1e-5)
    assert_allclose(event_times(sol), doses, rtol=1e-7)


@pytest.mark.parametrize("options", [TIGHT, {"adaptive": False, "dt": 0.03}])
def test_preset_times_fire_each_once_even_when_equal_or_at_the_ends(device, options):
    times, amounts = np.array([0.5, 1, 0, 0.5, 7]), np.array([1.0, 2, 4, 8, 16])

    def dose(integrator):
        integrator.u[0] += amounts[integrator.event_index]

    callback = de.PresetTimeCallback(times, dose)
    sol = de.solve(decay_problem(), callback=callback, saveat=0.5, **options)
    before = [1, 5 * np.exp(-0.5), 5 * np.exp(-1) + 9 * np.exp(-0.5)]
    assert_allclose(sol.u[:, 0], before, rtol=1e-8)
    assert_allclose(sol([0, 0.5, 1])[:, 0], before, rtol=1e-8)
    assert_allclose(sol.final, before[-1] + 2, rtol=1e-8)
    ends = de.solve(decay_problem(), callback=callback, save_everystep=False, **options)
    assert_array_equal(ends.u, sol.u[::2])


def test_save_positions():
    prob = de.ODEProblem(lambda u, p, t: [0], [0], 1)

    def rows(positions, **options):
        callback = de.PresetTimeCallback([0.5, 0.7], count, save_positions=positions)
        sol = de.solve(prob, callback=callback, **options)
        return list(zip(sol.t.tolist(), sol.u[:, 0].tolist(), strict=True))

    assert rows(None, saveat=0.5) == [(0, 0), (0.5, 0), (1, 2)]
    assert rows((True, True), saveat=0.5) == [
        (0, 0),
        (0.5, 0),
        (0.5, 1),
        (0.7, 1),
        (0.7, 2),
        (1, 2),
    ]
    assert rows((False, True), save_everystep=False) == [(0, 0), (0.5, 1), (0.7, 2), (1, 2)]


def test_callbacks_at_one_time_fire_in_the_given_order():
    def double(integrator):
        integrator.u = 2 * integrator.u

    prob = de.ODEProblem(lambda u, p, t: [0], [1], 2)
    preset, discrete = (
        de.PresetTimeCallback(1, count),
        de.DiscreteCallback(lambda u, t, i: t == 1, double),
    )
    assert de.solve(prob, callback=de.CallbackSet(preset, discrete)).final == 4
    assert de.solve(prob, callback=de.CallbackSet(discrete, preset)).final == 3


def test_an_effect_on_a_dae_is_followed_by_its_constraint():
    f = de.ODEFunction(lambda u, p, t: [2 * u[1] - u[0], -u[1]], mass_matrix=np.diag([0, 1]))
    sol = de.solve(de.ODEProblem(f, [2, 1], 2), callback=de.PresetTimeCallback([1], count), **TIGHT)
    assert_allclose(sol.u[:, 0], 2 * sol.u[:, 1], rtol=1e-8)
    assert_allclose(sol.final[1], np.exp(-2) + np.exp(-1), rtol=1e-8)


def test_first_passage_of_an_sde():
    prob = de.SDEProblem(lambda u, p, t: 1.0, lambda u, p, t: 0.3, 0.0, 100)
    arrive = de.ContinuousCallback(lambda u, t, integrator: u - 2, de.terminate_b)
    sol = de.solve(
        de.EnsembleProblem(prob),
        trajectories=2000,
        callback=arrive,
        dtmax=0.002,
        seed=0,
        save_everystep=False,
    )
    assert_allclose([sol.t_final.mean(), sol.t_final.var()], [2, 2 * 0.3**2], atol=0.04)


def test_an_effect_that_gives_nan_fails():
    def spoil(integrator):
        integrator.u[0] = np.log(-integrator.u[0])

    with pytest.warns(de.SolveWarning, match="Unstable"):
        de.solve(decay_problem(), callback=de.PresetTimeCallback([1], spoil))


def _logs(integrator, log=[]):  # noqa: B006
    log.append(integrator.t)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: de.PresetTimeCallback([0.5], _logs), "outside its arguments"),
        (lambda: de.PresetTimeCallback([0.5], lambda i: setattr(i, "t", 0.0)), "but not t"),
        (lambda: de.PresetTimeCallback([0.5], lambda i: setattr(i, "u", [1, 2])), r"integrator\.u"),
        (lambda: de.PresetTimeCallback([np.nan], count), "finite times"),
        (lambda: de.ContinuousCallback(lambda u, t, i: u[0] < 0.5, count), "DiscreteCallback"),
        (lambda: de.ContinuousCallback(lambda u, t, i: [u[0], t], count), "one number"),
        (lambda: de.ContinuousCallback(fall, count, repeat_nudge=3), "repeat_nudge"),
        (lambda: de.ContinuousCallback(lambda u, t, i: t % 0.3, count), "only touches"),
        (lambda: de.DiscreteCallback(fall, None), "affect_b must be a function"),
        (lambda: count, "callback must be"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(de.BridgeError, match=message):
        de.solve(decay_problem(), callback=make())


@pytest.mark.parametrize(
    ("condition", "span", "tstops", "count"),
    [
        (lambda t: 10 < t < 10.001, (0, 100), [], 1),
        (lambda t: 10 < t < 10.001, (100, 0), [], 1),
        (lambda t: 10 < t < 10.001, (0, 100), [10], 1),
        (lambda t: 10 <= t < 10.001, (0, 100), [10], 1),
        (lambda t: t % 24 < 0.001, (1, 100), [], 4),
        (lambda t: t == 5 or 70 < t < 70.01, (0, 100), [], 2),
        (lambda t: abs(t - 10) < 0.001, (0, 100), [], 1),
    ],
)
def test_a_discrete_condition_with_a_window_in_time(condition, span, tstops, count):
    def add(integrator):
        integrator.u += 1

    callback = de.DiscreteCallback(lambda u, t, integrator: condition(t), add)
    prob = de.ODEProblem(lambda u, p, t: 0, 1.0, span, callback=callback)
    assert de.solve(prob, tstops=tstops).final == 1 + count


def test_a_condition_that_jumps_at_a_stop_is_passed():
    def house(u, p, t):
        return [p[0] * (u[1] - u[0]) + (1 if 50 < t < 200 else 0), p[1] * (u[0] + 20 - 2 * u[1])]

    p = np.exp(np.random.default_rng(0).uniform(-4, 0, (200, 2)))
    ensemble = de.EnsembleProblem(de.ODEProblem(house, [20.0, 20], 500, p[0]), p=p)
    peaks = de.ContinuousCallback(lambda u, t, integrator: house(u, integrator.p, t)[0], None)
    sol = de.solve(ensemble, callback=peaks, save_everystep=False, maxiters=10_000)
    assert_allclose(sol.final, de.solve(ensemble).final, rtol=1e-4)


def test_an_effect_may_give_a_bool_another_number_where_that_acts_alike():
    def solve(new, rate=lambda on: on):
        def effect(integrator):
            integrator.p["on"] = new(integrator.p["on"], integrator.event_index)

        prob = de.ODEProblem(lambda u, p, t: rate(p["on"]), 0.0, 4, {"on": False})
        return de.solve(prob, callback=de.PresetTimeCallback([1, 3], effect)).final

    assert_allclose([solve(lambda on, k: 1 - on), solve(lambda on, k: [1, 0][k])], 2)
    assert_allclose([solve(lambda on, k: 0.25), solve(lambda on, k: on + 1)], [0.75, 4])
    with pytest.raises(de.BridgeError, match="another type"):
        solve(lambda on, k: 0.25, lambda on: np.add(on, on))  # For bools that is `or`.


def test_what_f_stores_is_for_a_saving_callback_alone():
    def f(u, p, t):
        p["flux"] = stored["flux"] = 2 * u
        return -p["flux"]

    def add(integrator):
        integrator.u += integrator.p["flux"]

    def double(integrator):
        while integrator.u < 1:
            integrator.u *= 2

    stored, saved = {"flux": 0.0}, de.SavedValues(float, float)
    prob = de.ODEProblem(f, 1.0, 1, {"flux": 0.0})
    for callback in (
        de.PresetTimeCallback([0.5], add),
        de.DiscreteCallback(lambda u, t, integrator: stored["flux"] < 1, double),
    ):
        with pytest.raises(de.BridgeError, match="reads a value that f stores"):
            de.solve(prob, callback=callback)
    saver = de.SavingCallback(lambda u, t, i: i.p["flux"] + stored["flux"], saved, saveat=[1])
    de.solve(prob, callback=de.CallbackSet(de.PresetTimeCallback([0.5], double), saver), **TIGHT)
    assert_allclose(saved.saveval, [16 * np.exp(-2)])


def test_an_effect_cannot_read_what_its_condition_stores():
    def condition(u, t, integrator):
        highest[0] = np.argmax(u)
        return max(u) - 1

    def reset(integrator):
        integrator.u[highest[0]] = 0

    highest, prob = [0], de.ODEProblem(lambda u, p, t: [1, 1], [0.0, 0.5], 1)
    with pytest.raises(de.BridgeError, match="reads a value that condition stores"):
        de.solve(prob, callback=de.ContinuousCallback(condition, reset))


@pytest.mark.parametrize(
    ("condition", "charge"),
    [(lambda x: np.log(x) + 6, np.exp(-6)), (lambda x: np.sqrt(x) - 0.01, 1e-4)],
)
@pytest.mark.parametrize("start", [0.9, -0.9])
def test_a_crossing_beside_the_edge_of_its_conditions_domain(condition, charge, start):
    cut_off = de.ContinuousCallback(lambda u, t, integrator: condition(u), de.terminate_b)
    sol = de.solve(de.ODEProblem(lambda u, p, t: -p, start, 50, start / 9), callback=cut_off)
    assert_allclose(sol.t_final, 9 * (1 - charge / start))


@pytest.mark.parametrize(
    "is_due",
    [
        lambda u, t, i: t >= i.p[0],
        lambda u, t, i: i.p[0] < t < 1000,
        lambda u, t, i: t - u[1] >= 0,
        lambda u, t, i: t == u[1],
    ],
)
@pytest.mark.parametrize("tstops", [[], [7.0]])
def test_a_dose_that_sets_the_time_of_the_next(is_due, tstops):
    def dose(integrator):
        integrator.u += [1, 7]
        integrator.p[0] += 7

    prob = de.ODEProblem(lambda u, p, t: [-0.1 * u[0], 0], [0, 7], 30, [7.0])
    sol = de.solve(prob, callback=de.DiscreteCallback(is_due, dose), tstops=tstops, reltol=1e-8)
    assert_allclose(sol.final[0], np.exp(-0.1 * (30 - np.arange(7, 30, 7))).sum(), rtol=1e-6)


def test_the_crossings_of_an_oscillation_that_dies_away():
    prob = de.ODEProblem(lambda u, p, t: [u[1], -1.09 * u[0] - 0.6 * u[1], 0], [1, -0.3, 0], 90)
    sol = de.solve(prob, callback=de.ContinuousCallback(lambda u, t, i: u[0], count))
    assert_allclose(event_times(sol), np.arange(np.pi / 2, 90, np.pi), atol=1e-3)


@pytest.mark.parametrize("periods", [3, 7, 10, 30])
def test_a_comparator_whose_sawtooth_ends_with_the_span(periods):
    def switch(integrator):
        integrator.p[0] = 1 - integrator.p[0]

    comparator = de.ContinuousCallback(lambda u, t, integrator: 0.25 - t * 1000 % 1, switch)
    prob = de.ODEProblem(lambda u, p, t: p[0], 0.0, periods / 1000, [1.0], callback=comparator)
    assert_allclose(de.solve(prob).final, periods / 4000)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_cradle_passes_on_the_blow(sign):
    def gaps(out, u, t, integrator):
        out[:] = sign * (u[1:4] - u[:3] - integrator.p)

    def swap(integrator, k):
        u = integrator.u
        u[3 + k], u[4 + k] = u[4 + k], u[3 + k]

    def f(u, p, t):
        return np.concatenate([u[4:], p * np.arange(4) - u[:4]])

    widths, times = np.linspace(0.1, 1, 30), np.linspace(0, 15, 30)
    lifts = np.array([[-0.3, 0, 0, 0], [-0.3, -0.3, 0, 0], [-0.3, 0, 0, 0.2]] * 10)
    rest = widths[:, None] * np.arange(4)
    prob = de.ODEProblem(
        f, np.zeros(8), 15, 1.0, callback=de.VectorContinuousCallback(gaps, swap, 3)
    )
    sol = de.solve(
        de.EnsembleProblem(prob, p=widths, u0=np.c_[rest + lifts, 0 * rest]), saveat=times
    )
    # Equal balls that swap their speeds move as if they passed through each other.
    exact = np.sort(lifts[:, None] * np.cos(times)[:, None])
    assert_allclose(sol.array[..., :4] - rest[:, None], exact, atol=1e-4)


@pytest.mark.parametrize("method", [None, de.BDF()], ids=str)
@pytest.mark.parametrize("reltol", [None, 1e-3])
def test_only_a_response_that_overshoots_has_a_rise_time(method, reltol):
    damping = np.array([0.3, 0.9, 0.98, 1, 1.5, 4, 10])
    stop = de.ContinuousCallback(lambda u, t, integrator: u[0] - 1, de.terminate_b)
    prob = de.ODEProblem(lambda u, p, t: [u[1], 1 - u[0] - 2 * p * u[1]], [0, 0], 1000, 1.0)
    sol = de.solve(de.EnsembleProblem(prob, p=damping), method, callback=stop, reltol=reltol)
    rise = np.arccos(-damping[:3]) / np.sqrt(1 - damping[:3] ** 2)
    assert_allclose(sol.t_final, [*rise, *[1000] * 4], rtol=5e-3)
    assert sol.stats.nf.max() < 50_000


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_the_time_to_come_close_to_a_level(jit):
    short = 2.0 ** -np.arange(2, 24, 3)
    stop = de.ContinuousCallback(lambda u, t, integrator: u - integrator.p, de.terminate_b)
    prob = jit(de.ODEProblem(lambda u, p, t: 1 - u, 0.0, 100, 0.5, callback=stop))
    assert_allclose(de.solve(de.EnsembleProblem(prob, p=1 - short)).t_final, -np.log(short), 1e-3)


ARRIVALS = {
    "tank": (lambda u, p, t: -np.sqrt(u), 2),
    "fifth power": (lambda u, p, t: -(max(u, 0) ** 0.8), 5),
    "saturated": (lambda u, p, t: -u / (1e-5 + u), 1),
    "droplet": (lambda u, p, t: -1 / u, 0.5),
    "undefined beyond": (lambda u, p, t: -1 - np.sqrt(u), 2 - 2 * np.log(2)),
}


@pytest.mark.parametrize("name", ARRIVALS)
def test_what_runs_out_in_a_finite_time_terminates(name):
    f, time = ARRIVALS[name]
    empty = de.ContinuousCallback(lambda u, t, integrator: u, de.terminate_b)
    sol = de.solve(de.ODEProblem(f, 1.0, 50), callback=empty)
    assert sol.retcode == de.ReturnCode.Terminated
    assert_allclose(sol.t_final, time, rtol=5e-3)


def test_a_mass_is_pulled_off_the_wall_that_it_touches():
    def jerk(integrator):
        integrator.u[2:] = integrator.u[:1:-1].copy()

    def rebound(integrator):
        integrator.u[3] *= -1

    string = de.ContinuousCallback(lambda u, t, integrator: u[0] - u[1] - 1, jerk)
    wall = de.ContinuousCallback(lambda u, t, integrator: u[1], rebound)
    prob = de.ODEProblem(lambda u, p, t: [u[2], u[3], 0, 0], [0.5, 0, 1, 0], 1.2)
    assert_allclose(de.solve(prob, callback=de.CallbackSet(string, wall)).final, [1, 0.7, 0, 1])


def test_a_singularity_short_of_the_root_is_a_failure():
    beyond = de.ContinuousCallback(lambda u, t, integrator: u + 0.1, de.terminate_b)
    with pytest.warns(de.SolveWarning, match="failed"):
        de.solve(de.ODEProblem(lambda u, p, t: -(u**-1.5), 1.0, 1), callback=beyond)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_a_root_within_rounding_of_where_a_logarithm_ends(jit):
    empty = de.ContinuousCallback(lambda u, t, integrator: 1 + 0.01 * np.log(u), de.terminate_b)
    sol = de.solve(jit(de.ODEProblem(lambda u, p, t: -0.3, 0.9, 5)), callback=empty)
    assert sol.retcode == de.ReturnCode.Terminated
    assert_allclose(sol.t_final, 3, rtol=1e-5)


def test_a_discrete_callback_does_not_end_a_straight_solve_far_too_late(device):
    empty = de.DiscreteCallback(lambda u, t, _: u < 0.25, de.terminate_b)
    prob = de.ODEProblem(lambda u, p, t: -0.5, 1.0, 1000)
    sol = de.solve(de.EnsembleProblem(prob, u0=[1, 5, 0.25, 0.1]), callback=empty)
    assert (sol.retcodes == de.ReturnCode.Terminated).all() and (sol.final < 0.25).all()
    assert_allclose(sol.t_final[:3], [1.5, 9.5, 0], atol=1e-5)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_a_discrete_thermostat_keeps_its_band(jit):
    def control(integrator):
        if integrator.u[0] > 22:
            integrator.p = -1.0
        elif integrator.u[0] < 18:
            integrator.p = 1.0

    prob = jit(de.ODEProblem(lambda u, p, t: [p], [20.0], 83, 1.0))
    callback = de.DiscreteCallback(lambda u, t, _: True, control)
    sol = de.solve(prob, callback=callback, keep=de.OverTime(lambda u, p, t: u[0]))
    assert_allclose([sol.min, sol.max, sol.final[0]], [18, 22, 21], rtol=1e-4)
    with pytest.raises(de.BridgeError, match="no derivative"):
        de.value_and_grad(lambda u, p: u[-1][0], prob, callback=callback)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_a_discrete_clamp_or_relay_does_not_stall_the_steps(jit):
    def clamp(integrator):
        integrator.u[0] = 4.999

    def relay(integrator):
        integrator.p = -integrator.p

    prob = jit(de.ODEProblem(lambda u, p, t: [p * (1.1 + np.sin(t))], [4.0], 50, 0.1))
    for condition, effect in (
        (lambda u, t, _: u[0] > 5, clamp),
        (lambda u, t, integrator: (u[0] - 5) * integrator.p > 0, relay),
    ):
        sol = de.solve(prob, callback=de.DiscreteCallback(condition, effect))
        assert sol.success and sol.stats.naccept < 300
