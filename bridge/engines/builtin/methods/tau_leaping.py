"""Tau-leaping (Gillespie, J. Chem. Phys. 115, 2001): a step takes a Poisson number of each jump."""

from __future__ import annotations

import operator

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    Buffer,
    Local,
    Value,
    Var,
    constant,
    each,
    minimum,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Trial
from bridge.engines.builtin.methods.ssa import Jumping

MOST_COUNTED = 2.0**53  # beyond it, Float64 skips whole numbers
# A leap of fewer jumps is dearer than taking them one by one (Cao, Gillespie and Petzold, 2006).
FEWEST_LEAPT = 10


class SimpleTauLeaping(Jumping):
    """A leap that would take more of a count than there is, is tried again at half the length."""

    def __init__(self, lane: Lane) -> None:
        super().__init__(lane)
        outputs = lane.model.outputs
        self.rates = lane.function("rates", outputs["rates"])
        self.leap, self.share = lane.function("leap", outputs["leap"]), Var("share", lane.real, 1)

    def load(self) -> None:
        super().load()
        self.share.set(1)

    def after(self, size: Value) -> Value:
        """A step that misses the stop only by rounding goes all the way."""
        t, furthest = self.lane.t, self.furthest()
        size = minimum(size, furthest - t) * self.share
        return select(t + size * (1 + 1e-6) < furthest, t + size, furthest)

    def read_rates(self, t: Value) -> None:
        self.now, zero = self.rates(self.lane.u, t), constant(0, self.lane.real)
        self.total = self.now.reduce(operator.add, zero)
        self.sound = (self.now.reduce(minimum, zero) >= 0) & self.total.finite()

    def propose(self, dt: Value) -> Value:
        t_new = self.after(dt)
        self.read_rates(0.5 * (self.lane.t + t_new))
        return t_new

    def count(self, counts: Local, h: Value) -> None:
        for k in each(counts.size, unroll=1):
            counts[k] = self.stream.poisson(select(self.sound, self.now[k] * h, 0))

    def attempt(self, h: Value, t_new: Value) -> Trial:
        lane, counts = self.lane, Local("counts", self.lane.real, self.now.size)
        self.sound &= ~(self.total * h >= MOST_COUNTED)
        self.count(counts, h)
        self.new = self.leap(lane.u, lane.t, counts=counts)
        return self.trial(Local.of("y", lane.real, self.new.part(0, lane.size)))

    def overdrawn(self) -> Value:
        return self.new[self.lane.size].ne(0)

    def judge(self, trial: Trial) -> Value:
        size = abs(trial.u).reduce(operator.add, constant(0, self.lane.real))
        sound, overdrawn = self.require(self.sound & (size < MOST_COUNTED)), self.overdrawn()
        self.share.set(select(overdrawn, 0.5 * self.share, 1))
        return sound & ~overdrawn


class SimpleExplicitTauLeaping(SimpleTauLeaping):
    """Its tolerance, which is in `reltol`, bounds the gains and the losses of a count together.

    A bound on their difference allows leaps near an equilibrium that inflate the variance.
    """

    adaptive_only = True

    def __init__(self, lane: Lane) -> None:
        super().__init__(lane)
        self.pace = lane.function("pace", lane.model.outputs["pace"])
        self.epsilon, self.exact = Buffer("reltol", lane.real, 1), Var("exact", BOOL, False)

    def propose(self, dt: Value) -> Value:
        t, furthest = self.lane.t.get(), self.furthest()
        self.read_rates(t)
        leapt = self.after(self.epsilon[0] / self.pace(self.lane.u, t)[0])
        self.exact.set(~(self.total * (leapt - t) >= FEWEST_LEAPT))
        arrival = t + self.stream.exponential() / abs(self.total)
        self.pick = select(arrival < furthest, self.stream.uniform() * self.total, -1)
        return select(self.exact, minimum(arrival, furthest), leapt)

    def count(self, counts: Local, h: Value) -> None:
        left = Var("left", h.type, self.pick)
        for k in each(counts.size):
            counts[k] = ((left >= 0) & (left < self.now[k])).to(h.type)
            left.set(left - self.now[k])
        with when(~self.exact):
            super().count(counts, h)

    def overdrawn(self) -> Value:
        return super().overdrawn() & ~self.exact
