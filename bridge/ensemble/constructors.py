"""What a class computes its attributes from, by its bytecode."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Mapping
from functools import lru_cache
from types import CodeType, FunctionType

Origins = dict[str, set[str]]  # for each name that is assigned to, those that the value comes from
_COMPUTED = "()"  # among those, unless it is only passed on
_CALLING = "CALL", "PRECALL", "CALL_KW", "KW_NAMES", "NOP"
_PASSING = {"float", "float32", "float64", "int", "np", "numpy", "array", "asarray", "copy"}


def arguments(cls: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(cls).parameters if type(cls.__init__) is FunctionType else {}  # type: ignore[misc]


@lru_cache(maxsize=64)
def renamed(cls: type) -> dict[str, str]:
    """The attributes that keep an argument of another name, as in `self.V = volume`, with that."""
    found = _scanned(cls, frozenset())[1]
    given = arguments(cls).keys() - found.keys()
    return {k: x for k, own in found.items() for x in given if own - _PASSING == {x}}


@lru_cache(maxsize=64)
def assignments(cls: type, scalars: frozenset[str]) -> Origins:
    """Of the constructor, and of properties that keep what they have computed."""
    kept, found = renamed(cls), _scanned(cls, scalars)[0]
    return {
        name: own if name in kept else own | {k for k, x in kept.items() if x in own}
        for name, own in found.items()
    }


@lru_cache(maxsize=64)
def _scanned(cls: type, scalars: frozenset[str]) -> tuple[Origins, Origins]:
    """Of all names in the end, and of the attributes as they are first set."""
    origins: Origins = {}
    first: Origins = {}

    def read(name: str, active: set[str]) -> set[str]:
        """A method or a property stands for all that it reads."""
        found = {name, *origins.get(name, ())} - {"self"}
        for base in cls.__mro__[::-1] if name not in active else ():
            method = vars(base).get(name)
            method = getattr(method, "fget", getattr(method, "__func__", method))
            found |= scan(method, active | {name}) if type(method) is FunctionType else set()
        return found

    def scan(method: FunctionType, active: set[str]) -> set[str]:
        """Straight through, with names for values. A condition counts for the next assignment."""
        stack, tested, everything, op = list[set[str]](), set[str](), set[str](), ""
        for step in dis.get_instructions(method):
            before, op, value = op, step.opname, step.argval
            names = [*value] if type(value) is tuple else [value]
            stack[:0] = [set()] * (64 - len(stack))  # for an `except` clause, which finds more
            height = len(stack) + dis.stack_effect(step.opcode, step.arg, jump=False)
            height += op == "END_FOR"
            op = "POP_ITER" if (before, op) == ("END_FOR", "POP_TOP") else op  # as after 3.13
            if op == "SWAP":
                stack[-1], stack[-value] = stack[-value], stack[-1]
            elif op.endswith(("FAST", "BORROW", "CHECK", "DEREF", "CLOSURE")):
                for verb, name in zip(re.findall("LOAD|STORE", op), names, strict=False):
                    if verb == "LOAD":
                        stack.append(read(name, active))
                    else:
                        old = () if before == "FOR_ITER" else origins.get(name, ())
                        origins[name], tested = tested.union(stack.pop(), old), set()
            elif op.startswith("STORE_") or op in ("POP_TOP", "RAISE_VARARGS"):
                given, tested = tested.union(*stack[height:]), set()
                if op == "STORE_ATTR":
                    first.setdefault(value, given)
                # Setting an entry, or a call, may change any array that it names.
                arrays = (
                    stack[height + 1] if op in ("STORE_SUBSCR", "STORE_SLICE") else given
                ) - scalars
                for name in names if type(value) is str else arrays & origins.keys():
                    origins[name] = given.union(origins.get(name, ()))
                del stack[height:]
            elif "JUMP" in op:
                tested |= stack[-1]
                del stack[height:]
            elif op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                stack[-1] = stack[-1] | read(value, active)
                stack = [*stack, set()][:height]
            elif op.startswith(("LOAD", "PUSH", "BUILD")) and height > len(stack):
                inner = value.co_names if type(value) is CodeType else ()
                if op == "LOAD_GLOBAL":  # It may get self. The dot keeps them from being changed.
                    helper = method.__globals__.get(value)
                    inner = tuple(f".{x}" for x in _attributes(helper, "LOAD_ATTR"))
                plain = op == "PUSH_NULL" or (op == "LOAD_GLOBAL" and value in _PASSING)
                inner += (_COMPUTED,) * (not plain)
                stack += [{x for k in inner for x in read(k, active)}] * (height - len(stack))
            else:
                at = min(height, len(stack)) - 1
                made = set() if op in _CALLING else {_COMPUTED}
                stack[at:] = [made.union(*stack[at:])] * (height - at)
            everything.update(*stack[-2:])
        return everything

    members = (x for base in cls.__mro__ for x in vars(base).items() if type(x[1]) is property)
    lazy = (name for name, x in members if _attributes(x.fget, "STORE_ATTR"))
    for name in ("__init__", "__post_init__", *lazy):
        read(name, set())
    for own in origins.values():
        own |= {y for x in own if x[0] == "." for y in (x[1:], *origins.get(x[1:], ()))}
    return origins, first


def _attributes(function: object, op: str) -> list[str]:
    steps = dis.get_instructions(function) if type(function) is FunctionType else ()
    return [x.argval for x in steps if x.opname == op]
