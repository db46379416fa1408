"""What SciML gets wrong unless the built-in engine guides it, or its stepper is mended."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bridge import de

pytestmark = pytest.mark.julia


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
