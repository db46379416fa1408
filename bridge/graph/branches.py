"""Telling when a step has passed from one root of the algebraic equations to another.

Near the end point of a titration, the physical root turns within 1e-9, and a negative one goes
straight on. No error estimate sees that. But between two roots lies a pole of the equations, or a
point at which their Jacobian is singular.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

from bridge.graph import derivatives, feedback, nodes, sparsity
from bridge.graph.adjoints import slots_read
from bridge.graph.model import Model
from bridge.graph.nodes import ONE, ZERO, Node, apply, dependents

MOST_ENTRIES = 400  # of that Jacobian, which each step factors twice more
INERTIA = 4  # about 1 / gamma of a stiff method
_EXPONENTIAL = ("exp", "expm1", "sinh", "cosh")


class Branches(NamedTuple):
    slots: list[int]  # of the algebraic variables
    signs: list[Node]  # which stay as they are along one root
    pivots: list[Node]  # of the Jacobian


def _algebraic(model: Model) -> tuple[list[Node], list[int]]:
    """The equations of the mass matrix's empty rows, and the variables of its empty columns."""
    mass = model.outputs.get("mass", ())[: model.block]
    equations = [x for x, row in zip(model.outputs["rhs"], mass, strict=False) if row is ZERO]
    rows = derivatives.jacobian(mass, nodes.variables("u", len(mass)))
    return equations, sorted(set(range(len(mass))).difference(*rows))


def newton_step(model: Model) -> tuple[list[Node], list[int]]:
    """`constraint_step` and then the algebraic equations' imbalance; and their variables."""
    equations, slots = _algebraic(model)
    imbalance = sum(
        (apply("abs", x) for x in equations), ZERO if equations else nodes.const(math.nan)
    )
    step, u = [*model.outputs["constraint_step"]], nodes.variables("u", model.block)
    # An angle turns by a radian at most. The nearest root was meant, and far out anything is one.
    if waves := [x for x in nodes.ordered(equations) if x.op in ("sin", "cos", "tan")]:
        plain = nodes.substitute(equations, dict.fromkeys(waves, nodes.variable("wave")))
        angles = sorted({*slots}.difference(slots_read(plain, "u")))
        turns = derivatives.along([x.args[0] for x in waves], {u[k]: step[k] for k in angles})
        most = reduce(nodes.greater, (apply("abs", x) for x in turns if x is not ZERO), ONE)
        for k in angles:
            step[k] /= most
    # At the foot of a root the slope is infinite, and a step of 0 would pass for a solution.
    rooted = [x for x in equations if {*slots} & {*slots_read(nodes.radicands([x]), "u")}]
    for x, row in zip(rooted, derivatives.jacobian(rooted, [u[k] for k in slots]), strict=True):
        step[slots[0]] += apply("select", apply("eq", x, 0), 0, 0 * sum(row.values(), ZERO))
    return [*step, imbalance], slots


@lru_cache(maxsize=2)
def branches(model: Model) -> Branches:
    """It is empty unless the mass matrix has empty rows and columns, and those are not linear."""
    u, (equations, slots) = nodes.variables("u", model.block), _algebraic(model)
    if not equations:
        return Branches([], [], [])
    unknowns = [u[k] for k in slots]
    rows, order = derivatives.jacobian(equations, unknowns), nodes.ordered(equations)
    entries = [x for row in rows for x in row.values()]
    linear = dependents(nodes.ordered(entries), unknowns).isdisjoint(entries)
    if linear or len(equations) != len(slots) or len(entries) > MOST_ENTRIES:
        return Branches([], [], [])
    moving = dependents(order, [*u, nodes.variable("t")])
    poles = (x.args[1] for x in order if x.op == "div" and x.args[0] not in moving)
    pivots = list(map(nodes.as_node, sparsity.Factors(rows).pivots))
    determinant = reduce(Node.__mul__, (x / apply("abs", x) for x in pivots))
    return Branches(slots, [determinant, *(x for x in poles if x in unknowns)], pivots)


def conductances(model: Model) -> list[Node]:
    """The pivots of a stiff step of some `length` that may collapse.

    Those are exponential in the state, or else algebraic and piecewise.
    """
    u, rhs = nodes.variables("u", model.block), model.plain_rhs[: model.block]

    def through(roots: Sequence[Node], ops: Container[str]) -> list[Node]:
        moving = dependents(order := nodes.ordered(roots), u)
        found = dependents(order, [x for x in moving if x.op in ops])
        return [x for x in roots if x in found]

    algebraic = through(branches(model).pivots, (*_EXPONENTIAL, "lt", "le"))
    steep = [x for x in dependents(nodes.ordered(rhs), u) if x.op in _EXPONENTIAL]
    found = []
    if steep and feedback.is_small(rhs, feedback.MOST_WORK):
        own, length = sorted(slots_read(steep, "u")), nodes.variable("length")
        mass = derivatives.jacobian(model.outputs.get("mass", u)[: model.block], u)
        found = [
            apply("abs", row[k]) * length + INERTIA * apply("abs", mass[k][k])
            for k, row in zip(own, derivatives.jacobian([rhs[k] for k in own], u), strict=True)
            if k in row and k in mass[k]
        ]
    return through(found, _EXPONENTIAL) + [apply("abs", x) for x in algebraic]
