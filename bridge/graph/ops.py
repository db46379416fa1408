"""The table of scalar operations. Each means what its NumPy function means."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

Kind = Literal["real", "bool", "array"]
# A node or a number, in the rules for derivatives. Nodes are defined on top of this table.
Term: TypeAlias = Any
Apply = Callable[..., Term]


@dataclass(frozen=True)
class Op:
    """One scalar operation.

    `c` and `julia` name the function in C's math library and in Julia; both are None where a
    renderer needs its own spelling. `partials(f, y, *args)` gives the derivative of the result `y`
    by each argument, with `f(name, *args)` to build further operations. It is None for operations
    that are constant between jumps.
    """

    numpy: Callable[..., Any]
    arity: int = 1
    partials: Callable[..., tuple[Term, ...]] | None = None
    c: str | None = None
    julia: str | None = None
    kind: Kind = "real"


def _library(
    name: str, numpy: Callable[..., Any], derivative: Callable[..., Term], julia: str | None = None
) -> Op:
    return Op(numpy, 1, lambda f, y, x: (derivative(f, y, x),), name, julia or name)


def _elementwise(function: Callable[[float], float]) -> Callable[..., Any]:
    """A function of `math` with NumPy's manners: arrays in, and inf or NaN for an exception."""

    def one(x: float) -> float:
        try:
            return function(x)
        except OverflowError:
            return math.inf
        except ValueError:
            if function is math.lgamma:
                return math.inf
            return math.copysign(math.inf, x) if x == 0 else math.nan

    return lambda x: np.vectorize(one, otypes=[np.asarray(x).dtype])(x)[()]


def _digamma(f: Apply, x: Term) -> Term:
    """By reflection to z >= 1/2, recurrence to z + 10, and the asymptotic series there."""
    reflect = f("lt", x, 0.5)
    z = f("select", reflect, 1 - x, x)
    w = 1 / ((z + 10) * (z + 10))
    series = 0
    for coefficient in (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + coefficient) * w
    value = f("log", z + 10) - 0.5 / (z + 10) - series - sum(1 / (z + k) for k in range(10))
    return f("select", reflect, value - math.pi / f("tan", math.pi * x), value)


def _power_partials(f: Apply, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    by_base = f("select", f("eq", b, 0), 0, b * f("pow", a, b - 1))
    return by_base, f("select", f("eq", y, 0), 0, y * f("log", a))


def _angle_partials(f: Apply, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    return b / (a * a + b * b), -a / (a * a + b * b)


def _sign(f: Apply, x: Term) -> Term:
    return f("copysign", 1, x)


def _bell(f: Apply, x: Term) -> Term:
    return 2 / math.sqrt(math.pi) * f("exp", -x * x)


OPS: dict[str, Op] = {
    "add": Op(np.add, 2, lambda f, y, a, b: (1, 1)),
    "sub": Op(np.subtract, 2, lambda f, y, a, b: (1, -1)),
    "mul": Op(np.multiply, 2, lambda f, y, a, b: (b, a)),
    "div": Op(np.divide, 2, lambda f, y, a, b: (1 / b, y * -(1 / b))),  # one division, not two
    "neg": Op(np.negative, 1, lambda f, y, x: (-1,)),
    "mod": Op(np.mod, 2, lambda f, y, a, b: (1, -f("floordiv", a, b))),
    "floordiv": Op(np.floor_divide, 2),
    "lt": Op(np.less, 2, kind="bool"),
    "le": Op(np.less_equal, 2, kind="bool"),
    "eq": Op(np.equal, 2, kind="bool"),
    "ne": Op(np.not_equal, 2, kind="bool"),
    "and": Op(np.logical_and, 2, kind="bool"),
    "or": Op(np.logical_or, 2, kind="bool"),
    "not": Op(np.logical_not, 1, kind="bool"),
    # Both arms are computed and one is kept, so a NaN in the other does no harm.
    "select": Op(np.where, 3),
    "floor": Op(np.floor, c="floor", julia="floor"),
    "ceil": Op(np.ceil, c="ceil", julia="ceil"),
    "trunc": Op(np.trunc, c="trunc", julia="trunc"),
    "rint": Op(np.rint, c="rint", julia="round"),
    "pow": Op(np.power, 2, _power_partials, "pow", "^"),
    "fmod": Op(np.fmod, 2, lambda f, y, a, b: (1, -f("rint", (a - y) / b)), "fmod", "rem"),
    "copysign": Op(
        np.copysign, 2, lambda f, y, a, b: (_sign(f, a) * _sign(f, b), 0), "copysign", "copysign"
    ),
    "hypot": Op(np.hypot, 2, lambda f, y, a, b: (a / y, b / y), "hypot", "hypot"),
    "atan2": Op(np.arctan2, 2, _angle_partials, "atan2", "atan"),
    "abs": _library("fabs", np.abs, lambda f, y, x: _sign(f, x), "abs"),
    "sqrt": _library("sqrt", np.sqrt, lambda f, y, x: 0.5 / y),
    "cbrt": _library("cbrt", np.cbrt, lambda f, y, x: 1 / (3 * y * y)),
    "exp": _library("exp", np.exp, lambda f, y, x: y),
    "expm1": _library("expm1", np.expm1, lambda f, y, x: f("exp", x)),
    "log": _library("log", np.log, lambda f, y, x: 1 / x),
    "log1p": _library("log1p", np.log1p, lambda f, y, x: 1 / (1 + x)),
    "log2": _library("log2", np.log2, lambda f, y, x: 1 / (x * math.log(2))),
    "log10": _library("log10", np.log10, lambda f, y, x: 1 / (x * math.log(10))),
    "sin": _library("sin", np.sin, lambda f, y, x: f("cos", x)),
    "cos": _library("cos", np.cos, lambda f, y, x: -f("sin", x)),
    "tan": _library("tan", np.tan, lambda f, y, x: 1 + y * y),
    "asin": _library("asin", np.arcsin, lambda f, y, x: 1 / f("sqrt", 1 - x * x)),
    "acos": _library("acos", np.arccos, lambda f, y, x: -1 / f("sqrt", 1 - x * x)),
    "atan": _library("atan", np.arctan, lambda f, y, x: 1 / (1 + x * x)),
    "sinh": _library("sinh", np.sinh, lambda f, y, x: f("cosh", x)),
    "cosh": _library("cosh", np.cosh, lambda f, y, x: f("sinh", x)),
    "tanh": _library("tanh", np.tanh, lambda f, y, x: 1 - y * y),
    "asinh": _library("asinh", np.arcsinh, lambda f, y, x: 1 / f("sqrt", x * x + 1)),
    "acosh": _library("acosh", np.arccosh, lambda f, y, x: 1 / f("sqrt", x * x - 1)),
    "atanh": _library("atanh", np.arctanh, lambda f, y, x: 1 / (1 - x * x)),
    "erf": _library("erf", _elementwise(math.erf), lambda f, y, x: _bell(f, x)),
    "erfc": _library("erfc", _elementwise(math.erfc), lambda f, y, x: -_bell(f, x)),
    "gamma": _library(
        "tgamma", _elementwise(math.gamma), lambda f, y, x: y * _digamma(f, x), "gamma"
    ),
    "lgamma": _library("lgamma", _elementwise(math.lgamma), lambda f, y, x: _digamma(f, x)),
}
