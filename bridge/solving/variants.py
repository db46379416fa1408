"""The Models of members whose p has other strings or lengths of lists than the base problem's."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import numpy as np

from bridge.engines.interface import Array, Batch, distinct
from bridge.ensemble.members import Members, check_parameters
from bridge.ensemble.ragged import MOST_VARIANTS, padded_model, words_in
from bridge.errors import BridgeError
from bridge.graph.model import Model
from bridge.results.run import Variant
from bridge.solving.equations import Equations
from bridge.structure.arrays import Structured


class Variants:
    """Each combination is traced once, and padded once for each width of the rows."""

    def __init__(self) -> None:
        self._traced: dict[Hashable, Equations] = {}
        self._padded: dict[Hashable, Model] = {}

    def assigned(
        self, members: Members, batch: Batch, trace: Callable[[Structured], Equations]
    ) -> tuple[Batch, tuple[Model, ...]]:
        """The batch with each member's variant, and the Models. `trace` is for a new kind of p."""
        numbers: dict[Hashable, tuple[int, Model]] = {}
        chosen = np.empty(len(members), np.int32)
        for variant in members.variants:
            try:
                equations = self._equations(members, variant, trace)
                if equations.untraced_effects:
                    check_effects(equations.untraced_effects, batch.labels[variant.rows])
            except BridgeError as error:
                label = members.label(variant.rows[0])
                error.add_note(f"{label}whose p has strings, or lengths of lists, of its own.")
                raise
            key = equations.base.model, variant.slots.tobytes(), members.parameters.size
            if key not in self._padded:
                self._padded[key] = padded_model(equations.base.model, variant, members.parameters)
            model = self._padded[key]
            check_parameters(members, model, variant.rows)
            chosen[variant.rows] = numbers.setdefault(model.content, (len(numbers), model))[0]
        if len(self._padded) > 2 * MOST_VARIANTS:
            self._traced, self._padded = {}, {}
        return replace(batch, variants=chosen), tuple(model for _, model in numbers.values())

    def _equations(
        self, members: Members, variant: Variant, trace: Callable[[Structured], Equations]
    ) -> Equations:
        row = members.p[variant.rows[0], variant.slots].astype(np.float64)
        own = variant.structure
        key = tuple(x.size for x in own.leaves), *own.names, *words_in(own.root).values()
        known = self._traced.get(key)
        if known is None or not known.base.model.holds_for(row):
            known = self._traced[key] = trace(own.unflatten(row))
        return known


def check_effects(untraced: Mapping[int, BridgeError], labels: Array) -> None:
    """An effect that could not be traced is no matter as long as it never fires."""
    for event, error in untraced.items():
        if (distinct(labels)[..., 0] == event).any():
            raise error
