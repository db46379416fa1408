"""A kernel as CUDA C, a thread per trajectory. It needs no header, since NVRTC has none."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from bridge.engines.builtin import queue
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
from bridge.engines.builtin.language.control import LONGEST_UNROLLED
from bridge.engines.builtin.targets import cuda_memory
from bridge.engines.builtin.targets.cuda_memory import BLOCK, STATIC_BYTES
from bridge.engines.builtin.targets.fusion import fuse
from bridge.engines.builtin.targets.slots import hosts
from bridge.graph.ops import OPS

AT_ONCE = 8  # rounds of a loop, whose loads then wait for memory together
RING_BYTES = 128  # of shared memory, in which a thread gathers its saved rows
# The language fuses only where it says so, which makes arithmetic agree with the CPU to the bit.
OPTIONS = ("--fmad=false",)

_THREAD = "blockIdx.x * blockDim.x + threadIdx.x"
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
    **dict.fromkeys(("select", "usually"), "{} ? {} : {}"),
    "convert": "({type}){}",
    "any": "{}",
    "share": "2 * __popc(__ballot_sync(0xffffffffu, {}))",
    "worker": f"first_ + {_THREAD}",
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


def render(kernel: ir.Function, pauses: bool = False, room: int = STATIC_BYTES) -> tuple[str, int]:
    """The text, and the bytes of dynamic shared memory that it needs, where a block has `room`.

    After its own parameters the kernel takes the number of the first item. If it `pauses`, it also
    takes memory for its `lasting` values, the number of steps after which to pause, and whether it
    is resumed. Such names end in _, as none of the kernel's own does.
    """
    fuse(kernel.body)
    streams = [x for x in kernel.parameters if isinstance(x, Buffer) and x.streamed]
    renderer, (*setup, main) = _Renderer(kernel, streams, pauses), kernel.body
    assert isinstance(main, ir.While)
    rings = len(streams) and RING_BYTES + 16 * len(streams)
    body, dynamic = _shared_declarations(kernel, room // BLOCK - rings)
    more = ["int first_"]
    for x in streams:
        type = f"Stream<{_TYPES[x.type]}, {RING_BYTES // len(streams)}>"
        body.append(f"__shared__ {type} {x.name}_streams[{BLOCK}];")
        body.append(f"{_stream(x)}.next = {_stream(x)}.held = 0;")
    body += renderer.block(setup)
    if pauses:
        more += ["long long* parked_", "int steps_", "int resumed_"]
        body += ["if (resumed_) {", *_indented(_parking(kernel, "{own} = {parked};")), "}"]
        pause = f"if (steps_-- <= 0) {{ shared[{queue.PAUSED}] = 1; break; }}"
        body += [*renderer.loop(main, pause), *_parking(kernel, "{parked} = {own};")]
    else:
        body += renderer.loop(main)
    body += [f"{_stream(x)}.flush({x.name});" for x in streams]
    # Otherwise the compiler aims at many blocks, and may leave a long step 32 registers.
    bounds = f"{BLOCK},1" if any(x.size > LONGEST_UNROLLED for x in kernel.locals) else BLOCK
    renderer.define(kernel, f'extern "C" __global__ void __launch_bounds__({bounds})', body, more)
    header = [Path(__file__).with_name("stream.cuh").read_text()] if streams else []
    tables = (f"__device__ const int {table}" for table in renderer.tables.values())
    return "\n\n".join([*header, *tables, *renderer.functions.values()]) + "\n", dynamic


def lasting(kernel: ir.Function) -> list[Local]:
    """What a thread holds between rounds of the main loop; see `Queue`."""
    main: Any = kernel.body[-1]
    return kernel.locals[: kernel.locals.index(main.test[0].args[0]) + 1]


def _parking(kernel: ir.Function, assignment: str) -> list[str]:
    lines, start = [], 0
    for local in lasting(kernel):
        word = f"(k_ + {start}LL) * gridDim.x * {BLOCK} + {_THREAD}"
        parked = f"*({_TYPES[local.type]}*)(parked_ + {word})"
        copy = assignment.format(own=f"{local.name}[k_]", parked=parked)
        lines.append(f"#pragma unroll{' 1' * (local.size > LONGEST_UNROLLED)}")
        lines.append(f"for (int k_ = 0; k_ < {local.size}; k_++) {copy}")
        start += local.size
    return lines


def _shared_declarations(kernel: ir.Function, room: int) -> tuple[list[str], int]:
    """Of the kernel's own arrays, where a thread has `room` bytes; and the dynamic bytes in all."""
    guests, lines, places = hosts(kernel), [], {}
    for local, row in cuda_memory.cold_rows(kernel.locals).items():
        lines.append(f"__shared__ {_TYPES[local.type]} {local.name}_rows[{BLOCK}][{row}];")
        places[local], room = f"{local.name}_rows[threadIdx.x]", room - row * local.type.itemsize
    dynamic = 0
    if busiest := cuda_memory.busiest(kernel, guests, room):
        *starts, length = accumulate((x.size for x in busiest), initial=0)
        type, row = busiest[0].type, length | 1
        lines.append(f"extern __shared__ {_TYPES[type]} rows_[];")
        for local, start in zip(busiest, starts, strict=True):
            places[local] = f"rows_ + threadIdx.x * {row} + {start}"
        dynamic = BLOCK * row * type.itemsize
    return [*lines, *_declarations(kernel.locals, guests, places)], dynamic


def _declarations(
    locals: Sequence[Local], guests: Mapping[Local, Local], places: Mapping[Local, str]
) -> Iterator[str]:
    places = {**places, **{guest: host.name for guest, host in guests.items()}}
    yield from (f"{_TYPES[x.type]} {x.name}[{max(x.size, 1)}];" for x in locals if x not in places)
    yield from (f"{_TYPES[x.type]}* const {x.name} = {place};" for x, place in places.items())


class _Renderer:
    def __init__(self, kernel: ir.Function, streams: list[Buffer], pauses: bool) -> None:
        # Where a warp's threads meet, which they do at each step.
        self.meeting = [f"{_stream(x)}.drain({x.name});" for x in streams] + ["steps_--;"] * pauses
        self.functions: dict[ir.Function, str] = {}
        self.tables: dict[str, str] = {}
        # To unroll the loops of rare blocks too would take a third longer to compile.
        self.unrolled: set[int] = set()
        todo, seen = [kernel], {kernel}
        while todo:
            for statement, _ in cuda_memory.usual(todo.pop().body):
                if isinstance(statement, ir.For) and statement.independent:
                    self.unrolled.add(id(statement))
                elif isinstance(statement, ir.Call) and statement.function not in seen:
                    seen.add(statement.function)
                    todo.append(statement.function)

    def define(
        self, function: ir.Function, prefix: str, body: list[str], more: Sequence[str] = ()
    ) -> None:
        parameters = ",\n    ".join([*map(_parameter, function.parameters), *more])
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
                    yield from self.meeting if op == "share" else ()
                    yield _bind(target, _expression(op, target, args))
                case ir.Store(Buffer(streamed=True) as memory, index, value):
                    at = _offset(memory, index)
                    yield f"{_stream(memory)}.put({memory.name}, {at}, {_value(value)});"
                case ir.Store(memory, index, value):
                    yield f"{_place(memory, index)} = {_value(value)};"
                case ir.Call(target, function, args):
                    if function not in self.functions:
                        returns = "void" if target is None else _TYPES[target.type]
                        prefix = f"__device__ __noinline__ {returns}"
                        own = _declarations(function.locals, hosts(function), {})
                        self.define(function, prefix, [*own, *self.block(function.body)])
                    text = f"{function.name}({', '.join(map(_argument, args))})"
                    yield f"{text};" if target is None else _bind(target, text)
                case ir.If(condition, body):
                    yield from self.braced(f"if ({_value(condition)})", body)
                case ir.While():
                    yield from self.loop(statement)
                case ir.For(counter, start, stop, body):
                    i = counter.name
                    yield f"#pragma unroll {AT_ONCE if id(statement) in self.unrolled else 1}"
                    head = f"for (int {i} = {_value(start)}; {i} < {_value(stop)}; {i}++)"
                    yield from self.braced(head, body)
                case ir.Lanes() | ir.Together():
                    yield from self.block(statement.body)

    def loop(self, loop: ir.While, *more: str) -> list[str]:
        test = [*self.block(loop.test), f"if (!{_value(loop.condition)}) break;", *more]
        body = _indented([*test, *self.block(loop.body)])
        return ["#pragma unroll 1", "for (;;) {", *body, "}"]  # Unrolled, it takes more registers.

    def braced(self, head: str, body: list[ir.Statement]) -> list[str]:
        return [f"{head} {{", *_indented(list(self.block(body))), "}"]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _bind(target: Value, expression: str) -> str:
    return f"const {_TYPES[target.type]} {target.name} = {expression};"


def _strides(buffer: Buffer) -> list[str]:
    return [f"{buffer.name}_stride{axis}" for axis in range(buffer.dimensions - 1)]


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


def _stream(buffer: Buffer) -> str:
    return f"{buffer.name}_streams[threadIdx.x]"


def _offset(memory: Local | Buffer, index: tuple[Value, ...]) -> str:
    strides = _strides(memory) if isinstance(memory, Buffer) else []
    rows = (f"{_value(i)} * {stride}" for i, stride in zip(index[:-1], strides, strict=True))
    return " + ".join([*rows, _value(index[-1])])


def _place(memory: Local | Buffer, index: tuple[Value, ...]) -> str:
    return f"{memory.name}[{_offset(memory, index)}]"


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
