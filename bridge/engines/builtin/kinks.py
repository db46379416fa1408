"""Noticing a step across a kink in f, as at a contact, or over a rise as steep as tanh(1000 v).

An embedded estimate assumes that f is smooth. It is far too small there, and those errors add up.
"""

from __future__ import annotations

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import Value, Vector, elementwise
from bridge.graph import discontinuities, nodes
from bridge.graph.shapes import rising

# The estimate counts so many times. Impacts are then tens of times as accurate, for half as many
# steps again.
UNDERRATED = 100
STEEP = 4  # the leap of a rise's argument through 0, which leaves it between two stages
MOST_KINKS = 32  # More are a mesh's limiters or a network's units, which every step crosses.
MOST_NODES = 60  # in the arguments of the rises; more would slow a smooth model


class KinkWatch:
    def __init__(self, lane: Lane) -> None:
        self.lane, kinks = lane, discontinuities.kinks(lane.model, MOST_KINKS)
        order = nodes.ordered(lane.model.outputs["rhs"][: lane.model.block])
        # An exp levels off only as in 1 / (1 + exp(x)).
        sums = [x.args[1] for x in order if x.op == "div" and x.args[1].op == "add"]
        rises = rising(sums + [x for x in order if x.op in ("tanh", "erf", "erfc", "atan")])
        cheap = sum(x.size for x in nodes.ordered(rises)) <= MOST_NODES
        edges = [nodes.apply("select", x, -STEEP, STEEP) for x in kinks] + rises * cheap
        self.edges = lane.function("edges", edges) if edges else None

    def __bool__(self) -> bool:
        return self.edges is not None

    def crossed(self, u: Vector, t: Value) -> Value:
        """By a step from the lane's state to this one."""
        assert self.edges
        ends = self.edges(self.lane.u, self.lane.t), self.edges(u, t)
        return elementwise(lambda a, b: (a * b < 0) & (abs(a - b) > STEEP), *ends).any()
