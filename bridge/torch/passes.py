"""The solves forwards and backwards, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import torch

from bridge.codes import ReturnCode
from bridge.engines.builtin import engine as builtin
from bridge.engines.interface import CODE, Array, DType, spread
from bridge.errors import BridgeError, TraceError
from bridge.gradients import reverse
from bridge.gradients.reverse import Pulled
from bridge.graph.adjoints import slots_read
from bridge.memory import remember
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.problems import remake
from bridge.sensitivities.forward import Forward
from bridge.solving import dispatch
from bridge.solving.arguments import read_arguments
from bridge.solving.chunks import chunks
from bridge.solving.solver import SolverCore
from bridge.solving.study import Study
from bridge.torch.program import Program, flat, program_of, slots_wanted
from bridge.torch.settings import Settings
from bridge.torch.survey import Survey

CHUNK = 2**24  # reals of the rows' gradients by p, before they are summed
# Setting up a small backward pass takes longer than running it, so training keeps its last few.
MOST_KEPT, MOST_KEPT_REALS = 8, 2**18
RESOLVING = {"reltol": 1e-3, "abstol": 1e-6, "engine": "builtin", "progress": False}
SUCCESS = int(ReturnCode.Success)
Flags = tuple[bool, ...]  # which of the tensors in p need their gradient


class SolveError(BridgeError, RuntimeError):
    """A solve failed. In training, NaN in its place would spread to every weight."""


class _Backward:
    """The backward pass for some rows at some times, bound to arrays that can be filled again."""

    def __init__(self, program: Program, study: Study, sizes: Sequence[int], wanted: Flags) -> None:
        request, count = study.plan.request, study.source.count
        batch = study.pack(range(count))[2][:]
        self.u0, self.p = batch.u0.copy(), batch.p[:1].copy()
        batch = replace(batch, u0=self.u0, p=spread(self.p, count))
        if (key := (wanted, request.options.adaptive)) not in program.derived:
            read = set(slots_read(request.model.outputs["rhs"], "p"))
            slots = [slot for slot in slots_wanted(sizes, wanted) if slot in read]
            declined = reverse.decline(request, slots)
            adjoint = None if declined else reverse.prepared(request, slots, shared=True)
            program.derived[key] = slots, adjoint
        slots, adjoint = program.derived[key]
        self.request, self.batch, self.slots = request, batch, slots
        self.partial = adjoint and adjoint.partial
        self.adjoint = adjoint and adjoint.bound(request, count, batch, batch.grid)

    @cached_property
    def forward(self) -> Forward:
        n, choose = self.request.model.states, partial(dispatch.choose, engine="builtin")
        inputs = [*range(n), *(n + k for k in self.slots)]
        return Forward(self.request, inputs, len(self.batch), choose)

    def pull(self, weights: Array) -> Pulled:
        """Forward mode follows jumps, passes a guard or a pole at which the adjoint fails, and
        magnifies no rounding errors. Against those in Float32, the caller has Float64."""
        if self.adjoint:
            found = self.adjoint(weights, self.batch.abstol)
            if np.count_nonzero(found.codes != SUCCESS):
                swollen = weights.itemsize == 8 and ReturnCode.FloatingPointLimit in found.codes
                if not swollen and not self.partial:
                    return found
            elif not np.isnan(found.p.sum()) or not np.isfinite(weights).all():
                return found
        rows = self.forward.solve(self.batch)
        return reverse.pulled(self.forward, rows.saved, weights, rows.counts[:, CODE])


_kept: dict[Hashable, _Backward] = {}


@dataclass
class Passes:
    """One call's numbers, copied into Float64. `single` is whether Float32 held them."""

    program: Program
    u0: Array
    p: Array
    times: Array
    single: bool

    @property
    def span(self) -> tuple[float, float]:
        return self.times.item(0), self.times.item(-1)

    def _precisions(self, settings: Settings) -> list[DType]:
        # Far from 0, Float32 cannot place the short steps that a kink needs.
        start, end = self.span
        return settings.precisions(self.single and abs(start) <= abs(end - start))

    def _ensemble(self, real: DType, u0: Array) -> EnsembleProblem:
        prob = remake(self.program.problem, u0=u0[0].astype(real), p=self.p, tspan=self.span)
        return EnsembleProblem(prob, u0=u0)

    def _solver(self, settings: Settings, real: DType) -> SolverCore:
        keywords = settings.keywords(self.times, real)
        values = [x.tobytes() if isinstance(x, np.ndarray) else x for x in keywords.values()]
        key = settings.method, real, *keywords, *values
        if not (solver := self.program.solvers.get(key)):
            ensemble = self._ensemble(real, self.u0)
            arguments = read_arguments("odeint", ensemble, settings.method, None, keywords)
            solver = SolverCore(ensemble.prob, arguments)
            remember(self.program.solvers, key, solver, MOST_KEPT)
        return solver

    def forward(self, settings: Settings) -> Array:
        """(time, row, state)"""
        for real in self._precisions(settings):
            solver = self._solver(settings, real)
            sol: Any = solver.repeat(None, self.p, self.span, self.times, None, {"u0": self.u0})
            if sol is None:
                sol = solver.solve(self._ensemble(real, self.u0), self.times, quiet=True)
                if not sol.success.all():
                    continue
            return sol.array.swapaxes(0, 1).copy()
        raise failure("The solve", sol.retcodes)

    def backward(
        self, settings: Settings, weights: Array, sizes: Sequence[int], wanted: Flags
    ) -> tuple[Array, Array]:
        """The gradient by each row of y0, and by p, which joins tensors of these sizes."""
        count, size = len(self.u0), max(1, CHUNK // (1 + len(self.p)))

        def pull(real: DType, which: slice) -> Pulled:
            u0 = self.u0[which]
            solver = self._solver(settings, real)
            key = solver, len(u0), self.times.tobytes(), wanted
            # It is not among the kept ones while it is in use, or after an interruption.
            if not (backward := _kept.pop(key, None)):
                study = solver.study(self._ensemble(real, u0), self.times)
                backward = _Backward(self.program, study, sizes, wanted)
            backward.u0[:], backward.p[:] = u0, self.p
            found = backward.pull(weights[which].astype(real, copy=False))
            by_p = np.add.reduce(found.p, dtype=np.float64)
            found = Pulled(found.u0.copy(), by_p, found.codes.copy())
            small = weights[which].size + len(u0) * len(self.p) <= MOST_KEPT_REALS
            if small and len(u0) < builtin.FEWEST_FOR_A_GPU:
                remember(_kept, key, backward, MOST_KEPT)
            return found

        for real in self._precisions(settings):
            parts = [found for _, found in chunks(count, size, partial(partial, pull, real))]
            codes = np.concatenate([part.codes for part in parts])
            if not np.count_nonzero(codes != SUCCESS):
                return np.concatenate([x.u0 for x in parts]), reduce(np.add, [x.p for x in parts])
        raise failure("The gradient's solve", codes)


def resolving(first: Survey, times: Array) -> Array:
    """Times to step onto, so as to miss no switch or pulse: a kernel's, as it integrates them.

    The survey gains the tensors and the jumps of every way through its branches on time.
    """
    stops, surveys, span = times[[0, -1]], [first], (times[0], times[-1])
    for survey in (x for x in surveys if x.sharp):  # which grow meanwhile
        start = torch.zeros(1, sum(x.numel() for x in survey.sharp), dtype=survey.t.dtype)
        try:
            with torch.no_grad():
                program, inputs = program_of(survey.sharp_at, span, start, any_size=True)
        except TraceError as error:
            raise TraceError(
                f"{error} So its switches in time cannot be found, and a step could miss one. "
                "List them, as in options={'jump_t': grid}, or give options={'max_step': h}."
            ) from None
        assert isinstance(program, Program)
        prob = remake(program.problem, p=flat(inputs), tspan=span)
        keywords = RESOLVING | {"dt": np.ptp(times) or 1}
        arguments = read_arguments("odeint", prob, None, None, keywords)
        stops = np.union1d(stops, SolverCore(prob, arguments).solve(prob, quiet=True).t)
        for middle in (stops[1:] + stops[:-1]) / 2 if survey.branches else ():
            other = Survey(first.func, first.y.new_full((), middle), first.y)
            if all(other.branches != x.branches for x in surveys):
                surveys.append(other)
                first.inputs, first.jump = first.inputs | other.inputs, first.jump or other.jump
    return stops


def failure(what: str, codes: Array) -> SolveError:
    row = int(np.argmax(codes != SUCCESS))
    code, place = ReturnCode(codes[row]), f" for y0[{row}]" if len(codes) > 1 else ""
    return SolveError(f"{what} failed{place} with {code} ({code.remedy}).")
