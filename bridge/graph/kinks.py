"""Where f has a kink, as at a contact, or a rise as steep as tanh(1000 v).

An embedded estimate assumes that f is smooth. It is far too small there, and those errors add up.
"""

from __future__ import annotations

from collections.abc import Sequence

from bridge.graph import discontinuities, nodes
from bridge.graph.model import Model
from bridge.graph.shapes import rising

# The estimate counts so many times. Impacts are then tens of times as accurate, for half as many
# steps again. model.jl has this and the next as well.
UNDERRATED = 100
STEEP = 4  # the leap of a rise's argument through 0, which leaves it between two stages
MOST_KINKS = 32  # More are a mesh's limiters or a network's units, which every step crosses.
MOST_NODES = 60  # in the arguments of the rises; more would slow a smooth model
_ABRUPT = ("lt", "le", "abs", "copysign", "floor", "search", "tanh", "erf", "atan", "exp")


def edges(model: Model) -> list[nodes.Node]:
    """Values that leap through 0, by more than STEEP, in a step across one."""
    if "rhs" not in model.outputs or "noise" in model.outputs:
        return []
    order = nodes.ordered(model.outputs["rhs"][: model.block])
    # An exp levels off only as in 1 / (1 + exp(x)).
    sums = [x.args[1] for x in order if x.op == "div" and x.args[1].op == "add"]
    rises = rising(sums + [x for x in order if x.op in ("tanh", "erf", "erfc", "atan")])
    cheap = sum(x.size for x in nodes.ordered(rises)) <= MOST_NODES
    kinks = discontinuities.kinks(model, MOST_KINKS)
    return [nodes.apply("select", x, -STEEP, STEEP) for x in kinks] + rises * cheap


def is_abrupt(roots: Sequence[nodes.Node]) -> bool:
    """Whether they may have a switch, a kink or a rise in the state, of which no rate tells."""
    return bool(nodes.inputs([x for x in nodes.ordered(roots) if x.op in _ABRUPT], {"u"}))
