"""Telling when a step has passed from one root of the algebraic equations to another.

Near the end point of a titration, the physical root turns within 1e-9, and a negative one goes
straight on. No error estimate sees that. But between two roots lies a pole of the equations, or a
point at which their Jacobian is singular.
"""

from __future__ import annotations

from functools import lru_cache, reduce
from typing import NamedTuple

from bridge.graph import derivatives, nodes, sparsity
from bridge.graph.model import Model
from bridge.graph.nodes import ZERO, Node, apply, dependents

MOST_ENTRIES = 400  # of that Jacobian, which each step factors twice more


class Branches(NamedTuple):
    slots: list[int]  # of the algebraic variables
    signs: list[Node]  # which stay as they are along one root
    pivots: list[Node]  # of the Jacobian


@lru_cache(maxsize=2)
def branches(model: Model) -> Branches:
    """It is empty unless the mass matrix has empty rows and columns, and those are not linear."""
    u, mass = nodes.variables("u", model.block), model.outputs.get("mass", ())[: model.block]
    equations = [x for x, row in zip(model.outputs["rhs"], mass, strict=False) if row is ZERO]
    if not equations:
        return Branches([], [], [])
    slots = sorted(set(range(model.block)).difference(*derivatives.jacobian(mass, u)))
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
