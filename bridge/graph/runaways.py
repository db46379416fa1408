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
    """What may change sign at such a pole. At an odd one, f turns the steps back by itself."""
    order = nodes.ordered(rates := model.plain_rhs[: model.block])
    moving = sloped(order, nodes.variables("u", model.block))
    if not any(x.op in ("div", "pow") and x.args[x.op == "div"] in moving for x in order):
        return []
    signs, found = feedback.signs_of(order, {*feedback.kept_positive(rates)}), dict[Node, None]()
    for term in (y for x in rates for y in _terms(x)):
        below = (x for x in _folded_divisors(term, signs) if x in moving)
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


def _folded_divisors(
    x: Node, signs: dict[Node, int], below: bool = False, folded: bool = False, depth: int = 8
) -> Iterator[Node]:
    """The factors below the line that are in a power, or whose sign is taken off."""
    if not depth or x.op not in ("mul", "div", "neg", "pow", "abs"):
        yield from [x] * (below and folded)
        return
    folded |= x.op in ("pow", "abs") or len({*x.args}) < len(x.args)
    folded |= x.op == "mul" and any(y.op == "select" for y in x.args)
    turned = x.op == "pow" and signs[x.args[1]] == feedback.MINUS
    for k, y in enumerate(dict.fromkeys(x.args[:1] if x.op == "pow" else x.args)):
        side = below != (turned or (k == 1 and x.op == "div"))
        yield from _folded_divisors(y, signs, side, folded, depth - 1)
