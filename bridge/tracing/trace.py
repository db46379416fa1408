"""Tracing by operator overloading."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.structure import Structure, state_structure


@dataclass(frozen=True)
class Input:
    name: str
    structure: Structure
    sample: np.ndarray


@dataclass(frozen=True)
class Traced:
    nodes: list[Node]
    structure: Structure
    frozen: dict[int, float]


def _binary(op: str, swap: bool = False) -> Any:
    def method(a: Any, b: Any) -> Any:
        if isinstance(b, np.ndarray):
            return NotImplemented
        pair = (a.node, getattr(b, "node", b))
        return Real(nodes.apply(op, *(pair[::-1] if swap else pair)))

    return method


class Real:
    def __init__(self, node: Node) -> None:
        self.node = node

    def __neg__(self) -> Real:
        return Real(-self.node)

    def __getattr__(self, op: str) -> Any:
        if op not in ("sin", "cos", "exp", "log", "sqrt", "tanh"):
            raise AttributeError(op)
        return lambda: Real(nodes.apply(op, self.node))


for _name, _op in dict(add="add", sub="sub", mul="mul", truediv="div", pow="pow").items():
    setattr(Real, f"__{_name}__", _binary(_op))
    setattr(Real, f"__r{_name}__", _binary(_op, swap=True))


def trace(function: Callable[..., Any], inputs: Sequence[Input], label: str) -> Traced:
    def symbolic(given: Input) -> Any:
        slots = np.array([Real(n) for n in nodes.variables(given.name, given.structure.size)])
        return given.structure.root.build(lambda leaf: leaf.view(slots)[()])

    result = np.asarray(function(*map(symbolic, inputs)), dtype=object)
    flat = [nodes.as_real(getattr(x, "node", x)) for x in result.flat]
    return Traced(flat, state_structure(np.zeros(result.shape)), {})
