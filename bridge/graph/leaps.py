"""A leap of a jump process: where it ends, whether that could be, and how long it may be."""

from __future__ import annotations

from bridge.graph import derivatives, discontinuities, nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.enclosures import total
from bridge.graph.nodes import FALSE, ONE, ZERO, Node, apply, dependents, greater, lesser

SMOOTH = 20**2  # A rounded number whose square is larger jumps by little of itself.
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
            ended = apply("not", apply("lt", 0, nodes.substitute([rates[j]], moved)[0]))
            found.append(apply("and", apply("lt", 0, nodes.variable("counts", j)), ended))
    return nodes.any_of(found)


def _pace(rates: list[Node], u: list[Node], steps: Steps) -> Node:
    """The fastest relative change: of a count, of a rate, or of the way to a threshold in one."""
    turnovers = [total(*(rates[j] * apply("abs", x) for j, x in row.items())) for row in steps]
    pace = ZERO
    for x, turnover in zip(u, turnovers, strict=True):
        pace = greater(pace, turnover / greater(apply("abs", x), ONE))
    # A rate like N - u changes far faster than its count. A product of two may be twice as fast.
    sizes = [*rates, *_gaps(rates, u)]
    for size, row in zip(sizes, derivatives.jacobian(sizes, u), strict=True):
        slopes = {k: apply("abs", x) for k, x in row.items()}
        change = total(*(x * turnovers[k] for k, x in slopes.items()))
        own = 0.5 * change / greater(apply("abs", size), total(*slopes.values()))
        pace = apply("select", apply("lt", pace, own), own, pace)
    return pace


def _gaps(rates: list[Node], u: list[Node]) -> list[Node]:
    """What is 0 where a rate jumps."""
    spelled = discontinuities.spelled_out(rates)
    moving = dependents(order := nodes.ordered(spelled), u)
    gaps = [x.args[0] - x.args[1] for x in order if x.op in ("eq", "ne") and x in moving]
    for x in discontinuities.switches(spelled, u):
        fine = FALSE if x.kind == "bool" or x.op == "search" else apply("lt", SMOOTH, x * x)
        gaps.append(apply("select", fine, 1, discontinuities.guard(x)))
    return gaps
