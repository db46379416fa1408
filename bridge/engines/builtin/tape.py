"""Reverse mode's solve forwards, which tapes the stages of one block of steps at a time.

Earlier blocks are solved again from checkpoints, of which block b takes the slot numbered by b's
trailing zeros, so memory is fixed and time grows as N log N (A. Griewank, "Achieving logarithmic
growth of temporal and spatial complexity in reverse automatic differentiation", 1992).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from bridge.codes import ReturnCode
from bridge.engines.builtin.control import Adaptive, Fixed
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    I32,
    Local,
    Scalar,
    Type,
    Value,
    Var,
    Vector,
    any_lane,
    constant,
    loop,
    repeat,
    select,
    when,
)
from bridge.engines.builtin.methods import METHODS
from bridge.engines.builtin.methods.base import Step
from bridge.engines.builtin.methods.explicit import ExplicitRungeKutta
from bridge.engines.builtin.methods.rosenbrock import Rodas
from bridge.engines.builtin.precision import Carry, Clock
from bridge.engines.builtin.queue import Queue
from bridge.engines.builtin.stops import Stops
from bridge.graph.model import Model

CHECKPOINTS = 32  # one for each bit of a block's number; the last is the start
# A taped step has its start, its end, `hold`, `origin`, the time of the switch before if it starts
# at one, its `stage_rows`, and for adaptive explicit steps the probe at its start.
HEAD = 5


@dataclass(frozen=True)
class ReverseSpec:
    """The model's state is the `states` that matter and then any probe. Its parameters end in
    the probe's direction, for the slots `probed`.

    Its output `pullback` has the gradient of sum(weight * rhs) by those states, and then by the
    parameters of interest. To the latter it adds the input `sum`, at the same places.

    A large weight matrix's gradient is an outer product. Those are left out, and their two factors
    follow, so that all stages of a step can be added in one pass. `outers` has each one's place in
    the whole gradient, and its shape.

    For a stiff method, `bend` is the same as `pullback` for the rate of rhs along `du` and `dt`.
    Where `bent` has their rows and columns, it is that for the entries of the Jacobian by u and t.

    Where f switches at times that move with p, `jump` is the gain in the whole gradient at one,
    from the adjoint as `weight`, the `span`, and the time `seen` of the last one or of the start.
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
    block: int  # steps on the tape
    lowered: bool  # whether the plain solve has lowered abstol
    outers: tuple[tuple[int, int, int], ...]
    bent: tuple[tuple[int, int], ...] = field(compare=False)


def stage_rows(method: str, dense: bool = True) -> list[Sequence[float]]:
    """For each stage that the solution or the interpolant uses, the weights of earlier ones.

    An explicit stage is taped by its state. A Rodas step is taped by its start, and then its rates.
    """
    kind = METHODS[method]
    if issubclass(kind, Rodas):
        return [[], [], *kind.tableau.a]
    assert issubclass(kind, ExplicitRungeKutta)
    return [[], *kind.tableau.a, *kind.tableau.extra] if dense else [[], *kind.tableau.a[:-1]]


class Tape:
    """Solves a block of steps at a time, onto the tape. A step that did not stand has no length."""

    def __init__(self, spec: ReverseSpec, lane: Lane) -> None:
        self.spec, self.lane, real = spec, lane, spec.real
        method = METHODS[spec.method](lane)
        assert isinstance(method, ExplicitRungeKutta | Rodas)
        self.method, self.control = method, (Adaptive if spec.adaptive else Fixed)(method)
        self.carry = Carry(method)
        self.kept_vectors = [lane.u, method.slope, *[self.carry.lost] * self.carry.needed]
        residue = None
        if spec.lowered and isinstance(self.control, Adaptive):
            residue = self.control.expect_residue()
            self.kept_vectors += [residue.own, residue.noise]
        self.stops, self.clock = Stops(lane, spec.scheduled), Clock(self.control)
        self.rows = stage_rows(spec.method, spec.dense)
        self.with_probe = spec.adaptive and not method.implicit
        self.stride = HEAD + (len(self.rows) + self.with_probe) * spec.states
        self.tape = Local("tape", real, spec.block * self.stride, loose=True)
        self.taped = Var("taped", I32, 0, uniform=True)
        self.attempts = Var("attempts", I32, 0)
        self.seen = Var("seen", real, 0) if "jump" in spec.model.outputs else None
        # All that the next step depends on, so that a block repeats to the bit.
        control = self.control
        watches = [control.jumps, control.narrow] if isinstance(control, Adaptive) else []
        held = (x for part in (control, *watches) for x in vars(part).values())
        own = [x for x in held if isinstance(x, Var)]
        own += [self.stops.cursor] if spec.scheduled else []
        own += [] if self.seen is None else [self.seen]
        own += [residue.steps] if residue else []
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
            self.vectors.set(vector, (slot * len(self.kept_vectors) + offset) * size, size)

    def resume(self, block: Scalar) -> Value:
        """From the last checkpoint that is not beyond this block. Returns that one's block."""
        slot, size = Var("slot", I32, CHECKPOINTS - 1, uniform=True), self.lane.size
        with repeat(0, CHECKPOINTS) as other:
            better = (self.blocks[other] <= block) & (self.blocks[other] > self.blocks[slot])
            slot.set(select(better, other, slot))
        for store, variable in zip(self.scalars, self.kept, strict=True):
            variable.set(store[slot])
        for offset, vector in enumerate(self.kept_vectors):
            vector.set(self.vectors.part((slot * len(self.kept_vectors) + offset) * size, size))
        if self.spec.scheduled:
            with when(self.running()):
                self.stops.seek()
        self.lane.refresh()
        return self.blocks[slot]

    def solve_block(self, queue: Queue, going: Var) -> None:
        lane = self.lane
        self.taped.set(0)
        with loop(lambda: any_lane(self.running()) & (self.taped < self.spec.block) & going):
            at = self.taped * self.stride
            self.note_switch(at)
            with when(self.running() & (lane.t.eq(lane.stop) | self.clock.stuck)):
                self.stops.pass_plain()
                self.stops.choose()
                self.method.restart()
                with when(self.attempts.eq(0)):
                    self.control.begin()
                self.control.restart()
                self.clock.refine()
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

    def note_switch(self, at: Value) -> None:
        if self.seen is None or not self.stops.switch:
            return
        lane, before = self.lane, Var("switch_before", self.lane.real, math.nan)
        with when(self.running() & lane.t.eq(lane.stop)):
            first = self.attempts.eq(0)
            with when(first | lane.reached(lane.t, self.stops.switch(lane.u, self.seen)[0])):
                before.set(select(first, lane.t, self.seen))
                self.seen.set(lane.t)
        self.tape[at + 4] = before

    def step(self, at: Value) -> None:
        lane, f, n = self.lane, self.lane.f, self.spec.states
        places = iter(range(HEAD, self.stride - self.with_probe * n, n))

        def note(u: Vector) -> None:
            for place in islice(places, 1):
                self.tape.set(u, at + place, n)

        def noting(u: Vector, t: Scalar) -> Local:
            note(u)
            return f(u, t)

        note(lane.u)
        if self.with_probe:
            self.tape.set(lane.u.part(n, n), at + (self.stride - n), n)
        t_new = self.control.propose()
        h = t_new - lane.t
        if isinstance(method := self.method, Rodas):
            trial = method.attempt(h, t_new)
            for rate in method.rates:
                note(rate)
        else:
            lane.f = noting  # type: ignore[assignment]
            trial = method.attempt(h, t_new)
            if self.spec.dense and method.tableau.extra:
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
