"""A trace at values far from those at which it was checked."""

import bisect
import itertools

import numpy as np
import pytest
from tracing.harness import Compiled

from bridge.errors import TraceError

U = np.array([1.0, 2.0, 3.0])


@pytest.mark.parametrize(
    "blank",
    [
        np.zeros_like,
        lambda p: np.zeros(3, p.dtype),
        lambda p: np.empty(3, np.result_type(p)),
        lambda p: np.ones(3).astype(p.dtype),
    ],
    ids=["like", "dtype", "result_type", "astype"],
)
def test_the_type_of_whole_numbers_in_p_cuts_no_fraction(blank):
    def f(u, p, t):
        assert np.issubdtype(p.dtype, np.integer)
        rates = blank(p)
        rates[:] = p
        return rates * u + np.array(p, dtype=p.dtype)

    p = np.array([1.5, 2.25, 0.5])
    np.testing.assert_allclose(Compiled(f, U, np.array([1, 2, 3]))(U, p=p), p * U + p)


@pytest.mark.parametrize("name", ["sort", "argsort", "median", "argmax", "argmin"])
def test_nan_is_ordered_as_in_numpy(name):
    compiled = Compiled(lambda u, p, t: np.ones(3) * getattr(np, name)(u), U)
    for u in map(np.array, itertools.permutations([np.nan, 1.0, 2.0])):
        np.testing.assert_array_equal(compiled(u), np.ones(3) * getattr(np, name)(u))


def swapped(u):
    rates = {}
    if u[0] < 100:
        rates["a"], rates["b"] = 1.0, 2.0
    else:
        rates["b"], rates["a"] = 3.0, 4.0
    return rates


def early(u):
    rates = {}
    if u[0] < 100:
        rates["a"] = 0.0
    rates["b"], rates["a"] = 3.0, 4.0
    return rates


@pytest.mark.parametrize("rates", [swapped, early])
def test_a_dict_whose_order_differs_by_branch_is_read_only_by_key(rates):
    with pytest.raises(TraceError, match="their order"):
        Compiled(lambda u, p, t: list(rates(u).values()), U[:2])
    by_key = Compiled(lambda u, p, t: rates([u["a"]]), {"a": 1.0, "b": 2.0})
    np.testing.assert_array_equal(by_key(np.array([200.0, 0.0])), [4, 3])


@pytest.mark.parametrize("place", [np.searchsorted, lambda edges, x: np.digitize(x, edges)])
def test_a_missing_parameter_is_placed_last(place):
    compiled = Compiled(lambda u, p, t: u * place([1.0, 2.0, 4.0], p), U, np.array([0.5, 1.5, 3]))
    np.testing.assert_array_equal(compiled(U, p=np.array([np.nan, 1.5, 3])), U * [3, 1, 2])


@pytest.mark.parametrize("place", [bisect.bisect_left, bisect.bisect_right])
def test_bisect_places_a_missing_parameter_as_python_does(place):
    compiled = Compiled(lambda u, p, t: u * place([1.0, 2.0, 4.0], p[0]), U, np.array([1.5]))
    np.testing.assert_array_equal(compiled(U, p=np.array([np.nan])), U * place([1, 2, 4], np.nan))


@pytest.mark.parametrize(
    "rate",
    [
        lambda times, t: times[times <= t].sum(),
        lambda times, t: np.append(0.5, times)[np.searchsorted(times, t)],
        lambda times, t: np.full(1, t, (times * t).dtype),
    ],
    ids=["mask", "search", "type"],
)
def test_a_schedule_may_be_empty(rate):
    Compiled(lambda u, p, t: rate(p["times"], t) - u, U, {"times": np.array([])}).assert_agrees()
