"""Running chunks on a Dask cluster, whose workers may come and go."""

from __future__ import annotations

import io
import pickle
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import cloudpickle
import distributed
import numpy as np

from bridge.engines.interface import Array, Batch, distinct, spread
from bridge.ensemble.sources import Source
from bridge.ensemble.workers import AHEAD, Workers
from bridge.graph.model import Model
from bridge.results.compact import Varied, differing
from bridge.solving.plan import Plan

T = TypeVar("T")
FEWEST_SLOTS = 32  # that a study is cut up for, since more workers may be on their way
# An adaptive cluster grows only if it sees work waiting. These bound what waits, in chunks and in
# the bytes of their inputs.
MOST_WAITING, MOST_WAITING_BYTES = 256, 2**25
LONG_ROW = 1024  # bytes
LOOK_AGAIN = 0.5  # seconds between counts of the workers, while a chunk takes long


@dataclass(frozen=True)
class Cluster(Workers):
    """A chunk takes one of a worker's threads, and that worker's current GPU if it has one."""

    sender: _Sender = field(kw_only=True)

    @classmethod
    def of(cls, client: distributed.Client) -> Cluster:
        return cls(slots=max(_threads(client), FEWEST_SLOTS), threads=1, sender=_Sender(client))

    def map(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        sender, client, due = self.sender, self.sender.client, iter(tasks)
        flying: deque[distributed.Future] = deque()
        sizes: deque[int] = deque()

        def has_room(threads: int) -> bool:
            if len(flying) < AHEAD * threads:
                return True
            small = len(flying) < MOST_WAITING and sum(sizes) < MOST_WAITING_BYTES
            return self.backlog and small and not flying[0].done()

        try:
            while True:
                threads = max(_threads(client), 1)
                while has_room(threads) and (task := next(due, None)):
                    future, size = sender.submit(task)
                    flying.append(future)
                    sizes.append(size)
                if not flying:
                    return
                with suppress(TimeoutError):
                    distributed.wait(flying[0], LOOK_AGAIN)
                if flying[0].done():
                    sizes.popleft()
                    yield flying.popleft().result()
        finally:
            if flying:
                client.cancel(list(flying))


def _threads(client: distributed.Client) -> int:
    return sum(client.nthreads().values())


class _Sender(cloudpickle.Pickler):
    """Sends what tasks have in common as a task of its own, which each worker then gets once.

    Scattered data would not do: it needs a worker to be there, and dies with it.
    """

    def __init__(self, client: distributed.Client) -> None:
        super().__init__(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.client, self.buffer = client, buffer
        self.common: list[distributed.Future] = []
        self.places: dict[int, tuple[int, int]] = {}  # by id: which of `common`, and where in it
        self.held: list[list[object]] = []  # so that no id is used again
        self.rows: dict[Hashable, Array] = {}

    def submit(self, task: Callable[[], object]) -> tuple[distributed.Future, int]:
        """Its future, and the bytes that it keeps in use."""
        self.new: list[object] = []
        self.needed: set[int] = set()
        self.size = 0
        self.dump(task)
        data = self.buffer.getvalue()
        self.buffer.seek(0)
        self.buffer.truncate()
        self.clear_memo()
        size = self.size + len(data)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            if self.new:
                self.held.append(self.new)
                load = partial(pickle.loads, cloudpickle.dumps(self.new))
                self.common.append(self.client.submit(load, pure=False))
            common = {k: self.common[k] for k in self.needed}
            return self.client.submit(partial(_chunk, data), common=common, pure=False), size

    def persistent_id(self, value: object) -> tuple[int, int] | None:
        if not isinstance(value, Model | Plan | Source | _Row):
            return None
        if id(value) not in self.places:
            self.places[id(value)] = len(self.common), len(self.new)
            self.new.append(value)
        self.needed.add(self.places[id(value)][0])
        return self.places[id(value)]

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Batch):
            return _batch, (vars(value) | {"p": self._varied(value.p)},)
        if type(value) is np.ndarray and value.ndim and len(row := distinct(value)) == 1:
            # Each row that is made common costs a task, so those that are short go along.
            if row.nbytes > LONG_ROW:
                return spread, (self._common_row(row), len(value))
            if len(value) > 1:
                return spread, (row.copy(), len(value))
        return super().reducer_override(value)

    def _common_row(self, row: Array) -> Array:
        return self.rows.setdefault((row.shape, row.dtype, row.tobytes()), row.copy().view(_Row))

    def _varied(self, p: Array) -> Varied:
        """Against the first member of the study."""
        self.size += distinct(p).nbytes
        first = self.rows.setdefault((p.shape[1], p.dtype), p[:1].copy().view(_Row))
        return Varied(first, slots := differing(p, first), p[:, slots])


class _Row(np.ndarray):
    """Marks an array as common."""


def _batch(fields: Mapping[str, Any]) -> Batch:
    p = fields["p"]
    rows = np.asarray(p.rows() if p.slots.size else p.first)
    rest = {name: np.asarray(x) for name, x in fields.items() if name != "p"}
    return Batch(p=spread(rows, len(p.values)), **rest)


def _chunk(data: bytes, common: Mapping[int, Sequence[object]]) -> object:
    class Reader(pickle.Unpickler):
        def persistent_load(self, place: tuple[int, int]) -> object:
            return common[place[0]][place[1]]

    return Reader(io.BytesIO(data)).load()()
