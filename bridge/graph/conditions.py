"""Callbacks' conditions as they were meant, where rounding would defeat them as written."""

from __future__ import annotations

from bridge.graph import derivatives, nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.discontinuities import spelled_out
from bridge.graph.model import Model
from bridge.graph.nodes import ONE, ZERO, Node, apply, dependents
from bridge.graph.switches import EPSILON, T

BELOW_ANY_LOGARITHM = -1100
# A window up to this wide names an instant: a constant, and np.isclose's share of the time.
NARROW, NARROW_SHARE = 1e-6, 1.001e-5
# An instant holds for fewer roundings of the time than this, in which it fires once. So on Julia.
SAME_INSTANT = 64


def continuous(model: Model, number: int) -> list[Node]:
    """A logarithm falls so slowly that a root may lie within rounding of where it turns NaN."""

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op not in ("log", "log2", "log10", "log1p"):
            return None
        beyond = apply("le", args[0], -1.0 if node.op == "log1p" else 0.0)
        return apply("select", beyond, BELOW_ANY_LOGARITHM, nodes.rebuild(node, args))

    return nodes.rewritten(model.outputs[f"condition{number}"], rule)


def is_tested_again(model: Model, number: int) -> bool:
    """Whether an effect looks at what the condition reads, as in `if v >= 1` or `angle %= tau`.

    It must then get a state that has crossed.
    """
    effects = (model.outputs.get(f"effect{number}{way}", ()) for way in ("", "_down"))
    order = nodes.ordered(spelled_out([x for effect in effects for x in effect]))
    tests = [x for x in order if x.op in ("lt", "le", "floor", "floordiv", "trunc")]
    read = slots_read(model.outputs[f"condition{number}"], "u")
    return not {*read}.isdisjoint(slots_read(tests, "u"))


def discrete(model: Model, number: int) -> list[Node]:
    """`t % 0.1 == 0` holds within rounding of its instants, and `isclose(t, c)` only there."""
    condition, u = model.outputs[f"condition{number}"], nodes.variables("u", model.states)
    order, rates = nodes.ordered(condition), model.outputs.get("rhs", u)
    moving = dependents(order, [x for x, rate in zip(u, rates, strict=True) if rate is not ZERO])
    timed = dependents(order, [T]) - moving

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node not in timed or node.op not in ("eq", "ne", "lt", "le"):
            return None
        if node.op in ("eq", "ne"):
            holds = _meet(args[0], args[1], model.states)
            return holds and (holds if node.op == "eq" else apply("not", holds))
        if args[0].op != "abs":
            return None
        (offset,), width = args[0].args, args[1]
        a, b = offset.args if offset.op == "sub" else (offset, ZERO)
        holds = _meet(a, b, model.states)
        narrow = apply("le", width, NARROW + NARROW_SHARE * apply("abs", T))
        return holds and apply("select", narrow, holds, nodes.rebuild(node, args))

    return nodes.rewritten(condition, rule)


def has_instants(model: Model, number: int) -> bool:
    return tuple(discrete(model, number)) != tuple(model.outputs[f"condition{number}"])


def _meet(a: Node, b: Node, states: int) -> Node | None:
    """None unless they move apart in time. A remainder may have wrapped, or be about to."""
    (slope,) = derivatives.along([gap := a - b], {T: ONE})
    if a is b or slope is ZERO:
        return None
    if T in (a, b) and slope.op == "const":  # The stop is that very number.
        return apply("eq", a, b)
    blur = EPSILON * derivatives.sways([gap], states)[0] + EPSILON * apply("abs", slope * T)
    shift = blur / apply("abs", slope)
    gaps = (nodes.substitute([gap], {T: T + side * shift})[0] for side in (-1, 1))
    near = (apply("lt", apply("abs", x), 2 * blur) for x in gaps)
    return nodes.any_of([apply("eq", a, b), *near])
