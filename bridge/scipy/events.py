"""SciPy's events as callbacks.

The state gets one more component for each event, which counts its firings. So the saved rows tell
which event fired, however often that is, and `terminal=3` needs nothing else.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bridge.problems.callbacks import ContinuousCallback, Function, Integrator, terminate_b
from bridge.problems.problems import ODEProblem, remake
from bridge.solving.tolerances import Ceiling
from bridge.structure.arrays import Array, Structured


def _kind(g: Function) -> tuple[float, float]:
    """Its direction, and the firing that ends the solve."""
    most = getattr(g, "terminal", None) or math.inf
    if most != math.inf and not (int(most) == most > 0):
        raise ValueError(
            "The `terminal` attribute of each event must be a boolean or positive integer; "
            f"got {most!r}."
        )
    return float(getattr(g, "direction", 0)), float(most)


class Events:
    """Of one call. `first_step` gives the time and the state after SciPy's first step."""

    def __init__(
        self,
        given: Function | Sequence[Function],
        args: tuple[Structured, ...],
        first_step: Callable[[], tuple[float, Array]],
    ) -> None:
        self.functions = (given,) if callable(given) else tuple(given)
        self.kinds = tuple(map(_kind, self.functions))
        self.args, self.first_step = args, first_step

    def added(
        self,
        prob: ODEProblem,
        keywords: dict[str, Any],
        conditions: Sequence[Function],
        every_step: bool,
    ) -> tuple[ODEProblem, dict[str, Any]]:
        f, size, extra = prob.f, len(prob.u0), len(self.kinds)

        def slope(u: Array, p: Structured, t: float) -> Array:
            return np.concatenate([np.ravel(f(u[:size], p, t)), np.zeros(extra)])

        def callback(k: int, g: Function) -> ContinuousCallback:
            direction, most = self.kinds[k]

            def fire(integrator: Integrator) -> None:
                integrator.u[size + k] += 1
                if most < math.inf and integrator.u[size + k].real > most - 0.5:
                    terminate_b(integrator)

            return ContinuousCallback(
                lambda u, t, integrator: g(u[:size], integrator.p, t),
                fire if direction >= 0 else None,
                fire if direction <= 0 else None,
                save_positions=(every_step, True),
            )

        # The counters have no error, and would thin out its mean over the components.
        share, changes = math.sqrt(size / (size + extra)), dict[str, object]()
        for name in ("reltol", "abstol"):
            scaled = keywords[name] * share
            scaled = Ceiling(scaled) if isinstance(keywords[name], Ceiling) else scaled
            changes[name] = np.pad(scaled, (0, extra), "edge") if np.ndim(scaled) else scaled
        changes["callback"] = [callback(*x) for x in enumerate(conditions)]
        return remake(prob, f=slope, u0=np.pad(prob.u0, (0, extra))), keywords | changes

    def start(self, t0: float, y0: Array) -> Array | None:
        """With the counters, or None if the solve ends at once.

        In SciPy an event that starts at zero fires there, if the first step goes its way.
        """
        self.t0, self.u0 = t0, np.array(y0.tolist() + [0.0] * len(self.kinds))
        for k, g in enumerate(self.functions):
            direction, most = self.kinds[k]
            at_zero = g(t0, self.u0[: len(y0)], *self.args) == 0
            if at_zero and not (direction and direction * g(*self.first_step(), *self.args) < 0):
                if most == 1:
                    return None
                self.u0[len(y0) + k] = 1
        return self.u0

    def split(self, t: Array, rows: Array) -> dict[str, Any]:
        """The fields of the result that the saved rows hold."""
        size, plain = len(self.u0) - len(self.kinds), t == t  # all true, sooner than np.ones
        fields: dict[str, Any] = {"t_events": [], "y_events": []}
        times, states = fields.values()
        for k, (_, most) in enumerate(self.kinds, size):
            counter, at_start = rows[:, k].real, self.u0.item(k) != 0
            count = round(counter.item(-1)) if len(t) else at_start
            fired = counter.searchsorted(np.arange(at_start + 0.5, count))  # where it goes up
            plain[fired] = False
            times.append(t[fired])
            states.append(rows.take(fired, 0)[:, :size] if count else np.empty(0))
            if at_start:
                times[-1] = np.append(self.t0, times[-1])
                states[-1] = np.vstack([self.u0[:size], states[-1]])
            if count >= most:
                fields |= {"status": 1, "message": "A termination event occurred."}
        t = t[kept := plain.nonzero()[0]]
        fields["t"], fields["y"] = (t, rows.take(kept, 0).T[:size]) if len(t) else ([], [])
        return fields
