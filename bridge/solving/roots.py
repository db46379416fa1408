"""Whether the flow ends where a solve has come to rest. It needs eigenvalues, so NumPy does it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bridge.engines.interface import Array
from bridge.graph import derivatives, nodes, sparsity
from bridge.graph.evaluate import evaluate
from bridge.graph.model import Model
from bridge.graph.shortcuts import without_shortcuts

EPS = float(np.finfo(float).eps)
FILTERS = 3  # each costs a solve, and lets `_distance` see rates that are nearer to rounding
# A root at 0 of multiplicity up to 3 leaves at most 2/3 of a component after a Newton step.
VANISHING = 0.7
# A component is a difference of equals if it is below this share of the terms that balance in it.
RESIDUE = 1e-9
ROUNDINGS = 30  # that a Newton step may make of the state's own
DEEPEST = 1e-15  # of abstol: a root below that is taken for the remnant of a decay
OWN_SHARE = 1e-4  # of a component below the default abstol, the distance that it may be off


class Linearised:
    """f and its Jacobian, in Float64, for many states at once."""

    def __init__(self, model: Model) -> None:
        self.model, self.rhs, n = model, model.outputs["rhs"], model.states
        smooth = without_shortcuts(self.rhs, derivatives.along)
        self.rows = rows = derivatives.jacobian(smooth, nodes.variables("u", n))
        self.entries = {i * n + j: x for i, row in enumerate(rows) for j, x in row.items()}

    def at(self, roots: Sequence[nodes.Node], u: Array, p: Array, t: Array, **more: Array) -> Array:
        time = {"t": t[:, None], "hold": t[:, None], "direction": np.ones(1)}
        return evaluate(roots, {"u": u, "p": p, "data": self.model.data, **time, **more})

    def jacobian(self, u: Array, p: Array, t: Array) -> Array:
        count, n = u.shape
        flat = np.zeros((n * n, count)).T
        flat[:, list(self.entries)] = self.at(list(self.entries.values()), u, p, t)
        return flat.reshape(count, n, n)

    @cached_property
    def blocks(self) -> list[Array]:
        """The sets of components that all depend on each other, which share out the eigenvalues."""
        return list(map(np.array, sparsity.components(self.rows)))


def doubts(
    f: Linearised, u0: Array, u: Array, p: Array, t: Array, abstol: Array, reltol: Array
) -> tuple[Array, Array, Array]:
    """Which states are not at a stable root, and the abstol that each component's size asks for.

    And which have a component that has yet to double: on a steep slope, Newton's step falls short.
    """
    rounding = float(np.finfo(u.dtype).eps)
    # With the trajectories running fastest, NumPy is several times as quick on few components.
    n, (u0, u, abstol) = u.shape[1], (np.asfortranarray(x, float) for x in (u0, u, abstol))
    allowed, ratio = abstol + reltol * abs(u), 4 * float(reltol.min()) ** (-1 / (FILTERS + 1))

    def linearised(u: Array) -> tuple[Array, Array, Array, Array]:
        matrix = np.nan_to_num(f.jacobian(u, p, t), posinf=0, neginf=0)
        fastest = np.sqrt(abs(matrix * matrix.mT).max(axis=(1, 2)))[:, None]
        # The slowest rate that rounding in the matrix does not hide.
        return matrix, _times(abs(matrix), abs(u)), ratio * EPS * fastest + 1e-36, fastest

    rate = np.asfortranarray(f.at(f.rhs, u, p, t))
    # What has never moved is not about to, however unstable it is: a species that is absent.
    awake = (rate != 0) | (u != u0)
    matrix, terms, shift, fastest = linearised(u)
    if (small := (u != 0) & (abs(u) <= allowed)).any():
        # A remnant would join a family of roots into one, which may be far away.
        step = _distance(matrix, shift, rate, np.minimum(allowed, OWN_SHARE * abs(u)))
        cleared = np.where(small & (abs(u + step) < VANISHING * abs(u)), 0, u)
        u = np.where(np.isfinite(f.at(f.rhs, cleared, p, t)).all(1, keepdims=True), cleared, u)
        rate, (matrix, terms, shift, fastest) = f.at(f.rhs, u, p, t), linearised(u)
    step = _distance(matrix, shift, rate, np.minimum(allowed, OWN_SHARE * abs(u)))
    root = abs(u + step)
    # The others' rounding may be all that moves one, like the imaginary part of a population.
    blur = rounding * np.fmin(terms / fastest, abs(u).max(axis=1, keepdims=True))
    blurred = (abs(u) < blur) & (root < ROUNDINGS * blur)
    # What a steady drift has added to a component must not hide that drift.
    hidden = shift * np.minimum(allowed, abstol + 2 * reltol * abs(u - rate * t[:, None]))
    far = ~(abs(step) <= allowed) & ~blurred
    far |= abs(rate) > 2 * _times(abs(matrix), allowed) + hidden
    diagonal = abs(matrix[:, range(n), range(n)])
    real = root * diagonal > RESIDUE * terms
    if not diagonal.all():  # A position counts only in the rate of its speed.
        real |= (diagonal == 0) & (abs(matrix) * root[:, None] > RESIDUE * terms[..., None]).any(1)
    real &= (root > np.minimum(DEEPEST * abstol, abs(u))) & ~blurred
    own = np.where(real & (abs(step) > 10 * OWN_SHARE * root), OWN_SHARE * root, np.inf)
    # From rest, what returns to 0 has no size but that of the others.
    largest = np.where(real, root, 0).max(axis=1, keepdims=True)
    returns = ~u0.any(axis=1, keepdims=True) & ~real & (largest > 0)
    own = np.where(returns, OWN_SHARE * largest, own)
    grows = _unstable(matrix * (awake[:, :, None] & awake[:, None]), f.blocks)
    early = far.any(axis=1) | (grows & ("mass" not in f.model.outputs))
    return early, own, np.asarray((real & (root > 2 * abs(u))).any(axis=1))


def _times(matrix: Array, vector: Array) -> Array:
    return np.asarray(np.einsum("kij,kj->ki", matrix, vector))


def _distance(matrix: Array, shift: Array, rate: Array, short: Array) -> Array:
    """The Newton step, without its part along conserved totals, where the matrix is singular.

    Rounding in f puts a large part there. A filter multiplies the part in a mode of decay rate r by
    r / (r + shift), and so keeps all that is faster than rounding. A `short` step needs none.
    """
    eye = np.eye(rate.shape[1])
    shifted, step = shift[:, :, None] * eye - matrix, np.empty_like(rate)
    rows = np.arange(len(rate))
    for _ in range(FILTERS + 1):
        try:
            step[rows] = np.linalg.solve(shifted, rate[..., None])[..., 0]
        except np.linalg.LinAlgError:
            singular = np.linalg.slogdet(shifted).sign == 0
            shifted[singular], rate = eye, np.where(singular[:, None], np.nan, rate)
            step[rows] = np.linalg.solve(shifted, rate[..., None])[..., 0]
        if not (long := np.asarray((abs(step) > short).any(axis=1))[rows]).any():
            break
        rows, shifted = rows[long], shifted[long]
        rate = -_times(matrix[rows], step[rows])
    return step


def _unstable(matrix: Array, blocks: Sequence[Array]) -> Array:
    found = np.zeros(len(matrix), bool)
    for block in blocks:
        part = matrix[:, block[:, None], block]
        own, sums = np.diagonal(part, 0, 1, 2), abs(part).sum(axis=1)
        # Gershgorin's discs by columns clear most kinetics, and are quicker than eigenvalues.
        doubt = (sums + own - abs(own) > 8 * EPS * sums).any(axis=1)
        unclear = np.flatnonzero(doubt & ~_hurwitz(part) if len(block) in (2, 3) else doubt)
        values = np.linalg.eigvals(part[unclear])
        rounding = 100 * len(block) * EPS * abs(values).max(axis=1)
        found[unclear] |= values.real.max(axis=1) > rounding
    return found


def _hurwitz(a: Array) -> Array:
    """Whether matrices of two or three rows are stable, by Routh and Hurwitz's conditions."""
    trace = np.einsum("kii->k", a)
    minors = (trace**2 - np.einsum("kij,kji->k", a, a)) / 2
    if a.shape[1] == 2:
        return np.asarray((trace < 0) & (minors > 0))
    det = np.einsum("ki,ki->k", a[:, 0], np.cross(a[:, 1], a[:, 2]))
    return np.asarray((trace < 0) & (det < 0) & (trace * minors < det))
