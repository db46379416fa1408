"""Models as people write them, from the Python function to the solution."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import TIGHT
from scipy.integrate import solve_ivp
from tracing import programs
from tracing.harness import flat_function
from tracing.styles import STYLES

from bridge import de
from bridge.structure import state_structure

# These use every kind of node between them. The rest run on the CPU target alone, to save time.
ON_EVERY_DEVICE = ["robot_arm", "kuramoto_network", "seasonal_tables", "dosing_schedule", "masks"]


def assert_solves_like_scipy(name):
    f, u0, tspan, p = STYLES[name]()
    state = state_structure(u0)
    sol = de.solve(de.ODEProblem(f, u0, tspan, p), de.Tsit5(), save_everystep=False, **TIGHT)
    settings = {"rtol": 1e-10, "atol": 1e-11, "max_step": tspan[1] / 100}
    exact = solve_ivp(flat_function(f, u0, p), tspan, state.flatten(u0), "DOP853", **settings)
    assert sol.success and exact.success
    assert_allclose(state.flatten(last(sol.u)), exact.y[:, -1], rtol=2e-6, atol=2e-6)


def last(u):
    if isinstance(u, dict):
        return {key: part[-1] for key, part in u.items()}
    return de.ArrayPartition(*(part[-1] for part in u.x)) if hasattr(u, "x") else u[-1]


@pytest.mark.parametrize("name", [name for name in STYLES if name not in ON_EVERY_DEVICE])
def test_a_style_agrees_with_scipy(name):
    assert_solves_like_scipy(name)


@pytest.mark.parametrize("name", ON_EVERY_DEVICE)
def test_a_style_agrees_with_scipy_on_every_device(device, name):
    assert_solves_like_scipy(name)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_gives_pythons_values(device, seed):
    # With its arguments taken from p, the program is a constant rate, and one step gives it back.
    program = programs.program(seed)
    u, p, t = programs.points(seed, 50)
    rows = np.column_stack([u, p, t])
    prob = de.ODEProblem(lambda u, p, t: program(p[:3], p[3:5], p[5]), np.zeros(3), (0, 1), rows[0])
    sol = de.solve(de.EnsembleProblem(prob, p=rows), de.Tsit5(), adaptive=False, dt=1)
    assert_allclose(sol.final, [program(*point) for point in zip(u, p, t, strict=True)], atol=1e-9)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize("options", [{}, {"adaptive": False, "dt": 0.7}])
def test_a_short_pulse_is_never_missed(device, jit, options):
    def f(u, p, t):
        return 100.0 if p[0] <= t < p[0] + 0.01 else 0.0

    starts = np.r_[50, np.linspace(0, 99, 40)]
    prob = jit(de.ODEProblem(f, 0.0, (0, 100), [50.0]))
    sol = de.solve(de.EnsembleProblem(prob, p=starts), de.Tsit5(), **options)
    assert_allclose(sol.final, 1, rtol=1e-3 if jit is de.jit32 else 1e-9)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize("tspan", [(0, 168), (168, 0)])
def test_an_hours_infusion_in_a_week_and_a_daily_dose(device, jit, tspan):
    def f(u, p, t):
        infusion = np.interp(t, [80, 80.1, 80.9, 81], [0, 10, 10, 0])
        return [infusion, 4.0 * ((t - 7.3) % 24 < 0.25), [1, 0, 2, 5][int(t / 24) % 4]]

    sol = de.solve(jit(de.ODEProblem(f, [0, 0, 0], tspan)), de.Tsit5())
    assert_allclose(sol.u[-1], np.sign(tspan[1] - tspan[0]) * np.array([9, 7, 264]), rtol=2e-4)


def test_a_branch_that_is_singular_at_its_switch(device):
    def f(u, p, t):
        return np.sqrt(t - p - 0.1) if t > p + 0.1 else 0.0

    starts = np.linspace(0, 2, 33)
    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, 0.0, (0, 3), 1.0), p=starts), **TIGHT)
    assert_allclose(sol.final, (2.9 - starts) ** 1.5 / 1.5, rtol=1e-7)


@dataclass
class Tank:
    rate: float
    stages: int = 2
    law: str = "linear"


def cascade(u, p, t):
    rate = sum(p.rate for _ in range(p.stages))
    return {"level": -rate * u["level"] if p.law == "linear" else 0 * u["level"], "clock": 1.0}


def cascade_problem():
    return de.ODEProblem(cascade, {"level": [1.0, 2.0], "clock": 0}, (0, 1), Tank(1.0))


def test_results_keep_the_structure_of_the_state():
    sol = de.solve(de.EnsembleProblem(cascade_problem(), p={"rate": [1, 2, 3]}), **TIGHT)
    assert_allclose(sol[2].u["level"][-1], np.exp(-6) * np.array([1, 2]), rtol=1e-6)
    assert_allclose(sol[2].u["clock"], [0, 1])


@pytest.mark.parametrize(("field", "values"), [("stages", [2, 3]), ("law", ["linear", np.exp])])
def test_a_constant_that_differs_between_trajectories_is_refused_by_name(field, values):
    def prob_func(prob, i, repeat):
        return de.remake(prob, p=Tank(1.0, **{field: values[i - 1]}))

    with pytest.raises(de.BridgeError, match=rf"p\.{field}"):
        de.solve(de.EnsembleProblem(cascade_problem(), p={field: values}))
    with pytest.raises(de.BridgeError, match=rf"p\.{field}"):
        de.solve(de.EnsembleProblem(cascade_problem(), prob_func=prob_func), trajectories=2)


def test_a_loop_count_changed_by_remake_takes_effect_after_jit():
    prob = de.remake(de.jit(cascade_problem()), p=Tank(1.0, stages=3))
    assert_allclose(de.solve(prob, **TIGHT).u["level"][-1, 0], np.exp(-3), rtol=1e-7)


def test_a_thousand_states():
    def f(u, p, t):
        du = np.zeros(len(u))
        for i in range(1, len(u) - 1):
            du[i] = p[0] * (u[i - 1] - 2 * u[i] + u[i + 1]) - u[i]
        return du

    u0 = np.sin(np.linspace(0, 40 * np.pi, 1000))
    sol = de.solve(de.ODEProblem(f, u0, (0, 1), [3.0]), de.Tsit5(), saveat=[1.0], **TIGHT)
    rate = 1 + 6 * (1 - np.cos(40 * np.pi / 999))
    assert_allclose(sol.u[-1], np.exp(-rate) * u0, atol=1e-8)
