"""Rewriting a loop so that a lone trajectory fills the vector units with consecutive rounds."""

from __future__ import annotations

from typing import Any

from bridge.engines.builtin.language import BOOL, Value, ir
from bridge.engines.builtin.language.memory import FEW_TOTALS, MANY_TOTALS


def _of_totals(mask: Any) -> bool:
    return mask.literal in (FEW_TOTALS - 1, MANY_TOTALS - 1)


def widened(loop: ir.For) -> list[tuple[bool, ir.Statement]] | None:
    """The body, with whether each statement is for all the rounds at once. None if it cannot be.

    It can if it has no branch, and uses its counter only for consecutive entries of arrays. Those
    are read by `load_run` and written by `store_run`, at the index of the first round.
    """
    if not loop.independent:
        return None
    runs = {loop.counter.name}  # whole numbers that go up by 1 with each round
    wide: set[str] = set()
    body: list[tuple[bool, ir.Statement]] = []

    def among(names: set[str], *args: Any) -> list[bool]:
        return [isinstance(x, Value) and x.name in names for x in args]

    def spread(x: Any) -> Value:
        return Value(x.name, x.type, x.name not in wide, x.literal)

    def is_run(memory: Any, *index: Any) -> bool:
        flags = memory.type == BOOL and memory.uniform  # which are not stored as masks
        return index[-1].name in runs and not (flags or any(among(runs | wide, *index[:-1])))

    for outer in loop.body:
        for statement in outer.body if isinstance(outer, ir.Together) else [outer]:
            match statement:
                case ir.Store(memory, index, value) if is_run(memory, *index):
                    if value.name in runs:
                        return None
                    args = (memory, *index, spread(value))
                    body.append((True, ir.Let(Value("", BOOL, True), "store_run", args)))
                case ir.Let(target, "load", args) if is_run(*args):
                    wide.add(target.name)
                    body.append((True, ir.Let(spread(target), "load_run", args)))
                case ir.Let(target, op, args) if any(among(runs, *args)):
                    # Running totals are taken in turn, and fill whole vectors.
                    wraps = op == "and" and loop.start.literal == 0 and _of_totals(args[1])
                    steps = op == "add" and not all(among(runs | wide, *args))
                    if not (target.uniform and (steps or wraps)):
                        return None
                    runs.add(target.name)
                    body.append((False, statement))
                case ir.Let(target, op, args) if any(among(wide, *args)):
                    if not all(isinstance(x, Value) for x in args) or op == "any":
                        return None
                    wide.add(target.name)
                    body.append((True, ir.Let(spread(target), op, tuple(map(spread, args)))))
                case ir.Let():
                    body.append((False, statement))
                case _:
                    return None
    return body
