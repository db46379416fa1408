"""Gradients and Jacobians beside torchdiffeq, diffrax, diffsol and plain solves, on the CPU.

python benchmarks/gradients.py [--cores 1] [--only spiral lorenz reverse stiff]
"""

from __future__ import annotations

import argparse
import copy
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from measure import TOLERANCES, Curve, curve, in_turns, paired

from bridge import cuda, de

ON_CPU = cuda.EnsembleGPUKernel(cuda.CPU())
SWEEP, SWEEP_ERROR, SAMPLE = 2**16, 1e-6, 32
NETWORKS, JACOBIAN_ERROR = 2**12, 1e-5
THINNING = 16  # diffrax runs in batches, so a share of the sweep tells its time for all


def relative(found: Any, exact: Any) -> float:
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


def spiral() -> None:
    """One step of torchdiffeq's demo: 20 paths of 10 times, a 2-50-2 network, and RMSprop."""
    import torch
    import torchdiffeq

    from bridge.torch import odeint

    class Field(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            layers = torch.nn.Linear(2, 50), torch.nn.Tanh(), torch.nn.Linear(50, 2)
            self.net = torch.nn.Sequential(*layers)

        def forward(self, t: Any, y: Any) -> Any:
            return self.net(y**3)

    torch.manual_seed(0)
    t, a = torch.linspace(0, 25, 1000), torch.tensor([[-0.1, 2.0], [-2.0, -0.1]])
    path = odeint(lambda t, y: y**3 @ a, torch.tensor([[2.0, 0.0]]), t)

    def step(solve: Any, field: Any, optimiser: Any, starts: Any) -> Callable[[], Any]:
        dtype = field.net[0].weight.dtype
        y0, times = path[starts].to(dtype), t[:10].to(dtype)
        wanted = path[starts + torch.arange(10)[:, None]].to(dtype)

        def run() -> None:
            optimiser.zero_grad()
            (solve(field, y0, times) - wanted).abs().mean().backward()
            optimiser.step()

        return run

    def idle_step(solve: Any, field: Any, starts: Any) -> Callable[[], Any]:
        # A rate of 0 does all of the optimiser's work, and keeps every repeat the same.
        return step(solve, field, torch.optim.RMSprop(field.parameters(), 0), starts)

    def gradient(solve: Any, field: Any, starts: Any) -> Any:
        idle_step(solve, field, starts)()
        return torch.cat([x.grad.ravel() for x in field.parameters()]).double().numpy()

    field = Field()
    optimiser = torch.optim.RMSprop(field.parameters(), 1e-3)
    for stage in ("untrained", "after 1,000 steps"):
        starts, exactly = (
            torch.randperm(990)[:20],
            partial(torchdiffeq.odeint, rtol=1e-12, atol=1e-14),
        )
        exact = gradient(exactly, copy.deepcopy(field).double(), starts)
        print(f"A training step of the spiral, {stage}, at the default tolerances")
        solvers = {
            "bridge": odeint,
            "torchdiffeq odeint": torchdiffeq.odeint,
            "torchdiffeq odeint_adjoint": torchdiffeq.odeint_adjoint,
        }
        times = paired(*(idle_step(solve, field, starts) for solve in solvers.values()))
        for (name, solve), seconds in zip(solvers.items(), times, strict=True):
            error = relative(gradient(solve, field, starts), exact)
            print(
                f"  {name:28} {seconds * 1e3:7.2f} ms   error {error:.1e}   "
                f"{seconds / times[0]:5.1f} times"
            )
        for _ in range(1000):
            step(odeint, field, optimiser, torch.randperm(990)[:20])()


def lorenz(u: Any, p: Any, t: Any) -> Any:
    return [p[0] * (u[1] - u[0]), u[0] * (p[1] - u[2]) - u[1], u[0] * u[1] - p[2] * u[2]]


def distance(u: Any, p: Any) -> Any:
    return np.sum(u[-1] ** 2)


def lorenz_sweep() -> Any:
    p = np.tile([10, 28, 8 / 3], (SWEEP, 1))
    p[:, 1] = np.linspace(0, 21, SWEEP)
    return de.EnsembleProblem(de.ODEProblem(lorenz, np.array([1.0, 0, 0]), 1.0, p[0]), p=p)


def ours(ensemble: Any, alg: Any, mode: str | None, tolerance: float, **more: Any) -> Any:
    keywords = {"reltol": tolerance, "abstol": tolerance, "engine": "builtin", **more}
    return de.value_and_grad(distance, ensemble, alg, ON_CPU, mode=mode, **keywords)[1]


def by_diffrax(p: Any, method: str, mode: str) -> Callable[[float], Any]:
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)
    adjoint = diffrax.ForwardMode() if mode == "forward" else diffrax.RecursiveCheckpointAdjoint()

    def loss(x: Any, tolerance: Any) -> Any:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, u, p: jax.numpy.stack(lorenz(u, p, t))),
            getattr(diffrax, method)(),
            *(0.0, 1.0, None, x[:3], x[3:]),
            stepsize_controller=diffrax.PIDController(tolerance, tolerance),
            adjoint=adjoint,
            max_steps=256,
        )
        return (solution.ys[-1] ** 2).sum()

    one = (jax.jacfwd if mode == "forward" else jax.grad)(loss)
    # In batches that fit the cache, which is faster than one vmap over all.
    gradient = jax.jit(lambda x, tol: jax.lax.map(lambda row: one(row, tol), x, batch_size=256))
    x = np.hstack([np.tile([1.0, 0, 0], (len(p), 1)), p])
    return lambda tolerance: np.asarray(gradient(x, tolerance))


def swept(run: Callable[[float], Any], exact: Any, name: str, count: int) -> Curve:
    def error(found: Any) -> float:
        return relative(found[:: count // SAMPLE], exact)

    return curve(run, error, name, count, TOLERANCES[2:].tolist(), (30 * SWEEP_ERROR, SWEEP_ERROR))


def sweep() -> None:
    """The gradient of |u(1)|^2 by u0 and p, for each trajectory, in Float64."""
    from scipy.integrate import solve_ivp

    ensemble = lorenz_sweep()
    p = ensemble.arrays["p"]

    def by_complex_step(x: Any) -> float:
        path = solve_ivp(
            lambda t, u: lorenz(u, x[3:], t), (0, 1), x[:3], "DOP853", rtol=1e-12, atol=1e-12
        )
        return distance(path.y.T, None).imag / 1e-30

    points = [np.array([1, 0, 0, *x]) for x in p[:: SWEEP // SAMPLE]]
    exact = np.array([[by_complex_step(x + h) for h in 1e-30j * np.eye(6)] for x in points])

    def run(method: str, mode: str, tolerance: float) -> Any:
        grad = ours(ensemble, getattr(de, method)(), mode, tolerance)
        return np.hstack([grad.u0, grad.p])

    print(f"Gradients of {SWEEP:,} Lorenz trajectories, at a relative error of {SWEEP_ERROR:g}")
    modes = "forward", "reverse"
    own = [
        swept(partial(run, method, mode), exact, f"bridge {method} {mode}", SWEEP)
        for method, mode in product(("Tsit5", "Vern7"), modes)
    ]
    thin = p[::THINNING]
    others = [
        swept(by_diffrax(thin, method, mode), exact, f"diffrax {method} {mode}", len(thin))
        for method, mode in product(("Tsit5", "Dopri8"), modes)
    ]
    in_turns((found, SWEEP_ERROR) for found in own + others)
    best = min(found.time_at(SWEEP_ERROR) for found in own)
    for found in own + others:
        each = found.time_at(SWEEP_ERROR)
        print(f"  {found.setting:28} {SWEEP * each * 1e3:7.0f} ms   {each / best:5.1f} times")


def network(u: Any, p: Any, t: Any) -> Any:
    return p["w2"] @ np.tanh(p["w1"] @ u**3 + p["b1"]) + p["b2"] - u


def reverse() -> None:
    rng = np.random.default_rng(0)
    shapes = {"w1": (50, 2), "b1": (50,), "w2": (2, 50), "b2": (2,)}
    p = {name: 0.3 * rng.standard_normal(shape) for name, shape in shapes.items()}
    prob = de.jit(de.ODEProblem(network, np.ones(2), 10.0, p))
    ensembles = {
        "2-50-2 network, 254 inputs": de.EnsembleProblem(prob, u0=rng.normal(size=(NETWORKS, 2))),
        "Lorenz sweep, 6 inputs": lorenz_sweep(),
    }
    print("Value and gradient in reverse mode beside the plain solve, with Tsit5")
    keywords = {"reltol": 1e-6, "abstol": 1e-6, "engine": "builtin"}
    for name, ensemble in ensembles.items():
        plain, both = paired(
            partial(de.solve, ensemble, de.Tsit5(), ON_CPU, **keywords),
            partial(ours, ensemble, de.Tsit5(), "reverse", 1e-6),
        )
        print(
            f"  {name:28} {both * 1e3:7.1f} ms and {plain * 1e3:.1f} ms   {both / plain:5.1f} times"
        )


def stiff(species: int = 30, reactions: int = 60) -> None:
    """A random network of reactions A + B -> C + D, whose rates span six decades."""
    rng = np.random.default_rng(0)
    a, b, c, d = np.array([rng.choice(species, 4, replace=False) for _ in range(reactions)]).T
    rates, u0 = 10 ** rng.uniform(-2, 4, reactions), rng.uniform(0.5, 1, species)
    times = np.linspace(0, 100, 21)

    def f(u: Any, p: Any, t: Any) -> Any:
        du = [0.0] * species
        for k in range(reactions):
            flow = p[k] * u[a[k]] * u[b[k]]
            for i, change in ((a[k], -flow), (b[k], -flow), (c[k], flow), (d[k], flow)):
                du[i] += change
        return du

    prob = de.jit(de.ODEProblem(f, u0, 100.0, rates))
    moved = de.EnsembleProblem(prob, p=rates * (1 + 1e-3 * np.kron([[1], [-1]], np.eye(reactions))))

    def keywords(tolerance: float) -> Any:
        return {"saveat": times, "reltol": tolerance, "abstol": tolerance * 1e-3}

    # Each gives the Jacobian by the logarithms of the rates.
    def by_sensitivities(tolerance: float) -> Any:
        return de.solve(prob, wrt="p", **keywords(tolerance)).jacobian * rates

    def by_differences(tolerance: float) -> Any:
        above, below = np.split(de.solve(moved, **keywords(tolerance)).array, 2)
        return np.moveaxis(above - below, 0, -1) / 2e-3

    runs = {"Jacobian": by_sensitivities, "central differences": by_differences}
    with suppress(ImportError):
        import pydiffsol

        def change(i: int) -> str:
            signs = ((a, "-"), (b, "-"), (c, "+"), (d, "+"))
            return "0" + "".join(f"{s}r{k}" for x, s in signs for k in np.flatnonzero(x == i))

        text = [
            f"in_i {{ {', '.join(f'k{k} = 1' for k in range(reactions))} }}",
            f"u_i {{ {', '.join(f'x{i} = {x}' for i, x in enumerate(u0))} }}",
            *(f"r{k} {{ k{k} * x{a[k]} * x{b[k]} }}" for k in range(reactions)),
            f"F_i {{ {', '.join(map(change, range(species)))} }}",
        ]
        peer = pydiffsol.Ode("\n".join(text), matrix_type=pydiffsol.nalgebra_dense)

        def by_diffsol(tolerance: float) -> Any:
            peer.rtol, peer.atol = tolerance, tolerance * 1e-3
            return np.transpose(peer.solve_fwd_sens(rates, times).sens) * rates

        runs["diffsol's Jacobian"] = by_diffsol
    print(f"A stiff network of {species} species and {reactions} rates, saved at 21 times")
    plain, both = paired(
        partial(de.solve, prob, **keywords(1e-6)),
        partial(de.value_and_grad, distance, prob, **keywords(1e-6)),
    )
    print(f"  The gradient of a loss takes {both * 1e3:.1f} ms, or {both / plain:.1f} solves")
    error = partial(relative, exact=by_sensitivities(1e-10))
    tolerances, errors = 10.0 ** -np.arange(3, 10), (np.inf, JACOBIAN_ERROR)
    curves = [curve(run, error, name, 1, tolerances, errors) for name, run in runs.items()]
    in_turns((found, JACOBIAN_ERROR) for found in curves)
    equal = paired(*(partial(run, 1e-6) for run in runs.values()))
    for (name, run), seconds, found in zip(runs.items(), equal, curves, strict=True):
        print(
            f"  {name:20} at reltol 1e-6 {seconds * 1e3:6.1f} ms, error {error(run(1e-6)):.0e};"
            f" at an error of {JACOBIAN_ERROR:g} {found.time_at(JACOBIAN_ERROR) * 1e3:6.1f} ms"
        )


def main() -> None:
    parts = {"spiral": spiral, "lorenz": sweep, "reverse": reverse, "stiff": stiff}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=1, help="that every solver may use")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    given = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-given.cores :])
    os.environ["OMP_NUM_THREADS"] = str(given.cores)
    for name in given.only:
        try:
            parts[name]()
        except ImportError as error:
            print(f"{name}: not run, since {error}")


if __name__ == "__main__":
    main()
