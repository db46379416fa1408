"""Tsit5 or Rodas5P, step by step, as `stiffness` advises. It starts with the stiff one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Local,
    Scalar,
    Value,
    Var,
    Vector,
    elementwise,
    select,
    vector_of,
    when,
)
from bridge.engines.builtin.methods.base import Method, Trial
from bridge.engines.builtin.methods.rodas5p import Rodas5P
from bridge.engines.builtin.methods.tsit5 import Tsit5

# Stiffness may set in so suddenly that no explicit step stands. This many shrink it 600-fold.
MOST_TRIES = 4


class Switching(Method):
    """The two have the same orders, so one step control serves both."""

    implicit = True
    order, error_order = Rodas5P.order, Rodas5P.error_order
    evaluations, degree = Rodas5P.evaluations, Rodas5P.degree

    def __init__(self, lane: Lane) -> None:
        super().__init__(lane)
        self.methods = Rodas5P(lane), Tsit5(lane)
        for method in self.methods:
            method.slope = self.slope
        self.matrix = self.methods[0].matrix
        self.stiff, self.tries = Var("stiff", BOOL, True), Var("tries", I32, 0)

    def attempt(self, h: Value, t_new: Value) -> Trial:
        lane, real, n = self.lane, self.lane.real, self.lane.size
        self.stiff.set(self.stiff | (self.tries >= MOST_TRIES))
        self.tries.increase()
        stiff, trials = self.stiff.get(), list[Trial]()
        u, slope, error = (Local(name, real, n) for name in ("y", "k", "estimate"))
        times = [Var("stage_time", real) for _ in range(self.evaluations - 1)]
        for method, chosen in zip(self.methods, (stiff, ~stiff), strict=True):
            method.units, method.clamped = self.units, self.clamped
            with when(chosen):
                trials.append(trial := method.attempt(h, t_new))
                assert trial.error is not None
                u.set(trial.u)
                slope.set(trial.slope)
                error.set(trial.error())
                lane.evaluations.increase(method.evaluations - self.evaluations)
                for time, (_, t, _) in zip(times, self._inner(method), strict=True):
                    time.set(t)
        self.stages = [
            (elementwise(select, stiff, a[0], b[0]), t, elementwise(select, stiff, a[2], b[2]))
            for t, a, b in zip(times, *map(self._inner, self.methods), strict=True)
        ]
        self.stages.append((u, t_new, slope))

        def either(count: int, size: int, of: Callable[[Trial], Sequence[Vector]]) -> list[Local]:
            results = [Local("either", real, size) for _ in range(count)]
            for trial, chosen in zip(trials, (stiff, ~stiff), strict=True):
                with when(chosen):
                    for result, vector in zip(results, of(trial), strict=True):
                        result.set(vector)
            return results

        def commit() -> None:
            self.slope.set(slope)
            self.tries.set(0)

        return Trial(
            u,
            slope,
            lambda: error,
            lambda: either(self.degree, n, lambda x: x.interpolant()),
            commit,
            lambda weight: either(1, 1, lambda x: [vector_of(x.stiff(weight).to(real))])[0][0] > 0,
            lambda change: either(1, n, lambda x: [x.damped(change)])[0],
        )

    def _inner(self, method: Method) -> list[tuple[Vector, Scalar, Vector]]:
        """The stages before the end, made up to the same number for both."""
        return (method.stages[:-1] * 2)[: self.evaluations - 1]
