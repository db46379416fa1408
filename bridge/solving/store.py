"""store=: a study is built in a hidden folder beside its place, and moved there when whole."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from bridge.errors import BridgeTypeError, BridgeValueError, describe, require
from bridge.solving.study import Study

if TYPE_CHECKING:
    import xarray

# Seconds. A study that is given up so soon was a slip, and should not stand in the next one's way.
FALSE_START = 2.0


def write_store(study: Study, given: str | os.PathLike[str], overwrite: bool) -> xarray.Dataset:
    require("xarray", "data")
    from bridge.results import stores  # which brings Zarr with it
    from bridge.solving.store_builder import Builder, clear

    path = _checked(given, overwrite)
    if path.exists() and not overwrite:
        if not (path / stores.JOURNAL).is_file():
            raise BridgeValueError(f"{path} exists. Choose another store, or pass overwrite=True.")
        Builder(study, path, path, overwrite).fill()
        return stores.open_folder(path)
    with locked(path) as staging:
        begun = (x for x in staging.glob("new-*") if (x / stores.JOURNAL).exists())
        folder = next(begun, staging / "new-")
        builder, began = Builder(study, path, folder, overwrite), time.monotonic()
        try:
            builder.fill()
        except BaseException as error:
            slip = time.monotonic() - began < FALSE_START and not isinstance(error, OSError)
            if builder.fresh and (slip or not builder.done):
                clear(staging)
            elif builder.done:
                error.add_note(
                    f"{builder.done:,} of {study.source.count:,} trajectories are kept in "
                    f"{staging}. The same call goes on from there."
                )
            raise
        if path.exists():
            if not overwrite:
                raise BridgeValueError(
                    f"{path} has appeared since the solve began. Move it away, and call again."
                )
            shutil.rmtree(staging / "old", ignore_errors=True)
            _checked(given, overwrite).rename(staging / "old")
        builder.folder.rename(path)
        clear(staging)
        return stores.open_folder(path)


def _checked(given: str | os.PathLike[str], overwrite: bool) -> Path:
    if not isinstance(given, str | os.PathLike) or "://" in str(given):
        raise BridgeTypeError(f"store must be a local path; got {describe(given)}.")
    path = Path(given).expanduser().resolve()
    if not path.parent.is_dir():
        raise BridgeValueError(f"store must be in a folder that exists; {path.parent} does not.")
    is_store = any((path / name).is_file() for name in ("zarr.json", ".zgroup"))
    if overwrite and path.exists() and not is_store:
        raise BridgeValueError(f"overwrite=True replaces only a Zarr store, and {path} is not one.")
    return path


@contextmanager
def locked(path: Path) -> Iterator[Path]:
    """The hidden folder, for this process alone. It stays only if it holds something."""
    from filelock import FileLock, Timeout

    staging = path.with_name(f".{path.name}.unfinished")
    lock = FileLock(staging / "lock", timeout=0)
    try:
        lock.acquire()
        yield staging
    except Timeout:
        raise BridgeValueError(f"Another solve is writing {path} just now.") from None
    finally:
        with suppress(OSError):  # as where another solve has it
            lock.acquire()  # Ctrl-C may have come halfway through the first try.
            spent = os.listdir(staging) == ["lock"]
            lock.release(force=True)
            if spent:
                (staging / "lock").unlink(missing_ok=True)
                staging.rmdir()
