"""Filling a store chunk by chunk, from wherever it was left.

No file holds members of two chunks, so any worker can write a chunk, and write it again. A journal
gains a line for each chunk that is on disk, in order.
"""

from __future__ import annotations

import json
import math
import os
import pickle
import shutil
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from zarr import Array as Stored

from bridge import memory
from bridge.engines.builtin.targets.cpu import cores
from bridge.engines.interface import CODE, Array, Result, spread
from bridge.ensemble.sources import Source
from bridge.ensemble.tally import Tally
from bridge.errors import BridgeValueError
from bridge.results import labelled, stores
from bridge.results.inputs import all_equal
from bridge.results.run import Failures, Run
from bridge.results.stores import JOURNAL
from bridge.solving import identity
from bridge.solving.chunks import Part, in_turn, slices, solve_into_memory
from bridge.solving.study import SharedTimes, Study

FILE_BYTES = 2**24  # few enough files for a large store, and little to read for one value
# A stop loses the chunk in hand, so a study has this many, if each can still keep its device busy.
# Each costs some milliseconds of Zarr's time.
FEWEST_CHUNKS, FEWEST_FOR_A_CORE, FEWEST_FOR_A_GPU = 12, 64, 2**17


@dataclass(frozen=True)
class _Place:
    """Where a chunk goes: a box of each array in a folder."""

    folder: Path
    box: tuple[slice, ...]

    def write(self, outputs: Mapping[str, Array]) -> None:
        for name, values in outputs.items():
            array = stores.writable(self.folder / name)
            rows = stores.as_stored(values, array, len(self.box))
            array[self.box] = rows.reshape(*(x.stop - x.start for x in self.box), *rows.shape[1:])


def _solve(part: Part, place: _Place | None) -> tuple[dict[str, Array], Tally, Array]:
    """The outputs that are still to be written, the tally, and the rows that failed."""
    result = solve_into_memory(part)[0]
    outputs = labelled.flat_outputs(result, part.request.keep)
    # A worker that does not share the caller's files sends the chunk back.
    if place and os.access(place.folder / JOURNAL, os.W_OK):
        place.write(outputs)
        outputs = {}
    return outputs, Tally.of(result.counts[:, CODE], part.numbers), np.flatnonzero(~result.success)


class Builder:
    """Brings `folder` up to date with the study. If that is `path` itself, it only compares."""

    def __init__(self, study: Study, path: Path, folder: Path, overwrite: bool) -> None:
        self.study, self.path, self.folder, self.overwrite = study, path, folder, overwrite
        self.source, self.times = study.source, SharedTimes("A store")
        self.leading = labelled.leading(self.source.axes, self.source.count)
        self.sizes = tuple(self.leading.values())
        self.call, self.done, self.fresh = identity.of_call(study), 0, False
        self.lines: list[bytes] = []
        self.chunk: tuple[int, ...] = ()  # the box of members that is solved at a time
        self.files: tuple[int, ...] = ()  # the box in a file of `u`
        with suppress(FileNotFoundError):
            self.lines = self.journal.read_bytes().split(b"\n")[:-1]  # the last may be cut short
        head = json.loads(self.lines[0]) if self.lines[1:] else {}
        if not (head and self._agrees(head["call"], self.call)):
            self.lines = []
            return
        self.files, self.chunk = tuple(head["files"]), tuple(head["chunk"])
        if head["seed"] is not None:
            study.reseed(head["seed"])

    @property
    def journal(self) -> Path:
        return self.folder / JOURNAL

    def _agrees(self, stored: dict[str, object], now: dict[str, object], more: str = "") -> bool:
        if (found := identity.differences(stored, now)) and not self.overwrite:
            state = "exists" if self.folder == self.path else "is unfinished"
            raise BridgeValueError(
                f"{self.path} {state}, from a call that differs in {found}.{more} Make that call "
                "again, choose another store, or pass overwrite=True to start afresh."
            )
        return not found

    def fill(self) -> None:
        """The caller's thread solves, or feeds the workers, while another one writes."""
        study, sent = self.study, deque[tuple[Part, Run]]()

        def missing() -> Iterator[slice]:
            for number, which in enumerate(self._slices(), 1):
                part, run_of = study.part(range(which.start, which.stop))
                self.times.check(part.request, part.batch)
                run = run_of(Result.empty(part.request, 1, part.request.saves(part.batch.grid)))
                if number == 1:
                    self.first, self.inputs = run, _Inputs(run, self.source, self.chunk)
                if self._is_done(number, which, run):
                    continue
                if number == 1:
                    disk.submit(self._begin, run).result()
                sent.append((part, run))
                yield which

        def task(which: slice) -> partial[tuple[dict[str, Array], Tally, Array]]:
            return partial(_solve, sent[-1][0], self._place(which) if study.workers.slots else None)

        # Zarr goes on writing behind a caller that Ctrl-C takes away, so it gets its own caller.
        with ThreadPoolExecutor(1) as disk:
            writing: Future[None] = disk.submit(lambda: None)
            for which, (outputs, tally, failed) in in_turn(missing(), task, study.workers):
                writing.result()
                writing = disk.submit(self._keep, which, sent.popleft()[1], outputs, failed)
                study.tally.add(tally)
                del outputs
            writing.result()
            if self.folder != self.path:
                disk.submit(self._finish).result()

    def _slices(self) -> Iterator[slice]:
        study, count = self.study, self.source.count
        if not self.chunk:
            size = study.chunk_size(count)
            if not study.batch_size:
                on_cpu = study.runner.device == "cpu"
                fewest = FEWEST_FOR_A_CORE * cores() if on_cpu else FEWEST_FOR_A_GPU
                size = min(size, max(-(-count // FEWEST_CHUNKS), fewest))
            each = study.saves * study.plan.request.width * study.plan.request.dtype.itemsize
            self.files = _box(self.sizes, min(size, FILE_BYTES // max(each, 1)))
            steps = zip(_box(self.sizes, size), self.files, self.sizes, strict=True)
            self.chunk = tuple(x if x == whole else x - x % step for x, step, whole in steps)
        cut = max((k for k, x in enumerate(self.chunk) if x < self.sizes[k]), default=0)
        return slices(count, math.prod(self.chunk), math.prod(self.sizes[cut:]))

    def _place(self, which: slice) -> _Place:
        first, last = (np.unravel_index(at, self.sizes) for at in (which.start, which.stop - 1))
        box = tuple(slice(int(a), int(b) + 1) for a, b in zip(first, last, strict=True))
        return _Place(self.folder, box)

    def _marks(self, run: Run) -> dict[str, object]:
        return {} if self.source.from_arrays else identity.of_members(run, self.source)

    def _is_done(self, number: int, which: slice, run: Run) -> bool:
        """If not, the journal is cut back to the chunks before this one."""
        hint = " A prob_func that draws random numbers needs a seed." * (not self.source.axes)
        if self.lines[number:] and self._agrees(
            json.loads(self.lines[number]), self._marks(run), hint
        ):
            codes = stores.zarr.open_array(self.folder / "retcode", mode="r")
            numbers = range(which.start, which.stop)
            self.study.tally.add(Tally.of(np.ravel(codes[self._place(which).box]), numbers))
            self.inputs.add(which, run, None)
            self.done = which.stop
            return True
        if self.folder == self.path:
            raise BridgeValueError(f"{self.path} is damaged. Pass overwrite=True to solve again.")
        if self.lines:
            os.truncate(self.journal, sum(len(line) + 1 for line in self.lines[:number]))
            (self.folder / "zarr.json").unlink(missing_ok=True)
            self.lines = []
        return False

    def _begin(self, run: Run) -> None:
        clear(self.folder.parent)
        # Under a new name, since the workers of a killed call may still be writing to the old one.
        self.folder, self.fresh = self.folder.with_name(f"new-{uuid.uuid4().hex}"), True
        outputs = labelled.outputs(run)
        needed = self.source.count * sum(values.nbytes for _, values in outputs.values())
        if needed > 2 * (free := shutil.disk_usage(self.path.parent).free):
            raise BridgeValueError(
                f"The store would hold {memory.size(needed)}, "
                f"and its disk has {memory.size(free)} free."
            )
        for name, (dims, values) in outputs.items():
            shape = (*self.sizes, *values.shape[1:])
            chunk = self.files if name == "u" else self.chunk
            stores.create(self.folder / name, (*self.leading, *dims), shape, values.dtype, chunk)
        self.journal.parent.mkdir()
        seed = self.study.settings().get("seed")
        self._note({"call": self.call, "seed": seed, "chunk": self.chunk, "files": self.files})

    def _note(self, entry: Mapping[str, object]) -> None:
        with self.journal.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def _keep(self, which: slice, run: Run, outputs: Mapping[str, Array], failed: Array) -> None:
        self._place(which).write(outputs)
        self.inputs.add(which, run, self.folder)
        file = self.journal.with_name(f"failed-{which.start}.pickle")
        file.unlink(missing_ok=True)
        if failed.size:
            file.touch()  # It stays empty if a class or a function of the user's will not pickle.
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                file.write_bytes(pickle.dumps(Failures.of(run, failed, which.start)))
        self._note(self._marks(run))
        self.done = which.stop

    def _finish(self) -> None:
        """The labels, what all members share, and at last the file that makes it a Zarr group."""
        run, folder = self.first, self.folder
        assert self.times.times is not None
        coords = labelled.coordinates(run, self.source.axes)
        coords |= {} if run.at_events else {"t": (("t",), self.times.times)}
        for name, (dims, values) in coords.items():
            plain = values if values.dtype.kind in "biufmM" else values.astype(str).astype(object)
            chunk, shown = [min(len(plain), FILE_BYTES // 16)], None if dims == (name,) else name
            stores.create(folder / name, dims, plain.shape, plain.dtype, chunk, shown)[:] = plain
        names = [*coords, *self.inputs.finish(folder)]
        # A call that was killed, or overwritten in part, may have left more.
        for stray in [] if self.fresh else [*folder.rglob("*.partial"), *folder.iterdir()]:
            if stray.name not in (*names, *labelled.OUTPUTS):
                shutil.rmtree(stray) if stray.is_dir() else stray.unlink()
        attributes = labelled.attributes([self.study.settings()])
        attributes["coordinates"] = " ".join(x for x in names if len(x.split()) == 1)
        stores.zarr.create_group(folder, attributes=attributes, zarr_format=3)


class _Inputs:
    """An input gets a row for each member only once they differ in it."""

    def __init__(self, run: Run, source: Source, chunk: tuple[int, ...]) -> None:
        self.source, self.chunk, self.taken = source, chunk, labelled.names_taken(run, source.axes)
        self.first = {name: x[:1].copy() for name, x in self._of(run).items()}
        self.varied: dict[str, str] = {}  # with their folders
        self.used = set(map(str.casefold, self.taken))

    def _of(self, run: Run) -> dict[str, Array]:
        return labelled.inputs(run, self.source.axes, self.source.base.parameters)

    def _folder(self, name: str) -> str:
        """Some file systems take k and K for one name."""
        folder = labelled.input_name(name, self.taken)
        while folder.casefold() in self.used:
            folder += "_"
        self.used.add(folder.casefold())
        return folder

    def _create(self, name: str, path: Path, like: Array, own: bool) -> Stored:
        shown = labelled.input_name(name, self.taken)
        shape = (self.source.count,) * own + like.shape[1:]
        dims = labelled.input_dims(shown, like, own)
        return stores.create(path, dims, shape, like.dtype, self.chunk * own, shown)

    def add(self, which: slice, run: Run, store: Path | None) -> None:
        """With no `store`, these members are there already."""
        found = self._of(run)
        for name in {**self.first, **found, **self.varied}:
            values, first = found.get(name), self.first.get(name)
            if name not in self.varied:
                if all_equal(values, first) and not run.labels.has_column(name):
                    continue
                self.varied[name] = self._folder(name)
                if store:
                    like = found[name] if first is None else first
                    array = self._create(name, store / self.varied[name], like, own=True)
                    _put_padded(array, slice(0, which.start), first)
            if store:
                _put_padded(stores.writable(store / self.varied[name]), which, values)

    def finish(self, store: Path) -> list[str]:
        """Write those that all members share. It gives the folders of all."""
        shared = {name: self._folder(name) for name in self.first if name not in self.varied}
        for name, folder in shared.items():
            values = self.first[name]
            self._create(name, store / folder, values, own=False)[...] = values[0]
        return [*self.varied.values(), *shared.values()]


def _put_padded(array: Stored, which: slice, values: Array | None) -> None:
    """NaN stands for the entries that a member's list does not have."""
    if values is None:
        values = np.full((1, *array.shape[1:]), np.nan, array.dtype)
    elif values.shape[1:] > array.shape[1:]:
        array.resize((array.shape[0], *values.shape[1:]))
    elif values.shape[1:] < array.shape[1:]:
        values = np.pad(
            values, [(0, 0), (0, array.shape[1] - values.shape[1])], constant_values=np.nan
        )
    array[which] = spread(values, which.stop - which.start)


def _box(sizes: tuple[int, ...], room: int) -> tuple[int, ...]:
    """Whole along the last axes, as far as there is room for members."""
    found = []
    for size in reversed(sizes):
        found.append(max(min(size, room), 1))
        room //= size
    return tuple(reversed(found))


def clear(staging: Path) -> None:
    for folder in filter(Path.is_dir, staging.iterdir()):
        shutil.rmtree(folder, ignore_errors=True)
