"""Streaming an ensemble's result to a Zarr store."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bridge import memory
from bridge.engines.interface import CODE, DType
from bridge.ensemble.tally import Tally
from bridge.errors import BridgeTypeError, BridgeValueError, describe, require
from bridge.results import labelled
from bridge.solving.study import SharedTimes, Study

if TYPE_CHECKING:
    import xarray

CHUNK_BYTES = 2**24  # few enough files for a large store, and little to read for one value


def write_store(study: Study, given: str | os.PathLike[str], overwrite: bool) -> xarray.Dataset:
    """The store is built beside its place, and moved there only when it is whole."""
    open_zarr = require("xarray", "data").open_zarr
    require("zarr", "data")
    path = _checked(given, overwrite)
    staging = Path(tempfile.mkdtemp(dir=path.parent, prefix=f".{path.name}.unfinished-"))
    try:
        _write(study, staging / "new")
    except BaseException:
        shutil.rmtree(staging)
        raise
    try:
        _checked(given, overwrite)
    except BridgeValueError as error:
        raise BridgeValueError(f"{error} The new result is in {staging / 'new'}.") from None
    if path.exists():
        path.rename(staging / "old")
    (staging / "new").rename(path)
    shutil.rmtree(staging)
    return open_zarr(path, chunks=None, consolidated=False)


def _checked(given: str | os.PathLike[str], overwrite: bool) -> Path:
    if not isinstance(given, str | os.PathLike) or "://" in str(given):
        raise BridgeTypeError(f"store must be a local path; got {describe(given)}.")
    path = Path(given).expanduser().resolve()
    if not path.parent.is_dir():
        raise BridgeValueError(f"store must be in a folder that exists; {path.parent} does not.")
    if path.exists() and not overwrite:
        raise BridgeValueError(f"{path} exists. Choose another store, or pass overwrite=True.")
    if path.exists() and not any((path / name).is_file() for name in ("zarr.json", ".zgroup")):
        raise BridgeValueError(f"overwrite=True replaces only a Zarr store, and {path} is not one.")
    return path


def _write(study: Study, path: Path) -> None:
    import zarr

    count, shared = study.source.count, SharedTimes("A store")
    leading = labelled.leading(study.source.axes, count)
    sizes = tuple(leading.values())
    arrays: dict[str, zarr.Array] = {}

    def create(
        name: str, dims: tuple[str, ...], shape: tuple[int, ...], dtype: DType
    ) -> zarr.Array:
        chunks = _chunks(shape, np.dtype(dtype).itemsize)
        return zarr.create_array(
            str(path / name), shape=shape, dtype=dtype, chunks=chunks, dimension_names=dims
        )

    for numbers, run in study.stream(range(count)):
        shared.check(study.plan.request, run.batch)
        study.tally.add(Tally.of(run.result.counts[:, CODE], numbers))
        variables = labelled.variables(run)
        if not arrays:
            for name, values in labelled.coordinates(run, study.source.axes).items():
                create(name, (name,), values.shape, values.dtype)[:] = values
            arrays = {
                name: create(name, (*leading, *dims), (*sizes, *values.shape[1:]), values.dtype)
                for name, (dims, values) in variables.items()
            }
            _check_disk(path, sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays.values()))
        for box, part, shape in _boxes(sizes, numbers[0], numbers[-1] + 1):
            for name, (_, values) in variables.items():
                arrays[name][box] = values[part].reshape(*shape, *values.shape[1:])
    # Last, since without this no library takes the folder for a group.
    zarr.create_group(str(path), attributes=labelled.attributes())


def _check_disk(path: Path, needed: int) -> None:
    free = shutil.disk_usage(path).free
    if needed > 2 * free:
        raise BridgeValueError(
            f"The store would hold {memory.size(needed)}, "
            f"and its disk has {memory.size(free)} free."
        )


def _chunks(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Whole along the last axes, as far as CHUNK_BYTES allows."""
    room, chunks = CHUNK_BYTES // itemsize, []
    for size in reversed(shape):
        chunks.append(max(min(size, room), 1))
        room //= max(size, 1)
    return tuple(reversed(chunks))


def _boxes(
    sizes: tuple[int, ...], start: int, stop: int
) -> Iterator[tuple[tuple[int | slice, ...], slice, tuple[int, ...]]]:
    """A flat range of an array as boxes: each one's index, its part of the range, and its shape."""
    at = start
    while at < stop:
        index = tuple(map(int, np.unravel_index(at, sizes)))
        for axis in range(len(sizes)):
            inner = math.prod(sizes[axis + 1 :])
            if not at % inner and inner <= stop - at:
                break
        count = min((stop - at) // inner, sizes[axis] - index[axis])
        box: tuple[int | slice, ...] = (*index[:axis], slice(index[axis], index[axis] + count))
        yield box, slice(at - start, at - start + count * inner), (count, *sizes[axis + 1 :])
        at += count * inner
