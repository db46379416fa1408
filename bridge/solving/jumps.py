"""A jump process, as the outputs of the Model that `interface.Noise` lists."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from bridge.engines.interface import Noise, TracedProblem
from bridge.errors import BridgeValueError, TraceError, suggest
from bridge.graph import nodes
from bridge.graph.enclosures import over_time, total
from bridge.graph.leaps import leap
from bridge.graph.model import Model
from bridge.graph.nodes import ZERO, Node, greater, lesser
from bridge.graph.switches import T, hold_switches
from bridge.problems.algorithms import Algorithm
from bridge.problems.callbacks import Function
from bridge.problems.jump_problems import (
    JumpAlgorithm,
    JumpSet,
    Key,
    MassActionJump,
    RegularJump,
    SimpleExplicitTauLeaping,
    SimpleTauLeaping,
    SSAStepper,
)
from bridge.problems.layout import Layout
from bridge.solving.affect import affected, returning
from bridge.structure import Structure, state_structure, tables
from bridge.tracing import Input, is_in_place, trace

Changes = dict[Node, Node]  # the new value of each slot that a jump changes
TERMINATED = nodes.variable("terminated")
MOST_REACTANTS = 100  # their factorial must fit a float


def with_jumps(base: TracedProblem, jumps: JumpSet, inputs: Sequence[Input]) -> TracedProblem:
    if any(leaf.complex for leaf in base.state.leaves):
        raise BridgeValueError("A JumpProblem's u0 must be real.")
    tracer = _Tracer(base, inputs)
    for jump in jumps.jumps:
        if isinstance(jump, MassActionJump):
            tracer.mass_action(jump)
        elif isinstance(jump, RegularJump):
            tracer.regular(jump)
        else:
            (rate,) = tracer.trace(jump.rate, jump.rate, "rate", state_structure(0.0, "rate"))
            tracer.add(rate, tracer.affect(jump.affect_b))
    if not tracer.rates:
        raise BridgeValueError("There are no jumps. Use de.JumpProblem(prob, de.Direct(), *jumps).")
    rates, stop = hold_switches(tracer.rates)
    outputs = {"rhs": [ZERO] * base.state.size, "rates": rates}
    if len(tracer.changes) == len(rates):
        for k, changes in enumerate(tracer.changes):
            outputs[f"jump{k}"] = [x for pair in changes.items() for x in pair]
    if tracer.may_leap:
        outputs |= leap(rates, tracer.u, [total(*terms) for terms in tracer.terms.values()])
    if stop:
        outputs["next_stop"] = [stop]
    if T in nodes.ordered(rates):
        outputs["bounds"] = _bounds(rates)
    model = base.model.extended(outputs, tracer.frozen)
    return replace(base, model=model, noise=Noise("jumps", len(rates)))


def suited(algorithm: Algorithm | None, model: Model) -> Algorithm:
    """The method, or the default one, if it fits the problem."""
    outputs, regular = model.outputs, "jump0" not in model.outputs
    algorithm = algorithm or (SimpleTauLeaping if regular else SSAStepper)()
    if "rates" not in outputs:
        reason = "a differential equation. It is for a JumpProblem"
    elif not isinstance(algorithm, JumpAlgorithm):
        reason = "a JumpProblem. Use SSAStepper(), or name no method"
    elif regular and not isinstance(algorithm, SimpleTauLeaping):
        reason = "a RegularJump. Use SimpleTauLeaping(), with dt="
    elif "leap" not in outputs and not isinstance(algorithm, SSAStepper):
        reason = "a jump that does more than add fixed amounts to u. Use SSAStepper()"
    elif "bounds" in outputs and isinstance(algorithm, SimpleExplicitTauLeaping):
        reason = "rates that move with t. Use SSAStepper(), or SimpleTauLeaping() with dt="
    else:
        return algorithm
    raise BridgeValueError(f"{algorithm} cannot solve {reason}.")


class _Tracer:
    def __init__(self, base: TracedProblem, inputs: Sequence[Input]) -> None:
        self.base, self.inputs, self.frozen = base, inputs, dict[int, float]()
        self.u, self.p = (nodes.variables(x.name, x.structure.size) for x in inputs[:2])
        self.rates: list[Node] = []
        self.changes: list[Changes] = []
        self.terms: dict[Node, list[Node]] = {x: [] for x in self.u}  # of its change in a leap
        self.may_leap = True

    def trace(
        self, call: Function, origin: Function, label: str, like: Structure, *more: Input
    ) -> list[Node]:
        traced = trace(call, [*self.inputs, *more], label, like=like, origin=origin, pure=True)
        self.frozen |= traced.frozen
        return traced.nodes

    def add(self, rate: Node, changes: Changes) -> None:
        count = nodes.variable("counts", len(self.rates))
        self.rates.append(rate)
        self.changes.append(changes)
        for slot, new in changes.items():
            if step := _added(new, slot):
                self.terms[slot].append(count * step)
            else:
                self.may_leap = False

    def affect(self, affect: Function) -> Changes:
        new = affected(affect, self.inputs, "affect")
        self.frozen |= new.frozen
        if new.p or new.changes_t:
            raise TraceError("A compiled jump may change integrator.u, but not p or t.")
        changes = {old: x for old, x in zip(self.u, new.u, strict=True) if x is not old}
        if new.returns and not changes:
            raise BridgeValueError("An affect must change integrator.u, and not return a new one.")
        return changes if new.terminated is ZERO else changes | {TERMINATED: new.terminated}

    def mass_action(self, jump: MassActionJump) -> None:
        sides = jump.reactant_stoich, jump.net_stoich
        species = _slots("species", self.base.state, (k for x in sides for y in x for k, _ in y))
        slots = _slots("param_idxs", self.base.parameters, jump.param_idxs or ())
        constants = [self.p[slots[k]] for k in jump.param_idxs or ()]
        for rate, *pair in zip(
            constants or map(nodes.const, jump.rates or ()), *sides, strict=True
        ):
            reactants, net = Counter[Node](), Counter[Node]()
            for counts, side in zip((reactants, net), pair, strict=True):
                for key, n in side:
                    counts[self.u[species[key]]] += n
            if reactants.total() > MOST_REACTANTS:
                raise BridgeValueError(f"A reaction may have up to {MOST_REACTANTS} reactants.")
            if jump.scale_rates:
                rate /= math.prod(map(math.factorial, reactants.values()))
            for x, n in reactants.items():
                for k in range(n):
                    rate *= greater(x - k, 0) if k else x
            self.add(rate, {x: x + n for x, n in net.items() if n})

    def regular(self, jump: RegularJump) -> None:
        state, each = self.base.state, state_structure(np.zeros(jump.numjumps), "rates")

        change = returning(lambda *args: jump.c(*args, None), state)
        found = self.trace(change, jump.c, "c", state, Input("own", each, np.ones(each.size)))
        first, own = len(self.rates), nodes.variables("own", each.size)
        counts = nodes.variables("counts", first + each.size)[first:]
        places = dict(zip(own, counts, strict=True))
        for slot, term in zip(self.u, nodes.substitute(found, places), strict=True):
            self.terms[slot].append(term)
        rates = returning(jump.rate, each) if is_in_place(jump.rate) else jump.rate
        self.rates += self.trace(rates, jump.rate, "rate", each)


def _slots(name: str, structure: Structure, keys: Iterable[Key]) -> dict[Key, int]:
    fields = tables.named_fields(structure.root, ())
    named = {".".join(map(str, path)): x.start for path, x in fields if x.size == 1}
    found: dict[Key, int] = {}
    for key in dict.fromkeys(keys):
        if isinstance(key, str) and key not in named:
            raise BridgeValueError(
                f"{name} has {key!r}, which is no number in {structure.root.path}."
                f"{suggest(key, named)}"
            )
        found[key] = named[key] if isinstance(key, str) else -1
    if positions := [key for key in found if not isinstance(key, str)]:
        if not structure.size:
            raise BridgeValueError(f"{name} counts through p, but the problem has none.")
        columns = Layout(structure).chosen(name, positions).columns or ()
        found |= zip(positions, columns, strict=True)
    return found


def _added(new: Node, slot: Node) -> Node | None:
    """What an affect adds to a slot, if that does not depend on the state or on the time."""
    if new is slot:
        return ZERO
    if new.op in ("add", "sub"):
        for inner, other in (new.args, new.args[::-1])[: 1 + (new.op == "add")]:
            if not nodes.inputs([other], {"u", "t"}) and (rest := _added(inner, slot)):
                return total(rest, other if new.op == "add" else -other)
    return None


def _bounds(rates: list[Node]) -> list[Node]:
    try:
        lows, highs = zip(*over_time(rates, nodes.variable("t_end")), strict=True)
    except NotImplementedError as error:
        raise BridgeValueError(
            f"A rate passes t through `{error}`, which has no bound over a stretch of time, so its "
            "jumps cannot be timed exactly. Tabulate that part, and read it with np.interp."
        ) from None
    return [total(*lows), total(*highs), reduce(lesser, lows)]
