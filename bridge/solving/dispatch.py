"""Which engine runs."""

from __future__ import annotations

import os
from typing import Any

from bridge.engines.builtin import engine as builtin
from bridge.engines.interface import Engine, Request, Runner
from bridge.errors import BridgeValueError, describe
from bridge.graph import jumps
from bridge.problems.algorithms import StiffAlgorithm
from bridge.problems.foreign import JuliaAlgorithm

_TITLES = {"builtin": "built-in", "julia": "Julia"}


def asked_for(engine: Any) -> str | None:
    """The engine that the keyword or BRIDGE_ENGINE names."""
    name = engine or os.environ.get("BRIDGE_ENGINE") or None
    if name not in (None, *_TITLES):
        where = "engine" if engine else "BRIDGE_ENGINE"
        raise BridgeValueError(f"{where} must be 'builtin' or 'julia'; got {describe(name)}.")
    return name


def choose(request: Request, trajectories: int, engine: Any) -> Runner:
    # An ensemble that names no back end asks for speed.
    fastest = not request.alone and not (request.ensemble and request.ensemble.backend)
    name, refusals = asked_for(engine), {}
    if name:
        order = [name]
    else:
        order = (
            ["builtin", "julia"] if fastest or _safer_built_in(request) else ["julia", "builtin"]
        )
    for candidate in order:
        reason = _only_in_julia(request) if candidate == "builtin" else None
        if not (reason := reason or _engine(candidate).decline(request)):
            return _engine(candidate).prepare(request, trajectories)
        refusals[candidate] = f"The {_TITLES[candidate]} engine cannot run this: {reason}."
    raise BridgeValueError(" ".join(refusals[x] for x in _TITLES if x in refusals))


def _engine(name: str) -> Engine:
    if name == "builtin":
        return builtin
    from bridge.engines.julia import engine

    return engine


def _safer_built_in(request: Request) -> bool:
    """SciML's Rodas methods see no error, at any tolerance, in a jump just before a step's end."""
    may_be_stiff = isinstance(request.algorithm, StiffAlgorithm | None) and not request.noise
    return may_be_stiff and not request.whole and bool(jumps.unforeseen(request.model))


def _only_in_julia(request: Request) -> str | None:
    if request.whole:
        return f"it has no way to run {request.whole.reason}"
    if isinstance(request.algorithm, JuliaAlgorithm):
        return f"{request.algorithm} is a Julia object"
    return None
