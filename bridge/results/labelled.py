"""Results with named dimensions, for xarray, Zarr and pandas."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.interface import CODE, OVER_TIME, Array
from bridge.errors import require
from bridge.problems.grids import Axis, columns
from bridge.problems.layout import Layout
from bridge.results import FORMAT
from bridge.results.run import Run
from bridge.structure import to_numpy

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import Dataset

_TAKEN = {"t", "time", "u", "final", "t_final", "retcode", "state", "saved", "g", *OVER_TIME}


def _dims(stem: str, count: int) -> tuple[str, ...]:
    return (stem,) if count == 1 else tuple(f"{stem}_{axis}" for axis in range(count))


def state_dims(layout: Layout) -> tuple[str, ...]:
    if layout.columns is None:
        return _dims("state", len(layout.state.shape))
    return _dims("saved", not layout.scalar)


def _name(axis: Axis) -> str:
    """As a dimension. In a store it is also a folder's name."""
    name = re.sub(r"[/\\]|^\.|^zarr\.json$|^__", "_", axis.name) or "_"
    return f"{axis.place[0]}.{name}" if name in _TAKEN else name


def leading(axes: Sequence[Axis], count: int) -> dict[str, int]:
    return {_name(axis): len(axis.values) for axis in axes} or {"trajectory": count}


def attributes() -> dict[str, str | int]:
    codes = ", ".join(f"{code.value}: {code}" for code in ReturnCode)
    return {"retcodes": codes, "bridge_format": FORMAT}


def variables(
    run: Run, saved: Array | None = None, time: str = "t"
) -> dict[str, tuple[tuple[str, ...], Array]]:
    """Arrays with a row per trajectory, and the names of their other dimensions."""
    result, whole = run.result, Layout(run.layout.state)
    saved = run.layout.view(result.saved) if saved is None else saved
    found = {
        "u": (("time" if run.at_events else time, *state_dims(run.layout)), saved),
        "final": (state_dims(whole), whole.view(result.final)),
        "t_final": ((), result.t_final),
        "retcode": ((), result.counts[:, CODE].astype(np.int8)),
    }
    if run.at_events:
        found["t"] = ("time",), result.kept[..., 0]
    elif run.kept:
        dims = _dims("g", len(run.kept.shape))
        found |= {
            name: (dims, run.kept.view(result.kept[:, k])) for k, name in enumerate(OVER_TIME)
        }
    return {name: (dims, to_numpy(values)) for name, (dims, values) in found.items()}


def coordinates(run: Run, axes: Sequence[Axis]) -> dict[str, Array]:
    """Of the axes, and of the times if the first trajectory's are everyone's."""
    found = {_name(axis): axis.values for axis in axes}
    return found if run.at_events else {**found, "t": np.array(run.times(slice(1))[0])}


def dataset(run: Run, axes: Sequence[Axis], t: Array, saved: Array) -> Dataset:
    outer, shared = leading(axes, len(saved)), t.ndim == 1 and not run.at_events
    found = variables(run, saved, "t" if shared else "time")
    if not shared:
        found["t"] = ("time",), np.broadcast_to(t, saved.shape[:2])
    data = {
        name: ((*outer, *dims), values.reshape(*outer.values(), *values.shape[1:]))
        for name, (dims, values) in found.items()
    }
    coords = {_name(axis): axis.values for axis in axes} | ({"t": t} if shared else {})
    return require("xarray", "data").Dataset(data, coords, attributes())


def table(layout: Layout, times: Array, rows: Array, levels: dict[str, Array]) -> DataFrame:
    """A row for each saved row, indexed by the levels and the time."""
    pandas = require("pandas", "data")
    values = to_numpy(layout.view(rows)).reshape(len(rows), -1)
    frame = pandas.DataFrame(values, columns=layout.names)
    index = [pandas.Index(x, name=name) for name, x in {**levels, "t": times}.items()]
    return frame.set_index(index)


def levels(axes: Sequence[Axis], lengths: Array) -> dict[str, Array]:
    values = columns(axes, range(len(lengths))) or [np.arange(len(lengths))]
    return {k: x.repeat(lengths) for k, x in zip(leading(axes, 0), values, strict=True)}
