"""The reverse-mode kernel: the exact adjoint of an explicit Runge-Kutta solve.

It solves forwards, taping the stages, and then sweeps the tape backwards. The state is never
integrated backwards, which can be unstable. The tape holds one block of steps. Earlier blocks are
solved again from checkpoints, of which block b takes the slot numbered by b's trailing zeros, so
memory is fixed and time grows as N log N (A. Griewank, "Achieving logarithmic growth of temporal
and spatial complexity in reverse automatic differentiation", 1992).

Steps that suit the state need not suit its derivatives: at an equilibrium any step will do. So an
adaptive solve carries a probe, the derivative in one generic direction, under error control.

The lanes of a vector stay in step, so that the tape is written and read as whole vectors. So
trajectories are taken in an order that puts those with about as many steps together.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from bridge.codes import ReturnCode
from bridge.engines.builtin.arrays import add_product
from bridge.engines.builtin.control import Adaptive, Fixed
from bridge.engines.builtin.jumps import JumpWatch
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    F32,
    I32,
    Buffer,
    Function,
    Local,
    Scalar,
    Type,
    Value,
    Var,
    Vector,
    any_lane,
    argument,
    combine,
    constant,
    each,
    each_lane,
    indices,
    kernel,
    loop,
    maximum,
    minimum,
    polynomial,
    repeat,
    select,
    when,
)
from bridge.engines.builtin.language.memory import Index
from bridge.engines.builtin.methods import METHODS
from bridge.engines.builtin.methods.base import Step, sums_to
from bridge.engines.builtin.methods.explicit import ExplicitRungeKutta
from bridge.engines.builtin.narrow import NarrowWatch
from bridge.engines.builtin.precision import HARMLESS_STEPS, Carry, Clock
from bridge.engines.builtin.queue import Queue
from bridge.engines.builtin.stops import Stops
from bridge.engines.interface import SMALLEST_SCALE
from bridge.graph.model import Model

CHECKPOINTS = 32  # one for each bit of a block's number; the last is the start
HEAD = 4  # a taped step has its start, its end, `hold` and `origin`, and then its stages' states
# The probe's part from p starts at 0, and its part from u0 must not drown that.
START_SHARE = 1 / 16


@dataclass(frozen=True)
class ReverseSpec:
    """The model's state is the `states` that matter and then any probe. Its parameters end in
    the probe's direction, for the slots `probed`.

    Its output `pullback` has the gradient of sum(weight * rhs) by those states, and then by the
    parameters of interest. To the latter it adds the input `sum`, at the same places.

    A large weight matrix's gradient is an outer product. Those are left out, and their two factors
    follow, so that all stages of a step can be added in one pass. `outers` has each one's place in
    the whole gradient, and its shape.
    """

    model: Model = field(compare=False)
    model_key: str
    real: Type
    states: int
    probed: range
    method: str
    adaptive: bool
    scheduled: bool
    dense: bool  # whether it saves between the two ends, and so needs the interpolant
    block: int  # steps on the tape, a power of 2
    lowered: bool  # whether the plain solve has lowered abstol
    outers: tuple[tuple[int, int, int], ...]


def stage_rows(method: str, dense: bool = True) -> list[Sequence[float]]:
    """For each stage that the solution or the interpolant uses, the weights of earlier ones."""
    kind = METHODS[method]
    assert issubclass(kind, ExplicitRungeKutta)
    return [[], *kind.tableau.a, *kind.tableau.extra] if dense else [[], *kind.tableau.a[:-1]]


def write_reverse(spec: ReverseSpec) -> Function:
    with kernel("reverse") as function:
        _Reverse(spec).write()
    return function


class _Forward:
    """Solves a block of steps at a time, onto the tape. A step that did not stand has no length."""

    def __init__(self, spec: ReverseSpec, lane: Lane) -> None:
        self.spec, self.lane, real = spec, lane, spec.real
        method = METHODS[spec.method](lane)
        assert isinstance(method, ExplicitRungeKutta)
        self.method, self.control = method, (Adaptive if spec.adaptive else Fixed)(method)
        self.carry = Carry(method)
        self.kept_vectors = [lane.u, method.slope, *[self.carry.lost] * self.carry.needed]
        if spec.lowered and isinstance(self.control, Adaptive):
            residue = self.control.expect_residue()
            self.kept_vectors += [residue.own, residue.noise]
        self.stops, self.clock = Stops(lane, spec.scheduled), Clock(self.control)
        self.rows = stage_rows(spec.method, spec.dense)
        self.stride = HEAD + len(self.rows) * spec.states
        self.tape = Local("tape", real, spec.block * self.stride, loose=True)
        self.taped = Var("taped", I32, 0, uniform=True)
        self.attempts = Var("attempts", I32, 0)
        # All that the next step depends on, so that a block repeats to the bit.
        watches = [x for x in vars(self.control).values() if isinstance(x, JumpWatch | NarrowWatch)]
        held = (x for part in (self.control, *watches) for x in vars(part).values())
        own = [x for x in held if isinstance(x, Var)]
        own += [self.stops.cursor] if spec.scheduled else []
        own += [lane.origin, self.clock.stuck, self.clock.reason, self.carry.next_look]
        self.kept = [lane.t, lane.stop, lane.hold, lane.code, self.attempts, *own]
        self.scalars = [Local("kept", x.type, CHECKPOINTS) for x in self.kept]
        self.vectors = Local("checkpoints", real, CHECKPOINTS * len(self.kept_vectors) * lane.size)
        self.blocks = Local("blocks", I32, CHECKPOINTS, uniform=True)

    def running(self) -> Value:
        return self.lane.code.eq(0)

    def keep(self, block: Scalar) -> None:
        slot, size = Var("slot", I32, 0, uniform=True), self.lane.size
        with loop(lambda: ((block >> slot) & 1).eq(0) & (slot < CHECKPOINTS - 1)):
            slot.set(slot + 1)
        self.blocks[slot] = block
        for store, variable in zip(self.scalars, self.kept, strict=True):
            store[slot] = variable
        for offset, vector in enumerate(self.kept_vectors):
            _put(self.vectors, (slot * len(self.kept_vectors) + offset) * size, vector, size)

    def resume(self, block: Scalar) -> Value:
        """From the last checkpoint that is not beyond this block. Returns that one's block."""
        slot, size = Var("slot", I32, CHECKPOINTS - 1, uniform=True), self.lane.size
        with repeat(0, CHECKPOINTS) as other:
            better = (self.blocks[other] <= block) & (self.blocks[other] > self.blocks[slot])
            slot.set(select(better, other, slot))
        for store, variable in zip(self.scalars, self.kept, strict=True):
            variable.set(store[slot])
        for offset, vector in enumerate(self.kept_vectors):
            vector.set(_part(self.vectors, (slot * len(self.kept_vectors) + offset) * size, size))
        if self.spec.scheduled:
            with when(self.running()):
                self.stops.seek()
        self.lane.refresh()
        return self.blocks[slot]

    def solve_block(self, queue: Queue, going: Var) -> None:
        lane = self.lane
        self.taped.set(0)
        with loop(lambda: any_lane(self.running()) & (self.taped < self.spec.block) & going):
            with when(self.running() & (lane.t.eq(lane.stop) | self.clock.stuck)):
                self.stops.pass_plain()
                self.stops.choose()
                self.method.restart()
                with when(self.attempts.eq(0)):
                    self.control.begin()
                self.control.restart()
                self.clock.refine()
            at = self.taped * self.stride
            self.tape[at], self.tape[at + 2] = lane.t, lane.hold
            self.tape[at + 3], running = lane.origin, self.running()
            with when(running, skip=False):
                self.step(at)
            self.tape[at + 1] = lane.t
            with when(running & (lane.t.eq(lane.stop) | ~self.running())):
                self.clock.settle()
                lane.code.set(select(lane.t.eq(lane.end), ReturnCode.Success, lane.code))
            self.taped.set(self.taped + 1)
            going.set(queue.may_go_on(constant(1, I32)))

    def step(self, at: Value) -> None:
        lane, f = self.lane, self.lane.f
        places = iter(range(HEAD, self.stride, self.spec.states))

        def note(u: Vector) -> None:
            for place in islice(places, 1):
                _put(self.tape, at + place, u, self.spec.states)

        def noting(u: Vector, t: Scalar) -> Local:
            note(u)
            return f(u, t)

        note(lane.u)
        t_new = self.control.propose()
        h = t_new - lane.t
        lane.f = noting  # type: ignore[assignment]
        trial = self.method.attempt(h, t_new)
        if self.spec.dense and self.method.tableau.extra:
            trial.interpolant()
        lane.f = f
        accepted = self.control.judge(trial, h, t_new)
        self.attempts.increase()
        with when(accepted, skip=False):
            self.carry.restore(Step(lane, h, t_new, trial), self.attempts)
            trial.commit()
            lane.u.set(trial.u)
            lane.t.set(t_new)
        lane.code.set(select(self.attempts < lane.maxiters, lane.code, ReturnCode.MaxIters))


class _Reverse:
    def __init__(self, spec: ReverseSpec) -> None:
        self.spec, real, n = spec, spec.real, spec.states
        self.queue = Queue()
        # The loss's gradient by the state at each of these times, which are in order.
        self.times, self.weights = Buffer("times", real, 2), Buffer("weights", real, 3)
        self.saves = argument("saves", I32)
        self.order = Buffer("order", I32, 1)
        self.result = Buffer("gradient", real, 2, output=True)
        self.codes = Buffer("codes", I32, 1, output=True)
        self.lane = lane = Lane(spec.model, real)
        self.forward = _Forward(spec, lane)
        self.pullback = lane.function("pullback", spec.model.outputs["pullback"])
        self.adjoint = Local("adjoint", real, n)
        small = self.pullback.size - sum(m + k for _, m, k in spec.outers)
        self.total = self.whole = Local("total", real, small)  # by u0, and then by p
        if spec.outers:
            self.whole = Local("whole", real, small + sum(m * k for _, m, k in spec.outers))
        self.cursor, self.next = Var("cursor", I32, 0), Var("next_save", real, 0)
        self.busy, self.many_steps = Var("busy", BOOL, False), Var("many_steps", BOOL, False)
        sums = (self.adjoint, self.total) if real == F32 else ()
        self.lost = {x: Local("lost", real, x.size) for x in sums}

    def write(self) -> None:
        lane, going = self.lane, Var("going", BOOL, True, uniform=True)
        with loop(going.get):
            place = self.queue.claim()
            self.busy.set(place < self.queue.count)
            going.set(any_lane(self.busy))
            with when(going):
                lane.code.set(ReturnCode.Success)
                with when(self.busy):
                    lane.index.set(self.order[place])
                    self.load()
                code = self.differentiate(going)
                with when(self.busy):
                    self.finish(code)

    def load(self) -> None:
        lane = self.lane
        lane.load(self.spec.states, lane.p.size - len(self.spec.probed))
        lane.stop.set(lane.t)
        lane.code.set(select(lane.end.eq(lane.t), constant(ReturnCode.Success, I32), 0))
        self.forward.attempts.set(0)
        self.forward.stops.load()
        self.forward.carry.load()
        self.forward.control.load()
        if isinstance(self.forward.control, Adaptive):
            self.aim_probe(self.forward.control)
        self.adjoint.set(0)
        for total in dict.fromkeys([self.total, self.whole, *self.lost.values()]):
            total.set(0)
        self.cursor.set(self.saves)
        self.seek()
        with loop(lambda: self.next.eq(lane.end)):
            self.take_save()

    def aim_probe(self, control: Adaptive) -> None:
        """Each input moves by about its own size, and by enough for the tolerances to notice."""
        lane, n, probed = self.lane, self.spec.states, self.spec.probed
        mixture = Buffer("mixture", lane.real, 1)
        largest = abs(lane.u.part(0, n)).reduce(maximum, constant(0, lane.real))
        for k in each(n):
            size = select(lane.u[k].ne(0), abs(lane.u[k]), select(largest > 0, largest, 1))
            noticed = minimum(control.abstol[k] / maximum(control.reltol[k], 1e-12), 1)
            lane.u[k + n] = START_SHARE * mixture[k] * maximum(size, noticed)
        for k in each(len(probed)):
            p = lane.p[k + probed.start]
            size = select(p.ne(0), maximum(abs(p), SMALLEST_SCALE), 1)
            lane.p[k + (lane.p.size - len(probed))] = mixture[k + n] * size

    def differentiate(self, going: Var) -> Var:
        """Returns the code that each solve ended with."""
        forward, code = self.forward, Var("ending", I32, 0)
        block = Var("block", I32, 0, uniform=True)
        wanted = Var("wanted", I32, 2**31 - 1, uniform=True)  # the last not yet swept
        forward.blocks.set(-1)
        swept = Var("swept", self.lane.real, 0)  # the time that the sweep has come back to
        with loop(lambda: (wanted >= 0) & going):
            forward.keep(block)
            forward.solve_block(self.queue, going)
            with when(~any_lane(forward.running()) & (block < wanted)):
                wanted.set(block)
                code.set(self.lane.code)
                swept.set(self.lane.t)
                self.many_steps.set(forward.attempts > HARMLESS_STEPS)
            block.set(block + 1)
            with when((block > wanted) & going):
                # A block that has not repeated itself would make the gradient wrong.
                code.set(select(self.lane.t.eq(swept), code, ReturnCode.Unstable))
                swept.set(forward.tape[0])
                with repeat(0, forward.taped) as back:
                    self.sweep((forward.taped - 1 - back) * forward.stride, code)
                wanted.set(wanted - 1)
                with when(wanted >= 0):
                    block.set(forward.resume(wanted))
        return code

    def seek(self) -> None:
        """Move to the save before this one."""
        self.cursor.set(self.cursor - 1)
        with each_lane():
            self.next.set(math.nan)
            with when(self.cursor >= 0):
                self.next.set(self.times[self.lane.index, self.cursor])

    def sweep(self, at: Value, code: Var) -> None:
        """Take the adjoint from the end of a taped step to its start."""
        lane, method, tape = self.lane, self.forward.method, self.forward.tape
        n, rows, tableau = self.spec.states, self.forward.rows, method.tableau
        lane.t.set(tape[at])
        lane.origin.set(tape[at + 3])
        t_new = tape[at + 1]
        h = t_new - lane.t
        if "next_stop" in lane.model.outputs:
            with when(any_lane(lane.hold.ne(tape[at + 2]))):
                lane.hold.set(tape[at + 2])
                lane.refresh()
        with when(h.ne(0) & code.eq(ReturnCode.Success)):
            # The weight of each stage's slope, over h.
            weights = [Local("weight", lane.real, n) for _ in rows]
            for weight, b in zip(weights, [*tableau.a[-1], *[0] * len(rows)], strict=False):
                weight.set(self.adjoint * float(b) if b else 0)
            moved = Local("moved", lane.real, n)
            moved.set(0)
            pulled: dict[int, Local] = {}  # the gradient by each stage's state

            def weight_of(stage: int) -> Vector:
                row = [rows[later][stage] for later in pulled]
                return combine(row, list(pulled.values()), weights[stage])

            def pull(order: Iterable[int]) -> None:
                gained, stages = Local("gained", lane.real, self.pullback.size), list(order)
                gained.set(0)
                factors = Local("factors", lane.real, len(stages) * (gained.size - self.total.size))
                for turn, stage in enumerate(stages):
                    row = rows[stage]
                    state = Local.of("y", lane.real, _part(tape, at + (HEAD + stage * n), n))
                    t = method.time(1 if sums_to(row, 1) else math.fsum(row), h, t_new)
                    weight = Local.of("w", lane.real, weight_of(stage) * h)
                    self.pullback(state, t, gained, weight=weight, sum=gained)
                    pulled[stage] = Local.of("pulled", lane.real, gained.part(0, n))
                    moved.set(moved + pulled[stage])
                    for k in each(gained.size - self.total.size):
                        factors[k * len(stages) + turn] = gained[k + self.total.size]
                self.add(self.total, Local.of("gained", lane.real, gained.part(0, self.total.size)))
                self.add_outers(factors, len(stages))

            if self.spec.dense:
                with when(lane.before(lane.t, lane.own(self.next))):
                    self.weigh_saves(h, weights)
                    # Only the interpolant uses the stage at the end of the step, and any beyond it.
                    pull(reversed(range(len(tableau.a), len(rows))))
                    for stage in range(len(tableau.a)):
                        weights[stage].set(weight_of(stage))
                pulled.clear()
            later = [*tableau.extra, *tableau.dense] if self.spec.dense else []
            pull(
                stage
                for stage in reversed(range(len(tableau.a)))
                if any(row[stage] for row in [*tableau.a[stage:], *later])  # not just the error's
            )
            self.add(self.adjoint, moved)

    def add_outers(self, factors: Local, count: int) -> None:
        """`factors` has a column for each of `count` stages."""
        start = 0
        for place, m, k in self.spec.outers:
            right = Local("right", factors.type, count * k)
            for j in each(k):
                for turn in range(count):
                    right[j + turn * k] = factors[(j + start + m) * count + turn]
            add_product(
                self.whole, place, factors.part(start * count, m * count), right, m, count, k
            )
            start += m + k

    def add(self, total: Local, change: Local) -> None:
        """With compensation in a long Float32 solve, as `Carry` has for the state."""
        if lost := self.lost.get(total):
            with when(self.many_steps):
                change.set(change + lost)
                lost.set(change - ((total + change) - total))
        total.set(total + change)

    def weigh_saves(self, h: Value, weights: list[Local]) -> None:
        """Add what the saves within this step ask of its start and of its stages."""
        lane, dense = self.lane, self.forward.method.tableau.dense
        with loop(lambda: lane.before(lane.t, lane.own(self.next))):
            theta = (lane.own(self.next) - lane.t) / h
            given = self.take_save()
            for stage, weight in enumerate(weights):
                powers = [0, float(stage == 0), *(row[stage] for row in dense)]
                if any(powers):
                    weight.set(combine([polynomial(theta, powers)], [given], weight))

    def take_save(self) -> Local:
        given = self.weights.read(self.spec.states, self.lane.index, self.cursor)
        self.adjoint.set(self.adjoint + given)
        self.seek()
        return given

    def finish(self, code: Var) -> None:
        lane, n = self.lane, self.spec.states
        with loop(lambda: self.cursor >= 0):  # the saves at the start
            self.take_save()
        self.total.set(self.adjoint, 0, n)
        if self.spec.outers:
            taken = {place + j for place, m, k in self.spec.outers for j in range(m * k)}
            places = indices([j for j in range(self.whole.size) if j not in taken])
            for j in each(self.total.size):
                self.whole[places[j]] = self.total[j]
        self.result.write(self.whole, lane.index)
        self.codes[lane.index] = code


def _part(store: Local, start: Index, size: int) -> Vector:
    return Vector(size, lambda index: store[start + index])


def _put(store: Local, start: Value, vector: Vector, size: int) -> None:
    for index in each(size):
        store[start + index] = vector[index]
