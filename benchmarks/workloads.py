"""The ensembles that every solver is timed on.

Each `f(u, p, t, m)` takes sequences of scalars and returns a list. `m` is the module whose `exp`
and `sqrt` it should use, so that one definition serves every library. A mesh's `f` is NumPy code.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

SAMPLE = 64  # trajectories on which the error is measured
EULER_STEPS = 256
Run = Callable[[float], Any]  # see solvers.py


@dataclass(frozen=True)
class Workload:
    name: str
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
    loosest: float = 0.0  # tolerance to try, where errors are far below the tolerance
    dose: float = 0.0  # added to u[0] at each saved time between the ends
    noise: float = 0.0  # times u dW. All solvers take the same EULER_STEPS.
    fit: bool = False  # whether to recover p from the saved states, in place of solving once
    band: int = 0  # of a mesh's Jacobian, on either side of its diagonal
    jacobian: Callable[..., Any] | None = None  # of (u, p), sparse
    published: tuple[float, ...] = ()  # the final state where p is 1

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


def string(u: Any, p: Any, t: Any, m: Any = np) -> list[Any]:
    """Fermi, Pasta, Ulam and Tsingou's chain of 32 masses between walls: places, then speeds."""
    places = [0.0, *(u[k] for k in range(32)), 0.0]
    forces = [(b - a) * (1 + p[0] * (b - a)) for a, b in pairwise(places)]
    return [*(u[k] for k in range(32, 64)), *(b - a for a, b in pairwise(forces))]


def hires(u: Any, p: Any, t: Any, m: Any = np) -> list[Any]:
    """Schäfer's (1975) high irradiance responses of plants. p[0] scales the one nonlinear rate."""
    bound = 280 * p[0] * u[5] * u[7]
    return [
        -1.71 * u[0] + 0.43 * u[1] + 8.32 * u[2] + 0.0007,
        1.71 * u[0] - 8.75 * u[1],
        -10.03 * u[2] + 0.43 * u[3] + 0.035 * u[4],
        8.32 * u[1] + 1.71 * u[2] - 1.12 * u[3],
        -1.745 * u[4] + 0.43 * u[5] + 0.43 * u[6],
        0.69 * u[3] + 1.71 * u[4] - 0.43 * u[5] + 0.69 * u[6] - bound,
        bound - 1.81 * u[6],
        1.81 * u[6] - bound,
    ]


# fmt: off
SPECIES = ("NO2", "NO", "O3P", "O3", "HO2", "OH", "HCHO", "CO", "ALD", "MEO2", "C2O3", "CO2", "PAN",
           "CH3O", "HNO3", "O1D", "SO2", "SO4", "NO3", "N2O5")
POLLUTANTS = {"NO": 0.2, "O3": 0.04, "HCHO": 0.1, "CO": 0.3, "ALD": 0.01, "SO2": 0.007}
REACTIONS = {
    "NO2 > NO O3P": 0.35, "NO O3 > NO2": 26.6, "HO2 NO > NO2 OH": 12_300,
    "HCHO > HO2 HO2 CO": 8.6e-4, "HCHO > CO": 8.2e-4, "HCHO OH > HO2 CO": 15_000,
    "ALD > MEO2 HO2 CO": 1.3e-4, "ALD OH > C2O3": 24_000, "C2O3 NO > NO2 MEO2 CO2": 16_500,
    "C2O3 NO2 > PAN": 9000, "PAN > C2O3 NO2": 0.022, "MEO2 NO > CH3O NO2": 12_000,
    "CH3O > HCHO HO2": 1.88, "NO2 OH > HNO3": 16_300, "O3P > O3": 4.8e6, "O3 > O1D": 3.5e-4,
    "O3 > O3P": 0.0175, "O1D > OH OH": 1e8, "O1D > O3P": 4.44e11, "SO2 OH > SO4 HO2": 1240,
    "NO3 > NO": 2.1, "NO3 > NO2 O3P": 5.78, "NO2 O3 > NO3": 0.0474, "NO3 NO2 > N2O5": 1780,
    "N2O5 > NO3 NO2": 3.12,
}
# fmt: on
_SIDES = [[list(map(SPECIES.index, x.split())) for x in text.split(">")] for text in REACTIONS]


def pollu(u: Any, p: Any, t: Any, m: Any = np) -> list[Any]:
    """Verwer's (1994) air pollution, in ppm and minutes. p[0] scales the photolysis of NO2."""
    du, rates = [0.0] * len(SPECIES), list(REACTIONS.values())
    rates[0] = rates[0] * p[0]
    for flow, (used, made) in zip(rates, _SIDES, strict=True):
        for k in used:
            flow = flow * u[k]
        for k in used:
            du[k] = du[k] - flow
        for k in made:
            du[k] = du[k] + flow
    return du


def brusselator(y: Any, p: Any, t: Any) -> Any:
    """On a line, as in Hairer and Wanner's second volume, IV.1. Its two species alternate."""
    u, v, rate = y[0::2], y[1::2], p[0] * (CELLS + 1) ** 2
    all_u, all_v = np.concatenate([[1.0], u, [1.0]]), np.concatenate([[3.0], v, [3.0]])
    dy = np.empty_like(y)
    dy[0::2] = 1 + u * u * v - 4 * u + rate * (all_u[:-2] - 2 * u + all_u[2:])
    dy[1::2] = 3 * u - u * u * v + rate * (all_v[:-2] - 2 * v + all_v[2:])
    return dy


def fisher(u: Any, p: Any, t: Any) -> Any:
    """Logistic growth and diffusion on a square, with nothing beyond its edges."""
    return p[0] * (laplacian() @ u) + 5 * u * (1 - u)


def oral(u: Any, p: Any, t: Any, m: Any = np) -> list[Any]:
    """A drug in the gut, the blood and the tissues. Its elimination saturates."""
    absorbed, exchanged = p[0] * u[0], 0.3 * u[1] - 0.1 * u[2]
    return [-absorbed, absorbed - exchanged - p[1] * u[1] / (50 + u[1]), exchanged]


def lotka_volterra(u: Any, p: Any, t: Any, m: Any = np) -> list[Any]:
    return [u[0] * (p[0] - p[1] * u[1]), u[1] * (p[3] * u[0] - p[2])]


def _sparse() -> Any:
    return importlib.import_module("scipy.sparse")  # which `gpu.py` does without


def second_differences(points: int) -> Any:
    return _sparse().diags([1.0, -2.0, 1.0], [-1, 0, 1], (points, points))


@cache
def laplacian() -> Any:
    return SIDE**2 * _sparse().kronsum(*[second_differences(SIDE)] * 2, format="csr")


CELLS, SIDE = 1500, 32
_LINE = np.arange(1, CELLS + 1) / (CELLS + 1)
_X, _Y = np.meshgrid(*[np.linspace(0, 1, SIDE)] * 2)
# fmt: off
# From Mazzia and Magherini's Test Set for Initial Value Problem Solvers
HIRES_END = (
    0.7371312573325668e-3, 0.1442485726316185e-3, 0.5888729740967575e-4, 0.1175651343283149e-2,
    0.2386356198831331e-2, 0.6238968252742796e-2, 0.2849998395185769e-2, 0.2850001604814231e-2,
)
POLLU_END = (
    0.5646255480022769e-1, 0.1342484130422339, 0.4139734331099427e-8, 0.5523140207484359e-2,
    0.2018977262302196e-6, 0.1464541863493966e-6, 0.7784249118997964e-1, 0.3245075353396018,
    0.7494013383880406e-2, 0.1622293157301561e-7, 0.1135863833257075e-7, 0.2230505975721359e-2,
    0.2087162882798630e-3, 0.1396921016840158e-4, 0.8964884856898295e-2, 0.4352846369330103e-17,
    0.6899219696263405e-2, 0.1007803037365946e-3, 0.1772146513969984e-5, 0.5682943292316392e-4,
)
STARS = (3, 3, -1, -3, 2, -2, 2,  3, -3, 2, 0, 0, -4, 4,
         0, 0, 0, 0, 0, 1.75, -1.5,  0, 0, 0, -1.25, 1, 0, 0)
# fmt: on
LORENZ = Workload(
    "lorenz32",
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
            "hodgkin-huxley", hodgkin_huxley, (-65, 0.053, 0.596, 0.318), 50.0,
            lambda x: (7 + 13 * x,), 2**13, np.float64, 1e-5, scale=np.array([100, 1, 1, 1.0]),
        ),
        Workload(
            "van-der-pol", van_der_pol, (2, 0), 20.0,
            lambda x: (10 ** (3 * x - 1),), 2**14, np.float64, 1e-5, shuffled=True,
        ),
        Workload(
            "robertson", robertson, (1, 0, 0), 1e5, lambda x: (0.02 + 0.04 * x,),
            2**15, np.float64, 1e-6, stiff=True, scale=np.array([1, 1e-5, 1]),
            abstols=(1, 1e-2, 1e-4), loosest=1,
        ),
        Workload(
            "pleiades", pleiades, STARS, 3.0, lambda x: (1 + 0.002 * x,), 2**11,
            np.float64, 1e-6,
        ),
        Workload(
            "string", string, (*np.sin(np.pi * np.arange(1, 33) / 33).tolist(), *[0] * 32), 200.0,
            lambda x: (0.1 + 0.3 * x,), 2**10, np.float64, 1e-6,
        ),
        Workload(
            "hires", hires, (1, 0, 0, 0, 0, 0, 0, 0.0057), 321.8122, lambda x: (0.5 + x,), 2**11,
            np.float64, 1e-5, stiff=True, scale=np.array(HIRES_END), abstols=(1e-2, 1e-4),
            published=HIRES_END, loosest=1e-2,
        ),
        Workload(
            "pollu", pollu, tuple(POLLUTANTS.get(x, 0) for x in SPECIES), 60.0,
            lambda x: (0.5 + x,), 2**11, np.float64, 1e-6, stiff=True,
            scale=np.array(POLLU_END) + 1e-6, abstols=(1e-2, 1e-4), published=POLLU_END,
            loosest=1e-1,
        ),
        Workload(
            "brusselator", brusselator,
            tuple(np.column_stack([1 + np.sin(2 * np.pi * _LINE), 3 + 0 * _LINE]).ravel()), 10.0,
            lambda x: (0.02 + 0 * x,), 1, np.float64, 1e-5, saves=11, stiff=True, band=2,
        ),
        Workload(
            "fisher", fisher, tuple(np.exp(-50 * ((_X - 0.3) ** 2 + (_Y - 0.5) ** 2)).ravel()), 5.0,
            lambda x: (0.1 + 0 * x,), 1, np.float64, 1e-6, saves=11, stiff=True, band=SIDE,
            jacobian=lambda u, p: (p[0] * laplacian() + _sparse().diags(5 - 10 * u)).tocsc(),
        ),
        # The gut is not measured: solvers differ in which side of a dose they save.
        Workload(
            "dosing", oral, (100, 0, 0), 168.0, lambda x: (0.5 + x, 20 + 20 * (7 * x % 1)), 2**14,
            np.float64, 1e-6, saves=15, dose=100.0, scale=np.array([np.inf, 100, 100]),
            loosest=1e-1,
        ),
        Workload(
            "brownian", lambda u, p, t, m=np: [p[0] * u[0]], (1,), 1.0, lambda x: (0.5 + 0 * x,),
            2**17, np.float32, 1e-3, noise=0.2,
        ),
        Workload(
            "fit", lotka_volterra, (1, 1), 10.0, lambda x: (3 * x, 1, 3, 1), 1, np.float64, 1e-6,
            saves=21, fit=True,
        ),
        replace(_DOUBLE, name="lorenz-1", count=1, error=1e-6),
        replace(_DOUBLE, name="lorenz-100", count=100, error=1e-6),
    )
}  # fmt: skip
