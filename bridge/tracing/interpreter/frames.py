"""One call of one function: its paths, which fork at traced conditions and merge at joins."""

from __future__ import annotations

from collections.abc import Callable
from inspect import CO_GENERATOR
from types import FunctionType

from bridge.graph.nodes import Node
from bridge.tracing.branches import Branch
from bridge.tracing.bytecode import decode
from bridge.tracing.interpreter.heap import heap
from bridge.tracing.interpreter.merging import merge, mergeable
from bridge.tracing.refusals import Place, Untraceable
from bridge.tracing.session import Session
from bridge.tracing.values import Value
from bridge.tracing.values.choice import UNBOUND, Choice

# A `while` loop is unrolled until no path goes round again, or this many have left it.
MOST_TRACED_ROUNDS = 400

# Filled by `instructions`. A step that returns True has ended its path.
STEPS: dict[str, Callable[[Frame, Path, Value], bool | None]] = {}


class Path:
    """`locals` ends with the exception that is being handled."""

    __slots__ = ("at", "branch", "locals", "stack")
    branch: Branch

    def __init__(self, at: int, stack: list[Value], locals: list[Value]) -> None:
        self.at, self.stack, self.locals = at, stack, locals

    def copy(self) -> Path:
        return Path(self.at, self.stack.copy(), self.locals.copy())


def _merge_paths(condition: Node, a: Path, b: Path) -> Path:
    stack = [merge(condition, x, y) for x, y in zip(a.stack, b.stack, strict=True)]
    pairs = zip(a.locals, b.locals, strict=True)
    return Path(a.at, stack, [x if x is y else merge(condition, x, y) for x, y in pairs])


class Frame:
    def __init__(self, session: Session, function: FunctionType) -> None:
        self.session, self.tree, self.function = session, session.tree, function
        self.listing = decode(function.__code__)
        self.instruction = self.listing[0]
        self.waiting: dict[float, list[Path]] = {}
        self.returned: dict[Branch, Value] = {}
        self.raised: list[tuple[Branch, BaseException]] = []
        self.loop_depths: dict[int, int] = {}
        # A generator runs to its end at once, so that what it yields can be merged like a list.
        self.yielded: Value = None
        if function.__code__.co_flags & CO_GENERATOR:
            self.yielded = self.tree.created([])

    @property
    def place(self) -> Place:
        code = self.function.__code__
        return code.co_filename, code.co_firstlineno + self.instruction.line

    def run(self, locals: list[Value]) -> Value:
        """The merged result. Paths that raise are left in `session.escaped`, for the caller."""
        earlier, self.session.escaped = self.session.escaped, []
        self._advance(Path(0, [], [*locals, None]))
        while self.waiting:
            self._advance(self._next_path())
        self.session.escaped = earlier + self.raised
        if not self.returned:
            branch, error = self.session.escaped.pop()
            self.tree.enter(branch)
            raise error
        result = self.tree.join(self.returned, merge)
        if self.yielded is None:
            return result
        entries = heap().resolve(self.yielded)
        return self.tree.created(iter(entries)) if entries is self.yielded else entries

    def _next_path(self) -> Path:
        rank = min(self.waiting)
        first, *others = self.waiting.pop(rank)
        # Paths that differ in what they are about to call, say, go on apart for a while.
        together = {first.branch: first}
        for path in others:
            if len(path.stack) == len(first.stack) and all(map(mergeable, first.stack, path.stack)):
                together[path.branch] = path
            else:
                self.waiting.setdefault(rank, []).append(path)
        return self.tree.join(together, _merge_paths)

    def _advance(self, path: Path) -> None:
        """Run a path until it ends, or until another has to catch up with it."""
        listing, waiting, session, stack = self.listing, self.waiting, self.session, path.stack
        while True:
            self.instruction = instruction = listing[path.at]
            path.at += 1
            try:
                ended = STEPS.get(instruction.name, _unknown)(self, path, instruction.arg)
                if stack and type(stack[-1]) is Choice and not ended:
                    self._unfold(path)
            except RecursionError:
                raise
            except Exception as error:
                ended = self._throw(path, error)
            if session.escaped:
                self._adopt(path)
            if ended:
                return
            if listing[path.at].rank <= instruction.rank:
                self._count_round(path.at)
            if waiting and self._rank(path) >= min(waiting):
                return self.suspend(path, self.tree.current)

    def _rank(self, path: Path) -> float:
        following = self.listing[path.at]
        return following.rank if following.rank > self.instruction.rank else following.latch

    def suspend(self, path: Path, branch: Branch) -> None:
        path.branch = branch
        self.waiting.setdefault(self._rank(path), []).append(path)

    def branch(self, path: Path, condition: Node, then: Callable[[Path], None]) -> bool:
        """Apply `then` where the condition holds. True if that is on `path` itself."""
        decided = self.session.decide(condition)
        if decided is None:
            other = path.copy()
            then(other)
            self.suspend(other, self.tree.split(condition))
            if self.listing[other.at].rank <= self.instruction.rank:
                self._count_round(other.at)
        elif decided:
            then(path)
        return bool(decided)

    def _unfold(self, path: Path) -> None:
        """Fork a path for each option of the Choice on top of the stack."""
        missing = UnboundLocalError("this has no value on some paths through the function")
        choice = path.stack[-1]
        present = [option for option in choice.options if option[1] is not UNBOUND]
        for condition, value in choice.options:
            if value is UNBOUND:
                self.session.raise_if(condition, missing)
        for condition, value in present[:-1]:
            if self.branch(path, condition, lambda p, value=value: p.stack.__setitem__(-1, value)):  # type: ignore[misc]
                return
        path.stack[-1] = present[-1][1]

    def _throw(self, path: Path, error: BaseException) -> bool:
        """Send the current branch to its handler. True if there is none in this function."""
        self.session.raised_at.setdefault(error, self.session.place())
        if self.instruction.handler:
            path.at, depth, lasti = self.instruction.handler
            path.stack[depth:] = [None, error] if lasti else [error]
            return False
        callers = self.session.frames[:-1]
        if (self.waiting or self.returned) and not any(f.instruction.handler for f in callers):
            self.session.fail(error)
        else:
            self.raised.append((self.tree.current, error))
        return True

    def _adopt(self, path: Path) -> None:
        """Take on the branches in which the last instruction raised."""
        escaped, self.session.escaped = self.session.escaped, []
        for branch, error in escaped:
            if self.instruction.handler:
                other = path.copy()
                self._throw(other, error)
                self.suspend(other, branch)
            else:
                self.raised.append((branch, error))

    def _count_round(self, head: int) -> None:
        self.session.count_round()
        if self.listing[head].name != "FOR_ITER":
            depth = self.tree.current.depth
            shallowest = self.loop_depths[head] = min(depth, self.loop_depths.get(head, depth))
            if depth - shallowest > MOST_TRACED_ROUNDS:
                # The `while` line is the loop's head or its closing jump, depending on the version.
                self.instruction = min(self.instruction, self.listing[head], key=lambda x: x.line)
                raise Untraceable(
                    "the number of rounds of this `while` loop depends on the state or the time",
                    "Give it a bound: `for _ in range(20):`, with `if done: break` inside.",
                )


def _unknown(frame: Frame, path: Path, arg: object) -> None:
    raise Untraceable(
        f"this kind of statement ({frame.instruction.name}) is not supported",
        "Write it with plain assignments, conditions and loops.",
    )
