"""SciPy's special functions, waveforms and continuous distributions."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from bridge.graph import nodes
from bridge.graph.ops import OPS
from bridge.tracing.library.registry import UFUNCS, replaces
from bridge.tracing.library.ufuncs import operation
from bridge.tracing.values import Axis, Function, Numeric, Value
from bridge.tracing.values.arrays import as_array, each
from bridge.tracing.values.scalars import ArrayLike, Real, call, where

_erf, _erfc, _gamma, _lgamma = map(operation, ("erf", "erfc", "gamma", "lgamma"))


def _digamma(x: Real) -> Real:
    return Real(OPS["lgamma"].partials(nodes.apply, None, nodes.as_real(x.node))[0])  # type: ignore[misc]


def _log_beta(a: Real, b: Real) -> Real:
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
    xlogy=lambda x, y: where(y != y, y, where(x == 0, 0.0, x * np.log(y))),
    xlog1py=lambda x, y: where(y != y, y, where(x == 0, 0.0, x * np.log1p(y))),
    entr=lambda x: where(x < 0, -math.inf, where(x == 0, 0.0, -x * np.log(x))),
    ndtr=lambda x: _erfc(-x / math.sqrt(2)) / 2,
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


def _register_distribution(name: str, below: float, above: float) -> None:
    """By the standardised formula that each of SciPy's distributions defines."""

    @replaces("scipy.stats.rv_continuous", name)
    def general(self: Value, x: Numeric, *args: object, **keywords: object) -> Numeric:
        shapes = self.shapes.replace(",", " ").split() if self.shapes else []
        given = {"loc": 0.0, "scale": 1.0} | dict(
            zip([*shapes, "loc", "scale"], args, strict=False)
        )
        given |= keywords

        def one(x: Numeric, loc: Numeric, scale: Numeric, *shape: Value) -> Numeric:
            z, (low, high) = (x - loc) / scale, self._get_support(*shape)
            if self.name == "lognorm" and name.endswith("pdf"):
                value = -((np.log(z) / shape[0]) ** 2) / 2 - np.log(z * shape[0] * math.tau**0.5)
                value = where(z == 0, below, np.exp(value) if name == "pdf" else value)
            else:
                value = getattr(self, f"_{name}")(z, *shape)
            value = value / scale if name == "pdf" else value
            value = value - np.log(scale) if name == "logpdf" else value
            value = where(z < low, below, value) if low > -math.inf else value
            value = where(z > high, above, value) if high < math.inf else value
            return where(scale > 0, value, math.nan)

        return each(one, x, *(given[key] for key in ("loc", "scale", *shapes)))

    @replaces("scipy.stats.rv_continuous_frozen", name)
    def frozen(self: Value, x: ArrayLike) -> Numeric:
        return general(self.dist, x, *self.args, **self.kwds)


_register_distribution("pdf", 0.0, 0.0)
_register_distribution("logpdf", -math.inf, -math.inf)
_register_distribution("cdf", 0.0, 1.0)
_register_distribution("sf", 1.0, 0.0)


@replaces("scipy.stats.rv_discrete", "logpmf")
def _log_mass(self: Value, k: Numeric, *args: Numeric, **keywords: Numeric) -> Numeric:
    def one(k: Numeric, *shape: Value) -> Numeric:
        low, high = self._get_support(*shape)
        inside = (k >= low) & (k <= high) & (k == np.floor(k))
        value = where(inside, self._logpmf(k, *shape), -math.inf)
        return where(self._argcheck(*shape), value, math.nan)

    names = self.shapes.split(", ")
    if len(args) + len(keywords) != len(names):  # as with `loc`
        raise NotImplementedError
    return each(one, k, *args, *(keywords[name] for name in names[len(args) :]))


replaces("scipy.stats.rv_discrete", "pmf")(lambda *args, **more: np.exp(_log_mass(*args, **more)))
