"""What diffeqpy's documentation shows, kind by kind, and what lies past its limits."""

import random
from collections import namedtuple
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import decay_problem, lorenz, lorenz_problem, robertson, scipy_solution
from scipy.sparse import csr_array

from bridge import cuda, de, ode

pytestmark = pytest.mark.julia

RATES = (0.04, 3e7, 1e4)
TIGHT = {"reltol": 1e-8, "abstol": 1e-10}


def lorenz_in_place(du, u, p, t):
    du[:] = lorenz(u, p, t)


def robertson_at(times):
    return scipy_solution(robertson, [1, 0, 0], (0, 1e5), RATES, times, "LSODA")


@pytest.mark.parametrize("module", [de, ode])
def test_a_scalar_ode(module):
    numba = pytest.importorskip("numba")
    prob = module.ODEProblem(lambda u, p, t: -u, 0.5, (0.0, 1.0))
    sol, times = module.solve(prob), np.linspace(0, 1, 50)
    assert sol.engine == "julia" and sol.u.shape == sol.t.shape and len(sol.t) < 10
    assert_allclose(sol(times), 0.5 * np.exp(-times), rtol=1e-4)
    for same in (module.jit(prob), module.remake(prob, f=numba.njit(prob.f))):
        assert_array_equal(module.solve(same).u, sol.u)
    fine = module.solve(prob, module.Vern9(), saveat=0.1, abstol=1e-10, reltol=1e-10)
    assert_allclose(fine.u, 0.5 * np.exp(-np.arange(11) / 10), rtol=1e-9)
    written_in_julia = module.ODEProblem(module.seval("(u, p, t) -> -u"), 0.5, (0.0, 1.0))
    assert_allclose(module.solve(written_in_julia)(times), sol(times), rtol=1e-4)


@pytest.mark.parametrize("form", ["returning", "in place", "Julia"])
def test_a_system(form):
    f = {"returning": lorenz, "in place": lorenz_in_place}.get(form) or de.seval("""
        function butterfly!(du, u, p, t)
            du .= (p[1] * (u[2] - u[1]), u[1] * (p[2] - u[3]) - u[2], u[1] * u[2] - p[3] * u[3])
        end""")
    prob = de.remake(lorenz_problem(2), f=f)
    sol = de.solve(de.jit(prob), saveat=0.01, **TIGHT)
    exact = scipy_solution(lorenz, prob.u0, (0, 2), prob.p, np.arange(201) / 100)
    assert de.stack(sol.u).shape == (3, 201)
    assert_allclose(np.asarray(de.transpose(de.stack(sol.u))), exact, atol=1e-5)


def test_sdes():
    scalar = de.SDEProblem(lambda u, p, t: 1.01 * u, lambda u, p, t: 0.87 * u, 0.5, (0.0, 1.0))
    sol = de.solve(scalar, reltol=1e-3, abstol=1e-3, seed=1)
    assert de.stack(sol.u).shape == sol.t.shape and sol.t[-1] == 1 and (sol.u > 0).all()
    assert_allclose(sol(sol.t), sol.u)

    def diagonal(du, u, p, t):
        du[:] = 0.3 * u

    def general(du, u, p, t):
        du[:, 0], du[:, 1] = np.array([0.3, 0.6, 0.2]) * u[0], np.array([1.2, 0.2, 0.3]) * u[1]

    start = [1.0, 0.0, 0.0], (0.0, 100.0), [10.0, 28.0, 2.66]
    for g, prototype in ((diagonal, None), (general, np.zeros((3, 2)))):
        prob = de.jit(de.SDEProblem(lorenz_in_place, g, *start, noise_rate_prototype=prototype))
        states = de.stack(de.solve(prob, saveat=0.005, seed=1).u)
        assert states.shape == (3, 20001) and 15 < states[2].mean() < 35


@pytest.mark.parametrize("options", [{}, {"alg": de.EM(), "dt": 0.1}], ids=["default", "EM"])
def test_the_covariance_of_non_diagonal_noise(options):
    mixing = np.array([[1, 0, 0.5], [0.6, 0.8, 0]])
    prob = de.SDEProblem(
        lambda u, p, t: 0 * u, lambda u, p, t: mixing, [1, 1], 1, noise_rate_prototype=mixing
    )
    sol = de.solve(de.EnsembleProblem(prob), trajectories=5000, seed=0, saveat=1, **options)
    assert_allclose(np.cov(sol.final.T), mixing @ mixing.T, atol=0.08)


@pytest.mark.parametrize("form", ["Python", "Julia"])
def test_rejected_steps_leave_the_variance_alone(form):
    # From 0 the first steps are rejected several times over.
    f, g = lambda u, p, t: [1.0], lambda u, p, t: [0.3]
    if form == "Julia":
        f, g = de.seval("(du, u, p, t) -> du .= 1"), de.seval("(du, u, p, t) -> du .= 0.3")
    ensemble = de.EnsembleProblem(de.SDEProblem(f, g, [0.0], 2))
    sol = de.solve(ensemble, trajectories=2000, seed=0, save_everystep=False)
    assert sol.stats.nreject.mean() > 2
    assert_allclose([sol.final.mean(), sol.final.var()], [2, 0.18], atol=0.025)


def residual(du, u, p, t):
    slopes = robertson(u, RATES, t)
    return [slopes[0] - du[0], slopes[1] - du[1], u[0] + u[1] + u[2] - 1]


def residual_in_place(out, du, u, p, t):
    out[:] = residual(du, u, p, t)


@pytest.mark.parametrize("f", [residual, residual_in_place])
def test_a_dae(f):
    prob = de.DAEProblem(
        f, [-0.04, 0.04, 0], [1, 0, 0], (0, 1e5), differential_vars=[True, True, False]
    )
    sol = de.solve(prob)
    assert sol.u.shape == (len(sol.t), 3)
    assert_allclose(sol.u[-1], robertson_at(1e5), rtol=0.02)
    guessed = de.jit(de.remake(prob, du0=[0, 0, 0], u0=[1, 0, 0.2]))
    sol = de.solve(guessed, saveat=[0, 1, 100], **TIGHT)
    assert_allclose(sol.u, robertson_at(sol.t), rtol=1e-4, atol=1e-9)
    assert_allclose(sol(7.0), robertson_at(7.0), rtol=1e-4)


@pytest.mark.parametrize("kind", ["NumPy", "SciPy", "Array", "SparseMatrixCSC"])
def test_a_mass_matrix(kind):
    from juliacall import Main

    def f(du, u, p, t):
        du[:] = [*robertson(u, p, t)[:2], u[0] + u[1] + u[2] - 1]

    mass = np.diag([1.0, 1, 0])
    Main.seval("using SparseArrays")
    made = {"NumPy": mass, "SciPy": csr_array(mass)}
    mass = made[kind] if kind in made else Main.convert(getattr(Main, kind), mass)
    prob = de.ODEProblem(de.ODEFunction(f, mass_matrix=mass), [1, 0, 0], (0, 1e5), RATES)
    sol = de.solve(prob, de.Rodas5P(), **TIGHT)
    assert_allclose(sol.u, robertson_at(sol.t), rtol=1e-4, atol=1e-9)


def delayed_in_place(du, u, h, p, t):
    du[:] = -h(p, t - 1)[0], h(p, t - 1, idxs=1)


@pytest.mark.parametrize("form", ["Julia", "returning", "in place"])
def test_a_dde(form):
    f, h = delayed_in_place, lambda p, t: [1.0, 0.0]
    if form == "Julia":
        f = de.seval("(du, u, h, p, t) -> (du .= [-1, 1] * h(p, t - 1)[1])")
        h = de.seval("(p, t) -> [1.0, 0.0]")
    elif form == "returning":
        f = lambda u, h, p, t: np.array([-1, 1]) * h(p, t - 1)[0]  # noqa: E731
    prob = de.DDEProblem(f, [1.0, 0.0], h, (0.0, 3.0), constant_lags=[1.0])
    for alg in (None, de.MethodOfSteps(de.Tsit5()), de.Tsit5()):
        sol = de.solve(prob, alg, saveat=0.1, engine="julia")
        x = 1 - sol.t + np.maximum(sol.t - 1, 0) ** 2 / 2 - np.maximum(sol.t - 2, 0) ** 3 / 6
        assert_allclose(sol.u, np.column_stack([x, 1 - x]), atol=1e-6)
        assert len(sol.t) == 31 and sol.u[30][0] == sol.final[0]


def test_the_integrator_interface():
    class Counted:
        calls = 0

        def slope(self, u, p, t):
            self.calls += 1
            return -2 * u

    integrator = de.init(de.ODEProblem(Counted().slope, 0.5, (0, 1.0)), de.Tsit5())
    de.step_b(integrator)
    assert 0 < integrator.t < 1
    assert_allclose(integrator.u, 0.5 * np.exp(-2 * integrator.t), rtol=1e-5)


def test_an_integrator_with_structure_and_a_callback():
    def kick(integrator):
        integrator.u[0, 1] += integrator.p["kick"]

    u0, p = np.arange(6.0).reshape(2, 3), {"rates": np.array([1.0, 2, 3]), "kick": 2.0, "unit": "s"}
    prob = de.ODEProblem(lambda u, p, t: -p["rates"] * u, u0, 1, p)
    integrator = de.init(prob, de.Tsit5(), callback=de.PresetTimeCallback([0.5], kick), **TIGHT)
    de.solve_b(integrator)
    exact = u0 * np.exp(-p["rates"]) + [[0, 2 * np.exp(-1), 0], [0, 0, 0]]
    assert_allclose(np.asarray(integrator.u), exact, rtol=1e-6)
    assert integrator.p["kick"] == 2 and de.successful_retcode(integrator.sol)
    assert de.stack(integrator.sol.u).shape[:2] == (2, 3)


def test_ensembles():
    prob, generator = de.jit32(lorenz_problem()), random.Random(0)

    def prob_func(prob, ctx):
        return de.remake(prob, p=[generator.uniform(0, 1) * x for x in (10, 28, 8 / 3)])

    ensemble = de.EnsembleProblem(prob, prob_func=prob_func, safetycopy=False)
    for where in (de.EnsembleSerial(), de.EnsembleThreads(), de.EnsembleSplitThreads()):
        sol = de.solve(ensemble, de.Tsit5(), where, trajectories=20, saveat=0.01)
        exact = scipy_solution(lorenz, prob.u0, (0, 1), sol[19].p, sol.t)
        assert_allclose(sol.u[19].u, exact, atol=0.1)


@pytest.mark.parametrize("name", ["KenCarp4", "FBDF"])
def test_julias_stiff_methods(name):
    prob = de.ODEProblem(robertson, [1, 0, 0], 1e5, RATES)
    sol = de.solve(prob, getattr(de, name)(), saveat=[1, 1e3, 1e5], **TIGHT)
    assert_allclose(sol.u, robertson_at(sol.t), rtol=1e-4)
    dosed = de.PresetTimeCallback([0.5], lambda integrator: integrator.u.__iadd__(1))
    sol = de.solve(decay_problem(), getattr(de, name)(), callback=dosed, **TIGHT)
    assert_allclose(sol.final, np.exp(-1) + np.exp(-0.5), rtol=1e-5)


def test_a_large_stiff_model_is_differentiated_in_julia():
    def f(u, p, t):
        return 1e4 * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) - np.where(u > 0, u**1.5, 0)

    u0 = 1 + np.sin(np.arange(100))
    sol = de.solve(de.ODEProblem(f, u0, 1), de.Rodas5P(), **TIGHT)
    assert_allclose(sol.final, scipy_solution(f, u0, (0, 1), None, 1, "LSODA"), rtol=1e-6)
    assert sol.stats.naccept < 300


def untraceable(u, p, t):
    square = 1 + u[0] ** 2
    root = float(Decimal(square).sqrt())
    return np.array(robertson(u, p, t)) * root**2 / square


class TestFunctionsThatCannotBeTraced:
    PROB = de.ODEProblem(untraceable, [1, 0, 0], 100, RATES)

    def test_a_stiff_solve_calls_back_with_one_warning(self):
        line = untraceable.__code__.co_firstlineno + 2
        with pytest.warns(de.SolveWarning, match=rf"(?s)calling back.*{line}") as caught:
            sol = de.solve(self.PROB, de.Rodas5P(), saveat=25, reltol=1e-6, abstol=1e-10)
        assert len(caught) == 1 and sol.stats.naccept < 500
        assert_allclose(sol.u, robertson_at(sol.t), rtol=1e-4, atol=1e-12)

    def test_not_under_jit_or_in_a_kernel(self):
        ensemble = de.EnsembleProblem(self.PROB, p=[RATES, RATES])
        with pytest.raises(de.BridgeError, match="cannot be compiled"):
            de.jit(self.PROB)
        with pytest.raises(de.BridgeError, match="cannot be compiled"):
            de.solve(ensemble, cuda.GPURodas5P(), cuda.EnsembleGPUKernel(cuda.CPU()))

    def test_a_callback_that_keeps_a_log_in_an_ensemble(self):
        log = []

        def note(integrator):
            log.append(integrator.t)
            de.terminate_b(integrator)

        half = de.ContinuousCallback(lambda u, t, integrator: u[0] - 0.5, note)
        ensemble = de.EnsembleProblem(decay_problem(), p=[0.1, 1, 2])
        with pytest.warns(de.SolveWarning, match="calling back"):
            sol = de.solve(ensemble, de.Tsit5(), callback=half, saveat=0.25, **TIGHT)
        assert_allclose(log, np.log(2) / [1, 2], rtol=1e-6)
        assert sol.lengths.tolist() == [5, 3, 2] and sol[1].retcode == de.ReturnCode.Terminated
        assert_allclose(sol.array[0, :, 0], np.exp(-0.1 * sol.t))

    def test_its_own_exception_comes_through(self):
        def f(u, p, t):
            if t > 0.95:
                raise KeyError("late")
            return untraceable(u, p, t)

        with pytest.warns(de.SolveWarning), pytest.raises(KeyError, match="late"):
            de.solve(de.remake(self.PROB, f=f, tspan=1), de.Rodas5P())


@dataclass
class Spring:
    stiffness: float
    power: int


@pytest.mark.parametrize(
    ("p", "stiffness"),
    [(Spring(4.0, 1), "p.stiffness^p.power"), ({"k": [0, 4]}, 'p["k"][2]')],
    ids=["dataclass", "dict"],
)
def test_a_julia_function_of_structured_values(p, stiffness):
    f = de.seval(f"(du, u, p, t) -> (du.x[1] .= u.x[2]; du.x[2] .= -{stiffness} * u.x[1])")
    sol = de.solve(
        de.ODEProblem(f, de.ArrayPartition([1.0, 2], [0.0, 0]), 1, p), de.Tsit5(), **TIGHT
    )
    assert_allclose(sol.final.x[0], np.cos(2) * np.array([1, 2]), rtol=1e-6)


def test_a_julia_callback():
    def dose(integrator):
        integrator.u[0] += 1

    sol = de.solve(decay_problem(), de.Tsit5(), callback=de.PeriodicCallback(dose, 0.4), **TIGHT)
    assert_allclose(sol.final, np.exp([-1, -0.6, -0.2]).sum(), rtol=1e-6)


def test_a_julia_problem():
    prob = de.SecondOrderODEProblem(de.seval("(du, u, p, t) -> -u"), 0.0, 1.0, (0.0, 1.0))
    sol = de.solve(de.remake(prob, tspan=(0.0, 2.0)), de.Tsit5(), **TIGHT)
    assert_allclose(sol.u[-1][1], np.cos(2), rtol=1e-6)


def test_names():
    assert {"KenCarp4", "step_b", "ODEProblem"} <= set(dir(de))
    assert de.seval("x -> x.b")(namedtuple("Pair", "a b")(1, 2)) == 2
    values = np.zeros(2)
    de.fill_b(values, 3.0)
    assert values.tolist() == [3, 3]
    with pytest.raises(AttributeError, match="Did you mean 'KenCarp4'"):
        de.Kencarp4  # noqa: B018
    with pytest.raises(de.BridgeError, match=r"Call it: KenCarp4\(\)"):
        de.solve(decay_problem(), de.KenCarp4)
    with pytest.raises(de.BridgeError, match="cannot solve an ODE"):
        de.solve(decay_problem(), de.SOSRI())


def test_a_julia_error_is_short_and_has_its_trace():
    f = de.seval("broken(du, u, p, t) = (du[1] = u[7])")
    with pytest.raises(de.JuliaError, match="BoundsError") as caught:
        de.solve(de.ODEProblem(f, [1.0], 1), de.Tsit5())
    assert len(str(caught.value)) < 450 and "\n" not in str(caught.value)
    assert "Stacktrace" in caught.value.trace and "broken" in caught.value.trace


def dose(t):
    return np.exp(-(((t - 61.3) / 0.05) ** 2)) / (0.05 * np.sqrt(np.pi))


def test_a_narrow_term_in_a_dae_needs_dtmax_unless_that_is_guided():
    prob = de.DAEProblem(lambda du, u, p, t: du - dose(t), [0.0], [1.0], 100)
    assert_allclose(de.solve(prob).final, 2, rtol=1e-3)
    prob = de.DAEProblem(lambda du, u, p, t: np.sinh(du) - np.sinh(dose(t) / 4), [0.0], [1.75], 100)
    with pytest.raises(ValueError, match="Give dtmax="):
        de.solve(prob)
    assert_allclose(de.solve(prob, dtmax=0.05).final, 2, rtol=1e-3)


def test_a_second_order_problem_in_julia_is_guided():
    prob = de.SecondOrderODEProblem(lambda v, x, p, t: dose(t) + 0 * x, [0.0], [1.0], 100)
    velocity, position = de.solve(prob, de.seval("Vern6()")).final.x
    assert_allclose([velocity[0], position[0]], [1, 39.7], rtol=1e-3)
