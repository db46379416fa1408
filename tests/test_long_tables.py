"""Long tables of the state, which kernels read through a guide that is made beforehand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bridge import de
from bridge.graph import lookups

RANDOM = np.sort(np.random.default_rng(0).uniform(-3, 5, 200))
POINTS = {
    "even": (np.linspace(-3, 5, 200), "even"),
    "nearly even": (
        np.r_[np.arange(199) + 0.2 * np.sin(np.pi * np.arange(199) / 9), np.inf],
        "even",
    ),
    "with repeats": (
        np.sort(np.r_[RANDOM[:190], RANDOM[[0, 0, 7, 7, 7, 90, 189, 189, 189, 3]]]),
        "cells",
    ),
    "crowded": (np.geomspace(1e-6, 1e3, 200), None),
    "far from 0": (1e6 + np.arange(200.0), None),
}


@pytest.mark.parametrize("name", POINTS)
@pytest.mark.parametrize("real", [np.float32, np.float64], ids=["32", "64"])
def test_a_search_finds_what_numpy_does(name, real):
    points, attr = POINTS[name]
    assert lookups.guided(points, True)[0].get(("search", "right")) == attr
    own = points.astype(real)
    near = own[:-1], np.nextafter(own[:-1], real(-np.inf)), (own[:-2] + own[1:-1]) / 2
    x = np.random.default_rng(1).permutation(
        np.concatenate([*near, real([-1e9, 1e9, own[-2] + 1])])
    )
    prob = de.ODEProblem(lambda u, p, t: [0, np.searchsorted(points, u[0], "right")], [0, 0], 1)
    prob = de.jit32(prob) if real == np.float32 else prob
    sol = de.solve(de.EnsembleProblem(prob, u0=np.c_[x, 0 * x]), de.RK4(), dt=1, adaptive=False)
    assert_array_equal(sol.final[:, 1].round(), np.searchsorted(own, x, "right"))


@pytest.mark.parametrize(
    "points",
    [np.linspace(0, 9, 3000), np.linspace(0, 3, 3000) ** 1.2 * 2.4],
    ids=["even", "uneven"],
)
def test_steps_miss_no_spike_on_a_slope(device, points):
    heights = np.cos(points / 2)
    heights[[700, 2300]] += 50, -30
    prob = de.ODEProblem(lambda u, p, t: [p, p * np.interp(u[0], points, heights)], [0, 0], 1, 1.0)
    ends = points[[2400, 2600, 2999]]
    many = de.EnsembleProblem(prob, u0=np.c_[[0, 0, ends[2]], [0] * 3], p=ends * [1, 1, -1])
    areas = [np.trapezoid(heights[: k + 1], points[: k + 1]) for k in (2400, 2600, 2999)]
    assert_allclose(
        de.solve(many, reltol=1e-8).final[:, 1], np.multiply(areas, [1, 1, -1]), atol=1e-3
    )


def test_a_table_only_rises_or_falls_up_to_its_next_turn():
    values = np.random.default_rng(0).choice([0, 1, 1, 2, 3, np.inf], 300)
    turns = lookups.guided(values, False)[1]
    for k, turn in enumerate(turns[:-1]):
        run, longer = list(values[k : turn + 1]), list(values[k : turn + 2])
        assert turn > k
        assert sorted(run) in (run, run[::-1])
        assert longer == run or sorted(longer) not in (longer, longer[::-1]) or len({*run}) == 1


def test_a_look_up_by_argmax_in_a_long_table():
    times = np.arange(700.0)
    prob = de.ODEProblem(lambda u, p, t: (times**2)[np.argmax(times > t)], 0.0, 3)
    assert de.solve(prob).final == pytest.approx(1 + 4 + 9)


def test_the_nearest_of_many_times_in_p():
    times, heights = RANDOM + 3, np.cos(np.arange(200))
    tied = np.where(np.arange(200) == 51, times[50], times)  # of which argmin takes the first

    def f(u, p, t):
        return heights[np.argmin(abs(p - t))]

    def area(own):
        points, first = np.unique(own, return_index=True)
        return np.diff([0, *(points[1:] + points[:-1]) / 2, 9]) @ heights[first]

    members = np.array([times, tied, 0.9 * times])
    sol = de.solve(de.EnsembleProblem(de.ODEProblem(f, 0.0, 9, times), p=members))
    assert_allclose(sol.final, list(map(area, members)), atol=1e-9)
