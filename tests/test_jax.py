import doctest
import subprocess
import sys

import numpy as np
import pytest
from test_gradients import TIGHT, falling
from test_jacobians import DRUG, TIMES, bateman, level, oral

from bridge import de

jax = pytest.importorskip("jax")
jnp = jax.numpy

from bridge.engines.builtin.engine import BuiltinRunner  # noqa: E402
from bridge.jax import function  # noqa: E402


@pytest.fixture
def double():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def decay(u, p, t):
    return -p[0] * u + p[1]


def exact(u0, p):
    rest = p[1] / p[0]
    return rest + (u0 - rest) * jnp.exp(-p[0] * TIMES[:, None])


@pytest.mark.parametrize("transform", ["jit", "grad", "jacfwd", "jacrev", "vmap", "grad of vmap"])
def test_against_the_closed_form(transform, double):
    solve = function(de.ODEProblem(decay, [1.0, 2.0], 4.0, [1.0, 0.0]), saveat=TIMES, **TIGHT)

    def transformed(f):
        def many(u0, p):
            return jax.vmap(f, (0, None))(jnp.outer(jnp.arange(3.0), u0), p)

        return {
            "jit": jax.jit(f),
            "grad": jax.jit(jax.grad(lambda u0, p: jnp.sum(f(u0, p) ** 2), (0, 1))),
            "jacfwd": jax.jacfwd(f, 1),
            "jacrev": jax.jacrev(f, 0),
            "vmap": many,
            "grad of vmap": jax.grad(lambda u0, p: jnp.sin(many(u0, p)).sum(), (0, 1)),
        }[transform](jnp.array([0.5, 3.0]), jnp.array([0.7, 0.2]))

    found, right = transformed(lambda u0, p: solve(u0=u0, p=p)), transformed(exact)
    np.testing.assert_allclose(found, right, rtol=1e-7, atol=1e-10)


def test_nested_vmaps_are_one_ensemble_in_single_precision(monkeypatch):
    solve = function(de.ODEProblem(oral, [1.0, 0.0], 4.0, DRUG), saveat=TIMES, observe=level)
    sizes, run = [], BuiltinRunner.run
    monkeypatch.setattr(BuiltinRunner, "run", lambda *x: sizes.append(len(x[1])) or run(*x))
    ka = np.linspace(1, 2, 6).reshape(2, 3)
    found = jax.vmap(jax.vmap(lambda ka: solve(p=DRUG | {"ka": ka})))(ka)
    assert sizes == [6] and found.dtype == np.float32
    np.testing.assert_allclose(found, bateman(TIMES, ka[..., None], 0.6, 2.0), rtol=1e-4)


def test_a_dict_state_and_a_failure():
    prob = de.ODEProblem(lambda u, p, t: {"x": p * u["x"] ** 2}, {"x": 1.0}, 1.0, 0.5)
    solve = function(prob, de.Tsit5())
    found = jax.vmap(jax.value_and_grad(lambda p: solve(p=p)["x"][-1]))(jnp.array([0.5, 5.0]))
    np.testing.assert_allclose(found, [[2, np.nan], [4, np.nan]], rtol=1e-4)


def test_rows_beyond_a_terminating_event():
    ground = de.ContinuousCallback(lambda u, t, integrator: u[0], de.terminate_b)
    solve = function(de.ODEProblem(falling, [2.0, 0.0], 2.0, [9.0]), callback=ground, saveat=0.5)
    assert np.isnan(solve()[2:]).all()
    assert jax.grad(lambda g: solve(p=[g])[1, 0])(9.0) == pytest.approx(-0.125)


def test_refusals():
    prob = de.ODEProblem(decay, [1.0], 1.0, [1.0, 0.0])
    solve = function(prob)
    for call, message in (
        (lambda: jax.hessian(lambda k: solve(p=[k, 0])[-1, 0])(1.0), "only first derivatives"),
        (lambda: solve(p=jnp.ones(3)), r"shape \(2,\)"),
        (lambda: function(prob, save_everystep=True), "use saveat"),
        (lambda: function(de.EnsembleProblem(prob)), "jax.vmap"),
        (lambda: function(prob, saveat=[0.5, 1, 0.5]), "in the order"),
        (lambda: function(prob, saveat=lambda p: p), "in the order"),
        (lambda: function(de.remake(prob, tspan=(1, 0)), saveat=[0.5, 1]), "in the order"),
    ):
        with pytest.raises(de.BridgeError, match=message):
            call()


@pytest.mark.parametrize("array", [np.array, jnp.array], ids=["watched", "unwatched"])
def test_a_call_is_never_stale_and_a_repeat_compiles_nothing(array, caplog):
    gain, times = array(1.0), np.array([0.5, 0.5, 1])
    prob = de.ODEProblem(lambda u, p, t: -float(gain) * p * u, 1.0, 1.0, 1.0)
    solve, fixed = function(prob, saveat=times), function(de.jit(prob), saveat=times)
    both = jax.value_and_grad(lambda p: solve(p=p)[-1])
    for gain in map(array, (1.0, 2.0)):
        np.testing.assert_allclose(both(1.0), np.exp(-gain) * np.array([1, -gain]), rtol=1e-4)
    with jax.log_compiles():
        both(1.5)
    assert "Compiling" not in caplog.text
    prob.u0 = 3.0
    np.testing.assert_allclose(solve(), 3 * np.exp(-2 * times), rtol=1e-4)
    np.testing.assert_allclose(fixed(), np.exp(-times), rtol=1e-4)


def test_noise_comes_from_a_key():
    solve = function(de.SDEProblem(lambda u, p, t: p, lambda u, p, t: 2.0, 0.0, 1.0, 1.0))
    with pytest.raises(de.BridgeError, match="needs a key"):
        jax.vmap(lambda _: solve())(jnp.arange(3))
    ends = jax.jit(jax.vmap(lambda key: solve(key=key)[-1]))
    first, again, other = (ends(jax.random.split(jax.random.key(k), 4000)) for k in (0, 0, 1))
    assert (first == again).all() and abs(np.corrcoef(first, other)[0, 1]) < 0.06
    np.testing.assert_allclose([first.mean(), first.std()], [1, 2], atol=0.12)


def test_the_docstring():
    names = {"function": function, "jax": jax}
    examples = doctest.DocTestParser().get_doctest(function.__doc__, names, "function", "", 0)
    assert not doctest.DocTestRunner().run(examples).failed


@pytest.mark.skipif(sys.platform != "linux", reason="sets which cores it may use")
def test_a_large_vmap_on_one_core_does_not_wait_for_itself():
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np
from bridge import de
from bridge.jax import function
solve = function(de.ODEProblem(lambda u, p, t: -u, 1.0, 1.0))
many = jax.jit(jax.vmap(lambda u0: solve(u0=u0)[-1]))
for size in range(50_000, 50_004):
    for _ in range(20):
        np.testing.assert_allclose(many(np.ones(size)), np.exp(-1), rtol=1e-4)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
