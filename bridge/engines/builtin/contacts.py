"""Bodies in touch, as in Newton's cradle, where rounding cannot tell the side of a condition."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import BOOL, Scalar, Value, Var, select
from bridge.graph import adjoints, nodes
from bridge.graph.model import Model

DRIFT = 30  # times a condition's rounding, by which bodies that move together may come to overlap


def _is_contact(model: Model, number: int) -> bool:
    """Whether a callback's condition is on places, and its effect changes their speeds."""
    outputs = model.outputs
    places = adjoints.slots_read(outputs[f"condition{number}"], "u")
    speeds = [adjoints.slots_read([outputs["rhs"][k]], "u") for k in places]
    effects = [outputs.get(f"effect{number}{way}") for way in ("", "_down")]
    return all(len(x) == 1 and x[0] not in places for x in speeds) and any(
        effect[k] is not nodes.variable("u", k) for effect in effects if effect for (k,) in speeds
    )


def alike(model: Model, numbers: Iterable[int]) -> list[list[int]]:
    """The groups of contacts whose conditions have one form, and so presumably one open side."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for k in (k for k in numbers if _is_contact(model, k)):
        order = nodes.ordered(model.outputs[f"condition{k}"])
        moving = nodes.dependents(order, nodes.variables("u", model.states))
        groups.setdefault(tuple(x.op for x in order if x in moving), []).append(k)
    return [x for x in groups.values() if len(x) > 1]


class Contact:
    """It is open on the side from which it last bounced, or on that of a like one that hit it."""

    def __init__(self, lane: Lane) -> None:
        self.lane, self.touching = lane, Var("touching", BOOL, False)
        self.open, self.blow = Var("open", lane.real, 0), Var("blow", lane.real, 0)

    def load(self) -> None:
        self.touching.set(False)
        self.open.set(0)

    def fired(self, side: Scalar, before: Value, after: Value) -> None:
        """With the condition's rates. In touch, rounding may have fired it from either side."""
        passes = after * before > 0.01 * before * before
        self.open.set(select(passes, 0, select(self.touching, self.open, side)))

    def side(self, value: Scalar, rate: Scalar, noise: Scalar) -> Value:
        """At the start of a step: the open side if the bodies are in touch, or 0."""
        tiny = float(np.finfo(self.lane.real).tiny)
        touching = abs(value) <= DRIFT * noise + tiny
        hit = self.touching & (self.blow * rate * self.lane.direction < 0)
        self.open.set(select(self.open.eq(0) & hit & touching, self.blow, self.open))
        self.touching.set(touching)
        return select(touching & (self.open * value <= noise), self.open, 0)
