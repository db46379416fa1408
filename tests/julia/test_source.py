"""Generated Julia functions against the Python ones. These need Julia, but none of its packages."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tracing import programs, test_loops

from bridge import de
from bridge.engines.julia import environment
from bridge.engines.julia.source import LONGEST_FUNCTION, Output, render
from bridge.graph import nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.ops import OPS
from bridge.solving.model import jitted_or_traced
from bridge.solving.source import kernel_source

pytestmark = pytest.mark.skipif(not shutil.which("julia"), reason="there is no julia on PATH")

JULIA = ["julia", "--startup-file=no", "-O0", "--compile=min"]
FROM_A_PACKAGE = ("erf", "erfc", "gamma", "lgamma")
EDGES = [0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, -3, 0.1, 7.25, 1e30, -1e-30, np.inf, -np.inf, np.nan]


def in_julia(folder, cases, real="Float64"):
    """For each (roots, data, rows of u, p and t), the roots at each row."""
    for k, (roots, data, u, p, t) in enumerate(cases):
        (folder / f"{k}.jl").write_text(render({"f": Output.of(roots)}))
        sizes = [len(t), u.shape[1], p.shape[1], len(data)]
        np.concatenate([sizes, data, np.column_stack([u, p, t]).ravel()]).tofile(folder / f"{k}.in")
    script = environment.PACKAGE / "test" / "evaluate.jl"
    subprocess.run([*JULIA, script, folder, str(len(cases)), real], check=True)
    return [np.fromfile(folder / f"{k}.out").reshape(len(x[-1]), -1) for k, x in enumerate(cases)]


def case(f, u, p, t):
    model = jitted_or_traced(de.ODEProblem(f, u[0], (-3, 3), p[0])).model
    return model.outputs["rhs"], model.data, u, p, t


def in_python(f, u, p, t):
    with np.errstate(all="ignore"):
        return np.array([f(*row) for row in zip(u, p, t, strict=True)])


def test_random_programs(tmp_path):
    given = [(programs.program(seed), *programs.points(seed, 12)) for seed in range(16)]
    for arguments, found in zip(given, in_julia(tmp_path, [case(*x) for x in given]), strict=True):
        assert_allclose(found, in_python(*arguments), rtol=1e-9, atol=1e-11)


def test_loops_and_transforms(tmp_path):
    def f(u, p, t):
        return test_loops.together(u, p[0], t)

    given = f, np.array([[0.7, 0.4], [0.2, 0.9]]), np.array([[1.3], [0.6]]), np.zeros(2)
    assert_allclose(in_julia(tmp_path, [case(*given)])[0], in_python(*given), rtol=1e-9)


@pytest.mark.parametrize(("real", "rtol"), [("Float64", 1e-14), ("Float32", 1e-6)])
def test_each_operation_means_what_numpys_does(tmp_path, real, rtol):
    u = np.array(list(itertools.product(EDGES, repeat=2)), real.lower())
    names = [x for x in OPS if x not in (*FROM_A_PACKAGE, "select")]
    x = nodes.variables("u", 2)
    roots = [nodes.as_real(nodes.apply(name, *x[: OPS[name].arity])) for name in names]
    (found,) = in_julia(tmp_path, [(roots, [], u, u[:, :0], u[:, 0])], real)
    for name, values in zip(names, found.T, strict=True):
        with np.errstate(all="ignore"):
            expected = OPS[name].numpy(*u.T[: OPS[name].arity].copy()).astype(float)
        assert_allclose(values, expected, rtol=rtol, err_msg=name)
        assert (np.signbit(values) == np.signbit(expected))[expected == 0].all(), name


def test_tables_products_solves_and_split_functions(tmp_path):
    rng = np.random.default_rng(0)
    knots, matrix = np.sort(rng.normal(size=30)), rng.normal(size=(150, 150))

    def small(u, p, t):
        mixed = np.linalg.solve([[0 * u[0], u[1], 1], [u[2], p[0], t], [1, 2, p[1]]], u)
        return mixed + np.interp(u, knots, np.sin(knots)) + knots[int(abs(p[0]) * 3) % 30]

    def large(u, p, t):
        inner = np.tanh(matrix @ np.where(u > p[0], u, np.roll(u, 1) ** 2))
        return np.where(u > p[0], matrix.T @ inner, inner) + np.interp(u, knots, knots**2)

    given = [
        (f, rng.normal(size=(5, n)), rng.normal(size=(5, 2)), rng.normal(size=5))
        for f, n in ((small, 3), (large, 150))
    ]
    cases = [case(*x) for x in given]
    source = render({"f": Output.of(cases[1][0])})
    assert max(text.count("\n") for text in source.split("function")) < 3 * LONGEST_FUNCTION
    assert source.count("@noinline") > 3
    for arguments, found in zip(given, in_julia(tmp_path, cases), strict=True):
        assert_allclose(found, in_python(*arguments), rtol=1e-10, atol=1e-12)


def test_no_text_of_the_users_reaches_the_source():
    def f(u, p, t):
        return -p['"); exit(3) # rate'] * u if p["mode"] == "run(`ls`)" else u

    prob = de.ODEProblem(f, 1.0, 1, {'"); exit(3) # rate': 2.0, "mode": "run(`ls`)"})
    model, source = jitted_or_traced(prob).model, kernel_source(prob, de.Tsit5(), target="julia")
    assert "function rhs(out, u, x)" in source
    assert not any(text in source for text in ("exit", "rate", "mode", "run(", '"'))
    assert evaluate(model.outputs["rhs"], {"u": 3, "p": 2, "data": model.data}) == -6


def test_the_operations_own_tests():
    subprocess.run([*JULIA, environment.PACKAGE / "test" / "operations.jl"], check=True)
