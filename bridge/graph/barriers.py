"""What no solution can cross: a pole of f, and a level at which a component's rate vanishes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial

from bridge.graph import derivatives, feedback, nodes, past
from bridge.graph.discontinuities import factors
from bridge.graph.model import Model
from bridge.graph.nodes import Node, dependents

_RATIONAL = ("add", "sub", "neg", "mul", "div")
MOST_LEVELS = 32
_factors = partial(factors, depth=8, divisors=False)


def _rates(model: Model) -> tuple[Node, ...]:
    return model.plain_rhs[: model.block]


@lru_cache(maxsize=2)
def poles(model: Model) -> list[Node]:
    """What is 0 at a pole beyond which f looks as it does before, so that no estimate objects."""
    return [*dict.fromkeys(_of_saturation(model)), *runaways(model)]


@lru_cache(maxsize=2)
def runaways(model: Model) -> list[Node]:
    """Those at which a solution ends."""
    return list(dict.fromkeys(_of_runaways(_rates(model))))


def _of_runaways(rates: tuple[Node, ...]) -> Iterator[Node]:
    """As 1 - x is in dx/dt = 1 / (1 - x)**4. With a numerator that turns, a path may lead past."""
    order, u = nodes.ordered(rates), nodes.variables("u", len(rates))
    moving = dependents(order, u)
    if not any(x.op in ("div", "pow") and x.args[x.op == "div"] in moving for x in order):
        return
    signs = feedback.signs_of(order, {*feedback.kept_positive(rates)})
    for x, rate in zip(u, rates, strict=True):
        for term in _terms(rate):
            parts = dict(_powers(term, signs))
            above = [y for y, rises in parts.items() if rises and y in moving]
            below = [y for y, rises in parts.items() if not rises and signs[y] == feedback.EITHER]
            if below and all(signs[y] != feedback.EITHER for y in above):
                own = (y for y in below if nodes.inputs([y], {"u", "t", "past"}) == [x])
                yield from (y for y in own if y not in nodes.ordered(above))


def _terms(x: Node, depth: int = 4) -> list[Node]:
    summed = depth and x.op in ("add", "sub", "neg")
    return [y for arg in x.args for y in _terms(arg, depth - 1)] if summed else [x]


def _powers(
    x: Node, signs: dict[Node, int], rises: bool = True, depth: int = 8
) -> Iterator[tuple[Node, bool]]:
    """The factors of a product, each with whether its power is positive."""
    if not depth or x.op not in ("mul", "div", "neg", "pow"):
        yield x, rises
    elif x.op == "pow":
        negative = signs[x.args[1]] == feedback.MINUS
        yield from _powers(x.args[0], signs, rises != negative, depth - 1)
    else:
        for k, y in enumerate(dict.fromkeys(x.args)):
            yield from _powers(y, signs, rises != (k == 1 and x.op == "div"), depth - 1)


def _of_saturation(model: Model) -> list[Node]:
    """The denominators of terms like S / (K + S) that could change sign, as where S is a total
    less a state."""
    order, u = nodes.ordered(rates := _rates(model)), nodes.variables("u", model.block)
    moving = dependents(order, u)
    odd = dependents(order, [x for x in order if x in moving and x.args and x.op not in _RATIONAL])
    quotients = [x for x in order if x.op == "div" and x not in odd and moving.issuperset(x.args)]
    quotients = [x for x in quotients if x.args[1].op in ("add", "sub")]
    signs = feedback.signs_of(order, {*feedback.kept_positive(rates)}) if quotients else {}
    quotients = [x for x in quotients if signs[x.args[1]] == feedback.EITHER]
    bare = set(rates)  # Within any other function, the pole may do no harm.
    for x in (x for x in reversed(order) if x in bare):
        if x.op in _RATIONAL or nodes.is_min_or_max(x):
            bare.update(x.args[:1] if x.op == "div" else x.args)
    return [x.args[1] for x in quotients if x in bare and _saturates(*x.args)]


def _saturates(numerator: Node, denominator: Node) -> bool:
    u, within = [*nodes.inputs([denominator], {"u"})], nodes.ordered([denominator])[:-1]
    parts = [x for x in _factors(numerator) if x is not denominator]
    parts = [x for x in parts if set() < {*nodes.inputs([x], {"u"})} <= {*u}]
    slopes, *rows = derivatives.jacobian([denominator, *parts], u)
    return slopes in rows or any(x.op in ("add", "sub") and x in within for x in parts)


@lru_cache(maxsize=2)
def levels(model: Model) -> list[tuple[Node, Node]]:
    """For each factor of a rate like 1 - x: the distance to its level as a share of x, and the rate
    at which that grows. One that can only attract, as a carrying capacity does, is left out."""
    found, rates = [], () if "mass" in model.outputs else _rates(model)
    delayed = "past_times" in model.outputs
    undelayed = tuple(past.without_lags(model, [nodes.ONE] * len(rates))) if delayed else rates
    for k, (x, rate) in enumerate(zip(nodes.variables("u", len(rates)), rates, strict=True)):
        sums = (y for y in _factors(rate) if y.op in ("add", "sub") and y is not rate)
        for factor in dict.fromkeys(sums):
            if [*nodes.inputs([factor], {"u", "t", "hold", "past"})] != [x]:
                continue
            slope, growth = derivatives.along([factor, rate], {x: nodes.ONE})
            order = nodes.ordered(nodes.substitute([undelayed[k]], {factor: slope}))
            repels = feedback.signs_of(order, {k, *feedback.kept_positive(undelayed)})[order[-1]]
            if repels & feedback.PLUS and not nodes.inputs([slope], {"u"}):
                found.append((factor / (slope * x), growth))
            if len(found) > MOST_LEVELS:
                return []
    return found
