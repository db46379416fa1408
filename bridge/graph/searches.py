"""Roots and integrals of a function that is given as a graph, by loops.

All their comparisons lie inside those loops. Outside, they would be taken for jumps in the model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.polynomial import legendre

from bridge.graph import derivatives, loops, nodes, rounds
from bridge.graph.features import hidden_between
from bridge.graph.nodes import ZERO, Node, Operand, all_of, apply, greater, lesser

MOST_STEPS, MOST_PANELS = 400, 4000
# A search ends at a Newton step of this share. Two more then give all the digits of Float64, and
# the first three derivatives of the root, which the search itself does not have.
CLOSE = 1e-5
# Gauss's rule on a panel. Its error is about the square of the last two Legendre coefficients.
_POINTS, _WEIGHTS = legendre.leggauss(21)
_RULE = np.vstack([_POINTS, _WEIGHTS, _WEIGHTS * legendre.legvander(_POINTS, 20).T[-2:]])
LAST_COEFFICIENTS = 1e-8  # as a share of the integral
WIDEST_PANEL = 0.25  # so that a peak is no easier to miss than with QUADPACK
FINEST_SEARCH = 1e-12  # of the range: no narrower panel is searched for a peak


def _size(*values: Node) -> Node:
    return sum((apply("abs", x) for x in values[1:]), apply("abs", values[0]))


def _chosen(condition: Node, a: Sequence[Operand], b: Sequence[Operand]) -> list[Node]:
    return [apply("select", condition, *pair) for pair in zip(a, b, strict=True)]


def _newton_step(x: Sequence[Node], f: Sequence[Node]) -> list[Node]:
    slopes = [row.get(k, ZERO) for row in derivatives.jacobian(f, x) for k in range(len(x))]
    if len(x) == 1:
        return [f[0] / slopes[0]]
    return nodes.items(nodes.solve(nodes.pack(slopes), nodes.pack(f), len(x)))


def _polished(x: Sequence[Node], step: Sequence[Node], near: list[Node], may: Node) -> list[Node]:
    for _ in range(2):
        steps = nodes.substitute(step, dict(zip(x, near, strict=True)))
        near = _chosen(nodes.as_bool(may), list(map(Node.__sub__, near, steps)), near)
    return near


def root_between(x: Node, f: Node, a: Node, b: Node) -> Node:
    """By Newton's method, and bisection where that is slow. NaN if f has one sign at both ends."""
    (step,), ends = _newton_step([x], [f]), [nodes.substitute([f], {x: y})[0] for y in (a, b)]
    own = start, end, at_a, at_b, last, left, _, _ = loops.unknowns(8)
    beyond = apply("eq", apply("lt", f, 0), apply("lt", at_a, at_b))
    low, high = _chosen(beyond, [x, end], [start, x])
    middle, close = 0.5 * low + 0.5 * high, apply("le", _size(step), CLOSE * _size(x))
    quick = apply("le", (x - step - low) * (x - step - high), 0), apply("lt", _size(step), last)
    (following,) = _chosen(all_of(quick), [x - step], [middle])
    crosses = apply("or", apply("le", apply("copysign", 1, at_a) * at_b, 0), apply("eq", at_a, 0))
    valid = apply("and", crosses, apply("eq", f, f))
    apart = (apply("ne", middle, y) for y in (low, high))
    going = all_of([valid, apply("not", close), apply("ne", f, 0), *apart])
    (found,) = _chosen(valid, [x], [math.nan])
    smooth = apply("le", _size(step), CLOSE * (_size(x) + _size(b - a)))  # and not at a jump of f
    rest = [apply("select", going, left - 1, 0), found, smooth]
    *_, root, may = loops.loop(
        [x, *own],
        [0.5 * a + 0.5 * b, a, b, *ends, _size(b - a), MOST_STEPS, math.nan, 0],
        apply("lt", 0, left),
        [following, low, high, at_a, at_b, 0.5 * _size(following - x), *rest],
        "none",
    )
    return _polished([x], [step], [root], may)[0]


def root_from(x: Sequence[Node], f: Sequence[Node], guess: Sequence[Node]) -> list[Node]:
    """By Newton's method, with each step halved until f shrinks. NaN if that leads nowhere."""
    step, n = _newton_step(x, f), len(x)
    best, (least, left, smooth) = loops.unknowns(n), loops.unknowns(3)
    found = loops.unknowns(n)
    # Where f is flat, as x**2 - a is at 0, it moves on a little and starts again.
    sloped, solved = apply("lt", _size(*step), math.inf), apply("eq", _size(*f), 0)
    nudged = (y + 1e-3 * (_size(y) + 1) for y in x)
    onwards = _chosen(sloped, [*map(Node.__sub__, x, step), _size(*f)], [*nudged, math.inf])
    back = [*(0.5 * (y + z) for y, z in zip(x, best, strict=True)), least]
    close = all_of(apply("le", _size(d), CLOSE * _size(y)) for d, y in zip(step, x, strict=True))
    # Rounding keeps a root at 0 from ever being close. The margin is that of SciPy's `newton`.
    near = apply("or", solved, apply("le", _size(*step), CLOSE * _size(*x) + 1.5e-8))
    better = apply("or", apply("lt", _size(*f), least), close)
    done = apply("or", apply("or", close, solved), apply("and", near, apply("not", better)))
    ends = loops.loop(
        [*x, least, *best, left, *found, smooth],
        [*guess, math.inf, *guess, MOST_STEPS, *[math.nan] * n, 0],
        apply("lt", 0, left),
        [
            *_chosen(better, [*onwards, *x], [*back, *best]),
            apply("select", done, 0, left - 1),
            *_chosen(near, [*x, sloped], [*found, smooth]),
        ],
        "none",
    )
    return _polished(x, step, ends[-n - 1 : -1], ends[-1])


def in_narrow_panels(value: Node) -> Node:
    """How much of its integrals lies where QUADPACK may have no point."""
    parts = (rounds.terms_of(x) for x in nodes.ordered([value]) if rounds.is_integral(x))
    narrow = (add(_size(term) * apply("lt", width, 1 / 16)) for term, width, add in parts)
    return sum(narrow, ZERO)


def integral(x: Node, f: Node, a: Node, b: Node) -> Node:
    """Panel by panel, each as wide as its error allows. NaN if they are too many."""
    slopes: loops.Slopes = "jumping" if rounds.jumps_inside([f], [x]) else "smooth"
    low, high = (y.op == "const" and math.isinf(y.attr) for y in (a, b))
    if low and high:
        return integral(x, f, a, ZERO) + integral(x, f, ZERO, b)
    if low:
        return -integral(x, f, b, a)
    start, width, total, scale, left = loops.unknowns(5)
    k, *sums, least, most = loops.unknowns(7)
    point, weight, *tests = (nodes.load(nodes.table(row), k) for row in _RULE)

    def placed(point: Operand) -> tuple[Node, Node]:
        """x and its slope. It is flat at both ends, which tames singularities there."""
        s = start + 0.5 * width * (point + 1)
        share, rest = s * s * (3 - 2 * s), (1 - s) * (1 - s) * (1 + 2 * s)
        length = math.copysign(1, b.attr) / rest if high else b - a
        return a + length * share, (length / rest if high else length) * (3 * s * (1 - s) * width)

    at, slope = placed(point)
    (sample,) = nodes.substitute([f], {x: at})
    value = sample * slope
    terms = [value * weight, _size(value * weight), *(value * y for y in tests)]
    _, area, size, *errors, least, most = loops.loop(
        [k, *sums, least, most],
        [0] * 5 + [math.inf, -math.inf],
        apply("lt", k, len(_POINTS)),
        [k + 1, *map(Node.__add__, sums, terms), lesser(least, sample), greater(most, sample)],
    )
    # The first panel is the whole range, and only finds the scale. Float32 stops at its rounding.
    size, error = greater(size, scale), _size(*errors)
    # Bounds that far exceed what the points have seen may be due to a peak between them.
    near, far = placed(-1)[0], placed(1)[0]
    far = apply("select", nodes.is_finite(far), far, placed(_POINTS[-1])[0])
    if hidden := hidden_between(x, f, near, far):
        unseen = [apply("lt", 2 * (most - least), hidden), apply("lt", hidden, math.inf)]
        unseen.append(apply("lt", FINEST_SEARCH, width))
        error = apply("select", all_of(unseen), error + hidden * _size(far - near), error)
    rough = apply("lt", LAST_COEFFICIENTS * size, error)
    rough = apply("and", rough, apply("lt", size, size + error / 64))
    again = apply("or", rough, apply("eq", width, 1))
    wider = reduce(lesser, [2 * width, nodes.const(WIDEST_PANEL), 1 - (start + width)])
    following = _chosen(again, [start, width / 4, total], [start + width, wider, total + area])
    following[2] = apply("select", apply("lt", 1, left), following[2], math.nan)
    return loops.loop(
        [start, width, total, scale, left],
        [0, 1, 0, 0, MOST_PANELS],
        apply("and", apply("lt", start, 1), apply("eq", total, total)),
        [*following, size, left - 1],
        slopes,
    )[2]
