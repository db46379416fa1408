"""The matrix W = M / gamma - h J of a stiff step, and solutions of systems with it.

Where the state holds sensitivities, each direction has the state's own block on the diagonal, so
one factorisation serves all. Below that block are the second derivatives that couple them to it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.builtin import lu
from bridge.engines.builtin.lane import Lane, LaneFunction
from bridge.engines.builtin.language import (
    I32,
    Indices,
    Local,
    Value,
    Var,
    Vector,
    each,
    elementwise,
    indices,
    maximum,
    muladd,
    repeat,
    select,
    subroutine,
    when,
)
from bridge.engines.builtin.sparse_lu import MOST_UNROLLED, SparseLU, less_products
from bridge.graph import adjoints, derivatives, nodes, sparsity
from bridge.graph.model import Model
from bridge.graph.nodes import Node

Solve = Callable[[Vector], Local]

PIVOTING = 97  # a code that never leaves the engine: the trajectory needs rows to be exchanged
MOST_PIVOTED = 2000  # states; the matrix is then stored whole
# A pivot is bad by chance at a few sizes of step, and a shorter step mends it. Not so this often.
MOST_BAD_PIVOTS = 16


class Sparsity(NamedTuple):
    hubs: list[Node]  # see `sparsity.bordered`
    order: sparsity.Elimination


@lru_cache(maxsize=8)
def sparsity_of(model: Model) -> Sparsity | None:
    """None where the matrix is small or full, and best stored whole. May raise TooDense."""
    n = model.block
    if n <= lu.LARGEST_UNROLLED_LU:
        return None
    if _is_spectral(model):
        if n * n > sparsity.MOST_ENTRIES:
            raise sparsity.TooDense(sparsity.TOO_MANY)
        return None
    hubs, entries = sparsity.bordered(model.outputs["rhs"][:n])
    mass = [{k} for k in range(len(entries))]
    if "mass" in model.outputs:
        mass[:n] = sparsity.pattern(model.outputs["mass"][:n])
    entries = list(map(operator.or_, entries, mass))
    full = n > 50 and sum(map(len, entries)) > n * n / 2
    return None if full else Sparsity(hubs, sparsity.elimination(entries, mass))


def _is_spectral(model: Model) -> bool:
    """Whether it transforms about as many numbers as it has states, which fills the Jacobian."""
    sizes = (x.size for x in nodes.ordered(model.outputs["rhs"][: model.block]) if x.op == "fft")
    return 2 * max(sizes, default=0) >= model.block > lu.LARGEST_UNROLLED_LU


def _by_rows(lane: Lane, transposed: bool) -> Callable[..., Local]:
    """The Jacobian, from a loop over its rows, so that its code is no larger than f's."""
    n = lane.model.block
    rhs, u, du = lane.model.outputs["rhs"][:n], nodes.variables("u", n), nodes.variables("du", n)
    rates = dict(zip(u, du, strict=True))
    roots = derivatives.along(rhs, rates) if transposed else adjoints.gradient(rhs, du, u)
    row = lane.function("row", roots)

    def jacobian(u: Vector, t: Value, out: Local | None = None, **more: Local) -> Local:
        out, unit = out or Local("jacobian", lane.real, n * n), Local("unit", lane.real, n)
        for j in each(n, unroll=0):
            unit.set(0)
            unit[j] = 1
            found = row(u, t, du=unit, **more)
            with repeat(0, n, independent=True) as i:
                out[j * n + i] = found[i]
        return out

    return jacobian


def stored(model: Model) -> int:
    """The number of reals in the factors."""
    found = sparsity_of(model)
    return found.order.entries if found else model.block**2


def _jacobian(rhs: Sequence[Node], hubs: Sequence[Node]) -> list[derivatives.Tangent]:
    """With a further state z for each hub, and the equation 0 = hub - z."""
    u = nodes.variables("u", len(rhs) + len(hubs))
    if not hubs:
        return derivatives.jacobian(rhs, u)
    z = dict(zip(hubs, u[len(rhs) :], strict=True))
    new: dict[Node, Node] = {}
    for node in nodes.ordered(rhs):
        new[node] = nodes.rebuild(node, [z.get(arg) or new[arg] for arg in node.args])
    rows = derivatives.jacobian(
        [*(z.get(x) or new[x] for x in rhs), *(new[x] - z[x] for x in z)], u
    )
    back = {state: hub for hub, state in z.items()}
    found = [x for row in rows for x in row.values()]
    entries = iter(nodes.substitute(found, back))
    return [{j: next(entries) for j in row} for row in rows]


def finite_part(vector: Vector) -> Vector:
    """An infinite derivative, as of sqrt at 0, would freeze its component and show no error."""
    return elementwise(lambda x: select(x.finite(), x, 0), vector)


class StiffMatrix:
    """Sparse, unless the lane asks for `pivoting` or `sparsity_of` finds none.

    With `transposed`, it is the transpose of the state's own block.
    """

    def __init__(self, lane: Lane, transposed: bool = False) -> None:
        n, outputs = lane.model.block, lane.model.outputs
        self.lane, self.n, self.transposed = lane, n, transposed
        found = None if lane.pivoting else sparsity_of(lane.model)
        self.sparse = SparseLU(found.order.T if transposed else found.order) if found else None
        self.size = self.sparse.size if self.sparse else n * n
        self.bad_pivots = Var("bad_pivots", I32, 0)
        self.h, self.gamma = Var("factored_step", lane.real, 1), 1.0  # of the last factors
        u = nodes.variables("u", n)
        looped = (n == lane.size or transposed) and _is_spectral(lane.model)
        rows = [] if looped else _jacobian(outputs["rhs"][:n], found.hubs if found else [])
        entries = self._placed(rows)
        # After the factors come the couplings, row after row.
        below = [] if transposed else derivatives.jacobian(outputs["rhs"][n:], u)
        self.coupled, self.couple = below, subroutine("couple", self._couple)
        self.couplings = Indices([*accumulate(map(len, below), initial=self.size)])
        entries |= dict(enumerate((x for row in below for x in row.values()), self.size))
        self.size = self.couplings[len(below)]
        # Where each block begins among the unknowns, which include the hubs.
        stride = self.sparse.n if self.sparse else n
        self.starts = range(0, stride * (1 + len(below) // n), stride)
        if self.sparse:
            self.solvers = [self.sparse.solver(x) for x in (self.starts[:1], self.starts[1:]) if x]
        whole = partial(lane.function, "jacobian", [*entries.values()], sparse=(entries, self.size))
        self.jacobian = _by_rows(lane, transposed) if looped else whole()
        self.mass: LaneFunction | None = None
        if "mass" in outputs:
            entries = self._placed(derivatives.jacobian(outputs["mass"][:n], u))
            self.mass = lane.function("mass", outputs["mass"])
            self.mass_entries = lane.function("mass_entries", list(entries.values()))
        else:
            entries = self._placed({k: nodes.ONE} for k in range(n))
        self.mass_places = indices(list(entries)) if entries else None

    def _placed(self, rows: Iterable[derivatives.Tangent]) -> dict[int, Node]:
        entries = {(i, j): x for i, row in enumerate(rows) for j, x in row.items()}
        places = (at[::-1] for at in entries) if self.transposed else entries
        placed = self.sparse.places(places) if self.sparse else (i * self.n + j for i, j in places)
        return dict(zip(placed, entries.values(), strict=True))

    def load(self) -> None:
        self.bad_pivots.set(0)

    def finish(self) -> None:
        if self.sparse and self.n <= MOST_PIVOTED:
            with when(self.lane.code.eq(ReturnCode.Unstable) & (self.bad_pivots > 0)):
                self.lane.code.set(PIVOTING)

    def times_mass(self, vector: Vector) -> Vector:
        return self.mass(vector, self.lane.t) if self.mass else vector

    def factor(self, w: Local, h: Value, gamma: float, units: Vector | None) -> Solve:
        """`w` holds what `jacobian` gave, and is overwritten. See `Method.units`."""
        lane = self.lane
        self.h.set(h)
        self.gamma = gamma
        w.set(finite_part(w) * -h)
        mass = self.mass and self.mass_entries(lane.u, lane.t)
        for k in each(self.mass_places.size) if self.mass_places else ():
            at = self.mass_places[k]  # type: ignore[index]
            w[at] = muladd(mass[k], 1 / gamma, w[at]) if mass else w[at] + 1 / gamma
        if self.sparse:
            return self._in_order(self.sparse, w)
        solve = self._pivoted(w, units)
        return partial(self._by_blocks, solve, w) if self.coupled else solve

    def _by_blocks(self, solve: Solve, w: Local, side: Vector) -> Local:
        n, k = self.n, Local.of("k", self.lane.real, side)
        k.set(solve(k.part(0, n)), 0, n)
        self.couple(w, k, k)
        for block in each(1, k.size // n, unroll=1):
            found = solve(Vector(n, lambda i, block=block: k[block * n + i]))  # type: ignore[misc]
            k.set(found, block * n, n)
        return k

    def _couple(self, w: Local, side: Local, k: Local) -> None:
        """Take the first block, which `k` has solved, out of the equations of the others."""
        first, count = self.couplings[0], len(self.coupled)
        columns = Indices([j for row in self.coupled for j in row])
        rows = Indices([start + i for start in self.starts[1:] for i in range(self.n)])
        for i in each(count, unroll=count * (columns.size <= MOST_UNROLLED)):
            start, length = self.couplings[i], self.couplings[i + 1] - self.couplings[i]
            partners = partial(lambda at, m: [k[columns[at + m]]], start - first)
            found = less_products([side[rows[i]]], w, start, length, partners)
            side[rows[i]] = found[0]

    def _in_order(self, sparse: SparseLU, w: Local) -> Solve:
        lane, n = self.lane, self.n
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
            if n <= MOST_PIVOTED:
                often = self.bad_pivots > MOST_BAD_PIVOTS
                lane.code.set(select(often & lane.code.eq(0), ReturnCode.Unstable, lane.code))

        # All solves share it, so that it stays in the cache.
        known = Local("side", lane.real, self.starts.stop, loose=True)

        def solve(side: Vector) -> Local:
            k = Local("k", lane.real, known.size)
            if sparse.n == n:
                known.set(side, 0, known.size)
            else:
                known.set(0)
                for block, start in enumerate(self.starts):
                    known.set(side.part(block * n, n), start, n)
            self.solvers[0](w, known, k)
            if self.coupled:
                self.couple(w, known, k)
                self.solvers[1](w, known, k)
            if sparse.n == n:
                return k
            found = Local("k", lane.real, n * len(self.starts))
            for block, start in enumerate(self.starts):
                found.set(k.part(start, n), block * n, n)
            return found

        return solve

    def _pivoted(self, w: Local, units: Vector | None) -> Solve:
        real, n = self.lane.real, self.n
        if not units:
            solve = lu.solver(w, n)
            return lambda side: solve(Local.of("k", real, side))
        # Otherwise pivoting would drown a tiny component in the rounding errors of a large one.
        least = float(np.finfo(real).tiny) ** 0.5 * 10
        unit = Local.of("unit", real, elementwise(maximum, Vector(n, units.__getitem__), least))
        inverse = Local.of("per_unit", real, 1 / unit)
        for i in each(n, unroll=4):
            for j in each(n, unroll=4):
                w[i * n + j] *= unit[j] * inverse[i]
        scaled = lu.solver(w, n)
        return lambda side: Local.of("k", real, scaled(Local.of("k", real, side * inverse)) * unit)
