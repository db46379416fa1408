"""What the user's mutable objects stand for during a trace.

An array of floats cannot hold a traced value, so the first such write gives its buffer a shadow of
objects, and every view of the buffer is then read through the shadow.

Merging two arrays or lists makes a third. That is exact until one of the three is written to: the
others then become stale, and using a stale object is refused.
"""

from __future__ import annotations

from contextvars import ContextVar
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bridge.structure.arrays import is_foreign, to_numpy
from bridge.tracing.branches import BranchTree, Location
from bridge.tracing.refusals import Untraceable
from bridge.tracing.session import session
from bridge.tracing.values import Value
from bridge.tracing.values.arrays import Array, Masked, Maybe, type_for
from bridge.tracing.values.choice import UNBOUND, options
from bridge.tracing.values.scalars import Complex, Real

_INERT = frozenset({Real, Complex, float, int, bool, str, tuple, slice, type(None), np.float64})


def owner_of(value: object) -> Value:
    """The array that owns a view's memory; any other value itself."""
    owner = value
    if isinstance(value, np.ndarray):
        while (value := getattr(value, "base", None)) is not None:
            owner = value if isinstance(value, np.ndarray) else owner
    return owner


class Heap:
    def __init__(self, tree: BranchTree) -> None:
        self.tree = tree
        # All are keyed by id, and hold the object so that the id stays its own.
        self._shadows: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._views: dict[int, tuple[Value, Value]] = {}
        self._stale: dict[int, Value] = {}
        self._ragged: dict[int, Value] = {}
        self.unordered: set[int] = set()  # ragged dicts whose keys come in more than one order
        self._sources: dict[int, list[Value]] = {}
        self._merges: dict[int, list[Value]] = {}
        # What would be a view, but for a computed index: the copy, its array and that index.
        self.rows: dict[int, tuple[np.ndarray, np.ndarray, object]] = {}
        # The parts of p, with their paths and whether the user's p has them twice.
        self.parts: dict[int, tuple[Value, str, bool]] = {}
        self.caches: dict[int, tuple[Value, SimpleNamespace]] = {}  # of their cached properties
        self.written: set[int] = set()

    def resolve(self, value: Value) -> Value:
        """What to operate on in place of `value`."""
        if type(value) in _INERT:
            return value
        if isinstance(value, np.ndarray):
            if self._shadows and type(value) is not Array and id(owner_of(value)) in self._shadows:
                value = self._shadow_view(value)
            elif type(value) is np.ndarray and value.dtype == object:
                value = value.view(Array)
        elif is_foreign(value):
            if id(value) not in self._views:
                session().met_foreign = True
                self._views[id(value)] = value, np.array(to_numpy(value))
            return self.resolve(self._views[id(value)][1])
        if self._stale and id(owner_of(value)) in self._stale:
            raise Untraceable(
                "this uses a container that may or may not have been changed, because a branch "
                "chose which one a name refers to, or whether to change it",
                "Do the write inside each branch, or make a copy in each branch.",
            )
        if self._ragged and self.is_ragged(value):
            if isinstance(value, dict):
                raise Untraceable(
                    "the keys of this dict, or their order, depend on the state or the time",
                    "Give it all its keys before the branch.",
                )
            return Masked.of([self.resolve_deep(entry) for entry in value])
        return value

    def resolve_deep(self, value: object) -> Value:
        """`resolve`, inside lists and tuples too. These are copied only if an entry changes."""
        value = self.resolve(value)
        if (type(value) in (list, tuple, Maybe) and not _INERT.issuperset(map(type, value))) or (
            type(value) in (list, tuple) and tuple in map(type, value)
        ):
            entries = [self.resolve_deep(entry) for entry in value]
            if any(new is not old for new, old in zip(entries, value, strict=True)):
                return Maybe(*entries) if type(value) is Maybe else type(value)(entries)
        return value

    def shadowed(self, array: np.ndarray) -> Array:
        """Give the array's buffer a shadow, and return the array's view of that."""
        self._make_shadow(owner_of(array))
        return self._shadow_view(array)

    def announce(self, location: Location) -> None:
        """Call before writing to a location."""
        self.tree.record(location)
        written = location.owner
        self.written.add(id(written))
        if id(written) in self.parts and self.parts[id(written)][2]:
            raise Untraceable(
                f"this writes to {self.parts[id(written)][1]}, which is in p twice or shares its "
                "memory with another part, and that other would not change with it",
                "Give each place an object of its own, or reach this one by one path only.",
            )
        if id(written) in self._sources or id(written) in self._merges:
            possibly = _closure([written], self._sources)
            for other in _closure(possibly, self._merges):
                if other is not written:
                    self.mark_stale(other)

    def link(self, merged: object, a: object, b: object) -> Value:
        """Note that `merged` stands for `a` or `b`."""
        sources = [owner_of(self.resolve(x)) for x in (a, b)]
        self._sources[id(self.tree.created(owner_of(merged)))] = sources
        for source in sources:
            self._merges.setdefault(id(source), []).append(owner_of(merged))
        return merged

    def sources_of(self, value: Value) -> set[int]:
        """The ids of it and of all that it stands for, as a merged value or a computed row."""
        found, seen = [value], set[int]()
        for x in found:
            if (at := id(owner_of(x))) not in seen:
                seen.add(at)
                found += [*self._sources.get(at, ()), *self.rows.get(at, ())[1:2]]
        return seen

    def cache_of(self, value: Value) -> Value:
        """Where a cached_property goes. In p it is kept apart from what has been assigned."""
        if id(value) not in self.parts:
            return value
        cache = self.caches.setdefault(id(value), (value, SimpleNamespace()))[1]
        if id(value) in self.tree.root.born:
            self.tree.root.born[id(cache)] = cache
        return cache

    def mark_stale(self, value: object) -> None:
        self._stale[id(value)] = value

    def mark_ragged(self, value: object) -> None:
        self._ragged[id(value)] = value

    def is_ragged(self, value: Value) -> bool:
        """Whether this list or dict has entries that are there only under a condition."""
        if id(value) not in self._ragged:
            return False
        if isinstance(value, dict) and id(value) not in self.unordered:
            return any(x is UNBOUND for entry in value.values() for _, x in options(entry))
        return isinstance(value, dict) or Maybe in map(type, value)

    def is_intact(self, value: object) -> bool:
        owner = owner_of(value)
        shadow = self._shadows.get(id(owner), (owner, owner))[1]
        return not (id(owner) in self._stale or id(shadow) in self._stale or self.is_ragged(value))

    def copies_of_shadowed(self) -> dict[int, Value]:
        """A memo for `copy.deepcopy`, which would read the buffers and miss their shadows."""
        return {id(owner): self.resolve(owner).copy() for owner, _ in self._shadows.values()}

    def _make_shadow(self, owner: np.ndarray) -> None:
        shadow = owner.ravel("K").astype(object)
        self._shadows[id(owner)] = owner, shadow
        branch = self.tree.current
        while branch and id(owner) not in branch.born:
            branch = branch.parent
        if branch:
            branch.born[id(shadow)] = shadow
        for merged in self._merges.pop(id(owner), ()):
            self._merges.setdefault(id(shadow), []).append(merged)
            if id(merged) in self._sources:
                self._sources[id(merged)].append(shadow)

    def _shadow_view(self, array: np.ndarray) -> Array:
        if id(array) not in self._views:
            owner, shadow = self._shadows[id(owner_of(array))]
            if array.dtype != owner.dtype or array.dtype.kind not in "biufc":
                raise Untraceable(
                    "this writes to a structured array, or to memory viewed as two types",
                    "Use a separate array of plain numbers.",
                )
            start = (array.ctypes.data - owner.ctypes.data) // array.itemsize
            strides = [stride // array.itemsize * shadow.itemsize for stride in array.strides]
            view = as_strided(shadow[start:], array.shape, strides).view(Array)
            view.holds = type_for(array.dtype)
            self._views[id(array)] = array, view
        return self._views[id(array)][1]


ACTIVE: ContextVar[Heap] = ContextVar("heap")
heap = ACTIVE.get


def _closure(start: list[Value], links: dict[int, list[Value]]) -> list[Value]:
    """Everything that `start` leads to. The links are used up, so no write follows one twice."""
    found = list(start)
    for value in found:
        found += links.pop(id(value), ())
    return found
