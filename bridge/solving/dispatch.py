"""Which engine runs."""

from __future__ import annotations

import os
from typing import Any

from bridge.engines.builtin import engine as builtin
from bridge.engines.interface import Engine, Request, Runner
from bridge.errors import BridgeValueError, describe
from bridge.problems.algorithms import CPU
from bridge.problems.foreign import JuliaAlgorithm
from bridge.solving.pilot import piloted

_TITLES = {"builtin": "built-in", "julia": "Julia"}


def asked_for(engine: Any) -> str | None:
    """The engine that the keyword or BRIDGE_ENGINE names."""
    name = engine or os.environ.get("BRIDGE_ENGINE") or None
    if name not in (None, *_TITLES):
        where = "engine" if engine else "BRIDGE_ENGINE"
        raise BridgeValueError(f"{where} must be 'builtin' or 'julia'; got {describe(name)}.")
    return name


def choose(request: Request, trajectories: int, engine: Any) -> Runner:
    name, refusals = asked_for(engine), {}
    # Whether Julia is installed must not change a solve that names nothing of Julia's.
    order = [name] if name else ["julia", "builtin"] if _vendor(request) else ["builtin", "julia"]
    for candidate in order:
        reason = _only_in_julia(request) if candidate == "builtin" else None
        if not (reason := reason or _engine(candidate).decline(request)):
            return (builtin.prepare if candidate == "builtin" else piloted)(request, trajectories)
        refusals[candidate] = f"The {_TITLES[candidate]} engine cannot run this: {reason}."
    raise BridgeValueError(" ".join(refusals[x] for x in _TITLES if x in refusals))


def _engine(name: str) -> Engine:
    if name == "builtin":
        return builtin
    from bridge.engines.julia import engine

    return engine


def _vendor(request: Request) -> bool:
    if not request.ensemble or isinstance(request.ensemble.backend, CPU | None):
        return False
    from bridge.engines.julia import backends

    return backends.is_asked_for(request)


def _only_in_julia(request: Request) -> str | None:
    if request.whole:
        return f"it has no way to run {request.whole.reason}"
    if isinstance(request.algorithm, JuliaAlgorithm):
        return f"{request.algorithm} is a Julia object"
    return None
