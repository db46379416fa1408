"""Loops in the graph.

A `loop` node is the array of its variables once its test has failed. Its arguments are their first
values, and then all else that it reads. Its `attr` is the body as a listing, in which argument j is
the input ("x", j), or the span "x<j>" for an array. So a pass over a graph need not look inside.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from typing import Literal

from bridge.graph import nodes
from bridge.graph.nodes import ONE, ZERO, Node, Operand

# How the result depends on the arguments: as its body's derivatives say, also by jumps that they do
# not show, or in a way that whoever made the loop has taken care of.
Slopes = Literal["smooth", "jumping", "none"]
Body = tuple[tuple[nodes.Row, ...], tuple[int, ...], Slopes]  # its roots: the test, the next values
Jacobian = Callable[[Sequence[Node], Sequence[Node]], list[dict[int, Node]]]

_names = itertools.count()


def unknowns(count: int) -> list[Node]:
    """Inputs that nothing else reads, to write a body in."""
    return nodes.variables(f"unknown{next(_names)}", count)


def loop(
    variables: Sequence[Node],
    first: Sequence[Operand],
    test: Node,
    following: Sequence[Operand],
    slopes: Slopes = "smooth",
) -> list[Node]:
    """The `unknowns` after `while test: variables = following`, which must be sure to end."""
    roots = [test, *map(nodes.as_real, following)]
    args = list(map(nodes.as_real, first))
    inside = dict(zip(variables, nodes.variables("x", len(args)), strict=True))
    outside: dict[Node, Node] = {}

    def formal(node: Node) -> Node:
        if node not in inside and node not in outside:
            own = _formal(len(args), node)
            outside[node] = nodes.as_bool(own) if node.kind == "bool" else own
            args.append(nodes.as_real(node))
        return inside.get(node) or outside[node]

    names = {x.attr[0] for x in variables}
    for node in nodes.ordered(roots):
        if node.op == "span" and node.attr[0] in names:
            inside[node] = nodes.pack(map(formal, nodes.items(node)))
        elif any(arg in inside for arg in node.args):
            inside[node] = nodes.rebuild(node, list(map(formal, node.args)))
    rows, places = nodes.listing(list(map(formal, roots)))
    body = tuple((op, tuple(at), *rest) for op, at, *rest in rows), tuple(places), slopes
    return nodes.items(nodes.intern("loop", tuple(args), body, "array", len(variables)))


def _formal(place: int, arg: Node) -> Node:
    array = arg.kind == "array"
    return nodes.span(f"x{place}", 0, arg.size) if array else nodes.variable("x", place)


@lru_cache(maxsize=64)
def roots_of(body: Body) -> list[Node]:
    made = nodes.from_rows(body[0])
    return [made[place] for place in body[1]]


def reads(roots: Iterable[Node], inputs: Collection[Node]) -> set[Node]:
    """Those of the inputs that the roots depend on."""
    found = nodes.inputs(roots, {x.attr[0] for x in inputs})
    return {y for x in found for y in _entries(x)}.intersection(inputs)


def _entries(node: Node) -> list[Node]:
    return nodes.items(node) if node.kind == "array" else [node]


def given_to(node: Node) -> list[Node]:
    """A loop's arguments, with arrays entry by entry."""
    return [x for arg in node.args for x in _entries(arg)]


def body_on(node: Node, values: Sequence[Node]) -> list[Node]:
    """Its test and its next values, with these in the place of `given_to(node)`."""
    formals = (x for k, arg in enumerate(node.args) for x in _entries(_formal(k, arg)))
    return nodes.substitute(roots_of(node.attr), dict(zip(formals, values, strict=True)))


def partials(
    node: Node, varies: Callable[[Node], object], jacobian: Jacobian
) -> list[dict[Node, Node]]:
    """For each entry of a loop, its derivative by those reals in the arguments that vary.

    They come from a loop that carries them beside the variables.
    """
    size, given = node.size, given_to(node)
    wanted = list(dict.fromkeys(filter(varies, given))) if node.attr[2] != "none" else []
    if not wanted:
        return [{}] * size
    own = unknowns(len(given))
    test, *following = body_on(node, own)
    moving = [k for k, x in enumerate(given) if k < size or varies(x)]
    rates = [unknowns(size) for _ in wanted]
    rows, later = jacobian(following, [own[k] for k in moving]), []
    for x, rate in zip(wanted, rates, strict=True):
        for row in rows:
            terms = [row[k] * rate[k] for k in row if k < size]
            terms += [row[k] for k in row if k >= size and given[moving[k]] is x]
            later.append(sum(terms[1:], terms[0]) if terms else ZERO)
    known = dict(zip(own[size:], given[size:], strict=True))
    test, *following = nodes.substitute([test, *following, *later], known)
    first = [*given[:size], *(ONE if y is x else ZERO for x in wanted for y in given[:size])]
    found = loop([*own[:size], *itertools.chain(*rates)], first, test, following, node.attr[2])
    return [dict(zip(wanted, found[size + k :: size], strict=True)) for k in range(size)]
