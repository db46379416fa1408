"""The ensembles that every solver is timed on.

Each `f(u, p, t, m)` takes sequences of scalars and returns a list. `m` is the module whose `exp`
and `sqrt` it should use, so that one definition serves every library.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

SAMPLE = 64  # trajectories on which the error is measured


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    f: Callable[..., list[Any]]
    u0: tuple[float, ...]
    end: float
    sweep: Callable[[Any], Any]  # rows of p, from positions between 0 and 1
    count: int
    dtype: type
    error: float  # at which solvers are compared
    saves: int = 0  # evenly spaced times, the ends included; 0 keeps the end alone
    stiff: bool = False
    shuffled: bool = False
    scale: Any = 1.0  # of each component: errors are divided by it
    abstol: float = 1.0  # over reltol
    abstols: tuple[float, ...] = (1.0,)  # those that each solver may choose from

    def positions(self, count: int) -> Any:
        """Of `count` trajectories. Every power of two from SAMPLE up holds the same sample."""
        order = np.arange(count)
        if self.shuffled:
            order = np.random.default_rng(0).permutation(count)
        return (order + (count < SAMPLE) * 0.5) / count

    def rows(self, count: int) -> Any:
        return np.column_stack(np.broadcast_arrays(*self.sweep(self.positions(count)))).astype(
            self.dtype
        )

    def sample(self, count: int) -> Any:
        """Which of `rows(count)` the error is measured on."""
        return np.argsort(self.positions(count))[:: max(count // SAMPLE, 1)]

    @property
    def times(self) -> Any:
        return np.linspace(0, self.end, self.saves) if self.saves else np.array([self.end])


def lorenz(u: Any, p: Any, t: Any, m: Any = np) -> list[Any]:
    x, y, z = u
    sigma, rho, beta = p
    return [sigma * (y - x), x * (rho - z) - y, x * y - beta * z]


def hodgkin_huxley(u: Any, p: Any, t: Any, m: Any = np) -> list[Any]:
    v, a, h, n = u
    opening = (
        0.1 * (v + 40) / (1 - m.exp(-0.1 * (v + 40))),
        0.07 * m.exp(-0.05 * (v + 65)),
        0.01 * (v + 55) / (1 - m.exp(-0.1 * (v + 55))),
    )
    closing = (
        4 * m.exp(-(v + 65) / 18),
        1 / (1 + m.exp(-0.1 * (v + 35))),
        0.125 * m.exp(-0.0125 * (v + 65)),
    )
    current = 120 * a**3 * h * (v - 50) + 36 * n**4 * (v + 77) + 0.3 * (v + 54.4)
    gates = zip((a, h, n), opening, closing, strict=True)
    return [p[0] - current, *(alpha * (1 - x) - beta * x for x, alpha, beta in gates)]


def van_der_pol(u: Any, p: Any, t: Any, m: Any = np) -> list[Any]:
    return [u[1], p[0] * (1 - u[0] ** 2) * u[1] - u[0]]


def robertson(u: Any, p: Any, t: Any, m: Any = np) -> list[Any]:
    slow, fast, back = p[0] * u[0], 3e7 * u[1] ** 2, 1e4 * u[1] * u[2]
    return [back - slow, slow - back - fast, fast]


def pleiades(u: Any, p: Any, t: Any, m: Any = np) -> list[Any]:
    """Seven stars of masses 1 to 7 in a plane: x, y, then their velocities. p[0] is gravity."""
    ax, ay = [0.0] * 7, [0.0] * 7
    for i in range(7):
        for j in range(i):
            dx, dy = u[j] - u[i], u[7 + j] - u[7 + i]
            square = dx * dx + dy * dy
            pull = p[0] / (square * m.sqrt(square))
            fx, fy = pull * dx, pull * dy
            ax[i], ay[i] = ax[i] + (j + 1.0) * fx, ay[i] + (j + 1.0) * fy
            ax[j], ay[j] = ax[j] - (i + 1.0) * fx, ay[j] - (i + 1.0) * fy
    return [*(u[k] for k in range(14, 28)), *ax, *ay]


# fmt: off
STARS = (3, 3, -1, -3, 2, -2, 2,  3, -3, 2, 0, 0, -4, 4,
         0, 0, 0, 0, 0, 1.75, -1.5,  0, 0, 0, -1.25, 1, 0, 0)
# fmt: on
LORENZ = Workload(
    "lorenz32",
    "lorenz",
    lorenz,
    (1, 0, 0),
    1.0,
    lambda x: (10, 21 * x, 8 / 3),
    2**20,
    np.float32,
    1e-3,
)
_DOUBLE = replace(LORENZ, dtype=np.float64)
WORKLOADS = {
    workload.name: workload
    for workload in (
        LORENZ,
        replace(_DOUBLE, name="lorenz64", count=2**18, error=1e-9),
        replace(LORENZ, name="lorenz-saves", count=2**15, saves=1000),
        Workload(
            "hodgkin-huxley", "hodgkin_huxley", hodgkin_huxley, (-65, 0.053, 0.596, 0.318), 50.0,
            lambda x: (7 + 13 * x,), 2**13, np.float64, 1e-5, scale=np.array([100, 1, 1, 1.0]),
        ),
        Workload(
            "van-der-pol", "van_der_pol", van_der_pol, (2, 0), 20.0,
            lambda x: (10 ** (3 * x - 1),), 2**14, np.float64, 1e-5, shuffled=True,
        ),
        Workload(
            "robertson", "robertson", robertson, (1, 0, 0), 1e5, lambda x: (0.02 + 0.04 * x,),
            2**15, np.float64, 1e-6, stiff=True, scale=np.array([1, 1e-5, 1]),
            abstols=(1, 1e-2, 1e-4),
        ),
        Workload(
            "pleiades", "pleiades", pleiades, STARS, 3.0, lambda x: (1 + 0.002 * x,), 2**11,
            np.float64, 1e-6,
        ),
        replace(_DOUBLE, name="lorenz-1", count=1, error=1e-6),
        replace(_DOUBLE, name="lorenz-100", count=100, error=1e-6),
    )
}  # fmt: skip
