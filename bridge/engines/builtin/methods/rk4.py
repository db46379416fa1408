"""The classical method of order 4, with a cubic interpolant.

It has no embedded pair. As in SciML, adaptive steps control the interpolant's defect, at the two
points where that is largest: L. F. Shampine, "Solving ODEs and DDEs with residual control",
Applied Numerical Mathematics 52 (2005), 113-127.
"""

import math

from bridge.engines.builtin.methods.explicit import ExplicitRungeKutta, Tableau, hermite

WEIGHTS = [1 / 6, 1 / 3, 1 / 3, 1 / 6]
CUBIC = hermite(WEIGHTS)
EARLY, LATE = 0.5 - math.sqrt(3) / 6, 0.5 + math.sqrt(3) / 6


def _weights(linear: float, square: float, cube: float) -> list[float]:
    terms = zip([1, 0, 0, 0, 0], *CUBIC, strict=True)
    return [linear * a + square * b + cube * c for a, b, c in terms]


def _value(theta: float) -> list[float]:
    return _weights(theta, theta**2, theta**3)


def _slope(theta: float) -> list[float]:
    return _weights(1, 2 * theta, 3 * theta**2)


class RK4(ExplicitRungeKutta):
    order = error_order = 4
    tableau = Tableau(
        a=[[1 / 2], [0, 1 / 2], [0, 0, 1], WEIGHTS],
        checks=[_value(EARLY), [*_value(LATE), 0]],
        errors=[[*_slope(EARLY), -1, 0], [*_slope(LATE), 0, -1]],
        dense=CUBIC,
    )
