"""Branches, loops and functions."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bridge.engines.builtin.language import ir
from bridge.engines.builtin.language.ir import BOOL, I32, Builder, Function, builder
from bridge.engines.builtin.language.values import (
    Operand,
    Scalar,
    Value,
    constant,
    is_uniform,
    operation,
)

# Shorter loops are unrolled, which keeps small vectors in registers. Longer ones stay loops,
# which keeps compile time from growing with the size of the state.
LONGEST_UNROLLED = 16


@contextmanager
def kernel(name: str) -> Iterator[Function]:
    function = Function(name)
    with Builder(function).active():
        yield function


@contextmanager
def when(condition: Scalar, *, skip: bool = True, rare: bool = False) -> Iterator[None]:
    """Run the block where the condition holds.

    Pass `skip=False` for a block that some lane nearly always needs: SIMD code then has no jump.
    Such a block must not write to anything uniform. A `rare` block is kept out of the way.
    """
    here, value = builder(), constant(condition, BOOL)
    statement = ir.If(value, [], skip, rare)
    here.block.append(statement)
    with here.into(statement.body, varying=not is_uniform(value)):
        yield


@contextmanager
def loop(condition: Callable[[], Scalar]) -> Iterator[None]:
    """Run the block for as long as the condition holds."""
    here = builder()
    test: list[ir.Statement] = []
    with here.into(test):
        value = constant(condition(), BOOL)
    statement = ir.While(test, value, [])
    here.block.append(statement)
    with here.into(statement.body, varying=not is_uniform(value), looping=True):
        yield


@contextmanager
def repeat(start: Operand, stop: Operand, *, independent: bool = False) -> Iterator[Value]:
    """Count from `start` up to `stop`, both uniform.

    If no round reads what the seven before it write, say so: a lone trajectory then runs several
    at once.
    """
    here = builder()
    bounds = constant(start, I32), constant(stop, I32)
    if not is_uniform(*bounds):
        raise TypeError("the bounds of repeat() must be uniform")
    statement = ir.For(Value(here.name("i"), I32, True), *bounds, [], independent)
    here.block.append(statement)
    with here.into(statement.body, looping=True):
        yield statement.counter


def each(
    start: Scalar | int, stop: Scalar | int | None = None, *, unroll: int = LONGEST_UNROLLED
) -> Iterator[Any]:
    """`range`, as Python integers if it is short and as the counter of one loop if it is not."""
    if stop is None:
        start, stop = 0, start
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= unroll:
        yield from range(start, stop)
    else:
        with repeat(start, stop) as counter:
            yield counter


@contextmanager
def each_lane() -> Iterator[None]:
    """Run the block as scalar code, on one active lane at a time.

    It is the way to memory at a varying index. A Local that the block touches leaves the registers.
    """
    here = builder()
    if here.lanes is not None:
        yield
        return
    here.lanes = ir.Lanes({}, [])
    here.block.append(here.lanes)
    with here.into(here.lanes.body):
        yield
    here.lanes = None


@contextmanager
def lasting() -> Iterator[None]:
    """What the block declares is kept between rounds of the main loop; see `queue.Queue`."""
    declared = builder().function.locals
    before = len(declared)
    yield
    for local in declared[before:]:
        local.loops = 0
    declared[:] = declared[before:] + declared[:before]


def together(op: str, arguments: Sequence[Sequence[Operand]]) -> list[Value]:
    """`operation` on each. SIMD code may interleave them, which hides their latency."""
    here, statement = builder(), ir.Together([])
    ready = [[x.get() if isinstance(x, Scalar) else x for x in args] for args in arguments]
    here.block.append(statement)
    with here.into(statement.body):  # type: ignore[arg-type]
        return [operation(op, *args) for args in ready]


def subroutine(name: str, body: Callable[..., Scalar | None]) -> Callable[..., Any]:
    """`body` compiled once, out of line. It may use only its arguments: scalars and memory."""
    made: list[Function] = []

    def call(*arguments: Any) -> Value | None:
        here = builder()
        args = tuple(arg.get() if isinstance(arg, Scalar) else arg for arg in arguments)
        if not made:
            made.append(define(here.name(name), body, args, here.names))
        result = made[0].result
        target = None if result is None else Value(here.name("v"), result.type, False)
        here.block.append(ir.Call(target, made[0], args))
        return target

    return call


def define(
    name: str,
    body: Callable[..., Scalar | None],
    like: tuple[Any, ...],
    names: Counter[str] | None = None,
) -> Function:
    """The function that `body` writes, for arguments of the same kinds as `like`."""
    function = Function(name)
    inner = Builder(function, names)
    for argument in like:
        if isinstance(argument, Value):
            function.parameters.append(Value(inner.name("x"), argument.type, False))
        else:
            formal = copy.copy(argument)
            formal.name, formal.depth = inner.name(argument.name), 0
            function.parameters.append(formal)
    with inner.active():
        result = body(*function.parameters)
        function.result = None if result is None else result.get()
    return function
