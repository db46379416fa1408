"""The kernel's main loop.

It alternates between two phases. Stepping is the hot loop, and a lane leaves it for anything out of
the ordinary: a stop, the end, a failure. Service then deals with all such lanes at once, and gives
those that are done a new trajectory.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field

from bridge.codes import ReturnCode
from bridge.engines.builtin.branches import BranchWatch
from bridge.engines.builtin.control import Adaptive, Control, Fixed, Tolerant, finite
from bridge.engines.builtin.creeping import CreepWatch
from bridge.engines.builtin.decays import SummaryListener
from bridge.engines.builtin.delayed_modes import DelayedModeWatch
from bridge.engines.builtin.delays import Delays
from bridge.engines.builtin.events import Events
from bridge.engines.builtin.hooks import Hook
from bridge.engines.builtin.hops import Hops
from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    F32,
    I32,
    Buffer,
    Function,
    Local,
    Type,
    Value,
    Var,
    constant,
    each_lane,
    kernel,
    loop,
    select,
    share,
    vector_of,
    when,
)
from bridge.engines.builtin.levels import LevelWatch
from bridge.engines.builtin.methods import METHODS
from bridge.engines.builtin.methods.base import Step
from bridge.engines.builtin.methods.ssa import Jumping
from bridge.engines.builtin.methods.stochastic import Stochastic
from bridge.engines.builtin.methods.switching import Switching
from bridge.engines.builtin.modes import ModeWatch
from bridge.engines.builtin.noise_control import BrownianTree, FixedNoise, Jumps
from bridge.engines.builtin.over_time import OverTimeHook
from bridge.engines.builtin.precision import (
    Cancellation,
    Carry,
    Clock,
    Ticks,
    Underflow,
    outgrows_float32,
)
from bridge.engines.builtin.queue import Queue
from bridge.engines.builtin.ripples import RippleWatch
from bridge.engines.builtin.saving import DenseSaver, EventSaver, Saver
from bridge.engines.builtin.slides import ChatterWatch, Slides
from bridge.engines.builtin.small import Scales, SmallWatch
from bridge.engines.builtin.stiffness import StiffnessWatch, Switch
from bridge.engines.builtin.stops import Stops
from bridge.engines.builtin.swings import SwingWatch
from bridge.engines.builtin.zeros import deepest_dips
from bridge.engines.interface import Event, Kept, Noise, Saving
from bridge.graph import nodes
from bridge.graph.barriers import levels
from bridge.graph.branches import branches
from bridge.graph.features import degree_of
from bridge.graph.model import Model

# Service costs about as much as a step, however few lanes need it. So stepping goes on until the
# waiting lanes have lost that much between them, in 64ths of a step of all lanes. Each step also
# counts 1/8, so that the cancel flag is polled while no lane waits. A step of many times TICK_COST
# instructions counts more, so that a GPU can pause before a display's watchdog ends it.
WAITING_LIMIT = 64
TICKS, TICK_COST = 8, 2**13


@dataclass(frozen=True)
class Spec:
    """Everything that a kernel's code depends on. `saving` is None for the pieces of sol(t)."""

    model: Model = field(compare=False)
    model_key: str
    real: Type
    method: str
    adaptive: bool
    saving: Saving | None
    scheduled: bool
    events: tuple[Event, ...]
    noise: Noise | None
    watch_stiffness: bool
    keep: Kept | None = None
    default_abstol: bool = False
    lowered: bool = False  # whether `small` has lowered abstol
    widened: bool = False  # whether its results go back into Float32
    pivoting: bool = False  # whether a fixed order of elimination has failed
    watch_chatter: bool = False
    history: int = 0  # the steps that a delay equation keeps


def write_kernel(spec: Spec) -> Function:
    with kernel("solve") as function:
        _Driver(spec).write()
    return function


def _control(spec: Spec, lane: Lane) -> Control:
    method = METHODS[spec.method]
    if issubclass(method, Jumping):
        return Jumps(method(lane))
    if issubclass(method, Stochastic):
        assert spec.noise is not None
        return (BrownianTree if spec.adaptive else FixedNoise)(method(lane, spec.noise))
    return (Adaptive if spec.adaptive else Fixed)(method(lane))


class _Driver:
    def __init__(self, spec: Spec) -> None:
        real, self.widened = spec.real, spec.widened
        self.queue = Queue()
        self.final = Buffer("final", real, 2, output=True)
        self.t_final = Buffer("t_final", real, 1, output=True)
        self.counts = Buffer("counts", I32, 2, output=True)
        self.lane = lane = Lane(spec.model, real, spec.pivoting)
        self.control = _control(spec, lane)
        self.method = self.control.method
        self.clock, self.carry = Clock(self.control), Carry(self.method)
        self.stops = Stops(lane, spec.scheduled)
        self.saver: Saver | DenseSaver
        if not spec.saving:
            self.saver = DenseSaver(lane, self.method.degree, self.queue)
        elif spec.keep and spec.keep.kind == "events":
            self.saver = EventSaver(lane, spec.saving, self.queue, spec.keep)
        else:
            self.saver = Saver(lane, spec.saving, self.queue, bool(spec.events))
        self.hooks: list[Hook] = [self.saver]
        self.delays = Delays(self.control, spec.history) if spec.history else None
        if self.delays:
            self.hooks.insert(0, self.delays)
        self.slides = None
        self.hops = Hops.of(self.control) if isinstance(self.control, Adaptive) else None
        if isinstance(self.control, Adaptive) and self.control.jumps:
            if lane.sliding.size:
                self.slides = Slides(self.control)
                self.hooks.insert(0, self.slides)
            elif spec.watch_chatter:
                self.hooks.append(ChatterWatch(self.control))
        summary = None
        if spec.keep and spec.keep.kind == "over time":
            self.hooks.append(summary := OverTimeHook(self.control))
        if isinstance(self.control, Tolerant):
            if spec.lowered:
                self.control.expect_residue()
            if isinstance(self.saver, Saver) and self.saver.saving.grid:
                self.saver.dips = deepest_dips(lane, self.control.weight)
            if spec.watch_stiffness:
                self.hooks.append(StiffnessWatch(self.control))
            if isinstance(self.method, Switching):
                self.hooks.append(Switch(self.control, self.method))
            small = SmallWatch(self.control, spec.default_abstol)
            self.hooks += [Underflow(lane, small.peak if spec.default_abstol else None), small]
            if spec.keep and spec.keep.kind == "scales":
                self.hooks.append(Scales(small))
            if isinstance(self.control, Adaptive):
                if summary and small.listeners:
                    self.hooks.append(SummaryListener(small.listeners, summary))
                modes = (
                    DelayedModeWatch(self.control, small, self.delays)
                    if self.delays
                    else ModeWatch(self.control, small)
                )
                self.hooks.append(modes)
                if spec.default_abstol:
                    self.hooks.append(SwingWatch(modes, small.peak))
                if small.fields is not None and degree_of(spec.model.plain_rhs) > 1:
                    self.hooks.append(RippleWatch(modes, small))
                if levels(spec.model):
                    self.hooks.append(LevelWatch(modes))
                if branches(spec.model).signs:
                    self.hooks.append(BranchWatch(self.control))
                if real == F32 and self.method.implicit:
                    self.hooks.append(Cancellation(lane))
                if real == F32 and nodes.inputs(spec.model.outputs["rhs"], {"t"}):
                    self.hooks.append(Ticks(lane))
        else:
            self.hooks.append(Underflow(lane, None))
        self.events = Events(self.control, spec.events, self.stops, self.hooks)
        if isinstance(self.control, Adaptive):
            self.hooks += [CreepWatch(modes, x) for x in self.events.terminal]
        self.bar = max(hook.bar for hook in self.hooks)
        self.attempts, self.accepted = Var("attempts", I32, 0), Var("accepted", I32, 0)
        cost = self.method.evaluations * spec.model.cost + self.method.implicit * lane.size**3 // 3
        self.ticks = min(1 + cost // TICK_COST, WAITING_LIMIT * TICKS)
        self.busy, self.stepping = Var("busy", BOOL, False), Var("stepping", BOOL, False)

    def write(self) -> None:
        """Both loops turn on shares alone, so the threads of a warp go round them together."""
        going = Var("going", BOOL, True, uniform=True)
        with loop(going.get):
            self.service()
            steps, waited = Var("steps", I32, 0, uniform=True), Var("waited", I32, 0, uniform=True)
            busy, stepping = share(self.busy), Var("share", I32, share(self.stepping), uniform=True)

            def goes_on() -> Value:
                patient = waited < WAITING_LIMIT * TICKS
                return (stepping > 0) & (patient | ~on_beat() if self.bar > 1 else patient)

            def on_beat() -> Value:
                """Service comes between bars, so a lane's beats do not depend on the others."""
                return (steps & (self.bar - 1)).eq(0)

            with loop(goes_on):
                waited.set(waited + (busy - stepping) * TICKS + self.ticks)
                with when(self.stepping, skip=False):
                    self.step(on_beat())
                steps.set(steps + 1)
                stepping.set(share(self.stepping))
            with when(busy > 0):
                going.set(self.queue.may_go_on(steps + 1))
            going.set(share(self.busy & going) > 0)

    def step(self, on_beat: Value) -> None:
        lane = self.lane
        control = self.delays or self.control
        t_new = control.propose()
        # The step is what the clock can tell, so rounding in t is no error in u.
        h = t_new - lane.t
        trial = self.method.attempt(h, t_new)
        accepted = control.judge(trial, h, t_new)
        if self.hops:
            accepted = self.hops.judge(trial, h, t_new, accepted)
        if self.widened:
            beyond = accepted & outgrows_float32(trial.u)
            lane.code.set(select(beyond, ReturnCode.Unstable, lane.code))
            accepted &= ~beyond
        self.attempts.increase()
        for hook in self.hooks:
            hook.judged(accepted, on_beat)
        with when(accepted, skip=False):
            self.accepted.increase()
            step = Step(lane, h, t_new, trial)
            self.carry.restore(step, self.attempts)
            self.events.shorten(step)
            for hook in self.hooks:
                hook.accepted(step)
            trial.commit()
            self.method.advance(step.u)
            lane.t.set(step.t)
            self.stops.follow_jump()
            self.events.after_step()
        self.stepping.set(self.may_step())

    def may_step(self) -> Value:
        lane = self.lane
        free = lane.t.ne(lane.stop) & lane.code.eq(0) & (self.attempts < lane.maxiters)
        return free & ~self.events.due if self.events.events else free

    def service(self) -> None:
        lane, busy = self.lane, self.busy
        with when(busy & ~self.stepping):
            self.clock.settle()
            if self.hops:
                self.hops.rescue(self.clock.stuck.get())
            self.events.fire()
            spent = select(self.attempts < lane.maxiters, constant(0, I32), ReturnCode.MaxIters)
            ending = select(lane.t.eq(lane.end), ReturnCode.Success, spent)
            lane.code.set(select(lane.code.eq(0), ending, lane.code))
            with when(lane.code.ne(0)):
                self.finish()
        fresh = Var("fresh", BOOL, False)
        with when(~busy):
            index = self.queue.claim()
            with when(index < self.queue.count):
                lane.index.set(index)
                self.load()
                fresh.set(True)
        with when(busy & ~self.stepping):
            self.stops.choose()
            if self.slides:
                self.slides.resume()
            if self.delays:
                self.delays.cross()
            with when(self.hops.length <= 0) if self.hops else nullcontext():
                self.events.meet_constraints(fresh.get())
            self.method.restart()
            if self.hops:
                self.hops.verify()
            if self.delays:
                self.delays.aim()
            with when(fresh):
                for hook in self.hooks:
                    hook.start()
                if self.events.opening:
                    self.events.opening.apply(constant(0, lane.real))
                    lane.refresh()
                    self.method.restart()
            # Not before the effects at the start, which may change everything.
            with when(self.attempts.eq(0) & lane.t.ne(lane.stop)):
                self.control.begin()
            self.clock.refine()
            self.control.restart()
            self.stepping.set(self.may_step())

    def load(self) -> None:
        lane = self.lane
        lane.load(lane.size, lane.p.size)
        lane.code.set(select(finite(lane.u), constant(0, I32), ReturnCode.Unstable))
        for counter in (lane.evaluations, self.attempts, self.accepted):
            counter.set(0)
        self.busy.set(True)
        self.stops.load()
        self.control.load()
        if self.method.matrix:
            self.method.matrix.load()
        self.events.load()
        self.carry.load()
        for part in (self.slides, self.delays, self.hops):
            if part:
                part.load()

    def finish(self) -> None:
        lane = self.lane
        if self.method.matrix:
            self.method.matrix.finish()
        for hook in self.hooks:
            hook.finish()
        rejected = self.attempts - self.accepted
        evaluations = self.attempts * self.method.evaluations + lane.evaluations
        counts = vector_of(lane.code, self.accepted, rejected, evaluations, self.saver.rows.count)
        index, t, u = lane.index.get(), lane.t.get(), Local.of("last", lane.real, lane.u)
        with each_lane():
            self.final.write(u, index)
            self.t_final[index] = t
            self.counts.write(counts, index)
            with when(counts[0].ne(ReturnCode.Success)):
                self.queue.note_unsuccessful()
        self.busy.set(False)
