"""A schedule for each trajectory, as in a population of patients."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import TIGHT, scipy_solution

from bridge import de
from bridge.engines.builtin.targets import cpu


def eliminate(u, p, t):
    return -p["k"] * u


def give(integrator):
    integrator.u += integrator.p["amounts"][integrator.event_index]


DOSING = {"callback": de.PresetTimeCallback(lambda p: p["times"], give), **TIGHT}


def patients(count, most=6):
    generator = np.random.default_rng(0)
    for _ in range(count):
        doses = generator.integers(most + 1)
        yield {
            "times": generator.integers(0, 25, doses).astype(float).tolist(),
            "k": generator.uniform(0.1, 0.3),
            "amounts": generator.uniform(50, 100, doses),
            "samples": np.sort(generator.uniform(0, 24, generator.integers(1, 4))),
        }


def amount(patient, t, including=np.less):
    since = np.subtract.outer(t, patient["times"])
    return (including(0, since) * patient["amounts"] * np.exp(-patient["k"] * since)).sum(axis=-1)


BASE = de.ODEProblem(
    eliminate, 0.0, 24, {"times": [0.0], "k": 0.2, "amounts": [1.0], "samples": [1.0]}
)


@pytest.mark.parametrize("form", ["DataFrame", "list", "prob_func"])
def test_each_patient_has_their_own_doses_and_samples(device, form):
    people = list(patients(60))
    ensemble = {
        "DataFrame": de.EnsembleProblem(
            BASE, p=pytest.importorskip("pandas").DataFrame(people, index=range(99, 39, -1))
        ),
        "list": de.EnsembleProblem(BASE, p=people),
        "prob_func": de.EnsembleProblem(BASE, lambda prob, i, _: de.remake(prob, p=people[i - 1])),
    }[form]
    sol = de.solve(ensemble, saveat=lambda p: p["samples"], trajectories=60, **DOSING)
    assert sol.lengths.tolist() == [len(x["samples"]) for x in people]
    for one, patient in zip(sol, people, strict=True):
        assert_allclose(one.t, patient["samples"])
        assert_allclose(one.u, amount(patient, one.t), rtol=1e-7)
        assert_allclose(one.final, amount(patient, 24, np.less_equal), rtol=1e-7)
        assert one.p["times"] == patient["times"]
    assert_allclose(sol[7](12.5), amount(people[7], 12.5), rtol=1e-7)


def test_lengths_that_are_only_indexed_share_kernels():
    before = cpu._compiled.cache_info().misses
    people = list(patients(400, most=25))
    sol = de.solve(
        de.EnsembleProblem(BASE, p=people), save_everystep=True, batch_size=150, **DOSING
    )
    assert_allclose(
        [one.u[-1] for one in sol], [amount(x, 24, np.less_equal) for x in people], rtol=1e-7
    )
    assert cpu._compiled.cache_info().misses - before <= 6


@dataclass
class Subject:
    days: np.ndarray
    weights: np.ndarray


def test_len_sums_and_tables_see_only_a_members_own_entries():
    def f(u, p, t):
        return [np.interp(t, p.days, p.weights), len(p.days) + p.weights.mean() + p.days[-1]]

    subjects = [Subject(np.linspace(0, n, n), 70 + np.arange(n) ** 2) for n in (2, 5, 3, 5)]
    sol = de.solve(
        de.EnsembleProblem(de.ODEProblem(f, [0, 0], 6, subjects[2]), p=subjects), **TIGHT
    )
    for final, subject in zip(sol.final, subjects, strict=True):
        assert_allclose(final, scipy_solution(f, [0, 0], (0, 6), subject, 6), rtol=1e-8)


def test_tstops_as_a_function_of_p():
    prob = de.ODEProblem(lambda u, p, t: -u, 1.0, 1, 0.5)
    sol = de.solve(
        de.EnsembleProblem(prob, p=[0.21, 0.77]), tstops=lambda p: [p], save_everystep=True
    )
    assert 0.21 in sol[0].t and 0.77 in sol[1].t and 0.21 not in sol[1].t


def test_a_patient_with_fewer_amounts_than_times():
    short, none = ({**BASE.p, "times": [1, 2], "amounts": amounts} for amounts in ([5], []))
    with pytest.warns(de.SolveWarning, match=r"sol\[1\]"):
        de.solve(de.EnsembleProblem(BASE, p=[{**BASE.p, "amounts": [1, 2, 3]}, short]), **DOSING)
    with pytest.raises(de.BridgeError, match=r"sol\[1\]"):
        de.solve(de.EnsembleProblem(BASE, p=[BASE.p, none]), **DOSING)


def test_a_sample_outside_its_span_names_the_patient():
    late = {**BASE.p, "samples": [3, 30]}
    with pytest.raises(de.BridgeError, match=r"sol\[1\].*got 30"):
        de.solve(de.EnsembleProblem(BASE, p=[BASE.p, late]), saveat=lambda p: p["samples"])


def test_indices_where_the_base_problem_has_none():
    def f(u, p, t):
        du = np.ones(3)
        du[p["held"]] = 0
        return du

    prob = de.ODEProblem(f, np.zeros(3), 1, {"held": []})
    sol = de.solve(de.EnsembleProblem(prob, p={"held": [[], [2], [0, 1]]}))
    assert_allclose(sol.final, [[1, 1, 1], [1, 1, 0], [0, 0, 1]])


@pytest.mark.parametrize(
    "amount", [lambda t: {1: 5, 2.5: 7}[t], lambda t: [5, 7][[1, 2.5].index(t)]]
)
def test_an_effect_looks_its_time_up(amount):
    def dose(integrator):
        integrator.u += amount(integrator.t)

    prob = de.ODEProblem(eliminate, 0.0, 4, {"k": 1.0})
    sol = de.solve(prob, callback=de.PresetTimeCallback([1, 2.5], dose), **TIGHT)
    assert_allclose(sol.final, 5 * np.exp(-3) + 7 * np.exp(-1.5), rtol=1e-7)


def test_an_effect_may_count_into_bins():
    def pool(integrator):
        integrator.u = np.bincount([1, 1], integrator.u)

    prob = de.ODEProblem(eliminate, [1.0, 2.0], 2, {"k": 0.0})
    assert_allclose(de.solve(prob, callback=de.PresetTimeCallback([1], pool)).final, [0, 3])


@dataclass
class Dose:
    time: float
    amount: float
    route: str = "vein"

    def __getitem__(self, k):
        return (self.time, self.amount)[k]


@pytest.mark.parametrize("form", ["list", "columns", "prob_func"])
@pytest.mark.parametrize(
    "table",
    [list, lambda rows: [Dose(*x) for x in rows], lambda rows: np.reshape(rows, (-1, 2))],
    ids=["tuples", "objects", "matrix"],
)
def test_each_patient_has_their_own_rows_of_doses(table, form):
    def dose(integrator):
        integrator.u += integrator.p["doses"][integrator.event_index][1]

    schedules = [[(0, 100), (12, 50)], [(3.5, 0.25)], [], [(1, 2), (2, 3), (20, 4.5)]]
    people = [{"doses": table(rows), "k": 0.1} for rows in schedules]
    members = {
        "list": {"p": people},
        "columns": {"p": {"doses": [x["doses"] for x in people]}},
        "prob_func": {"prob_func": lambda prob, i, _: de.remake(prob, p=people[i - 1])},
    }[form]
    ensemble = de.EnsembleProblem(de.ODEProblem(eliminate, 0.0, 24, people[0]), **members)
    doses = de.PresetTimeCallback(lambda p: [x[0] for x in p["doses"]], dose)
    sol = de.solve(ensemble, callback=doses, trajectories=4, **TIGHT)
    left = [sum(a * np.exp(0.1 * (t - 24)) for t, a in rows) for rows in schedules]
    assert_allclose(sol.final, left, rtol=1e-7)
    assert [len(one.p["doses"]) for one in sol] == [2, 1, 0, 3]


def count(integrator):
    integrator.u[0] += 1


@pytest.mark.parametrize(
    "due",
    [
        lambda u, t, integrator: t % integrator.p == 0,
        lambda u, t, integrator: t % integrator.p == integrator.p / 3,
        lambda u, t, integrator: np.isclose(t % integrator.p, 0),
    ],
)
def test_a_remainder_of_time_fires_once_in_each_period(due):
    periods = np.array([0.1, 0.3, 0.7, 1, 29.53])
    spans = np.outer(periods, [0.5, 40.5])
    ensemble = de.EnsembleProblem(
        de.ODEProblem(lambda u, p, t: [0], [0], 1, 1.0), p=periods, tspan=spans
    )
    sol = de.solve(ensemble, callback=de.DiscreteCallback(due, count), tstops=[0.6, 1.2, 2.1])
    assert sol.final[:, 0].tolist() == [40] * 5


def test_a_year_that_isclose_names_fires_once():
    prob = de.ODEProblem(lambda u, p, t: [0, np.cos(900 * t)], [0, 0], (2000, 2003))
    due = de.DiscreteCallback(lambda u, t, integrator: np.isclose(t, [2000.3, 2002.3]).any(), count)
    assert de.solve(prob, callback=due).final[0] == 2


def test_loops_that_meet_within_rounding_keep_their_order():
    def inner(integrator):
        integrator.u[1] += integrator.u[0]

    both = de.CallbackSet(de.PeriodicCallback(inner, 0.1), de.PeriodicCallback(count, 0.3))
    sol = de.solve(de.ODEProblem(lambda u, p, t: [0, 0], [0, 0], 3.05), callback=both)
    assert sol.final[1] == sum(k // 3 for k in range(30))


def test_no_crossing_fires_at_a_start_that_rounding_has_moved_off_its_root():
    turn = np.linspace(0, 6, 12)
    starts = np.c_[np.cos(turn), np.sin(turn), -1.2 * np.sin(turn), 1.2 * np.cos(turn)]
    prob = de.ODEProblem(lambda u, p, t: [*u[2:], *-u[:2]], starts[0], 5)
    apsis = de.ContinuousCallback(lambda u, t, integrator: u[:2] @ u[2:], de.terminate_b)
    sol = de.solve(de.EnsembleProblem(prob, u0=starts), callback=apsis)
    assert_allclose(sol.t_final, np.pi / 2, rtol=1e-5)


def test_an_effect_that_tests_the_threshold_again():
    drives = np.array([1.5, 1.7, 2.0])

    def reset(integrator):
        for k in range(3):
            if integrator.u[k] >= 1:
                integrator.u[k] = 0
                integrator.u[3 + k] += 1

    prob = de.ODEProblem(lambda u, p, t: [*(drives - u[:3]), 0, 0, 0], np.zeros(6), 20)
    spike = de.ContinuousCallback(lambda u, t, integrator: max(u[:3]) - 1, reset)
    assert_allclose(de.solve(prob, callback=spike).final[3:], 20 // np.log(drives / (drives - 1)))


def test_an_effect_that_acts_before_the_root_gets_the_state_there():
    def bounce(integrator):
        if integrator.u[0] < 0:
            de.terminate_b(integrator)
        integrator.u[1] *= -1

    floor = de.ContinuousCallback(lambda u, t, integrator: u[0], bounce)
    sol = de.solve(de.ODEProblem(lambda u, p, t: [u[1], -2], [1, 0], 8), callback=floor)
    assert_allclose(sol.final, [1, 0], atol=1e-6)


def test_a_feed_that_is_set_to_zero_from_a_time_on():
    def stop(integrator):
        integrator.p["rate"] = 0.0

    prob = de.ODEProblem(lambda u, p, t: p["rate"], 0.0, 100, {"rate": 2.0, "until": 30.0})
    due = de.DiscreteCallback(lambda u, t, integrator: t >= integrator.p["until"], stop)
    assert_allclose(de.solve(prob, callback=due).final, 60)


@pytest.mark.parametrize(
    ("condition", "end", "first"),
    [
        (lambda t: 2 ** (t / 3) >= 4, 100, 6),
        (lambda t: t * t > 50, -100, -(50**0.5)),
        (lambda t: np.exp(-(((t - 40) / 0.01) ** 2)) > np.exp(-1), 100, 39.99),
    ],
)
def test_a_curved_test_of_time_ends_the_solve_where_it_first_holds(condition, end, first):
    callback = de.DiscreteCallback(lambda u, t, _: condition(t), de.terminate_b)
    sol = de.solve(de.ODEProblem(lambda u, p, t: 1.0, 0.0, end), callback=callback)
    assert_allclose([sol.t_final, sol.final], first, rtol=1e-12)


def test_an_endless_interval_gives_one_dose():
    def f(u, p, t):
        return [(t - 1) % p < 0.5, np.fmod(t, p) < 1, t // p]

    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, [0, 0, 0], 10, 4.0), p=[4, np.inf]))
    assert_allclose(sol.final, [[1.5, 3, 8], [0.5, 1, 0]], atol=1e-12)
