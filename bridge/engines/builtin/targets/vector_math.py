"""Elementary functions for SIMD lanes, in both precisions and within a few ulp.

LLVM would call the scalar libm once per lane. Each routine here reduces its argument to a short
interval and sums a power series there. Lanes with rare arguments, and only those, go to libm, so
a result never depends on its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from bridge.engines.builtin.language import (
    F32,
    I32,
    I64,
    Type,
    Value,
    Var,
    each_lane,
    maximum,
    minimum,
    muladd,
    operation,
    polynomial,
    select,
    when,
)

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472")


def routine(op: str) -> Callable[..., Value]:
    return ROUTINES.get(op) or partial(_libm, op)


def _libm(op: str, *args: Value) -> Value:
    result = Var("result", args[0].type)
    with each_lane():
        result.set(operation(op, *args))
    return result.get()


def _unless_rare(usual: Value, value: Value, op: str, *args: Value) -> Value:
    result = Var("result", value.type, value)
    with when(~usual, rare=True):
        result.set(_libm(op, *args))
    return result.get()


def _fma(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """Rounded once on any hardware, which the exact products below depend on."""
    return operation("fma", a, b, c)


def _split(number: Fraction, type: Type, count: int) -> list[float]:
    """Numbers of this type that add up to `number`, the largest first."""
    parts = []
    for _ in range(count):
        parts.append(float(type.type(float(number))))
        number -= Fraction(parts[-1])
    return parts


def _integer(type: Type) -> Type:
    return I32 if type == F32 else I64


def _shift(type: Type) -> float:
    """Adding this rounds to a whole number and leaves that number in the lowest bits."""
    return 1.5 * 2.0 ** np.finfo(type).nmant


def _economised(taylor: list[float], count: int, low: float, high: float) -> list[float]:
    """The `count` terms that agree with a longer series at the Chebyshev points of an interval."""
    points = low + (high - low) * np.cos(np.pi * (np.arange(count) + 0.5) / (2 * count)) ** 2
    terms, vanishing = np.array(taylor), np.poly(points)[::-1]
    for k in reversed(range(len(terms) - count)):
        terms[k : k + count + 1] -= terms[k + count] * vanishing
    return [*terms[:count]]


def _exp_reduced(x: Value, bias: int, parts: int, tail: Value | None = None) -> tuple[Value, Value]:
    """A word that ends in n + bias, and m, such that exp(x + tail) = 2**(n / parts) * (1 + m)."""
    shifted = muladd(x, float(parts / LN2), _shift(x.type) + bias)
    n, (high, low) = shifted - (_shift(x.type) + bias), _split(LN2 / parts, x.type, 2)
    r = muladd(n, -low, _fma(n, -high, x))
    r = r if tail is None else r + tail
    taylor, reach = [1 / math.factorial(k) for k in range(2, 16)], 0.347 / parts
    count = (6 - parts) * (1 if x.type == F32 else 2)
    terms, square = _economised(taylor, count, -reach, reach), r * r
    series = muladd(polynomial(square, terms[1::2]), r, polynomial(square, terms[::2]))
    return shifted.bits_as(_integer(x.type)), muladd(square, series, r)


def _exp(x: Value, tail: Value | None = None) -> Value:
    """Half powers of 2 trade products, which are what it waits for, for work on bits."""
    info, limit = np.finfo(x.type), 110 if x.type == F32 else 760
    n, m = _exp_reduced(minimum(limit, maximum(-limit, x)), 4 * info.maxexp - 4, 2, tail)
    # Two factors, so that overflow and denormals come out right by themselves.
    half, rest = ((k >> 2) << info.nmant for k in (n, n + 2))
    root = round((math.sqrt(2) - 1) * 2**info.nmant)
    first = select((n & 1).eq(0), half, half | root).bits_as(x.type)
    return muladd(m, first, first) * rest.bits_as(x.type)


def _half_expm1(x: Value) -> Value:
    """For an x from -50 to where the result overflows."""
    info = np.finfo(x.type)
    n, m = _exp_reduced(x, info.maxexp - 2, 1)
    half = (n << info.nmant).bits_as(x.type)
    return muladd(half, m, half - 0.5)


def _expm1(x: Value) -> Value:
    half = _half_expm1(minimum(89 if x.type == F32 else 710, maximum(-50, x)))
    return select(abs(x) < 1e-18, x, half + half)


def _tanh(x: Value) -> Value:
    half = _half_expm1(2 * minimum(20, abs(x)))
    return operation("copysign", half / (half + 1), x)


def _hyperbolic(op: str, x: Value) -> Value:
    half = _half_expm1(abs(x))
    rest = half / (2 * half + 1)
    value = operation("copysign", half + rest, x) if op == "sinh" else muladd(2 * half, rest, 1)
    return _unless_rare((abs(x) < 80) & ((abs(x) > 1e-30) | x.eq(0)), value, op, x)


def _log_reduced(x: Value) -> tuple[Value, Value]:
    """e and m such that x = 2**e * m, with m between sqrt(1/2) and sqrt(2), for a normal x."""
    info, integer = np.finfo(x.type), _integer(x.type)
    lowest, one, shift = (
        int(x.type.type(value).view(integer)) for value in (math.sqrt(0.5), 1, _shift(x.type))
    )
    bits = x.bits_as(integer) + (one - lowest)
    e = ((bits >> info.nmant) + shift).bits_as(x.type) - (_shift(x.type) + info.maxexp - 1)
    return e, ((bits & (2**info.nmant - 1)) + lowest).bits_as(x.type)


def _atanh_tail(z: Value) -> Value:
    """2 atanh(s) / s - 2, where z is s squared."""
    taylor = [2 / (2 * k + 3) for k in range(14)]
    return z * polynomial(z, _economised(taylor, 4 if z.type == F32 else 8, 0, 0.0295))


def _log(x: Value) -> Value:
    denormal = x < np.finfo(x.type).tiny
    e, m = _log_reduced(select(denormal, x * 2.0**60, x))
    e = select(denormal, e - 60, e)
    f = m - 1
    s = f / (m + 1)
    high, low = _split(LN2, x.type, 2)
    value = muladd(e, high, muladd(e, low, muladd(s, _atanh_tail(s * s) - f, f)))
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), value, special)


def _log1p(x: Value) -> Value:
    whole = x + 1
    lost = select((whole > 0) & (whole < math.inf), (x - (whole - 1)) / whole, 0)
    return operation("copysign", _log(whole) + lost, x)


def _pow(x: Value, y: Value) -> Value:
    # exp(y log x), with the logarithm and the product each carried as a sum of two numbers.
    e, m = _log_reduced(x)
    f, d = m - 1, m + 1
    s = f / d
    s_low = (_fma(-s, d, f) - s * (m - (d - 1))) / d
    z = s * s
    high, low = _split(LN2, x.type, 2)
    whole = e * high
    rest = muladd(2 * s_low, 1 + z, muladd(e, low, _fma(e, high, -whole)))
    rest = muladd(s, _atanh_tail(z), rest)
    rough = whole + 2 * s
    rest += (whole - rough) + 2 * s
    log = rough + rest
    product = y * log
    tail = muladd(y, (rough - log) + rest, _fma(y, log, -product))
    normal = (x >= np.finfo(x.type).tiny) & (x < math.inf)
    usual = normal & (abs(product) < (100 if x.type == F32 else 740)) & (abs(y) < 64)
    zero = x.bits_as(_integer(x.type)).eq(0) & (y > 0)
    return _unless_rare(usual | zero, select(zero, 0, _exp(product, tail)), "pow", x, y)


def _sine(op: str, x: Value) -> Value:
    single, integer = x.type == F32, _integer(x.type)
    shifted = muladd(x, float(1 / HALF_PI), _shift(x.type))
    n, r = shifted - _shift(x.type), x
    for part in _split(HALF_PI, x.type, 3):
        r = _fma(n, -part, r)
    z = r * r
    terms = [(-1) ** (k // 2) / math.factorial(k) for k in range(11 if single else 18)]
    odd, even = muladd(r * z, polynomial(z, terms[3::2]), r), polynomial(z, terms[::2])
    quadrant = shifted.bits_as(integer) + int(op == "cos")
    size = select((quadrant & 1).eq(0), odd, even)
    sign = (quadrant >> 1) << (8 * integer.itemsize - 1)
    value = (size.bits_as(integer) ^ sign).bits_as(x.type)
    if op == "sin":
        value = select(x.eq(0), x, value)
    return _unless_rare(~(abs(x) > (1e5 if single else 1e9)), value, op, x)


def _fmod(x: Value, y: Value) -> Value:
    a, b = abs(x), abs(y)
    quotient = operation("floor", a / b)
    rest = _fma(-quotient, b, a)
    value = operation("copysign", select(rest < 0, rest + b, rest), x)
    usual = (quotient < 2.0 ** np.finfo(x.type).nmant) & (b < math.inf)
    return _unless_rare(usual, value, "fmod", x, y)


ROUTINES: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "sinh": partial(_hyperbolic, "sinh"),
    "cosh": partial(_hyperbolic, "cosh"),
    "pow": _pow,
    "sin": partial(_sine, "sin"),
    "cos": partial(_sine, "cos"),
    "fmod": _fmod,
}
