"""Scalars and the operations on them. Types never convert by themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bridge.engines.builtin.language.ir import BOOL, I32, Let, Type, builder

COMPARISONS = ("lt", "le", "eq", "ne")


def _forward(op: str) -> Callable[[Scalar, Operand], Value]:
    return lambda a, b: operation(op, a, b) if isinstance(b, _OPERANDS) else NotImplemented


def _reflected(op: str) -> Callable[[Scalar, Operand], Value]:
    return lambda a, b: operation(op, b, a)


class Scalar:
    """Anything that arithmetic can read: a Value, or a Var as it stands at that moment."""

    __array_ufunc__ = None
    type: Type

    def get(self) -> Value:
        raise NotImplementedError

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")
    __and__, __or__, __xor__ = _forward("and"), _forward("or"), _forward("xor")
    __lshift__, __rshift__ = _forward("shl"), _forward("shr")  # >> fills with zeros
    __lt__, __gt__ = _forward("lt"), _reflected("lt")
    __le__, __ge__ = _forward("le"), _reflected("le")
    eq, ne = _forward("eq"), _forward("ne")

    def __neg__(self) -> Value:
        return operation("neg", self)

    def __abs__(self) -> Value:
        return operation("abs", self)

    def __invert__(self) -> Value:
        return operation("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known yet: branch on it with when() or select()")

    def to(self, type: Type) -> Value:
        """The same number in another type; reals truncate to integers."""
        if self.type == BOOL:
            return select(self, constant(1, type), 0)
        return self.get() if type == self.type else emit("convert", type, self.get())

    def bits_as(self, type: Type) -> Value:
        return emit("bitcast", type, self.get())

    def finite(self) -> Value:
        return abs(self) < np.inf


Operand = Scalar | float
_OPERANDS = (Scalar, int, float, np.number)


class Value(Scalar):
    """A result that never changes, usable until the end of the block that made it."""

    def __init__(self, name: str, type: Type, uniform: bool, literal: Any = None) -> None:
        self.name, self.type, self.uniform, self.literal = name, type, uniform, literal

    def get(self) -> Value:
        return self


def constant(value: Operand, type: Type) -> Value:
    """`value` as a Value of this type, which a Scalar must have already."""
    if isinstance(value, Scalar):
        if value.type != type:
            raise TypeError(f"expected {type}, got {value.type}")
        return value.get()
    return Value("", type, True, type.type(value).item())


def is_uniform(*values: Any) -> bool:
    """Whether the values are the same on all lanes that run here; notes those that a lane reads."""
    lanes = builder().lanes
    for value in values:
        if not value.uniform:
            if lanes is None:
                return False
            if isinstance(value, Value):
                lanes.captured[value.name] = value
    return True


def emit(op: str, type: Type, *args: Any, uniform: bool = False) -> Value:
    here = builder()
    target = Value(here.name("v"), type, is_uniform(*args) or uniform)
    here.block.append(Let(target, op, args))
    return target


def _alike(operands: Sequence[Operand]) -> list[Value]:
    type = next(operand.type for operand in operands if isinstance(operand, Scalar))
    return [constant(operand, type) for operand in operands]


def operation(op: str, *operands: Operand) -> Value:
    """Arithmetic, logic, a comparison, `fma`, or an entry of the graph's table that C has."""
    args = _alike(operands)
    return emit(op, BOOL if op in COMPARISONS else args[0].type, *args)


def select(condition: Scalar, a: Operand, b: Operand) -> Value:
    args = _alike((a, b))
    return emit("select", args[0].type, constant(condition, BOOL), *args)


def usually(condition: Scalar, a: Scalar, b: Scalar) -> Value:
    """`select`, where the condition seldom fails. Scalar code branches, and need not wait."""
    return emit("usually", a.type, constant(condition, BOOL), *_alike((a, b)))


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller, or `b` if either is NaN."""
    x, y = _alike((a, b))
    return select(x < y, x, y)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger, or `b` if either is NaN."""
    x, y = _alike((a, b))
    return select(x > y, x, y)


def muladd(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once where the hardware can. Nothing else is ever fused."""
    return operation("muladd", a, b, c)


def polynomial(x: Scalar, coefficients: Sequence[Operand]) -> Value:
    """By Horner's rule, the lowest power first."""
    total = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = muladd(total, x, coefficient)
    return total


def any_lane(condition: Scalar) -> Value:
    """Whether it holds on some active lane."""
    return emit("any", BOOL, condition.get(), uniform=True)


def share(condition: Scalar) -> Value:
    """Of the lanes of a vector or the threads of a warp, in 64ths. All of them must ask at once."""
    assert builder().depth == 0
    return emit("share", I32, condition.get(), uniform=True)


def worker() -> Value:
    """The number of this thread."""
    return emit("worker", I32, uniform=True)
