"""What SciML gets wrong unless the built-in engine guides it, or its stepper is mended."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import erf

from bridge import cuda, de

pytestmark = pytest.mark.julia


def dip(u, p, t):
    """From 1, it sinks to exp(-p) at t = 1 and is back at t = 2."""
    return 2 * p * (t - 1) * u


def test_a_discrete_callback_sees_the_effect_of_a_root_just_after_a_stop():
    def arm(integrator):
        integrator.u[1] = 1

    def note(integrator):
        integrator.u[1:] = 0, integrator.t

    # The condition jumps between a stop and the very next number.
    callback = de.CallbackSet(
        de.ContinuousCallback(lambda u, t, integrator: (t > integrator.p) - 0.5, arm),
        de.DiscreteCallback(lambda u, t, integrator: u[1] > 0, note),
    )
    times = np.linspace(1, 9, 17)
    members = de.EnsembleProblem(
        de.ODEProblem(lambda u, p, t: [1, 0, 0], [0.0, 0, 0], 10, 1.0), p=times
    )
    sol = de.solve(
        members, callback=callback, tstops=times, adaptive=False, dt=0.25, alg=de.Tsit5()
    )
    assert_allclose(sol.final[:, 2], times, rtol=1e-12)


@pytest.mark.parametrize("method", [None, de.Vern7(), de.Rodas5P()], ids=str)
@pytest.mark.parametrize("way", [1, -1])
def test_inside_a_first_step_that_a_stop_cuts_short(method, way):
    prob = de.ODEProblem(lambda u, p, t: -way * u, 1.0, way * 10, dt=1, tstops=[way * 0.1])
    assert_allclose(de.solve(prob, method, saveat=[way * 0.05]).u, np.exp(-0.05), rtol=1e-6)
    level = de.ContinuousCallback(lambda u, t, integrator: u - 0.95, de.terminate_b)
    assert_allclose(de.solve(prob, method, callback=level).t_final, -way * np.log(0.95), rtol=1e-5)


def test_inside_a_first_step_of_a_delay_equation():
    prob = de.DDEProblem(
        lambda u, h, p, t: -u * h(p, t - 1), 1.0, lambda p, t: 1.0, 5, constant_lags=[1]
    )
    sol = de.solve(prob, dt=0.8, tstops=[0.1], saveat=[0.05], engine="julia")
    assert_allclose(sol.u, np.exp(-0.05), rtol=1e-6)


def test_inside_a_first_stiff_step_that_a_stop_cuts_short():
    f = de.seval("(du, u, p, t) -> du .= cos(t) .- p * exp(t) .* (u .- sin(t))")
    members = de.EnsembleProblem(de.ODEProblem(f, [0.0], 10, 1.0), p=np.linspace(1, 2, 20))
    stops = np.arange(1, 2000) / 200
    sol = de.solve(members, tstops=stops, saveat=stops - 1 / 400, reltol=1e-6, abstol=1e-6)
    assert abs(sol.array[..., 0] - np.sin(sol.t)).max() < 1e-5


@pytest.mark.parametrize("method", [None, cuda.GPUTsit5()], ids=str)
def test_float32_members_that_leave_its_range_are_solved_in_float64(method):
    depths = np.array([1, 130, 2, 150])
    members = de.EnsembleProblem(de.jit32(de.ODEProblem(dip, 1.0, 2, 1.0)), p=depths)
    sol = de.solve(members, method, saveat=[0.1, 1.9, 2])
    assert sol.array.dtype == np.float32
    assert_allclose(sol.array, np.exp(np.outer(depths, sol.t * (sol.t - 2))), rtol=0.01)


@pytest.mark.parametrize(
    "shape",
    [lambda x: np.exp2(-(x**2)), lambda x: 1.0 * (x * x < 1), lambda x: max(0, 1 - abs(x) / 2)],
    ids=["bell", "box", "tent"],
)
@pytest.mark.parametrize("way", [1, -1])
def test_a_narrow_condition_that_terminates(shape, way):
    near = de.ContinuousCallback(lambda u, t, i: shape((u - i.p) / 1e-4) - 0.5, de.terminate_b)
    prob, targets = (
        de.ODEProblem(lambda u, p, t: way * u, 1.0, way * 5, 1.0),
        np.linspace(2, 90, 40),
    )
    sol = de.solve(de.EnsembleProblem(prob, p=targets), callback=near)
    assert_allclose(sol.final, targets - 1e-4, rtol=1e-9)


def test_one_extreme_member_among_thousands_is_guided():
    depths = np.ones(3000)
    depths[1001] = 70
    members = de.EnsembleProblem(de.ODEProblem(dip, 1.0, 2, 1.0), p=depths)
    assert_allclose(de.solve(members, cuda.GPUTsit5(), save_everystep=False).final, 1, rtol=0.01)


def pulses(u, period, t):
    """Each has the area 1, to 1e-6, and lies in the middle of its period."""
    x = period / np.pi * np.cos(np.pi * t / period)
    return np.exp(-((x / 1e-3) ** 2)) / (1e-3 * np.sqrt(np.pi))


@pytest.mark.parametrize("saving", [{"save_everystep": True}, {"saveat": 2}, {}], ids=str)
@pytest.mark.parametrize("way", [1, -1])
def test_a_member_ends_where_its_guide_ran_out_of_steps(saving, way):
    prob = de.ODEProblem(pulses, 1.0, way * 100, 1.0)
    with pytest.warns(de.SolveWarning, match="1 MaxIters"):
        sol = de.solve(de.EnsembleProblem(prob, p=[50.0, 1, 100]), maxiters=600, **saving)
    assert sol.success.tolist() == [True, False, True] and 2 < way * sol.t_final[1] < 50
    for member, period in zip(sol, [50, 1, 100], strict=True):
        reached = way * member.t <= way * member.t_final
        assert np.isnan(member.u[~reached]).all() and reached.any()
        t, u = np.r_[member.t[reached], member.t_final], np.r_[member.u[reached], member.final]
        passed = (1 + erf((way * t[:, None] - np.arange(period / 2, 100, period)) / 1e-3)) / 2
        assert_allclose(way * (u - 1), passed.sum(axis=1), atol=2e-3)


def test_one_member_with_many_steps_does_not_give_the_others_as_many_stops():
    periods = np.full(1000, 500.0)
    periods[7] = 1
    members = de.EnsembleProblem(de.ODEProblem(pulses, 1.0, 500, 1.0), p=periods)
    de.solve(de.EnsembleProblem(members.prob, p=[400.0, 500]))  # compiles
    tracemalloc.start()
    sol = de.solve(members)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(sol.final, 1 + 500 / periods, rtol=1e-3)
    assert peak < 200e6


def test_a_wave_in_a_condition_is_met_at_every_crest():
    def count(integrator):
        integrator.u += 1

    crests = de.ContinuousCallback(lambda u, t, i: np.cos(i.p * t) - 0.98, count, None)
    rates = np.linspace(1, 30, 200)
    members = de.EnsembleProblem(de.ODEProblem(lambda u, p, t: 0, 0.0, 10, 1.0), p=rates)
    passed = np.floor((10 * rates + np.arccos(0.98)) / (2 * np.pi))
    assert_allclose(de.solve(members, callback=crests).final, passed)


def test_a_window_in_the_state_of_an_sde_needs_dtmax():
    # With unit drift, a path spends the window's width in it, on average.
    def f(u, p, t):
        return [1, 10.0 * (2 < u[0] < 2.1)]

    members = de.EnsembleProblem(de.SDEProblem(f, lambda u, p, t: [0.5, 0], [0, 1.0], 6))
    solve = partial(de.solve, members, trajectories=200, seed=0, save_everystep=False)
    with pytest.raises(de.BridgeError, match="dtmax"):
        solve()
    assert_allclose(solve(dtmax=0.01).final[:, 1].mean(), 2, rtol=0.1)


def test_an_sde_may_not_bounce():
    def turn(integrator):
        integrator.u[1] *= -1

    prob = de.SDEProblem(lambda u, p, t: [u[1], -1], lambda u, p, t: [0, 1], [1, 0], 5)
    with pytest.raises(de.BridgeError, match="leak"):
        de.solve(prob, callback=de.ContinuousCallback(lambda u, t, i: u[0], turn), dtmax=0.1)


def test_an_sde_with_a_pulse_in_time_may_not_terminate():
    prob = de.SDEProblem(
        lambda u, p, t: [0, pulses(u, p, t)], lambda u, p, t: [1, 0], [0, 1.0], 1, 1.0
    )
    solve = partial(de.solve, de.EnsembleProblem(prob), trajectories=50, seed=0, dtmax=0.1)
    escape = de.ContinuousCallback(lambda u, t, integrator: u[0] - 0.5, de.terminate_b)
    with pytest.raises(de.BridgeError, match="terminate"):
        solve(callback=escape)
    assert_allclose(solve().final[:, 1], 2, rtol=0.01)


@pytest.mark.parametrize("method", [None, de.Rodas5P(), de.BDF(), cuda.GPUTsit5()], ids=str)
def test_a_saturated_enzyme_makes_no_more_product_than_it_had_substrate(method):
    def f(u, p, t):
        rate = 2 * u[0] / (p + u[0])
        return [-rate, rate]

    members = de.EnsembleProblem(de.ODEProblem(f, [5.0, 0], 8, 1.0), p=np.logspace(-10, -2, 30))
    sol = de.solve(members, method, reltol=1e-3, saveat=[1, 4, 8])
    assert abs(sol.array - [[3, 2], [0, 5], [0, 5]]).max() < 0.01
    assert abs(sol.final - [0, 5]).max() < 1e-4


@pytest.mark.parametrize("volume", [2, -3])
def test_a_saturated_enzyme_with_a_conservation_law(volume):
    def f(u, p, t):
        return [-volume * 2 * u[0] / (p + u[0]), u[0] + u[1] - 5]

    prob = de.ODEProblem(de.ODEFunction(f, mass_matrix=np.diag([volume, 0])), [5.0, 0], 8, 1.0)
    sol = de.solve(de.EnsembleProblem(prob, p=np.logspace(-10, -6, 9)), saveat=[1, 4, 8])
    assert abs(sol.array - [[3, 2], [0, 5], [0, 5]]).max() < 1e-3


def enzymes(held):
    """Problems that are solved whole, in which 5 of substrate run out at t = 2.5."""

    def rate(u, p):
        return 2 * held(u[0]) / (p + held(u[0]))

    def residual(du, u, p, t):
        return [u[0] + u[1] - 5, du[0] + rate(u, p)]

    def delayed(u, h, p, t):
        return [-rate(u, p) * h(p, t - 9)[0] / 5, rate(u, p)]

    own = "u[1]" if held(-1) else "max(u[1], 0)"
    f, u0 = de.seval(f"(du, u, p, t) -> du .= (-2, 2) .* ({own} / (p + {own}))"), [5.0, 0]
    return {
        "Julia's": de.ODEProblem(f, u0, 8, 1e-9),
        "DAE": de.DAEProblem(residual, [0, 0], u0, 8, 1e-9, differential_vars=[True, False]),
        "DDE": de.DDEProblem(delayed, u0, lambda p, t: u0, 8, 1e-9, constant_lags=[9]),
    }


@pytest.mark.parametrize("kind", ["Julia's", "DAE", "DDE"])
def test_a_saturated_enzyme_that_is_solved_whole_is_refused_until_it_is_held_at_zero(kind):
    with pytest.raises(de.BridgeError, match=r"u0\[0\] past 0.*max\(u, 0\)"):
        de.solve(enzymes(lambda x: x)[kind], engine="julia")
    sol = de.solve(enzymes(lambda x: max(x, 0))[kind], engine="julia")
    assert_allclose(sol.final, [0, 5], atol=5e-4)


def test_what_may_fall_below_zero_is_not_refused():
    f = de.seval("(du, u, p, t) -> du .= (-1, -u[1]^2, u[3], -u[4] / abs(u[4]) / 2 - 1)")
    final = de.solve(de.ODEProblem(f, [0, 0, -1e-5, 1.5], 6), abstol=1e-6).final
    assert_allclose(final, [-6, -72, -1e-5 * np.exp(6), -2.5], rtol=1e-2)


@pytest.mark.parametrize("name", ["FBDF", "QNDF"])
def test_a_bdf_notices_that_the_jacobian_has_changed(name):
    members = de.EnsembleProblem(enzymes(lambda x: max(x, 0))["Julia's"], p=np.logspace(-10, -2))
    assert abs(de.solve(members, getattr(de, name)()).final - [0, 5]).max() < 1e-4


@pytest.mark.parametrize("turns", [False, True])
@pytest.mark.parametrize("reltol", [1e-3, 1e-6])
def test_a_condition_on_an_algebraic_variable_fires_once(turns, reltol):
    def effect(integrator):
        integrator.u[2] += 1
        integrator.p[0] *= -1 if turns else 1

    # u[1] is the logarithm of u[0], which runs from 1 to the level and then on or back.
    f = de.ODEFunction(
        lambda u, p, t: [p[0], np.exp(u[1]) - u[0], 0], mass_matrix=np.diag([1, 0, 1])
    )
    levels = np.linspace(4, 5.9, 30)
    members = de.EnsembleProblem(
        de.ODEProblem(f, [1.0, 0, 0], 5, [1.0, 0]), p=np.c_[np.ones(30), levels]
    )
    reached = de.ContinuousCallback(lambda u, t, i: u[1] - np.log(i.p[1]), effect)
    final = de.solve(members, callback=reached, reltol=reltol).final
    assert_allclose(final[:, 2], 1)
    assert_allclose(final[:, 0], 2 * levels - 6 if turns else 6, rtol=30 * reltol)


def test_bounces_that_pile_up_end_there():
    def bounce(integrator):
        integrator.u[1] /= -2

    floor = de.ContinuousCallback(lambda u, t, integrator: u[0] - 7, bounce)
    with pytest.warns(de.SolveWarning, match="DtLessThanMin"):
        sol = de.solve(
            de.ODEProblem(lambda u, p, t: [u[1], -2], [8.0, 0], 5), callback=floor, maxiters=5000
        )
    assert_allclose([sol.t_final, sol.t[-1]], 3, rtol=1e-4)
    assert len(sol.t) < 1000


def test_an_algebraic_variable_that_jumps_at_a_switch_on_time_fires_its_condition():
    def f(u, p, t):
        return [u[1], u[1] - (t % 1 > p), 0]

    def count(integrator):
        integrator.u[2] += 1

    prob = de.ODEProblem(de.ODEFunction(f, mass_matrix=np.diag([1, 0, 1])), [0, 0, 0], 3.9, 0.25)
    rises = de.ContinuousCallback(lambda u, t, integrator: u[1] - 0.5, count, None)
    assert_allclose(de.solve(prob, callback=rises).final, [2.9, 1, 4])


def springs(u, p, t):
    """Free flight between two springs, each of which turns it round in half a swing."""
    return [u[1], -(p**2) * (u[0] - np.clip(u[0], -1, 1))]


@pytest.mark.parametrize(
    "how",
    [(cuda.GPUTsit5(),), (de.Tsit5(), cuda.EnsembleGPUArray(cuda.CPU()))],
    ids=["kernel", "arrays"],
)
def test_the_errors_at_kinks_do_not_add_up_in_diffeqgpu(how):
    rates = np.linspace(8, 12, 16)
    members = de.EnsembleProblem(de.ODEProblem(springs, [0.0, 1.0], 24, 1.0), p=rates)
    sol = de.solve(members, *how, saveat=0.5)
    x, v = np.moveaxis(sol.array, 2, 0)
    energy = v**2 + (rates[:, None] * (x - np.clip(x, -1, 1))) ** 2
    assert (sol.stats.nf == -1).all() and np.median(abs(energy - 1).max(axis=1)) < 5e-4


def test_nor_in_a_problem_that_is_solved_whole():
    never = de.seval("DiscreteCallback((u, t, integrator) -> false, identity)")
    prob = de.ODEProblem(lambda u, p, t: [u[1], 1e3 * max(-u[0], 0) - 1], [1.0, 0], 30)
    x, v = de.solve(prob, callback=never).final
    assert_allclose(x + v**2 / 2 + 500 * min(x, 0) ** 2, 1, rtol=5e-4)


@pytest.mark.parametrize("name", ["BDF", "FBDF", "QNDF"])
@pytest.mark.parametrize("reltol", [None, 1e-3])
def test_bdf_gets_past_kinks(name, reltol):
    prob = de.ODEProblem(springs, [0.0, 1.0], 5 * (4 + np.pi / 5), 10.0)
    assert_allclose(de.solve(prob, getattr(de, name)(), reltol=reltol).final, [0, 1], atol=1e-2)


def test_abdf2_takes_only_smooth_models():
    decay = de.ODEProblem(lambda u, p, t: -u, 1.0, 2)
    assert_allclose(de.solve(decay, de.ABDF2()).final, np.exp(-2), rtol=1e-3)
    for prob in (
        de.ODEProblem(springs, [0.0, 1.0], 20, 10.0),
        de.remake(decay, f=lambda u, p, t: -u / (1e-8 + u)),
        de.ODEProblem(decay.f, 1.0, 2, callback=de.PresetTimeCallback([1], de.terminate_b)),
    ):
        with pytest.raises(de.BridgeError, match="ABDF2 does not start afresh"):
            de.solve(prob, de.ABDF2())


@pytest.mark.parametrize("method", [None, cuda.GPUTsit5()], ids=str)
def test_no_step_over_a_steep_rise_is_far_off_in_float32(method):
    pulls = np.linspace(0.8, 1.2, 16)
    prob = de.ODEProblem(lambda u, p, t: [u[1], -p * np.tanh(1e3 * u[0])], [1.0, 0], 30, 1.0)
    members = de.EnsembleProblem(de.jit32(prob), p=pulls)
    x, v = de.solve(members, method, save_everystep=False).final.T
    assert_allclose(v * v / (2 * pulls) + np.logaddexp(1e3 * x, -1e3 * x) / 1e3, 1, rtol=1e-2)


@pytest.mark.parametrize("name", ["KenCarp4", "Kvaerno5"])
def test_sdirk_methods_in_any_units_of_time(name):
    rates = np.logspace(-6, 6, 5)
    prob = de.ODEProblem(lambda u, p, t: [p * u[1], -p * u[0]], [1.0, 0], 30, 1.0)
    members = de.EnsembleProblem(prob, p=rates, tspan=[0, 30] / rates[:, None])
    final = de.solve(members, getattr(de, name)()).final
    assert_allclose(final, [[np.cos(30), -np.sin(30)]] * 5, atol=1e-4)


def test_an_effect_on_p_leaves_each_history_as_it_was():
    def double(integrator):
        integrator.p *= 2

    prob = de.DDEProblem(lambda u, h, p, t: p - h(p, t - 3), 0.0, lambda p, t: p, 3, 1.0)
    members, callback = de.EnsembleProblem(prob, p=[1.0, 3.0]), de.PresetTimeCallback([1], double)
    assert_allclose(de.solve(members, callback=callback, engine="julia").final, [2, 6], rtol=1e-4)


def test_an_sdirk_method_in_a_delay_equation():
    prob = de.DDEProblem(
        lambda u, h, p, t: -1e6 * u * h(p, t - 1e-5),
        1.0,
        lambda p, t: 1.0,
        5e-6,
        constant_lags=[1e-5],
    )
    sol = de.solve(prob, de.MethodOfSteps(de.KenCarp4()))
    assert_allclose(sol.final, np.exp(-5), atol=1e-5)


def test_an_sdirk_method_notices_that_the_jacobian_has_changed():
    prob = de.ODEProblem(springs, [0.0, 1.0], 5 * (4 + np.pi / 5), 10.0)
    assert_allclose(de.solve(prob, de.KenCarp4()).final, [0, 1], atol=2e-3)
