"""The state of one trace: its branches, the frozen parameters, and where the function raises."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from bridge.graph import nodes
from bridge.graph.evaluate import evaluate
from bridge.graph.nodes import Node, dependents
from bridge.tracing.branches import Branch, BranchTree
from bridge.tracing.bytecode import Instruction
from bridge.tracing.refusals import Place, Untraceable
from bridge.tracing.user_code import PACKAGE

# Each stops a runaway model. The first leaves room for 30,000 states.
MOST_NODES = 750_000
MOST_ROUNDS = 1_000_000


def _is_mistake(error: BaseException) -> bool:
    """As opposed to an error that depends on the numbers, or on a path that nothing takes."""
    if isinstance(error, KeyError):
        return bool(error.args) and isinstance(error.args[0], str)
    unset = isinstance(error, UnboundLocalError) or "NoneType" in str(error)
    return not unset and isinstance(error, TypeError | AttributeError | NameError | RuntimeError)


class Hooks(NamedTuple):
    """The traced forms of library code, which is built on the values and the interpreter.

    NumPy calls a traced value's special methods from anywhere, and those pass the call on to here.
    """

    apply_ufunc: Callable[..., Any]
    apply_function: Callable[..., Any]
    call_library: Callable[..., Any]
    get_item: Callable[..., Any]
    set_item: Callable[..., None]


class Call(Protocol):
    """A function that is being interpreted."""

    instruction: Instruction
    listing: list[Instruction]
    function: FunctionType

    @property
    def place(self) -> Place: ...


class Session:
    """`parameters` is the sample of `p`. A condition on `fixed` slots alone is not forked at."""

    def __init__(self, hooks: Hooks, parameters: ArrayLike, fixed: frozenset[int]) -> None:
        self.hooks, self.parameters, self.fixed = hooks, np.asarray(parameters), fixed
        self.tree = BranchTree()
        self.frames: list[Call] = []
        # Whether it has used the arrays of torch, CuPy or JAX, and whether it prints or logs.
        self.met_foreign = self.met_output = False
        self.met_xarray = False  # whether plain numbers stand for a DataArray
        self.partial = False  # whether it is also NaN where Python's result means nothing
        self.frozen: dict[int, float] = {}
        # Where the Python function would raise. The compiled one gives NaN there.
        self.failure = nodes.FALSE
        # Branches that raised during the current instruction, for the frame to take on.
        self.escaped: list[tuple[Branch, BaseException]] = []
        self.raised_at: dict[BaseException, Place | None] = {}
        self.deliberate: set[BaseException] = set()
        self.accidents: dict[Node, BaseException] = {}  # the others, by where they end a branch
        # What stays a loop, or None if nothing may; and each `while` loop's count of rounds.
        self.rolled: set[Hashable] | None = None
        self.counts: list[Node] = []
        self.slack: dict[Node, Node] = {}  # by how much SciPy may miss each root and integral
        self.whole: frozenset[int] = frozenset()  # the slots of p that were given as integers
        self.typed: set[int] = set()  # and those whose type has been asked for
        self.homes: dict[int, int] = {}  # by id, the container that each part of p is in
        self._forks: list[Node] = []
        self._rounds = self._baseline = 0

    def begin_call(self) -> None:
        self._rounds, self._baseline = 0, nodes.count()

    def end_call(self) -> None:
        """End the branches whose exceptions nothing has caught, and go on in the other one."""
        survivor = self.tree.current
        while self.escaped:
            branch, error = self.escaped.pop()
            self.tree.enter(branch)
            self.fail(error)
        self.tree.enter(survivor)
        self.tree.settle()

    @contextmanager
    def trial(self) -> Iterator[Branch]:
        """A branch whose writes are undone at its end, and whose `failure` is its own."""
        home, outer = self.tree.current, (self.failure, self.escaped, self.counts)
        self.failure, self.escaped, self.counts = nodes.FALSE, [], []
        self.tree.split(nodes.FALSE)
        try:
            yield self.tree.current
        finally:
            self.tree.enter(home)
            home.children, (self.failure, self.escaped, self.counts) = 0, outer

    def restart(self) -> None:
        """Forget every path but the root's, after a run that was cut short."""
        self.tree.enter(self.tree.root)
        self.tree.root.children, self.escaped = 0, []

    def place(self) -> Place | None:
        """The user's innermost line."""
        places = (frame.place for frame in reversed(self.frames))
        return next((at for at in places if not at[0].startswith((PACKAGE, "<eval>"))), None)

    def constant(self, node: Node, use: str) -> float:
        """The value of a node that depends on `p` at most. Those slots of `p` become frozen."""
        if node.op == "const":
            return float(node.attr)
        slots = self.parameter_slots(node)
        if slots is None:
            raise Untraceable(
                f"a value that depends on the state or the time is used {use}",
                "Only constants and parameters can be used there. Use a fixed size, and "
                "`if` or np.where to choose among values.",
            )
        self.frozen |= {slot: float(self.parameters[slot]) for slot in slots}
        if node.op == "input":
            return float(self.parameters[node.attr[1]])
        return float(evaluate([node], {"p": self.parameters})[0])

    def parameter_slots(self, root: Node) -> set[int] | None:
        """The slots of `p` that a node depends on; None if it depends on any other input."""
        slots: set[int] = set()
        stack, seen = [root], {root}
        while stack:  # Depth first, since most nodes lead to the state within a few steps.
            node = stack.pop()
            if node.op in ("input", "span"):
                name, start = node.attr
                if name != "p":
                    return None
                slots.update(range(start, start + node.size))
            stack += [arg for arg in node.args if arg not in seen]
            seen.update(node.args)
        return slots

    def decide(self, condition: Node) -> bool | None:
        """The condition's value on the current path; None if both sides must be traced."""
        decided = self.tree.decided(condition)
        if decided is None and self.fixed:
            slots = self.parameter_slots(condition)
            if slots is not None and slots <= self.fixed:
                return bool(self.constant(condition, "as a condition"))
        if decided is None:
            self._forks.append(condition)
        return decided

    def forked_on_parameters(self) -> bool:
        """Whether freezing more of `p` could lead another way through the code."""
        others = [x for x in nodes.inputs(self._forks) if x.attr[0] != "p"]
        return not dependents(nodes.ordered(self._forks), others).issuperset(self._forks)

    def catching(self) -> bool:
        return any(frame.instruction.catches for frame in self.frames)

    def raise_if(self, condition: Node, error: Exception, *, in_python: bool = True) -> None:
        """Raise where the condition holds, as Python may too, and go on where it does not."""
        decided = self.tree.decided(condition)
        if decided:
            raise error
        if decided is None and self.catching():
            self.escaped.append((self.tree.split(condition), error))
        elif decided is None:
            here = nodes.apply("and", self.tree.guard(), condition)
            self.failure = nodes.apply("or", self.failure, here)
            if not in_python:
                self.accidents[here] = error

    def undefined_if(self, condition: Node) -> None:
        here, self.partial = nodes.apply("and", self.tree.guard(), condition), True
        self.failure = nodes.apply("or", self.failure, here)

    def fail(self, error: BaseException) -> None:
        """End the current branch, in which an exception went uncaught."""
        if error not in self.deliberate and _is_mistake(error):
            raise Untraceable(
                f"one of its branches raises {type(error).__name__}: {error}",
                "Every branch is compiled, also one that the problem's own values do not take.",
                self.raised_at.get(error),
            )
        if error not in self.deliberate:
            self.accidents[self.tree.guard()] = error
        self.failure = nodes.apply("or", self.failure, self.tree.guard())
        self.tree.abandon()

    def only_in_tracing(self, error: BaseException) -> Untraceable:
        return Untraceable(
            f"it runs as Python, but tracing it raises {type(error).__name__}: {error}",
            "Write it with arithmetic and NumPy's elementary functions.",
            self.raised_at.get(error),
        )

    def reserve(self, count: int) -> None:
        """Call before making about this many nodes."""
        if nodes.count() - self._baseline + count > MOST_NODES:
            raise Untraceable(
                f"the model needs more than {MOST_NODES:,} operations, which is the limit",
                "Use fewer states, or write the large sums as matrix products, which count as one.",
            )

    def count_round(self) -> None:
        self._rounds += 1
        self.reserve(0)
        if self._rounds > MOST_ROUNDS:
            raise Untraceable(
                f"the loops run more than {MOST_ROUNDS:,} rounds, which is the limit",
                "Compute what does not depend on the state beforehand, outside the function.",
            )


ACTIVE: ContextVar[Session] = ContextVar("session")
session = ACTIVE.get
