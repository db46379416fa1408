"""Where chunks run: here, on every local GPU, or on a Dask cluster."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

from bridge.engines.builtin.targets import cuda
from bridge.problems.algorithms import EnsembleDistributed

T = TypeVar("T")
AHEAD = 3  # chunks in flight for each slot


class Workers:
    """The caller's own thread. `slots` is how many chunks run at once, or 0 for here."""

    slots = 0
    threads: int | None = None  # what each chunk may use

    def map(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        """The results in order. Only a few tasks exist at any time."""
        return (task() for task in tasks)


HERE = Workers()


class _Pool(Workers):
    def submit(self, task: Callable[[], T]) -> Future[T]:
        raise NotImplementedError

    def map(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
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


class _Dask(_Pool):
    """A chunk takes one of a worker's threads, and that worker's current GPU if it has one."""

    threads = 1

    def __init__(self, client: Any) -> None:
        self.client = client
        self.slots = max(sum(client.nthreads().values()), 1)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        return self.client.submit(task, pure=False)


class _LocalGPUs(_Pool):
    def __init__(self) -> None:
        self.slots = cuda.cupy().cuda.runtime.getDeviceCount()
        devices: SimpleQueue[int] = SimpleQueue()
        for device in range(self.slots):
            devices.put(device)
        self.pool = ThreadPoolExecutor(
            self.slots, initializer=lambda: cuda.cupy().cuda.Device(devices.get()).use()
        )

    def submit(self, task: Callable[[], T]) -> Future[T]:
        return self.pool.submit(task)


def workers_for(where: EnsembleDistributed | None) -> Workers:
    if where and where.client is not None:
        return _Dask(where.client)
    return _LocalGPUs() if where and not cuda.missing() else HERE
