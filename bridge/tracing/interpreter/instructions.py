"""What each instruction does to a path. The names are those of `bytecode`."""

from __future__ import annotations

import builtins
import types
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CellType, CodeType, FunctionType

import numpy as np

from bridge.graph import nodes
from bridge.tracing.bytecode import variable_names
from bridge.tracing.interpreter import calls, items, operations
from bridge.tracing.interpreter.carried import LOST, not_carried
from bridge.tracing.interpreter.frames import STEPS, Frame, Path
from bridge.tracing.interpreter.heap import heap
from bridge.tracing.interpreter.locations import Cell, Global, before_write
from bridge.tracing.values import Function, Keywords, Value
from bridge.tracing.values.arrays import Maybe
from bridge.tracing.values.choice import UNBOUND
from bridge.tracing.values.scalars import Real, Scalar

NULL = object()
LARGEST_SCALED = 400  # entries; up to here, `p * W @ x` is rounded in NumPy's order
_LAZY_IMPORT: Value = getattr(types, "LazyImportType", None)


def step(function: Function) -> Function:
    STEPS[function.__name__.upper().rstrip("_")] = function
    return function


def _pop(path: Path, count: int) -> list[Value]:
    start = len(path.stack) - count
    values = path.stack[start:]
    del path.stack[start:]
    return values


def _pushes(name: str, count: int | None, compute: Function) -> None:
    """An instruction that replaces `count` values (None: as many as its argument says) by one."""

    def run(frame: Frame, path: Path, arg: Value) -> None:
        path.stack.append(compute(frame, arg, *_pop(path, arg if count is None else count)))

    STEPS[name] = run


def _consumes(name: str, count: int, act: Function) -> None:
    def run(frame: Frame, path: Path, arg: object) -> None:
        act(frame, arg, *_pop(path, count))

    STEPS[name] = run


def _inspects(name: str, compute: Callable[[Value, Value], Value]) -> None:
    """An instruction that leaves the top value, and pushes one made from it and the argument."""
    STEPS[name] = lambda frame, path, arg: path.stack.append(compute(path.stack[-1], arg))


def _grows(name: str, count: int, method: str) -> None:
    """An instruction that adds to a container further down the stack."""

    def run(frame: Frame, path: Path, depth: int) -> None:
        values = _pop(path, count)
        calls.call(getattr(path.stack[-depth], method), values, {})

    STEPS[name] = run


def _boolean(condition: Value, invert: int = 0) -> Value:
    if type(condition) is bool:
        return condition != bool(invert)
    return Real(nodes.apply("not", condition) if invert else condition, bool, True)


_pushes("PUSH_NULL", 0, lambda f, _: NULL)
_pushes("UNARY", 1, lambda f, function, x: operations.unary(function, x))
_pushes("UNARY_NOT", 1, lambda f, _, x: _boolean(operations.condition(x), 1))
_pushes("TO_BOOL", 1, lambda f, _, x: _boolean(operations.condition(x)))
_pushes("IS_OP", 2, lambda f, invert, a, b: _boolean(operations.identical(a, b), invert))
_pushes("CONTAINS_OP", 2, lambda f, invert, a, b: _boolean(operations.contains(b, a), invert))
_pushes("IN_PLACE", 2, lambda f, name, a, b: operations.in_place(name, a, b))
_pushes("BINARY_SUBSCR", 2, lambda f, _, x, index: items.get_item(x, index))
_pushes("LOAD_ATTR", 1, lambda f, name, x: operations.get_attribute(x, name))
_pushes("SUPER", 3, lambda f, _, make, cls, self: make(cls, self))
_pushes("BUILD_TUPLE", None, lambda f, _, *values: values)
_pushes("BUILD_LIST", None, lambda f, _, *values: f.tree.created(list(values)))
_pushes("BUILD_SET", None, lambda f, _, *values: f.tree.created(set(values)))
_pushes("BUILD_SLICE", None, lambda f, _, *bounds: slice(*bounds))
_pushes("BUILD_STRING", None, lambda f, _, *pieces: "".join(pieces))
_pushes("FORMAT", 2, lambda f, convert, x, form: format(convert(x) if convert else x, form))
_pushes("MAKE_FUNCTION", 1, lambda f, _, code: _function(code, f.function.__globals__))
_consumes("STORE_SUBSCR", 3, lambda f, _, value, x, index: items.set_item(x, index, value))
_consumes("DELETE_SUBSCR", 2, lambda f, _, x, index: calls.call(x.__delitem__, [index], {}))
_consumes("STORE_ATTR", 2, lambda f, name, value, x: operations.set_attribute(x, name, value))
_consumes("DELETE_ATTR", 1, lambda f, name, x: operations.set_attribute(x, name, UNBOUND))
_consumes("STORE_GLOBAL", 1, lambda f, name, x: Global(f.function.__globals__, name).assign(x))
_consumes("DELETE_GLOBAL", 0, lambda f, name: Global(f.function.__globals__, name).assign(UNBOUND))
STEPS["LOAD_CONST"] = lambda frame, path, value: path.stack.append(value)
_inspects("GET_LEN", lambda x, _: calls.call(len, [x], {}))
_inspects("MATCH_SEQUENCE", lambda x, _: isinstance(x, Sequence) and not isinstance(x, str | bytes))
_inspects("IMPORT_FROM", getattr)
_grows("LIST_EXTEND", 1, "extend")
_grows("SET_ADD", 1, "add")
_grows("SET_UPDATE", 1, "update")
_grows("MAP_ADD", 2, "__setitem__")
_grows("DICT_UPDATE", 1, "update")
_grows("DICT_MERGE", 1, "update")


@step
def binary(frame: Frame, path: Path, name: str) -> None:
    right = path.stack.pop()
    path.stack[-1] = operations.binary(name, path.stack[-1], right)


@step
def scale(frame: Frame, path: Path, _: None) -> None:
    """A large matrix keeps its factor apart until after its product, to spare a node an entry."""
    pair = list(map(heap().resolve, path.stack[-2:]))
    for factor, matrix in (pair, pair[::-1]):
        large = isinstance(matrix, np.ndarray) and matrix.size > LARGEST_SCALED
        if large and isinstance(factor, Scalar):
            path.stack[-2:] = factor, operations.binary("mul", matrix, 1.0)
            return
    path.stack[-2:] = None, operations.binary("mul", *path.stack[-2:])


@step
def scaled_product(frame: Frame, path: Path, _: None) -> None:
    binary(frame, path, "matmul")
    if path.stack[-2] is None:
        del path.stack[-2]
    else:
        binary(frame, path, "mul")


def _append(frame: Frame, entries: list[Value], value: object) -> None:
    before_write(entries)
    entries.append(value)


@step
def list_append(frame: Frame, path: Path, depth: int) -> None:
    value = path.stack.pop()
    _append(frame, path.stack[-depth], value)


@step
def pop(frame: Frame, path: Path, count: int) -> None:
    del path.stack[-count:]


@step
def copy(frame: Frame, path: Path, depth: int) -> None:
    path.stack.append(path.stack[-depth])


@step
def swap(frame: Frame, path: Path, depth: int) -> None:
    path.stack[-1], path.stack[-depth] = path.stack[-depth], path.stack[-1]


def _bound(frame: Frame, value: object, index: int) -> Value:
    if value is UNBOUND or value is LOST:
        name = variable_names(frame.function.__code__)[index]
        if value is LOST:
            raise not_carried(f"`{name}`")
        raise UnboundLocalError(f"the variable {name!r} has no value here")
    return value


@step
def load_fast(frame: Frame, path: Path, index: int) -> None:
    path.stack.append(_bound(frame, path.locals[index], index))


@step
def load_fast_and_clear(frame: Frame, path: Path, index: int) -> None:
    # In a tuple, so that a Choice is put back as it is and not unfolded.
    path.stack.append(_Saved((path.locals[index],)))
    path.locals[index] = UNBOUND


class _Saved(tuple):
    """A variable that a comprehension hides for a while."""


@step
def store_fast(frame: Frame, path: Path, index: int) -> None:
    value = path.stack.pop()
    path.locals[index] = value[0] if type(value) is _Saved else value


@step
def delete_fast(frame: Frame, path: Path, index: int) -> None:
    path.locals[index] = UNBOUND


@step
def make_cell(frame: Frame, path: Path, index: int) -> None:
    value = path.locals[index]
    path.locals[index] = frame.tree.created(CellType() if value is UNBOUND else CellType(value))


@step
def load_deref(frame: Frame, path: Path, index: int) -> None:
    path.stack.append(_bound(frame, Cell(path.locals[index]).read(), index))


@step
def store_deref(frame: Frame, path: Path, index: int) -> None:
    Cell(path.locals[index]).assign(path.stack.pop())


@step
def delete_deref(frame: Frame, path: Path, index: int) -> None:
    Cell(path.locals[index]).assign(UNBOUND)


@step
def load_global(frame: Frame, path: Path, name: str) -> None:
    value: Value = frame.function.__globals__.get(name, UNBOUND)
    if value is UNBOUND:
        value = frame.function.__builtins__.get(name, UNBOUND)  # type: ignore[attr-defined]
    if value is UNBOUND:
        raise NameError(f"name {name!r} is not defined")
    path.stack.append(value.resolve() if type(value) is _LAZY_IMPORT else value)


@step
def build_map(frame: Frame, path: Path, count: int) -> None:
    flat = _pop(path, 2 * count)
    path.stack.append(frame.tree.created(dict(zip(flat[::2], flat[1::2], strict=True))))


@step
def build_const_key_map(frame: Frame, path: Path, count: int) -> None:
    *values, keys = _pop(path, count + 1)
    path.stack.append(frame.tree.created(dict(zip(keys, values, strict=True))))


@step
def unpack_sequence(frame: Frame, path: Path, count: int) -> None:
    values = list(operations.iterate(path.stack.pop()))
    if len(values) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(values)}")
    path.stack.extend(reversed(values))


@step
def unpack_ex(frame: Frame, path: Path, counts: int) -> None:
    values = list(operations.iterate(path.stack.pop()))
    start, end = counts & 255, len(values) - (counts >> 8)
    if end < start:
        raise ValueError(f"not enough values to unpack: got {len(values)}")
    middle = frame.tree.created(values[start:end])
    path.stack.extend(reversed([*values[:start], middle, *values[end:]]))


@step
def match_class(frame: Frame, path: Path, count: int) -> None:
    subject, cls, names = _pop(path, 3)
    if not calls.call(isinstance, [subject, cls], {}):
        return path.stack.append(None)
    positional = getattr(cls, "__match_args__", None)
    values = [subject] * count if positional is None else []
    values += [operations.get_attribute(subject, n) for n in (*(positional or ())[:count], *names)]
    path.stack.append(tuple(values))


@step
def import_name(frame: Frame, path: Path, name: str) -> None:
    level, names = _pop(path, 2)
    path.stack.append(builtins.__import__(name, frame.function.__globals__, None, names, level))


# Control flow


@step
def jump(frame: Frame, path: Path, _: object) -> None:
    path.at = frame.instruction.target  # type: ignore[assignment]


@step
def branch(frame: Frame, path: Path, sense: bool, keep: bool = False) -> None:
    value = path.stack.pop()

    def go(taker: Path) -> None:
        jump(frame, taker, None)
        if keep:
            taker.stack.append(value)

    condition = operations.condition(value)
    if type(condition) is bool:
        return go(path) if condition == sense else None
    taken = condition if sense else nodes.apply("not", condition)
    stays, jumps = (frame.listing[at or 0].doomed for at in (path.at, frame.instruction.target))
    if stays == jumps or frame.session.catching() or frame.tree.decided(taken) is not None:
        frame.branch(path, taken, go)
        return None
    # The side that only raises is not traced: the code that words its message need not compile.
    frame.session.raise_if(taken if jumps else nodes.apply("not", taken), AssertionError())
    return go(path) if stays else None


STEPS["BRANCH_OR_POP"] = partial(branch, keep=True)


class Cursor:
    """A place in an iteration. It never moves, so each path can hold its own."""

    __slots__ = ("_next", "_source", "cost", "left", "made")

    def __init__(self, source: Iterator[Value], left: int, cost: int = 0) -> None:
        self._source, self.left = source, left
        self.made, self.cost = nodes.count(), cost  # so far, and in the round before
        self._next: tuple[Value, Cursor] | None = None

    @classmethod
    def over(cls, value: object) -> Cursor:
        if type(value) is Cursor:
            return value
        length = len(value) if isinstance(value, range | list | tuple | np.ndarray) else 0
        return cls(operations.iterate(value, maybe=True), length)

    def advance(self) -> tuple[Value, Cursor]:
        if self._next is None:
            following = Cursor(self._source, self.left - 1, nodes.count() - self.made)
            self._next = next(self._source, NULL), following
        return self._next


_pushes("GET_ITER", 1, lambda f, _, x: Cursor.over(x))


@step
def for_iter(frame: Frame, path: Path, layout: tuple[int, bool]) -> None:
    depth, popped_later = layout
    cursor = Cursor.over(path.stack[-depth])
    value, path.stack[-depth] = cursor.advance()
    if not frame.instruction.breaks:
        # Too large a loop is refused early. In one over pairs, the later rounds cost half as much.
        frame.session.reserve(min(cursor.cost, path.stack[-depth].cost) * cursor.left // 2)
    if value is NULL:
        path.stack[-1:] = [path.stack[-1], None] if popped_later else []
        return jump(frame, path, None)
    if type(value) is Maybe:
        here, absent = path.at - 1, nodes.apply("not", value.condition)
        if frame.branch(path, absent, lambda skipper: setattr(skipper, "at", here)):
            return None
        value = value.value
    path.stack.append(value)


@step
def return_value(frame: Frame, path: Path, _: object) -> bool:
    frame.returned[frame.tree.current] = path.stack.pop()
    return True


@step
def yield_value(frame: Frame, path: Path, _: object) -> None:
    _append(frame, frame.yielded, path.stack[-1])
    path.stack[-1] = None


@step
def send(frame: Frame, path: Path, layout: tuple[int, bool]) -> None:
    """All of a `yield from`."""
    depth, popped_later = layout
    cursor = Cursor.over(path.stack[-depth - 1])
    while (entry := cursor.advance())[0] is not NULL:
        _append(frame, frame.yielded, entry[0])
        if type(entry[0]) is Maybe:
            heap().mark_ragged(frame.yielded)
        cursor = entry[1]
    if not popped_later:
        del path.stack[-2]
    jump(frame, path, None)


# Calls


def _function(code: CodeType, globals: dict[str, Value]) -> FunctionType:
    return FunctionType(code, globals, closure=tuple(CellType() for _ in code.co_freevars))


@step
def set_function_attribute(frame: Frame, path: Path, flag: int) -> None:
    value, function = _pop(path, 2)
    if flag == 8:
        function = FunctionType(function.__code__, function.__globals__, closure=value)
    elif flag in (1, 2):
        setattr(function, "__defaults__" if flag == 1 else "__kwdefaults__", value)
    path.stack.append(function)


def _invoke(frame: Frame, path: Path, args: Sequence[Value], keywords: Keywords) -> None:
    # Versions differ in the order of the callable and its NULL, but `self` always comes second.
    function, *first = (value for value in _pop(path, 2) if value is not NULL)
    args = [*first, *args]
    if type(function) is type(eval) or function is super:
        function, args = calls.with_scope(frame.function, path.locals, function, args)
    path.stack.append(calls.call(function, args, keywords))


@step
def call(frame: Frame, path: Path, arg: tuple[int, tuple[str, ...]]) -> None:
    count, names = arg
    keywords = dict(zip(names, _pop(path, len(names)), strict=True))
    _invoke(frame, path, _pop(path, count - len(names)), keywords)


@step
def call_kw(frame: Frame, path: Path, count: int) -> None:
    call(frame, path, (count, path.stack.pop()))


@step
def call_function_ex(frame: Frame, path: Path, _: None) -> None:
    args, keywords = _pop(path, 2)
    _invoke(frame, path, list(operations.iterate(args)), {} if keywords is NULL else keywords)


# Exceptions


@step
def raise_varargs(frame: Frame, path: Path, count: int) -> None:
    error = _pop(path, count)[0] if count else path.locals[-1]
    error = error() if isinstance(error, type) else error
    frame.session.deliberate.add(error)
    raise error


@step
def reraise(frame: Frame, path: Path, _: object) -> None:
    raise path.stack.pop()


@step
def push_exc_info(frame: Frame, path: Path, _: object) -> None:
    path.stack.insert(-1, _Saved((path.locals[-1],)))
    path.locals[-1] = path.stack[-1]


@step
def check_exc_match(frame: Frame, path: Path, _: object) -> None:
    path.stack[-1] = isinstance(path.stack[-2], path.stack[-1])


@step
def before_with(frame: Frame, path: Path, _: object) -> None:
    manager = path.stack.pop()
    path.stack += [manager.__exit__, calls.call(manager.__enter__, [], {})]


@step
def with_except_start(frame: Frame, path: Path, depth: int) -> None:
    error = path.stack[-1]
    path.stack.append(calls.call(path.stack[-depth], [type(error), error, None], {}))
