"""de.load."""

from __future__ import annotations

import copy
import os
import pickle
import zipfile
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe, require
from bridge.storage import unversioned
from bridge.storage.forms import Missing, check_format

if TYPE_CHECKING:
    from xarray import Dataset


class MissingFile(BridgeValueError, FileNotFoundError):
    """There is nothing at a path."""


def load(path: str | os.PathLike[str]) -> Any:
    """Open a stored result or problem, written by this version of bridge or by an earlier one.

    Like `pickle.load`, it can run code from the file: open only files that you trust.

    Parameters
    ----------
    path
        A pickle, or a Zarr store from `solve(..., store=)`, as a folder or zipped.

    Returns
    -------
    object
        What was pickled; for a store, an xarray Dataset that reads its values on demand.

    Examples
    --------
    >>> import pickle
    >>> from bridge import de
    >>> with open("decay.pickle", "wb") as file:
    ...     pickle.dump(de.solve(de.ODEProblem(lambda u, p, t: -u, 1.0, (0, 1))), file)
    >>> print(de.load("decay.pickle")(0.5).round(3))
    0.607
    """
    if not isinstance(path, str | os.PathLike):
        raise BridgeTypeError(f"load takes the path of a file or a store; got {describe(path)}.")
    path = Path(path).expanduser()
    if not path.exists():
        begun = path.with_name(f".{path.name}.unfinished").exists()
        hint = " Its study is unfinished: the same call of de.solve goes on with it." * begun
        raise MissingFile(f"{path} does not exist.{hint}")
    try:
        if path.is_dir():
            return _checked(_stores().open_folder(path))
        with path.open("rb") as file:
            if file.peek(2).startswith(b"PK"):
                return _open_zipped(path)
            reader = _Unpickler(file)
            loaded = reader.load()
            return copy.deepcopy(loaded) if reader.unversioned else loaded
    except (BridgeError, PermissionError) as error:
        error.add_note(f"While loading {path}.")
        raise
    except Exception as error:  # Damaged bytes can make pickle and Zarr raise anything.
        raise BridgeValueError(
            f"{path} is damaged, unfinished, or not a stored result or problem "
            f"({type(error).__name__}: {error})."
        ) from error


class _Unpickler(pickle.Unpickler):
    unversioned = False

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("bridge.") and module != "bridge.storage":
            self.unversioned = True
            return unversioned.stand_in(name)
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            return type(name, (Missing,), {"__module__": module})


def _open_zipped(path: Path) -> Dataset:
    with zipfile.ZipFile(path) as archive:
        # The archive holds the store's contents, or its folder.
        root = min((x for x in archive.namelist() if x.endswith("zarr.json")), key=len, default="")
    store = require("zarr.storage", "data").ZipStore(path, mode="r")
    return _checked(_stores().open_store(store, root.rpartition("/")[0] or None))


def _stores() -> ModuleType:
    return import_module("bridge.results.stores")  # which brings Zarr with it


def _checked(data: Dataset) -> Dataset:
    check_format(data.attrs.get("bridge_format", 1))
    if absent := {"u", "t", "final", "t_final", "retcode"} - data.variables.keys():
        raise LookupError(f"it lacks {', '.join(sorted(absent))}")
    return data
