"""The arguments of a solve, read and checked against each other. Every front starts here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from bridge.errors import BridgeTypeError, describe
from bridge.julia_values import is_julia
from bridge.problems.algorithms import (
    Algorithm,
    CUDABackend,
    DynamicSS,
    EnsembleAlgorithm,
    EnsembleDistributed,
    EnsembleGPUKernel,
)
from bridge.problems.callback_library import SavingCallback
from bridge.problems.callbacks import flattened
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.implicit_and_delay import MethodOfSteps
from bridge.problems.keep import AcrossTrajectories, AtEvents, Keep, OverTime
from bridge.problems.keywords import DEFAULTS, KEYWORDS, Keywords, read_keywords
from bridge.problems.problems import Problem, SteadyStateProblem
from bridge.solving import steady

AnyProblem = Problem | EnsembleProblem
# An ensemble algorithm may come second, in place of the method.
Method = Algorithm | DynamicSS | EnsembleAlgorithm | None
# What becomes of the trajectories, by the name of what asks for it.
Sink = Literal["memory", "on_device", "store", "AcrossTrajectories", "output_func", "reduction"]
RECTANGULAR = ("on_device", "store", "AcrossTrajectories")


@dataclass(frozen=True)
class Arguments:
    algorithm: Algorithm | None
    where: EnsembleAlgorithm | None  # for the engine
    distributed: EnsembleDistributed | None
    keywords: Keywords  # checked, with their defaults
    sink: Sink
    alone: bool  # a problem on its own, and not an ensemble
    steady: bool

    def with_keywords(self, given: Keywords) -> Arguments:
        """With some that a solver takes at each call."""
        _check_saving(given, self.keywords.get("keep"), self.steady)
        return replace(self, keywords=self.keywords | given)


def base_problem(prob: AnyProblem) -> Problem:
    return prob.prob if isinstance(prob, EnsembleProblem) else prob


def read_arguments(
    caller: str,
    prob: AnyProblem,
    alg: Method,
    where: EnsembleAlgorithm | None,
    given: Mapping[str, object],
    *,
    ends_only: bool = False,
) -> Arguments:
    """`given` goes over the problem's own keywords. `ends_only` is what to save by default."""
    if isinstance(alg, EnsembleAlgorithm) and where is None:
        alg, where = None, alg
    if is_julia(alg) or is_julia(where):
        from bridge.engines.julia.methods import ours

        alg, where = ours(alg, where)
    if not isinstance(prob, AnyProblem):
        raise _wrong_type("prob", prob, "a problem, like de.ODEProblem(...)")
    if not isinstance(alg, Algorithm | DynamicSS | None):
        raise _wrong_type("alg", alg, "a method, like de.Tsit5()")
    if not isinstance(where, EnsembleAlgorithm | None):
        raise _wrong_type("ensemblealg", where, "like de.EnsembleThreads()")
    base = base_problem(prob)
    alg = alg.alg if isinstance(alg, MethodOfSteps) else alg
    keywords = read_keywords(caller, {**base.kwargs, **given})
    keep, is_steady = keywords.get("keep"), isinstance(base, SteadyStateProblem)
    if is_steady or isinstance(alg, DynamicSS):
        alg = steady.method_of(base, alg)
    _check_saving(keywords, keep, is_steady)
    sink: Sink = "memory"
    if isinstance(prob, EnsembleProblem):
        sink = _sink(prob, where, keywords)
        ends_only |= bool(prob.arrays or prob.grid) or isinstance(where, EnsembleGPUKernel)
    else:
        named = [name for name in keywords if KEYWORDS[name].ensembles_only]
        for thing in filter(None, [*named, where, isinstance(keep, AcrossTrajectories) and keep]):
            raise BridgeTypeError(f"{thing} is for an EnsembleProblem; got {type(prob).__name__}.")
    saves = any(isinstance(x, SavingCallback) for x in flattened(keywords.get("callback")))
    if saves and (prob is not base or caller == "value_and_grad"):
        raise BridgeTypeError("A SavingCallback is for one plain solve. Use observe= in its place.")
    if isinstance(keep, AtEvents) and keep.g and keywords.setdefault("observe", keep.g) != keep.g:
        raise BridgeTypeError("observe and AtEvents's g cannot be used together.")
    for name in keywords.keys() & {"observe", "wrt"}:
        if isinstance(keep, OverTime) or (isinstance(keep, AtEvents) and name == "wrt"):
            raise BridgeTypeError(f"{name} and keep={type(keep).__name__} cannot be used together.")
        if sink == "on_device" or (name == "wrt" and sink in RECTANGULAR):
            raise BridgeTypeError(f"{name} and {sink} cannot be used together.")
    if ends_only or keep or sink in RECTANGULAR or ("wrt" in keywords and not is_steady):
        keywords.setdefault("save_everystep", False)
    distributed = where if isinstance(where, EnsembleDistributed) else None
    if sink == "on_device":
        where = where or EnsembleGPUKernel(CUDABackend())
    return Arguments(
        alg,
        None if distributed else where,
        distributed,
        (steady.DEFAULTS if is_steady else DEFAULTS) | keywords,
        sink,
        prob is base,
        is_steady,
    )


def _check_saving(given: Keywords, keep: Keep | None, is_steady: bool) -> None:
    saving = given.keys() & {"saveat", "save_everystep", "save_start", "save_end"}
    for name in saving | (given.keys() & {"callback", "keep", "dense"}) if is_steady else ():
        raise BridgeTypeError(f"A SteadyStateProblem has no path in time, so it takes no {name}.")
    for name in saving if isinstance(keep, AtEvents) else ():
        raise BridgeTypeError(f"With keep=AtEvents, only the events are saved; got {name} too.")


def _sink(ensemble: EnsembleProblem, where: EnsembleAlgorithm | None, keywords: Keywords) -> Sink:
    asked: dict[Sink, object] = {
        "reduction": ensemble.reduction,
        "output_func": not ensemble.reduction and ensemble.output_func,
        "AcrossTrajectories": isinstance(keywords.get("keep"), AcrossTrajectories),
        "store": "store" in keywords,
        "on_device": keywords.get("on_device"),
    }
    sinks = [name for name, wanted in asked.items() if wanted]
    clash = ["EnsembleDistributed"] * (
        "on_device" in sinks and isinstance(where, EnsembleDistributed)
    )
    if len(names := [*sinks, *clash]) > 1:
        raise BridgeTypeError(f"{names[0]} and {names[1]} cannot be used together.")
    if "overwrite" in keywords and "store" not in keywords:
        raise BridgeTypeError("overwrite is for a store; got no store=.")
    return sinks[0] if sinks else "memory"


def _wrong_type(name: str, value: object, expected: str) -> BridgeTypeError:
    came = (
        f"the class itself. Call it: {value.__name__}()"
        if isinstance(value, type)
        else describe(value)
    )
    return BridgeTypeError(f"{name} must be {expected}; got {came}.")
