"""`odeint` and `odeint_adjoint`, as autograd functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from bridge.engines.interface import Array
from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe
from bridge.graph.evaluate import evaluate
from bridge.torch.eager import Steps
from bridge.torch.passes import Passes
from bridge.torch.program import Program, as_array, flat, program_of
from bridge.torch.settings import Settings
from bridge.torch.survey import Survey

State = TypeVar("State", Tensor, tuple[Tensor, ...])


def odeint(
    func: Callable[..., Any],
    y0: State,
    t: Tensor,
    *,
    rtol: float = 1e-7,
    atol: float = 1e-9,
    method: str | None = None,
    options: Mapping[str, object] | None = None,
    event_fn: None = None,
) -> State:
    """Solve dy/dt = func(t, y), as torchdiffeq's function of this name does.

    Parameters
    ----------
    func
        A `torch.nn.Module` or any function of tensors.
    y0
        A tensor, or a tuple of them. Rows that do not affect each other run as an ensemble.
    t
        The times to return, strictly increasing or decreasing. `y0` is the state at the first.

    Returns
    -------
    Tensor or tuple
        (time, *y0.shape), with the dtype and the device of `y0`. `backward()` reaches `y0`, `t`
        and every tensor that `func` reads.

    Examples
    --------
    >>> rate = torch.tensor(1.0, requires_grad=True)
    >>> y = odeint(lambda t, y: -rate * y, torch.ones(1), torch.tensor([0.0, 1.0]))
    >>> y[-1].backward()
    >>> print(f"{y[-1].item():.3f} {rate.grad:.3f}")
    0.368 -0.368
    """
    settings = Settings.of(method, rtol, atol, options)
    return _solve(func, y0, t, event_fn, settings, None, None)


def odeint_adjoint(
    func: Callable[..., Any],
    y0: State,
    t: Tensor,
    *,
    rtol: float = 1e-7,
    atol: float = 1e-9,
    method: str | None = None,
    options: Mapping[str, object] | None = None,
    event_fn: None = None,
    adjoint_rtol: float | None = None,
    adjoint_atol: float | None = None,
    adjoint_method: str | None = None,
    adjoint_options: Mapping[str, object] | None = None,
    adjoint_params: Iterable[Tensor] | None = None,
) -> State:
    """`odeint`, with settings of its own for the backward pass. It keeps no activations.

    Examples
    --------
    >>> y = odeint_adjoint(lambda t, y: -y, torch.ones(3), torch.arange(2.0), adjoint_rtol=1e-4)
    >>> y.shape
    torch.Size([2, 3])
    """
    if adjoint_options is None:
        adjoint_options = options if adjoint_method in (None, method) else {}
    backward = Settings.of(
        adjoint_method or method,
        rtol if adjoint_rtol is None else adjoint_rtol,
        atol if adjoint_atol is None else adjoint_atol,
        # The norm says which parts of the adjoint are under error control, and here none are.
        {key: value for key, value in (adjoint_options or {}).items() if key != "norm"},
    )
    chosen = None if adjoint_params is None else {id(x) for x in adjoint_params}
    return _solve(func, y0, t, event_fn, Settings.of(method, rtol, atol, options), backward, chosen)


def _solve(
    func: Callable[..., Any],
    y0: State,
    t: Tensor,
    event_fn: object,
    forward: Settings,
    backward: Settings | None,
    chosen: set[int] | None,
) -> State:
    if event_fn is not None:
        raise BridgeTypeError("event_fn is not supported. For events, use de.value_and_grad.")
    if not callable(func):
        raise BridgeTypeError(f"func must be a function of (t, y); got {describe(func)}.")
    for part in y0 if isinstance(y0, tuple) and y0 else [y0]:
        if not isinstance(part, Tensor) or not part.is_floating_point() or not part.numel():
            came = f"{part.dtype} {tuple(part.shape)}" if torch.is_tensor(part) else describe(part)
            raise BridgeTypeError(
                "y0 must be a real floating-point tensor with entries, or a tuple of them; "
                f"got {came}."
            )
    if isinstance(y0, tuple):
        parts = _Parts(y0)
        joined = _solve(parts.wrapped(func), parts.joined(y0), t, None, forward, backward, chosen)
        return parts.split(joined)
    times = _times(t)
    rough = forward.is_rough() and (backward or forward).is_rough()
    for thrifty in (True, False):
        program, inputs = program_of(func, (times[0], times[-1]), y0, rough=rough, thrifty=thrifty)
        fixed = {id(x) for x in inputs if chosen is not None and x.is_leaf and id(x) not in chosen}
        if not isinstance(program, Survey):
            break
        try:
            adjoint = backward is not None and torch.is_grad_enabled()
            return Steps(program, times, forward, fixed).solve(y0, t, adjoint)
        except BridgeError:
            if program.allowance is None:
                raise
    assert isinstance(program, Program)
    inputs = [x.detach() if id(x) in fixed else x for x in inputs]
    u0, single = flat([y0]).reshape(program.rows, -1), max(y0.itemsize, t.itemsize) <= 4
    passes = Passes(program, u0, flat(inputs), times, single)
    return _Solve.apply((passes, forward, backward or forward), y0, t, *inputs)


def _times(t: Tensor) -> Array:
    if not isinstance(t, Tensor) or t.ndim != 1 or not t.is_floating_point() or not len(t):
        raise BridgeTypeError(f"t must be a vector of floating-point times; got {describe(t)}.")
    times = as_array(t).astype(np.float64)
    gaps = times[1:] - times[:-1]
    if not (np.isfinite(times).all() and ((gaps > 0).all() or (gaps < 0).all())):
        raise BridgeValueError(
            "t must be finite, and strictly increasing or decreasing; "
            f"got {describe(times.tolist())}."
        )
    return times


class _Parts:
    """A tuple of tensors as one, which keeps their rows if they all have as many."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        self.shapes = [x.shape for x in like]
        self.rows = len(like[0]) if like[0].ndim and len({x[:1] for x in self.shapes}) == 1 else 0
        self.sizes = [x.numel() // (self.rows or 1) for x in like]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        pairs = zip(parts, self.sizes, strict=True)
        return torch.cat([x.reshape(-1, size) for x, size in pairs], dim=1)

    def split(self, whole: Tensor) -> tuple[Tensor, ...]:
        leading = whole.shape[: -1 if self.rows else -2]
        pairs = zip(whole.split(self.sizes, dim=-1), self.shapes, strict=True)
        return tuple(x.reshape((*leading, *shape[bool(self.rows) :])) for x, shape in pairs)

    def wrapped(self, func: Callable[..., Any]) -> Callable[..., Tensor]:
        def call(t: Tensor, y: Tensor) -> Tensor:
            parts = func(t, self.split(y))
            if not isinstance(parts, tuple | list) or len(parts) != len(self.shapes):
                raise BridgeTypeError(
                    f"func must return {len(self.shapes)} tensors, like y0; got {describe(parts)}."
                )
            return self.joined(parts)

        return call


def _like(array: Array, tensor: Tensor) -> Tensor:
    return torch.from_numpy(np.asarray(array, order="C")).to(tensor.device, tensor.dtype)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Passes, Settings, Settings], *like: Tensor) -> Tensor:
        # `passes` holds copies, so the tensors may change before the backward pass.
        (ctx.passes, settings, ctx.settings), ctx.like = call, like
        (y0, t), saved = like[:2], ctx.passes.forward(settings)
        ctx.saved = saved.swapaxes(0, 1).copy() if t.requires_grad else None
        return _like(saved.reshape(len(t), *y0.shape), y0)

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_Gradient.apply(ctx, given, *ctx.like)


class _Gradient(torch.autograd.Function):
    """It takes all that the gradient depends on, so that any second derivative comes here."""

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> NoReturn:
        raise BridgeTypeError(
            "A solve has only first derivatives, by backward() or autograd.grad(). This needs the "
            "derivative of that gradient, as a Hessian, a gradient penalty or jvp() does."
        )

    @staticmethod
    def forward(_: Any, ctx: Any, given: Tensor, *like: Tensor) -> tuple[Tensor | None, ...]:
        passes, (y0, t, *inputs), wanted = ctx.passes, like, ctx.needs_input_grad
        weights = as_array(given).reshape(len(t), len(passes.u0), -1).swapaxes(0, 1)
        sizes = [x.numel() for x in inputs]
        by_u0, by_p = passes.backward(ctx.settings, weights, sizes, wanted[3:])
        by_t = None
        if wanted[2]:
            # A later output moves along the solution. A later start delays all of the solution.
            point = {"t": passes.times[:, None], "u": ctx.saved, "p": passes.p}
            moved = np.concatenate([weights[:, :1] - by_u0[:, None], weights[:, 1:]], axis=1)
            by_t = _like((evaluate(passes.program.rhs, point) * moved).sum(axis=(0, 2)), t)
        by_inputs = [
            _like(by_p[end - size : end].reshape(x.shape), x) if needed else None
            for x, size, end, needed in zip(
                inputs, sizes, accumulate(sizes), wanted[3:], strict=True
            )
        ]
        return _like(by_u0.reshape(y0.shape), y0) if wanted[1] else None, by_t, *by_inputs
