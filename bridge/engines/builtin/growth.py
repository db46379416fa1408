"""Whether components that the steps no longer follow are feeding their own growth.

Both tests get, for each component, how long it had been lost before a step and after it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from bridge.engines.builtin.control import Tolerant
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    I32,
    Local,
    Value,
    Var,
    Vector,
    constant,
    elementwise,
    loop,
    maximum,
    minimum,
    operation,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Step
from bridge.engines.builtin.stiff_matrix import StiffMatrix
from bridge.engines.interface import least_abstol
from bridge.graph import derivatives, feedback, nodes, past
from bridge.graph.nodes import Node

AGAIN = 98  # a code that never leaves the engine; the final state is then the abstol to use
# Growth that starts within this many abstols of zero has fewer than three digits. An abstol that
# the user gave is doubted only within the range over which an explicit method jitters.
FEW_DIGITS, JITTER = 1e3, 30
# How far abstol falls for a component that grew from below it: after sinking there, to a depth
# that is not known, or after starting at 0. Once it is lower than that, it is squared.
AFTER_SINKING, FROM_ZERO = 1e-40, 1e-12
E_FOLDS = 2  # of growth, below which an error stays about the size that it was allowed
SUNK = 10  # abstols, within which an explicit method jitters
UNFED = 0.01  # of a rise, that may come from other components
DRIVEN = 0.3  # of a rate; a steady source has less than that after E_FOLDS
ALIKE = 0.8  # the ratio of two entries' rates of growth in one mode
# A probe costs up to a step. It is made at each while the time lost is within so many steps, and
# otherwise at one of so many.
SHORT_STEPS, LOOK_EVERY = 16, 4
POWERS = 6  # of a step's matrix: four fit a recurrence, and two check it
WATCHFUL = 0.25  # of the time for which an oscillation has been lost: the longest step
FOLLOWED = 1e-40  # an abstol below this has been lowered for growth already
MOST_PEELS = 6  # each takes a link off the chains that are only fed


def deeper(abstol: Value, factor: Value | float) -> Value:
    return abstol * minimum(factor, select(abstol < FROM_ZERO**2, abstol, 1))


def growth_test(control: Tolerant) -> Unrolled | Probed:
    lane = control.lane
    small = "noise" not in lane.model.outputs and feedback.is_small(_undelayed(lane))
    return Unrolled(control, rates) if small and (rates := free_rates(lane)) else Probed(control)


def free_rates(lane: Lane) -> list[Node] | None:
    """du/dt, with 0 for an algebraic variable. None if a mass matrix mixes the components."""
    outputs, u, rates = lane.model.outputs, nodes.variables("u", lane.size), _undelayed(lane)
    if "mass" not in outputs:
        return rates
    mass = derivatives.jacobian(outputs["mass"], u)
    if any(row.keys() - {k} for k, row in enumerate(mass)):
        return None
    # After a Newton step, the algebraic variables follow the others to first order.
    mended = {x: x - step for x, step in zip(u, outputs["constraint_step"], strict=True)}
    rates = nodes.substitute(rates, mended)
    return [rates[k] / row[k] if row else nodes.ZERO for k, row in enumerate(mass)]


def _undelayed(lane: Lane) -> list[Node]:
    """A lost component may feed its growth through a lag."""
    return past.without_lags(lane.model, nodes.variables("long", lane.size))


def _mask(lane: Lane, slots: Sequence[int]) -> Vector:
    mask = Local("watched", lane.real, lane.size, uniform=True)
    mask.set(0)
    for k in slots:
        mask[k] = 1
    return elementwise(lambda x: x > 0, mask)


def is_driven(control: Tolerant, step: Step, age: Vector) -> Value:
    """Whether the lost components come out of underflow on the foot of a pulse.

    That rises faster than they could by themselves, so nothing that underflowed will count.
    """
    lane, abstol = control.lane, control.abstol
    floor, zero = 2 * least_abstol(lane.real), constant(0, lane.real)
    others = elementwise(lambda t, x: (t > 0) | ((t < 0) & (x > floor)), age, abstol)
    lost = elementwise(lambda t: t < 0, age)
    fed = lane.f(elementwise(select, lost, 0, step.u), step.t)
    given, whole, size = (
        elementwise(select, lost, abs(x), 0).reduce(maximum, zero)
        for x in (fed, step.trial.slope, step.u)
    )
    return ~others.any() & ((size < SUNK * floor) | (given > DRIVEN * whole))


class Revival:
    """Suspects an oscillation that has died away, once J has changed enough to revive it.

    Among other modes, nothing cheap can tell whether it has. So this calls for one repeat only.
    """

    def __init__(self, control: Tolerant) -> None:
        lane, self.abstol = control.lane, control.abstol
        self.first = Local("first_response", lane.real, lane.size, cold=True)  # or NaN
        self.seed = self.abstol * lane.uneven()

    def start(self) -> None:
        self.first.set(np.nan)

    def found(
        self,
        swings: Vector | Value,
        size: Vector,
        before: Vector,
        age: Vector,
        response: Callable[[], Vector],
    ) -> Value:
        """`response` is J seed over the seed. It is kept from when a lost one first `swings`."""
        grew, abstol = Var("grew", BOOL, False), self.abstol
        self.first.set(elementwise(lambda x, t: select(t > 0, x, np.nan), self.first, before))
        due = elementwise(lambda x, t, new: x.eq(x) | ((t > 0) & new), self.first, age, swings)

        def revives(folds: Value, size: Value, abstol: Value) -> Value:
            return (folds > E_FOLDS) & (size < SUNK * abstol) & (abstol > FOLLOWED)

        with when(due.any(), rare=True):
            now = Local.of("now", abstol.type, response())
            first = elementwise(lambda x, y, z: select(x.ne(x) & z, y, x), self.first, now, due)
            self.first.set(first)
            grew.set(elementwise(revives, abs(now - self.first) * age, size, abstol).any())
        return grew.get()


class Unrolled:
    """By `feedback.amplification`, which tells from the Jacobian before anything shows."""

    def __init__(self, control: Tolerant, rates: Sequence[Node]) -> None:
        self.lane = lane = control.lane
        groups, *tests = feedback.amplification(rates)
        watched = sorted(k for group in groups for k in group)
        # What stays positive does not swing about 0.
        positive = set(feedback.kept_positive(lane.model.outputs["rhs"]))
        signed = [x for x in groups if not positive.issuperset(x)]
        pairs = [feedback.pair_grows(rates, x) for x in signed if len(x) == 3]
        self.pairs = pairs and lane.function("pairs", list(map(nodes.as_real, pairs)), hoist=False)
        self.revival = Revival(control) if any(len(x) > 3 for x in signed) else None
        if self.revival:
            u, seed = (nodes.variables(x, lane.size) for x in ("u", "seed"))
            moved = derivatives.along(rates, dict(zip(u, seed, strict=True)))
            self.response = lane.function("response", moved, hoist=False)
        self.any_watched, self.watched = bool(watched), _mask(lane, watched)
        if watched:
            self.grows = lane.function("grows", list(map(nodes.as_real, tests)), hoist=False)
            self.one_sided = Local("one_sided", lane.real, lane.size, cold=True)  # for how long

    def start(self) -> None:
        self.one_sided.set(0)
        if self.revival:
            self.revival.start()

    def found(self, step: Step, size: Vector, before: Vector, after: Vector) -> Value:
        lane, grew = self.lane, Var("grew", BOOL, False)
        kept = elementwise(
            lambda x, old, new: select((old < 0) ^ (new < 0), 0, x), self.one_sided, lane.u, step.u
        )
        self.one_sided.set(elementwise(minimum, kept + abs(step.h), after))
        with when(after.any()):
            short, long = (
                Local.of("time", lane.real, x * (1 / E_FOLDS)) for x in (self.one_sided, after)
            )
            size = Local.of("size", lane.real, size)
            found = self.grows(step.u, step.t, size=size, short=short, long=long)
            grew.set(found[0] > 0)
            if self.pairs:
                with when(found[1] > 0, rare=True):
                    grew.set(grew | self.pairs(step.u, step.t, long=long).any())
            if revival := self.revival:

                def response() -> Vector:
                    seed = Local.of("seed", lane.real, revival.seed)
                    return self.response(step.u, step.t, seed=seed, long=long) / seed

                grew.set(grew | revival.found(found[1] > 0, size, before, after, response))
        return grew.get()


class Probed:
    """By calls of f alone, so that it takes no longer to compile for a large model.

    Growth either shows in the solution, or hides below abstol, where steps are too long for it.
    """

    any_watched = True

    def __init__(self, control: Tolerant) -> None:
        self.control, self.lane, lane = control, control.lane, control.lane
        self.watched, n = Vector(lane.size, lambda _: constant(True, BOOL)), lane.model.block
        if n < lane.size and "mass" not in lane.model.outputs:
            # A sensitivity has its state's Jacobian, so it can feed its growth only if that can.
            own = lane.model.outputs["rhs"][:n]
            if feedback.is_small(own):
                fed = {k for group in feedback.amplification(own)[0] for k in group}
                self.watched = _mask(lane, [k for k in range(lane.size) if k % n in fed])
        self.mass, self.mend, self.noise = (
            (roots := lane.model.outputs.get(x)) and lane.function(f"probed_{x}", roots)
            for x in ("mass", "constraint_step", "noise")
        )
        delayed = "past_times" in lane.model.outputs
        self.f = lane.function("undelayed", _undelayed(lane)) if delayed else lane.f
        self.lost = Local("lost_for", lane.real, lane.size * delayed)
        self.sunk, self.signed = (
            Local("sunk", lane.real, lane.size),
            Var("some_negative", BOOL, False),
        )
        self.steps = Var("steps_lost", I32, 0)
        # An explicit method keeps an oscillation alive, so that its growth shows.
        self.revival = Revival(control) if control.method.implicit else None
        self.swung = Local("swung", lane.real, lane.size * control.method.implicit)

    def start(self) -> None:
        self.sunk.set(0)
        self.signed.set(False)
        self.steps.set(0)
        if self.revival:
            self.revival.start()
            self.swung.set(0)

    def note_swings(self, u: Vector) -> None:
        """At the end of every step, since a slower mode may outlast them."""

        def swung(was: Value, old: Value, new: Value, abstol: Value) -> Value:
            return select(((old < 0) ^ (new < 0)) & (abs(new - old) > SUNK * abstol), 1, was)

        if self.revival:
            self.swung.set(elementwise(swung, self.swung, self.lane.u, u, self.control.abstol))

    def rates(self, u: Vector, step: Step) -> Local:
        """Forwards along the solve, and where the algebraic equations hold."""
        u = Local.of("y", self.lane.real, u)
        rates = self.f(u - self.mend(u, step.t) if self.mend else u, step.t, long=self.lost)
        return Local.of("rates", self.lane.real, rates * self.lane.direction)

    def weighed(self, change: Vector, step: Step) -> Vector:
        return self.mass(change, step.t) if self.mass else change

    def found(self, step: Step, size: Vector, before: Vector, after: Vector) -> Value:
        grew, abstol = Var("grew", BOOL, False), self.control.abstol
        self.lost.set(before + after)
        left = elementwise(lambda sunk, age: (sunk > 0) & age.eq(0), self.sunk, after)
        with when(left.any()):
            grew.set(self.shows(step, before))

        def sunk(was: Value, age: Value, size: Value, abstol: Value) -> Value:
            return select(age > 0, select(size < SUNK * abstol, 1, was), 0)

        self.sunk.set(elementwise(sunk, self.sunk, after, size, abstol))
        negative = elementwise(lambda age, u: (age > 0) & (u < 0), after, self.lane.u)
        self.signed.set(self.signed | negative.any())
        self.steps.increase()
        long = abs(step.h) * SHORT_STEPS > after.reduce(maximum, 0 * step.h)
        with when(self.sunk.any() & (long | (self.steps & (LOOK_EVERY - 1)).eq(0))):
            age = Local.of("age", self.lane.real, after)
            grew.set(grew | self.hides(step, age))
            if matrix := self.control.method.matrix:
                with when(self.signed & ~grew):
                    grew.set(self.swells(step, age, matrix))
        if revival := self.revival:

            def response() -> Vector:
                change = self.rates(step.u + revival.seed, step) - self.rates(step.u, step)
                mass = self.weighed(Local.of("seed", self.lane.real, revival.seed), step)
                return elementwise(lambda x, m: select(m.eq(0), 0, x / m), change, mass)

            swings = elementwise(lambda x: x > 0, self.swung)
            grew.set(grew | revival.found(swings, size, before, after, response))
        return grew.get()

    def swells(self, step: Step, age: Vector, matrix: StiffMatrix) -> Value:
        """Whether some component is in an oscillation that grows, which long steps would damp.

        Powers of W's inverse take the faster modes out of a vector. Where two modes are left, an
        entry obeys a recurrence of two terms (Prony's method), whose roots give their rates.
        """
        real = self.lane.real
        powers = [Local.of("y", real, elementwise(lambda t: (t > 0).to(real), age))]
        for _ in range(POWERS):
            side = Local.of("seed", real, self.weighed(powers[-1], step))
            powers.append(Local.of("y", real, step.trial.damped(side)))
        purity = float(np.finfo(real).eps) ** 0.35

        def rise(*b: Value) -> Value:
            """The real part of h lambda, less its doubt, or NaN where there is no such pair."""
            spread = b[0] * b[2] - b[1] * b[1]
            trace, det = (b[0] * b[3] - b[1] * b[2]) / spread, (b[1] * b[3] - b[2] * b[2]) / spread
            size = operation("sqrt", det)
            first, second = (abs(b[k + 2] - trace * b[k + 1] + det * b[k]) for k in (2, 3))
            pure = first * size + second < purity * det * (abs(b[3]) * size + abs(b[4]))
            # A root is 1 / (1 / gamma - h lambda).
            found = 1 / matrix.gamma - 0.5 * trace / det - 10 * purity / size
            return select(pure & (trace * trace < 4 * det), found, np.nan)

        rises = Local.of("rises", real, elementwise(rise, *powers[-6:]))
        # W tells of the start of a step alone, so the steps must not pass over the growth.
        swinging = elementwise(lambda x, t: select(x.eq(x), t, 0), rises, age)
        longest = swinging.reduce(maximum, constant(0, real)) * WATCHFUL
        self.control.limit(select(longest > 0, longest, np.nan))
        return elementwise(lambda x: x > E_FOLDS * abs(matrix.h), rises * age).any()

    def shows(self, step: Step, age: Vector) -> Value:
        """One has risen from the depths. Whether the lost ones got next to nothing from others."""
        lane, h, zero = self.lane, abs(step.h), constant(0, self.lane.real)
        lost = elementwise(lambda x: x > 0, age)
        without = Local.of("y", lane.real, elementwise(select, lost, 0, step.u))
        fed = abs(self.rates(without, step)) * h
        if self.noise:
            fed += abs(self.noise(without, step.t)) * operation("sqrt", h)
        rise = self.weighed(elementwise(select, lost, step.u - lane.u, 0), step)
        given, risen = (
            elementwise(select, lost, abs(x) / self.control.abstol, 0).reduce(operator.add, zero)
            for x in (fed, rise)
        )
        return given < UNFED * risen

    def hides(self, step: Step, age: Vector) -> Value:
        """Whether there is a y, close to a part of the state, that J stretches in every entry.

        That proves growth among components that are never negative (Collatz and Wielandt). For
        others, y must be nearly an eigenvector.
        """
        real, abstol = self.lane.real, self.control.abstol
        zero = constant(0, real)

        def scaled(vector: Vector) -> Vector:
            """To the size of an error."""
            vector = Local.of("y", real, elementwise(lambda t, x: select(t > 0, x, 0), age, vector))
            most = (abs(vector) / abstol).reduce(maximum, zero)
            return vector / select(most > 0, most, 1)

        seed = Local.of("seed", real, scaled(abstol))
        y = Local.of(
            "y", real, elementwise(lambda x, s: select(x.eq(0), s, x), scaled(step.u), seed)
        )
        if self.control.method.implicit:
            # Where a step damps growth, its matrix turns a positive vector negative.
            turned = step.trial.damped(Local.of("seed", real, self.weighed(seed, step)))
            turned = scaled(elementwise(maximum, turned * -1, 0))
            y.set(elementwise(lambda x, y: select(x > 0, x, y), turned, y))
        settled, peels = Var("settled", BOOL, False), Var("peels", I32, 0)
        plain, spills = self.rates(step.u, step), Var("spills", BOOL, False)
        with loop(lambda: ~settled & (peels < MOST_PEELS)):
            change, mass = self.rates(step.u + y, step) - plain, self.weighed(y, step)
            rate = elementwise(lambda x: select(x.finite(), x, 0), change / mass)
            least = select(self.signed, ALIKE * rate.reduce(maximum, zero), 0)

            def grows(y: Value, rate: Value, age: Value) -> Value:
                return select((rate >= least) & (rate * age > E_FOLDS), y, 0)

            kept = Local.of("kept", real, elementwise(grows, y, rate, age))
            # Rounding errors in an algebraic equation do not count.
            fed = elementwise(lambda y, x: select(y.eq(0), x, 0), y, self.weighed(change, step))
            spills.set(elementwise(lambda x, age: x.ne(0) & (age > 0), fed, age).any())
            settled.set(~(y - kept).any() | ~kept.any())
            y.set(kept)
            peels.increase()
        return settled & y.any() & ~(self.signed & spills)
