"""When a comparison on time flips, where no formula tells."""

from __future__ import annotations

from bridge.graph import loops, nodes
from bridge.graph.enclosures import over_time
from bridge.graph.nodes import Node, apply
from bridge.graph.switches import DIRECTION, EPSILON, T, curved_edges

MOST_WINDOWS = 400  # To close in on a flip takes about 100. After these there is a stop anyway.
FAR = 1e18  # times the first window


def searched(condition: Node, rough: bool = False) -> Node | None:
    """As `switches.onsets`, by a march of windows in which enclosures show that nothing flips.

    A `rough` one is only most of the way there, for where the search is soon made anew.
    """
    if not (edges := curved_edges(condition)):
        return None
    try:
        bounds = over_time([x.args[0] - x.args[1] for x in edges], nodes.variable("t_end"))
    except NotImplementedError:
        return None
    doubts = [
        apply("and", apply(x.op, low, 0), apply("not", apply(x.op, high, 0)))
        for x, (low, high) in zip(edges, bounds, strict=True)
    ]
    own = start, width, count = loops.unknowns(3)
    end, first = start + DIRECTION * width, apply("abs", T) + 1
    window = {"t": [nodes.lesser(start, end)], "t_end": [nodes.greater(start, end)]}
    pairs = zip(edges, nodes.at(edges, t=[end]), strict=True)
    flips = nodes.any_of(apply("ne", *x) for x in pairs)
    doubt = nodes.any_of([*nodes.at(doubts, **window), flips])
    coarse = apply("lt", 4 * EPSILON * apply("abs", start) + 1e-30, width)
    back = apply("and", doubt, coarse)
    done = apply("and", flips, apply("not", back))
    if rough:
        done = apply("or", done, apply("and", flips, apply("lt", width, apply("abs", start - T))))
    following = [
        apply("select", back, start, end),
        width * apply("select", back, 0.25, apply("select", apply("lt", width, first), 2, 1000)),
        apply("select", done, MOST_WINDOWS, count + 1),
    ]
    going = apply("and", apply("lt", count, MOST_WINDOWS), apply("lt", width, FAR * first))
    return loops.loop(own, [T, first, 0], going, following, "none")[0]
