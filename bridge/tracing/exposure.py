"""What a function that runs as plain Python, like prob_func, could change of what others read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from bridge.problems.problems import Definition
from bridge.structure.arrays import is_foreign, is_table, to_numpy
from bridge.tracing.guards import Guards
from bridge.tracing.interpreter.heap import owner_of
from bridge.tracing.reach import Reach

Check = Callable[[], bool]
_CODE = FunctionType | ModuleType | type
_READABLE = _CODE | MethodType | BuiltinFunctionType  # Python's own writers are among the words
COSTLY = 2**14  # bytes, which take about as long to compare as a member takes to make
# Where the search ends, since one call of a package may lead to all of Python.
MOST_CODE, MOST_ENTRIES, FEW = 200, 10_000, 64
# Instructions, names and keywords that give a name a new value, and a container new entries.
_REBINDS = {
    *("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "nonlocal", "setattr"),
    *("delattr", "__setattr__", "__dict__", "vars", "globals", "exec"),
}
_FILLS = {
    *("STORE_SUBSCR", "DELETE_SUBSCR", "IN_PLACE", "setitem", "__setitem__", "out", "inplace"),
    *("fill", "put", "putmask", "place", "copyto", "fill_diagonal", "at", "sort", "shuffle"),
    *("append", "extend", "insert", "pop", "remove", "clear", "reverse", "update", "setdefault"),
    *("fill_", "copy_", "zero_", "add_", "mul_"),
}


class _Lenient(Reach):
    """It passes over what it cannot look into, and over the solver's own objects."""

    lenient, _code_met = True, 0

    def _visit(self, value: Any) -> None:
        is_code = isinstance(value, _CODE) and id(value) not in self.seen
        self._code_met += is_code
        if len(self._namespaces) < MOST_ENTRIES and not (is_code and self._code_met > MOST_CODE):
            super()._visit(value)

    def _instance(self, value: Any) -> None:
        ours = type(value).__module__.startswith(("bridge.solving", "bridge.results"))
        if is_foreign(value):
            if self._compares(value, COSTLY + 1):
                self.contents.same(lambda: to_numpy(value).tobytes(), by_value=True)
        elif not (ours or isinstance(value, Definition)):
            super()._instance(value)

    def _hold(self, entries: Collection[object]) -> None:
        super()._hold(entries if len(entries) <= MOST_ENTRIES else ())


class Writer(_Lenient):
    """`handed` has what the function's arguments lead to, by the attribute that leads there."""

    by_name = True

    def __init__(self, function: object, handed: Mapping[str, object] = {}) -> None:
        super().__init__()
        self.held: set[int] = set()  # the containers that it can reach, and what is in them
        self.include(function)
        self.include(*(x for name, x in handed.items() if name in self._attributes))
        objects = (x.owner for x in self._namespaces.values() if not isinstance(x.owner, _CODE))
        self.held.update(id(vars(x)) for x in objects)
        self.writes = not self.words.isdisjoint(_REBINDS | _FILLS)
        # A ufunc or a compiled function may write to any argument, with no word to show it.
        self.opaque = any(callable(x) and not isinstance(x, _READABLE) for x in self.seen.values())

    def _hold(self, entries: Collection[object]) -> None:
        """A long list has a value for each member, and a few show what code those bring."""
        super()._hold(list(islice(entries, FEW)))
        self.held.update(map(id, islice(entries, MOST_ENTRIES)))

    def _compares(self, owner: object, size: int) -> bool:
        self.held.add(id(owner_of(owner)))
        return False

    def watch(self, *values: object, data_only: bool = False, tables: int = 0) -> Check | None:
        """Tells whether what it could change of these is as it is now. None if that is nothing.

        With `tables`, it passes over records by member: what only grows, or has so many entries.
        """
        if not (self.held or self.writes):
            return None
        (exposed := _Exposed(self, data_only, tables)).include(*values)
        return exposed.contents.hold if len(exposed.contents) else None


class _Exposed(_Lenient):
    def __init__(self, writer: Writer, data_only: bool, tables: int) -> None:
        super().__init__(data_only=data_only)
        self.writer, self.tables, self.may_grow = writer, tables, bool(tables)
        if writer.words.isdisjoint(_REBINDS):
            self.contents = Guards()

    def _compares(self, owner: Any, size: int) -> bool:
        shape = owner.shape if hasattr(type(owner), "shape") else [len(owner)]
        if 0 < self.tables <= max(shape, default=0):
            return False
        fills = self.writer.writes if is_table(owner) else self.writer.words & _FILLS
        doubtful = size <= COSTLY and (self.writer.writes or self.writer.opaque)
        return bool(doubtful or fills) and id(owner_of(owner)) in self.writer.held
