"""Python's built-ins and standard library on traced values."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial, reduce
from itertools import pairwise

import numpy as np

from bridge.graph import nodes
from bridge.tracing.interpreter import calls, items, operations
from bridge.tracing.interpreter.heap import heap
from bridge.tracing.interpreter.merging import merge
from bridge.tracing.library.reductions import sorting_network
from bridge.tracing.library.registry import ALWAYS, FUNCTIONS, public_name, replaces
from bridge.tracing.refusals import Untraceable
from bridge.tracing.session import Call, session
from bridge.tracing.user_code import own_method
from bridge.tracing.values import Function, Value
from bridge.tracing.values.arrays import Array, Masked, Maybe, as_array, dtype_of, is_traced
from bridge.tracing.values.choice import UNBOUND, Choice
from bridge.tracing.values.labelled import Rows
from bridge.tracing.values.scalars import COMPARISONS, OPERATORS, Real, Scalar

_WIDE_ENOUGH = {"FloatingPointError", "ArithmeticError", "Exception", "RuntimeWarning", "Warning"}
_ABSENT: Value = object()
always = partial(replaces, table=ALWAYS)


def _call(function: Function, *args: object) -> Value:
    return calls.call(function, args, {})


def _entries(iterable: Iterable[Value]) -> list[Maybe]:
    found = operations.iterate(iterable, maybe=True)
    return [x if type(x) is Maybe else Maybe(nodes.TRUE, x) for x in found]


def _test(value: object) -> nodes.Node:
    return nodes.as_bool(operations.condition(value))


def _flag(node: nodes.Node) -> Value:
    return node.attr if node.op == "const" else Real(node, bool, True)


def _sequence(entries: list[Maybe]) -> Value:
    """A list of the entries, or a Masked if some are there only under a condition."""
    entries = [x for x in entries if x.condition is not nodes.FALSE]
    if all(x.condition is nodes.TRUE for x in entries):
        return session().tree.created([x.value for x in entries])
    return Masked.of([Maybe(c, heap().resolve_deep(x)) for c, x in entries])


_LEVELS = "debug info warning error critical exception log"
# Output would appear once, for both sides of each branch, and never while solving.
for _module, _names in {
    "builtins": "print",
    "pprint": "pp pprint",
    "warnings": "warn",
    "logging": _LEVELS,
    "logging.Logger": _LEVELS,
    "logging.LoggerAdapter": _LEVELS,
    "io._IOBase": "write writelines flush",
    "csv.writer": "writerow writerows",
    "csv.DictWriter": "writerow writerows",
}.items():
    always(_module, _names)(lambda *args, **keywords: setattr(session(), "met_output", True))


def _may_catch_numpy(frame: Call) -> bool:
    """By the classes that its function names, or by an `except` that names none."""
    steps = frame.listing
    bare = any((a.name, b.name) == ("PUSH_EXC_INFO", "POP_TOP") for a, b in pairwise(steps))
    named = not _WIDE_ENOUGH.isdisjoint(frame.function.__code__.co_names)
    return bare or (named and any(x.catches for x in steps))


@always("numpy", "seterr errstate")
@always("warnings", "simplefilter filterwarnings catch_warnings")
@always("py_warnings", "catch_warnings")
def _on_rounding_errors(*args: object, **keywords: object) -> nullcontext[None]:
    """A kernel goes on with NaN or inf, which is all the same unless a handler was waiting."""
    raises = any(type(x) is str and x in ("raise", "error") for x in (*args, *keywords.values()))
    if raises and any(map(_may_catch_numpy, session().frames)):
        raise Untraceable(
            "it catches NumPy's floating-point errors or warnings, which a kernel does not raise",
            "Test the argument beforehand, or the result with np.isfinite.",
        )
    return nullcontext()


for _name in (*OPERATORS, *COMPARISONS, "matmul"):
    always("operator", _name + "_" * (_name in ("and", "or")))(partial(operations.binary, _name))
    always("operator", "i" + _name)(partial(operations.in_place, _name))
always("operator", "getitem")(items.get_item)
always("operator", "setitem")(items.set_item)
always("builtins", "setattr")(operations.set_attribute)
always("builtins", "abs")(lambda x: operations.unary(abs, x))
always("builtins", "bool")(lambda x=False: _flag(_test(x)))
always("builtins", "iter")(lambda x: calls.note_created(operations.iterate(x)))
always("builtins", "list")(lambda x=(): _sequence(_entries(x)))
always("builtins", "tuple")(lambda x=(): tuple(operations.iterate(x)))
always("builtins", "zip")(
    lambda *xs, strict=False: calls.note_created(zip(*map(operations.iterate, xs), strict=strict))
)
always("builtins", "enumerate")(
    lambda x, start=0: calls.note_created(enumerate(operations.iterate(x), start))
)


@always("dataclasses", "replace")
def _replace(record: Value, /, **changes: object) -> Value:
    kept = {n: getattr(record, n) for n, field in record.__dataclass_fields__.items() if field.init}
    return calls.call(type(record), [], kept | changes)


@always("builtins", "len")
def _len(x: object) -> Value:
    if method := own_method(x, "__len__"):
        return _call(method, x)
    x = x.positions if type(x) is Rows else heap().resolve(x)
    return x.count() if type(x) is Masked else len(x)


@always("builtins", "getattr")
def _getattr(x: object, name: str, default: object = UNBOUND) -> Value:
    try:
        return items.or_else(operations.get_attribute(x, name), default)
    except AttributeError:
        if default is UNBOUND:
            raise
        return default


@always("builtins", "hasattr")
def _hasattr(x: object, name: str) -> Value:
    try:
        value = operations.get_attribute(x, name)
    except AttributeError:
        return False
    return _flag(value.bound()) if type(value) is Choice else True


@always("builtins", "map")
def _map(function: Function, *iterables: Iterable[Value]) -> Iterator[Value]:
    rows = zip(*map(operations.iterate, iterables), strict=False)
    return calls.note_created(iter([_call(function, *row) for row in rows]))


@always("builtins", "filter")
def _filter(function: Value, iterable: Iterable[Value]) -> Value:
    values = list(operations.iterate(iterable))
    kept = _sequence([Maybe(_test(_call(function or bool, x)), x) for x in values])
    return kept if type(kept) is Masked else calls.note_created(iter(kept))


@always("functools", "reduce")
def _reduce(function: Function, iterable: Iterable[Value], *initial: object) -> Value:
    return reduce(partial(_call, function), list(operations.iterate(iterable)), *initial)


def _fold(name: str, iterable: Iterable[Value], start: object) -> Value:
    for condition, x in _entries(iterable):
        start = merge(condition, operations.binary(name, start, x), start)
    return start


always("builtins", "sum")(lambda iterable, start=0: _fold("add", iterable, start))
always("math", "prod")(lambda iterable, start=1: _fold("mul", iterable, start))


@always("math", "fsum")
def _fsum(iterable: Iterable[Value]) -> Value:
    values = _sequence(_entries(iterable))
    return _fold("add", values, 0.0) if is_traced(values) else math.fsum(values)


@always("builtins", "any")
def _any(iterable: Iterable[Value]) -> Value:
    return _flag(nodes.any_of(nodes.apply("and", c, _test(x)) for c, x in _entries(iterable)))


@always("builtins", "all")
def _all(iterable: Iterable[Value]) -> Value:
    fails = [nodes.apply("and", c, nodes.apply("not", _test(x))) for c, x in _entries(iterable)]
    return _flag(nodes.apply("not", nodes.any_of(fails)))


def _best(
    entries: list[Maybe],
    key: Value,
    beats: Callable[[Value, Value], Value],
    default: object,
    error: Exception,
) -> Value:
    empty, best, best_key = nodes.TRUE, None, None
    for k, (present, x) in enumerate(entries):
        x_key = x if key is None else _call(key, x)
        better = nodes.apply("or", empty, _test(beats(x_key, best_key))) if k else nodes.TRUE
        wins = nodes.apply("and", present, better) if k else better
        best, best_key = merge(wins, x, best), merge(wins, x_key, best_key)
        empty = nodes.apply("and", empty, nodes.apply("not", present))
    if default is _ABSENT:
        session().raise_if(empty, error)
        return best
    return merge(empty, default, best)


def _extreme(
    comparison: str, *args: Value, key: Function | None = None, default: object = _ABSENT
) -> Value:
    entries = _entries(args[0] if len(args) == 1 else args)
    beats = partial(operations.binary, comparison)
    return _best(entries, key, beats, default, ValueError("the sequence is empty"))


always("builtins", "max")(partial(_extreme, "gt"))
always("builtins", "min")(partial(_extreme, "lt"))


@always("builtins", "next")
def _next(iterator: Value, default: Value = _ABSENT) -> Value:
    if type(iterator) is not Masked:
        calls.require_own_iterator(iterator)
        return next(iterator) if default is _ABSENT else next(iterator, default)
    first = _best(iterator.entries(), None, lambda a, b: False, default, StopIteration())
    heap().mark_stale(iterator)
    return first


@always("builtins", "sorted")
def _sorted(
    iterable: Iterable[Value], key: Function | None = None, reverse: bool = False
) -> list[Value]:
    rows = [(x if key is None else _call(key, x), x) for x in operations.iterate(iterable)]
    if not any(is_traced(row[0]) for row in rows):
        rows.sort(key=operator.itemgetter(0), reverse=reverse)
    else:
        for k in sorting_network(len(rows)):
            a, b = rows[k : k + 2]
            swap = _test(operations.binary("gt" if reverse else "lt", b[0], a[0]))
            rows[k : k + 2] = merge(swap, b, a), merge(swap, a, b)
    return session().tree.created([x for _, x in rows])


def _exemplar(value: object) -> Value:
    """An untraced value of the same type and shape."""
    operations.note_type_asked(value)
    if type(value) is Masked:
        return [] if value.is_list else _exemplar(as_array(value.values))
    if type(value) is Array:
        return np.zeros(value.shape, dtype_of(value))
    if isinstance(value, Scalar):
        return value.type() if getattr(value, "plain", False) else dtype_of(value).type()
    return value


for _function in (isinstance, type, np.isscalar, np.iscomplexobj, np.isrealobj, np.result_type):
    _table = ALWAYS if _function in (isinstance, type) else FUNCTIONS
    _table[public_name(_function)] = lambda *args, f=_function: f(*map(_exemplar, args))


@always("copy", "deepcopy")
def _deepcopy(value: object) -> Value:
    return calls.note_created(copy.deepcopy(heap().resolve(value), heap().copies_of_shadowed()))
