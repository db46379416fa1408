"""Callbacks' conditions as they were meant, where rounding would defeat them as written."""

from __future__ import annotations

from bridge.graph import derivatives, nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.discontinuities import spelled_out, switches
from bridge.graph.model import Model
from bridge.graph.nodes import ONE, ZERO, Node, apply, dependents
from bridge.graph.switches import EPSILON, T

BELOW_ANY_LOGARITHM = -1100
# A window up to np.isclose's names an instant: a constant, and a share of the time.
NARROW, NARROW_SHARE = 1.001e-8, 1.001e-5
# An instant holds for fewer roundings of the time than this, in which it fires once.
SAME_INSTANT = 64


def continuous(model: Model, number: int) -> list[Node]:
    """A logarithm falls so slowly that a root may lie within rounding of where it turns NaN."""

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op not in ("log", "log2", "log10", "log1p"):
            return None
        beyond = apply("le", args[0], -1.0 if node.op == "log1p" else 0.0)
        return apply("select", beyond, BELOW_ANY_LOGARITHM, nodes.rebuild(node, args))

    return nodes.rewritten(model.outputs[f"condition{number}"], rule)


def state_for_effect(model: Model, number: int) -> list[Node]:
    """`u` just across the root, where an effect acts only there, as with `if v >= 1` or `x %= tau`.

    The input `side` is the condition's sign before. It is empty if no effect tests what that reads.
    """
    outputs, u = model.outputs, nodes.variables("u", model.states)
    (condition,), side = outputs[f"condition{number}"], nodes.variable("side")
    effects = [outputs[x] for way in ("", "_down") if (x := f"effect{number}{way}") in outputs]
    order = nodes.ordered(spelled_out([x for effect in effects for x in effect]))
    tests = [x for x in order if x.op in ("lt", "le", "floor", "floordiv", "trunc")]
    (row,), own = derivatives.jacobian([condition], u), u[: model.block]
    if row.keys().isdisjoint(slots_read(tests, "u")) or switches(spelled_out([condition]), u):
        return []
    # Along the path, so that all which reach a maximum together cross it together.
    smooth = "rhs" in outputs and not {"mass", "noise"} & outputs.keys()
    way = {k: outputs["rhs"][k] if smooth else slope for k, slope in row.items()}
    rounding = 4 * EPSILON * derivatives.sways([condition], len(u))[0] + 1e-30
    length = (2 * condition + side * rounding) / sum((x * way[k] for k, x in row.items()), ZERO)
    across = {u[k]: u[k] - length * x for k, x in way.items()}
    rises = apply("lt", side, 0)
    effect = [apply("select", rises, *x) for x in zip(effects[0], effects[-1], strict=True)]
    p = nodes.variables("p", model.parameters)
    pairs = zip([*effect[: len(own)], *effect[len(u) :]], [*own, *p, ZERO], strict=True)
    acts = nodes.any_of(apply("ne", new, old) for new, old in pairs if new is not old)
    (after,) = nodes.at([condition], u=effect[: len(u)], p=effect[len(u) : -1])
    near = [acts, apply("lt", 4 * (apply("abs", condition) + rounding), apply("abs", after))]
    far = nodes.substitute(near, across)
    only = (apply("and", apply("not", x), y) for x, y in zip(near, far, strict=True))
    needed = apply("and", nodes.any_of(only), nodes.is_finite(length))
    return [apply("select", needed, across.get(x, x), x) for x in u]


def at_instants(model: Model, number: int) -> list[Node]:
    """`t % 0.1 == 0` holds within rounding of its instants, and `isclose(t, c)` only there.

    It is empty for a discrete condition that names none, or only plain ones like `t == 10`.
    """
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
        if args[0].op != "abs" or condition[0] in moving:  # It may wait for the state in there.
            return None
        (offset,), width = args[0].args, args[1]
        a, b = offset.args if offset.op == "sub" else (offset, ZERO)
        (slope,) = derivatives.along([offset], {T: ONE})
        if nodes.inputs([slope], {"t"}) or not (holds := _meet(a, b, model.states)):
            return None
        longest = NARROW + NARROW_SHARE * apply("abs", T * slope)
        return apply("select", apply("le", width, longest), holds, nodes.rebuild(node, args))

    return [x for x in nodes.rewritten(condition, rule) if x is not condition[0]]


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
