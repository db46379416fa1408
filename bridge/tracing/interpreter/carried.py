"""What a `while` loop changes from round to round, as the variables of a loop in the graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from bridge.graph import loops, nodes, rounds
from bridge.graph.nodes import Node
from bridge.tracing.branches import Location
from bridge.tracing.interpreter.heap import heap
from bridge.tracing.refusals import Untraceable
from bridge.tracing.session import session
from bridge.tracing.values import Numeric, Value
from bridge.tracing.values.arrays import each
from bridge.tracing.values.choice import UNBOUND, options
from bridge.tracing.values.scalars import NUMBERS, Complex, Number, Real, lift, parts, where

# In place of a local variable that cannot be carried. That is no matter unless it is read.
LOST: Value = type("Lost", (), {})()
Round = Callable[[list[Value]], list[Value] | None]
_EITHER = nodes.as_bool(nodes.variable("either"))


def not_carried(what: str) -> Untraceable:
    return Untraceable(
        f"{what} changes its size or its kind in a `while` loop that ends on the state or the time",
        "Let such a loop change only numbers, and arrays or lists of a fixed size.",
    )


def _paired(old: Value, new: Value, leaf: Callable[[Number, Number], Numeric]) -> Value:
    """`leaf` of the numbers at the same places of two values, in a new value of their form."""
    if old is new or old is LOST:
        return old
    present = [[x for _, x in options(value) if x is not UNBOUND] for value in (old, new)]
    if list(map(len, present)) != [1, 1]:
        return LOST
    old, new = (heap().resolve(x) for (x,) in present)
    if isinstance(old, NUMBERS) and isinstance(new, NUMBERS):
        return leaf(lift(old), lift(new))
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.shape == new.shape:
        result = each(leaf, old, new)
        session().tree.created(getattr(result, "base", None))
        return result
    if type(old) is not type(new) or not isinstance(old, list | tuple | dict):
        return old if isinstance(old, str) and old == new else LOST
    keys = list(old) if isinstance(old, dict) else range(len(old))
    if len(old) != len(new) or (isinstance(old, dict) and old.keys() != new.keys()):
        return LOST
    entries = [_paired(old[key], new[key], leaf) for key in keys]
    if any(x is LOST for x in entries):
        return LOST
    if isinstance(old, dict):
        return session().tree.created(dict(zip(keys, entries, strict=True)))
    return session().tree.created(getattr(old, "_make", type(old))(entries))


class Carried:
    """Traces one round with unknowns for all that it changes, until it changes nothing more.

    A place is the number of a local variable, or a location.
    """

    def __init__(self, locals: list[Value], one_round: Round) -> None:
        self.count = len(locals)
        self.original: dict[Hashable, Value] = dict(enumerate(locals))
        self.general = dict(self.original)
        self.locations: dict[Hashable, Location] = {}
        self.variables: dict[Node, Node] = {}  # by the node that a number holds for each
        self.first: dict[Node, Node] = {}
        self.whole: set[Node] = set()
        self.settled = False
        while not self.settled:
            self.following: dict[Node, Node] = {}
            self.settled, self.test = True, nodes.FALSE
            self._trace(one_round)

    def _placed(self, leaf: Callable[[Number, Number], Numeric]) -> list[Value]:
        """Write to the locations, and give the local variables."""
        values = {
            place: LOST if x is LOST else _paired(self.original[place], x, leaf)
            for place, x in self.general.items()
        }
        for key, location in self.locations.items():
            if values[key] is LOST:
                raise not_carried("something")
            heap().announce(location)
            location.write(values[key])
        return [values[k] for k in range(self.count)]

    def _trace(self, one_round: Round) -> None:
        tracing = session()
        with tracing.trial() as start:
            locals = one_round(self._placed(lambda _, x: x))
            if locals is None:
                return
            written, branch = {}, tracing.tree.current
            while branch is not start.parent:
                self.test = nodes.apply("or", self.test, nodes.apply("not", branch.condition))
                written.update(branch.log)
                branch = branch.parent
            self.test = nodes.apply("not", nodes.apply("or", self.test, tracing.failure))
            after: dict[Hashable, Value] = dict(enumerate(locals))
            for key, (location, old) in written.items():
                self.locations[key], after[key] = location, location.read()
                self.general.setdefault(key, self.original.setdefault(key, old))
            for place, old in self.general.items():
                self.general[place] = _paired(old, after[place], self._generalised)
                self.settled &= (self.general[place] is LOST) == (old is LOST)

    def _generalised(self, old: Number, new: Number) -> Number:
        like = where(_EITHER, old, new)
        alike = type(like) is type(old) and getattr(like, "type", 0) is getattr(old, "type", 0)
        held = parts(old)[: 1 + (type(like) is Complex)]
        if alike and parts(old) == parts(new):
            return old
        if alike and held[0] in self.variables:
            self.following.update(zip(map(self.variables.__getitem__, held), parts(new)))  # noqa: B905
            return old
        self.settled, fresh = False, loops.unknowns(len(held))
        if type(like) is Complex:
            like = Complex(*fresh)
        else:
            node = nodes.as_bool(fresh[0]) if like.type is bool else fresh[0]
            like = Real(node, like.type, like.plain)
            self.whole.update(fresh if like.type is not float else ())
        for variable, before, now in zip(fresh, held, parts(like), strict=False):
            earlier = self.variables.pop(before, None)
            self.first[variable] = self.first.pop(earlier) if earlier else before
            self.variables[now] = variable
        return like

    def last(self) -> list[Value]:
        """Go to the start of the last round. Returns the local variables."""
        tracing, guard = session(), session().tree.guard()
        following = {x: self.following.get(x, x) for x in self.first}
        count, ends = rounds.while_loop(self.first, self.test, following, guard, self.whole)
        tracing.counts.append(nodes.apply("select", guard, count, 0))
        endless = nodes.apply("and", guard, nodes.apply("ne", count, count))
        tracing.failure = nodes.apply("or", tracing.failure, endless)

        def ended(_: Number, x: Number) -> Number:
            if parts(x)[0] not in self.variables:
                return x
            if type(x) is Complex:
                return Complex(ends[x.re], ends[x.im])
            return Real(nodes.substitute([x.node], ends)[0], x.type, x.plain)

        return self._placed(ended)
