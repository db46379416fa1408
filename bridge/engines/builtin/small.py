"""Noticing that abstol was too large for a component, so that the solve is repeated with less.

How small an error must be is known only afterwards: the component may stay tiny, or sink below
abstol and grow back. To assume so in advance would slow every start from zero and every decay.
"""

from __future__ import annotations

import operator

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin.control import Adaptive, Tolerant
from bridge.engines.builtin.decays import Listeners, follow_to_floors
from bridge.engines.builtin.growth import (
    AFTER_SINKING,
    AGAIN,
    FEW_DIGITS,
    FROM_ZERO,
    JITTER,
    Probed,
    deeper,
    growth_test,
    is_driven,
)
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.language import (
    BOOL,
    F32,
    I32,
    Buffer,
    Indices,
    Local,
    Value,
    Var,
    Vector,
    argument,
    constant,
    each,
    elementwise,
    indices,
    maximum,
    minimum,
    muladd,
    select,
    when,
    wholes,
)
from bridge.engines.builtin.language.control import LONGEST_UNROLLED
from bridge.engines.builtin.methods.base import Step
from bridge.engines.builtin.residue import SMOOTH
from bridge.engines.interface import PLAIN_ABSTOL, SMALL, Event, Options, least_abstol
from bridge.graph import feedback, meshes, nodes

# Of a component's peak: the error of a step that calls for a repeat, and the abstol of that repeat.
# The first keeps 31 published reaction networks within 2e-3. The second is the default for size 1.
WORST_SHARE, AIMED_SHARE = 1e-4, 1e-6
# With errors above this share, the peak is itself an error, and the true one may be far lower.
DROWNED, DROWNED_SHARE = 3e-2, 1e-11
UNLIKE = 0.6  # a power of eps; generated networks in mixed units stalled below about this ratio
# A sensitivity's peak counts as at least this share of its state's, per relative change of the
# input. A fainter one is often a difference of equals, and of no weight in a fit.
FAINT = 1e-4
# Steps that are held back by what may be residue, before a repeat looks for that.
MOST_NOISY = 12
FOOT_STEPS = 3  # in which the foot of a front may grow by two e-folds
BAR = 4  # explicit steps, which are too few for a component to sink and rise again
ROUNDINGS = 100  # of the largest component, to which residue may add up


def lost_share(reltol: float) -> float:
    """The error of a step, as a share of a component, beyond which it is no longer followed."""
    return max(reltol, min(100 * reltol, WORST_SHARE))


def arguments(options: Options) -> dict[str, float]:
    reltol, ordinary = float(options.reltol.min(initial=1)), options.default_abstol or PLAIN_ABSTOL
    return {
        # For a component that started small, once it has reached 1.
        "risen_abstol": min(ordinary, PLAIN_ABSTOL, reltol),
        # Where both tolerances are tighter, so many more digits are wanted of a trough.
        "few_digits": FEW_DIGITS * max(PLAIN_ABSTOL / max(ordinary, reltol), 1),
        "first_share": max(ordinary, reltol),
    }


def _is_low(size: Value, level: Value) -> Value:
    return (size < level) & (size > 0)


class SmallWatch(Hook):
    """An abstol that the user gave stands, unless a component sinks below it and grows back."""

    def __init__(self, control: Tolerant, default_abstol: bool) -> None:
        self.control, self.default, lane = control, default_abstol, control.lane
        self.lane, real, n = lane, lane.real, lane.size
        self.least = least_abstol(real)
        self.some_low, self.grew = Var("some_low", BOOL, False), Var("grew", BOOL, False)
        self.share = argument("lost_share", real)  # so that it takes no register on a GPU
        self.peak, self.worst = (
            Local(name, real, n * default_abstol, cold=True) for name in ("peak", "worst")
        )
        # In a first pass, an abstol that starts low rises with its component's peak. Otherwise a
        # start from rest would follow every decay down to 1e-15.
        self.rises = default_abstol and isinstance(control, Adaptive) and not control.residue
        rates = lane.model.plain_rhs[: lane.model.block]
        self.fields = meshes.fields(rates) if default_abstol else None
        self.rising, self.noisy = Var("rising", BOOL, False), Var("noisy", I32, 0, cold=True)
        self.risen = argument("risen_abstol", real)
        self.roots = (
            feedback.under_roots(lane.model.plain_rhs, guarded=True)
            if self.rises and lane.model.block == n
            else []
        )
        self.growth, self.timed = growth_test(control), bool(nodes.inputs(rates, {"t"}))
        self.watched, self.mask = self.growth.any_watched, self.growth.watched
        self.reviewed = lane.u  # the state at the last review
        # A review takes longer than an explicit step of a long state. But an event must not end a
        # trajectory between two.
        explicit = isinstance(control, Adaptive) and not control.method.implicit
        long = n > LONGEST_UNROLLED and isinstance(self.growth, Probed)
        if explicit and long and not lane.model.conditions:
            self.bar, self.reviewed = BAR, Local("reviewed", real, n * (not default_abstol))
            self.owed, self.elapsed = Var("owed", BOOL, False), Var("elapsed", real, 0)
        self.listeners = Listeners(control, self.peak) if default_abstol else None
        if self.watched:
            # How long each has been lost. It is negative if it has never been above `level`.
            self.age = Local("age", real, n, cold=True)
            wide = default_abstol or control.residue or isinstance(self.growth, Probed)
            digits = argument("few_digits", real) if self.rises else FEW_DIGITS
            level = control.abstol * (digits if wide else JITTER)
            self.level = elementwise(select, self.mask, level, 0)

    def of_state(self, vector: Vector) -> Vector:
        """With each sensitivity's entry replaced by that of its state."""
        places = indices(np.arange(self.lane.size) % self.lane.model.block)
        return Vector(vector.size, lambda k: vector[places[k]])

    def unlike(self) -> Value | None:
        """Whether the abstols are too far apart for a linear solve that does not scale by them."""
        abstol, eps = self.control.abstol, self.control.eps
        if self.control.residue or not self.control.method.exchanges_rows:
            return None
        least, most = (abstol.reduce(fold, abstol[0]) for fold in (minimum, maximum))
        return least < most * eps**UNLIKE

    def start(self) -> None:
        if (unlike := self.unlike()) is not None:
            self.lane.code.set(select(unlike & self.lane.code.eq(0), AGAIN, self.lane.code))
        if self.default:
            self.peak.set(abs(self.lane.u))
            self.worst.set(0)
        if self.rises:
            self.noisy.set(0)
            self.rising.set(True)
            self.rise()
            self.fit_to_start()
        if self.bar > 1:
            self.elapsed.set(0)
            self.reviewed.set(self.lane.u)
        if self.watched:
            self.age.set(0)
            self.growth.start()
            self.some_low.set(False)
            self.grew.set(False)

    def fit_to_start(self) -> None:
        """Between SMALL and 1, where the host has left abstol alone so that members share a row.

        A long solve would otherwise lose up to three digits that it has in other units.
        """
        size, share = self.of_field(self.peak), argument("first_share", self.lane.real)
        own = elementwise(lambda x: select(x < SMALL, np.inf, x * share), size)
        least = own.part(0, self.lane.model.block).reduce(minimum, own[0])
        own = elementwise(lambda x, y: select(x.eq(0), least, y), size, own)
        self.set_abstol(elementwise(minimum, own, self.control.abstol))

    def rise(self) -> None:
        abstol, n = self.control.abstol, self.lane.model.block
        # A front will most likely reach a cell, and to follow its foot would take short steps.
        aim = elementwise(minimum, self.of_field(self.peak), 1) * self.risen
        self.set_abstol(elementwise(maximum, aim, abstol))
        self.rising.set(self.rising & elementwise(operator.lt, abstol.part(0, n), self.risen).any())

    def set_abstol(self, new: Vector) -> None:
        """Of the states. A sensitivity's keeps its ratio to that of its state."""
        abstol = self.control.abstol
        if self.lane.model.block < abstol.size:
            new = Local.of("aim", abstol.type, self.of_state(new / abstol) * abstol)
        abstol.set(new)

    def of_field(self, vector: Vector) -> Vector:
        """On a mesh, with each entry replaced by the largest of its field."""
        largest = vector
        if self.fields is not None:
            numbers = wholes(np.resize(self.fields, vector.size))
            for field in range(self.fields.max() + 1):
                own = elementwise(Value.eq, numbers, field)
                sizes = elementwise(select, own, vector, 0).part(0, self.fields.size)
                largest = elementwise(select, own, sizes.reduce(maximum, sizes[0]), largest)
        return largest

    def judged(self, accepted: Value, on_beat: Value) -> None:
        """A large component that settles on 0 as a difference of equals cannot meet abstol."""
        if self.bar > 1:
            self.owed.set(self.owed | on_beat)
        if not self.rises:
            return
        control = self.control

        def noisy(error: Value, weight: Value, peak: Value) -> Value:
            return (abs(error) * weight > 1) & (abs(error) < 16 * control.eps * peak)

        with when(~accepted, rare=True):
            self.suspect(elementwise(noisy, control.estimate, control.weight, self.peak))

    def suspect(self, noisy: Vector) -> None:
        code = self.lane.code
        self.noisy.increase(noisy.any().to(I32))
        code.set(select((self.noisy > MOST_NOISY) & code.eq(0), AGAIN, code))

    def lingering(self, step: Step, error: Vector) -> Vector:
        """Which are all errors and hold the steps back, as the integral of a perfect balance."""
        control, n = self.control, self.lane.model.block
        rounding = self.peak.part(0, n).reduce(maximum, 0 * step.h) * (ROUNDINGS * control.eps)

        def lingers(error: Value, old: Value, new: Value, peak: Value, abstol: Value) -> Value:
            low = (2 * abstol < self.risen) & (peak < maximum(FEW_DIGITS * abstol, rounding))
            # What a front has just reached is as inexact, but it grows fast.
            noise = (error > SMOOTH * abs(new - old)) & (abs(new) < 1.02 * abs(old))
            return low & noise & (error > 0.1 * abstol)

        given = error, self.lane.u, step.u, self.peak, control.abstol
        return elementwise(lingers, *given).part(0, n)

    def after_effect(self, number: int, event: Event) -> None:
        if self.listeners and event.kind == "continuous":
            self.listeners.crossed(number)
        if self.watched:  # What a dose has lifted is no longer lost, nor is its feeding a regrowth.
            low = elementwise(operator.lt, abs(self.lane.u), self.level)
            self.age.set(elementwise(select, low, self.age, 0))

    def accepted(self, step: Step) -> None:
        if isinstance(self.growth, Probed):
            self.growth.note_swings(self.followed(step, step.u, self.lane.u))
        size = elementwise(maximum, abs(self.lane.u), abs(step.u))
        if self.default:
            self.peak.set(elementwise(maximum, size, self.peak))
        if self.bar == 1:
            self.review(step, size, abs(step.h))
        else:
            if self.default:
                self.note_errors(step)
            self.elapsed.set(self.elapsed + abs(step.h))
            # Once some are being watched, any that is low counts with them.
            low = elementwise(_is_low, size, self.level)
            first = elementwise(operator.and_, low, self.lost(size)).any() & ~self.some_low
            with when(self.owed | first | step.t.eq(self.lane.stop)):
                self.review(step, size, self.elapsed.get())
                self.reviewed.set(step.u)
                self.owed.set(False)
                self.elapsed.set(0)
        if self.listeners and self.listeners.slots.size:  # last, since it lowers abstol itself
            self.listeners.listen(step, self.of_field)

    def review(self, step: Step, size: Vector, elapsed: Value) -> None:
        error = abs(self.control.estimate)
        if self.default:
            # What cannot grow back need only be right beside its peak.
            bound = elementwise(select, self.mask, self.bound(size), self.peak * self.share)
            due = elementwise(operator.gt, error, bound).any() | self.rising
        elif self.watched:
            due = elementwise(operator.lt, size, self.level).any()
        else:
            return
        with when(due | self.some_low, rare=True):
            if self.rises:
                self.rise()
                lingering = self.lingering(step, error)
                self.suspect(self.lift_trickles(step, lingering) if self.roots else lingering)
            if self.default and self.bar == 1:
                self.note_errors(step)
            if self.watched:
                self.watch_growth(step, size, self.lost(size), elapsed)

    def lift_trickles(self, step: Step, lingering: Vector) -> Vector:
        """A tank that drains by a root, and is fed a trickle, has a level below any abstol.

        It bounces on 0 in steps like the root of abstol, and what it feeds jitters. So their abstol
        is raised, which `finish` judges. The result is what lingers for another reason.
        """
        abstol, dry = self.control.abstol, Var("dry", BOOL, False)
        for k in map((slots := Indices(self.roots)).__getitem__, each(slots.size)):
            old, new = self.lane.u[k], step.u[k]
            low = (maximum(old, new) < JITTER * abstol[k]) & (maximum(old, new) > 0)
            dry.set(dry | low)
            abstol[k] *= select(low & new.eq(0) & (abstol[k] < self.risen), 2, 1 + 0 * old)
        with when(dry):
            for k in each(lingering.size):
                abstol[k] *= select(lingering[k], 2, 1 + 0 * step.h)
        return elementwise(lambda x: x & ~dry, lingering)

    def bound(self, size: Vector) -> Vector:
        """On the error of what is followed. Near underflow, the estimate is lost first."""
        return elementwise(muladd, self.share, size, -self.least)

    def lost(self, size: Vector) -> Vector:
        return elementwise(operator.gt, abs(self.control.estimate), self.bound(size))

    def note_errors(self, step: Step) -> None:
        error, residue = abs(self.control.estimate), self.control.residue
        error = error - residue.noise if residue else error
        # A component that is absent has no errors but those of rounding.
        present = self.peak + abs(step.trial.slope)
        error = elementwise(lambda x, size: select(size > 0, x, 0), error, present)
        self.worst.set(elementwise(maximum, error, self.worst))

    def followed(self, step: Step, vector: Vector, otherwise: Vector) -> Vector:
        """A sensitivity often changes sign, and a low one is often mere rounding. So it is left to
        its state, and has the entry of `otherwise`, unless that state is absent."""
        if (n := self.lane.model.block) == vector.size:
            return vector
        proper = Vector(vector.size, lambda k: constant(k, I32) < n)
        seen = self.of_state(abs(step.u) + abs(self.age))  # A decay may be held at 0 too.
        own = elementwise(lambda x, u: x | u.eq(0), proper, seen)
        return elementwise(select, own, vector, otherwise)

    def watch_growth(self, step: Step, size: Vector, lost: Vector, elapsed: Value) -> None:
        if self.lane.model.block < self.lane.size:
            size = Local.of("size", self.lane.real, self.followed(step, size, self.level))
        low = elementwise(_is_low, size, self.level)
        with when(low.any() | self.some_low):
            self.age_lost(step, size, low, lost, elapsed)

    def age_lost(self, step: Step, size: Vector, low: Vector, lost: Vector, h: Value) -> None:
        lane = self.lane
        # Once one is lost, the others that are low count with it, as they may hold it back.
        begun = elementwise(operator.and_, low, lost).any() | (self.age.reduce(maximum, 0 * h) > 0)

        def older(age: Value, size: Value, level: Value, was: Value) -> Value:
            fresh = was < level if self.default else was.eq(0)
            from_zero = (age < 0) | (age.eq(0) & fresh)
            begins = (begun | self.some_low if self.default else begun | fresh) & (size > 0)
            return select((size < level) & (age.ne(0) | begins), age + select(from_zero, -h, h), 0)

        was = self.peak if self.default else self.reviewed
        before = Local.of("before", lane.real, self.counted(0 * h))
        self.age.set(elementwise(older, self.age, size, self.level, was))
        self.some_low.set(self.age.any())
        after = self.counted(abs(step.h) * FOOT_STEPS)
        grows = Var("grows", BOOL, self.growth.found(step, size, before, after) & lane.code.eq(0))
        if self.control.residue and self.timed:
            with when(grows, rare=True):
                grows.set(~is_driven(self.control, step, self.age))
        with when(grows):
            self.age.set(elementwise(lambda x, old: select(x.ne(0), x, old), self.age, before))
            self.grew.set(True)
            lane.code.set(AGAIN)

    def counted(self, of_foot: Value) -> Vector:
        """The ages for the test of growth, which are at most `of_foot` at the foot of a front.

        That has come from 0, through a network or a mesh, and grows from below any abstol. It is
        linear, so steps that are short beside its rate follow it however small it is.
        """
        if not self.default:
            return elementwise(maximum, self.age, 0)
        # Among few components it has an end, which a lower abstol finds. In Float32 it underflows.
        few = self.lane.model.block <= meshes.FEWEST_CELLS
        if few or not self.control.residue or self.lane.real == F32:
            return abs(self.age)

        def counts(age: Value, abstol: Value) -> Value:
            foot = (age < 0) & (abstol < 10 * FROM_ZERO * PLAIN_ABSTOL)
            return select(foot, minimum(-age, of_foot), abs(age))

        return elementwise(counts, self.age, self.control.abstol)

    def finish(self) -> None:
        """It comes after the hooks that read the last state."""
        lane, abstol = self.lane, self.control.abstol
        wanted = Local.of("wanted", lane.real, abstol)
        # From a state's units to those of a sensitivity.
        ratio = abstol / self.of_state(abstol) if lane.model.block < lane.size else None
        if self.default:
            if isinstance(self.control, Adaptive) and self.control.narrow:
                self.worst.set(elementwise(maximum, self.control.narrow.unseen, self.worst))
            if self.roots:  # A dead core is truly 0, and its cells have no scale of their own.
                self.peak.set(Local.of("peak", lane.real, self.of_field(self.peak)))
            if ratio:
                faint = Local.of("faint", lane.real, self.of_state(self.peak) * ratio * FAINT)
                self.peak.set(elementwise(maximum, self.peak, faint))
            # A peak says little before the end, but a failure may be due to these very errors.
            with when((lane.code <= ReturnCode.Unstable) & lane.code.ne(ReturnCode.MaxIters)):
                # In a repeat, `ratio` no longer tells what is faint, and noise would be chased.
                for k in each(lane.model.block if self.control.residue else lane.size):
                    wanted[k] = self.for_peak(k)
                if ratio:
                    floor = elementwise(minimum, abstol, faint * AIMED_SHARE)
                    wanted.set(elementwise(maximum, wanted, floor))
            follow_to_floors(self.control, self.peak, wanted)
        if self.watched:
            with when(self.grew):
                sunk, fresh = self.of_field(self.age), self.of_field(self.age * -1)
                age = elementwise(lambda x, y: select(y > 0, -y, x), sunk, fresh)
                wanted.set(elementwise(self.for_growth, abstol, age))
                lane.code.set(ReturnCode.FloatingPointLimit)
        if ratio:
            following = Local.of("following", lane.real, self.of_state(wanted) * ratio)
            wanted.set(elementwise(minimum, wanted, following))
        wanted.set(elementwise(maximum, wanted, self.least))
        lowered = elementwise(operator.lt, wanted * 2, abstol)
        with when(lowered.any() | lane.code.eq(AGAIN)):
            own_rise = self.rises and self.fields is None
            given = self.control.abstols.read(lane.size, lane.index)
            lane.u.set(elementwise(minimum, wanted, given) if own_rise else wanted)
            lane.code.set(AGAIN)

    def for_peak(self, k: Value | int) -> Value:
        worst, abstol = self.worst[k], self.control.abstol[k]
        peak = select(self.peak[k] > 0, self.peak[k], worst)
        share = maximum(self.control.reltol[k], WORST_SHARE)
        spoilt = (worst > share * peak) & (abstol > share * peak)
        aim = select(worst > DROWNED * peak, constant(DROWNED_SHARE, peak.type), AIMED_SHARE)
        return select(spoilt, aim * peak, abstol)

    def for_growth(self, abstol: Value, age: Value) -> Value:
        factor = select(age > 0, constant(AFTER_SINKING, age.type), FROM_ZERO)
        counts = age.ne(0) if self.default else age > 0
        return select(counts, deeper(abstol, factor), abstol)


class Scales(Hook):
    """What another solver needs to fit its abstol to each component. See `Kept`."""

    def __init__(self, watch: SmallWatch) -> None:
        self.watch, lane = watch, watch.lane
        self.kept = Buffer("kept", lane.real, 3, output=True)
        self.excused = Local("excused", lane.real, lane.size, cold=True)

    def start(self) -> None:
        self.excused.set(0)

    def accepted(self, step: Step) -> None:
        if residue := self.watch.control.residue:
            error = elementwise(minimum, abs(self.watch.control.estimate), residue.noise)
            self.excused.set(elementwise(maximum, error, self.excused))

    def finish(self) -> None:
        for place, row in enumerate((self.watch.peak, self.excused)):
            self.kept.write(row, self.watch.lane.index, place)
