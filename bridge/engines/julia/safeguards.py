"""Settings that keep SciML's steppers from being silently wrong, as where f jumps.

The built-in engine has its own way, in `discontinuities`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bridge.engines.interface import Request
from bridge.errors import BridgeValueError
from bridge.graph import discontinuities, feedback, kinks
from bridge.problems.implicit_and_delay import DAEProblem

# How much too small an embedded error estimate can be, on a step across a jump in f.
UNDERESTIMATE = 1000
# FBDF's errors add up: at a reltol of 1e-3, to 90% over 400 e-folds, and at this to 1%.
LOOSEST_FOR_BDF = 1e-5
BDFS = ("BDF", "FBDF", "QNDF", "QNDF1", "QNDF2")


def guarded(request: Request) -> Request:
    options, model = request.options, request.model
    if not options.adaptive or request.noise:
        return request
    # A DAE gets DFBDF, which computes in the problem's own precision.
    dae = request.whole and isinstance(request.whole.prob, DAEProblem) and request.dtype == float
    method = request.algorithm and request.algorithm.method
    if method in BDFS if method else dae:
        options = replace(options, reltol=np.minimum(options.reltol, LOOSEST_FOR_BDF))
    jumps = "rhs" in model.outputs and discontinuities.unforeseen(model)
    if method == "ABDF2" and (jumps or _may_be_abrupt(request)):
        raise BridgeValueError(
            "SciML's ABDF2 does not start afresh at an event, a kink, a jump or a rate that "
            "saturates, and this model may have one. Use FBDF() or TRBDF2()."
        )
    return tightened(replace(request, options=options), UNDERESTIMATE if jumps else 1)


def _may_be_abrupt(request: Request) -> bool:
    model = request.model
    if request.whole or request.events or "next_stop" in model.outputs:
        return True
    return bool(kinks.edges(model) or feedback.read_finely(model.plain_rhs))


def tightened(request: Request, factor: int) -> Request:
    reltol = request.options.reltol
    floor = np.minimum(reltol, 8 * np.finfo(request.dtype).eps)
    options = replace(request.options, reltol=np.maximum(reltol / factor, floor))
    return replace(request, options=options)
