"""The gradient of a steady state by the implicit function theorem.

From f(u, p) = 0, the gradient by p is -w' df/dp, where J' w is the loss's gradient by u. That holds
where the steady state is isolated. Where it is one of a family, as with a conserved total or the
end of an epidemic, it depends on the way there, and the caller must differentiate that.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bridge.engines.interface import Array
from bridge.graph import adjoints, nodes
from bridge.graph.model import Model
from bridge.solving.roots import Linearised

WORST_CONDITION = 1e11  # beyond it, Float64 leaves the gradient fewer than five digits
MOST_CHANGE = 0.01  # in log det J, over the Newton step from where the solve stopped


class Implicit(Linearised):
    def __init__(self, model: Model, parameters: Sequence[int]) -> None:
        super().__init__(model)
        self.parameters = list(parameters)
        p = [nodes.variable("p", slot) for slot in parameters]
        self.pullback = adjoints.gradient(self.rhs, nodes.variables("weight", model.states), p)

    def polished(self, u: Array, p: Array, t: Array) -> tuple[Array, Array]:
        """The states after a Newton step, and which of them are isolated."""
        first = self.jacobian(u, p, t)
        regular = _is_regular(first)
        first[~regular] = np.eye(u.shape[1])
        step = np.linalg.solve(first, self.at(self.rhs, u, p, t)[..., None])[..., 0]
        better = u - np.where(regular[:, None], step, 0)
        with np.errstate(all="ignore"):
            a, b = np.linalg.slogdet(first), np.linalg.slogdet(self.jacobian(better, p, t))
            same = (a.sign == b.sign) & (abs(a.logabsdet - b.logabsdet) < MOST_CHANGE)
        return better, regular & same

    def pull(self, u: Array, p: Array, t: Array, weights: Array) -> Array:
        """The gradient by p, at isolated steady states."""
        adjoint = np.linalg.solve(self.jacobian(u, p, t).mT, -weights[..., None])[..., 0]
        gradient = np.zeros(p.shape)
        gradient[:, self.parameters] = self.at(self.pullback, u, p, t, weight=adjoint)
        return gradient


def _is_regular(matrices: Array) -> Array:
    """Whatever the units of the equations and of the state."""
    with np.errstate(all="ignore"):
        for axis in (2, 1):
            matrices = matrices / abs(matrices).max(axis=axis, keepdims=True)
        sound = np.asarray(np.isfinite(matrices).all(axis=(1, 2)))
        condition = np.linalg.cond(np.where(sound[:, None, None], matrices, 0), 1)
    return sound & (condition < WORST_CONDITION)
