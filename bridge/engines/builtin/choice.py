"""Which method runs where none is named."""

from __future__ import annotations

import math
from functools import lru_cache

from bridge.engines.builtin import stiff_matrix
from bridge.engines.interface import Request
from bridge.graph.discontinuities import unforeseen
from bridge.graph.model import Model

# The tolerances below which a higher order is the quicker, on Lorenz, Kepler and Pleiades.
HIGH_ORDERS = ((1e-11, "Vern9"), (1e-8, "Vern7"))
# BDF takes five times the steps of Rodas5P for half the factorisations. That pays on meshes where
# one costs this many evaluations and substitutions.
DEAR_FACTORS = 15
# For sensitivities it needs fewer substitutions, and more sums of vectors. On reaction networks
# that pays from this tolerance down, with factors of so many entries for each state, and in all.
TIGHT, FILLED, LARGE_FACTORS = 1e-6, 10, 1000
# A long, lone state takes its sums in vectors, but not its substitutions. On meshes in one
# dimension, BDF is then quicker from this many states and this tolerance on.
LONG, MODEST = 2000, 1e-5
STIFF_STEPS = 100  # of a typical stiff solve
CHEAPEST_STIFF_SOLVE = 250  # in explicit steps; that of a few states


def first_method(request: Request) -> str:
    if request.algorithm:
        return request.algorithm.method
    if request.noise:
        return "SRIW1"
    if "mass" in request.model.outputs:
        return "BDF" if _suits_bdf(request) else "Rodas5P"
    options = request.options
    # A high order gains nothing where events or the user keep the steps short.
    if options.adaptive and options.dtmax == math.inf and not (request.events or request.keep):
        reltol = options.reltol.max()
        orders = HIGH_ORDERS if options.high_orders else ()
        return next((name for most, name in orders if reltol <= most), "Tsit5")
    return "Tsit5"


def stiff_method(request: Request) -> str:
    """For a trajectory that the first method has found stiff. May raise TooDense."""
    return "BDF" if _suits_bdf(request) else "Switching"


def stiff_solve(model: Model) -> int:
    """What a stiff solve costs, in explicit steps."""
    factoring, stage = _costs(model)
    explicit = 6 * (model.cost + 8 * model.states)
    return STIFF_STEPS * (factoring + 9 * (stage + 10 * model.states)) // explicit


def _suits_bdf(request: Request) -> bool:
    """After each event it would start afresh, and at a jump in f its equation may have no root."""
    able = request.options.adaptive and not request.events
    reltol = request.options.reltol.max()
    long = request.alone and request.model.block >= LONG and reltol <= MODEST
    return able and _dear_and_smooth(request.model, reltol <= TIGHT, long)


@lru_cache(maxsize=8)  # It walks the graph, and a solve asks several times.
def _dear_and_smooth(model: Model, tight: bool, long: bool) -> bool:
    factoring, stage = _costs(model)
    filled = stiff_matrix.stored(model) > max(FILLED * model.block, LARGE_FACTORS)
    dear = factoring > DEAR_FACTORS * stage or (tight and filled and model.block < model.states)
    return (dear or long) and not unforeseen(model)


def _costs(model: Model) -> tuple[int, int]:
    """In multiply-adds: a factorisation, and an evaluation of f with a substitution."""
    found = stiff_matrix.sparsity_of(model)
    factoring = found.order.operations if found else model.states**3 // 3
    return factoring, model.cost + stiff_matrix.stored(model)
