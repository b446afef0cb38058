"""Computing a value of a step for all steps at once, where no carry reaches it."""

from __future__ import annotations

from dataclasses import replace

from scanengine.graph.node import Node, Value, varies
from scanengine.graph.origin import inherit
from scanengine.graph.walk import ancestors
from scanengine.ops.control import Cond, Guard
from scanengine.ops.gather import Scatter
from scanengine.ops.leaves import iota
from scanengine.ops.movement import Broadcast, Reshape, Transpose, assume, reshape, spread
from scanengine.ops.predicates import ALWAYS
from scanengine.ops.product import MatMul
from scanengine.ops.regions import regions_of
from scanengine.ops.scan import Scan
from scanengine.ops.slices import SetSlice, Slice

VIEWS = (Reshape, Transpose, Broadcast, Slice)
"""The ops whose result may share the memory of their input."""


class TimeBatcher:
    """Each result has the steps along a new first axis."""

    def __init__(self, loop: Scan) -> None:
        self._loop = loop
        self._batched = {sequence.row: sequence.source for sequence in loop.sequences} | {
            loop.step: iota(loop.length)
        }
        regions = regions_of(loop.step_results(), loop.scope)
        self.possible = set(self._batched)
        """The values of the body that `of` can give."""
        for node in loop.nodes:
            inside = [x for x in node.inputs if loop.owns(x)]
            # That an inner loop might have no steps is no reason to keep its inputs in this one.
            in_branch = regions[node].keeping(lambda branch: isinstance(branch.condition, Value)) != ALWAYS
            if not in_branch and self.possible.issuperset(inside) and self.can_batch(node):
                self.possible.update(node.outputs)

    def can_batch(self, node: Node) -> bool:
        """Whether `node` has a rule for all the steps at once, and one that copies no array for each."""
        if isinstance(node.op, Scan | Cond | Guard) or varies(node.sizes, self._loop.scope):
            return False
        if isinstance(node.op, MatMul):
            return node.inputs[1].ndim == 2 and not self._loop.owns(node.inputs[1])
        return not isinstance(node.op, SetSlice | Scatter) or self._loop.owns(node.inputs[0])

    def provide(self, value: Value, rows: Value) -> None:
        """Let `of` start from `rows`, the stacked results of `value`."""
        self._batched[value] = rows

    def of(self, value: Value) -> Value:
        length = self._loop.length
        for node in ancestors([value], lambda x: self._loop.owns(x) and x not in self._batched):
            op = replace(node.op, is_hoisted=True) if isinstance(node.op, MatMul) else node.op
            with inherit(node.origin):
                found = op.batch(length, node.sizes, *map(self._one_row_or_all, node.inputs))
                for old, new in zip(
                    node.outputs, [found] if isinstance(found, Value) else found, strict=True
                ):
                    self._batched[old] = assume(new, (length, *old.shape))
        return spread(self._one_row_or_all(value), length)

    def _one_row_or_all(self, x: Value) -> Value:
        return self._batched[x] if self._loop.owns(x) else reshape(x, (1, *x.shape))
