"""SDEs: orders, moments, and which paths are drawn. Every statistical test has a fixed seed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bridge import de

MU, SIGMA = 0.8, 0.7
SCALAR = de.WienerProcess(0.0, 0.0, 0.0)
GBM = de.SDEProblem(lambda u, p, t: p[0] * u, lambda u, p, t: p[1] * u, 1.0, (0, 1), [MU, SIGMA])
# The second entry is the Wiener process itself, which gives the first in closed form.
GBM_WITH_W = de.SDEProblem(
    lambda u, p, t: [MU * u[0], 0], lambda u, p, t: [SIGMA * u[0], 1], [1, 0], 1, noise=SCALAR
)


def paths(prob, method=None, count=20_000, **options):
    options = {"seed": 1, "save_everystep": False, **options}
    return de.solve(de.EnsembleProblem(prob), method, trajectories=count, **options)


def strong_error(sol):
    exact = np.exp(MU - SIGMA**2 / 2 + SIGMA * sol.final[:, 1])
    return abs(sol.final[:, 0] - exact).mean()


def assert_mean(samples, expected):
    error = samples.std(axis=0) / np.sqrt(len(samples))
    assert (abs(samples.mean(axis=0) - expected) <= 4 * error + 1e-12).all()


@pytest.mark.parametrize(
    ("method", "order"), [(de.EM(), 0.5), (de.SIEA(), 1), (de.SRIW1(), 1.5)], ids=str
)
def test_strong_order(device, method, order):
    errors = [
        strong_error(paths(GBM_WITH_W, method, 3000, adaptive=False, dt=dt))
        for dt in (1 / 32, 1 / 512)
    ]
    assert abs(np.log2(errors[0] / errors[1]) / 4 - order) < 0.12


@pytest.mark.parametrize(
    ("method", "order"), [(de.EM(), 1), (de.SIEA(), 2), (de.SRIW1(), 2)], ids=str
)
def test_weak_order(method, order):
    # Against the exact solution on the same path, which takes most of the variance out.
    def bias(dt):
        final = paths(GBM_WITH_W, method, 1_000_000, adaptive=False, dt=dt).final
        return abs((final[:, 0] - np.exp(MU - SIGMA**2 / 2 + SIGMA * final[:, 1])).mean())

    assert abs(np.log2(bias(1 / 4) / bias(1 / 8)) - order) < 0.3


def test_adaptive_steps_converge_on_one_path(device):
    loose, tight = (paths(GBM_WITH_W, count=300, reltol=x, abstol=x) for x in (1e-2, 1e-5))
    assert tight.stats.nreject.sum() > 0
    assert_allclose(loose.final[:, 1], tight.final[:, 1], atol=1e-12)
    assert strong_error(tight) < 1e-4 and strong_error(tight) < strong_error(loose) / 100


def test_adaptive_steps_keep_the_strong_order():
    coarse, fine = (paths(GBM_WITH_W, count=500, reltol=x, abstol=x) for x in (1e-4, 1e-6))
    steps = fine.stats.naccept.mean() / coarse.stats.naccept.mean()
    assert np.log(strong_error(coarse) / strong_error(fine)) / np.log(steps) > 1.35


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_geometric_brownian_motion_with_no_settings(device, jit):
    sol = paths(jit(GBM), count=5000, saveat=0.25)
    logs = np.log(sol.array[:, 1:].astype(float))
    assert_mean(sol.array.astype(float), np.exp(MU * sol.t))
    assert_mean((logs - (MU - SIGMA**2 / 2) * sol.t[1:]) ** 2, SIGMA**2 * sol.t[1:])


@pytest.mark.parametrize("options", [{}, {"alg": de.EM(), "dt": 0.4}], ids=["adaptive", "fixed"])
def test_saves_between_steps_have_the_full_variance(options):
    brownian = de.SDEProblem(lambda u, p, t: 0 * u, lambda u, p, t: [1, 1, 1], np.zeros(3), 1)
    method = options.get("alg")
    sol = paths(brownian, method, saveat=0.25, dt=options.get("dt"))
    increments = np.diff(sol.array, axis=1).reshape(len(sol), -1) / 0.5
    assert_allclose(np.cov(increments.T), np.eye(12), atol=0.04)
    assert pytest.importorskip("scipy.stats").kstest(increments.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(increments[1:, 0], increments[:-1, 0])[0, 1]) < 0.03


@pytest.mark.parametrize("tolerance", [1e-1, 1e-3])
def test_the_integral_of_brownian_motion(tolerance):
    # Its variance is t**3 / 3 only if the Levy areas have the right law, after splits too.
    prob = de.SDEProblem(lambda u, p, t: [0, u[0]], lambda u, p, t: [1, 0], [0, 0], 2)
    w, integral = paths(prob, abstol=tolerance).final.T
    assert_mean(np.column_stack([w**2, w * integral, integral**2]), [2, 2, 8 / 3])


def test_ornstein_uhlenbeck_in_place_with_many_processes():
    def f(du, u, p, t):
        du[:] = -u

    def g(du, u, p, t):
        du[:] = p

    sigma = np.linspace(0.5, 2, 19)
    final = paths(de.SDEProblem(f, g, np.ones(19), 1, sigma), de.SIEA(), 5000, dt=0.05).final
    assert_mean((final - np.exp(-1)) ** 2, sigma**2 / 2 * (1 - np.exp(-2)))


@pytest.mark.parametrize(("start", "size"), [(1e4, 1e-2), (0, 1e-7)])
def test_small_noise_about_a_large_mean(device, start, size):
    prob = de.SDEProblem(lambda u, p, t: 4 * (1e4 - u), lambda u, p, t: p, start, 60, size)
    assert_mean((paths(prob, count=2000).final - 1e4) ** 2, size**2 / 8)


def test_small_noise_in_a_weakly_damped_oscillator():
    def f(u, p, t):
        return [u[1] - 50, 50 - u[0] - 0.02 * (u[1] - 50)]

    prob = de.SDEProblem(f, lambda u, p, t: [0, 1e-5], [50.0, 50], 400)
    assert_mean((paths(prob, count=1500).final - 50) ** 2, 1e-10 / 0.04)


WRIGHT_FISHER = {
    "max": lambda u, p, t: np.sqrt(max(u * (1 - u), 0)),
    "abs": lambda u, p, t: abs(u - u * u) ** 0.5,
    "bare": lambda u, p, t: np.sqrt(u) * np.sqrt(1 - u),
    "if": lambda u, p, t: np.sqrt(u * (1 - u)) if 0 < u < 1 else 0,
}


@pytest.mark.parametrize("spelling", WRIGHT_FISHER)
def test_wright_fisher_settles_to_its_beta_law(spelling):
    prob = de.SDEProblem(lambda u, p, t: 0.1 - 0.4 * u, WRIGHT_FISHER[spelling], 0.25, 6)
    sol = paths(prob, count=1500, maxiters=10_000)
    assert sol.success.all() and (sol.final.min(), sol.final.max()) == (0, 1)
    assert_mean(np.column_stack([sol.final, (sol.final - 0.25) ** 2]), [0.25, 0.1875 / 1.8])


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
def test_a_root_of_noise_from_zero_below_fellers_condition(device, jit):
    prob = de.SDEProblem(lambda u, p, t: 0.2 - u, lambda u, p, t: np.sqrt(u), 0.0, 2)
    sol, mean = paths(jit(prob), count=3000, maxiters=10_000), 0.2 * (1 - np.exp(-2))
    assert sol.success.all() and sol.final.min() >= 0
    assert_mean(np.column_stack([sol.final, (sol.final - mean) ** 2]), [mean, mean**2 / 0.4])


@pytest.mark.parametrize("start", [1, 0.005])
def test_the_odds_of_extinction(start):
    final = paths(de.SDEProblem(lambda u, p, t: 0, lambda u, p, t: u**0.5, start, 2)).final
    assert_mean(np.column_stack([final, final == 0]), [start, np.exp(-start)])


@pytest.mark.parametrize(
    "g",
    [lambda u, p, t: np.sqrt(u), lambda u, p, t: np.sqrt(abs(np.array([0.2 + u[0], u[0] + u[1]])))],
    ids=["own", "of both"],
)
def test_a_chain_of_species_from_nothing(g):
    prob = de.SDEProblem(lambda u, p, t: [0.2 - u[0], u[0] - u[1]], g, [0.0, 0], 1)
    sol = paths(prob, count=300)
    assert sol.success.all()
    assert_mean(sol.final, 0.2 * (1 - np.array([1, 2]) / np.e))


@pytest.mark.parametrize(("power", "variance"), [(0, 1), (1, 0.01 * (np.e - 1))])
def test_a_whole_power_lets_the_state_be_negative(power, variance):
    prob = de.SDEProblem(lambda u, p, t: 0, lambda u, p, t: u**p, -0.1, 1, float(power))
    assert_mean((paths(prob, count=4000).final + 0.1) ** 2, variance)


def test_only_drift_leads_past_a_wall():
    prob = de.SDEProblem(lambda u, p, t: -1, lambda u, p, t: np.sqrt(max(u, 0)), 0.3, 20)
    assert_mean(paths(prob, count=500).final, -19.7)
    with pytest.warns(de.SolveWarning):
        assert not paths(de.remake(prob, g=lambda u, p, t: np.sqrt(u)), count=20).success.any()


def test_the_time_in_a_narrow_window_is_exponential(device):
    prob = de.SDEProblem(lambda u, p, t: 1, lambda u, p, t: 1, 0.0, 40)
    keep = de.OverTime(lambda u, p, t: 50.0 * (11.7 < u < 11.72))
    time = de.solve(de.EnsembleProblem(prob), trajectories=1000, seed=1, keep=keep).integral
    assert_mean(np.column_stack([time, time < 0.5]), [1, 1 - np.exp(-0.5)])
    assert abs(time.std() - 1) < 0.15


def test_the_extremes_of_brownian_motion(device):
    prob = de.SDEProblem(lambda u, p, t: [0, 0], lambda u, p, t: [3, 4], [0.0, 0], 1)
    keep = de.OverTime(lambda u, p, t: [u[0] - u[1], abs(u[0])])
    sol = de.solve(de.EnsembleProblem(prob), trajectories=8000, seed=1, keep=keep)
    half = np.sqrt(2 / np.pi)  # the mean of |W(1)|, and by reflection that of the maximum
    assert_mean(np.c_[sol.max, sol.min[:, 0]], [5 * half, 3 / half, -5 * half])
    assert sol.min[:, 1].min() >= 0


def test_the_mean_square_of_small_noise_over_time():
    prob = de.SDEProblem(lambda u, p, t: 100 - u, lambda u, p, t: 1, 100.0, 50)
    keep = de.OverTime(lambda u, p, t: (u - 100) ** 2)
    assert_mean(
        de.solve(de.EnsembleProblem(prob), trajectories=1000, seed=1, keep=keep).mean, 0.495
    )


def test_a_burst_of_small_noise_about_a_large_mean():
    def burst(u, p, t):
        return 0.01 * np.exp(-(((t - 9) / 0.01) ** 2))

    ends = paths(de.SDEProblem(lambda u, p, t: 0, burst, 100.0, 10), count=4000).final
    assert_mean((ends - 100) ** 2, 1e-6 * np.sqrt(np.pi / 2))


def test_the_variance_of_small_noise_that_grows():
    prob = de.SDEProblem(lambda u, p, t: u - 100, lambda u, p, t: 1e-6, 100.0, 12)
    assert_mean((paths(prob, count=10_000).final - 100) ** 2, 0.5e-12 * np.exp(24))


def test_non_diagonal_noise(device):
    mixing = np.array([[1, 0, 0.5], [0.6, 0.8, 0]])

    def g(du, u, p, t):
        du[0, 0], du[0, 2], du[1, 0], du[1, 1] = 1, 0.5, 0.6, 0.8

    for noise in (g, lambda u, p, t: mixing):
        prob = de.SDEProblem(
            lambda u, p, t: 0 * u, noise, [0, 0], 1, noise_rate_prototype=np.zeros((2, 3))
        )
        assert_allclose(np.cov(paths(prob, dt=0.1).final.T), mixing @ mixing.T, atol=0.04)


def test_noise_that_switches_on_in_time():
    prob = de.SDEProblem(lambda u, p, t: 0.0, lambda u, p, t: 10.0 * (50 < t < 50.01), 0.0, 100)
    assert_mean(paths(prob).final ** 2, 1)


@pytest.mark.parametrize(
    "options", [{}, {"method": de.EM(), "dt": 0.01}], ids=["adaptive", "fixed"]
)
def test_the_seed_and_the_index_fix_a_path(device, options):
    first = paths(GBM, count=500, **options).final
    assert len(set(first)) == 500
    assert_array_equal(paths(GBM, count=500, batch_size=33, **options).final, first)
    assert_array_equal(paths(GBM, count=1, **options).final, first[:1])
    assert not np.isin(paths(GBM, count=500, seed=2, **options).final, first).any()
    unseeded = [paths(GBM, count=500, seed=None, **options).final for _ in range(2)]
    assert not np.isin(*unseeded).any()


def test_cuda_and_cpu_draw_the_same_path(cuda_device):
    gpu, cpu = (
        paths(GBM, de.EM(), 200, dt=0.01, ensemblealg=x) for x in (None, de.EnsembleThreads())
    )
    assert (gpu.device, cpu.device) == ("cuda:0", "cpu")
    assert_allclose(gpu.final, cpu.final, rtol=1e-5)


def test_interpolation_follows_the_path_that_was_saved():
    sol = de.solve(GBM, saveat=0.1)
    assert_allclose(sol(sol.t), sol.u, rtol=1e-12)


@pytest.mark.parametrize(
    ("prob", "options", "message"),
    [
        (GBM, {"alg": de.Tsit5()}, "cannot solve an SDE"),
        (de.ODEProblem(GBM.f, 1, 1, [1]), {"alg": de.EM(), "dt": 0.1}, "cannot solve an ODE"),
        (GBM, {"alg": de.EM()}, "dt="),
        (GBM, {"alg": de.SIEA(), "dt": 0.1, "adaptive": True}, "fixed steps only"),
        (GBM, {"seed": -1}, "seed"),
        (de.remake(GBM_WITH_W, g=lambda u, p, t: np.eye(2)), {}, r"g must.*\(2,\).*\(2, 2\)"),
        (de.remake(GBM, noise_rate_prototype=np.zeros((1, 1))), {}, "non-diagonal noise needs EM"),
        (de.remake(GBM, noise_rate_prototype=np.zeros((3, 1))), {}, "noise_rate_prototype must"),
        (GBM, {"callback": de.DiscreteCallback(lambda u, t, i: u > 2, de.terminate_b)}, "dtmax"),
    ],
)
def test_bad_input(prob, options, message):
    with pytest.raises(de.BridgeError, match=message):
        de.solve(prob, **options)


def test_a_jump_in_the_drift_at_zero_costs_the_same_in_large_units():
    prob = de.SDEProblem(lambda u, p, t: -p * np.sign(u), lambda u, p, t: p, 0.0, 10, 1.0)
    units = np.repeat([1, 1e7], 1000)
    sol = de.solve(de.EnsembleProblem(prob, p=units), seed=1)
    assert_allclose((sol.final / units).reshape(2, -1).var(axis=1), 0.5, rtol=0.2)  # Laplace's law
    assert np.ptp(np.median(sol.stats.naccept.reshape(2, -1), axis=1)) < 200


@pytest.mark.parametrize("level", [293, 1e5])
def test_a_noisy_thermostat_at_any_level(device, level):
    """The stationary law is Laplace's."""
    prob = de.SDEProblem(lambda u, p, t: 1 if u < p else -1, lambda u, p, t: 0.5, level, 20, level)
    assert_mean((paths(prob, count=1500).final - level) ** 2, 0.5**4 / 2)


@pytest.mark.parametrize("level", [0, 293])
def test_noise_that_switches_with_the_state(level):
    """The stationary density is exp(-x**2 / g**2) / g**2, so each side weighs 1 / g."""
    prob = de.SDEProblem(lambda u, p, t: p - u, lambda u, p, t: 1 + 3 * (u > p), level, 4, level)
    assert_mean(paths(prob, count=3000).final < level, 0.8)


def test_noise_with_a_daily_cycle_about_a_level():
    prob = de.SDEProblem(lambda u, p, t: 0, lambda u, p, t: 0.05 + 0.05 * np.cos(6 * t), 293, 134)
    assert_mean((paths(prob, count=4000).final - 293) ** 2, 0.05**2 * 1.5 * 134)


def test_no_particle_leaves_a_box():
    def turn(integrator):
        integrator.u[1] *= -1

    prob = de.SDEProblem(lambda u, p, t: [u[1], -u[1]], lambda u, p, t: [0, 2], [3, 0], 20)
    walls = de.ContinuousCallback(lambda u, t, integrator: (u[0] - 2.5) * (3.5 - u[0]), turn)
    x = paths(prob, count=500, callback=walls, dtmax=0.02).final[:, 0] - 3
    assert abs(x).max() <= 0.5
    assert_mean(x * x, 1 / 12)


def test_a_spike_far_shorter_than_the_span():
    prob = de.SDEProblem(lambda u, p, t: np.exp(u), lambda u, p, t: 1e-3, 0.0, 100)
    peak = de.ContinuousCallback(lambda u, t, integrator: u - 30, de.terminate_b)
    assert_allclose(paths(prob, count=8, callback=peak, dtmax=0.1).t_final, 1, rtol=1e-2)


def test_a_price_stays_positive_far_below_abstol(device):
    logs = np.log(paths(de.remake(GBM, p=[0, 1], tspan=50), count=4000).final)
    assert_mean(logs, -25)
    assert_mean((logs + 25) ** 2, 50)


@pytest.mark.parametrize(
    "f", [lambda u, p, t: 1 / np.tan(u), lambda u, p, t: np.tan(np.pi / 2 - u)]
)
def test_no_path_leaps_a_pole_that_repels(f):
    """A rod's polar angle, as it diffuses on a sphere."""
    angle = paths(de.SDEProblem(f, lambda u, p, t: 2**0.5, 1, 3), count=500)
    assert ((angle.final > 0) & (angle.final < np.pi)).all()
    assert_mean(np.cos(angle.final) ** 2, 1 / 3)


def test_a_drift_takes_a_path_across_a_zero_of_its_noise():
    assert_mean(
        paths(de.SDEProblem(lambda u, p, t: -1, lambda u, p, t: u / 2, 1, 2), count=2000).final, -1
    )


def test_two_wells_are_the_same_at_any_level():
    prob = de.SDEProblem(
        lambda u, p, t: (u - p) - 100 * (u - p) ** 3, lambda u, p, t: 0.035, 0, 50, 0
    )
    near, far = (paths(de.remake(prob, u0=x - 0.1, p=x), count=500).final > x for x in (0, 288))
    assert near.mean() > 0.08
    assert (near != far).mean() < 0.01
