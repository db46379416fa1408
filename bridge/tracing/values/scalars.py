"""Traced real and complex numbers, and their arithmetic."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import TYPE_CHECKING, Any, Self, cast, final

import numpy as np
import numpy.typing as npt

from bridge.graph import nodes
from bridge.graph.nodes import ZERO, Node
from bridge.tracing.refusals import TRACED_TEXT, unmasked
from bridge.tracing.session import session
from bridge.tracing.values import Numeric, Value


class Traced:
    """Base of whatever NumPy must hand back to the tracer."""

    __slots__ = ()

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **keywords: object
    ) -> Numeric:
        return session().hooks.apply_ufunc(ufunc, method, inputs, keywords)

    def __array_function__(
        self, function: object, types: object, args: object, keywords: object
    ) -> Numeric:
        return session().hooks.apply_function(function, args, keywords)


class Scalar(Traced):
    __slots__ = ()
    shape, ndim, size = (), 0, 1

    if TYPE_CHECKING:  # The operators are attached at the end of this file.
        __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = cast(Any, None)
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = cast(Any, None)

    def __getattr__(self, name: str) -> Numeric:
        if name.startswith("_"):
            raise AttributeError(name)
        # NumPy's loops over object arrays look for a method named after the ufunc.
        if isinstance(getattr(np, name, None), np.ufunc):
            return lambda *others: getattr(np, name)(self, *others)
        if hasattr(np.float64, name):
            return getattr(session().hooks.apply_function(np.asarray, (self,), {}), name)
        raise AttributeError(f"'float' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return TRACED_TEXT

    def __format__(self, specification: str) -> str:
        return TRACED_TEXT

    def __pos__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = copy = item = __deepcopy__


@final
class Real(Scalar):
    """A node, with what Python would know of its value.

    `type` is float, int or bool. `plain` tells Python's numbers from NumPy's: only the former
    raise on division by zero, and for the latter True + True is True.
    """

    __slots__ = ("node", "plain", "type")

    def __init__(self, node: Node, type: Value = float, plain: bool = False) -> None:
        self.node, self.type, self.plain = node, type, plain

    @property
    def real(self) -> Real:
        return self

    @property
    def imag(self) -> Real:
        return Real(ZERO)

    def value(self, use: str) -> Numeric:
        """The number itself, where that is possible: see `Session.constant`."""
        value = session().constant(self.node, use)
        exact = self.type is float or (self.type is bool and value not in (0, 1))
        return value if exact or not value.is_integer() else self.type(value)

    def __bool__(self) -> bool:
        return bool(self.value("as a condition inside compiled or library code"))

    def __float__(self) -> float:
        return float(self.value("by a function that needs an actual number"))

    def __int__(self) -> int:
        return int(self.value("by a function that needs an actual number"))

    def __index__(self) -> int:
        return self.value("as a count, a size or a slice bound").__index__()

    def __hash__(self) -> int:
        return hash(self.value("as a key"))

    def __format__(self, specification: str) -> str:
        known = self.node.op == "const"
        return format(self.value("as text"), specification) if known else TRACED_TEXT

    def __neg__(self) -> Real:
        return Real(-self.node, _wider(self, self), self.plain)

    def __abs__(self) -> Real:
        return Real(nodes.apply("abs", self.node), _wider(self, self), self.plain)

    def __invert__(self) -> Real:
        if self.type is bool and not self.plain:
            return Real(nodes.apply("not", self.node), bool)
        return Real(-1 - self.node, int, self.plain)

    def __round__(self, digits: int | None = None) -> Real:
        if digits is None:
            return self.whole("rint")
        scale = 10.0 ** abs(digits.__index__())
        if digits.__index__() < 0:
            return Real(nodes.apply("rint", self.node / scale) * scale, self.type, self.plain)
        return Real(nodes.apply("rint", self.node * scale) / scale, self.type, self.plain)

    def __divmod__(self, other: Numeric) -> tuple[Numeric, Numeric]:
        return self // other, self % other

    def __rdivmod__(self, other: Numeric) -> tuple[Numeric, Numeric]:
        return other // self, other % self

    def whole(self, rounding: str) -> Real:
        return Real(nodes.apply(rounding, self.node), int, True)

    __floor__, __ceil__, __trunc__ = map(partialmethod, [whole] * 3, ("floor", "ceil", "trunc"))

    def is_integer(self) -> Real:
        return self == self.whole("floor")

    def conjugate(self) -> Real:
        return self


@final
class Complex(Scalar):
    __slots__ = ("im", "re")

    def __init__(self, re: Node, im: Node) -> None:
        self.re, self.im = re, im

    @property
    def real(self) -> Real:
        return Real(self.re)

    @property
    def imag(self) -> Real:
        return Real(self.im)

    def value(self, use: str) -> complex:
        return complex(self.real.value(use), self.imag.value(use))

    def __complex__(self) -> complex:
        return self.value("by a function that needs an actual number")

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Complex:
        return Complex(_minus(ZERO, self.re), _minus(ZERO, self.im))

    def __abs__(self) -> Real:
        return Real(nodes.apply("hypot", self.re, self.im))

    def conjugate(self) -> Complex:
        return Complex(self.re, _minus(ZERO, self.im))


ArrayLike = npt.ArrayLike | Traced | Sequence[Traced]
Number = Real | Complex  # what `lift` makes of any number
Binary = Callable[[Numeric, Numeric], Numeric]
NUMBERS = (Scalar, float, int, complex, np.number, np.bool_, numbers.Real)


def lift(x: Numeric) -> Numeric:
    """Any number as a Real or a Complex; None for anything else."""
    cls = type(x)
    if cls is Real or cls is Complex:
        return x
    if cls is float or cls is int or cls is bool:
        return Real(nodes.const(x), cls, True)
    if isinstance(x, complex | np.complexfloating):
        return Complex(nodes.const(x.real), nodes.const(x.imag))
    if isinstance(x, numbers.Real | np.bool_):
        kind = bool if cls is np.bool_ else int if isinstance(x, numbers.Integral) else float
        return Real(nodes.const(x), kind, not isinstance(x, np.generic))
    if isinstance(x, np.ndarray) and not x.ndim:
        return lift(unmasked(x).item())
    if is_symbolic_number(x):
        return lift(float(x) if x.is_extended_real else complex(x))
    return None


def is_symbolic_number(x: Value) -> bool:
    """Like SymPy's `sqrt(2)`."""
    return type(x).__module__.startswith("sympy.") and getattr(x, "is_number", False)


def parts(x: Number) -> tuple[Node, Node]:
    """The real and imaginary parts of a lifted number."""
    return (x.re, x.im) if type(x) is Complex else (nodes.as_real(x.node), ZERO)


def truth(x: object) -> Node:
    x = lift(x)
    return nodes.as_bool((x != 0).node if type(x) is Complex else x.node)


def call(op: str, *args: object) -> Real:
    """A real operation of the graph on numbers."""
    node = nodes.apply(op, *(lift(x).node for x in args))
    return Real(node, bool if node.kind == "bool" else float)


def where(condition: object, a: object, b: object) -> Numeric:
    """`a if condition else b`, for numbers."""
    test = condition if type(condition) is Node else truth(condition)
    a, b = lift(a), lift(b)
    if type(a) is Complex or type(b) is Complex:
        return Complex(*(select(test, x, y) for x, y in zip(parts(a), parts(b), strict=True)))
    if a.node is b.node:  # The graph will not show this choice, but the check must try it.
        session().tree.guards.append(test)
    kind = a.type if a.type is b.type else _wider(a, b)
    return Real(select(test, a.node, b.node), kind, a.plain and b.plain)


def select(test: Node, a: Node, b: Node) -> Node:
    if test.op == "not":
        test, a, b = test.args[0], b, a
    a = a.args[1] if a.op == "select" and a.args[0] is test else a
    b = b.args[2] if b.op == "select" and b.args[0] is test else b
    return nodes.apply("select", test, a, b)


def _wider(a: Real, b: Real) -> type:
    return float if a.type is float or b.type is float else int


# The exact zeros of real and imaginary constants, and those that start sums, cost nothing.
def _plus(a: Node, b: Node) -> Node:
    return nodes.as_real(b) if a is ZERO else nodes.as_real(a) if b is ZERO else a + b


def _minus(a: Node, b: Node) -> Node:
    return a if b is ZERO else -b if a is ZERO else a - b


def _times(a: Node, b: Node) -> Node:
    return ZERO if a is ZERO or b is ZERO else a * b


def add(a: Number, b: Number) -> Number:
    if type(a) is Complex or type(b) is Complex:
        return Complex(*map(_plus, parts(a), parts(b)))
    if a.type is bool and b.type is bool and not (a.plain and b.plain):
        return Real(nodes.apply("or", a.node, b.node), bool)
    return Real(_plus(a.node, b.node), _wider(a, b), a.plain and b.plain)


def subtract(a: Number, b: Number) -> Number:
    if type(a) is Complex or type(b) is Complex:
        return Complex(*map(_minus, parts(a), parts(b)))
    # As on the diagonal of pairwise distances. Bounds over a step would not show that it is 0.
    same = a.node is b.node and a.node.op != "const"
    return Real(ZERO if same else a.node - b.node, _wider(a, b), a.plain and b.plain)


def multiply(a: Number, b: Number) -> Number:
    if type(a) is Complex or type(b) is Complex:
        (w, x), (y, z) = parts(a), parts(b)
        return Complex(_minus(_times(w, y), _times(x, z)), _plus(_times(w, z), _times(x, y)))
    if a.type is bool and b.type is bool and not (a.plain and b.plain):
        return Real(a.node * b.node, bool)
    return Real(a.node * b.node, _wider(a, b), a.plain and b.plain)


def divide(a: Number, b: Number) -> Number:
    if type(b) is Complex:
        # Scaled by the modulus twice, since its square overflows far sooner.
        size = abs(b)
        return divide(multiply(a, divide(b.conjugate(), size)), size)
    if type(a) is Complex:
        return Complex(*(x if x is ZERO else x / b.node for x in parts(a)))
    return _quotient("div", a, b)


def _outgrows_floats(x: Node, modulus: Node) -> bool:
    """Whether it has a factor that would, times a remainder, as in a random generator."""
    products = (y for term in (x, *x.args) if term.op == "mul" for y in term.args)
    largest = max((abs(y.attr) for y in products if y.op == "const"), default=0)
    return modulus.op == "const" and largest > 2**16 and largest * modulus.attr > 2**53


def _quotient(op: str, a: Real, b: Real) -> Real:
    plain = a.plain and b.plain
    if op == "mod" and a.type is b.type is int and _outgrows_floats(a.node, b.node):
        error = OverflowError("whole numbers are exact only up to 2**53")
        session().raise_if(truth(abs(a) > 2**53), error, in_python=False)
    if plain and session().catching():
        session().raise_if(nodes.apply("eq", b.node, 0), ZeroDivisionError("division by zero"))
    return Real(nodes.apply(op, a.node, b.node), float if op == "div" else _wider(a, b), plain)


def power(a: Number, b: Number) -> Number:
    if type(a) is Real and type(b) is Real:
        natural = b.node.op == "const" and b.node.attr >= 0
        kind = _wider(a, b) if natural else float
        real = Real(nodes.apply("pow", a.node, b.node), kind, a.plain and b.plain)
        if real.plain and kind is float and session().catching():
            beyond = nodes.apply("and", nodes.is_finite(a.node), truth(abs(real) == np.inf))
            pole = nodes.apply("and", beyond, truth(a == 0))
            session().raise_if(pole, ZeroDivisionError("0.0 cannot be raised to a negative power"))
            session().raise_if(beyond, OverflowError("Numerical result out of range"))
        return real
    count = b.node.attr if type(b) is Real and b.node.op == "const" else 0.5
    if count % 1 or not abs(count) <= 64:  # Products are exact at 0, and cheaper up to about here.
        return where(a == 0, where(b == 0, 1.0, 0.0), np.exp(b * np.log(Complex(*parts(a)))))
    result = lift(1.0)
    for _ in range(int(abs(count))):
        result = multiply(result, a)
    return result if count >= 0 else 1 / result


def _comparison(op: str, swap: bool = False) -> Binary:
    def compare(a: Number, b: Number) -> Real:
        if type(a) is Real and type(b) is Real:
            pair = (b.node, a.node) if swap else (a.node, b.node)
            return Real(nodes.apply(op, *pair), bool, a.plain and b.plain)
        if op not in ("eq", "ne"):
            raise TypeError("complex numbers have no order")
        both = (nodes.apply(op, x, y) for x, y in zip(parts(a), parts(b), strict=True))
        return Real(nodes.apply("and" if op == "eq" else "or", *both), bool)

    return compare


def _bitwise(name: str, logical: Callable[[Node, Node], Node] | None) -> Binary:
    def combine(a: Real, b: Real) -> Number:
        if logical and a.type is bool and b.type is bool:
            return Real(logical(truth(a), truth(b)), bool, a.plain and b.plain)
        if float in (a.type, b.type):
            raise TypeError(f"bitwise {name} is not defined for floats")
        use = "in a bitwise operation"
        return lift(getattr(int(a.value(use)), f"__{name}__")(int(b.value(use))))

    return combine


# By the names of Python's special methods.
OPERATORS: dict[str, Binary] = {
    "add": add,
    "sub": subtract,
    "mul": multiply,
    "truediv": divide,
    "floordiv": lambda a, b: _quotient("floordiv", a, b),
    "mod": lambda a, b: _quotient("mod", a, b),
    "pow": power,
    "and": _bitwise("and", lambda a, b: nodes.apply("and", a, b)),
    "or": _bitwise("or", lambda a, b: nodes.apply("or", a, b)),
    "xor": _bitwise("xor", lambda a, b: nodes.apply("ne", a, b)),
    "lshift": _bitwise("lshift", None),
    "rshift": _bitwise("rshift", None),
}
COMPARISONS = {
    "lt": _comparison("lt"),
    "le": _comparison("le"),
    "gt": _comparison("lt", swap=True),
    "ge": _comparison("le", swap=True),
    "eq": _comparison("eq"),
    "ne": _comparison("ne"),
}


def _method(function: Binary, reflected: bool) -> Binary:
    def method(self: Value, other: object) -> Numeric:
        other = lift(other)
        if other is None:
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


for _name, _function in (OPERATORS | COMPARISONS).items():
    setattr(Scalar, f"__{_name}__", _method(_function, reflected=False))
    if _name in OPERATORS:
        setattr(Scalar, f"__r{_name}__", _method(_function, reflected=True))
