"""What no solution can cross: a pole of f, and a level at which a component's rate vanishes."""

from __future__ import annotations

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
    """The denominators of terms like S / (K + S) that could change sign, as where S is a total
    less a state. Beyond the pole such a term looks as it does before, so no estimate objects."""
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
    return list(dict.fromkeys(x.args[1] for x in quotients if x in bare and _saturates(*x.args)))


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
