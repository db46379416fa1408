"""Reading a Zarr store, and putting rows into one."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bridge.engines.interface import Array, DType
from bridge.errors import BridgeValueError, require
from bridge.results.labelled import OUTPUTS

if TYPE_CHECKING:
    from xarray import Dataset
    from zarr import Array as Stored
    from zarr.abc.buffer import Buffer

zarr, buffers = require("zarr", "data"), require("zarr.buffer", "data")
# Its time of change tells one state of a store from another. Users do not write to it, as they do
# to the group's when they add a variable.
STAMP = "retcode/zarr.json"
# What resuming and retrying need. Zarr warns of strangers in a group, but not in an array.
NOTES = "retcode/bridge"
EVERY_CHUNK = {"write_empty_chunks": True}  # so that one that is missing has been lost
JOURNAL = f"{NOTES}/journal"


class _Checked(zarr.storage.LocalStore):  # type: ignore[name-defined]
    """Raises where Zarr would give the values of another study, or make some up."""

    stamp: tuple[int, ...] | None = None
    whole = False  # whether it is of a format that leaves out no chunk

    def stamp_now(self) -> tuple[int, ...]:
        stamp = self.root / STAMP
        return ((found := stamp.stat()).st_ino, found.st_mtime_ns) if stamp.exists() else ()

    async def get(self, key: str, *how: Any, **named: Any) -> Buffer | None:
        value = await super().get(key, *how, **named)
        if self.stamp_now() != self.stamp:
            raise BridgeValueError(
                f"The store {self.root} has been replaced, changed or removed since this result "
                "was opened. de.load opens what is there now. To keep a result's values whatever "
                "becomes of its store, call its .load() first."
            )
        if value is None and key == "zarr.json" and (self.root / ".zattrs").is_file():
            # Format 1, with Zarr set to its own format 2, has a group of that around arrays of 3.
            attributes = json.loads((self.root / ".zattrs").read_text())
            group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
            return buffers.default_buffer_prototype().buffer.from_bytes(json.dumps(group).encode())
        name, _, rest = key.partition("/")
        if value is None and self.whole and name in OUTPUTS and rest.startswith("c/"):
            raise BridgeValueError(f"The store {self.root} is damaged: it lacks the chunk {key}.")
        return value


def open_folder(path: Path) -> Dataset:
    store = _Checked(path.resolve(), read_only=True)
    store.stamp = store.stamp_now()
    data = open_store(store)
    store.whole, data.encoding["source"] = data.attrs.get("bridge_format", 1) > 1, str(store.root)
    return data


def open_store(store: object, group: str | None = None) -> Dataset:
    data = require("xarray", "data").open_zarr(
        store, group=group, chunks=None, consolidated=False, zarr_format=3
    )
    # Of those whose folder has another name, or that xarray's list of coordinates cannot hold.
    names = {
        k: x.attrs.pop("bridge_name") for k, x in data.variables.items() if "bridge_name" in x.attrs
    }
    return data.set_coords(list(names)).rename_vars({k: x for k, x in names.items() if k != x})


def create(
    path: Path,
    dims: Sequence[str],
    shape: Sequence[int],
    dtype: DType,
    chunks: Sequence[int] = (),
    name: str | None = None,
) -> Stored:
    """`chunks` is for the first axes, and the others are whole. `name` is a coordinate's."""
    # On saved paths, LZ4 after a shuffle packs about as tightly as Zarr's default, far faster.
    codecs = zarr.codecs.BloscCodec(cname="lz4", clevel=1, shuffle="shuffle")
    return zarr.create_array(
        path,
        shape=tuple(shape),
        dtype=str if dtype.kind == "O" else dtype,
        chunks=tuple(max(size, 1) for size in (*chunks, *shape[len(chunks) :])),
        compressors=codecs,
        fill_value=np.nan if dtype.kind == "f" else None,
        dimension_names=dims,
        attributes={"bridge_name": name} if name and name.split() != [path.name] else {},
        config=EVERY_CHUNK,
        zarr_format=3,
        overwrite=True,
    )


def writable(path: Path) -> Stored:
    return zarr.open_array(path, mode="r+", zarr_format=3).with_config(EVERY_CHUNK)


def as_stored(values: Array, array: Stored, dimensions: int) -> Array:
    """An engine's rows, as the array has them after its first `dimensions`, complex or not."""
    values = np.ascontiguousarray(values).view(array.dtype)
    return values.reshape(len(values), *array.shape[dimensions:])


def put_members(path: Path, at: tuple[Array, ...], values: Array) -> None:
    """Replace some members of one chunk of a study. `at` has their indices along each axis."""
    array, box = writable(path), tuple(slice(int(x.min()), int(x.max()) + 1) for x in at)
    block = np.asarray(array[box])
    block[tuple(x - x.min() for x in at)] = as_stored(values, array, len(at))
    array[box] = block
