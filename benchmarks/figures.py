"""The figures that need no sweep over peers: python benchmarks/figures.py [name ...]

Linux only, since it sets which cores it may use.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from measure import best_time, error_of, paired, reference
from solvers import NO_ROWS, compiled, make_bridge, make_yardstick
from workloads import LORENZ, WORKLOADS, lorenz

from bridge import cuda, de
from bridge.engines.builtin.methods.vern7 import Vern7
from bridge.solving import reuse

os.environ["BRIDGE_ENGINE"] = "builtin"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pip compiles what it installs
CORES = sorted(os.sched_getaffinity(0))
GROWTH = 1.5
ON_CPU = cuda.EnsembleGPUKernel(cuda.CPU())
PROBLEM = de.ODEProblem(lambda u, p, t: lorenz(u, p, t), [1, 0, 0], 1, [10, 28, 8 / 3])


@contextmanager
def one_core() -> Iterator[None]:
    os.sched_setaffinity(0, CORES[:1])
    yield
    os.sched_setaffinity(0, CORES)


def show(name: str, text: str) -> None:
    print(f"{name:<58} {text}", flush=True)


def ratio(a: float, b: float) -> str:
    return f"{a:.3g} s / {b:.3g} s = {a / b:.2f}"


def loosest(run: Any, exact: Any, error: float) -> float:
    """The tolerance at which a solver of the sample first comes within this error."""
    tolerances = np.geomspace(1e-3, 1e-7, 81).tolist()
    return next(x for x in tolerances if error_of(LORENZ, run(x), exact) <= error)


def yardstick() -> None:
    """With the same method, and the two end points saved."""
    rows, sample = LORENZ.rows(LORENZ.count), LORENZ.sample(LORENZ.count)
    exact = reference(LORENZ, rows[sample])
    ensemble = de.EnsembleProblem(de.jit32(PROBLEM), p=rows)
    runs = {lanes: make_yardstick(LORENZ, rows, lanes) for lanes in (16, 8)}
    error = error_of(LORENZ, runs[16](1e-5)[sample], exact)

    def adaptive(tolerance: float) -> Any:
        return de.solve(ensemble, de.Tsit5(), ON_CPU, reltol=tolerance, abstol=tolerance)

    def fixed() -> Any:
        return de.solve(ensemble, de.Tsit5(), ON_CPU, adaptive=False, dt=1e-3)

    matched = loosest(make_bridge(LORENZ, rows[sample], "Tsit5"), exact, error)
    for name, ours, tolerance, rounds in (
        (f"adaptive, error {error:.1e}", lambda: adaptive(matched), 1e-5, 8),
        ("dt=0.001", fixed, 0, 1),
    ):
        with one_core():
            time, *others = paired(
                ours, *(partial(run, tolerance) for run in runs.values()), rounds=rounds
            )
        for lanes, theirs in zip(runs, others, strict=True):
            show(f"{name}; yardstick with {lanes} lanes", ratio(time, theirs))


MULTIPLY_ADDS = """
typedef float vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
int lanes = sizeof(vector) / sizeof(float);
volatile vector kept;
void spin(int rounds) {
  vector a = kept, sums[12];
  for (int k = 0; k < 12; k++) sums[k] = kept;
  for (int i = 0; i < rounds; i++)
    for (int k = 0; k < 12; k++) sums[k] = sums[k] * a + a;
  for (int k = 0; k < 12; k++) kept = sums[k];
}
"""


def bound() -> None:
    """Where the time of the sweep goes at an error of 1e-3, and what its sums alone take."""
    rows, tableau = LORENZ.rows(LORENZ.count), Vern7.tableau
    sample = rows[LORENZ.sample(len(rows))]
    tolerance = loosest(make_bridge(LORENZ, sample, "Vern7"), reference(LORENZ, sample), 1e-3)
    ensemble = de.EnsembleProblem(de.jit32(PROBLEM), p=rows)
    options = {"reltol": tolerance, "abstol": tolerance, **NO_ROWS}
    solve = partial(de.solve, ensemble, de.Vern7(), ON_CPU, **options)
    sol, probe, rounds = solve(), compiled(MULTIPLY_ADDS), 10**7
    run, steps = sol._run, (sol.stats.naccept + sol.stats.nreject).mean()
    runner = run.job.runner()
    # A product for each weight and for h in each state, and four in each call of f.
    sums = sum(np.count_nonzero(row) + 1 for row in [*tableau.a, *tableau.errors])
    products = 3 * sums + 4 * len(tableau.a)
    with one_core():
        whole, kernel, spinning = paired(
            solve, lambda: runner.run(run.batch, run.result, 0), partial(probe.spin, rounds)
        )
    peak = 12 * rounds * ctypes.c_int.in_dll(probe, "lanes").value / spinning
    for name, seconds in (
        ("the whole call", whole / len(rows)),
        ("its kernel, into memory that is in use", kernel / len(rows)),
        (f"{steps:.1f} steps of {products} products, at the peak", steps * products / peak),
    ):
        show(name, f"{1e9 * seconds:.0f} ns a trajectory")


def cores() -> None:
    ensemble = de.EnsembleProblem(de.jit32(PROBLEM), p=LORENZ.rows(LORENZ.count))
    solve = partial(de.solve, ensemble, de.Tsit5(), ON_CPU)
    for name, options in (
        ("adaptive", {"reltol": 1e-5, "abstol": 1e-5}),
        ("dt=0.01", {"adaptive": False, "dt": 0.01}),
    ):
        times = paired(*(partial(solve, threads=count, **options) for count in (1, 2)), rounds=8)
        show(f"one core against two, {name}", ratio(*times))


def shuffled() -> None:
    mixed = WORKLOADS["van-der-pol"]
    runs = [
        make_bridge(x, x.rows(x.count), "Tsit5") for x in (mixed, replace(mixed, shuffled=False))
    ]
    with one_core():
        show(
            "Van der Pol, shuffled against sorted",
            ratio(*paired(*(partial(run, 1e-5) for run in runs))),
        )


def predators(u: Any, p: Any, t: Any) -> Any:
    return [u[0] * (p[0] - u[1]), u[1] * (u[0] - p[1])]


def repeats() -> None:
    """Each call has a new value of what it names, and reads the saved states."""
    from scipy.integrate import odeint

    plain = de.ODEProblem(predators, [1.0, 1.0], (0, 3), [1.5, 3.0], reltol=1e-3)
    prob = de.jit(plain)
    sde = de.jit(de.SDEProblem(predators, lambda u, p, t: 0.01 * u, prob.u0, prob.tspan, prob.p))
    new = cycle(np.linspace(0, 0.1, 1000).tolist()).__next__
    times = cycle(np.linspace(0, 3 - new(), 11) for _ in range(1000)).__next__

    def harvest(integrator: Any) -> None:
        integrator.u[0] *= 0.9

    def with_new_p(prob: Any, **keywords: Any) -> Any:
        return lambda: de.solve(de.remake(prob, p=[1.5 + new(), 3.0]), **keywords).u

    calls = {
        "a new tspan": lambda: de.solve(de.remake(prob, tspan=(0, 3 + new()))).u,
        "a new saveat": lambda: de.solve(prob, saveat=times()).u,
        "sol(t) read": lambda: de.solve(de.remake(prob, p=[1.5 + new(), 3.0]))([1, 2]),
        "a preset callback": with_new_p(prob, callback=de.PresetTimeCallback([1, 2], harvest)),
        "preset times that follow p": with_new_p(
            prob, callback=de.PresetTimeCallback(lambda p: [p[0], 2], harvest)
        ),
        "a continuous callback": with_new_p(
            prob, callback=de.ContinuousCallback(lambda u, t, integrator: u[0] - 5, harvest)
        ),
        "an SDE in 100 Euler steps": with_new_p(sde, alg=de.EM(), dt=0.03),
        "an adaptive SDE": with_new_p(sde),
        "a Jacobian": with_new_p(prob, wrt="p"),
    }
    base, *others = paired(with_new_p(prob), *calls.values(), rounds=20, budget=0.02)
    for name, time in zip(calls, others, strict=True):
        show(f"a repeat with {name}, against a new p", ratio(time, base))
    grid, tolerance = np.linspace(0, 3, 11), 1.49012e-8  # odeint's default
    pair = paired(
        with_new_p(plain, saveat=grid, reltol=tolerance, abstol=tolerance),
        lambda: odeint(lambda u, t, p: predators(u, p, t), plain.u0, grid, ([1.5 + new(), 3.0],)),
        rounds=20,
        budget=0.02,
    )
    show("a repeat without jit against odeint", ratio(*pair))


def from_scipy() -> None:
    """The same call of SciPy and of `bridge.scipy`, with a new value in `args` each time."""
    from scipy import integrate

    from bridge import scipy

    def fun(t: float, y: Any, growth: float, death: float) -> Any:
        return predators(y, (growth, death), t)

    def ivp(module: Any, t: Any) -> Any:
        return module.solve_ivp(fun, (0, t[-1]), [1.0, 1.0], t_eval=t, args=(1.5 + new(), 3.0))

    def lsoda(module: Any, t: Any) -> Any:
        return module.odeint(fun, [1.0, 1.0], t, (1.5 + new(), 3.0), tfirst=True)

    new = cycle(np.linspace(0, 0.1, 1000).tolist()).__next__
    for name, call in {"solve_ivp": ivp, "odeint": lsoda}.items():
        for t in (np.linspace(0, 3, 11), np.linspace(0, 10, 101)):
            pair = (partial(call, module, t) for module in (integrate, scipy))
            show(f"SciPy's {name} against ours, to {t[-1]:g}", ratio(*paired(*pair, budget=0.05)))

    def pendulum(module: Any) -> Any:
        pull = 2 + new()
        return module.solve_ivp(lambda t, y: [y[1], -pull * np.sin(y[0])], (0, 5), np.ones(2))

    class Cart:
        state, time, force = np.array([0.1, 0.0]), 0.0, 0.0

        def slope(self, t: float, y: Any) -> Any:
            return [y[1], self.force - np.sin(y[0])]

        def steer(self, module: Any) -> None:
            self.force, span = -self.state[1] + new(), (self.time, self.time + 0.05)
            self.state, self.time = module.solve_ivp(self.slope, span, self.state).y[:, -1], span[1]

    def by_global(module: Any) -> Any:
        global GROWTH
        GROWTH = 1.5 + new()
        return module.solve_ivp(lambda t, y: predators(y, (GROWTH, 3), t), (0, 10), [1.0, 1.0])

    def styled(module: Any, end: float = 3, **keywords: Any) -> Any:
        return module.solve_ivp(fun, (0, end), [1.0, 1.0], args=(1.5 + new(), 3.0), **keywords)

    for name, style in {
        "every step": styled,
        "a closure": pendulum,
        "a global": by_global,
        "a control loop": Cart().steer,
        "a new span": lambda module: styled(module, 3 + new()),
        "rtol=1e-6": partial(styled, rtol=1e-6),
        "an event": partial(styled, events=lambda t, y, growth, death: y[0] - 2),
        "dense output, read": lambda module: styled(module, dense_output=True).sol([1, 2]),
    }.items():
        pair = (partial(style, module) for module in (integrate, scipy))
        show(f"SciPy's solve_ivp against ours, {name}", ratio(*paired(*pair, budget=0.05)))


def schedules() -> None:
    """Patients with 1 to 14 doses and as many samples, which is 196 combinations of lengths."""
    random = np.random.default_rng(0)

    def give(integrator: Any) -> None:
        integrator.u += integrator.p["doses"][integrator.event_index]

    patients = [
        {"times": np.arange(n) * 3.0, "doses": np.ones(n), "samples": np.linspace(0, 48, m)}
        for n, m in random.integers(1, 15, (2000, 2))
    ]
    prob = de.ODEProblem(lambda u, p, t: -0.1 * u, 0.0, (0, 48), patients[0])

    def solve() -> None:
        doses = de.PresetTimeCallback(lambda p: p["times"], give)
        de.solve(
            de.EnsembleProblem(prob, p=patients), callback=doses, saveat=lambda p: p["samples"]
        )

    def afresh() -> None:
        reuse.forget()
        solve()

    show("ragged schedules, traced against kept", ratio(*paired(afresh, solve)))


def looping() -> None:
    count = 20_000
    sol = de.solve(de.EnsembleProblem(PROBLEM, p=LORENZ.rows(count)), de.Tsit5(), saveat=0.1)
    rows, finals, times = paired(
        lambda: [sol[i].u[-1] for i in range(count)],
        lambda: [sol[i].final for i in range(count)],
        lambda: [(member.t, member.u) for member in sol],
        rounds=20,
    )
    show("sol[i].u[-1] in a loop", f"{1e6 * rows / count:.2f} us a trajectory")
    show("sol[i].final in a loop", f"{1e6 * finals / count:.2f} us a trajectory")
    show("t and u of each member", f"{1e6 * times / count:.2f} us a trajectory")


def fresh(setup: str, timed: str) -> float:
    """The best of three new processes, each with an empty kernel cache."""
    script = f"from time import perf_counter as now\n{setup}\nt = now()\n{timed}\nprint(now() - t)"
    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            environment = {**os.environ, "BRIDGE_CACHE_DIR": cache}
            times.append(
                float(subprocess.check_output([sys.executable, "-c", script], env=environment))
            )
    return min(times)


def first_solves() -> None:
    show("import, beyond NumPy's", f"{fresh('import numpy', 'from bridge import de, cuda'):.3f} s")
    setup = """
import numpy as np
from bridge import de
def lorenz(u, p, t):
    return [10 * (u[1] - u[0]), u[0] * (p - u[2]) - u[1], u[0] * u[1] - 8 / 3 * u[2]]
def ring(u, p, t):
    return (np.roll(u, -1) - np.roll(u, 2)) * np.roll(u, 1) - u + p
def first(f, n, method):
    prob = de.ODEProblem(f, np.linspace(1, 2, n), 0.1, 8.0)
    de.solve(de.EnsembleProblem(prob, p=np.linspace(7, 9, 64)), method, saveat=0.05)
"""
    for f, n, method in (
        ("lorenz", 3, "Tsit5"),
        ("ring", 200, "Tsit5"),
        ("ring", 1000, "Tsit5"),
        ("ring", 20, "Rodas5P"),
    ):
        show(
            f"first solve, {n} states, {method}",
            f"{fresh(setup, f'first({f}, {n}, de.{method}())'):.2f} s",
        )


def second_run() -> None:
    """A whole process that makes one small solve, with its kernel in the cache."""
    slopes = "[u[0] * (1.5 - u[1]), u[1] * (u[0] - 3)]"
    ivp = f"import solve_ivp\nsolve_ivp(lambda t, u: {slopes}, (0, 10), [1, 1])"
    ours = f"from bridge import de\nde.solve(de.ODEProblem(lambda u, p, t: {slopes}, [1, 1], 10))"
    scripts = f"from scipy.integrate {ivp}", ours, f"from bridge.scipy {ivp}"
    theirs, *times = paired(
        *(partial(subprocess.check_call, [sys.executable, "-c", x]) for x in scripts)
    )
    for name, time in zip(("de", "bridge.scipy"), times, strict=True):
        show(f"a script on {name} against SciPy", ratio(time, theirs))


def study(count: int, where: Any = ON_CPU, **options: Any) -> Any:
    axes = de.grid(p={0: np.linspace(9, 11, count // 10_000), 1: np.linspace(0, 21, 10_000)})
    ensemble = de.EnsembleProblem(de.jit32(PROBLEM), axes)
    return de.solve(
        ensemble, de.Tsit5(), where, reltol=1e-5, abstol=1e-5, progress=False, **options
    )


def across() -> None:
    script = """
import resource, time, figures
from bridge import de
figures.study(10**4, keep=de.AcrossTrajectories())
start = time.perf_counter()
figures.study(10**8, keep=de.AcrossTrajectories())
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent)
    time, peak = map(float, printed.split())
    show("AcrossTrajectories of 10**8", f"{time:.1f} s, {peak / 1024:.0f} MiB at most")
    times = paired(
        partial(study, 10**7, keep=de.AcrossTrajectories()), partial(study, 10**7), rounds=4
    )
    show("that against end points, at 10**7", ratio(*times))


def dask() -> None:
    from distributed import Client, LocalCluster

    times = []
    for workers in (1, 2):
        with (
            LocalCluster(
                n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
            ) as cluster,
            Client(cluster) as client,
        ):
            where = de.EnsembleDistributed(client)
            times.append(
                best_time(lambda: study(2 * 10**7, where, keep=de.AcrossTrajectories()), least=2)
            )
    show("one Dask worker against two", ratio(*times))


FIGURES = (
    across,
    yardstick,
    bound,
    cores,
    shuffled,
    repeats,
    from_scipy,
    schedules,
    looping,
    first_solves,
    second_run,
    dask,
)

if __name__ == "__main__":
    for figure in FIGURES:
        if figure.__name__ in (sys.argv[1:] or [figure.__name__]):
            figure()
