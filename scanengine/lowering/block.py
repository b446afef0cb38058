"""The state of one block while it is lowered: its statements, and where each value lies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from scanengine.graph.node import Node, Scope, Value, scalars_in
from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Atom, Size, as_atom
from scanengine.graph.walk import users_in
from scanengine.lowering import kernels
from scanengine.lowering.kernel import AxisKind, Kernel
from scanengine.lowering.program import Assign, If, Machine, Read, Reserve, Statement
from scanengine.lowering.views import Buffer, Counting, Literal, Variable, View
from scanengine.ops.control import Path
from scanengine.ops.slices import Concat


@dataclass
class Context:
    """What all the blocks of a program share."""

    machine: Machine
    fuse: bool
    scalars: set[Value]
    """The values that sizes are read from."""
    views: dict[Value, View] = field(default_factory=dict)
    truths: dict[Value, Size] = field(default_factory=dict)


class Block:
    def __init__(
        self,
        context: Context,
        nodes: Sequence[Node],
        roots: Sequence[Value],
        destinations: Mapping[Value, View],
        parent: Block | None = None,
        scope: Scope | None = None,
    ) -> None:
        """A value that has a destination is computed straight into it, where that is possible."""
        self.context = context
        self.parent = parent
        self._scope = scope
        self.statements: list[Statement] = []
        self.users = users_in(nodes)
        self.roots = set(roots)
        self.packed: dict[Value, Buffer] = {}
        self._destinations = dict(destinations)
        self._unread: Counter[object] = Counter()
        self._writable: set[Buffer] = set()
        self._depth = 0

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
        self._depth += 1
        yield
        self._depth -= 1
        body, self.statements = self.statements, outer
        if body and outer and isinstance(last := outer[-1], If) and last.condition == condition:
            outer[-1] = If(condition, [*last.body, *body])
        elif body:
            outer.append(If(condition, body))

    @contextmanager
    def under(self, path: Path) -> Iterator[None]:
        if not path:
            yield
            return
        truth = self.context.truths[path[0].condition]
        with self.only_if(truth if path[0].taken else 1 - truth), self.under(path[1:]):
            yield

    def read(self, value: Value, variable: Atom | None = None) -> Size:
        """Bring a scalar into a variable."""
        variable, view = variable or Variable(), self.view(value)
        match view.source:
            case Counting():
                self.emit(Assign(variable, view.offset))
            case Literal(dtype, bits):
                self.emit(Assign(variable, int.from_bytes(bits, "little", signed=dtype.kind == "i")))
            case _:
                self.emit(Read(variable, view))
        return variable.size

    def copy(self, source: View, target: View, origin: Origin) -> None:
        if not source.coincides_with(target):
            self.emit(kernels.copy(source, target, origin))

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
        return self._scope is None or self._scope in value.node.scopes

    def view(self, value: Value) -> View:
        return self.context.views[value]

    def place(self, value: Value, view: View) -> None:
        """Record where `value` lies, once the statements that compute it have been emitted."""
        self.context.views[value] = view
        self._unread[view.source] += len(self.users[value]) + (value in self.roots)
        if value in self.context.scalars and view != View(Counting(), value.as_size(), (), ()):
            self.read(value, as_atom(value.as_size()))

    def finish(self, node: Node) -> None:
        """Record that `node` has read its operands."""
        for operand in dict.fromkeys(node.operands):
            if operand in self.context.views and self.is_local(operand):
                self._unread[self.view(operand).source] -= 1

    # Memory.

    def allocate(self, like: Value, *, shape: Sequence[Size] | None = None) -> View:
        """A new buffer, which in-place updates may take over."""
        name = like.name or like.op.label
        buffer = Buffer(like.dtype, like.shape if shape is None else tuple(shape), name, like.node.origin)
        self.emit(Reserve(buffer))
        self._writable.add(buffer)
        return buffer.whole()

    def allow_updates(self, buffer: Buffer) -> None:
        self._writable.add(buffer)

    def target(self, value: Value) -> View:
        """Where to compute `value`: its destination, its part of a concatenation, or a new buffer."""
        if value not in self._destinations:
            self._destinations[value] = self._part_of_concatenation(value) or self.allocate(value)
        return self._destinations[value]

    def _part_of_concatenation(self, value: Value) -> View | None:
        for user in self.users[value]:
            whole = user.outputs[0]
            # Memory reserved in a branch, or before its size is known, would not do for the other parts.
            is_ready = not self._depth and all(x in self.context.views for x in scalars_in(whole.shape))
            if isinstance(user.op, Concat) and is_ready and not self._is_nested(whole):
                target = self.target(whole)
                self._writable.discard(target.buffer)
                return target.sliced(user.op.windows(whole)[user.inputs.index(value)])
        return None

    def _is_nested(self, whole: Value) -> bool:
        return any(isinstance(user.op, Concat) for user in self.users[whole])

    def dense_copy(self, value: Value) -> View:
        view = self.allocate(value)
        self.copy(self.view(value), view, value.node.origin)
        return view

    def take_over(self, value: Value, reader: Node, *, in_any_order: bool = False) -> View | None:
        """The memory of `value`, if `reader` may overwrite it because nothing else will read it."""
        view = self.view(value)
        placed = self.context.views
        sharers = [x for x in reader.operands if x in placed and placed[x].source == view.source]
        is_last = self._unread[view.source] == 1 and len(sharers) == 1
        fits = view.is_dense or (in_any_order and view.is_transposed_buffer)
        is_free = is_last and view.source in self._writable and fits and view.offset == 0
        return view if is_free else None
