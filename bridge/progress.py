"""The clock of a solve, and its progress bar."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Any

QUIET = 1.0  # seconds before a bar appears


class Progress:
    compiling = 0.0  # seconds
    total = done = 0
    _bar: Any = None

    def __init__(self) -> None:
        self._start = perf_counter()

    def seconds(self) -> tuple[float, float]:
        """Spent so far in compiling, and in all the rest."""
        return self.compiling, perf_counter() - self._start - self.compiling

    def show(self, more: int) -> None:
        if not self.total or perf_counter() - self._start < QUIET:
            return
        done = min(self.done + more, self.total)
        if self._bar is None and done < self.total:
            from tqdm import tqdm

            # None hides it where stderr is no terminal, which a notebook's is not either.
            hidden = False if "ipykernel" in sys.modules else None
            self._bar = tqdm(
                total=self.total,
                initial=done,
                unit=" trajectories",
                unit_scale=True,
                leave=False,
                disable=hidden,
            )
        if self._bar is not None:
            self._bar.update(max(done - self._bar.n, 0))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


_current: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextmanager
def watched() -> Iterator[Progress]:
    progress = Progress()
    token = _current.set(progress)
    try:
        yield progress
    finally:
        _current.reset(token)
        progress.close()


def expect(total: int) -> None:
    """Show a bar for this many trajectories, if they take long."""
    if progress := _current.get():
        progress.total = total


def done() -> int:
    return progress.done if (progress := _current.get()) else 0


def reach(count: int) -> None:
    """This many trajectories are done."""
    if progress := _current.get():
        progress.done = count
        progress.show(0)


def within_chunk(count: int) -> None:
    """For an engine: about this many trajectories of the present chunk are done."""
    if progress := _current.get():
        progress.show(count)


@contextmanager
def uncollected() -> Iterator[None]:
    """Collection pauses: it finds no garbage in a graph, and takes a third of the time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def compiling() -> Iterator[None]:
    start = perf_counter()
    with uncollected():
        yield
    if progress := _current.get():
        progress.compiling += perf_counter() - start
