"""Where chunks run: here, on every local GPU, or on a Dask cluster."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import Any, TypeVar

from bridge.engines.builtin.targets import cuda
from bridge.problems.algorithms import EnsembleDistributed

T = TypeVar("T")
AHEAD = 3  # chunks in flight for each slot


@dataclass(frozen=True)
class Workers:
    """`submit` starts a task in one of `slots`. Without it, tasks run on the caller's thread."""

    submit: Callable[[Callable[[], Any]], Future[Any]] | None = None
    slots: int = 0
    threads: int | None = None  # what each chunk may use

    def map(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        """The results in order. Only a few tasks exist at any time."""
        if self.submit is None:
            yield from map(call, tasks)
            return
        flying: deque[Future[T]] = deque()
        try:
            for task in tasks:
                flying.append(self.submit(task))
                if len(flying) >= AHEAD * self.slots:
                    yield flying[0].result()
                    flying.popleft()
            while flying:
                yield flying[0].result()
                flying.popleft()
        finally:
            for future in flying:
                future.cancel()


HERE = Workers()


def workers_for(where: EnsembleDistributed | None) -> Workers:
    if where and (client := where.client) is not None:
        # A chunk takes one of a worker's threads, and that worker's current GPU if it has one.
        slots = max(sum(client.nthreads().values()), 1)
        return Workers(partial(client.submit, pure=False), slots, threads=1)
    if not where or cuda.missing():
        return HERE
    driver = cuda.cupy().cuda
    devices = list(range(slots := driver.runtime.getDeviceCount()))
    pool = ThreadPoolExecutor(slots, initializer=lambda: driver.Device(devices.pop(0)).use())
    return Workers(pool.submit, slots)
