"""Finding the loops in a large graph: expressions of one shape, on different operands.

Tracing unrolls `u[:-2] - 2 * u[1:-1] + u[2:]` and a loop over reactions alike. The graph is cut
into trees wherever a value is used twice, and trees of one shape are put next to each other.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from bridge.graph import nodes
from bridge.graph.nodes import LEAVES, Node
from bridge.graph.ops import OPS

SHORTEST_LOOP = 8  # rounds; fewer do not repay their tables of indices
# Large trees keep values in registers, and small ones are more often alike. The first of these
# sizes is taken that leaves no more than MOST_UNROLLED nodes outside of loops.
TREE_SIZES, MOST_UNROLLED = (32, 6, 1), 6000


@dataclass(eq=False)
class Task:
    """Computes `node`, or with `copy` takes it as it stands, for the home of that name."""

    node: Node
    home: tuple[Node | None, int]  # an entry of a pack or of the node itself; None for a root
    copy: bool
    shape: Hashable = None  # None is unlike any other
    inner: list[Node] = field(default_factory=list)  # each after its arguments
    leaves: list[Node] = field(default_factory=list)  # all but constants and arrays, with repeats


@lru_cache(maxsize=2)  # a stiff kernel follows an explicit one
def runs(roots: tuple[Node, ...]) -> list[tuple[list[Task], bool]]:
    """Tasks in an order in which they can be done, in runs, with whether each run is a loop."""
    order = nodes.ordered(roots)
    for size in TREE_SIZES:
        tasks = _tasks(order, roots, size)
        alike = Counter(task.shape for task in tasks)
        for task in tasks:
            task.shape = task.shape if alike[task.shape] >= SHORTEST_LOOP else None
        if sum(len(task.inner) for task in tasks if task.shape is None) <= MOST_UNROLLED:
            break
    found: list[tuple[list[Task], bool]] = []
    for run in _scheduled(tasks):
        is_loop = run[0].shape is not None and len(run) >= SHORTEST_LOOP
        if is_loop or not found or found[-1][1]:
            found.append(([], is_loop))
        found[-1][0].extend(run)
    return found


def _tasks(order: Sequence[Node], roots: Sequence[Node], most: int) -> list[Task]:
    uses = Counter(arg for node in order for arg in node.args)
    uses.update(roots)
    as_root = {root: k for k, root in enumerate(roots) if uses[root] == 1}
    kept = {arg for node in order if node.op not in OPS for arg in node.args}
    shapes: dict[Hashable, int] = {}
    open_: dict[Node, Task] = {}  # trees that their one user has yet to take in
    tasks: list[Task] = []

    def leaf(node: Node) -> Hashable:
        if node.op == "const" or node.kind == "array":
            return node
        return node.attr[0] if node.op == "input" else (node.kind,)

    def copy(node: Node, home: tuple[Node | None, int]) -> Task:
        shape = (leaf(node), home[0] is None)
        return Task(node, home, True, shape, [], [] if node.op == "const" else [node])

    for node in order:
        if node.op in LEAVES or node.op == "item":
            continue
        if node.op == "pack":
            tasks += (copy(arg, (node, k)) for k, arg in enumerate(node.args))
            continue
        task, parts = Task(node, (node, 0), False), [(node.op, node.attr)]
        for arg in node.args:
            if tree := open_.pop(arg, None):
                parts.append(tree.shape)  # type: ignore[arg-type]
                task.inner += tree.inner
                task.leaves += tree.leaves
            else:
                parts.append(leaf(arg))  # type: ignore[arg-type]
                if arg.op != "const" and arg.kind != "array":
                    task.leaves.append(arg)
        task.inner.append(node)
        task.shape = shapes.setdefault(tuple(parts), len(shapes))
        if node.kind == "array":
            task.shape = None
        elif node in as_root:
            task.home, task.shape = (None, as_root[node]), (task.shape, "root")
        elif uses[node] == 1 and node.op in OPS and node not in kept and len(task.inner) < most:
            open_[node] = task
            continue
        tasks.append(task)
    done = {task.home for task in tasks}
    return tasks + [copy(x, (None, k)) for k, x in enumerate(roots) if (None, k) not in done]


def _scheduled(tasks: list[Task]) -> Iterator[list[Task]]:
    """Each time, the shape of which the largest share can be done, so that few runs are split."""
    number = {task: k for k, task in enumerate(tasks)}
    makers = Counter(task.home[0] for task in tasks)
    users: defaultdict[Node | None, list[Task]] = defaultdict(list)
    waiting: dict[Task, int] = {}
    ready: defaultdict[Hashable, list[Task]] = defaultdict(list)
    for task in tasks:
        arrays = [x for x in task.node.args if x.kind == "array" and not task.copy]
        needs = {x.args[0] if x.op == "item" else x for x in task.leaves + arrays if x.args}
        needs.update(x for x in arrays if x in makers)
        for node in needs:
            users[node].append(task)
        waiting[task] = len(needs)
        if not needs:
            ready[task.shape].append(task)
    left = Counter(task.shape for task in tasks)
    while ready:
        shape = None if None in ready else max(ready, key=lambda x: len(ready[x]) / left[x])
        run = ready[shape]
        for task in run:  # which grows meanwhile
            makers[task.home[0]] -= 1
            for user in () if makers[task.home[0]] else users[task.home[0]]:
                waiting[user] -= 1
                if not waiting[user]:
                    ready[user.shape].append(user)
        left[shape] -= len(ready.pop(shape))
        yield sorted(run, key=number.__getitem__)


def template(task: Task) -> Node:
    """The task's tree, on the inputs `leaf` in place of its leaves."""
    slots = iter(nodes.variables("leaf", len(task.leaves)))
    inner = set(task.inner)

    def built(node: Node) -> Node:
        if node in inner:
            return nodes.intern(node.op, tuple(map(built, node.args)), node.attr, node.kind)
        if node.op == "const" or node.kind == "array":
            return node
        return nodes.as_bool(next(slots)) if node.kind == "bool" else next(slots)

    return built(task.node)
