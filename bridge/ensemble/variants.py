"""The Models of members whose p has lists of other lengths than the base problem's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bridge.engines.interface import Array, Batch, distinct
from bridge.ensemble.members import Members, check_frozen
from bridge.ensemble.ragged import padded_model
from bridge.errors import BridgeError
from bridge.graph.model import Model
from bridge.problems.problems import Problem, remake
from bridge.solving.plan import Plan
from bridge.solving.typed import traced


class Variants:
    def __init__(self, prob: Problem, plan: Plan) -> None:
        self.prob, self.plan = prob, plan

    def batch(self, members: Members, repeat: int) -> tuple[Batch, tuple[Model, ...]]:
        batch = self.plan.batch(members, repeat)
        if not members.variants:
            self.check_silent(batch)
            return batch, ()
        models: dict[tuple[str, bytes], int] = {}
        found: list[Model] = []
        chosen = np.empty(len(members), np.int32)
        for variant in members.variants:
            row = variant.rows[0]
            p = variant.structure.unflatten(members.p[row, variant.slots].astype(np.float64))
            try:
                model, silent = self.plan.complete(traced(remake(self.prob, p=p)))
                _check_silent(silent, batch[variant.rows].labels)
            except BridgeError as error:
                error.add_note(f"{members.label(row)}whose p has lists of lengths of its own.")
                raise
            model = padded_model(model, variant, members.parameters)
            check_frozen(members, model, variant.rows)
            chosen[variant.rows] = models.setdefault((model.key, model.data.tobytes()), len(found))
            if len(models) > len(found):
                found.append(model)
        return replace(batch, variants=chosen), tuple(found)

    def check_silent(self, batch: Batch) -> None:
        _check_silent(self.plan.silent, batch.labels)


def _check_silent(silent: Mapping[int, BridgeError], labels: Array) -> None:
    """An effect that could not be traced is no matter as long as it never fires."""
    for event, error in silent.items():
        if (distinct(labels)[..., 0] == event).any():
            raise error
