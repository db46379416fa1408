"""The built-in engine behind the common interface: choosing a target, and running a chunk."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

import numpy as np

from bridge import memory
from bridge.codes import TERMINATED, ReturnCode
from bridge.engines.builtin import (
    choice,
    history,
    modes,
    queue,
    slides,
    small,
    stiff_matrix,
    swings,
)
from bridge.engines.builtin.dense import Pieces
from bridge.engines.builtin.driver import Spec, write_kernel
from bridge.engines.builtin.growth import AGAIN
from bridge.engines.builtin.methods import METHODS, NAMED, bdf
from bridge.engines.builtin.methods.stochastic import Stochastic
from bridge.engines.builtin.stiffness import STIFF
from bridge.engines.builtin.targets import cuda
from bridge.engines.builtin.targets.base import Program, Target
from bridge.engines.builtin.targets.cpu import CPUTarget, cores
from bridge.engines.interface import (
    CODE,
    EVALUATIONS,
    LENGTH,
    Array,
    Batch,
    DType,
    Options,
    OutOfRoom,
    Ragged,
    Request,
    Result,
    Runner,
    distinct,
    least_abstol,
    spread,
)
from bridge.errors import BridgeValueError
from bridge.graph.sliding import with_slides
from bridge.graph.sparsity import TooDense
from bridge.problems.algorithms import CPU, Automatic, CUDABackend, EnsembleSerial
from bridge.progress import uncollected
from bridge.structure import to_numpy

# Below this many trajectories, most of a GPU would idle.
FEWEST_FOR_A_GPU = 8192
# Ragged saving first tries with this many reals in all. If they don't do, it has counted the rows.
FIRST_TRY = 2**18
BOUND_REALS = 2**15  # the room for ragged rows that a bound launch holds on to
# Two vectors at a time hide the latency of each, until an unrolled step outgrows the processor's
# cache of instructions. A stiff step is mostly loops. Both limits are in reals, as `_live` counts.
MOST_DOUBLED, MOST_DOUBLED_STIFF = 190, 4000
INT32_MAX = 2**31 - 1
BY_ROW: tuple[str, ...] = ("u0", "ps", "tspan", "abstol", "grid", "stops", "labels", "numbers")
BY_ROW += ("final", "t_final", "counts", "saved", "kept")
# Failures that may be Float32's fault, as where exp overflows in a term that is then switched off.
OF_ROUNDING = ReturnCode.DtLessThanMin, ReturnCode.Unstable, ReturnCode.InitialFailure
Bound = Callable[[], bool]
Arrays = TypeVar("Arrays", Batch, Options, Result, Ragged)


def decline(request: Request) -> str | None:
    algorithm, backend = request.algorithm, request.ensemble and request.ensemble.backend
    if algorithm and algorithm.method not in NAMED:
        return f"it has no method {algorithm.name}; it has {', '.join(NAMED)}"
    stiff = METHODS[algorithm.method].implicit if algorithm else "mass" in request.model.outputs
    if stiff and (reason := _too_dense(request)):
        return reason
    method = METHODS[choice.first_method(request)]
    general = request.noise and request.noise.kind == "general"
    if general and issubclass(method, Stochastic) and not method.any_noise:
        return "non-diagonal noise needs EM(), with dt="
    if method.adaptive_only and not request.options.adaptive:
        return f"{method.__name__} chooses its own steps, so leave out adaptive=False"
    if isinstance(backend, CUDABackend):
        return _not_on_gpu(request)
    if backend and not isinstance(backend, CPU):
        return f"it runs on CPU() and CUDABackend(), not on {backend}"
    return None


def prepare(request: Request, trajectories: int) -> BuiltinRunner:
    backend = request.ensemble and request.ensemble.backend
    free_to_move = not backend and trajectories >= FEWEST_FOR_A_GPU
    cpu = CPUTarget(1 if isinstance(request.ensemble, EnsembleSerial) else request.threads)
    if isinstance(backend, CUDABackend) or (free_to_move and not _not_on_gpu(request)):
        return BuiltinRunner(request, cuda.CUDATarget(cpu if free_to_move else None))
    return BuiltinRunner(request, cpu)


def target_of(runner: Runner) -> Target:
    """The target that can read a runner's results where they are."""
    first = getattr(runner, "runners", [runner])[0]
    return first.target if isinstance(first, BuiltinRunner) else CPUTarget()


@uncollected()
def _too_dense(request: Request) -> str | None:
    try:
        stiff_matrix.sparsity_of(request.model)
    except TooDense as limit:
        return f"its stiff methods take up to {limit}, and this model has more"
    return None


def _not_on_gpu(request: Request, method: str | None = None) -> str | None:
    if reason := cuda.missing():
        return f"CUDABackend() needs an NVIDIA GPU, but {reason}. Use cuda.CPU() to run without one"
    needed = _live(request, method or choice.first_method(request)) * request.dtype.itemsize
    if needed > cuda.MOST_LIVE_BYTES:
        return (
            f"a trajectory needs {memory.size(needed)}, and a GPU thread may have "
            f"{memory.size(cuda.MOST_LIVE_BYTES)}. Use cuda.CPU()"
        )
    return None


def _live(request: Request, method: str) -> int:
    n, stages = request.model.states, METHODS[method].evaluations
    matrix = stiff_matrix.stored(request.model) if METHODS[method].implicit else 0
    stack = 64 * request.noise.processes if request.noise and method == "SRIW1" else 0
    kept = (
        request.keep.size * (n + 1 if request.keep.kind == "events" else 16) if request.keep else 0
    )
    return n * (2 * stages + 4) + request.model.parameters + matrix + stack + kept


def _history_bytes(spec: Spec) -> int:
    each = spec.history and history.reals_per_step(spec.model, METHODS[spec.method].degree) + 3
    return spec.history * each * spec.real.itemsize


def as_reals(arrays: Arrays, real: DType) -> Arrays:
    reals = {k: x for k, x in vars(arrays).items() if getattr(x, "ndim", 0) and x.dtype.kind == "f"}
    with np.errstate(all="ignore"):
        return replace(arrays, **{k: x.astype(real, copy=False) for k, x in reals.items()})


def union(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else np.union1d(a, b)


def _note_abstol(out: Result, whole: Batch, which: Array, lowered: Array | float) -> None:
    """Only gradients and interpolants read it, and their results are on the host."""
    if out.known_codes is None:
        if out.abstol is None:  # By columns, one row is spread many times as quickly.
            out.abstol = to_numpy(whole.abstol).copy(order="F")
        out.abstol[which] = to_numpy(lowered)


@dataclass(frozen=True)
class BuiltinRunner:
    request: Request
    target: Target
    stiff_solve: int = choice.CHEAPEST_STIFF_SOLVE  # see `StiffnessWatch`
    engine = "builtin"

    @property
    def device(self) -> str:
        return self.target.device

    def source(self, batch: Batch) -> str:
        return self.target.source(self._program(self._spec(batch)), len(batch))

    def run(self, batch: Batch, out: Result, budget: int) -> None:
        self._solve(self._spec(batch), batch, out, budget)

    def interpolant(self, batch: Batch) -> Callable[[Array], Array]:
        # Steps do not depend on what is saved, so a second run takes the same ones.
        out = Result.empty(self.request, 1, 0)
        self._solve(self._spec(batch, dense=True), batch, out, memory.budget())
        return Pieces(self.request, batch, out)

    def bound(self, batch: Batch, out: Result, seed: Array, dense: bool = False) -> Bound:
        """`run` on these very arrays, to be called many times, by one thread at a time.

        `seed` holds one in place of the request's. A call says whether all trajectories succeeded.
        Ragged saving takes a batch of one, and fails if its rows exceed BOUND_REALS. So does a
        `dense` solve, which saves what `Pieces` takes.
        """
        return self._bound(self._spec(batch, dense), batch, out, seed)

    def _bound(self, spec: Spec, batch: Batch, out: Result, seed: Array) -> Bound:
        width, counts, spent = self._width(spec), out.counts.data, out.counts[:, EVALUATIONS]
        most = BOUND_REALS // width if not spec.saving or spec.saving.ragged else 0
        times, rows = np.empty(most, spec.real), np.empty((most, width), spec.real)
        starts = np.array([0, most])
        start, steps = starts[:1], {"starts": starts, "times": times, "rows": rows, "seed": seed}
        arguments = self._arguments(spec, batch, out) | steps | {"room": INT32_MAX}
        launch = self.target.bound(self._program(spec), len(batch), arguments)
        codes = out.counts[:, CODE].data
        successes = np.full(len(batch), ReturnCode.Success, np.int32).data

        @cache
        def remedied(code: int) -> tuple[Bound, Batch, Array | None]:
            """For all of them. `_redo` takes longer than a small solve."""
            remedy = self._remedy(spec, code, len(batch))
            assert remedy
            runner, better = remedy
            own = replace(batch, abstol=out.final.copy()) if code == AGAIN else batch
            stiff = np.arange(len(batch)) if METHODS[better.method].implicit else None
            return runner._bound(better, own, out, seed), own, stiff

        def run() -> bool:
            if launch():
                return False
            if codes[0] in (STIFF, AGAIN) and min(codes) == max(codes):
                again, own, out.stiff = remedied(codes[0])
                if own is not batch:
                    own.abstol[:], out.abstol = out.final, out.final.copy()
                before, solved = spent.copy(), again()
                spent[:] += before
                return solved
            if most:
                if (length := counts[0, LENGTH]) > most:
                    return False
                out.ragged = Ragged(times[:length].copy(), rows[:length].copy(), start)
            if codes == successes or max(codes) <= TERMINATED:
                return True
            request = replace(self.request, options=replace(self.request.options, seed=seed.item()))
            with suppress(OutOfRoom):
                replace(self, request=request)._redo(spec, batch, out, memory.budget())
            return max(codes) <= TERMINATED

        return run

    def _width(self, spec: Spec) -> int:
        terms = METHODS[spec.method].degree + 1
        return self.request.width if spec.saving else 1 + spec.model.states * terms

    def _solve(self, spec: Spec, batch: Batch, out: Result, budget: int) -> None:
        if not spec.saving or spec.saving.ragged:
            out.ragged = self._ragged(spec, batch, out, self._width(spec), budget)
        else:
            self._launch(spec, batch, out)
        self._redo(spec, batch, out, budget)

    def _redo(self, spec: Spec, batch: Batch, out: Result, budget: int) -> None:
        """Solve again the trajectories whose code has a remedy.

        Starting again keeps the code for those out of the hot loop, and unbuilt until needed.
        """
        if not np.count_nonzero(distinct(out.codes) > TERMINATED):
            return
        failed = np.flatnonzero(out.codes > TERMINATED)
        codes = out.codes[failed]
        for code in np.unique(codes).tolist():
            which = failed[codes == code]
            if remedy := self._remedy(spec, code, which.size):
                (runner, better), part = remedy, batch[which]
                if code == AGAIN:
                    part = replace(part, abstol=to_numpy(out.final[which]))
                if code == modes.TIGHTER:
                    lower = np.maximum(part.abstol * modes.TIGHTENING, least_abstol(spec.real))
                    part, out.tightened = replace(part, abstol=lower), union(out.tightened, which)
                runner._again(better, part, out, which, batch, budget)

    def _remedy(self, spec: Spec, code: int, count: int) -> tuple[BuiltinRunner, Spec] | None:
        if code == AGAIN:
            return self, replace(spec, lowered=True)
        if code == modes.TIGHTER:
            runner, spec = self._in_float64(spec)
            options, least = runner.request.options, modes.tightest(METHODS[spec.method].order)
            options = replace(options, reltol=np.maximum(options.reltol * modes.TIGHTENING, least))
            request = replace(runner.request, options=options)
            return replace(runner, request=request), replace(spec, lowered=True)
        if code == slides.SLIDES:
            return self._with_slides(replace(spec, watch_chatter=False))
        if code == stiff_matrix.PIVOTING:
            return self, replace(spec, pivoting=True)
        if code == history.FULL:
            return self, self._with_longer_history(spec, count)
        if code in (STIFF, ReturnCode.DtLessThanMin) and spec.watch_stiffness:
            return self._for_stiffness(spec)
        blamed = code == ReturnCode.FloatingPointLimit or (code in OF_ROUNDING and not spec.noise)
        if blamed and spec.real == np.float32:
            return self._in_float64(spec)
        return None

    def _with_slides(self, spec: Spec) -> tuple[BuiltinRunner, Spec]:
        if not (model := with_slides(spec.model)):
            return self, spec
        runner = replace(self, request=replace(self.request, model=model))
        return runner._in_float64(replace(spec, model=model, model_key=model.key))

    def _with_longer_history(self, spec: Spec, count: int) -> Spec:
        longer = replace(spec, history=spec.history * history.GROWTH)
        needed, threads = _history_bytes(longer), min(count, self.request.threads or cores())
        if needed > (room := min(memory.budget() // threads, INT32_MAX)):
            raise BridgeValueError(
                f"A lag reaches back over more than {spec.history:,} steps. A longer history takes "
                f"{memory.size(needed)} a thread, and there is room for {memory.size(room)}. "
                "Take longer steps, or use fewer threads."
            )
        return longer

    def _for_stiffness(self, spec: Spec) -> tuple[BuiltinRunner, Spec]:
        """What a stiff solve costs is known only now: the Jacobian is not studied in vain."""
        request, unwatched = self.request, replace(spec, watch_stiffness=False)
        endless = INT32_MAX // 8
        if _too_dense(request):
            if self.stiff_solve < endless:  # which spares a second kernel, unless maxiters is near
                return replace(self, stiff_solve=endless), spec
            return self, unwatched
        method, cost = choice.stiff_method(request), choice.stiff_solve(request.model)
        if isinstance(self.target, cuda.CUDATarget) and _not_on_gpu(request, method):
            return self, unwatched
        if cost > 4 * self.stiff_solve:
            return replace(self, stiff_solve=min(cost, endless)), spec
        return self, replace(unwatched, method=method)

    def _in_float64(self, spec: Spec) -> tuple[BuiltinRunner, Spec]:
        real, options = np.dtype(float), self.request.options
        request = replace(self.request, dtype=real, options=as_reals(options, real))
        widened = spec.widened or spec.real != real
        return replace(self, request=request), replace(spec, real=real, widened=widened)

    def _again(
        self, spec: Spec, part: Batch, out: Result, which: Array, whole: Batch, budget: int
    ) -> None:
        real, redone = part.u0.dtype, as_reals(out.like(which.size), spec.real)
        self._solve(spec, as_reals(part, spec.real), redone, budget)
        redone.counts[:, EVALUATIONS] += out.counts[which, EVALUATIONS]
        redone.ragged = redone.ragged and as_reals(redone.ragged, real)
        out.put(which, as_reals(redone, real))
        if spec.real != real:
            return _note_abstol(out, whole, which, np.nan)
        stiff = slice(None) if METHODS[spec.method].implicit else redone.stiff
        out.stiff = union(out.stiff, None if stiff is None else which[stiff])
        if redone.tightened is not None:
            out.tightened = union(out.tightened, which[redone.tightened])
        if spec.lowered or redone.abstol is not None:
            _note_abstol(out, whole, which, part.abstol if redone.abstol is None else redone.abstol)

    @uncollected()  # for the key
    def _spec(self, batch: Batch, dense: bool = False) -> Spec:
        request, method = self.request, choice.first_method(self.request)
        model, options = request.model, request.options
        free = isinstance(request.algorithm, Automatic | None)
        watch = free and not (request.noise or METHODS[method].implicit)
        return Spec(
            model=model,
            model_key=model.key,
            real=request.dtype,
            method=method,
            adaptive=options.adaptive,
            saving=None if dense else options.saving,
            scheduled=batch.stops.shape[1] > 0,
            events=request.events,
            noise=request.noise,
            keep=None if dense else request.keep,
            default_abstol=bool(options.default_abstol),
            lowered=options.lowered,
            watch_stiffness=watch and options.adaptive,
            watch_chatter=not {"mass", "past_times", "block"} & model.outputs.keys(),
            history=history.FIRST_RING * ("past_times" in model.outputs),
        )

    def _program(self, spec: Spec) -> Program:
        method, model = METHODS[spec.method], spec.model
        cost = method.evaluations * (model.cost + 8 * model.states) + 50
        # The passes of sensitivities are seldom enough to fill two vectors.
        wide = method.implicit and model.block == model.states
        most = MOST_DOUBLED_STIFF if wide else MOST_DOUBLED
        doubled = _live(self.request, spec.method) <= most
        scalar = _history_bytes(spec) > history.MOST_IN_LANES
        write, halved = partial(write_kernel, spec), model.block < model.states
        return Program(spec, write, spec.real, doubled, cost, scalar, BY_ROW, halved)

    def _ragged(self, spec: Spec, batch: Batch, out: Result, width: int, budget: int) -> Ragged:
        count, most = len(batch), budget // ((width + 1) * spec.real.itemsize)
        room = min(most // queue.ROWS_PER_COUNT, INT32_MAX // 2)
        lengths = np.full(count, FIRST_TRY // (width * count))
        while True:
            starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            times, rows = np.empty(starts[-1], spec.real), np.empty((starts[-1], width), spec.real)
            outcome = self._launch(
                spec, batch, out, room=room, starts=starts, times=times, rows=rows
            )
            if outcome == queue.OUT_OF_ROOM or out.counts[:, LENGTH].sum(dtype=np.int64) > most:
                raise OutOfRoom
            if (out.counts[:, LENGTH] <= lengths).all():
                return Ragged(times, rows, starts[:-1]).compact(out.counts[:, LENGTH])
            lengths = out.counts[:, LENGTH].copy()

    def _launch(self, spec: Spec, batch: Batch, out: Result, **saving: Array | int) -> int:
        arguments = self._arguments(spec, batch, out) | saving
        outcome = self.target.launch(self._program(spec), len(batch), arguments)
        if not isinstance(out.counts, np.ndarray):
            success = np.array([ReturnCode.Success], np.int32)
            codes = to_numpy(out.counts[:, CODE]) if outcome else success
            out.known_codes = spread(codes, len(batch))
        return outcome

    def _arguments(self, spec: Spec, batch: Batch, out: Result) -> dict[str, Array | float]:
        options, keep = self.request.options, self.request.keep
        tolerance = options.reltol.min() if keep and options.adaptive else 1e-7
        if spec.method == "BDF":
            options = replace(options, reltol=np.minimum(options.reltol, bdf.LOOSEST_RELTOL))
        order = 1 if spec.noise else METHODS[spec.method].order
        return stepping_arguments(spec.model.data, options, batch) | {
            **modes.arguments(reltol := float(options.reltol.max(initial=0)), order),
            **swings.arguments(reltol),
            **small.arguments(options),
            "stiff_solve": self.stiff_solve,
            "grid": batch.grid,
            "grid_size": batch.grid.shape[1],
            "numbers": batch.numbers,
            "seed": np.array([options.seed], np.int64),
            "final": out.final,
            "t_final": out.t_final,
            "counts": out.counts,
            "kept": out.kept,
            "window_opens": keep.window[0] if keep else 0,
            "window_closes": keep.window[1] if keep else 0,
            "kept_tolerance": max(tolerance, np.finfo(spec.real).eps),
            "saved": out.saved,
            "capacity": out.saved.shape[1],
        }


def stepping_arguments(data: Array, options: Options, batch: Batch) -> dict[str, Array | float]:
    """For a kernel's Queue, Lane, Stops and Control."""
    limits = np.finfo(batch.u0.dtype)
    with np.errstate(over="ignore"):
        data = data.astype(batch.u0.dtype)
    return {
        "room": 0,
        "data": data,
        "u0": batch.u0,
        "ps": batch.p,
        "tspan": batch.tspan,
        "stops": batch.stops,
        "stops_size": batch.stops.shape[1],
        "labels": batch.labels,
        "abstol": batch.abstol,
        "reltol": options.reltol,
        "lost_share": small.lost_share(float(options.reltol.min(initial=1))),
        "dt": options.dt,
        "dtmin": max(options.dtmin, float(limits.tiny)),
        "dtmax": min(options.dtmax, float(limits.max)),
        "maxiters": min(options.maxiters, INT32_MAX),
    }
