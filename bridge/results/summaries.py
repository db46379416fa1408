"""The results of ensembles whose paths were not kept."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.interface import Array, Result
from bridge.errors import require
from bridge.problems.layout import Components, Layout
from bridge.results import display, labelled, plots
from bridge.results.ensembles import Endings
from bridge.structure import Structure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame
    from xarray import Dataset

STATISTICS = ("mean", "var", "min", "max")
Tally = dict[ReturnCode, int]


class AcrossSolution(display.Summarised):
    """From keep=AcrossTrajectories(): statistics shaped (time, *state), in Float64.

    `count` is (time,): the trajectories that did not fail, and had not terminated by then. `var`
    divides by `count - 1`. `tally` has the number of trajectories with each return code.
    """

    def __init__(
        self, t: Array, count: Array, flat: Sequence[Array], layout: Layout, tally: Tally
    ) -> None:
        self.t, self.count, self.tally = t, count, tally
        self._layout, self._flat = layout, dict(zip(STATISTICS, flat, strict=True))
        self.mean, self.var, self.min, self.max = map(layout.unflatten, flat)

    def _facts(self) -> dict[str, str]:
        kept = f"{', '.join(STATISTICS)} at {len(self.t):,} times"
        return {"return codes": display.codes(self.tally), "kept": kept}

    def to_xarray(self) -> Dataset:
        dims = ("t", *labelled.state_dims(self._layout))
        data = {name: (dims, self._layout.view(flat)) for name, flat in self._flat.items()}
        coords = {"t": self.t, **labelled.state_coordinates(self._layout)}
        return require("xarray", "data").Dataset(
            data | {"count": ("t", self.count)}, coords, labelled.attributes([self.settings])
        )

    def to_pandas(self) -> DataFrame:
        """A row for each time, and a column for each statistic and component."""
        pandas, names = require("pandas", "data"), labelled.state_names(self._layout)
        index = pandas.Index(self.t, name="t")
        tables = {name: pandas.DataFrame(flat, index, names) for name, flat in self._flat.items()}
        return pandas.concat(tables, axis=1)

    def plot(self, idxs: Components = None, *, ax: Axes | None = None, **style: object) -> Axes:
        """The mean, in a band of one standard deviation."""
        mean, spread = self._flat["mean"], np.sqrt(self._flat["var"])
        curves = mean - spread, mean, mean + spread
        return plots.band(self._layout, self.t, curves, "mean ± s.d.", idxs, ax, style)


class ReducedSolution(display.Summarised):
    """With a reduction: `u` is its last value, and `converged` says whether it stopped early."""

    def __init__(self, u: Any, converged: bool, tally: Tally) -> None:
        self.u, self.converged, self.tally = u, converged, tally

    def __len__(self) -> int:
        return len(self.u)

    def __getitem__(self, index: Any) -> Any:
        return self.u[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.u)

    def _facts(self) -> dict[str, str]:
        return {"return codes": display.codes(self.tally), "u": type(self.u).__name__}


class OutputSolution(ReducedSolution, Endings):
    """With an output_func alone: `u` is the list of its values."""

    def __init__(self, u: list[Any], tally: Tally, result: Result, state: Structure) -> None:
        super().__init__(u, False, tally)
        self._result, self._state = result, state
