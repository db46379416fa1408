"""Telling whether a trace still holds, at a fraction of the cost of making it again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from bridge.structure import Structure
from bridge.structure.fields import Container, Field, Setting
from bridge.tracing.reach import Reach, Unknowable

_WATCHES: ContextVar[tuple[Watch, ...]] = ContextVar("watches", default=())


class Watch:
    """Guards on everything that some functions can read, apart from the numbers passed to them.

    `unchanged()` says whether all of that is as it was before they ran. It is False where that
    cannot be told, as for a function that reads a file.
    """

    def __init__(self) -> None:
        self._reach = Reach()
        self.unchanged = self._reach.guards.hold

    def include(self, *values: object, classes: Iterable[type] = ()) -> None:
        """Watch these too, and whatever instances of the classes may use."""
        if self._reach.guards.complete:
            try:
                self._reach.extend(values, classes)
            except Unknowable:
                self._reach.guards.give_up()


@contextmanager
def watching() -> Iterator[Watch]:
    """Watch what is traced inside the block."""
    watch = Watch()
    token = _WATCHES.set((*_WATCHES.get(), watch))
    try:
        yield watch
    finally:
        _WATCHES.reset(token)


def notify(function: object, arguments: Sequence[Field]) -> None:
    """Call before tracing: the function may itself change what it has read."""
    for watch in _WATCHES.get():
        values, classes = compiled_in(arguments)
        watch.include(function, *values, classes=classes)


def compiled_in(arguments: Sequence[Field]) -> tuple[list[object], list[type]]:
    """What a trace takes from its arguments besides numbers: values, and containers' classes."""
    fields = _within(arguments)
    settings = [field.value for field in fields if isinstance(field, Setting)]
    factories = [getattr(field, "default_factory", None) for field in fields]
    return settings + factories, [field.cls for field in fields if isinstance(field, Container)]


def watch_settings(parameters: Structure) -> Callable[[], bool] | None:
    """Tells whether the objects in p that are compiled in, such as tables, are as they are now.

    It looks at their contents only, and passes over what it cannot look into.
    """
    reach = Reach(data_only=True)
    reach.extend(x.value for x in _within([parameters.root]) if isinstance(x, Setting))
    return reach.guards.hold if len(reach.guards) else None


def _within(roots: Iterable[Field]) -> list[Field]:
    fields = list(roots)
    for field in fields:
        if isinstance(field, Container):
            fields += field.children.values()
    return fields
