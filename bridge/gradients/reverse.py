"""Reverse mode: the model and the launch for the built-in engine's adjoint kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bridge.engines.builtin import engine as builtin
from bridge.engines.builtin import stiff_matrix
from bridge.engines.builtin.language import I32
from bridge.engines.builtin.methods import METHODS
from bridge.engines.builtin.methods.explicit import ExplicitRungeKutta
from bridge.engines.builtin.methods.rosenbrock import Rodas
from bridge.engines.builtin.reverse import write_reverse
from bridge.engines.builtin.tape import CHECKPOINTS, HEAD, ReverseSpec, stage_rows
from bridge.engines.builtin.targets import cuda
from bridge.engines.builtin.targets.base import Program, Target
from bridge.engines.interface import SMALLEST_SCALE, Array, Batch, Request, distinct, spread
from bridge.ensemble import sharing
from bridge.errors import BridgeValueError
from bridge.graph import adjoints, derivatives, nodes
from bridge.graph.model import Model
from bridge.graph.nodes import Node
from bridge.graph.switches import DIRECTION, T
from bridge.memory import remember
from bridge.sensitivities.effects import Augmented, Effects, Switches
from bridge.sensitivities.forward import Forward
from bridge.sensitivities.tanks import Tanks

# The reals on one trajectory's tape. A GPU sets that much aside for every resident thread.
# A stiff step is dearer to repeat than to fetch from beyond the cache.
CPU_TAPE, STIFF_CPU_TAPE, GPU_TAPE = 2**15, 2**20, 2**10
LONE = 16  # a trajectory has the room of so many lanes
# Of the probe's tolerances. Rodas's steps are cut to its interpolant, and their ends far better.
STIFF_SLACK = 5
FEWEST_TAPED, MOST_TAPED = 4, 4096  # steps in a block: fewer would be solved again too often
# One pass back through the Jacobian stands for one through a rate of f at each of the stages. It
# is taken if its graph is under this many times as large.
MOST_BENT = 3
MOST_KEPT = 4  # an optimiser brings the same model again and again
_recent: dict[Hashable, Reverse] = {}


@dataclass(frozen=True)
class Pulled:
    """A weighted sum's gradients, with a row per trajectory."""

    u0: Array
    p: Array
    codes: Array

    def put(self, which: slice | Array, other: Pulled) -> None:
        self.u0[which], self.p[which], self.codes[which] = other.u0, other.p, other.codes


def pulled(forward: Forward, rows: Array, weights: Array, codes: Array) -> Pulled:
    """What reverse mode would give, from the rows that forward mode has saved."""
    model, slopes = forward.plain.model, rows[:, :, 1:]
    found, weights = np.einsum("ktdw,ktw->kd", slopes, weights), weights[:, :, None]
    if np.isnan(found).any():  # The loss may not read a row, or take the root of a fixed 0.
        found = np.where((slopes == 0) | (weights == 0), 0, slopes * weights).sum(axis=(1, 3))
    gradient = np.zeros((len(rows), model.states + model.parameters), rows.dtype)
    gradient[:, forward.inputs] = found
    return Pulled(gradient[:, : model.states], gradient[:, model.states :], codes)


def decline(request: Request, parameters: Sequence[int]) -> str | None:
    """Why reverse mode cannot differentiate this, or None."""
    method = METHODS.get(_method(request))
    if not method or not issubclass(method, ExplicitRungeKutta | Rodas):
        return "it needs an explicit method or a Rodas method, like Tsit5() or Rodas5P()"
    if "mass" in request.model.outputs:
        return "it does not take a singular mass matrix"
    if request.events:
        return "it does not follow callbacks"
    if Switches.of(request, parameters).on_state:
        return "f may jump at a condition on the state"
    return None


def prepared(request: Request, parameters: Sequence[int], shared: bool = False) -> Reverse:
    """With `shared`, all trajectories have the same p."""
    shared &= request.model.parameters >= sharing.SMALLEST
    stiff = METHODS[_method(request)].implicit
    how = tuple(parameters), request.options.adaptive, shared, stiff
    key = request.model.key, request.dtype, *how
    return _recent.get(key) or remember(_recent, key, Reverse(request, *how), MOST_KEPT)


def _method(request: Request) -> str:
    return request.algorithm.method if request.algorithm else "Tsit5"


def _without_outer_products(
    gradient: list[Node], start: int
) -> tuple[list[Node], list[Node], tuple[tuple[int, int, int], ...]]:
    """The other entries, the factors of those products, and their places and shapes."""
    rest, factors, outers, place = gradient[:start], [], [], start
    while place < len(gradient):
        whole = gradient[place].args[0] if gradient[place].op == "item" else nodes.ZERO
        outer = whole.op == "matmul" and whole.attr[1] == 1 and gradient[place].attr == 0
        if outer and gradient[place : place + whole.size] == nodes.items(whole):
            factors += [x for arg in whole.args for x in nodes.items(arg)]
            outers.append((place, whole.attr[0], whole.attr[2]))
            place += whole.size
        else:
            rest.append(gradient[place])
            place += 1
    return rest, factors, tuple(outers)


def _rates(model: Model) -> tuple[list[Node], tuple[tuple[int, int], ...]]:
    """What `bend` pulls back, and where those are in the Jacobian, if they are its entries."""
    n, rhs, found = model.states, model.outputs["rhs"], stiff_matrix.sparsity_of(model)
    variables = [*nodes.variables("u", n), T]
    moves = [*nodes.variables("du", n), nodes.variable("dt")]
    rates = derivatives.along(rhs, dict(zip(variables, moves, strict=True)))
    if found and not found.hubs:
        rows = enumerate(derivatives.jacobian(rhs, variables))
        entries = {(i, j): x for i, row in rows for j, x in row.items()}
        if 0 < len(nodes.ordered(entries.values())) < MOST_BENT * len(nodes.ordered(rates)):
            return list(entries.values()), tuple(entries)
    return rates, ()


def _jump(request: Request, switches: Switches, p: list[Node]) -> list[Node]:
    """What the switches that fall now add to the gradient by p, as their times move with it."""
    u, seen = nodes.variables("u", request.model.states), nodes.variable("seen")
    seeds = {x: derivatives.Tangent() for x in u} | {x: {k: nodes.ONE} for k, x in enumerate(p)}
    clocks = nodes.variable("span"), seen, DIRECTION, seen
    effects = Effects(request, Augmented(u, p, len(p), seeds, len(p), (), *clocks, ()), switches)
    found = [nodes.ZERO] * len(p)
    for weight, tangent in zip(nodes.variables("weight", len(u)), effects.time_jump(), strict=True):
        for k, change in tangent.items():
            ends_rest = nodes.apply("and", switches.lost, change)  # as a lag of 0 may
            found[k] += weight * nodes.apply("select", ends_rest, np.nan, change)
    last = nodes.apply("select", nodes.apply("eq", seen, T), effects.just_before(), seen)
    return nodes.substitute(found, {seen: last})


class Reverse:
    """Gradients by u0 and by the given slots of p, for requests on models with one key."""

    def __init__(
        self, request: Request, parameters: Sequence[int], adaptive: bool, shared: bool, stiff: bool
    ) -> None:
        model = request.model
        n, rhs = model.states, model.outputs["rhs"]
        self.states, self.parameters = n, np.array(parameters, int)
        u = nodes.variables("u", n * (1 + adaptive))
        p = [nodes.variable("p", slot) for slot in parameters]

        def pulled_back(roots: Sequence[Node]) -> list[Node]:
            return adjoints.gradient(roots, nodes.variables("weight", len(roots)), [*u[:n], *p])

        def summed(found: list[Node]) -> list[Node]:
            return [x if k < n else nodes.variable("sum", k) + x for k, x in enumerate(found)]

        outputs: dict[str, Sequence[Node]] = {"block": u[:n]}
        pullback, factors = pulled_back(rhs), list[Node]()
        self.outers: tuple[tuple[int, int, int], ...] = ()
        self.bent: tuple[tuple[int, int], ...] = ()
        if stiff:
            rates, self.bent = _rates(model)
            outputs["bend"] = summed(pulled_back(rates))
        else:
            pullback, factors, self.outers = _without_outer_products(pullback, n)
        outputs["pullback"] = summed(pullback) + factors
        switches, dry = Switches.of(request, parameters), Tanks(rhs, request.dtype).dry.values()
        switches = replace(switches, lost=nodes.any_of([switches.lost, *dry]))
        self.partial = switches.lost is not nodes.FALSE  # whether it may need forward mode's help
        if switches.on_time:
            outputs["jump"] = [nodes.ZERO] * n + _jump(request, switches, p)
        self.probed = range(min(parameters), max(parameters) + 1) if adaptive and p else range(0)
        if adaptive:
            seeds = dict(zip(u[:n], u[n:], strict=True))
            for slot, x in zip(parameters, p, strict=True):
                seeds[x] = nodes.variable("p", model.parameters + slot - self.probed.start)
            rhs = (*rhs, *derivatives.along(rhs, seeds, limits=True))
        larger = replace(model, states=len(u), parameters=model.parameters + len(self.probed))
        later = nodes.apply("ne", T, nodes.variable("start"))
        self.model = larger.extended({"rhs": switches.checked(rhs, later), **outputs}, {})
        self.constants = self.model.data[model.data.size :]  # those that the derivatives add
        self.shared = shared
        if shared:  # p and the probe's direction are data too, which all lanes read as one.
            self.model = sharing.without(self.model, bytes(self.model.parameters))
        # Of like size and with no pattern, so that no sum of sensitivities cancels.
        generator, size = np.random.default_rng(0), n + len(self.probed)
        self.mixture = generator.uniform(0.5, 1, size) * generator.choice([-1, 1], size)

    def bound(
        self,
        request: Request,
        trajectories: int,
        batch: Batch,
        times: Array,
        steps: Array | None = None,
        lowered: bool = False,
        unwanted: Array | bool = False,
    ) -> Callable[[Array, Array], Pulled]:
        """`steps` is how many each trajectory took in the plain solve, if that is known, and
        `lowered` whether that solve has lowered abstol. Steps need not suit the modes that an
        `unwanted` entry of u0 would excite, if they are stable for all, or that state is absent.

        A call takes the loss's gradient by the states at `times`, as (trajectory, time, state), and
        abstol. It reads the u0 and p of that moment, and overwrites the last one's result.
        """
        options, real, n, count = request.options, request.dtype, self.states, len(batch)
        gradient, codes = np.empty((count, n + len(self.parameters)), real), np.empty(count, I32)
        stiff, mixture = METHODS[_method(request)].implicit, self.mixture.astype(real)
        slack, from_zero = np.array([[1], [STIFF_SLACK if stiff else 1]], real), mixture[:n].copy()
        from_zero[unwanted] = 0
        mixture[:n] = from_zero if stiff else mixture[:n]
        floor = np.maximum(options.reltol * slack[1], 8 * np.finfo(real).eps)
        order = np.arange(count)
        if steps is not None:  # 16 bits sort in linear time
            order = np.argsort(~np.minimum(steps, 2**16 - 1).astype(np.uint16), kind="stable")
        room = np.zeros(self.shared * (batch.p.shape[1] + len(self.probed)))
        data = np.concatenate([request.model.data, self.constants, room])
        abstols = np.empty((count if lowered else len(distinct(batch.abstol)), 2, n), real)
        weights = np.empty((count, times.shape[1], n), real)
        arguments = builtin.stepping_arguments(data, options, batch) | {
            "abstol": spread(abstols.reshape(-1, 2 * n), count),
            "reltol": np.concatenate([options.reltol, floor]),
            "mixture": mixture,
            "from_zero": from_zero,
            "order": order.astype(I32),
            "times": times,
            "weights": weights,
            "saves": times.shape[1],
            "gradient": gradient,
            "codes": codes,
        }
        target = self._target(request, trajectories)
        program = self._program(request, target, batch, times, lowered)
        launch = target.bound(program, count, arguments)

        def pull(given: Array, abstol: Array) -> Pulled:
            if self.shared:
                p = batch.p[0, self.probed.start : self.probed.stop]
                aim = self.mixture[n:] * np.where(p == 0, 1, np.maximum(abs(p), SMALLEST_SCALE))
                arguments["data"][-room.size :] = np.r_[batch.p[0], aim]  # type: ignore[index]
            weights[:], abstols[:] = given, distinct(abstol)[:, None] * slack
            launch()
            by_p = gradient[:, n:]
            if by_p.shape != batch.p.shape:
                by_p = np.zeros(batch.p.shape, real)
                by_p[:, self.parameters] = gradient[:, n:]
            return Pulled(gradient[:, :n], by_p, codes)

        return pull

    def _block(self, method: str, reals: int) -> int:
        steps = reals // (HEAD + len(stage_rows(method)) * self.states)
        return min(max(steps, FEWEST_TAPED), MOST_TAPED)

    def _target(self, request: Request, trajectories: int) -> Target:
        """Where the plain solve would run, unless a GPU thread has too little memory."""
        target, method = builtin.prepare(request, trajectories).target, _method(request)
        if not isinstance(target, cuda.CUDATarget):
            return target
        model, stages = self.model, len(stage_rows(method))
        live = self._block(method, GPU_TAPE) * (HEAD + (stages + 1) * self.states)
        live += 2 * stiff_matrix.stored(model) if METHODS[method].implicit else 0
        live += 2 * (CHECKPOINTS + 2 * stages) * model.states + 4 * model.parameters
        if (needed := live * request.dtype.itemsize) <= cuda.MOST_LIVE_BYTES:
            return target
        if request.ensemble and request.ensemble.backend:
            raise BridgeValueError(
                f"In reverse mode a trajectory of this model needs {needed:,} bytes, and a GPU "
                f"thread may have {cuda.MOST_LIVE_BYTES:,}. Use cuda.CPU()."
            )
        return builtin.prepare(request, 0).target

    def _program(
        self, request: Request, target: Target, batch: Batch, times: Array, lowered: bool
    ) -> Program:
        method, model, lanes = _method(request), self.model, LONE if len(batch) == 1 else 1
        tape = lanes * (STIFF_CPU_TAPE if METHODS[method].implicit else CPU_TAPE)
        tape = GPU_TAPE if isinstance(target, cuda.CUDATarget) else tape
        start, end = batch.tspan[:, :1], batch.tspan[:, 1:]
        spec = ReverseSpec(
            model=model,
            model_key=model.key,
            real=request.dtype,
            states=self.states,
            probed=range(0) if self.shared else self.probed,
            method=method,
            adaptive=request.options.adaptive,
            scheduled=batch.stops.shape[1] > 0,
            dense=times.shape[1] > 2 or not ((times == start) | (times == end)).all(),
            lowered=lowered,
            outers=self.outers,
            bent=self.bent,
            block=self._block(method, tape),
        )
        # Only the step at hand counts towards the choice of vector width, and not the tape.
        live = (2 * METHODS[method].evaluations + 4) * model.states + 2 * model.parameters
        write, doubled = partial(write_reverse, spec), 2 * live <= builtin.MOST_DOUBLED
        stages = METHODS[method].evaluations if METHODS[method].implicit else 1
        return Program(spec, write, spec.real, doubled, stages * model.cost + 50)
