"""Jumps that the built-in engine cannot take go to JumpProcesses.jl."""

import random

import pytest

from bridge import de
from bridge.engines.julia import environment

pytestmark = pytest.mark.julia
START = de.DiscreteProblem([20, 0], (0, 100), [1.0, 2.0])


@pytest.fixture(autouse=True)
def _added(_julia_engine):
    if "JumpProcesses" not in environment.find().added():
        pytest.skip("JumpProcesses was not added")


def convert(integrator):
    integrator.u[0] -= 1
    integrator.u[1] += 1


def last(prob, *alg):
    return list(de.solve(prob, *alg).u[-1])


def test_julias_functions():
    affect = de.seval("i -> (i.u[1] -= 1; i.u[2] += 1)")
    jump = de.ConstantRateJump(de.seval("(u, p, t) -> p[1] * u[1]"), affect)
    assert last(de.JumpProblem(START, de.Direct(), jump), de.SSAStepper()) == [0, 20]


def test_julias_aggregator():
    dimers = de.MassActionJump([{1: 2}, {}], [{1: -2, 2: 1}, {}], param_idxs=[1, 2])
    assert last(de.JumpProblem(START, de.NRM(), dimers), de.SSAStepper()) == [0, 10]


def test_our_jumps_on_its_engine_and_on_an_ode():
    jump = de.ConstantRateJump(lambda u, p, t: p[0] * u[0], convert)
    assert last(de.JumpProblem(START, de.Direct(), jump), de.SSAStepper()) == [0, 20]
    ode = de.ODEProblem(lambda u, p, t: [0, 1], [20, 0], (0, 100), [1.0])
    assert last(de.JumpProblem(ode, de.Direct(), jump), de.Tsit5()) == pytest.approx([0, 120])


def test_an_affect_that_cannot_be_traced(monkeypatch):
    def burst(integrator):
        integrator.u[0] -= 1
        integrator.u[1] += random.randint(2, 3)

    monkeypatch.delenv("BRIDGE_ENGINE")
    prob = de.JumpProblem(START, de.Direct(), de.ConstantRateJump(lambda u, p, t: u[0], burst))
    with pytest.warns(de.SolveWarning, match="calling back"):
        left, made = last(prob, de.SSAStepper())
    assert left == 0 and 40 <= made <= 60


def test_a_rate_that_julia_would_freeze_is_refused():
    jump = de.ConstantRateJump(lambda u, p, t: u[0] * (t > 1), convert)
    with pytest.raises(de.BridgeError, match="reads t"):
        de.solve(de.JumpProblem(START, de.Direct(), jump))
    with pytest.raises(de.BridgeError, match="reads t"):
        de.JumpProblem(START, de.NRM(), jump)


def test_a_jump_changes_a_copy_of_p():
    def tire(integrator):
        integrator.p["rate"] *= 0.5

    start = de.DiscreteProblem([0], (0, 10), p := {"rate": 8.0})
    de.solve(de.JumpProblem(start, de.Direct(), de.ConstantRateJump(lambda u, p, t: 1.0, tire)))
    assert p == start.p == {"rate": 8}
