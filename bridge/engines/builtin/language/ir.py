"""What the language records and the targets render: typed, structured statements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from bridge.engines.builtin.language.memory import Buffer, Local
    from bridge.engines.builtin.language.values import Value

Type = np.dtype[Any]
F32: Type = np.dtype(np.float32)
F64: Type = np.dtype(np.float64)
I32: Type = np.dtype(np.int32)
I64: Type = np.dtype(np.int64)
BOOL: Type = np.dtype(np.bool_)


@dataclass
class Let:
    """`target = op(*args)`. The first argument of a memory operation is a Local or a Buffer."""

    target: Value
    op: str
    args: tuple[Any, ...]


@dataclass
class Store:
    """Unless `masked`, lanes that are switched off may be written too."""

    memory: Local | Buffer
    index: tuple[Value, ...]
    value: Value
    masked: bool


@dataclass
class Call:
    target: Value | None
    function: Function
    args: tuple[Value | Local | Buffer, ...]


@dataclass
class If:
    """With `skip`, SIMD code jumps over the body when no lane needs it."""

    condition: Value
    body: list[Statement]
    skip: bool
    rare: bool


@dataclass
class While:
    """`test` computes `condition`. A lane that has left the loop does not come back."""

    test: list[Statement]
    condition: Value
    body: list[Statement]


@dataclass
class For:
    """If `independent`, no round reads what the last seven wrote, so eight may run at once."""

    counter: Value
    start: Value
    stop: Value
    body: list[Statement]
    independent: bool


@dataclass
class Lanes:
    """Scalar code, for one active lane after another. It reads the varying values `captured`."""

    captured: dict[str, Value]
    body: list[Statement]


@dataclass
class Together:
    """One operation on several sets of arguments, none of which is another's result."""

    body: list[Let]


Statement = Let | Store | Call | If | While | For | Lanes | Together


@dataclass(eq=False)
class Function:
    """A kernel, or a subroutine. A subroutine runs on all lanes, active or not."""

    name: str
    parameters: list[Value | Local | Buffer] = field(default_factory=list)
    locals: list[Local] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)
    result: Value | None = None


class Builder:
    """The place where the next statement goes."""

    def __init__(self, function: Function, names: Counter[str] | None = None) -> None:
        self.function = function
        self.block = function.body
        self.depth = self.loops = 0  # of varying branches, and of loops
        self.lanes: Lanes | None = None
        self.names = Counter() if names is None else names

    def name(self, stem: str) -> str:
        self.names[stem] += 1
        count = self.names[stem]
        return f"v{count}" if stem == "v" else stem if count == 1 else f"{stem}_{count}"

    @contextmanager
    def into(
        self, block: list[Statement], *, varying: bool = False, looping: bool = False
    ) -> Iterator[None]:
        outer = self.block, self.depth, self.loops
        self.block, self.depth, self.loops = block, self.depth + varying, self.loops + looping
        yield
        self.block, self.depth, self.loops = outer

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with np.errstate(over="ignore"):  # a constant may be infinite in Float32
                yield
        finally:
            _current.reset(token)


_current: ContextVar[Builder] = ContextVar("builder")


def builder() -> Builder:
    return _current.get()
