"""LLVM text for values, masks, branches and memory, with a SIMD lane per trajectory.

At a width of 1, all values are scalars and all branches are jumps, so there are no masks.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bridge.engines.builtin.language import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    Buffer,
    Indices,
    Local,
    Type,
    Value,
    ir,
)
from bridge.engines.builtin.language.control import LONGEST_UNROLLED

ALIGNMENT = 64  # a cache line, and the widest vector
SCALARS = {F32: "float", F64: "double", I32: "i32", I64: "i64", BOOL: "i1"}
RARE, USUAL = (f', !prof !{{!"branch_weights", i32 {a}, i32 {1001 - a}}}' for a in (1, 1000))


class Builder:
    """The lines of one function. `mask_type` is that of a lane's mask."""

    vector_bytes: int

    def __init__(self, width: int, mask_type: Type, declarations: dict[str, str]) -> None:
        self.width, self.mask_type, self.declarations = width, mask_type, declarations
        self.head: list[str] = []
        self.lines: list[str] = []
        self.count = 0
        self.names: dict[str, str] = {}
        self.mask: str | None = None  # None where every lane is active
        self.lane: str | None = None  # set inside each_lane
        self.captured: dict[str, str] = {}  # that lane's share of the values that it reads

    # Types and values

    def element(self, type: Type, uniform: bool) -> Type:
        return self.mask_type if not uniform and type.kind == "b" else type

    def type(self, type: Type, uniform: bool) -> str:
        if uniform or self.width == 1:
            return SCALARS[type]
        return f"<{self.width} x {SCALARS[self.element(type, False)]}>"

    def is_scalar(self, value: Value) -> bool:
        return value.uniform or self.width == 1 or self.lane is not None

    def add(self, instruction: str) -> str:
        self.count += 1
        name = f"%.{self.count}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def temporary(self, type: str) -> str:
        self.count += 1
        self.head.append(f"%.{self.count} = alloca {type}")
        return f"%.{self.count}"

    def value(self, value: Value, uniform: bool) -> str:
        """The value as a scalar, or as a vector."""
        if value.literal is not None:
            if uniform or self.width == 1:
                return _literal(value.literal, value.type)
            element = self.element(value.type, False)
            text = _literal(value.literal if element is value.type else -value.literal, element)
            return f"splat ({SCALARS[element]} {text})"
        name = self.names.get(value.name) or f"%{value.name}"
        if uniform == value.uniform or self.width == 1:
            return name
        if uniform:
            return self.captured[value.name]
        scalar, vector = SCALARS[self.element(value.type, False)], self.type(value.type, False)
        if value.type == BOOL:
            name = self.add(f"sext i1 {name} to {scalar}")
        first = self.add(f"insertelement {vector} poison, {scalar} {name}, i32 0")
        zeros = f"<{self.width} x i32> zeroinitializer"
        return self.add(f"shufflevector {vector} {first}, {vector} poison, {zeros}")

    def typed(self, value: Value, uniform: bool) -> str:
        return f"{self.type(value.type, uniform)} {self.value(value, uniform)}"

    def call(self, name: str, returns: str, args: list[tuple[str, str]]) -> str:
        types = ", ".join(type for type, _ in args)
        self.declarations[name] = f"declare {returns} @{name}({types})"
        return self.add(f"call {returns} @{name}({', '.join(map(' '.join, args))})")

    # Masks

    def flags(self, mask: str) -> str:
        test = self.add(f"icmp slt {self.type(BOOL, False)} {mask}, zeroinitializer")
        return f"<{self.width} x i1> {test}"

    def bits(self, mask: str | None) -> str:
        if mask is None:
            return str(2**self.width - 1)
        if self.width > 1:
            mask = self.add(f"bitcast {self.flags(mask)} to i{self.width}")
        return mask if self.width == 64 else self.add(f"zext i{self.width} {mask} to i64")

    def within(self, mask: str | None, condition: Value) -> str:
        own = self.value(condition, False)
        return own if mask is None else self.add(f"and {self.type(BOOL, False)} {mask}, {own}")

    def any(self, mask: str) -> str:
        return self.add(f"icmp ne i64 {self.bits(mask)}, 0")

    # Branches

    def labels(self, *stems: str) -> list[str]:
        self.count += 1
        return [f"{stem}.{self.count}" for stem in stems]

    def jump(self, where: str, following: str) -> None:
        """End a basic block, and begin the following one."""
        self.lines.append(f"br {where}\n{following}:")

    @contextmanager
    def branch(self, condition: str, back_to: str = "", rare: bool = False) -> Iterator[None]:
        then, done = self.labels("then", "done")
        self.jump(f"i1 {condition}, label %{then}, label %{done}{RARE * rare}", then)
        yield
        self.jump(f"label %{back_to or done}", done)

    def loop_head(self, type: str, initial: str) -> tuple[str, str, str]:
        """Open a loop that carries one value. Returns its label, the value's cell and the value."""
        cell, (label,) = self.temporary(type), self.labels("loop")
        self.lines.append(f"store {type} {initial}, ptr {cell}")
        self.jump(f"label %{label}", label)
        return label, cell, self.add(f"load {type}, ptr {cell}")

    @contextmanager
    def do_while(
        self, type: str, initial: str, advanced: Callable[[str], str], test: str, limit: str
    ) -> Iterator[str]:
        """At least one round. LLVM would take long to move the test to the end by itself."""
        label, cell, now = self.loop_head(type, initial)
        yield now
        new, (done,) = self.add(advanced(now)), self.labels("done")
        self.lines.append(f"store {type} {new}, ptr {cell}")
        going = self.add(f"icmp {test} {type} {new}, {limit}")
        self.jump(f"i1 {going}, label %{label}, label %{done}", done)

    # Memory

    def stored(self, memory: Local | Buffer | Indices) -> str:
        """The type of an entry. A lone lane's flags are masks too, to be read several at once."""
        return self.type(self.element(memory.type, memory.uniform), memory.uniform)

    def address(self, memory: Local | Buffer | Indices, index: tuple[Value, ...]) -> str:
        *rows, offset = [self.offset(value) for value in index]
        address, type = f"%{memory.name}", self.stored(memory)
        if isinstance(memory, Indices) and (address := f"@{memory.name}") not in self.declarations:
            data = memory.values.tobytes()
            text = "\\" * bool(data) + data.hex("\\")
            definition = f'{address} = private constant [{len(data)} x i8] c"{text}", align 4'
            self.declarations[address] = definition
        for axis, row in enumerate(rows):
            step = self.add(f"mul i64 {row}, %{memory.name}.stride{axis}")
            address = self.entry_at(type, address, step)
        return self.entry_at(type, address, offset)

    def entry_at(self, type: str, start: str, offset: str | None) -> str:
        moved = offset not in ("0", None)
        return self.add(f"getelementptr {type}, ptr {start}, i64 {offset}") if moved else start

    def offset(self, index: Value) -> str:
        text = self.value(index, True)
        ready = index.type == I64 or index.literal is not None
        return text if ready else self.add(f"sext i32 {text} to i64")

    def lane_address(self, vector: str, type: Type) -> tuple[str, str]:
        element = SCALARS[self.element(type, False)]
        return element, self.entry_at(element, vector, self.lane)

    def load_lane(self, vector: str, type: Type) -> str:
        element, address = self.lane_address(vector, type)
        loaded = self.add(f"load {element}, ptr {address}")
        return self.add(f"icmp slt {element} {loaded}, 0") if type == BOOL else loaded

    def alignment(self, memory: Local | Buffer) -> int:
        size = self.element(memory.type, memory.uniform).itemsize
        return size if memory.uniform else min(size * self.width, ALIGNMENT)

    def load(self, memory: Local | Buffer, address: str) -> str:
        if (self.lane or self.width == 1) and not memory.uniform:
            return self.load_lane(address, memory.type)
        alignment = self.alignment(memory)
        return self.add(f"load {self.stored(memory)}, ptr {address}, align {alignment}")

    def gather(self, memory: Local | Buffer, index: Value) -> str:
        vector, start = self.type(memory.type, False), f"ptr %{memory.name}"
        element, pointers = self.type(memory.type, memory.uniform), f"<{self.width} x ptr>"
        lanes = ", ".join(f"i32 {k}" for k in range(self.width))
        own = "" if memory.uniform else f", <{self.width} x i32> <{lanes}>"
        places = self.add(f"getelementptr {element}, {start}, {self.typed(index, False)}{own}")
        flags = self.flags(self.mask or f"splat ({SCALARS[self.mask_type]} -1)").rsplit(" ", 1)
        args = [(pointers, places), ("i32", "4"), (flags[0], flags[1]), (vector, "zeroinitializer")]
        name = f"llvm.masked.gather.v{self.width}f{8 * memory.type.itemsize}"
        if not memory.uniform:
            return self.call(name, vector, args)
        # Lanes that step onto a table's points all read one entry, and a gather is far slower.
        indices, cell = self.typed(index, False), self.temporary(vector)
        first = Value(self.add(f"extractelement {indices}, i32 0")[1:], index.type, True)
        same = self.add(f"icmp eq {indices}, {self.value(first, False)}")
        same = self.add(f"and {' '.join(flags)}, {same}")
        same = self.add(f"bitcast {flags[0]} {same} to i{self.width}")
        with self.branch(self.add(f"icmp eq i{self.width} {same}, -1")):
            entry = self.load(memory, self.address(memory, (first,)))[1:]
            entries = self.typed(Value(entry, memory.type, True), False)
            self.lines.append(f"store {entries}, ptr {cell}")
        with self.branch(self.add(f"icmp ne i{self.width} {same}, -1")):
            self.lines.append(f"store {vector} {self.call(name, vector, args)}, ptr {cell}")
        return self.add(f"load {vector}, ptr {cell}")

    def store(self, statement: ir.Store) -> None:
        memory = statement.memory
        address = self.address(memory, statement.index)
        if (self.lane or self.width == 1) and not memory.uniform:
            element, address = self.lane_address(address, memory.type)
            new = self.value(statement.value, True)
            if memory.type == BOOL:
                new = self.add(f"sext i1 {new} to {element}")
            self.lines.append(f"store {element} {new}, ptr {address}")
            return
        type, new = self.stored(memory), self.value(statement.value, memory.uniform)
        if statement.masked and self.mask:
            old = self.load(memory, address)
            long = isinstance(memory, Local) and memory.size > LONGEST_UNROLLED
            if long and self.vector_bytes == 32:
                # Or LLVM makes it a masked store, which takes AMD's cores five times as long.
                old = self.add(f"freeze {type} {old}")
            new = self.add(f"select {self.flags(self.mask)}, {type} {new}, {type} {old}")
        self.lines.append(f"store {type} {new}, ptr {address}, align {self.alignment(memory)}")


def _literal(x: float, type: Type) -> str:
    if type.kind == "b":
        return "true" if x else "false"
    return f"0x{struct.pack('>d', x).hex()}" if type.kind == "f" else str(int(x))
