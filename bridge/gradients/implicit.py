"""The gradient of a steady state by the implicit function theorem.

From f(u, p) = 0, the gradient by p is -w' df/dp, where J' w is the loss's gradient by u. That holds
where the steady state is isolated. Where it is one of a family, as with a conserved total or the
end of an epidemic, it depends on the way there, and the caller must differentiate that.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bridge.engines.interface import Array
from bridge.graph import adjoints, derivatives, nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.model import Model

WORST_CONDITION = 1e11  # beyond it, Float64 leaves the gradient fewer than five digits
MOST_CHANGE = 0.01  # in log det J, over the Newton step from where the solve stopped


class Implicit:
    def __init__(self, model: Model, parameters: Sequence[int]) -> None:
        self.model, self.parameters, n = model, list(parameters), model.states
        self.rhs = model.outputs["rhs"]
        rows = derivatives.jacobian(self.rhs, nodes.variables("u", n))
        self.entries = {i * n + j: x for i, row in enumerate(rows) for j, x in row.items()}
        p = [nodes.variable("p", slot) for slot in parameters]
        self.pullback = adjoints.gradient(self.rhs, nodes.variables("weight", n), p)

    def _at(
        self, roots: Sequence[nodes.Node], u: Array, p: Array, t: Array, **more: Array
    ) -> Array:
        time = {"t": t[:, None], "hold": t[:, None], "direction": np.ones(1)}
        return evaluate(roots, {"u": u, "p": p, "data": self.model.data, **time, **more})

    def _jacobian(self, u: Array, p: Array, t: Array) -> Array:
        count, n = u.shape
        flat = np.zeros((count, n * n))
        flat[:, list(self.entries)] = self._at(list(self.entries.values()), u, p, t)
        return flat.reshape(count, n, n)

    def polished(self, u: Array, p: Array, t: Array) -> tuple[Array, Array]:
        """The states after a Newton step, and which of them are isolated."""
        first = self._jacobian(u, p, t)
        regular = _is_regular(first)
        first[~regular] = np.eye(u.shape[1])
        step = np.linalg.solve(first, self._at(self.rhs, u, p, t)[..., None])[..., 0]
        better = u - np.where(regular[:, None], step, 0)
        with np.errstate(all="ignore"):
            a, b = np.linalg.slogdet(first), np.linalg.slogdet(self._jacobian(better, p, t))
            same = (a.sign == b.sign) & (abs(a.logabsdet - b.logabsdet) < MOST_CHANGE)
        return better, regular & same

    def pull(self, u: Array, p: Array, t: Array, weights: Array) -> Array:
        """The gradient by p, at isolated steady states."""
        adjoint = np.linalg.solve(self._jacobian(u, p, t).mT, -weights[..., None])[..., 0]
        gradient = np.zeros(p.shape)
        gradient[:, self.parameters] = self._at(self.pullback, u, p, t, weight=adjoint)
        return gradient


def _is_regular(matrices: Array) -> Array:
    """Whatever the units of the equations and of the state."""
    with np.errstate(all="ignore"):
        for axis in (2, 1):
            matrices = matrices / abs(matrices).max(axis=axis, keepdims=True)
        sound = np.asarray(np.isfinite(matrices).all(axis=(1, 2)))
        condition = np.linalg.cond(np.where(sound[:, None, None], matrices, 0), 1)
    return sound & (condition < WORST_CONDITION)
