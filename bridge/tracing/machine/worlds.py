"""The heap as each path sees it.

A traced condition splits the current world in two. Each world logs the locations that it writes,
so moving between worlds is undoing one log and redoing another, and leaving the root world puts
the user's objects back as they were. Only leaves of the tree of worlds run.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from bridge.graph import nodes
from bridge.graph.nodes import Node
from bridge.tracing.machine.locations import Location

T = TypeVar("T")

# How far up to look for a condition that has been decided. Missing one only costs a dead branch.
MEMORY_OF_CONDITIONS = 32


class World:
    """`condition` is relative to the parent, so that its size does not grow with the depth.

    `log` has, for each location written here, the value that it does not hold at present: the
    old one while this world is entered, and the new one otherwise. Objects in `born` were made
    here, so no other world sees them and they need no log.
    """

    __slots__ = ("born", "children", "condition", "depth", "log", "parent")

    def __init__(self, parent: Any, condition: Node) -> None:
        self.parent, self.condition, self.children = parent, condition, 0
        self.depth: int = parent.depth + 1 if parent else 0
        self.log: dict[Hashable, tuple[Location, Any]] = {}
        self.born: dict[int, Any] = {}
        if parent:
            parent.children += 1

    def swap(self) -> None:
        for key, (location, other) in self.log.items():
            self.log[key] = location, location.read()
            location.write(other)


class Worlds:
    def __init__(self) -> None:
        self.root = self.current = World(None, nodes.TRUE)

    def created(self, value: T) -> T:
        self.current.born[id(value)] = value
        return value

    def record(self, location: Location) -> None:
        """Call before writing to a location."""
        world = self.current
        if id(location.owner) not in world.born and location.key not in world.log:
            world.log[location.key] = location, location.read()

    def decided(self, condition: Node) -> bool | None:
        if condition.op == "const":
            return bool(condition.attr)
        opposite, world = nodes.apply("not", condition), self.current
        for _ in range(min(world.depth, MEMORY_OF_CONDITIONS)):
            if world.condition is condition or world.condition is opposite:
                return world.condition is condition
            world = world.parent
        return None

    def split(self, condition: Node) -> World:
        """Go on where the condition is false, and return the world where it is true."""
        other = World(self.current, condition)
        self.current = World(self.current, nodes.apply("not", condition))
        return other

    def guard(self) -> Node:
        """The condition under which the current world runs."""
        chain, world = [], self.current
        while world:
            chain.append(world.condition)
            world = world.parent
        guard = nodes.TRUE
        for condition in reversed(chain):
            guard = nodes.apply("and", guard, condition)
        return guard

    def enter(self, target: World) -> None:
        here, descent, world = self.current, [], target
        while here is not world:
            if here.depth >= world.depth:
                here.swap()
                here = here.parent
            else:
                descent.append(world)
                world = world.parent
        for world in reversed(descent):
            world.swap()
        self.current = target

    def abandon(self) -> None:
        """End the current world, whose results will not be used."""
        world = self.current
        while world.parent and not world.children:
            world = world.parent
            world.children -= 1
        self.enter(world)

    def settle(self) -> World:
        """Fold the current world into its parent for as long as it is an only child."""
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

    def join(self, members: dict[World, T], merge: Callable[[Node, T, T], T]) -> T:
        """Merge leaves, and what each carries, into one world, and enter it.

        The deepest go first, so that each choice needs only the condition that parted the two.
        """
        levels: dict[int, list[World]] = {}
        for world in members:
            levels.setdefault(world.depth, []).append(world)
        while len(members) > 1:
            depth = max(levels)
            world = levels[depth].pop()
            sibling = next((w for w in levels[depth] if w.parent is world.parent), None)
            if sibling:
                levels[depth].remove(sibling)
                new = self._unite(sibling, world)
                members[new] = merge(sibling.condition, members.pop(sibling), members.pop(world))
            else:
                new = self._hoist(world)
                members[new] = members.pop(world)
            if not levels[depth]:
                del levels[depth]
            levels.setdefault(new.depth, []).append(new)
        ((world, carried),) = members.items()
        self.enter(world)
        self.settle()
        return carried

    def _hoist(self, world: World) -> World:
        """The same world, one level nearer the root."""
        parent = world.parent
        if parent.children == 1:
            self.enter(world)
            self._absorb()
            return parent
        self.enter(parent.parent)
        new = World(parent.parent, nodes.apply("and", parent.condition, world.condition))
        new.log, new.born = parent.log | world.log, world.born
        # Siblings exclude each other, so the parent gives up what its former child covers.
        parent.condition = nodes.apply("and", parent.condition, nodes.apply("not", world.condition))
        parent.children -= 1
        return new

    def _unite(self, a: World, b: World) -> World:
        parent = a.parent
        self.enter(parent)
        parent.children -= 2
        if parent.children:
            self.current = World(parent, nodes.apply("or", a.condition, b.condition))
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
