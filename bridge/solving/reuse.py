"""Keeping solvers between the calls of `solve` and `value_and_grad`.

A solver is found by a key that holds all that it was made from, apart from what it takes at each
call. It is used only while all that its functions read is as it was.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from bridge.errors import BridgeError
from bridge.julia_values import is_julia
from bridge.memory import remember
from bridge.problems.algorithms import (
    Algorithm,
    DynamicSS,
    EnsembleAlgorithm,
    EnsembleGPUArray,
    EnsembleGPUKernel,
    EnsembleSerial,
    EnsembleThreads,
)
from bridge.problems.callbacks import Callback, CallbackSet
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.implicit_and_delay import DDEProblem
from bridge.problems.jump_problems import JumpProblem
from bridge.problems.keep import AcrossTrajectories, OverTime
from bridge.problems.problems import (
    ODEFunction,
    ODEProblem,
    Problem,
    SDEProblem,
    SteadyStateProblem,
    WienerProcess,
)
from bridge.solving.arguments import AnyProblem, Method, base_problem, read_arguments
from bridge.solving.plan import Plan
from bridge.solving.solver import Fingerprint, SolverCore
from bridge.solving.workspace import NO_ARRAYS
from bridge.structure import parameter_structure
from bridge.structure.arrays import Structured
from bridge.structure.discover import is_record
from bridge.structure.fields import Container, Field, Numbers, cached_names
from bridge.tracing.bytecode import rebinds
from bridge.tracing.reach import is_plain_class

# Each holds on to its functions and to all that they read. A jitted problem has its own, which go
# when it does.
MOST_KEPT = 16
_recent: dict[Hashable, SolverCore] = {}

AT_EACH_CALL = ("saveat", "seed")
_PLAIN = frozenset({float, int, bool, str, type(None), np.float64, np.int64, range})
_TRACED = ODEProblem, DDEProblem, JumpProblem, SDEProblem, SteadyStateProblem
_PLACES = {type(None), EnsembleSerial, EnsembleThreads, EnsembleGPUKernel, EnsembleGPUArray}
# They are what their fields are. AtEvents is not: it matters which callback object it holds.
_BY_FIELDS = (
    Callback,
    CallbackSet,
    Algorithm,
    DynamicSS,
    AcrossTrajectories,
    OverTime,
    WienerProcess,
)


class _Unknown(Exception):
    """A value that may change unseen."""


# What making a key may raise. The solve will say what is wrong, if anything is.
NO_KEY = _Unknown, BridgeError, TypeError, ValueError, RecursionError


class Call:
    """The arguments of one call of a front. `kept` is the solver that an equal call has left."""

    __slots__ = ("base", "given", "kept", "key", "prob", "saveat", "seed", "solvers")

    def __init__(
        self,
        caller: str,
        prob: AnyProblem,
        alg: Method,
        where: EnsembleAlgorithm | None,
        keywords: Mapping[str, Any],
    ) -> None:
        self.prob, self.given = prob, (caller, prob, alg, where, keywords)
        self.key: Hashable = None
        self.kept: SolverCore | None = None
        self.saveat = self.seed = form = None
        model: object
        if type(prob) is EnsembleProblem:
            parts = prob.prob_func, prob.grid, prob.output_func, prob.reduction
            form, prob = (*[x is None for x in parts], not prob._arrays), prob.prob
        if type(prob) not in _TRACED:
            return
        assert isinstance(prob, Problem)
        definition = prob.definition
        if definition.keywords:
            keywords = {**definition.keywords, **keywords}
        values = tuple(keywords.values())
        types = tuple(map(type, values))
        plain = _PLAIN.issuperset(types)
        if "saveat" in keywords or "seed" in keywords:
            self.saveat, self.seed = keywords.get("saveat"), keywords.get("seed")
            values = tuple([x for name, x in keywords.items() if name not in AT_EACH_CALL])
        u0 = prob._u0
        try:
            if jitted := definition.traced:
                self.solvers, model = jitted.solvers, (prob.p is None)
            else:
                self.solvers, model = _recent, _model(prob)
            self.key = (
                caller,
                type(prob),
                model,
                form,
                (u0.dtype, u0.shape) if type(u0) is np.ndarray else _state_layout(u0),
                prob.tspan is None,
                type(alg) if alg is None or not vars(alg) else frozen(alg),
                where if type(where) in _PLACES else frozen(where),
                keywords.get("engine") or os.environ.get("BRIDGE_ENGINE"),
                tuple(keywords),
                types,
                values if plain else frozen(values),
            )
            if (solver := self.solvers.get(self.key)) and solver.unchanged():
                self.kept = solver
        except NO_KEY:
            self.key = None

    def solve(self) -> Any:
        if solver := self.kept:
            prob, arrays = self.prob, NO_ARRAYS
            if isinstance(prob, EnsembleProblem):
                arrays, prob = prob.arrays, prob.prob
            sol = solver.repeat(prob._u0, prob.p, prob.tspan, self.saveat, self.seed, arrays)
            if sol is not None:
                if prob.definition.keywords:  # Its saveat and seed are not in the key.
                    sol._run.prob = prob
                return sol
        solver = self.solver()
        return solver.solve(self.prob, self.saveat, self.seed, self.fingerprint, base=self.base)

    @property
    def fingerprint(self) -> Fingerprint:
        """Of this call's own keywords. A kept solver holds those of an earlier call."""
        return partial(_fingerprint, {**base_problem(self.prob).kwargs, **self.given[-1]})

    def solver(self, *, ends_only: bool = False, compiled: bool = False) -> SolverCore:
        """The one that was kept, if the problem's values fit it; otherwise a new one."""
        self.base = self.kept.fitted(base_problem(self.prob)) if self.kept else None
        if self.kept and self.base:
            return self.kept
        arguments = read_arguments(*self.given, ends_only=ends_only)
        solver = SolverCore(base_problem(self.prob), arguments, compiled=compiled)
        if self.key and not solver.equations.whole:
            remember(self.solvers, self.key, solver, MOST_KEPT)
        return solver


def _fingerprint(keywords: Mapping[str, object], plan: Plan) -> object:
    with suppress(_Unknown, ValueError):
        return frozen(keywords)
    return None


def forget() -> None:
    """Drop the solvers of all problems that are not jitted."""
    _recent.clear()


def _model(prob: Problem) -> object:
    definition, f, mass = prob.definition, prob.f, getattr(prob.f, "mass_matrix", None)
    if isinstance(f, ODEFunction):
        f = f.f
    by_value = isinstance(mass, np.ndarray | list | float | int | None)
    mass, noise = (frozen if by_value else _Same)(mass), None
    if definition.g:
        noise = frozen((definition.g, definition.noise, np.shape(definition.noise_rate_prototype)))
    history = frozen(getattr(definition, "h", None))
    return frozen(f), mass, noise, history, definition.single, layout(prob.p)


@dataclass(frozen=True, eq=False)
class _Same:
    """Equal only for the very object, whose contents the solver's watch looks after."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def frozen(value: Structured) -> object:
    cls = type(value)
    if cls is FunctionType:
        return _function_key(value)
    if cls is MethodType or cls in _PLACES:
        return value
    if cls in _PLAIN:
        return cls, value
    if cls is tuple or cls is list:
        types = tuple(map(type, value))
        return (types, tuple(value)) if _PLAIN.issuperset(types) else tuple(map(frozen, value))
    if isinstance(value, _BY_FIELDS):
        return cls, *map(frozen, vars(value).values())
    if cls is np.ndarray and value.dtype.kind in "fiu":
        return value.dtype, value.shape, value.tobytes()
    if cls is dict:
        return tuple(value), frozen(tuple(value.values()))
    if isinstance(value, np.number | PurePath):
        return cls, value
    if callable(value) and not is_julia(value):
        return _Same(value)
    raise _Unknown


def _function_key(function: FunctionType) -> object:
    """A lambda in a call is a new object each time, but the same function if it holds the same.

    The solver's watch keeps the objects with these ids alive, and looks after their contents.
    """
    cells = function.__closure__
    if function.__kwdefaults__ or (cells and rebinds(function.__code__)):
        return function  # Its next call may change what it holds.
    held = [cell.cell_contents for cell in cells] if cells else []
    held += function.__defaults__ or ()
    if attributes := function.__dict__:  # as SciPy's events have
        held += [*attributes, *attributes.values()]
    key: tuple[object, ...] = id(function.__code__), id(function.__globals__)
    for x in held:
        key += (type(x), x or repr(x)) if type(x) in _PLAIN else (id(x),)  # Zero has a sign.
    return key


def _state_layout(u0: Structured) -> object:
    """A state's whole numbers count as floats."""
    return len(u0) if type(u0) is list and _PLAIN.issuperset(map(type, u0)) else layout(u0)


def layout(value: Structured) -> object:
    """Equal for values that are traced alike: with the same containers, shapes and dtypes."""
    return _plain_layout(value, set()) or _outline(parameter_structure(value).root)


def _plain_layout(value: Structured, met: set[int]) -> object:
    """In a tenth of the time. None if one of its parts may refer to another."""
    cls: type = type(value)
    if cls is np.ndarray:
        return value.dtype, value.shape
    if cls in _PLAIN:
        return cls
    if isinstance(value, tuple) or cls is list:
        keys, entries = None, value
    elif (cls is dict or (is_plain_class(cls) and not cached_names(cls))) and id(value) not in met:
        met.add(id(value))
        named = value if cls is dict else vars(value)
        keys, entries = tuple(named), named.values()
    else:
        may_refer = cls is dict or callable(value) or is_record(value)
        return None if may_refer else _outline(parameter_structure(value).root)
    if not _PLAIN.issuperset(parts := tuple(map(type, entries))):
        parts = tuple([_plain_layout(x, met) for x in entries])  # type: ignore[misc]
        if not all(parts):
            return None
    return cls, keys, parts


def _outline(field: Field) -> object:
    if isinstance(field, Container):
        return field.cls, tuple(field.children), *map(_outline, field.children.values())
    return (
        (field.dtype, field.shape, field.matrix)
        if isinstance(field, Numbers)
        else (field.tied, field.reach)
    )
