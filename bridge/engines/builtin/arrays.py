"""Matrix products and Fourier transforms, in the kernel language. Arrays are flat and row-major.

Inner loops run over consecutive entries, so that a lone trajectory fills the vector units.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from bridge.engines.builtin.language import (
    I32,
    Local,
    Type,
    Value,
    Var,
    Vector,
    each,
    muladd,
    repeat,
    select,
)
from bridge.engines.builtin.language.memory import Index

Pair = tuple[Value, Value]  # a complex number
# Independent sums hide the latency of each multiply-add. A block of a matrix fits the registers.
SUMS_AT_ONCE, BLOCK = 8, 16


def _blocks(count: int, size: int) -> Iterator[list[Index]]:
    """`range(count)`, so many at a time."""
    for block in each(count // size, unroll=1):
        yield [block * size + offset for offset in range(size)]
    if count % size:
        yield list(range(count - count % size, count))


def product(real: Type, a: Vector, b: Vector, m: int, k: int, n: int) -> Local:
    """The m by k matrix `a` times the k by n matrix `b`. Each sum is taken in order."""
    out = Local("product", real, m * n)
    if n < BLOCK:
        for j in each(n, unroll=1):
            for rows in _blocks(m, SUMS_AT_ONCE):
                sums = [Var("sum", real, 0) for _ in rows]
                for step in each(k, unroll=4):
                    factor = b[step * n + j]
                    for total, i in zip(sums, rows, strict=True):
                        total.set(muladd(a[i * k + step], factor, total))
                for total, i in zip(sums, rows, strict=True):
                    out[i * n + j] = total
        return out
    out.set(0)
    add_product(out, 0, a, b, m, k, n)
    return out


def add_product(out: Local, place: int, a: Vector, b: Vector, m: int, k: int, n: int) -> None:
    """Onto the entries of `out` from `place` on."""
    for rows in _blocks(m, 4 if k > BLOCK // 2 else 2):
        for steps in _blocks(k, BLOCK // max(len(rows), 2)):
            block = [[a[i * k + step] for step in steps] for i in rows]
            sources, targets = [step * n for step in steps], [i * n + place for i in rows]
            with repeat(0, n, independent=True) as j:
                column = [b[j + start] for start in sources]
                for start, row in zip(targets, block, strict=True):
                    entry = out[j + start]
                    for x, y in zip(row, column, strict=True):
                        entry = muladd(x, y, entry)
                    out[j + start] = entry


def _times(a: Pair, b: Pair) -> Pair:
    return muladd(a[0], b[0], -(a[1] * b[1])), muladd(a[0], b[1], a[1] * b[0])


def _both(a: Pair, b: Pair) -> tuple[Pair, Pair]:
    return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])


def _radices(n: int) -> Iterator[int]:
    for radix in (4, *range(2, n + 1)):
        while n % radix == 0:
            yield radix
            n //= radix


def _butterfly(
    given: Callable[[Index], Pair], root: Callable[[Index], Pair], radix: int, sign: int
) -> Iterator[tuple[Index, Pair]]:
    """The entries of one short transform, with their indices."""
    if radix == 2:
        yield from enumerate(_both(given(0), given(1)))
    elif radix == 4:
        (a, b), (c, d) = _both(given(0), given(2)), _both(given(1), given(3))
        even, odd = _both(a, c), _both(b, (-d[1], d[0]))[::sign]
        yield from enumerate((even[0], odd[0], even[1], odd[1]))
    else:
        for j in each(radix, unroll=5):
            total = [Var("sum", part.type, part) for part in given(0)]
            power = Var("power", I32, 0, uniform=True)
            for i in each(1, radix, unroll=4):
                power.set(select(power + j < radix, power + j, power + j - radix))
                for part, term in zip(total, _times(given(i), root(power)), strict=True):
                    part.set(part + term)
            yield j, (total[0].get(), total[1].get())


def fft(real: Type, x: Vector, roots: Vector, m: int, n: int, k: int, sign: int) -> Vector:
    """By Stockham's passes, which need no reordering. They keep the imaginary parts apart."""
    count = m * n * k

    def root(power: Index) -> Pair:
        return roots[2 * power], roots[2 * power + 1] * sign

    def one_pass(old: Local | None, new: Local, radix: int, done: int) -> None:
        stride, groups, apart = done * k, n // (done * radix), n * k // radix

        def given(j: Index) -> Pair:
            at = q + (source + j * apart)
            return (old[at], old[at + count]) if old else (x[2 * at], x[2 * at + 1])

        for batch in each(m, unroll=1):
            for group in each(groups, unroll=1):
                source, target = (batch * (n * k) + group * (stride * r) for r in (1, radix))
                with repeat(0, stride, independent=radix % 2 == 0) as q:
                    for j, y in _butterfly(given, lambda j: root(j * (n // radix)), radix, sign):
                        at, plain = q + (target + j * stride), groups == 1 or j == 0
                        new[at], new[at + count] = y if plain else _times(y, root(j * group * done))

    new, old, done = Local("fft", real, 2 * count), Local("fft", real, 2 * count), 1
    for radix in _radices(n):
        one_pass(old if done > 1 else None, new, radix, done)
        old, new, done = new, old, done * radix
    return Vector(2 * count, lambda at: old[(at >> 1) + (at & 1) * count])
