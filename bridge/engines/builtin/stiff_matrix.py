"""The matrix W = M / gamma - h J of a stiff step, and solutions of systems with it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin import lu
from bridge.engines.builtin.lane import Lane, LaneFunction
from bridge.engines.builtin.language import (
    I32,
    Local,
    Value,
    Var,
    Vector,
    each,
    elementwise,
    indices,
    maximum,
    muladd,
    select,
    when,
)
from bridge.engines.builtin.sparse_lu import SparseLU
from bridge.graph import derivatives, nodes, sparsity
from bridge.graph.model import Model

Solve = Callable[[Vector], Local]

PIVOTING = 97  # a code that never leaves the engine: the trajectory needs rows to be exchanged
MOST_PIVOTED = 2000  # states; the matrix is then stored whole
# A pivot is bad by chance at a few sizes of step, and a shorter step mends it. Not so this often.
MOST_BAD_PIVOTS = 16


@lru_cache(maxsize=8)
def elimination(model: Model) -> sparsity.Elimination | None:
    """None where the matrix is small or full, and best stored whole. May raise TooDense."""
    n = model.states
    if n <= lu.LARGEST_UNROLLED_LU:
        return None
    mass = [{k} for k in range(n)]
    if "mass" in model.outputs:
        mass = sparsity.pattern(model.outputs["mass"], "u")
    entries = list(map(operator.or_, sparsity.pattern(model.outputs["rhs"], "u"), mass))
    full = n > 50 and sum(map(len, entries)) > n * n / 2
    return None if full else sparsity.elimination(entries, mass)


def stored(model: Model) -> int:
    """The number of reals in the factors."""
    order = elimination(model)
    return order.entries if order else model.states**2


def finite_part(vector: Vector) -> Vector:
    """An infinite derivative, as of sqrt at 0, would freeze its component and show no error."""
    return elementwise(lambda x: select(x.finite(), x, 0), vector)


class StiffMatrix:
    """Sparse, unless the lane asks for `pivoting` or there is no `elimination`."""

    def __init__(self, lane: Lane) -> None:
        self.lane, n, outputs = lane, lane.size, lane.model.outputs
        order = None if lane.pivoting else elimination(lane.model)
        self.sparse = order and SparseLU(order)
        self.size = self.sparse.size if self.sparse else n * n
        self.bad_pivots = Var("bad_pivots", I32, 0)
        u = nodes.variables("u", n)
        rows = derivatives.jacobian(outputs["rhs"], [*u, nodes.variable("t")])
        rates = [row.get(n, nodes.ZERO) for row in rows]
        self.rate = lane.function("rate", rates) if any(n in row for row in rows) else None
        entries = self._placed({j: x for j, x in row.items() if j < n} for row in rows)
        self.jacobian = lane.function("jacobian", [*entries.values()], sparse=(entries, self.size))
        self.mass: LaneFunction | None = None
        if "mass" in outputs:
            entries = self._placed(derivatives.jacobian(outputs["mass"], u))
            self.mass = lane.function("mass", outputs["mass"])
            self.mass_entries = lane.function("mass_entries", list(entries.values()))
        else:
            entries = self._placed({k: nodes.ONE} for k in range(n))
        self.mass_places = indices(list(entries)) if entries else None

    def _placed(self, rows: Iterable[derivatives.Tangent]) -> dict[int, nodes.Node]:
        found: dict[int, nodes.Node] = {}
        for i, row in enumerate(rows):
            whole = (i * self.lane.size + j for j in row)
            places = self.sparse.places(i, row) if self.sparse else whole
            found.update(zip(places, row.values(), strict=True))
        return found

    def load(self) -> None:
        self.bad_pivots.set(0)

    def finish(self) -> None:
        if self.sparse and self.lane.size <= MOST_PIVOTED:
            with when(self.lane.code.eq(ReturnCode.Unstable) & (self.bad_pivots > 0)):
                self.lane.code.set(PIVOTING)

    def times_mass(self, vector: Vector) -> Vector:
        return self.mass(vector, self.lane.t) if self.mass else vector

    def factor(self, w: Local, h: Value, gamma: float, units: Vector | None) -> Solve:
        """`w` holds what `jacobian` gave, and is overwritten. See `Method.units`."""
        lane = self.lane
        w.set(finite_part(w) * -h)
        mass = self.mass and self.mass_entries(lane.u, lane.t)
        for k in each(self.mass_places.size) if self.mass_places else ():
            at = self.mass_places[k]  # type: ignore[index]
            w[at] = muladd(mass[k], 1 / gamma, w[at]) if mass else w[at] + 1 / gamma
        return self._in_order(self.sparse, w) if self.sparse else self._pivoted(w, units)

    def _in_order(self, sparse: SparseLU, w: Local) -> Solve:
        lane = self.lane
        given = Local.of("diagonal", lane.real, abs(sparse.pivots(w)))
        sparse.factor(w)
        # A small pivot shows in the growth of a later one, whatever the units of the states.
        least = float(np.finfo(lane.real).eps) ** 0.5
        shares = abs(sparse.pivots(w)) * given
        bad = elementwise(lambda x: ~((x >= least) & x.finite()), shares).any()
        # NaN makes the step fail, and a shorter one has a stronger diagonal.
        w[sparse.pivot[0]] = select(bad, np.nan, w[sparse.pivot[0]])
        with when(bad, rare=True):
            self.bad_pivots.increase()
            if lane.size <= MOST_PIVOTED:
                often = self.bad_pivots > MOST_BAD_PIVOTS
                lane.code.set(select(often & lane.code.eq(0), ReturnCode.Unstable, lane.code))

        def solve(side: Vector) -> Local:
            known = side if isinstance(side, Local) else Local.of("side", lane.real, side)
            sparse.solve(w, known, k := Local("k", lane.real, lane.size))
            return k

        return solve

    def _pivoted(self, w: Local, units: Vector | None) -> Solve:
        real, n = self.lane.real, self.lane.size
        if not units:
            solve = lu.solver(w, n)
            return lambda side: solve(Local.of("k", real, side))
        # Otherwise pivoting would drown a tiny component in the rounding errors of a large one.
        least = float(np.finfo(real).tiny) ** 0.5 * 10
        unit = Local.of("unit", real, elementwise(maximum, units, least))
        inverse = Local.of("per_unit", real, 1 / unit)
        for i in each(n, unroll=4):
            for j in each(n, unroll=4):
                w[i * n + j] *= unit[j] * inverse[i]
        scaled = lu.solver(w, n)
        return lambda side: Local.of("k", real, scaled(Local.of("k", real, side * inverse)) * unit)
