"""Where the end of a step is put back, since the state could not have passed what lies before it.

However narrow a band like `abs(v) < 1e-9` is, a state that f brings to rest in it stays there.
And no noisy path crosses 0 in du = u dW, or the pole of a drift 1 / u. No step is short enough for
that pole, which a path may come arbitrarily near, so the path is reflected.

A step goes from the input `u_start` to `u`, in the signed time `length`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from bridge.graph import derivatives, feedback, nodes
from bridge.graph.discontinuities import factors, switches
from bridge.graph.model import Model
from bridge.graph.nodes import ONE, ZERO, Node, any_of, apply, dependents
from bridge.graph.switches import T

MOST_TESTS = 200  # More are the guards of a mesh's limiters.
HELD = 0.1  # of its pace over the step, below which the state is at rest in a band
ENTRY = 0.9  # of the way from a band's middle to its edge, which leaves room for rounding
# In overshoots: how far short of a barrier f and g are asked, and how far a step from there may be
# able to go, with so many deviations of its noise.
SHORT, REACH, DEVIATIONS = 1e-3, 0.01, 3
_LENGTH = nodes.variable("length")


class Setback(NamedTuple):
    possible: Node  # cheap, and true wherever `state` is not `u`
    state: list[Node]


def setback(model: Model) -> Setback | None:
    if "rhs" not in model.outputs or "mass" in model.outputs:
        return None
    u, start = (nodes.variables(x, model.states) for x in ("u", "u_start"))
    rhs, noise = model.plain_rhs, model.outputs.get("noise")
    if noise:
        return _reflected(rhs, noise, u, start) if len(noise) == len(u) else None
    return _held(rhs, u, start)


def _fold(x: Node) -> Node | None:
    """What it is the size or the square of."""
    if x.op == "abs" or (x.op == "mul" and x.args[0] is x.args[1]):
        return x.args[0]
    return _fold(x.args[0]) if x.op == "sqrt" else None


def _bands(rhs: Sequence[Node], u: Sequence[Node]) -> list[tuple[Node, Node]]:
    """For each, the offset from its middle, and half its width."""
    tests = [x for x in switches(rhs, u) if x.kind == "bool"]
    moving = dependents(nodes.ordered(tests), u)
    widths, levels = dict[Node, Node](), dict[Node, dict[Node, None]]()
    for test in tests if len(tests) <= MOST_TESTS else ():
        a, b = test.args if test.args[0] in moving else test.args[::-1]
        folds = [(x, y) for x in nodes.ordered([a]) if x in moving and (y := _fold(x))]
        for fold, offset in folds[-1:]:
            middle, further = (nodes.substitute([a - b], {fold: x})[0] for x in (ZERO, ONE))
            if not nodes.inputs([middle], {"u"}):
                width = middle / (middle - further)
                width = apply("sqrt", width) if fold.op == "mul" else width
                widths[offset] = nodes.lesser(widths.get(offset, width), width)
        if not folds and b not in moving:
            levels.setdefault(a, {})[b] = None
    pairs = [(x, *pair) for x, own in levels.items() for pair in pairwise(own)]
    return [*widths.items(), *((x - 0.5 * (a + b), 0.5 * apply("abs", a - b)) for x, a, b in pairs)]


def _held(rhs: Sequence[Node], u: list[Node], start: list[Node]) -> Setback | None:
    if not (bands := _bands(rhs, u)):
        return None
    offsets, inside, passes = [x for x, _ in bands], list(u), []
    before = nodes.at(offsets, u=start, t=[T - _LENGTH])
    for (new, width), old, row in zip(bands, before, derivatives.jacobian(offsets, u), strict=True):
        crosses = apply("lt", old * new, 0)
        passes.append(apply("and", crosses, apply("le", width, apply("abs", old))))
        beyond = new - apply("copysign", ENTRY * width, old)
        share = beyond / sum((x * x for x in row.values()), ZERO)
        for k, slope in row.items():
            inside[k] = apply("select", passes[-1], u[k] - share * slope, inside[k])
    slopes = dict(zip(u, nodes.at(rhs, u=inside), strict=True))
    rates = zip(derivatives.along(offsets, {**slopes, T: ONE}), offsets, before, strict=True)
    slow = (apply("lt", rate * _LENGTH / (new - old), HELD) for rate, new, old in rates)
    holds = any_of(apply("and", *x) for x in zip(passes, slow, strict=True))
    state = [apply("select", holds, *x) for x in zip(inside, u, strict=True)]
    return Setback(any_of(passes), state)


def _barriers(rhs: Sequence[Node], noise: Sequence[Node]) -> dict[Node, int]:
    """The factors of g and the divisors that may change sign, with the one component they read."""
    order, own, several = nodes.ordered([*rhs, *noise]), dict[Node, set[int]](), {-1, -2}
    for x in order:
        own[x] = set[int]().union(*(own[y] for y in x.args))
        if x.op in ("input", "span") and x.attr[0] in ("u", "t"):
            own[x] = {x.attr[1]} if (x.op, x.attr[0]) == ("input", "u") else several
        own[x] = own[x] if len(own[x]) < 2 else several
    found = [y for x in order if x.op == "div" for y in factors(x.args[1]) if len(own[y]) == 1]
    found += [y for k, g in enumerate(noise) for y in factors(g) if own[y] == {k}]
    tangents = {apply("cos", *x.args): own[x] for x in order if x.op == "tan" and len(own[x]) == 1}
    own |= tangents
    found += tangents
    signs = feedback.signs_of(nodes.ordered(found), ())
    found = [x for x in found if x.op not in ("mul", "div", "neg") and signs[x] == feedback.EITHER]
    return {x: k for x in found for k in own[x] if noise[k] is not ZERO}


def _reflected(
    rhs: Sequence[Node], noise: Sequence[Node], u: list[Node], start: list[Node]
) -> Setback | None:
    barriers, over, flips = _barriers(rhs, noise), [ZERO] * len(u), []
    slopes = derivatives.along([*barriers], dict.fromkeys(u, ONE))
    before = nodes.at([*barriers], u=start)
    for (x, k), old, slope in zip(barriers.items(), before, slopes, strict=True):
        if slope is not ZERO:
            flips.append(apply("lt", x * apply("copysign", 1, old), 0))
            first = x / slope  # of two Newton steps
            (second,) = nodes.substitute([first], {u[k]: u[k] - first})
            over[k] = apply("select", flips[-1], first + second, over[k])
    if not flips:
        return None
    moved = [k for k, x in enumerate(over) if x is not ZERO]
    short, mirrored = (
        [x if y is ZERO else x - y * share for x, y in zip(u, over, strict=True)]
        for share in (1 + SHORT, 2)
    )
    rates = nodes.at([x[k] for k in moved for x in (rhs, noise)], u=short)
    # A tangent changes its sign at infinity too, where it does not lead back.
    left, state = nodes.at(over, u=mirrored), list(u)
    for k, f, g in zip(moved, rates[::2], rates[1::2], strict=True):
        spread = DEVIATIONS * apply("abs", g) * apply("sqrt", apply("abs", _LENGTH))
        reach = apply("copysign", 1, over[k]) * f * _LENGTH + spread
        turns = apply("lt", reach, REACH * apply("abs", over[k]))
        back = apply("eq", left[k] + 0 * mirrored[k], 0)
        state[k] = apply("select", apply("and", turns, back), mirrored[k], u[k])
    return Setback(any_of(flips), state)
