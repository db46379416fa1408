"""SciPy's special functions, waveforms and distributions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from bridge.graph import nodes
from bridge.graph.ops import OPS
from bridge.tracing.interpreter import calls
from bridge.tracing.library.registry import ALWAYS, UFUNCS, replaces
from bridge.tracing.library.ufuncs import operation
from bridge.tracing.refusals import Untraceable
from bridge.tracing.values import Axis, Function, Numeric, Value
from bridge.tracing.values.arrays import as_array, each, is_traced
from bridge.tracing.values.scalars import ArrayLike, Real, call, where

_erf, _erfc, _gamma, _lgamma = map(operation, ("erf", "erfc", "gamma", "lgamma"))


def _digamma(x: Real) -> Real:
    return Real(OPS["lgamma"].partials(nodes.apply, None, nodes.as_real(x.node))[0])  # type: ignore[misc]


def _log_beta(a: Numeric, b: Numeric) -> Real:
    return _lgamma(a) + _lgamma(b) - _lgamma(a + b)


def _gamma_sign(x: Real) -> Real:
    return where((x < 0) & (np.floor(x) % 2 == 1), -1.0, 1.0)


def _softplus(x: Numeric) -> Numeric:
    return np.logaddexp(0.0, x)


def _erfcx(x: Numeric) -> Real:
    """Beyond 5, where the product would overflow in Float32, by Laplace's continued fraction."""
    tail = x
    for k in range(20, 0, -1):
        tail = x + (k / 2) / tail
    return where(x < 5, np.exp(x * x) * _erfc(x), 1 / (math.sqrt(math.pi) * tail))


def _log_ndtr(x: Numeric) -> Real:
    tail = np.log(_erfcx(abs(x) / math.sqrt(2)) / 2) - x * x / 2
    return where(x < -1, tail, np.log1p(-_erfc(x / math.sqrt(2)) / 2))


def _xlogy(x: Numeric, y: Numeric) -> Real:
    return where(y != y, y, where(x == 0, 0.0, x * np.log(y)))


def _incomplete_gamma(a: Numeric, x: Numeric) -> tuple[Real, Real]:
    """P(a, x) and Q(a, x): by the series of P below a + 1, and Q's continued fraction above."""
    series, fraction = 1.0, x + 161 - a
    for k in range(80, 0, -1):
        series = 1 + series * x / (a + k)
        fraction = x + (2 * k - 1) - a - k * (k - a) / fraction
    front = np.exp(a * np.log(x) - x - _lgamma(a))
    # Beyond 60 these many terms are too few.
    front = where(a > 60, math.nan, front)
    lower, upper = front * series / a, front / fraction
    return where(x < a + 1, lower, 1 - upper), where(x < a + 1, 1 - lower, upper)


def _whole(n: Real) -> int:
    value = n.value("as the order of a special function")
    if value % 1 or value < 0:
        raise NotImplementedError
    return int(value)


def _recurrence(first: Callable[[Numeric], Numeric], following: Function) -> Function:
    """A family of polynomials, from P(1) and P(k + 1) = following(k, x, P(k), P(k - 1))."""

    def polynomial(n: Real, x: Numeric) -> Numeric:
        pair = x**0, first(x)
        for k in range(1, _whole(n) + 1):
            pair = pair[1], following(k, x, pair[1], pair[0])
        return pair[0]

    return polynomial


UFUNCS.update(
    erf=_erf,
    erfc=_erfc,
    erfcx=_erfcx,
    gamma=_gamma,
    gammaln=_lgamma,
    loggamma=lambda x: where(x < 0, math.nan, _lgamma(x)),
    rgamma=lambda x: where((x <= 0) & (x == np.floor(x)), 0.0, 1 / _gamma(x)),
    psi=_digamma,
    gammainc=lambda a, x: _incomplete_gamma(a, x)[0],
    gammaincc=lambda a, x: _incomplete_gamma(a, x)[1],
    betaln=_log_beta,
    beta=lambda a, b: (
        np.exp(_log_beta(a, b)) * _gamma_sign(a) * _gamma_sign(b) * _gamma_sign(a + b)
    ),
    expit=lambda x: 1 / (1 + np.exp(-x)),
    log_expit=lambda x: -_softplus(-x),
    logit=lambda x: np.log(x / (1 - x)),
    exprel=lambda x: where(x == 0, 1.0, np.expm1(x) / x),
    exp10=lambda x: 10.0**x,
    cosm1=lambda x: -2 * np.sin(x / 2) ** 2,
    xlogy=_xlogy,
    xlog1py=lambda x, y: where(y != y, y, where(x == 0, 0.0, x * np.log1p(y))),
    entr=lambda x: where(x < 0, -math.inf, where(x == 0, 0.0, -x * np.log(x))),
    ndtr=lambda x: _erfc(-x / math.sqrt(2)) / 2,
    log_ndtr=_log_ndtr,
    sindg=lambda x: call("sin", np.radians(x)),
    cosdg=lambda x: call("cos", np.radians(x)),
    eval_legendre=_recurrence(
        lambda x: x, lambda k, x, a, b: ((2 * k + 1) * x * a - k * b) / (k + 1)
    ),
    eval_chebyt=_recurrence(lambda x: x, lambda k, x, a, b: 2 * x * a - b),
    eval_hermite=_recurrence(lambda x: 2 * x, lambda k, x, a, b: 2 * x * a - 2 * k * b),
    eval_laguerre=_recurrence(
        lambda x: 1 - x, lambda k, x, a, b: ((2 * k + 1 - x) * a - k * b) / (k + 1)
    ),
)
replaces("scipy.special", "softplus")(_softplus)
replaces("scipy.special", "factorial")(
    lambda n: each(lambda x: where(x < 0, 0.0, _gamma(x + 1)), n)
)


@replaces("scipy.special", "lambertw")
def _lambert_w(z: ArrayLike) -> Numeric:
    """The principal branch for real z, by Halley's iteration. It is NaN below -1/e."""

    def principal(x: Real) -> Real:
        root = np.sqrt(2 * (math.e * x + 1))
        guess = np.log1p(x) * (1 - np.log1p(np.log1p(x)) / (2 + np.log1p(x)))
        w = where(x < -0.25, root * (1 - root / 3) - 1, guess)
        for _ in range(4):
            miss = w - x * np.exp(-w)
            w = where(miss == 0, w, w - miss / (w + 1 - (w + 2) * miss / (2 * w + 2)))
        return w

    return each(principal, z)


@replaces("scipy.special", "logsumexp")
def _log_sum_exp(
    a: ArrayLike, axis: Axis = None, b: ArrayLike = 1.0, keepdims: bool = False
) -> Numeric:
    a = as_array(a)
    terms = b * np.exp(a - np.max(a, axis, keepdims=True))
    return np.log(np.sum(terms, axis, keepdims=keepdims)) + np.max(a, axis, keepdims=keepdims)


@replaces("scipy.special", "log_softmax")
def _log_softmax(x: ArrayLike, axis: Axis = None) -> Numeric:
    return as_array(x) - _log_sum_exp(x, axis, keepdims=True)


replaces("scipy.special", "softmax")(lambda x, axis=None: np.exp(_log_softmax(x, axis)))


@replaces("scipy.signal", "square")
def _square_wave(t: ArrayLike, duty: ArrayLike = 0.5) -> Numeric:
    return each(lambda x, d: where(x % math.tau < d * math.tau, 1.0, -1.0), t, duty)


@replaces("scipy.signal", "sawtooth")
def _sawtooth(t: ArrayLike, width: ArrayLike = 1.0) -> Numeric:
    def wave(x: Numeric, w: Numeric) -> Numeric:
        phase = x % math.tau / math.tau
        return where((phase < w) | (w == 1), 2 * phase / w - 1, (1 + w - 2 * phase) / (1 - w))

    return each(wave, t, width)


def _truncated_normal(z: Numeric, a: Numeric, b: Numeric) -> Numeric:
    low, high = _log_ndtr(where(a > 0, -b, a)), _log_ndtr(where(a > 0, -a, b))
    return -(z * z + math.log(math.tau)) / 2 - high - np.log1p(-np.exp(low - high))


# The logarithms of standardised densities, where SciPy's own code is more than arithmetic.
_DENSITIES: dict[str, Function] = {
    "beta_gen": lambda z, a, b: _xlogy(a - 1, z) + _xlogy(b - 1, 1 - z) - _log_beta(a, b),
    "fisk_gen": lambda z, c: np.log(c) + _xlogy(c - 1, z) - 2 * np.log1p(z**c),
    "lognorm_gen": lambda z, s: -((np.log(z) / s) ** 2) / 2 - np.log(z * s * math.tau**0.5),
    "t_gen": lambda z, n: where(
        n == math.inf,
        -(z * z + math.log(math.tau)) / 2,
        -(n + 1) / 2 * np.log1p(z * z / n) - np.log(n) / 2 - _log_beta(n / 2, 0.5),
    ),
    "triang_gen": lambda z, c: np.log(2 * where(z < c, z / c, where(z > c, (1 - z) / (1 - c), 1))),
    "truncnorm_gen": _truncated_normal,
}
# Each method's values below the support, and above it.
_OUTSIDE = {"pdf": (0.0, 0.0), "pmf": (0.0, 0.0), "cdf": (0.0, 1.0), "sf": (1.0, 0.0)}


def _distribution(name: str, self: Value, x: Numeric, *args: object, **named: object) -> Numeric:
    """By the standardised formula that each of SciPy's distributions defines."""
    kind, family, is_log = name.removeprefix("log"), type(self).__name__, name.startswith("log")
    below, above = np.log(_OUTSIDE[kind]) if is_log else _OUTSIDE[kind]
    is_open = kind in ("cdf", "sf") or "open" in self._support_mask.__name__
    shapes = self.shapes.replace(",", " ").split() if self.shapes else []
    given = {"loc": 0.0, "scale": 1.0} | dict(zip([*shapes, "loc", "scale"], args, strict=False))

    def one(x: Numeric, loc: Numeric, scale: Numeric, *shape: Value) -> Numeric:
        z, (low, high) = (x - loc) / scale, self._get_support(*shape)
        if kind == "pmf":
            value = where(z == np.floor(z), self._logpmf(z, *shape), -math.inf)
            value = value if is_log else np.exp(value)
        elif kind == "pdf" and family in _DENSITIES:
            value = _DENSITIES[family](z, *shape)
            value = value if is_log else np.exp(value)
        else:
            value = getattr(self, f"_{name}")(z, *shape)
        if kind == "pdf":
            value = value - np.log(scale) if is_log else value / scale
        if is_traced(low) or low > -math.inf:
            value = where(z <= low if is_open else z < low, below, value)
        if is_traced(high) or high < math.inf:
            value = where(z >= high if is_open else z > high, above, value)
        usual = self._argcheck.__qualname__.startswith(("rv_", "erlang"))
        for valid in (scale > 0, *([x > 0 for x in shape] if usual else [self._argcheck(*shape)])):
            value = where(valid, value, math.nan)
        return value

    try:
        return each(one, x, *((given | named)[key] for key in ("loc", "scale", *shapes)))
    except (Untraceable, Exception):  # SciPy's formula is more than the tracer can follow.
        raise NotImplementedError from None


def _of_frozen(name: str, self: Value, *args: object, **named: object) -> Numeric:
    return calls.call(getattr(self.dist, name), [*args, *named.values(), *self.args], self.kwds)


for _name in (*_OUTSIDE, *(f"log{kind}" for kind in _OUTSIDE)):
    _base = "scipy.stats.rv_discrete" if "pmf" in _name else "scipy.stats.rv_continuous"
    replaces(_base, _name)(partial(_distribution, _name))
    replaces("scipy.stats.rv_frozen", _name, ALWAYS)(partial(_of_frozen, _name))
