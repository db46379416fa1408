"""Telling when a step has passed from one root of the algebraic equations to another.

Near the end point of a titration, the physical root turns within 1e-9, and a negative one goes
straight on. No error estimate sees that. But between two roots lies a pole of the equations, or a
point at which their Jacobian is singular.
"""

from __future__ import annotations

import math
from functools import lru_cache, reduce
from typing import NamedTuple

from bridge.graph import derivatives, feedback, nodes, sparsity
from bridge.graph.adjoints import slots_read
from bridge.graph.model import Model
from bridge.graph.nodes import ZERO, Node, apply, dependents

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
    return [*model.outputs["constraint_step"], imbalance], slots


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
    """Those pivots of a stiff step of some `length` that are exponential in the state."""
    u, rhs = nodes.variables("u", model.block), model.plain_rhs[: model.block]

    def exponentials(order: list[Node]) -> list[Node]:
        return [x for x in dependents(order, u) if x.op in _EXPONENTIAL]

    if not (steep := exponentials(nodes.ordered(rhs))):
        return []
    own = sorted(slots_read(steep, "u")) if feedback.is_small(rhs, feedback.MOST_WORK) else ()
    mass = derivatives.jacobian(model.outputs.get("mass", u)[: model.block], u)
    rows, length = derivatives.jacobian([rhs[k] for k in own], u), nodes.variable("length")
    found = [
        apply("abs", row[k]) * length + INERTIA * apply("abs", mass[k][k])
        for k, row in zip(own, rows, strict=True)
        if k in row and k in mass[k]
    ]
    found += [apply("abs", x) for x in branches(model).pivots]
    varies = dependents(order := nodes.ordered(found), exponentials(order))
    return [x for x in found if x in varies]
