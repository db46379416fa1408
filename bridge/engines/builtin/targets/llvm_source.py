"""A kernel as LLVM vector code, a SIMD lane per trajectory.

The entry point is `void name(ptr arguments, ptr work, i32 worker)`. `arguments` has a 64-bit word
for each number, and for each buffer its address and then its strides but the last, which is 1.
`work` is the thread's own memory for the local arrays that are too large for its stack.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from bridge.engines.builtin.language import BOOL, F32, I32, I64, Buffer, Local, Type, Value, ir
from bridge.engines.builtin.language.control import LONGEST_UNROLLED, define
from bridge.engines.builtin.targets.across import widened
from bridge.engines.builtin.targets.fusion import fuse
from bridge.engines.builtin.targets.llvm_builder import ALIGNMENT, SCALARS, USUAL, Builder
from bridge.engines.builtin.targets.slots import hosts
from bridge.engines.builtin.targets.vector_math import routine
from bridge.graph.ops import OPS

LARGEST_ON_STACK = 64  # entries
MOST_INLINED_CALLS = 24  # of elementary functions; each copy adds to the compile time
# In bytes. Their chains must fit the registers, of which AVX-512 has twice as many, and exp's need
# the fewest.
WIDEST_ROUTINE, WIDEST_IN_AVX512, WIDEST_EXP_IN_AVX512 = 128, 256, 512
ACROSS = 8  # rounds of a loop that a lone trajectory takes at once; LLVM splits them if it must

_TRUE = Value("", BOOL, True, True)
_REAL = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER = {op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")} | {"shr": "lshr"}
_REAL_TESTS = {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_INTEGER_TESTS = {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"}
_INTRINSICS = {op: op for op in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma")}
_INTRINSICS |= {"abs": "fabs", "muladd": "fmuladd"}


class Module:
    """`text` is the code, and `work` the bytes of memory that each thread needs."""

    def __init__(self, kernel: ir.Function, real: Type, width: int, vector_bytes: int) -> None:
        self.name, self.parameters, self.vector_bytes = kernel.name, kernel.parameters, vector_bytes
        # Masks are as wide as the reals. Vectors of i1 would be packed and unpacked between blocks.
        self.mask = I32 if real == F32 else I64
        self.work = 0
        self.declarations: dict[str, str] = {}
        self.functions: dict[ir.Function, str] = {}
        self.routines: dict[tuple[str, Type, int], ir.Function] = {}
        fuse(kernel.body)
        _Writer(self, kernel, width).entry()
        self.text = "\n".join([*self.declarations.values(), "", *self.functions.values()])
        self.functions.clear()  # which frees the statements before the collector goes through them


class _Writer(Builder):
    """Renders one function."""

    def __init__(self, module: Module, function: ir.Function, width: int) -> None:
        super().__init__(width, module.mask, module.declarations)
        self.module, self.function, self.vector_bytes = module, function, module.vector_bytes
        self.bits_of: dict[str, str] = {}  # see `on_bits`
        # In a short function, elementary functions overlap each other and spill nothing.
        calls = sum(len(x.body) for x in function.body if isinstance(x, ir.Together))
        self.inlining = " alwaysinline" if 0 < calls <= MOST_INLINED_CALLS else ""

    def entry(self) -> None:
        slots = (name for parameter in self.function.parameters for name in self.slots(parameter))
        for word, (type, name) in enumerate(slots):
            address = self.add(f"getelementptr i64, ptr %.arguments, i64 {word}")
            self.lines.append(f"{name} = load {type}, ptr {address}")
        self.finish(f"void @{self.function.name}(ptr %.arguments, ptr %.work, i32 %.worker)")

    def subroutine(self) -> None:
        slots = (slot for parameter in self.function.parameters for slot in self.slots(parameter))
        parameters = ", ".join(["ptr %.work", *(" ".join(slot) for slot in slots)])
        result = self.function.result
        returns = "void" if result is None else self.type(result.type, False)
        self.finish(f"internal fastcc {returns} @{self.function.name}.({parameters})")

    def finish(self, signature: str) -> None:
        guests = hosts(self.function)
        for local in self.function.locals:
            if local not in guests:
                self.allocate(local)
        self.head += (f"%{x.name} = getelementptr i8, ptr %{y.name}" for x, y in guests.items())
        self.block(self.function.body)
        result = self.function.result
        self.lines.append(f"ret {'void' if result is None else self.typed(result, False)}")
        body = "\n  ".join(self.head + self.lines)
        # Without the width, LLVM halves 512-bit vectors on Intel's processors.
        attributes = 'nounwind "min-legal-vector-width"="512" "probe-stack"="inline-asm"'
        self.module.functions[self.function] = f"define {signature} {attributes} {{\n  {body}\n}}\n"

    def allocate(self, local: Local) -> None:
        # With a line of the cache to spare, or arrays of 2**k entries would all compete for a set.
        entry = self.width * self.element(local.type, False).itemsize
        room = local.size + (local.size > LONGEST_UNROLLED) * max(ALIGNMENT // entry, 1)
        place = f"alloca [{room} x {self.stored(local)}]"
        if local.size > LARGEST_ON_STACK:
            place = f"getelementptr i8, ptr %.work, i64 {self.module.work}"
            self.module.work += -(-room * entry // ALIGNMENT) * ALIGNMENT
        self.head.append(f"%{local.name} = {place}")

    def slots(self, parameter: Value | Local | Buffer) -> list[tuple[str, str]]:
        name = f"%{parameter.name}"
        if isinstance(parameter, Value):
            return [(self.type(parameter.type, parameter.uniform), name)]
        strides = parameter.dimensions - 1 if isinstance(parameter, Buffer) else 0
        return [("ptr", name), *(("i64", f"{name}.stride{axis}") for axis in range(strides))]

    # Statements

    def block(self, statements: Sequence[ir.Statement], mask: str | None = None) -> None:
        outer, self.mask = self.mask, mask or self.mask
        for statement in statements:
            match statement:
                case ir.Let(target, op, args):
                    self.names[target.name] = self.expression(op, target, args)
                case ir.Store():
                    self.store(statement)
                case ir.Call(target, function, args):
                    result = self.invoke(function, args)
                    if target is not None:
                        self.names[target.name] = result
                case ir.If():
                    self.conditional(statement)
                case ir.While():
                    self.conditional_loop(statement)
                case ir.For():
                    self.counted_loop(statement)
                case ir.Lanes():
                    self.lanes(statement)
                case ir.Together(lets):
                    self.together(lets)
        self.mask = outer

    def conditional(self, statement: ir.If) -> None:
        if self.is_scalar(statement.condition):
            with self.branch(self.value(statement.condition, True), rare=statement.rare):
                self.block(statement.body)
            return
        mask = self.within(self.mask, statement.condition)
        if statement.skip:
            with self.branch(self.any(mask), rare=statement.rare):
                self.block(statement.body, mask)
        else:
            self.block(statement.body, mask)

    def conditional_loop(self, statement: ir.While) -> None:
        type = self.type(BOOL, False)
        label, cell, looping = self.loop_head(type, self.mask or self.value(_TRUE, False))
        self.block(statement.test)
        going = statement.condition
        mask = None if self.is_scalar(going) else self.within(looping, going)
        with self.branch(self.any(mask) if mask else self.value(going, True), label):
            if mask:
                self.lines.append(f"store {type} {mask}, ptr {cell}")
            self.block(statement.body, mask)

    def counted_loop(self, statement: ir.For) -> None:
        start, stop = (self.value(x, True) for x in (statement.start, statement.stop))
        if wide := self.width == 1 and widened(statement):
            if start.isdigit() and stop.isdigit():
                rest = str(int(start) + (max(int(stop) - int(start), 0) & -ACROSS))
            else:
                length = self.add(f"sub i32 {stop}, {start}")
                length = self.call("llvm.smax.i32", "i32", [("i32", length), ("i32", "0")])
                rest = self.add(f"add i32 {start}, {self.add(f'and i32 {length}, {-ACROSS}')}")
            for _ in self.counting(statement.counter, start, rest, ACROSS):
                for is_wide, step in wide:
                    self.width = ACROSS if is_wide else 1
                    self.block([step])
                self.width = 1
            start = rest
        for _ in self.counting(statement.counter, start, stop, 1):
            self.block(statement.body)

    def counting(self, counter: Value, start: str, stop: str, step: int) -> Iterator[None]:
        """Yields in the loop's body, unless it is known to be empty."""
        known = start.isdigit() and stop.isdigit()
        if known and int(start) >= int(stop):
            return
        with (
            nullcontext() if known else self.branch(self.add(f"icmp slt i32 {start}, {stop}")),
            self.do_while("i32", start, lambda k: f"add nsw i32 {k}, {step}", "slt", stop) as now,
        ):
            self.names[counter.name] = now
            yield

    def lanes(self, statement: ir.Lanes) -> None:
        if self.width == 1:
            return self.block(statement.body)
        cells = {x: self.temporary(self.type(x.type, False)) for x in statement.captured.values()}
        for value, cell in cells.items():
            self.lines.append(f"store {self.typed(value, False)}, ptr {cell}")

        def others(left: str) -> str:
            return f"and i64 {left}, {self.add(f'sub i64 {left}, 1')}"

        active = self.bits(self.mask)
        with (
            self.branch(self.add(f"icmp ne i64 {active}, 0")),
            self.do_while("i64", active, others, "ne", "0") as left,
        ):
            self.lane = self.call("llvm.cttz.i64", "i64", [("i64", left), ("i1", "true")])
            self.captured = {x.name: self.load_lane(cell, x.type) for x, cell in cells.items()}
            self.block(statement.body)
            self.lane = None

    def invoke(self, function: ir.Function, args: tuple[Any, ...]) -> str:
        if function not in self.module.functions:
            _Writer(self.module, function, self.width).subroutine()
        passed = ["ptr %.work"]
        for arg in args:
            is_value = isinstance(arg, Value)
            passed += [self.typed(arg, False)] if is_value else map(" ".join, self.slots(arg))
        call = f"@{function.name}.({', '.join(passed)})"
        if function.result is not None:
            return self.add(f"call fastcc {self.type(function.result.type, False)} {call}")
        self.lines.append(f"call fastcc void {call}")
        return ""

    # Expressions

    def expression(self, op: str, target: Value, args: tuple[Any, ...]) -> str:
        match op:
            case "load" if not self.is_scalar(args[-1]):
                return self.gather(*args)
            case "load":
                return self.load(args[0], self.address(args[0], args[1:]))
            case "load_run" | "store_run":
                memory, *index = args[: 1 + getattr(args[0], "dimensions", 1)]
                element = self.element(memory.type, memory.uniform)
                self.width = 1
                place = f"ptr {self.address(memory, tuple(index))}, align {element.itemsize}"
                self.width = ACROSS
                if op == "load_run":
                    return self.add(f"load {self.type(memory.type, False)}, {place}")
                self.lines.append(f"store {self.typed(args[-1], False)}, {place}")
                return ""
            case "poll":
                address = self.address(args[0], args[1:])
                return self.add(f"load atomic i32, ptr {address} monotonic, align 4")
            case "fetch_add":
                address, amount = self.address(args[0], args[1:2]), self.typed(args[2], True)
                return self.add(f"atomicrmw add ptr {address}, {amount} monotonic")
            case "shared":  # whether all rows of a buffer are one
                return self.add(f"icmp eq i64 %{args[0].name}.stride0, 0")
            case "worker":
                return "%.worker"
            case "any":
                return self.any(self.within(self.mask, args[0]))
            case "active":
                return (not target.uniform and self.mask) or self.value(_TRUE, target.uniform)
            case "share":
                lanes = self.bits(self.value(args[0], False))
                count = self.call("llvm.ctpop.i64", "i64", [("i64", lanes)])
                count = self.add(f"trunc i64 {count} to i32")
                return self.add(f"mul i32 {count}, {64 // self.width}")
            case "select" | "usually":
                own = self.is_scalar(args[0])
                test = self.typed(args[0], True) if own else self.flags(self.value(args[0], False))
                a, b = (self.typed(arg, target.uniform) for arg in args[1:])
                return self.add(f"select {test}, {a}, {b}{USUAL * (op == 'usually')}")
        return self.arithmetic(op, target, args)

    def arithmetic(self, op: str, target: Value, args: tuple[Value, ...]) -> str:
        uniform, source = target.uniform, args[0].type
        real, scalar = source.kind == "f", self.is_scalar(target)
        type, result = self.type(source, uniform), self.type(target.type, uniform)
        if op in OPS and OPS[op].c and op not in _INTRINSICS and not uniform:
            return self.routine(op, [args])[0]
        of_bits = op == "bitcast" or (op in _INTEGER and args[0].name in self.bits_of)
        if of_bits and self.width == 1:
            return self.on_bits(op, target, args)
        operands = [self.value(arg, uniform) for arg in args]
        both = f"{type} {(listed := ', '.join(operands))}"
        if op in _REAL_TESTS:
            test = self.add(f"{(_REAL_TESTS if real else _INTEGER_TESTS)[op]} {both}")
            return test if scalar else self.add(f"sext <{self.width} x i1> {test} to {result}")
        if instruction := (_REAL if real else _INTEGER).get(op):
            return self.add(f"{instruction} {both}")
        if op == "neg":
            return self.add(f"fneg {both}" if real else f"sub {type} zeroinitializer, {listed}")
        if op == "not":
            return self.add(f"xor {both}, {self.value(_TRUE, uniform)}")
        if op == "bitcast":
            return self.add(f"bitcast {both} to {result}")
        if op == "convert":
            converted = self.add(f"{_conversion(source, target.type)} {both} to {result}")
            # An idle lane may hold NaN, whose integer would be poison.
            return self.add(f"freeze {result} {converted}")
        if op in _INTRINSICS:
            lanes = "" if scalar else f"v{self.width}"
            name = f"llvm.{_INTRINSICS[op]}.{lanes}f{8 * source.itemsize}"
        else:
            name = f"{OPS[op].c}{'f' if source == F32 else ''}"
        return self.call(name, result, [(type, operand) for operand in operands])

    def on_bits(self, op: str, target: Value, args: tuple[Value, ...]) -> str:
        """A scalar's bits stay in a vector register: to move them takes longer than the work."""
        ends = args[0].type, target.type
        source, result = (f"<{16 // x.itemsize} x {SCALARS[x]}>" for x in ends)
        held = ", ".join(
            self.bits_of.get(x.name)
            or self.add(f"insertelement {source} poison, {self.typed(x, True)}, i32 0")
            for x in args
        )
        cast = f" to {result}" * (op == "bitcast")
        vector = self.add(f"{_INTEGER.get(op, op)} {source} {held}{cast}")
        if target.type.kind == "i":
            self.bits_of[target.name] = vector
        return self.add(f"extractelement {result} {vector}, i32 0")

    # Elementary functions

    def together(self, lets: list[ir.Let]) -> None:
        """A power of two of them at a time, as one call on a wider vector."""
        self.block([x for x in lets if x.target.uniform])
        lets = [x for x in lets if not x.target.uniform]
        while lets:
            roomy = WIDEST_EXP_IN_AVX512 if lets[0].op == "exp" else WIDEST_IN_AVX512
            widest = roomy if self.vector_bytes == 64 else WIDEST_ROUTINE
            most = max(widest // (self.width * self.mask_type.itemsize), 1)
            size = 1 << min(len(lets), most).bit_length() - 1
            now, lets = lets[:size], lets[size:]
            results = self.routine(now[0].op, [x.args for x in now])
            self.names.update(zip((x.target.name for x in now), results, strict=True))

    def routine(self, op: str, arguments: list[tuple[Value, ...]]) -> list[str]:
        type, width = arguments[0][0].type, self.width * len(arguments)
        if (function := self.module.routines.get((op, type, width))) is None:
            function = define(f"vector_{op}_{type}_{width}", routine(op), arguments[0])
            self.module.routines[op, type, width] = function
            _Writer(self.module, function, width).subroutine()

        def vector(size: int) -> str:
            return SCALARS[type] if size == 1 else f"<{size} x {SCALARS[type]}>"

        def picked(a: str, b: str, size: int, places: range) -> str:
            if len(places) == size:
                return a
            if len(places) == 1:
                return self.add(f"extractelement {vector(size)} {a}, i32 {places[0]}")
            if size == 1:
                a = self.add(f"insertelement {vector(2)} poison, {vector(1)} {a}, i32 0")
                return self.add(f"insertelement {vector(2)} {a}, {vector(1)} {b}, i32 1")
            mask = f"<{len(places)} x i32> <{', '.join(f'i32 {k}' for k in places)}>"
            return self.add(f"shufflevector {vector(size)} {a}, {vector(size)} {b}, {mask}")

        def joined(parts: Sequence[Value]) -> str:
            if not (half := len(parts) // 2):
                return self.value(parts[0], False)
            size = half * self.width
            return picked(joined(parts[:half]), joined(parts[half:]), size, range(2 * size))

        passed = (f", {vector(width)} {joined(parts)}" for parts in zip(*arguments, strict=True))
        call = f"@{function.name}.(ptr %.work{''.join(passed)})"
        whole = self.add(f"call fastcc {vector(width)} {call}{self.inlining}")
        starts = range(0, width, self.width)
        return [picked(whole, "poison", width, range(k, k + self.width)) for k in starts]


def _conversion(source: Type, target: Type) -> str:
    if source.kind != target.kind:
        return "fptosi" if source.kind == "f" else "sitofp"
    widens = target.itemsize > source.itemsize
    if source.kind == "f":
        return "fpext" if widens else "fptrunc"
    return "sext" if widens else "trunc"
