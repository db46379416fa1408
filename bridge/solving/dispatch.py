"""Which engine runs."""

from __future__ import annotations

import os
from typing import Any

from bridge.engines.builtin import engine as builtin
from bridge.engines.interface import Request, Runner
from bridge.errors import BridgeValueError, describe


def choose(request: Request, trajectories: int, engine: Any) -> Runner:
    name = engine or os.environ.get("BRIDGE_ENGINE") or None
    if name not in (None, "builtin"):
        where = "engine" if engine else "BRIDGE_ENGINE"
        raise BridgeValueError(f"{where} must be 'builtin'; got {describe(name)}.")
    if reason := builtin.decline(request):
        raise BridgeValueError(f"The built-in engine cannot run this: {reason}.")
    return builtin.prepare(request, trajectories)
