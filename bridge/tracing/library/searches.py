"""SciPy's root finders and quadratures. The function that they are given is traced once."""

from __future__ import annotations

import importlib
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np

from bridge.graph import loops, nodes, searches
from bridge.graph.nodes import Node
from bridge.tracing.interpreter import calls
from bridge.tracing.interpreter.heap import heap
from bridge.tracing.library.registry import ALWAYS
from bridge.tracing.refusals import Untraceable, unsupported
from bridge.tracing.session import session
from bridge.tracing.values import Function, Numeric, Value
from bridge.tracing.values.arrays import as_array, concrete, objects, type_of
from bridge.tracing.values.scalars import Real, lift, parts, select, where

NAN = nodes.const(math.nan)


def _calls_back(module: str, names: str) -> Callable[[Function], Function]:
    """Where the form does not apply, SciPy itself may still do with constants and parameters."""

    def either(name: str, form: Function, *args: Value, **keywords: Value) -> Value:
        refusal = unsupported(f"this use of {module}.{name}")
        try:
            if (rolled := session().rolled) is not None:
                rolled.add(name)
                return form(*args, **keywords)
        except Untraceable as own:
            refusal = own
        except NotImplementedError:
            pass
        try:
            known = {key: concrete(x, name) for key, x in keywords.items()}
            return getattr(importlib.import_module(module), name)(*concrete(args, name), **known)
        except Untraceable:
            raise refusal from None

    def register(form: Function) -> Function:
        ALWAYS.update({f"{module}.{name}": partial(either, name, form) for name in names.split()})
        return form

    return register


def _reals(value: Value) -> list[Node]:
    entries = objects(heap().resolve_deep(value))
    if type_of(entries) is complex or None in (lifted := list(map(lift, entries.flat))):
        raise NotImplementedError
    return [parts(x)[0] for x in lifted]


def _shaped(values: Sequence[Node], shape: tuple[int, ...]) -> Numeric:
    return calls.note_created(as_array(list(map(Real, values))).reshape(shape)[()])


def _graph(f: Function, args: Value, shape: tuple[int, ...] = ()) -> tuple[list[Node], list[Node]]:
    """Unknowns, and f of them, which is NaN where it raises."""
    x, tracing = loops.unknowns(math.prod(shape)), session()
    with tracing.trial():
        value = calls.call(f, [_shaped(x, shape), *(args if type(args) is tuple else [args])], {})
        tracing.end_call()
        found = [select(tracing.failure, NAN, y) for y in _reals(value)]
    if len(found) != len(x):
        raise ValueError(f"the function must give {len(x)} numbers; got {len(found)}")
    return x, found


def _result(found: list[Node], shape: tuple[int, ...], error: Exception | None = None) -> Numeric:
    if not nodes.inputs(found):
        raise NotImplementedError
    if error and session().catching():
        session().raise_if(nodes.apply("ne", found[0], found[0]), error)
    return _shaped(found, shape)


def _loosely(found: Real, absolute: Numeric, relative: Numeric) -> Real:
    """With the tolerances that SciPy would stop at."""
    session().slack[found.node] = (absolute + relative * abs(found)).node
    return found


def _plainly(settings: dict[str, Value]) -> None:
    """Tolerances are met anyway, and derivatives are known."""
    if any(settings.get(x) for x in ("full_output", "weight", "complex_func")):
        raise NotImplementedError


@_calls_back("scipy.optimize", "brentq brenth ridder bisect toms748")
def _bracketed(
    f: Function, a: Numeric, b: Numeric, args: Value = (), *_: object, **settings: Value
) -> Numeric:
    _plainly(settings)
    (x,), (value,) = _graph(f, args)
    root = searches.root_between(x, value, *_reals(a), *_reals(b))
    found = _result([root], (), ValueError("f(a) and f(b) must have different signs"))
    return _loosely(found, settings.get("xtol") or 2e-12, settings.get("rtol") or 0)


def _from_guess(f: Function, x0: Numeric, args: Value, error: Exception | None = None) -> Numeric:
    shape = objects(x0).shape
    return _result(searches.root_from(*_graph(f, args, shape), _reals(x0)), shape, error)


@_calls_back("scipy.optimize", "newton")
def _newton(
    func: Function, x0: Numeric, fprime: Value = None, args: Value = (), *_: object, **more: Value
) -> Numeric:
    _plainly(more)
    return _from_guess(func, x0, args, RuntimeError("Failed to converge"))


@_calls_back("scipy.optimize", "fsolve")
def _fsolve(func: Function, x0: Numeric, args: Value = (), **settings: Value) -> Numeric:
    root = _from_guess(func, objects(heap().resolve_deep(x0)).ravel(), args)
    if not settings.get("full_output"):
        return root
    return root, {}, where(root[0] == root[0], 1, 5), ""


@_calls_back("scipy.optimize", "root")
def _root(fun: Function, x0: Numeric, args: Value = (), **settings: Value) -> Value:
    if settings.get("jac") is True:
        raise NotImplementedError
    root = _fsolve(fun, x0, args)
    return SimpleNamespace(x=root, success=root[0] == root[0], message="")


@_calls_back("scipy.optimize", "root_scalar")
def _root_scalar(
    f: Function, args: Value = (), method: str | None = None, bracket: Value = None, **more: Value
) -> Value:
    if more.get("fprime") is True:
        raise NotImplementedError
    if bracket is None or method in ("newton", "secant", "halley"):
        root = _from_guess(f, more["x0"], args)
    else:
        root = _bracketed(f, bracket[0], bracket[1], args, **more)
    return SimpleNamespace(root=root, converged=root == root, flag="")


@_calls_back("scipy.optimize", "fixed_point")
def _fixed_point(func: Function, x0: Numeric, args: Value = (), **settings: Value) -> Numeric:
    x, value = _graph(func, args, objects(x0).shape)
    root = searches.root_from(x, list(map(Node.__sub__, value, x)), _reals(x0))
    return _result(root, objects(x0).shape, RuntimeError("Failed to converge"))


@_calls_back("scipy.integrate", "quad")
def _quad(func: Function, a: Numeric, b: Numeric, args: Value = (), **settings: Value) -> Value:
    _plainly(settings)
    (x,), (value,) = _graph(func, args)
    ends = [*_reals(a), *_reals(b)]
    if settings.get("points") is not None:
        within = np.clip(np.sort(as_array(settings["points"])), np.minimum(a, b), np.maximum(a, b))
        ends[1:1] = _reals(np.where(b < a, within[::-1], within))
    first, *rest = (searches.integral(x, value, *pair) for pair in itertools.pairwise(ends))
    found = _result([sum(rest, first)], ())
    absolute, relative = (settings.get(name, 1.5e-8) for name in ("epsabs", "epsrel"))
    return _loosely(found, absolute + Real(searches.in_narrow_panels(found.node)), relative), 0.0


@_calls_back("scipy.integrate", "dblquad")
def _double(
    func: Function, a: Numeric, b: Numeric, gfun: Value, hfun: Value, args: Value = (), **_: object
) -> Value:
    def inner(x: Numeric) -> Numeric:
        ends = [calls.call(end, [x], {}) if callable(end) else end for end in (gfun, hfun)]
        return _quad(func, *ends, (x, *args))[0]  # type: ignore[call-arg]

    return _quad(inner, a, b)


def integral(f: Callable[[Real], Numeric], a: Numeric, b: Numeric) -> Real:
    """Of one of our own formulas."""
    (x,) = loops.unknowns(1)
    return Real(searches.integral(x, *_reals(f(Real(x))), *_reals(a), *_reals(b)))
