"""Statements whose bytecode differs between Python versions, and that the styles do not use."""

import collections
import contextlib
import math

import numpy as np
import pytest
from tracing.harness import Compiled

SCRATCH = 0


def definitions(u, p, t):
    from math import cos

    def scaled(x: float, y=2, *rest, z=3, **options) -> float:
        return u[1] * x * y * z + len(rest) + len(options)

    class Gate:
        gain = 2

        def open(self, x):
            return x * self.gain if x > 1 else 0

    entries = {k: +x for k, x in enumerate(u)}
    del entries[0]
    (a, b), *_ = [(u[0], u[1] + 1), 1, 2]
    flags = ((a > 1 and b) or 3) + (not a) + len(f"{3!r:>{4}}")
    return [scaled(a) + scaled(a, 1, 2, z=b, q=1) + Gate().open(a), cos(entries[1]) + flags]


def scopes(u, p, t):
    x = None if u[0] > 1 else u[0]
    doubled = [2 * x for x in u]
    getters = [lambda k=k: u[k] for k in range(2)]
    if x is not None:
        return [x, getters[1]()]
    return tuple(a + sum(a * b for b in u if b < a) for a in doubled)


def exceptions(u, p, t):
    count = 0
    with contextlib.suppress(KeyError):
        if u[0] > 1:
            raise KeyError
        count = 1
    try:
        try:
            ratio = 1 / (float(u[1]) * (t > 0.5))
        finally:
            count += 1
    except ZeroDivisionError:
        ratio = -1
    else:
        count += 2
    try:
        ratio += [1, 2][int(3 * u[1])] + 0 * math.exp(700 * u[0])
    except IndexError:
        ratio += 9
    except OverflowError:
        ratio += 5
    return [count, ratio]


def aliases(u, p, t):
    global SCRATCH
    SCRATCH = u[0] if u[0] > 1 else 0
    queue, rows = collections.deque([1]), [[0, 0], [0, 0]]
    queue.append(u[0])
    first = rows[0]
    if u[1] > 0.5:
        first += [1]
        first[1] = u[0] * first.pop()
    return [SCRATCH + queue.pop(), rows[0][1]]


def patterns(u, p, t):
    match t:
        case float(late) if late > 0.5:
            return late * u
    return -u


@pytest.mark.parametrize("f", [definitions, scopes, exceptions, aliases, patterns])
def test_a_statement_means_what_it_does_in_python(f):
    Compiled(f, [1.0, 0.5]).assert_agrees(count=40)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x: np.linalg.cholesky([[1, x], [x, 9]])[1, 1], 4),
        (lambda x: np.linalg.solve([[1, x], [1, 4]], [1, 2])[0], 4),
        (lambda x: np.linalg.inv([[1, x], [1, 4]])[0, 0], 4),
        (lambda x: float(x - 4) ** -1.5 if x >= 4 else x, 4),
        (lambda x: float(x) ** 600.0, 4),
    ],
)
def test_a_handler_gets_what_python_would_raise(function, bad):
    def f(u, p, t):
        try:
            return function(u)
        except (np.linalg.LinAlgError, ArithmeticError):
            return -7

    compiled = Compiled(f, 1.0)
    np.testing.assert_allclose([compiled([1.0]), compiled([bad])], [[function(1.0)], [-7]])
