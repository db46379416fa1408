"""Names that bridge has built in, where a solve goes to Julia all the same."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bridge import de

pytestmark = pytest.mark.julia
TIGHT = {"reltol": 1e-9, "abstol": 1e-9}
DECAY = de.ODEProblem(lambda u, p, t: -u, [1.0], (0, 1))
DOSED = np.exp([-1, -0.6, -0.2]).sum()


def dose(integrator):
    integrator.u[0] += 1
    de.u_modified_b(integrator, True)


def test_traced_callbacks_and_a_switching_method():
    saved = de.SavedValues(float, float)
    saver = de.SavingCallback(lambda u, t, integrator: u[0], saved, saveat=[1])
    ready = de.PeriodicCallback(dose, 0.4), de.PositiveDomain(), de.TerminateSteadyState(), saver
    sol = de.solve(DECAY, de.AutoTsit5(de.Rodas5()), callback=ready, engine="julia", **TIGHT)
    assert sol.engine == "julia"
    assert_allclose([sol.final, saved.saveval], DOSED, rtol=1e-6)


def test_callbacks_beside_a_julia_function():
    prob = de.remake(DECAY, f=de.seval("(du, u, p, t) -> du .= -u"))
    ready = de.PeriodicCallback(dose, 0.4), de.PositiveDomain(), de.TerminateSteadyState()
    assert_allclose(de.solve(prob, de.Tsit5(), callback=ready, **TIGHT).final, DOSED, rtol=1e-6)
    theirs = de.seval("ODEProblem((du, u, p, t) -> du .= -u, [1.0], (0.0, 1.0))")
    sol = de.solve(theirs, de.Tsit5(), callback=ready[0], **TIGHT)
    assert_allclose(sol.u[-1][0], DOSED, rtol=1e-6)


def test_a_second_order_problem_with_julias_method():
    spring = de.SecondOrderODEProblem(lambda v, x, p, t: -x, 0.0, 1.0, (0, 1))
    sol = de.solve(spring, de.seval("Tsit5()"), saveat=0.5, **TIGHT)
    assert_allclose(sol.u.x[1], np.cos(sol.t), rtol=1e-6)


def test_what_julia_is_not_given():
    with pytest.raises(de.BridgeError, match="only on the built-in engine"):
        de.solve(DECAY, isoutofdomain=lambda u, p, t: u[0] < 0, engine="julia")
