"""What a call leaves in p beside its numbers, which are all that a kernel hands on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError
from bridge.graph.adjoints import slots_read
from bridge.structure import Structure
from bridge.structure.fields import Container, Field, Numbers
from bridge.tracing import boundary
from bridge.tracing.interpreter.heap import heap
from bridge.tracing.refusals import Untraceable
from bridge.tracing.session import session
from bridge.tracing.values import Value
from bridge.tracing.values.arrays import objects, type_for, type_of
from bridge.tracing.values.choice import UNBOUND, options
from bridge.tracing.values.matrix import Matrix
from bridge.tracing.values.scalars import NUMBERS


@dataclass
class Aftermath:
    """Of all the calls that it has been told of. Parts of p go by their paths."""

    written: set[str] = field(default_factory=set)  # in place
    shared: dict[str, str] = field(default_factory=dict)  # with what each may be one object
    retyped: dict[tuple[Field, type], Structure] = field(default_factory=dict)
    cached: dict[int, str] = field(default_factory=dict)  # by slot, a cached_property that reads it
    typed: set[int] = field(default_factory=set)  # the slots whose type it asks for
    recast: dict[tuple[Field, type], Structure] = field(default_factory=dict)  # int and float

    def note_call(self) -> None:
        """Within a session, once the function has run."""
        self.typed |= session().typed
        self.written |= {heap().parts[x][1] for x in heap().written & heap().parts.keys()}
        for owner, cache in heap().caches.values():
            for name, value in vars(cache).items():
                with suppress(Untraceable, BridgeError):  # from what is not made of numbers
                    root, label = boundary.structure_of(value, name).root, type(owner).__name__
                    read = slots_read(boundary.result_nodes(root, value, name), "p")
                    self.cached |= dict.fromkeys(read, f"{label}.{name}")

    def note_result(self, root: Field, p: Value, label: str) -> None:
        """Likewise, for the p that an effect hands on."""
        places: dict[int, list[str]] = defaultdict(list)
        for part, value in _parts(root, p):
            if value is None or value is UNBOUND:
                raise BridgeTypeError(
                    f"{label} may take the number out of {part.path}, or put None there. Keep a "
                    "number: 0 and 1 for two modes, or inf for a time yet to come."
                )
            if not _is_like(part, value):
                self.retyped[part, type(value)] = boundary.structure_of(value, part.path)
            elif isinstance(part, Numbers) and type_of(value) is not type_for(part.dtype):
                self.recast[part, type_of(value)] = boundary.structure_of(value, part.path)
            mutable = not isinstance(value, (*NUMBERS, tuple))
            for at in heap().sources_of(value) if mutable else ():
                places[at].append(part.path)
                if at not in session().tree.current.born and at not in heap().parts:
                    self.shared[part.path] = "an object outside p"
        for paths in places.values():
            self.shared |= {a: b for a in paths for b in paths if a != b}

    def check(self, parameters: Structure, changed: Collection[int]) -> None:
        """For the effects of a solve, which change these slots."""
        others = parameters.aftermath or self
        typed = self.typed | others.typed
        self.retyped |= {k: x for k, x in self.recast.items() if not typed.isdisjoint(k[0].slots)}
        for path in sorted(self.shared.keys() & (self.written | others.written)):
            raise BridgeValueError(
                f"An effect may leave {path} and {self.shared[path]} as one object, and {path} is "
                "also changed in place, which would not reach the other. Assign a copy."
            )
        for slot in sorted((cached := others.cached | self.cached).keys() & changed):
            raise BridgeValueError(
                f"An effect changes {parameters.names[slot]}, which the cached_property "
                f"{cached[slot]} reads, so Python would keep its old value. Make it a property."
            )


def _parts(part: Field, given: Value) -> Iterator[tuple[Field, Value]]:
    """Each that has numbers, with each value that it may have."""
    for _, value in options(given) if part.size else ():
        yield part, value
        if isinstance(part, Container) and value is not None and value is not UNBOUND:
            for pair in zip(part.children.values(), part.parts(value), strict=True):
                yield from _parts(*pair)


def _is_like(part: Field, value: Value) -> bool:
    """Integers in p may be fractions."""
    if heap().parts.get(id(value), (None, None))[1] == part.path:
        return True
    if isinstance(part, Container):
        return type(value) is part.cls
    assert isinstance(part, Numbers)
    if isinstance(value, Matrix | np.matrix) or part.matrix:
        return isinstance(value, Matrix | np.matrix) and part.matrix
    alike = objects(value).shape == part.shape and (type_of(value) is bool) == (part.dtype == bool)
    return alike and isinstance(value, (*NUMBERS, np.ndarray))
