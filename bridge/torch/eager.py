"""Runge-Kutta steps in torch itself, for a function that is too large to compile."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from operator import call

import numpy as np
import torch
from torch import Tensor
from torch.utils import checkpoint

from bridge.codes import ReturnCode
from bridge.engines.builtin.control import LEAST_FACTOR, MOST_FACTOR
from bridge.engines.builtin.language import F64
from bridge.engines.builtin.methods import METHODS
from bridge.engines.builtin.methods.explicit import Tableau
from bridge.engines.interface import Array
from bridge.errors import BridgeValueError, TraceError
from bridge.problems.algorithms import RK4
from bridge.solving.plan import ADAPTIVE_MAXITERS
from bridge.torch.passes import Passes, failure
from bridge.torch.program import Program, as_array, flat, program_of
from bridge.torch.record import Field
from bridge.torch.settings import Settings
from bridge.torch.survey import Survey

SAFETY = 0.9
# The state at the end of a step, f there, the estimate of its error, and the rows that it saves.
Trial = tuple[Tensor, Tensor, Tensor, Tensor]


class Steps:
    """All of y is one system, and autograd differentiates the steps, with their sizes held fixed.

    Time runs forwards here, from 0. `inputs` are the tensors in func that need a gradient.
    """

    def __init__(
        self, func: Field, times: Array, stops: Array, settings: Settings, inputs: list[Tensor]
    ) -> None:
        self.func, self.inputs, self.options = func, inputs, settings.keywords(times, F64)
        self.start, self.direction = times.item(0), math.copysign(1, times[-1] - times[0])
        self.times = abs(times - self.start).tolist()
        stops = (np.append(stops, self.options.get("tstops", ())) - self.start) * self.direction
        self.stops = sorted(
            {0, self.times[-1], *stops[(stops > 0) & (stops < self.times[-1])].tolist()}
        )
        self.adaptive, method = self.options.get("adaptive", True), METHODS[settings.method.method]
        self.tableau: Tableau = method.tableau  # type: ignore[attr-defined]
        self.order, self.reltol, self.abstol = method.error_order, settings.reltol, settings.abstol
        self.within = 0.0, math.inf

    def f(self, t: float, y: Tensor) -> Tensor:
        """It gets and gives copies, since func may write to either."""
        time = self.start + self.direction * min(max(t, self.within[0]), self.within[1])
        found = self.func(y.new_full((), time), y.clone())
        return (
            found.to(y.dtype, copy=True).reshape(y.shape if found.numel() > 1 else ()).expand_as(y)
        )

    def sum(self, y: Tensor, h: float, row: Sequence[float], k: Sequence[Tensor]) -> Tensor:
        for weight, slope in zip(row, k, strict=True):
            y = y.add(slope, alpha=self.direction * h * weight) if weight else y
        return y

    def attempt(self, t: float, h: float, saves: list[float], y: Tensor, slope: Tensor) -> Trial:
        def staged(k: list[Tensor], rows: Sequence[Sequence[float]]) -> list[Tensor]:
            for row in rows:
                k = [*k, self.f(t + h * math.fsum(row), self.sum(y, h, row, k))]
            return k

        tableau, error, rows = self.tableau, torch.zeros_like(y), y.new_empty((0, *y.shape))
        k = staged([slope], tableau.a[:-1])
        end = self.sum(y, h, tableau.a[-1], k)
        k.append(self.f(t + h, end) if self.adaptive or saves or t + h < self.times[-1] else slope)
        if self.adaptive:
            checked = staged(k, tableau.checks)
            error = torch.stack([self.sum(error, h, row, checked) for row in tableau.errors])
        if saves:
            theta = (np.array(saves) - t) / h
            weights = np.transpose(tableau.dense) @ theta ** np.c_[2 : 2 + len(tableau.dense)]
            weights[0] = theta  # Each row sums to zero, so the others can weigh differences.
            first, *others = y.new_tensor(self.direction * h * weights)[(..., *[None] * y.ndim)]
            rows = y.addcmul(first, slope)
            for weight, stage in zip(others, staged(k, tableau.extra)[1:], strict=True):
                rows = rows.addcmul(weight, stage - slope)
        return end, k[-1], error, rows

    @torch.no_grad()
    def norm(self, x: Tensor, *states: Tensor) -> float:
        """In tolerances, which cannot be far below the rounding of the state."""
        size = torch.maximum(states[0].abs(), states[-1].abs())
        scale = self.abstol + max(self.reltol, torch.finfo(size.dtype).eps / 2) * size.double()
        return (x / scale.clamp(min=1e-300)).square().mean().sqrt().item()

    @torch.no_grad()
    def first_size(self, y: Tensor, slope: Tensor) -> float:
        """As if each derivative were as much larger than the last as the second is."""
        rate, span = max(self.norm(slope, y), 1 / self.times[-1]), self.times[-1]
        h = min(0.01 * (self.norm(y, y) + 1) / rate, 0.01 * span)
        bend = self.norm(self.f(h, self.sum(y, h, [1], [slope])) - slope, y) / h if h else 0
        time = rate / bend if bend > rate / span else span
        return min(time * (100 / (time * rate + 100)) ** (1 / self.order), span / 2)

    def derivatives_error(self, t: float, h: float, y: Tensor) -> float:
        """The relative error of a step's derivatives, in one direction, by y and by the inputs."""
        y = y.detach().requires_grad_()
        end, _, error, _ = self.attempt(t, h, [], y, self.f(t, y))
        aim = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
        sizes = []
        for x in (error, end):
            total, wanted = (aim * x).sum() + 0 * y.sum(), [y, *self.inputs]
            found = torch.autograd.grad(total, wanted, retain_graph=True, materialize_grads=True)
            by_y, *others = (x.norm().item() for x in found)
            sizes.append((by_y, math.hypot(*others)))
        shares = np.divide(sizes[0], np.add(sizes[1], 1e-300)) * [1, h / self.times[-1]]
        return float(np.nan_to_num(shares).max())

    def solve(self, y: Tensor, wrapped: Callable[..., Trial]) -> Tensor:
        """Steps that suit the state suit its derivatives once it has moved along a curve. Until
        then, as at an equilibrium, their errors are controlled too."""
        options, times, eps = self.options, self.times, torch.finfo(y.dtype).eps
        tick = eps * (abs(self.start) + times[-1])
        # They get three quarters of the state's digits. A curve is one that shows in half of them.
        allowed, loose = (max(self.reltol, eps) ** power for power in (0.75, 0.5))
        curved = not (torch.is_grad_enabled() and (self.inputs or y.requires_grad))
        t, size, left = 0.0, options.get("dt"), options.get("maxiters", ADAPTIVE_MAXITERS)
        saved, count = [y[None]], 1
        for start, stop in pairwise(self.stops):
            if self.adaptive or not start:  # Either side of a stop sees its own f.
                self.within = (start + tick, stop - tick) if self.adaptive else self.within
                first = slope = self.f(t, y)
            while t < stop:
                size = min(size or self.first_size(y, slope), options.get("dtmax", math.inf))
                t_new = stop if t + 1.001 * size >= stop else t + size
                h, upto = t_new - t, bisect_left(times, t_new)
                attempt = partial(self.attempt, t, h, times[count:upto])
                end, last, estimate, rows = wrapped(attempt, y, slope)
                error = 0 if end.isfinite().all() else math.nan
                if self.adaptive:
                    error, left = error + self.norm(estimate, y, end), left - 1
                    if error <= 1 and not curved:
                        curved = (t_new - start) * self.norm(last - first, y, end) * loose > 1
                    if error <= 1 and not curved:
                        error = max(error, self.derivatives_error(t, h, y) / allowed)
                    factor = max(LEAST_FACTOR, SAFETY * (error + 1e-30) ** (-1 / self.order))
                    size = max(h * min(factor, MOST_FACTOR), size * (t_new == stop and error <= 1))
                if error <= 1:
                    lands = times[upto] == t_new
                    saved += [rows, end[None]] if lands else [rows]
                    t, y, slope, count = t_new, end, last, upto + lands
                elif h < 1e-3 * times[-1] and _differ(self.f(t, y), slope, loose):
                    raise TraceError(
                        "func gives other values for the same t and y. For dropout, call .eval()."
                    )
                elif not self.adaptive or not h > 1e-15 * times[-1]:
                    code = ReturnCode.DtLessThanMin if error > 1 else ReturnCode.Unstable
                    raise failure("The solve", np.array([code]))
                if left <= 0 and t < times[-1]:
                    raise failure("The solve", np.array([ReturnCode.MaxIters]))
        return torch.cat(saved)


def solve(
    func: Field,
    survey: Survey,
    y0: Tensor,
    t: Tensor,
    settings: Settings,
    fixed: set[int],
    adjoint: bool,
) -> Tensor:
    """The tensors whose ids are `fixed` get no gradient."""
    times, surveys = as_array(t).astype(F64), [survey]
    told = isinstance(settings.method, RK4) or {"tstops", "dtmax"} & settings.options.keys()
    stops = times[[0, -1]]
    for known in surveys:  # which grows, by one for each way through its branches on time
        if known.sharp and not told:
            stops = np.union1d(stops, _resolving(known, times))
            for middle in (stops[1:] + stops[:-1]) / 2 if known.branches else ():
                other = Survey(func, y0.new_full((), middle), y0)
                surveys += [other] * all(other.branches != x.branches for x in surveys)
    inputs = {id(x): x for known in surveys for x in known.inputs if x.requires_grad}
    frozen = [inputs.pop(key) for key in fixed & inputs.keys()]
    jump = max(known.jump for known in surveys)
    if jump and torch.is_grad_enabled() and (inputs or y0.requires_grad):
        raise TraceError(
            f"func cannot be differentiated: it may jump at {jump}, and with {survey.weights:,} "
            "weights it is too large to follow across that. For a mere kink, use relu, clamp or "
            "maximum."
        )

    def field(t: Tensor, y: Tensor) -> Tensor:
        with ExitStack() as stack:
            for x in frozen:
                stack.callback(x.requires_grad_(False).requires_grad_)
            return func(t, y)

    steps = Steps(field, times, stops, settings, list(inputs.values()))
    wrapped = _recomputed if adjoint and torch.is_grad_enabled() else call
    if not t.requires_grad:
        return steps.solve(y0, wrapped)
    # A later output moves along the solution. A later start delays all of the solution.
    shifts = (t - t.detach()).to(y0)[(..., *[None] * y0.ndim)]
    y = steps.solve(y0 - shifts[0] * steps.f(0, y0).detach(), wrapped)
    steps.within = 0, math.inf
    with torch.no_grad():
        slopes = torch.stack(list(map(steps.f, steps.times, y)))
    return y + shifts * slopes


def _resolving(survey: Survey, times: Array) -> Array:
    """Times to step onto, so as to miss no switch or pulse: a kernel's, as it integrates them."""
    start = torch.zeros(1, sum(x.numel() for x in survey.sharp), dtype=torch.float64)
    with torch.no_grad():
        program, inputs = program_of(survey.sharp_at, (times[0], times[-1]), start, any_size=True)
    assert isinstance(program, Program)
    passes = Passes(program, start.numpy(), flat(inputs), times, single=False)
    return passes.steps(Settings.of(None, 1e-3, 1e-6, None))


def _recomputed(attempt: Callable[[Tensor, Tensor], Trial], y: Tensor, slope: Tensor) -> Trial:
    """It keeps only the step's start, and the backward pass takes the step again."""
    ends: list[Tensor] = []

    def checked(y: Tensor, slope: Tensor) -> Trial:
        trial = attempt(y, slope)
        ends[1:] = [trial[0].detach()]
        if _differ(ends[-1], ends[0], 100 * torch.finfo(y.dtype).eps):
            raise BridgeValueError(
                "func has changed between the solve and its backward pass. Use odeint, or call "
                "backward() first."
            )
        return trial

    with checkpoint.set_checkpoint_early_stop(False):
        return checkpoint.checkpoint(checked, y, slope, use_reentrant=False)


def _differ(a: Tensor, b: Tensor, share: float) -> bool:
    return bool((a - b).norm() > share * b.norm())
