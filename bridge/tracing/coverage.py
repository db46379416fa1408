"""Further points for the check, at which a function goes ways that it did not at the first four."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bridge.graph import nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.nodes import Node
from bridge.graph.switches import T, hold_switches
from bridge.structure.arrays import Array
from bridge.tracing.check import Points
from bridge.tracing.inputs import FRACTIONS, POINTS

MOST_POINTS, MOST_CANDIDATES = 32, 256
MOST_VALUES = 4_000_000  # held at once, over all candidates


def extended(points: Points, roots: Sequence[Node], guards: Sequence[Node], roam: bool) -> Points:
    """With a point in each branch, by its guard, and for each outcome of the comparisons on time.

    The graph is asked at many candidates, so that Python need be at only a few. Unless the state
    may `roam`, they differ only in time.
    """
    order = nodes.ordered([*roots, *guards] if guards else roots)
    if not (tests := [x for x in order if x.op in ("lt", "le", "eq", "ne")]):
        return points
    # A loop has variables of its own, and might not end.
    inner = (x for x in order if x.op in ("input", "span") and x.attr[0] not in points)
    unknown = nodes.dependents(order, [*inner, *(x for x in order if x.op == "loop")])
    timed = nodes.dependents(order, [T]) - unknown if "t" in points else ()
    tests, guards = [x for x in tests if x in timed], [x for x in guards if x not in unknown]
    guards = [x for x, y in zip(guards, evaluate(guards, points).T, strict=True) if not y.any()]
    usual = {"u": np.empty(0)} | {k: x[0] if k == "p" else x[1] for k, x in points.items()}
    size = sum(x.size for x in nodes.ordered([*tests, *guards])) + usual["u"].size
    if not (tests or guards) or (count := min(MOST_CANDIDATES, MOST_VALUES // size)) < POINTS:
        return points
    tried, chosen = {"u": usual["u"][None]}, []
    if tests:
        tried["t"] = _times(tests, usual, points["t"][:, 0], count)
        seen = {x.tobytes() for x in evaluate(tests, points)}
        found = {x.tobytes(): k for k, x in enumerate(evaluate(tests, usual | tried))}
        tried["t"] = tried["t"][list(found.values())]
        chosen = [k for k, outcome in enumerate(found) if outcome not in seen]
        tried["u"] = tried["u"].repeat(len(found), axis=0)
    if guards and roam:
        tried["u"] = np.vstack([tried["u"], _states(usual["u"], count)])
        tried |= {"t": np.resize(tried["t"], (len(tried["u"]), 1))} if tests else {}
    taken = evaluate(guards, usual | tried)
    chosen = [*dict.fromkeys([*taken.argmax(axis=0)[taken.any(axis=0)], *chosen])][:MOST_POINTS]
    more = {name: x[None].repeat(len(chosen), axis=0) for name, x in usual.items()}
    more |= {name: x[chosen] for name, x in tried.items()}
    return {name: np.vstack([x, more[name]]) for name, x in points.items()}


def _times(tests: list[Node], usual: Points, first: Array, count: int) -> Array:
    """Across the span, and between the switches that follow those times."""
    start, late, uneven = first[0], first[-1], FRACTIONS[2]
    found = [start + (late - start) / FRACTIONS[-1] * (np.arange(count)[:, None] + uneven) / count]
    if (stop := hold_switches(tests)[1]) is not None:
        given = {**usual, "direction": np.sign(late - start)}
        edge = evaluate([stop], given | {"t": np.vstack([start, found[0][::4]])})
        done = [np.inf, -np.inf]
        for _ in range(4):
            if not (earlier := np.setdiff1d(edge, done)[:, None]).size:
                break
            edge, done = evaluate([stop], given | {"t": earlier}), [*done, *earlier.flat]
            found.append((earlier + uneven * (edge - earlier))[np.isfinite(edge[:, 0])])
    return np.vstack(found)


def _states(usual: Array, count: int) -> Array:
    """Ever further from the usual one, by up to a factor of a million. Some change signs."""
    draw = np.random.default_rng(0).uniform
    reach = np.geomspace(0.3, 7, count)[:, None]
    factors = np.exp(reach * (draw(-1, 1, (count, 1)) + draw(-1, 1, (count, usual.size))))
    return usual * factors * np.where(draw(0, 7, factors.shape) < reach / 2, -1, 1)
