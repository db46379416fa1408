"""Components that stay far below the default abstol, or that pass below it and grow back."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from test_levels import resonator, ringing
from test_scales import LOOSE, network_errors

from bridge import cuda, de

pytestmark = pytest.mark.julia

TIMES = np.linspace(0, 2, 9)
# A wave of a billionth beside a decay of size 1.
WAVE = np.c_[np.exp(-TIMES / 10), 1e-9 * np.sin(20 * TIMES) / 20]
DIP = np.exp(40 * TIMES * (TIMES - 2))


def worst(found, exact):
    """The largest error of any component, relative to its peak."""
    return (abs(found - exact) / abs(exact).max(axis=0)).max()


@pytest.mark.parametrize("seed", [0, 2, 7])
def test_trace_species_of_networks_in_mixed_units(seed):
    """SciML's steps are too long for some that the guide got right without lowering abstol."""
    (default, stiff, loose), _ = network_errors(seed, 24, [{}, {"alg": de.Rodas5P()}, LOOSE])
    assert max(default.max(), stiff.max()) < 2e-4 and loose.max() < 1e-2


def test_a_trace_product_with_a_method_that_the_guide_lacks():
    def f(u, p, t):
        return [-p * u[0], p * u[0], 1e-12 * u[1] - 3 * u[2]]

    k, t = np.logspace(0, 2, 5), np.linspace(0, 10, 21)[:, None]
    members = de.EnsembleProblem(de.ODEProblem(f, [1.0, 0, 0], 10, 1.0), p=k)
    exact = 1e-12 * ((1 - np.exp(-3 * t)) / 3 - (np.exp(-3 * t) - np.exp(-k * t)) / (k - 3))
    assert worst(de.solve(members, de.KenCarp4(), saveat=t[:, 0]).array[..., 2].T, exact) < 3e-4


@pytest.mark.parametrize("units", [[1, 1, 1], [1e6, 1e-12, 1], [1, 1e-6, 1e-12]], ids=str)
def test_robertson_as_a_dae_in_any_units(units):
    def rates(y):
        fed, paired = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return [-fed, fed - paired, paired]

    def residual(du, u, p, t):
        return [*(du / p - rates(u / p))[:2], sum(u / p) - 1]

    times, units = np.logspace(-3, 5, 17), np.array(units, float)
    exact = solve_ivp(
        lambda t, y: rates(y), (0, 1e5), [1, 0, 0], "LSODA", times, rtol=1e-10, atol=1e-20
    )
    prob = de.DAEProblem(
        residual, [0, 0, 0], units * [1, 0, 0], 1e5, units, differential_vars=[True, True, False]
    )
    assert worst(de.solve(prob, saveat=times).u / units, exact.y.T) < 1e-5


@pytest.mark.parametrize(
    "bend", [lambda x: x, lambda x: x + 1e-9 * x**3], ids=["guided", "nonlinear"]
)
class TestDAEs:
    def test_a_small_component(self, bend):
        def residual(du, u, p, t):
            return [bend(du[0] + u[0] / 10), du[1] - 1e-9 * np.cos(20 * t)]

        prob = de.DAEProblem(residual, [0, 0], [1, 0], 2, differential_vars=[True, True])
        sol = de.solve(prob, saveat=TIMES)
        assert worst(sol.u, WAVE) < 1e-4 and worst(sol(TIMES), WAVE) < 1e-4

    @pytest.mark.parametrize(("keywords", "bound"), [({}, 1e-3), (LOOSE, 1e-2)], ids=str)
    def test_one_that_sinks_and_grows_back(self, bend, keywords, bound):
        def residual(du, u, p, t):
            return [bend(du[0] - u[1] * u[0]), u[1] - 80 * (t - 1)]

        prob = de.DAEProblem(residual, [-80, 80], [1, -80], 2, differential_vars=[True, False])
        assert_allclose(de.solve(prob, saveat=TIMES, **keywords).u[:, 0], DIP, rtol=bound)


def test_rounding_in_an_algebraic_variable_is_not_chased():
    def residual(du, u, p, t):
        return [du[0] - u[1], du[1] + u[0], u[2] - ((u[0] + 0.1) * 3 - 0.3 - 3 * u[0])]

    prob = de.DAEProblem(residual, [0, 0, 0], [1, 0, 0], 10, differential_vars=[True, True, False])
    default, plain = (de.solve(prob, abstol=x) for x in (None, 1e-6))
    assert_allclose(default.final, [np.cos(10), -np.sin(10), 0], atol=1e-4)
    assert default.stats.nf < 3 * plain.stats.nf


@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_with_a_julia_callback_they_are_refused(method):
    def solve(f, u0, **keywords):
        halve = de.seval(
            "PresetTimeCallback([1.1], i -> (i.u[1] /= 2); save_positions = (false, false))"
        )
        return de.solve(de.ODEProblem(f, u0, 2), method, callback=halve, saveat=TIMES, **keywords).u

    def wave(u, p, t):
        return [-u[0] / 10, 1e-9 * np.cos(20 * t)]

    def dip(u, p, t):
        return 80 * (t - 1) * u

    kept = np.where(TIMES > 1.1, 0.5, 1)
    with pytest.raises(de.BridgeError, match=r"u0\[1\] stays below .* Give abstol="):
        solve(wave, [1.0, 0])
    assert worst(solve(wave, [1.0, 0], abstol=1e-16)[:, 1], WAVE[:, 1]) < 1e-4
    with pytest.raises(de.BridgeError, match=r"u0\[0\] grows from too low"):
        solve(dip, [1.0])
    assert_allclose(solve(dip, [1.0], abstol=1e-24)[:, 0], DIP * kept, rtol=1e-3)
    # A true decay is not, though its components feed each other.
    found = solve(lambda u, p, t: [9 * u[1] - 30 * u[0], 9 * u[0] - 30 * u[1]], [1.0, 1])
    assert_allclose(found[:, 1], np.exp(-21 * TIMES), atol=1e-5)


@pytest.mark.parametrize("method", [None, de.Rodas5P()], ids=str)
def test_a_julia_function_is_solved_again(method):
    def solve(rates):
        f = de.seval(f"(du, u, p, t) -> du .= ({rates})")
        return de.solve(de.ODEProblem(f, [1.0, 0], 2), method, saveat=TIMES).u

    assert worst(solve("-u[1] / 10, 1e-9 * cos(20t)"), WAVE) < 1e-4
    spiral = solve("80(t - 1) * u[1] - 9u[2], 80(t - 1) * u[2] + 9u[1]")
    assert_allclose(spiral @ [1, 1j], DIP * np.exp(9j * TIMES), rtol=1e-3)
    assert_allclose(solve("0, 15e-13 + 15u[2]")[-1, 1], 1e-13 * np.expm1(30), rtol=1e-3)


def test_rounding_in_a_julia_function_needs_an_abstol():
    f = de.seval("(du, u, p, t) -> du .= (u[2], -u[1], (u[1] + 0.1) * 3 - 0.3 - 3u[1])")
    prob = de.ODEProblem(f, [1.0, 0, 0], 10)
    with pytest.raises(de.BridgeError, match="Give abstol="):
        de.solve(prob)
    assert_allclose(de.solve(prob, abstol=1e-6).final[0], np.cos(10), rtol=1e-4)


@pytest.mark.parametrize("reltol", [1e-6, 1e-10])
@pytest.mark.parametrize("size", [0.011, 0.002])
def test_a_long_solve_is_as_accurate_in_any_units(size, reltol):
    traced = de.ODEProblem(lambda u, p, t: [u[1], -u[0]], [size, 0], 600)
    whole = de.remake(traced, f=de.seval("(du, u, p, t) -> du .= (u[2], -u[1])"))
    members = de.EnsembleProblem(traced, u0=[[size, 0]])
    for problem, method in (traced, None), (whole, None), (members, cuda.GPUTsit5()):
        final = de.solve(problem, method, reltol=reltol, save_everystep=False).final
        assert abs(final / size - [np.cos(600), -np.sin(600)]).max() < 100 * reltol


def test_a_tight_reltol_does_not_spoil_a_small_component():
    prob = de.ODEProblem(lambda u, p, t: [-u[0] / 10, 1e-4 * np.cos(20 * t)], [1.0, 0], 2)
    assert worst(de.solve(prob, reltol=1e-10, saveat=TIMES).u, WAVE * [1, 1e5]) < 2e-6


@pytest.mark.parametrize(("level", "size"), [(1e3, 1), (1e6, 1), (1, 1e-5)])
def test_a_slight_swing_about_a_level(level, size):
    def residual(du, u, p, t):
        return du - np.array(resonator(u, p, t))

    u0, times = [level + size, level], np.linspace(0, 20, 48)
    traced = de.ODEProblem(resonator, u0, 20, float(level))
    own = de.seval("(du, u, p, t) -> du .= [-0.1 6; -6 -0.1] * (u .- p)")
    never = de.seval("DiscreteCallback((u, t, integrator) -> false, identity)")
    dae = de.DAEProblem(residual, [0, 0], u0, 20, float(level), differential_vars=[True, True])
    for prob, keywords, bound in (
        (de.remake(traced, f=own), {}, 2e-3),
        (traced, {"callback": never}, 2e-3),
        (dae, {}, 2e-3),
        (traced, {"alg": de.Rosenbrock23()}, 5e-2),
    ):
        found = de.solve(prob, saveat=times, **keywords).u[:, 0]
        assert_allclose((found - level) / size, ringing(times), atol=bound)


def test_a_late_jump_from_rest_in_a_julia_function():
    f = de.seval("(du, u, p, t) -> du .= t > 1e6 ? 100 * (2 .- u) : 0")
    assert_allclose(de.solve(de.ODEProblem(f, [1.0], 2e6)).final, 2, rtol=1e-5)


@pytest.mark.parametrize("method", [de.Rodas5P(), cuda.GPURodas5P()], ids=str)
def test_no_step_leaps_the_pole_of_a_saturating_term(method):
    def f(cells, half, t):
        food = 8 - 2 * (cells - 0.5)
        return cells * food / (half + food)

    prob = de.EnsembleProblem(de.ODEProblem(f, 0.5, 30, 1.0), p=np.geomspace(1e-5, 0.5, 12))
    assert_allclose(de.solve(prob, method, reltol=1e-3, engine="julia").final, 4.5, rtol=3e-3)
