"""The execution tree, which gives each path its own view of the user's objects.

A traced condition splits the current branch in two. Each branch logs the locations that it writes,
so moving between branches is undoing one log and redoing another, and leaving the root branch puts
the user's objects back as they were. Only leaves of the tree run.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from bridge.graph import nodes
from bridge.graph.nodes import Node

T = TypeVar("T")

# How far up to look for a condition that has been decided. Missing one only costs a dead branch.
MEMORY_OF_CONDITIONS = 32


class Location:
    """A part of `owner` that can be written to. Those of low `order` are merged first."""

    key: Hashable
    owner: Any
    order = 2

    def read(self) -> Any: ...
    def write(self, value: Any) -> None: ...
    def merge(self, condition: Node, a: Any, b: Any) -> None: ...


class Branch:
    """`condition` is relative to the parent, so that its size does not grow with the depth.

    `log` has, for each location written here, the value that it does not hold at present: the
    old one while this branch is entered, and the new one otherwise. Objects in `born` were made
    here, so no other branch sees them and they need no log.
    """

    __slots__ = ("born", "children", "condition", "depth", "log", "parent", "reached")

    def __init__(self, parent: Any, condition: Node) -> None:
        self.parent, self.condition, self.children = parent, condition, 0
        self.depth: int = parent.depth + 1 if parent else 0
        self.reached: Node = nodes.apply("and", parent.reached, condition) if parent else condition
        self.log: dict[Hashable, tuple[Location, Any]] = {}
        self.born: dict[int, Any] = {}
        if parent:
            parent.children += 1

    def swap(self) -> None:
        for key, (location, other) in self.log.items():
            self.log[key] = location, location.read()
            location.write(other)


class BranchTree:
    def __init__(self) -> None:
        self.root = self.current = Branch(None, nodes.TRUE)
        self.guards: list[Node] = []  # where each branch so far is reached

    def created(self, value: T) -> T:
        self.current.born[id(value)] = value
        return value

    def record(self, location: Location) -> None:
        """Call before writing to a location."""
        branch = self.current
        if id(location.owner) not in branch.born and location.key not in branch.log:
            branch.log[location.key] = location, location.read()

    def decided(self, condition: Node) -> bool | None:
        if condition.op == "const":
            return bool(condition.attr)
        opposite, branch = nodes.apply("not", condition), self.current
        for _ in range(min(branch.depth, MEMORY_OF_CONDITIONS)):
            if branch.condition is condition or branch.condition is opposite:
                return branch.condition is condition
            branch = branch.parent
        return None

    def split(self, condition: Node) -> Branch:
        """Go on where the condition is false, and return the branch where it is true."""
        other = Branch(self.current, condition)
        self.current = Branch(self.current, nodes.apply("not", condition))
        self.guards += other.reached, self.current.reached
        return other

    def guard(self) -> Node:
        """The condition under which the current branch runs."""
        chain, branch = [], self.current
        while branch:
            chain.append(branch.condition)
            branch = branch.parent
        return nodes.all_of(reversed(chain))

    def enter(self, target: Branch) -> None:
        here, descent, branch = self.current, [], target
        while here is not branch:
            if here.depth >= branch.depth:
                here.swap()
                here = here.parent
            else:
                descent.append(branch)
                branch = branch.parent
        for branch in reversed(descent):
            branch.swap()
        self.current = target

    def abandon(self) -> None:
        """End the current branch, whose results will not be used."""
        branch = self.current
        while branch.parent and not branch.children:
            branch = branch.parent
            branch.children -= 1
        self.enter(branch)

    def settle(self) -> Branch:
        """Fold the current branch into its parent for as long as it is an only child."""
        while self.current.parent and self.current.parent.children == 1:
            self._absorb()
        return self.current

    def _absorb(self) -> None:
        child, parent = self.current, self.current.parent
        for key, entry in child.log.items():
            if id(entry[0].owner) not in parent.born:
                parent.log.setdefault(key, entry)
        parent.born.update(child.born)
        parent.children, self.current = 0, parent

    def join(self, members: dict[Branch, T], merge: Callable[[Node, T, T], T]) -> T:
        """Merge leaves, and what each carries, into one branch, and enter it.

        The deepest go first, so that each choice needs only the condition that parted the two.
        """
        levels: dict[int, list[Branch]] = {}
        for branch in members:
            levels.setdefault(branch.depth, []).append(branch)
        while len(members) > 1:
            depth = max(levels)
            branch = levels[depth].pop()
            sibling = next((w for w in levels[depth] if w.parent is branch.parent), None)
            if sibling:
                levels[depth].remove(sibling)
                new = self._unite(sibling, branch)
                members[new] = merge(sibling.condition, members.pop(sibling), members.pop(branch))
            else:
                new = self._hoist(branch)
                members[new] = members.pop(branch)
            if not levels[depth]:
                del levels[depth]
            levels.setdefault(new.depth, []).append(new)
        ((branch, carried),) = members.items()
        self.enter(branch)
        self.settle()
        return carried

    def _hoist(self, branch: Branch) -> Branch:
        """The same branch, one level nearer the root."""
        parent = branch.parent
        if parent.children == 1:
            self.enter(branch)
            self._absorb()
            return parent
        self.enter(parent.parent)
        new = Branch(parent.parent, nodes.apply("and", parent.condition, branch.condition))
        new.log, new.born = parent.log | branch.log, branch.born
        # Siblings exclude each other, so the parent gives up what its former child covers.
        parent.condition = nodes.apply(
            "and", parent.condition, nodes.apply("not", branch.condition)
        )
        parent.children -= 1
        return new

    def _unite(self, a: Branch, b: Branch) -> Branch:
        parent = a.parent
        self.enter(parent)
        parent.children -= 2
        if parent.children:
            self.current = Branch(parent, nodes.apply("or", a.condition, b.condition))
        self.current.born.update(a.born | b.born)
        # Arrays first: merging a list or an attribute may read the arrays that it holds.
        for key, (location, _) in sorted((a.log | b.log).items(), key=lambda x: x[1][0].order):
            sides = (w.log[key][1] if key in w.log else location.read() for w in (a, b))
            location.merge(a.condition, *sides)
        return self.current

    def close(self) -> None:
        """Undo every write."""
        self.enter(self.root)
        self.root.swap()
