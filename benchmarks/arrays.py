"""Array code beside NumPy under solve_ivp, a long table, and a network beside torchdiffeq."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from measure import paired
from scipy.integrate import solve_ivp

from bridge import de

Curve = Callable[[float, float], float]  # of a state and the time


def ratio(a: Callable[[], Any], b: Callable[[], Any]) -> float:
    """The median of short turns. The best of each side might come from a spell that one missed."""
    return float(np.median([np.divide(*paired(a, b, rounds=1, budget=0.02)) for _ in range(5)]))


def burgers(n: int = 1024) -> tuple[Callable[..., Any], Any, float]:
    k = np.fft.rfftfreq(n, 1 / n)

    def f(u: Any, p: None, t: float) -> Any:
        waves = np.fft.rfft(u)
        return -u * np.fft.irfft(1j * k * waves) - 1e-3 * np.fft.irfft(k**2 * waves)

    return f, np.sin(np.linspace(0, 2 * np.pi, n, endpoint=False)), 0.7


def lindblad(levels: int = 30) -> tuple[Callable[..., Any], Any, float]:
    a = np.diag(np.sqrt(np.arange(1, levels)), 1) + 0j
    count, start = a.T @ a, np.diag(np.arange(levels) == 3) + 0j

    def f(rho: Any, p: None, t: float) -> Any:
        h = count + 0.3 * np.cos(t) * (a + a.T)
        return -1j * (h @ rho - rho @ h) + 0.1 * (a @ rho @ a.T - (count @ rho + rho @ count) / 2)

    return f, start, 5.0


def beside_numpy(f: Callable[..., Any], u0: Any, end: float) -> float:
    def flat(t: float, y: Any) -> Any:
        return f(y.reshape(u0.shape), None, t).ravel()

    prob = de.ODEProblem(f, u0, (0, end))
    ours = partial(de.solve, prob, reltol=1e-6, abstol=1e-8, save_everystep=False)
    theirs = partial(solve_ivp, flat, (0, end), u0.ravel(), rtol=1e-6, atol=1e-8)
    np.testing.assert_allclose(ours().final.ravel(), theirs().y[:, -1], atol=1e-4)
    return ratio(theirs, ours)


def spring(force: Curve) -> de.ODEProblem:
    return de.ODEProblem(lambda u, p, t: [u[1], force(u[0], t) - p * u[0]], [1, 0], (0, 50), 1.0)


def projectile(drag: Curve) -> de.ODEProblem:
    """Its drag may follow the Mach number, in air that thins and cools with height."""

    def f(u: Any, p: float, t: float) -> Any:
        speed = np.sqrt(u[2] ** 2 + u[3] ** 2)
        mach = speed / (20 * np.sqrt(288 - 0.0065 * u[1]))
        loss = 1e-4 * p * np.exp(-u[1] / 8500) * (0.4 + drag(mach, t)) * speed
        return [u[2], u[3], -loss * u[2], -loss * u[3] - 9.81]

    return de.ODEProblem(f, [0, 0, 600, 600], (0, 50), 1.0)


def sweep(prob: de.ODEProblem, members: int, **keywords: Any) -> Callable[[], Any]:
    many = de.EnsembleProblem(prob, p=np.linspace(1, 2, members))
    return partial(de.solve, many, de.Tsit5(), saveat=[50], threads=1, **keywords)


def table_of_time(body: Callable[[Curve], de.ODEProblem], members: int) -> float:
    """With 5,000 uneven points, over the same steps with a constant."""
    times = np.sort(np.random.default_rng(0).uniform(0, 50, 5000))
    heights = 0.3 * np.sin(times)
    read, plain = body(lambda y, t: np.interp(t, times, heights)), body(lambda y, t: 0.2)
    return ratio(sweep(read, members), sweep(plain, members, tstops=times))


def table_of_state(body: Callable[[Curve], de.ODEProblem], even: bool, **keywords: Any) -> float:
    """For each call of f in 128 members: a curve of 5,000 points, over a straight line."""
    x = np.linspace(-5, 5, 5000) if even else np.sort(np.random.default_rng(0).uniform(-5, 5, 5000))
    heights = 0.3 * np.sin(x)
    curves = lambda y, t: np.interp(y, x, heights), lambda y, t: 0.3 * y
    calls = [sweep(body(curve), 128, **keywords) for curve in curves]
    return ratio(*calls) / float(np.divide(*(call().stats.nf.sum() for call in calls)))


def network(width: int, rows: int, activation: str) -> float:
    """Forwards and backwards, at the default tolerances."""
    import torch
    import torchdiffeq

    from bridge.torch import odeint

    torch.set_num_threads(1)
    torch.manual_seed(0)
    linear, bend = torch.nn.Linear, getattr(torch.nn, activation)()
    net = torch.nn.Sequential(linear(4, width), bend, linear(width, width), bend, linear(width, 4))
    y0, t = torch.randn(rows, 4), torch.linspace(0, 2, 10)

    def step(solve: Callable[..., Any]) -> None:
        solve(lambda t, y: net(y), y0, t).square().mean().backward()

    calls = (partial(step, solve) for solve in (torchdiffeq.odeint, odeint))
    return ratio(*calls)


if __name__ == "__main__":
    for model in (burgers, lindblad):
        print(f"{model.__name__}: solve_ivp over bridge, {beside_numpy(*model()):.2f}")
    for body in (projectile, spring):
        one, many = (table_of_time(body, members) for members in (1, 128))
        print(f"a table of time in a {body.__name__}: alone {one:.2f}, 128 members {many:.2f}")
    steps = {"adaptive": False, "dt": 0.01}, {"reltol": 1e-8, "abstol": 1e-8}
    for body, keywords in product((projectile, spring), steps):
        even, uneven = (table_of_state(body, x, **keywords) for x in (True, False))
        print(f"a table in a {body.__name__}, {keywords}: even {even:.1f}, uneven {uneven:.1f}")
    sizes = (64, 1), (64, 32), (64, 1000), (64, 10_000), (256, 200), (1024, 1), (1024, 200)
    for case in [(*size, "Tanh") for size in sizes] + [
        (*x, "ReLU") for x in sizes[:3] + sizes[4:5]
    ]:
        print(
            "width {}, {} rows, {}:".format(*case), f"torchdiffeq over bridge, {network(*case):.2f}"
        )
