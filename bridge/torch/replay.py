"""A recording as graph nodes.

A traced tensor is a Float64 tensor of the numbers of its nodes. So views, indexing and writes in
place behave exactly as in torch. Tensors of integers and bools stay as they are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np
import torch
from torch._ops import OpOverload

from bridge.engines.interface import Array
from bridge.errors import TraceError
from bridge.graph import nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.nodes import Node, apply
from bridge.torch.operations import EACH, ITEM, MOVING, SHAPED, WHOLE, each, name_of, objects
from bridge.torch.record import Path, Recording, Ref, tensors_among

Tensors = torch.Tensor | Sequence[torch.Tensor]


def replay(recording: Recording, shape: Sequence[int]) -> list[Node]:
    """The entries of the result, over the inputs "t", "u" (y) and "p" (the outside tensors)."""
    starts = [0, *accumulate(x.numel() for x in recording.inputs)]
    result: list[Node] = []
    for path in recording.paths:
        machine = _Machine(shape, starts)
        own = machine.run(path)
        pairs = zip(own, result or own, strict=True)
        result = [apply("select", machine.condition, mine, other) for mine, other in pairs]
    return result


class Untranslated(TraceError):
    """Torch itself can still run the function."""


def _refuse(reason: str) -> NoReturn:
    raise TraceError(f"func cannot be compiled: {reason}.") from None


class _Machine:
    def __init__(self, shape: Sequence[int], starts: list[int]) -> None:
        self.shape, self.starts = tuple(shape), starts
        # Zero comes first, since torch pads with it.
        self.nodes, self.numbers = [nodes.ZERO], {nodes.ZERO: 0}
        u = objects(nodes.variables("u", math.prod(shape)), shape)
        self.tensors = [self.traced(objects([nodes.variable("t")], ())), self.traced(u)]
        self.condition = nodes.TRUE  # under which this path is taken

    def number(self, node: Node) -> int:
        if node not in self.numbers:
            self.numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self.numbers[node]

    def traced(self, entries: Array) -> torch.Tensor:
        numbers = [self.number(node) for node in entries.flat]
        return torch.tensor(numbers, dtype=torch.float64).reshape(entries.shape)

    def entries(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_floating_point():
            return _constants(value)
        return objects((self.nodes[int(k)] for k in value.reshape(-1).tolist()), value.shape)

    def decoded(self, value: Any) -> Any:
        if isinstance(value, Ref):
            return self.tensors[value.number]
        return list(map(self.decoded, value)) if isinstance(value, tuple) else value

    def run(self, path: Path) -> list[Node]:
        for operation, arguments, keywords, outcome in path.steps:
            if operation == "input":
                slots = range(self.starts[arguments], self.starts[arguments + 1])
                p = objects((nodes.variable("p", slot) for slot in slots), keywords)
                self.tensors.append(self.traced(p))
            elif operation == "whole":
                self.tensors.append(torch.tensor(arguments, dtype=keywords))
            elif operation is ITEM:
                self.read(self.entries(self.decoded(arguments[0])).item(), outcome)
            else:
                named = {name: self.decoded(value) for name, value in keywords}
                result = self.call(operation, self.decoded(arguments), named)
                self.tensors += [result] if isinstance(result, torch.Tensor) else result
        size = math.prod(self.shape)
        if path.result is None:
            return [nodes.const(math.nan)] * size
        flat = self.entries(self.decoded(path.result)).ravel()
        return [nodes.as_real(node) for node in np.broadcast_to(flat, size)]

    def read(self, node: Node, value: object) -> None:
        """Python took the value out of a tensor."""
        if isinstance(value, bool):
            self.condition = apply("and", self.condition, node if value else apply("not", node))
        elif slots_read([node], "u") or slots_read([node], "t"):
            _refuse(
                "it turns t or y into a Python number, with .item(), float() or the math module. "
                "Keep it a tensor, as in torch.sin(t)"
            )

    def call(self, operation: OpOverload, args: list[Any], keywords: dict[str, Any]) -> Tensors:
        name = name_of(operation)
        if torch.Tag.nondeterministic_seeded in operation.tags:
            _refuse(f"it draws random numbers ({operation}). For dropout, call .eval() first")
        if name in SHAPED or not _holds_traced([*args, *keywords.values()]):
            return self.plain(operation(*args, **keywords), blank="empty" in name)
        try:
            if name in MOVING:
                return self.move(operation, name, args, keywords)
            if name not in EACH and name not in WHOLE:
                raise NotImplementedError
            function = partial(each, EACH[name]) if name in EACH else WHOLE[name]
            named = {k: self.entries(x) for k, x in keywords.items()}
            made = function(*map(self.entries, args), **named)
        except TraceError:
            raise
        except (NotImplementedError, TypeError):
            reason = f"it uses {operation}, which has no translation in this form"
            raise Untranslated(f"func cannot be compiled: {reason}.") from None
        if isinstance(made, tuple):
            return [self.traced(x) for x in made]
        if not operation._schema.is_mutable:
            return self.traced(made)
        if not args[0].is_floating_point():
            _refuse(f"it writes computed values into a tensor of {args[0].dtype} ({operation})")
        return args[0].copy_(self.traced(made))

    def plain(self, result: Any, *, blank: bool) -> Any:
        """What torch computed from constants alone."""
        if isinstance(result, list | tuple):
            return [self.plain(x, blank=blank) for x in result]
        if not result.is_floating_point():
            return result
        return self.traced(_constants(result.fill_(math.nan) if blank else result))

    def move(
        self, operation: OpOverload, name: str, args: list[Any], keywords: dict[str, Any]
    ) -> Tensors:
        if name in ("index", "index_put", "index_select", "gather"):
            if _holds_traced(args[1:2] if name in ("index", "index_put") else args[2:3]):
                _refuse("it indexes with a computed mask or index. Use torch.where")
            if name == "index_put" and any(args[3:]):
                raise NotImplementedError
        if name in ("copy", "index_put") and not args[0].is_floating_point():
            raise NotImplementedError
        if name == "constant_pad_nd" and args[2:]:
            args[2] = self.number(nodes.const(args[2]))
        elif name in ("cat", "stack"):
            args[0] = [self.traced(self.entries(x)) for x in args[0]]
        elif name == "copy" and not args[1].is_floating_point():
            args[1] = self.traced(self.entries(args[1]))
        return operation(*args, **keywords)


def _constants(tensor: torch.Tensor) -> Array:
    return objects(map(nodes.const, tensor.reshape(-1).tolist()), tensor.shape)


def _holds_traced(values: list[Any]) -> bool:
    return any(x.is_floating_point() for x in tensors_among(values))
