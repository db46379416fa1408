"""Settings that keep SciML's steppers from being silently wrong, as where f jumps.

The built-in engine has its own way, in `discontinuities`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bridge.engines.interface import Request
from bridge.graph import discontinuities

# How much too small an embedded error estimate can be, on a step across a jump in f.
UNDERESTIMATE = 1000
# FBDF's errors add up: at a reltol of 1e-3, to 90% over 400 e-folds, and at this to 1%.
LOOSEST_FOR_BDF = 1e-5


def guarded(request: Request) -> Request:
    options, model = request.options, request.model
    if not options.adaptive or request.noise or "rhs" not in model.outputs:
        return request
    if request.algorithm and request.algorithm.method == "BDF":
        options = replace(options, reltol=np.minimum(options.reltol, LOOSEST_FOR_BDF))
    if discontinuities.unforeseen(model):
        floor = np.minimum(options.reltol, 8 * np.finfo(request.dtype).eps)
        options = replace(options, reltol=np.maximum(options.reltol / UNDERESTIMATE, floor))
    return replace(request, options=options)
