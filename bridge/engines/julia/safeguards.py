"""Settings that keep SciML's steppers from being silently wrong where f is not smooth or is late.

The built-in engine has its own ways, in `narrow` and `jumps`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bridge.engines.interface import Request
from bridge.graph import jumps, nodes

# How much too small an embedded error estimate can be, on a step across a jump in f.
UNDERESTIMATE = 1000
# While nothing happens, steps grow tenfold, and would soon leap over a forcing yet to come. So
# where f reads t, a span has at least this many.
FEWEST_FORCED_STEPS = 50


def guarded(request: Request) -> Request:
    options, model = request.options, request.model
    if not options.adaptive or request.noise:
        return request
    if jumps.unforeseen(model):
        floor = np.minimum(options.reltol, 8 * np.finfo(request.dtype).eps)
        options = replace(options, reltol=np.maximum(options.reltol / UNDERESTIMATE, floor))
    if options.span and nodes.variable("t") in nodes.ordered(model.outputs["rhs"]):
        longest = max(options.span / FEWEST_FORCED_STEPS, options.dtmin)
        options = replace(options, dtmax=min(options.dtmax, longest))
    return replace(request, options=options)
