"""Holding a component at zero where its equation does not let it fall below, or leave at all.

L. F. Shampine, S. Thompson, J. A. Kierzenka and G. D. Byrne, "Non-negative solutions of ODEs"
(2005), does the former for the components that a user names.
"""

from __future__ import annotations

import operator

import numpy as np

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    Indices,
    Local,
    Value,
    Var,
    Vector,
    among,
    constant,
    each,
    elementwise,
    indices,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from bridge.engines.builtin.methods.base import Method, Trial
from bridge.engines.interface import Array
from bridge.graph import feedback
from bridge.graph.model import Model

# Pivoting leaks rounding errors into a component that is 0: this many, of the largest component.
MOST_LEAKED = 1e3
DEEPEST_DIP = 8  # of an interpolant between two values that are not negative, in tolerances
# In a large network, one odd rate law can hide from the signs that all others stay positive.
HARMLESS_DIP = 0.1


def clamped(method: Method) -> list[int]:
    """The components that a stage takes for 0 if they dip below it, as f would be NaN there."""
    return feedback.under_roots(method.lane.model.plain_rhs) if method.knows_slope else []


def hold_zeros(method: Method, trial: Trial, t_new: Value, estimate: Local) -> None:
    """Put the components that have strayed back on zero, and count the distance as an error."""
    lane, zero = method.lane, constant(0, method.lane.real)
    leaks, kept = method.exchanges_rows and method.knows_slope, feedback.undrainable(lane.model)
    if not (leaks or kept):
        return

    def strayed(old: Value, new: Value) -> Value:
        fell = (old >= 0) & (new < 0)
        return fell | (old.eq(0) & (new > 0) & (new < leak)) if leaks else fell

    def rests(shift: Value, rate: Value) -> Value:
        return select(select(shift < 0, rate, -rate) * lane.direction >= 0, shift, 0)

    suspect = elementwise(strayed, lane.u, trial.u)
    if not method.knows_slope:
        suspect = elementwise(operator.and_, suspect, among(kept, lane.size))
    n = lane.model.block  # Sensitivities have no sign to keep.
    end, start = trial.u.part(0, n), lane.u.part(0, n)
    low = end.reduce(minimum, zero) < 0
    if leaks:
        low |= abs(start).reduce(minimum, constant(1, lane.real)).eq(0)
    with when(low, rare=True):
        if leaks:
            leak = abs(end).reduce(maximum, zero) * (MOST_LEAKED * np.finfo(lane.real).eps)
        held = Local.of("held", lane.real, elementwise(select, suspect, trial.u, 0))
        held.set(0, n, lane.size - n)
        doubt = Var("doubt", BOOL, held.any())
        # One that is free to move may take others with it.
        with loop(doubt.get):
            state = Local.of("y", lane.real, trial.u - held)
            if method.clamped:  # A root would magnify what is left of a sensitivity without bound.
                faint = abs(state) * method.weights(abs(state))
                for k in each(lane.size - n):
                    gone = held[indices(np.arange(lane.size) % n)[k]].ne(0) & (faint[k + n] < 1)
                    state[k + n] = select(gone, 0, state[k + n])
            slope = lane.f(state, t_new)
            lane.evaluations.increase()
            rates: Vector = slope
            if method.matrix and method.matrix.mass:  # for its sign
                rates *= method.matrix.times_mass(Vector(lane.size, lambda _: zero + 1))
            still = Local.of("still", lane.real, elementwise(rests, held, rates))
            freed = elementwise(lambda x, y: x.ne(0) & y.eq(0), held, still).any()
            held.set(still)
            doubt.set(freed & held.any())
            with when(~freed):
                estimate.set(elementwise(maximum, abs(held), abs(estimate)))
                trial.u.set(state)
                trial.slope.set(slope)
        if method.clamped:
            # Where one is truly below zero, the equation itself must say whether it can be.
            slots = Indices(method.clamped)
            with when(Vector(slots.size, lambda k: trial.u[slots[k]] < 0).any()):
                slope = lane.f(trial.u, t_new)
                lane.evaluations.increase()
                estimate.set(abs(estimate) + abs(slope - trial.slope) * abs(t_new - lane.t))
                trial.slope.set(slope)


def dip_depths(model: Model) -> Array:
    """For each component, how many tolerances below zero an interpolated value is taken for 0."""
    depths = np.zeros(model.states)
    if not {"mass", "noise"} & model.outputs.keys():
        kept = feedback.kept_positive(model.plain_rhs)
        depths[:] = HARMLESS_DIP * bool(kept)
        depths[kept] = DEEPEST_DIP
    return depths


def deepest_dips(lane: Lane, weight: Vector) -> Vector | None:
    """The same in the state's units, from the weights of a step's errors."""
    if not (depths := dip_depths(lane.model)).any():
        return None
    held = Local("dip", lane.real, lane.size, uniform=True)
    held.set(HARMLESS_DIP)
    kept = Indices(np.flatnonzero(depths == DEEPEST_DIP))
    for k in each(kept.size):
        held[kept[k]] = DEEPEST_DIP
    return held / weight
