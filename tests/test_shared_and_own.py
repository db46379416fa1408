"""What the members of an ensemble share, and the forcings that each has of its own."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import interpolate
from scipy.integrate import quad, solve_ivp

from bridge import de
from bridge.structure.piecewise import piecewise

X = np.linspace(0, 2, 1001)
RATES = np.linspace(1, 2, 100)


def driven(u, p, t):
    return p["k"] * np.interp(t, X, p["table"])


PROB = de.ODEProblem(driven, 0.0, (0, 2), {"table": X.copy(), "k": 1.0})


def sweep(prob, i, repeat):
    return de.remake(prob, p={**prob.p, "k": RATES[i - 1]})


@pytest.mark.parametrize(
    "members",
    [
        {"p": {"k": RATES}},
        {"p": [{"table": X, "k": k} for k in RATES]},
        {"prob_func": sweep},
        {"p": de.grid(k=RATES)},
    ],
    ids=["columns", "rows", "prob_func", "grid"],
)
def test_a_large_array_is_stored_once(members):
    sol = de.solve(de.EnsembleProblem(PROB, **members), trajectories=100, saveat=1.0)
    assert len(pickle.dumps(sol)) < 10 * X.nbytes
    for found in (sol, pickle.loads(pickle.dumps(sol))):
        assert_allclose(found.final, 2 * RATES)
        assert found[7].p["k"] == RATES[7] and (found[7].p["table"] == X).all()
        assert found[7](1.5) == pytest.approx(RATES[7] * 1.125)


def test_a_member_may_have_its_own_after_all():
    def one_differs(prob, i, repeat):
        prob.p["table"] *= 3 if i == 50 else 1
        return de.remake(prob, p={**prob.p, "k": RATES[i - 1]})

    sol = de.solve(de.EnsembleProblem(PROB, one_differs), trajectories=100, saveat=1.0)
    assert_allclose(sol.final, 2 * RATES * np.where(np.arange(100) == 49, 3, 1))
    assert_allclose([sol[k].p["table"][-1] for k in (48, 49)], [2, 6])


def test_a_shared_array_follows_changes_and_leaves_effects_alone():
    def double(integrator):
        integrator.p["k"] *= 2

    prob = de.remake(PROB, p={"table": X.copy(), "k": 1.0})
    ensemble, dose = de.EnsembleProblem(prob, p={"k": RATES}), de.PresetTimeCallback([1.0], double)
    for scale in (1, 5):
        prob.p["table"] *= scale
        assert_allclose(de.solve(ensemble, callback=dose, saveat=[2.0]).final, 3.5 * scale * RATES)


def test_derivatives_share_an_array_that_they_are_not_by():
    prob = de.remake(PROB, p={"table": X.copy(), "k": 1.0})
    ensemble = de.EnsembleProblem(prob, p={"k": RATES})

    def loss(u, p):
        return u[-1] * p["table"][-1]

    for scale in (1, 5):
        prob.p["table"] *= scale
        sol = de.solve(ensemble, wrt=["k"], observe=lambda u, p, t: u * p["table"][-1])
        assert len(pickle.dumps(sol)) < 10 * X.nbytes
        assert_allclose(sol.jacobian[:, -1, 0], 4 * scale**2)
        value, grad = de.value_and_grad(loss, ensemble, wrt=["k"])
        assert_allclose([value / RATES, grad.p["k"]], 4 * scale**2)
        assert np.isnan(grad.p["table"]).all() and grad.p["table"].shape == (100, 1001)
        assert not any(grad.p["table"].strides)
    sol = de.solve(ensemble, wrt=["p['table'][0]"])
    assert_allclose(sol.jacobian[:, -1, 0], RATES * X[1] / 2)


def test_a_member_with_its_own_array_has_its_own_derivatives():
    members = [{"table": X * (3 if i == 49 else 1), "k": k} for i, k in enumerate(RATES)]
    ensemble, right = de.EnsembleProblem(PROB, p=members), np.where(np.arange(100) == 49, 6, 2)
    assert_allclose(de.solve(ensemble, wrt=["k"]).jacobian[:, -1, 0], right)
    assert_allclose(de.value_and_grad(lambda u, p: u[-1], ensemble, wrt=["k"])[1].p["k"], right)


def forcing(kind, size, seed):
    x = np.linspace(0, 3, size) ** 1.2
    y = np.random.default_rng(seed).normal(size=size)
    if kind == "solution":
        return de.solve(de.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 3), seed + 1.0))
    if kind in ("linear", "nearest", "previous", "next", "zero", "quadratic"):
        return interpolate.interp1d(x, y, kind, bounds_error=False, fill_value=(1, 2))
    return getattr(interpolate, kind)(x, y)


KINDS = ["linear", "nearest", "previous", "quadratic", "CubicSpline", "make_interp_spline"]


@pytest.mark.parametrize(
    "kind", [*KINDS, "next", "zero", "InterpolatedUnivariateSpline", "Akima1DInterpolator"]
)
def test_an_interpolant_as_numbers_has_the_same_values(kind):
    function, at = forcing(kind, 9, 0), np.r_[np.linspace(-1, 5, 50), np.linspace(0, 3, 9) ** 1.2]
    assert_allclose(piecewise(function)(at), function(at), atol=1e-10)


def test_an_interpolant_as_numbers_has_the_same_axes():
    function = interpolate.interp1d([0, 1, 3], np.arange(18).reshape(2, 3, 3) ** 2, axis=1)
    assert_allclose(piecewise(function)([0.5, 1, 2, 3]), function([0.5, 1, 2, 3]))


@pytest.mark.parametrize("kinds", [["linear"] * 3, KINDS, ["solution"] * 3], ids=len)
def test_each_member_has_its_own_forcing(kinds):
    forcings = [forcing(kind, 9 + k // 2, k) for k, kind in enumerate(kinds)]
    prob = de.ODEProblem(
        lambda u, p, t: p["a"] * p["F"](t), 0.0, (0, 2), {"F": forcings[0], "a": 2}
    )
    right = [2 * quad(f, 0, 2, points=piecewise(f).breaks, limit=200)[0] for f in forcings]

    def own(prob, i, repeat):
        return de.remake(prob, p={"F": forcings[i - 1], "a": 2})

    for members in ({"p": {"F": forcings}}, {"prob_func": own}):
        sol = de.solve(de.EnsembleProblem(prob, **members), trajectories=len(kinds), reltol=1e-9)
        assert_allclose(sol.final, right, atol=1e-6)
        assert sol[1].p["F"](0.7) == pytest.approx(forcings[1](0.7))


def test_a_solution_drives_another_model():
    swing = de.ODEProblem(lambda u, p, t: {"x": u["v"], "v": -u["x"]}, {"x": 0, "v": 1}, (0, 3))
    ours = de.solve(swing, reltol=1e-9, abstol=1e-10)
    theirs = solve_ivp(lambda t, y: -y, (0, 3), [1, 2], dense_output=True, rtol=1e-9, atol=1e-10)
    prob = de.ODEProblem(lambda u, p, t: [ours(3 - t)["x"], theirs.sol(t)[1]], [0, 0], (3, 0))
    assert_allclose(de.solve(prob).final, [np.cos(3) - 1, 2 * np.exp(-3) - 2], rtol=1e-6)
    with pytest.warns(de.SolveWarning):
        assert not de.solve(de.remake(prob, tspan=(0, 4))).success
