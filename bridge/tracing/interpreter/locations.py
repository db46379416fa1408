"""The places that traced code can write to, each with a way to save, restore and merge it."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from types import MemberDescriptorType

import numpy as np

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.structure.arrays import is_pandas
from bridge.tracing.branches import Location
from bridge.tracing.interpreter.heap import heap, owner_of
from bridge.tracing.interpreter.merging import merge
from bridge.tracing.refusals import Untraceable
from bridge.tracing.session import session
from bridge.tracing.values import Value
from bridge.tracing.values.arrays import Maybe
from bridge.tracing.values.choice import UNBOUND
from bridge.tracing.values.scalars import select


class _Location(Location):
    def __init__(self, owner: Value, name: Value = None) -> None:
        self.owner, self.name = owner, name
        self.key = id(owner), name

    def merged(self, condition: Node, a: object, b: object) -> Value:
        return merge(condition, a, b)

    def assign(self, value: object) -> None:
        heap().announce(self)
        self.write(value)

    def merge(self, condition: Node, a: object, b: object) -> None:
        self.assign(self.merged(condition, a, b))


class Cell(_Location):
    def read(self) -> Value:
        try:
            return self.owner.cell_contents
        except ValueError:
            return UNBOUND

    def write(self, value: Value) -> None:
        self.owner.cell_contents = value
        if value is UNBOUND:
            del self.owner.cell_contents


class Global(_Location):
    def read(self) -> Value:
        return self.owner.get(self.name, UNBOUND)

    def write(self, value: Value) -> None:
        if value is UNBOUND:
            self.owner.pop(self.name, None)
        else:
            self.owner[self.name] = value


class Attribute(_Location):
    def read(self) -> Value:
        if isinstance(getattr(type(self.owner), self.name, None), MemberDescriptorType):
            return getattr(self.owner, self.name, UNBOUND)
        return getattr(self.owner, "__dict__", {}).get(self.name, UNBOUND)

    def write(self, value: object) -> None:
        base: Value = type if isinstance(self.owner, type) else object
        if value is UNBOUND:
            with suppress(AttributeError):
                base.__delattr__(self.owner, self.name)
        else:
            base.__setattr__(self.owner, self.name, value)

    def merged(self, condition: Node, a: object, b: object) -> Value:
        default = getattr(type(self.owner), self.name, UNBOUND)
        default = UNBOUND if hasattr(default, "__get__") else default
        return merge(condition, *(default if x is UNBOUND else x for x in (a, b)))


class Entries(_Location):
    """A whole array."""

    order = 0

    def read(self) -> Value:
        return np.asarray(self.owner).copy()

    def write(self, value: object) -> None:
        np.asarray(self.owner)[...] = value

    def merge(self, condition: Node, a: Value, b: Value) -> None:
        if a.dtype == object:
            return super().merge(condition, a, b)
        shadow = writable(self.owner, traced=True)
        for at in map(tuple, np.argwhere((a != b) & (a == a))):
            shadow[at] = merge(condition, a[at], b[at])

    def merged(self, condition: Node, a: Value, b: Value) -> Value:
        # The bytes of an array of objects are their addresses, which compare at NumPy's speed.
        addresses = [np.frombuffer(x.tobytes(), np.intp) for x in (a, b)]
        result = a.copy()
        for k in np.flatnonzero(addresses[0] != addresses[1]):
            result.flat[k] = merge(condition, a.flat[k], b.flat[k])
        return result


class Items(_Location):
    """A whole list."""

    order = 1

    def read(self) -> Value:
        return list(self.owner)

    def write(self, value: Value) -> None:
        list.__setitem__(self.owner, slice(None), value)

    def merged(self, condition: Node, a: Value, b: Value) -> Value:
        if len(a) != len(b):
            heap().mark_ragged(self.owner)
        result = [x if x is y else _entry(condition, x, y) for x, y in zip(a, b, strict=False)]
        result += [_entry(condition, x, Maybe(nodes.FALSE, None)) for x in a[len(b) :]]
        return result + [_entry(condition, Maybe(nodes.FALSE, None), y) for y in b[len(a) :]]


def _entry(condition: Node, a: object, b: object) -> Value:
    if type(a) is not Maybe and type(b) is not Maybe:
        return merge(condition, a, b)
    (in_a, x), (in_b, y) = (e if type(e) is Maybe else (nodes.TRUE, e) for e in (a, b))
    value = y if in_a is nodes.FALSE else x if in_b is nodes.FALSE else merge(condition, x, y)
    return Maybe(select(condition, in_a, in_b), value)


class Keys(_Location):
    """A whole dict."""

    order = 1

    def read(self) -> Value:
        return dict(self.owner)

    def write(self, value: Value) -> None:
        for key in list(self.owner):  # all, so that the order is as it was too
            del self.owner[key]
        for key, entry in value.items():
            self.owner[key] = entry

    def merged(self, condition: Node, a: Value, b: Value) -> Value:
        if list(a) != list(b):
            heap().mark_ragged(self.owner)
        if [key for key in a | b if key in b] != list(b):
            heap().unordered.add(id(self.owner))
        return {key: merge(condition, a.get(key, UNBOUND), b.get(key, UNBOUND)) for key in a | b}


class Collection(Items):
    """A whole set or deque. These can be restored, but not merged."""

    def write(self, value: Value) -> None:
        self.owner.clear()
        (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(value)

    def merge(self, condition: Node, a: object, b: object) -> None:
        self.assign(a)
        heap().mark_stale(self.owner)


class Labels(Items):
    """The values of a pandas Series."""

    def write(self, value: Value) -> None:
        for k, entry in enumerate(value):
            self.owner.iat[k] = entry


def writable(target: object, traced: bool) -> Value:
    """What to write to in place of `target`, with its present contents on record."""
    if not heap().is_ragged(target):
        target = heap().resolve(target)
    if isinstance(target, np.ndarray) and target.dtype != object:
        if not target.flags.writeable:
            raise ValueError("assignment destination is read-only")
        # The buffer itself is the same in every branch that can see it.
        branch = session().tree.current
        if traced or (branch.parent and id(owner_of(target)) not in branch.born):
            target = heap().shadowed(target)
    before_write(target)
    return target


_WHOLE = ((np.ndarray, Entries), (list, Items), (dict, Keys), ((set, deque), Collection))


def before_write(target: object) -> None:
    for cls, location in _WHOLE:
        if isinstance(target, cls):
            return heap().announce(location(owner_of(target)))
    if is_pandas(target, "Series"):
        heap().announce(Labels(target))
    elif id(target) not in session().tree.current.born:
        raise Untraceable(
            f"writes to a {type(target).__name__} cannot be followed",
            "Use an array, a list or a dict.",
        )
