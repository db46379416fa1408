"""SciPy's events as callbacks.

The state gets one more component for each event, which counts its firings. So the saved rows tell
which event fired, however often that is, and `terminal=3` needs nothing else.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge.problems.callbacks import ContinuousCallback, Function, Integrator, terminate_b
from bridge.problems.problems import ODEProblem, remake
from bridge.solving.tolerances import Ceiling
from bridge.structure.arrays import Array, Structured


class Event(NamedTuple):
    function: Function
    direction: float
    most: float  # the firing that ends the solve

    @classmethod
    def of(cls, function: Function) -> Event:
        most = getattr(function, "terminal", None) or math.inf
        if most != math.inf and not (int(most) == most > 0):
            raise ValueError(
                "The `terminal` attribute of each event must be a boolean or positive integer; "
                f"got {most!r}."
            )
        return cls(function, float(getattr(function, "direction", 0)), float(most))

    def of_state(self, count: int) -> Function:
        """As a function of (u, p, t), where p begins with `count` of SciPy's args."""
        function = self.function
        return lambda u, p, t: function(t, u, *p[:count])


def with_events(
    prob: ODEProblem, keywords: dict[str, Any], events: Sequence[Event], count: int, steps: bool
) -> tuple[ODEProblem, dict[str, Any]]:
    """The problem still needs a u0 with the counters. `steps` is whether each step is saved."""
    f, size, extra = prob.f, len(prob.u0), len(events)

    def slope(u: Array, p: Structured, t: float) -> Array:
        return np.concatenate([np.ravel(f(u[:size], p, t)), np.zeros(extra)])

    def callback(slot: int, event: Event) -> ContinuousCallback:
        g, most = event.of_state(count), event.most

        def fire(integrator: Integrator) -> None:
            integrator.u[slot] += 1
            if most < math.inf and integrator.u[slot].real > most - 0.5:
                terminate_b(integrator)

        return ContinuousCallback(
            lambda u, t, integrator: g(u[:size], integrator.p, t),
            fire if event.direction >= 0 else None,
            fire if event.direction <= 0 else None,
            save_positions=(steps, True),
        )

    # The counters have no error, and would thin out its mean over the components.
    share, changes = math.sqrt(size / (size + extra)), dict[str, object]()
    for name in ("reltol", "abstol"):
        scaled = keywords[name] * share
        changes[name] = np.pad(scaled, (0, extra), "edge") if np.ndim(scaled) else scaled
    if isinstance(keywords["abstol"], Ceiling):
        changes["abstol"] = Ceiling(keywords["abstol"] * share)
    changes["callback"] = [callback(slot, event) for slot, event in enumerate(events, size)]
    return remake(prob, f=slope), keywords | changes


def split(t: Array, rows: Array, counters: Array) -> tuple[Array, Array, list[Array], list[Array]]:
    """The times and states that were asked for, and those of each event. `counters` began so."""
    size = rows.shape[1] - len(counters)
    counts = np.concatenate([counters[None], rows[:, size:]]).real
    fired = counts[1:] > counts[:-1] + 0.5
    plain, states = ~fired.any(axis=1), rows[:, :size]
    return t[plain], states[plain], [t[x] for x in fired.T], [states[x] for x in fired.T]
