"""Which nodes lie in which branch.

Note [Regions]
    `ifelse` is handed values, not functions, so what a branch holds is found and not declared:
    its region is all that only it needs. `Regions` gives each node of a block the predicate
    under which it is needed. The interpreter, the scheduler and the checker all go by that.

    A region reaches out of a loop. Invariant work has left the loop's body, but keeps the
    invariant part of its predicate, and runs only if the loop has a step.

    A node can wait only for conditions that are known before it. Any other is dropped from its
    predicate, so a node may run when it is not needed, and never the other way around.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from weakref import WeakKeyDictionary

from scanengine.graph.node import Node, Scope, Value, scalars_in
from scanengine.graph.walk import demand_order
from scanengine.ops.control import Cond, Guard
from scanengine.ops.predicates import ALWAYS, NEVER, Branch, Path, Predicate, has_steps
from scanengine.ops.scan import Scan

Reads = list[tuple[Value, Predicate]]
LoopReads = Callable[[Scan], Reads]
"""What a loop that runs reads from outside, and when."""


class Regions:
    """The nodes of one block in the order that they run, each with its predicate.

    The block is what `is_inside` admits.
    """

    def __init__(
        self, roots: Sequence[Value], is_inside: Callable[[Node], bool], loop_reads: LoopReads
    ) -> None:
        self.roots = roots
        self._loop_reads = loop_reads
        self.order = self._conditions_first(demand_order(roots, is_inside, self._operands))
        self.outside: dict[Value, Predicate] = dict.fromkeys(
            (x for x in roots if not is_inside(x.node)), ALWAYS
        )
        """When the block needs each value that it does not compute."""
        self._positions = {node: at for at, node in enumerate(self.order)}
        self._predicates = {root.node: ALWAYS for root in roots if is_inside(root.node)}
        self._known_at: dict[Predicate, int] = {}
        self._tested: set[Path] = set()
        if is_straight(self.order):
            self._predicates = dict.fromkeys(self.order, ALWAYS)
            read = (x for node in reversed(self.order) for x in node.operands)
            self.outside.update((x, ALWAYS) for x in read if x.node not in self._positions)
            return
        for node in reversed(self.order):
            self._predicates[node] = self._settled(self._predicates.get(node, NEVER), node)
            for operand, needed in self.reads(node):
                self._demand(operand, needed)

    def __getitem__(self, node: Node) -> Predicate:
        return self._predicates.get(node, NEVER)

    def reads(self, node: Node) -> Iterator[tuple[Value, Predicate]]:
        """Each value that `node` reads, and when."""
        predicate = self._predicates[node]
        if isinstance(node.op, Cond):
            condition, a, b, *sizes = node.operands
            yield a, predicate.taking(Branch(condition, True))
            yield b, predicate.taking(Branch(condition, False))
            yield from ((x, predicate) for x in (condition, *sizes))
        elif isinstance(node.op, Scan):
            yield from ((x, predicate & needed) for x, needed in self._loop_reads(node.op))
        else:
            yield from ((x, predicate) for x in node.operands)

    def when_read(self, value: Value, reader: Node) -> Predicate:
        return Predicate(path for x, needed in self.reads(reader) if x is value for path in needed.paths)

    def _operands(self, node: Node) -> Sequence[Value]:
        return [x for x, _ in self._loop_reads(node.op)] if isinstance(node.op, Scan) else node.operands

    def _conditions_first(self, nodes: list[Node]) -> list[Node]:
        """Between one guard and the next, settle the conditions before anything that they do not need."""
        conditions = {node.inputs[0].node for node in nodes if isinstance(node.op, Cond)}
        loops = (node.op for node in nodes if isinstance(node.op, Scan))
        conditions |= {x.node for loop in loops for _, when in self._loop_reads(loop) for x in when.operands}
        if not conditions:
            return nodes
        firsts: list[Node] = []
        waiting: list[Node] = []
        for node in nodes:
            (firsts if node in conditions else waiting).append(node)
            if isinstance(node.op, Guard):
                firsts, waiting = firsts + waiting, []
        wanted = (node.outputs[0] for node in firsts + waiting)
        return demand_order(wanted, set(nodes).__contains__, self._operands)

    def _demand(self, value: Value, predicate: Predicate) -> None:
        if value.node in self._positions:
            known = self._predicates.get(value.node)
            self._predicates[value.node] = predicate if known is None else known | predicate
        else:
            self.outside[value] = self.outside.get(value, NEVER) | predicate

    def _position(self, values: Iterable[Value]) -> int:
        return max((self._positions.get(x.node, -1) for x in values), default=-1)

    def _settled(self, predicate: Predicate, node: Node) -> Predicate:
        position = self._positions[node]
        if predicate not in self._known_at:
            self._known_at[predicate] = self._position(predicate.operands)
        if self._known_at[predicate] >= position:
            predicate = predicate.keeping(lambda branch: self._position(branch.operands) < position)
        for path in predicate.paths:
            while path and path not in self._tested:
                self._tested.add(path)
                *before, branch = path
                path = tuple(before)
                for operand in branch.operands:
                    self._demand(operand, Predicate([path]))
        return predicate


def is_straight(nodes: Iterable[Node]) -> bool:
    """Whether `nodes` hold no branch and no loop, so that each of them always runs."""
    return {type(node.op) for node in nodes}.isdisjoint((Cond, Scan))


def regions_of(roots: Sequence[Value], scope: Scope | None, loop_reads: LoopReads | None = None) -> Regions:
    """The regions of one loop's body, or with None of what lies in no loop."""
    return Regions(roots, lambda node: scope is None or scope in node.scopes, loop_reads or lazy_reads)


def reads_to_start(loop: Scan) -> Reads:
    starts = (*(carry.initial for carry in loop.carries), *(sequence.source for sequence in loop.sequences))
    return [(x, ALWAYS) for x in (*starts, *scalars_in([loop.length]), *_sizes_of_memory(loop))]


def eager_reads(loop: Scan) -> Reads:
    return [*reads_to_start(loop), *((x, ALWAYS) for x in loop.invariants)]


_LAZY_READS: WeakKeyDictionary[Scan, Reads] = WeakKeyDictionary()


def lazy_reads(loop: Scan) -> Reads:
    """An invariant is read if there is a step, and the invariant part of its predicate holds."""
    if loop not in _LAZY_READS:
        entered = ALWAYS.taking(has_steps(loop.length))
        _LAZY_READS[loop] = [
            *reads_to_start(loop),
            *(
                (x, entered & needed.keeping(lambda branch: not any(map(loop.owns, branch.operands))))
                for x, needed in regions_of(loop.step_results(), loop.scope).outside.items()
            ),
        ]
    return _LAZY_READS[loop]


def _sizes_of_memory(loop: Scan) -> list[Value]:
    """Memory for the steps is set aside before the first, whichever branches they take."""
    values = [*loop.body(), *(x for node in loop.nodes for x in node.outputs)]
    inner = [x for node in loop.nodes if isinstance(node.op, Scan) for x in _sizes_of_memory(node.op)]
    return [
        x for x in (*scalars_in(size for x in values for size in x.shape), *inner) if not loop.encloses(x)
    ]
