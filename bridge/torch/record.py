"""Noting the operations in one call of a torch function.

Equal recordings are the same model. Floating-point tensors that come from outside, be they
parameters, buffers or globals, are not part of a recording: they are its inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from bridge.errors import BridgeTypeError, BridgeValueError, TraceError, describe
from bridge.torch.operations import ITEM, is_known

Field = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # func(t, y)
MOST_PATHS = 16  # each costs a call of func at every solve, and a kernel computes them all
CPU = torch.device("cpu")


class Ref(NamedTuple):
    """The tensor with this number: t is 0, y is 1, and the others follow as they appear."""

    number: int
    tag: str = "tensor"  # so that it differs from a shape


class Path(NamedTuple):
    """One way through the function's `if` statements.

    A step is (operation, arguments, keywords, result), where the result is a count of tensors or a
    Python number. ("input", k, shape, 1) and ("whole", values, dtype, 1) bring in outside tensors.
    """

    steps: tuple[tuple[Any, ...], ...]
    result: Ref | None  # None where it raises


@dataclass(frozen=True)
class Recording:
    paths: tuple[Path, ...]
    inputs: list[torch.Tensor]
    value: torch.Tensor  # of the call itself


def record(func: Field, t: torch.Tensor, y: torch.Tensor) -> Recording:
    """Calls `func` once for each outcome of its conditions on tensors. Gradients must be off."""
    paths, inputs, value = [], [], None  # type: ignore[var-annotated]
    pending: list[list[bool]] = [[]]
    while pending:
        forced = pending.pop()
        own_t, own_y = t.clone(), y.clone()
        recorder = _Recorder(own_t, own_y, inputs, forced)
        try:
            with recorder:
                result = func(own_t, own_y)
        except Exception as error:
            if recorder.natural or isinstance(error, TraceError):
                raise
            paths.append(Path(tuple(recorder.steps), None))
        else:
            check_result(result, y)
            ref = recorder.ref(result)
            paths.append(Path(tuple(recorder.steps), ref))
            value = result if recorder.natural else value
        taken = recorder.taken
        pending += [[*taken[:k], False] for k in range(len(forced), len(taken))]
        if len(paths) + len(pending) > MOST_PATHS:
            raise _too_many_paths()
    assert value is not None
    return Recording(tuple(paths), inputs, value)


def check_result(result: object, y: torch.Tensor) -> None:
    if not isinstance(result, torch.Tensor):
        raise BridgeTypeError(f"func must return a tensor, like y0; got {describe(result)}.")
    if result.shape != y.shape and result.numel() not in (1, y.numel()):
        raise BridgeValueError(
            f"func must return the shape of y0, {tuple(y.shape)}; got {tuple(result.shape)}."
        )


def _too_many_paths() -> TraceError:
    return TraceError(
        f"func cannot be compiled: its conditions on tensors give more than {MOST_PATHS} ways "
        "through it. Use torch.where."
    )


def tensors_among(values: list[Any]) -> list[torch.Tensor]:
    parts = (x for value in values for x in (value if type(value) in (list, tuple) else [value]))
    return [x for x in parts if isinstance(x, torch.Tensor)]


class Watcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch's compiler, which takes seconds


class _Recorder(Watcher):
    def __init__(
        self, t: torch.Tensor, y: torch.Tensor, inputs: list[torch.Tensor], forced: list[bool]
    ) -> None:
        super().__init__()
        self.inputs, self.forced = inputs, forced
        self.steps: list[tuple[Any, ...]] = []
        self.tensors = [t, y]  # held, so that no id is used twice
        self.refs = {id(t): Ref(0), id(y): Ref(1)}
        self.taken: list[bool] = []
        self.natural = True  # whether the conditions have had their true values
        self.elsewhere = False  # whether some tensor is not on the CPU

    def note(self, tensor: torch.Tensor) -> Ref:
        ref = self.refs[id(tensor)] = Ref(len(self.tensors))
        self.tensors.append(tensor)
        return ref

    def ref(self, tensor: torch.Tensor) -> Ref:
        known = self.refs.get(id(tensor))
        if known is not None:
            return known
        self.elsewhere |= not tensor.is_cpu
        if tensor.is_floating_point():
            place = next((k for k, x in enumerate(self.inputs) if x is tensor), len(self.inputs))
            self.inputs[place : place + 1] = [tensor]
            self.steps.append(("input", place, tensor.shape, 1))
        elif tensor.is_complex():
            raise TraceError("func cannot be compiled: it uses complex tensors.")
        else:
            self.steps.append(("whole", _frozen(tensor.tolist()), tensor.dtype, 1))
        return self.note(tensor)

    def encoded(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return self.ref(value)
        return tuple(map(self.encoded, value)) if isinstance(value, list | tuple) else value

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not is_known(func):
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        elif func is _COUNT and id(args[0]) not in self.refs and not args[0].is_floating_point():
            return func(*args, **kwargs)  # a counter of calls, as in BatchNorm, is no part of f
        arguments = self.encoded(args)
        keywords = tuple((k, self.encoded(x)) for k, x in kwargs.items() if k != "device")
        # The function runs on the CPU, so it makes no difference where each of its tensors is.
        if self.elsewhere:
            args, kwargs = _on_cpu(args), {k: _on_cpu(x) for k, x in kwargs.items()}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": CPU}
        result = outcome = func(*args, **kwargs)
        if isinstance(result, torch.Tensor | list | tuple):
            outcome = len([self.note(x) for x in tensors_among([result])])
        elif func is ITEM and isinstance(result, bool):
            result = outcome = self.decide(result)
        self.steps.append((func, arguments, keywords, outcome))
        return result

    def decide(self, truth: bool) -> bool:
        count = len(self.taken)
        if count >= MOST_PATHS:
            raise _too_many_paths()
        self.taken.append(self.forced[count] if count < len(self.forced) else True)
        self.natural &= self.taken[-1] == truth
        return self.taken[-1]


_COUNT = torch.ops.aten.add_.Tensor


def _frozen(values: object) -> object:
    return tuple(map(_frozen, values)) if isinstance(values, list) else values


def _on_cpu(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_on_cpu(x) for x in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value
