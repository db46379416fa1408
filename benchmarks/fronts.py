"""One job through each front, at several sizes: python benchmarks/fronts.py [most members]

Lorenz's ring of 1996 from many starts, over (0, 1), with DP5 at tolerances of 1e-6, on one core.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from measure import paired

from bridge import de, scipy

SIZES = (3, 1), (3, 100), (3, 10**6), (300, 1), (300, 100), (300, 10**4)  # states, members
MOST_IN_A_LOOP = 1000  # SciPy's front solves them one by one, so these tell the time of all


def ring(u: Any, p: Any = None, t: Any = None, roll: Any = np.roll) -> Any:
    return (roll(u, -1, -1) - roll(u, 2, -1)) * roll(u, 1, -1) - u + 8


def fronts(starts: Any) -> dict[str, Callable[[], Any]]:
    """Each gives the final states of the first members, or of all."""
    import jax
    import torch

    import bridge.jax
    import bridge.torch

    def plain(u: Any, p: Any, t: Any) -> Any:
        return ring(u)

    def solve(prob: Any, **keywords: Any) -> Any:
        return de.solve(prob, de.DP5(), **options, **keywords).final

    def by_scipy(u0: Any) -> Any:
        return scipy.solve_ivp(lambda t, u: ring(u), (0, 1), u0, t_eval=[1], **theirs).y[:, 0]

    def by_torch() -> Any:
        y0, t = torch.from_numpy(starts), torch.tensor([0.0, 1.0], dtype=torch.float64)
        return bridge.torch.odeint(lambda t, y: ring(y, roll=torch.roll), y0, t, **theirs)[-1]

    jax.config.update("jax_enable_x64", True)
    options, theirs = {"reltol": 1e-6, "abstol": 1e-6, "saveat": [1]}, {"rtol": 1e-6, "atol": 1e-6}
    prob = de.ODEProblem(plain, starts[0], (0, 1))
    varied = de.EnsembleProblem(prob, lambda prob, i, repeat: de.remake(prob, u0=starts[i - 1]))
    function = bridge.jax.function(prob, de.DP5(), **options)
    mapped = jax.jit(jax.vmap(lambda u0: function(u0=u0)[-1]))
    return {
        "de": partial(solve, de.EnsembleProblem(prob, u0=starts) if len(starts) > 1 else prob),
        "prob_func": partial(solve, varied, trajectories=len(starts)),
        "scipy": lambda: [by_scipy(u0) for u0 in starts[:MOST_IN_A_LOOP]],
        "torch": by_torch,
        "jax": lambda: np.asarray(mapped(starts)),
    }


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    print("Microseconds a member")
    for states, count in SIZES:
        if count > float(sys.argv[1] if sys.argv[1:] else np.inf):
            continue
        calls = fronts(np.random.default_rng(0).normal(size=(count, states)))
        ends = [np.asarray(call()).reshape(-1, states) for call in calls.values()]
        for found in ends:
            np.testing.assert_allclose(found, ends[0][: len(found)], atol=1e-3)
        times = paired(*calls.values(), rounds=3, budget=0.05)
        each = (f"{k} {1e6 * t / len(x):8.2f}" for k, t, x in zip(calls, times, ends, strict=True))
        print(f"{states:3} states {count:9,} members  ", "   ".join(each), flush=True)


if __name__ == "__main__":
    main()
