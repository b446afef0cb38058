"""Computing a value of a step for all steps at once, where no carry reaches it."""

from __future__ import annotations

from scanengine.graph.node import Node, Value, apply, varies
from scanengine.graph.origin import inherit
from scanengine.graph.sizes import product
from scanengine.graph.walk import ancestors
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.gather import Gather, gather
from scanengine.ops.leaves import iota
from scanengine.ops.movement import (
    Assume,
    Broadcast,
    Reshape,
    Transpose,
    assume,
    broadcast,
    move_axes,
    repeated_axes,
    reshape,
    transpose,
)
from scanengine.ops.predicates import ALWAYS
from scanengine.ops.product import MatMul, matmul
from scanengine.ops.reduce import Reduce, RunningSum, reduce, running_sum
from scanengine.ops.regions import regions_of
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Concat, Slice, Span, concatenate, take_slice, window_of

VIEWS = (Reshape, Transpose, Broadcast, Slice)


class OverTime:
    """Each result has the steps along a new first axis."""

    def __init__(self, loop: Scan) -> None:
        self._loop = loop
        self._batched = {feed.row: feed.source for feed in loop.feeds} | {loop.step: iota(loop.length)}
        regions = regions_of(loop.step_results(), loop.scope)
        self.possible = set(self._batched)
        """The values of the body that `of` can give."""
        for node in loop.nodes:
            inside = [x for x in node.inputs if loop.owns(x)]
            # That an inner loop might have no steps is no reason to keep its inputs in this one.
            in_branch = regions[node].keeping(lambda branch: isinstance(branch.condition, Value)) != ALWAYS
            if not in_branch and self.possible.issuperset(inside) and self.has_rule(node):
                self.possible.add(node.outputs[0])

    def has_rule(self, node: Node) -> bool:
        if varies(node.sizes, self._loop.scope):
            return False
        owned = [self._loop.owns(x) for x in node.inputs]
        if isinstance(node.op, MatMul):
            return node.inputs[1].ndim == 2 and not owned[1]
        if isinstance(node.op, Gather):
            return not (owned[0] and any(owned[1:]))
        return isinstance(node.op, (Elementwise, Reduce, RunningSum, Concat, *VIEWS))

    def provide(self, value: Value, rows: Value) -> None:
        """Let `of` start from `rows`, the stacked results of `value`."""
        self._batched[value] = rows

    def of(self, value: Value) -> Value:
        for node in ancestors([value], lambda x: self._loop.owns(x) and x not in self._batched):
            with inherit(node.origin):
                result = node.outputs[0]
                self._batched[result] = assume(self._batch(node), (self._loop.length, *result.shape))
        return self._in_full(value)

    def _one_row_or_all(self, x: Value) -> Value:
        return self._batched[x] if self._loop.owns(x) else reshape(x, (1, *x.shape))

    def _in_full(self, x: Value) -> Value:
        return broadcast(self._one_row_or_all(x), (self._loop.length, *x.shape))

    def _batch(self, node: Node) -> Value:
        length, result = self._loop.length, node.outputs[0]
        shape = (length, *result.shape)
        x = self._one_row_or_all(node.inputs[0])
        match node.op:
            case Elementwise():
                return apply(node.op, map(self._one_row_or_all, node.inputs))
            case Assume():
                return assume(x, shape)
            case Reshape():
                return reshape(x, shape)
            case Transpose(axes):
                return transpose(x, (0, *(axis + 1 for axis in axes)))
            case Broadcast():
                return broadcast(x, shape, (0, *repeated_axes(result)))
            case Slice():
                return take_slice(x, (Span(0, length), *window_of(node)))
            case Reduce(kind, axes):
                return reduce(kind, x, (axis + 1 for axis in axes))
            case RunningSum(axis):
                return running_sum(x, axis + 1)
            case Concat(axis):
                return concatenate([self._in_full(part) for part in node.inputs], axis + 1)
            case MatMul():
                rows = reshape(x, (product(x.shape[:2]), x.shape[2]))
                return reshape(matmul(rows, node.inputs[1], is_hoisted=True), shape)
            case Gather(axis) if self._loop.owns(node.inputs[0]):
                return gather(x, axis + 1, node.inputs[1:])
            case Gather(axis):
                return move_axes(
                    gather(node.inputs[0], axis, [self._in_full(i) for i in node.inputs[1:]]), [axis], 0
                )
        raise AssertionError(f"{node.op.label} has no rule")
