"""Settings that keep SciML's steppers from being silently wrong where f jumps.

The built-in engine has its own way, in `discontinuities`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bridge.engines.interface import Request
from bridge.graph import discontinuities

# How much too small an embedded error estimate can be, on a step across a jump in f.
UNDERESTIMATE = 1000


def guarded(request: Request) -> Request:
    options, model = request.options, request.model
    if not options.adaptive or request.noise or "rhs" not in model.outputs:
        return request
    if discontinuities.unforeseen(model):
        floor = np.minimum(options.reltol, 8 * np.finfo(request.dtype).eps)
        options = replace(options, reltol=np.maximum(options.reltol / UNDERESTIMATE, floor))
    return replace(request, options=options)
