"""Dormand and Prince's pair of orders 5 and 4, with Shampine's interpolant of order 4.

E. Hairer, S. P. Norsett and G. Wanner, Solving Ordinary Differential Equations I, II.5 and II.6.
"""

from bridge.engines.builtin.methods.explicit import ExplicitRungeKutta, Tableau, hermite

WEIGHTS = [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]
BUMP = [
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
]


class DP5(ExplicitRungeKutta):
    order = error_order = 5
    tableau = Tableau(
        a=[
            [1 / 5],
            [3 / 40, 9 / 40],
            [44 / 45, -56 / 15, 32 / 9],
            [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
            [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
            WEIGHTS,
        ],
        errors=[[71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]],
        dense=hermite(WEIGHTS, BUMP),
    )
