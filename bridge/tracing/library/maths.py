"""Conversions of numbers, and the modules math, cmath and bisect."""

from __future__ import annotations

from functools import partial, reduce
from operator import and_, or_

import numpy as np

from bridge.graph import nodes
from bridge.tracing.interpreter import operations
from bridge.tracing.library.registry import replaces
from bridge.tracing.library.ufuncs import UFUNCS
from bridge.tracing.refusals import traced_shape
from bridge.tracing.session import session
from bridge.tracing.values import Function, Numeric, Value
from bridge.tracing.values.arrays import Masked, as_array
from bridge.tracing.values.scalars import ArrayLike, Complex, Real, Scalar, call, lift, parts, truth


def _scalar(x: ArrayLike) -> Numeric:
    if type(x) is Masked:
        raise traced_shape()
    lifted = lift(x.item() if isinstance(x, np.ndarray) and x.size == 1 else x)
    if lifted is None:
        raise TypeError("only single numbers convert to Python's numbers")
    return lifted


def _real(x: ArrayLike) -> Real:
    if type(x := _scalar(x)) is Complex:
        raise TypeError("expected a real number, got a complex one")
    return Real(nodes.as_real(x.node), float, True)


replaces("builtins", "float")(_real)
replaces("builtins", "int")(lambda x: _real(x).whole("trunc"))
replaces("builtins", "complex")(lambda re, im=0.0: Complex(*parts(_scalar(re) + 1j * _scalar(im))))
replaces("builtins", "pow")(partial(operations.binary, "pow"))
replaces("builtins", "round")(lambda x, ndigits=None: round(_scalar(x), ndigits))
replaces("builtins", "str repr")(lambda x: format(x, "") if isinstance(x, Scalar) else repr(x))


def _math(function: Function) -> Function:
    def traced(*args: Value) -> Numeric:
        given = [Real(_real(x).node) for x in args]
        result = function(*given)
        if result.type is float and session().catching():
            # Where `math` would raise, an `except` clause is waiting for it.
            finite = reduce(and_, [np.isfinite(x) for x in given])
            pole = np.isinf(result) & reduce(or_, [x == 0 for x in given])
            session().raise_if(
                truth(finite & (np.isnan(result) | pole)), ValueError("math domain error")
            )
            session().raise_if(truth(finite & np.isinf(result)), OverflowError("math range error"))
        return Real(result.node, result.type, True)

    return traced


def _hypot(*sides: Numeric) -> Numeric:
    return reduce(np.hypot, sides[1:], abs(sides[0]))


def _is_close(a: Numeric, b: Numeric, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Numeric:
    allowed = np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    return (abs(a - b) <= allowed) & np.isfinite(a - b) | (a == b)


_AS_IN_NUMPY = """sqrt cbrt exp exp2 expm1 log1p log2 log10 sin cos tan sinh cosh tanh asin acos
atan atan2 asinh acosh atanh pow fabs fmod copysign degrees radians isnan isinf isfinite
fmax fmin"""
for _name in _AS_IN_NUMPY.split():
    replaces("math", _name)(_math(UFUNCS[getattr(np, _name).__name__]))
for _name in ["erf", "erfc", "gamma", "lgamma"]:
    replaces("math", _name)(_math(partial(call, _name)))
for _name in ["floor", "ceil", "trunc"]:
    replaces("math", _name)(lambda x, name=_name: _real(x).whole(name))
replaces("math", "log")(_math(lambda x, b=None: np.log(x) if b is None else np.log(x) / np.log(b)))
replaces("math", "hypot")(_math(_hypot))
replaces("math", "remainder")(_math(lambda x, y: x - y * np.rint(x / y)))
replaces("math", "fma")(_math(lambda x, y, z: x * y + z))
replaces("math", "ldexp")(_math(lambda x, n: x * 2.0**n))
replaces("math", "modf")(lambda x: np.modf(_real(x)))
replaces("math", "dist")(lambda a, b: _hypot(*(as_array(a) - as_array(b))))
replaces("math", "sumprod")(lambda a, b: np.dot(as_array(a), as_array(b)))
replaces("math", "isclose")(_is_close)
for _name in ["exp", "sqrt", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh"]:
    replaces("cmath", _name)(lambda z, n=_name: getattr(np, n)(Complex(*parts(_scalar(z)))))
replaces("cmath", "phase")(np.angle)
replaces("cmath", "polar")(lambda z: (abs(z), np.angle(z)))
replaces("cmath", "rect")(lambda r, angle: r * np.exp(1j * angle))
