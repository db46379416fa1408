"""Each method's coefficients and measured order, and stiff problems with published answers."""

import itertools
import math
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import lorenz_problem, lorenz_sweep, robertson, scipy_solution
from scipy.optimize import brentq

from bridge import de
from bridge.engines.builtin.methods import METHODS

EXPLICIT = {"RK4": (4, 3), "Tsit5": (5, 4), "DP5": (5, 4), "Vern7": (7, 6), "Vern9": (9, 9)}
STIFF = {"Rosenbrock23": (2, 2), "Rodas4": (4, 3), "Rodas5": (5, 4), "Rodas5P": (5, 4)}
ORDERS = EXPLICIT | STIFF  # of the solution and of the interpolant


@cache
def trees(order):
    """Rooted trees, each as the sorted tuple of its subtrees."""
    if order == 1:
        return {()}
    return {
        tuple(sorted((*rest, branch)))
        for size in range(1, order)
        for branch, rest in itertools.product(trees(size), trees(order - size))
    }


def size(tree):
    return 1 + sum(map(size, tree))


def density(tree):
    return size(tree) * math.prod(map(density, tree))


def square(rows):
    return np.array([[*row, *[0] * (len(rows) + 1 - len(row))] for row in [[], *rows]])


def stage_weights(tree, a, leaf_to_parent=None):
    """Butcher's elementary weights. In a Rosenbrock method, an only child goes through beta."""
    matrix = a if leaf_to_parent is None or len(tree) > 1 else leaf_to_parent
    return math.prod(
        (matrix @ stage_weights(x, a, leaf_to_parent) for x in tree), start=np.ones(len(a))
    )


@pytest.mark.parametrize("name", EXPLICIT)
def test_order_conditions_of_explicit_methods(name):
    tableau, (order, dense_order) = METHODS[name].tableau, ORDERS[name]
    a, stages = square([*tableau.a, *tableau.extra]), len(tableau.a)
    assert [len(trees(n)) for n in range(1, 7)] == [1, 1, 2, 4, 9, 20]
    for n in range(1, order + 1):
        for tree in trees(n):
            weights = stage_weights(tree, a)
            assert abs(a[stages] @ weights - 1 / density(tree)) < 1e-12
            if n < order:
                checked = stage_weights(tree, square([*tableau.a, *tableau.checks]))
                assert abs(np.array(tableau.errors) @ checked).max() < 1e-12
            if n <= dense_order:
                by_power = np.vstack([np.eye(len(a))[0], tableau.dense]) @ weights
                assert_allclose(by_power, np.eye(len(by_power))[n - 1] / density(tree), atol=1e-9)


@pytest.mark.parametrize("name", ["Rodas4", "Rodas5", "Rodas5P"])
def test_order_conditions_of_rosenbrock_methods(name):
    tableau = METHODS[name].tableau
    gamma = np.linalg.inv(np.eye(len(tableau.d)) / tableau.d[0] - square(tableau.c))
    alpha, b = square(tableau.a) @ gamma, np.array([*tableau.a[-1], 1]) @ gamma
    rounding = 1e-12 if name == "Rodas5" else 1e-13  # it has 16 digits of entries above 300
    assert_allclose(alpha.sum(axis=1), tableau.times, atol=rounding)
    assert_allclose(gamma.sum(axis=1), tableau.d, atol=rounding)
    for tree in itertools.chain(*map(trees, range(1, ORDERS[name][0] + 1))):
        assert abs(b @ stage_weights(tree, alpha, alpha + gamma) - 1 / density(tree)) < rounding


def spiral(u, p, t):
    """Nonlinear and time-dependent: the radius is logistic, and the angle is 3t + sin t."""
    growth, turning = 1 - u[0] ** 2 - u[1] ** 2, 3 + np.cos(t)
    return [growth * u[0] - turning * u[1], growth * u[1] + turning * u[0]]


def spiral_at(t):
    radius, angle = 1 / np.sqrt(1 + 3 * np.exp(-2 * t)), 3 * t + np.sin(t)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])


SPIRAL = de.ODEProblem(spiral, [0.5, 0.0], (0, 4))


@pytest.mark.parametrize("name", ORDERS)
def test_measured_order(device, name):
    order, dense_order = ORDERS[name]
    steps = {"Vern7": 32, "Vern9": 20}.get(name, 128)
    times = np.linspace(0, 4, 1201)
    errors = []
    for count in (steps, 2 * steps):
        sol = de.solve(SPIRAL, getattr(de, name)(), adaptive=False, dt=4 / count, saveat=times)
        error = abs(sol.u - spiral_at(times))
        errors.append([error[-1].max(), error.max()])
    measured, between = np.log2(np.divide(*errors))
    assert order - 0.35 < measured < order + 2
    assert between > min(order, dense_order + 1) - 0.5


@pytest.mark.parametrize("name", ORDERS)
@pytest.mark.parametrize(("jit", "tolerance"), [(de.jit, 1e-8), (de.jit32, 1e-4)])
def test_adaptive_steps_meet_the_tolerance(name, jit, tolerance):
    sol = de.solve(jit(SPIRAL), getattr(de, name)(), reltol=tolerance, abstol=tolerance)
    times = np.linspace(0, 4, 333)
    slack = 2000 if name == "Rosenbrock23" else 30  # it advances with its lower order
    assert_allclose(sol(times), spiral_at(times), atol=slack * tolerance, rtol=0)


@pytest.mark.parametrize("name", ["Vern7", "Vern9"])
def test_a_high_order_interpolant_keeps_the_digits_of_float32(name):
    sol = de.solve(de.jit32(SPIRAL), getattr(de, name)(), reltol=1e-6, abstol=1e-6)
    times = np.linspace(0, 4, 333)
    assert_allclose(sol(times), spiral_at(times), atol=1e-5, rtol=0)


def test_steps_shrink_in_time_on_the_way_to_a_close_encounter():
    def kepler(u, p, t):
        return np.concatenate([u[2:], -u[:2] / np.hypot(*u[:2]) ** 3])

    far = [1.99, 0, 0, np.sqrt(0.01 / 1.99)]  # of an orbit with eccentricity 0.99 and period 2 pi
    sol = de.solve(de.ODEProblem(kepler, far, 2 * np.pi), de.Vern9(), reltol=1e-8, abstol=1e-8)
    assert_allclose(sol.final, far, atol=1e-6)
    assert sol.stats.nreject < 0.1 * sol.stats.naccept


def test_rk4_sees_the_error_of_a_plain_integral():
    sol = de.solve(de.ODEProblem(lambda u, p, t: np.cos(20 * t), 1.0, 3), de.RK4(), reltol=1e-6)
    assert_allclose(sol.final, 1 + np.sin(60) / 20, rtol=1e-5)


def hires(u, p, t):
    y1, y2, y3, y4, y5, y6, y7, y8 = u
    bound = 280 * y6 * y8 - 1.81 * y7
    return [
        -1.71 * y1 + 0.43 * y2 + 8.32 * y3 + 0.0007,
        1.71 * y1 - 8.75 * y2,
        -10.03 * y3 + 0.43 * y4 + 0.035 * y5,
        8.32 * y2 + 1.71 * y3 - 1.12 * y4,
        -1.745 * y5 + 0.43 * y6 + 0.43 * y7,
        -280 * y6 * y8 + 0.69 * y4 + 1.71 * y5 - 0.43 * y6 + 0.69 * y7,
        bound,
        -bound,
    ]


def van_der_pol(u, p, t):
    return [u[1], p * ((1 - u[0] ** 2) * u[1] - u[0])]


def oregonator(u, p, t):
    x, y, z = u
    return [77.27 * (y + x * (1 - 8.375e-6 * x - y)), (z - (1 + x) * y) / 77.27, 0.161 * (x - z)]


def arenstorf(u, p, t):
    x, y, vx, vy = u
    earth, moon = (1 - p) / ((x + p) ** 2 + y**2) ** 1.5, p / ((x - 1 + p) ** 2 + y**2) ** 1.5
    return [
        vx,
        vy,
        x + 2 * vy - earth * (x + p) - moon * (x - 1 + p),
        y - 2 * vx - (earth + moon) * y,
    ]


# From the Test Set for IVP Solvers (University of Bari).
ROBERTSON_END = [2.083340149701255e-08, 8.333360770334713e-14, 0.999999979166505]
# fmt: off
PUBLISHED = {
    "ROBER": (de.ODEProblem(robertson, [1, 0, 0], 1e11, [0.04, 3e7, 1e4]), ROBERTSON_END),
    "HIRES": (
        de.ODEProblem(hires, [1, 0, 0, 0, 0, 0, 0, 0.0057], 321.8122),
        [7.371312573325668e-4, 1.442485726316185e-4, 5.888729740967575e-5, 1.175651343283149e-3,
         2.386356198831331e-3, 6.238968252742796e-3, 2.849998395185769e-3, 2.850001604814231e-3],
    ),
    "VDPOL": (de.ODEProblem(van_der_pol, [2, 0], 2, 1e6), [1.706167732170483, -0.8928097010247975]),
}
# fmt: on


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("method", [None, de.Rodas5P(), de.Rodas4(), de.Rosenbrock23()], ids=str)
def test_published_stiff_problems(device, name, method):
    prob, final = PUBLISHED[name]
    sol = de.solve(prob, method, reltol=1e-10, abstol=1e-20, save_everystep=False)
    assert_allclose(sol.final, final, rtol=1e-6)


@pytest.mark.parametrize("name", EXPLICIT)
def test_the_arenstorf_orbit_closes(name):
    # Hairer, Norsett and Wanner, Solving Ordinary Differential Equations I, section II.0.
    u0 = [0.994, 0, 0, -2.0015851063790824]
    prob = de.ODEProblem(arenstorf, u0, 17.065216560157964, 0.012277471)
    assert_allclose(
        de.solve(prob, getattr(de, name)(), reltol=1e-13, abstol=1e-13).final, u0, atol=1e-6
    )


def test_the_default_solves_the_oregonator():
    sol = de.solve(de.ODEProblem(oregonator, [1, 2, 3], 360), reltol=1e-9, abstol=1e-9, saveat=30)
    exact = scipy_solution(oregonator, [1, 2, 3], (0, 360), None, sol.t, "LSODA")
    assert_allclose(sol.u, exact, rtol=1e-6)


@pytest.mark.parametrize("jit", [de.jit, de.jit32])
@pytest.mark.parametrize("options", [{"saveat": 0.5}, {"save_everystep": True}])
def test_the_default_solves_a_sweep_from_mild_to_stiff(device, jit, options):
    prob = jit(de.ODEProblem(lambda u, p, t: -p * (u - np.cos(t)) - np.sin(t), 2.0, 10, 1.0))
    rates = np.random.default_rng(0).permutation(np.logspace(-1, 7, 50))
    sol = de.solve(de.EnsembleProblem(prob, p=rates), reltol=1e-4, abstol=1e-4, **options)
    assert sol.success.all() and sol.stats.naccept.max() < 1500
    assert_allclose(sol.array, np.cos(sol.t) + np.exp(-rates[:, None] * sol.t), atol=1e-3)
    assert_allclose(sol[rates.argmax()]([3.3, 7.7]), np.cos([3.3, 7.7]), atol=1e-3)


@pytest.mark.parametrize("reltol", [1e-10, 1e-12])
def test_stiffness_is_noticed_at_a_tight_tolerance(reltol):
    def beside(u, p, t):
        """A rotation, and a fast mode that barely feels it."""
        return [10 * u[1], -10 * u[0], p * (1 + 1e-4 * u[0] - u[2])]

    rates = np.logspace(4, 6, 8)
    ensemble = de.EnsembleProblem(de.ODEProblem(beside, [0, 1, 0], 3, 1.0), p=rates)
    free, stiff = (
        de.solve(ensemble, x, reltol=reltol, abstol=reltol) for x in (None, de.Rodas5P())
    )
    assert_allclose(free.final[:, 0], np.sin(30), atol=100 * reltol)
    assert (free.stats.nf < 3 * stiff.stats.nf).all(), free.stats.nf / stiff.stats.nf


def test_the_default_is_tsit5_on_a_problem_that_is_not_stiff():
    ensemble = de.EnsembleProblem(lorenz_problem(30), p=lorenz_sweep(50))
    assert_array_equal(de.solve(ensemble).final, de.solve(ensemble, de.Tsit5()).final)


@pytest.mark.parametrize("name", STIFF)
def test_saves_between_long_stiff_steps_are_accurate(name):
    prob = de.ODEProblem(lambda u, p, t: -1e8 * (u - np.sin(t)) + np.cos(t), 0.0, 30)
    sol = de.solve(prob, getattr(de, name)(), saveat=0.05, reltol=1e-3)
    assert_allclose(sol.u, np.sin(sol.t), atol=4e-3)


@pytest.mark.parametrize("name", STIFF)
def test_an_infinite_derivative_at_the_start(name):
    prob = de.ODEProblem(lambda u, p, t: 1 - np.sqrt(u), 0.0, 2 * np.log(2) - 1)
    assert_allclose(de.solve(prob, getattr(de, name)(), reltol=1e-6).final, 0.25, rtol=1e-4)


@pytest.mark.parametrize("dense", [False, True])
def test_a_larger_stiff_system(device, dense):
    n = 30
    laplacian = (np.eye(n, k=1) + np.eye(n, k=-1) - 2 * np.eye(n)) * 1e4
    mixing = laplacian + dense * np.cos(np.outer(range(n), range(n)))

    def f(u, p, t):
        return mixing @ u + p * (1 - u**3)

    u0 = np.linspace(0, 1, n)
    sol = de.solve(
        de.EnsembleProblem(de.ODEProblem(f, u0, 1, 1.0), p=[50, 90]),
        de.Rodas5P(),
        reltol=1e-8,
        abstol=1e-8,
    )
    assert_allclose(sol.final[1], scipy_solution(f, u0, (0, 1), 90, 1, "LSODA"), rtol=1e-6)
    assert sol.stats.naccept.max() < 300


def robertson_dae(u, p, t):
    return [*robertson(u, p, t)[:2], u[0] + u[1] + u[2] - 1]


@pytest.mark.parametrize("method", [None, *STIFF])
def test_a_singular_mass_matrix(device, method):
    f = de.ODEFunction(robertson_dae, mass_matrix=np.diag([1, 1, 0]))
    rates = [0.04, 3e7, 1e4]
    prob = de.ODEProblem(f, [1, 0, 0.3], 1e5, rates)  # the last entry is only a guess
    times = [0, 1, 1e3, 1e5]
    sol = de.solve(prob, method and getattr(de, method)(), reltol=1e-8, abstol=1e-12, saveat=times)
    exact = scipy_solution(robertson, [1, 0, 0], (0, 1e5), rates, times, "LSODA")
    assert_allclose(sol.u, exact, rtol=2e-5, atol=1e-12)


@pytest.mark.parametrize("name", STIFF)
@pytest.mark.parametrize("copies", [1, 3])
def test_a_system_that_needs_pivoting(device, name, copies):
    # x' = -x, and z**3 + z = 2 x, with the equations swapped and mixed.
    def f(u, p, t):
        x, z = u[::2], u[1::2]
        return np.stack([z**3 + z - 2 * x, -x], axis=1).ravel()

    mass = np.kron(np.eye(copies), [[0, 0], [1, 0]])
    prob = de.ODEProblem(de.ODEFunction(f, mass_matrix=mass), [1, 5] * copies, 2)
    sol = de.solve(prob, getattr(de, name)(), reltol=1e-7, abstol=1e-9, saveat=0.25)
    x, z = sol.u[:, -2], sol.u[:, -1]
    assert_allclose([x, z**3 + z], [np.exp(-sol.t), 2 * np.exp(-sol.t)], rtol=1e-4)


def test_a_singular_mass_matrix_with_no_zero_row():
    # The sum obeys s' = -s, and the difference of the equations makes the two equal.
    f = de.ODEFunction(lambda u, p, t: -2 * u, mass_matrix=[[1, 1], [1, 1]])
    sol = de.solve(de.ODEProblem(f, [2, 0], 1), reltol=1e-8, saveat=0.5)
    assert_allclose(sol.u, np.exp(-sol.t)[:, None] * [1, 1], rtol=1e-5)


def test_a_guess_finds_the_free_drug_and_not_a_negative_root():
    def f(u, p, t):
        total, free, _ = u / p[1:]
        return [0, free + free / (p[0] + free) - total, 0]

    bound, total = np.array([0.2, 1e-6, 0.4, 0.01, 0.2]), np.array([0.1, 0.5, 0.14, 0.85, 0])
    units = np.ones((5, 3))
    units[2] = 1e-9, 1e-9, 1e5
    p, u0 = np.c_[bound, units], np.c_[total, [2, 0.5, 1.45, 2, 2], np.ones(5)] * units
    prob = de.ODEProblem(de.ODEFunction(f, mass_matrix=np.diag([1, 0, 1])), u0[0], 1, p[0])
    sol, b = de.solve(de.EnsembleProblem(prob, u0=u0, p=p)), 1 + bound - total
    exact = 2 * bound * total / (b + np.sqrt(b * b + 4 * bound * total))
    assert_allclose(sol.final[:, 1] / units[:, 1], exact, rtol=1e-9, atol=1e-18)


@pytest.mark.parametrize("reltol", [1e-6, 1e-3])
@pytest.mark.parametrize("species", [1, 3])
def test_a_titration_keeps_to_the_positive_root(species, reltol):
    def balance(h, base, acidity):
        return h + base - 1e-14 / h - 0.1 * acidity / (acidity + h)

    def f(u, p, t):
        if species == 1:
            return [0.2, balance(u[1], u[0], p)]
        base, h, oh, anion = u
        return [0.2, h + base - oh - anion, h * oh - 1e-14, anion * h - p * (0.1 - anion)]

    acids, t, mass = [1.8e-5, 1e-2, 1e3], np.linspace(0, 1, 20), np.diag([1] + [0] * species)
    u0 = [0, 1e-2, 1e-12, 1e-2][: 1 + species]
    prob = de.ODEProblem(de.ODEFunction(f, mass_matrix=mass), u0, 1, 1.0)
    sol = de.solve(de.EnsembleProblem(prob, p=acids), saveat=t, reltol=reltol)
    exact = [[brentq(balance, 1e-16, 1, (0.2 * x, k), xtol=1e-30) for x in t] for k in acids]
    assert_allclose(sol.array[..., 1], exact, rtol=20 * reltol)


@pytest.mark.parametrize("supply", [5, 100])
def test_a_diode_from_a_guess_of_zero(supply):
    def current(v):
        return (supply - v) / 100 - 1e-12 * np.expm1(v / 0.026)

    f = de.ODEFunction(lambda u, p, t: [0, current(u[1])], mass_matrix=np.diag([1, 0]))
    assert de.solve(de.ODEProblem(f, [0, 0], 1)).final[1] == pytest.approx(brentq(current, 0, 1))


def test_a_guess_of_the_wrong_sign():
    f = de.ODEFunction(lambda u, p, t: [0, u[1] ** 3 + u[0]], mass_matrix=np.diag([1, 0]))
    assert_allclose(de.solve(de.ODEProblem(f, [8, 1], 1)).final, [8, -2])


@pytest.mark.parametrize("method", [de.Tsit5(), de.Rodas5P()], ids=str)
def test_an_invertible_mass_matrix(method):
    from scipy.linalg import expm
    from scipy.sparse import csr_array

    mass = np.array([[0, 2.0], [1, 1]])
    f = de.ODEFunction(lambda u, p, t: -u, mass_matrix=csr_array(mass))
    sol = de.solve(de.ODEProblem(f, [1, 2], 1), method, reltol=1e-9, abstol=1e-9)
    assert_allclose(sol.final, expm(-np.linalg.inv(mass)) @ [1, 2], rtol=1e-7)


def test_mass_matrices_that_cannot_be_solved():
    def problem(f, mass=((1, 0), (0, 0))):
        return de.ODEProblem(de.ODEFunction(f, mass_matrix=mass), [1, 0.7], 1)

    with pytest.warns(de.SolveWarning, match="InitialFailure"):
        de.solve(problem(lambda u, p, t: [u[1], u[1] ** 2 + 1]))
    with pytest.raises(de.BridgeError, match="index above 1"):
        de.solve(problem(lambda u, p, t: [u[1], u[0] - np.cos(t)]))
    with pytest.raises(de.BridgeError, match="needs a stiff method"):
        de.solve(problem(lambda u, p, t: -u), de.Tsit5())
    with pytest.raises(de.BridgeError, match=r"2 by 2.*\(3, 3\)"):
        de.solve(problem(lambda u, p, t: -u, np.eye(3)))
