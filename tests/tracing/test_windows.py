"""Code that runs only for a while, or only in some states, is right or refused like any other."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from tracing.harness import Compiled

from bridge.errors import TraceError
from bridge.tracing.library.registry import UFUNCS

YEAR = (0.0, 365.0)
GATES = {
    "week": lambda g: lambda u, p, t: g(t) if 30 <= t < 37 else 0.0,
    "minute": lambda g: lambda u, p, t: g(t) if abs(t - 200) < 1e-3 else 0.0,
    "nightly": lambda g: lambda u, p, t: g(t) if 0.1 < t % 1 < 0.1001 else 0.0,
    "product": lambda g: lambda u, p, t: (t > 30) * (t < 30.01) * g(t),
    "where": lambda g: lambda u, p, t: np.where(t > 30, np.where(t < 31, g(t), 0), 0),
    "state": lambda g: lambda u, p, t: g(t) if u > 500 else 0.0,
    "both": lambda g: lambda u, p, t: g(t) if 30 <= t < 31 and u < -3 else 0.0,
}


@pytest.mark.parametrize("span", [YEAR, YEAR[::-1]])
@pytest.mark.parametrize("gate", GATES)
def test_a_wrong_translation_shows_wherever_it_is(gate, span, monkeypatch):
    f = GATES[gate](np.cbrt)
    Compiled(f, 1.0, None, span)
    monkeypatch.setitem(UFUNCS, "cbrt", lambda x: 0.0)
    with pytest.raises(TraceError, match="where Python gives"):
        Compiled(f, 1.0, None, span)


@pytest.mark.parametrize("gate", ["week", "state"])
def test_an_error_of_tracing_alone_is_shown(gate, monkeypatch):
    monkeypatch.setitem(UFUNCS, "cbrt", lambda x: [][0])
    with pytest.raises(TraceError, match="runs as Python, but tracing it raises IndexError"):
        Compiled(GATES[gate](np.cbrt), 1.0, None, YEAR)


def test_an_error_that_python_raises_too_is_nan():
    compiled = Compiled(GATES["week"](lambda t: [][0]), 1.0, None, YEAR)
    assert np.isnan(compiled([1.0], 31)) and compiled([1.0], 29) == 0


def test_a_number_can_be_masked_like_an_array():
    def ramp(s):
        s = np.asarray(s)
        out = np.zeros_like(s)
        out[s > 2] = s[s > 2] - 2
        return out

    compiled = Compiled(lambda u, p, t: ramp(t) + u[0][u[0] > 0].sum(), [1.0], None, YEAR)
    assert [compiled([x], x).item() for x in (-1, 1, 5)] == [0, 1, 8]


RAIN = np.ma.masked_values([1, -999.0, 2], -999)


@pytest.mark.parametrize(
    "g",
    [
        lambda t: np.mean(RAIN * t),
        lambda t: sum(RAIN / t),
        lambda t: t * RAIN[1],
        lambda t: RAIN[int(t) % 3],
    ],
)
def test_a_mask_is_not_lost(g):
    with pytest.raises(TraceError, match="masked entry"):
        Compiled(GATES["week"](g), 1.0, None, YEAR)


@pytest.mark.parametrize(
    ("family", "shapes", "methods"),
    [
        (stats.t, [4], "pdf logpdf"),
        (stats.skewnorm, [3], "pdf logpdf"),
        (stats.fisk, [3], "pdf logpdf cdf"),
        (stats.cauchy, [], "logpdf"),
        (stats.truncnorm, [0.5, 2.5], "logpdf"),
        (stats.truncnorm, [-1, 40], "pdf"),
        (stats.beta, [2, 3], "pdf"),
        (stats.triang, [0.3], "pdf"),
        (stats.invgauss, [2], "pdf"),
        (stats.weibull_min, [-2], "pdf"),
        (stats.norm, [], "logpdf logcdf logsf"),
        (stats.poisson, [3], "pmf logpmf"),
    ],
)
def test_distributions_agree_with_scipy(family, shapes, methods):
    x = np.array([-40, -1, 0, 0.2, 0.7, 1, 2, 7])
    for name in methods.split():
        expected = getattr(family, name)(x, *shapes)
        for call in (
            lambda u, name=name: getattr(family, name)(u[0] + x, *shapes),
            lambda u, name=name: getattr(family(*u[1:], loc=-u[0]), name)(x),
        ):
            u = np.array([0, *shapes], float)
            compiled = Compiled(
                lambda u, p, t, call=call: call(u[: len(shapes) + 1]), np.resize(u, 8)
            )
            assert_allclose(compiled(np.resize(u, 8)), expected, 1e-10)


def test_a_distribution_without_a_simple_formula_is_refused_by_name():
    with pytest.raises(TraceError, match=r"t_gen\.cdf is not supported"):
        Compiled(GATES["week"](lambda t: stats.t.cdf(t, math.pi)), 1.0, None, YEAR)
