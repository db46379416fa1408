"""Results with named dimensions, for xarray, Zarr and pandas."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.interface import CODE, OVER_TIME, Array, Kept, Result, distinct, spread
from bridge.errors import require
from bridge.problems.grids import Axis, columns
from bridge.problems.layout import Layout
from bridge.results import FORMAT
from bridge.results.compact import Compact
from bridge.results.inputs import MOST_SPLIT, all_equal, entries, places
from bridge.results.run import Run, Settings
from bridge.structure import Structure, to_numpy
from bridge.structure.fields import Keyed

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import Dataset

OUTPUTS = {"u", "t", "final", "t_final", "retcode", *OVER_TIME}
_TAKEN = {*OUTPUTS, "time", "state", "saved", "g", "attempt"}
Variable = tuple[tuple[str, ...], Array]  # the names of its dimensions, and its values


def _dims(stem: str, count: int) -> tuple[str, ...]:
    return (stem,) if count == 1 else tuple(f"{stem}_{axis}" for axis in range(count))


def state_dims(layout: Layout) -> tuple[str, ...]:
    if layout.columns is None:
        return _dims("state" if layout.shown is layout.state else "saved", len(layout.shown.shape))
    return _dims("saved", not layout.scalar)


def state_names(layout: Layout) -> list[str]:
    """Of the saved components: a dict's own keys, or else u[0] and so on."""
    state = layout.shown
    if not isinstance(state.root, Keyed):
        return layout.names
    names, slots = {}, np.arange(state.size)[None]
    for name, where, shape in places(state.root, "u"):
        for entry, slot in entries(name, slots[:, where].reshape(1, *shape)):
            names[slot.item()] = entry if entry == "u.t" else entry.removeprefix("u.")
    return [names[slot] for slot in layout.columns or range(state.size)]


def state_coordinates(layout: Layout, stem: str = "") -> dict[str, Variable]:
    """Only states with names have any, so that others are still selected by position."""
    if not isinstance(layout.shown.root, Keyed) or layout.scalar:
        return {}
    dim = stem or state_dims(layout)[0]
    return {dim: ((dim,), np.array(state_names(layout), object))}


def _name(short: str, prefix: str, taken: Collection[str]) -> str:
    """In a store it is also a folder's name."""
    name = re.sub(r"[/\\]|^\.|^zarr\.json$|^__", "_", short) or "_"
    while name in taken:
        name = f"{prefix}.{name}"
    return name


def leading(axes: Sequence[Axis], count: int) -> dict[str, int]:
    named = {_name(axis.name, axis.place[0], _TAKEN): len(axis.values) for axis in axes}
    return named or {"trajectory": count}


def attributes(attempts: Sequence[Mapping[str, object]]) -> Settings:
    """Only what netCDF takes too."""
    codes = ", ".join(f"{code.value}: {code}" for code in ReturnCode)
    first = {name: int(x) if type(x) is bool else x for name, x in attempts[0].items()}
    retries = {"retries": json.dumps(attempts[1:])} if attempts[1:] else {}
    return {**first, **retries, "retcodes": codes, "bridge_format": FORMAT}


def flat_outputs(result: Result, keep: Kept | None) -> dict[str, Array]:
    """As the engine gave them."""
    found = {"u": result.saved, "final": result.final, "t_final": result.t_final}
    if keep and keep.kind == "events":
        found["t"] = result.kept[..., 0]
    elif keep:
        found |= {name: result.kept[:, k] for k, name in enumerate(OVER_TIME)}
    found["retcode"] = result.counts[:, CODE].astype(np.int8)
    return {name: to_numpy(values) for name, values in found.items()}


def outputs(run: Run, time: str = "t") -> dict[str, Variable]:
    """Arrays with a row per trajectory, and the names of their other dimensions."""
    flat, whole = flat_outputs(run.result, run.job.request.keep), Layout(run.layout.state)
    views: dict[str, tuple[tuple[str, ...], Layout | Structure]] = {
        "u": (("time" if run.at_events else time, *state_dims(run.layout)), run.layout),
        "final": (state_dims(whole), whole),
    }
    if run.kept:
        views |= dict.fromkeys(OVER_TIME, (_dims("g", len(run.kept.shape)), run.kept))
    found = {name: (("time",) * (x.ndim - 1), x) for name, x in flat.items()}
    return found | {name: (dims, shape.view(flat[name])) for name, (dims, shape) in views.items()}


def _levels(run: Run, taken: Collection[str]) -> dict[str, Array]:
    return {_name(name, "index", taken): x for name, x in run.labels.levels.items()}


def coordinates(run: Run, axes: Sequence[Axis]) -> dict[str, Variable]:
    """The user's labels: of a grid's axes or a table's rows, and of the states."""
    found: dict[str, Variable] = {
        name: ((name,), axis.values) for name, axis in zip(leading(axes, 0), axes, strict=False)
    }
    levels = _levels(run, _TAKEN)
    if len(levels) == 1:
        levels["trajectory"] = next(iter(levels.values()))
    found |= {name: (("trajectory",), values) for name, values in levels.items()}
    found |= state_coordinates(Layout(run.layout.state)) | state_coordinates(run.layout)
    return found | (state_coordinates(Layout(run.kept), "g") if run.kept else {})


def inputs(run: Run, axes: Sequence[Axis], like: Structure | None = None) -> dict[str, Array]:
    """By their whole names. Each has a row per member, or one row that all share.

    Arrays are split into entries where they are short in `like`, the base problem's p.
    """
    plain = run.batch[:1] if axes else run.batch[:] if run.variants else Compact.of(run.batch)
    batch = plain.rest if isinstance(plain, Compact) else plain
    rows = {name: distinct(getattr(batch, name)) for name in ("p", "u0", "tspan")}
    if run.variants:
        rows["p"] = np.full_like(batch.p, np.nan)
        for variant in run.variants:
            own = np.ix_(variant.rows, variant.slots)
            rows["p"][own] = batch.p[own]
    for part, slot in (axis.place for axis in axes):
        rows[part] = np.where(np.arange(rows[part].size) == slot, np.nan, rows[part])
    roots = {"p": run.parameters.root, "u0": run.layout.state.root}
    usual = {name: shape for name, _, shape in places((like or run.parameters).root, "p")}
    found: dict[str, Array] = {}
    for part, root in roots.items():
        for name, where, shape in places(root, part):
            if not isinstance(where, slice):
                values = where[None].astype(batch.p.dtype)
            elif part == "p" and isinstance(plain, Compact):
                values = plain.p.columns(where)
            else:
                values = to_numpy(rows[part][:, where])
            values = values.reshape(len(values), *shape)
            whole = math.prod(usual.get(name, shape)) > MOST_SPLIT
            found |= {name: values} if whole else dict(entries(name, values))
    found |= dict(entries("tspan", rows["tspan"]))
    return {name: x for name, x in found.items() if not (axes and np.isnan(x).all())}


def names_taken(run: Run, axes: Sequence[Axis]) -> set[str]:
    states = state_names(run.layout) if isinstance(run.layout.shown.root, Keyed) else ()
    return {*_TAKEN, "trajectory", *leading(axes, 0), *run.labels.levels, *states}


def input_name(name: str, taken: Collection[str]) -> str:
    """A field of p goes by its own name, unless something else has that."""
    short = name.removeprefix("p.")
    free = short not in taken and not re.match(r"(u0|tspan)\b|p\.", short)
    return _name(short if free else name, "input", taken)


def input_dims(name: str, values: Array, own: bool) -> tuple[str, ...]:
    return ("trajectory",) * own + tuple(f"{name}_{axis}" for axis in range(values.ndim - 1))


def _varied(run: Run, axes: Sequence[Axis]) -> list[tuple[str, Array, bool]]:
    """The inputs as they are shown, and whether each member has its own."""
    taken = names_taken(run, axes)
    return [
        (input_name(name, taken), x, run.labels.has_column(name) or not all_equal(x, x[:1]))
        for name, x in inputs(run, axes).items()
    ]


def dataset(run: Run, axes: Sequence[Axis], t: Array, saved: Array) -> Dataset:
    outer, shared = leading(axes, len(saved)), t.ndim == 1 and not run.at_events
    found = outputs(run, "t" if shared else "time")
    found["u"] = found["u"][0], to_numpy(saved)
    coords = coordinates(run, axes)
    if shared:
        coords["t"] = ("t",), t
    else:
        found["t"] = ("time",), np.broadcast_to(t, saved.shape[:2])
    if run.history[1:]:
        found["attempt"] = (), run.attempts()
    data = {
        name: ((*outer, *dims), values.reshape(*outer.values(), *values.shape[1:]))
        for name, (dims, values) in found.items()
    }
    for name, values, own in _varied(run, axes):
        coords[name] = (
            input_dims(name, values, own),
            spread(values, len(saved)) if own else values[0],
        )
    return require("xarray", "data").Dataset(data, coords, attributes(run.settings()))


def members(run: Run, axes: Sequence[Axis]) -> DataFrame:
    """A row for each member, with the numbers that are its own."""
    pandas, count = require("pandas", "data"), len(run.batch)
    taken = {"t", *state_names(run.layout)}
    names = [
        _name(x, axis.place[0], taken) for x, axis in zip(leading(axes, 0), axes, strict=False)
    ]
    levels = dict(zip(names, columns(axes, range(count)), strict=True)) or _levels(run, taken)
    index = [pandas.Index(x, name=name) for name, x in levels.items()]
    own = {k: spread(x, count) for k, x, varies in _varied(run, axes) if varies and x.ndim == 1}
    frame = pandas.DataFrame(own, pandas.RangeIndex(count, name="trajectory"))
    return frame.set_index(index) if index else frame


def swept(run: Run, axes: Sequence[Axis]) -> tuple[str, Array]:
    """The name and the values of the one input that varies, or else the members' numbers."""
    numbers = range(len(run.batch))
    found = list(zip(leading(axes, 0), columns(axes, numbers), strict=False))
    found += [(k, x) for k, x, _ in _varied(run, axes) if x.ndim == 1 and (x != x[0]).any()]
    return found[0] if len(found) == 1 else ("trajectory", np.array(numbers))


def table(layout: Layout, times: Array, rows: Array, beside: DataFrame | None = None) -> DataFrame:
    """A row for each saved row, indexed as `beside` is, and then by time."""
    pandas = require("pandas", "data")
    values = to_numpy(layout.view(rows)).reshape(len(rows), -1)
    frame = pandas.DataFrame(values, None if beside is None else beside.index, state_names(layout))
    frame = frame if beside is None else pandas.concat([frame, beside], axis=1)
    return frame.set_index(pandas.Index(times, name="t"), append=beside is not None)
