"""What cannot be compiled is refused with the user's line, and leaves nothing behind."""

import csv
import io
import itertools
import logging
import math
import pprint
import random
import sys
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import linalg, optimize
from scipy.interpolate import interp1d
from tracing.harness import Compiled

from bridge.errors import BridgeError, SolveWarning, TraceError
from bridge.graph import nodes
from bridge.tracing import session


def growing_while(u, p, t):
    found = [u[0]]
    while found[-1] > 1e-3:  # here
        found.append(found[-1] / 2)
    return [len(found), 0]


def count_from_the_state(u, p, t):
    return [sum(range(int(u[0]))), 0]  # here


def slice_from_the_time(u, p, t):
    return [u[: int(t)].sum(), 0]  # here


def length_from_a_mask(u, p, t):
    return np.concatenate([u[u > 0], u[u <= 0]])  # here


def write_through_a_chosen_alias(u, p, t):
    a, b = np.zeros(2), np.ones(2)
    chosen = a if u[0] > 99 else b
    chosen[0] = u[1]
    return a + b  # here


def write_behind_a_chosen_alias(u, p, t):
    a, b = [0, 0], [1, 1]
    chosen = a if u[0] > 99 else b
    a[0] = u[1]
    return [chosen[0], 0]  # here


def unbounded_recursion(u, p, t):
    def halve(x):
        return x if x < 1 else halve(x / 2)  # here

    return [halve(u[0]), 0]


def minimiser(u, p, t):
    return [optimize.brent(lambda x: (x - u[0]) ** 2), 0]  # here


def matrix_exponential(u, p, t):
    return linalg.expm(np.diag(u))[0]  # here


def rare_random_draw(u, p, t):
    return u + (random.random() if u[0] > 99 else 0)  # here


def numpy_noise(u, p, t):
    return u + 1e-14 * np.random.normal(size=2)  # here


def iterator_advanced_in_a_branch(u, p, t):
    rates = iter([1, 2, 3])
    if u[0] > 99:
        next(rates)  # here
    return u * next(rates)


def set_changed_in_a_branch(u, p, t):
    seen = set()
    if u[0] > 99:
        seen.add("large")
    return u * len(seen)  # here


def typo_in_a_branch(u, p, t):
    return u if u[0] < 99 else u.sun()  # here


def key_added_in_a_branch(u, p, t):
    terms = {"a": 1.0}
    if u[0] > 99:
        terms["b"] = 2.0
    return u * sum(terms.values())  # here


def missing_by_identity(u, p, t):
    level = np.nan if t > 99 else u[0]
    return u * (level is np.nan)  # here


def same_by_identity(u, p, t):
    level = float(u[0])
    return u * ((level if t > 99 else 0.5) is level)  # here


def dose_by_text(u, p, t):
    return u * {"day 7": 1.0}.get(f"day {int(t)}", 0.0)  # here


def compared_as_text(u, p, t):
    return u * ("%d" % t == "7")  # noqa: UP031  # here


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (missing_by_identity, "isnan"),
        (same_by_identity, "isnan"),
        (dose_by_text, "text"),
        (compared_as_text, "text"),
        (growing_while, "`while` loop"),
        (count_from_the_state, "count"),
        (slice_from_the_time, "slice bound"),
        (length_from_a_mask, "number of entries"),
        (write_through_a_chosen_alias, "branch chose"),
        (write_behind_a_chosen_alias, "branch chose"),
        (unbounded_recursion, "recursion"),
        (minimiser, "brent"),
        (matrix_exponential, "expm"),
        (rare_random_draw, "random"),
        (numpy_noise, "random"),
        (iterator_advanced_in_a_branch, "iterator"),
        (set_changed_in_a_branch, "branch"),
        (typo_in_a_branch, "one of its branches raises AttributeError"),
        (key_added_in_a_branch, "keys of this dict"),
    ],
)
def test_a_refusal_shows_the_line(f, words):
    with pytest.raises(TraceError, match=words) as caught:
        Compiled(f, [2.0, 1.0])
    assert __file__ in str(caught.value) and "# here" in str(caught.value)


def thermostat():
    state = SimpleNamespace(on=False)

    def f(u, p, t):
        if u[0] < -99:
            state.on = True
        elif u[0] > 99:
            state.on = False
        return [state.on - u[0]]

    return f


def late_counter():
    calls = 0

    def f(u, p, t):
        nonlocal calls
        calls += 1
        return -u if calls < 5000 else u

    return f


def counter_in_an_array():
    calls = np.zeros(1)

    def f(u, p, t):
        calls[0] += 1
        return -u if calls[0] < 5000 else u

    return f


def history():
    past = [0.0]

    def f(u, p, t):
        past.append(u[0])
        return [past[-2]]

    return f


def accumulating_buffer():
    total = np.zeros(1)

    def f(u, p, t):
        total[0] += 1e-13 * u[0]
        return total - u

    return f


def first_value_remembered():
    def f(u, p, t):
        if not hasattr(f, "start"):
            f.start = u[0]
        return [f.start - u[0]]

    return f


def changes_p():
    def f(u, p, t):
        if u[0] > 99:
            p["k"] = 0
        return -p["k"] * u

    return f


def ticks():
    counter = itertools.count()
    return lambda u, p, t: u * next(counter)


def clock():
    return lambda u, p, t: u * time.perf_counter_ns()


@pytest.mark.parametrize(
    "build",
    [
        *(thermostat, late_counter, history, accumulating_buffer, first_value_remembered),
        *(counter_in_an_array, changes_p, ticks, clock),
    ],
)
def test_a_function_with_a_memory_is_refused(build):
    with pytest.raises(TraceError, match=r"earlier calls|other calls"):
        Compiled(build(), [1.0], {"k": 1.0})


def test_counting_logging_and_a_seeded_generator_are_fine(capsys):
    log, times, counts = [], np.zeros(100_000), {"calls": 0}

    def f(u, p, t):
        times[counts["calls"]] = t
        counts["calls"] += 1
        log.append((t, u.copy()))
        if counts["calls"] % 1000 == 0 or u[0] > 99:
            print(f"t = {t:.3f}", "%.2f" % u[0])  # noqa: UP031
        return np.random.default_rng(0).normal(size=1) - u

    Compiled(f, [1.0]).assert_agrees()
    assert counts["calls"] == len(log) and all(type(t) is float for t, _ in log)
    assert not capsys.readouterr().out


LAST = None


@pytest.mark.parametrize("fails", [False, True])
def test_no_traced_value_is_left_in_the_users_objects(fails):
    buffer, record, notes = np.zeros(2), SimpleNamespace(), {}
    u0, p = np.array([1.0, 2.0]), {"k": np.array([1.0])}

    def f(u, p, t):
        global LAST
        u[0] = max(u[0], 0)
        LAST = buffer[0] = p["scratch"] = u[0]
        if u[1] > 99:
            record.high = notes["high"] = buffer[1] = u[1]
        return [sum(range(int(t))), 0] if fails else -u

    if fails:
        with pytest.raises(TraceError):
            Compiled(f, u0, p)
    else:
        Compiled(f, u0, p)
    assert isinstance(LAST, float) and buffer[1] == 0
    assert not vars(record) and not notes
    assert u0.tolist() == [1, 2] and list(p) == ["k"]


def test_where_python_would_raise_the_result_is_nan():
    def f(u, p, t):
        assert u[0] < 5
        return [[1.0, 2.0][int(u[1])], math.sqrt(u[0]) if u[0] > -1 else 0.0]

    model = Compiled(f, [1.0, 1.0])
    results = model([[4, -1], [6, 1], [4, 2], [-0.5, 0], [-2, 0]])
    np.testing.assert_array_equal(
        results, [[2, 2], [np.nan, np.nan], [np.nan, np.nan], [1, np.nan], [1, 0]]
    )


def test_a_translation_that_differs_from_python_is_refused():
    def f(u, p, t):
        return u * len(repr(u[0]))

    with pytest.raises(TraceError, match="where Python gives"):
        Compiled(f, [1.0])


def test_a_model_that_could_print_still_cannot_add_fractions_to_integers():
    def f(u, p, t):
        du = np.array([0, 0])
        du += u
        if t < 0:
            print(du)
        return du

    with pytest.raises(BridgeError, match="Cannot cast"):
        Compiled(f, [0.5, 1.5])


def test_a_model_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(session, "MOST_NODES", 2000)
    with pytest.raises(TraceError, match="more than 2,000 operations"):
        Compiled(lambda u, p, t: np.sin(u[:, None] - u).sum(axis=1), np.ones(100))


def test_a_loop_past_the_size_limit_is_refused_after_a_few_rounds():
    def f(u, p, t):
        return [sum(np.sin(x - y) for y in u) for x in u]

    before = nodes.count()
    with pytest.raises(TraceError, match="more than 750,000 operations"):
        Compiled(f, np.ones(1000))
    assert nodes.count() - before < 10_000


def unset_entry(du, u, p, t):
    du[0] = -u[0]


def rebinds(du, u, p, t):
    du = -u
    return du


def adds(du, u, p, t):
    du += u


def sometimes_set(du, u, p, t):
    du[0] = 1
    if t > 0.5:
        du[1] = 1


def validates(u, p, t):
    if p[0] < 5:
        raise ValueError("the rate is too small")
    return u


def typo(u, p, t):
    return [u[0], u[2]]


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda u, p, t: [1, 2, 3], r"shape \(2,\).*shape \(3,\)"),
        (lambda u, p, t: u[0], r"shape \(2,\).*shape \(\)"),
        (lambda u, p, t: u if u[0] < 99 else [0], r"shape \(2,\).*shape \(1,\)"),
        (lambda u, p, t: None, "must give numbers.*None"),
        (lambda u, p, t: 1j * u, "complex"),
        (unset_entry, r"leaves du\[1\] unset"),
        (rebinds, r"du\[:\] = \.\.\."),
        (validates, "the rate is too small"),
        (adds, r"du\[:\] = 0"),
        (sometimes_set, r"leaves du\[1\] unset"),
        (typo, r"(?s)IndexError.*return \[u\[0\], u\[2\]\]"),
        (lambda t, y, k: -k * y, r"lambda u, p, t: f\(t, u, p\)"),
        (lambda y, t, k: -k * y, r"lambda u, p, t: f\(u, t, p\)"),
        (lambda t, y: -y, r"lambda u, p, t: f\(t, u\)"),
        (lambda y, t, a, b: -a * y, r"lambda u, p, t: f\(u, t, \*p\)"),
        (lambda x, y, k: [y[1], -k[0] * y[0]], r"solve_ivp"),
        (lambda x, y, a, b: [y[1], -a * y[0]], r"lambda u, p, t: f\(t, u, \*p\)"),
        (lambda y, x, a, b: [y[1], -a * y[0]], r"lambda u, p, t: f\(u, t, \*p\)"),
        (lambda u, p, t, k: -u, r"must take \(u, p, t\)"),
        (lambda y: -y, r"must take \(u, p, t\)"),
    ],
)
def test_a_wrong_right_hand_side_is_named(f, words):
    with pytest.raises(BridgeError, match=words):
        Compiled(f, [2.0, 1.0], [1.0, 2.0])


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y, rate: -rate * y,
        lambda z, c, rate: -rate * c,
        lambda t, v, tau: (math.sin(t) - v) / tau,
        lambda t, p, rate: -rate * p,
        lambda v, t, tau: (math.sin(t) - v) / tau,
    ],
)
def test_scipys_order_is_refused_where_it_would_run(f):
    with pytest.raises(BridgeError, match="order of SciPy's"):
        Compiled(f, 1.0, 2.0)


def test_an_order_that_cannot_be_told_gives_a_warning():
    with pytest.warns(SolveWarning, match="never reads the first"):
        Compiled(lambda a, b, c: -c * b, 1.0, 2.0)


@pytest.mark.parametrize(
    ("f", "p"),
    [
        (lambda t, p, z: -p * (t - 20) * z, 2.0),
        (lambda t, h, z: -h * (t - 20), 2.0),
        (lambda t, q, w: -q[0] * t * math.sin(w), [2.0, 1.0]),
        (lambda c, t, z: -math.exp(-300 / t) * c, 290.0),
        (lambda y, a, x: a * math.cos(x), 2.0),
        (lambda v, params, w: params * w, 2.0),
    ],
)
def test_a_correct_model_may_have_any_names(f, p):
    Compiled(f, 1.0, p).assert_agrees()


def test_a_model_is_silent_while_it_is_checked(capsys, caplog, recwarn):
    rows = io.StringIO()
    table = csv.writer(rows)

    def f(u, p, t):
        print(t)
        pprint.pp(u)
        sys.stderr.write(f"{t}\n")
        logging.getLogger("model").critical("at %s", t)
        warnings.warn(f"at {t}", stacklevel=1)
        table.writerow([t, u])
        return -u

    def strict(u, p, t):
        if t > 0.5:
            print("too late:", t)
            raise ValueError
        return -u

    assert Compiled(f, 1.0)([2.0]) == Compiled(strict, 1.0)([2.0]) == -2
    assert capsys.readouterr() == ("", "")
    assert not (caplog.records or recwarn.list or rows.getvalue())


def test_a_table_must_be_in_order_wherever_its_points_come_from():
    with pytest.raises(TraceError, match="increasing order"):
        Compiled(lambda u, p, t: np.interp(t, 60 * p, [0, 1, 0]), 1.0, np.array([0.0, 2, 1]))
    model = Compiled(lambda u, p, t: u * interp1d(u, [0, 4, 0])(1.5), [0.0, 1.0, 2.0])
    np.testing.assert_array_equal(model([[0, 1, 2], [0, 2, 1.6]]), [[0, 2, 4], [np.nan] * 3])


def waits_for_numpy(u, p, t):
    with np.errstate(invalid="raise"):
        try:
            return np.sqrt(u)
        except FloatingPointError:
            return 0.0


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (waits_for_numpy, "floating-point errors"),
        (lambda u, p, t: (int(u * 1e9) * 22695477 + 1) % 2**32, r"up to 2\*\*53"),
    ],
)
def test_what_a_kernel_would_compute_otherwise_is_refused(f, words):
    with pytest.raises(TraceError, match=words):
        Compiled(f, 1.0)
