"""Random variates: the seed, the trajectory's number and a counter fix each one.

The generator is Philox4x32-10, from J. K. Salmon and others, "Parallel random numbers: as easy as
1, 2, 3" (SC 2011).
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from bridge.engines.builtin.lane import Lane
from bridge.engines.builtin.language import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    Buffer,
    Local,
    Scalar,
    Value,
    Var,
    constant,
    each,
    loop,
    muladd,
    operation,
    polynomial,
    together,
    vector_of,
    when,
)
from bridge.engines.builtin.language.memory import Index
from bridge.engines.builtin.targets.vector_math import routine

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
LOW = 2**32 - 1
_TAYLOR = [(-1) ** (k // 2) / math.factorial(k) for k in range(13)]  # of cos and sin, in turn


def philox(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    """Four 32-bit words from four, under two keys held in 64 bits."""
    # The words stay in the low halves of 64 bits, so SIMD code never packs or unpacks them.
    a, b, c, d = (word.to(I64) for word in counter)
    for done in range(10):
        first, second = ((x & LOW) * m for x, m in zip((a, c), MULTIPLIERS, strict=True))
        k0, k1 = (k + done * step for k, step in zip(key, KEY_STEPS, strict=True))
        a, b, c, d = (second >> 32) ^ (b ^ k0), second, (first >> 32) ^ (d ^ k1), first
    return [word.to(I32) for word in (a, b, c, d)]


class Normals:
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.seed, self.numbers = Buffer("seed", I64, 1)[0], Buffer("numbers", I64, 1)
        self.low, self.high = Var("number_low", I32, 0), Var("number_high", I32, 0)

    def load(self) -> None:
        number = self.numbers[self.lane.index]
        self.low.set(number.to(I32))
        self.high.set((number >> 32).to(I32))

    def draw(self, count: int, first: Scalar, second: Scalar) -> Local:
        """At least `count` variates for a pair of counters."""
        blocks = math.ceil(count / 4)
        out = Local("normals", self.lane.real, 4 * blocks)
        for block in each(blocks, unroll=1):
            self._block(out, block, [first.get(), second.get(), self.low.get(), self.high.get()])
        return out

    def _block(self, out: Local, block: Index, counter: list[Value]) -> None:
        key = self.seed & LOW, (self.seed >> 32) + constant(block, I32).to(I64)
        words = philox(counter, key)
        # Box and Muller, in Float32 for both precisions: one seed is one path, out to 6.6 sigma.
        uniforms = [[muladd((word >> 1).to(F32), 2.0**-31, 2.0**-32)] for word in words[::2]]
        for pair, log in zip((0, 2), together("log", uniforms), strict=True):
            radius = operation("sqrt", abs(2 * log))
            # An angle in the right half plane, and the bit that the radius left over for the side.
            angle = words[pair + 1].to(F32) * (math.pi * 2.0**-32)
            square = angle * angle
            cosine = polynomial(square, _TAYLOR[::2]).bits_as(I32)
            across = (cosine ^ (words[pair] << 31)).bits_as(F32)
            for offset, wave in enumerate((across, angle * polynomial(square, _TAYLOR[1::2]))):
                out[4 * block + (pair + offset)] = (radius * wave).to(out.type)


class Stream(Normals):
    """One trajectory's Float64 variates, in order, for steps that cost less than Philox does.

    It is xoshiro256+ (Blackman and Vigna, ACM TOMS 47, 2021), started from Philox.
    """

    def __init__(self, lane: Lane) -> None:
        super().__init__(lane)
        self.state, self.ahead = Local("stream", I64, 4), Var("ahead", F64, 1)
        self.state.set(1)

    def load(self) -> None:
        super().load()
        for block in range(2):
            counter = [constant(block, I32), constant(0, I32), self.low.get(), self.high.get()]
            words = [x.to(I64) for x in philox(counter, (self.seed & LOW, self.seed >> 32))]
            for k in range(2):
                self.state[2 * block + k] = (words[2 * k] << 32) | (words[2 * k + 1] & LOW)
        self.exponential()

    def uniform(self) -> Value:
        """Strictly between 0 and 1."""
        a, b, c, d = self.state.entries(range(4))
        bits, c, d = (a >> 12) + (d >> 12), c ^ a, d ^ b  # in C, the whole sum could overflow
        self.state.set(vector_of(a ^ d, b ^ c, c ^ (b << 17), (d << 45) | (d >> 19)))
        return (bits | (1023 << 52 | 1)).bits_as(F64) - 1

    def exponential(self) -> Value:
        """It is drawn a call ahead and in line, which hides the logarithm's latency."""
        drawn = self.ahead.get()
        self.ahead.set(-routine("log")(self.uniform()))
        return drawn

    def poisson(self, mean: Value) -> Value:
        """By inversion, or from 10 on by transformed rejection (Hormann, Insur. Math. 12, 1993)."""
        k, wanted = Var("events", F64, 0), Var("wanted", BOOL, mean >= 10)
        with when((mean > 0) & ~wanted):
            left, mass = Var("left", F64, self.uniform()), Var("mass", F64, operation("exp", -mean))
            with loop(lambda: (left > mass) & (mass > 0)):
                left.set(left - mass)
                k.set(k + 1)
                mass.set(mass * (mean / k))
        with loop(wanted.get):
            b = 0.931 + 2.53 * operation("sqrt", mean)
            a, u, v = 0.02483 * b - 0.059, self.uniform() - 0.5, self.uniform()
            edge = 0.5 - abs(u)
            k.set(operation("floor", (2 * a / edge + b) * u + mean + 0.43))
            wanted.set((edge < 0.07) | (v > 0.9277 - 3.6224 / (b - 2)))
            with when(wanted & (k >= 0) & ((edge >= 0.013) | (v <= edge))):
                hat = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
                height, log_mean = together("log", [[hat], [mean]])
                wanted.set(height > k * log_mean - mean - operation("lgamma", k + 1))
        return k.get()
