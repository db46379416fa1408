"""Telling whether a trace still holds, at a fraction of the cost of making it again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from bridge.structure import Structure
from bridge.structure.fields import Container, Field, Setting
from bridge.tracing.reach import Reach

_WATCHES: ContextVar[tuple[Reach, ...]] = ContextVar("watches", default=())


@contextmanager
def watching() -> Iterator[Reach]:
    """Watch what is traced inside the block."""
    token = _WATCHES.set((*_WATCHES.get(), watch := Reach()))
    try:
        yield watch
    finally:
        _WATCHES.reset(token)


def notify(function: object, arguments: Sequence[Field]) -> None:
    """Call before tracing: the function may itself change what it has read."""
    for watch in _WATCHES.get():
        reach_of([function], arguments, watch)


def reach_of(
    functions: Sequence[object], arguments: Sequence[Field], reach: Reach | None = None
) -> Reach | None:
    """The code in `arguments` counts too, since the functions may hand their objects to it."""
    reach, fields = reach or Reach(), [x for root in arguments for x in root.within()]
    classes = [x.cls for x in fields if isinstance(x, Container)]
    factories = [getattr(x, "default_factory", None) for x in fields]
    reach.include(*functions, *settings_in(*arguments), *factories, classes=classes)
    return reach if reach.guards.complete else None


def settings_in(*roots: Field) -> list[object]:
    return [x.value for root in roots for x in root.within() if isinstance(x, Setting)]


def watch_settings(parameters: Structure) -> Callable[[], bool] | None:
    """Tells whether the objects in p that are compiled in, such as tables, are as they are now.

    It looks at their contents only, and passes over what it cannot look into.
    """
    (reach := Reach(data_only=True)).include(*settings_in(parameters.root))
    return reach.unchanged if len(reach.guards) else None
