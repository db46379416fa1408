"""Python's bytecode, which differs in every version, as one list of instructions.

This is the only file that knows the differences. `instructions` says what each name does.
"""

from __future__ import annotations

import dis
import operator
import sys
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

VERSION = sys.version_info[:2]
NEWEST = (3, 15)

# From 3.15 a loop keeps an index above its iterator.
_LOOP_SLOTS = 2 if VERSION >= (3, 15) else 1

_IGNORED = {
    *("NOP", "RESUME", "CACHE", "EXTENDED_ARG", "PRECALL", "KW_NAMES", "NOT_TAKEN"),
    *("COPY_FREE_VARS", "GET_YIELD_FROM_ITER"),
}
_RENAMED = {
    **dict.fromkeys(("LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE"), "LOAD_FAST"),
    **dict.fromkeys(("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"), "JUMP"),
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_NAME": "LOAD_GLOBAL",
}
_BY_NUMBER = {
    *("LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_FAST_AND_CLEAR"),
    *("MAKE_CELL", "LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF"),
}
_CONSTANTS = {
    "LOAD_ASSERTION_ERROR": AssertionError,
    "RETURN_GENERATOR": None,
    "LOAD_BUILD_CLASS": __build_class__,
}
_UNARY = {
    "UNARY_NEGATIVE": operator.neg,
    "UNARY_POSITIVE": operator.pos,
    "INTRINSIC_UNARY_POSITIVE": operator.pos,
    "UNARY_INVERT": operator.invert,
    "LIST_TO_TUPLE": tuple,
    "INTRINSIC_LIST_TO_TUPLE": tuple,
    "INTRINSIC_STOPITERATION_ERROR": lambda error: error,
}
_OPERATORS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{"**": "pow", "@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift"},
    **{">>": "rshift", "<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"},
}
_CONVERSIONS = (None, str, repr, ascii)
_ENDS = {"JUMP", "RETURN_VALUE", "RAISE_VARARGS", "RERAISE"}


@dataclass(slots=True)
class Instruction:
    name: str
    arg: Any
    line: int
    target: int | None = None
    # Where an exception goes: the instruction, the depth of the stack, and whether to push lasti.
    handler: tuple[int, int, bool] | None = None
    # Whether an `except` clause may catch it, rather than mere cleaning up.
    catches: bool = False
    # Whether every way on from here ends in an exception, as after a failed `assert`.
    doomed: bool = True
    # Paths run in order of rank, so that all reach a join before any passes it. A path that jumps
    # back to this instruction waits at rank `latch`, for the rest of the loop's body.
    rank: int = 0
    latch: float = 0
    breaks: bool = False  # whether the loop that starts here has another way out


@lru_cache(maxsize=1024)
def decode(code: CodeType) -> list[Instruction]:
    """The instructions of a code object. Lines count from its first, as equal codes may differ."""
    listing: list[Instruction] = []
    offsets: list[int] = []
    starts: dict[int, int] = {}
    keywords: tuple[str, ...] = ()
    line = 0
    raws = list(dis.get_instructions(code))
    scalings = _scalings(raws)
    for raw in raws:
        starts[raw.offset] = len(listing)
        if raw.positions and raw.positions.lineno:
            line = raw.positions.lineno - code.co_firstlineno
        if raw.opname == "KW_NAMES":
            keywords = code.co_consts[raw.arg or 0]
        steps = [(scalings[raw.offset], None)] if raw.offset in scalings else _translate(raw)
        if raw.opname == "CALL":
            steps, keywords = [("CALL", (raw.arg, keywords))], ()
        listing += [Instruction(name, arg, line) for name, arg in steps]
        offsets += [raw.offset] * len(steps)
        if raw.opcode in dis.hasjrel:
            listing[-1].target = raw.argval
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    for instruction, offset in zip(listing, offsets, strict=True):
        if instruction.target is not None:
            instruction.target = starts[instruction.target]
        for entry in entries:
            if entry.start <= offset < entry.end:
                instruction.handler = starts[entry.target], entry.depth, entry.lasti
    for instruction in listing:
        instruction.catches = _catches(listing, instruction)
    _rank(listing)
    _find_ways_out(listing)
    for head in (x for x in listing if x.name == "FOR_ITER"):
        body = (at for at, x in enumerate(listing) if head.rank < x.rank <= head.latch)
        onward = (listing[k] for at in body for k in _successors(listing, at))
        head.breaks = any(x.rank > head.latch and not x.doomed for x in onward)
    return listing


@lru_cache(maxsize=1024)
def variable_names(code: CodeType) -> tuple[str, ...]:
    cells = [name for name in code.co_cellvars if name not in code.co_varnames]
    return (*code.co_varnames, *cells, *code.co_freevars)


@dataclass
class Names:
    """What some code names. A chain is a global and the attributes taken from it: `np.fft.fft`."""

    chains: list[list[str]] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)  # all its names, strings and instructions


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    names, codes = Names(), [code]
    for inner in codes:
        codes += [x for x in inner.co_consts if type(x) is CodeType]
        listing, chain = decode(inner), list[str]()
        constants = (y if type(y) is tuple else (y,) for y in inner.co_consts)
        keywords = (x for y in constants for x in y if type(x) is str)
        names.words.update(inner.co_names, keywords, (step.name for step in listing))
        joins = {step.target for step in listing}
        for at, step in enumerate(listing):
            before_method = "PUSH_NULL" in (step.name, step.name == "SWAP" and listing[at - 1].name)
            if at in joins or not (step.name == "LOAD_ATTR" or before_method):
                chain = []
            match step.name:
                case "LOAD_GLOBAL":
                    names.chains.append(chain := [step.arg])
                case "LOAD_ATTR" if chain:
                    chain.append(step.arg)
                case "LOAD_ATTR" | "IMPORT_FROM":
                    names.attributes.add(step.arg)
                case "STORE_ATTR":
                    names.attributes |= {step.arg, "__setattr__"}
                case "IMPORT_NAME":
                    names.imports.add("." * listing[at - 2].arg + step.arg)
                case "IS_OP" if listing[at - 1].name != "LOAD_CONST":
                    names.words.add("is_")  # as `operator` calls it
                case "STORE_DEREF" if variable_names(inner)[step.arg] in code.co_freevars:
                    names.words.add("nonlocal")
                case "FORMAT" | "MATCH_CLASS":
                    names.attributes.add("format")
                case "LOAD_CONST" if type(step.arg) is str and "%" in step.arg:
                    names.attributes.add("format")
    return names


def rebinds(code: CodeType) -> bool:
    """Whether it, or a function inside it, assigns to a `nonlocal`."""
    return VERSION > NEWEST or "nonlocal" in names_in(code).words


def _scalings(raws: list[dis.Instruction]) -> dict[int, str]:
    """New names, by offset, for the two operations of each `a * b @ c` that has no branch."""
    found: dict[int, str] = {}
    for at in (k for k, x in enumerate(raws) if (x.opname, x.argrepr) == ("BINARY_OP", "*")):
        above = 0  # values on the stack
        for raw in map(raws.__getitem__, range(at + 1, len(raws))):
            if raw.is_jump_target or raw.opcode in dis.hasjrel:
                break
            if (raw.opname, raw.argrepr, above) == ("BINARY_OP", "@", 1):
                found |= {raws[at].offset: "SCALE", raw.offset: "SCALED_PRODUCT"}
            if (above := above + dis.stack_effect(raw.opcode, raw.arg)) < 1:
                break
    return found


def _translate(raw: dis.Instruction) -> list[tuple[str, Any]]:
    name, number = _RENAMED.get(raw.opname, raw.opname), raw.arg or 0
    null = [("PUSH_NULL", None)]
    if name == "CALL_INTRINSIC_1":
        name = raw.argrepr
    if name in _IGNORED:
        return []
    if name in _BY_NUMBER:
        return [(name, number)]
    if name in _CONSTANTS:
        return [("LOAD_CONST", _CONSTANTS[name])]
    if name in _UNARY:
        return [("UNARY", _UNARY[name])]
    if name.count("_FAST") == 2:
        first, second = name.split("_")[0], name.replace("_BORROW", "").split("_")[2]
        return [(f"{first}_FAST", number >> 4), (f"{second}_FAST", number & 15)]
    if name.startswith("POP_JUMP"):
        test = [("LOAD_CONST", None), ("IS_OP", 0)] if name.endswith("NONE") else []
        return [*test, ("BRANCH", not name.endswith(("FALSE", "NOT_NONE")))]
    match name:
        case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
            return [("BRANCH_OR_POP", "TRUE" in name)]
        case "LOAD_COMMON_CONSTANT":
            return [("LOAD_CONST", dis._common_constants[number])]  # type: ignore[attr-defined]
        case "POP_EXCEPT":  # The last variable holds the exception that is being handled.
            return [("STORE_FAST", -1)]
        case "RETURN_CONST":
            return [("LOAD_CONST", raw.argval), ("RETURN_VALUE", None)]
        case "LOAD_GLOBAL":
            return null * (raw.opname == name and number & 1) + [(name, raw.argval)]
        case "LOAD_METHOD" | "LOAD_ATTR":
            method = name == "LOAD_METHOD" or (VERSION >= (3, 12) and number & 1)
            return [*null, ("SWAP", 2)] * method + [("LOAD_ATTR", raw.argval)]
        case "LOAD_SUPER_ATTR":
            return [
                ("SUPER", None),
                *[*null, ("SWAP", 2)] * (number & 1),
                ("LOAD_ATTR", raw.argval),
            ]
        case "LOAD_SPECIAL":
            return [("LOAD_ATTR", raw.argrepr), *null]
        case "BINARY_OP" if raw.argrepr == "[]":
            return [("BINARY_SUBSCR", None)]
        case "BINARY_OP":
            symbol = raw.argrepr
            return [("IN_PLACE" if symbol[-1] == "=" else "BINARY", _OPERATORS[symbol.rstrip("=")])]
        case "COMPARE_OP":
            cast = [("TO_BOOL", None)] * raw.argrepr.startswith("bool")
            return [("BINARY", _OPERATORS[raw.argval]), *cast]
        case "BINARY_SLICE" | "STORE_SLICE":
            return [("BUILD_SLICE", 2), (name.replace("SLICE", "SUBSCR"), None)]
        case "GET_ITER":
            return [(name, None), *null * (_LOOP_SLOTS - 1)]
        case "FOR_ITER":
            return [(name, (_LOOP_SLOTS, VERSION >= (3, 12)))]
        case "POP_TOP" | "END_FOR" | "POP_ITER":
            counts = {"END_FOR": 2 if VERSION == (3, 12) else 1, "POP_ITER": _LOOP_SLOTS}
            return [("POP", counts.get(name, 1))]
        case "SEND":
            return [(name, (_LOOP_SLOTS, VERSION >= (3, 12)))]
        case "END_SEND":
            return [("SWAP", _LOOP_SLOTS + 1), ("POP", _LOOP_SLOTS)]
        case "CALL_FUNCTION_EX":
            return [*null * (VERSION < (3, 14) and not number & 1), (name, None)]
        case "FORMAT_VALUE":
            empty = [("LOAD_CONST", "")] * (not number & 4)
            return [*empty, ("FORMAT", _CONVERSIONS[number & 3])]
        case "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC":
            return [*[("LOAD_CONST", "")] * (name == "FORMAT_SIMPLE"), ("FORMAT", None)]
        case "CONVERT_VALUE":
            return [("UNARY", _CONVERSIONS[number])]
        case "MAKE_FUNCTION":
            flags = [("SET_FUNCTION_ATTRIBUTE", flag) for flag in (8, 4, 2, 1) if number & flag]
            return [(name, None), *flags]
        case "WITH_EXCEPT_START":
            return [(name, 5 if VERSION >= (3, 14) else 4)]
        case "IMPORT_NAME" | "IMPORT_FROM" | "LOAD_CONST":
            return [(name, raw.argval)]
    return [(name, raw.argval if raw.opcode in dis.hasname else number)]


def _catches(listing: list[Instruction], instruction: Instruction) -> bool:
    seen = set()
    while instruction.handler and (at := instruction.handler[0]) not in seen:
        seen.add(at)
        instruction = listing[at]
        if instruction.name == "PUSH_EXC_INFO" and listing[at + 1].name != "WITH_EXCEPT_START":
            return True
    return False


def _successors(listing: list[Instruction], at: int) -> list[int]:
    instruction = listing[at]
    found = [] if instruction.name in _ENDS or at + 1 == len(listing) else [at + 1]
    found += [] if instruction.target is None else [instruction.target]
    return sorted(found, reverse=True) + ([instruction.handler[0]] if instruction.handler else [])


def ends_loop(listing: list[Instruction], at: int) -> bool:
    """Whether one way on from a test leaves its loop. A `while` may also test before its head."""
    test = listing[at]
    back = (x for x in listing if x.target is not None and listing[x.target].rank <= x.rank)
    if any(x.line == test.line and x.name != "JUMP" for x in back):
        return True
    around = [x for x in listing if x.latch and x.rank <= test.rank <= x.latch]
    if not around or test.target is None:
        return False
    head = max(around, key=lambda x: x.rank)
    for way in ([k] for k in (at + 1, test.target)):
        for k in way:
            inside = head.rank < listing[k].rank <= head.latch
            way += [x for x in _successors(listing, k) if inside and x not in way]
        if all(listing[k] is not head for k in way):
            return True
    return False


def _find_ways_out(listing: list[Instruction]) -> None:
    before: list[list[int]] = [[] for _ in listing]
    for at in range(len(listing)):
        for following in _successors(listing, at):
            before[following].append(at)
    stack = [at for at, x in enumerate(listing) if x.name in ("RETURN_VALUE", "YIELD_VALUE")]
    while stack:
        if listing[at := stack.pop()].doomed:
            listing[at].doomed = False
            stack += before[at]


def _rank(listing: list[Instruction]) -> None:
    """Reverse postorder. The later successor is visited first, so loops rank before their exits."""
    stack, seen, rank = [(0, iter(_successors(listing, 0)))], {0}, len(listing)
    while stack:
        following = next((k for k in stack[-1][1] if k not in seen), None)
        if following is None:
            listing[stack.pop()[0]].rank = rank = rank - 1
        else:
            seen.add(following)
            stack.append((following, iter(_successors(listing, following))))
    for at in seen:
        for head in (listing[k] for k in _successors(listing, at)):
            if head.rank <= listing[at].rank:
                # The fraction puts an inner loop before an outer one that ends at the same place.
                head.latch = max(head.latch, listing[at].rank + 1 / (2 + head.rank))
