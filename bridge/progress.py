"""The clock of a solve, and its progress bar."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Any

QUIET = 1.0  # seconds before a bar appears


class Progress:
    """`compiling` and `running` are seconds; the latter is all the rest of the call."""

    compiling = running = 0.0
    total = done = 0
    _bar: Any = None

    def __init__(self) -> None:
        self._start = perf_counter()

    def advance(self, count: int) -> None:
        self.done += count
        self.show(0)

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
        self.running = perf_counter() - self._start - self.compiling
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


def advance(count: int) -> None:
    """This many more trajectories are done."""
    if progress := _current.get():
        progress.advance(count)


def within_chunk(count: int) -> None:
    """For an engine: about this many trajectories of the present chunk are done."""
    if progress := _current.get():
        progress.show(count)


@contextmanager
def compiling() -> Iterator[None]:
    start = perf_counter()
    yield
    if progress := _current.get():
        progress.compiling += perf_counter() - start
