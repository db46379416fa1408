"""Poles at which a solution may end, as that of dx/dt = 1 / (1 - x)**4 does.

Beyond an even one, f looks as it does before, and a step can follow a false continuation.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from bridge.graph import feedback, nodes
from bridge.graph.discontinuities import reduced_at, sloped
from bridge.graph.model import Model
from bridge.graph.nodes import ZERO, Node, dependents
from bridge.graph.switches import T, without_nudges

MOST = 200


@lru_cache(maxsize=2)
def runaways(model: Model) -> list[Node]:
    """The factors of divisors that may change sign."""
    order = nodes.ordered(rates := model.plain_rhs[: model.block])
    moving = sloped(order, nodes.variables("u", model.block))
    if not any(x.op in ("div", "pow") and x.args[x.op == "div"] in moving for x in order):
        return []
    signs, found = feedback.signs_of(order, {*feedback.kept_positive(rates)}), dict[Node, None]()
    for term in (y for x in rates for y in _terms(x)):
        below = (x for x, above in _factors(term, signs) if not above and x in moving)
        found |= {x: None for x in below if signs[x] == feedback.EITHER}
    return [*found][:MOST]


def has_pole_at_time_zero(model: Model) -> bool:
    order = nodes.ordered(model.outputs["rhs"])
    timed = dependents(order, [T])
    steep = [x.args[x.op == "div"] for x in order if x.op in ("div", "pow", "log")]
    return ZERO in reduced_at(without_nudges([x for x in steep if x in timed]), T, ZERO)


def _terms(x: Node, depth: int = 4) -> list[Node]:
    summed = depth and x.op in ("add", "sub", "neg")
    return [y for arg in x.args for y in _terms(arg, depth - 1)] if summed else [x]


def _factors(
    x: Node, signs: dict[Node, int], above: bool = True, depth: int = 8
) -> Iterator[tuple[Node, bool]]:
    """Each with whether it is above the line."""
    if depth and (x.op in ("pow", "neg") or (x.op == "abs" and not above)):
        negative = x.op == "pow" and signs[x.args[1]] == feedback.MINUS
        yield from _factors(x.args[0], signs, above != negative, depth - 1)
    elif depth and x.op in ("mul", "div"):
        for k, y in enumerate(dict.fromkeys(x.args)):
            yield from _factors(y, signs, above != (k == 1 and x.op == "div"), depth - 1)
    else:
        yield x, above
