"""A kernel as CUDA C, a thread per trajectory. It needs no header, since NVRTC has none."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from bridge.engines.builtin.language import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    Buffer,
    Indices,
    Local,
    Value,
    ir,
)
from bridge.graph.ops import OPS

BLOCK = 128  # threads: four warps, which fit a multiprocessor's registers whatever each takes
# The language fuses only where it says so, which makes arithmetic agree with the CPU to the bit.
MOST_SHARED = 4  # entries of a cold Local in shared memory; more would leave room for fewer blocks
OPTIONS = ("--fmad=false",)

_TYPES = {F32: "float", F64: "double", I32: "int", I64: "long long", BOOL: "bool"}
_FORMS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "!{}",
    "select": "{} ? {} : {}",
    "convert": "({type}){}",
    "any": "{}",
    "share": "2 * __popc(__ballot_sync(0xffffffffu, {}))",
    "worker": "blockIdx.x * blockDim.x + threadIdx.x",
}
# Signed overflow is undefined in C, and the language wraps.
_INTEGER_FORMS = {
    op: f"({{type}})((unsigned {{type}}){{}} {sign} {{}})"
    for op, sign in (("mul", "*"), ("shl", "<<"), ("shr", ">>"))
}
_BITCASTS = {
    F32: "__int_as_float",
    F64: "__longlong_as_double",
    I32: "__float_as_int",
    I64: "__double_as_longlong",
}


def render(kernel: ir.Function) -> str:
    renderer = _Renderer()
    renderer.define(kernel, f'extern "C" __global__ void __launch_bounds__({BLOCK})')
    tables = (f"__device__ const int {table}" for table in renderer.tables.values())
    return "\n\n".join([*tables, *renderer.functions.values()]) + "\n"


def _declaration(local: Local) -> list[str]:
    type, name = _TYPES[local.type], local.name
    if not (local.cold and local.size <= MOST_SHARED):
        return [f"{type} {name}[{max(local.size, 1)}];"]
    # Rows of odd length fall in different banks.
    return [
        f"__shared__ {type} {name}_rows[{BLOCK}][{local.size | 1}];",
        f"{type}* const {name} = {name}_rows[threadIdx.x];",
    ]


class _Renderer:
    def __init__(self) -> None:
        self.functions: dict[ir.Function, str] = {}
        self.tables: dict[str, str] = {}

    def define(self, function: ir.Function, prefix: str) -> None:
        parameters = ",\n    ".join(map(_parameter, function.parameters))
        body = [line for local in function.locals for line in _declaration(local)]
        body += self.block(function.body)
        if function.result is not None:
            body.append(f"return {_value(function.result)};")
        lines = [f"{prefix} {function.name}(\n    {parameters}) {{", *_indented(body), "}"]
        self.functions[function] = "\n".join(lines)

    def block(self, statements: Sequence[ir.Statement]) -> Iterator[str]:
        for statement in statements:
            match statement:
                case ir.Let(target, op, args):
                    if args and isinstance(table := args[0], Indices):
                        entries = ",".join(map(str, table.values.tolist())) or "0"
                        self.tables[table.name] = f"{table.name}[] = {{{entries}}};"
                    yield _bind(target, _expression(op, target, args))
                case ir.Store(memory, index, value):
                    yield f"{_place(memory, index)} = {_value(value)};"
                case ir.Call(target, function, args):
                    if function not in self.functions:
                        returns = "void" if target is None else _TYPES[target.type]
                        self.define(function, f"__device__ __noinline__ {returns}")
                    text = f"{function.name}({', '.join(map(_argument, args))})"
                    yield f"{text};" if target is None else _bind(target, text)
                case ir.If(condition, body):
                    yield from self.braced(f"if ({_value(condition)})", body)
                case ir.While(test, condition, body):
                    leave = f"if (!{_value(condition)}) break;"
                    yield "for (;;) {"
                    yield from _indented([*self.block(test), leave, *self.block(body)])
                    yield "}"
                case ir.For(counter, start, stop, body):
                    i = counter.name
                    yield "#pragma unroll 1"
                    head = f"for (int {i} = {_value(start)}; {i} < {_value(stop)}; {i}++)"
                    yield from self.braced(head, body)
                case ir.Lanes() | ir.Together():
                    yield from self.block(statement.body)

    def braced(self, head: str, body: list[ir.Statement]) -> list[str]:
        return [f"{head} {{", *_indented(list(self.block(body))), "}"]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _bind(target: Value, expression: str) -> str:
    return f"const {_TYPES[target.type]} {target.name} = {expression};"


def _strides(buffer: Buffer) -> list[str]:
    count = buffer.dimensions if buffer.dimensions > 1 else 0
    return [f"{buffer.name}_stride{axis}" for axis in range(count)]


def _parameter(parameter: Value | Local | Buffer) -> str:
    type = _TYPES[parameter.type]
    if isinstance(parameter, Buffer):
        pointer = f"{type}*" if parameter.output else f"const {type}* __restrict__"
        strides = (f"long long {stride}" for stride in _strides(parameter))
        return ", ".join([f"{pointer} {parameter.name}", *strides])
    return f"{type}{'*' if isinstance(parameter, Local) else ''} {parameter.name}"


def _argument(argument: Value | Local | Buffer) -> str:
    if isinstance(argument, Buffer):
        return ", ".join([argument.name, *_strides(argument)])
    return argument.name if isinstance(argument, Local) else _value(argument)


def _place(memory: Local | Buffer, index: tuple[Value, ...]) -> str:
    if isinstance(memory, Local) or len(index) == 1:
        return f"{memory.name}[{_value(index[0])}]"
    terms = (f"{_value(i)} * {stride}" for i, stride in zip(index, _strides(memory), strict=True))
    return f"{memory.name}[{' + '.join(terms)}]"


def _value(value: Value) -> str:
    x = value.literal
    if x is None:
        return value.name
    if value.type == BOOL:
        return "true" if x else "false"
    if not math.isfinite(x):
        return f"{_BITCASTS[value.type]}({_value(_bits(value))})"
    text = f"{value.type.type(x)!s}" + {F32: "f", I64: "LL"}.get(value.type, "")
    return f"({text})" if text.startswith("-") else text


def _bits(value: Value) -> Value:
    integer = I32 if value.type == F32 else I64
    return Value("", integer, True, value.type.type(value.literal).view(integer).item())


def _expression(op: str, target: Value, args: tuple[Any, ...]) -> str:
    type = _TYPES[target.type]
    if op == "load":
        return _place(args[0], args[1:])
    if op == "shared":
        return "false"  # a thread gains nothing from knowing
    if op == "active":
        return "true"
    if op == "poll":
        return f"*(volatile {type}*)&{_place(args[0], args[1:])}"
    if op == "fetch_add":
        return f"atomicAdd(&{_place(args[0], args[1:2])}, {_value(args[2])})"
    operands = [_value(arg) for arg in args]
    form = (target.type.kind == "i" and _INTEGER_FORMS.get(op)) or _FORMS.get(op)
    if form:
        return form.format(*operands, type=type)
    if op == "bitcast":
        return f"{_BITCASTS[target.type]}({operands[0]})"
    name = "fma" if op in ("fma", "muladd") else OPS[op].c
    return f"{name}{'f' if target.type == F32 else ''}({', '.join(operands)})"
