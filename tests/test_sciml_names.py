"""SciML's ready-made callbacks, second-order problems and smaller idioms, against closed forms."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import robertson

from bridge import de

TIGHT = {"reltol": 1e-10, "abstol": 1e-12}
ROBERTSON_AT_40 = [0.7158270687, 9.185534765e-6, 0.2841637457]  # Hairer and Wanner


def decay(u, p, t):
    return -p * u


def still(u, p, t):
    return 0 * u


def dose(integrator):
    integrator.u += 1
    de.u_modified_b(integrator, True)


def times_of(callback, tspan):
    return de.solve(de.ODEProblem(still, 0.0, tspan), keep=de.AtEvents(callback, 9)).t


@pytest.mark.parametrize(
    ("tspan", "keywords", "times"),
    [
        ((0, 0.9), {}, [0.3, 0.6]),
        ((1, 2), {}, [1.3, 1.6, 1.9]),
        ((0, 0.9), {"initial_affect": True, "final_affect": True}, [0, 0.3, 0.6, 0.9]),
        ((0, 0.7), {"final_affect": True}, [0.3, 0.6, 0.7]),
        ((0, 0.9), {"phase": 0.1, "initial_affect": True}, [0, 0.1, 0.4, 0.7]),
        ((1, 0), {}, [0.7, 0.4, 0.1]),
        ((0, 0.2), {}, []),
    ],
)
def test_the_times_of_a_periodic_callback(tspan, keywords, times):
    assert_allclose(times_of(de.PeriodicCallback(dose, 0.3, **keywords), tspan), times)


def test_periodic_doses_follow_each_span(device):
    prob, every = de.ODEProblem(decay, 0.0, 1, 1.0), de.PeriodicCallback(dose, 1)
    spans = [(0, 2.5), (0.25, 4.25), (0, 0.5)]
    sol = de.solve(de.EnsembleProblem(prob, tspan=spans), callback=every, **TIGHT)
    assert_allclose(sol.final, [np.exp([-0.5, -1.5]).sum(), np.exp([-1, -2, -3]).sum(), 0])


def test_periodic_doses_without_an_end_and_in_repeated_solves():
    prob, every = de.ODEProblem(still, 0.0, np.inf), de.PeriodicCallback(dose, 2)
    full = de.DiscreteCallback(lambda u, t, integrator: u > 4.5, de.terminate_b)
    assert de.solve(prob, callback=de.CallbackSet(every, full), maxiters=1000).t_final == 10
    solver = de.prepare(de.remake(prob, tspan=5), callback=every)
    assert [solver(tspan=end).final for end in (5, 7, 3, 41)] == [2, 3, 1, 20]


def test_derivatives_through_periodic_doses():
    prob = de.ODEProblem(decay, 0.0, 2.5, 1.0)
    sol = de.solve(prob, callback=de.PeriodicCallback(dose, 1), wrt="p", **TIGHT)
    assert_allclose(sol.jacobian[-1], -0.5 * np.exp(-0.5) - 1.5 * np.exp(-1.5))


def walls(out, u, t, integrator):
    out[0] = u[0] * (1 - u[0])
    out[1] = u[1] * (1 - u[1])


def by_index(integrator, idx):
    integrator.u[idx + 1] *= -1


def by_axis(integrator, axis):
    integrator.u[axis + 1] *= -1


def by_directions(integrator, events):
    for k, direction in enumerate(events):
        if direction < 0:
            integrator.u[k + 2] *= -1


@pytest.mark.parametrize(
    "effects",
    [[by_index], [by_axis], [by_directions], [None, by_index]],
    ids=["index", "axis", "directions", "down"],
)
def test_a_vector_of_conditions(effects):
    """The second puck goes into the corners."""
    prob = de.ODEProblem(lambda u, p, t: [u[2], u[3], 0, 0], [0.5, 0.5, 1, 1], 2.2)
    pucks = de.EnsembleProblem(prob, u0=[[0.5, 0.5, 1, 0.5], [0.5, 0.5, 1, 1]])
    sol = de.solve(pucks, callback=de.VectorContinuousCallback(walls, *effects, 2))
    assert_allclose(sol.final, [[0.7, 0.4, 1, -0.5], [0.7, 0.7, 1, 1]])


def saved_by(prob, save, before=(), after=(), solve=TIGHT, **keywords):
    saved = de.SavedValues(float, float)
    callbacks = de.CallbackSet(*before, de.SavingCallback(save, saved, **keywords), *after)
    return saved, de.solve(prob, callback=callbacks, **solve)


def test_saved_values_at_steps_and_at_times():
    prob = de.ODEProblem(decay, [1.0, 2.0], 1, 1.0)
    saved, sol = saved_by(prob, lambda u, t, integrator: (u.sum(), t))
    assert_array_equal(saved.saveval, np.column_stack([sol.u.sum(axis=1), sol.t]))
    for keywords, times in [
        ({"saveat": 0.4}, [0, 0.4, 0.8, 1]),
        ({"saveat": [0.5]}, [0.5]),
        ({"saveat": [0.5], "save_start": True}, [0, 0.5]),
        ({"saveat": 0.5, "save_end": False}, [0, 0.5]),
    ]:
        saved, _ = saved_by(prob, lambda u, t, integrator: u[0], **keywords)
        assert_allclose([saved.t, saved.saveval], [times, np.exp(np.negative(times))])


def test_saved_values_see_the_effects_that_come_before_them():
    def change(integrator):
        integrator.u += 1
        integrator.p["k"] = 5

    def both(u, t, integrator):
        return u, integrator.p["k"]

    prob, event = de.ODEProblem(still, 0.0, 2, {"k": 2}), de.PresetTimeCallback([1], change)
    assert saved_by(prob, both, before=[event], saveat=1)[0].saveval == [(0, 2), (1, 5), (1, 5)]
    assert saved_by(prob, both, after=[event], saveat=1)[0].saveval == [(0, 2), (0, 2), (1, 5)]
    stop = de.PresetTimeCallback([1.5], de.terminate_b)
    assert saved_by(prob, both, after=[stop], saveat=1)[0].t == [0, 1]


def test_saved_values_are_of_the_latest_solve_and_of_its_own_noise():
    saved, prob = de.SavedValues(), de.ODEProblem(decay, 1.0, 1, 1.0)
    saver = de.SavingCallback(lambda u, t, integrator: u, saved, saveat=[1])
    solver = de.prepare(prob, callback=saver, **TIGHT)
    for rate in (1.0, 2.0, 3.0):
        solver(p=rate)
        assert_allclose(saved.saveval, [np.exp(-rate)])
    sol = de.solve(de.SDEProblem(decay, lambda u, p, t: 1, 1.0, 1, 1.0), callback=saver, saveat=0.1)
    assert saved.saveval == [sol.final]


def test_positive_domain(device):
    """A tank runs dry at pi / 6, and fills again from pi on."""
    prob = de.ODEProblem(lambda u, p, t: -np.sin(t), 1 - np.cos(np.pi / 6), 5)
    sol = de.solve(prob, callback=de.PositiveDomain(), saveat=0.01)
    t = sol.t
    exact = np.where(t < np.pi, np.maximum(np.cos(t) - np.cos(np.pi / 6), 0), 1 + np.cos(t))
    assert sol.u.min() == 0
    assert_allclose(sol.u, exact, atol=1e-5)


def test_positive_domain_with_stiff_methods():
    knee = de.ODEProblem(lambda u, p, t: 1e6 * ((1 - t) * u - u**2), 1.0, 2)
    sol = de.solve(knee, de.Rodas5P(), callback=de.PositiveDomain())
    assert sol.u.min() >= 0 and sol.final < 1e-6
    sol = de.solve(
        de.ODEProblem(robertson, [1, 0, 0], 40, [0.04, 3e7, 1e4]), callback=de.PositiveDomain()
    )
    assert_allclose(sol.final, ROBERTSON_AT_40, rtol=1e-4)


def test_positive_domain_with_noise():
    paths = de.EnsembleProblem(de.SDEProblem(decay, lambda u, p, t: 1, 0.1, 1, 1.0))
    how = {"dt": 0.01, "saveat": 0.1, "trajectories": 20, "seed": 1}
    assert de.solve(paths, de.EM(), callback=de.PositiveDomain(), **how).array.min() == 0


def test_isoutofdomain(device):
    prob, loose = de.ODEProblem(lambda u, p, t: 2 - u, 1.0, 100), {"abstol": 0.1, "reltol": 0.1}
    assert de.solve(prob, de.Rosenbrock23(), **loose).u.max() > 2 + 1e-9
    sol = de.solve(prob, de.Rosenbrock23(), isoutofdomain=lambda u, p, t: u > 2 + 1e-9, **loose)
    assert sol.success and sol.u.max() <= 2 + 1e-9
    with pytest.warns(de.SolveWarning, match="failed at t=0.693"):
        sol = de.solve(prob, de.Tsit5(), isoutofdomain=lambda u, p, t: u > 1.5, maxiters=10_000)
    assert_allclose(sol.t_final, np.log(2), rtol=1e-5)


def test_terminate_steady_state():
    prob, steps = de.ODEProblem(lambda u, p, t: 3 - u, [0.0], 100), {"dtmax": 0.01}
    for callback, end in [
        (de.TerminateSteadyState(), np.log(1e6)),
        (de.TerminateSteadyState(1e-3, 0), np.log(3e3)),
        (de.TerminateSteadyState(min_t=30), 30),
    ]:
        sol = de.solve(prob, callback=callback, **steps)
        assert sol.retcode == de.ReturnCode.Terminated and end <= sol.t[-1] <= end + 0.011


def test_a_state_that_is_held_at_zero_is_at_rest():
    tank = de.ODEProblem(lambda u, p, t: -1, 1.0, 100)
    sol = de.solve(tank, callback=[de.TerminateSteadyState(), de.PositiveDomain()], dtmax=0.1)
    assert sol.retcode == de.ReturnCode.Terminated and sol.final == 0
    assert_allclose(sol.t_final, 1, atol=0.11)


def test_default_steps_settle_on_a_steady_state():
    prob = de.ODEProblem(lambda u, p, t: [1 - u[0], -5 * u[1]], [0, 1], 40)
    for callback in (de.TerminateSteadyState(), de.TerminateSteadyState(1e-8, 1e-8)):
        sol = de.solve(prob, de.Tsit5(), callback=callback)
        assert sol.t_final < 20
        assert_allclose(sol.final, [1, 0], atol=1e-6)


def test_a_function_of_the_state_at_events(device):
    spring = de.ODEProblem(lambda u, p, t: [u[1], -p * u[0]], [1, 0], 10, 1.0)
    section = de.ContinuousCallback(lambda u, t, integrator: u[0], None)
    keep = de.AtEvents(section, 4, lambda u, p, t: [p * u[1] ** 2, t])
    sol = de.solve(de.EnsembleProblem(spring, p=[1.0, 4.0]), keep=keep, **TIGHT)
    times = np.pi * np.array([[0.5, 1.5, 2.5, np.nan], [1.25, 1.75, 2.25, 2.75]])
    assert_allclose(sol.t, times)
    assert_allclose(sol.array, np.dstack([0 * times + [[1], [16]], times]))


def gravity(v, x, p, t):
    return -x / np.linalg.norm(x) ** 3


def gravity_in_place(dv, v, x, p, t):
    dv[:] = gravity(v, x, p, t)


def kepler(f, orbits):
    return de.SecondOrderODEProblem(f, [0, np.sqrt(1.3 / 0.7)], [0.7, 0], 2 * np.pi * orbits)


@pytest.mark.parametrize(
    ("method", "f", "dt", "bound"),
    [("VelocityVerlet", gravity, 0.02, 2e-4), ("KahanLi8", gravity_in_place, 0.1, 1e-9)],
    ids=["VelocityVerlet", "KahanLi8"],
)
def test_energy_does_not_drift(method, f, dt, bound):
    sol = de.solve(kepler(f, 10_000), getattr(de, method)(), dt=dt, saveat=100 * dt * 37)
    v, x = sol.u.x
    error = abs((v**2).sum(axis=1) / 2 - 1 / np.linalg.norm(x, axis=1) + 0.5)
    assert error.max() < bound and error[-100:].max() < 1.2 * error[:100].max()


@pytest.mark.parametrize(
    ("method", "order", "steps"), [("VelocityVerlet", 2, 64), ("KahanLi8", 8, 8)]
)
def test_the_order_of_a_symplectic_method(device, method, order, steps):
    """A mass of 2 is driven, so that x = sin t - sin 2t / 2."""
    force, speed = lambda v, x, p, t: 3 * np.sin(2 * t) - 2 * x, lambda v, x, p, t: v / 2
    prob, errors = de.DynamicalODEProblem(force, speed, 0.0, 0.0, 4), []
    for count in (steps, 2 * steps):
        sol = de.solve(prob, getattr(de, method)(), dt=4 / count, saveat=0.01)
        errors.append(abs(sol.u.x[1] - np.sin(sol.t) + np.sin(2 * sol.t) / 2).max())
    assert abs(np.log2(errors[0] / errors[1]) - order) < 0.4


def test_derivatives_of_a_symplectic_solve():
    prob = de.SecondOrderODEProblem(lambda v, x, p, t: -(p**2) * x, [0.0], [1.0], 1, 2.0)
    sol = de.solve(prob, de.KahanLi8(), dt=0.1, wrt="p")
    assert_allclose(sol.jacobian[-1, 1], -np.sin(2))


def test_partitions_over_time():
    sol = de.solve(kepler(gravity, 1), saveat=np.pi, **TIGHT)
    for states in (sol.u, sol(sol.t).u, pickle.loads(pickle.dumps(sol.u))):
        assert len(states) == 3 and np.shape(states) == (3, 4)
        assert_allclose([u.x[1][0] for u in states], [0.7, -1.3, 0.7])
        assert_allclose([states[1][2], states[1, 2], states.x[1][1, 0]], -1.3)


def test_a_solution_at_several_times():
    found = de.solve(de.ODEProblem(decay, [1.0], 1, 1.0), **TIGHT)([0.5, 1])
    assert_allclose(found.u[:, 0], np.exp(-found.t))
    assert type(found.u) is type(found[0]) is type(2 * found) is np.ndarray
    assert type(found.max()) is np.float64


def test_the_problem_of_a_solution():
    prob = de.ODEProblem(decay, [1.0], 1, 1.0)
    for rate in (2.0, 3.0, 4.0):  # the last are repeated solves
        sol = de.solve(prob, u0=[rate], p=rate, tspan=(0, 2), **TIGHT)
        assert_allclose(sol.final, rate * np.exp(-2 * rate))
        assert (sol.prob.f, sol.prob.u0, sol.prob.p, sol.prob.tspan) == (decay, rate, rate, (0, 2))
    assert [x.prob.p for x in de.solve(de.EnsembleProblem(prob, p=[5.0, 6.0]))] == [5, 6]


@pytest.mark.parametrize(
    "how",
    [
        {"alg": de.Rodas5(autodiff=False)},
        {"alg": de.AutoTsit5(de.Rosenbrock23())},
        {"alg": de.AutoVern7(de.Rodas5())},
        {"alg_hints": ["stiff"]},
    ],
    ids=str,
)
def test_ways_to_a_stiff_method(how):
    sol = de.solve(de.ODEProblem(robertson, [1, 0, 0], 40, [0.04, 3e7, 1e4]), **how)
    assert_allclose(sol.final, ROBERTSON_AT_40, rtol=1e-4)
    assert sol.stats.naccept < 300


def test_they_pickle():
    saver = de.SavingCallback(by_index, de.SavedValues())
    ready = de.PeriodicCallback(dose, 9), de.TerminateSteadyState(), de.PositiveDomain(), saver
    copies = pickle.loads(pickle.dumps((*ready, de.AutoTsit5(de.Rodas5()))))
    assert [repr(x) for x in copies] == [*map(repr, ready), "AutoTsit5(Rodas5())"]
    prob = de.remake(
        kepler(gravity_in_place, 1), callback=de.VectorContinuousCallback(walls, None, 2)
    )
    assert_array_equal(de.solve(pickle.loads(pickle.dumps(prob))).final, de.solve(prob).final)


DECAY = de.ODEProblem(decay, [1.0, 2.0], 1, 1.0)
DAMPED = de.SecondOrderODEProblem(lambda v, x, p, t: -x - v, 0.0, 1.0, 1)
SAVER = de.SavingCallback(print, de.SavedValues())
REFUSED = {
    "dt must be a positive": lambda: de.PeriodicCallback(dose, 0),
    "finer than": lambda: de.solve(DECAY, callback=de.PeriodicCallback(dose, 1e-20)),
    "len must be a whole": lambda: de.VectorContinuousCallback(walls, by_index),
    "must fill its first": lambda: de.solve(
        DECAY, callback=de.VectorContinuousCallback(lambda out, u, t, _: u - 0.5, None, 2)
    ),
    "observe=": lambda: de.solve(de.EnsembleProblem(DECAY), callback=SAVER, trajectories=2),
    "needs adaptive steps": lambda: de.solve(
        DECAY, isoutofdomain=lambda u, p, t: u[0] < 0, adaptive=False, dt=0.1
    ),
    "True or False": lambda: de.solve(DECAY, isoutofdomain=lambda u, p, t: u < 0),
    "not depend on the velocity": lambda: de.solve(DAMPED, de.VelocityVerlet(), dt=0.1),
    "needs a SecondOrderODEProblem": lambda: de.solve(DECAY, de.KahanLi8(), dt=0.1),
    r"take \(v, u, p, t\)": lambda: de.SecondOrderODEProblem(decay, 0, 1, 1),
    "stratonovich": lambda: de.solve(DECAY, alg_hints=["stratonovich"]),
    "takes a stiff method": lambda: de.AutoTsit5(de.Vern7()),
    "goes to EnsembleProblem": lambda: de.solve(de.EnsembleProblem(DECAY), p=[1.0]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(de.BridgeError, match=message):
        REFUSED[message]()
