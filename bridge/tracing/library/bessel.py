"""Bessel and elliptic functions, by the formulas of NIST's DLMF, chapters 10, 19 and 22."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from bridge.graph import loops
from bridge.tracing.library.registry import UFUNCS, replaces
from bridge.tracing.library.searches import integral
from bridge.tracing.values import Numeric
from bridge.tracing.values.arrays import each, number
from bridge.tracing.values.scalars import ArrayLike, Real, where

HIGHEST_ORDER = 25  # Beyond it, the series of I would overflow before its expansion takes over.
Family = Callable[[float, Numeric], Numeric]


def _series(v: float, x: Numeric, sign: int, terms: int) -> Numeric:
    """Of I, or with the sign -1 of J."""
    total, square = 1.0, sign * x * x / 4
    for k in range(terms, 0, -1):
        total = 1 + total * square / (k * (k + v))
    return total * (x / 2) ** v / math.gamma(v + 1)


def _expansion(v: float, x: Numeric, unit: complex) -> Numeric:
    """Hankel's, for a large x."""
    total: Numeric = 1.0
    for k in range(20, 0, -1):
        total = 1 + total * unit * ((4 * v * v - (2 * k - 1) ** 2) / (8 * k)) / x
    return total


def _hankel(v: float, x: Numeric) -> Numeric:
    """J + iY, for a large x."""
    wave = np.exp(1j * (x - (2 * v + 1) * math.pi / 4))
    return np.sqrt(2 / (math.pi * x)) * wave * _expansion(v, x, 1j)


def _tail(v: float, x: Numeric, rise: Callable[[Numeric], Numeric]) -> Numeric:
    """The t at which exp(|v| t - x rise(t)) has become negligible, from the inverse of `rise`."""
    end = 0.0
    for _ in range(4):
        end = rise((40 + abs(v) * end) / x)
    return end


def _schlafli(v: float, x: Numeric, wave: Numeric, up: float, down: float) -> Numeric:
    """The integrals for J and for Y."""
    x = np.minimum(x, 25 + v * v)
    swing = integral(lambda a: wave(x * np.sin(a) - v * a), 0, math.pi)

    def decay(t: Numeric) -> Numeric:
        return up * np.exp(v * t - x * np.sinh(t)) + down * np.exp(-v * t - x * np.sinh(t))

    return (swing - (integral(decay, 0, _tail(v, x, np.arcsinh)) if up or v % 1 else 0)) / math.pi


def _mirrored(family: Family, flip: int) -> Family:
    """A whole order may be negative, and then so may x."""

    def whole(v: float, x: Numeric) -> Numeric:
        if v % 1:
            return family(v, x)
        value = family(abs(v), abs(x)) * (flip**v if v < 0 else 1)
        return value * np.copysign(1, x) if v % 2 else value

    return whole


def _j(v: float, x: Numeric) -> Numeric:
    if v in range(5):  # Bessel's integral by the midpoint rule, which is far quicker
        angles, wave = (np.arange(16) + 0.5) * math.pi / 32, np.sin if v % 2 else np.cos
        near = sum(wave(v * a) / 16 * wave(x * math.sin(a)) for a in angles)
    else:
        near = _schlafli(v, x, np.cos, 0, math.sin(v * math.pi))
        near = where(x * x < 16 * (abs(v) + 3), _series(v, x, -1, 40), near)
    return where(x < 25 + v * v * (v not in range(5)), near, _hankel(v, x).real)


def _y(v: float, x: Numeric) -> Numeric:
    near = where(x == 0, -math.inf, _schlafli(v, x, np.sin, 1, math.cos(v * math.pi)))
    return where(x < 25 + v * v, near, _hankel(v, x).imag)


def _i_scaled(v: float, x: Numeric) -> Numeric:
    reach = max(18, 2 + v * v)
    near = _series(v, x, 1, int(0.75 * reach) + 23) * np.exp(-x)
    return where(x < reach, near, _expansion(v, x, -1) / np.sqrt(math.tau * x))


def _k_scaled(v: float, x: Numeric) -> Numeric:
    """By the trapezoidal rule, which has all digits with a few steps to the integrand's width."""
    end = _tail(v, x, lambda y: 2 * np.arcsinh(np.sqrt(y / 2)))
    step = 1 / np.hypot(24 / end, 2 * math.sqrt(6 + abs(v)))
    variables = loops.unknowns(2)
    t, total = map(Real, variables)
    term = np.exp(-2 * x * np.sinh(t / 2) ** 2) * np.cosh(v * t)
    going, later = (t < end) & (t < 750), [(t + step).node, (total + term).node]
    found = Real(loops.loop(variables, [step.node, 0.5], going.node, later)[1])
    return where(x == 0, math.inf, found * step)


_FAMILIES: dict[str, Family] = {
    "j": _mirrored(_j, -1),
    "y": _y,
    "ie": _mirrored(_i_scaled, 1),
    "ke": _k_scaled,
    "i": lambda v, x: _FAMILIES["ie"](v, x) * np.exp(abs(x)),
    "k": lambda v, x: _k_scaled(v, x) * np.exp(-x),
}


def _bessel(name: str, order: Numeric, x: Numeric) -> Numeric:
    v = float(number(order).value("as the order of a special function"))
    if type(x) is not Real or (abs(v) > HIGHEST_ORDER and "i" in name):
        raise NotImplementedError
    return _FAMILIES[name](v, x)


def _spherical(name: str, n: ArrayLike, z: ArrayLike) -> Numeric:
    def one(n: Numeric, x: Numeric) -> Numeric:
        value = _bessel(name, n + 0.5, abs(x)) * np.sqrt(math.pi / (2 * abs(x)))
        if name == "k":
            return where(x < 0, math.nan, value)
        value = where(x < 0, (-1.0) ** (n + (name == "y")), 1.0) * value
        return value if name == "y" else where(x == 0, n == 0, value)

    return each(one, n, z)


for _name in _FAMILIES:
    UFUNCS[f"{_name[0]}v{_name[1:]}"] = partial(_bessel, _name)
    UFUNCS.update({f"{_name[0]}{v}{_name[1:]}": partial(_bessel, _name, v) for v in (0, 1)})
for _name in "jyik":
    replaces("scipy.special", f"spherical_{_name}n")(partial(_spherical, _name))
UFUNCS.update(kn=UFUNCS["kv"], yn=UFUNCS["yv"])
replaces("numpy", "i0")(lambda x: each(UFUNCS["i0"], x))


def _means(complement: Numeric) -> list[tuple[Numeric, Numeric]]:
    """The steps towards the arithmetic-geometric mean: each mean, and half the gap before it."""
    a, b, steps = 1.0, np.sqrt(complement), []
    for _ in range(12):  # enough for a complement of 1e-300
        steps.append(((a + b) / 2, (a - b) / 2))
        a, b = steps[-1][0], np.sqrt(a * b)
    return steps


def _complete_first(complement: Numeric) -> Numeric:
    return where(complement == 0, math.inf, math.pi / (2 * _means(complement)[-1][0]))


def _complete_second(m: Numeric) -> Numeric:
    gaps = sum(2**k * gap * gap for k, (_, gap) in enumerate(_means(1 - m)))
    return where(m == 1, 1.0, _complete_first(1 - m) * (1 - m / 2 - gaps))


def _incomplete(second: bool, angle: Numeric, m: Numeric) -> Numeric:
    """By Carlson's duplication, for R_F and R_D together."""
    turns = np.rint(angle / math.pi)
    sine, cosine = np.sin(angle - math.pi * turns), np.cos(angle - math.pi * turns)
    x, y, z, extra = cosine * cosine, 1 - m * sine * sine, number(1.0), 0.0
    for k in range(18):
        a, b, c = np.sqrt(x), np.sqrt(y), np.sqrt(z)
        shift = a * b + b * c + c * a
        extra = extra + 3 / 4**k / (c * (z + shift))
        x, y, z = (x + shift) / 4, (y + shift) / 4, (z + shift) / 4
    value = sine / np.sqrt((x + y + z) / 3)
    if second:
        value = value - m * sine**3 / 3 * (extra + ((x + y + 3 * z) / 5) ** -1.5 / 4**18)
    whole = _complete_second(m) if second else _complete_first(1 - m)
    return value + where(turns == 0, 0.0, 2 * turns * whole)


def _amplitude(u: Numeric, m: Numeric) -> Numeric:
    steps = _means(1 - m)[:9]  # 1 - m is at least 1e-16
    angle = 2 ** len(steps) * steps[-1][0] * u
    for mean, gap in reversed(steps):
        angle = (angle + np.arcsin(gap / mean * np.sin(angle))) / 2
    return where(m == 1, np.arctan(np.sinh(u)), angle)


UFUNCS.update(
    ellipk=lambda m: _complete_first(1 - m),
    ellipkm1=_complete_first,
    ellipe=_complete_second,
    ellipkinc=partial(_incomplete, False),
    ellipeinc=partial(_incomplete, True),
    am=_amplitude,
    sn=lambda u, m: np.sin(_amplitude(u, m)),
    cn=lambda u, m: np.cos(_amplitude(u, m)),
    dn=lambda u, m: np.sqrt(1 - m * np.sin(_amplitude(u, m)) ** 2),
)
