"""Settings that keep SciML's steppers from being silently wrong, as where f jumps.

The built-in engine has its own way, in `discontinuities`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bridge.engines.interface import Request
from bridge.graph import discontinuities
from bridge.problems.implicit_and_delay import DAEProblem

# How much too small an embedded error estimate can be, on a step across a jump in f.
UNDERESTIMATE = 1000
# FBDF's errors add up: at a reltol of 1e-3, to 90% over 400 e-folds, and at this to 1%.
LOOSEST_FOR_BDF = 1e-5


def guarded(request: Request) -> Request:
    options, model = request.options, request.model
    if not options.adaptive or request.noise:
        return request
    # A DAE gets DFBDF, which computes in the problem's own precision.
    dae = request.whole and isinstance(request.whole.prob, DAEProblem) and request.dtype == float
    if request.algorithm.method == "BDF" if request.algorithm else dae:
        options = replace(options, reltol=np.minimum(options.reltol, LOOSEST_FOR_BDF))
    jumps = "rhs" in model.outputs and discontinuities.unforeseen(model)
    return tightened(replace(request, options=options), UNDERESTIMATE if jumps else 1)


def tightened(request: Request, factor: int) -> Request:
    reltol = request.options.reltol
    floor = np.minimum(reltol, 8 * np.finfo(request.dtype).eps)
    options = replace(request.options, reltol=np.maximum(reltol / factor, floor))
    return replace(request, options=options)
