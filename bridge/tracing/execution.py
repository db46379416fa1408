"""Running a function on traced values: the interpreter, joined to the library."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from bridge.structure.fields import Container, Field
from bridge.tracing import session
from bridge.tracing.interpreter import calls, heap, indexing, instructions  # noqa: F401 (its steps)
from bridge.tracing.library import dispatch, ufuncs
from bridge.tracing.session import Hooks, Session
from bridge.tracing.values import Function, Value

_HOOKS = Hooks(
    ufuncs.apply,
    dispatch.apply_function,
    dispatch.call_library,
    indexing.get_item,
    indexing.set_item,
)


@contextmanager
def new_session(
    parameters: ArrayLike = (), fixed: frozenset[int] = frozenset()
) -> Iterator[Session]:
    """Whatever is written to the user's objects inside the block is undone at its end."""
    new = Session(_HOOKS, parameters, fixed)
    outer_session, outer_heap = session.ACTIVE.set(new), heap.ACTIVE.set(heap.Heap(new.tree))
    try:
        with np.errstate(all="ignore"):
            yield new
    finally:
        new.tree.close()
        session.ACTIVE.reset(outer_session)
        heap.ACTIVE.reset(outer_heap)


def run(function: Function, args: Sequence[Value]) -> Value:
    session.session().begin_call()
    try:
        result = calls.call(function, args, {})
    except RecursionError:
        raise calls.too_deep() from None
    session.session().end_call()
    return result


def note_homes(field: Field, value: object, home: int, is_copy: bool = False) -> None:
    is_copy |= field.is_copy
    if field.size:
        heap.heap().parts[id(heap.owner_of(value))] = value, field.path, is_copy
    if isinstance(field, Container):
        session.session().homes[id(value)] = home
        for child, part in zip(field.children.values(), field.parts(value), strict=True):
            note_homes(child, part, id(value), is_copy)


def adopt(field: Field, value: object) -> None:
    """Take an argument as this call's own, so that writes to it do not outlive the call."""
    for inner, part in field.paired(value):
        session.session().tree.created(heap.owner_of(part) if inner.size else None)
