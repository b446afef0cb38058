"""The state of one block while it is lowered: its statements, and where each value lies."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from scanengine.graph.node import Node, Value, scalars_in
from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Atom, Size, as_atom, maximum, select
from scanengine.graph.walk import users_in
from scanengine.lowering import make_kernel
from scanengine.lowering.kernel import AxisKind, Kernel
from scanengine.lowering.program import Assign, If, Machine, Read, Reserve, Statement
from scanengine.lowering.schedule import without_ones
from scanengine.lowering.views import Buffer, IotaSource, Literal, Source, Variable, View
from scanengine.ops.movement import Assume, Reshape
from scanengine.ops.predicates import ALWAYS, Branch, Path, Predicate
from scanengine.ops.regions import lazy_reads, regions_of
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Concat, SetSlice, window_of

SMALL_STATE = 64
"""A state of at most so many elements may stay in registers."""


@dataclass
class Context:
    """What all the blocks of a program share."""

    machine: Machine
    fuse: bool
    scalars: set[Value]
    """The values that sizes are read from."""
    conditions: set[Value]
    """The boolean scalars that predicates may test."""
    views: dict[Value, View] = field(default_factory=dict)
    truths: dict[Value, Size] = field(default_factory=dict)


class BlockLowering:
    def __init__(
        self,
        context: Context,
        roots: Sequence[Value],
        destinations: Mapping[Value, View],
        parent: BlockLowering | None = None,
        loop: Scan | None = None,
    ) -> None:
        """A value that has a destination is computed straight into it, where that is possible."""
        self.context = context
        self.parent = parent
        self._loop = loop
        self.statements: list[Statement] = []
        self.regions = regions_of(roots, loop.scope if loop else None)
        self.users = users_in(self.regions.order)
        self.predicate = ALWAYS
        """That of the statements now being emitted."""
        self.roots = set(roots)
        self.packed: dict[Value, Buffer] = {}
        self.row_major: dict[Value, View] = {}
        self.updated: set[Node] = set()
        """The updates whose windows were written in advance."""
        self._destinations = dict(destinations)
        self._unread: defaultdict[Source, dict[tuple[Value, Node | None], None]] = defaultdict(dict)
        """The reads of each buffer that are still to come. None stands for the end of the block."""
        self._writable: dict[Buffer, Predicate] = {}
        """The buffers that may be overwritten, and when each has memory."""
        self._outermost = self.statements
        self._flags: dict[tuple[Size, Branch], Size] = {}

    # Statements.

    def emit(self, statement: Statement) -> None:
        is_idle = isinstance(statement, Kernel) and (
            statement.extent(AxisKind.PARALLEL) == 0 or statement.extent(AxisKind.SERIAL) == 0
        )
        if not is_idle:
            self.statements.append(statement)

    @contextmanager
    def only_if(self, condition: Size) -> Iterator[None]:
        outer, self.statements = self.statements, []
        yield
        body, self.statements = self.statements, outer
        if condition == 1:
            outer += body
        elif body and outer and isinstance(last := outer[-1], If) and last.condition == condition:
            outer[-1] = If(condition, [*last.body, *body])
        elif body:
            outer.append(If(condition, body))

    @contextmanager
    def under(self, predicate: Predicate) -> Iterator[None]:
        """Emit what follows for when `predicate` holds too."""
        if self.statements is self._outermost:
            holds = functools.reduce(maximum, [0, *map(self._flag, predicate.paths)])
        else:
            holds = predicate.size(self.context.truths.__getitem__)
        outer, self.predicate = (
            self.predicate,
            predicate if self.predicate is ALWAYS else self.predicate & predicate,
        )
        with self.only_if(holds):
            yield
        self.predicate = outer

    def _flag(self, path: Path) -> Size:
        """Whether `path` is taken. Each prefix gets a variable, so a chain of branches costs its length."""
        flag: Size = 1
        for branch in path:
            if (flag, branch) not in self._flags:
                longer = select(flag, branch.size(self.context.truths.__getitem__), 0)
                self._flags[flag, branch] = longer if flag == 1 else self.assign(longer)
            flag = self._flags[flag, branch]
        return flag

    def assign(self, size: Size) -> Size:
        self.emit(Assign(variable := Variable(), size))
        return variable.size

    def read(self, value: Value, variable: Atom | None = None) -> Size:
        """Bring a scalar into a variable."""
        variable, view = variable or Variable(), self.view(value)
        match view.source:
            case IotaSource():
                self.emit(Assign(variable, view.offset))
            case Literal(dtype, bits):
                self.emit(Assign(variable, int.from_bytes(bits, "little", signed=dtype.kind == "i")))
            case _:
                self.emit(Read(variable, view))
        return variable.size

    def copy(self, source: View, target: View, origin: Origin) -> None:
        if not source.coincides_with(target):
            self.emit(make_kernel.copy(source, target, origin))

    def overwrite(self, targets: Sequence[tuple[Value, View]]) -> None:
        """Copy values to their targets, all at once: one may lie in another's target."""
        written = {target.source for _, target in targets}
        sources = []
        for value, target in targets:
            source = self.view(value)
            is_at_risk = source.source in written and not source.coincides_with(target)
            sources.append(self.dense_copy(value) if is_at_risk else source)
        for source, (value, target) in zip(sources, targets, strict=True):
            self.copy(source, target, value.node.origin)

    # Values.

    def is_local(self, value: Value) -> bool:
        """Whether `value` is computed in this block, and not before it."""
        return self._loop is None or self._loop.owns(value)

    def when_needed(self, invariant: Value) -> Predicate:
        """Whether any step will read `invariant`, as far as can be told before the loop."""
        assert self._loop is not None
        return Predicate(
            path for x, needed in lazy_reads(self._loop) if x is invariant for path in needed.paths
        )

    def view(self, value: Value) -> View:
        return self.context.views[value]

    def place(self, value: Value, view: View) -> None:
        """Record where `value` lies, once the statements that compute it have been emitted."""
        self.context.views[value] = view
        readers = [*self.users[value], *[None] * (value in self.roots)]
        self._unread[view.source].update(dict.fromkeys((value, reader) for reader in readers))
        if value in self.context.conditions:
            self.context.truths[value] = (
                view.offset if isinstance(view.source, IotaSource) else self.read(value)
            )
        if value in self.context.scalars and view != View(IotaSource(), value.as_size(), (), ()):
            self.read(value, as_atom(value.as_size()))

    def finish(self, node: Node) -> None:
        """Record that `node` has read its operands."""
        for operand in dict.fromkeys(node.operands):
            if operand in self.context.views and self.is_local(operand):
                self._unread[self.view(operand).source].pop((operand, node), None)

    # Memory.

    def allocate(self, like: Value, *, shape: Sequence[Size] | None = None) -> View:
        """A new buffer, which in-place updates may take over."""
        name = like.name or like.op.label
        buffer = Buffer(like.dtype, like.shape if shape is None else tuple(shape), name, like.node.origin)
        # A compiled loop loads a small invariant before it knows whether any step will read it.
        is_small = (
            isinstance(buffer.count, int) and buffer.count <= SMALL_STATE and not scalars_in(buffer.shape)
        )
        if is_small and self.predicate != ALWAYS:
            self._outermost.insert(0, Reserve(buffer))
        else:
            self.emit(Reserve(buffer))
        self._writable[buffer] = ALWAYS if is_small else self.predicate
        return buffer.whole()

    def allow_updates(self, buffer: Buffer) -> None:
        self._writable[buffer] = ALWAYS

    def target(self, value: Value) -> View:
        """Where to compute `value`: its destination, its part of a concatenation, or a new buffer."""
        if value not in self._destinations:
            self._destinations[value] = self._within_reader(value) or self.allocate(value)
        return self._destinations[value]

    def _within_reader(self, value: Value) -> View | None:
        """The memory that what reads `value` would copy it to, even after a reshape."""
        if found := self.part_of_concatenation(value):
            return found
        for reshaped in (user.outputs[0] for user in self.users[value] if isinstance(user.op, Reshape)):
            is_respelled = isinstance(reshaped.op, Assume)
            is_alike = is_respelled or without_ones(reshaped.shape) == without_ones(value.shape)
            if is_alike and (
                view := self._destinations.get(reshaped) or self.part_of_concatenation(reshaped)
            ):
                return replace(view, shape=value.shape) if is_respelled else view.reshaped(value.shape)
        return None

    def part_of_concatenation(self, value: Value) -> View | None:
        for user in self.users[value]:
            whole = user.outputs[0]
            # Memory reserved in a branch, or before its size is known, would not do for the other parts.
            is_known = all(x in self.context.views for x in scalars_in(whole.shape))
            is_ready = is_known and self.regions[user] == self.predicate
            if isinstance(user.op, Concat) and is_ready and not self._is_nested(whole):
                target = self.target(whole)
                self._writable.pop(target.buffer, None)
                return target.sliced(user.op.windows(whole)[user.inputs.index(value)])
        return None

    def part_of_update(self, value: Value) -> View | None:
        """The window that `value` is to overwrite, if nothing else reads its array. The caller fills it."""
        match self.users[value]:
            case [Node(op=SetSlice(adds=False), inputs=(base, part)) as update] if part is value:
                is_known = all(x in self.context.views for x in (base, *scalars_in(update.sizes)))
                is_ready = is_known and self.regions[update] == self.predicate and value not in self.roots
                whole = self.reuse_in_place(base, update) if is_ready else None
                if whole and (window := whole.sliced(window_of(update))).shape == value.shape:
                    self.updated.add(update)
                    return window
        return None

    def _is_nested(self, whole: Value) -> bool:
        return any(isinstance(user.op, Concat) for user in self.users[whole])

    def dense_copy(self, value: Value) -> View:
        view = self.allocate(value)
        self.copy(self.view(value), view, value.node.origin)
        return view

    def reuse_in_place(
        self, value: Value, reader: Node, writes: Predicate | None = None, *, in_any_order: bool = False
    ) -> View | None:
        """The memory of `value`, if `reader` may overwrite it because nothing else will read it.

        With `writes`, it does so only when that holds.
        """
        view, writes = self.view(value), writes or self.predicate
        reserved = self._writable.get(view.source) if isinstance(view.source, Buffer) else None
        fits = view.is_dense or (in_any_order and view.is_transposed_buffer)
        if reserved is None or not (fits and view.offset == 0 and self.predicate.implies(reserved)):
            return None
        others = (read for read in self._unread[view.source] if read != (value, reader))
        is_last = all(self._when_read(*read).excludes(writes) for read in others)
        return view if is_last and reader.inputs.count(value) == 1 else None

    def _when_read(self, value: Value, reader: Node | None) -> Predicate:
        return ALWAYS if reader is None else self.regions.when_read(value, reader)
