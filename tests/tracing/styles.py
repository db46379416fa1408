"""Models in the styles that people write. Each entry of STYLES gives (f, u0, tspan, p)."""

import bisect
import cmath
import copy
import enum
import functools
import itertools
import math
import operator
import warnings
from collections import defaultdict, namedtuple
from dataclasses import dataclass, field, replace
from math import pi, sin
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import fft, interpolate, linalg, ndimage, signal, sparse, special

from bridge.structure import ArrayPartition

STYLES = {}


def style(build):
    STYLES[build.__name__] = build
    return build


# Control flow


@style
def lockdown_phases():
    def f(u, p, t):
        s, i, _ = u
        if t < p["start"]:
            phase = "open"
        elif t < p["start"] + p["length"] or i > 0.3:
            phase = "closed"
        else:
            phase = "masks"
        beta = p["beta"][phase] * (0.9 if phase != "open" else 1)
        return -beta * s * i, beta * s * i - i / 7, i / 7

    p = {"start": 10, "length": 14, "beta": {"open": 0.5, "closed": 0.1, "masks": 0.25}}
    return f, (0.99, 0.01, 0), (0, 40), p


@style
def no_final_else():
    def friction(v):
        if v > 0.1:
            return -1.0
        elif v < -0.1:
            return 1.0
        elif -0.1 <= v <= 0.1:
            return -10 * v

    def f(du, u, p, t):
        if u[0] >= 0:
            k = p[0]
        if u[0] < 0:
            k = p[1]
        du[0] = u[1]
        if t < 2:
            du[1] = -k * u[0]
        elif t >= 2:
            du[1] = -k * u[0] + 0.3 * friction(u[1])

    return f, [1.0, 0.0], (0, 5), [2.0, 5.0]


@style
def dosing_schedule():
    def f(u, p, t):
        rate = 0
        for start, length, amount in p.doses:
            if t < start:
                break
            if t >= start + length:
                continue
            rate += amount / length
        late = sum(a for s, _, a in p.doses if t > s + 3)
        level = next((v for until, v in [(2, 1.0), (5, 0.5)] if t < until), 0.2)
        return [rate - level * u[0] + 0.001 * late]

    return f, [0.0], (0, 12), SimpleNamespace(doses=[(1, 0.5, 10), (4, 0.25, 5), (8, 1, 7)])


@style
def appends_in_both_arms():
    def f(u, p, t):
        du = []
        for x in u:
            if x > 1:
                du.append(-(x**2))
            else:
                du += [0.5 - x]
        high = [x for x in u if x > 1]
        return np.array(du) - (sum(high) / len(high) if high else 0.0) * 0.1

    return f, [2.0, 0.9, 1.1, -1.0], (0, 2), None


@style
def array_chosen_then_changed():
    def f(u, p, t):
        force = np.array([0.0, -9.8]) if u[1] > 0 else np.array([-u[2], -9.8 - 50 * u[1]])
        force[0] -= 0.1 * u[2]
        if np.linalg.norm(force) > 12:
            force = force * 12 / np.linalg.norm(force)
        force *= 0.5
        return [*u[2:], *force]

    return f, [0.0, 0.1, 1.0, 0.5], (0, 2), None


@style
def bounded_newton_iteration():
    def free_ligand(total, kd):
        x = total
        for _ in range(30):
            step = (x + x / (kd + x) - total) / (1 + kd / (kd + x) ** 2)
            x -= step
            if abs(step) < 1e-13:
                break
        return x

    return (lambda u, p, t: -free_ligand(abs(u), p)), 3.0, (0, 2), 1.4


@style
def while_with_a_bound():
    times, rates = [0, 1, 2.5, 4], [1.0, 0.2, 2.0, 0.5]

    def f(u, p, t):
        k = 0
        while k + 1 < len(times) and t >= times[k + 1]:
            k += 1
        return [rates[k] - u[0], rates[bisect.bisect(times, t) - 1] - u[1]]

    return f, [0.0, 1.0], (0, 5), None


@style
def guarded_by_exceptions():
    def entropy(x):
        try:
            return -x * math.log(x)
        except ValueError:
            return 0.0

    def checked(x):
        if x > 1.2:
            raise OverflowError("too large")
        return x

    def f(u, p, t):
        assert len(u) == 2, "two states"
        try:
            y = checked(u[1])
        except OverflowError as error:
            y = 1.2 + 0 * len(str(error))
        finally:
            x = u[0]
        with np.errstate(divide="ignore"), warnings.catch_warnings():
            if x > 100:
                warnings.warn(f"x is {x:.2f}", stacklevel=1)
                return [0, 0]
        return [entropy(x) - 0.3, 1 - y]

    return f, [0.05, 1.3], (0, 2), None


@style
def generators_and_functional_tools():
    def pairs(values):
        for a, b in itertools.pairwise(values):
            yield a - b if a > b else 0.5 * (a - b)

    def padded(values):
        yield 0.0
        yield from pairs(values)
        yield 0.0

    def f(u, p, t):
        flows = list(padded(u))
        gain = functools.reduce(operator.mul, map(math.cos, u), 1.0)
        low, *_, high = sorted(u, key=abs)
        if all(x > 0 for x in u) or not any(x < -1 for x in u):
            gain += max(u, key=lambda x: -x)
        return [a - b + 0.1 * gain * (high - low) for a, b in itertools.pairwise(flows)]

    return f, [1.0, -0.9, 0.3], (0, 1), None


@style
def match_and_walrus():
    class Law(enum.Enum):
        LINEAR, HILL = 1, 2

    def f(u, p, t):
        match p["law"], int(t) % 3:
            case Law.HILL, 0:
                rate = u[0] ** 2 / (1 + u[0] ** 2)
            case Law.HILL, 1 | 2 if (excess := u[0] - 1) > 0:
                rate = excess
            case _:
                rate = 0.1
        return [(int(t) % 7 in (5, 6)) + {0: 1.0, 1: 0.3}.get(int(t), 0.0) - rate]

    return f, [1.2], (0, 8), {"law": Law.HILL}


# Functions and objects


@style
def classes_and_decorators():
    def clipped(function):
        @functools.wraps(function)
        def wrapper(*args, **keywords):
            return max(function(*args, **keywords), -5)

        return wrapper

    @dataclass(frozen=True)
    class Vector:
        x: float
        y: float = 0.0

        def __add__(self, other):
            return Vector(self.x + other.x, self.y + other.y)

        def __rmul__(self, factor):
            return Vector(factor * self.x, factor * self.y)

        def __abs__(self):
            return math.hypot(self.x, self.y)

    class Body:
        def drag(self, v, *, scale=1.0):
            return -scale * abs(v) * v

    class Ball(Body):
        def __init__(self):
            self.calls = 0

        @staticmethod
        @clipped
        def gravity(height):
            return -9.8 / (1 + height / 100) ** 2

        @functools.cached_property
        def area(self):
            return pi * 0.1**2

        def drag(self, v):
            return super().drag(v, scale=self.area)

        def __call__(self, wind, u, p, t):
            self.calls += 1
            v = replace(Vector(*u[2:]), x=u[2] - wind)
            self.acceleration = self.drag(v) + Vector(0, self.gravity(u[1]))
            return u[2], u[3], self.acceleration.x, self.acceleration.y

    return functools.partial(Ball(), 2.0), [0.0, 1.0, 8.0, 6.0], (0, 2), None


@style
def closures_and_caches():
    @functools.lru_cache
    def weight(k):
        return 1 / math.factorial(k)

    workspace = {}

    def f(u, p, t):
        if "grid" not in workspace:
            workspace["grid"] = np.linspace(0, 1, 3)
        total = 0.0

        def add(x):
            nonlocal total
            if x > 0:
                total += x

        for k, x in enumerate(u):
            add(weight(k) * x)
        return workspace["grid"] - total * u + eval("sin(t) * p", {"sin": sin}, locals())

    return f, [1.0, -0.1, 0.5], (0, 2), 0.3


@style
def reaction_network_by_name():
    reactions = [({"A": 2}, {"B": 1}, "k1"), ({"B": 1, "A": 1}, {"C": 1}, "k2")]

    def f(u, p, t):
        change = defaultdict(float)
        for used, made, rate in reactions:
            flux = getattr(p, rate) * math.prod(u[name] ** n for name, n in used.items())
            if flux > 0.01:
                for name, n in used.items():
                    change[name] -= n * flux
                for name, n in made.items():
                    change[name] += n * flux
        return {name: change[name] for name in sorted(u, reverse=True)}

    return f, {"A": 1.0, "B": 0.1, "C": 0}, (0, 2), namedtuple("Rates", "k1 k2")(0.5, 2.0)


@style
def nested_parameter_objects():
    @dataclass(slots=True)
    class Channel:
        conductance: float
        reversal: float
        gate: object = math.tanh
        enabled: bool = True

        def current(self, v):
            return self.conductance * self.gate(v / 30) ** 2 * (self.reversal - v) * self.enabled

    @dataclass
    class Cell:
        channels: list
        name: str = "axon"
        noise: float | None = None
        scratch: np.ndarray = field(default_factory=lambda: np.zeros(2))

    def f(u, p, t):
        for k, channel in enumerate(p.channels):
            p.scratch[k] = channel.current(u) if channel.enabled is True else 0
        return p.scratch.sum() + (p.noise or 0.0)

    return f, -60.0, (0, 2), Cell([Channel(1.2, 50), Channel(0.4, -77, np.sin)])


@style
def counts_among_parameters():
    def f(u, p, t):
        n, k = int(p[0]), 0
        du = np.zeros(n)
        du[0] = -p[1] * u[0]
        du[1:n] = p[1] * (u[: n - 1] - u[1:n])
        while k < p[2]:
            du, k = 0.9 * du, k + 1
        return du * np.linspace(1, p[1], n)

    return f, [1.0, 0, 0, 0], (0, 2), np.array([4, 1.5, 2])


@style
def pandas_parameters():
    pd = pytest.importorskip("pandas")
    weather = pd.DataFrame({"day": [0, 2, 5.0], "rain": [1, 3, 0.5]})

    def f(u, p, t):
        rain = np.interp(t, weather.day, weather["rain"]) + weather["rain"].iloc[int(t / 2)]
        rain += weather.loc[int(t / 2), "day"] * weather.iloc[int(t / 2)].rain / 9
        return [p.gain * rain - p["loss"] * u[0], (p[["gain", "loss"]] * u).sum() - p.values[1]]

    return f, [1.0, 0.5], (0, 4), pd.Series({"gain": 0.2, "loss": 0.7})


@style
def numba_functions():
    numba = pytest.importorskip("numba")

    @numba.vectorize
    def ramp(x):
        return x if x > 0 else 0.1 * x

    @numba.njit
    def f(du, u, p, t):
        for i in numba.prange(len(u)):
            du[i] = p[0] * math.cos(u[i - 1]) - ramp(u[i])

    return f, np.array([0.5, -0.1, 2.0]), (0, 2), np.array([1.5])


@style
def sympy_functions():
    sp = pytest.importorskip("sympy")
    x, y, a, t = sp.symbols("x y a t")
    push = sp.Piecewise((a, t < 1), (-a * x, x > 0.5), (0, True)) + sp.Heaviside(t - 2)
    rates = [y + sp.Max(x, 0, y) / 9, push - sp.sign(x) * sp.Abs(x) ** 1.5 + sp.erf(y) / 9]
    return sp.lambdify([(x, y), a, t], rates, cse=True), [0.6, 0.0], (0, 3), 0.7


# NumPy


@style
def masks():
    def f(u, p, t):
        u = u.copy()
        u[u < 0] = 0
        du = np.zeros(len(u))
        active = (u > 0.5) & ~(u > 3)
        du[active] = -np.sqrt(u[active]) * p
        du[~active] += 0.1
        du[np.where(u > 2)] *= 2
        if active.any():
            du -= 0.1 * u[active].mean() + 0.01 * np.count_nonzero(active) * u[active].max()
        return du

    return f, [0.4, 1.0, 2.5, 3.2, -0.01], (0, 1), 0.8


@style
def reaction_diffusion_on_a_grid():
    def laplacian(z):
        return sum(np.roll(z, s, axis=a) for s in (1, -1) for a in (0, 1)) - 4 * z

    def f(du, u, p, t):
        a, b = u
        edge = np.pad(b, 1, mode="edge")
        du[0] = p[0] * laplacian(a) - a * b**2 + 0.04 * (1 - a)
        np.multiply(a, b**2, out=du[1])
        du[1] += p[1] * (edge[2:, 1:-1] + edge[:-2, 1:-1] - 2 * b) + 0.01 * ndimage.laplace(b)
        du[1, [0, -1], :] = 0

    return f, np.random.default_rng(0).uniform(0.2, 1, (2, 4, 3)), (0, 2), (0.16, 0.08)


@style
def n_bodies():
    masses = np.array([1.0, 0.5, 0.1])

    def f(u, p, t):
        x, v = np.split(u.reshape(-1, 2), 2)
        offsets = x[None, :, :] - x[:, np.newaxis]
        distances = np.linalg.norm(offsets, axis=-1)
        np.fill_diagonal(distances, np.inf)
        a = np.einsum("j,ijk,ij->ik", masses, offsets, distances**-3)
        return np.r_[v.flatten(), a.ravel()]

    return f, [0, 0, 1, 0, 0, 2, 0, -0.3, 0, 1, -0.7, 0], (0, 1), None


@style
def kuramoto_network():
    rng = np.random.default_rng(3)
    coupling, edges = rng.uniform(size=(24, 24)), rng.integers(24, size=(2, 30))

    def f(theta, p, t):
        order = np.exp(1j * theta).mean()
        du = p["omega"] + abs(order) * np.sin(np.angle(order) - theta) + coupling @ np.cos(theta)
        np.add.at(du, edges[0], np.sin(theta[edges[1]] - theta[edges[0]]))
        return du + np.bincount(edges[1], np.cos(theta[p["source"]]), minlength=24)

    return f, rng.uniform(0, 3, 24), (0, 0.5), {"omega": rng.normal(size=24), "source": edges[0]}


@style
def robot_arm():
    def f(u, p, t):
        q, w = u[:2], u[2:]
        mass = np.zeros((2, 2))
        mass[0] = 3 + 2 * math.cos(q[1]), 1 + math.cos(q[1])
        mass[1, 0], mass[1, 1] = mass[0, 1], p[0]
        torque = -np.diag([4, p[0]]).dot(q) - np.linalg.inv(mass) @ w / np.linalg.det(mass)
        return np.append(w, np.linalg.solve(mass, np.clip(torque, -2, 2)))

    return f, [0.6, -0.4, 0.0, 0.1], (0, 3), [1.5]


@style
def upwind_advection():
    def minmod(a, b):
        return 0.5 * (np.sign(a) + np.sign(b)) * np.minimum(np.abs(a), np.abs(b))

    def f(u, p, t):
        ghost = np.concatenate(([u[0]], u, [0.0]))
        jumps = np.diff(ghost)
        face = u + 0.5 * minmod(jumps[:-1], jumps[1:])
        du = np.empty_like(u)
        du[:] = -np.diff(face**2 / 2, prepend=p[0]) / p[1] + 0.01 * np.gradient(u, p[1])
        return du - 0.01 * np.cumsum(u)[::-1] + 0.01 * np.trapezoid(u, dx=p[1])

    return f, 1 + np.sin(np.arange(8.0)) / 2, (0, 0.5), [0.5, 0.4]


@style
def spectral_burgers():
    k = 1j * np.fft.rfftfreq(16, 1 / 16)

    def f(u, p, t):
        spectrum = np.fft.rfft(u)
        return -u * fft.irfft(k * spectrum) + p * np.fft.irfft(k**2 * spectrum)

    return f, np.sin(np.arange(16) * pi / 8), (0, 0.5), 0.1


@style
def sparse_operators():
    second = sparse.csr_matrix(sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(9, 9)))
    first = sparse.eye_array(9, k=1) - sparse.eye_array(9)
    factors = linalg.lu_factor(np.eye(9) - 0.1 * second.toarray())

    def f(u, p, t):
        return linalg.lu_solve(factors, (p[0] * second + p[1] * second.T) * u + u @ first)

    return f, np.arange(9.0) % 4, (0, 1), [1.0, 0.3]


@style
def polynomials_and_special_functions():
    fit, series = np.poly1d([0.1, -0.4, 0.2]), np.polynomial.Chebyshev([0.1, 0.5, 0.2], [0, 4])

    def f(u, p, t):
        x, y, z = u
        shares = special.softmax(p * u)
        return [
            fit(x) + series(y) - np.polyval(p, z) + np.polynomial.polynomial.polyval(x, [0, -1]),
            special.gammaln(1 + y * y) / 9 + special.j0(3 * x) - special.exprel(z) * y,
            shares[0] - special.logsumexp(u) + special.lambertw(x * x).real,
        ]

    return f, [0.5, 1.0, -0.2], (0, 2), np.array([0.3, -0.2, 0.5])


@style
def vectorised_helpers():
    gate = np.vectorize(lambda x: math.exp(-x) if x > 0 else 1.0)

    def f(u, p, t):
        state = copy.deepcopy(np.asarray(u, dtype=np.float64))
        if not isinstance(state, np.ndarray) or np.isscalar(state) or state.dtype != float:
            raise TypeError("expected an array")
        bend = np.piecewise(state, [state < 0, state > 1], [np.square, lambda x: 1 / x, 0.5])
        du = gate(state) - np.select([state > 2, state > 1], [state, 1.0], default=0) - bend
        du[np.argmax(state)] -= 0.01 * np.median(state) + 0.01 * np.std(state)
        return du.astype(float).tolist()

    return f, [-0.2, 0.8, 2.1], (0, 0.5), None


@style
def captured_workspace():
    work = np.zeros((2, 5))
    flux, du = work

    def f(u, p, t):
        work.fill(0)
        flux[1:] = u[:-1] - u[1:]
        for k, value in enumerate(flux):
            du[k] += value
            if k:
                du[k - 1] -= value
        return du

    return f, [1.0, 0, 2, 0, 0], (0, 2), None


# Tables


@style
def seasonal_tables():
    months, light = np.arange(0.0, 12), np.array([1, 2, 4, 6, 8, 9, 9, 8, 6, 4, 2, 1])
    tariff = [0.5, 0.5, 1.0, 2.0]

    def f(u, p, t):
        growth = np.interp(t, months, light, period=12) * np.interp(u[0], p["x"], p["y"])
        wave = signal.square(2 * t, duty=0.3) + (math.sin(t) > 0.5)
        return [0.1 * growth - tariff[int(t // 3) % 4] * u[0] + light[int(t) % 12] / 9 + wave / 9]

    return f, [1.0], (0, 15), {"x": [0, 1, 3.0], "y": np.array([0, 1, 0.2])}


@style
def splines():
    x = np.linspace(-3, 6, 9)
    y = np.cos(x)
    curves = [
        interpolate.PchipInterpolator(x, y),
        interpolate.Akima1DInterpolator(x, y),
        interpolate.make_interp_spline(x, y, k=3).derivative(),
        interpolate.UnivariateSpline(x, y, s=0.1),
        interpolate.interp1d(x, y, "cubic", fill_value="extrapolate"),
        interpolate.interp1d(x, y, "previous", bounds_error=False, fill_value=(0, 1)),
    ]
    path = interpolate.CubicSpline(x, np.c_[y, x])

    def f(u, p, t):
        return path(t, 1) - u + sum(curve(u[0]) + curve(t) for curve in curves) / 20

    return f, [0.5, 1.0], (0, 4), None


# States


@style
def lindblad_equation():
    lower = np.array([[0, 1], [0, 0]], complex)

    def f(rho, p, t):
        h = p["drive"] * cmath.exp(-1j * t) * lower
        h = h + h.conj().T + np.diag([0, 1])
        loss = lower.conj().T @ lower
        jump = lower @ rho @ lower.conj().T - (loss @ rho + rho @ loss) / 2
        return -1j * (h @ rho - rho @ h) + p["rate"] * jump / np.trace(rho)

    return f, np.array([[0.2, 0.1j], [-0.1j, 0.8]]), (0, 3), {"drive": 0.5 + 0.2j, "rate": 0.3}


@style
def complex_scalar():
    return (
        (lambda z, p, t: (p + 1j) * z - abs(z) ** 2 * z + 0.1 * np.sqrt(z)),
        1 + 0.5j,
        (0, 1),
        0.4,
    )


@style
def complex_inside_a_real_model():
    def f(u, p, t):
        z = u.view(complex)
        dz = np.zeros(2, dtype=complex)
        dz[0] = 1j * z[1] / complex(1, u[0])
        dz[1] = z[0].conjugate() ** 2 - z[1]
        return dz.view(float)

    return f, [1.0, 0.0, 0.3, -0.2], (0, 2), None


@style
def partitioned_state():
    def f(u, p, t):
        x, v = u.x
        return ArrayPartition(v[:2], -p * np.array([x[0], x[1], v[2]])) - 0.1 * u

    return f, ArrayPartition([1.0, 0.0], [0.0, 1.0, 0.5]), (0, 3), 2.0


@style
def partitioned_state_in_place():
    def f(du, u, p, t):
        du.x[0][:] = u.x[1].sum(axis=0)
        du.x[1][...] = -u.x[0]
        if u[0] > 0.5:
            du[1] -= 1

    return f, ArrayPartition(np.array([1.0, 0.2]), np.eye(2)), (0, 2), None


@style
def dict_state_in_place():
    def f(du, u, p, t):
        du["prey"][:] = u["prey"] * (1 - u["predator"])
        du["predator"] = u["predator"] * (u["prey"].sum() - p)

    return f, {"prey": [0.5, 0.7], "predator": 0.8}, (0, 3), 1.0
