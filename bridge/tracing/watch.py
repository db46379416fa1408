"""Telling whether a trace still holds, at a fraction of the cost of making it again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from bridge.structure.fields import Container, Field, Setting
from bridge.tracing.guards import Guards
from bridge.tracing.reach import Reach, Unknowable

_WATCHES: ContextVar[tuple[Watch, ...]] = ContextVar("watches", default=())


class Watch:
    """Guards on everything that some functions can read, apart from the numbers passed to them.

    `unchanged()` says whether all of that is as it was before they ran. It is False where that
    cannot be told, as for a function that reads a file.

    `settings_unchanged()` looks only at the contents of the objects in their arguments, such as a
    DataFrame in `p`, and passes over what it cannot look into.
    """

    def __init__(self) -> None:
        self._everything, self._settings = Reach(Guards()), Reach(Guards(), data_only=True)
        self.unchanged = self._everything.guards.hold
        self.settings_unchanged = self._settings.guards.hold
        self.include_settings = self._settings.extend

    def include(self, *values: object, classes: Iterable[type] = ()) -> None:
        """Watch these too, and whatever instances of the classes may use."""
        if self._everything.guards.complete:
            try:
                self._everything.extend(values, classes)
            except Unknowable:
                self._everything.guards.give_up()


@contextmanager
def watching() -> Iterator[Watch]:
    """Watch what is traced inside the block.

    >>> with watching() as watch:
    ...     traced = trace(f, inputs, "f")
    >>> watch.unchanged()
    True
    """
    watch = Watch()
    token = _WATCHES.set((*_WATCHES.get(), watch))
    try:
        yield watch
    finally:
        _WATCHES.reset(token)


def notify(function: object, arguments: Iterable[Field]) -> None:
    """Call before tracing: the function may itself change what it has read."""
    if not _WATCHES.get():
        return
    fields = list(arguments)
    for field in fields:
        if isinstance(field, Container):
            fields += field.children.values()
    settings = [field.value for field in fields if isinstance(field, Setting)]
    factories = [getattr(field, "default_factory", None) for field in fields]
    classes = [field.cls for field in fields if isinstance(field, Container)]
    for watch in _WATCHES.get():
        watch.include(function, *settings, *filter(None, factories), classes=classes)
        watch.include_settings(settings)
