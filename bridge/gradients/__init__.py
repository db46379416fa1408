"""Gradients through solves.

`forward` solves for sensitivities alongside the state, on either engine, and `effects` gives their
jumps. `reverse` runs the built-in adjoint kernel. `implicit` differentiates a steady state. `loss`
traces the user's loss, and `solve` chooses among the modes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Gradient:
    """`u0` and `p` have the structures of the problem's own; in an ensemble, a row per trajectory.

    `retcodes` and `success` say how each solve ended, and the rest what ran.
    """

    u0: Any
    p: Any
    retcodes: Any
    success: Any
    mode: str
    engine: str
    device: str


def value_and_grad(
    loss: Callable[..., Any],
    prob: Any,
    alg: Any = None,
    ensemblealg: Any = None,
    *,
    mode: str | None = None,
    **keywords: Any,
) -> tuple[Any, Gradient]:
    """A loss of the solution, and its gradient by `u0` and `p`.

    Parameters
    ----------
    loss
        `loss(u, p)`, returning one real number. `u` is the saved states, (time, *state), or the
        steady state.
    prob, alg, ensemblealg, **keywords
        As in `solve`. With no `saveat`, the two end points are saved.
    mode : {"forward", "reverse"}, optional
        By default reverse where there are many inputs and it applies, and otherwise forward.

    Returns
    -------
    value : float, or an array with one for each trajectory
    grad : Gradient
    """
    from bridge.gradients.solve import differentiate

    return differentiate(loss, prob, alg, ensemblealg, mode, keywords)
