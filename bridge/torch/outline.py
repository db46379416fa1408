"""A quick way to tell that a function is still the one that was recorded.

An outline lists a function's calls of torch's Python interface. They are fewer than the operations
beneath them, and far cheaper to watch. Where a recording has one path, takes no number out of a
tensor and reads the very tensors that the outline saw, an equal outline means an equal recording.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bridge.torch.operations import ITEM
from bridge.torch.record import Field, Recording, tensors_among

_PLAIN = {int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.Size}


class Outline(TorchFunctionMode):
    """`key` is None for a function that cannot be outlined. `inputs` are its outside tensors."""

    def __init__(self, func: Field, t: torch.Tensor, y: torch.Tensor) -> None:
        super().__init__()
        self.tensors = [t.clone(), y.detach().clone()]  # held, so that no id is used twice
        self.numbers = {id(x): k for k, x in enumerate(self.tensors)}
        self.inputs: list[torch.Tensor] = []
        self.calls: list[object] = []
        try:
            with torch.no_grad(), self:
                result = func(*self.tensors)
            self.add(result)
            self.key: tuple[object, ...] | None = tuple(self.calls)
        except Exception:  # A recording runs it again, and reports whatever is wrong.
            self.key = None

    def note(self, value: Any) -> None:
        for x in tensors_among([value]):
            self.numbers[id(x)] = len(self.tensors)
            self.tensors.append(x)

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self.calls += kind, value
        elif id(value) in self.numbers:
            self.calls.append(self.numbers[id(value)])
        elif isinstance(value, torch.Tensor):
            self.calls += "input", value.shape, value.dtype, value.requires_grad
            self.inputs.append(value)
            self.note(value)
        elif kind is slice:
            self.calls.append(kind)
            self.add((value.start, value.stop, value.step))
        elif kind is tuple or kind is list:
            self.calls += kind, len(value)
            for part in value:
                self.add(part)
        else:
            raise NotImplementedError  # it could change unseen

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls.append(func)
        self.add(args)
        if kwargs:
            self.add(list(kwargs.items()))
        result = func(*args, **(kwargs or {}))
        self.note(result)
        return result

    def order(self, recording: Recording) -> list[int] | None:
        """Where the recording's inputs are among these, if this outline can stand for it."""
        places = {id(x): k for k, x in enumerate(self.inputs)}
        steps = (step[0] for path in recording.paths for step in path.steps)
        if places.keys() != set(map(id, recording.inputs)) or {ITEM, "whole"} & set(steps):
            return None
        return [places[id(x)] for x in recording.inputs]
