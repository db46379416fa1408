"""The kernel language: Python code that, when run, writes the program of one trajectory.

The CUDA target gives that program a thread. The CPU target gives it a SIMD lane, and turns its
branches into masks. A value is *uniform* when all lanes share it, and *varying* otherwise.
"""

from bridge.engines.builtin.language.control import (
    each,
    each_lane,
    kernel,
    loop,
    repeat,
    subroutine,
    together,
    when,
)
from bridge.engines.builtin.language.ir import BOOL, F32, F64, I32, I64, Function, Type
from bridge.engines.builtin.language.memory import (
    Buffer,
    Local,
    Var,
    Vector,
    argument,
    combine,
    elementwise,
    vector_of,
)
from bridge.engines.builtin.language.values import (
    Operand,
    Scalar,
    Value,
    any_lane,
    constant,
    emit,
    maximum,
    minimum,
    muladd,
    operation,
    polynomial,
    select,
    share,
    worker,
)

__all__ = [
    "BOOL",
    "F32",
    "F64",
    "I32",
    "I64",
    "Buffer",
    "Function",
    "Local",
    "Operand",
    "Scalar",
    "Type",
    "Value",
    "Var",
    "Vector",
    "any_lane",
    "argument",
    "combine",
    "constant",
    "each",
    "each_lane",
    "elementwise",
    "emit",
    "kernel",
    "loop",
    "maximum",
    "minimum",
    "muladd",
    "operation",
    "polynomial",
    "repeat",
    "select",
    "share",
    "subroutine",
    "together",
    "vector_of",
    "when",
    "worker",
]
