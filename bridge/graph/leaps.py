"""A leap of a jump process: where it ends, whether that could be, and how long it may be."""

from __future__ import annotations

from collections.abc import Iterator

from bridge.graph import derivatives, discontinuities, nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.enclosures import total
from bridge.graph.nodes import ONE, ZERO, Node, apply, dependents, greater, lesser

SLIGHT = 0.1  # of a rate, by which a leap may change it anyway at the default tolerance
Steps = list[dict[int, Node]]  # for each slot, what each jump adds to it


def leap(rates: list[Node], u: list[Node], changes: list[Node]) -> dict[str, list[Node]]:
    """The `changes` are those of the input `counts`."""
    steps = derivatives.jacobian(changes, nodes.variables("counts", len(rates)))
    overdrawn = nodes.as_real(_overdrawn(rates, u, changes, steps))
    return {"leap": [*map(total, u, changes), overdrawn], "pace": [_pace(rates, u, steps)]}


def _vanishes(rate: Node, slot: Node) -> bool:
    """Whether its form shows that it is 0 wherever the slot is."""
    args = {"div": rate.args[:1], "pow": rate.args[:1], "select": rate.args[1:]}.get(rate.op)
    if args:
        return all(_vanishes(x, slot) for x in args)
    return rate in (slot, ZERO) or (rate.op == "mul" and any(_vanishes(x, slot) for x in rate.args))


def _overdrawn(rates: list[Node], u: list[Node], changes: list[Node], steps: Steps) -> Node:
    """Whether it takes more than there is, or goes on where a rate has ended, as at a limit."""
    found, before_last = [], [dict[Node, Node]() for _ in rates]
    reads = [{*slots_read([x], "u")} for x in rates]
    for k, (x, change, row) in enumerate(zip(u, changes, steps, strict=True)):
        losses = [j for j, step in row.items() if step.op == "const" and step.attr < 0]
        if ends := bool(losses) and all(_vanishes(rates[j], x) for j in losses):
            found.append(apply("and", apply("le", 1, x), apply("lt", x + change, 0)))
        for j in row:
            if k in reads[j] and not (ends and j in losses):
                rest, rises = change - row[j], apply("lt", 0, row[j])
                before_last[j][x] = x + apply("select", rises, greater(rest, 0), lesser(rest, 0))
    for j, moved in enumerate(before_last):
        if moved:
            sizes = nodes.variable("counts", j), rates[j], *nodes.substitute([rates[j]], moved)
            taken, began, lasts = (apply("lt", 0, x) for x in sizes)
            found.append(nodes.all_of([taken, began, apply("not", lasts)]))
    return nodes.any_of(found)


def _pace(rates: list[Node], u: list[Node], steps: Steps) -> Node:
    """The fastest relative change: of a count, of a rate, or of the way to a threshold in one."""
    turnovers = [total(*(rates[j] * apply("abs", x) for j, x in row.items())) for row in steps]
    pace = ZERO
    for x, turnover in zip(u, turnovers, strict=True):
        pace = greater(pace, turnover / greater(apply("abs", x), ONE))
    # A rate like N - u changes far faster than its count. A product of two may be twice as fast.
    sizes = [*rates, *dict.fromkeys(gap for x in rates for gap in _gaps(x, u))]
    for size, row in zip(sizes, derivatives.jacobian(sizes, u), strict=True):
        slopes = {k: apply("abs", x) for k, x in row.items()}
        change = total(*(x * turnovers[k] for k, x in slopes.items()))
        own = 0.5 * change / greater(apply("abs", size), total(*slopes.values()))
        pace = apply("select", apply("lt", pace, own), own, pace)
    return pace


def _gaps(rate: Node, u: list[Node]) -> Iterator[Node]:
    """Each is 0 where it jumps, or 1 if that is by little."""
    (rate,) = discontinuities.spelled_out([rate])
    order = nodes.ordered([rate])
    moving = dependents(order, u := [u[k] for k in slots_read([rate], "u")])
    equalities = [x for x in order if x.op in ("eq", "ne") and x in moving]
    for x in equalities + discontinuities.switches([rate], u):
        if x.kind == "bool":
            a, b = (nodes.substitute([rate], {x: side})[0] for side in (nodes.TRUE, nodes.FALSE))
        else:
            a, b = rate, nodes.substitute([rate], {x: x + 1})[0]
        slight = apply("le", apply("abs", a - b), SLIGHT * greater(a, b))
        yield apply("select", slight, 1, discontinuities.guard(x))
