"""SciML's EnsembleAnalysis. A step `i` counts from 1; failed trajectories are left out.

`timestep_*` reads the i-th saved row, and `timepoint_*` the solution at a time. The `timeseries_*`
functions do so for all rows or for several times, and return an object with `t` and `u`.

Examples
--------
>>> from bridge import de
>>> prob = de.ODEProblem(lambda u, p, t: p, 0.0, (0, 1), 1.0)
>>> sol = de.solve(de.EnsembleProblem(prob, p=[1.0, 2.0, 6.0]))
>>> print(de.EnsembleAnalysis.timepoint_mean(sol, 0.5).round(6))
1.5
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bridge import checks
from bridge.engines.interface import Array
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.results.ensembles import EnsembleSolution

Statistic = Callable[..., Any]


@dataclass(frozen=True)
class Series:
    t: Array
    u: Array

    def __getitem__(self, index: int | slice) -> Array:
        return self.u[index]

    def __len__(self) -> int:
        return len(self.t)


def _checked(sim: EnsembleSolution) -> EnsembleSolution:
    if not isinstance(sim, EnsembleSolution):
        raise BridgeTypeError(
            "This takes the solution of an ensemble that kept its paths, with no output_func or "
            f"reduction; got {type(sim).__name__}."
        )
    return sim


def _shared_times(sim: EnsembleSolution) -> Array:
    if _checked(sim).t.ndim != 1:
        raise BridgeValueError(
            "The trajectories saved at different times, so their rows cannot be compared. Solve "
            "with saveat, or give the times to compare at."
        )
    return sim.t


def get_timestep(sim: EnsembleSolution, i: int) -> Array:
    """(trajectory, *state)."""
    count = len(_shared_times(sim))
    if i == 0 or checks.whole("i", i) > count:
        raise BridgeValueError(f"As in SciML, i counts from 1, here to {count}; got {describe(i)}.")
    return sim.array[sim.success, int(i) - 1]


def get_timepoint(sim: EnsembleSolution, t: ArrayLike) -> Array:
    """(trajectory, *state), or (trajectory, time, *state) for several times."""
    return _checked(sim)(t)[sim.success]


def componentwise_vectors_timestep(sim: EnsembleSolution, i: int) -> Array:
    """(*state, trajectory)."""
    return np.moveaxis(get_timestep(sim, i), 0, -1)


def componentwise_vectors_timepoint(sim: EnsembleSolution, t: ArrayLike) -> Array:
    return np.moveaxis(get_timepoint(sim, t), 0, -1)


def _over(statistic: Statistic, values: Array, *more: Any, **options: Any) -> Array:
    """Over the trajectories that are still running, in double precision; NaN if there is none."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return statistic(
            values.astype(np.result_type(values, np.float64)), *more, axis=0, **options
        )


def _mean(values: Array) -> Array:
    return _over(np.nanmean, values)


def _quantile(values: Array, q: ArrayLike = 0.5) -> Array:
    """Complex numbers have no order, so each of their parts has its own."""
    if values.dtype.kind == "c":
        return _quantile(values.real, q) + 1j * _quantile(values.imag, q)
    expected = "A quantile must lie between 0 and 1"
    if not ((levels := checks.reals(q, expected)) >= 0).all() or (levels > 1).any():
        raise BridgeValueError(f"{expected}; got {describe(q)}.")
    return _over(_sorted_quantile, values, levels)


def _sorted_quantile(values: Array, levels: Array, axis: int) -> Array:
    """`np.nanquantile`, which CuPy lacks, and which is slow. NaN sorts last."""
    ordered = np.sort(values, axis) if len(values) else np.full_like(values.sum(axis)[None], np.nan)
    last, found = np.maximum((ordered == ordered).sum(axis, keepdims=True) - 1, 0), []
    for place in (level * last for level in levels.ravel().tolist()):
        low, high = (
            np.take_along_axis(ordered, f(place).astype(int), axis) for f in (np.floor, np.ceil)
        )
        found.append(np.where(low == high, low, low + (high - low) * (place % 1)))
    return np.stack(found).reshape((*levels.shape, *values.shape[1:]))


def _meanvar(values: Array) -> tuple[Array, Array]:
    return _mean(values), _over(np.nanvar, values, ddof=1)


def _series(t: ArrayLike, found: Any) -> Any:
    if isinstance(found, tuple):
        return tuple(_series(t, x) for x in found)
    return Series(np.asarray(t), found)


def _family(statistic: Callable[[Array], object]) -> tuple[Statistic, ...]:
    def timestep(sim: EnsembleSolution, i: int) -> object:
        """The statistic over all trajectories, at the i-th saved row."""
        return statistic(get_timestep(sim, i))

    def timepoint(sim: EnsembleSolution, t: ArrayLike) -> object:
        """The statistic over all trajectories, at a time."""
        return statistic(get_timepoint(sim, t))

    def timeseries_steps(sim: EnsembleSolution) -> object:
        """The statistic over all trajectories, at every saved row."""
        return _series(_shared_times(sim), statistic(sim.array[sim.success]))

    def timeseries_point(sim: EnsembleSolution, ts: ArrayLike) -> object:
        """The statistic over all trajectories, at each of these times."""
        return _series(ts, timepoint(sim, ts))

    return timestep, timepoint, timeseries_steps, timeseries_point


timestep_mean, timepoint_mean, timeseries_steps_mean, timeseries_point_mean = _family(_mean)
timestep_median, timepoint_median, timeseries_steps_median, timeseries_point_median = _family(
    _quantile
)
timestep_meanvar, timepoint_meanvar, timeseries_steps_meanvar, timeseries_point_meanvar = _family(
    _meanvar
)


def timestep_quantile(sim: EnsembleSolution, q: ArrayLike, i: int) -> Array:
    return _quantile(get_timestep(sim, i), q)


def timepoint_quantile(sim: EnsembleSolution, q: ArrayLike, t: ArrayLike) -> Array:
    return _quantile(get_timepoint(sim, t), q)


def timeseries_steps_quantile(sim: EnsembleSolution, q: ArrayLike) -> Series:
    return Series(_shared_times(sim), _quantile(sim.array[sim.success], q))


def timeseries_point_quantile(sim: EnsembleSolution, q: ArrayLike, ts: ArrayLike) -> Series:
    return _series(ts, timepoint_quantile(sim, q, ts))


class EnsembleSummary:
    """The mean `u`, variance `v`, median `med` and quantiles `qlow` and `qhigh`, as Series.

    They are taken at the times `t`, or at the saved times.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.ODEProblem(lambda u, p, t: p, 0.0, (0, 1), 1.0)
    >>> sol = de.solve(de.EnsembleProblem(prob, p=[1.0, 2.0, 6.0]))
    >>> de.EnsembleSummary(sol, [0.5, 1]).med.u.round(6)
    array([1., 2.])
    """

    def __init__(
        self,
        sim: EnsembleSolution,
        t: ArrayLike | None = None,
        *,
        quantiles: tuple[float, float] = (0.05, 0.95),
    ) -> None:
        if np.shape(quantiles) != (2,):
            raise BridgeValueError(f"quantiles must be (low, high); got {describe(quantiles)}.")
        self.t = (
            _shared_times(sim) if t is None else np.atleast_1d(checks.reals(t, "t must be times"))
        )
        values = sim.array[sim.success] if t is None else get_timepoint(sim, self.t)
        self.num_monte = len(values)
        found = (*_meanvar(values), _quantile(values), *_quantile(values, quantiles))
        self.u, self.v, self.med, self.qlow, self.qhigh = _series(self.t, found)
