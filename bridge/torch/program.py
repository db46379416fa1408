"""A torch function as a Model: split into rows where it can be, checked, and cached."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from bridge.engines.interface import Array
from bridge.errors import TraceError
from bridge.gradients.reverse import Reverse
from bridge.graph import adjoints, nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.model import Model
from bridge.graph.nodes import Node
from bridge.graph.switches import hold_switches
from bridge.memory import remember
from bridge.problems.problems import ODEProblem, Problem
from bridge.solving.model import Jitted, untraced
from bridge.solving.solver import SolverCore
from bridge.torch.operations import EACH, name_of
from bridge.torch.outline import Outline
from bridge.torch.record import Field, Recording, record
from bridge.torch.replay import Untranslated, replay
from bridge.torch.survey import Survey

# Programs, for a process that trains several models or sizes of batch; and for one shape of y.
MOST_CACHED, MOST_ALIKE = 64, 16
# A larger batch is traced on a few of its rows, and the result is then checked on all.
MOST_ROWS_TRACED, ROWS_SAMPLED = 64, 7
MOST_COUPLED = 2**17  # entries that are computed for a y that does not split into rows
STEPS_PER_KERNEL = 300  # in torch itself, which take about as long as to compile


@dataclass(eq=False)
class Program:
    """`model` advances one of `rows` equal parts of y. Its p is the outside tensors, joined."""

    model: Model
    rows: int
    rhs: list[Node]  # before switches are held and constants lifted
    checked: set[tuple[bool, ...]] = field(default_factory=set)  # by which inputs need gradients
    solvers: dict[Hashable, SolverCore] = field(default_factory=dict)  # by their settings
    derived: dict[Hashable, tuple[list[int], Reverse | None]] = field(default_factory=dict)

    @cached_property
    def problem(self) -> Problem:
        """One row's, as `de.jit` would leave it. Each solve gives it values."""
        model, rhs = self.model, self.rhs
        u0, p = np.zeros(model.states), np.zeros(model.parameters)
        prob = ODEProblem(lambda u, p, t: evaluate(rhs, {"u": u, "p": p, "t": t}), u0, 1, p)
        return prob.redefined(traced=Jitted(replace(untraced(prob), model=model)))


_programs: dict[Hashable, Program | None] = {}
_outlined: dict[Hashable, dict[Hashable, tuple[Program, list[int]]]] = {}
# By a function's operations: its first kernel, or None once it has needed another, as it does when
# its indices or its sizes change. From then on, a recording must earn its kernel by its steps.
_kernels: dict[Hashable, str | None] = {}
_allowances: dict[Hashable, Iterator[bool]] = {}


def flat(tensors: Sequence[torch.Tensor]) -> Array:
    """Side by side, in Float64 and in memory of its own."""
    return np.concatenate([np.empty(0), *map(as_array, tensors)], axis=None)


def as_array(tensor: torch.Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def program_of(
    func: Field,
    span: tuple[float, float],
    y0: torch.Tensor,
    *,
    any_size: bool = False,
    rough: bool = False,
    thrifty: bool = False,
) -> tuple[Program | Survey, list[torch.Tensor]]:
    """The function as it is now, and the tensors that it reads.

    One that is large, or that has no translation, is only surveyed. With `thrifty`, so is one that
    has yet to earn its kernel.
    """
    t = torch.scalar_tensor(span[0], dtype=y0.dtype)
    call = y0.shape, y0.dtype, y0.requires_grad, rough and torch.is_grad_enabled()
    # An outline costs a call of func, which a large one is spared.
    outline = Outline(func, t, y0.cpu()) if call in _outlined else None
    if outline and (known := _outlined.get(call, {}).get(outline.key)):
        program, inputs = known[0], [outline.inputs[place] for place in known[1]]
    else:
        survey = None
        with suppress(Exception):  # A recording reports it, or brings all tensors to one device.
            survey = None if any_size else Survey(func, t.to(y0.device), y0)
        if survey and survey.is_large(rough):
            return survey, list(survey.inputs)
        with torch.no_grad():
            recording = record(func, t, y := y0.cpu())
            key, inputs = (y.shape, y.dtype, recording.paths), recording.inputs
            build = partial(_built, func, recording, span, y, survey)
            if thrifty and survey and not survey.jump and key not in _programs:
                survey.allowance = _allowance(key, recording, build)
                if survey.allowance:
                    return survey, list(survey.inputs)
            found = _programs[key] if key in _programs else build()
        if not remember(_programs, key, found, MOST_CACHED) and survey:
            return survey, list(survey.inputs)
        assert found
        program, outline = found, outline or Outline(func, t, y)
        if outline.key and (order := outline.order(recording)) is not None:
            alike = remember(_outlined, call, _outlined.get(call, {}), MOST_CACHED)
            remember(alike, outline.key, (program, order), MOST_ALIKE)
    wanted = (y0.requires_grad, *(x.requires_grad for x in inputs))
    if torch.is_grad_enabled() and any(wanted) and wanted not in program.checked:
        _check_gradient(func, program, span, y0)
        program.checked.add(wanted)
    return program, inputs


def _allowance(
    key: Hashable, recording: Recording, build: Callable[[], Program | None]
) -> Iterator[bool] | None:
    """The steps that are left before a function that keeps changing is compiled in this form."""
    weights = [x.shape for x in recording.inputs if isinstance(x, torch.nn.Parameter)]
    family = *weights, *(step[0] for path in recording.paths for step in path.steps)
    if _kernels.get(family, True):
        kernel = (program := build()) and program.model.key
        same = _kernels.get(family, kernel) == kernel
        if not kernel or remember(_kernels, family, kernel if same else None, MOST_CACHED):
            remember(_programs, key, program, MOST_CACHED)
            return None
    steps = _allowances.get(key, repeat(True, STEPS_PER_KERNEL))
    return remember(_allowances, key, steps, MOST_CACHED)


def _built(
    func: Field,
    recording: Recording,
    span: tuple[float, float],
    y: torch.Tensor,
    survey: Survey | None,
) -> Program | None:
    """None if it was surveyed and has no translation, or is large and does not split into rows."""
    large = survey and survey.computed > MOST_COUPLED and not survey.jump
    t, rows = torch.scalar_tensor(span[0], dtype=y.dtype), len(y) if y.ndim else 1
    size = sum(x.numel() for x in recording.inputs)

    def checked(rhs: list[Node] | None, rows: int) -> Program | None:
        if rhs is None or not _agrees(func, rhs, rows, span, y):
            return None
        held, next_stop = hold_switches(rhs)
        outputs = {"rhs": held} | ({"next_stop": [next_stop]} if next_stop else {})
        return Program(Model.build(len(rhs), size, outputs), rows, rhs)

    program = None
    try:
        if rows > (ROWS_SAMPLED if large else MOST_ROWS_TRACED):
            program = checked(_sampled_row(func, recording, t, y[:ROWS_SAMPLED]), rows)
            if program is None and large:
                return None
        if program is None:
            whole = replay(recording, y.shape)
            program = checked(_one_row(whole, rows), rows) or checked(whole, 1)
    except Untranslated:
        if survey:
            return None
        raise
    if program is None:
        raise TraceError(
            "func cannot be compiled: its translation gives other values than it does itself. Its "
            "result must depend only on t, y and tensors, and not on earlier calls or on chance."
        )
    return program


def _sampled_row(
    func: Field, whole: Recording, t: torch.Tensor, y: torch.Tensor
) -> list[Node] | None:
    try:
        part = record(func, t, y)
    except Exception:  # It needs the whole batch.
        return None
    return _one_row(replay(part, y.shape), len(y)) if _skeleton(part) == _skeleton(whole) else None


def _skeleton(recording: Recording) -> list[object]:
    """All of it but the shapes that its operations are given. A factor like 1 / len(y) stays."""
    steps = [step for path in recording.paths for step in path.steps]
    return [x if isinstance(x[0], str) or name_of(x[0]) in EACH else x[0] for x in steps]


def _one_row(rhs: list[Node], rows: int) -> list[Node] | None:
    """The first row's function, if every row has the same one of its own entries alone."""
    n, u = len(rhs) // rows, nodes.variables("u", len(rhs))
    first = rhs[:n]
    if max(adjoints.slots_read(first, "u"), default=0) >= n:
        return None
    for start in range(n, len(rhs), n):
        if nodes.substitute(first, dict(zip(u[:n], u[start:], strict=False))) != rhs[start:][:n]:
            return None
    return first


def _elsewhere(span: tuple[float, float], y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A time and a state that differ from the recorded ones in every entry."""
    shares = torch.from_numpy(np.random.default_rng(0).uniform(0.02, 0.2, tuple(y.shape))).to(y)
    moved = y.detach() * (1 - shares) + shares * (y == 0) / 4
    time = span[0] + 0.37 * (span[1] - span[0])
    return torch.scalar_tensor(time, dtype=y.dtype, device=y.device), moved


def _at(roots: Sequence[Node], rows: int, t: torch.Tensor, y: torch.Tensor, **more: Array) -> Array:
    return evaluate(roots, {"t": float(t), "u": flat([y]).reshape(rows, -1), **more})


def _close(got: Array, expected: Array, dtype: torch.dtype) -> bool:
    finite = np.isfinite(expected)
    allowed = 10 * math.sqrt(torch.finfo(dtype).eps) * abs(expected[finite]).max(initial=0)
    return bool((abs(got[finite] - expected[finite]) <= allowed).all())


class _NoEscape(TorchFunctionMode):
    """Values that leave torch this way do so unseen by a recording."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("numpy", "tolist", "__array__") and args[0].is_floating_point():
            raise TraceError(
                f"func cannot be compiled: it takes values out of torch, with {name}(). "
                "Use torch's own functions."
            )
        return func(*args, **(kwargs or {}))


def _agrees(
    func: Field, rhs: list[Node], rows: int, span: tuple[float, float], y: torch.Tensor
) -> bool:
    def guarded(t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with _NoEscape():
            return func(t, y)

    t, y = _elsewhere(span, y)
    again = record(guarded, t, y)
    got = _at(rhs, rows, t, y, p=flat(again.inputs)).ravel()
    return _close(got, np.broadcast_to(flat([again.value]), got.shape), y.dtype)


def _check_gradient(
    func: Field, program: Program, span: tuple[float, float], y0: torch.Tensor
) -> None:
    """Against autograd, which heeds detach(), no_grad() and custom backward functions."""
    t, y = _elsewhere(span, y0)
    with torch.no_grad():
        inputs = record(func, t.cpu(), y.cpu()).inputs
    if any(x.device != y.device for x in inputs if x.ndim):
        return  # Torch itself cannot run a function whose tensors are on several devices.
    weights = np.random.default_rng(1).uniform(0.5, 1, y.numel())
    wanted = [y.requires_grad_(), *(x for x in inputs if x.requires_grad)]
    total = (func(t, y.clone()).reshape(-1) * torch.from_numpy(weights).to(y)).sum()
    found = [torch.zeros_like(x) for x in wanted]
    if total.requires_grad:
        found = list(torch.autograd.grad(total, wanted, retain_graph=True, materialize_grads=True))
    n, rows = len(program.rhs), program.rows
    slots = slots_wanted([x.numel() for x in inputs], [x.requires_grad for x in inputs])
    p = [nodes.variable("p", slot) for slot in slots]
    u, symbols = nodes.variables("u", n), nodes.variables("weight", n)
    roots = adjoints.gradient(program.rhs, symbols, [*u, *p], as_written=True)
    got = _at(roots, rows, t, y, p=flat(inputs), weight=weights.reshape(rows, n))
    pairs = [(got[:, :n].ravel(), flat(found[:1]))]
    # Autograd adds to a tensor's gradient what reaches it through another that was made from it.
    if all(x.is_leaf for x in inputs):
        pairs.append((got[:, n:].sum(axis=0), flat(found[1:])))
    if not all(_close(*pair, y.dtype) for pair in pairs):
        raise TraceError(
            "func cannot be differentiated: autograd gives it other derivatives than its formula "
            "has. Remove detach(), no_grad() and custom backward functions from it."
        )


def slots_wanted(sizes: Sequence[int], wanted: Sequence[bool]) -> list[int]:
    """The slots of p that belong to the wanted tensors."""
    return np.flatnonzero(np.repeat(np.array(wanted, bool), np.array(sizes, int))).tolist()
