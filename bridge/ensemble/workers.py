"""Where chunks run, on this machine: on the calling thread, or on every GPU."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from operator import call
from typing import TypeVar

from bridge.engines.builtin.targets import cuda
from bridge.problems.algorithms import EnsembleDistributed

T = TypeVar("T")
AHEAD = 3  # chunks in flight for each slot


@dataclass(frozen=True)
class Workers:
    """`pool` runs a task in one of `slots`. With no slots, tasks run on the caller's thread."""

    pool: Executor | None = None
    slots: int = 0
    threads: int | None = None  # what each chunk may use
    backlog: bool = True  # whether results are few or small enough to wait on the workers

    def map(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        """The results in order. Only a few tasks exist at any time."""
        if self.pool is None:
            yield from map(call, tasks)
            return
        flying: deque[Future[T]] = deque()
        try:
            for task in tasks:
                flying.append(self.pool.submit(task))
                if len(flying) >= AHEAD * self.slots:
                    yield flying.popleft().result()
            while flying:
                yield flying.popleft().result()
        finally:
            for future in flying:
                future.cancel()


HERE = Workers()


def workers_for(where: EnsembleDistributed | None) -> Workers:
    if not where or cuda.missing():
        return HERE
    driver = cuda.cupy().cuda
    devices = list(range(slots := driver.runtime.getDeviceCount()))
    pool = ThreadPoolExecutor(slots, initializer=lambda: driver.Device(devices.pop(0)).use())
    return Workers(pool, slots)
