"""What a solve on a GPU makes there, and what it leaves there."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bridge.engines.builtin.engine import BuiltinRunner
from bridge.engines.builtin.targets import cuda, pinned
from bridge.engines.interface import Array, Batch, Request, Result, Runner, spread
from bridge.ensemble.columns import Columns, assembled, grid_columns
from bridge.ensemble.sources import GridSource
from bridge.errors import BridgeError
from bridge.solving.plan import Plan
from bridge.structure import to_numpy


def is_gpu(runner: Runner) -> bool:
    """Whether it takes arrays that are on a GPU."""
    return isinstance(runner, BuiltinRunner) and isinstance(runner.target, cuda.CUDATarget)


def batch_on_gpu(plan: Plan, source: GridSource | Columns, numbers: range, first: Batch) -> Batch:
    """Rows that lie whole in pinned memory stay there, to cross while kernels run."""
    cp, model, options = cuda.cupy(), plan.base.model, plan.request.options
    if isinstance(source, Columns):
        rows = assembled(cp, first, source.part(numbers))
    elif model.table_points or any(("p", k) == x.place for k in model.frozen for x in source.axes):
        return plan.batch(source.take(numbers))  # whose values must be checked
    else:
        rows = assembled(cp, first, grid_columns(source, numbers))
    if "u0" in rows and options.default_abstol:
        rows["u0"] = u0 = cp.asarray(rows["u0"]) if plan.abstol is None else to_numpy(rows["u0"])
        rows["abstol"] = plan.abstols(u0)
    if plan.request.noise:
        rows["numbers"] = cp.arange(numbers.start, numbers.stop)
    return Batch(**{name: spread(x[:1], len(numbers)) for name, x in vars(first).items()} | rows)


def empty_result(request: Request, count: int, saves: int, on_device: bool) -> Result:
    """For a GPU. What was not asked for is on the device, and the rest in pinned memory."""
    saving, result = request.options.saving, Result.empty(request, count, saves)
    left = [] if saving.ragged else ["t_final", "counts"]
    if on_device:
        left += ["final", "saved"]
    elif saves and not (saving.grid or request.keep):
        left += ["saved"]  # rows at the two ends, which repeat u0 and the final state
    cp = cuda.cupy()
    for name in ("final", "t_final", "counts", "saved", "kept"):
        like, empty = getattr(result, name), cp.empty if name in left else partial(pinned.empty, cp)
        setattr(result, name, empty(like.shape, like.dtype))
    return result


def deferred(result: Result, codes: list[Array]) -> Result:
    """`codes` are those of its chunks, and a broadcast view where all succeeded."""
    if not cuda.on_gpu(result.counts):
        return result
    mixed = any(x.strides[0] for x in codes)
    known = np.concatenate(codes) if mixed else spread(codes[0][:1], len(result.final))
    return Deferred(**vars(replace(result, known_codes=known)))


@dataclass
class Deferred(Result):
    """What was not asked for comes from the GPU when it is first read."""

    def __post_init__(self) -> None:
        rows = ["saved"] * (cuda.on_gpu(self.saved) and not cuda.on_gpu(self.final))
        self._left = {name: vars(self).pop(name) for name in ("t_final", "counts", *rows)}
        _waiting[id(self)] = self

    def __getattr__(self, name: str) -> Array:
        if (array := vars(self).get("_left", {}).get(name)) is None:
            raise AttributeError(name)
        with cuda.reported():
            if cuda.on_gpu(array):  # unless another thread has just fetched it
                array = array.get(out=pinned.empty(cuda.cupy(), array.shape, array.dtype))
        vars(self)[name] = self._left[name] = array
        return array

    def __reduce__(self) -> tuple[object, ...]:
        return Result, self._arrays()


_waiting: weakref.WeakValueDictionary[int, Deferred] = weakref.WeakValueDictionary()


def _fetch_all() -> None:
    """A forked child cannot reach the GPU."""
    for result in list(_waiting.values()):
        with suppress(BridgeError):
            result._arrays()


if os.name == "posix":
    os.register_at_fork(before=_fetch_all)
