"""Tracing functions that change an argument: an `affect_b(integrator)`, or one in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.problems.callbacks import Function, Integrator
from bridge.structure import Structure, parameter_structure
from bridge.structure.arrays import Structured
from bridge.tracing import Input, trace
from bridge.tracing.aftermath import Aftermath

NAN = nodes.const(math.nan)


def returning(f: Function, like: Structure, blank: float = 0.0) -> Function:
    """A function that fills its first argument, as one that returns that."""

    def call(*args: Structured) -> Structured:
        f(result := like.unflatten(np.full(like.size, blank)), *args)
        return result

    return call


class Affected(NamedTuple):
    u: list[Node]  # NaN where it raises
    p: dict[int, Node]  # the slots that it may change
    terminated: Node
    changes_t: bool
    returns: bool  # whether it gives back something new
    frozen: dict[int, float]


def affected(
    affect: Function,
    inputs: Sequence[Input],
    label: str,
    pure: bool = True,
    notes: Aftermath | None = None,
) -> Affected:
    """`inputs` are u, p, t, and perhaps `event_index`."""

    def call(u: Structured, p: Structured, t: float, *entry: int) -> SimpleNamespace:
        own = Integrator(u, p, t)
        if entry:
            own.event_index = entry[0]
        result = affect(own)
        returns = not (isinstance(result, Integrator | bool | None) or result is own.u)
        return SimpleNamespace(u=own.u, p=own.p, t=own.t, terminated=own.terminated, gave=returns)

    u, p = (x.structure.unflatten(x.sample) for x in inputs[:2])
    like = SimpleNamespace(u=u, p=p, t=0.0, terminated=0.0, gave=0.0)
    structure = parameter_structure(like, "integrator")
    traced = trace(call, inputs, label, like=structure, origin=affect, pure=pure, effects=notes)
    (*new, t, terminated, gave), states = traced.nodes, inputs[0].structure.size

    def unguarded(node: Node) -> Node:
        """Where an effect raises, all its results are NaN. It is enough that the state is."""
        if node.op == t.op == "select" and node.args[0] is t.args[0] and NAN in t.args:
            return node.args[3 - t.args.index(NAN)]
        return node

    def as_it_was(slot: int, node: Node) -> bool:
        frozen = slot in traced.frozen and node is nodes.const(traced.frozen[slot])
        return frozen or node is nodes.variable("p", slot)

    changed = {k: x for k, x in enumerate(new[states:]) if not as_it_was(k, unguarded(x))}
    changes_t, returns = unguarded(t) is not nodes.variable("t"), unguarded(gave) is not nodes.ZERO
    return Affected(new[:states], changed, unguarded(terminated), changes_t, returns, traced.frozen)
