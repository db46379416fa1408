"""One call of one function: its paths, which fork at traced conditions and merge at joins."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import CO_GENERATOR
from types import FunctionType

from bridge.graph import nodes, rounds
from bridge.graph.nodes import Node
from bridge.tracing.branches import Branch
from bridge.tracing.bytecode import decode, ends_loop
from bridge.tracing.interpreter.carried import Carried
from bridge.tracing.interpreter.heap import heap
from bridge.tracing.interpreter.merging import merge, mergeable
from bridge.tracing.refusals import Place, Retrace, Untraceable
from bridge.tracing.session import Session
from bridge.tracing.values import Value
from bridge.tracing.values.choice import UNBOUND, Choice

# A `while` loop is unrolled, which shows its switches best, until no path goes round again. It
# stays a loop if so many paths leave it first, or if a few do and it takes many nodes.
MOST_TRACED_ROUNDS, FEW_ROUNDS, MANY_NODES = 400, 24, 600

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
        self.loop_starts: dict[int, tuple[int, int]] = {}  # the tree's depth, and the nodes made
        self.last_rounds: set[float] = set()  # by the latches of their loops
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
            self._resume()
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

    def _resume(self) -> None:
        rank = min(self.waiting)
        if rank in self.last_rounds:
            self.last_rounds.remove(rank)
            for path in self.waiting.pop(rank):
                self.tree.enter(path.branch)
                self.tree.abandon()
            return
        path = self._next_path()
        if self._is_rolled(path.at) and rank == self.listing[path.at].latch:
            # One round is done, so all its variables exist. The last is traced like any code, with
            # its ways out, and the graph's loop does those in between.
            self._blame_loop(path.at)
            path.locals = Carried(path.locals, partial(self._one_round, path)).last()
            self.waiting.setdefault(rank, [])
            self.last_rounds.add(rank)
        self._advance(path)

    def _is_rolled(self, head: int) -> bool:
        return (self.function.__code__, head) in (self.session.rolled or ())

    def _one_round(self, start: Path, locals: list[Value]) -> list[Value] | None:
        """The variables of the paths that come round again, in their branch."""
        frame, latch = Frame(self.session, self.function), self.listing[start.at].latch
        frame.yielded, frame.waiting[latch] = self.yielded, []
        self.session.frames.append(frame)
        try:
            frame._advance(Path(start.at, start.stack.copy(), locals))
            while min(frame.waiting) < latch:
                frame._resume()
            return frame._next_path().locals if frame.waiting[latch] else None
        finally:
            self.session.frames.pop()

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
                if self._is_rolled(path.at):
                    return self.suspend(path, self.tree.current)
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
            marked = rounds.settling(condition)
            if marked is not condition and ends_loop(self.listing, path.at - 1):
                condition = marked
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
        session = self.session
        session.count_round()
        if self.listing[head].name == "FOR_ITER" or self._is_rolled(head):
            return
        now = self.tree.current.depth, nodes.count()
        start = self.loop_starts[head] = min(now, self.loop_starts.get(head, now))
        depth, made = now[0] - start[0], now[1] - start[1]
        if depth <= (FEW_ROUNDS if made > MANY_NODES else MOST_TRACED_ROUNDS):
            return
        # A count that comes from p is compiled in, as that of a `for` loop is.
        slots = session.parameter_slots(self.tree.current.condition)
        if session.rolled is not None and not (slots and slots <= session.whole):
            session.rolled.add((self.function.__code__, head))
            raise Retrace
        if depth > MOST_TRACED_ROUNDS:
            self._blame_loop(head)
            raise Untraceable(
                "the number of rounds of this `while` loop depends on the state or the time",
                "Give it a bound: `for _ in range(20):`, with `if done: break` inside.",
            )

    def _blame_loop(self, head: int) -> None:
        """The `while` line is the loop's head or its closing jump, depending on the version."""
        around = [x for x in self.listing if x.target == head]
        self.instruction = min(self.listing[head], *around, key=lambda x: x.line)


def _unknown(frame: Frame, path: Path, arg: object) -> None:
    raise Untraceable(
        f"this kind of statement ({frame.instruction.name}) is not supported",
        "Write it with plain assignments, conditions and loops.",
    )
