"""Calls: the user's functions are interpreted, known ones replaced, and the rest just run."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_VARARGS, CO_VARKEYWORDS
from types import CellType, CodeType, FunctionType, MethodType

import numpy as np

from bridge.tracing.bytecode import variable_names
from bridge.tracing.interpreter.frames import Frame
from bridge.tracing.interpreter.heap import owner_of
from bridge.tracing.interpreter.locations import Cell
from bridge.tracing.refusals import Untraceable
from bridge.tracing.session import session
from bridge.tracing.user_code import is_interpreted, python_function
from bridge.tracing.values import Function, Keywords, Value
from bridge.tracing.values.choice import UNBOUND

# Each takes about ten frames of Python's own, whose limit is 1,000.
MOST_NESTED_CALLS = 80


def call(function: Value, args: Sequence[Value], keywords: Keywords) -> Value:
    cls = type(function)
    if cls is FunctionType:
        if is_interpreted(function):
            return _interpret(function, args, keywords)
    elif cls is MethodType:
        if is_interpreted(inner := python_function(function.__func__)):
            return _interpret(inner, [function.__self__, *args], keywords)
    elif cls is partial:
        return call(function.func, [*function.args, *args], {**function.keywords, **keywords})
    elif isinstance(function, type):
        if is_interpreted(function.__init__) and cls.__call__ is type.__call__:  # type: ignore[misc]
            return _construct(function, args, keywords)
    elif is_interpreted(method := getattr(cls, "__call__", None)):  # noqa: B004
        return _interpret(method, [function, *args], keywords)  # type: ignore[arg-type]
    elif (inner := python_function(function)) is not function:
        return call(inner, args, keywords)
    return session().hooks.call_library(function, args, keywords)


def _construct(cls: Value, args: Sequence[Value], keywords: Keywords) -> Value:
    if cls.__new__ is object.__new__:
        instance = session().tree.created(object.__new__(cls))
    else:
        instance = cls.__new__(cls, *args, **keywords)
    call(cls.__init__, [instance, *args], keywords)
    return instance


def _interpret(function: FunctionType, args: Sequence[Value], keywords: Keywords) -> Value:
    frames = session().frames
    if function.__code__.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR):
        raise Untraceable("an `async` function cannot be compiled", "Make it a plain function.")
    if len(frames) >= MOST_NESTED_CALLS:
        raise too_deep()
    # A branch that only prints and raises is not traced.
    session().met_output |= "print" in function.__code__.co_names
    locals = _bind(function, args, dict(keywords))
    frames.append(frame := Frame(session(), function))
    try:
        return frame.run(locals)
    except Untraceable as refusal:
        refusal.place = refusal.place or session().place()
        raise
    finally:
        frames.pop()


def too_deep() -> Untraceable:
    return Untraceable(
        "the depth of this recursion is too great, or depends on the state or the time",
        "Write it as a `for` loop with a fixed bound.",
    )


def _bind(function: FunctionType, args: Sequence[Value], keywords: dict[str, Value]) -> list[Value]:
    """The local variables on entry. By the code object, since a decorator's signature lies."""
    code = function.__code__
    count, names = code.co_argcount, variable_names(code)
    values = list(args[:count])
    defaults = dict(
        zip(reversed(names[:count]), reversed(function.__defaults__ or ()), strict=False)
    )
    defaults |= function.__kwdefaults__ or {}
    for name in names[len(values) : count + code.co_kwonlyargcount]:
        values.append(keywords.pop(name) if name in keywords else defaults.get(name, UNBOUND))
        if values[-1] is UNBOUND:
            raise TypeError(f"{function.__name__}() is missing the argument {name!r}")
    if code.co_flags & CO_VARARGS:
        values.append(tuple(args[count:]))
    elif len(args) > count:
        raise TypeError(f"{function.__name__}() takes {count} arguments but got {len(args)}")
    if code.co_flags & CO_VARKEYWORDS:
        values.append(session().tree.created(keywords))
    elif keywords:
        raise TypeError(f"{function.__name__}() got the unexpected arguments {list(keywords)}")
    closure = function.__closure__ or ()
    return [*values, *[UNBOUND] * (len(names) - len(values) - len(closure)), *closure]


def with_scope(
    caller: FunctionType, variables: list[Value], function: Function, args: list[Value]
) -> tuple[Value, list[Value]]:
    """A form of the built-ins that look at their caller's frame, which here would be ours."""
    if function is exec:
        raise Untraceable("exec cannot be compiled", "Define the function beforehand.")
    if function is not eval and (args or function not in (super, locals, vars, globals)):
        return function, args
    names = variable_names(caller.__code__)
    values = [Cell(x).read() if type(x) is CellType else x for x in variables]
    scope = {name: x for name, x in zip(names, values, strict=False) if x is not UNBOUND}
    if function is super:
        return super, [scope["__class__"], values[0]]
    if function is not eval:
        return (lambda: caller.__globals__ if function is globals else scope), []
    source, *spaces = args
    code = source if type(source) is CodeType else compile(source.strip(), "<eval>", "eval")
    spaces = [space for space in spaces if space is not None] or [caller.__globals__, scope]
    return FunctionType(code, {k: x for space in spaces for k, x in space.items()}), []


def note_created(value: object) -> Value:
    """Mark a value that an operation has just made, so that writes to it need no record."""
    if isinstance(value, list | dict | set | deque | np.ndarray | Iterator):
        session().tree.created(owner_of(value))
    return value


def require_own_iterator(value: object) -> None:
    """An iterator cannot be put back, so only the path that made it may advance it."""
    if isinstance(value, Iterator):
        branch = session().tree.current
        if id(value) not in branch.born:
            raise Untraceable(
                "this advances an iterator that other calls or other branches also see",
                "Put its values in a list, and index that.",
            )
