"""Pickles from before there was a format. They name the classes of that time, which are gone.

Each object is read into an `Old`, which only holds its attributes. A deep copy then turns the whole
into today's objects, since an `Old` reduces to format 1.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from bridge.codes import ReturnCode
from bridge.problems import grids
from bridge.problems.problems import remake
from bridge.storage.forms import FUNCTIONS, Fields, restore

_RENAMED = {
    "_restore": "Model",
    "Typed": "TracedProblem",
    "Progress": "Timing",
    "Snapshot": "Run",
    "Deferred": "Batch",
}
_DROPPED = {"ensemble", "threads", "cpu_offload", "_digest", "arguments"}


@cache
def stand_in(name: str) -> Any:
    """For what was called `name`, in any module of the package."""
    return {**FUNCTIONS, "remake": remake, "ReturnCode": ReturnCode}.get(name) or type(
        name, (Old,), {}
    )


class Old:
    def __init__(self, *arguments: object, **attributes: object) -> None:
        vars(self).update(attributes, arguments=arguments)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)  # a tuple for slots

    def _states_at(self) -> None:
        """Where sol(t) had been called on the Julia engine, a pickle refers to this method."""

    def __reduce__(self) -> tuple[Any, ...]:
        name = type(self).__name__
        fields = {k: x for k, x in _fields(name, self).items() if k not in _DROPPED}
        return restore, (1, _RENAMED.get(name, name), fields)


def _fields(name: str, old: Any) -> Fields:
    own = vars(old)
    match name:
        case "_restore":
            names = "states", "parameters", "rows", "outputs", "data", "frozen"
            return dict(zip(names, old.arguments, strict=True))
        case "Structure":
            return {"root": old.root}
        case "Partition":
            return {**own, "cls": None}
        case _ if name.endswith(("EProblem", "StateProblem", "JuliaAlgorithm")):
            return {key.lstrip("_"): value for key, value in own.items()}
        case "Progress":
            return {key: own.get(key, 0.0) for key in ("compiling", "running")}
        case "Batch":
            return {**own, "count": len(old.u0)}
        case "Deferred":
            return _grid_batch(old)
        case "Run" | "Snapshot":
            return _run(old)
        case "Trajectories":
            return {"run": old._run}
        case "Solution":
            return {"run": old._run, "index": old._row, **_ran(old)}
        case "EnsembleSolution":
            return {"run": old._run, "axes": old._axes, **_ran(old)}
        case "AcrossSolution":
            statistics = {"flat": list(old._flat.values()), "layout": old._layout}
            return {"t": old.t, "count": old.count, "tally": old.tally, **statistics, **_ran(old)}
        case "ReducedSolution":
            return {"u": old.u, "converged": old.converged, "tally": old.tally, **_ran(old)}
        case "OutputSolution":
            endings = {"result": old._result, "state": old._state}
            return {"u": old.u, "tally": old.tally, **endings, **_ran(old)}
    return own


def _ran(sol: Any) -> Fields:
    found = _where(sol._run.runner) if hasattr(sol, "_run") else {}
    return {key: getattr(sol, key, found.get(key)) for key in ("engine", "device", "timing")}


def _where(runner: Any) -> Fields:
    if inner := getattr(runner, "inner", None) or getattr(runner, "runners", [None])[0]:
        return _where(inner)
    if hasattr(runner, "target"):
        on_cpu = type(runner.target).__name__ == "CPUTarget"
        return {"engine": "builtin", "device": "cpu" if on_cpu else "cuda"}
    return {"engine": "julia", "device": getattr(runner, "device", "cpu")}


def _run(run: Any) -> Fields:
    if hasattr(run, "_frame"):
        # A repeated solve kept its arrays in one block of memory.
        arrays = {
            name: np.ndarray(shape, dtype, run._block, offset)
            for name, (shape, dtype, offset) in run._frame.places.items()
        }
        inputs = {name: arrays.pop(name) for name in ("u0", "p", "abstol")}
        run.batch = stand_in("Batch")(**vars(run._frame.like) | inputs)
        run.result = stand_in("Result")(**arrays, ragged=run._ragged)
    same = ("batch", "result", "layout", "parameters", "kept", "variants")
    job = {"request": run.job.request, "models": run.job.variants}
    return {**{name: getattr(run, name) for name in same}, **job, **_where(run.runner)}


def _grid_batch(old: Any) -> Fields:
    """A grid kept only its first member, and what makes the others."""
    from bridge.solving.tolerances import absolute

    count, rows, axes = len(old.numbers), dict(vars(old.first)), old.source.axes
    for name in {axis.place[0] for axis in axes}:
        rows[name] = rows[name].repeat(count, 0)
    for axis, values in zip(axes, grids.columns(axes, old.numbers), strict=True):
        rows[axis.place[0]][:, axis.place[1]] = values
    request, given = old.plan.request, old.plan.abstol
    rows["abstol"] = absolute(given, rows["u0"], steady=request.options.saving.steady)
    if request.noise:
        rows["numbers"] = np.array(old.numbers, np.int64)
    return {**rows, "count": count}
