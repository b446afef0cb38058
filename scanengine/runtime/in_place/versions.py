"""The versions of a shared variable: the values that lead from it to its update by writes alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from scanengine.graph.node import Node, Value
from scanengine.graph.rebuild import Rebuilder
from scanengine.ops.control import Cond, cond
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.gather import Scatter
from scanengine.ops.movement import Broadcast, Reshape, Transpose, assume, repeated_axes, reshape
from scanengine.ops.scan import Scan
from scanengine.ops.slices import SetSlice


def versions_of(variable: Value, update: Value) -> set[Value]:
    """Empty unless every way back from `update`, through writes, choices and loops, ends at `variable`."""
    starts: dict[Value, Value] = {}
    pending = [(update, variable)]
    while pending:
        value, start = pending.pop()
        if value is start or starts.get(value) is start:
            continue
        if starts.setdefault(value, start) is not start:
            return set()
        if isinstance(loop := value.op, Scan) and value.index < len(loop.carries):
            carry = loop.carries[value.index]
            pending += [(carry.initial, start), (carry.next, carry.current)]
        elif earlier := earlier_versions(value):
            pending += [(value.inputs[at], start) for at in earlier]
        else:
            return set()
    return set(starts)


def earlier_versions(value: Value) -> Sequence[int]:
    """The positions of the inputs that `value` is a version of."""
    match value.op:
        case SetSlice() | Scatter() | Reshape() | Transpose():
            return [0]
        case Broadcast() if not any(repeated_axes(value)):
            return [0]
        case Cond():
            return [1, 2]
        case Elementwise("where") if all(size == 1 for size in _unrepeated(value.inputs[0]).shape):
            return [1, 2]
    return []


def _unrepeated(x: Value) -> Value:
    return x.inputs[0] if isinstance(x.op, Broadcast) else x


class FromSpares(Rebuilder):
    """Has `versions` start from spares, so that no write need wait for a read of the old value."""

    def __init__(self, versions: set[Value], spares: Mapping[Value, Value]) -> None:
        super().__init__()
        self._versions = versions
        self._spares = spares

    def visit(self, node: Node) -> Sequence[Value | None]:
        if self._versions.isdisjoint(node.outputs):
            return super().visit(node)
        if isinstance(node.op, Scan):
            loop = node.op.rebuilt(self)
            carries = (
                carry._replace(initial=self._start(carry.initial)) if final in self._versions else carry
                for carry, final in zip(loop.carries, node.outputs, strict=False)
            )
            return replace(loop, carries=tuple(carries)).run().flat()
        earlier = earlier_versions(node.outputs[0])
        inputs = [self._start(x) if at in earlier else x for at, x in enumerate(self.values(node.inputs))]
        if isinstance(node.op, Elementwise):  # a `where` would copy both sides, and a branch need not
            condition, a, b = inputs
            shape = self.sizes(node.outputs[0].shape)
            return [cond(reshape(_unrepeated(condition), ()), assume(a, shape), assume(b, shape))]
        return Node(node.op, inputs, self.sizes(node.sizes)).outputs

    def _start(self, x: Value) -> Value:
        return self._spares.get(x, x)
