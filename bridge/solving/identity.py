"""Telling whether a call is the one that began a store, and if not, what differs."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import is_dataclass

import numpy as np

from bridge.engines.interface import Result, distinct
from bridge.ensemble.sources import Source
from bridge.graph.model import Model
from bridge.results import labelled
from bridge.results.inputs import all_equal
from bridge.results.run import Run, Settings
from bridge.solving.chunks import LazyBatch, slices
from bridge.solving.study import Study

HASHED_REALS = 2**21  # at a time
MOST_NAMED = 8
# Where a study runs has no say in what it gives. The others are among its settings.
_APART = {"ensemble", "threads", "options", "algorithm", "dtype", "default_abstol", "whole", "span"}
_APART |= {"lowered"}
_TITLES = {"model": "the model (f, g, a callback, or a value that they read)", "events": "callback"}


def digest(*values: object) -> str:
    """Equal for equal values, in any process."""
    found = hashlib.sha256()

    def add(value: object) -> None:
        if isinstance(value, Model):
            add((value.key, value.data, value.frozen))
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            add((value.dtype.str, value.shape[1:]))
            found.update(np.ascontiguousarray(value).data)
        elif isinstance(value, Mapping) or is_dataclass(value):
            add(list((value if isinstance(value, Mapping) else vars(value)).items()))
        elif isinstance(value, tuple | list | np.ndarray):
            for entry in value:
                add(entry)
        else:
            found.update(f"{'function' if callable(value) else value!r},".encode())

    add(values)
    return f"#{found.hexdigest()[:24]}"


def of_members(run: Run, source: Source) -> Settings:
    """Of a chunk's inputs, its lists of times, and the model that each member has."""
    found = labelled.inputs(run, source.axes, source.base.parameters)
    marks = {name: digest(x[:1] if all_equal(x, x[:1]) else x) for name, x in found.items()}
    batch = run.batch.first if isinstance(run.batch, LazyBatch) else run.batch[:]
    marks["saveat"] = digest(distinct(batch.grid))
    marks["tstops or a callback's times"] = digest(distinct(batch.stops), distinct(batch.labels))
    chosen = (batch.variants,) * bool(run.job.variants)
    return marks | {_TITLES["model"]: digest(run.job.variants, *chosen)}


def of_call(study: Study) -> Settings:
    """Of all that is known before any member is solved."""
    request, source = study.plan.request, study.source
    parts = vars(request) | vars(request.options)
    found: Settings = {_TITLES.get(k, k): digest(x) for k, x in parts.items() if k not in _APART}
    found |= dict.fromkeys(("dt", "dtmin", "dtmax")) | study.settings()
    found |= {f"the axis {axis.name}": digest(axis, k) for k, axis in enumerate(source.axes)}
    found |= {
        "seed": study.keywords.get("seed") if "seed" in study.settings() else None,
        "trajectories": source.count,
        "the table's index": digest(source.labels.levels),
        "the table's columns": sorted(source.labels.columns),
        "the names of the states": digest(labelled.state_names(study.plan.layout)),
    }
    if request.whole:  # Nothing shows whether such a function is the same.
        found["a function that is not traced"] = digest(os.urandom(16))
    step = 1 + HASHED_REALS // (request.model.states + request.model.parameters)
    for which in slices(source.count if source.from_arrays else 0, step):
        run = study.part(range(which.start, which.stop))[1](Result.empty(request, 1, 0))
        found |= {k: digest(found.get(k), x) for k, x in of_members(run, source).items()}
    return found


def differences(stored: Settings, now: Settings) -> str:
    """Empty if there are none."""
    found = []
    for name in stored | now:
        if (was := stored.get(name)) != (given := now.get(name)):
            shown = not any(isinstance(x, list) or str(x).startswith("#") for x in (was, given))
            found.append(f"{name} ({was} then, {given} now)" if shown else name)
    return ", ".join(found[:MOST_NAMED] + ["more"] * (len(found) > MOST_NAMED))
