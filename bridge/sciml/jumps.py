"""Our jumps, their problems and their methods, as those of JumpProcesses.jl."""

from __future__ import annotations

from typing import Any

from bridge.errors import BridgeTypeError
from bridge.julia_values import is_julia, through_julia
from bridge.problems import jump_problems as ours


def in_julia(value: ours.Mirrored) -> Any:
    name = type(value).__name__
    match value:
        case ours.DiscreteProblem():
            prob = through_julia("DiscreteProblem", value.u0, value.tspan, value.p)
            if not (isinstance(value.f, ours.JumpSet) and value.f.jumps):
                return through_julia("remake", prob, **value.kwargs)
            leaps = any(isinstance(x, ours.RegularJump) for x in value.f.jumps)
            keywords = dict(value.kwargs)
            if keywords.pop("save_everystep", None) is False:
                keywords["save_positions"] = False, False
            aggregator = ours.PureLeaping() if leaps else ours.Direct()
            return through_julia(name, prob, aggregator, value.f, **keywords)
        case ours.JumpSet():
            return through_julia(name, *value.jumps)
        case ours.MassActionJump():
            sides = [_pairs(side) for side in (value.reactant_stoich, value.net_stoich)]
            if value.param_idxs is None:
                rates = list(value.rates or ())
                return through_julia(name, rates, *sides, scale_rates=value.scale_rates)
            slots = list(value.param_idxs)
            return through_julia(name, *sides, param_idxs=slots, scale_rates=value.scale_rates)
        case ours.ConstantRateJump() if not is_julia(value.rate):
            real = _evaluated("f -> (u, p, t) -> PythonCall.pyconvert(Float64, f(u, p, t))")
            return through_julia(name, real(value.rate), value.affect_b)
    return through_julia(name, *vars(value).values())


def _pairs(side: tuple[tuple[tuple[ours.Key, int], ...], ...]) -> Any:
    if any(isinstance(key, str) for x in side for key, _ in x):
        raise BridgeTypeError("For Julia, a MassActionJump must give species by position, from 1.")
    rows = (", ".join(f"{int(key)} => {n}" for key, n in x) for x in side)
    return _evaluated(f"Vector{{Pair{{Int, Int}}}}[{', '.join(f'[{x}]' for x in rows)}]")


def _evaluated(source: str) -> Any:
    from bridge.sciml.proxy import seval

    return seval(source)
