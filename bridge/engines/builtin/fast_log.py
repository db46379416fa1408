"""Logarithms and powers for step sizes.

The bits of a float are a piecewise linear logarithm, good to 6%. That is plenty for a step size,
costs an instruction or two, and is the same on every target.
"""

from __future__ import annotations

import math

import numpy as np

from bridge.engines.builtin.language import (
    Scalar,
    Type,
    Value,
    constant,
    maximum,
    minimum,
    muladd,
)


class FastLogs:
    """A log is held as a real from 1 to 2, whose fraction is the top of the number's bits."""

    def __init__(self, real: Type) -> None:
        self.real, self.integer = real, np.dtype(f"i{real.itemsize}")
        self.shift, self.bias = np.finfo(real).nexp, np.finfo(real).maxexp - 1

    def of(self, x: float) -> float:
        return 1 + (math.log2(x) + self.bias) / 2**self.shift

    def log(self, x: Scalar) -> Value:
        """Of the size of `x`. NaN counts as infinite."""
        one = self.real.type(1).view(self.integer).item()
        return ((x.bits_as(self.integer) >> self.shift) | one).bits_as(self.real)

    def product(self, factor: float, *powers: tuple[Scalar, float]) -> Value:
        """Twice the log of `factor` times the powers, each given as a log and an exponent.

        Doubled, it has no set bit that `number` would shift into the sign.
        """
        start = self.of(factor) - self.of(1) * sum(exponent for _, exponent in powers)
        total = constant(2 * start, self.real)
        for log, exponent in powers:
            total = muladd(log, 2 * exponent, total)
        return total

    def number(self, product: Scalar, *bounds: float) -> Value:
        """What a `product` stands for, between two bounds. Without them, it must be normal."""
        for bound, limited in zip(bounds, (maximum, minimum), strict=False):
            product = limited(product, 2 * self.of(bound))
        return (product.bits_as(self.integer) << self.shift).bits_as(self.real)


def fast_power(x: Scalar, exponent: float) -> Value:
    """For an exponent of at most 1/2 in size."""
    logs = FastLogs(x.type)
    return logs.number(logs.product(1, (logs.log(x), exponent)))
