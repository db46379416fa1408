"""Our jumps, their problems and their methods, as those of JumpProcesses.jl."""

from __future__ import annotations

from contextlib import suppress
from copy import deepcopy
from typing import Any

from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError
from bridge.graph import nodes
from bridge.problems import jump_problems as ours
from bridge.problems.callbacks import Function
from bridge.problems.jump_problems import namesake
from bridge.problems.problems import Problem
from bridge.sciml.namespaces import seval
from bridge.solving.model import inputs_of, untraced
from bridge.tracing import trace


def in_julia(value: ours.Mirrored) -> Any:
    name = type(value).__name__
    match value:
        case ours.DiscreteProblem():
            prob = namesake("DiscreteProblem", value.u0, value.tspan, deepcopy(value.p))
            if not (isinstance(value.f, ours.JumpSet) and value.f.jumps):
                return namesake("remake", prob, **value.kwargs)
            leaps = any(isinstance(x, ours.RegularJump) for x in value.f.jumps)
            keywords = dict(value.kwargs)
            if keywords.pop("save_everystep", None) is False:
                keywords["save_positions"] = False, False
            aggregator = ours.PureLeaping() if leaps else ours.Direct()
            return namesake(name, prob, aggregator, value.f, **keywords)
        case ours.JumpSet():
            return namesake(name, *value.jumps)
        case ours.MassActionJump():
            sides = [_pairs(side) for side in (value.reactant_stoich, value.net_stoich)]
            if value.param_idxs is None:
                rates = list(value.rates or ())
                return namesake(name, rates, *sides, scale_rates=value.scale_rates)
            slots = list(value.param_idxs)
            return namesake(name, *sides, param_idxs=slots, scale_rates=value.scale_rates)
        case ours.ConstantRateJump():
            real = seval("f -> (u, p, t) -> Main.PythonCall.pyconvert(Float64, f(u, p, t))")
            return namesake(name, real(value.rate), value.affect_b)
    return namesake(name, *vars(value).values())


def refuse_frozen_rates(value: object, prob: Problem) -> None:
    """Those that can be traced, and read the time."""
    for jump in value.jumps if isinstance(value, ours.JumpSet) else [value]:
        if type(jump) is ours.ConstantRateJump and _reads_time(jump.rate, prob):
            raise BridgeValueError(
                "The rate of a ConstantRateJump reads t, and Julia would keep it as it was at the "
                "last jump. Use a VariableRateJump on an ODEProblem, or the built-in engine."
            )


def _reads_time(rate: Function, prob: Problem) -> bool:
    with suppress(BridgeError):
        return bool(nodes.inputs(trace(rate, inputs_of(untraced(prob)), "rate").nodes, {"t"}))
    return False


def _pairs(side: tuple[tuple[tuple[ours.Key, int], ...], ...]) -> Any:
    if any(isinstance(key, str) for x in side for key, _ in x):
        raise BridgeTypeError("For Julia, a MassActionJump must give species by position, from 1.")
    rows = (", ".join(f"{int(key)} => {n}" for key, n in x) for x in side)
    return seval(f"Vector{{Pair{{Int, Int}}}}[{', '.join(f'[{x}]' for x in rows)}]")
