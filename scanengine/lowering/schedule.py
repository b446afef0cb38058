"""Fusing the nodes of one block into kernels, and putting the block's work in order.

Fusion takes two linear sweeps. Backwards, a node joins the tree of its readers if they all
belong to one. Forwards, each tree gets the earliest level at which its inputs exist, and trees
of one level and one grid share a kernel. Levels cannot form a cycle, so none is searched for.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field
from enum import IntEnum

from scanengine.graph.node import Node, Value
from scanengine.graph.sizes import Shape, at_most, product
from scanengine.graph.walk import reversed_edges, users_in
from scanengine.lowering.overwrites import Overwrites
from scanengine.lowering.program import Machine
from scanengine.ops.control import Guard
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.gather import Gather, Scatter
from scanengine.ops.leaves import Constant, FromSize, Input, Iota, Parameter, Undefined
from scanengine.ops.movement import Reshape
from scanengine.ops.predicates import Predicate, is_flag
from scanengine.ops.reduce import Reduce
from scanengine.ops.regions import Regions
from scanengine.ops.slices import SetSlice
from scanengine.passes.time_batching import VIEWS

NEED_NO_KERNEL = (*VIEWS, Constant, FromSize, Iota, Undefined)
_FEW_LANES = 15
MAX_FUSED = 160
"""Bounds a kernel's registers, and the time that its compiler takes."""


class TaskKind(IntEnum):
    """In the order that tasks of one level run."""

    VIEW = 0
    FUSED = 1
    SINGLE = 2
    COPY = 3
    """A slice that is stored, because its array is about to be overwritten."""
    UPDATE = 4


@dataclass(eq=False)
class Task:
    kind: TaskKind
    predicate: Predicate
    epoch: int
    """How many guards come before it."""
    nodes: list[Node] = field(default_factory=list)
    level: int = 0
    grid: Shape = ()
    reduced: tuple[int, ...] | None = None
    """The axes of the grid that its reductions combine, if it has any."""
    after: int = 0
    before: int = 0
    """The updates that it depends on, and those that should wait for it: see `Overwrites`."""


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def full_shape(node: Node) -> Shape:
    """The shape at every point of which a fused node does its work."""
    if isinstance(node.op, SetSlice):
        return node.inputs[1].shape
    return (node.inputs if isinstance(node.op, Reduce) else node.outputs)[0].shape


def _reduced_axes(node: Node) -> tuple[int, ...] | None:
    if not isinstance(node.op, Reduce):
        return None
    axes = [axis for axis, size in enumerate(full_shape(node)) if size != 1]
    return tuple(at for at, axis in enumerate(axes) if axis in node.op.axes)


def _looks_up_lanes(node: Node) -> bool:
    """Whether each lane of a vector would read from an address of its own, which keeps a kernel scalar."""
    if not isinstance(node.op, Gather):
        return False
    (x, index, *others), [result] = node.inputs, node.outputs
    rest = x.shape[node.op.axis + 1 + len(others) :]
    return not without_ones(rest) and bool(index.ndim) and not at_most(product(result.shape), _FEW_LANES)


def schedule(regions: Regions, machine: Machine, *, fuse: bool) -> list[Task]:
    return _Scheduler(regions, machine, fuse).tasks()


class _Scheduler:
    def __init__(self, regions: Regions, machine: Machine, fuse: bool) -> None:
        self._regions = regions
        self._nodes = [node for node in regions.order if not isinstance(node.op, Input | Parameter)]
        self._users = users_in(self._nodes)
        self._roots = set(regions.roots)
        self._limit = MAX_FUSED if fuse else 2  # a product written as a sum must never store its terms
        self._epochs: dict[Node, int] = {}
        self._pointwise: set[Node] = set()
        epoch = 0
        for node in self._nodes:
            self._epochs[node] = epoch
            epoch += isinstance(node.op, Guard)
            is_pointwise = isinstance(node.op, Elementwise | Gather) and not is_flag(node.outputs[0])
            if is_pointwise or (fuse and self._is_fusable_reshape(node)):
                self._pointwise.add(node)
        self._overwrites = Overwrites(regions, self._users, self._pointwise)
        self._alone = set() if machine.has_vector_lookups else set(filter(_looks_up_lanes, self._nodes))

    def _is_fusable_reshape(self, node: Node) -> bool:
        if not isinstance(node.op, Reshape):
            return False
        [x] = node.inputs
        is_only_use = x.node in self._pointwise and len(self._users[x]) == 1 and x not in self._roots
        return is_only_use and without_ones(x.shape) == without_ones(node.outputs[0].shape)

    def _flows(self, value: Value, reader: Node) -> bool:
        """Whether `reader` can take `value` point by point, without its being stored first."""
        maker = value.node
        return (
            maker in self._pointwise
            and maker not in self._overwrites.copied
            and maker not in self._alone
            and (reader in self._pointwise or isinstance(reader.op, Reduce) or self._adds(value, reader))
            and value not in reader.operands[len(reader.inputs) :]
            and not (isinstance(reader.op, Gather) and value is reader.inputs[0])
            and without_ones(value.shape) == without_ones(full_shape(reader))
            and (self._regions[maker], self._epochs[maker]) == (self._regions[reader], self._epochs[reader])
        )

    def _adds(self, value: Value, reader: Node) -> bool:
        """Whether `reader` adds `value` to a slice of an array that nothing else reads."""
        if not (isinstance(reader.op, SetSlice) and reader.op.adds):
            return False
        base, part = reader.inputs
        return (
            value is part
            and value is not base
            and len(self._users[value]) == len(self._users[base]) == 1
            and value not in self._roots
        )

    def _new_task(self, node: Node) -> Task:
        task = Task(TaskKind.SINGLE, self._regions[node], self._epochs[node])
        if node in self._pointwise or isinstance(node.op, Reduce):
            task.kind, task.grid, task.reduced = (
                TaskKind.FUSED,
                without_ones(full_shape(node)),
                _reduced_axes(node),
            )
        elif isinstance(node.op, NEED_NO_KERNEL):
            task.kind = TaskKind.COPY if node in self._overwrites.copied else TaskKind.VIEW
        elif isinstance(node.op, SetSlice | Scatter):
            task.kind, task.grid = TaskKind.UPDATE, without_ones(node.inputs[1].shape)
        return task

    def _trees(self) -> list[Task]:
        """In an order that is topological."""
        trees: list[Task] = []
        tree_of: dict[Node, Task] = {}
        for node in reversed(self._nodes):
            value = node.outputs[0]
            readers = {tree_of[user] for user in self._users[value]}
            joins = len(readers) == 1 and value not in self._roots
            if joins and all(self._flows(value, user) for user in self._users[value]):
                [tree] = readers
                if len(tree.nodes) < self._limit:
                    tree_of[node] = tree
            if node not in tree_of:
                trees.append(tree_of.setdefault(node, self._new_task(node)))
            tree_of[node].nodes.append(node)
            tree_of[node].after |= self._overwrites.after[node]
            tree_of[node].before |= self._overwrites.before[node]
        for tree in trees:
            tree.nodes.reverse()
        return trees[::-1]

    def tasks(self) -> list[Task]:
        task_of: dict[Node, Task] = {}
        position: dict[Task, int] = {}
        open_tasks: dict[object, list[Task]] = {}
        for tree in self._trees():
            sources = self._sources(tree, task_of)
            tree.level = max((source.level + waits for source, waits in sources), default=0)
            after = max(
                (position[source] for source, _ in sources if source.level == tree.level and source.kind),
                default=0,
            )
            peers = open_tasks.setdefault((tree.epoch, tree.level, tree.predicate, tree.grid), [])
            task = next((p for p in peers[:-5:-1] if position[p] >= after and self._can_share(p, tree)), tree)
            if task is tree:
                position[tree] = len(position)
                peers += [tree] if tree.kind is TaskKind.FUSED else []
            else:
                task.nodes += tree.nodes
                task.after, task.before = task.after | tree.after, task.before | tree.before
                task.reduced = tree.reduced if task.reduced is None else task.reduced
            task_of.update(dict.fromkeys(tree.nodes, task))
        tasks = sorted(position, key=lambda task: (task.epoch, task.level, task.kind, position[task]))
        return self._with_updates_delayed(tasks, task_of) if self._overwrites.waits_for else tasks

    def _sources(self, tree: Task, task_of: dict[Node, Task]) -> list[tuple[Task, bool]]:
        """The earlier tasks that `tree` reads, and whether it must wait a level for each."""
        edges = [(value, self._flows(value, node)) for node in tree.nodes for value in node.operands]
        edges += [(value, False) for value in tree.predicate.operands]
        return [
            (source, source.kind is not TaskKind.VIEW and not (flows and tree.kind is TaskKind.FUSED))
            for value, flows in edges
            if (source := task_of.get(value.node))
        ]

    def _can_share(self, task: Task, tree: Task) -> bool:
        agree = task.reduced is None or tree.reduced is None or task.reduced == tree.reduced
        agree = agree and not (task.before & tree.after or task.after & tree.before)
        agree = agree and self._alone.isdisjoint((task.nodes[-1], tree.nodes[-1]))
        return tree.kind is TaskKind.FUSED and agree and len(task.nodes) + len(tree.nodes) <= self._limit

    def _with_updates_delayed(self, tasks: list[Task], task_of: dict[Node, Task]) -> list[Task]:
        """List scheduling: in the given order, but an update lets the reads of its base go first."""
        index = {task: at for at, task in enumerate(tasks)}
        needs = {task: {source for source, _ in self._sources(task, task_of)} - {task} for task in tasks}
        followers = reversed_edges(needs)
        unread = {task_of[u]: {task_of[x] for x in reads} for u, reads in self._overwrites.waits_for.items()}
        ready = [at for at, task in enumerate(tasks) if not needs[task]]
        ordered: dict[Task, None] = {}
        held: list[Task] = []
        epoch = 0
        while ready or held:
            task = next((each for each in held if unread[each] <= ordered.keys()), None)
            if task or not ready or tasks[ready[0]].epoch > epoch:
                held.remove(task := task or held[0])
            elif not unread.get(task := tasks[heapq.heappop(ready)], set()) <= ordered.keys():
                held.append(task)
                continue
            ordered[task] = None
            epoch += isinstance(task.nodes[0].op, Guard)
            for follower in followers.get(task, ()):
                needs[follower].remove(task)
                if not needs[follower]:
                    heapq.heappush(ready, index[follower])
        return list(ordered)
