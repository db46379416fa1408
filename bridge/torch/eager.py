"""Runge-Kutta steps in torch itself, for a function that is not compiled."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils import checkpoint

from bridge.codes import ReturnCode
from bridge.engines.builtin.methods import METHODS
from bridge.engines.builtin.methods.base import sums_to
from bridge.engines.interface import Array
from bridge.errors import BridgeValueError, TraceError
from bridge.torch.passes import failure, resolving
from bridge.torch.settings import Settings
from bridge.torch.survey import Survey

SAFETY, LEAST_FACTOR, MOST_FACTOR, MAXITERS = 0.9, 0.2, 10, 100_000
# A mean alone would hide one row's error in a large batch. So a row has this many tolerances for
# each step. With kinks it keeps what it does not use, since each step has them in other rows.
WORST_ROW = 10
DOPRI5_ESTIMATE = 2 / 3  # torchdiffeq's, over that of Dormand and Prince
# A mode that the state lacks shows in no error, but its derivatives have it. One step in so many
# is checked against the fastest mode, and if it is too long, all are. Each method is stable up to
# the second |h lambda|, and accurate up to the third times a root of the error allowed.
CHECKED, STABLE, RESOLVED = 8, 3, 6
# A step may hold a steep rise if f changes so many times faster than it has on average. For a
# gradient, the rise must last as long as so many roundings of the state or the time.
ABRUPT, RISE_TICKS = 10, 300
# Across a kink, an error estimate is about this share of h squared times the jump in the rate of f.
# A jump beyond the usual rate, as at a contact, counts as a rise from then on.
KINK_SHARE = 0.01
Trial = tuple[Tensor, Tensor, Tensor, Tensor]  # the end, f there, the error and the saved rows


class Steps:
    """All rows share them, and autograd differentiates them. Time runs forwards here, from 0."""

    def __init__(self, survey: Survey, times: Array, settings: Settings, fixed: set[int]) -> None:
        """The tensors whose ids are `fixed` get no gradient."""
        method = METHODS[settings.method.method]
        self.survey, self.options = survey, settings.keywords(times, times.dtype)
        self.tableau, self.order = vars(method)["tableau"], method.error_order
        self.share = DOPRI5_ESTIMATE if settings.method.method == "DP5" else 1
        self.adaptive = self.options.get("adaptive", True)
        self.start, self.direction = times.item(0), math.copysign(1, times[-1] - times[0])
        self.times = abs(times - self.start).tolist()
        told = {"tstops", "dtmax", "adaptive"} & self.options.keys()
        stops = self.options.get("tstops", times[:1]) if told else resolving(survey, times)
        own = np.clip((stops - self.start) * self.direction, 0, self.times[-1])
        self.stops = dict.fromkeys(np.union1d(own, [0, self.times[-1]]).tolist())
        self.mode = torch.zeros_like(survey.y)  # the fastest, as far as it has been found
        self.travel = torch.zeros_like(survey.y)  # how far each entry of f has gone up and down
        self.nudged = torch.zeros_like(survey.y, dtype=torch.bool)  # see `finds_ties`
        self.clock: Callable[[Tensor], Tensor] = lambda t: t  # the time that func is given
        self.frozen = [x for x in survey.inputs if x.requires_grad and id(x) in fixed]
        self.learned = [x for x in survey.inputs if x.requires_grad and id(x) not in fixed]

    @cached_property
    def noise(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randn(self.mode.shape, generator=generator).to(self.mode)

    def f(self, t: float, y: Tensor, side: int = 0) -> Tensor:
        """`side` counts at a switch. It gets and gives copies, since func may write to either."""
        tick = torch.finfo(y.dtype).eps * (abs(self.start) + self.times[-1]) * self.adaptive
        time = self.start + self.direction * (t + side * tick)

        def call(x: Tensor) -> Tensor:
            return _shaped(self.survey.func(self.clock(y.new_full((), time)), x), y)

        try:
            for x in self.frozen:
                x.requires_grad_(False)
            found = call(y.clone())
            if self.survey.tied and torch.is_grad_enabled() and self.nudged.any():
                beside = call(y + self.nudged * self.nudge(y))
                found = found.detach() + (beside - beside.detach())
        finally:
            for x in self.frozen:
                x.requires_grad_()
        return found

    @torch.no_grad()
    def nudge(self, y: Tensor) -> Tensor:
        return self.noise * (torch.finfo(y.dtype).eps ** 0.6 * y.abs() + self.options["abstol"])

    def finds_ties(self, t: float, y: Tensor) -> bool:
        """On kinks, autograd may miss a slope that both sides have, as in relu(y) - relu(-y)
        at 0. Such entries are `nudged` off the kinks, for the slopes of f but not for its value."""
        slopes, nudge = list[Tensor](), self.nudge(y) * ~self.nudged
        for side in (-1, 0, 1):
            x = (y.detach() + side * nudge).requires_grad_()
            slopes += torch.autograd.grad(self.f(t, x, -1 if t else 1) + 0 * x, x, self.noise)
        low, own, high = slopes
        new = ~self.nudged & (100 * (high - low).abs() + 1e-3 * high.abs() < (own - high).abs())
        self.nudged |= new
        return bool(new.any())

    def first_slope(self, y: Tensor) -> Tensor:
        survey = self.survey
        same = y is survey.y and not (survey.sharp or self.frozen or survey.tied)
        return _shaped(survey.value, y) if same else self.f(0, y, 1)

    def sum(self, y: Tensor, h: float, row: Sequence[float], k: Sequence[Tensor]) -> Tensor:
        for weight, slope in zip(row, k, strict=True):
            y = y.add(slope, alpha=self.direction * h * weight) if weight else y
        return y

    def attempt(self, t: float, to: float, saves: list[float], y: Tensor, slope: Tensor) -> Trial:
        h = to - t

        def staged(k: list[Tensor], rows: Sequence[Sequence[float]]) -> list[Tensor]:
            for row in rows:
                time = to if sums_to(row, 1) else t + h * math.fsum(row)
                k = [*k, self.f(time, self.sum(y, h, row, k), -(time == to and to in self.stops))]
            return k

        tableau, error, rows = self.tableau, torch.zeros_like(y), y.new_empty((0, *y.shape))
        k = staged([slope], tableau.a[:-1])
        end = self.sum(y, h, tableau.a[-1], k)
        needed = self.adaptive or saves or to < self.times[-1]
        k.append(self.f(to, end, -(to in self.stops)) if needed else slope)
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
    def squares(self, x: Tensor, y: Tensor, other: Tensor) -> Tensor:
        """Each row's mean, in tolerances, which cannot be far below the rounding of the state."""
        reltol = max(self.options["reltol"], torch.finfo(y.dtype).eps / 2)
        scale = reltol * y.abs().maximum(other.abs()).to(torch.promote_types(y.dtype, torch.float))
        scaled = x / (scale + self.options["abstol"]).clamp(min=torch.finfo(scale.dtype).tiny)
        return scaled.square().reshape(-1, y.numel() // self.survey.rows).mean(1)

    def norm(self, x: Tensor, y: Tensor, other: Tensor) -> float:
        return _overall(self.squares(x, y, other), WORST_ROW**2)

    @torch.no_grad()
    def first_size(self, y: Tensor, slope: Tensor) -> float:
        """As if each derivative were as much larger than the last as the second is."""
        rate, span = max(self.norm(slope, y, y), 1 / self.times[-1]), self.times[-1]
        h = max(1e-12 * span, 0.01 * min((self.norm(y, y, y) + 1) / rate, span))
        bend = self.norm(self.f(h, self.sum(y, h, [1], [slope])) - slope, y, y) / h
        time = rate / bend if bend > rate / span else span
        return max(h, min(time * (100 / (time * rate + 100)) ** (1 / self.order), span / 2))

    def derivatives_error(self, t: float, h: float, y: Tensor) -> float:
        """The relative error of a step's derivatives, in one direction, by y and by the weights."""
        y = y.detach().requires_grad_()
        end, _, error, _ = self.attempt(t, t + h, [], y, self.f(t, y, 1))
        aim, sizes = self.noise, []
        for x in (error + 0 * y, end):
            total, wanted = (aim * x).sum(), [y, *self.learned]
            found = torch.autograd.grad(total, wanted, retain_graph=True, materialize_grads=True)
            sizes.append((found[0].norm().item(), math.hypot(*(x.norm() for x in found[1:]))))
        shares = np.divide(sizes[0], np.add(sizes[1], 1e-300)) * [1, h / self.times[-1]]
        return float(np.nan_to_num(shares).max())

    @torch.no_grad()
    def usual_rate(self, t: float, y: Tensor, slope: Tensor) -> Tensor:
        return (self.travel + slope.abs() + y.abs() / self.times[-1]) / t

    def rise_error(self, t: float, h: float, y: Tensor, allowed: float, contact: bool) -> float:
        """A rise's slope is a pulse, which the state's error hardly sees. But a step's derivative
        along the path must take f at its start to f at its end. This is how far it misses that.

        A rise in time that is not learned does no harm, so then time stands still for this.
        """
        y, shift = y.detach().requires_grad_(), y.new_zeros((), requires_grad=True)
        middle = y.new_full((), self.start + self.direction * (t + h / 2))
        timed, plain = any(x.requires_grad for x in self.survey.sharp), self.clock
        self.clock = lambda time: time + shift if timed or not self.survey.sharp else middle.clone()
        end, last, _, _ = self.attempt(t, t + h, [], y, slope := self.f(t, y, 1))
        self.clock, slope, last = plain, slope.detach(), last.detach()
        sizes, eps = slope.abs() + last.abs(), torch.finfo(y.dtype).eps
        pace = math.inf if timed else (y.detach().abs().max() / slope.abs().max()).item()
        tick = eps * min(abs(middle.item()), pace) / h
        if (last - slope).abs().max() * tick * RISE_TICKS > (sizes + self.travel).max():
            raise BridgeValueError(
                f"func cannot be differentiated: near t = {middle:.6g} it rises too steeply for "
                f"{y.dtype}. Make the rise wider, or use more digits."
            )
        least = (y.detach().abs() + self.options["abstol"] / allowed**2) / self.times[-1]
        aim = (self.noise / (sizes + least + (0 if contact else self.travel))).nan_to_num(0, 0, 0)
        by_y, by_t = torch.autograd.grad((aim * end).sum(), [y, shift], materialize_grads=True)
        miss = ((aim * last - by_y * slope).sum() - by_t).nan_to_num(0, 0, 0)
        if contact:  # which magnifies the rounding of the state
            rounded = self.f(t + h, end * (1 + eps * self.noise), -1)
            tick += (aim * (rounded - last)).norm().item()
        # At a kink the miss falls only like h, so the next try must be shorter than for a rise.
        return min(abs(miss.item()) / (allowed + tick), 1e9) ** (1 + contact)

    def overreach(self, t: float, h: float, y: Tensor, slope: Tensor | None, error: float) -> float:
        """The step that has led to y, over the longest that suits the Jacobian's fastest mode
        there, which power iteration finds. A damped mode needs less accuracy as it fades."""
        if slope is None or not (y.requires_grad and slope.requires_grad):
            slope = self.f(t + h, y := y.detach().requires_grad_(), -1) + 0 * y
        v, sizes = [self.mode + self.noise], list[float]()
        most = min(RESOLVED * error ** (1 / self.order), STABLE)
        back = partial(torch.autograd.grad, slope, y, retain_graph=True, materialize_grads=True)
        for turn in range(3):
            (found,) = back(v[-1])
            sizes.append((found := found.nan_to_num(0, 0, 0)).abs().max().item())
            v.append(found / (sizes[-1] or 1))
            self.mode = 100 * v[-1]
            if turn and h * max(sizes[0] / v[0].abs().max().item(), *sizes[1:]) < most / 2:
                return 0
        rate, turns = math.sqrt(sizes[1] * sizes[2]), [(v[1] * x).sum() for x in v[2:]]
        damped = bool(self.direction * turns[0] < 0 < turns[1])
        return h * rate / min(most * (1 + damped * rate * t / self.order), STABLE)

    def refuse_chance(self, t: float, y: Tensor, share: float) -> None:
        if _differ(self.f(t, y), self.f(t, y), share):
            raise TraceError("func is random: for dropout, call .eval() first.")

    def path(self, y0: Tensor, adjoint: bool, wary: bool = False) -> Tensor:
        """Steps that suit the state suit its derivatives once it has moved along a curve. Until
        then, as at an equilibrium, their errors are controlled too."""
        options, times, eps = self.options, self.times, torch.finfo(y0.dtype).eps
        # They get three quarters of the state's digits. A curve must be resolved to half of them.
        allowed, loose = (max(options["reltol"], eps) ** power for power in (0.75, 0.5))
        y, steps, rising, contact, allowance = y0, 0, False, False, self.survey.allowance
        curved = plain = not (torch.is_grad_enabled() and (self.learned or y.requires_grad))
        if self.survey.jump and not curved:
            raise TraceError(
                f"func cannot be differentiated: it may jump at {self.survey.jump}, which only a "
                "small, compiled one can follow. For a mere kink, use relu, clamp or maximum."
            )
        if self.survey.seeded and self.adaptive:
            self.refuse_chance(0, y, loose)
        if tied := self.survey.tied and not (plain or self.survey.seeded):
            self.finds_ties(0, y)
        t, size, left = 0.0, options.get("dt"), options.get("maxiters", MAXITERS)
        saved, count, self.travel, recent = [y[None]], 1, 0 * self.travel, 0 * self.travel
        room: Tensor | float = WORST_ROW**2
        for start, stop in pairwise(self.stops):
            if self.adaptive or not start:
                first = slope = self.f(t, y, 1) if start else self.first_slope(y)
            while t < stop:
                size = min(size or self.first_size(y, slope), options.get("dtmax", math.inf))
                t_new = stop if t + 1.001 * size >= stop else t + size
                h, upto = t_new - t, bisect_left(times, t_new)
                attempt = partial(self.attempt, t, t_new, times[count:upto])
                attempt = partial(_repeated, attempt) if adjoint else attempt
                end, last, estimate, rows = attempt(y, slope)
                error = 0 if end.isfinite().all() else math.nan
                if self.adaptive:
                    squares = self.squares(estimate, y, end)
                    error, left = error + _overall(squares, room, self.share), left - 1
                    if not plain:
                        usual = self.usual_rate(t_new, y, slope)
                        if self.survey.kinks and not contact:
                            contact = _is_contact(estimate, h, usual + recent, steps < 2)
                    if error <= 1 and not curved:
                        bend = (t_new - start) * self.norm(last - first, y, end) * loose
                        if not (curved := bend > 1) and error >= bend:
                            error = max(error, self.derivatives_error(t, h, y) / allowed)
                    if error <= 1 and not plain:
                        rates = [self.squares(x, y, y) for x in ((last - slope) / h, usual)]
                        abrupt = contact or bool((rates[0] > ABRUPT**2 * rates[1]).any())
                        if abrupt or rising:  # The step after may hold the rise's last corner.
                            error = max(error, self.rise_error(t, h, y, loose, contact))
                        rising = abrupt if error <= 1 else rising
                    steps += error <= 1
                    due = wary or steps % CHECKED == 0 or t_new == times[-1]
                    if error <= 1 and due and not plain:
                        over = self.overreach(t, h, end, None if adjoint else last, allowed)
                        if over > 1 and not wary:
                            return self.path(y0, adjoint, wary=True)
                        error = max(error, min(over, 10) ** self.order * wary)
                    factor = max(LEAST_FACTOR, SAFETY * (error + 1e-30) ** (-1 / self.order))
                    if error <= 1 and self.survey.kinks:
                        room = room + WORST_ROW**2 - squares
                    size = max(h * min(factor, MOST_FACTOR), size * (t_new == stop and error <= 1))
                if left < 0 or not (allowance is None or next(allowance, False)):
                    raise failure("The solve", np.array([ReturnCode.MaxIters]))
                if error <= 1:
                    due = t_new == (stop if self.adaptive else times[-1]) or steps % CHECKED == 1
                    if tied and due and self.finds_ties(t_new, end):
                        return self.path(y0, adjoint, wary)
                    saved += [rows, end[None]] if (lands := times[upto] == t_new) else [rows]
                    if self.adaptive and not plain:
                        self.travel += (change := (last - slope).detach().abs())
                        recent = change / h
                    t, y, slope, count = t_new, end, last, upto + lands
                    continue
                if h < 1e-3 * times[-1]:
                    self.refuse_chance(t, y, loose)
                if not self.adaptive or h < 1e-15 * times[-1]:
                    code = ReturnCode.DtLessThanMin if error > 1 else ReturnCode.Unstable
                    raise failure("The solve", np.array([code]))
        return torch.cat(saved)

    def solve(self, y0: Tensor, t: Tensor, adjoint: bool) -> Tensor:
        if not t.requires_grad:
            return self.path(y0, adjoint)
        # A later output moves along the solution. A later start delays all of the solution.
        shifts = (t - t.detach()).to(y0)[(..., *[None] * y0.ndim)]
        y = self.path(y0 - shifts[0] * self.f(0, y0).detach(), adjoint)
        return y + shifts * torch.stack(list(map(self.f, self.times, y))).detach()


def _repeated(attempt: Callable[[Tensor, Tensor], Trial], y: Tensor, slope: Tensor) -> Trial:
    """It keeps only the step's start, and the backward pass takes the step again."""
    ends: list[Tensor] = []

    def checked(y: Tensor, slope: Tensor) -> Trial:
        trial = attempt(y, slope)
        ends[1:] = [trial[0].detach()]
        if _differ(ends[-1], ends[0], 100 * torch.finfo(y.dtype).eps):
            raise BridgeValueError("func has changed between odeint_adjoint and its backward pass.")
        return trial

    with checkpoint.set_checkpoint_early_stop(False):
        return checkpoint.checkpoint(checked, y, slope, use_reentrant=False)


def _is_contact(estimate: Tensor, h: float, rate: Tensor, early: bool) -> bool:
    """An entry's rate may be small by chance, so the mean counts too. It may have other units,
    though, so once the entry has a history it counts only tenfold that."""
    mean = rate.mean() if early else rate.mean().minimum(10 * rate)
    return bool((estimate.abs() > KINK_SHARE * h**2 * (rate + mean)).any())


def _overall(squares: Tensor, room: Tensor | float, share: float = 1) -> float:
    return (squares.mean() * share**2).maximum((squares / room).max()).sqrt().item()


def _shaped(found: Tensor, y: Tensor) -> Tensor:
    found = found.to(y.dtype, copy=True)
    return found if found.shape == y.shape else found.reshape(-1).expand(y.numel()).view(y.shape)


def _differ(a: Tensor, b: Tensor, share: float) -> bool:
    return bool((a - b).norm() > share * b.norm())
