"""Switches on time: every one becomes a stop, and none changes between stops."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tracing.harness import Compiled

from bridge.graph import nodes
from bridge.graph.ops import OPS

KNOTS, LEVELS = np.array([0.5, 1.1, 1.1, 2.7]), np.array([0, 2, 1, 3.0])


def forced(forcing, tspan, p=None):
    return Compiled(lambda u, p, t: forcing(t, p) - u, 1.0, p, tspan)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("forcing", "stops"),
    [
        (lambda t, p: 1 <= t < 1 + p, [1, 1.25]),
        (lambda t, p: abs(t - 2) < p, [1.75, 2, 2.25]),
        (lambda t, p: 3 - 2 * t > p, [1.375]),
        (lambda t, p: t % 1.1 < p, [0.25, 1.1, 1.35, 2.2, 2.45]),
        (lambda t, p: (t - p) % 2 % 0.8, [0.25, 1.05, 1.85, 2.25]),
        (lambda t, p: math.fmod(t - 1.5, 1), [0.5, 1.5, 2.5]),
        (lambda t, p: LEVELS[int(t / 0.8)], [0.8, 1.6, 2.4]),
        (lambda t, p: round(t) + math.ceil(-t / 2), [0.5, 1.5, 2, 2.5]),
        (lambda t, p: t - t // 1.2 * 1.2 > 1, [1, 1.2, 2.2, 2.4]),
        (lambda t, p: np.interp(t, KNOTS, LEVELS), [0.5, 1.1, 2.7]),
        (lambda t, p: np.interp(t % 1.6, KNOTS, LEVELS), [0.5, 1.1, 1.6, 2.1, 2.7]),
        (lambda t, p: np.interp(3 - t, KNOTS, LEVELS) > 2, [0.3, 1.1, 1.9, 2.5]),
        (lambda t, p: min(2 * t, 1) + np.heaviside(t - 2, 0.5), [0.5, 2]),
        (lambda t, p: max(t - 1, 0) > p, [1, 1.25]),
        (lambda t, p: np.sign(np.sin(math.pi * (t + p))), [0.75, 1.75, 2.75]),
        (lambda t, p: 1 - 2 * math.cos(math.pi * t) > 2, [2 / 3, 4 / 3, 8 / 3]),
        (lambda t, p: math.copysign(2, t - 1), [1]),
        (lambda t, p: 5 * (t == 1.5), []),
        (lambda t, p: math.sin(t) * t, []),
    ],
)
def test_stops_and_held_values(forcing, stops, backwards):
    model = forced(forcing, (3, 0) if backwards else (0, 3), 0.25)
    found = sorted(model.stops())
    # Two switches at one time may round an ulp apart.
    distinct = sorted({round(t, 9) for t in found} - {0, 3})
    np.testing.assert_allclose(distinct, stops, atol=1e-9)
    for a, b in zip([0, *stops], [*stops, 3], strict=True):
        for t, near in ((a, a + 1e-9), (b, b - 1e-9), (0.3 * a + 0.7 * b,) * 2):
            held = model([0.0], t, hold=(a + b) / 2)
            np.testing.assert_allclose(held, model.python([0.0], near), atol=1e-7)


def test_a_switch_on_the_state_makes_no_stop():
    assert "next_stop" not in Compiled(lambda u, p, t: 1.0 if t > u else 0.0, 1.0).outputs


def test_stops_come_from_each_trajectorys_own_parameters():
    model = forced(lambda t, p: p[0] <= t < p[0] + p[1], (0, 9), [1.0, 1.0])
    assert model.stops(p=[4.0, 0.5]) == [4, 4.5]


def test_a_branch_that_is_singular_at_its_switch_stays_finite():
    def forcing(t, p):
        return math.sqrt(t - p - 0.1) + math.exp(-1 / (t - p)) / (t - p) if t > p + 0.1 else 0

    def from_zero(t, p):
        return math.sin(t) / t if t > 0 else 0

    for start in np.linspace(0.1, 2, 30):
        model = forced(forcing, (0, 3), start)
        (stop,) = model.stops()
        assert np.isfinite(model([0.0], stop, hold=stop + 0.1)).all()
    assert forced(from_zero, (0, 1))([0.0], 0.0, hold=0.5) == pytest.approx(1)


def in_float32(root, inputs):
    values = {}
    with np.errstate(all="ignore"):
        for node in nodes.ordered([root]):
            args = [values[arg] for arg in node.args]
            if node.op in OPS:
                value = OPS[node.op].numpy(*args)
            elif node.op == "search":
                value = np.searchsorted(*args, node.attr)
            elif node.op == "load":
                value = args[0][int(np.clip(args[1], 0, len(args[0]) - 1))]
            elif node.op == "input":
                value = inputs[node.attr[0]][node.attr[1]]
            else:
                value = getattr(node.attr, "values", node.attr)
            values[node] = value if node.kind == "bool" else np.float32(value)
    return values[root]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    period=st.floats(0.01, 30),
    duty=st.floats(0.01, 0.9),
    shift=st.floats(-50, 50),
    direction=st.sampled_from([1, -1]),
    single=st.booleans(),
)
def test_rounding_never_skips_a_pulse_or_stalls(period, duty, shift, direction, single):
    def forcing(t, p):
        phase = (t / p[0] - p[2]) % 1
        return (phase < p[1]) + np.interp((t - p[2] * p[0]) % p[0] / p[0], [0.93, 0.96], [0, 1])

    p = [period, duty, shift]
    model = forced(forcing, (0, direction * 6 * period), p)
    if single:
        stops = [np.float32(0)]
        while abs(stops[-1]) < 6 * period:
            inputs = {"t": stops[-1:], "p": p, "direction": [direction]}
            stops.append(in_float32(model.outputs["next_stop"][0], inputs))
            assert direction * stops[-1] > direction * stops[-2] and len(stops) < 200
    else:
        stops = model.stops()
    exact = (np.arange(-60, 60)[:, None] + shift + [0, duty, 0.93, 0.96]).ravel() * period
    exact = exact[(direction * exact / period > 0.01) & (direction * exact / period < 5.99)]
    gaps = np.abs(exact[:, None] - np.array(stops, float)).min(axis=1)
    assert gaps.max() < period * (3e-5 if single else 1e-12)
