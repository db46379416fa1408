"""Pictures of solutions. As in SciML, a list of `idxs` picks series and a tuple a portrait."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bridge.engines.interface import Array
from bridge.errors import BridgeValueError, describe, require
from bridge.problems.layout import Components, Layout
from bridge.structure import to_numpy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Style = Mapping[str, Any]  # keywords of matplotlib's plot
MOST_IN_LEGEND = 10


def _axes(projection: str | None = None) -> Axes:
    figure = require("matplotlib.pyplot", "plot").figure(layout="constrained")
    return figure.add_subplot(projection=projection)


def _series(layout: Layout, idxs: Components) -> list[tuple[int, str]]:
    """The column and the name of each real to draw."""
    have = list(layout.columns or range(layout.shown.size))
    wanted = layout.chosen("idxs", idxs).columns or have
    return [(have.index(slot), layout.slot_names[slot]) for slot in wanted]


def _plain(name: str) -> str:
    """A user's key is text, not TeX."""
    return name.replace("$", r"\$")


def series(
    layout: Layout, t: Array, rows: Array, idxs: Components, ax: Axes | None, style: Style
) -> Axes:
    chosen, ax = _series(layout, idxs), ax or _axes()
    for column, name in chosen:
        ax.plot(t, to_numpy(rows[:, column]), **{"label": _plain(name), **style})
    ax.set_xlabel("t")
    if len(chosen) == 1:
        ax.set_ylabel(_plain(name))
    elif len(chosen) <= MOST_IN_LEGEND:
        ax.legend()
    return ax


def portrait(
    layout: Layout, paths: Sequence[Array], idxs: Components, ax: Axes | None, style: Style
) -> Axes:
    chosen = _series(layout, idxs)
    if len(chosen) not in (2, 3):
        raise BridgeValueError(
            f"A phase portrait takes two or three real components; got idxs={describe(idxs)}."
        )
    ax = ax or _axes("3d" if len(chosen) == 3 else None)
    for rows in paths:
        ax.plot(*(to_numpy(rows[:, column]) for column, _ in chosen), **{"linewidth": 0.8, **style})
    ax.set(**{f"{axis}label": _plain(name) for axis, (_, name) in zip("xyz", chosen, strict=False)})
    return ax


def band(
    layout: Layout,
    t: Array,
    curves: Sequence[Array],
    title: str,
    idxs: Components,
    ax: Axes | None,
    style: Style,
) -> Axes:
    low, middle, high = curves
    ax, chosen = series(layout, t, middle, idxs, ax, style), _series(layout, idxs)
    for (k, _), line in zip(chosen, ax.lines[-len(chosen) :], strict=True):
        ax.fill_between(t, low[:, k], high[:, k], color=line.get_color(), alpha=0.25, linewidth=0)
    if len(chosen) <= MOST_IN_LEGEND:
        ax.legend(title=title)
    return ax
