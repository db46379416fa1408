"""Gradients through solves.

`reverse` runs the built-in adjoint kernel, and `implicit` differentiates a steady state. `loss`
traces the user's loss, and `solve` chooses among these and `sensitivities.forward`.
"""

from __future__ import annotations

from dataclasses import dataclass

from bridge.codes import ReturnCode
from bridge.structure.arrays import Array, Structured


@dataclass(frozen=True)
class Gradient:
    """`u0` and `p` have the structures of the problem's own; in an ensemble, a row per trajectory.

    `retcodes` and `success` say how each solve ended, and the rest what ran.
    """

    u0: Structured
    p: Structured
    retcodes: ReturnCode | Array
    success: bool | Array
    mode: str
    engine: str
    device: str
