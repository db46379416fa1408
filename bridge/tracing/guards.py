"""Readings that are taken once, and compared with fresh ones later."""

from __future__ import annotations

from collections.abc import Callable
from operator import call, eq, is_
from typing import TypeVar

T = TypeVar("T")


class Guards:
    """The readers are built-in callables where possible, so that `hold` runs no Python code."""

    def __init__(self) -> None:
        self.complete = True
        self._identical: tuple[list[Callable[[], object]], list[object]] = [], []
        self._equal: tuple[list[Callable[[], object]], list[object]] = [], []

    def same(self, read: Callable[[], T], *, by_value: bool = False) -> T:
        """What `read` gives now. From here on it must give this very object, or an equal one."""
        readers, readings = self._equal if by_value else self._identical
        readings.append(value := read())
        readers.append(read)
        return value

    def give_up(self) -> None:
        self.complete, self._identical, self._equal = False, ([], []), ([], [])

    def hold(self) -> bool:
        (readers, objects), (copiers, copies) = self._identical, self._equal
        try:
            return (
                self.complete
                and all(map(is_, map(call, readers), objects))
                and (not copies or all(map(eq, map(call, copiers), copies)))
            )
        except Exception:  # Such as a closure's variable that has been deleted.
            return False

    def __len__(self) -> int:
        return len(self._identical[0]) + len(self._equal[0])
