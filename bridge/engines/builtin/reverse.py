"""The reverse-mode kernel: the adjoint of the steps of a Runge-Kutta or Rodas solve.

It solves forwards onto a `Tape`, and then sweeps that backwards. The state is never integrated
backwards, which can be unstable.

Steps that suit the state need not suit its derivatives: at an equilibrium any step will do. So an
adaptive solve carries a probe, the derivative in one generic direction, under error control.
Where a fast mode has died out of the probe to the last bit, explicit steps may outgrow its
stability. The adjoint then swells until its rounding errors show, and the trajectory fails.

The lanes of a vector stay in step, so that the tape is written and read as whole vectors. So
trajectories are taken in an order that puts those with about as many steps together.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce

from bridge.codes import ReturnCode
from bridge.engines.builtin.arrays import add_product
from bridge.engines.builtin.control import Adaptive
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    F32,
    I32,
    Buffer,
    Function,
    Indices,
    Local,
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
from bridge.engines.builtin.lowering import Source
from bridge.engines.builtin.methods.base import Row, norm, sums_to
from bridge.engines.builtin.methods.explicit import ExplicitRungeKutta
from bridge.engines.builtin.methods.rosenbrock import Rodas
from bridge.engines.builtin.precision import HARMLESS_STEPS
from bridge.engines.builtin.queue import Queue
from bridge.engines.builtin.stiff_matrix import StiffMatrix
from bridge.engines.builtin.tape import HEAD, ReverseSpec, Tape
from bridge.engines.interface import SMALLEST_SCALE

# The probe's part from p starts at 0, and its part from u0 must not drown that.
START_SHARE = 1 / 16
HARMLESS_SWELLING = 1e3  # of rounding errors, whatever the tolerances; 1e-4 in Float32


def write_reverse(spec: ReverseSpec) -> Function:
    with kernel("reverse") as function:
        _Reverse(spec).write()
    return function


def _at(vector: Vector, places: Indices) -> Vector:
    return Vector(places.size, lambda k: vector[places[k]])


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
        self.forward = Tape(spec, lane)
        self.pullback = lane.function("pullback", spec.model.outputs["pullback"])
        if self.forward.method.matrix:
            self.transposed = StiffMatrix(lane, transposed=True)
            self.bend = lane.function("bend", spec.model.outputs["bend"])
        self.adjoint = Local("adjoint", real, n)
        small = self.pullback.size - sum(m + k for _, m, k in spec.outers)
        self.total = self.whole = Local("total", real, small)  # by u0, and then by p
        if spec.outers:
            self.whole = Local("whole", real, small + sum(m * k for _, m, k in spec.outers))
        jump = spec.model.outputs.get("jump")
        self.jump = jump and lane.function("jump", jump, hoist=False)
        self.jumped = Local("jumped", real, len(jump or ()))
        self.cursor, self.next = Var("cursor", I32, 0), Var("next_save", real, 0)
        self.busy, self.many_steps = Var("busy", BOOL, False), Var("many_steps", BOOL, False)
        # In the loss's derivative along the probe: its largest term, and the error allowed.
        self.largest, self.allowed = Var("largest", real, 0), Var("allowed", real, 0)
        self.sizes = Local("sizes", real, n * self.forward.with_probe)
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
        if self.forward.method.matrix:
            self.forward.method.matrix.load()
            self.transposed.load()
        if isinstance(self.forward.control, Adaptive):
            self.aim_probe(self.forward.control)
        self.adjoint.set(0)
        for total in dict.fromkeys([self.total, self.whole, self.jumped, *self.lost.values()]):
            total.set(0)
        self.cursor.set(self.saves)
        self.seek()
        self.largest.set(0)
        self.allowed.set(0)

    def aim_probe(self, control: Adaptive) -> None:
        """Each input moves by about its own size, and by enough for the tolerances to notice."""
        lane, n, probed = self.lane, self.spec.states, self.spec.probed
        mixture, from_zero = (Buffer(x, lane.real, 1) for x in ("mixture", "from_zero"))
        largest = abs(lane.u.part(0, n)).reduce(maximum, constant(0, lane.real))
        for k in each(n):
            size = select(lane.u[k].ne(0), abs(lane.u[k]), select(largest > 0, largest, 1))
            noticed = minimum(control.abstol[k] / maximum(control.reltol[k], 1e-12), 1)
            share = START_SHARE * select(lane.u[k].ne(0), mixture[k], from_zero[k])
            lane.u[k + n] = share * maximum(size, noticed)
        for k in each(len(probed)):
            p = lane.p[k + probed.start]
            size = select(p.ne(0), maximum(abs(p), SMALLEST_SCALE), 1)
            lane.p[k + (lane.p.size - len(probed))] = mixture[k + n] * size

    def differentiate(self, going: Var) -> Var:
        """Returns the code that each solve ended with."""
        lane, forward, code = self.lane, self.forward, Var("ending", I32, 0)
        block = Var("block", I32, 0, uniform=True)
        wanted = Var("wanted", I32, 2**31 - 1, uniform=True)  # the last not yet swept
        forward.blocks.set(-1)
        swept = Var("swept", lane.real, 0)  # the time that the sweep has come back to
        with loop(lambda: (wanted >= 0) & going):
            forward.keep(block)
            forward.solve_block(self.queue, going)
            with when(~any_lane(forward.running()) & (block < wanted)):
                wanted.set(block)
                code.set(lane.code)
                swept.set(lane.t)
                self.many_steps.set(forward.attempts > HARMLESS_STEPS)
                if n := self.sizes.size:
                    self.sizes.set(abs(lane.u.part(0, n)) + abs(lane.u.part(n, n)))
                with loop(lambda: self.next.eq(lane.end) & self.busy):
                    self.take_save()
            block.set(block + 1)
            with when((block > wanted) & going):
                # A block that has not repeated itself would make the gradient wrong.
                code.set(select(lane.t.eq(swept), code, ReturnCode.Unstable))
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
        lane.t.set(tape[at])
        lane.origin.set(tape[at + 3])
        t_new = tape[at + 1]
        h = t_new - lane.t
        if "next_stop" in lane.model.outputs:
            with when(any_lane(lane.hold.ne(tape[at + 2]))):
                lane.hold.set(tape[at + 2])
                lane.refresh()
        with when(h.ne(0) & code.eq(ReturnCode.Success)):
            if isinstance(method, Rodas):
                self.back_through_rodas(method, at, h, t_new)
            else:
                self.back_through_explicit(method, at, h, t_new)
        if self.jump:
            with when((seen := tape[at + 4]).eq(seen)):
                u, span = self.taped(at, 0), abs(lane.end - lane.start)
                gain = self.jump(u, lane.t, weight=self.adjoint, seen=seen, span=span)
                self.jumped.set(self.jumped + gain)

    def taped(self, at: Value, row: int) -> Vector:
        n = self.spec.states
        return self.forward.tape.part(at + (HEAD + row * n), n)

    def back_through_rodas(self, method: Rodas, at: Value, h: Value, t_new: Value) -> None:
        """Each stage solves a system with W, so its weight solves one with W's transpose."""
        lane, real, n, tableau = self.lane, self.lane.real, self.spec.states, method.tableau
        start = Local.of("y", real, self.taped(at, 0))
        rates = [self.taped(at, row) for row in range(1, len(self.forward.rows))]
        weights = [Local.of("weight", real, self.adjoint * float(x)) for x in (*tableau.a[-1], 1)]
        if self.spec.dense:
            self.weigh_saves(h, weights, method.curve.tolist())
        solve = self.transposed.factor(
            self.transposed.jacobian(start, lane.t), h, tableau.d[0], None
        )
        gained, moved = Local("gained", real, self.pullback.size), Local("moved", real, n)
        gained.set(0)
        moved.set(0)
        a, c = [[], *tableau.a], [[], *tableau.c]
        solved: dict[int, Local] = {}  # the weight of each stage's equation
        pulled: dict[int, Local] = {}  # the gradient by its state
        for stage in reversed(range(len(rates))):
            own = combine([a[x][stage] for x in pulled], [*pulled.values()], weights[stage]) * h
            side = combine([c[x][stage] for x in solved], [*solved.values()], own)
            weight = solved[stage] = solve(side)
            state = combine([h], [combine(a[stage], rates[:stage])], start) if stage else start
            t = method.time(tableau.times[stage], h, t_new)
            self.pullback(state, t, gained, weight=weight, sum=gained)
            pulled[stage] = Local.of("pulled", real, gained.part(0, n))
            moved.set(moved + pulled[stage])

        def bend(weight: Local, **along: Source) -> None:
            self.bend(start, lane.t, gained, weight=weight, sum=gained, **along)
            moved.set(moved + gained.part(0, n))

        # W and df/dt depend on the start too.
        changes = {stage: Local("change", real, n + 1) for stage in solved}
        for stage, change in changes.items():
            change.set(rates[stage] * h, 0, n)
            change[n] = h * tableau.d[stage]
            if not self.spec.bent:
                bend(solved[stage], du=change, dt=change[n])
        if self.spec.bent:
            rows, columns = map(Indices, zip(*self.spec.bent, strict=True))
            terms = [_at(solved[x], rows) * _at(change, columns) for x, change in changes.items()]
            bend(Local.of("weight", real, reduce(operator.add, terms)))
        self.add(self.total, gained)
        self.add(self.adjoint, moved)

    def back_through_explicit(
        self, method: ExplicitRungeKutta, at: Value, h: Value, t_new: Value
    ) -> None:
        lane, n, rows, tableau = self.lane, self.spec.states, self.forward.rows, method.tableau
        if self.sizes.size:
            self.sizes.set(abs(self.taped(at, 0)) + abs(self.taped(at, len(rows))))
            self.largest.set(maximum(self.largest, norm(self.adjoint, self.sizes)))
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
                state = Local.of("y", lane.real, self.taped(at, stage))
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
                first = [float(stage == 0) for stage in range(len(rows))]
                self.weigh_saves(h, weights, [first, *tableau.dense])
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

    def weigh_saves(self, h: Value, weights: list[Local], curve: Sequence[Row]) -> None:
        """Add what the saves within this step ask of its start and of its stages.

        Row j of `curve` weighs the stages for the interpolant's term in theta**(j + 1).
        """
        lane = self.lane
        with loop(lambda: lane.before(lane.t, lane.own(self.next))):
            theta = (lane.own(self.next) - lane.t) / h
            given = self.take_save()
            for stage, weight in enumerate(weights):
                powers = [0, *(row[stage] for row in curve)]
                if any(powers):
                    weight.set(combine([polynomial(theta, powers)], [given], weight))

    def take_save(self) -> Local:
        given = self.weights.read(self.spec.states, self.lane.index, self.cursor)
        self.adjoint.set(self.adjoint + given)
        if (n := self.sizes.size) and isinstance(control := self.forward.control, Adaptive):
            share = control.reltol[0] + HARMLESS_SWELLING * control.eps
            allowed = norm(given, self.sizes * share + control.abstol.part(0, n))
            self.allowed.set(self.allowed + allowed)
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
        self.result.write(self.whole + self.jumped if self.jump else self.whole, lane.index)
        swollen = self.largest * self.forward.control.eps > self.allowed
        self.codes[lane.index] = select(swollen, ReturnCode.FloatingPointLimit, code)
